//! The other hubs of the fleet, so that a hold waits for one that is out of reach after a restart.

use super::{Registry, RegistryError};

impl Registry {
    /// Each node id that has been heard of, and whether it is a member: it has neither left nor
    /// been retired.
    pub fn known_hubs(&self) -> Result<Vec<(u16, bool)>, RegistryError> {
        self.all("SELECT node_id, is_member FROM known_hubs ORDER BY node_id", |row| row.try_into())
    }

    /// Replaces them all.
    pub fn save_known_hubs(&self, hubs: &[(u16, bool)]) -> Result<(), RegistryError> {
        let add = |hub: &(u16, bool)| self.execute("INSERT INTO known_hubs VALUES (?, ?)", *hub);
        self.in_transaction(|| {
            self.execute("DELETE FROM known_hubs", [])?;
            hubs.iter().try_for_each(|hub| add(hub).map(drop))
        })
    }
}
