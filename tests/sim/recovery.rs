//! Addresses change, links go dark and everything restarts, with no application code.

use flowhub::hub::Settings;
use flowhub::wire::datagram::{Ask, Header};
use flowhub::{CloseCause, DropReason, Error, Event, Farewell, Qos, Role};

use crate::ms;
use crate::world::{World, hub_address};

/// A robot that streams to a console, which also watches who is there.
struct Stream {
    world: World,
    robot: usize,
    console: usize,
    reader: usize,
    writer: usize,
    presence: usize,
}

impl Stream {
    fn new(seed: u64, qos: Qos) -> Stream {
        Stream::within(World::new(seed), qos)
    }

    fn within(mut world: World, qos: Qos) -> Stream {
        let (robot, console) = (world.join("amr", Role::Robot), world.join("desk", Role::Operator));
        let (reader, presence) =
            (world.read(console, "/amr/odometry"), world.read(console, "/presence/*"));
        world.run(ms(50));
        let writer = world.write(robot, "/amr/odometry", qos, (50.0, 100));
        world.run(ms(500));
        Stream { world, robot, console, reader, writer, presence }
    }

    fn expect_fresh(&mut self, limit_ms: u64) {
        self.world.expect_fresh(self.reader, self.writer, ms(limit_ms));
    }

    fn sightings(&mut self) -> Vec<bool> {
        self.world.presence(self.presence)
    }

    fn assert_nothing_missed(&mut self) {
        self.world.stop_writing(self.writer);
        self.world.run(ms(1000));
        assert_eq!(
            self.world.reader(self.reader).numbers(),
            Vec::from_iter(1..=self.world.writer(self.writer).published)
        );
    }
}

#[test]
fn f8_flows_go_on_when_an_address_changes() {
    for (seed, roams_robot) in (0..10).zip([true, false].into_iter().cycle()) {
        let mut stream = Stream::new(seed, Qos::reliable());
        for _ in 0..3 {
            stream.world.readdress(if roams_robot { stream.robot } else { stream.console });
            stream.expect_fresh(1000);
            stream.world.run(ms(seed * 70));
        }
        stream.assert_nothing_missed();
        assert_eq!(stream.world.reader(stream.reader).closes(), []);
        assert_eq!(
            (stream.world.events(stream.robot).len(), stream.world.events(stream.console).len()),
            (1, 1)
        );
    }
}

#[test]
fn f8_a_copied_datagram_moves_nothing_even_if_it_comes_first() {
    let mut stream = Stream::new(8, Qos::reliable());
    let credential = stream.world.enroll("elsewhere", Role::Observer);
    let elsewhere = stream.world.add_machine(credential);
    stream.world.nodes[stream.console].up.faults.delay = ms(20);
    let mut copied_bytes = 0;
    for _ in 0..400 {
        stream.world.nodes[stream.console].tapped = Some(Vec::new());
        stream.world.run(ms(5));
        for datagram in stream.world.nodes[stream.console].tapped.take().unwrap() {
            copied_bytes += datagram.len();
            stream.world.send(elsewhere, 0, &datagram);
        }
    }
    stream.assert_nothing_missed();
    assert!(stream.world.reader(stream.reader).latencies().last().unwrap() < &ms(30));
    assert!(stream.world.hub().ledger().drops.get(DropReason::Replayed) > 10);
    let answers = &stream.world.nodes[elsewhere].unread;
    assert!(
        answers.iter().all(|datagram| datagram.len() < 100)
            && answers.concat().len() <= copied_bytes
    );
}

#[test]
fn a_replayed_handshake_displaces_nothing() {
    let mut world = World::new(8);
    let robot = world.join("amr", Role::Robot);
    world.nodes[robot].tapped = Some(Vec::new());
    world.run(ms(100));
    for datagram in world.nodes[robot].tapped.take().unwrap() {
        world.send(robot, 0, &datagram);
        world.run(ms(10));
    }
    world.run(ms(12_000));
    assert_eq!((world.events(robot).len(), world.hub().directory.sizes().connections), (1, 1));
    assert_eq!(world.hub().shard_sizes().iter().map(|sizes| sizes.connections).sum::<usize>(), 1);
}

#[test]
fn f9_blackouts_of_any_length_end_with_one_connection_and_working_flows() {
    for blackout in [1000, 1500, 3000, 6000, 9000, 9900, 10_000, 10_200, 11_000, 15_000, 30_000] {
        let mut stream = Stream::new(blackout, Qos::reliable());
        stream.world.black_out(stream.robot, ms(blackout));
        stream.world.run(ms(blackout));
        stream.expect_fresh(2500);
        stream.world.run(ms(11_000));
        assert_eq!(
            stream.world.hub().shard_sizes().iter().map(|sizes| sizes.connections).sum::<usize>(),
            2
        );
        let sightings = stream.sightings();
        assert_eq!(sightings.last(), Some(&true));
        if blackout <= 9000 {
            assert_eq!(sightings, [true]);
            stream.assert_nothing_missed();
        } else if blackout >= 11_000 {
            assert_eq!(sightings, [true, false, true]);
        }
    }
}

