//! What `flowhub record` writes, however it ends.

use std::process::Command;
use std::time::{Duration, SystemTime};

use flowhub::{PublishOptions, Qos, Role, Schema};
use flowhub_test_support::process::{HubProcess, PATIENCE, Process, Signal, eventually, isolated};

use crate::files::{
    count, indexed, loss_record, noise, path_in, read, recordings_in, start_recorder, texts,
};

fn now_ns() -> u64 {
    SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap().as_nanos() as u64
}

#[test]
fn ctrl_c_leaves_a_whole_file_with_schemas_sequences_and_times() {
    let hub = HubProcess::start(&[]);
    let (out, robot) = (path_in(&hub.directory, "out.mcap"), hub.client("amr-7", Role::Robot));
    let schema = Schema {
        name: "Map".into(),
        encoding: "cdr".into(),
        definition_encoding: "ros2msg".into(),
        definition: b"int8[] cells".into(),
    };
    let map = robot
        .publisher("map", PublishOptions::new(Qos::reliable().latched()).schema(schema))
        .unwrap();
    map.publish("old").unwrap();
    map.flush(PATIENCE).unwrap();
    let before = now_ns();
    let mut recorder = start_recorder(&hub, "/amr-7/**", &out, &[]);
    let state = robot.publisher("state", PublishOptions::new(Qos::reliable()).json()).unwrap();
    (1..=1000).for_each(|number| state.publish(number.to_string()).unwrap());
    eventually("the messages", || (count(&out) == 1001).then_some(()));
    recorder.signal(Signal::INT);
    assert_eq!(
        recorder.finish().success(),
        format!("recorded 1001 messages to {out}; none lost\n")
    );

    let (maps, states): (Vec<_>, Vec<_>) =
        read(&out).into_iter().partition(|message| message.channel.topic == "/amr-7/map");
    let (channel, schema) = (&maps[0].channel, maps[0].channel.schema.as_ref().unwrap());
    assert_eq!(
        (&*schema.name, &*schema.encoding, &*schema.data),
        ("Map", "ros2msg", &b"int8[] cells"[..])
    );
    assert_eq!(
        (&*channel.message_encoding, &*channel.metadata["flowhub.publisher"]),
        ("cdr", "amr-7")
    );
    assert!(maps[0].publish_time < before + 1_000_000 && before < maps[0].log_time);
    assert_eq!((&*states[0].channel.message_encoding, &states[0].channel.schema), ("json", &None));
    for (number, message) in (1..).zip(&states) {
        assert_eq!((message.sequence, &*message.data), (number, number.to_string().as_bytes()));
        assert!(
            message.publish_time < message.log_time
                && (before..now_ns()).contains(&message.log_time)
        );
    }
    let summary = mcap::Summary::read(&std::fs::read(&out).unwrap()).unwrap().unwrap();
    assert_eq!(summary.stats.unwrap().message_count, 1001);
    assert_eq!(loss_record(&out)["lost"], "0");
}

#[test]
fn kill_9_leaves_a_valid_file_that_replays_and_is_called_cut_off() {
    let hub = HubProcess::start(&[]);
    let out = path_in(&hub.directory, "out.mcap");
    let mut recorder = start_recorder(&hub, "/a/b", &out, &[]);
    for (index, text) in ["one", "two"].into_iter().enumerate() {
        hub.run(&["pub", "/a/b", text]).success();
        eventually("the flush", || (count(&out) > index).then_some(()));
    }
    recorder.signal(Signal::KILL);
    recorder.finish();
    assert_eq!(texts(&out)["/a/b"], ["one", "two"]);

    let mut subscriber = hub.subscribe(&["/replay/a/b", "--count", "2"]);
    let replayed = hub.run(&["replay", &out, "--speed", "max"]);
    assert!(
        replayed.success().contains("replayed 2 messages")
            && replayed.stderr.contains("was cut off")
    );
    assert_eq!(subscriber.finish().success(), "one\ntwo\n");
}

