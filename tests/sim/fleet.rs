//! Three hubs whose clocks have nothing in common, on a backbone that the tests cut and delay.
//! The oracle fails any message that is stale, repeated, out of order or missed without a gap.

use std::time::Duration;

use flowhub::hub::PeerState;
use flowhub::{DropReason, PublishOptions, Qos, RefusalCode, Role, StopReason, SubscribeOptions};

use crate::backbone::HUBS;
use crate::ms;
use crate::world::{World, hub_address};

#[test]
fn a_flow_crosses_only_where_it_is_wanted_and_once_for_all_who_want_it() {
    let mut world = World::federation(1);
    let robot = world.robot_on(0, "amr");
    let pose = world.write(robot, "/amr/pose", Qos::telemetry(), (100.0, 64));
    world.write(robot, "/amr/scan", Qos::telemetry(), (100.0, 64));
    world.run(ms(500));
    assert_eq!((world.flows_out(0), world.sent_by(0)), (vec![0, 0], 0));

    let desk = world.desk_on(1, "desk");
    let readers = ["/amr/pose", "/*/pose", "/**/pose"].map(|pattern| world.read(desk, pattern));
    let thinned = world.read_with(desk, "/amr/pose", SubscribeOptions::new().max_rate(10.0));
    world.run(ms(2000));
    assert_eq!(world.flows_out(0), [1, 0]);
    assert!((195..=201).contains(&world.sent_by(0)), "{}", world.sent_by(0));
    assert!(readers.iter().all(|&reader| world.reader(reader).messages.len() >= 195));
    assert!((19..=21).contains(&world.reader(thinned).messages.len()));

    readers.into_iter().for_each(|reader| world.close_reader(reader));
    world.expect_fresh(thinned, pose, ms(500));
    world.close_reader(thinned);
    world.run(ms(500));
    assert_eq!(world.flows_out(0), [0, 0]);
    assert!(!world.act(robot, |core, _| core.publication(1).unwrap().subscribed));
    let again = world.read(desk, "/amr/pose");
    world.expect_fresh(again, pose, ms(100));
    world.assert_federation_is_idle();
}

#[test]
fn one_shot_publishers_on_any_hub_are_heard_in_turn() {
    let mut world = World::federation(2);
    let desks = [0, 1, 2].map(|hub| world.desk_on(hub, &format!("desk-{hub}")));
    let reader = world.read(desks[2], "/fleet/order");
    world.run(ms(2));
    let writers = Vec::from_iter((0..30).map(|turn| {
        let writer =
            world.write(desks[turn * 2 / 3 % 3], "/fleet/order", Qos::reliable(), (1000.0, 32));
        world.run(Duration::from_micros(100));
        world.close_writer(writer);
        world.run(ms(25));
        writer
    }));
    assert_eq!(world.speakers(reader), writers);
    assert_eq!(world.reader(reader).gaps(), []);
    world.assert_federation_is_idle();
}

#[test]
fn a_latched_value_reaches_each_late_subscriber_once_and_is_never_an_old_one() {
    let mut world = World::federation(3);
    let desks = [0, 1, 2].map(|hub| world.desk_on(hub, &format!("desk-{hub}")));
    let latch = |world: &mut World, desk| {
        let writer = world.write(desk, "/fleet/map", Qos::reliable().latched(), (0.01, 100_000));
        world.run(ms(200));
        world.close_writer(writer);
        world.run(ms(200));
        writer
    };
    let first = latch(&mut world, desks[0]);
    let readers = ["/fleet/map", "/fleet/map", "/fleet/*", "/**/map"].map(|pattern| {
        let reader = world.read(desks[1], pattern);
        world.run(ms(200));
        reader
    });
    for reader in readers {
        assert_eq!(
            (world.speakers(reader), world.reader(reader).numbers()),
            (vec![first], vec![1])
        );
        world.close_reader(reader);
    }
    world.run(ms(100));
    let second = latch(&mut world, desks[2]);
    let readers = desks.map(|desk| world.read(desk, "/fleet/map"));
    world.run(ms(300));
    for reader in readers {
        assert_eq!(
            (world.speakers(reader), world.reader(reader).numbers()),
            (vec![second], vec![1])
        );
    }
}

