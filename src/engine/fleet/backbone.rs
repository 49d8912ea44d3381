//! The backbone's thread. It reads no packet past its head, and could not: links are sealed.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use async_nats::connection::State as Connection;
use async_nats::{Client, Request, Subject};
use futures_util::StreamExt;
use rustc_hash::FxHashMap;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::{sleep, timeout};

use super::bucket::Bucket;
use super::compare::Comparer;
use super::records::OwnRecords;
use super::{Backbone, Member, Outlet, Running, Seed, Settings, Shared, connect};
use crate::engine::mailboxes::{ControlInput, Mailboxes, ShardInput};
use crate::engine::{Config, StartError};
use crate::hub::{MAX_PACKET_BYTES, NodeId, Packet};
use crate::registry::StateDir;
use crate::time::Time;

/// Packets of at most 60 KiB that may wait for NATS, and that may wait for the hub's threads.
const OUTLET_PACKETS: usize = 1024;
const INLET_PACKETS: usize = 1024;
const WATCH_INTERVAL: Duration = Duration::from_millis(100);
const GUARD_INTERVAL: Duration = Duration::from_secs(1);
const CLAIM_PATIENCE: Duration = Duration::from_secs(1);
/// How long a starting hub waits for the revocations and holds that it has missed.
const CATCH_UP_TIME: Duration = Duration::from_secs(5);
const PARTING_TIME: Duration = Duration::from_millis(500);

struct Carrier {
    client: Client,
    node: NodeId,
    /// Starts every subject.
    prefix: String,
    started: Instant,
    shared: Arc<Shared>,
}

pub(super) fn spawn(state: &StateDir, config: &Config) -> Result<Seed, StartError> {
    let (node_id, shared) = (config.r2r.node_id, Arc::<Shared>::default());
    let (sender, packets) = mpsc::channel(OUTLET_PACKETS);
    let records = Arc::new(OwnRecords::new(state.clone()));
    let outlet = Outlet { node_id, packets: sender, shared: shared.clone(), records };
    let (is_comparing, compared) = crossbeam::channel::bounded(0);
    let comparer = Comparer::new(&outlet, is_comparing);
    let ((start, running), (stop, mut stopped)) = (oneshot::channel(), oneshot::channel());
    let (report, outcome) = std::sync::mpsc::channel();
    let (state, settings) = (state.clone(), config.nats.clone());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let work = async move || {
        let (carrier, bucket) = match Carrier::join(&settings, state, node_id, shared).await {
            Ok(joined) => joined,
            Err(problem) => return drop(report.send(Err(problem))),
        };
        _ = report.send(Ok(()));
        tokio::select! {
            Ok(running) = running => carrier.run(running, (bucket, comparer), packets, &mut stopped).await,
            _ = &mut stopped => {}
        }
    };
    let handle = runtime.handle().clone();
    let thread = crate::engine::spawn("backbone".into(), move || {
        runtime.block_on(work());
        runtime.shutdown_timeout(PARTING_TIME);
    })?;
    let member = Member { stop: Some(stop), thread: Some(thread), runtime: handle, compared };
    outcome.recv().expect("the thread reports before it ends").map_err(StartError::Fleet)?;
    Ok(Seed { outlet, start, member })
}

impl Carrier {
    async fn join(
        settings: &Settings,
        state: StateDir,
        node: NodeId,
        shared: Arc<Shared>,
    ) -> Result<(Carrier, Bucket), String> {
        let (client, is_connected) = connect::connect(settings, node, &shared).await?;
        // Hubs with different keys could make no link, and must not take each other's node ids.
        let key = hex::encode(&state.hub_secret().public().0[..4]);
        let prefix = format!("{}.{key}", settings.fleet);
        let mut bucket = Bucket::new(client.clone(), settings, state, shared.clone());
        let carrier = Carrier { client, node, prefix, started: Instant::now(), shared };
        if is_connected {
            if carrier.rival_uptime().await.is_some() {
                return Err(format!(
                    "node id {node} is in use by another hub of this fleet; give each hub its \
                     own --node-id"
                ));
            }
            timeout(CATCH_UP_TIME, bucket.catch_up()).await.unwrap_or(Ok(()))?;
            carrier.set_state(Backbone::Connected);
        }
        Ok((carrier, bucket))
    }

    async fn run(
        &self,
        running: Running,
        (bucket, comparer): (Bucket, Comparer),
        mut packets: mpsc::Receiver<Packet>,
        stopped: &mut oneshot::Receiver<()>,
    ) {
        tokio::select! {
            _ = self.take_in(&running.mailboxes) => {}
            _ = self.send_out(&mut packets) => {}
            _ = self.answer_rivals() => {}
            _ = self.guard_node_id() => {}
            _ = self.watch_connection() => {}
            _ = bucket.keep_in_step(&running) => {}
            _ = comparer.run(&running) => {}
            _ = stopped => {}
        }
        packets.close();
        let part = async {
            self.send_out(&mut packets).await;
            self.client.flush().await
        };
        _ = timeout(PARTING_TIME, part).await;
    }

    fn subject(&self, to: Option<NodeId>) -> Subject {
        match to {
            Some(node) => format!("{}.to.{node}", self.prefix).into(),
            None => format!("{}.to.all", self.prefix).into(),
        }
    }

