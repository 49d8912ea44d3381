//! The state directory: made on first use, and checked on every later one.
//!
//! Setup makes the hub's key, then the registry, then the operator's credential, each in one
//! atomic step. So a missing file is an interrupted setup if no later one exists, and a loss if
//! one does.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};

use super::database::Database;
use super::error::{RegistryError, Result};
use super::identities::Registry;
use super::{addresses, schema};
use crate::identity::{
    Credential, CredentialError, Enrollment, LOCAL_CREDENTIAL_FILE, LOCAL_OPERATOR, Role,
    SecretKey, private_file,
};
use crate::websocket::Url;

pub(super) const KEY_FILE: &str = "hub.key";
pub(super) const REGISTRY_FILE: &str = "registry.db";
/// One a line. It is absent while WebSocket is off.
const WEBSOCKET_FILE: &str = "websocket.urls";
pub(super) const LOCK_FILE: &str = "hub.lock";

#[derive(Clone, Debug)]
pub struct StateDir {
    path: PathBuf,
    hub_secret: SecretKey,
}

/// Keeps other hubs off a state directory until it is dropped or the process ends.
#[derive(Debug)]
#[must_use = "dropping the lock releases it"]
pub struct Lock {
    _file: File,
}

impl StateDir {
    pub fn open(path: impl AsRef<Path>) -> Result<StateDir> {
        let path = path.as_ref();
        // Absolute, because SQLite takes a name that starts with `file:` for a URI.
        let path = std::path::absolute(path).map_err(RegistryError::io(path))?;
        make_directory(&path).map_err(RegistryError::io(&path))?;
        let _setup = lock_for_setup(&path)?;
        let state = StateDir { hub_secret: load_or_make_key(&path)?, path };
        let registry = state.open_or_make_registry()?;
        if !registry.bind_to(&state.hub_secret.public())? {
            return Err(RegistryError::LostKey { path: state.path.join(KEY_FILE) });
        }
        match state.ensure_operator(&registry) {
            // An outdated local credential must not keep the hub from serving its robots.
            Err(_) if registry.check_room().is_err() && state.was_set_up()? => {}
            outcome => outcome?,
        }
        Ok(state)
    }

