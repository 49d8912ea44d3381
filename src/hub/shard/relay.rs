//! A flow on a shard that has subscribers: each gets its own hop, at its own pace.

use std::time::Duration;

use smallvec::SmallVec;

use super::Shard;
use super::batch::{Pace, Relayed, Report, ShardMessage};
use super::connections::Connections;
use crate::flow::rate::Downsampler;
use crate::flow::{FlowKind, Outbound, Payload, Progress, SendQueue, Table, WINDOW_BYTES};
use crate::hub::lateness::Lateness;
use crate::hub::message::{Attachment, Event, Latched};
use crate::ledger::DropReason;
use crate::session::{Endpoint, Session};
use crate::time::Time;
use crate::wire::control::{CloseReason, Control, FlowClose, FlowWarning};
use crate::wire::datagram::ConnectionId;
use crate::wire::frame::FlowId;
use crate::wire::signal::GapReason;

/// A subscriber that keeps others waiting starts to lag if it takes nothing for this long,
const STALL: Duration = Duration::from_secs(1);
/// or if for this long it takes under a tenth of the granted rate,
const CRAWL: Duration = Duration::from_secs(3);
/// or, where the grant has no rate, under this many bytes a second.
const CRAWL_BYTES_PER_SECOND: f64 = 65_536.0;

pub struct Relays {
    /// By the source's shard, then by its slot.
    by_source: Vec<Table<Relay>>,
    /// The source of each subscriber's flow.
    source_of: Table<FlowId>,
    /// Those with something to report.
    changed: Vec<FlowId>,
    /// Subscribers' flows whose commands keep arriving too late.
    pub slow_paths: Vec<(FlowId, FlowWarning)>,
}

#[derive(Default)]
struct Relay {
    /// The source's. Its channel is where the relay stands in the tables.
    epoch: u16,
    changed: bool,
    /// How much of a reliable flow has come. Until some has, there is nothing to report.
    position: u64,
    subscribers: SmallVec<[Subscriber; 1]>,
}

struct Subscriber {
    flow: FlowId,
    connection: ConnectionId,
    downsampler: Option<Box<Downsampler>>,
    watch: Option<Box<Watch>>,
}

/// What is watched of a subscriber, which depends on the kind of flow.
enum Watch {
    Reliable(LagState),
    Commands(Lateness),
}

impl Subscriber {
    #[inline]
    fn is_lagging(&self) -> bool {
        matches!(self.watch.as_deref(), Some(Watch::Reliable(lag)) if lag.lagging)
    }

    fn lag(&mut self) -> Option<&mut LagState> {
        let Watch::Reliable(lag) = self.watch.as_deref_mut()? else { return None };
        Some(lag)
    }

    #[inline]
    fn lateness(&mut self) -> Option<&mut Lateness> {
        let Watch::Commands(lateness) = self.watch.as_deref_mut()? else { return None };
        Some(lateness)
    }

    #[inline(always)]
    fn time_command(&mut self, now: Time, origin: Time, session: &Session) -> Option<FlowWarning> {
        self.lateness()?.observe(now, origin, session.round_trip())
    }
}

/// Whether a reliable subscriber keeps up.
struct LagState {
    /// It no longer paces the publisher, and misses what does not fit its backlog.
    lagging: bool,
    is_observer: bool,
    granted_hz: Option<f64>,
    holding_up_since: Time,
    /// How far it had got by then.
    progress_then: Progress,
    last_reminded: Time,
}

impl LagState {
    fn judge(&mut self, now: Time, progress: Progress) {
        if now.since(std::mem::replace(&mut self.last_reminded, now)) > STALL {
            (self.holding_up_since, self.progress_then) = (now, progress);
        }
        self.lagging |= now.since(progress.at) >= STALL;
        let (since, before) = (self.holding_up_since, self.progress_then);
        if now.since(since) >= CRAWL {
            let seconds = now.since(since).as_secs_f64();
            self.lagging |= match self.granted_hz {
                Some(rate) => {
                    ((progress.messages - before.messages) as f64) < seconds * rate / 10.0
                }
                None => ((progress.bytes - before.bytes) as f64) < seconds * CRAWL_BYTES_PER_SECOND,
            };
            (self.holding_up_since, self.progress_then) = (now, progress);
        }
    }
}

