//! A key that is expanded for its cipher, by whichever library is quicker for a datagram.
//!
//! A crowd's small datagrams cost mostly cache misses, and `ring` keeps a key where the hub can
//! prefetch it. AWS-LC does not, but with AVX-512 it needs half the time for each byte.

#[cfg(target_arch = "x86_64")]
use aws_lc_rs::aead as bulk;
use ring::aead as inline;
#[cfg(not(target_arch = "x86_64"))]
use ring::aead as bulk;

use crate::net::BASE_DATAGRAM_BYTES;
use crate::wire::datagram::{HEADER_BYTES, TAG_BYTES};
use crate::wire::hello::Cipher;

#[repr(C)]
pub struct Aead {
    inline: inline::LessSafeKey,
    /// Made for the first datagram above the base size, which only a busy sender has.
    bulk: Option<Box<bulk::LessSafeKey>>,
}

// The two libraries have the same names, and no trait in common.
macro_rules! expand {
    ($library:ident, $cipher:expr, $key:expr) => {{
        let algorithm = match $cipher {
            Cipher::ChaCha20Poly1305 => &$library::CHACHA20_POLY1305,
            Cipher::Aes256Gcm | Cipher::Unknown => &$library::AES_256_GCM,
        };
        let key = $library::UnboundKey::new(algorithm, $key);
        $library::LessSafeKey::new(key.expect("both ciphers take 32 bytes"))
    }};
}

macro_rules! seal {
    ($library:ident, $key:expr, $counter:expr, $datagram:expr) => {{
        let (header, rest) = $datagram.split_at_mut(HEADER_BYTES);
        let (frames, tag_room) = rest.split_at_mut(rest.len() - TAG_BYTES);
        let nonce = $library::Nonce::assume_unique_for_key(nonce($counter));
        let tag = $key.seal_in_place_separate_tag(nonce, $library::Aad::from(&*header), frames);
        tag_room.copy_from_slice(tag.expect("a datagram is within the cipher's limit").as_ref());
    }};
}

macro_rules! open {
    ($library:ident, $key:expr, $counter:expr, $datagram:expr) => {{
        let (header, sealed) = $datagram.split_at_mut(HEADER_BYTES);
        let nonce = $library::Nonce::assume_unique_for_key(nonce($counter));
        $key.open_in_place(nonce, $library::Aad::from(&*header), sealed).ok().map(|it| &*it)
    }};
}

impl Aead {
    pub fn new(cipher: Cipher, key: &[u8; 32]) -> Aead {
        Aead { inline: expand!(inline, cipher, key), bulk: None }
    }

    /// Whether to call [`add_bulk`](Aead::add_bulk), for a datagram that is known to be authentic.
    #[inline]
    pub fn lacks_bulk_for(&self, datagram_bytes: usize) -> bool {
        datagram_bytes > BASE_DATAGRAM_BYTES && self.bulk.is_none()
    }

    /// With the same arguments as [`new`](Aead::new).
    #[cold]
    pub fn add_bulk(&mut self, cipher: Cipher, key: &[u8; 32]) {
        self.bulk = Some(Box::new(expand!(bulk, cipher, key)));
    }

    /// Encrypts what lies between the header and the tag, and fills in the tag.
    #[inline]
    pub fn seal(&self, counter: u64, datagram: &mut [u8]) {
        match self.bulk_for(datagram) {
            Some(key) => seal!(bulk, key, counter, datagram),
            None => seal!(inline, self.inline, counter, datagram),
        }
    }

    /// Decrypts in place, and returns the frames. Only a long burst makes up for fetching the bulk key.
    #[inline]
    pub fn open<'a>(
        &self,
        counter: u64,
        datagram: &'a mut [u8],
        is_long_burst: bool,
    ) -> Option<&'a [u8]> {
        match self.bulk_for(datagram).filter(|_| is_long_burst) {
            Some(key) => open!(bulk, key, counter, datagram),
            None => open!(inline, self.inline, counter, datagram),
        }
    }

    #[inline]
    fn bulk_for(&self, datagram: &[u8]) -> Option<&bulk::LessSafeKey> {
        (datagram.len() > BASE_DATAGRAM_BYTES).then_some(&self.bulk)?.as_deref()
    }
}

#[inline]
fn nonce(counter: u64) -> [u8; 12] {
    let mut nonce = [0; 12];
    nonce[4..].copy_from_slice(&counter.to_be_bytes());
    nonce
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_library_opens_what_the_other_seals_and_refuses_a_changed_bit() {
        let mut random = fastrand::Rng::with_seed(1);
        for cipher in [Cipher::Aes256Gcm, Cipher::ChaCha20Poly1305] {
            let mut aead = Aead::new(cipher, &[7; 32]);
            aead.add_bulk(cipher, &[7; 32]);
            for counter in 0..50 {
                let mut plain = vec![0; random.usize(BASE_DATAGRAM_BYTES + 1..9000)];
                random.fill(&mut plain);
                let (mut sealed, mut expected) = (plain.clone(), plain.clone());
                aead.seal(counter, &mut sealed);
                seal!(inline, aead.inline, counter, expected);
                assert_eq!(sealed, expected);
                expected[random.usize(..plain.len())] ^= 1;
                assert_eq!(aead.open(counter, &mut expected, true), None);
                let frames = &plain[HEADER_BYTES..plain.len() - TAG_BYTES];
                assert_eq!(aead.open(counter, &mut sealed.clone(), false), Some(frames));
                assert_eq!(aead.open(counter, &mut sealed, true), Some(frames));
            }
        }
    }
}
