//! The world: hubs, clients, the links between them, and the one true clock.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use fastrand::Rng;
use flowhub::client::core::Core;
use flowhub::hub::{Packet, Settings};
use flowhub::identity::{Enrollment, PublicKey, SecretKey};
use flowhub::net::MAX_DATAGRAM_BYTES;
use flowhub::time::Time;
use flowhub::wire::datagram::{Ask, Header};
use flowhub::{Credential, Event, Ledger, Role};

use crate::apps::Apps;
use crate::hub::Hub;
use crate::link::{Clock, Faults, Link};
use crate::sockets::{Binding, Sockets, hub_address_on};

const AUDIT_INTERVAL: Duration = Duration::from_millis(100);

pub struct World {
    pub now: Time,
    pub random: Rng,
    pub settings: Settings,
    /// `None` while one is down.
    pub hubs: Vec<Option<Hub>>,
    pub nodes: Vec<Node>,
    pub apps: Apps,
    pub registry: HashMap<PublicKey, Enrollment>,
    /// The counts of the hubs and clients that have been killed.
    pub departed: Ledger,
    /// A raw client keeps no ledger.
    pub has_raw_client: bool,
    /// The way from each hub to each other. Empty unless the hubs are a federation.
    pub backbone: Vec<Vec<Link>>,
    pub sockets: Sockets,
    hub_secret: SecretKey,
    /// The hubs that have been started.
    pub(crate) have_run: BTreeSet<usize>,
    agenda: BTreeMap<(Time, u64), Happening>,
    serial: u64,
    next_audit: Time,
}

pub struct Node {
    /// `None` for a dead client, and for one that a test drives by hand.
    pub core: Option<Box<Core>>,
    pub credential: Credential,
    pub address: SocketAddr,
    pub clock: Clock,
    pub up: Link,
    pub down: Link,
    /// Its links up and down on the networks from 1 on. `up` and `down` are on network 0.
    pub other_networks: Vec<[Link; 2]>,
    /// The node whose links carry its datagrams, which is itself unless they share them.
    pub behind: usize,
    pub events: Vec<(Time, Event)>,
    /// What has come for a node that has no core.
    pub unread: Vec<Vec<u8>>,
    /// Copies of what it sends, while this is set.
    pub tapped: Option<Vec<Vec<u8>>>,
    /// The share of its datagrams that the hub's full socket drops, but for those that bypass it.
    pub crowded_out: f64,
    /// Of its next run. Nodes that share one are processes on one machine.
    pub boot_id: u8,
    turn: Time,
}

impl Node {
    /// Up and down.
    pub fn links(&mut self, network: usize) -> [&mut Link; 2] {
        match network.checked_sub(1) {
            None => [&mut self.up, &mut self.down],
            Some(other) => self.other_networks[other].each_mut(),
        }
    }
}

enum Happening {
    ToHub { hub: usize, from: SocketAddr, datagram: Vec<u8> },
    ToNode { hub: usize, to: SocketAddr, datagram: Vec<u8> },
    Turn(usize),
    Packet { hub: usize, packet: Vec<u8> },
}

// These addresses exist only in the simulation, and no socket is ever opened.
pub fn bypasses(datagram: &[u8]) -> bool {
    Header::parse(datagram).is_some_and(|(_, header)| header.asks_for(Ask::Bypass))
}

pub fn hub_address(hub: usize) -> SocketAddr {
    hub_address_on(hub, 0)
}

impl World {
    /// One running hub with three shards.
    pub fn new(seed: u64) -> World {
        World::with(seed, Settings::new(3), 1)
    }

    /// With a robot, `amr`, and an operator, `desk`, both connected.
    pub fn with_robot_and_console(seed: u64) -> (World, usize, usize) {
        let mut world = World::new(seed);
        let (robot, console) = (world.join("amr", Role::Robot), world.join("desk", Role::Operator));
        world.run(crate::ms(20));
        (world, robot, console)
    }

    pub fn with(seed: u64, settings: Settings, hubs: usize) -> World {
        let mut world = World {
            now: Time::default(),
            random: Rng::with_seed(seed),
            settings,
            hubs: (0..hubs).map(|_| None).collect(),
            nodes: Vec::new(),
            apps: Apps::default(),
            registry: HashMap::new(),
            departed: Ledger::default(),
            has_raw_client: false,
            backbone: Vec::new(),
            hub_secret: SecretKey::from_bytes([9; 32]),
            sockets: Sockets::default(),
            have_run: BTreeSet::new(),
            agenda: BTreeMap::new(),
            serial: 0,
            next_audit: Time::default(),
        };
        (0..hubs).for_each(|hub| world.start_hub(hub));
        world
    }

