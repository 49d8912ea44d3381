//! Reading the registry on a full disk. SQLite needs room for its WAL index even to read, so the
//! registry is copied to memory by a connection that does without one.

use std::path::Path;
use std::time::{Duration, SystemTime};

use rusqlite::backup::Backup;
use rusqlite::{Connection, OpenFlags};

/// Differs once a registry has been written to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    modified: Option<SystemTime>,
    wal_bytes: u64,
}

impl Stamp {
    pub fn of(path: &Path) -> Stamp {
        Stamp {
            modified: path.metadata().and_then(|file| file.modified()).ok(),
            wal_bytes: path.with_extension("db-wal").metadata().map_or(0, |file| file.len()),
        }
    }
}

/// `path` is absolute. Call [`Stamp::of`] first, so that a write during the copy is noticed later.
pub fn copy_to_memory(path: &Path, stamp: Stamp) -> rusqlite::Result<Connection> {
    let bytes = path.as_os_str().as_encoded_bytes().iter();
    let escaped: String = bytes.map(|byte| format!("%{byte:02x}")).collect();
    // With no WAL to read, not even an empty file has to be made.
    let how = if stamp.wal_bytes == 0 { "immutable" } else { "readonly_shm" };
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI;
    let source = Connection::open_with_flags(format!("file:{escaped}?{how}=1"), flags)?;
    let mut copy = Connection::open_in_memory()?;
    let pause = Duration::from_millis(10);
    Backup::new(&source, &mut copy)?.run_to_completion(i32::MAX, pause, None)?;
    Ok(copy)
}

/// Whether the file system of `path` has no block or no inode left.
pub fn is_disk_full(path: &Path) -> bool {
    rustix::fs::statvfs(path).is_ok_and(|disk| {
        (disk.f_blocks > 0 && disk.f_bavail == 0) || (disk.f_files > 0 && disk.f_favail == 0)
    })
}
