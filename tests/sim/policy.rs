//! Holds, reloaded rules and quotas, on virtual time.

use std::sync::Arc;

use flowhub::config::ConfigFile;
use flowhub::hub::rules::Rules;
use flowhub::hub::{Closed, Hold, Settings};
use flowhub::wire::control::{Control, Empty, SubscribeRequest, Withdraw};
use flowhub::wire::frame::FlowId;
use flowhub::wire::originals::Original;
use flowhub::{
    CloseCause, DropReason, Error, Event, Farewell, PublishOptions, Qos, Received, RefusalCode,
    Role, StopReason, SubscribeOptions,
};

use crate::ms;
use crate::raw::Raw;
use crate::world::World;

pub fn rules(text: &str) -> Arc<Rules> {
    ConfigFile::parse(text).unwrap().rules().into()
}

fn world_with(seed: u64, text: &str) -> World {
    World::with(seed, Settings { rules: rules(text), ..Settings::new(3) }, 1)
}

fn steer<T>(
    world: &mut World,
    change: impl FnOnce(&mut flowhub::hub::Directory, flowhub::time::Time) -> T,
) -> T {
    let now = world.now;
    world.hub().wake_control(now);
    let hub = world.hub();
    change(&mut hub.directory, hub.clock.read(now))
}

fn reload(world: &mut World, text: &str) -> Closed {
    steer(world, |directory, now| directory.set_rules(now, rules(text)))
}

fn hold(world: &mut World, pattern: &str) {
    let hold = Hold { pattern: pattern.parse().unwrap(), by: "desk".into(), unix_seconds: 0 };
    steer(world, |directory, _| directory.hold([hold])).unwrap();
}

fn release(world: &mut World, pattern: &str) {
    steer(world, |directory, now| directory.release(now, &[pattern.parse().unwrap()]));
}

fn has_confirmed(world: &mut World) -> bool {
    world.hub().directory.held_robots().get("amr") == Some(&true)
}

/// How many messages each reader takes in the next `millis`.
fn taken<const N: usize>(world: &mut World, readers: [usize; N], millis: u64) -> [usize; N] {
    let before = readers.map(|reader| world.reader(reader).messages.len());
    world.run(ms(millis));
    std::array::from_fn(|index| world.reader(readers[index]).messages.len() - before[index])
}

fn refusal_code(error: &Option<Error>) -> Option<RefusalCode> {
    if let Some(Error::Refused(refusal)) = error { Some(refusal.code) } else { None }
}

#[test]
fn a_hold_or_a_takeover_voids_the_commands_that_a_plain_subscriber_has_not_read() {
    for is_hold in [true, false] {
        let (mut world, robot, console) = World::with_robot_and_console(1);
        let (other, qos) = (world.join("other", Role::Operator), Qos::command().ttl(ms(5000)));
        let reader = world.read(robot, "steer");
        let writer = world.write(console, "/amr/steer", qos, (50.0, 48));
        world.expect_fresh(reader, writer, ms(500));
        world.reader(reader).asleep_until = world.now + ms(1000);
        world.run(ms(500));
        match is_hold {
            true => hold(&mut world, "amr"),
            false => {
                let taker = flowhub::PublishOptions::new(qos).take();
                let taker = world.write(other, "/amr/steer", taker, (50.0, 48));
                world.stop_writing(taker);
            }
        }
        assert_eq!(taken(&mut world, [reader], 1500), [0]);
    }
}

