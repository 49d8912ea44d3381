//! The blocking client on loopback, against a node that one thread drives.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::mpsc::{self, Sender, TryRecvError};
use std::thread;

use flowhub::net::Outbox;
use flowhub::r2r::client::{Client, ClientError, Options};
use flowhub::r2r::node::{Config, Control, OperationId, Output, Ports, Shard, StreamId};
use flowhub::r2r::unit::Action;
use flowhub::r2r::{Id, Permission, Reason, Secret, SecretFile, tag};
use flowhub::registry::{Registry, StateDir, UnitEnrollment};
use flowhub::time::Time;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::world::{DATA, fields, millis, noise, seconds, serial};

enum Order {
    Operate(&'static str, Value),
    Restart,
}

/// Stops when dropped.
struct Node {
    udp: SocketAddr,
    tcp: SocketAddr,
    orders: Sender<Order>,
    directory: TempDir,
}

impl Node {
    fn start() -> Node {
        let directory = TempDir::new().unwrap();
        let mut registry = StateDir::open(directory.path()).unwrap().registry().unwrap();
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (udp, tcp) = (socket.local_addr().unwrap(), listener.local_addr().unwrap());
        socket.set_read_timeout(Some(millis(1))).unwrap();
        listener.set_nonblocking(true).unwrap();
        let (orders, queue) = mpsc::channel();
        thread::spawn(move || while serve(&socket, &listener, &mut registry, &queue) {});
        Node { udp, tcp, orders, directory }
    }

