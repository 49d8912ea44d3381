//! Runs a [`Core`] on sockets and a thread of its own, and wakes the calls that wait on it.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Waker};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd};
use smallvec::SmallVec;

use super::core::{CONNECTION, Core, Handle};
use super::error::{Error, Result};
use super::lookup::look_up;
use super::socket::{ReceiveBuffer, SendFailures};
use super::sockets::{OpenSocket, Sockets};
use crate::identity::{Credential, SecretKey};
use crate::time::Time;

/// A call sends from its own thread, which is quickest, unless one did so this recently. Then
/// it is part of a burst, which the driver's thread sends in full datagrams.
const BURST_GAP: Duration = Duration::from_micros(20);
/// `poll` does not count time spent suspended, so a sleep is never longer than this.
pub(super) const LONGEST_SLEEP: Duration = Duration::from_millis(100);

pub struct Driver {
    /// As the client was started with it.
    pub credential: Credential,
    state: Mutex<State>,
    doorbell: OwnedFd,
}

struct State {
    core: Core,
    sockets: Sockets,
    /// Who waits on each handle, and until when at the latest.
    waiting: HashMap<Handle, (Vec<Waker>, Time), rustc_hash::FxBuildHasher>,
    /// When the driver's thread will run by itself; long ago if it has been rung.
    next_turn: Time,
    last_send: Time,
}

/// What one try of a waiting call found.
pub enum Attempt<T> {
    Done(Result<T>),
    /// Try again when the handle changes, or at this time.
    Again(Time),
}

impl Driver {
    pub fn start(credential: &Credential) -> Result<Arc<Driver>> {
        let seed = ring::rand::generate(&ring::rand::SystemRandom::new())
            .expect("the kernel gives random bytes");
        let hubs = credential.hubs.clone();
        let mut core = Core::new(Time::now(), credential, hubs, u64::from_ne_bytes(seed.expose()));
        core.keys.can_be_reread = credential.secret.file.is_some();
        // Containers share their host's. Without one, the hub cannot tell this machine from others.
        if let Ok(boot_id) = std::fs::read("/proc/sys/kernel/random/boot_id") {
            core.set_boot_id(boot_id.trim_ascii());
        }
        let state = State {
            core,
            sockets: Sockets::new(&credential.hubs),
            waiting: HashMap::default(),
            next_turn: Time::LONG_AGO,
            last_send: Time::LONG_AGO,
        };
        let doorbell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(std::io::Error::from)?;
        let driver =
            Arc::new(Driver { state: Mutex::new(state), credential: credential.clone(), doorbell });
        let running = driver.clone();
        std::thread::Builder::new().name("flowhub-client".into()).spawn(move || running.run())?;
        Ok(driver)
    }

    /// Runs `act` on the core, and sees to it that whatever it queued is sent.
    #[inline]
    pub fn with<T>(&self, act: impl FnOnce(&mut Core, Time) -> T) -> T {
        let mut state = self.lock();
        let now = Time::now();
        let result = act(&mut state.core, now);
        self.settle(state, now, Time::NEVER);
        result
    }

    /// Tries `attempt` until it is done or `give_up` has come.
    pub async fn wait<T>(
        &self,
        handle: Handle,
        give_up: Time,
        mut attempt: impl FnMut(&mut Core, Time) -> Attempt<T>,
    ) -> Result<T> {
        std::future::poll_fn(|context| {
            let mut state = self.lock();
            let now = Time::now();
            let (poll, alarm) = match attempt(&mut state.core, now) {
                Attempt::Done(result) => (Poll::Ready(result), Time::NEVER),
                Attempt::Again(_) if now >= give_up => {
                    (Poll::Ready(Err(Error::Timeout)), Time::NEVER)
                }
                Attempt::Again(retry) => {
                    let (wakers, alarm) =
                        state.waiting.entry(handle).or_insert((Vec::new(), Time::NEVER));
                    if !wakers.iter().any(|waker| waker.will_wake(context.waker())) {
                        wakers.push(context.waker().clone());
                    }
                    *alarm = retry.min(give_up).min(*alarm);
                    (Poll::Pending, *alarm)
                }
            };
            self.settle(state, now, alarm);
            poll
        })
        .await
    }

    /// As [`wait`](Driver::wait), for a call that only a change of its handle can end.
    #[inline]
    pub fn wait_for<T>(
        &self,
        handle: Handle,
        give_up: Time,
        mut take: impl FnMut(&mut Core, Time) -> Result<Option<T>>,
    ) -> impl Future<Output = Result<T>> {
        self.wait(handle, give_up, move |core, now| {
            take(core, now).transpose().map_or(Attempt::Again(Time::NEVER), Attempt::Done)
        })
    }

    /// Closes a handle with `close`, and wakes whoever waits on it.
    pub fn close_handle(&self, handle: Handle, close: fn(&mut Core, Time, Handle)) {
        self.with(|core, now| close(core, now, handle));
        let waiting = self.lock().waiting.remove(&handle);
        wake_all(waiting.into_iter().flat_map(|(wakers, _)| wakers));
    }

