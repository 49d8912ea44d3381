//! The hub behind two authenticated connections, an operator's and a robot's, beside a real client.
//! Its ledger must always add up, the real client must stay, and all must end at the baseline.

use flowhub::hub::Settings;
use flowhub::net::BASE_DATAGRAM_BYTES;
use flowhub::time::Time;
use flowhub::wire::datagram::MAX_FRAMES_BYTES;
use flowhub::wire::features::Feature;
use flowhub::wire::frame::{self, ChannelId, FRAGMENT_BYTES, FlowId, Fragment, Header, Kind};
use flowhub::{Codec, Ledger, Qos, Role, SubscribeOptions};
use flowhub_sim::ms;
use flowhub_sim::raw::{Raw, frame};
use flowhub_sim::world::World;
use zerocopy::IntoBytes;

use crate::input::{Step, step, steps, with_extremes};

/// The body is a control message's type and JSON. The choice is of a flow, here and below.
pub const CONTROL: u8 = 0;
/// The body is a sequence, the age in tens of milliseconds, a fragment's number or 0, and a payload.
pub const DATA: u8 = 1;
/// The body is frames. Those on channel 1 go to the chosen flow.
pub const FRAMES: u8 = 2;
pub const WAIT: u8 = 3;
pub const UNSEALED: u8 = 4;
pub const ACTIONS: u8 = 5;
/// Added to an action, to have the robot do it.
const ROBOT: u8 = ACTIONS;

pub fn run(input: &[u8]) {
    play(input);
}

fn play(input: &[u8]) -> Ledger {
    let (mut world, real) = start(2);
    let mut raws = [("desk", Role::Operator), ("amr", Role::Robot)]
        .map(|(name, role)| Raw::connect_with(&mut world, name, role, vec![Feature::Runs].into()));
    for Step { action, choice, mut body } in steps(input) {
        let raw = &mut raws[usize::from(action / ACTIONS % 2)];
        let flows = raw.controls.iter().map(|entry| entry.0).filter(|&it| it != FlowId::CONTROL);
        // The flow that the hub spoke of last is the first.
        let flow = choice.checked_sub(1).and_then(|back| flows.rev().nth(back.into()));
        let flow = flow.unwrap_or(FlowId::CONTROL);
        match action % ACTIONS {
            CONTROL => raw.send_encoded_control(&mut world, &control(flow, &body)),
            DATA => {
                let frames = data(flow, Raw::hub_time(&mut world), &body);
                raw.send(&mut world, &frames);
            }
            FRAMES => raw.send(&mut world, &frames(flow, body)),
            WAIT => {
                world.run(ms(u64::from(choice) * 8));
                raw.listen(&mut world);
            }
            _ => {
                body.truncate(BASE_DATAGRAM_BYTES);
                world.send(raw.node, 0, &body);
            }
        }
        world.audit();
    }
    finish(&mut world, real);
    if world.hub().directory.sizes().retained == 0 {
        world.hub().assert_empty();
    }
    world.hub().ledger()
}

/// A hub whose clock starts at zero, and a real client that publishes, subscribes and serves.
pub fn start(shards: usize) -> (World, usize) {
    let mut world = World::with(1, Settings::new(shards), 1);
    world.start_hub_at(0, 0);
    let real = world.join("real", Role::Operator);
    world.write(real, "/real/log", Qos::reliable(), (5.0, 64));
    world.serve(real, "stop");
    world.act(real, |core, now| core.subscribe(now, "/*/data", SubscribeOptions::new())).unwrap();
    world.run(ms(20));
    (world, real)
}

/// Everyone goes. Only latched values may stay.
pub fn finish(world: &mut World, real: usize) {
    assert!(world.core(real).is_connected());
    world.kill(real);
    world.run(ms(12_000));
    world.outlast_sessions();
    world.audit();
    let sizes = world.hub().directory.sizes();
    let counts = [sizes.connections, sizes.flows, sizes.subscriptions, sizes.deliveries];
    assert_eq!((counts, sizes.services, sizes.calls), ([0; 4], 0, 0), "{sizes:?}");
    for shard in world.hub().shard_sizes() {
        assert_eq!([shard.connections, shard.contexts, shard.reassembly_bytes], [0; 3]);
    }
    assert_eq!(world.hub().ledger().queued(), 0);
}

pub fn control(flow: FlowId, body: &[u8]) -> Vec<u8> {
    let (kind, json) = body.split_at(body.len().min(1));
    let mut message =
        [kind, &flow.channel.0.to_be_bytes(), &flow.epoch.to_be_bytes(), json].concat();
    message.truncate(frame::MAX_BODY_BYTES);
    message
}

pub fn data(flow: FlowId, now: Time, body: &[u8]) -> Vec<u8> {
    let Some((&[sequence, age, fragment], payload)) = body.split_first_chunk() else {
        return Vec::new();
    };
    let origin = now - ms(u64::from(age) * 10);
    let header = |length| Header::data(flow, Codec::Binary, sequence.into(), origin, length);
    let Some(index) = fragment.checked_sub(1) else {
        let payload = &payload[..payload.len().min(frame::MAX_BODY_BYTES)];
        return frame(header(payload.len()), payload);
    };
    // The payload's length is how many fragments the message has.
    let [message_bytes, offset] =
        [payload.len(), index.into()].map(|count| ((count * FRAGMENT_BYTES) as u32).into());
    let body = [Fragment { message_bytes, offset }.as_bytes(), &[7; FRAGMENT_BYTES]].concat();
    frame(header(body.len()).fragmented(), &body)
}

pub fn frames(flow: FlowId, mut body: Vec<u8>) -> Vec<u8> {
    body.truncate(MAX_FRAMES_BYTES);
    frame::renumber(&mut body, |given| if given.channel.0 == 1 { flow } else { given });
    body
}

