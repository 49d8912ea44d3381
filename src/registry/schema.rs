//! The registry's tables, and the steps from each version of them to the next.

use std::path::Path;

use rusqlite::{Connection, TransactionBehavior};

use super::error::{RegistryError, Result};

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
    "
    CREATE TABLE commanders (
        id INTEGER PRIMARY KEY,
        name TEXT NOT NULL UNIQUE,
        instances TEXT NOT NULL
    ) STRICT;
    CREATE TABLE known_hubs (node_id INTEGER PRIMARY KEY, is_member INTEGER NOT NULL) STRICT;
",
    "
    ALTER TABLE identities ADD COLUMN limits TEXT;
    ALTER TABLE identities ADD COLUMN limit_changes INTEGER NOT NULL DEFAULT 0;
    ",
    "
    CREATE TABLE successors (
        public_key BLOB PRIMARY KEY CHECK (length(public_key) = 32),
        predecessor BLOB NOT NULL CHECK (length(predecessor) = 32),
        unix_seconds INTEGER NOT NULL DEFAULT (unixepoch())
    ) STRICT;
    CREATE INDEX successors_by_age ON successors (unix_seconds);
    ",
    "
    ALTER TABLE identities ADD COLUMN is_shut_out INTEGER NOT NULL DEFAULT 0;
    CREATE INDEX successors_by_predecessor ON successors (predecessor);
    ",
];

pub fn migrate(connection: &mut Connection) -> rusqlite::Result<()> {
    connection.pragma_update(None, "journal_mode", "WAL")?;
    while (version(connection)? as usize) < MIGRATIONS.len() {
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        // Another connection may have got there first.
        let version = version(&transaction)?;
        if let Some(migration) = MIGRATIONS.get(version as usize) {
            transaction.execute_batch(migration)?;
            transaction.pragma_update(None, "user_version", version + 1)?;
        }
        transaction.commit()?;
    }
    Ok(())
}

pub fn version(connection: &Connection) -> rusqlite::Result<u32> {
    connection.pragma_query_value(None, "user_version", |row| row.get(0))
}

pub fn check_known(connection: &Connection, path: &Path) -> Result<()> {
    let found = version(connection).map_err(RegistryError::database(path))?;
    let known = MIGRATIONS.len() as u32;
    if found > known {
        return Err(RegistryError::NewerSchema { path: path.into(), found, known });
    }
    Ok(())
}
