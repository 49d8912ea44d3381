//! The floor as the target. It sends every frame to every subscriber and repairs nothing, so it
//! can carry only plans that ask for no more.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use anyhow::{bail, ensure};
use flowhub::net::Outbox;
use flowhub::time::Time;

use super::hub::HubOptions;
use super::process::Process;
use super::udp::{self, Sockets};
use super::{ServerSample, Target, Transport, Window};
use crate::floor::{self, MAX_PAYLOAD_BYTES, SUBSCRIBE};
use crate::load::Recorder;
use crate::plan::Plan;

/// How soon a subscription is repeated, and a full window is taken to have been lost.
const TIMEOUT: Duration = Duration::from_millis(200);
/// The share of a socket's buffer that may be in flight. The kernel charges for more than bytes.
const WINDOW_SHARE: usize = 8;

pub struct FloorTarget {
    address: SocketAddr,
    /// For the window, when a plan saturates.
    in_flight: AtomicI64,
    process: Process,
}

impl FloorTarget {
    pub fn start(options: &HubOptions, cpus: &[usize]) -> anyhow::Result<FloorTarget> {
        let arguments = options.arguments("serve-floor");
        let (process, address) = Process::start_own("the floor", &arguments, &cpus[..1])?;
        Ok(FloorTarget { address: address.parse()?, in_flight: AtomicI64::new(0), process })
    }

    pub fn can_carry(plan: &Plan) -> anyhow::Result<()> {
        let subscribers = plan.clients.iter().filter(|it| !it.subscriptions.is_empty()).count();
        let lack = if plan.publications().any(|flow| flow.audience as usize != subscribers) {
            "sends every message to every subscriber"
        } else if plan.publications().any(|it| it.timing.largest_bytes() > MAX_PAYLOAD_BYTES) {
            "carries no message larger than a datagram"
        } else if plan.clients.iter().any(|client| !client.link.is_perfect()) {
            "has no lossy links"
        } else {
            return Ok(());
        };
        bail!("the floor {lack}, so it cannot run this scenario")
    }
}

impl Target for FloorTarget {
    fn name(&self) -> &str {
        "floor"
    }

    fn description(&self) -> String {
        "the floor, a relay with no protocol or encryption".into()
    }

    fn transport<'a>(
        &'a self,
        plan: &'a Plan,
        clients: &'a [usize],
    ) -> anyhow::Result<Box<dyn Transport + 'a>> {
        FloorTarget::can_carry(plan)?;
        let audience = plan.publications().map(|flow| flow.audience).max().unwrap_or(0);
        let window =
            Window { in_flight: &self.in_flight, timeout: TIMEOUT, last_room: Time::now() };
        Ok(Box::new(FloorClients {
            address: self.address,
            plan,
            indexes: clients,
            sockets: Sockets::new(clients.len(), plan.seed)?,
            asked: vec![None; clients.len()],
            outbox: Outbox::default(),
            packed: Vec::new(),
            lengths: Vec::new(),
            packing_for: 0,
            copies: if plan.saturates() { audience.into() } else { 0 },
            window_bytes: 0,
            window,
        }))
    }

    fn sample(&self) -> anyhow::Result<ServerSample> {
        udp::sample_server(&self.process, self.address)
    }

    fn check(&self) -> anyhow::Result<()> {
        self.process.check()
    }
}

struct FloorClients<'a> {
    address: SocketAddr,
    plan: &'a Plan,
    indexes: &'a [usize],
    sockets: Sockets,
    /// When each subscription that is not confirmed yet was last sent.
    asked: Vec<Option<Time>>,
    outbox: Outbox,
    /// One client's frames, and the lengths of the datagrams that they make.
    packed: Vec<u8>,
    lengths: Vec<usize>,
    packing_for: usize,
    /// How many times a frame counts as in flight. Zero turns the window off.
    copies: i64,
    window_bytes: i64,
    window: Window<'a>,
}

impl FloorClients<'_> {
    #[inline]
    fn flush(&mut self, now: Time) {
        if self.packed.is_empty() {
            return;
        }
        if self.copies > 0 {
            let bytes = self.packed.len() as i64 * self.copies;
            self.window.in_flight.fetch_add(bytes, Ordering::Relaxed);
        }
        let packed = std::mem::replace(&mut self.packed, self.outbox.buffer());
        self.outbox.push(self.address.into(), false, packed, self.lengths.drain(..));
        self.sockets.send(now, self.packing_for, &mut self.outbox);
    }
}

impl Transport for FloorClients<'_> {
    fn join(&mut self, client: usize) -> anyhow::Result<()> {
        let planned = &self.plan.clients[self.indexes[client]];
        let subscribes = !planned.subscriptions.is_empty();
        ensure!(!subscribes || planned.absences.is_empty(), "the floor's subscribers cannot leave");
        let buffer_bytes = self.sockets.open(client, self.address, planned.link, false)?;
        self.window_bytes = (buffer_bytes / WINDOW_SHARE) as i64;
        self.asked[client] = subscribes.then_some(Time::LONG_AGO);
        Ok(())
    }

    fn is_ready(&mut self, client: usize) -> anyhow::Result<bool> {
        let (Some(asked), now) = (&mut self.asked[client], Time::now()) else { return Ok(true) };
        if now >= *asked + TIMEOUT {
            *asked = now;
            self.outbox.push_copy(self.address.into(), false, SUBSCRIBE);
            self.sockets.send(now, client, &mut self.outbox);
        }
        Ok(false)
    }

    fn leave(&mut self, client: usize) {
        self.sockets.close(client, &mut self.outbox);
    }

    #[inline]
    fn publish(
        &mut self,
        now: Time,
        client: usize,
        _: usize,
        payload: &[u8],
    ) -> anyhow::Result<bool> {
        if client != self.packing_for {
            self.flush(now);
            self.packing_for = client;
        }
        let unsent = self.packed.len() as i64 * self.copies;
        if self.copies > 0 && !self.window.is_under(now, self.window_bytes - unsent) {
            return Ok(false);
        }
        floor::pack(&mut self.lengths, payload);
        floor::push_frame(&mut self.packed, payload);
        Ok(true)
    }

    fn poll(&mut self, timeout: Duration, recorder: &mut Recorder) -> anyhow::Result<bool> {
        self.flush(Time::LONG_AGO);
        let (has_worked, mut bytes) = (self.sockets.wait(timeout)?, 0);
        while let Some(client) = self.sockets.next_ready() {
            self.sockets.receive(client, |now, datagram| {
                if datagram == SUBSCRIBE {
                    self.asked[client] = None;
                }
                bytes += datagram.len() as i64;
                floor::payloads(datagram).for_each(|payload| recorder.deliver(now, payload, false));
            });
        }
        if self.copies > 0 {
            self.window.in_flight.fetch_sub(bytes, Ordering::Relaxed);
        }
        Ok(has_worked)
    }

    fn udp(&self) -> Option<&Sockets> {
        Some(&self.sockets)
    }
}
