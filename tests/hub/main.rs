//! The hub on real sockets, reached through the threaded library and the real binary.
#![cfg(feature = "hub")]

mod allocations;
mod bad_datagrams;
mod bad_link;
mod by_the_page;
mod commands;
mod examples;
mod failures;
mod library;
mod page;
mod properties;
mod refusals;
mod start_up;
mod wakers;

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use flowhub::engine::io::{Backend, choose_backend};
use flowhub::server::stats::Stats;
use flowhub::{Client, Credential, Drive, Qos, Subscriber};
use flowhub_test_support::process::{self, HubProcess, PATIENCE};

/// Runs `test` at once on hubs with each back end, each address family, and both one shard and
/// more than there are cores. A failure's thread is named after its hub.
fn on_each_hub(test: impl Fn(HubProcess) + Sync) {
    let cores = std::thread::available_parallelism().unwrap().get();
    let many = (cores + 1).clamp(3, flowhub::hub::MAX_SHARDS);
    let ipv6 = if has_ipv6() { "[::1]:0" } else { "127.0.0.1:0" };
    let hubs = [
        (fast_backend(), 1, "127.0.0.1:0"),
        (fast_backend(), many, ipv6),
        ("portable", 1, ipv6),
        ("portable", many, "127.0.0.1:0"),
    ];
    std::thread::scope(|scope| {
        for (io, shards, listen) in hubs {
            let (test, shards) = (&test, shards.to_string());
            std::thread::Builder::new()
                .name(format!("{io}, {shards} shards, {listen}"))
                .spawn_scoped(scope, move || {
                    test(HubProcess::start_on(listen, &["--io", io, "--shards", &shards]))
                })
                .unwrap();
        }
    });
}

/// Containers often have neither. The other tests then do without, and only this one says so.
#[test]
#[ignore = "needs io_uring and IPv6"]
fn both_back_ends_and_both_address_families_are_tested() {
    choose_backend(Backend::Uring).unwrap();
    assert!(has_ipv6(), "there is no ::1");
}

fn fast_backend() -> &'static str {
    if choose_backend(Backend::Uring).is_ok() { "uring" } else { "portable" }
}

fn has_ipv6() -> bool {
    UdpSocket::bind("[::1]:0").is_ok()
}

/// For commands whose TTL and deadline outlast a loaded machine's stalls.
fn patient_command() -> Qos {
    Qos::command().ttl(Duration::from_secs(5)).deadline(Duration::from_secs(5))
}

fn via(credential: Credential, address: SocketAddr) -> Credential {
    Credential { hubs: vec![address.to_string()], ..credential }
}

fn read_stats(client: &Client) -> Stats {
    let json = client.call("/hub/stats", serde_json::Value::Null, PATIENCE).unwrap();
    serde_json::from_value(json).unwrap()
}

#[track_caller]
fn next_text(subscriber: &Subscriber) -> String {
    String::from_utf8(subscriber.recv_timeout(PATIENCE).unwrap().payload.into()).unwrap()
}

#[track_caller]
fn wait_for_command(commands: &flowhub::CommandReceiver) -> flowhub::Message {
    process::eventually("a command", || match commands.recv() {
        Drive::Command(command) => Some(command),
        Drive::Stop(_) => None,
    })
}
