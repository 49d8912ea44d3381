//! What a hub keeps on disk: its key, and the identities that it lets in. The other tables each
//! have a type that borrows the registry's connection.

pub(crate) mod addresses;
mod backup;
mod checksum;
mod commanders;
mod database;
mod enrolment;
mod error;
pub mod history;
mod history_shares;
mod holds;
mod hubs;
mod identities;
mod limits;
mod new_files;
mod r2r_alarms;
mod r2r_units;
mod replaced;
mod schema;
mod snapshot;
mod state_dir;
mod stored_backup;
mod successors;

pub use backup::{BackupError, back_up, back_up_without_stored, restore};
pub use commanders::CommanderTable;
pub use error::RegistryError;
pub use holds::{HoldRow, HoldTable, Placing};
pub use hubs::HubTable;
pub use identities::{Entry, Registry, SharedIdentity};
pub use limits::{Limits, check_terms};
pub use r2r_alarms::{AlarmTable, MAX_ALARMS, MAX_ALARMS_PER_UNIT};
pub use r2r_units::{UnitEnrollment, UnitTable};
pub use replaced::{Kept, keep_from, restore_in_place};
pub use state_dir::{Lock, StateDir};
pub use successors::Successor;

pub use crate::identity::LOCAL_OPERATOR;

impl Registry {
    pub fn holds(&self) -> HoldTable<'_> {
        HoldTable(&self.database)
    }

    pub fn commanders(&self) -> CommanderTable<'_> {
        CommanderTable(&self.database)
    }

    pub fn known_hubs(&self) -> HubTable<'_> {
        HubTable(&self.database)
    }

    pub fn units(&self) -> UnitTable<'_> {
        UnitTable(&self.database)
    }

    pub fn alarms(&self) -> AlarmTable<'_> {
        AlarmTable(&self.database)
    }
}
