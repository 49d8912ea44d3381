//! The control plane. It runs on one thread, sees no message data, and steers the shards by
//! [`Command`]s.
//!
//! Each part owns one kind of state and its rules. [`Directory`] passes each input to the parts
//! that it concerns: the shards' events in this file, requests in `requests`, and in `reviews`
//! what comes from other threads and other hubs.

mod admission;
mod audiences;
mod calls;
mod events;
mod federation;
mod feeds;
mod flows;
mod groups;
mod held_back;
mod holds;
mod index;
mod input;
mod link_message;
mod listing;
mod machines;
mod operations;
mod outbox;
mod peers;
mod presence;
mod publications;
mod quotas;
mod refusals;
mod requests;
mod returns;
mod reviews;
mod revocations;
mod services;
mod sessions;
mod sharing;
mod subscriptions;
mod tables;
mod takeovers;
mod warnings;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde_json::json;

pub use admission::PendingHello;
pub use federation::{PeerCall, PeerState, PeerStatus};
pub use holds::Hold;
pub use input::{ActiveKey, Input, R2rBatch, Ticket};
pub use listing::{ClientEntry, Closed, DirectorySizes, FlowEntry, Withheld};
pub use outbox::{HubCall, Outcome, Output, Reply};
pub use takeovers::Commanders;

use super::Settings;
use super::history::{Kind, Record};
use super::link::LinkEvent;
use super::message::{Command, ConnectionKey, Event, LastCounts};
use super::policy::Policy;
use crate::flow::Latched;
use crate::identity::{Enrollment, Role, SecretKey};
use crate::ledger::{DropReason, Drops};
use crate::net::Path;
use crate::time::Time;
use crate::wire::control::{CloseReason, FlowClose};
use crate::wire::frame::FlowId;
use crate::wire::hello::Farewell;
use crate::wire::qos::Qos;
use admission::Admission;
use audiences::Audiences;
use calls::Calls;
use federation::Federation;
use feeds::Feeds;
use flows::{Flows, NewFlow};
use groups::Groups;
use held_back::HeldBackFlows;
use holds::Holds;
use machines::Machines;
use outbox::Outbox;
use peers::{PeerKind, Peers};
use presence::Presence;
use publications::Publications;
use quotas::Quotas;
use revocations::Revocations;
use services::Services;
use sessions::Sessions;
use subscriptions::{Access, Delivery, Match, Occasion, Subscriptions};
use takeovers::{Claimant, Takeovers};

/// How long a hub that is shutting down goes on delivering what it holds.
const DRAIN_TIME: Duration = Duration::from_secs(3);

pub struct Directory {
    policy: Policy,
    admission: Admission,
    peers: Peers,
    quotas: Quotas,
    flows: Flows,
    publications: Publications,
    takeovers: Takeovers,
    commanders: Commanders,
    revocations: Revocations,
    subscriptions: Subscriptions,
    feeds: Feeds,
    sessions: Sessions,
    groups: Groups,
    audiences: Audiences,
    held_back: HeldBackFlows,
    services: Services,
    calls: Calls,
    /// Whose turn it is, of servers that share calls.
    calls_routed: usize,
    presence: Presence,
    holds: Holds,
    machines: Machines,
    federation: Federation,
    event_readers: events::Readers,
    outbox: Outbox,
}

impl Directory {
    pub fn new(secret: SecretKey, settings: Settings) -> Directory {
        let Settings { shards, timers, limits, rules } = settings;
        Directory {
            policy: Policy::new(rules.clone()),
            admission: Admission::new(secret, limits, timers),
            peers: Peers::new(shards),
            quotas: Quotas::new(rules),
            flows: Flows::new(shards, limits),
            publications: Publications::new(limits.publications_per_connection),
            takeovers: Takeovers::default(),
            commanders: Commanders::default(),
            revocations: Revocations::default(),
            subscriptions: Subscriptions::new(shards, limits),
            feeds: Feeds::default(),
            sessions: Sessions::new(timers.session(), limits),
            groups: Groups::default(),
            audiences: Audiences::default(),
            held_back: HeldBackFlows::default(),
            services: Services::new(limits.services_per_connection),
            calls: Calls::new(limits, timers.session()),
            calls_routed: 0,
            presence: Presence::default(),
            holds: Holds::default(),
            machines: Machines::new(Duration::from_millis(timers.degraded_after_ms.into())),
            federation: Federation::default(),
            event_readers: events::Readers::default(),
            outbox: Outbox::default(),
        }
    }

