//! A file goes through `replay`, the hub and `record`, and comes back the same.

use std::collections::BTreeMap;
use std::path::Path;

use flowhub_test_support::process::HubProcess;

use crate::files::{Builder, noise, path_in, read, recordings_in, start_recorder, write_topics};

const DIRECTORY_VARIABLE: &str = "FLOWHUB_TEST_RECORDINGS";

/// The message encoding; the schema's name, encoding and definition; and the payload.
type Content = (String, Option<(String, String, Vec<u8>)>, Vec<u8>);

fn contents(path: &Path, prefix: &str) -> BTreeMap<String, Vec<Content>> {
    let (mut messages, mut topics) = (read(path), BTreeMap::<_, Vec<_>>::new());
    messages.sort_by_key(|message| message.log_time);
    for mcap::Message { channel, data, .. } in messages {
        let schema = channel.schema.as_ref();
        let schema = schema
            .map(|schema| (schema.name.clone(), schema.encoding.clone(), schema.data.to_vec()));
        let topic = channel.topic.strip_prefix(prefix).unwrap().trim_start_matches('/');
        topics.entry(topic.to_owned()).or_default().push((
            channel.message_encoding.clone(),
            schema,
            data.into(),
        ));
    }
    topics
}

fn assert_round_trip(hub: &HubProcess, path: &Path) {
    let (out, original) = (path_in(&hub.directory, "back.mcap"), contents(path, ""));
    let count = original.values().map(Vec::len).sum::<usize>().to_string();
    let mut recorder = start_recorder(hub, "/replay/**", &out, &["--force", "--count", &count]);
    hub.run(&["replay", path.to_str().unwrap(), "--speed", "max"]).success();
    assert!(recorder.finish().success().ends_with("none lost\n"));
    assert!(contents(Path::new(&out), "/replay") == original, "{}", path.display());
}

#[test]
fn a_file_with_every_oddity_comes_back_the_same() {
    let hub = HubProcess::start(&["--shards", "2"]);
    let path = path_in(&hub.directory, "odd.mcap");
    let mut builder = Builder::new(&path);
    let channels = [
        builder.topic("UPPER"),
        builder.topic("/service/_event"),
        builder.channel("/shared", "Same", b"bool a", &[("publisher", "one")]),
        builder.channel("/shared", "Same", b"bool a", &[("publisher", "two")]),
        builder.channel("/changing", "First", b"bool a", &[]),
        builder.channel("/changing", "Second", b"bool b", &[]),
        builder.channel("/no_definition", "Empty", b"", &[]),
        builder.channel("/longest_schema", "Long", &noise(64 << 10, 1), &[]),
        builder.channel("/latched", "Map", b"", &[("offered_qos_profiles", "- durability: 1")]),
        builder.0.add_channel(0, "/no_schema", "json", &BTreeMap::new()).unwrap(),
        builder.0.add_channel(0, "/no_encoding", "", &BTreeMap::new()).unwrap(),
    ];
    builder.topic("/silent");
    let mut random = fastrand::Rng::with_seed(2);
    for index in 0..1500 {
        let channel = random.choice(channels).unwrap();
        builder.write(channel, index + random.u64(..500), noise(random.usize(..3) * 900, index));
    }
    builder.write(channels[0], 700, noise(16 << 20, 0));
    builder.finish();
    assert_round_trip(&hub, Path::new(&path));

    let again = hub.directory.path().join("again.mcap");
    std::fs::rename(path_in(&hub.directory, "back.mcap"), &again).unwrap();
    assert_round_trip(&hub, &again);
}

#[test]
fn a_fleet_with_more_flows_than_one_connection_may_publish_comes_back_the_same() {
    let directory = tempfile::tempdir().unwrap();
    let (config, path) = (path_in(&directory, "hub.toml"), path_in(&directory, "fleet.mcap"));
    std::fs::write(&config, "[limits]\npublications_per_connection = 200").unwrap();
    let hub = HubProcess::start(&["--config", &config]);
    let topics: Vec<_> = (0..500).map(|robot| format!("/amr-{robot}/pose")).collect();
    write_topics(&path, &Vec::from_iter(topics.iter().map(String::as_str)));
    assert_round_trip(&hub, Path::new(&path));
}

#[test]
#[ignore = "needs FLOWHUB_TEST_RECORDINGS to name a directory of .mcap files"]
fn each_recording_in_a_given_directory_comes_back_the_same() {
    let directory = std::env::var_os(DIRECTORY_VARIABLE).expect(DIRECTORY_VARIABLE);
    let (hub, paths) = (HubProcess::start(&[]), recordings_in(Path::new(&directory)));
    assert!(!paths.is_empty(), "no .mcap file in {directory:?}");
    paths.iter().for_each(|path| assert_round_trip(&hub, path));
}
