//! `flowhub clients`, `flows`, `stats`, `sub --stats` and `completions`.

use std::time::Duration;

use flowhub::{DropReason, Error, Qos, RefusalCode, Role, SubscribeOptions};
use flowhub_test_support::process::{PATIENCE, connect, eventually};
use flowhub_test_support::relay::{Faults, Relay};
use serde_json::{Value, json};

use crate::{Watched, many_flows};

#[test]
fn clients_are_described_and_filtered() {
    let watched = Watched::start(&[]);
    let robot = watched.hub.client("amr-1", Role::Robot);
    let _others = [("amr-2", Role::Robot), ("wall", Role::Observer)]
        .map(|(name, role)| watched.hub.client(name, role));
    let _flows = (robot.publisher("odometry", Qos::telemetry()), robot.subscribe("/fleet/**"));
    let state = watched.hub.state();
    for name in ["amr-3", "gone", "load-*"] {
        state.enroll(name, Role::Robot).unwrap();
    }
    state.revoke("gone").unwrap();

    let row = eventually("a heartbeat", || {
        let row = watched.json(&["clients", "amr-1"])[0].take();
        row["round_trip_ms"].is_f64().then_some(row)
    });
    assert_eq!((&row["state"], &row["role"]), (&json!("CONNECTED"), &json!("robot")));
    assert_eq!((&row["publications"], &row["subscriptions"]), (&json!(1), &json!(1)));
    assert_eq!((&row["route"], &row["mtu"]), (&json!("udp"), &json!(1260)));
    assert!(row["version"].as_str().unwrap().contains(env!("CARGO_PKG_VERSION")));
    assert!(row["address"].as_str().unwrap().starts_with("127.0.0.1:"));
    assert!(row["clock_offset_ms"].as_f64().unwrap().abs() < 5000.0, "they share a clock");

    assert_eq!(watched.names(&["clients", "amr-*"]), ["amr-1", "amr-2"]);
    assert_eq!(watched.names(&["clients", "--role", "observer"]), ["wall"]);
    assert_eq!(watched.names(&["clients", "--search", "R-2"]), ["amr-2"]);
    assert_eq!(watched.names(&["clients", "--state", "ABSENT"]), ["amr-3"]);
    assert_eq!(watched.names(&["clients", "--all", "--sort", "state", "--limit", "1"]), ["amr-3"]);
    watched.hub.run(&["clients", "*-1"]).fails_with(&["can match no client", "--search"]);

    let table = watched.hub.run(&["clients", "--all", "--role", "robot"]).success();
    let rows: Vec<Vec<_>> =
        table.lines().map(|line| line.split_whitespace().take(3).collect()).collect();
    assert_eq!(rows.len(), 4, "{table}");
    assert_eq!(
        [&rows[1], &rows[3]],
        [&["amr-1", "robot", "CONNECTED"], &["amr-3", "robot", "ABSENT"]]
    );
}

#[test]
fn loss_is_that_of_the_last_seconds_and_a_hold_shows() {
    let watched = Watched::start(&[]);
    let relay = Relay::start(watched.hub.address, Faults { loss: 0.3, ..Faults::NONE }, 1);
    let mut credential = watched.hub.state().enroll("amr-1", Role::Robot).unwrap();
    credential.hubs = vec![relay.address.to_string()];
    let publisher = connect(&credential).publisher("scan", Qos::reliable()).unwrap();
    let row_with = |test: fn(f64) -> bool| {
        eventually("the loss", || {
            (0..20).for_each(|_| _ = publisher.try_publish([0; 1000]));
            let row = watched.json(&["clients", "amr-1"])[0].take();
            test(row["loss"].as_f64()?).then_some(row)
        })
    };
    row_with(|loss| loss > 0.15);
    relay.set_faults(Faults::NONE);
    let row = row_with(|loss| loss == 0.0);
    assert!(row["lost_up"].as_u64() > Some(0) || row["lost_down"].as_u64() > Some(0));
    watched.hub.run(&["hold", "amr-*", "--timeout", "20s"]).success();
    assert!(watched.hub.run(&["clients", "amr-1"]).success().contains("CONNECTED,HELD"));
}

