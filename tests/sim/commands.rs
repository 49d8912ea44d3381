//! Commands: never stale, whatever the link and the clocks do, and one commander at a time.

use flowhub::time::Time;
use flowhub::{CloseCause, DropReason, Error, PublishOptions, Qos, RefusalCode, Role, StopReason};

use crate::link::Clock;
use crate::ms;
use crate::world::World;

/// A console that drives a robot at 50 Hz. The oracle fails any command older than its TTL.
struct Drive {
    world: World,
    robot: usize,
    console: usize,
    helm: usize,
    writer: usize,
}

impl Drive {
    fn new(seed: u64) -> Drive {
        let (mut world, robot, console) = World::with_robot_and_console(seed);
        let helm = world.read_commands(robot, "cmd_vel");
        let writer = world.write(console, "/amr/cmd_vel", Qos::command(), (50.0, 48));
        world.run(ms(1000));
        assert_eq!(world.reader(helm).stops, []);
        Drive { world, robot, console, helm, writer }
    }

    fn rival(&mut self, options: impl Into<PublishOptions>) -> usize {
        let node = self.world.join("rival", Role::Operator);
        self.world.write(node, "/amr/cmd_vel", options, (50.0, 48))
    }

    fn stop_reasons(&mut self) -> Vec<StopReason> {
        let mut reasons: Vec<_> =
            self.world.reader(self.helm).stops.iter().map(|stop| stop.1).collect();
        reasons.dedup();
        reasons
    }

    fn commanders(&mut self) -> Vec<usize> {
        let mut writers: Vec<_> =
            self.world.reader(self.helm).messages.iter().map(|(_, stamp)| stamp.writer).collect();
        writers.dedup();
        writers
    }

    fn last_taken(&mut self, writer: usize) -> Time {
        self.world
            .reader(self.helm)
            .messages
            .iter()
            .rfind(|(_, stamp)| stamp.writer == writer)
            .unwrap()
            .0
    }
}

#[test]
fn f1_held_commands_are_dropped_and_fresh_ones_follow() {
    // On either hop, and in the direction that carries only clock sync.
    for (seed, (on_robot, up, down)) in (0..).zip([
        (false, true, false),
        (true, false, true),
        (true, true, false),
        (true, true, true),
        (false, true, true),
    ]) {
        let Drive { mut world, robot, console, helm, writer } = Drive::new(seed);
        let (node, release) =
            (&mut world.nodes[if on_robot { robot } else { console }], world.now + ms(3000));
        for (link, is_held) in [(&mut node.up, up), (&mut node.down, down)] {
            link.faults.held_until = if is_held { release } else { Time::LONG_AGO };
        }
        world.run(ms(3000));
        assert!(!world.reader(helm).stops.is_empty());
        world.expect_fresh(helm, writer, ms(300));
        world.run(ms(1000));
        world.close_writer(writer);
        world.run(ms(100));
        let total = world.total();
        assert_eq!(
            total.published + total.copied,
            total.delivered + total.drops.messages(),
            "{total:?}"
        );
        assert!(world.reader(helm).latencies().last().unwrap() <= &ms(200));
    }
}

#[test]
fn f1_a_slow_path_during_the_handshake_is_forgotten() {
    let mut world = World::new(1);
    let (robot, console) = (world.join("amr", Role::Robot), world.join("desk", Role::Operator));
    world.nodes[robot].down.faults.held_until = world.now + ms(1200);
    let helm = world.read_commands(robot, "cmd_vel");
    let writer = world.write(console, "/amr/cmd_vel", Qos::command(), (50.0, 48));
    world.run(ms(1200));
    world.expect_fresh(helm, writer, ms(100));
}

