//! R2R units on different nodes.

use flowhub::r2r::client::{Client, ClientError, Options};
use flowhub::r2r::{Field, Function, Id, Permission, Reason, Request, SecretFile, Tag, tag};
use flowhub::registry::UnitEnrollment;
use flowhub_test_support::process::{HubProcess, PATIENCE, Signal};
use serde_json::{Value, json};

use crate::{Fleet, await_status, logged};

const R2R: [&str; 2] = ["--r2r", "127.0.0.1:0"];

fn join(hub: &HubProcess, number: usize, over_tcp: bool) -> Client {
    let serial = format!("UNIT{number:018}").parse().unwrap();
    let functions = vec!["lift".parse().unwrap()];
    let unit =
        UnitEnrollment { permission: Permission::Full, functions, ..UnitEnrollment::new(serial) };
    let registry = hub.state().registry().unwrap();
    let secret =
        SecretFile { serial, node: registry.units().node().unwrap(), secret: unit.secret.clone() };
    registry.units().enroll(&[unit]).unwrap();
    let address = logged(&hub.process, " is at ", |letter| letter == ',');
    let address = address.lines().next().unwrap().parse().unwrap();
    Client::connect(Options {
        connect_timeout: PATIENCE,
        over_tcp,
        ..Options::new(secret, address)
    })
    .unwrap()
}

#[test]
#[ignore = "needs nats-server"]
fn the_node_bits_of_an_id_route_to_that_hub_and_queries_cover_the_fleet() {
    let mut fleet = Fleet::start(1, 1, &R2R);
    // The second hub's backup has this unit in it, which must stay the first hub's.
    let first = join(&fleet.hubs[0], 1, false);
    fleet.add_hub(&R2R);
    fleet.await_links();
    let second = join(&fleet.hubs[1], 2, true);
    let ids = [&first, &second].map(|unit| unit.id().unwrap());
    assert_eq!(ids.map(Id::node_number), [1, 2]);
    let units: Value =
        serde_json::from_str(&fleet.hubs[1].run(&["r2r", "units", "--json"]).success()).unwrap();
    assert_eq!(units.as_array().unwrap().len(), 1);

    let (tag, long): (Tag, _) = (Tag(0x1001), vec![b'x'; 5000]);
    first.transfer(ids[1], vec![Field::new(tag, long.clone())]).unwrap();
    assert_eq!(second.get(tag).unwrap().unwrap(), long);
    first.set(tag, "ready").unwrap();
    assert_eq!(second.retrieve(ids[0], &[tag]).unwrap()[0].value, "ready");
    let lift: Function = "lift".parse().unwrap();
    assert_eq!([&first, &second].map(|unit| unit.find(&lift).unwrap()), [ids, ids]);

    let call = |operation, params: Value| {
        fleet.hubs[1].run(&["call", operation, &params.to_string()]).success()
    };
    assert!(call("/r2r/get", json!({ "unit": ids[0], "tags": [tag] })).contains("ready"));
    assert_eq!(call("/r2r/find", json!({ "function": "lift" })).matches("UNIT").count(), 2);
    let status = fleet.hubs[1].run(&["sub", &format!("/r2r/{}/status", ids[0]), "--count", "1"]);
    assert!(status.success().contains("online"));

    let reason = |receiver| match first.retrieve(receiver, &[tag]).unwrap_err() {
        ClientError::Request(error) => error.reason(),
        other => panic!("{other}"),
    };
    let [nowhere, node] = [7, 2].map(|number| Id::of_node(number).unwrap());
    for receiver in [nowhere.with_unit(1), node.with_unit(99), nowhere] {
        assert_eq!(reason(receiver), Some(Reason::UnknownReceiver));
    }
    second.close();
    flowhub_test_support::process::eventually("its logout", || {
        (first.find(&lift).unwrap() == ids[..1]).then_some(())
    });
    assert_eq!(reason(ids[1]), Some(Reason::ReceiverOffline));

    fleet.hubs[1].process.signal(Signal::KILL);
    await_status(&fleet.hubs[0], "the silence", |status| status["peers"][0]["state"] != "linked");
    assert_eq!(reason(ids[1]), Some(Reason::ReceiverOffline));
    assert_eq!(reason(nowhere.with_unit(1)), Some(Reason::UnknownReceiver));
    assert_eq!(reason(node), Some(Reason::ReceiverOffline));

    // With a hub silent, no list passes for a whole one.
    let answer = first.request(Request::function_query(first.node(), &lift)).unwrap();
    assert_eq!(answer[1], Field::new(tag::SILENT_NODES, vec![0, 0x80, 0]));
    let error = first.find(&"weld".parse().unwrap()).unwrap_err();
    assert!(error.to_string().contains("node 2 did not answer"), "{error}");
    let found = fleet.hubs[0].run(&["r2r", "find", "lift"]);
    assert!(String::from_utf8_lossy(&found.stdout).contains("16385"));
    for listing in [found, fleet.hubs[0].run(&["r2r", "alarms"])] {
        assert!(!listing.status.success() && listing.stderr.contains("hub 2 did not answer"));
    }
}

#[test]
#[ignore = "needs nats-server"]
fn a_unit_addresses_another_node() {
    let mut fleet = Fleet::start(1, 1, &R2R);
    fleet.add_hub(&R2R);
    fleet.await_links();
    let unit = join(&fleet.hubs[0], 1, false);
    let (node, data) = (Id::of_node(2).unwrap(), Tag(0x1001));

    let readings = unit.retrieve_each(node, &[tag::SERIAL, data]).unwrap();
    let values: Vec<_> = readings.into_iter().map(|reading| reading.value).collect();
    assert_eq!(values, [Some("FLOWHUB000000000000002".into()), None]);
    unit.request(Request::probe(node)).unwrap();
    unit.delete(node, &[data]).unwrap();
    let lift = Request::function_query(node, &"lift".parse().unwrap());
    assert_eq!(unit.request(lift).unwrap(), [Field::new(tag::FUNCTION_QUERY, vec![0, 0x40, 1])]);

    let subscriber = fleet.hubs[0].subscribe(&["/r2r/16385/data"]);
    unit.transfer(node, vec![Field::new(data, "x".repeat(3000) + "end")]).unwrap();
    subscriber.wait_for_stdout("xend");
    subscriber.wait_for_stdout(r#""node":32768"#);

    unit.request(Request::alarm(node, vec![Field::new(data, "hot")])).unwrap();
    unit.request(Request { alarm: true, ..Request::retrieve(node, &[tag::NAME]) }).unwrap();
    flowhub_test_support::process::eventually("both alarms, once each, at the other hub", || {
        let listed = fleet.hubs[1].run(&["r2r", "alarms", "--json"]).success();
        let alarms: Vec<Value> = serde_json::from_str(&listed).unwrap();
        let texts: Vec<_> = alarms.iter().map(|alarm| &alarm["text"]).collect();
        (texts == ["alarm bit on a retrieve 0x0002", "0x1001: hot"]).then_some(())
    });
}

#[test]
#[ignore = "needs nats-server"]
fn a_hub_with_r2r_off_answers_requests_and_leaves_no_gap_in_a_list() {
    let mut fleet = Fleet::start(1, 1, &R2R);
    fleet.add_hub(&[]);
    fleet.await_links();
    let unit = join(&fleet.hubs[0], 1, false);
    let error = unit.request(Request::probe(Id::of_node(2).unwrap().with_unit(1))).unwrap_err();
    assert!(error.to_string().starts_with("receiver offline"), "{error}");
    assert!(fleet.hubs[0].run(&["r2r", "find", "lift"]).success().contains("16385"));
}
