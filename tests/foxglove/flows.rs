//! Flows that come, change and go, and viewers that are slow.

use std::time::Duration;

use flowhub::{PublishOptions, Publisher, Qos, Role, Schema};
use flowhub_test_support::process::{HubProcess, PATIENCE, Signal, eventually};
use serde_json::json;

use crate::Server;

fn typed(qos: Qos, name: &str) -> PublishOptions {
    let schema = Schema { name: name.into(), encoding: "cdr".into(), ..Schema::default() };
    PublishOptions::new(qos).schema(schema)
}

fn await_unsubscribed(publisher: &Publisher) {
    eventually("no subscriber", || (!publisher.status().subscribed).then_some(()));
}

#[test]
fn a_flow_is_wanted_only_while_a_viewer_looks_at_it() {
    let hub = HubProcess::start(&[]);
    let (server, robot) = (Server::start(&hub, &[]), hub.client("amr", Role::Robot));
    let scan = robot.publisher("scan", typed(Qos::reliable(), "Scan")).unwrap();
    let mut viewer = server.viewer();
    let channel = viewer.channel("/amr/scan");
    assert!(!scan.status().subscribed);
    viewer.subscribe(7, &channel);
    scan.wait_subscribed(PATIENCE).unwrap();
    scan.publish("one").unwrap();
    assert_eq!(viewer.data(), (7, b"one".to_vec()));
    viewer.send(json!({ "op": "unsubscribe", "subscriptionIds": [7] }));
    await_unsubscribed(&scan);
    viewer.subscribe(8, &channel);
    scan.wait_subscribed(PATIENCE).unwrap();
    drop(viewer);
    await_unsubscribed(&scan);
}

#[test]
fn each_viewer_starts_with_the_latched_messages_even_after_a_restart_of_the_hub() {
    let mut hub = HubProcess::start(&[]);
    let (server, robot) = (Server::start(&hub, &[]), hub.client("amr", Role::Robot));
    let frames = robot.publisher("tf_static", typed(Qos::reliable().keep_last(3), "TF")).unwrap();
    ["laser", "imu"].iter().for_each(|frame| frames.publish(frame).unwrap());
    frames.flush(PATIENCE).unwrap();
    let join = || {
        let mut viewer = server.viewer();
        let channel = viewer.channel("/amr/tf_static");
        viewer.subscribe(1, &channel);
        assert_eq!([viewer.data().1, viewer.data().1], [&b"laser"[..], b"imu"]);
        viewer
    };
    let mut viewers = [join(), join()];
    hub.process.signal(Signal::TERM);
    assert!(viewers[0].next("status")["message"].as_str().unwrap().contains("out of date"));
    hub.restart();
    viewers[0].next("removeStatus");
    join();
}

#[test]
fn a_flow_with_a_new_schema_is_a_new_channel_and_never_reaches_the_old_one() {
    let hub = HubProcess::start(&[]);
    let (server, robot) = (Server::start(&hub, &[]), hub.client("amr", Role::Robot));
    let old = robot.publisher("map", typed(Qos::reliable().latched(), "Old")).unwrap();
    let mut viewer = server.viewer();
    let first = viewer.channel("/amr/map");
    viewer.subscribe(1, &first);
    old.wait_subscribed(PATIENCE).unwrap();
    let new = robot.publisher("map", typed(Qos::reliable().latched(), "New").take()).unwrap();
    new.publish("new").unwrap();
    let next = viewer.0.read().unwrap().into_text().unwrap();
    assert_eq!(next, json!({ "op": "unadvertise", "channelIds": [first["id"]] }).to_string());
    let second = viewer.channel("/amr/map");
    assert!(second["schemaName"] == "New" && second["id"] != first["id"]);
    viewer.subscribe(2, &second);
    assert_eq!(viewer.data(), (2, b"new".to_vec()));
}

#[test]
fn a_viewer_that_stalls_holds_up_no_publisher_and_is_sent_nothing_stale() {
    const TTL: Duration = Duration::from_secs(1);
    let hub = HubProcess::start(&[]);
    let (server, robot) = (Server::start(&hub, &[]), hub.client("amr", Role::Robot));
    let camera = robot.publisher("camera", typed(Qos::reliable().ttl(TTL), "Image")).unwrap();
    let log = robot.publisher("log", typed(Qos::reliable(), "Log")).unwrap();
    let mut viewer = server.viewer();
    let channels = viewer.advertised();
    for (id, topic) in [(1, "/amr/camera"), (2, "/amr/log")] {
        viewer.subscribe(id, channels.iter().find(|it| it["topic"] == topic).unwrap());
    }
    [&camera, &log].iter().for_each(|it| it.wait_subscribed(PATIENCE).unwrap());
    // Far more than the sockets hold.
    for number in 0..200u8 {
        camera.publish_timeout(vec![number; 100_000], PATIENCE).unwrap();
        camera.flush(PATIENCE).unwrap();
    }
    std::thread::sleep(2 * TTL);
    log.publish("end").unwrap();
    let frames = std::iter::repeat_with(|| viewer.data()).take_while(|(id, _)| *id == 1);
    let numbers = Vec::from_iter(frames.map(|(_, frame)| frame[0]));
    assert!(numbers.len() < 30, "{numbers:?}");
    drop(viewer);
    server.process.wait_for_stderr("were dropped for it");
    assert!(!server.process.stderr().contains("; 0 messages"));
}
