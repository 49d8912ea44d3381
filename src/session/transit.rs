//! When the messages that a shard sends had reached the hub, for its histogram of time in the hub.
//!
//! A batch shares one time of arrival, so messages that go straight out are counted from the
//! ledger afterwards and cost nothing each. Only one that passes through a queue carries a time.

use crate::time::Time;

pub struct Transit {
    /// `NEVER` where no one measures, as in a client.
    batch_arrived: Time,
    /// How much of the ledger's `sent` has been put into runs.
    accounted: u64,
    runs: Vec<(Time, u64)>,
}

impl Default for Transit {
    fn default() -> Transit {
        Transit { batch_arrived: Time::NEVER, accounted: 0, runs: Vec::new() }
    }
}

impl Transit {
    /// What is handled from here on reached the hub at `arrived`. `sent` is the ledger's count.
    #[inline]
    pub fn begin_batch(&mut self, arrived: Time, sent: u64) {
        self.end_batch(sent);
        self.batch_arrived = arrived;
    }

    /// The time to queue a message with.
    #[inline]
    pub(super) fn arrived(&self, now: Time) -> Time {
        now.min(self.batch_arrived)
    }

    #[inline]
    pub(super) fn note_sent(&mut self, arrived: Time, count: u64) {
        if self.batch_arrived == Time::NEVER {
            return;
        }
        self.accounted += count;
        match self.runs.last_mut() {
            Some(run) if run.0 == arrived => run.1 += count,
            _ => self.runs.push((arrived, count)),
        }
    }

    /// Each time of arrival, with how many of its messages were sent since the last call.
    #[inline]
    pub fn take_runs(&mut self, sent: u64) -> std::vec::Drain<'_, (Time, u64)> {
        self.end_batch(sent);
        self.runs.drain(..)
    }

    #[inline]
    fn end_batch(&mut self, sent: u64) {
        if sent > self.accounted {
            self.note_sent(self.batch_arrived, sent - self.accounted);
        }
    }
}
