//! `flowhub retire`

use flowhub::{RefusalCode, Role};
use flowhub_test_support::process::{HubProcess, PATIENCE, Signal, connect, eventually};
use serde_json::{Value, json};

use crate::{Fleet, await_status};

const HOLD: [&str; 4] = ["hold", "*", "--timeout", "20s"];

#[track_caller]
fn await_peers(hub: &HubProcess, expected: Value) {
    await_status(hub, &expected.to_string(), |status| {
        let peers = status["peers"].as_array().unwrap().iter();
        Value::from_iter(peers.map(|peer| json!([peer["node_id"], peer["state"]]))) == expected
    });
}

#[test]
#[ignore = "needs nats-server"]
fn a_retired_hub_no_longer_fails_a_hold_on_any_hub_and_rejoins_if_it_returns() {
    let mut fleet = Fleet::start(1, 4, &["--shards", "1"]);
    fleet.enroll("amr", Role::Robot);
    fleet.hubs[2].process.signal(Signal::KILL);
    // To the others a hub that hangs is dead, but it comes back with all that it knew.
    fleet.hubs[3].process.signal(Signal::STOP);
    let [first, second, ..] = &fleet.hubs[..] else { unreachable!() };
    await_peers(first, json!([[2, "linked"], [3, "lost"], [4, "lost"]]));
    await_peers(second, json!([[1, "linked"], [3, "lost"], [4, "lost"]]));
    let hold = first.run(&["hold", "*", "--timeout", "0s"]);
    assert!(!hold.status.success() && hold.stderr.contains("`flowhub retire NODE`"));

    let outcome = first.run(&["retire", "3"]);
    assert_eq!(outcome.success(), "retired hub 3\n");
    assert!(outcome.stderr.contains("hub 4 did not answer"), "{}", outcome.stderr);
    await_peers(second, json!([[1, "linked"], [4, "lost"]]));
    second.run(&["retire", "4"]).success();
    second.run(&["retire", "4"]).success();
    for hub in [first, second] {
        hub.run(&HOLD).success();
        await_status(hub, "no problems", |status| status["problems"] == json!([]));
    }

    fleet.hubs[2].restart();
    fleet.hubs[3].process.signal(Signal::CONT);
    fleet.await_links();
    for hub in &fleet.hubs[2..] {
        eventually("the hold", || hub.run(&["hold"]).success().contains("* is held").then_some(()));
    }
    fleet.hubs[2].process.signal(Signal::KILL);
    let hold = fleet.hubs[0].run(&["hold", "*", "--timeout", "0s"]);
    assert!(!hold.status.success() && hold.stderr.contains("out of reach"), "{}", hold.stderr);
}

#[test]
#[ignore = "needs nats-server"]
fn only_an_operator_retires_and_only_a_hub_that_is_lost() {
    HubProcess::start(&[]).run(&["retire", "2"]).fails_with(&["in no federation"]);
    let mut fleet = Fleet::start(1, 2, &[]);
    let hub = &fleet.hubs[0];
    hub.run(&["retire", "2"]).fails_with(&["hub 1 still has a link to hub 2"]);
    hub.run(&["retire", "1"]).fails_with(&["this is hub 1"]);
    hub.run(&["retire", "7"]).fails_with(&["no hub 7 is known"]);
    for (client, operation, params) in [
        (hub.client("amr", Role::Robot), "/hub/retire", json!({ "node_id": 2 })),
        (hub.client("desk", Role::Observer), "/hub/retire", json!({ "node_id": 2 })),
        (connect(&hub.operator()), "/hub/retire/share", json!([2, "forget"])),
    ] {
        let refusal = client.call(operation, params, PATIENCE).unwrap_err();
        assert_eq!(refusal.code(), Some(RefusalCode::Forbidden));
    }
    fleet.await_links();

    fleet.nats.kill(0);
    await_status(hub, "the outage", |status| status["backbone"] == "down");
    hub.run(&["retire", "2"]).fails_with(&["cut off"]);
}
