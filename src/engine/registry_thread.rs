//! SQLite's thread. A slow disk holds up new connections here, and nothing else.

use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, never, select};

use super::mailboxes::{ControlInput, Mailboxes};
use super::r2r::Storage;
use crate::hub::Knock;
use crate::registry::{Registry, RegistryError};

/// `flowhub revoke` only writes the registry, so this is how soon a live connection is cut.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Runs until the control thread has gone.
pub fn run(
    mut registry: Registry,
    lookups: &Receiver<Box<Knock>>,
    mut r2r: Option<Storage>,
    mailboxes: &Mailboxes,
) {
    let r2r_requests = r2r.as_ref().map_or_else(never, |r2r| r2r.requests.clone());
    let (mut next_poll, mut is_failing) = (Instant::now(), false);
    loop {
        mailboxes.registry_turn.notify_waiters();
        let input = if Instant::now() >= next_poll {
            next_poll = Instant::now() + POLL_INTERVAL;
            let polled = r2r.as_mut().map_or(Ok(()), |r2r| r2r.poll_changes(&registry));
            let keys = polled.and_then(|()| registry.poll_active_keys()).and_then(|keys| {
                keys.map(|keys| reserve_names(&registry, mailboxes).map(|()| keys)).transpose()
            });
            keys.map(|keys| keys.map(ControlInput::ActiveKeys))
        } else {
            select! {
                recv(lookups) -> knock => {
                    let Ok(knock) = knock else { break };
                    let found = registry.lookup(&knock.client_key());
                    found.map(|found| Some(ControlInput::LookedUp(knock, found)))
                }
                recv(r2r_requests) -> request => {
                    if let (Some(r2r), Ok(request)) = (&mut r2r, request) {
                        r2r.serve(&mut registry, request);
                    }
                    continue;
                }
                default(next_poll.saturating_duration_since(Instant::now())) => continue,
            }
        };
        // A hello that could not be checked goes unanswered, so its client tries again.
        let was_failing = std::mem::replace(&mut is_failing, input.is_err());
        match input {
            Ok(input) => input.into_iter().for_each(|input| mailboxes.tell_control(input)),
            Err(error) if !was_failing => tracing::error!("new clients cannot connect: {error}"),
            Err(_) => {}
        }
    }
    if let Some(r2r) = r2r {
        r2r.finish(&mut registry);
    }
}

/// Tells the directory which names have a credential of their own.
fn reserve_names(registry: &Registry, mailboxes: &Mailboxes) -> Result<(), RegistryError> {
    let enrolled = registry.list()?.into_iter().map(|entry| entry.enrollment);
    let alone = enrolled.filter(|enrolled| !enrolled.revoked && !enrolled.name.ends_with('*'));
    let names = alone.map(|enrolled| enrolled.name).collect();
    mailboxes
        .tell_control(ControlInput::Visit(Box::new(|directory, _| directory.reserve_names(names))));
    Ok(())
}
