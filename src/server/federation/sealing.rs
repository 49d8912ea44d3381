//! Seals the journal's entries, so that NATS can neither read nor forge them.

use bytes::Bytes;
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use ring::hkdf;
use ring::rand::{SecureRandom, SystemRandom};

use crate::identity::SecretKey;

const SALT_BYTES: usize = 24;

/// Each entry has a key of its own, from a random salt. Random nonces under one key would be safe for
/// only 2^32 entries.
pub struct Sealer(hkdf::Prk);

impl Sealer {
    pub fn new(hub_key: &SecretKey) -> Sealer {
        Sealer(hkdf::Salt::new(hkdf::HKDF_SHA256, &[]).extract(hub_key.as_bytes()))
    }

    pub fn seal(&self, entry: &[u8]) -> Vec<u8> {
        let mut sealed = [&[0; SALT_BYTES], entry].concat();
        let (salt, body) = sealed.split_at_mut(SALT_BYTES);
        SystemRandom::new().fill(salt).expect("the kernel has random bytes");
        let (key, nonce) = self.key(salt);
        let tag = key.seal_in_place_separate_tag(nonce, Aad::empty(), body);
        sealed.extend_from_slice(tag.expect("an entry is within the cipher's limit").as_ref());
        sealed
    }

    pub fn open(&self, mut sealed: Vec<u8>) -> Option<Bytes> {
        let (salt, body) = sealed.split_at_mut_checked(SALT_BYTES)?;
        let (key, nonce) = self.key(salt);
        let length = key.open_in_place(nonce, Aad::empty(), body).ok()?.len();
        Some(Bytes::from(sealed).slice(SALT_BYTES..SALT_BYTES + length))
    }

    fn key(&self, salt: &[u8]) -> (LessSafeKey, Nonce) {
        let context = [b"flowhub journal", salt];
        let key = self.0.expand(&context, &AES_256_GCM).expect("one block is within HKDF's limit");
        (LessSafeKey::new(UnboundKey::from(key)), Nonce::assume_unique_for_key([0; 12]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_unchanged_entry_opens_and_only_with_the_hub_key() {
        let [ours, theirs] = [1, 2].map(|byte| Sealer::new(&SecretKey::from_bytes([byte; 32])));
        let sealed = ours.seal(b"a fault report");
        assert_eq!(ours.open(sealed.clone()).unwrap(), &b"a fault report"[..]);
        assert_ne!(sealed[SALT_BYTES..], ours.seal(b"a fault report")[SALT_BYTES..]);
        assert_eq!(theirs.open(sealed.clone()), None);
        for index in 0..sealed.len() {
            let mut changed = sealed.clone();
            changed[index] ^= 1;
            assert_eq!((ours.open(changed), ours.open(sealed[..index].to_vec())), (None, None));
        }
    }
}
