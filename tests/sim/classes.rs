//! No other class of traffic costs a command, in any queue.

use flowhub::hub::Settings;
use flowhub::{DropReason, Qos, Role};

use crate::ms;
use crate::world::World;

/// A robot and a console on different shards, and the commands between them.
struct Drive {
    world: World,
    robot: usize,
    console: usize,
    reader: usize,
    writer: usize,
}

impl Drive {
    fn new(settings: Settings, command_bytes: usize) -> Drive {
        let mut world = World::with(1, settings, 1);
        world.hub().steers_truly = true;
        let (robot, console) = (world.join("amr", Role::Robot), world.join("desk", Role::Operator));
        let reader = world.read(robot, "/amr/**");
        world.run(ms(100));
        let qos = Qos::command().ttl(ms(5000));
        let writer = world.write(console, "/amr/steer", qos, (200.0, command_bytes));
        world.run(ms(100));
        Drive { world, robot, console, reader, writer }
    }

    fn assert_none_lost(mut self) {
        self.world.stop_writing(self.writer);
        self.world.run(ms(50));
        let messages = &self.world.reader(self.reader).messages;
        let taken = messages.iter().filter(|(_, stamp)| stamp.writer == self.writer).count();
        assert_eq!(taken as u64, self.world.writer(self.writer).published);
    }

    fn drops(&self, reason: DropReason) -> u64 {
        self.world.total().drops.get(reason)
    }
}

#[test]
fn a_ring_that_is_full_of_other_data_takes_commands() {
    let mut settings = Settings::new(2);
    settings.limits.ring_backlog_bytes = 64 << 10;
    let mut drive = Drive::new(settings, 48);
    for (name, qos) in [("/amr/map", Qos::reliable()), ("/amr/video", Qos::telemetry())] {
        drive.world.write(drive.console, name, qos, (50.0, 50_000));
    }
    drive.world.run(ms(500));
    assert_eq!(drive.drops(DropReason::RingFull), 0, "a ring with room turns nothing away");
    for shard in 0..2 {
        drive.world.hub().frozen = (shard, drive.world.now + ms(400));
        drive.world.run(ms(1000));
    }
    assert!(drive.drops(DropReason::RingFull) > 0);
    drive.assert_none_lost();
}

#[test]
fn a_command_in_fragments_finds_reassembly_memory() {
    let mut settings = Settings::new(1);
    settings.limits.reassembly_bytes_per_shard = 20_000;
    let mut drive = Drive::new(settings, 3000);
    drive.world.nodes[drive.robot].up.faults.bytes_per_second = Some(100_000.0);
    drive.world.write(drive.robot, "/amr/map", Qos::reliable(), (1.0, 250_000));
    drive.world.write(drive.console, "/amr/video", Qos::telemetry(), (20.0, 3000));
    drive.world.run(ms(2000));
    assert!(drive.drops(DropReason::ReassemblyFull) > 0);
    drive.assert_none_lost();
}

#[test]
fn a_command_in_fragments_does_not_wait_for_the_congestion_window() {
    let mut drive = Drive::new(Settings::new(2), 3000);
    drive.world.write(drive.console, "/amr/map", Qos::reliable(), (20.0, 100_000));
    // With no ACKs, the bulk data fills the window for good.
    drive.world.nodes[drive.robot].up.faults.dark_until = drive.world.now + ms(1200);
    drive.world.run(ms(1000));
    drive.assert_none_lost();
}

#[test]
fn unread_telemetry_pushes_no_command_out_of_a_subscription() {
    let mut drive = Drive::new(Settings::new(2), 48);
    drive.world.reader(drive.reader).asleep_until = drive.world.now + ms(2000);
    drive.world.write(drive.console, "/amr/video", Qos::telemetry(), (50.0, 400_000));
    drive.world.run(ms(2000));
    assert!(drive.world.core(drive.robot).ledger().drops.get(DropReason::QueueFull) > 0);
    drive.assert_none_lost();
}
