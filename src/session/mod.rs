//! One connection: sealing, liveness, clock sync, acknowledgement, and packing by priority.
//! The hub and the client run the same code, and differ only in who sends heartbeats.

mod ack_requests;
mod acks;
mod cipher;
mod congestion;
mod credit;
mod endpoint;
mod flight;
pub mod handshake;
mod heartbeat;
pub mod keys;
mod liveness;
mod mtu;
mod receive;
pub mod replay;
mod roaming;
mod room;
mod scheduler;
mod send;
mod slots;
mod streams;

use std::time::Duration;

pub use crate::flow::HubClock;
pub use endpoint::{Endpoint, Notice};
pub use liveness::ConnectionState;
pub use mtu::MtuReading;
pub use receive::{Arrival, Opened};

use crate::flow::budget::Share;
use crate::flow::{Ending, FlowKind, Outbound};
use crate::net::{BASE_DATAGRAM_BYTES, Path, Route};
use crate::time::Time;
use crate::wire::control::{Control, FlowClose, MAX_REQUEST_BYTES};
use crate::wire::datagram::ConnectionId;
use crate::wire::features::{Feature, Features};
use crate::wire::frame::{FlowId, MAX_MESSAGE_BYTES};
use crate::wire::hello::{Farewell, Timers};
use crate::wire::packer::Packer;
use crate::wire::signal::PathToken;
use ack_requests::Savings;
use acks::Acks;
use congestion::Congestion;
use credit::Credits;
use flight::Flight;
use heartbeat::HeartbeatTimer;
use keys::{Opener, Sealer, Secrets};
use liveness::Liveness;
use mtu::Mtu;
use replay::ReplayWindow;
use roaming::Challenge;
use room::Usage;
use scheduler::Scheduler;
use streams::{ReceiveStreams, stream_for};

/// The hub's guess at a round trip until it has measured one.
const FIRST_ROUND_TRIP: Duration = Duration::from_millis(10);
/// A call's head comes on top of the largest message.
const MAX_CALL_BYTES: usize = MAX_MESSAGE_BYTES + 4096;
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// The fields that each incoming datagram touches come first, to share cache lines.
#[repr(C, align(64))]
pub struct Session {
    id: ConnectionId,
    /// Whether something has happened that [`flush`](Session::flush) should see to.
    needs_flush: bool,
    /// How many of the other end's datagrams were last found missing in a row, if it sends runs.
    last_gap: u16,
    features: Features,
    route: Route,
    liveness: Liveness,
    clock: HubClock,
    side: Side,
    usage: Usage,
    opener: Opener,
    replay: ReplayWindow,
    /// When one of the other end's datagrams was last found missing, or left unacknowledged.
    last_loss: Time,

    acks: Acks,
    heartbeat_to_answer: Option<i64>,
    challenge_to_answer: Option<PathToken>,
    challenge: Option<Box<Challenge>>,
    reported: PeerReport,
    urgent: Packer,
    paced: Packer,
    /// Whether flows were left waiting for the congestion window.
    held_back: bool,
    scheduler: Scheduler,
    flight: Flight,
    sealer: Sealer,
    streams: ReceiveStreams,
    credits: Credits,
    memory: Share,
    reassembling: Vec<FlowId>,
    next_sweep: Time,
}

/// The client sends the heartbeats, converts times to the hub's clock, and may change its address.
/// Of two hubs, the one that dialled plays the client.
enum Side {
    Client(Box<HeartbeatTimer>),
    Hub,
}

impl Side {
    #[inline]
    fn heartbeat(&self) -> Option<&HeartbeatTimer> {
        match self {
            Side::Client(timer) => Some(timer),
            Side::Hub => None,
        }
    }
}

/// What a handshake leaves for the connection.
pub struct Setup<'a> {
    pub id: ConnectionId,
    pub route: Route,
    pub secrets: &'a Secrets,
    pub timers: Timers,
    pub features: Features,
    /// At the end that dialled: the other's clock, whose doubt is the handshake's round trip.
    pub hub_clock: Option<HubClock>,
}

/// What a client's last heartbeat said of itself.
#[derive(Clone, Copy, Debug, Default)]
struct PeerReport {
    round_trip: Duration,
    clock_offset_micros: i64,
}

