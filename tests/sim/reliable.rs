//! Reliable, latched and large messages, and how flows share a connection.

use flowhub::hub::Settings;
use flowhub::time::Time;
use flowhub::{DropReason, Error, GapReason, Priority, Qos, Role, SubscribeOptions};

use crate::ms;
use crate::world::World;

fn all_of(world: &mut World, writer: usize) -> Vec<u64> {
    (1..=world.writer(writer).published).collect()
}

fn missed(world: &mut World, reader: usize, reason: GapReason) -> u64 {
    world
        .reader(reader)
        .gaps()
        .iter()
        .filter(|gap| gap.reason == reason)
        .flat_map(|gap| gap.count)
        .sum()
}

#[test]
fn f2_a_message_that_expires_while_it_waits_is_counted_and_reported() {
    type Delay = fn(&mut World, (usize, usize, usize));
    let delays: [(&str, Delay); 4] = [
        ("for a resend to the hub", |world, (robot, ..)| world.black_out(robot, ms(700))),
        ("for a resend from the hub", |world, (_, console, _)| world.black_out(console, ms(700))),
        ("in a reorder buffer", |world, (_, console, _)| {
            world.nodes[console].up.faults.dark_until = world.now + ms(700);
            world.nodes[console].down.faults.dark_until = world.now + ms(30);
        }),
        ("unread", |world, (.., reader)| world.reader(reader).asleep_until = world.now + ms(700)),
    ];
    for (place, delay) in delays {
        let (mut world, robot, console) = World::with_robot_and_console(2);
        let reader = world.read(console, "/amr/log");
        let writer = world.write(robot, "/amr/log", Qos::reliable().ttl(ms(200)), (50.0, 100));
        world.writer(writer).limit = 100;
        world.run(ms(500));
        delay(&mut world, (robot, console, reader));
        world.run(ms(2500));
        let expired = missed(&mut world, reader, GapReason::Expired);
        assert!(expired >= 20, "only {expired} expired {place}");
        assert_eq!(expired + world.reader(reader).messages.len() as u64, 100, "{place}");
        assert_eq!(world.total().drops.get(DropReason::Expired), expired, "{place}");
    }
}

#[test]
fn an_observer_that_stalls_alone_gets_a_gap_and_an_operator_paces_the_publisher() {
    for role in [Role::Observer, Role::Operator] {
        let (mut world, robot, _) = World::with_robot_and_console(2);
        let node = world.join("wall", role);
        let reader = world.read(node, "/amr/map");
        world.run(ms(100));
        world.reader(reader).asleep_until = world.now + ms(6000);
        let writer = world.write(robot, "/amr/map", Qos::reliable(), (50.0, 100_000));
        world.writer(writer).limit = 100;
        world.run(ms(5000));
        assert_eq!(world.writer(writer).published == 100, role == Role::Observer);
        world.run(ms(6000));
        let missed = missed(&mut world, reader, GapReason::TooSlow);
        assert_eq!(missed > 0, role == Role::Observer);
        assert_eq!(missed + world.reader(reader).messages.len() as u64, 100);
    }
}

#[test]
fn f2_a_message_can_expire_behind_a_rate_limit() {
    let (mut world, robot, console) = World::with_robot_and_console(2);
    let reader = world.read(console, "/amr/log");
    let qos = Qos::reliable().ttl(ms(200)).max_rate(1.0).burst(1);
    let handle = world.act(robot, |core, now| core.advertise(now, "log", qos.into())).unwrap();
    world.run(ms(100));
    let called =
        world.act(robot, |core, now| core.publish(now, handle, b"first").map(|()| now)).unwrap();
    assert!(matches!(
        world.act(robot, |core, now| core.publish(now, handle, b"second")),
        Err(Error::Full)
    ));
    world.run(ms(1001));
    world
        .act(robot, |core, now| {
            core.publish_since(now, handle, called, flowhub::flow::Payload::Borrowed(b"second"))
        })
        .unwrap();
    world.run(ms(100));
    assert_eq!(
        (missed(&mut world, reader, GapReason::Expired), world.core(console).ledger().delivered),
        (1, 1)
    );
    assert_eq!(world.total().drops.get(DropReason::Expired), 1);
}

