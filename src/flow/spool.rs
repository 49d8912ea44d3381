//! Bytes that are added at the back and freed from the front, and lie in one piece meanwhile.

/// Positions count from the first byte that was ever added, and wrap.
#[derive(Default)]
pub struct Spool {
    bytes: Vec<u8>,
    /// The positions of the buffer's first byte, and of the first that is still needed.
    start: u32,
    head: u32,
}

impl Spool {
    #[inline(always)]
    pub fn end(&self) -> u32 {
        self.start.wrapping_add(self.bytes.len() as u32)
    }

    #[inline(always)]
    pub fn get(&self, from: u32, until: u32) -> &[u8] {
        &self.bytes[self.offset(from)..self.offset(until)]
    }

    #[inline(always)]
    pub fn push(&mut self, bytes: &[u8]) {
        self.tail(bytes.len()).extend_from_slice(bytes);
    }

    /// The buffer, to append about so many bytes to.
    #[inline(always)]
    pub fn tail(&mut self, bytes: usize) -> &mut Vec<u8> {
        if self.bytes.capacity() - self.bytes.len() < bytes {
            self.reclaim();
        }
        &mut self.bytes
    }

    /// Frees all before `position`.
    #[inline(always)]
    pub fn release(&mut self, position: u32) {
        self.head = position;
        if position == self.end() {
            self.bytes.clear();
            self.start = position;
        }
    }

    /// Gives back what a burst made it grow to.
    pub fn shrink(&mut self) {
        const KEPT_BYTES: usize = 64 << 10;
        self.reclaim();
        self.bytes.shrink_to(KEPT_BYTES.max(2 * self.bytes.len()));
    }

    #[inline(always)]
    fn offset(&self, position: u32) -> usize {
        position.wrapping_sub(self.start) as usize
    }

    /// Moves what is left to the front, if that frees more than it copies.
    #[cold]
    fn reclaim(&mut self) {
        let freed = self.offset(self.head);
        if freed >= self.bytes.len() / 3 * 2 {
            self.bytes.drain(..freed);
            self.start = self.head;
        }
    }
}
