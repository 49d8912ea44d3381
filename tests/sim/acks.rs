//! What ACKs cost the hub, and that sparing it some delays no data.

use std::time::Duration;

use flowhub::wire::datagram::{Ask, Header};
use flowhub::{Qos, Received, Role};

use crate::ms;
use crate::world::World;

/// A robot sends to a console on a LAN, and both have measured their links.
struct Lan {
    world: World,
    console: usize,
    writer: usize,
    reader: usize,
}

impl Lan {
    fn new(qos: Qos, shape: (f64, usize)) -> Lan {
        let (mut world, robot, console) = World::with_robot_and_console(1);
        for node in [robot, console] {
            world.set_faults(node, |faults| faults.delay = Duration::from_micros(100));
        }
        let reader = world.read(console, "/*/data");
        let writer = world.write(robot, "/amr/data", qos, shape);
        world.run(ms(3000));
        Lan { world, console, writer, reader }
    }

    /// How many of the console's datagrams in the next two seconds are lazy, and how many are not.
    fn count_datagrams(&mut self) -> (usize, usize) {
        self.world.nodes[self.console].tapped = Some(Vec::new());
        self.world.reader(self.reader).messages.clear();
        self.world.run(ms(2000));
        let sent = self.world.nodes[self.console].tapped.take().unwrap();
        let lazy = sent.iter().filter(|it| Header::parse(it).unwrap().1.asks_for(Ask::Lazy));
        let lazy = lazy.count();
        (lazy, sent.len() - lazy)
    }

    fn longest_delay(&mut self) -> Duration {
        *self.world.reader(self.reader).latencies().last().unwrap()
    }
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
fn small_reliable_messages_share_their_acks() {
    let mut lan = Lan::new(Qos::reliable(), (1000.0, 50));
    let (lazy, prompt) = lan.count_datagrams();
    assert!((100..220).contains(&(lazy + prompt)), "{lazy}, {prompt}");
    assert!(lan.longest_delay() < ms(1), "{:?}", lan.longest_delay());
}

#[test]
fn a_clean_link_that_loses_a_last_message_repairs_it_and_then_asks_promptly() {
    for (qos, bytes) in [(Qos::telemetry(), 20_000), (Qos::reliable(), 2000)] {
        let mut lan = Lan::new(qos, (10.0, bytes));
        lan.world.run(ms(2000));
        let (lazy, prompt) = lan.count_datagrams();
        assert!(lazy > prompt, "{lazy}, {prompt}");
        let Lan { world, console, writer, reader } = &mut lan;
        let next = world.writer(*writer).published + 1;
        while world.writer(*writer).published < next {
            world.run(Duration::from_micros(50));
        }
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
