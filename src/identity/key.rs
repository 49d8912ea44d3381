//! X25519 keys for the Noise handshake.

use std::fmt;
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use snow::params::DHChoice;
use snow::resolvers::{CryptoResolver, DefaultResolver};

/// Identifies a client or a hub. As text it is base64.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PublicKey(pub [u8; 32]);

/// Has no `Display` or `Serialize`, so that it cannot reach a log by accident.
#[derive(Clone)]
pub struct SecretKey {
    bytes: [u8; 32],
    /// The credential that it was read from, where its successor will be once it is replaced.
    pub(crate) file: Option<Arc<Path>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a key is 32 bytes, written as 44 characters of base64")]
pub struct KeyError;

impl SecretKey {
    /// # Panics
    /// If the operating system gives no random bytes.
    pub fn generate() -> SecretKey {
        SecretKey::from_bytes(random_bytes())
    }

    pub fn from_bytes(bytes: [u8; 32]) -> SecretKey {
        SecretKey { bytes, file: None }
    }

    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.bytes
    }

    /// Costs a curve multiplication, so keep the result.
    pub fn public(&self) -> PublicKey {
        let curve = DefaultResolver.resolve_dh(&DHChoice::Curve25519);
        let mut curve = curve.expect("snow is built with Curve25519");
        curve.set(&self.bytes);
        PublicKey(curve.pubkey().try_into().expect("an X25519 key is 32 bytes"))
    }

    pub(crate) fn to_base64(&self) -> String {
        BASE64_STANDARD.encode(self.bytes)
    }
}

impl PublicKey {
    /// False for the few points that anyone could pass for, without a secret.
    pub fn is_sound(&self) -> bool {
        let curve = DefaultResolver.resolve_dh(&DHChoice::Curve25519);
        let (mut curve, mut shared) = (curve.expect("snow is built with Curve25519"), [0; 32]);
        curve.set(&random_bytes::<32>());
        curve.dh(&self.0, &mut shared).is_ok() && shared != [0; 32]
    }
}

/// Fit for a secret.
pub(crate) fn random_bytes<const N: usize>() -> [u8; N] {
    let random = ring::rand::generate(&ring::rand::SystemRandom::new());
    random.expect("the operating system gives random bytes").expose()
}

fn decode(text: &str) -> Result<[u8; 32], KeyError> {
    BASE64_STANDARD.decode(text.trim()).map_err(|_| KeyError)?.try_into().map_err(|_| KeyError)
}

impl FromStr for SecretKey {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<SecretKey, KeyError> {
        decode(text).map(SecretKey::from_bytes)
    }
}

impl fmt::Debug for SecretKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("SecretKey(redacted)")
    }
}

impl FromStr for PublicKey {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<PublicKey, KeyError> {
        decode(text).map(PublicKey)
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&BASE64_STANDARD.encode(self.0))
    }
}

impl fmt::Debug for PublicKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "PublicKey({self})")
    }
}

impl Serialize for PublicKey {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for PublicKey {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<PublicKey, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_noise_ik_responder_sees_the_initiators_public_key() {
        let (client, hub) = (SecretKey::generate(), SecretKey::generate());
        let with_key = |key| {
            let pattern = "Noise_IK_25519_ChaChaPoly_SHA256".parse().unwrap();
            snow::Builder::new(pattern).local_private_key(key).unwrap()
        };
        let hub_key = hub.public();
        let initiator = with_key(client.as_bytes()).remote_public_key(&hub_key.0).unwrap();
        let mut responder = with_key(hub.as_bytes()).build_responder().unwrap();
        let mut message = [0; 256];
        let length = initiator.build_initiator().unwrap().write_message(&[], &mut message).unwrap();
        responder.read_message(&message[..length], &mut [0; 256]).unwrap();
        assert_eq!(responder.get_remote_static().unwrap(), client.public().0);
        assert_ne!(client.public(), hub_key);
    }

    #[test]
    fn public_keys_are_base64_and_secrets_are_hidden() {
        let json = format!("\"{}=\"", "A".repeat(43));
        assert_eq!(serde_json::to_string(&PublicKey([0; 32])).unwrap(), json);
        assert_eq!(serde_json::from_str::<PublicKey>(&json).unwrap(), PublicKey([0; 32]));
        assert_eq!("AAAA".parse::<PublicKey>(), Err(KeyError));
        assert_eq!(format!("{:?}", SecretKey::generate()), "SecretKey(redacted)");
    }
}
