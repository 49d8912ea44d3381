//! Stored flows, while hubs, publishers and subscribers are killed and disks lose unsynced writes.

use std::collections::{BTreeMap, BTreeSet};

use flowhub::client::core::Handle;
use flowhub::store::Settings;
use flowhub::time::Time;
use flowhub::{
    Error, Event, GapReason, Message, Qos, Received, RefusalCode, Role, Since, SubscribeOptions,
    WarningCode,
};

use crate::chaos::try_seeds;
use crate::ms;
use crate::storage::Storage;
use crate::world::World;

#[test]
fn kills() {
    try_seeds(0..8, |seed| Trial::new(World::new(seed)).live(false));
}

#[test]
fn kills_among_three_hubs() {
    try_seeds(44..48, |seed| Trial::new(World::federation(seed)).live(seed % 2 == 1));
}

/// A robot's node, a run of its program, and a message's number in that run.
type Id = (usize, u32, u32);

struct Robot {
    node: usize,
    handle: Handle,
    run: u32,
    published: u32,
    confirmed: u32,
}

/// A program whose record of its work outlives it.
struct Collector {
    node: usize,
    pattern: &'static str,
    handle: Handle,
    /// What it has taken and not finished, with when it will have.
    working_on: Option<(Message, Time)>,
    finished: BTreeMap<u64, Id>,
    /// The hub has confirmed that it will not repeat anything up to this position.
    acknowledged: u64,
    /// The last position that this run has had.
    last: u64,
    /// A hub that is cut off confirms acknowledgements that the others have yet to hear of.
    has_cuts: bool,
}

struct Trial {
    world: World,
    storage: Storage,
    robots: Vec<Robot>,
    collectors: Vec<Collector>,
    confirmed: BTreeSet<Id>,
}

fn payload(id: Id, bytes: usize) -> Vec<u8> {
    let mut payload = serde_json::to_vec(&id).unwrap();
    payload.resize(bytes.max(payload.len()), b' ');
    payload
}

fn durable(world: &mut World, node: usize, pattern: &str) -> Handle {
    let options = SubscribeOptions::new().durable("log");
    world.act(node, |core, now| core.subscribe(now, pattern, options)).unwrap()
}

fn advertise(world: &mut World, node: usize) -> Handle {
    world.act(node, |core, now| core.advertise(now, "faults", Qos::stored().into())).unwrap()
}

impl Trial {
    fn new(mut world: World) -> Trial {
        let storage = Storage::new(&mut world, Settings::default());
        let robot = |name| {
            let node = world.join(name, Role::Robot);
            Robot { node, handle: advertise(&mut world, node), run: 0, published: 0, confirmed: 0 }
        };
        let robots = ["a", "b", "c"].map(robot).into();
        let collector = |(name, pattern)| {
            let node = world.join(name, Role::Observer);
            let (handle, finished) = (durable(&mut world, node, pattern), BTreeMap::new());
            Collector {
                node,
                pattern,
                handle,
                working_on: None,
                finished,
                acknowledged: 0,
                last: 0,
                has_cuts: false,
            }
        };
        let collectors = [("all", "/*/faults"), ("one", "/a/**")].map(collector).into();
        Trial { world, storage, robots, collectors, confirmed: BTreeSet::new() }
    }

    /// A hub that is cut off from the journal holds messages back, which others can overtake.
    fn live(mut self, has_cuts: bool) {
        self.collectors.iter_mut().for_each(|collector| collector.has_cuts = has_cuts);
        for node in 0..self.world.nodes.len() {
            let loss = [0.0, 0.02, 0.1][self.world.random.usize(..3)];
            self.world.set_faults(node, |faults| faults.loss = loss);
        }
        for _ in 0..16 {
            for _ in 0..self.world.random.u32(1..250) {
                self.step(true);
            }
            self.strike(has_cuts);
        }
        (0..self.world.nodes.len())
            .for_each(|it| self.world.set_faults(it, |link| link.loss = 0.0));
        for _ in 0..6000 {
            self.step(false);
            let is_confirmed = |robot: &Robot| robot.confirmed == robot.published;
            if self.robots.iter().all(is_confirmed) && self.missing().is_none() {
                break;
            }
        }
        assert_eq!(self.missing(), None, "a confirmed message was lost");
        assert!(self.robots.iter().all(|it| it.confirmed == it.published), "a flush never ended");
        assert!(!self.confirmed.is_empty());
        for collector in &self.collectors {
            let (mut seen, mut last) = (BTreeSet::new(), BTreeMap::new());
            for &id @ (node, run, number) in collector.finished.values() {
                assert!(seen.insert(id), "{id:?} was stored twice");
                let expected = last.insert((node, run), number).map_or(0, |it| it + 1);
                assert!(has_cuts || number == expected, "{id:?} is out of order, or one was lost");
            }
        }
    }

