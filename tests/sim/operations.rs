//! Operations. The applications check all the time that none runs twice, late, or for another.

use flowhub::time::Time;
use flowhub::{RefusalCode, Role};

use crate::ms;
use crate::world::World;

struct Served {
    world: World,
    robot: usize,
    console: usize,
    server: usize,
}

impl Served {
    fn new(seed: u64) -> Served {
        let (mut world, robot, console) = World::with_robot_and_console(seed);
        let server = world.serve(robot, "stop");
        world.run(ms(50));
        Served { world, robot, console, server }
    }

    fn call(&mut self, timeout_ms: u64) -> usize {
        self.world.call(self.console, "/amr/stop", ms(timeout_ms))
    }

    /// How the call failed, if it did, and how often it ran.
    fn outcome(&mut self, call: usize, limit_ms: u64) -> (Option<RefusalCode>, u32) {
        self.world.run_until(ms(limit_ms), "an outcome", |world| {
            world.apps.calls[call].outcome.is_some()
        });
        let call = &self.world.apps.calls[call];
        (
            call.outcome.as_ref().unwrap().1.as_ref().err().map(|error| error.code().unwrap()),
            call.runs,
        )
    }
}

#[test]
fn f15_a_lost_reply_is_repaired_and_the_handler_runs_once() {
    let mut served = Served::new(1);
    served.world.nodes[served.robot].up.faults.dark_until = served.world.now + ms(600);
    served.world.nodes[served.console].down.faults.dark_until = served.world.now + ms(1200);
    let call = served.call(5000);
    assert_eq!(served.outcome(call, 2000), (None, 1));
}

#[test]
fn f15_every_call_on_a_bad_link_has_one_outcome() {
    let mut served = Served::new(2);
    for node in [served.robot, served.console] {
        served.world.set_faults(node, |faults| {
            (faults.loss, faults.duplication, faults.jitter) = (0.3, 0.3, ms(20))
        });
    }
    let mut outcomes = Vec::new();
    for _ in 0..200 {
        let call = served.call(200);
        outcomes.push(served.outcome(call, 220));
    }
    outcomes.sort_by_key(|&(code, runs)| (code.is_some(), runs));
    outcomes.dedup();
    assert_eq!(
        outcomes,
        [(None, 1), (Some(RefusalCode::Timeout), 0), (Some(RefusalCode::Timeout), 1)]
    );
}

#[test]
fn f15_a_name_that_no_one_serves_fails_at_once() {
    let mut served = Served::new(3);
    let call = served.world.call(served.console, "/amr/fly", ms(60_000));
    assert_eq!(served.outcome(call, 20), (Some(RefusalCode::NoSuchOperation), 0));
}

#[test]
fn f15_a_hub_that_dies_before_it_has_named_the_server_is_reported() {
    let mut served = Served::new(4);
    served.world.apps.servers[served.server].is_mute = true;
    let call = served.call(60_000);
    served.world.run(ms(50));
    served.world.start_hub(0);
    assert_eq!(served.outcome(call, 10_100), (Some(RefusalCode::TargetGone), 1));
}

#[test]
fn an_expired_request_never_runs_wherever_it_waited() {
    let waits: [fn(&mut Served, Time); 3] = [
        |served, until| served.world.nodes[served.console].up.faults.held_until = until,
        |served, until| served.world.nodes[served.robot].down.faults.held_until = until,
        |served, until| served.world.apps.servers[served.server].asleep_until = until,
    ];
    for wait in waits {
        let mut served = Served::new(6);
        let until = served.world.now + ms(301);
        wait(&mut served, until);
        let call = served.call(300);
        served.world.run(ms(1000));
        assert_eq!(served.outcome(call, 1), (Some(RefusalCode::Timeout), 0));
    }
}

#[test]
fn roles_apply_to_calls() {
    let mut served = Served::new(7);
    for (name, role) in [("wall", Role::Observer), ("other", Role::Robot)] {
        let node = served.world.join(name, role);
        let call = served.world.call(node, "/amr/stop", ms(1000));
        assert_eq!(served.outcome(call, 100), (Some(RefusalCode::Forbidden), 0));
    }
}

#[test]
fn a_service_is_back_after_a_hub_restart() {
    let mut served = Served::new(8);
    served.world.start_hub(0);
    served.world.run(ms(3000));
    let call = served.call(1000);
    assert_eq!(served.outcome(call, 100), (None, 1));
}
