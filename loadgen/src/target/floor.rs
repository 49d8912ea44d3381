//! The floor as the target. It repairs nothing and thins nothing, so it can carry
//! only plans that ask for no more.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use anyhow::{anyhow, ensure};
use flowhub::net::Outbox;
use flowhub::time::Time;

use super::hub::HubOptions;
use super::process::Process;
use super::udp::{self, Sockets};
use super::{ServerSample, Target, Transport, Window};
use crate::emulator::Injector;
use crate::floor::format::{self, Audience, Format, Frame, Packer, SUBSCRIBE, Unpacker};
use crate::floor::routes::Routes;
use crate::load::{Placement, Recorder, STAMP_BYTES};
use crate::plan::Plan;

/// How soon a subscription is repeated, and a full window is taken to have been lost.
const TIMEOUT: Duration = Duration::from_millis(200);
/// The share of a socket's buffer that may be in flight. The kernel charges for more than bytes.
const WINDOW_SHARE: usize = 8;
/// Of one large message, so that what is packed is still in the cache when it is sent.
const BYTES_PER_TURN: usize = 192 << 10;

pub struct FloorTarget {
    address: SocketAddr,
    format: Format,
    /// For the window, when a plan saturates.
    in_flight: AtomicI64,
    process: Process,
}

impl FloorTarget {
    pub fn start(
        options: &HubOptions,
        placement: &Placement,
        sealed: bool,
    ) -> anyhow::Result<FloorTarget> {
        let format = Format { sealed, datagram_bytes: placement.datagram_bytes() };
        let mut arguments = options.arguments("serve-floor");
        arguments.push(format!("--datagram-bytes={}", format.datagram_bytes));
        arguments.extend(sealed.then(|| "--sealed".into()));
        let cpu = &placement.server_cpus[..1];
        let (process, address) = Process::start_own("the floor", &arguments, cpu)?;
        Ok(FloorTarget { address: address.parse()?, format, in_flight: AtomicI64::new(0), process })
    }

    pub fn can_carry(plan: &Plan) -> anyhow::Result<()> {
        FloorTarget::routes(plan).map(drop)
    }

    fn routes(plan: &Plan) -> anyhow::Result<Routes> {
        let audiences = || plan.publications().map(|flow| flow.audience);
        let routes = if plan.saturates() && audiences().min() != audiences().max() {
            Err(anyhow!("can saturate only flows that all have as many subscribers"))
        } else if plan.clients.iter().any(|client| !client.link.is_perfect()) {
            Err(anyhow!("has no lossy links"))
        } else {
            Routes::new(plan)
        };
        routes.map_err(|lack| anyhow!("the floor {lack}, so it cannot run this scenario"))
    }
}

impl Target for FloorTarget {
    fn name(&self) -> &str {
        if self.format.sealed { "sealed-floor" } else { "floor" }
    }

    fn description(&self) -> String {
        match self.format.sealed {
            true => "the sealed floor, a relay that only opens and seals each datagram".into(),
            false => "the floor, a relay with no protocol or encryption".into(),
        }
    }

