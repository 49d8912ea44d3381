//! Wakes those who wait on one command receiver when its `Stop` is due.
//!
//! It has a thread of its own. The driver's thread runs the wakers of the whole application, and
//! one of those may block.

use std::io;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::Waker;

use super::driver::{LONGEST_SLEEP, wake_all};
use super::embed::lock;
use crate::time::Time;

#[derive(Default)]
pub struct Alarm(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    change: Condvar,
}

#[derive(Default)]
struct State {
    wakers: Vec<Waker>,
    due: Option<Time>,
    has_thread: bool,
    is_dropped: bool,
}

impl Alarm {
    /// `waker` is woken by `due` at the latest.
    pub fn set(&self, due: Time, waker: &Waker) -> io::Result<()> {
        let mut state = lock(&self.0.state);
        if !state.has_thread {
            let shared = self.0.clone();
            std::thread::Builder::new().name("flowhub-stop".into()).spawn(move || shared.run())?;
            state.has_thread = true;
        }
        if !state.wakers.iter().any(|known| known.will_wake(waker)) {
            state.wakers.push(waker.clone());
        }
        if state.due.is_none_or(|later| due < later) {
            state.due = Some(due);
            self.0.change.notify_one();
        }
        Ok(())
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        lock(&self.0.state).is_dropped = true;
        self.0.change.notify_one();
    }
}

impl Shared {
    fn run(&self) {
        let mut state = lock(&self.state);
        while !state.is_dropped {
            state = match state.due.map(|due| due.since(Time::now())) {
                None => self.change.wait(state).unwrap_or_else(PoisonError::into_inner),
                Some(left) if !left.is_zero() => {
                    let slept = self.change.wait_timeout(state, left.min(LONGEST_SLEEP));
                    slept.unwrap_or_else(PoisonError::into_inner).0
                }
                Some(_) => {
                    let wakers = std::mem::take(&mut state.wakers);
                    state.due = None;
                    drop(state);
                    wake_all(wakers);
                    lock(&self.state)
                }
            };
        }
    }
}
