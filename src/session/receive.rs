//! A datagram's way in: replay check, opening in place, then one frame at a time.

use std::time::Duration;

use zerocopy::FromBytes;

use super::flight::{AckTimes, Outcome, Report, SentFrame};
use super::streams::ReceiveStreams;
use super::{Endpoint, Notice, PeerReport, Session, Side, next_sweep};
use crate::flow::budget::Memory;
use crate::flow::{
    Clocks, DRIFT_SHIFT, Inbound, Intake, Item, Payload, Piece, Table, Verdict, buffers,
};
use crate::ledger::DropReason;
use crate::net::{MAX_DATAGRAM_BYTES, Route};
use crate::time::{Time, nanos};
use crate::wire::datagram::{Ask, ConnectionId, Header};
use crate::wire::expand;
use crate::wire::features::Feature;
use crate::wire::frame::{self, FlowId, Frame, Frames, Kind};
use crate::wire::hello::ConnectionClose;
use crate::wire::packed::LENGTH_BYTES;
use crate::wire::signal::{Credit, Heartbeat, HeartbeatReply, PathToken};

const MOST_MESSAGES: u64 = (MAX_DATAGRAM_BYTES / LENGTH_BYTES) as u64;
/// For so long after a loss no ACK is lazy, since the sender may have a repair to make.
const REPAIR_TIME: Duration = Duration::from_millis(500);

/// An authentic datagram, part of the way through its frames.
pub struct Opened<'a> {
    frames: Frames<'a>,
    clocks: Clocks,
    route: Route,
    counter: u64,
    /// A flow that may hold items whose turn has now come.
    draining: Option<FlowId>,
    /// What is left of a FLOW_RUN, and the header for the first message of that.
    run: Option<(frame::Header, &'a [u8])>,
}

struct Malformed;

