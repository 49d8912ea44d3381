//! How two hubs find each other and make a link.
//!
//! Every hub sends beacons. Of two that lack a link, the higher invites the lower, which dials it
//! with the Noise handshake of a client. Both ends prove the fleet's hub key, and an invitation
//! is good once, so a recorded handshake is useless.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::super::{Client, Directory};
use super::{FleetOutput, Link};
use crate::hub::link::{LinkCommand, NewLink, NodeId, Packet, PacketKind, TIMERS, home_shard};
use crate::hub::message::ConnectionKey;
use crate::identity::{PublicKey, Role, SecretKey};
use crate::ledger::DropReason;
use crate::session::HubClock;
use crate::session::handshake::{Envelope, Initiator, Responder, choose_cipher, preferred_ciphers};
use crate::session::keys::Secrets;
use crate::time::Time;
use crate::wire::datagram::{ConnectionId, VERSION};
use crate::wire::hello::{Answer, Farewell, Hello, Welcome};

/// A link that stays silent through this many of its peer's beacons has lost its other end.
const BEACONS_IN_VAIN: u32 = 10;

pub struct Membership {
    pub node: NodeId,
    run: u64,
    secret: SecretKey,
    public: PublicKey,
    peers: BTreeMap<NodeId, Peer>,
}

#[derive(Default)]
struct Peer {
    /// With the run of the peer that it was made with.
    link: Option<(ConnectionKey, u64)>,
    beacons_in_vain: u32,
    invitations_used: u64,
    /// With the invitation that it answers, and when it was first sent.
    dialling: Option<(u64, Time, Initiator)>,
    has_left: bool,
    /// An operator has given it up, or it left in an earlier run, and nothing has come from it since.
    is_retired: bool,
}

/// Each goes with its sender's run.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Signal {
    Beacon,
    Invite(u64),
    Hello(Vec<u8>),
    Welcome(Vec<u8>),
}

impl Membership {
    pub fn new(secret: &SecretKey, node: NodeId, run: u64) -> Membership {
        Membership { node, run, secret: secret.clone(), public: secret.public(), peers: [].into() }
    }

    pub fn nodes(&self) -> impl Iterator<Item = NodeId> {
        self.known().filter_map(|(node, is_member)| is_member.then_some(node))
    }

    fn known(&self) -> impl Iterator<Item = (NodeId, bool)> {
        self.peers.iter().map(|(&node, peer)| (node, !peer.has_left && !peer.is_retired))
    }

    pub fn knows(&self, node: NodeId) -> bool {
        self.peers.contains_key(&node)
    }

    pub fn link_to(&self, node: NodeId) -> Option<ConnectionKey> {
        Some(self.peers.get(&node)?.link?.0)
    }

    pub fn forget_link(&mut self, node: NodeId, key: ConnectionKey, farewell: Farewell) {
        let peer = self.peers.entry(node).or_default();
        if peer.link.take_if(|link| link.0 == key).is_some() {
            peer.has_left = farewell == Farewell::HubShutdown;
        }
    }
}

fn route(from: NodeId, to: NodeId) -> String {
    format!("{from} to {to}")
}

impl Directory {
    /// Takes a packet that is for no shard. `now` must have been read after it arrived.
    pub fn handle_packet(&mut self, now: Time, packet: &[u8]) {
        let signal = Packet::parse(packet)
            .and_then(|(_, from, json)| Some((from, serde_json::from_slice(json).ok()?)));
        let Some((from, (run, signal))) = signal else {
            return self.drops.add(DropReason::MalformedDatagram, 1);
        };
        let own = self.fleet.membership.as_mut();
        let Some(own) = own.filter(|own| own.node != from && !self.draining) else { return };
        let peer = own.peers.entry(from).or_default();
        peer.is_retired = false;
        let link = peer.link.filter(|link| link.1 == run).map(|link| &self.fleet.links[&link.0]);
        if link.is_some_and(|link| !link.is_silent) {
            peer.beacons_in_vain = 0;
        } else if matches!(signal, Signal::Beacon) {
            peer.beacons_in_vain = peer.beacons_in_vain.saturating_add(1);
        }
        let lacks_link = link.is_none() || peer.beacons_in_vain >= BEACONS_IN_VAIN;
        let (is_host, invitation) = (own.node > from, own.run.wrapping_add(peer.invitations_used));
        let outcome = match signal {
            Signal::Hello(hello) if is_host => self.host(now, (from, run), invitation, &hello),
            Signal::Welcome(welcome) if !is_host => {
                self.finish_dialling(now, (from, run), &welcome)
            }
            Signal::Beacon if is_host && lacks_link => {
                self.signal(Some(from), Signal::Invite(invitation))
            }
            Signal::Invite(invitation) if !is_host && lacks_link => {
                self.dial(now, from, invitation)
            }
            _ => Some(()),
        };
        if outcome.is_none() {
            self.drops.add(DropReason::HandshakeRefused, 1);
        }
    }

    /// Each hub that has been heard of, and whether it is a member: it has neither left nor been
    /// retired.
    pub fn known_hubs(&self) -> impl Iterator<Item = (NodeId, bool)> {
        self.fleet.membership.iter().flat_map(Membership::known)
    }

