//! A backup is one SQLite file: a snapshot of the registry, with the directory's other files in
//! a table of their own, a copy of the store's tables, and a checksum at its end.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use rusqlite::Connection;
use tempfile::NamedTempFile;

use super::database::Database;
use super::error::{RegistryError, Result};
use super::state_dir::{
    KEY_FILE, REGISTRY_FILE, create_file, give_to_owner, lock_for_setup, make_directory,
};
use super::{Registry, StateDir, checksum, stored_backup};
use crate::identity::{LOCAL_CREDENTIAL_FILE, SecretKey, private_file};
use crate::store::file::FILE as STORE_FILE;

/// Besides the registry. Only the first is required.
pub(super) const FILES: [&str; 3] = [KEY_FILE, LOCAL_CREDENTIAL_FILE, "http.token"];

#[derive(Debug, thiserror::Error)]
pub enum BackupError {
    #[error("{0:?} already exists; choose another file, or remove it first")]
    Exists(PathBuf),
    #[error("cannot write {0:?}: {1}; use an existing, writable directory with free space")]
    Write(PathBuf, String),
    #[error("cannot read {0:?}: {1}; give a file from `flowhub backup`")]
    Read(PathBuf, io::Error),
    #[error("{0:?} is damaged, cut short, or not from `flowhub backup`; use another backup")]
    Damaged(PathBuf),
    #[error("{0:?} was made by a newer flowhub; restore it with that version")]
    Newer(PathBuf),
    #[error("{0:?} is not empty; give --replace, or restore to another --state-dir")]
    NotEmpty(PathBuf),
    #[error("cannot copy the stored messages: {0}; make room, or give --without-stored")]
    Stored(rusqlite::Error),
    #[error(transparent)]
    Registry(#[from] RegistryError),
}

/// Writes a new private file, whole or not at all. It changes nothing in the directory, not even
/// its schema, so a newer flowhub can back up an older hub before an upgrade.
pub fn back_up(directory: &Path, out: &Path) -> Result<(), BackupError> {
    write_backup(directory, out, true)
}

pub fn back_up_without_stored(directory: &Path, out: &Path) -> Result<(), BackupError> {
    write_backup(directory, out, false)
}

fn write_backup(directory: &Path, out: &Path, with_stored: bool) -> Result<(), BackupError> {
    let directory = std::path::absolute(directory).map_err(RegistryError::io(directory))?;
    let registry_path = directory.join(REGISTRY_FILE);
    if !registry_path.try_exists().map_err(RegistryError::io(&directory))? {
        return Err(RegistryError::NoState { path: directory }.into());
    }
    let failed = |cause: &dyn std::fmt::Display| BackupError::Write(out.into(), cause.to_string());
    let parent = std::path::absolute(out).map_err(|cause| failed(&cause))?;
    let parent = parent.parent().unwrap_or(&parent);
    let staged = NamedTempFile::new_in(parent).map_err(|cause| failed(&cause.kind()))?;

    // The lock keeps the local credential in step with its key in the snapshot.
    let setup = lock_for_setup(&directory)?;
    let files = read_files(&directory)?;
    let source = match Database::connect(&registry_path) {
        Err(error) if error.is_failed_write() => Database::connect_to_snapshot(&registry_path)?,
        opened => opened?,
    };
    snapshot(&source.connection, staged.path(), &files).map_err(|cause| {
        match RegistryError::database(&registry_path)(cause) {
            RegistryError::Database { cause, .. } => failed(&cause),
            RegistryError::DiskFull { .. } => failed(&ErrorKind::StorageFull),
            other => other.into(),
        }
    })?;
    drop(setup);
    if unpack(staged.path(), false).is_err() {
        return Err(RegistryError::LostKey { path: directory.join(KEY_FILE) }.into());
    }
    if with_stored {
        stored_backup::add(staged.path(), &directory.join(STORE_FILE))
            .map_err(BackupError::Stored)?;
    }

    checksum::append(staged.as_file()).map_err(|cause| failed(&cause))?;
    staged.as_file().sync_all().map_err(|cause| failed(&cause))?;
    staged.persist_noclobber(out).map_err(|failure| match failure.error.kind() {
        ErrorKind::AlreadyExists => BackupError::Exists(out.into()),
        _ => failed(&failure.error),
    })?;
    File::open(parent).and_then(|parent| parent.sync_all()).map_err(|cause| failed(&cause))
}

/// Fills a directory that is empty or absent. A bad backup leaves it empty.
pub fn restore(backup: &Path, directory: &Path) -> Result<StateDir, BackupError> {
    let unreadable = |cause| BackupError::Read(backup.into(), cause);
    let mut source = File::open(backup).map_err(unreadable)?;
    if source.metadata().map_err(unreadable)?.is_dir() {
        return Err(unreadable(ErrorKind::IsADirectory.into()));
    }
    let directory = std::path::absolute(directory).map_err(RegistryError::io(directory))?;
    let failed = RegistryError::io(&directory);
    make_directory(&directory).map_err(&failed)?;
    let setup = lock_for_setup(&directory)?;
    // A volume of its own comes with that one entry.
    let mut entries = fs::read_dir(&directory).map_err(&failed)?.flatten();
    if entries.any(|entry| entry.file_name() != "lost+found") {
        return Err(BackupError::NotEmpty(directory.clone()));
    }

    // It may be a pipe or a device, so only its header can say where it must end.
    let mut header = Vec::new();
    (&mut source).take(32).read_to_end(&mut header).map_err(unreadable)?;
    let limit = declared_bytes(&header).ok_or_else(|| BackupError::Damaged(backup.into()))?;
    let mut staged = NamedTempFile::new_in(&directory).map_err(&failed)?;
    let mut whole = header.as_slice().chain(source).take(limit + 1);
    let length = io::copy(&mut whole, staged.as_file_mut()).map_err(&failed)?;
    if length > limit || !checksum::strip(staged.as_file()).map_err(&failed)? {
        return Err(BackupError::Damaged(backup.into()));
    }
    let files = unpack(staged.path(), true).map_err(|error| match error {
        RegistryError::NewerSchema { .. } => BackupError::Newer(backup.into()),
        _ => BackupError::Damaged(backup.into()),
    })?;
    let (store, store_path) =
        (NamedTempFile::new_in(&directory).map_err(&failed)?, directory.join(STORE_FILE));
    if stored_backup::take_out(staged.path(), store.path())
        .map_err(RegistryError::database(&store_path))?
    {
        store.as_file().sync_all().map_err(&failed)?;
        store.persist_noclobber(&store_path).map_err(|failure| failed(failure.error))?;
        give_to_owner(&directory, &store_path)?;
    }
    staged.as_file().sync_all().map_err(&failed)?;

    // With the key first, an interruption would look like a new hub with no one enrolled.
    let registry_path = directory.join(REGISTRY_FILE);
    staged.persist_noclobber(&registry_path).map_err(|failure| failed(failure.error))?;
    give_to_owner(&directory, &registry_path)?;
    files.iter().try_for_each(|(name, text)| create_file(&directory, name, text))?;
    drop(setup);
    let state = StateDir::open(&directory)?;
    state.registry()?.units().mark_restored()?;
    Ok(state)
}

/// The length of a backup that starts so, from the page size and count in SQLite's header.
fn declared_bytes(header: &[u8]) -> Option<u64> {
    let fields: &[u8; 16] = header.strip_prefix(b"SQLite format 3\0")?.first_chunk()?;
    let page_bytes = match u16::from_be_bytes(*fields.first_chunk()?) {
        1 => 65_536,
        bytes => u64::from(bytes),
    };
    let pages = u64::from(u32::from_be_bytes(*fields.last_chunk()?));
    Some(page_bytes * pages + checksum::TRAILER_BYTES as u64)
}

type Files = Vec<(&'static str, String)>;

fn read_files(directory: &Path) -> Result<Files> {
    let read = |name: &'static str| match private_file::read(&directory.join(name)) {
        Ok(text) => Some(Ok((name, text))),
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        Err(cause) => Some(Err(RegistryError::Io { path: directory.join(name), cause })),
    };
    FILES.into_iter().filter_map(read).collect()
}

/// `VACUUM INTO` reads in one transaction, and holds up no writer.
fn snapshot(source: &Connection, to: &Path, files: &Files) -> rusqlite::Result<()> {
    source.execute("VACUUM INTO CAST(? AS TEXT)", [to.as_os_str().as_encoded_bytes()])?;
    let copy = Connection::open(to)?;
    copy.execute_batch("CREATE TABLE backup_files (name TEXT PRIMARY KEY, contents TEXT) STRICT")?;
    let add = |(name, text): &(&str, String)| {
        copy.execute("INSERT INTO backup_files VALUES (?, ?)", (name, text)).map(drop)
    };
    files.iter().try_for_each(add)
}

/// Checks a backup and gives its files. With `strip`, a plain registry is left.
fn unpack(path: &Path, strip: bool) -> Result<Files> {
    let registry = Registry::new(Database::connect(path)?);
    let database = &registry.database;
    let verdict = database.first("PRAGMA integrity_check", [], |row| row.get::<_, String>(0))?;
    let mut files = Files::new();
    for name in FILES {
        let sql = "SELECT contents FROM backup_files WHERE name = ?";
        files.extend(database.first(sql, [name], |row| Ok((name, row.get(0)?)))?);
    }
    let key = files.iter().find(|file| file.0 == KEY_FILE);
    let key = key.and_then(|(_, text)| text.parse::<SecretKey>().ok());
    match key {
        Some(key) if verdict.as_deref() == Some("ok") && registry.bind_to(&key.public())? => {}
        _ => return Err(RegistryError::LostRegistry { path: path.into() }),
    }
    if strip {
        database.first("PRAGMA secure_delete = ON", [], |_| Ok(()))?;
        database.execute("DROP TABLE backup_files", [])?;
    }
    Ok(files)
}
