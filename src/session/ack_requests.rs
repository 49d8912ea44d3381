//! Which datagrams ask for an ACK, and when to probe for one that has not come.

use std::time::Duration;

use super::congestion::Congestion;
use crate::time::Time;
use crate::wire::datagram::{Ask, LAZY_ACK_SPACING, LONGEST_LAZY_WAIT};

/// Tiny datagrams ask by count, long before they would by bytes.
const SPACING_DATAGRAMS: u32 = 256;
/// Later credit makes up for any that is lost, so a stream of it asks only this often.
const CREDIT_SPACING: Duration = Duration::from_millis(5);
/// Random loss is likelier than a dead link at first, so probes slow down only after this many.
const EAGER_PROBES: u32 = 4;
pub const SLOW_PROBE: Duration = Duration::from_millis(250);

/// The most pressing thing in a datagram.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Content {
    /// Nothing that would be sent again.
    Plain,
    Credit,
    /// A flow's data that can be repaired.
    Data,
    /// A control message or a probe, for whose ACK something waits.
    Pressing,
}

pub struct AckRequests {
    /// Whether the peer can be asked lazily.
    takes_lazy: bool,
    has_unasked_credit: bool,
    /// What has gone since the last prompt request, and is not acknowledged.
    unasked_bytes: u32,
    unasked_datagrams: u32,
    awaited: u32,
    awaited_lazily: u32,
    probes: u32,
    pub last: Time,
}

impl AckRequests {
    pub fn new(takes_lazy: bool) -> AckRequests {
        AckRequests {
            takes_lazy,
            has_unasked_credit: false,
            unasked_bytes: 0,
            unasked_datagrams: 0,
            awaited: 0,
            awaited_lazily: 0,
            probes: 0,
            last: Time::LONG_AGO,
        }
    }

    /// What a datagram that is sent now asks for. Plain telemetry asks rarely, since an ACK costs the
    /// hub more than a message does. Data always asks, but on a clean link the answer can wait.
    #[inline]
    pub fn handle_sent(
        &mut self,
        now: Time,
        (content, bytes): (Content, u32),
        is_clean: bool,
        congestion: &Congestion,
    ) -> Ask {
        let is_due = self.unasked_bytes + bytes >= congestion.ack_spacing()
            || self.unasked_datagrams >= SPACING_DATAGRAMS
            || (content == Content::Credit && now >= self.last + CREDIT_SPACING);
        let ask = match content {
            Content::Plain | Content::Credit if !is_due => Ask::Nothing,
            Content::Data if self.takes_lazy && is_clean && congestion.has_slack(now) => {
                Ask::LazyAck
            }
            _ => Ask::Ack,
        };
        match ask {
            Ask::Nothing => self.has_unasked_credit |= content == Content::Credit,
            _ => (self.has_unasked_credit, self.last) = (false, now),
        }
        // A lazy ACK may come too late to keep the window open for what follows.
        if ask == Ask::Ack {
            (self.unasked_bytes, self.unasked_datagrams) = (0, 0);
            self.awaited += 1;
        } else {
            self.unasked_bytes += bytes;
            self.unasked_datagrams += 1;
            self.awaited_lazily += u32::from(ask == Ask::LazyAck);
        }
        ask
    }

    /// A datagram that asked so has been acknowledged, or given up.
    #[inline]
    pub fn handle_outcome(&mut self, ask: Ask) {
        self.awaited -= u32::from(ask == Ask::Ack);
        self.awaited_lazily -= u32::from(ask == Ask::LazyAck);
    }

    /// An ACK has left so much in flight.
    pub fn handle_ack(&mut self, bytes: u32, datagrams: usize) {
        self.unasked_bytes = self.unasked_bytes.min(bytes);
        self.unasked_datagrams = self.unasked_datagrams.min(datagrams as u32);
    }

    #[inline]
    pub fn awaits_prompt(&self) -> bool {
        self.awaited > 0
    }

    #[inline]
    pub fn awaits_lazy(&self) -> bool {
        self.awaited_lazily > 0
    }

    /// `delay` gives how long a prompt ACK may take.
    #[inline]
    pub fn probe_deadline(&self, delay: impl FnOnce() -> Duration) -> Time {
        if self.awaits_prompt() || self.has_unasked_credit {
            let (delay, doublings) = (delay(), self.probes.saturating_sub(EAGER_PROBES).min(8));
            self.last + (delay * (1 << doublings)).min(SLOW_PROBE.max(delay))
        } else if self.awaits_lazy() {
            (self.last + delay() + LAZY_ACK_SPACING + LONGEST_LAZY_WAIT).coarse()
        } else {
            Time::NEVER
        }
    }

    pub fn count_probe(&mut self) {
        self.probes = self.probes.saturating_add(1);
    }

    pub fn forget_probes(&mut self) {
        self.probes = 0;
    }

    /// Whether several probes in a row have gone unanswered.
    pub fn is_overdue(&self) -> bool {
        self.probes > 2 * EAGER_PROBES
    }
}
