//! How old a node's command is when the console's bridge gets to it. It may have waited in a
//! socket, as when the bridge was stopped, and its node may have another host's clock.

use std::collections::HashMap;
use std::time::{Duration, Instant, SystemTime};

use crate::dds::{Guid, Sample};

/// Delays within this of each other are the same.
const TOLERANCE: Duration = Duration::from_millis(50);
/// A backlog drains at once, so a delay that stays the same for this long is a clock's offset.
const STEADY_TIME: Duration = Duration::from_secs(1);
const MAX_WRITERS: usize = 64;

#[derive(Default)]
pub struct Clocks(HashMap<Guid, Clock>);

/// A writer's. It is taken to agree with this host's until its delays show otherwise.
#[derive(Default)]
struct Clock {
    /// How far it is behind, in seconds.
    offset: f64,
    /// A delay that may prove to be the offset, and since when it has been seen.
    candidate: Option<(f64, Instant)>,
}

impl Clocks {
    pub fn age(&mut self, command: &Sample) -> Duration {
        if self.0.len() == MAX_WRITERS {
            self.0.clear();
        }
        let arrived = command.arrived.unwrap_or_else(Instant::now);
        let waited = arrived.elapsed();
        let delay =
            command.written.map(|written| (SystemTime::now() - waited).duration_since(written));
        let delay = match delay.unwrap_or(Ok(Duration::ZERO)) {
            Ok(behind) => behind.as_secs_f64(),
            Err(ahead) => -ahead.duration().as_secs_f64(),
        };
        waited + self.0.entry(command.id.writer).or_default().transit(arrived, delay)
    }
}

impl Clock {
    /// `delay` is the time of arrival by this host's clock, less that of writing by this one.
    fn transit(&mut self, arrived: Instant, delay: f64) -> Duration {
        match self.candidate {
            Some((seen, since)) if (delay - seen).abs() <= TOLERANCE.as_secs_f64() => {
                if arrived - since >= STEADY_TIME {
                    (self.offset, self.candidate) = (seen, None);
                }
            }
            _ => self.candidate = Some((delay, arrived)),
        }
        self.offset = self.offset.min(delay);
        Duration::from_secs_f64(delay - self.offset)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From times of arrival and delays, all in seconds.
    fn transits<const N: usize>(commands: [(f64, f64); N]) -> [f64; N] {
        let (start, mut clock) = (Instant::now(), Clock::default());
        commands.map(|(at, delay)| {
            clock.transit(start + Duration::from_secs_f64(at), delay).as_secs_f64()
        })
    }

    #[test]
    fn backlogs_are_old_from_their_first_command() {
        let commands = [(5.0, 4.0), (5.0, 0.5), (20.0, 9.0), (20.0, 0.0)];
        assert_eq!(transits(commands), [4.0, 0.5, 9.0, 0.0]);
    }

    #[test]
    fn another_clock_is_learned() {
        assert_eq!(transits([(0.0, -60.0), (3.0, -58.0), (3.0, -60.0)]), [0.0, 2.0, 0.0]);
        let behind = [(0.0, 60.0), (0.5, 60.0), (1.0, 60.0), (4.0, 62.0)];
        assert_eq!(transits(behind), [60.0, 60.0, 0.0, 2.0]);
    }
}
