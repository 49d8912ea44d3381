//! How fast a connection may send, and how much it may have in flight.
//!
//! As in BBR, the rate follows a model of the link, a pacer keeps to it, and the window is only a
//! guard for when the model is wrong. So a sender can go slower than a datagram a round trip.

mod delay;
mod delivery;
mod loss;
mod lull;
mod pacer;
mod rate;
mod round_trip;

use std::time::Duration;

pub use delivery::Sample;

use crate::net::BASE_DATAGRAM_BYTES;
use crate::time::Time;
use delay::Delay;
use loss::LossWatch;
use lull::Lull;
use pacer::Pacer;
use rate::{QUEUE, Rate};
use round_trip::RoundTrip;

/// Telemetry asks for an ACK at each half of this, and an ACK costs the hub more than a message.
const LEAST_WINDOW: u32 = 14 * BASE_DATAGRAM_BYTES as u32;
const MOST_WINDOW: u32 = 16 << 20;
/// The queue that the window allows, if the link slows down all at once.
const MOST_QUEUE: Duration = QUEUE.saturating_mul(4);

pub struct Congestion {
    window: u32,
    in_flight: u32,
    sent_bytes: u64,
    delivered_bytes: u64,
    pacer: Pacer,
    /// When the pacer's rate must be set again.
    pace_until: Time,
    /// The window grows to no more than twice what has been in flight.
    proven_window: u32,
    is_window_tested: bool,
    /// What the receiver's socket can take at once.
    receiver_room: u32,
    round_trip: RoundTrip,
    delay: Delay,
    latest: Sample,
    rate: Rate,
    lull: Lull,
    loss: LossWatch,
}

impl Congestion {
    /// `round_trip` is a first guess.
    pub fn new(now: Time, round_trip: Duration) -> Congestion {
        let mut congestion = Congestion {
            window: 0,
            in_flight: 0,
            sent_bytes: 0,
            delivered_bytes: 0,
            pacer: Pacer::new(now),
            pace_until: Time::NEVER,
            proven_window: LEAST_WINDOW,
            is_window_tested: false,
            receiver_room: u32::MAX,
            round_trip: RoundTrip::new(round_trip),
            delay: Delay::new(round_trip),
            latest: Sample::default(),
            rate: Rate::new(),
            lull: Lull::at(Time::LONG_AGO),
            loss: LossWatch::new(),
        };
        congestion.update(now);
        congestion
    }

    /// The bytes that may be sent now, by a sender that may overdraw by `overdraft`.
    #[inline]
    pub fn allowance(&self, now: Time, overdraft: u32) -> usize {
        let room = (self.window + overdraft).saturating_sub(self.in_flight);
        ((self.pacer.allowance(now) + f64::from(overdraft)) as usize).min(room as usize)
    }

    /// When to go on after being held back, if it is not the window that is in the way.
    pub fn next_release(&self) -> Option<Time> {
        (self.in_flight < self.window).then(|| self.pacer.next_release().min(self.pace_until))
    }

    /// How many bytes may go before one datagram must ask for an ACK.
    #[inline]
    pub fn ack_spacing(&self) -> u32 {
        self.window / 2
    }

    #[inline]
    pub fn handle_timeout(&mut self, now: Time) {
        if now >= self.pace_until {
            self.update(now);
        }
    }

    #[inline]
    pub fn sent_bytes(&self) -> u64 {
        self.sent_bytes
    }

    /// Gives all that has been sent, for a [`Sample`].
    #[inline]
    pub fn handle_sent(&mut self, now: Time, bytes: u32) -> u64 {
        self.in_flight += bytes;
        self.pacer.handle_sent(now, bytes);
        self.sent_bytes += u64::from(bytes);
        self.sent_bytes
    }

    /// Data has been left waiting.
    pub fn handle_held_back(&mut self, now: Time) {
        self.is_window_tested |= self.in_flight >= self.proven_window / 2;
        self.rate.handle_held_back(now, self.in_flight < self.window && !self.lull.has_begun(now));
    }

    /// Call [`update`](Congestion::update) after the last of these.
    pub fn handle_acknowledged(&mut self, sent: Time, bytes: u32) {
        self.in_flight -= bytes;
        self.delivered_bytes += u64::from(bytes);
        self.rate.handle_acknowledged(sent, bytes, &self.delay);
        if self.is_window_tested {
            self.proven_window = (self.proven_window + bytes).min(MOST_WINDOW);
        }
    }