    /// Adds hubs that an earlier run or another hub knows of. What is known already stands.
    pub fn learn_of_hubs(&mut self, hubs: impl IntoIterator<Item = (NodeId, bool)>) {
        let Some(own) = &mut self.fleet.membership else { return };
        for (node, is_member) in hubs.into_iter().filter(|hub| hub.0 != own.node) {
            own.peers.entry(node).or_insert(Peer { is_retired: !is_member, ..Peer::default() });
        }
    }

    /// Whether a link to that hub stands, is being made, or has yet to be given up.
    pub fn has_link_to(&self, node: NodeId) -> bool {
        self.fleet.link_to(node).is_some()
    }

    /// Leaves a hub that has no link out of [`Directory::peers`], until it is heard again. Its
    /// entry stays, so that the invitations that it has used stay used.
    pub fn retire_hub(&mut self, node: NodeId) {
        let peer = self.fleet.membership.as_mut().and_then(|own| own.peers.get_mut(&node));
        if let Some(peer) = peer {
            peer.is_retired = peer.link.is_none();
        }
    }

    pub(super) fn send_beacon(&mut self) {
        if !self.draining {
            self.signal(None, Signal::Beacon);
        }
    }

    /// The same invitation gets the same hello, since its welcome may be on the way.
    fn dial(&mut self, now: Time, to: NodeId, invitation: u64) -> Option<()> {
        let own = self.fleet.membership.as_mut()?;
        let dialling = &mut own.peers.get_mut(&to)?.dialling;
        if dialling.as_ref().is_none_or(|dialling| dialling.0 != invitation) {
            let hello = Hello {
                machine: None,
                reports: false,
                versions: vec![VERSION.into()],
                ciphers: preferred_ciphers(),
                name: route(own.node, to),
                instance: invitation,
                previous: None,
                software: String::new(),
            };
            *dialling =
                Some((invitation, now, Initiator::new(&own.secret, &own.public, 0, &hello)?));
        }
        let hello = dialling.as_ref()?.2.datagram().to_vec();
        self.signal(Some(to), Signal::Hello(hello))
    }

    fn host(
        &mut self,
        now: Time,
        from: (NodeId, u64),
        invitation: u64,
        hello: &[u8],
    ) -> Option<()> {
        let own = self.fleet.membership.as_mut()?;
        let mut responder = Responder::open(&own.secret, &Envelope::parse(hello)?)?;
        let Hello { name, instance, ciphers, versions, .. } = &responder.hello;
        let is_invited = (responder.client_key, name, *instance)
            == (own.public, &route(from.0, own.node), invitation);
        let cipher = choose_cipher(ciphers);
        let welcome = Welcome {
            version: VERSION.into(),
            cipher: cipher.filter(|_| is_invited && versions.contains(&VERSION.into()))?,
            connection: ConnectionId(0),
            hub_nanos: now.nanos(),
            reports: false,
            timers: TIMERS,
        };
        let answer = responder.answer(&Answer::Welcome(welcome))?;
        own.peers.get_mut(&from.0)?.invitations_used += 1;
        self.open_link(now, from, responder.secrets(&welcome), None)?;
        self.signal(Some(from.0), Signal::Welcome(answer))
    }

    fn finish_dialling(&mut self, now: Time, from: (NodeId, u64), welcome: &[u8]) -> Option<()> {
        let dialling = &mut self.fleet.membership.as_mut()?.peers.get_mut(&from.0)?.dialling;
        let Answer::Welcome(welcome) = dialling.as_mut()?.2.read_answer(welcome)? else {
            return None;
        };
        let (_, sent, mut initiator) = dialling.take()?;
        let clock = HubClock::from_exchange(sent, Time::from_nanos(welcome.hub_nanos), now);
        self.open_link(now, from, initiator.secrets(&welcome), Some(clock))
    }

    fn open_link(
        &mut self,
        now: Time,
        (node, run): (NodeId, u64),
        secrets: Secrets,
        clock: Option<HubClock>,
    ) -> Option<()> {
        let shard = home_shard(node, self.shards.len());
        let (slot, epoch) = self.shards[shard].connections.take()?;
        let key = ConnectionKey { id: ConnectionId::new(shard, slot), epoch };
        let own = self.fleet.membership.as_mut()?;
        let (own_node, public, peer) = (own.node, own.public, own.peers.get_mut(&node)?);
        (peer.beacons_in_vain, peer.has_left) = (0, false);
        if let Some((old, _)) = peer.link.replace((key, run)) {
            self.fleet.links.entry(old).and_modify(|old| old.is_silent = true);
            self.disconnect(old, Farewell::Replaced);
        }
        // No identity can have this name, so no quota or hold applies to it.
        let name = format!("hub:{node}").into();
        let client =
            Client { is_link: true, ..Client::new(now, name, Role::Operator, public, run) };
        self.clients.insert(key, Box::new(client));
        self.fleet.links.insert(key, Link::new(node));
        let link = NewLink { own: own_node, peer: node, secrets, clock };
        self.link_command(key, LinkCommand::Open(Box::new(link)));
        Some(())
    }

    fn signal(&mut self, to: Option<NodeId>, signal: Signal) -> Option<()> {
        let own = self.fleet.membership.as_ref()?;
        let mut packet = Packet::new(PacketKind::Signal, own.node, to);
        serde_json::to_writer(&mut packet.bytes, &(own.run, signal)).ok()?;
        self.fleet.outputs.push(FleetOutput::Packet(packet));
        Some(())
    }
}
