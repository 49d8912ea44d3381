//! SQLite's thread. A slow disk holds up new connections here, and nothing else.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant, SystemTime};

use crossbeam::channel::{Receiver, never, select};

use super::key_changes::KeyChanges;
use super::mailboxes::{Mailboxes, NodeInput};
use super::r2r::Storage;
use crate::hub::history::Timestamp;
use crate::hub::{ActiveKey, Input, PendingHello};
use crate::identity::{Enrollment, PublicKey, Terms};
use crate::registry::{Registry, RegistryError, Successor};

/// `flowhub revoke` only writes the registry, so this is how soon a live connection is cut.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// The registry's keys, less those that other hubs have revoked, which a full disk may not have.
struct Keys {
    registry: Registry,
    revoked_elsewhere: HashSet<PublicKey>,
    /// Whether the directory has yet to be told of a change.
    has_changed: bool,
    /// Those of the key that is the next to expire.
    next_to_expire: Terms,
    changes: KeyChanges,
}

/// Runs until the control thread has gone.
pub fn run(
    registry: Registry,
    lookups: &Receiver<Box<PendingHello>>,
    mut r2r: Option<Storage>,
    last_run: Timestamp,
    mailboxes: &Mailboxes,
) {
    let mut keys = Keys {
        registry,
        revoked_elsewhere: HashSet::new(),
        has_changed: false,
        next_to_expire: Terms::default(),
        changes: KeyChanges::since(last_run),
    };
    let r2r_requests = r2r.as_ref().map_or_else(never, |r2r| r2r.requests.clone());
    let (mut next_poll, mut is_failing) = (Instant::now(), false);
    loop {
        mailboxes.registry_turn.notify_waiters();
        while let Some(key) = mailboxes.revoked_keys.pop() {
            keys.has_changed |= keys.revoked_elsewhere.insert(key);
        }
        let outcome = if Instant::now() >= next_poll {
            next_poll = Instant::now() + POLL_INTERVAL;
            let units = r2r.as_mut().map_or(Ok(false), |r2r| r2r.has_changed(&keys.registry));
            if matches!(units, Ok(true)) {
                mailboxes.tell_r2r(NodeInput::Reload);
            }
            keys.report_changes(mailboxes).and(units.map(drop))
        } else {
            select! {
                recv(lookups) -> pending => {
                    let Ok(pending) = pending else { break };
                    let found = keys.look_up(&pending.client_key());
                    found.map(|found| mailboxes.tell_control(Input::LookedUp(pending, found)))
                }
                recv(r2r_requests) -> request => {
                    if let (Some(r2r), Ok(request)) = (&mut r2r, request) {
                        mailboxes.tell_r2r(r2r.serve(&mut keys.registry, request));
                    }
                    continue;
                }
                default(next_poll.saturating_duration_since(Instant::now())) => continue,
            }
        };
        // A hello that could not be checked goes unanswered, so its client tries again.
        let was_failing = std::mem::replace(&mut is_failing, outcome.is_err());
        if let (Err(error), false) = (outcome, was_failing) {
            tracing::error!("new clients cannot connect: {error}");
        }
    }
    if let Some(r2r) = r2r {
        r2r.finish(&mut keys.registry);
    }
}

impl Keys {
    fn look_up(&self, key: &PublicKey) -> Result<Option<Enrollment>, RegistryError> {
        let revoked = self.revoked_elsewhere.contains(key);
        Ok(self.registry.admit(key)?.map(|it| Enrollment { revoked: revoked || it.revoked, ..it }))
    }

    /// Tells the directory which keys may connect, and which names have a credential of their own.
    fn report_changes(&mut self, mailboxes: &Mailboxes) -> Result<(), RegistryError> {
        self.has_changed |= self.registry.has_changed()?;
        self.has_changed |= self.next_to_expire.has_expired(SystemTime::now());
        if self.has_changed {
            let mut active = self.registry.list()?;
            mailboxes.history.record(self.changes.find(&active));
            let all_names = active.iter().map(|it| (it.key, it.enrollment.name.clone())).collect();
            active.retain(|entry| {
                !entry.enrollment.revoked && !self.revoked_elsewhere.contains(&entry.key)
            });
            let running = active.iter().map(|it| &it.enrollment).filter(|it| !it.expired);
            let expires_unix_seconds = running.filter_map(|it| it.terms.expires_unix_seconds).min();
            self.next_to_expire = Terms { expires_unix_seconds, scope: None };
            let standing =
                |it: &Enrollment| ActiveKey { scope: it.terms.scope.clone(), expired: it.expired };
            let mut keys = active.iter().map(|it| (it.key, standing(&it.enrollment))).collect();
            add_relatives(&mut keys, &self.registry.successors()?, &all_names);
            let names = active.into_iter().map(|entry| entry.enrollment.name);
            let names = names.filter(|name| !name.ends_with('*')).collect();
            mailboxes.tell_control(Input::Enrolled(keys, names));
            self.has_changed = false;
        }
        Ok(())
    }
}

/// A connection stands with its client's key in use, whether it was made with a key that the client
/// has replaced since, or with a successor that the disk had no room to put in place.
fn add_relatives(
    keys: &mut HashMap<PublicKey, ActiveKey>,
    successors: &[Successor],
    names: &HashMap<PublicKey, String>,
) {
    let unplaced = successors.iter().filter(|it| !names.contains_key(&it.key));
    let unplaced = Vec::from_iter(
        unplaced.filter_map(|it| Some((it.key, keys.get(&it.predecessor)?.clone()))),
    );
    let placed = successors.iter().filter(|it| names.get(&it.key) == names.get(&it.predecessor));
    let predecessors: HashMap<_, _> = placed.map(|it| (it.key, it.predecessor)).collect();
    for successor in successors {
        let Some(standing) = keys.get(&successor.key).cloned() else { continue };
        let mut key = successor.key;
        while let Some(&earlier) = predecessors.get(&key).filter(|it| !keys.contains_key(*it)) {
            keys.insert(earlier, standing.clone());
            key = earlier;
        }
    }
    keys.extend(unplaced);
}