#[test]
fn the_kept_messages_of_a_latched_flow_cross_to_other_hubs() {
    let mut world = World::federation(3);
    let desks = [0, 1, 2].map(|hub| world.desk_on(hub, &format!("desk-{hub}")));
    let writer = world.write(desks[0], "/fleet/tf", Qos::reliable().keep_last(3), (50.0, 100));
    world.writer(writer).limit = 5;
    let read = |world: &mut World, desk| {
        world.run(ms(300));
        let reader = world.read(desk, "/fleet/tf");
        world.run(ms(300));
        assert_eq!(world.reader(reader).numbers(), [3, 4, 5]);
    };
    read(&mut world, desks[1]);
    read(&mut world, desks[1]);
    world.close_writer(writer);
    read(&mut world, desks[1]);
    read(&mut world, desks[2]);
}

#[test]
fn a_flow_that_must_exist_is_looked_for_on_every_hub() {
    let mut world = World::federation(4);
    let (robot, desk) = (world.robot_on(0, "amr"), world.desk_on(1, "desk"));
    let writer = world.write(robot, "/amr/pose", Qos::telemetry(), (50.0, 32));
    world.run(ms(50));
    let [found, missing] = ["/*/pose", "/amr/scan"]
        .map(|name| world.read_with(desk, name, SubscribeOptions::new().must_exist()));
    world.expect_fresh(found, writer, ms(100));
    assert_eq!(world.reader(missing).error.as_ref().unwrap().code(), Some(RefusalCode::NoSuchFlow));
}

#[test]
fn a_name_has_one_publisher_in_the_whole_federation() {
    let mut world = World::federation(5);
    let desks = [0, 1, 2].map(|hub| world.desk_on(hub, &format!("desk-{hub}")));
    let write = |world: &mut World, node, options: PublishOptions| {
        let writer = world.write(node, "/fleet/plan", options, (50.0, 32));
        world.run(ms(100));
        writer
    };
    let holder = write(&mut world, desks[0], Qos::reliable().into());
    let rival = write(&mut world, desks[1], Qos::reliable().into());
    assert!(world.was_refused(rival));
    assert!(world.writer(rival).error.as_ref().unwrap().to_string().contains("desk-0"));

    let reader = world.read(desks[2], "/fleet/plan");
    let restarted = world.start_on(&[1], world.nodes[desks[0]].credential.clone());
    world.run(ms(100));
    let heir = write(&mut world, restarted, Qos::reliable().into());
    let taker = write(&mut world, desks[2], PublishOptions::new(Qos::reliable()).take());
    assert!(world.was_taken_over(holder) && world.was_taken_over(heir));
    assert_eq!(world.speakers(reader), [holder, heir, taker]);
}

#[test]
fn of_claims_that_cross_exactly_one_is_granted() {
    for seed in 0..10 {
        let mut world = World::federation(seed);
        (0..HUBS).for_each(|hub| world.set_backbone(hub, |faults| faults.jitter = ms(3)));
        let desks = [0, 1, 2].map(|hub| world.desk_on(hub, &format!("desk-{hub}")));
        let writers =
            desks.map(|desk| world.write(desk, "/fleet/plan", Qos::reliable(), (50.0, 32)));
        world.run(ms(500));
        assert_eq!(writers.iter().filter(|&&writer| world.was_refused(writer)).count(), 2);
        assert_eq!(
            writers.iter().filter(|&&writer| world.writer(writer).error.is_none()).count(),
            1
        );
    }
}

#[test]
fn commands_change_hands_across_hubs_only_after_silence_or_by_a_take() {
    let mut world = World::federation(6);
    let robot = world.robot_on(0, "amr");
    let helm = world.read_commands(robot, "cmd_vel");
    let desks = [0, 1, 2].map(|hub| world.desk_on(hub, &format!("desk-{hub}")));
    let first = world.drive(desks[1], Qos::command());
    world.run(ms(300));
    let refused = [0, 2].map(|hub| world.drive(desks[hub], Qos::command()));
    world.run(ms(1500));
    assert!(refused.iter().all(|&writer| world.was_refused(writer)));

    world.stop_writing(first);
    let (stopped, second) = (world.now, world.drive(desks[2], Qos::command()));
    world.expect_fresh(helm, second, ms(1500));
    assert!(world.now.since(stopped) >= ms(950));

    let third = world.drive(desks[0], PublishOptions::new(Qos::command()).take());
    world.expect_fresh(helm, third, ms(100));
    world.run(ms(100));
    assert_eq!(world.speakers(helm), [first, second, third]);
    let taken = world.reader(helm).stops.iter().filter(|stop| stop.1 == StopReason::TakenOver);
    assert_eq!(taken.count(), 2);
}

