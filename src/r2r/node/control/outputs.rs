//! What the control half has for the engine, and the credit that bounds what it sends to shards.

use std::collections::VecDeque;

use serde_json::Value;

use crate::r2r::drops::{DropReason, Drops};
use crate::r2r::node::channel::{
    CREDIT_BATCH, MAX_BACKLOG, Receipts, ShardCommand, StreamId, ToControl, ToShard, home_shard,
};
use crate::r2r::node::storage::Query;
use crate::r2r::{Function, Id, Token};

/// What the engine must do, in this order.
pub enum Output {
    Shard(usize, ShardCommand),
    /// Write these after all earlier ones, and report with `handle_stream_written`.
    StreamWrite(StreamId, Vec<u8>),
    /// Close it at once. The control half has already forgotten it.
    StreamClose(StreamId),
    /// Give its result to `handle_storage`, after those of all earlier ones.
    Storage(Query),
    Publish {
        flow: String,
        payload: Value,
    },
    Answer(OperationId, Result<Value, String>),
    /// Carry this to that node, or give it to `handle_unroutable`.
    Foreign(u16, Vec<u8>),
    /// Ask the other nodes which units have this function, then call `answer_query`.
    Query(Token, Function),
}

/// The engine's name for one call, which comes back in [`Output::Answer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OperationId(pub u64);

pub struct Outputs {
    pub drops: Drops,
    queue: VecDeque<Output>,
    channels: Vec<Channel>,
}

#[derive(Default)]
struct Channel {
    backlog: usize,
    receipts: Receipts,
    login_receipts: Receipts,
}

impl Outputs {
    pub fn new(shards: usize) -> Outputs {
        let channels = (0..shards).map(|_| Channel::default()).collect();
        Outputs { drops: Drops::default(), queue: VecDeque::new(), channels }
    }

    pub fn push(&mut self, output: Output) {
        self.queue.push_back(output);
    }

    pub fn pop(&mut self) -> Option<Output> {
        self.queue.pop_front()
    }

    /// Sends a unit's shard a command that must not be dropped.
    pub fn command(&mut self, unit: Id, command: ToShard) {
        self.push(Output::Shard(home_shard(unit, self.channels.len()), ShardCommand(command)));
    }

    pub fn command_all(&mut self, command: impl Fn() -> ToShard) {
        let shards = 0..self.channels.len();
        self.queue.extend(shards.map(|shard| Output::Shard(shard, ShardCommand(command()))));
    }

    /// Sends a unit's shard a command that carries a message, if there is room.
    pub fn pass(&mut self, unit: Id, command: ToShard) {
        let shard = home_shard(unit, self.channels.len());
        if self.channels[shard].backlog >= MAX_BACKLOG {
            return self.drops.count(DropReason::ShardBacklog);
        }
        self.channels[shard].backlog += 1;
        self.command(unit, command);
    }

    /// Takes the credit that a shard's event brings, or gives the credit that it has earned.
    pub fn settle_credit(&mut self, shard: usize, event: &ToControl) {
        let channel = &mut self.channels[shard];
        let credit = match event {
            ToControl::Credit => return channel.backlog -= CREDIT_BATCH,
            ToControl::Offline { .. } => return,
            ToControl::Login(..) => {
                channel.login_receipts.take_one().then_some(ToShard::LoginCredit)
            }
            _ => channel.receipts.take_one().then_some(ToShard::Credit),
        };
        self.queue.extend(credit.map(|credit| Output::Shard(shard, ShardCommand(credit))));
    }

    pub fn is_backlogged(&self) -> bool {
        self.channels.iter().any(|channel| channel.backlog >= MAX_BACKLOG / 2)
    }
}
