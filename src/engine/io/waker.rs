//! Waking a shard from another thread.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use crossbeam::utils::CachePadded;
use rustix::event::{EventfdFlags, eventfd};

const AWAKE: u8 = 0;
const ASLEEP: u8 = 1;
const WOKEN: u8 = 2;

/// Ends its owner's current or next wait.
#[derive(Clone, Debug)]
pub struct Waker(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    /// Only ever swapped, so whichever side comes second sees all that the first did before.
    state: CachePadded<AtomicU8>,
    event: OwnedFd,
}

impl Waker {
    pub fn new() -> io::Result<Waker> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Waker(Arc::new(Shared { state: CachePadded::new(AtomicU8::new(AWAKE)), event })))
    }

    /// Call it after queueing the work. It makes a system call only if the owner is asleep.
    #[inline]
    pub fn wake(&self) {
        if self.0.state.swap(WOKEN, Ordering::AcqRel) == ASLEEP {
            // This fails only on a full counter, which wakes the owner just as well.
            let _ = rustix::io::write(&self.0.event, &1u64.to_ne_bytes());
        }
    }

    /// False if a wake has come since the last wait.
    pub(super) fn announce_sleep(&self) -> bool {
        self.0.state.swap(ASLEEP, Ordering::AcqRel) != WOKEN
    }

    pub(super) fn announce_awake(&self) {
        self.0.state.swap(AWAKE, Ordering::AcqRel);
    }

    pub(super) fn descriptor(&self) -> RawFd {
        self.0.event.as_raw_fd()
    }

    /// Makes the descriptor unreadable again, if it is not already.
    pub(super) fn clear(&self) {
        let _ = rustix::io::read(&self.0.event, &mut [0; 8]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_sleeping_owner_costs_a_system_call() {
        let waker = Waker::new().unwrap();
        waker.wake();
        let was_signalled = || rustix::io::read(&waker.0.event, &mut [0; 8]).is_ok();
        assert!(!was_signalled());
        assert!(!waker.announce_sleep(), "the wake is remembered");
        waker.announce_awake();
        assert!(waker.announce_sleep());
        waker.wake();
        assert!(was_signalled());
    }
}
