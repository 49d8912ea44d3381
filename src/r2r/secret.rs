//! A unit's secret, and the file that carries it from enrolment to the unit.

use std::io;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;

use super::profile::SECRET_BYTES;
use super::{Id, Serial};
use crate::identity::{private_file, random_bytes};

#[derive(Clone, PartialEq, Eq)]
pub struct Secret([u8; SECRET_BYTES]);

impl Secret {
    pub fn generate() -> Secret {
        Secret(random_bytes())
    }

    pub fn from_bytes(bytes: [u8; SECRET_BYTES]) -> Secret {
        Secret(bytes)
    }

    pub fn bytes(&self) -> &[u8; SECRET_BYTES] {
        &self.0
    }
}

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Secret(..)")
    }
}

#[derive(Debug, thiserror::Error)]
pub enum SecretError {
    #[error("cannot read the secret file {0:?}: {1}")]
    Read(PathBuf, io::Error),
    #[error("cannot write the secret file {0:?}: {1}")]
    Write(PathBuf, io::Error),
    #[error(
        "{0:?} already exists and may hold a unit's only secret; remove it or name another file"
    )]
    Exists(PathBuf),
    #[error("{0:?} is not a secret file: {1}; make one with `flowhub r2r enroll`")]
    Invalid(PathBuf, String),
}

/// All that a unit needs before it registers, but for the node's address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SecretFile {
    pub serial: Serial,
    pub node: Id,
    pub secret: Secret,
}

impl SecretFile {
    pub fn read(path: &Path) -> Result<SecretFile, SecretError> {
        let text =
            private_file::read(path).map_err(|error| SecretError::Read(path.into(), error))?;
        SecretFile::parse(&text).map_err(|cause| SecretError::Invalid(path.into(), cause))
    }

    /// Creates the file, private to the user, and waits until it is on disk.
    pub fn write_new(&self, path: &Path) -> Result<(), SecretError> {
        private_file::create(path, &self.to_toml()).map_err(|error| match error.kind() {
            io::ErrorKind::AlreadyExists => SecretError::Exists(path.into()),
            _ => SecretError::Write(path.into(), error),
        })
    }

    pub fn parse(text: &str) -> Result<SecretFile, String> {
        #[derive(Deserialize)]
        struct Fields {
            serial: Serial,
            node_id: u16,
            secret: String,
        }
        // The error's full form would quote the line, and with it the secret.
        let fields: Fields = toml::from_str(text).map_err(|error| error.message().to_owned())?;
        let secret = STANDARD.decode(fields.secret.trim()).ok().and_then(|b| b.try_into().ok());
        Ok(SecretFile {
            serial: fields.serial,
            node: Id::of_node(fields.node_id).map_err(|error| error.to_string())?,
            secret: Secret(secret.ok_or("its secret is not 32 bytes in base64")?),
        })
    }

    pub fn to_toml(&self) -> String {
        format!(
            "# An R2R unit's secret. Whoever reads this file can act as the unit.\n\
             serial = \"{}\"\nnode_id = {}\nsecret = \"{}\"\n",
            self.serial,
            self.node.node_number(),
            STANDARD.encode(self.secret.0),
        )
    }
}
