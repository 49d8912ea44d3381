//! Who has commanded each name, so that a restart does not let a replaced commander back.

use super::r2r_units::converted;
use super::{Registry, RegistryError};

impl Registry {
    /// Each name with its client instances. The name that came into use first is first.
    pub fn commanders(&self) -> Result<Vec<(String, Vec<u64>)>, RegistryError> {
        self.all("SELECT name, instances FROM commanders ORDER BY id", |row| {
            Ok((row.get(0)?, converted(1, serde_json::from_str(row.get_ref(1)?.as_str()?))?))
        })
    }

    /// Keeps the `max_names` that came into use last.
    pub fn save_commanders<'a>(
        &self,
        names: impl IntoIterator<Item = (&'a str, &'a [u64])>,
        max_names: usize,
    ) -> Result<(), RegistryError> {
        let save = "INSERT INTO commanders (name, instances) VALUES (?1, ?2)
                    ON CONFLICT (name) DO UPDATE SET instances = ?2";
        let trim = "DELETE FROM commanders WHERE id <= (SELECT max(id) FROM commanders) - ?";
        self.in_transaction(|| {
            for (name, instances) in names {
                self.execute(save, (name, serde_json::json!(instances).to_string()))?;
            }
            self.execute(trim, [max_names as i64]).map(drop)
        })
    }
}
