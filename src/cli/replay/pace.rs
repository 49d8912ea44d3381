//! When each message of a replay is due.

use std::time::{Duration, Instant};

/// A replay that is further behind goes on from where it is, and does not catch up in a burst.
const LONGEST_CATCH_UP: Duration = Duration::from_millis(100);
/// Keeps a wild log time from overflowing the clock.
const LONGEST_PAUSE: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
/// Between the passes of a recording that has no length.
const PAUSE_OF_AN_INSTANT: Duration = Duration::from_millis(100);

pub struct Pace {
    speed: f64,
    max_gap: Duration,
    /// When the last message was due.
    due: Option<Instant>,
    pass: Option<Pass>,
    delay: Duration,
}

struct Pass {
    latest_log_time: u64,
    length: Duration,
    messages: u64,
}

impl Pace {
    pub fn new(speed: f64, max_gap: Option<Duration>) -> Pace {
        let max_gap = max_gap.unwrap_or(Duration::MAX);
        Pace { speed, max_gap, due: None, pass: None, delay: Duration::ZERO }
    }

    pub fn due(&mut self, now: Instant, log_time: u64) -> Instant {
        let first = Pass { latest_log_time: log_time, length: Duration::ZERO, messages: 0 };
        let pass = self.pass.get_or_insert(first);
        let gap =
            Duration::from_nanos(log_time.saturating_sub(pass.latest_log_time)).min(self.max_gap);
        pass.latest_log_time = pass.latest_log_time.max(log_time);
        pass.length += gap;
        pass.messages += 1;
        let mut due = self.due.unwrap_or(now) + self.scaled(gap);
        if now > due + LONGEST_CATCH_UP {
            self.delay += now - due;
            due = now;
        }
        *self.due.insert(due)
    }

    /// Starts the next pass one mean gap after this one. False if this one had no message.
    pub fn rewind(&mut self) -> bool {
        let Some(pass) = self.pass.take() else { return false };
        let pause = match pass.length.is_zero() {
            true => PAUSE_OF_AN_INSTANT,
            false => pass.length.div_f64((pass.messages - 1) as f64),
        };
        self.due = self.due.map(|due| due + self.scaled(pause));
        true
    }

    /// How much time was given up, where there was a pace to keep.
    pub fn delay(&self) -> Duration {
        if self.speed.is_finite() { self.delay } else { Duration::ZERO }
    }

    fn scaled(&self, gap: Duration) -> Duration {
        gap.div_f64(self.speed).min(LONGEST_PAUSE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: u64 = 1_000_000;

    fn offsets_ms(pace: &mut Pace, start: Instant, log_times_ms: &[u64]) -> Vec<u128> {
        log_times_ms.iter().map(|time| (pace.due(start, time * MS) - start).as_millis()).collect()
    }

    #[test]
    fn gaps_are_kept_scaled_and_capped() {
        let (start, times) = (Instant::now(), [5000, 5500, 5250, 6000, 16_000]);
        assert_eq!(
            offsets_ms(&mut Pace::new(1.0, None), start, &times),
            [0, 500, 500, 1000, 11_000]
        );
        let mut brisk = Pace::new(2.0, Some(Duration::from_secs(1)));
        assert_eq!(offsets_ms(&mut brisk, start, &times), [0, 250, 250, 500, 1000]);
        assert_eq!(offsets_ms(&mut Pace::new(f64::INFINITY, None), start, &times), [0; 5]);
    }

    #[test]
    fn a_loop_keeps_the_rate_across_its_seam() {
        let (start, mut pace) = (Instant::now(), Pace::new(1.0, None));
        assert_eq!(offsets_ms(&mut pace, start, &[0, 250, 500]), [0, 250, 500]);
        assert!(pace.rewind());
        assert_eq!(offsets_ms(&mut pace, start, &[0, 250, 500]), [750, 1000, 1250]);
        assert!(pace.rewind() && !pace.rewind());
    }

    #[test]
    fn a_stall_is_not_made_up_in_a_burst() {
        let (start, mut pace) = (Instant::now(), Pace::new(1.0, None));
        pace.due(start, 0);
        assert_eq!(offsets_ms(&mut pace, start + Duration::from_secs(3), &[500, 1000]), [0, 500]);
        assert_eq!(pace.delay(), Duration::from_millis(2500));
    }

    #[test]
    fn the_widest_gap_at_the_lowest_speed_does_not_overflow() {
        let (start, mut pace) = (Instant::now(), Pace::new(0.001, None));
        pace.due(start, 0);
        assert_eq!(pace.due(start, u64::MAX), start + LONGEST_PAUSE);
    }
}