    /// Opens a hello that came in on `shard`. `busy` says that hellos are queueing up.
    pub fn handle_hello(
        &mut self,
        now: Time,
        shard: usize,
        path: Path,
        datagram: &[u8],
        busy: bool,
    ) -> Option<PendingHello> {
        self.admission.open(now, shard, path, datagram, busy, &mut self.outbox)
    }

    /// Answers a hello, given what the registry knows of its key.
    pub fn admit(&mut self, now: Time, hello: PendingHello, enrollment: Option<Enrollment>) {
        let Directory { admission, peers, quotas, groups, federation, outbox, .. } = self;
        if enrollment.is_none() && federation.may_be_enrolling(now, hello.client_key()) {
            return admission.count_failure(now, &hello, outbox);
        }

        if let Some(key) = admission.admit(now, hello, enrollment, peers, (quotas, groups), outbox)
        {
            peers[key].group.iter().for_each(|name| groups.place(name, key.id.shard()));
            quotas.add(&peers[key]);
            self.machines.add(&peers[key]);
        }
    }

    /// Takes any event but a hello, which goes to [`handle_hello`](Directory::handle_hello).
    pub fn handle_event(&mut self, now: Time, event: Event) {
        match event {
            Event::Hello(..) => self.count_drop(DropReason::HandshakeOverload),
            Event::Established(key) => self.establish(now, key),
            Event::Link(key, LinkEvent::Message(_, ref bytes)) if !self.credit(key, bytes) => {}
            Event::Link(key, event) => {
                let (federation, hub) = self.federation(now);
                if let Err(reason) = federation.handle_link_event(key, event, hub) {
                    self.count_drop(reason);
                }
            }
            Event::Control(key, _, message) if !self.credit(key, &message) => {}
            Event::Control(key, origin, message) => {
                if let Some(client) = self.peers.get_open(key) {
                    // A large call can be overtaken by what was sent after it.
                    client.last_asked = client.last_asked.max(origin);
                    self.machines.review_soon(&client.name);
                }
                self.handle_control(now, key, origin, message);
            }
            Event::Silent(key, since) => {
                if let Some(peer) = self.peers.get(key) {
                    self.machines.handle_silence(peer, since);
                    let kind = if since.is_some() { Kind::Degraded } else { Kind::Recovered };
                    let event =
                        events::of_connection(kind, peer).ago(now.since(since.unwrap_or(now)));
                    if peer.is_client() && peer.ephemeral.is_none() {
                        self.outbox.record(event);
                        self.handle_silence(now, key, since);
                    }
                }
            }
            Event::Queued(key, bytes) => {
                if let Some(fullest) = self.quotas.handle_queued(key, bytes, &self.peers) {
                    self.disconnect(now, fullest, Farewell::Backlog);
                }
            }
            Event::ConnectionClosed(key, farewell) => self.forget(now, key, farewell),
            Event::SourceClosed(id, latched, last) => {
                self.handle_source_closed(now, id, latched, last)
            }
            Event::Latched(id, value) => self.flows.save_value(now, id, &value),
            Event::Appended(_) => debug_assert!(false, "a shard's driver gives those to the store"),
            Event::SourceBusy(id, last_data) => {
                let flow = self.flows.on_channel(id);
                if let Some(loser) = flow.and_then(|it| self.takeovers.handle_busy(it, last_data)) {
                    self.refuse_flow(loser);
                }
            }
            Event::Faulted(id, fault) => {
                if let Some(flow) = self.flows.on_channel(id) {
                    let (flow, publisher) = (&flow.name, flow.identity.as_deref());
                    tracing::warn!(%flow, publisher, why = %fault, "a publisher broke a rule");
                }
            }
            Event::SlowPath(id, warning) => {
                if let Some(delivery) = self.subscriptions.delivery(id)
                    && let Some(flow) = self.flows.get(delivery.generation)
                    && let Some(subscriber) = self.peers.get(delivery.interest.connection)
                {
                    let publisher = flow.publisher.and_then(|it| self.peers.get(it.connection));
                    warnings::slow_path(
                        flow,
                        subscriber,
                        warning,
                        publisher,
                        &self.policy,
                        &mut self.outbox,
                    );
                }
            }
            Event::DeliveryClosed(id) => self.handle_delivery_closed(now, id, false),
            Event::GivenBack(id, is_refusal) => self.handle_given_back(now, id, is_refusal),
            Event::DeliveryMissed(id) => self.handle_delivery_closed(now, id, true),
        }
        self.run_federation(now);
    }

