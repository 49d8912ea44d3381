//! Each message is one line, with the cause and the remedy.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use rusqlite::{ErrorCode, ffi};
use rustix::io::Errno;

use super::snapshot::is_disk_full;
use crate::identity::{CredentialError, NameError};
use crate::r2r::{SecretError, Serial};

pub type Result<T, E = RegistryError> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum RegistryError {
    #[error(
        "cannot use {path:?}: {cause}; give --state-dir a directory that this user can read \
         and write"
    )]
    Io { path: PathBuf, cause: io::Error },
    #[error("there is no room to write {path:?}; free some space on its disk")]
    DiskFull { path: PathBuf },
    #[error("cannot use {path:?}: {cause}; raise the limit with `ulimit -n` or LimitNOFILE=")]
    OpenFiles { path: PathBuf, cause: io::Error },
    #[error("there is no hub state in {path:?}; give the hub's --state-dir")]
    NoState { path: PathBuf },
    #[error("another hub is running on {path:?}; stop it, or give this one its own --state-dir")]
    Locked { path: PathBuf },
    #[error(
        "the hub's key {path:?} is missing or damaged; restore it from a backup, or use a new \
         --state-dir and enroll every client again"
    )]
    LostKey { path: PathBuf },
    #[error(
        "the registry {path:?} is missing or damaged; restore it from a backup, or use a new \
         --state-dir and enroll every client again"
    )]
    LostRegistry { path: PathBuf },
    #[error(
        "the registry {path:?} has schema {found} and this flowhub knows schema {known}; \
         upgrade flowhub"
    )]
    NewerSchema { path: PathBuf, found: u32, known: u32 },
    #[error("another program keeps the registry {path:?} locked; close it and try again")]
    Busy { path: PathBuf },
    #[error("cannot use the registry {path:?}: {cause}; check its permissions and free space")]
    Database { path: PathBuf, cause: rusqlite::Error },
    #[error("the local operator credential {path:?} is damaged; remove it to get a new one")]
    DamagedOperator { path: PathBuf },
    #[error("cannot list this machine's addresses: {0}; give the hub's address with --hub")]
    Interfaces(io::Error),
    #[error("cannot enroll {name:?}: {cause}")]
    Name { name: String, cause: NameError },
    #[error("\"operator\" is the name of the hub's local credential; choose another")]
    LocalOperator,
    #[error(
        "{name:?} is already enrolled; replace its key with `flowhub rekey`, or run \
         `flowhub revoke '{name}'` first"
    )]
    AlreadyEnrolled { name: String },
    #[error(
        "{name:?} is a robot, and only an operator or observer can be confined to robots; give it \
         one of those roles"
    )]
    ScopedRobot { name: String },
    #[error("this key cannot be replaced by its holder: {0}")]
    KeyStays(&'static str),
    #[error("that public key is the hub's own, or is one that has no secret; generate a new one")]
    UnsoundKey,
    #[error("this key has been enrolled before; generate a new one")]
    KeyInUse,
    #[error("{name:?} is not enrolled in {path:?}; check the name and --state-dir")]
    NotEnrolled { name: String, path: PathBuf },
    #[error(transparent)]
    Credential(#[from] CredentialError),
    #[error(
        "unit {0} is already enrolled; to replace its secret, run `flowhub r2r revoke {0}` first"
    )]
    UnitEnrolled(Serial),
    #[error("unit {0} is not enrolled; check the serial and --state-dir")]
    UnitNotEnrolled(Serial),
    #[error("the registry holds at most 65,536 R2R units; enroll the rest at another node")]
    TooManyUnits,
    #[error(transparent)]
    UnitSecret(#[from] SecretError),
}

impl RegistryError {
    pub(super) fn io(path: &Path) -> impl Fn(io::Error) -> RegistryError {
        move |cause| match (Errno::from_io_error(&cause), cause.kind()) {
            (Some(Errno::MFILE), _) => RegistryError::OpenFiles { path: path.into(), cause },
            (_, ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge) => {
                RegistryError::DiskFull { path: path.into() }
            }
            _ => RegistryError::Io { path: path.into(), cause },
        }
    }

    pub(super) fn database(path: &Path) -> impl Fn(rusqlite::Error) -> RegistryError + Copy {
        move |cause| match cause.sqlite_error_code() {
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => {
                RegistryError::LostRegistry { path: path.into() }
            }
            Some(ErrorCode::DatabaseBusy) => RegistryError::Busy { path: path.into() },
            _ if lacks_room(&cause, path) => RegistryError::DiskFull { path: path.into() },
            _ => RegistryError::Database { path: path.into(), cause },
        }
    }

    /// Whether it comes from a write, so that reading may still work.
    pub(super) fn is_failed_write(&self) -> bool {
        match self {
            RegistryError::DiskFull { .. } => true,
            // SQLite gives this for a quota too.
            RegistryError::Database { cause, .. } => cause
                .sqlite_error()
                .is_some_and(|it| it.extended_code.get() == ffi::SQLITE_IOERR_WRITE),
            _ => false,
        }
    }
}

fn lacks_room(cause: &rusqlite::Error, path: &Path) -> bool {
    cause.sqlite_error().is_some_and(|error| match error.extended_code.get() {
        ffi::SQLITE_FULL | ffi::SQLITE_IOERR_SHMSIZE | ffi::SQLITE_IOERR_SHMOPEN => true,
        _ => error.code == ErrorCode::CannotOpen && is_disk_full(path),
    })
}
