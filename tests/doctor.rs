//! `flowhub doctor` on the real host, whatever state that is in.

use flowhub_test_support::process::{Process, flowhub, isolated};
use serde_json::Value;

#[test]
fn it_reports_live_values_needs_no_hub_and_creates_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let state = directory.path().join("state");
    let run = |args: &[&str]| Process::start(flowhub(&state, args)).finish();
    assert!(run(&["doctor"]).success().contains("Nothing was changed"));
    let findings: Vec<Value> = serde_json::from_str(&run(&["doctor", "--json"]).success()).unwrap();
    let buffer = findings.iter().find(|finding| finding["check"] == "net.core.rmem_max").unwrap();
    match std::fs::read_to_string("/proc/sys/net/core/rmem_max") {
        Ok(live) => assert_eq!(buffer["found"], live.trim()),
        Err(_) => assert_eq!(buffer["status"], "unknown"),
    }
    run(&["doctor", "--interface", "../nothing"]).fails_with(&["no interface"]);
    run(&["doctor", "--cpus", "60000"]).fails_with(&["no CPU 60000"]);
    assert!(!state.exists());
}

#[test]
fn it_sees_its_own_limits_and_strict_fails_only_on_a_warning() {
    let directory = tempfile::tempdir().unwrap();
    let mut command = isolated("sh", directory.path());
    command.args([
        "-c",
        r#"ulimit -S -l 32; exec "$0" doctor --strict"#,
        env!("CARGO_BIN_EXE_flowhub"),
    ]);
    let outcome = Process::start(command).finish();
    let report = String::from_utf8_lossy(&outcome.stdout);
    let line = report.lines().find(|line| line.contains("locked memory  ")).unwrap();
    assert!(line.starts_with("note") && line.ends_with("32 KiB"), "{report}");
    assert_eq!(outcome.status.code(), Some(report.contains("WARN").into()));
}
