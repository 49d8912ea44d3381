//! What a subscriber gets, and is told, when its hub has less of a flow than the publisher's has.

use flowhub::hub::Settings;
use flowhub::{DropReason, Qos, Received, RefusalCode, Role};

use crate::ms;
use crate::world::World;

#[test]
fn a_subscriber_that_moves_to_a_lagging_hub_is_not_taken_back_in_time() {
    let kinds = [Qos::reliable(), Qos::reliable().latched()];
    let ends = [World::kill_hub, World::drain_hub];
    for (qos, end_hub) in kinds.into_iter().flat_map(|qos| ends.map(|end| (qos, end))) {
        let mut world = World::federation(1);
        let (robot, resident) = (world.robot_on(0, "amr"), world.desk_on(2, "resident"));
        let mover = world.join_on(&[1, 2], "mover", Role::Operator);
        let readers = [resident, mover].map(|desk| world.read(desk, "/amr/state"));
        // Slower than the doubt about a latched value's origin.
        let writer = world.write(robot, "/amr/state", qos, (0.6, 64));
        readers.iter().for_each(|&reader| _ = world.expect_fresh(reader, writer, ms(3000)));
        world.backbone[0][2].faults.dark_until = world.now + ms(8000);
        world.run(ms(4000));
        end_hub(&mut world, 1);

        readers.iter().for_each(|&reader| _ = world.expect_fresh(reader, writer, ms(10_000)));
        world.run(ms(2000));
        assert!(world.core(mover).ledger().drops.get(DropReason::Spare) > 0);
        let numbers = |world: &mut World, reader| {
            let mut numbers: Vec<_> =
                world.reader(reader).messages.iter().map(|it| it.1.number).collect();
            numbers.dedup();
            numbers
        };
        assert_eq!(numbers(&mut world, readers[1]), numbers(&mut world, readers[0]));
    }
}

#[test]
fn a_lagging_hub_does_not_bring_back_the_value_of_a_publisher_that_was_replaced() {
    let mut world = World::federation(1);
    let [first, second] = ["first", "second"].map(|name| world.desk_on(0, name));
    let resident = world.desk_on(2, "resident");
    let mover = world.join_on(&[1, 2], "mover", Role::Operator);
    let readers = [resident, mover].map(|desk| world.read(desk, "/fleet/plan"));
    let plan = Qos::reliable().latched();
    let old = world.write(first, "/fleet/plan", plan, (10.0, 64));
    readers.iter().for_each(|&reader| _ = world.expect_fresh(reader, old, ms(1000)));
    world.backbone[0][2].faults.dark_until = world.now + ms(8000);
    world.close_writer(old);
    world.run(ms(1000));
    let new = world.write(second, "/fleet/plan", plan, (0.6, 64));
    world.expect_fresh(readers[1], new, ms(3000));
    world.kill_hub(1);

    world.run(ms(8000));
    world.expect_fresh(readers[1], new, ms(3000));
    assert_eq!(world.speakers(readers[1]), [old, new]);
}

#[test]
fn a_flow_in_line_for_a_hub_still_comes_when_that_hub_subscribes_afresh() {
    let mut world = World::federation(1);
    let planner = world.desk_on(0, "planner");
    let mover = world.join_on(&[1, 2], "mover", Role::Operator);
    let reader = world.read(mover, "/fleet/**");
    let old = world.write(planner, "/fleet/plan", Qos::reliable(), (10.0, 64));
    world.expect_fresh(reader, old, ms(1000));
    world.backbone[2][0].faults.dark_until = world.now + ms(7000);
    world.kill_hub(1);
    world.run(ms(4000));
    world.close_writer(old);
    let new = world.write(planner, "/fleet/plan", Qos::reliable(), (10.0, 64));
    world.close_reader(reader);
    world.run(ms(1500));
    let reader = world.read(mover, "/fleet/**");
    world.expect_fresh(reader, new, ms(5000));
}

/// Hub 0's claim is `held` on its way to hub 1, where the same identity claims the name `after` it.
/// Hub 2's answer to that is `delayed`. All are in ms. Gives whether each flow was taken over.
fn claim_twice(held: u64, after: u64, delayed: u64) -> [bool; 2] {
    let mut world = World::federation(1);
    let credential = world.enroll("planner", Role::Operator);
    let [earlier, later] = [0, 1].map(|hub| world.start_on(&[hub], credential.clone()));
    world.run(ms(1000));
    world.backbone[0][1].faults.dark_until = world.now + ms(held);
    let old = world.write(earlier, "/fleet/plan", Qos::reliable(), (10.0, 64));
    world.run(ms(after));
    world.backbone[2][1].faults.dark_until = world.now + ms(delayed);
    let new = world.write(later, "/fleet/plan", Qos::reliable(), (10.0, 64));
    world.run(ms(6000));
    [old, new].map(|writer| world.was_taken_over(writer))
}

