//! A participant: it finds its peers and their endpoints, matches those with its own, and hands
//! each submessage to the endpoint that it is for.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::discovery::{Announcement, PARTICIPANT, choose};
use super::outbox::Outbox;
use super::reader::{Reader, Room};
use super::wire::{self, ANY_READER, Body, Submessage};
use super::writer::Writer;
use super::{Endpoint, EntityId, Guid, History, Prefix, Profile, Remote, Sample, SampleId};

const MAX_PEERS: usize = 4096;
const MAX_ENDPOINTS: usize = 200_000;

const ANNOUNCER: EntityId = [0, 1, 0, 0xc2];
const DETECTOR: EntityId = [0, 1, 0, 0xc7];
/// The writer and the reader that tell of readers, and those that tell of writers.
const BUILT_IN: [(EntityId, EntityId); 2] =
    [([0, 0, 4, 0xc2], [0, 0, 4, 0xc7]), ([0, 0, 3, 0xc2], [0, 0, 3, 0xc7])];
const WRITER_KIND: u8 = 3;
const READER_KIND: u8 = 4;

/// What a participant must ask of its surroundings.
#[derive(Clone, Copy)]
pub struct Site {
    /// Whether to exchange data with a peer.
    pub is_partner: fn(Prefix) -> bool,
    /// Where to send, given the address that a peer announces and the one that it was heard from.
    pub reach: fn(SocketAddrV4, Ipv4Addr) -> SocketAddrV4,
}

pub struct Participant {
    prefix: Prefix,
    domain: u32,
    site: Site,
    peers: BTreeMap<Prefix, Peer>,
    remotes: BTreeMap<Guid, Discovered>,
    /// Each with the number of its announcement.
    locals: BTreeMap<EntityId, (Endpoint, i64)>,
    writers: BTreeMap<EntityId, Writer>,
    readers: BTreeMap<EntityId, Reader>,
    last_key: u32,
    /// The endpoints that may have a timer running.
    busy: BTreeSet<EntityId>,
    outbox: Outbox,
    /// Peers that have yet to be told of this participant.
    newcomers: Vec<SocketAddrV4>,
    has_changed: bool,
}

struct Peer {
    discovery_address: SocketAddrV4,
    data_address: SocketAddrV4,
    lease: Duration,
    unheard_for: Duration,
}

struct Discovered {
    endpoint: Arc<Endpoint>,
    address: SocketAddrV4,
    matched: Vec<EntityId>,
}

impl Participant {
    pub fn new(prefix: Prefix, domain: u32, site: Site) -> Participant {
        let all = History { for_repairs: MAX_ENDPOINTS, for_late_joiners: MAX_ENDPOINTS };
        let writer = |(entity, _)| (entity, Writer::new(Guid { prefix, entity }, all));
        let reader = |(_, entity)| (entity, Reader::new(entity, Profile::LATCHED, Room::DISCOVERY));
        Participant {
            prefix,
            domain,
            site,
            peers: BTreeMap::new(),
            remotes: BTreeMap::new(),
            locals: BTreeMap::new(),
            writers: BUILT_IN.map(writer).into(),
            readers: BUILT_IN.map(reader).into(),
            last_key: 0,
            busy: BTreeSet::new(),
            outbox: Outbox::new(prefix),
            newcomers: Vec::new(),
            has_changed: false,
        }
    }

    /// The datagram that makes this participant known, as listening on `address`. With none, it
    /// says farewell.
    pub fn announcement(&self, address: Option<SocketAddrV4>) -> Vec<u8> {
        let own = |entity| Guid { prefix: self.prefix, entity };
        let payload =
            address.map(|address| Announcement::encode(self.prefix, self.domain, address));
        let sample = Sample {
            id: SampleId { writer: own(ANNOUNCER), number: 1 + i64::from(address.is_none()) },
            disposes: address.is_none().then(|| own(PARTICIPANT)),
            payload: payload.unwrap_or_default(),
            ..Sample::default()
        };
        let mut datagram = wire::header(self.prefix, None);
        wire::put_data(&mut datagram, DETECTOR, &sample, None);
        datagram
    }

