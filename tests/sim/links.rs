//! What a connection makes of long, lossy, slow and shared links. `flowhub-loadgen links` measures
//! the same on real sockets.

use std::ops::Range;
use std::time::Duration;

use flowhub::hub::Settings;
use flowhub::time::Time;
use flowhub::{DropReason, Qos, Role};

use crate::chaos::try_seeds;
use crate::cubic::Cubic;
use crate::link::Faults;
use crate::ms;
use crate::world::World;

const MBIT: f64 = 125_000.0;
const BULK: (f64, usize) = (10_000.0, 8 << 10);
const COMMANDS: (f64, usize) = (50.0, 48);
const ADDED_DELAY: Duration = ms(40);

fn link(mbit: f64, round_trip_ms: u64, loss: f64) -> Faults {
    let (bytes_per_second, delay) = (Some(mbit * MBIT), ms(round_trip_ms) / 2);
    Faults { bytes_per_second, delay, loss, queue: ms(500), ..Faults::default() }
}

/// Senders and a receiver, of which one side is behind a link.
struct Trial {
    world: World,
    faults: Faults,
    senders: Vec<usize>,
    receiver: usize,
}

/// A writer, and the reader of its flow.
#[derive(Clone, Copy)]
struct Flow(usize, usize);

impl Trial {
    fn new(faults: Faults, senders: usize, is_up: bool) -> Trial {
        Trial::seeded(faults, senders, is_up, 1)
    }

    fn seeded(faults: Faults, senders: usize, is_up: bool, seed: u64) -> Trial {
        let mut world = World::with(seed, Settings::new(1), 1);
        let receiver = world.join("amr", Role::Robot);
        let senders =
            Vec::from_iter((0..senders).map(|it| world.join(&format!("s{it}"), Role::Operator)));
        world.share_link(if is_up { &senders } else { std::slice::from_ref(&receiver) }, faults);
        Trial { world, faults, senders, receiver }
    }

    /// With the sender behind the link, and then with the receiver.
    fn both_ways(faults: Faults) -> impl Iterator<Item = Trial> {
        [true, false].into_iter().map(move |is_up| Trial::new(faults, 1, is_up))
    }

    /// Its writer waits for [`start`](Trial::start).
    fn add(&mut self, sender: usize, qos: Qos, shape: (f64, usize)) -> Flow {
        let name = format!("/amr/{}", self.world.apps.writers.len());
        let reader = self.world.read(self.receiver, &name);
        let writer = self.world.write(self.senders[sender], &name, qos, shape);
        self.world.stop_writing(writer);
        Flow(writer, reader)
    }

    fn setup_time(&self) -> Duration {
        ms(2000) + self.faults.delay * 30
    }

    fn start(&mut self) -> Time {
        self.world.run(self.setup_time());
        self.world.apps.writers.iter_mut().for_each(|writer| writer.limit = u64::MAX);
        self.senders.iter().for_each(|&node| self.world.schedule_turn(node, self.world.now));
        self.world.now
    }

    fn run(&mut self, duration: Duration) -> Range<Time> {
        let start = self.world.now;
        self.world.run(duration);
        start..self.world.now
    }

    /// What the flow delivered, as a share of what the link can carry after its loss.
    fn goodput(&self, Flow(writer, reader): Flow, span: &Range<Time>) -> f64 {
        let messages = &self.world.apps.readers[reader].messages;
        let count = messages.iter().filter(|(taken, _)| span.contains(taken)).count();
        let rate = self.faults.bytes_per_second.unwrap() * (1.0 - self.faults.loss);
        let capacity = rate * span.end.since(span.start).as_secs_f64();
        (count * self.world.apps.writers[writer].bytes) as f64 / capacity
    }

    /// Runs on for `duration`, and gives the share of the messages of that time that arrive.
    fn arrivals(&mut self, Flow(writer, reader): Flow, duration: Duration) -> f64 {
        let first = self.world.writer(writer).published + 1;
        self.run(duration);
        let sent = first..self.world.writer(writer).published + 1;
        self.run(ms(1000));
        let numbers = self.world.reader(reader).numbers();
        numbers.iter().filter(|it| sent.contains(it)).count() as f64 / sent.count() as f64
    }

