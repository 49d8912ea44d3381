//! A shard's connections: their table, their control streams, and their start and end.

use std::collections::BTreeSet;

use super::meters::{MeterId, QueuedBand};
use super::negotiations;
use super::{Shard, Timer};
use crate::flow::{FlowState, Payload, Table, cost};
use crate::hub::message::{Acceptance, ConnectionKey, Event};
use crate::net::Route;
use crate::session::{ConnectionState, Session, Setup};
use crate::time::Time;
use crate::wire::control::{CloseCause, CloseReason, Control, FlowClose, Kind};
use crate::wire::datagram::ConnectionId;
use crate::wire::frame::FlowId;
use crate::wire::hello::Farewell;

/// A shard parses only FLOW_CLOSE and FLOW_REPORT, and a longer one would hold it up.
const MAX_PARSED_BYTES: usize = 1024;

#[repr(C)]
pub struct Connection {
    pub session: Session,
    pub established: bool,
    /// Whether it is in the list of those to flush.
    listed: bool,
    /// Whether the directory has been told that it is DEGRADED.
    is_silent: bool,
    pub takes_warnings: bool,
    epoch: u16,
    pub meter: Option<MeterId>,
    pub last_flow: FlowId,
    /// The deadline of the one timer that counts.
    armed: Time,
    pub queued_band: QueuedBand,
    /// The cost of its control messages that the directory has not dealt with yet.
    pub unhandled: u64,
    /// The messages that the client says it has dropped.
    pub dropped: u64,
    pub flows: BTreeSet<FlowId>,
}

impl Connection {
    pub fn is_link(&self) -> bool {
        matches!(self.session.route(), Route::Hub(_))
    }

    pub fn key(&self) -> ConnectionKey {
        ConnectionKey { id: self.session.id(), epoch: self.epoch }
    }
}

pub struct Connections {
    table: Table<Connection>,
    to_flush: Vec<ConnectionId>,
}

impl Default for Connections {
    fn default() -> Connections {
        Connections { table: Table::dense(), to_flush: Vec::new() }
    }
}

impl Connections {
    #[inline]
    pub fn get(&self, id: ConnectionId) -> Option<&Connection> {
        self.table.get(id.slot())
    }

    #[inline]
    pub fn get_mut(&mut self, id: ConnectionId) -> Option<&mut Connection> {
        self.table.get_mut(id.slot())
    }

    /// For a change that may leave something to send.
    #[inline]
    pub fn touch(&mut self, id: ConnectionId) -> Option<&mut Connection> {
        let connection = self.table.get_mut(id.slot())?;
        if !std::mem::replace(&mut connection.listed, true) {
            self.to_flush.push(id);
        }
        Some(connection)
    }

    /// As [`touch`](Connections::touch), if the connection is still that one and is not closing.
    pub fn touch_open(&mut self, key: ConnectionKey) -> Option<&mut Connection> {
        self.touch(key.id).filter(|found| {
            found.epoch == key.epoch && found.session.state() != ConnectionState::Closing
        })
    }

    #[inline]
    pub fn note_change(&mut self, id: ConnectionId) {
        if self.get_mut(id).is_some_and(|connection| connection.session.needs_flush()) {
            self.touch(id);
        }
    }

    pub fn handle_timer(&mut self, id: ConnectionId, deadline: Time) {
        if let Some(connection) = self.get_mut(id).filter(|found| found.armed == deadline) {
            connection.armed = Time::NEVER;
            self.touch(id);
        }
    }

    pub fn count(&self) -> usize {
        self.table.count()
    }

    pub fn ids(&self, shard: usize) -> Vec<ConnectionId> {
        self.table.slots().into_iter().map(|slot| ConnectionId::new(shard, slot)).collect()
    }
}

impl Shard {
    pub(super) fn accept(&mut self, now: Time, acceptance: &Acceptance) {
        let Acceptance { connection: key, path, secrets, welcome, takes_warnings, features } =
            acceptance;
        let (route, timers) = (Route::Udp(*path), self.timers);
        let setup =
            Setup { id: key.id, route, secrets, timers, features: *features, hub_clock: None };
        self.add_connection(*key, Session::new(now, setup), *takes_warnings);
        self.endpoint.outbox.push_copy(*path, true, welcome);
    }

