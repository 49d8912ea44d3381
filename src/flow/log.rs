//! A flow's messages, held once for all the cursors that have yet to send them.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;

use super::parts::{Body, Parts};
use super::spool::Spool;
use super::{Messages, Payload, Run, cost};
use crate::cache::prefetch_next;
use crate::net::JUMBO_DATAGRAM_BYTES;
use crate::time::Time;
use crate::wire::packed::{self, LENGTH_BYTES, Packed};
use crate::wire::signal::GapReason;

/// Enough for a message that is not large, and is still going out in fragments.
const EXCERPT_BYTES: u64 = 2 * JUMBO_DATAGRAM_BYTES as u64;

/// The logs that several cursors may share.
pub type Logs = slab::Slab<Log>;

/// Each message and each gap has an index, which counts from the start of the flow.
#[derive(Default)]
pub struct Log {
    first: u64,
    entries: VecDeque<Entry>,
    /// For each index, the cost of all that was ever appended before it.
    costs: VecDeque<u64>,
    total_cost: u64,
    /// The small messages, as they go on the wire.
    packed: Spool,
}

/// A run of small messages, a large one, or a gap.
#[derive(Clone)]
pub struct Entry {
    pub origin: Time,
    /// When it reached this endpoint.
    pub arrived: Time,
    index: u64,
    cost_before: u64,
    /// Where the spool ended when it was appended.
    position: u32,
    content: Content,
}

#[derive(Clone)]
enum Content {
    Packed,
    Shared(Bytes),
    Parts(Box<Parts>),
    /// Messages of which only the lengths are left.
    Forgotten,
    Gap(u32, GapReason),
}

impl Log {
    #[inline]
    pub fn end(&self) -> u64 {
        self.first + self.costs.len() as u64
    }

    pub fn len(&self) -> u64 {
        self.costs.len() as u64
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.costs.is_empty()
    }

    /// `index` is the run's first. It is the log's end, unless the log is empty.
    #[inline]
    pub fn append(&mut self, index: u64, arrived: Time, run: &Run) {
        self.continue_at(index, GapReason::Interrupted);
        let (origin, bytes) = (run.head.origin, &run.bytes);
        let content = match run.incomplete() {
            Some(length) => Content::Parts(Box::new(Parts::new(length, bytes.to_bytes()))),
            None if bytes.is_large() => Content::Shared(bytes.to_bytes()),
            None => return self.push_small(origin, arrived, run.messages()),
        };
        self.push(origin, arrived, content, run.head.cost.into());
    }

    /// Gives `prefetch` what the next append writes.
    #[inline]
    pub fn prefetch_end(&self, prefetch: impl Fn(*const u8) + Copy) {
        prefetch_next(&self.entries, prefetch);
        prefetch_next(&self.costs, prefetch);
        self.packed.prefetch_end(prefetch);
    }

    /// Adds to the last message. A part whose start this log has not had is of no use.
    pub fn append_part(&mut self, part: Bytes) {
        if let Some(open) = self.open_message() {
            open.push(part);
        }
    }

    pub fn append_gap(&mut self, index: u64, now: Time, count: u32, reason: GapReason) {
        self.continue_at(index, reason);
        self.push(now, now, Content::Gap(count, reason), cost(0));
    }

    /// Gives up the last message, if it is incomplete.
    #[inline]
    pub fn abandon(&mut self, reason: GapReason) {
        if let Some(open) = self.open_message() {
            open.abandoned = Some(reason);
        }
    }

    #[inline]
    pub fn get(&self, index: u64) -> Option<(&Entry, Body<'_>)> {
        let place = self.place_of(index)?;
        let entry = &self.entries[place];
        let body = match &entry.content {
            Content::Packed => Body::Whole(self.packed_from(place, index).next()?),
            Content::Shared(bytes) => Body::Whole(bytes),
            Content::Parts(parts) => Body::Parts(parts),
            Content::Forgotten => Body::Forgotten(
                (self.cost_from(index) - self.cost_from(index + 1) - cost(0)) as u32,
            ),
            Content::Gap(count, reason) => Body::Gap(*count, *reason),
        };
        Some((entry, body))
    }

    /// The whole messages from `index` on, as far as the first that is not, a run at a time.
    #[inline]
    pub fn runs_from(&self, index: u64) -> impl Iterator<Item = (&Entry, Messages<'_>)> {
        let places = self.place_of(index).unwrap_or(usize::MAX)..self.entries.len();
        places.map_while(move |place| {
            let entry = &self.entries[place];
            let messages = match &entry.content {
                Content::Packed => {
                    Messages::packed(self.packed_from(place, index.max(entry.index)).0)
                }
                Content::Shared(bytes) => Messages::one(bytes),
                _ => return None,
            };
            Some((entry, messages))
        })
    }

