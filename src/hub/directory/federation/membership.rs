//! Which other hubs there are, and how two of them find each other and make a link.
//!
//! Every hub sends beacons. Of two that lack a link, the higher invites the lower, which dials it
//! with the Noise handshake of a client. Both ends prove the hub key that they share, and an
//! invitation is good once, so a recorded handshake is useless.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::links::Links;
use crate::hub::link::{NewLink, NodeId, Packet, PacketKind, TIMERS};
use crate::hub::message::ConnectionKey;
use crate::identity::{PublicKey, SecretKey};
use crate::ledger::DropReason;
use crate::session::HubClock;
use crate::session::handshake::{Envelope, Initiator, Responder, choose_cipher, preferred_ciphers};
use crate::time::Time;
use crate::wire::datagram::{ConnectionId, VERSION};
use crate::wire::hello::{Answer, Farewell, Hello, Welcome};

/// A link that stays silent through this many of its peer's beacons has lost its other end.
const BEACONS_IN_VAIN: u32 = 10;

pub struct Membership {
    node: NodeId,
    run: u64,
    secret: SecretKey,
    public: PublicKey,
    hubs: BTreeMap<NodeId, KnownHub>,
    packets: Vec<Packet>,
    is_draining: bool,
}

#[derive(Default)]
struct KnownHub {
    /// With the run of the hub that it was made with.
    link: Option<(ConnectionKey, u64)>,
    beacons_in_vain: u32,
    invitations_used: u64,
    dialling: Option<Dialling>,
    has_left: bool,
    /// An operator has given it up, or it left in an earlier run, and nothing has come from it since.
    is_retired: bool,
}

struct Dialling {
    invitation: u64,
    first_sent: Time,
    initiator: Initiator,
}

/// One that has succeeded, with this run of the other hub.
pub struct Handshake {
    pub link: NewLink,
    pub run: u64,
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
    pub(super) fn new(secret: &SecretKey, node: NodeId, run: u64) -> Membership {
        let (public, secret) = (secret.public(), secret.clone());
        Membership {
            node,
            run,
            secret,
            public,
            hubs: [].into(),
            packets: vec![],
            is_draining: false,
        }
    }

    /// Each hub that has been heard of, and whether it is a member.
    pub fn known(&self) -> impl Iterator<Item = (NodeId, bool)> {
        self.hubs.iter().map(|(&node, hub)| (node, !hub.has_left && !hub.is_retired))
    }

    pub fn learn_of(&mut self, node: NodeId, is_member: bool) {
        if node != self.node {
            self.hubs
                .entry(node)
                .or_insert(KnownHub { is_retired: !is_member, ..KnownHub::default() });
        }
    }

    /// Its entry stays, so that the invitations that it has used stay used.
    pub fn retire(&mut self, node: NodeId) {
        self.hubs.entry(node).and_modify(|hub| hub.is_retired = hub.link.is_none());
    }

    pub(super) fn link_to(&self, node: NodeId) -> Option<ConnectionKey> {
        Some(self.hubs.get(&node)?.link?.0)
    }

    /// Gives the link that this one replaces.
    pub(super) fn set_link(
        &mut self,
        node: NodeId,
        key: ConnectionKey,
        run: u64,
    ) -> Option<ConnectionKey> {
        let hub = self.hubs.entry(node).or_default();
        (hub.beacons_in_vain, hub.has_left) = (0, false);
        Some(hub.link.replace((key, run))?.0)
    }

    pub(super) fn forget_link(&mut self, node: NodeId, key: ConnectionKey, farewell: Farewell) {
        let hub = self.hubs.entry(node).or_default();
        if hub.link.take_if(|link| link.0 == key).is_some() {
            hub.has_left = farewell == Farewell::HubShutdown;
        }
    }

    pub(super) fn drain(&mut self) {
        self.is_draining = true;
    }

    pub(super) fn send_beacon(&mut self) {
        if !self.is_draining {
            self.signal(None, Signal::Beacon);
        }
    }

    pub(super) fn take_packets(&mut self) -> Vec<Packet> {
        std::mem::take(&mut self.packets)
    }

