//! Many clients at once, much coming and going, and counters that wrap.

use flowhub::wire::frame::{Codec, Header};
use flowhub::{DropReason, Qos, Received, Role, SubscribeOptions};

use crate::ms;
use crate::raw::{Raw, frame};
use crate::world::World;

#[test]
fn f12_5000_robots_connect_at_once_and_no_running_flow_suffers() {
    let (mut world, robot, console) = World::with_robot_and_console(12);
    let helm = world.read_commands(robot, "cmd_vel");
    let writer = world.write(console, "/amr/cmd_vel", Qos::command(), (50.0, 48));
    world.run(ms(100));
    let mut credential = world.enroll("r-*", Role::Robot);
    let crowd = Vec::from_iter((0..5000).map(|index| {
        credential.name = format!("r-{index}");
        world.join_as(credential.clone())
    }));
    let sent =
        |world: &World| crowd.iter().map(|&node| world.nodes[node].up.datagrams).sum::<u64>();
    world.run(ms(100));
    while world.hub().directory.sizes().connections < 5002 {
        let before = sent(&world);
        world.run(ms(10));
        assert!(sent(&world) - before < 1500, "the retries came all at once");
        assert!(
            world.now.nanos() < 10_000_000_000,
            "{} are in after 10 s",
            world.hub().directory.sizes().connections
        );
    }
    world.stop_writing(writer);
    world.run(ms(10));
    assert_eq!(world.reader(helm).numbers(), Vec::from_iter(1..=world.writer(writer).published));
    assert!(
        world.reader(helm).stops.is_empty()
            && world.reader(helm).latencies().last().unwrap() < &ms(20)
    );
}

/// Each connection makes ten subscriptions and a flow, and every other one dies without a word.
fn churn(connections: usize) {
    const WAVE: usize = 200;
    let mut settings = flowhub::hub::Settings::new(3);
    settings.timers.session_ms = 1000;
    let mut world = World::with(21, settings, 1);
    let mut credential = world.enroll("r-*", Role::Robot);
    let nodes = Vec::from_iter((0..WAVE).map(|_| world.add_machine(credential.clone())));
    let operator = world.join("desk", Role::Operator);
    let news = world
        .act(operator, |core, now| {
            core.advertise(now, "/fleet/news", Qos::reliable().latched().into())
        })
        .unwrap();
    world.act(operator, |core, now| core.publish(now, news, b"news")).unwrap();
    let mut memory = Vec::new();
    for wave in 0..connections / WAVE {
        memory.push(
            allocation_counter::measure(|| {
                for &node in &nodes {
                    credential.name = format!("r-{wave}-{node}");
                    world.nodes[node].credential = credential.clone();
                    world.boot(node);
                    world.act(node, |core, now| {
                        let patterns = (0..9)
                            .map(|index| format!("goal/{index}/*"))
                            .chain(["/fleet/**".into()]);
                        patterns.for_each(|pattern| {
                            _ = core.subscribe(now, &pattern, SubscribeOptions::new()).unwrap()
                        });
                        core.advertise(now, "imu", Qos::telemetry().into()).unwrap();
                    });
                }
                world.run(ms(500));
                assert!(nodes.iter().all(|&node| world.core(node).ledger().received == 1));
                nodes
                    .iter()
                    .step_by(2)
                    .for_each(|&node| world.act(node, |core, now| core.close(now)));
                world.run(ms(10));
                for &node in &nodes {
                    world.kill(node);
                    (world.nodes[node].events, world.nodes[node].unread) = Default::default();
                }
                world.run(ms(10_500));
                world.outlast_sessions();
            })
            .bytes_current,
        );
        let sizes = world.hub().directory.sizes();
        assert_eq!(
            (sizes.connections, sizes.subscriptions, sizes.flows, sizes.deliveries),
            (1, 0, 1, 0)
        );
    }
    // Tables and queues grow to their largest over the first waves, and a leak would go on.
    let growth: i64 = memory[memory.len() / 3..].iter().sum();
    assert!(growth < 100_000, "memory grew by {growth} bytes; by wave: {memory:?}");

    world
        .act(operator, |core, now| core.advertise(now, "/fleet/news", Qos::telemetry().into()))
        .unwrap();
    world.run(ms(100));
    world.act(operator, |core, now| core.close(now));
    world.run(ms(1000));
    world.hub().assert_empty();
}

