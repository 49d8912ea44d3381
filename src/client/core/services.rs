//! The Operations that this client serves, and the calls of them that wait for an answer.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::connection::{Connection, Handle};
use crate::client::error::{Error, Result};
use crate::flow::Ttl;
use crate::time::Time;
use crate::wire::body::RawBody;
use crate::wire::control::{
    Claim, Control, OperationError, OperationRequest, OperationResponse, Refusal, RefusalCode,
    ServeRequest, ServeResponse,
};
use crate::wire::frame::FlowId;

/// How many requests may wait for one service's application.
const MAX_WAITING_REQUESTS: usize = 4096;
/// And how many bytes of parameters, before large ones are declined.
const MAX_WAITING_BYTES: usize = 256 << 20;
const MAX_ENDED_EARLY: usize = 1024;

#[derive(Default)]
pub struct Services {
    all: BTreeMap<Handle, Service>,
    /// The deadline of each request that is still worth an answer, by the hub's number.
    open_requests: BTreeMap<u64, Time>,
    /// Word of a call's end is small, and can overtake a request that is large.
    ended_early: BTreeSet<u64>,
    /// Counts sessions, so that no answer that is meant for one is sent on the next.
    session_number: u64,
}

struct Service {
    operation: Arc<str>,
    /// `None` until the hub has answered.
    outcome: Option<Result<(), Refusal>>,
    requests: VecDeque<Request>,
}

/// A call for the application to carry out.
#[derive(Debug)]
pub struct Request {
    pub params: RawBody,
    /// The identity that calls.
    pub caller: Arc<str>,
    /// When the caller stops waiting, at the earliest.
    pub deadline: Time,
    pub ticket: Ticket,
}

/// The right to answer one request.
#[derive(Debug)]
pub struct Ticket {
    pub operation: Arc<str>,
    request: u64,
    session_number: u64,
}

impl Services {
    pub fn add(
        &mut self,
        now: Time,
        name: Arc<str>,
        connection: &mut Connection,
    ) -> Result<Handle> {
        let handle = connection.new_handle()?;
        let service = Service { operation: name, outcome: None, requests: VecDeque::new() };
        service.announce(now, handle, connection);
        self.all.insert(handle, service);
        Ok(handle)
    }

    pub fn is_accepted(&self, handle: Handle) -> Result<bool> {
        Ok(self.all.get(&handle).ok_or(Error::Closed)?.outcome.clone().transpose()?.is_some())
    }

    /// The next request whose caller still waits. The hub answers the expired ones.
    pub fn take_request(&mut self, now: Time, handle: Handle) -> Option<Request> {
        let service = self.all.get_mut(&handle)?;
        std::iter::from_fn(|| service.requests.pop_front())
            .find(|request| is_awaited(now, request, &mut self.open_requests))
    }

    /// `None` once the call is known to have ended.
    pub fn deadline_of(&self, ticket: &Ticket) -> Option<Time> {
        let is_current = ticket.session_number == self.session_number;
        self.open_requests.get(&ticket.request).copied().filter(|_| is_current)
    }

    /// An error if the call has ended. A result that is too large fails the call, and is an error
    /// here too.
    pub fn respond(
        &mut self,
        now: Time,
        ticket: Ticket,
        outcome: Result<RawBody, String>,
        connection: &mut Connection,
    ) -> Result<()> {
        let (request, operation) = (ticket.request, ticket.operation.to_string());
        let Some(deadline) = self.deadline_of(&ticket) else {
            let message = format!("the call of {operation} ended before the reply");
            return Err(Error::refused(RefusalCode::TargetGone, message));
        };
        self.open_requests.remove(&request);
        let fits = outcome.as_ref().map_or(Ok(()), |result| connection.check_body(result));
        let message = match fits.clone().map_err(|error| error.to_string()).and(outcome) {
            Ok(result) => {
                Control::OperationResponse(OperationResponse { request, operation, result })
            }
            Err(why) => {
                let why: String = why.chars().take(4096).collect();
                ticket.error(Refusal::new(RefusalCode::Failed, why))
            }
        };
        // The deadline errs towards the past, so a late reply may still be in time.
        connection.send_call(now, message);
        if now >= deadline {
            let message = format!("the time for a reply to {} is up", ticket.operation);
            return Err(Error::refused(RefusalCode::Timeout, message));
        }
        fits
    }

    /// Answers a request whose parameters cannot be read, so that it never reaches the handler.
    pub fn reject(&mut self, now: Time, ticket: Ticket, why: &str, connection: &mut Connection) {
        if self.deadline_of(&ticket).is_some() {
            self.open_requests.remove(&ticket.request);
            connection.send_call(now, ticket.decline(RefusalCode::Invalid, why));
        }
    }

