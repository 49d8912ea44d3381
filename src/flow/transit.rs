//! When the messages that a shard sends had reached the hub, for its histogram of time in the hub.

use crate::time::Time;

pub struct Transit {
    /// `NEVER` where no one measures, as in a client.
    batch_arrived: Time,
    runs: Vec<(Time, u64)>,
}

impl Default for Transit {
    fn default() -> Transit {
        Transit { batch_arrived: Time::NEVER, runs: Vec::new() }
    }
}

impl Transit {
    /// What is handled from here on reached the hub at `arrived`.
    #[inline]
    pub fn begin_batch(&mut self, arrived: Time) {
        self.batch_arrived = arrived;
    }

    /// When the message in hand arrived.
    #[inline]
    pub fn arrived(&self, now: Time) -> Time {
        now.min(self.batch_arrived)
    }

    #[inline]
    pub(super) fn note_sent(&mut self, arrived: Time, count: u64) {
        match self.runs.last_mut() {
            Some(run) if run.0 == arrived => run.1 += count,
            _ if self.batch_arrived == Time::NEVER => {}
            _ => self.runs.push((arrived, count)),
        }
    }

    /// Each time of arrival, with how many of its messages were sent since the last call.
    #[inline]
    pub fn take_runs(&mut self) -> std::vec::Drain<'_, (Time, u64)> {
        self.runs.drain(..)
    }
}
