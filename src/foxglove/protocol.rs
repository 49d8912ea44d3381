//! The messages of Foxglove's WebSocket protocol, as far as a read-only server has them.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::{Value, json};
use tungstenite::Message;
use tungstenite::protocol::CloseFrame;
use tungstenite::protocol::frame::coding::CloseCode;

use super::catalog::Description;
use crate::{Codec, Schema};

/// The two are the same in all that this server uses.
pub const SUBPROTOCOLS: [&str; 2] = ["foxglove.websocket.v1", "foxglove.sdk.v1"];
const MESSAGE_DATA: u8 = 0x01;
const WARNING_LEVEL: u8 = 1;
const JSON: &str = "json";

#[derive(Deserialize)]
#[serde(tag = "op", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Request {
    Subscribe {
        subscriptions: Vec<Subscribe>,
    },
    Unsubscribe {
        subscription_ids: Vec<u32>,
    },
    /// Publishing, parameters, services and the like, none of which was offered.
    #[serde(other)]
    Other,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Subscribe {
    pub id: u32,
    pub channel_id: u32,
}

pub fn server_info(name: &str) -> Message {
    text(json!({
        "op": "serverInfo",
        "name": format!("flowhub, as {name}"),
        "capabilities": [],
        "supportedEncodings": [],
        "metadata": {},
    }))
}

pub fn advertise(channels: Vec<Value>) -> Message {
    text(json!({ "op": "advertise", "channels": channels }))
}

pub fn unadvertise(ids: &[u32]) -> Message {
    text(json!({ "op": "unadvertise", "channelIds": ids }))
}

/// A warning replaces the last one with its id.
pub fn warning(id: &str, message: &str) -> Message {
    text(json!({ "op": "status", "level": WARNING_LEVEL, "id": id, "message": message }))
}

pub fn remove_warning(id: &str) -> Message {
    text(json!({ "op": "removeStatus", "statusIds": [id] }))
}

pub fn try_later(reason: String) -> CloseFrame {
    CloseFrame { code: CloseCode::Again, reason: reason.into() }
}

/// One entry of [`advertise`].
pub fn channel(id: u32, topic: &str, description: &Description) -> Value {
    let none = Schema::default();
    let schema = description.schema.as_deref().unwrap_or(&none);
    let encoding = declared_encoding(description).unwrap_or(JSON);
    // Viewers refuse JSON that is described in any other language.
    let is_usable = encoding != JSON || matches!(&*schema.definition_encoding, "" | "jsonschema");
    let definition = match &*schema.definition {
        _ if !is_usable || declared_encoding(description).is_none() => String::new(),
        binary if matches!(encoding, "protobuf" | "flatbuffer") => BASE64_STANDARD.encode(binary),
        text => String::from_utf8_lossy(text).into(),
    };
    let mut channel = json!({
        "id": id,
        "topic": topic,
        "encoding": encoding,
        "schemaName": schema.name,
        "schema": definition,
    });
    match &*schema.definition_encoding {
        _ if encoding == JSON => channel["schemaEncoding"] = "jsonschema".into(),
        "" => {}
        language => channel["schemaEncoding"] = language.into(),
    }
    channel
}

/// Whether a flow says nothing of its payloads, so that each goes out [`as_json`].
pub fn is_opaque(description: &Description) -> bool {
    declared_encoding(description).is_none()
}

/// A JSON object as it is, and anything else inside one, since viewers show no bare bytes.
pub fn as_json(payload: bytes::Bytes) -> bytes::Bytes {
    let is_json = |text| serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok();
    let wrapped = match std::str::from_utf8(&payload) {
        Ok(text) if text.trim_start().starts_with('{') && is_json(text) => return payload,
        // Each control character would take six bytes.
        Ok(text) if !text.contains(|it: char| it.is_control() && !it.is_whitespace()) => {
            json!({ "text": text })
        }
        _ => json!({ "base64": BASE64_STANDARD.encode(&payload) }),
    };
    wrapped.to_string().into()
}

pub fn data(subscription: u32, time_ns: u64, payload: &[u8]) -> Message {
    let parts = [&[MESSAGE_DATA], &subscription.to_le_bytes()[..], &time_ns.to_le_bytes(), payload];
    Message::binary(parts.concat())
}

fn declared_encoding(description: &Description) -> Option<&str> {
    let named = description.schema.as_ref().map(|schema| &*schema.encoding);
    named.filter(|name| !name.is_empty()).or((description.codec == Codec::Json).then_some(JSON))
}

fn text(value: Value) -> Message {
    Message::text(value.to_string())
}
