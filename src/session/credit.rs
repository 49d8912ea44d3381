//! When a reliable flow's receiver tells its sender that it may send more.

use std::time::Duration;

use crate::flow::{Inbound, WINDOW_BYTES};
use crate::time::Time;
use crate::wire::frame::FlowId;

/// A gain worth a frame at once.
const PROMPT_GAIN: u64 = WINDOW_BYTES / 8;
/// How long a smaller gain waits while the sender is blocked. A slow reader must still show
/// progress, or the hub would take it for a stalled one.
const SMALL_GAIN_DELAY: Duration = Duration::from_millis(50);

pub struct Credits {
    due: Vec<FlowId>,
    delayed: Vec<FlowId>,
    delayed_until: Time,
}

impl Default for Credits {
    fn default() -> Credits {
        Credits { due: Vec::new(), delayed: Vec::new(), delayed_until: Time::NEVER }
    }
}

impl Credits {
    /// True if there is now something to send, or a new deadline.
    pub fn update(&mut self, now: Time, flow: &mut Inbound, backlog: u64) -> bool {
        let gain = flow.credit_gain(backlog);
        if !flow.kind.is_reliable() || gain == 0 {
            return false;
        }
        if gain >= PROMPT_GAIN {
            self.due.push(flow.id);
        } else if flow.is_out_of_credit() {
            self.delayed.push(flow.id);
            self.delayed_until = self.delayed_until.min(now + SMALL_GAIN_DELAY);
        } else {
            return false;
        }
        flow.raise_credit(gain);
        true
    }

    pub fn handle_lost(&mut self, flow: FlowId) {
        self.due.push(flow);
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        self.delayed_until
    }

    /// The flows whose credit should be sent now.
    #[inline]
    pub fn take_due(&mut self, now: Time) -> impl Iterator<Item = FlowId> + '_ {
        if now >= self.delayed_until {
            self.due.append(&mut self.delayed);
            self.due.sort_unstable();
            self.due.dedup();
            self.delayed_until = Time::NEVER;
        }
        self.due.drain(..)
    }
}
