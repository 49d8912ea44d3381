//! A hub's shards and directory, joined by small rings and by queues that take their time.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use fastrand::Rng;
use flowhub::Ledger;
use flowhub::hub::{
    Command, Directory, DirectorySizes, Event, FleetOutput, Output, Packet, Parcel, Settings,
    Shard, ShardSizes,
};
use flowhub::identity::{Enrollment, PublicKey, SecretKey};
use flowhub::net::Path;
use flowhub::time::Time;
use flowhub::wire::datagram::SHARD_OFFSET;
use flowhub::{Refusal, RefusalCode};

use crate::link::Clock;

const RING_PARCELS: usize = 2;
/// The longest that a thread takes to get round to its work.
const LAG: Duration = Duration::from_micros(300);
const HELLO_COST: Duration = Duration::from_micros(500);
const WAITING_HELLOS: usize = 1024;

pub struct Hub {
    pub directory: Directory,
    pub clock: Clock,
    /// A shard that is frozen until then, so that its rings fill.
    pub frozen: (usize, Time),
    /// Whether every datagram lands on its own shard, so that none is overtaken.
    pub steers_truly: bool,
    /// The first turn that it missed.
    frozen_since: Option<Time>,
    /// Whether control messages are lost between the shards and the directory.
    pub loses_requests: bool,
    /// For the backbone.
    pub packets: Vec<Packet>,
    signals: Vec<Vec<u8>>,
    cores: Vec<ShardCore>,
    events: VecDeque<Event>,
    hellos: VecDeque<(usize, Path, Vec<u8>)>,
    control_turn: Time,
    next_hello: Time,
}

struct ShardCore {
    shard: Shard,
    datagrams: Vec<(Path, Vec<u8>)>,
    commands: VecDeque<Command>,
    batches: Vec<Vec<u8>>,
    /// By the sending shard.
    rings: Vec<VecDeque<Parcel>>,
    turn: Time,
}

impl Hub {
    pub fn new(now: Time, secret: SecretKey, settings: &Settings, clock: Clock) -> Hub {
        let core = |index| ShardCore {
            shard: Shard::new(clock.read(now), index, settings),
            datagrams: Vec::new(),
            commands: VecDeque::new(),
            batches: Vec::new(),
            rings: (0..settings.shards).map(|_| VecDeque::new()).collect(),
            turn: Time::NEVER,
        };
        Hub {
            directory: Directory::new(secret, settings.clone()),
            clock,
            frozen: (0, Time::LONG_AGO),
            steers_truly: false,
            frozen_since: None,
            loses_requests: false,
            cores: (0..settings.shards).map(core).collect(),
            events: VecDeque::new(),
            packets: Vec::new(),
            signals: Vec::new(),
            hellos: VecDeque::new(),
            control_turn: Time::NEVER,
            next_hello: now,
        }
    }

    /// Now and then it lands on the wrong shard, as in a batch that the kernel steered.
    pub fn receive(&mut self, now: Time, from: SocketAddr, datagram: Vec<u8>, random: &mut Rng) {
        let steered = if random.u8(..50) == 0 && !self.steers_truly {
            random.u8(..)
        } else {
            *datagram.get(SHARD_OFFSET).unwrap_or(&0)
        };
        let index = usize::from(steered) % self.cores.len();
        self.cores[index].datagrams.push((from.into(), datagram));
        self.wake(index, now, random);
    }

    pub fn receive_packet(&mut self, now: Time, packet: Vec<u8>, random: &mut Rng) {
        match Packet::shard(&packet, self.cores.len()) {
            Some(index) => {
                self.cores[index].batches.push(packet);
                self.wake(index, now, random);
            }
            None => {
                self.signals.push(packet);
                self.wake_control(now);
            }
        }
    }

    pub fn next_turn(&self) -> Time {
        self.cores.iter().map(|core| core.turn).fold(self.control_turn, Time::min)
    }

    pub fn wake_control(&mut self, now: Time) {
        self.control_turn = self.control_turn.min(now + LAG);
    }

    /// Runs the threads whose turn has come, and returns the datagrams that they sent.
    pub fn run(
        &mut self,
        now: Time,
        registry: &HashMap<PublicKey, Enrollment>,
        random: &mut Rng,
    ) -> Vec<(SocketAddr, Vec<u8>)> {
        let mut sent = Vec::new();
        if self.control_turn <= now {
            self.run_control(now, registry, random);
        }
        for index in 0..self.cores.len() {
            if self.cores[index].turn <= now && index == self.frozen.0 && now < self.frozen.1 {
                self.cores[index].turn = self.frozen.1;
                self.frozen_since.get_or_insert(now);
            } else if self.cores[index].turn <= now {
                if let Some(since) = self.frozen_since.take_if(|_| index == self.frozen.0) {
                    let stall = self.clock.read(since)..self.clock.read(now);
                    self.cores[index].shard.handle_stall(stall);
                }
                self.run_shard(now, index, random, &mut sent);
            }
        }
        sent
    }

