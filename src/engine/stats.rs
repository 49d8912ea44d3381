//! A hub's counters, as the `/hub/stats` Operation returns them.

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use super::io::{Backend, Counters};
use super::mailboxes::Mailboxes;
use super::shard_thread::ShardThread;
use crate::hub::{DirectorySizes, ShardSizes};
use crate::ledger::Ledger;
use crate::time::Time;

pub const OPERATION: &str = "/hub/stats";

/// Counts are totals since the hub started.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stats {
    pub version: String,
    pub io: Backend,
    pub uptime_seconds: f64,
    /// Of all the hub's threads, user and system together.
    pub cpu_ns: u64,
    pub resident_bytes: u64,
    #[serde(flatten)]
    pub ledger: Ledger,
    /// The shards are read one after another, so under load this can be off by a batch.
    pub queued: u64,
    pub sockets: Counters,
    #[serde(flatten)]
    pub sizes: DirectorySizes,
    pub shards: Vec<ShardStats>,
    /// `None` while R2R is off.
    pub r2r: Option<super::r2r::Stats>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShardStats {
    pub cpu: usize,
    pub cpu_ns: u64,
    pub received: u64,
    pub sent: u64,
    pub sockets: Counters,
    #[serde(flatten)]
    pub sizes: ShardSizes,
}

fn read_shard(thread: &mut ShardThread) -> (Ledger, ShardStats) {
    let ledger = *thread.shard.ledger();
    let stats = ShardStats {
        cpu: thread.cpu,
        cpu_ns: super::cpu::thread_time().as_nanos() as u64,
        received: ledger.received,
        sent: ledger.sent,
        sockets: thread.io.counters(),
        sizes: thread.shard.sizes(),
    };
    (ledger, stats)
}

pub(super) async fn gather(mailboxes: &Mailboxes, io: Backend, started: Time) -> Stats {
    let (ledgers, shards): (Vec<_>, Vec<_>) =
        mailboxes.visit_shards(read_shard).await.into_iter().unzip();
    let directory =
        mailboxes.visit_directory(|directory, _| (*directory.drops(), directory.sizes())).await;
    let (drops, sizes) = directory.unwrap_or_default();
    let mut ledger = Ledger { drops, ..Ledger::default() };
    ledgers.iter().for_each(|shard| ledger += shard);
    let cpu = clock_gettime(ClockId::ProcessCPUTime);
    Stats {
        version: env!("CARGO_PKG_VERSION").into(),
        io,
        uptime_seconds: Time::now().since(started).as_secs_f64(),
        cpu_ns: cpu.tv_sec as u64 * 1_000_000_000 + cpu.tv_nsec as u64,
        resident_bytes: resident_bytes().unwrap_or(0),
        ledger,
        queued: ledger.queued().max(0) as u64,
        sockets: shards.iter().map(|shard: &ShardStats| shard.sockets).sum(),
        sizes,
        shards,
        r2r: super::r2r::gather(mailboxes).await,
    }
}

fn resident_bytes() -> Option<u64> {
    let pages: u64 =
        std::fs::read_to_string("/proc/self/statm").ok()?.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size() as u64)
}
