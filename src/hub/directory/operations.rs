//! Operations: routes each request to the one client that serves its name, and sees that each
//! call has exactly one outcome. Nothing is ever retried, so a handler runs at most once.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use super::machines::{self, Request};
use super::{Client, Directory, Output, Timer, check_limit, invalid};
use crate::flow::name::Pattern;
use crate::hub::policy::{Action, is_hub_name};
use crate::hub::{ConnectionKey, Viewer};
use crate::time::Time;
use crate::wire::control::{
    CallEnded, Claim, Control, MAX_TIMEOUT, OperationError, OperationRequest, OperationResponse,
    Refusal, RefusalCode, RequestId, ServeRequest, ServeResponse,
};
use crate::wire::frame::FlowId;

/// A call of one of the hub's own Operations, which the caller's role allows.
pub struct HubCall {
    pub id: u64,
    pub operation: Arc<str>,
    pub params: Value,
    pub caller: Arc<str>,
    pub viewer: Viewer,
    /// When the caller is told that it timed out.
    pub deadline: Time,
}

impl HubCall {
    /// Such a call has been checked by the hub that makes it, and is not passed on again.
    pub fn is_from_hub(&self) -> bool {
        self.caller.starts_with("hub:")
    }
}

#[derive(Default)]
pub struct Operations {
    services: HashMap<Arc<str>, (ConnectionKey, RequestId)>,
    calls: BTreeMap<u64, Call>,
    last_call: u64,
}

struct Call {
    caller: (ConnectionKey, RequestId),
    /// `None` for the hub itself.
    target: Option<ConnectionKey>,
    operation: Arc<str>,
    deadline: Time,
}

impl Operations {
    pub fn server(&self, operation: &str) -> Option<ConnectionKey> {
        Some(self.services.get(operation)?.0)
    }

    pub fn service_count(&self) -> usize {
        self.services.len()
    }

    pub fn call_count(&self) -> usize {
        self.calls.len()
    }
}

impl Directory {
    pub(super) fn handle_serve_request(
        &mut self,
        now: Time,
        key: ConnectionKey,
        request: ServeRequest,
    ) {
        match self.check_service(key, &request) {
            Err(refusal) => self.respond_to_server(key, request.request, Some(refusal)),
            Ok(name) if self.needs_review(key) => {
                self.put_on_standby(now, key, name, Request::Serve(request))
            }
            Ok(_) => self.handle_serve(now, key, &request),
        }
    }

    /// Also tries a request again, after whatever it had to wait for.
    pub(super) fn handle_serve(&mut self, now: Time, key: ConnectionKey, request: &ServeRequest) {
        if self.poll_servers(now, key, request) {
            return;
        }
        let outcome = match self.check_service(key, request) {
            Ok(name) if self.is_served_by_other_machine(&name, key) => {
                return self.put_on_standby(now, key, name, Request::Serve(request.clone()));
            }
            checked => checked.and_then(|name| self.try_serve(now, key, name, request)),
        };
        self.respond_to_server(key, request.request, outcome.err());
    }

    pub(super) fn respond_to_server(
        &mut self,
        key: ConnectionKey,
        request: RequestId,
        refusal: Option<Refusal>,
    ) {
        self.send(
            key,
            FlowId::CONTROL,
            &Control::ServeResponse(ServeResponse { request, refusal }),
        );
    }

    /// The name, if the client may have one more service and this one.
    fn check_service(
        &self,
        key: ConnectionKey,
        request: &ServeRequest,
    ) -> Result<Arc<str>, Refusal> {
        let name = self.resolve_operation(key, &request.operation, Action::Serve)?;
        self.check_request_number(key, request.request)?;
        check_limit(
            self.clients[&key].services.len() + self.waiting_services(key).count(),
            self.settings.limits.services_per_connection,
            "services a connection",
        )?;
        Ok(name)
    }

    fn is_served_by_other_machine(&self, name: &str, key: ConnectionKey) -> bool {
        let client = &self.clients[&key];
        self.operations.server(name).map(|holder| &self.clients[&holder]).is_some_and(|holder| {
            holder.name == client.name && machines::differ(holder.machine_id(), client.machine_id())
        })
    }

