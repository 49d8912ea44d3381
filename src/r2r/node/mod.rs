//! The interoperation node, without I/O, in two halves.
//!
//! Each logged-in unit has a home [`Shard`], which holds its address and keys, checks what it
//! sends and seals what it receives. [`Control`] lets units in, carries TCP connections to their
//! shards, and is the node that units talk to.

mod channel;
mod config;
mod control;
mod parameters;
mod shard;
pub mod storage;
mod visibility;

pub use channel::{Link, STEERING_OFFSET, ShardCommand, ShardEvent, StreamId, home_shard};
pub use config::{Config, ConfigError, Monitor};
pub use control::{
    Census, Control, DEFAULT_LISTED_ALARMS, Footprint, MAX_LISTED_ALARMS, OPERATIONS, OperationId,
    Output, bridge, refuse_foreign,
};
pub use shard::{MAX_PEER_ENTRY_BYTES, Ports, Shard};
pub use visibility::Visibility;
