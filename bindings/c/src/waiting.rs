//! Waiting with a timeout, and the descriptor that lets C wait in its own event loop.

use std::os::fd::{AsFd, AsRawFd};
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::Duration;

use flowhub::Error;
use flowhub::client::embed::{EventFd, ProcessBound, block_for, poll_once};

use crate::status::Outcome;

/// As a timeout: wait without limit. So does any negative number.
pub const FLOWHUB_FOREVER: i32 = -1;

pub fn duration(timeout_ms: i32) -> Duration {
    u64::try_from(timeout_ms).map_or(Duration::MAX, Duration::from_millis)
}

/// For a call that ends by itself.
pub fn finish<T>(future: impl Future<Output = Result<T, Error>>) -> Outcome<T> {
    Ok(block_for(duration(FLOWHUB_FOREVER), future).ok_or(Error::Timeout)??)
}

/// Part of a client, with a descriptor that is made when first asked for. At all times either the
/// descriptor is readable, or the client holds its waker.
pub struct Pollable<T>(ProcessBound<(T, OnceLock<Descriptor>)>);

type Descriptor = (Arc<EventFd>, Waker);

impl<T> Pollable<T> {
    pub fn new(part: T) -> Pollable<T> {
        Pollable(ProcessBound::new((part, OnceLock::new())))
    }

    pub fn get(&self) -> Outcome<&T> {
        Ok(&self.0.get()?.0)
    }

    pub fn descriptor(&self) -> Outcome<i32> {
        let slot = &self.0.get()?.1;
        let (event_fd, _) = match slot.get() {
            Some(made) => made,
            None => {
                let event_fd = EventFd::new().map_err(Error::from)?;
                let waker = event_fd.waker(0);
                waker.wake_by_ref();
                slot.get_or_init(|| (event_fd, waker))
            }
        };
        Ok(event_fd.as_fd().as_raw_fd())
    }

    pub fn wait<'a, R, F: Future<Output = Result<R, Error>>>(
        &'a self,
        timeout_ms: i32,
        call: impl FnOnce(&'a T) -> F,
    ) -> Outcome<R> {
        let (part, slot) = self.0.get()?;
        let mut future = pin!(call(part));
        let result = block_for(duration(timeout_ms), future.as_mut()).or_else(|| {
            let (event_fd, waker) = slot.get()?;
            event_fd.take();
            poll_once(waker, future).inspect(|_| waker.wake_by_ref())
        });
        Ok(result.ok_or(Error::Timeout)??)
    }
}
