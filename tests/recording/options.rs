//! What `flowhub record` takes, how it divides that, and what it makes of ROS 2's flows.

use std::time::Duration;

use flowhub::{Client, PublishOptions, Publisher, Qos, Role, Schema};
use flowhub_test_support::process::{HubProcess, PATIENCE, Process, Signal, eventually, isolated};
use mcap::records::Record;

use crate::files::{count, indexed, noise, path_in, read, recordings_in, start_recorder, texts};

fn ros_publisher(robot: &Client, name: &str, qos: Qos) -> Publisher {
    let schema = Schema {
        name: "std_msgs/msg/String".into(),
        encoding: "cdr".into(),
        definition_encoding: "ros2msg".into(),
        definition: b"string data".into(),
    };
    robot.publisher(name, PublishOptions::new(qos).schema(schema)).unwrap()
}

/// It also checks the checksum of the whole file.
fn profile(path: &str) -> String {
    let bytes = std::fs::read(path).unwrap();
    let records =
        Vec::from_iter(mcap::read::LinearReader::new(&bytes).unwrap().map(Result::unwrap));
    let Record::Header(header) = &records[0] else { panic!("no header") };
    let footer = mcap::read::footer(&bytes).unwrap();
    if footer.summary_start > 0 {
        let (data, end) =
            bytes[..footer.summary_start as usize].split_at(footer.summary_start as usize - 13);
        assert_eq!(crc32fast::hash(data).to_le_bytes(), end[9..]);
    }
    header.profile.clone()
}

#[test]
fn a_recording_is_a_ros_2_bag_until_it_has_another_flow() {
    let hub = HubProcess::start(&[]);
    let robot = hub.client("amr", Role::Robot);
    let [pure, mixed] = ["pure.mcap", "mixed.mcap"].map(|name| path_in(&hub.directory, name));
    let mut recorders = [
        start_recorder(&hub, "/amr/map", &pure, &["--count", "1"]),
        start_recorder(&hub, "/amr/*", &mixed, &["--count", "3"]),
    ];
    let map = ros_publisher(&robot, "map", Qos::reliable().keep_last(3));
    map.publish("a").unwrap();
    eventually("the flush", || (count(&mixed) == 1).then_some(()));
    assert_eq!(profile(&mixed), "ros2");
    hub.run(&["pub", "/amr/note", "b", "--latched"]).success();
    let later = ros_publisher(&robot, "later", Qos::reliable().latched());
    later.publish("c").unwrap();
    let [quiet, warned] = recorders.each_mut().map(|recorder| recorder.finish().stderr);
    assert!(!quiet.contains("--ros2") && warned.contains("/amr/note is not a ROS 2 topic"));
    assert_eq!([profile(&pure), profile(&mixed)], ["ros2", ""]);
    let offered = &read(&pure)[0].channel.metadata["offered_qos_profiles"];
    assert!(offered.contains("depth: 3\n  reliability: 1\n  durability: 1\n"), "{offered}");
}

#[test]
fn with_ros2_names_are_legal_and_a_replay_restores_them() {
    let hub = HubProcess::start(&[]);
    let (out, robot) = (path_in(&hub.directory, "out.mcap"), hub.client("amr-7", Role::Robot));
    let map = ros_publisher(&robot, "map", Qos::reliable().latched());
    map.publish("cells").unwrap();
    let mut recorder = start_recorder(&hub, "/**", &out, &["--ros2"]);
    eventually("the flush", || (count(&out) == 1).then_some(()));
    recorder.signal(Signal::INT);
    let outcome = recorder.finish();
    assert!(
        outcome.success().ends_with("none lost\n") && outcome.stderr.contains("/presence/amr-7")
    );
    assert_eq!(
        (&*profile(&out), texts(&out)),
        ("ros2", [("/amr_7/map".into(), vec!["cells".into()])].into())
    );
    let mut viewer = hub.subscribe(&["/replay/**", "--count", "1"]);
    hub.run(&["replay", &out]).success();
    assert_eq!(viewer.finish().success(), "/replay/amr-7/map cells\n");
}

