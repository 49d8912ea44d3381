//! Fields as JSON and as text, for Operations and the flows under `/r2r/<id>/`.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::r2r::{Field, Id, Reading, Refusal, Tag};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct JsonField {
    tag: Tag,
    value: Option<String>,
    value_base64: Option<String>,
}

impl JsonField {
    pub fn into_field(self) -> Result<Field, String> {
        match (self.value, self.value_base64) {
            (Some(text), None) => Ok(Field::new(self.tag, text)),
            (None, Some(text)) => Ok(Field::new(self.tag, decode("value_base64", &text)?)),
            _ => Err(format!("tag {} needs either value or value_base64", self.tag)),
        }
    }
}

/// The payload for a unit's transfer to its own node, or to `other_node`.
pub(super) fn transfer_to_json(fields: &[Field], other_node: Option<Id>) -> Result<Value, Refusal> {
    for field in fields {
        Refusal::unless_data(field.tag, "is a parameter, which no unit sets")?;
    }
    let mut payload = json!({ "fields": fields_to_json(fields) });
    if let Some(node) = other_node {
        payload["node"] = json!(node);
    }
    Ok(payload)
}

pub(super) fn decode(name: &str, text: &str) -> Result<Vec<u8>, String> {
    STANDARD.decode(text).map_err(|error| format!("{name} is not base64: {error}"))
}

pub fn fields_to_json(fields: &[Field]) -> Value {
    fields.iter().map(|Field { tag, value }| value_to_json(*tag, value)).collect()
}

pub(super) fn reading_to_json(Reading { tag, value }: &Reading) -> Value {
    match value {
        Some(value) => value_to_json(*tag, value),
        None => json!({ "tag": tag, "missing": true }),
    }
}

fn value_to_json(tag: Tag, value: &[u8]) -> Value {
    match as_text(value) {
        Some(text) => json!({ "tag": tag, "value": text }),
        None => json!({ "tag": tag, "value_base64": STANDARD.encode(value) }),
    }
}

pub fn fields_to_text(fields: &[Field]) -> String {
    let to_text = |Field { tag, value }: &Field| match as_text(value) {
        Some(text) => format!("{tag}: {text}"),
        None => format!("{tag}: base64 {}", STANDARD.encode(value)),
    };
    fields.iter().map(to_text).collect::<Vec<_>>().join("; ")
}

fn as_text(value: &[u8]) -> Option<&str> {
    let is_binary = |c: char| c.is_control() && !matches!(c, '\n' | '\r' | '\t');
    str::from_utf8(value).ok().filter(|text| !text.contains(is_binary))
}
