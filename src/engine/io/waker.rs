//! Waking a shard from another thread.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use crossbeam::utils::CachePadded;
use rustix::event::{EventfdFlags, eventfd};

const AWAKE: u8 = 0;
// What the owner is doing.
const ASLEEP: u8 = 1;
const GATHERING: u8 = 2;
// What has come for it.
const WOKEN: u8 = 4;
const COMMAND: u8 = 8;

/// Ends its owner's current or next wait.
#[derive(Clone, Debug)]
pub struct Waker(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    /// Each write also reads it, so whichever side comes second sees all that the first did before.
    state: CachePadded<AtomicU8>,
    event: OwnedFd,
}

impl Waker {
    pub fn new() -> io::Result<Waker> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Waker(Arc::new(Shared { state: CachePadded::new(AtomicU8::new(AWAKE)), event })))
    }

    /// Call it after queueing the work. It makes a system call only if the owner is asleep, and
    /// leaves a gathering pause to run its course.
    #[inline]
    pub fn wake(&self) {
        if self.0.state.fetch_or(WOKEN, Ordering::AcqRel) & (ASLEEP | WOKEN) == ASLEEP {
            self.signal();
        }
    }

    /// As [`wake`](Waker::wake), but it interrupts a gathering pause too.
    #[inline]
    pub fn wake_for_command(&self) {
        let before = self.0.state.fetch_or(WOKEN | COMMAND, Ordering::AcqRel);
        if before & (ASLEEP | WOKEN) == ASLEEP || before & (GATHERING | COMMAND) == GATHERING {
            self.signal();
        }
    }

    fn signal(&self) {
        // This fails only on a full counter, which wakes the owner just as well.
        let _ = rustix::io::write(&self.0.event, &1u64.to_ne_bytes());
    }

    /// False if a command has come, and has not been taken.
    pub(super) fn announce_pause(&self) -> bool {
        self.0.state.fetch_or(GATHERING, Ordering::AcqRel) & COMMAND == 0
    }

    /// False if a wake has come since the last wait.
    pub(super) fn announce_sleep(&self) -> bool {
        self.0.state.fetch_or(ASLEEP, Ordering::AcqRel) & WOKEN == 0
    }

    pub(super) fn announce_awake(&self) {
        self.0.state.fetch_and(COMMAND, Ordering::AcqRel);
    }

    /// Whether a command has come since the last call.
    #[inline]
    pub(super) fn take_command(&self) -> bool {
        self.0.state.load(Ordering::Relaxed) & COMMAND != 0
            && self.0.state.fetch_and(!COMMAND, Ordering::AcqRel) & COMMAND != 0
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

        waker.announce_awake();
        assert!(waker.announce_pause());
        waker.wake();
        assert!(!was_signalled());
        waker.wake_for_command();
        assert!(was_signalled());
    }
}
