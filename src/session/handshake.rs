//! The Noise IK exchange: one hello from the client, one answer from the hub.

use snow::HandshakeState;
use zerocopy::IntoBytes;

use super::keys::Secrets;
use crate::identity::{PublicKey, SecretKey};
use crate::net::BASE_DATAGRAM_BYTES;
use crate::wire::datagram::{HEADER_BYTES, Header, Kind};
use crate::wire::hello::{Answer, Cipher, Hello, Welcome};

const NOISE: &str = "Noise_IK_25519_ChaChaPoly_SHA256";
const PROLOGUE: &[u8] = b"flowhub";
const KEY_BYTES: usize = 32;
/// The ephemeral key, the sealed static key and the payload's tag.
const NOISE_OVERHEAD_BYTES: usize = KEY_BYTES + (KEY_BYTES + 16) + 16;

/// A hello is padded to this, and no answer is longer, so the hub amplifies nothing.
pub const MIN_HELLO_BYTES: usize = 512;

pub type Cookie = [u8; 16];

fn builder(secret: &SecretKey) -> snow::Builder<'_> {
    snow::Builder::new(NOISE.parse().expect("the pattern's name is valid"))
        .prologue(PROLOGUE)
        .and_then(|builder| builder.local_private_key(secret.as_bytes()))
        .expect("each is set once")
}

fn write(noise: &mut HandshakeState, head: &[u8], payload: &[u8]) -> Option<Vec<u8>> {
    let mut datagram = vec![0; BASE_DATAGRAM_BYTES];
    datagram[..head.len()].copy_from_slice(head);
    let length = noise.write_message(payload, &mut datagram[head.len()..]).ok()?;
    datagram.truncate(head.len() + length);
    Some(datagram)
}

fn read(noise: &mut HandshakeState, message: &[u8]) -> Option<Vec<u8>> {
    let mut payload = [0; BASE_DATAGRAM_BYTES];
    let length = noise.read_message(message, &mut payload).ok()?;
    Some(payload[..length].to_vec())
}

fn secrets(noise: &mut HandshakeState, welcome: &Welcome) -> Secrets {
    let (to_hub, to_client) = noise.dangerously_get_raw_split();
    let (sending, receiving) =
        if noise.is_initiator() { (to_hub, to_client) } else { (to_client, to_hub) };
    Secrets { cipher: welcome.cipher, rekey_bits: welcome.timers.rekey_bits, sending, receiving }
}

/// AES-GCM first where the processor has it; without, ChaCha20 is faster and safer.
pub fn preferred_ciphers() -> Vec<Cipher> {
    #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
    let has_aes = std::arch::is_x86_feature_detected!("aes");
    #[cfg(target_arch = "aarch64")]
    let has_aes = std::arch::is_aarch64_feature_detected!("aes");
    #[cfg(not(any(target_arch = "x86", target_arch = "x86_64", target_arch = "aarch64")))]
    let has_aes = false;
    let mut ciphers = vec![Cipher::ChaCha20Poly1305, Cipher::Aes256Gcm];
    if has_aes {
        ciphers.reverse();
    }
    ciphers
}

/// The hub's choice among a client's ciphers: AES-GCM only if both ends prefer it, or it is alone.
pub fn choose_cipher(offered: &[Cipher]) -> Option<Cipher> {
    choose(&preferred_ciphers(), offered)
}

fn choose(own: &[Cipher], offered: &[Cipher]) -> Option<Cipher> {
    let without_aes = own.first().filter(|&&first| first == Cipher::ChaCha20Poly1305);
    let first_known = offered.iter().find(|cipher| own.contains(cipher));
    without_aes.filter(|cipher| offered.contains(cipher)).or(first_known).copied()
}

/// The client's side of one attempt.
pub struct Initiator {
    noise: Box<HandshakeState>,
    datagram: Vec<u8>,
}

impl Initiator {
    /// `None` if the hello does not fit a datagram.
    pub fn new(
        secret: &SecretKey,
        hub_key: &PublicKey,
        attempt: u32,
        hello: &Hello,
    ) -> Option<Initiator> {
        Initiator::with_json(secret, hub_key, attempt, serde_json::to_vec(hello).ok()?)
    }

    pub fn with_json(
        secret: &SecretKey,
        hub_key: &PublicKey,
        attempt: u32,
        mut payload: Vec<u8>,
    ) -> Option<Initiator> {
        let mut noise =
            builder(secret).remote_public_key(&hub_key.0).ok()?.build_initiator().ok()?;
        let head =
            [Header::handshake(Kind::Hello, attempt).as_bytes(), &Cookie::default()].concat();
        let padded = MIN_HELLO_BYTES - head.len() - NOISE_OVERHEAD_BYTES;
        payload.resize(payload.len().max(padded), b' ');
        let datagram = write(&mut noise, &head, &payload)?;
        Some(Initiator { noise: Box::new(noise), datagram })
    }

