//! `flowhub r2r`, and the R2R flags of `flowhub serve`.

use std::os::unix::fs::PermissionsExt;

use flowhub_test_support::process::{Outcome, Process, Signal, flowhub};
use flowhub_test_support::r2r::world::{noise, sha256};
use serde_json::{Value, json};

use super::Node;

const LIFTER: &str = "ACME000000000000000001";
const CARRIER: &str = "ACME000000000000000002";

impl Node {
    /// Starts `flowhub` in the state directory, with arguments that are separated by spaces.
    fn spawn(&self, line: &str) -> Process {
        let directory = self.hub.directory.path();
        let mut command = flowhub(directory, &line.split(' ').collect::<Vec<_>>());
        command.current_dir(directory);
        Process::start(command)
    }

    fn run(&self, line: &str) -> Outcome {
        self.spawn(line).finish()
    }

    #[track_caller]
    fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{line} --json")).success()).unwrap()
    }

    fn path(&self, name: &str) -> std::path::PathBuf {
        self.hub.directory.path().join(name)
    }

    /// Enrolls a unit and runs it.
    fn unit(&self, serial: &str, flags: &str) -> Process {
        self.run(&format!("r2r enroll {serial} --out {serial}")).success();
        let unit =
            self.spawn(&format!("r2r unit --secret {serial} --node {} {flags}", self.address));
        unit.wait_for_stdout("is logged in as");
        unit
    }
}

#[test]
fn an_operator_lists_finds_reads_writes_and_revokes_a_unit() {
    let node = Node::start(&[]);
    let mut unit = node.unit(LIFTER, "--functions Lift --tag 0x1001=idle");
    let listed = &node.json("r2r units")[0];
    assert_eq!(
        json!([listed["serial"], listed["id"], listed["online"]]),
        json!([LIFTER, 16385, true])
    );
    assert!(node.run("r2r units").success().contains("16385  online (udp)  write"));
    assert_eq!(node.json("r2r find lift"), json!([{ "id": 16385, "serial": LIFTER }]));
    assert_eq!(node.json("r2r find clean"), json!([]));

    let both = node.run("r2r get 16385 0x1001 0x0001").success();
    assert_eq!(both, format!("0x1001: idle\n0x0001: {LIFTER}\n"));
    node.run(&format!("r2r set {LIFTER} 0x1001 -1.5")).success();
    unit.wait_for_stdout("transfer from 16384: 0x1001: -1.5");
    assert_eq!(node.json("r2r get 16385 0x1001"), json!([{ "tag": "0x1001", "value": "-1.5" }]));
    std::fs::write(node.path("value"), noise(1, 256 << 10)).unwrap();
    node.run("r2r set 16385 0x2000 --file value").success();
    let read_back = node.run("r2r get 16385 0x2000 --raw");
    assert!(read_back.stdout == noise(1, 256 << 10), "{}", read_back.stderr);
    node.run("r2r delete 16385 0x1001").success();
    node.run("r2r get 16385 0x1001").fails_with(&["unit 16385", "0x1001"]);
    let some = node.run("r2r get 16385 0x1001 0x0001");
    assert_eq!(some.stdout, format!("0x0001: {LIFTER}\n").as_bytes());
    assert!(!some.status.success() && some.stderr.contains("16385 has no value for 0x1001"));
    node.run("r2r get 16385 1001").fails_with(&["0x1001"]);
    node.run("r2r get 99 0x1001").fails_with(&["no unit \"99\"", "flowhub r2r units"]);
    assert!(node.run("stats").success().contains("R2R node 1"));

    node.run(&format!("r2r revoke {LIFTER}")).success();
    node.wait_for_count("online", 0);
    assert_eq!(node.json("r2r units")[0]["revoked"], true);
    node.run("r2r get 16385 0x0001").fails_with(&["offline"]);
    unit.signal(Signal::TERM);
    unit.finish().success();
    let again = format!("r2r unit --secret {LIFTER} --node {}", node.address);
    node.run(&again).fails_with(&["permission denied", "flowhub r2r enroll"]);
}

#[test]
fn a_unit_runs_commands_within_its_permission_and_its_text_stays_text() {
    let node = Node::start(&[]);
    let mut lifter = node.unit(LIFTER, "--tcp --functions lift");
    let mut carrier = node.unit(CARRIER, "--commands --cipher aes-gcm");
    carrier
        .write("find lift\r\nsend 16385 0x1001 go up\nget 16385 0x1001\n\ndelete 16385 0x1001\n");
    carrier.write("alarm 0x2001 hot\x1b[2J\u{202e}\n");
    let Outcome { status, stdout, stderr } = carrier.finish();
    assert!(stdout.ends_with(b"[16385]\ndone\n0x1001: go up\ndone\n"));
    assert!(!status.success() && stderr.contains("line 5: permission denied"), "{stderr}");
    assert_eq!(node.json("r2r alarms 16386")[0]["serial"], CARRIER);
    assert_eq!(node.json("r2r alarms 16385"), json!([]));
    for text in [node.run("r2r alarms").success(), node.hub.process.stderr()] {
        assert!(text.contains("0x2001") && !text.contains(['\x1b', '\u{202e}']), "{text:?}");
    }

    node.run(&format!("r2r permit {CARRIER} --permission full")).success();
    assert_eq!(node.json("r2r units")[1]["permission"], "full");
    let mut carrier =
        node.spawn(&format!("r2r unit --secret {CARRIER} --node {} --commands", node.address));
    carrier.write("delete 16385 0x1001\n");
    carrier.finish().success();
    lifter.signal(Signal::INT);
    lifter.finish().success();
    node.wait_for_count("online", 0);
}

