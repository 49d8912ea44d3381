//! What a subscription has received and its application has not taken yet.

use crate::flow::Payload;
use crate::flow::queue::MessageQueue;
use crate::time::Time;
use crate::wire::control::{FlowClose, Refusal};
use crate::wire::signal::GapReason;

/// How much best-effort data may wait ahead of the newest message.
const BEST_EFFORT_BYTES: u64 = 32 << 20;

/// Numbers are indexes of feeds.
pub enum Entry {
    Message { feed: usize, sequence: u64, origin: Time },
    Gap { feed: usize, count: Option<u64>, reason: GapReason },
    Opened(usize),
    Closed(usize, Box<FlowClose>),
    DeadlineMissed(usize),
    Refused(Box<Refusal>),
}

/// Two queues, so that old best-effort messages can make way without touching anything else.
/// Each entry has its place in the one order of arrival.
#[derive(Default)]
pub struct Inbox {
    best_effort: MessageQueue<(u64, Entry)>,
    kept: MessageQueue<(u64, Entry)>,
    arrivals: u64,
}

impl Inbox {
    /// Returns how many old messages made way.
    #[inline(always)]
    pub fn push_best_effort(&mut self, entry: Entry, payload: &Payload) -> u64 {
        let mut dropped = 0;
        while self.best_effort.cost() > BEST_EFFORT_BYTES {
            self.best_effort.pop();
            dropped += 1;
        }
        self.arrivals += 1;
        self.best_effort.push((self.arrivals, entry), payload);
        dropped
    }

    #[inline(always)]
    pub fn push_kept(&mut self, entry: Entry, payload: &Payload) {
        self.arrivals += 1;
        self.kept.push((self.arrivals, entry), payload);
    }

    pub fn push_event(&mut self, entry: Entry) {
        self.push_kept(entry, &Payload::Borrowed(&[]));
    }

    #[inline(always)]
    pub fn front(&self) -> Option<(&Entry, Payload<'_>)> {
        let queue = if self.is_kept_first() { &self.kept } else { &self.best_effort };
        queue.get(0).map(|((_, entry), payload)| (entry, payload))
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<Entry> {
        let queue = if self.is_kept_first() { &mut self.kept } else { &mut self.best_effort };
        queue.pop().map(|(_, entry)| entry)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.kept.is_empty() && self.best_effort.is_empty()
    }

    pub fn kept_cost(&self) -> u64 {
        self.kept.cost()
    }

    pub fn messages(&self) -> u64 {
        let entries = self.kept.labels().chain(self.best_effort.labels());
        entries.filter(|(_, entry)| matches!(entry, Entry::Message { .. })).count() as u64
    }

    #[inline]
    fn is_kept_first(&self) -> bool {
        let place =
            |queue: &MessageQueue<(u64, Entry)>| queue.label(0).map_or(u64::MAX, |label| label.0);
        place(&self.kept) < place(&self.best_effort)
    }
}
