//! Flows on their publishers' shard: one copy goes to each shard with subscribers, and their
//! progress comes back as the publisher's credit.

use std::time::Duration;

use bytes::Bytes;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::batch::{Downstream, Joining, ShardMessage, Upstream};
use super::context::{Context, Timer};
use super::pacing::{Pacing, Report};
use super::receipts::{Receipts, Returns};
use super::relays::Relays;
use crate::flow::{
    Ending, Fault, FlowKind, FlowState, Inbound, Latch, Latched, Payload, Run, Table, WINDOW_BYTES,
    cost,
};
use crate::hub::lateness::REMINDER;
use crate::hub::message::{Attachment, Beginning, Event, LastCounts, NewSource};
use crate::hub::stored::NewTap;
use crate::ledger::DropReason;
use crate::time::Time;
use crate::wire::control::{CloseCause, CloseReason, Control, FlowClose, FlowReport};
use crate::wire::datagram::ConnectionId;
use crate::wire::features::Feature;
use crate::wire::frame::FlowId;
use crate::wire::position::{ReceiptRequest, Start};
use crate::wire::signal::GapReason;

/// How often relays are reminded that a subscriber is waiting for a slower one.
const PACING_TICK: Duration = Duration::from_millis(100);
/// An open flow's new latched value goes to the disk within this.
const SAVE_DELAY: Duration = Duration::from_millis(500);
/// Saves fall on multiples of this, so that many flows' share one sync.
const SAVE_STEP: Duration = Duration::from_millis(125);

pub struct Sources {
    all: Table<Source>,
    /// Reliable ones whose credit may have changed.
    changed: Vec<FlowId>,
    /// When each publisher that has broken a rule was last told.
    warned: FxHashMap<FlowId, Time>,
    /// What may wait at a full ring before best-effort data is dropped.
    ring_backlog_bytes: u64,
}

pub struct Source {
    pub id: FlowId,
    pub last_data: Time,
    /// On a flow of the hub's own, which has no sequence numbers to count by.
    pub published: u64,
    routes: SmallVec<[Route; 2]>,
    latched: Option<Box<Latch>>,
    pacing: Option<Box<Pacing>>,
    publisher: Option<ConnectionId>,
    pub kind: FlowKind,
    /// Whether a hold is why this command flow has no subscribers.
    pub is_held: bool,
    is_stored: bool,
    saving: Saving,
}

/// Whether a latched value is kept on the disk, as a client's reliable one is.
#[derive(Clone, Copy, PartialEq)]
enum Saving {
    Never,
    Done,
    Due,
}

/// A shard that has subscribers.
#[derive(Clone, Copy)]
struct Route {
    shard: u16,
    /// Whether it has had all of the last message so far.
    has_start: bool,
    subscribers: u32,
}

/// Where a source's messages go: this shard's relays, and the batches for the others.
pub struct Targets<'a> {
    pub relays: &'a mut Relays,
    pub context: &'a mut Context,
}

impl Targets<'_> {
    pub fn send(
        &mut self,
        now: Time,
        shard: usize,
        source: FlowId,
        message: Downstream,
        payload: &Payload,
    ) {
        match shard == self.context.index {
            true => self.relays.handle(now, source, message, payload, self.context),
            false => {
                self.context.outgoing[shard].push(ShardMessage::Down(source, message), payload)
            }
        }
    }
}

impl Source {
    fn route_to(&self, shard: usize) -> Option<usize> {
        self.routes.iter().position(|route| usize::from(route.shard) == shard)
    }

    /// Gives the position after so much more.
    #[inline]
    fn advance(&mut self, (cost, count): (u64, u64), changed: &mut Vec<FlowId>) -> u64 {
        let Some(pacing) = &mut self.pacing else { return 0 };
        pacing.position += cost;
        pacing.next.iter_mut().for_each(|next| next.position += count);
        if !std::mem::replace(&mut pacing.changed, true) {
            changed.push(self.id);
        }
        pacing.position
    }

    #[inline]
    pub fn pacing(&self) -> Option<&Pacing> {
        self.pacing.as_deref()
    }

    /// The position of its next message, if its messages have any.
    pub fn next(&self) -> Option<Start> {
        self.pacing.as_ref()?.next
    }

    fn receipts(&mut self) -> Option<&mut Receipts> {
        Some(self.pacing.as_mut()?.receipts.get_or_insert_default())
    }

