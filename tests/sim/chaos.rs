//! A random fleet under random faults. Then all is healed, and everything must work and add up.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use flowhub::hub::Settings;
use flowhub::time::Time;
use flowhub::{Class, DropReason, Event, Farewell, Ledger, Priority, Qos, Role, SubscribeOptions};

use crate::faulty_client::FaultyClient;
use crate::link::Faults;
use crate::ms;
use crate::world::World;

/// Longer than some blackouts and shorter than others.
const SESSION_MS: u32 = 4000;
const DEFAULT_SEEDS: Range<u64> = 0..60;
/// For each thread.
const FAILURES_SHOWN: usize = 10;
/// The largest datagrams that paths carry.
pub const WIDTHS: [usize; 8] = [548, 1000, 1232, 1472, 1472, 1472, 8972, 65_488];
/// Messages a second, and their bytes.
const SHAPES: [(f64, usize); 7] =
    [(40.0, 30), (40.0, 100), (10.0, 1186), (10.0, 1187), (4.0, 9000), (1.0, 40), (1.0, 60_000)];
const LARGE_SHAPES: [(f64, usize); 3] = [(3.0, 70_000), (1.0, 300_000), (0.5, 1_200_000)];
/// It goes in one frame on any path.
const WHOLE_BYTES: usize = 500;
/// For how long the healed flows' rates are measured.
const MEASURED: Duration = ms(2000);

#[test]
fn chaos() {
    try_seeds(DEFAULT_SEEDS, |seed| _ = Fleet::new(seed).live());
}

/// Runs `live` for each of the usual seeds, or of those in `FLOWHUB_SEEDS`.
pub fn try_seeds(usual: Range<u64>, live: fn(u64)) {
    let seeds = std::env::var("FLOWHUB_SEEDS").map_or(usual, |text| {
        let number = |text: &str| {
            text.trim()
                .parse::<u64>()
                .expect("FLOWHUB_SEEDS is a seed, or a range such as 0..10000")
        };
        text.split_once("..")
            .map_or_else(|| number(&text)..number(&text) + 1, |(from, to)| number(from)..number(to))
    });
    let next = AtomicU64::new(seeds.start);
    let work = || {
        let mine = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed))
            .take_while(|seed| *seed < seeds.end);
        let fails = |&seed: &u64| std::panic::catch_unwind(|| live(seed)).is_err();
        mine.filter(fails).take(FAILURES_SHOWN).collect::<Vec<_>>()
    };
    let failed: Vec<u64> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..std::thread::available_parallelism().unwrap().get())
            .map(|_| scope.spawn(work))
            .collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert!(failed.is_empty(), "seeds {failed:?} failed; repeat one with FLOWHUB_SEEDS");
}

#[test]
fn a_seed_replays_exactly() {
    assert_eq!(Fleet::new(7).live(), Fleet::new(7).live());
    assert_ne!(Fleet::new(7).live(), Fleet::new(8).live());
}

struct Fleet {
    seed: u64,
    world: World,
    robots: Range<usize>,
    consoles: Range<usize>,
    /// What each node runs now.
    writers: Vec<Vec<usize>>,
    readers: Vec<Vec<usize>>,
    /// The first robot's other writers.
    swarm: Vec<usize>,
    /// In a gentle run no connection or subscription ends early, so the counts must match exactly.
    is_gentle: bool,
    has_large_messages: bool,
    /// The readers that asked for a lower rate.
    thinned: Vec<usize>,
    faulty: Option<FaultyClient>,
    /// When each disturbance came, its number, and the node and span that were drawn for it.
    story: Vec<(Time, u8, usize, Duration)>,
}

