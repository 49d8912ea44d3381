//! Questions to the other hubs, chiefly whether a name is free. No hub lists another's flows: the
//! one that has the holder decides, by the rules that it has for its own clients.
//!
//! A hub that is silent or late is not waited for. What it would have objected to is a conflict,
//! and is settled once it is heard again.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use super::super::Directory;
use super::super::index::InterestKey;
use super::super::machines;
use super::super::publish::taken_during_outage;
use super::PeerState;
use super::words::{Answer, Bid, Question, Word};
use crate::flow::name::Pattern;
use crate::hub::message::ConnectionKey;
use crate::hub::rules::Subject;
use crate::identity::Role;
use crate::time::Time;
use crate::wire::control::{
    Claim, FlowOffer, OperationRequest, PublishRequest, Refusal, RequestId, ServeRequest,
    SubscribeRequest,
};
use crate::wire::qos::Class;

const PATIENCE: Duration = Duration::from_secs(1);
/// For a hub that has asked for time, as it does to see whether a commander has gone quiet.
const LONG_PATIENCE: Duration = Duration::from_secs(8);
/// Past this many open questions, a request goes ahead as if the other hubs were late.
const MAX_POLLS: usize = 65_536;

/// Who asks for a name that is held.
pub struct Contender {
    pub name: Arc<str>,
    pub role: Role,
    pub instance: u64,
}

#[derive(Default)]
pub struct Polls {
    open: BTreeMap<u64, Poll>,
    last: u64,
    /// The latest open claim to each name.
    claims: HashMap<Arc<str>, u64>,
    /// Subscriptions, services and calls that wait for an answer, and have not been withdrawn.
    standing: HashSet<InterestKey>,
    /// While a request is tried again after its poll: the links that answered.
    pub(super) cleared_by: Option<Vec<ConnectionKey>>,
}

struct Poll {
    client: ConnectionKey,
    request: Request,
    awaited: BTreeMap<ConnectionKey, Time>,
    answered: Vec<ConnectionKey>,
    /// Claims to the same name from other hubs, which are answered after this one is settled.
    rivals: Vec<((ConnectionKey, u64), Bid)>,
}

enum Request {
    Publish(Arc<str>, PublishRequest),
    Subscribe(SubscribeRequest),
    Call(OperationRequest),
    Serve(ServeRequest),
}

impl Polls {
    pub fn len(&self) -> usize {
        self.open.len() + self.claims.len() + self.standing.len()
    }
}

fn schema_hash(flow: &FlowOffer) -> u64 {
    rustc_hash::FxBuildHasher.hash_one(&flow.schema)
}

impl Directory {
    /// Asks the other hubs for a name that no client here holds. False if there is none to ask.
    pub(in super::super) fn poll_claim(
        &mut self,
        now: Time,
        key: ConnectionKey,
        (name, class): (&Arc<str>, Class),
        request: &PublishRequest,
    ) -> bool {
        if !self.can_poll() || self.held_here(name).is_some() {
            return false;
        }
        let client = &self.clients[&key];
        let bid = Bid {
            name: name.clone(),
            identity: client.name.clone(),
            role: client.role,
            instance: client.instance,
            claim: request.claim,
            class,
            schema_hash: schema_hash(&request.flow),
            machine: client.machine_id(),
        };
        let request = Request::Publish(name.clone(), request.clone());
        let poll = self.start_poll(now, key, request, Question::Claim(bid));
        self.fleet.polls.claims.insert(name.clone(), poll);
        true
    }

    /// Asks whether a flow that must exist does so elsewhere. False if there is no one to ask.
    pub(in super::super) fn poll_existence(
        &mut self,
        now: Time,
        key: ConnectionKey,
        pattern: &Pattern,
        request: SubscribeRequest,
    ) -> bool {
        let asks = self.can_poll() && self.fleet.polls.standing.insert((key, request.request));
        if asks {
            let reader = Some(self.clients[&key].subject());
            let reader = reader.filter(|&reader| self.policy.rules.restricts(reader));
            let question = Question::exists(pattern, reader);
            self.start_poll(now, key, Request::Subscribe(request), question);
        }
        asks
    }

    /// Word of a new service may be on its way. False if there is no one to wait for.
    pub(in super::super) fn poll_services(
        &mut self,
        now: Time,
        key: ConnectionKey,
        request: &OperationRequest,
    ) -> bool {
        let asks = self.can_poll()
            && !self.fleet.is_link(key)
            && self.fleet.polls.standing.insert((key, request.request));
        if asks {
            self.start_poll(now, key, Request::Call(request.clone()), Question::CaughtUp);
        }
        asks
    }

