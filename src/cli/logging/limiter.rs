//! Lets each place in the code write a few lines a period, and sums up the rest.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::line::Line;

pub const PERIOD: Duration = Duration::from_secs(10);
const LINES_PER_PERIOD: u64 = 20;

/// By the name of a place, which has its file and line.
#[derive(Default)]
pub struct Limiter(HashMap<&'static str, Period>);

struct Period {
    started: Instant,
    events: u64,
    /// The newest that was held back.
    held: Option<Line>,
}

impl Limiter {
    pub fn admit(&mut self, now: Instant, place: &'static str, line: Line) -> Option<Line> {
        let period = self.0.entry(place).or_insert(Period { started: now, events: 0, held: None });
        period.events += 1;
        if period.events <= LINES_PER_PERIOD {
            return Some(line);
        }
        period.held = Some(line);
        None
    }

    /// Ends the periods that are over, each with its last line and how many came before it unseen.
    pub fn take_summaries(&mut self, now: Instant) -> Vec<Line> {
        let over = self.0.extract_if(|_, period| now >= period.started + PERIOD);
        over.filter_map(|(_, period)| {
            Some(period.held?.with_suppressed(period.events - LINES_PER_PERIOD - 1))
        })
        .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::logging::Format;

    #[test]
    fn a_flood_is_counted_and_silences_no_other_place() {
        let (mut limiter, start) = (Limiter::default(), Instant::now());
        let line = |number: u32| Line::warning(&format!("number {number}"), 0);
        let admitted = (1..=1000).filter_map(|number| limiter.admit(start, "flood", line(number)));
        assert_eq!(admitted.count(), 20);
        assert!(limiter.admit(start, "other", line(0)).is_some());
        assert!(limiter.take_summaries(start + PERIOD / 2).is_empty());

        let [summary] = &limiter.take_summaries(start + PERIOD)[..] else { panic!("one flooded") };
        let text = String::from_utf8(summary.render(Format::Text)).unwrap();
        assert!(text.ends_with(" WARN number 1000 suppressed=979\n"), "{text}");
        assert!(limiter.admit(start + PERIOD, "flood", line(0)).is_some());
    }
}
