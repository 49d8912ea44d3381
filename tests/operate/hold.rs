//! `flowhub hold` and `flowhub release`. The simulator has the races.

use flowhub::registry::StateDir;
use flowhub::{CommandReceiver, Drive, RefusalCode, Role, StopReason};
use flowhub_test_support::process::{HubProcess, PATIENCE, Signal, connect, eventually};
use flowhub_test_support::relay::{Faults, Relay};
use serde_json::json;

use crate::Site;

const DRIVE: [&str; 6] = ["pub", "/amr-7/cmd_vel", "go", "--repeat", "--rate", "50"];

fn wait_for_command(commands: &CommandReceiver) {
    eventually("a command", || matches!(commands.recv(), Drive::Command(_)).then_some(()));
}

/// Until the hub has counted commands as held and the robot has said why it stops.
fn assert_held(hub: &HubProcess, commands: &CommandReceiver) {
    eventually("held commands", || {
        let Drive::Stop(reason) = commands.recv() else { panic!("a held robot got a command") };
        (reason == StopReason::Held && hub.stats()["drops"]["held"].as_u64() > Some(5))
            .then_some(())
    });
}

#[test]
fn a_hold_outlives_a_killed_hub_and_ends_with_its_release() {
    let mut hub = HubProcess::start(&["--shards", "2"]);
    let commands = hub.client("amr-7", Role::Robot).commands("cmd_vel").unwrap();
    hub.state().enroll("amr-8", Role::Robot).unwrap();
    hub.state().enroll("tug", Role::Robot).unwrap();
    let _commander = hub.spawn(&DRIVE);
    wait_for_command(&commands);

    let said = hub.run(&["hold", "amr-*", "--timeout", "20s"]).success();
    assert!(said.starts_with("amr-* is held, by operator since 20"), "{said}");
    assert!(
        said.ends_with("1 of 2 robots have confirmed\nnot confirmed: amr-8 (offline)\n"),
        "{said}"
    );
    assert_held(&hub, &commands);
    hub.process.signal(Signal::KILL);
    hub.restart();
    assert_held(&hub, &commands);
    assert!(hub.process.stderr().contains("operator holds amr-*"));

    hub.run(&["release", "amr-7"]).fails_with(&["no hold of exactly 'amr-7'", "'amr-*'"]);
    assert_eq!(hub.run(&["release"]).success(), "released amr-*\n");
    wait_for_command(&commands);
    hub.process.signal(Signal::KILL);
    hub.restart();
    assert_eq!(hub.run(&["hold"]).success(), "nothing is held\n");
}

