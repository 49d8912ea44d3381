//! The log of a reliable flow: what waits, what is in flight, and what must go again.

use std::collections::VecDeque;

use super::drops::Tally;
use super::queue::MessageQueue;
use super::rate::RateWindow;
use super::{Body, MAX_GAP, Payload, Piece, Span, Times, Ttl, WINDOW_BYTES, cost};
use crate::ledger::DropReason;
use crate::time::Time;
use crate::wire::frame::MAX_BODY_BYTES;
use crate::wire::qos::Qos;
use crate::wire::signal::{GapReason, Skip};

/// With [`MAX_GAP`], it keeps the sequences in flight less than 2^31 apart.
const MAX_SEQUENCE_SPREAD: u64 = 1 << 30;

#[derive(Clone, Copy, PartialEq)]
enum Content {
    Message,
    /// A message that was sent, and expired before all of it was acknowledged.
    Abandoned,
    Gap(u32, GapReason),
    /// An expired message that the next entry's gap includes.
    Merged,
}

struct Entry {
    /// Given when it is first sent, so that until then it can be dropped or moved to a new flow.
    sequence: u64,
    origin: Time,
    arrived: Time,
    content: Content,
    /// Each part is in exactly one datagram record or in the resend queue.
    unacknowledged_parts: u32,
}

/// How a reliable flow's receiver is getting on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    pub messages: u64,
    pub bytes: u64,
    /// The last acknowledgement, or when there was first something to acknowledge.
    pub at: Time,
}

/// What a flow that ended passes to its successor.
pub enum Leftover<'a> {
    Message(Time, Payload<'a>),
    Gap(u32, GapReason),
}

pub struct Log {
    entries: MessageQueue<Entry>,
    /// Positions count entries from the start of the flow.
    first_position: u64,
    next_position: u64,
    next_offset: u32,
    resend: VecDeque<Span>,
    pub last_sequence: u64,
    credit_used: u64,
    credit_limit: u64,
    /// The receiver's limit, which what was queued before the grant could otherwise exceed.
    rate: Option<Box<RateWindow>>,
    pub progress: Progress,
}

impl Log {
    pub fn new(grant: &Qos) -> Log {
        Log {
            entries: MessageQueue::default(),
            first_position: 0,
            next_position: 0,
            next_offset: 0,
            resend: VecDeque::new(),
            last_sequence: 0,
            credit_used: 0,
            credit_limit: WINDOW_BYTES,
            rate: grant.max_rate_hz.map(|_| Box::new(RateWindow::policing(grant))),
            progress: Progress::default(),
        }
    }

    #[inline(always)]
    pub fn push(&mut self, times: Times, payload: &Payload) {
        self.append(times.arrived, times.origin, Content::Message, payload);
    }

    pub fn push_gap(&mut self, now: Time, mut count: u32, reason: GapReason) {
        if self.end_position() > self.next_position
            && let Some(Entry { content: Content::Gap(last, same), .. }) =
                self.entries.last_label_mut()
            && *same == reason
        {
            let added = count.min(MAX_GAP - *last);
            *last += added;
            count -= added;
        }
        debug_assert!(count <= MAX_GAP);
        if count > 0 {
            self.append(now, now, Content::Gap(count, reason), &Payload::Borrowed(&[]));
        }
    }

    #[inline(always)]
    fn append(&mut self, now: Time, origin: Time, content: Content, payload: &Payload) {
        if self.entries.is_empty() {
            self.progress.at = now;
        }
        self.entries.push(
            Entry { sequence: 0, origin, arrived: now, content, unacknowledged_parts: 0 },
            payload,
        );
    }

    #[inline]
    pub fn cost(&self) -> u64 {
        self.entries.cost()
    }

    /// Everything before this position has reached the receiver.
    pub fn confirmed_position(&self) -> u64 {
        self.first_position
    }

    pub fn end_position(&self) -> u64 {
        self.first_position + self.entries.len() as u64
    }

    pub fn raise_credit(&mut self, limit: u64) {
        self.credit_limit = self.credit_limit.max(limit);
    }

    pub fn trim(&mut self) {
        self.entries.trim();
        self.resend.shrink_to_fit();
    }

