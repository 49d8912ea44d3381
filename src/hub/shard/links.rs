//! A shard's end of its links to other hubs.

use std::collections::BTreeMap;
use std::time::Duration;

use rustc_hash::FxHashMap;
use zerocopy::FromBytes;

use super::context::{Context, Timer};
use super::flows::{Flows, is_report};
use crate::flow::{Payload, cost};
use crate::hub::link::{
    LinkCommand, LinkEvent, MAX_PACKET_BYTES, NewLink, NodeId, Packet, PacketKind, SILENCE, Stamp,
    StampedKind, TIMERS,
};
use crate::hub::message::{ConnectionKey, Event};
use crate::ledger::DropReason;
use crate::net::{JUMBO_DATAGRAM_BYTES, Outbox, Route};
use crate::session::{Opened, Session, Setup};
use crate::time::Time;
use crate::wire::control::Control;
use crate::wire::datagram::{self, ConnectionId, Header};
use crate::wire::frame::{ChannelId, FlowId};

const WATCH_TICK: Duration = Duration::from_millis(100);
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

/// Gives `handle` a copy of each datagram in a packet, with its sender. `None` if it is malformed.
pub fn for_each_datagram(packet: &[u8], mut handle: impl FnMut(NodeId, &mut [u8])) -> Option<()> {
    let (PacketKind::Batch, peer, mut rest) = Packet::parse(packet)? else { return None };
    let mut buffer = [0; JUMBO_DATAGRAM_BYTES];
    while let Some((&length, tail)) = rest.split_first_chunk() {
        let copy = buffer.get_mut(..u16::from_be_bytes(length).into())?;
        let (datagram, tail) = tail.split_at_checked(copy.len())?;
        copy.copy_from_slice(datagram);
        handle(peer, copy);
        rest = tail;
    }
    Some(())
}

impl Links {
    pub fn open<'a>(
        &self,
        now: Time,
        peer: NodeId,
        datagram: &'a mut [u8],
        context: &mut Context,
    ) -> Result<(ConnectionId, Opened<'a>), DropReason> {
        let Some((datagram::Kind::Sealed, &header)) = Header::parse(datagram) else {
            return Err(DropReason::MalformedDatagram);
        };
        let Link { key, aliases } = self.by_peer.get(&peer).ok_or(DropReason::UnknownConnection)?;
        let connection = context.connections.get_mut(key.id).filter(|found| found.key() == *key);
        let connection = connection.ok_or(DropReason::UnknownConnection)?;
        let own_id = |theirs| aliases.get(&theirs).copied().unwrap_or(NO_FLOW);
        let opened = connection.session.open_renumbering(now, &header, datagram, own_id)?;
        if std::mem::take(&mut connection.is_silent_link) {
            context.events.push(Event::Link(*key, LinkEvent::Heard));
        }
        Ok((key.id, opened))
    }

    #[inline]
    pub fn take_packets(&self, outbox: &mut Outbox, mut send: impl FnMut(Packet)) {
        let Some(own) = self.own else { return };
        let (mut open, mut was_urgent): (Option<Packet>, _) = (None, false);
        outbox.drain_to_hubs(|transmit| {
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

    pub fn handle_command(
        &mut self,
        now: Time,
        key: ConnectionKey,
        command: LinkCommand,
        flows: &mut Flows,
        context: &mut Context,
    ) {
        match (command, context.connections.touch_open(key), self.find(key)) {
            (LinkCommand::Open(link), ..) => self.add(now, key, &link, context),
            (_, None, _) | (_, _, None) => {}
            (LinkCommand::Send(mut message), Some(connection), _) => {
                let waiting =
                    connection.session.control_queued() - connection.session.control_confirmed();
                if message[0] == StampedKind::R2r as u8 && waiting >= CROWDED_MESSAGES {
                    return context.endpoint.ledger.count(DropReason::Deferred);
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
            (LinkCommand::Abandon(flow), ..) => {
                flows.relays.hops().drop_hop(now, key.id, flow, context)
            }
            (LinkCommand::Close(message), ..) => _ = self.steer(now, key, &message, flows, context),
        }
    }

    pub fn handle_control(
        &mut self,
        now: Time,
        key: ConnectionKey,
        message: &Payload,
        flows: &mut Flows,
        context: &mut Context,
    ) {
        if !self.steer(now, key, message, flows, context)
            && let Some(connection) = context.connections.touch(key.id)
        {
            let stamp = StampedKind::of(message).map_or(Time::NEVER, |(_, stamp, _)| stamp);
            let at = now - connection.session.clock().latest_hub(now).since(stamp);
            connection.unhandled += cost(message.len());
            context.events.push(Event::Link(key, LinkEvent::Message(at, message.to_bytes())));
        }
        context.return_control_credit(now, key.id, 0);
    }

    pub fn watch(&mut self, now: Time, key: ConnectionKey, context: &mut Context) {
        let connection = context.connections.get_mut(key.id).filter(|found| found.key() == key);
        let Some(connection) = connection.filter(|_| self.find(key).is_some()) else {
            return self.by_peer.retain(|_, link| link.key != key);
        };
        let is_silent = now.since(connection.session.last_heard()) >= SILENCE;
        if is_silent && !std::mem::replace(&mut connection.is_silent_link, true) {
            context.events.push(Event::Link(key, LinkEvent::Silent));
        }
        context.wheel.insert(now + WATCH_TICK, Timer::Link(key));
    }

    fn find(&mut self, key: ConnectionKey) -> Option<&mut Link> {
        self.by_peer.values_mut().find(|link| link.key == key)
    }

    fn add(&mut self, now: Time, key: ConnectionKey, new: &NewLink, context: &mut Context) {
        let NewLink { own, peer, ref secrets, clock, takes_reports, features } = *new;
        let setup = Setup {
            id: key.id,
            route: Route::Hub(peer),
            secrets,
            timers: TIMERS,
            features,
            hub_clock: clock,
        };
        let connection = context.connections.add(key, Session::new(now, setup), takes_reports);
        (connection.established, connection.is_silent_link) = (true, true);
        self.own = Some(own);
        self.by_peer.insert(peer, Link { key, aliases: FxHashMap::default() });
        self.watch(now, key, context);
    }

    /// Starts or ends a flow, in order with its data. False if the message is for the directory.
    fn steer(
        &mut self,
        now: Time,
        key: ConnectionKey,
        message: &[u8],
        flows: &mut Flows,
        context: &mut Context,
    ) -> bool {
        let Some((kind, theirs)) = Control::peek(message) else { return false };
        let ours = self.find(key).and_then(|link| link.aliases.get(&theirs)).copied();
        let connection = context.connections.get(key.id);
        match ours.filter(|ours| connection.is_some_and(|it| it.flows.contains(ours))) {
            Some(flow) => flows.steer(now, key.id, (kind, flow), message, context),
            // One for a flow that has just ended is of no more use.
            None => is_report(kind),
        }
    }
}
