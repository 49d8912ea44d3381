//! One event, and its two forms. Whatever a peer put in it, it stays one line and one event.

use std::fmt::Debug;
use std::time::SystemTime;

use serde::ser::{Serialize, SerializeMap, Serializer};
use serde_json::Value;
use tracing::field::{Field, Visit};
use tracing::{Event, Level};

use super::Format;
use crate::cli::terminal;

pub struct Line {
    time: SystemTime,
    level: Level,
    message: String,
    fields: Vec<(&'static str, Value)>,
}

impl Line {
    pub fn from_event(event: &Event) -> Line {
        let mut line = Line { level: *event.metadata().level(), ..Line::warning("", 0) };
        event.record(&mut line);
        line
    }

    pub fn warning(message: &str, suppressed: u64) -> Line {
        let (time, message) = (SystemTime::now(), message.into());
        Line { time, level: Level::WARN, message, fields: Vec::new() }.with_suppressed(suppressed)
    }

    pub fn with_suppressed(mut self, count: u64) -> Line {
        self.fields.extend((count > 0).then(|| ("suppressed", count.into())));
        self
    }

    pub fn render(&self, format: Format) -> Vec<u8> {
        if format == Format::Json {
            let mut json = Vec::new();
            terminal::write_json(&mut json, self).expect("a vector takes any bytes");
            return json;
        }
        let mut text = format!("{} {:>5} {}", self.timestamp(), self.level, self.message);
        for (name, value) in &self.fields {
            let is_plain = |letter: char| letter.is_ascii_graphic() && !"\"=\\".contains(letter);
            text += &match value.as_str() {
                Some(word) if !word.is_empty() && word.chars().all(is_plain) => {
                    format!(" {name}={word}")
                }
                _ => format!(" {name}={value}"),
            };
        }
        format!("{}\n", terminal::safe(&text)).into_bytes()
    }

    fn timestamp(&self) -> String {
        humantime::format_rfc3339_millis(self.time.max(SystemTime::UNIX_EPOCH)).to_string()
    }

    fn add(&mut self, field: &Field, value: impl Into<Value>) {
        match (field.name(), value.into()) {
            ("message", Value::String(message)) => self.message = message,
            field => self.fields.push(field),
        }
    }
}

impl Visit for Line {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        let text = format!("{value:?}");
        // Debug puts quotes around a path or a string, and both forms add their own.
        let quoted = text.starts_with('"').then(|| serde_json::from_str::<String>(&text).ok());
        self.add(field, quoted.flatten().unwrap_or(text));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.add(field, value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.add(field, value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.add(field, value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.add(field, value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.add(field, value);
    }
}

impl Serialize for Line {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let mut map = to.serialize_map(None)?;
        map.serialize_entry("time", &self.timestamp())?;
        map.serialize_entry("level", &self.level.as_str().to_lowercase())?;
        map.serialize_entry("message", &self.message)?;
        self.fields.iter().try_for_each(|(name, value)| map.serialize_entry(name, value))?;
        map.end()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peers_text_forges_no_line_and_no_field() {
        let hostile = "a by=root\n\u{1b}[2J\u{202e}\"";
        let fields = vec![("name", hostile.into()), ("shard", 3.into()), ("role", "robot".into())];
        let line = Line { time: SystemTime::UNIX_EPOCH, fields, ..Line::warning("x\ny", 0) };
        assert_eq!(
            String::from_utf8(line.render(Format::Text)).unwrap(),
            concat!(
                r#"1970-01-01T00:00:00.000Z  WARN x\ny name="a by=root\n\u001b[2J\u{202e}\"""#,
                " shard=3 role=robot\n"
            )
        );
        let json = line.render(Format::Json);
        assert!(json.strip_suffix(b"\n").unwrap().iter().all(|byte| (b' '..=b'~').contains(byte)));
        let json: Value = serde_json::from_slice(&json).unwrap();
        assert_eq!((&json["name"], &json["shard"]), (&hostile.into(), &3.into()));
    }
}
