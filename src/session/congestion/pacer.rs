//! Spreads datagrams over time at a rate.

use std::time::Duration;

use crate::net::BASE_DATAGRAM_BYTES;
use crate::time::{Time, nanos};

/// Timers tick by the millisecond, so the pacer must let two of them pass at once.
pub const TICKS: Duration = Duration::from_millis(2);
const LEAST_BURST_BYTES: f64 = 2.0 * BASE_DATAGRAM_BYTES as f64;

pub struct Pacer {
    bytes_per_nano: f64,
    burst_bytes: f64,
    /// How much must be allowed before a sender that waits is woken.
    step_bytes: f64,
    /// When all that was sent will have been paid for.
    paid_until: Time,
    /// Whether the allowance has run out, and is being saved up for a whole step.
    is_saving: bool,
}

impl Pacer {
    pub fn new(now: Time) -> Pacer {
        Pacer {
            bytes_per_nano: 1.0,
            burst_bytes: 0.0,
            step_bytes: 0.0,
            paid_until: now,
            is_saving: false,
        }
    }

    /// `burst` is how much of the rate may leave at once. What is owed is paid at the new rate.
    pub fn set_rate(&mut self, now: Time, bytes_per_second: f64, burst: Duration) {
        let owed = self.owed_bytes(now);
        self.bytes_per_nano = bytes_per_second / 1e9;
        self.burst_bytes = (bytes_per_second * burst.as_secs_f64()).max(LEAST_BURST_BYTES);
        self.step_bytes = bytes_per_second * (burst - TICKS / 2).as_secs_f64();
        self.paid_until = now.plus_nanos((owed / self.bytes_per_nano) as i64);
    }

    /// Negative while it is in debt.
    #[inline]
    pub fn allowance(&self, now: Time) -> f64 {
        let bytes = self.burst_bytes - self.owed_bytes(now);
        if self.is_saving && bytes < self.step_bytes { bytes.min(0.0) } else { bytes }
    }

    /// Data has been left waiting. If each ACK then let a little go, bursts would fall apart.
    pub fn handle_held_back(&mut self, now: Time) {
        self.is_saving = self.allowance(now) < 1.0;
    }

    /// Gives up the allowance, and waits for `pause` or for half a datagram's time, if that is less.
    pub fn pause(&mut self, now: Time, pause: Duration) {
        let debt = (self.bytes_per_nano * nanos(pause) as f64).min(LEAST_BURST_BYTES / 4.0) + 1.0;
        self.handle_sent(now, (self.burst_bytes + debt - self.owed_bytes(now)) as u32);
    }

    /// When a sender that has used its allowance should go on.
    pub fn next_release(&self) -> Time {
        let lead_nanos = (self.burst_bytes - self.step_bytes - 1.0) / self.bytes_per_nano;
        self.paid_until.plus_nanos(-lead_nanos as i64)
    }

    #[inline]
    pub fn handle_sent(&mut self, now: Time, bytes: u32) {
        self.is_saving = false;
        let nanos = f64::from(bytes) / self.bytes_per_nano;
        self.paid_until = self.paid_until.max(now).plus_nanos(nanos as i64);
    }

    #[inline]
    fn owed_bytes(&self, now: Time) -> f64 {
        self.paid_until.nanos().saturating_sub(now.nanos()).max(0) as f64 * self.bytes_per_nano
    }
}
