//! What a shard's thread measures of itself, once a duty cycle and never once a message.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use crate::hub::Shard;
use crate::time::Time;

/// The upper ends of a [`Histogram`]'s buckets. One more bucket takes the rest.
pub const BUCKETS_US: [u64; 20] = [
    5, 10, 20, 50, 100, 200, 500, 1_000, 2_000, 5_000, 10_000, 20_000, 50_000, 100_000, 200_000,
    500_000, 1_000_000, 2_000_000, 5_000_000, 10_000_000,
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Histogram {
    pub counts: [u64; BUCKETS_US.len() + 1],
    pub sum_seconds: f64,
}

impl Histogram {
    #[inline]
    fn record(&mut self, nanos: u64, count: u64) {
        self.counts[BUCKETS_US.partition_point(|&micros| micros * 1000 < nanos)] += count;
        self.sum_seconds += nanos as f64 * 1e-9 * count as f64;
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// What has been added since this was `earlier`.
    pub fn since(&self, earlier: &Histogram) -> Histogram {
        Histogram {
            counts: std::array::from_fn(|index| {
                self.counts[index].saturating_sub(earlier.counts[index])
            }),
            sum_seconds: self.sum_seconds - earlier.sum_seconds,
        }
    }

    /// Interpolated within its bucket, as Prometheus does. `None` if nothing was recorded.
    pub fn quantile_us(&self, quantile: f64) -> Option<f64> {
        let mut rank = quantile * self.count() as f64;
        for (index, &count) in self.counts.iter().enumerate().filter(|bucket| *bucket.1 > 0) {
            if rank <= count as f64 {
                let low = index.checked_sub(1).map_or(0, |below| BUCKETS_US[below]);
                let high = BUCKETS_US.get(index).copied().unwrap_or(low);
                return Some(low as f64 + (high - low) as f64 * rank / count as f64);
            }
            rank -= count as f64;
        }
        None
    }
}

impl AddAssign<&Histogram> for Histogram {
    fn add_assign(&mut self, other: &Histogram) {
        self.counts.iter_mut().zip(other.counts).for_each(|(count, more)| *count += more);
        self.sum_seconds += other.sum_seconds;
    }
}

#[derive(Default)]
pub struct Meter {
    pub time_in_hub: Histogram,
    pub bytes_received: u64,
    pub bytes_sent: u64,
    /// Kept only while busy polling, where CPU time says nothing of the load.
    pub working_ns: Option<u64>,
}

impl Meter {
    pub fn new(busy_poll: bool) -> Meter {
        Meter { working_ns: busy_poll.then_some(0), ..Meter::default() }
    }

    /// Call once the kernel has the cycle's datagrams.
    #[inline]
    pub fn end_cycle(&mut self, woke: Time, received_bytes: usize, shard: &mut Shard) {
        self.bytes_received += received_bytes as u64;
        let runs = shard.take_transit_runs();
        if runs.len() == 0 && (self.working_ns.is_none() || received_bytes == 0) {
            return;
        }
        let now = Time::now();
        for (arrived, count) in runs {
            self.time_in_hub.record(now.since(arrived).as_nanos() as u64, count);
        }
        if let Some(working_ns) = &mut self.working_ns {
            *working_ns += now.since(woke).as_nanos() as u64;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_fall_in_the_right_buckets() {
        let mut histogram = Histogram::default();
        assert_eq!(histogram.quantile_us(0.5), None);
        histogram.record(20_000, 90);
        let earlier = histogram;
        histogram.record(1_000_001, 9);
        histogram.record(3_600_000_000_000, 1);
        assert_eq!(histogram.quantile_us(0.45), Some(15.0));
        assert_eq!(histogram.quantile_us(0.99), Some(2000.0));
        assert_eq!(histogram.quantile_us(1.0), Some(10_000_000.0));
        assert_eq!(histogram.since(&earlier).count(), 10);
        assert!((earlier.sum_seconds - 0.0018).abs() < 1e-12);
    }
}