/// A frame of each type but FLOW_DATA, with small numbers and with huge ones.
pub fn signals() -> Vec<Vec<u8>> {
    let chosen = FlowId { channel: ChannelId(1), epoch: 0 };
    let signal = |kind, flow, body: &[u8]| frame(Header::signal(kind, flow, body.len()), body);
    let mut all = Vec::new();
    for number in [2, i64::MAX as u64, 1 << 63, u64::MAX] {
        let (long, short) = (&number.to_be_bytes()[..], &(number as u32).to_be_bytes()[..]);
        all.extend([
            signal(Kind::FlowSkip, chosen, &[long, short, short, &[1, 1]].concat()),
            signal(Kind::FlowSkip, chosen, &[&2u64.to_be_bytes(), short, short, &[0, 2]].concat()),
            signal(Kind::FlowRun, chosen, &[&[0, 1, 7, 0, 0], long].concat()),
            signal(Kind::FlowCredit, chosen, long),
            signal(Kind::FlowCredit, FlowId::CONTROL, long),
            signal(Kind::Ack, FlowId::CONTROL, &[long, long, short, short].concat()),
            signal(Kind::Heartbeat, FlowId::CONTROL, &[long, short, long].concat()),
            signal(Kind::HeartbeatReply, FlowId::CONTROL, &[long, long].concat()),
        ]);
    }
    all.extend(
        [Kind::PathChallenge, Kind::PathResponse].map(|it| signal(it, FlowId::CONTROL, &[1; 8])),
    );
    all.push(signal(Kind::ConnectionClose, FlowId::CONTROL, br#"{"reason":"done"}"#));
    all
}

/// One offer of each class, as JSON.
pub fn offers() -> [String; 3] {
    let reliable = Qos::reliable().latched().lifetime(ms(5000)).max_rate(100.0).deadline(ms(900));
    [("data", reliable), ("data", Qos::telemetry()), ("cmd_vel", Qos::command())].map(
        |(leaf, qos)| serde_json::json!({ "name": format!("/amr/{leaf}"), "qos": qos }).to_string(),
    )
}

/// Four messages: whole, early, in two fragments, and old.
pub fn messages(action: u8, choice: u8) -> Vec<u8> {
    let bodies: [&[u8]; 5] =
        [b"\x01\0\0a", b"\x03\0\0b", b"\x02\0\x01..", b"\x02\0\x02..", b"\x04\x78\0c"];
    bodies.map(|body| step(action, choice, body)).concat()
}

/// A whole exchange for each class of flow, and one for Operations.
pub fn scripts() -> Vec<Vec<u8>> {
    let say = |who, flow, text: &str| step(who + CONTROL, flow, text);
    let exchange = |(offer, (from, to)): (String, (u8, u8))| {
        [
            say(to, 0, "\x10{\"request\":1,\"name\":\"/amr/*\",\"qos\":{\"max_rate_hz\":50,\"ttl_us\":900000}}"),
            say(from, 0, &format!("\x13{{\"request\":2,\"flow\":{offer},\"claim\":\"take\"}}")),
            say(from, 1, "\x15{}"),
            step(to + WAIT, 0, ""),
            say(to, 1, "\x14{\"request\":1}"),
            say(to, 1, "\x12{}"),
            messages(from + DATA, 1),
            step(to + WAIT, 0, ""),
            say(from, 1, "\x16{\"reason\":\"NORMAL\",\"final_sequence\":5}"),
            say(to, 0, "\x17{\"request\":1}"),
        ]
        .concat()
    };
    let ends = [(ROBOT, 0), (ROBOT, 0), (0, ROBOT)];
    let mut scripts: Vec<_> = offers().into_iter().zip(ends).map(exchange).collect();
    let call = |name| {
        let rest = r#""params":{"a":[true]},"timeout_ms":9000,"origin_us":1"#;
        say(0, 0, &format!("\x20{{\"request\":4,\"operation\":\"{name}\",{rest}}}"))
    };
    let calls = [
        say(ROBOT, 0, "\x23{\"request\":3,\"operation\":\"/amr/stop\"}"),
        call("/amr/stop"),
        say(ROBOT, 0, "\x21{\"request\":1,\"operation\":\"/amr/stop\",\"result\":null}"),
        call("/hub/stats"),
        say(ROBOT, 0, "\x22{\"request\":2,\"operation\":\"x\",\"error\":{\"code\":\"FAILED\"}}"),
        say(ROBOT, 0, "\x19{\"held\":true,\"number\":1}"),
        say(0, 0, "\x10{\"request\":5,\"name\":\"/real/log\",\"must_exist\":true}"),
        say(0, 1, "\x12{}"),
        step(WAIT, 40, ""),
    ];
    scripts.push(calls.concat());
    scripts
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = with_extremes(scripts());
    // Each signal from each end of a reliable flow that has carried one message.
    let opening: Vec<_> =
        steps(&scripts()[0]).take(7).map(|it| step(it.action, it.choice, it.body)).collect();
    for signal in signals() {
        let both = [ROBOT, 0].map(|who| step(who + FRAMES, 1, &signal));
        seeds.push([opening.concat(), both.concat(), messages(ROBOT + DATA, 1)].concat());
    }
    seeds
}

#[test]
fn the_seeds_get_messages_through() {
    for seed in &seeds()[..3] {
        let ledger = play(seed);
        let refused = ledger.drops.iter().filter(|(reason, _)| !reason.ends_message());
        assert!(ledger.received >= 4 && ledger.sent >= 2, "{ledger:?}");
        assert!(refused.map(|(_, count)| count).sum::<u64>() <= 3, "{ledger:?}");
    }
}
