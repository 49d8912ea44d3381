//! One shard: its connections, and the forwarding of their messages.
//!
//! A flow is a *source* on its publisher's shard and a *relay* on each shard that has
//! subscribers. All that concerns a flow goes from source to relay in one ordered stream of
//! messages, so a subscriber's start, the data and the close can never pass each other.

mod batch;
mod commands;
mod connections;
mod entries;
mod links;
mod meters;
mod negotiations;
mod prefetch;
mod readings;
mod relay;
mod reports;
mod source;

use std::ops::Range;
use std::time::Duration;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

pub use batch::ShardBatch;
pub use readings::{ConnectionReading, HopReading, SourceReading};

use super::message::Event;
use super::wheel::Wheel;
use super::{Limits, Settings};
use crate::flow::{FlowKind, Item, Message, Payload, Table};
use crate::ledger::{DropReason, Drops, Ledger};
use crate::net::{Outbox, Path, Route};
use crate::session::handshake::Envelope;
use crate::session::{Arrival, Endpoint, Notice, Opened};
use crate::time::Time;
use crate::wire::datagram::{Ask, ConnectionId, Header, Kind};
use crate::wire::frame::FlowId;
use crate::wire::hello::{Farewell, Timers};
use batch::ShardMessage;
use connections::Connections;
use meters::MeterId;
use relay::Relays;
use source::Source;

/// How often a draining shard looks for connections that have nothing left to deliver.
const DRAIN_TICK: Duration = Duration::from_millis(10);

pub struct Shard {
    index: usize,
    timers: Timers,
    limits: Limits,
    endpoint: Endpoint,
    connections: Connections,
    sources: Table<Source>,
    /// Reliable sources whose credit may have changed.
    changed_sources: Vec<FlowId>,
    relays: Relays,
    links: links::Links,
    negotiations: negotiations::Negotiations,
    meters: meters::Meters,
    /// What waits for each other shard.
    outgoing: Vec<ShardBatch>,
    wheel: Wheel<Timer>,
    fired: Vec<(Time, Timer)>,
    events: Vec<Event>,
    drain_by: Option<Time>,
    /// When each publisher that has broken a rule was last told.
    warned_sources: FxHashMap<FlowId, Time>,
    /// What clients say that they have dropped.
    pub client_drops: Drops,
    pub slow_path_warnings: u64,
}

enum Timer {
    Connection(ConnectionId),
    Lifetime(FlowId, Time),
    Pacing(FlowId),
    Report(ConnectionId, FlowId),
    Link(super::ConnectionKey),
    Negotiations(super::ConnectionKey),
    Drain,
}

/// How much state a shard holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShardSizes {
    pub connections: usize,
    pub sources: usize,
    pub relays: usize,
    pub contexts: usize,
    pub reassembly_bytes: usize,
}

impl Shard {
    pub fn new(now: Time, index: usize, settings: &Settings) -> Shard {
        Shard {
            index,
            timers: settings.timers,
            limits: settings.limits,
            endpoint: Endpoint::for_shard(settings.limits.reassembly_bytes_per_shard),
            connections: Connections::default(),
            sources: Table::dense(),
            changed_sources: Vec::new(),
            relays: Relays::new(settings.shards),
            links: Default::default(),
            negotiations: Default::default(),
            meters: Default::default(),
            outgoing: (0..settings.shards).map(|_| ShardBatch::default()).collect(),
            wheel: Wheel::new(now),
            fired: Vec::new(),
            events: Vec::new(),
            drain_by: None,
            warned_sources: FxHashMap::default(),
            client_drops: Drops::default(),
            slow_path_warnings: 0,
        }
    }

    /// Opens a datagram in place and forwards its messages. Nothing leaves before [`flush`].
    ///
    /// [`flush`]: Shard::flush
    #[inline]
    pub fn handle_datagram(&mut self, now: Time, path: Path, datagram: &mut [u8]) {
        let header = match Header::parse(datagram) {
            Some((Kind::Sealed, &header)) => header,
            _ if Envelope::parse(datagram).is_some() => {
                return self.events.push(Event::Hello(path, datagram.to_vec()));
            }
            _ => return self.count(DropReason::MalformedDatagram),
        };
        let id = header.connection();
        if id.shard() != self.index {
            return self.pass_on(&header, path, datagram);
        }
        let Some(connection) = self.connections.get_mut(id) else {
            return self.count(DropReason::UnknownConnection);
        };
        let opened = match connection.session.open(now, Route::Udp(path), &header, datagram) {
            Ok(opened) => opened,
            Err(reason) => return self.count(reason),
        };
        if !std::mem::replace(&mut connection.established, true) {
            self.events.push(Event::Established(connection.key()));
        }
        self.take_frames(now, id, opened, |shard, origin, message| {
            shard.handle_control(now, id, origin, message);
        });
    }

