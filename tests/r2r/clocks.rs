//! Time sync over slow and lossy paths.

use flowhub::r2r::node::Config;
use flowhub::r2r::{Id, Reason, Refusal};
use flowhub_test_support::r2r::world::*;
use serde_json::json;

#[track_caller]
fn is_in_step(world: &mut World, unit: Id, epoch_micros: i64) {
    let now = world.now;
    let error = world.robot(unit).unit.unix_micros(now).unwrap() - epoch_micros - now.micros();
    assert!(error.abs() < 1000, "the clock is {error} µs ahead");
}

#[test]
fn the_time_allows_for_the_delay_at_login_and_as_the_path_changes() {
    for over_tcp in [false, true] {
        let config = Config { time_sync_every: seconds(40), ..Config::default() };
        let mut world = World::with_config(1, config);
        world.faults.delay = millis(150);
        let unit = world.join(|_, config| config.over_tcp = over_tcp);
        is_in_step(&mut world, unit, EPOCH_MICROS);
        world.faults.delay = millis(400);
        world.control.set_wall_clock(world.now, world.now.micros());
        world.run_for(seconds(45));
        is_in_step(&mut world, unit, 0);
    }
}

#[test]
fn a_time_that_is_resent_is_that_of_the_resend() {
    let config = Config { time_sync_every: seconds(5), ..Config::default() };
    let mut world = World::with_config(1, config);
    let unit = world.join(|_, _| {});
    world.control.set_wall_clock(world.now, world.now.micros());
    world.run_for(millis(4900));
    world.robot(unit).cut_off = true;
    world.run_for(seconds(2));
    world.robot(unit).cut_off = false;
    world.run_for(seconds(2));
    is_in_step(&mut world, unit, 0);
}

#[test]
fn the_time_stands_or_falls_with_the_rest_of_a_configuration() {
    let (mut world, a, _) = World::pair();
    world.control.set_wall_clock(world.now, world.now.micros());
    let order = json!({ "unit": a, "time": true, "fields": [{ "tag": "0x0002", "value": "x" }] });
    world.robot(a).work_time = seconds(1);
    for (verdict, epoch) in [(Err(Refusal::from(Reason::Unable)), EPOCH_MICROS), (Ok(()), 0)] {
        world.robot(a).verdict = verdict.clone();
        assert_eq!(world.operate("/r2r/configure", order.clone()).is_ok(), verdict.is_ok());
        is_in_step(&mut world, a, epoch);
    }
}
