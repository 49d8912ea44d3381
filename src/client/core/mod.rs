//! The client's state machine. It does no I/O, so that the threaded client, the load generator
//! and the simulator can all drive it.
//!
//! After any call, [`flush`](Core::flush) it if it [`needs_flush`](Core::needs_flush) or its
//! [`deadline`](Core::deadline) has come, and send what is in its [`outbox`](Core::outbox).
//! This file hands what comes from the hub to the part that it concerns, and `api.rs` does the same
//! for what comes from the application.

mod api;
mod calls;
mod connection;
mod dialer;
mod held_back;
mod paths;
mod prefetch;
mod publications;
mod readers;
mod reports;
mod services;
mod subscriptions;
mod unanswered;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

pub use connection::{CONNECTION, Handle};
pub use paths::Target;
pub use publications::PublicationStatus;
pub use services::{Request, Ticket};

use super::error::Error;
use super::types::Event;
use crate::flow::{Item, Payload};
use crate::identity::{Credential, SecretKey};
use crate::ledger::DropReason;
use crate::net::{Outbox, Route, SocketId};
use crate::session::{Arrival, ConnectionState, Notice};
use crate::time::Time;
use crate::wire::control::{Control, Refusal, RefusalCode};
use crate::wire::datagram::{Header, Kind};
use crate::wire::features::Feature;
use crate::wire::hello::Farewell;
use calls::Calls;
use connection::Connection;
use dialer::{Dialer, Reply};
use paths::{Move, Search};
use publications::Publications;
use readers::Readers;
use services::Services;
use subscriptions::{OfferedIn, Subscriptions};

/// An application that reads no events keeps only this many of the latest.
const MAX_EVENTS: usize = 256;
const LONGEST_MOVE: Duration = Duration::from_secs(2);

pub struct Core {
    connection: Connection,
    dialer: Box<Dialer>,
    publications: Publications,
    subscriptions: Subscriptions,
    readers: Readers,
    calls: Calls,
    services: Services,
    last_state: Option<ConnectionState>,
    /// While it connects again at the hub's wish, requests wait for their answers as if connected.
    moving_until: Option<Time>,
    events: VecDeque<Event>,
    pub(super) keys: Keys,
}

/// A key that the hub calls revoked may only have been replaced, in its file, by another program.
#[derive(Default)]
pub(super) struct Keys {
    pub can_be_reread: bool,
    /// It waits for [`Core::handle_stored_key`].
    pub revocation: Option<Refusal>,
}

impl Core {
    /// `seed` must differ between clients: it sets them apart at the hub, and spreads their retries.
    pub fn new(now: Time, credential: &Credential, hubs: Vec<impl ToString>, seed: u64) -> Core {
        let hubs = hubs.iter().map(ToString::to_string).collect();
        Core {
            connection: Connection::default(),
            dialer: Box::new(Dialer::new(now, credential, hubs, seed)),
            publications: Publications::default(),
            subscriptions: Subscriptions::default(),
            readers: Readers::default(),
            calls: Calls::default(),
            services: Services::default(),
            last_state: None,
            moving_until: None,
            events: VecDeque::new(),
            keys: Keys::default(),
        }
    }

