//! The thread that writes the history of events, and reads it for others.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use tokio::sync::oneshot;

use super::mailboxes::{Mailboxes, stopping};
use crate::hub::Input;
use crate::hub::history::{HUB, Kind, Record, Repeats, Timestamp, WINDOW};
use crate::registry::history::HistoryFile;
use crate::registry::{RegistryError, StateDir};
use crate::wire::control::{Refusal, RefusalCode};

/// How long events gather for one write, which is also what a hub that is killed can lose.
const GATHER_TIME: Duration = Duration::from_millis(50);
/// How often an idle hub notes that it still runs, and lets old events go.
const IDLE_INTERVAL: Duration = Duration::from_secs(60);
/// Events that wait for the disk. Past half of this, each client gets few of its own.
const MAX_UNWRITTEN: usize = 200_000;
const MAX_WAITING_READS: usize = 256;
/// So that one client cannot take every place.
const MAX_READS_OF_A_READER: usize = 32;
/// It shares a CPU with a shard, and must not slow a fleet that is connecting.
const NICENESS: i32 = 10;

type Read = Box<dyn FnOnce(Result<&HistoryFile, &RegistryError>) + Send>;

/// Any thread but a shard may add to it.
#[derive(Default)]
pub struct Mailbox {
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    repeats: Repeats,
    fresh: Vec<Record>,
    /// How many the writer holds because the disk has not taken them.
    unwritten: usize,
    lost: u64,
    /// Each with the name of its reader.
    reads: Vec<(Box<str>, Read)>,
    is_stopping: bool,
}

pub struct HistoryWriter {
    state: StateDir,
    file: Result<HistoryFile, RegistryError>,
    unwritten: Vec<Record>,
    is_failing: bool,
    /// When the hub before this one is last known to have run.
    pub last_run: Timestamp,
}

impl Mailbox {
    pub fn record(&self, events: impl IntoIterator<Item = Record>) {
        let mut events = events.into_iter().peekable();
        if events.peek().is_none() {
            return;
        }
        let (now, mut queue) = (SystemTime::now().into(), self.queue());
        let was_idle = queue.fresh.is_empty();
        for event in events {
            let waiting = queue.fresh.len() + queue.unwritten;
            if waiting >= MAX_UNWRITTEN {
                queue.lost += event.count;
            } else if let Some(event) =
                queue.repeats.add(event.dated(now), waiting > MAX_UNWRITTEN / 2)
            {
                queue.fresh.push(event);
            }
        }
        if was_idle && !queue.fresh.is_empty() {
            self.changed.notify_one();
        }
    }

    /// It sees every event that was recorded before, and is not part of a sum that is still open.
    pub async fn read<T: Send + 'static>(
        &self,
        reader: &str,
        read: impl FnOnce(&HistoryFile) -> Result<T, RegistryError> + Send + 'static,
    ) -> Result<T, Refusal> {
        let (reply, answer) = oneshot::channel();
        let failed = |cause: &RegistryError| {
            Refusal::new(RefusalCode::Failed, format!("the history cannot be read: {cause}"))
        };
        {
            let mut queue = self.queue();
            let own = queue.reads.iter().filter(|(name, _)| **name == *reader).count();
            if queue.is_stopping {
                return Err(stopping());
            } else if queue.reads.len() == MAX_WAITING_READS || own == MAX_READS_OF_A_READER {
                let message = "too many are reading the history; try again in a moment";
                return Err(Refusal::new(RefusalCode::LimitReached, message));
            }
            let read: Read = Box::new(move |file| {
                _ = reply
                    .send(file.map_err(failed).and_then(|it| read(it).map_err(|it| failed(&it))));
            });
            queue.reads.push((reader.into(), read));
        }
        self.changed.notify_one();
        answer.await.map_err(|_| stopping())?
    }

    pub fn stop(&self) {
        self.queue().is_stopping = true;
        self.changed.notify_one();
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_while(
        &self,
        longest: Duration,
        condition: impl Fn(&Queue) -> bool,
    ) -> MutexGuard<'_, Queue> {
        let is_calm =
            |queue: &mut Queue| queue.reads.is_empty() && !queue.is_stopping && condition(queue);
        let woken = self.changed.wait_timeout_while(self.queue(), longest, is_calm);
        woken.unwrap_or_else(PoisonError::into_inner).0
    }
}

