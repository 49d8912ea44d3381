//! Flows, Operations and holds from one hub to another.

use std::time::Duration;

use flowhub::{Drive, Qos, RefusalCode, Role, StopReason};
use flowhub_test_support::process::{PATIENCE, Signal, eventually};
use serde_json::{Value, json};

use crate::{Fleet, await_status};

#[test]
#[ignore = "needs nats-server"]
fn the_commands_work_from_one_hub_to_another() {
    let fleet = Fleet::start(1, 3, &[]);
    let [first, second, third] = &fleet.hubs[..] else { unreachable!() };
    let lines: String = (0..5000).map(|number| format!("{number}\n")).collect();
    let readers = [(first, "/fleet/log"), (second, "/*/log"), (third, "/fleet/**")]
        .map(|(hub, pattern)| hub.subscribe(&[pattern, "--count", "5000", "--raw"]));
    let mut publisher = first.spawn(&["pub", "/fleet/log"]);
    publisher.write(&lines);
    publisher.finish().success();
    for mut reader in readers {
        assert_eq!(reader.finish().success().replace('\n', ""), lines.replace('\n', ""));
    }

    second.run(&["pub", "/site/map", "floor 2", "--latched"]).success();
    assert!(third.run(&["sub", "/site/*", "--count", "1"]).success().contains("floor 2"));
    assert!(first.run(&["stats"]).success().contains("hub 3 is linked"));
}

#[test]
#[ignore = "needs nats-server"]
fn only_what_is_wanted_crosses_and_in_batches_that_nats_cannot_read() {
    let fleet = Fleet::start(1, 2, &[]);
    let (robot, desk) =
        (fleet.client(0, "amr", Role::Robot), fleet.client(1, "desk", Role::Observer));
    let tap = crate::sharing::Visitor::new(&fleet.nats);
    let mut overheard = tap.subscribe("flowhub.*.to.*");
    let readers = ["/amr/wanted", "/*/wanted", "/**/wanted"].map(|it| desk.subscribe(it).unwrap());
    let publishers = ["unwanted", "wanted"].map(|it| robot.publisher(it, Qos::reliable()).unwrap());
    let payload = "in the clear ".repeat(40);
    let large = vec![7; 100_000];
    for publisher in &publishers {
        (0..1000).for_each(|_| publisher.publish(&payload).unwrap());
        publisher.publish(&large).unwrap();
    }
    for reader in &readers {
        (0..1000).for_each(|_| assert_eq!(reader.recv_timeout(PATIENCE).unwrap().payload, payload));
        let last = reader.recv_timeout(PATIENCE).unwrap();
        assert!(last.payload == large && &*last.flow.publisher == "amr");
    }
    assert_eq!(fleet.hubs[0].stats()["sent"], 1001);
    assert_eq!(await_status(&fleet.hubs[0], "its peer", |_| true)["peers"][0]["flows_out"], 1);
    let packets = tap.drain(&mut overheard);
    assert!(packets.iter().any(|packet| packet.len() > 10_000));
    assert!(!packets.iter().any(|packet| packet.windows(12).any(|text| text == b"in the clear")));
}

