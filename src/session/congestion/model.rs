//! Turns round trips and losses into a rate and a window.
//!
//! In the files that calculate with them, spans of time are seconds and rates are bytes a second.

use std::time::Duration;

use super::delay::Delay;
use super::loss::LossWatch;
use super::lull::{self, Fall, Lull, SPARSE_RATE};
use super::pacer::TICKS;
use super::rate::{Feedback, Rate};
use super::rival::Rival;
use super::{DATAGRAM, MOST_DATAGRAM};
use crate::time::Time;

/// The datagrams of a burst leave within the time between bursts over this.
pub const BURST_SPREADS: u32 = 4;
const BURST_UNIT_BYTES: u32 = 64;
/// A rise of the base that is taken for a longer route or a rival, and not for a better measurement.
const LEAST_RISE: f64 = 0.02;
/// One that is believed only when a second lull shows it.
const FLOOD_RISE: f64 = 0.6;

/// How a datagram was sent. It is packed, since one is kept for each datagram in flight.
#[derive(Clone, Copy)]
#[repr(C, packed(2))]
pub struct Departure {
    rate: f32,
    /// What left at the same moment, up to and with it, in [`BURST_UNIT_BYTES`].
    burst: u16,
}

impl Departure {
    pub fn burst_bytes(self) -> f64 {
        f64::from(u32::from(self.burst) * BURST_UNIT_BYTES)
    }
}

/// One acknowledged datagram.
#[derive(Clone, Copy)]
pub struct Sample {
    pub sent: Time,
    pub round_trip: Duration,
    pub departure: Departure,
}

/// What the model allows.
pub struct Limits {
    pub rate: f64,
    /// How much time's worth may leave at once.
    pub burst: Duration,
    pub window: f64,
    pub is_lull: bool,
    /// When they change by themselves.
    pub until: Time,
}

pub struct Model {
    pub delay: Delay,
    pub rate: Rate,
    pub loss: LossWatch,
    lull: Lull,
    rival: Rival,
    /// When the last sample was sent.
    last_sampled: Time,
    /// The least round trip of the path before this one.
    pub earlier_least: f64,
}

impl Model {
    pub fn new(round_trip: f64) -> Model {
        Model {
            delay: Delay::new(round_trip),
            rate: Rate::new(round_trip),
            loss: LossWatch::new(),
            lull: Lull::new(),
            rival: Rival::None,
            last_sampled: Time::LONG_AGO,
            earlier_least: f64::INFINITY,
        }
    }

    #[inline]
    pub fn departure(&self, burst_bytes: u32) -> Departure {
        let burst = u16::try_from(burst_bytes / BURST_UNIT_BYTES).unwrap_or(u16::MAX);
        Departure { rate: self.rate.at_target() as f32, burst }
    }

    pub fn limits(&self, now: Time) -> Limits {
        let (delay, (pace, until)) = (&self.delay, self.lull.pace(now));
        let (present, at_target) = (self.rate.present(delay), self.rate.at_target());
        let burst = self.burst();
        // ACKs come unevenly, and the window should not pass that on.
        let slack = at_target * (delay.jitter() * 0.7 + burst.as_secs_f64()) + 2.0 * DATAGRAM;
        Limits {
            rate: if pace < 1.0 { present.min(at_target) * pace } else { present },
            burst,
            window: self.rate.window(delay) + slack,
            is_lull: pace < 1.0,
            until,
        }
    }

    #[inline]
    pub fn probe_deadline(&self, last_asked: Time) -> Time {
        self.lull.probe_deadline(last_asked, self.rival.is_suspected())
    }

    /// One that lets the rate grow a little, but does not make the link seem idle.
    pub fn neutral_round_trip(&self) -> Duration {
        Duration::from_secs_f64(self.delay.base() + self.rate.target(&self.delay) * 0.75)
    }

