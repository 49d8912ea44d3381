//! A stream that stalls or breaks the rules is closed, and the hub goes on.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use flowhub::Qos;
use flowhub::client::core::Core;
use flowhub::time::Time;
use flowhub_test_support::process::{PATIENCE, eventually};
use tempfile::NamedTempFile;
use tungstenite::protocol::frame::Frame;
use tungstenite::protocol::frame::coding::{Data, OpCode};
use tungstenite::{Message, WebSocket};

use super::*;

const QUICK: &str = "[timers]\nheartbeat = '100ms'\ndegraded_after = '1500ms'\nclosed_after = '2s'";
/// No stream ends for want of use while a test runs.
const PATIENT: &str = "[timers]\nclosed_after = '10m'";

fn start(config: &str) -> HubProcess {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(config.as_bytes()).unwrap();
    let flags = ["--shards", "2", "--config", file.path().to_str().unwrap()];
    HubProcess::start(&[&ON_ANY_PORT[..], &flags].concat())
}

fn connect(hub: &HubProcess) -> TcpStream {
    let socket = TcpStream::connect(&url_of(hub)["ws://".len()..]).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

fn upgrade(hub: &HubProcess) -> WebSocket<TcpStream> {
    tungstenite::client(url_of(hub), connect(hub)).unwrap().0
}

/// What the hub sends before it closes the connection.
#[track_caller]
fn read_to_close(socket: &mut TcpStream) -> String {
    let mut bytes = Vec::new();
    let outcome = socket.read_to_end(&mut bytes).map(drop).map_err(|error| error.kind());
    assert!(matches!(outcome, Ok(()) | Err(ErrorKind::ConnectionReset)), "{outcome:?}");
    String::from_utf8_lossy(&bytes).into()
}

#[track_caller]
fn assert_it_serves(hub: &HubProcess) {
    run_with(hub, &[], &["clients", "--hub", &url_of(hub)]).success();
}

/// It has a sealed datagram's header, for a connection on `shard` that does not exist.
fn stray(shard: u8, length: usize) -> Vec<u8> {
    let mut datagram = vec![0; length];
    datagram[..6].copy_from_slice(&[1, 0, shard, 0xff, 0xff, 0xff]);
    datagram
}

/// A client's frame, under a mask of zeros.
fn frame(first_byte: u8, payload: &[u8]) -> Vec<u8> {
    [&[first_byte, 0x80 | u8::try_from(payload.len()).unwrap(), 0, 0, 0, 0], payload].concat()
}

#[test]
fn a_malformed_stream_is_closed_at_once() {
    let hub = start(PATIENT);
    let cases = [
        frame(0x81, b"text"),
        frame(0x82, b"no datagram"),
        frame(0x82, b""),
        frame(0x83, b"a reserved opcode"),
        frame(0xc2, &stray(0, 30)),
        frame(0x80, b"continues nothing"),
        [&[0x82, 30][..], &stray(0, 30)].concat(),
        [&[0x82, 0xff][..], &[0x7f; 12]].concat(),
        [frame(0x02, &[0; 100]), frame(0x00, &[0; 100]).repeat(100)].concat(),
        frame(0x89, b"").repeat(2000),
    ];
    for case in &cases {
        let mut stream = upgrade(&hub);
        stream.get_mut().write_all(case).unwrap();
        read_to_close(stream.get_mut());
    }
    let Counters { open, closed, .. } = counters(&hub);
    assert_eq!((open, closed.malformed), (0, cases.len() as u64));
    assert_it_serves(&hub);
}

#[test]
fn a_stream_cannot_wander_between_shards_or_flood_them_for_ever() {
    let hub = start(PATIENT);
    let mut stream = upgrade(&hub);
    let moves = (0..200).take_while(|turn| {
        stream.write(Message::binary(stray(turn % 2, 30))).unwrap();
        _ = stream.send(Message::Ping("x".into()));
        stream.read().is_ok()
    });
    assert!((60..200).contains(&moves.count()));

    let mut stream = upgrade(&hub);
    assert!((0..100_000).any(|_| stream.send(Message::binary(stray(0, 1000))).is_err()));
    let closed = counters(&hub).closed;
    assert_eq!((closed.malformed, closed.unused), (1, 1));
}

#[test]
fn a_request_that_is_no_upgrade_is_told_so_and_an_endless_one_is_cut_off() {
    let hub = start(PATIENT);
    for request in ["GET / HTTP/1.1\r\nHost: hub\r\n\r\n", "\x16\x03\x01 no HTTP at all"] {
        let mut socket = connect(&hub);
        socket.write_all(request.as_bytes()).unwrap();
        assert!(read_to_close(&mut socket).starts_with("HTTP/1.1 426"));
    }
    let mut socket = connect(&hub);
    _ = socket.write_all(format!("GET /{}", "a".repeat(20_000)).as_bytes());
    assert_eq!(read_to_close(&mut socket), "");
}

#[test]
fn connections_that_never_finish_opening_keep_no_client_out() {
    let hub = start(&format!("{PATIENT}\n[websocket]\nconnections = 8"));
    let mut silent = Vec::from_iter((0..50).map(|_| connect(&hub)));
    let started = Instant::now();
    assert_it_serves(&hub);
    read_to_close(&mut silent[0]);
    assert!(started.elapsed() < flowhub::websocket::OPENING_TIME - Duration::from_secs(1));

    eventually("the stream to close", || (counters(&hub).open == 0).then_some(()));
    let _all = Vec::from_iter((0..8).map(|_| upgrade(&hub)));
    eventually("the streams", || (counters(&hub).open == 8).then_some(()));
    assert_eq!(read_to_close(&mut connect(&hub)), "");
    hub.process.wait_for_stderr("all 8 are in use");
}

#[test]
fn a_stream_that_carries_no_client_is_closed_however_it_trickles() {
    let hub = start(QUICK);
    let (mut silent, mut partial, mut busy) = (upgrade(&hub), upgrade(&hub), upgrade(&hub));
    partial.get_mut().write_all(&frame(0x82, &stray(0, 30))[..20]).unwrap();
    eventually("the hub to close it", || busy.send(Message::binary(stray(0, 30))).err());
    read_to_close(silent.get_mut());
    read_to_close(partial.get_mut());
    assert_eq!(counters(&hub).closed.unused, 3);
}

/// A real client's state machine, on a stream that the test controls.
struct Driven {
    core: Core,
    stream: WebSocket<TcpStream>,
}

impl Driven {
    /// Each datagram goes in two fragments, as a proxy may cut it.
    fn send(&mut self) -> tungstenite::Result<()> {
        self.core.flush(Time::now());
        for datagram in self.core.outbox().transmits().flat_map(|run| run.datagrams()) {
            let (start, end) = datagram.split_at(7);
            for (part, data, is_last) in [(start, Data::Binary, false), (end, Data::Continue, true)]
            {
                let frame = Frame::message(part.to_vec(), OpCode::Data(data), is_last);
                self.stream.send(Message::Frame(frame))?;
            }
        }
        self.core.outbox().clear();
        Ok(())
    }
}

#[test]
fn a_client_that_talks_and_never_reads_is_closed_and_holds_up_no_one() {
    let hub = start(QUICK);
    let credential = hub.state().enroll("deaf", Role::Observer).unwrap();
    let (core, stream) =
        (Core::new(Time::now(), &credential, vec![url_of(&hub)], 1), upgrade(&hub));
    let mut deaf = Driven { core, stream };
    let socket = deaf.stream.get_ref();
    socket.set_read_timeout(Some(Duration::from_millis(20))).unwrap();
    socket2::SockRef::from(socket).set_recv_buffer_size(4096).unwrap();
    let handle = deaf.core.subscribe(Time::now(), "/amr/cmd", Default::default()).unwrap();

    let console = hub.client("console", Role::Operator);
    let watcher = console.subscribe("/amr/cmd").unwrap();
    let publisher = console.publisher("/amr/cmd", Qos::command().ttl(PATIENCE)).unwrap();
    let publish = || {
        publisher.publish([7; 1000]).unwrap();
        watcher.recv_timeout(PATIENCE).unwrap();
    };
    eventually("a message", || {
        publish();
        deaf.send().unwrap();
        while let Ok(Message::Binary(datagram)) = deaf.stream.read() {
            deaf.core.handle_datagram(Time::now(), hub.address, &mut datagram.to_vec());
        }
        let taken = deaf.core.take(Time::now(), handle).unwrap();
        matches!(taken, Some(flowhub::Received::Message(_))).then_some(())
    });
    eventually("the hub to close it", || {
        (0..5).for_each(|_| publish());
        deaf.send().err()
    });
    let Counters { open, closed, dropped_packets, .. } = counters(&hub);
    assert_eq!((open, closed.stalled + closed.unused), (0, 1));
    assert!(dropped_packets > 0);
}
