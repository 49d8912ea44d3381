//! The create command: what each side says, how it proves the secret, and how keys travel.

use std::time::Duration;

use ring::{aead, hmac};
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, IntoBytes};

use super::cipher::{self, Key, Side};
use super::profile::{
    CHALLENGE_BYTES, KEY_BYTES, MAC_BYTES, MAX_TEXT_BYTES, NONCE_BYTES, label, result,
};
use super::wire::{Header, Message, Writer};
use super::{Cipher, Field, Function, Id, Permission, Secret, Serial, Tag, tag};
use crate::identity::random_bytes;

pub type Nonce = [u8; NONCE_BYTES];
pub type Challenge = [u8; CHALLENGE_BYTES];
/// A key's number, then the key under AES-GCM.
pub type WrappedKey = [u8; 4 + KEY_BYTES + MAC_BYTES];
/// Random for each start of a program, so that its peer can tell that it has forgotten.
pub type Run = [u8; 8];

/// A unit's management information.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Description {
    pub name: String,
    pub maker: String,
    pub model: String,
    pub software_version: String,
    pub functions: Vec<Function>,
}

impl Description {
    /// The functions' names and commas, so that a login fits one message.
    pub(super) const MAX_FUNCTION_LIST_BYTES: usize = 768;

    pub(super) fn fields(&self) -> [Field; 5] {
        [
            Field::new(tag::NAME, self.name.clone()),
            Field::new(tag::MAKER, self.maker.clone()),
            Field::new(tag::MODEL, self.model.clone()),
            Field::new(tag::SOFTWARE_VERSION, self.software_version.clone()),
            Field::new(tag::FUNCTIONS, Function::join(&self.functions)),
        ]
    }

    /// This one with the fields that belong to it. `None` if one breaks its limits.
    pub fn with(&self, fields: &[Field]) -> Option<Description> {
        let all = [&self.fields(), fields].concat();
        Description::read(|tag| Some(&all.iter().rfind(|field| field.tag == tag)?.value[..]))
    }

    /// Reads the parameter tags of a login or a tag store. `None` if one breaks its limits.
    pub fn read<'a>(field: impl Fn(Tag) -> Option<&'a [u8]>) -> Option<Description> {
        let text = |tag, max_bytes| {
            let text = str::from_utf8(field(tag).unwrap_or_default()).ok()?;
            (text.len() <= max_bytes && !text.contains(char::is_control)).then(|| text.to_owned())
        };
        let functions = text(tag::FUNCTIONS, Description::MAX_FUNCTION_LIST_BYTES)?;
        Some(Description {
            name: text(tag::NAME, MAX_TEXT_BYTES)?,
            maker: text(tag::MAKER, MAX_TEXT_BYTES)?,
            model: text(tag::MODEL, MAX_TEXT_BYTES)?,
            software_version: text(tag::SOFTWARE_VERSION, MAX_TEXT_BYTES)?,
            functions: Function::parse_list(&functions).ok()?,
        })
    }
}

/// A create request. The first has an all-zero challenge, and asks for a real one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Login {
    pub serial: Serial,
    pub description: Description,
    pub cipher: Cipher,
    pub run: Run,
    pub nonce: Nonce,
    pub challenge: Challenge,
}

impl Login {
    pub fn write(&self, header: &Header, secret: &Secret) -> Vec<u8> {
        let writer = Writer::new(header).field(tag::SERIAL, self.serial.as_str().as_bytes());
        let writer = (self.description.fields().iter())
            .fold(writer, |writer, field| writer.field(field.tag, &field.value))
            .field(tag::CIPHER, &[self.cipher as u8])
            .field(tag::RUN, &self.run)
            .field(tag::NONCE, &self.nonce)
            .field(tag::CHALLENGE, &self.challenge);
        finish_with_proof(writer, secret)
    }

    pub fn read(message: &Message) -> Option<Login> {
        let [cipher] = fixed(message, tag::CIPHER)?;
        Some(Login {
            serial: Serial::from_bytes(message.field(tag::SERIAL)?)?,
            description: Description::read(|tag| message.field(tag))?,
            cipher: *Cipher::ALL.get(usize::from(cipher))?,
            run: fixed(message, tag::RUN)?,
            nonce: fixed(message, tag::NONCE)?,
            challenge: fixed(message, tag::CHALLENGE)?,
        })
    }
}