/// How a connection is doing, for people to read.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LinkReport {
    pub state: ConnectionState,
    pub path: Path,
    pub last_heard: Time,
    pub round_trip: Duration,
    /// The largest IP packet that this end sends now. It grows only while there is data to fill it.
    pub mtu: u32,
    /// Hub time minus client time.
    pub clock_offset_micros: i64,
    /// Of the datagrams sent under congestion control, which is all but urgent ones.
    pub sent_datagrams: u64,
    pub lost_datagrams: u64,
    /// What the other end has sent, going by its counters, and how much of that never came.
    pub peer_datagrams: u64,
    pub missed_datagrams: u64,
    /// Commands for the other end that grew too old on the way to it.
    pub expired_commands: u64,
}

impl Session {
    pub fn new(now: Time, setup: Setup) -> Session {
        let Setup { id, route, secrets, timers, features, hub_clock } = setup;
        let round_trip = hub_clock.map_or(FIRST_ROUND_TRIP, |clock| clock.doubt(now));
        let side = match hub_clock {
            Some(_) => Side::Client(Box::new(HeartbeatTimer::new(&timers, round_trip))),
            None => Side::Hub,
        };
        // A hub's listings are longer than anything that a client has to say.
        let max_control_bytes =
            if faces_hub(&side, &route) { MAX_MESSAGE_BYTES } else { MAX_REQUEST_BYTES };
        let max_call_bytes =
            if features.has(Feature::CallPayloads) { MAX_CALL_BYTES } else { max_control_bytes };
        let streams = match features.has(Feature::CallStreams) {
            true => ReceiveStreams::new(id, max_control_bytes, Some(max_call_bytes)),
            false => ReceiveStreams::new(id, max_call_bytes, None),
        };
        let mtu = Mtu::new(!features.has(Feature::AnySize));
        let savings = match features.has(Feature::Lazy) {
            true if faces_hub(&side, &route) => Savings::FewerAcks,
            true => Savings::LazyAcks,
            false => Savings::None,
        };
        Session {
            id,
            needs_flush: hub_clock.is_some(),
            features,
            route,
            liveness: Liveness::new(now, timers),
            clock: hub_clock.unwrap_or(HubClock::OWN),
            side,
            usage: Usage::default(),
            opener: Opener::new(secrets),
            replay: ReplayWindow::default(),
            acks: Acks::new(now),
            last_loss: Time::LONG_AGO,
            last_gap: 0,
            heartbeat_to_answer: None,
            challenge_to_answer: None,
            challenge: None,
            reported: PeerReport::default(),
            urgent: Packer::default(),
            paced: Packer::default(),
            held_back: false,
            scheduler: Scheduler::new(id),
            flight: Flight::new(Congestion::new(now, round_trip), mtu, savings),
            sealer: Sealer::new(secrets),
            streams,
            credits: Credits::default(),
            memory: Share::default(),
            reassembling: Vec::new(),
            next_sweep: Time::NEVER,
        }
    }

    /// Whether both ends have agreed on it.
    #[inline]
    pub fn has(&self, feature: Feature) -> bool {
        self.features.has(feature)
    }

    pub fn route(&self) -> Route {
        self.route
    }

    /// When one of the other end's datagrams was last found missing.
    pub fn last_loss(&self) -> Time {
        self.last_loss
    }

    pub fn last_heard(&self) -> Time {
        self.liveness.last_heard()
    }

    pub fn id(&self) -> ConnectionId {
        self.id
    }

    #[inline]
    pub fn state(&self) -> ConnectionState {
        self.liveness.state()
    }

    #[inline]
    pub fn is_connected(&self) -> bool {
        self.liveness.is_connected()
    }

    pub fn clock(&self) -> &HubClock {
        &self.clock
    }

    #[inline]
    pub fn needs_flush(&self) -> bool {
        self.needs_flush
    }

    /// The summed backlog of its outbound flows and its control streams.
    #[inline]
    pub fn backlog(&self) -> u64 {
        use FlowKind::*;
        [Command, BestEffort, Reliable, Control].map(|kind| self.backlog_of(kind)).iter().sum()
    }

    #[inline]
    pub fn backlog_of(&self, kind: FlowKind) -> u64 {
        self.scheduler.backlog(kind)
    }

