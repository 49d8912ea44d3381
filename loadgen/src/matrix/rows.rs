//! The matrix's workloads, and what each must achieve.

use std::time::Duration;

use anyhow::ensure;
use flowhub::config::suggest;

use crate::compare::Measure::{self, *};
use crate::compare::Server;
use crate::emulator::{Need, Spec};
use crate::numbers::count;
use crate::scenario::values::{Count, Rate, Size};
use crate::scenario::{self, Scenario};

/// Each with its least lead over the best peer, and over the best with TLS. 1,200 and 1,500 bytes
/// are just past what a datagram holds at first, and on Ethernet.
const STREAMS: [(&str, Option<f64>, Option<f64>); 14] = [
    ("16B", None, None),
    ("64B", Some(4.0), None),
    ("256B", Some(2.0), None),
    ("1KiB", Some(1.0), Some(2.0)),
    ("1200B", Some(1.0), Some(2.0)),
    ("1500B", None, None),
    ("3000B", Some(1.0), Some(2.0)),
    ("8KiB", None, None),
    ("16KiB", None, None),
    ("64KiB", Some(1.0), Some(2.0)),
    ("256KiB", None, None),
    ("1MB", Some(1.0), Some(2.0)),
    ("4MiB", None, None),
    ("16MiB", None, None),
];
/// What each robot sends before a paced row is measured. Until then, it shows the cost of joining.
const WARM_UP_MESSAGES: f64 = 3.0;
const RANDOM_FLEETS: usize = 4;
/// A random fleet stays within what one core of load can play to any peer.
const RANDOM_DELIVERIES_PER_SECOND: f64 = 50_000.0;
const RANDOM_BYTES_PER_SECOND: f64 = 80e6;

/// Lines to add to `fleet`.
const DRIVER: &str = r#"
[[console]]
name = "driver"
send = [{ name = "cmd_vel", rate = 1000, size = 48, robots = 1 }]
"#;
/// The commands live long, so that a late one counts as late. Telemetry goes their way too, which
/// lets TCP notice a loss soon.
const DRIVEN: &str = r#"
[[console]]
name = "console"
subscribe = [{ flows = "data" }]
send = [
    { name = "drive", rate = 50, size = 48, qos = "command", ttl = "5s" },
    { name = "pose", rate = 100, size = 256 },
]

[[robot]]
name = "robot"
"#;

#[derive(Clone, Debug)]
pub struct Row {
    /// It has the row's name and description.
    pub scenario: Scenario,
    pub kind: Kind,
    pub measure: Measure,
    pub targets: Vec<Target>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Paced,
    Stream,
    /// Only JetStream runs it too.
    Stored,
    Lossy(Spec),
    /// A search for capacity, behind a wire.
    Search,
    /// No other server runs it.
    Alone,
}

/// flowhub must be `times` better than the rival. Under 1, it may be that much worse.
#[derive(Clone, Debug)]
pub struct Target {
    pub measure: Measure,
    pub rival: Rival,
    pub times: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Rival {
    BestPeer,
    BestTlsPeer,
    /// The one that is best in the row's own measure.
    ComparedPeer,
    Floor,
    /// flowhub in the row of this name.
    Row(String),
    Limit(f64),
}

impl Row {
    fn new(name: &str, description: &str, scenario: Scenario, kind: Kind, measure: Measure) -> Row {
        let scenario = Scenario { name: name.into(), description: description.into(), ..scenario };
        Row { scenario, kind, measure, targets: Vec::new() }
    }

    pub fn name(&self) -> &str {
        &self.scenario.name
    }

    /// Whether the server runs it when none is named.
    pub fn usually_has(&self, server: Server) -> bool {
        match server {
            _ if self.kind == Kind::Stored => server == Server::Jetstream,
            Server::Jetstream => false,
            Server::Floor => self.targets.iter().any(|target| target.rival == Rival::Floor),
            Server::Mosquitto if self.kind == Kind::Search => false,
            Server::MosquittoNodelay | Server::ZenohLowlatency => self.kind != Kind::Stream,
            _ => matches!(self.kind, Kind::Paced | Kind::Stream) || server.is_plain_peer(),
        }
    }

    pub fn least_warm_up(&self) -> Duration {
        let flows = self.scenario.robots.iter().flat_map(|robot| &robot.flows);
        let fastest = flows.filter_map(|flow| flow.rate.hertz()).reduce(f64::max);
        let fastest = fastest.filter(|_| self.kind == Kind::Paced);
        fastest.map_or(Duration::ZERO, |hertz| Duration::from_secs_f64(WARM_UP_MESSAGES / hertz))
    }

    pub fn need(&self) -> Option<Need> {
        match self.kind {
            Kind::Lossy(_) => Some(Need::Link),
            Kind::Search => Some(Need::Wire),
            _ => None,
        }
    }

