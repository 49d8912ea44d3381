//! A hub that is short of CPU: what takes its bypass, and what becomes of its queues.

use flowhub::hub::Settings;
use flowhub::{DropReason, Qos, Role};

use crate::ms;
use crate::world::{World, bypasses};

fn marks(world: &mut World, node: usize) -> Vec<bool> {
    let tapped = world.nodes[node].tapped.replace(Vec::new()).unwrap_or_default();
    tapped.iter().map(|datagram| bypasses(datagram)).collect()
}

#[test]
fn commands_and_connections_outlast_a_socket_that_drops_nearly_all_else() {
    let (mut world, robot, console) = World::with_robot_and_console(1);
    let (helm, poses) = (world.read_commands(robot, "cmd_vel"), world.read(console, "/amr/pose"));
    let commands = world.write(console, "/amr/cmd_vel", Qos::command(), (20.0, 48));
    world.write(robot, "/amr/pose", Qos::telemetry(), (100.0, 128));
    world.run(ms(1000));
    let events = [robot, console].map(|node| world.events(node));
    let missed = |world: &mut World| {
        world.writer(commands).published - world.reader(helm).messages.len() as u64
    };
    let missed_before = missed(&mut world);

    [robot, console].into_iter().for_each(|node| world.nodes[node].crowded_out = 0.95);
    world.run(ms(60_000));
    assert!(world.reader(poses).messages.len() < 3000, "telemetry took the bypass");
    assert_eq!(missed(&mut world), missed_before);
    assert_eq!(world.reader(helm).stops, []);
    assert_eq!([robot, console].map(|node| world.events(node)), events);
}

#[test]
fn a_heartbeat_shares_with_telemetry_until_one_goes_unanswered() {
    let (mut world, robot, console) = World::with_robot_and_console(2);
    world.read(console, "/amr/pose");
    let pose = world.act(robot, |core, now| core.advertise(now, "pose", Qos::telemetry().into()));
    let pose = pose.unwrap();
    world.run(ms(1000));
    world.black_out(robot, ms(5000));
    marks(&mut world, robot);
    for expected in [&[false][..], &[true, false]] {
        // The heartbeat falls due in the very flush that sends the message.
        world.nodes[robot].clock.offset_nanos += 500_000_000;
        world.act(robot, |core, now| core.publish(now, pose, b"here")).unwrap();
        world.run(ms(1));
        assert_eq!(marks(&mut world, robot), expected);
    }
}

#[test]
fn a_farewell_waits_its_turn() {
    let (mut world, robot, _) = World::with_robot_and_console(3);
    world.run(ms(1000));
    world.act(robot, |core, now| core.close(now));
    marks(&mut world, robot);
    world.run(ms(1000));
    assert_eq!(marks(&mut world, robot), [false]);
}

#[test]
fn a_hub_that_keeps_being_frozen_does_not_blame_its_subscribers_links() {
    let mut world = World::with(4, Settings::new(1), 1);
    let console = world.join("desk", Role::Operator);
    let poses = world.read(console, "/*/pose");
    for robot in 0..20 {
        let name = format!("amr-{robot}");
        let robot = world.join(&name, Role::Robot);
        world.write(robot, &format!("/{name}/pose"), Qos::telemetry(), (100.0, 128));
    }
    world.run(ms(1000));
    let before = world.reader(poses).messages.len();
    for _ in 0..100 {
        world.hub().frozen = (0, world.now + ms(59));
        world.run(ms(60));
    }
    world.run(ms(500));
    let delivered = world.reader(poses).messages.len() - before;
    assert!(delivered > 20 * 640, "{delivered} came: {:?}", world.hub().ledger());
}

#[test]
fn messages_that_have_expired_do_not_wait_for_their_flows_turn() {
    let (mut world, robot, console) = World::with_robot_and_console(5);
    world.read(console, "/amr/pose");
    world.write(robot, "/amr/pose", Qos::telemetry().ttl(ms(100)), (1000.0, 128));
    world.run(ms(1000));
    world.black_out(console, ms(5000));
    world.run(ms(4000));
    let ledger = world.hub().ledger();
    assert!((90..=101).contains(&ledger.queued()), "{ledger:?}");
    assert!(ledger.drops.get(DropReason::Expired) > 3000, "{ledger:?}");
}

#[test]
fn f6_a_hubs_stalls_do_not_let_bulk_data_fill_a_slow_link() {
    let mut world = World::with(6, Settings::new(1), 1);
    let [robot, console] =
        [("amr", Role::Robot), ("desk", Role::Operator)].map(|(name, role)| world.join(name, role));
    let link = &mut world.nodes[robot].down.faults;
    (link.bytes_per_second, link.delay) = (Some(500_000.0), ms(10));
    let (helm, bulk) = (world.read_commands(robot, "cmd_vel"), world.read(robot, "/fleet/map"));
    world.run(ms(100));
    world.write(console, "/amr/cmd_vel", Qos::command(), (100.0, 48));
    world.write(console, "/fleet/map", Qos::reliable(), (40.0, 50_000));
    for _ in 0..200 {
        world.hub().frozen = (0, world.now + ms(50));
        world.run(ms(100));
    }
    assert_eq!(world.reader(helm).stops, []);
    let slowest = *world.reader(helm).latencies().last().unwrap();
    let maps = world.reader(bulk).messages.len();
    assert!(slowest < ms(130) && maps > 110, "{slowest:?}, with {maps} maps");
}
