//! The registry of a hub that is killed, runs out of disk or runs out of IDs.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::mpsc;

use flowhub::r2r::Reason;
use flowhub::r2r::client::Client;
use flowhub::r2r::profile::status;
use flowhub::r2r::wire::Writer;
use flowhub_test_support::process::{Signal, eventually};
use flowhub_test_support::r2r::world::{DATA, fields, serial};
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::{Value, json};

use super::{Node, Puppet, on_both_back_ends, reason};

#[test]
fn every_id_that_was_handed_out_survives_kill_9_during_registrations() {
    const BATCH: usize = 12;
    on_both_back_ends(|mut node| {
        let mut handed_out = BTreeMap::new();
        for (round, kill_after) in [1, 3, 6].into_iter().enumerate() {
            let numbers = round * BATCH..(round + 1) * BATCH;
            let batch: Vec<_> = numbers.map(|n| node.enroll(n, n.is_multiple_of(2))).collect();
            let (told, welcomes) = mpsc::channel();
            for (options, told) in batch.into_iter().zip(std::iter::repeat(told)) {
                std::thread::spawn(move || {
                    let (serial, unit) = (options.secret.serial, Client::connect(options).unwrap());
                    told.send((serial, unit.id().unwrap())).unwrap();
                });
            }
            handed_out.extend(welcomes.iter().take(kill_after));
            node.hub.process.signal(Signal::KILL);
            node.hub.process.finish();
            handed_out.extend(welcomes.try_iter());
            let registry = node.hub.state().registry().unwrap();
            for (&serial, id) in &handed_out {
                assert_eq!(
                    registry.units().get(serial).unwrap().unwrap().number,
                    Some(id.unit_number())
                );
            }
            node.restart();
            handed_out.extend(welcomes);
        }
        let listed = node.call("/r2r/units", Value::Null)["units"].take();
        let listed =
            listed.as_array().unwrap().iter().map(|unit| json!([unit["serial"], unit["id"]]));
        assert_eq!(listed.collect::<Value>(), json!(Vec::from_iter(&handed_out)));
        let mut numbers: Vec<_> = handed_out.values().map(|id| id.unit_number()).collect();
        numbers.sort();
        assert_eq!(numbers, Vec::from_iter(1..=3 * BATCH as u16));
    });
}

#[test]
fn a_full_disk_refuses_registrations_and_stops_no_login_forwarding_or_alert() {
    on_both_back_ends(|node| {
        let limit_files = |current| {
            let pid = Pid::from_raw(node.hub.process.id() as i32);
            prlimit(pid, Resource::Fsize, Rlimit { current, maximum: None }).unwrap();
        };
        let (known, newcomer) = (node.enroll(1, true), node.enroll(2, false));
        drop(Client::connect(known.clone()).unwrap());
        let other = node.join(3, false);

        limit_files(Some(0));
        assert_eq!(reason(Client::connect(newcomer.clone())), Reason::StorageFailed);
        let known = Client::connect(known).unwrap();
        known.transfer(other.id().unwrap(), fields(DATA, "forwarded")).unwrap();
        let alarms = node.hub.subscribe(&["/r2r/*/alarm"]);
        assert_eq!(reason(other.alarm(DATA, "too hot")), Reason::StorageFailed);
        alarms.wait_for_stdout("too hot");
        node.hub.process.wait_for_stderr("R2R cannot use the registry");

        limit_files(None);
        assert_eq!(Client::connect(newcomer).unwrap().id().unwrap().unit_number(), 3);
    });
}

#[test]
fn the_16384th_unit_is_told_that_the_node_is_full_and_all_are_listed() {
    let node = Node::start(&[]);
    let fill = "
        WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 16382)
        INSERT INTO r2r_units SELECT printf('%022d', i), zeroblob(32), i, 'write', 0, '{}' FROM n";
    let database = rusqlite::Connection::open(node.hub.directory.path().join("registry.db"));
    database.unwrap().execute_batch(fill).unwrap();
    let last = node.join(1, false);
    assert_eq!(last.id().unwrap().unit_number(), 16_383);
    assert_eq!(reason(Client::connect(node.enroll(2, true))), Reason::NodeFull);
    node.wait_for_count("registered", 16_383);
    let units = node.hub.run(&["r2r", "units"]).success();
    assert_eq!(units.lines().count(), 1 + 16_384);
}

#[test]
fn a_flood_of_alarms_fills_neither_the_log_nor_the_way_to_the_disk() {
    let node = Node::start(&[]);
    let (quiet, listener) = (node.join(1, false), Puppet::join(node.enroll(2, false)));
    let mut noisy = Puppet::join(node.enroll(3, true));
    let alarm = |_| {
        let mut header = noisy.header(listener.id);
        header.set(status::ALARM, true);
        Writer::new(&header).field(DATA, b"noise").finish()
    };
    let flood: Vec<_> = (0..5000).flat_map(alarm).collect();
    noisy.socket.write_all(&flood).unwrap();
    node.wait_for_count("alarms", 5000);
    quiet.alarm(DATA, "the one that matters").unwrap();
    node.join(4, false);
    let recorded = node.call("/r2r/alarms", json!({ "unit": serial(1) }));
    assert_eq!(recorded[0]["text"], "0x1001: the one that matters");
    eventually("the log", || node.hub.process.stderr().contains("too many alarms").then_some(()));
    assert!(node.hub.process.stderr().lines().count() < 1000);
}
