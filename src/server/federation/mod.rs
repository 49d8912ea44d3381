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
#[cfg_attr(not(feature = "nats"), allow(dead_code))]
mod records;
pub mod retire;
mod settings;
mod status;

use std::sync::Arc;

#[cfg(feature = "nats")]
pub(super) use backbone::join;
pub use settings::Settings;
pub use status::{Backbone, State, Stats};

use super::hold_store::HoldStore;
use crate::engine::mailboxes::Mailboxes;
use crate::hub::NodeId;
use crate::registry::StateDir;

/// What the backbone's thread has in common with the hub's Operations.
#[derive(Clone)]
pub(super) struct Federation {
    pub status: Arc<status::Status>,
    pub records: Arc<records::Records>,
}

impl Federation {
    pub fn new(
        node_id: NodeId,
        state: &StateDir,
        mailboxes: &Arc<Mailboxes>,
        holds: &Arc<HoldStore>,
    ) -> Federation {
        let status = Arc::new(status::Status::new(node_id));
        let records = records::Records::new(state, mailboxes.clone(), holds.clone());
        Federation { status, records: Arc::new(records) }
    }
}
