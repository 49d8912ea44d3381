//! What one shard sends another: a batch of messages, which costs one ring entry.

use super::entries::Entries;
use crate::flow::queue::MessageQueue;
use crate::flow::{FlowKind, Payload, cost};
use crate::hub::message::Attachment;
use crate::net::Path;
use crate::time::Time;
use crate::wire::control::{FlowClose, FlowReport, FlowWarning};
use crate::wire::frame::FlowId;
use crate::wire::signal::GapReason;

pub const NO_PAYLOAD: Payload = Payload::Borrowed(&[]);

/// A batch that carried more than this gives its memory back.
const KEPT_BYTES: u64 = 512 << 10;

pub enum ShardMessage {
    Message(Relayed),
    Gap {
        source: FlowId,
        position: u64,
        count: u32,
        reason: GapReason,
    },
    Attach {
        source: FlowId,
        position: u64,
        attachment: Box<Attachment>,
    },
    /// A command with this origin was too old when it reached the hub.
    ExpiredCommand(FlowId, Time),
    Dropped(FlowId, Box<FlowReport>),
    Warning(FlowId, Box<FlowWarning>),
    /// For the one subscriber's flow that was just attached.
    Latched(FlowId, Time),
    End(FlowId, Box<FlowClose>),
    /// For one subscriber's flow.
    Cut(FlowId, Box<FlowClose>),
    Pace(FlowId, Pace),
    /// From a relay back to its source, as is `Detach`.
    Report(FlowId, Report),
    Detach(FlowId),
    Datagram(Box<Path>),
}

pub struct Relayed {
    pub source: FlowId,
    pub origin: Time,
    /// For a reliable flow, the cost of all that it has carried, this message included. Else zero.
    pub position: u64,
}

/// How far along a reliable flow a relay's subscribers are, leaving out those that lag.
#[derive(Clone, Copy, PartialEq)]
pub struct Report {
    pub slowest: u64,
    /// `None` if they all lag.
    pub fastest: Option<u64>,
}

#[derive(Clone, Copy)]
pub enum Pace {
    /// Someone is waiting, so a subscriber that has stalled must stop holding the flow up.
    OthersWait,
    /// Only the publisher is waiting, which an observer may not make it do.
    PublisherWaits,
    /// Only lagging subscribers are left, so they set the pace again.
    NoOthers,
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
        self.messages
            .labels()
            .filter(|message| {
                matches!(message, ShardMessage::Message(_) | ShardMessage::Latched(..))
            })
            .count() as u64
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
