//! What a client sends by an overloaded hub's bypass, and what it leaves in the queue.

use flowhub::Qos;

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
    let (mut world, robot, _) = World::with_robot_and_console(2);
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
