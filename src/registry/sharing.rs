//! What the hubs of a fleet share: public keys, revocations and holds. Merging is idempotent, and
//! never undoes a revocation or a release.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::state_dir::lock_for_setup;
use super::{HoldRow, LOCAL_OPERATOR, Registry, RegistryError, StateDir};
use crate::identity::{PublicKey, Role};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SharedIdentity {
    pub key: PublicKey,
    pub name: String,
    pub role: Role,
    pub revoked: bool,
}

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

impl Registry {
    /// Grows with every change to what is shared.
    pub fn shared_size(&self) -> Result<u64, RegistryError> {
        let sql = "SELECT (SELECT count(*) + count(revoked_unix_seconds) FROM identities)
                        + (SELECT count(*) + count(nullif(released, 0)) FROM hold_placings)";
        Ok(self.first(sql, [], |row| row.get(0))?.unwrap_or(0))
    }

    /// Each hub issues its own local operator's key, so only the revocation of one is shared.
    pub fn shared_identities(&self) -> Result<Vec<SharedIdentity>, RegistryError> {
        let entries = self.list()?.into_iter().map(|entry| (entry.key, entry.enrollment));
        let shared = entries.filter(|(_, found)| found.revoked || found.name != LOCAL_OPERATOR);
        let identity = |(key, found): (_, crate::identity::Enrollment)| SharedIdentity {
            key,
            name: found.name,
            role: found.role,
            revoked: found.revoked,
        };
        Ok(shared.map(identity).collect())
    }

    pub fn placings(&self) -> Result<Vec<Placing>, RegistryError> {
        let sql = "SELECT token, pattern, held_by, unix_seconds, released FROM hold_placings";
        self.all(sql, |row| {
            let (token, pattern, by, unix_seconds, released) = row.try_into()?;
            Ok(Placing { token, pattern, by, unix_seconds, released })
        })
    }

    /// Gives how the patterns of these placings stand afterwards: those held, and those released.
    pub fn merge_placings(
        &self,
        placings: &[Placing],
    ) -> Result<(Vec<HoldRow>, Vec<String>), RegistryError> {
        let merge = "INSERT INTO hold_placings VALUES (?, ?, ?, ?, ?)
                     ON CONFLICT DO UPDATE SET released = 1 WHERE excluded.released > released";
        let standing = "SELECT pattern, held_by, unix_seconds FROM hold_placings
                        WHERE pattern = ? AND NOT released ORDER BY unix_seconds";
        let (mut held, mut released) = (Vec::new(), Vec::new());
        self.in_transaction(|| {
            for it in placings {
                self.execute(
                    merge,
                    (&it.token, &it.pattern, &it.by, it.unix_seconds, it.released),
                )?;
            }
            for pattern in BTreeSet::from_iter(placings.iter().map(|it| &it.pattern)) {
                match self.first(standing, [pattern], |row| HoldRow::try_from(row))? {
                    Some(row) => {
                        let sql = "INSERT INTO holds VALUES (?, ?, ?) ON CONFLICT DO NOTHING";
                        self.execute(sql, (&row.0, &row.1, row.2))?;
                        held.push(row);
                    }
                    None => {
                        self.execute("DELETE FROM holds WHERE pattern = ?", [pattern])?;
                        released.push(pattern.clone());
                    }
                }
            }
            Ok(())
        })?;
        Ok((held, released))
    }

    /// Notes that the R2R units here are a backup's.
    pub(super) fn mark_restored_units(&self) -> Result<(), RegistryError> {
        let sql = "INSERT OR IGNORE INTO restored_units SELECT secret FROM r2r_units WHERE secret NOT NULL";
        self.execute(sql, []).map(drop)
    }

    /// For the first run of a restored registry. If that is another node of the
    /// fleet, the backup's units stay with their own. Gives how many were left out.
    pub fn settle_restored_units(&self, is_another_node: bool) -> Result<usize, RegistryError> {
        let mut left_out = 0;
        if self.first("SELECT 1 FROM restored_units", [], |_| Ok(()))?.is_none() {
            return Ok(left_out);
        }
        self.in_transaction(|| {
            if is_another_node {
                let units = "SELECT serial FROM r2r_units WHERE secret IN restored_units";
                self.execute(&format!("DELETE FROM r2r_alarms WHERE serial IN ({units})"), [])?;
                self.execute(&format!("DELETE FROM r2r_functions WHERE serial IN ({units})"), [])?;
                left_out =
                    self.execute("DELETE FROM r2r_units WHERE secret IN restored_units", [])?;
            }
            self.execute("DELETE FROM restored_units", []).map(drop)
        })?;
        Ok(left_out)
    }

    fn merge_identity(
        &self,
        identity: &SharedIdentity,
        revoked: bool,
    ) -> Result<(), RegistryError> {
        let sql = "INSERT INTO identities (public_key, name, role, revoked_unix_seconds)
                   VALUES (?1, ?2, ?3, iif(?4, unixepoch(), NULL))
                   ON CONFLICT (public_key) DO UPDATE SET revoked_unix_seconds = unixepoch()
                   WHERE ?4 AND revoked_unix_seconds IS NULL";
        let row = (identity.key.0, &identity.name, identity.role.as_str(), revoked);
        self.execute(sql, row).map(drop)
    }
}

impl StateDir {
    /// Of two live keys for one name, the one with the lower `revision` stays and the other is
    /// revoked. Gives the names for which that happened.
    pub fn merge_identities(
        &self,
        registry: &Registry,
        identities: &[SharedIdentity],
        revision: impl Fn(&PublicKey) -> Option<u64>,
    ) -> Result<Vec<String>, RegistryError> {
        let holder =
            "SELECT public_key FROM identities WHERE name = ? AND revoked_unix_seconds IS NULL";
        let (revoked, enrolled): (Vec<_>, Vec<_>) = identities.iter().partition(|it| it.revoked);
        let (_setup, mut clashes) = (lock_for_setup(self.path())?, Vec::new());
        registry.in_transaction(|| {
            revoked.iter().try_for_each(|identity| registry.merge_identity(identity, true))?;
            for identity in enrolled {
                if registry.lookup(&identity.key)?.is_some() {
                    continue;
                }
                let rival =
                    registry.first(holder, [&identity.name], |row| row.get(0).map(PublicKey))?;
                let is_earlier = |rival: &PublicKey| {
                    revision(rival).is_some_and(|at| Some(at) < revision(&identity.key))
                };
                if let Some(key) = rival.filter(|rival| !is_earlier(rival)) {
                    registry.merge_identity(&SharedIdentity { key, ..identity.clone() }, true)?;
                }
                clashes.extend(rival.map(|_| identity.name.clone()));
                registry.merge_identity(identity, rival.as_ref().is_some_and(is_earlier))?;
            }
            Ok(())
        })?;
        self.ensure_operator(registry)?;
        Ok(clashes)
    }
}
