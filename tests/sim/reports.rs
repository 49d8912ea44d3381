//! Drops are reported wherever they happen, and so is a path that is too slow for its commands.

use std::time::Duration;

use flowhub::hub::Settings;
use flowhub::{
    DropReason, Error, Event, GapReason, Minimum, PublishOptions, Qos, Received, RefusalCode, Role,
    SubscribeOptions, WarningCode,
};

use crate::ms;
use crate::policy::rules;
use crate::world::World;

/// A robot and a console: on one hub, or on two that are joined.
fn robot_and_console(is_joined: bool) -> (World, usize, usize) {
    if !is_joined {
        return World::with_robot_and_console(1);
    }
    let mut world = World::federation(1);
    let (robot, console) = (world.enroll("amr", Role::Robot), world.enroll("desk", Role::Operator));
    let (robot, console) = (world.start_on(&[0], robot), world.start_on(&[1], console));
    (world, robot, console)
}

fn ttls_needed(world: &World, node: usize) -> Vec<Duration> {
    let needed = |event| match event {
        Event::Warning { flow, warning } => {
            assert_eq!((&*flow, warning.code), ("/amr/cmd_vel", WarningCode::PathTooSlow));
            warning.ttl_needed
        }
        _ => None,
    };
    world.events(node).into_iter().filter_map(needed).collect()
}

#[test]
fn a_recorder_hears_of_each_frame_that_a_slow_uplink_costs() {
    for is_joined in [false, true] {
        let (mut world, robot, console) = robot_and_console(is_joined);
        let mut options = SubscribeOptions::new();
        options.want.report_drops = true;
        let recorder = world.read_with(console, "/amr/**", options);
        let viewer = world.read(console, "/amr/camera");
        let uplink = &mut world.nodes[robot].up.faults;
        (uplink.bytes_per_second, uplink.queue) = (Some(625_000.0), ms(200));
        world.run(ms(500));
        let camera = world.write(robot, "/amr/camera", Qos::telemetry(), (25.0, 40_000));
        world.run(ms(5000));
        assert!(!world.reader(recorder).gaps().is_empty(), "it hears while the flow is open");
        world.close_writer(camera);
        world.run(ms(4000));

        let gaps = world.reader(recorder).gaps();
        assert!(gaps.iter().all(|gap| gap.reason == GapReason::Dropped && gap.flow.reports_drops));
        let missed: u64 = gaps.iter().flat_map(|gap| gap.count).sum();
        let taken = world.reader(recorder).messages.len() as u64;
        // The console's two subscriptions lose alike whatever expires on the last hop.
        let lost_at_console = world.core(console).ledger().drops.messages() / 2;
        assert_eq!(taken + missed + lost_at_console, world.writer(camera).published);
        assert_eq!(world.reader(viewer).gaps(), [], "only a subscriber that asks is told");
        let at_robot = world.core(robot).ledger().drops.messages();
        assert!(at_robot > 25);
        assert!(world.hub().client_drops().messages() >= at_robot);
    }
}

#[test]
fn frames_of_which_none_ever_arrives_whole_are_counted_while_the_flow_is_open() {
    let (mut world, robot, console) = World::with_robot_and_console(1);
    world.read(console, "/amr/camera");
    let camera = world.write(robot, "/amr/camera", Qos::telemetry().ttl(ms(250)), (2.0, 100_000));
    world.run(ms(400));
    // No repair can come in time.
    let link = &mut world.nodes[robot].up.faults;
    (link.loss, link.delay) = (0.1, ms(150));
    world.nodes[robot].down.faults.delay = ms(150);
    world.run(ms(6000));
    assert!(world.hub().ledger().drops.get(DropReason::Lost) > 0);
    world.stop_writing(camera);
    world.run(ms(5000));
    let drops = world.total().drops;
    let dropped = drops.messages() - drops.get(DropReason::NoSubscriber);
    assert_eq!(dropped + world.total().delivered, world.writer(camera).published);
}

#[test]
fn a_queue_on_the_robots_uplink_that_costs_no_command_is_no_warning() {
    let (mut world, robot, console) = World::with_robot_and_console(1);
    let reader = world.read_commands(robot, "/amr/cmd_vel");
    let writer = world.write(console, "/amr/cmd_vel", Qos::command(), (20.0, 48));
    world.run(ms(1000));
    world.nodes[robot].up.faults.delay = ms(300);
    world.run(ms(8000));
    world.expect_fresh(reader, writer, ms(200));
    assert_eq!([console, robot].map(|node| ttls_needed(&world, node).len()), [0, 0]);
}

#[test]
fn the_hub_hears_what_each_end_has_dropped() {
    let (mut world, robot, console) = World::with_robot_and_console(1);
    let reader = world.read(console, "/amr/pose");
    world.reader(reader).asleep_until = world.now + ms(3000);
    let qos = Qos::telemetry().max_rate(10.0).burst(1);
    let writer = world.write(robot, "/amr/pose", qos, (50.0, 48));
    world.run(ms(3000));
    world.stop_writing(writer);
    world.run(ms(2500));
    let reported = world.hub().client_drops();
    for (node, reason) in [(robot, DropReason::RateLimited), (console, DropReason::Expired)] {
        assert!(reported.get(reason) > 10);
        assert_eq!(reported.get(reason), world.core(node).ledger().drops.get(reason));
    }
}