    pub fn remove(&mut self, now: Time, handle: Handle, connection: &mut Connection) {
        let Some(service) = self.all.remove(&handle) else { return };
        connection.changes.remove(&handle);
        connection.withdraw(now, handle);
        for Request { ticket, .. } in service.requests {
            self.open_requests.remove(&ticket.request);
            connection.send_call(now, ticket.not_served());
        }
    }

    pub fn handle_response(&mut self, response: ServeResponse, connection: &mut Connection) {
        let is_final =
            response.refusal.as_ref().is_none_or(|it| it.code != RefusalCode::ShuttingDown);
        if let Some(service) = self.all.get_mut(&response.request).filter(|_| is_final) {
            service.outcome = Some(response.refusal.map_or(Ok(()), Err));
            connection.changes.insert(response.request);
        }
    }

    pub fn handle_request(
        &mut self,
        now: Time,
        call: OperationRequest,
        connection: &mut Connection,
    ) {
        let Some(session) = &connection.session else { return };
        if self.ended_early.remove(&call.request) {
            return;
        }
        let age = session.clock().latest_hub(now).since(Time::from_micros(call.origin_us));
        let deadline = Ttl::new(Some(Duration::from_millis(call.timeout_ms))).expiry(now - age);
        let (operation, request) = (call.operation.into(), call.request);
        let ticket = Ticket { operation, request, session_number: self.session_number };
        // A request can overtake the hub's grant of the service, and then stands for it.
        let named = self.all.iter_mut().filter(|(_, it)| it.operation == ticket.operation);
        let standing = named.filter(|(_, service)| !matches!(service.outcome, Some(Err(_))));
        let Some((&handle, service)) = standing.max_by_key(|it| it.1.outcome.is_some()) else {
            return connection.send_call(now, ticket.not_served());
        };
        if !service.has_room_for(&call.params) {
            service.requests.retain(|request| is_awaited(now, request, &mut self.open_requests));
        }
        if !service.has_room_for(&call.params) {
            let message = ticket.decline(RefusalCode::LimitReached, "its server is too far behind");
            return connection.send_call(now, message);
        }
        self.open_requests.insert(request, deadline);
        let (params, caller) = (call.params, call.caller.unwrap_or_default());
        service.requests.push_back(Request { params, caller, deadline, ticket });
        connection.changes.insert(handle);
    }

    pub fn handle_call_ended(&mut self, request: u64) {
        if self.open_requests.remove(&request).is_none() {
            self.ended_early.insert(request);
        }
        // Most have only crossed their answers. The hub's numbers rise, so the oldest go.
        if self.ended_early.len() > MAX_ENDED_EARLY {
            self.ended_early.pop_first();
        }
    }

    pub fn restore(&self, now: Time, connection: &mut Connection) {
        self.all.iter().for_each(|(&handle, service)| service.announce(now, handle, connection));
    }

    pub fn handle_disconnect(&mut self) {
        self.all.values_mut().for_each(|service| service.requests.clear());
        self.open_requests.clear();
        self.ended_early.clear();
        self.session_number += 1;
    }
}

impl Service {
    fn has_room_for(&self, params: &RawBody) -> bool {
        let waiting = || self.requests.iter().map(|request| request.params.size()).sum::<usize>();
        self.requests.len() < MAX_WAITING_REQUESTS
            && (!params.is_large() || waiting() + params.size() <= MAX_WAITING_BYTES)
    }

    fn announce(&self, now: Time, handle: Handle, connection: &mut Connection) {
        let claim = match self.outcome {
            None => Claim::Normal,
            Some(Ok(())) => Claim::Restore,
            Some(Err(_)) => return,
        };
        let request =
            ServeRequest { request: handle, operation: self.operation.to_string(), claim };
        connection.send(now, FlowId::CONTROL, &Control::ServeRequest(request));
    }
}

impl Ticket {
    /// Any code but `Failed` says that the handler was never started.
    fn error(&self, error: Refusal) -> Control {
        let (request, operation) = (self.request, self.operation.to_string());
        let declined = error.code != RefusalCode::Failed;
        Control::OperationError(OperationError { request, operation, error, declined })
    }

    fn decline(&self, code: RefusalCode, why: &str) -> Control {
        self.error(Refusal::new(code, format!("{} did not run: {why}", self.operation)))
    }

    fn not_served(&self) -> Control {
        self.decline(RefusalCode::NoSuchOperation, "it is no longer served")
    }
}

/// Forgets a request that is not.
fn is_awaited(now: Time, request: &Request, open: &mut BTreeMap<u64, Time>) -> bool {
    if now >= request.deadline {
        open.remove(&request.ticket.request);
    }
    open.contains_key(&request.ticket.request)
}
