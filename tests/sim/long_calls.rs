//! Calls that outlive connections, their progress and cancelling, and Operations with several
//! servers. The applications check all the time that no call runs twice.

use std::time::Duration;

use flowhub::client::core::{Core, Ticket};
use flowhub::wire::body::RawBody;
use flowhub::{CallerState, Codec, Received, RefusalCode, Role, ServeMode};
use serde_json::{Value, json};

use crate::backbone::HUBS;
use crate::chaos::try_seeds;
use crate::ms;
use crate::world::{World, hub_address};

const LONG: Duration = Duration::from_secs(900);
const HOLE: Duration = Duration::from_secs(15);

/// A robot whose handler answers only when the test says so, and a desk that calls it.
struct Mission {
    world: World,
    robot: usize,
    desk: usize,
    server: usize,
}

impl Mission {
    /// On one hub, and on two of a federation.
    fn each(seed: u64) -> [Mission; 2] {
        [Mission::on(World::new(seed), 0), Mission::on(World::federation(seed), 1)]
    }

    fn on(mut world: World, desk_hub: usize) -> Mission {
        let (robot, desk) = (world.robot_on(0, "amr"), world.desk_on(desk_hub, "desk"));
        let server = world.serve(robot, "goto");
        world.apps.servers[server].is_mute = true;
        world.run(ms(100));
        Mission { world, robot, desk, server }
    }

    fn call(&mut self) -> usize {
        self.world.call(self.desk, "/amr/goto", LONG)
    }

    fn start(&mut self) -> (usize, Ticket) {
        let call = self.call();
        (call, self.await_start())
    }

    fn await_start(&mut self) -> Ticket {
        let server = self.server;
        self.world.run_until(ms(30_000), "a start", |it| !it.apps.servers[server].open.is_empty());
        self.world.apps.servers[server].open.remove(0).ticket
    }

    fn finish(&mut self, call: usize, ticket: Ticket, padding: usize) {
        let result = RawBody::new(Codec::Json, call.to_string() + &" ".repeat(padding));
        self.world.act(self.robot, |core, now| core.respond(now, ticket, Ok(result))).unwrap();
    }

    fn caller(&mut self, ticket: &Ticket) -> CallerState {
        self.world.act(self.robot, |core, now| core.caller_state(now, ticket))
    }

    fn report(&mut self, ticket: &Ticket, value: u64) {
        let report = |core: &mut Core, now| core.report_progress(now, ticket, json!(value));
        self.world.act(self.robot, report).unwrap();
    }

    fn cancel(&mut self, call: usize) {
        let handle = self.world.apps.calls[call].handle;
        self.world.act(self.desk, |core, now| core.abandon_call(now, handle));
    }

    fn open_calls(&self) -> usize {
        self.world.hubs.iter().flatten().map(|hub| hub.directory.sizes().calls).sum()
    }
}

fn move_to(world: &mut World, node: usize, hub: usize) {
    world.black_out(node, HOLE);
    world.run(ms(11_000));
    world.act(node, |core, _| core.set_hubs(vec![hub_address(hub)]));
}

#[test]
fn a_result_arrives_through_a_blackout_of_either_end_or_both() {
    for (robot_is_dark, desk_is_dark) in [(true, false), (false, true), (true, true)] {
        for (finishes_after, padding) in [(0, 0), (0, 100_000), (12, 0), (12, 100_000), (20, 0)] {
            for mut it in Mission::each(1) {
                let (call, ticket) = it.start();
                let ends = [(it.robot, robot_is_dark), (it.desk, desk_is_dark)];
                ends.iter().filter(|end| end.1).for_each(|end| it.world.black_out(end.0, HOLE));
                it.world.run(Duration::from_secs(finishes_after));
                it.finish(call, ticket, padding);
                it.world.run(ms(5000));
                assert_eq!(it.world.outcome(call), (None, 1));
            }
        }
    }
}

#[test]
fn a_call_that_is_made_in_a_blackout_runs_once_it_is_over() {
    for is_robot_dark in [true, false] {
        for made_after in [0, 5, 12] {
            for mut it in Mission::each(2) {
                it.world.black_out(if is_robot_dark { it.robot } else { it.desk }, HOLE);
                it.world.run(Duration::from_secs(made_after));
                let (call, ticket) = it.start();
                it.finish(call, ticket, 0);
                assert_eq!(it.world.outcome(call), (None, 1));
            }
        }
    }
}