    /// `now` must have been read after the datagram was received, or clock sync would be wrong.
    pub fn handle_datagram(&mut self, now: Time, from: SocketAddr, datagram: &mut [u8]) {
        let Connection { session, endpoint, .. } = &mut self.connection;
        let header = match Header::parse(datagram) {
            Some((Kind::Sealed, &header)) => header,
            Some((kind, header)) => {
                let (reply, session) = ((kind, header, &*datagram), session.as_deref());
                let reply = self.dialer.handle_reply(now, from, reply, session, endpoint);
                return self.handle_dial_reply(now, reply);
            }
            None => return endpoint.ledger.count(DropReason::MalformedDatagram),
        };
        let Some(session) = session.as_mut().filter(|it| it.id() == header.connection()) else {
            return endpoint.ledger.count(DropReason::UnknownConnection);
        };
        let mut opened = match session.open(now, session.route(), &header, datagram) {
            Ok(opened) => opened,
            Err(reason) => return endpoint.ledger.count(reason),
        };
        self.observe_state(now);
        while let Connection { session: Some(session), endpoint, .. } = &mut self.connection
            && let Some(arrival) = session.next_arrival(&mut opened, endpoint)
        {
            match arrival {
                Arrival::Data(flow, Item::Run(_, run)) if self.readers.has_feed(flow) => {
                    self.readers.handle_run(now, flow, run, &mut self.connection);
                }
                Arrival::Data(flow, Item::Run(sequence, run)) => {
                    self.subscriptions.handle_run(now, flow, sequence, &run, &mut self.connection);
                }
                Arrival::Data(flow, Item::Gap { count, reason }) => {
                    self.subscriptions.handle_gap(now, flow, count, reason, &mut self.connection);
                }
                Arrival::Data(_, Item::ExpiredCommand { .. }) => {}
                Arrival::Data(_, Item::Part(_)) => unreachable!("a client takes whole messages"),
                Arrival::Control(_, message) => {
                    // It is handled here and now, so its credit is due at once.
                    session.set_control_backlog(now, 0, endpoint);
                    self.handle_control(now, &message);
                }
            }
        }
        self.handle_notices(now);
        self.observe_state(now);
    }

    /// Runs the timers that are due, and fills the outbox.
    pub fn flush(&mut self, now: Time) {
        let connection = &mut self.connection;
        self.subscriptions.update_feeds(now, connection);
        self.readers.send_reports(now, connection);
        self.calls.expire(now, || self.dialer.obstacle().0, connection);
        self.services.served.handle_timeout(now, connection);
        if self.moving_until.take_if(|until| *until <= now).is_some() {
            connection.changes.insert(CONNECTION);
        }
        let session = connection.session.as_ref();
        if session.is_some_and(|it| connection.unanswered.has_timed_out(now, it)) {
            // Only a new connection can ask again without the risk of two answers.
            self.lose_session(now, Farewell::Silence);
        }
        while let Connection { session: Some(session), endpoint, reports, held_back, .. } =
            &mut self.connection
        {
            while let Some(refused) = endpoint.outbox.too_large.pop() {
                session.handle_too_large(now, refused.bytes);
            }
            if let Some(report) = held_back.sweep(now, &mut endpoint.ledger) {
                reports.send_held_back(now, report, session, endpoint);
            }
            reports.send_due(now, session, endpoint);
            session.flush(now, endpoint);
            self.handle_notices(now);
            self.observe_state(now);
            let Some(session) = &self.connection.session else { break };
            if let Some(farewell) = session.ended() {
                self.lose_session(now, farewell);
            } else if !session.needs_flush() && self.connection.reports.deadline() > now {
                break;
            }
        }
        let search = self.search(now);
        if search != self.dialer.paths.search() || now >= self.dialer.paths.deadline() {
            let Connection { session, endpoint, .. } = &mut self.connection;
            if let Err(error) =
                self.dialer.dial(now, search, session.as_deref_mut(), &mut endpoint.outbox)
            {
                self.fail(now, error);
            }
        }
    }

    #[inline]
    pub fn needs_flush(&self) -> bool {
        self.connection.needs_flush() || self.subscriptions.feeds.have_changed()
    }

    pub fn deadline(&self) -> Time {
        let calls = self.calls.deadline().min(self.services.served.deadline());
        let waiting = self.subscriptions.deadline().min(self.readers.deadline()).min(calls);
        let waiting = waiting.min(self.moving_until.unwrap_or(Time::NEVER));
        self.connection.deadline().min(self.dialer.paths.deadline()).min(waiting)
    }