    /// Like [`open`](StateDir::open), but a mistyped path is an error and not a new hub.
    pub fn open_existing(path: impl AsRef<Path>) -> Result<StateDir> {
        let path = path.as_ref();
        if !path.is_file() && !exists(&path.join(KEY_FILE))? && !exists(&path.join(REGISTRY_FILE))?
        {
            return Err(RegistryError::NoState { path: path.into() });
        }
        StateDir::open(path)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Makes an empty file unless there is one, since SQLite would make it readable by all.
    pub fn ensure_file(&self, name: &str) -> Result<()> {
        if exists(&self.path.join(name))? { Ok(()) } else { create_file(&self.path, name, "") }
    }

    pub fn hub_secret(&self) -> &SecretKey {
        &self.hub_secret
    }

    /// Claims the directory for one hub. Enrolling and revoking need no claim.
    pub fn lock(&self) -> Result<Lock> {
        let _setup = lock_for_setup(&self.path)?;
        self.try_lock()
    }

    /// Runs `work` unless a hub is running here. One that starts meanwhile waits for it.
    pub fn while_stopped<T>(&self, work: impl FnOnce() -> T) -> Result<Option<T>> {
        let _setup = lock_for_setup(&self.path)?;
        match self.try_lock() {
            Ok(_lock) => Ok(Some(work())),
            Err(RegistryError::Locked { .. }) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Needs the setup lock.
    fn try_lock(&self) -> Result<Lock> {
        let path = self.path.join(LOCK_FILE);
        let file = File::options().append(true).create(true).mode(0o600).open(&path);
        let file = file.map_err(RegistryError::io(&path))?;
        give_to_owner(&self.path, &path)?;
        match file.try_lock() {
            Ok(()) => Ok(Lock { _file: file }),
            Err(TryLockError::WouldBlock) => Err(RegistryError::Locked { path: self.path.clone() }),
            Err(TryLockError::Error(cause)) => Err(RegistryError::Io { path, cause }),
        }
    }

    /// A new connection. On a full disk it can still read.
    pub fn registry(&self) -> Result<Registry> {
        Database::open(&self.path.join(REGISTRY_FILE)).map(Registry::new)
    }

    /// Tells local commands and later enrollments the address that the hub has bound.
    pub fn record_addresses(&self, listen: SocketAddr) -> Result<()> {
        let _setup = lock_for_setup(&self.path)?;
        let registry = self.registry()?;
        registry.set_listen_address(listen)?;
        self.ensure_operator(&registry)
    }

    /// The same for WebSocket, which only enrollments use.
    pub fn record_websocket_urls(&self, urls: &[Url]) -> Result<()> {
        let path = self.path.join(WEBSOCKET_FILE);
        if self.websocket_urls().is_ok_and(|saved| saved == urls) {
            return Ok(());
        } else if urls.is_empty() {
            return fs::remove_file(&path).map_err(RegistryError::io(&path));
        }
        let lines = String::from_iter(urls.iter().map(|url| format!("{url}\n")));
        private_file::replace(&path, lines).map_err(RegistryError::io(&path))?;
        give_to_owner(&self.path, &path)
    }

    fn websocket_urls(&self) -> Result<Vec<Url>> {
        let path = self.path.join(WEBSOCKET_FILE);
        let parse =
            |text: String| text.lines().map(|it| it.parse().map_err(io::Error::other)).collect();
        match private_file::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            text => text.and_then(parse).map_err(RegistryError::io(&path)),
        }
    }

    /// The addresses at which enrolled clients reach the hub as it last listened.
    pub fn addresses(&self) -> Result<Vec<String>> {
        let udp = addresses::remote(self.registry()?.listen_address()?);
        let lists =
            [udp].into_iter().chain(self.websocket_urls()?.into_iter().map(addresses::remote_urls));
        Ok(lists.collect::<io::Result<Vec<_>>>().map_err(RegistryError::Interfaces)?.concat())
    }

    pub(super) fn issue(&self, name: &str, role: Role, hubs: Vec<String>) -> Credential {
        let (secret, hub_key) = (SecretKey::generate(), self.hub_secret.public());
        Credential { name: name.into(), role, secret, hub_key, hubs }
    }

    fn was_set_up(&self) -> Result<bool> {
        exists(&self.path.join(LOCAL_CREDENTIAL_FILE))
    }

    fn open_or_make_registry(&self) -> Result<Registry> {
        let path = self.path.join(REGISTRY_FILE);
        let was_set_up = self.was_set_up()?;
        if !exists(&path)? {
            if was_set_up {
                return Err(RegistryError::LostRegistry { path });
            }
            // SQLite would make it readable by all. Its journals copy this file's mode.
            create_file(&self.path, REGISTRY_FILE, "")?;
        }
        if !was_set_up {
            let mut connection = Database::connect(&path)?.connection;
            schema::migrate(&mut connection).map_err(RegistryError::database(&path))?;
        }
        self.registry()
    }

    /// Leaves a local credential with an active key and the hub's address. Needs the setup lock.
    pub(super) fn ensure_operator(&self, registry: &Registry) -> Result<()> {
        let path = self.path.join(LOCAL_CREDENTIAL_FILE);
        let hubs = addresses::local(registry.listen_address()?);
        let mut credential = self.issue(LOCAL_OPERATOR, Role::Operator, hubs);
        let active = match Credential::local(&self.path) {
            Ok(saved) => registry
                .lookup(&saved.secret.public())?
                .is_some_and(|enrollment| enrollment.name == LOCAL_OPERATOR && !enrollment.revoked)
                .then_some(saved),
            Err(CredentialError::NoLocal { .. }) => None,
            Err(CredentialError::Read { cause, .. }) if cause.kind() != ErrorKind::InvalidData => {
                return Err(RegistryError::io(&path)(cause));
            }
            Err(newer @ CredentialError::Newer { .. }) => return Err(newer.into()),
            Err(_) => return Err(RegistryError::DamagedOperator { path }),
        };
        match active {
            Some(saved) if saved.hubs == credential.hubs && saved.hub_key == credential.hub_key => {
                return Ok(());
            }
            Some(saved) => credential.secret = saved.secret,
            // The registry goes first, so that no reader finds a key that the hub does not know.
            None => registry.replace_key(
                &Enrollment::new(LOCAL_OPERATOR, Role::Operator),
                &credential.secret.public(),
            )?,
        }
        credential.replace(&path)?;
        give_to_owner(&self.path, &path)
    }
}

pub(super) fn make_directory(path: &Path) -> io::Result<()> {
    match DirBuilder::new().recursive(true).mode(0o700).create(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            return Err(ErrorKind::NotADirectory.into());
        }
        result => result?,
    }
    // An empty directory was made for us. One with other files in it, or a volume that belongs
    // to another user, keeps its mode; our files are private either way.
    if fs::read_dir(path)?.next().is_none() {
        let _ = fs::set_permissions(path, Permissions::from_mode(0o700));
    }
    Ok(())
}

/// Waits for any other process that is setting the directory up.
pub(super) fn lock_for_setup(path: &Path) -> Result<File> {
    let directory = File::open(path).map_err(RegistryError::io(path))?;
    directory.lock().map_err(RegistryError::io(path))?;
    Ok(directory)
}

fn load_or_make_key(directory: &Path) -> Result<SecretKey> {
    let path = directory.join(KEY_FILE);
    let is_new = !exists(&directory.join(REGISTRY_FILE))?
        && !exists(&directory.join(LOCAL_CREDENTIAL_FILE))?;
    match private_file::read(&path) {
        Ok(text) => text.parse().map_err(|_| RegistryError::LostKey { path }),
        Err(error) if error.kind() == ErrorKind::NotFound && is_new => {
            let secret = SecretKey::generate();
            create_file(directory, KEY_FILE, &format!("{}\n", secret.to_base64()))?;
            Ok(secret)
        }
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidData) => {
            Err(RegistryError::LostKey { path })
        }
        Err(cause) => Err(RegistryError::io(&path)(cause)),
    }
}

pub(super) fn create_file(directory: &Path, name: &str, text: &str) -> Result<()> {
    private_file::create(&directory.join(name), text).map_err(RegistryError::io(directory))?;
    give_to_owner(directory, &directory.join(name))
}

fn exists(path: &Path) -> Result<bool> {
    path.try_exists().map_err(RegistryError::io(path))
}

/// A command run under sudo must not leave a file that the hub's own user cannot read.
pub(super) fn give_to_owner(directory: &Path, file: &Path) -> Result<()> {
    if !rustix::process::geteuid().is_root() {
        return Ok(());
    }
    let owner = fs::metadata(directory).map_err(RegistryError::io(directory))?.uid();
    lchown(file, Some(owner), None).map_err(RegistryError::io(file))
}