#[test]
fn a_bad_link_shows_as_loss_and_a_dead_one_as_degraded() {
    let watched = Watched::start(&[]);
    let relay = Relay::start(watched.hub.address, Faults::NONE, 1);
    let mut credential = watched.hub.state().enroll("amr-1", Role::Robot).unwrap();
    credential.hubs = vec![relay.address.to_string()];
    let robot = connect(&credential);
    let publisher = robot.publisher("scan", Qos::telemetry()).unwrap();
    relay.set_faults(Faults { loss: 0.3, ..Faults::NONE });
    eventually("lost datagrams", || {
        publisher.publish([0; 1000]).unwrap();
        (relay.to_hub().lost >= 20).then_some(())
    });
    relay.set_faults(Faults::NONE);
    let row = eventually("the hub to miss what the relay lost", || {
        let row = watched.json(&["clients", "amr-1"])[0].take();
        (row["lost_up"].as_u64().unwrap() >= 20).then_some(row)
    });
    assert!(row["lost_up"].as_u64().unwrap() <= relay.to_hub().lost);
    assert!(row["loss"].as_f64().unwrap() > 0.0);

    relay.set_faults(Faults::BLACKOUT);
    let flow = eventually("the flow to pause", || {
        let flow = watched.json(&["flows", "/amr-1/scan", "--window", "0s"])[0].take();
        (flow["state"] == "PAUSED").then_some(flow)
    });
    assert_eq!(flow["rate_hz"], Value::Null);
    assert_eq!(watched.names(&["clients", "amr-*", "--state", "degraded"]), ["amr-1"]);
}

#[test]
fn a_flow_accounts_for_each_message_and_each_subscriber() {
    let watched = Watched::start(&[]);
    let [robot, all, thinned] =
        [("amr-1", Role::Robot), ("all", Role::Observer), ("thin", Role::Observer)]
            .map(|(name, role)| watched.hub.client(name, role));
    let publisher = robot.publisher("log", Qos::reliable()).unwrap();
    let _quiet = robot.publisher("quiet", Qos::telemetry().max_rate(5.0)).unwrap();
    let publish = |count| {
        (0..count).for_each(|_| publisher.publish("x").unwrap());
        publisher.flush(PATIENCE).unwrap();
    };
    publish(3);
    let once = SubscribeOptions::new().best_effort().max_rate(0.001);
    let subscribers = [all.subscribe("/amr-1/log"), thinned.subscribe_with("/amr-1/log", once)];
    publish(10);

    let flow = eventually("both hops", || {
        let flow = watched.json(&["flows", "/amr-1/log", "--window", "0s"])[0].take();
        (flow["subscribers"][1]["sent"] == 10).then_some(flow)
    });
    let thinned_out = flow["drops"]["downsampled"].as_u64().unwrap();
    assert_eq!((&flow["publisher"], &flow["received"]), (&json!("amr-1"), &json!(13)));
    assert_eq!(
        (&flow["drops"]["no_subscriber"], &flow["subscriber_count"]),
        (&json!(3), &json!(2))
    );
    let thin = &flow["subscribers"][0];
    assert_eq!(
        (&thin["name"], &thin["drops"]["downsampled"]),
        (&json!("thin"), &json!(thinned_out))
    );
    assert!((8..=9).contains(&thinned_out), "{flow}");

    let names = |args: &[&str]| watched.names(&[&["flows", "--window", "0s"], args].concat());
    assert_eq!(names(&[]), ["/amr-1/log", "/amr-1/quiet", "/presence/amr-1"]);
    assert_eq!(names(&["--client", "all"]), ["/amr-1/log"]);
    assert_eq!(names(&["--reason", "downsampled"]), ["/amr-1/log"]);
    assert_eq!(names(&["/amr-1/*", "--dropping"]), ["/amr-1/log"]);
    assert_eq!(names(&["--class", "telemetry"]), ["/amr-1/quiet"]);
    assert_eq!(names(&["--search", "QUIET"]), ["/amr-1/quiet"]);
    let table = watched.hub.run(&["flows", "/amr-1/log", "--window", "0s"]).success();
    for part in ["thin +1", "no_subscriber=3", "SUBSCRIBER ", DropReason::Downsampled.meaning()] {
        assert!(table.contains(part), "no {part:?} in:\n{table}");
    }
    drop(subscribers);
}

