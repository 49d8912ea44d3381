//! A hub's shards and directory, joined by small rings and by queues that take their time.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use fastrand::Rng;
use flowhub::Ledger;
use flowhub::hub::control::{Budget, ControlLoop, Inbox};
use flowhub::hub::rings::{self, Rings};
use flowhub::hub::{
    Command, Directory, DirectorySizes, Event, Input, Output, Packet, Settings, Shard, ShardBatch,
    ShardSizes, duty_cycle,
};
use flowhub::identity::{Enrollment, PublicKey, SecretKey};
use flowhub::net::Path;
use flowhub::time::Time;
use flowhub::wire::datagram::{Ask, Header, LONGEST_LAZY_WAIT, SHARD_OFFSET};
use flowhub::{Refusal, RefusalCode, store};

use crate::link::Clock;

const RING_BATCHES: usize = 2;
/// The longest that a thread takes to get round to its work.
const LAG: Duration = Duration::from_micros(300);
const HELLO_COST: Duration = Duration::from_micros(500);
/// The longest that the control thread stays behind, when it takes one client's event a turn.
const BEHIND: Duration = Duration::from_millis(4);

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
    /// `None` unless the test gives it a store.
    pub for_store: Option<Vec<store::Input>>,
    cores: Vec<ShardCore>,
    control: ControlLoop,
    inbox: Inbox,
    control_turn: Time,
    next_hello: Time,
    behind_until: Time,
}

struct ShardCore {
    shard: Shard,
    rings: RefCell<Rings>,
    datagrams: Vec<(Path, Vec<u8>)>,
    /// Lazy datagrams, each with the hub's time when it came, and when they will be read.
    lazy: Vec<(Time, Path, Vec<u8>)>,
    lazy_turn: Time,
    inputs: VecDeque<ShardInput>,
    turn: Time,
}

enum ShardInput {
    Command(Command),
    Packet(Vec<u8>),
}

/// One duty cycle's surroundings, in which no time passes.
struct Driver<'a> {
    local: Time,
    datagrams: &'a mut Vec<(Path, Vec<u8>)>,
    lazy: &'a mut Vec<(Time, Path, Vec<u8>)>,
    is_lazy_due: bool,
    inputs: &'a mut VecDeque<ShardInput>,
    sent: &'a mut Vec<(SocketAddr, Vec<u8>)>,
    packets: &'a mut Vec<Packet>,
    report: &'a mut dyn FnMut(Event) -> bool,
    woken: Vec<usize>,
}

impl duty_cycle::Driver for Driver<'_> {
    fn now(&self) -> Time {
        self.local
    }

    fn receive(&mut self, now: Time, shard: &mut Shard) {
        for (path, mut datagram) in self.datagrams.drain(..) {
            shard.handle_datagram(now, path, &mut datagram);
        }
    }

    fn receive_lazy(&mut self, now: Time, shard: &mut Shard) {
        if !self.is_lazy_due && !shard.needs_lazy_acks(now) {
            return;
        }
        for (came, path, mut datagram) in self.lazy.drain(..) {
            shard.handle_lazy_datagram(now, path, now.since(came), &mut datagram);
        }
    }

    fn finish_batch(&mut self, _: Time, batch: &mut ShardBatch, _: &mut Shard) {
        assert!(batch.is_empty(), "R2R is off, so the shard takes all");
    }

    fn handle_input(&mut self, now: Time, shard: &mut Shard, _: &Rings) -> bool {
        match self.inputs.pop_front() {
            Some(ShardInput::Command(command)) => shard.handle_command(now, command),
            Some(ShardInput::Packet(packet)) => shard.handle_packet(now, &packet),
            None => return false,
        }
        true
    }

    fn wake_shard(&mut self, index: usize) {
        self.woken.push(index);
    }

    fn send(&mut self, _: Time, shard: &mut Shard) -> Time {
        shard.take_packets(|packet| self.packets.push(packet));
        for transmit in shard.outbox().transmits() {
            self.sent.extend(transmit.datagrams().map(|it| (transmit.path.remote, it.to_vec())));
        }
        shard.outbox().clear();
        shard.take_transit_runs();
        Time::NEVER
    }

    fn report(&mut self, events: std::vec::Drain<Event>) -> usize {
        events.map(&mut self.report).filter(|is_taken| !is_taken).count()
    }
}

