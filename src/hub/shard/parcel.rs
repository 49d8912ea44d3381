//! What one shard sends another: a batch of notes, which costs one ring entry.

use super::entries::Entries;
use crate::flow::Payload;
use crate::flow::queue::MessageQueue;
use crate::hub::message::Attachment;
use crate::net::Path;
use crate::time::Time;
use crate::wire::control::FlowClose;
use crate::wire::frame::FlowId;
use crate::wire::signal::GapReason;

pub const NO_PAYLOAD: Payload = Payload::Borrowed(&[]);

/// A parcel that carried more than this gives its memory back.
const KEPT_BYTES: u64 = 512 << 10;

pub enum Note {
    Message(Relayed),
    /// With the source's position, as is `Attach`.
    Gap(FlowId, u64, u32, GapReason),
    Attach(FlowId, u64, Box<Attachment>),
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
    /// Only lagging subscribers are left, so they set the pace again.
    NoOthers,
}

#[derive(Default)]
pub struct Parcel {
    notes: MessageQueue<Note>,
    /// R2R messages, which the engine puts in and takes out.
    pub r2r: Entries,
}

impl Parcel {
    pub fn is_empty(&self) -> bool {
        self.notes.is_empty() && self.r2r.is_empty()
    }

    /// How many of the application's messages it holds.
    pub fn messages(&self) -> u64 {
        self.notes
            .labels()
            .filter(|note| matches!(note, Note::Message(_) | Note::Latched(..)))
            .count() as u64
    }

    #[inline]
    pub(super) fn cost(&self) -> u64 {
        self.notes.cost()
    }

    #[inline]
    pub(super) fn push(&mut self, note: Note, payload: &Payload) {
        self.notes.push(note, payload);
    }

    #[inline]
    pub(super) fn drain(&mut self, handle: impl FnMut(Note, &Payload)) {
        let was_large = self.cost() > KEPT_BYTES;
        self.notes.drain(handle);
        if was_large {
            self.notes.trim();
        }
    }
}
