//! The model of a link, and the rate that follows from it.
//!
//! A sender goes at the link's rate plus a surplus, which doubles each round trip. At the start
//! nothing is known, and the surplus is all there is. Once a queue shows, the rate at which
//! datagrams come out of it is the link's. The sender then drains the queue, and starts again with
//! a surplus so small that the next queue builds slowly.

use std::time::Duration;

use super::delay::Delay;
use super::delivery::{Bursts, Delivery, Sample};
use super::pacer::TICKS;
use crate::net::BASE_DATAGRAM_BYTES;
use crate::time::Time;

/// The queue at which a drain starts. By the time that it is seen, it has about doubled.
pub const QUEUE: Duration = Duration::from_millis(10);
/// A slow sender lets the queue grow by the time that so many bytes take it, within a bound. It
/// thus gains on a faster one, until all have equal shares.
const OWN_BYTES: f64 = BASE_DATAGRAM_BYTES as f64 / 2.0;
const MOST_OWN_QUEUE: Duration = Duration::from_millis(60);
/// In bytes a second, as all rates here are.
const FIRST_RATE: f64 = 15_000.0;
/// Once the round trip is known, the start sends at least this much in each.
const FIRST_FLIGHT_BYTES: f64 = 3.0 * BASE_DATAGRAM_BYTES as f64;
/// Below this, jitter no longer depends on the rate, so in a lull a sender may all but stop.
const STEADY_RATE: f64 = 100_000.0;
const LEAST_RATE: f64 = 1000.0;
/// On shorter paths the surplus doubles no faster, so that they get no larger share.
const QUICKEST_DOUBLING: Duration = Duration::from_millis(50);
const SLOWEST_DOUBLING: Duration = Duration::from_millis(400);
/// The first surplus, in bytes for each doubling time, is the root of this times the link's rate.
const SURPLUS_SCALE: f64 = 4.0;
/// A slow sender doubles its surplus once in so many bytes, or it would do so with no news.
const DOUBLING_BYTES: f64 = 4.0 * BASE_DATAGRAM_BYTES as f64;
/// The share of the rate that it gains in a round trip, at most, where jitter may hide a queue.
const CREEP: f64 = 0.03;
/// A link that stalls for a moment looks like one that has all but stopped.
const DEEPEST_CUT: f64 = 8.0;
const LONGEST_DRAIN: Duration = Duration::from_secs(1);
const LONGEST_BURST: Duration = Duration::from_millis(16);
/// For how long a link that has slowed down is expected to recover.
const RECOVERY: Duration = Duration::from_secs(3);
/// How long a measured rate is trusted.
const MEMORY: Duration = Duration::from_secs(10);

pub struct Rate {
    link: f64,
    surplus: f64,
    /// A rate that the link may have. Once there, the surplus starts small again.
    plateau: f64,
    /// The highest rate that the link has shown lately, and when it last came close.
    best: (f64, Time),
    /// The same since the start.
    peak: f64,
    measured_at: Time,
    /// The lower of the last two.
    round_trip: Duration,
    delivery: Delivery,
    /// When data last had to wait for the pacer, and for either it or the window.
    last_paced: Time,
    last_held: Time,
    phase: Phase,
}

enum Phase {
    Start(Bursts),
    Probe,
    /// At half the link's rate until the end. It lasts until datagrams from after that are back.
    Drain {
        end: Time,
    },
}

impl Rate {
    pub fn new() -> Rate {
        Rate {
            link: 0.0,
            surplus: FIRST_RATE,
            plateau: f64::MAX,
            round_trip: Duration::ZERO,
            best: (0.0, Time::LONG_AGO),
            peak: 0.0,
            measured_at: Time::LONG_AGO,
            delivery: Delivery::default(),
            last_paced: Time::LONG_AGO,
            last_held: Time::LONG_AGO,
            phase: Phase::Start(Bursts::default()),
        }
    }

    /// The rate outside a drain.
    pub fn usual(&self) -> f64 {
        self.link + self.surplus
    }

    pub fn is_draining(&self) -> bool {
        matches!(self.phase, Phase::Drain { .. })
    }

    /// The end of the drain that is under way, if one is.
    pub fn drains_until(&self, now: Time) -> Option<Time> {
        let Phase::Drain { end, .. } = self.phase else { return None };
        (now < end).then_some(end)
    }

