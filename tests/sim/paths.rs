//! A robot with several paths to its hub, some of which fail.

use std::net::SocketAddr;
use std::time::Duration;

use flowhub::client::core::Target;
use flowhub::hub::Settings;
use flowhub::time::Time;
use flowhub::{Event, Qos, Role};

use crate::link::Faults;
use crate::ms;
use crate::sockets::hub_address_on;
use crate::world::{World, hub_address};

const CABLE: usize = 0;
const WIFI: usize = 1;
const NETWORKS: usize = 8;

/// A console that drives a robot and reads its log.
struct Site {
    world: World,
    robot: usize,
    commands: usize,
    log_writer: usize,
    log_reader: usize,
    presence: usize,
}

fn on(network: usize) -> String {
    hub_address_on(0, network).to_string()
}

fn tunnel(network: usize) -> String {
    format!("ws://{}", on(network))
}

fn add_robot(world: &mut World, hubs: &[String]) -> usize {
    let mut credential = world.enroll("amr", Role::Robot);
    credential.hubs = hubs.to_vec();
    let robot = world.join_as(credential);
    world.nodes[robot].other_networks.resize_with(NETWORKS - 1, Default::default);
    robot
}

fn set_network(world: &mut World, node: usize, network: usize, change: impl Fn(&mut Faults)) {
    world.nodes[node].links(network).into_iter().for_each(|link| change(&mut link.faults));
}

fn address(world: &World, node: usize) -> Option<SocketAddr> {
    world.core(node).link().map(|link| link.path.remote)
}

impl Site {
    fn new(seed: u64, hubs: &[String]) -> Site {
        Site::within(World::new(seed), hubs)
    }

    /// It runs for a time that depends on the seed, so that faults fall anywhere between heartbeats.
    fn within(mut world: World, hubs: &[String]) -> Site {
        let (robot, console) = (add_robot(&mut world, hubs), world.join("desk", Role::Operator));
        let commands = world.read_commands(robot, "/amr/cmd_vel");
        let log_reader = world.read(console, "/amr/log");
        let presence = world.read(console, "/presence/*");
        world.run(ms(50));
        world.write(console, "/amr/cmd_vel", Qos::command().ttl(ms(500)), (50.0, 40));
        let log_writer = world.write(robot, "/amr/log", Qos::reliable(), (50.0, 100));
        let phase = world.random.u64(..500);
        world.run(ms(1000 + phase));
        Site { world, robot, commands, log_writer, log_reader, presence }
    }

    fn change(&mut self, network: usize, change: impl Fn(&mut Faults)) {
        set_network(&mut self.world, self.robot, network, change);
    }

    fn cut(&mut self, network: usize) {
        self.change(network, |faults| faults.dark_until = Time::NEVER);
    }

    fn mend(&mut self, network: usize) {
        self.change(network, |faults| faults.dark_until = Time::LONG_AGO);
    }

    fn is_on(&self, network: usize) -> bool {
        address(&self.world, self.robot) == Some(hub_address_on(0, network))
    }

    fn await_network(&mut self, network: usize, limit_ms: u64) -> Duration {
        let (robot, wanted) = (self.robot, Some(hub_address_on(0, network)));
        self.world.run_until(ms(limit_ms), "the move", |world| address(world, robot) == wanted)
    }

    /// Runs on, and gives the longest time in which no command came.
    fn silence_in(&mut self, duration_ms: u64) -> Duration {
        let start = self.world.now;
        self.world.run(ms(duration_ms));
        let end = self.world.now;
        let taken = self.world.reader(self.commands).messages.iter().map(|(taken, _)| *taken);
        let times = [start].into_iter().chain(taken.filter(|&taken| taken > start)).chain([end]);
        Vec::from_iter(times).windows(2).map(|pair| pair[1].since(pair[0])).max().unwrap()
    }

    fn open_sockets(&mut self) -> Vec<Target> {
        self.world.sockets.of(self.robot).map(|(_, socket)| socket.target.clone()).collect()
    }

