//! A message that is coming in fragments.

use std::collections::BTreeMap;

use bytes::Bytes;

use crate::time::Time;

/// A message that is passed on as it comes goes in parts of about this size.
const PART_BYTES: usize = 32 << 10;
/// Fragments that wait for an earlier one must average this, to bound what each costs to keep.
const LEAST_MEAN_BYTES: usize = 128;

pub struct Partial {
    /// `None` until a fragment has come.
    pub origin: Option<Time>,
    pub message_bytes: u32,
    /// Whether it is taken in parts, and not only once it is whole.
    pub is_in_parts: bool,
    taken_bytes: usize,
    /// What follows that with no hole.
    filled: Vec<u8>,
    ahead: BTreeMap<usize, Box<[u8]>>,
    ahead_bytes: usize,
}

pub enum Added {
    New,
    Duplicate,
    /// It contradicts the message's other fragments, or they are absurdly small.
    Inconsistent,
}

impl Partial {
    pub fn new(message_bytes: u32, is_in_parts: bool) -> Partial {
        Partial {
            origin: None,
            message_bytes,
            is_in_parts,
            taken_bytes: 0,
            filled: Vec::new(),
            ahead: BTreeMap::new(),
            ahead_bytes: 0,
        }
    }

    /// Fragments may overlap, since a sender cuts a resend to the size that its path now carries.
    pub fn add(&mut self, origin: Time, offset: usize, part: &[u8]) -> Added {
        self.origin.get_or_insert(origin);
        let held = self.ahead.get(&offset).map_or(0, |held| held.len());
        if offset + part.len() <= self.end() || part.len() <= held {
            return Added::Duplicate;
        }
        if offset > self.end() {
            let total = self.message_bytes as usize;
            if self.ahead.len() > total / LEAST_MEAN_BYTES + 8 || self.ahead_bytes > 2 * total {
                return Added::Inconsistent;
            }
            self.ahead_bytes += part.len() - held;
            self.ahead.insert(offset, part.into());
            return Added::New;
        }
        self.extend(offset, part);
        while self.ahead.first_key_value().is_some_and(|first| *first.0 <= self.end())
            && let Some((offset, part)) = self.ahead.pop_first()
        {
            self.ahead_bytes -= part.len();
            self.extend(offset, &part);
        }
        Added::New
    }

    pub fn is_complete(&self) -> bool {
        self.end() == self.message_bytes as usize
    }

    pub fn has_part(&self) -> bool {
        self.is_in_parts && self.filled.len() >= PART_BYTES
    }

    /// All that has come in order since the last call.
    pub fn take(&mut self) -> Bytes {
        self.taken_bytes = self.end();
        std::mem::take(&mut self.filled).into()
    }

    fn end(&self) -> usize {
        self.taken_bytes + self.filled.len()
    }

    fn extend(&mut self, offset: usize, part: &[u8]) {
        let Some(new) = part.get(self.end() - offset..).filter(|new| !new.is_empty()) else {
            return;
        };
        if self.filled.capacity() - self.filled.len() < new.len() {
            let missing = self.message_bytes as usize - self.end();
            let wanted = if self.is_in_parts { self.filled.len().max(PART_BYTES) } else { missing };
            self.filled.reserve_exact(wanted.next_multiple_of(part.len()).min(missing));
        }
        self.filled.extend_from_slice(new);
    }
}