    pub(super) fn handle_packet(
        &mut self,
        now: Time,
        packet: &[u8],
        links: &Links,
    ) -> Result<Option<Handshake>, DropReason> {
        let (_, from, json) = Packet::parse(packet).ok_or(DropReason::MalformedDatagram)?;
        let (run, signal) = serde_json::from_slice(json).or(Err(DropReason::MalformedDatagram))?;
        if from == self.node || self.is_draining {
            return Ok(None);
        }
        let hub = self.hubs.entry(from).or_default();
        hub.is_retired = false;
        let link = hub.link.filter(|link| link.1 == run);
        if link.is_some_and(|link| !links.is_silent(link.0)) {
            hub.beacons_in_vain = 0;
        } else if matches!(signal, Signal::Beacon) {
            hub.beacons_in_vain = hub.beacons_in_vain.saturating_add(1);
        }
        let lacks_link = link.is_none() || hub.beacons_in_vain >= BEACONS_IN_VAIN;
        let (is_host, invitation) = (self.node > from, self.run.wrapping_add(hub.invitations_used));
        let link = match signal {
            Signal::Hello(hello) if is_host => self.host(now, from, invitation, &hello),
            Signal::Welcome(welcome) if !is_host => self.finish_dialling(now, from, &welcome),
            Signal::Beacon if is_host && lacks_link => {
                self.signal(Some(from), Signal::Invite(invitation));
                return Ok(None);
            }
            Signal::Invite(invitation) if !is_host && lacks_link => {
                self.dial(now, from, invitation).ok_or(DropReason::HandshakeRefused)?;
                return Ok(None);
            }
            _ => return Ok(None),
        };
        Ok(Some(Handshake { link: link.ok_or(DropReason::HandshakeRefused)?, run }))
    }

    /// The same invitation gets the same hello, since its welcome may be on the way.
    fn dial(&mut self, now: Time, to: NodeId, invitation: u64) -> Option<()> {
        let dialling = &mut self.hubs.get_mut(&to)?.dialling;
        if dialling.as_ref().is_none_or(|dialling| dialling.invitation != invitation) {
            let hello = Hello {
                machine: None,
                reports: false,
                versions: vec![VERSION.into()],
                ciphers: preferred_ciphers(),
                name: route(self.node, to),
                instance: invitation,
                previous: None,
                software: String::new(),
            };
            let initiator = Initiator::new(&self.secret, &self.public, 0, &hello)?;
            *dialling = Some(Dialling { invitation, first_sent: now, initiator });
        }
        let hello = dialling.as_ref()?.initiator.datagram().to_vec();
        self.signal(Some(to), Signal::Hello(hello));
        Some(())
    }

    fn host(&mut self, now: Time, peer: NodeId, invitation: u64, hello: &[u8]) -> Option<NewLink> {
        let mut responder = Responder::open(&self.secret, &Envelope::parse(hello)?)?;
        let Hello { name, instance, ciphers, versions, .. } = &responder.hello;
        let is_invited = (responder.client_key, name, *instance)
            == (self.public, &route(peer, self.node), invitation);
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
        self.hubs.get_mut(&peer)?.invitations_used += 1;
        self.signal(Some(peer), Signal::Welcome(answer));
        Some(NewLink { own: self.node, peer, secrets: responder.secrets(&welcome), clock: None })
    }

    fn finish_dialling(&mut self, now: Time, peer: NodeId, welcome: &[u8]) -> Option<NewLink> {
        let dialling = &mut self.hubs.get_mut(&peer)?.dialling;
        let Answer::Welcome(welcome) = dialling.as_mut()?.initiator.read_answer(welcome)? else {
            return None;
        };
        let Dialling { first_sent, mut initiator, .. } = dialling.take()?;
        let clock =
            Some(HubClock::from_exchange(first_sent, Time::from_nanos(welcome.hub_nanos), now));
        Some(NewLink { own: self.node, peer, secrets: initiator.secrets(&welcome), clock })
    }

    fn signal(&mut self, to: Option<NodeId>, signal: Signal) {
        let mut packet = Packet::new(PacketKind::Signal, self.node, to);
        serde_json::to_writer(&mut packet.bytes, &(self.run, signal)).expect("it has no maps");
        self.packets.push(packet);
    }
}

fn route(from: NodeId, to: NodeId) -> String {
    format!("{from} to {to}")
}
