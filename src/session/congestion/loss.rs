//! Tells the loss that sending too fast causes from the loss that a radio link has at any rate.

use crate::time::Time;

/// Loss counts as too much once it is this far over the usual share, and a third of that share.
const MARGIN: f64 = 0.03;
/// How many losses too many it takes to be sure, on a link that usually has none.
const EVIDENCE: f64 = 6.0;
/// With more, a crowd could get used to an overload that no lull relieves.
const MOST_USUAL: f64 = 0.3;
/// The usual share is the mean over at least and at most this many datagrams.
const MEMORY: (f64, f64) = (16.0, 512.0);
const RECENT_DATAGRAMS: f64 = 32.0;

pub struct LossWatch {
    usual: f64,
    memory: f64,
    recent: f64,
    /// The losses beyond the margin, since there last were none.
    excess: f64,
    last_cut: Time,
}

impl LossWatch {
    pub fn new() -> LossWatch {
        LossWatch {
            usual: 0.0,
            memory: MEMORY.0,
            recent: 0.0,
            excess: 0.0,
            last_cut: Time::LONG_AGO,
        }
    }

    pub fn usual(&self) -> f64 {
        self.usual
    }

    pub fn is_overflowing(&self) -> bool {
        self.recent > self.usual * 4.0 / 3.0 + MARGIN * 3.0
    }

    /// Gives the share that gets through, if the rate must be cut. The usual loss is learnt only
    /// from datagrams that were sent at a rate that `is_safe`, or the sender would get used to its own.
    pub fn add(&mut self, now: Time, sent: Time, is_lost: bool, is_safe: bool) -> Option<f64> {
        if sent <= self.last_cut {
            return None;
        }
        let lost = f64::from(u8::from(is_lost));
        self.recent += (lost - self.recent) / RECENT_DATAGRAMS;
        self.excess = (self.excess + lost - self.usual * 4.0 / 3.0 - MARGIN).max(0.0);
        if is_safe {
            self.memory = (self.memory + 1.0).min(MEMORY.1);
            self.usual = (self.usual + (lost - self.usual) / self.memory).min(MOST_USUAL);
        }
        if self.excess < EVIDENCE + 20.0 * self.usual {
            return None;
        }
        // The link may have changed, which the next datagrams will show.
        (self.excess, self.memory, self.last_cut) = (0.0, MEMORY.0, now);
        Some((1.0 - self.recent).clamp(0.5, 0.85))
    }
}