#[test]
fn f2_a_latched_value_expires_too() {
    let (mut world, robot, console) = World::with_robot_and_console(2);
    let writer = world.write(robot, "/amr/mode", Qos::reliable().latched().ttl(ms(500)), (1.0, 40));
    world.writer(writer).limit = 1;
    let [early, late] = [300, 300].map(|wait| {
        world.run(ms(wait));
        world.read(console, "/amr/mode")
    });
    world.run(ms(100));
    assert_eq!((world.reader(early).numbers(), world.reader(late).numbers()), (vec![1], vec![]));
    assert_eq!(
        (
            missed(&mut world, late, GapReason::Expired),
            world.total().drops.get(DropReason::Expired)
        ),
        (1, 1)
    );
}

#[test]
fn f5_a_subscriber_that_stops_reading_costs_the_others_nothing() {
    for qos in [Qos::reliable(), Qos::telemetry()] {
        let (mut world, robot, _) = World::with_robot_and_console(5);
        let nodes =
            Vec::from_iter((0..10).map(|index| world.join(&format!("o{index}"), Role::Observer)));
        let readers = Vec::from_iter(nodes.iter().map(|&node| world.read(node, "/amr/scan")));
        world.run(ms(100));
        world.reader(readers[0]).asleep_until = Time::NEVER;
        let writer = world.write(robot, "/amr/scan", qos, (100.0, 8000));
        for _ in 0..80 {
            world.run(ms(100));
            // 1 MiB of credit, which the stalled one's hop and the publisher's may each use up.
            assert!(
                world.hub().ledger().queued() <= 2 * 131 + 10,
                "the hub holds {}",
                world.hub().ledger().queued()
            );
        }
        world.stop_writing(writer);
        world.run(ms(500));
        assert!(
            world.writer(writer).published >= 795,
            "the publisher was held to {}",
            world.writer(writer).published
        );
        for &reader in &readers[1..] {
            assert_eq!(world.reader(reader).numbers(), all_of(&mut world, writer));
        }

        world.reader(readers[0]).asleep_until = world.now;
        world.schedule_turn(nodes[0], world.now);
        world.run(ms(1000));
        let taken = world.reader(readers[0]).messages.len() as u64;
        let told = if qos.is_reliable() {
            missed(&mut world, readers[0], GapReason::TooSlow)
        } else {
            world.total().drops.get(DropReason::Expired)
        };
        assert!(
            told > 0 && taken + told == world.writer(writer).published,
            "{taken} taken and {told} missed"
        );
        assert_eq!(world.total().queued(), 0);
    }
}

#[test]
fn a_lone_subscriber_paces_the_publisher_and_loses_nothing() {
    let (mut world, robot, console) = World::with_robot_and_console(6);
    let reader = world.read(console, "/amr/scan");
    world.reader(reader).asleep_until = world.now + ms(8000);
    let writer = world.write(robot, "/amr/scan", Qos::reliable(), (1000.0, 8000));
    world.writer(writer).limit = 1000;
    world.run(ms(7000));
    assert!(
        world.writer(writer).published < 600,
        "no back-pressure after {}",
        world.writer(writer).published
    );
    world.run(ms(4000));
    assert_eq!(world.reader(reader).numbers(), Vec::from_iter(1..=1000));
}

