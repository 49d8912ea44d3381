//! A stored flow's outbox: its unconfirmed messages on the publisher's own disk, so that a reboot
//! loses none. They are sent again under their positions, by which the hub drops what it has had.

mod segments;

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_lite::future::block_on;

use super::core::{Core, Handle};
use super::driver::{Attempt, Driver};
use super::error::{Error, Result};
use super::types::PublishOptions;
use crate::time::Time;
use crate::wire::qos::Class;
use segments::{HEAD_BYTES, Place, Segments};

/// Past this, publishing waits.
const MAX_BYTES: u64 = 1 << 30;
const READ_BYTES: u64 = 128 << 10;
/// How often its thread looks even if the hub has confirmed nothing, as a limit on the rate may have
/// made room.
const LOOK_INTERVAL: Duration = Duration::from_millis(250);

pub struct Outbox {
    driver: Arc<Driver>,
    pub handle: Handle,
    /// The error is why it has ended.
    state: Mutex<Result<State>>,
}

struct State {
    segments: Segments,
    /// The first message that the publication has not been given.
    next: Place,
    /// Those that have been read from there on, last first.
    read: Vec<(Vec<u8>, Place)>,
}

impl Outbox {
    /// Opens a publication that starts with what an earlier run has left.
    pub fn open(
        driver: &Arc<Driver>,
        directory: &Path,
        name: &str,
        options: PublishOptions,
    ) -> Result<Arc<Outbox>> {
        if options.qos.class != Class::Stored {
            return Err(Error::invalid("only a stored flow can have an outbox"));
        }
        // A name can be longer than a file's, and flows may share a directory.
        let name = driver.with(|core, _| core.full_name(name))?;
        let digest = ring::digest::digest(&ring::digest::SHA256, name.as_bytes());
        let own = std::path::absolute(directory.join(hex::encode(&digest.as_ref()[..12])));
        let segments = own.and_then(Segments::open).map_err(|error| {
            let message = format!("cannot keep the outbox of {name} in {directory:?}: {error}");
            std::io::Error::new(error.kind(), message)
        })?;
        let next = segments.start();
        let start = (segments.stream, next.position);
        let handle =
            driver.with(|core, now| core.advertise_from(now, &name, options, Some(start)))?;
        let state = Mutex::new(Ok(State { segments, next, read: Vec::new() }));
        let outbox = Arc::new(Outbox { driver: driver.clone(), handle, state });
        let running = outbox.clone();
        let started =
            std::thread::Builder::new().name("flowhub-outbox".into()).spawn(move || running.run());
        started.inspect_err(|_| driver.close_handle(handle, Core::release_publication))?;
        Ok(outbox)
    }

    /// Puts as many from the front on the disk as there is room for, and says how many.
    pub fn append(&self, messages: &[&[u8]]) -> Result<usize> {
        self.driver.with(|core, _| core.check_open(self.handle, messages.iter().copied()))?;
        let mut state = self.lock();
        let segments = &mut state.as_mut().map_err(|error| error.clone())?.segments;
        let mut bytes = segments.bytes();
        let fits = |message: &&&[u8]| {
            bytes += HEAD_BYTES + message.len() as u64;
            bytes <= MAX_BYTES
        };
        let count = messages.iter().take_while(fits).count();
        if count > 0 {
            segments.append(&messages[..count])?;
        }
        drop(state);
        // They are published now, whatever becomes of this.
        _ = self.advance();
        Ok(count)
    }

    /// As [`append`](Outbox::append), and waits for room. It keeps `count` up to date.
    pub async fn append_all(
        &self,
        messages: &[&[u8]],
        count: &mut usize,
        give_up: Time,
    ) -> Result<()> {
        loop {
            let confirmed = self.advance()?.0;
            *count += self.append(&messages[*count..])?;
            if *count == messages.len() {
                return Ok(());
            }
            self.wait_for_more_than(confirmed, give_up).await?;
        }
    }

    /// Waits until the hub has confirmed all that it holds now.
    pub async fn flush(&self, give_up: Time) -> Result<()> {
        let (mut confirmed, end) = self.advance()?;
        while confirmed < end {
            self.driver.with(Core::hurry_acks);
            self.wait_for_more_than(confirmed, give_up).await?;
            confirmed = self.advance()?.0;
        }
        Ok(())
    }

    /// What the hub has not confirmed stays for the next run.
    pub fn close(&self) {
        _ = self.advance();
        *self.lock() = Err(Error::Closed);
    }

    fn run(&self) {
        while let Ok((confirmed, _)) = self.advance() {
            match block_on(self.wait_for_more_than(confirmed, Time::now() + LOOK_INTERVAL)) {
                Ok(()) | Err(Error::Timeout) => {}
                Err(_) => return,
            }
        }
    }

    async fn wait_for_more_than(&self, confirmed: u64, give_up: Time) -> Result<()> {
        let has_more = |core: &mut Core, _| match core.unconfirmed_from(self.handle) {
            Ok(position) if position == confirmed => Attempt::Again(Time::NEVER),
            outcome => Attempt::Done(outcome.map(drop)),
        };
        self.driver.wait(self.handle, give_up, has_more).await
    }

    /// Deletes what is confirmed, and gives the publication what it has room for. Gives the first
    /// position that is not confirmed, and that of the next message.
    fn advance(&self) -> Result<(u64, u64)> {
        let mut guard = self.lock();
        let state = guard.as_mut().map_err(|error| error.clone())?;
        let outcome = state.advance(&self.driver, self.handle);
        outcome.inspect_err(|error| *guard = Err(error.clone()))
    }

    fn lock(&self) -> MutexGuard<'_, Result<State>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    /// The client is locked for no call of the disk, since its commands must not wait for that.
    fn advance(&mut self, driver: &Driver, handle: Handle) -> Result<(u64, u64)> {
        let confirmed = driver.with(|core, _| core.unconfirmed_from(handle))?;
        self.segments.release_before(confirmed)?;
        while self.next.position < self.segments.end {
            if self.read.is_empty() {
                self.read = self.segments.read(self.next, READ_BYTES)?;
                self.read.reverse();
            }
            let messages = self.read.iter().rev().map(|(message, _)| &message[..]);
            let count = match driver.with(|core, now| core.publish_many(now, handle, now, messages))
            {
                Err(Error::Full | Error::Closed) => break,
                outcome => outcome?,
            };
            let given = self.read.drain(self.read.len() - count..).next();
            self.next = given.map_or(self.next, |(_, next)| next);
        }
        Ok((confirmed, self.segments.end))
    }
}
