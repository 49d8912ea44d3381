//! What a subscription has received and its application has not taken yet.

use std::sync::Arc;

use crate::client::types::FlowInfo;
use crate::flow::queue::MessageQueue;
use crate::flow::{FlowKind, Payload, RunHead};
use crate::wire::control::{FlowClose, Refusal};
use crate::wire::signal::GapReason;

/// How much best-effort data, or how much in commands, may wait. The largest message fits.
const BEST_EFFORT_BYTES: u64 = 32 << 20;

/// Numbers are indexes of feeds.
pub enum Entry {
    Run {
        feed: usize,
        sequence: u64,
        head: RunHead,
    },
    Gap {
        feed: usize,
        count: Option<u64>,
        reason: GapReason,
    },
    /// A flow that was cut off has not gone on.
    Cut(Arc<FlowInfo>),
    Opened(usize),
    Closed(usize, Box<FlowClose>),
    DeadlineMissed(usize),
    Refused(Box<Refusal>),
}

impl Entry {
    pub fn messages(&self) -> u64 {
        if let Entry::Run { head, .. } = self { head.count.into() } else { 0 }
    }
}

type Queue = MessageQueue<(u64, Entry)>;

const KEPT: usize = 0;

#[inline(always)]
fn queue_of(kind: FlowKind) -> usize {
    match kind {
        FlowKind::Reliable | FlowKind::Control => KEPT,
        FlowKind::BestEffort => 1,
        FlowKind::Command => 2,
    }
}

/// A queue for each class, so that old best-effort messages can make way without touching anything
/// else. Each entry has its place in the one order of arrival.
#[derive(Default)]
pub struct Inbox {
    queues: [Queue; 3],
    arrivals: u64,
    /// The queue whose front came first. It is empty only if all are.
    first: usize,
}

impl Inbox {
    #[inline(always)]
    pub fn push(&mut self, kind: FlowKind, entry: Entry, payload: &Payload) {
        if self.is_empty() {
            self.first = queue_of(kind);
        }
        self.arrivals += 1;
        self.queues[queue_of(kind)].push((self.arrivals, entry), payload);
    }

    /// Whether old messages of this kind must make way. Credit bounds reliable ones.
    #[inline(always)]
    pub fn is_overfull(&self, kind: FlowKind) -> bool {
        !kind.is_reliable() && self.queues[queue_of(kind)].cost() > BEST_EFFORT_BYTES
    }

    pub fn pop_oldest(&mut self, kind: FlowKind) -> Option<Entry> {
        let (_, entry) = self.queues[queue_of(kind)].pop()?;
        self.find_first();
        Some(entry)
    }

    pub fn push_event(&mut self, entry: Entry) {
        self.push(FlowKind::Reliable, entry, &Payload::Borrowed(&[]));
    }

    #[inline(always)]
    pub fn front(&self) -> Option<(&Entry, Payload<'_>)> {
        self.queues[self.first].get(0).map(|((_, entry), payload)| (entry, payload))
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<Entry> {
        let queue = &mut self.queues[self.first];
        let (place, entry) = queue.pop()?;
        if queue.label(0).is_none_or(|next| next.0 != place + 1) {
            self.find_first();
        }
        Some(entry)
    }

    /// The run in front has been taken, but for the `rest` of it, which is its last `bytes`.
    #[inline]
    pub fn cut_front(&mut self, rest: RunHead, bytes: usize) {
        if let Some((_, Entry::Run { sequence, head, .. })) =
            self.queues[self.first].cut_front(bytes)
        {
            (*sequence, *head) = (*sequence + u64::from(head.count - rest.count), rest);
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queues[self.first].is_empty()
    }

    pub fn kept_cost(&self) -> u64 {
        self.queues[KEPT].cost()
    }

    pub fn messages(&self) -> u64 {
        let entries = self.queues.iter().flat_map(Queue::labels);
        entries.map(|(_, entry)| entry.messages()).sum()
    }

    fn find_first(&mut self) {
        let place = |&index: &usize| self.queues[index].label(0).map_or(u64::MAX, |label| label.0);
        self.first = (0..self.queues.len()).min_by_key(place).unwrap_or(KEPT);
    }
}
