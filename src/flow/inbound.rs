//! The receiving end of one hop: the checks on each frame, and putting messages back in order.

use std::time::Duration;

use bytes::Bytes;
use zerocopy::FromBytes;

use super::budget::Budgets;
use super::clock_doubt::ClockDoubt;
use super::dedup::{DedupWindow, Seen};
use super::pending::{Added, Pending, Skipped, Slot};
use super::rate::RateWindow;
use super::strays::{LONGEST_JUMP, Strays};
use super::{Fault, FlowDrops, FlowKind, FlowState, MAX_GAP, Payload, Ttl, WINDOW_BYTES, cost};
use crate::ledger::{DropReason, Ledger};
use crate::time::Time;
use crate::wire::control::FlowReport;
use crate::wire::datagram::ConnectionId;
use crate::wire::frame::{Codec, FlowId, Fragment, Frame, Kind};
use crate::wire::qos::Qos;
use crate::wire::signal::{GapReason, Skip};

/// How many best-effort messages of one flow may be in reassembly at once.
const MAX_PARTIAL_MESSAGES: usize = 4;
const BEST_EFFORT_PATIENCE: Duration = Duration::from_secs(2);
/// Long, since a low-priority flow may rightly wait for others in the middle of a message.
const RELIABLE_PATIENCE: Duration = Duration::from_secs(60);
/// How long a hole that no lost datagram explains may stay open.
const HOLE_PATIENCE: Duration = Duration::from_secs(2);
/// A sender repeats what was lost before it sends more, and learns of a loss sooner than this.
const LOSS_MEMORY: Duration = Duration::from_secs(15);
/// A sender that is this many messages over the rate loses its flow.
const MOST_EXCESS: u16 = 1000;
/// Rates go by origin time, so that a stalled link is not taken for a burst. This bounds what
/// a sender gains by backdating on a flow with no TTL.
const MAX_BACKDATING: Duration = Duration::from_secs(24 * 3600);
/// Keeps a sequence clear of overflow, however far a peer makes it jump.
const MAX_SEQUENCE: u64 = 1 << 62;

pub struct Inbound {
    pub id: FlowId,
    pub connection: ConnectionId,
    pub state: FlowState,
    /// Whether its connection looks in on it from time to time.
    pub watched: bool,
    codec: Codec,
    pub kind: FlowKind,
    /// A best-effort message over the rate adds 2, and one within it takes 1 away.
    strikes: u16,
    fault: Option<Fault>,
    max_message_bytes: u32,
    ttl: Ttl,
    dedup: DedupWindow,
    newest_origin: Time,
    strays: Strays,
    clock_doubt: Option<Box<ClockDoubt>>,
    rate: RateWindow,
    pending: Option<Box<Pending>>,
    received_cost: u64,
    credit_limit: u64,
    pub drops: FlowDrops,
}

#[derive(Debug)]
pub struct Message<'a> {
    pub sequence: u64,
    /// On the local clock. It errs towards the past.
    pub origin: Time,
    pub payload: Payload<'a>,
}

