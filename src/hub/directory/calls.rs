//! Open calls of Operations. Each has exactly one outcome. Nothing is ever retried, so a handler
//! runs at most once.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::outbox::{Outbox, Outcome};
use super::peers::Peer;
use super::refusals::{Checked, check_limit, invalid};
use super::tables::{ByRequest, Deadlines, RequestKey};
use crate::flow::Ttl;
use crate::hub::message::ConnectionKey;
use crate::hub::policy::is_hub_name;
use crate::time::Time;
use crate::wire::control::{
    CallEnded, Control, MAX_TIMEOUT, OperationError, OperationRequest, OperationResponse, Refusal,
    RefusalCode,
};

#[derive(Default)]
pub struct Calls {
    limit_per_connection: usize,
    /// By the hub's number for each, which is what its server sees.
    open: FxHashMap<u64, Call>,
    by_caller: ByRequest<u64>,
    by_server: BTreeSet<RequestKey>,
    deadlines: Deadlines<u64>,
    last_id: u64,
}

struct Call {
    caller: RequestKey,
    /// `None` for the hub itself.
    server: Option<RequestKey>,
    operation: Arc<str>,
    deadline: Time,
}

impl Calls {
    pub fn new(limit_per_connection: usize) -> Calls {
        Calls { limit_per_connection, ..Calls::default() }
    }

    /// Opens a call if it can be made, and gives the request for its server, to which the
    /// parameters move. A refused request stays as it is.
    pub fn start(
        &mut self,
        now: Time,
        peer: &Peer,
        operation: Arc<str>,
        server: Option<ConnectionKey>,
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
        self.last_id += 1;
        let (id, deadline) = (self.last_id, origin + timeout);
        let caller = RequestKey::new(peer.key, request.request);
        let server = server.map(|server| RequestKey::new(server, id));
        self.by_caller.insert(caller, id);
        self.by_server.extend(server);
        self.deadlines.insert(deadline, id);
        self.open.insert(id, Call { caller, server, operation: operation.clone(), deadline });
        // Another hub names the caller when it passes on a client's call.
        let passed_on = request.caller.take().filter(|_| !peer.is_client());
        Ok(OperationRequest {
            request: id,
            operation: operation.to_string(),
            params: request.params.take(),
            origin_us: origin.micros(),
            caller: Some(passed_on.unwrap_or(peer.name.clone())),
            ..*request
        })
    }

    pub fn contains(&self, request: RequestKey) -> bool {
        self.by_caller.get(request).is_some()
    }

    /// Only the peer that was asked may answer.
    pub fn reply(&mut self, from: RequestKey, outcome: Outcome, out: &mut Outbox) {
        if self.by_server.contains(&from) {
            self.answer(from.number, outcome, out);
        }
    }

    /// Every other code tells the caller something that only the hub can know, such as that the
    /// handler did not run.
    pub fn handle_error(&mut self, from: ConnectionKey, failure: OperationError, out: &mut Outbox) {
        let OperationError { request, mut error, declined, .. } = failure;
        let may_decline =
            matches!(error.code, RefusalCode::NoSuchOperation | RefusalCode::LimitReached);
        if !(declined && may_decline) {
            error.code = RefusalCode::Failed;
        }
        self.reply(RequestKey::new(from, request), Err(error), out);
    }

    /// Ends a call. Whatever comes for it later is ignored.
    pub fn answer(&mut self, id: u64, outcome: Outcome, out: &mut Outbox) {
        let Some(Call { caller, operation, .. }) = self.remove(id) else { return };
        match outcome {
            Ok(result) => {
                let (request, operation) = (caller.number, operation.to_string());
                let response = OperationResponse { request, operation, result };
                out.send(caller.connection, Control::OperationResponse(response));
            }
            Err(error) => out.refuse_caller(caller, &operation, error),
        }
    }

    /// Ends a call whose caller no longer waits, and tells its server.
    pub fn cancel(&mut self, request: RequestKey, out: &mut Outbox) {
        let Some(&id) = self.by_caller.get(request) else { return };
        if let Some(server) = self.remove(id).and_then(|call| call.server) {
            out.send(server.connection, Control::CallEnded(CallEnded { request: id }));
        }
    }

    /// Ends the calls that a connection has made, and those that it is serving.
    pub fn abandon(&mut self, key: ConnectionKey, out: &mut Outbox) {
        for request in self.by_caller.keys_of(key) {
            self.cancel(request, out);
        }
        while let Some(&served) = self.by_server.range(RequestKey::all_of(key)).next() {
            let message = "the Operation's server went away before it replied; it may have run";
            self.answer(served.number, Err(Refusal::new(RefusalCode::TargetGone, message)), out);
        }
    }

    /// The server needs no word of a timeout, since its own deadline is never later.
    pub fn handle_timeout(&mut self, now: Time, out: &mut Outbox) {
        while let Some(id) = self.deadlines.pop_due(now) {
            self.answer(id, Err(timed_out(&self.open[&id].operation)), out);
        }
    }

    pub fn deadline(&self) -> Time {
        self.deadlines.next()
    }

    pub fn len(&self) -> usize {
        self.open.len()
    }

    fn remove(&mut self, id: u64) -> Option<Call> {
        let call = self.open.remove(&id)?;
        self.by_caller.remove(call.caller);
        call.server.inspect(|server| _ = self.by_server.remove(server));
        self.deadlines.remove(call.deadline, id);
        Some(call)
    }
}

fn timed_out(operation: &str) -> Refusal {
    Refusal::new(RefusalCode::Timeout, format!("{operation} did not reply in time"))
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::hub::directory::peers::Peers;
    use crate::identity::Role;

    #[test]
    fn a_call_has_one_outcome_and_only_its_server_can_give_it() {
        let (mut peers, mut calls, mut out) = (Peers::new(1), Calls::new(1), Outbox::default());
        let [desk, robot] = ["desk", "amr"].map(|name| peers.add(name, Role::Operator));
        let (now, deadline) = (Time::default(), Time::default() + Duration::from_secs(1));
        let request = &mut OperationRequest {
            request: 7,
            operation: "/amr/dock".into(),
            params: Value::Null,
            timeout_ms: 1000,
            origin_us: now.micros(),
            caller: Some("someone-else".into()),
        };
        let sent = calls.start(now, &peers[desk], "/amr/dock".into(), Some(robot), request);
        let OperationRequest { request: id, caller, .. } = sent.unwrap();
        assert_eq!(caller.as_deref(), Some("desk"));
        calls.reply(RequestKey::new(desk, id), Ok(Value::Null), &mut out);
        calls.handle_timeout(deadline, &mut out);
        calls.reply(RequestKey::new(robot, id), Ok(Value::Null), &mut out);
        calls.abandon(robot, &mut out);
        let [(to, Control::OperationError(failure))] = &out.take_messages()[..] else { panic!() };
        assert_eq!((*to, failure.request, failure.error.code), (desk, 7, RefusalCode::Timeout));
        assert_eq!((calls.len(), calls.deadline()), (0, Time::NEVER));
    }
}