    fn last_value(&self) -> Option<Latched> {
        self.latched.as_ref()?.snapshot()
    }

    fn tell_relays(&self, now: Time, to: &mut Targets, message: impl Fn() -> Downstream) {
        for route in &self.routes {
            to.send(now, route.shard.into(), self.id, message(), &Payload::EMPTY);
        }
    }

    /// A latched or stored message must be kept whole, and a subscriber that comes later should get all of a
    /// message that no one was there for.
    fn ask_for_parts(&self, context: &mut Context) {
        if let Some(inbound) = context.endpoint.inbound.get_mut(self.id.channel.slot()) {
            inbound.wants_parts = self.latched.is_none()
                && !self.is_stored
                && !self.routes.is_empty()
                && self.kind != FlowKind::Command;
        }
    }
}

#[inline]
fn find(all: &mut Table<Source>, id: FlowId) -> Option<&mut Source> {
    all.get_mut(id.channel.slot()).filter(|source| source.id == id)
}

impl Sources {
    pub fn new(ring_backlog_bytes: u64) -> Sources {
        Sources {
            all: Table::dense(),
            changed: Vec::new(),
            warned: FxHashMap::default(),
            ring_backlog_bytes,
        }
    }

    #[inline]
    pub fn place(&self, id: FlowId) -> Option<&Option<Source>> {
        self.all.place(id.channel.slot())
    }

    /// Whatever flow has that channel now.
    #[inline]
    pub fn at(&self, id: FlowId) -> Option<&Source> {
        self.all.get(id.channel.slot())
    }

    pub fn get_mut(&mut self, id: FlowId) -> Option<&mut Source> {
        find(&mut self.all, id)
    }

    pub fn ids(&self) -> Vec<FlowId> {
        self.all.slots().into_iter().filter_map(|slot| Some(self.all.get(slot)?.id)).collect()
    }

    pub fn count(&self) -> usize {
        self.all.count()
    }

    #[inline]
    pub fn forward(&mut self, now: Time, id: FlowId, run: &Run, to: &mut Targets) {
        let source = self.all.get_mut(id.channel.slot());
        debug_assert!(source.is_some(), "a source outlives the hop that feeds it");
        let Some(source) = source else { return };
        source.last_data = now;
        if let Some(latched) = &mut source.latched {
            let Context { connections, endpoint, .. } = to.context;
            latched.keep(run, |bytes| {
                let publisher = source.publisher.and_then(|id| connections.get_mut(id));
                publisher.is_some_and(|it| it.session.reserve_latched(now, id, bytes, endpoint))
            });
            if source.saving == Saving::Done {
                source.saving = Saving::Due;
                to.context.wheel.insert((now + SAVE_DELAY).floor(SAVE_STEP), Timer::Latched(id));
            }
        }
        let (kind, count) = (source.kind, u64::from(run.head.count));
        let position = source.advance((run.head.cost.into(), count), &mut self.changed);
        let endpoint = &mut to.context.endpoint;
        if source.is_stored {
            to.context.taps.push_run(id, run);
            endpoint.ledger.delivered += count;
        }
        match source.routes.len() as u64 + u64::from(source.is_stored) {
            0 if source.is_held => return endpoint.count_inbound(id, DropReason::Held, count),
            0 => return endpoint.count_inbound(id, DropReason::NoSubscriber, count),
            routes => endpoint.ledger.copied += (routes - 1) * count,
        }
        for route in &mut source.routes {
            if usize::from(route.shard) == to.context.index {
                to.relays.deliver(now, id, (kind, position), run, to.context);
                route.has_start = true;
                continue;
            }
            let message =
                ShardMessage::Down(id, Downstream::Run { kind, position, head: run.head });
            let batch = &mut to.context.outgoing[usize::from(route.shard)];
            let had_start = route.has_start;
            route.has_start = batch.offer(kind, message, &run.bytes, self.ring_backlog_bytes);
            if !route.has_start {
                to.context.endpoint.count_inbound(id, DropReason::RingFull, count);
                if had_start {
                    batch.push(ShardMessage::Down(id, Downstream::abandon()), &Payload::EMPTY);
                }
            }
        }
    }

