//! A workload in full: every client, what it sends and when, and who should get it.
//! Times are nanoseconds since the load started.

use std::ops::Range;
use std::sync::Arc;

use flowhub::{Class, Qos};
use serde::{Deserialize, Serialize};

use crate::scenario::FlowGoal;
use crate::scenario::values::{Percent, Span};

/// A robot that has just joined gets this long to open its flows before its messages are due.
pub const SETTLE_NANOS: i64 = 1_000_000_000;
/// A robot that leaves stays connected for this long after its last message.
pub const LINGER_NANOS: i64 = 500_000_000;

#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// Consoles come first, so that they are listening when the robots join.
    pub clients: Vec<Client>,
    pub kinds: Vec<Kind>,
    /// The times whose messages count. The ramp and the warm-up come before, and nothing after.
    pub measured: Range<i64>,
    pub seed: u64,
}

/// Flows that are reported together, such as every quadruped's `odometry`.
#[derive(Clone, Debug)]
pub struct Kind {
    pub name: String,
    pub qos: Qos,
    /// The mean, for a recording.
    pub bytes: u32,
    pub goal: FlowGoal,
}

/// One connection, with a socket of its own.
#[derive(Clone, Debug, Default)]
pub struct Client {
    pub name: String,
    pub publications: Vec<Publication>,
    pub subscriptions: Vec<Subscription>,
    pub link: Link,
    /// Whether it is at the far end of the emulated link, in a run that has one.
    pub is_far: bool,
    /// When it is not connected, in order. One that joins late starts with a negative time.
    pub absences: Vec<Range<i64>>,
}

#[derive(Clone, Debug)]
pub struct Publication {
    /// A path such as `/robot-7/odometry`.
    pub name: String,
    /// Its index in [`Plan::kinds`].
    pub kind: u16,
    /// The client that it comes from or goes to. Nothing is sent while that one is away.
    pub robot: usize,
    pub timing: Timing,
    /// How many subscriptions should get every message.
    pub audience: u32,
}

#[derive(Clone, Debug)]
pub enum Timing {
    /// At a random phase.
    Periodic { period_nanos: i64, bytes: u32 },
    /// As fast as back-pressure allows.
    Saturating { bytes: u32 },
    /// In laps, from a random place that all the flows of one robot share.
    Recorded(Arc<Trace>),
}

/// One flow of a recording.
#[derive(Debug)]
pub struct Trace {
    pub lap_nanos: i64,
    /// Each message's offset into the lap, ascending, and its size. Never empty.
    pub messages: Vec<(i64, u32)>,
    largest_bytes: u32,
}

#[derive(Clone, Debug)]
pub struct Subscription {
    /// A path, where `*` is one segment and `**` any number.
    pub pattern: String,
    /// Has the server thin each flow, so that no count of messages is expected.
    pub max_rate_hz: Option<f64>,
    /// How many flows it matches when the load starts.
    pub flows: usize,
}

/// What happens to a client's datagrams, in each direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Link {
    pub loss_percent: Percent,
    pub delay: Span,
    /// Up to this much more delay. Datagrams stay in order.
    pub jitter: Span,
}

impl Plan {
    pub fn publications(&self) -> impl Iterator<Item = &Publication> {
        self.clients.iter().flat_map(|client| &client.publications)
    }

    /// Messages a second with every robot present, leaving out saturating flows.
    pub fn planned_rate(&self) -> f64 {
        self.publications().flat_map(|publication| publication.timing.rate_hz()).sum()
    }

    pub fn saturates(&self) -> bool {
        self.publications().any(|publication| publication.timing.rate_hz().is_none())
    }

    pub fn stores(&self) -> bool {
        self.kinds.iter().any(Kind::is_stored)
    }

    /// Its subscribers then read from the store, and not live.
    pub fn only_stores(&self) -> bool {
        self.kinds.iter().all(Kind::is_stored)
    }

    pub fn seconds(&self) -> f64 {
        (self.measured.end - self.measured.start) as f64 / 1e9
    }
}

impl Kind {
    fn is_stored(&self) -> bool {
        self.qos.class == Class::Stored
    }
}

impl Client {
    pub fn joins_late(&self) -> bool {
        self.absences.first().is_some_and(|absence| absence.start < 0)
    }

    /// Whether its messages are due at `time`.
    pub fn is_sending(&self, time: i64) -> bool {
        let next = self.absences.partition_point(|absence| absence.end + SETTLE_NANOS <= time);
        self.absences.get(next).is_none_or(|absence| time < absence.start - LINGER_NANOS)
    }
}

impl Timing {
    pub fn rate_hz(&self) -> Option<f64> {
        match self {
            Timing::Periodic { period_nanos, .. } => Some(1e9 / *period_nanos as f64),
            Timing::Saturating { .. } => None,
            Timing::Recorded(trace) => Some(trace.rate_hz()),
        }
    }

    pub fn largest_bytes(&self) -> usize {
        match self {
            Timing::Periodic { bytes, .. } | Timing::Saturating { bytes } => *bytes as usize,
            Timing::Recorded(trace) => trace.largest_bytes as usize,
        }
    }
}

impl Trace {
    pub fn new(lap_nanos: i64, messages: Vec<(i64, u32)>) -> Trace {
        let largest_bytes = messages.iter().map(|message| message.1).max().unwrap_or(0);
        Trace { lap_nanos, messages, largest_bytes }
    }

    pub fn rate_hz(&self) -> f64 {
        self.messages.len() as f64 * 1e9 / self.lap_nanos as f64
    }

    pub fn mean_bytes(&self) -> f64 {
        let total: f64 = self.messages.iter().map(|message| f64::from(message.1)).sum();
        total / self.messages.len() as f64
    }
}

impl Link {
    pub fn is_perfect(&self) -> bool {
        *self == Link::default()
    }
}