    pub(super) fn add_connection(
        &mut self,
        key: ConnectionKey,
        session: Session,
        takes_warnings: bool,
    ) -> &mut Connection {
        let connection = Connection {
            session,
            established: false,
            listed: false,
            is_silent: false,
            takes_warnings,
            dropped: 0,
            epoch: key.epoch,
            armed: Time::NEVER,
            meter: None,
            last_flow: FlowId::CONTROL,
            queued_band: QueuedBand::UNWATCHED,
            unhandled: 0,
            flows: BTreeSet::new(),
        };
        self.connections.table.insert(key.id.slot(), connection);
        self.connections.touch(key.id).expect("it was just added")
    }

    /// Messages that start or stop a flow take effect here, in order with the data around them.
    #[cold]
    pub(super) fn handle_control(
        &mut self,
        now: Time,
        id: ConnectionId,
        origin: Time,
        message: &Payload,
    ) {
        let Some(connection) = self.connections.touch(id) else { return };
        self.negotiations.handle_control(connection.key(), origin);
        let is_handled = match Control::peek(message) {
            Some((Kind::Defer, flow)) => {
                self.negotiations.defer(connection.key(), flow);
                true
            }
            Some((Kind::FlowWarning, _)) => false,
            Some((Kind::FlowClose | Kind::FlowReport, _)) if message.len() > MAX_PARSED_BYTES => {
                false
            }
            Some((kind, flow)) => self.handle_flow_control(now, id, kind, flow, message),
            None => false,
        };
        // The directory also tells the client what is wrong with a message.
        if let Some(connection) = self.connections.get_mut(id).filter(|_| !is_handled) {
            connection.unhandled += cost(message.len());
            self.events.push(Event::Control(connection.key(), origin, message.to_bytes()));
        }
        self.return_control_credit(now, id, 0);
    }

    /// Acts on a client's or another hub's message about a flow. False if it is not for the shard.
    pub(super) fn handle_flow_control(
        &mut self,
        now: Time,
        id: ConnectionId,
        kind: Kind,
        flow: FlowId,
        message: &[u8],
    ) -> bool {
        use Kind::{FlowClose, FlowReport, FlowWarning, PublishAck, SubscribeAck};
        let is_for_shard =
            matches!(kind, PublishAck | SubscribeAck | FlowClose | FlowReport | FlowWarning);
        let Some(connection) = self.connections.get_mut(id).filter(|_| is_for_shard) else {
            return false;
        };
        // It has crossed the flow's close.
        if !connection.flows.contains(&flow) && (kind, flow) != (FlowReport, FlowId::CONTROL) {
            return true;
        }
        let (is_link, is_to_client) = (connection.is_link(), flow.channel.is_to_client());
        match kind {
            PublishAck if !is_to_client => {
                let inbound = self.endpoint.inbound.get_mut(flow.channel.slot());
                inbound.into_iter().for_each(|inbound| inbound.state = FlowState::Active);
            }
            SubscribeAck if is_to_client => {
                connection.session.activate(now, flow, &mut self.endpoint)
            }
            _ => match Control::parse(message).map(|(_, control)| control) {
                Some(Control::FlowClose(_)) if is_to_client => self.drop_delivery(now, id, flow),
                Some(Control::FlowClose(mut close)) => {
                    // A publisher may give its reason, but only a hub knows of a cause.
                    if !is_link {
                        (close.cause, close.final_sequence) =
                            (None, close.final_sequence.or(Some(0)));
                    }
                    self.close_source(now, flow, close);
                }
                Some(Control::FlowReport(report)) => {
                    self.handle_drop_report(now, id, flow, &report)
                }
                Some(Control::FlowWarning(warning)) => self.pass_on_warning(now, flow, warning),
                _ => return false,
            },
        }
        true
    }

    /// Another hub may rightly keep an offer waiting, and its link has its own timeouts.
    pub(super) fn start_negotiation(&mut self, now: Time, key: ConnectionKey, flow: FlowId) {
        let is_client = self.connections.get(key.id).is_some_and(|found| !found.is_link());
        if is_client && self.negotiations.start(now, key, flow) {
            self.wheel.insert(now + negotiations::CHECK_INTERVAL, Timer::Negotiations(key));
        }
    }