#[test]
fn a_call_follows_either_end_to_another_hub() {
    for moves_robot in [true, false] {
        for has_started in [true, false] {
            let mut it = Mission::on(World::federation(3), 1);
            let call = it.call();
            if has_started {
                it.world.run(ms(50));
            }
            move_to(&mut it.world, if moves_robot { it.robot } else { it.desk }, 2);
            let ticket = it.await_start();
            it.finish(call, ticket, 0);
            assert_eq!(it.world.outcome(call), (None, 1));
            it.world.run(ms(1000));
            assert_eq!(it.open_calls(), 0);
        }
    }
}

#[test]
fn a_running_call_outlives_a_restart_of_any_hub() {
    for (which, hub) in [(0, 0), (1, 0), (1, 1)] {
        let mut it = Mission::each(4).into_iter().nth(which).unwrap();
        let (call, ticket) = it.start();
        it.world.run(ms(200));
        it.world.start_hub(hub);
        it.finish(call, ticket, 0);
        assert_eq!(it.world.outcome(call), (None, 1));
    }
}

#[test]
fn the_hub_keeps_the_result_of_a_server_that_has_since_exited() {
    for padding in [0, 100_000] {
        for mut it in Mission::each(5) {
            let (call, ticket) = it.start();
            it.world.black_out(it.desk, HOLE);
            it.world.run(ms(3000));
            it.finish(call, ticket, padding);
            it.world.run(ms(1000));
            it.world.act(it.robot, |core, now| core.close(now));
            assert_eq!(it.world.outcome(call), (None, 1));
        }
    }
}

#[test]
fn a_rebooted_server_gets_only_the_calls_that_cannot_have_run() {
    for down_for in [3, 15] {
        for mut it in Mission::each(6) {
            let (started, _) = it.start();
            it.world.kill(it.robot);
            it.world.run(Duration::from_secs(down_for));
            let held = it.call();
            it.world.run(ms(100));
            it.world.boot(it.robot);
            it.world.serve(it.robot, "goto");
            assert_eq!(it.world.outcome(held), (None, 1));
            assert_eq!(it.world.outcome(started), (Some(RefusalCode::TargetGone), 1));
        }
    }
}

#[test]
fn nothing_waits_for_longer_than_a_session_lasts() {
    for mut it in Mission::each(7) {
        let (started, _) = it.start();
        it.world.kill(it.robot);
        it.world.run(ms(5000));
        let held = it.call();
        it.world.run(ms(300_000));
        assert!(it.open_calls() >= 2);
        assert_eq!(it.world.outcome(started), (Some(RefusalCode::TargetGone), 1));
        assert_eq!(it.world.outcome(held), (Some(RefusalCode::NoSuchOperation), 0));
        assert_eq!(it.open_calls(), 0);
    }
    for mut it in Mission::each(8) {
        let (_, ticket) = it.start();
        it.world.kill(it.desk);
        it.world.run(ms(305_000));
        assert_eq!(it.caller(&ticket), CallerState::Away);
        it.world.run(ms(10_000));
        assert_eq!((it.caller(&ticket), it.open_calls()), (CallerState::Gone, 0));
    }
}

#[test]
fn a_handler_learns_that_its_caller_has_cancelled_or_closed() {
    for expected in [CallerState::Cancelled, CallerState::Gone] {
        for dark_for in [0, 3, 12] {
            for mut it in Mission::each(9) {
                let (call, ticket) = it.start();
                if dark_for > 0 {
                    it.world.black_out(it.robot, HOLE);
                    it.world.run(Duration::from_secs(dark_for));
                }
                match expected {
                    CallerState::Cancelled => it.cancel(call),
                    _ => it.world.act(it.desk, |core, now| core.close(now)),
                }
                it.world.run(if dark_for > 0 { HOLE } else { ms(50) });
                assert_eq!((it.caller(&ticket), it.open_calls()), (expected, 0));
            }
        }
    }
}

#[test]
fn a_call_that_is_cancelled_in_a_blackout_ends_or_never_starts() {
    for dark_for in [0, 12] {
        for mut it in Mission::each(10) {
            let (running, ticket) = it.start();
            it.world.black_out(it.desk, HOLE);
            let unsent = it.call();
            it.world.run(Duration::from_secs(dark_for));
            [running, unsent].into_iter().for_each(|call| it.cancel(call));
            it.world.run(ms(20_000));
            assert_eq!(it.caller(&ticket), CallerState::Cancelled);
            assert_eq!((it.world.apps.calls[unsent].runs, it.open_calls()), (0, 0));
        }
    }
}

