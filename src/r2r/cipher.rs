//! Seals and opens envelopes. Everything before the ciphertext is authenticated with it.

use std::hash::{DefaultHasher, Hash, Hasher};

use cbc::cipher::block_padding::Pkcs7;
use cbc::cipher::{BlockDecryptMut, BlockEncryptMut, InnerIvInit, KeyInit};
use des::TdesEde3;
use ring::{aead, hkdf, hmac};
use subtle::ConstantTimeEq;

use super::Cipher;
use super::drops::DropReason;
use super::profile::{KEY_BYTES, KEY_GRACE, MAC_BYTES, MAX_WIRE_BYTES, REPLAY_WINDOW, label};
use super::wire;
use crate::session::replay::ReplayWindow;
use crate::time::Time;

const BLOCK_BYTES: usize = 8;
/// The key's number and the replay counter, which start an envelope.
const PREFIX_BYTES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Node,
    Unit,
}

/// One end's view of a message key.
pub struct Key {
    number: u32,
    cipher: Cipher,
    sealing: Direction,
    opening: Direction,
    next_counter: u32,
    sealed_use: u32,
    opened_use: u32,
    seen: ReplayWindow,
}

enum Direction {
    TripleDes(TdesEde3, hmac::Key),
    AesGcm(aead::LessSafeKey),
}

impl Key {
    pub fn new(side: Side, cipher: Cipher, number: u32, material: &[u8; KEY_BYTES]) -> Box<Key> {
        let direction = |label| {
            let bytes: [u8; 56] = derive(&[], material, label);
            match cipher {
                Cipher::TripleDes => Direction::TripleDes(
                    TdesEde3::new(bytes[..24].into()),
                    hmac::Key::new(hmac::HMAC_SHA256, &bytes[24..]),
                ),
                Cipher::AesGcm => Direction::AesGcm(aes_gcm_key(&bytes[..32])),
            }
        };
        let (sealing, opening) = match side {
            Side::Node => (label::TO_UNIT, label::TO_NODE),
            Side::Unit => (label::TO_NODE, label::TO_UNIT),
        };
        Box::new(Key {
            number,
            cipher,
            sealing: direction(sealing),
            opening: direction(opening),
            next_counter: 0,
            sealed_use: 0,
            opened_use: 0,
            seen: ReplayWindow::default(),
        })
    }

    pub fn number(&self) -> u32 {
        self.number
    }

    /// Whether it has been used enough to be replaced.
    pub(super) fn is_due_for_renewal(&self) -> bool {
        self.sealed_use.max(self.opened_use) >= self.cipher.use_limit() / 2
    }

    /// Turns an open message, whose envelope's value starts at `at`, into a sealed one.
    pub fn seal(&mut self, message: &mut Vec<u8>, at: usize) -> Result<(), DropReason> {
        let plain_bytes = message.len() - at;
        let (iv_bytes, cipher_bytes) = match self.cipher {
            Cipher::TripleDes => (BLOCK_BYTES, (plain_bytes + 1).next_multiple_of(BLOCK_BYTES)),
            Cipher::AesGcm => (0, plain_bytes),
        };
        let start = at + PREFIX_BYTES + iv_bytes;
        let end = start + cipher_bytes;
        if end + MAC_BYTES > MAX_WIRE_BYTES {
            return Err(DropReason::TooLarge);
        }
        let sealed_use = self.sealed_use + self.use_of(cipher_bytes);
        if sealed_use >= self.cipher.use_limit() {
            return Err(DropReason::KeyExhausted);
        }
        let counter = self.next_counter;
        (self.sealed_use, self.next_counter) = (sealed_use, counter + 1);

        message.resize(end + MAC_BYTES, 0);
        message.copy_within(at..at + plain_bytes, start);
        wire::set_lengths(message, Some(at));
        message[at..at + 4].copy_from_slice(&self.number.to_be_bytes());
        message[at + 4..at + 8].copy_from_slice(&counter.to_be_bytes());
        let (covered, mac) = message.split_at_mut(end);
        let (clear, text) = covered.split_at_mut(start);
        match &self.sealing {
            Direction::TripleDes(des, mac_key) => {
                let iv = crate::identity::random_bytes();
                clear[start - BLOCK_BYTES..].copy_from_slice(&iv);
                encrypt_cbc(des, &iv, text, plain_bytes);
                mac.copy_from_slice(&short_mac(mac_key, &[covered]));
            }
            Direction::AesGcm(key) => {
                let tag =
                    key.seal_in_place_separate_tag(nonce(counter), aead::Aad::from(clear), text);
                mac.copy_from_slice(tag.expect("the message is short").as_ref());
            }
        }
        Ok(())
    }

