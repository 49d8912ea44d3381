//! One receiver's place in a flow's log: what it is sent next, and what it has to go without.

use std::ops::Range;
use std::time::Duration;

use super::backlog::Backlog;
use super::sequencer::{Progress, Sequencer};
use super::unconfirmed::{Extent, Span};
use super::{Tail, Writer};
use crate::cache::prefetch_value;
use crate::flow::rate::Downsampler;
use crate::flow::{Body, FlowDrops, FlowKind, Latched, Logs, MOST_WINDOW_BYTES, Run, cost};
use crate::ledger::{DropReason, Ledger};
use crate::time::Time;
use crate::wire::frame::FRAGMENT_BYTES;
use crate::wire::qos::Qos;
use crate::wire::signal::{GapReason, Skip};

/// How much of a best-effort flow may wait ahead of its newest message.
pub const BEST_EFFORT_BYTES: u64 = 4 << 20;
/// A pause ends with the next credit, or after this in case that has overtaken the request.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

pub struct Cursor {
    /// The first entry that has been neither begun nor dropped.
    next: u64,
    /// The entries before it may be repeats, which its receiver could not recognise.
    fresh_from: u64,
    sequencer: Sequencer,
    /// The message whose fragments are being sent, and how much of it has gone.
    open: Option<(u64, u32)>,
    backlog: Backlog,
}

/// Why a cursor has stopped writing.
#[derive(Clone, Copy, PartialEq)]
pub enum Stop {
    /// It has nothing that may go now.
    Idle,
    /// The writer has no more room.
    Full,
    /// Its next message needs fragments, and waits for [`open`](Cursor::open).
    Large { bytes: u32, is_complete: bool },
    /// It has come to the end of such a message.
    Finished,
}

impl Cursor {
    /// With a log of its own.
    pub fn new(grant: &Qos) -> Cursor {
        Cursor {
            next: 0,
            fresh_from: 0,
            sequencer: Sequencer::new(grant),
            open: None,
            backlog: Backlog::default(),
        }
    }

    /// Makes a new cursor read a shared log from `index` on, which must leave room for latched messages.
    pub fn share(&mut self, log: u32, index: u64, downsample_hz: Option<f64>) {
        debug_assert!(index > 0 && self.next == 0);
        (self.next, self.backlog) = (index, Backlog::sharing(log, index));
        self.sequencer.downsampler = downsample_hz.map(|rate| Box::new(Downsampler::new(rate)));
    }

    /// Puts messages before all that it will read of a shared log. It must not have read any yet.
    pub fn prepend(&mut self, arrived: Time, latched: &Latched) {
        self.next -= latched.count();
        (self.next..)
            .zip(latched.runs())
            .for_each(|(index, run)| self.push_at(index, arrived, &run));
    }

    /// Gives sequence 1 this position.
    pub fn start_at(&mut self, position: u64) {
        self.sequencer.reliable.iter_mut().for_each(|it| it.position = position);
    }

    /// A best-effort flow has no positions, and counts as if it had always just begun.
    pub fn position_of(&self, sequence: u64) -> u64 {
        self.sequencer.reliable.as_ref().map_or(1, |it| it.position + sequence - 1)
    }

    /// Makes a gap of its first entries.
    pub fn skip(&mut self, count: u64) {
        self.fresh_from = self.next + count;
    }

    /// Goes on where another cursor stopped, ahead of all that it has. It must not have read any yet.
    pub fn resume(&mut self, Tail { position, mut log, .. }: Tail) {
        self.start_at(position);
        if !log.is_empty() {
            log.renumber(self.next.max(log.len()));
            self.next = log.end() - log.len();
            self.backlog.prepend(log);
        }
    }

    /// Keeps each message until [`confirm`](Cursor::confirm), and not only until it is acknowledged.
    pub fn keep_until_confirmed(&mut self) {
        if self.sequencer.reliable.is_some() {
            self.sequencer.unconfirmed.get_or_insert_default().kept_from.get_or_insert(1);
        }
    }

    pub fn keeps_until_confirmed(&self) -> bool {
        self.sequencer.unconfirmed.as_ref().is_some_and(|it| it.kept_from.is_some())
    }

    /// Lets go of what it keeps, up to and with this position.
    pub fn confirm(&mut self, position: u64) {
        let count = position.saturating_sub(self.position_of(0)).min(self.last_sequence());
        if let Some(unconfirmed) = &mut self.sequencer.unconfirmed {
            unconfirmed.kept_from.iter_mut().for_each(|from| *from = (*from).max(count + 1));
            unconfirmed.forget_before(0);
        }
    }

