//! A shard's end of its links to other hubs.

use std::collections::BTreeMap;
use std::time::Duration;

use rustc_hash::FxHashMap;
use zerocopy::FromBytes;

use super::{Shard, Timer};
use crate::flow::{Payload, cost};
use crate::hub::link::{
    LinkCommand, LinkEvent, MAX_PACKET_BYTES, NewLink, NodeId, Packet, PacketKind, SILENCE, Stamp,
    StampedKind, TIMERS,
};
use crate::hub::message::{ConnectionKey, Event};
use crate::ledger::DropReason;
use crate::net::{BASE_DATAGRAM_BYTES, Route};
use crate::session::{Session, Setup};
use crate::time::Time;
use crate::wire::control::{Control, Kind};
use crate::wire::datagram::{self, Header};
use crate::wire::frame::{ChannelId, FlowId};

const WATCH_TICK: Duration = Duration::from_millis(100);
/// A link whose round trip is longer holds up no local subscriber.
const SLOW_ROUND_TRIP: Duration = Duration::from_millis(400);
/// With this many control messages unconfirmed, R2R messages are left to their senders to repeat.
const CROWDED_MESSAGES: u64 = 16_384;
/// Stands for an id of the peer's that has no flow here.
const NO_FLOW: FlowId = FlowId { channel: ChannelId(u32::MAX), epoch: 0 };

#[derive(Default)]
pub struct Links {
    /// Set by the first link.
    own: Option<NodeId>,
    by_peer: BTreeMap<NodeId, Link>,
}

struct Link {
    key: ConnectionKey,
    is_silent: bool,
    /// Our id for each of the peer's.
    aliases: FxHashMap<FlowId, FlowId>,
}

/// Puts a stamp on the link's clock. A message for a client has none, and stays as it is.
pub fn restamp(message: &mut [u8], session: &Session) {
    if let Some((_, at, _)) = StampedKind::of(message)
        && let Ok((stamp, _)) = Stamp::mut_from_prefix(message)
    {
        stamp.nanos = session.clock().earliest_hub(at).nanos().into();
    }
}

impl Links {
    /// Whether this connection is a link that is silent or slow.
    pub fn is_struggling(&self, session: &Session) -> bool {
        let Route::Hub(peer) = session.route() else { return false };
        session.round_trip() > SLOW_ROUND_TRIP
            || self.by_peer.get(&peer).is_some_and(|it| it.is_silent)
    }

    fn find(&mut self, key: ConnectionKey) -> Option<&mut Link> {
        self.by_peer.values_mut().find(|link| link.key == key)
    }
}

impl Shard {
    /// Takes a batch from the backbone. `now` must have been read after it arrived.
    pub fn handle_packet(&mut self, now: Time, packet: &[u8]) {
        let Some((PacketKind::Batch, peer, mut rest)) = Packet::parse(packet) else {
            return self.count(DropReason::MalformedDatagram);
        };
        let mut buffer = [0; BASE_DATAGRAM_BYTES];
        while let Some((&length, tail)) = rest.split_first_chunk() {
            let length = usize::from(u16::from_be_bytes(length));
            let Some((copy, datagram)) = buffer.get_mut(..length).zip(tail.get(..length)) else {
                return self.count(DropReason::MalformedDatagram);
            };
            copy.copy_from_slice(datagram);
            if let Err(reason) = self.handle_link_datagram(now, peer, copy) {
                self.count(reason);
            }
            rest = &tail[length..];
        }
    }

    /// Takes the links' datagrams out of the outbox. Call it between a flush and the send.
    #[inline]
    pub fn take_packets(&mut self, mut send: impl FnMut(Packet)) {
        let Some(own) = self.links.own else { return };
        let (mut open, mut was_urgent): (Option<Packet>, _) = (None, false);
        self.endpoint.outbox.drain_to_hubs(|transmit| {
            let peer = transmit.path;
            if std::mem::replace(&mut was_urgent, transmit.urgent) != transmit.urgent {
                open.take().into_iter().for_each(&mut send);
            }
            for datagram in transmit.datagrams() {
                let is_done = |packet: &mut Packet| {
                    packet.to != Some(peer)
                        || packet.bytes.len() + 2 + datagram.len() > MAX_PACKET_BYTES
                };
                open.take_if(is_done).into_iter().for_each(&mut send);
                let packet = open.get_or_insert_with(|| {
                    let mut packet = Packet::new(PacketKind::Batch, own, Some(peer));
                    packet.bytes.reserve(transmit.bytes.len() + 128);
                    packet
                });
                packet.bytes.extend_from_slice(&(datagram.len() as u16).to_be_bytes());
                packet.bytes.extend_from_slice(datagram);
            }
        });
        open.into_iter().for_each(send);
    }