    /// The datagrams to send. The driver clears it once they have gone.
    pub fn outbox(&mut self) -> &mut Outbox {
        &mut self.connection.endpoint.outbox
    }

    /// All the sockets that should be open, if that has changed. Each datagram's path names one.
    /// A driver with a single path may ignore this, and send everything by one socket.
    #[inline]
    pub fn take_socket_changes(&mut self) -> Option<Vec<(SocketId, Target)>> {
        self.dialer.paths.take_socket_changes()
    }

    /// This machine has refused to send on a socket, which may yet work.
    pub fn handle_send_failure(&mut self, socket: SocketId, cause: &str) {
        self.dialer.paths.handle_send_failure(socket, cause);
    }

    /// A tunnel has opened, and takes datagrams from now on.
    pub fn handle_socket_ready(&mut self, now: Time, socket: SocketId) {
        self.dialer.paths.handle_socket_ready(now, socket);
    }

    /// A socket could not be opened, or will never work again.
    pub fn handle_socket_failure(&mut self, now: Time, socket: SocketId, cause: &str) {
        self.dialer.paths.handle_socket_failure(now, socket, cause);
    }

    /// A hub's name that the driver should look up, without waiting for any other.
    #[inline]
    pub fn poll_lookup(&mut self) -> Option<Arc<str>> {
        self.dialer.paths.poll_lookup()
    }

    pub fn handle_lookup(&mut self, now: Time, name: &str, found: Result<Vec<SocketAddr>, String>) {
        self.dialer.paths.handle_lookup(now, name, found);
        if !self.is_connected() {
            self.connection.changes.insert(CONNECTION);
        }
    }

    /// The receive buffer of the client's socket, as the kernel reports it.
    pub fn set_socket_bytes(&mut self, bytes: usize) {
        self.connection.endpoint.socket.buffer_bytes = bytes;
    }

    /// Says farewell at once. To lose nothing, close the publications and wait for them first.
    pub fn close(&mut self, now: Time) {
        self.dialer.paths.begin(now, Search::Nothing);
        self.connection.failure.get_or_insert(Error::Closed);
        self.connection.changes.insert(CONNECTION);
        match &mut self.connection.session {
            Some(session) if session.is_connected() => session.close(now, Farewell::Done),
            _ => self.fail(now, Error::Closed),
        }
    }

    /// A silent path is noticed in time, since each heartbeat that is repeated brings a flush.
    #[inline]
    fn search(&self, now: Time) -> Search {
        match self.connection.session.as_ref().filter(|session| session.is_connected()) {
            _ if self.connection.failure.is_some() => Search::Nothing,
            None => Search::AnyHub,
            Some(it) if it.is_silent(now) || self.dialer.paths.has_failed() => Search::OtherPath,
            Some(_) => Search::BetterPath,
        }
    }