#[test]
fn commands_that_the_backbone_holds_up_are_never_delivered() {
    for (seed, hubs) in (0..).zip([(0, 1), (1, 0), (2, 1)]) {
        let mut world = World::federation(seed);
        let (robot, desk) = (world.robot_on(hubs.0, "amr"), world.desk_on(hubs.1, "desk"));
        let (helm, writer) =
            (world.read_commands(robot, "cmd_vel"), world.drive(desk, Qos::command()));
        for (from, to) in [hubs, (hubs.1, hubs.0)] {
            for held in [ms(190), ms(400), ms(3000)] {
                world.run(ms(500));
                world.backbone[from][to].faults.held_until = world.now + held;
                world.run(held);
                world.expect_fresh(helm, writer, ms(500));
            }
        }
        assert!(world.total().drops.get(DropReason::Expired) > 50);
        assert!(world.reader(helm).latencies().last().unwrap() <= &ms(200));
    }
}

#[test]
fn a_reliable_flow_loses_nothing_to_a_bad_backbone_or_a_short_outage() {
    let mut world = World::federation(7);
    let (robot, desk) = (world.robot_on(2, "amr"), world.desk_on(0, "desk"));
    let readers = ["/amr/log", "/amr/image"].map(|name| world.read(desk, name));
    world.run(ms(20));
    world.set_backbone(0, |faults| {
        (faults.loss, faults.duplication, faults.jitter) = (0.1, 0.1, ms(10))
    });
    let writers = [("/amr/log", 200.0, 64), ("/amr/image", 1.0, 100_000)]
        .map(|(name, rate, bytes)| world.write(robot, name, Qos::reliable(), (rate, bytes)));
    world.run(ms(2000));
    world.cut_off(0, ms(6000));
    world.run(ms(8000));
    writers.into_iter().for_each(|writer| world.close_writer(writer));
    world.run(ms(10_000));
    for (reader, writer) in readers.into_iter().zip(writers) {
        let published = world.writer(writer).published;
        assert_eq!(world.reader(reader).numbers(), Vec::from_iter(1..=published));
        assert_eq!((world.reader(reader).gaps(), world.reader(reader).closes().len()), (vec![], 1));
    }
}

#[test]
fn a_partition_leaves_local_traffic_alone_and_is_reported_beyond_it() {
    let mut world = World::federation(8);
    let robot = world.robot_on(0, "amr");
    let desks = [0, 1].map(|hub| world.desk_on(hub, &format!("desk-{hub}")));
    let [near, far] = desks.map(|desk| world.read(desk, "/amr/log"));
    let writer = world.write(robot, "/amr/log", Qos::reliable(), (500.0, 1000));
    world.run(ms(500));
    world.cut_off(0, ms(14_000));
    world.run(ms(14_000));
    assert!(world.hub().directory.peers().iter().all(|peer| peer.state == PeerState::Lost));
    assert!(world.reader(far).closes().len() == 1 && world.reader(near).closes().is_empty());
    assert!(world.writer(writer).published >= 7240, "the publisher was held up");
    assert!(world.reader(near).latencies().last().unwrap() < &ms(50));
    world.expect_fresh(far, writer, ms(1500));
    world.expect_all(far, &[writer], ms(100));
    world.assert_federation_is_idle();
}

#[test]
fn a_slow_backbone_holds_up_no_local_subscriber_and_at_most_one_new_flow() {
    let mut world = World::federation(9);
    let robot = world.robot_on(0, "amr");
    let desks = [0, 1].map(|hub| world.desk_on(hub, &format!("desk-{hub}")));
    let [near, _] = desks.map(|desk| world.read(desk, "/amr/*"));
    let writer = world.write(robot, "/amr/log", Qos::reliable(), (500.0, 1000));
    world.run(ms(500));
    world.set_backbone(0, |faults| faults.delay = ms(900));
    world.run(ms(3000));
    let first = world.write(robot, "/amr/first", Qos::reliable(), (50.0, 32));
    world.expect_fresh(near, first, ms(1300));
    let second = world.write(robot, "/amr/second", Qos::reliable(), (50.0, 32));
    world.expect_fresh(near, second, ms(50));
    world.run(ms(5000));
    let seconds = world.now.since(world.reader(near).messages[0].0).as_secs_f64();
    assert!(
        world.writer(writer).published as f64 >= 499.0 * seconds
            && world.reader(near).gaps().is_empty()
    );
}

