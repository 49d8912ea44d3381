//! What goes by UDP goes by WebSocket too.

use std::time::Duration;

use flowhub::{Carrier, Credential, Drive, Qos, Role};
use flowhub_test_support::process::{HubProcess, PATIENCE, Signal, eventually};

use super::*;

fn payload(index: usize) -> Vec<u8> {
    vec![index as u8; if index % 50 == 7 { 300_000 } else { index * 13 }]
}

#[test]
fn flows_commands_and_calls_cross_between_streams_on_any_shards() {
    if !is_rerun_by(&[]) {
        return;
    }
    for (io, shards) in [("auto", "3"), ("portable", "3"), ("auto", "1")] {
        let hub =
            HubProcess::start(&[&ON_ANY_PORT[..], &["--io", io, "--shards", shards]].concat());
        // It takes a shard's turn for connections and none for streams, so that those must move.
        let by_udp = hub.client("watcher", Role::Observer);
        let console = client_at(&hub, "console", Role::Operator, &[&url_of(&hub)]);
        let robot = client_at(&hub, "amr", Role::Robot, &[&url_of(&hub)]);
        assert_eq!(robot.link().unwrap().path.carrier, Carrier::WebSocket);

        let subscribers = [&console, &by_udp].map(|it| it.subscribe("/amr/log").unwrap());
        let log = robot.publisher("log", Qos::reliable()).unwrap();
        (0..200).for_each(|index| log.publish(payload(index)).unwrap());
        for (subscriber, index) in subscribers.iter().flat_map(|it| (0..200).map(move |n| (it, n)))
        {
            let message = subscriber.recv_timeout(PATIENCE).unwrap();
            assert!(message.payload == payload(index) && message.gaps.is_empty(), "{index}");
        }

        let commands = robot.commands("cmd_vel").unwrap();
        let qos = Qos::command().ttl(Duration::from_secs(5)).deadline(Duration::from_secs(5));
        let drive = console.publisher("/amr/cmd_vel", qos).unwrap();
        eventually("a command", || {
            drive.publish("forward").unwrap();
            matches!(commands.try_recv(), Some(Drive::Command(it)) if it.payload == "forward")
                .then_some(())
        });
        robot.call("/amr/none", serde_json::Value::Null, PATIENCE).unwrap_err();
        console.call("/hub/stats", serde_json::Value::Null, PATIENCE).unwrap();

        let Counters { open, closed, datagrams_received, .. } = counters(&hub);
        assert_eq!((open, closed), (2, Default::default()));
        assert!(datagrams_received > 200);
        robot.close().unwrap();
        drop((robot, log, commands));
        eventually("its stream to close", || (counters(&hub).open == 1).then_some(()));
    }
}

#[test]
fn a_client_on_a_stream_finds_its_hub_again_after_a_restart() {
    if !is_rerun_by(&[]) {
        return;
    }
    let mut hub = HubProcess::start(&ON_ANY_PORT);
    let url = url_of(&hub);
    let robot = client_at(&hub, "amr", Role::Robot, &[&url]);
    let inbox = robot.subscribe("/amr/inbox").unwrap();
    hub.args[1] = url["ws://".len()..].into();
    hub.process.signal(Signal::KILL);
    hub.restart();
    let _publisher = hub.spawn(&["pub", "/amr/inbox", "again", "--repeat"]);
    assert_eq!(inbox.recv_timeout(PATIENCE).unwrap().payload, "again");
}

#[test]
fn udp_is_preferred_wherever_it_stands_in_the_list() {
    if !is_rerun_by(&[]) {
        return;
    }
    let hub = HubProcess::start(&ON_ANY_PORT);
    let robot = client_at(&hub, "amr", Role::Robot, &[&url_of(&hub), &hub.address.to_string()]);
    eventually("UDP", || (robot.link()?.path.carrier == Carrier::Udp).then_some(()));
}

#[test]
fn enroll_writes_the_addresses_of_the_hub_as_it_last_ran() {
    let mut hub = HubProcess::start(&ON_ANY_PORT);
    let enroll = |hub: &HubProcess, name: &str| {
        let path = hub.directory.path().join(name);
        hub.run(&["enroll", name, "--out", path.to_str().unwrap()]).success();
        Credential::load(path).unwrap().hubs
    };
    let udp = hub.address.to_string();
    assert_eq!(enroll(&hub, "a"), [udp.clone(), url_of(&hub)]);

    hub.args.extend(["--websocket-url", "WSS://hub.example:443/robots"].map(String::from));
    hub.process.signal(Signal::TERM);
    hub.restart();
    assert_eq!(enroll(&hub, "b"), [&udp, "wss://hub.example/robots"]);

    hub.args.clear();
    hub.process.signal(Signal::TERM);
    hub.restart();
    assert_eq!(enroll(&hub, "c"), [udp]);
}

#[test]
fn a_hub_without_the_flag_has_no_thread_or_counters_for_it() {
    let has_thread = |hub: &HubProcess| {
        let tasks = std::fs::read_dir(format!("/proc/{}/task", hub.process.id())).unwrap();
        let mut names = tasks.flat_map(|it| std::fs::read_to_string(it?.path().join("comm")));
        names.any(|name| name.trim() == "websocket")
    };
    let (with, without) = (HubProcess::start(&ON_ANY_PORT), HubProcess::start(&[]));
    eventually("the thread", || has_thread(&with).then_some(()));
    assert!(without.stats()["websocket"].is_null() && !has_thread(&without));
}

#[test]
fn an_address_that_fails_is_named_with_its_cause() {
    let hub = HubProcess::start(&[&ON_ANY_PORT[..], &["--http", "127.0.0.1:0"]].concat());
    let page = logged(&hub, "metrics are at ").replace("http", "ws");
    let fails = |variables: &[(&str, &str)], url: &str, cause: &str| {
        run_with(&hub, variables, &["ping", "--wait", "3s", "--hub", url]).fails_with(&[cause]);
    };
    std::thread::scope(|scope| {
        scope.spawn(|| fails(&[], &page, "the server answered HTTP 200"));
        scope.spawn(|| fails(&[], &url_of(&hub).replace("ws", "wss"), "TLS"));
        let socks = [("HTTPS_PROXY", "socks5://127.0.0.1:1")];
        fails(&socks, &url_of(&hub), "write HTTPS_PROXY as http://");
    });
}
