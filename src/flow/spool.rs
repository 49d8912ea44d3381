//! Bytes that are added at the back and freed from the front. What is added at once lies in one piece.

use std::collections::VecDeque;

/// A long queue is kept in chunks, so that it needs no copy and little more memory than its bytes.
const CHUNK_BYTES: usize = 64 << 10;

/// Positions count from the first byte that was ever added, and wrap.
#[derive(Default)]
pub struct Spool {
    /// The last chunk.
    bytes: Vec<u8>,
    /// The positions of that chunk's first byte, and of the first byte that is still needed.
    start: u32,
    head: u32,
    long: Option<Box<Long>>,
}

/// What only a long queue needs.
#[derive(Default)]
struct Long {
    earlier: VecDeque<Chunk>,
    spare: Vec<Vec<u8>>,
}

struct Chunk {
    start: u32,
    bytes: Vec<u8>,
}

impl Spool {
    #[inline(always)]
    pub fn end(&self) -> u32 {
        self.start.wrapping_add(self.bytes.len() as u32)
    }

    /// They must lie in one piece.
    #[inline(always)]
    pub fn get(&self, from: u32, until: u32) -> &[u8] {
        let (start, bytes) = match self.long.as_deref() {
            Some(Long { earlier, .. }) if is_before(from, self.start) => {
                let count = earlier.partition_point(|chunk| !is_before(from, chunk.start));
                let Chunk { start, bytes } = &earlier[count - 1];
                (*start, bytes)
            }
            _ => (self.start, &self.bytes),
        };
        &bytes[from.wrapping_sub(start) as usize..until.wrapping_sub(start) as usize]
    }

    #[inline(always)]
    pub fn push(&mut self, bytes: &[u8]) {
        self.reserve(bytes.len());
        self.bytes.extend_from_slice(bytes);
    }

    /// Makes room for so many bytes. True if they will lie in one piece with those before them.
    #[inline(always)]
    pub fn reserve(&mut self, bytes: usize) -> bool {
        self.bytes.capacity() - self.bytes.len() >= bytes || self.make_room(bytes)
    }

    #[inline]
    pub fn prefetch_end(&self, prefetch: impl Fn(*const u8)) {
        prefetch(self.bytes.as_ptr_range().end);
    }

    /// The buffer, to append what was reserved to.
    #[inline(always)]
    pub fn tail(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }

    /// Frees all before `position`.
    #[inline(always)]
    pub fn release(&mut self, position: u32) {
        self.head = position;
        if let Some(Long { earlier, spare }) = self.long.as_deref_mut() {
            let free = earlier.partition_point(|chunk| !is_before(position, chunk.end()));
            spare.extend(earlier.drain(..free).map(|chunk| chunk.bytes));
        }
        if position == self.end() {
            self.bytes.clear();
            self.start = position;
        }
    }

    /// Gives back what a burst made it grow to.
    pub fn shrink(&mut self) {
        self.long.take_if(|long| {
            long.spare = Vec::new();
            long.earlier.is_empty()
        });
    }

    #[cold]
    fn make_room(&mut self, bytes: usize) -> bool {
        let freed =
            if is_before(self.head, self.start) { 0 } else { self.head.wrapping_sub(self.start) };
        // What is left moves to the front, if that frees more than it copies.
        if freed as usize >= self.bytes.len() / 3 * 2 {
            self.bytes.drain(..freed as usize);
            self.start = self.start.wrapping_add(freed);
        }
        let needed = self.bytes.len() + bytes;
        if needed <= CHUNK_BYTES || self.bytes.is_empty() {
            let capacity = needed.next_power_of_two().min(CHUNK_BYTES).max(needed);
            self.bytes.reserve_exact(capacity - self.bytes.len());
            return true;
        }
        let (end, long) = (self.end(), self.long.get_or_insert_default());
        let mut next = long.spare.pop().unwrap_or_default();
        next.clear();
        next.reserve_exact(CHUNK_BYTES.max(bytes));
        let start = std::mem::replace(&mut self.start, end);
        long.earlier.push_back(Chunk { start, bytes: std::mem::replace(&mut self.bytes, next) });
        false
    }
}

impl Chunk {
    fn end(&self) -> u32 {
        self.start.wrapping_add(self.bytes.len() as u32)
    }
}

#[inline(always)]
fn is_before(position: u32, other: u32) -> bool {
    (position.wrapping_sub(other) as i32) < 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_gives_back_what_was_added_and_takes_little_more_memory_than_that() {
        let mut random = fastrand::Rng::with_seed(1);
        let start = u32::MAX - 100_000;
        let mut spool = Spool { start, head: start, ..Spool::default() };
        let mut model = VecDeque::<(u32, Vec<u8>)>::new();
        for round in 0..6000 {
            let longest = [0, 40, 9000][random.usize(..3)];
            let bytes = vec![round as u8; random.usize(..=longest)];
            model.push_back((spool.end(), bytes.clone()));
            spool.push(&bytes);
            let (from, expected) = &model[random.usize(..model.len())];
            assert_eq!(spool.get(*from, from.wrapping_add(expected.len() as u32)), expected);

            let kept = [0, 3, 800][round / 1000 % 3];
            model.drain(..model.len().saturating_sub(kept));
            spool.release(model.front().map_or(spool.end(), |first| first.0));
            if random.usize(..50) == 0 {
                spool.shrink();
            }
            let earlier = spool.long.iter().flat_map(|it| &it.earlier);
            let memory = earlier.map(|it| it.bytes.capacity()).sum::<usize>();
            let held = spool.end().wrapping_sub(spool.head) as usize;
            assert!(memory <= held * 5 / 4 + 2 * CHUNK_BYTES, "{memory} for {held}");
        }
    }
}
