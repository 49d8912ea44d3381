//! Enrolling many clients at once, and replacing a key. Each happens whole or not at all.

use std::fs;
use std::path::{Path, PathBuf};

use super::identities::{REVOKE, check_enrollable};
use super::{RegistryError, StateDir};
use crate::identity::{Credential, Role};

impl StateDir {
    /// Enrolls each name with a new key, and writes its credential to a new file.
    pub fn enroll_to_files(
        &self,
        clients: &[(&str, Role)],
        hubs: &[String],
        path_of: impl Fn(&str) -> PathBuf,
    ) -> Result<(), RegistryError> {
        clients.iter().try_for_each(|(name, _)| check_enrollable(name))?;
        let issue = |&(name, role)| (self.issue(name, role, hubs.to_vec()), path_of(name));
        let issued: Vec<_> = clients.iter().map(issue).collect();
        let registry = self.registry()?;
        save_then(&issued, || {
            registry.in_transaction(|| {
                issued.iter().try_for_each(|(Credential { name, role, secret, .. }, _)| {
                    registry.insert(name, *role, &secret.public())
                })
            })
        })
    }

    /// Gives a name a new key, even a revoked name, with its last role unless `role` is given.
    pub fn rekey_to_file(
        &self,
        name: &str,
        role: Option<Role>,
        hubs: Vec<String>,
        out: &Path,
    ) -> Result<Credential, RegistryError> {
        check_enrollable(name)?;
        let registry = self.registry()?;
        let sql = "SELECT role FROM identities WHERE name = ?
                   ORDER BY revoked_unix_seconds IS NULL DESC, id DESC";
        let last_role = registry.first(sql, [name], |row| row.get(0))?.ok_or_else(|| {
            RegistryError::NotEnrolled { name: name.into(), path: self.path().into() }
        })?;
        let credential = self.issue(name, role.unwrap_or(last_role), hubs);
        save_then(&[(credential.clone(), out.into())], || {
            registry.in_transaction(|| {
                registry.execute(REVOKE, [name])?;
                registry.insert(name, credential.role, &credential.secret.public())
            })
        })?;
        Ok(credential)
    }
}

/// The files come first, so that a running hub is not locked out of its registry meanwhile.
fn save_then(
    credentials: &[(Credential, PathBuf)],
    commit: impl FnOnce() -> Result<(), RegistryError>,
) -> Result<(), RegistryError> {
    let mut saved = 0;
    let files = credentials.iter().try_for_each(|(it, path)| it.save(path).map(|()| saved += 1));
    files.map_err(RegistryError::from).and_then(|()| commit()).inspect_err(|_| {
        credentials[..saved].iter().for_each(|(_, path)| drop(fs::remove_file(path)));
    })
}