#[test]
fn a_hold_stops_the_commands_of_its_robots_alone() {
    let (mut world, robot, console) = World::with_robot_and_console(1);
    let (other, gateway) = (world.join("tug", Role::Robot), world.join("bridge", Role::Operator));
    let own = world.read_commands(robot, "cmd_vel");
    let shared = world.read_commands(robot, "/fleet/cmd_vel");
    let by_proxy = world.read_commands(gateway, "/amr/cmd_vel");
    let others = world.read_commands(other, "/fleet/cmd_vel");
    let telemetry = world.read(robot, "/amr/goal");
    world.write(console, "/amr/cmd_vel", Qos::command(), (50.0, 48));
    world.write(console, "/fleet/cmd_vel", Qos::command(), (50.0, 48));
    world.write(console, "/amr/goal", Qos::telemetry(), (50.0, 48));
    world.run(ms(510));

    hold(&mut world, "am*");
    world.run_until(ms(20), "the confirmation", has_confirmed);
    let readers = [own, shared, by_proxy, others, telemetry];
    assert_eq!(taken(&mut world, readers, 1000), [0, 0, 0, 50, 50]);
    assert!(world.reader(own).stops.len() >= 4);
    assert!(world.reader(own).stops.iter().all(|stop| stop.1 == StopReason::Held));
    assert_eq!(world.hub().ledger().drops.get(DropReason::Held), 50);

    hold(&mut world, "amr");
    release(&mut world, "am*");
    assert_eq!(taken(&mut world, readers, 1000), [0, 0, 0, 50, 50]);
    release(&mut world, "amr");
    world.run(ms(100));
    assert_eq!(taken(&mut world, readers, 1000), [50; 5]);
}

#[test]
fn no_command_follows_a_confirmation_whatever_the_hold_races_with() {
    for seed in 0..60 {
        let (mut world, robot, console) = World::with_robot_and_console(seed);
        world.set_faults(robot, |faults| faults.loss = 0.2);
        let writer = world.write(console, "/amr/cmd_vel", Qos::command(), (200.0, 48));
        world.run(ms(seed % 2 * 50));
        let helm = world.read_commands(robot, "cmd_vel");
        for _ in 0..3 {
            let pause = std::time::Duration::from_micros(world.random.u64(..8000));
            world.run(pause);
            hold(&mut world, "amr");
            world.run(pause / 8);
            release(&mut world, "amr");
        }
        hold(&mut world, "amr");
        world.run_until(ms(5000), "the confirmation", has_confirmed);
        assert_eq!(taken(&mut world, [helm], 300), [0], "seed {seed}");
        release(&mut world, "amr");
        world.expect_fresh(helm, writer, ms(5000));
        world.run(ms(500));
        assert_eq!(world.hub().directory.sizes().deliveries, 1, "seed {seed}");
    }
}

#[test]
fn a_robot_in_a_blackout_confirms_only_when_it_is_back() {
    for blackout in [1000, 4000, 15_000] {
        let (mut world, robot, console) = World::with_robot_and_console(2);
        let helm = world.read_commands(robot, "cmd_vel");
        world.write(console, "/amr/cmd_vel", Qos::command(), (50.0, 48));
        world.run(ms(500));
        world.black_out(robot, ms(blackout));
        hold(&mut world, "amr");
        world.run(ms(blackout - 100));
        assert!(!has_confirmed(&mut world));
        assert_eq!(taken(&mut world, [helm], 4000), [0]);
        assert!(has_confirmed(&mut world));
        assert_eq!(world.reader(helm).stops.last().unwrap().1, StopReason::Held);
    }
}

#[test]
fn a_tighter_rule_closes_a_flow_and_its_publisher_asks_again() {
    let (mut world, robot, console) = World::with_robot_and_console(3);
    let readers = [world.read(console, "/*/scan"), world.read(console, "/*/pose")];
    let scan = world.write(robot, "/amr/scan", Qos::telemetry(), (100.0, 48));
    world.write(robot, "/amr/pose", Qos::telemetry().max_rate(10.0), (10.0, 48));
    world.run(ms(500));
    let text = "[[qos]]\nnames = '/amr/**'\nmax_rate_hz = 20\nmax_burst = 256";
    assert_eq!(reload(&mut world, text), Closed { publications: 1, ..Closed::default() });
    world.run(ms(5000));
    assert_eq!(taken(&mut world, readers, 1000), [20, 10]);
    let closes = world.reader(readers[0]).closes();
    assert_eq!((closes.len(), closes[0].cause), (1, Some(CloseCause::PolicyChanged)));
    assert!(closes[0].to_string().contains("QoS rule 1 gives /amr/scan at most 20 Hz"));
    assert!(world.reader(readers[1]).closes().is_empty() && world.writer(scan).error.is_none());
    assert_eq!(reload(&mut world, text), Closed::default());
}

