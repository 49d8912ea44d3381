//! Open calls of Operations. Each has exactly one outcome. Nothing is ever retried, so a handler
//! runs at most once.

mod memory;
mod own;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::link_message::encode_call;
use super::outbox::{Outbox, Outcome};
use super::peers::Peer;
use super::refusals::{Checked, check_limit, invalid};
use super::tables::{ByRequest, Deadlines, RequestKey};
use crate::flow::Ttl;
use crate::flow::name::segments;
use crate::hub::history::{Kind, Record};
use crate::hub::limits::Limits;
use crate::hub::link::LinkCommand;
use crate::hub::message::{Command, ConnectionKey};
use crate::hub::operations::Operation;
use crate::hub::policy::is_hub_name;
use crate::identity::Role;
use crate::time::Time;
use crate::wire::body::RawBody;
use crate::wire::control::{
    CallEnded, Control, MAX_REQUEST_BYTES, MAX_TIMEOUT, OperationError, OperationRequest,
    OperationResponse, Refusal, RefusalCode,
};
use crate::wire::features::{Feature, Features};
use memory::{Charge, Memory};

/// How many of a connection's cancellations are kept for calls that may still be on their way.
const MAX_EARLY_CANCELLATIONS: usize = 256;
/// Errors are not counted among the memory that calls hold.
const MAX_ERROR_CHARS: usize = 4096;

pub struct Calls {
    limit_per_connection: usize,
    /// By the hub's number for each, which is what its server sees.
    open: FxHashMap<u64, Call>,
    by_caller: ByRequest<u64>,
    by_server: BTreeSet<RequestKey>,
    deadlines: Deadlines<u64>,
    last_id: u64,
    /// Those that wait for other hubs to say whether they have a server.
    parked: ByRequest<(OperationRequest, Charge)>,
    /// A cancellation is small, and can overtake a call that is large.
    cancelled_early: ByRequest<()>,
    memory: Memory,
}

struct Call {
    caller: RequestKey,
    caller_features: Features,
    /// `None` for the hub itself.
    server: Option<RequestKey>,
    operation: Arc<str>,
    deadline: Time,
    /// For its parameters, unless a receipt will come for them.
    charge: Option<Charge>,
    /// Whom it concerns and who makes it, unless the history has no use for it.
    parties: Option<(Arc<str>, Arc<str>)>,
}

impl Calls {
    pub fn new(limits: Limits) -> Calls {
        Calls {
            limit_per_connection: limits.calls_per_connection,
            open: FxHashMap::default(),
            by_caller: ByRequest::default(),
            by_server: BTreeSet::new(),
            deadlines: Deadlines::default(),
            last_id: 0,
            parked: ByRequest::default(),
            cancelled_early: ByRequest::default(),
            memory: Memory::new(limits),
        }
    }

