//! Who is at the other end of each connection.

use std::collections::{BTreeMap, HashMap};
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::{Index, RangeBounds};
use std::sync::Arc;

use ring::digest::{SHA256, digest};
use smallvec::SmallVec;

use super::refusals::{Checked, invalid};
use super::tables::Slots;
use crate::flow::name::Pattern;
use crate::flow::{WINDOW_BYTES, cost};
use crate::hub::actor::Actor;
use crate::hub::message::ConnectionKey;
use crate::hub::policy::{Denial, Policy};
use crate::hub::rules::{Action, Subject};
use crate::identity::{PublicKey, Role, Scope};
use crate::time::Time;
use crate::wire::calls::SessionId;
use crate::wire::datagram::ConnectionId;
use crate::wire::features::{Feature, Features};
use crate::wire::originals::Original;

/// Who is behind a connection, a flow or a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerKind {
    Client,
    /// Another hub, which has applied its own rules and limits to its own clients.
    Hub,
    /// This hub, which needs no connection.
    Local,
}

/// One connection, from its welcome on.
#[derive(Clone)]
pub struct Peer {
    pub key: ConnectionKey,
    pub kind: PeerKind,
    pub name: Arc<str>,
    pub role: Role,
    pub scope: Option<Scope>,
    /// `None` for a hub.
    pub public_key: Option<PublicKey>,
    pub instance: u64,
    pub session: SessionId,
    /// Where a client's hello came from.
    pub address: SocketAddr,
    /// Whether its credential is for a pattern of names.
    pub is_by_pattern: bool,
    /// Known only of a robot, and only if it says.
    pub machine: Option<u64>,
    /// What it says that it runs.
    pub software: Arc<str>,
    /// For a hub: whether it knows FLOW_REPORT. A client asks for reports with each subscription.
    pub takes_reports: bool,
    pub features: Features,
    pub connected_at: Time,
    /// When it made its latest control message.
    pub last_asked: Time,
    /// Set until the handshake takes effect.
    pub ephemeral: Option<[u8; 32]>,
    pub is_closing: bool,
    /// The first group that it has joined, or has said that it will.
    pub group: Option<Arc<str>>,
    /// Whether a client's connection is DEGRADED.
    pub silent_since: Option<Time>,
    /// The cost of its control messages that has not been returned as credit.
    pub credit_owed: u64,
}

impl Peer {
    pub fn new(now: Time, key: ConnectionKey, name: Arc<str>, role: Role) -> Peer {
        Peer {
            key,
            kind: PeerKind::Client,
            name,
            role,
            scope: None,
            public_key: None,
            instance: 0,
            session: SessionId::default(),
            address: (Ipv4Addr::UNSPECIFIED, 0).into(),
            is_by_pattern: false,
            machine: None,
            software: Arc::default(),
            takes_reports: false,
            features: Features::NONE,
            connected_at: now,
            last_asked: now,
            ephemeral: None,
            is_closing: false,
            group: None,
            silent_since: None,
            credit_owed: 0,
        }
    }

    pub fn is_client(&self) -> bool {
        self.kind == PeerKind::Client
    }

    pub fn resumes_calls(&self) -> bool {
        self.features.has(Feature::LongCalls)
    }

    /// Every hub comes to the same id, and no client can choose another's.
    fn session_id(&self) -> SessionId {
        // A name of its own keeps its sessions through a change of key.
        let key = self.public_key.filter(|_| self.is_by_pattern).map_or([0; 32], |key| key.0);
        let link = (!self.is_client()).then_some(self.key);
        let text = format!("{} {} {link:?}", self.name, self.instance);
        let hash = digest(&SHA256, &[&key, text.as_bytes()].concat());
        SessionId(u64::from_be_bytes(*hash.as_ref().first_chunk().expect("SHA-256 gives 32 bytes")))
    }

    pub fn is_silent(&self) -> bool {
        self.silent_since.is_some()
    }

    pub fn subject(&self) -> Subject<'_> {
        (&self.name, self.role)
    }

    pub fn actor(&self) -> Actor<'_> {
        Actor { name: &self.name, role: self.role, scope: self.scope.as_ref() }
    }

    /// Whether its request may be a straggler from the run that `successor` has replaced.
    pub fn predates(&self, successor: &Peer) -> bool {
        self.name == successor.name
            && self.connected_at.max(self.last_asked) < successor.connected_at
    }

    /// Whether it is `identity`, on a machine that is known to be another than `machine`.
    pub fn is_other_machine(&self, identity: &str, machine: Option<u64>) -> bool {
        &*self.name == identity
            && self.machine.zip(machine).is_some_and(|(own, other)| own != other)
    }

    /// The full form of a pattern that it has sent.
    pub fn resolve_pattern(&self, text: &str) -> Checked<Pattern> {
        Pattern::resolve(text, &self.name).map_err(invalid)
    }

    pub fn resolve(&self, text: &str) -> Checked<Arc<str>> {
        self.resolve_pattern(text)?.into_name().map_err(invalid)
    }

    pub fn authorize(&self, policy: &Policy, action: Action, target: &str) -> Checked {
        if self.is_client() { policy.authorize(self.actor(), action, target) } else { Ok(()) }
    }

    /// What keeps a flow from it, whatever it has subscribed to.
    pub fn denial(&self, policy: &Policy, name: &str, originals: &[Original]) -> Option<Denial> {
        self.is_client().then(|| policy.read_denial(self.actor(), name, originals))?
    }

    /// Counts a control message, and gives the credit to return once that is worth a command.
    pub fn earn_credit(&mut self, message: &[u8]) -> Option<u64> {
        self.credit_owed += cost(message.len());
        (self.credit_owed >= WINDOW_BYTES / 8).then(|| std::mem::take(&mut self.credit_owed))
    }
}