    pub fn peer_addresses(&self) -> impl Iterator<Item = SocketAddrV4> {
        self.peers.values().map(|peer| peer.discovery_address)
    }

    pub fn endpoints(&self) -> impl Iterator<Item = &Arc<Endpoint>> {
        self.remotes.values().map(|remote| &remote.endpoint)
    }

    /// A writer if it has a history, and otherwise a reader. The endpoint's GUID is not read.
    pub fn add(&mut self, now: Instant, mut endpoint: Endpoint, history: Option<History>) -> Guid {
        let kind = if history.is_some() { WRITER_KIND } else { READER_KIND };
        let entity = loop {
            self.last_key = self.last_key.wrapping_add(1);
            let entity = (self.last_key << 8 | u32::from(kind)).to_be_bytes();
            if !self.locals.contains_key(&entity) {
                break entity;
            }
        };
        let guid = Guid { prefix: self.prefix, entity };
        endpoint.guid = guid;
        match history {
            Some(history) => _ = self.writers.insert(entity, Writer::new(guid, history)),
            None => {
                _ = self.readers.insert(entity, Reader::new(entity, endpoint.profile, Room::TOPIC))
            }
        }
        let sample = Sample { payload: endpoint.encode(), ..Sample::default() };
        let number = self.write(now, announcers(guid).0, sample, None);
        let matching = self.endpoints().filter(|remote| remote.matches(&endpoint));
        let matching: Vec<_> = matching.map(|remote| remote.guid).collect();
        self.locals.insert(entity, (endpoint, number));
        matching.into_iter().for_each(|remote| self.link(now, entity, remote));
        guid
    }

    pub fn remove(&mut self, now: Instant, guid: Guid) {
        for remote in self.matched(guid.entity) {
            let matched = self.remotes.get_mut(&remote).map(|remote| &mut remote.matched);
            matched.into_iter().for_each(|it| it.retain(|&entity| entity != guid.entity));
        }
        self.writers.remove(&guid.entity);
        self.readers.remove(&guid.entity);
        let (_, number) = self.locals.remove(&guid.entity).expect("it is removed only once");
        let (announcer, _) = announcers(guid);
        self.writers.entry(announcer).and_modify(|writer| writer.unlatch(number));
        self.write(now, announcer, Sample { disposes: Some(guid), ..Sample::default() }, None);
    }

    /// Whether all whose endpoints match this one have confirmed that they know of it.
    pub fn is_known(&self, guid: Guid) -> bool {
        let ((announcer, entity), (_, number)) = (announcers(guid), &self.locals[&guid.entity]);
        let knows =
            |remote| self.writers[&announcer].has_confirmed(Guid { entity, ..remote }, *number);
        self.matched(guid.entity).into_iter().all(knows)
    }

    /// Gives the sample's number. With `only`, other participants do not get it.
    pub fn write(
        &mut self,
        now: Instant,
        writer: EntityId,
        sample: Sample,
        only: Option<Prefix>,
    ) -> i64 {
        self.busy.insert(writer);
        let writer = self.writers.get_mut(&writer).expect("it is used only until it is removed");
        writer.write(now, sample, only, &mut self.outbox)
    }

    /// Sets how many samples a writer keeps for late joiners.
    pub fn keep(&mut self, writer: EntityId, samples: usize) {
        self.writers.entry(writer).and_modify(|writer| writer.limits.for_late_joiners = samples);
    }

    /// The numbers of the samples that a writer held when it first told this reader.
    pub fn held(&self, reader: EntityId, writer: Guid) -> Option<Range<i64>> {
        self.readers.get(&reader)?.held(writer)
    }

    pub fn take(&mut self, reader: EntityId, waker: Option<&Waker>) -> Option<Sample> {
        self.readers.get_mut(&reader)?.take(waker)
    }

