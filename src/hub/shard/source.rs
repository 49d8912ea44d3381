//! A flow on its publisher's shard: one copy goes to each shard with subscribers, and their
//! progress comes back as the publisher's credit.

use std::time::Duration;

use smallvec::SmallVec;

use super::batch::{NO_PAYLOAD, Pace, Relayed, Report, ShardMessage};
use super::{Shard, Timer};
use crate::flow::{Ending, FlowKind, Inbound, Latch, Payload, Table, WINDOW_BYTES, cost};
use crate::hub::message::{Attachment, Event, Latched, NewSource};
use crate::ledger::DropReason;
use crate::time::Time;
use crate::wire::control::{CloseCause, CloseReason, Control, FlowClose};
use crate::wire::datagram::ConnectionId;
use crate::wire::frame::FlowId;
use crate::wire::signal::GapReason;

/// How often relays are reminded that a subscriber is waiting for a slower one.
const PACING_TICK: Duration = Duration::from_millis(100);

pub struct Source {
    pub id: FlowId,
    pub last_data: Time,
    /// On a flow of the hub's own, which has no sequence numbers to count by.
    pub published: u64,
    /// The shards that have subscribers, and how many.
    routes: SmallVec<[Route; 2]>,
    latched: Option<Box<Latch>>,
    pacing: Option<Box<Pacing>>,
    publisher: Option<ConnectionId>,
    pub kind: FlowKind,
    /// Whether a hold is why this command flow has no subscribers.
    pub is_held: bool,
}

#[derive(Clone, Copy)]
struct Route {
    shard: u32,
    subscribers: u32,
}

/// What a reliable source knows of its subscribers' progress.
#[derive(Default)]
struct Pacing {
    position: u64,
    /// In the order of the routes.
    reports: SmallVec<[Report; 2]>,
    changed: bool,
    reminder_armed: bool,
}

impl Source {
    fn route_to(&self, shard: usize) -> Option<usize> {
        self.routes.iter().position(|route| route.shard as usize == shard)
    }

    fn position(&self) -> u64 {
        self.pacing.as_ref().map_or(0, |pacing| pacing.position)
    }

    #[inline]
    fn note_change(&mut self, changed_sources: &mut Vec<FlowId>) {
        if let Some(pacing) = &mut self.pacing
            && !std::mem::replace(&mut pacing.changed, true)
        {
            changed_sources.push(self.id);
        }
    }

    fn last_value(&self) -> Option<Latched> {
        let (origin, payload) = self.latched.as_ref()?.get()?;
        Some(Latched { origin, payload: payload.to_bytes() })
    }
}

fn find(sources: &mut Table<Source>, id: FlowId) -> Option<&mut Source> {
    sources.get_mut(id.channel.slot()).filter(|source| source.id == id)
}

impl Shard {
    #[inline]
    pub(super) fn forward(&mut self, now: Time, id: FlowId, origin: Time, payload: &Payload) {
        let source = self.sources.get_mut(id.channel.slot());
        debug_assert!(source.is_some(), "a source outlives the hop that feeds it");
        let Some(source) = source else { return };
        source.last_data = now;
        if let Some(latched) = &mut source.latched {
            latched.set(origin, payload);
        }
        if let Some(pacing) = &mut source.pacing {
            pacing.position += cost(payload.len());
            source.note_change(&mut self.changed_sources);
        }
        let position = source.position();
        match source.routes.len() {
            0 if source.is_held => return self.endpoint.count_inbound(id, DropReason::Held),
            0 => return self.endpoint.count_inbound(id, DropReason::NoSubscriber),
            routes => self.endpoint.ledger.copied += routes as u64 - 1,
        }
        let mut full_rings = 0;
        for route in &source.routes {
            let message = Relayed { source: id, origin, position };
            let batch = &mut self.outgoing[route.shard as usize];
            if route.shard as usize == self.index {
                let Shard { relays, connections, endpoint, .. } = self;
                relays.deliver(now, &message, payload, connections, endpoint);
            } else {
                let (message, limit_bytes) =
                    (ShardMessage::Message(message), self.limits.ring_backlog_bytes);
                full_rings += u32::from(!batch.offer(source.kind, message, payload, limit_bytes));
            }
        }
        (0..full_rings).for_each(|_| self.endpoint.count_inbound(id, DropReason::RingFull));
    }

    /// A gap reaches the subscribers, and uses credit like an empty message.
    pub(super) fn forward_gap(&mut self, now: Time, id: FlowId, count: u32, reason: GapReason) {
        let Some(source) = self.sources.get_mut(id.channel.slot()) else { return };
        if let Some(pacing) = &mut source.pacing {
            pacing.position += cost(0);
        }
        source.note_change(&mut self.changed_sources);
        let position = source.position();
        self.post_to_relays(now, id, || ShardMessage::Gap { source: id, position, count, reason });
    }