    /// More of the message whose start was the last run.
    pub fn forward_part(&mut self, now: Time, id: FlowId, part: Bytes, to: &mut Targets) {
        let Some(source) = find(&mut self.all, id) else { return };
        let part = Payload::Shared(part);
        source.last_data = now;
        // The last part spends credit, and no report follows if no subscriber takes the message.
        source.advance((0, 0), &mut self.changed);
        for route in source.routes.iter_mut().filter(|route| route.has_start) {
            let shard = usize::from(route.shard);
            if shard == to.context.index {
                to.relays.handle(now, id, Downstream::Part, &part, to.context);
            } else {
                let message = ShardMessage::Down(id, Downstream::Part);
                route.has_start = to.context.outgoing[shard].offer(
                    source.kind,
                    message,
                    &part,
                    self.ring_backlog_bytes,
                );
                if !route.has_start {
                    to.send(now, shard, id, Downstream::abandon(), &Payload::EMPTY);
                }
            }
        }
    }

    /// A gap uses credit like an empty message. It also ends a message of which only the start has
    /// come, which is all that a gap of none does.
    pub fn forward_gap(
        &mut self,
        now: Time,
        id: FlowId,
        count: u32,
        reason: GapReason,
        to: &mut Targets,
    ) {
        let Some(source) = find(&mut self.all, id) else { return };
        let position =
            source.advance((if count > 0 { cost(0) } else { 0 }, count.into()), &mut self.changed);
        if source.is_stored {
            to.context.taps.push_gap(id, count);
        }
        source.routes.iter_mut().for_each(|route| route.has_start = false);
        source.tell_relays(now, to, || Downstream::Gap { position, count, reason });
    }

    /// A run that goes no further, so that none of its parts does.
    pub fn drop_run(
        &mut self,
        now: Time,
        id: FlowId,
        run: &Run,
        reason: DropReason,
        to: &mut Targets,
    ) {
        to.context.endpoint.count_inbound(id, reason, run.head.count.into());
        if self.get_mut(id).is_some_and(|it| it.routes.iter().any(|route| route.has_start)) {
            self.forward_gap(now, id, 0, GapReason::Interrupted, to);
        }
    }

    /// So that it is counted for the robot that it was meant for. No credit bounds these messages, so
    /// at a full ring they give way as commands do.
    pub fn forward_expired_command(
        &mut self,
        now: Time,
        id: FlowId,
        origin: Time,
        to: &mut Targets,
    ) {
        for route in find(&mut self.all, id).iter().flat_map(|source| &source.routes) {
            let (shard, message) = (usize::from(route.shard), Downstream::ExpiredCommand(origin));
            if shard == to.context.index {
                to.send(now, shard, id, message, &Payload::EMPTY);
            } else {
                let (batch, message) =
                    (&mut to.context.outgoing[shard], ShardMessage::Down(id, message));
                batch.offer(FlowKind::Command, message, &Payload::EMPTY, self.ring_backlog_bytes);
            }
        }
    }

    pub fn tell_relays(
        &mut self,
        now: Time,
        id: FlowId,
        to: &mut Targets,
        message: impl Fn() -> Downstream,
    ) {
        self.get_mut(id).into_iter().for_each(|source| source.tell_relays(now, to, &message));
    }

    /// Passes a flow's new drops on to its relays.
    pub fn report_drops(&mut self, now: Time, id: FlowId, to: &mut Targets) {
        let report = to.context.endpoint.drops_of(id).and_then(|drops| drops.take_report(now));
        self.forward_drops(now, id, report, to);
    }

    pub fn open(&mut self, now: Time, new: &NewSource, context: &mut Context) {
        let NewSource { flow: id, publisher, codec, ref grant, start } = *new;
        if let Some(key) = publisher {
            let Some(connection) = context.connections.touch_open(key) else {
                return context.events.push(Event::SourceClosed(id, None, None));
            };
            connection.flows.insert(id);
            context
                .endpoint
                .inbound
                .insert(id.channel.slot(), Inbound::new(id, key.id, codec, grant));
            context.start_negotiation(now, key, id);
        }
        let client = publisher.and_then(|key| context.connections.get(key.id));
        let is_saved =
            grant.latched && grant.is_reliable() && client.is_some_and(|it| !it.is_link());
        let source = Source {
            id,
            last_data: now,
            published: 0,
            routes: SmallVec::new(),
            latched: Latch::new(grant),
            pacing: grant.is_reliable().then(|| Pacing { next: start, ..Pacing::default() }.into()),
            publisher: publisher.map(|key| key.id),
            kind: FlowKind::of(grant),
            is_held: false,
            is_stored: false,
            saving: if is_saved { Saving::Done } else { Saving::Never },
        };
        self.all.insert(id.channel.slot(), source);
        grant.lifetime.into_iter().for_each(|it| arm_lifetime(now, id, now + it, context));
    }

