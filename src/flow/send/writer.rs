//! Writes one flow's frames into a connection's datagrams.

use std::ops::Range;
use std::time::Duration;

use zerocopy::IntoBytes;

use super::Span;
use crate::flow::{Body, FlowKind, HubClock, Transit, cost, packed_cost};
use crate::ledger::Ledger;
use crate::net::Outbox;
use crate::time::Time;
use crate::wire::frame::{Codec, FRAGMENT_BYTES, FlowId, Fragment, Header, Kind};
use crate::wire::packed::{LENGTH_BYTES, Packed};
use crate::wire::packer::Packer;
use crate::wire::signal::{GapReason, Skip};

/// The end of a datagram is not worth a fragment that is smaller.
const LEAST_FRAGMENT_BYTES: usize = 128;

/// A span, with its flow and the number of its datagram among those being packed.
pub struct SentSpan {
    pub datagram: u32,
    pub flow: FlowId,
    pub kind: FlowKind,
    pub span: Span,
}

/// What a flow needs to know of its connection's link.
#[derive(Clone, Copy)]
pub struct Link {
    /// Whether the receiver takes fragments of any size, and not only those on the fixed grid.
    pub is_any_size: bool,
    /// Whether it takes several messages in one frame.
    pub takes_runs: bool,
    /// The smallest best-effort message whose lost fragments are sent again.
    pub least_repaired_bytes: u32,
    pub is_very_lossy: bool,
    /// Its bytes a second and its delay one way, if they are known.
    pub speed: Option<(f64, Duration)>,
}

impl Link {
    /// For messages that go whole.
    pub const UNKNOWN: Link = Link {
        is_any_size: false,
        takes_runs: false,
        least_repaired_bytes: 0,
        is_very_lossy: false,
        speed: None,
    };
}

pub struct Writer<'a> {
    pub now: Time,
    pub flow: FlowId,
    pub kind: FlowKind,
    pub codec: Codec,
    pub link: Link,
    /// It starts no datagram once the packer holds this much.
    pub limit_bytes: usize,
    pub clock: &'a HubClock,
    pub packer: &'a mut Packer,
    pub outbox: &'a mut Outbox,
    pub spans: &'a mut Vec<SentSpan>,
    pub ledger: &'a mut Ledger,
    pub transit: &'a mut Transit,
}

impl Writer<'_> {
    /// Whether a message of this length goes in one frame.
    #[inline]
    pub(super) fn fits(&self, length: usize) -> bool {
        length <= self.packer.largest_whole_body()
    }

    /// Whether a frame with such a body may be written now. The open datagram is always filled.
    #[inline]
    pub(super) fn has_room(&self, length: usize) -> bool {
        self.packer.has_room(length) || self.packer.packed_bytes() < self.limit_bytes
    }

    /// The length of the next fragment, of `left` bytes. `None` if it may not be written now.
    #[inline]
    pub(super) fn fragment_length(&self, left: u32) -> Option<u32> {
        let (left, head) = (left as usize, size_of::<Fragment>());
        let length = match self.packer.room_for_body().saturating_sub(head) {
            _ if !self.link.is_any_size => left.min(FRAGMENT_BYTES),
            room if room >= left.min(LEAST_FRAGMENT_BYTES) => left.min(room),
            _ => left.min(self.packer.largest_body() - head),
        };
        self.has_room(head + length).then_some(length as u32)
    }

    /// When the end of a message of this length would arrive, as far as is known.
    pub(super) fn arrival(&self, length: u32) -> Time {
        let time = |(rate, delay)| delay + Duration::from_secs_f64(f64::from(length) / rate);
        self.now + self.link.speed.map_or(Duration::ZERO, time)
    }

    #[inline]
    pub(super) fn count_sent(&mut self, arrived: Time, count: u32) {
        if self.kind != FlowKind::Control {
            self.ledger.sent += u64::from(count);
            self.transit.note_sent(arrived, count.into());
        }
    }

    /// Each command keeps its own origin, so that none expires early.
    #[inline(always)]
    pub(super) fn makes_runs(&self) -> bool {
        self.link.takes_runs && matches!(self.kind, FlowKind::BestEffort | FlowKind::Reliable)
    }

    #[inline(always)]
    pub(super) fn message(&mut self, sequence: u64, origin: Time, bytes: &[u8]) {
        let header = self.header(sequence, origin, bytes.len());
        if !(self.makes_runs() && self.packer.try_join(&header, bytes)) {
            self.packer.start_frame(self.outbox, header);
            self.packer.extend(bytes);
        }
    }

    /// Moves messages from `rest` to the frame of the one before them, while it has room and they
    /// have cost less than `credit`. Gives their number and cost.
    #[inline]
    pub(super) fn extend_run(&mut self, rest: &mut Packed, credit: u64) -> (u32, u64) {
        let (room, mut bytes, mut spent) = (self.packer.room_in_run(), 0, 0);
        let (packed, count) = rest.split_while(|length| {
            bytes += LENGTH_BYTES + length;
            let has_credit = spent < credit;
            spent += cost(length);
            has_credit && bytes <= room
        });
        if count > 0 {
            self.packer.extend_run(packed, count);
        }
        (count, packed_cost(packed, count))
    }

    #[inline]
    pub(super) fn fragment(&mut self, sequence: u64, origin: Time, body: Body, range: Range<u32>) {
        let head =
            Fragment { message_bytes: body.message_bytes().into(), offset: range.start.into() };
        let header = self.header(sequence, origin, size_of_val(&head) + range.len()).fragmented();
        self.packer.start_frame(self.outbox, header);
        self.packer.extend(head.as_bytes());
        body.read(range, |bytes| self.packer.extend(bytes));
    }

    /// `abandoned` is the length of a message that had been begun.
    pub(super) fn skip(
        &mut self,
        sequence: u64,
        count: u32,
        reason: GapReason,
        abandoned: Option<u32>,
    ) {
        let skip = Skip {
            first_sequence: sequence.into(),
            count: count.into(),
            abandoned_bytes: abandoned.unwrap_or(0).into(),
            abandoned: abandoned.is_some().into(),
            reason: reason as u8,
        };
        self.packer.signal(self.outbox, Kind::FlowSkip, self.flow, skip.as_bytes());
    }

    /// Asks to be told what becomes of the frame that was written last.
    #[inline]
    pub(super) fn track(&mut self, span: Span) {
        let datagram = self.packer.datagram_index();
        self.spans.push(SentSpan { datagram, flow: self.flow, kind: self.kind, span });
    }

    /// The span that was tracked last, if it is in the open datagram.
    #[inline]
    pub(super) fn open_span(&mut self) -> Option<&mut Span> {
        let datagram = self.packer.datagram_index();
        self.spans.last_mut().filter(|last| last.datagram == datagram).map(|last| &mut last.span)
    }

    #[inline(always)]
    fn header(&self, sequence: u64, origin: Time, length: usize) -> Header {
        Header::data(self.flow, self.codec, sequence, self.clock.earliest_hub(origin), length)
    }
}