#[test]
fn a_claim_that_the_backbone_held_up_does_not_end_a_later_flow() {
    assert_eq!(claim_twice(6000, 3000, 0), [true, false]);
}

#[test]
fn a_claim_that_was_held_up_does_not_end_a_flow_whose_own_claim_was_still_open() {
    assert_eq!(claim_twice(3000, 2800, 900), [true, false]);
}

/// A commander on hub 0 that only hub 2 takes for replaced: a rival came and went on hub 1 while
/// that could not hear hub 0.
fn doubted_commander(world: &mut World) -> usize {
    let [first, second] = [0, 1].map(|hub| world.desk_on(hub, &format!("desk-{hub}")));
    let doubted = world.drive(first, Qos::command());
    world.run(ms(500));
    for (from, to) in [(0, 1), (1, 0)] {
        world.backbone[from][to].faults.dark_until = world.now + ms(60_000);
    }
    world.run(ms(12_000));
    let (near, rival) = (world.read(second, "/amr/cmd_vel"), world.drive(second, Qos::command()));
    world.expect_fresh(near, rival, ms(1000));
    world.close_writer(rival);
    world.run(ms(500));
    doubted
}

/// Hub 2 waits for word of how the two commanders were settled, which never comes.
fn assert_is_doubted(world: &mut World, commander: usize, reader: usize) {
    world.run(ms(2500));
    assert!(world.speakers(reader).is_empty() && world.writer(commander).error.is_none());
}

#[test]
fn a_doubted_commander_is_told_that_the_robot_does_not_obey_it() {
    let mut world = World::federation(1);
    let (commander, robot) = (doubted_commander(&mut world), world.robot_on(2, "amr"));
    let reader = world.read_commands(robot, "cmd_vel");
    assert_is_doubted(&mut world, commander, reader);
    world.run(ms(2000));
    assert!(world.was_taken_over(commander) && world.speakers(reader).is_empty());
}

#[test]
fn a_doubted_commander_is_heard_by_those_who_only_watch() {
    let mut world = World::federation(1);
    let (commander, watcher) = (doubted_commander(&mut world), world.desk_on(2, "watcher"));
    let reader = world.read(watcher, "/amr/cmd_vel");
    assert_is_doubted(&mut world, commander, reader);
    world.expect_fresh(reader, commander, ms(2000));
}

fn refusals(world: &mut World, reader: usize) -> Vec<RefusalCode> {
    let code = |(_, other): &(_, Received)| match other {
        Received::Refused(refusal) => Some(refusal.code),
        _ => None,
    };
    world.reader(reader).others.iter().filter_map(code).collect()
}

#[test]
fn a_flow_that_the_subscribers_hub_has_no_room_for_is_reported_once_and_comes_when_there_is() {
    let mut settings = Settings::new(2);
    settings.limits.flows = 2;
    let mut world = World::federation_with(1, settings);
    let (far, near) = (world.desk_on(0, "far"), world.desk_on(1, "near"));
    let own = ["a", "b"].map(|name| world.write(near, name, Qos::reliable(), (1.0, 32)));
    world.run(ms(500));
    let reader = world.read(near, "/far/**");
    let writer = world.write(far, "/far/log", Qos::reliable(), (10.0, 32));
    world.run(ms(2000));
    let later = world.read(near, "/far/**");
    world.run(ms(1000));
    for reader in [reader, later] {
        assert_eq!(refusals(&mut world, reader), [RefusalCode::LimitReached]);
    }
    world.close_writer(own[0]);
    world.expect_fresh(reader, writer, ms(1000));
}

#[test]
fn a_flow_crosses_though_the_publishers_hub_has_no_delivery_left() {
    let mut settings = Settings::new(2);
    settings.limits.deliveries = 1;
    let mut world = World::federation_with(1, settings);
    let (far, near) = (world.desk_on(0, "far"), world.desk_on(1, "near"));
    let local = world.read(far, "/far/log");
    let writer = world.write(far, "/far/log", Qos::reliable(), (10.0, 32));
    world.expect_fresh(local, writer, ms(1000));
    let reader = world.read(near, "/far/**");
    world.expect_fresh(reader, writer, ms(1000));
}
