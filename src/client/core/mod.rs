//! The client's state machine. It does no I/O, so that the threaded client, the load generator
//! and the simulator can all drive it.
//!
//! After any call, [`flush`](Core::flush) it if it [`needs_flush`](Core::needs_flush) or its
//! [`deadline`](Core::deadline) has come, and send what is in its [`outbox`](Core::outbox).

mod commands;
mod dialer;
mod feeds;
mod foresight;
mod history;
mod inbox;
mod operations;
mod publishing;
mod reports;
mod subscribing;
mod unanswered;

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;

use rustc_hash::{FxHashMap, FxHashSet};

pub use operations::{Request, Ticket};
pub use publishing::PublicationStatus;

use super::{Error, Event};
use crate::flow::{Item, Payload};
use crate::identity::Credential;
use crate::ledger::{DropReason, Ledger};
use crate::net::Outbox;
use crate::session::{Arrival, ConnectionState, Endpoint, LinkReport, Notice, Session};
use crate::time::Time;
use crate::wire::control::{Control, Refusal, RefusalCode, RequestId};
use crate::wire::datagram::{Header, Kind};
use crate::wire::frame::FlowId;
use crate::wire::hello::Farewell;
use dialer::{Dialer, Reply};
use feeds::Feeds;
use operations::Operations;
use publishing::{Losses, Publication};
use subscribing::Subscription;
use unanswered::Unanswered;

/// Names a publication, subscription, service or call within its client.
pub type Handle = RequestId;

/// Among the changes, it stands for the connection, and so concerns every handle.
pub const CONNECTION: Handle = 0;

/// An application that reads no events keeps only this many of the latest.
const MAX_EVENTS: usize = 256;

pub struct Core {
    session: Option<Box<Session>>,
    endpoint: Endpoint,
    publications: BTreeMap<Handle, Publication>,
    /// The publication on each outbound slot.
    published_on: FxHashMap<u32, Handle>,
    /// Publications whose FLOW_CLOSE the hub has not confirmed.
    closing: Vec<Handle>,
    succession: publishing::Succession,
    losses: Losses,
    subscriptions: BTreeMap<Handle, Subscription>,
    feeds: Feeds,
    operations: Operations,
    dialer: Box<Dialer>,
    unanswered: Unanswered,
    reports: reports::Reports,
    /// Counts connections, so that nothing meant for one is sent on the next.
    connection_number: u64,
    last_state: Option<ConnectionState>,
    /// Whether this connection has been told of a hold.
    is_held: bool,
    last_handle: Handle,
    events: VecDeque<Event>,
    changes: FxHashSet<Handle>,
    /// Why the client will never connect again.
    failure: Option<Error>,
}

impl Core {
    /// `seed` must differ between clients: it sets them apart at the hub, and spreads their retries.
    pub fn new(now: Time, credential: &Credential, hubs: Vec<SocketAddr>, seed: u64) -> Core {
        Core {
            session: None,
            endpoint: Endpoint::new(crate::session::REASSEMBLY_BYTES),
            publications: BTreeMap::new(),
            published_on: FxHashMap::default(),
            closing: Vec::new(),
            succession: Default::default(),
            losses: Losses::default(),
            subscriptions: BTreeMap::new(),
            feeds: Feeds::default(),
            operations: Operations::default(),
            dialer: Box::new(Dialer::new(now, credential, hubs, seed)),
            unanswered: Unanswered::default(),
            reports: Default::default(),
            connection_number: 0,
            last_state: None,
            is_held: false,
            last_handle: CONNECTION,
            events: VecDeque::new(),
            changes: FxHashSet::default(),
            failure: None,
        }
    }

