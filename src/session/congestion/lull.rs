//! Finds out how much of a path's delay is not flowhub's doing.
//!
//! One sender cannot tell by slowing down, since the others on its link would take up the room. So
//! all that see a lasting delay slow down at the same moments, by the hub's clock. A queue of their
//! making then drains. What is left is jitter, a longer route, or another protocol's queue.

use std::time::Duration;

use super::delay::Delay;
use crate::time::{Time, nanos};

const PERIOD: Duration = Duration::from_secs(2);
/// Round trips are averaged over slots. The first is just before the lull, and the rest make it up.
const SLOT: Duration = Duration::from_millis(50);
const SLOTS: usize = 5;
pub const LENGTH: Duration = SLOT.saturating_mul(SLOTS as u32 - 1);
/// A queue under this is not worth a lull.
const HARMLESS_QUEUE: f64 = 0.012;
/// A queue over this keeps the link busy for long, so the lull can be deep and its outcome plain.
const DEEP_QUEUE: f64 = 0.05;
/// A sender under this rate has hardly a datagram in each slot. It all but stops, and probes.
pub const SPARSE_RATE: f64 = 50_000.0;

pub struct Lull {
    /// Of the one that is being measured. On a slow path, others pass before its outcome is known.
    start: Time,
    /// The share of its rate that this sender keeps in that one, if it takes part.
    measured_pace: Option<f64>,
    /// The same for those after it.
    pace: Option<f64>,
    /// Whether the delay has gone by itself since the last one.
    is_needless: bool,
    /// Whether the last one left the delay that was expected.
    is_base_confirmed: bool,
    /// How far into a slot it probes. Senders differ in this, or their probes would make a queue.
    probe_offset_nanos: u32,
    /// The last round trip before the first slot.
    before: f32,
    slots: [Slot; SLOTS],
}

/// How the round trip fell in a lull.
pub struct Fall {
    /// What was left of it.
    pub left: f64,
    /// How quickly, in the first half and in the second. A queue that nobody adds to falls at 1.
    pub slopes: [f64; 2],
    /// How far jitter puts the slopes out.
    pub doubt: f64,
    /// The share of its rate that this sender gave up.
    pub depth: f64,
}

/// Sums over the datagrams that were sent in it.
#[derive(Clone, Copy, Default)]
struct Slot {
    count: f32,
    offsets: f32,
    round_trips: f32,
}

impl Lull {
    pub fn new() -> Lull {
        Lull {
            start: Time::LONG_AGO,
            measured_pace: None,
            pace: None,
            is_needless: false,
            is_base_confirmed: false,
            probe_offset_nanos: 0,
            before: 0.0,
            slots: Default::default(),
        }
    }

    /// Decides on the next one. It `is_wanted` if there are signs of a rival or of an overflow.
    pub fn plan(&mut self, now: Time, rate: f64, is_held: bool, is_wanted: bool, delay: &Delay) {
        if self.latest_start(now).is_some_and(|start| now < start + LENGTH) {
            return;
        }
        let suspect = match (is_held, self.is_base_confirmed) {
            (false, _) => delay.queue(),
            (true, true) => delay.queue() + delay.jitter() * 6.0,
            // One that has joined a crowded link may never have seen it without a queue.
            (true, false) => delay.level(),
        };
        let (is_harmless, is_ahead) = (suspect < HARMLESS_QUEUE, now < self.start);
        self.is_needless |= is_harmless && is_held && is_ahead && self.start < now + PERIOD / 2;
        let is_deep = delay.level() - delay.least() > DEEP_QUEUE + delay.lull_jitter() * 2.0;
        let pace = (rate / SPARSE_RATE).min(1.0) / if is_deep || is_wanted { 8.0 } else { 2.0 };
        let takes_part = (is_wanted && is_held) || !(self.is_needless || is_harmless);
        // One with little to send only looks on.
        self.pace = takes_part.then_some(if is_held { pace } else { 1.0 });
        if is_ahead {
            self.measured_pace = self.pace;
            self.probe_offset_nanos = (rate.to_bits() % nanos(SLOT * 9 / 10) as u64) as u32;
        }
    }

