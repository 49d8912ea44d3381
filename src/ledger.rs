//! Accounting: every message that enters a hub shard or a client leaves it, waits in it, or is
//! counted under a [`DropReason`].

use std::collections::BTreeMap;
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

/// Defines a `DropReason` with these attributes and variants. R2R has one of its own.
macro_rules! drop_reasons {
    ($(#[$attribute:meta])* $($variant:ident $name:literal $meaning:literal,)*) => {
        /// Why something was not delivered.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        $(#[$attribute])*
        pub enum DropReason {
            $(#[doc = $meaning] $variant,)*
        }

        impl DropReason {
            pub const ALL: &[DropReason; [$($name),*].len()] = &[$(DropReason::$variant,)*];

            /// The label in metrics and listings.
            pub fn name(self) -> &'static str {
                match self { $(DropReason::$variant => $name,)* }
            }

            pub fn meaning(self) -> &'static str {
                match self { $(DropReason::$variant => $meaning,)* }
            }
        }
    };
}
pub(crate) use drop_reasons;

drop_reasons! {
    #[derive(PartialOrd, Ord, Hash, Serialize, Deserialize)]
    #[serde(rename_all = "snake_case")]
    #[non_exhaustive]
    Lost "lost" "never arrived whole, or only after a newer message",
    Expired "expired" "older than its TTL",
    FutureOrigin "future_origin" "stamped with a time in the future, so that its age is unknown",
    RateLimited "rate_limited" "over the granted rate",
    NotActive "not_active" "arrived while its flow was negotiating or paused",
    NoSubscriber "no_subscriber" "no one was subscribed",
    Downsampled "downsampled" "thinned to the rate that the subscriber asked for",
    QueueFull "queue_full" "pushed out of a full queue by newer messages",
    RingFull "ring_full" "the ring to the subscriber's shard was full",
    SlowSubscriber "slow_subscriber" "its reliable subscriber had fallen behind the others",
    Superseded "superseded" "a newer command came before it was taken, or another hub had delivered newer messages",
    OverQuota "over_quota" "over its publisher's quota of bytes a second",
    Held "held" "a command for a robot that is held",
    Spare "spare" "a copy that was kept or resent in case a subscriber needed it, and none did",
    FlowClosed "flow_closed" "still queued when its flow or connection ended",
    MalformedDatagram "malformed_datagram" "datagram of a bad size, version or type",
    UnknownConnection "unknown_connection" "datagram for no connection",
    Unauthentic "unauthentic" "datagram that failed authentication",
    Replayed "replayed" "datagram that was seen before",
    Misdirected "misdirected" "datagram that reached the wrong shard while the ring to its own was full",
    HandshakeRefused "handshake_refused" "handshake from a client that may not connect",
    HandshakeOverload "handshake_overload" "handshake put off because too many were waiting",
    MalformedFrame "malformed_frame" "frame or control message that could not be read",
    UnknownChannel "unknown_channel" "frame for no open flow of its connection",
    StaleEpoch "stale_epoch" "frame from another epoch of its channel",
    WrongType "wrong_type" "frame of a type that its flow does not allow",
    WrongCodec "wrong_codec" "frame in a codec other than its flow's",
    BadLength "bad_length" "frame of a message larger than the grant, or a misplaced fragment",
    BadSequence "bad_sequence" "frame with a sequence number that cannot be right",
    Duplicate "duplicate" "second copy of a frame",
    Late "late" "frame of a message that was already counted as lost",
    Deferred "deferred" "reliable frame turned away for now; its sender repeats it",
    ReassemblyFull "reassembly_full" "best-effort fragment that found no reassembly memory",
}

impl DropReason {
    /// Whether a whole message ended here. The other reasons count datagrams and frames: copies,
    /// noise, or parts of a message that is resent or counted as [`Lost`](DropReason::Lost).
    pub fn ends_message(self) -> bool {
        self <= DropReason::FlowClosed
    }

    /// Whether a subscriber may miss what is dropped for this reason.
    pub fn was_wanted(self) -> bool {
        !matches!(self, DropReason::NoSubscriber | DropReason::Downsampled | DropReason::Spare)
    }
}

impl std::fmt::Display for DropReason {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.pad(self.name())
    }
}

/// A count for each [`DropReason`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "BTreeMap<String, u64>", into = "BTreeMap<String, u64>")]
pub struct Drops([u64; DropReason::ALL.len()]);

impl Default for Drops {
    fn default() -> Drops {
        Drops([0; _])
    }
}

impl Drops {
    #[inline]
    pub fn add(&mut self, reason: DropReason, count: u64) {
        self.0[reason as usize] += count;
    }

    pub fn get(&self, reason: DropReason) -> u64 {
        self.0[reason as usize]
    }

    /// The reasons that have occurred.
    pub fn iter(&self) -> impl Iterator<Item = (DropReason, u64)> + '_ {
        DropReason::ALL.iter().map(|&reason| (reason, self.get(reason))).filter(|drop| drop.1 > 0)
    }

    /// Whole messages dropped.
    pub fn messages(&self) -> u64 {
        self.iter().filter(|drop| drop.0.ends_message()).map(|drop| drop.1).sum()
    }
}

impl AddAssign<&Drops> for Drops {
    fn add_assign(&mut self, other: &Drops) {
        other.iter().for_each(|(reason, count)| self.add(reason, count));
    }
}

impl From<Drops> for BTreeMap<String, u64> {
    fn from(drops: Drops) -> Self {
        DropReason::ALL.iter().map(|&reason| (reason.name().into(), drops.get(reason))).collect()
    }
}

// By name, so that reasons which only a newer hub knows are ignored.
impl From<BTreeMap<String, u64>> for Drops {
    fn from(counts: BTreeMap<String, u64>) -> Self {
        Drops(std::array::from_fn(|index| {
            counts.get(DropReason::ALL[index].name()).copied().unwrap_or(0)
        }))
    }
}

/// The message counts of a client, a shard or a whole hub.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    /// Accepted from the application, or made by the hub itself.
    pub published: u64,
    /// Sent by peers, going by sequence numbers, so including those that were lost on the way.
    pub received: u64,
    /// Extra copies: one for each subscriber after the first, and each repeat of a latched value.
    pub copied: u64,
    /// Put on the wire, not counting resends.
    pub sent: u64,
    /// Taken by the application.
    pub delivered: u64,
    pub drops: Drops,
}

impl Ledger {
    /// Messages that came in and have neither left nor been dropped.
    pub fn queued(&self) -> i64 {
        let entered = self.published + self.received + self.copied;
        entered.wrapping_sub(self.sent + self.delivered + self.drops.messages()) as i64
    }

    #[cold]
    pub fn count(&mut self, reason: DropReason) {
        self.drops.add(reason, 1);
    }
}

impl AddAssign<&Ledger> for Ledger {
    fn add_assign(&mut self, other: &Ledger) {
        self.published += other.published;
        self.received += other.received;
        self.copied += other.copied;
        self.sent += other.sent;
        self.delivered += other.delivered;
        self.drops += &other.drops;
    }
}