    pub fn tap(&mut self, id: FlowId, tap: NewTap, context: &mut Context) {
        if let Some(source) = self.get_mut(id) {
            source.is_stored = true;
            source.ask_for_parts(context);
            context.taps.open(id, tap);
        }
    }

    /// Passes a latched value on for the disk, if it has changed.
    pub fn save_value(&mut self, id: FlowId, context: &mut Context) {
        if let Some(source) = self.get_mut(id).filter(|it| it.saving == Saving::Due) {
            source.saving = Saving::Done;
            context.events.extend(source.last_value().map(|value| Event::Latched(id, value)));
        }
    }

    pub fn attach(&mut self, now: Time, id: FlowId, attachment: Box<Attachment>, to: &mut Targets) {
        // What was dropped before now is no loss to the new subscriber.
        if attachment.reports_drops {
            self.report_drops(now, id, to);
        }
        let shard = attachment.flow.channel.shard();
        let is_borrowing = matches!(attachment.beginning, Beginning::Borrowing(_));
        let source = match find(&mut self.all, id) {
            Some(source) => source,
            None if is_borrowing => {
                return to.send(now, shard, id, Downstream::Rejoin(attachment), &Payload::EMPTY);
            }
            None => return to.context.events.push(Event::DeliveryMissed(attachment.flow)),
        };
        let position = source.pacing.as_ref().map_or(0, |it| it.position);
        match source.route_to(shard) {
            Some(route) => source.routes[route].subscribers += 1,
            None => {
                source.routes.push(Route { shard: shard as u16, has_start: false, subscribers: 1 });
                let report =
                    Report { slowest: position, fastest: Some(position), has_readers: true };
                source.pacing.iter_mut().for_each(|pacing| pacing.reports.push(report));
            }
        }
        source.ask_for_parts(to.context);
        // A loan has the latched values that its borrower lacks.
        let latched = source.last_value().filter(|_| !is_borrowing);
        let (latched, next) = (latched.map(|it| attachment.share_of(it)), source.next());
        to.context.endpoint.ledger.copied += latched.as_ref().map_or(0, Latched::count);
        let mut request = None;
        if let Some(pacing) = &mut source.pacing {
            if let Beginning::Spare(back_by) = attachment.beginning {
                pacing.spare = Some(back_by);
            }
            pacing.receipts.iter_mut().for_each(|receipts| receipts.forget(shard));
            request = pacing.receipts.as_ref().map(|receipts| Downstream::Ask(receipts.request));
        }
        source.advance((0, 0), &mut self.changed);
        let joining = Joining { attachment: *attachment, position, next, latched };
        for message in [Downstream::Attach(joining.into())].into_iter().chain(request) {
            to.send(now, shard, id, message, &Payload::EMPTY);
        }
    }

    /// The publisher wants to know when its subscribers have taken these positions.
    pub fn ask(&mut self, now: Time, id: FlowId, request: ReceiptRequest, to: &mut Targets) {
        let Some(source) = find(&mut self.all, id) else { return };
        source.receipts().into_iter().for_each(|receipts| receipts.handle_request(request));
        source.tell_relays(now, to, || Downstream::Ask(request));
        source.advance((0, 0), &mut self.changed);
    }

