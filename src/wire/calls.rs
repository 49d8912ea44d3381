//! The messages that [`Feature::LongCalls`](super::features::Feature::LongCalls) adds to Operations.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::body::RawBody;
use super::control::RequestId;

/// With its other fields, a report then keeps to the stream of small messages, and so its order.
pub const MAX_PROGRESS_BYTES: usize = 3072;
/// A call's first reports go at once. Later ones go at most this often, and only the newest.
pub const PROGRESS_BURST: u64 = 64;
pub const PROGRESS_INTERVAL: Duration = Duration::from_millis(50);
/// Each party reckons a call's deadline by itself, so a call is remembered for this much longer.
pub const DEADLINE_MARGIN: Duration = Duration::from_secs(10);

/// Stands for one run of a client, on every hub.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct SessionId(pub u64);

/// Names a call from end to end: its caller, and the caller's number for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CallId(pub SessionId, pub RequestId);

/// What a handler knows of its caller.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CallerState {
    #[default]
    Waiting,
    /// The caller or this client has lost its connection. The reply is kept for the caller's return.
    Away,
    Cancelled,
    /// It has closed its client, or has been away for longer than a session lasts.
    Gone,
    TimedOut,
}

impl CallerState {
    /// Whether no reply can reach the caller any more.
    pub fn has_ended(self) -> bool {
        !matches!(self, CallerState::Waiting | CallerState::Away)
    }
}

/// How a server stands to the other servers of its Operation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ServeMode {
    /// It gets all the calls.
    #[default]
    Sole,
    /// Each call goes to one of the servers that have this mode.
    Shared,
    /// It gets calls only while no other mode's server, and no earlier standby, is within reach.
    Standby,
}

impl ServeMode {
    pub fn is_sole(&self) -> bool {
        *self == ServeMode::Sole
    }

    /// Whether two servers cannot both have the name.
    pub fn excludes(self, other: ServeMode) -> bool {
        use ServeMode::*;
        matches!((self, other), (Sole, Sole | Shared) | (Shared, Sole))
    }
}

/// Says how a call's caller stands, and has its answer sent under this `request` from now on.
/// It never starts a handler.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ResumeCall {
    pub request: RequestId,
    pub operation: String,
    pub time_left_ms: u64,
    #[serde(default)]
    pub caller: CallerState,
    /// From the hub only.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub call: Option<CallId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub server: Option<SessionId>,
    /// From a caller that knows no `server`: when the connection that the call last went on was
    /// welcomed, in microseconds on its hub's clock.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sent_on: Option<i64>,
}

/// Tells a caller which server alone can have its call. With no `server`, none has it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CallStatus {
    pub request: RequestId,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub server: Option<SessionId>,
    /// The request did not arrive, and is to be sent again now.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub again: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CallProgress {
    pub request: RequestId,
    /// It rises with each report of a call, so that a repeat can be told.
    pub number: u64,
    pub progress: RawBody,
}

/// The answers to these have arrived, and need not be kept.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CallsSettled {
    pub requests: Vec<RequestId>,
}