    pub fn handle_datagram(&mut self, now: Instant, from: Ipv4Addr, datagram: &[u8]) {
        let Some((source, submessages)) = wire::parse(datagram, self.prefix) else { return };
        if source == self.prefix {
            return;
        }
        self.peers.entry(source).and_modify(|peer| peer.unheard_for = Duration::ZERO);
        for Submessage { source: prefix, reader, writer, body } in submessages {
            let sender = Guid { prefix, entity: writer };
            match body {
                Body::Data(sample) if writer == ANNOUNCER => self.handle_peer(now, from, &sample),
                Body::AckNack { .. } | Body::NackFrag { .. } => {
                    if let Some(local) = self.writers.get_mut(&writer) {
                        local.handle(now, Guid { prefix, entity: reader }, &body, &mut self.outbox);
                        self.busy.insert(writer);
                    }
                }
                _ if BUILT_IN.iter().any(|(announcer, _)| *announcer == writer) => {
                    let (_, detector) = BUILT_IN[usize::from(writer == BUILT_IN[1].0)];
                    self.readers.entry(detector).and_modify(|it| it.handle(now, sender, &body));
                    self.busy.insert(detector);
                    while let Some(sample) = self.take(detector, None) {
                        self.handle_endpoint(now, &sample);
                    }
                }
                _ => {
                    let matched = self.remotes.get(&sender).map_or(&[][..], |it| &it.matched);
                    for &entity in matched.iter().filter(|&&it| [it, ANY_READER].contains(&reader))
                    {
                        self.readers.entry(entity).and_modify(|it| it.handle(now, sender, &body));
                        self.busy.insert(entity);
                    }
                }
            }
        }
    }

    /// Runs the timers that are due, and says when the next is.
    pub fn handle_timeout(&mut self, now: Instant) -> Option<Instant> {
        let mut next = None;
        self.busy.retain(|entity| {
            let deadline = if let Some(writer) = self.writers.get_mut(entity) {
                writer.handle_timeout(now, &mut self.outbox);
                writer.deadline()
            } else {
                self.readers.get_mut(entity).and_then(|reader| {
                    reader.handle_timeout(now, &mut self.outbox);
                    reader.deadline()
                })
            };
            next = next.into_iter().chain(deadline).min();
            deadline.is_some()
        });
        next
    }

    /// Forgets the peers whose leases have run out. Time in which this process was stopped, and
    /// could hear no one, should be left out of `elapsed`.
    pub fn age_peers(&mut self, elapsed: Duration) {
        let expired = self.peers.iter_mut().filter_map(|(&prefix, peer)| {
            let has_expired = peer.unheard_for > peer.lease;
            peer.unheard_for += elapsed;
            has_expired.then_some(prefix)
        });
        expired.collect::<Vec<_>>().into_iter().for_each(|prefix| self.remove_peer(prefix));
    }

    pub fn poll_datagrams(&mut self) -> impl Iterator<Item = (SocketAddrV4, Vec<u8>)> {
        self.outbox.datagrams.drain(..)
    }

    /// A peer that should be sent the [`announcement`](Participant::announcement) first of all.
    pub fn poll_newcomer(&mut self) -> Option<SocketAddrV4> {
        self.newcomers.pop()
    }

    /// Whether the [`endpoints`](Participant::endpoints) have changed since the last call.
    pub fn poll_change(&mut self) -> bool {
        std::mem::take(&mut self.has_changed)
    }

    fn handle_peer(&mut self, now: Instant, from: Ipv4Addr, sample: &Sample) {
        let prefix = sample.id.writer.prefix;
        if sample.disposes.is_some() {
            return self.remove_peer(prefix);
        }
        if self.peers.contains_key(&prefix) || self.peers.len() == MAX_PEERS {
            return;
        }
        let is_valid =
            |it: &Announcement| it.prefix == prefix && it.domain.is_none_or(|it| it == self.domain);
        let Some(peer) = Announcement::parse(&sample.payload).filter(is_valid) else { return };
        let addresses = self
            .choose(&peer.discovery_addresses, from)
            .zip(self.choose(&peer.data_addresses, from));
        let Some((address, data_address)) = addresses else { return };
        let (lease, unheard_for) = (peer.lease, Duration::ZERO);
        self.peers
            .insert(prefix, Peer { discovery_address: address, data_address, lease, unheard_for });
        self.newcomers.push(address);
        let remote = |entity| Remote { guid: Guid { prefix, entity }, address };
        for (writer, reader) in BUILT_IN {
            self.writers
                .entry(writer)
                .and_modify(|it| it.add_reader(now, remote(reader), Profile::LATCHED));
            self.readers
                .entry(reader)
                .and_modify(|it| it.add_writer(now, remote(writer), Profile::LATCHED));
            self.busy.extend([writer, reader]);
        }
    }