#[test]
fn a_full_ring_holds_a_reliable_flow_up_and_sheds_a_best_effort_one() {
    let mut settings = Settings::new(2);
    settings.limits.ring_backlog_bytes = 2000;
    let mut world = World::with(7, settings, 1);
    let [robot, console] =
        [("amr", Role::Robot), ("desk", Role::Operator)].map(|(name, role)| world.join(name, role));
    let readers = ["/amr/log", "/amr/imu"].map(|name| world.read(console, name));
    let writers = [("/amr/log", Qos::reliable()), ("/amr/imu", Qos::telemetry())]
        .map(|(name, qos)| world.write(robot, name, qos, (500.0, 500)));
    for shard in 0..2 {
        world.run(ms(300));
        world.hub().frozen = (shard, world.now + ms(400));
        world.run(ms(400));
    }
    writers.into_iter().for_each(|writer| world.stop_writing(writer));
    world.run(ms(1000));
    assert_eq!(world.reader(readers[0]).numbers(), all_of(&mut world, writers[0]));
    assert!(world.hub().ledger().drops.get(DropReason::RingFull) > 100);
}

#[test]
fn f6_bulk_data_does_not_delay_commands_on_a_slow_link_with_a_deep_queue() {
    for (qos, towards_robot) in [
        (Qos::reliable(), true),
        (Qos::telemetry(), true),
        (Qos::reliable(), false),
        (Qos::telemetry(), false),
    ] {
        let (mut world, robot, console) = World::with_robot_and_console(8);
        let node = &mut world.nodes[if towards_robot { robot } else { console }];
        let link = if towards_robot { &mut node.down } else { &mut node.up };
        (link.faults.bytes_per_second, link.faults.delay) = (Some(500_000.0), ms(10));
        let (helm, bulk) = (world.read_commands(robot, "cmd_vel"), world.read(robot, "/fleet/map"));
        world.run(ms(100));
        let commands = world.write(console, "/amr/cmd_vel", Qos::command(), (100.0, 48));
        world.write(console, "/fleet/map", qos, (40.0, 50_000));
        world.run(ms(10_000));

        let latencies = world.reader(helm).latencies();
        let superseded = world.core(robot).ledger().drops.get(DropReason::Superseded);
        assert!(latencies.len() as u64 + superseded + 10 >= world.writer(commands).published);
        assert!(
            latencies[latencies.len() * 99 / 100] < ms(80)
                && latencies[latencies.len() - 1] < ms(130),
            "{:?}",
            &latencies[latencies.len() - 11..]
        );
        assert_eq!((world.events(robot).len(), world.events(console).len()), (1, 1));
        let carried = world.reader(bulk).messages.len();
        assert!(carried >= 80, "the link can carry 90 maps, and carried {carried}");
        assert_eq!(world.total().drops.get(DropReason::QueueFull) > 0, !qos.is_reliable());
    }
}

#[test]
fn f6_best_effort_bulk_is_shed_before_reliable_data_suffers() {
    let (mut world, robot, console) = World::with_robot_and_console(9);
    world.nodes[robot].up.faults.bytes_per_second = Some(200_000.0);
    let [_, faults, imu] =
        ["/amr/camera", "/amr/faults", "/amr/imu"].map(|name| world.read(console, name));
    world.write(robot, "/amr/camera", Qos::telemetry(), (30.0, 40_000));
    world.write(robot, "/amr/faults", Qos::reliable(), (10.0, 200));
    world.write(robot, "/amr/imu", Qos::telemetry(), (100.0, 100));
    world.run(ms(10_000));
    for (reader, count) in [(faults, 97), (imu, 980)] {
        assert!(world.reader(reader).numbers().starts_with(&Vec::from_iter(1..=count)));
        assert!(world.reader(reader).latencies().last().unwrap() < &ms(300));
    }
}

#[test]
fn a_low_priority_message_that_fills_the_reassembly_memory_gets_finished() {
    let mut settings = Settings::new(2);
    settings.limits.reassembly_bytes_per_shard = 5000;
    let mut world = World::with(9, settings, 1);
    let [robot, console] =
        [("amr", Role::Robot), ("desk", Role::Operator)].map(|(name, role)| world.join(name, role));
    world.nodes[robot].up.faults.bytes_per_second = Some(1e6);
    let readers =
        [("/amr/log", Priority::Low), ("/amr/map", Priority::High)].map(|(name, priority)| {
            let reader = world.read(console, name);
            world.write(robot, name, Qos::reliable().priority(priority), (0.01, 200_000));
            world.run(ms(60));
            reader
        });
    world.run(ms(5000));
    assert_eq!(readers.map(|reader| world.reader(reader).numbers()), [[1], [1]]);
}

