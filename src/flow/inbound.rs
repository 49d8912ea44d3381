//! The FlowContext of a Sub: the checks on each frame, and putting messages back in order.

use std::time::Duration;

use bytes::Bytes;
use zerocopy::FromBytes;

use super::budget::Budgets;
use super::dedup::{DedupWindow, Seen};
use super::pending::{Added, Pending, Skipped, Slot};
use super::rate::RateWindow;
use super::{FlowState, Payload, Ttl, WINDOW_BYTES, cost};
use crate::ledger::{DropReason, FlowDrops, Ledger};
use crate::time::Time;
use crate::wire::datagram::ConnectionId;
use crate::wire::frame::{Codec, FlowId, Fragment, Frame, Kind};
use crate::wire::qos::Qos;
use crate::wire::signal::{GapReason, Skip};

/// How many best-effort messages of one flow may be in reassembly at once.
const MAX_PARTIAL_MESSAGES: usize = 4;
const BEST_EFFORT_PATIENCE: Duration = Duration::from_secs(2);
/// Long, since a low-priority flow may rightly wait for others in the middle of a message.
const RELIABLE_PATIENCE: Duration = Duration::from_secs(60);
/// A message over the rate adds 2 and one within it takes 1 away.
const MAX_STRIKES: u16 = 2000;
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
    /// Whether an expired message is handed on as a gap.
    pub reports_expiry: bool,
    codec: Codec,
    reliable: bool,
    strikes: u16,
    max_message_bytes: u32,
    ttl: Ttl,
    dedup: DedupWindow,
    rate: RateWindow,
    pending: Option<Box<Pending>>,
    received_cost: u64,
    credit_limit: u64,
    pub drops: FlowDrops,
}

/// What a flow hands on.
#[derive(Debug)]
pub enum Item<'a> {
    /// `origin` is on the local clock, and errs towards the past.
    Message {
        sequence: u64,
        origin: Time,
        payload: Payload<'a>,
    },
    Gap {
        count: u32,
        reason: GapReason,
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
    pub ledger: &'a mut Ledger,
    pub budgets: Budgets<'a>,
}

impl Inbound {
    pub fn new(id: FlowId, connection: ConnectionId, codec: Codec, grant: &Qos) -> Inbound {
        Inbound {
            id,
            connection,
            state: FlowState::Negotiating,
            watched: false,
            reports_expiry: grant.is_reliable(),
            codec,
            reliable: grant.is_reliable(),
            strikes: 0,
            max_message_bytes: grant.max_message_bytes,
            ttl: Ttl::new(grant.ttl),
            dedup: DedupWindow::default(),
            rate: RateWindow::policing(grant),
            pending: None,
            received_cost: 0,
            credit_limit: WINDOW_BYTES,
            drops: FlowDrops::default(),
        }
    }