    /// Names are held as flows are: the same identity takes over, but not by reconnecting.
    fn try_serve(
        &mut self,
        now: Time,
        key: ConnectionKey,
        name: Arc<str>,
        request: &ServeRequest,
    ) -> Result<(), Refusal> {
        let client = &self.clients[&key];
        let holder = self.operations.server(&name).map(|holder| &self.clients[&holder]);
        let stays = |holder: &&Client| {
            holder.name != client.name || request.claim == Claim::Restore || client.predates(holder)
        };
        let holder = holder.map(Box::as_ref).filter(stays).map(|holder| &holder.name);
        if let Some(holder) =
            holder.or_else(|| self.fleet.rival_server(&name, client, request.claim))
        {
            return Err(served_by(&name, holder));
        }
        self.displace_server(&name, &client.name.clone());
        self.operations.services.insert(name.clone(), (key, request.request));
        self.tell_serving(now, &name);
        self.review_machines_of(now, key);
        self.clients
            .entry(key)
            .and_modify(|client| drop(client.services.insert(request.request, name)));
        Ok(())
    }

    pub(super) fn displace_server(&mut self, name: &str, by: &str) {
        if let Some(&(holder, request)) = self.operations.services.get(name) {
            let displaced = ServeResponse { request, refusal: Some(served_by(name, by)) };
            self.withdraw_service(holder, request);
            self.send(holder, FlowId::CONTROL, &Control::ServeResponse(displaced));
        }
    }

    pub(super) fn withdraw_service(&mut self, key: ConnectionKey, request: RequestId) {
        if let Some(name) =
            self.clients.get_mut(&key).and_then(|client| client.services.remove(&request))
        {
            self.operations.services.remove(&name);
            self.tell_not_serving(&name);
        }
    }

    pub(super) fn handle_call(&mut self, now: Time, key: ConnectionKey, request: OperationRequest) {
        let (id, operation): (_, String) =
            (request.request, request.operation.chars().take(255).collect());
        if let Err(error) = self.try_call(now, key, request) {
            self.refuse_call(key, (id, &operation), error);
        }
    }

    pub(super) fn refuse_call(
        &mut self,
        key: ConnectionKey,
        (request, operation): (RequestId, &str),
        error: Refusal,
    ) {
        let failure =
            OperationError { request, operation: operation.into(), error, declined: false };
        self.send(key, FlowId::CONTROL, &Control::OperationError(failure));
    }

    /// The caller no longer waits.
    pub(super) fn withdraw_call(&mut self, key: ConnectionKey, request: RequestId) {
        if let Some(&id) = self.clients.get(&key).and_then(|it| it.requests.calls.get(&request)) {
            self.cancel(id);
        }
    }

    /// Ends a call without a word to its caller, and tells its server.
    fn cancel(&mut self, id: u64) {
        if let Some(target) = self.remove_call(id).and_then(|call| call.target) {
            self.send(target, FlowId::CONTROL, &Control::CallEnded(CallEnded { request: id }));
        }
    }

    fn try_call(
        &mut self,
        now: Time,
        key: ConnectionKey,
        request: OperationRequest,
    ) -> Result<(), Refusal> {
        let operation = self.resolve_operation(key, &request.operation, Action::Call)?;
        self.check_request_number(key, request.request)?;
        let client = &self.clients[&key];
        if !client.is_link {
            check_limit(
                client.requests.calls.len(),
                self.settings.limits.calls_per_connection,
                "open calls a connection",
            )?;
        }
        let timeout = Duration::from_millis(request.timeout_ms);
        if timeout > MAX_TIMEOUT {
            return Err(invalid("a timeout may be at most 24 hours"));
        }
        let origin = Time::from_micros(request.origin_us);
        if crate::flow::Ttl::new(Some(timeout)).is_in_future(origin, now) {
            return Err(invalid("origin_us lies in the future, so the call's age is unknown"));
        }
        let origin = origin.min(now);
        if origin + timeout <= now {
            return Err(timed_out(&operation));
        }
        let caller =
            request.caller.clone().filter(|_| client.is_link).unwrap_or(client.name.clone());
        let server = self.operations.server(&operation);
        let target = match server.or_else(|| self.fleet.server(key, &operation)) {
            Some(target) => Some(target),
            None if is_hub_name(&operation) => None,
            None if self.poll_services(now, key, &request) => return Ok(()),
            None => {
                return Err(Refusal::new(
                    RefusalCode::NoSuchOperation,
                    format!("no one serves {operation}"),
                ));
            }
        };

        self.operations.last_call += 1;
        let (id, deadline) = (self.operations.last_call, origin + timeout);
        let call =
            Call { caller: (key, request.request), target, operation: operation.clone(), deadline };
        self.operations.calls.insert(id, call);
        self.timers.insert((deadline, Timer::Call(id)));
        self.clients.entry(key).and_modify(|it| _ = it.requests.calls.insert(request.request, id));
        for party in [Some(key), target].into_iter().flatten() {
            self.clients.entry(party).and_modify(|client| _ = client.calls.insert(id));
        }
        match target {
            None => self.outputs.push(Output::Call(HubCall {
                id,
                operation,
                params: request.params,
                caller,
                viewer: match &self.clients[&key] {
                    client if client.is_link => Viewer::default(),
                    client => Viewer::new(&self.policy, client.subject()),
                },
                deadline,
            })),
            Some(target) => {
                let (operation, origin_us) = (operation.to_string(), origin.micros());
                let request = OperationRequest {
                    request: id,
                    operation,
                    origin_us,
                    caller: Some(caller),
                    ..request
                };
                match self.fleet.is_link(target) {
                    true => self.pass_call(target, request),
                    false => {
                        self.send(target, FlowId::CONTROL, &Control::OperationRequest(request))
                    }
                }
            }
        }
        Ok(())
    }

