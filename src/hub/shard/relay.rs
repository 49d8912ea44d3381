//! A flow on a shard that has subscribers: one log, in which each subscriber has a cursor.

use std::time::Duration;

use smallvec::SmallVec;

use super::context::Context;
use super::outbounds::shed_spare;
use super::pacing::{Pace, Report, STALL};
use super::reader::{Presence, Reader};
use crate::flow::{FlowKind, FlowState, Log, Logs, MOST_WINDOW_BYTES, Run};
use crate::hub::lateness::Lateness;
use crate::hub::message::Attachment;
use crate::time::Time;
use crate::wire::control::{Control, FlowWarning};
use crate::wire::datagram::ConnectionId;
use crate::wire::frame::FlowId;
use crate::wire::position::{Receipt, ReceiptRequest};

/// No publisher that keeps to its credit gets further ahead. The hub's own flows have none.
const MOST_UNSENT_BYTES: u64 = 2 * MOST_WINDOW_BYTES;
/// The indices before it are for what a subscriber starts with: latched messages, or a loan.
const FIRST_INDEX: u64 = 1 << 32;

pub struct Relay {
    /// The source's. Its channel is where the relay stands in the tables.
    pub epoch: u16,
    /// Whether it is in the list of those to update.
    pub is_listed: bool,
    /// Whether it is in the list of those to update soon.
    pub has_progressed: bool,
    /// Whether the log holds anything, and so must be given everything.
    is_logging: bool,
    has_grown: bool,
    pub log: u32,
    /// The index of the next message.
    end: u64,
    /// How much of a reliable flow has come. Until some has, there is nothing to report.
    pub position: u64,
    pub subscribers: SmallVec<[Subscriber; 1]>,
    /// What the hops that have been away hold outside the log.
    own_bytes: u64,
    /// What the source has asked, and what it was last told.
    receipts: Option<Box<(ReceiptRequest, Option<Receipt>)>>,
}

pub struct Subscriber {
    pub flow: FlowId,
    pub connection: ConnectionId,
    watch: Option<Box<Watch>>,
}

/// What is watched of a subscriber, which depends on the kind of flow.
enum Watch {
    Reliable(Reader),
    Commands(Lateness),
}

/// Subscribers' flows whose commands keep arriving too late.
pub type SlowPaths = Vec<(FlowId, FlowWarning)>;

impl Subscriber {
    /// It `reports` if it says when it has dropped commands.
    pub fn new(attachment: &Attachment, reports: bool) -> Subscriber {
        let Attachment { flow, subscriber, ref grant, .. } = *attachment;
        let watch = match FlowKind::of(grant) {
            FlowKind::Command => grant.ttl.map(|ttl| Watch::Commands(Lateness::new(ttl, reports))),
            FlowKind::Reliable => Some(Watch::Reliable(Reader::new(attachment))),
            _ => None,
        };
        Subscriber { flow, connection: subscriber.id, watch: watch.map(Box::new) }
    }

    #[inline]
    pub fn lateness(&mut self) -> Option<&mut Lateness> {
        let Watch::Commands(lateness) = self.watch.as_deref_mut()? else { return None };
        Some(lateness)
    }

    #[inline]
    pub fn prefetch(&self, prefetch: impl Fn(*const u8)) {
        crate::cache::prefetch_value(self.watch.as_deref(), prefetch);
    }

    /// A TTL that would do, while its commands keep expiring on the way.
    pub fn ttl_needed(&self) -> Option<Duration> {
        let Watch::Commands(lateness) = self.watch.as_deref()? else { return None };
        lateness.ttl_needed()
    }

    pub fn reader(&mut self) -> Option<&mut Reader> {
        let Watch::Reliable(reader) = self.watch.as_deref_mut()? else { return None };
        Some(reader)
    }
}

impl Relay {
    pub fn new(epoch: u16, position: u64, context: &mut Context) -> Relay {
        Relay {
            epoch,
            is_listed: false,
            has_progressed: false,
            is_logging: false,
            has_grown: false,
            log: context.endpoint.logs.insert(Log::default()) as u32,
            end: FIRST_INDEX,
            own_bytes: 0,
            receipts: None,
            position,
            subscribers: SmallVec::new(),
        }
    }

    #[inline]
    pub fn end(&self) -> u64 {
        self.end
    }

