//! Puts a flow's frames back in order, and hands them on as runs.

use std::time::Duration;

use bytes::Bytes;
use zerocopy::FromBytes;

use super::checks::{Checks, Turn};
use super::credit::Credit;
use super::partial::{Added, Partial};
use super::pending::{Pending, Skipped, Slot};
use super::strays::{LONGEST_JUMP, Strays};
use crate::flow::budget::{Memory, Pool};
use crate::flow::dedup::{DedupWindow, Seen};
use crate::flow::{Clocks, Fault, FlowDrops, FlowKind, FlowState, MAX_GAP, Payload, Run, cost};
use crate::ledger::{DropReason, Ledger};
use crate::time::Time;
use crate::wire::control::FlowReport;
use crate::wire::datagram::ConnectionId;
use crate::wire::frame::{Codec, FlowId, Fragment, Frame, Frames, Kind};
use crate::wire::qos::Qos;
use crate::wire::signal::{GapReason, Skip};

/// How many best-effort messages of one flow may be in reassembly at once.
const MAX_PARTIAL_MESSAGES: usize = 16;
const BEST_EFFORT_PATIENCE: Duration = Duration::from_secs(2);
/// Long, since a low-priority flow may rightly wait for others in the middle of a message.
const RELIABLE_PATIENCE: Duration = Duration::from_secs(60);
/// How long a hole that no lost datagram explains may stay open.
const HOLE_PATIENCE: Duration = Duration::from_secs(2);
/// A sender repeats what was lost before it sends more, and learns of a loss sooner than this.
const LOSS_MEMORY: Duration = Duration::from_secs(15);
/// Keeps a sequence clear of overflow, however far a peer makes it jump.
const MAX_SEQUENCE: u64 = 1 << 62;

pub struct Inbound {
    pub id: FlowId,
    pub connection: ConnectionId,
    pub state: FlowState,
    /// Whether its connection looks in on it from time to time.
    pub watched: bool,
    /// Whether its owner takes a large message in parts, as they come.
    pub wants_parts: bool,
    /// Whether the start of the next message has been handed on, which has counted it as received.
    has_begun: bool,
    codec: Codec,
    pub kind: FlowKind,
    fault: Option<Fault>,
    max_message_bytes: u32,
    /// For a flow whose owner keeps the last message: its length, if that came in fragments.
    latched_bytes: Option<u32>,
    dedup: DedupWindow,
    strays: Strays,
    checks: Checks,
    pending: Option<Box<Pending>>,
    credit: Option<Box<Credit>>,
    pub drops: FlowDrops,
}

/// What a flow hands on. Whatever follows the start of a message, other than its parts, means that
/// the rest will never come.
#[derive(Debug)]
pub enum Item<'a> {
    /// With the sequence of its first message.
    Run(u64, Run<'a>),
    /// More of the message whose start was the last run.
    Part(Bytes),
    Gap {
        count: u32,
        reason: GapReason,
    },
    /// A command that came too late. It has been counted.
    ExpiredCommand {
        origin: Time,
    },
}

pub enum Verdict<'a> {
    Ready(Item<'a>),
    /// Kept for later, or dropped and counted.
    Absorbed,
    /// Not taken: the datagram must go unacknowledged, so that the frame is sent again.
    Deferred,
}

/// What a flow needs of its connection to take a frame.
pub struct Intake<'a> {
    pub now: Time,
    pub connected: bool,
    /// Whether no later datagram has come before this frame's.
    pub is_newest: bool,
    /// The most messages that all the sender's datagrams can have held.
    pub most_messages: u64,
    /// When one of them was last found missing, or left unacknowledged.
    pub last_loss: Time,
    pub ledger: &'a mut Ledger,
    pub memory: Memory<'a>,
}

/// How a flow stood when it was closed.
pub struct Ending {
    pub last_sequence: u64,
    /// The reliable messages that its sender said it had delivered, and that were not handed on.
    pub missing: u32,
    pub last_report: Option<FlowReport>,
}