    /// As [`get`](Log::get), without a copy of a large message.
    pub fn payload(&self, index: u64) -> Option<Payload<'_>> {
        Some(match self.get(index)? {
            (Entry { content: Content::Shared(bytes), .. }, _) => Payload::Shared(bytes.clone()),
            (_, Body::Whole(bytes)) => Payload::Borrowed(bytes),
            _ => Payload::EMPTY,
        })
    }

    /// The cost of all from `index` on.
    #[inline]
    pub fn cost_from(&self, index: u64) -> u64 {
        let before = self.costs.get(index.saturating_sub(self.first) as usize);
        before.map_or(0, |before| self.total_cost - before)
    }

    /// About what it takes, apart from the large messages that it may share with other logs.
    pub fn small_cost(&self) -> u64 {
        let start = self.place_of(self.first).map(|place| self.position_of(place, self.first));
        let bytes = start.map_or(0, |start| self.packed.end().wrapping_sub(start));
        u64::from(bytes) + self.len() * cost(0)
    }

    /// A log of these entries alone, which shares the large ones. Of the small ones it keeps only
    /// the newest few, since thousands of subscribers may each need such a log at once.
    pub fn excerpt(&self, range: Range<u64>) -> Log {
        let mut copy = Log { first: range.start, ..Log::default() };
        for index in range.clone() {
            let (&Entry { origin, arrived, ref content, .. }, body) =
                self.get(index).expect("a cursor still needs it");
            let cost = cost(body.message_bytes() as usize);
            let is_kept = self.cost_from(index) - self.cost_from(range.end) <= EXCERPT_BYTES;
            match (content, body, copy.entries.back().map(|last| &last.content)) {
                (Content::Packed, Body::Whole(bytes), _) if is_kept => {
                    copy.push_small(origin, arrived, Messages::one(bytes))
                }
                (Content::Packed, _, Some(Content::Forgotten)) => copy.push_cost(cost),
                (Content::Packed, ..) => copy.push(origin, arrived, Content::Forgotten, cost),
                _ => copy.push(origin, arrived, content.clone(), cost),
            }
        }
        copy
    }

    /// The index after the last message that shares an entry with this one.
    pub(super) fn end_of_run(&self, index: u64) -> u64 {
        let next = self.place_of(index).and_then(|place| self.entries.get(place + 1));
        next.map_or(self.end(), |next| next.index)
    }

    /// Appends whole messages that share an entry of another log. Large ones are shared with it.
    pub(super) fn append_copy(&mut self, other: &Log, range: Range<u64>) {
        let Some(place) = other.place_of(range.start).filter(|_| !range.is_empty()) else { return };
        let Entry { origin, arrived, ref content, .. } = other.entries[place];
        if let Content::Packed = content {
            let mut indices = range.clone();
            let mut packed = other.packed_from(place, range.start);
            let (bytes, _) = packed.split_while(|_| indices.next().is_some());
            self.push_small(origin, arrived, Messages::packed(bytes));
        } else {
            let cost = other.cost_from(range.start) - other.cost_from(range.end);
            self.push(origin, arrived, content.clone(), cost);
        }
    }

    /// Gives its entries the indices that end at `end`.
    pub(super) fn renumber(&mut self, end: u64) {
        let first = end - self.costs.len() as u64;
        self.entries.iter_mut().for_each(|it| it.index = it.index - self.first + first);
        self.first = first;
    }

    /// Frees all before `index`.
    #[inline]
    pub fn release(&mut self, index: u64) {
        if index <= self.first || self.is_empty() {
            return;
        }
        let (place, first) = (self.place_of(index), index.min(self.end()));
        let position = place.map_or(self.packed.end(), |place| self.position_of(place, index));
        self.packed.release(position);
        self.entries.drain(..place.unwrap_or(self.entries.len()));
        self.costs.drain(..(first - self.first) as usize);
        self.first = first;
    }

    #[inline]
    pub fn has_memory(&self) -> bool {
        self.costs.capacity() > 0
    }

    /// Gives back what a burst made it grow to.
    pub fn shrink(&mut self) {
        const KEPT_ENTRIES: usize = 512;
        self.packed.shrink();
        self.entries.shrink_to(KEPT_ENTRIES.max(2 * self.entries.len()));
        self.costs.shrink_to(KEPT_ENTRIES.max(2 * self.costs.len()));
    }

    /// Gives back the memory of an empty log.
    pub fn trim(&mut self) {
        if self.is_empty() {
            *self = Log { first: self.first, total_cost: self.total_cost, ..Log::default() };
        }
    }

    /// Which entry has this index. Each has at least one, so in a log of single messages the
    /// search is over before it starts.
    #[inline]
    fn place_of(&self, index: u64) -> Option<usize> {
        let before = index.checked_sub(self.first).filter(|_| index < self.end())? as usize;
        let mut low = self.entries.len().saturating_sub(self.costs.len() - before);
        let mut high = before.min(self.entries.len() - 1);
        while low < high {
            let middle = (low + high).div_ceil(2);
            match self.entries[middle].index <= index {
                true => low = middle,
                false => high = middle - 1,
            }
        }
        Some(low)
    }

    #[inline]
    fn position_of(&self, place: usize, index: u64) -> u32 {
        let entry = &self.entries[place];
        let Content::Packed = entry.content else { return entry.position };
        let passed_cost = self.costs[(index - self.first) as usize] - entry.cost_before;
        let passed_bytes = passed_cost - (index - entry.index) * (cost(0) - LENGTH_BYTES as u64);
        entry.position.wrapping_add(passed_bytes as u32)
    }

    #[inline]
    fn packed_from(&self, place: usize, index: u64) -> Packed<'_> {
        let end = self.entries.get(place + 1).map_or(self.packed.end(), |next| next.position);
        Packed(self.packed.get(self.position_of(place, index), end))
    }

    #[inline]
    fn continue_at(&mut self, index: u64, reason: GapReason) {
        if self.is_empty() {
            self.first = index;
        }
        debug_assert_eq!(index, self.end(), "a log that holds anything is given everything");
        self.abandon(reason);
    }

    #[inline(always)]
    fn push_small(&mut self, origin: Time, arrived: Time, messages: Messages) {
        let bytes = messages.single.map_or(messages.packed.0.len(), |it| LENGTH_BYTES + it.len());
        let is_one_piece = self.packed.reserve(bytes);
        let joins_last = is_one_piece
            && self.entries.back().is_some_and(|last| {
                matches!(last.content, Content::Packed)
                    && packed::may_share_origin(last.origin, origin)
                    && packed::may_share_origin(last.arrived, arrived)
            });
        if !joins_last {
            self.push_entry(origin, arrived, Content::Packed);
        }
        match messages.single {
            Some(message) => packed::push(self.packed.tail(), message),
            None => self.packed.tail().extend_from_slice(messages.packed.0),
        }
        messages.for_each(|message| self.push_cost(cost(message.len())));
    }

    #[inline]
    fn push(&mut self, origin: Time, arrived: Time, content: Content, cost: u64) {
        self.push_entry(origin, arrived, content);
        self.push_cost(cost);
    }

    #[inline(always)]
    fn push_entry(&mut self, origin: Time, arrived: Time, content: Content) {
        let (index, cost_before, position) = (self.end(), self.total_cost, self.packed.end());
        self.entries.push_back(Entry { origin, arrived, index, cost_before, position, content });
    }

    #[inline(always)]
    fn push_cost(&mut self, cost: u64) {
        self.costs.push_back(self.total_cost);
        self.total_cost += cost;
    }

    #[inline]
    fn open_message(&mut self) -> Option<&mut Parts> {
        let Content::Parts(parts) = &mut self.entries.back_mut()?.content else { return None };
        parts.is_open().then_some(parts)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_agrees_with_a_list_of_its_messages() {
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut log, mut list, mut now) = (Log::default(), Vec::new(), Time::default());
            let mut first = 0;
            for _ in 0..100 {
                now = now.plus_nanos(random.i64(0..40_000));
                let (count, mut bytes) = (random.u32(1..6), Vec::new());
                let longest = if count == 1 { 20_000 } else { 100 };
                for _ in 0..count {
                    list.push((now, vec![random.u8(..); random.usize(..longest)]));
                    packed::push(&mut bytes, &list[list.len() - 1].1);
                }
                log.append(log.end(), now, &Run::of_packed(now, &bytes, count));
                first = random.usize(first..=list.len().min(first + 6));
                log.release(first as u64);

                let from = random.usize(first..=list.len());
                let wanted = Vec::from_iter(list[from..].iter().map(|message| &message.1[..]));
                let costs = wanted.iter().map(|bytes| cost(bytes.len()));
                assert_eq!(log.cost_from(from as u64), costs.sum::<u64>(), "seed {seed}");
                let read = log.runs_from(from as u64).flat_map(|run| run.1);
                assert_eq!(Vec::from_iter(read), wanted, "seed {seed}");
                for (index, (origin, bytes)) in list.iter().enumerate().skip(first) {
                    let (entry, body) = log.get(index as u64).unwrap();
                    assert!(packed::may_share_origin(entry.origin, *origin), "seed {seed}");
                    assert!(matches!(body, Body::Whole(got) if got == bytes), "seed {seed}");
                }
            }
        }
    }

    #[test]
    fn an_excerpt_keeps_large_messages_the_newest_small_ones_and_every_length() {
        let (mut log, now) = (Log::default(), Time::default());
        let length = |index: u64| if index == 500 { 100_000 } else { 900 + index as usize % 7 };
        for index in 0..1000 {
            log.append(index, now, &Run::of_one(now, Payload::Borrowed(&vec![7; length(index)])));
        }
        let mut excerpt = log.excerpt(10..900);
        excerpt.release(20);
        let mut kept = Vec::new();
        for index in 20..900 {
            let body = excerpt.get(index).unwrap().1;
            assert_eq!(body.message_bytes() as usize, length(index));
            match body {
                Body::Whole(bytes) if bytes == vec![7; length(index)] => kept.push(index),
                _ => assert_eq!(body.abandoned(), Some(GapReason::TooSlow)),
            }
        }
        assert_eq!(kept, Vec::from_iter([500].into_iter().chain(881..900)));
    }
}
