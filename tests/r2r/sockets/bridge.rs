//! Units as a flow client sees them.

use std::io::{Read, Write};

use flowhub::r2r::wire::Message;
use flowhub::{RefusalCode, Role, Subscriber};
use flowhub_test_support::process::{HubProcess, PATIENCE};
use flowhub_test_support::r2r::world::{DATA, fields, millis, seconds, serial};
use serde_json::{Value, json};

use super::{Node, Puppet, on_both_back_ends};

#[track_caller]
fn next(subscriber: &Subscriber) -> Value {
    serde_json::from_slice(&subscriber.recv_timeout(PATIENCE).unwrap().payload).unwrap()
}

#[test]
fn data_alarms_and_presence_are_flows() {
    on_both_back_ends(|node| {
        let everything = node.hub.subscribe(&["/r2r/**"]);
        let unit = node.join(1, true);
        let observer = node.hub.client("watcher", Role::Observer);
        let [data, alarm, status] = ["data", "alarm", "status"]
            .map(|leaf| observer.subscribe(&format!("/r2r/*/{leaf}")).unwrap());
        assert_eq!(next(&status), json!({ "id": 16385, "serial": serial(1), "online": true }));

        for number in 0..100 {
            unit.transfer(unit.node(), fields(DATA, number.to_string())).unwrap();
        }
        for number in 0..100 {
            let expected = json!([{ "tag": "0x1001", "value": number.to_string() }]);
            assert_eq!(next(&data)["fields"], expected);
        }
        unit.alarm(DATA, "too hot").unwrap();
        assert_eq!(next(&alarm)["text"], "0x1001: too hot");
        drop(unit);
        assert_eq!(next(&status)["online"], false);
        for flow in ["/r2r/16385/status", "/r2r/16385/data", "/r2r/16385/alarm"] {
            everything.wait_for_stdout(flow);
        }
    });
}

#[test]
fn only_operators_command_units() {
    let node = Node::start(&[]);
    let unit = node.join(1, false);
    let order = json!({ "unit": serial(1), "fields": [{ "tag": "0x1001", "value": "go" }] });
    for role in [Role::Robot, Role::Observer] {
        let client = node.hub.client(&role.to_string(), role);
        let refused = client.call("/r2r/set", order.clone(), PATIENCE).unwrap_err();
        assert_eq!(refused.code(), Some(RefusalCode::Forbidden));
    }
    assert_eq!(unit.get(DATA).unwrap(), None);
    node.call("/r2r/set", order);
    assert_eq!(unit.get(DATA).unwrap().unwrap(), "go");
    node.hub.run(&["call", "/r2r/sett"]).fails_with(&["/r2r/sett", "/r2r/set,"]);
}

#[test]
fn a_command_is_not_resent_once_its_caller_has_timed_out() {
    let node = Node::start(&[]);
    let mut mute = Puppet::join(node.enroll(1, false));
    let order = json!({ "unit": mute.id, "fields": [{ "tag": "0x1001", "value": "go" }] });
    let error = node.operator.call("/r2r/set", order, seconds(1)).unwrap_err();
    assert_eq!(error.code(), Some(RefusalCode::Timeout), "{error}");
    // Left alone, it would be sent every second, 17 times in all.
    mute.socket.set_read_timeout(Some(millis(1500))).unwrap();
    let (mut buffer, mut copies) = ([0; 2048], 0);
    while let Ok(length) = mute.socket.read(&mut buffer) {
        assert!(Message::parse(&buffer[..length]).unwrap().is_encrypted());
        copies += 1;
    }
    assert!((1..=4).contains(&copies), "{copies}");
}

#[test]
fn a_hub_without_r2r_has_no_thread_for_it_and_says_how_to_turn_it_on() {
    let hub = HubProcess::start(&[]);
    assert_eq!(hub.stats()["r2r"], Value::Null);
    hub.run(&["r2r", "find", "lift"]).fails_with(&["R2R is off", "--r2r"]);
    let has_thread = |hub: &HubProcess| {
        let mut threads = std::fs::read_dir(format!("/proc/{}/task", hub.process.id())).unwrap();
        let name = |thread: std::fs::DirEntry| std::fs::read(thread.path().join("comm")).ok();
        threads.any(|thread| name(thread.unwrap()).is_some_and(|name| name == b"r2r\n"))
    };
    assert!(!has_thread(&hub) && has_thread(&Node::start(&[]).hub));
}

#[test]
fn monitored_values_raise_alarms_and_a_silent_unit_goes_offline() {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    let settings = "
        [r2r]
        offline_after = '2s'
        [[r2r.monitor]]
        tag = '0x1001'
        every = '100ms'
        min = 20";
    file.write_all(settings.as_bytes()).unwrap();
    let node = Node::start(&["--config", file.path().to_str().unwrap()]);
    let [alarms, readings, status] = ["16385/alarm", "16385/monitor", "16386/status"]
        .map(|flow| node.operator.subscribe(&format!("/r2r/{flow}")).unwrap());

    let unit = node.join(1, false);
    let _silent = Puppet::join(node.enroll(2, false));
    unit.set(DATA, "80").unwrap();
    assert_eq!(next(&readings)["abnormal"], false);
    unit.set(DATA, "12").unwrap();
    assert_eq!(next(&alarms)["text"], "0x1001 is 12, below 20");
    let gone = std::iter::repeat_with(|| next(&status)).find(|status| status["online"] == false);
    assert_eq!(gone.unwrap()["cause"], "silent");
}

#[test]
fn operations_show_nothing_that_a_rule_hides_as_a_flow() {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    let rules = "
        [[access]]
        who = 'desk'
        names = '/r2r/16385/**'
        deny = 'subscribe'
        [[access]]
        role = 'robot'
        names = '/r2r/find'
        allow = 'call'";
    file.write_all(rules.as_bytes()).unwrap();
    let node = Node::start(&["--config", file.path().to_str().unwrap()]);
    let [hidden, shown] = [1, 2].map(|number| {
        let mut options = node.enroll(number, false);
        options.description.functions = vec!["lift".parse().unwrap()];
        flowhub::r2r::client::Client::connect(options).unwrap()
    });
    shown.alarm(DATA, "older").unwrap();
    hidden.alarm(DATA, "private").unwrap();

    let desk = node.hub.client("desk", Role::Operator);
    let call = |operation, params| desk.call(operation, params, PATIENCE);
    let lift = json!({ "function": "lift" });
    for list in [
        call("/r2r/units", Value::Null).unwrap()["units"].take(),
        call("/r2r/find", lift.clone()).unwrap(),
        call("/r2r/alarms", json!({ "limit": 1 })).unwrap(),
    ] {
        assert_eq!(
            list.as_array().unwrap().iter().map(|it| &it["id"]).collect::<Vec<_>>(),
            [16386]
        );
    }
    for (operation, params) in [
        ("/r2r/alarms", json!({ "unit": serial(1) })),
        ("/r2r/get", json!({ "unit": 16385, "tags": ["0x0001"] })),
        ("/r2r/upgrade_status", json!({ "unit": "16385" })),
    ] {
        assert_eq!(call(operation, params).unwrap_err().code(), Some(RefusalCode::Forbidden));
    }
    call("/r2r/get", json!({ "unit": 16386, "tags": ["0x0001"] })).unwrap();
    let found = node.hub.client("amr", Role::Robot).call("/r2r/find", lift, PATIENCE).unwrap();
    assert_eq!(found.as_array().unwrap().len(), 2, "a role alone hides nothing");
}