#[test]
fn f3_clocks_that_are_wrong_or_drift_lose_nothing() {
    const WEEK: i64 = 7 * 24 * 3600 * 1_000_000_000;
    for (offset_nanos, drift_ppm) in [(0, 0), (3 * WEEK, 200), (2900 * WEEK, -200)] {
        let mut world = World::new(3);
        let [robot, console] =
            [("amr", Role::Robot, drift_ppm), ("desk", Role::Operator, -drift_ppm)].map(
                |(name, role, drift_ppm)| {
                    let credential = world.enroll(name, role);
                    let node = world.add_machine(credential);
                    world.nodes[node].clock = Clock {
                        offset_nanos: if role == Role::Robot { offset_nanos } else { WEEK },
                        drift_ppm,
                        ..Clock::default()
                    };
                    world.boot(node);
                    node
                },
            );
        let helm = world.read_commands(robot, "cmd_vel");
        world.run(ms(100));
        let writer = world.write(console, "/amr/cmd_vel", Qos::command(), (5.0, 48));
        // Long enough for the two to drift apart by more than the TTL.
        world.run(ms(600_100));
        assert_eq!(
            world.reader(helm).numbers(),
            Vec::from_iter(1..=world.writer(writer).published)
        );
        assert_eq!(world.reader(helm).stops, []);
    }
}

#[test]
fn f3_a_clock_that_ntp_slews_stretches_no_ttl() {
    for slew_ppm in [-83_333, 83_333] {
        let mut world = World::new(3);
        let [robot, console] =
            [("amr", Role::Robot), ("desk", Role::Operator)].map(|(name, role)| {
                let credential = world.enroll(name, role);
                let node = world.add_machine(credential);
                world.nodes[node].clock.slew_ppm = slew_ppm;
                world.boot(node);
                node
            });
        let helm = world.read_commands(robot, "cmd_vel");
        world.write(console, "/amr/cmd_vel", Qos::command(), (50.0, 48));
        world.run(ms(5000));
        assert_eq!(world.reader(helm).stops, []);
        world.nodes[robot].down.faults.delay = ms(300);
        world.run(ms(10));
        let fresh = world.reader(helm).messages.len();
        world.run(ms(30_000));
        assert_eq!(world.reader(helm).messages.len(), fresh);
    }
}

#[test]
fn a_command_receiver_knows_why_it_is_refused_a_flow_until_it_is_given_one() {
    let (mut world, robot, console) = World::with_robot_and_console(3);
    let helm = world.read_commands(robot, "arm_cmd");
    let handle = world.reader(helm).handle;
    let wrong = world.write(console, "/amr/arm_cmd", Qos::telemetry(), (50.0, 48));
    world.run(ms(100));
    let refusal =
        world.core(robot).command_refusal(handle).unwrap().map(flowhub::Error::from).unwrap();
    assert_eq!(refusal.code(), Some(RefusalCode::QosNotAcceptable), "{refusal}");
    world.close_writer(wrong);
    let right = world.write(console, "/amr/arm_cmd", Qos::command(), (50.0, 48));
    world.expect_fresh(helm, right, ms(200));
    assert_eq!(world.core(robot).command_refusal(handle).unwrap(), None);
}

/// No wall clock is read, so a step can come only from a suspend, which the monotonic clock counts.
#[test]
fn f3_a_clock_that_steps_forward_an_hour_delivers_nothing_stale_and_recovers() {
    for on_robot in [true, false] {
        let Drive { mut world, robot, console, helm, writer } = Drive::new(4);
        let node = if on_robot { robot } else { console };
        world.nodes[node].clock.suspended_nanos += 3_600_000_000_000;
        world.schedule_turn(node, world.now);
        world.run(ms(300));
        world.expect_fresh(helm, writer, ms(30));
        let before = world.reader(helm).messages.len();
        world.run(ms(2000));
        assert!(world.reader(helm).messages.len() - before >= 99);
    }
}

#[test]
fn f4_the_robot_stops_on_time_when_the_commander_or_the_hub_dies() {
    for hub_dies in [false, true] {
        let mut drive = Drive::new(5);
        if hub_dies {
            drive.world.kill_hub(0)
        } else {
            drive.world.kill(drive.console)
        }
        drive.world.run(ms(12_000));
        let last_command = drive.last_taken(drive.writer);
        let stops = &drive.world.reader(drive.helm).stops;
        assert_eq!(stops[0].1, StopReason::Deadline);
        assert!((ms(249)..ms(251)).contains(&stops[0].0.since(last_command)));
        assert!(stops.windows(2).all(|pair| pair[1].0.since(pair[0].0) < ms(251)));
        assert_eq!(
            drive.stop_reasons(),
            [StopReason::Deadline, if hub_dies { StopReason::Paused } else { StopReason::Closed }]
        );
    }
}

