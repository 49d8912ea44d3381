//! Stored flows, named subscriptions and latched values, in a SQLite file of their own.
//!
//! A [`Store`] reads no clock and starts no thread. Its driver hands it inputs, and then calls
//! [`write`](Store::write), [`sync`](Store::sync) and [`serve`](Store::serve). Nothing is confirmed
//! or read before the sync, so a simulator can lose a write at any moment.
//!
//! A hub on its own applies each entry at once. A joined hub puts it in its spool, and applies the
//! entries of all hubs as a shared journal brings them.

mod alerts;
mod archive;
mod entry;
pub mod file;
mod latched;
pub mod listing;
mod log;
mod queue;
mod reader;
mod readers;
mod settings;
mod spool;
mod streams;
mod subscriptions;

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use rusqlite::{Connection, Result};

pub use entry::Change;
pub use queue::Journaled;
pub use settings::Settings;
pub use spool::Place;

use crate::hub::history::{Kind, Record};
use crate::hub::stored::{Appends, SavedValue, StoreRequest};
use crate::hub::{Command, NodeId, Reply, Viewer};
use crate::time::Time;
use crate::wire::control::{FlowWarning, Refusal, RefusalCode, WarningCode};
use alerts::Alerts;
use archive::Archive;
use listing::{FlowRow, Status, SubscriptionRow};
use queue::{Queue, Waiter};
use readers::Readers;
use spool::Spool;

/// How often retention is applied by age, and a failed write is tried again.
const TICK: Duration = Duration::from_secs(1);
/// How often the positions of streams that have ended are let go.
const SWEEP_TICKS: u64 = 3600;
/// A publisher may be away for days with messages that it has sent and not had confirmed.
const STREAM_MEMORY: Duration = Duration::from_secs(7 * 24 * 3600);
/// A joined hub is cut off once its entries have waited this long with no word from the journal.
const JOURNAL_PATIENCE: Duration = Duration::from_secs(2);
/// Free pages beyond these go back to the file system, so many at a time.
const SPARE_PAGES: u64 = 1024;

pub type Answer<T> = Reply<std::result::Result<T, Refusal>>;

pub enum Input {
    /// From the shard with this index.
    Appended(usize, Box<Appends>),
    Request(StoreRequest),
    /// An operator's.
    Change(Change, Answer<()>),
    Flows(Viewer, Answer<Vec<FlowRow>>),
    Subscriptions(Viewer, Answer<Vec<SubscriptionRow>>),
    /// The journal starts afresh, and is answered with [`Output::Resume`].
    JournalOpened,
    Journaled(Journaled),
    JournalProblem(String),
}

pub enum Output {
    Command(usize, Command),
    Record(Record),
    /// For the journal: how far it has been read. All entries that it has yet to take follow.
    Resume(Place),
    Entry(Bytes),
}

#[derive(Clone, Copy)]
pub struct Now {
    pub time: Time,
    pub unix_micros: i64,
}

pub struct Store {
    settings: Settings,
    /// `None` for a hub on its own.
    node: Option<NodeId>,
    disk: Option<Disk>,
    queue: Queue,
    readers: Readers,
    alerts: Alerts,
    /// Those who wait for a spooled entry to come back, each with its number.
    spooled: VecDeque<(i64, Waiter)>,
    /// Operators who wait for deleted flows to be gone.
    deleting: Vec<Answer<()>>,
    questions: Vec<Input>,
    /// Since when the journal has owed an entry, and not brought any.
    journal_due: Option<Time>,
    journal_problem: Option<String>,
    /// Why the last write failed, and when to try again.
    failure: Option<(String, Time)>,
    is_full: bool,
    /// Whether there is work left that needs no new input.
    is_busy: bool,
    next_tick: Time,
    ticks: u64,
    outputs: Vec<Output>,
}

struct Disk {
    sql: Connection,
    archive: Archive,
    spool: Spool,
}

impl Disk {
    /// Undoes a write that has not been synced.
    fn load(sql: Connection) -> Result<Disk> {
        if !sql.is_autocommit() {
            sql.execute_batch("ROLLBACK")?;
        }
        file::prepare(&sql)?;
        Ok(Disk { archive: Archive::load(&sql)?, spool: Spool::load(&sql)?, sql })
    }

