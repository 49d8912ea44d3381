//! The flows that exist, by name, by channel and by segment.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::commanders::Commanders;
use super::index::FlowIndex;
use crate::hub::message::{ConnectionKey, Latched};
use crate::time::Time;
use crate::wire::control::{FlowOffer, PublishRequest};
use crate::wire::frame::{ChannelId, FlowId};
use crate::wire::qos::Schema;

/// What a retained value is charged beyond its bytes and its schema's.
const RETAINED_OVERHEAD_BYTES: usize = 1024;

pub struct Flow {
    /// As subscribers are offered it, with the publisher's grant.
    pub offer: FlowOffer,
    pub id: FlowId,
    /// `None` for the hub's own flows.
    pub publisher: Option<(ConnectionKey, u64)>,
    pub subscribers: u32,
    /// When its publisher got the name. Kept only in a fleet.
    pub granted: Time,
    /// For a flow from another hub: the link, and its generation there.
    pub mirror_of: Option<(ConnectionKey, u64)>,
    /// A publisher that waits for the holder to be evicted.
    pub claimant: Option<Box<Claimant>>,
    /// Set once the flow has ended and only its latched value is left.
    pub retained: Option<Box<Latched>>,
}

pub struct Claimant {
    pub connection: ConnectionKey,
    pub identity: Arc<str>,
    pub request: PublishRequest,
    pub asked: Time,
    /// Whether it gets the name only if the holder stays silent.
    pub waits_for_idle: bool,
}

#[derive(Default)]
pub struct Flows {
    by_generation: BTreeMap<u64, Box<Flow>>,
    by_name: HashMap<Arc<str>, u64>,
    by_channel: FxHashMap<ChannelId, u64>,
    pub index: FlowIndex,
    /// A fleet publishes the same few schemas thousands of times.
    schemas: HashMap<Arc<Schema>, usize>,
    retained: std::collections::BTreeSet<u64>,
    retained_bytes: usize,
    last_generation: u64,
    pub commanders: Commanders,
}

fn retained_bytes(flow: &Flow) -> usize {
    let schema_bytes = flow.offer.schema.as_ref().map_or(0, |schema| schema.definition.len());
    flow.retained
        .as_ref()
        .map_or(0, |value| value.payload.len() + schema_bytes + RETAINED_OVERHEAD_BYTES)
}

impl Flows {
    pub fn get(&self, generation: u64) -> Option<&Flow> {
        self.by_generation.get(&generation).map(Box::as_ref)
    }

    pub fn get_mut(&mut self, generation: u64) -> Option<&mut Flow> {
        self.by_generation.get_mut(&generation).map(Box::as_mut)
    }

    pub fn named(&self, name: &str) -> Option<&Flow> {
        self.get(*self.by_name.get(name)?)
    }

    /// Those that a new subscriber could be offered, oldest first.
    pub fn listed(&self) -> impl Iterator<Item = &Flow> {
        self.by_generation.values().map(Box::as_ref).filter(|flow| self.is_listed(flow))
    }

    pub fn is_listed(&self, flow: &Flow) -> bool {
        self.by_name.get(&flow.offer.name) == Some(&flow.offer.generation)
    }

    pub fn on_channel(&mut self, channel: ChannelId) -> Option<&mut Flow> {
        self.get_mut(*self.by_channel.get(&channel)?)
    }

    /// Higher than the generation of any flow so far.
    pub fn next_generation(&self) -> u64 {
        self.last_generation + 1
    }

    /// Takes the name from whatever had it, and returns the new flow's generation.
    pub fn insert(
        &mut self,
        mut offer: FlowOffer,
        id: FlowId,
        publisher: Option<(ConnectionKey, u64)>,
        granted: Time,
    ) -> u64 {
        if let Some(retained) = self.named(&offer.name).filter(|flow| flow.retained.is_some()) {
            self.remove(retained.offer.generation);
        }
        self.last_generation += 1;
        let generation = self.last_generation;
        offer.generation = generation;
        offer.schema = offer.schema.map(|schema| {
            let entry = self.schemas.entry(schema);
            let shared = entry.key().clone();
            *entry.or_default() += 1;
            shared
        });
        self.by_name.insert(offer.name.clone(), generation);
        self.by_channel.insert(id.channel, generation);
        self.index.insert(&offer.name, generation);
        let flow = Flow {
            offer,
            id,
            publisher,
            subscribers: 0,
            granted,
            mirror_of: None,
            claimant: None,
            retained: None,
        };
        self.by_generation.insert(generation, Box::new(flow));
        generation
    }

    /// Frees the name, and hides the flow from new subscribers, while its source is still closing.
    pub fn unlist(&mut self, generation: u64) {
        let Some(flow) = self.by_generation.get(&generation) else { return };
        if self.by_name.get(&flow.offer.name) == Some(&generation) {
            self.by_name.remove(&flow.offer.name);
            self.index.remove(&flow.offer.name, generation);
        }
    }

    pub fn remove(&mut self, generation: u64) {
        self.unlist(generation);
        let Some(flow) = self.by_generation.remove(&generation) else { return };
        if self.retained.remove(&generation) {
            self.retained_bytes -= retained_bytes(&flow);
        } else {
            self.by_channel.remove(&flow.id.channel);
        }
        if let Some(schema) = flow.offer.schema
            && let Some(uses) = self.schemas.get_mut(&schema)
        {
            *uses -= 1;
            if *uses == 0 {
                self.schemas.remove(&schema);
            }
        }
    }

    /// Keeps a closed flow for its latched value. The oldest such flows make way past `limit_bytes`.
    pub fn retain(&mut self, generation: u64, value: Latched, limit_bytes: usize) {
        let Some(flow) = self.by_generation.get_mut(&generation) else { return };
        flow.retained = Some(Box::new(value));
        self.by_channel.remove(&flow.id.channel);
        self.retained_bytes += retained_bytes(flow);
        self.retained.insert(generation);
        while let Some(&oldest) =
            self.retained.first().filter(|_| self.retained_bytes > limit_bytes)
        {
            self.remove(oldest);
        }
    }

    pub fn live_count(&self) -> usize {
        self.by_channel.len()
    }

    pub fn retained_count(&self) -> usize {
        self.retained.len()
    }

    pub fn index_entries(&self) -> usize {
        self.by_generation.len() + self.by_name.len() + self.index.len() + self.schemas.len()
    }
}