impl Drop for Fleet {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("seed {} failed at {:?}, after {:?}", self.seed, self.world.now, self.story);
            println!("{:?}", self.world.settings.limits);
            for (index, node) in self.world.nodes.iter().enumerate() {
                let widths = [&node.up, &node.down].map(|link| link.faults.datagram_bytes);
                let drops = node.core.as_ref().map(|it| Vec::from_iter(it.ledger().drops.iter()));
                println!("n{index}, behind n{} with {widths:?}, dropped {drops:?}", node.behind);
                println!("n{index} saw {:?}", node.events);
            }
            for hub in self.world.hubs.iter().flatten() {
                let drops = Vec::from_iter(hub.ledger().drops.iter());
                println!("the hub has {:?}, and dropped {drops:?}", hub.shard_sizes());
            }
            for writer in self.writers.concat().iter().map(|&index| &self.world.apps.writers[index])
            {
                let core = self.world.nodes[writer.node].core.as_ref();
                let status = core.and_then(|core| core.publication(writer.handle));
                println!(
                    "{} published {} of {} bytes: {status:?}",
                    writer.name, writer.published, writer.bytes
                );
            }
        }
    }
}

impl Fleet {
    fn new(seed: u64) -> Fleet {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut settings = Settings::new(random.usize(2..=4));
        settings.timers.session_ms = SESSION_MS;
        settings.timers.rekey_bits = random.u8(9..=12);
        settings.limits.ring_backlog_bytes = [500, 20_000, 1 << 20][random.usize(..3)];
        settings.limits.reassembly_bytes_per_shard = [5000, 80_000, 64 << 20][random.usize(..3)];
        settings.limits.memory_bytes = [Some(64 << 20), None][random.usize(..2)];
        let has_large_messages = random.u8(..8) == 0;
        let (robots, nodes) = (random.usize(1..=3), random.usize(4..=5));
        let mut fleet = Fleet {
            seed,
            world: World::with(seed, settings, 1),
            robots: 0..robots,
            consoles: robots..nodes,
            writers: vec![Vec::new(); nodes],
            readers: vec![Vec::new(); nodes],
            swarm: Vec::new(),
            is_gentle: random.u8(..3) == 0,
            has_large_messages,
            thinned: Vec::new(),
            faulty: None,
            story: Vec::new(),
        };
        for node in 0..nodes {
            let role = if node < robots {
                Role::Robot
            } else if node == robots {
                Role::Operator
            } else {
                Role::Observer
            };
            fleet.world.join(&format!("n{node}"), role);
            fleet.worsen_link(node);
            fleet.start_programs(node);
        }
        if random.u8(..4) == 0 {
            let first = random.usize(..nodes - 1);
            let faults = fleet.world.nodes[first].up.faults;
            fleet.world.share_link(&Vec::from_iter(first..random.usize(first + 2..=nodes)), faults);
        }
        if !fleet.is_gentle && random.bool() {
            fleet.faulty = Some(FaultyClient::join(&mut fleet.world));
        }
        fleet
    }

    fn live(mut self) -> (Ledger, Time) {
        let rounds = self.world.random.usize(10..40);
        let swarm_round = (self.seed % 50 == 49).then(|| self.world.random.usize(..rounds));
        for round in 0..rounds {
            if swarm_round == Some(round) {
                self.add_swarm();
            }
            let pause = ms(self.world.random.u64(..400));
            self.world.run(pause);
            self.faulty.iter_mut().for_each(|faulty| faulty.misbehave(&mut self.world));
            self.disturb();
        }
        let dead_ones_gone = self.world.now + ms(self.world.settings.timers.closed_after_ms.into());
        self.heal();
        self.demand_progress();
        self.demand_rates();
        // Until then, the start of a rebooted robot's last message may fill a small store.
        if self.is_cramped() {
            self.world.run(dead_ones_gone.since(self.world.now));
        }
        self.demand_bulk();
        self.wind_down();
        self.faulty.iter().for_each(|faulty| faulty.judge(&self.world));
        (self.world.total(), self.world.now)
    }

