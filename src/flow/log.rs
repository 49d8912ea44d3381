//! A flow's messages, held once for all the cursors that have yet to send them.

use std::ops::Range;

use bytes::Bytes;

use super::queue::MessageQueue;
use super::{Payload, Run, cost};
use crate::time::Time;
use crate::wire::signal::GapReason;

/// The logs that several cursors may share.
pub type Logs = slab::Slab<Log>;

/// Each message and each gap has an index, which counts from the start of the flow.
#[derive(Default)]
pub struct Log {
    first: u64,
    entries: MessageQueue<Entry>,
    /// The cost of all that was ever appended.
    total_cost: u64,
}

#[derive(Clone)]
pub struct Entry {
    pub origin: Time,
    /// When it reached this endpoint.
    pub arrived: Time,
    cost_before: u64,
    content: Content,
}

#[derive(Clone)]
enum Content {
    Message,
    Parts(Box<Parts>),
    Gap(u32, GapReason),
}

/// A message that is passed on as it comes.
#[derive(Clone)]
pub struct Parts {
    message_bytes: u32,
    /// Each with the offset at which it ends.
    parts: Vec<(u32, Bytes)>,
    abandoned: Option<GapReason>,
}

/// What stands at an index.
#[derive(Clone, Copy)]
pub enum Body<'a> {
    Whole(&'a [u8]),
    Parts(&'a Parts),
    Gap(u32, GapReason),
}

impl Log {
    #[inline]
    pub fn end(&self) -> u64 {
        self.first + self.entries.len() as u64
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// `index` is the run's first. It is the log's end, unless the log is empty.
    #[inline]
    pub fn append(&mut self, index: u64, arrived: Time, run: &Run) {
        self.continue_at(index, GapReason::Interrupted);
        if let Some((origin, message_bytes)) = run.incomplete() {
            let parts = vec![(run.bytes.len() as u32, run.bytes.to_bytes())];
            let parts = Content::Parts(Box::new(Parts { message_bytes, parts, abandoned: None }));
            return self.push(origin, arrived, parts, &Payload::EMPTY);
        }
        run.for_each(|origin, payload| self.push(origin, arrived, Content::Message, payload));
    }

    /// Adds to the last message. A part whose start this log has not had is of no use.
    pub fn append_part(&mut self, part: Bytes) {
        if let Some(open) = self.open_message() {
            open.parts.push((open.filled_bytes() + part.len() as u32, part));
        }
    }

    pub fn append_gap(&mut self, index: u64, now: Time, count: u32, reason: GapReason) {
        self.continue_at(index, reason);
        self.push(now, now, Content::Gap(count, reason), &Payload::EMPTY);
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
        let (entry, bytes) = self.entries.bytes(index.checked_sub(self.first)? as usize)?;
        let body = match &entry.content {
            Content::Message => Body::Whole(bytes),
            Content::Parts(parts) => Body::Parts(parts),
            Content::Gap(count, reason) => Body::Gap(*count, *reason),
        };
        Some((entry, body))
    }

    /// As [`get`](Log::get), without a copy of a large message.
    pub fn payload(&self, index: u64) -> Option<Payload<'_>> {
        Some(self.entries.get(index.checked_sub(self.first)? as usize)?.1)
    }

    /// The cost of all from `index` on.
    #[inline]
    pub fn cost_from(&self, index: u64) -> u64 {
        let entry = self.entries.label(index.saturating_sub(self.first) as usize);
        entry.map_or(0, |entry| self.total_cost - entry.cost_before)
    }

    /// A log of these entries alone, which shares the large ones.
    pub fn copy(&self, range: Range<u64>) -> Log {
        let mut copy = Log { first: range.start, ..Log::default() };
        for index in range {
            let (entry, payload) =
                self.entries.get((index - self.first) as usize).expect("a cursor still needs it");
            copy.push(entry.origin, entry.arrived, entry.content.clone(), &payload);
        }
        copy
    }

    /// Frees all before `index`.
    #[inline]
    pub fn release(&mut self, index: u64) {
        while self.first < index && self.entries.pop().is_some() {
            self.first += 1;
        }
    }

    #[inline]
    pub fn has_memory(&self) -> bool {
        self.entries.has_memory()
    }

    /// Gives back what a burst made it grow to.
    pub fn shrink(&mut self) {
        self.entries.shrink();
    }

    /// Gives back the memory of an empty log.
    pub fn trim(&mut self) {
        self.entries.trim();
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
    fn push(&mut self, origin: Time, arrived: Time, content: Content, payload: &Payload) {
        let cost_before = self.total_cost;
        self.total_cost += match &content {
            Content::Parts(parts) => cost(parts.message_bytes as usize),
            _ => cost(payload.len()),
        };
        self.entries.push(Entry { origin, arrived, cost_before, content }, payload);
    }

    #[inline]
    fn open_message(&mut self) -> Option<&mut Parts> {
        let Content::Parts(parts) = &mut self.entries.last_label_mut()?.content else {
            return None;
        };
        (parts.abandoned.is_none() && parts.filled_bytes() < parts.message_bytes).then_some(parts)
    }
}

impl Parts {
    fn filled_bytes(&self) -> u32 {
        self.parts.last().map_or(0, |part| part.0)
    }
}

impl<'a> Body<'a> {
    #[inline]
    pub fn message_bytes(&self) -> u32 {
        match self {
            Body::Whole(bytes) => bytes.len() as u32,
            Body::Parts(parts) => parts.message_bytes,
            Body::Gap(..) => 0,
        }
    }

    /// How much of it has come.
    #[inline]
    pub fn filled_bytes(&self) -> u32 {
        if let Body::Parts(parts) = self { parts.filled_bytes() } else { self.message_bytes() }
    }

    /// Why the rest will never come, if it will not.
    #[inline]
    pub fn abandoned(&self) -> Option<GapReason> {
        if let Body::Parts(parts) = self { parts.abandoned } else { None }
    }

    /// Gives `write` these bytes, in one slice or more.
    #[inline]
    pub fn read(&self, range: Range<u32>, mut write: impl FnMut(&'a [u8])) {
        match *self {
            Body::Whole(bytes) => write(&bytes[range.start as usize..range.end as usize]),
            Body::Parts(Parts { parts, .. }) => {
                let mut at = range.start;
                for (end, part) in &parts[parts.partition_point(|part| part.0 <= at)..] {
                    let (start, until) = (end - part.len() as u32, range.end.min(*end));
                    write(&part[(at - start) as usize..(until - start) as usize]);
                    at = until;
                    if at == range.end {
                        break;
                    }
                }
            }
            Body::Gap(..) => {}
        }
    }
}
