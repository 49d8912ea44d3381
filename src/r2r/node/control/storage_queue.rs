//! The registry requests under way, and what each is for.

use std::collections::BTreeMap;

use super::logins::LoginRequest;
use super::outputs::{OperationId, Output, Outputs};
use crate::r2r::Id;
use crate::r2r::drops::DropReason;
use crate::r2r::exchange::Incoming;
use crate::r2r::node::storage::{Query, StorageRequest, StorageResult, Stored};

const MAX_BACKLOG: usize = 4096;

pub enum Storing {
    Reload,
    Login(Box<LoginRequest>),
    Description,
    /// With the request to serve afterwards.
    Alarm(Id, Option<Incoming>),
    AlarmListing(OperationId),
    UnitListing(OperationId),
}

#[derive(Default)]
pub struct StorageQueue {
    pending: BTreeMap<u64, Storing>,
    next_id: u64,
    reload: Reload,
    /// The registry's, as of the last list of units.
    revision: Option<i64>,
}

#[derive(Default, PartialEq)]
enum Reload {
    #[default]
    Idle,
    Running,
    /// The registry has changed again since the one under way began.
    Outdated,
}

impl StorageQueue {
    pub fn submit(&mut self, query: Query, purpose: Storing, outputs: &mut Outputs) {
        let id = self.next_id;
        self.next_id += 1;
        self.pending.insert(id, purpose);
        outputs.push(Output::Storage(StorageRequest { id, query }));
    }

    /// Asks for all the units, unless they are as they were last time.
    pub fn read_units(&mut self, purpose: Storing, outputs: &mut Outputs) {
        self.submit(Query::Units { unless: self.revision }, purpose, outputs);
    }

    pub fn reload(&mut self, outputs: &mut Outputs) {
        if self.reload == Reload::Idle {
            self.reload = Reload::Running;
            self.read_units(Storing::Reload, outputs);
        } else {
            self.reload = Reload::Outdated;
        }
    }

    /// Gives what the result is for.
    pub fn complete(&mut self, result: &StorageResult, outputs: &mut Outputs) -> Option<Storing> {
        debug_assert!(self.pending.contains_key(&result.id), "a request has one result");
        let purpose = self.pending.remove(&result.id)?;
        match &result.outcome {
            Ok(Stored::Units(revision, _)) => self.revision = Some(*revision),
            Ok(_) => {}
            Err(error) => {
                // One line for each doubling, or a full disk would flood the log.
                outputs.drops.count(DropReason::StorageFailed);
                if outputs.drops.get(DropReason::StorageFailed).is_power_of_two() {
                    tracing::error!("R2R cannot use the registry: {error}");
                }
            }
        }
        if matches!(purpose, Storing::Reload)
            && std::mem::take(&mut self.reload) == Reload::Outdated
        {
            self.reload(outputs);
        }
        Some(purpose)
    }

    pub fn len(&self) -> usize {
        self.pending.len()
    }

    pub fn is_full(&self) -> bool {
        self.len() >= MAX_BACKLOG
    }

    pub fn is_half_full(&self) -> bool {
        self.len() >= MAX_BACKLOG / 2
    }
}