#[test]
fn a_denied_flow_leaves_a_wildcard_and_returns_with_the_rule_gone() {
    let (mut world, robot, _) = World::with_robot_and_console(4);
    let wall = world.join("wall", Role::Observer);
    let (wide, narrow) = (world.read(wall, "/amr/*"), world.read(wall, "/amr/camera"));
    world.write(robot, "/amr/camera", Qos::reliable(), (100.0, 48));
    world.write(robot, "/amr/pose", Qos::telemetry(), (10.0, 48));
    world.run(ms(505));
    let closed =
        reload(&mut world, "[[access]]\nwho = 'wall'\nnames = '/*/camera'\ndeny = 'subscribe'");
    assert_eq!(closed, Closed { subscriptions: 1, deliveries: 2, ..Closed::default() });
    world.run(ms(20));
    let late = world.read(wall, "/**/*");
    assert_eq!(taken(&mut world, [wide, narrow, late], 1000), [10, 0, 10]);
    assert_eq!(refusal_code(&world.reader(narrow).error), Some(RefusalCode::Forbidden));
    assert!(world.reader(wide).closes()[0].to_string().contains("access rule 1"));

    reload(&mut world, "");
    world.run(ms(100));
    assert_eq!(taken(&mut world, [wide, narrow, late], 1000), [110, 0, 110]);
}

#[test]
fn the_connections_of_an_identity_share_its_bytes_a_second() {
    let mut world = world_with(5, "[[quota]]\nwho = 'hog'\nbytes_per_second = '100kB'");
    let (credential, console) =
        (world.enroll("hog", Role::Operator), world.join("desk", Role::Operator));
    let hogs = [0, 1, 2].map(|_| world.join_as(credential.clone()));
    let robot = world.join("amr", Role::Robot);
    let readers = ["/hog/*", "/amr/pose", "/amr/cmd_vel"].map(|name| world.read(console, name));
    for (index, hog) in hogs.into_iter().enumerate() {
        world.write(hog, &format!("/hog/{index}"), Qos::telemetry(), (200.0, 968));
    }
    world.write(robot, "/amr/pose", Qos::telemetry(), (200.0, 968));
    world.write(hogs[0], "/amr/cmd_vel", Qos::command(), (50.0, 968));
    world.run(ms(1002));
    let dropped = world.hub().ledger().drops.get(DropReason::OverQuota);
    let [hogged, poses, commands] = taken(&mut world, readers, 2000);
    assert!(hogged.abs_diff(200) <= 3, "{hogged}");
    assert_eq!((poses, commands), (400, 100));
    let dropped = world.hub().ledger().drops.get(DropReason::OverQuota) - dropped;
    assert!(dropped.abs_diff(1000) <= 3, "{dropped}");

    reload(&mut world, "");
    world.run(ms(100));
    assert_eq!(taken(&mut world, readers, 1000), [600, 200, 50]);
}

#[test]
fn a_reliable_flow_is_slowed_to_what_telemetry_leaves_and_loses_nothing() {
    let (mut world, robot, console) = World::with_robot_and_console(6);
    reload(&mut world, "[[quota]]\nrole = 'robot'\nbytes_per_second = '500kB'");
    let readers = ["/amr/log", "/amr/pose"].map(|name| world.read(console, name));
    world.write(robot, "/amr/log", Qos::reliable(), (500.0, 3968));
    world.write(robot, "/amr/pose", Qos::telemetry(), (100.0, 968));
    world.run(ms(4005));
    let [logs, poses] = taken(&mut world, readers, 10_000);
    assert!(logs.abs_diff(1000) <= 30, "{logs}");
    assert_eq!(poses, 1000);
    assert!(world.reader(readers[0]).gaps().is_empty());
}

