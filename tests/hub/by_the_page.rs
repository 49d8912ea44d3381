//! A client written from `docs/protocol.md` alone, for a link that loses nothing. It shows that
//! the page is enough, and sends the frames that the library never would.

use std::collections::VecDeque;
use std::net::UdpSocket;
use std::time::Instant;

use flowhub::DropReason::*;
use flowhub::{Credential, Qos, Role};
use flowhub_test_support::process::{HubProcess, PATIENCE, connect, eventually};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};
use ring::hkdf::{HKDF_SHA256, Prk};
use serde_json::{Value, json};

use crate::{next_text, read_stats};

/// A channel and its epoch.
type Flow = [u8; 6];
const CONTROL: Flow = [0; 6];

struct PageClient {
    socket: UdpSocket,
    connection: [u8; 4],
    keys: [LessSafeKey; 2],
    counter: u32,
    /// Hub time at an instant, or a little less.
    clock: (u64, Instant),
    control_sequences: [u32; 2],
    frames: VecDeque<Vec<u8>>,
}

fn nonce(counter: &[u8]) -> Nonce {
    Nonce::try_assume_unique_for_key(&[&[0; 8], counter].concat()).unwrap()
}

fn signal(kind: u8, flow: Flow, body: &[u8]) -> Vec<u8> {
    [&[kind, 0], &(body.len() as u16).to_be_bytes()[..], &flow, &[0; 10], body].concat()
}