    pub fn datagram(&self) -> &[u8] {
        &self.datagram
    }

    /// Takes the cookie from the hub's reply. False if it has one already or the reply is bad.
    pub fn set_cookie(&mut self, reply: &[u8]) -> bool {
        let room = &mut self.datagram[HEADER_BYTES..][..size_of::<Cookie>()];
        let usable = *room == Cookie::default() && reply.len() == HEADER_BYTES + room.len();
        if usable {
            room.copy_from_slice(&reply[HEADER_BYTES..]);
        }
        usable
    }

    /// A forged answer gives `None`, and leaves the attempt able to take the real one.
    pub fn read_answer(&mut self, datagram: &[u8]) -> Option<Answer> {
        serde_json::from_slice(&read(&mut self.noise, datagram.get(HEADER_BYTES..)?)?).ok()
    }

    pub fn secrets(&mut self, welcome: &Welcome) -> Secrets {
        secrets(&mut self.noise, welcome)
    }
}

/// The parts of a hello that can be read before any costly work.
pub struct Envelope<'a> {
    pub attempt: u32,
    pub cookie: &'a Cookie,
    pub ephemeral: &'a [u8; KEY_BYTES],
    message: &'a [u8],
}

impl<'a> Envelope<'a> {
    pub fn parse(datagram: &'a [u8]) -> Option<Envelope<'a>> {
        let (kind, header) = Header::parse(datagram)?;
        let (cookie, message) = datagram[HEADER_BYTES..].split_first_chunk()?;
        let envelope = Envelope {
            attempt: header.attempt(),
            cookie,
            ephemeral: message.first_chunk()?,
            message,
        };
        (kind == Kind::Hello && datagram.len() >= MIN_HELLO_BYTES).then_some(envelope)
    }
}

/// The hub's side: a hello that has been opened, and awaits its answer.
pub struct Responder<H = Hello> {
    noise: Box<HandshakeState>,
    attempt: u32,
    pub client_key: PublicKey,
    pub hello: H,
}

impl Responder {
    /// `None` unless the hello is both authentic and well formed.
    pub fn open(secret: &SecretKey, envelope: &Envelope) -> Option<Responder> {
        Responder::unseal(secret, envelope)?.parse().ok()
    }
}

impl Responder<Vec<u8>> {
    /// `None` if the hello was not sealed for this key.
    pub fn unseal(secret: &SecretKey, envelope: &Envelope) -> Option<Self> {
        let mut noise = builder(secret).build_responder().ok()?;
        let hello = read(&mut noise, envelope.message)?;
        let client_key = PublicKey(noise.get_remote_static()?.try_into().ok()?);
        Some(Responder { noise: Box::new(noise), attempt: envelope.attempt, client_key, hello })
    }

    /// Gives itself back if the JSON is no hello, so that it can still be refused.
    pub fn parse(self) -> Result<Responder, Self> {
        let Ok(hello) = serde_json::from_slice(&self.hello) else { return Err(self) };
        let Responder { noise, attempt, client_key, .. } = self;
        Ok(Responder { noise, attempt, client_key, hello })
    }
}

impl<H> Responder<H> {
    /// The datagram to send, or `None` if it would be longer than a hello.
    pub fn answer(&mut self, answer: &Answer) -> Option<Vec<u8>> {
        let head = Header::handshake(Kind::Welcome, self.attempt);
        let datagram = write(&mut self.noise, head.as_bytes(), &serde_json::to_vec(answer).ok()?)?;
        (datagram.len() <= MIN_HELLO_BYTES).then_some(datagram)
    }

    /// Valid once the welcome has been answered.
    pub fn secrets(&mut self, welcome: &Welcome) -> Secrets {
        secrets(&mut self.noise, welcome)
    }
}

#[cfg(test)]
mod tests {
    use super::Cipher::{Aes256Gcm as Aes, ChaCha20Poly1305 as ChaCha, Unknown};
    use super::choose;

    #[test]
    fn aes_is_chosen_only_if_both_ends_prefer_it_or_it_is_alone() {
        let (with_aes, without_aes) = ([Aes, ChaCha], [ChaCha, Aes]);
        assert_eq!(choose(&with_aes, &[Unknown, Aes, ChaCha]), Some(Aes));
        assert_eq!(choose(&with_aes, &without_aes), Some(ChaCha));
        assert_eq!(choose(&without_aes, &with_aes), Some(ChaCha));
        assert_eq!(choose(&without_aes, &[Aes]), Some(Aes));
        assert_eq!(choose(&without_aes, &[Unknown]), None);
    }
}
