//! Enrolled identities. Only public keys are kept, so a copy of this table lets no one in.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rusqlite::{Connection, OptionalExtension, Params, Row, Transaction, TransactionBehavior};

use super::snapshot::{Stamp, is_disk_full};
use super::{LOCAL_OPERATOR, RegistryError, schema};
use crate::identity::{DEFAULT_HUB, Enrollment, PublicKey, Role, check_enrolled_name};

/// One connection to the registry, from [`StateDir::registry`](super::StateDir::registry).
#[derive(Debug)]
pub struct Registry {
    connection: Connection,
    path: PathBuf,
    /// Set while the disk is full, and `connection` is to a copy in memory.
    snapshot: Option<Stamp>,
    /// SQLite's `data_version` and this connection's own count of changes, at the last poll.
    polled_at: Option<(i64, u64)>,
}

/// A row of [`Registry::list`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub key: PublicKey,
    pub enrollment: Enrollment,
    pub enrolled_at: SystemTime,
}

const SELECT_ENTRIES: &str = "
    SELECT public_key, name, role, revoked_unix_seconds IS NOT NULL, enrolled_unix_seconds
    FROM identities";

pub(super) const REVOKE: &str = "
    UPDATE identities SET revoked_unix_seconds = unixepoch()
    WHERE name = ? AND revoked_unix_seconds IS NULL";

impl Registry {
    pub(super) fn new(connection: Connection, path: &Path) -> Registry {
        Registry { connection, path: path.into(), snapshot: None, polled_at: None }
    }

    /// On a full disk this gives a snapshot, which refuses writes.
    pub(super) fn open(path: &Path) -> Result<Registry, RegistryError> {
        Registry::open_on_disk(path)?.map_or_else(|| Registry::open_snapshot(path), Ok)
    }

    /// For a connection that is kept: replaces a snapshot that is outdated or no longer needed.
    pub fn refresh(&mut self) -> Result<(), RegistryError> {
        let Some(stamp) = self.snapshot else { return Ok(()) };
        match Registry::open_on_disk(&self.path)? {
            Some(registry) => *self = registry,
            None if stamp != Stamp::of(&self.path) => *self = Registry::open_snapshot(&self.path)?,
            None => {}
        }
        Ok(())
    }

    /// Fails while the disk is full, even if a small write might still fit.
    pub fn check_room(&self) -> Result<(), RegistryError> {
        self.refuse_if_snapshot()?;
        match is_disk_full(&self.path) {
            true => Err(RegistryError::DiskFull { path: self.path.clone() }),
            false => Ok(()),
        }
    }

    /// `None` if there is no room.
    fn open_on_disk(path: &Path) -> Result<Option<Registry>, RegistryError> {
        match schema::connect(path).and_then(|opened| schema::update(opened, path)) {
            Err(error) if error.is_failed_write() => Ok(None),
            connection => Ok(Some(Registry::new(connection?, path))),
        }
    }

    fn open_snapshot(path: &Path) -> Result<Registry, RegistryError> {
        let stamp = Stamp::of(path);
        let copy = schema::update(schema::connect_to_snapshot(path, stamp)?, path)?;
        Ok(Registry { snapshot: Some(stamp), ..Registry::new(copy, path) })
    }

    fn refuse_if_snapshot(&self) -> Result<(), RegistryError> {
        self.snapshot.map_or(Ok(()), |_| Err(RegistryError::DiskFull { path: self.path.clone() }))
    }

    pub fn lookup(&self, key: &PublicKey) -> Result<Option<Enrollment>, RegistryError> {
        let sql = format!("{SELECT_ENTRIES} WHERE public_key = ?");
        Ok(self.first(&sql, [key.0], entry)?.map(|entry| entry.enrollment))
    }

    /// Every key ever enrolled, by name and then oldest first.
    pub fn list(&self) -> Result<Vec<Entry>, RegistryError> {
        self.all(&format!("{SELECT_ENTRIES} ORDER BY name, id"), entry)
    }

    /// The keys that may connect: on the first call, and then whenever the registry has changed.
    pub fn poll_active_keys(&mut self) -> Result<Option<HashSet<PublicKey>>, RegistryError> {
        self.refresh()?;
        // Read before the keys, so that a change between the two shows at the next poll.
        let version = self.first("PRAGMA data_version", [], |row| row.get(0))?;
        let now = version.map(|version| (version, self.connection.total_changes()));
        if now == self.polled_at {
            return Ok(None);
        }
        let sql = "SELECT public_key FROM identities WHERE revoked_unix_seconds IS NULL";
        let keys = self.all(sql, |row| row.get(0).map(PublicKey))?;
        self.polled_at = now;
        Ok(Some(keys.into_iter().collect()))
    }

    /// Lets the holder of `key` in. [`StateDir`](super::StateDir) makes whole credentials.
    pub fn enroll(&mut self, name: &str, role: Role, key: &PublicKey) -> Result<(), RegistryError> {
        self.enroll_if(name, role, key, || Ok(()))
    }