    fn with(mut self, measure: Measure, rival: Rival, times: impl Into<Option<f64>>) -> Row {
        self.targets.extend(times.into().map(|times| Target { measure, rival, times }));
        self
    }
}

/// Those that `names` picks, each by its whole name or else by the start of it. A `seed` adds rows.
pub fn named(names: &[String], seed: Option<u64>) -> anyhow::Result<Vec<Row>> {
    let mut rows = fixed();
    rows.extend(seed.into_iter().flat_map(random));
    let all = Vec::from_iter(rows.iter().map(|row| row.name().to_owned()));
    let picks = |name: &str, row: &str| match all.iter().any(|it| it.eq_ignore_ascii_case(name)) {
        true => row.eq_ignore_ascii_case(name),
        false => row.split('-').next() == Some(name),
    };
    for name in names {
        ensure!(seed.is_some() || !name.starts_with("random"), "`{name}` needs a --seed");
        let advice = || suggest(name, all.iter().map(String::as_str));
        ensure!(all.iter().any(|row| picks(name, row)), "there is no row `{name}`; {}", advice());
    }
    rows.retain(|row| names.is_empty() || names.iter().any(|name| picks(name, row.name())));
    Ok(rows)
}

fn fixed() -> Vec<Row> {
    let mut rows = vec![
        fleet("fleet", 1000, 100.0, 128, 1, 5.0),
        fleet("fanout", 100, 100.0, 128, 20, 2.5),
        costed("quadruped", "100 quadrupeds with eleven flows each", profile("quadruped"), 4.0),
        fleet("scans", 300, 50.0, 4000, 1, 2.0),
        fleet("cameras", 30, 30.0, 100_000, 1, 1.5),
        fleet("slow", 5000, 1.0, 128, 1, 1.5),
        fleet("small", 100, 50.0, 128, 1, 1.2).with(P50Us, Rival::BestPeer, 1.0),
        Row::new("command", "Commands at 1 kHz", profile("command"), Kind::Paced, CommandP50Us)
            .with(CommandP50Us, Rival::Floor, 1.0 / 1.1)
            .with(CommandP99Us, Rival::ComparedPeer, 1.0),
    ];
    let beside = parse(&(scenario::profile("fleet").expect("it is built in").to_owned() + DRIVER));
    rows.push(
        Row::new("command-busy", "Commands beside 1,000 robots", beside, Kind::Paced, CommandP50Us)
            .with(CommandP50Us, Rival::Row("command".into()), 1.0 / 1.5)
            .with(CommandP99Us, Rival::BestPeer, 1.0),
    );

    let mut before = None;
    for (size, over_plain, over_tls) in STREAMS {
        let mut row = stream(&format!("stream-{size}"), size.parse().expect("it is a constant"))
            .with(DeliveredPerSecond, Rival::BestPeer, over_plain)
            .with(DeliveredPerSecond, Rival::BestTlsPeer, over_tls);
        if let Some(before) = before.replace(row.name().to_owned()) {
            row = row.with(DeliveredBytesPerSecond, Rival::Row(before), 0.8);
        }
        rows.push(row);
    }

    let (description, stored) = ("1,000 robots, stored, 200 B", profile("stored"));
    let stored = Row::new("stored", description, stored, Kind::Stored, DeliveredPerSecond);
    rows.push(stored.with(DeliveredPerSecond, Rival::BestPeer, 2.0));

    let lossy = |name, description, link: &str, flow: &str, measure| {
        let scenario = parse(&format!("{DRIVEN}flow = [{{ name = 'data', {flow} }}]"));
        let kind = Kind::Lossy(link.parse().expect("it is a constant"));
        Row::new(name, description, scenario, kind, measure)
    };
    let (telemetry, bulk) =
        ("rate = 100, size = 256", "rate = 'max', size = 8192, qos = 'reliable'");
    let (near, far) = ("rtt=60ms,loss=2%,rate=20mbit", "rtt=100ms,loss=2%,rate=20mbit");
    let mut broadcast = shaped("stream", 1, Rate::Hertz(1000.0), 1000);
    broadcast.consoles[0].count = Count(2000);
    let idle = shaped("fleet", 10_000, Rate::Hertz(0.002), 128);
    let searched = shaped("fleet", 2000, Rate::Hertz(50.0), 128);
    rows.extend([
        lossy("lossy-commands", "Commands at 60 ms and 2% loss", near, telemetry, CommandP99Us)
            .with(CommandP99Us, Rival::BestPeer, 3.0),
        lossy("lossy-bulk", "An upload at 100 ms and 2% loss", far, bulk, DeliveredBytesPerSecond)
            .with(DeliveredBytesPerSecond, Rival::Limit(20e6 / 8.0 * 0.98), 0.8),
        Row::new("robots", "Robots at 50 Hz on one core", searched, Kind::Search, Robots).with(
            Robots,
            Rival::BestPeer,
            4.0,
        ),
        Row::new("broadcast", "1 MB a second to 2,000", broadcast, Kind::Alone, ResidentBytes)
            .with(ResidentBytes, Rival::Limit(100e6), 1.0),
        Row::new("idle", "10,000 idle robots", idle, Kind::Alone, CpuCores),
    ]);
    rows
}

/// Shapes that no one could have tuned for. Each must at least match the best peer.
fn random(seed: u64) -> Vec<Row> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut draw = |least: f64, most: f64| (least * (most / least).powf(random.f64())).round();
    let mut rows = Vec::from_iter((1..=RANDOM_FLEETS).map(|number| {
        let (bytes, consoles) = (draw(16.0, 200_000.0), draw(1.0, 10.0));
        let most = RANDOM_DELIVERIES_PER_SECOND.min(RANDOM_BYTES_PER_SECOND / bytes) / consoles;
        let messages = draw(most / 4.0, most);
        let robots = draw((messages / 200.0).max(1.0), messages.min(3000.0));
        let (name, hertz) = (format!("random-{number}"), (messages / robots).floor());
        fleet(&name, robots as usize, hertz, bytes as u32, consoles as usize, 1.0)
    }));
    let stream = stream("random-stream", Size(draw(16.0, 4e6) as u32));
    rows.push(stream.with(DeliveredPerSecond, Rival::BestPeer, 1.0));
    rows
}