    /// The first position that has not been confirmed.
    pub fn unconfirmed_from(&self) -> u64 {
        let oldest = self.sequencer.oldest().map_or(self.last_sequence() + 1, |it| it.sequence);
        let kept_from = self.sequencer.unconfirmed.as_ref().and_then(|it| it.kept_from);
        self.position_of(oldest).max(kept_from.map_or(0, |from| self.position_of(from)))
    }

    /// Copies the `wanted` positions of what is unsent or, if it is reliable, unconfirmed.
    pub fn tail(&self, now: Time, logs: &Logs, wanted: Range<u64>) -> Tail {
        let (sequencer, unsent) = (&self.sequencer, self.last_sequence() + 1);
        let unconfirmed = sequencer.unconfirmed.iter().filter(|_| sequencer.reliable.is_some());
        let mut tail = Tail::new(
            self.position_of(sequencer.oldest().map_or(unsent, |it| it.sequence)),
            self.position_of(unsent - u64::from(self.open.is_some())),
            wanted.start.max(self.unconfirmed_from())..wanted.end,
        );
        let add = |tail: &mut Tail, Range { mut start, end }| {
            while let Some(log) = self.backlog.log_of(logs, start).filter(|_| start < end) {
                tail.add_entries(now, log, start..end);
                start = log.end().max(start + 1);
            }
        };
        for record in unconfirmed.flat_map(|it| it.records()) {
            match record.span.extent {
                Extent::Skip(count, reason) => tail.add_gap(now, count.into(), reason),
                _ => add(&mut tail, record.span.index..record.end()),
            }
        }
        if let Some((count, reason)) = sequencer.reliable.as_ref().and_then(|it| it.gap) {
            tail.add_gap(now, count, reason);
        }
        add(&mut tail, self.next..self.backlog.end(logs, self.next));
        tail
    }

    /// The index that the next run has in its own log.
    #[inline]
    pub fn own_end(&self) -> u64 {
        self.backlog.own_end().max(self.next)
    }

    /// Appends to its own log.
    #[inline]
    pub fn push(&mut self, arrived: Time, run: &Run) {
        self.push_at(self.own_end(), arrived, run);
    }

    /// The same for a run that had this index when [`send_run`](Cursor::send_run) left some of it.
    #[inline]
    pub fn push_at(&mut self, index: u64, arrived: Time, run: &Run) {
        self.backlog.own().append(index, arrived, run);
    }

    /// Writes a run that no log has yet, if it is the cursor's next. True if it is done with it all.
    #[inline(always)]
    pub fn send_run(&mut self, index: u64, run: &Run, out: &mut Writer) -> bool {
        if index != self.next {
            return false;
        }
        let arrived = out.transit.arrived(out.now);
        let runs = std::iter::once((run.head.origin, arrived, run.messages()));
        let count = self.sequencer.send_whole(index, runs, out);
        self.next += u64::from(count);
        count == run.head.count
    }

    /// Gives `prefetch` what a reliable flow's cursor points to.
    #[inline]
    pub fn prefetch(&self, prefetch: impl Fn(*const u8) + Copy) {
        prefetch_value(self.sequencer.reliable.as_deref(), prefetch);
        prefetch_value(self.sequencer.unconfirmed.as_deref(), prefetch);
    }

    /// Writes what was lost, and then what is new.
    pub fn emit(&mut self, logs: &Logs, out: &mut Writer) -> Stop {
        if self.sequencer.reliable.as_ref().is_some_and(|it| out.now < it.paused_until) {
            return Stop::Idle;
        }
        while let Some(lost) = self.sequencer.unconfirmed.as_mut().and_then(|it| it.next_resend()) {
            let is_skip = matches!(lost.0.extent, Extent::Skip(..));
            let message = self.backlog.get(logs, lost.0.index).filter(|_| !is_skip);
            if !self.sequencer.resend(lost, message, out) {
                return Stop::Full;
            }
        }
        if let Some((index, offset)) = self.open {
            return self.send_fragments(logs, index, offset, out);
        }
        loop {
            self.expire(out.now, logs, out.ledger);
            self.shed_stale(logs, out);
            let in_flight = self.backlog.cost_from(logs, self.needs())
                - self.backlog.cost_from(logs, self.next);
            if !self.sequencer.has_credit() || in_flight > MOST_WINDOW_BYTES {
                return Stop::Idle;
            }
            if self.has_gap() {
                match self.sequencer.send_gap(self.next, out) {
                    true => continue,
                    false => return Stop::Full,
                }
            }
            let Some(log) = self.backlog.log_of(logs, self.next) else { return Stop::Idle };
            let Some((_, body)) = log.get(self.next) else { return Stop::Idle };
            let bytes = body.message_bytes();
            if !matches!(body, Body::Whole(_)) || !out.fits(bytes as usize) {
                let large = Stop::Large { bytes, is_complete: body.filled_bytes() == bytes };
                return out.fragment_length(bytes).map_or(Stop::Full, |_| large);
            }
            if !out.has_room(bytes as usize) {
                return Stop::Full;
            }
            let runs = log.runs_from(self.next).map(|(it, run)| (it.origin, it.arrived, run));
            match self.sequencer.send_whole(self.next, runs, out) {
                0 => return Stop::Idle,
                count => self.next += u64::from(count),
            }
        }
    }

