//! A node with several shards, its registry and its units, on a network in virtual time.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use flowhub::net::{BASE_DATAGRAM_BYTES, Outbox, Path};
use flowhub::r2r::drops::DropReason;
use flowhub::r2r::node::storage::{Query, StorageResult};
use flowhub::r2r::node::{
    Config, NodeControl, NodeShard, OperationId, Output, Ports, STEERING_OFFSET, ShardCommand,
    ShardEvent, StreamId,
};
use flowhub::r2r::stream::Deframer;
use flowhub::r2r::unit::{self, Action, Event, Job, Unit, Upgrade};
use flowhub::r2r::{
    Field, Id, Reason, Refusal, Request, RequestError, SecretFile, Serial, Tag, Ticket,
};
use flowhub::registry::{Registry, StateDir, UnitEnrollment};
use flowhub::time::Time;
use serde_json::{Value, json};
use tempfile::TempDir;

pub const DATA: Tag = Tag(0x1001);
pub const OTHER: Tag = Tag(0x2002);
/// The node's wall clock at virtual time zero.
pub const EPOCH_MICROS: i64 = 1_800_000_000_000_000;
const SHARDS: usize = 3;
const THREAD_HOP: Duration = Duration::from_micros(50);
const DISK_DELAY: Duration = Duration::from_millis(5);

pub type Outcome = Result<Vec<Field>, RequestError>;

pub fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub fn serial(number: usize) -> Serial {
    format!("TEST{number:018}").parse().unwrap()
}

pub fn fields(tag: Tag, value: impl AsRef<[u8]>) -> Vec<Field> {
    vec![Field::new(tag, value.as_ref().to_vec())]
}

pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes))
}

pub fn reason(outcome: Outcome) -> Reason {
    outcome.unwrap_err().reason().unwrap()
}

/// Chances for each datagram or ring entry.
#[derive(Clone, Copy, Default)]
pub struct Faults {
    pub loss: f64,
    pub duplication: f64,
    pub wrong_shard: f64,
    pub full_ring: f64,
    pub jitter_micros: u64,
    /// Added in each direction.
    pub delay: Duration,
    /// How long shards take to get to what the control half tells them.
    pub shard_lag: Duration,
}

pub struct Robot {
    pub unit: Unit,
    pub config: unit::Config,
    pub address: SocketAddr,
    /// Nothing gets through in either direction.
    pub cut_off: bool,
    /// It still writes to its stream, but has stopped reading.
    pub is_deaf: bool,
    /// What its application was handed, with the sender.
    pub transfers: Vec<(Id, Vec<Field>)>,
    pub settings: Vec<Vec<Field>>,
    pub upgrades: Vec<Vec<u8>>,
    pub verdict: Result<(), Refusal>,
    pub work_time: Duration,
    pub outcomes: BTreeMap<Ticket, Outcome>,
    pub refusals: Vec<Reason>,
    pub logins: usize,
    stream: Option<(StreamId, Deframer)>,
    /// When the last bytes in each direction arrive, which keeps a stream in order.
    stream_times: [Time; 2],
}

/// A datagram or a message on a stream, as it was sent.
pub struct Sent {
    pub to_node: bool,
    pub peer: SocketAddr,
    pub urgent: bool,
    pub bytes: Vec<u8>,
}

enum Happening {
    ToNode(SocketAddr, Vec<u8>),
    ToRobot(usize, Vec<u8>),
    Finish(usize, Job),
    // The rest die with the node.
    Ring(usize, Option<Path>, Vec<u8>),
    Command(usize, ShardCommand),
    Event(usize, ShardEvent),
    Store(Query),
    Stored(StorageResult),
    StreamToNode(StreamId, Vec<u8>),
    StreamToRobot(usize, StreamId, Vec<u8>),
}

pub struct World {
    pub now: Time,
    pub random: fastrand::Rng,
    pub faults: Faults,
    pub node: Id,
    pub shards: Vec<NodeShard>,
    pub control: NodeControl,
    pub registry: Registry,
    pub disk_is_full: bool,
    pub robots: Vec<Robot>,
    pub published: Vec<(String, Value)>,
    pub sent: Vec<Sent>,
    /// Alters a datagram for a robot before it arrives.
    pub tamper: fn(&mut Vec<u8>),
    pub closed_streams: Vec<StreamId>,
    pub directory: TempDir,
    config: Config,
    listed: Option<i64>,
    answers: BTreeMap<OperationId, Result<Value, String>>,
    happenings: BTreeMap<(Time, u64), Happening>,
    count: u64,
}