impl Relay {
    #[inline]
    fn note_change(&mut self, source: FlowId, changed: &mut Vec<FlowId>) {
        if self.position > 0 && !std::mem::replace(&mut self.changed, true) {
            changed.push(source);
        }
    }
}

#[inline]
fn find(by_source: &mut [Table<Relay>], source: FlowId) -> Option<&mut Relay> {
    by_source[source.channel.shard()]
        .get_mut(source.channel.slot())
        .filter(|found| found.epoch == source.epoch)
}

impl Relays {
    pub fn new(shards: usize) -> Relays {
        let by_source = (0..shards).map(|_| Table::dense()).collect();
        Relays { by_source, source_of: Table::dense(), changed: Vec::new(), slow_paths: Vec::new() }
    }

    #[inline]
    pub fn deliver(
        &mut self,
        now: Time,
        message: &Relayed,
        payload: &Payload,
        connections: &mut Connections,
        endpoint: &mut Endpoint,
    ) {
        let Some(relay) = find(&mut self.by_source, message.source) else {
            return endpoint.ledger.count(DropReason::NoSubscriber);
        };
        relay.position = message.position;
        relay.note_change(message.source, &mut self.changed);
        endpoint.ledger.copied += relay.subscribers.len() as u64 - 1;
        for subscriber in &mut relay.subscribers {
            let id = subscriber.flow;
            if subscriber.downsampler.as_mut().is_some_and(|it| !it.admit(message.origin)) {
                if let Some(flow) = endpoint.outbound.get_mut(id.channel.slot()) {
                    flow.queue.drops.count(&mut endpoint.ledger, DropReason::Downsampled, 1);
                }
                continue;
            }
            let connection = connections.touch(subscriber.connection);
            debug_assert!(connection.is_some(), "a connection's hops end before it does");
            let Some(connection) = connection else { continue };
            if let Some(warning) = subscriber.time_command(now, message.origin, &connection.session)
            {
                self.slow_paths.push((id, warning));
            }
            if subscriber.is_lagging() && backlog(endpoint, id) >= WINDOW_BYTES {
                connection.session.change_queue(id, endpoint, |queue, ledger| {
                    queue.drops.count(ledger, DropReason::SlowSubscriber, 1);
                    queue.push_gap(now, 1, GapReason::TooSlow);
                });
            } else {
                connection.session.send(now, id, message.origin, payload, endpoint);
            }
        }
    }

    pub fn count_expired_command(
        &mut self,
        now: Time,
        source: FlowId,
        origin: Time,
        connections: &mut Connections,
    ) {
        let Some(relay) = find(&mut self.by_source, source) else { return };
        for subscriber in &mut relay.subscribers {
            let Some(connection) = connections.get_mut(subscriber.connection) else { continue };
            connection.session.count_expired_commands(1);
            let warning = subscriber.time_command(now, origin, &connection.session);
            self.slow_paths.extend(warning.map(|warning| (subscriber.flow, warning)));
        }
    }

    /// `None` unless this subscriber's flow carries commands.
    pub fn lateness_of(&mut self, flow: FlowId) -> Option<&mut Lateness> {
        let relay = find(&mut self.by_source, *self.source_of.get(flow.channel.slot())?)?;
        relay.subscribers.iter_mut().find(|subscriber| subscriber.flow == flow)?.lateness()
    }

    pub fn note_progress(&mut self, flow: FlowId) {
        if let Some(&source) = self.source_of.get(flow.channel.slot())
            && let Some(relay) = find(&mut self.by_source, source)
        {
            relay.note_change(source, &mut self.changed);
        }
    }

    /// The subscribers' flows, each with the TTL that it needs if its path is too slow.
    #[inline]
    pub fn hops(&self, source: FlowId) -> impl Iterator<Item = (FlowId, Option<Duration>)> {
        let relay = self.by_source[source.channel.shard()].get(source.channel.slot());
        let relay = relay.filter(|found| found.epoch == source.epoch);
        relay.into_iter().flat_map(|relay| &relay.subscribers).map(|it| match it.watch.as_deref() {
            Some(Watch::Commands(lateness)) => (it.flow, lateness.ttl_needed()),
            _ => (it.flow, None),
        })
    }

    pub fn count(&self) -> usize {
        self.by_source.iter().map(Table::count).sum()
    }
}

fn backlog(endpoint: &Endpoint, flow: FlowId) -> u64 {
    endpoint.outbound.get(flow.channel.slot()).map_or(0, |flow| flow.queue.backlog())
}

