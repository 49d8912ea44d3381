//! The latched messages that are in force, with which each further file of a recording starts.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use crate::Message;
use crate::flow::BEST_EFFORT_BYTES;
use crate::recording::Stamp;

const MOST_BYTES: u64 = 256 << 20;
/// About what a message takes besides its payload, with a share of its flow's description.
const OVERHEAD_BYTES: u64 = 512;

#[derive(Default)]
pub struct Latches {
    flows: BTreeMap<Arc<str>, Kept>,
    bytes: u64,
    /// The first flow that found no room.
    unkept: Option<Arc<str>>,
    has_repeated: bool,
}

#[derive(Default)]
struct Kept {
    /// With their publish times.
    messages: VecDeque<(Message, u64)>,
    bytes: u64,
}

fn cost(message: &Message) -> u64 {
    message.payload.len() as u64 + OVERHEAD_BYTES
}

impl Latches {
    pub fn keep(&mut self, message: &Message, stamp: Stamp) {
        let (name, qos) = (&message.flow.name, message.flow.qos);
        if !qos.latched {
            return;
        }
        let kept = self.flows.entry(name.clone()).or_default();
        self.bytes -= kept.bytes;
        // As at the hub, the messages before the newest have a bound.
        let most_bytes = BEST_EFFORT_BYTES + u64::from(qos.keep_last) * OVERHEAD_BYTES;
        while kept.messages.len() >= qos.keep_last as usize || kept.bytes > most_bytes {
            kept.bytes -= kept.messages.pop_front().map_or(0, |oldest| cost(&oldest.0));
        }
        kept.bytes += cost(message);
        kept.messages.push_back((message.clone(), stamp.published));
        self.bytes += kept.bytes;
        if self.bytes > MOST_BYTES {
            self.forget(name);
            self.unkept.get_or_insert_with(|| name.clone());
        }
    }

    /// A new flow of a name outdates what the last one latched.
    pub fn forget(&mut self, name: &str) {
        self.bytes -= self.flows.remove(name).map_or(0, |kept| kept.bytes);
    }

    /// Those within their TTL, each with its publish time.
    pub fn in_force(&mut self, now: u64) -> Vec<(Message, u64)> {
        self.has_repeated = true;
        let is_fresh = |(message, published): &&(Message, u64)| {
            message.flow.qos.ttl.is_none_or(|ttl| u128::from(now - published) <= ttl.as_nanos())
        };
        self.flows.values().flat_map(|kept| &kept.messages).filter(is_fresh).cloned().collect()
    }

    pub fn note(&self) -> Option<String> {
        let name = self.unkept.as_ref().filter(|_| self.has_repeated)?;
        Some(format!(
            "latched messages took over 256 MiB, so later files lack some, such as that of {name}"
        ))
    }
}
