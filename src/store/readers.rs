//! All readers, and the commands that they have for the shards.

use std::collections::{BTreeMap, BTreeSet};

use rusqlite::{Connection, Result};

use super::archive::Archive;
use super::entry::{Change, Key};
use super::log::{Log, RunHead};
use super::reader::Reader;
use crate::hub::Command;
use crate::hub::stored::NewReader;
use crate::wire::control::{Control, FlowWarning, Refusal, RefusalCode, Standby};
use crate::wire::frame::FlowId;
use crate::wire::stored::{ReadProgress, Synced};

#[derive(Default)]
pub struct Readers {
    /// By a number that is never used again, as a feed's id is.
    all: BTreeMap<u64, Reader>,
    by_feed: BTreeMap<FlowId, u64>,
    last_number: u64,
    pub commands: Vec<(usize, Command)>,
}

impl Readers {
    /// Gives its number and, if it is named, what must be stored before it starts.
    pub fn add(&mut self, terms: NewReader) -> (u64, Option<Change>) {
        self.last_number += 1;
        self.by_feed.insert(terms.feed, self.last_number);
        let reader = self.all.entry(self.last_number).or_insert(Reader::new(terms));
        (self.last_number, reader.claim())
    }

    /// Gives the acknowledgement that it leaves behind, if any.
    pub fn remove(&mut self, feed: FlowId) -> Option<Change> {
        let mut reader = self.all.remove(&self.by_feed.remove(&feed)?)?;
        reader.take_acknowledgement(|_| false).map(|(change, _)| change)
    }

    pub fn contains(&self, number: u64) -> bool {
        self.all.contains_key(&number)
    }

    pub fn handle_progress(&mut self, feed: FlowId, progress: ReadProgress) {
        let reader = self.by_feed.get(&feed).and_then(|number| self.all.get_mut(number));
        reader.into_iter().for_each(|reader| reader.handle_progress(progress));
    }

    /// Each with its reader's number and its position.
    pub fn take_acknowledgements(
        &mut self,
        mut has_waiting: impl FnMut(&Key) -> bool,
    ) -> Vec<(Change, u64, u64)> {
        let take = |(&number, reader): (&u64, &mut Reader)| {
            let (change, position) = reader.take_acknowledgement(&mut has_waiting)?;
            Some((change, number, position))
        };
        self.all.iter_mut().filter_map(take).collect()
    }

    pub fn confirm(&mut self, number: u64, position: u64) {
        self.tell(number, |reader| reader.tell(Control::Synced(Synced { position })));
    }

    /// Accepts a reader, unless there is an objection, which [`review`](Readers::review) then gives.
    pub fn start(&mut self, sql: &Connection, archive: &Archive, number: u64) -> Result<()> {
        let Some(reader) = self.all.get_mut(&number).filter(|it| it.cursor.is_none()) else {
            return Ok(());
        };
        match reader.objection(archive) {
            Some(refusal) => self.refuse(number, refusal),
            None => {
                let response = reader.start(sql, archive)?;
                self.tell(number, |_| response);
            }
        }
        Ok(())
    }

    /// Tells a reader that has not started why it waits.
    pub fn put_on_standby(&mut self, number: u64, why: &str) {
        let refusal = Refusal::new(RefusalCode::Failed, why);
        self.tell(number, |reader| {
            reader
                .tell(Control::Standby(Standby { request: reader.terms.request.request, refusal }))
        });
    }

    /// Ends those whose subscriptions have been deleted or taken over.
    pub fn review(&mut self, archive: &Archive) {
        let started = self.all.iter().filter(|(_, reader)| reader.cursor.is_some());
        let objections = started.filter_map(|(&number, it)| Some((number, it.objection(archive)?)));
        Vec::from_iter(objections).into_iter().for_each(|(number, why)| self.refuse(number, why));
    }

    pub fn warn(&mut self, key: &Key, warning: &FlowWarning) {
        let found = self.all.iter().find(|(_, reader)| reader.key().as_ref() == Some(key));
        if let Some((&number, _)) = found {
            self.tell(number, |reader| reader.tell(Control::FlowWarning(warning.clone())));
        }
    }

    /// For a store that has been opened again, in which flows may have other numbers.
    pub fn forget_flows(&mut self) {
        self.all.values_mut().for_each(Reader::forget_flows);
    }

    pub fn connected(&self) -> BTreeSet<Key> {
        self.all.values().filter_map(Reader::key).collect()
    }

    /// These runs are being deleted. Gives how far each subscription's reader has been sent.
    pub fn note_deletion(&mut self, log: &Log, runs: &[RunHead]) -> BTreeMap<Key, u64> {
        self.all.values_mut().for_each(|reader| reader.note_deletion(log, runs));
        self.all.values().filter_map(|reader| reader.key().zip(reader.cursor)).collect()
    }

    /// Gives each reader that has room a page. True if any could take more.
    pub fn feed(&mut self, sql: &Connection, archive: &Archive, now: i64) -> Result<bool> {
        let mut has_more = false;
        for reader in self.all.values_mut().filter(|reader| reader.is_hungry(&archive.log)) {
            let feed = reader.terms.feed;
            let command = |message| (feed.channel.shard(), Command::Feed(feed, message));
            self.commands.extend(reader.read(sql, archive, now)?.into_iter().map(command));
            has_more |= reader.is_hungry(&archive.log);
        }
        Ok(has_more)
    }

    fn refuse(&mut self, number: u64, refusal: Refusal) {
        self.tell(number, |reader| reader.refuse(refusal));
        self.all.remove(&number).map(|reader| self.by_feed.remove(&reader.terms.feed));
    }

    fn tell(&mut self, number: u64, command: impl FnOnce(&Reader) -> Command) {
        if let Some(reader) = self.all.get(&number) {
            self.commands.push((reader.terms.feed.channel.shard(), command(reader)));
        }
    }
}