    #[inline(always)]
    fn take_frames(
        &mut self,
        now: Time,
        id: ConnectionId,
        mut opened: Opened,
        handle_control: impl Fn(&mut Shard, Time, &Payload),
    ) {
        while let Some(connection) = self.connections.get_mut(id) {
            let (session, meter) = (&mut connection.session, connection.meter);
            if let Some((flow, message)) =
                session.next_on_fast_path(&mut opened, &mut self.endpoint)
            {
                connection.last_flow = flow;
                self.admit(now, meter, flow, &message);
                continue;
            }
            let Some(arrival) = session.next_arrival(&mut opened, &mut self.endpoint) else {
                break;
            };
            match arrival {
                Arrival::Data(flow, Item::Message(message)) => {
                    self.admit(now, meter, flow, &message)
                }
                Arrival::Data(flow, Item::Gap { count, reason }) => {
                    self.forward_gap(now, flow, count, reason);
                }
                Arrival::Data(flow, Item::ExpiredCommand { origin }) => {
                    self.forward_expired_command(now, flow, origin);
                }
                Arrival::Control(origin, message) => handle_control(self, origin, &message),
            }
        }
        self.connections.note_change(id);
    }

    /// The shard could not look at its socket during `stall`. Call this before handling what waited.
    pub fn handle_stall(&mut self, stall: Range<Time>) {
        self.endpoint.stall = stall;
    }

    /// The receive buffer of the shard's socket, as the kernel reports it.
    pub fn set_socket_bytes(&mut self, bytes: usize) {
        self.endpoint.socket_bytes = bytes;
    }

    /// Handles what shard `from` has sent, and leaves the batch empty for reuse.
    pub fn handle_batch(&mut self, now: Time, from: usize, batch: &mut ShardBatch) {
        batch.drain(|message, payload| self.handle_shard_message(now, from, message, payload));
    }

    /// Runs the timers, and seals all that may be sent into the outbox.
    pub fn flush(&mut self, now: Time) {
        self.run_timers(now);
        loop {
            while let Some((connection, flow, notice)) = self.endpoint.notices.pop() {
                self.handle_notice(now, connection, flow, notice);
            }
            self.send_slow_path_warnings(now);
            self.report_relays(now);
            self.update_sources(now);
            if !self.flush_connections(now) {
                break;
            }
        }
        self.outgoing.iter_mut().for_each(ShardBatch::mark_ready);
    }

    pub fn deadline(&self) -> Time {
        self.wheel.deadline()
    }

    /// The datagrams to send. The driver clears it once they have gone.
    pub fn outbox(&mut self) -> &mut Outbox {
        &mut self.endpoint.outbox
    }

    /// What waits for each shard. The driver swaps in an empty batch when the ring has room.
    pub fn outgoing(&mut self) -> &mut [ShardBatch] {
        &mut self.outgoing
    }

