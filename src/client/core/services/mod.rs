//! The Operations that this client serves, and the calls of them that wait for the application.

mod served;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::connection::{Connection, Handle};
use crate::client::error::{Error, Result};
use crate::flow::Ttl;
use crate::time::Time;
use crate::wire::body::RawBody;
use crate::wire::calls::{CallerState, MAX_PROGRESS_BYTES, ServeMode};
use crate::wire::control::{
    Claim, Control, OperationRequest, Refusal, RefusalCode, ServeRequest, ServeResponse,
};
use crate::wire::features::Feature;
use crate::wire::frame::FlowId;
use served::{Entry, Served, answer, not_kept};

/// How many requests may wait for one service's application.
const MAX_WAITING_REQUESTS: usize = 4096;
/// And how many bytes of parameters, before large ones are declined.
const MAX_WAITING_BYTES: usize = 256 << 20;
const MAX_ENDED_EARLY: usize = 1024;

#[derive(Default)]
pub struct Services {
    all: BTreeMap<Handle, Service>,
    pub served: Served,
    /// Word of a call's end is small, and can overtake a request that is large.
    ended_early: BTreeSet<u64>,
}

struct Service {
    operation: Arc<str>,
    mode: ServeMode,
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
    pub ticket: Ticket,
}

/// The right to answer one request.
#[derive(Clone, Debug)]
pub struct Ticket {
    pub operation: Arc<str>,
    /// It changes when the caller's state does.
    pub handle: Handle,
    /// When the caller stops waiting, at the earliest.
    pub deadline: Time,
}

impl Services {
    pub fn add(
        &mut self,
        now: Time,
        operation: Arc<str>,
        mode: ServeMode,
        connection: &mut Connection,
    ) -> Result<Handle> {
        let handle = connection.new_handle()?;
        let mut service = Service { operation, mode, outcome: None, requests: VecDeque::new() };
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
            .find(|request| self.served.is_awaited(now, request.ticket.handle))
            .inspect(|request| self.served.start(request.ticket.handle))
    }

    pub fn caller_state(&self, now: Time, ticket: &Ticket) -> CallerState {
        match self.served.caller(ticket.handle) {
            Some(state) if state.has_ended() || now < ticket.deadline => state,
            _ if now >= ticket.deadline => CallerState::TimedOut,
            _ => CallerState::Gone,
        }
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
        let is_awaited = self.check_awaited(now, &ticket);
        let fits = outcome.as_ref().map_or(Ok(()), |result| connection.check_body(result));
        let outcome = fits.clone().map_err(|error| error.to_string()).and(outcome).map_err(|why| {
            Refusal::new(RefusalCode::Failed, why.chars().take(4096).collect::<String>())
        });
        // The deadline errs towards the past, so a late reply may still be in time.
        self.served.respond(now, ticket.handle, outcome, connection);
        is_awaited.and(fits)
    }

    /// An error if the call has ended. A caller that cannot take progress is sent none.
    pub fn report_progress(
        &mut self,
        now: Time,
        ticket: &Ticket,
        progress: RawBody,
        connection: &mut Connection,
    ) -> Result<()> {
        if progress.size() > MAX_PROGRESS_BYTES {
            return Err(Error::TooLarge { bytes: progress.size(), limit: MAX_PROGRESS_BYTES });
        }
        self.check_awaited(now, ticket)?;
        self.served.report(now, ticket.handle, progress, connection);
        Ok(())
    }

    /// Answers a request whose parameters cannot be read, so that it never reaches the handler.
    pub fn reject(&mut self, now: Time, ticket: Ticket, why: &str, connection: &mut Connection) {
        let why = did_not_run(RefusalCode::Invalid, &ticket.operation, why);
        self.served.decline(now, ticket.handle, why, connection);
    }