    /// The file's free pages, and their bytes.
    fn free(&self) -> Result<(u64, u64)> {
        let pragma = |query| file::first(&self.sql, query, [], |row| row.get::<_, u64>(0));
        let pages = pragma("PRAGMA freelist_count")?.unwrap_or(0);
        Ok((pages, pages * file::PAGE_BYTES))
    }
}

impl Store {
    pub fn new(settings: Settings, node: Option<NodeId>) -> Store {
        Store {
            settings,
            node,
            disk: None,
            queue: Queue::default(),
            readers: Readers::default(),
            alerts: Alerts::default(),
            spooled: VecDeque::new(),
            deleting: Vec::new(),
            questions: Vec::new(),
            journal_due: None,
            journal_problem: None,
            failure: None,
            is_full: false,
            is_busy: false,
            next_tick: Time::LONG_AGO,
            ticks: 0,
            outputs: Vec::new(),
        }
    }

    /// Whether it has no file, and it is time to try for one.
    pub fn wants_file(&self, now: Now) -> bool {
        self.disk.is_none() && self.may_write(now)
    }

    /// Until it has a file, inputs wait.
    pub fn open(&mut self, now: Now, sql: std::result::Result<Connection, String>) {
        match sql.and_then(|sql| Disk::load(sql).map_err(|error| error.to_string())) {
            Ok(disk) => (self.disk, self.is_busy) = (Some(disk), true),
            Err(why) => self.note_failure(now, why),
        }
        self.readers.forget_flows();
    }

    /// What a crash leaves, once it is opened again.
    pub fn into_file(self) -> Option<Connection> {
        self.disk.map(|disk| disk.sql)
    }

    pub fn saved_values(&self, now: Now) -> Result<Vec<SavedValue>> {
        self.disk.as_ref().map_or(Ok(Vec::new()), |disk| latched::load(&disk.sql, now.unix_micros))
    }

    pub fn handle(&mut self, input: Input) {
        let queue = &mut self.queue;
        match input {
            Input::Appended(shard, batch) => queue.push_batch(shard, batch),
            Input::Request(StoreRequest::Read(new)) => match self.readers.add(*new) {
                (reader, None) => queue.push(Some(Change::CatchUp), Waiter::Reader(reader, None)),
                (reader, claim) => queue.push(claim.clone(), Waiter::Reader(reader, claim)),
            },
            Input::Request(StoreRequest::Progress(feed, progress)) => {
                self.readers.handle_progress(feed, progress)
            }
            Input::Request(StoreRequest::Leave(feed)) => {
                queue.push(self.readers.remove(feed), Waiter::None)
            }
            Input::Request(StoreRequest::Latch(name, value)) => queue.push_value(name, value),
            Input::Change(_, answer) if self.failure.is_some() => _ = answer.send(self.check()),
            Input::Change(change, answer) => queue.push(Some(change), Waiter::Operator(answer)),
            Input::Journaled(entry) => queue.push_journaled(entry),
            Input::JournalProblem(problem) => self.journal_problem = Some(problem),
            Input::JournalOpened => self.questions.push(input),
            question if self.node.is_none() || self.failure.is_some() => {
                self.questions.push(question)
            }
            question => queue.push(Some(Change::CatchUp), Waiter::Question(question.into())),
        }
    }

    /// Writes a bounded part of what waits. `room_bytes` is how much the file may grow.
    pub fn write(&mut self, now: Now, room_bytes: u64) {
        if self.may_write(now) {
            self.attempt(now, |store, disk| store.write_to(disk, now, room_bytes));
        }
    }

    /// Waits for the disk, and then confirms what was written.
    pub fn sync(&mut self, now: Now) {
        self.attempt(now, |store, disk| {
            if disk.sql.is_autocommit() {
                return Ok(());
            }
            disk.sql.execute_batch("COMMIT")?;
            store.confirm_written(disk, now)
        });
    }

