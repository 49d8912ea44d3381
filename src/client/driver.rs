//! Runs a [`Core`] on a socket and a thread of its own, and wakes the calls that wait on it.

use std::collections::HashMap;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{Poll, Waker};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd};

use super::core::{CONNECTION, Core, Handle};
use super::error::{Error, Result};
use super::socket::{ReceiveBuffer, SendFailures, Socket};
use crate::identity::Credential;
use crate::time::Time;

/// A call sends from its own thread, which is quickest, unless one did so this recently. Then
/// it is part of a burst, which the driver's thread sends in full datagrams.
const BURST_GAP: Duration = Duration::from_micros(20);
/// `poll` does not count time spent suspended, so a sleep is never longer than this.
pub(super) const LONGEST_SLEEP: Duration = Duration::from_millis(100);
const FIRST_LOOKUP: Duration = Duration::from_millis(50);
const RESOLVE_INTERVAL: Duration = Duration::from_secs(2);

pub struct Driver {
    state: Mutex<State>,
    socket: Socket,
    doorbell: OwnedFd,
}

struct State {
    core: Core,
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
        let literal: Vec<SocketAddr> = credential.hubs.iter().flat_map(|hub| hub.parse()).collect();
        let has_names = literal.len() < credential.hubs.len();
        let socket = match has_names || literal.iter().any(SocketAddr::is_ipv6) {
            true => Socket::new(true).or_else(|_| Socket::new(false))?,
            false => Socket::new(false)?,
        };
        let seed = ring::rand::generate(&ring::rand::SystemRandom::new())
            .expect("the kernel gives random bytes");
        let resolved = has_names.then(|| resolve_briefly(credential.hubs.clone())).transpose()?;
        let hubs = resolved.flatten().unwrap_or(literal);
        let mut core = Core::new(Time::now(), credential, hubs, u64::from_ne_bytes(seed.expose()));
        core.set_socket_bytes(socket.receive_buffer_bytes()?);
        // Containers share their host's. Without one, the hub cannot tell this machine from others.
        if let Ok(boot_id) = std::fs::read("/proc/sys/kernel/random/boot_id") {
            core.set_boot_id(boot_id.trim_ascii());
        }
        let state = State {
            core,
            waiting: HashMap::default(),
            next_turn: Time::LONG_AGO,
            last_send: Time::LONG_AGO,
        };
        let doorbell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(std::io::Error::from)?;
        let driver = Arc::new(Driver { state: Mutex::new(state), socket, doorbell });
        let running = driver.clone();
        std::thread::Builder::new().name("flowhub-client".into()).spawn(move || running.run())?;
        if has_names {
            let (driver, names) = (Arc::downgrade(&driver), credential.hubs.clone());
            std::thread::Builder::new()
                .name("flowhub-resolve".into())
                .spawn(move || keep_resolving(&driver, &names))?;
        }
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
        self.socket.send_failures()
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
            state.core.flush(now);
            let send_again = self.socket.send(state.core.outbox());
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
        loop {
            let mut state = self.lock();
            let has_more = self.socket.receive(&mut buffer, |now, from, datagram| {
                state.core.handle_datagram(now, from, datagram);
            });
            let now = Time::now();
            state.core.flush(now);
            let send_again = self.socket.send(state.core.outbox());
            let next_alarm = state.collect_wakers(now, &mut woken).min(send_again);
            state.next_turn = state.core.deadline().min(next_alarm).min(now + LONGEST_SLEEP);
            let (sleep, is_finished) = (state.next_turn.since(now), state.core.is_finished());
            drop(state);
            wake_all(woken.drain(..));
            if is_finished && send_again == Time::NEVER && Arc::strong_count(&self) == 1 {
                return;
            }
            let timeout = Timespec::try_from(if has_more { Duration::ZERO } else { sleep })
                .unwrap_or_default();
            let mut sources = [
                PollFd::new(&self.socket, PollFlags::IN),
                PollFd::new(&self.doorbell, PollFlags::IN),
            ];
            if rustix::event::poll(&mut sources, Some(&timeout)).is_ok()
                && !sources[1].revents().is_empty()
            {
                _ = rustix::io::read(&self.doorbell, &mut [0; 8]);
            }
        }
    }
}

impl State {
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

fn resolve(hubs: &[String]) -> Vec<SocketAddr> {
    hubs.iter().flat_map(|hub| hub.to_socket_addrs()).flatten().collect()
}

/// A lookup that is quick saves a round of dialling, and one that is slow must not hold up a boot.
fn resolve_briefly(names: Vec<String>) -> std::io::Result<Option<Vec<SocketAddr>>> {
    let (answer, answered) = std::sync::mpsc::channel();
    std::thread::Builder::new().spawn(move || answer.send(resolve(&names)))?;
    Ok(answered.recv_timeout(FIRST_LOOKUP).ok())
}

/// Names may not resolve yet when a robot boots, and may move. A lookup can block for long, so
/// it must not be on the driver's thread.
fn keep_resolving(driver: &Weak<Driver>, names: &[String]) {
    while let Some(is_connected) = driver.upgrade().map(|driver| driver.lock().core.is_connected())
    {
        let hubs = if is_connected { Vec::new() } else { resolve(names) };
        if let Some(driver) = driver.upgrade().filter(|_| !hubs.is_empty()) {
            driver.lock().core.set_hubs(hubs);
        }
        std::thread::sleep(RESOLVE_INTERVAL);
    }
}
