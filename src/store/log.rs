//! The stored messages of all flows, in one order.
//!
//! A message's position is the time at which it was stored, in Unix microseconds, made to rise. So
//! positions do not go back when a store is restored from a backup, and joined hubs agree on them
//! even if one has not seen the start.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use rusqlite::{Connection, Result, Row};
use serde::{Deserialize, Serialize};

use super::file::{all, first, from_json, load_marks, run, save_marks};
use crate::flow::name::Pattern;
use crate::wire::stored::Description;

/// What a row counts for beside its bytes.
const ROW_BYTES: u64 = 32;
/// A flow that is silent for this much of the log gets a note of it, by which readers skip there.
/// An index would cost a page for each flow in each write.
const SILENCE_BYTES: u64 = 1 << 20;
/// A selection of more flows reads the log straight through.
const SKIPPING_FLOWS: usize = 64;
/// How many rows one step looks at.
pub const SCANNED_ROWS: usize = 4096;

pub struct Log {
    pub flows: BTreeMap<u64, Flow>,
    by_name: HashMap<Arc<str>, Vec<u64>>,
    changed: BTreeSet<u64>,
    pub messages: u64,
    pub bytes: u64,
    pub marks: Marks,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Marks {
    /// That of the newest message.
    pub position: u64,
    /// The bytes of all runs so far.
    pub offset: u64,
    /// A joined hub may lack messages before this position.
    pub hole: u64,
    time: i64,
    last_flow: u64,
}

/// It lasts for as long as it has messages.
pub struct Flow {
    pub description: Arc<Description>,
    pub messages: u64,
    pub bytes: u64,
    /// Of its newest message.
    pub position: u64,
    pub time: i64,
    /// An operator has deleted its messages up to this position.
    pub deleted: u64,
    /// Where its newest run ends, if that was written since the store was opened.
    offset: Option<u64>,
}

/// A run without its bytes.
#[derive(Clone, Copy)]
pub struct RunHead {
    /// That of its last message.
    pub position: u64,
    pub flow: u64,
    pub count: u32,
    pub time: i64,
    pub offset: u64,
    /// `None` for a gap.
    pub length: Option<u32>,
}

/// The flows that match a pattern.
pub struct Selection {
    pub pattern: Pattern,
    pub flows: BTreeSet<u64>,
    /// The newest flow that it has looked at.
    seen: u64,
}

impl RunHead {
    pub fn first(&self) -> u64 {
        self.position + 1 - u64::from(self.count)
    }

    pub fn bytes(&self) -> u64 {
        ROW_BYTES + u64::from(self.length.unwrap_or(0))
    }

    fn read(row: &Row) -> Result<RunHead> {
        let (position, flow, count, time, offset, length) = row.try_into()?;
        Ok(RunHead { position, flow, count, time, offset, length })
    }
}

impl Selection {
    pub fn new(pattern: Pattern) -> Selection {
        Selection { pattern, flows: BTreeSet::new(), seen: 0 }
    }

    /// Takes in the new flows that match, and that `admits` lets it have.
    pub fn refresh(&mut self, log: &Log, admits: impl Fn(&Description) -> bool) {
        if self.seen == log.marks.last_flow {
            return;
        }
        let new = log.flows.range(self.seen + 1..).filter(|(_, Flow { description, .. })| {
            self.pattern.covers(&description.name) && admits(description)
        });
        self.flows.extend(new.map(|(&id, _)| id));
        self.seen = log.marks.last_flow;
        if self.flows.len() > 2 * log.flows.len() {
            self.flows.retain(|id| log.flows.contains_key(id));
        }
    }
}

impl Log {
    pub fn load(sql: &Connection) -> Result<Log> {
        let query = "SELECT id, messages, bytes, position, time, deleted, json
                     FROM flows JOIN descriptions USING (id)";
        let flows = all(sql, query, [], |row| {
            let (id, messages, bytes, position, time, deleted) = row.try_into()?;
            let (description, offset) = (from_json(row, 6)?, None);
            Ok((id, Flow { description, messages, bytes, position, time, deleted, offset }))
        })?;
        let mut by_name: HashMap<_, Vec<_>> = HashMap::new();
        for (id, flow) in &flows {
            by_name.entry(flow.description.name.clone()).or_default().push(*id);
        }
        Ok(Log {
            messages: flows.iter().map(|(_, flow)| flow.messages).sum(),
            bytes: flows.iter().map(|(_, flow)| flow.bytes).sum(),
            flows: flows.into_iter().collect(),
            by_name,
            changed: BTreeSet::new(),
            marks: load_marks(sql, "log")?,
        })
    }