    fn handle_control(&mut self, now: Time, message: &Payload) {
        // What the message does to a flow depends on whether the flow has just finished.
        self.handle_notices(now);
        let Core { connection, publications, subscriptions, readers, calls, services, .. } = self;
        let Ok((flow, mut control)) = Control::read(message.to_bytes()) else {
            return connection.endpoint.ledger.count(DropReason::MalformedFrame);
        };
        connection.unanswered.handle_received(now, flow, &control);
        if let Some(receipt) = control.receipt() {
            connection.send_call(now, receipt);
        }
        match control {
            Control::PublishResponse(it) => publications.handle_response(now, flow, it, connection),
            Control::Audience(it) => publications.handle_audience(now, flow, it, connection),
            Control::AudienceCheck(_) => publications.handle_audience_check(now, flow, connection),
            Control::Receipt(it) => publications.handle_receipt(flow, it, connection),
            Control::ReceiptRequest(it) => subscriptions.handle_receipt_request(flow, it),
            Control::FlowClose(it) if !flow.channel.is_to_client() => {
                publications.handle_eviction(now, flow, it, connection)
            }
            Control::Synced(it) if !flow.channel.is_to_client() => {
                publications.handle_synced(now, flow, it.position, connection)
            }
            Control::Synced(it) => readers.handle_synced(now, flow, it.position, connection),
            Control::ReadResponse(it) => readers.handle_response(now, flow, it, connection),
            Control::FlowClose(_) if readers.has_feed(flow) => {
                readers.handle_close(now, flow, connection)
            }
            Control::SubscribeResponse(it) => {
                subscriptions.handle_response(now, flow, it, connection)
            }
            Control::PublishRequest(it) => {
                let offered_in = OfferedIn::PublishRequest;
                subscriptions.handle_offer(now, it.request, flow, it.flow, offered_in, connection)
            }
            Control::PublishAck(_) => subscriptions.start_feed(now, flow, connection),
            Control::FlowClose(it) => subscriptions.end_feed(now, flow, it, connection),
            Control::FlowReport(it) => subscriptions.handle_drop_report(flow, &it, connection),
            Control::Recall(_) => subscriptions.handle_recall(now, flow, connection),
            Control::Reconnect(_) => {
                self.moving_until = Some(now + LONGEST_MOVE);
                self.lose_session(now, Farewell::Replaced);
                self.events.pop_back();
            }
            Control::Hold(it) => subscriptions.handle_hold(now, it, connection),
            Control::ServeResponse(it) => services.handle_response(it, connection),
            Control::OperationRequest(it) => services.handle_request(now, it, connection),
            Control::CallEnded(it) => services.handle_call_ended(now, it.request, connection),
            Control::ResumeCall(it) => services.served.handle_resume(now, it, connection),
            Control::CallsSettled(it) => services.served.handle_settled(&it.requests),
            Control::OperationResponse(it) => {
                calls.handle_answer(now, it.request, Ok(it.result), connection)
            }
            Control::OperationError(it) => {
                calls.handle_answer(now, it.request, Err(it.error.into()), connection)
            }
            Control::CallStatus(it) => calls.handle_status(now, it, connection),
            Control::CallProgress(it) => calls.handle_progress(it, connection),
            Control::Standby(it) => {
                publications.end_if_on_standby(now, it.request, connection);
                readers.handle_standby(it.request);
                self.emit(Event::Standby(it.refusal));
            }
            Control::FlowWarning(warning) => {
                let name = publications.name_of(flow).or(subscriptions.name_of(flow));
                if let Some(flow) = name.or(readers.name_of(flow)) {
                    self.emit(Event::Warning { flow, warning });
                }
            }
            _ => connection.endpoint.ledger.count(DropReason::MalformedFrame),
        }
    }

    #[inline]
    fn handle_notices(&mut self, now: Time) {
        let connection = &mut self.connection;
        while let Some((_, flow, notice)) = connection.endpoint.notices.pop() {
            match notice {
                Notice::Progressed => self.publications.handle_progress(flow, connection),
                Notice::Finished => self.publications.handle_finished(flow, connection),
                Notice::Waiting | Notice::Abandoned => {}
                Notice::Dropped(due) => connection.reports.schedule(due, flow),
                Notice::Faulted(fault) => {
                    if let Some(close) = fault.close() {
                        self.subscriptions.reject_feed(now, flow, close, connection);
                    }
                }
            }
        }
        self.publications.confirm_closes(now, connection);
    }

    #[inline]
    fn observe_state(&mut self, now: Time) {
        let Some(session) = &self.connection.session else { return };
        let state = session.state();
        if self.last_state.replace(state) == Some(state) {
            return;
        }
        let event = match (state, session.route()) {
            (ConnectionState::Connected, Route::Udp(path)) => Event::Connected(path.remote),
            (ConnectionState::Degraded, _) => Event::Degraded,
            (ConnectionState::Recovering, _) => Event::Recovering,
            _ => return,
        };
        if state == ConnectionState::Connected {
            self.calls.send_waiting(now, &mut self.connection);
        } else {
            self.subscriptions.pause_commands(&mut self.connection);
        }
        self.emit(event);
    }

