//! When a subscription last had messages. A hub may be behind the one before it with a flow from a
//! third, and must not take the subscriber back in time.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use crate::client::types::FlowInfo;
use crate::time::Time;

/// More than two routes can disagree on when one message was published.
const ORIGIN_DOUBT: Duration = Duration::from_secs(1);
/// Far longer than a link between hubs lives unheard.
const MEMORY: Duration = Duration::from_secs(120);

pub struct History {
    pub subscribed: Time,
    /// When the latest message came.
    pub last_arrival: Time,
    /// The same, as it stood when the last connection ended.
    had_until: Time,
    /// The latched flows that have ended.
    latched: HashMap<Arc<str>, LastValue>,
    /// The size at which `latched` is next cleared of old entries.
    prune_at: usize,
}

struct LastValue {
    publisher: Arc<str>,
    /// Who had the name before, and whom a lagging hub may still take for its publisher.
    predecessor: Option<Arc<str>>,
    origin: Time,
    ended: Time,
}

impl Default for History {
    fn default() -> History {
        let (last_arrival, had_until) = (Time::LONG_AGO, Time::LONG_AGO);
        History {
            subscribed: Time::LONG_AGO,
            last_arrival,
            had_until,
            latched: HashMap::new(),
            prune_at: 0,
        }
    }
}

impl History {
    pub fn handle_disconnect(&mut self) {
        self.had_until = self.last_arrival;
    }

    /// `origin` is that of its last message.
    pub fn handle_flow_end(&mut self, now: Time, flow: &FlowInfo, origin: Time) {
        if !flow.qos.latched || origin == Time::LONG_AGO {
            return;
        }
        if self.latched.len() >= self.prune_at {
            self.latched.retain(|_, last| now < last.ended + MEMORY);
            self.prune_at = 2 * self.latched.len() + 1;
        }
        let publisher = flow.publisher.clone();
        let predecessor = self.latched.remove(&flow.name).and_then(|last| {
            if last.publisher == publisher { last.predecessor } else { Some(last.publisher) }
        });
        let last = LastValue { publisher, predecessor, origin, ended: now };
        self.latched.insert(flow.name.clone(), last);
    }

    /// The origin before which the first messages of a lagging flow are passed over.
    ///
    /// An origin errs towards the past, so what was published after `had_until` is surely new. A
    /// latched flow must end on its newest value, so there only what is surely old goes. Positions
    /// show what is a repeat, but not what the hubs have kept from before the subscription.
    pub fn floor(&self, flow: &FlowInfo, has_positions: bool) -> Time {
        if !flow.qos.latched {
            return if has_positions { self.subscribed - ORIGIN_DOUBT } else { self.had_until };
        }
        match self.latched.get(&flow.name) {
            Some(last) if last.publisher == flow.publisher => last.origin - ORIGIN_DOUBT,
            Some(last) if last.predecessor.as_ref() == Some(&flow.publisher) => last.origin,
            _ => Time::LONG_AGO,
        }
    }
}
