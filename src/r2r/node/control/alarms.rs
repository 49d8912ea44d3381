//! Alarms: what each says, whether it is a copy, and how many may be logged.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use super::bridge;
use crate::r2r::exchange::{Incoming, hash_fields, one_line};
use crate::r2r::login::Run;
use crate::r2r::profile::{REMEMBER_FOR, REMEMBERED_REQUESTS, TagKind, status};
use crate::r2r::wire::{Header, Message};
use crate::r2r::{Command, Field, Id, Serial, Tag, cipher, tag};
use crate::time::Time;

const MAX_TEXT_BYTES: usize = 400;
const LOG_LINES_PER_SECOND: u32 = 20;

#[derive(Default)]
pub struct Alarms {
    raised: u64,
    /// The fingerprints of each unit's latest, and when they came.
    recent: HashMap<Id, VecDeque<(u32, Time)>>,
    /// When the present second of logging ends, and the alarms in it.
    log_until: Time,
    logged: u32,
}

/// A unit's fault, as one message or one monitored value shows it.
pub struct Fault {
    pub unit: Id,
    /// One printable line.
    pub text: String,
    pub fields: Vec<Field>,
    /// The same for each copy of a message, and another once its unit has restarted.
    pub fingerprint: Option<u32>,
}

impl Alarms {
    /// Counts and logs an alarm, or gives false if it is a copy of a recent one.
    pub fn raise(&mut self, now: Time, fault: &Fault, serial: Serial) -> bool {
        let Fault { unit, text, .. } = fault;
        if let Some(fingerprint) = fault.fingerprint {
            let recent = self.recent.entry(*unit).or_default();
            if recent.iter().any(|&(seen, at)| seen == fingerprint && now < at + REMEMBER_FOR) {
                return false;
            }
            if recent.len() == REMEMBERED_REQUESTS {
                recent.pop_front();
            }
            recent.push_back((fingerprint, now));
        }
        if now >= self.log_until {
            (self.log_until, self.logged) = (now + Duration::from_secs(1), 0);
        }
        if self.logged < LOG_LINES_PER_SECOND {
            tracing::warn!("alarm from R2R unit {unit} ({serial}): {text:?}");
        } else if self.logged == LOG_LINES_PER_SECOND {
            tracing::warn!("too many alarms to log this second; see `flowhub r2r alarms`");
        }
        self.logged = self.logged.saturating_add(1);
        self.raised += 1;
        true
    }

    pub fn raised(&self) -> u64 {
        self.raised
    }
}

impl Fault {
    pub fn new(unit: Id, text: &str, fields: Vec<Field>) -> Fault {
        Fault { unit, text: one_line(text, MAX_TEXT_BYTES), fields, fingerprint: None }
    }

    /// The alarm bit on a whole request to a node.
    pub fn of_request(run: Run, request: &Incoming) -> Fault {
        Fault::carried_by(command_name(request.command), request.token.sender, &request.fields)
            .named(run, &request.header, request.first_hash)
    }

    /// The alarm bit on the first segment of any other message of a logged-in unit.
    pub fn of_segment(run: Run, message: &Message) -> Fault {
        let header = message.header;
        let kind = match (header.is_reply(), header.has(status::ENABLE)) {
            (true, _) => "reply",
            (false, false) => "probe",
            (false, true) => command_name(message.command),
        };
        let fields = fields_of(message, |tag| tag != tag::RESULT);
        Fault::carried_by(kind, header.sender, &fields).named(run, header, hash_fields(message))
    }

    pub fn of_login(unit: Id, login: &Message) -> Fault {
        let is_shown = |tag: Tag| !matches!(tag.kind(), TagKind::Parameter | TagKind::Command);
        Fault::carried_by(command_name(Command::Create), unit, &fields_of(login, is_shown))
    }

    fn carried_by(kind: &str, unit: Id, fields: &[Field]) -> Fault {
        if fields.iter().any(|field| !field.value.is_empty()) {
            return Fault::new(unit, &bridge::fields_to_text(fields), fields.to_vec());
        }
        let tags: String = fields.iter().map(|field| format!(" {}", field.tag)).collect();
        Fault::new(unit, &format!("alarm bit on a {kind}{tags}"), fields.to_vec())
    }

    /// Only the first segment counts, since a transfer to another node is seen twice: that
    /// segment as it leaves, and the whole when it is handed back.
    fn named(self, run: Run, header: &Header, first_hash: u64) -> Fault {
        let name = (run, header.receiver, header.command, header.counter.get(), first_hash);
        Fault { fingerprint: Some(cipher::fingerprint([name]) as u32), ..self }
    }
}

fn fields_of(message: &Message, is_shown: impl Fn(Tag) -> bool) -> Vec<Field> {
    let shown = message.fields().filter(|&(tag, _)| is_shown(tag));
    shown.map(|(tag, value)| Field::new(tag, value.to_vec())).collect()
}

fn command_name(command: Command) -> &'static str {
    match command {
        Command::Create => "login",
        Command::LogOut => "log-out",
        Command::Transfer => "transfer",
        Command::Retrieve => "retrieve",
        Command::Delete => "delete",
    }
}
