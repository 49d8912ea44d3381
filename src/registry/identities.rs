//! Enrolled identities. Only public keys are kept, so a copy of this table lets no one in.

use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use rusqlite::Row;
use serde::{Deserialize, Serialize};

use super::database::{Database, converted};
use super::error::{RegistryError, Result};
use super::limits::{Limits, check_terms};
use crate::identity::{
    DEFAULT_HUB, Enrollment, LOCAL_OPERATOR, PublicKey, Role, check_enrolled_name,
};

/// One connection to the registry, from [`StateDir::registry`](super::StateDir::registry).
#[derive(Debug)]
pub struct Registry {
    pub(super) database: Database,
    /// SQLite's `data_version` and this connection's own count of changes, at the last poll.
    polled_at: Option<(i64, u64)>,
}

/// A row of [`Registry::list`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub key: PublicKey,
    pub enrollment: Enrollment,
    pub enrolled_at: SystemTime,
    pub revoked_at: Option<SystemTime>,
    pub(super) limits: Option<Limits>,
}

/// An identity as the hubs of a federation share it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SharedIdentity {
    pub key: PublicKey,
    pub name: String,
    pub role: Role,
    pub revoked: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limits: Option<Limits>,
}

const SELECT_ENTRIES: &str = "
    SELECT public_key, name, role, revoked_unix_seconds, enrolled_unix_seconds, limits
    FROM identities";

const REVOKE: &str = "
    UPDATE identities SET revoked_unix_seconds = unixepoch()
    WHERE name = ? AND revoked_unix_seconds IS NULL";

/// An operator's revocation, which also ends any key that the holder has made on another hub.
const SHUT_OUT: &str = "
    UPDATE identities SET revoked_unix_seconds = unixepoch(), is_shut_out = 1
    WHERE name = ? AND revoked_unix_seconds IS NULL";

impl Entry {
    /// When its scope or expiry was last changed, if it has been.
    pub fn limited_at(&self) -> Option<SystemTime> {
        let version = self.limits.as_ref()?.version;
        (version > 0).then(|| SystemTime::UNIX_EPOCH + Duration::from_millis(version))
    }
}

impl Registry {
    pub(super) fn new(database: Database) -> Registry {
        Registry { database, polled_at: None }
    }

    /// For a connection that is kept: replaces a snapshot that is outdated or no longer needed.
    pub fn refresh(&mut self) -> Result<()> {
        if self.database.refresh()? {
            self.polled_at = None;
        }
        Ok(())
    }

    /// Fails while the disk is full, even if a small write might still fit.
    pub fn check_room(&self) -> Result<()> {
        self.database.check_room()
    }

    pub fn lookup(&self, key: &PublicKey) -> Result<Option<Enrollment>> {
        let sql = format!("{SELECT_ENTRIES} WHERE public_key = ?");
        Ok(self.database.first(&sql, [key.0], entry)?.map(|entry| entry.enrollment))
    }

    /// Every key ever enrolled, by name and then oldest first.
    pub fn list(&self) -> Result<Vec<Entry>> {
        self.database.all(&format!("{SELECT_ENTRIES} ORDER BY name, id"), entry)
    }

    /// The keys that are not revoked, by name.
    pub fn active(&self) -> Result<Vec<Entry>> {
        let sql = format!("{SELECT_ENTRIES} WHERE revoked_unix_seconds IS NULL ORDER BY name");
        self.database.all(&sql, entry)
    }

    /// True on the first call, and then once after each change. Call it before reading, so that a
    /// change between the two shows at the next call.
    pub fn has_changed(&mut self) -> Result<bool> {
        self.refresh()?;
        let version = self.database.first("PRAGMA data_version", [], |row| row.get(0))?;
        let now = version.map(|version| (version, self.database.connection.total_changes()));
        Ok(std::mem::replace(&mut self.polled_at, now) != now)
    }

    /// The robots' names and patterns that may connect.
    pub fn robots(&self) -> Result<Vec<String>> {
        let active = self.active()?.into_iter().map(|entry| entry.enrollment);
        Ok(active.filter(|it| it.role == Role::Robot).map(|robot| robot.name).collect())
    }

