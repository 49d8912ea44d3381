//! The node's part of the registry's thread.

use crossbeam::channel::{Receiver, Sender};

use crate::engine::mailboxes::NodeInput;
use crate::r2r::node::storage::{Query, StorageRequest};
use crate::registry::{Registry, RegistryError};

pub struct Storage {
    /// The control half bounds how many are under way.
    pub requests: Receiver<StorageRequest>,
    revision: Option<i64>,
    /// Keeps the channel open once the node has stopped, or waiting on it would spin.
    _sender: Sender<StorageRequest>,
}

impl Storage {
    /// Call this before reading the units, so that no change falls between the two.
    pub fn new(registry: &Registry) -> Result<(Storage, Sender<StorageRequest>), RegistryError> {
        let (_sender, requests) = crossbeam::channel::unbounded();
        let revision = Some(registry.units().revision()?);
        Ok((Storage { requests, revision, _sender: _sender.clone() }, _sender))
    }

    pub fn serve(&mut self, registry: &mut Registry, request: StorageRequest) -> NodeInput {
        let is_reload = matches!(request.query, Query::Units { .. });
        let result = registry.units().serve(request);
        // It may have held a revocation, so the next poll asks for it again.
        if is_reload && result.outcome.is_err() {
            self.revision = None;
        }
        NodeInput::Stored(result)
    }

    /// Whether an operator has changed a unit, so that the node must read them again.
    pub fn has_changed(&mut self, registry: &Registry) -> Result<bool, RegistryError> {
        let revision = registry.units().revision()?;
        Ok(self.revision.replace(revision) != Some(revision))
    }

    /// Alarms that were raised before a shutdown still reach the disk.
    pub fn finish(self, registry: &mut Registry) {
        self.requests.try_iter().for_each(|request| drop(registry.units().serve(request)));
    }
}