#[test]
fn progress_comes_in_order_and_its_newest_report_is_never_lost() {
    for mut it in Mission::each(11) {
        let (call, ticket) = it.start();
        (1..=10_000).for_each(|value| it.report(&ticket, value));
        it.world.run(ms(200));
        let mut expected = Vec::from_iter((1..=65).chain([10_000]).map(Value::from));
        assert_eq!(it.world.apps.calls[call].progress, expected);

        it.world.black_out(it.desk, HOLE);
        it.world.run(ms(12_000));
        assert_eq!(it.caller(&ticket), CallerState::Away);
        it.report(&ticket, 20_000);
        it.world.run(ms(6000));
        assert_eq!(it.caller(&ticket), CallerState::Waiting);
        [30_000, 30_001, 30_002].into_iter().for_each(|value| it.report(&ticket, value));
        it.finish(call, ticket, 0);
        assert_eq!(it.world.outcome(call), (None, 1));
        expected.extend([20_000, 30_000, 30_002].map(Value::from));
        assert_eq!(it.world.apps.calls[call].progress, expected);
    }
}

/// Three dispatchers and a desk, on one hub and then spread over three.
fn pools(seed: u64, modes: [ServeMode; 3]) -> [(World, Vec<usize>, usize); 2] {
    [World::new(seed), World::federation(seed)].map(|mut world| {
        let hubs = world.hubs.len();
        let nodes = Vec::from_iter((0..3).map(|it| world.desk_on(it % hubs, &format!("d{it}"))));
        for (&node, mode) in nodes.iter().zip(modes) {
            world.serve_as(node, "/fleet/assign", mode);
            world.run(ms(100));
        }
        let desk = world.desk_on(hubs - 1, "desk");
        (world, nodes, desk)
    })
}

/// How many of `count` calls each server ran.
fn shares(world: &mut World, desk: usize, count: usize) -> [usize; 3] {
    let mut shares = [0; 3];
    for _ in 0..count {
        let call = world.call(desk, "/fleet/assign", ms(200));
        assert_eq!(world.outcome(call), (None, 1));
        shares[world.apps.calls[call].server.unwrap()] += 1;
    }
    shares
}

#[test]
fn shared_servers_take_turns_and_a_busy_or_dead_one_is_passed_over() {
    for (mut world, nodes, desk) in pools(12, [ServeMode::Shared; 3]) {
        assert_eq!(shares(&mut world, desk, 30), [10; 3]);
        world.apps.servers[0].is_mute = true;
        for _ in 0..30 {
            world.call(desk, "/fleet/assign", LONG);
            world.run(ms(50));
        }
        assert_eq!(world.apps.servers[0].open.len(), 1);
        world.kill(nodes[1]);
        world.run(ms(2000));
        assert_eq!(shares(&mut world, desk, 10), [0, 0, 10]);
    }
}

#[test]
fn a_shared_server_that_stops_hands_its_waiting_calls_to_the_others() {
    for (mut world, nodes, desk) in pools(13, [ServeMode::Shared; 3]) {
        world.apps.servers[0].asleep_until = world.now + LONG;
        let calls = [0; 9].map(|_| world.call(desk, "/fleet/assign", LONG));
        world.run(ms(500));
        assert!(calls.iter().any(|&call| world.apps.calls[call].runs == 0));
        let handle = world.apps.servers[0].handle;
        world.act(nodes[0], |core, now| core.stop_serving(now, handle));
        calls.into_iter().for_each(|call| assert_eq!(world.outcome(call), (None, 1)));
    }
}

#[test]
fn a_standby_takes_over_within_two_seconds_and_only_a_main_server_takes_back() {
    use ServeMode::*;
    for (first, afterwards) in [(Sole, [5, 0, 0]), (Standby, [0, 5, 0])] {
        for hole in [ms(4000), HOLE] {
            for (mut world, nodes, desk) in pools(14, [first, Standby, Standby]) {
                assert_eq!(shares(&mut world, desk, 5), [5, 0, 0]);
                world.black_out(nodes[0], hole);
                world.run(ms(2000));
                assert_eq!(shares(&mut world, desk, 5), [0, 5, 0]);
                world.run(HOLE + ms(1000));
                assert_eq!(shares(&mut world, desk, 5), afterwards);
            }
        }
    }
}