    /// Word of another server may be on its way. False if there is no one to wait for.
    pub(in super::super) fn poll_servers(
        &mut self,
        now: Time,
        key: ConnectionKey,
        request: &ServeRequest,
    ) -> bool {
        let asks = self.can_poll() && self.fleet.polls.standing.insert((key, request.request));
        if asks {
            self.start_poll(now, key, Request::Serve(request.clone()), Question::CaughtUp);
        }
        asks
    }

    pub(in super::super) fn withdraw_poll(&mut self, interest: InterestKey) {
        self.fleet.polls.standing.remove(&interest);
    }

    /// Ends a claim that another hub has passed on. False if `key` is a client's.
    pub(in super::super) fn answer_claim(
        &mut self,
        (key, poll): (ConnectionKey, RequestId),
        outcome: Result<&str, &Refusal>,
    ) -> bool {
        if !self.fleet.is_link(key) {
            return false;
        }
        let answer = match outcome {
            Ok(name) => {
                self.forget_retained(name);
                Answer::Nothing
            }
            Err(refusal) => Answer::Refused(refusal.clone()),
        };
        self.tell(key, &Word::Answer(poll, answer));
        true
    }

    pub(super) fn handle_question(
        &mut self,
        now: Time,
        (key, poll): (ConnectionKey, u64),
        question: Question,
    ) {
        let exists = |(pattern, reader): (Pattern, Option<Subject>)| {
            let candidates = self.flows.candidates(&pattern, 0..u64::MAX);
            let mut flows = candidates.filter_map(|found| self.flows.get(found));
            flows.any(|flow| {
                let denial = |reader| self.policy.read_denial(reader, &flow.name, flow.originals());
                pattern.covers(&flow.name)
                    && self.fleet.may_export(flow)
                    && reader.and_then(denial).is_none()
            })
        };
        let answer = match question {
            Question::Claim(bid) => return self.handle_bid(now, (key, poll), bid),
            Question::Exists(text) if Question::parse_exists(&text).is_some_and(exists) => {
                Answer::Found
            }
            Question::Exists(_) | Question::CaughtUp => Answer::Nothing,
        };
        self.tell(key, &Word::Answer(poll, answer));
    }

    pub(super) fn handle_wait(&mut self, now: Time, key: ConnectionKey, poll: u64) {
        if let Some(poll) = self.fleet.polls.open.get_mut(&poll) {
            poll.awaited.entry(key).and_modify(|until| *until = now + LONG_PATIENCE);
        }
    }

    pub(super) fn handle_answer(
        &mut self,
        now: Time,
        (key, id): (ConnectionKey, u64),
        answer: Answer,
    ) {
        self.fleet.links.entry(key).and_modify(|link| link.is_late = false);
        let Some(poll) = self.fleet.polls.open.get_mut(&id) else { return };
        poll.awaited.remove(&key);
        poll.answered.push(key);
        if poll.awaited.is_empty() || !matches!(answer, Answer::Nothing) {
            self.conclude(now, id, answer);
        }
    }

    pub(super) fn expire_polls(&mut self, now: Time) {
        let awaited = self.fleet.polls.open.values().flat_map(|poll| &poll.awaited);
        let late = awaited.filter(|(_, until)| **until <= now).map(|(&key, _)| key);
        for key in late.collect::<std::collections::BTreeSet<_>>() {
            self.fleet.links.entry(key).and_modify(|link| link.is_late = true);
            self.stop_waiting_for(now, key);
        }
    }

    pub(super) fn stop_waiting_for(&mut self, now: Time, key: ConnectionKey) {
        let polls = self.fleet.polls.open.iter_mut();
        let done = polls.filter_map(|(&id, poll)| {
            (poll.awaited.remove(&key).is_some() && poll.awaited.is_empty()).then_some(id)
        });
        done.collect::<Vec<_>>().into_iter().for_each(|id| self.conclude(now, id, Answer::Nothing));
    }

    /// The generation of the flow by which a client of this hub holds a name.
    pub(super) fn held_here(&self, name: &str) -> Option<u64> {
        let flow = self.flows.named(name)?;
        (flow.publisher.is_some() && !self.fleet.is_mirror(flow)).then_some(flow.generation)
    }

    /// A new flow of the name, anywhere, outdates its latched value.
    pub(super) fn forget_retained(&mut self, name: &str) {
        if let Some(flow) = self.flows.named(name).filter(|flow| flow.retained().is_some()) {
            self.flows.remove(flow.generation);
        }
    }

    fn can_poll(&self) -> bool {
        let polls = &self.fleet.polls;
        self.fleet.links.values().any(|link| link.state() == PeerState::Linked)
            && polls.cleared_by.is_none()
            && polls.open.len() < MAX_POLLS
    }

