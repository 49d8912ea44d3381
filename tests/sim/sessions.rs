//! Reliable flows across blackouts, restarts and moves between hubs. The oracle fails any message
//! that is repeated, out of order or missed without a gap.

use std::time::Duration;

use flowhub::hub::Settings;
use flowhub::{DropReason, Error, GapReason, Qos, Role};

use crate::ms;
use crate::world::World;

const SESSION: Duration = Duration::from_secs(300);

#[test]
fn a_blackout_of_either_end_or_both_loses_and_repeats_nothing() {
    for (seed, (seconds, ends)) in (0..).zip([(14, 1), (14, 2), (14, 3), (280, 2), (280, 3)]) {
        let (mut world, robot, console) = World::with_robot_and_console(seed);
        let reader = world.read(console, "/amr/*");
        world.run(ms(100));
        let writers = [("/amr/log", (10.0, 100)), ("/amr/scan", (0.2, 20_000))]
            .map(|(name, shape)| world.write(robot, name, Qos::reliable(), shape));
        world.run(ms(1000));
        for (end, node) in [(1, robot), (2, console)] {
            world.black_out(node, ms(if ends & end > 0 { seconds * 1000 } else { 0 }));
        }
        world.run(ms(seconds * 1000 + 3000));
        world.expect_all(reader, &writers, ms(5000));
        let handle = world.writer(writers[0]).handle;
        assert!(world.act(robot, |core, now| core.is_flushed(now, handle)).unwrap());
    }
}

#[test]
fn flows_that_begin_and_end_in_a_blackout_arrive_in_order() {
    for (seed, qos) in (0..).zip([Qos::reliable(), Qos::reliable().latched()]) {
        let (mut world, robot, console) = World::with_robot_and_console(seed);
        let reader = world.read(robot, "/amr/goal");
        world.run(ms(100));
        world.black_out(robot, ms(30_000));
        let mut writers = Vec::new();
        for _ in 0..8 {
            writers.push(world.send_one(console, "/amr/goal", qos));
            world.run(ms(4000));
        }
        world.expect_all(reader, &writers, ms(5000));
        assert_eq!(world.speakers(reader), writers);
    }
}

#[test]
fn a_large_message_that_is_on_its_way_when_either_end_goes_or_returns_arrives_once() {
    for seed in 0..4 {
        let (mut world, robot, console) = World::with_robot_and_console(seed);
        world.set_faults(robot, |faults| faults.bytes_per_second = Some(100_000.0));
        let reader = world.read(console, "/amr/map");
        world.run(ms(100));
        let writer = world.write(robot, "/amr/map", Qos::reliable(), (1.0, 150_000));
        world.writer(writer).limit = 14;
        world.run(ms(2000));
        world.black_out([robot, console][seed as usize % 2], ms(12_000));
        world.run(ms(20_000));
        world.expect_all(reader, &[writer], ms(30_000));
    }
}

#[test]
fn an_absent_subscriber_holds_no_one_up_and_gets_a_counted_gap_past_its_memory() {
    let mut settings = Settings::new(2);
    settings.limits.memory_bytes = Some(128 << 20);
    let mut world = World::with(1, settings, 1);
    let [robot, console] =
        [("amr", Role::Robot), ("desk", Role::Operator)].map(|it| world.join(it.0, it.1));
    let reader = world.read(console, "/amr/*");
    world.run(ms(100));
    world.black_out(console, ms(25_000));
    world.run(ms(11_000));
    let [scan, faults] = [("/amr/scan", (20.0, 100_000)), ("/amr/faults", (10.0, 100))]
        .map(|(name, shape)| world.write(robot, name, Qos::reliable(), shape));
    world.run(ms(9990));
    assert_eq!([scan, faults].map(|it| world.writer(it).published), [200, 100]);
    let queued: u64 = world.hub().shard_sizes().iter().map(|it| it.queued_bytes).sum();
    assert!((3 << 20..6 << 20).contains(&queued), "{queued}");
    [scan, faults].into_iter().for_each(|writer| world.close_writer(writer));
    world.run(ms(10_000));
    let (gaps, messages) = (world.reader(reader).gaps(), world.reader(reader).messages.clone());
    let had = [scan, faults].map(|it| messages.iter().filter(|m| m.1.writer == it).count() as u64);
    assert_eq!((gaps.len(), gaps[0].reason, had[1]), (1, GapReason::TooSlow, 100));
    assert_eq!(gaps[0].count, Some(200 - had[0]));
    assert_eq!(world.hub().ledger().drops.get(DropReason::SlowSubscriber), 200 - had[0]);
}