impl World {
    pub fn new(seed: u64) -> World {
        World::with_config(seed, Config::default())
    }

    pub fn with_config(seed: u64, config: Config) -> World {
        let directory = TempDir::new().unwrap();
        let registry = StateDir::open(directory.path()).unwrap().registry().unwrap();
        let (shards, control) = start_node(Time::default(), &config, &registry);
        World {
            now: Time::default(),
            random: fastrand::Rng::with_seed(seed),
            faults: Faults::default(),
            node: config.check().unwrap(),
            shards,
            control,
            registry,
            disk_is_full: false,
            robots: Vec::new(),
            published: Vec::new(),
            sent: Vec::new(),
            tamper: |_| {},
            closed_streams: Vec::new(),
            directory,
            config,
            listed: None,
            answers: BTreeMap::new(),
            happenings: BTreeMap::new(),
            count: 0,
        }
    }

    /// Two logged-in units with full permission, which may use plain messages.
    pub fn pair() -> (World, Id, Id) {
        let mut world = World::new(1);
        let (first, second) = (world.join(|_, _| {}), world.join(|_, _| {}));
        (world, first, second)
    }

    pub fn enroll(
        &mut self,
        adjust: impl FnOnce(&mut UnitEnrollment, &mut unit::Config),
    ) -> unit::Config {
        let mut enrollment = UnitEnrollment::new(serial(self.next_number() as usize));
        (enrollment.permission, enrollment.allow_plain) = (flowhub::r2r::Permission::Full, true);
        let (serial, secret) = (enrollment.serial, enrollment.secret.clone());
        let mut config = unit::Config::new(SecretFile { serial, node: self.node, secret });
        config.first_counter = self.random.u32(..);
        adjust(&mut enrollment, &mut config);
        self.registry.units().enroll(&[enrollment]).unwrap();
        config
    }

    /// Starts a unit, off loopback, and gives its index.
    pub fn start(&mut self, config: unit::Config) -> usize {
        let index = self.robots.len();
        self.robots.push(Robot {
            unit: Unit::new(self.now, config.clone()).unwrap(),
            config,
            address: SocketAddr::from(([192, 0, 2, 1], 1000 + index as u16)),
            cut_off: false,
            is_deaf: false,
            transfers: Vec::new(),
            settings: Vec::new(),
            upgrades: Vec::new(),
            verdict: Ok(()),
            work_time: Duration::ZERO,
            outcomes: BTreeMap::new(),
            refusals: Vec::new(),
            logins: 0,
            stream: None,
            stream_times: [self.now; 2],
        });
        index
    }

    /// Enrolls a unit, starts it, and waits until it has logged in.
    pub fn join(&mut self, adjust: impl FnOnce(&mut UnitEnrollment, &mut unit::Config)) -> Id {
        let config = self.enroll(adjust);
        let index = self.start(config);
        self.run_until(|world| world.robots[index].unit.is_logged_in());
        self.robots[index].unit.id()
    }

    pub fn robot(&mut self, id: Id) -> &mut Robot {
        self.robots.iter_mut().rfind(|robot| robot.unit.id() == id).unwrap()
    }

    pub fn request(&mut self, sender: Id, request: Request) -> Outcome {
        let ticket = self.robot(sender).unit.request(request)?;
        self.outcome(sender, ticket)
    }

    pub fn outcome(&mut self, sender: Id, ticket: Ticket) -> Outcome {
        self.run_until(|world| world.robot(sender).outcomes.contains_key(&ticket));
        self.robot(sender).outcomes.remove(&ticket).unwrap()
    }

    pub fn operate(&mut self, name: &str, arguments: Value) -> Result<Value, String> {
        let id = OperationId(self.next_number());
        self.control.handle_operation(self.now, id, name, arguments);
        self.run_until(|world| world.answers.contains_key(&id));
        self.answers.remove(&id).unwrap()
    }

