//! The clear header that starts every datagram.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use zerocopy::network_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::net::{BASE_DATAGRAM_BYTES, MAX_DATAGRAM_BYTES};

pub const VERSION: u8 = 1;
pub const HEADER_BYTES: usize = size_of::<Header>();
pub const TAG_BYTES: usize = 16;
/// Room for frames in a sealed datagram of the base size.
pub const MAX_FRAMES_BYTES: usize = BASE_DATAGRAM_BYTES - HEADER_BYTES - TAG_BYTES;
/// Where the byte that names the connection's shard lies, for the kernel to steer by.
pub const SHARD_OFFSET: usize = std::mem::offset_of!(Header, connection);
/// Where the byte that holds the [`Ask`] lies.
pub const FLAGS_OFFSET: usize = std::mem::offset_of!(Header, flags);

/// How long a hub may leave a datagram with [`Ask::Lazy`] unread.
pub const LONGEST_LAZY_WAIT: Duration = Duration::from_millis(20);

const KIND_MASK: u8 = 0x0f;
const KEY_PHASE: u8 = 0x80;

/// What a sealed datagram asks of its receiver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ask {
    Nothing = 0,
    /// To be read when it suits the hub, which then allows for the wait in its reply.
    Lazy = 0x10,
    /// To be read ahead of what waits at an overloaded hub, its sender's own datagrams included.
    Bypass = 0x20,
    /// As `Bypass`, at all times, and to be read at once.
    Command = 0x30,
    Ack = 0x40,
    /// For an ACK that may be a little late, and `Lazy` itself. Only a hub asks so.
    LazyAck = 0x50,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Sealed = 0,
    Hello = 1,
    Welcome = 2,
    /// The hub is busy: repeat the hello with this cookie.
    Cookie = 3,
    /// The hello was not made for this hub's key.
    WrongHub = 4,
}

/// Names a connection. The top byte is its shard and the rest is its slot there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ConnectionId(pub u32);

impl ConnectionId {
    /// For a flow that is between connections. Slots start at 1.
    pub const NONE: ConnectionId = ConnectionId(0);

    pub fn new(shard: usize, slot: u32) -> ConnectionId {
        ConnectionId((shard as u32) << 24 | slot)
    }

    pub fn shard(self) -> usize {
        (self.0 >> 24) as usize
    }

    pub fn slot(self) -> u32 {
        self.0 & 0x00ff_ffff
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Header {
    version: u8,
    flags: u8,
    connection: U32,
    counter: U32,
}

const _: () = assert!(HEADER_BYTES == 10);

impl Header {
    #[inline]
    pub fn sealed(id: ConnectionId, counter: u64, key_phase: bool, ask: Ask) -> Header {
        Header {
            version: VERSION,
            flags: u8::from(key_phase) * KEY_PHASE + ask as u8,
            connection: id.0.into(),
            counter: (counter as u32).into(),
        }
    }

    /// There is no connection yet, so the client's number for its attempt takes the id's place.
    pub fn handshake(kind: Kind, attempt: u32) -> Header {
        Header {
            version: VERSION,
            flags: kind as u8,
            connection: attempt.into(),
            counter: 0.into(),
        }
    }

    /// Checks size, version and type.
    #[inline]
    pub fn parse(datagram: &[u8]) -> Option<(Kind, &Header)> {
        let (header, _) = Header::ref_from_prefix(datagram).ok()?;
        let is_sealed = header.flags & KIND_MASK == Kind::Sealed as u8;
        let most_bytes = if is_sealed { MAX_DATAGRAM_BYTES } else { BASE_DATAGRAM_BYTES };
        if header.version != VERSION || datagram.len() > most_bytes {
            return None;
        }
        let kind = match header.flags & KIND_MASK {
            0 if datagram.len() >= HEADER_BYTES + TAG_BYTES => Kind::Sealed,
            1 => Kind::Hello,
            2 => Kind::Welcome,
            3 => Kind::Cookie,
            4 => Kind::WrongHub,
            _ => return None,
        };
        Some((kind, header))
    }

    /// The connection that a datagram with this start belongs to, if it is a sealed one.
    pub fn connection_of(head: &[u8]) -> Option<ConnectionId> {
        let (header, _) = Header::ref_from_prefix(head).ok()?;
        (header.flags & KIND_MASK == Kind::Sealed as u8).then(|| header.connection())
    }

    pub fn connection(&self) -> ConnectionId {
        ConnectionId(self.connection.get())
    }

    pub fn attempt(&self) -> u32 {
        self.connection.get()
    }

    pub fn counter_low(&self) -> u32 {
        self.counter.get()
    }

    pub fn asks_for(&self, ask: Ask) -> bool {
        let mask = if ask == Ask::Lazy { Ask::Command } else { ask };
        self.flags & mask as u8 == ask as u8
    }
}
