//! How `sub` and `cat` print a message.

use std::io::{IsTerminal, Write};
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;

use super::{moment, terminal};

pub struct Printer {
    is_json: bool,
    is_raw: bool,
    shows_flow: bool,
    is_terminal: bool,
}

pub struct Printed<'a> {
    pub flow: &'a str,
    pub publisher: Option<&'a str>,
    pub sequence: u64,
    /// For a message from the store.
    pub position: Option<u64>,
    pub received: SystemTime,
    pub age: Duration,
    pub payload: &'a [u8],
}

#[derive(Serialize)]
struct Record<'a> {
    flow: &'a str,
    publisher: Option<&'a str>,
    sequence: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    position: Option<u64>,
    time: String,
    age_ms: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    payload: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    payload_base64: Option<String>,
}

impl Printer {
    pub fn new(is_json: bool, is_raw: bool, shows_flow: bool) -> Printer {
        Printer { is_json, is_raw, shows_flow, is_terminal: std::io::stdout().is_terminal() }
    }

    /// A pipe gets each payload unchanged on a line. A terminal gets text that cannot control it.
    pub fn write(&self, out: &mut impl Write, message: Printed) -> std::io::Result<()> {
        let Printed { flow, publisher, sequence, position, received, age, payload } = message;
        let text = || std::str::from_utf8(payload).ok();
        if self.is_json {
            let text = text();
            let record = Record {
                flow,
                publisher,
                sequence,
                position,
                time: moment::format(received - age),
                age_ms: age.as_micros() as f64 / 1000.0,
                payload: text,
                payload_base64: text.is_none().then(|| BASE64_STANDARD.encode(payload)),
            };
            return terminal::write_json(out, &record);
        }
        if self.shows_flow && !self.is_raw {
            write!(out, "{} ", terminal::safe(flow))?;
        }
        match self.is_terminal.then(text) {
            None => out.write_all(payload)?,
            Some(Some(text)) => out.write_all(terminal::safe(text).as_bytes())?,
            Some(None) => write!(out, "{}", payload.escape_ascii())?,
        }
        if self.is_raw { Ok(()) } else { out.write_all(b"\n") }
    }
}
