//! A best-effort flow leaves its publisher only as far as subscribers want it.

use flowhub::wire::control::Control;
use flowhub::{DropReason, FlowState, Qos, Role, SubscribeOptions};

use crate::ms;
use crate::raw::Raw;
use crate::world::World;

/// A robot, and a console on the last hub. Each is tried with one hub and with three.
fn fleets(seed: u64) -> [(World, usize, usize); 2] {
    [World::new(seed), World::federation(seed)].map(|mut world| {
        let (robot, desk) = (world.robot_on(0, "amr"), world.desk_on(world.hubs.len() - 1, "desk"));
        world.run(ms(500));
        (world, robot, desk)
    })
}

fn dropped(world: &World, node: usize, reason: DropReason) -> u64 {
    world.core(node).ledger().drops.get(reason)
}

/// How many messages leave the robot in ten seconds, once a change has reached it.
fn sent_in_ten_seconds(world: &mut World, robot: usize) -> u64 {
    world.run(ms(500));
    let before = world.core(robot).ledger().sent;
    world.run(ms(10_000));
    world.core(robot).ledger().sent - before
}

#[test]
fn the_uplink_follows_the_fastest_subscriber() {
    for (mut world, robot, desk) in fleets(1) {
        world.write(robot, "/amr/camera", Qos::telemetry(), (100.0, 100));
        let read = |world: &mut World, options| world.read_with(desk, "/amr/*", options);
        assert_eq!(sent_in_ten_seconds(&mut world, robot), 0);
        let slow = read(&mut world, SubscribeOptions::new().max_rate(2.0));
        assert!((20..=21).contains(&sent_in_ten_seconds(&mut world, robot)));
        let fast = read(&mut world, SubscribeOptions::new().max_rate(10.0));
        assert!((100..=103).contains(&sent_in_ten_seconds(&mut world, robot)));
        assert!((103..=107).contains(&world.reader(fast).messages.len()));
        assert!((41..=44).contains(&world.reader(slow).messages.len()));
        let all = read(&mut world, SubscribeOptions::new());
        assert!((999..=1001).contains(&sent_in_ten_seconds(&mut world, robot)));
        for (reader, expected) in [(all, 100..=103), (fast, 20..=21), (slow, 0..=0)] {
            world.close_reader(reader);
            assert!(expected.contains(&sent_in_ten_seconds(&mut world, robot)));
        }
        world.audit();
    }
}

#[test]
fn a_flow_that_starts_after_its_subscriber_is_thinned_too() {
    for (mut world, robot, desk) in fleets(2) {
        world.read_with(desk, "/amr/camera", SubscribeOptions::new().max_rate(5.0));
        world.run(ms(100));
        world.write(robot, "/amr/camera", Qos::telemetry(), (100.0, 100));
        assert!((50..=52).contains(&sent_in_ten_seconds(&mut world, robot)));
        assert!(dropped(&world, robot, DropReason::Downsampled) > 900);
    }
}

#[test]
fn a_message_arrives_although_word_of_its_subscriber_was_still_on_the_way() {
    for closes_at_once in [false, true] {
        for (mut world, robot, desk) in fleets(3) {
            let writer = world.write(robot, "/amr/pose", Qos::telemetry(), (1000.0, 100));
            let publish_up_to = |world: &mut World, limit| {
                world.writer(writer).limit = limit;
                world.schedule_turn(robot, world.now);
                world.run(ms(2));
                assert_eq!(world.writer(writer).published, limit);
            };
            publish_up_to(&mut world, 0);
            world.run(ms(100));
            publish_up_to(&mut world, 1);
            world.run(ms(100));
            world.nodes[robot].down.faults.dark_until = world.now + ms(200);
            let reader = world.read(desk, "/amr/pose");
            let (subscription, flow) = (world.reader(reader).handle, world.writer(writer).handle);
            world.run_until(ms(50), "a subscription", |it| {
                it.core(desk).is_subscribed(subscription).unwrap()
            });
            publish_up_to(&mut world, 2);
            if closes_at_once {
                world.act(robot, |core, now| core.close_publication(now, flow));
            }
            world.run(ms(1500));
            assert_eq!(world.reader(reader).numbers(), [2]);
            assert_eq!(dropped(&world, robot, DropReason::NoSubscriber), 1);
            let state = world.core(robot).publication(flow).unwrap().state;
            assert_eq!(state == FlowState::Closed, closes_at_once);
        }
    }
}

#[test]
fn what_is_held_back_is_counted_however_its_flow_ends() {
    let endings: [fn(&mut World, usize); 3] = [
        |world, writer| world.stop_writing(writer),
        |world, writer| world.close_writer(writer),
        |world, _| world.start_hub(0),
    ];
    for end in endings {
        let (mut world, robot, _) = World::with_robot_and_console(4);
        let writer = world.write(robot, "/amr/camera", Qos::telemetry(), (100.0, 100));
        world.writer(writer).limit = 300;
        world.run(ms(3000));
        end(&mut world, writer);
        world.run(ms(8000));
        let ledger = *world.core(robot).ledger();
        let held_back = ledger.drops.get(DropReason::NoSubscriber);
        assert!(ledger.sent <= 1 && ledger.sent + held_back == ledger.published, "{ledger:?}");
        assert!(world.hub().client_drops().get(DropReason::NoSubscriber) > 0);
    }
}

#[test]
fn commands_latched_and_reliable_flows_are_sent_for_no_one() {
    let (mut world, _, desk) = World::with_robot_and_console(5);
    for (name, qos) in [
        ("/desk/a", Qos::command()),
        ("/desk/b", Qos::telemetry().latched()),
        ("/desk/c", Qos::reliable()),
    ] {
        world.write(desk, name, qos, (10.0, 100));
    }
    assert!((297..=303).contains(&sent_in_ten_seconds(&mut world, desk)));
}

#[test]
fn a_publisher_of_an_earlier_release_hears_only_of_its_first_and_last_subscriber() {
    let (mut world, _, desk) = World::with_robot_and_console(6);
    let mut raw = Raw::connect(&mut world, "old", Role::Robot);
    raw.publish(&mut world, "pose", Qos::telemetry());
    for rate in [1.0, 2.0] {
        world.read_with(desk, "/old/pose", SubscribeOptions::new().max_rate(rate));
    }
    raw.listen(&mut world);
    let heard = raw.controls.iter().map(|(flow, it)| Control::json(&it.encode(*flow)).to_vec());
    assert_eq!(Vec::from_iter(heard), [br#"{"subscribed":true}"#]);
}