#[test]
fn both_ends_hear_of_a_path_that_is_too_slow_and_the_ttl_that_they_hear_does() {
    // The second pair's commands have expired before they reach a hub.
    for (is_joined, delays_ms) in [(false, (60, 45)), (false, (130, 5)), (true, (60, 45))] {
        let rules = rules("[[qos]]\nnames = ['/*/cmd_vel']\nclass = 'command'\nmax_ttl = '1s'");
        let (mut world, robot, console) = robot_and_console(is_joined);
        for hub in world.hubs.iter_mut().flatten() {
            hub.directory.set_rules(hub.clock.read(world.now), rules.clone());
        }
        world.set_faults(console, |link| link.delay = ms(delays_ms.0));
        world.set_faults(robot, |link| link.delay = ms(delays_ms.1));
        // A clock that was set while the path was quick stays good for minutes.
        for node in [robot, console] {
            world.kill(node);
            world.boot(node);
        }
        let reader = world.read_commands(robot, "/amr/cmd_vel");
        let writer = world.write(console, "/amr/cmd_vel", Qos::command(), (20.0, 48));
        world.run(ms(6000));
        assert!(world.reader(reader).messages.is_empty());
        let needed = ttls_needed(&world, console);
        assert!(matches!(needed[..], [ttl] if ttl <= ms(350)), "{needed:?}");
        assert_eq!(ttls_needed(&world, robot), needed);

        world.close_writer(writer);
        let writer =
            world.write(console, "/amr/cmd_vel", Qos::command().ttl(needed[0]), (20.0, 48));
        world.expect_fresh(reader, writer, ms(3000));
        world.run(ms(15_000));
        assert_eq!(ttls_needed(&world, console).len(), 1);
    }
}

#[test]
fn a_commander_hears_of_the_rule_that_it_needs_and_of_no_hidden_name() {
    let mut settings = Settings::new(2);
    settings.rules = rules("[[access]]\nwho = 'desk'\nnames = '/tug/**'\ndeny = 'subscribe'");
    let mut world = World::with(1, settings, 1);
    let console = world.join("desk", Role::Operator);
    for name in ["amr", "tug"] {
        let robot = world.join(name, Role::Robot);
        world.set_faults(robot, |link| link.delay = ms(150));
        world.read_commands(robot, "/fleet/cmd_vel");
    }
    world.write(console, "/fleet/cmd_vel", Qos::command(), (20.0, 48));
    world.run(ms(6000));
    let told: Vec<_> = world.events(console).iter().map(Event::to_string).collect();
    assert_eq!(told.iter().filter(|it| it.contains(r#"class = "command" and max_ttl"#)).count(), 2);
    assert!(
        told.iter().any(|it| it.contains("for amr")) && !told.iter().any(|it| it.contains("tug"))
    );
}

#[test]
fn a_stall_or_a_slow_observer_is_no_warning_for_the_commander() {
    let (mut world, robot, console) = World::with_robot_and_console(1);
    let observer = world.join("watcher", Role::Observer);
    world.set_faults(observer, |link| link.delay = ms(150));
    world.read(observer, "/amr/cmd_vel");
    world.read_commands(robot, "/amr/cmd_vel");
    world.write(console, "/amr/cmd_vel", Qos::command(), (20.0, 48));
    for _ in 0..5 {
        world.run(ms(3300));
        world.nodes[console].up.faults.held_until = world.now + ms(900);
    }
    assert_eq!([console, robot].map(|node| ttls_needed(&world, node).len()), [0, 0]);
    assert!(!ttls_needed(&world, observer).is_empty());
}

#[test]
fn a_publisher_below_its_minimum_is_refused_and_takes_the_name_from_no_one() {
    let mut settings = Settings::new(2);
    settings.rules = rules(
        "[[qos]]\nnames = ['/amr/log']\nclass = 'telemetry'\nmax_rate_hz = 10\nmax_message_bytes = 100",
    );
    let mut world = World::with(1, settings, 1);
    let (robot, console) = (world.join("amr", Role::Robot), world.join("desk", Role::Operator));
    let reader = world.read(console, "/amr/log");
    let holder = world.write(robot, "/amr/log", Qos::reliable(), (5.0, 48));
    world.run(ms(500));
    let least = Minimum::new();
    for minimum in
        [least.reliable(), least.rate(11.0), least.ttl(ms(1001)), least.message_bytes(101)]
    {
        let options = PublishOptions::new(Qos::reliable()).take().minimum(minimum);
        let claimant = world.write(console, "/amr/log", options, (5.0, 48));
        let picky = world.read_with(console, "/amr/*", SubscribeOptions::new().minimum(minimum));
        world.run(ms(500));
        let code = world.writer(claimant).error.as_ref().and_then(Error::code);
        assert_eq!(code, Some(RefusalCode::QosNotAcceptable), "{minimum:?}");
        assert!(matches!(&world.reader(picky).others[..], [(_, Received::Refused(_))]));
        assert!(world.reader(picky).messages.is_empty());
    }
    assert!(world.reader(reader).closes().is_empty());
    let met = least.rate(10.0).ttl(ms(1000)).message_bytes(100);
    let content = world.read_with(console, "/amr/*", SubscribeOptions::new().minimum(met));
    world.expect_fresh(content, holder, ms(1000));
}
