//! Puts a flow's frames back in order, and hands them on as runs.

use std::time::Duration;

use bytes::Bytes;
use zerocopy::FromBytes;

use super::checks::{Checks, Turn};
use super::credit::Credit;
use super::item::{Ending, Intake, Item, Piece, Verdict};
use super::partial::Added;
use super::pending::{Skipped, Slot};
use super::store::{Applicant, Store};
use super::strays::{LONGEST_JUMP, Strays};
use crate::flow::budget::Pool;
use crate::flow::dedup::{DedupWindow, Seen};
use crate::flow::{
    Clocks, Fault, FlowDrops, FlowKind, FlowState, MAX_GAP, Payload, Run, buffers, cost,
    packed_cost,
};
use crate::ledger::DropReason;
use crate::time::Time;
use crate::wire::datagram::ConnectionId;
use crate::wire::frame::{Codec, FlowId, Fragment, Frame, Kind};
use crate::wire::packed::Packed;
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
    dedup: DedupWindow,
    strays: Strays,
    checks: Checks,
    store: Store,
    pub drops: FlowDrops,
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
            dedup: DedupWindow::default(),
            strays: Strays::default(),
            checks: Checks::new(grant),
            store: Store::new(grant, grant.latched && !id.channel.is_to_client()),
            drops: FlowDrops::default(),
        }
    }

    pub fn control(id: FlowId, connection: ConnectionId, max_message_bytes: usize) -> Inbound {
        let grant = Qos::reliable().max_message_bytes(max_message_bytes as u32);
        let flow = Inbound::new(id, connection, Codec::Json, &grant);
        Inbound { state: FlowState::Active, kind: FlowKind::Control, ..flow }
    }

    /// Takes a piece whose channel and epoch are this flow's, and any after it that make a run.
    #[inline]
    pub fn handle<'a>(
        &mut self,
        piece: &mut Piece<'a>,
        clocks: Clocks,
        intake: &mut Intake,
    ) -> Verdict<'a> {
        let had_begun = self.has_begun;
        match self.judge(piece, clocks, intake) {
            // The owner would hold the start of that message until another came.
            Verdict::Absorbed if had_begun && !self.has_begun => {
                Verdict::Ready(Item::Gap { count: 0, reason: GapReason::Interrupted })
            }
            verdict => verdict,
        }
    }

    #[inline]
    fn judge<'a>(
        &mut self,
        piece: &mut Piece<'a>,
        clocks: Clocks,
        intake: &mut Intake,
    ) -> Verdict<'a> {
        let (header, body) = (&piece.header, piece.body);
        if header.kind() != Some(Kind::FlowData) {
            return self.handle_skip(Frame { header, body }, intake);
        }
        if !header.has_codec(self.codec) {
            return self.refuse(DropReason::WrongCodec, intake);
        }
        let sequence = header.sequence(self.next_sequence());
        let is_new = sequence > self.dedup.newest();
        let origin = self.checks.read_origin(self.kind, clocks.origin(header), intake.now, is_new);
        // A repair is stamped afresh, by a clock that may have been corrected since.
        let may_be_repair = header.is_fragment()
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
        if header.is_fragment() {
            return self.handle_fragment(sequence, origin, body, intake);
        }
        let length = body.len();
        if length > self.max_message_bytes as usize {
            return self.refuse(DropReason::BadLength, intake);
        }
        if self.kind.is_reliable() {
            if !self.has_turn(sequence, intake)
                || !self.store.may_queue(self.applicant(sequence, length as u32), intake)
            {
                return self.defer(intake);
            }
            if sequence > self.next_sequence() {
                let payload = Bytes::copy_from_slice(body);
                return self.hold(sequence, Slot::Whole { origin, payload }, intake);
            }
        }
        if let Err(verdict) = self.accept(sequence, origin, length, intake) {
            return verdict;
        }
        let run = match self.extend_run(&mut piece.rest, intake) {
            0 => Run::of_one(origin, Payload::Borrowed(body)),
            more => {
                let packed = &piece.run[..piece.run.len() - piece.rest.0.len()];
                Run::of_packed(origin, packed, 1 + more)
            }
        };
        Verdict::Ready(Item::Run(sequence, run))
    }

    /// The next of the held items whose turn has come. Call it until it gives none.
    pub fn poll_held(&mut self, intake: &mut Intake) -> Option<Item<'static>> {
        let Verdict::Ready(item) = self.release(self.next_sequence(), intake) else { return None };
        Some(item)
    }

    #[inline]
    pub fn is_holding(&self) -> bool {
        self.store.pending.is_some()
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
        self.store.credit.as_deref_mut()
    }

    /// Gives `prefetch` what a reliable flow points to.
    #[inline]
    pub fn prefetch(&self, prefetch: impl Fn(*const u8)) {
        crate::cache::prefetch_value(self.store.credit.as_deref(), prefetch);
    }

    /// Says how much of a reliable flow has not been consumed.
    pub fn set_backlog(&mut self, backlog: u64, round_trip: Duration, intake: &mut Intake) {
        self.store.set_backlog(self.kind, backlog, round_trip, intake);
    }

    /// Sets more memory aside for a latched flow's earlier messages. False if there is none.
    pub fn reserve_latched(&mut self, bytes: u64, intake: &mut Intake) -> bool {
        self.store.reserve_latched(bytes, intake)
    }

    /// Whether its next message has found no memory.
    #[inline]
    pub fn is_waiting(&self) -> bool {
        self.store.is_waiting()
    }

    /// True if it waits no longer. The memory is then set aside, or others would take it first.
    pub fn try_resume(&mut self, intake: &mut Intake) -> bool {
        let Some(Credit { wanted_bytes: Some(bytes), wants_reassembly, .. }) =
            self.store.credit.as_deref()
        else {
            return true;
        };
        let bytes = *bytes;
        match wants_reassembly {
            true => self.start_partial(self.next_sequence(), bytes, intake),
            false => self.store.may_queue(self.applicant(self.next_sequence(), bytes), intake),
        }
    }

    /// Frees a best-effort reassembly that has stopped or expired, and finds fault with a reliable one. True
    /// if a message whose start was handed on has been given up.
    pub fn sweep(&mut self, intake: &mut Intake) -> bool {
        // Its sender has been told to wait, so the silence is no fault of its own.
        if self.is_waiting() {
            self.store.pending.iter_mut().for_each(|pending| pending.last_arrival = intake.now);
        }
        let Some(pending) = &self.store.pending else { return false };
        let (waited, had_begun) = (intake.now.since(pending.last_arrival), self.has_begun);
        if !self.kind.is_reliable() {
            let has_stopped = waited > BEST_EFFORT_PATIENCE;
            let is_void = |origin| has_stopped || self.checks.has_expired(origin, intake.now);
            if let Some(sequence) = pending.last_partial(is_void) {
                self.give_up_through(sequence, intake);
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
        let pending = self.store.pending.as_deref();
        let (held, last_held) =
            pending.map_or((0, 0), |it| (it.whole_messages(), it.last_sequence()));
        self.store.discard_through(u64::MAX, intake);
        self.set_backlog(0, Duration::MAX, intake);
        self.store.release_latched(intake);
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
        Ending {
            last_sequence,
            missing: missing as u32,
            last_report,
            drops: [self.drops.own(), self.drops.at_peer()],
        }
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
    fn applicant(&self, sequence: u64, bytes: u32) -> Applicant {
        Applicant { kind: self.kind, bytes, is_next: sequence == self.next_sequence() }
    }

    /// Takes the messages that pass as the last one did, and gives their number. The first that
    /// does not is left for the next call, which finds out what is wrong with it.
    #[inline(always)]
    fn extend_run(&mut self, rest: &mut Packed, intake: &mut Intake) -> u32 {
        if rest.0.is_empty() || self.is_holding() || self.kind == FlowKind::Control {
            return 0;
        }
        let (credit, mut spent) = (self.store.credit_left(), 0);
        let (packed, count) = rest.split_while(|length| {
            let has_credit = spent < credit;
            spent += cost(length);
            has_credit
                && length <= self.max_message_bytes as usize
                && self.checks.admit_another(self.kind, intake.now)
        });
        self.dedup.commit_next(count);
        self.store.spend_credit(packed_cost(packed, count));
        intake.ledger.received += u64::from(count);
        count
    }

    /// Whether a best-effort frame is out of line: far ahead, or numbered below an earlier message.
    /// One such frame is taken for wrong. A run of them shows that it is the flow's count that is.
    #[inline]
    fn is_stray(&mut self, sequence: u64, origin: Time, intake: &mut Intake) -> bool {
        let newest = self.dedup.newest();
        let goes_back = (1..newest).contains(&sequence)
            && intake.is_newest
            && origin > self.checks.newest_origin;
        // A few lost datagrams of runs can hold more than the longest jump.
        let has_lost_since = intake.last_loss > self.checks.newest_origin;
        let longest = LONGEST_JUMP + if has_lost_since { intake.most_last_lost } else { 0 };
        if !goes_back && sequence.saturating_sub(newest) <= longest {
            return false;
        }
        let Some(dropped) = self.strays.record(sequence, newest) else { return true };
        // After an outage the jump is right, and what it passes over is counted as lost.
        if goes_back || sequence - newest > intake.most_messages {
            self.store.discard_through(u64::MAX, intake);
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
                    && (!self.is_active(intake) || self.store.credit_left() == 0) =>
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
        self.store.spend_credit(cost);
        self.store.discard_through(sequence, intake);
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
        match self.store.slot(sequence).map(|held| matches!(held, Slot::Partial(_))) {
            Some(true) => {}
            Some(false) => return self.reject(DropReason::Duplicate, intake),
            None if self.store.has_room_ahead(0, intake) => {}
            None => return self.defer(intake),
        }
        self.store.keep(sequence, slot, Pool::Ahead, intake);
        Verdict::Absorbed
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
        self.store.pending.iter_mut().for_each(|pending| pending.last_arrival = intake.now);
        if self.store.slot(sequence).is_none() {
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
        let added = match self.store.slot(sequence) {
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
        let crowded = self.store.pending.as_ref().filter(|it| it.len() == MAX_PARTIAL_MESSAGES);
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

    fn start_partial(&mut self, sequence: u64, bytes: u32, intake: &mut Intake) -> bool {
        self.store.start_partial(
            sequence,
            self.applicant(sequence, bytes),
            self.wants_parts,
            intake,
        )
    }

    /// Hands on what stands at `sequence`, as far as it can be.
    fn release(&mut self, sequence: u64, intake: &mut Intake) -> Verdict<'static> {
        if matches!(self.store.slot(sequence), Some(Slot::Partial(partial)) if !partial.is_complete())
        {
            return self.release_part(sequence, intake);
        }
        let slot =
            self.store.pending.as_mut().and_then(|it| it.remove(sequence, &mut intake.memory));
        let (origin, payload) = match slot {
            None => return Verdict::Absorbed,
            Some(Slot::Skip(skipped)) => return self.skip(sequence, skipped, intake),
            Some(Slot::Whole { origin, payload }) => (origin, payload),
            Some(Slot::Partial(mut partial)) => {
                let bytes = partial.message_bytes;
                self.store.credit.iter_mut().for_each(|credit| credit.handle_large(bytes));
                if self.has_begun && sequence == self.next_sequence() {
                    self.advance(sequence, cost(bytes as usize), intake);
                    return Verdict::Ready(Item::Part(buffers::share(partial.take(intake.now))));
                }
                self.store.set_latched(bytes, intake);
                // A hub passes most large messages on in parts, and has a budget for the rest.
                let share =
                    if self.id.channel.is_to_client() { buffers::share } else { Bytes::from };
                (partial.origin.unwrap_or(Time::NEVER), share(partial.take(intake.now)))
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
        let slot = self.store.pending.as_mut().and_then(|pending| pending.get_mut(sequence));
        let Some(Slot::Partial(partial)) = slot.filter(|_| is_next) else {
            return Verdict::Absorbed;
        };
        let Some(origin) = partial.origin.filter(|_| partial.has_part(intake.now)) else {
            return Verdict::Absorbed;
        };
        if self.has_begun {
            return Verdict::Ready(Item::Part(buffers::share(partial.take(intake.now))));
        }
        self.has_begun = is_active && self.checks.admit(self.kind, origin, intake.now).is_ok();
        if !self.has_begun {
            partial.is_in_parts = false;
            return Verdict::Absorbed;
        }
        intake.ledger.received += 1;
        let start = Payload::Shared(buffers::share(partial.take(intake.now)));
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
