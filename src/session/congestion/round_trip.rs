//! Round-trip times, and the timeouts that follow from them.

use std::time::Duration;

/// Timers tick by the millisecond, at both ends.
const TIMER_SLACK: Duration = Duration::from_millis(2);
const MOST_REORDERING: Duration = Duration::from_millis(50);

pub struct RoundTrip {
    latest: Duration,
    smoothed: Duration,
    variation: Duration,
    is_measured: bool,
}

impl RoundTrip {
    /// The first sample replaces the guess.
    pub fn new(guess: Duration) -> RoundTrip {
        RoundTrip { latest: guess, smoothed: guess, variation: guess / 4, is_measured: false }
    }

    pub fn add(&mut self, sample: Duration) {
        if !std::mem::replace(&mut self.is_measured, true) {
            (self.smoothed, self.variation) = (sample, sample / 2);
        }
        self.variation = (self.variation * 3 + self.smoothed.abs_diff(sample)) / 4;
        self.smoothed = (self.smoothed * 7 + sample) / 8;
        self.latest = sample;
    }

    pub fn latest(&self) -> Duration {
        self.latest
    }

    /// How long an overtaken datagram gets before it counts as lost.
    pub fn loss_delay(&self) -> Duration {
        self.latest + (self.latest / 16 + self.variation * 2).clamp(TIMER_SLACK, MOST_REORDERING)
    }

    /// How long to wait for an ACK before asking again.
    pub fn probe_delay(&self) -> Duration {
        // With few samples, the averages remember a stall for long.
        let longest = (self.latest * 4 + MOST_REORDERING).min(Duration::from_secs(1));
        (self.smoothed + self.variation * 4 + TIMER_SLACK).min(longest)
    }
}