impl Hub {
    pub fn new(now: Time, secret: SecretKey, settings: &Settings, clock: Clock) -> Hub {
        let core = |(index, rings)| ShardCore {
            shard: Shard::new(clock.read(now), index, settings),
            rings: RefCell::new(rings),
            datagrams: Vec::new(),
            lazy: Vec::new(),
            lazy_turn: Time::NEVER,
            inputs: VecDeque::new(),
            turn: Time::NEVER,
        };
        let rings = rings::connect(settings.shards, RING_BATCHES);
        Hub {
            directory: Directory::new(secret, settings.clone()),
            clock,
            frozen: (0, Time::LONG_AGO),
            steers_truly: false,
            frozen_since: None,
            loses_requests: false,
            packets: Vec::new(),
            for_store: None,
            cores: rings.into_iter().enumerate().map(core).collect(),
            control: ControlLoop::default(),
            inbox: Inbox::default(),
            control_turn: Time::NEVER,
            next_hello: now,
            behind_until: now,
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
        let core = &mut self.cores[index];
        if Header::parse(&datagram).is_some_and(|(_, header)| header.asks_for(Ask::Lazy)) {
            core.lazy.push((self.clock.read(now), from.into(), datagram));
            core.lazy_turn = core.lazy_turn.min(now + LONGEST_LAZY_WAIT.mul_f64(random.f64()));
            core.turn = core.turn.min(core.lazy_turn);
            return;
        }
        core.datagrams.push((from.into(), datagram));
        self.wake(index, now, random);
    }

    pub fn receive_packet(&mut self, now: Time, packet: Vec<u8>, random: &mut Rng) {
        match Packet::shard(&packet, self.cores.len()) {
            Some(index) => {
                self.cores[index].inputs.push_back(ShardInput::Packet(packet));
                self.wake(index, now, random);
            }
            None => {
                self.inbox.inputs.push(Input::Packet(packet.into(), Default::default()));
                self.wake_control(now);
            }
        }
    }

    /// For a test that runs a part of a duty cycle by itself.
    pub fn shard(&mut self, index: usize) -> &mut Shard {
        &mut self.cores[index].shard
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

    pub fn carry_out(&mut self, now: Time, outputs: Vec<Output>, random: &mut Rng) {
        for output in outputs {
            match output {
                Output::Command(index, command) => {
                    self.cores[index].inputs.push_back(ShardInput::Command(command));
                    self.wake(index, now, random);
                }
                Output::Call(call) => {
                    let refusal = Refusal::new(RefusalCode::NoSuchOperation, "not simulated");
                    self.inbox.inputs.push(Input::Answer(call.id, Err(refusal)));
                }
                Output::Packet(packet) => self.packets.push(packet),
                Output::Store(request) => {
                    if let Some(inputs) = &mut self.for_store {
                        inputs.push(store::Input::Request(request));
                    }
                }
                Output::R2r(..) | Output::Record(_) => {}
            }
        }
    }

    pub fn ledger(&self) -> Ledger {
        let mut ledger = Ledger { drops: *self.directory.drops(), ..Ledger::default() };
        self.cores.iter().for_each(|core| ledger += core.shard.ledger());
        ledger
    }

    /// The messages that are really there, in queues and in rings.
    pub fn audit_queued(&self) -> u64 {
        let in_core = |it: &ShardCore| {
            it.shard.readings().audit_queued() + it.rings.borrow_mut().audit_queued()
        };
        self.cores.iter().map(in_core).sum()
    }

    pub fn client_drops(&self) -> flowhub::Drops {
        let mut drops = flowhub::Drops::default();
        self.cores.iter().for_each(|core| drops += &core.shard.readings().client_drops());
        drops
    }

    pub fn shard_sizes(&self) -> Vec<ShardSizes> {
        self.cores.iter().map(|core| core.shard.readings().sizes()).collect()
    }

    pub fn set_socket_bytes(&mut self, bytes: usize) {
        self.cores.iter_mut().for_each(|core| core.shard.set_socket_bytes(bytes));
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
        let ShardCore { shard, rings, datagrams, lazy, lazy_turn, inputs, turn } =
            &mut self.cores[index];
        let is_lazy_due = *lazy_turn <= now;
        *lazy_turn = if is_lazy_due { Time::NEVER } else { *lazy_turn };
        let (packets, mut has_reported) = (&mut self.packets, false);
        let report = &mut |event| {
            if let Event::Appended(batch) = event {
                let inputs = self.for_store.as_mut().expect("a stored flow needs a store");
                inputs.push(store::Input::Appended(index, batch));
                return true;
            }
            has_reported = true;
            (self.loses_requests && matches!(event, Event::Control(..)))
                || self.inbox.push_event(index, event)
        };
        let mut driver = Driver {
            local,
            datagrams,
            lazy,
            is_lazy_due,
            inputs,
            sent,
            packets,
            report,
            woken: Vec::new(),
        };
        let timeout = duty_cycle::run(shard, rings.get_mut(), &mut driver);
        *turn = timeout
            .map_or(Time::NEVER, |timeout| self.clock.when(local + timeout, now))
            .min(*lazy_turn);
        let has_more = !driver.inputs.is_empty();
        for to in driver.woken.into_iter().chain(has_more.then_some(index)) {
            self.wake(to, now, random);
        }
        if has_reported {
            self.wake_control(now);
        }
    }

    fn run_control(
        &mut self,
        now: Time,
        registry: &HashMap<PublicKey, Enrollment>,
        random: &mut Rng,
    ) {
        let local = self.clock.read(now);
        if now >= self.behind_until && random.u8(..8) == 0 {
            self.behind_until = now + BEHIND.mul_f64(random.f64());
        }
        let is_behind = now < self.behind_until;
        let time = if is_behind { Duration::ZERO } else { LAG };
        let budget = Budget { time, lookups: (now >= self.next_hello).into() };
        let mut outputs = Vec::new();
        let dispatch = |directory: &mut Directory| outputs.extend(directory.take_outputs());
        for pending in
            self.control.turn(&mut self.directory, &self.inbox, budget, || local, dispatch)
        {
            let enrollment = registry.get(&pending.client_key()).cloned();
            self.inbox.inputs.push(Input::LookedUp(Box::new(pending), enrollment));
            self.next_hello = now + HELLO_COST;
        }
        self.carry_out(now, outputs, random);
        let turn = |can_look_up| {
            self.clock.when(self.control.deadline(local, &self.inbox, can_look_up), now)
        };
        let soonest = if is_behind { now + LAG } else { now.plus_nanos(5000) };
        let for_work = turn(false).min(turn(true).max(self.next_hello)).max(soonest);
        self.control_turn = self.clock.when(self.directory.deadline(), now).min(for_work);
    }
}
