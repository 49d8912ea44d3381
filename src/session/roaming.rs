//! How a connection moves. The client sends on the new path, and the hub follows once that path has
//! answered a challenge. The hub also makes that check before a connection resumes.

use std::time::Duration;

use ring::rand::{SystemRandom, generate};

use super::liveness::PROBE_INTERVAL;
use super::{ConnectionState, Endpoint, Session, Side};
use crate::net::Route;
use crate::time::Time;
use crate::wire::signal::PathToken;
use crate::wire::{datagram, frame};

/// An unproven address gets one challenge for a datagram at least this long, and nothing else.
pub const CHALLENGE_BYTES: usize =
    datagram::HEADER_BYTES + frame::HEADER_BYTES + size_of::<PathToken>() + datagram::TAG_BYTES;

impl Session {
    /// At a client: whether its path seems to have failed.
    #[inline]
    pub fn is_silent(&self, now: Time) -> bool {
        self.side.heartbeat().is_some_and(|timer| timer.is_silent(now, &self.liveness))
    }

    pub fn set_has_spare_path(&mut self, has_spare_path: bool) {
        if let Side::Client(timer) = &mut self.side {
            timer.has_spare_path = has_spare_path;
        }
    }

    /// Has a client send on another route, where the hub has just answered within `round_trip`.
    pub fn move_to(
        &mut self,
        now: Time,
        route: Route,
        round_trip: Duration,
        endpoint: &mut Endpoint,
    ) {
        let Side::Client(timer) = &mut self.side else { unreachable!("a hub only follows") };
        timer.restart();
        timer.round_trip = round_trip;
        timer.challenged = Challenged::Expected;
        (self.route, self.needs_flush) = (route, true);
        self.start_afresh(now, round_trip, endpoint);
    }

    /// A challenge that follows no move shows that the client's address has changed, or that its
    /// link was down. Either way the kernel may now be using another link.
    #[cold]
    pub(super) fn handle_challenge(
        &mut self,
        now: Time,
        token: PathToken,
        endpoint: &mut Endpoint,
    ) {
        let Side::Client(timer) = &mut self.side else { unreachable!("only a hub challenges") };
        timer.restart();
        self.challenge_to_answer = Some(token);
        let before = std::mem::replace(&mut timer.challenged, Challenged::With(token));
        if before != Challenged::Expected && before != timer.challenged {
            self.start_afresh(now, self.round_trip(), endpoint);
        }
    }

    #[cold]
    pub(super) fn validate_path(&mut self, now: Time, route: Route, length: usize) {
        let is_hub = matches!(self.side, Side::Hub);
        self.needs_flush |= is_hub || !self.is_connected();
        if !is_hub || self.state() == ConnectionState::Closing {
            return;
        }
        let since = self.liveness.since();
        self.challenge.take_if(|challenge| challenge.route != route || challenge.started < since);
        self.challenge
            .get_or_insert_with(|| Box::new(Challenge::new(now, route)))
            .handle_datagram(length);
    }

    pub(super) fn confirm_path(
        &mut self,
        now: Time,
        route: Route,
        token: PathToken,
        endpoint: &mut Endpoint,
    ) {
        let answers = |it: &mut Box<Challenge>| (it.route, it.token) == (route, token);
        let Some(challenge) = self.challenge.take_if(answers) else { return };
        // A new port between the same addresses is a NAT's doing, and the link is as it was.
        if let (Route::Udp(new), Route::Udp(old)) = (route, self.route)
            && (new.remote.ip(), new.local, new.carrier)
                != (old.remote.ip(), old.local, old.carrier)
        {
            self.start_afresh(now, now.since(challenge.last_sent), endpoint);
        }
        self.route = route;
        self.liveness.handle_confirmed(now, challenge.started);
    }

    /// Forgets the old link's rate and MTU, and resends what was on its way there.
    fn start_afresh(&mut self, now: Time, round_trip: Duration, endpoint: &mut Endpoint) {
        self.settle(now, endpoint, |flight, report| {
            flight.handle_new_path(now, round_trip, report)
        });
        if self.paced.is_empty() {
            self.paced.set_size(self.flight.mtu.bytes(self.size_limits()));
        }
    }
}

/// The last challenge that a client has had.
#[derive(Clone, Copy, PartialEq)]
pub enum Challenged {
    Never,
    /// It has moved, so one is on its way.
    Expected,
    With(PathToken),
}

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
