//! What ACKs cost the hub, and that sparing it some delays no data.

use std::time::Duration;

use flowhub::wire::datagram::{Ask, Header};
use flowhub::{Qos, Received, Role};

use crate::ms;
use crate::world::World;

/// A robot sends to a console on a LAN, and both have measured their links.
struct Lan {
    world: World,
    robot: usize,
    console: usize,
    writer: usize,
    reader: usize,
}

impl Lan {
    fn new(qos: Qos, shape: (f64, usize)) -> Lan {
        let (mut world, robot, console) = World::with_robot_and_console(1);
        world.hub().steers_truly = true;
        for node in [robot, console] {
            world.set_faults(node, |faults| faults.delay = Duration::from_micros(100));
        }
        let reader = world.read(console, "/*/data");
        let writer = world.write(robot, "/amr/data", qos, shape);
        world.run(ms(3000));
        Lan { world, robot, console, writer, reader }
    }

    /// A node's datagrams in the next two seconds.
    fn tap(&mut self, node: usize) -> Vec<Vec<u8>> {
        self.world.nodes[node].tapped = Some(Vec::new());
        self.world.reader(self.reader).messages.clear();
        self.world.run(ms(2000));
        self.world.nodes[node].tapped.take().unwrap()
    }

    /// How many of the console's are lazy, and how many are not.
    fn count_datagrams(&mut self) -> (usize, usize) {
        let sent = self.tap(self.console);
        let lazy = sent.iter().filter(|it| asks_for(it, Ask::Lazy)).count();
        (lazy, sent.len() - lazy)
    }

    /// Runs until one more message has been published, and gives its number.
    fn publish_next(&mut self) -> u64 {
        let next = self.world.writer(self.writer).published + 1;
        while self.world.writer(self.writer).published < next {
            self.world.run(Duration::from_micros(50));
        }
        next
    }

    fn longest_delay(&mut self) -> Duration {
        *self.world.reader(self.reader).latencies().last().unwrap()
    }
}

fn asks_for(datagram: &[u8], ask: Ask) -> bool {
    Header::parse(datagram).unwrap().1.asks_for(ask)
}

#[test]
fn a_camera_on_a_clean_link_is_acknowledged_lazily_and_no_frame_waits_for_that() {
    for shape in [(5.0, 20_000), (30.0, 60_000), (200.0, 40_000)] {
        let mut lan = Lan::new(Qos::telemetry(), shape);
        let (lazy, prompt) = lan.count_datagrams();
        // An ACK that takes a heartbeat along is prompt.
        assert!(lazy >= shape.0 as usize * 2 - 5 && prompt <= 5, "{shape:?}: {lazy}, {prompt}");
        assert!(lan.longest_delay() < ms(3), "{shape:?}: {:?}", lan.longest_delay());
    }
}

#[test]
fn small_reliable_messages_share_their_acks_on_both_hops() {
    for shape in [(1000.0, 50), (50.0, 200), (100.0, 3000)] {
        let mut lan = Lan::new(Qos::reliable(), shape);
        let (lazy, prompt) = lan.count_datagrams();
        assert!((8..30).contains(&(lazy + prompt)), "{shape:?}: {lazy}, {prompt}");
        assert!(lan.longest_delay() < ms(1), "{shape:?}: {:?}", lan.longest_delay());
        let asks = lan.tap(lan.robot).iter().filter(|it| asks_for(it, Ask::Ack)).count();
        let datagrams_each = shape.1.div_ceil(1400);
        assert!((8..=24.max(12 * datagrams_each)).contains(&asks), "{shape:?}: {asks}");
    }
}

#[test]
fn a_small_message_that_asked_for_no_ack_is_repaired_by_the_next_or_by_a_probe() {
    for (is_up, is_last, skipped) in (0..20).map(|it| (it % 2 == 0, it % 4 < 2, it / 4)) {
        let mut lan = Lan::new(Qos::reliable(), (100.0, 200));
        (0..=skipped).for_each(|_| _ = lan.publish_next());
        let Lan { world, robot, console, .. } = &mut lan;
        let link =
            if is_up { &mut world.nodes[*robot].up } else { &mut world.nodes[*console].down };
        link.faults.dark_until = world.now + ms(13);
        let lost = lan.publish_next();
        if is_last {
            lan.world.writer(lan.writer).limit = lost;
        }
        lan.world.run(if is_last { ms(145) } else { ms(15) });
        let numbers = lan.world.reader(lan.reader).numbers();
        assert!(numbers.contains(&lost), "{is_up} {is_last} {skipped}");
        assert!(lan.longest_delay() > ms(3), "nothing was lost");
    }
}