    /// Each start has a clock of its own, often just short of where its stamps wrap on the wire.
    pub fn start_hub(&mut self, hub: usize) {
        let wrap_nanos =
            [1i64 << 32, 1 << 48, self.random.i64(0..1 << 40)][self.random.usize(..3)] * 1000;
        let lead_nanos = self.random.i64(0..3_000_000_000);
        self.start_hub_at(hub, wrap_nanos - lead_nanos);
    }

    pub fn start_hub_at(&mut self, hub: usize, clock_nanos: i64) {
        let drift_ppm = if self.backbone.is_empty() { 0 } else { self.random.i64(-200..=200) };
        let clock = Clock::new(clock_nanos - self.now.nanos(), drift_ppm, &mut self.random.fork());
        self.kill_hub(hub);
        let started = Hub::new(self.now, self.hub_secret.clone(), &self.settings, clock);
        let started = self.hubs[hub].insert(started);
        if !self.have_run.insert(hub) {
            started.directory.expect_returns(clock.read(self.now));
        }
        if !self.backbone.is_empty() {
            started.directory.join_federation(
                clock.read(self.now),
                hub as u16 + 1,
                self.random.u64(..),
            );
            started.wake_control(self.now);
        }
    }

    pub fn kill_hub(&mut self, hub: usize) {
        self.hubs[hub].take().into_iter().for_each(|hub| self.departed += &hub.ledger());
    }

    pub fn drain_hub(&mut self, hub: usize) {
        if let Some(hub) = &mut self.hubs[hub] {
            hub.directory.drain(hub.clock.read(self.now));
            hub.wake_control(self.now);
        }
    }

    pub fn hub(&mut self) -> &mut Hub {
        self.hubs[0].as_mut().expect("the hub is up")
    }

    pub fn enroll(&mut self, name: &str, role: Role) -> Credential {
        let secret = SecretKey::from_bytes(std::array::from_fn(|_| self.random.u8(..)));
        self.registry.insert(secret.public(), Enrollment::new(name, role));
        Credential {
            name: name.into(),
            role,
            secret,
            hub_key: self.hub_secret.public(),
            hubs: Vec::new(),
        }
    }

    /// Enrols a client and starts it.
    pub fn join(&mut self, name: &str, role: Role) -> usize {
        let credential = self.enroll(name, role);
        self.join_as(credential)
    }

    pub fn join_as(&mut self, credential: Credential) -> usize {
        let node = self.add_machine(credential);
        self.boot(node);
        node
    }

    pub fn add_machine(&mut self, credential: Credential) -> usize {
        let (offset_nanos, drift_ppm) = (self.random.i64(0..1 << 52), self.random.i64(-200..=200));
        let clock = Clock::new(offset_nanos, drift_ppm, &mut self.random.fork());
        self.nodes.push(Node {
            core: None,
            credential,
            address: hub_address(0),
            clock,
            up: Link::default(),
            down: Link::default(),
            other_networks: Vec::new(),
            behind: self.nodes.len(),
            events: Vec::new(),
            unread: Vec::new(),
            tapped: None,
            crowded_out: 0.0,
            boot_id: 0,
            turn: Time::NEVER,
        });
        self.readdress(self.nodes.len() - 1);
        self.nodes.len() - 1
    }

    /// Starts a new run of the client's program, without a word from the old one. It tries every
    /// hub on network 0, unless its credential has addresses.
    pub fn boot(&mut self, node: usize) {
        self.kill(node);
        let Node { core, credential, clock, boot_id, .. } = &mut self.nodes[node];
        let mut hubs = credential.hubs.clone();
        if hubs.is_empty() {
            hubs.extend((0..self.hubs.len()).map(|hub| hub_address(hub).to_string()));
        }
        let started = Core::new(clock.read(self.now), credential, hubs, self.random.u64(..));
        core.insert(Box::new(started)).set_boot_id(&[*boot_id]);
        self.schedule_turn(node, self.now);
    }

    pub fn kill(&mut self, node: usize) {
        if let Some(core) = self.nodes[node].core.take() {
            self.departed += core.ledger();
            self.apps.handle_death(node, core.ledger());
            self.sockets.set_open(node, Vec::new());
            self.readdress(node);
        }
    }

    /// What is on its way to the old address is lost.
    pub fn readdress(&mut self, node: usize) {
        self.serial += 1;
        let address = SocketAddr::from((
            Ipv4Addr::from(0x7f01_0000 + (self.serial as u32 >> 12 & 0xffff)),
            4096 + (self.serial as u16 & 0xfff),
        ));
        let old = std::mem::replace(&mut self.nodes[node].address, address);
        self.sockets.readdress(node, old, address);
    }

