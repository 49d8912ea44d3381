//! `flowhub stats`

use std::time::Duration;

use serde_json::Value;

use super::connect::{Patience, connect};
use super::{Globals, terminal};
use crate::engine::stats::{OPERATION, Stats};

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    patience: Patience,
}

pub fn run(globals: &Globals, args: Args) -> anyhow::Result<()> {
    let json =
        connect(globals, &args.patience)?.call(OPERATION, Value::Null, Duration::from_secs(5))?;
    if args.json {
        return Ok(terminal::print_json(&json)?);
    }
    Ok(lines(&serde_json::from_value(json)?).iter().try_for_each(terminal::print)?)
}

fn lines(stats: &Stats) -> Vec<String> {
    let Stats { ledger, sockets, sizes, .. } = stats;
    let uptime = humantime::format_duration(Duration::from_secs(stats.uptime_seconds as u64));
    let mut lines = vec![
        format!(
            "flowhub {} on {}, up {uptime}, {} MB",
            stats.version,
            stats.io,
            stats.resident_bytes / 1_000_000
        ),
        format!(
            "{} connections, {} flows, {} subscriptions",
            sizes.connections, sizes.flows, sizes.subscriptions
        ),
    ];
    let mut section = |title: &str, rows: Vec<(&str, u64, &str)>| {
        lines.extend([String::new(), title.into()]);
        lines.extend(rows.iter().map(|(name, count, note)| {
            format!("  {name:<20}{count:>14}  {note}").trim_end().into()
        }));
    };
    let drops = |whole: bool| {
        let reasons = ledger.drops.iter().filter(move |(reason, _)| reason.ends_message() == whole);
        reasons.map(|(reason, count)| (reason.name(), count, reason.meaning()))
    };
    section(
        "Messages in",
        vec![
            ("received", ledger.received, "from publishers, with those lost on the way"),
            ("published", ledger.published, "by the hub itself"),
            ("copied", ledger.copied, "for further subscribers"),
        ],
    );
    let out =
        [("sent", ledger.sent, "to subscribers"), ("queued", stats.queued, "waiting in the hub")];
    section("Messages out", out.into_iter().chain(drops(true)).collect());
    let datagrams = [
        ("received", sockets.datagrams_received, ""),
        ("sent", sockets.datagrams_sent, ""),
        ("kernel_drops", sockets.kernel_drops, "the socket's buffer was full"),
        ("send_failures", sockets.send_failures, "the kernel refused to send"),
    ];
    section("Datagrams and frames", datagrams.into_iter().chain(drops(false)).collect());
    if let Some(r2r) = &stats.r2r {
        let totals = [
            ("registered", r2r.census.registered as u64, "units"),
            ("online", r2r.census.online as u64, "units"),
            ("delivered", r2r.delivered, "messages from units"),
            ("alarms", r2r.census.alarms, ""),
        ];
        let drops = r2r.drops.iter().filter(|(_, count)| **count > 0);
        let drops = drops.map(|(reason, &count)| (reason.as_str(), count, "dropped"));
        let title = format!("R2R node {}", r2r.census.node_id);
        section(&title, totals.into_iter().chain(drops).collect());
    }

    lines.extend([
        String::new(),
        "Shard  CPU  Connections        Received            Sent  CPU time".into(),
    ]);
    lines.extend(stats.shards.iter().enumerate().map(|(index, shard)| {
        let (connections, seconds) = (shard.sizes.connections, shard.cpu_ns as f64 / 1e9);
        format!(
            "{index:>5}{:>5}{connections:>13}{:>16}{:>16}{seconds:>8.2} s",
            shard.cpu, shard.received, shard.sent
        )
    }));
    lines
}