    pub fn remove(&mut self, now: Time, handle: Handle, connection: &mut Connection) {
        let Some(service) = self.all.remove(&handle) else { return };
        connection.changes.remove(&handle);
        connection.withdraw(now, handle);
        for Request { ticket, .. } in service.requests {
            self.served.decline(now, ticket.handle, not_served(&ticket.operation), connection);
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
        let made = now - session.clock().latest_hub(now).since(Time::from_micros(call.origin_us));
        let OperationRequest { request, repeated, call: name, .. } = call;
        if self.ended_early.remove(&request)
            || name
                .is_some_and(|it| self.served.handle_copy(now, it, (request, repeated), connection))
        {
            return;
        }
        // A request can overtake the hub's grant of the service, and then stands for it.
        let named = self.all.iter_mut().filter(|(_, it)| *it.operation == call.operation);
        let standing = named.filter(|(_, service)| !matches!(service.outcome, Some(Err(_))));
        let refusal = match standing.max_by_key(|it| it.1.outcome.is_some()) {
            _ if repeated && self.served.may_have_forgotten(made) => not_kept(&call.operation),
            None => not_served(&call.operation),
            Some((&service_handle, service)) => {
                if !service.has_room_for(&call.params) {
                    service.requests.retain(|it| self.served.is_awaited(now, it.ticket.handle));
                }
                if service.has_room_for(&call.params)
                    && let Ok(handle) = connection.new_handle()
                {
                    let deadline =
                        Ttl::new(Some(Duration::from_millis(call.timeout_ms))).expiry(made);
                    let operation = service.operation.clone();
                    let entry = Entry::new(now, name, operation.clone(), deadline);
                    self.served.insert(handle, request, repeated, entry);
                    let (params, caller) = (call.params, call.caller.unwrap_or_default());
                    let ticket = Ticket { operation, handle, deadline };
                    service.requests.push_back(Request { params, caller, ticket });
                    connection.changes.insert(service_handle);
                    return;
                }
                let why = "its server is too far behind";
                did_not_run(RefusalCode::LimitReached, &call.operation, why)
            }
        };
        connection.send_call(now, answer(request, &call.operation, Err(refusal)));
    }

    pub fn handle_call_ended(&mut self, now: Time, request: u64, connection: &mut Connection) {
        if !self.served.handle_ended(now, request, connection) {
            self.ended_early.insert(request);
        }
        // Most have only crossed their answers. The hub's numbers rise, so the oldest go.
        if self.ended_early.len() > MAX_ENDED_EARLY {
            self.ended_early.pop_first();
        }
    }

    pub fn restore(&mut self, now: Time, connection: &mut Connection) {
        self.all
            .iter_mut()
            .for_each(|(&handle, service)| service.announce(now, handle, connection));
    }

    /// `is_final` says that open calls end with the connection.
    pub fn handle_disconnect(&mut self, now: Time, is_final: bool, connection: &mut Connection) {
        self.all.values_mut().for_each(|service| service.requests.clear());
        self.ended_early.clear();
        self.served.handle_disconnect(now, is_final, connection);
    }

    fn check_awaited(&self, now: Time, ticket: &Ticket) -> Result<()> {
        let operation = &ticket.operation;
        match self.caller_state(now, ticket) {
            CallerState::Waiting | CallerState::Away => Ok(()),
            CallerState::TimedOut => {
                let message = format!("the time for a reply to {operation} is up");
                Err(Error::refused(RefusalCode::Timeout, message))
            }
            CallerState::Cancelled | CallerState::Gone => {
                let message = format!("the call of {operation} ended before the reply");
                Err(Error::refused(RefusalCode::TargetGone, message))
            }
        }
    }
}

impl Service {
    fn has_room_for(&self, params: &RawBody) -> bool {
        let waiting = || self.requests.iter().map(|request| request.params.size()).sum::<usize>();
        self.requests.len() < MAX_WAITING_REQUESTS
            && (!params.is_large() || waiting() + params.size() <= MAX_WAITING_BYTES)
    }

    fn announce(&mut self, now: Time, handle: Handle, connection: &mut Connection) {
        // Such a hub would ignore the mode, and give this client the name alone.
        if !self.mode.is_sole() && connection.lacks(Feature::LongCalls) {
            let message = "this hub has no shared or standby servers; upgrade it";
            self.outcome = Some(Err(Refusal::new(RefusalCode::Incompatible, message)));
            connection.changes.insert(handle);
        }
        let claim = match self.outcome {
            None => Claim::Normal,
            Some(Ok(())) => Claim::Restore,
            Some(Err(_)) => return,
        };
        let (operation, mode) = (self.operation.to_string(), self.mode);
        let request = ServeRequest { request: handle, operation, claim, mode };
        connection.send(now, FlowId::CONTROL, &Control::ServeRequest(request));
    }
}

fn did_not_run(code: RefusalCode, operation: &str, why: &str) -> Refusal {
    Refusal::new(code, format!("{operation} did not run: {why}"))
}

fn not_served(operation: &str) -> Refusal {
    did_not_run(RefusalCode::NoSuchOperation, operation, "it is no longer served")
}
