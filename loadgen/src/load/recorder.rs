//! What one thread has sent and received. A message counts by the time when it was due.

use std::ops::Range;

use flowhub::time::Time;

use super::schedule::Message;
use super::stamp::Stamp;
use crate::plan::Plan;

const SECOND_NANOS: i64 = 1_000_000_000;

/// Nanoseconds, to three digits.
pub type Histogram = hdrhistogram::Histogram<u64>;

pub fn histogram() -> Histogram {
    Histogram::new_with_max(100 * SECOND_NANOS as u64, 3).expect("the bounds are constants")
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub sent: u64,
    /// Deliveries that should follow: one for each subscriber of each message that was due.
    pub expected: u64,
    pub delivered: u64,
    /// Deliveries to subscriptions with a rate. They are in no other count, and have no latency.
    pub thinned: u64,
    pub longest_nanos: u64,
}

#[derive(Clone, Debug)]
pub struct Tally {
    pub counts: Counts,
    pub latency: Histogram,
    /// Deliveries that came during the measured time, whenever they were due.
    pub arrivals: u64,
}

pub struct Recorder {
    run: u64,
    start: Time,
    measured: Range<i64>,
    /// Where the first of `seconds` starts, so that one of them starts with the measured time.
    series_start: i64,
    /// For each kind of flow, over the measured time.
    pub kinds: Vec<Tally>,
    pub seconds: Vec<Counts>,
    /// How late messages were published.
    pub lag: Histogram,
    /// Deliveries lost because a publisher pushed back, or was never reached in the schedule.
    pub pushed_back: u64,
    pub unsent: u64,
    /// Messages from outside this run.
    pub foreign: u64,
}

impl Counts {
    pub fn add(&mut self, other: &Counts) {
        self.sent += other.sent;
        self.expected += other.expected;
        self.delivered += other.delivered;
        self.thinned += other.thinned;
        self.longest_nanos = self.longest_nanos.max(other.longest_nanos);
    }

    pub fn lost(&self) -> u64 {
        self.expected.saturating_sub(self.delivered)
    }
}

impl Default for Tally {
    fn default() -> Tally {
        Tally { counts: Counts::default(), latency: histogram(), arrivals: 0 }
    }
}

impl Tally {
    pub fn add(&mut self, other: &Tally) {
        self.counts.add(&other.counts);
        self.latency += &other.latency;
        self.arrivals += other.arrivals;
    }
}

impl Recorder {
    pub(super) fn new(plan: &Plan, run: u64) -> Recorder {
        let whole_seconds = |nanos: i64| (nanos as u64).div_ceil(SECOND_NANOS as u64) as i64;
        let series_start = plan.measured.start - whole_seconds(plan.measured.start) * SECOND_NANOS;
        let seconds = whole_seconds(plan.measured.end - series_start) as usize;
        Recorder {
            run,
            start: Time::NEVER,
            measured: plan.measured.clone(),
            series_start,
            kinds: vec![Tally::default(); plan.kinds.len()],
            seconds: vec![Counts::default(); seconds],
            lag: histogram(),
            pushed_back: 0,
            unsent: 0,
            foreign: 0,
        }
    }

    /// A transport calls this for each message that a subscriber takes.
    #[inline]
    pub fn deliver(&mut self, now: Time, payload: &[u8], is_thinned: bool) {
        let is_ours = |stamp: &Stamp| stamp.run == self.run && self.kinds.len() > stamp.kind.into();
        let Some(Stamp { planned, kind, .. }) = Stamp::read(payload).filter(is_ours) else {
            self.foreign += 1;
            return;
        };
        let (planned, now) = (self.elapsed(planned), self.elapsed(now));
        let latency = now.saturating_sub(planned).max(0) as u64;
        let counts = match is_thinned {
            true => Counts { thinned: 1, ..Counts::default() },
            false => Counts { delivered: 1, longest_nanos: latency, ..Counts::default() },
        };
        self.kinds[usize::from(kind)].arrivals += u64::from(self.measured.contains(&now));
        if self.count(planned, kind, &counts) && !is_thinned {
            self.kinds[usize::from(kind)].latency.saturating_record(latency);
        }
    }