    pub(super) fn check_negotiations(&mut self, now: Time, key: ConnectionKey) {
        let Some(connection) = self.connections.get(key.id).filter(|it| it.key() == key) else {
            return self.negotiations.forget(key);
        };
        let (session, endpoint) = (&connection.session, &self.endpoint);
        let expired = self.negotiations.check(now, key, session, &connection.flows, endpoint);
        if self.negotiations.has(key) {
            self.wheel.insert(now + negotiations::CHECK_INTERVAL, Timer::Negotiations(key));
        }
        for flow in expired {
            let close = FlowClose::new(CloseReason::FlowExpired).saying(format!(
                "the client did not finish negotiating it within {:?}",
                negotiations::TIMEOUT
            ));
            match flow.channel.is_to_client() {
                true => self.cut(now, flow, close),
                false => self.evict(now, flow, close),
            }
        }
    }

    pub(super) fn return_control_credit(&mut self, now: Time, id: ConnectionId, handled: u64) {
        if let Some(connection) = self.connections.touch(id) {
            connection.unhandled -= handled;
            let backlog = connection.unhandled;
            connection.session.set_backlog(now, FlowId::CONTROL, backlog, &mut self.endpoint);
        }
    }

    /// Its flows end at once. The connection itself lingers to say farewell.
    pub(super) fn close_connection(&mut self, now: Time, id: ConnectionId, farewell: Farewell) {
        let Some(connection) = self.connections.touch(id) else { return };
        connection.session.close(now, farewell);
        let reason = match farewell {
            Farewell::Silence => CloseReason::FlowExpired,
            _ => CloseReason::SessionDegraded,
        };
        let flows = std::mem::take(&mut connection.flows);
        let who = if connection.is_link() { "the publisher's hub" } else { "the publisher" };
        let close = FlowClose::new(reason)
            .because(CloseCause::ConnectionLost)
            .saying(format!("{who} is gone: {farewell}"));
        for flow in flows {
            if flow.channel.is_to_client() {
                self.drop_delivery(now, id, flow);
            } else {
                self.close_source(now, flow, close.clone());
            }
        }
    }

    /// False if there was none to flush.
    pub(super) fn flush_connections(&mut self, now: Time) -> bool {
        let had_any = !self.connections.to_flush.is_empty();
        while let Some(id) = self.connections.to_flush.pop() {
            let Some(connection) = self.connections.get_mut(id) else { continue };
            connection.listed = false;
            connection.session.flush(now, &mut self.endpoint);
            let deadline = connection.session.deadline();
            if deadline < connection.armed {
                connection.armed = deadline;
                self.wheel.insert(deadline, Timer::Connection(id));
            }
            if let Some(bytes) = connection.queued_band.update(connection.session.backlog()) {
                self.events.push(Event::Queued(connection.key(), bytes));
            }
            let is_silent = connection.session.state() == ConnectionState::Degraded;
            if std::mem::replace(&mut connection.is_silent, is_silent) != is_silent {
                let since = is_silent.then(|| connection.session.last_heard());
                self.events.push(Event::Silent(connection.key(), since));
            }
            let is_overdrawn =
                connection.session.backlog() > self.limits.backlog_bytes_per_connection;
            if let Some(farewell) = connection.session.ended() {
                self.remove_connection(now, id, farewell);
            } else if is_overdrawn && connection.session.state() != ConnectionState::Closing {
                self.close_connection(now, id, Farewell::Backlog);
            }
        }
        had_any
    }

    fn remove_connection(&mut self, now: Time, id: ConnectionId, farewell: Farewell) {
        self.close_connection(now, id, farewell);
        if let Some(connection) = self.connections.table.remove(id.slot()) {
            self.events.push(Event::ConnectionClosed(connection.key(), farewell));
            self.meters.leave(connection.meter);
            connection.session.release(now, &mut self.endpoint);
        }
    }

    /// Says farewell to those that have been sent everything, and at the deadline to the rest.
    pub(super) fn close_drained(&mut self, now: Time) {
        let is_late = self.drain_by.is_some_and(|deadline| now >= deadline);
        for id in self.connections.ids(self.index) {
            let is_drained = self.connections.get_mut(id).is_some_and(|connection| {
                let session = &connection.session;
                (connection.flows.is_empty() && session.backlog() == 0) || !session.is_connected()
            });
            if is_drained || is_late {
                self.close_connection(now, id, Farewell::HubShutdown);
            }
        }
    }
}