    /// Packs the run for the subscribers that can take it at once, if it `may_pack`. Gives its index
    /// if the log must have it.
    #[inline]
    pub fn deliver(
        &mut self,
        now: Time,
        run: &Run,
        may_pack: bool,
        slow_paths: &mut SlowPaths,
        Context { endpoint, connections, .. }: &mut Context,
    ) -> Option<u64> {
        let (index, count) = (self.end, u64::from(run.head.count));
        self.end += count;
        endpoint.ledger.copied += (self.subscribers.len() as u64 - 1) * count;
        let mut is_needed = self.is_logging || !may_pack;
        for subscriber in self.subscribers.iter_mut().filter(|_| may_pack) {
            let (flow, id) = (subscriber.flow, subscriber.connection);
            let lateness = subscriber.lateness();
            let connection = if lateness.is_some() {
                connections.touch_urgently(id)
            } else {
                connections.touch(id)
            };
            debug_assert!(connection.is_some(), "a connection's hops end before it does");
            let Some(session) = connection.map(|it| &mut it.session) else { continue };
            if let Some(lateness) = lateness {
                let observe = |_| lateness.observe(now, run.head.origin, session.round_trip());
                slow_paths.extend((0..count).filter_map(observe).map(|warning| (flow, warning)));
            }
            is_needed |= !session.send_run(now, flow, index, run, endpoint);
        }
        is_needed.then_some(index)
    }

    pub fn subscriber(&mut self, flow: FlowId) -> Option<&mut Subscriber> {
        // Most often it is one that has just joined.
        self.subscribers.iter_mut().rfind(|subscriber| subscriber.flow == flow)
    }

    pub fn reader(&mut self, flow: FlowId) -> Option<&mut Reader> {
        self.subscriber(flow)?.reader()
    }

    /// The memory that it takes for messages.
    #[inline]
    pub fn queued_bytes(&self, logs: &Logs) -> u64 {
        logs[self.log as usize].cost_from(0) + self.own_bytes
    }

    /// A subscriber has fallen silent, gone or come back. `connection` is the one that it has now.
    pub fn set_presence(&mut self, flow: FlowId, presence: Presence, connection: ConnectionId) {
        let Some(subscriber) = self.subscriber(flow) else { return };
        subscriber.connection = connection;
        let Some(reader) = subscriber.reader() else { return };
        let is_away = matches!(presence, Presence::Silent | Presence::Absent);
        reader.is_returning |= !matches!(presence, Presence::Connected);
        reader.presence = presence;
        self.has_grown = true;
        if is_away {
            self.receipts.get_or_insert_default();
        }
    }

    pub fn handle_request(&mut self, request: ReceiptRequest) {
        self.receipts = Some(Box::new((request, None)));
    }

    /// Whether the source waits for this subscriber.
    pub fn awaits(&mut self, flow: FlowId) -> bool {
        let waits = |it: &(_, Option<Receipt>)| it.1.is_none_or(|told| told.waiting > 0);
        let request = self.receipts.as_deref().filter(|it| waits(it)).map(|it| it.0);
        let reader = request.filter(|it| it.through > 0).zip(self.reader(flow));
        reader.is_some_and(|(request, reader)| !reader.has_taken(request))
    }

    /// Asks the subscribers that have not been asked, and gives their sum if that is news.
    #[inline]
    pub fn poll_receipt(&mut self, now: Time, context: &mut Context) -> Option<Receipt> {
        let (request, told) = self.receipts.as_deref_mut()?;
        let mut sum = Receipt { through: request.through, ..Receipt::default() };
        for subscriber in &mut self.subscribers {
            let (id, connection) = (subscriber.flow, subscriber.connection);
            let hop = context.endpoint.outbound.get(id.channel.slot());
            let Some((reader, hop)) = subscriber.reader().zip(hop) else { continue };
            sum.add(reader.receipt(*request, &hop.cursor));
            if reader.stream.is_some()
                && reader.asked != *request
                && hop.state == FlowState::Active
                && let Some(connection) = context.connections.touch(connection)
            {
                reader.asked = *request;
                let own =
                    ReceiptRequest { at_least: std::mem::take(&mut reader.at_least), ..*request };
                connection.session.send_control(now, id, &Control::ReceiptRequest(own));
            }
        }
        (told.replace(sum) != Some(sum)).then_some(sum)
    }

    /// Gives the index for a gap.
    pub fn add_gap(&mut self) -> u64 {
        self.end += 1;
        self.end - 1
    }

    #[inline]
    pub fn handle_growth(&mut self) {
        (self.is_logging, self.has_grown) = (true, true);
    }

    pub fn count_expired_command(
        &mut self,
        now: Time,
        origin: Time,
        slow_paths: &mut SlowPaths,
        context: &mut Context,
    ) {
        for subscriber in &mut self.subscribers {
            let Some(connection) = context.connections.get_mut(subscriber.connection) else {
                continue;
            };
            connection.session.count_expired_commands(1);
            let (flow, round_trip) = (subscriber.flow, connection.session.round_trip());
            let warning = subscriber.lateness().and_then(|it| it.observe(now, origin, round_trip));
            slow_paths.extend(warning.map(|warning| (flow, warning)));
        }
    }