#[test]
fn f7_a_slow_reliable_flow_survives_30_percent_loss() {
    let (mut world, robot, console) = World::with_robot_and_console(7);
    for node in [robot, console] {
        world.set_faults(node, |faults| (faults.loss, faults.delay) = (0.3, ms(5)));
    }
    let reader = world.read(console, "/amr/events");
    world.run(ms(3000));
    let writer = world.write(robot, "/amr/events", Qos::reliable(), (2.0, 100));
    world.writer(writer).limit = 500;
    world.run(ms(255_000));
    assert_eq!(world.reader(reader).numbers(), Vec::from_iter(1..=500));
    assert!(world.reader(reader).latencies()[494] < ms(1000));
}

#[test]
fn f7_a_lost_last_message_is_repaired_with_no_further_traffic() {
    for on_robot in [true, false] {
        let (mut world, robot, console) = World::with_robot_and_console(7);
        let reader = world.read(console, "/amr/events");
        let writer = world.write(robot, "/amr/events", Qos::reliable(), (10.0, 100));
        world.writer(writer).limit = 3;
        world.run(ms(195));
        world.black_out(if on_robot { robot } else { console }, ms(10));
        world.run(ms(10));
        assert_eq!(world.reader(reader).numbers(), [1, 2]);
        // Long before the next heartbeat.
        world.run(ms(40));
        assert_eq!(world.reader(reader).numbers(), [1, 2, 3]);
    }
}

#[test]
fn f16_a_late_subscriber_gets_each_of_1000_latched_values_once() {
    let (mut world, robot, console) = World::with_robot_and_console(16);
    let writers = Vec::from_iter((0..1000).map(|flow| {
        world.write(robot, &format!("/amr/value/{flow}"), Qos::reliable().latched(), (5.0, 200))
    }));
    // Every twentieth goes on changing, and the oracle watches for an old value after a new one.
    writers
        .iter()
        .filter(|&writer| writer % 20 > 0)
        .for_each(|&writer| world.writer(writer).limit = 2);
    world.run(ms(1000));
    let link = &mut world.nodes[console].down.faults;
    (link.bytes_per_second, link.queue, link.jitter) = (Some(1e6), ms(60), ms(2));
    let reader = world.read(console, "/*/value/*");
    world.run(ms(2500));
    for writer in writers {
        let stamps =
            world.reader(reader).messages.iter().filter(|(_, stamp)| stamp.writer == writer);
        let numbers: Vec<_> = stamps.map(|(_, stamp)| stamp.number).collect();
        let is_changing = numbers.len() > 1 && numbers.is_sorted_by(|older, newer| older < newer);
        assert!(
            if writer % 20 > 0 { numbers == [2] } else { is_changing },
            "flow {writer} gave {numbers:?}"
        );
    }
    let link = &world.nodes[console].down;
    assert!(link.overflows < link.datagrams / 50, "the burst was not paced");
}

#[test]
fn a_latched_value_outlives_its_publisher() {
    let (mut world, robot, console) = World::with_robot_and_console(17);
    let writer = world.write(robot, "/amr/map", Qos::reliable().latched(), (10.0, 30_000));
    world.run(ms(250));
    world.close_writer(writer);
    world.run(ms(100));
    let reader = world.read_with(console, "/*/map", SubscribeOptions::new().best_effort());
    world.run(ms(100));
    assert_eq!(world.reader(reader).numbers(), [3]);
}

