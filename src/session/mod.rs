//! One connection: sealing, liveness, clock sync, acknowledgement, and packing by priority.
//! The hub and the client run the same code, and differ only in who sends heartbeats.

mod clock;
mod congestion;
mod credit;
mod endpoint;
mod flight;
pub mod handshake;
pub mod keys;
mod liveness;
mod packer;
mod receive;
pub mod replay;
mod roaming;
mod scheduler;
mod send;
mod transit;

use std::time::Duration;

pub use clock::HubClock;
pub use endpoint::{Endpoint, Notice};
pub use liveness::ConnectionState;
pub use receive::{Arrival, Opened, Plain};

use crate::flow::budget::Budget;
use crate::flow::{Ending, FlowState, Inbound, Outbound};
use crate::net::Path;
use crate::time::Time;
use crate::wire::control::{Control, FlowClose, MAX_REQUEST_BYTES};
use crate::wire::datagram::ConnectionId;
use crate::wire::frame::{Codec, FlowId};
use crate::wire::hello::{Farewell, Timers};
use crate::wire::qos::Qos;
use crate::wire::signal::PathToken;
use congestion::Congestion;
use credit::Credits;
use flight::Flight;
use keys::{Opener, Sealer, Secrets};
use liveness::{Liveness, Pulse};
use packer::Packer;
use replay::ReplayWindow;
use roaming::Challenge;
use scheduler::Scheduler;

/// What one connection may hold in messages that are incomplete or out of order.
pub const REASSEMBLY_BYTES: usize = 32 << 20;
/// The hub's guess at a round trip until it has measured one.
const FIRST_ROUND_TRIP: Duration = Duration::from_millis(10);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// The fields that each incoming datagram touches come first, to share cache lines.
#[repr(C, align(64))]
pub struct Session {
    id: ConnectionId,
    /// Whether something has happened that [`flush`](Session::flush) should see to.
    needs_flush: bool,
    ack_due: bool,
    faces_hub: bool,
    path: Path,
    liveness: Liveness,
    clock: HubClock,
    /// The client's heartbeat. The hub has none.
    pulse: Option<Box<Pulse>>,
    opener: Opener,
    replay: ReplayWindow,

    /// The last datagram that asked for an ACK, and when it came.
    asked_by: (u64, Time),
    acknowledged_end: u64,
    /// When one of the other end's datagrams was last found missing, or left unacknowledged.
    last_loss: Time,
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
    control: Box<Inbound>,
    credits: Credits,
    reassembly: Budget,
    reassembling: Vec<FlowId>,
    next_sweep: Time,
}

/// What a client's last heartbeat said of itself.
#[derive(Clone, Copy, Debug, Default)]
struct PeerReport {
    round_trip: Duration,
    clock_offset_micros: i64,
}

/// How a connection is doing, for people to read.
#[derive(Clone, Copy, Debug)]
pub struct LinkReport {
    pub state: ConnectionState,
    pub path: Path,
    pub last_heard: Time,
    pub round_trip: Duration,
    /// Hub time minus client time.
    pub clock_offset_micros: i64,
    /// Of the datagrams sent under congestion control, which is all but urgent ones.
    pub sent_datagrams: u64,
    pub lost_datagrams: u64,
    /// What the other end has sent, going by its counters, and how much of that never came.
    pub peer_datagrams: u64,
    pub missed_datagrams: u64,
    /// Commands for the other end that grew too old to be sent to it.
    pub expired_commands: u64,
}

impl Session {
    pub fn at_hub(
        now: Time,
        id: ConnectionId,
        path: Path,
        secrets: &Secrets,
        timers: Timers,
    ) -> Self {
        let grant = Qos::reliable().max_message_bytes(MAX_REQUEST_BYTES as u32);
        let mut control = Box::new(Inbound::new(FlowId::CONTROL, id, Codec::Json, &grant));
        control.state = FlowState::Active;
        Session {
            id,
            needs_flush: false,
            ack_due: false,
            faces_hub: false,
            path,
            liveness: Liveness::new(now, timers),
            clock: HubClock::OWN,
            pulse: None,
            opener: Opener::new(secrets),
            replay: ReplayWindow::default(),
            asked_by: (u64::MAX, now),
            acknowledged_end: 0,
            last_loss: Time::LONG_AGO,
            heartbeat_to_answer: None,
            challenge_to_answer: None,
            challenge: None,
            reported: PeerReport::default(),
            urgent: Packer::default(),
            paced: Packer::default(),
            held_back: false,
            scheduler: Scheduler::new(id),
            flight: Flight::new(Congestion::new(now, FIRST_ROUND_TRIP)),
            sealer: Sealer::new(secrets),
            control,
            credits: Credits::default(),
            reassembly: Budget::new(REASSEMBLY_BYTES),
            reassembling: Vec::new(),
            next_sweep: Time::NEVER,
        }
    }

    /// `clock` comes from the handshake, whose round trip is the clock's doubt.
    pub fn at_client(
        now: Time,
        id: ConnectionId,
        path: Path,
        secrets: &Secrets,
        (timers, clock): (Timers, HubClock),
    ) -> Session {
        let mut session = Session::at_hub(now, id, path, secrets, timers);
        (session.clock, session.faces_hub) = (clock, true);
        session.pulse = Some(Box::new(Pulse::new(&timers, clock.doubt(now))));
        session.flight = Flight::new(Congestion::new(now, clock.doubt(now)));
        // The hub's listings are longer than anything that a client has to say.
        *session.control = Inbound::new(FlowId::CONTROL, id, Codec::Json, &Qos::reliable());
        session.control.state = FlowState::Active;
        session.needs_flush = true;
        session
    }