    pub fn handle_pace(&mut self, now: Time, pace: Pace, context: &Context) {
        // One that starts to lag must shed at the next update.
        self.has_grown = true;
        for subscriber in &mut self.subscribers {
            let flow = context.endpoint.outbound.get(subscriber.flow.channel.slot());
            let connection = context.connections.get(subscriber.connection);
            if let (Some(Reader { lag, is_returning, .. }), Some(flow), Some(connection)) =
                (subscriber.reader(), flow, connection)
                && let Some(progress) = flow.cursor.progress()
            {
                let unsent = flow.cursor.unsent(&context.endpoint.logs);
                lag.handle_pace(now, pace, unsent, progress, connection.is_struggling());
                // A blackout shows here before its connection counts as silent.
                let is_unheard = now.since(progress.at) >= STALL && flow.cursor.has_in_flight();
                *is_returning |= is_unheard || connection.is_silent_link;
            }
        }
    }

    /// Tells the cursors of what has come, and frees what all are done with. It is done once a
    /// cycle, however many runs have come, so that a flow with many subscribers costs little for each.
    pub fn update(
        &mut self,
        now: Time,
        Context { endpoint, connections, .. }: &mut Context,
    ) -> Report {
        let has_grown = std::mem::take(&mut self.has_grown);
        let mut report = Report { slowest: self.position, fastest: None, has_readers: false };
        let (mut needed, mut own_bytes) = (self.end, 0);
        for subscriber in &mut self.subscribers {
            let (id, connection) = (subscriber.flow, subscriber.connection);
            let (slot, mut reader) = (id.channel.slot(), subscriber.reader());
            let is_parked =
                reader.as_ref().is_some_and(|it| !it.has_connection() && !it.is_borrowing());
            let lagging =
                reader.as_ref().filter(|it| has_grown && (it.lag.is_lagging || is_parked));
            let most_bytes = lagging.and_then(|reader| {
                let unsent = endpoint.outbound.get(slot)?.cursor.unsent(&endpoint.logs);
                Some(reader.most_bytes(unsent, &endpoint.budget))
            });
            // One that waits for its turn to send will see what has come, and sheds nothing.
            let is_waiting = reader.is_some()
                && most_bytes.is_none()
                && endpoint.outbound.get(slot).is_some_and(|flow| flow.scheduled);
            if has_grown
                && !is_waiting
                && let Some(connection) = connections.touch(connection)
            {
                connection.session.handle_growth(now, id, endpoint);
                if let Some(most_bytes) = most_bytes {
                    connection.session.change_cursor(now, id, endpoint, |cursor, logs, ledger| {
                        cursor.shed(logs, most_bytes, ledger)
                    });
                }
            }
            let Some(flow) = endpoint.outbound.get_mut(slot) else { continue };
            if let Some((reader, most_bytes)) =
                reader.as_ref().zip(most_bytes).filter(|_| is_parked)
            {
                let (cursor, logs, ledger) =
                    (&mut flow.cursor, &endpoint.logs, &mut endpoint.ledger);
                match reader.presence {
                    Presence::Spare => shed_spare(cursor, logs, most_bytes, ledger),
                    _ => cursor.shed_to(logs, most_bytes, ledger),
                }
                cursor.settle(logs);
            }
            needed = needed.min(flow.cursor.needs_shared());
            let mut reached = self.position;
            report.has_readers |= !is_parked;
            if let Some(Reader { lag, is_returning, presence, .. }) = reader.take() {
                own_bytes += if *is_returning { flow.cursor.own_bytes() } else { 0 };
                *is_returning &= flow.backlog > 0 || !matches!(presence, Presence::Connected);
                let unsent = flow.cursor.unsent(&endpoint.logs);
                lag.is_lagging = (lag.is_lagging && flow.backlog > 0) || unsent > MOST_UNSENT_BYTES;
                lag.is_lagging &= !matches!(presence, Presence::Borrowing(_));
                if lag.is_lagging || is_parked {
                    continue;
                }
                reached = reached.saturating_sub(unsent);
            }
            report.slowest = report.slowest.min(reached);
            report.fastest = report.fastest.max(Some(reached));
        }
        self.own_bytes = own_bytes;
        let log = &mut endpoint.logs[self.log as usize];
        log.release(needed);
        self.is_logging = !log.is_empty();
        report
    }
}
