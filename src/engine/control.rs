//! The control thread: runs the directory on tokio-uring, or on plain tokio without io_uring.

use std::sync::Arc;
use std::time::Duration;

use crossbeam::channel::Sender;

use super::io::Backend;
use super::lanes::Lanes;
use super::mailboxes::{ControlInput, Mailboxes, ShardInput};
use super::observer::{Observer, clients, flows};
use super::{fleet, holds, r2r, stats};
use crate::hub::{Directory, Event, FleetOutput, HubCall, Knock, Output};
use crate::ledger::DropReason;
use crate::time::Time;
use crate::wire::control::{Refusal, RefusalCode};

const INPUTS_PER_TURN: usize = 512;
/// Requests differ a thousandfold in cost, so a count alone would not keep a turn short.
const TIME_PER_TURN: Duration = Duration::from_millis(2);
/// A hello costs a hundred times what a control message does, and must not hold those up.
const HELLOS_PER_TURN: usize = 4;
/// With this many hellos waiting, a client must first show that its address is real.
const BUSY_HELLOS: usize = 128;
/// With this many waiting for the registry, hellos stay in their bounded queue.
const MAX_LOOKUPS: usize = 256;

pub struct Control {
    directory: Directory,
    holds: Arc<holds::Desk>,
    observer: Observer,
    mailboxes: Arc<Mailboxes>,
    lookups: Sender<Box<Knock>>,
    backend: Backend,
    /// What one turn could not handle, by identity. The credit of the control streams bounds it.
    waiting: Lanes<Arc<str>, Event>,
}

impl Control {
    pub fn new(
        directory: Directory,
        holds: Arc<holds::Desk>,
        observer: Observer,
        mailboxes: Arc<Mailboxes>,
        lookups: Sender<Box<Knock>>,
        backend: Backend,
    ) -> Control {
        Control {
            directory,
            holds,
            observer,
            mailboxes,
            lookups,
            backend,
            waiting: Lanes::default(),
        }
    }

    /// Returns once the hub has drained.
    pub fn run(self) {
        // `tokio_uring::start` would panic where io_uring is refused.
        match (self.backend == Backend::Uring)
            .then(|| tokio_uring::Runtime::new(&tokio_uring::builder()))
        {
            Some(Ok(runtime)) => runtime.block_on(self.serve()),
            _ => {
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
                runtime.expect("the control thread needs a runtime").block_on(self.serve());
            }
        }
    }

    async fn serve(mut self) {
        while !self.directory.is_drained() {
            self.turn();
            let has_hellos = !self.mailboxes.hellos.is_empty();
            if !self.mailboxes.control.is_empty()
                || !self.waiting.is_empty()
                || (has_hellos && self.lookups.len() < MAX_LOOKUPS)
            {
                tokio::task::yield_now().await;
            } else if !self.directory.is_drained() {
                let longest =
                    if has_hellos { Duration::from_millis(10) } else { Duration::from_secs(3600) };
                let sleep = self.directory.deadline().since(Time::now()).min(longest);
                _ = tokio::time::timeout(sleep, self.mailboxes.control_bell.notified()).await;
            }
        }
    }

    /// Inputs are handled as they came while the thread keeps up. Once it is behind, those of
    /// clients go to their lanes, so that one with a flood of requests delays only itself.
    fn take_inputs(&mut self) {
        let (end, mut handled) = (Time::now() + TIME_PER_TURN, 0);
        for _ in 0..self.mailboxes.control.len() {
            let Some(input) = self.mailboxes.control.pop() else { break };
            let now = Time::now();
            match input {
                ControlInput::Event(event) => {
                    let is_spent = now >= end || handled >= INPUTS_PER_TURN / 2;
                    let is_behind = is_spent || !self.waiting.is_empty();
                    if is_behind && let Some(identity) = self.directory.identity_behind(&event) {
                        self.waiting.push(identity, event);
                        continue;
                    }
                    self.directory.handle_event(now, event)
                }
                ControlInput::LookedUp(knock, enrollment) => {
                    self.directory.admit(now, *knock, enrollment)
                }
                ControlInput::ActiveKeys(keys) => self.directory.retain_keys(&keys),
                ControlInput::Visit(visit) => visit(&mut self.directory, now),
                ControlInput::Drain => self.directory.drain(now),
            }
            handled += 1;
            if handled == INPUTS_PER_TURN {
                break;
            }
        }
    }