    /// The rate to send at, and how much of it may leave at once. Delay beyond what is allowed slows
    /// a sender in proportion, as a window would if it could be smaller than a datagram.
    pub fn pace(&self, is_lull: bool, is_draining: bool, delay: &Delay) -> (f64, Duration) {
        let allowed = delay.allowed() + self.tolerance() + QUEUE * 2;
        let braked =
            self.usual() * allowed.div_duration_f64(self.round_trip.clamp(allowed, allowed * 16));
        let half = if self.link > 0.0 { self.link } else { self.surplus } / 2.0;
        let burst = match self.phase {
            Phase::Start(_) => (delay.base() / 4).clamp(TICKS, LONGEST_BURST),
            _ => TICKS,
        };
        let rate = match (is_lull, is_draining) {
            (true, _) => braked.min(half * (half / STEADY_RATE).min(1.0)),
            (false, true) => braked.min(half),
            (false, false) => braked,
        };
        (rate.max(LEAST_RATE), burst)
    }

    /// Whether it is one of many on its link, or the link is very slow.
    pub fn is_sparse(&self) -> bool {
        self.link > 0.0 && self.link < STEADY_RATE
    }

    /// `None` unless a queue has shown it lately.
    pub fn of_link(&self, now: Time) -> Option<f64> {
        (now < self.measured_at + MEMORY).then(|| self.usual())
    }

    /// Whether the rate is no higher than the link carries, as far as is known.
    pub fn is_safe(&self) -> bool {
        self.link == 0.0 || self.surplus < self.link / 8.0
    }

    /// Whether it has just had more to send than it could.
    pub fn is_busy(&self, now: Time) -> bool {
        now < self.last_held + self.round_trip * 2 + QUEUE
    }

    pub fn handle_held_back(&mut self, now: Time, is_by_pacer: bool) {
        self.last_held = now;
        self.last_paced = if is_by_pacer { now } else { self.last_paced };
    }

    /// A rate that has held nothing back has not been tested, and does not grow.
    pub fn handle_acknowledged(&mut self, sent: Time, bytes: u32, delay: &Delay) {
        let doubling = match self.phase {
            _ if self.last_paced < sent || delay.queue_in(self.round_trip) > self.tolerance() => {
                return;
            }
            Phase::Drain { .. } => return,
            _ if self.link == 0.0 => delay.latest().max(TICKS / 8),
            _ => delay
                .latest()
                .max(QUICKEST_DOUBLING)
                .max(self.time_for(DOUBLING_BYTES).min(SLOWEST_DOUBLING)),
        };
        // ACKs come at the rate of a round trip ago, which was lower by half the surplus.
        let share = self.surplus / self.usual();
        // A queue shows a round trip late, or later under jitter, so near the link's rate it creeps.
        let creep = if delay.noise() > QUEUE { CREEP } else { f64::MAX };
        let creep = creep.min(QUEUE.div_duration_f64(delay.least().max(QUEUE)));
        let is_near_best = (0.85..1.3).contains(&(self.usual() / self.best.0));
        let is_alone = !self.is_sparse() && delay.others_queue() < QUEUE;
        let share = if is_near_best && is_alone { share.min(creep) } else { share };
        let gain = std::f64::consts::LN_2 * share * (1.0 + share);
        let step = gain * f64::from(bytes) / doubling.as_secs_f64();
        self.surplus += step;
        if self.usual() >= self.plateau {
            let link = std::mem::replace(&mut self.plateau, f64::MAX);
            self.best.0 = link;
            self.settle_at(link, delay);
        } else if matches!(self.phase, Phase::Probe)
            && self.plateau == f64::MAX
            && self.surplus > self.link / 2.0
            && !self.is_sparse()
        {
            // What was measured no longer holds.
            self.phase = Phase::Start(Bursts::default());
        }
    }

    pub fn handle_sample(&mut self, sample: Sample, delay: &Delay) {
        self.round_trip = sample.round_trip.min(delay.latest());
        if self.link == 0.0 {
            let least = FIRST_FLIGHT_BYTES / sample.round_trip.max(TICKS).as_secs_f64();
            self.surplus = self.surplus.max(least);
        }
        if let Phase::Start(bursts) = &mut self.phase {
            let rate = self.link + self.surplus;
            let link =
                bursts.add(sample).filter(|&link| link > rate / 2.0 && delay.noise() < QUEUE);
            self.plateau = link.unwrap_or(f64::MAX);
        }
    }