    /// `now` must have been read after the datagram was received, or clock sync would be wrong.
    pub fn handle_datagram(&mut self, now: Time, from: SocketAddr, datagram: &mut [u8]) {
        let header = match Header::parse(datagram) {
            Some((Kind::Sealed, &header)) => header,
            Some((kind, header)) => {
                return self.handle_handshake(now, (kind, header.attempt()), datagram);
            }
            None => return self.endpoint.ledger.count(DropReason::MalformedDatagram),
        };
        let Some(session) =
            self.session.as_mut().filter(|session| session.id() == header.connection())
        else {
            return self.endpoint.ledger.count(DropReason::UnknownConnection);
        };
        let mut opened = match session.open(now, from.into(), &header, datagram) {
            Ok(opened) => opened,
            Err(reason) => return self.endpoint.ledger.count(reason),
        };
        self.observe_state(now);
        while let Some(session) = &mut self.session {
            if let Some(plain) = session.next_plain(&mut opened, &mut self.endpoint) {
                let payload = &Payload::Borrowed(plain.bytes);
                self.handle_message(now, plain.flow, (plain.sequence, plain.origin), payload);
                continue;
            }
            let Some(arrival) = session.next_arrival(&mut opened, &mut self.endpoint) else {
                break;
            };
            match arrival {
                Arrival::Data(flow, Item::Message { sequence, origin, payload }) => {
                    self.handle_message(now, flow, (sequence, origin), &payload);
                }
                Arrival::Data(flow, Item::Gap { count, reason }) => {
                    self.handle_gap(now, flow, count, reason)
                }
                Arrival::Data(_, Item::ExpiredCommand { .. }) => {}
                Arrival::Control(_, message) => self.handle_control(now, &message),
            }
        }
        self.handle_notices(now);
        self.observe_state(now);
    }

    /// Runs the timers that are due, and fills the outbox.
    pub fn flush(&mut self, now: Time) {
        self.update_feeds(now);
        self.expire_calls(now);
        if self.session.as_ref().is_some_and(|it| self.unanswered.has_timed_out(now, it)) {
            // Only a new connection can ask again without the risk of two answers.
            self.lose_session(now, Farewell::Silence);
        }
        while let Some(session) = &mut self.session {
            self.reports.send_due(now, session, &mut self.endpoint);
            session.flush(now, &mut self.endpoint);
            self.handle_notices(now);
            self.observe_state(now);
            match self.session.as_ref().map(|session| (session.ended(), session.needs_flush())) {
                Some((Some(farewell), _)) => self.lose_session(now, farewell),
                Some((None, needs_flush)) if needs_flush || self.reports.deadline() <= now => {}
                _ => break,
            }
        }
        if now >= self.dialer.deadline() {
            let previous = self.session.as_ref().map(|session| session.id());
            if let Err(error) = self.dialer.dial(now, previous, &mut self.endpoint.outbox) {
                self.fail(now, error);
            }
        }
    }