#[test]
fn a_file_is_overwritten_only_when_asked_and_only_by_a_recording_that_starts() {
    let hub = HubProcess::start(&[]);
    let out = path_in(&hub.directory, "out.mcap");
    let precious = noise(100_000, 1);
    std::fs::write(&out, &precious).unwrap();
    hub.run(&["record", "/**", "--out", &out]).fails_with(&["exists", "--force"]);
    hub.run(&["record", "/a b", "--out", &out, "--force"]).fails_with(&["not a valid name"]);
    assert!(std::fs::read(&out).unwrap() == precious);

    let mut recorder = start_recorder(&hub, "/a/**", &out, &["--force", "--count", "1"]);
    hub.run(&["record", "/**", "--out", &out, "--force"]).fails_with(&["another recorder"]);
    hub.run(&["pub", "/a/b", "new"]).success();
    recorder.finish().success();
    assert_eq!(texts(&out)["/a/b"], ["new"]);
}

#[test]
fn messages_that_expire_are_reported_as_lost() {
    for qos in [Qos::reliable(), Qos::telemetry()] {
        let hub = HubProcess::start(&[]);
        let (out, robot) = (path_in(&hub.directory, "out.mcap"), hub.client("amr-7", Role::Robot));
        let mut recorder = start_recorder(&hub, "/amr-7/**", &out, &[]);
        let ttl = Duration::from_millis(400);
        let publisher = robot.publisher("scan", qos.ttl(ttl)).unwrap();
        publisher.publish("first").unwrap();
        eventually("the flow", || (count(&out) == 1).then_some(()));
        recorder.signal(Signal::STOP);
        (0..5).for_each(|_| publisher.publish("stale").unwrap());
        std::thread::sleep(ttl + ttl / 2);
        recorder.signal(Signal::CONT);
        recorder.signal(Signal::TERM);
        let outcome = recorder.finish();
        let line = String::from_utf8_lossy(&outcome.stdout);
        assert!(line.contains("5 lost"), "{line}{}", outcome.stderr);
        assert_eq!(outcome.status.code(), Some(qos.is_reliable().into()), "{}", outcome.stderr);
        assert!(outcome.stderr.contains("lost 5 of "), "{}", outcome.stderr);
        assert_eq!((read(&out).len(), &*loss_record(&out)["lost"]), (1, "5"));
    }
}

#[test]
fn it_records_across_a_restart_of_the_hub_and_says_what_may_be_missing() {
    let mut hub = HubProcess::start(&[]);
    let out = path_in(&hub.directory, "out.mcap");
    let mut recorder = start_recorder(&hub, "/a/b", &out, &["--count", "1"]);
    hub.process.signal(Signal::TERM);
    hub.restart();
    hub.run(&["pub", "/a/b", "back", "--latched"]).success();
    let outcome = recorder.finish();
    assert!(outcome.success().ends_with("some may be missing\n"), "{}", outcome.success());
    assert!(outcome.stderr.contains("the hub was out of reach"), "{}", outcome.stderr);
    assert_eq!(texts(&out)["/a/b"], ["back"]);
}

#[test]
fn a_split_recording_has_each_message_once_and_overwrites_no_part() {
    let hub = HubProcess::start(&[]);
    let (out, robot) = (path_in(&hub.directory, "out.mcap"), hub.client("amr-7", Role::Robot));
    let taken = path_in(&hub.directory, "out.1.mcap");
    std::fs::write(&taken, "precious").unwrap();
    let mut recorder =
        start_recorder(&hub, "/amr-7/**", &out, &["--split", "1", "--count", "3", "--force"]);
    let publisher = robot.publisher("cloud", Qos::reliable()).unwrap();
    (0..3).for_each(|seed| publisher.publish(noise(1 << 20, seed)).unwrap());
    recorder.finish().success();
    assert_eq!(recordings_in(hub.directory.path()).len(), 4);
    assert_eq!(std::fs::read_to_string(taken).unwrap(), "precious");
    for (seed, name) in (0..).zip(["out.mcap", "out.2.mcap", "out.3.mcap"]) {
        let messages = read(path_in(&hub.directory, name));
        assert!(messages.len() == 1 && *messages[0].data == noise(1 << 20, seed), "{name}");
    }
}

