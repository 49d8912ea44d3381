//! Issuing, replacing and revoking keys. Each happens whole or not at all.

use std::path::{Path, PathBuf};

use super::addresses;
use super::error::{RegistryError, Result};
use super::identities::{Registry, SharedIdentity, check_enrollable};
use super::new_files::remove_on_failure;
use super::state_dir::{StateDir, lock_for_setup};
use crate::identity::{Credential, PublicKey, Role};

impl StateDir {
    /// Enrolls a new key, for a client on this machine. The result holds its only copy.
    pub fn enroll(&self, name: &str, role: Role) -> Result<Credential> {
        let mut registry = self.registry()?;
        let credential = self.issue(name, role, addresses::local(registry.listen_address()?));
        registry.enroll(name, role, &credential.secret.public())?;
        Ok(credential)
    }

    /// Enrolls a new key and writes its credential to a new file.
    pub fn enroll_to_file(
        &self,
        name: &str,
        role: Role,
        hubs: Vec<String>,
        out: &Path,
    ) -> Result<Credential> {
        let (registry, credential) = (self.registry()?, self.issue(name, role, hubs));
        check_enrollable(name)?;
        remove_on_failure(|made| {
            registry.database.in_transaction(|| {
                registry.insert(name, role, &credential.secret.public())?;
                save(&credential, out.into(), made)
            })
        })?;
        Ok(credential)
    }

    /// Enrolls each name with a new key, and writes its credential to a new file.
    pub fn enroll_to_files(
        &self,
        clients: &[(&str, Role)],
        hubs: &[String],
        path_of: impl Fn(&str) -> PathBuf,
    ) -> Result<()> {
        clients.iter().try_for_each(|(name, _)| check_enrollable(name))?;
        let issue = |&(name, role)| self.issue(name, role, hubs.to_vec());
        let (registry, issued) = (self.registry()?, Vec::from_iter(clients.iter().map(issue)));
        let insert = |it: &Credential| registry.insert(&it.name, it.role, &it.secret.public());
        // The files come first, so that a running hub is not locked out of its registry meanwhile.
        remove_on_failure(|made| {
            issued.iter().try_for_each(|it| save(it, path_of(&it.name), made))?;
            registry.database.in_transaction(|| issued.iter().try_for_each(insert))
        })
    }

    /// Gives a name a new key, even a revoked name, with its last role unless `role` is given.
    pub fn rekey_to_file(
        &self,
        name: &str,
        role: Option<Role>,
        hubs: Vec<String>,
        out: &Path,
    ) -> Result<Credential> {
        check_enrollable(name)?;
        let registry = self.registry()?;
        let unknown = RegistryError::NotEnrolled { name: name.into(), path: self.path().into() };
        let last_role = registry.latest(name)?.ok_or(unknown)?.enrollment.role;
        let credential = self.issue(name, role.unwrap_or(last_role), hubs);
        remove_on_failure(|made| {
            save(&credential, out.into(), made)?;
            registry.replace_key(&credential)
        })?;
        Ok(credential)
    }

    /// Like [`Registry::revoke`], but the local operator gets a new key at once, so that whoever
    /// owns the directory is never locked out.
    pub fn revoke(&self, name: &str) -> Result<bool> {
        let _setup = lock_for_setup(self.path())?;
        let mut registry = self.registry()?;
        let was_active = registry.revoke(name)?;
        self.ensure_operator(&registry).map(|()| was_active)
    }

    /// Takes in other hubs' identities. Of two live keys for one name, the one with the lower
    /// `revision` stays and the other is revoked. Gives the names for which that happened.
    pub fn merge_identities(
        &self,
        registry: &Registry,
        identities: &[SharedIdentity],
        revision: impl Fn(&PublicKey) -> Option<u64>,
    ) -> Result<Vec<String>> {
        let _setup = lock_for_setup(self.path())?;
        let clashes = registry.merge(identities, revision)?;
        self.ensure_operator(registry).map(|()| clashes)
    }
}

fn save(credential: &Credential, path: PathBuf, made: &mut Vec<PathBuf>) -> Result<()> {
    credential.save(&path)?;
    made.push(path);
    Ok(())
}
