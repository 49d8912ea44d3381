//! Issuing, replacing and revoking keys. Each happens whole or not at all.

use std::path::{Path, PathBuf};

use super::addresses;
use super::error::{RegistryError, Result};
use super::identities::{Registry, SharedIdentity, check_enrollable};
use super::new_files::remove_on_failure;
use super::state_dir::{StateDir, lock_for_setup};
use crate::identity::{Credential, Enrollment, PublicKey, Role};

impl StateDir {
    /// Enrolls a new key, for a client on this machine. The result holds its only copy.
    pub fn enroll(&self, name: &str, role: Role) -> Result<Credential> {
        let registry = self.registry()?;
        let credential = self.issue(name, role, addresses::local(registry.listen_address()?));
        registry.enroll(&Enrollment::new(name, role), &credential.secret.public())?;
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
        self.enroll_client(&Enrollment::new(name, role), hubs, out)
    }

    /// The same, for a client that may have a scope or an expiry.
    pub fn enroll_client(
        &self,
        client: &Enrollment,
        hubs: Vec<String>,
        out: &Path,
    ) -> Result<Credential> {
        let (registry, credential) =
            (self.registry()?, self.issue(&client.name, client.role, hubs));
        check_enrollable(&client.name)?;
        remove_on_failure(|made| {
            registry.database.in_transaction(|| {
                registry.insert(client, &credential.secret.public())?;
                save(&credential, out.into(), made)
            })
        })?;
        Ok(credential)
    }

    /// Enrolls each client with a new key, and writes its credential to a new file.
    pub fn enroll_to_files(
        &self,
        clients: &[Enrollment],
        hubs: &[String],
        path_of: impl Fn(&str) -> PathBuf,
    ) -> Result<()> {
        clients.iter().try_for_each(|client| check_enrollable(&client.name))?;
        let issue = |client: &Enrollment| self.issue(&client.name, client.role, hubs.to_vec());
        let (registry, issued) = (self.registry()?, Vec::from_iter(clients.iter().map(issue)));
        let insert = |(client, it): (_, &Credential)| registry.insert(client, &it.secret.public());
        // The files come first, so that a running hub is not locked out of its registry meanwhile.
        remove_on_failure(|made| {
            issued.iter().try_for_each(|it| save(it, path_of(&it.name), made))?;
            registry.database.in_transaction(|| clients.iter().zip(&issued).try_for_each(insert))
        })
    }

    /// How a name is enrolled or, if it is revoked, how it last was.
    pub fn last_enrollment(&self, name: &str) -> Result<Enrollment> {
        let unknown = RegistryError::NotEnrolled { name: name.into(), path: self.path().into() };
        Ok(self.registry()?.latest(name)?.ok_or(unknown)?.enrollment)
    }

    /// Gives a name a new key, even a revoked name.
    pub fn rekey_to_file(
        &self,
        client: &Enrollment,
        hubs: Vec<String>,
        out: &Path,
    ) -> Result<Credential> {
        check_enrollable(&client.name)?;
        let (registry, credential) =
            (self.registry()?, self.issue(&client.name, client.role, hubs));
        remove_on_failure(|made| {
            save(&credential, out.into(), made)?;
            registry.replace_key(client, &credential.secret.public())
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