    /// Changes both directions of a client's link.
    pub fn set_faults(&mut self, node: usize, change: impl Fn(&mut Faults)) {
        change(&mut self.nodes[node].up.faults);
        change(&mut self.nodes[node].down.faults);
    }

    /// Puts `nodes` behind the links of the first of them, which get `faults` both ways.
    pub fn share_link(&mut self, nodes: &[usize], faults: Faults) {
        nodes.iter().for_each(|&node| self.nodes[node].behind = nodes[0]);
        self.set_faults(nodes[0], |old| *old = faults);
    }

    pub fn black_out(&mut self, node: usize, duration: Duration) {
        let until = self.now + duration;
        self.set_faults(node, |faults| faults.dark_until = until);
    }

    /// Calls into a client at its own time. What it queues leaves at this same instant.
    pub fn act<T>(&mut self, node: usize, act: impl FnOnce(&mut Core, Time) -> T) -> T {
        self.schedule_turn(node, self.now);
        let Node { core, clock, .. } = &mut self.nodes[node];
        let core = core.as_mut().expect("the client is running");
        let before = *core.ledger();
        let result = act(core, clock.read(self.now));
        self.apps.count_by_hand(node, &before, core.ledger());
        result
    }

    pub fn core(&self, node: usize) -> &Core {
        self.nodes[node].core.as_ref().expect("the client is running")
    }

    pub fn events(&self, node: usize) -> Vec<Event> {
        self.nodes[node].events.iter().map(|(_, event)| event.clone()).collect()
    }

    /// Sends as `node`, over its link.
    pub fn send(&mut self, node: usize, hub: usize, datagram: &[u8]) {
        self.send_from(node, (self.nodes[node].address, hub, 0), datagram);
    }

    fn send_from(&mut self, node: usize, way: (SocketAddr, usize, usize), datagram: &[u8]) {
        let (from, hub, network) = way;
        assert!(datagram.len() <= MAX_DATAGRAM_BYTES, "a datagram is over the MTU");
        self.nodes[node].tapped.iter_mut().for_each(|tapped| tapped.push(datagram.to_vec()));
        let crowded_out = self.nodes[node].crowded_out;
        if crowded_out > 0.0 && !bypasses(datagram) && self.random.f64() < crowded_out {
            return;
        }
        let gateway = self.nodes[node].behind;
        let [up, _] = self.nodes[gateway].links(network);
        for arrival in up.carry(self.now, datagram.len(), &mut self.random) {
            self.plan(arrival, Happening::ToHub { hub, from, datagram: datagram.to_vec() });
        }
    }

    pub fn run(&mut self, duration: Duration) {
        let end = self.now + duration;
        while self.step(end) {}
    }

    /// Returns how long it took, and panics with `what` if that is over `limit`.
    pub fn run_until(
        &mut self,
        limit: Duration,
        what: &str,
        mut is_done: impl FnMut(&mut World) -> bool,
    ) -> Duration {
        let start = self.now;
        while !is_done(self) {
            assert!(self.now.since(start) < limit, "not within {limit:?}: {what}");
            self.run((limit / 200).min(Duration::from_millis(10)));
        }
        self.now.since(start)
    }

    /// The counts of everyone who ever took part.
    pub fn total(&self) -> Ledger {
        let mut total = self.departed;
        self.hubs.iter().flatten().for_each(|hub| total += &hub.ledger());
        self.nodes.iter().flat_map(|node| &node.core).for_each(|core| total += core.ledger());
        total
    }

    /// In every hub and client, what came in has gone out, been counted as dropped, or is there.
    pub fn audit(&self) {
        for hub in self.hubs.iter().flatten() {
            assert_eq!(
                hub.ledger().queued(),
                hub.audit_queued() as i64,
                "a hub's ledger is off: {:?}",
                hub.ledger()
            );
        }
        for core in self.nodes.iter().flat_map(|node| &node.core) {
            assert_eq!(
                core.ledger().queued(),
                core.audit_queued() as i64,
                "{}'s ledger is off: {:?}",
                core.name(),
                core.ledger()
            );
        }
        let total = self.total();
        assert!(
            total.received <= total.sent || self.has_raw_client,
            "more was received than sent: {total:?}"
        );
    }

    pub fn schedule_turn(&mut self, node: usize, at: Time) {
        if at < self.nodes[node].turn {
            self.nodes[node].turn = at;
            self.plan(at, Happening::Turn(node));
        }
    }

