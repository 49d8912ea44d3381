//! Finds out whether a link has room to spare, and how quickly a sender may take it up.
//!
//! A queue shows only a round trip after the link has filled. So a sender on an idle link sends in
//! bursts. The time that their datagrams wait for each other shows the link's rate beforehand.

use super::delay::Delay;
use super::{DATAGRAM, MOST_DATAGRAM};

/// A link counts as idle after so many round trips without a queue.
const IDLE_ROUNDS: f64 = 2.0;
/// How many are remembered, and credited to a new path.
const MOST_ROUNDS: f64 = 5.0;
const FIRST_ROUNDS: f64 = 12.0;
/// A round trip with the least queue that counts undoes so many without.
const QUEUE_WEIGHT: f64 = 10.0;
/// A burst must outlast the jitter, and be short enough for a command to wait behind.
const BURSTS: (f64, f64) = (0.016, 0.04);
/// The time over which bursts are averaged.
const BURST_MEMORY: f64 = 0.03;
/// The error of the clocks and of the two ends' own work.
const LEAST_DOUBT: f64 = 0.0002;
/// Gains for each round trip. The first about doubles the rate.
const QUICK_GAINS: (f64, f64) = (0.8, 1.5);
pub const LEAST_CAUTIOUS_GAIN: f64 = 0.05;
/// A cautious gain adds no more than this to the queue in a round trip, on all but long paths.
const CAUTIOUS_QUEUE: f64 = 0.008;
/// On a new path, a window doubles up to this even if jitter hides what the bursts would show.
const FIRST_WINDOW: f64 = 80.0 * DATAGRAM;

pub struct Headroom {
    idle_rounds: f64,
    is_queue_showing: bool,
    /// Whether the link has never been full.
    is_new: bool,
    /// The mean of the bytes that left just ahead of a datagram, and of its round trip.
    bytes_ahead: f64,
    round_trip: f64,
}

impl Headroom {
    pub fn new(round_trip: f64) -> Headroom {
        Headroom {
            idle_rounds: FIRST_ROUNDS,
            is_queue_showing: false,
            is_new: true,
            bytes_ahead: 0.0,
            round_trip,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.idle_rounds > IDLE_ROUNDS
    }

    /// How long datagrams wait in a queue, or for others of their burst.
    pub fn wait(&self, delay: &Delay) -> f64 {
        // The first base errs high, which would hide the wait.
        self.round_trip - delay.base().min(delay.level() + delay.jitter() * 4.0)
    }

    /// How much time's worth should leave at once, if bursts can show anything.
    pub fn burst(&self, delay: &Delay) -> Option<f64> {
        let burst = (delay.jitter() * 10.0).clamp(BURSTS.0, BURSTS.1).min(delay.base() / 4.0);
        (self.is_idle() && burst > delay.jitter() * 6.0).then_some(burst)
    }

    /// For a datagram that ended the first `bytes` of its burst.
    pub fn handle_burst(&mut self, bytes: f64, round_trip: f64, rate: f64) {
        let weight = (DATAGRAM / (rate * BURST_MEMORY)).clamp(1.0 / 64.0, 0.5);
        let ahead = (bytes - MOST_DATAGRAM).max(0.0);
        self.bytes_ahead += (ahead - self.bytes_ahead) * weight;
        self.round_trip += (round_trip - self.round_trip) * weight;
    }

    /// The delay has been as it is for so many `rounds`. Only a rate that `is_held` to is tested.
    pub fn handle_delay(&mut self, rounds: f64, is_held: bool, target: f64, delay: &Delay) {
        let queue = delay.queue() / (target / 4.0 + delay.jitter() * 0.5);
        self.is_queue_showing = queue > 1.0;
        // While the first datagrams are few, jitter alone often looks like a queue.
        let is_chance = delay.is_young() && delay.queue() < delay.jitter() * 4.0;
        if self.is_queue_showing && !is_chance {
            self.idle_rounds = (self.idle_rounds - rounds * queue * QUEUE_WEIGHT).max(0.0);
        } else if is_held && self.idle_rounds < MOST_ROUNDS {
            self.idle_rounds += rounds;
        }
        self.is_new &= self.is_idle() || delay.queue() < target * 2.5 || !delay.is_jitter_known();
    }

    pub fn handle_overflow(&mut self) {
        (self.idle_rounds, self.is_new) = (0.0, false);
    }

    /// The share of itself by which the rate may grow in a round trip.
    pub fn gain(&self, rate: f64, window: f64, has_bursts: bool, delay: &Delay) -> f64 {
        if !self.is_idle() || self.is_queue_showing {
            return 0.0;
        }
        // The link's rate lies between these.
        let (wait, doubt) = (self.wait(delay), delay.jitter() + LEAST_DOUBT);
        let has_evidence = self.bytes_ahead > DATAGRAM / 4.0;
        let ahead = self.bytes_ahead.max(DATAGRAM / 4.0);
        let (least, most) = (ahead / (wait.max(0.0) + doubt), ahead / (wait - doubt).max(1e-6));
        let is_starting = self.is_new && window < FIRST_WINDOW && rate < most;
        let has_room = has_bursts && rate < least * 0.9;
        if has_room && has_evidence {
            (least / rate / 4.0).clamp(QUICK_GAINS.0, QUICK_GAINS.1)
        } else if is_starting {
            QUICK_GAINS.0
        } else if has_room {
            // Its bursts are single datagrams, so it goes by how long the link has been idle.
            QUICK_GAINS.0 * (self.idle_rounds / MOST_ROUNDS).min(1.0)
        } else if rate < most * 0.9 {
            (CAUTIOUS_QUEUE / delay.level()).clamp(LEAST_CAUTIOUS_GAIN, QUICK_GAINS.0)
        } else {
            0.0
        }
    }
}
