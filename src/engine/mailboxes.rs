//! All that crosses between the hub's threads, and the queues that it crosses by. What the
//! directory takes is listed in [`Input`], and shards reach each other by [`crate::hub::rings`].
//! The registry's thread also has two channels of its own, for hellos and for the R2R node's storage.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use crossbeam::queue::SegQueue;
use crossbeam::utils::CachePadded;
use serde_json::Value;
use tokio::sync::{Notify, mpsc, oneshot};

use super::io::Waker;
use super::readings::{FlowReadings, FlowsToRead, R2rStats, ShardReading};
use super::websocket::Accepted;
use super::{history_thread, state_writer, store_thread};
use crate::hub::control::Inbox;
use crate::hub::{
    Command, ConnectionKey, ConnectionReading, HubCall, Input, NodeId, Packet, Reply, Ticket,
};
use crate::identity::PublicKey;
use crate::r2r::node::storage::StorageResult;
use crate::r2r::node::{ShardCommand, ShardEvent};
use crate::r2r::{Function, Id, Token};
use crate::wire::control::{Refusal, RefusalCode};

/// So many are worth a wake-up, even of a shard that is letting traffic gather.
const MANY_INPUTS: usize = 16;

/// Packets of at most 60 KiB that may wait for NATS.
const OUTLET_PACKETS: usize = 1024;

pub struct Mailboxes {
    pub shards: Vec<CachePadded<ShardMailbox>>,
    pub control: Inbox,
    /// Wakes the control thread.
    pub control_bell: Notify,
    pub tasks: mpsc::UnboundedSender<Task>,
    /// For the registry's thread: the keys that other hubs have revoked.
    pub revoked_keys: SegQueue<PublicKey>,
    /// The registry's thread notifies it at each turn, for the watchdog.
    pub registry_turn: Notify,
    pub state_writer: Arc<state_writer::Mailbox>,
    pub history: history_thread::Mailbox,
    pub store: store_thread::Mailbox,
    /// `None` while R2R is off. Credit bounds what the shards put in it.
    pub r2r: Option<mpsc::UnboundedSender<NodeInput>>,
    /// `None` for a hub on its own.
    pub backbone: Option<Outlet>,
}

/// The far ends of those mailboxes that are channels.
pub struct Receivers {
    pub tasks: mpsc::UnboundedReceiver<Task>,
    pub r2r: Option<mpsc::UnboundedReceiver<NodeInput>>,
    pub packets: Option<mpsc::Receiver<Packet>>,
}

pub struct ShardMailbox {
    pub inputs: SegQueue<ShardInput>,
    pub waker: Waker,
}

/// A shard answers questions between two batches, so its counters need no atomics.
pub enum ShardInput {
    Command(Command),
    R2r(ShardCommand),
    /// From another hub.
    Packet(Bytes, Ticket),
    /// From the WebSocket listener, or from a shard that does not have its connection.
    Stream(Box<Accepted>),
    Read(Reply<ShardReading>),
    /// Gives those that the shard has, by index.
    ReadConnections(Arc<[ConnectionKey]>, Reply<Vec<(usize, ConnectionReading)>>),
    ReadFlows(Arc<FlowsToRead>, Reply<FlowReadings>),
    Stop,
    #[cfg(test)]
    Panic,
}

/// For the R2R node's thread.
pub enum NodeInput {
    /// From the shard with this index.
    Events(usize, Vec<ShardEvent>),
    Stored(StorageResult),
    /// An operator has changed a unit in the registry.
    Reload,
    Foreign(NodeId, Bytes, Ticket),
    Operation(String, Value, Reply<Result<Value, String>>),
    /// The answer to [`Task::FindUnits`], with the nodes that gave none.
    Found {
        token: Token,
        function: Function,
        units: Vec<Id>,
        silent: Vec<Id>,
    },
    UnitNamed(Value, Reply<Option<Id>>),
    Read(Reply<R2rStats>),
    Stop,
}

/// Work that waits for the disk, the shards or other hubs.
pub enum Task {
    /// To be ended with [`Input::Answer`].
    Call(HubCall),
    /// A unit asks which units of other nodes have a function.
    FindUnits(Token, Function),
}

