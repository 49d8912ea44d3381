//! The floor for R2R: a relay on the hub's I/O layer that sends one datagram for each it
//! receives, to the receiver in its header. It checks nothing and remembers only addresses.

use std::net::SocketAddr;
use std::time::Duration;

use flowhub::net::{Outbox, Path};
use flowhub::r2r::profile::{MAX_UNIT_NUMBER, result};
use flowhub::r2r::wire::{Header, Message, Writer};
use flowhub::r2r::{Command, Id};
use flowhub::time::Time;

use super::{PAYLOAD, neighbour};
use crate::load::{Recorder, STAMP_BYTES};
use crate::plan::Plan;
use crate::target::hub::HubOptions;
use crate::target::process::Process;
use crate::target::udp::{self, Sockets};
use crate::target::{ServerSample, Target, Transport};

/// The largest payload that a unit sends in one segment.
const MAX_PAYLOAD_BYTES: usize = 1160;
const GREET_EVERY: Duration = Duration::from_millis(200);
/// A client's requests that a reply can still be matched to.
const OPEN_REQUESTS: usize = 64;

pub struct RelayTarget {
    address: SocketAddr,
    process: Process,
}

/// The child process of [`RelayTarget::start`]. A client makes itself known by a message to itself.
pub fn serve(options: &HubOptions) -> anyhow::Result<()> {
    let mut io = options.open_relay()?;
    let mut paths: Vec<Option<Path>> = vec![None; usize::from(MAX_UNIT_NUMBER) + 1];
    let mut outbox = Outbox::default();
    loop {
        io.wait(None, || false)?;
        io.receive(|_, from, datagram| {
            let Ok(header) = Header::peek(datagram) else { return };
            let known = &mut paths[usize::from(header.receiver.unit_number())];
            if header.sender == header.receiver {
                *known = Some(from);
            }
            if let Some(path) = *known {
                outbox.push_copy(path, false, datagram);
            }
        })?;
        io.send(0, &outbox);
        outbox.clear();
    }
}

impl RelayTarget {
    pub fn start(options: &HubOptions, cpus: &[usize]) -> anyhow::Result<RelayTarget> {
        let arguments = options.arguments("serve-r2r-relay");
        let (process, address) = Process::start_own("the relay", &arguments, &cpus[..1])?;
        Ok(RelayTarget { address: address.parse()?, process })
    }

    /// Its clients neither split nor resend.
    pub fn can_carry(plan: &Plan) -> bool {
        plan.publications().all(|flow| flow.timing.largest_bytes() <= MAX_PAYLOAD_BYTES)
            && plan.clients.iter().all(|client| client.link.is_perfect())
    }
}

impl Target for RelayTarget {
    fn name(&self) -> &str {
        "relay"
    }

    fn description(&self) -> String {
        "a bare relay, which sends one datagram for each it receives".into()
    }

    fn transport<'a>(
        &'a self,
        plan: &'a Plan,
        indexes: &'a [usize],
    ) -> anyhow::Result<Box<dyn Transport + 'a>> {
        let caller = Caller {
            greeted_at: Some(Time::LONG_AGO),
            counter: 0,
            stamps: [[0; STAMP_BYTES]; OPEN_REQUESTS],
        };
        Ok(Box::new(Callers {
            path: self.address.into(),
            node: Id::of_node(1)?,
            plan,
            indexes,
            callers: vec![caller; indexes.len()],
            sockets: Sockets::new(indexes.len(), plan.seed)?,
            outbox: Outbox::default(),
        }))
    }

    fn sample(&self) -> anyhow::Result<ServerSample> {
        udp::sample_server(&self.process, self.address)
    }

    fn check(&self) -> anyhow::Result<()> {
        self.process.check()
    }
}

/// Sends the same requests and replies as plain units do.
struct Callers<'a> {
    path: Path,
    node: Id,
    plan: &'a Plan,
    indexes: &'a [usize],
    callers: Vec<Caller>,
    sockets: Sockets,
    outbox: Outbox,
}

#[derive(Clone)]
struct Caller {
    /// `None` once the relay has answered.
    greeted_at: Option<Time>,
    counter: u32,
    stamps: [[u8; STAMP_BYTES]; OPEN_REQUESTS],
}

impl Callers<'_> {
    fn request(&mut self, now: Time, client: usize, receiver: usize, payload: &[u8]) {
        let id = |index: usize| self.node.with_unit(index as u16 + 1);
        let counter = self.callers[client].counter;
        let header =
            Header::request(id(self.indexes[client]), id(receiver), Command::Transfer, counter);
        let request = Writer::new(&header).field(PAYLOAD, payload).finish();
        self.outbox.push_copy(self.path, false, &request);
        self.sockets.send(now, client, &mut self.outbox);
    }
}

impl Transport for Callers<'_> {
    fn join(&mut self, client: usize) -> anyhow::Result<()> {
        let link = self.plan.clients[self.indexes[client]].link;
        self.sockets.open(client, self.path.remote, link, false).map(drop)
    }

    fn is_ready(&mut self, client: usize) -> anyhow::Result<bool> {
        let (greeted_at, now) = (&mut self.callers[client].greeted_at, Time::now());
        let Some(greeted_at) = greeted_at else { return Ok(true) };
        if now >= *greeted_at + GREET_EVERY {
            *greeted_at = now;
            self.request(now, client, self.indexes[client], &[]);
        }
        Ok(false)
    }

    fn leave(&mut self, client: usize) {
        self.sockets.close(client, &mut self.outbox);
    }

    fn publish(
        &mut self,
        now: Time,
        client: usize,
        _: usize,
        payload: &[u8],
    ) -> anyhow::Result<bool> {
        let caller = &mut self.callers[client];
        caller.counter = caller.counter.wrapping_add(1);
        caller.stamps[caller.counter as usize % OPEN_REQUESTS]
            .copy_from_slice(&payload[..STAMP_BYTES]);
        self.request(now, client, neighbour(self.plan, self.indexes[client]), payload);
        Ok(true)
    }

    fn poll(&mut self, timeout: Duration, recorder: &mut Recorder) -> anyhow::Result<bool> {
        let has_worked = self.sockets.wait(timeout)?;
        while let Some(client) = self.sockets.next_ready() {
            let caller = &mut self.callers[client];
            self.sockets.receive(client, |now, datagram| {
                let Ok(Message { header, .. }) = Message::parse(datagram) else { return };
                let counter = header.counter.get();
                if header.sender == header.receiver {
                    caller.greeted_at = None;
                } else if !header.is_reply() {
                    let reply =
                        Writer::new(&header.reply(header.receiver)).result(false, result::DONE);
                    self.outbox.push_copy(self.path, false, &reply);
                } else if (caller.counter.wrapping_sub(counter) as usize) < OPEN_REQUESTS {
                    recorder.deliver(now, &caller.stamps[counter as usize % OPEN_REQUESTS], false);
                }
            });
            self.sockets.send(Time::LONG_AGO, client, &mut self.outbox);
        }
        Ok(has_worked)
    }

    fn udp(&self) -> Option<&Sockets> {
        Some(&self.sockets)
    }
}