    /// Writes one piece, resends first. False if there is none, or no credit for it.
    #[inline]
    pub(super) fn emit(
        &mut self,
        now: Time,
        ttl: Ttl,
        tally: &mut Tally,
        write: impl FnOnce(&Piece),
    ) -> bool {
        let position = self.next_position;
        let next = self.entries.get_mut((position - self.first_position) as usize);
        let Some((entry, bytes)) = next.filter(|(entry, bytes)| {
            self.resend.is_empty()
                && self.rate.is_none()
                && self.credit_used < self.credit_limit
                && entry.content == Content::Message
                && bytes.len() <= MAX_BODY_BYTES
                && !ttl.has_expired(entry.origin, now)
        }) else {
            return self.emit_unusual(now, ttl, tally, write);
        };
        self.next_position += 1;
        self.last_sequence += 1;
        self.credit_used += cost(bytes.len());
        (entry.sequence, entry.unacknowledged_parts) = (self.last_sequence, 1);
        write(&Piece {
            sequence: entry.sequence,
            origin: entry.origin,
            arrived: Some(entry.arrived),
            body: Body::Whole(bytes),
            span: Some(Span { position, count: 1, offset: 0 }),
        });
        true
    }

    /// A resend, a fragment, a gap or something that has expired.
    #[inline(never)]
    fn emit_unusual(
        &mut self,
        now: Time,
        ttl: Ttl,
        tally: &mut Tally,
        write: impl FnOnce(&Piece),
    ) -> bool {
        let resent = self.next_resend();
        if resent.is_none() && self.next_offset == 0 && !self.start_next(now, ttl, tally) {
            return false;
        }
        let (position, offset) = resent.unwrap_or((self.next_position, self.next_offset));
        let (entry, bytes) = self.entry(position);
        if entry.content == Content::Message && ttl.has_expired(entry.origin, now) {
            entry.content = Content::Abandoned;
        }
        let skip = |count: u32, reason: GapReason, abandoned: Option<usize>| {
            let skip = Skip {
                first_sequence: entry.sequence.into(),
                count: count.into(),
                abandoned_bytes: (abandoned.unwrap_or(0) as u32).into(),
                abandoned: abandoned.is_some().into(),
                reason: reason as u8,
            };
            (Body::Skip(skip), None)
        };
        let (body, following) = match entry.content {
            Content::Message => Body::part_of(bytes, offset),
            Content::Abandoned => skip(1, GapReason::Expired, Some(bytes.len())),
            Content::Gap(count, reason) => skip(count, reason, None),
            Content::Merged => unreachable!("a merged entry is passed over and never sent"),
        };
        let span = Some(Span { position, count: 1, offset });
        let is_first = resent.is_none() && offset == 0 && entry.content == Content::Message;
        let arrived = is_first.then_some(entry.arrived);
        write(&Piece { sequence: entry.sequence, origin: entry.origin, arrived, body, span });
        if resent.is_none() {
            entry.unacknowledged_parts += 1;
            self.next_offset = following.unwrap_or(0);
            self.next_position += u64::from(following.is_none());
        }
        true
    }

    #[inline]
    fn entry(&mut self, position: u64) -> (&mut Entry, &[u8]) {
        let index = (position - self.first_position) as usize;
        self.entries.get_mut(index).expect("an entry stays until all its parts are acknowledged")
    }

    #[inline]
    fn next_resend(&mut self) -> Option<(u64, u32)> {
        let span = self.resend.front_mut()?;
        let part = (span.position, span.offset);
        span.position += 1;
        span.count -= 1;
        if span.count == 0 {
            self.resend.pop_front();
        }
        Some(part)
    }