    /// The client that an event comes from. Such events must keep their order among themselves,
    /// and any other may pass them.
    pub fn identity_behind(&self, event: &Event) -> Option<Arc<str>> {
        let (Event::Established(key) | Event::Control(key, ..) | Event::ConnectionClosed(key, _)) =
            event
        else {
            return None;
        };
        // A link speaks for all the clients of another hub, so one client's share would starve it.
        self.peers.get(*key).filter(|peer| peer.is_client()).map(|client| client.name.clone())
    }

    pub fn handle_timeout(&mut self, now: Time) {
        self.calls.handle_timeout(now, &mut self.outbox);
        self.end_sessions(now);
        self.expire_services(now);
        self.settle_groups(now);
        self.takeovers.handle_timeout(now, &self.flows, &self.peers, &mut self.outbox);
        while let Some(key) = self.subscriptions.next_catch_up(now) {
            self.catch_up(now, key);
        }
        self.machines.take_due(now).iter().for_each(|name| self.review_machines(now, name));
        let (federation, hub) = self.federation(now);
        federation.handle_timeout(hub);
        self.run_federation(now);
    }

    pub fn deadline(&self) -> Time {
        let flows = self.takeovers.deadline().min(self.subscriptions.deadline());
        let peers = self.machines.deadline().min(self.federation.deadline());
        let calls = self.calls.deadline().min(self.services.deadline());
        flows.min(peers).min(self.sessions.deadline()).min(self.groups.deadline()).min(calls)
    }

    pub fn take_outputs(&mut self) -> Vec<Output> {
        self.outbox.outputs.extend(self.federation.take_outputs());
        self.outbox.outputs.extend(self.flows.saved.requests.drain(..).map(Output::Store));
        std::mem::take(&mut self.outbox.outputs)
    }

    /// Publishes JSON on one of the hub's own flows, which opens with `qos` on first use.
    /// The limit on flows does not apply: the number of robots and R2R units bounds these.
    fn publish(&mut self, now: Time, name: &str, qos: &Qos, json: Bytes) {
        let id = self.flows.named(name).map(|flow| flow.id).or_else(|| {
            // A hub that is shutting down has closed all flows, and told their subscribers.
            self.admission.check_open().ok()?;
            let generation = self.open_flow(now, NewFlow::local(name, *qos)).ok()?;
            Some(self.flows[generation].id)
        });
        id.inspect(|&id| self.outbox.command(id.channel.shard(), Command::Publish(id, json)));
    }

    /// For whoever runs the directory to save, and to restore.
    pub fn commanders(&mut self) -> &mut Commanders {
        &mut self.commanders
    }

    /// For a hub that is starting: serves the latched values that the store has.
    pub fn restore_values(&mut self, now: Time, values: Vec<super::stored::SavedValue>) {
        values.into_iter().for_each(|value| self.flows.restore_value(now, value));
    }

    /// Starts a graceful shutdown, which is over once [`is_drained`](Directory::is_drained).
    pub fn drain(&mut self, now: Time) {
        if self.admission.start_draining() {
            self.flows.saved.is_frozen = true;
            self.federation.handle_drain(&self.peers);
            self.run_federation(now);
            self.end_sessions(Time::NEVER);
            for shard in 0..self.peers.shards() {
                self.outbox.command(shard, Command::Drain(now + DRAIN_TIME));
            }
        }
    }