#[test]
fn a_subscriber_that_catches_up_keeps_more_than_a_slow_one_and_delays_no_other() {
    let (mut world, robot, console) = World::with_robot_and_console(2);
    let other = world.join("other", Role::Operator);
    let [away, steady] = [console, other].map(|node| world.read(node, "/amr/scan"));
    world.run(ms(100));
    let writer = world.write(robot, "/amr/scan", Qos::reliable(), (10.0, 50_000));
    world.set_faults(console, |faults| faults.bytes_per_second = Some(2e6));
    world.black_out(console, ms(15_000));
    world.run(ms(30_000));
    assert!(world.writer(writer).published >= 295);
    [away, steady].into_iter().for_each(|it| world.expect_all(it, &[writer], ms(3000)));
}

#[test]
fn past_its_lifetime_a_session_is_freed_and_its_subscriber_gets_a_counted_gap() {
    let (mut world, robot, console) = World::with_robot_and_console(3);
    let reader = world.read(console, "/amr/log");
    world.run(ms(100));
    let writer = world.write(robot, "/amr/log", Qos::reliable(), (1.0, 100));
    world.run(ms(1500));
    world.black_out(console, SESSION + ms(30_000));
    world.run(SESSION + ms(20_000));
    assert_eq!((world.hub().directory.sizes().sessions, world.hub().ledger().queued()), (0, 0));
    world.expect_fresh(reader, writer, ms(15_000));
    let (numbers, gaps) = (world.reader(reader).numbers(), world.reader(reader).gaps());
    assert_eq!(Vec::from_iter(gaps.iter().map(|it| it.count)), [Some(numbers[2] - 3)]);
}

#[test]
fn a_publisher_that_never_returns_leaves_a_gap_once_that_is_known() {
    for is_replaced in [false, true] {
        let (mut world, robot, console) = World::with_robot_and_console(4);
        let reader = world.read(console, "/amr/log");
        world.write(robot, "/amr/log", Qos::reliable(), (10.0, 100));
        world.run(ms(1000));
        world.kill(robot);
        world.run(ms(20_000));
        assert_eq!((world.reader(reader).closes().len(), world.reader(reader).gaps()), (1, vec![]));
        if is_replaced {
            world.boot(robot);
            world.write(robot, "/amr/log", Qos::reliable(), (10.0, 100));
        }
        world.run(if is_replaced { ms(1000) } else { SESSION });
        assert_eq!(Vec::from_iter(world.reader(reader).gaps().iter().map(|it| it.count)), [None]);
    }
}

#[test]
fn what_is_queued_during_a_restart_reaches_a_subscriber_that_comes_back_later() {
    for seed in 0..4 {
        let (mut world, robot, console) = World::with_robot_and_console(seed);
        let reader = world.read(console, "/amr/*");
        world.run(ms(100));
        let log = world.write(robot, "/amr/log", Qos::reliable(), (100.0, 100));
        world.run(ms(1000));
        world.drain_hub(0);
        world.run(ms(1000));
        world.black_out(console, ms(8000));
        world.start_hub(0);
        world.run(ms(4000));
        let once = world.send_one(robot, "/amr/once", Qos::reliable());
        let late = world.join("late", Role::Operator);
        let newcomer = world.read(late, "/amr/once");
        world.run(ms(8000));
        world.expect_all(reader, &[log, once], ms(1000));
        assert_eq!(world.reader(newcomer).numbers(), [0; 0], "it was not subscribed at the time");
    }
}

#[test]
fn what_a_killed_hub_had_confirmed_and_not_passed_on_is_counted() {
    let (mut world, robot, console) = World::with_robot_and_console(5);
    let reader = world.read(console, "/amr/log");
    world.run(ms(100));
    let writer = world.write(robot, "/amr/log", Qos::reliable(), (100.0, 100));
    world.run(ms(1000));
    world.black_out(console, ms(500));
    world.run(ms(500));
    world.start_hub(0);
    world.expect_fresh(reader, writer, ms(10_000));
    let (numbers, gaps) = (world.reader(reader).numbers(), world.reader(reader).gaps());
    let missed = numbers[numbers.len() - 1] - numbers.len() as u64;
    assert!((30..=52).contains(&missed), "{missed}");
    assert_eq!(Vec::from_iter(gaps.iter().map(|it| it.count)), [Some(missed)]);
}