    /// Sends readers their pages, offers entries to the journal, and answers questions.
    pub fn serve(&mut self, now: Now) {
        self.attempt(now, |store, disk| store.serve_from(disk, now));
        if let Err(refusal) = self.check().map_err(|it| it.message) {
            self.queue.newly_waiting().for_each(|it| self.readers.put_on_standby(it, &refusal));
        }
        for question in std::mem::take(&mut self.questions) {
            match (question, self.check()) {
                (Input::Flows(_, answer), Err(why)) => _ = answer.send(Err(why)),
                (Input::Subscriptions(_, answer), Err(why)) => _ = answer.send(Err(why)),
                (question, _) => self.questions.push(question),
            }
        }
        if let Some(problem) = self.obstacle() {
            let message = format!("messages wait: {problem}");
            let warning = FlowWarning { code: WarningCode::NotStored, message, ttl_needed: None };
            self.outputs.extend(self.queue.sources_to_warn(now.time).map(|source| {
                let command = Command::Warn(source, Box::new(warning.clone()));
                Output::Command(source.channel.shard(), command)
            }));
        }
    }

    /// When it has work to do, unless an input comes first.
    pub fn deadline(&self) -> Time {
        match &self.failure {
            Some((_, retry)) => *retry,
            None if self.is_busy => Time::LONG_AGO,
            None => self.next_tick,
        }
    }