    /// Turns a sealed message into an open one, and gives its new length. It is
    /// [`Malformed`](DropReason::Malformed) only if the key's holder wrote it so.
    pub fn open(&mut self, message: &mut [u8], at: usize) -> Result<usize, DropReason> {
        const FAILED: DropReason = DropReason::DecryptionError;
        let iv_bytes = if self.cipher == Cipher::TripleDes { BLOCK_BYTES } else { 0 };
        let start = at + PREFIX_BYTES + iv_bytes;
        let end = message.len().checked_sub(MAC_BYTES).filter(|&end| end > start).ok_or(FAILED)?;
        let counter = read_u32(message, at + 4).ok_or(FAILED)?;
        let plain_bytes = match &self.opening {
            Direction::TripleDes(des, mac_key) => {
                let (covered, mac) = message.split_at_mut(end);
                if !is_same(&short_mac(mac_key, &[covered]), mac) {
                    return Err(FAILED);
                }
                check_replay(&self.seen, counter)?;
                let (clear, text) = covered.split_at_mut(start);
                let iv = &clear[start - BLOCK_BYTES..];
                let decryptor = cbc::Decryptor::inner_iv_init(des.clone(), iv.into());
                decryptor.decrypt_padded_mut::<Pkcs7>(text).map_err(|_| FAILED)?.len()
            }
            Direction::AesGcm(key) => {
                let (clear, text) = message.split_at_mut(start);
                let plain = key.open_in_place(nonce(counter), aead::Aad::from(clear), text);
                let plain_bytes = plain.map_err(|_| FAILED)?.len();
                check_replay(&self.seen, counter)?;
                plain_bytes
            }
        };
        self.seen.commit(counter.into());
        self.opened_use = self.opened_use.saturating_add(self.use_of(end - start));
        if wire::check_body(&message[start..start + plain_bytes]) != Ok(None) {
            return Err(DropReason::Malformed);
        }
        message.copy_within(start..start + plain_bytes, at);
        wire::set_lengths(&mut message[..at + plain_bytes], Some(at));
        Ok(at + plain_bytes)
    }

    fn use_of(&self, cipher_bytes: usize) -> u32 {
        match self.cipher {
            Cipher::TripleDes => (cipher_bytes / BLOCK_BYTES) as u32,
            Cipher::AesGcm => 1,
        }
    }
}

/// The key in use, and the one before it for messages that were already under way.
pub(super) struct Keyring {
    pub current: Box<Key>,
    previous: Option<(Box<Key>, Time)>,
}

impl Keyring {
    pub fn new(current: Box<Key>) -> Keyring {
        Keyring { current, previous: None }
    }

    pub fn replace(&mut self, now: Time, key: Box<Key>) {
        self.previous = Some((std::mem::replace(&mut self.current, key), now + KEY_GRACE));
    }

    pub fn open(&mut self, now: Time, message: &mut [u8], at: usize) -> Result<usize, DropReason> {
        self.previous.take_if(|(_, until)| *until <= now);
        let number = key_number(message, at);
        match &mut self.previous {
            Some((key, _)) if number == Some(key.number) => key.open(message, at),
            _ => self.current.open(message, at),
        }
    }
}

