//! What one shard sends another: a batch of messages, which costs one ring entry.

use super::entries::Entries;
use super::loans::{Borrow, Loan};
use super::pacing::{Pace, Report};
use crate::flow::queue::MessageQueue;
use crate::flow::{FlowKind, Latched, Payload, RunHead, cost};
use crate::hub::message::Attachment;
use crate::net::Path;
use crate::time::Time;
use crate::wire::control::{FlowClose, FlowReport, FlowWarning};
use crate::wire::frame::FlowId;
use crate::wire::position::{Receipt, ReceiptRequest, Start, Taken};
use crate::wire::signal::GapReason;

/// A batch that carried more than this gives its memory back.
const KEPT_BYTES: u64 = 512 << 10;

pub enum ShardMessage {
    /// From this source to its relay.
    Down(FlowId, Downstream),
    /// From a relay to this source.
    Up(FlowId, Upstream),
    /// Ends one subscriber's flow.
    Cut(FlowId, Box<FlowClose>),
    /// To the source's shard, which passes it on to the lender's behind the flow's data.
    AskForLoan(Box<Borrow>),
    Borrow(Box<Borrow>),
    /// For this hop. `None` if the lender has gone.
    Loan(FlowId, Option<Box<Loan>>),
    /// About how much the sending shard holds in its logs.
    Queued(u64),
    Datagram(Box<Path>),
}

/// A `position` is the cost of all that a reliable flow has carried so far. For another it is zero.
pub enum Downstream {
    Run {
        kind: FlowKind,
        position: u64,
        head: RunHead,
    },
    /// More of the message whose start was the last run.
    Part,
    Gap {
        position: u64,
        count: u32,
        reason: GapReason,
    },
    Attach(Box<Joining>),
    /// For a subscriber that comes back for the end of a flow that is over.
    Rejoin(Box<Attachment>),
    Ask(ReceiptRequest),
    /// A command with this origin was too old when it reached the hub.
    ExpiredCommand(Time),
    Dropped(Box<FlowReport>),
    Warning(Box<FlowWarning>),
    Pace(Pace),
    End(Box<FlowClose>),
}

/// A subscriber, and how the flow stands as it joins.
pub struct Joining {
    pub attachment: Attachment,
    pub position: u64,
    /// That of the next message.
    pub next: Option<Start>,
    pub latched: Option<Latched>,
}

impl Downstream {
    /// Ends a best-effort message of which the relay has had only the start.
    pub fn abandon() -> Downstream {
        Downstream::Gap { position: 0, count: 0, reason: GapReason::Interrupted }
    }
}

pub enum Upstream {
    Report(Report),
    /// One subscriber has left.
    Detach,
    Receipt(Receipt),
    /// How far a subscriber that leaves had read.
    Taken(Taken),
    /// A session has run out before its subscriber had taken what the publisher waits for.
    GivenUp,
    SpareEnded,
}

#[derive(Default)]
pub struct ShardBatch {
    messages: MessageQueue<ShardMessage>,
    /// For commands and for best-effort data, what has been added since it found its ring full.
    /// Each has a bound of its own, so that neither costs the other a place.
    waiting_cost: [u64; 2],
    /// Whether it has been ready to go. If it is still being added to, its ring was full.
    was_ready: bool,
    has_commands: bool,
    /// R2R messages, which the engine puts in and takes out.
    pub r2r: Entries,
}

impl ShardBatch {
    pub fn is_empty(&self) -> bool {
        self.messages.is_empty() && self.r2r.is_empty()
    }

    /// Whether its shard should be woken at once, even if it is gathering.
    pub fn has_commands(&self) -> bool {
        self.has_commands
    }

    /// How many of the application's messages it holds.
    pub fn messages(&self) -> u64 {
        let count = |message: &ShardMessage| match message {
            ShardMessage::Down(_, Downstream::Run { head, .. }) => head.count.into(),
            ShardMessage::Down(_, Downstream::Attach(joining)) => {
                joining.latched.as_ref().map_or(0, Latched::count)
            }
            ShardMessage::Loan(_, Some(loan)) => loan.tail.messages,
            _ => 0,
        };
        self.messages.labels().map(count).sum()
    }

    #[inline]
    pub(super) fn cost(&self) -> u64 {
        self.messages.cost()
    }

    #[inline]
    pub(super) fn push(&mut self, message: ShardMessage, payload: &Payload) {
        self.messages.push(message, payload);
    }

    /// False if the ring is full, and `limit_bytes` of this kind have piled up before it. Credit
    /// bounds reliable data, so that is always taken.
    #[inline]
    pub(super) fn offer(
        &mut self,
        kind: FlowKind,
        message: ShardMessage,
        payload: &Payload,
        limit_bytes: u64,
    ) -> bool {
        if self.was_ready && !kind.is_reliable() {
            let waiting = &mut self.waiting_cost[usize::from(kind == FlowKind::Command)];
            if *waiting >= limit_bytes {
                return false;
            }
            *waiting += cost(payload.len());
        }
        self.has_commands |= kind == FlowKind::Command;
        self.messages.push(message, payload);
        true
    }

    #[inline]
    pub(super) fn mark_ready(&mut self) {
        self.was_ready = !self.messages.is_empty();
    }

    #[inline]
    pub(super) fn drain(&mut self, handle: impl FnMut(ShardMessage, &Payload)) {
        (self.waiting_cost, self.was_ready, self.has_commands) = Default::default();
        let was_large = self.cost() > KEPT_BYTES;
        self.messages.drain(handle);
        if was_large {
            self.messages.trim();
        }
    }
}