#[test]
fn a_standby_takes_over_from_a_server_whose_hub_has_died() {
    let [_, (mut world, _, desk)] = pools(15, [ServeMode::Standby; 3]);
    world.kill_hub(0);
    world.run(ms(1000));
    assert_eq!(shares(&mut world, desk, 5), [0, 5, 0]);
}

#[test]
fn a_server_shares_only_with_those_that_have_agreed_to() {
    use ServeMode::*;
    for modes in [[Sole, Shared, Standby], [Shared, Sole, Standby]] {
        for (mut world, nodes, desk) in pools(16, modes) {
            let refusal = world.core(nodes[1]).is_serving(world.apps.servers[1].handle);
            assert_eq!(refusal.unwrap_err().code(), Some(RefusalCode::NameHeld));
            assert_eq!(shares(&mut world, desk, 5), [5, 0, 0]);
        }
    }
}

#[test]
fn presence_shows_a_degraded_link_within_two_seconds_and_its_recovery() {
    for mut it in Mission::each(17) {
        let reader = it.world.read(it.desk, "/presence/amr");
        let read = |world: &mut World| {
            let payload = |(_, other): &(_, Received)| match other {
                Received::Message(it) => serde_json::from_slice::<Value>(&it.payload).ok(),
                _ => None,
            };
            Vec::from_iter(world.reader(reader).others.iter().filter_map(payload))
        };
        let online = json!({"name": "amr", "online": true});
        let degraded = json!({"name": "amr", "online": true, "degraded": true});
        it.world.black_out(it.robot, ms(4000));
        it.world.run(ms(2000));
        assert_eq!(read(&mut it.world), [online.clone(), degraded.clone()]);
        it.world.run(ms(3000));
        assert_eq!(read(&mut it.world), [online.clone(), degraded, online]);
    }
}

/// Through blackouts, moves between hubs, cuts of the backbone and restarts.
#[test]
fn no_call_hangs_or_runs_twice_whatever_befalls_the_links() {
    try_seeds(0..4, |seed| {
        let (mut world, restarts) = (World::federation(seed), seed % 2 == 1);
        let mut join = |name: &str| {
            let first = world.random.usize(..HUBS);
            world.join_on(&[first, (first + 1) % HUBS], name, Role::Operator)
        };
        let nodes = ["a", "b", "c", "d"].map(&mut join);
        for node in [nodes[0], nodes[1]] {
            let server = world.serve_as(node, "/fleet/assign", ServeMode::Shared);
            world.apps.servers[server].is_mute = true;
        }
        world.run(ms(200));
        let answer = |world: &mut World, share: f64| {
            for (server, &node) in nodes[..2].iter().enumerate() {
                for request in std::mem::take(&mut world.apps.servers[server].open) {
                    match world.random.f64() < share {
                        true => world.act(node, |core, now| {
                            core.respond(now, request.ticket, Ok(request.params)).unwrap()
                        }),
                        false => world.apps.servers[server].open.push(request),
                    }
                }
            }
        };
        for _ in 0..300 {
            let (node, hub) = (nodes[world.random.usize(..4)], world.random.usize(..HUBS));
            let (length, pause) = (ms(world.random.u64(..15_000)), ms(world.random.u64(..400)));
            match world.random.u8(..50) {
                0..3 => world.black_out(node, length),
                3 => world.cut_off(hub, length / 2),
                4 if restarts => world.start_hub(hub),
                _ => _ = world.call(nodes[2 + hub % 2], "/fleet/assign", LONG),
            }
            world.run(pause);
            answer(&mut world, 0.3);
        }
        for _ in 0..30 {
            world.run(ms(1000));
            answer(&mut world, 1.0);
        }
        let outcomes =
            world.apps.calls.iter().map(|call| (&call.outcome.as_ref().unwrap().1, call.runs));
        let failures =
            Vec::from_iter(outcomes.filter_map(|(it, runs)| Some((it.as_ref().err()?, runs))));
        for (error, runs) in &failures {
            match error.code() {
                Some(RefusalCode::NoSuchOperation) if restarts && *runs == 0 => {}
                // Its caller has moved, and the hub that knew of it has restarted or is cut off.
                Some(RefusalCode::TargetGone) if error.to_string().starts_with("no hub knows") => {}
                _ => panic!("{error} after {runs} runs"),
            }
        }
        // One restart can take all the calls that were sent into a blackout.
        assert!(failures.len() * 4 < world.apps.calls.len(), "{failures:?}");
    });
}
