//! What a subscription has received and its application has not taken yet.

use crate::flow::Payload;
use crate::flow::queue::MessageQueue;
use crate::time::Time;
use crate::wire::control::{FlowClose, Refusal};
use crate::wire::signal::GapReason;

/// How much best-effort data, or how much in commands, may wait ahead of the newest message.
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

type Queue = MessageQueue<(u64, Entry)>;

const KEPT: usize = 0;
const BEST_EFFORT: usize = 1;
const COMMANDS: usize = 2;

/// A queue for each class, so that old best-effort messages can make way without touching anything
/// else. Each entry has its place in the one order of arrival.
#[derive(Default)]
pub struct Inbox {
    queues: [Queue; 3],
    arrivals: u64,
}

impl Inbox {
    /// `made_way` is given each old message that goes.
    #[inline(always)]
    pub fn push_best_effort(
        &mut self,
        is_command: bool,
        entry: Entry,
        payload: &Payload,
        mut made_way: impl FnMut(Entry),
    ) {
        let queue = &mut self.queues[if is_command { COMMANDS } else { BEST_EFFORT }];
        while queue.cost() > BEST_EFFORT_BYTES
            && let Some((_, oldest)) = queue.pop()
        {
            made_way(oldest);
        }
        self.arrivals += 1;
        queue.push((self.arrivals, entry), payload);
    }

    #[inline(always)]
    pub fn push_kept(&mut self, entry: Entry, payload: &Payload) {
        self.arrivals += 1;
        self.queues[KEPT].push((self.arrivals, entry), payload);
    }

    pub fn push_event(&mut self, entry: Entry) {
        self.push_kept(entry, &Payload::Borrowed(&[]));
    }

    #[inline(always)]
    pub fn front(&self) -> Option<(&Entry, Payload<'_>)> {
        self.queues[self.first()].get(0).map(|((_, entry), payload)| (entry, payload))
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<Entry> {
        self.queues[self.first()].pop().map(|(_, entry)| entry)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queues.iter().all(Queue::is_empty)
    }

    pub fn kept_cost(&self) -> u64 {
        self.queues[KEPT].cost()
    }

    pub fn messages(&self) -> u64 {
        let entries = self.queues.iter().flat_map(Queue::labels);
        entries.filter(|(_, entry)| matches!(entry, Entry::Message { .. })).count() as u64
    }

    /// The queue whose front came first.
    #[inline(always)]
    fn first(&self) -> usize {
        let place = |index: usize| self.queues[index].label(0).map_or(u64::MAX, |label| label.0);
        let earlier = |first, second| if place(first) < place(second) { first } else { second };
        earlier(COMMANDS, earlier(KEPT, BEST_EFFORT))
    }
}