#[test]
fn rates_are_measured_by_the_hub_and_by_sub() {
    let watched = Watched::start(&[]);
    let robot = watched.hub.client("amr-1", Role::Robot);
    let _idle = robot.publisher("idle", Qos::telemetry()).unwrap();
    let _busy = watched.hub.spawn(&["pub", "/amr-1/busy", "12345", "--repeat", "--rate", "100"]);
    // A loaded machine publishes late now and then, and so a measurement may need another try.
    let is_near = |rate: &Value| rate.as_f64().is_some_and(|rate| (80.0..120.0).contains(&rate));
    let flows = eventually("100 Hz at the hub", || {
        let flows = watched.json(&["flows", "/amr-1/*", "--sort", "rate", "--window", "300ms"]);
        is_near(&flows[0]["rate_hz"]).then_some(flows)
    });
    assert_eq!((&flows[1]["name"], &flows[1]["rate_hz"]), (&json!("/amr-1/idle"), &json!(0.0)));

    let reports = eventually("100 Hz at a subscriber", || {
        let args = ["sub", "/amr-1/*", "--stats", "--every", "1h", "--count", "40", "--json"];
        let text = watched.hub.run(&args).success();
        let reports: Vec<Value> = text.lines().map(|line| line.parse().unwrap()).collect();
        is_near(&reports[0]["rate_hz"]).then_some(reports)
    });
    let number = |field: &str| reports[0][field].as_f64().unwrap();
    assert_eq!((number("messages"), number("missed")), (40.0, 0.0));
    assert!((number("bytes_per_second") / number("rate_hz") - 5.0).abs() < 1e-6);
    assert!(0.0 < number("mean_age_ms") && number("mean_age_ms") <= number("max_age_ms"));
    assert_eq!((&reports[1]["messages"], &reports[1]["max_age_ms"]), (&json!(0), &Value::Null));

    let table = watched.hub.spawn(&["sub", "/amr-1/*", "--stats", "--every", "50ms"]);
    table.wait_for_stdout("all 2 flows");
    assert!(!table.stdout().contains("12345\n"));
}

#[test]
fn a_flow_names_the_subscribers_that_a_rule_or_a_hold_keeps_from_it() {
    let config = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&config, "[[access]]\nwho = 'wall'\nnames = '/fleet/**'\ndeny = 'subscribe'")
        .unwrap();
    let watched = Watched::start(&["--config", config.path().to_str().unwrap()]);
    let clients = [("wall", Role::Observer), ("amr-1", Role::Robot), ("amr-2", Role::Robot)]
        .map(|(name, role)| watched.hub.client(name, role));
    let _all = clients[0].subscribe("/**").unwrap();
    let _helms = [1, 2].map(|robot| clients[robot].commands("/fleet/cmd_vel").unwrap());
    let _commander = watched.hub.spawn(&["pub", "/fleet/cmd_vel", "go", "--repeat"]);
    watched.hub.run(&["hold", "amr-1", "--timeout", "20s"]).success();
    let expected = "amr-1 has subscribed, but a hold keeps the flow from it\n\
                    wall has subscribed, but access rule 1 keeps the flow from it\n";
    let said = eventually("the withheld subscribers", || {
        let said = watched.hub.run(&["flows", "/fleet/cmd_vel", "--window", "0s"]).success();
        said.contains(expected).then_some(said)
    });
    assert!(!said.contains("amr-2 has subscribed"), "{said}");
}