    fn plan(&mut self, at: Time, happening: Happening) {
        self.serial += 1;
        self.agenda.insert((at, self.serial), happening);
    }

    fn step(&mut self, end: Time) -> bool {
        let planned = self.agenda.first_key_value().map_or(Time::NEVER, |(key, _)| key.0);
        let hub_turn = self.hubs.iter().flatten().map(Hub::next_turn).fold(Time::NEVER, Time::min);
        self.now = self.now.max(planned.min(hub_turn).min(end));
        if self.now >= self.next_audit && self.nodes.len() < 100 {
            self.next_audit = self.now + AUDIT_INTERVAL;
            self.audit();
        }
        if planned <= self.now {
            let ((at, _), happening) = self.agenda.pop_first().expect("something is planned");
            self.happen(at, happening);
        } else if hub_turn <= self.now {
            (0..self.hubs.len()).for_each(|hub| self.run_hub(hub));
        }
        planned.min(hub_turn) <= end
    }

    fn happen(&mut self, at: Time, happening: Happening) {
        match happening {
            Happening::ToHub { hub, from, datagram } => {
                if let Some(hub) = &mut self.hubs[hub] {
                    hub.receive(self.now, from, datagram, &mut self.random);
                }
            }
            Happening::ToNode { hub, to, mut datagram } => match self.sockets.binding(to) {
                Some(Binding { node, network }) if self.nodes[node].core.is_some() => {
                    self.act(node, |core, now| {
                        core.handle_datagram(now, hub_address_on(hub, network), &mut datagram)
                    });
                }
                Some(Binding { node, .. }) => self.nodes[node].unread.push(datagram),
                None => {}
            },
            Happening::Turn(node) if self.nodes[node].turn == at => self.run_node(node),
            Happening::Turn(_) => {}
            Happening::Packet { hub, packet } => {
                if let Some(hub) = &mut self.hubs[hub] {
                    hub.receive_packet(self.now, packet, &mut self.random);
                }
            }
        }
    }

    fn run_hub(&mut self, index: usize) {
        let Some(hub) = &mut self.hubs[index] else { return };
        let sent = hub.run(self.now, &self.registry, &mut self.random);
        let packets = std::mem::take(&mut hub.packets);
        if hub.directory.is_drained() {
            self.kill_hub(index);
        }
        for Packet { to, bytes } in packets {
            for hub in (0..self.hubs.len())
                .filter(|&hub| hub != index && to.is_none_or(|to| to == hub as u16 + 1))
            {
                for arrival in
                    self.backbone[index][hub].carry(self.now, bytes.len(), &mut self.random)
                {
                    self.plan(arrival, Happening::Packet { hub, packet: bytes.clone() });
                }
            }
        }
        for (to, datagram) in sent {
            assert!(datagram.len() <= MAX_DATAGRAM_BYTES, "a datagram is over the MTU");
            let Some(Binding { node, network }) = self.sockets.binding(to) else { continue };
            let gateway = self.nodes[node].behind;
            let [_, down] = self.nodes[gateway].links(network);
            for arrival in down.carry(self.now, datagram.len(), &mut self.random) {
                self.plan(
                    arrival,
                    Happening::ToNode { hub: index, to, datagram: datagram.clone() },
                );
            }
        }
    }

    fn run_node(&mut self, index: usize) {
        let Node { core, clock, events, turn, credential, .. } = &mut self.nodes[index];
        *turn = Time::NEVER;
        let Some(core) = core else { return };
        let local = clock.read(self.now);
        if core.deadline() <= local {
            core.flush(local);
        }
        let apps_turn = self.apps.run(index, (self.now, clock), core, credential, &mut self.random);
        if core.needs_flush() {
            core.flush(local);
        }
        events.extend(std::iter::from_fn(|| core.take_event()).map(|event| (self.now, event)));
        assert!(core.deadline() > local || core.needs_flush(), "a client would spin");
        let has_changes = core.take_changes().count() > 0;
        let next = if has_changes {
            self.now
        } else {
            clock.when(core.deadline(), self.now).min(apps_turn)
        };
        if let Some(wanted) = core.take_socket_changes() {
            self.sockets.set_open(index, wanted);
        }
        let mut sent = Vec::new();
        for transmit in core.outbox().transmits() {
            sent.extend(transmit.datagrams().map(|it| (transmit.path.socket, it.to_vec())));
        }
        core.outbox().clear();
        for (socket, datagram) in sent {
            if let Some(way) = self.sockets.way_out(index, socket, self.nodes[index].address.ip()) {
                self.send_from(index, way, &datagram);
            }
        }
        self.schedule_turn(index, next);
    }
}
