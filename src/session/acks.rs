//! When to answer the datagrams that ask for an ACK.

use crate::net::BASE_DATAGRAM_BYTES;
use crate::time::Time;
use crate::wire::datagram::LAZY_ACK_SPACING;
use crate::wire::signal::Ack;

/// So much that is unacknowledged may be a good part of its sender's window.
const MOST_PUT_OFF_BYTES: u32 = 4 * BASE_DATAGRAM_BYTES as u32;

pub struct Acks {
    /// The last datagram that asked: its counter, and when it came.
    asked_by: (u64, Time),
    due: Time,
    last_sent: Time,
    /// The counter after the newest that an ACK has covered.
    acknowledged_end: u64,
    asking_bytes: u32,
    /// Whether all that have asked since the last ACK did so lazily.
    is_lazy: bool,
}

impl Acks {
    pub fn new(now: Time) -> Acks {
        Acks {
            asked_by: (u64::MAX, now),
            due: Time::NEVER,
            last_sent: Time::LONG_AGO,
            acknowledged_end: 0,
            asking_bytes: 0,
            is_lazy: true,
        }
    }

    #[inline]
    pub fn handle_ask(&mut self, now: Time, counter: u64, bytes: usize, is_lazy: bool) {
        self.asked_by = (counter, now);
        self.asking_bytes = self.asking_bytes.saturating_add(bytes as u32);
        self.is_lazy &= is_lazy;
        let can_wait = self.is_lazy && self.asking_bytes <= MOST_PUT_OFF_BYTES;
        self.due = if can_wait { self.last_sent + LAZY_ACK_SPACING } else { Time::LONG_AGO };
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        self.due
    }

    #[inline]
    pub fn is_due(&self, now: Time) -> bool {
        now >= self.due
    }

    /// Whether no one has asked for a prompt one.
    #[inline]
    pub fn is_lazy(&self) -> bool {
        self.is_lazy
    }

    /// Whether an ACK would say anything new, when the counters that have come end at `end`.
    #[inline]
    pub fn has_news(&self, end: u64) -> bool {
        end > self.acknowledged_end
    }

    /// The head of an ACK that is sent now.
    pub fn take(&mut self, now: Time, end: u64) -> Option<Ack> {
        let (counter, came) = self.asked_by;
        *self = Acks {
            asked_by: self.asked_by,
            last_sent: now,
            acknowledged_end: end,
            ..Acks::new(now)
        };
        Some(Ack {
            newest: end.checked_sub(1)?.into(),
            asked_by: counter.into(),
            delay_micros: u32::try_from(now.since(came).as_micros()).unwrap_or(u32::MAX).into(),
        })
    }
}