    /// Uploads a package in pieces and starts its rollout.
    pub fn start_upgrade(&mut self, unit: Id, package: &[u8]) {
        const PIECE_BYTES: usize = 512 << 10;
        let checksum = sha256(package);
        for (index, piece) in package.chunks(PIECE_BYTES).enumerate() {
            let piece = json!({
                "sha256": checksum,
                "total_bytes": package.len(),
                "offset": index * PIECE_BYTES,
                "data_base64": STANDARD.encode(piece),
            });
            self.operate("/r2r/upload", piece).unwrap();
        }
        self.operate("/r2r/upgrade", json!({ "unit": unit, "sha256": checksum })).unwrap();
    }

    pub fn finish_upgrade(&mut self, unit: Id) -> Value {
        loop {
            let status = self.operate("/r2r/upgrade_status", json!({ "unit": unit })).unwrap();
            if status["state"] == "done" || status["state"] == "failed" {
                return status;
            }
            self.run_for(millis(200));
        }
    }

    pub fn flow(&self, unit: Id, leaf: &str) -> Vec<&Value> {
        let name = format!("/r2r/{unit}/{leaf}");
        self.published.iter().filter(|entry| entry.0 == name).map(|entry| &entry.1).collect()
    }

    pub fn drops(&self, reason: DropReason) -> u64 {
        let shards = self.shards.iter().map(NodeShard::drops);
        shards.chain([self.control.drops()]).map(|drops| drops.get(reason)).sum()
    }

    /// Sends a datagram to the node from any address.
    pub fn inject(&mut self, from: SocketAddr, bytes: &[u8]) {
        self.after(THREAD_HOP, Happening::ToNode(from, bytes.to_vec()));
    }

    /// Kills the node at this instant, and starts it again from its registry.
    pub fn restart_node(&mut self) {
        use Happening::{Finish, ToNode, ToRobot};
        self.happenings.retain(|_, what| matches!(what, ToNode(..) | ToRobot(..) | Finish(..)));
        self.registry = StateDir::open(self.directory.path()).unwrap().registry().unwrap();
        (self.shards, self.control) = start_node(self.now, &self.config, &self.registry);
        for robot in &mut self.robots {
            if robot.stream.take().is_some() {
                robot.unit.handle_disconnect(self.now);
            }
        }
    }

    /// Breaks a robot's connection, losing whatever is under way on it.
    pub fn cut_stream(&mut self, index: usize) {
        if let Some((stream, _)) = self.robots[index].stream.take() {
            self.control.handle_stream_closed(stream);
            self.robots[index].unit.handle_disconnect(self.now);
        }
    }

    pub fn run_for(&mut self, duration: Duration) {
        let end = self.now + duration;
        self.poll();
        while self.step(end) {}
    }

    #[track_caller]
    pub fn run_until(&mut self, mut is_done: impl FnMut(&mut World) -> bool) {
        let end = self.now + seconds(300);
        self.poll();
        while !is_done(self) {
            assert!(self.step(end), "it did not happen within 300 virtual seconds");
        }
    }

    fn step(&mut self, end: Time) -> bool {
        let units = self.robots.iter().map(|robot| robot.unit.deadline());
        let timer = units.chain(self.shards.iter().map(NodeShard::deadline)).min().unwrap();
        let timer = timer.min(self.control.deadline());
        assert!(timer > self.now, "a deadline that polling does not clear would spin");
        let next = self.happenings.keys().next().map_or(Time::NEVER, |key| key.0);
        self.now = timer.min(next).min(end);
        if next <= self.now {
            let happening = self.happenings.pop_first().unwrap().1;
            self.happen(happening);
        }
        self.poll();
        self.now < end
    }

    fn poll(&mut self) {
        for index in 0..SHARDS {
            self.shards[index].handle_timeout(self.now);
            while let Some(event) = self.shards[index].poll_event() {
                self.after(THREAD_HOP, Happening::Event(index, event));
            }
        }
        while let Some(output) = self.control.poll_output(self.now) {
            self.carry_out(output);
        }
        for index in 0..self.robots.len() {
            self.poll_robot(index);
        }
    }

