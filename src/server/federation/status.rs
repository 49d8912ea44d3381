//! How this hub stands with NATS and with the other hubs.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::errors::NatsErrors;
use crate::engine::mailboxes::{Mailboxes, Outlet};
use crate::hub::{Input, NodeId, PeerState, PeerStatus};

pub struct Status {
    pub node_id: NodeId,
    state: Mutex<State>,
    errors: Mutex<NatsErrors>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Backbone {
    Connected,
    #[default]
    Down,
    /// A hub that has run for longer has this node id, so this one stays out of the federation.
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

impl Status {
    pub fn new(node_id: NodeId) -> Status {
        Status { node_id, state: Mutex::default(), errors: Mutex::default() }
    }

    /// False also while NATS forbids this hub to hear the others, or to be heard.
    pub fn is_connected(&self) -> bool {
        let is_up = self.state().backbone == Backbone::Connected;
        is_up && !self.errors().is_cut_off(Instant::now())
    }

    pub async fn stats(&self, mailboxes: &Mailboxes) -> Option<Stats> {
        let Outlet { packets, dropped_packets } = mailboxes.backbone.as_ref()?;
        let peers = mailboxes.ask_control(Input::Peers).await.ok()?;
        let state = self.state().clone();
        let (mut problems, errors) = (problems(self.node_id, &state, &peers), self.errors());
        problems.extend(errors.current(Instant::now()).map(|text| format!("NATS reports: {text}")));
        Some(Stats {
            problems,
            nats_errors: errors.total,
            node_id: self.node_id,
            state,
            dropped_packets: dropped_packets.load(Relaxed),
            queued_packets: packets.max_capacity() - packets.capacity(),
            peers,
        })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn errors(&self) -> MutexGuard<'_, NatsErrors> {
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