#[test]
fn a_subscription_that_is_closed_in_a_blackout_keeps_nothing_once_its_client_is_back() {
    let (mut world, robot, console) = World::with_robot_and_console(6);
    let reader = world.read(console, "/amr/log");
    let writer = world.write(robot, "/amr/log", Qos::reliable(), (10.0, 100));
    world.run(ms(500));
    world.black_out(console, ms(12_000));
    world.run(ms(11_000));
    world.close_reader(reader);
    assert_eq!((world.away(writer), world.hub().directory.sizes().sessions), (1, 1));
    world.run(ms(5000));
    assert_eq!((world.away(writer), world.hub().directory.sizes().sessions), (0, 0));
    assert_eq!(world.hub().ledger().queued(), 0);
}

#[test]
fn a_move_of_either_end_or_both_to_other_hubs_loses_nothing() {
    let moves: [[&[usize]; 2]; 5] =
        [[&[0, 1], &[0, 1]], [&[0, 1], &[0, 2]], [&[0, 1], &[2]], [&[1], &[0, 1]], [&[1], &[0, 2]]];
    for (seed, [publisher, subscriber]) in (0..).zip(moves) {
        let mut world = World::federation(seed);
        let [robot, desk] = [("amr", Role::Robot), ("desk", Role::Operator)]
            .map(|(name, role)| world.enroll(name, role));
        let (robot, desk) = (world.start_on(publisher, robot), world.start_on(subscriber, desk));
        let reader = world.read(desk, "/amr/*");
        world.run(ms(500));
        let writer = world.write(robot, "/amr/log", Qos::reliable(), (10.0, 100));
        // Between two messages, so that the hub dies with none that only it has.
        world.run(ms(1050));
        world.kill_hub(0);
        world.run(ms(12_000));
        world.expect_all(reader, &[writer], ms(1000));
    }
}

#[test]
fn a_new_subscriber_gets_nothing_that_the_hubs_have_kept_for_others() {
    let mut world = World::federation(11);
    let (desk, waiting) = (world.desk_on(0, "desk"), world.desk_on(1, "waiting"));
    let reader = world.read(waiting, "/amr/goal");
    world.run(ms(500));
    world.cut_off(1, ms(20_000));
    world.run(ms(12_000));
    let goal = world.send_one(desk, "/amr/goal", Qos::reliable());
    world.run(ms(3000));
    let newcomers = [0, 1, 2].map(|hub| {
        let node = world.desk_on(hub, &format!("new-{hub}"));
        world.read(node, "/amr/*")
    });
    world.expect_all(reader, &[goal], ms(10_000));
    world.run(ms(1000));
    assert_eq!(newcomers.map(|it| world.reader(it).messages.len()), [0; 3]);
}

#[test]
fn an_outage_between_hubs_loses_nothing() {
    let mut world = World::federation(7);
    let (robot, desk) = (world.robot_on(0, "amr"), world.desk_on(1, "desk"));
    let reader = world.read(desk, "/amr/*");
    world.run(ms(500));
    let mut writers = vec![world.write(robot, "/amr/log", Qos::reliable(), (10.0, 100))];
    world.cut_off(0, ms(60_000));
    for _ in 0..4 {
        world.run(ms(16_000));
        writers.push(world.send_one(robot, "/amr/once", Qos::reliable()));
    }
    world.expect_all(reader, &writers, ms(10_000));
}

#[test]
fn a_publisher_learns_when_every_subscriber_has_taken_its_messages() {
    for hub in [0, 1] {
        let mut world = World::federation(8);
        let desk = world.desk_on(0, "desk");
        let robots = ["a", "b"].map(|name| world.robot_on(hub, name));
        let readers = robots.map(|robot| world.read(robot, "/fleet/goal"));
        world.run(ms(500));
        world.reader(readers[0]).asleep_until = world.now + ms(3000);
        let writer = world.write(desk, "/fleet/goal", Qos::reliable(), (0.02, 100));
        world.run(ms(1));
        let start = world.now;
        world.await_delivery(writer, ms(3200)).unwrap();
        assert!(world.now.since(start) > ms(2900), "it was in the library, but not taken");

        world.run(ms(40_000));
        world.black_out(robots[1], ms(30_000));
        world.run(ms(3000));
        assert_eq!(world.away(writer), 1);
        world.run(ms(20_000));
        assert!(!world.is_delivered(writer).unwrap());
        world.await_delivery(writer, ms(15_000)).unwrap();
        assert_eq!((world.reader(readers[1]).numbers(), world.away(writer)), (vec![1, 2], 0));
    }
}