    fn start_poll(
        &mut self,
        now: Time,
        client: ConnectionKey,
        request: Request,
        question: Question,
    ) -> u64 {
        self.fleet.polls.last += 1;
        let id = self.fleet.polls.last;
        let linked = self.fleet.links.iter().filter(|(_, link)| link.state() == PeerState::Linked);
        let awaited: BTreeMap<_, _> = linked.map(|(&key, _)| (key, now + PATIENCE)).collect();
        let word = Word::Ask(id, question);
        awaited.keys().for_each(|&key| self.tell(key, &word));
        let poll = Poll { client, request, awaited, answered: Vec::new(), rivals: Vec::new() };
        self.fleet.polls.open.insert(id, poll);
        id
    }

    fn conclude(&mut self, now: Time, id: u64, answer: Answer) {
        let Some(poll) = self.fleet.polls.open.remove(&id) else { return };
        let Poll { client: key, request, answered, rivals, .. } = poll;
        let is_there = self.clients.get(&key).is_some_and(|client| !client.closing);
        self.fleet.polls.cleared_by = Some(answered.clone());
        match request {
            Request::Publish(name, request) => {
                if self.fleet.polls.claims.get(&name) == Some(&id) {
                    self.fleet.polls.claims.remove(&name);
                }
                if let Answer::Refused(refusal) = answer {
                    self.refuse_publish(key, request.request, refusal);
                } else if matches!(answer, Answer::OtherMachine) {
                    self.put_on_standby(
                        now + super::TICK,
                        key,
                        name,
                        machines::Request::Publish(request),
                    );
                } else {
                    self.unlist_ended_mirror(&name, &answered);
                    self.handle_publish(now, key, request);
                }
            }
            Request::Subscribe(request) => {
                if self.fleet.polls.standing.remove(&(key, request.request)) && is_there {
                    let must_exist = !matches!(answer, Answer::Found);
                    self.handle_subscribe(now, key, SubscribeRequest { must_exist, ..request });
                }
            }
            Request::Serve(request) => {
                if self.fleet.polls.standing.remove(&(key, request.request)) && is_there {
                    self.handle_serve(now, key, &request);
                }
            }
            Request::Call(request) => {
                if self.fleet.polls.standing.remove(&(key, request.request)) && is_there {
                    self.handle_call(now, key, request);
                }
            }
        }
        self.fleet.polls.cleared_by = None;
        rivals.into_iter().for_each(|(poll, bid)| self.handle_bid(now, poll, bid));
    }

    /// Its hub has given up the name, and its last messages are still on their way.
    fn unlist_ended_mirror(&mut self, name: &str, answered: &[ConnectionKey]) {
        let live = self.flows.named(name).filter(|flow| flow.retained().is_none());
        if let Some(flow) =
            live.filter(|flow| flow.mirror_of().is_some_and(|of| answered.contains(&of.0)))
        {
            self.flows.unlist(flow.generation);
        }
    }

    fn handle_bid(&mut self, now: Time, (key, id): (ConnectionKey, u64), bid: Bid) {
        let (Some(own), Some(link)) = (&self.fleet.membership, self.fleet.links.get(&key)) else {
            return;
        };
        // Of two claims that cross, the lower node's goes first.
        let polls = &mut self.fleet.polls;
        if let Some(poll) = polls.claims.get(&bid.name).and_then(|own| polls.open.get_mut(own))
            && (own.node < link.node || !poll.awaited.contains_key(&key))
        {
            poll.rivals.push(((key, id), bid));
            return;
        }
        if bid.claim == Claim::Restore
            && self.flows.commanders.was_replaced(&bid.name, bid.instance)
        {
            return self.refuse_publish(key, id, taken_during_outage(&bid.name));
        }
        if self.is_held_on_other_machine(&bid.name, (&bid.identity, bid.machine)) {
            return self.tell(key, &Word::Answer(id, Answer::OtherMachine));
        }
        let Some(holder) = self.held_here(&bid.name).and_then(|held| self.flows.get(held)) else {
            self.answer_claim((key, id), Ok(&bid.name));
            return;
        };
        // Only whether the schema is the holder's matters here.
        let mut flow = holder.offer();
        if schema_hash(&flow) != bid.schema_hash {
            flow.schema = flow.schema.is_none().then(Arc::default);
        }
        let (generation, request) = (
            flow.generation,
            PublishRequest { request: id, flow, claim: bid.claim, minimum: None },
        );
        let contender = Contender { name: bid.identity, role: bid.role, instance: bid.instance };
        match self.contest(now, generation, (key, contender), request, bid.class) {
            Ok(()) => self.tell(key, &Word::Wait(id)),
            Err(refusal) => self.refuse_publish(key, id, refusal),
        }
    }
}
