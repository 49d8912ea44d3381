//! The rate that keeps a short queue on a link.
//!
//! As in FAST TCP, a sender scales the rate at which it sent a datagram by the round trip that it
//! wants over the one that it got. The queue that it wants is longer the slower it is. So of
//! several that see one queue, the slower ones speed up and the faster ones slow down.

use std::time::Duration;

use super::delay::Delay;
use super::headroom::{Headroom, LEAST_CAUTIOUS_GAIN};
use super::{DATAGRAM, MOST_DATAGRAM};
use crate::time::Time;

/// The queue that a sender wants is the first, plus the second over the root of its rate, plus room
/// for jitter. That makes 9 ms at 20 Mbit/s, 31 ms at 200 kbit/s and 65 ms at 20 kbit/s.
const LEAST_TARGET: f64 = 0.006;
const TARGET_SCALE: f64 = 4.7;
/// It is added to that root, so that commands get through even the largest crowd's queue in time.
const SLOWEST_ROOT: f64 = 30.0;
/// A datagram a second.
const LEAST_RATE: f64 = MOST_DATAGRAM;
/// A new path gets the first in each round trip, and a long one up to the second, as TCP does.
const FIRST_FLIGHTS: (f64, f64) = (4.0 * DATAGRAM, 10.0 * DATAGRAM);
/// A round trip counts as long beyond the first, and as the second longer than it is.
const FIRST_ROUND_TRIPS: (f64, f64) = (0.1, 0.01);
/// How much of the way to its goal the rate goes in a round trip. A large window holds the queue
/// where it is meanwhile, and a small one would let it swing.
const GAINS: (f64, f64) = (0.7, 2.0);
const GAIN_WINDOW: f64 = 24.0 * DATAGRAM;
/// The usual rate is the mean over about so many round trips.
const USUAL_ROUNDS: f64 = 8.0;
/// How long what a full link has shown is trusted.
const MEMORY: Duration = Duration::from_secs(10);
/// A rate that was cut for an overload may double for each rest of this length.
const REST_DOUBLING: f64 = 1.0;
/// The target is cut to this share of a queue that overflows, and recovers over so many seconds.
const SAFE_DEPTH: f64 = 0.7;
const DEPTH_RECOVERY: f64 = 30.0;
/// A queue that overflows under this share of the target hardly shows in the round trip. Only loss
/// then holds the rate back, so it grows with the most care.
const SHALLOW_DEPTH: f64 = 0.5;

pub struct Rate {
    /// While the queue is as long as the target.
    rate: f64,
    /// Datagrams that were sent before this say nothing of it.
    jumped_at: Time,
    /// What it has been while the queue was short.
    usual: f64,
    headroom: Headroom,
    last_full: Time,
    /// When the last sample was sent that tested the rate.
    last_held: Time,
    /// When the link's queue overflowed, and the rate that was safe then.
    overflow: Option<(Time, f64)>,
    /// The share of the target that the link has room for.
    depth: f64,
    /// For about how many round trips a full link's queue has been under the target.
    rounds_under: f64,
}

/// What the rate learns from one ACK.
#[derive(Clone, Copy)]
pub struct Feedback {
    pub sent: Time,
    /// The time that it stands for.
    pub span: f64,
    pub rate_when_sent: f64,
    /// Whether data has had to wait since. A rate that holds nothing back is untested.
    pub is_held: bool,
}

impl Rate {
    pub fn new(round_trip: f64) -> Rate {
        let ((least, most), (long, extra)) = (FIRST_FLIGHTS, FIRST_ROUND_TRIPS);
        let flight = (least * round_trip / long).clamp(least, most);
        Rate { rate: flight / (round_trip + extra), ..Rate::least(round_trip) }
    }

    /// For a link that is known to be overloaded.
    pub fn least(round_trip: f64) -> Rate {
        Rate {
            rate: LEAST_RATE,
            jumped_at: Time::LONG_AGO,
            usual: 0.0,
            headroom: Headroom::new(round_trip),
            last_full: Time::LONG_AGO,
            last_held: Time::LONG_AGO,
            overflow: None,
            depth: 1.0,
            rounds_under: 0.0,
        }
    }

    #[inline]
    pub fn at_target(&self) -> f64 {
        self.rate
    }

    /// The rate at the present round trip, which acts as a window would if it could be smaller
    /// than a datagram.
    pub fn present(&self, delay: &Delay) -> f64 {
        self.rate * correction(self.target(delay), self.spacing(), delay)
    }

    pub fn target(&self, delay: &Delay) -> f64 {
        (LEAST_TARGET + TARGET_SCALE / (self.rate.sqrt() + SLOWEST_ROOT)) * self.depth
            + delay.jitter() * 1.5
    }

    /// What is in flight while the queue is as long as the target.
    pub fn window(&self, delay: &Delay) -> f64 {
        self.rate * (delay.base() + self.target(delay))
    }

