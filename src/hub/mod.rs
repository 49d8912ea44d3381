//! The hub's logic, with no threads or sockets: [`Shard`]s forward messages, and one
//! [`Directory`] decides who may connect, which flows exist and who gets them.

mod directory;
mod message;
pub mod policy;
mod shard;
mod wheel;

use serde::{Deserialize, Serialize};

pub use directory::{Directory, DirectorySizes, HubCall, Knock, Output};
pub use message::{Command, ConnectionKey, Event};
pub use shard::{Parcel, Shard, ShardSizes};

use crate::wire::hello::Timers;

/// A connection id has one byte for its shard, and the rings grow with the square of this.
pub const MAX_SHARDS: usize = 64;

/// What the directory and the shards are built from.
#[derive(Clone, Debug)]
pub struct Settings {
    pub shards: usize,
    pub timers: Timers,
    pub limits: Limits,
}

impl Settings {
    pub fn new(shards: usize) -> Settings {
        Settings { shards, timers: Timers::default(), limits: Limits::default() }
    }
}

/// Past any of these the hub refuses, sheds or closes, and says which.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Limits {
    pub connections: usize,
    /// Answered, but not yet followed by a sealed datagram.
    pub pending_handshakes: usize,
    pub flows: usize,
    /// Pairs of a flow and a subscription that receives it.
    pub deliveries: usize,
    pub publications_per_connection: usize,
    pub subscriptions_per_connection: usize,
    pub services_per_connection: usize,
    pub calls_per_connection: usize,
    /// A connection for which the hub holds more than this is closed.
    pub backlog_bytes_per_connection: u64,
    /// For the whole hub, split evenly between the shards.
    pub reassembly_bytes: usize,
    /// Latched values whose publishers have gone. The oldest make way.
    pub retained_bytes: usize,
    /// What may wait for room in the ring to another shard before best-effort data is dropped.
    pub ring_backlog_bytes: u64,
}

impl Default for Limits {
    fn default() -> Limits {
        Limits {
            connections: 200_000,
            pending_handshakes: 16_384,
            flows: 2_000_000,
            deliveries: 8_000_000,
            publications_per_connection: 4096,
            subscriptions_per_connection: 4096,
            services_per_connection: 1024,
            calls_per_connection: 1024,
            backlog_bytes_per_connection: 256 << 20,
            reassembly_bytes: 512 << 20,
            retained_bytes: 256 << 20,
            ring_backlog_bytes: 2 << 20,
        }
    }
}