impl PageClient {
    fn connect(hub: &HubProcess, credential: &Credential) -> PageClient {
        let socket = UdpSocket::bind((hub.address.ip(), 0)).unwrap();
        socket.connect(hub.address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut noise = snow::Builder::new("Noise_IK_25519_ChaChaPoly_SHA256".parse().unwrap())
            .prologue(b"flowhub")
            .and_then(|builder| builder.local_private_key(credential.secret.as_bytes()))
            .and_then(|builder| builder.remote_public_key(&credential.hub_key.0))
            .and_then(|builder| builder.build_initiator())
            .unwrap();
        let hello = json!({
            "versions": [1, 2], "ciphers": ["next-year", "chacha20-poly1305"],
            "name": credential.name, "instance": 1, "unheard_of": true,
        });
        let (mut message, mut payload) = ([0; 1232], [0; 1232]);
        let hello = format!("{:390}", hello.to_string());
        let length = noise.write_message(hello.as_bytes(), &mut message).unwrap();
        let head = [1, 1, 9, 9, 9, 9, 0, 0, 0, 0];
        socket.send(&[&head[..], &[0; 16], &message[..length]].concat()).unwrap();

        let length = socket.recv(&mut message).unwrap();
        assert_eq!(message[..10], [1, 2, 9, 9, 9, 9, 0, 0, 0, 0]);
        let length = noise.read_message(&message[10..length], &mut payload).unwrap();
        let answer: Value = serde_json::from_slice(&payload[..length]).unwrap();
        let number = |field: &str| answer["welcome"][field].as_u64().unwrap();
        let keys = <[_; 2]>::from(noise.dangerously_get_raw_split()).map(|secret| {
            let secret = Prk::new_less_safe(HKDF_SHA256, &secret);
            let key = secret.expand(&[b"flowhub key"], &CHACHA20_POLY1305).unwrap();
            LessSafeKey::new(UnboundKey::from(key))
        });
        PageClient {
            socket,
            connection: (number("connection") as u32).to_be_bytes(),
            keys,
            counter: 0,
            clock: (number("hub_nanos") / 1000, Instant::now()),
            control_sequences: [0; 2],
            frames: VecDeque::new(),
        }
    }

    fn send(&mut self, frames: &[u8]) {
        let counter = self.counter.to_be_bytes();
        self.counter += 1;
        let (head, mut sealed) =
            ([&[1, 0], &self.connection[..], &counter].concat(), frames.to_vec());
        self.keys[0]
            .seal_in_place_append_tag(nonce(&counter), Aad::from(&head), &mut sealed)
            .unwrap();
        self.socket.send(&[head, sealed].concat()).unwrap();
    }

    fn hub_micros(&self) -> u64 {
        self.clock.0 + self.clock.1.elapsed().as_micros() as u64
    }

    fn data(&self, flow: Flow, codec: u8, sequence: u32, body: &[u8]) -> Vec<u8> {
        let mut frame = signal(1, flow, body);
        frame[1] = codec;
        frame[10..14].copy_from_slice(&sequence.to_be_bytes());
        frame[14..20].copy_from_slice(&self.hub_micros().to_be_bytes()[2..]);
        frame
    }

    fn send_control(&mut self, kind: u8, flow: Flow, json: impl ToString) {
        self.control_sequences[0] += 1;
        let message = [&[kind], &flow[..], json.to_string().as_bytes()].concat();
        self.send(&self.data(CONTROL, 1, self.control_sequences[0], &message));
    }

    /// The next frame that is `wanted`. It acknowledges each datagram by itself.
    fn receive(&mut self, wanted: impl Fn(&[u8]) -> bool) -> Vec<u8> {
        loop {
            if let Some(index) = self.frames.iter().position(|frame| wanted(frame)) {
                return self.frames.remove(index).unwrap();
            }
            let mut datagram = [0; 1232];
            let length = self.socket.recv(&mut datagram).unwrap();
            let (head, sealed) = datagram[..length].split_at_mut(10);
            let opened = self.keys[1].open_in_place(nonce(&head[6..]), Aad::from(&*head), sealed);
            let mut rest = &*opened.unwrap();
            while rest.first().is_some_and(|&kind| kind != 0) {
                let length = 20 + usize::from(u16::from_be_bytes([rest[2], rest[3]]));
                self.frames.push_back(rest.split_off(..length).unwrap().to_vec());
            }
            let counter = [&[0; 4], &head[6..]].concat();
            self.send(&signal(4, CONTROL, &[&counter[..], &counter, &[0; 7], &[1]].concat()));
        }
    }

    fn receive_control(&mut self, kind: u8) -> (Flow, Value) {
        self.control_sequences[1] += 1;
        let place = [&CONTROL[..], &self.control_sequences[1].to_be_bytes()].concat();
        let frame = self.receive(|frame| frame[0] == 1 && frame[4..14] == place);
        assert_eq!(frame[20], kind, "{}", frame[27..].escape_ascii());
        (frame[21..27].try_into().unwrap(), serde_json::from_slice(&frame[27..]).unwrap())
    }

    fn publish(&mut self, name: &str, reliability: &str) -> Flow {
        let qos = json!({
            "class": "telemetry", "reliability": reliability, "ttl_us": 60_000_000, "burst": 1,
            "priority": "normal", "max_message_bytes": 3000,
        });
        self.send_control(
            0x13,
            CONTROL,
            json!({ "request": self.control_sequences[0] + 100, "flow": { "name": name, "qos": qos } }),
        );
        let (flow, response) = self.receive_control(0x14);
        assert_eq!(response["grant"]["reliability"], reliability);
        self.send_control(0x15, flow, "{}");
        flow
    }
}

/// This client sends no heartbeats by itself, so its hub must put up with a loaded machine's pauses.
fn patient_hub() -> HubProcess {
    let config = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&config, "[timers]\ndegraded_after = \"30s\"\nclosed_after = \"60s\"\n")
        .unwrap();
    HubProcess::start(&["--shards", "2", "--config", config.path().to_str().unwrap()])
}

