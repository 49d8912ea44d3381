//! When each message was due and when it arrived, and what follows from that.

use std::ops::Range;
use std::time::Duration;

use flowhub::time::Time;

pub struct Log {
    /// Of the first publish.
    pub start: Time,
    pub measured: Range<Time>,
    /// In the order of the senders and their flows.
    pub flows: Vec<FlowLog>,
}

pub struct FlowLog {
    /// Of each message.
    pub bytes: usize,
    pub measured: Range<Time>,
    pub due: Vec<Time>,
    /// In the order in which they came.
    pub arrivals: Vec<Arrival>,
}

#[derive(Clone, Copy)]
pub struct Arrival {
    pub due: Time,
    pub at: Time,
}

impl Log {
    /// Leaves the last of the publishing out of the measured time.
    pub fn end_early(&mut self, by: Duration) {
        self.measured.end = self.measured.end - by;
        self.flows.iter_mut().for_each(|flow| flow.measured = self.measured.clone());
    }
}

impl FlowLog {
    /// The payload that arrived in this time, whenever it was due.
    pub fn bytes_in(&self, time: &Range<Time>) -> f64 {
        let before = |time| self.arrivals.partition_point(|arrival| arrival.at < time);
        ((before(time.end) - before(time.start)) * self.bytes) as f64
    }

    /// Of the messages that were due in the measured time.
    pub fn arrived_share(&self) -> f64 {
        let due = self.due.iter().filter(|due| self.measured.contains(due));
        self.ages_ms().count() as f64 / due.count() as f64
    }

    fn ages_ms(&self) -> impl Iterator<Item = f64> {
        let measured = self.arrivals.iter().filter(|arrival| self.measured.contains(&arrival.due));
        measured.map(|arrival| arrival.at.since(arrival.due).as_secs_f64() * 1e3)
    }
}

/// The payload that arrived in the measured time.
pub fn delivered_bytes(flows: &[FlowLog]) -> f64 {
    flows.iter().map(|flow| flow.bytes_in(&flow.measured)).sum()
}

/// What the flow that delivered least did, as a share of the mean.
pub fn least_share(flows: &[FlowLog]) -> f64 {
    let least = flows.chunks(1).map(delivered_bytes).fold(f64::INFINITY, f64::min);
    least * flows.len() as f64 / delivered_bytes(flows)
}

/// Of the messages that were due in the measured time, and arrived.
pub fn p99_age_ms(flows: &[FlowLog]) -> Option<f64> {
    let mut ages = Vec::from_iter(flows.iter().flat_map(FlowLog::ages_ms));
    ages.sort_by(f64::total_cmp);
    ages.get((ages.len() * 99).div_ceil(100).checked_sub(1)?).copied()
}
