//! The hub's check that an address answers, before a connection moves to it or resumes on it.

use ring::rand::{SystemRandom, generate};

use super::liveness::PROBE_INTERVAL;
use crate::net::Route;
use crate::time::Time;
use crate::wire::signal::PathToken;
use crate::wire::{datagram, frame};

/// An unproven address gets one challenge for a datagram at least this long, and nothing else.
pub const CHALLENGE_BYTES: usize =
    datagram::HEADER_BYTES + frame::HEADER_BYTES + size_of::<PathToken>() + datagram::TAG_BYTES;

pub struct Challenge {
    pub route: Route,
    pub token: PathToken,
    pub started: Time,
    last_sent: Time,
    earned: bool,
}

impl Challenge {
    pub fn new(now: Time, route: Route) -> Challenge {
        let token = generate(&SystemRandom::new()).expect("the kernel gives random bytes").expose();
        Challenge { route, token, started: now, last_sent: Time::LONG_AGO, earned: false }
    }

    pub fn handle_datagram(&mut self, length: usize) {
        self.earned |= length >= CHALLENGE_BYTES;
    }

    /// It is never repeated unasked, which would add to the overload that may have silenced a fleet.
    pub fn deadline(&self) -> Time {
        if self.earned { self.last_sent + PROBE_INTERVAL } else { Time::NEVER }
    }

    pub fn handle_sent(&mut self, now: Time) {
        (self.last_sent, self.earned) = (now, false);
    }
}