#[test]
fn a_name_claimed_on_both_sides_goes_to_the_earlier_or_to_an_identitys_later_run() {
    for (seed, (outage, hubs)) in (0..).zip([(4, [0, 1]), (4, [1, 0]), (12, [0, 2]), (12, [2, 1])])
    {
        let mut world = World::federation(seed);
        let [first, second] = hubs.map(|hub| world.desk_on(hub, &format!("desk-{hub}")));
        let twin = world.start_on(&[hubs[1]], world.nodes[first].credential.clone());
        let watcher = world.desk_on(3 - hubs[0] - hubs[1], "watcher");
        let reader = world.read(watcher, "/fleet/*");
        let write =
            |world: &mut World, node, name| world.write(node, name, Qos::reliable(), (20.0, 32));
        let earlier = ["/fleet/a", "/fleet/b"].map(|name| write(&mut world, first, name));
        world.run(ms(500));
        world.cut_off(hubs[0], ms(outage * 1000));
        world.run(ms(2000));
        let later = [(second, "/fleet/a"), (twin, "/fleet/b")]
            .map(|(node, name)| write(&mut world, node, name));
        world.expect_fresh(reader, later[0], ms(200));
        world.run(ms(outage * 1000));
        assert!(world.was_taken_over(later[0]) && world.was_taken_over(earlier[1]));
        world.expect_fresh(reader, earlier[0], ms(200));
        world.expect_fresh(reader, later[1], ms(200));
        world.assert_federation_is_idle();
    }
}

#[test]
fn f25_a_robot_keeps_the_commander_that_it_had_during_a_partition() {
    // The hubs of the first commander, the second and the robot; the first's is cut off.
    let cases = [[0, 1, 1], [1, 0, 0], [0, 1, 0], [1, 0, 1], [0, 1, 2], [2, 1, 0]];
    for (seed, [first, second, robot]) in (0..).zip(cases) {
        for outage in [ms(5000), ms(12_000)] {
            let mut world = World::federation(seed);
            let nodes = [
                world.desk_on(first, "first"),
                world.desk_on(second, "second"),
                world.robot_on(robot, "amr"),
            ];
            let (helm, old) =
                (world.read_commands(nodes[2], "cmd_vel"), world.drive(nodes[0], Qos::command()));
            world.run(ms(500));
            world.cut_off(first, outage);
            world.run(ms(2000));
            let new = world.drive(nodes[1], Qos::command());
            world.run(outage + ms(1000));
            let losers = [old, new].map(|writer| world.was_taken_over(writer));
            if robot == first {
                assert_eq!((world.speakers(helm), losers), (vec![old], [false, true]));
                world.expect_fresh(helm, old, ms(100));
            } else {
                assert_eq!((world.speakers(helm), losers[0]), (vec![old, new], true));
                assert!(robot != second || !losers[1]);
            }
        }
    }
}

#[test]
fn f11_clients_have_their_flows_back_within_3_s_of_their_hubs_death() {
    for seed in 0..6 {
        let mut world = World::federation(seed);
        let [dead, spare, other] = [0, 1, 2].map(|hub| (hub + seed as usize) % HUBS);
        let robot = world.join_on(&[dead, spare], "amr", Role::Robot);
        let pilot = world.join_on(&[dead, other], "pilot", Role::Operator);
        let desk = world.desk_on(other, "desk");
        let (log, presence) = (world.read(desk, "/amr/log"), world.read(desk, "/presence/amr"));
        let (helm, driver) =
            (world.read_commands(robot, "cmd_vel"), world.drive(pilot, Qos::command()));
        let writer = world.write(robot, "/amr/log", Qos::reliable(), (50.0, 32));
        world.serve(robot, "stop");
        world.run(ms(500 + 70 * seed));
        world.kill_hub(dead);
        let death = world.now;
        world.run(ms(100));
        let since = world.now;
        world.run_until(ms(2900), "the flows", |world| {
            world.reader(log).has(writer, since) && world.reader(helm).has(driver, since)
        });
        let call = world.call(desk, "/amr/stop", ms(500));
        assert_eq!(world.outcome(call), (None, 1));
        assert!(world.now.since(death) < ms(3000) && !world.reader(log).closes().is_empty());

        world.run(ms(12_000));
        assert_eq!(world.presence(presence), [true]);
        world.start_hub(dead);
        world.await_links(ms(1000));
        world.expect_fresh(log, writer, ms(100));
    }
}

