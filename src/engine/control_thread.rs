//! The control thread: gives the directory its turns, and carries its outputs to other threads.

use std::time::Duration;

use crossbeam::channel::Sender;

use super::io::Backend;
use super::mailboxes::{Mailboxes, NodeInput, ShardInput, Task};
use crate::hub::control::{Budget, ControlLoop};
use crate::hub::{Directory, Output, PendingHello, Ticket};
use crate::ledger::DropReason;
use crate::store;
use crate::time::Time;

const TIME_PER_TURN: Duration = Duration::from_millis(2);
/// With this many waiting for the registry, hellos stay in their bounded queue.
const MAX_LOOKUPS: usize = 256;
/// Messages from other nodes that may wait for the R2R node's thread, and so about 20 MB.
const MAX_FOREIGN_BACKLOG: usize = 16_384;

/// Returns once the hub has drained. `tasks` runs between the directory's turns.
pub fn run(
    mut directory: Directory,
    mailboxes: &Mailboxes,
    lookups: Sender<Box<PendingHello>>,
    tasks: impl Future<Output = ()> + Send + 'static,
    backend: Backend,
) {
    let (mut control, foreign) = (ControlLoop::default(), Ticket::default());
    let (inbox, room) = (&mailboxes.control, || MAX_LOOKUPS.saturating_sub(lookups.len()));
    super::thread::block_on(backend, async |_| {
        super::thread::spawn_task(tasks);
        loop {
            let budget = Budget { time: TIME_PER_TURN, lookups: room() };
            let dispatch = |directory: &mut _| dispatch(directory, mailboxes, &foreign);
            for pending in control.turn(&mut directory, inbox, budget, Time::now, dispatch) {
                _ = lookups.send(Box::new(pending));
            }
            let now = Time::now();
            let deadline = control.deadline(now, inbox, room() > 0);
            if directory.is_drained() {
                return;
            } else if deadline <= now {
                tokio::task::yield_now().await;
            } else {
                let sleep = deadline.min(directory.deadline()).since(now);
                let sleep = sleep.min(Duration::from_secs(3600));
                _ = tokio::time::timeout(sleep, mailboxes.control_bell.notified()).await;
            }
        }
    });
}

fn dispatch(directory: &mut Directory, mailboxes: &Mailboxes, foreign: &Ticket) {
    mailboxes.state_writer.save(directory);
    let (mut commands, mut packets, mut events) = (Vec::new(), Vec::new(), Vec::new());
    let mut requests = Vec::new();
    for output in directory.take_outputs() {
        match output {
            Output::Command(shard, command) => commands.push((shard, ShardInput::Command(command))),
            Output::Call(call) => _ = mailboxes.tasks.send(Task::Call(call)),
            Output::Record(event) => events.push(*event),
            Output::Store(request) => requests.push(request),
            Output::Packet(packet) => packets.push(packet),
            Output::R2r(from, message) if mailboxes.r2r.is_none() => {
                directory.count_drop(DropReason::UnknownChannel);
                // The turn's second dispatch carries the refusal.
                if let Some(refusal) = crate::r2r::node::refuse_foreign(&message) {
                    directory.send_r2r(Time::now(), from, &refusal);
                }
            }
            Output::R2r(from, message) if foreign.copies() < MAX_FOREIGN_BACKLOG => {
                mailboxes.tell_r2r(NodeInput::Foreign(from, message, foreign.clone()));
            }
            // Its sender repeats it.
            Output::R2r(..) => directory.count_drop(DropReason::Deferred),
        }
    }
    mailboxes.tell_shards(commands);
    // After those, so that a shard has a feed before the store can send on it.
    requests.into_iter().for_each(|request| mailboxes.store.tell(store::Input::Request(request)));
    mailboxes.history.record(events);
    // Last, so that a shard has a new link before the other hub can answer on it.
    match &mailboxes.backbone {
        Some(outlet) => packets.into_iter().for_each(|packet| outlet.send(packet)),
        None => debug_assert!(packets.is_empty(), "a hub on its own sends no packet"),
    }
}
