//! Holds on disk. A running hub is their only writer, so that it never has to look for changes.

use serde::{Deserialize, Serialize};

use super::database::Database;
use super::error::Result;

const SET: &str = "INSERT OR REPLACE INTO holds VALUES (?, ?, ?)";
const REMOVE: &str = "DELETE FROM holds WHERE pattern = ?";

pub struct HoldTable<'a>(pub(super) &'a Database);

/// A pattern, the identity that placed it, and when, in Unix seconds.
pub type HoldRow = (String, String, u64);

/// One `flowhub hold` of one pattern. A release ends only the placings that its hub knows of, so
/// one that was made elsewhere in the meantime stands.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placing {
    pub token: String,
    pub pattern: String,
    pub by: String,
    pub unix_seconds: u64,
    pub released: bool,
}

impl HoldTable<'_> {
    pub fn list(&self) -> Result<Vec<HoldRow>> {
        let sql = "SELECT pattern, held_by, unix_seconds FROM holds ORDER BY pattern";
        self.0.all(sql, |row| row.try_into())
    }

    pub fn remove(&self, patterns: &[String]) -> Result<()> {
        let release = "UPDATE hold_placings SET released = 1 WHERE pattern = ?";
        let remove = |pattern| {
            [REMOVE, release].iter().try_for_each(|sql| self.0.execute(sql, [pattern]).map(drop))
        };
        self.0.in_transaction(|| patterns.iter().try_for_each(remove))
    }

    pub fn placings(&self) -> Result<Vec<Placing>> {
        let sql = "SELECT token, pattern, held_by, unix_seconds, released FROM hold_placings";
        self.0.all(sql, |row| {
            let (token, pattern, by, unix_seconds, released) = row.try_into()?;
            Ok(Placing { token, pattern, by, unix_seconds, released })
        })
    }

    /// Merging is idempotent, and never undoes a release. Gives how the patterns of these placings
    /// stand afterwards: those held, and those released.
    pub fn merge(&self, placings: &[Placing]) -> Result<(Vec<HoldRow>, Vec<String>)> {
        let merge = "INSERT INTO hold_placings VALUES (?, ?, ?, ?, ?)
                     ON CONFLICT DO UPDATE SET released = 1 WHERE excluded.released > released";
        let standing = "SELECT pattern, held_by, unix_seconds FROM hold_placings
                        WHERE pattern = ? AND NOT released ORDER BY unix_seconds, rowid";
        let mut patterns = Vec::from_iter(placings.iter().map(|it| it.pattern.clone()));
        patterns.sort_unstable();
        patterns.dedup();
        self.0.in_transaction(|| {
            for Placing { token, pattern, by, unix_seconds, released } in placings {
                self.0.execute(merge, (token, pattern, by, unix_seconds, released))?;
            }
            let (mut held, mut released) = (Vec::new(), Vec::new());
            for pattern in patterns {
                if let Some(row) = self.0.first(standing, [&pattern], |it| HoldRow::try_from(it))? {
                    self.0.execute(SET, row.clone())?;
                    held.push(row);
                } else {
                    self.0.execute(REMOVE, [&pattern])?;
                    released.push(pattern);
                }
            }
            Ok((held, released))
        })
    }
}
