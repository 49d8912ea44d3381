//! Recordings of flows, as MCAP files.

mod block;
mod channel;
mod disk;
mod file;
pub mod names;
mod room;
mod timeline;
mod writer;

pub use channel::Channel;
pub use file::{ReadError, Recording};
pub use timeline::{Entry, Omissions, Timeline};
pub use writer::{Stamp, WriteError, Writer};

/// Starts the `library` in the header of each file that [`Writer`] makes.
const LIBRARY: &str = "flowhub";