#[test]
fn a_robot_that_does_not_answer_is_listed_and_the_command_fails() {
    let (site, hub) = (Site::new(), Site::new().hub("[timers]\nclosed_after = '5m'"));
    site.run_on(hub.directory.path(), "enroll amr-7 --out amr-7.toml").success();
    let credential = site.path("amr-7.toml");
    let mut robot = hub.subscribe(&["cmd_vel", "--credential", credential.to_str().unwrap()]);
    robot.signal(Signal::STOP);
    let outcome = hub.run(&["hold", "*", "--timeout", "100ms"]);
    assert!(String::from_utf8_lossy(&outcome.stdout).ends_with("amr-7 (no answer)\n"));
    assert!(outcome.status.code() == Some(1) && outcome.stderr.contains("the hold is in force"));
    robot.signal(Signal::CONT);
    let said = hub.run(&["hold", "*", "--timeout", "20s", "--json"]).success();
    assert!(said.contains(r#""robots":{"amr-7":"confirmed"}"#), "{said}");
}

#[test]
fn a_hold_can_be_placed_before_the_hub_starts() {
    let mut hub = HubProcess::start(&["--shards", "1"]);
    let [robot, _] = ["amr-7", "tug"].map(|name| hub.state().enroll(name, Role::Robot).unwrap());
    hub.process.signal(Signal::TERM);
    hub.process.finish();
    let outcome = hub.run(&["hold", "amr-7", "tug"]);
    assert!(
        outcome.success().contains("tug is held") && outcome.stderr.contains("no hub is running")
    );
    hub.run(&["release"]).fails_with(&["2 holds", "--all"]);
    hub.restart();
    let commands = connect(&robot).commands("cmd_vel").unwrap();
    let commander = hub.spawn(&DRIVE);
    commander.wait_for_stderr("operator holds amr-7");
    assert_held(&hub, &commands);
    hub.run(&["release", "--all"]).success();
    wait_for_command(&commands);
}

#[test]
fn the_wrong_state_directory_does_not_pass_for_the_running_hubs() {
    let (site, hub) = (Site::new(), HubProcess::start(&["--shards", "1"]));
    let right = site.run_on(hub.directory.path(), "enroll amr-7 --out right.toml");
    let wrong = site.run("enroll amr-7 --out wrong.toml");
    assert_eq!([right, wrong].map(|it| it.stderr.contains("no hub is running")), [false, true]);
    for words in ["hold", "release"] {
        assert!(site.run(words).stderr.contains("no hub is running"));
    }
    StateDir::open(site.path("state")).unwrap().record_addresses(hub.address).unwrap();
    site.run("hold amr-7").fails_with(&["no running hub has this hold", "--state-dir"]);
}

#[test]
fn only_an_operator_holds_or_releases() {
    let (site, hub) = (Site::new(), HubProcess::start(&["--shards", "1"]));
    let run = |words: &str| site.run_on(hub.directory.path(), words);
    run("hold /amr-7/**").fails_with(&["such as amr-*"]);
    run("enroll amr-7 --out robot.toml").success();
    run("hold amr-7").success();
    run("enroll wall --role observer --out wall.toml").success();
    for file in ["robot.toml", "wall.toml"] {
        run(&format!("release amr-7 --credential {file}")).fails_with(&["may not call"]);
        run(&format!("hold tug --credential {file}")).fails_with(&["may not call"]);
    }
    assert!(run("hold --credential wall.toml").success().starts_with("amr-7 is held"));
    assert!(run("identities amr-7").success().contains("held"));
}

#[test]
fn a_hold_that_matches_no_robot_fails_with_a_suggestion_and_stands() {
    let mut hub = HubProcess::start(&["--shards", "1"]);
    for name in ["amr-1", "tug-*", "gone"] {
        hub.state().enroll(name, Role::Robot).unwrap();
    }
    hub.state().enroll("desk", Role::Operator).unwrap();
    hub.state().revoke("gone").unwrap();
    for is_running in [true, false] {
        for (typed, meant) in [
            ("amr1", Some("amr-1")),
            ("AMR-1", Some("amr-1")),
            ("arm-*", Some("amr-*")),
            ("Tug-*", Some("tug-*")),
            ("amr-", Some("amr-*")),
            ("desk", None),
            ("gone", None),
        ] {
            let outcome = hub.run(&["hold", "amr-1", typed]);
            let hint = meant.map_or(";".into(), |meant| format!(" (did you mean '{meant}'?);"));
            let words = format!("robot matches '{typed}'{hint}");
            assert!(outcome.stderr.contains(&words), "{}", outcome.stderr);
            assert_eq!(outcome.status.code(), Some(1));
            assert!(String::from_utf8_lossy(&outcome.stdout).contains(&format!("{typed} is held")));
            hub.run(&["release", typed]).success();
        }
        hub.run(&["hold", "tug-*", "a*", "*"]).success();
        hub.run(&["release", "--all"]).success();
        let release = hub.run(&["release", "amr-1"]);
        assert!(!release.status.success() && release.stderr.contains("no hold of 'amr-1'"));
        if is_running {
            hub.process.signal(Signal::TERM);
            hub.process.finish();
        }
    }
}

#[test]
fn a_program_is_told_of_a_hold_or_a_release_that_matches_nothing() {
    let hub = HubProcess::start(&["--shards", "1"]);
    hub.state().enroll("amr-1", Role::Robot).unwrap();
    let operator = connect(&hub.operator());
    let call =
        |name, patterns: &[&str]| operator.call(name, json!({ "patterns": patterns }), PATIENCE);
    let error = call("/hub/hold", &["amr1"]).unwrap_err();
    assert_eq!(error.code(), Some(RefusalCode::Invalid));
    assert!(error.to_string().contains("did you mean 'amr-1'"), "{error}");
    let error = call("/hub/release", &["amr1", "AMR1"]).unwrap_err();
    assert!(error.to_string().contains("no hold of exactly 'AMR1'"), "{error}");
    assert_eq!(call("/hub/holds", &[]).unwrap()["holds"][0]["pattern"], "amr1");
    assert_eq!(call("/hub/release", &["amr1"]).unwrap()["holds"], json!([]));
}

#[test]
fn a_replaced_commander_stays_replaced_when_the_hub_restarts() {
    for is_replaced_first in [true, false] {
        let mut hub = HubProcess::start(&["--shards", "1"]);
        let commands = hub.client("amr-7", Role::Robot).commands("cmd_vel").unwrap();
        let restart = |hub: &mut HubProcess| {
            hub.process.signal(Signal::KILL);
            hub.restart();
        };
        let relay = Relay::start(hub.address, Faults::NONE, 1);
        let mut first = hub.spawn(&[&DRIVE[..], &["--hub", &relay.address.to_string()]].concat());
        wait_for_command(&commands);
        relay.set_faults(Faults::BLACKOUT);
        if !is_replaced_first {
            let registry = hub.state().registry().unwrap();
            eventually("the first commander on disk", || {
                registry.commanders().list().unwrap().pop()
            });
            restart(&mut hub);
        }
        hub.run(&["pub", "/amr-7/cmd_vel", "halt", "--take"]).success();
        if is_replaced_first {
            restart(&mut hub);
        }
        relay.set_faults(Faults::NONE);
        let outcome = first.finish();
        assert!(outcome.stderr.contains("taken over during the outage"), "{}", outcome.stderr);
    }
}
