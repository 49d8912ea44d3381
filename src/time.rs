//! Monotonic time. Protocol code is handed a [`Time`] and never reads a clock.

use std::ops::{Add, Sub};
use std::time::Duration;

/// Nanoseconds on some monotonic clock. Signed, since a message can be older than the clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(i64);

impl Time {
    /// Later than any deadline.
    pub const NEVER: Time = Time(i64::MAX);
    /// Earlier than any event.
    pub const LONG_AGO: Time = Time(i64::MIN);

    /// Reads `CLOCK_BOOTTIME`, which counts time spent suspended, so a sleep ages messages too.
    pub fn now() -> Time {
        let now = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
        Time(now.tv_sec * 1_000_000_000 + now.tv_nsec)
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