#[test]
fn a_subscriber_that_takes_a_message_and_leaves_has_had_it() {
    for hub in [0, 1] {
        let mut world = World::federation(9);
        let (desk, robot) = (world.desk_on(0, "desk"), world.robot_on(hub, "amr"));
        let reader = world.read(robot, "/amr/goal");
        world.run(ms(500));
        let writer = world.write(desk, "/amr/goal", Qos::reliable(), (0.01, 100));
        world.run(ms(200));
        world.close_reader(reader);
        world.run(ms(2000));
        world.await_delivery(writer, ms(200)).unwrap();
    }
}

#[test]
fn delivery_fails_with_no_subscriber_a_late_one_a_gap_or_a_session_that_runs_out() {
    let (mut world, robot, console) = World::with_robot_and_console(10);
    let missed = |outcome| match outcome {
        Err(Error::Undelivered { missed }) => missed,
        other => panic!("{other:?}"),
    };
    let writer = world.write(console, "/amr/goal", Qos::reliable().ttl(ms(500)), (1.0, 100));
    world.run(ms(100));
    assert_eq!(missed(world.await_delivery(writer, ms(100))), 0);
    world.run(ms(1000));
    let reader = world.read(robot, "/amr/goal");
    world.run(ms(1000));
    assert_eq!(missed(world.await_delivery(writer, ms(100))), 0);
    world.run(ms(1000));
    world.await_delivery(writer, ms(100)).unwrap();
    world.reader(reader).asleep_until = world.now + ms(1600);
    world.run(ms(2000));
    assert_eq!(missed(world.await_delivery(writer, ms(100))), 1);
    world.kill(robot);
    world.run(ms(1000));
    world.stop_writing(writer);
    assert_eq!(missed(world.await_delivery(writer, SESSION + ms(15_000))), 1);
}

#[test]
fn delivery_fails_if_a_restart_has_lost_what_an_absent_subscriber_was_to_get() {
    for (hub, restarted) in [(0, 0), (1, 0), (1, 1)] {
        let mut world = World::federation(12);
        let desk = world.desk_on(0, "desk");
        let robots = ["a", "b"].map(|name| world.robot_on(hub, name));
        let readers = robots.map(|robot| world.read(robot, "/fleet/goal"));
        world.run(ms(500));
        world.black_out(robots[1], ms(40_000));
        let writer = world.write(desk, "/fleet/goal", Qos::reliable(), (0.001, 100));
        world.run(ms(12_000));
        assert!(!world.is_delivered(writer).unwrap());
        world.run(ms(500));
        world.drain_hub(restarted);
        world.run(ms(4000));
        world.start_hub(restarted);
        let outcome = world.await_delivery(writer, ms(60_000));
        let has_it = world.reader(readers[1]).numbers() == [1];
        assert_eq!(outcome.is_ok(), has_it, "{outcome:?} for hubs {hub} and {restarted}");
    }
}

#[test]
fn just_after_a_restart_delivery_waits_for_more_than_the_first_subscriber_back() {
    let (mut world, robot, console) = World::with_robot_and_console(13);
    let other = world.join("other", Role::Robot);
    let readers = [robot, other].map(|node| world.read(node, "/fleet/goal"));
    world.run(ms(500));
    world.drain_hub(0);
    world.run(ms(500));
    world.black_out(other, ms(1500));
    world.start_hub(0);
    let writer = world.write(console, "/fleet/goal", Qos::reliable(), (0.001, 100));
    world.run(ms(1));
    world.await_delivery(writer, ms(6000)).unwrap();
    assert_eq!(readers.map(|it| world.reader(it).messages.len()), [1, 1]);
}

#[test]
fn delivery_fails_if_a_subscriber_has_had_a_gap_and_left() {
    let (mut world, robot, console) = World::with_robot_and_console(14);
    let [slow, _] = [robot, console].map(|node| world.read(node, "/amr/goal"));
    world.run(ms(100));
    world.reader(slow).asleep_until = world.now + ms(1000);
    let writer = world.write(console, "/amr/goal", Qos::reliable().ttl(ms(500)), (0.001, 100));
    world.run(ms(1500));
    world.close_reader(slow);
    world.run(ms(100));
    assert!(matches!(world.await_delivery(writer, ms(100)), Err(Error::Undelivered { missed: 1 })));
}

#[test]
fn delivery_waits_for_no_robot_that_has_rebooted_and_no_observer_that_has_crashed() {
    for downtime in [ms(3000), ms(20_000)] {
        let (mut world, robot, console) = World::with_robot_and_console(15);
        let observer = world.join("wall", Role::Observer);
        world.read(observer, "/**");
        world.read(robot, "/amr/goal");
        world.run(ms(100));
        [robot, observer].into_iter().for_each(|node| world.kill(node));
        world.run(downtime);
        world.boot(robot);
        world.read(robot, "/amr/goal");
        world.run(ms(10_000));
        let writer = world.write(console, "/amr/goal", Qos::reliable(), (0.001, 100));
        world.run(ms(1));
        world.await_delivery(writer, ms(100)).unwrap();
    }
}