    pub fn send_failures(&self) -> SendFailures {
        self.lock().sockets.send_failures()
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        // Only an application's closure can have panicked, and that leaves the core whole.
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    fn settle(&self, mut state: MutexGuard<State>, now: Time, alarm: Time) {
        if state.next_turn == Time::LONG_AGO {
            return;
        }
        let mut next = alarm.min(state.core.deadline());
        if state.core.needs_flush() && now >= state.last_send + BURST_GAP {
            let send_again = state.flush(now);
            state.last_send = Time::now();
            next = alarm.min(state.core.deadline()).min(send_again);
        } else if state.core.needs_flush() {
            next = now;
        }
        if next < state.next_turn || state.core.has_changes() {
            state.next_turn = Time::LONG_AGO;
            drop(state);
            _ = rustix::io::write(&self.doorbell, &1u64.to_ne_bytes());
        }
    }

    /// Goes on after the core has finished for as long as there are handles, whose alarms it rings.
    fn run(self: Arc<Self>) {
        let (mut buffer, mut woken) = (ReceiveBuffer::default(), Vec::new());
        // Each with whether it may have something to read.
        let mut sockets: Vec<(OpenSocket, bool)> = Vec::new();
        loop {
            let mut state = self.lock();
            for (socket, is_ready) in sockets.iter_mut().filter(|(_, is_ready)| *is_ready) {
                *is_ready = socket.receive(&mut buffer, &mut state.core);
            }
            let now = Time::now();
            let send_again = state.flush(now);
            if state.core.keys.revocation.is_some() {
                state.core.handle_stored_key(now, self.stored_key());
            }
            if let Some(open) = state.sockets.take_changes() {
                sockets = open.into_iter().map(|socket| (socket, true)).collect();
            }
            while let Some(name) = state.core.poll_lookup() {
                if let Err(error) = self.start_lookup(name.clone()) {
                    state.core.handle_lookup(now, &name, Err(error.to_string()));
                }
            }
            let next_alarm = state.collect_wakers(now, &mut woken).min(send_again);
            state.next_turn = state.core.deadline().min(next_alarm).min(now + LONGEST_SLEEP);
            let (sleep, is_finished) = (state.next_turn.since(now), state.core.is_finished());
            drop(state);
            wake_all(woken.drain(..));
            if is_finished && send_again == Time::NEVER && Arc::strong_count(&self) == 1 {
                return;
            }
            self.sleep(sleep, &mut sockets);
        }
    }

    fn stored_key(&self) -> Option<SecretKey> {
        let stored = Credential::load(self.credential.secret.file.as_ref()?).ok()?;
        (stored.hub_key == self.credential.hub_key).then_some(stored.secret)
    }

    /// Sleeps until the doorbell rings or a socket is ready, and marks those that are.
    fn sleep(&self, longest: Duration, sockets: &mut [(OpenSocket, bool)]) {
        let has_more = sockets.iter().any(|(_, is_ready)| *is_ready);
        let timeout =
            Timespec::try_from(if has_more { Duration::ZERO } else { longest }).unwrap_or_default();
        let mut sources = SmallVec::<[PollFd; 4]>::new();
        sources.extend(sockets.iter().map(|(socket, _)| PollFd::new(socket, PollFlags::IN)));
        sources.push(PollFd::new(&self.doorbell, PollFlags::IN));
        let is_interrupted = rustix::event::poll(&mut sources, Some(&timeout)).is_err();
        let is_woken = |source: PollFd| is_interrupted || !source.revents().is_empty();
        let woken: SmallVec<[bool; 16]> = sources.into_iter().map(is_woken).collect();
        if woken[sockets.len()] {
            _ = rustix::io::read(&self.doorbell, &mut [0; 8]);
        }
        sockets.iter_mut().zip(woken).for_each(|((_, is_ready), is_woken)| *is_ready |= is_woken);
    }

    /// Each lookup has a thread of its own, so that a slow one holds up nothing.
    fn start_lookup(self: &Arc<Self>, name: Arc<str>) -> std::io::Result<()> {
        let driver = Arc::downgrade(self);
        let lookup = move || {
            let found = look_up(&name);
            if let Some(driver) = driver.upgrade() {
                driver.with(|core, now| core.handle_lookup(now, &name, found));
            }
        };
        std::thread::Builder::new().name("flowhub-resolve".into()).spawn(lookup).map(drop)
    }
}

impl State {
    /// Flushes the core and sends. Says when the driver's thread must run for the sockets' sake.
    #[inline]
    fn flush(&mut self, now: Time) -> Time {
        self.core.flush(now);
        self.sockets.send(now, &mut self.core)
    }

    /// Returns the earliest alarm of those who go on waiting.
    fn collect_wakers(&mut self, now: Time, woken: &mut Vec<Waker>) -> Time {
        let mut concerns_all = false;
        for handle in self.core.take_changes() {
            concerns_all |= handle == CONNECTION;
            self.waiting.entry(handle).and_modify(|(_, alarm)| *alarm = now);
        }
        let mut next_alarm = Time::NEVER;
        self.waiting.retain(|_, (wakers, alarm)| {
            let is_due = concerns_all || *alarm <= now;
            if is_due {
                woken.append(wakers);
            } else {
                next_alarm = next_alarm.min(*alarm);
            }
            !is_due
        });
        next_alarm
    }
}

/// A waker is the application's code, and its panic must not silence the others or end the thread.
pub(super) fn wake_all(wakers: impl IntoIterator<Item = Waker>) {
    wakers.into_iter().for_each(|waker| _ = std::panic::catch_unwind(|| waker.wake()));
}
