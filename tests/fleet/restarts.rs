//! What a hub knows of its fleet when it starts.

use flowhub::Role;
use flowhub::registry::UnitEnrollment;
use flowhub_test_support::process::{HubProcess, Signal, eventually};
use serde_json::json;

use crate::converging::await_problem;
use crate::{Fleet, await_status, restored, serve};

#[track_caller]
fn assert_misses(hub: &HubProcess, command: &[&str], hubs: &str) {
    let outcome = hub.run(command);
    let words = format!("{hubs} are out of reach");
    assert!(!outcome.status.success() && outcome.stderr.contains(&words), "{}", outcome.stderr);
}

#[test]
#[ignore = "needs nats-server"]
fn a_hold_fails_while_a_hub_that_was_known_before_a_restart_is_out_of_reach() {
    const HOLD: [&str; 4] = ["hold", "amr", "--timeout", "0s"];
    let mut fleet = Fleet::start(1, 1, &["--shards", "1"]);
    let newcomer = restored(&fleet.hubs[0]);
    fleet.add_hub(&["--shards", "1"]);
    fleet.await_links();
    fleet.enroll("amr", Role::Robot);
    fleet.hubs[1].process.signal(Signal::STOP);
    fleet.hubs[0].process.signal(Signal::KILL);
    fleet.hubs[0].process.finish();
    assert_misses(&fleet.hubs[0], &HOLD, "[2]");
    fleet.hubs[0].restart();
    assert_misses(&fleet.hubs[0], &HOLD, "[2]");
    assert_misses(&fleet.hubs[0], &["release", "amr"], "[2]");

    // One that has never heard the lost hub learns of it from the others.
    let mut third = serve(newcomer, &["--nats", &fleet.nats.url(0), "--node-id", "3"]);
    await_problem(&third, "Hub 2 is lost");
    assert_misses(&third, &HOLD, "[2]");

    third.run(&["retire", "2"]).success();
    third.process.signal(Signal::TERM);
    third.process.finish();
    let registry = fleet.hubs[0].state().registry().unwrap();
    eventually("both gone", || {
        (registry.known_hubs().list().unwrap() == [(2, false), (3, false)]).then_some(())
    });
    fleet.hubs[0].process.signal(Signal::KILL);
    fleet.hubs[0].restart();
    await_status(&fleet.hubs[0], "no problems", |status| status["problems"] == json!([]));
    fleet.hubs[0].run(&HOLD).success();
}

#[test]
#[ignore = "needs nats-server"]
fn a_hold_fails_for_a_hub_that_rejoined_and_was_lost_while_this_one_was_away() {
    let mut fleet = Fleet::start(1, 3, &["--shards", "1"]);
    fleet.enroll("amr", Role::Robot);
    let await_peers = |hub: &HubProcess, count| {
        await_status(hub, "its peers", |status| status["peers"].as_array().unwrap().len() == count)
    };
    fleet.hubs[1].process.signal(Signal::TERM);
    _ = [0, 2].map(|hub| await_peers(&fleet.hubs[hub], 1));
    fleet.hubs[0].process.signal(Signal::TERM);
    fleet.hubs[0].process.finish();
    await_peers(&fleet.hubs[2], 0);
    fleet.hubs[1].restart();
    await_status(&fleet.hubs[2], "hub 2", |status| status["peers"][0]["state"] == "linked");
    fleet.hubs[1].process.signal(Signal::STOP);
    fleet.hubs[0].restart();
    await_status(&fleet.hubs[0], "hub 3", |status| status["peers"][0]["state"] == "linked");
    assert_misses(&fleet.hubs[0], &["hold", "amr"], "[2]");
}

#[test]
#[ignore = "needs nats-server"]
fn a_hub_that_left_holds_all_robots_until_it_has_the_holds_that_it_missed() {
    let mut fleet = Fleet::start(1, 2, &["--shards", "1"]);
    fleet.enroll("amr", Role::Robot);
    let holds = |hub: &HubProcess| hub.run(&["hold"]).success();
    fleet.hubs[1].process.signal(Signal::TERM);
    fleet.hubs[1].restart();
    assert_eq!(holds(&fleet.hubs[1]), "nothing is held\n");
    fleet.await_links();

    fleet.hubs[1].process.signal(Signal::TERM);
    fleet.hubs[1].process.finish();
    await_status(&fleet.hubs[0], "the farewell", |status| status["peers"] == json!([]));
    fleet.hubs[0].run(&["hold", "amr"]).success();
    fleet.nats.kill(0);
    fleet.hubs[1].restart();
    assert!(holds(&fleet.hubs[1]).contains("* is held, by hub"));
    fleet.hubs[1].run(&["release", "*"]);
    assert_eq!(holds(&fleet.hubs[1]), "nothing is held\n");
    fleet.hubs[1].process.signal(Signal::KILL);
    fleet.hubs[1].restart();
    assert!(holds(&fleet.hubs[1]).contains("* is held, by hub"));

    fleet.nats.restart(0);
    let listed = eventually("the release", || {
        Some(holds(&fleet.hubs[1])).filter(|listed| !listed.contains("* is held"))
    });
    assert!(listed.contains("amr is held"), "{listed}");
}

#[test]
#[ignore = "needs nats-server"]
fn a_hub_that_was_stopped_still_waits_for_the_hubs_that_it_was_linked_to() {
    let mut fleet = Fleet::start(1, 2, &["--shards", "1"]);
    fleet.enroll("amr", Role::Robot);
    fleet.hubs[0].process.signal(Signal::TERM);
    fleet.hubs[0].process.finish();
    assert_misses(&fleet.hubs[0], &["hold", "amr", "--timeout", "0s"], "[2]");
    fleet.hubs[1].process.signal(Signal::STOP);
    fleet.hubs[0].restart();
    assert_misses(&fleet.hubs[0], &["hold", "amr", "--timeout", "0s"], "[2]");
}

#[test]
#[ignore = "needs nats-server"]
fn a_hub_without_r2r_does_not_seem_to_revoke_a_unit_of_its_backup() {
    let mut fleet = Fleet::start(1, 1, &["--shards", "1"]);
    let serial = format!("UNIT{:018}", 1);
    let unit = UnitEnrollment::new(serial.parse().unwrap());
    fleet.hubs[0].state().registry().unwrap().units().enroll(&[unit]).unwrap();
    fleet.add_hub(&["--shards", "1"]);
    fleet.hubs[1].run(&["r2r", "revoke", &serial]).fails_with(&["not enrolled"]);
    fleet.hubs[0].run(&["r2r", "revoke", &serial]).success();
}