    fn p99_age(&self, Flow(_, reader): Flow, since: Time) -> Duration {
        let messages = self.world.apps.readers[reader].messages.iter();
        let recent = messages.filter(|(_, stamp)| stamp.published >= since);
        let mut ages = Vec::from_iter(recent.map(|(taken, stamp)| taken.since(stamp.published)));
        ages.sort();
        ages[ages.len() * 99 / 100]
    }

    /// The sum of their goodputs, and the least of them as a share of the mean.
    fn shares(&self, flows: &[Flow], span: &Range<Time>) -> (f64, f64) {
        let each = flows.iter().map(|&flow| self.goodput(flow, span));
        let (total, least) = (each.clone().sum::<f64>(), each.fold(f64::MAX, f64::min));
        (total, least * flows.len() as f64 / total)
    }
}

/// With a long TTL, so that a late command shows as late and not as lost.
fn patient() -> Qos {
    Qos::command().ttl(ms(5000))
}

/// What bulk gets of a link after a warm-up, and what that costs commands.
#[derive(Clone, Copy, Debug)]
struct Outcome {
    goodput: f64,
    /// The best of any four round trips that began in the warm-up. Repairs make deliveries come in
    /// bursts, so fewer would show too much.
    early_goodput: f64,
    added_delay: Duration,
}

impl Outcome {
    fn meets(&self, least_goodput: f64) -> bool {
        self.goodput >= least_goodput && self.added_delay <= ADDED_DELAY
    }
}

fn bulk_beside_commands(faults: Faults, seed: u64, is_up: bool, warm_up: Duration) -> Outcome {
    let round_trip = faults.delay * 2;
    let [mut busy, mut quiet] = [(); 2].map(|()| Trial::seeded(faults, 1, is_up, seed));
    let bulk = busy.add(0, Qos::reliable(), BULK);
    let [(with, span), (without, _)] = [&mut busy, &mut quiet].map(|trial| {
        let commands = trial.add(0, patient(), COMMANDS);
        trial.start();
        trial.run(warm_up);
        let span = trial.run(ms(10_000).max(round_trip * 30));
        (trial.p99_age(commands, span.start), span)
    });
    let starts = (0..=120).map(|step| span.start - warm_up * step / 120);
    let early = starts.map(|start| busy.goodput(bulk, &(start..start + round_trip * 4)));
    Outcome {
        goodput: busy.goodput(bulk, &span),
        early_goodput: early.fold(0.0, f64::max),
        added_delay: with.saturating_sub(without),
    }
}

/// From the 13th round trip on, bulk has this share of the link, and commands hardly notice.
fn assert_bulk_beside_commands(faults: Faults, least_goodput: f64) -> [Outcome; 2] {
    [true, false].map(|is_up| {
        let it = bulk_beside_commands(faults, 1, is_up, faults.delay * 24);
        assert!(it.meets(least_goodput), "{it:?}: {faults:?}");
        it
    })
}

fn assert_long_link(round_trip_ms: u64) {
    for loss in [0.0, 0.02, 0.05] {
        let both = assert_bulk_beside_commands(link(20.0, round_trip_ms, loss), 0.8);
        assert!(both.iter().all(|it| it.early_goodput >= 0.8), "{both:?} at a loss of {loss}");
    }
}

#[test]
#[ignore = "slow"]
fn bulk_fills_a_link_of_20_ms() {
    assert_long_link(20);
}

#[test]
#[ignore = "slow"]
fn bulk_fills_a_link_of_100_ms() {
    assert_long_link(100);
}

#[test]
#[ignore = "slow"]
fn bulk_fills_a_link_of_300_ms() {
    assert_long_link(300);
}

#[test]
#[ignore = "slow"]
fn bulk_fills_a_link_of_600_ms() {
    assert_long_link(600);
}

#[test]
fn bulk_fills_a_slow_lossy_link() {
    assert_bulk_beside_commands(link(4.0, 100, 0.02), 0.8);
}

/// Under the larger jitter a sender needs a few seconds to find the link's rate.
#[test]
#[ignore = "slow"]
fn jitter_is_not_taken_for_a_queue() {
    let jittery = |jitter| Faults { ordered_jitter: ms(jitter), ..link(20.0, 50, 0.0) };
    assert_bulk_beside_commands(jittery(30), 0.7);
    let runs = [(2, true), (2, false), (3, true), (3, false)]
        .map(|(seed, is_up)| bulk_beside_commands(jittery(60), seed, is_up, ms(8000)));
    assert!(runs.iter().all(|it| it.meets(0.7)), "{runs:?}");
}