    fn start_programs(&mut self, node: usize) {
        (self.writers[node], self.readers[node]) = (Vec::new(), Vec::new());
        let world = &mut self.world;
        self.swarm.retain(|&writer| world.writer(writer).node != node);
        if self.robots.contains(&node) {
            self.readers[node].push(world.read_commands(node, &format!("/n{node}/cmd_vel")));
            world.serve(node, "stop");
            // None of these is allowed, and the oracle is watching.
            world.read(node, "/**");
            world.write(node, &format!("/n{}/forged", node + 1), Qos::telemetry(), (5.0, 0));
            (0..2 + usize::from(self.has_large_messages)).for_each(|_| self.add_writer(node));
            return;
        }
        self.add_reader(node);
        if node == self.consoles.start {
            for robot in self.robots.clone() {
                self.writers[node].push(self.world.write(
                    node,
                    &format!("/n{robot}/cmd_vel"),
                    Qos::command(),
                    (20.0, 48),
                ));
            }
        }
    }

    fn add_writer(&mut self, node: usize) {
        let random = &mut self.world.random;
        let mut qos = if random.bool() { Qos::reliable() } else { Qos::telemetry() };
        qos.ttl = [None, qos.ttl, Some(ms(150)), Some(ms(700))][random.usize(..4)];
        qos.priority = [Priority::High, Priority::Normal, Priority::Low][random.usize(..3)];
        qos.latched = random.u8(..5) == 0;
        qos.max_rate_hz = (random.u8(..5) == 0).then_some(15.0);
        let shape = match self.has_large_messages && random.u8(..4) > 0 {
            true => LARGE_SHAPES[random.usize(..LARGE_SHAPES.len())],
            false => SHAPES[random.usize(..SHAPES.len())],
        };
        // The hub makes a latched flow wait for as long as others' values fill their memory.
        qos.latched &= shape.1 < 1 << 20 || self.world.settings.limits.memory_bytes.is_none();
        let name = format!("/n{node}/data/{}", self.world.apps.writers.len());
        self.writers[node].push(self.world.write(node, &name, qos.burst(4), shape));
    }

    /// Thousands of flows that each publish twice. They stay open until their robot restarts.
    fn add_swarm(&mut self) {
        let (world, robot) = (&mut self.world, self.robots.start);
        for index in 0..world.random.usize(1000..3000) {
            let qos = if index % 4 == 0 { Qos::telemetry() } else { Qos::reliable() };
            let bytes = if index % 10 == 1 { 3000 } else { 50 };
            let writer = world.write(robot, &format!("/n{robot}/data/s{index}"), qos, (1.0, bytes));
            world.writer(writer).limit = 2;
            self.swarm.push(writer);
        }
    }

    fn add_reader(&mut self, node: usize) {
        let kind = self.world.random.u8(..5);
        self.thinned.extend((kind == 0).then_some(self.world.apps.readers.len()));
        let options = match kind {
            0 => SubscribeOptions::new().best_effort().max_rate(7.0),
            1 => SubscribeOptions::new().ttl(ms(400)),
            _ => SubscribeOptions::new(),
        };
        self.readers[node].push(self.world.read_with(node, "/*/data/**", options));
    }

    fn worsen_link(&mut self, node: usize) {
        let gateway = self.world.nodes[node].behind;
        let (random, node) = (&mut self.world.random, &mut self.world.nodes[gateway]);
        for link in [&mut node.up, &mut node.down] {
            link.faults = Faults {
                loss: [0.0, 0.02, 0.1, 0.3][random.usize(..4)],
                duplication: [0.0, 0.2][random.usize(..2)],
                delay: ms([0, 2, 10, 60][random.usize(..4)]),
                jitter: ms([0, 3, 40][random.usize(..3)]),
                straggling: [0.0, 0.05][random.usize(..2)],
                bytes_per_second: [None, None, Some(60_000.0), Some(1e6)][random.usize(..4)],
                queue: ms([50, 3000][random.usize(..2)]),
                datagram_bytes: WIDTHS[random.usize(..WIDTHS.len())],
                ..link.faults
            };
        }
    }

