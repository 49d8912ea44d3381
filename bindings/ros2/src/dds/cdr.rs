//! Payloads: CDR with its four-byte header, as in a ROS 2 bag.

use anyhow::bail;
use byteorder::{BigEndian, LittleEndian};
use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub const HEADER_BYTES: usize = 4;
pub const NOT_CDR: &str = "not CDR";

pub fn is_cdr(payload: &[u8]) -> bool {
    matches!(payload, [0, 0 | 1, _, _, _, ..])
}

pub fn encode<T: Serialize>(value: &T) -> Bytes {
    let body = cdr_encoding::to_vec::<T, LittleEndian>(value).expect("the bridge's types fit CDR");
    [&[0, 1, 0, 0], &body[..]].concat().into()
}

pub fn decode<T: DeserializeOwned>(payload: &[u8]) -> anyhow::Result<T> {
    let (value, _) = match payload {
        [0, 0, _, _, body @ ..] => cdr_encoding::from_bytes::<T, BigEndian>(body)?,
        [0, 1, _, _, body @ ..] => cdr_encoding::from_bytes::<T, LittleEndian>(body)?,
        _ => bail!(NOT_CDR),
    };
    Ok(value)
}
