//! What `serve` makes of the machine, and the one-line errors when it or a client cannot start.

use std::net::{SocketAddr, UdpSocket};
use std::path::Path;

use flowhub_test_support::no_uring::without_uring;
use flowhub_test_support::process::{HubProcess, Outcome, Process, Signal, flowhub};
use flowhub_test_support::relay::{Faults, Relay};

use crate::{fast_backend, has_ipv6};

fn run(state_dir: &Path, args: &[&str]) -> Outcome {
    Process::start(flowhub(state_dir, args)).finish()
}

#[test]
fn a_busy_port_is_one_line() {
    let hub = HubProcess::start(&["--shards", "2"]);
    let (directory, address) = (tempfile::tempdir().unwrap(), hub.address.to_string());
    run(directory.path(), &["serve", "--listen", &address, "--shards", "2"]).fails_with(&[
        &address,
        "in use",
        "choose another",
    ]);
    hub.run(&["serve", "--listen", "127.0.0.1:0"]).fails_with(&["another hub is running"]);
    hub.run(&["ping"]).success();
}

#[test]
fn a_killed_hub_can_be_started_again_at_once() {
    let mut hub = HubProcess::start(&["--io", fast_backend(), "--shards", "2"]);
    for _ in 0..10 {
        hub.process.signal(Signal::KILL);
        hub.restart();
    }
    hub.run(&["ping"]).success();
}

#[test]
fn an_unusable_state_directory_is_one_line() {
    let serve = ["serve", "--listen", "127.0.0.1:0"];
    let file = tempfile::NamedTempFile::new().unwrap();
    run(file.path(), &serve).fails_with(&["not a directory", "--state-dir"]);
}

#[test]
fn an_absent_hub_is_one_line() {
    let directory = tempfile::tempdir().unwrap();
    run(directory.path(), &["ping", "--wait", "0s"])
        .fails_with(&["no credential", "flowhub serve"]);
    flowhub::registry::StateDir::open(directory.path()).unwrap();
    let deaf = UdpSocket::bind("127.0.0.1:0").unwrap();
    let address = deaf.local_addr().unwrap().to_string();
    for command in [&["ping"][..], &["stats"], &["pub", "a", "b"], &["sub", "a"], &["call", "a"]] {
        run(directory.path(), &[command, &["--hub", &address, "--wait", "200ms"]].concat())
            .fails_with(&["no hub answers", &address, "flowhub serve"]);
    }
}

#[test]
fn f23_without_io_uring_the_hub_falls_back_or_gives_the_remedy() {
    for (errno, remedy) in [
        (libc::EPERM, "seccomp"),
        (libc::ENOSYS, "kernel built with it"),
        (libc::ENOMEM, "ulimit -l"),
    ] {
        let hub = without_uring(errno, || HubProcess::start(&["--shards", "2"]));
        let log = hub.process.stderr();
        let lines: Vec<_> = log.lines().filter(|line| line.contains("io_uring")).collect();
        assert!(matches!(lines[..], [line] if line.contains(remedy)), "{log}");
        assert_eq!(hub.stats()["io"], "portable");

        let directory = tempfile::tempdir().unwrap();
        let insist = ["serve", "--listen", "127.0.0.1:0", "--io", "uring"];
        without_uring(errno, || run(directory.path(), &insist)).fails_with(&[
            "io_uring is unavailable",
            remedy,
            "--io portable",
        ]);
    }
}

#[test]
fn f24_a_hub_on_a_wildcard_replies_from_the_address_that_was_called() {
    let wildcards = ["0.0.0.0:0"].into_iter().chain(has_ipv6().then_some("[::]:0"));
    for listen in wildcards {
        for io in [fast_backend(), "portable"] {
            let hub = HubProcess::start_on(listen, &["--io", io, "--shards", "3"]);
            // The relays hear no other address, and the kernel's own choice would be 127.0.0.1.
            let relays = [2, 3].map(|host| {
                let called = SocketAddr::from(([127, 0, 0, host], hub.address.port()));
                Relay::start(called, Faults::NONE, 0)
            });
            let [first, second] = relays.each_ref().map(|relay| relay.address.to_string());
            let mut subscriber = hub.subscribe(&["log", "--count", "1", "--hub", &first]);
            hub.run(&["pub", "log", "heard", "--hub", &second]).success();
            assert_eq!(subscriber.finish().success(), "heard\n", "{io} on {listen}");
        }
    }
}
