//! The bodies of the frames that keep a connection and its reliable flows going.

use std::ops::RangeInclusive;

use zerocopy::network_endian::{I64, U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The most runs in one ACK.
pub const MAX_ACK_RUNS: usize = 48;

/// Starts an ACK; [`AckRun`]s follow, from the newest datagram downwards.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Ack {
    /// The highest counter received.
    pub newest: U64,
    /// The last datagram that asked for an ACK, and how long ago it came: a round-trip sample.
    pub asked_by: U64,
    pub delay_micros: U32,
}

/// Going down: so many counters that are not acknowledged, then so many that are.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct AckRun {
    pub missing: U16,
    pub received: U16,
}

impl Ack {
    /// The head, and the acknowledged counters in falling order.
    pub fn parse(body: &[u8]) -> Option<(&Ack, impl Iterator<Item = RangeInclusive<u64>>)> {
        let (ack, rest) = Ack::ref_from_prefix(body).ok()?;
        let runs = <[AckRun]>::ref_from_bytes(rest).ok()?;
        let mut above = ack.newest.get().checked_add(1)?;
        let ranges = runs.iter().map_while(move |run| {
            let end = above.checked_sub(run.missing.get().into())?;
            above = end.checked_sub(run.received.get().into())?;
            Some(above..=end.checked_sub(1)?)
        });
        (runs.len() <= MAX_ACK_RUNS).then_some((ack, ranges))
    }
}

/// Client to hub. The round trip and offset are for the hub to show, and decide nothing.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Heartbeat {
    pub client_nanos: I64,
    pub round_trip_micros: U32,
    pub clock_offset_micros: I64,
}

/// Hub to client: the heartbeat's own time, and the hub's between receiving and replying.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct HeartbeatReply {
    pub client_nanos: I64,
    pub hub_nanos: I64,
}

/// The body of a path challenge and of its response.
pub type PathToken = [u8; 8];

/// The body of FLOW_CREDIT: a message may start while the cost of those before it is less.
pub type Credit = U64;

/// Why a reliable flow left messages out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GapReason {
    /// They outlived their TTL.
    Expired = 1,
    /// This subscriber held up the others, so the publisher went on without it.
    TooSlow = 2,
    /// A connection or a hub went away while they were in transit.
    Interrupted = 3,
    /// Best-effort messages that their publisher or a hub dropped. Only a recorder asks for these.
    Dropped = 4,
    /// Stored messages that retention or an operator deleted.
    Deleted = 5,
}

impl std::fmt::Display for GapReason {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(match self {
            GapReason::Expired => "they outlived their TTL",
            GapReason::TooSlow => "this subscriber fell behind the others",
            GapReason::Interrupted => "a connection was interrupted",
            GapReason::Dropped => "dropped by the publisher, by a hub or between them",
            GapReason::Deleted => "they were deleted from the store before they were read",
        })
    }
}

/// The body of FLOW_SKIP: these sequence numbers will never carry data.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Skip {
    pub first_sequence: U64,
    pub count: U32,
    /// The length of the message, if it had been sent and expired before a resend.
    pub abandoned_bytes: U32,
    pub abandoned: u8,
    pub reason: u8,
}

impl GapReason {
    /// A reason from a later version still reports its gap.
    pub fn from_wire(reason: u8) -> GapReason {
        match reason {
            1 => GapReason::Expired,
            2 => GapReason::TooSlow,
            5 => GapReason::Deleted,
            _ => GapReason::Interrupted,
        }
    }
}
