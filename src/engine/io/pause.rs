//! The timers that end gathering pauses.
//!
//! Setting the earliest timer of a CPU reprograms its hardware, which in a virtual machine costs as
//! much as the wake-up. So two take turns, and each is set while the other is still to fire.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

use crate::time::Time;

/// A pause whose end was set ahead may be off by one part in this of its length.
const TOLERANCE_PARTS: u32 = 4;

pub struct Pause {
    /// This pause's or the last one's, and the next one's.
    timers: [Timer; 2],
    has_begun: bool,
}

struct Timer {
    descriptor: OwnedFd,
    end: Time,
}

impl Pause {
    pub fn new() -> io::Result<Pause> {
        Ok(Pause { timers: [Timer::new()?, Timer::new()?], has_begun: false })
    }

    /// What is left of a pause of about `length`, which begins with the first call. A command
    /// interrupts it, and it then goes on to the same end.
    pub fn left(&mut self, now: Time, length: Duration) -> io::Result<Duration> {
        if !std::mem::replace(&mut self.has_begun, true) {
            self.timers.swap(0, 1);
            let [this, other] = &mut self.timers;
            if this.end.since(now).abs_diff(length) > length / TOLERANCE_PARTS {
                this.set(now, now + length)?;
            }
            // The next batch is likely to take as long as the last one did.
            let work = now.since(other.end).min(length * TOLERANCE_PARTS);
            other.set(now, this.end + work + length)?;
        }
        Ok(self.timers[0].end.since(now))
    }

    /// It becomes readable when the pause is over.
    pub fn descriptor(&self) -> RawFd {
        self.timers[0].descriptor.as_raw_fd()
    }

    pub fn finish(&mut self) {
        self.has_begun = false;
    }
}

impl Timer {
    fn new() -> io::Result<Timer> {
        let descriptor = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        Ok(Timer { descriptor, end: Time::LONG_AGO })
    }

    /// It also makes the descriptor unreadable until then.
    fn set(&mut self, now: Time, end: Time) -> io::Result<()> {
        let it_value = Timespec::try_from(end.since(now)).map_err(io::Error::other)?;
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        timerfd_settime(&self.descriptor, TimerfdTimerFlags::empty(), &once)?;
        self.end = end;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_keeps_near_its_length_however_long_the_work_between_takes() {
        let (mut random, length) = (fastrand::Rng::with_seed(1), Duration::from_micros(250));
        let (mut pause, mut now) = (Pause::new().unwrap(), Time::default());
        let mut set_ahead = 0;
        for round in 0..1000 {
            let planned = pause.timers[1].end;
            let left = pause.left(now, length).unwrap();
            assert!(left.abs_diff(length) <= length / TOLERANCE_PARTS, "{left:?}");
            assert_eq!(pause.left(now + left / 2, length).unwrap(), left - left / 2);
            set_ahead += usize::from(now + left == planned);
            pause.finish();
            let work_micros = if round % 100 == 0 { 0..5000 } else { 30..60 };
            now = now + left + Duration::from_micros(random.u64(work_micros));
        }
        assert!(set_ahead > 950, "{set_ahead}");
    }
}