    /// The same flows have carried everything, and the robot was never said to be offline.
    fn assert_unbroken(&mut self) {
        let world = &mut self.world;
        world.stop_writing(self.log_writer);
        world.run(ms(1000));
        let published = world.writer(self.log_writer).published;
        assert_eq!(world.reader(self.log_reader).numbers(), Vec::from_iter(1..=published));
        assert_eq!(world.reader(self.log_reader).closes(), []);
        assert_eq!(world.presence(self.presence), [true]);
        assert!(!world.events(self.robot).iter().any(|it| matches!(it, Event::Disconnected(_))));
    }
}

#[test]
fn commands_resume_on_a_second_network_and_return_without_a_pause() {
    for seed in 0..12 {
        let mut site = Site::new(seed, &[on(CABLE), on(WIFI)]);
        site.change(WIFI, |faults| faults.delay = ms([1, 20, 50][seed as usize % 3]));
        site.cut(CABLE);
        let silence = site.silence_in(5000);
        assert!(silence < ms(1400) && site.is_on(WIFI), "seed {seed}: {silence:?}");

        site.mend(CABLE);
        assert!(site.silence_in(2900) < ms(100) && site.is_on(WIFI), "seed {seed}");
        assert!(site.silence_in(5500) < ms(100) && site.is_on(CABLE), "seed {seed}");
        let connected = [CABLE, WIFI, CABLE].map(|it| Event::Connected(hub_address_on(0, it)));
        assert_eq!(site.world.events(site.robot), connected, "seed {seed}");
        site.assert_unbroken();
        site.world.run(ms(2000));
        assert_eq!(site.open_sockets(), [Target::Udp(hub_address(0))]);
    }
}

#[test]
fn a_path_that_fails_in_one_direction_is_left_too() {
    for seed in 0..10 {
        let mut site = Site::new(seed, &[on(CABLE), on(WIFI)]);
        site.world.nodes[site.robot].links(CABLE)[seed as usize % 2].faults.loss = 1.0;
        assert!(site.silence_in(1400) < ms(1000) && site.is_on(WIFI), "seed {seed}");
        assert!(site.silence_in(10_000) < ms(100) && site.is_on(WIFI), "seed {seed}");
        site.assert_unbroken();
    }
}

#[test]
fn dead_addresses_do_not_hide_the_last() {
    for seed in 0..5 {
        let mut site = Site::new(seed, &Vec::from_iter((0..NETWORKS).map(on)));
        (0..NETWORKS - 1).for_each(|network| site.cut(network));
        assert!(site.silence_in(3000) < ms(1200) && site.is_on(NETWORKS - 1), "seed {seed}");
        site.assert_unbroken();
    }
}

#[test]
fn a_full_hub_lets_its_clients_move() {
    let mut settings = Settings::new(1);
    settings.limits.connections = 2;
    let mut site = Site::within(World::with(1, settings, 1), &[on(CABLE), on(WIFI)]);
    site.cut(CABLE);
    assert!(site.silence_in(3000) < ms(1000));
}

#[test]
fn random_loss_moves_nothing() {
    let mut site = Site::new(1, &[on(CABLE), on(WIFI)]);
    site.change(CABLE, |faults| faults.loss = 0.05);
    site.world.run(ms(60_000));
    assert_eq!(site.world.events(site.robot), [Event::Connected(hub_address(0))]);
    assert_eq!(site.world.nodes[site.robot].links(WIFI)[0].datagrams, 0);
}

#[test]
fn a_path_that_keeps_failing_is_trusted_ever_later() {
    let mut site = Site::new(2, &[on(CABLE), on(WIFI)]);
    for steady_ms in [3000, 6000, 12_000] {
        site.cut(CABLE);
        site.await_network(WIFI, 1000);
        site.mend(CABLE);
        assert!(site.await_network(CABLE, steady_ms + 2200) >= ms(steady_ms));
    }
    site.world.run(ms(11_000));
    site.cut(CABLE);
    site.await_network(WIFI, 1000);
    for _ in 0..10 {
        site.mend(CABLE);
        site.world.run(ms(2000));
        site.cut(CABLE);
        assert!(site.silence_in(2000) < ms(100) && site.is_on(WIFI));
    }
    site.mend(CABLE);
    site.await_network(CABLE, 6000);
    site.assert_unbroken();
}

