//! Many small messages in one frame, and in one call.

use std::num::NonZeroU32;

use fastrand::Rng;
use flowhub::hub::{Event, Shard};
use flowhub::time::Time;
use flowhub::wire::control::{Control, Empty, SubscribeRequest};
use flowhub::wire::features::Features;
use flowhub::wire::frame::{FlowId, Header, Kind};
use flowhub::wire::packed::LENGTH_BYTES;
use flowhub::{Codec, DropReason, Error, Qos, Received, Role, SubscribeOptions};
use zerocopy::IntoBytes;

use crate::chaos::{WIDTHS, try_seeds};
use crate::frames::Bench;
use crate::ms;
use crate::raw::{Raw, frame};
use crate::world::{World, hub_address};

const MESSAGES: usize = 4000;

/// Each starts with its number.
fn payloads(random: &mut Rng) -> Vec<Vec<u8>> {
    let longest = [1, 40, 300, 3000][random.usize(..4)];
    let payload = |number: usize| {
        let padding = if random.u16(..500) == 0 { 20_000 } else { random.usize(..longest) };
        [&(number as u16).to_be_bytes()[..], &vec![number as u8; padding]].concat()
    };
    (0..MESSAGES).map(payload).collect()
}

/// Each message is delivered in order or counted, whatever the link does to its run.
fn live(seed: u64) {
    let mut random = Rng::with_seed(seed);
    let (mut world, robot, console) = World::with_robot_and_console(seed);
    let mut qos = if random.bool() { Qos::reliable() } else { Qos::telemetry() };
    qos.ttl = [None, Some(ms(150))][random.usize(..2)];
    qos.max_rate_hz = (random.u8(..4) == 0).then_some(2000.0);
    let options = SubscribeOptions::new();
    let reader = world.act(console, |core, now| core.subscribe(now, "/*/log", options)).unwrap();
    let writer = world.act(robot, |core, now| core.advertise(now, "log", qos.into())).unwrap();
    world.run(ms(200));
    for node in [robot, console] {
        let (loss, jitter) = ([0.0, 0.1][random.usize(..2)], ms([0, 5][random.usize(..2)]));
        let (duplication, width) = (loss, WIDTHS[random.usize(..WIDTHS.len())]);
        world.set_faults(node, |it| {
            (it.loss, it.jitter, it.duplication, it.datagram_bytes) =
                (loss, jitter, duplication, width)
        });
    }

    let (payloads, mut published) = (payloads(&mut random), 0);
    let (mut next, mut missed) = (0, 0);
    world.run_until(ms(120_000), "every message is settled", |world| {
        let some = payloads[published..].iter().take(random.usize(..600)).map(Vec::as_slice);
        match world.act(robot, |core, now| core.publish_many(now, writer, now, some)) {
            Err(Error::Full) => {}
            count => published += count.unwrap(),
        }
        for _ in 0..random.usize(..20) {
            let (most, mut taken) = (NonZeroU32::new(random.u32(1..200)).unwrap(), Vec::new());
            let received = world.act(console, |core, now| {
                core.take_runs(now, reader, most, |run| {
                    taken.extend(run.messages().map(|it| it.to_message()))
                })
            });
            if let Some(Received::Gap(gap)) = received.unwrap() {
                missed += gap.count.unwrap() as usize;
            }
            assert!(taken.len() <= most.get() as usize);
            for message in taken {
                let number =
                    usize::from(u16::from_be_bytes([message.payload[0], message.payload[1]]));
                assert_eq!(message.payload, payloads[number], "seed {seed}");
                assert!(qos.ttl.is_none_or(|ttl| message.age <= ttl), "seed {seed}");
                let skipped = number.checked_sub(next).expect("they come in order");
                assert!(!qos.is_reliable() || skipped == missed, "seed {seed}");
                (next, missed) = (number + 1, 0);
            }
        }
        published == MESSAGES && (!qos.is_reliable() || next + missed == MESSAGES)
    });

    [robot, console].into_iter().for_each(|it| world.set_faults(it, |faults| faults.loss = 0.0));
    world.act(robot, |core, now| core.release_publication(now, writer));
    world.run_until(ms(60_000), "the flow closes", |world| {
        let mut take = || world.act(console, |core, now| core.take(now, reader)).unwrap();
        std::iter::from_fn(&mut take).any(|received| matches!(received, Received::Closed(..)))
    });
    world.audit();
    let total = world.total();
    assert_eq!(
        total.published + total.copied,
        total.delivered + total.drops.messages(),
        "seed {seed}"
    );
    assert!(total.delivered > 0, "seed {seed}");
}

#[test]
fn bursts_arrive_in_order_or_are_counted() {
    try_seeds(0..24, live);
}

#[test]
fn only_a_subscriber_that_has_agreed_gets_runs() {
    for (features, kinds) in
        [(Features::ALL, &[Kind::FlowRun][..]), (Features::NONE, &[Kind::FlowData; 20])]
    {
        let (mut world, robot, _) = World::with_robot_and_console(1);
        let qos = Qos::reliable().into();
        let writer = world.act(robot, |core, now| core.advertise(now, "log", qos)).unwrap();
        let mut raw = Raw::connect_with(&mut world, "raw", Role::Observer, features);
        let request = SubscribeRequest { request: 1, name: "/*/log".into(), ..Default::default() };
        raw.send_control(&mut world, FlowId::CONTROL, &Control::SubscribeRequest(request));
        let flow = raw.controls.iter().map(|it| it.0).find(|it| !it.is_stream()).unwrap();
        raw.send_control(&mut world, flow, &Control::SubscribeAck(Empty {}));
        world
            .act(robot, |core, now| core.publish_many(now, writer, now, [&b"up"[..]; 20]))
            .unwrap();
        raw.listen(&mut world);
        let frames = raw.frames.iter().filter(|(header, _)| header.flow() == flow);
        assert_eq!(Vec::from_iter(frames.flat_map(|(header, _)| header.kind())), kinds);
    }
}