#[test]
fn flows_past_the_quota_are_refused_until_one_closes() {
    let mut world = world_with(7, "[[quota]]\nrole = 'robot'\nflows = 3");
    let credential = world.enroll("amr", Role::Robot);
    let (first, second) = (world.join_as(credential.clone()), world.join_as(credential));
    let write = |world: &mut World, node, name| {
        let writer = world.write(node, name, Qos::telemetry(), (10.0, 48));
        world.run(ms(600));
        refusal_code(&world.writer(writer).error)
    };
    assert_eq!(
        [write(&mut world, first, "/amr/a"), write(&mut world, second, "/amr/b")],
        [None; 2]
    );
    let reader = world.read(first, "/amr/*");
    world.run(ms(100));
    let others = &world.reader(reader).others;
    assert!(others.iter().any(|(_, other)| matches!(other, Received::Refused(_))));
    assert_eq!(write(&mut world, second, "/amr/c"), Some(RefusalCode::LimitReached));

    world.kill(first);
    world.run(ms(11_000));
    let outcomes = ["/amr/c", "/amr/d", "/amr/e"].map(|name| write(&mut world, second, name));
    assert_eq!(outcomes, [None, None, Some(RefusalCode::LimitReached)]);
    world.kill(second);
    world.run(ms(11_000));
    world.outlast_sessions();
    world.hub().assert_empty();
}

#[test]
fn connections_past_the_quota_wait_for_a_place() {
    let mut world = world_with(8, "[[quota]]\nconnections = 2");
    let credential = world.enroll("amr", Role::Robot);
    let nodes = [0; 6].map(|_| world.join_as(credential.clone()));
    let connected = |world: &World| {
        let is_up =
            |node: &&usize| world.nodes[**node].core.as_ref().is_some_and(|it| it.is_connected());
        nodes.iter().filter(is_up).copied().collect::<Vec<_>>()
    };
    world.run(ms(3000));
    let winners = connected(&world);
    assert_eq!(winners.len(), 2);
    let loser = nodes.into_iter().find(|node| !winners.contains(node)).unwrap();
    assert!(world.core(loser).obstacle().0.to_string().contains("quota is 2 connections"));
    world.kill(winners[0]);
    world.run(ms(14_000));
    assert!(connected(&world).len() == 2 && connected(&world).contains(&winners[1]));
}

#[test]
fn the_connection_that_leaves_the_most_unread_goes_when_the_sum_is_over_the_quota() {
    let mut world = world_with(9, "[[quota]]\nwho = 'wall'\nqueued_bytes = '2560KiB'");
    let (robot, credential) =
        (world.join("amr", Role::Robot), world.enroll("wall", Role::Observer));
    let walls = [0, 1].map(|_| world.join_as(credential.clone()));
    for (wall, name) in [(0, "/amr/a"), (1, "/amr/b"), (1, "/amr/c")] {
        let reader = world.read(walls[wall], name);
        world.reader(reader).asleep_until = world.now + ms(60_000);
        world.write(robot, name, Qos::reliable(), (100.0, 20_000));
    }
    let was_closed =
        |world: &World, wall| world.events(wall).contains(&Event::Disconnected(Farewell::Backlog));
    world.run_until(ms(13_000), "the close", |world| was_closed(world, walls[1]));
    assert!(!was_closed(&world, walls[0]));
}

