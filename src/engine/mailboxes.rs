//! The queues between the shards, the control thread and the registry's thread.

use std::collections::HashSet;
use std::sync::Arc;

use crossbeam::queue::{ArrayQueue, SegQueue};
use crossbeam::utils::CachePadded;
use tokio::sync::{Notify, oneshot};

use super::io::Waker;
use super::shard_thread::ShardThread;
use crate::hub::{Command, Directory, Event, Knock};
use crate::identity::{Enrollment, PublicKey};
use crate::net::Path;
use crate::time::Time;

/// About a third of a second's work, so that a hello is answered before its client tries again.
const WAITING_HELLOS: usize = 1024;

pub struct Mailboxes {
    pub shards: Vec<CachePadded<ShardMailbox>>,
    /// Bounded by the credit of the control streams.
    pub control: SegQueue<ControlInput>,
    /// With the shard that each came in on. Anyone can send these, so they have a queue of their own.
    pub hellos: ArrayQueue<(usize, Path, Vec<u8>)>,
    pub control_bell: Notify,
    /// The registry's thread notifies it at each turn, for the watchdog.
    pub registry_turn: Notify,
    /// For the registry's thread: the keys that other hubs have revoked.
    pub revoked_keys: SegQueue<PublicKey>,
    pub state_writer: super::state_writer::Mailbox,
    /// `None` while R2R is off.
    pub r2r: Option<super::r2r::Mailbox>,
    /// `None` for a hub on its own.
    pub fleet: Option<super::fleet::Outlet>,
}

pub struct ShardMailbox {
    pub inputs: SegQueue<ShardInput>,
    pub waker: Waker,
}

pub enum ShardInput {
    Command(Command),
    R2r(crate::r2r::node::ShardCommand),
    Visit(Box<dyn FnOnce(&mut ShardThread) + Send>),
    Stop,
}

type DirectoryVisit = Box<dyn FnOnce(&mut Directory, Time) + Send>;

pub enum ControlInput {
    Event(Event),
    LookedUp(Box<Knock>, Option<Enrollment>),
    ActiveKeys(HashSet<PublicKey>),
    Visit(DirectoryVisit),
    Drain,
}

impl Mailboxes {
    pub fn new(
        shards: usize,
        r2r: Option<super::r2r::Mailbox>,
        fleet: Option<super::fleet::Outlet>,
    ) -> std::io::Result<Mailboxes> {
        let mailbox = |_| {
            Ok(CachePadded::new(ShardMailbox { inputs: SegQueue::new(), waker: Waker::new()? }))
        };
        Ok(Mailboxes {
            shards: (0..shards).map(mailbox).collect::<std::io::Result<_>>()?,
            control: SegQueue::new(),
            hellos: ArrayQueue::new(WAITING_HELLOS),
            control_bell: Notify::new(),
            registry_turn: Notify::new(),
            revoked_keys: SegQueue::new(),
            state_writer: Default::default(),
            r2r,
            fleet,
        })
    }

    pub fn tell_control(&self, input: ControlInput) {
        self.control.push(input);
        self.control_bell.notify_one();
    }

    pub fn stop_shards(&self) {
        for shard in &self.shards {
            shard.inputs.push(ShardInput::Stop);
            shard.waker.wake();
        }
    }

    /// Runs `visit` on each shard's thread between two duty cycles, so that counters need no atomics.
    pub async fn visit_shards<T: Send + 'static>(
        &self,
        visit: impl Fn(&mut ShardThread) -> T + Send + Sync + 'static,
    ) -> Vec<T> {
        let visit = Arc::new(visit);
        let ask = |shard: &CachePadded<ShardMailbox>| {
            let ((reply, answer), visit) = (oneshot::channel(), visit.clone());
            shard
                .inputs
                .push(ShardInput::Visit(Box::new(move |shard| _ = reply.send(visit(shard)))));
            shard.waker.wake();
            answer
        };
        let mut results = Vec::new();
        for answer in self.shards.iter().map(ask).collect::<Vec<_>>() {
            results.extend(answer.await);
        }
        results
    }

    /// Runs `visit` on the directory. `None` if the hub has stopped.
    pub async fn visit_directory<T: Send + 'static>(
        &self,
        visit: impl FnOnce(&mut Directory, Time) -> T + Send + 'static,
    ) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        self.tell_control(ControlInput::Visit(Box::new(|directory, now| {
            _ = reply.send(visit(directory, now))
        })));
        answer.await.ok()
    }
}
