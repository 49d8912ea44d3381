//! Calling and serving Operations.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use super::{Core, Handle};
use crate::client::Error;
use crate::flow::Ttl;
use crate::flow::name::Pattern;
use crate::time::Time;
use crate::wire::control::{
    CallEnded, Claim, Control, MAX_REQUEST_BYTES, MAX_TIMEOUT, OperationError, OperationRequest,
    OperationResponse, Refusal, RefusalCode, ServeRequest, ServeResponse, Withdraw,
};
use crate::wire::frame::FlowId;

/// How many requests may wait for one service's application.
const MAX_WAITING_REQUESTS: usize = 4096;
/// Room in a control message for all but the parameters or the result.
const ENVELOPE_BYTES: usize = 1024;
/// The hub reads no JSON that is nested 128 deep, and could then answer only by a timeout.
const MAX_NESTING: usize = 100;

#[derive(Default)]
pub struct Operations {
    calls: BTreeMap<Handle, Call>,
    deadlines: BTreeSet<(Time, Handle)>,
    services: BTreeMap<Handle, Service>,
    /// The deadline of each request that is still worth an answer, by the hub's number.
    open_requests: BTreeMap<u64, Time>,
}

struct Call {
    operation: Arc<str>,
    started: Time,
    timeout: Duration,
    stage: Stage,
}

enum Stage {
    /// For a connection, with its parameters.
    Waiting(Value),
    Sent,
    Ended(Result<Value, Refusal>),
}

struct Service {
    operation: Arc<str>,
    /// `None` until the hub has answered.
    outcome: Option<Result<(), Refusal>>,
    requests: VecDeque<Request>,
}

/// A call for the application to carry out.
#[derive(Debug)]
#[non_exhaustive]
pub struct Request {
    pub params: Value,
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
    connection_number: u64,
}

impl Operations {
    pub fn deadline(&self) -> Time {
        self.deadlines.first().map_or(Time::NEVER, |first| first.0)
    }
}

/// Forgets a request that is not.
fn is_awaited(now: Time, request: &Request, open: &mut BTreeMap<u64, Time>) -> bool {
    if now >= request.deadline {
        open.remove(&request.ticket.request);
    }
    open.contains_key(&request.ticket.request)
}

fn is_nested_past(value: &Value, levels: usize) -> bool {
    let is_past = |inner| levels == 0 || is_nested_past(inner, levels - 1);
    match value {
        Value::Array(items) => items.iter().any(is_past),
        Value::Object(fields) => fields.values().any(is_past),
        _ => false,
    }
}

fn check_size(value: &Value) -> Result<(), Error> {
    if is_nested_past(value, MAX_NESTING) {
        return Err(Error::invalid(format!("JSON may be nested at most {MAX_NESTING} deep")));
    }
    let (bytes, limit) = (value.to_string().len(), MAX_REQUEST_BYTES - ENVELOPE_BYTES);
    if bytes > limit { Err(Error::TooLarge { bytes, limit }) } else { Ok(()) }
}

impl Core {
    /// Starts a call. It is sent once, as soon as the client is connected, and never again.
    pub fn call(
        &mut self,
        now: Time,
        operation: &str,
        params: Value,
        timeout: Duration,
    ) -> Result<Handle, Error> {
        let operation = self.operation_name(operation)?;
        check_size(&params)?;
        if timeout > MAX_TIMEOUT {
            return Err(Error::invalid("a timeout may be at most 24 hours"));
        }
        let handle = self.new_handle()?;
        self.operations.calls.insert(
            handle,
            Call { operation, started: now, timeout, stage: Stage::Waiting(params) },
        );
        self.operations.deadlines.insert((now + timeout, handle));
        self.send_call(now, handle);
        Ok(handle)
    }

    /// The call's one outcome, after which its handle is no more.
    pub fn take_outcome(&mut self, handle: Handle) -> Option<Result<Value, Error>> {
        let has_ended = self
            .operations
            .calls
            .get(&handle)
            .is_none_or(|call| matches!(call.stage, Stage::Ended(_)));
        if !has_ended && self.failure.is_none() {
            return None;
        }
        Some(match self.remove_call(handle) {
            Some(Stage::Ended(outcome)) => outcome.map_err(Error::from),
            _ => self.check().and(Err(Error::Closed)),
        })
    }

    /// Loses interest in a call. If it has been sent, it may still run, and its server is told.
    pub fn abandon_call(&mut self, now: Time, handle: Handle) {
        if matches!(self.remove_call(handle), Some(Stage::Sent)) {
            self.send_control(
                now,
                FlowId::CONTROL,
                &Control::Withdraw(Withdraw { request: handle }),
            );
        }
    }