    fn carry_out(&mut self, output: Output) {
        match output {
            // The other node is one that hands every transfer back.
            Output::Foreign(node, message) => self.control.handle_foreign(self.now, node, &message),
            Output::Query(..) => unreachable!("no test asks other nodes"),
            Output::Shard(index, command) => {
                self.after(THREAD_HOP + self.faults.shard_lag, Happening::Command(index, command))
            }
            Output::Storage(request) => self.after(DISK_DELAY, Happening::Store(request)),
            Output::Publish { flow, payload } => self.published.push((flow, payload)),
            Output::Answer(id, answer) => assert!(self.answers.insert(id, answer).is_none()),
            // A stream that no robot reads is a stalled one: nothing is ever written.
            Output::StreamWrite(stream, bytes) => {
                if let Some(index) = self.robot_on(stream).filter(|&i| !self.robots[i].is_deaf) {
                    self.control.handle_stream_written(self.now, stream, bytes.len());
                    self.write_stream(index, false, bytes);
                }
            }
            Output::StreamClose(stream) => {
                self.closed_streams.push(stream);
                self.robot_on(stream).into_iter().for_each(|index| self.cut_stream(index));
            }
        }
    }

    fn poll_robot(&mut self, index: usize) {
        let robot = &mut self.robots[index];
        if robot.config.over_tcp && robot.stream.is_none() && robot.unit.deadline() <= self.now {
            let stream = self.control.open_stream(self.now, robot.address).unwrap();
            robot.stream = Some((stream, Deframer::default()));
        }
        while let Some(bytes) = self.robots[index].unit.poll_transmit(self.now) {
            let Robot { config, address, .. } = &self.robots[index];
            match config.over_tcp {
                true => self.write_stream(index, true, bytes),
                false => self.send(Sent { to_node: true, peer: *address, urgent: false, bytes }),
            }
        }
        while let Some(event) = self.robots[index].unit.poll_event() {
            let robot = &mut self.robots[index];
            match event {
                Event::LoggedIn(_) => robot.logins += 1,
                Event::LoginRefused(reason) => robot.refusals.push(reason),
                Event::Disconnected | Event::LoggedOut => {}
                Event::Outcome(ticket, outcome) => {
                    assert!(robot.outcomes.insert(ticket, outcome).is_none());
                }
                Event::Job(job) => {
                    match job.action() {
                        Action::Transfer(fields) => {
                            robot.transfers.push((job.sender(), fields.clone()))
                        }
                        Action::Configure(fields) => robot.settings.push(fields.clone()),
                        Action::Upgrade(Upgrade::Package { package, .. }) => {
                            robot.upgrades.push(package.to_vec());
                        }
                        Action::Upgrade(Upgrade::Address { address, .. }) => {
                            robot.upgrades.push(address.clone().into_bytes());
                        }
                    }
                    let work_time = robot.work_time;
                    self.after(work_time, Happening::Finish(index, job));
                }
            }
        }
    }

    fn happen(&mut self, happening: Happening) {
        let now = self.now;
        match happening {
            Happening::ToNode(from, mut bytes) => {
                let steered = bytes.get(STEERING_OFFSET).map_or(0, |&byte| usize::from(byte));
                let is_astray = self.random.f64() < self.faults.wrong_shard;
                let index = (steered + usize::from(is_astray)) % SHARDS;
                self.on_shard(index, |shard, ports| {
                    shard.handle_datagram(now, from.into(), &mut bytes, ports)
                });
            }
            Happening::Ring(index, path, mut entry) => {
                self.on_shard(index, |shard, ports| {
                    shard.handle_peer_entry(now, path, &mut entry, ports)
                });
            }
            Happening::Command(index, command) => {
                self.on_shard(index, |shard, ports| shard.handle_command(now, command, ports));
            }
            Happening::Event(index, event) => self.control.handle_event(now, index, event),
            Happening::Store(request) => {
                let result = match self.disk_is_full {
                    true => Err("disk is full".into()),
                    false => Ok(self.registry.units().serve(request, &mut self.listed).unwrap()),
                };
                self.after(DISK_DELAY, Happening::Stored(result));
            }
            Happening::Stored(result) => self.control.handle_storage(now, result),
            Happening::StreamToNode(id, bytes) => self.control.handle_stream_bytes(now, id, &bytes),
            Happening::StreamToRobot(index, id, bytes) => {
                let Robot { stream, unit, .. } = &mut self.robots[index];
                let mut rest = &bytes[..];
                if let Some((_, deframer)) = stream.as_mut().filter(|stream| stream.0 == id) {
                    while let Some(mut message) = deframer.next(&mut rest).unwrap() {
                        unit.handle_message(now, &mut message);
                    }
                }
            }
            Happening::ToRobot(index, mut bytes) => {
                (self.tamper)(&mut bytes);
                // It may have been switched off while the datagram was on its way.
                let Some(robot) = self.robots.get_mut(index) else { return };
                robot.unit.handle_message(now, &mut bytes);
            }
            Happening::Finish(index, job) => {
                let Some(Robot { unit, verdict, .. }) = self.robots.get_mut(index) else { return };
                unit.finish(now, job, verdict.clone());
            }
        }
    }

