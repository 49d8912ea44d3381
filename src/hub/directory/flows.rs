//! The flows that exist, by name, by channel and by segment.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::Arc;

use hashbrown::HashTable;

use super::commanders::Commanders;
use super::generations::Generations;
use super::ids::ByChannel;
use super::index::FlowIndex;
use super::terms::{SharedTerms, Terms};
use crate::flow::name::Pattern;
use crate::hub::message::{ConnectionKey, Latched};
use crate::identity::PublicKey;
use crate::time::Time;
use crate::wire::control::{FlowOffer, PublishRequest};
use crate::wire::frame::{ChannelId, FlowId};
use crate::wire::originals::Original;

/// What a retained value is charged beyond its bytes and its schema's.
const RETAINED_OVERHEAD_BYTES: usize = 1024;

pub struct Flow {
    pub name: Arc<str>,
    pub generation: u64,
    pub terms: Arc<Terms>,
    /// Who publishes it, or did.
    pub identity: Option<Arc<str>>,
    pub id: FlowId,
    /// `None` for the hub's own flows.
    pub publisher: Option<(ConnectionKey, u64)>,
    pub subscribers: u32,
    /// Whether it has its name, so that a new subscriber could be offered it.
    is_listed: bool,
    /// When its publisher got the name. Kept only in a fleet.
    pub granted: Time,
    rare: Option<Box<Rare>>,
}

/// What few flows have.
#[derive(Default)]
struct Rare {
    mirror_of: Option<(ConnectionKey, u64)>,
    claimant: Option<Box<Claimant>>,
    retained: Option<Latched>,
    /// The key of a latched flow's publisher.
    author: Option<PublicKey>,
    originals: Vec<Original>,
}

// A hub may have a million of them.
const _: () = assert!(size_of::<Flow>() <= 104);

impl Flow {
    /// As subscribers are offered it, with the publisher's grant.
    pub fn offer(&self) -> FlowOffer {
        let Terms { qos, codec, ref schema, reports_drops } = *self.terms;
        FlowOffer {
            name: self.name.clone(),
            qos,
            codec,
            schema: schema.clone(),
            publisher: self.identity.clone(),
            generation: self.generation,
            may_lag: false,
            originals: self.originals().to_vec(),
            reports_drops,
        }
    }

    pub fn is_listed(&self) -> bool {
        self.is_listed
    }

    /// For a flow from another hub: the link, and its generation there.
    pub fn mirror_of(&self) -> Option<(ConnectionKey, u64)> {
        self.rare.as_ref()?.mirror_of
    }

    pub fn set_mirror_of(&mut self, origin: (ConnectionKey, u64)) {
        self.rare.get_or_insert_default().mirror_of = Some(origin);
    }

    pub fn originals(&self) -> &[Original] {
        self.rare.as_ref().map_or(&[], |rare| &rare.originals)
    }

    pub fn author(&self) -> Option<PublicKey> {
        self.rare.as_ref()?.author
    }

    /// Only a latched flow keeps it, since nothing of another outlives its publisher.
    pub fn set_author(&mut self, key: Option<PublicKey>) {
        if self.terms.qos.latched {
            self.rare.get_or_insert_default().author = key;
        }
    }

    /// Its latched value, once the flow has ended and only that is left.
    pub fn retained(&self) -> Option<&Latched> {
        self.rare.as_ref()?.retained.as_ref()
    }

    /// A publisher that waits for the holder to be evicted.
    pub fn claimant(&self) -> Option<&Claimant> {
        self.rare.as_ref()?.claimant.as_deref()
    }

    pub fn replace_claimant(&mut self, claimant: Claimant) -> Option<Box<Claimant>> {
        self.rare.get_or_insert_default().claimant.replace(Box::new(claimant))
    }

    pub fn take_claimant(&mut self) -> Option<Box<Claimant>> {
        self.rare.as_mut()?.claimant.take()
    }
}

pub struct Claimant {
    pub connection: ConnectionKey,
    pub identity: Arc<str>,
    pub request: PublishRequest,
    pub asked: Time,
    /// Whether it gets the name only if the holder stays silent.
    pub waits_for_idle: bool,
}

pub struct Flows {
    by_generation: Generations<Flow>,
    /// The generations of the listed flows.
    by_name: HashTable<u64>,
    hasher: RandomState,
    by_channel: ByChannel<NonZeroU64>,
    index: FlowIndex,
    terms: SharedTerms,
    retained: BTreeSet<u64>,
    retained_bytes: usize,
    pub commanders: Commanders,
}

fn retained_bytes(flow: &Flow) -> usize {
    let schema_bytes = flow.terms.schema.as_ref().map_or(0, |schema| schema.definition.len());
    let name_bytes: usize = flow.originals().iter().map(|original| original.name.len()).sum();
    let overhead = schema_bytes + name_bytes + RETAINED_OVERHEAD_BYTES;
    flow.retained().map_or(0, |value| value.payload.len() + overhead)
}