    /// Lets the holder of `key` in. [`StateDir`](super::StateDir) makes whole credentials.
    pub fn enroll(&self, client: &Enrollment, key: &PublicKey) -> Result<()> {
        check_enrollable(&client.name)?;
        self.database.in_transaction(|| self.insert(client, key))
    }

    /// Shuts out the key of `name`, and says whether it was still active. For the local operator
    /// use [`StateDir::revoke`](super::StateDir::revoke), which issues its successor at once.
    pub fn revoke(&mut self, name: &str) -> Result<bool> {
        if self.database.execute(SHUT_OUT, [name])? > 0 {
            return Ok(true);
        }
        let path = self.database.path.clone();
        let unknown = RegistryError::NotEnrolled { name: name.into(), path };
        self.latest(name)?.map(|_| false).ok_or(unknown)
    }

    /// Where the hub last listened, or will by default.
    pub fn listen_address(&self) -> Result<SocketAddr> {
        (self.database.first("SELECT listen FROM hub", [], |row| row.get::<_, String>(0))?)
            .and_then(|text| text.parse().ok())
            .ok_or_else(|| RegistryError::LostRegistry { path: self.database.path.clone() })
    }

    /// Grows with every change to what the hubs of a federation share: keys, their limits,
    /// revocations and holds.
    pub fn shared_size(&self) -> Result<u64> {
        let sql = "SELECT (SELECT count(*) + count(revoked_unix_seconds) FROM identities)
                        + (SELECT coalesce(sum(limit_changes), 0) FROM identities)
                        + (SELECT count(*) FROM successors)
                        + (SELECT count(*) + count(nullif(released, 0)) FROM hold_placings)";
        Ok(self.database.first(sql, [], |row| row.get(0))?.unwrap_or(0))
    }

    /// Each hub issues its own local operator's key, so only the revocation of one is shared.
    pub fn shared_identities(&self) -> Result<Vec<SharedIdentity>> {
        let shared = self.list()?.into_iter().map(|Entry { key, enrollment, limits, .. }| {
            let Enrollment { name, role, revoked, .. } = enrollment;
            SharedIdentity { key, name, role, revoked, limits }
        });
        Ok(shared.filter(|it| it.revoked || it.name != LOCAL_OPERATOR).collect())
    }

    /// The active key of a name, or else its last.
    pub(super) fn latest(&self, name: &str) -> Result<Option<Entry>> {
        let order = "ORDER BY revoked_unix_seconds IS NULL DESC, id DESC";
        self.database.first(&format!("{SELECT_ENTRIES} WHERE name = ? {order}"), [name], entry)
    }

    /// Makes this key the only active one of its name.
    pub fn replace_key(&self, client: &Enrollment, key: &PublicKey) -> Result<()> {
        self.database.in_transaction(|| {
            self.database.execute(SHUT_OUT, [&client.name])?;
            self.insert(client, key)
        })
    }

    /// Needs a transaction.
    pub(super) fn put_in_place(&self, client: &Enrollment, key: &PublicKey) -> Result<()> {
        self.database.execute(REVOKE, [&client.name])?;
        self.insert(client, key)
    }

    /// For a key that was made elsewhere.
    pub fn check_new_key(&self, key: &PublicKey) -> Result<()> {
        if !key.is_sound() || self.hub_key()? == Some(*key) {
            return Err(RegistryError::UnsoundKey);
        }
        self.lookup(key)?.map_or(Ok(()), |_| Err(RegistryError::KeyInUse))
    }

    pub(super) fn hub_key(&self) -> Result<Option<PublicKey>> {
        self.database.first("SELECT public_key FROM hub", [], |row| row.get(0).map(PublicKey))
    }