    fn choose(&self, addresses: &[SocketAddrV4], heard_from: Ipv4Addr) -> Option<SocketAddrV4> {
        choose(addresses, heard_from).map(|address| (self.site.reach)(address, heard_from))
    }

    fn remove_peer(&mut self, prefix: Prefix) {
        self.peers.remove(&prefix);
        let guid = |entity| Guid { prefix, entity };
        for (writer, reader) in BUILT_IN {
            self.writers.entry(writer).and_modify(|it| it.remove_reader(guid(reader)));
            self.readers.entry(reader).and_modify(|it| it.remove_writer(guid(writer)));
        }
        let endpoints = self.remotes.range(guid([0; 4])..=guid([0xff; 4])).map(|(&guid, _)| guid);
        endpoints.collect::<Vec<_>>().into_iter().for_each(|guid| self.remove_remote(guid));
    }

    /// A peer speaks only for its own endpoints.
    fn handle_endpoint(&mut self, now: Instant, sample: &Sample) {
        let prefix = sample.id.writer.prefix;
        if let Some(guid) = sample.disposes.filter(|guid| guid.prefix == prefix) {
            return self.remove_remote(guid);
        }
        let endpoint = Endpoint::parse(&sample.payload).filter(|it| it.guid.prefix == prefix);
        let Some((endpoint, peer)) = endpoint.zip(self.peers.get(&prefix)) else { return };
        let (guid, default) = (endpoint.guid, peer.data_address);
        if self.remotes.get(&guid).is_some_and(|known| *known.endpoint == endpoint) {
            return;
        }
        self.remove_remote(guid);
        if self.remotes.len() == MAX_ENDPOINTS {
            return;
        }
        let address = self.choose(&endpoint.addresses, *default.ip()).unwrap_or(default);
        let matching = self.locals.iter().filter(|(_, (local, _))| local.matches(&endpoint));
        let matching: Vec<_> = matching.map(|(&entity, _)| entity).collect();
        self.remotes
            .insert(guid, Discovered { endpoint: endpoint.into(), address, matched: Vec::new() });
        self.has_changed = true;
        matching.into_iter().for_each(|entity| self.link(now, entity, guid));
    }

    fn link(&mut self, now: Instant, local: EntityId, guid: Guid) {
        let Some(found) =
            self.remotes.get_mut(&guid).filter(|_| (self.site.is_partner)(guid.prefix))
        else {
            return;
        };
        let (remote, profile) = (Remote { guid, address: found.address }, found.endpoint.profile);
        found.matched.push(local);
        self.writers.entry(local).and_modify(|writer| writer.add_reader(now, remote, profile));
        self.readers.entry(local).and_modify(|reader| reader.add_writer(now, remote, profile));
        self.busy.insert(local);
    }

    fn remove_remote(&mut self, guid: Guid) {
        let Some(remote) = self.remotes.remove(&guid) else { return };
        self.has_changed = true;
        for local in remote.matched {
            self.writers.entry(local).and_modify(|writer| writer.remove_reader(guid));
            self.readers.entry(local).and_modify(|reader| reader.remove_writer(guid));
        }
    }

    #[cfg(test)]
    pub(super) fn reserved_bytes(&self) -> usize {
        self.readers.values().map(Reader::reserved_bytes).sum()
    }

    fn matched(&self, local: EntityId) -> Vec<Guid> {
        let readers = self.writers.get(&local).into_iter().flat_map(Writer::readers);
        readers.chain(self.readers.get(&local).into_iter().flat_map(Reader::writers)).collect()
    }
}

/// The built-in writer and reader that tell of this endpoint.
fn announcers(endpoint: Guid) -> (EntityId, EntityId) {
    BUILT_IN[usize::from(endpoint.is_writer())]
}