#[test]
fn an_idle_client_spends_little_on_a_dead_address_and_still_returns_to_it() {
    let mut world = World::new(3);
    let robot = add_robot(&mut world, &[on(CABLE), on(WIFI)]);
    set_network(&mut world, robot, CABLE, |faults| faults.loss = 1.0);
    world.run(ms(120_000));
    let sent =
        |world: &mut World| [CABLE, WIFI].map(|it| world.nodes[robot].links(it)[0].datagrams);
    let before = sent(&mut world);
    world.run(ms(120_000));
    let after = sent(&mut world);
    assert!(after[CABLE] - before[CABLE] < 20 && after[WIFI] - before[WIFI] <= 241, "{after:?}");
    set_network(&mut world, robot, CABLE, |faults| faults.loss = 0.0);
    world.run_until(ms(14_100), "a return", |world| address(world, robot) == Some(hub_address(0)));
}

#[test]
fn an_idle_client_moves_as_soon_as_a_busy_one() {
    for seed in 0..10 {
        let mut world = World::new(seed);
        let robot = add_robot(&mut world, &[on(CABLE), on(WIFI)]);
        world.run(ms(5000 + 110 * seed));
        world.black_out(robot, ms(5000));
        let wifi = Some(hub_address_on(0, WIFI));
        world.run_until(ms(900), "the move", |world| address(world, robot) == wifi);
    }
}

#[test]
fn a_stuck_port_is_replaced_under_the_same_connection() {
    for seed in 0..10 {
        let mut site = Site::new(seed, &[on(CABLE)]);
        site.world.sockets.of(site.robot).for_each(|(_, socket)| socket.is_stuck = true);
        site.world.nodes[site.robot].down.faults.dark_until = site.world.now + ms(1000);
        assert!(site.silence_in(5000) < ms(1900), "seed {seed}");
        site.assert_unbroken();
    }
}

#[test]
fn every_port_that_was_used_during_an_outage_may_be_stuck() {
    for outage_ms in [3000, 7000, 12_000, 60_000] {
        let mut site = Site::new(outage_ms, &[on(CABLE)]);
        site.cut(CABLE);
        site.world.run(ms(outage_ms));
        assert!(site.open_sockets().len() <= 7);
        site.world.sockets.of(site.robot).for_each(|(_, socket)| socket.is_stuck = true);
        site.mend(CABLE);
        assert!(site.silence_in(5000) < ms(3600), "after {outage_ms} ms");
    }
}

#[test]
fn the_rate_and_the_size_of_the_old_path_are_forgotten_at_both_ends() {
    for is_upload in [true, false] {
        let mut site = Site::new(4, &[on(CABLE), on(WIFI)]);
        site.change(CABLE, |it| (it.bytes_per_second, it.datagram_bytes) = (Some(20e6), 8972));
        site.change(WIFI, |it| {
            (it.bytes_per_second, it.datagram_bytes, it.delay) = (Some(250e3), 1300, ms(20))
        });
        let mut ends = [site.robot, site.world.join("viewer", Role::Operator)];
        ends.rotate_left(usize::from(!is_upload));
        site.world.set_faults(ends[usize::from(is_upload)], |it| it.datagram_bytes = 8972);
        let reader = site.world.read(ends[1], "/amr/map");
        site.world.write(ends[0], "/amr/map", Qos::reliable(), (1000.0, 20_000));
        site.world.run(ms(1000));
        site.cut(CABLE);
        site.await_network(WIFI, 1000);
        let moved = site.world.now;
        // What was in flight on the cable is sent again first.
        site.world.run(ms(2000));
        let before = site.world.reader(reader).messages.len();
        site.world.run(ms(2000));
        let carried = (site.world.reader(reader).messages.len() - before) * 20_000;
        assert!(carried > 380_000, "upload {is_upload}: {carried} bytes");
        let commands = &site.world.reader(site.commands).messages;
        let since_move = commands.iter().filter(|(taken, _)| *taken > moved);
        assert!(since_move.count() > 180, "upload {is_upload}");
    }
}