impl Flows {
    pub fn new(shards: usize) -> Flows {
        Flows {
            by_generation: Generations::default(),
            by_name: HashTable::new(),
            hasher: RandomState::new(),
            by_channel: ByChannel::new(shards, ChannelId::to_hub),
            index: FlowIndex::default(),
            terms: SharedTerms::default(),
            retained: BTreeSet::new(),
            retained_bytes: 0,
            commanders: Commanders::default(),
        }
    }

    pub fn get(&self, generation: u64) -> Option<&Flow> {
        self.by_generation.get(generation)
    }

    pub fn get_mut(&mut self, generation: u64) -> Option<&mut Flow> {
        self.by_generation.get_mut(generation)
    }

    pub fn named(&self, name: &str) -> Option<&Flow> {
        let generations = self.by_name.iter_hash(self.hasher.hash_one(name));
        generations.flat_map(|&found| self.get(found)).find(|flow| &*flow.name == name)
    }

    /// Oldest first.
    pub fn listed(&self) -> impl Iterator<Item = &Flow> {
        self.by_generation.range(0..u64::MAX).filter(|flow| flow.is_listed)
    }

    /// Listed flows in `range`, oldest first, among which are all that match.
    pub fn candidates(
        &self,
        pattern: &Pattern,
        range: Range<u64>,
    ) -> impl Iterator<Item = u64> + use<'_> {
        let indexed = self.index.candidates(pattern, range.clone());
        let unindexed = if indexed.is_some() { 0..0 } else { range };
        let rest = self.by_generation.range(unindexed).filter(|flow| flow.is_listed);
        indexed.into_iter().flatten().chain(rest.map(|flow| flow.generation))
    }

    pub fn on_channel(&mut self, channel: ChannelId) -> Option<&mut Flow> {
        self.get_mut(self.by_channel.get(channel)?.get())
    }

    /// Higher than the generation of any flow so far.
    pub fn next_generation(&self) -> u64 {
        self.by_generation.next().get()
    }

    /// Takes the name from whatever had it, and returns the new flow's generation.
    pub fn insert(
        &mut self,
        offer: FlowOffer,
        id: FlowId,
        publisher: Option<(ConnectionKey, u64)>,
        granted: Time,
    ) -> u64 {
        match self.named(&offer.name).map(|flow| (flow.generation, flow.retained().is_some())) {
            Some((retained, true)) => self.remove(retained),
            Some((running, false)) => self.unlist(running),
            None => {}
        }
        let generation = self.next_generation();
        self.list(&offer.name, generation);
        self.by_channel.insert(id.channel, self.by_generation.next());
        let terms = self.terms.share(&offer);
        let originals = Some(offer.originals).filter(|originals| !originals.is_empty());
        self.by_generation.push(Flow {
            name: offer.name,
            generation,
            terms,
            identity: offer.publisher,
            id,
            publisher,
            subscribers: 0,
            is_listed: true,
            granted,
            rare: originals.map(|originals| Box::new(Rare { originals, ..Rare::default() })),
        });
        generation
    }

    fn list(&mut self, name: &str, generation: u64) {
        let hash = |name: &str| self.hasher.hash_one(name);
        let rehash = |&found: &u64| self.by_generation.get(found).map_or(0, |it| hash(&it.name));
        // One pass over the flows, where the table's own growth would search for each.
        if self.by_name.len() == self.by_name.capacity() {
            let mut larger = HashTable::with_capacity(self.by_name.len() * 3 / 2 + 1);
            for flow in self.listed() {
                larger.insert_unique(hash(&flow.name), flow.generation, rehash);
            }
            self.by_name = larger;
        }
        self.by_name.insert_unique(hash(name), generation, rehash);
        self.index.insert(name, generation);
    }

    /// Frees the name, and hides the flow from new subscribers, while its source is still closing.
    pub fn unlist(&mut self, generation: u64) {
        let Some(flow) = self.by_generation.get_mut(generation) else { return };
        if std::mem::take(&mut flow.is_listed) {
            let hash = self.hasher.hash_one(&*flow.name);
            _ = self.by_name.find_entry(hash, |&found| found == generation).map(|it| it.remove());
            self.index.remove(&flow.name, generation);
        }
    }

    pub fn remove(&mut self, generation: u64) {
        self.unlist(generation);
        let Some(flow) = self.by_generation.remove(generation) else { return };
        if self.retained.remove(&generation) {
            self.retained_bytes -= retained_bytes(&flow);
        } else {
            self.by_channel.remove(flow.id.channel);
        }
        self.terms.release(&flow.terms);
    }

    /// Keeps a closed flow for its latched value. The oldest such flows make way past `limit_bytes`.
    pub fn retain(&mut self, generation: u64, value: Latched, limit_bytes: usize) {
        let Some(flow) = self.by_generation.get_mut(generation) else { return };
        flow.rare.get_or_insert_default().retained = Some(value);
        self.by_channel.remove(flow.id.channel);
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
        self.by_generation.len() + self.by_name.len() + self.index.len() + self.terms.len()
    }
}