    pub fn append(
        &mut self,
        sql: &Connection,
        description: &Arc<Description>,
        time: i64,
        count: u32,
        bytes: Option<&[u8]>,
    ) -> Result<()> {
        let id = self.flow_for(sql, description)?;
        let (marks, flow) = (&mut self.marks, self.flows.get_mut(&id).expect("it was just found"));
        let position = marks.position.max(time.max(0) as u64) + u64::from(count);
        let (time, offset) = (time.max(marks.time), marks.offset);
        let insert = "INSERT INTO runs VALUES (?, ?, ?, ?, ?, ?)";
        run(sql, insert, (position, id, count, time, offset, bytes))?;
        if flow.offset.is_none_or(|last| offset - last > SILENCE_BYTES) {
            run(sql, "INSERT INTO silences VALUES (?, ?, ?)", (id, position, flow.position))?;
        }
        let cost = ROW_BYTES + bytes.map_or(0, |bytes| bytes.len() as u64);
        (marks.position, marks.time, marks.offset) = (position, time, offset + cost);
        (flow.position, flow.time, flow.offset) = (position, time, Some(marks.offset));
        flow.messages += u64::from(count);
        flow.bytes += cost;
        self.messages += u64::from(count);
        self.bytes += cost;
        self.changed.insert(id);
        Ok(())
    }

    /// Marks all that a name has so far for deletion.
    pub fn mark_deleted(&mut self, name: &str) {
        for id in self.by_name.get(name).into_iter().flatten() {
            self.flows.entry(*id).and_modify(|flow| flow.deleted = flow.position);
            self.changed.insert(*id);
        }
    }

    pub fn unmark_deleted(&mut self, id: u64) {
        self.flows.entry(id).and_modify(|flow| flow.deleted = 0);
        self.changed.insert(id);
    }

    /// Each run must be the oldest that its flow has left.
    pub fn remove(&mut self, sql: &Connection, runs: &[RunHead]) -> Result<()> {
        let mut newest = BTreeMap::new();
        for head in runs {
            run(sql, "DELETE FROM runs WHERE position = ?", [head.position])?;
            if let Some(flow) = self.flows.get_mut(&head.flow) {
                flow.messages -= u64::from(head.count);
                flow.bytes -= head.bytes();
                self.messages -= u64::from(head.count);
                self.bytes -= head.bytes();
                newest.insert(head.flow, head.position);
            }
        }
        for (id, position) in newest {
            run(sql, "DELETE FROM silences WHERE flow = ? AND position <= ?", [id, position])?;
            self.changed.insert(id);
            if self.flows[&id].messages == 0 {
                self.forget(sql, id)?;
            }
        }
        Ok(())
    }

    /// Messages that were stored before this time may be missing.
    pub fn mark_hole(&mut self, sql: &Connection, time: i64) -> Result<()> {
        self.marks.hole = self.marks.position.max(time.max(0) as u64);
        save_marks(sql, "log", &self.marks)
    }

    pub fn save(&mut self, sql: &Connection) -> Result<()> {
        if self.changed.is_empty() {
            return Ok(());
        }
        for id in std::mem::take(&mut self.changed) {
            let Some(flow) = self.flows.get(&id) else { continue };
            let update = "UPDATE flows SET messages = ?, bytes = ?, position = ?, time = ?,
                          deleted = ? WHERE id = ?";
            let values = (flow.messages, flow.bytes, flow.position, flow.time, flow.deleted, id);
            run(sql, update, values)?;
        }
        save_marks(sql, "log", &self.marks)
    }

