//! Notices a path on which commands are too old by the time that they arrive.

use std::time::Duration;

use crate::time::Time;
use crate::wire::control::{FlowWarning, WarningCode};

const WINDOW: Duration = Duration::from_secs(1);
/// Commands that a stall held up arrive together. On a slow path they are late all the time.
const LEAST_SPREAD: Duration = Duration::from_millis(750);
/// A subscriber that keeps dropping commands says so more often than this.
const REPORT_MEMORY: Duration = Duration::from_secs(3);
/// How often a warning is repeated while its cause lasts.
pub const REMINDER: Duration = Duration::from_secs(10);
/// A suggested TTL is a multiple of this.
const TTL_STEP_MS: u64 = 50;

/// Watches the commands on their way to one subscriber.
pub struct Lateness {
    ttl: Duration,
    window: Option<Window>,
    ttl_needed: Option<Duration>,
    last_warning: Time,
    /// When the subscriber last reported expired commands. `None` for one that makes no reports.
    last_expiry: Option<Time>,
}

struct Window {
    start: Time,
    commands: u32,
    late: u32,
    total_late_age: Duration,
    first_late: Time,
    last_late: Time,
}

impl Lateness {
    pub fn new(ttl: Duration, subscriber_reports: bool) -> Lateness {
        let last_expiry = subscriber_reports.then_some(Time::LONG_AGO);
        Lateness { ttl, window: None, ttl_needed: None, last_warning: Time::LONG_AGO, last_expiry }
    }

    pub fn handle_expiry_report(&mut self, now: Time) {
        self.last_expiry = Some(now);
    }

    /// A subscriber adds up to its round trip to a command's age. It adds less if it has set its
    /// clock while the path was quicker, so its own word counts where it gives one.
    pub fn observe(
        &mut self,
        now: Time,
        origin: Time,
        round_trip: Duration,
    ) -> Option<FlowWarning> {
        let age = now.since(origin) + round_trip;
        let is_confirmed = self.last_expiry.is_none_or(|at| now < at + REPORT_MEMORY);
        let window = self.window.get_or_insert(Window {
            start: now,
            commands: 0,
            late: 0,
            total_late_age: Duration::ZERO,
            first_late: Time::NEVER,
            last_late: Time::LONG_AGO,
        });
        window.commands += 1;
        if age > self.ttl && (is_confirmed || now.since(origin) > self.ttl) {
            window.late += 1;
            window.total_late_age = window.total_late_age.saturating_add(age);
            (window.first_late, window.last_late) = (window.first_late.min(now), now);
        }
        let window = self.window.take_if(|window| now.since(window.start) >= WINDOW)?;
        self.judge(now, &window)
    }

    /// A TTL that would do, while the present one does not.
    pub fn ttl_needed(&self) -> Option<Duration> {
        self.ttl_needed
    }

    #[cold]
    fn judge(&mut self, now: Time, window: &Window) -> Option<FlowWarning> {
        self.ttl_needed = None;
        if window.late * 4 < window.commands
            || window.last_late.since(window.first_late) < LEAST_SPREAD
        {
            return None;
        }
        let age_ms = (window.total_late_age / window.late).as_millis() as u64;
        // A quarter more leaves room for jitter.
        let needed_ms = (age_ms + age_ms / 4).next_multiple_of(TTL_STEP_MS);
        let needed = *self.ttl_needed.insert(Duration::from_millis(needed_ms));
        if now < self.last_warning + REMINDER {
            return None;
        }
        self.last_warning = now;
        Some(FlowWarning {
            code: WarningCode::PathTooSlow,
            message: format!(
                "the path is too slow for a TTL of {:?}: commands take {age_ms}ms, \
                 so a TTL of {needed:?} would do",
                self.ttl
            ),
            ttl_needed: Some(needed),
        })
    }
}