#[test]
fn the_page_is_enough_to_publish_subscribe_and_serve() {
    let hub = patient_hub();
    let console = connect(&hub.operator());
    let subscriber = console.subscribe("/amr-7/pose").unwrap();
    let mut robot = PageClient::connect(&hub, &hub.state().enroll("amr-7", Role::Robot).unwrap());
    robot.send(&signal(5, CONTROL, &[7; 20]));
    assert_eq!(robot.receive(|frame| frame[0] == 6)[20..28], [7; 8]);

    let pose = robot.publish("pose", "best_effort");
    robot.send(&robot.data(pose, 0, 1, b"hi"));
    assert_eq!(next_text(&subscriber), "hi");
    let long = "abc".repeat(800);
    for (index, part) in long.as_bytes().chunks(1178).enumerate().rev() {
        let body =
            [&2400u32.to_be_bytes()[..], &(index as u32 * 1178).to_be_bytes(), part].concat();
        robot.send(&robot.data(pose, 0x80, 2, &body));
    }
    assert_eq!(next_text(&subscriber), long);

    robot.send_control(0x10, CONTROL, json!({ "request": 2, "name": "/fleet/*" }));
    assert_eq!(robot.receive_control(0x11), (CONTROL, json!({ "request": 2 })));
    console.publisher("/fleet/map", Qos::reliable()).unwrap().publish("tiles").unwrap();
    let (map, offer) = robot.receive_control(0x13);
    robot.send_control(0x14, map, json!({ "request": 2, "grant": offer["flow"]["qos"] }));
    robot.receive_control(0x15);
    assert_eq!(robot.receive(|frame| frame[4..10] == map)[20..], *b"tiles");
    let close = json!({ "reason": "PUBLISHER_STOPPED", "final_sequence": 1 });
    assert_eq!(robot.receive_control(0x16), (map, close));

    robot.send_control(0x23, CONTROL, json!({ "request": 3, "operation": "echo" }));
    robot.receive_control(0x24);
    let mut call = hub.spawn(&["call", "/amr-7/echo", "[7]", "--timeout", "30s"]);
    let (_, mut request) = robot.receive_control(0x20);
    request["result"] = request["params"].take();
    robot.send_control(0x21, CONTROL, request);
    assert_eq!(call.finish().success(), "[7]\n");

    robot.send(&signal(9, CONTROL, br#"{"reason":"done"}"#));
    assert_eq!(robot.receive(|frame| frame[0] == 9)[20..], *br#"{"reason":"done"}"#);
}

#[test]
fn n12_an_authenticated_clients_bad_frames_are_counted_and_change_nothing() {
    let hub = patient_hub();
    let console = connect(&hub.operator());
    let subscriber = console.subscribe("/*/pose").unwrap();
    let [mut robot, mut other] = ["amr-7", "amr-8"]
        .map(|name| PageClient::connect(&hub, &hub.state().enroll(name, Role::Robot).unwrap()));
    let [pose, others] = [&mut robot, &mut other].map(|it| it.publish("pose", "best_effort"));
    let good = robot.data(pose, 0, 1, b"first");
    robot.send(&good);
    assert_eq!(next_text(&subscriber), "first");

    let mut next_epoch = pose;
    next_epoch[5] += 1;
    let fragment = |total: u32, offset: u32| {
        robot.data(
            pose,
            0x80,
            2,
            &[&total.to_be_bytes()[..], &offset.to_be_bytes(), &[0; 1178]].concat(),
        )
    };
    let cases = [
        (MalformedFrame, good[..19].to_vec()),
        (MalformedFrame, good[..24].to_vec()),
        (MalformedFrame, signal(200, CONTROL, b"")),
        (MalformedFrame, signal(4, CONTROL, &[0; 21])),
        (MalformedFrame, signal(6, CONTROL, &[0; 16])),
        (MalformedFrame, signal(9, CONTROL, b"{")),
        (UnknownChannel, robot.data([0, 0x7f, 0xff, 0xff, 0, 1], 0, 2, b"x")),
        (UnknownChannel, robot.data(others, 0, 1, b"x")),
        (StaleEpoch, robot.data(next_epoch, 0, 2, b"x")),
        (WrongType, signal(2, pose, &[1; 18])),
        (WrongCodec, robot.data(pose, 1, 2, b"{}")),
        (BadLength, fragment(3001, 0)),
        (BadLength, fragment(3000, 2000)),
        (Duplicate, good),
    ];
    let before = read_stats(&console);
    let mut expected = before.ledger.drops;
    let mut assert_counted = |reason| {
        expected.add(reason, 1);
        let count = || read_stats(&console).ledger.drops.get(reason);
        eventually(reason.name(), || (count() == expected.get(reason)).then_some(()));
    };
    for (reason, frame) in cases {
        robot.send(&frame);
        assert_counted(reason);
    }
    for (kind, json) in
        [(0x7f, "{}"), (0x13, "{}"), (0x10, "[[[["), (0x18, r#"{"subscribed":true}"#)]
    {
        robot.send_control(kind, CONTROL, json);
        assert_counted(MalformedFrame);
    }
    robot.send_control(0x16, others, json!({ "reason": "NORMAL" }));

    for (client, flow, sequence) in [(&mut robot, pose, 2), (&mut other, others, 1)] {
        client.send(&client.data(flow, 0, sequence, b"still here"));
        assert_eq!(next_text(&subscriber), "still here");
    }
    let after = read_stats(&console);
    assert_eq!((after.sizes, after.ledger.received), (before.sizes, before.ledger.received + 2));
}

#[test]
fn damaged_frames_and_control_messages_leave_the_hub_sound() {
    let examples = crate::page::control_examples();
    for seed in 0..3 {
        let hub = patient_hub();
        let console = connect(&hub.operator());
        let subscriber = console.subscribe("/x/**").unwrap();
        let baseline = read_stats(&console).sizes;
        let mut client =
            PageClient::connect(&hub, &hub.state().enroll("x", Role::Operator).unwrap());
        let flows = ["best_effort", "reliable"].map(|kind| client.publish(kind, kind));
        let mut random = fastrand::Rng::with_seed(seed);
        for round in 1..=3000 {
            let flow = flows[random.usize(..2)];
            let sequence = round / 8 + random.u32(..4);
            let place = [2000u32.to_be_bytes(), 1178u32.to_be_bytes()].concat();
            let skip = [&u64::from(sequence).to_be_bytes()[..], &[0, 0, 0, 1], &[0; 6]].concat();
            let mut frame = match random.u8(..6) {
                0 => client.data(flow, 0, sequence, b"whole"),
                1 => client.data(flow, 0x80, sequence, &[&place[..], &[0; 822]].concat()),
                2 => signal(2, flow, &skip),
                3 => signal(random.u8(3..9), CONTROL, &vec![0; [8, 16, 20, 24][random.usize(..4)]]),
                _ => {
                    let example = &examples[random.usize(..examples.len())];
                    let json = String::from_utf8_lossy(&example[7..]);
                    let extreme = ["1", "0", "-1", "18446744073709551615", "9223372036854775807"];
                    let number = [":1000000", ":2000", ":256", ":60000000"][random.usize(..4)];
                    let json = json.replace(number, &format!(":{}", extreme[random.usize(..5)]));
                    client.send_control(example[0], example[1..7].try_into().unwrap(), json);
                    continue;
                }
            };
            for _ in 0..random.u8(..3) {
                frame[random.usize(1..25)] = [0, 1, 0x7f, 0x80, 0xff][random.usize(..5)];
            }
            client.send(&frame);
            // Waiting for the hub now and then keeps its socket from overflowing.
            if round % 50 == 0 {
                read_stats(&console);
            }
        }
        client.send(&signal(9, CONTROL, br#"{"reason":"done"}"#));
        let stats = eventually("the baseline", || {
            while subscriber.try_next().unwrap().is_some() {}
            Some(read_stats(&console))
                .filter(|stats| stats.sizes == baseline && stats.ledger.queued() == 0)
        });
        assert!(stats.ledger.sent > 0 && stats.ledger.drops.get(MalformedFrame) > 0);
        assert!(stats.shards.iter().all(|shard| shard.sizes.reassembly_bytes == 0));
    }
}