pub enum Arrival<'a> {
    Data(FlowId, Item<'a>),
    /// With the time at which it was made.
    Control(Time, Payload<'a>),
}

impl<'a> Arrival<'a> {
    #[inline]
    fn new(flow: FlowId, item: Item<'a>) -> Arrival<'a> {
        match item {
            item if !flow.is_stream() => Arrival::Data(flow, item),
            Item::Run(_, run) => Arrival::Control(run.head.origin, run.bytes),
            // The control stream has no gaps, so its owner will count this as malformed.
            _ => Arrival::Control(Time::LONG_AGO, Payload::EMPTY),
        }
    }
}

impl Session {
    /// Authenticates a sealed datagram. Its frames are then read with [`next_arrival`].
    ///
    /// [`next_arrival`]: Session::next_arrival
    #[inline]
    pub fn open<'a>(
        &mut self,
        now: Time,
        route: Route,
        header: &Header,
        datagram: &'a mut [u8],
    ) -> Result<Opened<'a>, DropReason> {
        let length = datagram.len();
        let counter = expand(header.counter_low().into(), 32, self.replay.end() as i64);
        let counter = u64::try_from(counter).map_err(|_| DropReason::Unauthentic)?;
        if !self.replay.is_fresh(counter) {
            return Err(DropReason::Replayed);
        }
        self.opener.handle_pause(now.since(self.liveness.last_heard()));
        let frames = self.opener.open(counter, datagram).ok_or(DropReason::Unauthentic)?;
        let is_newest = counter >= self.replay.end();
        if counter > self.replay.end() {
            self.acks.handle_gap();
            self.last_loss = now;
            if self.has(Feature::Runs) {
                self.last_gap = (counter - self.replay.end()).try_into().unwrap_or(u16::MAX);
            }
        }
        self.replay.commit(counter);
        self.liveness.handle_heard(now);
        if header.asks_for(Ask::Ack) {
            let is_lazy = header.asks_for(Ask::LazyAck) && now >= self.last_loss + REPAIR_TIME;
            self.acks.handle_ask(now, counter, is_lazy);
            self.needs_flush = true;
        }
        if !self.is_connected() || (route != self.route && is_newest) {
            self.validate_path(now, route, length);
        }
        self.usage.new_bytes = self.usage.new_bytes.saturating_add(length as u32);
        let clocks = Clocks { now, hub_now: self.clock.latest_hub(now) };
        Ok(Opened { frames: Frames(frames), clocks, route, counter, draining: None, run: None })
    }

    /// As [`open`](Session::open), for a peer that numbers the flows in its own way.
    pub fn open_renumbering<'a>(
        &mut self,
        now: Time,
        header: &Header,
        datagram: &'a mut [u8],
        own_id: impl Fn(FlowId) -> FlowId,
    ) -> Result<Opened<'a>, DropReason> {
        let Opened { frames, clocks, route, counter, .. } =
            self.open(now, self.route, header, datagram)?;
        let length = frames.0.len();
        let frames = &mut datagram[crate::wire::datagram::HEADER_BYTES..][..length];
        frame::renumber(frames, own_id);
        Ok(Opened { frames: Frames(frames), clocks, route, counter, draining: None, run: None })
    }

    /// Gives `prefetch` each cache line that opening a datagram will read of the session at `start`.
    #[inline]
    pub fn prefetch(start: *const u8, prefetch: impl Fn(*const u8)) {
        let end = std::mem::offset_of!(Session, acks);
        (0..end).step_by(64).for_each(|offset| prefetch(start.wrapping_add(offset)));
    }

    /// What opening the datagram with this counter reads outside the session, if anything.
    #[inline]
    pub fn replay_word(&self, counter_low: u32) -> Option<&u64> {
        self.replay.word_of(counter_low.into())
    }

    /// The next thing for the owner to handle. Frames for the connection itself are handled here.
    #[inline]
    pub fn next_arrival<'a>(
        &mut self,
        opened: &mut Opened<'a>,
        endpoint: &mut Endpoint,
    ) -> Option<Arrival<'a>> {
        loop {
            if let Some(flow) = opened.draining {
                let now = opened.clocks.now;
                match self.with_inbound(now, flow, endpoint, Inbound::poll_held).flatten() {
                    Some(item) => return Some(Arrival::new(flow, item)),
                    None => opened.draining = None,
                }
            }
            let Ok(mut piece) = self.next_piece(opened, endpoint)? else {
                endpoint.ledger.count(DropReason::MalformedFrame);
                continue;
            };
            let item = self.handle_piece(&mut piece, opened, endpoint);
            if !piece.rest.0.is_empty() {
                let passed = if let Some(Item::Run(_, run)) = &item { run.head.count } else { 1 };
                opened.run = Some((piece.header.in_run(passed), piece.rest.0));
                endpoint.broken_runs = endpoint.broken_runs.saturating_add(1);
            }
            if let Some(item) = item {
                return Some(Arrival::new(piece.header.flow(), item));
            }
        }
    }

    /// The next piece for an inbound flow, or an error for a frame that is malformed.
    #[inline(always)]
    fn next_piece<'a>(
        &mut self,
        opened: &mut Opened<'a>,
        endpoint: &mut Endpoint,
    ) -> Option<Result<Piece<'a>, Malformed>> {
        if let Some((header, run)) = opened.run.take() {
            return Some(Piece::of_run(header, run).ok_or(Malformed));
        }
        loop {
            let Ok(frame) = opened.frames.next()? else { return Some(Err(Malformed)) };
            if frame.body.len() > frame::MAX_WHOLE_BODY_BYTES
                && !(frame.header.is_fragment() && frame.header.kind() == Some(Kind::FlowData))
            {
                self.replay.withhold_ack(opened.counter);
                return Some(Err(Malformed));
            }
            match frame.header.kind() {
                Some(Kind::FlowRun) if self.has(Feature::Runs) => {
                    let piece = Piece::of_run(frame.header.in_run(0), frame.body);
                    return Some(piece.filter(|_| !frame.header.is_fragment()).ok_or(Malformed));
                }
                Some(Kind::FlowData | Kind::FlowSkip) => return Some(Ok(frame.into())),
                Some(Kind::FlowCredit | Kind::FlowWait) => {}
                _ if frame.header.flow().is_stream() => {}
                _ => return Some(Ok(frame.into())),
            }
            if self.handle_signal(frame, opened, endpoint).is_none() {
                return Some(Err(Malformed));
            }
        }
    }

    #[inline]
    fn handle_piece<'a>(
        &mut self,
        piece: &mut Piece<'a>,
        opened: &mut Opened<'a>,
        endpoint: &mut Endpoint,
    ) -> Option<Item<'a>> {
        let (id, now) = (piece.header.flow(), opened.clocks.now);
        let is_newest = opened.counter + 1 == self.replay.end();
        let (mut needs_watching, mut has_freed, mut waiting) = (false, false, [false; 2]);
        let mut is_reliable = false;
        let verdict = self.with_inbound(now, id, endpoint, |flow, intake| {
            (intake.is_newest, is_reliable) = (is_newest, flow.kind.is_reliable());
            let (was_waiting, was_holding) = (flow.is_waiting(), flow.is_holding());
            let verdict = flow.handle(piece, opened.clocks, intake);
            opened.draining = flow.is_holding().then_some(id);
            needs_watching = flow.is_holding() && !std::mem::replace(&mut flow.watched, true);
            has_freed = was_holding && !flow.is_holding();
            waiting = [was_waiting, flow.is_waiting()];
            verdict
        });
        if needs_watching {
            self.watch(now, id);
        }
        self.needs_flush |= is_reliable && is_newest && self.acks.handle_reliable_frame();
        self.needs_flush |= has_freed && self.credits.handle_freed(now);
        if waiting != [false; 2] {
            self.handle_waiting(now, id, waiting, endpoint);
        }
        match verdict.unwrap_or_else(|| self.turn_away(id, endpoint)) {
            Verdict::Ready(item) => return Some(item),
            Verdict::Absorbed => {}
            Verdict::Deferred => {
                self.replay.withhold_ack(opened.counter);
                self.last_loss = now;
            }
        }
        None
    }

    fn watch(&mut self, now: Time, id: FlowId) {
        self.reassembling.push(id);
        self.next_sweep = self.next_sweep.min(next_sweep(now));
        self.needs_flush = true;
    }

    /// Takes whether a flow waited for memory before a frame, and whether it does after it.
    #[cold]
    fn handle_waiting(
        &mut self,
        now: Time,
        id: FlowId,
        [was, is]: [bool; 2],
        endpoint: &mut Endpoint,
    ) {
        self.needs_flush = true;
        match is {
            true => self.credits.handle_no_room(now, id, !was),
            false => self.credits.repeat(id),
        }
        if is && !was {
            endpoint.notices.push((self.id, id, Notice::Waiting));
        }
    }

    /// Lets the flows go on that waited for memory, and now find some.
    #[inline]
    pub(super) fn resume_waiting(&mut self, now: Time, endpoint: &mut Endpoint) {
        let Some(mut retry) = self.credits.take_waiting(now) else { return };
        while let Some(id) = self.credits.next_waiting(&mut retry) {
            let resumed = self.with_inbound(now, id, endpoint, |flow, intake| {
                let is_resumed = flow.try_resume(intake);
                (is_resumed, flow.is_holding() && !std::mem::replace(&mut flow.watched, true))
            });
            let Some((is_resumed, needs_watching)) = resumed else { continue };
            match is_resumed {
                true => self.credits.repeat(id),
                false => self.credits.put_back(id, &mut retry),
            }
            if needs_watching {
                self.watch(now, id);
            }
        }
    }

    /// The datagram goes unacknowledged, or a reliable sender would think its data delivered.
    #[cold]
    fn turn_away(&self, id: FlowId, endpoint: &mut Endpoint) -> Verdict<'static> {
        let ours =
            |flow: &&mut Inbound| (flow.id.channel, flow.connection) == (id.channel, self.id);
        match endpoint.inbound.get_mut(id.channel.slot()).filter(ours) {
            Some(flow) => flow.drops.count(&mut endpoint.ledger, DropReason::StaleEpoch, 1),
            None => endpoint.ledger.count(DropReason::UnknownChannel),
        }
        Verdict::Deferred
    }

    /// Runs `act` on one of this connection's inbound flows, and tells the owner of what it finds.
    #[inline]
    pub(super) fn with_inbound<R>(
        &mut self,
        now: Time,
        id: FlowId,
        endpoint: &mut Endpoint,
        act: impl FnOnce(&mut Inbound, &mut Intake) -> R,
    ) -> Option<R> {
        let flow = find(self.id, &mut self.streams, &mut endpoint.inbound, id)?;
        let mut intake = Intake {
            now,
            connected: self.liveness.is_connected(),
            is_newest: false,
            most_messages: self.replay.end().saturating_mul(MOST_MESSAGES),
            last_loss: self.last_loss,
            most_last_lost: u64::from(self.last_gap) * MOST_MESSAGES,
            ledger: &mut endpoint.ledger,
            memory: Memory { share: &mut self.memory, budget: &mut endpoint.budget },
        };
        let result = act(flow, &mut intake);
        if let Some(fault) = flow.take_fault() {
            endpoint.notices.push((self.id, id, Notice::Faulted(fault)));
        }
        if let Some(due) = flow.drops.poll_schedule() {
            endpoint.notices.push((self.id, id, Notice::Dropped(due)));
        }
        Some(result)
    }

    /// `None` if the frame is malformed, or not one that this end takes.
    fn handle_signal(
        &mut self,
        frame: Frame,
        opened: &Opened,
        endpoint: &mut Endpoint,
    ) -> Option<()> {
        let Clocks { now, hub_now } = opened.clocks;
        self.needs_flush = true;
        match (frame.header.kind()?, &mut self.side) {
            (Kind::Ack, _) => {
                if self.has(Feature::SocketRoom) {
                    self.flight.congestion.set_receiver_room(frame.header.room());
                }
                let (trusted, stall) = (self.liveness.since(), endpoint.stall.clone());
                let times = AckTimes { now, hub_now, waited: endpoint.waited, trusted, stall };
                self.settle(now, endpoint, |flight, report| {
                    flight.handle_ack(times, frame.body, report)
                })
                .then_some(())?;
            }
            (kind @ (Kind::FlowCredit | Kind::FlowWait), _) => {
                let limit = match kind {
                    Kind::FlowCredit => Some(Credit::read_from_bytes(frame.body).ok()?.get()),
                    _ => None,
                };
                let id = frame.header.flow();
                let changed = self.scheduler.change(now, id, endpoint, |flow, _, _| match limit {
                    Some(limit) => flow.cursor.handle_credit(limit),
                    None => flow.cursor.handle_wait(now),
                });
                if changed.is_none()
                    && let Some(own) = find(self.id, &mut self.streams, &mut endpoint.inbound, id)
                {
                    own.drops.count(&mut endpoint.ledger, DropReason::WrongType, 1);
                }
            }
            (Kind::Heartbeat, Side::Hub) => {
                let heartbeat = Heartbeat::ref_from_bytes(frame.body).ok()?;
                // The reply is to one that was sent that much later, and did not wait.
                let waited_nanos = nanos(endpoint.waited);
                let later_nanos = waited_nanos - (waited_nanos >> DRIFT_SHIFT);
                self.heartbeat_to_answer =
                    Some(heartbeat.client_nanos.get().saturating_add(later_nanos));
                self.reported = PeerReport {
                    round_trip: Duration::from_micros(heartbeat.round_trip_micros.get().into()),
                    clock_offset_micros: heartbeat.clock_offset_micros.get(),
                };
            }
            (Kind::HeartbeatReply, Side::Client(timer)) => {
                let reply = HeartbeatReply::ref_from_bytes(frame.body).ok()?;
                let sent =
                    Some(Time::from_nanos(reply.client_nanos.get())).filter(|sent| *sent <= now)?;
                timer.handle_reply(now.since(sent));
                self.clock.handle_exchange(sent, Time::from_nanos(reply.hub_nanos.get()), now);
                self.liveness.handle_confirmed(now, sent);
            }
            (Kind::PathChallenge, Side::Client(_)) => {
                self.handle_challenge(now, PathToken::read_from_bytes(frame.body).ok()?, endpoint);
            }
            (Kind::PathResponse, Side::Hub) => {
                let token = PathToken::read_from_bytes(frame.body).ok()?;
                self.confirm_path(now, opened.route, token, endpoint);
            }
            (Kind::ConnectionClose, _) => {
                let close: ConnectionClose = serde_json::from_slice(frame.body).ok()?;
                self.liveness.handle_farewell(now, close.reason);
            }
            _ => return None,
        }
        Some(())
    }

    /// Runs `decide`, and tells each flow what it decides about the frames of past datagrams.
    pub(super) fn settle<R>(
        &mut self,
        now: Time,
        endpoint: &mut Endpoint,
        decide: impl FnOnce(&mut super::Flight, &mut Report) -> R,
    ) -> R {
        decide(&mut self.flight, &mut |flow, frame, outcome| match (frame, outcome) {
            (SentFrame::Data(_, span), Outcome::Acknowledged) => {
                self.scheduler.handle_acknowledged(now, flow, span, endpoint);
            }
            (SentFrame::Data(_, span), Outcome::Lost) => {
                self.scheduler
                    .change(now, flow, endpoint, |flow, _, _| flow.cursor.handle_lost(span));
            }
            (SentFrame::Credit, Outcome::Lost) => self.credits.repeat(flow),
            (SentFrame::Credit, Outcome::Acknowledged) => {}
        })
    }

    /// Frees reassemblies that have stopped, and memory that a burst left behind.
    #[cold]
    pub(super) fn sweep(&mut self, now: Time, endpoint: &mut Endpoint) {
        let mut reassembling = std::mem::take(&mut self.reassembling);
        reassembling.retain(|&id| {
            let swept = self.with_inbound(now, id, endpoint, |flow, intake| {
                let has_abandoned = flow.sweep(intake);
                flow.watched = flow.is_holding();
                (flow.watched, has_abandoned)
            });
            let (is_watched, has_abandoned) = swept.unwrap_or_default();
            endpoint.notices.extend(has_abandoned.then_some((self.id, id, Notice::Abandoned)));
            is_watched
        });
        self.reassembling = reassembling;
        let again = self.scheduler.sweep(now, endpoint) || !self.reassembling.is_empty();
        if !again {
            buffers::trim();
            self.flight.trim();
            self.sealer.rest();
        }
        self.next_sweep = if again { next_sweep(now) } else { Time::NEVER };
    }
}

/// The receiving end of a hop, if it belongs to this connection.
#[inline]
pub(super) fn find<'a>(
    connection: ConnectionId,
    streams: &'a mut ReceiveStreams,
    flows: &'a mut Table<Inbound>,
    id: FlowId,
) -> Option<&'a mut Inbound> {
    if id.is_stream() {
        return streams.get_mut(id);
    }
    flows.get_mut(id.channel.slot()).filter(|flow| flow.id == id && flow.connection == connection)
}