#[test]
fn a_client_whose_own_address_changes_starts_afresh_too() {
    let mut site = Site::new(4, &[on(CABLE)]);
    let writer = site.world.write(site.robot, "/amr/map", Qos::reliable(), (10.0, 20_000));
    let console = site.world.reader(site.log_reader).node;
    site.world.read(console, "/amr/map");
    site.world.run(ms(1000));
    site.world.stop_writing(writer);
    site.world.run(ms(200));
    let mtu = |world: &World| world.core(site.robot).link().unwrap().mtu;
    assert_eq!(mtu(&site.world), 1500);
    site.world.readdress(site.robot);
    site.world.run_until(ms(100), "the first MTU", |world| mtu(world) == 1260);
}

#[test]
fn a_measurement_finds_the_mtu_of_a_path_that_drops_in_silence() {
    for (packet_bytes, carried, lost) in [
        (576, 576, Some(1000)),
        (1220, 1200, Some(1260)),
        (1420, 1400, Some(1480)),
        (9000, 9000, None),
    ] {
        let mut world = World::new(packet_bytes as u64);
        let robot = world.join("amr", Role::Robot);
        world.set_faults(robot, |it| (it.datagram_bytes, it.delay) = (packet_bytes - 28, ms(20)));
        let measure = |world: &mut World| world.act(robot, |core, now| core.measure_mtu(now));
        world
            .run_until(ms(4000), "a reading", |world| measure(world).is_some_and(|it| it.is_final));
        assert_eq!(measure(&mut world).map(|it| (it.carried, it.lost)), Some((carried, lost)));
    }
}

#[test]
fn another_hub_in_the_list_is_taken_only_when_no_path_leads_to_the_same_one() {
    let hubs = [on(CABLE), hub_address_on(1, 2).to_string(), on(WIFI)];
    let mut site = Site::within(World::federation(5), &hubs);
    site.cut(CABLE);
    assert!(site.silence_in(30_000) < ms(1000) && site.is_on(WIFI));
    assert_eq!(site.world.nodes[site.robot].links(2)[0].datagrams, 1);
    site.assert_unbroken();

    site.cut(WIFI);
    assert!(site.silence_in(4000) < ms(3000));
    site.mend(CABLE);
    assert!(site.silence_in(30_000) < ms(100));
    assert_eq!(address(&site.world, site.robot), Some(hub_address_on(1, 2)));
}

#[test]
fn the_first_hub_is_preferred_however_long_the_network_was_down() {
    for seed in 0..10 {
        let mut world = World::with(seed, Settings::new(1), 2);
        let robot = world.join("amr", Role::Robot);
        world.black_out(robot, ms(20_000));
        let sent = |world: &mut World| world.nodes[robot].up.datagrams;
        world.run(ms(10_000));
        world.run_until(ms(200), "the end of a round", |world| sent(world) % 2 == 0);
        world.black_out(robot, ms(0));
        world.run(ms(2500));
        assert_eq!(address(&world, robot), Some(hub_address(0)), "seed {seed}");
    }
}

#[test]
fn a_tunnel_is_open_only_while_udp_does_not_answer() {
    for seed in 0..5 {
        let mut site = Site::new(seed, &[tunnel(WIFI), on(CABLE)]);
        assert_eq!(site.world.nodes[site.robot].links(WIFI)[0].datagrams, 0);
        site.cut(CABLE);
        assert!(site.silence_in(8000) < ms(2000) && site.is_on(WIFI), "seed {seed}");
        site.mend(CABLE);
        assert!(site.silence_in(9000) < ms(100) && site.is_on(CABLE), "seed {seed}");
        assert_eq!(site.open_sockets(), [Target::Udp(hub_address(0))]);
        site.assert_unbroken();
    }
}