#[test]
fn f10_a_restarted_publisher_is_heard_from_its_first_message_and_its_old_run_is_not() {
    let mut stream = Stream::new(10, Qos::telemetry());
    stream.world.nodes[stream.robot].up.faults.delay = ms(300);
    stream.world.run(ms(200));
    stream.world.boot(stream.robot);
    stream.world.nodes[stream.robot].up.faults.delay = ms(1);
    let second = stream.world.write(stream.robot, "/amr/odometry", Qos::telemetry(), (50.0, 100));
    stream.world.run(ms(1000));
    let messages = &stream.world.reader(stream.reader).messages;
    let first = messages.iter().position(|(_, stamp)| stamp.writer == second).unwrap();
    assert!(
        messages[first..]
            .iter()
            .zip(1..)
            .all(|((_, stamp), number)| (stamp.writer, stamp.number) == (second, number))
    );
    let drops = stream.world.hub().ledger().drops;
    assert!(drops.get(DropReason::UnknownChannel) + drops.get(DropReason::StaleEpoch) >= 9);
}

#[test]
fn f10_a_late_request_from_the_old_run_takes_nothing_from_the_new_one() {
    let (mut world, robot, console) = World::with_robot_and_console(10);
    let reader = world.read(console, "/amr/odometry");
    let mut writer = 0;
    for delay in [300, 1] {
        world.nodes[robot].up.faults.delay = ms(delay);
        writer = world.write(robot, "/amr/odometry", Qos::telemetry(), (50.0, 100));
        world.serve(robot, "stop");
        world.run(ms(10));
        if delay > 1 {
            world.boot(robot);
        }
    }
    world.run(ms(1000));
    let call = world.call(console, "/amr/stop", ms(100));
    world.expect_fresh(reader, writer, ms(100));
    world.run(ms(100));
    assert_eq!(world.apps.calls[call].runs, 1);
}

#[test]
fn f11_flows_are_back_within_3_s_of_a_hub_restart() {
    for (seed, downtime) in (0..24).zip([0, 100, 1400, 4000, 12_000, 60_000].into_iter().cycle()) {
        let mut stream = Stream::new(seed, Qos::reliable());
        stream.world.kill_hub(0);
        stream.world.run(ms(downtime));
        stream.world.start_hub(0);
        stream.expect_fresh(3000);
        let gaps = stream.world.reader(stream.reader).gaps();
        assert!(gaps.iter().all(|gap| gap.count.is_some_and(|count| count < 3)), "{gaps:?}");
    }
}

#[test]
fn f11_hub_publisher_and_subscriber_start_in_any_order() {
    for order in ["hps", "hsp", "phs", "psh", "shp", "sph"] {
        let mut world = World::new(11);
        world.kill_hub(0);
        let (mut reader, mut writer) = (0, 0);
        for part in order.chars() {
            world.run(ms(4000));
            match part {
                'h' => world.start_hub(0),
                'p' => {
                    let robot = world.join("amr", Role::Robot);
                    writer = world.write(robot, "/amr/odometry", Qos::telemetry(), (50.0, 100));
                }
                _ => {
                    let console = world.join("desk", Role::Observer);
                    reader = world.read(console, "/amr/odometry");
                }
            }
        }
        world.expect_fresh(reader, writer, ms(3000));
    }
}

#[test]
fn a_client_with_two_hubs_moves_to_the_second_within_3_s() {
    for seed in 0..10 {
        let mut stream = Stream::within(World::with(seed, Settings::new(2), 2), Qos::telemetry());
        stream.world.run(ms(seed * 50));
        stream.world.kill_hub(0);
        stream.world.run(ms(10));
        stream.expect_fresh(2990);
        assert_eq!(
            stream.world.events(stream.robot).last(),
            Some(&Event::Connected(hub_address(1)))
        );
    }
}

#[test]
fn a_hub_that_shuts_down_delivers_what_it_has_and_says_so() {
    let mut stream = Stream::new(12, Qos::reliable());
    stream.world.black_out(stream.console, ms(800));
    stream.world.run(ms(500));
    stream.world.drain_hub(0);
    let confirmed = stream.world.writer(stream.writer).published;
    stream.world.run_until(ms(1000), "the hub's end", |world| world.hubs[0].is_none());
    stream.world.run(ms(10));
    assert!(
        stream.world.reader(stream.reader).numbers().starts_with(&Vec::from_iter(1..confirmed))
    );
    assert_eq!(stream.world.reader(stream.reader).closes()[0].cause, Some(CloseCause::HubShutdown));
    for node in [stream.robot, stream.console] {
        assert_eq!(
            stream.world.events(node).last(),
            Some(&Event::Disconnected(Farewell::HubShutdown))
        );
    }
    stream.world.start_hub(0);
    stream.expect_fresh(1500);
}

