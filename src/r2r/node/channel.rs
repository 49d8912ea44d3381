//! What shards and the control half tell each other, and how much may be in between.

use std::mem::offset_of;

use crate::net::Path;
use crate::r2r::cipher::Key;
use crate::r2r::drops::DropReason;
use crate::r2r::login::{KeyWrapper, Run};
use crate::r2r::wire::Header;
use crate::r2r::{Id, Permission};

/// The low byte of the sender's ID. A datagram belongs on shard `payload[this] % shards`.
pub const STEERING_OFFSET: usize = offset_of!(Header, sender) + 2;

/// Messages are credited back in batches of this many.
pub(super) const CREDIT_BATCH: usize = 64;
/// The most messages that wait in one channel, and so about 20 MB.
pub(super) const MAX_BACKLOG: usize = 16_384;
/// Logins have their own allowance, so that anonymous callers cannot crowd out units.
pub(super) const MAX_LOGIN_BACKLOG: usize = 2048;

#[inline]
pub fn home_shard(unit: Id, shards: usize) -> usize {
    usize::from(unit.bits() as u8) % shards
}

/// Names one TCP connection. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StreamId(pub(super) u64);

/// Where a message came from, and where its reply goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum UnitRoute {
    Datagram(Path),
    Stream(StreamId),
}

impl UnitRoute {
    #[inline]
    pub fn is_stream(&self) -> bool {
        matches!(self, UnitRoute::Stream(_))
    }

    #[inline]
    pub fn is_same_peer(&self, other: &UnitRoute) -> bool {
        match (self, other) {
            (UnitRoute::Datagram(left), UnitRoute::Datagram(right)) => left.remote == right.remote,
            _ => self == other,
        }
    }
}

/// Carry these to [`NodeShard::handle_command`](super::NodeShard::handle_command), in order.
pub struct ShardCommand(pub(super) ToShard);

/// Carry these to [`NodeControl::handle_event`](super::NodeControl::handle_event), in order.
pub struct ShardEvent(pub(super) ToControl);

pub(super) enum ToShard {
    LogIn(Box<Admission>),
    LogOut(Id),
    /// Unit numbers up to this one have been handed out.
    Registered(u16),
    /// Ready for the wire.
    Send(UnitRoute, Vec<u8>),
    FromStream(StreamId, Vec<u8>),
    /// Plain or open.
    FromNode(Vec<u8>),
    /// A message for another node, which is out of reach.
    Unroutable(Vec<u8>, DropReason),
    Credit,
    LoginCredit,
}

pub(super) enum ToControl {
    Login(Path, Vec<u8>),
    /// Plain or open.
    ForNode(Vec<u8>),
    /// Plain or open: a copy of a message with the alarm bit that the node does not answer itself.
    Alarm(Vec<u8>),
    /// Ready for the wire.
    ToStream(StreamId, Vec<u8>),
    /// Plain or open, for another node or one of its units.
    Foreign(Vec<u8>),
    Offline {
        unit: Id,
        login: u64,
        cause: &'static str,
    },
    Credit,
}

pub(super) struct Admission {
    pub unit: Id,
    /// Tells this login from the unit's others.
    pub login: u64,
    pub run: Run,
    pub route: UnitRoute,
    pub permission: Permission,
    pub plain_allowed: bool,
    pub key: Box<Key>,
    pub wrapper: Box<KeyWrapper>,
}

/// Counts the messages taken from a channel.
#[derive(Default)]
pub(super) struct Receipts(usize);

impl Receipts {
    /// Gives whether a credit is due.
    pub fn take_one(&mut self) -> bool {
        self.0 = (self.0 + 1) % CREDIT_BATCH;
        self.0 == 0
    }
}