#[test]
fn many_dead_addresses_do_not_hold_up_a_tunnel() {
    let mut world = World::new(6);
    let dead = (1..=40).map(|host| format!("127.0.{CABLE}.{host}:1"));
    let robot = add_robot(&mut world, &Vec::from_iter(dead.chain([tunnel(WIFI)])));
    set_network(&mut world, robot, CABLE, |faults| faults.dark_until = Time::NEVER);
    world.run(ms(450));
    assert_eq!(address(&world, robot), None);
    world.run(ms(250));
    assert_eq!(address(&world, robot), Some(hub_address_on(0, WIFI)));
}

#[test]
fn a_tunnel_that_breaks_is_replaced_at_once() {
    let mut site = Site::new(6, &[tunnel(CABLE)]);
    let (socket, _) = site.world.sockets.of(site.robot).next().unwrap();
    site.world.act(site.robot, |core, now| core.handle_socket_failure(now, socket, "reset"));
    assert!(site.silence_in(1000) < ms(100));
    site.assert_unbroken();
}

fn lookups(world: &mut World, node: usize) -> Vec<String> {
    world
        .act(node, |core, _| std::iter::from_fn(|| Some(core.poll_lookup()?.to_string())).collect())
}

fn resolve(world: &mut World, node: usize, name: &str, network: Option<usize>) {
    let found =
        network.map(|network| vec![hub_address_on(0, network)]).ok_or("no such name".into());
    world.act(node, |core, now| core.handle_lookup(now, name, found));
}

#[test]
fn a_slow_name_holds_up_no_other_and_is_preferred_once_it_resolves() {
    let mut world = World::new(7);
    let names = ["cable:1", "wifi:1", "none:1"].map(String::from);
    let robot = add_robot(&mut world, &names);
    assert_eq!(lookups(&mut world, robot), names);
    resolve(&mut world, robot, "none:1", None);
    let obstacle = world.core(robot).obstacle().0.to_string();
    assert!(obstacle.contains("cable:1 (cannot resolve it: the resolver has not answered)"));
    assert!(obstacle.contains("none:1 (cannot resolve it: no such name)"));

    resolve(&mut world, robot, "wifi:1", Some(WIFI));
    world.run(ms(150));
    assert_eq!(address(&world, robot), Some(hub_address_on(0, WIFI)));
    world.run(ms(20_000));
    assert_eq!(lookups(&mut world, robot), ["none:1"]);
    resolve(&mut world, robot, "cable:1", Some(CABLE));
    world.run(ms(4100));
    assert_eq!(address(&world, robot), Some(hub_address(0)));
}

#[test]
fn a_name_keeps_its_addresses_while_the_resolver_fails_and_follows_it_afterwards() {
    let mut world = World::new(8);
    let robot = add_robot(&mut world, &["hub:1".into()]);
    for (answer, network) in [(Some(CABLE), CABLE), (None, CABLE), (Some(WIFI), WIFI)] {
        world.kill_hub(0);
        world.run(ms(11_000));
        assert_eq!(lookups(&mut world, robot), ["hub:1"]);
        resolve(&mut world, robot, "hub:1", answer);
        world.start_hub(0);
        world.run(ms(2500));
        assert_eq!(address(&world, robot), Some(hub_address_on(0, network)));
    }
}

/// Whatever has happened to its networks, a robot ends on the first that works, with one socket.
#[test]
fn random_faults_end_on_the_preferred_path() {
    for seed in 0..12 {
        let mut site = Site::new(seed, &[on(0), on(1), tunnel(2)]);
        for _ in 0..12 {
            let random = &mut site.world.random;
            let (network, delay, pause) =
                (random.usize(..3), random.u64(1..80), random.u64(..2500));
            let loss = [0.0, 0.2, 1.0, 1.0][random.usize(..4)];
            site.change(network, |faults| (faults.loss, faults.delay) = (loss, ms(delay)));
            site.world.run(ms(pause));
        }
        (0..3).for_each(|network| site.change(network, |faults| faults.loss = 0.0));
        site.world.run(ms(3000));
        site.await_network(0, 30_000);
        assert!(site.silence_in(2100) < ms(200), "seed {seed}");
        // A socket that was opened for a hello stays open for as long as an answer may take.
        site.world.run(ms(8000));
        assert_eq!(site.open_sockets(), [Target::Udp(hub_address(0))], "seed {seed}");
    }
}
