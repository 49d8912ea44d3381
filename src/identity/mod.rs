//! Who a client is: its keys, name and role, and the credential file that holds them.

mod address;
mod credential;
mod key;
mod name;
pub(crate) mod private_file;
mod role;
#[cfg(feature = "hub")]
pub mod roster;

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

/// What a hub knows about the holder of a key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Enrollment {
    /// A name, or a pattern with a trailing `*`: see [`name_matches`].
    pub name: String,
    pub role: Role,
    /// A revoked key stays known, so that its holder can be told why it is refused.
    pub revoked: bool,
}