    /// When the other end last confirmed reliable data, or first had some to confirm.
    #[inline]
    pub fn last_progress(&self) -> Time {
        self.scheduler.last_progress
    }

    /// The socket could not send one of its datagrams in one piece.
    pub fn handle_too_large(&mut self, now: Time, bytes: usize) {
        self.flight.mtu.handle_too_large(now, bytes);
        if bytes > BASE_DATAGRAM_BYTES {
            self.flight.requests.handle_unsent();
        }
        self.needs_flush = true;
    }

    /// As the client last measured it.
    #[inline]
    pub fn round_trip(&self) -> Duration {
        self.side.heartbeat().map_or(self.reported.round_trip, |timer| timer.round_trip)
    }

    /// `None` for a link between hubs.
    pub fn report(&self) -> Option<LinkReport> {
        let Route::Udp(path) = self.route else { return None };
        let clock_offset_micros = match self.side {
            Side::Client(_) => self.clock.offset_nanos() / 1000,
            Side::Hub => self.reported.clock_offset_micros,
        };
        Some(LinkReport {
            state: self.state(),
            path,
            last_heard: self.last_heard(),
            round_trip: self.round_trip(),
            mtu: mtu::packet_bytes(self.flight.mtu.bytes(self.size_limits()), &path),
            clock_offset_micros,
            sent_datagrams: self.flight.sent_datagrams,
            lost_datagrams: self.flight.lost_datagrams + self.flight.overdue_datagrams(),
            peer_datagrams: self.replay.end(),
            missed_datagrams: self.replay.missing(),
            expired_commands: self.scheduler.expired_commands,
        })
    }

    /// For commands that were too old when they reached the hub, or when they reached the client.
    pub fn count_expired_commands(&mut self, count: u64) {
        self.scheduler.expired_commands += count;
    }

    /// Enters CLOSING. The farewell is repeated until it is returned, or for a moment.
    pub fn close(&mut self, now: Time, farewell: Farewell) {
        self.liveness.close(now, farewell);
        self.needs_flush = true;
    }

    /// Why the connection is over, once it is. Its owner then closes the flows and calls
    /// [`release`](Session::release).
    pub fn ended(&self) -> Option<Farewell> {
        self.liveness.ended()
    }

    pub fn release(mut self, now: Time, endpoint: &mut Endpoint) {
        for stream in self.streams.ids() {
            self.with_inbound(now, stream, endpoint, |flow, intake| flow.close(None, intake));
        }
    }

    /// Queues a control message. Unless it is part of a call, gives the position that confirms it.
    pub fn send_control(&mut self, now: Time, flow: FlowId, message: &Control) -> u64 {
        self.send_encoded_control(now, message.encode(flow))
    }

    pub fn send_encoded_control(&mut self, now: Time, message: Vec<u8>) -> u64 {
        self.needs_flush = true;
        let stream =
            if self.has(Feature::CallStreams) { stream_for(&message) } else { FlowId::CONTROL };
        self.scheduler.push_control(now, stream, message)
    }

    /// Tells the other end what one of this connection's flows has dropped since its last report.
    pub fn send_drop_report(&mut self, now: Time, flow: FlowId, endpoint: &mut Endpoint) {
        if endpoint.connection_of(flow) == Some(self.id)
            && let Some(report) = endpoint.drops_of(flow).and_then(|drops| drops.take_report(now))
        {
            self.send_control(now, flow, &Control::FlowReport(report));
        }
    }

    pub fn lifetime(&self) -> Duration {
        self.liveness.timers.session()
    }

    /// How many control messages the other end is known to have.
    pub fn control_confirmed(&self) -> u64 {
        self.scheduler.control_cursor().needs()
    }

    pub fn control_queued(&self) -> u64 {
        self.scheduler.control_cursor().own_end()
    }

    /// Whether the other end has all control messages, calls included.
    pub fn is_control_confirmed(&self) -> bool {
        self.backlog_of(FlowKind::Control) == 0
    }

    /// Whether a long control message is coming in, behind which any other has to wait.
    pub fn is_receiving_control(&self) -> bool {
        self.streams.first().is_holding()
    }

