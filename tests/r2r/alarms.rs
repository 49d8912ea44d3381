//! The alarm bit on every kind of message, and monitored values that cannot be read.

use flowhub::r2r::node::Config;
use flowhub::r2r::profile::{result, status};
use flowhub::r2r::wire::{Header, Writer};
use flowhub::r2r::{Command, Id, Permission, Reason, Request, Secret, tag};
use flowhub_test_support::r2r::raw::{Raw, answer_challenge, code, exchange, failure, stranger};
use flowhub_test_support::r2r::world::*;

fn recorded(world: &mut World) -> Vec<String> {
    world.run_for(millis(50));
    world
        .registry
        .alarms()
        .list(None, 100)
        .unwrap()
        .into_iter()
        .rev()
        .map(|alarm| alarm.text)
        .collect()
}

fn alarmed(request: Request) -> Request {
    Request { alarm: true, ..request }
}

#[test]
fn a_request_to_the_node_with_the_alarm_bit_is_also_carried_out() {
    let (mut world, a, _) = World::pair();
    let node = world.node;
    let answer = world.request(a, alarmed(Request::retrieve(node, &[tag::SERIAL])));
    assert_eq!(answer, Ok(fields(tag::SERIAL, "FLOWHUB000000000000001")));
    let outcome = world.request(a, alarmed(Request::delete(node, &[tag::NAME])));
    assert_eq!(reason(outcome), Reason::PermissionDenied);
    let query = alarmed(Request::function_query(node, &"lift".parse().unwrap()));
    assert_eq!(world.request(a, query), Ok(fields(tag::FUNCTION_QUERY, "")));
    let texts = ["alarm bit on a retrieve 0x0001", "alarm bit on a delete 0x0002", "0xE010: lift"];
    assert_eq!(recorded(&mut world), texts);
}

#[test]
fn probes_refused_requests_and_log_outs_raise_their_alarms_once() {
    let (mut world, a, _) = World::pair();
    let mut raw = Raw::join(&mut world, Permission::None, true);
    let mut send = |world: &mut World, receiver, command, level, is_enabled, copies| {
        let mut header = raw.header(receiver, command, level);
        header.set(status::ALARM, true);
        header.set(status::ENABLE, is_enabled);
        let message = Writer::new(&header).finish();
        (0..copies).map(|_| code(&raw.send(world, &message))).max().unwrap()
    };
    let (node, none, denied) = (world.node, Permission::None, Reason::PermissionDenied as u8);
    assert_eq!(send(&mut world, node, Command::Transfer, none, false, 2), result::DONE);
    assert_eq!(send(&mut world, a, Command::Delete, none, true, 2), denied);
    assert_eq!(send(&mut world, node, Command::Transfer, Permission::Full, true, 2), denied);
    assert_eq!(send(&mut world, node, Command::LogOut, none, true, 1), result::DONE);
    let kinds = ["probe", "delete", "transfer", "log-out"];
    assert_eq!(recorded(&mut world), kinds.map(|kind| format!("alarm bit on a {kind}")));
    assert_eq!(world.flow(raw.id, "alarm").len(), 4);
}

#[test]
fn a_long_alarm_to_another_node_is_raised_once() {
    let mut world = World::with_config(1, Config { is_federated: true, ..Config::default() });
    let (unit, other_node) = (world.join(|_, _| {}), Id::of_node(2).unwrap());
    // In the last, the first segment alone would read as text and the whole as binary.
    let values = [vec![b'a'; 10], vec![b'b'; 5000], [[b'c'; 3000], [0; 3000]].concat()];
    for (value, count) in values.iter().zip(1..) {
        let alarm = Request::alarm(other_node, fields(DATA, value));
        assert_eq!(world.request(unit, alarm), Ok(vec![]));
        assert_eq!((recorded(&mut world).len(), world.flow(unit, "alarm").len()), (count, count));
    }
}

#[test]
fn a_login_raises_its_alarm_only_when_it_is_proven_and_fresh() {
    let mut world = World::new(1);
    let config = world.enroll(|_, _| {});
    let (login, _) = answer_challenge(&mut world, stranger(1), &config);
    let mut header = Header::request(Id::UNREGISTERED, world.node, Command::Create, 2);
    header.set(status::ALARM, true);
    let wrong = login.write(&header, &Secret::generate());
    assert_eq!(failure(&exchange(&mut world, stranger(1), &wrong)), Reason::PermissionDenied);
    let proven = login.write(&header, &config.secret.secret);
    assert_eq!(code(&exchange(&mut world, stranger(2), &proven)), result::CHALLENGE);
    assert_eq!(recorded(&mut world), [""; 0]);
    for _ in 0..2 {
        assert_eq!(code(&exchange(&mut world, stranger(1), &proven)), result::DONE);
    }
    assert_eq!(recorded(&mut world), ["alarm bit on a login"]);
}

#[test]
fn a_monitored_value_that_an_online_unit_does_not_give_raises_an_alarm() {
    let config = "offline_after = '100s'\n[[monitor]]\ntag = '0x1001'\nevery = '1s'\nmin = 20";
    let mut world = World::with_config(1, toml::from_str(config).unwrap());
    let (_without_value, _mute) =
        (world.join(|_, _| {}), Raw::join(&mut world, Permission::None, false));
    world.run_for(seconds(60));
    let texts = recorded(&mut world);
    assert!(
        texts.len() == 1 && texts[0].starts_with("0x1001 cannot be read: no reply"),
        "{texts:?}"
    );
}
