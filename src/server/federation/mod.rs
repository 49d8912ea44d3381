//! Joins a hub to other hubs. The backbone's thread carries packets between NATS and the shards,
//! guards the node id, and keeps the registry in step with the others' and with a key-value bucket.

#[cfg(feature = "nats")]
mod backbone;
#[cfg(feature = "nats")]
mod bucket;
pub(super) mod calls;
#[cfg(feature = "nats")]
mod compare;
#[cfg(feature = "nats")]
mod connect;
#[cfg_attr(not(feature = "nats"), allow(dead_code))]
mod errors;
#[cfg(feature = "nats")]
mod jetstream;
#[cfg(feature = "nats")]
mod journal;
#[cfg_attr(not(feature = "nats"), allow(dead_code))]
mod records;
pub mod retire;
#[cfg(feature = "nats")]
mod sealing;
mod settings;
mod status;

#[cfg(feature = "nats")]
pub(super) use backbone::join;
#[cfg(feature = "nats")]
pub(super) use journal::Journal;
pub(super) use records::Federation;
pub use settings::Settings;
pub use status::{Backbone, State, Stats};