    fn serve_lanes(&mut self) {
        let mut now = Time::now();
        let end = now + TIME_PER_TURN;
        while now < end
            && let Some(event) = self.waiting.pop()
        {
            self.directory.handle_event(now, event);
            now = Time::now();
        }
    }

    fn turn(&mut self) {
        self.take_inputs();
        self.serve_lanes();
        self.directory.handle_timeout(Time::now());
        self.dispatch();

        let hellos = &self.mailboxes.hellos;
        let room = MAX_LOOKUPS.saturating_sub(self.lookups.len());
        for (shard, path, hello) in
            std::iter::from_fn(|| hellos.pop()).take(HELLOS_PER_TURN.min(room))
        {
            let knock = self.directory.handle_hello(
                Time::now(),
                (shard, path),
                &hello,
                hellos.len() >= BUSY_HELLOS,
            );
            knock.map(|knock| self.lookups.send(Box::new(knock)));
        }
        self.dispatch();
    }

    /// Wakes each shard once, however many commands it gets.
    fn dispatch(&mut self) {
        self.mailboxes.state_writer.save(&mut self.directory);
        let mut to_wake = 0u64;
        for output in self.directory.take_outputs() {
            match output {
                Output::Command(shard, command) => {
                    self.mailboxes.shards[shard].inputs.push(ShardInput::Command(command));
                    to_wake |= 1 << shard;
                }
                Output::Call(call) => self.start_call(call),
            }
        }
        let shards = self.mailboxes.shards.iter().enumerate();
        shards
            .filter(|(index, _)| to_wake >> index & 1 == 1)
            .for_each(|(_, shard)| shard.waker.wake());
        for output in self.directory.take_fleet_outputs() {
            match (output, &self.mailboxes.fleet, &self.mailboxes.r2r) {
                (FleetOutput::Packet(packet), Some(outlet), _) => outlet.send(packet),
                (FleetOutput::R2r(from, message), _, Some(node)) => {
                    if !node.take_foreign(from, message) {
                        self.directory.count_drop(DropReason::Deferred);
                    }
                }
                (FleetOutput::R2r(from, message), _, None) => {
                    self.directory.count_drop(DropReason::UnknownChannel);
                    r2r::refuse_foreign(&self.mailboxes, from, &message);
                }
                (FleetOutput::Packet(_), None, _) => {}
            }
        }
    }

    fn start_call(&self, call: HubCall) {
        let (mailboxes, observer) = (self.mailboxes.clone(), self.observer.clone());
        let holds = self.holds.clone();
        tokio::spawn(async move {
            let outcome = match &*call.operation {
                stats::OPERATION => Ok(serde_json::json!(observer.stats().await)),
                clients::OPERATION | flows::OPERATION => {
                    observer.list(call.operation.clone(), call.params, call.viewer).await
                }
                name if name.starts_with(r2r::NAMESPACE) => {
                    // Dropping the call stops its resends, and the directory reports the timeout.
                    let outcome = r2r::operate_in_fleet(&mailboxes, &call);
                    match tokio::time::timeout(call.deadline.since(Time::now()), outcome).await {
                        Ok(outcome) => outcome,
                        Err(_) => return,
                    }
                }
                fleet::holds::SHARE => holds.take_shared(&mailboxes, &call).await,
                fleet::records::COMPARE | fleet::records::FETCH => {
                    fleet::records::answer(&mailboxes, &call).await
                }
                fleet::retire::OPERATION => fleet::retire::operate(&mailboxes, &call).await,
                fleet::retire::SHARE => fleet::retire::take_shared(&mailboxes, &call).await,
                holds::HOLD | holds::RELEASE | holds::LIST => {
                    holds.operate(&mailboxes, &call).await
                }
                other => Err(Refusal::new(
                    RefusalCode::NoSuchOperation,
                    format!("no one serves {other}"),
                )),
            };
            mailboxes.visit_directory(move |directory, _| directory.answer(call.id, outcome)).await;
        });
    }
}
