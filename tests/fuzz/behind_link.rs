//! A hub behind its link to another hub of the fleet, which the input plays.

use flowhub::identity::SecretKey;
use flowhub::session::handshake::{Initiator, preferred_ciphers};
use flowhub::session::keys::Sealer;
use flowhub::wire::datagram::{Ask, ConnectionId, HEADER_BYTES, TAG_BYTES, VERSION};
use flowhub::wire::frame::{ChannelId, FlowId, Header, MAX_BODY_BYTES};
use flowhub::wire::hello::{Answer, Hello};
use flowhub::{Codec, Ledger};
use flowhub_sim::ms;
use flowhub_sim::raw::{Raw, frame};
use flowhub_sim::world::World;
use serde_json::{Value, json};

use crate::behind_hub::{self, CONTROL, DATA, FRAMES, UNSEALED, WAIT};
use crate::input::{Step, step, steps, with_extremes};

/// The body is a cargo's type and its bytes. The choice is of the stamp.
const CARGO: u8 = behind_hub::ACTIONS;
const RUN: u64 = 7;
/// A packet's version, its type and its sender, which is hub 1.
const BATCH: [u8; 4] = [1, 0, 0, 1];
const SIGNAL: [u8; 4] = [1, 1, 0, 1];

pub fn run(input: &[u8]) {
    play(input);
}

fn play(input: &[u8]) -> Ledger {
    let (mut world, real) = behind_hub::start(1);
    let mut sealer = dial(&mut world);
    let mut sequence = 0;
    for Step { action, choice, body } in steps(input) {
        let now = Raw::hub_time(&mut world);
        let flow = match choice {
            0 => FlowId::CONTROL,
            _ => FlowId { channel: ChannelId(choice.into()), epoch: 1 },
        };
        let mut on_control_stream = |message: &[u8]| {
            let message = &message[..message.len().min(MAX_BODY_BYTES)];
            sequence += 1;
            frame(Header::data(FlowId::CONTROL, Codec::Json, sequence, now, message.len()), message)
        };
        let frames = match action % (CARGO + 1) {
            CONTROL => on_control_stream(&behind_hub::control(flow, &body)),
            DATA => behind_hub::data(flow, now, &body),
            FRAMES => behind_hub::frames(flow, body),
            WAIT => {
                world.run(ms(u64::from(choice) * 8));
                Vec::new()
            }
            UNSEALED => {
                deliver(&mut world, body);
                continue;
            }
            _ => {
                let stamp = [now.nanos(), 0, i64::MIN, i64::MAX][usize::from(choice % 4)];
                let (cargo, bytes) = body.split_at(body.len().min(1));
                on_control_stream(&[cargo, &stamp.to_be_bytes(), bytes].concat())
            }
        };
        let mut datagram = [&[0; HEADER_BYTES], &frames[..], &[0; TAG_BYTES]].concat();
        sealer.seal(ConnectionId(0), Ask::Nothing, &mut datagram);
        deliver(
            &mut world,
            [&BATCH[..], &(datagram.len() as u16).to_be_bytes(), &datagram].concat(),
        );
    }
    behind_hub::finish(&mut world, real);
    world.hub().ledger()
}

/// Makes the hub number 2 of a fleet, and takes up its first invitation.
fn dial(world: &mut World) -> Sealer {
    let (now, secret) = (Raw::hub_time(world), SecretKey::from_bytes([9; 32]));
    let hello = Hello {
        machine: None,
        reports: false,
        features: Default::default(),
        versions: vec![VERSION.into()],
        ciphers: preferred_ciphers(),
        name: "1 to 2".into(),
        instance: RUN,
        previous: None,
        probe: false,
        group: None,
        software: String::new(),
    };
    let mut initiator = Initiator::new(&secret, &secret.public(), 0, &hello).unwrap();
    let directory = &mut world.hub().directory;
    directory.join_federation(now, 2, RUN);
    directory.handle_packet(now, &signal(json!({ "hello": initiator.datagram() })));
    let outputs = directory.take_outputs();
    let hub = world.hubs[0].as_mut().unwrap();
    hub.carry_out(now, outputs, &mut world.random);
    let packet = std::mem::take(&mut hub.packets).pop().expect("the hub answers");
    let answer: Value = serde_json::from_slice(&packet.bytes[SIGNAL.len()..]).unwrap();
    let answer: Vec<u8> = serde_json::from_value(answer[1]["welcome"].clone()).unwrap();
    let Some(Answer::Welcome(welcome)) = initiator.read_answer(&answer) else {
        panic!("the link was not welcome");
    };
    world.has_raw_client = true;
    deliver(world, signal(json!("beacon")));
    Sealer::new(&initiator.secrets(&welcome))
}