#[test]
fn presence_follows_a_robot_from_hub_to_hub_and_ends_with_its_hub() {
    let mut world = World::federation(10);
    let robot = world.join_on(&[0, 1], "amr", Role::Robot);
    let writer = world.write(robot, "/amr/pose", Qos::telemetry(), (50.0, 32));
    let desks = [0, 2].map(|hub| world.desk_on(hub, &format!("desk-{hub}")));
    let readers = desks.map(|desk| world.read(desk, "/presence/*"));
    let pose = world.read(desks[0], "/amr/pose");
    world.run(ms(100));
    world.act(robot, |core, _| core.set_hubs(vec![hub_address(1)]));
    world.hub().frozen = (0, world.now + ms(2500));
    world.run(ms(15_000));
    assert_eq!(readers.map(|reader| world.presence(reader)), [[true], [true]]);
    world.expect_fresh(pose, writer, ms(100));
    world.kill_hub(1);
    world.run(ms(10_500));
    assert_eq!(readers.map(|reader| world.presence(reader)), [[true, false], [true, false]]);
}

#[test]
fn f15_an_operation_reaches_any_hub_with_one_outcome_and_never_late() {
    let mut world = World::federation(11);
    let (robot, desk) = (world.robot_on(0, "amr"), world.desk_on(1, "desk"));
    let missing = world.call(desk, "/amr/stop", ms(1000));
    assert_eq!(world.outcome(missing), (Some(RefusalCode::NoSuchOperation), 0));
    let server = world.serve(robot, "stop");
    world.run(ms(4));
    let prompt = world.call(desk, "/amr/stop", ms(1000));
    assert_eq!(world.outcome(prompt), (None, 1));

    world.backbone[1][0].faults.held_until = world.now + ms(1000);
    let [late, patient] = [300, 3000].map(|timeout| world.call(desk, "/amr/stop", ms(timeout)));
    assert_eq!(world.outcome(patient), (None, 1));
    assert_eq!(world.outcome(late), (Some(RefusalCode::Timeout), 0));

    world.apps.servers[server].is_mute = true;
    let orphan = world.call(desk, "/amr/stop", ms(14_000));
    world.run(ms(100));
    world.kill_hub(0);
    assert_eq!(world.outcome(orphan), (Some(RefusalCode::Timeout), 1));
}

#[test]
fn a_hub_that_restarts_or_leaves_is_seen_to() {
    let mut world = World::federation(12);
    let (robot, desk) = (world.robot_on(0, "amr"), world.desk_on(2, "desk"));
    let (reader, writer) =
        (world.read(desk, "/amr/log"), world.write(robot, "/amr/log", Qos::reliable(), (50.0, 32)));
    for hub in [0, 2, 0] {
        world.run(ms(500));
        world.start_hub(hub);
        world.run(ms(100));
        world.expect_fresh(reader, writer, ms(2900));
    }
    world.drain_hub(1);
    world.run(ms(1000));
    assert!(world.hubs[1].is_none());
    assert_eq!(world.flows_out(0), [1]);
}

#[test]
fn no_packet_upsets_a_hub_and_none_counts_twice() {
    let mut world = World::federation(13);
    let (robot, desk) = (world.robot_on(0, "amr"), world.desk_on(1, "desk"));
    let (reader, writer) =
        (world.read(desk, "/amr/log"), world.write(robot, "/amr/log", Qos::reliable(), (50.0, 32)));
    world.set_backbone(1, |faults| (faults.duplication, faults.straggling) = (1.0, 0.05));
    for _ in 0..3000 {
        let mut packet = vec![1, world.random.u8(..3), 0, world.random.u8(..5)];
        let body: &[u8] =
            [&b"[1,{\"hello\":[1,1,0]}]"[..], b"[1,{\"welcome\":[]}]", b"\0\x1a\x01\0", b""]
                [world.random.usize(..4)];
        packet.extend(
            body.iter()
                .copied()
                .chain((0..world.random.usize(..3) * 24).map(|byte| byte as u8 * 5)),
        );
        let now = world.now;
        world.hubs[1].as_mut().unwrap().receive_packet(now, packet, &mut world.random);
        world.run(ms(1));
    }
    world.expect_fresh(reader, writer, ms(1500));
    assert_eq!(world.reader(reader).gaps(), []);
}