    fn enroll(&self, number: usize, over_tcp: bool) -> Options {
        let unit =
            UnitEnrollment { permission: Permission::Full, ..UnitEnrollment::new(serial(number)) };
        let node = Id::of_node(1).unwrap();
        let secret = SecretFile { serial: unit.serial, node, secret: unit.secret.clone() };
        StateDir::open(self.directory.path())
            .unwrap()
            .registry()
            .unwrap()
            .enroll_units(&[unit])
            .unwrap();
        let options = Options::new(secret, if over_tcp { self.tcp } else { self.udp });
        Options { over_tcp, connect_timeout: seconds(60), ..options }
    }
}

/// Runs a node of one shard, and gives whether to start it again.
fn serve(
    socket: &UdpSocket,
    listener: &TcpListener,
    registry: &mut Registry,
    orders: &mpsc::Receiver<Order>,
) -> bool {
    let (config, units) = (Config::default(), registry.units().unwrap());
    let mut shard = Shard::new(&config, 0, 1).unwrap();
    let mut control = Control::new(Time::now(), 0, config, 1, units).unwrap();
    let mut streams = BTreeMap::<StreamId, TcpStream>::new();
    let (mut outbox, mut buffer) = (Outbox::default(), vec![0; 1 << 16]);
    loop {
        let ports = &mut Ports { outbox: &mut outbox, peers: &mut |_, _| false };
        let received = socket.recv_from(&mut buffer);
        let now = Time::now();
        if let Ok((length, from)) = received {
            shard.handle_datagram(now, from.into(), &mut buffer[..length], ports);
        }
        if let Ok((stream, from)) = listener.accept() {
            stream.set_nonblocking(true).unwrap();
            streams.insert(control.open_stream(now, from).unwrap(), stream);
        }
        for (&id, stream) in &mut streams {
            match stream.read(&mut buffer) {
                Ok(0) => control.handle_stream_closed(id),
                Ok(length) => control.handle_stream_bytes(now, id, &buffer[..length]),
                Err(_) => {}
            }
        }
        match orders.try_recv() {
            Ok(Order::Operate(name, value)) => {
                control.handle_operation(now, OperationId(0), name, value)
            }
            Ok(Order::Restart) => return true,
            Err(TryRecvError::Disconnected) => return false,
            Err(TryRecvError::Empty) => {}
        }
        shard.handle_timeout(now);
        while let Some(event) = shard.poll_event() {
            control.handle_event(now, 0, event);
        }
        while let Some(output) = control.poll_output(now) {
            match output {
                Output::Shard(_, command) => shard.handle_command(now, command, ports),
                Output::Storage(request) => {
                    control.handle_storage(now, registry.serve_r2r(request))
                }
                Output::StreamWrite(id, bytes) => {
                    match streams[&id].try_clone().unwrap().write_all(&bytes) {
                        Ok(()) => control.handle_stream_written(now, id, bytes.len()),
                        Err(_) => control.handle_stream_closed(id),
                    }
                }
                Output::StreamClose(id) => drop(streams.remove(&id)),
                Output::Publish { .. } | Output::Answer(..) => {}
            }
        }
        for transmit in outbox.transmits() {
            socket.send_to(transmit.bytes, transmit.path.remote).unwrap();
        }
        outbox.clear();
    }
}

#[test]
fn a_unit_on_udp_reaches_one_on_tcp_before_and_after_a_restart() {
    let node = Node::start();
    let mut options = node.enroll(1, true);
    options.description.functions = vec!["lift".parse().unwrap()];
    let lifter = Client::connect(options).unwrap();
    let caller = Client::connect(node.enroll(2, false)).unwrap();
    let found = caller.find(&"lift".parse().unwrap()).unwrap();
    assert_eq!(found, [lifter.id().unwrap()]);
    let value = fields(DATA, noise(1, 100_000));
    caller.transfer(found[0], value.clone()).unwrap();
    assert_eq!(caller.retrieve(found[0], &[DATA]).unwrap(), value);
    lifter.alarm(DATA, "too heavy").unwrap();

    node.orders.send(Order::Restart).unwrap();
    caller.set(DATA, "ready").unwrap();
    let ask = || lifter.retrieve(caller.id().unwrap(), &[DATA]).ok();
    assert_eq!((0..20).find_map(|_| ask()), Some(fields(DATA, "ready")));
    drop(lifter);
    let ClientError::Request(error) = caller.delete(found[0], &[DATA]).unwrap_err() else {
        panic!()
    };
    assert_eq!(error.reason(), Some(Reason::ReceiverOffline));
}

#[test]
fn a_restarted_unit_keeps_its_id_and_settings_and_its_requests_are_new() {
    let node = Node::start();
    let state_file = Some(node.directory.path().join("unit.state"));
    let options = Options { state_file, ..node.enroll(1, false) };
    let target = Client::connect(node.enroll(2, false)).unwrap();
    let (seen, settings) = mpsc::channel();
    let unit = Client::connect_with(options.clone(), move |_, action| {
        seen.send(matches!(action, Action::Configure(_))).unwrap();
        Ok(())
    })
    .unwrap();
    let (id, target_id) = (unit.id().unwrap(), target.id().unwrap());
    let setting = json!({ "unit": id, "fields": [{ "tag": "0x0002", "value": "named" }] });
    node.orders.send(Order::Operate("/r2r/configure", setting)).unwrap();
    assert!(settings.recv_timeout(seconds(60)).unwrap());
    // The hook takes one job at a time, so the setting is stored once this is answered.
    target.transfer(id, fields(DATA, "")).unwrap();
    unit.transfer(target_id, fields(DATA, "first run")).unwrap();
    drop(unit);

    let unit = Client::connect(options).unwrap();
    assert_eq!((unit.id().unwrap(), unit.get(tag::NAME).unwrap().unwrap()), (id, "named".into()));
    unit.transfer(target_id, fields(DATA, "second run")).unwrap();
    assert_eq!(target.get(DATA).unwrap().unwrap(), "second run");
}

#[test]
fn a_failed_login_names_its_cause() {
    let node = Node::start();
    let mut options = node.enroll(1, false);
    options.secret.secret = Secret::generate();
    let refused = Client::connect(options.clone()).err().unwrap();
    assert!(matches!(refused, ClientError::Refused(Reason::PermissionDenied)), "{refused}");
    let silent = UdpSocket::bind("127.0.0.1:0").unwrap();
    let options =
        Options { node: silent.local_addr().unwrap(), connect_timeout: millis(50), ..options };
    assert!(Client::connect(options).err().unwrap().to_string().contains("--r2r"));
}