    /// How much time's worth should leave at once, if not the least that timers allow.
    pub fn burst(&self, delay: &Delay) -> Option<f64> {
        self.headroom.burst(delay).filter(|_| self.overflow.is_none())
    }

    pub fn is_link_idle(&self) -> bool {
        self.headroom.is_idle()
    }

    /// Whether a queue has lately shown that this is all the link carries.
    pub fn is_measured(&self, now: Time) -> bool {
        now < self.last_full + MEMORY
    }

    /// Whether a datagram that is lost now is unlikely to have met a full queue.
    pub fn is_safe(&self, delay: &Delay) -> bool {
        self.headroom.wait(delay) < LEAST_TARGET / 3.0
            && self.overflow.is_none_or(|(_, safe)| self.present(delay) < safe * 1.1)
    }

    /// Takes no feedback from what has been sent so far.
    pub fn ignore_until(&mut self, now: Time) {
        self.jumped_at = now;
    }

    pub fn handle_burst(&mut self, bytes: f64, round_trip: f64) {
        self.headroom.handle_burst(bytes, round_trip, self.rate);
    }

    pub fn handle_feedback(&mut self, feedback: Feedback, delay: &Delay) {
        let Feedback { sent, span, rate_when_sent, is_held } = feedback;
        if sent <= self.jumped_at {
            return;
        }
        if is_held && self.recover_from_rest(sent, delay) {
            return;
        }
        let target = self.target(delay);
        let window = self.rate * (delay.base() + target);
        let rounds = (span / (delay.level() + self.spacing())).min(1.0);
        self.headroom.handle_delay(rounds, is_held, target, delay);
        self.overflow.take_if(|&mut (at, safe)| self.rate > safe * 2.0 || sent > at + MEMORY);
        self.depth += (1.0 - self.depth) * (span / DEPTH_RECOVERY).min(1.0);
        if is_held && delay.queue() < target * 2.0 {
            self.usual += (self.rate - self.usual) * rounds / USUAL_ROUNDS;
        }
        if is_held && !self.is_link_idle() && delay.queue() > target / 4.0 {
            self.last_full = sent;
        }

        // A crowd of equals would soon bring the queue to their target. If it stays under this
        // sender's, faster ones are making room, and it need not be so careful.
        let is_under = is_held && !self.is_link_idle() && delay.queue() < target;
        self.rounds_under =
            if is_under { self.rounds_under + rounds } else { self.rounds_under / 2.0 };
        let boldness = if is_under { 1.0 + self.rounds_under } else { 1.0 };
        let correction = correction(target, self.spacing() / boldness, delay);
        // A trickle has few samples, and one hiccup must not cost it much.
        let goal = rate_when_sent * correction.clamp(if is_held { 0.0 } else { 0.7 }, 2.0);
        // A queue that is far too long cannot swing.
        let least_gain = if correction < 0.6 { GAINS.1 } else { GAINS.0 };
        let weight = (rounds * (window / GAIN_WINDOW).clamp(least_gain, GAINS.1)).min(1.0);
        let mut step = (goal - self.rate) * weight;
        if correction < 1.0 && (self.is_link_idle() || !is_held) {
            step = step.min(0.0);
        } else if !is_held {
            step = 0.0;
        } else if self.is_link_idle() {
            let gain = self.headroom.gain(self.rate, window, self.overflow.is_none(), delay);
            // A full datagram that is back long before the next is due shows plenty of room.
            let has_plenty = delay.level() < self.spacing() / 8.0;
            let spacing = self.spacing() / correction * if has_plenty { 0.5 } else { 2.0 };
            let rounds = (span / delay.level().max(spacing)).min(1.0);
            step = step.max(self.rate * gain * rounds);
        }
        // One with under two datagrams in a round trip would take many seconds to speed up so.
        if self.overflow.is_some() && self.depth < SHALLOW_DEPTH && self.spacing() < delay.level() {
            step = step.min(self.rate * LEAST_CAUTIOUS_GAIN * rounds);
        }
        self.set(self.rate + step);
    }

    pub fn keep_window_within(&mut self, least: f64, most: f64, delay: &Delay) {
        let window = self.window(delay);
        self.set(self.rate * window.max(least).min(most) / window);
    }

    /// The base has changed, which is no reason to go faster than the `present` rate from before. But
    /// a sender that `has_yielded` to a delay that was not its own goes back to half of its usual rate.
    pub fn handle_rebase(&mut self, now: Time, present: f64, has_yielded: bool, delay: &Delay) {
        let before = self.rate;
        self.set(self.rate * (present / self.present(delay)).min(1.0));
        if has_yielded {
            self.set(self.rate.max(self.usual / 2.0));
        }
        if (self.rate - before).abs() > before / 8.0 {
            self.jumped_at = now;
        }
    }

