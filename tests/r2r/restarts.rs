//! A unit that restarts and counts its requests from the start again.

use flowhub::r2r::drops::DropReason;
use flowhub::r2r::unit::Unit;
use flowhub::r2r::wire::Writer;
use flowhub::r2r::{Command, Id, Permission, Reason, Refusal, Request};
use flowhub_test_support::r2r::raw::{Raw, code, failure};
use flowhub_test_support::r2r::world::*;

fn reboot(world: &mut World, id: Id) {
    let now = world.now;
    let robot = world.robot(id);
    robot.unit = Unit::new(now, robot.config.clone()).unwrap();
    world.run_until(|world| world.robots.iter().all(|robot| robot.unit.is_logged_in()));
}

#[test]
fn the_same_requests_run_once_in_each_run() {
    let mut world = World::new(1);
    let (a, b) = (world.join(|_, config| config.first_counter = 1), world.join(|_, _| {}));
    world.faults = Faults { loss: 0.1, duplication: 0.2, ..Faults::default() };
    for run in 1..=3 {
        for request in [
            Request::alarm(world.node, fields(DATA, "hot")),
            Request::transfer(world.node, fields(DATA, "21.5")),
            Request::transfer(b, fields(DATA, [7; 3000])),
            Request::alarm(b, fields(DATA, "stand clear")),
        ] {
            world.request(a, request).unwrap();
        }
        // More than a receiver remembers, so that it would refuse the first as forgotten.
        for _ in 0..140 {
            world.request(a, Request::delete(b, &[OTHER])).unwrap();
        }
        let recorded = world.registry.alarms().list(None, 100).unwrap().len();
        assert_eq!([recorded, world.flow(a, "alarm").len()], [2 * run; 2]);
        assert_eq!((world.flow(a, "data").len(), world.robot(b).transfers.len()), (run, 2 * run));
        reboot(&mut world, a);
    }
}

#[test]
fn an_alarm_of_a_new_run_is_recorded_after_the_node_has_restarted_too() {
    let mut world = World::new(1);
    let unit = world.join(|_, config| config.first_counter = 1);
    for run in 1..=2 {
        world.request(unit, Request::alarm(world.node, fields(DATA, "hot"))).unwrap();
        assert_eq!(world.registry.alarms().list(None, 100).unwrap().len(), run);
        world.restart_node();
        reboot(&mut world, unit);
    }
}

#[test]
fn a_late_answer_to_the_earlier_run_is_not_taken_for_the_new_ones() {
    let mut world = World::new(1);
    let (a, b) = (world.join(|_, config| config.first_counter = 1), world.join(|_, _| {}));
    let request = Request::transfer(b, fields(DATA, "raise"));
    world.robot(b).work_time = millis(100);
    world.robot(a).unit.request(request.clone()).unwrap();
    world.run_for(millis(10));
    reboot(&mut world, a);
    world.robot(b).work_time = millis(500);
    let ticket = world.robot(a).unit.request(request).unwrap();
    world.run_for(millis(150));
    world.robot(b).verdict = Err(Refusal::new(Reason::Unable, "jammed"));
    assert_eq!(reason(world.outcome(a, ticket)), Reason::Unable);
    assert_eq!(world.drops(DropReason::UnaskedReply), 1);
}

#[test]
fn another_request_with_a_remembered_counter_is_refused() {
    let (mut world, unit, _) = World::pair();
    let mut raw = Raw::join(&mut world, Permission::Write, true);
    for receiver in [unit, world.node] {
        let header = raw.header(receiver, Command::Transfer, Permission::Write);
        let [first, second] = [b"up", b"no"].map(|v| Writer::new(&header).field(DATA, v).finish());
        assert_eq!(code(&raw.send(&mut world, &first)), 0);
        assert_eq!(failure(&raw.send(&mut world, &second)), Reason::Malformed);
        assert_eq!(code(&raw.send(&mut world, &first)), 0);
    }
    assert_eq!(world.drops(DropReason::CounterReused), 1);
    assert_eq!(world.robot(unit).unit.drops().get(DropReason::CounterReused), 1);
}