#[test]
fn commands_beside_a_stream_do_not_keep_its_loss_from_being_reported() {
    for skipped in 0..8 {
        let mut lan = Lan::new(Qos::reliable(), (50.0, 200));
        let Lan { world, robot, console, writer, reader } = &mut lan;
        world.read_commands(*robot, "/amr/cmd_vel");
        world.write(*console, "/amr/cmd_vel", Qos::command(), (1000.0, 48));
        let goals = world.read(*robot, "/amr/goal");
        *writer = world.write(*console, "/amr/goal", Qos::reliable(), (50.0, 200));
        *reader = goals;
        world.run(ms(3000));
        // Only commands are lost at first, which leaves the link clean for its sender.
        lan.publish_next();
        lan.world.run(ms(5));
        lan.world.nodes[lan.console].up.faults.dark_until = lan.world.now + ms(3);
        (0..=skipped).for_each(|_| _ = lan.publish_next());
        lan.world.run(ms(15));
        lan.world.nodes[lan.console].up.faults.dark_until = lan.world.now + ms(8);
        let lost = lan.publish_next();
        lan.world.run(ms(25));
        assert!(lan.world.reader(goals).numbers().contains(&lost), "{skipped}");
        assert!(lan.longest_delay() > ms(3), "nothing was lost");
    }
}

#[test]
fn a_flush_or_a_close_waits_for_no_later_ack() {
    for (closes, skipped) in (0..10).map(|it| (it % 2 == 0, it / 2)) {
        let mut lan = Lan::new(Qos::reliable(), (100.0, 200));
        (0..=skipped).for_each(|_| _ = lan.publish_next());
        let Lan { world, robot, writer, reader, .. } = &mut lan;
        let flow = world.writer(*writer).handle;
        if closes {
            world.close_writer(*writer);
            world.run(ms(25));
            assert!(matches!(world.reader(*reader).others.last(), Some((_, Received::Closed(..)))));
        } else {
            world.act(*robot, |core, now| core.is_flushed(now, flow)).unwrap();
            world.run(ms(1));
            assert!(world.act(*robot, |core, now| core.is_flushed(now, flow)).unwrap());
        }
    }
}

#[test]
fn a_clean_link_that_loses_a_last_message_repairs_it_and_then_asks_promptly() {
    for (qos, bytes) in [(Qos::telemetry(), 20_000), (Qos::reliable(), 2000)] {
        let mut lan = Lan::new(qos, (10.0, bytes));
        lan.world.run(ms(2000));
        let (lazy, prompt) = lan.count_datagrams();
        assert!(lazy > prompt, "{lazy}, {prompt}");
        let next = lan.publish_next();
        let Lan { world, console, reader, .. } = &mut lan;
        world.nodes[*console].down.faults.dark_until = world.now + ms(3);
        world.run(ms(65));
        assert_eq!(world.reader(*reader).numbers().last(), Some(&next));
        assert!(lan.longest_delay() > ms(3), "nothing was lost");
        assert_eq!(lan.count_datagrams().0, 0);
    }
}

#[test]
fn a_cycle_asks_for_no_more_acks_than_the_next_can_read() {
    let mut world = World::with(1, flowhub::hub::Settings::new(1), 1);
    let robot = world.join("amr", Role::Robot);
    let readers = Vec::from_iter((0..200).map(|index| {
        let console = world.join(&format!("desk-{index}"), Role::Operator);
        world.read(console, "/amr/data")
    }));
    let flow = world.act(robot, |core, now| core.advertise(now, "data", Qos::reliable().into()));
    let flow = flow.unwrap();
    world.run(ms(2000));
    let mut datagram = world.act(robot, |core, now| {
        core.publish(now, flow, b"news").unwrap();
        core.flush(now);
        core.outbox().transmits().find(|it| !it.urgent).unwrap().bytes.to_vec()
    });
    let (from, now) = (world.nodes[robot].address, world.now);
    let now = world.hub().clock.read(now);
    let shard = world.hub().shard(0);
    shard.handle_datagram(now, from.into(), &mut datagram);
    shard.flush(now);
    let sends = shard.outbox().transmits().len();
    assert!((32..128).contains(&sends), "{sends}");

    // The rest follow, and the message is freed once the whole crowd has it.
    world.run(ms(100));
    for reader in readers {
        assert!(matches!(world.reader(reader).others.last(), Some((_, Received::Message(_)))));
    }
    assert_eq!(world.hub().shard(0).readings().sizes().queued_bytes, 0);
}

#[test]
fn a_client_sends_the_start_of_a_large_message_before_it_packs_the_rest() {
    let mut lan = Lan::new(Qos::reliable(), (20.0, 4 << 20));
    let Lan { world, writer, .. } = &mut lan;
    world.writer(*writer).limit = 0;
    world.run(ms(500));
    let (robot, flow) = (world.writer(*writer).node, world.writer(*writer).handle);
    let packed: usize = world.act(robot, |core, now| {
        core.publish(now, flow, &vec![0; 4 << 20]).unwrap();
        core.flush(now);
        assert!(core.deadline() <= now + ms(1));
        core.outbox().transmits().map(|it| it.bytes.len()).sum()
    });
    assert!((200 << 10..256 << 10).contains(&packed), "{packed}");
}
