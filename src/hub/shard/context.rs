//! What a shard's sources and relays work on: its connections, the ends of their hops, its timers,
//! and what waits for other threads.

use super::batch::{ShardBatch, ShardMessage};
use super::connections::{Connection, Connections};
use super::meters::Meters;
use super::negotiations::{self, Negotiations};
use super::taps::Taps;
use crate::flow::Payload;
use crate::hub::message::{ConnectionKey, Event};
use crate::hub::wheel::Wheel;
use crate::session::Endpoint;
use crate::time::Time;
use crate::wire::control::{Control, FlowWarning};
use crate::wire::datagram::ConnectionId;
use crate::wire::frame::FlowId;

pub struct Context {
    pub index: usize,
    pub endpoint: Endpoint,
    pub connections: Connections,
    pub negotiations: Negotiations,
    pub meters: Meters,
    pub taps: Taps,
    pub wheel: Wheel<Timer>,
    pub events: Vec<Event>,
    /// What waits for each shard. This one's own is what relays have for its sources.
    pub outgoing: Vec<ShardBatch>,
}

pub enum Timer {
    Connection(ConnectionId),
    Lifetime(FlowId, Time),
    Pacing(FlowId),
    Latched(FlowId),
    Report(ConnectionId, FlowId),
    Link(ConnectionKey),
    Negotiations(ConnectionKey),
    Progress,
    Logs,
    /// It only wakes the shard.
    Loans,
    Drain,
}

impl Context {
    /// Never dropped: credit or the directory bounds such messages.
    pub fn post(&mut self, shard: usize, message: ShardMessage) {
        self.outgoing[shard].push(message, &Payload::EMPTY);
    }

    /// The connection at the other end of a hop, for a change that may leave something to send.
    pub fn touch_hop(&mut self, flow: FlowId) -> Option<(&mut Connection, &mut Endpoint)> {
        let connection = self.connections.touch(self.endpoint.connection_of(flow)?)?;
        Some((connection, &mut self.endpoint))
    }

    /// Warns whoever is at the other end of a hop.
    pub fn warn(&mut self, now: Time, flow: FlowId, warning: &FlowWarning) {
        if let Some((connection, _)) = self.touch_hop(flow).filter(|it| it.0.takes_warnings) {
            connection.session.send_control(now, flow, &Control::FlowWarning(warning.clone()));
        }
    }

    /// Another hub may rightly keep an offer waiting, and its link has its own timeouts.
    pub fn start_negotiation(&mut self, now: Time, key: ConnectionKey, flow: FlowId) {
        let is_client = self.connections.get(key.id).is_some_and(|found| !found.is_link());
        if is_client && self.negotiations.start(now, key, flow) {
            self.wheel.insert(now + negotiations::CHECK_INTERVAL, Timer::Negotiations(key));
        }
    }

    /// The flows of a connection whose negotiations have run out of time.
    pub fn check_negotiations(&mut self, now: Time, key: ConnectionKey) -> Vec<FlowId> {
        let Some(connection) = self.connections.get(key.id).filter(|it| it.key() == key) else {
            self.negotiations.forget(key);
            return Vec::new();
        };
        let (session, flows) = (&connection.session, &connection.flows);
        let expired = self.negotiations.check(now, key, session, flows, &self.endpoint);
        if self.negotiations.has(key) {
            self.wheel.insert(now + negotiations::CHECK_INTERVAL, Timer::Negotiations(key));
        }
        expired
    }

    /// The directory has dealt with so much of a connection's control messages.
    pub fn return_control_credit(&mut self, now: Time, id: ConnectionId, handled: u64) {
        if let Some(connection) = self.connections.touch(id) {
            connection.unhandled -= handled;
            connection.session.set_control_backlog(now, connection.unhandled, &mut self.endpoint);
        }
    }
}