    /// While NATS is down nothing is kept for it: the links hold what must be sent again.
    async fn send_out(&self, packets: &mut mpsc::Receiver<Packet>) {
        let mut subjects = FxHashMap::default();
        while let Some(Packet { to, bytes }) = packets.recv().await {
            let subject = subjects.entry(to).or_insert_with(|| self.subject(to)).clone();
            let (length, is_member) = (bytes.len() as u64, self.is_member());
            if is_member && self.client.publish(subject, bytes.into()).await.is_ok() {
                let mut state = self.shared.state();
                state.sent_packets += 1;
                state.sent_bytes += length;
            } else {
                self.shared.dropped_packets.fetch_add(1, Relaxed);
            }
        }
    }

    async fn take_in(&self, mailboxes: &Mailboxes) -> Option<()> {
        let own = self.client.subscribe(self.subject(Some(self.node))).await.ok()?;
        let common = self.client.subscribe(self.subject(None)).await.ok()?;
        let mut messages = futures_util::stream::select(own, common);
        let room = Arc::new(Semaphore::new(INLET_PACKETS));
        loop {
            let packet = messages.next().await?.payload;
            let fits = packet.len() <= MAX_PACKET_BYTES
                && room.available_permits() > Packet::places_to_leave(&packet, INLET_PACKETS);
            let permit = room.clone().try_acquire_owned().ok();
            let Some(permit) = permit.filter(|_| fits && self.is_member()) else {
                self.shared.dropped_packets.fetch_add(1, Relaxed);
                continue;
            };
            let mut state = self.shared.state();
            state.received_packets += 1;
            state.received_bytes += packet.len() as u64;
            drop(state);
            match Packet::shard(&packet, mailboxes.shards.len()) {
                Some(shard) => {
                    let mailbox = &mailboxes.shards[shard];
                    mailbox.inputs.push(ShardInput::Visit(Box::new(move |thread| {
                        thread.shard.handle_packet(Time::now(), &packet);
                        drop(permit);
                    })));
                    mailbox.waker.wake();
                }
                None => {
                    mailboxes.tell_control(ControlInput::Visit(Box::new(move |directory, now| {
                        directory.handle_packet(now, &packet);
                        drop(permit);
                    })))
                }
            }
        }
    }

    fn is_member(&self) -> bool {
        self.client.connection_state() == Connection::Connected
            && self.shared.state().backbone != Backbone::NodeIdInUse
    }

    fn claim_subject(&self) -> String {
        format!("{}.node.{}", self.prefix, self.node)
    }

    /// How long another hub with this node id has run, if there is one. A hub that has died
    /// answers nothing, so its id is free at once.
    async fn rival_uptime(&self) -> Option<Duration> {
        let request = Request::new().timeout(Some(CLAIM_PATIENCE));
        let reply = self.client.send_request(self.claim_subject(), request).await.ok()?;
        serde_json::from_slice(&reply.payload).ok()
    }

    async fn answer_rivals(&self) -> Option<()> {
        let mut claims = self.client.subscribe(self.claim_subject()).await.ok()?;
        loop {
            let claim = claims.next().await?;
            if let Some(reply) = claim.reply.filter(|_| self.is_member()) {
                let uptime = serde_json::to_vec(&self.started.elapsed()).ok()?;
                _ = self.client.publish(reply, uptime.into()).await;
            }
        }
    }

    /// Two hubs can take one id while they cannot hear each other. Then the younger stands back.
    async fn guard_node_id(&self) {
        loop {
            sleep(GUARD_INTERVAL.mul_f64(0.5 + fastrand::f64())).await;
            if self.client.connection_state() != Connection::Connected {
                continue;
            }
            let (own, was_out) = (self.started.elapsed(), !self.is_member());
            match self.rival_uptime().await {
                Some(rival) if rival > own || was_out => self.set_state(Backbone::NodeIdInUse),
                None if was_out => self.set_state(Backbone::Connected),
                _ => {}
            }
        }
    }

    async fn watch_connection(&self) {
        loop {
            let before = self.shared.state().backbone;
            match (self.client.connection_state(), before) {
                (_, Backbone::NodeIdInUse) => {}
                (Connection::Connected, _) => self.set_state(Backbone::Connected),
                _ => self.set_state(Backbone::Down),
            }
            // Only a new connection asks again for a subscription that was refused.
            if self.shared.errors().should_reconnect(Instant::now()) {
                _ = self.client.force_reconnect().await;
            }
            sleep(WATCH_INTERVAL).await;
        }
    }

    fn set_state(&self, backbone: Backbone) {
        let (node, before) =
            (self.node, std::mem::replace(&mut self.shared.state().backbone, backbone));
        match backbone {
            _ if backbone == before => {}
            Backbone::Connected => tracing::info!("connected to NATS as node {node}"),
            Backbone::Down => tracing::warn!("NATS is down; serving local clients, and trying on"),
            Backbone::NodeIdInUse => tracing::error!(
                "node id {node} is in use by an older hub, so this one stays out of the fleet; \
                 give each hub its own --node-id"
            ),
        }
    }
}