impl Shard {
    pub(super) fn add_subscriber(
        &mut self,
        now: Time,
        source: FlowId,
        position: u64,
        new: Attachment,
    ) {
        let lag = LagState {
            lagging: false,
            is_observer: new.is_observer,
            granted_hz: new.grant.max_rate_hz,
            holding_up_since: Time::LONG_AGO,
            progress_then: Progress::default(),
            last_reminded: Time::LONG_AGO,
        };
        let connection = self.connections.get(new.subscriber.id);
        let reports = connection.is_some_and(|it| it.takes_warnings && !it.is_link());
        let lateness = |ttl| Watch::Commands(Lateness::new(ttl, reports));
        let subscriber = Subscriber {
            flow: new.flow,
            connection: new.subscriber.id,
            downsampler: new.downsample_hz.map(|rate| Box::new(Downsampler::new(rate))),
            watch: match FlowKind::of(&new.grant) {
                FlowKind::Command => new.grant.ttl.map(lateness),
                FlowKind::Reliable => Some(Watch::Reliable(lag)),
                _ => None,
            }
            .map(Box::new),
        };
        if !self.offer(now, new) {
            return self.post(now, source.channel.shard(), ShardMessage::Detach(source));
        }
        let relays = &mut self.relays;
        relays.source_of.insert(subscriber.flow.channel.slot(), source);
        if find(&mut relays.by_source, source).is_none() {
            let relay = Relay { epoch: source.epoch, position, ..Relay::default() };
            relays.by_source[source.channel.shard()].insert(source.channel.slot(), relay);
        }
        if let Some(relay) = find(&mut relays.by_source, source) {
            relay.subscribers.push(subscriber);
            relay.note_change(source, &mut relays.changed);
        }
    }

    /// Opens a subscriber's hop and starts its negotiation. False if the subscriber has gone.
    fn offer(&mut self, now: Time, attachment: Attachment) -> bool {
        let Attachment { flow, subscriber, codec, grant, mut offer, reports_drops, .. } =
            attachment;
        let Some(connection) = self.connections.touch_open(subscriber) else {
            self.events.push(Event::DeliveryClosed(flow));
            return false;
        };
        connection.flows.insert(flow);
        let mut outbound = Outbound::new(flow, subscriber.id, codec, &grant);
        outbound.reports_drops = reports_drops;
        connection.session.add_outbound(outbound, &mut self.endpoint);
        super::links::restamp(&mut offer, &connection.session);
        connection.session.send_encoded_control(now, offer);
        self.start_negotiation(now, subscriber, flow);
        true
    }

    pub(super) fn send_latched(
        &mut self,
        now: Time,
        flow: FlowId,
        origin: Time,
        payload: &Payload,
    ) {
        match self.endpoint.connection_of(flow).and_then(|id| self.connections.touch(id)) {
            Some(connection) => {
                connection.session.send(now, flow, origin, payload, &mut self.endpoint)
            }
            None => self.count(DropReason::NoSubscriber),
        }
    }

    pub(super) fn replay(&mut self, now: Time, attachment: Attachment, latched: Latched) {
        let (flow, subscriber) = (attachment.flow, attachment.subscriber.id);
        if self.offer(now, attachment) {
            self.endpoint.ledger.copied += 1;
            self.send_latched(now, flow, latched.origin, &Payload::Shared(latched.payload));
            let close = FlowClose::new(CloseReason::PublisherStopped);
            self.finish_delivery(now, subscriber, flow, close);
        }
    }

    pub(super) fn relay_gap(
        &mut self,
        now: Time,
        source: FlowId,
        position: u64,
        count: u32,
        reason: GapReason,
    ) {
        let Some(relay) = find(&mut self.relays.by_source, source) else { return };
        relay.position = position;
        relay.note_change(source, &mut self.relays.changed);
        for subscriber in &relay.subscribers {
            // Gaps of one reason merge, so a lagging subscriber's log cannot grow by them.
            let reason = if subscriber.is_lagging() { GapReason::TooSlow } else { reason };
            if let Some(connection) = self.connections.touch(subscriber.connection) {
                let push = |queue: &mut SendQueue, _: &mut _| queue.push_gap(now, count, reason);
                connection.session.change_queue(subscriber.flow, &mut self.endpoint, push);
            }
        }
    }

