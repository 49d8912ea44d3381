//! One hop of a flow: its sending end, [`Outbound`], and its receiving end, [`Inbound`].

pub mod budget;
pub mod buffers;
pub mod dedup;

mod clock;
mod drops;
mod fault;
mod kind;
mod latch;
mod log;
pub mod name;
mod parts;
pub mod queue;
pub mod rate;
mod receive;
mod run;
mod send;
mod spool;
mod state;
mod table;
mod transit;

pub use clock::HubClock;
pub use drops::{FlowDrops, REPORT_INTERVAL};
pub use fault::Fault;
pub use kind::FlowKind;
pub use latch::{Latch, Latched};
pub use log::{Entry, Log, Logs};
pub use parts::Body;
pub use queue::Payload;
pub use receive::{Ending, Inbound, Intake, Item, Piece, Verdict};
pub use run::{Clocks, Messages, Run, RunHead, packed_cost};
pub use send::{
    BEST_EFFORT_BYTES, Cursor, Link, Outbound, Progress, SentSpan, Span, Stop, Tail, Writer,
};
pub use state::FlowState;
pub use table::Table;
pub use transit::Transit;

use crate::time::{Time, nanos};

/// How far a reliable flow's sender may run ahead of whoever consumes it, in [`cost`].
pub const WINDOW_BYTES: u64 = 1 << 20;
/// What that grows to on a long, fast path.
pub const MOST_WINDOW_BYTES: u64 = 32 << 20;

/// The most messages that one FLOW_SKIP may stand for. It keeps the sequences in flight close
/// enough for 32 bits to tell them apart.
const MAX_GAP: u32 = 1 << 29;

/// What a message counts for in credit and in queue bounds, so that empty ones are bounded too.
#[inline]
pub const fn cost(message_bytes: usize) -> u64 {
    message_bytes as u64 + 32
}

/// A TTL in the form that the hot path tests.
#[derive(Clone, Copy, Debug)]
pub struct Ttl {
    nanos: i64,
}

impl Ttl {
    /// Every message has outlived it.
    pub const OVER: Ttl = Ttl { nanos: i64::MIN };
    /// More than an honest client's clock is out after a pause that does not degrade its connection.
    const MOST_LEAD_NANOS: i64 = 2_000_000_000;

    pub fn new(ttl: Option<std::time::Duration>) -> Ttl {
        // A clock that runs slow must not stretch it.
        Ttl { nanos: ttl.map_or(i64::MAX, |ttl| nanos(ttl) - (nanos(ttl) >> DRIFT_SHIFT)) }
    }

    #[inline]
    pub fn has_expired(self, origin: Time, now: Time) -> bool {
        now > self.expiry(origin)
    }

    #[inline]
    pub fn expiry(self, origin: Time) -> Time {
        origin.plus_nanos(self.nanos)
    }

    /// Whether `origin` lies further in the future than a rough reading of the clock explains.
    #[inline]
    pub fn is_in_future(self, origin: Time, now: Time) -> bool {
        origin > now.plus_nanos((self.nanos / 16).min(Ttl::MOST_LEAD_NANOS))
    }

    fn share(self, parts: i64) -> Ttl {
        Ttl { nanos: self.nanos / parts }
    }
}

/// Clocks are trusted to keep pace within one part in 2^11, or 488 ppm.
pub const DRIFT_SHIFT: u32 = 11;
