//! The history of events.

use std::time::Duration;

use flowhub::{Client, CommandReceiver, Drive, PublishOptions, Qos, Role, StopReason};
use flowhub_test_support::process::{HubProcess, PATIENCE, Signal, connect, eventually};
use flowhub_test_support::relay::{Faults, Relay};
use serde_json::{Value, json};

use crate::Site;
use crate::scopes::Shared;

fn parse(lines: &str) -> Vec<Value> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn events(hub: &HubProcess, args: &[&str]) -> Vec<Value> {
    parse(&hub.run(&[&["events", "--json"], args].concat()).success())
}

fn has(events: &[Value], wanted: &Value) -> bool {
    let fields = wanted.as_object().unwrap();
    events.iter().any(|event| fields.iter().all(|(key, value)| event[key] == *value))
}

/// A robot that has just taken a command, which stays fresh however loaded the machine is.
fn driven(robot: &Client, desk: &Client) -> (CommandReceiver, flowhub::Publisher) {
    let slow = Qos::command().ttl(Duration::from_secs(5)).deadline(Duration::from_secs(5));
    let commands = robot.commands("steer").unwrap();
    let commander = desk.publisher(&format!("/{}/steer", robot.name()), slow).unwrap();
    eventually("a command", || {
        commander.publish("go").unwrap();
        std::thread::sleep(Duration::from_millis(20));
        matches!(commands.try_recv()?, Drive::Command(_)).then_some(())
    });
    (commands, commander)
}

fn next_stop(commands: &CommandReceiver) -> StopReason {
    loop {
        if let Drive::Stop(reason) = commands.recv() {
            return reason;
        }
    }
}

#[test]
fn five_causes_of_a_stop_can_be_told_apart_after_a_restart() {
    let mut hub = HubProcess::start(&["--shards", "2"]);
    let (desk, rival) = (hub.client("desk", Role::Operator), hub.client("rival", Role::Operator));
    let relay = Relay::start(hub.address, Faults::NONE, 1);
    let robot = |name: &str| {
        let mut credential = hub.state().enroll(name, Role::Robot).unwrap();
        if name == "cut-off" {
            credential.hubs = vec![relay.address.to_string()];
        }
        connect(&credential)
    };
    let robots = ["held", "taken", "left", "idle", "cut-off"].map(robot);
    let taking = PublishOptions::new(Qos::command()).take();
    for robot in &robots {
        let (commands, commander) = driven(robot, &desk);
        match &*robot.name() {
            "held" => _ = hub.run(&["hold", "he*", "--timeout", "20s"]).success(),
            "taken" => _ = rival.publisher("/taken/steer", taking.clone()).unwrap(),
            "left" => commander.close(),
            "cut-off" => relay.set_faults(Faults::BLACKOUT),
            _ => {}
        }
        next_stop(&commands);
    }
    eventually("the silence", || {
        has(&events(&hub, &["--robot", "cut-off"]), &json!({ "kind": "degraded" })).then_some(())
    });
    relay.set_faults(Faults::NONE);
    eventually("all five", || (events(&hub, &["--kind", "stop"]).len() >= 5).then_some(()));
    hub.process.signal(Signal::KILL);
    hub.restart();

    for (robot, reason, cause) in [
        ("held", "held", json!({ "kind": "hold", "client": "he*", "by": "operator" })),
        ("taken", "taken_over", json!({ "kind": "takeover", "client": "taken", "by": "rival" })),
        ("left", "closed", json!({ "kind": "flow_closed", "name": "/left/steer", "by": "desk" })),
        ("idle", "deadline", json!({ "kind": "connected", "client": "idle" })),
        ("cut-off", "paused", json!({ "kind": "degraded", "client": "cut-off" })),
    ] {
        let all = events(&hub, &["--robot", robot]);
        let stops =
            Vec::from_iter(all.iter().filter(|it| it["kind"] == "stop").map(|it| &it["reason"]));
        assert!(stops.iter().all(|it| *it == reason) && !stops.is_empty(), "{robot}: {all:#?}");
        assert!(has(&all, &cause), "{robot}: {all:#?}");
        assert!(
            all.iter().all(|it| [robot, "hub", "he*"].iter().any(|name| it["client"] == *name))
        );
    }
    let text = hub.run(&["events", "--robot", "taken", "--since", "1h"]).success();
    assert!(text.contains("/taken/steer by rival take (taken from desk)"), "{text}");
    assert!(events(&hub, &["--since", "2999-01-01"]).is_empty());
    hub.run(&["events", "--robot", "a-*"]).fails_with(&["not the name of a client"]);
}