#[test]
fn f21_tables_and_memory_return_to_where_they_began() {
    churn(2000);
}

#[test]
#[ignore = "takes minutes"]
fn f21_with_a_million_subscriptions_and_100_000_connections() {
    churn(100_000);
}

#[test]
fn f22_sequences_pass_2_to_the_16() {
    for qos in [Qos::reliable(), Qos::telemetry()] {
        let (mut world, robot, console) = World::with_robot_and_console(22);
        let reader = world.read(console, "/amr/imu");
        world.set_faults(robot, |faults| faults.duplication = 0.1);
        let writer = world.write(robot, "/amr/imu", qos, (20_000.0, 24));
        world.writer(writer).limit = 66_000;
        world.run(ms(4000));
        // The oracle has checked the order. A datagram that goes by way of another shard is overtaken.
        let (numbers, lost) =
            (world.reader(reader).numbers(), world.total().drops.get(DropReason::Lost));
        assert_eq!(numbers.len() as u64 + lost, 66_000);
        assert!(numbers.last() > Some(&65_900) && (lost == 0 || !qos.is_reliable()));
    }
}

#[test]
fn f22_sequences_pass_2_to_the_32() {
    let (mut world, _, console) = World::with_robot_and_console(22);
    let reader = world.read(console, "/raw/imu");
    let mut raw = Raw::connect(&mut world, "raw", Role::Robot);
    let flow = raw.publish(&mut world, "imu", Qos::telemetry());
    const WRAP: u64 = 1 << 32;
    // A long jump is believed at its third message.
    let jumps = [1 << 30, 1 << 31, 3 << 30, WRAP - 1];
    let climb = jumps.into_iter().flat_map(|to| to - 2..=to);
    let fresh = [&jumps[..], &[WRAP, WRAP + 2]].concat();
    for sequence in climb.chain([WRAP, WRAP + 2, WRAP + 1, WRAP]) {
        raw.send_data(&mut world, flow, sequence, &sequence.to_be_bytes());
    }
    let sequence = |(_, other): &(_, Received)| match other {
        Received::Message(message) => {
            Some(u64::from_be_bytes(message.payload[..].try_into().unwrap()))
        }
        _ => None,
    };
    assert_eq!(world.reader(reader).others.iter().filter_map(sequence).collect::<Vec<_>>(), fresh);
}

#[test]
fn f22_expiry_holds_while_the_hubs_clock_wraps_on_the_wire() {
    for bits in [32, 48] {
        let mut world = World::new(22);
        world.start_hub_at(0, (1000 << bits) - 30_000_000);
        let console = world.join("desk", Role::Operator);
        let reader = world.read(console, "/raw/imu");
        let mut raw = Raw::connect(&mut world, "raw", Role::Robot);
        let flow = raw.publish(&mut world, "imu", Qos::telemetry().ttl(ms(100)));
        for (sequence, age) in [(1, 110), (2, 90)] {
            let origin = Raw::hub_time(&mut world) - ms(age);
            assert!(origin.micros() < 1 << bits && Raw::hub_time(&mut world).micros() > 1 << bits);
            raw.send(
                &mut world,
                &frame(Header::data(flow, Codec::Binary, sequence, origin, 1), &[sequence as u8]),
            );
        }
        let heard = world.reader(reader).others.iter().filter_map(|(_, other)| {
            if let Received::Message(message) = other { Some(message.payload[0]) } else { None }
        });
        assert_eq!(heard.collect::<Vec<_>>(), [2]);
    }
}

#[test]
fn a_consoles_connections_spread_over_the_shards_however_uneven_those_are() {
    let mut world = World::with(1, flowhub::hub::Settings::new(2), 1);
    let (robot, desk) = (world.enroll("amr", Role::Robot), world.enroll("desk", Role::Operator));
    // A robot's connections share a shard.
    for credential in [&robot; 5].into_iter().chain([&desk; 4]) {
        world.join_as(credential.clone());
        world.run(ms(50));
    }
    let counts: Vec<_> = world.hub().shard_sizes().iter().map(|it| it.connections).collect();
    assert_eq!(counts, [7, 2]);
}
