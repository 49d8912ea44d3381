//! SQLite's thread. A slow disk holds up new connections here, and nothing else.

use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, RecvTimeoutError};

use super::mailboxes::{ControlInput, Mailboxes};
use crate::hub::Knock;
use crate::registry::Registry;

/// `flowhub revoke` only writes the registry, so this is how soon a live connection is cut.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Runs until the control thread has gone.
pub fn run(mut registry: Registry, lookups: &Receiver<Box<Knock>>, mailboxes: &Mailboxes) {
    let (mut next_poll, mut is_failing) = (Instant::now(), false);
    loop {
        let input = if Instant::now() >= next_poll {
            next_poll = Instant::now() + POLL_INTERVAL;
            registry.poll_active_keys().map(|keys| keys.map(ControlInput::ActiveKeys))
        } else {
            match lookups.recv_deadline(next_poll) {
                Ok(knock) => registry
                    .lookup(&knock.client_key())
                    .map(|found| Some(ControlInput::LookedUp(knock, found))),
                Err(RecvTimeoutError::Timeout) => continue,
                Err(RecvTimeoutError::Disconnected) => return,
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
}