#[test]
fn calls_refusals_flows_keys_and_reloads_are_followed_across_a_restart() {
    let site = Site::new();
    let mut hub = site.hub("");
    let follower = hub.spawn(&["events", "--follow", "--json"]);
    let await_event = |wanted: Value| {
        eventually(&wanted.to_string(), || {
            let text = follower.stdout();
            has(&parse(&text[..text.rfind('\n')?]), &wanted).then_some(())
        })
    };
    let robot = hub.client("amr-7", Role::Robot);
    let service = robot.serve("dock").unwrap();
    let mut call = hub.spawn(&["call", "/amr-7/dock", "--timeout", "20s"]);
    service.recv().unwrap().reply(json!(1)).unwrap();
    call.finish().success();
    await_event(json!({ "kind": "call", "client": "amr-7", "by": "operator", "reason": "ok" }));

    let flow = robot.publisher("stauts", Qos::reliable()).unwrap();
    (0..50).for_each(|_| flow.publish("x").unwrap());
    flow.close();
    await_event(
        json!({ "name": "/amr-7/stauts", "received": 50, "drops": { "no_subscriber": 50 } }),
    );
    hub.process.signal(Signal::HUP);
    await_event(json!({ "kind": "reload", "reason": "ok" }));

    (0..200).for_each(|_| assert!(robot.subscribe("/other/x").is_err()));
    hub.process.signal(Signal::TERM);
    hub.process.finish();
    hub.run(&["revoke", "amr-7"]).success();
    hub.restart();
    await_event(json!({ "kind": "revoked", "client": "amr-7" }));
    await_event(json!({ "kind": "hub_stopped" }));
    let refusals = events(&hub, &["--robot", "amr-7", "--kind", "refused"]);
    let counts = refusals
        .iter()
        .filter(|it| it["reason"] == "forbidden")
        .map(|it| it["count"].as_u64().unwrap());
    assert!(counts.clone().count() < 30 && counts.sum::<u64>() == 200, "{refusals:#?}");
}

#[test]
fn the_flow_of_events_is_cut_to_its_readers_scope() {
    let shared = Shared::start("");
    let all = connect(&shared.hub.operator()).subscribe("/hub/**").unwrap();
    let own = shared.acme.subscribe("/hub/**").unwrap();
    assert!(
        shared
            .acme
            .subscribe("/hub/events")
            .err()
            .unwrap()
            .to_string()
            .contains("/hub/events/acme")
    );
    let robots = ["b-1", "a-1"].map(|name| shared.hub.client(name, Role::Robot));
    assert!(robots[1].call("/b-1/dock", Value::Null, PATIENCE).is_err());

    for (subscriber, flow, sees_all) in
        [(all, "/hub/events", true), (own, "/hub/events/acme", false)]
    {
        let mut text = String::new();
        while !text.contains(r#""client":"a-1","count":1,"kind":"refused""#)
            && !text.contains("a-1 may not")
        {
            let message = subscriber.recv_timeout(PATIENCE).unwrap();
            assert_eq!(&*message.flow.name, flow);
            text += str::from_utf8(&message.payload).unwrap();
        }
        assert_eq!(text.contains("b-1"), sees_all, "{text}");
    }
}
