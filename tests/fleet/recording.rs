//! A recorder on one hub, of flows on another.

use flowhub::{Qos, Role};
use flowhub_test_support::process::{PATIENCE, Signal};

use crate::{Fleet, await_status};

#[test]
#[ignore = "needs nats-server"]
fn a_recorder_claims_no_loss_only_while_its_hub_hears_the_others() {
    let mut fleet = Fleet::start(1, 2, &[]);
    let robot = fleet.client(1, "amr-7", Role::Robot);
    let [mut linked, mut split] = ["/amr-7/log", "/amr-7/later"].map(|name| {
        let out = fleet.hubs[0].directory.path().join(name.replace('/', "_"));
        let recorder = fleet.hubs[0].spawn(&["record", name, "--out", out.to_str().unwrap()]);
        recorder.wait_for_stderr("recording /");
        recorder
    });
    let log = robot.publisher("log", Qos::reliable()).unwrap();
    log.wait_subscribed(PATIENCE).unwrap();
    log.publish("here").unwrap();
    log.flush(PATIENCE).unwrap();
    linked.signal(Signal::INT);
    let line = linked.finish().success();
    assert!(line.starts_with("recorded 1 ") && line.ends_with("none lost\n"), "{line}");

    fleet.nats.kill(0);
    await_status(&fleet.hubs[0], "the split", |fleet| fleet["backbone"] == "down");
    split.signal(Signal::INT);
    assert!(split.finish().success().ends_with("some may be missing\n"));
}
