//! When a client sends heartbeats. The hub only answers, so it needs no timer for them.

use std::time::Duration;

use super::liveness::{ConnectionState, Liveness, PROBE_INTERVAL, millis};
use super::roaming::Challenged;
use crate::time::Time;
use crate::wire::datagram::LONGEST_LAZY_WAIT;
use crate::wire::hello::Timers;

/// After a loss, a link gets every heartbeat for this long.
const LOSS_MEMORY: Duration = Duration::from_secs(600);
/// So much longer a quiet client waits, so that a message that is sent at the same period can take
/// the heartbeat along.
const WAIT_FOR_DATA_PARTS: u32 = 20;

/// A heartbeat is lazy only if its interval is so many times the wait, which then hides no silence.
const LAZY_WAITS: u32 = 16;

/// What a connection has done so far.
#[derive(Clone, Copy)]
pub struct Activity {
    pub datagrams_sent: u64,
    pub datagrams_received: u64,
    pub last_loss: Time,
    /// Whether this heartbeat leaves with other frames.
    pub has_company: bool,
}

pub struct HeartbeatTimer {
    interval: Duration,
    last_sent: Time,
    due: Time,
    /// The first heartbeat that no reply has followed.
    unanswered_since: Option<Time>,
    pub round_trip: Duration,
    pub challenged: Challenged,
    /// Whether the client could move, and so must notice a silence in good time.
    pub has_spare_path: bool,
    /// From when a heartbeat may leave with other frames.
    may_ride: Time,
    /// Whether every second heartbeat may be left out, with time still left to probe.
    may_skip: bool,
    /// When a heartbeat last had to be repeated.
    last_miss: Time,
    /// The datagrams sent and received, as of the last heartbeat.
    datagrams: (u64, u64),
}

impl HeartbeatTimer {
    /// The first heartbeat is due at once: it is what makes the handshake take effect.
    pub fn new(timers: &Timers, round_trip: Duration) -> HeartbeatTimer {
        let interval = millis(timers.heartbeat_ms);
        HeartbeatTimer {
            interval,
            last_sent: Time::LONG_AGO,
            due: Time::LONG_AGO,
            unanswered_since: None,
            round_trip,
            challenged: Challenged::Never,
            has_spare_path: false,
            may_ride: Time::LONG_AGO,
            may_skip: millis(timers.degraded_after_ms) >= interval * 3,
            last_miss: Time::LONG_AGO,
            datagrams: (0, 0),
        }
    }

    pub fn deadline(&self, liveness: &Liveness) -> Time {
        let probe = self.last_sent + PROBE_INTERVAL.min(self.interval);
        match (liveness.state(), self.unanswered_since) {
            (ConnectionState::Closing, _) => Time::NEVER,
            (ConnectionState::Recovering, _) if self.last_sent < liveness.since() => {
                liveness.since()
            }
            (ConnectionState::Degraded | ConnectionState::Recovering, _) => probe,
            (ConnectionState::Connected, Some(since)) => {
                let missed = (self.round_trip * 2).clamp(self.interval / 2, self.interval);
                probe.max(since + missed)
            }
            (ConnectionState::Connected, None) => self.due,
        }
    }

    #[inline]
    pub fn is_probe_due(&self, now: Time, liveness: &Liveness) -> bool {
        self.unanswered_since.is_some() && now >= self.deadline(liveness)
    }

    /// Whether heartbeats have gone unanswered for so long that another path should be tried. It
    /// leaves two thirds of the time in which flows would pause, or one if data still comes.
    #[inline]
    pub fn is_silent(&self, now: Time, liveness: &Liveness) -> bool {
        self.unanswered_since.is_some_and(|since| {
            let slack = millis(liveness.timers.degraded_after_ms).saturating_sub(self.interval);
            let patience = slack / 3 + self.round_trip;
            now >= (since.max(liveness.last_heard()) + patience).min(since + patience * 2)
        })
    }

    /// The path has changed, so earlier heartbeats may never be answered. The next is due at once.
    pub fn restart(&mut self) {
        self.may_ride = Time::LONG_AGO;
        (self.last_sent, self.due, self.unanswered_since) = (Time::LONG_AGO, Time::LONG_AGO, None);
    }

    /// A heartbeat goes a little early if it can share a datagram that is leaving anyway.
    #[inline]
    pub fn is_nearly_due(&self, now: Time) -> bool {
        now >= self.may_ride
    }

    /// Heartbeats are most of what a quiet fleet costs its hub, so a quiet client on a clean link
    /// leaves out every second one. True if the reply to this one may be late, too.
    pub fn handle_sent(&mut self, now: Time, activity: Activity) -> bool {
        let Activity { datagrams_sent, datagrams_received, last_loss, has_company } = activity;
        let (sent, received) =
            std::mem::replace(&mut self.datagrams, (datagrams_sent, datagrams_received));
        if self.unanswered_since.is_some() {
            self.last_miss = now;
        }
        // That is the last heartbeat with its reply, and one message.
        let is_quiet = datagrams_sent - sent <= 2 && datagrams_received - received == 1;
        let is_clean = now >= last_loss.max(self.last_miss) + LOSS_MEMORY
            && self.round_trip * 4 <= self.interval;
        if self.may_skip && !self.has_spare_path && is_quiet && is_clean {
            self.due = now + self.interval * 2 + self.interval * 2 / WAIT_FOR_DATA_PARTS;
            // Riding on the very next message brings the two into step.
            self.may_ride = now
                + if has_company {
                    self.interval
                } else {
                    self.round_trip * 2 + LONGEST_LAZY_WAIT * 2
                };
        } else {
            // Going early does not raise the rate, since each reply costs the hub a send.
            let is_early = (self.due - self.interval / 5..self.due).contains(&now);
            self.due = if is_early { self.due } else { now } + self.interval;
            self.may_ride = self.due - self.interval / 5;
        }
        self.last_sent = now;
        self.unanswered_since.get_or_insert(now);
        is_quiet && is_clean && self.interval >= LONGEST_LAZY_WAIT * LAZY_WAITS
    }

    pub fn handle_reply(&mut self, round_trip: Duration) {
        self.unanswered_since = None;
        self.round_trip = round_trip;
    }
}
