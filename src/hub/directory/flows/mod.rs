//! The flows that exist, by name, by channel and by segment.

mod generations;
mod saved;
mod terms;

use std::collections::{BTreeSet, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroU64;
use std::ops::{Index, Range};
use std::sync::Arc;

use hashbrown::HashTable;

use super::index::NameIndex;
use super::outbox::Outbox;
use super::peers::{Peer, PeerKind, Peers};
use super::refusals::{Checked, check_limit, invalid};
use super::tables::Channels;
use crate::flow::Latched;
use crate::flow::name::{Pattern, is_replay_name};
use crate::hub::limits::Limits;
use crate::hub::message::{Command, ConnectionKey, NewSource};
use crate::hub::stored::{LatchedFlow, SavedValue};
use crate::identity::PublicKey;
use crate::time::Time;
use crate::wire::control::FlowOffer;
use crate::wire::frame::{ChannelId, Codec, FlowId};
use crate::wire::originals::Original;
use crate::wire::position::Start;
use crate::wire::qos::{Class, Qos};
use generations::Generations;
use saved::Saved;
use terms::{SharedTerms, Terms};

/// What a retained value is charged beyond its bytes and its schema's.
const RETAINED_OVERHEAD_BYTES: usize = 1024;
/// Each hub makes these for its own subscribers.
const LOCAL_NAMESPACES: [&str; 2] = ["/hub/", "/presence/"];

pub struct Flow {
    pub name: Arc<str>,
    pub generation: u64,
    pub terms: Arc<Terms>,
    /// Who publishes it, or did.
    pub identity: Option<Arc<str>>,
    pub id: FlowId,
    /// A flow that comes from another hub is a *mirror*.
    pub kind: PeerKind,
    /// `None` for the hub's own flows, and once a flow has ended.
    pub publisher: Option<Publisher>,
    pub subscribers: u32,
    /// Whether it has its name, so that a new subscriber could be offered it.
    pub is_listed: bool,
    pub has_positions: bool,
    /// The hops that can outlive their connections. While it has any, it can be offered again.
    kept_hops: u32,
    /// When its publisher got the name. Long ago for the hub's own flows.
    pub granted: Time,
    rare: Option<Box<Rare>>,
}

#[derive(Clone, Copy)]
pub struct Publisher {
    pub connection: ConnectionKey,
    pub instance: u64,
}

/// Where a mirror comes from.
#[derive(Clone, Copy)]
pub struct Origin {
    pub link: ConnectionKey,
    pub generation: u64,
}

pub struct NewFlow {
    /// For a mirror, with the generation that the flow has on its own hub.
    pub offer: FlowOffer,
    pub kind: PeerKind,
    pub publisher: Option<Publisher>,
    pub granted: Time,
    pub author: Option<PublicKey>,
}

impl NewFlow {
    pub fn of_client(now: Time, client: &Peer, offer: FlowOffer) -> NewFlow {
        // The hub numbers the messages of a client that does not, though only for this one flow.
        let own = Start { stream: now.nanos() as u64 % (1 << 53), position: 1, fresh_from: 0 };
        let start = offer.start.filter(Start::is_valid).or(Some(own));
        NewFlow {
            offer: FlowOffer { publisher: Some(client.name.clone()), start, ..offer },
            kind: PeerKind::Client,
            publisher: Some(Publisher { connection: client.key, instance: client.instance }),
            granted: now,
            author: client.public_key,
        }
    }

    /// One of the hub's own, which carry JSON.
    pub fn local(name: &str, qos: Qos) -> NewFlow {
        let offer = FlowOffer::new(name.into(), qos, Codec::Json);
        let offer = FlowOffer { publisher: Some("hub".into()), ..offer };
        let (kind, granted) = (PeerKind::Local, Time::LONG_AGO);
        NewFlow { offer, kind, publisher: None, granted, author: None }
    }
}

/// What few flows have.
#[derive(Default)]
struct Rare {
    origin: Option<Origin>,
    retained: Option<Latched>,
    /// Where `retained` starts.
    retained_start: Option<Start>,
    /// The key of a latched flow's publisher.
    author: Option<PublicKey>,
    originals: Vec<Original>,
}

// A hub may have a million of them.
const _: () = assert!(size_of::<Flow>() <= 112);

impl Flow {
    /// As subscribers are offered it, with the publisher's grant.
    pub fn offer(&self) -> FlowOffer {
        FlowOffer {
            schema: self.terms.schema.clone(),
            publisher: self.identity.clone(),
            generation: self.generation,
            originals: self.originals().to_vec(),
            reports_drops: self.terms.reports_drops,
            ..FlowOffer::new(self.name.clone(), self.terms.qos.live(), self.terms.codec)
        }
    }

    pub fn is_command(&self) -> bool {
        self.terms.qos.class == Class::Command
    }

    /// Whether other hubs may have it. A hub speaks only for its own clients.
    pub fn may_export(&self) -> bool {
        self.kind != PeerKind::Hub && !LOCAL_NAMESPACES.iter().any(|it| self.name.starts_with(it))
    }

    /// Whether a client of this hub has its name.
    pub fn is_held_here(&self) -> bool {
        self.is_listed && self.kind == PeerKind::Client && self.publisher.is_some()
    }

    pub fn origin(&self) -> Option<Origin> {
        self.rare.as_ref()?.origin
    }

    pub fn originals(&self) -> &[Original] {
        self.rare.as_ref().map_or(&[], |rare| &rare.originals)
    }

    pub fn author(&self) -> Option<PublicKey> {
        self.rare.as_ref()?.author
    }

    /// Its latched value, once the flow has ended and only that is left.
    pub fn retained(&self) -> Option<&Latched> {
        self.rare.as_ref()?.retained.as_ref()
    }

    pub fn retained_start(&self) -> Option<Start> {
        self.rare.as_ref()?.retained_start
    }
}

pub struct Flows {
    shards: usize,
    limits: Limits,
    by_generation: Generations<Flow>,
    /// The generations of the listed flows.
    by_name: HashTable<u64>,
    hasher: RandomState,
    by_channel: Channels<NonZeroU64>,
    index: NameIndex,
    terms: SharedTerms,
    retained: BTreeSet<u64>,
    retained_bytes: usize,
    pub saved: Saved,
}

fn retained_bytes(flow: &Flow) -> usize {
    let schema_bytes = flow.terms.schema.as_ref().map_or(0, |schema| schema.definition.len());
    let name_bytes: usize = flow.originals().iter().map(|original| original.name.len()).sum();
    let overhead = schema_bytes + name_bytes + RETAINED_OVERHEAD_BYTES;
    flow.retained().map_or(0, |value| value.bytes() + overhead)
}

impl Flows {
    pub fn new(shards: usize, limits: Limits) -> Flows {
        Flows {
            shards,
            limits,
            by_generation: Generations::default(),
            by_name: HashTable::new(),
            hasher: RandomState::new(),
            by_channel: Channels::new(shards, ChannelId::to_hub),
            index: NameIndex::default(),
            terms: SharedTerms::default(),
            retained: BTreeSet::new(),
            retained_bytes: 0,
            saved: Saved::default(),
        }
    }

    pub fn get(&self, generation: u64) -> Option<&Flow> {
        self.by_generation.get(generation)
    }

    /// `None` once its publisher has ended it.
    pub fn running(&self, generation: u64) -> Option<&Flow> {
        self.get(generation).filter(|flow| flow.publisher.is_some())
    }

    /// Does nothing if nothing is left of the flow.
    pub fn count_subscribers(&mut self, generation: u64, change: i32) {
        let Some(flow) = self.by_generation.get_mut(generation) else { return };
        debug_assert!(flow.subscribers.checked_add_signed(change).is_some());
        flow.subscribers = flow.subscribers.saturating_add_signed(change);
    }

    pub fn count_kept_hops(&mut self, generation: u64, change: i32) {
        let flow = self.by_generation.get_mut(generation).expect("its hops keep it");
        debug_assert!(flow.kept_hops.checked_add_signed(change).is_some());
        flow.kept_hops = flow.kept_hops.saturating_add_signed(change);
        if !flow.is_listed && flow.publisher.is_none() {
            self.remove(generation);
        }
    }

    pub fn named(&self, name: &str) -> Option<&Flow> {
        let generations = self.by_name.iter_hash(self.hasher.hash_one(name));
        generations.flat_map(|&found| self.get(found)).find(|flow| &*flow.name == name)
    }

    pub fn held_here(&self, name: &str) -> Option<&Flow> {
        self.named(name).filter(|flow| flow.is_held_here())
    }

    /// The client of this hub that publishes a name.
    pub fn holder<'a>(&self, name: &str, peers: &'a Peers) -> Option<&'a Peer> {
        peers.get(self.held_here(name)?.publisher?.connection)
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
    ) -> impl Iterator<Item = &Flow> + use<'_> {
        self.index.candidates(pattern, range).map(|generation| &self[generation])
    }

    pub fn matching(&self, pattern: &Pattern) -> impl Iterator<Item = &Flow> {
        self.candidates(pattern, 0..u64::MAX).filter(|flow| pattern.covers(&flow.name))
    }

    pub fn on_channel(&self, id: FlowId) -> Option<&Flow> {
        self.get(self.by_channel.get(id)?.get())
    }

    /// Higher than the generation of any flow so far.
    pub fn next_generation(&self) -> u64 {
        self.by_generation.next().get()
    }

    /// `reserved` is how many more flows have been promised room.
    pub fn check_room(&self, reserved: usize) -> Checked {
        check_limit(self.live_count() + reserved, self.limits.flows, "flows")
    }

    /// Takes the name from whatever had it, and opens a source on the publisher's shard.
    pub fn open(&mut self, new: NewFlow, out: &mut Outbox) -> Checked<&Flow> {
        self.add(new, true, out)
    }

    /// For a flow that is offered to one subscriber alone, and so does not take its name.
    pub fn open_unlisted(&mut self, new: NewFlow, out: &mut Outbox) -> Checked<&Flow> {
        self.check_room(0)?;
        self.add(new, false, out)
    }

    fn add(&mut self, new: NewFlow, is_listed: bool, out: &mut Outbox) -> Checked<&Flow> {
        let NewFlow { offer, kind, publisher, granted, author } = new;
        let (generation, connection) =
            (self.by_generation.next(), publisher.map(|it| it.connection));
        let shard = connection.map_or(generation.get() as usize % self.shards, |it| it.id.shard());
        let id = self.by_channel.insert(shard, generation);
        let id = id.ok_or_else(|| invalid("no channel is free"))?;
        let start = offer.start.filter(|start| start.is_valid() && offer.qos.is_reliable());
        let source = NewSource {
            flow: id,
            publisher: connection,
            codec: offer.codec,
            grant: offer.qos,
            start,
        };
        out.command(shard, Command::OpenSource(Box::new(source)));
        if let Some(earlier) = self.named(&offer.name).filter(|_| is_listed) {
            self.unlist(earlier.generation);
        }
        let generation = generation.get();
        if is_listed {
            self.list(&offer.name, generation);
        }
        let link = connection.filter(|_| kind == PeerKind::Hub);
        let origin = link.map(|link| Origin { link, generation: offer.generation });
        let terms = self.terms.share(&offer);
        // Only a latched flow needs its author, since nothing of another outlives its publisher.
        let (author, originals) = (author.filter(|_| offer.qos.latched), offer.originals);
        let is_rare = origin.is_some() || author.is_some() || !originals.is_empty();
        self.by_generation.push(Flow {
            name: offer.name,
            generation,
            terms,
            identity: offer.publisher,
            id,
            kind,
            publisher,
            subscribers: 0,
            is_listed,
            has_positions: start.is_some(),
            kept_hops: 0,
            granted,
            rare: is_rare.then(|| Box::new(Rare { origin, author, originals, ..Rare::default() })),
        });
        Ok(&self[generation])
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

    /// Frees the name, and hides the flow from new subscribers. One that has ended is removed.
    pub fn unlist(&mut self, generation: u64) {
        let Some(flow) = self.by_generation.get_mut(generation) else { return };
        if std::mem::take(&mut flow.is_listed) {
            let hash = self.hasher.hash_one(&*flow.name);
            _ = self.by_name.find_entry(hash, |&found| found == generation).map(|it| it.remove());
            self.index.remove(&flow.name, generation);
            self.saved.forget(flow);
        }
        if self.retained.remove(&generation) {
            self.retained_bytes -= retained_bytes(flow);
            flow.rare.iter_mut().for_each(|rare| rare.retained = None);
            self.remove(generation);
        }
    }

    /// Ends a flow. With a value it stays listed, and the oldest such make way past the limit.
    pub fn end(&mut self, generation: u64, value: Option<Latched>, next: Option<Start>) {
        let Some(flow) = self.by_generation.get_mut(generation) else { return };
        flow.publisher = None;
        self.by_channel.remove(flow.id);
        // What one replay left behind would pass for a part of the next.
        if value.is_none() || !flow.is_listed || is_replay_name(&flow.name) {
            self.unlist(generation);
            return self.remove(generation);
        }
        let (rare, count) =
            (flow.rare.get_or_insert_default(), value.as_ref().map_or(0, Latched::count));
        let start =
            |next: Start| Start { position: next.position.saturating_sub(count).max(1), ..next };
        (rare.retained, rare.retained_start) = (value, next.map(start));
        self.retained_bytes += retained_bytes(flow);
        self.retained.insert(generation);
        while let Some(&oldest) = self.retained.first()
            && self.retained_bytes as u64
                > self.limits.retained_bytes.unwrap_or(self.limits.store_bytes())
        {
            self.unlist(oldest);
        }
    }

    /// An open flow has a new value.
    pub fn save_value(&mut self, now: Time, id: FlowId, value: &Latched) {
        let flow = self.by_channel.get(id).and_then(|it| self.by_generation.get(it.get()));
        flow.into_iter().for_each(|flow| self.saved.save(now, flow, value));
    }

    pub fn restore_value(&mut self, now: Time, saved: SavedValue) {
        let Some((new, value)) = saved::restore(now, saved) else { return };
        // It ends at once, so no shard need hear of it.
        if let Ok(generation) = self.open(new, &mut Outbox::default()).map(|it| it.generation) {
            self.end(generation, Some(value), None);
        }
    }

    /// As [`Input::Unlatch`](super::Input::Unlatch) says.
    pub fn unlatch(&mut self, pattern: &Pattern, names: &HashSet<Arc<str>>) -> Vec<LatchedFlow> {
        let describe = |flow: &Flow| {
            let (name, originals) = (flow.name.clone(), flow.originals().to_vec());
            (flow.generation, LatchedFlow { name, originals, is_open: flow.retained().is_none() })
        };
        let found =
            Vec::from_iter(self.matching(pattern).filter(|it| it.terms.qos.latched).map(describe));
        let named = found.iter().filter(|(_, flow)| !flow.is_open && names.contains(&flow.name));
        named.for_each(|&(generation, _)| self.unlist(generation));
        found.into_iter().map(|(_, flow)| flow).collect()
    }

    fn remove(&mut self, generation: u64) {
        if self.get(generation).is_some_and(|flow| flow.kept_hops == 0) {
            self.by_generation.remove(generation).inspect(|flow| self.terms.release(&flow.terms));
        }
    }

    pub fn live_count(&self) -> usize {
        self.by_channel.len()
    }

    pub fn retained_count(&self) -> usize {
        self.retained.len()
    }

    pub fn entries(&self) -> usize {
        self.by_generation.len() + self.by_name.len() + self.index.len() + self.terms.len()
    }
}

impl Index<u64> for Flows {
    type Output = Flow;

    fn index(&self, generation: u64) -> &Flow {
        self.get(generation).expect("the flow exists")
    }
}
