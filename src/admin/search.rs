//! A search of the status page finds the words that a row shows.

use serde_json::Value;

use crate::hub::history::Record;
use crate::server::observer::{clients, flows, mentions};
use crate::wire::qos::Class;

pub fn finds_client(row: &clients::Row, wanted: &str) -> bool {
    let state = row.node_id.map_or(row.state.name().into(), |node| format!("on hub {node}"));
    let link =
        row.link.iter().flat_map(|link| [link.version.to_string(), link.address.to_string()]);
    let held = if row.held { "held" } else { "" };
    any([&*row.name, row.role.as_str(), &state, held], wanted) || any(link, wanted)
}

pub fn finds_flow(row: &flows::Row, wanted: &str) -> bool {
    let class = match row.grant.class {
        Class::Command => "command",
        _ if row.grant.is_reliable() => "reliable",
        _ => "best-effort",
    };
    let latched = if row.grant.latched { "latched" } else { "" };
    any([&*row.name, &*row.publisher, class, latched], wanted)
        || any(row.subscribers.iter().map(|it| &it.name), wanted)
        || any(row.drops.keys(), wanted)
        || mentions(&format!("{:?}", row.state), wanted)
}

pub fn finds_event(event: &Record, wanted: &str) -> bool {
    let names = [Some(&event.client), event.by.as_ref(), event.name.as_ref()];
    any(names.into_iter().flatten(), wanted)
        || any(event.reason.iter().chain(&event.detail), wanted)
        || any(event.drops.keys(), wanted)
        || mentions(&event.kind.to_string(), wanted)
}

pub fn finds_unit(unit: &Value, wanted: &str) -> bool {
    let state = match (unit["revoked"].as_bool(), unit["online"].as_bool()) {
        (Some(true), _) => "revoked",
        (_, Some(true)) => "online",
        _ => "offline",
    };
    let joined = |keys: [&str; 2]| keys.map(|key| unit[key].as_str().unwrap_or_default()).join(" ");
    any([state, &joined(["maker", "model"]), &joined(["address", "transport"])], wanted)
        || has_text(unit, wanted)
}

pub fn finds_alarm(alarm: &Value, wanted: &str) -> bool {
    ["serial", "id", "text"].iter().any(|key| has_text(&alarm[key], wanted))
}

fn any(texts: impl IntoIterator<Item = impl AsRef<str>>, wanted: &str) -> bool {
    texts.into_iter().any(|text| mentions(text.as_ref(), wanted))
}

fn has_text(value: &Value, wanted: &str) -> bool {
    match value {
        Value::String(text) => mentions(text, wanted),
        Value::Number(number) => number.to_string().contains(wanted),
        Value::Array(items) => items.iter().any(|item| has_text(item, wanted)),
        Value::Object(fields) => fields.values().any(|field| has_text(field, wanted)),
        Value::Null | Value::Bool(_) => false,
    }
}