    /// It `is_held` if data has had to wait since the sample was sent.
    pub fn handle_sample(
        &mut self,
        now: Time,
        hub_now: Time,
        sample: Sample,
        is_held: bool,
        most_window: f64,
    ) {
        let Sample { sent, departure, .. } = sample;
        let round_trip = sample.round_trip.as_secs_f64().max(1e-6);
        if !self.delay.is_measured() {
            (self.rate, self.delay) = (Rate::new(round_trip), Delay::new(round_trip));
            // A link that is flooded falls silent, and must not then pass for a new and longer one.
            if round_trip > self.earlier_least + FLOOD_RISE {
                self.delay.undercut(self.earlier_least, self.earlier_least);
                self.rate = Rate::least(round_trip);
            }
            // What is in flight was sent at a rate that was only a guess.
            self.rate.ignore_until(now);
        }
        if let Some(fall) = self.lull.add(sent, hub_now - now.since(sent), round_trip, &self.delay)
        {
            self.handle_fall(now, &fall, is_held);
        }
        let burst_bytes = departure.burst_bytes();
        // On a slow link a probe is quicker than the full datagrams that the rate is for.
        if is_held && burst_bytes < DATAGRAM / 4.0 && self.delay.is_measured() {
            return;
        }
        self.rate.handle_burst(burst_bytes, round_trip);
        // Datagrams that left together wait for each other, which is no jitter and no lasting queue.
        if sent < self.last_sampled + self.burst() / BURST_SPREADS {
            return;
        }
        let gap = sent.since(std::mem::replace(&mut self.last_sampled, sent)).as_secs_f64();
        let span = self.delay.add(round_trip, gap, is_held, self.rate.is_link_idle());
        let wants_lull = self.rival.is_suspected() || self.loss.is_overflowing();
        // A quick sender that finds no queue has nothing to drain, and is left to speed up.
        let rate = self.rate.at_target();
        let is_loading = is_held && (wants_lull || rate < SPARSE_RATE || !self.rate.is_link_idle());
        self.lull.plan(now, rate, is_loading, wants_lull, &self.delay);
        if self.lull.has_begun(sent) {
            return;
        }
        let feedback = Feedback { sent, span, rate_when_sent: departure.rate.into(), is_held };
        self.rate.handle_feedback(feedback, &self.delay);
        let claim = self.rival.poll_window(span, is_held, &self.delay);
        // On a LAN a window is used many times within the target, and each burst should fill it.
        let (base, target) = (self.delay.base(), self.rate.target(&self.delay));
        let most_window =
            most_window * ((base + target) / (base * 4.0).max(TICKS.as_secs_f64())).max(1.0);
        let most = claim.map_or(most_window, |claim| claim.min(most_window));
        self.rate.keep_window_within(claim.unwrap_or(0.0), most, &self.delay);
    }

    pub fn count_outcome(&mut self, now: Time, sent: Time, is_lost: bool) {
        if is_lost {
            self.rival.handle_loss(self.lull.has_begun(sent + lull::LENGTH / 2));
        }
        let is_safe =
            self.rate.is_safe(&self.delay) || self.lull.has_begun(sent - lull::LENGTH / 2);
        if let Some(share) = self.loss.add(now, sent, is_lost, is_safe) {
            self.rate.handle_overflow(now, share, &self.delay);
            self.rival.handle_overflow(share);
        }
    }

    fn burst(&self) -> Duration {
        self.rate.burst(&self.delay).map_or(TICKS, Duration::from_secs_f64).max(TICKS)
    }

    fn handle_fall(&mut self, now: Time, fall: &Fall, is_held: bool) {
        let delay = &mut self.delay;
        let (rate, present) = (self.rate.at_target(), self.rate.present(delay));
        // A sparse sender measures by probes, and on a slow link its full datagrams take longer.
        let slower = if rate < SPARSE_RATE { MOST_DATAGRAM / present } else { 0.0 };
        let left =
            delay.take_quickest().map_or(fall.left, |it| it.clamp(fall.left, fall.left + slower));
        let (window, target) = (self.rate.window(delay), self.rate.target(delay));
        let was_suspected = self.rival.is_suspected();
        let is_path = self.rival.handle_lull(&Fall { left, ..*fall }, window, target, delay);
        let rise = left - delay.base();
        // A probe that waited for one long datagram also looks like a queue that is still draining.
        let has_drained = fall.left < delay.base() + LEAST_RISE && rise > 0.0;
        // A crowd that has just flooded its link may not all have taken part yet.
        if rise > FLOOD_RISE && !was_suspected {
            return;
        }
        if has_drained || !fall.is_still_draining() {
            // One that sped up right through the lull may have made a rise itself.
            let is_suspect = is_held && fall.depth == 0.0;
            let most = if is_suspect { delay.base() + delay.jitter() * 2.0 } else { f64::MAX };
            delay.rebase(left.min(most));
        } else if rise < -delay.jitter() * 6.0 {
            let fallen = fall.slopes[1] * lull::LENGTH.as_secs_f64();
            delay.undercut(left, (left - fallen * 3.0).max(left / 2.0));
        }
        let has_yielded = rise > LEAST_RISE + delay.jitter() * 3.0
            && !fall.is_own()
            && fall.slopes[1] < 0.25
            && !self.rival.is_there();
        self.rate.handle_rebase(now, present, has_yielded, delay);
        if is_path {
            delay.forget_least();
        }
    }
}