    /// For a datagram that is no longer in flight, and did not arrive or was only a probe.
    pub fn forget(&mut self, bytes: u32) {
        self.in_flight -= bytes;
    }

    /// Call it in the order of sending. Losses come to light in clumps, which would pass for congestion.
    pub fn count_outcome(&mut self, now: Time, sent: Time, is_lost: bool) {
        if let Some(share) = self.loss.add(now, sent, is_lost, self.rate.is_safe()) {
            self.rate.handle_too_fast(now, share, &self.latest, &self.delay);
        }
    }

    /// This end was `stalled` for a part of the round trip, so that part may not be the link's.
    pub fn handle_sample(
        &mut self,
        now: Time,
        hub_now: Time,
        mut sample: Sample,
        stalled: Duration,
    ) {
        let least = sample.round_trip.saturating_sub(stalled);
        sample.round_trip = self.delay.base().clamp(least, sample.round_trip);
        sample.delivered_bytes = self.delivered_bytes;
        self.round_trip.add(sample.round_trip);
        self.rate.handle_sample(sample, &self.delay);
        let is_slowed = self.rate.is_draining() || self.lull.has_begun(sample.sent);
        if let Some(reading) = self.delay.add(sample, is_slowed) {
            if let Some(left) =
                self.lull.add(now, hub_now, reading, &self.delay, self.rate.is_sparse())
            {
                self.delay.rebase(left);
                self.rate.handle_rebase(&self.delay);
            }
            self.rate.handle_reading(now, reading, self.lull.has_begun(reading.sent), &self.delay);
        }
        self.latest = sample;
    }

    pub fn set_receiver_room(&mut self, bytes: u32) {
        self.receiver_room = bytes;
    }

    /// Sets the pace and the window from what has been learnt.
    pub fn update(&mut self, now: Time) {
        let ((is_lull, lull_changes), drain) = (self.lull.is_on(now), self.rate.drains_until(now));
        let (rate, burst) = self.rate.pace(is_lull, drain.is_some(), &self.delay);
        self.pacer.set_rate(now, rate, burst);
        self.pace_until = lull_changes.min(drain.unwrap_or(Time::NEVER));
        self.is_window_tested &= self.in_flight >= self.proven_window / 4;
        let bytes_in = |time: Duration| (self.rate.usual() * time.as_secs_f64()) as u32;
        let path = self.delay.allowed();
        // Lost datagrams count as in flight for a little longer than the others.
        let with_queue = bytes_in(path + path / 8 + MOST_QUEUE).clamp(LEAST_WINDOW, MOST_WINDOW);
        // If the receiver stops reading, what is not on its way lies in its socket.
        let with_socket = bytes_in(self.delay.base()).saturating_add(self.receiver_room);
        // A trickle is read as it comes, and a small window would only make it ask for more ACKs.
        let least = if self.rate.is_busy(now) { LEAST_WINDOW / 4 } else { LEAST_WINDOW };
        self.window = with_queue.min(self.proven_window).min(with_socket.max(least));
    }

    /// Nothing learnt on the old path holds for a new one.
    pub fn handle_new_path(&mut self, now: Time, round_trip: Duration) {
        let Congestion { in_flight, sent_bytes, receiver_room, .. } = *self;
        let new = Congestion::new(now, round_trip);
        *self = Congestion { in_flight, sent_bytes, receiver_room, ..new };
    }

    /// In bytes a second.
    #[inline]
    pub fn rate(&self) -> f64 {
        self.rate.usual()
    }

    /// The link's bytes a second and its delay one way, if they are known.
    pub fn speed(&self, now: Time) -> Option<(f64, Duration)> {
        Some((self.rate.of_link(now)?, self.delay.base() / 2))
    }

    /// Whether small urgent frames can share a datagram with bulk data and not be delayed by it.
    pub fn is_clear(&self) -> bool {
        self.round_trip.latest() < self.delay.base() + QUEUE
    }

    /// The share of datagrams that the link loses at any rate.
    pub fn usual_loss(&self) -> f64 {
        self.loss.usual()
    }

    pub fn loss_delay(&self) -> Duration {
        self.round_trip.loss_delay()
    }

    pub fn probe_delay(&self) -> Duration {
        self.round_trip.probe_delay()
    }
}
