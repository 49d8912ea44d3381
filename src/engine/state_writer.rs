//! The thread that saves what the directory must still know after a restart: commanders and the
//! other hubs. It keeps what a full disk refuses, and writes it once there is room.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::Notify;

use super::mailboxes::Mailboxes;
use crate::hub::{Commanders, Directory, NodeId};
use crate::registry::{Registry, RegistryError, StateDir};

const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// The longest that the control thread waits for the disk when a commander is replaced.
const PATIENCE: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Mailbox {
    queue: Mutex<Queue>,
    changed: Condvar,
    turn: Notify,
}

#[derive(Default)]
struct Queue {
    changes: Changes,
    /// As they were last queued.
    hubs: Vec<(NodeId, bool)>,
    /// Batches of changes: how many have come, and how many the writer has tried to save.
    queued: u64,
    tried: u64,
    /// The control thread has waited in vain, and does not again until the writer has caught up.
    is_late: bool,
    is_stopping: bool,
    problem: Option<String>,
}

#[derive(Default)]
struct Changes {
    commanders: BTreeMap<Arc<str>, Vec<u64>>,
    hubs: Option<Vec<(NodeId, bool)>>,
}

pub struct StateWriter {
    state: StateDir,
    registry: Registry,
    mailboxes: Arc<Mailboxes>,
    unsaved: Changes,
    unsaved_address: Option<SocketAddr>,
}

impl Mailbox {
    /// Call this before the directory's outputs go out, so that a new commander is on the disk
    /// before it can drive.
    pub fn save(&self, directory: &mut Directory) {
        let (commanders, mut queue) = (directory.commanders().take_changes(), self.queue());
        // A link that ends in this hub's own farewell does not mean that the other hub has left.
        let has_new_hubs =
            !directory.is_draining() && !directory.known_hubs().eq(queue.hubs.iter().copied());
        if commanders.is_empty() && !has_new_hubs {
            return;
        }
        if has_new_hubs {
            queue.hubs = directory.known_hubs().collect();
        }
        let replaces_one = commanders.iter().any(|(_, instances)| instances.len() > 1);
        let hubs = has_new_hubs.then(|| queue.hubs.clone());
        queue.changes.add(Changes { commanders: commanders.into_iter().collect(), hubs });
        queue.queued += 1;
        self.changed.notify_all();
        if replaces_one && !queue.is_late {
            let mut queue = self.wait_while(queue, PATIENCE, |queue| queue.tried < queue.queued);
            queue.is_late = queue.tried < queue.queued;
        }
    }

    /// Why the state directory cannot be written, while it cannot.
    pub fn problem(&self) -> Option<String> {
        self.queue().problem.clone()
    }

    pub async fn next_turn(&self) {
        self.turn.notified().await
    }

    pub fn stop(&self) {
        self.queue().is_stopping = true;
        self.changed.notify_all();
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_while<'a>(
        &self,
        queue: MutexGuard<'a, Queue>,
        longest: Duration,
        condition: impl FnMut(&mut Queue) -> bool,
    ) -> MutexGuard<'a, Queue> {
        let woken = self.changed.wait_timeout_while(queue, longest, condition);
        woken.unwrap_or_else(PoisonError::into_inner).0
    }
}

impl Changes {
    fn add(&mut self, later: Changes) {
        for (name, instances) in later.commanders {
            if self.commanders.len() < Commanders::MAX_NAMES || self.commanders.contains_key(&name)
            {
                self.commanders.insert(name, instances);
            }
        }
        self.hubs = later.hubs.or(self.hubs.take());
    }
}

impl StateWriter {
    /// Saves the address that the hub has bound, for local commands, before it returns.
    pub fn new(
        state: &StateDir,
        address: SocketAddr,
        directory: &Directory,
        mailboxes: Arc<Mailboxes>,
    ) -> Result<StateWriter, RegistryError> {
        let (registry, hubs) = (state.registry()?, Vec::from_iter(directory.known_hubs()));
        mailboxes.state_writer.queue().hubs = hubs.clone();
        let hubs = (hubs != registry.known_hubs().list()?).then_some(hubs);
        let mut writer = StateWriter {
            state: state.clone(),
            registry,
            mailboxes,
            unsaved: Changes { hubs, ..Changes::default() },
            unsaved_address: Some(address),
        };
        writer.try_to_save();
        Ok(writer)
    }

    pub fn run(mut self) {
        let mailboxes = self.mailboxes.clone();
        let mailbox = &mailboxes.state_writer;
        loop {
            let is_idle = |queue: &mut Queue| queue.tried == queue.queued && !queue.is_stopping;
            let mut queue = mailbox.wait_while(mailbox.queue(), RETRY_INTERVAL, is_idle);
            let (changes, batches) = (std::mem::take(&mut queue.changes), queue.queued);
            let is_last = queue.is_stopping;
            drop(queue);
            self.unsaved.add(changes);
            self.try_to_save();
            let mut queue = mailbox.queue();
            queue.tried = batches;
            queue.is_late &= queue.tried < queue.queued;
            mailbox.changed.notify_all();
            mailbox.turn.notify_waiters();
            if is_last {
                return;
            }
        }
    }

    fn try_to_save(&mut self) {
        let problem = self.save().err().map(|error| error.to_string());
        let mailbox = &self.mailboxes.state_writer;
        let before = std::mem::replace(&mut mailbox.queue().problem, problem.clone());
        match (before, problem) {
            (None, Some(problem)) => tracing::error!(
                "enrolled clients are served, but changes cannot be saved for now: {problem}"
            ),
            (Some(_), None) => tracing::info!("changes are being saved again"),
            _ => {}
        }
    }

    fn save(&mut self) -> Result<(), RegistryError> {
        self.registry.refresh()?;
        let Changes { commanders, hubs } = &mut self.unsaved;
        if !commanders.is_empty() {
            let names = commanders.iter().map(|(name, instances)| (&**name, &instances[..]));
            self.registry.commanders().save(names, Commanders::MAX_NAMES)?;
            commanders.clear();
        }
        hubs.iter().try_for_each(|hubs| self.registry.known_hubs().save(hubs))?;
        *hubs = None;
        self.unsaved_address
            .iter()
            .try_for_each(|&address| self.state.record_addresses(address))?;
        self.unsaved_address = None;
        self.registry.check_room()
    }
}
