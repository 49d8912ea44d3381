//! The series that every hub has.

use super::exposition::{Exposition, Family};
use crate::engine::websocket;
use crate::hub::{PeerState, PeerStatus};
use crate::ledger::{DropReason, Drops};
use crate::server::federation;
use crate::server::stats::{R2rStats, ShardStats, Stats};

pub fn describe(stats: &Stats, out: &mut Exposition) {
    process(stats, out);
    traffic(stats, out);
    drops(stats, out);
    tables(stats, out);
    shards(&stats.shards, out);
    if let Some(counters) = &stats.websocket {
        streams(counters, out);
    }
    if let Some(r2r) = &stats.r2r {
        node(r2r, out);
    }
    if let Some(federation) = &stats.fleet {
        backbone(federation, out);
    }
}

fn process(stats: &Stats, out: &mut Exposition) {
    out.gauge("flowhub_build_info", "The hub's version, and how it reaches the kernel.")
        .add(&[("version", &stats.version), ("io", &stats.io)], 1.0);
    out.gauge("flowhub_uptime_seconds", "Time since the hub started.").set(stats.uptime_seconds);
    out.counter("process_cpu_seconds_total", "User and system CPU time of all threads.")
        .set(stats.cpu_ns as f64 / 1e9);
    out.gauge("process_resident_memory_bytes", "Resident memory.").set(stats.resident_bytes as f64);
    out.gauge("flowhub_state_writable", "1 while the state directory can be written.")
        .set(f64::from(stats.storage_problem.is_none()));
    let store = &stats.store;
    let mut size = |name, help, value: u64| out.gauge(name, help).set(value as f64);
    size("flowhub_store_messages", "Stored messages.", store.messages);
    size("flowhub_store_bytes", "What they count for against the limit.", store.bytes);
    size("flowhub_store_max_bytes", "The size at which the oldest are deleted.", store.max_bytes);
    size("flowhub_store_spooled_bytes", "What JetStream has yet to take.", store.spooled_bytes);
    size("flowhub_store_subscriptions", "Named subscriptions.", store.subscriptions as u64);
    let help = "Named subscriptions that retention is about to overtake.";
    size("flowhub_store_subscriptions_behind", help, store.subscriptions_behind as u64);
    let help = "1 while stored messages are written and passed on.";
    size("flowhub_store_up", help, store.problem.is_none().into());
}

fn traffic(stats: &Stats, out: &mut Exposition) {
    let Stats { ledger, sockets, .. } = stats;
    let mut count = |name, help, value: u64| out.counter(name, help).set(value as f64);
    let help = "Messages from publishers, with those lost on the way.";
    count("flowhub_messages_received_total", help, ledger.received);
    count("flowhub_messages_published_total", "Messages of the hub's own.", ledger.published);
    count("flowhub_messages_copied_total", "Copies for further subscribers.", ledger.copied);
    count("flowhub_messages_sent_total", "Messages to subscribers, less resends.", ledger.sent);
    count("flowhub_datagrams_received_total", "UDP datagrams in.", sockets.datagrams_received);
    count("flowhub_datagrams_sent_total", "UDP datagrams out.", sockets.datagrams_sent);
    let help = "Bytes of datagrams in, by UDP and WebSocket.";
    count("flowhub_received_bytes_total", help, stats.bytes_received);
    count("flowhub_sent_bytes_total", "Bytes of datagrams out.", stats.bytes_sent);
    out.gauge("flowhub_messages_queued", "Messages waiting in the hub.").set(stats.queued as f64);
    let help = "From a shard taking a message in, to the kernel having it for a subscriber.";
    out.histogram("flowhub_time_in_hub_seconds", help, stats.time_in_hub);
}

fn drops(stats: &Stats, out: &mut Exposition) {
    let add = |family: &mut Family, drops: &Drops, whole: bool| {
        for reason in DropReason::ALL.iter().filter(|reason| reason.ends_message() == whole) {
            family.add(&[("reason", reason)], drops.get(*reason) as f64);
        }
    };
    let help = "Messages that were not sent on.";
    add(&mut out.counter("flowhub_messages_dropped_total", help), &stats.ledger.drops, true);
    let help = "Messages that clients say they dropped, before sending or after receiving them.";
    add(&mut out.counter("flowhub_client_messages_dropped_total", help), &stats.client_drops, true);
    let help = "Warnings that a path is too slow for the TTL of its commands.";
    out.counter("flowhub_slow_path_warnings_total", help).set(stats.slow_path_warnings as f64);
    let help = "Datagrams and frames thrown away. A message that this cost is counted as well.";
    let mut packets = out.counter("flowhub_packets_dropped_total", help);
    add(&mut packets, &stats.ledger.drops, false);
    for (reason, _, count) in stats.kernel_drops() {
        packets.add(&[("reason", &reason)], count as f64);
    }
}

fn tables(Stats { sizes, .. }: &Stats, out: &mut Exposition) {
    let mut size = |name, help, value: usize| out.gauge(name, help).set(value as f64);
    size("flowhub_connections", "Established connections.", sizes.connections);
    size("flowhub_identities", "Names that have a connection.", sizes.identities);
    size("flowhub_flows", "Open flows.", sizes.flows);
    size("flowhub_retained_values", "Latched values whose publishers have gone.", sizes.retained);
    size("flowhub_subscriptions", "Subscriptions, by name or pattern.", sizes.subscriptions);
    size("flowhub_deliveries", "Pairs of a flow and a subscription to it.", sizes.deliveries);
    size("flowhub_services", "Operations that clients serve.", sizes.services);
    size("flowhub_open_calls", "Calls that await their outcome.", sizes.calls);
}