fn signal(signal: Value) -> Vec<u8> {
    [&SIGNAL, json!([RUN, signal]).to_string().as_bytes()].concat()
}

fn deliver(world: &mut World, packet: Vec<u8>) {
    world.hubs[0].as_mut().unwrap().receive_packet(world.now, packet, &mut world.random);
    world.run(ms(5));
    world.audit();
}

pub fn seeds() -> Vec<Vec<u8>> {
    let word = |word: Value| step(CARGO, 0, format!("\x70{word}"));
    let (id, age) = (json!({ "channel": 1, "epoch": 1 }), json!({ "secs": 1, "nanos": 0 }));
    let offer = |flow: &str, retained: Value| {
        let mut flow: Value = serde_json::from_str(flow).unwrap();
        (flow["publisher"], flow["generation"]) = (json!("amr"), json!(3));
        let offer =
            json!({ "id": id, "flow": flow, "instance": 1, "age": age, "retained": retained });
        [word(json!({ "offer": offer })), step(CONTROL, 1, "\x15{}"), behind_hub::messages(DATA, 1)]
            .concat()
    };
    let [reliable, telemetry, _] = behind_hub::offers();
    let close = step(CONTROL, 1, "\x16{\"reason\":\"NORMAL\",\"final_sequence\":5}");
    let exported = json!({ "channel": ChannelId::to_client(0, 1), "epoch": 1 });
    let scripts = vec![
        [offer(&reliable, age.clone()), close].concat(),
        [offer(&telemetry, Value::Null), word(json!({ "retract": id }))].concat(),
        [
            word(json!({ "want": ["/**"] })),
            word(json!({ "accept": { "offered": exported, "mirror": id } })),
            step(WAIT, 40, ""),
            word(json!({ "decline": exported })),
            word(json!({ "unwant": "/**" })),
        ]
        .concat(),
        [
            word(json!({ "ask": [1, { "claim": { "name": "/real/log", "identity": "amr", "role": "operator",
                "instance": 1, "claim": "take", "class": "reliable", "schema_hash": 0 } }] })),
            word(json!({ "ask": [2, { "exists": "/real/*" }] })),
            word(json!({ "ask": [3, "caught_up"] })),
            word(json!({ "wait": 1 })),
            word(json!({ "answer": [1, "found"] })),
        ]
        .concat(),
        [
            word(json!({ "holding": [{ "name": "/real/log", "generation": 1, "identity": "amr", "instance": 1,
                "age": age, "is_command": false, "drives": false, "is_news": true }] })),
            word(json!({ "yield": 1 })),
        ]
        .concat(),
        [
            word(json!({ "arrived": { "name": "amr", "instance": 1 } })),
            word(json!({ "online": ["amr"] })),
            word(json!({ "serving": [{ "operation": "/real/stop", "identity": "amr", "instance": 1, "age": age }] })),
            word(json!({ "call": { "request": 1, "operation": "/hub/stats", "timeout_ms": 900, "origin_us": 1, "caller": "amr" } })),
            word(json!({ "not_serving": "/real/stop" })),
            word(json!({ "offline": ["amr", "done"] })),
            step(CARGO, 0, "\x71r2r"),
        ]
        .concat(),
    ];
    let mut seeds = with_extremes(scripts.clone());
    for stamp in 1..4 {
        let restamp =
            |it: Step| step(it.action, if it.action == CARGO { stamp } else { it.choice }, it.body);
        seeds.extend(
            scripts.iter().map(|script| steps(script).flat_map(restamp).collect::<Vec<_>>()),
        );
    }
    let flow = offer(&reliable, Value::Null);
    seeds.extend(behind_hub::signals().iter().map(|it| [&flow[..], &step(FRAMES, 1, it)].concat()));
    let signals = [json!("beacon"), json!({ "invite": 1 }), json!({ "welcome": [1, 2] })];
    seeds.push(signals.map(|it| step(UNSEALED, 0, signal(it))).concat());
    seeds
}

#[test]
fn the_seeds_get_messages_through() {
    for seed in &seeds()[..2] {
        let ledger = play(seed);
        let refused = ledger.drops.iter().filter(|(reason, _)| !reason.ends_message());
        assert!(ledger.received >= 4 && ledger.sent >= 2, "{ledger:?}");
        assert!(refused.map(|(_, count)| count).sum::<u64>() <= 3, "{ledger:?}");
    }
}