/// The node's reply to a login that it accepts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Welcome {
    pub id: Id,
    pub unix_micros: i64,
    pub permission: Permission,
    pub plain_allowed: bool,
    pub keepalive: Duration,
    pub run: Run,
    pub nonce: Nonce,
    pub key: WrappedKey,
}

impl Welcome {
    pub fn write(&self, header: &Header, secret: &Secret) -> Vec<u8> {
        let keepalive_ms = u32::try_from(self.keepalive.as_millis()).unwrap_or(u32::MAX);
        let flags = [self.permission as u8, self.plain_allowed.into()];
        let writer = Writer::new(header)
            .field(tag::RESULT, &[result::DONE])
            .field(tag::ID, self.id.as_bytes())
            .field(tag::TIME, &self.unix_micros.to_be_bytes())
            .field(tag::TERMS, &[&flags[..], &keepalive_ms.to_be_bytes()].concat())
            .field(tag::RUN, &self.run)
            .field(tag::NONCE, &self.nonce)
            .field(tag::MESSAGE_KEY, &self.key);
        finish_with_proof(writer, secret)
    }

    pub fn read(message: &Message) -> Option<Welcome> {
        let [permission, plain_allowed, keepalive_ms @ ..] = fixed::<6>(message, tag::TERMS)?;
        Some(Welcome {
            id: Id::read_from_bytes(message.field(tag::ID)?).ok()?,
            unix_micros: i64::from_be_bytes(fixed(message, tag::TIME)?),
            permission: *Permission::ALL.get(usize::from(permission))?,
            plain_allowed: plain_allowed == 1,
            keepalive: Duration::from_millis(u32::from_be_bytes(keepalive_ms).into()),
            run: fixed(message, tag::RUN)?,
            nonce: fixed(message, tag::NONCE)?,
            key: fixed(message, tag::MESSAGE_KEY)?,
        })
    }
}

/// Whether a login or a welcome was written by a holder of `secret`.
pub fn is_proven(message: &[u8], secret: &Secret) -> bool {
    (message.split_last_chunk::<MAC_BYTES>())
        .is_some_and(|(covered, mac)| cipher::is_same(&proof(covered, secret), mac))
}

/// Encrypts the message keys of one login under the unit's secret.
pub struct KeyWrapper {
    key: aead::LessSafeKey,
    cipher: Cipher,
}

impl KeyWrapper {
    pub fn new(secret: &Secret, login: &Login) -> Box<KeyWrapper> {
        let salt = [&login.nonce[..], &login.challenge].concat();
        let bytes: [u8; 32] = cipher::derive(&salt, secret.bytes(), label::WRAP);
        Box::new(KeyWrapper { key: cipher::aes_gcm_key(&bytes), cipher: login.cipher })
    }

    /// Makes a new key. The number is the nonce, so each is issued once.
    pub fn issue(&self, number: u32) -> (Box<Key>, WrappedKey) {
        let mut material = random_bytes();
        let key = Key::new(Side::Node, self.cipher, number, &material);
        let mac = (self.key)
            .seal_in_place_separate_tag(cipher::nonce(number), aead::Aad::empty(), &mut material)
            .expect("a key is short");
        let wrapped = [&number.to_be_bytes()[..], &material, mac.as_ref()].concat();
        (key, wrapped.try_into().expect("the parts add up"))
    }

    pub fn unwrap(&self, wrapped: &[u8]) -> Option<Box<Key>> {
        let mut wrapped = WrappedKey::try_from(wrapped).ok()?;
        let (number, text) = wrapped.split_first_chunk_mut()?;
        let number = u32::from_be_bytes(*number);
        let material = self.key.open_in_place(cipher::nonce(number), aead::Aad::empty(), text);
        Some(Key::new(Side::Unit, self.cipher, number, material.ok()?.first_chunk()?))
    }
}

pub(super) fn fixed<const N: usize>(message: &Message, tag: Tag) -> Option<[u8; N]> {
    message.field(tag)?.try_into().ok()
}

fn finish_with_proof(writer: Writer, secret: &Secret) -> Vec<u8> {
    let mut message = writer.field(tag::PROOF, &[0; MAC_BYTES]).finish();
    let (covered, mac) = message.split_last_chunk_mut().expect("the proof is last");
    *mac = proof(covered, secret);
    message
}

fn proof(covered: &[u8], secret: &Secret) -> [u8; MAC_BYTES] {
    let key: [u8; 32] = cipher::derive(&[], secret.bytes(), label::PROOF);
    cipher::short_mac(&hmac::Key::new(hmac::HMAC_SHA256, &key), &[covered])
}