    fn missing(&self) -> Option<Id> {
        self.collectors.iter().find_map(|collector| {
            let had = BTreeSet::from_iter(collector.finished.values().copied());
            let is_wanted = |id: &Id| collector.pattern != "/a/**" || id.0 == self.robots[0].node;
            self.confirmed.difference(&had).copied().find(is_wanted)
        })
    }

    fn strike(&mut self, has_cuts: bool) {
        let Trial { world, storage, robots, collectors, .. } = self;
        let hub = world.random.usize(..world.hubs.len());
        match world.random.u8(..6) {
            0 | 1 => {
                world.kill_hub(hub);
                let outage = ms(world.random.u64(0..1500));
                storage.run(world, outage);
                storage.start_hub(world, hub);
            }
            2 => {
                let robot = &mut robots[world.random.usize(..3)];
                world.boot(robot.node);
                let (handle, run) = (advertise(world, robot.node), robot.run + 1);
                *robot = Robot { handle, run, published: 0, confirmed: 0, ..*robot };
            }
            3 => collectors[world.random.usize(..2)].restart(world),
            4 if has_cuts => storage.disks[hub].cut_off_until = world.now + ms(4000),
            _ => {
                let (node, outage) = (world.random.usize(..5), ms(world.random.u64(0..2500)));
                world.black_out(node, outage);
            }
        }
    }

    fn step(&mut self, is_publishing: bool) {
        let world = &mut self.world;
        self.storage.run(world, ms(if is_publishing { 4 } else { 10 }));
        for robot in &mut self.robots {
            if world.act(robot.node, |core, now| core.is_flushed(now, robot.handle)).unwrap() {
                let numbers =
                    std::mem::replace(&mut robot.confirmed, robot.published)..robot.published;
                self.confirmed.extend(numbers.map(|number| (robot.node, robot.run, number)));
            }
            let is_due = is_publishing && world.random.u8(..16) == 0;
            for _ in 0..if is_due { world.random.u32(1..12) } else { 0 } {
                let bytes = [20, 20, 200, 200, 1500, 20_000][world.random.usize(..6)];
                let message = payload((robot.node, robot.run, robot.published), bytes);
                match world.act(robot.node, |core, now| core.publish(now, robot.handle, &message)) {
                    Err(Error::Full) => {}
                    result => robot.published += result.map(|()| 1).unwrap(),
                }
            }
        }
        self.collectors.iter_mut().for_each(|collector| collector.work(world));
    }
}

impl Collector {
    fn restart(&mut self, world: &mut World) {
        world.boot(self.node);
        self.handle = durable(world, self.node, self.pattern);
        (self.working_on, self.last) = (None, 0);
    }

    fn work(&mut self, world: &mut World) {
        while self.working_on.as_ref().is_none_or(|(_, end)| *end <= world.now) {
            if let Some((message, _)) = self.working_on.take() {
                let id = serde_json::from_slice(&message.payload).unwrap();
                let earlier = self.finished.insert(message.position().unwrap(), id);
                assert!(earlier.is_none_or(|it| it == id), "two messages have one position");
            }
            let taken = world.act(self.node, |core, now| core.take(now, self.handle));
            // It has moved, and only a hub that is cut off knows that it took the name.
            let is_held = |error: &Error| error.code() == Some(RefusalCode::NameHeld);
            if self.has_cuts && taken.as_ref().is_err_and(is_held) {
                return self.restart(world);
            }
            let message = match taken.unwrap() {
                Some(Received::Message(message)) => message,
                Some(other) => panic!("{other:?}"),
                None => {
                    if world.act(self.node, |core, _| core.is_acknowledged(self.handle)).unwrap() {
                        self.acknowledged = self.acknowledged.max(self.last);
                    }
                    return;
                }
            };
            let position = message.position().unwrap();
            assert!(position > self.last, "a running subscriber had a message twice");
            assert!(
                position > self.acknowledged || self.has_cuts,
                "a confirmed acknowledgement was lost"
            );
            let effort = if world.random.u8(..10) == 0 { ms(40) } else { ms(0) };
            (self.last, self.working_on) = (position, Some((message, world.now + effort)));
        }
    }
}