    pub fn serve(&mut self, now: Time, operation: &str) -> Result<Handle, Error> {
        let operation = self.operation_name(operation)?;
        let handle = self.new_handle()?;
        let service = Service { operation, outcome: None, requests: VecDeque::new() };
        self.operations.services.insert(handle, service);
        self.announce_service(now, handle);
        Ok(handle)
    }

    /// Whether the hub has accepted the service.
    pub fn is_serving(&self, handle: Handle) -> Result<bool, Error> {
        self.check()?;
        let service = self.operations.services.get(&handle).ok_or(Error::Closed)?;
        Ok(service.outcome.clone().transpose()?.is_some())
    }

    /// The next request whose caller still waits. The hub answers the expired ones.
    pub fn take_request(&mut self, now: Time, handle: Handle) -> Result<Option<Request>, Error> {
        let Operations { services, open_requests, .. } = &mut self.operations;
        let service = services.get_mut(&handle).ok_or(Error::Closed)?;
        match std::iter::from_fn(|| service.requests.pop_front())
            .find(|request| is_awaited(now, request, open_requests))
        {
            Some(request) => Ok(Some(request)),
            None => self.is_serving(handle).map(|_| None),
        }
    }

    /// How much longer the caller waits: nothing once the call is known to have ended.
    pub fn time_left(&self, now: Time, ticket: &Ticket) -> Duration {
        let deadline = self.operations.open_requests.get(&ticket.request);
        let deadline = deadline.filter(|_| ticket.connection_number == self.connection_number);
        deadline.map_or(Duration::ZERO, |deadline| deadline.since(now))
    }

    /// An error if the call has ended. A result that is too large fails the call, and is an error
    /// here too.
    pub fn respond(
        &mut self,
        now: Time,
        ticket: Ticket,
        outcome: Result<Value, String>,
    ) -> Result<(), Error> {
        let fits = outcome.as_ref().map_or(Ok(()), check_size);
        let (request, operation) = (ticket.request, ticket.operation.to_string());
        let message = match fits.clone().map_err(|error| error.to_string()).and(outcome) {
            Ok(result) => {
                Control::OperationResponse(OperationResponse { request, operation, result })
            }
            Err(why) => {
                let error =
                    Refusal::new(RefusalCode::Failed, why.chars().take(4096).collect::<String>());
                Control::OperationError(OperationError {
                    request,
                    operation,
                    error,
                    declined: false,
                })
            }
        };
        let is_current = ticket.connection_number == self.connection_number;
        let Some(deadline) =
            is_current.then(|| self.operations.open_requests.remove(&request)).flatten()
        else {
            let message = format!("the call of {} ended before the reply", ticket.operation);
            return Err(Refusal::new(RefusalCode::TargetGone, message).into());
        };
        // The deadline errs towards the past, so a late reply may still be in time.
        self.send_control(now, FlowId::CONTROL, &message);
        if now >= deadline {
            let message = format!("the time for a reply to {} is up", ticket.operation);
            return Err(Refusal::new(RefusalCode::Timeout, message).into());
        }
        fits
    }

    pub fn stop_serving(&mut self, now: Time, handle: Handle) {
        let Some(service) = self.operations.services.remove(&handle) else { return };
        self.changes.remove(&handle);
        self.send_control(now, FlowId::CONTROL, &Control::Withdraw(Withdraw { request: handle }));
        for request in service.requests {
            self.turn_down(
                now,
                request.ticket,
                RefusalCode::NoSuchOperation,
                "it is no longer served",
            );
        }
    }

    pub(super) fn handle_serve_response(&mut self, response: ServeResponse) {
        let is_final = response
            .refusal
            .as_ref()
            .is_none_or(|refusal| refusal.code != RefusalCode::ShuttingDown);
        if let Some(service) =
            self.operations.services.get_mut(&response.request).filter(|_| is_final)
        {
            service.outcome = Some(response.refusal.map_or(Ok(()), Err));
            self.changes.insert(response.request);
        }
    }

    pub(super) fn handle_request(&mut self, now: Time, request: OperationRequest) {
        let Some(session) = &self.session else { return };
        let origin =
            now - session.clock().latest_hub(now).since(Time::from_micros(request.origin_us));
        let deadline = Ttl::new(Some(Duration::from_millis(request.timeout_ms))).expiry(origin);
        let ticket = Ticket {
            operation: request.operation.into(),
            request: request.request,
            connection_number: self.connection_number,
        };
        let mut services = self.operations.services.iter_mut();
        let Some((&handle, service)) = services.rfind(|(_, service)| {
            service.operation == ticket.operation && service.outcome == Some(Ok(()))
        }) else {
            return self.turn_down(
                now,
                ticket,
                RefusalCode::NoSuchOperation,
                "it is no longer served",
            );
        };
        if service.requests.len() >= MAX_WAITING_REQUESTS {
            let open = &mut self.operations.open_requests;
            service.requests.retain(|request| is_awaited(now, request, open));
        }
        if service.requests.len() >= MAX_WAITING_REQUESTS {
            return self.turn_down(
                now,
                ticket,
                RefusalCode::LimitReached,
                "its server is too far behind",
            );
        }
        self.operations.open_requests.insert(ticket.request, deadline);
        service.requests.push_back(Request {
            params: request.params,
            caller: request.caller.unwrap_or_default(),
            deadline,
            ticket,
        });
        self.changes.insert(handle);
    }