    /// Opens a call if it can be made, and gives the request for its server, to which the
    /// parameters move. A refused request stays as it is.
    pub fn start(
        &mut self,
        now: Time,
        peer: &Peer,
        operation: Arc<str>,
        server: Option<&Peer>,
        request: &mut OperationRequest,
    ) -> Checked<OperationRequest> {
        if peer.is_client() {
            let open = self.by_caller.count(peer.key);
            check_limit(open, self.limit_per_connection, "open calls a connection")?;
        }
        let timeout = Duration::from_millis(request.timeout_ms);
        if timeout > MAX_TIMEOUT {
            return Err(invalid("a timeout may be at most 24 hours"));
        }
        let origin = Time::from_micros(request.origin_us);
        if Ttl::new(Some(timeout)).is_in_future(origin, now) {
            return Err(invalid("origin_us lies in the future, so the call's age is unknown"));
        }
        let origin = origin.min(now);
        if origin + timeout <= now {
            return Err(timed_out(&operation));
        }
        if server.is_none() && !is_hub_name(&operation) {
            let message = format!("no one serves {operation}");
            return Err(Refusal::new(RefusalCode::NoSuchOperation, message));
        }
        let charge = self.charge_params(&operation, &request.params, peer, server)?;
        self.last_id += 1;
        let (id, deadline) = (self.last_id, origin + timeout);
        let caller = RequestKey::new(peer.key, request.request);
        // Another hub names the caller when it passes on a client's call.
        let passed_on = request.caller.take().filter(|_| !peer.is_client());
        let caller_name = passed_on.unwrap_or(peer.name.clone());
        let is_listing = Operation::named(&operation).is_some_and(Operation::is_listing);
        let concerned = match server {
            Some(server) if server.role == Role::Robot => Some(server.name.clone()),
            Some(_) => segments(&operation).next().map(Arc::from),
            None => (peer.is_client() && !is_listing).then(|| caller_name.clone()),
        };
        let parties = concerned.map(|client| (client, caller_name.clone()));
        let server = server.map(|server| RequestKey::new(server.key, id));
        self.by_caller.insert(caller, id);
        self.by_server.extend(server);
        self.deadlines.insert(deadline, id);
        let (name, caller_features) = (operation.to_string(), peer.features);
        self.open.insert(
            id,
            Call { caller, caller_features, server, operation, deadline, charge, parties },
        );
        Ok(OperationRequest {
            request: id,
            operation: name,
            params: request.params.take(),
            origin_us: origin.micros(),
            caller: Some(caller_name),
            ..*request
        })
    }

    /// Passes on the request that [`start`](Calls::start) has given.
    pub fn send(request: OperationRequest, server: &Peer, out: &mut Outbox) {
        let (key, features) = (server.key, server.features);
        let command = match server.is_client() {
            true => Command::Send(key, Control::OperationRequest(request).encode_for(features)),
            false => Command::Link(key, LinkCommand::Send(encode_call(request, features))),
        };
        out.command(key.id.shard(), command);
    }

    /// Keeps a request for later, or refuses it and gives false.
    pub fn park(&mut self, key: RequestKey, request: OperationRequest, out: &mut Outbox) -> bool {
        match self.charge(key.connection, &request.operation, &request.params) {
            Ok(charge) => self.parked.insert(key, (request, charge)),
            Err(refusal) => out.refuse_caller(key, &request.operation, refusal),
        }
        self.parked.get(key).is_some()
    }

    pub fn unpark(&mut self, key: RequestKey) -> Option<OperationRequest> {
        let (request, charge) = self.parked.remove(key)?;
        self.memory.release(charge);
        Some(request)
    }

    pub fn contains(&self, request: RequestKey) -> bool {
        self.by_caller.get(request).is_some()
    }

    /// Only the peer that was asked may answer.
    pub fn reply(&mut self, from: RequestKey, outcome: Checked<RawBody>, out: &mut Outbox) {
        if !self.by_server.contains(&from) {
            return;
        }
        let call = &self.open[&from.number];
        let outcome = outcome.and_then(|result| {
            let fits = result.check_for("its caller", call.caller_features, MAX_REQUEST_BYTES);
            fits.map(|()| result).map_err(|why| result_lost(&call.operation, why))
        });
        self.end(from.number, outcome, out);
    }

    /// Every other code tells the caller something that only the hub can know, such as that the
    /// handler did not run.
    pub fn handle_error(&mut self, from: ConnectionKey, failure: OperationError, out: &mut Outbox) {
        let OperationError { request, mut error, declined, .. } = failure;
        error.message = error.message.chars().take(MAX_ERROR_CHARS).collect();
        let may_decline = matches!(
            error.code,
            RefusalCode::NoSuchOperation | RefusalCode::LimitReached | RefusalCode::Invalid
        );
        if !(declined && may_decline) {
            error.code = RefusalCode::Failed;
        }
        self.reply(RequestKey::new(from, request), Err(error), out);
    }

