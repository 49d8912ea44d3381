//! Which datagrams ask for an ACK, and when to probe for one that has not come.

use std::time::Duration;

use super::congestion::Congestion;
use crate::time::Time;
use crate::wire::datagram::{Ask, LONGEST_LAZY_WAIT};

/// Tiny datagrams ask by count, long before they would by bytes.
const SPACING_DATAGRAMS: u32 = 256;
/// Later credit makes up for any that is lost, so a stream of it asks only this often.
const CREDIT_SPACING: Duration = Duration::from_millis(5);
/// Small messages that follow each other within this are a stream, in which the next shows a loss.
const STREAM_GAP: Duration = Duration::from_millis(60);
/// On a clean link a stream asks only this often, in case the report of a loss was lost too. TCP waits
/// at least as long.
const MESSAGE_SPACING: Duration = Duration::from_millis(200);
/// Beside so many bytes an ACK costs little, and their sender can free them while they are cached.
const MESSAGE_SPACING_BYTES: u32 = 64 << 10;
/// A program that has waited for an ACK is likely to do so again.
const HURRY: Duration = Duration::from_secs(1);
/// Random loss is likelier than a dead link at first, so probes slow down only after this many.
const EAGER_PROBES: u32 = 4;
pub const SLOW_PROBE: Duration = Duration::from_millis(250);

/// The most pressing thing in a datagram.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Content {
    /// Nothing that would be sent again.
    Plain,
    Credit,
    /// Small messages that can be repaired, or the start of a large one.
    Messages,
    /// More of a large one, beside which an ACK costs little.
    Bulk,
    /// A control message or a probe, for whose ACK something waits.
    Pressing,
}

/// How a peer can be spared work on a clean link. Each allows all that those before it do.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Savings {
    None,
    /// It reports a gap unasked, so not every message need ask.
    FewerAcks,
    LazyAcks,
}

pub struct AckRequests {
    savings: Savings,
    has_unasked_credit: bool,
    has_unasked_messages: bool,
    last_message: Time,
    hurried_until: Time,
    /// What has gone since the last prompt request, and is not acknowledged.
    unasked_bytes: u32,
    unasked_datagrams: u32,
    awaited: u32,
    awaited_lazily: u32,
    probes: u32,
    pub last: Time,
}

impl AckRequests {
    pub fn new(savings: Savings) -> AckRequests {
        AckRequests {
            savings,
            has_unasked_credit: false,
            has_unasked_messages: false,
            last_message: Time::LONG_AGO,
            hurried_until: Time::LONG_AGO,
            unasked_bytes: 0,
            unasked_datagrams: 0,
            awaited: 0,
            awaited_lazily: 0,
            probes: 0,
            last: Time::LONG_AGO,
        }
    }

    /// What a datagram that is sent now asks for. It asks rarely where it can, since an ACK costs the
    /// hub more than a message does.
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
            || match content {
                Content::Plain => false,
                Content::Credit => now >= self.last + CREDIT_SPACING,
                // What leaves together asks together, and gets one answer.
                Content::Messages if now == self.last => true,
                Content::Messages => {
                    now > self.last_message + STREAM_GAP
                        || now >= self.last + MESSAGE_SPACING
                        || self.unasked_bytes >= MESSAGE_SPACING_BYTES
                }
                Content::Bulk | Content::Pressing => true,
            };
        let savings = || match is_clean && now >= self.hurried_until && congestion.has_slack(now) {
            true => self.savings,
            false => Savings::None,
        };
        let ask = match content {
            Content::Plain | Content::Credit if !is_due => Ask::Nothing,
            Content::Messages if !is_due && savings() >= Savings::FewerAcks => Ask::Nothing,
            Content::Messages | Content::Bulk if savings() == Savings::LazyAcks => Ask::LazyAck,
            _ => Ask::Ack,
        };
        if content == Content::Messages {
            self.last_message = now;
        }
        if ask == Ask::Nothing {
            self.has_unasked_credit |= content == Content::Credit;
            self.has_unasked_messages |= content == Content::Messages;
        } else {
            (self.has_unasked_credit, self.has_unasked_messages, self.last) = (false, false, now);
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

    /// Something waits until all that has been sent is acknowledged. True if a probe is now due.
    pub fn hurry(&mut self, now: Time) -> bool {
        self.hurried_until = now + HURRY;
        self.has_unasked_messages
    }

    /// A datagram did not leave. It takes up the window until a probe has shown its loss.
    pub fn handle_unsent(&mut self) {
        self.last = Time::LONG_AGO;
    }

    /// A datagram that asked so has been acknowledged, or given up.
    #[inline]
    pub fn handle_outcome(&mut self, ask: Ask) {
        self.awaited -= u32::from(ask == Ask::Ack);
        self.awaited_lazily -= u32::from(ask == Ask::LazyAck);
    }

    /// An ACK has left so much in flight.
    pub fn handle_ack(&mut self, bytes: u32, datagrams: usize) {
        self.has_unasked_messages &= datagrams > 0;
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
        let for_asked = if self.awaits_prompt() || self.has_unasked_credit {
            let (delay, doublings) = (delay(), self.probes.saturating_sub(EAGER_PROBES).min(8));
            self.last + (delay * (1 << doublings)).min(SLOW_PROBE.max(delay))
        } else if self.awaits_lazy() {
            (self.last + delay() + LONGEST_LAZY_WAIT).coarse()
        } else {
            Time::NEVER
        };
        for_asked.min(match self.has_unasked_messages {
            true if self.hurried_until > self.last_message => self.last_message,
            true => (self.last_message + 2 * STREAM_GAP).coarse(),
            false => Time::NEVER,
        })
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_datagram_that_did_not_leave_is_probed_for_at_once() {
        let (now, delay) = (Time::default(), Duration::from_millis(10));
        let (mut requests, congestion) =
            (AckRequests::new(Savings::None), Congestion::new(now, delay));
        requests.handle_sent(now, (Content::Pressing, 9000), true, &congestion);
        assert_eq!(requests.probe_deadline(|| delay), now + delay);
        requests.handle_unsent();
        assert!(requests.probe_deadline(|| delay) <= now);
        requests.handle_sent(now, (Content::Pressing, 26), true, &congestion);
        assert_eq!(requests.probe_deadline(|| delay), now + delay);
    }
}
