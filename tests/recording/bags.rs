//! ROS 2's bags in all their forms, split sets, and the commands that look into a recording.

use std::path::Path;

use flowhub::recording::Recording;
use flowhub_test_support::process::{HubProcess, Outcome, Process, flowhub};
use mcap::WriteOptions;
use mcap::records::Metadata;
use serde_json::{Value, json};

use crate::files::{Builder, MS, path_in};

const LATCHED: &str = "- depth: 1\n  reliability: 1\n  durability: 1\n";

/// With no hub.
fn run(args: &[&str]) -> Outcome {
    Process::start(flowhub(Path::new("/nonexistent"), args)).finish()
}

fn payloads(paths: &[&str]) -> String {
    run(&[&["cat", "--raw"], paths].concat()).success()
}

fn zstd(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    zstd::encode_all(bytes.as_ref(), 1).unwrap()
}

fn write(path: &str, messages: &[(u64, &[u8])]) {
    let mut builder = Builder::new(path);
    let channel = builder.topic("/a");
    messages.iter().for_each(|(time, payload)| builder.write(channel, *time, payload));
    builder.finish();
}

fn write_database(path: &str, messages: &[(u64, &[u8])]) {
    let database = rusqlite::Connection::open(path).unwrap();
    let tables = "CREATE TABLE topics(id INTEGER PRIMARY KEY, name, type, serialization_format);
                  CREATE TABLE messages(id INTEGER PRIMARY KEY, topic_id, timestamp, data BLOB);
                  INSERT INTO topics VALUES (7, '/a', 'std_msgs/msg/String', 'cdr');";
    database.execute_batch(tables).unwrap();
    for message in messages {
        database.execute("INSERT INTO messages VALUES (NULL, 7, ?, ?)", *message).unwrap();
    }
}

fn describe(directory: &tempfile::TempDir, mode: &str, files: &[&str]) {
    let text = format!(
        "rosbag2_bagfile_information:\n  compression_mode: {mode}\n  relative_file_paths: {files:?}\n"
    );
    std::fs::write(directory.path().join("metadata.yaml"), text).unwrap();
}

#[test]
fn a_bag_is_read_whole_whatever_its_storage_and_compression() {
    type Store = fn(&str, &[(u64, &[u8])]);
    for (ending, store) in [("mcap", write as Store), ("db3", write_database)] {
        for mode in ["''", "FILE", "MESSAGE"] {
            let directory = tempfile::tempdir().unwrap();
            let suffix = if mode == "FILE" { ".zstd" } else { "" };
            let names = [9, 10].map(|number| format!("bag_{number}.{ending}{suffix}"));
            for (name, texts) in names.iter().zip([[(1, "a"), (2, "b")], [(4, "d"), (2, "c")]]) {
                let path = path_in(&directory, name);
                let stored =
                    texts.map(|(_, it)| if mode == "MESSAGE" { zstd(it) } else { it.into() });
                store(&path, &[(texts[0].0, &stored[0]), (texts[1].0, &stored[1])]);
                if mode == "FILE" {
                    std::fs::write(&path, zstd(std::fs::read(&path).unwrap())).unwrap();
                }
            }
            let bag = path_in(&directory, "");
            assert_eq!(payloads(&[&bag]), "abcd", "{ending} {mode}, with no metadata");
            describe(&directory, mode, &[&format!("bag/{}", names[0]), &names[1]]);
            write(&path_in(&directory, "stray.mcap"), &[(3, b"x")]);
            assert_eq!(payloads(&[&bag]), "abcd", "{ending} {mode}");
            assert_eq!(payloads(&[&path_in(&directory, "metadata.yaml"), &bag]), "abcd");
            assert_eq!(Recording::open(directory.path()).unwrap().channels().len(), 1);
            std::fs::remove_file(path_in(&directory, &names[1])).unwrap();
            run(&["cat", &bag]).fails_with(&["cannot read", &names[1]]);
        }
    }
}

#[test]
fn a_compressed_message_that_is_damaged_or_huge_costs_only_itself() {
    let directory = tempfile::tempdir().unwrap();
    let path = path_in(&directory, "a.mcap");
    let (good, huge) = (zstd("good"), zstd(vec![0; 40 << 20]));
    write(&path, &[(1, &good[..good.len() - 2]), (2, &huge), (3, &good)]);
    let outcome = run(&["cat", "--raw", &path]);
    assert_eq!((&*outcome.stdout, outcome.status.code()), (&b"good"[..], Some(1)));
    assert!(outcome.stderr.contains("1 compressed") && outcome.stderr.contains("1 messages over"));
}

#[test]
fn a_payload_that_only_looks_compressed_is_left_alone() {
    let directory = tempfile::tempdir().unwrap();
    let (path, packed) = (path_in(&directory, "a.mcap"), zstd("x"));
    for (library, mode) in [("flowhub 0.1.0", None), ("other", Some("compression_mode: ''"))] {
        let mut builder = Builder::with(&path, WriteOptions::new().library(library));
        let channel = builder.topic("/a");
        builder.write(channel, 1, &packed);
        let metadata =
            mode.iter().map(|it| ("serialized_metadata".into(), it.to_string())).collect();
        builder.0.write_metadata(&Metadata { name: "rosbag2".into(), metadata }).unwrap();
        builder.finish();
        let recording = Recording::open(Path::new(&path)).unwrap();
        assert_eq!(recording.timeline().next_entry().unwrap().unwrap().payload, packed);
    }
}