    /// Ends a call of one of the hub's own Operations.
    pub fn answer(&mut self, id: u64, outcome: Outcome, out: &mut Outbox) {
        self.end(id, outcome.map(RawBody::from), out);
    }

    pub fn handle_receipt(&mut self, from: ConnectionKey, bytes: u64) {
        self.memory.handle_receipt(from, bytes);
    }

    /// Ends a call whose caller no longer waits, and tells its server. False if there is none.
    pub fn cancel(&mut self, request: RequestKey, out: &mut Outbox) -> bool {
        let Some(&id) = self.by_caller.get(request) else { return self.unpark(request).is_some() };
        let Some(call) = self.remove(id) else { return true };
        call.event().into_iter().for_each(|event| out.record(event.because("cancelled")));
        if let Some(server) = call.server {
            out.send(server.connection, Control::CallEnded(CallEnded { request: id }));
        }
        true
    }

    /// For a cancellation that has found no call. Most have only crossed its answer.
    pub fn cancel_early(&mut self, request: RequestKey) {
        let early = &mut self.cancelled_early;
        early.insert(request, ());
        let lowest = early.of(request.connection).next().map_or(request, |(key, ())| key);
        if early.count(request.connection) > MAX_EARLY_CANCELLATIONS {
            early.remove(lowest);
        }
    }

    /// Whether a call that has just come is to be dropped unanswered.
    pub fn take_cancellation(&mut self, request: RequestKey) -> bool {
        self.cancelled_early.remove(request).is_some()
    }

    /// Ends the calls that a connection has made, and those that it is serving.
    pub fn abandon(&mut self, key: ConnectionKey, out: &mut Outbox) {
        for request in [self.by_caller.keys_of(key), self.parked.keys_of(key)].concat() {
            self.cancel(request, out);
        }
        while let Some(&served) = self.by_server.range(RequestKey::all_of(key)).next() {
            let message = "the Operation's server went away before it replied; it may have run";
            self.end(served.number, Err(Refusal::new(RefusalCode::TargetGone, message)), out);
        }
    }

    /// The connection has closed, and its queue is freed.
    pub fn forget(&mut self, key: ConnectionKey) {
        self.memory.forget(key);
        self.cancelled_early.keys_of(key).into_iter().for_each(|it| _ = self.take_cancellation(it));
    }

    /// The server needs no word of a timeout, since its own deadline is never later.
    pub fn handle_timeout(&mut self, now: Time, out: &mut Outbox) {
        while let Some(id) = self.deadlines.pop_due(now) {
            self.end(id, Err(timed_out(&self.open[&id].operation)), out);
        }
    }

    pub fn deadline(&self) -> Time {
        self.deadlines.next()
    }

    pub fn len(&self) -> usize {
        self.open.len()
    }

    pub fn entries(&self) -> usize {
        self.memory.entries()
    }

    fn charge(&mut self, key: ConnectionKey, operation: &str, params: &RawBody) -> Checked<Charge> {
        self.memory.charge(key, params.size()).map_err(|full| {
            Refusal::new(RefusalCode::LimitReached, format!("{operation} did not run: {full}"))
        })
    }

    /// They count against the server, in whose queue they wait, or for the hub against the caller.
    fn charge_params(
        &mut self,
        operation: &str,
        params: &RawBody,
        caller: &Peer,
        server: Option<&Peer>,
    ) -> Checked<Option<Charge>> {
        if let Some(server) = server {
            let peer = if server.is_client() { "its server" } else { "its server's hub" };
            let fits = params.check_for(peer, server.features, MAX_REQUEST_BYTES);
            fits.map_err(|why| invalid(format!("{operation} did not run: {why}")))?;
        }
        let charge = self.charge(server.unwrap_or(caller).key, operation, params)?;
        if server.is_some_and(|server| earns_receipt(params, server.features)) {
            self.memory.await_receipt(charge);
            return Ok(None);
        }
        Ok(Some(charge))
    }

