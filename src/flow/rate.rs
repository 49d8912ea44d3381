//! Rates: a limit with a burst, and a downsampler. Each keeps only the time when a message is due.

use crate::time::Time;
use crate::wire::qos::Qos;

fn interval_nanos(rate_hz: Option<f64>) -> i64 {
    rate_hz.map_or(0, |rate| (1e9 / rate) as i64)
}

/// Admits at most `burst + rate × t` messages in any span `t`.
#[derive(Clone, Copy, Debug)]
pub struct RateWindow {
    due: Time,
    interval_nanos: i64,
    burst_nanos: i64,
}

impl RateWindow {
    pub fn new(rate_hz: Option<f64>, burst: u32) -> RateWindow {
        let interval_nanos = interval_nanos(rate_hz);
        let burst_nanos = interval_nanos.saturating_mul(i64::from(burst.max(1)) - 1);
        RateWindow { due: Time::LONG_AGO, interval_nanos, burst_nanos }
    }

    /// The receiver's limit. It is looser than the grant, because origin times shift a little
    /// as clock sync settles, and a sender that keeps to its grant must never be policed.
    pub fn policing(grant: &Qos) -> RateWindow {
        let mut window = RateWindow::new(grant.max_rate_hz.map(|rate| rate * 1.02), grant.burst);
        let slack_nanos = window.interval_nanos.saturating_mul(4).saturating_add(100_000_000);
        window.burst_nanos = window.burst_nanos.saturating_add(slack_nanos);
        window
    }

    #[inline]
    pub fn is_unlimited(&self) -> bool {
        self.interval_nanos == 0
    }

    #[inline]
    pub fn admit(&mut self, at: Time) -> bool {
        if self.is_unlimited() {
            return true;
        }
        let admitted = at >= self.next_admission();
        if admitted {
            self.due = self.due.max(at).plus_nanos(self.interval_nanos);
        }
        admitted
    }

    /// For a reliable message, which waits for its turn, and so may have had it after its origin.
    pub fn admit_in_turn(&mut self, origin: Time, now: Time) -> bool {
        self.admit(origin.max(self.next_admission().min(now)))
    }

    /// Whether a message with so many `before` it can have had its turn by `now`.
    #[inline]
    pub fn has_had_turn(&self, before: u64, now: Time) -> bool {
        let wait_nanos = self.interval_nanos.saturating_mul(before as i64);
        self.due == Time::LONG_AGO || self.next_admission().plus_nanos(wait_nanos) <= now
    }

    #[inline]
    pub fn next_admission(&self) -> Time {
        self.due.plus_nanos(-self.burst_nanos)
    }
}

/// Thins a flow to an average rate. It takes the message nearest to each due time, so neither
/// jitter nor a source whose period does not divide the interval costs it any of its rate.
#[derive(Clone, Copy, Debug)]
pub struct Downsampler {
    due: Time,
    interval_nanos: i64,
}

impl Downsampler {
    pub fn new(rate_hz: f64) -> Downsampler {
        Downsampler { due: Time::LONG_AGO, interval_nanos: interval_nanos(Some(rate_hz)) }
    }

    #[inline]
    pub fn would_admit(&self, at: Time) -> bool {
        self.interval_nanos == 0 || at.plus_nanos(self.interval_nanos / 2) >= self.due
    }

    #[inline]
    pub fn admit(&mut self, at: Time) -> bool {
        let interval = self.interval_nanos;
        if !self.would_admit(at) {
            return false;
        }
        // A pause earns no burst.
        let paused = at > self.due.plus_nanos(interval);
        self.due = if paused { at } else { self.due }.plus_nanos(interval);
        true
    }
}
