//! How fast a connection may send, and how much it may have in flight.
//!
//! A sender keeps a short queue on its link, which [`model`] measures by round trips. A pacer
//! spreads its datagrams out, so it can go slower than one a round trip.

mod delay;
mod headroom;
mod loss;
mod lull;
mod model;
mod pacer;
mod rate;
mod rival;
mod round_trip;
mod trickle;

use std::time::Duration;

pub use model::{Departure, Sample};

use crate::net::BASE_DATAGRAM_BYTES;
use crate::time::Time;
use model::{BURST_SPREADS, Model};
use pacer::Pacer;
use round_trip::RoundTrip;
use trickle::Trickle;

const DATAGRAM: f64 = BASE_DATAGRAM_BYTES as f64;
/// The largest on all but fast links.
const MOST_DATAGRAM: f64 = 1472.0;
/// Telemetry asks for an ACK at each half of this, and an ACK costs the hub more than a message.
const LEAST_WINDOW: u32 = 14 * BASE_DATAGRAM_BYTES as u32;
/// What telemetry still has of the least window when it asks.
const LEAST_SLACK: u32 = LEAST_WINDOW / 2;
const MOST_WINDOW: u32 = 16 << 20;
const BLIND_AFTER: Duration = Duration::from_millis(150);
/// A queue under this delays nothing that matters.
const SHORT_QUEUE: Duration = Duration::from_millis(10);

pub struct Congestion {
    window: u32,
    in_flight: u32,
    /// When the last burst began, and its bytes.
    burst: (Time, u32),
    /// What leaves within this is one burst, though several flushes may send it.
    burst_spread: Duration,
    pacer: Pacer,
    /// When the pacer's rate must be set again.
    pace_until: Time,
    /// The pacer's rate outside a lull.
    rate: f64,
    /// The window grows only while a good part of it is in use.
    proven_window: u32,
    is_window_tested: bool,
    /// What the receiver's socket can take at once.
    receiver_room: u32,
    /// When data last had to wait.
    last_held: Time,
    /// When an ACK last came that no stall of this end's had held up.
    last_true_sample: Time,
    round_trip: RoundTrip,
    trickle: Trickle,
    model: Model,
}

impl Congestion {
    /// `round_trip` is a first guess.
    pub fn new(now: Time, round_trip: Duration) -> Congestion {
        let mut congestion = Congestion {
            window: 0,
            in_flight: 0,
            burst: (Time::LONG_AGO, 0),
            burst_spread: Duration::ZERO,
            pacer: Pacer::new(now),
            pace_until: Time::NEVER,
            rate: 0.0,
            proven_window: LEAST_WINDOW,
            is_window_tested: false,
            receiver_room: u32::MAX,
            last_held: Time::LONG_AGO,
            last_true_sample: now,
            round_trip: RoundTrip::new(round_trip),
            trickle: Trickle::default(),
            model: Model::new(round_trip.as_secs_f64()),
        };
        congestion.update(now);
        congestion
    }

    /// The bytes that may be sent now, by a sender that may overdraw by `overdraft`.
    #[inline]
    pub fn allowance(&self, now: Time, overdraft: u32) -> usize {
        let room = (self.whole_window() + overdraft).saturating_sub(self.in_flight);
        ((self.pacer.allowance(now) + f64::from(overdraft)) as usize).min(room as usize)
    }

    /// When to go on after being held back, if it is not the window that is in the way.
    pub fn next_release(&self) -> Option<Time> {
        (self.in_flight < self.whole_window())
            .then(|| self.pacer.next_release().min(self.pace_until))
    }

    /// How many bytes may go before one datagram must ask for an ACK.
    #[inline]
    pub fn ack_spacing(&self) -> u32 {
        self.whole_window() / 2
    }

    #[inline]
    pub fn in_flight(&self) -> u32 {
        self.in_flight
    }

    #[inline]
    pub fn last_sent(&self) -> Time {
        self.burst.0
    }

    /// Whether it is far from its limits, and so has no early need of an ACK.
    #[inline]
    pub fn has_slack(&self, now: Time) -> bool {
        self.in_flight + LEAST_SLACK <= self.whole_window() && !self.is_busy(now)
    }

    /// Whether a few more bursts like those in flight would fill the window.
    #[inline]
    pub fn is_filling(&self) -> bool {
        self.in_flight > self.whole_window() / 4
    }

    #[inline]
    pub fn handle_timeout(&mut self, now: Time) {
        if now >= self.pace_until {
            self.update(now);
        }
    }

    /// When a datagram must ask for an ACK, even an empty one, for the round trip to be measured.
    #[inline]
    pub fn sample_deadline(&self, last_asked: Time) -> Time {
        self.model.probe_deadline(last_asked)
    }

    #[inline]
    pub fn handle_sent(&mut self, now: Time, bytes: u32) -> Departure {
        self.in_flight += bytes;
        self.pacer.handle_sent(now, bytes);
        if now >= self.burst.0 + self.burst_spread {
            self.burst = (now, 0);
        }
        self.burst.1 = self.burst.1.saturating_add(bytes);
        // A flush finds that it must hold data back before it seals what it may send.
        if self.last_held == now {
            self.handle_held_back(now);
        }
        self.model.departure(self.burst.1)
    }

    /// Data has been left waiting.
    pub fn handle_held_back(&mut self, now: Time) {
        self.is_window_tested |= self.in_flight >= self.proven_window / 2;
        self.last_held = now;
        self.trickle.extra_bytes = 0;
        self.pacer.handle_held_back(now);
    }