    /// Only this share of what was sent got through.
    pub fn handle_overflow(&mut self, now: Time, share: f64, delay: &Delay) {
        let room = delay.queue() * SAFE_DEPTH / self.target(delay);
        self.depth = (self.depth * room.clamp(0.5, 1.0)).max(0.2);
        self.set(self.rate * share);
        self.headroom.handle_overflow();
        (self.jumped_at, self.last_full) = (now, now);
        self.overflow = Some((now, self.present(delay)));
    }

    /// A very slow sender has so few samples that it needs many seconds to speed up. So if it finds
    /// no queue after a rest, the rest counts, up to the one datagram a round trip that it has seen.
    fn recover_from_rest(&mut self, sent: Time, delay: &Delay) -> bool {
        let began = std::mem::replace(&mut self.last_held, sent).max(self.jumped_at);
        let rest = sent.since(began).as_secs_f64() - self.spacing();
        let (most, is_clear) = (DATAGRAM / delay.level(), delay.queue() < LEAST_TARGET);
        let recovers = is_clear && rest > REST_DOUBLING && self.rate < most;
        if recovers {
            self.set((self.rate * (rest / REST_DOUBLING).exp2()).min(most));
            self.jumped_at = sent + Duration::from_secs_f64(delay.level());
        }
        recovers
    }

    fn set(&mut self, rate: f64) {
        self.rate = rate.max(LEAST_RATE);
    }

    /// A slow sender acts on what it learns only with its next datagrams, as if on a longer path.
    fn spacing(&self) -> f64 {
        2.0 * DATAGRAM / self.rate
    }
}

/// The round trip that is wanted over the one that there is, on a path that is `spacing` longer.
fn correction(target: f64, spacing: f64, delay: &Delay) -> f64 {
    (delay.base() + target + spacing) / (delay.level() + spacing)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settled(base: f64) -> Delay {
        let mut delay = Delay::new(base);
        (0..300).for_each(|_| _ = delay.add(base, 0.01, false, true));
        delay
    }

    #[test]
    fn one_that_overflows_left_at_a_crawl_speeds_up_within_seconds_on_a_clear_link() {
        let base = 0.002;
        let (mut rate, mut delay, mut seconds) = (Rate::least(base), settled(base), 0.0);
        (0..3).for_each(|_| rate.handle_overflow(Time::default(), 0.5, &delay));
        while rate.at_target() < 100_000.0 {
            let (rate_when_sent, gap) = (rate.at_target(), DATAGRAM / rate.at_target());
            seconds += gap;
            assert!(seconds < 7.0, "{rate_when_sent}");
            let span = delay.add(base, gap, true, rate.is_link_idle());
            let sent = Time::default() + Duration::from_secs_f64(seconds);
            rate.handle_feedback(Feedback { sent, span, rate_when_sent, is_held: true }, &delay);
        }
    }

    #[test]
    fn one_that_a_flood_left_slow_soon_comes_near_its_share_and_goes_no_further() {
        let (base, share) = (0.02, 22_000.0);
        let mut delay = settled(base);
        // The rest of the crowd holds the queue at its own target.
        let queue = Rate { rate: share, ..Rate::least(base) }.target(&delay);
        let (mut rate, mut seconds) = (Rate { rate: share / 5.0, ..Rate::least(base) }, 0.0);
        rate.headroom.handle_overflow();
        while seconds < 60.0 {
            let (rate_when_sent, gap) = (rate.present(&delay), MOST_DATAGRAM / rate.at_target());
            seconds += gap;
            let span = delay.add(base + queue, gap, true, rate.is_link_idle());
            let sent = Time::default() + Duration::from_secs_f64(seconds);
            rate.handle_feedback(Feedback { sent, span, rate_when_sent, is_held: true }, &delay);
            let least = if seconds > 5.0 { share / 2.0 } else { 0.0 };
            assert!((least..share * 1.05).contains(&rate.rate), "{} at {seconds}", rate.rate);
        }
    }

    /// The rate of a sender that was cut to the least, after its next full datagram's round trip.
    fn after_rest(seconds: u64, base: f64, queue: f64) -> f64 {
        let (mut rate, mut delay) = (Rate::least(base), settled(base));
        rate.headroom.handle_overflow();
        rate.ignore_until(Time::default());
        let span = delay.add(base + queue, seconds as f64, true, false);
        let sent = Time::default() + Duration::from_secs(seconds);
        let feedback = Feedback { sent, span, rate_when_sent: LEAST_RATE, is_held: true };
        rate.handle_feedback(feedback, &delay);
        rate.at_target()
    }

    #[test]
    fn a_rest_restores_the_rate_only_on_a_link_that_is_clear_and_quick() {
        assert_eq!(after_rest(8, 0.02, 0.0), DATAGRAM / 0.02);
        for (seconds, base, queue) in [(1, 0.02, 0.0), (8, 0.02, 0.06), (8, 0.7, 0.0)] {
            assert!(
                after_rest(seconds, base, queue) < LEAST_RATE * 1.5,
                "{seconds} {base} {queue}"
            );
        }
    }
}