/// The key that the envelope at `at` names.
pub fn key_number(message: &[u8], at: usize) -> Option<u32> {
    read_u32(message, at)
}

/// R2R's window is narrower than the one that `seen` keeps.
fn check_replay(seen: &ReplayWindow, counter: u32) -> Result<(), DropReason> {
    let is_recent = u64::from(counter) + u64::from(REPLAY_WINDOW) >= seen.end();
    if is_recent && seen.is_fresh(counter.into()) { Ok(()) } else { Err(DropReason::Replayed) }
}

/// Pads the first `plain_bytes` of `text` to its full length, and encrypts it.
fn encrypt_cbc(des: &TdesEde3, iv: &[u8; BLOCK_BYTES], text: &mut [u8], plain_bytes: usize) {
    cbc::Encryptor::inner_iv_init(des.clone(), iv.into())
        .encrypt_padded_mut::<Pkcs7>(text, plain_bytes)
        .expect("there is room for the padding");
}

fn read_u32(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

pub(super) fn aes_gcm_key(bytes: &[u8]) -> aead::LessSafeKey {
    aead::LessSafeKey::new(aead::UnboundKey::new(&aead::AES_256_GCM, bytes).expect("32 bytes"))
}

pub(super) fn nonce(counter: u32) -> aead::Nonce {
    let mut bytes = [0; aead::NONCE_LEN];
    bytes[8..].copy_from_slice(&counter.to_be_bytes());
    aead::Nonce::assume_unique_for_key(bytes)
}

/// Tells messages apart, and is the same in each run. It proves nothing.
pub(super) fn fingerprint(parts: impl IntoIterator<Item = impl Hash>) -> u64 {
    let mut hasher = DefaultHasher::new();
    parts.into_iter().for_each(|part| part.hash(&mut hasher));
    hasher.finish()
}

/// HKDF-SHA256.
pub(super) fn derive<const N: usize>(salt: &[u8], secret: &[u8], label: &[u8]) -> [u8; N] {
    struct Length(usize);
    impl hkdf::KeyType for Length {
        fn len(&self) -> usize {
            self.0
        }
    }
    let mut bytes = [0; N];
    (hkdf::Salt::new(hkdf::HKDF_SHA256, salt).extract(secret).expand(&[label], Length(N)))
        .and_then(|output| output.fill(&mut bytes))
        .expect("the output is short");
    bytes
}

/// The first half of an HMAC-SHA256.
pub(super) fn short_mac(key: &hmac::Key, parts: &[&[u8]]) -> [u8; MAC_BYTES] {
    let mut context = hmac::Context::with_key(key);
    parts.iter().for_each(|part| context.update(part));
    *context.sign().as_ref().first_chunk().expect("SHA-256 gives 32 bytes")
}

/// Compares in constant time.
pub(super) fn is_same(left: &[u8], right: &[u8]) -> bool {
    left.ct_eq(right).into()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// Made with `openssl kdf HKDF`, `openssl enc -des-ede3-cbc` and `openssl dgst -mac HMAC`.
    const TRIPLE_DES_MESSAGE: &str = "01004b0040010040020703194000000001070000000101e00200300000000500000000f0e1d2c3b4\
        a59687b5b7620074efdaf4183e8508da0c9d8dda7db883ac4f17d5fe73f8e4a00ad59b";
    /// Made with `openssl kdf HKDF`, and OpenSSL's AES-GCM through Python's `cryptography`.
    const AES_GCM_MESSAGE: &str = "01003d0040010040020703194000000001070000000101e00200220000000500000000a7c3928655\
        a3b3eb69a3f792a02685a4d22831082547cb364bb4";
    const OPEN_MESSAGE: &str = "01002500400100400207031940000000010700000001\
         01e002000a011001000568656c6c6f";
    const ENVELOPE_AT: usize = 27;

    fn key(side: Side, cipher: Cipher) -> Box<Key> {
        Key::new(side, cipher, 5, &std::array::from_fn(|index| index as u8))
    }

    /// Each is the output of `openssl enc -des-ede3-cbc -K KEY -iv IV`.
    #[test]
    fn triple_des_encrypts_as_openssl_does() {
        let key = hex::decode("0123456789abcdef23456789abcdef01456789abcdef0123").unwrap();
        let iv = 0xf0e1_d2c3_b4a5_9687_u64.to_be_bytes();
        for (plain, expected) in [
            ("a", "5476206f3215a142"),
            ("8 bytes!", "d01269339bbfc9b8ce3d17d0bd6aae21"),
            (
                "The qufck brown fox jump",
                "ad7ff467a5ff0161ac76c53ab6e7df516eb0807b06690f672ef91bb2c2a3a597",
            ),
        ] {
            let mut text = plain.as_bytes().to_vec();
            text.resize(expected.len() / 2, 0);
            encrypt_cbc(&TdesEde3::new(key[..].into()), &iv, &mut text, plain.len());
            assert_eq!(hex::encode(text), expected);
        }
    }

    #[test]
    fn messages_sealed_by_openssl_open() {
        for (cipher, sealed) in Cipher::ALL.into_iter().zip([TRIPLE_DES_MESSAGE, AES_GCM_MESSAGE]) {
            let mut message = hex::decode(sealed).unwrap();
            let length = key(Side::Node, cipher).open(&mut message, ENVELOPE_AT).unwrap();
            assert_eq!(hex::encode(&message[..length]), OPEN_MESSAGE);
        }
    }

    #[test]
    fn aes_gcm_seals_as_openssl_does() {
        let mut message = hex::decode(OPEN_MESSAGE).unwrap();
        key(Side::Unit, Cipher::AesGcm).seal(&mut message, ENVELOPE_AT).unwrap();
        assert_eq!(hex::encode(message), AES_GCM_MESSAGE);
    }

    #[test]
    fn a_flipped_bit_or_a_reflected_message_does_not_open() {
        for (cipher, sealed) in Cipher::ALL.into_iter().zip([TRIPLE_DES_MESSAGE, AES_GCM_MESSAGE]) {
            let sealed = hex::decode(sealed).unwrap();
            let (mut node, failed) = (key(Side::Node, cipher), Err(DropReason::DecryptionError));
            for bit in 0..sealed.len() * 8 {
                let mut message = sealed.clone();
                message[bit / 8] ^= 1 << (bit % 8);
                assert_eq!(node.open(&mut message, ENVELOPE_AT), failed, "bit {bit}");
            }
            assert_eq!(key(Side::Unit, cipher).open(&mut sealed.clone(), ENVELOPE_AT), failed);
            assert!(node.open(&mut sealed.clone(), ENVELOPE_AT).is_ok());
        }
    }

    #[test]
    fn a_key_refuses_to_pass_its_limit() {
        let mut key = key(Side::Unit, Cipher::TripleDes);
        key.sealed_use = (1 << 19) - 3;
        let mut seal = || key.seal(&mut hex::decode(OPEN_MESSAGE).unwrap(), ENVELOPE_AT);
        assert_eq!((seal(), seal()), (Ok(()), Err(DropReason::KeyExhausted)));
    }

    #[test]
    fn the_replay_window_agrees_with_a_set() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut window, mut seen) = (ReplayWindow::default(), BTreeSet::new());
        for _ in 0..50_000 {
            let highest: u32 = seen.last().copied().unwrap_or(0);
            let ahead = if random.u8(..) == 0 { 3000 } else { 20 };
            let counter = random.u32(highest.saturating_sub(1100)..highest + ahead);
            let is_new = counter + REPLAY_WINDOW > highest && seen.insert(counter);
            assert_eq!(check_replay(&window, counter).is_ok(), is_new, "{counter} after {highest}");
            if is_new {
                window.commit(counter.into());
            }
        }
    }
}
