//! The part of RTPS 2.5, the wire protocol of DDS, that ROS 2 uses: discovery, and best-effort and
//! reliable topics without keys, over UDP and IPv4. It does no I/O and reads no clock.
//!
//! No library serves. Cyclone DDS and Dust DDS cannot answer Fast DDS's service calls. Fast DDS
//! never learns that an endpoint of RustDDS has gone, so topics could not be read on demand.

mod discovery;
mod outbox;
mod participant;
mod profile;
mod reader;
mod reassembly;
#[cfg(test)]
mod tests;
mod wire;
mod writer;

use std::net::SocketAddrV4;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;

pub use self::discovery::Endpoint;
pub use self::participant::{Participant, Site};
pub use self::profile::Profile;
pub use self::writer::History;

/// Names a participant, which in ROS is a process.
pub type Prefix = [u8; 12];
pub type EntityId = [u8; 4];

pub const FAST_DDS: [u8; 2] = [0x01, 0x0f];
pub const CYCLONE: [u8; 2] = [0x01, 0x10];

/// The first wait for an answer. It doubles while none comes.
const FIRST_RETRY: Duration = Duration::from_millis(10);
const LAST_RETRY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Guid {
    pub prefix: Prefix,
    pub entity: EntityId,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SampleId {
    pub writer: Guid,
    pub number: i64,
}

#[derive(Clone, Debug, Default)]
pub struct Sample {
    pub id: SampleId,
    /// With its encapsulation header.
    pub payload: Bytes,
    /// By the writer's clock.
    pub written: Option<SystemTime>,
    /// When a reader's socket gave it up.
    pub arrived: Option<Instant>,
    /// It is over the limit on a message, so it has no payload.
    pub is_too_large: bool,
    /// Ties a service's reply to its request.
    pub related: Option<SampleId>,
    /// For discovery: it says that what has this key has gone.
    pub disposes: Option<Guid>,
    /// How many samples before it were lost on their way to the application.
    pub missed: u64,
}

/// A remote reader or writer, and where it listens.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Remote {
    guid: Guid,
    address: SocketAddrV4,
}

impl Guid {
    /// Implementations begin their prefixes with their vendor's number.
    pub fn vendor(self) -> [u8; 2] {
        [self.prefix[0], self.prefix[1]]
    }

    fn is_writer(self) -> bool {
        matches!(self.entity[3] & 0x0f, 2 | 3)
    }

    fn to_bytes(self) -> Vec<u8> {
        [&self.prefix[..], &self.entity].concat()
    }
}