    /// Takes what the relay on `shard` has to say.
    pub fn handle_upstream(
        &mut self,
        now: Time,
        id: FlowId,
        shard: usize,
        message: Upstream,
        context: &mut Context,
    ) {
        let Some(source) = find(&mut self.all, id) else { return };
        let route = source.route_to(shard);
        debug_assert!(route.is_some(), "a relay speaks only between an attach and its detach");
        let Some(route) = route else { return };
        match message {
            // Most ACKs change nothing that it says.
            Upstream::Report(report)
                if source.pacing().is_some_and(|it| it.reports[route] == report) =>
            {
                return;
            }
            Upstream::Report(report) => {
                source.pacing.iter_mut().for_each(|it| it.reports[route] = report)
            }
            Upstream::Receipt(receipt) => {
                source.receipts().into_iter().for_each(|it| it.handle_receipt(shard, receipt))
            }
            Upstream::GivenUp => source.receipts().into_iter().for_each(Receipts::give_up_on_one),
            Upstream::SpareEnded => source.pacing.iter_mut().for_each(|it| it.spare = None),
            Upstream::Taken(taken) => {
                source.receipts().into_iter().for_each(|it| it.handle_departure(taken));
                // This hub may stop wanting the flow before the publisher asks.
                let publisher = source.publisher.and_then(|id| context.connections.touch(id));
                if let Some(link) = publisher.filter(|it| it.is_link()) {
                    link.session.send_control(now, id, &Control::Taken(taken));
                }
            }
            Upstream::Detach if source.routes[route].subscribers > 1 => {
                source.routes[route].subscribers -= 1
            }
            Upstream::Detach => {
                source.routes.swap_remove(route);
                source.pacing.iter_mut().for_each(|pacing| _ = pacing.reports.swap_remove(route));
                source.ask_for_parts(context);
            }
        }
        source.advance((0, 0), &mut self.changed);
    }

    /// Has a reliable source look at its subscribers again. `is_reminder` says that its timer has fired.
    pub fn review(&mut self, id: FlowId, is_reminder: bool) {
        if let Some(source) = find(&mut self.all, id) {
            source.pacing.iter_mut().for_each(|pacing| pacing.reminder_armed &= !is_reminder);
            source.advance((0, 0), &mut self.changed);
        }
    }

    /// Gives each publisher the credit that its slowest subscriber leaves room for.
    pub fn update(&mut self, now: Time, to: &mut Targets) {
        while let Some(id) = self.changed.pop() {
            let Some(source) = find(&mut self.all, id) else { continue };
            let Some(pacing) = &mut source.pacing else { continue };
            let Context { endpoint, connections, meters, wheel, taps, .. } = to.context;
            pacing.changed = false;
            let most_backlog = match endpoint.inbound.get_mut(id.channel.slot()) {
                Some(inbound) if inbound.is_waiting() => 1,
                inbound => {
                    inbound.and_then(|it| Some(it.credit()?.window())).unwrap_or(WINDOW_BYTES) / 4
                        * 3
                }
            };
            let pace = pacing.pace(most_backlog, source.publisher.is_none());
            let mut needs_reminder = pace.is_some();
            if let Some(connection) = source.publisher.and_then(|id| connections.get_mut(id)) {
                let (allowed, is_passing) =
                    connection.meter.map_or((u64::MAX, false), |it| meters.allowance(now, it));
                let unsynced = if source.is_stored { taps.unsynced_bytes(id) } else { 0 };
                let backlog = pacing.backlog().max(unsynced);
                connection.session.set_backlog(now, id, backlog, allowed, endpoint);
                let shards = source.routes.iter().map(|route| route.shard.into());
                let returns = match pacing.spare {
                    Some(back_by) if now < back_by => Returns::Likely,
                    Some(_) => Returns::Possible,
                    None => Returns::None,
                };
                needs_reminder |= returns == Returns::Likely && pacing.receipts.is_some();
                // Its publisher knows of the flow only from then on.
                let is_active = || {
                    endpoint
                        .inbound
                        .get(id.channel.slot())
                        .is_some_and(|it| it.state == FlowState::Active)
                };
                let receipt = pacing
                    .receipts
                    .as_mut()
                    .filter(|_| is_active())
                    .and_then(|it| it.poll(shards, returns));
                if let Some(receipt) = receipt.filter(|_| connection.session.has(Feature::Sessions))
                {
                    connection.session.send_control(now, id, &Control::Receipt(receipt));
                }
                let publisher = connection.session.id();
                connections.note_change(publisher);
                needs_reminder |= is_passing;
            }
            if needs_reminder && !std::mem::replace(&mut pacing.reminder_armed, true) {
                wheel.insert(now + PACING_TICK, Timer::Pacing(id));
            }
            pace.into_iter()
                .for_each(|pace| source.tell_relays(now, to, || Downstream::Pace(pace)));
        }
    }