/// The way to the thread that talks to NATS.
pub struct Outlet {
    pub packets: mpsc::Sender<Packet>,
    /// In either direction.
    pub dropped_packets: AtomicU64,
}

impl Mailboxes {
    pub fn new(
        shards: usize,
        has_r2r: bool,
        is_joined: bool,
    ) -> std::io::Result<(Arc<Mailboxes>, Receivers)> {
        let mailbox = |_| Ok(ShardMailbox { inputs: SegQueue::new(), waker: Waker::new()? }.into());
        let (tasks, task_receiver) = mpsc::unbounded_channel();
        let (r2r, r2r_receiver) = has_r2r.then(mpsc::unbounded_channel).unzip();
        let (backbone, packets) = is_joined.then(|| mpsc::channel(OUTLET_PACKETS)).unzip();
        let mailboxes = Mailboxes {
            shards: (0..shards).map(mailbox).collect::<std::io::Result<_>>()?,
            control: Inbox::default(),
            control_bell: Notify::new(),
            tasks,
            revoked_keys: SegQueue::new(),
            registry_turn: Notify::new(),
            state_writer: Arc::default(),
            history: Default::default(),
            store: Default::default(),
            r2r,
            backbone: backbone.map(|packets| Outlet { packets, dropped_packets: 0.into() }),
        };
        Ok((Arc::new(mailboxes), Receivers { tasks: task_receiver, r2r: r2r_receiver, packets }))
    }

    pub fn tell_control(&self, input: Input) {
        self.control.inputs.push(input);
        self.control_bell.notify_one();
    }

    /// Wakes each shard once, however many inputs it gets.
    pub fn tell_shards(&self, inputs: impl IntoIterator<Item = (usize, ShardInput)>) {
        let mut to_wake = 0u64;
        for (shard, input) in inputs {
            self.shards[shard].inputs.push(input);
            to_wake |= 1 << shard;
        }
        let woken = self.shards.iter().enumerate().filter(|(index, _)| to_wake >> index & 1 == 1);
        for (_, shard) in woken {
            match shard.inputs.len() < MANY_INPUTS {
                true => shard.waker.wake(),
                false => shard.waker.wake_for_command(),
            }
        }
    }

    /// A node that is off or has stopped drops the input, and with it any [`Reply`].
    pub fn tell_r2r(&self, input: NodeInput) {
        self.r2r.as_ref().map(|node| node.send(input).ok());
    }

    /// The input is queued at once, and not when the answer is awaited.
    pub fn ask_control<T, F: FnOnce(Reply<T>) -> Input>(
        &self,
        input: F,
    ) -> impl Future<Output = Result<T, Refusal>> + use<T, F> {
        let (reply, answer) = oneshot::channel();
        self.tell_control(input(reply));
        async { answer.await.map_err(|_| stopping()) }
    }

    pub async fn ask_shards<T>(&self, input: impl Fn(Reply<T>) -> ShardInput) -> Vec<T> {
        let (replies, answers): (Vec<_>, Vec<_>) =
            self.shards.iter().map(|_| oneshot::channel()).unzip();
        self.tell_shards(replies.into_iter().map(input).enumerate());
        let mut results = Vec::new();
        for answer in answers {
            results.extend(answer.await);
        }
        results
    }

    /// `None` if R2R is off, or has stopped.
    pub async fn ask_r2r<T>(&self, input: impl FnOnce(Reply<T>) -> NodeInput) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        self.tell_r2r(input(reply));
        answer.await.ok()
    }
}

impl Outlet {
    /// Never waits.
    pub fn send(&self, packet: Packet) {
        let reserved = Packet::places_to_leave(&packet.bytes, OUTLET_PACKETS);
        if self.packets.capacity() <= reserved || self.packets.try_send(packet).is_err() {
            self.dropped_packets.fetch_add(1, Relaxed);
        }
    }
}

pub fn stopping() -> Refusal {
    Refusal::new(RefusalCode::ShuttingDown, "the hub is shutting down")
}
