//! The four connection states.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::time::Time;
use crate::wire::hello::{Farewell, Timers};

/// How often a doubtful connection is probed, and a farewell repeated.
pub const PROBE_INTERVAL: Duration = Duration::from_millis(100);
const FAREWELLS: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum ConnectionState {
    Connected,
    /// Nothing has been heard for a while. Flows are paused.
    Degraded,
    /// The other end is back, and the path and the clock are being confirmed.
    Recovering,
    Closing,
}

pub(super) fn millis(count: u32) -> Duration {
    Duration::from_millis(count.into())
}

#[repr(C)]
pub struct Liveness {
    last_heard: Time,
    pub(super) timers: Timers,
    state: ConnectionState,
    farewell: Option<Farewell>,
    ended: bool,
    farewells_sent: u32,
    /// When the current state began.
    since: Time,
}

impl Liveness {
    pub fn new(now: Time, timers: Timers) -> Liveness {
        Liveness {
            last_heard: now,
            timers,
            state: ConnectionState::Connected,
            farewell: None,
            ended: false,
            farewells_sent: 0,
            since: now,
        }
    }

    #[inline]
    pub fn state(&self) -> ConnectionState {
        self.state
    }

    #[inline]
    pub fn is_connected(&self) -> bool {
        self.state == ConnectionState::Connected
    }

    pub fn since(&self) -> Time {
        self.since
    }

    pub fn last_heard(&self) -> Time {
        self.last_heard
    }

    pub fn ended(&self) -> Option<Farewell> {
        self.farewell.filter(|_| self.ended)
    }

    #[inline]
    pub fn handle_heard(&mut self, now: Time) {
        // After a suspend the datagram may come before the timer has had its turn.
        if !self.is_connected() || now >= self.deadline() {
            self.handle_timeout(now);
            if self.state == ConnectionState::Degraded {
                self.enter(ConnectionState::Recovering, now);
            }
        }
        self.last_heard = now;
    }

    /// An exchange that began at `started` has come back, which ends a recovery begun before it.
    pub fn handle_confirmed(&mut self, now: Time, started: Time) {
        if self.state == ConnectionState::Recovering && started >= self.since {
            self.enter(ConnectionState::Connected, now);
        }
    }

    pub fn handle_timeout(&mut self, now: Time) {
        while self.state != ConnectionState::Closing && now >= self.deadline() {
            let recovery_failed = self.state == ConnectionState::Recovering
                && now >= self.since + millis(self.timers.closed_after_ms);
            if self.state == ConnectionState::Degraded || recovery_failed {
                self.close(now, Farewell::Silence);
                self.ended = true;
            } else {
                self.enter(ConnectionState::Degraded, now);
            }
        }
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        let degraded = self.last_heard + millis(self.timers.degraded_after_ms);
        match self.state {
            ConnectionState::Connected => degraded,
            ConnectionState::Recovering => {
                degraded.min(self.since + millis(self.timers.closed_after_ms))
            }
            ConnectionState::Degraded => self.last_heard + millis(self.timers.closed_after_ms),
            ConnectionState::Closing => self.since + PROBE_INTERVAL * self.farewells_sent,
        }
    }

    pub fn close(&mut self, now: Time, farewell: Farewell) {
        if self.state != ConnectionState::Closing {
            self.enter(ConnectionState::Closing, now);
            self.farewell = Some(farewell);
        }
    }

    /// The other end has said farewell. It gets one in return, unless it has had one already.
    pub fn handle_farewell(&mut self, now: Time, farewell: Farewell) {
        self.close(now, farewell);
        self.ended = true;
    }

    /// The farewell to send now, if one is due.
    pub fn poll_farewell(&mut self, now: Time) -> Option<Farewell> {
        let farewell = self.farewell.filter(|&farewell| farewell != Farewell::Silence)?;
        if now < self.deadline() || (self.ended && self.farewells_sent > 0) {
            return None;
        }
        self.farewells_sent += 1;
        self.ended |= self.farewells_sent == FAREWELLS;
        Some(farewell)
    }

    fn enter(&mut self, state: ConnectionState, now: Time) {
        (self.state, self.since) = (state, now);
    }
}