#[test]
fn a_set_may_have_more_files_than_can_be_open() {
    let directory = tempfile::tempdir().unwrap();
    (0..300).for_each(|time| write(&path_in(&directory, &format!("{time}.mcap")), &[(time, b"x")]));
    let mut limited = flowhub_test_support::process::isolated("sh", directory.path());
    limited.args(["-c", r#"ulimit -n 200; exec "$@""#, "sh", env!("CARGO_BIN_EXE_flowhub")]);
    limited.args(["cat", "--raw", &path_in(&directory, "")]);
    assert_eq!(Process::start(limited).finish().success(), "x".repeat(300));
}

/// A map and three transforms at the start, and then a number each second, each in its own chunk.
fn write_drive(path: &str) {
    let mut builder = Builder::with(path, WriteOptions::new().chunk_size(Some(1)));
    let mut latched =
        |topic| builder.channel(topic, "T", b"", &[("offered_qos_profiles", LATCHED)]);
    let (map, transforms, odometry) =
        (latched("/map"), latched("/tf_static"), builder.topic("/odom"));
    let start = 1_800_000_000_000 * MS;
    ["old", "new"].iter().for_each(|text| builder.write(map, start, text));
    ["laser", "imu", "camera"].iter().for_each(|text| builder.write(transforms, start, text));
    (0..10)
        .for_each(|second| builder.write(odometry, start + second * 1000 * MS, second.to_string()));
    builder.finish();
}

#[test]
fn an_excerpt_starts_with_what_was_latched_and_a_late_viewer_gets_every_transform() {
    let hub = HubProcess::start(&[]);
    let path = path_in(&hub.directory, "drive.mcap");
    write_drive(&path);
    let mut early = hub.subscribe(&["/old/*", "--count", "7"]);
    let window = ["--start", "3", "--end", "2027-01-15T08:00:05Z", "--speed", "max"];
    let played = hub.run(&[&["replay", &path, "--prefix", "/old"][..], &window].concat()).success();
    assert!(played.starts_with("replayed 7 messages"), "{played}");
    let printed = early.finish().success();
    let of = |topic| Vec::from_iter(printed.lines().filter_map(|line| line.strip_prefix(topic)));
    assert_eq!((of("/old/odom "), of("/old/map ")), (vec!["3", "4", "5"], vec!["new"]));
    let late = hub.run(&["sub", "/old/tf_static", "--count", "3"]).success();
    assert_eq!(late, "laser\nimu\ncamera\n");

    hub.run(&["replay", &path, "--start", "1m"]).fails_with(&["nothing in that time", "9.000s"]);
    hub.run(&["replay", &path, "--start", "5s", "--end", "2s"]).fails_with(&["before --start"]);
}

#[test]
fn info_summarises_and_cat_prints() {
    let directory = tempfile::tempdir().unwrap();
    let path = path_in(&directory, "drive.mcap");
    write_drive(&path);
    let summary: Value = serde_json::from_str(&run(&["info", &path, "--json"]).success()).unwrap();
    let figures = ["start", "seconds", "messages", "cut_off"].map(|key| summary[key].clone());
    assert_eq!(json!(figures), json!(["2027-01-15T08:00:00.000000Z", 9.0, 15, false]));
    let table = run(&["info", &path]).success();
    let row = table.lines().find(|line| line.starts_with("/odom")).unwrap();
    assert_eq!(
        Vec::from_iter(row.split_whitespace()),
        ["/odom", "10", "1.11", "Text", "cdr", "reliable"]
    );

    let printed = run(&["cat", &path, "--filter", "odom", "--start", "8s"]).success();
    assert_eq!(
        printed,
        "2027-01-15T08:00:08.000000Z /odom 8\n2027-01-15T08:00:09.000000Z /odom 9\n"
    );
    let first = run(&["cat", &path, "--exclude", "/map", "--json", "--count", "1"]).success();
    let first: Value = serde_json::from_str(&first).unwrap();
    assert_eq!((&first["flow"], &first["payload"]), (&json!("/tf_static"), &json!("laser")));
    run(&["cat", &path, "--filter", "/odm"]).fails_with(&["the nearest are [\"/odom\""]);
}

#[test]
fn hostile_text_and_wild_times_in_a_file_stay_harmless() {
    let directory = tempfile::tempdir().unwrap();
    let path = path_in(&directory, "a.mcap");
    let mut builder = Builder::new(&path);
    let channel = builder.channel("/a\x1b[2J", "\x1b[2J", b"", &[]);
    [0, u64::MAX].iter().for_each(|time| builder.write(channel, *time, "x"));
    builder.finish();
    for command in ["info", "cat"] {
        let printed = run(&[command, &path]).success();
        assert!(printed.contains("[2J") && !printed.contains('\x1b'), "{printed}");
    }
}