    /// Shuts out the key of `name`, and says whether it was still active. For the local operator
    /// use [`StateDir::revoke`](super::StateDir::revoke), which issues its successor at once.
    pub fn revoke(&mut self, name: &str) -> Result<bool, RegistryError> {
        if self.execute(REVOKE, [name])? > 0 {
            return Ok(true);
        }
        self.first("SELECT 1 FROM identities WHERE name = ?", [name], |_| Ok(false))?.ok_or_else(
            || RegistryError::NotEnrolled { name: name.into(), path: self.path.clone() },
        )
    }

    /// Commits only if `deliver`, which is called once nothing else stands in the way, succeeds.
    pub(super) fn enroll_if(
        &mut self,
        name: &str,
        role: Role,
        key: &PublicKey,
        deliver: impl FnOnce() -> Result<(), RegistryError>,
    ) -> Result<(), RegistryError> {
        check_enrollable(name)?;
        self.in_transaction(|| {
            self.insert(name, role, key)?;
            deliver()
        })
    }

    /// Makes `key` the local operator's only active key.
    pub(super) fn replace_operator(&self, key: &PublicKey) -> Result<(), RegistryError> {
        self.in_transaction(|| {
            self.execute(REVOKE, [LOCAL_OPERATOR])?;
            self.insert(LOCAL_OPERATOR, Role::Operator, key)
        })
    }

    /// Ties a new registry to `hub_key`, and says whether this one is tied to it.
    pub(super) fn bind_to(&self, hub_key: &PublicKey) -> Result<bool, RegistryError> {
        if let Some(bound) = self.first("SELECT public_key FROM hub", [], |row| row.get(0))? {
            return Ok(PublicKey(bound) == *hub_key);
        }
        self.execute("INSERT INTO hub VALUES (1, ?, ?)", (hub_key.0, DEFAULT_HUB.to_string()))?;
        Ok(true)
    }

    /// Where the hub last listened, or will by default.
    pub fn listen_address(&self) -> Result<SocketAddr, RegistryError> {
        self.first("SELECT listen FROM hub", [], |row| row.get::<_, String>(0))?
            .and_then(|text| text.parse().ok())
            .ok_or_else(|| RegistryError::LostRegistry { path: self.path.clone() })
    }

    pub(super) fn set_listen_address(&self, listen: SocketAddr) -> Result<(), RegistryError> {
        if self.listen_address().ok() != Some(listen) {
            self.execute("UPDATE hub SET listen = ?", [listen.to_string()])?;
        }
        Ok(())
    }

    pub(super) fn insert(
        &self,
        name: &str,
        role: Role,
        key: &PublicKey,
    ) -> Result<(), RegistryError> {
        if self.lookup(key)?.is_some() {
            return Err(RegistryError::KeyInUse);
        }
        let sql = "INSERT INTO identities (public_key, name, role) VALUES (?, ?, ?)
                   ON CONFLICT DO NOTHING";
        match self.execute(sql, (key.0, name, role.as_str()))? {
            0 => Err(RegistryError::AlreadyEnrolled { name: name.into() }),
            _ => Ok(()),
        }
    }

    pub(super) fn in_transaction(
        &self,
        work: impl FnOnce() -> Result<(), RegistryError>,
    ) -> Result<(), RegistryError> {
        self.refuse_if_snapshot()?;
        let failed = RegistryError::database(&self.path);
        let transaction =
            Transaction::new_unchecked(&self.connection, TransactionBehavior::Immediate)
                .map_err(failed)?;
        work()?;
        transaction.commit().map_err(failed)
    }

    pub(super) fn execute(
        &self,
        sql: &str,
        parameters: impl Params,
    ) -> Result<usize, RegistryError> {
        self.refuse_if_snapshot()?;
        self.connection.execute(sql, parameters).map_err(RegistryError::database(&self.path))
    }

    pub(super) fn first<T>(
        &self,
        sql: &str,
        parameters: impl Params,
        read: impl FnOnce(&Row) -> rusqlite::Result<T>,
    ) -> Result<Option<T>, RegistryError> {
        self.connection
            .prepare_cached(sql)
            .and_then(|mut statement| statement.query_row(parameters, read).optional())
            .map_err(RegistryError::database(&self.path))
    }

    pub(super) fn all<T>(
        &self,
        sql: &str,
        read: impl FnMut(&Row) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>, RegistryError> {
        self.connection
            .prepare_cached(sql)
            .and_then(|mut statement| statement.query_map([], read)?.collect())
            .map_err(RegistryError::database(&self.path))
    }
}

pub(super) fn check_enrollable(name: &str) -> Result<(), RegistryError> {
    check_enrolled_name(name).map_err(|cause| RegistryError::Name { name: name.into(), cause })?;
    if name == LOCAL_OPERATOR { Err(RegistryError::LocalOperator) } else { Ok(()) }
}

fn entry(row: &Row) -> rusqlite::Result<Entry> {
    Ok(Entry {
        key: PublicKey(row.get(0)?),
        enrollment: Enrollment { name: row.get(1)?, role: row.get(2)?, revoked: row.get(3)? },
        enrolled_at: SystemTime::UNIX_EPOCH + Duration::from_secs(row.get(4)?),
    })
}