#[test]
fn keys_change_in_mid_stream_on_a_bad_link() {
    let mut settings = Settings::new(2);
    settings.timers.rekey_bits = 5;
    let mut stream = Stream::within(World::with(13, settings, 1), Qos::reliable());
    for node in [stream.robot, stream.console] {
        stream.world.set_faults(node, |faults| (faults.loss, faults.jitter) = (0.1, ms(30)));
    }
    stream.world.run(ms(20_000));
    stream.assert_nothing_missed();
    assert!(stream.world.nodes[stream.robot].up.datagrams > 30 << 5);
    assert_eq!(stream.world.total().drops.get(DropReason::Unauthentic), 0);
}

#[test]
fn f13_two_robots_with_one_identity_do_not_evict_each_other_in_a_loop() {
    let mut stream = Stream::new(13, Qos::telemetry());
    let twin = stream.world.join_as(stream.world.nodes[stream.robot].credential.clone());
    let second = stream.world.write(twin, "/amr/odometry", Qos::telemetry(), (50.0, 100));
    stream.world.run(ms(2000));
    stream.world.start_hub(0);
    stream.world.run(ms(10_000));
    let error = stream.world.writer(stream.writer).error.clone().unwrap();
    assert!(
        matches!(error, Error::FlowClosed { .. })
            && error.to_string().contains("taken over by amr"),
        "{error}"
    );
    let mut writers: Vec<_> =
        stream.world.reader(stream.reader).messages.iter().map(|(_, stamp)| stamp.writer).collect();
    writers.dedup();
    assert_eq!(writers, [stream.writer, second]);
    stream.world.expect_fresh(stream.reader, second, ms(100));
}

#[test]
fn f14_the_end_of_an_old_lease_does_not_mark_a_robot_offline() {
    let mut stream = Stream::new(14, Qos::telemetry());
    stream.world.boot(stream.robot);
    stream.world.run(ms(15_000));
    assert_eq!(
        (stream.sightings(), stream.world.hub().directory.sizes().connections),
        (vec![true], 2)
    );
    stream.world.kill(stream.robot);
    stream.world.run(ms(10_100));
    assert_eq!(stream.sightings(), [true, false]);
}

#[test]
fn a_request_that_a_dead_hub_never_answered_is_made_again_in_full() {
    let mut stream = Stream::new(15, Qos::telemetry());
    let twin = stream.world.join_as(stream.world.nodes[stream.robot].credential.clone());
    stream.world.serve(stream.robot, "dock");
    stream.world.run(ms(100));
    stream.world.black_out(twin, ms(12_000));
    let second = stream.world.write(twin, "/amr/odometry", Qos::telemetry(), (50.0, 100));
    let service = stream.world.act(twin, |core, now| core.serve(now, "dock")).unwrap();
    stream.world.run(ms(12_000));
    stream.world.expect_fresh(stream.reader, second, ms(3000));
    assert!(stream.world.core(twin).is_serving(service).unwrap());
}

#[test]
fn a_quiet_client_sends_half_the_heartbeats_until_its_link_loses_one() {
    let (mut world, robot, console) = World::with_robot_and_console(1);
    world.read(console, "/*/battery");
    let name = format!("/{}/battery", world.core(robot).name());
    let sent_in_20_s = |world: &mut World| {
        world.run(ms(4000));
        world.nodes[robot].tapped = Some(Vec::new());
        world.run(ms(20_000));
        world.nodes[robot].tapped.take().unwrap().len()
    };
    assert!((19..=20).contains(&sent_in_20_s(&mut world)));
    let writer = world.write(robot, &name, Qos::telemetry(), (1.0, 30));
    assert_eq!(sent_in_20_s(&mut world), 20, "each heartbeat rides on a message");
    world.close_writer(writer);
    for _ in 0..10 {
        world.black_out(robot, ms(200));
        world.run(ms(330));
    }
    assert!((39..=41).contains(&sent_in_20_s(&mut world)));
    assert!(!world.events(robot).contains(&Event::Degraded));
}

#[test]
fn only_an_idle_clients_heartbeats_are_lazy_and_their_wait_is_not_taken_for_delay() {
    let (mut world, robot, console) = World::with_robot_and_console(1);
    world.set_faults(robot, |faults| faults.delay = ms(2));
    let lazy_share = |world: &mut World| {
        world.run(ms(4000));
        world.nodes[robot].tapped = Some(Vec::new());
        for _ in 0..20 {
            world.run(ms(1000));
            let round_trip = world.core(robot).link().unwrap().round_trip;
            assert!(round_trip.abs_diff(ms(4)) < ms(1), "{round_trip:?}");
        }
        let sent = world.nodes[robot].tapped.take().unwrap();
        let lazy = sent.iter().filter(|it| Header::parse(it).unwrap().1.asks_for(Ask::Lazy));
        lazy.count() as f64 / sent.len() as f64
    };
    assert_eq!(lazy_share(&mut world), 1.0);
    world.read(console, "/*/odometry");
    let name = format!("/{}/odometry", world.core(robot).name());
    world.write(robot, &name, Qos::telemetry(), (7.0, 30));
    assert_eq!(lazy_share(&mut world), 0.0);
}
