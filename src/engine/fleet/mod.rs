//! Joins a hub to its fleet. The backbone's thread carries packets between NATS and the shards,
//! guards the node id, and keeps the registry in step with a key-value bucket.

#[cfg(feature = "nats")]
mod backbone;
#[cfg(feature = "nats")]
mod bucket;
#[cfg(feature = "nats")]
mod compare;
#[cfg(feature = "nats")]
mod connect;
#[cfg(feature = "nats")]
mod creds;
#[cfg_attr(not(feature = "nats"), allow(dead_code))]
mod disk;
#[cfg_attr(not(feature = "nats"), allow(dead_code))]
mod errors;
pub mod holds;
#[cfg_attr(not(feature = "nats"), allow(dead_code))]
pub mod records;
pub mod retire;
mod settings;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

pub use settings::Settings;

use super::holds::Desk;
use super::mailboxes::Mailboxes;
use super::{Config, StartError};
use crate::hub::{NodeId, Packet, PeerState, PeerStatus};
use crate::registry::StateDir;
use crate::time::Time;
use crate::wire::control::{Refusal, RefusalCode};

/// How long a starting hub waits for hubs that it knows of, which may be dead.
const FIRST_COMPARISON_TIME: Duration = Duration::from_millis(1500);

/// The way to the backbone's thread.
#[derive(Clone)]
pub struct Outlet {
    pub node_id: NodeId,
    packets: mpsc::Sender<Packet>,
    shared: Arc<Shared>,
    records: Arc<records::OwnRecords>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    errors: Mutex<errors::NatsErrors>,
    dropped_packets: AtomicU64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Backbone {
    Connected,
    #[default]
    Down,
    /// A hub that has run for longer has this node id, so this one stays out of the fleet.
    NodeIdInUse,
}

/// What the backbone's thread knows.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State {
    pub backbone: Backbone,
    /// Why the bucket cannot be used, while it cannot.
    pub bucket_problem: Option<String>,
    /// When the bucket in use was made, in Unix nanoseconds. It tells one bucket from another.
    #[serde(default)]
    pub bucket_created: Option<String>,
    /// The linked hubs that have had other identities or holds than this one for a while, and why.
    #[serde(default)]
    pub differing_hubs: BTreeMap<String, String>,
    pub sent_packets: u64,
    pub sent_bytes: u64,
    pub received_packets: u64,
    pub received_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stats {
    pub node_id: NodeId,
    #[serde(flatten)]
    pub state: State,
    /// Packets that found NATS down or a queue full. The links repeat or count what was in them.
    pub dropped_packets: u64,
    pub queued_packets: usize,
    /// Errors that the NATS server or client has reported.
    #[serde(default)]
    pub nats_errors: u64,
    pub peers: Vec<PeerStatus>,
    /// Empty while all is well.
    pub problems: Vec<String>,
}

/// A hub that is ready to join, and the thread that waits for it to run.
pub struct Seed {
    pub outlet: Outlet,
    start: oneshot::Sender<Running>,
    member: Member,
}

#[cfg_attr(not(feature = "nats"), allow(dead_code))]
struct Running {
    mailboxes: Arc<Mailboxes>,
    holds: Arc<Desk>,
}

#[cfg(feature = "nats")]
impl Running {
    /// Takes in records from other hubs. Holds and revocations apply even if the disk refuses them.
    async fn merge(
        &self,
        disk: &disk::Disk,
        records: Vec<records::Record>,
        rank: impl Fn(&crate::identity::PublicKey) -> Option<u64> + Send + 'static,
    ) -> anyhow::Result<()> {
        let (identities, placings) = records::split(records);
        let revoked = identities.iter().filter(|identity| identity.revoked);
        revoked.for_each(|identity| self.mailboxes.revoked_keys.push(identity.key));
        let held = self.holds.merge(&self.mailboxes, placings).await;
        disk.merge_identities(identities, rank).await?;
        Ok(held?)
    }
}

/// Dropping it sends what is left, and ends the backbone's thread.
pub struct Member {
    stop: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<()>>,
    runtime: tokio::runtime::Handle,
    /// Disconnects once the hub has first compared its records with the other hubs.
    compared: crossbeam::channel::Receiver<()>,
}

impl Seed {
    /// `None` for a hub on its own. A NATS that cannot be reached is no error, since local clients
    /// must be served whatever becomes of it; one that turns the hub away is.
    pub fn join(state: &StateDir, config: &Config) -> Result<Option<Seed>, StartError> {
        config.nats.check().map_err(StartError::Fleet)?;
        #[cfg(feature = "nats")]
        if !config.nats.urls.is_empty() {
            return backbone::spawn(state, config).map(Some);
        }
        _ = state;
        Ok(None)
    }

