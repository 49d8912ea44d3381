//! All that other threads can tell the directory, or ask of it.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use serde_json::Value;

use super::rules::Rules;
use super::{
    ClientEntry, Closed, ConnectionKey, Directory, DirectorySizes, Event, FlowEntry, Hold,
    IdentityPattern, NodeId, PeerCall, PeerStatus, PendingHello,
};
use crate::flow::name::Pattern;
use crate::identity::{Enrollment, PublicKey};
use crate::ledger::Drops;
use crate::time::Time;
use crate::wire::control::Refusal;
use crate::wire::qos::Qos;

/// Takes an answer back to whoever asked, who may have stopped waiting.
pub type Reply<T> = tokio::sync::oneshot::Sender<T>;
/// How a call of an Operation ends.
pub type Outcome = Result<Value, Refusal>;

/// A copy goes with each message from another hub, so that their sender knows how many still wait.
#[derive(Clone, Default)]
pub struct Ticket(Arc<()>);

pub enum Input {
    Event(Event),
    LookedUp(Box<PendingHello>, Option<Enrollment>),
    /// The keys that may connect, and the names that have a credential of their own.
    Enrolled(HashSet<PublicKey>, HashSet<String>),
    /// Ends the call with this id.
    Answer(u64, Outcome),
    SetRules(Arc<Rules>, Reply<Closed>),
    Hold(Vec<Hold>, Reply<Result<(), Refusal>>),
    Release(Vec<IdentityPattern>),
    /// Gives back the messages that have no way to their node, each with whether that exists.
    R2r(R2rBatch, Reply<Vec<(Vec<u8>, bool)>>),
    Drain,

    /// From another hub.
    Packet(Bytes, Ticket),
    CallHub(Box<PeerCall>, Reply<Outcome>),
    LearnOfHubs(Vec<NodeId>),
    RetireHub(NodeId),

    Counts(Reply<(Drops, DirectorySizes)>),
    IsDraining(Reply<bool>),
    Holds(Reply<Vec<Hold>>),
    /// With whether each has confirmed.
    HeldRobots(Reply<BTreeMap<String, bool>>),
    HeldRobotsOn(NodeId, Reply<Vec<Arc<str>>>),
    RobotsElsewhere(Reply<Vec<Arc<str>>>),
    Peers(Reply<Vec<PeerStatus>>),
    /// `None` for a hub that has never been heard of.
    HasLinkTo(NodeId, Reply<Option<bool>>),
    /// One slice of a listing, and where the next starts. The first starts at `None`.
    Clients(Option<ConnectionKey>, Reply<(Vec<ClientEntry>, Option<ConnectionKey>)>),
    Flows(Pattern, Option<Range<u64>>, Reply<(Vec<FlowEntry>, Range<u64>)>),
}

/// What the R2R node has for flows, and for other nodes.
#[derive(Default)]
pub struct R2rBatch {
    pub publications: Vec<(String, Qos, Bytes)>,
    pub messages: Vec<(NodeId, Vec<u8>)>,
}

impl Ticket {
    pub fn copies(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }
}

impl Input {
    pub(super) fn apply(self, now: Time, directory: &mut Directory) {
        match self {
            Input::Event(event) => directory.handle_event(now, event),
            Input::LookedUp(pending, enrollment) => directory.admit(now, *pending, enrollment),
            Input::Enrolled(keys, names) => {
                directory.reserve_names(names);
                directory.retain_keys(&keys);
            }
            Input::Answer(id, outcome) => directory.answer(id, outcome),
            Input::SetRules(rules, reply) => _ = reply.send(directory.set_rules(now, rules)),
            Input::Hold(holds, reply) => _ = reply.send(directory.hold(holds)),
            Input::Release(patterns) => directory.release(now, &patterns),
            Input::R2r(R2rBatch { publications, mut messages }, reply) => {
                messages.retain(|(node, message)| !directory.send_r2r(now, *node, message));
                for (flow, qos, json) in publications {
                    directory.publish(now, &flow, &qos, json);
                }
                let judge = |(node, message)| (message, directory.knows_hub(node));
                _ = reply.send(messages.into_iter().map(judge).collect());
            }
            Input::Drain => directory.drain(now),
            Input::Packet(packet, _) => directory.handle_packet(now, &packet),
            Input::CallHub(call, reply) => {
                let reply = Box::new(move |outcome| _ = reply.send(outcome));
                directory.call_hub(now, *call, reply);
            }
            Input::LearnOfHubs(hubs) => directory.learn_of_hubs(hubs.iter().map(|&it| (it, true))),
            Input::RetireHub(node) => directory.retire_hub(node),
            Input::Counts(reply) => _ = reply.send((*directory.drops(), directory.sizes())),
            Input::IsDraining(reply) => _ = reply.send(directory.is_draining()),
            Input::Holds(reply) => _ = reply.send(directory.holds()),
            Input::HeldRobots(reply) => _ = reply.send(directory.held_robots()),
            Input::HeldRobotsOn(node, reply) => {
                _ = reply.send(directory.held_robots_on(node).cloned().collect());
            }
            Input::RobotsElsewhere(reply) => _ = reply.send(directory.robots_elsewhere()),
            Input::Peers(reply) => _ = reply.send(directory.peers()),
            Input::HasLinkTo(node, reply) => {
                _ = reply.send(directory.knows_hub(node).then(|| directory.has_link_to(node)));
            }
            Input::Clients(after, reply) => _ = reply.send(directory.list_clients(after)),
            Input::Flows(pattern, left, reply) => {
                let mut left = left.unwrap_or_else(|| directory.flow_generations());
                _ = reply.send((directory.list_flows(&pattern, &mut left), left));
            }
        }
    }
}
