//! Alarms: the administrator is alerted at once, and the unit is answered once it is on disk.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::json;

use super::{Control, MAX_STORAGE_BACKLOG, OperationId, Output, Storing, bridge};
use crate::r2r::drops::DropReason;
use crate::r2r::node::storage::{Alarm, Query, Stored};
use crate::r2r::profile::REMEMBERED_REQUESTS;
use crate::r2r::wire::Message;
use crate::r2r::{Field, Id, Reason, Refusal, Token};
use crate::time::Time;

/// One unit's alarms that wait for the disk, so that a noisy one crowds out no other's.
const MAX_UNSTORED_PER_UNIT: usize = 128;
const LOG_LINES_PER_SECOND: u32 = 20;

#[derive(Default)]
pub struct Alarms {
    pub raised: u64,
    unstored: BTreeMap<Id, usize>,
    /// When the present second of logging ends, and the alarms in it.
    log_until: Time,
    logged: u32,
}

impl Alarms {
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
    pub(super) fn raise_alarm(
        &mut self,
        now: Time,
        unit: Id,
        counter: Option<u32>,
        text: &str,
        fields: &[Field],
        token: Option<Token>,
    ) {
        let (serial, unix_micros) = (self.serials[&unit], self.unix_micros(now));
        let text = bridge::one_line(text);
        self.alarms.raised += 1;
        self.alarms.log(now, format_args!("alarm from R2R unit {unit} ({serial}): {text:?}"));
        let fields = bridge::fields_to_json(fields);
        self.publish(
            unit,
            "alarm",
            json!({ "unix_micros": unix_micros, "text": text, "fields": fields }),
        );
        let unstored = self.alarms.unstored.entry(unit).or_default();
        *unstored += 1;
        if *unstored > MAX_UNSTORED_PER_UNIT || self.storing.len() >= MAX_STORAGE_BACKLOG {
            self.drops.count(DropReason::StorageBacklog);
            return self.alarm_stored(now, unit, token, false);
        }
        let alarm = Alarm { serial, id: unit.bits(), unix_micros, counter, text };
        self.store(Query::RecordAlarm(alarm), Storing::Alarm(unit, token));
    }

    /// The alarm bit on a reply, or on a request to another unit. Its first segment is recorded.
    pub(super) fn note_passing_alarm(&mut self, now: Time, message: &Message) {
        let header = message.header;
        let Some(online) = self.online.get_mut(&header.sender) else { return };
        let name = (header.receiver, header.counter.get());
        if online.passing_alarms.contains(&name) {
            return;
        }
        if online.passing_alarms.len() == REMEMBERED_REQUESTS {
            online.passing_alarms.pop_front();
        }
        online.passing_alarms.push_back(name);
        let fields: Vec<_> = (message.fields().skip(header.is_reply().into()))
            .map(|(tag, value)| Field::new(tag, value.to_vec()))
            .collect();
        let text = bridge::fields_to_text(&fields);
        self.raise_alarm(now, header.sender, Some(name.1), &text, &fields, None);
    }

    pub(super) fn alarm_stored(
        &mut self,
        now: Time,
        unit: Id,
        token: Option<Token>,
        is_stored: bool,
    ) {
        self.alarms.unstored.entry(unit).and_modify(|unstored| *unstored -= 1);
        let failed =
            || Refusal::new(Reason::StorageFailed, "the alarm was raised but not recorded");
        if let Some(token) = token {
            self.responder.answer(now, token, is_stored.then(Vec::new).ok_or_else(failed));
        }
    }

    pub(super) fn list_alarms(&mut self, operation: OperationId, outcome: Result<Stored, String>) {
        let answer = outcome.map(|stored| match stored {
            Stored::Alarms(alarms) => json!(alarms),
            _ => unreachable!("the registry answers what was asked"),
        });
        self.outputs.push_back(Output::Answer(operation, answer));
    }
}
