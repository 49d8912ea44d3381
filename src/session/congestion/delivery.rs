//! Measures the rate at which a connection's datagrams come out of the slowest part of its path.

use std::time::Duration;

use crate::time::Time;

/// A burst that comes out spread over less than this is timed too coarsely.
const LEAST_SPREAD: Duration = Duration::from_millis(3);
/// How much spread it takes, over several bursts, to be sure of a rate.
const ENOUGH_SPREAD: Duration = Duration::from_millis(15);

/// One acknowledged datagram.
#[derive(Clone, Copy, Default)]
pub struct Sample {
    pub sent: Time,
    pub round_trip: Duration,
    /// All that was sent up to and with it. What was lost has used the link too.
    pub total_bytes: u64,
    /// All that had been acknowledged before it was.
    pub delivered_bytes: u64,
}

impl Sample {
    pub fn arrived(&self) -> Time {
        self.sent + self.round_trip
    }

    pub fn since(&self, earlier: &Sample) -> (f64, Duration) {
        let bytes = self.total_bytes.saturating_sub(earlier.total_bytes);
        (bytes as f64, self.arrived().since(earlier.arrived()))
    }
}

/// The rate over the last span or two.
#[derive(Default)]
pub struct Delivery {
    older: Sample,
    newer: Sample,
}

impl Delivery {
    pub fn restart(&mut self, sample: Sample) {
        (self.older, self.newer) = (sample, sample);
    }

    pub fn add(&mut self, sample: Sample, span: Duration) {
        if sample.arrived().since(self.newer.arrived()) >= span {
            self.older = std::mem::replace(&mut self.newer, sample);
        }
    }

    /// In bytes a second, if it can be taken over at least `span`.
    pub fn rate_until(&self, sample: &Sample, span: Duration) -> Option<f64> {
        let (bytes, time) = sample.since(&self.older);
        // Heavy loss is a queue's overflow, which has not used the link.
        let delivered = (sample.delivered_bytes - self.older.delivered_bytes) as f64;
        let bytes = if delivered < bytes / 2.0 { delivered } else { bytes };
        (bytes > 0.0 && time > span).then(|| bytes / time.as_secs_f64())
    }
}

/// Datagrams that leave together come out at the link's rate, so bursts show that rate before the
/// link is full. On a long path a queue would show it only a round trip too late.
#[derive(Default)]
pub struct Bursts {
    first: Sample,
    last: Sample,
    bytes: f64,
    spread: Duration,
}

impl Bursts {
    /// Gives the link's rate once it is known.
    pub fn add(&mut self, sample: Sample) -> Option<f64> {
        if sample.sent != self.first.sent || self.first.total_bytes == 0 {
            let (bytes, spread) = self.last.since(&self.first);
            if spread >= LEAST_SPREAD {
                (self.bytes, self.spread) = (self.bytes + bytes, self.spread + spread);
            }
            self.first = sample;
        }
        self.last = sample;
        (self.spread >= ENOUGH_SPREAD).then(|| self.bytes / self.spread.as_secs_f64())
    }
}