    pub(super) fn handle_link_command(
        &mut self,
        now: Time,
        key: ConnectionKey,
        command: LinkCommand,
    ) {
        match (command, self.connections.touch_open(key), self.links.find(key)) {
            (LinkCommand::Open(link), ..) => self.open_link(now, key, &link),
            (_, None, _) | (_, _, None) => {}
            (LinkCommand::Send(mut message), Some(connection), _) => {
                let waiting =
                    connection.session.control_queued() - connection.session.control_confirmed();
                if message[0] == StampedKind::R2r as u8 && waiting >= CROWDED_MESSAGES {
                    return self.count(DropReason::Deferred);
                }
                restamp(&mut message, &connection.session);
                connection.session.send_encoded_control(now, message);
            }
            (LinkCommand::Alias(theirs, ours), Some(connection), Some(link)) => {
                if link.aliases.len() > 2 * connection.flows.len() + 64 {
                    link.aliases.retain(|_, ours| connection.flows.contains(ours));
                }
                link.aliases.insert(theirs, ours);
            }
            (LinkCommand::Abandon(flow), ..) => self.drop_delivery(now, key.id, flow),
            (LinkCommand::Close(message), ..) => _ = self.steer_flow(now, key, &message),
        }
    }

    pub(super) fn watch_link(&mut self, now: Time, key: ConnectionKey) {
        let Some(link) = self.links.find(key) else { return };
        let Some(connection) = self.connections.get_mut(key.id).filter(|found| found.key() == key)
        else {
            return self.links.by_peer.retain(|_, link| link.key != key);
        };
        let is_silent = now.since(connection.session.last_heard()) >= SILENCE;
        if is_silent && !std::mem::replace(&mut link.is_silent, true) {
            self.events.push(Event::Link(key, LinkEvent::Silent));
        }
        self.wheel.insert(now + WATCH_TICK, Timer::Link(key));
    }

    fn open_link(&mut self, now: Time, key: ConnectionKey, new: &NewLink) {
        let (route, secrets) = (Route::Hub(new.peer), &new.secrets);
        let setup = Setup {
            id: key.id,
            route,
            secrets,
            timers: TIMERS,
            features: new.features,
            hub_clock: new.clock,
        };
        self.add_connection(key, Session::new(now, setup), new.takes_reports).established = true;
        self.links.own = Some(new.own);
        let link = Link { key, is_silent: true, aliases: FxHashMap::default() };
        self.links.by_peer.insert(new.peer, link);
        self.watch_link(now, key);
    }

    fn handle_link_datagram(
        &mut self,
        now: Time,
        peer: NodeId,
        datagram: &mut [u8],
    ) -> Result<(), DropReason> {
        let Some((datagram::Kind::Sealed, &header)) = Header::parse(datagram) else {
            return Err(DropReason::MalformedDatagram);
        };
        let link = self.links.by_peer.get_mut(&peer).ok_or(DropReason::UnknownConnection)?;
        let (key, aliases) = (link.key, &link.aliases);
        let connection = self.connections.get_mut(key.id).filter(|found| found.key() == key);
        let session = &mut connection.ok_or(DropReason::UnknownConnection)?.session;
        let opened = session.open_renumbering(now, &header, datagram, |theirs| {
            aliases.get(&theirs).copied().unwrap_or(NO_FLOW)
        })?;
        if std::mem::take(&mut link.is_silent) {
            self.events.push(Event::Link(key, LinkEvent::Heard));
        }
        self.take_frames(now, key.id, opened, |shard, _, message| {
            shard.handle_link_control(now, key, message);
        });
        Ok(())
    }

    fn handle_link_control(&mut self, now: Time, key: ConnectionKey, message: &Payload) {
        if !self.steer_flow(now, key, message)
            && let Some(connection) = self.connections.touch(key.id)
        {
            let stamp = StampedKind::of(message).map_or(Time::NEVER, |(_, stamp, _)| stamp);
            let at = now - connection.session.clock().latest_hub(now).since(stamp);
            connection.unhandled += cost(message.len());
            self.events.push(Event::Link(key, LinkEvent::Message(at, message.to_bytes())));
        }
        self.return_control_credit(now, key.id, 0);
    }

    /// Starts or ends a flow, in order with its data. False if the message is for the directory.
    fn steer_flow(&mut self, now: Time, key: ConnectionKey, message: &[u8]) -> bool {
        let Some((kind, theirs)) = Control::peek(message) else { return false };
        let ours = self.links.find(key).and_then(|link| link.aliases.get(&theirs)).copied();
        let connection = self.connections.get(key.id);
        match ours.filter(|ours| connection.is_some_and(|it| it.flows.contains(ours))) {
            Some(flow) => self.handle_flow_control(now, key.id, kind, flow, message),
            // One for a flow that has just ended is of no more use.
            None => matches!(kind, Kind::FlowReport | Kind::FlowWarning),
        }
    }
}