    /// The first second of the series, counted from the start of the measured time.
    pub fn first_second(&self) -> i64 {
        (self.series_start - self.measured.start) / SECOND_NANOS
    }

    pub fn total(&self) -> Counts {
        let mut total = Counts::default();
        self.kinds.iter().for_each(|kind| total.add(&kind.counts));
        total
    }

    pub(super) fn begin(&mut self, start: Time) {
        self.start = start;
    }

    #[inline]
    pub(super) fn elapsed(&self, time: Time) -> i64 {
        time.nanos().saturating_sub(self.start.nanos())
    }

    #[inline]
    pub(super) fn stamp(&self, planned: i64, message: &Message) -> Stamp {
        Stamp { planned: self.start.plus_nanos(planned), kind: message.kind, run: self.run }
    }

    #[inline]
    pub(super) fn count_sent(&mut self, planned: i64, now: Time, message: &Message, sent: u64) {
        let expected = sent * u64::from(message.audience);
        if self.count(planned, message.kind, &Counts { sent, expected, ..Counts::default() }) {
            self.lag.saturating_record((self.elapsed(now) - planned).max(0) as u64);
        }
    }

    /// Returns the deliveries that this costs the measured time.
    pub(super) fn count_missed(&mut self, planned: i64, message: &Message) -> u64 {
        let counts = Counts { expected: message.audience.into(), ..Counts::default() };
        u64::from(self.count(planned, message.kind, &counts)) * counts.expected
    }

    pub(super) fn add(&mut self, other: &Recorder) {
        self.kinds.iter_mut().zip(&other.kinds).for_each(|(ours, theirs)| ours.add(theirs));
        self.seconds.iter_mut().zip(&other.seconds).for_each(|(ours, theirs)| ours.add(theirs));
        self.lag += &other.lag;
        self.pushed_back += other.pushed_back;
        self.unsent += other.unsent;
        self.foreign += other.foreign;
    }

    /// True if the message is a measured one.
    #[inline]
    fn count(&mut self, planned: i64, kind: u16, counts: &Counts) -> bool {
        let second = planned.saturating_sub(self.series_start) as u64 / SECOND_NANOS as u64;
        self.seconds.get_mut(second as usize).into_iter().for_each(|second| second.add(counts));
        let is_measured = self.measured.contains(&planned);
        if is_measured {
            self.kinds[usize::from(kind)].counts.add(counts);
        }
        is_measured
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn latency_counts_from_the_planned_time_and_only_after_the_warm_up() {
        let plan = crate::scenario::load("fleet").unwrap().plan("", 1).unwrap();
        let mut recorder = Recorder::new(&plan, 7);
        recorder.begin(Time::from_micros(0));
        let mut deliver = |run, planned_micros, now_micros| {
            let mut payload = [0; 20];
            Stamp { planned: Time::from_micros(planned_micros), kind: 0, run }.write(&mut payload);
            recorder.deliver(Time::from_micros(now_micros), &payload, false);
        };
        deliver(7, 999_999, 1_000_100);
        deliver(7, 5_999_999, 6_000_001);
        deliver(8, 2_000_000, 2_000_100);
        recorder.deliver(Time::from_micros(2_000_000), b"short", false);

        assert_eq!((recorder.total().delivered, recorder.kinds[0].latency.max()), (1, 2000));
        assert_eq!(
            (recorder.kinds[0].arrivals, recorder.foreign, recorder.first_second()),
            (1, 2, -1)
        );
        let series = Vec::from_iter(recorder.seconds.iter().map(|second| second.delivered));
        assert_eq!(series, [1, 0, 0, 0, 0, 1]);
    }
}
