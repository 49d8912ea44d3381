//! The registry's tables, and how a connection to them is set up.

use std::path::Path;
use std::time::Duration;

use rusqlite::types::{FromSql, FromSqlError, FromSqlResult, ValueRef};
use rusqlite::{Connection, OpenFlags, TransactionBehavior};

use super::RegistryError;
use crate::identity::Role;

/// `user_version` counts how many have been applied. Append; never edit a released one.
const MIGRATIONS: &[&str] = &[
    "
    CREATE TABLE hub (
        id INTEGER PRIMARY KEY CHECK (id = 1),
        public_key BLOB NOT NULL,
        listen TEXT NOT NULL
    ) STRICT;
    CREATE TABLE identities (
        id INTEGER PRIMARY KEY,
        public_key BLOB NOT NULL UNIQUE CHECK (length(public_key) = 32),
        name TEXT NOT NULL,
        role TEXT NOT NULL,
        enrolled_unix_seconds INTEGER NOT NULL DEFAULT (unixepoch()),
        revoked_unix_seconds INTEGER
    ) STRICT;
    CREATE UNIQUE INDEX active_names ON identities (name) WHERE revoked_unix_seconds IS NULL;
",
    "
    CREATE TABLE r2r_node (
        id INTEGER PRIMARY KEY CHECK (id = 1),
        node_id INTEGER,
        revision INTEGER NOT NULL
    ) STRICT;
    INSERT INTO r2r_node VALUES (1, NULL, 0);
    CREATE TABLE r2r_units (
        serial TEXT PRIMARY KEY CHECK (length(serial) = 22),
        secret BLOB CHECK (length(secret) = 32),
        number INTEGER UNIQUE CHECK (number BETWEEN 1 AND 16383),
        permission TEXT NOT NULL,
        allow_plain INTEGER NOT NULL,
        description TEXT NOT NULL DEFAULT '{}'
    ) STRICT;
    CREATE TABLE r2r_functions (
        serial TEXT NOT NULL REFERENCES r2r_units,
        function TEXT NOT NULL,
        PRIMARY KEY (serial, function)
    ) STRICT, WITHOUT ROWID;
    CREATE TABLE r2r_alarms (
        id INTEGER PRIMARY KEY,
        serial TEXT NOT NULL,
        unit_id INTEGER NOT NULL,
        unix_micros INTEGER NOT NULL,
        counter INTEGER,
        text TEXT NOT NULL
    ) STRICT;
    CREATE INDEX r2r_alarms_by_unit ON r2r_alarms (serial, id);
",
    "
    CREATE TABLE holds (
        pattern TEXT PRIMARY KEY,
        held_by TEXT NOT NULL,
        unix_seconds INTEGER NOT NULL
    ) STRICT;
",
    "
    CREATE TABLE hold_placings (
        token TEXT PRIMARY KEY,
        pattern TEXT NOT NULL,
        held_by TEXT NOT NULL,
        unix_seconds INTEGER NOT NULL,
        released INTEGER NOT NULL
    ) STRICT;
    CREATE INDEX hold_placings_by_pattern ON hold_placings (pattern);
    INSERT INTO hold_placings SELECT hex(randomblob(16)), *, 0 FROM holds;
    CREATE TABLE restored_units (secret BLOB PRIMARY KEY) STRICT, WITHOUT ROWID;
",
];

const BUSY_TIMEOUT: Duration = Duration::from_secs(10);

/// Opens an existing file, and gives the version of its schema.
pub(super) fn connect(path: &Path) -> Result<(Connection, u32), RegistryError> {
    let failed = RegistryError::database(path);
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = Connection::open_with_flags(path, flags).map_err(failed)?;
    connection.busy_timeout(BUSY_TIMEOUT).map_err(failed)?;
    // A revocation must outlive a power cut.
    connection.pragma_update(None, "synchronous", "FULL").map_err(failed)?;
    let found = connection.pragma_query_value(None, "user_version", |row| row.get(0));
    let (found, known) = (found.map_err(failed)?, MIGRATIONS.len() as u32);
    if found > known {
        return Err(RegistryError::NewerSchema { path: path.into(), found, known });
    }
    Ok((connection, found))
}

/// The caller holds the state directory's setup lock, so `version` is still true.
pub(super) fn migrate(connection: &mut Connection, version: u32) -> rusqlite::Result<()> {
    connection.pragma_update(None, "journal_mode", "WAL")?;
    for (migration, reached) in MIGRATIONS.iter().zip(1..).skip(version as usize) {
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        transaction.execute_batch(migration)?;
        transaction.pragma_update(None, "user_version", reached)?;
        transaction.commit()?;
    }
    Ok(())
}

impl FromSql for Role {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Role> {
        value.as_str()?.parse().map_err(|error| FromSqlError::Other(Box::new(error)))
    }
}
