//! Operations across hubs. Each hub knows the others' services, and passes a call to one hub only,
//! so a handler still runs at most once.

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use super::super::{Client, Directory, machines};
use super::Fleet;
use super::conflicts::keeps_name;
use super::words::{Serving, Word};
use crate::hub::link::NodeId;
use crate::hub::message::ConnectionKey;

use crate::time::Time;
use crate::wire::control::{Claim, OperationRequest, Refusal, RefusalCode, RequestId};

/// Takes the outcome of a call that this hub has made of another.
pub type Reply = Box<dyn FnOnce(Result<Value, Refusal>) + Send>;

pub fn out_of_reach(node: NodeId) -> Refusal {
    Refusal::new(RefusalCode::TargetGone, format!("hub {node} is out of reach"))
}

impl Fleet {
    /// The link to call for an Operation that a client here has called and none here serves.
    pub fn server(&self, caller: ConnectionKey, operation: &str) -> Option<ConnectionKey> {
        let servers = self.links.iter().filter_map(|(&key, link)| {
            Some((!link.is_silent, link.services.get(operation)?.1, key))
        });
        servers.max().map(|server| server.2).filter(|_| !self.is_link(caller))
    }

    /// The identity on another hub that keeps a client from serving an Operation, if one does.
    pub fn rival_server(
        &self,
        operation: &str,
        client: &Client,
        claim: Claim,
    ) -> Option<&Arc<str>> {
        let heard = self.links.values().filter(|link| !link.is_silent);
        let mut servers = heard.filter_map(|link| Some(&link.services.get(operation)?.0));
        let rival = servers.find(|server| {
            server.identity != client.name
                || (claim == Claim::Restore
                    && server.instance != client.instance
                    && !machines::differ(server.machine, client.machine_id()))
        });
        rival.map(|rival| &rival.identity)
    }
}

impl Directory {
    /// Has another hub run one of its own Operations, for a caller who is allowed to.
    pub fn call_hub(
        &mut self,
        now: Time,
        node: NodeId,
        (operation, params): (String, Value),
        deadline: Time,
        reply: Reply,
    ) {
        let key = self.fleet.link_to(node).filter(|key| self.fleet.links[key].is_greeted);
        let Some((key, link)) = key.and_then(|key| Some((key, self.fleet.links.get_mut(&key)?)))
        else {
            return reply(Err(out_of_reach(node)));
        };
        // Counted down from the top, clear of the numbers of clients' calls.
        link.last_request += 1;
        let request = OperationRequest {
            request: RequestId::MAX - link.last_request,
            operation,
            params,
            timeout_ms: deadline.since(now).as_millis() as u64,
            origin_us: now.micros(),
            caller: None,
        };
        link.calls.insert(request.request, reply);
        self.pass_call(key, request);
    }

    pub(in super::super) fn pass_call(&mut self, key: ConnectionKey, request: OperationRequest) {
        self.tell_at(Time::from_micros(request.origin_us), key, &Word::Call(request));
    }

    pub(in super::super) fn tell_serving(&mut self, now: Time, operation: &Arc<str>) {
        if self.fleet.membership.is_some() {
            self.fleet.serving.insert(operation.clone(), now);
            let word = Word::Serving(self.serving(now, operation).into_iter().collect());
            self.fleet.greeted().into_iter().for_each(|key| self.tell_at(now, key, &word));
        }
    }

    pub(in super::super) fn tell_not_serving(&mut self, operation: &Arc<str>) {
        if self.fleet.serving.remove(operation).is_some() {
            self.tell_all(&Word::NotServing(operation.clone()));
        }
    }

    pub(super) fn tell_services(&mut self, now: Time, key: ConnectionKey) {
        let services = self.fleet.serving.keys().filter_map(|name| self.serving(now, name));
        self.tell_list(now, key, services.collect(), Word::Serving);
    }

    /// Both hubs of a name that is served twice come to the same view of who must go.
    pub(super) fn handle_serving(&mut self, at: Time, key: ConnectionKey, theirs: Serving) {
        let (now, since) = (self.fleet.now, at - theirs.age.min(Duration::from_secs(1 << 30)));
        if let Some(ours) = self.serving(now, &theirs.operation)
            && (ours.identity != theirs.identity || !machines::differ(ours.machine, theirs.machine))
            && !keeps_name(ours.identity == theirs.identity, ours.age, now.since(since))
        {
            self.displace_server(&theirs.operation, &theirs.identity);
        }
        if let Some(link) = self.fleet.links.get_mut(&key) {
            link.services.insert(theirs.operation.clone(), (theirs, since));
        }
    }

    pub(super) fn handle_peer_call(
        &mut self,
        (now, at): (Time, Time),
        key: ConnectionKey,
        request: OperationRequest,
    ) {
        self.handle_call(now, key, OperationRequest { origin_us: at.micros(), ..request });
    }

    pub(super) fn handle_peer_outcome(
        &mut self,
        key: ConnectionKey,
        id: RequestId,
        outcome: Result<Value, Refusal>,
    ) {
        match self.fleet.links.get_mut(&key).and_then(|link| link.calls.remove(&id)) {
            Some(reply) => reply(outcome),
            None => self.handle_outcome(key, id, outcome),
        }
    }

    fn serving(&self, now: Time, operation: &Arc<str>) -> Option<Serving> {
        let client = self.clients.get(&self.operations.server(operation)?)?;
        Some(Serving {
            operation: operation.clone(),
            identity: client.name.clone(),
            machine: client.machine_id(),
            instance: client.instance,
            age: now.since(*self.fleet.serving.get(operation)?),
        })
    }
}
