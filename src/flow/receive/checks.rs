//! The checks on each message that has come in its turn: its origin, its age and its rate.

use std::time::Duration;

use super::clock_doubt::ClockDoubt;
use crate::flow::rate::RateWindow;
use crate::flow::{FlowKind, Ttl};
use crate::ledger::DropReason;
use crate::time::Time;
use crate::wire::qos::Qos;

/// A sender that is this many messages over the rate loses its flow.
const MOST_EXCESS: u16 = 1000;
/// Rates go by origin time, so that a stalled link is not taken for a burst. This bounds what
/// a sender gains by backdating on a flow with no TTL.
const MAX_BACKDATING: Duration = Duration::from_secs(24 * 3600);

pub struct Checks {
    ttl: Ttl,
    rate: RateWindow,
    pub newest_origin: Time,
    clock_doubt: Option<Box<ClockDoubt>>,
    /// A best-effort message over the rate adds 2, and one within it takes 1 away.
    strikes: u16,
}

/// When a reliable message may be taken. One that is acknowledged cannot be dropped, so one that is
/// over the rate is put off.
#[derive(PartialEq)]
pub enum Turn {
    Now,
    Later,
    /// Its sender takes no notice of the rate.
    Flood,
}

impl Checks {
    pub fn new(grant: &Qos) -> Checks {
        Checks {
            ttl: Ttl::new(grant.ttl),
            rate: RateWindow::policing(grant),
            newest_origin: Time::LONG_AGO,
            clock_doubt: None,
            strikes: 0,
        }
    }

    /// The origin to go by, or `NEVER` if the message's age is unknown. It is judged on arrival,
    /// since a wait for fragments would make a wrong origin look right.
    #[inline]
    pub fn read_origin(&mut self, kind: FlowKind, origin: Time, now: Time, is_new: bool) -> Time {
        if origin <= now && self.clock_doubt.is_none() {
            return origin;
        }
        let is_in_future = kind != FlowKind::Control && self.ttl.is_in_future(origin, now);
        if is_in_future && kind == FlowKind::Command {
            self.clock_doubt = Some(Box::new(ClockDoubt::new(origin)));
        } else if is_new {
            self.clock_doubt.take_if(|doubt| doubt.is_lifted(origin, now));
        }
        if is_in_future || self.clock_doubt.is_some() { Time::NEVER } else { origin.min(now) }
    }

    /// For a reliable message with so many `before` it that have not been taken yet.
    #[inline]
    pub fn turn(&self, before: u64, now: Time) -> Turn {
        let is_early = |before| !self.rate.has_had_turn(before, now);
        match is_early(before) {
            false => Turn::Now,
            true if before.checked_sub(MOST_EXCESS.into()).is_some_and(is_early) => Turn::Flood,
            true => Turn::Later,
        }
    }

    pub fn has_expired(&self, origin: Time, now: Time) -> bool {
        self.ttl.has_expired(origin, now)
    }

    /// A message that fails changes nothing.
    #[inline]
    pub fn admit(&mut self, kind: FlowKind, origin: Time, now: Time) -> Result<(), DropReason> {
        if origin > now {
            return Err(DropReason::FutureOrigin);
        }
        if self.ttl.has_expired(origin, now) {
            return Err(DropReason::Expired);
        }
        let earliest = origin.max(now - MAX_BACKDATING);
        if kind.is_reliable() {
            self.rate.admit_in_turn(earliest, now);
        } else if self.rate.admit(earliest) {
            self.strikes = self.strikes.saturating_sub(1);
        } else {
            return Err(DropReason::RateLimited);
        }
        self.newest_origin = origin;
        Ok(())
    }

    /// For a message with the origin of the last one, so that only its rate can fail it.
    #[inline(always)]
    pub fn admit_another(&mut self, kind: FlowKind, now: Time) -> bool {
        self.rate.is_unlimited()
            || ((!kind.is_reliable() || self.turn(0, now) == Turn::Now)
                && self.admit(kind, self.newest_origin, now).is_ok())
    }

    /// Notes a best-effort message over the rate. True once there have been too many.
    pub fn strike(&mut self) -> bool {
        self.strikes = self.strikes.saturating_add(2);
        self.strikes >= 2 * MOST_EXCESS
    }
}
