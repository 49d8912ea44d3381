//! A copy of what a cursor has not had confirmed, from which another cursor can go on.

use std::ops::Range;

use crate::flow::{Body, Entry, Log, Payload};
use crate::time::Time;
use crate::wire::signal::GapReason;

/// Messages and gaps that take consecutive positions.
pub struct Tail {
    /// What may be copied. The rest is passed over.
    wanted: Range<u64>,
    /// The position of what is offered next.
    next: u64,
    pub position: u64,
    /// The receiver may have had the messages before this position.
    pub fresh_from: u64,
    pub messages: u64,
    pub(super) log: Log,
}

impl Tail {
    /// What it is offered starts at `position`.
    pub fn new(position: u64, fresh_from: u64, wanted: Range<u64>) -> Tail {
        let first = position.max(wanted.start).min(wanted.end);
        let (messages, log) = (0, Log::default());
        Tail { wanted, next: position, position: first, fresh_from, messages, log }
    }

    /// The position after its last.
    pub fn end(&self) -> u64 {
        self.next.clamp(self.position, self.wanted.end)
    }

    pub fn add_gap(&mut self, now: Time, count: u64, reason: GapReason) {
        let taken = self.take(count);
        let mut left = taken.end - taken.start;
        while left > 0 {
            let count = u32::try_from(left).unwrap_or(u32::MAX);
            self.log.append_gap(self.log.end(), now, count, reason);
            left -= u64::from(count);
        }
    }

    /// A message that is not all there becomes a gap.
    pub(super) fn add_entries(&mut self, now: Time, log: &Log, Range { start, end }: Range<u64>) {
        let mut index = start;
        while let Some((_, body)) = log.get(index).filter(|_| index < end) {
            let count = log.end_of_run(index).min(end) - index;
            match (body, body.abandoned()) {
                (Body::Gap(count, reason), _) => self.add_gap(now, count.into(), reason),
                (_, Some(reason)) => self.add_gap(now, count, reason),
                _ if body.filled_bytes() < body.message_bytes() => {
                    self.add_gap(now, count, GapReason::Interrupted)
                }
                _ => {
                    let taken = self.take(count);
                    self.messages += taken.end - taken.start;
                    self.log.append_copy(log, index + taken.start..index + taken.end);
                }
            }
            index += count;
        }
    }

    /// Each message or gap, with its position. It is for a publisher, whose messages are all whole.
    pub fn entries(&self) -> impl Iterator<Item = (u64, &Entry, Body<'_>, Payload<'_>)> {
        let mut next = self.position;
        (0..).map_while(move |index| {
            let ((entry, body), position) = (self.log.get(index)?, next);
            next += if let Body::Gap(count, _) = body { count.into() } else { 1 };
            Some((position, entry, body, self.log.payload(index)?))
        })
    }

    /// Moves past so many positions, and says which of them are wanted, counting from the first.
    fn take(&mut self, count: u64) -> Range<u64> {
        let first = self.next;
        self.next += count;
        let offset = |position: u64| position.saturating_sub(first).min(count);
        offset(self.position)..offset(self.wanted.end)
    }
}
