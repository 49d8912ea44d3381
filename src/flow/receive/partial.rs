//! A message that is coming in fragments.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::flow::buffers;
use crate::net::JUMBO_DATAGRAM_BYTES;
use crate::time::Time;

/// A message that is passed on as it comes goes in parts of about this size.
const PART_BYTES: usize = 32 << 10;
/// On a slow link a smaller part goes after this, or subscribers would give the message up.
const PART_INTERVAL: Duration = Duration::from_millis(250);
/// The pieces that wait for an earlier one must average this, to bound what each costs to keep.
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
    /// The pieces beyond that, by their offsets. None overlaps another.
    ahead: BTreeMap<usize, Vec<u8>>,
    last_taken: Time,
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
            last_taken: Time::NEVER,
        }
    }

    /// Fragments may overlap, since a sender cuts a resend to the size that its path now carries.
    pub fn add(&mut self, origin: Time, offset: usize, part: &[u8]) -> Added {
        self.origin.get_or_insert(origin);
        if offset + part.len() <= self.end() {
            return Added::Duplicate;
        }
        if offset > self.end() {
            return self.add_ahead(offset, part);
        }
        self.extend(offset, part);
        while self.ahead.first_key_value().is_some_and(|first| *first.0 <= self.end())
            && let Some((offset, part)) = self.ahead.pop_first()
        {
            self.extend(offset, &part);
        }
        Added::New
    }

    pub fn is_complete(&self) -> bool {
        self.end() == self.message_bytes as usize
    }

    pub fn has_part(&self, now: Time) -> bool {
        let is_due = !self.filled.is_empty() && now.since(self.last_taken) >= PART_INTERVAL;
        self.is_in_parts && (self.filled.len() >= PART_BYTES || is_due)
    }

    /// All that has come in order since the last call.
    pub fn take(&mut self, now: Time) -> Vec<u8> {
        (self.taken_bytes, self.last_taken) = (self.end(), now);
        // The budget counts only a part's bytes, and a slow link's parts are small.
        if self.filled.len() < self.filled.capacity() / 2 {
            self.filled.shrink_to_fit();
        }
        std::mem::take(&mut self.filled)
    }

    fn end(&self) -> usize {
        self.taken_bytes + self.filled.len()
    }

    /// Keeps the bytes that no piece has yet.
    fn add_ahead(&mut self, offset: usize, part: &[u8]) -> Added {
        let (mut at, end, mut added) = (offset, offset + part.len(), Added::Duplicate);
        while at < end {
            let before = self.ahead.range(..=at).next_back().map(|(start, it)| start + it.len());
            if let Some(held_until) = before.filter(|&until| until > at) {
                at = held_until;
                continue;
            }
            let until = self.ahead.range(at..end).next().map_or(end, |next| *next.0);
            let new = &part[at - offset..until - offset];
            let is_crowded = self.ahead.len() > self.message_bytes as usize / LEAST_MEAN_BYTES + 8;
            match self.ahead.range_mut(..at).next_back() {
                // A long piece would be copied each time that it grew.
                Some((_, piece)) if before == Some(at) && piece.len() < 2 * LEAST_MEAN_BYTES => {
                    piece.reserve_exact(new.len());
                    piece.extend_from_slice(new)
                }
                _ if is_crowded => return Added::Inconsistent,
                _ => _ = self.ahead.insert(at, new.into()),
            }
            (at, added) = (until, Added::New);
        }
        added
    }

    fn extend(&mut self, offset: usize, part: &[u8]) {
        let Some(new) = part.get(self.end() - offset..).filter(|new| !new.is_empty()) else {
            return;
        };
        if self.filled.capacity() - self.filled.len() < new.len() {
            let missing = self.message_bytes as usize - self.end();
            // The fragment that fills a part must fit too, whatever the sizes of those before it.
            let part_bytes = match self.filled.len() {
                0 if new.len() >= PART_BYTES => new.len(),
                filled => filled.max(PART_BYTES) + part.len().max(JUMBO_DATAGRAM_BYTES),
            };
            match if self.is_in_parts { part_bytes.min(missing) } else { missing } {
                bytes if self.filled.is_empty() => self.filled = buffers::take(bytes),
                bytes => self.filled.reserve_exact(bytes),
            }
        }
        self.filled.extend_from_slice(new);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_take_little_more_memory_than_their_bytes_however_they_come() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut partial, mut now) = (Partial::new(16 << 20, true), Time::default());
        for _ in 0..1000 {
            let longest = [1, 1400, JUMBO_DATAGRAM_BYTES, 65_000][random.usize(..4)];
            partial.add(now, partial.end(), &vec![0; random.usize(1..=longest)]);
            now = now + PART_INTERVAL * u32::from(random.usize(..20) == 0);
            if partial.has_part(now) {
                let part = partial.take(now);
                assert!(part.capacity() <= 2 * part.len() + 1);
            }
        }
    }
}
