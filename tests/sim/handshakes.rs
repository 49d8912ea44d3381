//! Hellos that are refused: what the client is told, what it does next, and what they cost the hub.

use std::collections::HashSet;
use std::net::SocketAddr;

use flowhub::hub::{Command, Directory, Output, Settings};
use flowhub::identity::{Enrollment, SecretKey};
use flowhub::session::handshake::{Initiator, MIN_HELLO_BYTES};
use flowhub::time::Time;
use flowhub::wire::datagram::{Header, Kind};
use flowhub::wire::hello::Answer;
use flowhub::{Credential, Event, Farewell, RefusalCode, Role};

use crate::ms;
use crate::world::World;

const GOOD: &str = r#"{"versions":[1],"ciphers":["aes-256-gcm"],"name":"amr","instance":1}"#;

/// A directory alone, with no time passing.
struct Bench {
    directory: Directory,
    now: Time,
}

impl Bench {
    fn new() -> Bench {
        let directory = Directory::new(SecretKey::from_bytes([1; 32]), Settings::new(1));
        Bench { directory, now: Time::default() }
    }

    fn hello(json: &str) -> Initiator {
        let (hub, client) = (SecretKey::from_bytes([1; 32]), SecretKey::from_bytes([2; 32]));
        Initiator::with_json(&client, &hub.public(), 1, json.into()).unwrap()
    }

    fn send(&mut self, from: &str, hello: &[u8], is_busy: bool, is_known: bool) -> Option<Vec<u8>> {
        let path = from.parse::<SocketAddr>().unwrap().into();
        if let Some(pending) = self.directory.handle_hello(self.now, 0, path, hello, is_busy) {
            let enrollment = Enrollment::new("amr", Role::Robot);
            self.directory.admit(self.now, pending, is_known.then_some(enrollment));
        }
        self.directory.take_outputs().into_iter().find_map(|output| match output {
            Output::Command(_, Command::Transmit(_, reply)) => Some(reply),
            Output::Command(_, Command::Accept(acceptance)) => acceptance.welcome,
            _ => None,
        })
    }

    /// A whole handshake with a busy hub. `None` if the hub did not open the hello.
    fn shake_hands(&mut self, from: &str, is_known: bool) -> Option<Answer> {
        let mut hello = Bench::hello(GOOD);
        assert!(hello.set_cookie(&self.send(from, hello.datagram(), true, is_known).unwrap()));
        hello.read_answer(&self.send(from, hello.datagram(), true, is_known)?)
    }
}

