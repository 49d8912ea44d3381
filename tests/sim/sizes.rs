//! Datagrams that are larger than a jumbo frame, as between programs on one machine.

use std::time::Duration;

use flowhub::net::{JUMBO_DATAGRAM_BYTES, MAX_DATAGRAM_BYTES};
use flowhub::wire::frame::MAX_WHOLE_BODY_BYTES;
use flowhub::{DropReason, Qos};

use crate::frames::Bench;
use crate::link::Faults;
use crate::ms;
use crate::world::World;

/// The longest datagram that the robot sent in the end. The oracle checks what arrives.
fn send_over(widths: &[usize], bytes_per_second: f64, shape: (f64, usize)) -> usize {
    let (mut world, robot, console) = World::with_robot_and_console(1);
    world.hub().steers_truly = true;
    let reader = world.read(console, "/amr/data");
    world.run(ms(50));
    let writer = world.write(robot, "/amr/data", Qos::reliable(), shape);
    for &datagram_bytes in widths {
        let (delay, bytes_per_second) = (Duration::from_micros(20), Some(bytes_per_second));
        let faults = Faults { datagram_bytes, delay, bytes_per_second, ..Faults::default() };
        [robot, console].into_iter().for_each(|node| world.set_faults(node, |it| *it = faults));
        world.run(ms(150));
    }
    let longest = longest_sent(&mut world, robot);
    world.expect_all(reader, &[writer], ms(2000));
    longest
}

fn longest_sent(world: &mut World, node: usize) -> usize {
    world.nodes[node].tapped = Some(Vec::new());
    world.run(ms(50));
    world.nodes[node].tapped.take().unwrap().iter().map(Vec::len).max().unwrap()
}

#[test]
fn a_wide_path_is_filled_only_if_it_is_fast_and_for_as_long_as_it_is_wide() {
    let (wide, frames) = (MAX_DATAGRAM_BYTES, (50.0, 200_000));
    assert_eq!(send_over(&[wide], 2e9, frames), wide);
    assert_eq!(send_over(&[wide], 500e3, (50.0, 8000)), 1472);
    assert_eq!(send_over(&[wide, 1472, 1472], 2e9, frames), 1472);
}

/// A console whose connection has found a fast and wide path both ways.
fn with_wide_console() -> (World, usize, usize) {
    let (mut world, robot, console) = World::with_robot_and_console(1);
    world.hub().steers_truly = true;
    let (delay, datagram_bytes) = (Duration::from_micros(20), MAX_DATAGRAM_BYTES);
    world.set_faults(console, |it| *it = Faults { datagram_bytes, delay, ..Faults::default() });
    let reader = world.read(console, "/desk/echo");
    world.run(ms(50));
    let writer = world.write(console, "/desk/echo", Qos::reliable(), (50.0, 200_000));
    world.run(ms(150));
    assert_eq!(longest_sent(&mut world, console), MAX_DATAGRAM_BYTES);
    world.expect_all(reader, &[writer], ms(2000));
    (world, robot, console)
}

#[test]
fn a_slow_robots_image_reaches_a_subscriber_on_a_wide_path() {
    let (mut world, robot, console) = with_wide_console();
    let uplink = &mut world.nodes[robot].up.faults;
    (uplink.bytes_per_second, uplink.queue) = (Some(15e3), ms(2000));
    let reader = world.read(console, "/amr/photo");
    world.run(ms(100));
    let mut qos = Qos::telemetry();
    qos.ttl = None;
    let writer = world.write(robot, "/amr/photo", qos, (1.0, 200_000));
    world.writer(writer).limit = 1;
    world.run_until(ms(30_000), "the image", |world| !world.reader(reader).messages.is_empty());
}

#[test]
fn a_datagram_fits_the_room_in_its_receivers_socket() {
    let (mut world, _, console) = with_wide_console();
    world.hub().set_socket_bytes(40_000);
    world.write(console, "/desk/scan", Qos::reliable(), (50.0, 30_000));
    world.run(ms(300));
    assert_eq!(longest_sent(&mut world, console), 20_000);
}

#[test]
fn messages_of_any_size_share_a_wide_datagram() {
    for bytes in [3000, MAX_WHOLE_BODY_BYTES, MAX_WHOLE_BODY_BYTES + 1, 30_000] {
        let longest = send_over(&[MAX_DATAGRAM_BYTES], 2e9, (100e6 / bytes as f64, bytes));
        assert!(
            longest > JUMBO_DATAGRAM_BYTES || bytes <= MAX_WHOLE_BODY_BYTES,
            "{bytes}: {longest}"
        );
    }
}

#[test]
fn only_a_fragment_may_be_longer_than_a_jumbo_frame_holds() {
    let Bench { mut world, mut raw, flow, reader } = Bench::new(Qos::telemetry());
    world.close_reader(reader);
    world.set_faults(raw.node, |it| it.datagram_bytes = MAX_DATAGRAM_BYTES);
    for (sequence, bytes) in [(1, MAX_WHOLE_BODY_BYTES), (2, MAX_WHOLE_BODY_BYTES + 1)] {
        raw.send_data(&mut world, flow, sequence, &vec![0; bytes]);
        world.run(ms(10));
        let ledger = world.hub().ledger();
        assert_eq!(
            (ledger.received, ledger.drops.get(DropReason::MalformedFrame)),
            (1, sequence - 1)
        );
    }
}

#[test]
fn a_large_message_whose_subscriber_leaves_halfway_holds_up_no_other() {
    let (mut world, robot, console) = World::with_robot_and_console(1);
    let uplink = &mut world.nodes[robot].up.faults;
    (uplink.bytes_per_second, uplink.queue) = (Some(2e6), ms(200));
    world.read(console, "/amr/map");
    world.run(ms(100));
    let writer = world.write(robot, "/amr/map", Qos::reliable(), (10.0, 1_200_000));
    world.writer(writer).limit = 3;
    world.run(ms(300));
    world.act(console, |core, now| core.close(now));
    let unwanted = |world: &mut World| world.hub().ledger().drops.get(DropReason::NoSubscriber);
    world.run_until(ms(30_000), "the later maps", |world| unwanted(world) == 2);
}
