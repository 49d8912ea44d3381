//! A key's scope and expiry, with what hubs need to agree on them.

use std::time::SystemTime;

use rusqlite::types::{FromSql, FromSqlError, FromSqlResult, ValueRef};
use serde::{Deserialize, Serialize};

use super::error::{RegistryError, Result};
use super::identities::{Registry, check_enrollable};
use crate::identity::{PublicKey, Role, Terms};

/// Of two for one key, the greater stands.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Limits {
    /// The time of the change in Unix milliseconds, and always above the version that it replaces.
    pub version: u64,
    pub terms: Terms,
    /// The key was enrolled without any, so a hub that knows nothing of limits may have it.
    pub were_added: bool,
}

impl Limits {
    /// `None` where the terms limit nothing.
    pub(super) fn of_new_key(terms: &Terms) -> Option<Limits> {
        let limits = Limits { version: 0, terms: terms.clone(), were_added: false };
        (*terms != Terms::default()).then_some(limits)
    }

    pub(super) fn to_text(&self) -> String {
        serde_json::json!(self).to_string()
    }
}

impl Registry {
    /// Changes the terms of a name's key in use, and gives them as they then stand.
    pub fn limit(&self, name: &str, change: impl FnOnce(&mut Terms)) -> Result<Terms> {
        check_enrollable(name)?;
        self.database.in_transaction(|| {
            let entry = self.latest(name)?.filter(|entry| !entry.enrollment.revoked);
            let path = self.database.path.clone();
            let entry = entry.ok_or(RegistryError::NotEnrolled { name: name.into(), path })?;
            let mut terms = entry.enrollment.terms.clone();
            change(&mut terms);
            check_terms(name, entry.enrollment.role, &terms)?;
            if terms != entry.enrollment.terms {
                let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
                let version = now.max(entry.limits.as_ref().map_or(0, |old| old.version + 1));
                let were_added = entry.limits.is_none_or(|old| old.were_added);
                let limits = Limits { version, terms: terms.clone(), were_added };
                self.merge_limits(&entry.key, &limits)?;
            }
            Ok(terms)
        })
    }

    /// Needs a transaction.
    pub(super) fn merge_limits(&self, key: &PublicKey, limits: &Limits) -> Result<()> {
        let read = "SELECT limits FROM identities WHERE public_key = ?";
        let write = "UPDATE identities SET limits = ?, limit_changes = limit_changes + 1
                     WHERE public_key = ?";
        let old: Option<Limits> = self.database.first(read, [key.0], |row| row.get(0))?.flatten();
        if old.as_ref() < Some(limits) {
            self.database.execute(write, (limits.to_text(), key.0))?;
        }
        Ok(())
    }
}

pub fn check_terms(name: &str, role: Role, terms: &Terms) -> Result<()> {
    match role == Role::Robot && terms.scope.is_some() {
        true => Err(RegistryError::ScopedRobot { name: name.into() }),
        false => Ok(()),
    }
}

/// Limits that cannot be read are an error, and never the same as none.
impl FromSql for Limits {
    fn column_result(value: ValueRef) -> FromSqlResult<Limits> {
        serde_json::from_str(value.as_str()?).map_err(|error| FromSqlError::Other(error.into()))
    }
}