#[test]
fn a_long_listing_comes_whole_in_pages_and_only_to_those_allowed() {
    let watched = Watched::start(&[]);
    let robot = watched.hub.client("amr-1", Role::Robot);
    let _flows = many_flows(&robot, 2500);
    let expected: Vec<_> = (0..2500).map(|number| format!("/amr-1/bulk/{number:04}")).collect();
    assert_eq!(watched.names(&["flows", "/*/bulk/*", "--window", "1ms"]), expected);
    let limited = watched.hub.run(&["flows", "/*/bulk/*", "--window", "0s", "--limit", "2"]);
    assert_eq!(
        (limited.success().lines().count(), &*limited.stderr),
        (3, "2 of 2500 flows shown\n")
    );

    let observer = watched.hub.client("wall", Role::Observer);
    let refusal = |client: &flowhub::Client, operation, params| match client
        .call(operation, params, PATIENCE)
    {
        Err(Error::Refused(refusal)) => refusal.code,
        other => panic!("{other:?}"),
    };
    let page = observer.call("/hub/flows", json!({ "window_ms": 0 }), PATIENCE).unwrap();
    assert_eq!((&page["total"], page["rows"].as_array().unwrap().len()), (&json!(2501), 1000));
    let next = json!({ "next": page["next"] });
    assert_eq!(refusal(&observer, "/hub/clients", next.clone()), RefusalCode::Failed);
    observer.call("/hub/flows", next.clone(), PATIENCE).unwrap();
    assert_eq!(refusal(&observer, "/hub/flows", next), RefusalCode::Failed);
    let bad = [
        json!({ "patern": "/a" }),
        json!({ "pattern": "a" }),
        json!({ "window_ms": u64::MAX }),
        json!(7),
    ];
    for params in bad {
        assert_eq!(refusal(&observer, "/hub/flows", params), RefusalCode::Invalid);
    }
    assert_eq!(refusal(&robot, "/hub/flows", json!({})), RefusalCode::Forbidden);
}

#[test]
fn a_name_cannot_take_over_the_terminal_and_a_latched_value_stays_listed() {
    let watched = Watched::start(&[]);
    watched.hub.run(&["pub", "/site/\u{202e}pam", "v1", "--latched"]).success();
    let table = eventually("the flow to close", || {
        Some(watched.hub.run(&["flows", "--window", "0s"]).success())
            .filter(|it| it.contains("CLOSED"))
    });
    assert!(table.contains(r"/site/\u{202e}pam") && table.contains("reliable latched"), "{table}");
    assert!(
        !watched.hub.run(&["flows", "--window", "0s", "--json"]).success().contains('\u{202e}')
    );
    let none = watched.hub.run(&["flows", "/nothing"]);
    assert_eq!((&*none.success(), &*none.stderr), ("", "no flows found\n"));
}

#[test]
fn stats_can_cover_just_a_window() {
    let watched = Watched::start(&[]);
    watched.hub.run(&["pub", "/site/a", "unheard"]).success();
    let all = watched.hub.run(&["stats"]).success();
    assert!(all.contains("no_subscriber") && all.contains(&watched.http.to_string()), "{all}");
    assert!(!watched.hub.run(&["stats", "--window", "10ms"]).success().contains("no_subscriber"));
    let window = watched.json(&["stats", "--window", "10ms"]);
    assert_eq!(
        (&window["received"], &watched.json(&["stats"])["received"]),
        (&json!(0), &json!(1))
    );
    assert!(Duration::from_secs_f64(window["window_seconds"].as_f64().unwrap()).as_millis() >= 10);
}

#[test]
#[ignore = "needs bash"]
fn bash_completes_a_subcommand_and_a_flag() {
    let directory = tempfile::tempdir().unwrap();
    let script =
        flowhub_test_support::process::flowhub(directory.path(), &["completions", "bash"]).output();
    let script = String::from_utf8(script.unwrap().stdout).unwrap();
    let file = directory.path().join("completions");
    std::fs::write(&file, script).unwrap();
    let complete = r#"source "$0"; COMP_WORDS=(flowhub "$@"); COMP_CWORD=$#
        _flowhub flowhub "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}""#;
    for (words, expected) in [(&["cli"][..], "clients\n"), (&["flows", "--dro"], "--dropping\n")] {
        let mut bash = std::process::Command::new("bash");
        let output = bash.args(["-c", complete]).arg(&file).args(words).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout), expected);
    }
}