    /// Adds a flow, which holds its messages until it is activated.
    pub fn add_outbound(&mut self, now: Time, flow: Outbound, endpoint: &mut Endpoint) {
        self.scheduler.add(now, flow, endpoint);
    }

    /// Lets data start, where the other end is known to be ready for it.
    pub fn activate(&mut self, now: Time, flow: FlowId, endpoint: &mut Endpoint) {
        self.needs_flush = true;
        self.scheduler.activate(now, flow, endpoint);
    }

    /// Sends FLOW_PUBLISH_ACK, and lets data start once that has arrived, so none outruns it.
    pub fn acknowledge_publish(&mut self, now: Time, flow: FlowId) {
        let ack = Control::PublishAck(crate::wire::control::Empty {});
        let position = self.send_control(now, flow, &ack);
        self.scheduler.activate_at(position, flow);
    }

    /// Lets go of what a flow keeps until it is confirmed, up to this position.
    pub fn confirm(&mut self, now: Time, flow: FlowId, position: u64, endpoint: &mut Endpoint) {
        self.needs_flush = true;
        self.scheduler.change(now, flow, endpoint, |flow, _, _| flow.cursor.confirm(position));
        self.scheduler.note_progress(now, flow, endpoint);
    }

    /// Has the other end acknowledge data at once, for an owner that waits for that.
    pub fn hurry_acks(&mut self, now: Time) {
        self.needs_flush |= self.flight.requests.hurry(now);
    }

    /// Closes a flow after all that it holds has gone. [`Notice::Finished`] follows.
    pub fn finish(&mut self, now: Time, flow: FlowId, close: FlowClose, endpoint: &mut Endpoint) {
        self.needs_flush = true;
        self.hurry_acks(now);
        self.scheduler.finish(now, flow, close, endpoint);
    }

    /// Takes a flow out at once, with whatever it holds.
    pub fn remove_outbound(
        &mut self,
        now: Time,
        flow: FlowId,
        endpoint: &mut Endpoint,
    ) -> Option<Outbound> {
        self.needs_flush = true;
        self.scheduler.remove(now, flow, endpoint)
    }

    /// Frees a flow. `final_sequence` is its sender's.
    pub fn remove_inbound(
        &mut self,
        now: Time,
        flow: FlowId,
        final_sequence: Option<u64>,
        endpoint: &mut Endpoint,
    ) -> Option<Ending> {
        let ending = self
            .with_inbound(now, flow, endpoint, |flow, intake| flow.close(final_sequence, intake))?;
        endpoint.inbound.remove(flow.channel.slot());
        Some(ending)
    }

    /// Says how much of a reliable inbound flow is still unconsumed, which sets its credit. Its
    /// sender is let no further than `most_ahead` beyond what has come.
    pub fn set_backlog(
        &mut self,
        now: Time,
        id: FlowId,
        backlog: u64,
        most_ahead: u64,
        endpoint: &mut Endpoint,
    ) {
        let round_trip = self.round_trip();
        self.with_inbound(now, id, endpoint, |flow, intake| {
            flow.set_backlog(backlog, round_trip, intake)
        });
        if let Some(flow) = receive::find(self.id, &mut self.streams, &mut endpoint.inbound, id) {
            self.needs_flush |= self.credits.update(now, flow, most_ahead);
        }
    }

    /// The same for all the control streams.
    pub fn set_control_backlog(&mut self, now: Time, backlog: u64, endpoint: &mut Endpoint) {
        for stream in self.streams.ids() {
            self.set_backlog(now, stream, backlog, u64::MAX, endpoint);
        }
    }

    /// See [`Inbound::reserve_latched`](crate::flow::Inbound::reserve_latched).
    pub fn reserve_latched(
        &mut self,
        now: Time,
        id: FlowId,
        bytes: u64,
        endpoint: &mut Endpoint,
    ) -> bool {
        self.with_inbound(now, id, endpoint, |flow, intake| flow.reserve_latched(bytes, intake))
            == Some(true)
    }
}

fn faces_hub(side: &Side, route: &Route) -> bool {
    matches!((side, route), (Side::Client(_), _) | (_, Route::Hub(_)))
}

fn next_sweep(now: Time) -> Time {
    (now + SWEEP_INTERVAL).coarse()
}
