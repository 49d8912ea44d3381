//! The real shards, rings, directory and clients on one thread, with no sockets and a virtual
//! clock, so that the shards' share of the work can be measured alone.

use std::net::SocketAddr;
use std::time::Duration;

use flowhub::client::core::{Core, Handle};
use flowhub::hub::rings::{self, Rings};
use flowhub::hub::{Directory, Event, Output, Settings, Shard};
use flowhub::identity::{Enrollment, SecretKey};
use flowhub::time::Time;
use flowhub::wire::datagram::SHARD_OFFSET;
use flowhub::{Credential, Qos, Received, Role, SubscribeOptions};

const SHARDS: usize = 2;
const DATAGRAMS_PER_CYCLE: usize = 64;
const TURN: Duration = Duration::from_millis(10);
const ROUND: Duration = Duration::from_micros(50);
const MOST_ROUNDS: usize = 1000;
const WARM_UP_TURNS: usize = 60;

#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub name: &'static str,
    pub publishers: usize,
    pub subscribers: usize,
    /// What each publisher sends in a turn.
    pub messages: usize,
    pub payload_bytes: usize,
    pub qos: Qos,
}

/// Many robots and one reader: a datagram for each message on the way in.
pub const FLEET: Load = Load {
    name: "fleet",
    publishers: 1000,
    subscribers: 1,
    messages: 1,
    payload_bytes: 64,
    qos: Qos::telemetry(),
};
/// A datagram for each message on the way out.
pub const FANOUT: Load = Load { name: "fanout", publishers: 1, subscribers: 100, ..FLEET };
/// Full datagrams both ways.
pub const BURST: Load = Load { name: "burst", publishers: 1, messages: 500, ..FLEET };
pub const RELIABLE: Load = Load { name: "reliable", qos: Qos::reliable(), ..BURST };
pub const COMMAND: Load = Load { name: "command", publishers: 1, qos: Qos::command(), ..FLEET };

impl Load {
    pub fn deliveries_per_turn(&self) -> u64 {
        (self.publishers * self.messages * self.subscribers) as u64
    }
}

/// Is handed each piece of the shards' work, and must run it.
pub type Meter<'a> = &'a mut dyn FnMut(&mut dyn FnMut());

pub struct Forwarding {
    load: Load,
    now: Time,
    directory: Directory,
    shards: Vec<(Shard, Rings)>,
    /// A client's port is its index.
    clients: Vec<Core>,
    publications: Vec<(usize, Handle)>,
    subscriptions: Vec<(usize, Handle)>,
}

fn address(port: usize) -> SocketAddr {
    ([127, 0, 0, 1], port as u16).into()
}

impl Forwarding {
    /// The publishers are on shard 0. Returns once the flows have warmed up.
    pub fn start(load: Load, subscribers_shard: usize) -> Forwarding {
        let (now, hub_secret) = (Time::from_nanos(1 << 40), SecretKey::generate());
        let settings = Settings::new(SHARDS);
        let shards = (0..SHARDS).map(|index| Shard::new(now, index, &settings));
        let mut hub = Forwarding {
            load,
            now,
            shards: shards.zip(rings::connect(SHARDS, rings::RING_BATCHES)).collect(),
            directory: Directory::new(hub_secret.clone(), settings),
            clients: Vec::new(),
            publications: Vec::new(),
            subscriptions: Vec::new(),
        };
        let mut credential = Credential {
            name: String::new(),
            role: Role::Operator,
            secret: SecretKey::generate(),
            hub_key: hub_secret.public(),
            hubs: Vec::new(),
        };
        // The hub deals connections to its shards in turn, so the spare ones are closed again.
        let pairs = load.publishers + load.subscribers;
        for seed in 0..pairs * SHARDS {
            credential.name = format!("client-{seed}");
            hub.clients.push(Core::new(now, &credential, vec![address(0)], seed as u64));
        }
        hub.settle(&mut |work| work());
        for (index, client) in hub.clients.iter_mut().enumerate() {
            assert!(client.is_connected());
            let (is_publisher, shard) = (index / SHARDS < load.publishers, index % SHARDS);
            if is_publisher && shard == 0 {
                let name = format!("/robot-{index}/data");
                hub.publications
                    .push((index, client.advertise(now, &name, load.qos.into()).unwrap()));
            } else if !is_publisher && shard == subscribers_shard {
                let handle = client.subscribe(now, "/*/data", SubscribeOptions::new());
                hub.subscriptions.push((index, handle.unwrap()));
            } else {
                client.close(now);
            }
        }
        hub.settle(&mut |work| work());
        (0..WARM_UP_TURNS).for_each(|_| _ = hub.turn(&mut |work| work()));

        let ledger = |shard: usize| hub.shards[shard].0.ledger();
        assert!(ledger(0).received > 0 && ledger(1).received == 0);
        assert!(ledger(subscribers_shard).sent > 0 && ledger(1 - subscribers_shard).sent == 0);
        hub
    }

