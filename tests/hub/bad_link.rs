//! `flowhub pub` and `flowhub sub`, each behind a relay that loses, duplicates and reorders.

use std::time::Duration;

use flowhub_test_support::process::{HubProcess, PATIENCE, Signal, connect};
use flowhub_test_support::relay::{Faults, Relay};

use crate::fast_backend;

fn carry(io: &str, publish: &[&str], input: &[u8], subscribe: &[&str]) -> Vec<u8> {
    let hub = HubProcess::start(&["--io", io, "--shards", "2"]);
    let relays = [1, 2].map(|seed| Relay::start(hub.address, Faults::BAD_RADIO, seed));
    let [up, down] = relays.each_ref().map(|relay| relay.address.to_string());
    let mut subscriber = hub.subscribe(&[&["/amr-7/data", "--hub", &down], subscribe].concat());
    let mut publisher = hub.spawn(&[&["pub", "/amr-7/data", "--hub", &up], publish].concat());
    publisher.write(input);
    publisher.finish().success();
    let received = subscriber.finish();
    received.success();
    assert!(!received.stderr.contains("gap"), "{}", received.stderr);
    for traffic in [relays[0].to_hub(), relays[1].to_client()] {
        assert!(traffic.lost > 0 && traffic.duplicated > 0 && traffic.reordered > 0);
        assert!(traffic.largest_bytes <= flowhub::net::MAX_DATAGRAM_BYTES);
    }
    received.stdout
}

fn ten_thousand_lines(io: &str) {
    let lines: String =
        (0..10_000).map(|line| format!("{line} {}\n", "x".repeat(line % 50))).collect();
    assert!(carry(io, &[], lines.as_bytes(), &["--count", "10000"]) == lines.as_bytes());
}

fn four_mebibyte_file(io: &str) {
    let mut content = vec![0; 4 << 20];
    fastrand::Rng::with_seed(4).fill(&mut content);
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, &content).unwrap();
    let publish = ["--file", file.path().to_str().unwrap()];
    assert!(carry(io, &publish, &[], &["--count", "1", "--raw"]) == content);
}

#[test]
fn ten_thousand_lines_arrive_unchanged() {
    [fast_backend(), "portable"].into_iter().for_each(ten_thousand_lines);
}

#[test]
fn a_four_mebibyte_file_arrives_unchanged() {
    std::thread::scope(|scope| {
        for io in [fast_backend(), "portable"] {
            scope.spawn(|| four_mebibyte_file(io));
        }
    });
}

#[test]
fn pub_exits_zero_only_once_the_hub_has_everything() {
    let mut hub = HubProcess::start(&[]);
    let subscriber = connect(&hub.operator()).subscribe("log").unwrap();
    let relay = Relay::start(hub.address, Faults::NONE, 0);
    let publish_into_blackout = |hub: &HubProcess| {
        let mut publisher = hub.spawn(&["pub", "log", "--hub", &relay.address.to_string()]);
        publisher.write("first\n");
        assert_eq!(crate::next_text(&subscriber), "first");
        relay.set_faults(Faults::BLACKOUT);
        publisher.write("second\n");
        publisher.close_stdin();
        std::thread::sleep(Duration::from_millis(500));
        assert!(publisher.is_running());
        publisher
    };
    let mut publisher = publish_into_blackout(&hub);
    relay.set_faults(Faults::NONE);
    publisher.finish().success();
    assert_eq!(crate::next_text(&subscriber), "second");

    // It sends the message again to a new hub, which keeps it until the subscriber is back.
    let mut publisher = publish_into_blackout(&hub);
    hub.process.signal(Signal::KILL);
    hub.restart();
    relay.set_faults(Faults::NONE);
    publisher.finish().success();
    let message = subscriber.recv_timeout(PATIENCE).unwrap();
    assert_eq!((&message.payload[..], message.gaps), (&b"second"[..], vec![]));
}

#[test]
fn pub_can_wait_until_its_subscribers_have_taken_everything() {
    let hub = HubProcess::start(&[]);
    let relay = Relay::start(hub.address, Faults::NONE, 0);
    let address = relay.address.to_string();
    let mut subscriber = hub.subscribe(&["goal", "--count", "1", "--hub", &address]);
    relay.set_faults(Faults::BLACKOUT);
    let mut publisher = hub.spawn(&["pub", "goal", "dock", "--delivered"]);
    publisher.wait_for_stderr("a subscriber is away");
    assert!(publisher.is_running());
    relay.set_faults(Faults::NONE);
    publisher.finish().success();
    assert_eq!(subscriber.finish().success(), "dock\n");

    let outcome = hub.spawn(&["pub", "goal", "dock", "--delivered"]).finish();
    assert_eq!(outcome.status.code(), Some(1));
    assert!(outcome.stderr.contains("no subscriber was there"), "{}", outcome.stderr);
}

#[test]
fn pub_says_how_many_messages_never_left() {
    let hub = HubProcess::start(&[]);
    for (name, flags, code) in [("a", &[][..], 1), ("b", &["--best-effort"], 0)] {
        let relay = Relay::start(hub.address, Faults::NONE, 0);
        let address = relay.address.to_string();
        let args = [&["pub", name, "--ttl", "50ms", "--hub", &address], flags].concat();
        let subscriber = hub.subscribe(&[name]);
        let mut publisher = hub.spawn(&args);
        publisher.write("first\n");
        subscriber.wait_for_stdout("first");
        relay.set_faults(Faults::BLACKOUT);
        // More than the congestion window lets go.
        publisher.write(format!("{}\n", "x".repeat(1000)).repeat(300));
        std::thread::sleep(Duration::from_millis(300));
        relay.set_faults(Faults::NONE);
        let outcome = publisher.finish();
        assert_eq!(outcome.status.code(), Some(code), "{}", outcome.stderr);
        assert!(outcome.stderr.contains("of 301 messages were not sent"), "{}", outcome.stderr);
    }
}