    /// Whatever comes for the call later is ignored.
    fn end(&mut self, id: u64, outcome: Checked<RawBody>, out: &mut Outbox) {
        let Some(call) = self.remove(id) else { return };
        let (event, Call { caller, caller_features, operation, .. }) = (call.event(), call);
        let to = caller.connection;
        let outcome = outcome.and_then(|result| {
            if earns_receipt(&result, caller_features) {
                let charge = self.memory.charge(to, result.size());
                self.memory.await_receipt(charge.map_err(|full| result_lost(&operation, full))?);
            }
            Ok(result)
        });
        if let Some(event) = event {
            out.record(match &outcome {
                Ok(_) => event.because("ok"),
                Err(error) => event.because(error.code).saying(error),
            });
        }
        match outcome {
            Ok(result) => {
                let (request, operation) = (caller.number, operation.to_string());
                let response = OperationResponse { request, operation, result };
                let message = Control::OperationResponse(response).encode_for(caller_features);
                out.command(to.id.shard(), Command::Send(to, message));
            }
            Err(error) => out.refuse_caller(caller, &operation, error),
        }
    }

    fn remove(&mut self, id: u64) -> Option<Call> {
        let mut call = self.open.remove(&id)?;
        call.charge.take().into_iter().for_each(|charge| self.memory.release(charge));
        self.by_caller.remove(call.caller);
        call.server.inspect(|server| _ = self.by_server.remove(server));
        self.deadlines.remove(call.deadline, id);
        Some(call)
    }
}

impl Call {
    fn event(&self) -> Option<Record> {
        let (client, caller) = self.parties.clone()?;
        Some(Record {
            name: Some(self.operation.clone()),
            ..Record::new(Kind::Call, client).by(caller)
        })
    }
}

fn earns_receipt(body: &RawBody, receiver: Features) -> bool {
    body.is_large() && receiver.has(Feature::CallPayloads)
}

/// Any other code would tell the caller that the handler did not run.
fn result_lost(operation: &str, why: impl std::fmt::Display) -> Refusal {
    Refusal::new(RefusalCode::Failed, format!("{operation} ran, but its result was dropped: {why}"))
}

fn timed_out(operation: &str) -> Refusal {
    Refusal::new(RefusalCode::Timeout, format!("{operation} did not reply in time"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hub::directory::peers::Peers;

    #[test]
    fn a_call_has_one_outcome_and_only_its_server_can_give_it() {
        let (mut peers, mut calls, mut out) =
            (Peers::new(1), Calls::new(Limits::default()), Outbox::default());
        let [desk, robot] = ["desk", "amr"].map(|name| peers.add(name, Role::Operator));
        let (now, deadline) = (Time::default(), Time::default() + Duration::from_secs(1));
        let request = &mut OperationRequest {
            request: 7,
            operation: "/amr/dock".into(),
            params: RawBody::default(),
            timeout_ms: 1000,
            origin_us: now.micros(),
            caller: Some("someone-else".into()),
        };
        let sent = calls.start(now, &peers[desk], "/amr/dock".into(), Some(&peers[robot]), request);
        let OperationRequest { request: id, caller, .. } = sent.unwrap();
        assert_eq!(caller.as_deref(), Some("desk"));
        calls.reply(RequestKey::new(desk, id), Ok(RawBody::default()), &mut out);
        calls.handle_timeout(deadline, &mut out);
        calls.reply(RequestKey::new(robot, id), Ok(RawBody::default()), &mut out);
        calls.abandon(robot, &mut out);
        let [(to, Control::OperationError(failure))] = &out.take_messages()[..] else { panic!() };
        assert_eq!((*to, failure.request, failure.error.code), (desk, 7, RefusalCode::Timeout));
        assert_eq!((calls.len(), calls.deadline()), (0, Time::NEVER));
    }
}
