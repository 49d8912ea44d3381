//! One shard: it takes datagrams, commands and batches, and hands each to the part that it concerns.
//!
//! A flow is a *source* on its publisher's shard and a *relay* on each shard that has
//! subscribers. All that concerns a flow goes from source to relay in one ordered stream of
//! messages, so a subscriber's start, the data and the close can never pass each other.

mod batch;
mod connections;
mod context;
mod entries;
mod feeds;
mod flows;
mod hops;
mod links;
mod loans;
mod meters;
mod negotiations;
mod outbounds;
mod pacing;
mod prefetch;
mod queued;
mod reader;
mod readings;
mod receipts;
mod relay;
mod relay_table;
mod relays;
mod sources;
mod taps;

use std::ops::Range;
use std::time::Duration;

pub use batch::ShardBatch;
pub use prefetch::Lookahead;
pub use readings::{ConnectionReading, HopReading, Readings, ShardSizes, SourceReading};

use super::Settings;
use super::link::Packet;
use super::message::{Acceptance, Command, Event};
use super::wheel::Wheel;
use crate::flow::{FlowKind, Payload, Run};
use crate::ledger::{DropReason, Ledger};
use crate::net::{Outbox, Path, Route};
use crate::session::handshake::Envelope;
use crate::session::{Arrival, Endpoint, Notice, Opened, Session, Setup};
use crate::time::Time;
use crate::wire::control::{CloseCause, CloseReason, FlowClose};
use crate::wire::datagram::{Ask, ConnectionId, Header, Kind};
use crate::wire::frame::FlowId;
use crate::wire::hello::{Farewell, Timers};
use crate::wire::signal::GapReason;
use batch::ShardMessage;
use context::{Context, Timer};
use flows::Flows;
use links::Links;
use queued::Queued;
use relays::Relays;
use sources::Sources;

/// How often a draining shard looks for connections that have nothing left to deliver.
const DRAIN_TICK: Duration = Duration::from_millis(10);
/// What a cycle may fan out, and then what it may send, before it looks at its sockets again. So much
/// stays in the cache.
const CYCLE_BYTES: usize = 256 << 10;
/// A message of a FLOW_RUN that is judged by itself costs as much as a frame, in as few as two bytes.
const CYCLE_BROKEN_RUNS: usize = 1 << 14;
/// What a send counts for, beside its bytes. A cycle then asks for fewer ACKs than the next can read.
/// If they piled up, they would pass for a queue on every link, and each send would be tiny.
const SEND_BYTES: usize = 4 << 10;

pub struct Shard {
    context: Context,
    flows: Flows,
    links: Links,
    timers: Timers,
    ring_backlog_bytes: u64,
    backlog_bytes_per_connection: u64,
    fired: Vec<(Time, Timer)>,
    drain_by: Option<Time>,
}