fn fleet(name: &str, robots: usize, hertz: f64, bytes: u32, consoles: usize, times: f64) -> Row {
    let mut scenario = shaped("fleet", robots, Rate::Hertz(hertz), bytes);
    scenario.consoles[0].count = Count(consoles);
    let readers = if consoles > 1 { format!(" to {consoles}") } else { String::new() };
    let shape = format!("{} × {hertz} Hz × {}{readers}", count(robots as f64), Size(bytes));
    costed(name, &shape, scenario, times)
}

/// CPU must not be bought with delay.
fn costed(name: &str, description: &str, scenario: Scenario, times: f64) -> Row {
    Row::new(name, description, scenario, Kind::Paced, CpuNsPerDelivery)
        .with(CpuNsPerDelivery, Rival::BestPeer, times)
        .with(P99Us, Rival::ComparedPeer, 1.0)
}

fn stream(name: &str, size: Size) -> Row {
    let (description, scenario) =
        (format!("Stream of {size}"), shaped("stream", 1, Rate::Max, size.0));
    Row::new(name, &description, scenario, Kind::Stream, DeliveredPerSecond)
}

fn shaped(name: &str, robots: usize, rate: Rate, bytes: u32) -> Scenario {
    let mut scenario = profile(name);
    scenario.set_robot_count(robots);
    scenario.flows_mut().for_each(|flow| (flow.rate, flow.size) = (rate, Size(bytes)));
    scenario
}

fn profile(name: &str) -> Scenario {
    scenario::load(name).expect("it is built in")
}

fn parse(text: &str) -> Scenario {
    toml::from_str(text).expect("it is built in")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(wanted: &str, seed: Option<u64>) -> anyhow::Result<Vec<String>> {
        let rows = named(&Vec::from_iter(wanted.split(',').map(String::from)), seed)?;
        Ok(rows.iter().map(|row| row.name().into()).collect())
    }

    #[test]
    fn every_row_has_a_plan_and_a_name_that_picks_it_alone() {
        for row in named(&[], Some(1)).unwrap() {
            row.scenario.plan("", 1).unwrap();
            assert_eq!(names(row.name(), Some(1)).unwrap(), [row.name()]);
        }
        assert_eq!(names("stream,lossy", None).unwrap().len(), STREAMS.len() + 2);
        assert!(names("flet", None).unwrap_err().to_string().contains("fleet"));
        assert!(names("random", None).unwrap_err().to_string().contains("--seed"));
    }

    #[test]
    fn only_a_row_of_slow_robots_needs_a_long_warm_up() {
        for row in named(&[], None).unwrap() {
            let expected = if row.name() == "slow" { 3000..3001 } else { 0..101 };
            assert!(expected.contains(&row.least_warm_up().as_millis()), "{}", row.name());
        }
    }

    #[test]
    fn random_shapes_follow_the_seed_and_stay_within_what_can_be_played() {
        let shapes =
            |seed| Vec::from_iter(random(seed).into_iter().map(|it| it.scenario.description));
        assert!(shapes(7) == shapes(7) && shapes(7) != shapes(8));
        for Row { scenario, .. } in (0..100).flat_map(random).filter(|it| it.kind == Kind::Paced) {
            let flow = &scenario.robots[0].flows[0];
            let Rate::Hertz(hertz) = flow.rate else { unreachable!() };
            let deliveries = hertz * (scenario.robot_count() * scenario.consoles[0].count.0) as f64;
            assert!(hertz >= 1.0 && deliveries <= 1.02 * RANDOM_DELIVERIES_PER_SECOND);
            assert!(deliveries * f64::from(flow.size.0) <= 1.02 * RANDOM_BYTES_PER_SECOND);
        }
    }
}
