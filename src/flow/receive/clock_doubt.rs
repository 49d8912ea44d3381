//! Distrust of a commander whose clock has been seen to run ahead.
//!
//! Its timely commands are dropped for their origins. One that was held up for as long as the clock
//! is ahead would look fresh, and those would be the only ones to get through.

use std::time::Duration;

use crate::time::Time;

/// Longer than the commands that one stall has held up take to arrive.
const PROBATION: Duration = Duration::from_secs(1);

pub struct ClockDoubt {
    future_origin: Time,
    /// When the first came of the origins that have looked right since.
    sound_since: Time,
}

impl ClockDoubt {
    pub fn new(future_origin: Time) -> ClockDoubt {
        ClockDoubt { future_origin, sound_since: Time::NEVER }
    }

    /// Takes an origin that looks right. True if the clock has been set back, or has looked right
    /// for long enough.
    pub fn is_lifted(&mut self, origin: Time, now: Time) -> bool {
        self.sound_since = self.sound_since.min(now);
        origin < self.future_origin || now.since(self.sound_since) >= PROBATION
    }
}
