//! The node's wall clock as a unit knows it, with the time that the telling took added.

use std::collections::VecDeque;
use std::time::Duration;

use crate::time::Time;

/// The least of this many is the path's own delay, free of queues and of the node's disk.
const KEPT_ROUND_TRIPS: usize = 8;

#[derive(Default)]
pub struct Clock {
    /// The time that the node told, less ours when it arrived.
    offset_micros: Option<i64>,
    /// How long that took to arrive. `None` until a round trip has been measured.
    delay: Option<Duration>,
    round_trips: VecDeque<Duration>,
}

impl Clock {
    pub fn set(&mut self, arrived_at: Time, unix_micros: i64) {
        self.offset_micros = Some(unix_micros.saturating_sub(arrived_at.micros()));
        self.delay = self.round_trips.iter().min().map(|&trip| trip / 2);
    }

    pub fn note_round_trip(&mut self, trip: Duration) {
        if self.round_trips.len() == KEPT_ROUND_TRIPS {
            self.round_trips.pop_front();
        }
        self.round_trips.push_back(trip);
        self.delay.get_or_insert(trip / 2);
    }

    /// The next login may take another path.
    pub fn forget_round_trips(&mut self) {
        self.round_trips.clear();
    }

    pub fn unix_micros(&self, now: Time) -> Option<i64> {
        let delayed = now + self.delay.unwrap_or_default();
        self.offset_micros.map(|offset| offset.saturating_add(delayed.micros()))
    }
}