    /// Every other code tells the caller something that only the hub can know, such as that the
    /// handler did not run.
    pub(super) fn handle_server_error(&mut self, key: ConnectionKey, failure: OperationError) {
        let code = match failure.error.code {
            code @ (RefusalCode::NoSuchOperation | RefusalCode::LimitReached)
                if failure.declined =>
            {
                code
            }
            _ => RefusalCode::Failed,
        };
        self.handle_outcome(key, failure.request, Err(Refusal { code, ..failure.error }));
    }

    /// Only the client that was asked may answer.
    pub(super) fn handle_outcome(
        &mut self,
        key: ConnectionKey,
        id: u64,
        outcome: Result<Value, Refusal>,
    ) {
        if self.operations.calls.get(&id).is_some_and(|call| call.target == Some(key)) {
            self.answer(id, outcome);
        }
    }

    /// Ends a call. Whatever comes for it later is ignored.
    pub fn answer(&mut self, id: u64, outcome: Result<Value, Refusal>) {
        let Some(Call { caller: (caller, request), operation, .. }) = self.remove_call(id) else {
            return;
        };
        match outcome {
            Ok(result) => {
                let response =
                    OperationResponse { request, operation: operation.to_string(), result };
                self.send(caller, FlowId::CONTROL, &Control::OperationResponse(response));
            }
            Err(error) => self.refuse_call(caller, (request, &operation), error),
        }
    }

    fn remove_call(&mut self, id: u64) -> Option<Call> {
        let call = self.operations.calls.remove(&id)?;
        let (caller, request) = call.caller;
        self.timers.remove(&(call.deadline, Timer::Call(id)));
        self.clients.entry(caller).and_modify(|client| _ = client.requests.calls.remove(&request));
        for party in [Some(caller), call.target].into_iter().flatten() {
            self.clients.entry(party).and_modify(|client| _ = client.calls.remove(&id));
        }
        Some(call)
    }

    /// The server needs no word of it, since its own deadline is never later.
    pub(super) fn time_out(&mut self, id: u64) {
        if let Some(call) = self.operations.calls.get(&id) {
            self.answer(id, Err(timed_out(&call.operation)));
        }
    }

    pub(super) fn abandon_operations(&mut self, key: ConnectionKey) {
        let Some(client) = self.clients.get_mut(&key) else { return };
        let calls = std::mem::take(&mut client.calls);
        for name in std::mem::take(&mut client.services).values() {
            self.operations.services.remove(name);
            self.tell_not_serving(name);
        }
        for id in calls {
            if self.operations.calls.get(&id).is_some_and(|call| call.caller.0 == key) {
                self.cancel(id);
                continue;
            }
            let message = "the Operation's server went away before it replied; it may have run";
            self.answer(id, Err(Refusal::new(RefusalCode::TargetGone, message)));
        }
    }

    fn resolve_operation(
        &self,
        key: ConnectionKey,
        text: &str,
        action: Action,
    ) -> Result<Arc<str>, Refusal> {
        let client = &self.clients[&key];
        let name =
            Pattern::resolve(text, &client.name).and_then(Pattern::into_name).map_err(invalid)?;
        if !client.is_link {
            self.policy.authorize((&client.name, client.role), action, &name)?;
        }
        self.refuse_if_draining()?;
        Ok(name)
    }
}

fn served_by(operation: &str, identity: &str) -> Refusal {
    Refusal::new(RefusalCode::NameHeld, format!("{operation} is being served by {identity}"))
}

fn timed_out(operation: &str) -> Refusal {
    Refusal::new(RefusalCode::Timeout, format!("{operation} did not reply in time"))
}