#[test]
fn a_hello_with_a_mistake_gets_a_sealed_refusal_that_names_it() {
    let quotes = format!(r#""instance":"{}""#, r#"\""#.repeat(400));
    let mistakes = [
        (GOOD.replace(r#","instance":1"#, ""), RefusalCode::Invalid, "missing field `instance`"),
        (GOOD.replace(":1}", ":-1}"), RefusalCode::Invalid, "instance: invalid value"),
        (GOOD.replace('}', r#","software":null}"#), RefusalCode::Invalid, "software: invalid"),
        (GOOD.replace(r#""instance":1"#, &quotes), RefusalCode::Invalid, "instance: invalid type"),
        (GOOD.replace('}', ""), RefusalCode::Invalid, "EOF"),
        (format!("{GOOD}\0"), RefusalCode::Invalid, "trailing"),
        (r#"{"versions":[2]}"#.into(), RefusalCode::Incompatible, "version 1"),
    ];
    for (json, code, words) in mistakes {
        let mut hello = Bench::hello(&json);
        let reply = Bench::new().send("192.0.2.1:1", hello.datagram(), false, true).unwrap();
        let Some(Answer::Refused(refusal)) = hello.read_answer(&reply) else { panic!("{json}") };
        assert!(refusal.code == code && refusal.message.contains(words), "{refusal:?}");
        assert!(reply.len() <= MIN_HELLO_BYTES);
    }
}

#[test]
fn one_cookie_gets_only_a_burst_of_junk_through() {
    let (mut bench, mut hello) = (Bench::new(), Bench::hello(GOOD));
    assert!(hello.set_cookie(&bench.send("192.0.2.1:1", hello.datagram(), true, true).unwrap()));
    let mut junk = hello.datagram().to_vec();
    junk[100] ^= 1;
    let replies: Vec<_> =
        (0..200).filter_map(|_| bench.send("192.0.2.1:1", &junk, true, true)).collect();
    assert_eq!(replies.len(), 40);
    assert_eq!(Header::parse(&replies[0]).unwrap().0, Kind::WrongHub);

    assert_eq!(bench.shake_hands("192.0.2.1:2", true), None);
    assert!(matches!(bench.shake_hands("192.0.2.2:1", true), Some(Answer::Welcome(_))));
    bench.now = bench.now + ms(50);
    assert!(matches!(bench.shake_hands("192.0.2.1:2", true), Some(Answer::Welcome(_))));
}

#[test]
fn strangers_are_limited_and_a_fleet_behind_one_address_is_not() {
    let mut bench = Bench::new();
    assert_eq!((0..50).filter_map(|_| bench.shake_hands("192.0.2.1:1", false)).count(), 40);
    for port in 1..=150 {
        let is_known = port % 3 > 0;
        let answer = bench.shake_hands(&format!("192.0.2.2:{port}"), is_known).unwrap();
        assert_eq!(matches!(answer, Answer::Welcome(_)), is_known);
    }
}

#[test]
fn hellos_with_a_forged_source_cost_that_address_nothing() {
    let mut bench = Bench::new();
    for _ in 0..50 {
        bench.send("192.0.2.1:1", Bench::hello(GOOD).datagram(), false, false).unwrap();
    }
    assert!(matches!(bench.shake_hands("192.0.2.1:1", true), Some(Answer::Welcome(_))));
}

fn refusals(world: &World, node: usize) -> Vec<RefusalCode> {
    let code = |event| if let Event::Refused(why) = event { Some(why.code) } else { None };
    world.events(node).into_iter().filter_map(code).collect()
}

#[test]
fn only_a_revocation_stops_a_running_client() {
    let (mut world, robot, _) = World::with_robot_and_console(1);
    let key = world.nodes[robot].credential.secret.public();
    let enrollment = world.registry.remove(&key).unwrap();
    world.start_hub(0);
    world.run(ms(15_000));
    assert_eq!(world.core(robot).obstacle().0.code(), Some(RefusalCode::UnknownIdentity));
    world.registry.insert(key, Enrollment { name: "other".into(), ..enrollment.clone() });
    world.run(ms(5000));
    assert_eq!(refusals(&world, robot), [RefusalCode::UnknownIdentity, RefusalCode::Forbidden]);

    world.registry.insert(key, enrollment.clone());
    world.run_until(ms(2500), "a connection", |world| world.core(robot).is_connected());
    world.registry.insert(key, Enrollment { revoked: true, ..enrollment });
    world.start_hub(0);
    world.run_until(ms(3000), "the end", |world| world.core(robot).is_finished());
    assert_eq!(world.core(robot).check().unwrap_err().code(), Some(RefusalCode::Revoked));
}

#[test]
fn a_first_connection_is_futile_only_once_every_hub_has_refused() {
    let mut world = World::with(2, Settings::new(1), 2);
    let credential = world.enroll("amr", Role::Robot);
    let enrollment = world.registry.remove(&credential.secret.public()).unwrap();
    world.kill_hub(1);
    let robot = world.join_as(credential.clone());
    world.run(ms(1000));
    let (obstacle, is_futile) = world.core(robot).obstacle();
    assert_eq!((obstacle.code(), is_futile), (Some(RefusalCode::UnknownIdentity), false));
    world.start_hub(1);
    world.run_until(ms(2500), "both refusals", |world| world.core(robot).obstacle().1);

    world.registry.insert(credential.secret.public(), enrollment);
    world.run_until(ms(2500), "a connection", |world| world.core(robot).is_connected());
}

#[test]
fn a_name_that_is_enrolled_alone_is_kept_from_a_patterns_credential() {
    let mut world = World::new(3);
    let pattern = world.enroll("amr-*", Role::Robot);
    let [intruder, bystander] = ["amr-1", "amr-2"]
        .map(|name| world.join_as(Credential { name: name.into(), ..pattern.clone() }));
    world.run(ms(100));
    assert!(world.core(intruder).is_connected());

    let (owner, now) = (world.join("amr-1", Role::Robot), world.now);
    let hub = world.hub();
    hub.directory.reserve_names(hub.clock.read(now), HashSet::from(["amr-1".into()]));
    world.hub().wake_control(now);
    world.run(ms(1000));
    assert!(world.events(intruder).contains(&Event::Disconnected(Farewell::NameEnrolled)));
    assert_eq!(refusals(&world, intruder), [RefusalCode::Forbidden]);
    let connected = [intruder, bystander, owner].map(|node| world.core(node).is_connected());
    assert_eq!(connected, [false, true, true]);
}
