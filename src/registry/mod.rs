//! What a hub keeps on disk: its key, and the identities that it lets in.

mod addresses;
mod backup;
mod checksum;
mod commanders;
mod error;
mod fleet;
mod holds;
mod hubs;
mod identities;
mod r2r_alarms;
mod r2r_units;
mod schema;
mod sharing;
mod snapshot;
mod state_dir;

pub use backup::{BackupError, back_up, restore};
pub use error::RegistryError;
pub use holds::HoldRow;
pub use identities::{Entry, Registry};
pub use r2r_alarms::{MAX_ALARMS, MAX_ALARMS_PER_UNIT};
pub use r2r_units::UnitEnrollment;
pub use sharing::{Placing, SharedIdentity};
pub use state_dir::{Lock, StateDir};

pub use crate::identity::LOCAL_OPERATOR;