    /// So that it is counted for the robot that it was meant for. No credit bounds these messages, so
    /// at a full ring they give way as commands do.
    pub(super) fn forward_expired_command(&mut self, now: Time, id: FlowId, origin: Time) {
        for route in self.source(id).map(|source| source.routes.clone()).unwrap_or_default() {
            let (shard, message) = (route.shard as usize, ShardMessage::ExpiredCommand(id, origin));
            if shard == self.index {
                self.post(now, shard, message);
            } else {
                let limit_bytes = self.limits.ring_backlog_bytes;
                self.outgoing[shard].offer(FlowKind::Command, message, &NO_PAYLOAD, limit_bytes);
            }
        }
    }

    pub(super) fn source(&mut self, id: FlowId) -> Option<&mut Source> {
        find(&mut self.sources, id)
    }

    pub(super) fn open_source(&mut self, now: Time, new: &NewSource) {
        let NewSource { flow: id, publisher, codec, ref grant } = *new;
        if let Some(key) = publisher {
            let Some(connection) = self.connections.touch_open(key) else {
                return self.events.push(Event::SourceClosed(id, None));
            };
            connection.flows.insert(id);
            self.endpoint.inbound.insert(id.channel.slot(), Inbound::new(id, key.id, codec, grant));
            self.start_negotiation(now, key, id);
        }
        let source = Source {
            id,
            last_data: now,
            published: 0,
            routes: SmallVec::new(),
            latched: grant.latched.then(Box::default),
            pacing: grant.is_reliable().then(Box::default),
            publisher: publisher.map(|key| key.id),
            kind: FlowKind::of(grant),
            is_held: false,
        };
        self.sources.insert(id.channel.slot(), source);
        if let Some(lifetime) = grant.lifetime {
            self.arm_lifetime(now, id, now + lifetime);
        }
    }

    pub(super) fn attach(&mut self, now: Time, id: FlowId, attachment: Box<Attachment>) {
        // What was dropped before now is no loss to the new subscriber.
        if attachment.reports_drops {
            self.send_drop_report(now, attachment.subscriber.id, id);
        }
        let Some(source) = self.source(id) else {
            return self.events.push(Event::DeliveryMissed(attachment.flow));
        };
        let (flow, position) = (attachment.flow, source.position());
        let shard = flow.channel.shard();
        match source.route_to(shard) {
            Some(route) => source.routes[route].subscribers += 1,
            None => {
                source.routes.push(Route { shard: shard as u32, subscribers: 1 });
                let report = Report { slowest: position, fastest: Some(position) };
                source.pacing.iter_mut().for_each(|pacing| pacing.reports.push(report));
            }
        }
        let latched = source.last_value();
        self.post(now, shard, ShardMessage::Attach { source: id, position, attachment });
        if let Some(Latched { origin, payload }) = latched {
            self.endpoint.ledger.copied += 1;
            let message = ShardMessage::Latched(flow, origin);
            self.post_with(now, shard, message, &Payload::Shared(payload));
        }
    }

    pub(super) fn handle_detach(&mut self, id: FlowId, shard: usize) {
        let Some(source) = find(&mut self.sources, id) else { return };
        let route = source.route_to(shard);
        debug_assert!(route.is_some(), "each detach follows an attach");
        let Some(route) = route else { return };
        source.routes[route].subscribers -= 1;
        if source.routes[route].subscribers == 0 {
            source.routes.swap_remove(route);
            if let Some(pacing) = &mut source.pacing {
                pacing.reports.swap_remove(route);
            }
        }
        source.note_change(&mut self.changed_sources);
    }

    pub(super) fn handle_report(&mut self, id: FlowId, shard: usize, report: Report) {
        if let Some(source) = find(&mut self.sources, id)
            && let Some(route) = source.route_to(shard)
            && let Some(pacing) = &mut source.pacing
        {
            pacing.reports[route] = report;
            source.note_change(&mut self.changed_sources);
        }
    }

    pub(super) fn resume_pacing(&mut self, id: FlowId) {
        if let Some(source) = find(&mut self.sources, id)
            && let Some(pacing) = &mut source.pacing
        {
            pacing.reminder_armed = false;
            source.note_change(&mut self.changed_sources);
        }
    }

