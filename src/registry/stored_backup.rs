//! The store within a backup: a copy of each of its tables, beside the registry's.

use std::path::Path;

use rusqlite::{Connection, Result};

use crate::store::file::{self, BACKED_UP};

/// Adds the store at `from` to a backup, as it is at one moment, unless it is empty.
pub fn add(backup: &Path, from: &Path) -> Result<()> {
    if from.metadata().map_or(true, |file| file.len() == 0) {
        return Ok(());
    }
    let backup = Connection::open(backup)?;
    backup.execute_batch("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")?;
    attach(&backup, from)?;
    backup.execute_batch("BEGIN")?;
    let has_rows = |table| format!("EXISTS (SELECT 1 FROM other.{table})");
    let query = format!("SELECT {}", BACKED_UP.map(has_rows).join(" OR "));
    if backup.query_row(&query, [], |row| row.get(0))? {
        for table in BACKED_UP {
            let copy = format!("CREATE TABLE stored_{table} AS SELECT * FROM other.{table}");
            backup.execute_batch(&copy)?;
        }
    }
    backup.execute_batch("COMMIT")
}

/// Moves the store out of a backup, into the empty file `to`. False if the backup has none.
pub fn take_out(backup: &Path, to: &Path) -> Result<bool> {
    let (path, backup) = (backup, Connection::open(backup)?);
    if !backup.table_exists(None, "stored_runs")? {
        return Ok(false);
    }
    let store = Connection::open(to)?;
    file::prepare(&store)?;
    // The write-ahead log would hold it all a second time. The hub turns that back on.
    store.execute_batch("PRAGMA journal_mode = OFF")?;
    attach(&store, path)?;
    for table in BACKED_UP {
        store.execute_batch(&format!("INSERT INTO {table} SELECT * FROM other.stored_{table}"))?;
    }
    store.close().map_err(|(_, error)| error)?;
    backup.execute_batch("PRAGMA journal_mode = OFF")?;
    for table in BACKED_UP {
        backup.execute_batch(&format!("DROP TABLE stored_{table}"))?;
    }
    backup.execute_batch("VACUUM").map(|()| true)
}

fn attach(connection: &Connection, path: &Path) -> Result<()> {
    let path = path.as_os_str().as_encoded_bytes();
    connection.execute("ATTACH CAST(? AS TEXT) AS other", [path]).map(drop)
}
