//! Replacing a client's own key. At every step the credential file holds a key that the hub admits.

use std::fs::File;
use std::time::Duration;

use futures_lite::future::block_on;
use serde_json::json;

use super::connection::Client;
use super::error::Error;
use crate::identity::{Credential, PublicKey, SecretKey, private_file};
use crate::wire::control::RefusalCode;

/// Longer than the hub waits for a busy registry.
const TIMEOUT: Duration = Duration::from_secs(15);

impl Client {
    /// Makes a new key, puts it in the credential file, and has the hub retire the old one. The
    /// secret never leaves this machine, and no connection ends. Gives the new public key.
    ///
    /// After a failure or a power cut the file still works, so just call it again.
    pub fn replace_key(&self) -> Result<String, Error> {
        block_on(self.replace_key_async())
    }

    pub async fn replace_key_async(&self) -> Result<String, Error> {
        let own = self.credential();
        let unfiled =
            || Error::invalid("only a credential that was read from a file can be given a new key");
        let path = own.secret.file.clone().ok_or_else(unfiled)?;
        let failed = |cause| Error::from(std::io::Error::other(cause));
        let lock = File::open(private_file::directory_of(&path))?;
        lock.try_lock().map_err(|_| {
            Error::invalid(format!("another program is replacing a key beside {path:?}"))
        })?;

        // This connection may be older than the key that is now in the file.
        let stored =
            Credential { secret: Credential::load(&path).map_err(failed)?.secret, ..own.clone() };
        let is_current = stored.secret.as_bytes() == own.secret.as_bytes();
        let other = if is_current { None } else { Some(Client::connect_async(&stored).await?) };
        let secret = SecretKey::generate();
        let key: PublicKey = secret.public();
        let via = other.as_ref().unwrap_or(self);
        let announced = via.call_async("/hub/rekey", json!({ "public_key": key }), TIMEOUT).await;
        other.inspect(Client::abort);
        announced.map_err(|error| match error.code() {
            Some(RefusalCode::NoSuchOperation) => {
                Error::invalid("this hub is too old to replace a key")
            }
            _ => error,
        })?;

        // The hub now admits both keys, until the new one is first used.
        stored.replace_secret(&path, &secret).map_err(failed)?;
        Client::connect_async(&Credential { secret, ..stored }).await?.abort();
        Ok(key.to_string())
    }
}
