//! How much a connection may have in flight, and how fast it may send that.
//!
//! Radio links lose at random and queue deeply, so delay leads: once a round trip the window
//! moves towards the size that leaves [`TARGET_QUEUE`] standing in the link, as in FAST TCP.
//! Loss takes away only the bytes that were lost.

use std::time::Duration;

use crate::net::BASE_DATAGRAM_BYTES;
use crate::time::Time;

const DATAGRAM: u32 = BASE_DATAGRAM_BYTES as u32;
const INITIAL_WINDOW: u32 = 14 * DATAGRAM;
const MIN_WINDOW: u32 = 3 * DATAGRAM;
const MAX_WINDOW: u32 = 4 << 20;
/// What the window may gain in a round with loss. It settles where this equals the bytes lost.
const LOSSY_GROWTH: u32 = 4 * DATAGRAM;
/// The delay that bulk data may add for commands on the same link.
const TARGET_QUEUE: Duration = Duration::from_millis(25);
/// Timers tick by the millisecond, so the pacer must let two of them pass at once.
const BURST_TIME: Duration = Duration::from_millis(2);
const BURST_BYTES: f64 = 4.0 * DATAGRAM as f64;
const TIMER_SLACK: Duration = Duration::from_millis(2);

pub struct Congestion {
    window: u32,
    in_flight: u32,
    bytes_per_nano: f64,
    /// When the pacer will have let go of all that was sent.
    paced_until: Time,
    round: Round,
    rounds_at_minimum: u8,
    base: Duration,
    latest: [Duration; 2],
    smoothed: Duration,
    variation: Duration,
}

#[derive(Default)]
struct Round {
    started: Time,
    lost_bytes: u32,
    /// A window that held nothing back has not been tested, and must not grow.
    held_back: bool,
}

impl Congestion {
    /// `round_trip` is a first guess, which the first sample replaces.
    pub fn new(now: Time, round_trip: Duration) -> Congestion {
        let mut congestion = Congestion {
            window: INITIAL_WINDOW,
            in_flight: 0,
            bytes_per_nano: 0.0,
            paced_until: now,
            round: Round { started: now, ..Round::default() },
            rounds_at_minimum: 0,
            base: Duration::MAX,
            latest: [round_trip; 2],
            smoothed: round_trip,
            variation: round_trip / 4,
        };
        congestion.set_pace();
        congestion
    }

    /// The bytes that may be sent now.
    #[inline]
    pub fn allowance(&self, now: Time) -> usize {
        let owed = self.paced_until.since(now).as_nanos() as u64 as f64 * self.bytes_per_nano;
        let room = self.window.saturating_sub(self.in_flight);
        ((self.burst_bytes() - owed) as usize).min(room as usize)
    }

    /// When the pacer allows half a burst again, if it is not the window that is in the way.
    pub fn next_release(&self) -> Option<Time> {
        let lead_nanos = self.burst_bytes() / 2.0 / self.bytes_per_nano;
        (self.in_flight < self.window).then(|| self.paced_until.plus_nanos(-lead_nanos as i64))
    }

    /// How many bytes may go before one datagram must ask for an ACK.
    #[inline]
    pub fn ack_spacing(&self) -> u32 {
        self.window / 2
    }

    #[inline]
    pub fn handle_sent(&mut self, now: Time, bytes: u32) {
        self.in_flight += bytes;
        let nanos = f64::from(bytes) / self.bytes_per_nano;
        self.paced_until = self.paced_until.max(now).plus_nanos(nanos as i64);
    }

    pub fn handle_held_back(&mut self) {
        self.round.held_back = true;
    }

    pub fn handle_acknowledged(&mut self, bytes: u32) {
        self.in_flight -= bytes;
    }

    pub fn handle_lost(&mut self, bytes: u32) {
        self.in_flight -= bytes;
        self.round.lost_bytes = self.round.lost_bytes.saturating_add(bytes);
    }