/// `FLOWHUB_SEEDS` draws other links. Under jitter a sender speeds up with care, so it gets longer.
#[test]
#[ignore = "slow"]
fn bulk_fills_links_that_are_drawn_at_random() {
    try_seeds(0..4, |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let [is_up, is_lossy, has_jitter] = [(); 3].map(|()| random.bool());
        let mut draw = |least: f64, most: f64| least * (most / least).powf(random.f64());
        let loss = if is_lossy { draw(0.005, 0.1) } else { 0.0 };
        let faults = Faults {
            ordered_jitter: ms(if has_jitter { draw(2.0, 40.0) as u64 } else { 0 }),
            queue: ms(draw(20.0, 2000.0) as u64),
            ..link(draw(3.0, 50.0), draw(5.0, 400.0) as u64, loss)
        };
        let warm_up =
            ms(1000) + (faults.delay + faults.ordered_jitter) * if has_jitter { 80 } else { 24 };
        let it = bulk_beside_commands(faults, seed, is_up, warm_up);
        let is_met = it.goodput >= 0.7 && it.added_delay <= ADDED_DELAY + faults.ordered_jitter;
        assert!(is_met, "{it:?} with seed {seed}: {faults:?}");
    });
}

/// A longer route looks like a queue at first, and then like a TCP upload.
#[test]
#[ignore = "slow"]
fn a_route_that_grows_longer_is_neither_yielded_to_nor_fought() {
    try_seeds(0..4, |seed| {
        let ordered_jitter = ms(seed % 2 * 20);
        let faults = Faults { ordered_jitter, ..link(20.0, 50, 0.0) };
        let mut trial = Trial::seeded(faults, 1, true, seed);
        let bulk = trial.add(0, Qos::reliable(), BULK);
        let commands = trial.add(0, patient(), COMMANDS);
        trial.start();
        trial.run(ms(5000));
        trial.world.set_faults(trial.senders[0], |faults| faults.delay = ms(75));
        let spans = [(); 2].map(|()| trial.run(ms(10_000)));
        let [early, late] = spans.each_ref().map(|span| trial.goodput(bulk, span));
        let age = trial.p99_age(commands, spans[0].start);
        let most_age = ms(75) + ordered_jitter + ADDED_DELAY;
        assert!(early >= 0.35 && late >= 0.8 && age <= most_age, "{early}, {late}, {age:?}");
    });
}

#[test]
#[ignore = "slow"]
fn bulk_gets_through_a_fifth_of_loss() {
    assert_bulk_beside_commands(link(20.0, 100, 0.2), 0.5);
}

#[test]
#[ignore = "slow"]
fn bulk_follows_a_rate_that_swings() {
    for mut trial in Trial::both_ways(link(10.5, 50, 0.0)) {
        let bulk = trial.add(0, Qos::reliable(), BULK);
        trial.add(0, patient(), COMMANDS);
        let start = trial.start();
        for mbit in [20.0, 1.0].repeat(3) {
            for node in [trial.senders[0], trial.receiver] {
                trial.world.set_faults(node, |faults| {
                    faults.bytes_per_second = faults.bytes_per_second.and(Some(mbit * MBIT))
                });
            }
            trial.run(ms(2000));
        }
        let goodput = trial.goodput(bulk, &(start..trial.world.now));
        assert!(goodput >= 0.7, "{goodput}");
    }
}

/// They start one after another, over `stagger`. `least` has the goodput and the share of commands.
fn assert_uploaders_share(count: usize, stagger: Duration, warm_up: Duration, least: (f64, f64)) {
    let mut trial = Trial::new(Faults { queue: ms(2000), ..link(10.0, 20, 0.0) }, count + 1, true);
    let commands = trial.add(count, Qos::command(), COMMANDS);
    let shape = (5000.0 / count as f64, 2048);
    let uploads = Vec::from_iter((0..count).map(|it| trial.add(it, Qos::reliable(), shape)));
    trial.start();
    uploads.iter().for_each(|&Flow(writer, _)| trial.world.stop_writing(writer));
    for (sender, &Flow(writer, _)) in uploads.iter().enumerate() {
        trial.world.apps.writers[writer].limit = u64::MAX;
        trial.world.schedule_turn(trial.senders[sender], trial.world.now);
        trial.run(stagger / count as u32);
    }
    let start = trial.run(warm_up).end;
    let arrived = trial.arrivals(commands, ms(15_000));
    let (goodput, slowest) = trial.shares(&uploads, &(start..trial.world.now));
    let is_met = goodput >= least.0 && arrived >= least.1 && slowest >= 0.5;
    assert!(is_met, "{arrived}, {goodput}, {slowest}");
}

