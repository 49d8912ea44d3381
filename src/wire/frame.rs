//! Frames: what a sealed datagram holds, back to back.

use serde::{Deserialize, Serialize};
use zerocopy::network_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::datagram::MAX_FRAMES_BYTES;
use super::expand;
use super::packed::may_share_origin;
use crate::time::Time;

pub const HEADER_BYTES: usize = size_of::<Header>();
/// Only a fragment may be more than a jumbo frame holds, since only fragments have memory set aside.
pub const MAX_WHOLE_BODY_BYTES: usize = crate::net::JUMBO_DATAGRAM_BYTES
    - super::datagram::HEADER_BYTES
    - HEADER_BYTES
    - super::datagram::TAG_BYTES;
/// The largest message that travels in one frame to a peer that takes only datagrams of the base size.
pub const MAX_BODY_BYTES: usize = MAX_FRAMES_BYTES - HEADER_BYTES;
/// For such a peer, the size of every fragment of a larger message but its last.
pub const FRAGMENT_BYTES: usize = MAX_BODY_BYTES - size_of::<Fragment>();
pub const MAX_MESSAGE_BYTES: usize = 16 << 20;

const PADDING: u8 = 0;
const FRAGMENT_FLAG: u8 = 0x80;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    FlowData = 1,
    FlowSkip = 2,
    FlowCredit = 3,
    Ack = 4,
    Heartbeat = 5,
    HeartbeatReply = 6,
    PathChallenge = 7,
    PathResponse = 8,
    ConnectionClose = 9,
    FlowWait = 10,
    FlowRun = 11,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Codec {
    #[default]
    Binary = 0,
    Json = 1,
}

/// Names a FlowContext: the top byte is the shard, the next bit the direction, the rest a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ChannelId(pub u32);

impl ChannelId {
    /// Each connection's control stream.
    pub const CONTROL: ChannelId = ChannelId(0);
    const TO_CLIENT: u32 = 1 << 23;

    pub fn to_hub(shard: usize, slot: u32) -> ChannelId {
        ChannelId((shard as u32) << 24 | slot)
    }

    pub fn to_client(shard: usize, slot: u32) -> ChannelId {
        ChannelId((shard as u32) << 24 | Self::TO_CLIENT | slot)
    }

    pub fn shard(self) -> usize {
        (self.0 >> 24) as usize
    }

    pub fn slot(self) -> u32 {
        self.0 & (Self::TO_CLIENT - 1)
    }

    pub fn is_to_client(self) -> bool {
        self.0 & Self::TO_CLIENT != 0
    }
}

/// One use of a channel. The epoch rises each time that the hub hands the channel out again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FlowId {
    pub channel: ChannelId,
    pub epoch: u16,
}

impl FlowId {
    /// The control stream, and the mark of whatever belongs to no flow.
    pub const CONTROL: FlowId = FlowId::stream(0);

    /// The control streams after the first carry calls.
    pub const fn stream(number: u16) -> FlowId {
        FlowId { channel: ChannelId::CONTROL, epoch: number }
    }