fn shards(shards: &[ShardStats], out: &mut Exposition) {
    let each = |mut family: Family, value: fn(&ShardStats) -> f64| {
        for (index, shard) in shards.iter().enumerate() {
            family.add(&[("shard", &index)], value(shard));
        }
    };
    let help = "Time spent working. Its rate is the shard's load, where 1 is all of its CPU.";
    each(out.counter("flowhub_shard_busy_seconds_total", help), |shard| shard.busy_ns as f64 / 1e9);
    let received =
        out.counter("flowhub_shard_messages_received_total", "Messages from publishers.");
    each(received, |shard| shard.received as f64);
    let sent = out.counter("flowhub_shard_messages_sent_total", "Messages to subscribers.");
    each(sent, |shard| shard.sent as f64);
    let wake_ups = out.counter("flowhub_shard_wake_ups_total", "Waits that were allowed to sleep.");
    each(wake_ups, |shard| shard.sockets.wake_ups as f64);
    let help = "Times that every receive buffer was in use, and datagrams waited in the socket.";
    let exhaustions = out.counter("flowhub_shard_buffer_exhaustions_total", help);
    each(exhaustions, |shard| shard.sockets.buffer_exhaustions as f64);
    let connections = out.gauge("flowhub_shard_connections", "Connections on the shard.");
    each(connections, |shard| shard.sizes.connections as f64);
    let depth =
        out.gauge("flowhub_shard_ring_depth", "Batches that other shards have yet to take.");
    each(depth, |shard| shard.ring_depth as f64);
    let backlog = out.gauge("flowhub_shard_ring_backlog_bytes", "Data waiting for room in a ring.");
    each(backlog, |shard| shard.ring_backlog_bytes as f64);
    let partial = out.gauge("flowhub_shard_reassembly_bytes", "Incomplete or out-of-order data.");
    each(partial, |shard| shard.sizes.reassembly_bytes as f64);
}

fn streams(counters: &websocket::Counters, out: &mut Exposition) {
    out.gauge("flowhub_websocket_streams", "Open WebSocket connections.").set(counters.open as f64);
    let mut count = |name, help, value: u64| out.counter(name, help).set(value as f64);
    let (received, sent) = (counters.datagrams_received, counters.datagrams_sent);
    count("flowhub_websocket_datagrams_received_total", "Datagrams in.", received);
    count("flowhub_websocket_datagrams_sent_total", "Datagrams out.", sent);
    let help = "Datagrams out whose stream was closed or full.";
    count("flowhub_websocket_dropped_packets_total", help, counters.dropped_packets);
    let mut closed = out.counter("flowhub_websocket_closed_total", "Streams that the hub closed.");
    for (reason, count) in counters.closed.by_reason() {
        closed.add(&[("reason", &reason)], count as f64);
    }
}

fn node(stats: &R2rStats, out: &mut Exposition) {
    let census = &stats.census;
    let mut size = |name, help, value: usize| out.gauge(name, help).set(value as f64);
    size("flowhub_r2r_units_registered", "R2R units that have an ID.", census.registered);
    size("flowhub_r2r_units_online", "R2R units that are logged in.", census.online);
    size("flowhub_r2r_tcp_connections", "TCP connections to the R2R node.", census.tcp_connections);
    let mut count = |name, help, value: u64| out.counter(name, help).set(value as f64);
    count("flowhub_r2r_datagrams_received_total", "R2R datagrams in.", stats.datagrams_received);
    count("flowhub_r2r_messages_delivered_total", "R2R messages handed on.", stats.delivered);
    count("flowhub_r2r_alarms_total", "Alarms raised.", census.alarms);
    let help = "R2R messages that went no further.";
    let mut dropped = out.counter("flowhub_r2r_dropped_total", help);
    for (reason, &count) in &stats.drops {
        dropped.add(&[("reason", reason)], count as f64);
    }
}

fn backbone(stats: &federation::Stats, out: &mut Exposition) {
    let state = &stats.state;
    let is_up = state.backbone == federation::Backbone::Connected;
    let mut flag = |name, help, value: bool| out.gauge(name, help).set(f64::from(value));
    flag("flowhub_backbone_up", "1 while the hub is on NATS and has its node id.", is_up);
    let is_sharing = is_up && state.bucket_problem.is_none() && state.differing_hubs.is_empty();
    flag("flowhub_backbone_sharing", "1 while identities and holds are shared.", is_sharing);
    let mut count = |name, help, value: u64| out.counter(name, help).set(value as f64);
    count("flowhub_backbone_received_bytes_total", "Bytes from other hubs.", state.received_bytes);
    count("flowhub_backbone_sent_bytes_total", "Bytes to other hubs.", state.sent_bytes);
    let help = "Packets that found NATS down or a queue full.";
    count("flowhub_backbone_dropped_packets_total", help, stats.dropped_packets);
    count("flowhub_backbone_errors_total", "Errors that NATS has reported.", stats.nats_errors);
    let queued = out.gauge("flowhub_backbone_queued_packets", "Packets waiting for NATS.");
    queued.set(stats.queued_packets as f64);
    let mut each = |name, help, value: fn(&PeerStatus) -> usize| {
        let mut family = out.gauge(name, help);
        for peer in &stats.peers {
            family.add(&[("node", &peer.node_id)], value(peer) as f64);
        }
    };
    let help = "1 while another hub is heard and answers in time.";
    each("flowhub_peer_linked", help, |peer| (peer.state == PeerState::Linked).into());
    each("flowhub_peer_flows_in", "Flows that come from another hub.", |peer| peer.flows_in);
    each("flowhub_peer_flows_out", "Flows that go to another hub.", |peer| peer.flows_out);
}