#[test]
#[ignore = "slow"]
fn five_uploaders_share_a_link_though_they_come_one_by_one() {
    assert_uploaders_share(5, ms(10_000), ms(3000), (0.8, 0.99));
}

#[test]
#[ignore = "slow"]
fn fifty_uploaders_share_a_link_and_leave_room_for_commands() {
    assert_uploaders_share(50, ms(0), ms(5000), (0.8, 0.99));
}

#[test]
#[ignore = "slow"]
fn two_hundred_uploaders_share_a_link_and_leave_room_for_commands() {
    assert_uploaders_share(200, ms(0), ms(15_000), (0.8, 0.99));
}

/// They first flood the link until all fall silent. Their heartbeats then take a tenth of it, and
/// the queue swings past a command's TTL at times.
#[test]
#[ignore = "slow"]
fn tenfold_uploaders_share_a_link_and_leave_room_for_commands() {
    assert_uploaders_share(500, ms(0), ms(20_000), (0.75, 0.9));
}

/// Whichever of the two comes first, the shares are measured from 10 s after the second has.
#[test]
#[ignore = "slow"]
fn bulk_has_a_fair_share_beside_cubic() {
    try_seeds(2..3, |seed| {
        [ms(200), ms(500)].into_iter().for_each(|queue| assert_beside_cubic(queue, seed))
    });
}

fn assert_beside_cubic(queue: Duration, seed: u64) {
    for (bulk_wait, cubic_wait) in [(0, 0), (10_000, 0), (0, 10_000)] {
        let mut trial = Trial::seeded(Faults { queue, ..link(20.0, 40, 0.0) }, 1, true, seed);
        let bulk = trial.add(0, Qos::reliable(), BULK);
        let cubic = Cubic::new(trial.world.now + trial.setup_time() + ms(cubic_wait));
        trial.world.nodes[trial.senders[0]].up.rival = Some(cubic);
        trial.run(ms(bulk_wait));
        trial.start();
        trial.run(ms(cubic_wait + 10_000));
        let span = trial.run(ms(30_000));
        let goodput = trial.goodput(bulk, &span);
        let case = format!("{queue:?}, {bulk_wait}, {cubic_wait}");
        assert!((0.3..=0.7).contains(&goodput), "{goodput} at {case}");
    }
}

#[test]
#[ignore = "slow"]
fn the_queue_is_short_again_soon_after_cubic_has_gone() {
    let mut trial = Trial::new(link(20.0, 40, 0.0), 1, true);
    let bulk = trial.add(0, Qos::reliable(), BULK);
    let commands = trial.add(0, patient(), COMMANDS);
    let start = trial.start();
    trial.world.nodes[trial.senders[0]].up.rival = Some(Cubic::new(start));
    trial.run(ms(20_000));
    trial.world.nodes[trial.senders[0]].up.rival = None;
    trial.run(ms(6000));
    let span = trial.run(ms(10_000));
    let (goodput, age) = (trial.goodput(bulk, &span), trial.p99_age(commands, span.start));
    assert!(goodput >= 0.8 && age <= ms(20) + ADDED_DELAY, "{goodput}, {age:?}");
}

#[test]
fn frames_are_repaired() {
    for loss in [0.01, 0.05] {
        for mut trial in Trial::both_ways(link(20.0, 40, loss)) {
            let camera = trial.add(0, Qos::telemetry(), (10.0, 100_000));
            trial.start();
            trial.run(ms(1000));
            let arrived = trial.arrivals(camera, ms(10_000));
            assert!(arrived >= 0.99, "{arrived} at a loss of {loss}");
        }
    }
}

