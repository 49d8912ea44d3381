//! The store's thread. It alone waits for the disk on behalf of stored flows.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, SystemTime};

use crossbeam::queue::SegQueue;
use rusqlite::Connection;
use tokio::sync::{mpsc, oneshot};

use super::mailboxes::{Mailboxes, ShardInput, stopping};
use crate::hub::NodeId;
use crate::hub::history::Timestamp;
use crate::hub::stored::SavedValue;
use crate::registry::StateDir;
use crate::store::listing::Status;
use crate::store::{Answer, Input, Now, Output, Settings, Store, file};
use crate::time::Time;
use crate::wire::control::Refusal;

/// The least time from one write to the next, so that a quick disk does not have the thread spend a
/// core on tiny ones.
const WRITE_INTERVAL: Duration = Duration::from_millis(2);
/// It shares a CPU with a shard, whose commands must not wait for it.
const NICENESS: i32 = 5;

/// A shard may add to it, since that takes no lock.
#[derive(Default)]
pub struct Mailbox {
    /// Bounded by the publishers' credit, and by that of the control streams.
    inputs: SegQueue<Input>,
    thread: OnceLock<std::thread::Thread>,
    is_stopping: AtomicBool,
    status: Mutex<Status>,
}

pub struct StoreThread {
    store: Store,
    state: StateDir,
    settings: Settings,
    journal: Option<mpsc::UnboundedSender<Output>>,
}

impl Mailbox {
    pub fn tell(&self, input: Input) {
        self.inputs.push(input);
        self.wake();
    }

    pub async fn ask<T>(&self, input: impl FnOnce(Answer<T>) -> Input) -> Result<T, Refusal> {
        let (reply, answer) = oneshot::channel();
        self.tell(input(reply));
        answer.await.map_err(|_| stopping())?
    }

    /// As of the last write, so that it never waits for the disk.
    pub fn status(&self) -> Status {
        self.status.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn stop(&self) {
        self.is_stopping.store(true, Ordering::SeqCst);
        self.wake();
    }

    fn wake(&self) {
        self.thread.get().map(std::thread::Thread::unpark);
    }
}

fn now() -> Now {
    Now { time: Time::now(), unix_micros: Timestamp::from(SystemTime::now()).0 }
}

impl StoreThread {
    /// A hub runs without its store for as long as the disk refuses it. A joined hub gives its node
    /// id, and the way to its journal.
    pub fn new(
        state: &StateDir,
        settings: Settings,
        joined: Option<(NodeId, mpsc::UnboundedSender<Output>)>,
    ) -> StoreThread {
        let (node, journal) = joined.unzip();
        let store = Store::new(settings, node);
        let mut thread = StoreThread { store, state: state.clone(), settings, journal };
        thread.open();
        thread
    }

    pub fn saved_values(&self) -> Vec<SavedValue> {
        let failed = |error: &_| tracing::error!("cannot read the latched values: {error}");
        self.store.saved_values(now()).inspect_err(failed).unwrap_or_default()
    }

    pub fn run(mut self, mailboxes: &Mailboxes) {
        // On Linux this affects the calling thread alone.
        _ = rustix::process::nice(NICENESS);
        let mailbox = &mailboxes.store;
        _ = mailbox.thread.set(std::thread::current());
        loop {
            let (is_last, began) = (mailbox.is_stopping.load(Ordering::SeqCst), now());
            let inputs = std::iter::from_fn(|| mailbox.inputs.pop()).take(mailbox.inputs.len());
            inputs.for_each(|input| self.store.handle(input));
            self.open();
            self.store.write(began, self.room_bytes());
            self.store.sync(now());
            self.dispatch(mailboxes);
            self.store.serve(now());
            self.dispatch(mailboxes);
            let status = self.store.status(now());
            *mailbox.status.lock().unwrap_or_else(PoisonError::into_inner) = status;
            let sleep = self.store.deadline().since(Time::now());
            if is_last && (!sleep.is_zero() || self.store.has_written_all()) {
                return;
            } else if !sleep.is_zero() && mailbox.inputs.is_empty() {
                std::thread::park_timeout(sleep);
            }
            if !sleep.is_zero() {
                std::thread::sleep((began.time + WRITE_INTERVAL).since(Time::now()));
            }
        }
    }

    fn path(&self) -> PathBuf {
        self.state.path().join(file::FILE)
    }

    fn open(&mut self) {
        if self.store.wants_file(now()) {
            let made = self.state.ensure_file(file::FILE).map_err(|error| error.to_string());
            let open = |()| Connection::open(self.path()).map_err(|error| error.to_string());
            let sql = made.and_then(open);
            self.store.open(now(), sql);
        }
    }

    /// What the write-ahead log holds has yet to find its place in the file.
    fn room_bytes(&self) -> u64 {
        let Ok(disk) = rustix::fs::statvfs(self.state.path()) else { return 0 };
        if disk.f_blocks == 0 {
            return u64::MAX / 2;
        }
        let logged = self.path().with_extension("db-wal").metadata().map_or(0, |file| file.len());
        let reserve = self.settings.reserve(disk.f_blocks * disk.f_frsize);
        (disk.f_bavail * disk.f_frsize).saturating_sub(reserve + logged)
    }

    fn dispatch(&mut self, mailboxes: &Mailboxes) {
        let mut commands = Vec::new();
        for output in self.store.take_outputs() {
            match output {
                Output::Command(shard, it) => commands.push((shard, ShardInput::Command(it))),
                Output::Record(event) => mailboxes.history.record([event]),
                output => _ = self.journal.as_ref().map(|it| it.send(output).is_ok()),
            }
        }
        mailboxes.tell_shards(commands);
    }
}