#[test]
fn by_default_a_robot_is_metered_with_room_for_the_largest_messages_and_an_operator_is_not() {
    let rate = |role| rules("[[quota]]\nflows = 9").quota(("any", role)).bytes_per_second;
    assert_eq!([Role::Robot, Role::Operator].map(rate), [Some(100_000_000), None]);

    let (mut world, robot, console) = World::with_robot_and_console(10);
    let readers = ["/amr/map", "/amr/pose"].map(|name| world.read(console, name));
    world.write(robot, "/amr/pose", Qos::telemetry(), (100.0, 968));
    world.run(ms(100));
    world.write(robot, "/amr/map", Qos::reliable(), (0.1, 16 << 20));
    assert_eq!(taken(&mut world, readers, 3000)[0], 1);
    assert_eq!(world.hub().ledger().drops.get(DropReason::OverQuota), 0);
}

#[test]
fn commands_on_a_shared_name_count_as_held_whichever_came_first() {
    type Step = fn(&mut World, usize, usize);
    let steps: [Step; 3] = [
        |world, _, _| hold(world, "amr"),
        |world, robot, _| _ = world.read_commands(robot, "/fleet/cmd_vel"),
        |world, _, console| _ = world.write(console, "/fleet/cmd_vel", Qos::command(), (50.0, 48)),
    ];
    for last in 0..3 {
        let (mut world, robot, console) = World::with_robot_and_console(1);
        for step in 1..=3 {
            steps[(last + step) % 3](&mut world, robot, console);
            world.run(ms(100));
        }
        let held = |world: &mut World| {
            let before = world.hub().ledger().drops.get(DropReason::Held);
            world.run(ms(1000));
            world.hub().ledger().drops.get(DropReason::Held) - before
        };
        assert_eq!(held(&mut world), 50, "with step {last} last");
        release(&mut world, "amr");
        world.run(ms(100));
        assert_eq!(held(&mut world), 0);
    }
}

#[test]
fn a_full_hub_still_admits_its_local_operator() {
    let mut settings = Settings::new(1);
    settings.limits.connections = 1;
    let mut world = World::with(1, settings, 1);
    let names = ["amr", "desk", flowhub::identity::LOCAL_OPERATOR];
    let admitted = names.map(|name| {
        let node = world.join(name, Role::Operator);
        world.run(ms(100));
        world.core(node).is_connected()
    });
    assert_eq!(admitted, [true, false, true]);
}

const NO_CAMERAS: &str = "[[access]]\nwho = 'wall'\nnames = '/*/camera/**'\ndeny = 'subscribe'\n";

fn federation_with(seed: u64, text: &str) -> World {
    World::federation_with(seed, Settings { rules: rules(text), ..Settings::new(2) })
}

#[test]
fn a_withdrawn_subscription_whose_flows_stay_open_obeys_new_rules() {
    for reuses_the_number in [false, true] {
        let allowed = "[[access]]\nrole = 'robot'\nnames = '/dock/**'\nallow = 'subscribe'";
        let mut world = world_with(20, allowed);
        let desk = world.join("desk", Role::Operator);
        world.write(desk, "/dock/state", Qos::telemetry(), (100.0, 48));
        world.run(ms(100));
        let mut raw = Raw::connect(&mut world, "amr", Role::Robot);
        let subscribe = |name: &str| {
            let (name, qos) = (name.into(), Default::default());
            Control::SubscribeRequest(SubscribeRequest {
                request: 1,
                name,
                qos,
                ..Default::default()
            })
        };
        raw.send_control(&mut world, FlowId::CONTROL, &subscribe("/dock/state"));
        let flow = raw.controls.pop_back().unwrap().0;
        raw.send_control(&mut world, flow, &Control::SubscribeAck(Empty {}));
        raw.send_control(&mut world, FlowId::CONTROL, &Control::Withdraw(Withdraw { request: 1 }));
        if reuses_the_number {
            raw.send_control(&mut world, FlowId::CONTROL, &subscribe("/amr/goal"));
        }
        assert!(!raw.sequences(flow).is_empty());

        assert_eq!(reload(&mut world, "").deliveries, 1);
        raw.listen(&mut world);
        let before = raw.sequences(flow);
        (0..5).for_each(|_| raw.listen(&mut world));
        assert_eq!(raw.sequences(flow), before);
    }
}

