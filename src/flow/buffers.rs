//! Reuses the buffers of large messages and of their parts. The allocator would give each back to
//! the kernel, and the page faults of the next would cost more than encrypting it.

use std::collections::VecDeque;
use std::sync::Mutex;

use bytes::Bytes;

/// The allocator reuses smaller ones by itself.
const LEAST_BYTES: usize = 32 << 10;
/// Enough for the parts, or the messages, that one flow has under way at both its ends.
const MOST_SPARE_BYTES: usize = 48 << 20;

/// Any thread may drop a message. No one waits for this lock: a thread that finds it taken uses the
/// allocator.
static SPARES: Mutex<Spares> = Mutex::new(Spares::NONE);

struct Spares {
    /// The newest is last, and the likeliest to be cached still.
    buffers: VecDeque<Vec<u8>>,
    bytes: usize,
}

struct Reusable(Vec<u8>);

/// An empty buffer for so many bytes, and at most a quarter more.
pub fn take(bytes: usize) -> Vec<u8> {
    let spare = || {
        let mut spares = SPARES.try_lock().ok()?;
        let fits = |spare: &Vec<u8>| (bytes..=bytes + bytes / 4).contains(&spare.capacity());
        let index = spares.buffers.iter().rposition(fits)?;
        spares.remove(index)
    };
    (bytes >= LEAST_BYTES).then(spare).flatten().unwrap_or_else(|| Vec::with_capacity(bytes))
}

/// The buffer can be taken again once the result and its clones have been dropped.
pub fn share(buffer: Vec<u8>) -> Bytes {
    if buffer.len() < LEAST_BYTES { buffer.into() } else { Bytes::from_owner(Reusable(buffer)) }
}

pub fn copy_of(bytes: &[u8]) -> Bytes {
    let mut buffer = take(bytes.len());
    buffer.extend_from_slice(bytes);
    share(buffer)
}

/// Frees the spare buffers.
pub fn trim() {
    SPARES.try_lock().into_iter().for_each(|mut spares| *spares = Spares::NONE);
}

impl Spares {
    const NONE: Spares = Spares { buffers: VecDeque::new(), bytes: 0 };

    fn remove(&mut self, index: usize) -> Option<Vec<u8>> {
        self.buffers.remove(index).inspect(|buffer| self.bytes -= buffer.capacity())
    }
}

impl AsRef<[u8]> for Reusable {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Reusable {
    fn drop(&mut self) {
        let Ok(mut spares) = SPARES.try_lock() else { return };
        self.0.clear();
        spares.bytes += self.0.capacity();
        spares.buffers.push_back(std::mem::take(&mut self.0));
        while spares.bytes > MOST_SPARE_BYTES {
            spares.remove(0);
        }
    }
}
