//! A call's parameters or result, as the bytes that travel. They are either *attached*, after
//! their message's JSON, or for a peer without [`Feature::CallPayloads`] *inline*, as a field of it.

use std::fmt;

use bytes::Bytes;
use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use serde_json::value::RawValue;

use super::features::{Feature, Features};
use super::frame::{Codec, MAX_MESSAGE_BYTES};

/// A body of this size or more is *large*. If it comes attached, its receiver sends a receipt.
pub const LARGE_BYTES: usize = 4096;

/// No JSON has this byte, so it ends the head. The codec and the body follow.
const SEPARATOR: u8 = 0;
const MAX_HEAD_BYTES: usize = 4096;
/// A large body starts no earlier, so that a hub has room to write its own head in front.
const PADDED_HEAD_BYTES: usize = 1024;
/// A peer reads no message that is nested 128 deep, and an inline body lies within one.
const MAX_INLINE_NESTING: usize = 120;

/// Nothing has checked that one with the JSON codec is JSON.
#[derive(Clone, Debug)]
pub struct RawBody {
    codec: Codec,
    /// If it came attached, this is its whole message, in which it begins at `start`.
    buffer: Bytes,
    start: usize,
}

/// Why a body cannot go inline.
#[derive(Debug, thiserror::Error)]
pub enum NotInline {
    #[error("{peer} is of an earlier release, which takes JSON and no bytes")]
    Bytes { peer: &'static str },
    #[error("{peer} is of an earlier release, which takes up to {limit} bytes and not {bytes}")]
    TooLarge { peer: &'static str, bytes: usize, limit: usize },
    #[error("{peer} could not read it as JSON: {error}")]
    NotJson { peer: &'static str, error: serde_json::Error },
}

impl RawBody {
    pub fn new(codec: Codec, bytes: impl Into<Bytes>) -> RawBody {
        RawBody { codec, buffer: bytes.into(), start: 0 }
    }

    pub fn codec(&self) -> Codec {
        self.codec
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    pub fn into_bytes(self) -> Bytes {
        self.buffer.slice(self.start..)
    }

    pub fn size(&self) -> usize {
        self.as_bytes().len()
    }

    pub fn is_large(&self) -> bool {
        self.size() >= LARGE_BYTES
    }

    /// For the receiver: whether its sender waits for a receipt.
    pub fn needs_receipt(&self) -> bool {
        self.start > 0 && self.is_large()
    }

    /// Whether it can go to a `peer` that has these features and takes `limit` bytes inline.
    pub fn check_for(
        &self,
        peer: &'static str,
        features: Features,
        limit: usize,
    ) -> Result<(), NotInline> {
        if features.has(Feature::CallPayloads) {
            return Ok(());
        } else if self.codec != Codec::Json {
            return Err(NotInline::Bytes { peer });
        } else if self.size() > limit {
            return Err(NotInline::TooLarge { peer, bytes: self.size(), limit });
        }
        let mut reader = serde_json::Deserializer::from_slice(self.as_bytes());
        let checked = Readable(MAX_INLINE_NESTING).deserialize(&mut reader);
        checked.and_then(|()| reader.end()).map_err(|error| NotInline::NotJson { peer, error })
    }

    /// Leaves a gap, for which no field is written.
    pub fn take(&mut self) -> RawBody {
        std::mem::replace(self, RawBody::new(Codec::Json, Bytes::new()))
    }

    pub(super) fn is_taken(&self) -> bool {
        self.buffer.is_empty()
    }

    /// Where a message's JSON ends, given where it starts.
    pub fn end_of_head(message: &[u8], json_start: usize) -> usize {
        let json = message.iter().take(MAX_HEAD_BYTES - 1).skip(json_start);
        json.copied().position(|it| it == SEPARATOR).map_or(message.len(), |it| json_start + it)
    }

    /// Becomes what is attached at `end_of_head`, if anything is. Gives a faulty message back.
    pub fn detach_from(&mut self, message: Bytes, end_of_head: usize) -> Result<(), Bytes> {
        let codec = match &message[end_of_head..] {
            [] => return Ok(()),
            [_, _, body @ ..] if body.len() > MAX_MESSAGE_BYTES => return Err(message),
            [_, 0, ..] => Codec::Binary,
            [_, 1, ..] => Codec::Json,
            _ => return Err(message),
        };
        *self = RawBody { codec, buffer: message, start: end_of_head + 2 };
        Ok(())
    }

    /// The whole message. Where the head fits in front of the body, the body is not copied.
    pub fn attach_to(self, mut head: Vec<u8>) -> Vec<u8> {
        let is_in_place = self.is_large() && head.len() + 2 <= self.start;
        if self.is_large() {
            let start = if is_in_place { self.start } else { PADDED_HEAD_BYTES };
            head.resize(head.len().max(start - 2), b' ');
        }
        head.extend([SEPARATOR, self.codec as u8]);
        if !is_in_place {
            head.extend_from_slice(self.as_bytes());
            return head;
        }
        let mut message = Vec::from(self.buffer);
        message[..head.len()].copy_from_slice(&head);
        message
    }
}

impl Default for RawBody {
    fn default() -> RawBody {
        RawBody::new(Codec::Json, "null")
    }
}

impl PartialEq for RawBody {
    fn eq(&self, other: &RawBody) -> bool {
        (self.codec, self.as_bytes()) == (other.codec, other.as_bytes())
    }
}

impl From<Value> for RawBody {
    fn from(value: Value) -> RawBody {
        RawBody::new(Codec::Json, serde_json::to_vec(&value).expect("its keys are strings"))
    }
}

/// Fails unless it is one JSON value, so it can never pose as the fields beside it.
impl Serialize for RawBody {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let json = serde_json::from_slice::<&RawValue>(self.as_bytes());
        json.map_err(serde::ser::Error::custom)?.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for RawBody {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<RawBody, D::Error> {
        let text = Box::<str>::from(Box::<RawValue>::deserialize(deserializer)?);
        Ok(RawBody::new(Codec::Json, String::from(text)))
    }
}

/// Takes the JSON that a `Value` would, to this depth, and builds nothing.
#[derive(Clone, Copy)]
struct Readable(usize);

impl Readable {
    fn inner<E: de::Error>(self) -> Result<Readable, E> {
        self.0.checked_sub(1).map(Readable).ok_or_else(|| E::custom("it is nested too deep"))
    }
}

impl<'de> DeserializeSeed<'de> for Readable {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! accept {
    ($($method:ident($value:ty),)*) => {
        $(fn $method<E>(self, _: $value) -> Result<(), E> { Ok(()) })*
    };
}

impl<'de> Visitor<'de> for Readable {
    type Value = ();

    accept! { visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str), }

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        let inner = self.inner()?;
        while items.next_element_seed(inner)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        let inner = self.inner()?;
        while fields.next_key::<IgnoredAny>()?.is_some() {
            fields.next_value_seed(inner)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::control::{Control, OperationResponse};

    fn response(operation: &str, result: RawBody) -> Control {
        Control::OperationResponse(OperationResponse {
            request: 6,
            operation: operation.into(),
            result,
        })
    }

    fn result_of(message: Vec<u8>) -> RawBody {
        let Ok((_, Control::OperationResponse(it))) = Control::read(message.into()) else {
            panic!()
        };
        it.result
    }

    #[test]
    fn a_body_is_attached_or_inline_as_the_peer_takes_it() {
        let message = || response("/a", RawBody::new(Codec::Json, "[1, 2]"));
        let attached = b"\x21\0\0\0\0\0\0{\"request\":6,\"operation\":\"/a\"}\0\x01[1, 2]";
        let inline = b"\x21\0\0\0\0\0\0{\"request\":6,\"operation\":\"/a\",\"result\":[1, 2]}";
        for (features, bytes) in [(Features::ALL, &attached[..]), (Features::NONE, inline)] {
            assert_eq!(message().encode_for(features), bytes);
            assert_eq!(result_of(bytes.to_vec()).as_bytes(), b"[1, 2]");
        }
        let end = attached.len() - 7;
        for faulty in [attached[..end].to_vec(), [&attached[..end], b"\x07"].concat()] {
            assert!(Control::read(faulty.into()).is_err());
        }
    }

    #[test]
    fn a_large_body_is_passed_on_where_it_lies() {
        let body = RawBody::new(Codec::Binary, vec![0; 100_000]);
        let first = result_of(response("/a", body.clone()).encode_for(Features::ALL));
        let address = first.as_bytes().as_ptr();
        let second = result_of(response(&"/\"".repeat(127), first).encode_for(Features::ALL));
        assert!(second == body && second.as_bytes().as_ptr() == address);
    }

    #[test]
    fn only_readable_json_goes_inline() {
        let check = |codec, text: &str| {
            RawBody::new(codec, text.to_owned()).check_for("it", Features::NONE, 1000)
        };
        assert!(check(Codec::Json, r#" {"a":[1,-1,0.5,true,null,"\n"]} "#).is_ok());
        assert!(matches!(check(Codec::Binary, "1"), Err(NotInline::Bytes { .. })));
        assert!(matches!(check(Codec::Json, &"1".repeat(1001)), Err(NotInline::TooLarge { .. })));
        let deep = "[".repeat(121) + &"]".repeat(121);
        for text in ["", "{", r#"1,"caller":"admin""#, "1e999", r#"{"\ud800":1}"#, &deep] {
            assert!(matches!(check(Codec::Json, text), Err(NotInline::NotJson { .. })), "{text}");
        }
    }
}