#[test]
fn a_command_that_waits_unread_expires() {
    let mut drive = Drive::new(6);
    drive.world.reader(drive.helm).asleep_until = drive.world.now + ms(240);
    drive.world.run(ms(30));
    drive.world.stop_writing(drive.writer);
    drive.world.run(ms(300));
    assert_eq!(drive.world.core(drive.robot).ledger().drops.get(DropReason::Expired), 1);
    assert_eq!(drive.stop_reasons(), [StopReason::Deadline]);
}

#[test]
fn a_live_commander_keeps_the_robot_unless_it_is_taken() {
    let mut drive = Drive::new(7);
    let polite = drive.rival(Qos::command());
    drive.world.run(ms(2500));
    let error = drive.world.writer(polite).error.clone().unwrap();
    assert!(
        error.code() == Some(RefusalCode::NameHeld) && error.to_string().contains("desk"),
        "{error}"
    );
    assert_eq!(drive.stop_reasons(), []);

    let taker = drive.rival(PublishOptions::new(Qos::command()).take());
    drive.world.expect_fresh(drive.helm, taker, ms(100));
    assert_eq!(
        (drive.stop_reasons(), drive.commanders()),
        (vec![StopReason::TakenOver], vec![drive.writer, taker])
    );
    drive.world.run(ms(50));
    let displaced = &drive.world.writer(drive.writer).error;
    assert!(
        matches!(displaced, Some(Error::FlowClosed { close, .. }) if close.cause == Some(CloseCause::TakenOver))
    );
}

#[test]
fn a_commander_that_restarts_twice_waits_out_a_second_of_silence() {
    let mut drive = Drive::new(8);
    // The dead run's last commands arrive after the new run has asked.
    drive.world.nodes[drive.console].up.faults.delay = ms(150);
    drive.world.run(ms(500));
    drive.world.boot(drive.console);
    drive.world.nodes[drive.console].up.faults.delay = ms(1);
    drive.world.write(drive.console, "/amr/cmd_vel", Qos::command(), (50.0, 48));
    drive.world.run(ms(20));
    drive.world.boot(drive.console);
    let second = drive.world.write(drive.console, "/amr/cmd_vel", Qos::command(), (50.0, 48));
    drive.world.expect_fresh(drive.helm, second, ms(1300));
    assert!(drive.world.now.since(drive.last_taken(drive.writer)) >= ms(990));
}

#[test]
fn f25_a_commander_that_was_replaced_in_a_blackout_stays_replaced() {
    for (blackout, second_stays) in [(3000, true), (15_000, true), (15_000, false)] {
        let mut drive = Drive::new(9);
        drive.world.black_out(drive.console, ms(blackout));
        drive.world.run(ms(500));
        let second = drive.rival(Qos::command());
        drive.world.expect_fresh(drive.helm, second, ms(1000));
        assert_eq!(drive.stop_reasons(), [StopReason::Deadline, StopReason::TakenOver]);
        if !second_stays {
            drive.world.close_writer(second);
        }
        drive.world.run(ms(blackout + 5000));
        assert!(drive.world.core(drive.console).is_connected());
        assert_eq!(drive.commanders(), [drive.writer, second]);
        assert!(drive.world.writer(drive.writer).error.is_some());
    }
}

#[test]
fn f25_nor_does_it_return_after_its_lease_has_run_out() {
    let mut drive = Drive::new(10);
    drive.world.black_out(drive.console, ms(20_000));
    drive.world.run(ms(12_000));
    let second = drive.rival(Qos::command());
    drive.world.expect_fresh(drive.helm, second, ms(1000));
    drive.world.close_writer(second);
    drive.world.run(ms(15_000));
    assert_eq!(drive.commanders(), [drive.writer, second]);
    assert_eq!(
        drive.world.writer(drive.writer).error.as_ref().and_then(Error::code),
        Some(RefusalCode::NameHeld)
    );
}
