//! `flowhub stats`

use std::time::Duration;

use serde_json::Value;

use super::connect::{HubWait, connect};
use super::{Globals, table, terminal};
use crate::hub::PeerStatus;
use crate::hub::operations::Operation;
use crate::server::stats::Stats;

/// The fields that count up from the hub's start, with all that lies under them.
const TOTALS: [&str; 24] = [
    "alarms",
    "busy_ns",
    "bytes_received",
    "bytes_sent",
    "client_drops",
    "closed",
    "copied",
    "cpu_ns",
    "datagrams_received",
    "datagrams_sent",
    "delivered",
    "dropped_packets",
    "drops",
    "nats_errors",
    "published",
    "received",
    "received_bytes",
    "received_packets",
    "sent",
    "sent_bytes",
    "sent_packets",
    "slow_path_warnings",
    "sockets",
    "time_in_hub",
];

#[derive(clap::Args)]
pub struct Args {
    /// Count only what happens in this time from now, not all since the hub started
    #[arg(long, value_name = "D", value_parser = crate::units::parse_duration)]
    window: Option<Duration>,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    hub_wait: HubWait,
}

pub fn run(globals: &Globals, args: Args) -> anyhow::Result<()> {
    let client = connect(globals, &args.hub_wait)?;
    let read = || client.call(Operation::Stats.name(), Value::Null, Duration::from_secs(5));
    let mut json = read()?;
    if let Some(window) = args.window {
        std::thread::sleep(window);
        let earlier = std::mem::replace(&mut json, read()?);
        json["window_seconds"] = json["uptime_seconds"].clone();
        subtract(&mut json["window_seconds"], &earlier["uptime_seconds"], true);
        let is_same_run = json["window_seconds"].as_f64() >= Some(window.as_secs_f64());
        anyhow::ensure!(is_same_run, "the hub restarted during the window; try again");
        subtract(&mut json, &earlier, false);
    }
    _ = client.close();
    if args.json {
        return Ok(terminal::print_json(&json)?);
    }
    let window = json["window_seconds"].as_f64();
    let stats = serde_json::from_value(json)?;
    lines(&stats, window).iter().try_for_each(terminal::print)?;
    Ok(print_shards(&stats, window.unwrap_or(stats.uptime_seconds))?)
}

/// Leaves in each of the [`TOTALS`] what it has gained since `earlier`.
fn subtract(now: &mut Value, earlier: &Value, is_total: bool) {
    match now {
        Value::Object(fields) => fields.iter_mut().for_each(|(name, field)| {
            subtract(field, &earlier[name], is_total || TOTALS.contains(&name.as_str()));
        }),
        Value::Array(items) => (items.iter_mut().enumerate())
            .for_each(|(index, item)| subtract(item, &earlier[index], is_total)),
        Value::Number(number) if is_total => {
            *now = match (number.as_u64(), earlier.as_u64()) {
                (Some(now), Some(earlier)) => now.saturating_sub(earlier).into(),
                _ => (number.as_f64().unwrap_or(0.0) - earlier.as_f64().unwrap_or(0.0)).into(),
            }
        }
        _ => {}
    }
}

fn lines(stats: &Stats, window_seconds: Option<f64>) -> Vec<String> {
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
    lines.extend(stats.websocket.map(|it| format!("{} WebSocket streams", it.open)));
    lines.extend(stats.status_page.iter().map(|url| format!("status page at {url}")));
    lines.extend(
        stats.storage_problem.iter().map(|it| format!("warning: changes cannot be saved: {it}")),
    );
    let store = &stats.store;
    lines.extend((store.flows + store.subscriptions > 0).then(|| {
        let [size, most] = [store.bytes, store.max_bytes].map(|bytes| table::bytes(bytes as f64));
        format!(
            "stored: messages {}, {size} of {most}, named subscriptions {}, of them behind {}",
            store.messages, store.subscriptions, store.subscriptions_behind
        )
    }));
    lines.extend(store.problem.iter().map(|it| format!("warning: stored messages wait: {it}")));
    lines.extend(window_seconds.map(|seconds| format!("counts are for {}", table::time(seconds))));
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
    if stats.client_drops.messages() > 0 {
        let drops = stats.client_drops.iter();
        let rows = drops.map(|(reason, count)| (reason.name(), count, reason.meaning()));
        section("Messages that clients dropped", rows.collect());
    }
    if stats.slow_path_warnings > 0 {
        let note = "commands kept expiring on the way; see `flowhub flows --class command`";
        section("Warnings", vec![("slow_path", stats.slow_path_warnings, note)]);
    }
    let bytes = [stats.bytes_received, stats.bytes_sent].map(|count| table::bytes(count as f64));
    let datagrams = [
        ("received", sockets.datagrams_received, &*bytes[0]),
        ("sent", sockets.datagrams_sent, &*bytes[1]),
    ];
    let kernel = stats.kernel_drops().map(|(reason, meaning, count)| (reason, count, meaning));
    let dropped: Vec<_> = kernel.into_iter().filter(|row| row.1 > 0).chain(drops(false)).collect();
    section("Datagrams and frames", [&datagrams[..], &dropped].concat());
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
    if let Some(fleet) = &stats.fleet {
        let state = &fleet.state;
        let bytes =
            [state.received_bytes, state.sent_bytes].map(|count| table::bytes(count as f64));
        let packets = vec![
            ("received", state.received_packets, &*bytes[0]),
            ("sent", state.sent_packets, &*bytes[1]),
            ("dropped", fleet.dropped_packets, "NATS was down, or a queue was full"),
        ];
        section(&format!("Backbone packets, as node {}", fleet.node_id), packets);
        for PeerStatus { node_id, state, robots, flows_in, flows_out } in &fleet.peers {
            let flows = format!("{flows_in} flows from it, {flows_out} to it");
            lines.push(format!("  hub {node_id} is {state}: {robots} robots, {flows}"));
        }
        lines.extend(fleet.problems.iter().map(|problem| format!("  warning: {problem}")));
    }
    let quantile = |share| Some(table::time(stats.time_in_hub.quantile_us(share)? / 1e6));
    if let [Some(median), Some(p99), Some(p999)] = [0.5, 0.99, 0.999].map(quantile) {
        let times = format!("Time in the hub: median {median}, p99 {p99}, p99.9 {p999}");
        lines.extend([String::new(), times]);
    }
    lines.push(String::new());
    lines
}

fn print_shards(stats: &Stats, seconds: f64) -> std::io::Result<()> {
    let headings = [">SHARD", ">CPU", ">CONNECTIONS", ">RECEIVED", ">SENT", ">LOAD", ">RING"];
    let rows = stats.shards.iter().enumerate().map(|(index, shard)| {
        [
            index.to_string(),
            shard.cpu.to_string(),
            shard.sizes.connections.to_string(),
            shard.received.to_string(),
            shard.sent.to_string(),
            format!("{:.1}%", shard.busy_ns as f64 / 1e7 / seconds),
            shard.ring_depth.to_string(),
        ]
    });
    table::print(headings, rows)
}