    /// Gives each publisher the credit that its slowest subscriber leaves room for.
    pub(super) fn update_sources(&mut self, now: Time) {
        while let Some(id) = self.changed_sources.pop() {
            let Some(Source { pacing: Some(pacing), publisher, .. }) = self.source(id) else {
                continue;
            };
            pacing.changed = false;
            let (position, reports, publisher) = (pacing.position, &pacing.reports, *publisher);
            let backlog =
                position - reports.iter().map(|report| report.slowest).min().unwrap_or(position);
            let pace = match reports.iter().filter_map(|report| report.fastest).max() {
                _ if pacing.reminder_armed || reports.is_empty() => None,
                None => Some(Pace::NoOthers),
                Some(_) if backlog < WINDOW_BYTES / 4 * 3 => None,
                Some(fastest) if position - fastest <= backlog / 4 => Some(Pace::OthersWait),
                Some(_) => Some(Pace::PublisherWaits),
            };
            if let Some(pace) = pace {
                pacing.reminder_armed = true;
                self.wheel.insert(now + PACING_TICK, Timer::Pacing(id));
                self.post_to_relays(now, id, || ShardMessage::Pace(id, pace));
            }
            if let Some(publisher) = publisher
                && let Some(connection) = self.connections.get_mut(publisher)
            {
                let (withheld, is_passing) = match connection.meter {
                    Some(meter) => self.meters.withheld_credit(now, meter),
                    None => (0, false),
                };
                connection.session.set_backlog(now, id, backlog.max(withheld), &mut self.endpoint);
                self.connections.note_change(publisher);
                if is_passing
                    && let Some(Source { pacing: Some(pacing), .. }) = self.source(id)
                    && !std::mem::replace(&mut pacing.reminder_armed, true)
                {
                    self.wheel.insert(now + PACING_TICK, Timer::Pacing(id));
                }
            }
        }
    }

    /// Timers cannot be cancelled, so a long lifetime is waited out in steps that a closed flow ends.
    pub(super) fn arm_lifetime(&mut self, now: Time, id: FlowId, expiry: Time) {
        if self.source(id).is_none() {
            return;
        }
        if now < expiry {
            let next = expiry.min(now + Duration::from_secs(2));
            return self.wheel.insert(next, Timer::Lifetime(id, expiry));
        }
        let close = FlowClose::new(CloseReason::FlowExpired).saying("the grant's lifetime is over");
        self.evict(now, id, close);
    }

    pub(super) fn evict_idle(&mut self, now: Time, id: FlowId, close: FlowClose, idle_since: Time) {
        match self.source(id).map(|source| source.last_data) {
            Some(last_data) if last_data > idle_since => {
                self.events.push(Event::SourceBusy(id, last_data))
            }
            _ => self.evict(now, id, close),
        }
    }

    /// Closes a flow on the hub's initiative, and tells its publisher how far it got.
    pub(super) fn evict(&mut self, now: Time, id: FlowId, close: FlowClose) {
        let Some(publisher) = self.source(id).map(|source| source.publisher) else { return };
        let final_sequence = self.close_source(now, id, close.clone());
        if let Some(connection) = publisher.and_then(|id| self.connections.touch(id)) {
            let message = Control::FlowClose(FlowClose { final_sequence, ..close });
            connection.session.send_control(now, id, &message);
        }
    }

    /// Returns the last sequence that was received.
    pub(super) fn close_source(
        &mut self,
        now: Time,
        id: FlowId,
        mut close: FlowClose,
    ) -> Option<u64> {
        let publisher = self.source(id)?.publisher.and_then(|id| self.connections.get_mut(id));
        let mut ending = publisher.and_then(|connection| {
            connection.flows.remove(&id);
            connection.session.remove_inbound(now, id, close.final_sequence, &mut self.endpoint)
        });
        self.forward_drops(now, id, ending.as_mut().and_then(|it| it.last_report.take()));
        if let Some(Ending { missing: missing @ 1.., .. }) = ending {
            self.forward_gap(now, id, missing, GapReason::Interrupted);
            close = FlowClose::new(CloseReason::InternalError)
                .saying("the publisher closed the flow with messages missing");
        }
        self.post_to_relays(now, id, || ShardMessage::End(id, Box::new(close.clone())));
        let source = self.sources.remove(id.channel.slot())?;
        self.warned_sources.remove(&id);
        let is_kept = source.publisher.is_some()
            && (close.is_orderly() || close.cause == Some(CloseCause::ConnectionLost));
        self.events.push(Event::SourceClosed(id, source.last_value().filter(|_| is_kept)));
        ending.map(|ending| ending.last_sequence)
    }

    pub(super) fn post_to_relays(
        &mut self,
        now: Time,
        id: FlowId,
        message: impl Fn() -> ShardMessage,
    ) {
        for route in self.source(id).map(|source| source.routes.clone()).unwrap_or_default() {
            self.post(now, route.shard as usize, message());
        }
    }
}
