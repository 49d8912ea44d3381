//! Finds what has happened to the registry's keys. The command line and other hubs write to the
//! registry, even while this hub is stopped, so the history learns of it by comparing.

use std::collections::HashMap;
use std::time::SystemTime;

use crate::hub::history::{Kind, Record, Timestamp};
use crate::identity::{Enrollment, PublicKey, Terms};
use crate::registry::Entry;

pub struct KeyChanges {
    /// Until the first reading, what came after this counts as new.
    last_run: Option<Timestamp>,
    known: HashMap<PublicKey, (bool, Terms)>,
}

impl KeyChanges {
    pub fn since(last_run: Timestamp) -> KeyChanges {
        KeyChanges { last_run: Some(last_run), known: HashMap::new() }
    }

    pub fn find(&mut self, entries: &[Entry]) -> Vec<Record> {
        let (last_run, mut events) = (self.last_run.take(), Vec::new());
        for entry in entries {
            let Enrollment { name, role, revoked, terms, .. } = &entry.enrollment;
            let before = self.known.insert(entry.key, (*revoked, terms.clone()));
            let changes = [
                (Kind::Enrolled, Some(entry.enrolled_at), before.is_none()),
                (
                    Kind::Limited,
                    entry.limited_at(),
                    before.as_ref().is_none_or(|it| it.1 != *terms),
                ),
                (Kind::Revoked, entry.revoked_at, before.is_none_or(|it| !it.0)),
            ];
            // The registry has whole seconds, and an event is better repeated than missed.
            let is_late = |time: SystemTime| {
                last_run.is_none_or(|it| Timestamp::from(time).0 >= it.0 / 1_000_000 * 1_000_000)
            };
            for (kind, time, is_new) in changes {
                if let Some(time) = time.filter(|&time| is_new && is_late(time)) {
                    let event = Record::new(kind, &**name).ago(time.elapsed().unwrap_or_default());
                    events.push(event.saying(format!("key {:.12}, as {role}{terms}", entry.key)));
                }
            }
        }
        events
    }
}