impl HistoryWriter {
    /// A hub runs without its history for as long as the disk refuses it.
    pub fn new(state: &StateDir) -> HistoryWriter {
        let file = HistoryFile::open(state);
        let last_run = file.as_ref().ok().and_then(|file| file.end_last_run().ok());
        let last_run = last_run.unwrap_or_else(|| SystemTime::now().into());
        HistoryWriter {
            state: state.clone(),
            file,
            unwritten: Vec::new(),
            is_failing: false,
            last_run,
        }
    }

    pub fn run(mut self, mailboxes: &Mailboxes) {
        // On Linux this affects the calling thread alone.
        _ = rustix::process::nice(NICENESS);
        let mailbox = &mailboxes.history;
        let (mut window_end, mut written) = (Instant::now() + WINDOW, Instant::now());
        loop {
            let rest = window_end.saturating_duration_since(Instant::now());
            drop(mailbox.wait_while(rest, |queue| queue.fresh.is_empty()));
            let mut queue = mailbox.wait_while(GATHER_TIME, |_| true);
            let (is_last, reads) = (queue.is_stopping, std::mem::take(&mut queue.reads));
            let mut events = std::mem::take(&mut queue.fresh);
            let is_window_over = is_last || Instant::now() >= window_end;
            let window = is_window_over.then(|| std::mem::take(&mut queue.repeats));
            let lost = if self.is_failing { 0 } else { std::mem::take(&mut queue.lost) };
            queue.unwritten += events.len();
            drop(queue);

            if let Some(window) = window {
                events.extend(window.finish());
                window_end = Instant::now() + WINDOW;
            }
            if lost > 0 {
                let event =
                    Record::new(Kind::Lost, HUB).saying("the disk did not take these events");
                events.push(Record { count: lost, ..event.dated(SystemTime::now().into()) });
            }
            if !events.is_empty() {
                mailboxes.tell_control(Input::Recorded(Arc::from(&events[..])));
                self.unwritten.append(&mut events);
            }
            let is_due = !self.unwritten.is_empty() && (is_window_over || !self.is_failing);
            if is_due || written.elapsed() >= IDLE_INTERVAL {
                self.write();
                written = Instant::now();
            }
            mailbox.queue().unwritten = self.unwritten.len();
            reads.into_iter().for_each(|(_, read)| read(self.file.as_ref()));
            if is_last {
                return;
            }
        }
    }

    fn write(&mut self) {
        if self.file.is_err() {
            self.file = HistoryFile::open(&self.state);
        }
        let problem = match &mut self.file {
            Ok(file) => file
                .append(SystemTime::now().into(), &self.unwritten)
                .err()
                .map(|it| it.to_string()),
            Err(error) => Some(error.to_string()),
        };
        match &problem {
            None => self.unwritten = Vec::new(),
            Some(problem) if !self.is_failing => tracing::warn!("events wait in memory: {problem}"),
            Some(_) => {}
        }
        self.is_failing = problem.is_some();
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::{block_on, poll_once};

    use super::*;

    #[test]
    fn one_reader_cannot_take_the_places_of_others() {
        let mailbox = Mailbox::default();
        let waits = |reader| block_on(poll_once(mailbox.read(reader, |_| Ok(())))).is_none();
        let admitted = (0..MAX_WAITING_READS).filter(|_| waits("greedy")).count();
        assert_eq!(admitted, MAX_READS_OF_A_READER);
        assert!(waits("other"));
    }
}
