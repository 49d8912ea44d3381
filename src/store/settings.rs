//! The `[store]` table of the hub's configuration.

use std::time::Duration;

use serde::Deserialize;

use crate::units;

/// The reserve, unless that is more than a twentieth of the disk.
const USUAL_RESERVE_BYTES: u64 = 1 << 30;

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    #[serde(deserialize_with = "units::duration")]
    pub max_age: Duration,
    #[serde(deserialize_with = "units::bytes")]
    pub max_bytes: u64,
    /// What stored messages leave free on their disk.
    #[serde(deserialize_with = "units::bytes")]
    pub reserve_bytes: Option<u64>,
}

impl Default for Settings {
    fn default() -> Settings {
        let max_age = Duration::from_secs(7 * 24 * 3600);
        Settings { max_age, max_bytes: 10 << 30, reserve_bytes: None }
    }
}

impl Settings {
    pub fn check(&self) -> Result<(), String> {
        if self.max_age < Duration::from_secs(1) {
            Err(format!("store.max_age is {:?}; make it 1s or more", self.max_age))
        } else if self.max_bytes < 64_000 {
            Err(format!("store.max_bytes is {}; make it 64kB or more", self.max_bytes))
        } else {
            Ok(())
        }
    }

    pub fn reserve(&self, disk_bytes: u64) -> u64 {
        self.reserve_bytes.unwrap_or(USUAL_RESERVE_BYTES.min(disk_bytes / 20))
    }

    pub(super) fn max_age_micros(&self) -> i64 {
        self.max_age.as_micros() as i64
    }
}