    fn transport<'a>(
        &'a self,
        plan: &'a Plan,
        clients: &'a [usize],
    ) -> anyhow::Result<Box<dyn Transport + 'a>> {
        let audience = plan.publications().map(|flow| flow.audience).max().unwrap_or(0);
        let window =
            Window { in_flight: &self.in_flight, timeout: TIMEOUT, last_room: Time::now() };
        Ok(Box::new(FloorClients {
            address: self.address,
            plan,
            routes: FloorTarget::routes(plan)?,
            indexes: clients,
            sockets: Sockets::new(clients.len(), plan.seed)?,
            asked: vec![None; clients.len()],
            parts: vec![0; clients.len()],
            unpacker: Unpacker::new(self.format),
            outbox: Outbox::default(),
            packer: Packer::new(self.format),
            packing_for: 0,
            packed_bytes: 0,
            large: None,
            filler: vec![0; self.format.datagram_bytes],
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
    routes: Routes,
    indexes: &'a [usize],
    sockets: Sockets,
    /// When each subscription that is not confirmed yet was last sent.
    asked: Vec<Option<Time>>,
    /// For each subscriber, the parts whose messages have not ended. Parts do not say whose they
    /// are, so a lost part costs one message, though not always its own.
    parts: Vec<u32>,
    unpacker: Unpacker,
    outbox: Outbox,
    /// It holds one client's frames at a time.
    packer: Packer,
    packing_for: usize,
    packed_bytes: usize,
    large: Option<Large>,
    filler: Vec<u8>,
    /// How many times a frame counts as in flight. Zero turns the window off.
    copies: i64,
    window_bytes: i64,
    window: Window<'a>,
}

/// What is left to send of a message that no datagram holds. Its stamp goes in its last frame.
struct Large {
    stamp: [u8; STAMP_BYTES],
    audience: Audience,
    left_bytes: usize,
    parts: u16,
}

impl FloorClients<'_> {
    #[inline]
    fn flush(&mut self, now: Time) {
        let bytes = std::mem::take(&mut self.packed_bytes) as i64;
        if bytes == 0 {
            return;
        } else if self.copies > 0 {
            self.window.in_flight.fetch_add(bytes * self.copies, Ordering::Relaxed);
        }
        self.packer.finish(self.address.into(), &mut self.outbox);
        self.sockets.send(now, self.packing_for, &mut self.outbox);
    }

    #[inline]
    fn has_room(&mut self, now: Time) -> bool {
        let unsent = self.packed_bytes as i64 * self.copies;
        self.copies == 0 || self.window.is_under(now, self.window_bytes - unsent)
    }

    /// Without a window, it packs all of the message.
    fn pack_large(&mut self, now: Time) {
        while (self.copies == 0 || self.packed_bytes < BYTES_PER_TURN)
            && self.has_room(now)
            && let Some(large) = &mut self.large
        {
            let room = self.packer.filling_bytes();
            let (parts, bytes) = match large.left_bytes <= room.max(STAMP_BYTES) {
                true => (large.parts, large.left_bytes),
                false => (Frame::PART, room.min(large.left_bytes - STAMP_BYTES)),
            };
            self.filler[..STAMP_BYTES].copy_from_slice(&large.stamp);
            self.packer.push(Frame {
                parts,
                audience: large.audience,
                payload: &self.filler[..bytes],
            });
            self.packed_bytes += bytes;
            (large.parts, large.left_bytes) = (large.parts + 1, large.left_bytes - bytes);
            self.large.take_if(|large| large.left_bytes == 0);
        }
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
            let wanted = format::subscription(&self.routes.subscribed[self.indexes[client]]);
            self.outbox.push_copy(self.address.into(), false, &wanted);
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
        publication: usize,
        payload: &[u8],
    ) -> anyhow::Result<bool> {
        if self.large.is_some() || !self.has_room(now) {
            return Ok(false);
        } else if client != self.packing_for {
            self.flush(now);
            self.packing_for = client;
        }
        let audience = self.routes.published[self.indexes[client]][publication];
        if payload.len() <= self.packer.largest_payload_bytes() {
            self.packer.push(Frame { parts: 0, audience, payload });
            self.packed_bytes += payload.len();
        } else {
            let stamp = *payload.first_chunk().expect("it is larger than a datagram");
            self.large = Some(Large { stamp, audience, left_bytes: payload.len(), parts: 0 });
            self.pack_large(now);
        }
        Ok(true)
    }

    fn poll(&mut self, mut timeout: Duration, recorder: &mut Recorder) -> anyhow::Result<bool> {
        if self.large.is_some() {
            self.pack_large(Time::now());
        }
        let has_sent = self.packed_bytes > 0;
        if has_sent {
            timeout = Duration::ZERO;
        }
        self.flush(Time::LONG_AGO);
        let (has_worked, mut bytes) = (self.sockets.wait(timeout)?, 0);
        while let Some(client) = self.sockets.next_ready() {
            let parts = &mut self.parts[client];
            self.sockets.receive(client, |now, datagram| {
                if datagram.starts_with(SUBSCRIBE) {
                    self.asked[client] = None;
                }
                for frame in self.unpacker.frames(datagram) {
                    bytes += frame.payload.len() as i64;
                    if frame.parts == Frame::PART {
                        *parts += 1;
                        continue;
                    } else if *parts >= frame.parts.into() {
                        recorder.deliver(now, frame.payload, false);
                    }
                    *parts = parts.saturating_sub(frame.parts.into());
                }
            });
        }
        if self.copies > 0 {
            self.window.in_flight.fetch_sub(bytes, Ordering::Relaxed);
        }
        Ok(has_worked || has_sent)
    }

    fn use_injector(&mut self, injector: Injector) {
        self.sockets.injector = Some(injector);
    }

    fn udp(&self) -> Option<&Sockets> {
        Some(&self.sockets)
    }
}