    /// Begins the message that [`Stop::Large`] was for. False if its rate does not let it yet.
    pub fn open(&mut self, logs: &Logs, out: &mut Writer) -> bool {
        let (entry, body) =
            self.backlog.get(logs, self.next).expect("the cursor has just stopped at it");
        let is_open = self.sequencer.open(self.next, entry, body.message_bytes(), out);
        if is_open {
            (self.open, self.next) = (Some((self.next, 0)), self.next + 1);
        }
        is_open
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    /// Passes the entries at the head that will never be sent, and says how many had expired.
    #[inline]
    pub fn expire(&mut self, now: Time, logs: &Logs, ledger: &mut Ledger) -> u64 {
        let mut expired = 0;
        while let Some((entry, body)) = self.backlog.get(logs, self.next) {
            let void = self.sequencer.is_void(entry, body, now);
            let (count, reason) = match (body, void) {
                (Body::Gap(count, reason), _) => (count, reason),
                (_, Some(reason)) => (1, reason),
                _ if self.next < self.fresh_from => (1, GapReason::Interrupted),
                _ if self.is_thinned(entry.origin) => (1, GapReason::Dropped),
                _ => break,
            };
            if self.sequencer.reliable.as_mut().is_some_and(|it| !it.add_gap(count.into(), reason))
            {
                break;
            }
            let has_expired = reason == GapReason::Expired;
            expired += u64::from(has_expired);
            self.drop_next(
                logs,
                if has_expired { DropReason::Expired } else { DropReason::Lost },
                ledger,
            );
        }
        self.forget_void(now, logs);
        expired
    }

    /// Drops the oldest messages, until at most `most_bytes` wait ahead of the newest. A reliable
    /// receiver gets a gap for them.
    pub fn shed(&mut self, logs: &Logs, most_bytes: u64, ledger: &mut Ledger) {
        let newest = self.backlog.end(logs, self.next).saturating_sub(1).max(self.next);
        self.shed_to(logs, most_bytes + self.backlog.cost_from(logs, newest), ledger);
    }

    /// The same, with the newest counted.
    pub fn shed_to(&mut self, logs: &Logs, most_bytes: u64, ledger: &mut Ledger) {
        while self.backlog.cost_from(logs, self.next) > most_bytes {
            let Some(reliable) = &mut self.sequencer.reliable else {
                self.drop_next(logs, DropReason::QueueFull, ledger);
                continue;
            };
            let gap = self.backlog.get(logs, self.next).map(|(_, body)| body);
            let count = if let Some(Body::Gap(count, _)) = gap { count.into() } else { 1 };
            reliable.gap = Some((reliable.gap.map_or(0, |gap| gap.0) + count, GapReason::TooSlow));
            self.drop_next(logs, DropReason::SlowSubscriber, ledger);
        }
        // What it has begun must not keep all that came after in the shared log.
        let records = self.sequencer.unconfirmed.as_ref().map(|it| it.records());
        if let Some(last) = records.and_then(|records| records.back())
            && self.backlog.shared_cost_from(logs, last.end()) > most_bytes
        {
            self.backlog.detach(logs, self.needs()..last.end(), self.next);
        }
    }

    pub fn handle_acknowledged(&mut self, now: Time, span: Span) {
        self.sequencer.handle_acknowledged(now, span);
    }

    pub fn handle_lost(&mut self, span: Span) {
        self.sequencer.handle_lost(span);
    }

    pub fn handle_credit(&mut self, limit: u64) {
        if let Some(reliable) = &mut self.sequencer.reliable {
            reliable.credit_limit = reliable.credit_limit.max(limit);
            reliable.paused_until = Time::LONG_AGO;
        }
    }

    /// The receiver has no memory for the next message.
    pub fn handle_wait(&mut self, now: Time) {
        self.sequencer.reliable.iter_mut().for_each(|it| it.paused_until = now + LONGEST_PAUSE);
    }

    /// Frees what it is done with, and gives the [`cost`] of what is unsent or unconfirmed.
    #[inline]
    pub fn settle(&mut self, logs: &Logs) -> u64 {
        let needs = self.needs();
        self.backlog.release(needs);
        let has_more = self.has_gap() || self.sequencer.oldest().is_some();
        self.backlog.cost_from(logs, needs).max(if has_more { cost(0) } else { 0 })
    }

    /// The memory that it takes outside the shared log.
    pub fn own_bytes(&self) -> u64 {
        self.backlog.own_small_cost()
    }

    /// Whether it has sent anything that is not acknowledged.
    pub fn has_in_flight(&self) -> bool {
        let records = self.sequencer.unconfirmed.as_ref().map(|it| it.records());
        records.is_some_and(|records| records.iter().rev().any(|record| record.spans > 0))
    }

    /// The cost of what is unsent or unconfirmed.
    pub fn kept(&self, logs: &Logs) -> u64 {
        self.backlog.cost_from(logs, self.needs())
    }

    /// The cost of what has not been sent even once.
    #[inline]
    pub fn unsent(&self, logs: &Logs) -> u64 {
        let left =
            |(index, offset)| Some(self.backlog.get(logs, index)?.1.message_bytes() - offset);
        self.backlog.cost_from(logs, self.next) + u64::from(self.open.and_then(left).unwrap_or(0))
    }

    pub fn unsent_messages(&self, logs: &Logs) -> u64 {
        let (mut index, mut count) = (self.next, 0);
        while let Some(log) = self.backlog.log_of(logs, index)
            && let Some((_, body)) = log.get(index)
        {
            let end = log.end_of_run(index);
            count += if let Body::Gap(..) = body { 0 } else { end - index };
            index = end;
        }
        count
    }

    /// The first index that it may still have to send.
    #[inline]
    pub fn needs(&self) -> u64 {
        self.sequencer.oldest().map_or(self.next, |oldest| oldest.index)
    }

    /// The same within the shared log.
    #[inline]
    pub fn needs_shared(&self) -> u64 {
        self.backlog.shared_start(self.needs())
    }

    pub fn last_sequence(&self) -> u64 {
        self.sequencer.last_sequence
    }

    /// `None` for a best-effort flow.
    pub fn progress(&self) -> Option<Progress> {
        Some(self.sequencer.reliable.as_ref()?.progress)
    }

    /// Its receiver has had nothing to take until now.
    pub fn start_progress(&mut self, now: Time) {
        self.sequencer.reliable.iter_mut().for_each(|it| it.progress.at = now);
    }

    #[inline]
    pub fn drops(&self) -> &FlowDrops {
        &self.sequencer.drops
    }

    #[inline]
    pub fn drops_mut(&mut self) -> &mut FlowDrops {
        &mut self.sequencer.drops
    }

    /// Gives back the memory that it has no use for just now.
    pub fn trim(&mut self) {
        self.backlog.trim();
        self.sequencer.unconfirmed.take_if(|it| it.records().is_empty() && it.kept_from.is_none());
    }

    /// Counts what was never sent.
    pub fn close(mut self, logs: &Logs, ledger: &mut Ledger) {
        let unsent = self.unsent_messages(logs);
        self.sequencer.drops.count(ledger, DropReason::FlowClosed, unsent);
    }

    /// Leaves it to another cursor to report what this one has dropped.
    pub fn pass_drops_to(mut self, now: Time, new: &mut Cursor) {
        self.sequencer.drops.take_report(now).iter().for_each(|it| new.drops_mut().pass_on(it));
    }

    /// A best-effort flow promises nothing, so it reports no gaps.
    pub fn push_gap(&mut self, now: Time, count: u32, reason: GapReason) {
        if self.sequencer.reliable.is_some() {
            let index = self.own_end();
            self.backlog.own().append_gap(index, now, count, reason);
        }
    }

    #[inline]
    fn has_gap(&self) -> bool {
        self.sequencer.reliable.as_ref().is_some_and(|it| it.gap.is_some())
    }

    #[inline]
    fn is_thinned(&self, origin: Time) -> bool {
        self.sequencer.downsampler.as_ref().is_some_and(|it| !it.would_admit(origin))
    }

    fn drop_next(&mut self, logs: &Logs, reason: DropReason, ledger: &mut Ledger) {
        match self.backlog.get(logs, self.next) {
            None | Some((_, Body::Gap(..))) => {}
            Some((entry, _)) => {
                let reason =
                    if self.is_thinned(entry.origin) { DropReason::Downsampled } else { reason };
                self.sequencer.drops.count(ledger, reason, 1);
            }
        }
        self.next += 1;
    }

    /// Stops repairing, and sending, best-effort messages that are no longer of use. The receiver
    /// counts them as lost.
    #[inline]
    fn forget_void(&mut self, now: Time, logs: &Logs) {
        while let Some(&Span { index, sequence, .. }) = self.sequencer.oldest()
            && self.sequencer.reliable.is_none()
            && let Some((entry, body)) = self.backlog.get(logs, index)
            && self.sequencer.is_void(entry, body, now).is_some()
            && self.open.is_none_or(|open| open.0 != index)
        {
            self.sequencer.unconfirmed.iter_mut().for_each(|it| it.forget_before(sequence + 1));
        }
    }

    /// Drops the best-effort messages that should yield to newer ones, or could not arrive in time.
    fn shed_stale(&mut self, logs: &Logs, out: &mut Writer) {
        while self.sequencer.reliable.is_none()
            && out.has_room(0)
            && let Some((entry, body)) = self.backlog.get(logs, self.next)
        {
            let (ttl, bytes) = (self.sequencer.ttl, body.message_bytes());
            let is_large = !out.fits(bytes as usize) && out.kind != FlowKind::Command;
            let last = self.backlog.end(logs, self.next) - 1;
            // Under overload every message would start at the very end of its TTL, and expire on the
            // way. A large one yields sooner, but not to another of the same burst.
            let yields = self.backlog.get(logs, last).filter(|_| last > self.next).is_some_and(
                |(newest, _)| {
                    ttl.share(2).has_expired(entry.origin, out.now)
                        || (is_large && ttl.share(4).has_expired(entry.origin, newest.origin))
                },
            );
            let reason = match yields {
                true => DropReason::QueueFull,
                false if is_large && ttl.has_expired(entry.origin, out.arrival(bytes)) => {
                    DropReason::Expired
                }
                false => break,
            };
            self.drop_next(logs, reason, out.ledger);
            self.expire(out.now, logs, out.ledger);
        }
    }

    fn send_fragments(
        &mut self,
        logs: &Logs,
        index: u64,
        mut offset: u32,
        out: &mut Writer,
    ) -> Stop {
        let sequence = self.sequencer.last_sequence;
        let is_reliable = self.sequencer.reliable.is_some();
        let message = self.backlog.get(logs, index);
        let void = message.and_then(|(entry, body)| self.sequencer.is_void(entry, body, out.now));
        let unconfirmed = self.sequencer.unconfirmed.get_or_insert_default();
        // A lost fragment may have shown already that a best-effort message is void.
        let is_forgotten = unconfirmed.records().is_empty();
        let Some((entry, body)) =
            message.filter(|_| is_reliable || (void.is_none() && !is_forgotten))
        else {
            unconfirmed.forget_before(sequence + 1);
            self.open = None;
            return Stop::Finished;
        };
        let total = body.message_bytes();
        if let Some(reason) = void {
            if !out.has_room(size_of::<Skip>()) {
                return Stop::Full;
            }
            out.skip(sequence, 1, reason, Some(total));
            out.track(Span { index, sequence, extent: Extent::Messages(1), cost: 0 });
            self.open = None;
            return Stop::Finished;
        }
        let is_repaired = is_reliable
            || (out.kind == FlowKind::BestEffort && total >= out.link.least_repaired_bytes);
        while offset < total {
            self.open = Some((index, offset));
            let Some(length) = out.fragment_length(total - offset) else { return Stop::Full };
            // A slow publisher takes longer to fill a wide datagram than the receiver would wait.
            let filled = body.filled_bytes().saturating_sub(offset);
            if filled < length.min(FRAGMENT_BYTES as u32) {
                return Stop::Idle;
            }
            let length = length.min(filled);
            out.fragment(sequence, entry.origin, body, offset..offset + length);
            if is_repaired {
                out.track(Span {
                    index,
                    sequence,
                    extent: Extent::Fragment { offset, length },
                    cost: length,
                });
                unconfirmed.add_span(sequence);
            }
            offset += length;
        }
        unconfirmed.settle(sequence);
        self.open = None;
        Stop::Finished
    }
}