/// What a flow hands on.
#[derive(Debug)]
pub enum Item<'a> {
    Message(Message<'a>),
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
    pub budgets: Budgets<'a>,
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
            codec,
            kind: FlowKind::of(grant),
            strikes: 0,
            fault: None,
            max_message_bytes: grant.max_message_bytes,
            ttl: Ttl::new(grant.ttl),
            dedup: DedupWindow::default(),
            newest_origin: Time::LONG_AGO,
            strays: Strays::default(),
            clock_doubt: None,
            rate: RateWindow::policing(grant),
            pending: None,
            received_cost: 0,
            credit_limit: WINDOW_BYTES,
            drops: FlowDrops::default(),
        }
    }

    pub fn control(connection: ConnectionId, max_message_bytes: usize) -> Inbound {
        let grant = Qos::reliable().max_message_bytes(max_message_bytes as u32);
        let flow = Inbound::new(FlowId::CONTROL, connection, Codec::Json, &grant);
        Inbound { state: FlowState::Active, kind: FlowKind::Control, ..flow }
    }

    /// Takes the next whole message if it passes every check, and gives its sequence. Any other
    /// frame changes nothing, and is for [`handle_frame`](Inbound::handle_frame).
    #[inline(always)]
    pub fn try_fast_path(&mut self, frame: Frame, origin: Time, now: Time) -> Option<u64> {
        let sequence = self.next_sequence();
        let is_usual = frame.header.is_whole(self.codec, sequence)
            && frame.body.len() <= self.max_message_bytes as usize
            && self.state == FlowState::Active
            && self.pending.is_none()
            && self.strikes == 0
            && self.clock_doubt.is_none()
            && !(self.kind.is_reliable() && self.is_out_of_credit())
            && origin <= now
            && !self.ttl.has_expired(origin, now)
            && self.rate.admit(origin.max(now - MAX_BACKDATING));
        if !is_usual {
            return None;
        }
        self.received_cost += cost(frame.body.len());
        self.dedup.commit(sequence);
        self.newest_origin = origin;
        Some(sequence)
    }

    /// Takes a frame whose channel and epoch are this flow's. `origin` is its time, made local.
    #[inline]
    pub fn handle_frame<'a>(
        &mut self,
        frame: Frame<'a>,
        origin: Time,
        intake: &mut Intake,
    ) -> Verdict<'a> {
        if frame.header.kind() != Some(Kind::FlowData) {
            return self.handle_skip(frame, intake);
        }
        if !frame.header.has_codec(self.codec) {
            return self.refuse(DropReason::WrongCodec, intake);
        }
        if frame.body.len() > self.max_message_bytes as usize {
            return self.refuse(DropReason::BadLength, intake);
        }
        // Judged on arrival, since a wait for fragments would make a wrong origin look right.
        let is_in_future =
            self.kind != FlowKind::Control && self.ttl.is_in_future(origin, intake.now);
        let sequence = frame.header.sequence(self.next_sequence());
        if is_in_future && self.kind == FlowKind::Command {
            self.clock_doubt = Some(Box::new(ClockDoubt::new(origin)));
        } else if sequence > self.dedup.newest() {
            self.clock_doubt.take_if(|doubt| doubt.is_lifted(origin, intake.now));
        }
        let is_unknown = is_in_future || self.clock_doubt.is_some();
        let origin = if is_unknown { Time::NEVER } else { origin.min(intake.now) };
        if !self.kind.is_reliable() && self.is_stray(sequence, origin, intake) {
            let is_ahead = sequence > self.dedup.newest();
            return self
                .reject(if is_ahead { DropReason::BadSequence } else { DropReason::Late }, intake);
        }
        if let Some(verdict) = self.screen(sequence, intake) {
            return verdict;
        }
        // An acknowledged message cannot be dropped, so one that is over the rate is put off.
        let before = sequence.saturating_sub(self.next_sequence());
        if self.kind.is_reliable() && !self.rate.has_had_turn(before, intake.now) {
            let is_early = |before| !self.rate.has_had_turn(before, intake.now);
            if before.checked_sub(MOST_EXCESS.into()).is_some_and(is_early) {
                self.fault = Some(Fault::Flooded);
            }
            return self.defer(intake);
        }
        if frame.header.is_fragment() {
            return self.handle_fragment(sequence, origin, frame.body, intake);
        }
        if self.kind.is_reliable() && sequence > self.next_sequence() {
            let payload = Bytes::copy_from_slice(frame.body);
            return self.hold(sequence, Slot::Whole { origin, payload }, intake);
        }
        self.accept(sequence, origin, Payload::Borrowed(frame.body), intake)
    }

    /// The next of the held items whose turn has come. Call it until it gives none.
    pub fn poll_held(&mut self, intake: &mut Intake) -> Option<Item<'static>> {
        let sequence = self.next_sequence();
        if matches!(self.pending.as_ref()?.get(sequence)?, Slot::Partial(_)) {
            return None;
        }
        match self.release(sequence, intake) {
            Verdict::Ready(item) => Some(item),
            Verdict::Absorbed | Verdict::Deferred => None,
        }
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

    /// How much more the sender could be allowed, with `backlog` of its data not yet consumed.
    pub fn credit_gain(&self, backlog: u64) -> u64 {
        (self.received_cost + WINDOW_BYTES).saturating_sub(backlog + self.credit_limit)
    }

    pub fn raise_credit(&mut self, gain: u64) {
        self.credit_limit += gain;
    }

    pub fn credit_limit(&self) -> u64 {
        self.credit_limit
    }

    pub fn is_out_of_credit(&self) -> bool {
        self.received_cost >= self.credit_limit
    }

    /// Frees a best-effort reassembly that has stopped, and finds fault with a reliable one.
    pub fn sweep(&mut self, intake: &mut Intake) {
        let Some(pending) = &self.pending else { return };
        let waited = intake.now.since(pending.last_arrival);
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
    }

    /// Frees what is held, and counts it. `sent` is there if the sender closed the flow, with
    /// its last sequence if it gave one. A tail that never came is then counted too.
    pub fn close(&mut self, sent: Option<u64>, intake: &mut Intake) -> Ending {
        let last_sequence = self.dedup.newest();
        let pending = self.pending.as_deref();
        let (held, last_held) =
            pending.map_or((0, 0), |it| (it.whole_messages(), it.last_sequence()));
        self.discard_through(u64::MAX, intake);
        intake.budgets.end_overdraft((self.connection, self.id.channel));
        let tail = sent.map_or(0, |sent| sent.max(last_held).saturating_sub(last_sequence));
        // A wrong number must not swamp the totals.
        let lost = if tail <= intake.most_messages { tail.saturating_sub(held) } else { 0 };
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

    /// Whether a best-effort frame is out of line: far ahead, or numbered below an earlier message.
    /// One such frame is taken for wrong. A run of them shows that it is the flow's count that is.
    #[inline]
    fn is_stray(&mut self, sequence: u64, origin: Time, intake: &mut Intake) -> bool {
        let newest = self.dedup.newest();
        let goes_back =
            (1..newest).contains(&sequence) && intake.is_newest && origin > self.newest_origin;
        if !goes_back && sequence.saturating_sub(newest) <= LONGEST_JUMP {
            return false;
        }
        let Some(dropped) = self.strays.record(sequence, newest) else { return true };
        // After an outage the jump is right, and what it passes over is counted as lost.
        if goes_back || sequence - newest > intake.most_messages {
            self.discard_through(u64::MAX, intake);
            self.dedup.restart((sequence - 1).saturating_sub(dropped));
            self.fault = Some(Fault::Renumbered);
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

    /// Moves past a whole message, and hands it on if the flow is active and it is fresh and in rate.
    #[inline]
    fn accept<'a>(
        &mut self,
        sequence: u64,
        origin: Time,
        payload: Payload<'a>,
        intake: &mut Intake,
    ) -> Verdict<'a> {
        let skipped = self.advance(sequence, cost(payload.len()), intake);
        intake.ledger.received += u64::from(self.kind != FlowKind::Control) + skipped;
        if skipped > 0 {
            self.drops.count(intake.ledger, DropReason::Lost, skipped);
        }
        if !self.is_active(intake) {
            return self.reject(DropReason::NotActive, intake);
        }
        if origin == Time::NEVER {
            self.fault = Some(Fault::FutureOrigin);
            let verdict = self.reject(DropReason::FutureOrigin, intake);
            let gap = Item::Gap { count: 1, reason: GapReason::Expired };
            return if self.kind.is_reliable() { Verdict::Ready(gap) } else { verdict };
        }
        self.newest_origin = origin;
        if self.ttl.has_expired(origin, intake.now) {
            let verdict = self.reject(DropReason::Expired, intake);
            return match self.kind {
                FlowKind::BestEffort => verdict,
                FlowKind::Command => Verdict::Ready(Item::ExpiredCommand { origin }),
                _ => Verdict::Ready(Item::Gap { count: 1, reason: GapReason::Expired }),
            };
        }
        let earliest = origin.max(intake.now - MAX_BACKDATING);
        if self.kind.is_reliable() {
            self.rate.admit_in_turn(earliest, intake.now);
        } else if self.rate.admit(earliest) {
            self.strikes = self.strikes.saturating_sub(1);
        } else {
            self.strikes = self.strikes.saturating_add(2);
            if self.strikes >= 2 * MOST_EXCESS {
                self.fault = Some(Fault::Flooded);
            }
            return self.reject(DropReason::RateLimited, intake);
        }
        Verdict::Ready(Item::Message(Message { sequence, origin, payload }))
    }

    #[inline]
    fn advance(&mut self, sequence: u64, cost: u64, intake: &mut Intake) -> u64 {
        self.received_cost += cost;
        if self.pending.is_some() {
            self.discard_through(sequence, intake);
            intake.budgets.end_overdraft((self.connection, self.id.channel));
        }
        self.dedup.commit(sequence)
    }

    /// Counts the best-effort messages up to this one as lost, without waiting for a later one.
    fn give_up_through(&mut self, sequence: u64, intake: &mut Intake) {
        let lost = self.advance(sequence, 0, intake) + 1;
        intake.ledger.received += lost;
        self.drops.count(intake.ledger, DropReason::Lost, lost);
    }

    fn discard_through(&mut self, sequence: u64, intake: &mut Intake) {
        self.pending.take_if(|pending| {
            pending.remove_through(sequence, &mut intake.budgets);
            pending.len() == 0
        });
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
        self.advance(first + u64::from(skipped.count) - 1, skipped.cost(), intake);
        // Its sender counted it as sent, so it is ours to count as dropped.
        if skipped.abandoned_bytes.is_some() {
            intake.ledger.received += 1;
            self.drops.count(intake.ledger, DropReason::Expired, 1);
        }
        Verdict::Ready(Item::Gap { count: skipped.count, reason: skipped.reason })
    }

    /// Keeps a reliable item that came ahead of its turn.
    #[cold]
    fn hold(&mut self, sequence: u64, slot: Slot, intake: &mut Intake) -> Verdict<'static> {
        match self.pending.as_ref().and_then(|pending| pending.get(sequence)) {
            Some(Slot::Partial(_)) if matches!(slot, Slot::Skip(_)) => {}
            Some(_) => return self.reject(DropReason::Duplicate, intake),
            None if self.has_credit_ahead() && intake.budgets.have_room() => {}
            None => return self.defer(intake),
        }
        let pending = self.pending.get_or_insert_with(|| Box::new(Pending::new(intake.now)));
        pending.last_arrival = intake.now;
        pending.insert(sequence, slot, &mut intake.budgets);
        Verdict::Absorbed
    }

    fn has_credit_ahead(&self) -> bool {
        let held = self.pending.as_ref().map_or(0, |pending| pending.cost());
        self.received_cost + held < self.credit_limit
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
        let is_next = sequence == self.next_sequence();
        let is_new = self.pending.as_ref().is_none_or(|pending| pending.get(sequence).is_none());
        if let Some(pending) = &mut self.pending {
            pending.last_arrival = intake.now;
        }
        if self.kind.is_reliable() {
            let has_room = intake.budgets.have_room()
                || (is_next && intake.budgets.overdraw((self.connection, self.id.channel)));
            if !has_room || (is_new && !is_next && !self.has_credit_ahead()) {
                return self.defer(intake);
            }
        } else if !intake.budgets.have_room() {
            self.discard_through(sequence - 1, intake);
            if !intake.budgets.have_room() {
                // It is given up whole, or its other fragments would crowd out the next message.
                self.give_up_through(sequence, intake);
                return self.reject(DropReason::ReassemblyFull, intake);
            }
        } else if let Some(pending) = self.pending.as_ref().filter(|_| is_new)
            && pending.len() == MAX_PARTIAL_MESSAGES
            && let Some((oldest, _)) = pending.first()
        {
            self.give_up_through(oldest.min(sequence), intake);
            if sequence < oldest {
                return self.reject(DropReason::Late, intake);
            }
        }

        let pending = self.pending.get_or_insert_with(|| Box::new(Pending::new(intake.now)));
        if is_new {
            pending.last_arrival = intake.now;
            let slot = Slot::partial(origin, fragment.message_bytes.get() as usize);
            pending.insert(sequence, slot, &mut intake.budgets);
        }
        match pending.add_fragment(sequence, fragment, part, &mut intake.budgets) {
            Added::Complete if is_next || !self.kind.is_reliable() => {
                self.release(sequence, intake)
            }
            Added::Complete | Added::Incomplete => Verdict::Absorbed,
            Added::Duplicate => self.reject(DropReason::Duplicate, intake),
            Added::Inconsistent => self.refuse(DropReason::BadLength, intake),
        }
    }

    fn release(&mut self, sequence: u64, intake: &mut Intake) -> Verdict<'static> {
        let pending = self.pending.as_mut();
        match pending.and_then(|pending| pending.remove(sequence, &mut intake.budgets)) {
            Some(Slot::Whole { origin, payload }) => {
                self.accept(sequence, origin, Payload::Shared(payload), intake)
            }
            Some(Slot::Skip(skipped)) => self.skip(sequence, skipped, intake),
            Some(Slot::Partial(_)) | None => Verdict::Absorbed,
        }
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
