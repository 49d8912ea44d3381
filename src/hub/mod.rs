//! The hub's logic, with no threads or sockets: [`Shard`]s forward messages, and one
//! [`Directory`] decides who may connect, which flows exist and who gets them.

mod actor;
pub mod control;
mod directory;
pub mod duty_cycle;
pub mod history;
pub mod lanes;
pub(crate) mod lateness;
mod limits;
mod link;
mod message;
pub mod operations;
pub mod policy;
pub mod rings;
pub mod rules;
mod selector;
mod shard;
pub mod stored;
mod viewer;
mod wheel;

use std::sync::Arc;

pub use actor::Actor;
pub use directory::{
    ActiveKey, ClientEntry, Closed, Commanders, Directory, DirectorySizes, FlowEntry, Hold,
    HubCall, Input, Outcome, Output, PeerCall, PeerState, PeerStatus, PendingHello, R2rBatch,
    Reply, Ticket, Withheld,
};
pub use limits::Limits;
pub use link::{MAX_PACKET_BYTES, NodeId, Packet};
pub use message::{Command, ConnectionKey, Event};
pub use selector::IdentityPattern;
pub use shard::{
    ConnectionReading, HopReading, Lookahead, Readings, Shard, ShardBatch, ShardSizes,
    SourceReading,
};
pub use viewer::Viewer;

use crate::wire::hello::Timers;

/// A connection id has one byte for its shard, and the rings grow with the square of this.
pub const MAX_SHARDS: usize = 64;

/// What the directory and the shards are built from.
#[derive(Clone, Debug)]
pub struct Settings {
    pub shards: usize,
    pub timers: Timers,
    pub limits: Limits,
    pub rules: Arc<rules::Rules>,
}

impl Settings {
    pub fn new(shards: usize) -> Settings {
        Settings {
            shards,
            timers: Timers::default(),
            limits: Limits::default(),
            rules: Arc::default(),
        }
    }
}
