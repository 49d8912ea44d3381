//! Recordings of flows, as MCAP files.

mod block;
mod channel;
mod directory;
mod disk;
mod file;
mod header;
pub mod names;
mod room;
pub mod ros2;
mod set;
mod timeline;
mod unpack;
mod writer;
mod yaml;

pub use channel::Channel;
pub use file::{Part, ReadError};
pub use room::Space;
pub use set::Recording;
pub use timeline::{Entry, Omissions, Timeline};
pub use writer::{Options, Stamp, WriteError, Writer};

/// Starts the `library` in the header of each file that [`Writer`] makes.
const LIBRARY: &str = "flowhub";
/// The metadata record that says what a recording lacks.
pub const LOSS_RECORD: &str = "flowhub.loss";
/// The metadata record that ends the latched messages at the start of a split recording's later file.
const CONTINUATION_RECORD: &str = "flowhub.continues";
/// In that record, the log time of the last message of the file before.
const PREVIOUS_END_KEY: &str = "previous_end";