    pub fn handle_reading(&mut self, now: Time, reading: Sample, is_lull: bool, delay: &Delay) {
        if reading.round_trip < delay.least() + QUEUE / 4 && delay.noise() < QUEUE * 2 {
            // The link had time to spare, so what came out of it before says nothing of its rate.
            self.delivery.restart(reading);
        }
        let span = (QUEUE * 2).max(delay.least() / 16);
        self.delivery.add(reading, span.max(delay.noise() * 4).max(delay.foreign()));
        if let Phase::Drain { end, .. } = self.phase {
            if reading.sent < end && reading.round_trip >= delay.least() + QUEUE / 4 {
                return;
            }
            self.phase = Phase::Probe;
            self.delivery.restart(reading);
            return;
        }
        if is_lull {
            self.last_paced = Time::LONG_AGO;
            return self.delivery.restart(reading);
        }
        if delay.queue_in(reading.round_trip) > self.tolerance() {
            self.drain(now, reading, delay);
        }
    }

    /// A sender that has given way to what turns out to be another protocol's queue starts afresh.
    pub fn handle_rebase(&mut self, delay: &Delay) {
        if delay.others_queue() > delay.least().max(QUEUE * 4) {
            self.surplus = self.surplus.max((self.peak / 3.0 - self.link).min(self.usual() * 4.0));
        }
    }

    /// Only this share of what was sent got through.
    pub fn handle_too_fast(&mut self, now: Time, share: f64, latest: &Sample, delay: &Delay) {
        let sending = self.delivery.rate_until(latest, Duration::ZERO).unwrap_or(f64::MAX);
        let sending = sending.clamp(self.usual() / 2.0, self.usual());
        self.slow_to(now, sending * share.clamp(0.5, 0.85), delay);
    }

    fn drain(&mut self, now: Time, reading: Sample, delay: &Delay) {
        let (sending, is_held) = (self.usual(), self.last_held >= reading.sent);
        let Some(measured) = self.delivery.rate_until(&reading, delay.noise() * 2) else { return };
        let measured = measured.min(sending);
        // With too little to send, or more jitter than queue, what came out is a poor measure of the link.
        let is_sure = is_held && delay.noise() < QUEUE.max(delay.queue_in(reading.round_trip));
        self.slow_to(now, measured.max(sending / if is_sure { DEEPEST_CUT } else { 2.0 }), delay);
        self.measured_at = if is_held { now } else { self.measured_at };
        // What was sent since has added to the queue, as far as the window let it.
        let added = delay.least().mul_f64(((sending / self.link - 1.0) * 0.75).clamp(0.0, 1.0));
        let queue =
            delay.queue_in(reading.round_trip) + delay.noise().min(QUEUE) + added + QUEUE / 4;
        self.phase = Phase::Drain { end: now + (queue * 2).min(LONGEST_DRAIN) };
    }

    fn tolerance(&self) -> Duration {
        QUEUE + self.time_for(OWN_BYTES).min(MOST_OWN_QUEUE)
    }

    fn time_for(&self, bytes: f64) -> Duration {
        Duration::from_secs_f64(bytes / self.usual())
    }

    fn slow_to(&mut self, now: Time, link: f64, delay: &Delay) {
        let best = if now < self.best.1 + RECOVERY { self.best.0 } else { self.link };
        self.best = match link >= best * 0.95 {
            true => (link, now),
            false => (best, self.best.1),
        };
        self.peak = self.peak.max(link);
        self.plateau = if link < best { best } else { f64::MAX };
        self.settle_at(link, delay);
    }

    fn settle_at(&mut self, link: f64, delay: &Delay) {
        let doubling = delay.least().max(QUICKEST_DOUBLING).as_secs_f64();
        self.link = link.max(LEAST_RATE);
        self.surplus = ((SURPLUS_SCALE * self.link).sqrt() / doubling).min(self.link / 16.0);
        // Beside a queue of others' making there is no delay to spare anyone, and a share to win.
        let rivalry = delay.others_queue().div_duration_f64(delay.base().max(QUEUE));
        let lost = if self.plateau < f64::MAX { self.plateau - self.link } else { 0.0 };
        self.surplus =
            self.surplus.max(self.link * rivalry / 3.0).max((lost / 16.0).min(self.link / 2.0));
        self.phase = Phase::Probe;
    }
}