    fn disturb(&mut self) {
        let world = &mut self.world;
        let (node, robot) =
            (world.random.usize(..self.consoles.end), world.random.usize(self.robots.clone()));
        let (now, span) = (world.now, ms(world.random.u64(100..3000)));
        let disturbance = world.random.u8(..if self.is_gentle { 12 } else { 19 });
        self.story.push((now, disturbance, node, span));
        match disturbance {
            0 => self.worsen_link(node),
            1 => world.readdress(node),
            2 => world.black_out(node, span),
            3 => world.nodes[node].up.faults.held_until = now + span,
            4 => world.nodes[node].down.faults.held_until = now + span,
            5 => world.reader(self.readers[node][0]).asleep_until = now + span,
            6 => {
                let shard = world.random.usize(..world.settings.shards);
                world
                    .hubs
                    .iter_mut()
                    .flatten()
                    .for_each(|hub| hub.frozen = (shard, now + span / 4));
            }
            7 | 8 => _ = world.call(self.consoles.start, &format!("/n{robot}/stop"), span / 2),
            9..=11 => {
                world.close_writer(self.writers[robot].remove(0));
                // Long enough for the channel to come free, while stragglers are still about.
                world.run(span / 20);
                self.add_writer(robot);
            }
            12 => world.black_out(node, span * 5),
            13 => world.start_hub(0),
            14 => world.drain_hub(0),
            15 => world.kill_hub(0),
            16 => {
                world.boot(node);
                self.start_programs(node);
            }
            _ if self.consoles.contains(&node) => {
                world.close_reader(self.readers[node].remove(0));
                self.add_reader(node);
            }
            _ if world.hubs[0].is_none() => world.start_hub(0),
            _ => {}
        }
    }

    /// A narrow path is no fault, so it stays.
    fn heal(&mut self) {
        for node in 0..self.consoles.end {
            self.world.set_faults(node, |faults| {
                *faults = Faults { datagram_bytes: faults.datagram_bytes, ..Faults::default() }
            });
        }
        // What the links hold is released, a draining hub stops, and sleeping readers wake.
        self.world.run(ms(4000));
        if self.world.hubs[0].is_none() {
            self.world.start_hub(0);
        }
    }

    /// Whether large messages must take turns in the hub's memory.
    fn is_cramped(&self) -> bool {
        let limits = &self.world.settings.limits;
        limits.reassembly_bytes_per_shard < 1 << 20
            || (limits.memory_bytes.is_some() && self.has_large_messages)
    }

    /// Each reader, with each writer that it should hear.
    fn pairs(&self) -> Vec<(usize, usize)> {
        let mut wanted = Vec::new();
        for robot in self.robots.clone() {
            wanted.push((self.readers[robot][0], self.writers[self.consoles.start][robot]));
            for console in self.consoles.clone() {
                wanted.extend(
                    self.writers[robot].iter().map(|&writer| (self.readers[console][0], writer)),
                );
            }
        }
        // Only a reliable message waits for memory.
        wanted.retain(|&(_, writer)| {
            let writer = &self.world.apps.writers[writer];
            !self.is_cramped() || writer.qos.is_reliable() || writer.bytes <= WHOLE_BYTES
        });
        wanted
    }

    fn demand_progress(&mut self) {
        let (wanted, world) = (self.pairs(), &mut self.world);
        let since = world.now;
        for (reader, writer) in wanted {
            let what = format!("progress on {} for reader {reader}", world.writer(writer).name);
            // With a tiny ring backlog, a message that always comes second is always shed.
            let shed = |world: &mut World| world.hub().ledger().drops.get(DropReason::RingFull);
            let shed_before = shed(world);
            world.run_until(ms(15_000), &what, |world| {
                let error = world.writer(writer).error.clone();
                assert!(error.is_none(), "an honest writer failed: {error:?}");
                let is_shed = world.writer(writer).qos.class == Class::Telemetry
                    && world.now.since(since) > ms(10_000)
                    && shed(world) >= shed_before + 5;
                is_shed || world.reader(reader).has(writer, since)
            });
        }
        let call = world.call(self.consoles.start, "/n0/stop", ms(1000));
        world.run(ms(1000));
        assert!(
            matches!(world.apps.calls[call].outcome, Some((_, Ok(_)))),
            "{:?}",
            world.apps.calls[call].outcome
        );
    }

