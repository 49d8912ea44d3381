//! The backbone's thread. It reads no packet past its head, and could not: links are sealed.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use async_nats::connection::State as Connection;
use async_nats::{Client, Request, Subject};
use futures_util::StreamExt;
use rustc_hash::FxHashMap;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::bucket::Bucket;
use super::compare;
use super::connect::connect;
use super::records::Federation;
use super::settings::Settings;
use super::status::Backbone;
use crate::engine::mailboxes::ShardInput;
use crate::engine::thread::{TaskThread, wait_for};
use crate::hub::{Input, MAX_PACKET_BYTES, NodeId, Packet, Ticket};
use crate::identity::SecretKey;

/// Packets of at most 60 KiB that may wait for the hub's threads.
const INLET_PACKETS: usize = 1024;
const WATCH_INTERVAL: Duration = Duration::from_millis(100);
const GUARD_INTERVAL: Duration = Duration::from_secs(1);
const CLAIM_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a starting hub waits for the revocations and holds that it has missed.
const CATCH_UP_TIME: Duration = Duration::from_secs(5);
const FLUSH_TIME: Duration = Duration::from_millis(500);

struct NatsClient {
    client: Client,
    node: NodeId,
    /// Starts every subject.
    prefix: String,
    started: Instant,
    hub: Arc<Federation>,
}

/// A NATS that cannot be reached is no error, since local clients must be served whatever becomes
/// of it; one that turns the hub away is. `is_starting` is dropped once the hub has first compared
/// its records with the other hubs. With the thread come its connection, and how its subjects start.
pub fn join(
    federation: Arc<Federation>,
    secret: SecretKey,
    settings: Settings,
    mut packets: mpsc::Receiver<Packet>,
    is_starting: std::sync::mpsc::Sender<()>,
) -> Result<(TaskThread, Client, String), String> {
    let (report, outcome) = tokio::sync::oneshot::channel();
    let thread = TaskThread::spawn("backbone", async move |stopped| {
        let (nats, bucket) = match NatsClient::join(federation, &secret, settings).await {
            Ok(joined) => joined,
            Err(problem) => return drop(report.send(Err(problem))),
        };
        _ = report.send(Ok((nats.client.clone(), nats.prefix.clone())));
        tokio::select! {
            _ = nats.take_in() => {}
            _ = nats.send_out(&mut packets) => {}
            _ = nats.answer_rivals() => {}
            _ = nats.guard_node_id() => {}
            _ = nats.watch_connection() => {}
            _ = bucket.keep_in_step() => {}
            _ = compare::run(&nats.hub, is_starting) => {}
            _ = stopped => {}
        }
        packets.close();
        let send_the_rest = async {
            nats.send_out(&mut packets).await;
            nats.client.flush().await
        };
        _ = timeout(FLUSH_TIME, send_the_rest).await;
    });
    let thread = thread.map_err(|error| format!("cannot start the thread for NATS: {error}"))?;
    wait_for(outcome).expect("the thread reports before it ends").map(|it| (thread, it.0, it.1))
}

impl NatsClient {
    async fn join(
        hub: Arc<Federation>,
        secret: &SecretKey,
        settings: Settings,
    ) -> Result<(NatsClient, Bucket), String> {
        let (node, (client, is_connected)) = (hub.status.node_id, connect(&settings, &hub).await?);
        // Hubs with different keys could make no link, and must not take each other's node ids.
        let prefix = format!("{}.{}", settings.name(), hex::encode(&secret.public().0[..4]));
        let mut bucket = Bucket::new(client.clone(), settings, secret, hub.clone());
        let nats = NatsClient { client, node, prefix, started: Instant::now(), hub };
        if is_connected {
            if nats.rival_uptime().await.is_some() {
                return Err(format!(
                    "node id {node} is in use by another hub of this federation; give each hub its \
                     own --node-id"
                ));
            }
            timeout(CATCH_UP_TIME, bucket.catch_up()).await.unwrap_or(Ok(()))?;
            nats.set_state(Backbone::Connected);
        }
        Ok((nats, bucket))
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
                let mut state = self.hub.status.state();
                state.sent_packets += 1;
                state.sent_bytes += length;
            } else {
                self.count_drop();
            }
        }
    }

    async fn take_in(&self) -> Option<()> {
        let own = self.client.subscribe(self.subject(Some(self.node))).await.ok()?;
        let common = self.client.subscribe(self.subject(None)).await.ok()?;
        let mut messages = futures_util::stream::select(own, common);
        let ticket = Ticket::default();
        loop {
            let packet = messages.next().await?.payload;
            let room = INLET_PACKETS - Packet::places_to_leave(&packet, INLET_PACKETS);
            if packet.len() > MAX_PACKET_BYTES || ticket.copies() >= room || !self.is_member() {
                self.count_drop();
                continue;
            }
            let mut state = self.hub.status.state();
            state.received_packets += 1;
            state.received_bytes += packet.len() as u64;
            drop(state);
            let (mailboxes, ticket) = (&self.hub.mailboxes, ticket.clone());
            match Packet::shard(&packet, mailboxes.shards.len()) {
                Some(shard) => mailboxes.tell_shards([(shard, ShardInput::Packet(packet, ticket))]),
                None => mailboxes.tell_control(Input::Packet(packet, ticket)),
            }
        }
    }

    fn count_drop(&self) {
        self.hub.mailboxes.backbone.as_ref().map(|it| it.dropped_packets.fetch_add(1, Relaxed));
    }

    fn is_member(&self) -> bool {
        self.client.connection_state() == Connection::Connected
            && self.hub.status.state().backbone != Backbone::NodeIdInUse
    }

    fn claim_subject(&self) -> String {
        format!("{}.node.{}", self.prefix, self.node)
    }

    /// How long another hub with this node id has run, if there is one. A hub that has died
    /// answers nothing, so its id is free at once.
    async fn rival_uptime(&self) -> Option<Duration> {
        let request = Request::new().timeout(Some(CLAIM_TIMEOUT));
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

    /// Two hubs can take one id while they cannot hear each other. Then the younger stays out.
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
            let before = self.hub.status.state().backbone;
            match (self.client.connection_state(), before) {
                (_, Backbone::NodeIdInUse) => {}
                (Connection::Connected, _) => self.set_state(Backbone::Connected),
                _ => self.set_state(Backbone::Down),
            }
            // Only a new connection asks again for a subscription that was refused.
            if self.hub.status.errors().should_reconnect(Instant::now()) {
                _ = self.client.force_reconnect().await;
            }
            sleep(WATCH_INTERVAL).await;
        }
    }

    fn set_state(&self, backbone: Backbone) {
        let before = std::mem::replace(&mut self.hub.status.state().backbone, backbone);
        let node = self.node;
        match backbone {
            _ if backbone == before => {}
            Backbone::Connected => tracing::info!("connected to NATS as node {node}"),
            Backbone::Down => tracing::warn!("NATS is down; serving local clients, and trying on"),
            Backbone::NodeIdInUse => tracing::error!(
                "node id {node} is in use by an older hub, so this one stays out of the federation; \
                 give each hub its own --node-id"
            ),
        }
    }
}
