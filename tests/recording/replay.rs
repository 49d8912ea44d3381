//! What `flowhub replay` publishes, and what it must not.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use flowhub::{Class, Drive, Qos, Received, Role};
use flowhub_test_support::process::{HubProcess, Outcome, PATIENCE, Signal, connect, eventually};

use crate::files::{Builder, MS, path_in, write_topics};

/// Replays `count` messages, and returns the class of each flow that was opened.
fn flows_of(hub: &HubProcess, args: &[&str], count: usize) -> (BTreeMap<String, Class>, Outcome) {
    let subscriber = connect(&hub.operator()).subscribe("/**").unwrap();
    let outcome = hub.run(&[&["replay"], args].concat());
    let expected = format!("replayed {count} messages on {count} flows");
    assert!(outcome.success().starts_with(&expected), "{}", outcome.success());
    let mut flows = BTreeMap::new();
    while flows.len() < count {
        if let Received::Opened(flow) = subscriber.next_timeout(PATIENCE).unwrap()
            && &*flow.publisher != "hub"
        {
            flows.insert(flow.name.to_string(), flow.qos.class);
        }
    }
    (flows, outcome)
}

fn names(flows: &BTreeMap<String, Class>) -> Vec<&str> {
    flows.keys().map(String::as_str).collect()
}

fn write_drive(path: &str) {
    let mut builder = Builder::new(path);
    let command = serde_json::to_string(&Qos::command()).unwrap();
    let arm = builder.channel("/arm", "Joints", b"", &[("flowhub.qos", &command)]);
    builder.write(arm, 0, "lift");
    for topic in ["/cmd_vel", "/cmd_vel_nav", "base/cmd_vel/", "/odometry"] {
        let channel = builder.topic(topic);
        builder.write(channel, 0, "go");
    }
    builder.finish();
}

#[test]
fn commands_play_under_replay_and_elsewhere_only_when_named() {
    let hub = HubProcess::start(&[]);
    let file = path_in(&hub.directory, "drive.mcap");
    write_drive(&file);
    let (flows, _) = flows_of(&hub, &[&file], 5);
    assert!(flows.keys().all(|name| name.starts_with("/replay/")), "{flows:?}");

    for prefix in ["/amr-7", "/", "/replayer", "/replay/shared"] {
        let (flows, outcome) = flows_of(&hub, &[&file, "--prefix", prefix, "--filter", "/**"], 1);
        assert_eq!(names(&flows), [format!("{}/odometry", prefix.trim_end_matches('/'))]);
        assert!(outcome.stderr.contains("add --command /cmd_vel\n"), "{}", outcome.stderr);
    }
    let (flows, _) = flows_of(&hub, &[&file, "--prefix", "/amr-7", "--command", "arm"], 2);
    assert_eq!((flows["/amr-7/arm"], flows["/amr-7/odometry"]), (Class::Command, Class::Reliable));
    let (flows, _) = flows_of(&hub, &[&file, "--prefix", "/amr-7", "--filter", "/cmd_vel"], 1);
    assert_eq!(flows["/amr-7/cmd_vel"], Class::Command);
    hub.run(&["replay", &file, "--prefix", "/amr-7", "--command", "/**"])
        .fails_with(&["whole name"]);
    hub.run(&["replay", &file, "--prefix", "/replay/../amr-7"]).fails_with(&["not a valid name"]);
}

#[test]
fn a_robot_is_driven_only_by_the_replay_that_names_its_command() {
    let hub = HubProcess::start(&[]);
    let (stray, meant) =
        (path_in(&hub.directory, "stray.mcap"), path_in(&hub.directory, "meant.mcap"));
    write_drive(&stray);
    write_topics(&meant, &["/cmd_vel"]);
    let robot = hub.client("amr-7", Role::Robot);
    let commands = robot.commands("cmd_vel").unwrap();
    hub.run(&["replay", &stray]).success();
    hub.run(&["replay", &stray, "--prefix", "/amr-7", "--recorded-qos"]).success();
    assert_eq!(robot.ledger().received, 0);
    let _replay =
        hub.spawn(&["replay", &meant, "--prefix", "/amr-7", "--command", "/cmd_vel", "--loop"]);
    let command = eventually("a command", || match commands.recv() {
        Drive::Command(command) => Some(command),
        Drive::Stop(_) => None,
    });
    assert_eq!(command.payload, "/cmd_vel");
}

#[test]
fn a_fast_replay_keeps_within_a_commands_rate() {
    let hub = HubProcess::start(&[]);
    let file = path_in(&hub.directory, "a.mcap");
    let mut builder = Builder::new(&file);
    let channel = builder.topic("/cmd_vel");
    (0..1500).for_each(|_| builder.write(channel, 0, "go"));
    builder.finish();
    let outcome = hub.run(&["replay", &file]);
    assert!(outcome.stdout.starts_with(b"replayed 1"), "{}", outcome.stderr);
    assert!(!outcome.stderr.contains("over the granted rate"), "{}", outcome.stderr);
}

