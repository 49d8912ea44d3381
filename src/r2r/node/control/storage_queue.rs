//! The registry queries under way, and what each is for.

use std::collections::VecDeque;

use super::logins::LoginRequest;
use super::outputs::{OperationId, Output, Outputs};
use crate::r2r::drops::{DropReason, Drops};
use crate::r2r::exchange::Incoming;
use crate::r2r::node::storage::{Query, StorageResult};
use crate::r2r::{Id, Serial};

const MAX_BACKLOG: usize = 4096;
/// Logins that wait for the registry, whatever else does.
const MAX_LOGINS: usize = 2048;
/// One unit's alarms that wait for the disk, so that a noisy one crowds out no other's.
const MAX_ALARMS_PER_UNIT: usize = 128;

pub enum Storing {
    /// Only to bring the units' records up to date, which every result does.
    Records,
    Login(Box<LoginRequest>),
    /// With the request to serve afterwards.
    Alarm(Id, Option<Incoming>),
    AlarmListing(OperationId),
    UnitListing(OperationId),
}

/// Oldest first.
#[derive(Default)]
pub struct StorageQueue(VecDeque<Storing>);

impl StorageQueue {
    pub fn submit(&mut self, query: Query, purpose: Storing, outputs: &mut Outputs) {
        self.0.push_back(purpose);
        outputs.push(Output::Storage(query));
    }

    /// Gives what the result is for.
    pub fn complete(&mut self, result: &StorageResult, drops: &mut Drops) -> Storing {
        if let Err(error) = result {
            // One line for each doubling, or a full disk would flood the log.
            drops.count(DropReason::StorageFailed);
            if drops.get(DropReason::StorageFailed).is_power_of_two() {
                tracing::error!("R2R cannot use the registry: {error}");
            }
        }
        self.0.pop_front().expect("a result has a query")
    }

    /// Each serial has at most one login that waits for the registry.
    pub fn check_login(&self, serial: Serial) -> Result<(), DropReason> {
        let is_own = |it: &Storing| matches!(it, Storing::Login(it) if it.login.serial == serial);
        if self.0.iter().filter(|it| matches!(it, Storing::Login(_))).count() >= MAX_LOGINS {
            return Err(DropReason::StorageBacklog);
        }
        if self.0.iter().any(is_own) { Err(DropReason::LoginPending) } else { Ok(()) }
    }

    pub fn has_room_for_alarm(&self, unit: Id) -> bool {
        let own = self.0.iter().filter(|it| matches!(it, Storing::Alarm(id, _) if *id == unit));
        !self.is_full() && own.count() < MAX_ALARMS_PER_UNIT
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_full(&self) -> bool {
        self.len() >= MAX_BACKLOG
    }

    pub fn is_half_full(&self) -> bool {
        self.len() >= MAX_BACKLOG / 2
    }
}
