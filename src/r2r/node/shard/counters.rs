//! Keeps a unit's requests apart from those that it sent before it restarted.
//!
//! Receivers remember a request by its sender and counter, so they would answer "done" from memory
//! to a unit that counts from the start again. Only the node sees a unit's run, so it moves such
//! counters aside in requests, and back in replies. Other counters pass unchanged.

use crate::r2r::cipher;
use crate::r2r::login::Run;
use crate::r2r::profile::STALE_COUNTER_SPAN;

/// Outlives the unit's sessions.
#[derive(Clone, Default)]
pub struct Counters {
    run: Run,
    /// The latest counters that passed unchanged, in any run.
    used: Option<Span>,
    /// What `used` was when this run began.
    earlier: Option<Span>,
    shift: u32,
}

/// At most [`STALE_COUNTER_SPAN`] long. It may wrap.
#[derive(Clone, Copy)]
struct Span {
    first: u32,
    last: u32,
}

impl Counters {
    pub fn handle_login(&mut self, run: Run) {
        if run != self.run {
            // Far enough both ways that a receiver takes neither range for the other's past.
            const MARGIN: u32 = 2 * STALE_COUNTER_SPAN;
            let shift = MARGIN + cipher::fingerprint(run) as u32 % (u32::MAX - 2 * MARGIN);
            *self = Counters { run, used: self.used, earlier: self.used, shift };
        }
    }

    /// The counter with which a request of the unit goes on.
    #[inline]
    pub fn for_receiver(&mut self, counter: u32) -> u32 {
        if let Some(earlier) = self.earlier {
            if earlier.contains(counter) {
                return counter.wrapping_add(self.shift);
            }
            // The unit has counted all the way to the moved range, so the earlier one is long past.
            if earlier.contains(counter.wrapping_sub(self.shift)) {
                self.earlier = None;
            }
        }
        let alone = Span { first: counter, last: counter };
        self.used = Some(self.used.and_then(|used| used.with(counter)).unwrap_or(alone));
        counter
    }

    /// The counter with which a reply reaches the unit. `None` if it answers an earlier run.
    #[inline]
    pub fn for_unit(&self, counter: u32) -> Option<u32> {
        let original = counter.wrapping_sub(self.shift);
        match self.earlier {
            Some(earlier) if earlier.contains(original) => Some(original),
            Some(earlier) if earlier.contains(counter) => None,
            _ => Some(counter),
        }
    }
}

impl Span {
    fn contains(self, counter: u32) -> bool {
        counter.wrapping_sub(self.first) <= self.last.wrapping_sub(self.first)
    }

    /// `None` if the counter is nowhere near.
    fn with(self, counter: u32) -> Option<Span> {
        if self.contains(counter) {
            Some(self)
        } else if counter.wrapping_sub(self.last) < STALE_COUNTER_SPAN {
            let length = counter.wrapping_sub(self.first).min(STALE_COUNTER_SPAN);
            Some(Span { first: counter.wrapping_sub(length), last: counter })
        } else {
            let is_near = self.last.wrapping_sub(counter) < STALE_COUNTER_SPAN;
            is_near.then_some(Span { first: counter, last: self.last })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_reply_gets_its_counter_back_however_far_a_run_counts() {
        let mut counters = Counters::default();
        counters.handle_login([1; 8]);
        assert_eq!([u32::MAX, 1 << 20].map(|c| counters.for_receiver(c)), [u32::MAX, 1 << 20]);
        counters.handle_login([2; 8]);
        assert_eq!(counters.for_unit(5), None);
        for counter in (0..=u32::MAX).step_by(1 << 16) {
            let sent = counters.for_receiver(counter);
            assert_eq!(sent == counter, counter > 1 << 20);
            assert_eq!(counters.for_unit(sent), Some(counter));
        }
    }
}