    pub(super) fn handle_call_ended(&mut self, ended: &CallEnded) {
        self.operations.open_requests.remove(&ended.request);
    }

    pub(super) fn end_call(&mut self, handle: Handle, outcome: Result<Value, Refusal>) {
        if let Some(call) = self
            .operations
            .calls
            .get_mut(&handle)
            .filter(|call| !matches!(call.stage, Stage::Ended(_)))
        {
            call.stage = Stage::Ended(outcome);
            self.operations.deadlines.remove(&(call.started + call.timeout, handle));
            self.changes.insert(handle);
        }
    }

    pub(super) fn expire_calls(&mut self, now: Time) {
        while let Some(&(_, handle)) =
            self.operations.deadlines.first().filter(|first| first.0 <= now)
        {
            let Call { operation, stage, .. } = &self.operations.calls[&handle];
            let message = match stage {
                Stage::Waiting(_) => match self.dialer.obstacle().0 {
                    Error::Unreachable { .. } => {
                        format!("{operation} did not run: no hub answered in time")
                    }
                    obstacle => format!("{operation} did not run: {obstacle}"),
                },
                _ => format!("{operation} did not reply in time"),
            };
            self.end_call(handle, Err(Refusal::new(RefusalCode::Timeout, message)));
        }
    }

    pub(super) fn send_waiting_calls(&mut self, now: Time) {
        for handle in self.operations.calls.keys().copied().collect::<Vec<_>>() {
            self.send_call(now, handle);
        }
    }

    pub(super) fn restore_services(&mut self, now: Time) {
        for handle in self.operations.services.keys().copied().collect::<Vec<_>>() {
            self.announce_service(now, handle);
        }
    }

    /// The connection is gone, and with it every call in transit.
    pub(super) fn abandon_operations(&mut self) {
        self.operations.services.values_mut().for_each(|service| service.requests.clear());
        self.operations.open_requests.clear();
        let sent =
            self.operations.calls.iter().filter(|(_, call)| matches!(call.stage, Stage::Sent));
        for handle in sent.map(|(&handle, _)| handle).collect::<Vec<_>>() {
            let message =
                "the connection was lost before the reply came; the Operation may have run";
            self.end_call(handle, Err(Refusal::new(RefusalCode::TargetGone, message)));
        }
    }

    fn send_call(&mut self, now: Time, handle: Handle) {
        let Some(session) = self.session.as_mut().filter(|session| session.is_connected()) else {
            return;
        };
        let Some(call) = self.operations.calls.get_mut(&handle) else { return };
        let Stage::Waiting(params) = &mut call.stage else { return };
        let request = OperationRequest {
            request: handle,
            operation: call.operation.to_string(),
            params: params.take(),
            timeout_ms: call.timeout.as_millis() as u64,
            origin_us: session.clock().earliest_hub(call.started).micros(),
            caller: None,
        };
        call.stage = Stage::Sent;
        session.send_control(now, FlowId::CONTROL, &Control::OperationRequest(request));
    }

    fn remove_call(&mut self, handle: Handle) -> Option<Stage> {
        let call = self.operations.calls.remove(&handle)?;
        self.operations.deadlines.remove(&(call.started + call.timeout, handle));
        self.changes.remove(&handle);
        Some(call.stage)
    }

    fn announce_service(&mut self, now: Time, handle: Handle) {
        let service = self
            .operations
            .services
            .get_mut(&handle)
            .filter(|found| !matches!(found.outcome, Some(Err(_))));
        let Some(service) = service else { return };
        let claim = if service.outcome.is_some() { Claim::Restore } else { Claim::Normal };
        let request =
            ServeRequest { request: handle, operation: service.operation.to_string(), claim };
        self.send_control(now, FlowId::CONTROL, &Control::ServeRequest(request));
    }

    fn turn_down(&mut self, now: Time, ticket: Ticket, code: RefusalCode, why: &str) {
        self.operations.open_requests.remove(&ticket.request);
        let error = Refusal::new(code, format!("{} did not run: {why}", ticket.operation));
        let failure = OperationError {
            request: ticket.request,
            operation: ticket.operation.to_string(),
            error,
            declined: true,
        };
        self.send_control(now, FlowId::CONTROL, &Control::OperationError(failure));
    }

    fn operation_name(&self, text: &str) -> Result<Arc<str>, Error> {
        Pattern::resolve(text, self.name()).and_then(Pattern::into_name).map_err(Error::invalid)
    }
}
