//! Sealing and opening in place. Each direction moves to its next key by its own counter.

use std::time::Duration;

use ring::hkdf;

use super::cipher::Aead;
use crate::wire::datagram::{Ask, ConnectionId, HEADER_BYTES, Header};
use crate::wire::hello::Cipher;

/// How many keys a receiver will skip, and so the most work that a forgery can cause.
const MAX_GENERATIONS_AHEAD: u64 = 4;
/// After a longer pause the bulk key has left the cache, and opening so much with it saves about
/// as long as fetching it takes.
const CACHE_LIFE: Duration = Duration::from_millis(1);
const LONG_BURST_BYTES: u32 = 16 << 10;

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
    aead: Aead,
    secret: [u8; 32],
}

fn key_of(secret: &[u8; 32]) -> [u8; 32] {
    derive(secret, b"flowhub key")
}

fn later_secret(secret: [u8; 32], generations: std::ops::Range<u64>) -> [u8; 32] {
    generations.fold(secret, |secret, _| derive(&secret, b"flowhub next"))
}

impl Key {
    fn new(cipher: Cipher, generation: u64, secret: [u8; 32]) -> Key {
        Key { generation, aead: Aead::new(cipher, &key_of(&secret)), secret }
    }

    #[cold]
    fn advanced_to(&self, cipher: Cipher, generation: u64) -> Key {
        Key::new(cipher, generation, later_secret(self.secret, self.generation..generation))
    }

    #[inline]
    fn open<'a>(
        &mut self,
        cipher: Cipher,
        counter: u64,
        datagram: &'a mut [u8],
        is_long_burst: bool,
    ) -> Option<&'a [u8]> {
        let bytes = datagram.len();
        let frames = self.aead.open(counter, datagram, is_long_burst)?;
        if is_long_burst && self.aead.lacks_bulk_for(bytes) {
            self.aead.add_bulk(cipher, &key_of(&self.secret));
        }
        Some(frames)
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

pub struct Sealer {
    next_counter: u64,
    generation: u64,
    rekey_bits: u8,
    cipher: Cipher,
    /// The expanded key takes over 500 bytes, and most robots are sent only heartbeat replies.
    ready: Option<Box<Aead>>,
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
        self.ready.get_or_insert_with(|| Box::new(Aead::new(self.cipher, &self.key)));
    }

    #[inline]
    pub(super) fn expanded_key(&self) -> Option<&Aead> {
        self.ready.as_deref()
    }

    pub fn rest(&mut self) {
        self.ready = None;
    }

    #[cold]
    fn advance_to(&mut self, generation: u64) {
        self.secret = later_secret(self.secret, self.generation..generation);
        (self.generation, self.key) = (generation, key_of(&self.secret));
        self.ready.iter_mut().for_each(|aead| **aead = Aead::new(self.cipher, &self.key));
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
        let aead = match &mut self.ready {
            Some(aead) => {
                if aead.lacks_bulk_for(datagram.len()) {
                    aead.add_bulk(self.cipher, &self.key);
                }
                &**aead
            }
            None => {
                expanded = Aead::new(self.cipher, &self.key);
                &expanded
            }
        };
        let header = Header::sealed(connection, counter, generation & 1 == 1, ask);
        datagram[..HEADER_BYTES].copy_from_slice(zerocopy::IntoBytes::as_bytes(&header));
        aead.seal(counter, datagram);
        counter
    }
}

#[repr(C)]
pub struct Opener {
    cipher: Cipher,
    rekey_bits: u8,
    /// What has come since the last pause.
    burst_bytes: u32,
    /// For datagrams that a key change overtook.
    previous: Option<Box<Key>>,
    key: Key,
}

impl Opener {
    pub fn new(secrets: &Secrets) -> Opener {
        let Secrets { cipher, rekey_bits, receiving, .. } = *secrets;
        let key = Key::new(cipher, 0, receiving);
        Opener { cipher, rekey_bits, burst_bytes: 0, previous: None, key }
    }

    /// Nothing has come for so long.
    #[inline]
    pub fn handle_pause(&mut self, length: Duration) {
        if length > CACHE_LIFE {
            self.burst_bytes = 0;
        }
    }

    /// Decrypts in place, and returns the frames.
    #[inline]
    pub fn open<'a>(&mut self, counter: u64, datagram: &'a mut [u8]) -> Option<&'a [u8]> {
        self.burst_bytes = self.burst_bytes.saturating_add(datagram.len() as u32);
        let is_long_burst = self.burst_bytes >= LONG_BURST_BYTES;
        let generation = counter >> self.rekey_bits;
        if generation == self.key.generation {
            return self.key.open(self.cipher, counter, datagram, is_long_burst);
        }
        if generation < self.key.generation {
            let previous = self.previous.as_mut().filter(|key| key.generation == generation)?;
            return previous.open(self.cipher, counter, datagram, is_long_burst);
        }
        if generation - self.key.generation > MAX_GENERATIONS_AHEAD {
            return None;
        }
        let mut next = self.key.advanced_to(self.cipher, generation);
        let frames = next.open(self.cipher, counter, datagram, is_long_burst)?;
        self.previous = Some(Box::new(std::mem::replace(&mut self.key, next)));
        Some(frames)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::session::replay::ReplayWindow;
    use crate::wire::datagram::TAG_BYTES;
    use crate::wire::expand;

    #[test]
    fn only_an_authentic_large_datagram_of_a_long_burst_costs_a_second_key() {
        let (cipher, secret) = (Cipher::Aes256Gcm, [1; 32]);
        let secrets = Secrets { cipher, rekey_bits: 22, sending: secret, receiving: secret };
        let (mut opener, mut datagram) = (Opener::new(&secrets), [0; 2000]);
        let counter = Sealer::new(&secrets).seal(ConnectionId(1), Ask::Nothing, &mut datagram);
        for _ in 0..20 {
            opener.handle_pause(CACHE_LIFE * 2);
            assert!(opener.open(counter, &mut datagram.clone()).is_some());
        }
        for _ in 0..20 {
            opener.handle_pause(CACHE_LIFE / 2);
            assert_eq!(opener.open(counter, &mut [0; 2000]), None);
        }
        assert!(opener.key.aead.lacks_bulk_for(2000));
        assert!(opener.open(counter, &mut datagram).is_some());
        assert!(!opener.key.aead.lacks_bulk_for(2000));
    }

    #[test]
    fn f22_counters_and_keys_carry_on_past_two_to_the_32() {
        for cipher in [Cipher::Aes256Gcm, Cipher::ChaCha20Poly1305] {
            let secrets = Secrets { cipher, rekey_bits: 22, sending: [7; 32], receiving: [7; 32] };
            let (mut sealer, mut opener) = (Sealer::new(&secrets), Opener::new(&secrets));
            let mut window = ReplayWindow::default();
            sealer.next_counter = (1 << 32) - 3;
            opener.key = opener.key.advanced_to(cipher, sealer.next_counter >> 22);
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
