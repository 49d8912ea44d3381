//! The hub's log.

use std::io::Write;

use flowhub::{Qos, Role};
use flowhub_test_support::process::{Process, Signal, connect, eventually, flowhub};
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::process::{Pid, kill_process};
use serde_json::Value;

#[test]
fn json_lines_say_who_came_and_who_was_refused_and_a_flood_is_counted() {
    let directory = tempfile::tempdir().unwrap();
    let args = ["serve", "--listen", "127.0.0.1:0", "--log-format", "json"];
    let mut hub = Process::start(flowhub(directory.path(), &args));
    hub.wait_for_stderr("listening on");
    let state = flowhub::registry::StateDir::open(directory.path()).unwrap();
    let robot = connect(&state.enroll("amr-1", Role::Robot).unwrap());
    for _ in 0..300 {
        assert!(robot.publisher("/amr-2/\"},{\u{202e}", Qos::telemetry()).is_err());
    }
    let revoked = state.enroll("amr-9", Role::Robot).unwrap();
    state.revoke("amr-9").unwrap();
    let _refused = flowhub::Client::start(&revoked).unwrap();
    eventually("the refusal", || hub.stderr().contains("amr-9").then_some(()));
    robot.close().unwrap();
    hub.signal(Signal::TERM);

    let log = hub.finish().stderr;
    let lines: Vec<Value> = log.lines().map(|line| line.parse().expect(line)).collect();
    let saying =
        |message: &'static str| lines.iter().filter(move |line| line["message"] == message);
    assert!(lines.iter().all(|line| line["time"].is_string() && line["level"].is_string()));
    assert!(saying("connected").any(|line| line["name"] == "amr-1"), "{log}");
    assert!(saying("disconnected").any(|line| line["name"] == "amr-1"), "{log}");
    let mut refusals = saying("refused a connection");
    assert!(refusals.any(|line| line["why"].as_str().unwrap().contains("revoked")), "{log}");
    let events = saying("refused a flow").map(|line| 1 + line["suppressed"].as_u64().unwrap_or(0));
    assert_eq!(events.clone().sum::<u64>(), 300, "{log}");
    assert!(events.count() < 100 && !log.contains('\u{202e}'), "{log}");
}

#[test]
fn a_stderr_that_takes_nothing_holds_up_neither_clients_nor_the_exit() {
    let (_unread, mut full) = std::io::pipe().unwrap();
    fcntl_setfl(&full, OFlags::NONBLOCK).unwrap();
    while full.write(&[b'x'; 4096]).is_ok() {}
    fcntl_setfl(&full, OFlags::empty()).unwrap();
    let directory = tempfile::tempdir().unwrap();
    let args = ["serve", "--listen", "127.0.0.1:0", "--log-level", "debug"];
    let mut hub = flowhub(directory.path(), &args).stderr(full).spawn().unwrap();
    let ping = Process::start(flowhub(directory.path(), &["ping"])).finish();
    kill_process(Pid::from_child(&hub), Signal::TERM).unwrap();
    assert!(eventually("the hub's exit", || hub.try_wait().unwrap()).success());
    ping.success();
}

#[test]
fn the_level_leaves_out_lesser_lines() {
    let directory = tempfile::tempdir().unwrap();
    let args = ["serve", "--listen", "127.0.0.1:0", "--log-level", "error"];
    let mut hub = Process::start(flowhub(directory.path(), &args));
    Process::start(flowhub(directory.path(), &["ping"])).finish().success();
    hub.signal(Signal::TERM);
    assert_eq!(hub.finish().stderr, "");
}