#[test]
fn late_subscribers_get_the_kept_messages_in_order_and_then_the_new_ones() {
    for (qos, bytes) in
        [(Qos::reliable(), 40), (Qos::reliable(), 30_000), (Qos::telemetry().ttl(ms(60_000)), 40)]
    {
        let (mut world, robot, _) = World::with_robot_and_console(17);
        let writer = world.write(robot, "/amr/tf", qos.keep_last(4), (50.0, bytes));
        world.writer(writer).limit = 6;
        world.run(ms(300));
        // They are spread over the shards.
        let nodes = ["a", "b", "c"].map(|name| world.join(name, Role::Observer));
        let readers = nodes.map(|node| world.read(node, "/amr/tf"));
        let thin = world.read_with(
            nodes[0],
            "/amr/tf",
            SubscribeOptions::new().best_effort().max_rate(0.1),
        );
        world.run(ms(200));
        world.writer(writer).limit = 7;
        world.schedule_turn(robot, world.now);
        world.run(ms(200));
        assert_eq!(readers.map(|reader| world.reader(reader).numbers()), [[3, 4, 5, 6, 7]; 3]);
        assert_eq!(world.reader(thin).numbers(), [6]);
        world.close_writer(writer);
        world.run(ms(100));
        let last = world.read(nodes[0], "/amr/tf");
        world.run(ms(100));
        assert_eq!(world.reader(last).numbers(), [4, 5, 6, 7]);
    }
}

#[test]
fn a_publisher_gives_a_restarted_hub_each_kept_message_once() {
    for published_meanwhile in [0, 2, 6] {
        let (mut world, robot, console) = World::with_robot_and_console(18);
        let writer = world.write(robot, "/amr/tf", Qos::reliable().keep_last(4), (50.0, 40));
        world.writer(writer).limit = 5;
        world.run(ms(300));
        world.kill_hub(0);
        world.run(ms(15_000));
        world.writer(writer).limit += published_meanwhile;
        world.schedule_turn(robot, world.now);
        world.run(ms(300));
        world.start_hub(0);
        world.run(ms(10_000));
        let reader = world.read(console, "/amr/tf");
        world.run(ms(100));
        assert_eq!(world.reader(reader).numbers(), [2, 3, 4, 5].map(|it| it + published_meanwhile));
    }
}

/// The world checks the size of every datagram.
#[test]
fn f19_large_messages_cross_a_lossy_link_whole_or_not_at_all() {
    let (mut world, robot, console) = World::with_robot_and_console(19);
    let [maps, images] = ["/amr/map", "/amr/image"].map(|name| world.read(console, name));
    world.run(ms(100));
    for node in [robot, console] {
        world.set_faults(node, |faults| (faults.loss, faults.jitter) = (0.05, ms(1)));
    }
    for (name, qos, count, shape) in [
        ("/amr/map", Qos::reliable(), 2, (1.0, 1_000_000)),
        ("/amr/image", Qos::telemetry(), 40, (20.0, 10_000)),
    ] {
        let writer = world.write(robot, name, qos, shape);
        world.writer(writer).limit = count;
    }
    world.run(ms(8000));
    assert_eq!(world.reader(maps).numbers(), [1, 2]);
    assert!(world.reader(images).messages.len() >= 38);
    assert!(world.hub().shard_sizes().iter().all(|sizes| sizes.reassembly_bytes == 0));
}

#[test]
fn f19_the_largest_message_arrives_and_a_larger_one_fails_at_the_call() {
    for qos in [Qos::reliable(), Qos::telemetry()] {
        let (mut world, robot, console) = World::with_robot_and_console(19);
        let reader = world.read(console, "/amr/*");
        let [largest, larger] = [0, 1].map(|extra| {
            world.write(robot, &format!("/amr/cloud{extra}"), qos, (0.01, (16 << 20) + extra))
        });
        world.run_until(ms(5000), "the largest message", |world| {
            world.reader(reader).has(largest, Time::LONG_AGO)
        });
        assert!(matches!(world.writer(larger).error, Some(Error::TooLarge { .. })));
    }
}
