//! [`Body`]: a call's parameters or result. It is encoded and parsed on the application's thread.

use bytes::Bytes;
use serde_json::Value;

use super::error::{Error, Result};
use crate::wire::body::RawBody;
use crate::wire::frame::Codec;

/// A receiver reads no JSON that is nested 128 deep, counting the message around it.
const MAX_NESTING: usize = 100;

/// The parameters or the result of a call, of up to 16 MiB.
#[derive(Clone, Debug, PartialEq)]
pub enum Body {
    Json(Value),
    Bytes(Bytes),
}

impl Body {
    pub(super) fn encode(self) -> Result<RawBody> {
        match self {
            Body::Json(value) if is_nested_past(&value, MAX_NESTING) => {
                Err(Error::invalid(format!("JSON may be nested at most {MAX_NESTING} deep")))
            }
            Body::Json(value) => Ok(value.into()),
            Body::Bytes(bytes) => Ok(RawBody::new(Codec::Binary, bytes)),
        }
    }

    pub(super) fn decode(raw: RawBody) -> serde_json::Result<Body> {
        match raw.codec() {
            Codec::Json => serde_json::from_slice(raw.as_bytes()).map(Body::Json),
            Codec::Binary => Ok(Body::Bytes(raw.into_bytes())),
        }
    }
}

impl From<Value> for Body {
    fn from(value: Value) -> Body {
        Body::Json(value)
    }
}

impl From<Bytes> for Body {
    fn from(bytes: Bytes) -> Body {
        Body::Bytes(bytes)
    }
}

impl From<Vec<u8>> for Body {
    fn from(bytes: Vec<u8>) -> Body {
        Body::Bytes(bytes.into())
    }
}

impl From<&[u8]> for Body {
    fn from(bytes: &[u8]) -> Body {
        bytes.to_vec().into()
    }
}

fn is_nested_past(value: &Value, levels: usize) -> bool {
    let is_past = |inner| levels == 0 || is_nested_past(inner, levels - 1);
    match value {
        Value::Array(items) => items.iter().any(is_past),
        Value::Object(fields) => fields.values().any(is_past),
        _ => false,
    }
}
