//! What another language or event loop needs in order to drive a client.

use std::any::Any;
use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};

use super::error::Error;
use crate::identity::{Credential, CredentialError, parse_hubs};

/// Tries a future once. If it is not ready, `waker` is woken when another try is worthwhile.
/// That holds for the client's receive calls even after the future is dropped.
#[inline]
pub fn poll_once<T>(waker: &Waker, future: impl Future<Output = T>) -> Option<T> {
    match std::pin::pin!(future).poll(&mut Context::from_waker(waker)) {
        Poll::Ready(value) => Some(value),
        Poll::Pending => None,
    }
}

/// Runs a future on this thread for at most `timeout`.
pub fn block_for<T>(timeout: Duration, future: impl Future<Output = T>) -> Option<T> {
    let (mut future, mut started) = (std::pin::pin!(future), None);
    with_parker(|parker, waker| {
        loop {
            if let Some(value) = poll_once(waker, future.as_mut()) {
                return Some(value);
            }
            let left = timeout.saturating_sub(started.get_or_insert_with(Instant::now).elapsed());
            if left.is_zero() {
                return None;
            }
            parker.park(left);
        }
    })
}

/// Lends this thread's parker and its waker. It also works while the thread's storage is being
/// destroyed, which is when a C++ program's static objects free their clients.
pub(super) fn with_parker<T>(mut run: impl FnMut(&Parker, &Waker) -> T) -> T {
    fn parker() -> (Arc<Parker>, Waker) {
        let parker = Arc::<Parker>::default();
        (parker.clone(), parker.into())
    }
    thread_local! {
        static PARKER: (Arc<Parker>, Waker) = parker();
    }

    let mut run = |(parker, waker): &(Arc<Parker>, Waker)| run(parker, waker);
    PARKER.try_with(&mut run).unwrap_or_else(|_| run(&parker()))
}

/// `std::thread::park` needs the thread's storage.
#[derive(Default)]
pub(super) struct Parker {
    is_woken: Mutex<bool>,
    change: Condvar,
}

impl Parker {
    pub(super) fn park(&self, timeout: Duration) {
        let parked = self.change.wait_timeout_while(lock(&self.is_woken), timeout, |woken| !*woken);
        *parked.unwrap_or_else(PoisonError::into_inner).0 = false;
    }
}

impl Wake for Parker {
    fn wake(self: Arc<Self>) {
        *lock(&self.is_woken) = true;
        self.change.notify_one();
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A file descriptor that becomes readable when one of its wakers is woken.
pub struct EventFd {
    descriptor: OwnedFd,
    woken: Mutex<BTreeSet<u64>>,
}

struct FdWaker {
    event_fd: Arc<EventFd>,
    token: u64,
}

impl EventFd {
    pub fn new() -> io::Result<Arc<EventFd>> {
        let descriptor = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Arc::new(EventFd { descriptor, woken: Mutex::default() }))
    }

    /// Keep it for later tries: the client stores each distinct waker until it wakes them.
    pub fn waker(self: &Arc<Self>, token: u64) -> Waker {
        Arc::new(FdWaker { event_fd: self.clone(), token }).into()
    }

    /// The tokens of the wakers that were woken. The descriptor is not readable until the next.
    pub fn take(&self) -> BTreeSet<u64> {
        _ = rustix::io::read(&self.descriptor, &mut [0; 8]);
        std::mem::take(&mut lock(&self.woken))
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl Wake for FdWaker {
    fn wake(self: Arc<Self>) {
        let mut woken = lock(&self.event_fd.woken);
        let is_first = woken.is_empty();
        woken.insert(self.token);
        drop(woken);
        if is_first {
            _ = rustix::io::write(&self.event_fd.descriptor, &1u64.to_ne_bytes());
        }
    }
}

/// Another language's view of the value that has this field, which is made once and lasts as long.
#[derive(Debug, Default)]
pub struct Attached(OnceLock<Box<dyn Any + Send + Sync>>);

impl Attached {
    /// It panics if an earlier call made a view of another type.
    #[inline]
    pub fn get_or_make<T: Any + Send + Sync>(&self, make: impl FnOnce() -> T) -> &T {
        let view = self.0.get_or_init(|| Box::new(make()));
        view.downcast_ref().expect("a program has one binding")
    }
}

/// A view says nothing that its value does not.
impl PartialEq for Attached {
    fn eq(&self, _: &Attached) -> bool {
        true
    }
}

// It never changes once it is made.
impl std::panic::UnwindSafe for Attached {}
impl std::panic::RefUnwindSafe for Attached {}

static FORKS: AtomicU32 = AtomicU32::new(0);

/// Call it in the child after `fork`. It is async-signal-safe.
pub fn note_fork() {
    FORKS.fetch_add(1, Relaxed);
}

/// Keeps a part of a client from a forked child. The child has none of the client's threads, and
/// whatever it sent, even a farewell, would use the parent's keys with the parent's nonces.
pub struct ProcessBound<T> {
    value: Option<T>,
    forks: u32,
}

impl<T> ProcessBound<T> {
    pub fn new(value: T) -> ProcessBound<T> {
        ProcessBound { value: Some(value), forks: FORKS.load(Relaxed) }
    }

    #[inline]
    pub fn get(&self) -> Result<&T, Error> {
        self.value.as_ref().filter(|_| !self.is_inherited()).ok_or_else(|| {
            Error::invalid("a client cannot be used after a fork; connect again in the child")
        })
    }

    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.forks != FORKS.load(Relaxed)
    }
}

impl<T> Drop for ProcessBound<T> {
    fn drop(&mut self) {
        if self.is_inherited() {
            std::mem::forget(self.value.take());
        }
    }
}

/// [`Credential::discover`], where a program may name the file, the hubs or its own name.
pub fn find_credential<E: From<CredentialError> + From<Error>>(
    path: Option<&Path>,
    hubs: Option<&str>,
    name: Option<&str>,
) -> Result<Credential, E> {
    let mut credential = path.map_or_else(Credential::discover, Credential::load)?;
    if let Some(hubs) = hubs {
        credential.hubs = parse_hubs(hubs).map_err(Error::invalid)?;
    }
    credential.name = name.map_or(credential.name, str::to_owned);
    Ok(credential)
}
