//! Whoever may not read a flow may not read its replay.

use flowhub::{Client, Qos, Role};
use flowhub_test_support::process::{HubProcess, PATIENCE};
use tempfile::TempDir;

use crate::files::{Builder, path_in, start_recorder, write_topics};

const CAMERA: &str = "/amr-1/camera/front";
const POSE: &str = "/amr-1/pose";
const NO_CAMERAS: &str = "[[access]]\nwho = 'wall'\nnames = '/*/camera/**'\ndeny = 'subscribe'\n";

fn start(rules: &str) -> (HubProcess, TempDir) {
    let directory = tempfile::tempdir().unwrap();
    let config = path_in(&directory, "hub.toml");
    std::fs::write(&config, rules).unwrap();
    (HubProcess::start(&["--shards", "1", "--config", &config]), directory)
}

/// As a recorder writes them, with no word of earlier names. Each payload is its topic.
fn write_flows(path: &str, topics: &[&str]) {
    let mut builder = Builder::new(path);
    for topic in topics {
        let channel = builder.channel(topic, "Text", b"", &[("flowhub.publisher", "amr-1")]);
        builder.write(channel, 0, topic);
    }
    builder.finish();
}

/// The payloads that `reader` gets of a replay, sorted.
fn seen(hub: &HubProcess, reader: &Client, pattern: &str, replay: &[&str]) -> Vec<String> {
    let subscriber = reader.subscribe(pattern).unwrap();
    hub.run(&[&["replay"], replay].concat()).success();
    hub.run(&["pub", &pattern.replace("**", "end"), "end"]).success();
    let messages = std::iter::repeat_with(|| subscriber.recv_timeout(PATIENCE).unwrap());
    let texts = messages.map(|message| String::from_utf8_lossy(&message.payload).into_owned());
    let mut texts: Vec<_> = texts.take_while(|text| text != "end").collect();
    texts.retain(|text| text.starts_with('/'));
    texts.sort();
    texts
}

#[test]
fn a_denied_flow_stays_denied_under_any_prefix_and_when_recorded_again() {
    let (hub, directory) = start(NO_CAMERAS);
    let (wall, guard) = (hub.client("wall", Role::Observer), hub.client("guard", Role::Observer));
    let [own, foreign, again, old] =
        ["own", "foreign", "again", "old"].map(|name| path_in(&directory, name));
    write_flows(&own, &[CAMERA, POSE]);
    write_topics(&foreign, &[CAMERA, POSE]);
    let mut recorder = start_recorder(&hub, "/lab/**", &again, &["--count", "2"]);
    hub.run(&["replay", &own, "--prefix", "/lab/one"]).success();
    recorder.finish().success();

    for file in [&own, &foreign, &again] {
        for prefix in ["/replay", "/replay/two/three", "/test", "/"] {
            let replay = [file, "--prefix", prefix];
            assert_eq!(seen(&hub, &wall, "/**", &replay), [POSE], "{replay:?}");
        }
        assert_eq!(seen(&hub, &guard, "/**", &[file]), [CAMERA, POSE]);
    }
    write_flows(&old, &["/replay/amr-1/camera/front", "/replay/amr-1/pose"]);
    assert_eq!(seen(&hub, &wall, "/**", &[&old, "--prefix", "/test"]), ["/replay/amr-1/pose"]);

    let _subscriber = wall.subscribe("/replay/**").unwrap();
    let desk = hub.client("desk", Role::Operator);
    let reaches = |name| desk.publisher(name, Qos::reliable()).unwrap().status().subscribed;
    assert!(reaches("/replay/amr-1/pose") && !reaches("/replay/amr-1/camera/front"));
}

#[test]
fn leave_to_read_replays_is_no_leave_to_read_their_originals() {
    let (hub, directory) = start(
        "[[access]]\nwho = ['amr-2', 'wall']\nnames = ['/replay/**', '/*/pose', '/end']\n\
         allow = 'subscribe'\n[[access]]\nwho = 'wall'\nnames = '/**'\ndeny = 'subscribe'\n",
    );
    let (robot, wall) = (hub.client("amr-2", Role::Robot), hub.client("wall", Role::Observer));
    let [own, foreign] = ["own", "foreign"].map(|name| path_in(&directory, name));
    write_flows(&own, &[CAMERA, POSE]);
    write_topics(&foreign, &["/scan"]);
    for (reader, prefix) in [(&robot, "/replay"), (&robot, "/amr-2"), (&wall, "/replay")] {
        let pattern = format!("{prefix}/**");
        assert_eq!(seen(&hub, reader, &pattern, &[&own, "--prefix", prefix]), [POSE]);
        assert_eq!(seen(&hub, reader, &pattern, &[&foreign, "--prefix", prefix]), ["/scan"]);
    }
}
