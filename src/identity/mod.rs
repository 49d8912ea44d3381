//! Who a client is: its keys, name and role, and the credential file that holds them.

mod address;
mod credential;
mod key;
mod name;
pub(crate) mod private_file;
mod role;
#[cfg(feature = "hub")]
pub mod roster;
mod scope;

use serde::{Deserialize, Serialize};

pub use address::{AddressError, DEFAULT_HUB, parse_hub, parse_hubs};
pub use credential::{
    Credential, CredentialError, LOCAL_CREDENTIAL_FILE, LOCAL_OPERATOR, default_state_dir,
};
pub(crate) use key::random_bytes;
pub use key::{KeyError, PublicKey, SecretKey};
pub use name::{
    MAX_NAME_BYTES, NameError, RESERVED_NAMES, check_enrolled_name, check_name, name_matches,
};
pub use role::{Role, RoleError};
pub use scope::{Scope, ScopeError};

/// What a hub knows about the holder of a key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Enrollment {
    /// A name, or a pattern with a trailing `*`: see [`name_matches`].
    pub name: String,
    pub role: Role,
    /// A revoked key stays known, so that its holder can be told why it is refused.
    pub revoked: bool,
    /// Whether its time had run out when the registry was read.
    pub expired: bool,
    pub terms: Terms,
}

/// What limits a key, beyond its role. The default limits nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Terms {
    pub scope: Option<Scope>,
    pub expires_unix_seconds: Option<u64>,
}

impl Terms {
    /// In RFC 3339.
    pub fn expiry(&self) -> Option<String> {
        let time =
            std::time::UNIX_EPOCH + std::time::Duration::from_secs(self.expires_unix_seconds?);
        Some(humantime::format_rfc3339_seconds(time).to_string())
    }

    pub fn has_expired(&self, now: std::time::SystemTime) -> bool {
        let now = now.duration_since(std::time::UNIX_EPOCH).unwrap_or_default();
        self.expires_unix_seconds.is_some_and(|expiry| expiry <= now.as_secs())
    }
}

/// To follow "enrolled", and empty if it limits nothing.
impl std::fmt::Display for Terms {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.scope.iter().try_for_each(|scope| write!(formatter, " for the robots {scope}"))?;
        self.expiry().iter().try_for_each(|time| write!(formatter, " until {time}"))
    }
}

impl Enrollment {
    pub fn new(name: impl Into<String>, role: Role) -> Enrollment {
        let (name, terms) = (name.into(), Terms::default());
        Enrollment { name, role, revoked: false, expired: false, terms }
    }
}