#[test]
fn overlapping_patterns_take_a_flow_once_and_an_excluded_one_is_not_even_sent() {
    let hub = HubProcess::start(&[]);
    let (out, robot) = (path_in(&hub.directory, "out.mcap"), hub.client("amr", Role::Robot));
    let flags = ["/*/log", "/dock/*", "--exclude", "/*/camera", "--exclude", "/typo"];
    let mut recorder = start_recorder(&hub, "/amr/**", &out, &flags);
    let camera = robot.publisher("camera", Qos::telemetry()).unwrap();
    for name in ["/amr/log", "/tug/log", "/dock/state", "/tug/other"] {
        hub.run(&["pub", name, "x"]).success();
    }
    eventually("the decline", || (!camera.status().subscribed).then_some(()));
    camera.publish("frame").unwrap();
    recorder.signal(Signal::INT);
    let outcome = recorder.finish();
    assert!(outcome.success().ends_with("none lost\n"), "{}", outcome.stderr);
    assert!(
        outcome.stderr.contains("/typo matched no") && !outcome.stderr.contains("camera matched")
    );
    let expected =
        ["/amr/log", "/dock/state", "/tug/log"].map(|name| (name.into(), vec!["x".into()]));
    assert_eq!(texts(&out), expected.into());
}

#[test]
fn a_rate_thins_all_but_latched_flows_and_that_is_no_loss() {
    let hub = HubProcess::start(&[]);
    let (out, robot) = (path_in(&hub.directory, "out.mcap"), hub.client("amr", Role::Robot));
    let mut recorder = start_recorder(&hub, "/amr/**", &out, &["--rate", "0.001"]);
    let flows = [("scan", Qos::reliable()), ("mode", Qos::reliable().latched())];
    for publisher in flows.map(|(name, qos)| robot.publisher(name, qos).unwrap()) {
        ["1", "2", "3"].iter().for_each(|text| publisher.publish(text).unwrap());
        publisher.flush(PATIENCE).unwrap();
    }
    eventually("the flush", || (count(&out) >= 4).then_some(()));
    recorder.signal(Signal::INT);
    let outcome = recorder.finish();
    assert!(outcome.success().ends_with("none lost\n"), "{}", outcome.stderr);
    assert_eq!(
        (&*texts(&out)["/amr/scan"].concat(), &*texts(&out)["/amr/mode"].concat()),
        ("1", "123")
    );
}

#[test]
fn each_file_has_the_latched_messages_and_the_set_has_them_once() {
    let hub = HubProcess::start(&[]);
    let (out, robot) = (path_in(&hub.directory, "run.mcap"), hub.client("amr", Role::Robot));
    let mut recorder =
        start_recorder(&hub, "/amr/**", &out, &["--split-time", "1s", "--count", "6"]);
    let frames = robot.publisher("frames", Qos::reliable().keep_last(2)).unwrap();
    let brief =
        robot.publisher("brief", Qos::reliable().latched().ttl(Duration::from_secs(3))).unwrap();
    ["a", "b", "c"].iter().for_each(|text| frames.publish(text).unwrap());
    eventually("the frames", || (count(&out) > 0).then_some(()));
    brief.publish("d").unwrap();
    for (text, pause) in [("e", 3200), ("f", 1200)] {
        std::thread::sleep(Duration::from_millis(pause));
        hub.run(&["pub", "/amr/log", text]).success();
    }
    assert!(recorder.finish().success().starts_with("recorded 6 "));
    let mut files = recordings_in(hub.directory.path());
    files.retain(|file| texts(file.to_str().unwrap()).contains_key("/amr/log"));
    assert!(!files.is_empty() && !texts(&out).contains_key("/amr/log"));
    for file in files.iter().map(|file| file.to_str().unwrap()) {
        assert_eq!(texts(file)["/amr/frames"], ["b", "c"]);
        assert!(!texts(file).contains_key("/amr/brief"));
        assert!(hub.run(&["cat", "--raw", file]).success().starts_with("bc"));
    }
    let set = path_in(&hub.directory, "");
    assert_eq!(hub.run(&["cat", "--raw", &set]).success(), "abcdef");
    assert!(hub.run(&["info", &set]).success().contains("messages  6\nloss      "));
    assert!(hub.run(&["cat", &out]).stderr.contains("run.1.mcap is not included"));
}