    fn handle_dial_reply(&mut self, now: Time, reply: Option<Reply>) {
        match reply {
            _ if self.connection.failure.is_some() => {}
            None if self.is_connected() => {}
            None => _ = self.connection.changes.insert(CONNECTION),
            Some(Reply::Refused(refusal)) => self.emit(Event::Refused(refusal)),
            Some(Reply::Welcome { session, welcome, path }) => {
                self.lose_session(now, Farewell::Replaced);
                self.dialer.handle_connected(now, path);
                let connection = &mut self.connection;
                connection.handle_welcome(&welcome);
                connection.session = Some(session);
                self.subscriptions.restore(now, connection);
                self.readers.restore(now, connection);
                self.publications.restore(now, connection);
                self.services.restore(now, connection);
                connection.send_stops(now);
                self.observe_state(now);
            }
            Some(Reply::Move(Move { route, is_new_link }, round_trip)) => {
                let Connection { session, endpoint, .. } = &mut self.connection;
                let session = session.as_mut().expect("only a connection can move");
                session.move_to(now, route, round_trip, endpoint);
                if let Some(link) =
                    session.report().filter(|_| is_new_link && session.is_connected())
                {
                    self.emit(Event::Connected(link.path.remote));
                }
            }
            Some(Reply::Revoked(refusal)) => self.handle_revocation(now, refusal),
        }
    }

    fn lose_session(&mut self, now: Time, farewell: Farewell) {
        if self.connection.session.is_none() {
            return;
        }
        self.handle_notices(now);
        let connection = &mut self.connection;
        self.publications.handle_disconnect(now, connection);
        self.subscriptions.handle_disconnect(now, farewell, connection);
        self.readers.handle_disconnect(now, connection);
        let calls_last = connection.has(Feature::LongCalls)
            && !matches!(farewell, Farewell::Done | Farewell::Revoked);
        let session_end = calls_last.then(|| now + connection.session_lifetime);
        self.calls.handle_disconnect(session_end, connection);
        self.services.handle_disconnect(now, !calls_last, connection);
        connection.end_session(now);
        self.dialer.paths.handle_disconnected(now);
        self.last_state = None;
        self.emit(Event::Disconnected(farewell));
        if let Some(failure) = self.connection.failure.clone() {
            self.fail(now, failure);
        } else if farewell == Farewell::Revoked {
            let message = "this credential was revoked; make a new one with `flowhub enroll`";
            self.handle_revocation(now, Refusal::new(RefusalCode::Revoked, message));
        }
    }

    fn handle_revocation(&mut self, now: Time, refusal: Refusal) {
        self.keys.revocation = Some(refusal);
        if !self.keys.can_be_reread {
            self.handle_stored_key(now, None);
        }
    }

    /// Takes the key that is now in the credential's file, after a revocation.
    pub(super) fn handle_stored_key(&mut self, now: Time, secret: Option<SecretKey>) {
        if let Some(refusal) = self.keys.revocation.take()
            && !secret.is_some_and(|secret| self.dialer.change_key(secret))
        {
            self.fail(now, refusal.into());
        }
    }

    fn fail(&mut self, now: Time, error: Error) {
        let error = self.connection.failure.get_or_insert(error).clone();
        self.dialer.paths.begin(now, Search::Nothing);
        self.lose_session(now, Farewell::Done);
        self.subscriptions.handle_failure();
        self.publications.fail(&error, &mut self.connection);
        self.connection.changes.insert(CONNECTION);
    }

    fn emit(&mut self, event: Event) {
        if self.events.len() == MAX_EVENTS {
            self.events.pop_front();
        }
        self.events.push_back(event);
        self.connection.changes.insert(CONNECTION);
    }
}