    /// The end that has the other's clock plays the client. Both take long control messages.
    pub fn between_hubs(
        now: Time,
        id: ConnectionId,
        path: Path,
        secrets: &Secrets,
        (timers, clock): (Timers, Option<HubClock>),
    ) -> Session {
        let mut session =
            Session::at_client(now, id, path, secrets, (timers, clock.unwrap_or(HubClock::OWN)));
        if clock.is_none() {
            (session.pulse, session.flight) =
                (None, Flight::new(Congestion::new(now, FIRST_ROUND_TRIP)));
        }
        session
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

    /// The summed backlog of its outbound flows and its control stream.
    #[inline]
    pub fn backlog(&self) -> u64 {
        self.scheduler.backlog()
    }

    /// As the client last measured it.
    #[inline]
    pub fn round_trip(&self) -> Duration {
        self.pulse.as_ref().map_or(self.reported.round_trip, |pulse| pulse.round_trip)
    }

    pub fn report(&self) -> LinkReport {
        let clock_offset_micros = match self.pulse {
            Some(_) => self.clock.offset_nanos() / 1000,
            None => self.reported.clock_offset_micros,
        };
        LinkReport {
            state: self.state(),
            path: self.path,
            last_heard: self.liveness.last_heard(),
            round_trip: self.round_trip(),
            clock_offset_micros,
            sent_datagrams: self.flight.sent_datagrams,
            lost_datagrams: self.flight.lost_datagrams + self.flight.overdue_datagrams(),
            peer_datagrams: self.replay.end(),
            missed_datagrams: self.replay.missing(),
            expired_commands: self.scheduler.expired_commands,
        }
    }

    /// For a command that was too old already when it reached the hub.
    pub fn count_expired_command(&mut self) {
        self.scheduler.expired_commands += 1;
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
        // Control messages are not the application's, so they stay out of the ledger.
        let ledger = endpoint.ledger;
        self.with_inbound(now, FlowId::CONTROL, endpoint, |flow, intake| flow.close(None, intake));
        endpoint.ledger = ledger;
    }

    /// Queues a control message, and returns the position that confirms it.
    pub fn send_control(&mut self, now: Time, flow: FlowId, message: &Control) -> u64 {
        self.send_encoded_control(now, message.encode(flow))
    }

    pub fn send_encoded_control(&mut self, now: Time, message: Vec<u8>) -> u64 {
        self.needs_flush = true;
        self.scheduler.push_control(now, message)
    }

    /// Tells the other end what one of this connection's flows has dropped since its last report.
    pub fn send_drop_report(&mut self, now: Time, flow: FlowId, endpoint: &mut Endpoint) {
        if endpoint.connection_of(flow) == Some(self.id)
            && let Some(report) = endpoint.drops_of(flow).and_then(|drops| drops.take_report(now))
        {
            self.send_control(now, flow, &Control::FlowReport(report));
        }
    }

    /// How many control messages the other end is known to have, and how many were queued.
    pub fn control_positions(&self) -> (u64, u64) {
        self.scheduler.control_positions()
    }

    /// Whether a long control message is coming in, behind which any other has to wait.
    pub fn is_receiving_control(&self) -> bool {
        self.control.is_holding()
    }

    /// Adds a flow, which holds its messages until it is activated.
    pub fn add_outbound(&mut self, flow: Outbound, endpoint: &mut Endpoint) {
        self.scheduler.add(flow, endpoint);
    }

    /// Lets data start, where the other end is known to be ready for it.
    pub fn activate(&mut self, now: Time, flow: FlowId, endpoint: &mut Endpoint) {
        self.needs_flush = true;
        self.scheduler.activate(now, flow, &mut endpoint.outbound, &mut endpoint.notices);
    }

    /// Sends FLOW_PUBLISH_ACK, and lets data start once that has arrived, so none outruns it.
    pub fn acknowledge_publish(&mut self, now: Time, flow: FlowId) {
        let ack = Control::PublishAck(crate::wire::control::Empty {});
        let position = self.send_control(now, flow, &ack);
        self.scheduler.activate_at(position, flow);
    }

    /// Closes a flow after all that it holds has gone. [`Notice::Finished`] follows.
    pub fn finish(&mut self, now: Time, flow: FlowId, close: FlowClose, endpoint: &mut Endpoint) {
        self.needs_flush = true;
        self.scheduler.finish(now, flow, close, endpoint);
    }

    /// Takes a flow out at once, with whatever it holds.
    pub fn remove_outbound(&mut self, flow: FlowId, endpoint: &mut Endpoint) -> Option<Outbound> {
        self.scheduler.remove(flow, &mut endpoint.outbound)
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

    /// Says how much of a reliable inbound flow is still unconsumed, which sets its credit.
    pub fn set_backlog(&mut self, now: Time, flow: FlowId, backlog: u64, endpoint: &mut Endpoint) {
        if let Some(inbound) =
            receive::find(self.id, &mut self.control, &mut endpoint.inbound, flow)
        {
            self.needs_flush |= self.credits.update(now, inbound, backlog);
        }
    }
}