    pub fn is_draining(&self) -> bool {
        self.admission.check_open().is_err()
    }

    pub fn is_drained(&self) -> bool {
        self.is_draining() && self.peers.len() == 0
    }

    /// Handshakes and control messages that were dropped here.
    pub fn drops(&self) -> &Drops {
        &self.outbox.drops
    }

    pub fn count_drop(&mut self, reason: DropReason) {
        self.outbox.drops.add(reason, 1);
    }

    pub fn sizes(&self) -> DirectorySizes {
        let clients = || self.peers.established_clients();
        DirectorySizes {
            connections: clients().count(),
            identities: self.peers.identity_count(),
            flows: self.flows.live_count(),
            retained: self.flows.retained_count(),
            subscriptions: clients().map(|it| self.subscriptions.interests().count(it.key)).sum(),
            deliveries: self.subscriptions.delivery_count(),
            sessions: self.sessions.len(),
            services: self.services.len(),
            calls: self.calls.len(),
            bookkeeping: self.peers.entries()
                + self.quotas.entries()
                + self.flows.entries()
                + self.publications.entries()
                + self.takeovers.entries()
                + self.subscriptions.entries()
                + self.sessions.entries()
                + self.groups.entries()
                + self.audiences.entries()
                + self.feeds.len()
                + self.held_back.len()
                + self.calls.entries()
                + self.presence.entries()
                + self.machines.entries()
                + self.federation.entries(),
        }
    }

