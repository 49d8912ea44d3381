//! The real hub as a process, with several shards, and units on loopback.

mod bridge;
mod commands;
mod disk;
mod example;
mod forwarding;
mod streams;

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::os::fd::OwnedFd;

use flowhub::r2r::client::{Client, ClientError, Options};
use flowhub::r2r::stream::Deframer;
use flowhub::r2r::unit::{self, Unit};
use flowhub::r2r::wire::{Header, Writer};
use flowhub::r2r::{Command, Id, Permission, Reason, SecretFile};
use flowhub::registry::UnitEnrollment;
use flowhub::time::Time;
use flowhub_test_support::process::{HubProcess, PATIENCE, connect, eventually};
use flowhub_test_support::r2r::world::{DATA, serial};
use serde_json::{Value, json};

/// Runs a test on io_uring, where the kernel allows it, and at the same time without.
fn on_both_back_ends(test: impl Fn(Node) + Sync) {
    std::thread::scope(|scope| {
        for io in ["auto", "portable"] {
            let thread = std::thread::Builder::new().name(format!("--io {io}"));
            let test = &test;
            thread.spawn_scoped(scope, move || test(Node::start(&["--io", io]))).unwrap();
        }
    });
}

struct Node {
    hub: HubProcess,
    address: SocketAddr,
    operator: flowhub::Client,
}

impl Node {
    fn start(args: &[&str]) -> Node {
        let hub = HubProcess::start(&[&["--r2r", "127.0.0.1:0", "--shards", "3"], args].concat());
        let log = hub.process.stderr();
        let address = log.split_once(" is at ").and_then(|(_, rest)| rest.split_once(','));
        let address = address.unwrap().0.parse().unwrap();
        Node { operator: connect(&hub.operator()), hub, address }
    }

    /// Starts it again at the same addresses, once it has ended.
    fn restart(&mut self) {
        self.hub.args[1] = self.address.to_string();
        self.hub.restart();
        self.operator = connect(&self.hub.operator());
    }

    fn enroll(&self, number: usize, over_tcp: bool) -> Options {
        let unit =
            UnitEnrollment { permission: Permission::Full, ..UnitEnrollment::new(serial(number)) };
        let registry = self.hub.state().registry().unwrap();
        let node = registry.units().node().unwrap();
        let secret = SecretFile { serial: unit.serial, node, secret: unit.secret.clone() };
        registry.units().enroll(&[unit]).unwrap();
        Options { over_tcp, connect_timeout: PATIENCE, ..Options::new(secret, self.address) }
    }

    fn join(&self, number: usize, over_tcp: bool) -> Client {
        Client::connect(self.enroll(number, over_tcp)).unwrap()
    }

    #[track_caller]
    fn call(&self, operation: &str, params: Value) -> Value {
        self.operator.call(operation, params, PATIENCE).unwrap()
    }

    /// A counter under `r2r` in the hub's statistics, such as `drops/malformed`.
    fn count(&self, path: &str) -> u64 {
        let stats = self.call("/hub/stats", Value::Null);
        stats["r2r"].pointer(&format!("/{path}")).unwrap().as_u64().unwrap()
    }

    #[track_caller]
    fn wait_for_count(&self, path: &str, expected: u64) {
        eventually(&format!("{path} = {expected}"), || {
            (self.count(path) == expected).then_some(())
        });
    }
}

#[track_caller]
fn reason<T>(outcome: Result<T, ClientError>) -> Reason {
    match outcome.err().expect("it should fail") {
        ClientError::Refused(reason) => reason,
        ClientError::Request(error) => error.reason().unwrap(),
        other => panic!("{other}"),
    }
}

/// A unit that has logged in, and from then on does only what the test does with its socket.
struct Puppet {
    id: Id,
    socket: socket2::Socket,
    counter: u32,
}

impl Puppet {
    fn join(options: Options) -> Puppet {
        let Options { secret, node, over_tcp, .. } = options;
        let mut socket = socket2::Socket::from(match over_tcp {
            true => OwnedFd::from(TcpStream::connect(node).unwrap()),
            false => {
                let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
                socket.connect(node).unwrap();
                socket.into()
            }
        });
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        // With the clock stopped it resends nothing, so no late reply is left in the socket.
        let (now, config) = (Time::now(), unit::Config { over_tcp, ..unit::Config::new(secret) });
        let (mut unit, mut deframer) = (Unit::new(now, config).unwrap(), Deframer::default());
        while !unit.is_logged_in() {
            std::iter::from_fn(|| unit.poll_transmit(now))
                .for_each(|m| socket.write_all(&m).unwrap());
            let mut buffer = [0; 2048];
            let length = socket.read(&mut buffer).unwrap();
            if let Some(mut message) = deframer.next(&mut &buffer[..length]).unwrap() {
                unit.handle_message(now, &mut message);
            }
        }
        Puppet { id: unit.id(), socket, counter: 0 }
    }

    fn header(&mut self, receiver: Id) -> Header {
        self.counter += 1;
        let mut header = Header::request(self.id, receiver, Command::Transfer, self.counter);
        header.set_permission(Permission::Write);
        header
    }

    fn plain_transfer(&mut self, receiver: Id, value: &[u8]) -> Vec<u8> {
        Writer::new(&self.header(receiver)).field(DATA, value).finish()
    }

    fn receive(&mut self) -> Vec<u8> {
        let mut buffer = [0; 2048];
        let length = self.socket.read(&mut buffer).unwrap();
        buffer[..length].to_vec()
    }
}

#[test]
fn a_scope_has_only_the_units_that_it_lists() {
    let node = Node::start(&[]);
    let units = [1, 2].map(|number| node.join(number, false));
    let [own, other] =
        [0, 1].map(|index| node.call("/r2r/units", json!({}))["units"][index].take());
    let credential = node.hub.state().enroll("acme", flowhub::Role::Operator).unwrap();
    let scope = format!("*,{}", own["id"]).parse().ok();
    node.hub.state().registry().unwrap().limit("acme", |terms| terms.scope = scope).unwrap();
    let acme = connect(&credential);
    let call = |operation: &str, params: Value| acme.call(operation, params, PATIENCE);

    let listed = call("/r2r/units", Value::Null).unwrap()["units"].take();
    assert_eq!((listed.as_array().unwrap().len(), &listed[0]["id"]), (1, &own["id"]));
    call("/r2r/alarms", json!({ "unit": own["serial"] })).unwrap();
    acme.subscribe(&format!("/r2r/{}/status", own["id"])).unwrap();
    assert!(acme.subscribe(&format!("/r2r/{}/status", other["id"])).is_err());
    let names = "alarms configure delete find get set units upgrade upgrade_status upload";
    for operation in names.split(' ').map(|name| format!("/r2r/{name}")) {
        let operation = &operation;
        let unknown = call(operation, json!({ "unit": serial(9) })).unwrap_err();
        assert_eq!(unknown.code(), Some(flowhub::RefusalCode::Forbidden));
        let by_name = |key: &str| json!({ "unit": other[key] });
        for params in [by_name("id"), by_name("serial"), json!([other["id"], []])] {
            assert_eq!(call(operation, params).unwrap_err().to_string(), unknown.to_string());
        }
    }
    drop(units);
}
