//! The thread that saves what the directory must still know after a restart: commanders and the
//! other hubs. It keeps what a full disk refuses, and writes it once there is room.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::Notify;

use crate::hub::{Commanders, Directory, NodeId};
use crate::registry::{Registry, RegistryError, StateDir};
use crate::websocket::Url;

const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// The longest that the control thread waits for the disk when a commander is replaced.
const TIMEOUT: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Mailbox {
    queue: Mutex<Queue>,
    changed: Condvar,
    /// The writer notifies it at each turn, for the watchdog.
    pub turn: Notify,
}

#[derive(Default)]
struct Queue {
    commanders: Changes,
    /// As the directory last had them.
    hubs: Vec<(NodeId, bool)>,
    /// Batches of changes: how many have come, and how many the writer has tried to save.
    queued: u64,
    tried: u64,
    /// The control thread has waited in vain, and does not again until the writer has caught up.
    is_late: bool,
    is_stopping: bool,
    problem: Option<String>,
}

/// The names that have a new commander, each with all of its commanders.
type Changes = BTreeMap<Arc<str>, Vec<u64>>;

pub struct StateWriter {
    state: StateDir,
    registry: Registry,
    mailbox: Arc<Mailbox>,
    unsaved: Changes,
    saved_hubs: Vec<(NodeId, bool)>,
    unsaved_addresses: Option<(SocketAddr, Vec<Url>)>,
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
        add(&mut queue.commanders, commanders);
        queue.queued += 1;
        self.changed.notify_all();
        if replaces_one && !queue.is_late {
            let mut queue = self.wait_while(queue, TIMEOUT, |queue| queue.tried < queue.queued);
            queue.is_late = queue.tried < queue.queued;
        }
    }

    /// Why the state directory cannot be written, while it cannot.
    pub fn problem(&self) -> Option<String> {
        self.queue().problem.clone()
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

fn add(changes: &mut Changes, later: impl IntoIterator<Item = (Arc<str>, Vec<u64>)>) {
    for (name, instances) in later {
        if changes.len() < Commanders::MAX_NAMES || changes.contains_key(&name) {
            changes.insert(name, instances);
        }
    }
}

impl StateWriter {
    pub fn new(state: &StateDir, mailbox: Arc<Mailbox>) -> Result<StateWriter, RegistryError> {
        let (state, registry, unsaved) = (state.clone(), state.registry()?, Changes::new());
        let saved_hubs = registry.known_hubs().list()?;
        mailbox.queue().hubs = saved_hubs.clone();
        Ok(StateWriter { state, registry, mailbox, unsaved, saved_hubs, unsaved_addresses: None })
    }

    /// Saves the addresses that the hub has bound, for local commands: at once, if the disk allows.
    pub fn save_addresses(&mut self, udp: SocketAddr, websocket: Vec<Url>) {
        self.unsaved_addresses = Some((udp, websocket));
        self.try_to_save();
    }

    pub fn run(mut self) {
        let mailbox = self.mailbox.clone();
        loop {
            let is_idle = |queue: &mut Queue| queue.tried == queue.queued && !queue.is_stopping;
            let mut queue = mailbox.wait_while(mailbox.queue(), RETRY_INTERVAL, is_idle);
            let (batches, is_last) = (queue.queued, queue.is_stopping);
            add(&mut self.unsaved, std::mem::take(&mut queue.commanders));
            drop(queue);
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
        let before = std::mem::replace(&mut self.mailbox.queue().problem, problem.clone());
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
        if !self.unsaved.is_empty() {
            let names = self.unsaved.iter().map(|(name, instances)| (&**name, &instances[..]));
            self.registry.commanders().save(names, Commanders::MAX_NAMES)?;
            self.unsaved.clear();
        }
        let hubs = self.mailbox.queue().hubs.clone();
        if hubs != self.saved_hubs {
            self.registry.known_hubs().save(&hubs)?;
            self.saved_hubs = hubs;
        }
        if let Some((udp, websocket)) = &self.unsaved_addresses {
            self.state.record_addresses(*udp)?;
            self.state.record_websocket_urls(websocket)?;
            self.unsaved_addresses = None;
        }
        self.registry.check_room()
    }
}