    pub fn has_written_all(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn take_outputs(&mut self) -> impl Iterator<Item = Output> {
        let commands = self.readers.commands.drain(..);
        self.outputs.drain(..).chain(commands.map(|(shard, it)| Output::Command(shard, it)))
    }

    pub fn status(&self, now: Now) -> Status {
        let cut_off = self.is_cut_off(now).then(|| self.why_cut_off());
        let (max_bytes, problem) = (self.settings.max_bytes, self.obstacle().or(cut_off));
        let Some(Disk { archive, spool, .. }) = &self.disk else {
            return Status { max_bytes, problem, ..Status::default() };
        };
        Status {
            messages: archive.log.messages,
            bytes: archive.log.bytes,
            max_bytes,
            flows: archive.log.flows.len(),
            subscriptions: archive.subscriptions.all.len(),
            subscriptions_behind: self.alerts.behind.len(),
            spooled_bytes: spool.bytes,
            problem,
        }
    }

    fn write_to(&mut self, disk: &mut Disk, now: Now, room_bytes: u64) -> Result<()> {
        let is_tick = now.time >= self.next_tick;
        if is_tick {
            (self.next_tick, self.ticks) = (now.time + TICK, self.ticks + 1);
        }
        let (free_pages, free_bytes) = disk.free()?;
        let Disk { sql, archive, spool } = disk;
        sql.execute_batch("BEGIN")?;
        // One that passed only flows that it may not read would otherwise seem to be behind.
        let has_waiting = |key: &entry::Key| is_tick && archive.has_waiting(key);
        for (change, reader, position) in self.readers.take_acknowledgements(has_waiting) {
            self.queue.push(Some(change), Waiter::Acknowledgement(reader, position));
        }
        // The write-ahead log holds it too.
        let room_bytes = (room_bytes + free_bytes) / 2;
        let spool_room_bytes = self.settings.max_bytes.saturating_sub(spool.bytes);
        let taken = self.queue.take(room_bytes, self.node.is_none() || spool_room_bytes > 0);
        let (time, was_full) =
            (now.unix_micros, std::mem::replace(&mut self.is_full, taken.is_full));
        match (was_full, self.is_full) {
            (false, true) => tracing::warn!("stored messages wait, since the disk is full"),
            (true, false) => tracing::info!("the disk takes stored messages again"),
            _ => {}
        }
        for (name, value) in self.queue.values() {
            latched::save(sql, time, name, value)?;
        }
        let entry = self.queue.entry();
        self.queue.local_changes().try_for_each(|change| archive.change(sql, time, change))?;
        if let Some(node) = self.node {
            let acknowledges = |change: &&Change| matches!(change, Change::Acknowledge { .. });
            let mut acknowledgements = entry.changes.iter().filter(acknowledges);
            acknowledgements.try_for_each(|change| archive.change(sql, time, change))?;
            spool.add(sql, node, time, &entry)?;
            let mut answers = Vec::new();
            for journaled in self.queue.journaled() {
                answers.extend(spool.apply(sql, archive, node, journaled)?);
            }
            self.queue.push_all(answers);
        } else {
            while let Some(left_over) = spool.pop(sql)? {
                archive.apply(sql, time, &left_over)?;
            }
            archive.apply(sql, time, &entry)?;
        }

        let is_overfull = archive.is_overfull(&self.settings);
        if is_tick || self.alerts.is_due(&archive.log, &self.settings) {
            let behind = self.alerts.review(sql, archive, time, &self.settings)?;
            behind.into_iter().for_each(|key| self.alert(key));
        }
        let mut runs = archive.swept(sql)?;
        if runs.is_empty() && (is_tick || is_overfull || self.is_busy) {
            runs = archive.expired(sql, time, &self.settings)?;
        }
        if !runs.is_empty() {
            let sent = self.readers.note_deletion(&archive.log, &runs);
            archive.discard(sql, &runs, |key| sent.get(key).copied())?;
        }
        if is_tick && self.ticks.is_multiple_of(SWEEP_TICKS) {
            let memory = STREAM_MEMORY.max(self.settings.max_age).as_micros() as i64;
            archive.streams.forget_before(sql, time - memory)?;
        }
        let should_shrink = is_tick && free_pages > SPARE_PAGES && !is_overfull;
        if should_shrink {
            file::all(sql, &format!("PRAGMA incremental_vacuum({SPARE_PAGES})"), [], |_| Ok(()))?;
        }
        self.is_busy = taken.has_more || !runs.is_empty() || archive.is_sweeping();
        archive.save(sql, time)
    }

    fn confirm_written(&mut self, disk: &mut Disk, now: Now) -> Result<()> {
        if self.failure.take().is_some() {
            tracing::info!("the store works again");
        }
        let written = self.queue.finish();
        if written.has_journaled {
            (self.journal_due, self.journal_problem) = (None, None);
        }
        if written.has_changes {
            self.readers.review(&disk.archive);
        }
        self.is_busy |= self.queue.has_changes();
        for (waiter, is_shared) in written.waiters {
            match self.node.filter(|_| is_shared) {
                Some(_) => self.spooled.push_back((disk.spool.last_number(), waiter)),
                None => self.settle(disk, waiter)?,
            }
        }
        let returned = self.node.map_or(0, |node| disk.spool.newest_of(node));
        while self.spooled.front().is_some_and(|it| it.0 <= returned)
            && let Some((_, waiter)) = self.spooled.pop_front()
        {
            self.settle(disk, waiter)?;
        }
        self.journal_due = (disk.spool.bytes > 0).then(|| self.journal_due.unwrap_or(now.time));
        if self.is_cut_off(now) {
            self.go_on_alone(disk)?;
        }
        if !disk.archive.is_sweeping() {
            self.deleting.drain(..).for_each(|answer| _ = answer.send(Ok(())));
        }
        Ok(())
    }

    fn settle(&mut self, disk: &Disk, waiter: Waiter) -> Result<()> {
        match waiter {
            Waiter::None => {}
            Waiter::Shard(shard, batch) => {
                self.outputs.push(Output::Command(shard, Command::Synced(batch)))
            }
            Waiter::Reader(reader, _) | Waiter::Standby(reader) => {
                self.readers.start(&disk.sql, &disk.archive, reader)?
            }
            Waiter::Acknowledgement(reader, position) => self.readers.confirm(reader, position),
            Waiter::Operator(answer) => self.deleting.push(answer),
            Waiter::Question(question) => self.questions.push(*question),
        }
        Ok(())
    }

    /// A hub that is cut off confirms what its own spool has, and serves the subscriptions that it
    /// knows. Whether a name is new, only the journal can say.
    fn go_on_alone(&mut self, disk: &Disk) -> Result<()> {
        let why = self.why_cut_off();
        for (number, waiter) in std::mem::take(&mut self.spooled) {
            match waiter {
                Waiter::Reader(reader, Some(mut claim)) if disk.archive.knows(&claim) => {
                    claim.date(number);
                    self.queue.push_local(claim, Waiter::Reader(reader, None));
                    self.is_busy = true;
                }
                Waiter::Reader(reader, Some(_)) => {
                    self.readers.put_on_standby(reader, &why);
                    self.spooled.push_back((number, Waiter::Standby(reader)));
                }
                Waiter::Standby(reader) if self.readers.contains(reader) => {
                    self.spooled.push_back((number, waiter))
                }
                Waiter::Operator(answer) => {
                    let message = format!("this takes effect later: {why}");
                    _ = answer.send(Err(Refusal::new(RefusalCode::Failed, message)));
                }
                waiter => self.settle(disk, waiter)?,
            }
        }
        Ok(())
    }

    fn serve_from(&mut self, disk: &mut Disk, now: Now) -> Result<()> {
        let Disk { sql, archive, spool } = disk;
        for question in std::mem::take(&mut self.questions) {
            match question {
                Input::Flows(viewer, answer) => {
                    _ = answer.send(Ok(listing::flows(archive, &viewer)))
                }
                Input::Subscriptions(viewer, answer) => {
                    let (connected, at) =
                        (self.readers.connected(), (now.unix_micros, &self.settings));
                    let rows = listing::subscriptions(sql, archive, &viewer, &connected, at)?;
                    _ = answer.send(Ok(rows));
                }
                _ => {
                    spool.restart();
                    let place = self.queue.last_place().unwrap_or(spool.marks.applied);
                    self.outputs.push(Output::Resume(place));
                }
            }
        }
        while let Some(entry) = spool.offer(sql)? {
            self.outputs.push(Output::Entry(entry));
        }
        self.is_busy |= self.readers.feed(sql, archive, now.unix_micros)?;
        Ok(())
    }

    fn alert(&mut self, key: entry::Key) {
        let (client, name) = (&*key.0, &*key.1);
        let message = format!(
            "the subscription {name} is so far behind that its messages will soon be deleted; read \
             it, or raise max_age or max_bytes under [store]"
        );
        tracing::warn!(client, "{message}");
        let event = Record::new(Kind::Behind, client).because(name).saying(&message);
        self.outputs.push(Output::Record(event));
        let warning = FlowWarning { code: WarningCode::Behind, message, ttl_needed: None };
        self.readers.warn(&key, &warning);
    }

    /// After a failure it goes on from what is on the disk, and keeps all that it had yet to confirm.
    fn attempt(&mut self, now: Now, work: impl FnOnce(&mut Store, &mut Disk) -> Result<()>) {
        let Some(mut disk) = self.disk.take() else { return };
        let Err(error) = work(self, &mut disk) else { return self.disk = Some(disk) };
        self.note_failure(now, error.to_string());
        self.queue.put_back();
        self.open(now, Ok(disk.sql));
    }

    fn note_failure(&mut self, now: Now, why: String) {
        let problem = format!("the hub cannot use {}: {why}", file::FILE);
        if self.failure.is_none() {
            tracing::error!("{problem}");
        }
        self.failure = Some((problem, now.time + TICK));
    }

    fn may_write(&self, now: Now) -> bool {
        self.failure.as_ref().is_none_or(|(_, retry)| now.time >= *retry)
    }

    fn check(&self) -> std::result::Result<(), Refusal> {
        self.failure.as_ref().map_or(Ok(()), |it| Err(Refusal::new(RefusalCode::Failed, &it.0)))
    }

    /// Why it takes no messages, if it does not.
    fn obstacle(&self) -> Option<String> {
        let full = self.is_full.then(|| "the hub has no room on its disk".into());
        self.failure.as_ref().map(|failure| failure.0.clone()).or(full)
    }

    fn is_cut_off(&self, now: Now) -> bool {
        self.journal_due.is_some_and(|due| now.time >= due + JOURNAL_PATIENCE)
    }

    fn why_cut_off(&self) -> String {
        let why = self.journal_problem.as_deref().unwrap_or("it does not answer");
        format!("the hub is cut off from JetStream: {why}")
    }
}