/// One hub, with a robot's stored flow and a console.
struct Scene {
    world: World,
    storage: Storage,
    robot: usize,
    console: usize,
    flow: Handle,
    published: u32,
}

impl Scene {
    fn new(seed: u64, settings: Settings) -> Scene {
        let (mut world, robot, console) = World::with_robot_and_console(seed);
        let (storage, flow) = (Storage::new(&mut world, settings), advertise(&mut world, robot));
        Scene { world, storage, robot, console, flow, published: 0 }
    }

    fn run(&mut self, millis: u64) {
        self.storage.run(&mut self.world, ms(millis));
    }

    /// Says how many the flow took.
    fn publish(&mut self, count: u32, bytes: usize) -> u32 {
        let before = self.published;
        for _ in 0..count {
            let message = payload((0, 0, self.published), bytes);
            let result = self.world.act(self.robot, |it, now| it.publish(now, self.flow, &message));
            self.published += u32::from(result.is_ok());
        }
        self.published - before
    }

    fn is_flushed(&mut self) -> bool {
        self.world.act(self.robot, |core, now| core.is_flushed(now, self.flow)).unwrap()
    }

    /// Takes up to `most` messages or gaps, which must account for the numbers from `next` on. Says
    /// how many were missed.
    fn take(&mut self, reader: Handle, most: usize, next: &mut u32) -> u32 {
        let mut missed = 0;
        for _ in 0..most {
            match self.world.act(self.console, |core, now| core.take(now, reader)).unwrap() {
                Some(Received::Message(message)) => {
                    assert_eq!(serde_json::from_slice::<Id>(&message.payload).unwrap().2, *next);
                    *next += 1;
                }
                Some(Received::Gap(gap)) => {
                    assert_eq!((&*gap.flow.name, gap.reason), ("/amr/faults", GapReason::Deleted));
                    missed += gap.count.unwrap() as u32;
                    *next += gap.count.unwrap() as u32;
                }
                _ => {}
            }
        }
        missed
    }

    fn warnings(&self, node: usize) -> Vec<WarningCode> {
        let code = |event| match event {
            Event::Warning { warning, .. } => Some(warning.code),
            _ => None,
        };
        self.world.events(node).into_iter().filter_map(code).collect()
    }
}

#[test]
fn what_retention_takes_is_a_gap_with_its_count() {
    try_seeds(0..3, |seed| {
        let mut scene = Scene::new(seed, Settings { max_bytes: 200_000, ..Settings::default() });
        let mut reader = durable(&mut scene.world, scene.console, "/**");
        let (mut next, mut missed) = (0, 0);
        for _ in 0..60 {
            let (count, most) = (scene.world.random.u32(..150), scene.world.random.usize(..40));
            scene.publish(count, 1000);
            scene.run(60);
            missed += scene.take(reader, most, &mut next);
            if scene.world.random.u8(..8) == 0 {
                let console = scene.console;
                scene
                    .world
                    .act(console, |core, now| core.acknowledge(now, reader, u64::MAX, true))
                    .unwrap();
                scene.run(200);
                scene.world.boot(console);
                reader = durable(&mut scene.world, console, "/**");
            }
        }
        for _ in 0..20 {
            scene.run(100);
            missed += scene.take(reader, 2000, &mut next);
        }
        assert!(next == scene.published && missed > 0, "{next} of {}", scene.published);
    });
}

