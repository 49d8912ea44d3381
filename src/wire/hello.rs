//! The JSON payloads inside the two handshake messages, and of CONNECTION_CLOSE.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::control::Refusal;
use super::datagram::ConnectionId;
use super::features::Features;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cipher {
    #[serde(rename = "aes-256-gcm")]
    Aes256Gcm,
    #[serde(rename = "chacha20-poly1305")]
    ChaCha20Poly1305,
    /// One that only the peer knows.
    #[serde(other, rename = "unknown")]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    pub versions: Vec<u32>,
    /// In order of preference.
    pub ciphers: Vec<Cipher>,
    /// The enrolled name, or one that matches the enrolled pattern.
    pub name: String,
    /// Drawn when the client starts, so the hub can tell a reconnect from a second client.
    pub instance: u64,
    /// The client's silent connection, which it would rather keep.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub previous: Option<ConnectionId>,
    /// The client asks only whether `previous` is here, and wants no new connection.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub probe: bool,
    #[serde(default)]
    pub software: String,
    /// The same for all clients with this credential on one machine, until it reboots.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub machine: Option<u64>,
    /// A group that the client is to join, so that it is put on another shard than the other members.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// The client takes FLOW_WARNING, and would send FLOW_REPORT.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub reports: bool,
    #[serde(default, skip_serializing_if = "Features::is_empty")]
    pub features: Features,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Welcome(Welcome),
    /// The hub still has the `previous` connection, so there is no need for a new one.
    StillConnected {},
    /// Only for a `probe`: this hub does not have the `previous` connection.
    NotConnected {},
    Refused(Refusal),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Welcome {
    pub version: u32,
    pub cipher: Cipher,
    pub connection: ConnectionId,
    pub hub_nanos: i64,
    /// The hub takes FLOW_REPORT. It says so only to a client that has asked.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub reports: bool,
    /// Those of the client's that the hub has too.
    #[serde(default, skip_serializing_if = "Features::is_empty")]
    pub features: Features,
    #[serde(flatten)]
    pub timers: Timers,
}

impl Welcome {
    pub fn is_usable(&self) -> bool {
        let Timers { heartbeat_ms, degraded_after_ms, closed_after_ms, rekey_bits, .. } =
            self.timers;
        self.version == u32::from(super::datagram::VERSION)
            && self.cipher != Cipher::Unknown
            && [0, heartbeat_ms, degraded_after_ms, closed_after_ms].is_sorted_by(|a, b| a < b)
            && rekey_bits <= 22
    }
}

/// Set by the hub, and followed by both ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Timers {
    pub heartbeat_ms: u32,
    pub degraded_after_ms: u32,
    pub closed_after_ms: u32,
    /// How long a session outlives its connection. A hub that has no sessions leaves it out.
    #[serde(default)]
    pub session_ms: u32,
    /// Each direction changes its key every 2^`rekey_bits` datagrams.
    pub rekey_bits: u8,
}

impl Timers {
    pub fn session(&self) -> Duration {
        Duration::from_millis(self.session_ms.into())
    }
}

impl Default for Timers {
    fn default() -> Timers {
        Timers {
            heartbeat_ms: 500,
            degraded_after_ms: 1500,
            closed_after_ms: 10_000,
            session_ms: 300_000,
            rekey_bits: 22,
        }
    }
}

/// Why a connection ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Farewell {
    /// The client has finished.
    Done,
    HubShutdown,
    Revoked,
    /// The credential's time has run out.
    Expired,
    /// The same client has made a newer connection.
    Replaced,
    /// The hub held more for this client than it allows.
    Backlog,
    /// The identity has as many connections as its quota allows.
    OverQuota,
    /// The client took its name under a pattern, and the name now has a credential of its own.
    NameEnrolled,
    /// Another machine with the same credential comes first for a name that the client was using.
    OtherMachine,
    /// Nothing was heard for too long. Never sent.
    Silence,
    #[serde(other)]
    Unknown,
}

impl std::fmt::Display for Farewell {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(match self {
            Farewell::Done => "the client closed the connection",
            Farewell::HubShutdown => "the hub shut down",
            Farewell::Revoked => "the credential was revoked",
            Farewell::Expired => "the credential expired",
            Farewell::Replaced => "a newer connection replaced this one",
            Farewell::Backlog => "the client left too much unread",
            Farewell::OverQuota => "the identity has too many connections",
            Farewell::NameEnrolled => "its name now has a credential of its own",
            Farewell::OtherMachine => {
                "another machine with the same credential has taken its place"
            }
            Farewell::Silence => "the other end fell silent",
            Farewell::Unknown => "the other end closed the connection",
        })
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ConnectionClose {
    pub reason: Farewell,
}