#[test]
fn a_roster_is_enrolled_whole_or_not_at_all_and_is_listed_with_the_hub_down() {
    let mut node = Node::start(&["--node-id", "7"]);
    let roster = format!("\u{feff}Serial;Functions\r\n{LIFTER};\"lift; carry\"\r\n{CARRIER};\r\n");
    std::fs::write(node.path("bad.csv"), format!("{roster}ACME3;clean\r\n")).unwrap();
    node.run("r2r enroll --csv bad.csv --out secrets").fails_with(&["bad.csv", "line 4", "ACME3"]);
    std::fs::write(node.path("units.csv"), roster).unwrap();
    node.run("r2r enroll units.csv --out secrets").fails_with(&["--csv"]);
    assert!(node.run("r2r enroll --csv units.csv --out secrets").success().contains("2 units"));
    assert_eq!(node.json("r2r units")[0]["functions"], json!(["carry", "lift"]));
    node.run("r2r enroll --csv units.csv --out again").fails_with(&[LIFTER, "already enrolled"]);

    let unit =
        format!("r2r unit --secret secrets/{LIFTER}.toml --node {} --commands", node.address);
    let mut unit = node.spawn(&unit);
    unit.write("alarm 0x1001 stuck\n");
    assert!(unit.finish().success().contains("as 114689"));
    std::fs::write(node.path("catalogue.csv"), format!("{LIFTER},weld\n")).unwrap();
    node.run("r2r import catalogue.csv").success();

    node.hub.process.signal(Signal::TERM);
    node.hub.process.finish().success();
    let listed = &node.json("r2r units --wait 100ms")[0];
    assert_eq!(
        json!([listed["id"], listed["online"], listed["functions"]]),
        json!([114689, false, ["weld"]])
    );
    assert_eq!(node.json("r2r alarms 114689 --wait 100ms")[0]["text"], "0x1001: stuck");
    node.run("serve --listen 127.0.0.1:0 --r2r 127.0.0.1:0").fails_with(&["--node-id 7"]);
}

#[test]
fn an_upgrade_is_checked_stored_and_installed_and_a_failure_names_its_unit() {
    let node = Node::start(&[]);
    let script = "#!/bin/sh\necho \"installing $*\"\ntest \"$2\" != bad\n";
    std::fs::write(node.path("install"), script).unwrap();
    std::fs::set_permissions(node.path("install"), PermissionsExt::from_mode(0o755)).unwrap();
    let lifter = node.unit(LIFTER, "--installer ./install --package new.bin");
    let _carrier = node.unit(CARRIER, "--tcp");
    let package = noise(1, 600_000);
    let sum = sha256(&package);
    std::fs::write(node.path("v2.bin"), &package).unwrap();

    let wrong = format!("r2r upgrade 16385 v2.bin --sha256 {}", sha256(b"other"));
    node.run(&wrong).fails_with(&[&sum, "nothing was sent"]);
    let told = node.run(&format!("r2r upgrade 16385,{CARRIER} v2.bin")).success();
    assert_eq!(told.matches(&sum).count(), 2, "{told}");
    lifter.wait_for_stdout(&format!("installing package new.bin {sum}"));
    for stored in ["new.bin", &format!("{CARRIER}.package")] {
        assert!(std::fs::read(node.path(stored)).unwrap() == package);
    }

    let by_address =
        |units, at| node.run(&format!("r2r upgrade {units} --address {at} --sha256 {sum}"));
    by_address("16385", "bad").fails_with(&["unit 16385", "installer failed"]);
    let Outcome { status, stdout, stderr } = by_address("16385,16386", "file:///v3;$(id)");
    assert!(!status.success() && stdout.starts_with(b"upgraded 16385"));
    assert!(stderr.contains("unit 16386") && stderr.contains("1 of 2"), "{stderr}");
    lifter.wait_for_stdout("installing address file:///v3;$(id) ");
}

#[test]
fn a_port_that_is_taken_for_tcp_is_named() {
    let (taken, state) =
        (std::net::TcpListener::bind("127.0.0.1:0").unwrap(), tempfile::tempdir().unwrap());
    let address = taken.local_addr().unwrap().to_string();
    let serve = flowhub(state.path(), &["serve", "--listen", "127.0.0.1:0", "--r2r", &address]);
    Process::start(serve).finish().fails_with(&[&address, "TCP"]);
}