#[test]
fn a_write_that_fails_ends_the_recording_and_leaves_a_whole_file() {
    let hub = HubProcess::start(&[]);
    let (out, robot) = (path_in(&hub.directory, "out.mcap"), hub.client("amr-7", Role::Robot));
    let mut limited: Command = isolated("sh", hub.directory.path());
    limited.args(["-c", r#"ulimit -f 100; exec "$@""#, "sh", env!("CARGO_BIN_EXE_flowhub")]);
    limited.args(["record", "/amr-7/**", "--out", &out]);
    let mut recorder = Process::start(limited);
    recorder.wait_for_stderr("recording /");
    let publisher = robot.publisher("cloud", Qos::reliable()).unwrap();
    publisher.publish("small").unwrap();
    eventually("the flush", || (count(&out) == 1).then_some(()));
    publisher.publish(noise(200_000, 1)).unwrap();
    let outcome = recorder.finish();
    assert_eq!(outcome.status.code(), Some(1));
    assert!(
        outcome.stderr.contains("cannot write") && outcome.stderr.contains("File too large"),
        "{}",
        outcome.stderr
    );
    assert_eq!(texts(&out)["/amr-7/cloud"], ["small"]);
    assert_eq!((indexed(&out), &*loss_record(&out)["certain"]), (1, "false"));
}

#[test]
fn a_recording_can_go_to_a_pipe_and_ends_after_its_duration() {
    let hub = HubProcess::start(&[]);
    hub.run(&["pub", "/a/b", "kept", "--latched"]).success();
    let outcome =
        hub.run(&["record", "/a/b", "--out", "/dev/stdout", "--force", "--duration", "1s"]);
    outcome.success();
    let out = path_in(&hub.directory, "out.mcap");
    std::fs::write(&out, outcome.stdout).unwrap();
    assert_eq!(texts(&out)["/a/b"], ["kept"]);
}

#[test]
fn a_flow_that_the_hub_drops_whole_is_counted_as_lost() {
    let directory = tempfile::tempdir().unwrap();
    let (config, out) = (path_in(&directory, "hub.toml"), path_in(&directory, "out.mcap"));
    std::fs::write(&config, "[[quota]]\nrole = 'robot'\nbytes_per_second = 1000").unwrap();
    let hub = HubProcess::start(&["--config", &config]);
    let robot = hub.client("amr-7", Role::Robot);
    let mut recorder = start_recorder(&hub, "/amr-7/pose", &out, &[]);
    let _watcher = hub.client("wall", Role::Observer).subscribe("/amr-7/spender").unwrap();
    let [spender, pose] = ["spender", "pose"]
        .map(|name| robot.publisher(name, Qos::telemetry().ttl(PATIENCE)).unwrap());
    eventually("the quota to be spent", || {
        spender.publish(noise(60_000, 1)).unwrap();
        (hub.stats()["drops"]["over_quota"] != 0).then_some(())
    });
    pose.publish("dropped").unwrap();
    pose.flush(PATIENCE).unwrap();
    recorder.signal(Signal::TERM);
    let outcome = recorder.finish();
    assert!(outcome.success().ends_with("; 1 lost\n"), "{}", outcome.success());
    assert!(outcome.stderr.contains("lost 1 of /amr-7/pose: dropped "), "{}", outcome.stderr);
    assert_eq!(loss_record(&out)["certain"], "true");
}

#[test]
fn a_best_effort_publisher_that_is_cut_off_leaves_a_doubt() {
    let hub = HubProcess::start(&[]);
    let (out, robot) = (path_in(&hub.directory, "out.mcap"), hub.client("amr-7", Role::Robot));
    let mut recorder = start_recorder(&hub, "/amr-7/pose", &out, &[]);
    let pose = robot.publisher("pose", Qos::telemetry().ttl(PATIENCE)).unwrap();
    eventually("the flow", || {
        pose.publish("here").unwrap();
        (count(&out) > 0).then_some(())
    });
    hub.run(&["revoke", "amr-7"]).success();
    eventually("the cut", || pose.publish("here").err());
    recorder.signal(Signal::TERM);
    let outcome = recorder.finish();
    assert!(outcome.stderr.contains("/amr-7/pose was cut off"), "{}", outcome.stderr);
    assert_eq!(loss_record(&out)["certain"], "false");
}