    pub(super) fn end_relay(&mut self, now: Time, source: FlowId, close: &FlowClose) {
        let relays = &mut self.relays.by_source;
        let relay = find(relays, source)
            .is_some()
            .then(|| relays[source.channel.shard()].remove(source.channel.slot()));
        for subscriber in relay.flatten().into_iter().flat_map(|relay| relay.subscribers) {
            self.relays.source_of.remove(subscriber.flow.channel.slot());
            self.finish_delivery(now, subscriber.connection, subscriber.flow, close.clone());
        }
    }

    fn finish_delivery(&mut self, now: Time, id: ConnectionId, flow: FlowId, close: FlowClose) {
        if let Some(connection) = self.connections.touch(id) {
            connection.session.finish(now, flow, close, &mut self.endpoint);
        }
    }

    /// Ends a subscriber's hop at once, and tells it why.
    pub(super) fn cut(&mut self, now: Time, flow: FlowId, close: FlowClose) {
        if let Some(id) = self.endpoint.connection_of(flow)
            && let Some(connection) = self.connections.touch(id)
        {
            connection.session.send_control(now, flow, &Control::FlowClose(close));
            self.drop_delivery(now, id, flow);
        }
    }

    /// Ends a subscriber's hop at once, for a subscriber that has left.
    pub(super) fn drop_delivery(&mut self, now: Time, id: ConnectionId, flow: FlowId) {
        let connection = self.connections.get_mut(id);
        let removed =
            connection.and_then(|found| found.session.remove_outbound(flow, &mut self.endpoint));
        // If it is gone already, a notice that it has finished is on its way.
        if let Some(outbound) = removed {
            outbound.queue.close(&mut self.endpoint.ledger);
            self.forget_delivery(now, id, flow);
        }
    }

    pub(super) fn forget_delivery(&mut self, now: Time, id: ConnectionId, flow: FlowId) {
        if let Some(connection) = self.connections.get_mut(id) {
            connection.flows.remove(&flow);
        }
        self.events.push(Event::DeliveryClosed(flow));
        let Some(source) = self.relays.source_of.remove(flow.channel.slot()) else { return };
        if let Some(relay) = find(&mut self.relays.by_source, source) {
            relay.subscribers.retain(|subscriber| subscriber.flow != flow);
            relay.note_change(source, &mut self.relays.changed);
            if relay.subscribers.is_empty() {
                self.relays.by_source[source.channel.shard()].remove(source.channel.slot());
            }
        }
        self.post(now, source.channel.shard(), ShardMessage::Detach(source));
    }

    pub(super) fn pace_relay(&mut self, now: Time, source: FlowId, pace: Pace) {
        let Some(relay) = find(&mut self.relays.by_source, source) else { return };
        for subscriber in &mut relay.subscribers {
            let flow = self.endpoint.outbound.get(subscriber.flow.channel.slot());
            let connection = self.connections.get(subscriber.connection);
            let log = flow.and_then(|flow| flow.queue.log());
            let (Some(lag), Some(log)) = (subscriber.lag(), log) else { continue };
            match pace {
                Pace::NoOthers => lag.lagging &= lag.is_observer,
                _ if log.cost() < WINDOW_BYTES / 2 => {}
                Pace::PublisherWaits if lag.is_observer => lag.judge(now, log.progress),
                Pace::PublisherWaits => {}
                Pace::OthersWait => {
                    lag.judge(now, log.progress);
                    lag.lagging |=
                        connection.is_some_and(|it| self.links.is_struggling(&it.session));
                }
            }
        }
        relay.note_change(source, &mut self.relays.changed);
    }

    pub(super) fn report_relays(&mut self, now: Time) {
        while let Some(source) = self.relays.changed.pop() {
            let Some(relay) = find(&mut self.relays.by_source, source) else { continue };
            relay.changed = false;
            let mut report = Report { slowest: relay.position, fastest: None };
            for subscriber in &mut relay.subscribers {
                let (mut reached, flow) = (relay.position, subscriber.flow);
                if let Some(lag) = subscriber.lag() {
                    let backlog = backlog(&self.endpoint, flow);
                    lag.lagging &= backlog > 0;
                    if lag.lagging {
                        continue;
                    }
                    reached = reached.saturating_sub(backlog);
                }
                report.slowest = report.slowest.min(reached);
                report.fastest = report.fastest.max(Some(reached));
            }
            self.post(now, source.channel.shard(), ShardMessage::Report(source, report));
        }
    }
}
