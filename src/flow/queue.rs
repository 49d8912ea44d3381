//! A queue of messages that allocates nothing for small ones and copies no large one.

use std::collections::VecDeque;
use std::ops::Deref;

use bytes::Bytes;

use super::cost;
use crate::net::{BASE_DATAGRAM_BYTES, MAX_DATAGRAM_BYTES};

/// A message's bytes: still in the buffer that they came in, or reassembled and shareable.
#[derive(Clone, Debug)]
pub enum Payload<'a> {
    Borrowed(&'a [u8]),
    Shared(Bytes),
}

impl Payload<'_> {
    #[doc(hidden)]
    pub const EMPTY: Payload<'static> = Payload::Borrowed(&[]);

    /// Whether it is better kept in a buffer of its own than copied into a common one.
    #[inline]
    pub(crate) fn is_large(&self) -> bool {
        match self {
            Payload::Borrowed(bytes) => bytes.len() > MAX_DATAGRAM_BYTES,
            Payload::Shared(bytes) => bytes.len() > BASE_DATAGRAM_BYTES,
        }
    }

    pub fn to_bytes(&self) -> Bytes {
        match self {
            Payload::Borrowed(bytes) => Bytes::copy_from_slice(bytes),
            Payload::Shared(bytes) => bytes.clone(),
        }
    }
}

impl Deref for Payload<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Payload::Borrowed(bytes) => bytes,
            Payload::Shared(bytes) => bytes,
        }
    }
}

/// First in, first out, with a `Label` beside each payload.
pub struct MessageQueue<Label> {
    entries: VecDeque<Entry<Label>>,
    /// Small payloads, back to back. Positions count from the first byte ever pushed.
    small: Vec<u8>,
    small_start: u32,
    small_head: u32,
    large: VecDeque<Bytes>,
    large_head: u32,
    cost: u64,
}

struct Entry<Label> {
    label: Label,
    position: u32,
    /// With [`LARGE`] set if the payload has a buffer of its own.
    length: u32,
}

const LARGE: u32 = 1 << 31;

impl<Label> Entry<Label> {
    #[inline]
    fn is_large(&self) -> bool {
        self.length >= LARGE
    }
}

impl<Label> Default for MessageQueue<Label> {
    fn default() -> Self {
        MessageQueue {
            entries: VecDeque::new(),
            small: Vec::new(),
            small_start: 0,
            small_head: 0,
            large: VecDeque::new(),
            large_head: 0,
            cost: 0,
        }
    }
}

impl<Label> MessageQueue<Label> {
    #[inline(always)]
    pub fn push(&mut self, label: Label, payload: &Payload) {
        let bytes: &[u8] = payload;
        let is_large = payload.is_large();
        let position = if is_large {
            self.large.push_back(payload.to_bytes());
            self.large_head.wrapping_add(self.large.len() as u32 - 1)
        } else {
            if self.small.capacity() - self.small.len() < bytes.len() {
                self.reclaim();
            }
            let position = self.small_start.wrapping_add(self.small.len() as u32);
            self.small.extend_from_slice(bytes);
            position
        };
        self.entries.push_back(Entry {
            label,
            position,
            length: bytes.len() as u32 | if is_large { LARGE } else { 0 },
        });
        self.cost += cost(bytes.len());
    }

    /// Moves what is left to the front, if that frees more than it copies.
    #[cold]
    fn reclaim(&mut self) {
        let popped = self.small_head.wrapping_sub(self.small_start) as usize;
        if popped >= self.small.len() / 3 * 2 {
            self.small.drain(..popped);
            self.small_start = self.small_head;
        }
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<Label> {
        let entry = self.entries.pop_front()?;
        if entry.is_large() {
            self.large.pop_front();
            self.large_head = self.large_head.wrapping_add(1);
        } else {
            self.small_head = self.small_head.wrapping_add(entry.length);
        }
        if self.entries.is_empty() {
            self.small.clear();
            self.small_start = self.small_head;
        }
        self.cost -= cost((entry.length & !LARGE) as usize);
        Some(entry.label)
    }

    /// Empties the queue, oldest first.
    #[inline]
    pub fn drain(&mut self, mut handle: impl FnMut(Label, &Payload)) {
        let mut small = &self.small[self.small_head.wrapping_sub(self.small_start) as usize..];
        for entry in self.entries.drain(..) {
            let payload = match entry.is_large() {
                true => self.large.pop_front().map(Payload::Shared),
                false => small.split_off(..entry.length as usize).map(Payload::Borrowed),
            };
            handle(entry.label, &payload.expect("each entry has its payload"));
        }
        self.small.clear();
        (self.small_start, self.cost) = (self.small_head, 0);
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> Option<(&Label, Payload<'_>)> {
        let entry = self.entries.get(index)?;
        let payload = if entry.is_large() {
            Payload::Shared(
                self.large[entry.position.wrapping_sub(self.large_head) as usize].clone(),
            )
        } else {
            let start = entry.position.wrapping_sub(self.small_start) as usize;
            Payload::Borrowed(&self.small[start..start + entry.length as usize])
        };
        Some((&entry.label, payload))
    }

    #[inline(always)]
    pub fn bytes(&self, index: usize) -> Option<(&Label, &[u8])> {
        let entry = self.entries.get(index)?;
        let bytes = if entry.is_large() {
            &self.large[entry.position.wrapping_sub(self.large_head) as usize]
        } else {
            let start = entry.position.wrapping_sub(self.small_start) as usize;
            &self.small[start..start + entry.length as usize]
        };
        Some((&entry.label, bytes))
    }

    #[inline]
    pub fn label(&self, index: usize) -> Option<&Label> {
        self.entries.get(index).map(|entry| &entry.label)
    }

    pub fn last_label_mut(&mut self) -> Option<&mut Label> {
        self.entries.back_mut().map(|entry| &mut entry.label)
    }

    pub fn labels(&self) -> impl Iterator<Item = &Label> {
        self.entries.iter().map(|entry| &entry.label)
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The summed [`cost`] of the messages.
    #[inline]
    pub fn cost(&self) -> u64 {
        self.cost
    }

    #[inline]
    pub fn has_memory(&self) -> bool {
        self.entries.capacity() > 0
    }

    /// Gives back what a burst made it grow to.
    pub fn shrink(&mut self) {
        const KEPT_BYTES: usize = 64 << 10;
        self.reclaim();
        self.small.shrink_to(KEPT_BYTES.max(2 * self.small.len()));
        self.entries.shrink_to((KEPT_BYTES / size_of::<Entry<Label>>()).max(2 * self.len()));
    }

    /// Gives back the memory of an empty queue.
    pub fn trim(&mut self) {
        if self.is_empty() {
            *self = MessageQueue::default();
        }
    }
}