    pub(super) fn start(self, mailboxes: Arc<Mailboxes>, holds: Arc<Desk>) -> Member {
        _ = self.start.send(Running { mailboxes, holds });
        self.member
    }
}

impl Member {
    pub(super) fn wait_for_comparison(&self) {
        _ = self.compared.recv_timeout(FIRST_COMPARISON_TIME);
    }

    pub(super) async fn next_turn(&self) -> Option<()> {
        self.runtime.spawn(async {}).await.ok()
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.stop.take();
        self.thread.take().map(JoinHandle::join);
    }
}

impl Outlet {
    /// False also while NATS forbids this hub to hear the others, or to be heard.
    pub fn is_connected(&self) -> bool {
        let is_up = self.shared.state().backbone == Backbone::Connected;
        is_up && !self.shared.errors().is_cut_off(Instant::now())
    }

    /// Never waits.
    pub fn send(&self, packet: Packet) {
        let reserved = Packet::places_to_leave(&packet.bytes, self.packets.max_capacity());
        if self.packets.capacity() <= reserved || self.packets.try_send(packet).is_err() {
            self.shared.dropped_packets.fetch_add(1, Relaxed);
        }
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn errors(&self) -> MutexGuard<'_, errors::NatsErrors> {
        self.errors.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What an operator should know, one sentence each.
fn problems(node_id: NodeId, state: &State, peers: &[PeerStatus]) -> Vec<String> {
    let backbone = match state.backbone {
        Backbone::Connected => state.bucket_problem.as_ref().map(|problem| {
            format!("Identities and holds are not being shared through the bucket: {problem}")
        }),
        Backbone::Down => Some("NATS is down, so this hub serves only its own clients".into()),
        Backbone::NodeIdInUse => Some(format!(
            "Another hub has node id {node_id}, so this one serves only its own clients"
        )),
    };
    let unwell = peers.iter().filter(|peer| peer.state != PeerState::Linked);
    let peers = unwell.map(|peer| format!("Hub {} is {}", peer.node_id, peer.state));
    let differing = state.differing_hubs.iter().map(|(node, cause)| {
        format!("Hub {node} may have other identities or holds than this one: {cause}")
    });
    backbone.into_iter().chain(peers).chain(differing).collect()
}

/// `None` for a hub on its own.
pub async fn gather(mailboxes: &Mailboxes) -> Option<Stats> {
    let Outlet { node_id, packets, shared, .. } = mailboxes.fleet.as_ref()?;
    let peers = mailboxes.visit_directory(|directory, _| directory.peers()).await?;
    let state = shared.state().clone();
    let (mut problems, errors) = (problems(*node_id, &state, &peers), shared.errors());
    problems.extend(errors.current(Instant::now()).map(|text| format!("NATS reports: {text}")));
    Some(Stats {
        problems,
        nats_errors: errors.total(),
        node_id: *node_id,
        state,
        dropped_packets: shared.dropped_packets.load(Relaxed),
        queued_packets: packets.max_capacity() - packets.capacity(),
        peers,
    })
}

/// Has another hub run one of its own Operations. The caller's role is not checked there.
pub async fn call(
    mailboxes: &Mailboxes,
    node: NodeId,
    (operation, params): (&str, Value),
    deadline: Time,
) -> Result<Value, Refusal> {
    let ((reply, answer), operation) = (oneshot::channel(), operation.to_string());
    let reply = Box::new(move |outcome| _ = reply.send(outcome));
    let ask = mailboxes.visit_directory(move |directory, now| {
        directory.call_hub(now, node, (operation, params), deadline, reply);
    });
    ask.await;
    match tokio::time::timeout(deadline.since(Time::now()), answer).await {
        Ok(Ok(outcome)) => outcome,
        _ => Err(Refusal::new(RefusalCode::Timeout, format!("hub {node} did not reply in time"))),
    }
}

/// Calls every other hub at once. One that is not linked just now is not waited for.
pub async fn call_all(
    mailboxes: &Arc<Mailboxes>,
    (operation, params): (&'static str, Value),
    patience: Duration,
) -> Vec<(NodeId, Option<Value>)> {
    let (mut calls, deadline) = (JoinSet::new(), Time::now() + patience);
    for peer in gather(mailboxes).await.into_iter().flat_map(|stats| stats.peers) {
        let (mailboxes, params) = (mailboxes.clone(), params.clone());
        calls.spawn(async move {
            let answer = match peer.state {
                PeerState::Linked | PeerState::Slow => {
                    call(&mailboxes, peer.node_id, (operation, params), deadline).await.ok()
                }
                PeerState::Silent | PeerState::Lost => None,
            };
            (peer.node_id, answer)
        });
    }
    let mut answers = calls.join_all().await;
    answers.sort_by_key(|answer| answer.0);
    answers
}
