//! What the entries add up to: the messages and the named subscriptions, less what retention takes.

use std::collections::BTreeSet;

use rusqlite::{Connection, Result};

use super::entry::{Change, Entry, Key, StreamRun};
use super::log::{Log, RunHead};
use super::settings::Settings;
use super::streams::Streams;
use super::subscriptions::{Subscription, Subscriptions};
use crate::flow::name::Pattern;
use crate::wire::stored::{ReadFrom, part_of_run};

/// Past this many flows the oldest messages go, since each flow takes memory.
const MAX_FLOWS: usize = 100_000;
/// What one step of deleting may free.
const STEP_BYTES: u64 = 32 << 20;

pub struct Archive {
    pub log: Log,
    pub subscriptions: Subscriptions,
    pub streams: Streams,
    /// How far the search for the runs of deleted flows has got, while there are any.
    sweep: Option<u64>,
}

impl Archive {
    pub fn load(sql: &Connection) -> Result<Archive> {
        let (log, subscriptions) = (Log::load(sql)?, Subscriptions::load(sql)?);
        let sweep = log.flows.values().any(|flow| flow.deleted > 0).then_some(0);
        Ok(Archive { log, subscriptions, streams: Streams::default(), sweep })
    }

    pub fn apply(&mut self, sql: &Connection, time: i64, entry: &Entry) -> Result<()> {
        entry.changes.iter().try_for_each(|change| self.change(sql, time, change))?;
        entry.runs.iter().try_for_each(|run| self.append(sql, time, run))
    }

    /// Leaves out what it has had.
    fn append(&mut self, sql: &Connection, time: i64, run: &StreamRun) -> Result<()> {
        let StreamRun { stream, position, count, bytes } = run;
        for new in self.streams.admit(sql, stream, *position..position + u64::from(*count))? {
            let part = (new.start - position) as u32..(new.end - position) as u32;
            let bytes = bytes.as_ref().map(|bytes| part_of_run(bytes, *count, part.clone()));
            self.log.append(sql, &stream.flow, time, part.len() as u32, bytes)?;
        }
        Ok(())
    }

    pub fn change(&mut self, sql: &Connection, time: i64, change: &Change) -> Result<()> {
        match change {
            Change::Subscribe { key, pattern, from, after, token, made } => {
                if !self.subscriptions.all.contains_key(key) {
                    let position = after.map_or_else(|| self.position_of(sql, *from), Ok)?;
                    self.subscribe(sql, key, pattern, (position, *token, time))?;
                }
                if let Some(found) = self.subscriptions.all.get_mut(key)
                    && after.is_none()
                    && found.selection.pattern.as_str() == pattern
                {
                    found.give_to(sql, *token, *made, time)?;
                }
            }
            Change::Restate { key, pattern, position, token }
                if !self.subscriptions.all.contains_key(key) =>
            {
                self.subscribe(sql, key, pattern, (*position, *token, time))?
            }
            Change::Acknowledge { key, position } | Change::Restate { key, position, .. } => {
                if let Some(subscription) = self.subscriptions.all.get_mut(key) {
                    subscription.acknowledge(sql, *position, time)?;
                }
            }
            Change::Unsubscribe { key } => self.subscriptions.remove(sql, key)?,
            Change::Delete { flows } => {
                flows.iter().for_each(|name| self.log.mark_deleted(name));
                self.sweep = Some(0);
            }
            Change::Ask | Change::CatchUp => {}
        }
        Ok(())
    }

    pub fn position_of(&self, sql: &Connection, from: ReadFrom) -> Result<u64> {
        match from {
            ReadFrom::Start => Ok(0),
            ReadFrom::Now => Ok(self.log.marks.position),
            ReadFrom::UnixMicros(time) => self.log.position_at(sql, time),
        }
    }

    /// Whether it has the subscription that a reader claims.
    pub fn knows(&self, claim: &Change) -> bool {
        matches!(claim, Change::Subscribe { key, .. } if self.subscriptions.all.contains_key(key))
    }

    /// Whether a subscription matches any message that it has not finished.
    pub fn has_waiting(&mut self, key: &Key) -> bool {
        let Some(subscription) = self.subscriptions.all.get_mut(key) else { return false };
        subscription.selection.refresh(&self.log, |_| true);
        let mut flows = subscription.selection.flows.iter().filter_map(|id| self.log.flows.get(id));
        flows.any(|flow| flow.position > subscription.position)
    }