    fn on_shard(&mut self, index: usize, work: impl FnOnce(&mut NodeShard, &mut Ports)) {
        let (mut outbox, mut entries) = (Outbox::default(), Vec::new());
        let mut peers = |peer, path, entry: &[u8]| {
            assert!(peer != index && entry.len() <= BASE_DATAGRAM_BYTES + 1);
            let has_room = self.random.f64() >= self.faults.full_ring;
            entries.extend(has_room.then(|| Happening::Ring(peer, path, entry.to_vec())));
            has_room
        };
        work(&mut self.shards[index], &mut Ports { outbox: &mut outbox, peers: &mut peers });
        entries.into_iter().for_each(|entry| self.after(THREAD_HOP, entry));
        for transmit in outbox.transmits() {
            let (peer, urgent) = (transmit.path.remote, transmit.urgent);
            for datagram in transmit.datagrams() {
                self.send(Sent { to_node: false, peer, urgent, bytes: datagram.to_vec() });
            }
        }
    }

    fn send(&mut self, sent: Sent) {
        assert!(sent.bytes.len() <= flowhub::net::BASE_DATAGRAM_BYTES);
        let index =
            self.robots.iter().position(|robot| robot.address == sent.peer && !robot.cut_off);
        if let Some(index) = index.filter(|_| self.random.f64() >= self.faults.loss) {
            for _ in 0..1 + usize::from(self.random.f64() < self.faults.duplication) {
                let happening = match sent.to_node {
                    true => Happening::ToNode(sent.peer, sent.bytes.clone()),
                    false => Happening::ToRobot(index, sent.bytes.clone()),
                };
                let delay = self.delay();
                self.after(delay, happening);
            }
        }
        self.sent.push(sent);
    }

    /// Delivers the bytes in order, in two reads that are cut anywhere.
    pub fn write_stream(&mut self, index: usize, to_node: bool, bytes: Vec<u8>) {
        let Robot { stream: Some((id, _)), cut_off: false, address, .. } = self.robots[index]
        else {
            return;
        };
        let (first, second) = bytes.split_at(self.random.usize(..=bytes.len()));
        for piece in [first.to_vec(), second.to_vec()] {
            let earliest = self.now + self.delay();
            let last = &mut self.robots[index].stream_times[usize::from(to_node)];
            *last = earliest.max(*last);
            let wait = last.since(self.now);
            self.after(
                wait,
                match to_node {
                    true => Happening::StreamToNode(id, piece),
                    false => Happening::StreamToRobot(index, id, piece),
                },
            );
        }
        self.sent.push(Sent { to_node, peer: address, urgent: false, bytes });
    }

    fn robot_on(&self, stream: StreamId) -> Option<usize> {
        self.robots.iter().position(|robot| robot.stream.as_ref().is_some_and(|s| s.0 == stream))
    }

    fn delay(&mut self) -> Duration {
        self.faults.delay
            + Duration::from_micros(1000 + self.random.u64(..=self.faults.jitter_micros))
    }

    fn after(&mut self, delay: Duration, happening: Happening) {
        let key = (self.now + delay, self.next_number());
        self.happenings.insert(key, happening);
    }

    fn next_number(&mut self) -> u64 {
        self.count += 1;
        self.count
    }
}

fn start_node(now: Time, config: &Config, registry: &Registry) -> (Vec<NodeShard>, NodeControl) {
    let shards = (0..SHARDS).map(|index| NodeShard::new(config, index, SHARDS).unwrap()).collect();
    let (unix_micros, units) = (EPOCH_MICROS + now.micros(), registry.units().list().unwrap());
    (shards, NodeControl::new(now, unix_micros, config.clone(), SHARDS, units).unwrap())
}
