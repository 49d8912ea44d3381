//! The link between two hubs of a federation. It is a connection like a client's, sealed from shard to
//! shard, whose datagrams cross the backbone in batches. So a flow keeps its TTL, order, credit and
//! accounting by the same code as on any hop, and the backbone may lose, repeat or delay anything.

use std::time::Duration;

use bytes::Bytes;
use zerocopy::network_endian::{I64, U16};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::session::HubClock;
use crate::session::keys::Secrets;
use crate::time::Time;
use crate::wire::control::LINK_CALL;
use crate::wire::datagram::{Ask, Header};
use crate::wire::features::Features;
use crate::wire::frame::FlowId;
use crate::wire::hello::Timers;

pub use crate::net::NodeId;

pub const TIMERS: Timers = Timers {
    heartbeat_ms: 100,
    degraded_after_ms: 1500,
    closed_after_ms: 10_000,
    session_ms: 0,
    rekey_bits: 22,
};
/// After this no one waits for a link. It is less than a client takes to give up on a dead hub.
pub const SILENCE: Duration = Duration::from_millis(500);
/// Far below the megabyte that a NATS server takes by default.
pub const MAX_PACKET_BYTES: usize = 60 << 10;

const VERSION: u8 = 1;

/// What one hub gives the backbone for another, or for all.
#[derive(Clone, Debug)]
pub struct Packet {
    pub to: Option<NodeId>,
    pub bytes: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum PacketKind {
    /// Sealed datagrams, each after its length.
    Batch,
    /// A step in making a link, as JSON.
    Signal,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct PacketHead {
    version: u8,
    kind: u8,
    from: U16,
}

impl Packet {
    /// The shard that takes these bytes, or `None` if they are for the directory.
    pub fn shard(bytes: &[u8], shards: usize) -> Option<usize> {
        let (kind, from, _) = Packet::parse(bytes)?;
        (kind == PacketKind::Batch).then(|| home_shard(from, shards))
    }

    /// How many places of a queue these bytes must leave free. Bulk data leaves a quarter to
    /// commands and heartbeats, which travel in packets of their own.
    pub fn places_to_leave(bytes: &[u8], queue_places: usize) -> usize {
        let is_bulk = match Packet::parse(bytes) {
            Some((PacketKind::Batch, _, [_, _, first @ ..])) => {
                Header::parse(first).is_none_or(|(_, header)| !header.asks_for(Ask::Bypass))
            }
            _ => false,
        };
        if is_bulk { queue_places / 4 } else { 0 }
    }

    pub(super) fn new(kind: PacketKind, from: NodeId, to: Option<NodeId>) -> Packet {
        let head = PacketHead { version: VERSION, kind: kind as u8, from: from.into() };
        Packet { to, bytes: head.as_bytes().to_vec() }
    }

    pub(super) fn parse(bytes: &[u8]) -> Option<(PacketKind, NodeId, &[u8])> {
        let (head, body) = PacketHead::ref_from_prefix(bytes).ok()?;
        let kind = *[PacketKind::Batch, PacketKind::Signal].get(usize::from(head.kind))?;
        let from = head.from.get();
        (head.version == VERSION && (1..=1023).contains(&from)).then_some((kind, from, body))
    }
}

pub(super) fn home_shard(node: NodeId, shards: usize) -> usize {
    usize::from(node) % shards
}

/// What a message on a link's control stream holds, if it is none of a client's control messages.
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub(super) enum StampedKind {
    Directory = 0x70,
    R2r = 0x71,
    /// A client's call, with its parameters attached.
    Call = LINK_CALL,
}

/// Starts such a message.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub(super) struct Stamp {
    pub kind: u8,
    /// On the link's clock. `Time::NEVER` is read as the time of arrival.
    pub nanos: I64,
}

impl StampedKind {
    pub fn wrap(self, at: Time, body: &[u8]) -> Vec<u8> {
        [Stamp { kind: self as u8, nanos: at.nanos().into() }.as_bytes(), body].concat()
    }

    pub fn of(message: &[u8]) -> Option<(StampedKind, Time, &[u8])> {
        let (stamp, body) = Stamp::ref_from_prefix(message).ok()?;
        let kind = [StampedKind::Directory, StampedKind::R2r, StampedKind::Call]
            .into_iter()
            .find(|c| *c as u8 == stamp.kind)?;
        Some((kind, Time::from_nanos(stamp.nanos.get()), body))
    }
}

/// From the directory to a link's shard.
pub enum LinkCommand {
    Open(Box<NewLink>),
    /// Send a message whose stamp is on this hub's clock.
    Send(Vec<u8>),
    /// Each hub numbers its own flows. The first is the peer's id for the second.
    Alias(FlowId, FlowId),
    /// The peer wants no part of a flow that it was offered.
    Abandon(FlowId),
    /// Try again a FLOW_CLOSE that came before its flow's alias.
    Close(Bytes),
}

pub struct NewLink {
    pub own: NodeId,
    pub peer: NodeId,
    pub secrets: Secrets,
    /// The peer's clock, at the end that dialled. That end converts times in both directions.
    pub clock: Option<HubClock>,
    /// Whether the peer knows FLOW_REPORT and FLOW_WARNING. Release 0.1.0 does not.
    pub takes_reports: bool,
    pub features: Features,
}

/// From a link's shard to the directory.
pub enum LinkEvent {
    /// The first datagram has come, or the first after a silence.
    Heard,
    Silent,
    /// With its stamp as the earliest time that it can have been on this hub's clock.
    Message(Time, Bytes),
}