impl Inbound {
    pub fn new(id: FlowId, connection: ConnectionId, codec: Codec, grant: &Qos) -> Inbound {
        Inbound {
            id,
            connection,
            state: FlowState::Negotiating,
            watched: false,
            wants_parts: false,
            has_begun: false,
            codec,
            kind: FlowKind::of(grant),
            fault: None,
            max_message_bytes: grant.max_message_bytes,
            latched_bytes: (grant.latched && !id.channel.is_to_client()).then_some(0),
            dedup: DedupWindow::default(),
            strays: Strays::default(),
            checks: Checks::new(grant),
            pending: None,
            credit: grant.is_reliable().then(|| Box::new(Credit::new())),
            drops: FlowDrops::default(),
        }
    }

    pub fn control(id: FlowId, connection: ConnectionId, max_message_bytes: usize) -> Inbound {
        let grant = Qos::reliable().max_message_bytes(max_message_bytes as u32);
        let flow = Inbound::new(id, connection, Codec::Json, &grant);
        Inbound { state: FlowState::Active, kind: FlowKind::Control, ..flow }
    }

    /// Takes `frame`, whose channel and epoch are this flow's and which starts `bytes`. It also
    /// takes from `rest` the frames that make a run with it.
    #[inline]
    pub fn handle_frames<'a>(
        &mut self,
        first: (Frame<'a>, &'a [u8]),
        rest: &mut Frames<'a>,
        clocks: Clocks,
        intake: &mut Intake,
    ) -> Verdict<'a> {
        let had_begun = self.has_begun;
        match self.judge_frames(first, rest, clocks, intake) {
            // The owner would hold the start of that message until another came.
            Verdict::Absorbed if had_begun && !self.has_begun => {
                Verdict::Ready(Item::Gap { count: 0, reason: GapReason::Interrupted })
            }
            verdict => verdict,
        }
    }

    #[inline]
    fn judge_frames<'a>(
        &mut self,
        (frame, bytes): (Frame<'a>, &'a [u8]),
        rest: &mut Frames<'a>,
        clocks: Clocks,
        intake: &mut Intake,
    ) -> Verdict<'a> {
        if frame.header.kind() != Some(Kind::FlowData) {
            return self.handle_skip(frame, intake);
        }
        if !frame.header.has_codec(self.codec) {
            return self.refuse(DropReason::WrongCodec, intake);
        }
        let sequence = frame.header.sequence(self.next_sequence());
        let is_new = sequence > self.dedup.newest();
        let origin =
            self.checks.read_origin(self.kind, clocks.origin(frame.header), intake.now, is_new);
        // A repair is stamped afresh, by a clock that may have been corrected since.
        let may_be_repair = frame.header.is_fragment()
            && self
                .dedup
                .newest()
                .checked_sub(sequence)
                .is_some_and(|age| age < DedupWindow::WIDTH);
        if !self.kind.is_reliable() && !may_be_repair && self.is_stray(sequence, origin, intake) {
            return self
                .reject(if is_new { DropReason::BadSequence } else { DropReason::Late }, intake);
        }
        if let Some(verdict) = self.screen(sequence, intake) {
            return verdict;
        }
        if frame.header.is_fragment() {
            return self.handle_fragment(sequence, origin, frame.body, intake);
        }
        let length = frame.body.len();
        if length > self.max_message_bytes as usize {
            return self.refuse(DropReason::BadLength, intake);
        }
        if self.kind.is_reliable() {
            if !self.has_turn(sequence, intake) || !self.may_queue(sequence, length as u32, intake)
            {
                return self.defer(intake);
            }
            if sequence > self.next_sequence() {
                let payload = Bytes::copy_from_slice(frame.body);
                return self.hold(sequence, Slot::Whole { origin, payload }, intake);
            }
        }
        if let Err(verdict) = self.accept(sequence, origin, length, intake) {
            return verdict;
        }
        if self.kind == FlowKind::Control {
            let message = Run::of_one(origin, Payload::Borrowed(frame.body));
            return Verdict::Ready(Item::Run(sequence, message));
        }
        let (count, more_cost) = self.extend_run(rest, clocks, intake);
        let frames = &bytes[..bytes.len() - rest.0.len()];
        let run = Run::of_frames(frames, 1 + count, cost(length) + more_cost, clocks);
        Verdict::Ready(Item::Run(sequence, run))
    }

    /// The next of the held items whose turn has come. Call it until it gives none.
    pub fn poll_held(&mut self, intake: &mut Intake) -> Option<Item<'static>> {
        let Verdict::Ready(item) = self.release(self.next_sequence(), intake) else { return None };
        Some(item)
    }

    #[inline]
    pub fn is_holding(&self) -> bool {
        self.pending.is_some()
    }

    /// What its sender has done wrong since the last call.
    #[inline]
    pub fn take_fault(&mut self) -> Option<Fault> {
        self.fault.take()
    }

    pub fn last_sequence(&self) -> u64 {
        self.dedup.newest()
    }

    /// `None` for a best-effort flow.
    #[inline]
    pub fn credit(&mut self) -> Option<&mut Credit> {
        self.credit.as_deref_mut()
    }

    /// Says how much of a reliable flow has not been consumed.
    pub fn set_backlog(&mut self, backlog: u64, round_trip: Duration, intake: &mut Intake) {
        let Some(credit) = self.credit.as_mut() else { return };
        credit.measure(intake.now, self.pending.as_ref().map_or(0, |it| it.cost()), round_trip);
        let old = std::mem::replace(&mut credit.backlog, backlog);
        if self.kind != FlowKind::Control {
            intake.memory.change(Pool::Queued, old, backlog);
        }
    }

    /// Whether its next message has found no memory.
    #[inline]
    pub fn is_waiting(&self) -> bool {
        self.credit.as_ref().is_some_and(|credit| credit.wanted_bytes.is_some())
    }

    /// True if it waits no longer. The memory is then set aside, or others would take it first.
    pub fn try_resume(&mut self, intake: &mut Intake) -> bool {
        let Some(Credit { wanted_bytes: Some(bytes), wants_reassembly, .. }) =
            self.credit.as_deref()
        else {
            return true;
        };
        let bytes = *bytes;
        match wants_reassembly {
            true => self.start_partial(self.next_sequence(), bytes, intake),
            false => self.may_queue(self.next_sequence(), bytes, intake),
        }
    }

    /// Frees a best-effort reassembly that has stopped, and finds fault with a reliable one. True
    /// if a message whose start was handed on has been given up.
    pub fn sweep(&mut self, intake: &mut Intake) -> bool {
        // Its sender has been told to wait, so the silence is no fault of its own.
        if self.is_waiting() {
            self.pending.iter_mut().for_each(|pending| pending.last_arrival = intake.now);
        }
        let Some(pending) = &self.pending else { return false };
        let (waited, had_begun) = (intake.now.since(pending.last_arrival), self.has_begun);
        if !self.kind.is_reliable() {
            if waited > BEST_EFFORT_PATIENCE {
                self.give_up_through(pending.last_sequence(), intake);
            }
        } else if pending.last_sequence() > self.next_sequence()
            && intake.last_loss < pending.since - LOSS_MEMORY
            && intake.now.since(pending.since) >= HOLE_PATIENCE
        {
            self.fault = Some(Fault::Hole);
        } else if waited >= RELIABLE_PATIENCE {
            self.fault = Some(Fault::Stalled);
        }
        had_begun && !self.has_begun
    }

    /// Frees what is held, and counts it. `sent` is there if the sender closed the flow, with
    /// its last sequence if it gave one. A tail that never came is then counted too.
    pub fn close(&mut self, sent: Option<u64>, intake: &mut Intake) -> Ending {
        let last_sequence = self.dedup.newest();
        let pending = self.pending.as_deref();
        let (held, last_held) =
            pending.map_or((0, 0), |it| (it.whole_messages(), it.last_sequence()));
        self.discard_through(u64::MAX, intake);
        self.set_backlog(0, Duration::MAX, intake);
        self.set_latched(0, intake);
        let tail = sent.map_or(0, |sent| sent.max(last_held).saturating_sub(last_sequence));
        // A wrong number must not swamp the totals.
        let counted = held + u64::from(self.has_begun);
        let lost = if tail <= intake.most_messages { tail.saturating_sub(counted) } else { 0 };
        if self.kind != FlowKind::Control {
            intake.ledger.received += held + lost;
            self.drops.count(intake.ledger, DropReason::FlowClosed, held);
            self.drops.count(intake.ledger, DropReason::Lost, lost);
        }
        let missing = if self.kind.is_reliable() && tail > 0 {
            (held + lost).clamp(1, MAX_GAP.into())
        } else {
            0
        };
        let last_report = self.drops.take_report(intake.now);
        Ending { last_sequence, missing: missing as u32, last_report }
    }

    #[inline]
    fn next_sequence(&self) -> u64 {
        self.dedup.newest() + 1
    }

    #[inline]
    fn is_active(&self, intake: &Intake) -> bool {
        self.state.given(intake.connected) == FlowState::Active
    }

    #[inline]
    fn is_out_of_credit(&self) -> bool {
        self.credit.as_ref().is_some_and(|credit| credit.is_spent())
    }

    /// Takes the whole messages that follow directly and pass, and gives their number and cost. The
    /// first that does not is left for the next call, which finds out what is wrong with it.
    #[inline]
    fn extend_run(&mut self, rest: &mut Frames, clocks: Clocks, intake: &mut Intake) -> (u32, u64) {
        let (mut count, mut run_cost, mut ahead) = (0, 0, Frames(rest.0));
        let room = self.credit.as_ref().map_or(u64::MAX, |it| it.limit.saturating_sub(it.received));
        while let Some(Ok(Frame { header, body })) = ahead.next()
            && header.is_whole(self.id, self.codec, self.next_sequence())
            && body.len() <= self.max_message_bytes as usize
            && run_cost < room
            && self.pending.is_none()
            && (!self.kind.is_reliable() || self.checks.turn(0, intake.now) == Turn::Now)
            && self.checks.admit(self.kind, clocks.origin(header), intake.now).is_ok()
        {
            self.dedup.commit(self.next_sequence());
            (count, run_cost, rest.0) = (count + 1, run_cost + cost(body.len()), ahead.0);
        }
        self.credit.iter_mut().for_each(|credit| credit.received += run_cost);
        intake.ledger.received += u64::from(count);
        (count, run_cost)
    }

    /// Whether a best-effort frame is out of line: far ahead, or numbered below an earlier message.
    /// One such frame is taken for wrong. A run of them shows that it is the flow's count that is.
    #[inline]
    fn is_stray(&mut self, sequence: u64, origin: Time, intake: &mut Intake) -> bool {
        let newest = self.dedup.newest();
        let goes_back = (1..newest).contains(&sequence)
            && intake.is_newest
            && origin > self.checks.newest_origin;
        if !goes_back && sequence.saturating_sub(newest) <= LONGEST_JUMP {
            return false;
        }
        let Some(dropped) = self.strays.record(sequence, newest) else { return true };
        // After an outage the jump is right, and what it passes over is counted as lost.
        if goes_back || sequence - newest > intake.most_messages {
            self.discard_through(u64::MAX, intake);
            self.dedup.restart((sequence - 1).saturating_sub(dropped));
            (self.fault, self.has_begun) = (Some(Fault::Renumbered), false);
        }
        false
    }

    /// The verdict on a sequence that is not new, or that a reliable flow cannot take just now.
    #[inline]
    fn screen(&mut self, sequence: u64, intake: &mut Intake) -> Option<Verdict<'static>> {
        match self.dedup.check(sequence) {
            Seen::Fresh if sequence > MAX_SEQUENCE => {
                Some(self.refuse(DropReason::BadSequence, intake))
            }
            Seen::Fresh
                if self.kind.is_reliable()
                    && (!self.is_active(intake) || self.is_out_of_credit()) =>
            {
                Some(self.defer(intake))
            }
            Seen::Fresh => None,
            Seen::Late if !self.kind.is_reliable() => Some(self.reject(DropReason::Late, intake)),
            Seen::Late | Seen::Duplicate => Some(self.reject(DropReason::Duplicate, intake)),
        }
    }

    #[inline]
    fn has_turn(&mut self, sequence: u64, intake: &Intake) -> bool {
        let before = (sequence - self.next_sequence()).saturating_sub(self.has_begun.into());
        let turn = self.checks.turn(before, intake.now);
        if turn == Turn::Flood {
            self.fault = Some(Fault::Flooded);
        }
        turn == Turn::Now
    }

    /// Whether the owner has memory for another reliable message. If the next finds none, the flow
    /// takes nothing until it does.
    #[inline]
    fn may_queue(&mut self, sequence: u64, bytes: u32, intake: &Intake) -> bool {
        let is_next = sequence == self.next_sequence();
        let Some(credit) = &mut self.credit else { return true };
        // What is held ahead is queued unasked once its turn comes.
        let held = self.pending.as_ref().filter(|_| !is_next).map_or(0, |pending| pending.cost());
        let has_room = self.kind == FlowKind::Control
            || intake.memory.can_queue(credit.backlog + held, u64::from(bytes) + held);
        if is_next {
            (credit.wanted_bytes, credit.wants_reassembly) = ((!has_room).then_some(bytes), false);
        }
        has_room && credit.wanted_bytes.is_none()
    }

    /// Moves past a whole message. It may go on if the flow is active, and it is fresh and in rate.
    #[inline]
    fn accept(
        &mut self,
        sequence: u64,
        origin: Time,
        length: usize,
        intake: &mut Intake,
    ) -> Result<(), Verdict<'static>> {
        let skipped = self.advance(sequence, cost(length), intake);
        intake.ledger.received += u64::from(self.kind != FlowKind::Control) + skipped;
        if skipped > 0 {
            self.drops.count(intake.ledger, DropReason::Lost, skipped);
        }
        if !self.is_active(intake) {
            return Err(self.reject(DropReason::NotActive, intake));
        }
        let admitted = self.checks.admit(self.kind, origin, intake.now);
        admitted.map_err(|reason| self.drop_message(reason, origin, intake))
    }

    #[cold]
    fn drop_message(
        &mut self,
        reason: DropReason,
        origin: Time,
        intake: &mut Intake,
    ) -> Verdict<'static> {
        match reason {
            DropReason::FutureOrigin => self.fault = Some(Fault::FutureOrigin),
            DropReason::RateLimited if self.checks.strike() => self.fault = Some(Fault::Flooded),
            _ => {}
        }
        if reason != DropReason::FutureOrigin {
            self.checks.newest_origin = origin;
        }
        let verdict = self.reject(reason, intake);
        match (self.kind, reason) {
            (FlowKind::Command, DropReason::Expired) => {
                Verdict::Ready(Item::ExpiredCommand { origin })
            }
            (FlowKind::Command | FlowKind::BestEffort, _) => verdict,
            _ => Verdict::Ready(Item::Gap { count: 1, reason: GapReason::Expired }),
        }
    }

    /// Gives how many messages it passes over that have not been counted yet.
    #[inline]
    fn advance(&mut self, sequence: u64, cost: u64, intake: &mut Intake) -> u64 {
        if let Some(credit) = &mut self.credit {
            (credit.received, credit.wanted_bytes) = (credit.received + cost, None);
        }
        if self.pending.is_some() {
            self.discard_through(sequence, intake);
        }
        self.dedup.commit(sequence).saturating_sub(std::mem::take(&mut self.has_begun).into())
    }

    /// Counts the best-effort messages up to this one as lost, without waiting for a later one.
    fn give_up_through(&mut self, sequence: u64, intake: &mut Intake) {
        let lost = sequence - self.dedup.newest() - u64::from(self.has_begun);
        self.advance(sequence, 0, intake);
        // Their repairs may still come, and must not be taken for a new numbering.
        self.checks.newest_origin = intake.now;
        intake.ledger.received += lost;
        self.drops.count(intake.ledger, DropReason::Lost, lost);
    }

    fn discard_through(&mut self, sequence: u64, intake: &mut Intake) {
        self.pending.take_if(|pending| {
            pending.remove_through(sequence, &mut intake.memory);
            pending.len() == 0
        });
    }

    fn set_latched(&mut self, bytes: u32, intake: &mut Intake) {
        if let Some(latched) = &mut self.latched_bytes {
            let old = std::mem::replace(latched, bytes);
            intake.memory.change(Pool::Latched, old.into(), bytes.into());
        }
    }

    #[cold]
    fn handle_skip(&mut self, frame: Frame, intake: &mut Intake) -> Verdict<'static> {
        if !self.kind.is_reliable() || frame.header.kind() != Some(Kind::FlowSkip) {
            return self.reject(DropReason::WrongType, intake);
        }
        let skip = Skip::ref_from_bytes(frame.body).ok();
        let Some(skip) = skip.filter(|skip| (1..=MAX_GAP).contains(&skip.count.get())) else {
            return self.refuse(DropReason::MalformedFrame, intake);
        };
        let sequence = skip.first_sequence.get();
        if let Some(verdict) = self.screen(sequence, intake) {
            return verdict;
        }
        let skipped = Skipped {
            count: skip.count.get(),
            reason: GapReason::from_wire(skip.reason),
            abandoned_bytes: (skip.abandoned != 0).then_some(skip.abandoned_bytes.get()),
        };
        if sequence == self.next_sequence() {
            self.skip(sequence, skipped, intake)
        } else {
            self.hold(sequence, Slot::Skip(skipped), intake)
        }
    }

    fn skip(&mut self, first: u64, skipped: Skipped, intake: &mut Intake) -> Verdict<'static> {
        let Skipped { count, reason, abandoned_bytes } = skipped;
        let had_begun = self.has_begun;
        self.advance(first + u64::from(count) - 1, skipped.cost(), intake);
        // Its sender counted it as sent, so it is ours to count as dropped.
        if abandoned_bytes.is_some() && !had_begun {
            intake.ledger.received += 1;
            let has_expired = reason == GapReason::Expired;
            let reason = if has_expired { DropReason::Expired } else { DropReason::Lost };
            self.drops.count(intake.ledger, reason, 1);
        }
        Verdict::Ready(Item::Gap { count: count - u32::from(had_begun), reason })
    }

    /// Keeps a reliable item that came ahead of its turn.
    #[cold]
    fn hold(&mut self, sequence: u64, slot: Slot, intake: &mut Intake) -> Verdict<'static> {
        match self.slot(sequence).map(|held| matches!(held, Slot::Partial(_))) {
            Some(true) => {}
            Some(false) => return self.reject(DropReason::Duplicate, intake),
            None if self.has_room_ahead(0, intake) => {}
            None => return self.defer(intake),
        }
        self.keep(sequence, slot, Pool::Ahead, intake);
        Verdict::Absorbed
    }

    fn slot(&mut self, sequence: u64) -> Option<&mut Slot> {
        self.pending.as_mut()?.get_mut(sequence)
    }

    fn keep(&mut self, sequence: u64, slot: Slot, pool: Pool, intake: &mut Intake) {
        let pending = self.pending.get_or_insert_with(|| Box::new(Pending::new(intake.now)));
        pending.last_arrival = intake.now;
        pending.insert(sequence, slot, pool, &mut intake.memory);
    }

    fn has_room_ahead(&self, bytes: u32, intake: &Intake) -> bool {
        let held = self.pending.as_ref().map_or(0, |pending| pending.cost());
        self.credit.as_ref().is_some_and(|credit| credit.received + held < credit.limit)
            && intake.memory.has_room(Pool::Ahead, bytes.into())
    }

    fn handle_fragment(
        &mut self,
        sequence: u64,
        origin: Time,
        body: &[u8],
        intake: &mut Intake,
    ) -> Verdict<'static> {
        let fragment = Fragment::parse(body)
            .filter(|(fragment, _)| fragment.message_bytes.get() <= self.max_message_bytes);
        let Some((fragment, part)) = fragment else {
            return self.refuse(DropReason::BadLength, intake);
        };
        let message_bytes = fragment.message_bytes.get();
        self.pending.iter_mut().for_each(|pending| pending.last_arrival = intake.now);
        if self.slot(sequence).is_none() {
            if !self.kind.is_reliable() {
                if let Some(reason) = self.make_way(sequence, message_bytes, intake) {
                    return self.reject(reason, intake);
                }
            } else if !self.has_turn(sequence, intake)
                || !self.start_partial(sequence, message_bytes, intake)
            {
                return self.defer(intake);
            }
        }
        let added = match self.slot(sequence) {
            Some(Slot::Partial(partial)) if partial.message_bytes == message_bytes => {
                partial.add(origin, fragment.offset.get() as usize, part)
            }
            Some(Slot::Partial(_)) | None => Added::Inconsistent,
            Some(_) => Added::Duplicate,
        };
        match added {
            Added::New if self.kind.is_reliable() && sequence > self.next_sequence() => {
                Verdict::Absorbed
            }
            Added::New => self.release(sequence, intake),
            Added::Duplicate => self.reject(DropReason::Duplicate, intake),
            Added::Inconsistent => self.refuse(DropReason::BadLength, intake),
        }
    }

    /// Starts a best-effort message, for which older ones may have to go. If it cannot, says why.
    fn make_way(&mut self, sequence: u64, bytes: u32, intake: &mut Intake) -> Option<DropReason> {
        let crowded = self.pending.as_ref().filter(|it| it.len() == MAX_PARTIAL_MESSAGES);
        if let Some(oldest) = crowded.and_then(|pending| pending.first_sequence()) {
            self.give_up_through(oldest.min(sequence), intake);
            if sequence < oldest {
                return Some(DropReason::Late);
            }
        }
        if self.start_partial(sequence, bytes, intake) {
            return None;
        }
        if sequence > self.next_sequence() {
            self.give_up_through(sequence - 1, intake);
        }
        (!self.start_partial(sequence, bytes, intake)).then(|| {
            // It is given up whole, or its other fragments would crowd out the next message.
            self.give_up_through(sequence, intake);
            DropReason::ReassemblyFull
        })
    }

    /// Sets memory aside for all of a message. False if there is none.
    fn start_partial(&mut self, sequence: u64, bytes: u32, intake: &mut Intake) -> bool {
        let (is_next, memory) = (sequence == self.next_sequence(), &intake.memory);
        let can_latch =
            self.latched_bytes.is_none_or(|old| memory.can_latch(old.into(), bytes.into()));
        let (pool, has_room) = match self.kind {
            FlowKind::Command => (Pool::Commands, true),
            FlowKind::BestEffort => (Pool::for_message(bytes), memory.can_queue(0, bytes.into())),
            _ if is_next => (Pool::for_message(bytes), self.may_queue(sequence, bytes, intake)),
            _ => (
                Pool::Ahead,
                self.may_queue(sequence, bytes, intake) && self.has_room_ahead(bytes, intake),
            ),
        };
        let has_room = has_room && can_latch && intake.memory.has_room(pool, bytes.into());
        if let Some(credit) = self.credit.as_mut().filter(|_| is_next) {
            (credit.wanted_bytes, credit.wants_reassembly) = ((!has_room).then_some(bytes), true);
        }
        if has_room {
            self.keep(sequence, Slot::Partial(Partial::new(bytes, self.wants_parts)), pool, intake);
        }
        has_room
    }

    /// Hands on what stands at `sequence`, as far as it can be.
    fn release(&mut self, sequence: u64, intake: &mut Intake) -> Verdict<'static> {
        if matches!(self.slot(sequence), Some(Slot::Partial(partial)) if !partial.is_complete()) {
            return self.release_part(sequence, intake);
        }
        let slot = self.pending.as_mut().and_then(|it| it.remove(sequence, &mut intake.memory));
        let (origin, payload) = match slot {
            None => return Verdict::Absorbed,
            Some(Slot::Skip(skipped)) => return self.skip(sequence, skipped, intake),
            Some(Slot::Whole { origin, payload }) => (origin, payload),
            Some(Slot::Partial(mut partial)) => {
                let bytes = partial.message_bytes;
                self.credit.iter_mut().for_each(|credit| credit.handle_large(bytes));
                if self.has_begun && sequence == self.next_sequence() {
                    self.advance(sequence, cost(bytes as usize), intake);
                    return Verdict::Ready(Item::Part(partial.take(intake.now)));
                }
                self.set_latched(bytes, intake);
                (partial.origin.unwrap_or(Time::NEVER), partial.take(intake.now))
            }
        };
        match self.accept(sequence, origin, payload.len(), intake) {
            Ok(()) => {
                Verdict::Ready(Item::Run(sequence, Run::of_one(origin, Payload::Shared(payload))))
            }
            Err(verdict) => verdict,
        }
    }

    /// Only the next message goes on in parts. One that fails a check is judged when it is whole.
    fn release_part(&mut self, sequence: u64, intake: &mut Intake) -> Verdict<'static> {
        let (is_next, is_active) = (sequence == self.next_sequence(), self.is_active(intake));
        let slot = self.pending.as_mut().and_then(|pending| pending.get_mut(sequence));
        let Some(Slot::Partial(partial)) = slot.filter(|_| is_next) else {
            return Verdict::Absorbed;
        };
        let Some(origin) = partial.origin.filter(|_| partial.has_part(intake.now)) else {
            return Verdict::Absorbed;
        };
        if self.has_begun {
            return Verdict::Ready(Item::Part(partial.take(intake.now)));
        }
        self.has_begun = is_active && self.checks.admit(self.kind, origin, intake.now).is_ok();
        if !self.has_begun {
            partial.is_in_parts = false;
            return Verdict::Absorbed;
        }
        intake.ledger.received += 1;
        let start = Payload::Shared(partial.take(intake.now));
        Verdict::Ready(Item::Run(
            sequence,
            Run::start_of(origin, partial.message_bytes as usize, start),
        ))
    }

    #[cold]
    fn reject(&mut self, reason: DropReason, intake: &mut Intake) -> Verdict<'static> {
        self.drops.count(intake.ledger, reason, 1);
        Verdict::Absorbed
    }

    /// For a frame that would be no better the second time, which ends a reliable flow.
    #[cold]
    fn refuse(&mut self, reason: DropReason, intake: &mut Intake) -> Verdict<'static> {
        let verdict = self.reject(reason, intake);
        if !self.kind.is_reliable() {
            return verdict;
        }
        self.fault = Some(Fault::BadFrame(reason));
        Verdict::Deferred
    }

    #[cold]
    fn defer(&mut self, intake: &mut Intake) -> Verdict<'static> {
        self.drops.count(intake.ledger, DropReason::Deferred, 1);
        Verdict::Deferred
    }
}
