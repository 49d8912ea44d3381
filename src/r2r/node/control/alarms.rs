//! Alarms: the administrator is alerted at once, and the unit is answered once it is on disk.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use serde_json::json;
use zerocopy::IntoBytes;

use super::{Control, MAX_STORAGE_BACKLOG, OperationId, Output, Storing, bridge};
use crate::r2r::drops::DropReason;
use crate::r2r::exchange::Incoming;
use crate::r2r::node::storage::{Alarm, Query, Stored};
use crate::r2r::profile::{REMEMBER_FOR, REMEMBERED_REQUESTS, TagKind, status};
use crate::r2r::wire::Message;
use crate::r2r::{Command, Field, Id, Reason, Refusal, cipher, tag};
use crate::time::Time;

/// One unit's alarms that wait for the disk, so that a noisy one crowds out no other's.
const MAX_UNSTORED_PER_UNIT: usize = 128;
const LOG_LINES_PER_SECOND: u32 = 20;

#[derive(Default)]
pub struct Alarms {
    pub raised: u64,
    unstored: BTreeMap<Id, usize>,
    /// The fingerprints of each unit's latest alarms, and when they came.
    recent: BTreeMap<Id, VecDeque<(u32, Time)>>,
    /// When the present second of logging ends, and the alarms in it.
    log_until: Time,
    logged: u32,
}

impl Alarms {
    /// Notes an alarm, and gives false if it is a copy of a recent one.
    fn is_new(&mut self, now: Time, unit: Id, fingerprint: u32) -> bool {
        let recent = self.recent.entry(unit).or_default();
        if recent.iter().any(|&(seen, at)| seen == fingerprint && now < at + REMEMBER_FOR) {
            return false;
        }
        if recent.len() == REMEMBERED_REQUESTS {
            recent.pop_front();
        }
        recent.push_back((fingerprint, now));
        true
    }

    fn log(&mut self, now: Time, line: std::fmt::Arguments) {
        if now >= self.log_until {
            (self.log_until, self.logged) = (now + Duration::from_secs(1), 0);
        }
        if self.logged < LOG_LINES_PER_SECOND {
            tracing::warn!("{line}");
        } else if self.logged == LOG_LINES_PER_SECOND {
            tracing::warn!("too many alarms to log this second; see `flowhub r2r alarms`");
        }
        self.logged = self.logged.saturating_add(1);
    }
}

impl Control {
    /// The alarm bit on a request to the node, which is served once the alarm is on disk.
    pub(super) fn note_request_alarm(&mut self, now: Time, request: Incoming) {
        let Incoming { token, receiver, command, ref fields, .. } = request;
        let name = (receiver, command as u8, token.counter);
        let fingerprint = Some(self.fingerprint(token.sender, name, fields));
        let (text, fields) = (describe(fields, command_name(command)), fields.clone());
        self.raise_alarm(now, token.sender, fingerprint, &text, &fields, Some(request));
    }

    /// The alarm bit on any other message of a logged-in unit. Its first segment is recorded.
    pub(super) fn note_passing_alarm(&mut self, now: Time, bytes: &[u8]) {
        let message = Message::parse(bytes).expect("a shard checked it");
        let header = message.header;
        let fields: Vec<_> = (message.fields().filter(|field| field.0 != tag::RESULT))
            .map(|(tag, value)| Field::new(tag, value.to_vec()))
            .collect();
        let kind = match (header.is_reply(), header.has(status::ENABLE)) {
            (true, _) => "reply",
            (false, false) => "probe",
            (false, true) => command_name(message.command),
        };
        let name = (header.receiver, header.command, header.counter.get());
        let fingerprint = Some(self.fingerprint(header.sender, name, &fields));
        self.raise_alarm(now, header.sender, fingerprint, &describe(&fields, kind), &fields, None);
    }

    pub(super) fn note_login_alarm(&mut self, now: Time, unit: Id, login: &[u8]) {
        let fields: Vec<_> = (Message::parse(login).expect("it was read").fields())
            .filter(|field| !matches!(field.0.kind(), TagKind::Parameter | TagKind::Command))
            .map(|(tag, value)| Field::new(tag, value.to_vec()))
            .collect();
        let text = describe(&fields, command_name(Command::Create));
        self.raise_alarm(now, unit, None, &text, &fields, None);
    }

    pub(super) fn raise_alarm(
        &mut self,
        now: Time,
        unit: Id,
        fingerprint: Option<u32>,
        text: &str,
        fields: &[Field],
        request: Option<Incoming>,
    ) {
        let (serial, unix_micros) = (self.serials[&unit], self.unix_micros(now));
        let text = bridge::one_line(text);
        if fingerprint.is_none_or(|fingerprint| self.alarms.is_new(now, unit, fingerprint)) {
            self.alarms.raised += 1;
            self.alarms.log(now, format_args!("alarm from R2R unit {unit} ({serial}): {text:?}"));
            let fields = bridge::fields_to_json(fields);
            let payload = json!({ "unix_micros": unix_micros, "text": text, "fields": fields });
            self.publish(unit, "alarm", payload);
        } else if request.is_none() {
            return;
        }
        let unstored = self.alarms.unstored.entry(unit).or_default();
        *unstored += 1;
        if *unstored > MAX_UNSTORED_PER_UNIT || self.storing.len() >= MAX_STORAGE_BACKLOG {
            self.drops.count(DropReason::StorageBacklog);
            return self.alarm_stored(now, unit, request, false);
        }
        let alarm = Alarm { serial, id: unit.bits(), unix_micros, fingerprint, text };
        self.store(Query::RecordAlarm(alarm), Storing::Alarm(unit, request));
    }

    pub(super) fn alarm_stored(
        &mut self,
        now: Time,
        unit: Id,
        request: Option<Incoming>,
        is_stored: bool,
    ) {
        self.alarms.unstored.entry(unit).and_modify(|unstored| *unstored -= 1);
        match request {
            Some(request) if is_stored => self.serve(now, request),
            Some(Incoming { token, .. }) => {
                let failure =
                    Refusal::new(Reason::StorageFailed, "the alarm was raised but not recorded");
                self.responder.answer(now, token, Err(failure));
            }
            None => {}
        }
    }

    /// The same for each copy of a message, and another once its unit has restarted.
    fn fingerprint(&self, unit: Id, name: (Id, u8, u32), fields: &[Field]) -> u32 {
        let (receiver, command, counter) = name;
        let run = self.last_logins.get(&self.serials[&unit]).map(|last| last.1).unwrap_or_default();
        let head = [&run[..], receiver.as_bytes(), &[command], &counter.to_be_bytes()].concat();
        let tags: Vec<u8> = fields.iter().flat_map(|field| field.tag.0.to_be_bytes()).collect();
        let values = fields.iter().map(|field| &field.value[..]);
        cipher::fingerprint([&head[..], &tags].into_iter().chain(values))
    }

    pub(super) fn list_alarms(&mut self, operation: OperationId, outcome: Result<Stored, String>) {
        let answer = outcome.map(|stored| match stored {
            Stored::Alarms(alarms) => json!(alarms),
            _ => unreachable!("the registry answers what was asked"),
        });
        self.outputs.push_back(Output::Answer(operation, answer));
    }
}

/// `kind` says what carried the alarm bit.
fn describe(fields: &[Field], kind: &str) -> String {
    if fields.iter().any(|field| !field.value.is_empty()) {
        return bridge::fields_to_text(fields);
    }
    let tags = fields.iter().map(|field| format!(" {}", field.tag));
    format!("alarm bit on a {kind}{}", tags.collect::<String>())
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