#[test]
fn latched_messages_larger_than_a_file_do_not_make_a_file_of_each_message() {
    let hub = HubProcess::start(&[]);
    let (out, robot) = (path_in(&hub.directory, "run.mcap"), hub.client("amr", Role::Robot));
    let mut recorder = start_recorder(&hub, "/amr/**", &out, &["--split", "1", "--count", "11"]);
    let map = robot.publisher("map", Qos::reliable().latched()).unwrap();
    map.publish(noise(2 << 20, 1)).unwrap();
    eventually("the map", || (count(&out) == 1).then_some(()));
    let log = robot.publisher("log", Qos::reliable()).unwrap();
    (0..10).for_each(|_| log.publish("x").unwrap());
    recorder.finish().success();
    assert_eq!(recordings_in(hub.directory.path()).len(), 2);
}

#[test]
fn at_its_size_limit_a_recording_stops_or_deletes_its_oldest_files() {
    for flags in [&[][..], &["--delete-oldest"]] {
        let hub = HubProcess::start(&[]);
        let (out, robot) = (path_in(&hub.directory, "run.mcap"), hub.client("amr", Role::Robot));
        let limits = [&["--max-size", "2MB", "--count", "100"], flags].concat();
        let mut recorder = start_recorder(&hub, "/amr/**", &out, &limits);
        let cloud = robot.publisher("cloud", Qos::reliable()).unwrap();
        (0..100).for_each(|seed| cloud.publish(noise(50_000, seed)).unwrap());
        let (outcome, files) = (recorder.finish(), recordings_in(hub.directory.path()));
        let bytes: u64 = files.iter().map(|file| file.metadata().unwrap().len()).sum();
        assert!((1_000_000..=2_000_000).contains(&bytes), "{bytes} with {flags:?}");
        let has = |seed| files.iter().flat_map(read).any(|it| *it.data == noise(50_000, seed));
        if flags.is_empty() {
            assert!(outcome.status.code() == Some(1) && outcome.stderr.contains("its --max-size"));
            assert!(has(0) && indexed(&out) > 0);
        } else {
            assert!(outcome.status.success() && outcome.stderr.contains("files were deleted"));
            assert!(!has(0) && has(99));
        }
    }
}

#[test]
fn a_disk_that_is_down_to_its_reserve_gets_no_file() {
    let hub = HubProcess::start(&[]);
    let out = path_in(&hub.directory, "run.mcap");
    let outcome = hub.run(&["record", "/a", "--out", &out, "--reserve", "900000000GB"]);
    outcome.fails_with(&["cannot start", "its reserve"]);
    assert!(recordings_in(hub.directory.path()).is_empty());
}

#[test]
#[ignore = "needs root, for a mount namespace"]
fn as_root_a_recording_that_fills_its_disk_leaves_the_reserve() {
    let hub = HubProcess::start(&[]);
    let (disk, robot) = (path_in(&hub.directory, "disk"), hub.client("amr", Role::Robot));
    let script = r#"mkdir "$1"; mount -t tmpfs -o size=20m tmpfs "$1"; cd "$1"
        "$0" record /amr/cloud --out run.mcap; "$0" info run.mcap && head -c 1000000 /dev/zero >other"#;
    let mut command = isolated("unshare", hub.directory.path());
    command.args(["-m", "sh", "-c", script, env!("CARGO_BIN_EXE_flowhub"), &disk]);
    let mut recorder = Process::start(command);
    recorder.wait_for_stderr("recording /");
    let cloud = robot.publisher("cloud", Qos::reliable()).unwrap();
    (0..100).for_each(|seed| cloud.publish(noise(250_000, seed)).unwrap());
    let outcome = recorder.finish();
    assert!(outcome.stderr.contains("reserve of 1.00 MiB"), "{}", outcome.stderr);
    assert!(outcome.success().contains("files     1, 19."), "{}", outcome.success());
}
