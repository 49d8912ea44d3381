//! The node's part of the registry's thread.

use crossbeam::channel::{Receiver, Sender};

use super::{Input, Mailbox};
use crate::r2r::node::storage::{Query, StorageRequest};
use crate::registry::{Registry, RegistryError};

pub struct Storage {
    /// The control half bounds how many are under way.
    pub requests: Receiver<StorageRequest>,
    sender: Sender<StorageRequest>,
    mailbox: Mailbox,
    revision: Option<i64>,
}

impl Storage {
    /// Call this before reading the units, so that no change falls between the two.
    pub(super) fn new(registry: &Registry, mailbox: Mailbox) -> Result<Storage, RegistryError> {
        let (sender, requests) = crossbeam::channel::unbounded();
        Ok(Storage { requests, sender, mailbox, revision: Some(registry.units().revision()?) })
    }

    pub(super) fn sender(&self) -> Sender<StorageRequest> {
        self.sender.clone()
    }

    pub fn serve(&mut self, registry: &mut Registry, request: StorageRequest) {
        let is_reload = matches!(request.query, Query::Units { .. });
        let result = registry.units().serve(request);
        // It may have held a revocation, so the next poll asks for it again.
        if is_reload && result.outcome.is_err() {
            self.revision = None;
        }
        self.mailbox.tell(Input::Stored(result));
    }

    /// Has the node read the units again if an operator has changed one.
    pub fn poll_changes(&mut self, registry: &Registry) -> Result<(), RegistryError> {
        let revision = registry.units().revision()?;
        if self.revision.replace(revision) != Some(revision) {
            self.mailbox.tell(Input::Visit(Box::new(|control, _| control.reload())));
        }
        Ok(())
    }

    /// Alarms that were raised before a shutdown still reach the disk.
    pub fn finish(self, registry: &mut Registry) {
        self.requests.try_iter().for_each(|request| drop(registry.units().serve(request)));
    }
}
