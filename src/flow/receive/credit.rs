//! How far a reliable flow's sender may run ahead of whoever consumes its messages.

use std::time::Duration;

use crate::flow::{MOST_WINDOW_BYTES, WINDOW_BYTES};
use crate::time::Time;

/// A loss holds up all that follows it for a round trip or more, and again if its resend is lost.
/// The window covers this many, and the growth of a sender that is still speeding up.
const ROUND_TRIPS: f64 = 8.0;
/// So much of a round trip is the two ends' own queues, which a larger window would only lengthen.
const LOCAL_DELAY: Duration = Duration::from_millis(10);

/// All figures are in [`cost`](crate::flow::cost).
pub struct Credit {
    pub received: u64,
    pub limit: u64,
    /// The limit that the sender knows, or is about to.
    pub told: u64,
    /// What had been received and not consumed, when the owner last said.
    pub backlog: u64,
    /// The length of the next message, if there was no memory for it.
    pub wanted_bytes: Option<u32>,
    /// Whether that message was coming in fragments.
    pub wants_reassembly: bool,
    /// Its backlog waits for the disk, and so must take no memory from other flows.
    pub is_stored: bool,
    /// Two messages must fit, or each would wait for the one before to be consumed.
    last_large: u32,
    for_rate: u32,
    /// When the rate was last measured, and what had come by then.
    measured: (Time, u64),
}

impl Credit {
    pub fn new(is_stored: bool) -> Credit {
        Credit {
            received: 0,
            limit: WINDOW_BYTES,
            told: WINDOW_BYTES,
            backlog: 0,
            wanted_bytes: None,
            wants_reassembly: false,
            is_stored,
            last_large: 0,
            for_rate: 0,
            measured: (Time::LONG_AGO, 0),
        }
    }

    pub fn window(&self) -> u64 {
        u64::from(self.for_rate.max(2 * self.last_large)).clamp(WINDOW_BYTES, MOST_WINDOW_BYTES)
    }

    pub fn handle_large(&mut self, message_bytes: u32) {
        self.last_large = message_bytes;
    }

    /// `held` has come, and waits for an earlier message.
    pub fn measure(&mut self, now: Time, held: u64, round_trip: Duration) {
        let (elapsed, arrived) = (now.since(self.measured.0), self.received + held);
        if elapsed > round_trip {
            let bytes = arrived.saturating_sub(self.measured.1) as f64;
            let share = round_trip.saturating_sub(LOCAL_DELAY).div_duration_f64(elapsed);
            // A sender that is stalled by a loss will need the window again.
            self.for_rate = ((bytes * share * ROUND_TRIPS) as u32).max(self.for_rate / 8 * 7);
            self.measured = (now, arrived);
        }
    }

    /// How much more the sender could be allowed, if it may be at most `most_ahead` ahead.
    pub fn gain(&self, most_ahead: u64) -> u64 {
        let limit = (self.received + self.window()).saturating_sub(self.backlog);
        limit.min(self.received.saturating_add(most_ahead)).saturating_sub(self.limit)
    }

    #[inline]
    pub fn is_spent(&self) -> bool {
        self.received >= self.limit
    }
}