    /// Gives the outcome of a lull, once that is known. `hub_sent` is `sent` by the hub's clock.
    pub fn add(&mut self, sent: Time, hub_sent: Time, sample: f64, delay: &Delay) -> Option<Fall> {
        if sent < self.start - SLOT {
            self.before = sample as f32;
            return None;
        }
        if sent < self.start + LENGTH {
            let index = nanos(sent.since(self.start - SLOT)) / nanos(SLOT);
            let slot = &mut self.slots[index as usize];
            slot.count += 1.0;
            slot.offsets += sent.since(self.start).as_secs_f32();
            slot.round_trips += sample as f32;
            return None;
        }
        let is_recent = sent < self.start + PERIOD * 2;
        self.start = sent.plus_nanos(nanos(PERIOD) - hub_sent.nanos().rem_euclid(nanos(PERIOD)));
        self.is_needless = false;
        let [first, _, middle, late, last] = std::mem::take(&mut self.slots).map(Slot::mean);
        let before = std::mem::replace(&mut self.before, sample as f32);
        let pace = std::mem::replace(&mut self.measured_pace, self.pace).filter(|_| is_recent)?;

        let (first, last) = (first.unwrap_or((0.0, before.into())), last?);
        let slope = |from: (f64, f64), to: (f64, f64)| (from.1 - to.1) / (to.0 - from.0);
        let halves = |middle| [slope(first, middle), slope(middle, last)];
        let steady = late.filter(|late| (late.1 - last.1).abs() < delay.jitter() * 4.0);
        let left = steady.map_or(last.1, |late| late.1.midpoint(last.1));
        self.is_base_confirmed = (left - delay.base()).abs() < HARMLESS_QUEUE / 4.0;
        Some(Fall {
            left,
            slopes: middle.map_or([slope(first, last); 2], halves),
            doubt: (delay.jitter() + 0.001) / (SLOT.as_secs_f64() * 1.5),
            depth: 1.0 - pace,
        })
    }

    /// When to ask for an ACK, so that the slots that count all have a sample.
    #[inline]
    pub fn probe_deadline(&self, last_asked: Time, wants_middle: bool) -> Time {
        if self.measured_pace.is_none() {
            return Time::NEVER;
        }
        let slots = [0, 2, 4].into_iter().filter(|&slot| wants_middle || slot != 2);
        let mut starts = slots.map(|slot| self.start - SLOT + SLOT * slot);
        let start = starts.find(|&start| last_asked < start);
        start.map_or(Time::NEVER, |start| start.plus_nanos(self.probe_offset_nanos.into()))
    }

    /// Whether one had begun by `time` whose outcome is not known yet.
    pub fn has_begun(&self, time: Time) -> bool {
        self.measured_pace.is_some() && time >= self.start
    }

    /// The share of its rate that the sender may use, and until when that holds.
    pub fn pace(&self, now: Time) -> (f64, Time) {
        let Some(pace) = self.pace.filter(|&pace| pace < 1.0) else { return (1.0, Time::NEVER) };
        match self.latest_start(now) {
            None => (1.0, self.start),
            Some(start) if now < start + LENGTH => (pace, start + LENGTH),
            Some(start) => (1.0, start + PERIOD),
        }
    }

    fn latest_start(&self, now: Time) -> Option<Time> {
        (now >= self.start).then(|| now.plus_nanos(-(nanos(now.since(self.start)) % nanos(PERIOD))))
    }
}

impl Fall {
    /// Whether it fell as if only flowhub were sending.
    pub fn is_own(&self) -> bool {
        self.slopes[0] > self.own_slope() || self.is_still_draining()
    }

    pub fn is_still_draining(&self) -> bool {
        self.slopes[1] > self.own_slope()
    }

    /// Whether it fell to a floor, which means that the link went idle.
    pub fn has_drained(&self) -> bool {
        let [first, second] = self.slopes;
        first > self.doubt * 2.0 && second.abs() < (first / 4.0).max(self.doubt * 0.7)
    }

    /// Other senders may slow down less than this one. One that all but stops may be one of a crowd,
    /// whose probes and heartbeats use half of the link.
    fn own_slope(&self) -> f64 {
        if self.depth > 0.9 { 0.3 } else { (self.depth * 0.8).clamp(0.4, 0.65) }
    }
}

impl Slot {
    /// How far into the lull its datagrams were sent, and their round trip.
    fn mean(self) -> Option<(f64, f64)> {
        let mean = |sum: f32| f64::from(sum / self.count);
        (self.count > 0.0).then(|| (mean(self.offsets), mean(self.round_trips)))
    }
}