#[test]
fn a_replay_reaches_only_the_readers_of_its_original_on_every_hub() {
    let mut world = federation_with(21, NO_CAMERAS);
    let desk = world.join_on(&[0], "desk", Role::Operator);
    let mut options = PublishOptions::new(Qos::telemetry());
    options.originals = vec![Original { name: "/amr/camera/front".into(), foreign: false }];
    world.write(desk, "/fleet/show", options, (50.0, 48));
    let readers = [("wall", Role::Observer), ("tug", Role::Robot), ("amr", Role::Robot)];
    let readers = readers.map(|(name, role)| {
        let node = world.join_on(&[1], name, role);
        world.read(node, "/fleet/**")
    });
    world.run(ms(500));
    assert_eq!(taken(&mut world, readers, 1000).map(|count| count > 0), [false, false, true]);

    let (now, hub) = (world.now, world.hubs[1].as_mut().unwrap());
    hub.wake_control(now);
    hub.directory.set_rules(
        hub.clock.read(now),
        rules("[[access]]\nnames = '/amr/**'\nallow = 'subscribe'"),
    );
    assert_eq!(taken(&mut world, readers, 1000).map(|count| count > 0), [true; 3]);
}

#[test]
fn a_hidden_flow_does_not_exist_on_any_hub() {
    for hub in [0, 1] {
        let mut world = federation_with(22, NO_CAMERAS);
        let robot = world.join_on(&[0], "amr", Role::Robot);
        world.write(robot, "/amr/camera/front", Qos::telemetry(), (50.0, 48));
        world.write(robot, "/amr/lidar/rear", Qos::telemetry(), (50.0, 48));
        let wall = world.join_on(&[hub], "wall", Role::Observer);
        world.run(ms(200));
        let readers = ["/**/front", "/**/rear"]
            .map(|pattern| world.read_with(wall, pattern, SubscribeOptions::new().must_exist()));
        world.run(ms(200));
        let codes = readers.map(|reader| refusal_code(&world.reader(reader).error));
        assert_eq!(codes, [Some(RefusalCode::NoSuchFlow), None], "hub {hub}");
    }
}

/// The publisher may still run, and either hub may be the only one to learn of the revocation.
#[test]
fn what_a_revoked_key_has_latched_is_served_on_no_hub() {
    for (has_ended, informed) in [(true, 0), (true, 1), (false, 0), (false, 1)] {
        let mut world = federation_with(23, "");
        let robots = ["amr", "tug"].map(|name| world.join_on(&[0], name, Role::Robot));
        let desks = [0, 1].map(|hub| world.join_on(&[hub], &format!("desk-{hub}"), Role::Operator));
        let tell = |world: &mut World, hub: usize, active| {
            let (now, hub) = (world.now, world.hubs[hub].as_mut().unwrap());
            hub.wake_control(now);
            hub.directory.retain_keys(hub.clock.read(now), &active);
        };
        let mut active: std::collections::HashSet<_> = world.registry.keys().copied().collect();
        (0..2).for_each(|hub| tell(&mut world, hub, active.clone()));
        world.read(desks[1], "/*/mode");
        for (robot, name) in robots.into_iter().zip(["/amr/mode", "/tug/mode"]) {
            let writer = world.write(robot, name, Qos::reliable().latched(), (50.0, 48));
            world.run(ms(200));
            if has_ended { world.close_writer(writer) } else { world.stop_writing(writer) }
        }
        world.run(ms(500));

        active.remove(&world.nodes[robots[0]].credential.secret.public());
        tell(&mut world, informed, active);
        world.run(ms(500));
        for desk in desks {
            let readers = ["/amr/mode", "/tug/mode"].map(|name| world.read(desk, name));
            assert_eq!(taken(&mut world, readers, 500), [0, 1], "{has_ended} {informed} {desk}");
        }
    }
}
