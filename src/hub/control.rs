//! The order in which the directory gets its work. The control thread and the simulator both run it.

use std::sync::Arc;
use std::time::Duration;

use crossbeam::queue::{ArrayQueue, SegQueue};

use super::directory::{Directory, Input, PendingHello};
use super::lanes::Lanes;
use super::message::Event;
use crate::net::Path;
use crate::time::Time;

const INPUTS_PER_TURN: usize = 512;
/// A hello costs a hundred times what a control message does, and must not hold those up.
const HELLOS_PER_TURN: usize = 4;
/// About a third of a second's work, so that a hello is answered before its client tries again.
const WAITING_HELLOS: usize = 1024;
/// With this many hellos waiting, a client must first show that its address is real.
const BUSY_HELLOS: usize = 128;
/// A lookup that fails brings no input, so waiting hellos are looked at again this soon.
const HELLO_RETRY: Duration = Duration::from_millis(10);

/// What waits for the directory. Any thread may add to it.
pub struct Inbox {
    /// Bounded by the credit of the control streams.
    pub inputs: SegQueue<Input>,
    /// With the shard that each came in on. Anyone can send these, so they have a queue of their own.
    hellos: ArrayQueue<(usize, Path, Vec<u8>)>,
}

/// How much one turn may do.
pub struct Budget {
    /// Requests differ a thousandfold in cost, so a count alone would not keep a turn short.
    pub time: Duration,
    /// How many more keys the registry can be asked for.
    pub lookups: usize,
}

#[derive(Default)]
pub struct ControlLoop {
    /// What earlier turns could not handle, by identity. The control streams' credit bounds it.
    waiting: Lanes<Arc<str>, Event>,
}

impl Default for Inbox {
    fn default() -> Inbox {
        Inbox { inputs: SegQueue::new(), hellos: ArrayQueue::new(WAITING_HELLOS) }
    }
}

impl Inbox {
    /// False for a hello that found no room.
    pub fn push_event(&self, shard: usize, event: Event) -> bool {
        match event {
            Event::Hello(path, hello) => return self.hellos.push((shard, path, hello)).is_ok(),
            event => self.inputs.push(Input::Event(event)),
        }
        true
    }
}

impl ControlLoop {
    /// Gives the hellos whose keys must be looked up. `dispatch` carries out the directory's outputs.
    pub fn turn(
        &mut self,
        directory: &mut Directory,
        inbox: &Inbox,
        budget: Budget,
        clock: impl Fn() -> Time,
        mut dispatch: impl FnMut(&mut Directory),
    ) -> Vec<PendingHello> {
        self.take_inputs(directory, inbox, clock() + budget.time, &clock);
        let end = clock() + budget.time;
        while let Some(event) = self.waiting.pop() {
            directory.handle_event(clock(), event);
            if clock() >= end {
                break;
            }
        }
        directory.handle_timeout(clock());
        dispatch(directory);

        let hellos = std::iter::from_fn(|| inbox.hellos.pop());
        let open = |(shard, path, hello): (_, _, Vec<u8>)| {
            let is_busy = inbox.hellos.len() >= BUSY_HELLOS;
            directory.handle_hello(clock(), shard, path, &hello, is_busy)
        };
        let opened = hellos.take(HELLOS_PER_TURN.min(budget.lookups)).filter_map(open).collect();
        dispatch(directory);
        opened
    }

    /// When the next turn is due, unless more comes or the directory's own deadline is earlier.
    pub fn deadline(&self, now: Time, inbox: &Inbox, can_look_up: bool) -> Time {
        match (inbox.inputs.is_empty() && self.waiting.is_empty(), inbox.hellos.is_empty()) {
            (true, true) => Time::NEVER,
            (true, false) if !can_look_up => now + HELLO_RETRY,
            _ => now,
        }
    }

    /// Inputs are handled as they came while the directory keeps up. Once it is behind, those of
    /// clients go to their lanes, so that one with a flood of requests delays only itself.
    fn take_inputs(
        &mut self,
        directory: &mut Directory,
        inbox: &Inbox,
        end: Time,
        clock: impl Fn() -> Time,
    ) {
        let mut handled = 0;
        for input in std::iter::from_fn(|| inbox.inputs.pop()).take(inbox.inputs.len()) {
            let now = clock();
            let is_behind =
                now >= end || handled >= INPUTS_PER_TURN / 2 || !self.waiting.is_empty();
            match input {
                Input::Event(event) if is_behind => match directory.identity_behind(&event) {
                    Some(identity) => {
                        self.waiting.push(identity, event);
                        continue;
                    }
                    None => directory.handle_event(now, event),
                },
                input => directory.handle_input(now, input),
            }
            handled += 1;
            if handled == INPUTS_PER_TURN {
                break;
            }
        }
    }
}