#[test]
fn the_first_second_of_a_blackout_costs_a_fast_flow_nothing() {
    let (mut world, robot, console) = World::with_robot_and_console(16);
    let other = world.join("other", Role::Operator);
    let readers = [console, other].map(|node| world.read(node, "/amr/scan"));
    world.run(ms(100));
    let writer = world.write(robot, "/amr/scan", Qos::reliable(), (300.0, 10_000));
    world.run(ms(300));
    world.black_out(console, ms(2000));
    world.run(ms(2500));
    readers.into_iter().for_each(|reader| world.expect_all(reader, &[writer], ms(2000)));
}

#[test]
fn a_subscriber_whose_hub_stops_cleanly_loses_nothing() {
    for (seed, next) in [(0, 1), (1, 2), (2, 1), (3, 2)] {
        let mut world = World::federation(seed);
        let (robot, desk) =
            (world.robot_on(1, "amr"), world.join_on(&[0, next], "desk", Role::Operator));
        let reader = world.read(desk, "/amr/*");
        world.run(ms(500));
        let writer = world.write(robot, "/amr/log", Qos::reliable(), (500.0, 100));
        world.run(ms(500));
        world.drain_hub(0);
        world.run(ms(4000));
        world.expect_all(reader, &[writer], ms(1000));
    }
}

#[test]
fn one_identity_cannot_use_up_the_sessions_and_a_revoked_one_has_none() {
    let mut settings = Settings::new(2);
    settings.limits.connections = 8;
    let mut world = World::with(17, settings, 1);
    let [crasher, console] = ["crasher", "desk"].map(|name| world.join(name, Role::Operator));
    for _ in 0..8 {
        world.read(crasher, "/**");
        world.run(ms(3000));
        world.boot(crasher);
    }
    let reader = world.read(console, "/amr/goal");
    world.run(ms(10_000));
    world.black_out(console, ms(14_000));
    world.run(ms(12_000));
    assert_eq!(world.hub().directory.sizes().sessions, 4 + 1);
    let goal = world.send_one(crasher, "/amr/goal", Qos::reliable());
    world.expect_all(reader, &[goal], ms(5000));

    let (now, active) = (world.now, [world.nodes[console].credential.secret.public()]);
    let now = world.hub().clock.read(now);
    world.hub().directory.retain_keys(now, &active.into());
    assert_eq!(world.hub().directory.sizes().sessions, 0);
}

/// With no hub killed and no bound reached, nothing at all may be lost.
#[test]
fn random_blackouts_lose_nothing() {
    crate::chaos::try_seeds(0..12, |seed| {
        let is_federation = seed % 3 == 2;
        let settings = Settings::new(seed as usize % 4 + 1);
        let mut world = match is_federation {
            true => World::federation_with(seed, settings),
            false => World::with(seed, settings, 1),
        };
        let nodes = [0, 1, 2, 3].map(|node| match is_federation {
            true => world.desk_on(node % 3, &format!("n{node}")),
            false => world.join(&format!("n{node}"), Role::Operator),
        });
        let readers = [world.read(nodes[0], "/data/*"), world.read(nodes[1], "/**/data/**")];
        world.run(ms(500));
        for node in nodes {
            let (loss, delay) = (world.random.f64() / 10.0, ms(world.random.u64(..50)));
            world.set_faults(node, |faults| (faults.loss, faults.delay) = (loss, delay));
        }
        let (mut writers, mut open) = (Vec::new(), [None; 4]);
        for _ in 0..25 {
            let (index, span) = (world.random.usize(..4), ms(world.random.u64(..20_000)));
            match world.random.u8(..5) {
                0 | 1 => world.black_out(nodes[index], span),
                2 if is_federation => world.cut_off(index % 3, span),
                _ => {
                    open[index].into_iter().for_each(|writer| world.close_writer(writer));
                    let shape = [(5.0, 50), (0.5, 30_000)][world.random.usize(..2)];
                    let qos = Qos::reliable();
                    let qos = if seed % 5 == 4 { qos.latched() } else { qos };
                    let writer = world.write(nodes[index], &format!("/data/{index}"), qos, shape);
                    writers.push(*open[index].insert(writer));
                }
            }
            let pause = ms(world.random.u64(..5000));
            world.run(pause);
        }
        for reader in readers {
            world.expect_all(reader, &writers, ms(60_000));
        }
    });
}
