//! Monotonic time. Protocol code is handed a [`Time`] and never reads a clock.

use std::ops::{Add, Sub};
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// Nanoseconds on some monotonic clock. Signed, since a message can be older than the clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(i64);

impl Time {
    /// Later than any deadline.
    pub const NEVER: Time = Time(i64::MAX);
    /// Earlier than any event.
    pub const LONG_AGO: Time = Time(i64::MIN);

    /// Reads this machine's [`Clock`].
    #[inline]
    pub fn now() -> Time {
        static CLOCK: Clock = Clock::new();
        CLOCK.read(|id| {
            let time = clock_gettime(id);
            time.tv_sec * 1_000_000_000 + time.tv_nsec
        })
    }

    pub const fn from_nanos(nanos: i64) -> Time {
        Time(nanos)
    }

    pub const fn from_micros(micros: i64) -> Time {
        Time(micros.saturating_mul(1000))
    }

    pub const fn nanos(self) -> i64 {
        self.0
    }

    /// Rounds towards the past.
    pub const fn micros(self) -> i64 {
        self.0.div_euclid(1000)
    }

    /// Zero if `earlier` is in fact later.
    #[inline]
    pub fn since(self, earlier: Time) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0).max(0) as u64)
    }

    #[inline]
    pub const fn plus_nanos(self, nanos: i64) -> Time {
        Time(self.0.saturating_add(nanos))
    }

    /// The last multiple of `step` by then. Timers that are set so share their wake-ups.
    #[inline]
    pub fn floor(self, step: Duration) -> Time {
        self.plus_nanos(-self.0.rem_euclid(nanos(step)))
    }

    /// Up to 17 ms later, for a timer that is in no hurry. The step is a power of two, so the hub's
    /// own rounding of distant timers leaves it as it is.
    #[inline]
    pub fn coarse(self) -> Time {
        const STEP: Duration = Duration::from_nanos(1 << 24);
        (self + STEP).floor(STEP)
    }
}

/// `CLOCK_MONOTONIC_RAW` plus the time spent suspended. The kernel has no such clock: NTP slews
/// `CLOCK_BOOTTIME` by up to 8%, which would stretch a TTL, and the raw clock stops in a suspend.
pub struct Clock {
    suspended_nanos: AtomicI64,
    /// What the coarse wall clock read when that was measured.
    measured_at: AtomicI64,
}

impl Clock {
    /// A thread that is held up for longer between two readings takes them again.
    const LONGEST_READING_NANOS: i64 = 100_000;

    pub const fn new() -> Clock {
        Clock { suspended_nanos: AtomicI64::new(i64::MIN), measured_at: AtomicI64::new(i64::MIN) }
    }

    /// `kernel` gives one of the kernel's clocks in nanoseconds.
    #[inline]
    pub fn read(&self, kernel: impl Fn(ClockId) -> i64) -> Time {
        // This one is nearly free to read, and moves at each tick and across each suspend.
        let tick = kernel(ClockId::RealtimeCoarse);
        if tick != self.measured_at.load(Ordering::Acquire) {
            self.measure_suspension(&kernel);
            self.measured_at.store(tick, Ordering::Release);
        }
        Time(kernel(ClockId::MonotonicRaw) + self.suspended_nanos.load(Ordering::Relaxed))
    }

    /// The two clocks are slewed alike, so their difference is the suspension alone. A reading
    /// can only fall short of that, so the highest is kept, and time never goes back.
    #[cold]
    fn measure_suspension(&self, kernel: impl Fn(ClockId) -> i64) {
        loop {
            let [before, boot, after] =
                [ClockId::Monotonic, ClockId::Boottime, ClockId::Monotonic].map(&kernel);
            self.suspended_nanos.fetch_max(boot - after, Ordering::Relaxed);
            if after - before <= Clock::LONGEST_READING_NANOS {
                return;
            }
        }
    }
}

impl Default for Clock {
    fn default() -> Clock {
        Clock::new()
    }
}

/// Saturates at about 292 years.
#[inline]
pub fn nanos(duration: Duration) -> i64 {
    i64::try_from(duration.as_nanos()).unwrap_or(i64::MAX)
}

impl Add<Duration> for Time {
    type Output = Time;

    #[inline]
    fn add(self, duration: Duration) -> Time {
        self.plus_nanos(nanos(duration))
    }
}

impl Sub<Duration> for Time {
    type Output = Time;

    #[inline]
    fn sub(self, duration: Duration) -> Time {
        self.plus_nanos(-nanos(duration))
    }
}