    /// Gives the next unsent entry its sequence and its credit.
    #[inline]
    fn start_next(&mut self, now: Time, ttl: Ttl, tally: &mut Tally) -> bool {
        self.expire_unsent(now, ttl, tally);
        let oldest = self.entries.label(0).map_or(0, |entry| entry.sequence);
        let too_spread = oldest > 0 && self.last_sequence - oldest > MAX_SEQUENCE_SPREAD;
        if self.next_position == self.end_position()
            || self.credit_used >= self.credit_limit
            || too_spread
        {
            return false;
        }
        let next = self.entries.label((self.next_position - self.first_position) as usize);
        if let Some(Entry { content: Content::Message, origin, .. }) = next
            && self.rate.as_mut().is_some_and(|rate| !rate.admit_in_turn(*origin, now))
        {
            return false;
        }
        let sequence = self.last_sequence + 1;
        let (entry, bytes) = self.entry(self.next_position);
        entry.sequence = sequence;
        let (sequences, used) = match entry.content {
            Content::Gap(count, _) => (count.into(), cost(0)),
            _ => (1, cost(bytes.len())),
        };
        self.last_sequence += sequences;
        self.credit_used += used;
        true
    }

    /// Turns the expired messages at the head of the unsent ones into one gap.
    #[inline]
    pub(super) fn expire_unsent(&mut self, now: Time, ttl: Ttl, tally: &mut Tally) {
        let is_stale = |log: &Log, position: u64| {
            log.entries.label((position - log.first_position) as usize).is_some_and(|entry| {
                entry.content == Content::Message && ttl.has_expired(entry.origin, now)
            })
        };
        if self.next_offset > 0 || self.next_position == self.end_position() {
            return;
        }
        if is_stale(self, self.next_position) {
            self.entry(self.next_position).0.content = Content::Gap(1, GapReason::Expired);
            tally.count(DropReason::Expired, 1);
        }
        while let Content::Gap(count @ ..MAX_GAP, GapReason::Expired) =
            self.entry(self.next_position).0.content
            && is_stale(self, self.next_position + 1)
        {
            self.entry(self.next_position).0.content = Content::Merged;
            self.next_position += 1;
            self.entry(self.next_position).0.content = Content::Gap(count + 1, GapReason::Expired);
            tally.count(DropReason::Expired, 1);
            self.drop_confirmed();
        }
    }

    pub fn handle_acknowledged(&mut self, now: Time, span: Span) {
        for position in span.position..span.position + u64::from(span.count) {
            let (entry, bytes) = self.entry(position);
            entry.unacknowledged_parts -= 1;
            self.progress.bytes += cost(bytes.len().min(MAX_BODY_BYTES));
        }
        self.progress.at = now;
        self.drop_confirmed();
    }

    pub fn handle_lost(&mut self, span: Span) {
        self.resend.push_back(span);
    }

    fn drop_confirmed(&mut self) {
        while self.first_position < self.next_position
            && self.entries.label(0).is_some_and(|entry| entry.unacknowledged_parts == 0)
        {
            self.entries.pop();
            self.first_position += 1;
            self.progress.messages += 1;
        }
        // Many flows carry one latched value and then rest.
        if self.first_position == 1 {
            self.entries.trim();
        }
    }

    pub fn unsent_messages(&self) -> u64 {
        let unsent = |entry: &&Entry| entry.sequence == 0 && entry.content == Content::Message;
        self.entries.labels().filter(unsent).count() as u64
    }

    /// Hands on whatever is known not to have arrived. A message that may have arrived becomes a
    /// gap, never a duplicate; their number is returned. `received_through` removes the doubt.
    pub(super) fn undelivered(
        &self,
        received_through: Option<u64>,
        tally: &mut Tally,
        mut keep: impl FnMut(Leftover, &mut Tally),
    ) -> u64 {
        let mut in_doubt = 0;
        for index in 0..self.entries.len() {
            let Some((entry, payload)) = self.entries.get(index) else { break };
            let wholly_sent = self.first_position + (index as u64) < self.next_position;
            match (entry.content, received_through) {
                (Content::Merged, _) => {}
                (_, Some(last)) if wholly_sent && entry.sequence <= last => {}
                (Content::Gap(count, reason), _) => keep(Leftover::Gap(count, reason), tally),
                (Content::Abandoned, _) => keep(Leftover::Gap(1, GapReason::Expired), tally),
                (Content::Message, None) if wholly_sent => {
                    in_doubt += 1;
                    keep(Leftover::Gap(1, GapReason::Interrupted), tally);
                }
                (Content::Message, _) => {
                    tally.ledger.copied += u64::from(entry.sequence > 0);
                    keep(Leftover::Message(entry.origin, payload), tally);
                }
            }
        }
        in_doubt
    }
}