    /// Needs a transaction.
    pub(super) fn insert(&self, client: &Enrollment, key: &PublicKey) -> Result<()> {
        let Enrollment { name, role, terms, .. } = client;
        check_terms(name, *role, terms)?;
        if self.lookup(key)?.is_some() {
            return Err(RegistryError::KeyInUse);
        }
        let sql = "INSERT INTO identities (public_key, name, role, limits) VALUES (?, ?, ?, ?)
                   ON CONFLICT DO NOTHING";
        match self.database.execute(
            sql,
            (key.0, name, role.as_str(), Limits::of_new_key(terms).as_ref().map(Limits::to_text)),
        )? {
            0 => Err(RegistryError::AlreadyEnrolled { name: name.into() }),
            _ => Ok(()),
        }
    }

    /// Merging is idempotent, and never undoes a revocation. Gives the names that had two keys.
    pub(super) fn merge(
        &self,
        identities: &[SharedIdentity],
        revision: impl Fn(&PublicKey) -> Option<u64>,
    ) -> Result<Vec<String>> {
        let holder =
            "SELECT public_key FROM identities WHERE name = ? AND revoked_unix_seconds IS NULL";
        let merge = "INSERT INTO identities (public_key, name, role, revoked_unix_seconds)
                     VALUES (?1, ?2, ?3, iif(?4, unixepoch(), NULL))
                     ON CONFLICT (public_key) DO UPDATE SET revoked_unix_seconds = unixepoch()
                     WHERE ?4 AND revoked_unix_seconds IS NULL";
        let merge = |it: &SharedIdentity, revoked: bool| {
            self.database.execute(merge, (it.key.0, &it.name, it.role.as_str(), revoked)).map(drop)
        };
        self.database.in_transaction(|| {
            identities.iter().filter(|it| it.revoked).try_for_each(|it| merge(it, true))?;
            let mut clashes = Vec::new();
            for identity @ SharedIdentity { key, name, .. } in identities {
                if self.lookup(key)?.is_some() {
                    continue;
                }
                let rival = self.database.first(holder, [name], |row| row.get(0).map(PublicKey))?;
                let is_later =
                    rival.and_then(|it| revision(&it)).is_some_and(|at| Some(at) < revision(key));
                if rival.is_some() && !is_later {
                    self.database.execute(REVOKE, [name])?;
                }
                clashes.extend(rival.map(|_| name.clone()));
                merge(identity, is_later)?;
            }
            for SharedIdentity { key, limits, .. } in identities {
                limits.iter().try_for_each(|limits| self.merge_limits(key, limits))?;
            }
            self.pass_on_to_successors().map(|()| clashes)
        })
    }

    /// Ties a new registry to `hub_key`, and says whether this one is tied to it.
    pub(super) fn bind_to(&self, hub_key: &PublicKey) -> Result<bool> {
        let database = &self.database;
        if let Some(bound) = self.hub_key()? {
            return Ok(bound == *hub_key);
        }
        database
            .execute("INSERT INTO hub VALUES (1, ?, ?)", (hub_key.0, DEFAULT_HUB.to_string()))?;
        Ok(true)
    }

    pub(super) fn set_listen_address(&self, listen: SocketAddr) -> Result<()> {
        if self.listen_address().ok() != Some(listen) {
            self.database.execute("UPDATE hub SET listen = ?", [listen.to_string()])?;
        }
        Ok(())
    }
}

pub(super) fn check_enrollable(name: &str) -> Result<()> {
    check_enrolled_name(name).map_err(|cause| RegistryError::Name { name: name.into(), cause })?;
    if name == LOCAL_OPERATOR { Err(RegistryError::LocalOperator) } else { Ok(()) }
}

fn entry(row: &Row) -> rusqlite::Result<Entry> {
    let role = converted(2, row.get_ref(2)?.as_str()?.parse())?;
    let limits: Option<Limits> = row.get(5)?;
    let time = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
    let revoked_at = row.get::<_, Option<u64>>(3)?.map(time);
    let terms = limits.as_ref().map(|it| it.terms.clone()).unwrap_or_default();
    let expired = terms.has_expired(SystemTime::now());
    Ok(Entry {
        key: PublicKey(row.get(0)?),
        enrollment: Enrollment {
            name: row.get(1)?,
            role,
            revoked: revoked_at.is_some(),
            expired,
            terms,
        },
        limits,
        enrolled_at: time(row.get(4)?),
        revoked_at,
    })
}