impl Shard {
    pub fn new(now: Time, index: usize, settings: &Settings) -> Shard {
        let Settings { shards, timers, limits, .. } = *settings;
        let budget = limits.budget(shards);
        let relays = Relays::new(shards, Queued::new(shards, budget.queued_limit()));
        let sources = Sources::new(limits.ring_backlog_bytes);
        Shard {
            context: Context {
                index,
                endpoint: Endpoint::for_shard(budget),
                connections: Default::default(),
                negotiations: Default::default(),
                meters: Default::default(),
                taps: Default::default(),
                wheel: Wheel::new(now),
                events: Vec::new(),
                outgoing: (0..shards).map(|_| ShardBatch::default()).collect(),
            },
            flows: Flows { sources, relays, client_drops: Default::default() },
            links: Links::default(),
            timers,
            ring_backlog_bytes: limits.ring_backlog_bytes,
            backlog_bytes_per_connection: limits.backlog_bytes_per_connection,
            fired: Vec::new(),
            drain_by: None,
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
                return self.context.events.push(Event::Hello(path, datagram.to_vec()));
            }
            _ => return self.count(DropReason::MalformedDatagram),
        };
        let id = header.connection();
        if id.shard() != self.context.index {
            return self.pass_on(&header, path, datagram);
        }
        let Some(connection) = self.context.connections.get_mut(id) else {
            // A lazy datagram that its connection's farewell has overtaken is no fault.
            let Context { endpoint: Endpoint { waited, .. }, connections, .. } = &self.context;
            if now.since(connections.last_removal) < *waited {
                return;
            }
            return self.count(DropReason::UnknownConnection);
        };
        let opened = match connection.session.open(now, Route::Udp(path), &header, datagram) {
            Ok(opened) => opened,
            Err(reason) => return self.count(reason),
        };
        if !std::mem::replace(&mut connection.established, true) {
            self.context.events.push(Event::Established(connection.key()));
        }
        self.take_frames(now, id, opened);
    }

    /// The same for one that had lain unread for at least so long. True if the next must wait for
    /// another cycle, which heartbeats and ACKs never cause.
    pub fn handle_lazy_datagram(
        &mut self,
        now: Time,
        path: Path,
        waited: Duration,
        datagram: &mut [u8],
    ) -> bool {
        let work = |shard: &Shard| shard.flows.relays.work + shard.context.endpoint.broken_runs;
        let before = work(self);
        self.context.endpoint.waited = waited;
        self.handle_datagram(now, path, datagram);
        self.context.endpoint.waited = Duration::ZERO;
        work(self) > before && self.has_done_enough()
    }

    /// Takes a batch from the backbone. `now` must have been read after it arrived.
    pub fn handle_packet(&mut self, now: Time, packet: &[u8]) {
        let is_whole = links::for_each_datagram(packet, |peer, datagram| {
            match self.links.open(now, peer, datagram, &mut self.context) {
                Ok((id, opened)) => self.take_frames(now, id, opened),
                Err(reason) => self.count(reason),
            }
        });
        if is_whole.is_none() {
            self.count(DropReason::MalformedDatagram);
        }
    }

    /// Handles what shard `from` has sent, and leaves the batch empty for reuse.
    pub fn handle_batch(&mut self, now: Time, from: usize, batch: &mut ShardBatch) {
        batch.drain(|message, payload| {
            let (Flows { sources, relays, .. }, context) = (&mut self.flows, &mut self.context);
            match message {
                ShardMessage::Down(source, message) => {
                    relays.handle(now, source, message, payload, context)
                }
                ShardMessage::Up(source, message) => {
                    sources.handle_upstream(now, source, from, message, context)
                }
                ShardMessage::Cut(flow, close) => relays.hops().cut(now, flow, *close, context),
                ShardMessage::AskForLoan(borrow) => {
                    context.post(borrow.lender.hop.channel.shard(), ShardMessage::Borrow(borrow))
                }
                ShardMessage::Borrow(borrow) => relays.loans.request(now, *borrow),
                ShardMessage::Loan(flow, loan) => {
                    relays.hops().handle_loan(now, flow, loan, context)
                }
                ShardMessage::Queued(bytes) => relays.table.queued.handle_news(from, bytes),
                ShardMessage::Datagram(path) => {
                    self.handle_datagram(now, *path, &mut payload.to_vec())
                }
            }
        });
    }

    pub fn handle_command(&mut self, now: Time, command: Command) {
        let context = &mut self.context;
        match command {
            Command::Transmit(path, datagram) => self.outbox().push_copy(path, true, &datagram),
            Command::Accept(acceptance) => self.accept(now, &acceptance),
            Command::Send(key, message) => {
                let connection = context.connections.touch_open(key);
                connection.map(|it| it.session.send_encoded_control(now, message));
            }
            Command::Handled(key, cost) if context.connections.touch_open(key).is_some() => {
                context.return_control_credit(now, key.id, cost)
            }
            Command::Close(key, farewell) if context.connections.touch_open(key).is_some() => {
                self.flows.close_connection(now, key.id, farewell, context)
            }
            Command::Handled(..) | Command::Close(..) => {}
            Command::OpenSource(source) => self.flows.sources.open(now, &source, context),
            Command::Evict(flow, close, idle_since) => {
                let (sources, to) = &mut self.flows.split(context);
                sources.evict_idle(now, flow, *close, idle_since, to)
            }
            Command::Publish(flow, payload) => {
                let (sources, to) = &mut self.flows.split(context);
                let Some(source) = sources.get_mut(flow) else { return };
                source.published += 1;
                to.context.endpoint.ledger.published += 1;
                sources.forward(now, flow, &Run::of_one(now, Payload::Shared(payload)), to);
            }
            Command::Attach(source, attachment) => {
                let (sources, to) = &mut self.flows.split(context);
                sources.attach(now, source, attachment, to)
            }
            Command::Replay(attachment, latched, start) => {
                self.flows.relays.hops().replay(now, *attachment, (latched, start), context)
            }
            Command::Activate(flow) => context
                .touch_hop(flow)
                .into_iter()
                .for_each(|it| it.0.session.acknowledge_publish(now, flow)),
            Command::Cut(flow, close) if flow.channel.shard() == context.index => {
                self.flows.relays.hops().cut(now, flow, *close, context)
            }
            Command::Cut(flow, close) => {
                context.post(flow.channel.shard(), ShardMessage::Cut(flow, close))
            }
            Command::Warn(flow, warning) => context.warn(now, flow, &warning),
            Command::MarkHeld(flow, held) => self
                .flows
                .sources
                .get_mut(flow)
                .into_iter()
                .for_each(|source| source.is_held = held),
            Command::Allow(key, allowance) => {
                let connection = context.connections.touch_open(key);
                connection.into_iter().for_each(|it| context.meters.allow(it, &allowance));
            }
            Command::Link(key, command) => {
                self.links.handle_command(now, key, command, &mut self.flows, context)
            }
            Command::Tap(flow, tap) => self.flows.sources.tap(flow, *tap, context),
            Command::Synced(batch) => {
                context.taps.handle_synced(batch, |flow| self.flows.sources.review(flow, false))
            }
            Command::OpenFeed(feed, key, response) => {
                feeds::open(now, feed, key, response, context)
            }
            Command::Feed(feed, page) => feeds::send(now, feed, page, context),
            Command::Drain(deadline) => {
                self.drain_by = Some(deadline);
                let close = FlowClose::new(CloseReason::SessionDegraded)
                    .because(CloseCause::HubShutdown)
                    .saying("the hub is shutting down");
                self.flows
                    .sources
                    .ids()
                    .into_iter()
                    .for_each(|it| self.flows.end(now, it, close.clone(), context));
                context.wheel.insert(now, Timer::Drain);
            }
        }
    }

    /// The shard could not look at its socket during `stall`. Call this before handling what waited.
    pub fn handle_stall(&mut self, stall: Range<Time>) {
        self.context.endpoint.stall = stall;
    }

    /// The receive buffer of the shard's socket, as the kernel reports it.
    pub fn set_socket_bytes(&mut self, bytes: usize) {
        self.context.endpoint.socket.buffer_bytes = bytes;
    }

    /// Whether what has come since the last flush is work enough for one cycle.
    #[inline]
    pub fn has_done_enough(&self) -> bool {
        self.flows.relays.work >= CYCLE_BYTES
            || self.context.endpoint.broken_runs >= CYCLE_BROKEN_RUNS
    }

    /// Whether the next flush has logged data to send, for which lazy ACKs may have made room.
    #[inline]
    pub fn needs_lazy_acks(&self, now: Time) -> bool {
        now < self.context.endpoint.lazy_acks_until && !self.flows.relays.is_up_to_date()
    }

    /// Runs the timers, and seals what may be sent into the outbox: every command, and a bounded
    /// amount of the rest.
    pub fn flush(&mut self, now: Time) {
        self.flush_prefetching(now, |_| {});
    }

    /// The same, asking for each connection's memory ahead. `prefetch` must not read its addresses.
    pub fn flush_prefetching(&mut self, now: Time, prefetch: impl Fn(*const u8) + Copy) {
        (self.flows.relays.work, self.context.endpoint.packed_bytes) = (0, 0);
        self.context.endpoint.broken_runs = 0;
        self.flows.relays.loans.start_cycle();
        self.run_timers(now);
        while let Some(refused) = self.outbox().too_large.pop() {
            let id = Header::connection_of(&refused.head);
            let connection = id.and_then(|id| self.context.connections.touch(id));
            connection.into_iter().for_each(|it| it.session.handle_too_large(now, refused.bytes));
        }
        loop {
            self.update_flows(now);
            let Context { taps, connections, events, endpoint, .. } = &mut self.context;
            endpoint.budget.set_unsynced(taps.flush(now, connections, events));
            let mut has_flushed = false;
            self.context.connections.prefetch_next_to_flush(prefetch);
            for _ in 0..self.context.connections.waiting() {
                let has_time = self.context.endpoint.packed_bytes < CYCLE_BYTES;
                let Some(id) = self.context.connections.next_to_flush(has_time) else { break };
                self.context.connections.prefetch_next_to_flush(prefetch);
                self.flush_connection(now, id);
                has_flushed = true;
            }
            if !has_flushed {
                break;
            }
        }
        self.context.outgoing.iter_mut().for_each(ShardBatch::mark_ready);
    }

    pub fn deadline(&self) -> Time {
        if self.context.connections.waiting() > 0 {
            Time::LONG_AGO
        } else {
            self.context.wheel.deadline()
        }
    }

    /// The datagrams to send. The driver clears it once they have gone.
    pub fn outbox(&mut self) -> &mut Outbox {
        &mut self.context.endpoint.outbox
    }

    /// Takes the links' datagrams out of the outbox. Call it between a flush and the send.
    #[inline]
    pub fn take_packets(&mut self, send: impl FnMut(Packet)) {
        self.links.take_packets(&mut self.context.endpoint.outbox, send);
    }

    /// What waits for each shard. The driver swaps in an empty batch when the ring has room.
    pub fn outgoing(&mut self) -> &mut [ShardBatch] {
        &mut self.context.outgoing
    }

    pub fn take_events(&mut self) -> std::vec::Drain<'_, Event> {
        self.context.events.drain(..)
    }

    pub fn ledger(&self) -> &Ledger {
        &self.context.endpoint.ledger
    }

    pub fn count(&mut self, reason: DropReason) {
        self.context.endpoint.ledger.count(reason);
    }

    pub fn readings(&self) -> Readings<'_> {
        Readings { context: &self.context, flows: &self.flows }
    }

    #[inline]
    pub fn has_connections(&self) -> bool {
        self.context.connections.count() > 0
    }

    /// What is handled from here on reached the hub at `arrived`. A driver that calls this must
    /// also call [`take_transit_runs`](Shard::take_transit_runs) in each cycle.
    #[inline]
    pub fn begin_batch(&mut self, arrived: Time) {
        self.context.endpoint.transit.begin_batch(arrived);
    }

    /// Each time of arrival, with how many of its messages were sent since the last call.
    #[inline]
    pub fn take_transit_runs(&mut self) -> std::vec::Drain<'_, (Time, u64)> {
        self.context.endpoint.transit.take_runs()
    }

    #[inline(always)]
    fn take_frames(&mut self, now: Time, id: ConnectionId, mut opened: Opened) {
        let Shard { context, flows, links, .. } = self;
        while let Some(connection) = context.connections.get_mut(id)
            && let Some(arrival) =
                connection.session.next_arrival(&mut opened, &mut context.endpoint)
        {
            match arrival {
                Arrival::Data(flow, item) => {
                    connection.last_flow = flow;
                    flows.handle_item(now, flow, item, connection.meter, context);
                }
                Arrival::Control(_, message) if connection.is_link() => {
                    links.handle_control(now, connection.key(), &message, flows, context)
                }
                Arrival::Control(origin, message) => {
                    flows.handle_control(now, id, origin, &message, context)
                }
            }
        }
        context.connections.note_change(id);
    }

    /// The kernel steers a batch by its first datagram, so another shard's can land here.
    #[cold]
    fn pass_on(&mut self, header: &Header, path: Path, datagram: &[u8]) {
        let Some(batch) = self.context.outgoing.get_mut(header.connection().shard()) else {
            return self.count(DropReason::UnknownConnection);
        };
        let kind =
            if header.asks_for(Ask::Bypass) { FlowKind::Command } else { FlowKind::BestEffort };
        let message = ShardMessage::Datagram(Box::new(path));
        if !batch.offer(kind, message, &Payload::Borrowed(datagram), self.ring_backlog_bytes) {
            self.count(DropReason::Misdirected);
        }
    }

    fn accept(&mut self, now: Time, acceptance: &Acceptance) {
        let Acceptance {
            connection: key,
            path,
            ref secrets,
            ref welcome,
            takes_warnings,
            features,
        } = *acceptance;
        let (route, timers) = (Route::Udp(path), self.timers);
        let setup = Setup { id: key.id, route, secrets, timers, features, hub_clock: None };
        self.context.connections.add(key, Session::new(now, setup), takes_warnings);
        welcome.iter().for_each(|welcome| self.outbox().push_copy(path, true, welcome));
    }

    /// Acts on what has happened to flows, until nothing more follows from it on this shard.
    fn update_flows(&mut self, now: Time) {
        loop {
            while let Some((connection, flow, notice)) = self.context.endpoint.notices.pop() {
                self.handle_notice(now, connection, flow, notice);
            }
            self.flows.relays.update(now, &mut self.context);
            let own = self.context.index;
            while !self.context.outgoing[own].is_empty() {
                let mut batch = std::mem::take(&mut self.context.outgoing[own]);
                self.handle_batch(now, own, &mut batch);
                if self.context.outgoing[own].is_empty() {
                    self.context.outgoing[own] = batch;
                }
            }
            let (sources, to) = &mut self.flows.split(&mut self.context);
            sources.update(now, to);
            if self.context.endpoint.notices.is_empty() && self.flows.relays.is_up_to_date() {
                break;
            }
        }
    }

    fn flush_connection(&mut self, now: Time, id: ConnectionId) {
        let Context { connections, endpoint, wheel, events, .. } = &mut self.context;
        let Some(connection) = connections.get_mut(id) else { return };
        let before = endpoint.packed_bytes;
        connection.session.flush(now, endpoint);
        let has_sent = endpoint.packed_bytes > before;
        endpoint.packed_bytes += usize::from(has_sent) * SEND_BYTES;
        let silence = connection.report(now, events);
        let deadline = connection.session.deadline();
        if let Some(farewell) = connection.session.ended() {
            self.remove_connection(now, id, farewell);
        } else if connection.is_overdrawn(now, self.backlog_bytes_per_connection, &endpoint.budget)
        {
            self.flows.close_connection(now, id, Farewell::Backlog, &mut self.context);
        } else if has_sent && deadline <= now {
            connections.touch(id);
        } else if let Some(deadline) = connection.arm(now, deadline) {
            wheel.insert(deadline, Timer::Connection(id));
        }
        silence.into_iter().for_each(|it| self.flows.handle_silence(id, it, &self.context));
    }

    fn remove_connection(&mut self, now: Time, id: ConnectionId, farewell: Farewell) {
        let context = &mut self.context;
        self.flows.close_connection(now, id, farewell, context);
        if let Some(connection) = context.connections.remove(now, id) {
            context.events.push(Event::ConnectionClosed(connection.key(), farewell));
            context.meters.leave(connection.meter);
            connection.session.release(now, &mut context.endpoint);
        }
    }

    fn handle_notice(&mut self, now: Time, connection: ConnectionId, flow: FlowId, notice: Notice) {
        let (sources, to) = &mut self.flows.split(&mut self.context);
        match notice {
            Notice::Progressed => to.relays.table.note_progress(now, flow, to.context),
            Notice::Finished => to.relays.hops().forget_hop(connection, flow, to.context),
            Notice::Waiting => sources.review(flow, false),
            Notice::Abandoned => sources.forward_gap(now, flow, 0, GapReason::Interrupted, to),
            Notice::Faulted(_) if flow.is_stream() => {
                self.flows.close_connection(now, connection, Farewell::Backlog, &mut self.context);
            }
            Notice::Faulted(fault) => sources.handle_fault(now, flow, fault, to),
            Notice::Dropped(due) => to.context.wheel.insert(due, Timer::Report(connection, flow)),
        }
    }

    fn run_timers(&mut self, now: Time) {
        self.context.wheel.advance(now, &mut self.fired);
        while let Some((deadline, timer)) = self.fired.pop() {
            let Shard { context, flows, links, .. } = self;
            match timer {
                Timer::Connection(id) => {
                    if let Some(later) = context.connections.handle_timer(now, id, deadline) {
                        context.wheel.insert(later, Timer::Connection(id));
                    }
                }
                Timer::Lifetime(flow, expiry) => {
                    let (sources, to) = &mut flows.split(context);
                    sources.check_lifetime(now, flow, expiry, to)
                }
                Timer::Latched(flow) => flows.sources.save_value(flow, context),
                Timer::Pacing(flow) => flows.sources.review(flow, true),
                Timer::Report(id, flow) => flows.send_drop_report(now, id, flow, context),
                Timer::Link(key) => links.watch(now, key, context),
                Timer::Negotiations(key) => {
                    for flow in context.check_negotiations(now, key) {
                        flows.end(now, flow, negotiations::expiry(), context);
                    }
                }
                Timer::Progress => flows.relays.table.list_progressed(),
                Timer::Logs => flows.relays.trim_logs(now, context),
                Timer::Loans => {}
                Timer::Drain => self.close_drained(now),
            }
        }
    }

    /// Says farewell to those that have been sent everything, and at the deadline to the rest.
    fn close_drained(&mut self, now: Time) {
        let (context, is_late) =
            (&mut self.context, self.drain_by.is_some_and(|deadline| now >= deadline));
        for id in context.connections.ids(context.index) {
            let is_drained = context.connections.get(id).is_some_and(|connection| {
                let session = &connection.session;
                (connection.flows.is_empty() && session.backlog() == 0) || !session.is_connected()
            });
            if is_drained || is_late {
                self.flows.close_connection(now, id, Farewell::HubShutdown, context);
            }
        }
        context.wheel.insert(now + DRAIN_TICK, Timer::Drain);
    }
}
