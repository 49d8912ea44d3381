//! The store's SQLite file: its tables, and the helpers that the other parts query it with.

use rusqlite::types::Type;
use rusqlite::{Connection, Params, Result, Row, ffi};
use serde::de::DeserializeOwned;

pub const FILE: &str = "stored.db";
pub(super) const PAGE_BYTES: u64 = 16384;
const VERSION: u32 = 1;

/// `synchronous = FULL` is what makes a commit wait for the disk.
const PRAGMAS: &str = "
    PRAGMA page_size = 16384;
    PRAGMA auto_vacuum = INCREMENTAL;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    PRAGMA journal_size_limit = 67108864;
    PRAGMA cache_size = -8192;";

/// Times are Unix microseconds. A run's position is that of its last message, and its offset is how
/// many bytes came before it. A silence says that a flow has nothing between two positions.
const TABLES: &str = "
    BEGIN;
    CREATE TABLE marks (name TEXT PRIMARY KEY, json TEXT NOT NULL) STRICT;
    CREATE TABLE flows (id INTEGER PRIMARY KEY, messages INTEGER, bytes INTEGER, position INTEGER,
        time INTEGER, deleted INTEGER) STRICT;
    CREATE TABLE descriptions (id INTEGER PRIMARY KEY, json TEXT NOT NULL) STRICT;
    CREATE TABLE runs (position INTEGER PRIMARY KEY, flow INTEGER, count INTEGER, time INTEGER,
        offset INTEGER, bytes BLOB) STRICT;
    CREATE TABLE silences (flow INTEGER, position INTEGER, previous INTEGER,
        PRIMARY KEY (flow, position)) STRICT, WITHOUT ROWID;
    CREATE TABLE streams (name TEXT, id INTEGER, time INTEGER, ranges TEXT,
        PRIMARY KEY (name, id)) STRICT, WITHOUT ROWID;
    CREATE TABLE subscriptions (id INTEGER PRIMARY KEY, owner TEXT, name TEXT, pattern TEXT,
        position INTEGER, token INTEGER, time INTEGER, claimed INTEGER) STRICT;
    CREATE TABLE missed (subscription INTEGER, position INTEGER, first INTEGER, count INTEGER,
        flow TEXT, PRIMARY KEY (subscription, position)) STRICT, WITHOUT ROWID;
    CREATE INDEX missed_by_flow ON missed (subscription, flow, position);
    CREATE TABLE spool (number INTEGER PRIMARY KEY, entry BLOB NOT NULL) STRICT;
    CREATE TABLE latched (name TEXT PRIMARY KEY, time INTEGER, value BLOB NOT NULL) STRICT;
    PRAGMA user_version = 1;
    COMMIT;";

/// What a backup holds. The spool is left out, as it belongs to one hub of a federation.
pub const BACKED_UP: [&str; 9] = [
    "marks",
    "flows",
    "descriptions",
    "runs",
    "silences",
    "streams",
    "subscriptions",
    "missed",
    "latched",
];

/// Makes the tables in a database that has none.
pub fn prepare(sql: &Connection) -> Result<()> {
    sql.set_prepared_statement_cache_capacity(64);
    sql.execute_batch(PRAGMAS)?;
    match sql.pragma_query_value(None, "user_version", |row| row.get(0))? {
        0 => sql.execute_batch(TABLES),
        VERSION => Ok(()),
        _ => Err(rusqlite::Error::SqliteFailure(
            ffi::Error::new(ffi::SQLITE_MISMATCH),
            Some("it was made by a newer flowhub".into()),
        )),
    }
}

pub(super) fn run(sql: &Connection, statement: &str, values: impl Params) -> Result<usize> {
    sql.prepare_cached(statement)?.execute(values)
}

pub(super) fn all<T>(
    sql: &Connection,
    query: &str,
    values: impl Params,
    read: impl FnMut(&Row) -> Result<T>,
) -> Result<Vec<T>> {
    sql.prepare_cached(query)?.query_map(values, read)?.collect()
}

pub(super) fn first<T>(
    sql: &Connection,
    query: &str,
    values: impl Params,
    read: impl FnMut(&Row) -> Result<T>,
) -> Result<Option<T>> {
    sql.prepare_cached(query)?.query_map(values, read)?.next().transpose()
}

pub(super) fn from_json<T: DeserializeOwned>(row: &Row, column: usize) -> Result<T> {
    serde_json::from_str(row.get_ref(column)?.as_str()?).map_err(|error| damaged(column, error))
}

pub(super) fn damaged(
    column: usize,
    why: impl Into<Box<dyn std::error::Error + Send + Sync>>,
) -> rusqlite::Error {
    rusqlite::Error::FromSqlConversionFailure(column, Type::Text, why.into())
}

/// A part's few figures, which are saved together under its name.
pub(super) fn load_marks<T: DeserializeOwned + Default>(sql: &Connection, name: &str) -> Result<T> {
    let found = first(sql, "SELECT json FROM marks WHERE name = ?", [name], |it| from_json(it, 0));
    found.map(Option::unwrap_or_default)
}

pub(super) fn save_marks(
    sql: &Connection,
    name: &str,
    marks: &impl serde::Serialize,
) -> Result<()> {
    let json = serde_json::to_string(marks).expect("they are numbers");
    run(sql, "INSERT INTO marks VALUES (?1, ?2) ON CONFLICT DO UPDATE SET json = ?2", (name, json))
        .map(drop)
}