    #[inline]
    pub fn is_stream(self) -> bool {
        self.channel == ChannelId::CONTROL
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Header {
    kind: u8,
    codec: u8,
    length: U16,
    channel: U32,
    epoch: U16,
    sequence: U32,
    origin_high: U16,
    origin_low: U32,
}

const _: () = assert!(HEADER_BYTES == 20);

impl Header {
    /// Any frame but FLOW_DATA: sequence and origin time are zero.
    #[inline]
    pub fn signal(kind: Kind, flow: FlowId, length: usize) -> Header {
        Header {
            kind: kind as u8,
            length: (length as u16).into(),
            channel: flow.channel.0.into(),
            epoch: flow.epoch.into(),
            ..Header::new_zeroed()
        }
    }

    /// `origin` is on the hub's clock.
    #[inline]
    pub fn data(flow: FlowId, codec: Codec, sequence: u64, origin: Time, length: usize) -> Header {
        let micros = origin.micros();
        Header {
            codec: codec as u8,
            sequence: (sequence as u32).into(),
            origin_high: ((micros >> 32) as u16).into(),
            origin_low: (micros as u32).into(),
            ..Header::signal(Kind::FlowData, flow, length)
        }
    }

    /// For an ACK, whose sequence says how many bytes the receiver's socket has room for.
    pub fn with_room(self, bytes: u32) -> Header {
        Header { sequence: bytes.into(), ..self }
    }

    pub fn room(&self) -> u32 {
        self.sequence.get()
    }

    #[inline]
    pub fn body_bytes(&self) -> usize {
        self.length.get().into()
    }

    /// Marks the body as a [`Fragment`] followed by part of a message.
    pub fn fragmented(self) -> Header {
        Header { codec: self.codec | FRAGMENT_FLAG, ..self }
    }

    #[inline]
    pub fn kind(&self) -> Option<Kind> {
        Some(match self.kind {
            1 => Kind::FlowData,
            2 => Kind::FlowSkip,
            3 => Kind::FlowCredit,
            4 => Kind::Ack,
            5 => Kind::Heartbeat,
            6 => Kind::HeartbeatReply,
            7 => Kind::PathChallenge,
            8 => Kind::PathResponse,
            9 => Kind::ConnectionClose,
            10 => Kind::FlowWait,
            11 => Kind::FlowRun,
            _ => return None,
        })
    }

    #[inline]
    pub fn flow(&self) -> FlowId {
        FlowId { channel: ChannelId(self.channel.get()), epoch: self.epoch.get() }
    }

    #[inline]
    pub fn has_codec(&self, codec: Codec) -> bool {
        self.codec & !FRAGMENT_FLAG == codec as u8
    }

    /// For a FLOW_RUN: the header that its message after so many others would have by itself.
    #[inline]
    pub fn in_run(&self, passed: u32) -> Header {
        let sequence = self.sequence.get().wrapping_add(passed).into();
        Header { kind: Kind::FlowData as u8, sequence, ..*self }
    }

    /// Whether `next` may join this frame, which has `count` whole messages.
    #[inline(always)]
    pub(super) fn is_followed_by(&self, count: u16, next: &Header) -> bool {
        let origin = |header: &Header| header.origin(Time::default());
        self.flow() == next.flow()
            && matches!(self.kind(), Some(Kind::FlowData | Kind::FlowRun))
            && !self.is_fragment()
            && self.sequence.get().wrapping_add(count.into()) == next.sequence.get()
            && may_share_origin(origin(self), origin(next))
    }

    #[inline(always)]
    pub(super) fn grow_run(&mut self, bytes: usize) {
        (self.kind, self.length) = (Kind::FlowRun as u8, self.length + bytes as u16);
    }

    #[inline]
    pub fn is_fragment(&self) -> bool {
        self.codec & FRAGMENT_FLAG != 0
    }

    /// Zero, which no message has, if it would lie before the start.
    #[inline]
    pub fn sequence(&self, expected: u64) -> u64 {
        expand(self.sequence.get().into(), 32, expected as i64).max(0) as u64
    }

    #[inline]
    pub fn origin(&self, hub_now: Time) -> Time {
        let low = u64::from(self.origin_high.get()) << 32 | u64::from(self.origin_low.get());
        Time::from_micros(expand(low, 48, hub_now.micros()))
    }
}

/// Starts the body of a fragment.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Fragment {
    pub message_bytes: U32,
    pub offset: U32,
}

impl Fragment {
    /// Checks that the fragment has some bytes, and lies within its message.
    pub fn parse(body: &[u8]) -> Option<(&Fragment, &[u8])> {
        let (fragment, part) = Fragment::ref_from_prefix(body).ok()?;
        let end = u64::from(fragment.offset.get()) + part.len() as u64;
        let fits = !part.is_empty() && end <= fragment.message_bytes.get().into();
        fits.then_some((fragment, part))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    pub header: &'a Header,
    pub body: &'a [u8],
}

/// Rewrites the flow of each frame that has one, for two ends that number their flows apart.
pub fn renumber(mut frames: &mut [u8], own_id: impl Fn(FlowId) -> FlowId) {
    while let Ok((header, rest)) = Header::mut_from_prefix(frames)
        && header.kind != PADDING
    {
        if !header.flow().is_stream() {
            let own = own_id(header.flow());
            (header.channel, header.epoch) = (own.channel.0.into(), own.epoch.into());
        }
        frames = rest.get_mut(header.length.get().into()..).unwrap_or_default();
    }
}

/// A frame ran past the end of its datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Truncated;

/// The frames of an opened datagram. A zero byte in place of a frame starts padding.
pub struct Frames<'a>(pub &'a [u8]);

impl<'a> Iterator for Frames<'a> {
    type Item = Result<Frame<'a>, Truncated>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let bytes = std::mem::take(&mut self.0);
        if *bytes.first()? == PADDING {
            return None;
        }
        let frame = Header::ref_from_prefix(bytes).ok().and_then(|(header, rest)| {
            let (body, rest) = rest.split_at_checked(header.length.get().into())?;
            self.0 = rest;
            Some(Frame { header, body })
        });
        Some(frame.ok_or(Truncated))
    }
}
