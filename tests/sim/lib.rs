//! The simulator: the real hub and real clients on virtual time, from one seed. `main.rs` lists
//! the tests that run on it.

pub mod apps;
pub mod backbone;
pub mod cubic;
pub mod delivery;
pub mod hub;
pub mod link;
pub mod oracle;
pub mod raw;
pub mod sockets;
pub mod storage;
pub mod world;

use std::time::Duration;

pub const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}
