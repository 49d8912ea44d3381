//! Holds on disk. A running hub is their only writer, so that it never has to look for changes.

use super::state_dir::lock_for_setup;
use super::{Registry, RegistryError, StateDir};

/// A pattern, the identity that placed it, and when, in Unix seconds.
pub type HoldRow = (String, String, u64);

impl Registry {
    pub fn holds(&self) -> Result<Vec<HoldRow>, RegistryError> {
        let sql = "SELECT pattern, held_by, unix_seconds FROM holds ORDER BY pattern";
        self.all(sql, |row| row.try_into())
    }

    /// A pattern that is held already keeps its first record.
    pub fn add_holds(&self, holds: &[HoldRow]) -> Result<(), RegistryError> {
        let sql = "INSERT INTO holds VALUES (?, ?, ?) ON CONFLICT DO NOTHING";
        let place = "INSERT INTO hold_placings VALUES (hex(randomblob(16)), ?, ?, ?, 0)";
        let add = |(pattern, by, at): &HoldRow| {
            [sql, place].iter().try_for_each(|sql| self.execute(sql, (pattern, by, at)).map(drop))
        };
        self.in_transaction(|| holds.iter().try_for_each(add))
    }

    pub fn remove_holds(&self, patterns: &[String]) -> Result<(), RegistryError> {
        let sql = "DELETE FROM holds WHERE pattern = ?";
        let release = "UPDATE hold_placings SET released = 1 WHERE pattern = ?";
        let remove = |pattern| {
            [sql, release].iter().try_for_each(|sql| self.execute(sql, [pattern]).map(drop))
        };
        self.in_transaction(|| patterns.iter().try_for_each(remove))
    }
}

impl StateDir {
    /// Runs `work` unless a hub is running here. One that starts meanwhile waits for it.
    pub fn while_stopped<T>(&self, work: impl FnOnce() -> T) -> Result<Option<T>, RegistryError> {
        let _setup = lock_for_setup(self.path())?;
        match self.try_lock() {
            Ok(_lock) => Ok(Some(work())),
            Err(RegistryError::Locked { .. }) => Ok(None),
            Err(error) => Err(error),
        }
    }
}
