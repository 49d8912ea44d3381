//! Whether an ACK is owed, and what its head says.

use crate::time::Time;
use crate::wire::signal::Ack;

/// From the least pressing to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owed {
    Nothing,
    /// One that the hub may be late to read.
    Lazy,
    Prompt,
}

pub struct Acks {
    /// The last datagram that asked: its counter, and when it came.
    asked_by: (u64, Time),
    /// The counter after the newest that an ACK has covered.
    acknowledged_end: u64,
    owed: Owed,
    /// Whether a datagram has gone missing since the last reliable frame.
    has_gap: bool,
}

impl Acks {
    pub fn new(now: Time) -> Acks {
        Acks { asked_by: (u64::MAX, now), acknowledged_end: 0, owed: Owed::Nothing, has_gap: false }
    }

    #[inline]
    pub fn handle_ask(&mut self, now: Time, counter: u64, is_lazy: bool) {
        self.asked_by = (counter, now);
        self.owed = self.owed.max(if is_lazy { Owed::Lazy } else { Owed::Prompt });
    }

    pub fn handle_gap(&mut self) {
        self.has_gap = true;
    }

    /// Its sender may not have asked, and takes a datagram for lost only once a later one like this
    /// is acknowledged. True if an ACK is owed for that.
    #[inline]
    pub fn handle_reliable_frame(&mut self) -> bool {
        let has_gap = std::mem::take(&mut self.has_gap);
        if has_gap {
            self.owed = Owed::Prompt;
        }
        has_gap
    }

    #[inline]
    pub fn owed(&self) -> Owed {
        self.owed
    }

    /// Whether an ACK would say anything new, when the counters that have come end at `end`.
    #[inline]
    pub fn has_news(&self, end: u64) -> bool {
        end > self.acknowledged_end
    }

    /// The head of an ACK that is sent now.
    pub fn take(&mut self, now: Time, end: u64) -> Option<Ack> {
        let (counter, came) = self.asked_by;
        (self.acknowledged_end, self.owed) = (end, Owed::Nothing);
        Some(Ack {
            newest: end.checked_sub(1)?.into(),
            asked_by: counter.into(),
            delay_micros: u32::try_from(now.since(came).as_micros()).unwrap_or(u32::MAX).into(),
        })
    }
}