    #[inline]
    pub fn needs_flush(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.needs_flush())
            || self.feeds.have_changed()
            || !self.endpoint.outbox.is_empty()
            || !self.endpoint.notices.is_empty()
    }

    pub fn deadline(&self) -> Time {
        let session = self.session.as_ref().map_or(Time::NEVER, |session| session.deadline());
        session
            .min(self.dialer.deadline())
            .min(self.feeds.deadline())
            .min(self.operations.deadline())
            .min(self.unanswered.deadline())
            .min(self.reports.deadline())
    }

    /// The datagrams to send. The driver clears it once they have gone.
    pub fn outbox(&mut self) -> &mut Outbox {
        &mut self.endpoint.outbox
    }

    /// The handles on which a waiting call might now succeed or fail.
    pub fn take_changes(&mut self) -> impl Iterator<Item = Handle> + '_ {
        self.changes.drain()
    }

    #[inline]
    pub fn has_changes(&self) -> bool {
        !self.changes.is_empty()
    }

    /// Whether the hub has every request and reply so far, or there is no hub to send them to.
    pub fn is_control_confirmed(&self) -> bool {
        let session = self.session.as_ref().filter(|session| session.is_connected());
        session
            .map(|session| session.control_positions())
            .is_none_or(|(confirmed, queued)| confirmed == queued)
    }

    pub fn take_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    pub fn name(&self) -> &str {
        self.dialer.name()
    }

    /// Lets the hub tell this machine from another with the same credential. Call it before the
    /// first [`flush`](Core::flush).
    pub fn set_boot_id(&mut self, boot_id: &[u8]) {
        self.dialer.set_boot_id(boot_id);
    }

    /// Why the hub has not granted a publication or service yet, if it has said.
    pub fn standby(&self, handle: Handle) -> Option<&Refusal> {
        self.unanswered.standby(handle)
    }

    /// An error if the hub left this request unanswered, and the connection was given up for it.
    pub fn check_answered(&self, handle: Handle) -> Result<(), Error> {
        self.unanswered.check(handle)
    }

    pub fn set_hubs(&mut self, hubs: Vec<SocketAddr>) {
        self.dialer.hubs = hubs;
    }

    /// `None` while there is no connection.
    pub fn link(&self) -> Option<LinkReport> {
        self.session.as_ref().map(|session| session.report())
    }

    #[inline]
    pub fn is_connected(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.is_connected())
    }

    /// An error once the client has been refused for good, or closed.
    pub fn check(&self) -> Result<(), Error> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// The best account of why no connection has come about yet, and whether waiting is futile.
    pub fn obstacle(&self) -> (Error, bool) {
        self.dialer.obstacle()
    }

    pub fn ledger(&self) -> &Ledger {
        &self.endpoint.ledger
    }

    /// Counts the queued messages one by one, as a check on the ledger.
    pub fn audit_queued(&self) -> u64 {
        let unsent =
            self.publications.values().map(|publication| publication.unsent(&self.endpoint));
        unsent.chain(self.subscriptions.values().map(Subscription::unread)).sum()
    }

    /// Says farewell at once. To lose nothing, close the publications and wait for them first.
    pub fn close(&mut self, now: Time) {
        self.dialer.stop();
        self.failure.get_or_insert(Error::Closed);
        self.changes.insert(CONNECTION);
        match &mut self.session {
            Some(session) if session.is_connected() => session.close(now, Farewell::Done),
            _ => self.fail(now, Error::Closed),
        }
    }

    /// Whether there is nothing left to drive.
    pub fn is_finished(&self) -> bool {
        self.failure.is_some() && self.session.is_none()
    }

    fn handle_control(&mut self, now: Time, message: &[u8]) {
        let Some((flow, control)) = Control::parse(message) else {
            return self.endpoint.ledger.count(DropReason::MalformedFrame);
        };
        self.unanswered.handle_received(now, flow, &control);
        match control {
            Control::PublishResponse(response) => self.handle_grant(now, flow, response),
            Control::Audience(audience) => self.handle_audience(flow, audience.subscribed),
            Control::Hold(notice) => self.handle_hold(now, notice),
            Control::SubscribeResponse(response) => self.handle_subscribed(now, flow, response),
            Control::PublishRequest(request) => {
                self.handle_offer(now, (request.request, flow), request.flow, false)
            }
            Control::PublishAck(_) => self.start_feed(now, flow),
            Control::FlowClose(close) if flow.channel.is_to_client() => {
                self.end_feed(now, flow, close)
            }
            Control::FlowClose(close) => self.handle_eviction(now, flow, close),
            Control::FlowReport(report) => self.handle_drop_report(flow, &report),
            Control::FlowWarning(warning) => {
                let published = self.publication_on(flow).map(|(_, it)| it.name().clone());
                if let Some(flow) = published.or_else(|| self.feeds.name_of(flow)) {
                    self.emit(Event::Warning { flow, warning });
                }
            }
            Control::ServeResponse(response) => self.handle_serve_response(response),
            Control::Standby(notice) => {
                self.emit(Event::Standby(notice.refusal));
                self.close_if_on_standby(now, notice.request);
            }
            Control::CallEnded(ended) => self.handle_call_ended(&ended),
            Control::OperationRequest(request) => self.handle_request(now, request),
            Control::OperationResponse(response) => {
                self.end_call(response.request, Ok(response.result))
            }
            Control::OperationError(failure) => self.end_call(failure.request, Err(failure.error)),
            _ => self.endpoint.ledger.count(DropReason::MalformedFrame),
        }
    }

    #[inline]
    fn handle_notices(&mut self, now: Time) {
        while let Some((_, flow, notice)) = self.endpoint.notices.pop() {
            match notice {
                Notice::Progressed => self.handle_progress(flow, false),
                Notice::Finished => self.handle_progress(flow, true),
                Notice::Dropped(due) => self.reports.schedule(due, flow),
                Notice::Faulted(fault) => {
                    fault.close().into_iter().for_each(|close| self.reject_feed(now, flow, close));
                }
            }
        }
        if !self.closing.is_empty() {
            self.confirm_closes(now);
        }
    }

    #[inline]
    fn observe_state(&mut self, now: Time) {
        let Some(session) = &self.session else { return };
        let state = session.state();
        if self.last_state.replace(state) == Some(state) {
            return;
        }
        let event = match state {
            ConnectionState::Connected => Event::Connected(session.report().path.remote),
            ConnectionState::Degraded => Event::Degraded,
            ConnectionState::Recovering => Event::Recovering,
            ConnectionState::Closing => return,
        };
        if state == ConnectionState::Connected {
            self.dialer.handle_connected();
            self.send_waiting_calls(now);
        } else {
            // The hub may have restarted, and then only a new handshake can reach it.
            self.dialer.start(now);
            self.pause_commands();
        }
        self.emit(event);
    }

    fn handle_handshake(&mut self, now: Time, attempt: (Kind, u32), datagram: &[u8]) {
        match self.dialer.handle_reply(now, attempt, datagram, &mut self.endpoint) {
            None => _ = self.changes.insert(CONNECTION),
            Some(Reply::Refused(refusal)) => self.emit(Event::Refused(refusal)),
            Some(Reply::Welcome { session, takes_reports }) => {
                self.lose_session(now, Farewell::Replaced);
                self.reports.handle_connected(takes_reports);
                self.session = Some(session);
                self.connection_number += 1;
                self.restore_subscriptions(now);
                self.restore_publications(now);
                self.restore_services(now);
                self.observe_state(now);
            }
            Some(Reply::Revoked(refusal)) => self.fail(now, refusal.into()),
        }
    }

    fn lose_session(&mut self, now: Time, farewell: Farewell) {
        if self.session.is_none() {
            return;
        }
        self.park_publications(now);
        self.end_all_feeds(now, farewell);
        self.abandon_operations();
        self.unanswered.handle_disconnect();
        self.reports.handle_disconnect();
        self.pause_commands();
        self.session
            .take()
            .into_iter()
            .for_each(|session| session.release(now, &mut self.endpoint));
        self.endpoint.notices.clear();
        self.last_state = None;
        self.is_held = false;
        self.emit(Event::Disconnected(farewell));
        if let Some(failure) = self.failure.clone() {
            self.fail(now, failure);
        } else if farewell == Farewell::Revoked {
            let message = "this credential was revoked; make a new one with `flowhub enroll`";
            self.fail(now, Refusal::new(RefusalCode::Revoked, message).into());
        } else {
            self.dialer.start(now);
        }
    }

    fn fail(&mut self, now: Time, error: Error) {
        let error = self.failure.get_or_insert(error).clone();
        self.dialer.stop();
        self.lose_session(now, Farewell::Done);
        self.fail_publications(&error);
        self.changes.insert(CONNECTION);
    }

    fn emit(&mut self, event: Event) {
        if self.events.len() == MAX_EVENTS {
            self.events.pop_front();
        }
        self.events.push_back(event);
        self.changes.insert(CONNECTION);
    }

    fn new_handle(&mut self) -> Result<Handle, Error> {
        self.check()?;
        self.last_handle += 1;
        Ok(self.last_handle)
    }

    /// With no connection nothing is sent; the next connection restores what is needed.
    fn send_control(&mut self, now: Time, flow: FlowId, message: &Control) {
        if let Some(session) = &mut self.session {
            let position = session.send_control(now, flow, message);
            self.unanswered.handle_sent(now, flow, message, position);
        }
    }
}