#[test]
fn a_reader_on_a_hub_that_has_missed_part_of_the_journal_gets_a_gap() {
    for earlier in [0, 1] {
        let mut world = World::federation(3);
        let (robot, console) =
            (world.robot_on(0, "amr"), world.join_on(&[1], "desk", Role::Operator));
        let (storage, flow) =
            (Storage::new(&mut world, Settings::default()), advertise(&mut world, robot));
        let reader = durable(&mut world, console, "/**");
        let mut scene = Scene { world, storage, robot, console, flow, published: 0 };
        scene.run(1000);
        scene.publish(earlier, 10);
        scene.run(500);
        scene.take(reader, 10, &mut 0);

        scene.storage.disks[1].cut_off_until = scene.world.now + ms(1000);
        scene.publish(2, 10);
        scene.run(500);
        scene.storage.trim_journal();
        scene.publish(1, 10);
        scene.run(2000);
        let taken = std::iter::from_fn(|| {
            scene.world.act(console, |core, now| core.take(now, reader)).unwrap()
        });
        let is_gap = |received| match received {
            Received::Gap(gap) => Some(gap.count.is_none()),
            Received::Message(_) => Some(false),
            _ => None,
        };
        assert_eq!(Vec::from_iter(taken.filter_map(is_gap)), [true, false], "{earlier}");
    }
}

#[test]
fn an_alert_comes_before_age_takes_a_message() {
    let mut scene = Scene::new(1, Settings { max_age: ms(20_000), ..Settings::default() });
    let options = SubscribeOptions::new().durable("log").acknowledge_manually();
    scene.world.act(scene.console, |core, now| core.subscribe(now, "/**", options)).unwrap();
    scene.publish(5, 20);
    scene.run(14_000);
    assert_eq!(scene.warnings(scene.console), []);
    scene.run(3000);
    assert_eq!(scene.warnings(scene.console), [WarningCode::Behind]);

    scene.run(5000);
    scene.world.boot(scene.console);
    let reader = durable(&mut scene.world, scene.console, "/**");
    scene.run(300);
    assert_eq!(scene.take(reader, 10, &mut 0), 5);
}

#[test]
fn a_full_disk_pushes_back_and_confirms_nothing() {
    let mut scene = Scene::new(2, Settings::default());
    scene.storage.disks[0].room_bytes = 0;
    let taken = Vec::from_iter((0..8).map(|_| (scene.publish(100, 20_000), scene.run(300)).0));
    assert_eq!((taken[7], scene.is_flushed()), (0, false), "{taken:?}");
    assert_eq!(scene.warnings(scene.robot), [WarningCode::NotStored]);

    let (world, robot, console) = (&mut scene.world, scene.robot, scene.console);
    let live = world.act(console, |it, now| it.subscribe(now, "/amr/map", Default::default()));
    let map = world.act(robot, |it, now| it.advertise(now, "map", Qos::reliable().into())).unwrap();
    scene.run(50);
    scene
        .world
        .act(robot, |core, now| core.publish(now, map, &payload((0, 0, 0), 900_000)))
        .unwrap();
    scene.run(1000);
    let mut next = 0;
    scene.take(live.unwrap(), 5, &mut next);
    assert_eq!(next, 1, "other traffic must go on");

    scene.storage.disks[0].room_bytes = 1 << 30;
    let (reader, mut next) = (durable(&mut scene.world, console, "/amr/faults"), 0);
    for _ in 0..40 {
        scene.run(100);
        scene.take(reader, 100, &mut next);
    }
    assert!(scene.is_flushed() && next == scene.published);
}

#[test]
fn a_reader_starts_from_a_time_and_skips_what_other_flows_have_filled() {
    let mut scene = Scene::new(3, Settings::default());
    let (world, console) = (&mut scene.world, scene.console);
    let noise =
        world.act(console, |it, now| it.advertise(now, "noise", Qos::stored().into())).unwrap();
    let mut middle = None;
    for round in 0..4 {
        scene.publish(3, 20);
        scene.world.act(console, |core, now| core.publish(now, noise, &[0; 1_200_000])).unwrap();
        scene.run(1000);
        middle = middle.or((round == 1).then(|| crate::storage::wall_clock(&scene.world)));
    }
    for (since, first) in [(Since::Start, 0), (Since::Time(middle.unwrap()), 6), (Since::Now, 12)] {
        let options = SubscribeOptions::new().since(since);
        let reader = scene.world.act(console, |it, now| it.subscribe(now, "/amr/*", options));
        scene.run(300);
        let mut next = first;
        scene.take(reader.unwrap(), 20, &mut next);
        assert_eq!(next, 12, "{since:?}");
    }
}