    /// Takes the round trip of a datagram that left at `sent`. This end was `stalled` for a part of
    /// it, which may or may not have been the link's doing, so the sample gives only bounds.
    pub fn handle_round_trip(
        &mut self,
        now: Time,
        sent: Time,
        sample: Duration,
        stalled: Duration,
    ) {
        if self.base == Duration::MAX {
            (self.latest, self.smoothed, self.variation) = ([sample; 2], sample, sample / 2);
        }
        self.base = self.base.min(sample);
        let ends_round = sent >= self.round.started;
        // The belief fades, or one bad sample would stand for as long as the stalls go on.
        let fading =
            if ends_round { self.delay().saturating_sub(self.base) / 4 } else { Duration::ZERO };
        let believed = (self.delay() - fading).clamp(sample.saturating_sub(stalled), sample);
        self.latest = [believed, self.latest[0]];
        self.variation = (self.variation * 3 + self.smoothed.abs_diff(sample)) / 4;
        self.smoothed = (self.smoothed * 7 + sample) / 8;
        if ends_round {
            self.end_round(now);
        }
        self.set_pace();
    }

    /// Nothing learnt on the old path holds for a new one.
    pub fn handle_new_path(&mut self, now: Time) {
        *self = Congestion { in_flight: self.in_flight, ..Congestion::new(now, self.smoothed) };
    }

    /// Whether small urgent frames can share a datagram with bulk data and not be delayed by it.
    pub fn is_clear(&self) -> bool {
        !self.round.held_back && self.latest[0] < self.base.saturating_add(TARGET_QUEUE / 2)
    }

    /// How long an overtaken datagram gets before it counts as lost.
    pub fn loss_delay(&self) -> Duration {
        let reordering = (self.variation * 2).clamp(TIMER_SLACK, TARGET_QUEUE * 2);
        self.latest[0] * 9 / 8 + reordering
    }

    /// How long to wait for an ACK before asking again.
    pub fn probe_delay(&self) -> Duration {
        (self.smoothed + self.variation * 4 + TIMER_SLACK).min(Duration::from_secs(1))
    }

    /// The lower of two samples, so that one hiccup does not halve the window.
    fn delay(&self) -> Duration {
        self.latest[0].min(self.latest[1])
    }

    fn end_round(&mut self, now: Time) {
        let delay = self.delay();
        let ratio = (self.base + TARGET_QUEUE).div_duration_f64(delay.max(Duration::from_nanos(1)));
        // Half the step, since the sample is a round old.
        let factor = ratio.midpoint(1.0).min(if self.round.held_back { 2.0 } else { 1.0 });
        let mut window = (f64::from(self.window) * factor) as u32;
        if self.round.held_back && self.round.lost_bytes > 0 {
            window = window.min(self.window + LOSSY_GROWTH).saturating_sub(self.round.lost_bytes);
        }
        self.window = window.max(self.window / 2).clamp(MIN_WINDOW, MAX_WINDOW);

        // Delay that outlasts the smallest window is not of our making: the route has changed.
        let stuck = self.window == MIN_WINDOW && ratio < 1.0;
        self.rounds_at_minimum = if stuck { self.rounds_at_minimum + 1 } else { 0 };
        if self.rounds_at_minimum == 4 {
            (self.base, self.rounds_at_minimum) = (delay, 0);
        }
        self.round = Round { started: now, ..Round::default() };
    }

    fn set_pace(&mut self) {
        let round_trip = self.smoothed.min(self.base.saturating_add(TARGET_QUEUE));
        self.bytes_per_nano = 1.5 * f64::from(self.window) / round_trip.as_nanos().max(1) as f64;
    }

    #[inline]
    fn burst_bytes(&self) -> f64 {
        (self.bytes_per_nano * BURST_TIME.as_nanos() as f64).max(BURST_BYTES)
    }
}
