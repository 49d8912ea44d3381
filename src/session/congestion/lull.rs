//! Finds out how much of a path's delay is not flowhub's doing.
//!
//! One sender cannot tell by slowing down, since the others on its link would take up the room. So
//! all that see a lasting delay slow down at the same moments, by the hub's clock. What is left of
//! the delay then is jitter, a longer route, or another protocol's queue.

use std::time::Duration;

use super::delay::Delay;
use super::delivery::Sample;
use super::rate::QUEUE;
use crate::time::{Time, nanos};

const PERIOD: Duration = Duration::from_secs(2);
const LENGTHS: (Duration, Duration) = (Duration::from_millis(200), Duration::from_millis(1000));

pub struct Lull {
    /// Of the next one. It is skipped if it has no length.
    start: Time,
    length: Duration,
    /// Whether the delay has gone by itself since the last one.
    is_needless: bool,
    least_within: Duration,
    /// Whether there has been one on this path.
    has_been: bool,
}

impl Lull {
    pub fn at(start: Time) -> Lull {
        Lull {
            start,
            length: Duration::ZERO,
            is_needless: false,
            least_within: Duration::MAX,
            has_been: false,
        }
    }

    /// Gives the round trip that a lull has left, once that is known.
    pub fn add(
        &mut self,
        now: Time,
        hub_now: Time,
        reading: Sample,
        path: &Delay,
        is_sparse: bool,
    ) -> Option<Duration> {
        if now < self.start {
            // One that has joined a crowded link may never have seen it without a queue.
            let known = if is_sparse && !self.has_been { Duration::ZERO } else { path.least() };
            let delay = reading.round_trip.saturating_sub(known);
            self.is_needless |=
                delay.max(path.noise() / 4) < QUEUE && self.start.since(now) < PERIOD / 2;
            let length = (delay * 2).clamp(LENGTHS.0, LENGTHS.1);
            self.length = if self.is_needless { Duration::ZERO } else { length };
        }
        if reading.sent >= self.start + self.length * 3 / 4 {
            self.least_within = self.least_within.min(reading.round_trip);
        }
        if reading.sent < self.start + self.length {
            return None;
        }
        let wait = nanos(PERIOD) - hub_now.nanos().rem_euclid(nanos(PERIOD));
        let over = std::mem::replace(self, Lull::at(now.plus_nanos(wait)));
        self.has_been = over.has_been || !over.length.is_zero();
        Some(if over.length.is_zero() { path.least() } else { over.least_within })
    }

    /// Whether one had begun by `time` whose outcome is not known yet.
    pub fn has_begun(&self, time: Time) -> bool {
        !self.length.is_zero() && time >= self.start
    }

    /// Whether one is on, and until when that holds.
    pub fn is_on(&self, now: Time) -> (bool, Time) {
        let end = self.start + self.length;
        match now {
            _ if self.length.is_zero() || now >= end => (false, Time::NEVER),
            _ if now < self.start => (false, self.start),
            _ => (true, end),
        }
    }
}
