//! A queue of messages that allocates nothing for small ones and copies no large one.

use std::collections::VecDeque;
use std::ops::Deref;

use bytes::Bytes;

use super::spool::Spool;
use super::{buffers, cost};
use crate::net::{BASE_DATAGRAM_BYTES, JUMBO_DATAGRAM_BYTES};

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
            Payload::Borrowed(bytes) => bytes.len() > JUMBO_DATAGRAM_BYTES,
            Payload::Shared(bytes) => bytes.len() > BASE_DATAGRAM_BYTES,
        }
    }

    pub fn to_bytes(&self) -> Bytes {
        match self {
            Payload::Borrowed(bytes) => buffers::copy_of(bytes),
            Payload::Shared(bytes) => bytes.clone(),
        }
    }
}

impl AsRef<[u8]> for Payload<'_> {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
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
    small: Spool,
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

    #[inline(always)]
    fn bytes_in<'a>(&self, small: &'a Spool) -> &'a [u8] {
        small.get(self.position, self.position.wrapping_add(self.length))
    }
}

impl<Label> Default for MessageQueue<Label> {
    fn default() -> Self {
        MessageQueue {
            entries: VecDeque::new(),
            small: Spool::default(),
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
            let position = self.small.end();
            self.small.push(bytes);
            position
        };
        self.entries.push_back(Entry {
            label,
            position,
            length: bytes.len() as u32 | if is_large { LARGE } else { 0 },
        });
        self.cost += cost(bytes.len());
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<Label> {
        let entry = self.entries.pop_front()?;
        if entry.is_large() {
            self.large.pop_front();
            self.large_head = self.large_head.wrapping_add(1);
        } else {
            self.small.release(entry.position.wrapping_add(entry.length));
        }
        self.cost -= cost((entry.length & !LARGE) as usize);
        Some(entry.label)
    }

    /// Keeps only the last `length` bytes of the oldest payload, which must be a small one.
    #[inline]
    pub fn cut_front(&mut self, length: usize) -> Option<&mut Label> {
        let entry = self.entries.front_mut()?;
        let cut = entry.length - length as u32;
        (entry.position, entry.length) = (entry.position.wrapping_add(cut), length as u32);
        self.cost -= u64::from(cut);
        Some(&mut entry.label)
    }

    /// Empties the queue, oldest first.
    #[inline]
    pub fn drain(&mut self, mut handle: impl FnMut(Label, &Payload)) {
        for entry in self.entries.drain(..) {
            let payload = match entry.is_large() {
                true => Payload::Shared(self.large.pop_front().expect("it has its payload")),
                false => Payload::Borrowed(entry.bytes_in(&self.small)),
            };
            handle(entry.label, &payload);
        }
        self.small.release(self.small.end());
        (self.large_head, self.cost) = (0, 0);
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> Option<(&Label, Payload<'_>)> {
        let entry = self.entries.get(index)?;
        let payload = match entry.is_large() {
            true => Payload::Shared(
                self.large[entry.position.wrapping_sub(self.large_head) as usize].clone(),
            ),
            false => Payload::Borrowed(entry.bytes_in(&self.small)),
        };
        Some((&entry.label, payload))
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (&Label, Payload<'_>)> {
        (0..self.len()).map_while(|index| self.get(index))
    }

    #[inline]
    pub fn label(&self, index: usize) -> Option<&Label> {
        self.entries.get(index).map(|entry| &entry.label)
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

    /// Gives back the memory of an empty queue.
    pub fn trim(&mut self) {
        if self.is_empty() {
            *self = MessageQueue::default();
        }
    }
}