#[test]
#[ignore = "slow"]
fn too_many_frames_fill_the_link_with_whole_fresh_ones() {
    for mut trial in Trial::both_ways(link(20.0, 40, 0.0)) {
        let cameras = [(); 10].map(|()| trial.add(0, Qos::telemetry(), (25.0, 100_000)));
        trial.start();
        trial.run(ms(2000));
        let span = trial.run(ms(5000));
        let (whole, least) = trial.shares(&cameras, &span);
        let age = cameras.map(|it| trial.p99_age(it, span.start)).into_iter().max().unwrap();
        assert!(whole >= 0.85 && least >= 0.5 && age <= ms(500), "{whole}, {least}, {age:?}");
    }
}

#[test]
#[ignore = "slow"]
fn tenfold_cameras_fill_the_link_with_whole_frames() {
    for (count, hertz) in [(300, 10.0), (1000, 1.0)] {
        let mut trial = Trial::new(link(20.0, 40, 0.0), 1, false);
        let add = |_| trial.add(0, Qos::telemetry(), (hertz, 100_000));
        let cameras = Vec::from_iter((0..count).map(add));
        trial.start();
        trial.run(ms(2000));
        let span = trial.run(ms(5000));
        let (whole, _) = trial.shares(&cameras, &span);
        assert!(whole >= 0.85, "{whole} with {count} cameras");
    }
}

/// A link's queue stands for the receiver's socket, which holds half of Linux's default 212,992 bytes.
#[test]
#[ignore = "slow"]
fn large_frames_fit_through_a_default_socket_buffer() {
    assert_frames_fit((30.0, 1_000_000));
}

#[test]
#[ignore = "slow"]
fn tenfold_frames_fit_through_a_default_socket_buffer() {
    assert_frames_fit((3.0, 10_000_000));
}

fn assert_frames_fit(shape: (f64, usize)) {
    let queue = Duration::from_secs_f64(106_496.0 / (1000.0 * MBIT));
    let mut trial = Trial::new(Faults { queue, ..link(1000.0, 1, 0.0) }, 1, false);
    trial.world.act(trial.receiver, |core, _| core.set_socket_bytes(212_992));
    let camera = trial.add(0, Qos::telemetry(), shape);
    trial.start();
    trial.run(ms(500));
    let arrived = trial.arrivals(camera, ms(2000));
    assert!(arrived >= 0.99, "{arrived}");
    // Each fragment that overflows the queue comes again with spare copies.
    let spares = trial.world.core(trial.receiver).ledger().drops.get(DropReason::Duplicate);
    let fragments = trial.world.writer(camera.0).published * shape.1 as u64 / 1400;
    assert!(spares < fragments / 3, "{spares} spare copies of {fragments} fragments");
}

/// Over TCP, more than one command in a hundred waits a round trip for a resend, which triples its age.
#[test]
fn a_command_never_waits_for_lost_telemetry() {
    for mut trial in Trial::both_ways(link(20.0, 60, 0.02)) {
        trial.add(0, Qos::telemetry(), (500.0, 1000));
        let commands = trial.add(0, patient(), COMMANDS);
        trial.start();
        trial.run(ms(1000));
        let span = trial.run(ms(5000));
        let age = trial.p99_age(commands, span.start);
        assert!(age < ms(35), "{age:?}");
    }
}

/// Every probe is lost, and none may hold up the data for longer than it takes itself.
#[test]
fn the_search_for_a_slow_paths_width_leaves_room_for_data() {
    for datagram_bytes in [600, 1240] {
        let (mut world, robot, console) = World::with_robot_and_console(1);
        world.set_faults(robot, |faults| {
            *faults = Faults { bytes_per_second: Some(8000.0), datagram_bytes, ..*faults };
        });
        let reader = world.read(console, "/amr/log");
        world.write(robot, "/amr/log", Qos::reliable(), (40.0, 300));
        world.run(ms(20_000));
        world.reader(reader).messages.clear();
        // A size that has failed is tried again after a minute.
        world.run(ms(130_000));
        let times = Vec::from_iter(world.reader(reader).messages.iter().map(|it| it.0));
        let longest = times.windows(2).map(|pair| pair[1].since(pair[0])).max().unwrap();
        assert!(longest < ms(800), "{longest:?} at {datagram_bytes}");
    }
}
