//! The node's counters, as the `r2r` member of `/hub/stats`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::engine::mailboxes::Mailboxes;
use crate::r2r::node::Census;

/// Counts are totals since the hub started.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Stats {
    #[serde(flatten)]
    pub census: Census,
    pub datagrams_received: u64,
    /// Messages from units that were handed to their receivers, the node included.
    pub delivered: u64,
    /// Every reason, by name.
    pub drops: BTreeMap<String, u64>,
}

/// `None` if R2R is off, or has stopped.
pub async fn gather(mailboxes: &Mailboxes) -> Option<Stats> {
    let read = mailboxes
        .r2r
        .as_ref()?
        .visit(|node, _| (node.census(), node.delivered(), node.drops().clone()));
    let (census, delivered, drops) = read.await?;
    let shards = mailboxes.visit_shards(|thread| {
        let half = thread.r2r.as_ref()?;
        Some((half.datagrams_received, half.shard.delivered(), half.shard.drops().clone()))
    });
    let mut stats = Stats { census, ..Stats::default() };
    for (received, delivered, drops) in
        shards.await.into_iter().flatten().chain([(0, delivered, drops)])
    {
        stats.datagrams_received += received;
        stats.delivered += delivered;
        for (reason, count) in drops.iter() {
            *stats.drops.entry(reason.name().into()).or_default() += count;
        }
    }
    Some(stats)
}
