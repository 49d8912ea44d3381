//! The node's part of the registry's thread.

use crossbeam::channel::{Receiver, Sender};

use crate::engine::mailboxes::NodeInput;
use crate::r2r::node::storage::Query;
use crate::registry::{Registry, RegistryError};

pub struct Storage {
    /// The control half bounds how many are under way.
    pub requests: Receiver<Query>,
    /// The revision of the units that the node has.
    listed: Option<i64>,
    /// Keeps the channel open once the node has stopped, or waiting on it would spin.
    _sender: Sender<Query>,
}

impl Storage {
    /// Call this before reading the units, so that no change falls between the two.
    pub fn new(registry: &Registry) -> Result<(Storage, Sender<Query>), RegistryError> {
        let (_sender, requests) = crossbeam::channel::unbounded();
        let listed = Some(registry.units().revision()?);
        Ok((Storage { requests, listed, _sender: _sender.clone() }, _sender))
    }

    pub fn serve(&mut self, registry: &mut Registry, query: Query) -> NodeInput {
        let result = registry.units().serve(query, &mut self.listed);
        NodeInput::Stored(result.map_err(|error| error.to_string()))
    }

    /// Whether an operator has changed a unit, so that the node must read them again.
    pub fn has_changed(&self, registry: &Registry) -> Result<bool, RegistryError> {
        Ok(self.listed != Some(registry.units().revision()?))
    }

    /// Alarms that were raised before a shutdown still reach the disk.
    pub fn finish(mut self, registry: &mut Registry) {
        self.requests.clone().try_iter().for_each(|query| drop(self.serve(registry, query)));
    }
}