    /// Every flow delivers most of what its writer offers.
    fn demand_rates(&mut self) {
        let start = self.world.now;
        self.world.run(MEASURED + ms(300));
        let has_small_rings = self.world.settings.limits.ring_backlog_bytes < 1 << 20;
        for (reader, index) in self.pairs() {
            let writer = &self.world.apps.writers[index];
            let messages = self.world.apps.readers[reader].messages.iter();
            let count = messages.filter(|it| it.1.writer == index && it.0 >= start).count();
            let hertz = (1.0 / writer.interval.as_secs_f64())
                .min(writer.qos.max_rate_hz.unwrap_or(f64::MAX))
                .min(if self.thinned.contains(&reader) { 7.0 } else { f64::MAX });
            let wanted = (hertz * MEASURED.as_secs_f64() * 0.75) as usize;
            let may_be_shed = writer.qos.class == Class::Telemetry && has_small_rings;
            assert!(
                count >= wanted || may_be_shed,
                "reader {reader} got {count} of {}, and not {wanted}: {:?}",
                writer.name,
                writer.qos
            );
        }
    }

    /// Whatever its links were like, a connection soon carries much more than it has had to.
    fn demand_bulk(&mut self) {
        let world = &mut self.world;
        let robot = world.random.usize(self.robots.clone());
        let (console, name) =
            (world.random.usize(self.consoles.clone()), format!("/n{robot}/bulk"));
        let reader = world.read(console, &name);
        world.run(ms(100));
        let writer = world.write(robot, &name, Qos::reliable(), (10_000.0, 20_000));
        world.writer(writer).limit = 25;
        world.run_until(ms(3000), "500 KB", |world| world.reader(reader).messages.len() == 25);
        self.writers[robot].push(writer);
    }

    fn wind_down(&mut self) {
        let world = &mut self.world;
        self.writers.iter().flatten().chain(&self.swarm).for_each(|&it| world.close_writer(it));
        world.run_until(ms(15_000), "the queues empty", |world| {
            world.hub().directory.sizes().deliveries == 0
                && world.hub().ledger().queued() == 0
                && world
                    .nodes
                    .iter()
                    .flat_map(|node| &node.core)
                    .all(|core| core.ledger().queued() == 0)
        });
        world.run(ms(100));
        world.audit();
        let is_unbroken = world
            .nodes
            .iter()
            .flat_map(|node| &node.events)
            .all(|(_, event)| !matches!(event, Event::Disconnected(_)));
        if self.is_gentle && is_unbroken {
            let total = world.total();
            assert_eq!(
                total.published + total.copied,
                total.delivered + total.drops.messages(),
                "messages are unaccounted for: {total:?}"
            );
        }

        // A new publisher of a name replaces its latched value.
        let latched: Vec<_> = world
            .apps
            .writers
            .iter()
            .filter(|writer| writer.qos.latched)
            .map(|writer| writer.name.clone())
            .collect();
        for name in latched {
            world
                .act(self.consoles.start, |core, now| {
                    core.advertise(now, &name, Qos::telemetry().into())
                })
                .unwrap();
        }
        // These may be the first large datagrams on a narrow path.
        world.run_until(ms(15_000), "the requests arrive", |world| {
            world.core(self.consoles.start).is_control_confirmed()
        });
        world.run(ms(100));
        for node in 0..self.consoles.end {
            if world.random.bool() {
                world.kill(node)
            } else {
                world.act(node, |core, now| core.close(now))
            }
        }
        world.run(Duration::from_millis(world.settings.timers.closed_after_ms.into()) + ms(500));
        world.outlast_sessions();
        world.hub().assert_empty();
        let farewells = world
            .nodes
            .iter()
            .filter(|node| node.core.is_some())
            .map(|node| node.events.last().map(|(_, event)| event));
        farewells.for_each(|event| assert_eq!(event, Some(&Event::Disconnected(Farewell::Done))));
    }
}
