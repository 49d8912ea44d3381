//! Sealing and opening in place. Each direction moves to its next key by its own counter.

use ring::aead::{self, Aad, LessSafeKey, Nonce, UnboundKey};
use ring::hkdf;

use crate::wire::datagram::{Ask, ConnectionId, HEADER_BYTES, Header, TAG_BYTES};
use crate::wire::hello::Cipher;

/// How many keys a receiver will skip, and so the most work that a forgery can cause.
const MAX_GENERATIONS_AHEAD: u64 = 4;

/// What a handshake leaves each side with.
#[derive(Clone)]
pub struct Secrets {
    pub cipher: Cipher,
    pub rekey_bits: u8,
    pub sending: [u8; 32],
    pub receiving: [u8; 32],
}

#[repr(C)]
struct Key {
    generation: u64,
    aead: LessSafeKey,
    secret: [u8; 32],
}

fn algorithm(cipher: Cipher) -> &'static aead::Algorithm {
    match cipher {
        Cipher::ChaCha20Poly1305 => &aead::CHACHA20_POLY1305,
        Cipher::Aes256Gcm | Cipher::Unknown => &aead::AES_256_GCM,
    }
}

fn key_of(secret: &[u8; 32]) -> [u8; 32] {
    derive(secret, b"flowhub key")
}

fn later_secret(secret: [u8; 32], generations: std::ops::Range<u64>) -> [u8; 32] {
    generations.fold(secret, |secret, _| derive(&secret, b"flowhub next"))
}

fn expand_key(algorithm: &'static aead::Algorithm, key: &[u8; 32]) -> LessSafeKey {
    LessSafeKey::new(UnboundKey::new(algorithm, key).expect("both ciphers take 32 bytes"))
}

impl Key {
    fn new(algorithm: &'static aead::Algorithm, generation: u64, secret: [u8; 32]) -> Key {
        Key { generation, aead: expand_key(algorithm, &key_of(&secret)), secret }
    }

    #[cold]
    fn advanced_to(&self, generation: u64) -> Key {
        let secret = later_secret(self.secret, self.generation..generation);
        Key::new(self.aead.algorithm(), generation, secret)
    }

    #[inline]
    fn open<'a>(&self, counter: u64, datagram: &'a mut [u8]) -> Option<&'a [u8]> {
        let (header, sealed) = datagram.split_at_mut(HEADER_BYTES);
        let opened = self.aead.open_in_place(nonce(counter), Aad::from(&*header), sealed);
        opened.ok().map(|frames| &*frames)
    }
}

fn derive(secret: &[u8; 32], label: &[u8]) -> [u8; 32] {
    let mut derived = [0; 32];
    hkdf::Prk::new_less_safe(hkdf::HKDF_SHA256, secret)
        .expand(&[label], hkdf::HKDF_SHA256)
        .and_then(|output| output.fill(&mut derived))
        .expect("one SHA-256 block is 32 bytes");
    derived
}

#[inline]
fn nonce(counter: u64) -> Nonce {
    let mut nonce = [0; 12];
    nonce[4..].copy_from_slice(&counter.to_be_bytes());
    Nonce::assume_unique_for_key(nonce)
}

pub struct Sealer {
    next_counter: u64,
    generation: u64,
    rekey_bits: u8,
    cipher: Cipher,
    /// The expanded key takes over 500 bytes, and most robots are sent only heartbeat replies.
    ready: Option<Box<LessSafeKey>>,
    key: [u8; 32],
    secret: [u8; 32],
}

impl Sealer {
    pub fn new(secrets: &Secrets) -> Sealer {
        let Secrets { cipher, rekey_bits, sending: secret, .. } = *secrets;
        let key = key_of(&secret);
        Sealer { next_counter: 0, generation: 0, rekey_bits, cipher, ready: None, key, secret }
    }

    pub fn next_counter(&self) -> u64 {
        self.next_counter
    }

    /// Keeps the key expanded, until [`rest`](Sealer::rest).
    #[inline]
    pub fn get_ready(&mut self) {
        self.ready.get_or_insert_with(|| Box::new(expand_key(algorithm(self.cipher), &self.key)));
    }

    #[inline]
    pub fn expanded_key(&self) -> Option<&LessSafeKey> {
        self.ready.as_deref()
    }

    pub fn rest(&mut self) {
        self.ready = None;
    }

