//! The interoperation node, without I/O, in two halves.
//!
//! Each logged-in unit has a home [`NodeShard`], which holds its address and keys, checks what it
//! sends and seals what it receives. [`NodeControl`] lets units in, carries TCP connections to
//! their shards, and is the node that units talk to.

mod channel;
mod config;
mod control;
mod shard;
pub mod storage;
mod timers;
mod visibility;

pub use channel::{STEERING_OFFSET, ShardCommand, ShardEvent, StreamId, home_shard};
pub use config::{Config, ConfigError, Monitor};
pub use control::{Census, Footprint, NodeControl, OperationId, Output};
pub(crate) use control::{DEFAULT_LISTED_ALARMS, OPERATIONS, bridge, refuse_foreign};
pub use shard::{NodeShard, Ports};
pub(crate) use visibility::Visibility;