#[test]
fn each_message_of_a_run_is_judged_as_if_it_had_come_alone() {
    let cases: [(Features, u64, &[u8], &[u8], _); 5] = [
        (Features::ALL, 2, &[0, 1, 2, 0, 1, 3], &[1, 2, 3], None),
        (Features::ALL, 1, &[0, 1, 1, 0, 1, 2, 0, 1, 3], &[1, 2, 3], Some(DropReason::Duplicate)),
        (Features::ALL, 2, &[0, 1, 2, 0, 3, 3, 3, 3], &[1, 2], Some(DropReason::BadLength)),
        (Features::ALL, 2, &[0, 1, 2, 0, 2, 3], &[1, 2], Some(DropReason::MalformedFrame)),
        (Features::NONE, 2, &[0, 1, 2, 0, 1, 3], &[1], Some(DropReason::WrongType)),
    ];
    for (features, sequence, body, heard, reason) in cases {
        let mut bench = Bench::with(Qos::telemetry().max_message_bytes(2), features);
        bench.send(&[1]);
        let mut frame = [bench.header(sequence, body.len()).as_bytes(), body].concat();
        frame[0] = Kind::FlowRun as u8;
        bench.raw.send(&mut bench.world, &frame);
        assert_eq!(bench.heard(), heard);
        assert_eq!(bench.drops(), Vec::from_iter(reason.map(|reason| (reason, 1))));
    }
}

#[test]
fn the_messages_after_a_lost_burst_all_arrive() {
    let (mut world, robot, console) = World::with_robot_and_console(1);
    let (options, qos) = (SubscribeOptions::new(), Qos::telemetry().into());
    let reader = world.act(console, |core, now| core.subscribe(now, "/*/log", options)).unwrap();
    let writer = world.act(robot, |core, now| core.advertise(now, "log", qos)).unwrap();
    world.run(ms(1000));
    world.black_out(robot, ms(30));
    world.act(robot, |core, now| core.publish_many(now, writer, now, [&[0][..]; 3500])).unwrap();
    world.run(ms(600));
    for byte in 1..=4 {
        world.act(robot, |core, now| core.publish(now, writer, &[byte])).unwrap();
        world.run(ms(50));
    }
    let take = || world.act(console, |core, now| core.take(now, reader)).unwrap();
    let heard = std::iter::from_fn(take).filter_map(|received| match received {
        Received::Message(message) => Some(message.payload[0]),
        _ => None,
    });
    assert_eq!(Vec::from_iter(heard), [1, 2, 3, 4]);
    let drops = world.total().drops;
    assert_eq!([DropReason::Lost, DropReason::BadSequence].map(|it| drops.get(it)), [3500, 0]);
}

/// Hands the flow's shard one datagram of empty messages in the wrong codec.
fn refuse_a_run(bench: &mut Bench) -> (&mut Shard, Time) {
    let (now, body) = (Raw::hub_time(&mut bench.world), [0; MESSAGES * LENGTH_BYTES]);
    let mut frame = frame(Header::data(bench.flow, Codec::Json, 1, now, body.len()), &body);
    frame[0] = Kind::FlowRun as u8;
    let shard = bench.world.hub().shard(bench.flow.channel.shard());
    shard.handle_datagram(now, hub_address(0).into(), &mut bench.raw.sealed(&frame));
    (shard, now)
}

#[test]
fn runs_that_are_refused_fill_a_duty_cycle() {
    let mut bench = Bench::with(Qos::telemetry(), Features::ALL);
    for _ in 0..2 {
        let is_full = [(); 5].map(|()| refuse_a_run(&mut bench).0.has_done_enough());
        assert_eq!(is_full, [false, false, false, false, true]);
        let now = Raw::hub_time(&mut bench.world);
        bench.world.hub().shard(bench.flow.channel.shard()).flush(now);
    }
    assert_eq!(bench.drops(), [(DropReason::WrongCodec, 10 * MESSAGES as u64)]);
}

#[test]
fn a_run_that_ends_its_flow_is_one_fault() {
    let mut bench = Bench::with(Qos::reliable(), Features::ALL);
    let (shard, now) = refuse_a_run(&mut bench);
    shard.flush(now);
    assert_eq!(shard.take_events().filter(|it| matches!(it, Event::Faulted(..))).count(), 1);
}

#[test]
fn a_command_is_taken_by_itself() {
    let (mut world, robot, console) = World::with_robot_and_console(1);
    let (name, qos) = (format!("/{}/cmd_vel", world.core(robot).name()), Qos::command().into());
    let options = SubscribeOptions::new();
    let reader = world.act(robot, |core, now| core.subscribe(now, &name, options)).unwrap();
    let writer = world.act(console, |core, now| core.advertise(now, &name, qos)).unwrap();
    world.run(ms(200));
    world.act(console, |core, now| core.publish_many(now, writer, now, [&b"go"[..]; 3])).unwrap();
    world.run(ms(20));
    let mut counts = Vec::new();
    loop {
        let mut count = 0;
        let read = |run: flowhub::client::RunView| count += run.messages().count();
        match world.act(robot, |core, now| core.take_runs(now, reader, NonZeroU32::MAX, read)) {
            Ok(Some(_)) => counts.push(count),
            _ => break,
        }
    }
    assert_eq!(counts, [0, 1, 1, 1], "the flow opens, and then each command comes alone");
}
