//! Notices the named subscriptions that retention is about to overtake.

use std::collections::BTreeSet;

use rusqlite::{Connection, Result};

use super::archive::Archive;
use super::entry::Key;
use super::log::Log;
use super::settings::Settings;

/// A subscription is behind once its oldest waiting message has used this much of its retention, and
/// until that is under the second figure.
const BEHIND: f64 = 0.75;
const CAUGHT_UP: f64 = 0.5;

#[derive(Default)]
pub struct Alerts {
    pub behind: BTreeSet<Key>,
    /// How long the log was at the last look.
    offset: u64,
}

impl Alerts {
    /// Whether the log has grown so much that the next look cannot wait.
    pub fn is_due(&self, log: &Log, settings: &Settings) -> bool {
        log.marks.offset.abs_diff(self.offset) > settings.max_bytes / 16
    }

    /// Gives those that have newly fallen behind.
    pub fn review(
        &mut self,
        sql: &Connection,
        archive: &mut Archive,
        now: i64,
        settings: &Settings,
    ) -> Result<Vec<Key>> {
        self.offset = archive.log.marks.offset;
        let mut waiting = Vec::new();
        if Log::next(sql, 0)?.is_some_and(|it| archive.nearness(it, now, settings) >= CAUGHT_UP) {
            for (key, subscription) in &mut archive.subscriptions.all {
                let oldest = subscription.oldest_waiting(sql, &archive.log)?;
                waiting.extend(oldest.map(|head| (key.clone(), head)));
            }
        }
        let before = std::mem::take(&mut self.behind);
        for (key, head) in waiting {
            let least = if before.contains(&key) { CAUGHT_UP } else { BEHIND };
            self.behind.extend((archive.nearness(head, now, settings) >= least).then_some(key));
        }
        Ok(self.behind.difference(&before).cloned().collect())
    }
}