    /// Takes the next whole message if it passes every check, and gives its sequence. Any other
    /// frame changes nothing, and is for [`handle_frame`](Inbound::handle_frame).
    #[inline(always)]
    pub fn take_plain(&mut self, frame: Frame, origin: Time, now: Time) -> Option<u64> {
        let sequence = self.next_sequence();
        let is_plain = frame.header.is_whole(self.codec, sequence)
            && frame.body.len() <= self.max_message_bytes as usize
            && self.state == FlowState::Active
            && self.pending.is_none()
            && self.strikes == 0
            && !(self.reliable && self.is_out_of_credit())
            && !self.ttl.has_expired(origin, now)
            && self.rate.admit(origin.max(now - MAX_BACKDATING));
        is_plain.then(|| {
            self.received_cost += cost(frame.body.len());
            self.dedup.commit(sequence);
            sequence
        })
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
            return self.reject(DropReason::WrongCodec, intake);
        }
        if frame.body.len() > self.max_message_bytes as usize {
            return self.reject(DropReason::BadLength, intake);
        }
        let sequence = frame.header.sequence(self.next_sequence());
        if let Some(verdict) = self.screen(sequence, intake) {
            return verdict;
        }
        if frame.header.is_fragment() {
            return self.handle_fragment(sequence, origin, frame.body, intake);
        }
        if self.reliable && sequence > self.next_sequence() {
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

    /// Whether its sender keeps going over the granted rate.
    #[inline]
    pub fn is_flooded(&self) -> bool {
        self.strikes >= MAX_STRIKES
    }

    pub fn is_reliable(&self) -> bool {
        self.reliable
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

    /// Frees a best-effort reassembly that has stopped. False if a reliable one has.
    pub fn sweep(&mut self, intake: &mut Intake) -> bool {
        let Some(pending) = &self.pending else { return true };
        let waited = intake.now.since(pending.last_arrival);
        if !self.reliable && waited > BEST_EFFORT_PATIENCE {
            self.discard_through(u64::MAX, intake);
        }
        !self.reliable || waited < RELIABLE_PATIENCE
    }

    /// Frees what is held. With the sender's last sequence, a lost tail is counted too.
    pub fn close(&mut self, final_sequence: Option<u64>, intake: &mut Intake) {
        self.discard_through(u64::MAX, intake);
        intake.budgets.end_overdraft((self.connection, self.id.channel));
        let tail = final_sequence.map_or(0, |last| last.saturating_sub(self.dedup.newest()));
        if !self.reliable && tail <= u32::MAX.into() {
            intake.ledger.received += tail;
            self.drops.count(intake.ledger, DropReason::Lost, tail);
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

    /// The verdict on a sequence that is not new, or that a reliable flow cannot take just now.
    #[inline]
    fn screen(&mut self, sequence: u64, intake: &mut Intake) -> Option<Verdict<'static>> {
        match self.dedup.check(sequence) {
            Seen::Fresh if sequence > MAX_SEQUENCE => {
                Some(self.reject(DropReason::MalformedFrame, intake))
            }
            Seen::Fresh
                if self.reliable && (!self.is_active(intake) || self.is_out_of_credit()) =>
            {
                Some(self.defer(intake))
            }
            Seen::Fresh => None,
            Seen::Late if !self.reliable => Some(self.reject(DropReason::Late, intake)),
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
        intake.ledger.received += 1 + skipped;
        if skipped > 0 {
            self.drops.count(intake.ledger, DropReason::Lost, skipped);
        }
        if !self.is_active(intake) {
            return self.reject(DropReason::NotActive, intake);
        }
        if self.ttl.has_expired(origin, intake.now) {
            let verdict = self.reject(DropReason::Expired, intake);
            let gap = Item::Gap { count: 1, reason: GapReason::Expired };
            return if self.reports_expiry { Verdict::Ready(gap) } else { verdict };
        }
        // A reliable publish call waits for the rate, so its turn may have come after its origin.
        let turn = if self.reliable { self.rate.next_admission().min(intake.now) } else { origin };
        if self.rate.admit(origin.max(turn).max(intake.now - MAX_BACKDATING)) {
            self.strikes = self.strikes.saturating_sub(1);
        } else {
            self.strikes = self.strikes.saturating_add(2);
            // A reliable message has been acknowledged, so only closing the flow can refuse it.
            if !self.reliable {
                return self.reject(DropReason::RateLimited, intake);
            }
        }
        Verdict::Ready(Item::Message { sequence, origin, payload })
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

    fn discard_through(&mut self, sequence: u64, intake: &mut Intake) {
        self.pending.take_if(|pending| {
            pending.remove_through(sequence, &mut intake.budgets);
            pending.len() == 0
        });
    }

    #[cold]
    fn handle_skip(&mut self, frame: Frame, intake: &mut Intake) -> Verdict<'static> {
        if !self.reliable || frame.header.kind() != Some(Kind::FlowSkip) {
            return self.reject(DropReason::WrongType, intake);
        }
        let skip = Skip::ref_from_bytes(frame.body).ok().filter(|skip| skip.count.get() > 0);
        let Some(skip) = skip else { return self.reject(DropReason::MalformedFrame, intake) };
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
        let pending = self.pending.get_or_insert_default();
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
            return self.reject(DropReason::BadLength, intake);
        };
        let place = (fragment.message_bytes.get() as usize, fragment.offset.get() as usize);
        let is_next = sequence == self.next_sequence();
        let is_new = self.pending.as_ref().is_none_or(|pending| pending.get(sequence).is_none());
        if let Some(pending) = &mut self.pending {
            pending.last_arrival = intake.now;
        }
        if self.reliable {
            let has_room = intake.budgets.have_room()
                || (is_next && intake.budgets.overdraw((self.connection, self.id.channel)));
            if !has_room || (is_new && !is_next && !self.has_credit_ahead()) {
                return self.defer(intake);
            }
        } else if !intake.budgets.have_room() {
            self.discard_through(sequence - 1, intake);
            if !intake.budgets.have_room() {
                // It is given up whole, or its other fragments would crowd out the next message.
                let lost = self.advance(sequence, 0, intake) + 1;
                intake.ledger.received += lost;
                self.drops.count(intake.ledger, DropReason::Lost, lost);
                return self.reject(DropReason::ReassemblyFull, intake);
            }
        }

        let pending = self.pending.get_or_insert_default();
        if is_new {
            let oldest = pending.first().map(|first| first.0);
            if let Some(oldest) = oldest.filter(|_| !self.reliable)
                && pending.len() == MAX_PARTIAL_MESSAGES
            {
                pending.remove(oldest, &mut intake.budgets);
            }
            pending.last_arrival = intake.now;
            pending.insert(sequence, Slot::partial(origin, place.0), &mut intake.budgets);
        }
        match pending.add_fragment(sequence, place, part, &mut intake.budgets) {
            Added::Complete if is_next || !self.reliable => self.release(sequence, intake),
            Added::Complete | Added::Incomplete => Verdict::Absorbed,
            Added::Duplicate => self.reject(DropReason::Duplicate, intake),
            Added::Inconsistent => self.reject(DropReason::BadLength, intake),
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

    #[cold]
    fn defer(&mut self, intake: &mut Intake) -> Verdict<'static> {
        self.drops.count(intake.ledger, DropReason::Deferred, 1);
        Verdict::Deferred
    }
}