#[test]
#[ignore = "needs nats-server"]
fn roles_names_presence_and_operations_hold_across_hubs() {
    let fleet = Fleet::start(1, 2, &[]);
    let (desk, other) =
        (fleet.client(1, "desk", Role::Operator), fleet.client(1, "amr-2", Role::Robot));
    let presence = desk.subscribe("/presence/amr").unwrap();
    let is_online = || {
        let message = presence.recv_timeout(PATIENCE).unwrap();
        serde_json::from_slice::<Value>(&message.payload).unwrap()["online"] == true
    };
    let robot = fleet.client(0, "amr", Role::Robot);
    assert!(is_online());
    let absent = fleet.hubs[1].run(&["clients", "--state", "absent", "--json"]).success();
    assert!(!absent.contains("\"amr\""), "{absent}");

    let _held = robot.publisher("state", Qos::telemetry()).unwrap();
    let refusal = desk.publisher("/amr/state", Qos::telemetry()).err().unwrap();
    assert!(
        refusal.code() == Some(RefusalCode::NameHeld) && refusal.to_string().contains("by amr")
    );
    assert_eq!(other.subscribe("/amr/state").err().unwrap().code(), Some(RefusalCode::Forbidden));

    let service = robot.serve("dock").unwrap();
    assert_eq!(desk.serve("/amr/dock").err().and_then(|it| it.code()), Some(RefusalCode::NameHeld));
    let mut call = fleet.hubs[1].spawn(&["call", "/amr/dock", r#"{"bay": 4}"#, "--timeout", "30s"]);
    let request = service.recv_timeout(PATIENCE).unwrap();
    assert_eq!((&*request.caller, &request.params), ("operator", &json!({ "bay": 4 })));
    request.reply(json!("docked")).unwrap();
    assert!(call.finish().success().contains("docked"));
    robot.close().unwrap();
    assert!(!is_online());
}

#[test]
#[ignore = "needs nats-server"]
fn a_hold_stops_robots_on_every_hub_and_reaches_one_that_was_away() {
    let mut fleet = Fleet::start(1, 3, &[]);
    let robot = fleet.client(1, "amr", Role::Robot);
    let helm = robot.commands("cmd_vel").unwrap();
    let _driver = fleet.hubs[1].spawn(&["pub", "/amr/cmd_vel", "go", "--repeat", "--rate", "50"]);
    let await_command =
        || eventually("a command", || matches!(helm.recv(), Drive::Command(_)).then_some(()));
    await_command();

    let hold = ["hold", "amr*", "--timeout", "30s", "--json"];
    let report: Value = serde_json::from_str(&fleet.hubs[0].run(&hold).success()).unwrap();
    assert_eq!(report["robots"]["amr"], "confirmed");
    (0..2).for_each(|_| assert!(matches!(helm.recv(), Drive::Stop(StopReason::Held))));
    fleet.hubs[2].run(&["release", "amr*"]).success();
    await_command();

    fleet.hubs[1].process.signal(Signal::KILL);
    let outcome = fleet.hubs[0].run(&["hold", "amr*", "--timeout", "100ms"]);
    assert!(
        !outcome.status.success() && outcome.stderr.contains("[2] are out of reach"),
        "{}",
        outcome.stderr
    );
    let bucket = crate::sharing::Visitor::new(&fleet.nats);
    eventually("both holds in the bucket", || (bucket.keys("held.").len() == 2).then_some(()));
    fleet.hubs[1].restart();
    fleet.hubs[1].process.wait_for_stderr("operator holds amr*");
    let until = std::time::Instant::now() + Duration::from_secs(1);
    eventually("the hold", || matches!(helm.recv(), Drive::Stop(StopReason::Held)).then_some(()));
    while std::time::Instant::now() < until {
        assert!(matches!(helm.recv(), Drive::Stop(_)));
    }
}

#[test]
#[ignore = "needs nats-server"]
fn access_rules_and_grants_hold_across_hubs() {
    let config = tempfile::NamedTempFile::new().unwrap();
    let rules = r#"
        access = [
            { who = "security", names = "/*/camera", allow = "subscribe" },
            { names = "/*/camera", deny = "subscribe" },
        ]
        qos = [{ role = "robot", names = "/*/camera", max_ttl = "40s" }]
    "#;
    std::fs::write(&config, rules).unwrap();
    let args = ["--config", config.path().to_str().unwrap()];
    let fleet = Fleet::start(1, 2, &args);
    let clients = ["security", "desk"].map(|name| fleet.client(1, name, Role::Observer));
    let [security, desk] = clients.each_ref().map(|client| client.subscribe("/amr/*").unwrap());
    let robot = fleet.client(0, "amr", Role::Robot);

    let camera = robot.publisher("camera", Qos::reliable()).unwrap();
    camera.publish("picture").unwrap();
    let picture = security.recv_timeout(PATIENCE).unwrap();
    assert_eq!(picture.flow.qos.ttl, Some(Duration::from_secs(40)));
    let state = robot.publisher("state", Qos::reliable()).unwrap();
    state.publish("docked").unwrap();
    assert_eq!(desk.recv_timeout(PATIENCE).unwrap().payload, "docked");
}

#[test]
#[ignore = "needs nats-server"]
fn the_catalog_has_the_readable_flows_of_every_hub_and_asks_for_none() {
    let fleet = Fleet::start(1, 2, &[]);
    let robot = fleet.client(1, "amr-7", Role::Robot);
    let schema = flowhub::Schema { name: "Scan".into(), ..Default::default() };
    let options = flowhub::PublishOptions::new(Qos::reliable()).schema(schema);
    let scan = robot.publisher("scan", options).unwrap();
    let [wall, other] = [("wall", Role::Observer), ("amr-8", Role::Robot)].map(|(name, role)| {
        let query = serde_json::json!({ "patterns": ["/*/scan"] });
        fleet.client(0, name, role).call("/hub/catalog", query, PATIENCE).unwrap()["catalog"].take()
    });
    assert_eq!(wall["flows"]["/amr-7/scan"]["schema"], 0);
    assert_eq!(wall["schemas"][0]["name"], "Scan");
    assert_eq!(other["flows"], serde_json::json!({}));
    assert!(!scan.status().subscribed);
}
