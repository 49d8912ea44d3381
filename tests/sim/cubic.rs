//! A TCP upload with CUBIC's window (RFC 9438), which shares a link's queue.

use std::collections::BTreeMap;
use std::time::Duration;

use flowhub::time::Time;

pub const SEGMENT_BYTES: usize = 1472;
const C: f64 = 0.4;
const BETA: f64 = 0.7;

pub struct Cubic {
    /// In segments.
    window: f64,
    last_peak: f64,
    /// `None` in slow start.
    last_cut: Option<Time>,
    /// By when the sender learns of it: when each segment was sent, and whether it arrived.
    in_flight: BTreeMap<(Time, u64), (Time, bool)>,
    sent: u64,
    now: Time,
}

impl Cubic {
    pub fn new(now: Time) -> Cubic {
        let in_flight = BTreeMap::new();
        Cubic { window: 10.0, last_peak: 0.0, last_cut: None, in_flight, sent: 0, now }
    }

    /// `send` gives a segment's round trip, and whether the queue had room for it.
    pub fn run_until(&mut self, end: Time, mut send: impl FnMut(Time) -> (Duration, bool)) {
        while self.now <= end {
            while (self.in_flight.len() as f64) < self.window {
                let (round_trip, has_arrived) = send(self.now);
                self.sent += 1;
                self.in_flight.insert((self.now + round_trip, self.sent), (self.now, has_arrived));
            }
            let Some(next) = self.in_flight.first_entry().filter(|it| it.key().0 <= end) else {
                return;
            };
            let ((now, _), (sent, has_arrived)) = next.remove_entry();
            self.now = now;
            match self.last_cut {
                None if has_arrived => self.window += 1.0,
                Some(cut) if has_arrived => self.grow(now.since(cut), now.since(sent)),
                Some(cut) if sent <= cut => {}
                _ => {
                    (self.last_peak, self.last_cut) = (self.window, Some(now));
                    self.window = (self.window * BETA).max(2.0);
                }
            }
        }
    }

    fn grow(&mut self, since_cut: Duration, round_trip: Duration) {
        let to_peak = (self.last_peak * (1.0 - BETA) / C).cbrt();
        let cubic = C * (since_cut.as_secs_f64() - to_peak).powi(3) + self.last_peak;
        let reno_gain = 3.0 * (1.0 - BETA) / (1.0 + BETA);
        let reno = self.last_peak * BETA + reno_gain * since_cut.div_duration_f64(round_trip);
        self.window += ((cubic.max(reno) - self.window) / self.window).clamp(0.0, 0.5);
    }
}
