//! The state that a restored backup replaces. What it has shut out or held since must stay so.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use super::backup::{BackupError, FILES, restore};
use super::database::Database;
use super::error::{RegistryError, Result};
use super::identities::Registry;
use super::state_dir::{LOCK_FILE, REGISTRY_FILE, StateDir, give_to_owner, lock_for_setup};
use crate::store::file::FILE as STORE_FILE;

#[derive(Default)]
pub struct Kept {
    pub revocations: usize,
    pub holds: usize,
    /// The names that were enrolled after the backup, and are not now.
    pub left_out: Vec<String>,
    /// Each part that could not be read or kept, and why.
    pub problems: Vec<String>,
}

/// Brings a restored state up to date on revocations, new keys of its names, limits and holds.
pub fn keep_from(old: &Path, state: &StateDir) -> Result<Kept> {
    let path = std::path::absolute(old.join(REGISTRY_FILE)).map_err(RegistryError::io(old))?;
    let (new, mut kept) = (state.registry()?, Kept::default());
    let why = |error| match error {
        _ if !path.exists() => format!("there is no {path:?}"),
        RegistryError::LostRegistry { .. } => format!("{path:?} is damaged"),
        error => error.to_string(),
    };
    let opened =
        Database::read_copy(&path).map(Registry::new).and_then(|it| Ok((it.hub_key()?, it)));
    let old = match opened.map_err(why) {
        Ok((key, old)) if key == new.hub_key()? => old,
        other => {
            let why = other.err().unwrap_or_else(|| format!("{path:?} belongs to another hub"));
            kept.problems.push(format!("no revocation or hold was kept: {why}"));
            return Ok(kept);
        }
    };
    let outcomes = [
        ("the revocations and scopes", keep_identities(&old, &new, state, &mut kept)),
        ("the holds", keep_holds(&old, &new, &mut kept)),
        ("the revocations of R2R units", keep_units(&old, &new, &mut kept)),
    ];
    for (part, outcome) in outcomes {
        kept.problems
            .extend(outcome.err().map(|error| format!("{part} were not kept: {}", why(error))));
    }
    Ok(kept)
}

fn keep_identities(
    old: &Registry,
    new: &Registry,
    state: &StateDir,
    kept: &mut Kept,
) -> Result<()> {
    let (mut identities, restored) = (old.shared_identities()?, new.list()?);
    let names: HashSet<_> = restored.iter().map(|it| &it.enrollment.name).collect();
    let active: HashSet<_> =
        restored.iter().filter(|it| !it.enrollment.revoked).map(|it| it.key).collect();
    let later = identities.extract_if(.., |it| !it.revoked && !names.contains(&it.name));
    kept.left_out = later.map(|it| it.name).collect();
    // Of two live keys for one name, the backup's stays.
    state.merge_identities(new, &identities, |key| Some(u64::from(!active.contains(key))))?;
    kept.revocations +=
        identities.iter().filter(|it| it.revoked && active.contains(&it.key)).count();
    new.merge_successors(&old.successors()?)
}

/// A hold of the backup's stands even if it has been released since, for an operator to lift.
fn keep_holds(old: &Registry, new: &Registry, kept: &mut Kept) -> Result<()> {
    let (before, mut placings) = (new.holds().list()?.len(), old.holds().placings()?);
    placings.retain(|placing| !placing.released);
    new.holds().merge(&placings)?;
    kept.holds = new.holds().list()?.len().saturating_sub(before);
    Ok(())
}

/// A unit that has another secret now was revoked before it got that.
fn keep_units(old: &Registry, new: &Registry, kept: &mut Kept) -> Result<()> {
    for unit in old.units().list()? {
        if new
            .units()
            .get(unit.serial)?
            .is_some_and(|it| it.secret.is_some() && it.secret != unit.secret)
        {
            kept.revocations += usize::from(new.units().revoke(unit.serial)?);
        }
    }
    Ok(())
}

/// Restores over the state of a hub that is stopped. Gives where that state has been moved. A bad
/// backup changes nothing.
pub fn restore_in_place(backup: &Path, directory: &Path) -> Result<(Kept, PathBuf), BackupError> {
    let failed = RegistryError::io(directory);
    let _setup = lock_for_setup(directory)?;
    let lock = File::open(directory.join(LOCK_FILE));
    if lock.as_ref().is_ok_and(|lock| lock.try_lock().is_err()) {
        return Err(RegistryError::Locked { path: directory.into() }.into());
    }
    let inner =
        |prefix| tempfile::Builder::new().prefix(prefix).tempdir_in(directory).map_err(&failed);
    let staged = inner("restoring-")?;
    let kept = keep_from(directory, &restore(backup, staged.path())?)?;

    let aside = inner("replaced-")?.keep();
    // A backup with no store leaves the present one.
    let store = [STORE_FILE, "stored.db-wal", "stored.db-shm"];
    let store = if staged.path().join(STORE_FILE).exists() { &store[..] } else { &[] };
    let registry = [REGISTRY_FILE, "registry.db-wal", "registry.db-shm"];
    let names = || registry.into_iter().chain(FILES).chain(store.iter().copied());
    for (from, to) in [(directory, &*aside), (staged.path(), directory)] {
        for name in names().filter(|name| from.join(name).exists()) {
            fs::rename(from.join(name), to.join(name)).map_err(&failed)?;
            give_to_owner(directory, &to.join(name))?;
        }
    }
    File::open(directory).and_then(|it| it.sync_all()).map_err(&failed)?;
    Ok((kept, aside))
}