    pub fn take_events(&mut self) -> std::vec::Drain<'_, Event> {
        self.events.drain(..)
    }

    pub fn ledger(&self) -> &Ledger {
        &self.endpoint.ledger
    }

    pub fn count(&mut self, reason: DropReason) {
        self.endpoint.ledger.count(reason);
    }

    pub fn sizes(&self) -> ShardSizes {
        ShardSizes {
            connections: self.connections.count(),
            sources: self.sources.count(),
            relays: self.relays.count(),
            contexts: self.endpoint.inbound.count() + self.endpoint.outbound.count(),
            reassembly_bytes: self.endpoint.reassembly.used_bytes(),
        }
    }

    /// Counts the queued messages one by one, as a check on the ledger.
    pub fn audit_queued(&self) -> u64 {
        let flows = &self.endpoint.outbound;
        let unsent = flows.slots().into_iter().flat_map(|slot| flows.get(slot));
        unsent.map(|flow| flow.queue.unsent_messages()).sum::<u64>()
            + self.outgoing.iter().map(ShardBatch::messages).sum::<u64>()
    }

    #[inline]
    fn admit(&mut self, now: Time, meter: Option<MeterId>, flow: FlowId, message: &Message) {
        if meter.is_none_or(|meter| self.charge(now, meter, flow, message.payload.len())) {
            self.forward(now, flow, message.origin, &message.payload);
        }
    }

    /// The kernel steers a batch by its first datagram, so another shard's can land here.
    #[cold]
    fn pass_on(&mut self, header: &Header, path: Path, datagram: &[u8]) {
        let Some(batch) = self.outgoing.get_mut(header.connection().shard()) else {
            return self.count(DropReason::UnknownConnection);
        };
        let kind =
            if header.asks_for(Ask::Bypass) { FlowKind::Command } else { FlowKind::BestEffort };
        let (message, payload) =
            (ShardMessage::Datagram(Box::new(path)), Payload::Borrowed(datagram));
        if !batch.offer(kind, message, &payload, self.limits.ring_backlog_bytes) {
            self.count(DropReason::Misdirected);
        }
    }

    /// Messages other than best-effort data are never dropped: credit or the directory bounds them.
    fn post(&mut self, now: Time, shard: usize, message: ShardMessage) {
        self.post_with(now, shard, message, &batch::NO_PAYLOAD);
    }

    fn post_with(&mut self, now: Time, shard: usize, message: ShardMessage, payload: &Payload) {
        if shard == self.index {
            self.handle_shard_message(now, shard, message, payload);
        } else {
            self.outgoing[shard].push(message, payload);
        }
    }

    #[inline]
    fn handle_shard_message(
        &mut self,
        now: Time,
        from: usize,
        message: ShardMessage,
        payload: &Payload,
    ) {
        match message {
            ShardMessage::Message(message) => {
                let Shard { relays, connections, endpoint, .. } = self;
                relays.deliver(now, &message, payload, connections, endpoint);
            }
            ShardMessage::Gap { source, position, count, reason } => {
                self.relay_gap(now, source, position, count, reason)
            }
            ShardMessage::Attach { source, position, attachment } => {
                self.add_subscriber(now, source, position, *attachment);
            }
            ShardMessage::ExpiredCommand(source, origin) => {
                self.relays.count_expired_command(now, source, origin, &mut self.connections)
            }
            ShardMessage::Dropped(source, report) => self.relay_drops(source, &report),
            ShardMessage::Warning(source, warning) => self.relay_warning(now, source, &warning),
            ShardMessage::Latched(flow, origin) => self.send_latched(now, flow, origin, payload),
            ShardMessage::End(source, close) => self.end_relay(now, source, &close),
            ShardMessage::Cut(flow, close) => self.cut(now, flow, *close),
            ShardMessage::Pace(source, pace) => self.pace_relay(now, source, pace),
            ShardMessage::Report(source, report) => self.handle_report(source, from, report),
            ShardMessage::Detach(source) => self.handle_detach(source, from),
            ShardMessage::Datagram(path) => self.handle_datagram(now, *path, &mut payload.to_vec()),
        }
    }

    fn handle_notice(&mut self, now: Time, connection: ConnectionId, flow: FlowId, notice: Notice) {
        match notice {
            Notice::Progressed => self.relays.note_progress(flow),
            Notice::Finished => self.forget_delivery(now, connection, flow),
            Notice::Faulted(_) if flow == FlowId::CONTROL => {
                self.close_connection(now, connection, Farewell::Backlog);
            }
            Notice::Faulted(fault) => self.handle_fault(now, flow, fault),
            Notice::Dropped(due) => self.wheel.insert(due, Timer::Report(connection, flow)),
        }
    }

    fn run_timers(&mut self, now: Time) {
        self.wheel.advance(now, &mut self.fired);
        while let Some((deadline, timer)) = self.fired.pop() {
            match timer {
                Timer::Connection(id) => self.connections.handle_timer(id, deadline),
                Timer::Lifetime(flow, expiry) => self.arm_lifetime(now, flow, expiry),
                Timer::Pacing(flow) => self.resume_pacing(flow),
                Timer::Report(id, flow) => self.send_drop_report(now, id, flow),
                Timer::Link(key) => self.watch_link(now, key),
                Timer::Negotiations(key) => self.check_negotiations(now, key),
                Timer::Drain => {
                    self.close_drained(now);
                    self.wheel.insert(now + DRAIN_TICK, Timer::Drain);
                }
            }
        }
    }
}