    /// Publishes one turn's messages, and returns how many the subscribers then took.
    pub fn turn(&mut self, meter: Meter) -> u64 {
        self.now = self.now + TURN;
        let payload = vec![7; self.load.payload_bytes];
        for &(client, handle) in &self.publications {
            for _ in 0..self.load.messages {
                self.clients[client].publish(self.now, handle, &payload).unwrap();
            }
        }
        self.settle(meter);
        let mut delivered = 0;
        for &(client, handle) in &self.subscriptions {
            let client = &mut self.clients[client];
            while let Some(received) = client.take_with(self.now, handle, |_| ()).unwrap() {
                delivered += u64::from(matches!(received, Received::Message(())));
            }
        }
        delivered
    }

    /// Runs everything until no one has more to say.
    fn settle(&mut self, meter: Meter) {
        for _ in 0..MOST_ROUNDS {
            self.now = self.now + ROUND;
            let mut datagrams = Vec::new();
            for (index, client) in self.clients.iter_mut().enumerate() {
                if client.needs_flush() || client.deadline() <= self.now {
                    client.flush(self.now);
                    let sent = client.outbox().transmits().flat_map(|run| run.datagrams());
                    datagrams.extend(sent.map(|datagram| (address(index), datagram.to_vec())));
                    client.outbox().clear();
                }
            }
            let mut is_busy = !datagrams.is_empty();
            for batch in datagrams.chunks_mut(DATAGRAMS_PER_CYCLE) {
                self.cycle(batch, meter);
            }
            is_busy |= self.run_directory();
            is_busy |= self.cycle(&mut [], meter);
            if !is_busy {
                return;
            }
        }
        panic!("the hub and its clients never fell silent");
    }

    /// One duty cycle of each shard. True if any had something to pass on.
    fn cycle(&mut self, batch: &mut [(SocketAddr, Vec<u8>)], meter: Meter) -> bool {
        let (now, mut is_busy) = (self.now, false);
        meter(&mut || {
            for (from, datagram) in &mut *batch {
                let (shard, _) = &mut self.shards[usize::from(datagram[SHARD_OFFSET]) % SHARDS];
                shard.handle_datagram(now, (*from).into(), datagram);
            }
            for (shard, rings) in &mut self.shards {
                shard.begin_batch(now);
                rings.receive(|from, _, batch| shard.handle_batch(now, from, batch));
                shard.flush(now);
                rings.send(now, shard, |_, _| is_busy = true);
                shard.take_transit_runs();
            }
        });
        for (shard, _) in &mut self.shards {
            for run in shard.outbox().transmits() {
                is_busy = true;
                let client = &mut self.clients[usize::from(run.path.remote.port())];
                for datagram in run.datagrams() {
                    client.handle_datagram(now, address(0), &mut datagram.to_vec());
                }
            }
        }
        meter(&mut || self.shards.iter_mut().for_each(|(shard, _)| shard.outbox().clear()));
        is_busy
    }

    /// True if it gave any command.
    fn run_directory(&mut self) -> bool {
        let now = self.now;
        let events = self.shards.iter_mut().flat_map(|(shard, _)| shard.take_events());
        let mut events: Vec<_> = events.collect();
        // Hellos go in the clients' order, which decides their shards.
        events.sort_by_key(|event| match event {
            Event::Hello(path, _) => path.remote.port(),
            _ => 0,
        });
        for event in events {
            let Event::Hello(path, hello) = event else {
                self.directory.handle_event(now, event);
                continue;
            };
            let pending = self.directory.handle_hello(now, 0, path, &hello, false).unwrap();
            let enrollment = Enrollment::new("client-*", Role::Operator);
            self.directory.admit(now, pending, Some(enrollment));
        }
        self.directory.handle_timeout(now);
        let outputs = self.directory.take_outputs();
        let has_any = !outputs.is_empty();
        for output in outputs {
            if let Output::Command(shard, command) = output {
                self.shards[shard].0.handle_command(now, command);
            }
        }
        has_any
    }
}
