//! Runs the R2R node: its shard halves on the shards, its control half and TCP connections on a
//! thread of their own, and its storage on the registry's thread.

mod listen;
mod node_thread;
mod shard_half;
mod storage;
mod stream;

pub use listen::bind;
pub use node_thread::{NodeThread, unix_micros};
pub(super) use shard_half::{SOCKET, ShardHalf};
pub use storage::Storage;
