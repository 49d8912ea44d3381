//! A hub's counters, as the `/hub/stats` Operation returns them.

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::engine::io::{Backend, Counters};
use crate::engine::mailboxes::{Mailboxes, NodeInput, ShardInput};
use crate::engine::meter::Histogram;
pub use crate::engine::readings::{R2rStats, ShardStats};
use crate::engine::websocket;
use crate::hub::{DirectorySizes, Input};
use crate::ledger::{Drops, Ledger};
use crate::time::Time;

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
    /// `None` while WebSocket is off.
    pub websocket: Option<websocket::Counters>,
    /// Of datagrams, by UDP and by WebSocket.
    pub bytes_received: u64,
    pub bytes_sent: u64,
    /// From a shard taking a message in, to the kernel having it for a subscriber.
    pub time_in_hub: Histogram,
    #[serde(flatten)]
    pub sizes: DirectorySizes,
    pub shards: Vec<ShardStats>,
    /// `None` while R2R is off.
    pub r2r: Option<R2rStats>,
    /// `None` for a hub on its own.
    pub fleet: Option<super::federation::Stats>,
    /// Its URL. `None` while HTTP is off.
    pub status_page: Option<String>,
    /// Why the state directory cannot be written, while it cannot.
    #[serde(default)]
    pub storage_problem: Option<String>,
    #[serde(default)]
    pub store: crate::store::listing::Status,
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

/// All but `fleet` and `status_page`.
pub(super) async fn gather(mailboxes: &Mailboxes, io: Backend, started: Time) -> Stats {
    let readings = mailboxes.ask_shards(ShardInput::Read).await;
    let (drops, sizes) = mailboxes.ask_control(Input::Counts).await.unwrap_or_default();
    let mut r2r = mailboxes.ask_r2r(NodeInput::Read).await;
    let mut ledger = Ledger { drops, ..Ledger::default() };
    let (mut time_in_hub, mut client_drops) = (Histogram::default(), Drops::default());
    for shard in &readings {
        ledger += &shard.ledger;
        time_in_hub += &shard.time_in_hub;
        client_drops += &shard.client_drops;
        r2r.iter_mut().for_each(|stats| stats.add(&shard.r2r));
    }
    let slow_path_warnings = readings.iter().map(|shard| shard.slow_path_warnings).sum();
    let shards = Vec::from_iter(readings.into_iter().map(|shard| shard.stats));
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
        sockets: shards.iter().fold(Counters::default(), |sum, shard| sum + shard.sockets),
        websocket: shards.iter().filter_map(|shard| shard.websocket).reduce(std::ops::Add::add),
        bytes_received: shards.iter().map(|shard| shard.bytes_received).sum(),
        bytes_sent: shards.iter().map(|shard| shard.bytes_sent).sum(),
        time_in_hub,
        sizes,
        shards,
        r2r,
        fleet: None,
        status_page: None,
        storage_problem: mailboxes.state_writer.problem(),
        store: mailboxes.store.status(),
    }
}

fn resident_bytes() -> Option<u64> {
    let pages: u64 =
        std::fs::read_to_string("/proc/self/statm").ok()?.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size() as u64)
}
