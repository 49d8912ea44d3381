//! Who has commanded each name, so that a restart does not let a replaced commander back.

use super::database::{Database, converted};
use super::error::Result;

pub struct CommanderTable<'a>(pub(super) &'a Database);

impl CommanderTable<'_> {
    /// Each name with its client instances. The name that came into use first is first.
    pub fn list(&self) -> Result<Vec<(String, Vec<u64>)>> {
        self.0.all("SELECT name, instances FROM commanders ORDER BY id", |row| {
            Ok((row.get(0)?, converted(1, serde_json::from_str(row.get_ref(1)?.as_str()?))?))
        })
    }

    /// Keeps the `max_names` that came into use last.
    pub fn save<'a>(
        &self,
        names: impl IntoIterator<Item = (&'a str, &'a [u64])>,
        max_names: usize,
    ) -> Result<()> {
        let save = "INSERT INTO commanders (name, instances) VALUES (?1, ?2)
                    ON CONFLICT (name) DO UPDATE SET instances = ?2";
        let trim = "DELETE FROM commanders WHERE id <= (SELECT max(id) FROM commanders) - ?";
        self.0.in_transaction(|| {
            for (name, instances) in names {
                self.0.execute(save, (name, serde_json::json!(instances).to_string()))?;
            }
            self.0.execute(trim, [max_names as i64]).map(drop)
        })
    }
}
