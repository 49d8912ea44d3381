//! What the shards and the R2R node say of themselves, when they are asked.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::io::Counters;
use super::meter::Histogram;
use crate::hub::{HopReading, ShardSizes, SourceReading};
use crate::ledger::{Drops, Ledger};
use crate::r2r::node::Census;
use crate::time::Time;
use crate::wire::frame::FlowId;

pub struct ShardReading {
    pub stats: ShardStats,
    pub ledger: Ledger,
    pub time_in_hub: Histogram,
    pub client_drops: Drops,
    pub slow_path_warnings: u64,
    /// With no census.
    pub r2r: R2rStats,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShardStats {
    pub cpu: usize,
    pub cpu_ns: u64,
    /// Its CPU time or, while it busy-polls, the time of the cycles that had work.
    pub busy_ns: u64,
    pub received: u64,
    pub sent: u64,
    pub bytes_received: u64,
    pub bytes_sent: u64,
    /// Batches in its rings to other shards, and what waits for room in them.
    pub ring_depth: usize,
    pub ring_backlog_bytes: u64,
    pub sockets: Counters,
    /// `None` while WebSocket is off.
    pub websocket: Option<super::websocket::Counters>,
    #[serde(flatten)]
    pub sizes: ShardSizes,
}

pub struct FlowsToRead {
    pub flows: Vec<(usize, FlowId)>,
    pub with_hops: bool,
}

/// What one shard has of those flows, each under the number that came with it.
pub struct FlowReadings {
    pub at: Time,
    pub sources: Vec<(usize, SourceReading)>,
    pub hops: Vec<(usize, HopReading)>,
}

/// The `r2r` member of `/hub/stats`. Counts are totals since the hub started.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct R2rStats {
    #[serde(flatten)]
    pub census: Census,
    pub datagrams_received: u64,
    /// Messages from units that were handed to their receivers, the node included.
    pub delivered: u64,
    /// Every reason, by name.
    pub drops: BTreeMap<String, u64>,
}

impl R2rStats {
    pub fn new(delivered: u64, drops: &crate::r2r::drops::Drops) -> R2rStats {
        let drops = drops.iter().map(|(reason, count)| (reason.name().into(), count)).collect();
        R2rStats { delivered, drops, ..R2rStats::default() }
    }

    pub fn add(&mut self, shard: &R2rStats) {
        self.datagrams_received += shard.datagrams_received;
        self.delivered += shard.delivered;
        for (reason, count) in &shard.drops {
            *self.drops.entry(reason.clone()).or_default() += count;
        }
    }
}