    pub fn check_lifetime(&mut self, now: Time, id: FlowId, expiry: Time, to: &mut Targets) {
        if now >= expiry {
            let close =
                FlowClose::new(CloseReason::FlowExpired).saying("the grant's lifetime is over");
            self.evict(now, id, close, to);
        } else if self.get_mut(id).is_some() {
            arm_lifetime(now, id, expiry, to.context);
        }
    }

    /// Closes a flow whose publisher has broken a rule or, if it can go on, warns the publisher.
    pub fn handle_fault(&mut self, now: Time, id: FlowId, fault: Fault, to: &mut Targets) {
        if self.get_mut(id).is_none() {
            return;
        }
        if let Some(close) = fault.close() {
            to.context.events.push(Event::Faulted(id, fault));
            return self.evict(now, id, close, to);
        }
        let last_warning = self.warned.entry(id).or_insert(Time::LONG_AGO);
        if now >= *last_warning + REMINDER {
            *last_warning = now;
            to.context.events.push(Event::Faulted(id, fault));
            fault.warning().iter().for_each(|warning| to.context.warn(now, id, warning));
        }
    }

    pub fn evict_idle(
        &mut self,
        now: Time,
        id: FlowId,
        close: FlowClose,
        idle_since: Time,
        to: &mut Targets,
    ) {
        match self.get_mut(id).map(|source| source.last_data) {
            Some(last_data) if last_data > idle_since => {
                to.context.events.push(Event::SourceBusy(id, last_data))
            }
            _ => self.evict(now, id, close, to),
        }
    }

    /// Closes a flow on the hub's initiative, and tells its publisher how far it got.
    pub fn evict(&mut self, now: Time, id: FlowId, close: FlowClose, to: &mut Targets) {
        let Some(publisher) = self.get_mut(id).map(|source| source.publisher) else { return };
        let final_sequence = self.close(now, id, close.clone(), to);
        if let Some(connection) = publisher.and_then(|id| to.context.connections.touch(id)) {
            let message = Control::FlowClose(FlowClose { final_sequence, ..close });
            connection.session.send_control(now, id, &message);
        }
    }

    /// Returns the last sequence that was received.
    pub fn close(
        &mut self,
        now: Time,
        id: FlowId,
        mut close: FlowClose,
        to: &mut Targets,
    ) -> Option<u64> {
        let Context { connections, endpoint, .. } = to.context;
        let publisher = self.get_mut(id)?.publisher.and_then(|id| connections.get_mut(id));
        let mut ending = publisher.and_then(|connection| {
            connection.flows.remove(&id);
            connection.session.remove_inbound(now, id, close.final_sequence, endpoint)
        });
        self.forward_drops(now, id, ending.as_mut().and_then(|it| it.last_report.take()), to);
        if let Some(Ending { missing: missing @ 1.., .. }) = ending {
            self.forward_gap(now, id, missing, GapReason::Interrupted, to);
            close = FlowClose::new(CloseReason::InternalError)
                .saying("the publisher closed the flow with messages missing");
        }
        self.save_value(id, to.context);
        to.context.taps.close(id);
        let source = self.all.remove(id.channel.slot())?;
        source.tell_relays(now, to, || Downstream::End(Box::new(close.clone())));
        self.warned.remove(&id);
        let is_kept = source.publisher.is_some()
            && (close.is_orderly() || close.cause == Some(CloseCause::ConnectionLost));
        let last_sequence = ending.as_ref().map(|ending| ending.last_sequence);
        let counts = ending.map(|Ending { last_sequence: received, drops, .. }| {
            Box::new(LastCounts { close, received, next: source.next(), drops })
        });
        let value = source.last_value().filter(|_| is_kept);
        to.context.events.push(Event::SourceClosed(id, value, counts));
        last_sequence
    }

    fn forward_drops(
        &mut self,
        now: Time,
        id: FlowId,
        report: Option<FlowReport>,
        to: &mut Targets,
    ) {
        if let Some(report) = report {
            self.tell_relays(now, id, to, || Downstream::Dropped(Box::new(report.clone())));
        }
    }
}

/// Timers cannot be cancelled, so a long lifetime is waited out in steps that a closed flow ends.
fn arm_lifetime(now: Time, id: FlowId, expiry: Time, context: &mut Context) {
    context.wheel.insert(expiry.min(now + Duration::from_secs(2)), Timer::Lifetime(id, expiry));
}