    fn access(&self) -> Access<'_> {
        Access { policy: &self.policy, holds: &self.holds }
    }

    /// False if the connection has gone or is going, so that its message is to be ignored.
    fn credit(&mut self, key: ConnectionKey, message: &[u8]) -> bool {
        let Some(peer) = self.peers.get_open(key) else { return false };
        if let Some(credit) = peer.earn_credit(message) {
            self.outbox.command(key.id.shard(), Command::Handled(key, credit));
        }
        true
    }

    fn establish(&mut self, now: Time, key: ConnectionKey) {
        let Some(ephemeral) = self.peers.establish(key) else { return };
        self.admission.settle(&ephemeral);
        let (peers, client) = (&self.peers, &self.peers[key]);
        let (name, is_robot) = (client.name.clone(), client.role == Role::Robot);
        // Commands come and go all day, and would bury the robots.
        match is_robot {
            true => tracing::info!(%name, version = %client.software, "connected"),
            false => tracing::debug!(%name, version = %client.software, "connected"),
        }
        let about = format!("from {}, with {}", client.address, client.software);
        self.outbox.record(events::of_connection(Kind::Connected, client).saying(about));
        let is_first = is_robot && peers.robots_named(&name).nth(1).is_none();
        self.federation.handle_arrival(now, client, is_first);
        self.machines.handle_established(client, peers, self.federation.links.has_robot(&name));
        self.quotas.refresh(client, peers, &mut self.outbox);
        // Handshakes that overlap can all pass the first check.
        let has_room =
            self.quotas.check_connections(client.subject(), client.instance, peers).is_ok();
        // A name of its own has one key at a time, which may have been replaced since.
        let is_same_holder = |it: &peers::Peer| {
            it.public_key == client.public_key || !(it.is_by_pattern || client.is_by_pattern)
        };
        let same_run = peers.of_instance(&name, client.instance);
        let older = same_run.filter(|it| it.key != key && is_same_holder(it));
        for older in older.map(|it| it.key).collect::<Vec<_>>() {
            self.disconnect(now, older, Farewell::Replaced);
        }
        self.calls.handle_connected(now, &self.peers[key], &mut self.outbox);
        if is_robot {
            self.announce_online(now, &name);
        }
        match has_room {
            true => self.holds.announce(&self.peers[key], &mut self.outbox),
            false => self.disconnect(now, key, Farewell::OverQuota),
        }
    }

    fn handle_silence(&mut self, now: Time, key: ConnectionKey, since: Option<Time>) {
        let Some(client) = self.peers.get_open(key) else { return };
        client.silent_since = since;
        let (name, is_robot) = (client.name.clone(), client.role == Role::Robot);
        self.review_reach(now, key);
        self.review_members(now, key);
        if is_robot {
            self.announce_online(now, &name);
        }
    }

    fn disconnect(&mut self, now: Time, key: ConnectionKey, farewell: Farewell) {
        if self.withdraw_all(now, key, farewell) {
            self.outbox.command(key.id.shard(), Command::Close(key, farewell));
        }
    }

    /// Ends all that a connection has asked for, but for its flows and its session. False if that is done already.
    fn withdraw_all(&mut self, now: Time, key: ConnectionKey, farewell: Farewell) -> bool {
        let Some(peer) = self.peers.get_open(key) else { return false };
        peer.is_closing = true;
        self.machines.review_soon(&peer.name);
        self.leave(now, key, farewell);
        self.review_members(now, key);
        self.suspend_operations(now, key, farewell);
        true
    }

    fn forget(&mut self, now: Time, key: ConnectionKey, farewell: Farewell) {
        self.withdraw_all(now, key, farewell);
        let Some(peer) = self.peers.remove(key) else { return };
        match self.sessions.is_absent(key) {
            true => self.peers.keep_absent(peer.clone()),
            false => self.peers.release_key(key),
        }
        self.publications.forget(key, &mut self.quotas);
        self.subscriptions.forget(key);
        self.calls.forget(key);
        peer.group.iter().for_each(|name| self.groups.unplace(name, key.id.shard()));
        self.event_readers.forget(key).inspect(|flow| self.close_own_flow(flow));
        self.holds.forget(key);
        self.machines.remove(&peer, &self.peers);
        self.quotas.remove(key, &self.peers, &mut self.outbox);
        if peer.kind == PeerKind::Hub {
            return self.federation.forget_link(key, farewell);
        } else if let Some(ephemeral) = peer.ephemeral {
            return self.admission.settle(&ephemeral);
        }
        let (name, is_robot) = (&*peer.name, peer.role == Role::Robot);
        match is_robot || !matches!(farewell, Farewell::Done | Farewell::HubShutdown) {
            true => tracing::info!(name, why = %farewell, "disconnected"),
            false => tracing::debug!(name, why = %farewell, "disconnected"),
        }
        self.outbox.record(events::of_connection(Kind::Disconnected, &peer).because(farewell));
        if is_robot && self.peers.robots_named(name).next().is_none() {
            self.federation.handle_departure(peer.name.clone(), farewell);
        }
        if is_robot {
            self.announce_departure(now, &peer.name, farewell);
        }
    }

    fn handle_source_closed(
        &mut self,
        now: Time,
        id: FlowId,
        latched: Option<Latched>,
        last: Option<Box<LastCounts>>,
    ) {
        let Some(flow) = self.flows.on_channel(id) else {
            return debug_assert!(false, "a flow lasts until its source has closed");
        };
        self.federation.handle_flow_ended(now, flow);
        let (held, next) =
            (self.held_back.get(flow.generation), last.as_ref().and_then(|it| it.next));
        if let Some(event) = last.and_then(|it| events::closed_flow(flow, *it, held, &self.peers)) {
            self.outbox.record(event);
        }
        self.held_back.forget(flow.generation);
        if let Some(publisher) = flow.publisher.and_then(|it| self.peers.get(it.connection)) {
            self.publications.count_flow(flow, -1, &mut self.quotas);
            self.machines.review_soon(&publisher.name);
        }
        let claimant = self.takeovers.take_claimant(flow);
        // A publisher that has only reconnected takes nothing over.
        if let Some(Claimant { bid, .. }) = &claimant
            && flow.publisher.is_some_and(|holder| holder.instance != bid.instance)
            && flow.originals().is_empty()
        {
            let is_robot = |name: &str| flow.is_command() || self.peers.named(name).len() > 0;
            let event = events::on_name(Kind::Takeover, &flow.name, &bid.identity, is_robot);
            let holder = flow.identity.as_deref().unwrap_or_default();
            self.outbox.record(event.because(bid.claim).saying(format!("taken from {holder}")));
        }
        let latched = latched.filter(|_| !self.revocations.covers(flow.author()));
        let (name, generation) = (flow.name.clone(), flow.generation);
        self.flows.end(generation, latched, next);
        self.handle_shared_flow_ended(now, &name, generation);
        match claimant.filter(|it| self.peers.get(it.key.connection).is_some()) {
            Some(Claimant { key, request: Some(it), .. }) => self.request_flow(now, key, it),
            Some(Claimant { key, bid, .. }) => {
                self.federation.accept_bid(key, &bid.name, &self.flows)
            }
            None => {}
        }
    }

    /// `missed` says that the flow ended before the offer could be made.
    fn handle_delivery_closed(&mut self, now: Time, id: FlowId, missed: bool) {
        let Some(delivery) = self.subscriptions.handle_closed(id) else {
            return debug_assert!(false, "a delivery closes once");
        };
        if delivery.occasion == Occasion::Feed {
            return self.feeds.handle_closed(delivery.interest.connection, id, &mut self.outbox);
        }
        let Delivery { interest, generation, occasion, is_cut, holder, is_parked, .. } = delivery;
        match is_parked {
            true => self.sessions.parked.remove(id),
            false => self.uncount_delivery(now, id, &delivery),
        }
        if let Some(holder) = holder {
            self.sessions.remove_hop(holder, generation, id);
            self.flows.count_kept_hops(generation, -1);
        }
        if let Some(peer) = self.peers.get(interest.connection).filter(|_| !is_parked) {
            self.sessions.unmark_resumed(sessions::holder(peer, interest), generation);
        }
        self.advance_after(now, id);
        self.handle_share_closed(now, id, missed);
        let Some(peer) = self.peers.get(interest.connection).filter(|_| !is_parked) else { return };
        if missed && occasion == Occasion::Named {
            self.outbox.answer_subscriber(interest, None, None);
        }
        let again = match self.flows.get(generation) {
            Some(flow) if flow.retained().is_some() => Some(interest).filter(|_| missed && !is_cut),
            // However a hub's closes cross with its patterns, it ends up with the flows it wants.
            Some(flow) if flow.is_listed && peer.kind == PeerKind::Hub => self
                .subscriptions
                .matching(&flow.name)
                .into_iter()
                .find(|it| it.connection == peer.key),
            _ => None,
        };
        if let Some(interest) = again {
            self.offer(now, Match { interest, generation }, Occasion::OldFlow);
        }
        self.catch_up(now, interest.connection);
    }

    /// A hop's connection has ended, and its shard keeps it.
    fn part_with(&mut self, now: Time, id: FlowId) {
        if let Some(delivery) = self.subscriptions.mark_parked(id) {
            self.sessions.parked.add(id, &self.peers[delivery.interest.connection].name);
            self.uncount_delivery(now, id, &delivery);
        }
    }

    /// Its flow has one subscriber fewer, and its subscriber one flow.
    fn uncount_delivery(&mut self, now: Time, id: FlowId, delivery: &Delivery) {
        let audience = self.audience(delivery.generation);
        self.flows.count_subscribers(delivery.generation, -1);
        self.audiences.set_rate(delivery.generation, id, None);
        self.announce_audience(now, delivery.generation, audience);
        let Some(peer) = self.peers.get(delivery.interest.connection) else { return };
        self.quotas.count_flows(peer.key, -1);
        self.machines.stop_obeying(peer, id);
        if delivery.is_cut {
            self.holds.finish_cut(peer, &mut self.outbox);
        }
    }

    fn close_own_flow(&mut self, name: &str) {
        if let Some(flow) = self.flows.named(name) {
            self.outbox.evict(flow.id, FlowClose::new(CloseReason::Normal), Time::NEVER);
            self.flows.unlist(flow.generation);
        }
    }

    /// A flow of events opens only once someone wants it.
    fn publish_events(&mut self, now: Time, events: &[Record]) {
        let flows = self.event_readers.by_flow(&self.peers, &self.subscriptions, &self.policy);
        for (name, viewers) in flows {
            let seen = |event: &Record| viewers.iter().try_fold(event.clone(), Record::seen_by);
            for event in events.iter().filter_map(seen) {
                self.publish(now, &name, &Qos::reliable(), json!(event).to_string().into());
            }
        }
    }
}