    #[cold]
    fn advance_to(&mut self, generation: u64) {
        self.secret = later_secret(self.secret, self.generation..generation);
        (self.generation, self.key, self.ready) = (generation, key_of(&self.secret), None);
    }

    /// Fills in the header and the tag around the frames, and returns the counter used.
    #[inline]
    pub fn seal(&mut self, connection: ConnectionId, ask: Ask, datagram: &mut [u8]) -> u64 {
        let counter = self.next_counter;
        self.next_counter += 1;
        let generation = counter >> self.rekey_bits;
        if generation != self.generation {
            self.advance_to(generation);
        }
        let expanded;
        let key = match &self.ready {
            Some(key) => &**key,
            None => {
                expanded = expand_key(algorithm(self.cipher), &self.key);
                &expanded
            }
        };
        let header = Header::sealed(connection, counter, generation & 1 == 1, ask);
        let (head, rest) = datagram.split_at_mut(HEADER_BYTES);
        head.copy_from_slice(zerocopy::IntoBytes::as_bytes(&header));
        let (frames, tag_room) = rest.split_at_mut(rest.len() - TAG_BYTES);
        let tag = key.seal_in_place_separate_tag(nonce(counter), Aad::from(&*head), frames);
        tag_room.copy_from_slice(tag.expect("a datagram is within the cipher's limit").as_ref());
        counter
    }
}

#[repr(C)]
pub struct Opener {
    rekey_bits: u8,
    /// For datagrams that a key change overtook.
    previous: Option<Box<Key>>,
    key: Key,
}

impl Opener {
    pub fn new(secrets: &Secrets) -> Opener {
        let key = Key::new(algorithm(secrets.cipher), 0, secrets.receiving);
        Opener { rekey_bits: secrets.rekey_bits, previous: None, key }
    }

    /// Decrypts in place, and returns the frames.
    #[inline]
    pub fn open<'a>(&mut self, counter: u64, datagram: &'a mut [u8]) -> Option<&'a [u8]> {
        let generation = counter >> self.rekey_bits;
        if generation == self.key.generation {
            return self.key.open(counter, datagram);
        }
        if generation < self.key.generation {
            let previous = self.previous.as_ref().filter(|key| key.generation == generation)?;
            return previous.open(counter, datagram);
        }
        if generation - self.key.generation > MAX_GENERATIONS_AHEAD {
            return None;
        }
        let next = self.key.advanced_to(generation);
        let frames = next.open(counter, datagram)?;
        self.previous = Some(Box::new(std::mem::replace(&mut self.key, next)));
        Some(frames)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::session::replay::ReplayWindow;
    use crate::wire::datagram::ConnectionId;
    use crate::wire::expand;

    #[test]
    fn f22_counters_and_keys_carry_on_past_two_to_the_32() {
        for cipher in [Cipher::Aes256Gcm, Cipher::ChaCha20Poly1305] {
            let secrets = Secrets { cipher, rekey_bits: 22, sending: [7; 32], receiving: [7; 32] };
            let (mut sealer, mut opener) = (Sealer::new(&secrets), Opener::new(&secrets));
            let mut window = ReplayWindow::default();
            sealer.next_counter = (1 << 32) - 3;
            opener.key = opener.key.advanced_to(sealer.next_counter >> 22);
            window.commit(sealer.next_counter - 1);

            let mut datagrams = [[0; HEADER_BYTES + 1 + TAG_BYTES]; 6];
            for (index, datagram) in datagrams.iter_mut().enumerate() {
                datagram[HEADER_BYTES] = index as u8;
                if index % 2 == 0 {
                    sealer.get_ready();
                }
                sealer.seal(ConnectionId(1), Ask::Nothing, datagram);
            }
            // The last of the old key's datagrams arrives after the new key's first.
            for index in [0, 1, 3, 2, 5, 4] {
                let low = Header::parse(&datagrams[index]).unwrap().1.counter_low();
                let counter = expand(low.into(), 32, window.end() as i64) as u64;
                assert_eq!(counter, (1 << 32) - 3 + index as u64);
                assert!(window.is_fresh(counter));
                assert_eq!(opener.open(counter, &mut datagrams[index]), Some(&[index as u8][..]));
                window.commit(counter);
                assert!(!window.is_fresh(counter));
            }
        }
    }
}
