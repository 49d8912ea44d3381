//! Which other hubs there are, and how two of them find each other and make a link.
//!
//! Every hub sends beacons. Of two that lack a link, the higher invites the lower, which dials it
//! with the Noise handshake of a client. Both ends prove the hub key that they share, and an
//! invitation is good once, so a recorded handshake is useless.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::links::Links;
use crate::hub::link::{NewLink, NodeId, Packet, PacketKind, TIMERS};
use crate::identity::SecretKey;
use crate::ledger::DropReason;
use crate::session::HubClock;
use crate::session::handshake::{Envelope, Initiator, Responder, choose_cipher, preferred_ciphers};
use crate::time::Time;
use crate::wire::datagram::{ConnectionId, VERSION};
use crate::wire::features::Features;
use crate::wire::hello::{Answer, Farewell, Hello, Welcome};

/// A link that stays silent through this many of its peer's beacons has lost its other end.
const BEACONS_IN_VAIN: u32 = 10;

pub struct Membership {
    node: NodeId,
    run: u64,
    secret: SecretKey,
    hubs: BTreeMap<NodeId, KnownHub>,
    pub(super) packets: Vec<Packet>,
}

#[derive(Default)]
struct KnownHub {
    /// The run of the hub that its latest link was made with.
    linked_run: u64,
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
        Membership { node, run, secret: secret.clone(), hubs: BTreeMap::new(), packets: Vec::new() }
    }

    /// Each hub that has been heard of, and whether it is a member.
    pub fn known(&self) -> impl Iterator<Item = (NodeId, bool)> {
        self.hubs.iter().map(|(&node, hub)| (node, !hub.has_left && !hub.is_retired))
    }

    pub fn learn_of(&mut self, node: NodeId, is_member: bool) {
        if node != self.node {
            let new = KnownHub { is_retired: !is_member, ..KnownHub::default() };
            self.hubs.entry(node).or_insert(new);
        }
    }

    /// Its entry stays, so that the invitations that it has used stay used.
    pub fn retire(&mut self, node: NodeId, links: &Links) {
        self.hubs.entry(node).and_modify(|hub| hub.is_retired = links.to(node).is_none());
    }

    pub(super) fn handle_link_ended(&mut self, node: NodeId, farewell: Farewell) {
        self.hubs.entry(node).or_default().has_left = farewell == Farewell::HubShutdown;
    }

    pub(super) fn send_beacon(&mut self) {
        self.signal(None, Signal::Beacon);
    }

    /// Gives the link whose handshake this completes, if any.
    pub(super) fn handle_packet(
        &mut self,
        now: Time,
        packet: &[u8],
        links: &Links,
    ) -> Result<Option<NewLink>, DropReason> {
        let (_, from, json) = Packet::parse(packet).ok_or(DropReason::MalformedDatagram)?;
        let (run, signal) = serde_json::from_slice(json).or(Err(DropReason::MalformedDatagram))?;
        if from == self.node {
            return Ok(None);
        }
        let hub = self.hubs.entry(from).or_default();
        hub.is_retired = false;
        let link = links.to(from).filter(|_| hub.linked_run == run);
        if link.is_some_and(|(_, link)| !link.is_silent) {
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
        let link = link.ok_or(DropReason::HandshakeRefused)?;
        let hub = self.hubs.entry(from).or_default();
        (hub.linked_run, hub.beacons_in_vain, hub.has_left) = (run, 0, false);
        Ok(Some(link))
    }

    /// The same invitation gets the same hello, since its welcome may be on the way.
    fn dial(&mut self, now: Time, to: NodeId, invitation: u64) -> Option<()> {
        let dialling = &mut self.hubs.get_mut(&to)?.dialling;
        if dialling.as_ref().is_none_or(|dialling| dialling.invitation != invitation) {
            let hello = Hello {
                machine: None,
                group: None,
                reports: true,
                features: Features::ALL,
                versions: vec![VERSION.into()],
                ciphers: preferred_ciphers(),
                name: route(self.node, to),
                instance: invitation,
                previous: None,
                probe: false,
                software: String::new(),
            };
            let initiator = Initiator::new(&self.secret, &self.secret.public(), 0, &hello)?;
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
            == (self.secret.public(), &route(peer, self.node), invitation);
        let cipher = choose_cipher(ciphers);
        let welcome = Welcome {
            version: VERSION.into(),
            cipher: cipher.filter(|_| is_invited && versions.contains(&VERSION.into()))?,
            connection: ConnectionId(0),
            hub_nanos: now.nanos(),
            reports: responder.hello.reports,
            features: responder.hello.features,
            timers: TIMERS,
        };
        let answer = responder.answer(&Answer::Welcome(welcome))?;
        self.hubs.get_mut(&peer)?.invitations_used += 1;
        self.signal(Some(peer), Signal::Welcome(answer));
        let (secrets, takes_reports) = (responder.secrets(&welcome), welcome.reports);
        Some(NewLink {
            own: self.node,
            peer,
            secrets,
            clock: None,
            takes_reports,
            features: welcome.features,
        })
    }

    fn finish_dialling(&mut self, now: Time, peer: NodeId, welcome: &[u8]) -> Option<NewLink> {
        let dialling = &mut self.hubs.get_mut(&peer)?.dialling;
        let Answer::Welcome(welcome) = dialling.as_mut()?.initiator.read_answer(welcome)? else {
            return None;
        };
        let Dialling { first_sent, mut initiator, .. } = dialling.take()?;
        let clock =
            Some(HubClock::from_exchange(first_sent, Time::from_nanos(welcome.hub_nanos), now));
        let (secrets, takes_reports) = (initiator.secrets(&welcome), welcome.reports);
        Some(NewLink {
            own: self.node,
            peer,
            secrets,
            clock,
            takes_reports,
            features: welcome.features,
        })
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_carries_reports_only_if_the_other_hub_has_said_that_it_takes_them() {
        let (now, secret) = (Time::default(), SecretKey::from_bytes([9; 32]));
        for reports in [false, true] {
            let mut own = Membership::new(&secret, 2, 0);
            [1, 3].into_iter().for_each(|node| own.learn_of(node, true));

            own.dial(now, 3, 7).unwrap();
            let dialling = own.hubs[&3].dialling.as_ref().unwrap();
            let envelope = Envelope::parse(dialling.initiator.datagram()).unwrap();
            let mut host = Responder::open(&secret, &envelope).unwrap();
            assert!(host.hello.reports);
            let welcome = Welcome {
                version: VERSION.into(),
                cipher: host.hello.ciphers[0],
                connection: ConnectionId(0),
                hub_nanos: 0,
                reports,
                features: Features::NONE,
                timers: TIMERS,
            };
            let welcome = host.answer(&Answer::Welcome(welcome)).unwrap();
            assert_eq!(own.finish_dialling(now, 3, &welcome).unwrap().takes_reports, reports);

            let hello = Hello { name: route(1, 2), reports, ..host.hello.clone() };
            let guest = Initiator::new(&secret, &secret.public(), 0, &hello).unwrap();
            assert_eq!(own.host(now, 1, 7, guest.datagram()).unwrap().takes_reports, reports);
        }
    }
}