#[test]
fn filters_choose_topics_and_a_slip_is_refused() {
    let hub = HubProcess::start(&[]);
    let file = path_in(&hub.directory, "a.mcap");
    write_topics(&file, &["/a/scan", "/a/pose", "b/scan", "/my topic", "/presence/amr-7"]);
    let (flows, _) = flows_of(
        &hub,
        &[&file, "--filter", "/*/scan", "--filter", "my_topic", "--exclude", "/a/**"],
        2,
    );
    assert_eq!(names(&flows), ["/replay/b/scan", "/replay/my_topic"]);
    let (_, outcome) = flows_of(&hub, &[&file, "--prefix", "/"], 4);
    assert!(outcome.stderr.contains("/presence/amr-7 belongs to the hub"), "{}", outcome.stderr);
    hub.run(&["replay", &file, "--filter", "/a/scam"]).fails_with(&["/a/scam", r#"["/a/scan""#]);
    hub.run(&["replay", &file, "--exclude", "/**"]).fails_with(&["no topic"]);
    for speed in ["0", "-1", "nan", "fast"] {
        hub.run(&["replay", &file, &format!("--speed={speed}")]).fails_with(&["give a factor"]);
    }
}

#[test]
fn it_keeps_the_timing_at_the_speed_asked_and_loops() {
    let hub = HubProcess::start(&[]);
    let file = path_in(&hub.directory, "a.mcap");
    let mut builder = Builder::new(&file);
    let channel = builder.topic("/tick");
    (0..3).for_each(|index| builder.write(channel, index * 100_000 * MS, index.to_string()));
    builder.finish();
    let mut subscriber = hub.subscribe(&["/replay/tick", "--count", "6"]);
    let started = Instant::now();
    hub.run(&["replay", &file, "--speed", "500", "--loop=2"]).success();
    assert!(started.elapsed() >= Duration::from_secs(1));
    assert_eq!(subscriber.finish().success(), "0\n1\n2\n0\n1\n2\n");
    hub.run(&["replay", &file, "--max-gap", "1ms"]).success();

    let mut replay = hub.spawn(&["replay", &file]);
    replay.wait_for_stderr("--max-gap");
    replay.signal(Signal::INT);
    assert_eq!(
        replay.finish().success(),
        "replayed 1 messages on 1 flows under /replay/, until stopped\n"
    );
}

#[test]
fn a_latched_topic_serves_late_subscribers_until_the_replay_ends() {
    let hub = HubProcess::start(&[]);
    let file = path_in(&hub.directory, "a.mcap");
    let mut builder = Builder::new(&file);
    let map = builder.channel("/map", "Map", b"", &[("offered_qos_profiles", "- durability: 1")]);
    builder.write(map, 0, "the map");
    builder.write(map, 1_000_000 * MS, "much later");
    builder.finish();
    let mut replay = hub.spawn(&["replay", &file]);
    replay.wait_for_stderr("--max-gap");
    assert_eq!(hub.run(&["sub", "/replay/map", "--count", "1"]).success(), "the map\n");
    replay.signal(Signal::INT);
    replay.finish().success();
    let (client, options) =
        (connect(&hub.operator()), flowhub::SubscribeOptions::new().must_exist());
    eventually("the map to go", || client.subscribe_with("/replay/map", options.clone()).err());
}

#[test]
fn it_can_wait_for_its_subscriber() {
    let hub = HubProcess::start(&[]);
    let file = path_in(&hub.directory, "a.mcap");
    write_topics(&file, &["/a", "/b", "/c"]);
    let mut replay = hub.spawn(&["replay", &file, "--wait-for-subscriber"]);
    replay.wait_for_stderr("waiting for a subscriber");
    assert_eq!(hub.run(&["sub", "/replay/**", "--count", "3"]).success().lines().count(), 3);
    replay.finish().success();
}

#[test]
fn what_a_flow_cannot_carry_is_named_and_the_rest_plays() {
    let hub = HubProcess::start(&[]);
    let file = path_in(&hub.directory, "a.mcap");
    let mut builder = Builder::new(&file);
    let channel = builder.channel("/cloud", "Cloud", &[b'#'; 70_000], &[]);
    builder.write(channel, 0, vec![0; (16 << 20) + 1]);
    builder.write(channel, 1, "small");
    builder.finish();
    let mut subscriber = hub.subscribe(&["/replay/cloud", "--count", "1"]);
    let outcome = hub.run(&["replay", &file]);
    assert_eq!(outcome.status.code(), Some(1));
    for part in ["without its schema's definition", "1 messages were skipped: on /replay/cloud"] {
        assert!(outcome.stderr.contains(part), "{}", outcome.stderr);
    }
    assert_eq!(subscriber.finish().success(), "small\n");
}

#[test]
fn the_hubs_rules_and_limits_are_obeyed() {
    let directory = tempfile::tempdir().unwrap();
    let (config, file) = (path_in(&directory, "hub.toml"), path_in(&directory, "a.mcap"));
    let rules =
        "[[qos]]\nnames = '/*/arm'\nclass = 'command'\n[[quota]]\nwho = 'operator'\nflows = 6";
    std::fs::write(&config, format!("[limits]\npublications_per_connection = 2\n{rules}")).unwrap();
    let hub = HubProcess::start(&["--config", &config]);
    let robot = hub.client("amr-7", Role::Robot);
    let _arm = robot.commands("arm").unwrap();
    write_topics(&file, &["/arm", "/b", "/c", "/d"]);
    let outcome = hub.run(&["replay", &file, "--prefix", "/amr-7"]);
    assert!(outcome.success().starts_with("replayed 3 messages"), "{}", outcome.success());
    assert!(outcome.stderr.contains("add --command /arm"), "{}", outcome.stderr);
    assert_eq!(robot.ledger().received, 0);
    write_topics(&file, &["/a", "/b", "/c", "/d", "/e", "/f", "/g"]);
    hub.run(&["replay", &file]).fails_with(&["flows"]);
}