    pub fn restate_subscriptions(&self) -> Vec<Change> {
        let restate = |(key, it): (&Key, &Subscription)| Change::Restate {
            key: key.clone(),
            pattern: it.selection.pattern.to_string(),
            position: it.position,
            token: it.token,
        };
        self.subscriptions.all.iter().map(restate).collect()
    }

    pub fn is_sweeping(&self) -> bool {
        self.sweep.is_some()
    }

    /// Whether the store is over a limit that does not depend on the time.
    pub fn is_overfull(&self, settings: &Settings) -> bool {
        self.log.bytes > settings.max_bytes || self.log.flows.len() > MAX_FLOWS
    }

    /// The next runs for retention to take.
    pub fn expired(&self, sql: &Connection, now: i64, settings: &Settings) -> Result<Vec<RunHead>> {
        // A little more than it must, so that a full store is not trimmed at every write.
        let spare_bytes = if self.is_overfull(settings) { settings.max_bytes / 64 } else { 0 };
        let excess = (self.log.bytes + spare_bytes.min(1 << 20)).saturating_sub(settings.max_bytes);
        let excess_flows = self.log.flows.len().saturating_sub(MAX_FLOWS);
        let (mut runs, mut bytes) = (Vec::new(), 0);
        Log::scan(sql, 0, |head| {
            let is_old = now - head.time > settings.max_age_micros();
            let goes =
                bytes < STEP_BYTES && (is_old || bytes < excess || runs.len() < excess_flows);
            bytes += head.bytes();
            runs.extend(goes.then_some(head));
            Ok(goes)
        })?;
        Ok(runs)
    }

    /// The next runs of deleted flows.
    pub fn swept(&mut self, sql: &Connection) -> Result<Vec<RunHead>> {
        let (Some(mut position), log) = (self.sweep, &mut self.log) else { return Ok(Vec::new()) };
        let deleted = log.flows.iter().filter(|(_, flow)| flow.deleted > 0);
        let (done, left): (Vec<_>, _) = deleted.partition(|(_, flow)| flow.deleted <= position);
        let ids = |flows: Vec<(&u64, _)>| BTreeSet::from_iter(flows.iter().map(|it| *it.0));
        let (done, left) = (ids(done), ids(left));
        done.into_iter().for_each(|id| log.unmark_deleted(id));
        let (mut runs, mut bytes) = (Vec::new(), 0);
        let start = log.skip(sql, &left, position)?;
        if let Some(start) = start {
            Log::scan(sql, start, |head| {
                position = head.position;
                if log.flows.get(&head.flow).is_some_and(|flow| position <= flow.deleted) {
                    bytes += head.bytes();
                    runs.push(head);
                }
                Ok(bytes < STEP_BYTES)
            })?;
        }
        self.sweep = start.map(|_| position);
        Ok(runs)
    }

    /// Deletes runs, and notes them for the subscriptions that have not finished with them.
    pub fn discard(
        &mut self,
        sql: &Connection,
        runs: &[RunHead],
        sent: impl Fn(&Key) -> Option<u64>,
    ) -> Result<()> {
        self.subscriptions.miss(sql, &self.log, runs, sent)?;
        self.log.remove(sql, runs)
    }

    /// How near retention is to taking a run, from 0 to 1.
    pub fn nearness(&self, head: RunHead, now: i64, settings: &Settings) -> f64 {
        let by_age = (now - head.time) as f64 / settings.max_age_micros() as f64;
        let behind_bytes = (self.log.marks.offset - head.offset).min(self.log.bytes);
        by_age.max(behind_bytes as f64 / settings.max_bytes as f64).clamp(0.0, 1.0)
    }

    pub fn save(&mut self, sql: &Connection, time: i64) -> Result<()> {
        self.streams.save(sql, time)?;
        self.log.save(sql)
    }

    fn subscribe(
        &mut self,
        sql: &Connection,
        key: &Key,
        pattern: &str,
        state: (u64, u64, i64),
    ) -> Result<()> {
        let Ok(pattern) = Pattern::parse(pattern) else { return Ok(()) };
        self.subscriptions.insert(sql, key, pattern, state)
    }
}
