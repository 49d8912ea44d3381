//! The latched values that outlive the hub: which they are, and their form on the way to the store.

use std::sync::Arc;

use super::{Flow, NewFlow};
use crate::flow::Latched;
use crate::flow::name::is_replay_name;
use crate::hub::directory::peers::PeerKind;
use crate::hub::stored::{SavedValue, StoreRequest};
use crate::time::Time;

/// What the store has yet to be told, in order.
#[derive(Default)]
pub struct Saved {
    pub requests: Vec<StoreRequest>,
    /// A hub that shuts down ends every flow, and none of their values.
    pub is_frozen: bool,
}

fn is_saved(flow: &Flow) -> bool {
    let qos = &flow.terms.qos;
    qos.latched && qos.is_reliable() && flow.kind == PeerKind::Client && !is_replay_name(&flow.name)
}

impl Saved {
    pub fn save(&mut self, now: Time, flow: &Flow, value: &Latched) {
        if flow.is_listed && is_saved(flow) {
            let aged = |(origin, bytes): &(Time, bytes::Bytes)| (now.since(*origin), bytes.clone());
            let messages = value.messages().iter().map(aged).collect();
            let value = SavedValue { offer: flow.offer(), author: flow.author(), messages };
            self.push(&flow.name, Some(value.into()));
        }
    }

    pub fn forget(&mut self, flow: &Flow) {
        if is_saved(flow) && !self.is_frozen {
            self.push(&flow.name, None);
        }
    }

    fn push(&mut self, name: &Arc<str>, value: Option<Box<SavedValue>>) {
        self.requests.push(StoreRequest::Latch(name.clone(), value));
    }
}

/// The flow that a value had, and the value.
pub fn restore(now: Time, saved: SavedValue) -> Option<(NewFlow, Latched)> {
    let SavedValue { offer, author, messages } = saved;
    let value = Latched::new(messages.into_iter().map(|(age, bytes)| (now - age, bytes)))?;
    let (kind, granted) = (PeerKind::Client, value.origin());
    Some((NewFlow { offer, kind, publisher: None, granted, author }, value))
}
