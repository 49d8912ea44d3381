//! One connection to the registry's file, or on a full disk to a copy of it in memory.

use std::path::{Path, PathBuf};
use std::sync::{PoisonError, RwLock};
use std::time::Duration;

use rusqlite::types::Type;
use rusqlite::{
    Connection, OpenFlags, OptionalExtension, Params, Row, Transaction, TransactionBehavior,
};

use super::error::{RegistryError, Result};
use super::schema;
use super::snapshot::{self, Stamp, is_disk_full};

const BUSY_TIMEOUT: Duration = Duration::from_secs(10);

/// SQLite shares a WAL index within a process, so a connection that was opened during a snapshot
/// would get the snapshot's, and stay read-only.
static OPENING: RwLock<()> = RwLock::new(());

#[derive(Debug)]
pub struct Database {
    pub connection: Connection,
    pub path: PathBuf,
    /// Set while the disk is full, and `connection` is to a copy in memory.
    snapshot: Option<Stamp>,
}

impl Database {
    /// Opens a registry that has been set up, with the latest schema. On a full disk this gives a
    /// snapshot, which refuses writes.
    pub fn open(path: &Path) -> Result<Database> {
        match Database::connect(path).and_then(Database::updated) {
            Err(error) if error.is_failed_write() => Database::connect_to_snapshot(path)?.updated(),
            opened => opened,
        }
    }

    /// Opens an existing file, and leaves its schema as it is.
    pub fn connect(path: &Path) -> Result<Database> {
        let _shared = OPENING.read().unwrap_or_else(PoisonError::into_inner);
        let failed = RegistryError::database(path);
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let connection = Connection::open_with_flags(path, flags).map_err(failed)?;
        connection.busy_timeout(BUSY_TIMEOUT).map_err(failed)?;
        // A revocation must outlive a power cut.
        connection.pragma_update(None, "synchronous", "FULL").map_err(failed)?;
        schema::check_known(&connection, path)?;
        Ok(Database { connection, path: path.into(), snapshot: None })
    }

    /// As [`connect`](Database::connect), but to a copy in memory, which needs no room on the disk.
    pub fn connect_to_snapshot(path: &Path) -> Result<Database> {
        let stamp = Stamp::of(path);
        let _alone = OPENING.write().unwrap_or_else(PoisonError::into_inner);
        let copy = snapshot::copy_to_memory(path, stamp).map_err(RegistryError::database(path))?;
        schema::check_known(&copy, path)?;
        Ok(Database { connection: copy, path: path.into(), snapshot: Some(stamp) })
    }

    /// A copy in memory with the latest schema, which leaves the file as it is.
    pub fn read_copy(path: &Path) -> Result<Database> {
        Database::connect_to_snapshot(path)?.updated()
    }

    /// Replaces a snapshot that is outdated or no longer needed, and says whether it did.
    pub fn refresh(&mut self) -> Result<bool> {
        let Some(stamp) = self.snapshot else { return Ok(false) };
        *self = match Database::connect(&self.path).and_then(Database::updated) {
            Err(error) if !error.is_failed_write() => return Err(error),
            Err(_) if stamp == Stamp::of(&self.path) => return Ok(false),
            Err(_) => Database::connect_to_snapshot(&self.path)?.updated()?,
            Ok(on_disk) => on_disk,
        };
        Ok(true)
    }

    /// Fails while the disk is full, even if a small write might still fit.
    pub fn check_room(&self) -> Result<()> {
        self.refuse_if(self.snapshot.is_some() || is_disk_full(&self.path))
    }

    pub fn in_transaction<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.refuse_if(self.snapshot.is_some())?;
        let failed = RegistryError::database(&self.path);
        let begun = Transaction::new_unchecked(&self.connection, TransactionBehavior::Immediate);
        let (transaction, outcome) = (begun.map_err(failed)?, work()?);
        transaction.commit().map(|()| outcome).map_err(failed)
    }

    /// Gives how many rows it changed.
    pub fn execute(&self, sql: &str, parameters: impl Params) -> Result<usize> {
        self.refuse_if(self.snapshot.is_some())?;
        self.connection.execute(sql, parameters).map_err(RegistryError::database(&self.path))
    }

    pub fn first<T>(
        &self,
        sql: &str,
        parameters: impl Params,
        read: impl FnOnce(&Row) -> rusqlite::Result<T>,
    ) -> Result<Option<T>> {
        self.connection
            .prepare_cached(sql)
            .and_then(|mut statement| statement.query_row(parameters, read).optional())
            .map_err(RegistryError::database(&self.path))
    }

    pub fn all<T>(&self, sql: &str, read: fn(&Row) -> rusqlite::Result<T>) -> Result<Vec<T>> {
        self.connection
            .prepare_cached(sql)
            .and_then(|mut statement| statement.query_map([], read)?.collect())
            .map_err(RegistryError::database(&self.path))
    }

    fn updated(mut self) -> Result<Database> {
        let failed = RegistryError::database(&self.path);
        if schema::version(&self.connection).map_err(failed)? == 0 {
            return Err(RegistryError::LostRegistry { path: self.path.clone() });
        }
        schema::migrate(&mut self.connection).map_err(failed)?;
        Ok(self)
    }

    fn refuse_if(&self, is_full: bool) -> Result<()> {
        if is_full { Err(RegistryError::DiskFull { path: self.path.clone() }) } else { Ok(()) }
    }
}

/// For a value that was parsed from the text in `column`.
pub fn converted<T>(
    column: usize,
    value: Result<T, impl std::error::Error + Send + Sync + 'static>,
) -> rusqlite::Result<T> {
    value.map_err(|it| rusqlite::Error::FromSqlConversionFailure(column, Type::Text, it.into()))
}
