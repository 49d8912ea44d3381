//! A joined hub's own entries, from its disk to the journal that all hubs share, until they come back.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use rusqlite::{Connection, Result};
use serde::{Deserialize, Serialize};

use super::archive::Archive;
use super::entry::{Author, Change, Entry, StreamRun};
use super::file::{all, first, load_marks, run, save_marks};
use super::queue::Journaled;
use crate::hub::NodeId;

/// An entry takes no further run once it has this much, so that most fit one message of NATS.
const ENTRY_BYTES: usize = 256 << 10;
/// What a run counts for beside its bytes.
const RUN_BYTES: usize = 128;
/// So many may be on their way at once.
const WINDOW_ENTRIES: usize = 32;

pub struct Spool {
    pub bytes: u64,
    pub marks: Marks,
    /// The entries that the journal has been given, and that have not come back.
    offered: VecDeque<i64>,
    last_offered: i64,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Marks {
    /// How far the journal has been applied.
    pub applied: Place,
    last_number: i64,
    /// The newest entry of each hub that has been applied.
    newest: BTreeMap<NodeId, i64>,
}

/// A place in a journal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Place {
    /// When the journal was made, which tells it from one that has taken its place.
    pub created: i64,
    pub sequence: u64,
    /// When the entry there was written, which tells it from one that has taken its sequence.
    pub time: i64,
}

impl Spool {
    pub fn load(sql: &Connection) -> Result<Spool> {
        let query = "SELECT coalesce(sum(length(entry)), 0) FROM spool";
        let bytes = first(sql, query, [], |row| row.get(0))?.unwrap_or(0);
        let marks = load_marks(sql, "journal")?;
        Ok(Spool { bytes, marks, offered: VecDeque::new(), last_offered: 0 })
    }

    pub fn add(&mut self, sql: &Connection, node: NodeId, time: i64, entry: &Entry) -> Result<()> {
        let (mut changes, mut runs) = (&entry.changes[..], &entry.runs[..]);
        while !(changes.is_empty() && runs.is_empty()) {
            let mut bytes = 0;
            let fits = |run: &&StreamRun| {
                let had_room = bytes < ENTRY_BYTES;
                bytes += run.len() + RUN_BYTES;
                had_room
            };
            let (front, rest) = runs.split_at(runs.iter().take_while(fits).count());
            self.insert(sql, node, time, changes, front)?;
            (changes, runs) = (&[], rest);
        }
        Ok(())
    }

    /// Applies an entry that the journal has brought, and gives what this hub has to say to it.
    pub fn apply(
        &mut self,
        sql: &Connection,
        archive: &mut Archive,
        own: NodeId,
        &Journaled { place, ref bytes, follows_hole, .. }: &Journaled,
    ) -> Result<Vec<Change>> {
        let mut answers = Vec::new();
        if follows_hole {
            archive.log.mark_hole(sql, place.time)?;
            answers.push(Change::Ask);
        }
        if let Some((author, mut entry)) = Entry::decode(bytes) {
            if author.node == own {
                let delete = "DELETE FROM spool WHERE number = ? RETURNING length(entry)";
                let lengths = all(sql, delete, [author.number], |row| row.get::<_, u64>(0))?;
                self.bytes -= lengths.iter().sum::<u64>();
                self.offered.retain(|number| *number != author.number);
            }
            // Runs are told from their repeats by their positions, and changes by the entry's number.
            let newest = self.marks.newest.entry(author.node).or_default();
            if std::mem::replace(newest, author.number.max(*newest)) >= author.number {
                entry.changes.clear();
            }
            if author.node != own && entry.changes.iter().any(|it| matches!(it, Change::Ask)) {
                answers.extend(archive.restate_subscriptions());
            }
            entry.changes.iter_mut().for_each(|change| change.date(author.number));
            archive.apply(sql, place.time, &entry)?;
        }
        self.marks.applied = place;
        save_marks(sql, "journal", &self.marks).map(|()| answers)
    }

    pub fn last_number(&self) -> i64 {
        self.marks.last_number
    }

    /// The number of the newest of a hub's entries that has been applied.
    pub fn newest_of(&self, node: NodeId) -> i64 {
        self.marks.newest.get(&node).copied().unwrap_or(0)
    }

    /// What the journal was given may be lost, and is offered again.
    pub fn restart(&mut self) {
        self.offered.clear();
        self.last_offered = 0;
    }

    /// The next entry for the journal, if there is room for it.
    pub fn offer(&mut self, sql: &Connection) -> Result<Option<Bytes>> {
        if self.bytes == 0 || self.offered.len() >= WINDOW_ENTRIES {
            return Ok(None);
        }
        let query = "SELECT number, entry FROM spool WHERE number > ? ORDER BY number LIMIT 1";
        let found: Option<(i64, Vec<u8>)> =
            first(sql, query, [self.last_offered], |row| row.try_into())?;
        Ok(found.map(|(number, entry)| {
            self.offered.push_back(number);
            self.last_offered = number;
            entry.into()
        }))
    }

    /// For a hub that has left its federation: takes out the oldest entry.
    pub fn pop(&mut self, sql: &Connection) -> Result<Option<Entry>> {
        if self.bytes == 0 {
            return Ok(None);
        }
        let delete =
            "DELETE FROM spool WHERE number = (SELECT min(number) FROM spool) RETURNING entry";
        let Some(bytes) = all(sql, delete, [], |row| row.get::<_, Vec<u8>>(0))?.pop() else {
            return Ok(None);
        };
        self.bytes -= bytes.len() as u64;
        Ok(Entry::decode(&bytes.into()).map(|(_, entry)| entry))
    }

    /// Numbers come from the clock, so that they still rise after a restore from a backup. Each is
    /// above all that this hub has seen, so a slow clock cannot make a new claim look late.
    fn insert(
        &mut self,
        sql: &Connection,
        node: NodeId,
        time: i64,
        changes: &[Change],
        runs: &[StreamRun],
    ) -> Result<()> {
        let seen = self.marks.newest.values().fold(self.marks.last_number, |all, &it| all.max(it));
        let number = time.max(seen.saturating_add(1));
        let entry = Entry::encode(Author { node, number }, changes, runs);
        self.marks.last_number = number;
        self.bytes += entry.len() as u64;
        run(sql, "INSERT INTO spool VALUES (?, ?)", (number, entry))?;
        save_marks(sql, "journal", &self.marks)
    }
}