pub struct Peers {
    by_key: BTreeMap<ConnectionKey, Box<Peer>>,
    /// The established connections of each identity, sorted by the instance that comes with each.
    by_name: HashMap<Arc<str>, SmallVec<[(u64, ConnectionKey); 1]>>,
    /// Those whose connections have ended and whose sessions have not. Only `[]` finds them.
    absent: HashMap<ConnectionKey, Box<Peer>>,
    slots: Vec<Slots>,
}

impl Peers {
    pub fn new(shards: usize) -> Peers {
        Peers {
            by_key: [].into(),
            by_name: [].into(),
            absent: [].into(),
            slots: vec![Slots::default(); shards],
        }
    }

    pub fn shards(&self) -> usize {
        self.slots.len()
    }

    /// The shard with the fewest of this name's connections, so that several get several cores.
    /// Among those, the one with the fewest in all. The `members` of its group count first.
    pub fn least_used_shard(&self, name: &str, members: impl Fn(usize) -> usize) -> usize {
        let mut own = vec![0; self.shards()];
        self.named(name).for_each(|peer| own[peer.key.id.shard()] += 1);
        (0..self.shards())
            .min_by_key(|&it| (members(it), own[it], self.slots[it].in_use()))
            .unwrap_or(0)
    }

    pub fn take_key(&mut self, shard: usize) -> Option<ConnectionKey> {
        let (slot, epoch) = self.slots[shard].take()?;
        Some(ConnectionKey { id: ConnectionId::new(shard, slot), epoch })
    }

    pub fn release_key(&mut self, key: ConnectionKey) {
        self.slots[key.id.shard()].release(key.id.slot());
    }

    pub fn insert(&mut self, peer: Peer) {
        self.by_key.insert(peer.key, Box::new(Peer { session: peer.session_id(), ..peer }));
    }

    /// Joins a client to its identity, and gives the ephemeral key of its handshake.
    pub fn establish(&mut self, key: ConnectionKey) -> Option<[u8; 32]> {
        let peer = self.by_key.get_mut(&key)?;
        let ephemeral = peer.ephemeral.take()?;
        let connections = self.by_name.entry(peer.name.clone()).or_default();
        let place = connections.partition_point(|&other| other < (peer.instance, key));
        connections.insert(place, (peer.instance, key));
        Some(ephemeral)
    }

    /// Its key stays taken until it is released.
    pub fn remove(&mut self, key: ConnectionKey) -> Option<Box<Peer>> {
        let peer = self.by_key.remove(&key)?;
        if let Some(connections) = self.by_name.get_mut(&peer.name)
            && let Ok(place) = connections.binary_search(&(peer.instance, key))
        {
            connections.remove(place);
            if connections.is_empty() {
                self.by_name.remove(&peer.name);
            }
        }
        Some(peer)
    }

    pub fn keep_absent(&mut self, peer: Box<Peer>) {
        self.absent.insert(peer.key, peer);
    }

    pub fn forget_absent(&mut self, key: ConnectionKey) {
        self.absent.remove(&key).inspect(|_| self.release_key(key));
    }

    pub fn get(&self, key: ConnectionKey) -> Option<&Peer> {
        self.by_key.get(&key).map(Box::as_ref)
    }

    /// `None` if the connection has gone or is going.
    pub fn get_open(&mut self, key: ConnectionKey) -> Option<&mut Peer> {
        self.by_key.get_mut(&key).map(Box::as_mut).filter(|peer| !peer.is_closing)
    }

    pub fn range(&self, keys: impl RangeBounds<ConnectionKey>) -> impl Iterator<Item = &Peer> {
        self.by_key.range(keys).map(|(_, peer)| &**peer)
    }

    pub fn established_clients(&self) -> impl Iterator<Item = &Peer> {
        self.range(..).filter(|peer| peer.is_client() && peer.ephemeral.is_none())
    }

    /// The established connections of an identity.
    pub fn named(&self, name: &str) -> impl ExactSizeIterator<Item = &Peer> {
        self.connections(name).iter().map(|&(_, key)| &self[key])
    }

    /// A robot is online here for as long as it has one of these.
    pub fn robots_named(&self, name: &str) -> impl Iterator<Item = &Peer> {
        self.named(name).filter(|peer| peer.role == Role::Robot)
    }

    /// The established connections that one run of a client has made.
    pub fn of_instance(&self, name: &str, instance: u64) -> impl Iterator<Item = &Peer> {
        let connections = self.connections(name);
        let rest = &connections[connections.partition_point(|other| other.0 < instance)..];
        rest.iter().take_while(move |other| other.0 == instance).map(|&(_, key)| &self[key])
    }

    pub fn len(&self) -> usize {
        self.by_key.len()
    }

    pub fn identity_count(&self) -> usize {
        self.by_name.len()
    }

    pub fn entries(&self) -> usize {
        self.slots.iter().map(Slots::in_use).sum()
    }

    fn connections(&self, name: &str) -> &[(u64, ConnectionKey)] {
        self.by_name.get(name).map_or(&[], |connections| connections)
    }
}

impl Index<ConnectionKey> for Peers {
    type Output = Peer;

    fn index(&self, key: ConnectionKey) -> &Peer {
        self.by_key.get(&key).unwrap_or_else(|| &self.absent[&key])
    }
}

#[cfg(test)]
impl Peers {
    /// Adds an established connection.
    pub fn add(&mut self, name: &str, role: Role) -> ConnectionKey {
        let key = self.take_key(0).unwrap();
        let peer = Peer::new(Time::default(), key, name.into(), role);
        self.insert(Peer { ephemeral: Some([0; 32]), instance: self.len() as u64, ..peer });
        self.establish(key);
        key
    }
}
