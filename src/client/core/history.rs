//! What a subscription had from earlier connections. A hub may be behind the one before it with a
//! flow from a third, and must not take the subscriber back in time.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use crate::client::FlowInfo;
use crate::time::Time;

/// More than two routes can disagree on when one message was published.
const ORIGIN_DOUBT: Duration = Duration::from_secs(1);
/// Far longer than a link between hubs lives unheard.
const MEMORY: Duration = Duration::from_secs(120);

pub struct History {
    /// When the latest message came.
    pub last_arrival: Time,
    /// The same, as it stood when the last connection ended.
    had_until: Time,
    /// The latched flows that ended with a connection.
    latched: HashMap<Arc<str>, LastValue>,
}

struct LastValue {
    publisher: Arc<str>,
    origin: Time,
    interrupted: Time,
}

impl Default for History {
    fn default() -> History {
        History { last_arrival: Time::LONG_AGO, had_until: Time::LONG_AGO, latched: HashMap::new() }
    }
}

impl History {
    pub fn handle_disconnect(&mut self, now: Time) {
        self.had_until = self.last_arrival;
        self.latched.retain(|_, last| now < last.interrupted + MEMORY);
    }

    pub fn handle_interrupted(&mut self, now: Time, flow: &FlowInfo, origin: Time) {
        if flow.qos.latched && origin > Time::LONG_AGO {
            let last = LastValue { publisher: flow.publisher.clone(), origin, interrupted: now };
            self.latched.insert(flow.name.clone(), last);
        }
    }

    /// The origin before which the first messages of a lagging flow are passed over.
    ///
    /// An origin errs towards the past, so what was published after `had_until` is surely new. A
    /// latched flow must end on its newest value, so there only what is surely old goes.
    pub fn floor(&self, flow: &FlowInfo) -> Time {
        if !flow.qos.latched {
            return self.had_until;
        }
        let last = self.latched.get(&flow.name).filter(|last| last.publisher == flow.publisher);
        last.map_or(Time::LONG_AGO, |last| last.origin - ORIGIN_DOUBT)
    }
}
