//! A hub's counters, as the `/hub/stats` Operation returns them.

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use super::io::{Backend, Counters};
use super::mailboxes::Mailboxes;
use super::meter::Histogram;
use super::shard_thread::ShardThread;
use crate::hub::{DirectorySizes, ShardSizes};
use crate::ledger::{Drops, Ledger};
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
    /// What clients say that they have dropped, before sending it or after receiving it.
    #[serde(default)]
    pub client_drops: Drops,
    #[serde(default)]
    pub slow_path_warnings: u64,
    pub sockets: Counters,
    /// UDP payload bytes.
    pub bytes_received: u64,
    pub bytes_sent: u64,
    /// From a shard taking a message in, to the kernel having it for a subscriber.
    pub time_in_hub: Histogram,
    #[serde(flatten)]
    pub sizes: DirectorySizes,
    pub shards: Vec<ShardStats>,
    /// `None` while R2R is off.
    pub r2r: Option<super::r2r::Stats>,
    /// `None` for a hub on its own.
    pub fleet: Option<super::fleet::Stats>,
    /// Its URL. `None` while HTTP is off.
    pub status_page: Option<String>,
    /// Why the state directory cannot be written, while it cannot.
    #[serde(default)]
    pub storage_problem: Option<String>,
}

impl Stats {
    /// The datagrams that never reached a shard or never left one: reason, meaning and count.
    pub fn kernel_drops(&self) -> [(&'static str, &'static str, u64); 3] {
        let sockets = &self.sockets;
        [
            ("kernel_drops", "datagram that found the socket's buffer full", sockets.kernel_drops),
            ("receive_failures", "receive that failed or was cut short", sockets.receive_failures),
            ("send_failures", "datagram that the kernel refused to send", sockets.send_failures),
        ]
    }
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
    #[serde(flatten)]
    pub sizes: ShardSizes,
}

/// The counts that are shown only summed over the shards.
#[derive(Default)]
struct Totals {
    ledger: Ledger,
    time_in_hub: Histogram,
    client_drops: Drops,
    slow_path_warnings: u64,
}

fn read_shard(thread: &mut ShardThread) -> (Totals, ShardStats) {
    let cpu_ns = super::cpu::thread_time().as_nanos() as u64;
    let ledger = *thread.shard.ledger();
    let stats = ShardStats {
        cpu: thread.cpu,
        cpu_ns,
        busy_ns: thread.meter.working_ns.unwrap_or(cpu_ns),
        received: ledger.received,
        sent: ledger.sent,
        bytes_received: thread.meter.bytes_received,
        bytes_sent: thread.meter.bytes_sent,
        ring_depth: thread.rings.depth(),
        ring_backlog_bytes: thread.shard.ring_backlog_bytes(),
        sockets: thread.io.counters(),
        sizes: thread.shard.sizes(),
    };
    let totals = Totals {
        ledger,
        time_in_hub: thread.meter.time_in_hub,
        client_drops: thread.shard.client_drops,
        slow_path_warnings: thread.shard.slow_path_warnings,
    };
    (totals, stats)
}

pub(super) async fn gather(mailboxes: &Mailboxes, io: Backend, started: Time) -> Stats {
    let (counts, shards): (Vec<_>, Vec<_>) =
        mailboxes.visit_shards(read_shard).await.into_iter().unzip();
    let directory =
        mailboxes.visit_directory(|directory, _| (*directory.drops(), directory.sizes())).await;
    let (drops, sizes) = directory.unwrap_or_default();
    let Totals { mut ledger, mut time_in_hub, mut client_drops, mut slow_path_warnings } =
        Totals { ledger: Ledger { drops, ..Ledger::default() }, ..Totals::default() };
    for shard in &counts {
        ledger += &shard.ledger;
        time_in_hub += &shard.time_in_hub;
        client_drops += &shard.client_drops;
        slow_path_warnings += shard.slow_path_warnings;
    }
    let cpu = clock_gettime(ClockId::ProcessCPUTime);
    Stats {
        version: env!("CARGO_PKG_VERSION").into(),
        io,
        uptime_seconds: Time::now().since(started).as_secs_f64(),
        cpu_ns: cpu.tv_sec as u64 * 1_000_000_000 + cpu.tv_nsec as u64,
        resident_bytes: resident_bytes().unwrap_or(0),
        ledger,
        queued: ledger.queued().max(0) as u64,
        client_drops,
        slow_path_warnings,
        sockets: shards.iter().map(|shard: &ShardStats| shard.sockets).sum(),
        bytes_received: shards.iter().map(|shard| shard.bytes_received).sum(),
        bytes_sent: shards.iter().map(|shard| shard.bytes_sent).sum(),
        time_in_hub,
        sizes,
        shards,
        r2r: super::r2r::gather(mailboxes).await,
        fleet: super::fleet::gather(mailboxes).await,
        status_page: None,
        storage_problem: mailboxes.state_writer.problem(),
    }
}

fn resident_bytes() -> Option<u64> {
    let pages: u64 =
        std::fs::read_to_string("/proc/self/statm").ok()?.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size() as u64)
}