    /// Call [`update`](Congestion::update) after the last of these.
    pub fn handle_acknowledged(&mut self, bytes: u32) {
        self.in_flight -= bytes;
        if self.is_window_tested {
            self.proven_window = (self.proven_window + 2 * bytes).min(MOST_WINDOW);
        }
    }

    /// For a datagram that is no longer in flight, and did not arrive or was only a probe.
    pub fn forget(&mut self, bytes: u32) {
        self.in_flight -= bytes;
    }

    /// Call it in the order of sending. Losses come to light in clumps, which would pass for congestion.
    pub fn count_outcome(&mut self, now: Time, sent: Time, is_lost: bool) {
        self.model.count_outcome(now, sent, is_lost);
    }

    /// This end was `stalled` for a part of the round trip, so that part may not be the link's.
    pub fn handle_sample(
        &mut self,
        now: Time,
        hub_now: Time,
        mut sample: Sample,
        stalled: Duration,
    ) {
        if stalled.is_zero() {
            self.last_true_sample = now;
        } else {
            // It may wait for true samples to show room, unless there are none.
            let is_blind = now > self.last_true_sample + BLIND_AFTER;
            let guess = if is_blind { self.base() } else { self.model.neutral_round_trip() };
            let least = sample.round_trip.saturating_sub(stalled);
            sample.round_trip = guess.clamp(least, sample.round_trip);
        }
        self.round_trip.add(sample.round_trip);
        self.trickle.handle_sample(sample.departure.burst_bytes(), sample.round_trip);
        let is_held = self.last_held >= sample.sent;
        // One that runs only now and then needs a rate well over its window's, to fill that in time.
        let most_window = if stalled.is_zero() { self.proven_window } else { MOST_WINDOW };
        self.model.handle_sample(now, hub_now, sample, is_held, most_window.into());
    }

    pub fn set_receiver_room(&mut self, bytes: u32) {
        self.receiver_room = bytes;
    }

    /// Sets the pace and the window from what has been learnt.
    pub fn update(&mut self, now: Time) {
        let (limits, Model { rate, delay, .. }) = (self.model.limits(now), &self.model);
        self.pacer.set_rate(now, limits.rate, limits.burst);
        if limits.is_lull && now >= self.pace_until {
            // A sender that its window held back has saved up, and would send through the lull.
            self.pacer.pause(now, lull::LENGTH);
        }
        (self.pace_until, self.burst_spread) = (limits.until, limits.burst / BURST_SPREADS);
        self.rate = if limits.is_lull { self.rate } else { limits.rate };
        self.is_window_tested &= self.in_flight >= self.proven_window / 4;
        // If the receiver stops reading, what is not on its way lies in its socket.
        let on_its_way = (rate.at_target() * delay.base()) as u32;
        let with_socket = on_its_way.saturating_add(self.receiver_room);
        // A trickle is read as it comes, and a small window would only make it ask for more ACKs.
        let is_busy = self.is_busy(now);
        let least = if is_busy { LEAST_WINDOW / 4 } else { LEAST_WINDOW };
        self.window = (limits.window as u32).min(self.proven_window).min(with_socket).max(least);
        // The pacer must keep each burst within the window, and so within the receiver's socket.
        let is_paced = limits.rate * limits.burst.as_secs_f64() <= self.window.into();
        self.trickle.update(!is_busy && is_paced, self.window);
    }

    /// Next to nothing that was learnt on the old path holds for a new one.
    pub fn handle_new_path(&mut self, now: Time, round_trip: Duration) {
        let Congestion { in_flight, receiver_room, .. } = *self;
        let Model { ref delay, earlier_least, .. } = self.model;
        let earlier_least = if delay.is_measured() { delay.least() } else { earlier_least };
        *self = Congestion { in_flight, receiver_room, ..Congestion::new(now, round_trip) };
        self.model.earlier_least = earlier_least;
    }

    /// The bytes a second that it may send.
    #[inline]
    pub fn pace(&self) -> f64 {
        self.rate
    }

    /// The bytes a second that the link is known to carry.
    #[inline]
    pub fn link_rate(&self) -> f64 {
        self.rate.max(self.trickle.link_rate())
    }

    /// The link's bytes a second and its delay one way, if they are known.
    pub fn speed(&self, now: Time) -> Option<(f64, Duration)> {
        self.model.rate.is_measured(now).then(|| (self.rate, self.base() / 2))
    }

    /// Whether small urgent frames can share a datagram with bulk data and not be delayed by it.
    pub fn is_clear(&self) -> bool {
        self.model.delay.queue() < SHORT_QUEUE.as_secs_f64()
    }

    /// The share of datagrams that the link loses at any rate.
    pub fn usual_loss(&self) -> f64 {
        self.model.loss.usual()
    }

    pub fn loss_delay(&self) -> Duration {
        self.round_trip.loss_delay()
    }

    pub fn probe_delay(&self) -> Duration {
        self.round_trip.probe_delay()
    }

    /// What may reach the receiver in one piece.
    #[inline]
    pub fn safe_burst(&self) -> u32 {
        self.whole_window().min(self.receiver_room)
    }

    #[inline]
    fn whole_window(&self) -> u32 {
        self.window + self.trickle.extra_bytes
    }

    #[inline]
    fn is_busy(&self, now: Time) -> bool {
        now < self.last_held + self.round_trip.latest() * 2 + SHORT_QUEUE
    }

    fn base(&self) -> Duration {
        Duration::from_secs_f64(self.model.delay.base())
    }
}