    pub fn ledger(&self) -> Ledger {
        let mut ledger = Ledger { drops: *self.directory.drops(), ..Ledger::default() };
        self.cores.iter().for_each(|core| ledger += core.shard.ledger());
        ledger
    }

    /// The messages that are really there, in queues and in rings.
    pub fn audit_queued(&self) -> u64 {
        let in_core = |core: &ShardCore| {
            core.shard.audit_queued()
                + core.rings.iter().flatten().map(Parcel::messages).sum::<u64>()
        };
        self.cores.iter().map(in_core).sum()
    }

    pub fn client_drops(&self) -> flowhub::Drops {
        let mut drops = flowhub::Drops::default();
        self.cores.iter().for_each(|core| drops += &core.shard.client_drops);
        drops
    }

    pub fn shard_sizes(&self) -> Vec<ShardSizes> {
        self.cores.iter().map(|core| core.shard.sizes()).collect()
    }

    pub fn assert_empty(&self) {
        assert_eq!(
            self.directory.sizes(),
            DirectorySizes::default(),
            "the directory is not back at its baseline"
        );
        assert_eq!(
            self.shard_sizes(),
            vec![ShardSizes::default(); self.cores.len()],
            "a shard is not back at its baseline"
        );
        assert_eq!(self.ledger().queued(), 0);
    }

    fn wake(&mut self, index: usize, now: Time, random: &mut Rng) {
        let turn = &mut self.cores[index].turn;
        *turn = (now + LAG.mul_f64(random.f64())).min(*turn);
    }

    fn run_shard(
        &mut self,
        now: Time,
        index: usize,
        random: &mut Rng,
        sent: &mut Vec<(SocketAddr, Vec<u8>)>,
    ) {
        let local = self.clock.read(now);
        let ShardCore { shard, datagrams, commands, batches, rings, turn } = &mut self.cores[index];
        datagrams
            .drain(..)
            .for_each(|(path, mut datagram)| shard.handle_datagram(local, path, &mut datagram));
        for (from, ring) in rings.iter_mut().enumerate() {
            ring.drain(..).for_each(|mut parcel| shard.handle_parcel(local, from, &mut parcel));
        }
        commands.drain(..).for_each(|command| shard.handle_command(local, command));
        batches.drain(..).for_each(|batch| shard.handle_packet(local, &batch));
        shard.flush(local);
        shard.take_packets(|packet| self.packets.push(packet));
        for transmit in shard.outbox().transmits() {
            sent.extend(
                transmit.datagrams().map(|datagram| (transmit.path.remote, datagram.to_vec())),
            );
        }
        shard.outbox().clear();
        *turn = self.clock.when(shard.deadline(), now);
        for event in shard.take_events().collect::<Vec<_>>() {
            match event {
                Event::Hello(path, hello) if self.hellos.len() < WAITING_HELLOS => {
                    self.hellos.push_back((index, path, hello))
                }
                Event::Hello(..) => {}
                Event::Control(..) if self.loses_requests => {}
                event => self.events.push_back(event),
            }
            self.wake_control(now);
        }
        for to in 0..self.cores.len() {
            if self.cores[index].shard.outgoing()[to].is_empty() {
                continue;
            }
            if self.cores[to].rings[index].len() < RING_PARCELS {
                let parcel = std::mem::take(&mut self.cores[index].shard.outgoing()[to]);
                self.cores[to].rings[index].push_back(parcel);
                self.wake(to, now, random);
            } else {
                self.wake(index, now + LAG, random);
            }
        }
    }

    fn run_control(
        &mut self,
        now: Time,
        registry: &HashMap<PublicKey, Enrollment>,
        random: &mut Rng,
    ) {
        let local = self.clock.read(now);
        self.events.drain(..).for_each(|event| self.directory.handle_event(local, event));
        self.signals.drain(..).for_each(|signal| self.directory.handle_packet(local, &signal));
        self.directory.handle_timeout(local);
        if let Some((shard, path, hello)) =
            (now >= self.next_hello).then(|| self.hellos.pop_front()).flatten()
            && let Some(knock) = self.directory.handle_hello(
                local,
                (shard, path),
                &hello,
                self.hellos.len() >= WAITING_HELLOS / 8,
            )
        {
            let enrollment = registry.get(&knock.client_key()).cloned();
            self.directory.admit(local, knock, enrollment);
            self.next_hello = now + HELLO_COST;
        }
        let hello_turn = if self.hellos.is_empty() {
            Time::NEVER
        } else {
            self.next_hello.max(now.plus_nanos(5000))
        };
        self.control_turn = self.clock.when(self.directory.deadline(), now).min(hello_turn);
        for output in self.directory.take_fleet_outputs() {
            if let FleetOutput::Packet(packet) = output {
                self.packets.push(packet);
            }
        }
        for output in self.directory.take_outputs() {
            match output {
                Output::Command(index, command) => {
                    self.cores[index].commands.push_back(command);
                    self.wake(index, now, random);
                }
                Output::Call(call) => {
                    self.directory.answer(
                        call.id,
                        Err(Refusal::new(RefusalCode::NoSuchOperation, "not simulated")),
                    );
                    self.wake_control(now);
                }
            }
        }
    }
}