    /// The position after which a selection may next have a message, if it has one after `position`.
    pub fn skip(
        &self,
        sql: &Connection,
        flows: &BTreeSet<u64>,
        position: u64,
    ) -> Result<Option<u64>> {
        let has_more = |id: &&u64| self.flows.get(id).is_some_and(|it| it.position > position);
        let mut soonest = None;
        for id in flows.iter().filter(has_more) {
            let query = "SELECT position, previous FROM silences WHERE flow = ? AND position > ?
                         ORDER BY position LIMIT 1";
            let silence: Option<(u64, u64)> = match flows.len() <= SKIPPING_FLOWS {
                true => first(sql, query, [*id, position], |row| row.try_into())?,
                false => None,
            };
            let Some((end, _)) = silence.filter(|it| it.1 <= position) else {
                return Ok(Some(position));
            };
            soonest = Some(soonest.unwrap_or(end - 1).min(end - 1));
        }
        Ok(soonest)
    }

    /// Gives `visit` the runs that end after `position`, until it says no or [`SCANNED_ROWS`] have
    /// passed. True if it has had them all.
    pub fn scan(
        sql: &Connection,
        position: u64,
        mut visit: impl FnMut(RunHead) -> Result<bool>,
    ) -> Result<bool> {
        let mut query = sql.prepare_cached(
            "SELECT position, flow, count, time, offset, length(bytes) FROM runs
             WHERE position > ? ORDER BY position",
        )?;
        let mut rows = query.query([position])?;
        for _ in 0..SCANNED_ROWS {
            let Some(row) = rows.next()? else { return Ok(true) };
            if !visit(RunHead::read(row)?)? {
                break;
            }
        }
        Ok(false)
    }

    /// The first run that ends after `position`.
    pub fn next(sql: &Connection, position: u64) -> Result<Option<RunHead>> {
        let mut found = None;
        Log::scan(sql, position, |head| Ok(found.replace(head).is_some()))?;
        Ok(found)
    }

    /// Gives `read` a run's bytes where they lie.
    pub fn read<T>(sql: &Connection, head: RunHead, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
        sql.prepare_cached("SELECT bytes FROM runs WHERE position = ?")?
            .query_row([head.position], |row| Ok(read(row.get_ref(0)?.as_blob()?)))
    }

    /// The position after which all was stored at `time` or later.
    pub fn position_at(&self, sql: &Connection, time: i64) -> Result<u64> {
        let (mut low, mut high) = (0, self.marks.position);
        while low < high {
            let middle = low + (high - low) / 2;
            match Log::next(sql, middle)? {
                Some(head) if head.time < time => low = head.position,
                _ => high = middle,
            }
        }
        Ok(low)
    }

    fn flow_for(&mut self, sql: &Connection, description: &Arc<Description>) -> Result<u64> {
        let known = self.by_name.get(&description.name).into_iter().flatten();
        if let Some(&id) = known.rev().find(|id| self.flows[id].description == *description) {
            return Ok(id);
        }
        self.marks.last_flow += 1;
        let (id, json) = (self.marks.last_flow, serde_json::json!(description).to_string());
        run(sql, "INSERT INTO descriptions VALUES (?, ?)", (id, json))?;
        run(sql, "INSERT INTO flows (id) VALUES (?)", [id])?;
        self.by_name.entry(description.name.clone()).or_default().push(id);
        let (description, offset) = (description.clone(), None);
        let flow =
            Flow { description, messages: 0, bytes: 0, position: 0, time: 0, deleted: 0, offset };
        self.flows.insert(id, flow);
        Ok(id)
    }

    fn forget(&mut self, sql: &Connection, id: u64) -> Result<()> {
        let name = self.flows.remove(&id).expect("it is forgotten once").description.name.clone();
        let others = self.by_name.entry(name.clone()).or_default();
        others.retain(|other| *other != id);
        if others.is_empty() {
            self.by_name.remove(&name);
        }
        run(sql, "DELETE FROM flows WHERE id = ?", [id])?;
        run(sql, "DELETE FROM descriptions WHERE id = ?", [id]).map(drop)
    }
}
