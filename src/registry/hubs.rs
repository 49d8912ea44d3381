//! The other hubs of the federation, so that a hold waits for one that is out of reach after a restart.

use super::database::Database;
use super::error::Result;

pub struct HubTable<'a>(pub(super) &'a Database);

impl HubTable<'_> {
    /// Each node id that has been heard of, and whether it is a member: it has neither left nor
    /// been retired.
    pub fn list(&self) -> Result<Vec<(u16, bool)>> {
        self.0
            .all("SELECT node_id, is_member FROM known_hubs ORDER BY node_id", |row| row.try_into())
    }

    /// Replaces them all.
    pub fn save(&self, hubs: &[(u16, bool)]) -> Result<()> {
        let add = |hub: &(u16, bool)| self.0.execute("INSERT INTO known_hubs VALUES (?, ?)", *hub);
        self.0.in_transaction(|| {
            self.0.execute("DELETE FROM known_hubs", [])?;
            hubs.iter().try_for_each(|hub| add(hub).map(drop))
        })
    }
}
