//! The directory's dealings with the other hubs of a fleet.
//!
//! Each link stands among the clients: it subscribes to what the peer's clients want, publishes
//! *mirrors* of the peer's flows, and serves and calls Operations. A hub speaks only for its own
//! clients and passes nothing on, and all that it has said ends with the link, so a new link
//! starts from scratch. A hub that is in no fleet keeps nothing here.

mod calls;
mod claims;
mod conflicts;
mod exports;
mod meeting;
mod mirrors;
mod roster;
mod words;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use claims::Contender;

use super::{Directory, Timer};
use crate::flow::cost;
use crate::flow::name::Pattern;
use crate::hub::link::{Cargo, LinkCommand, LinkEvent, NodeId, Packet};
use crate::hub::message::{Command, ConnectionKey};
use crate::identity::PublicKey;
use crate::ledger::DropReason;
use crate::time::Time;
use crate::wire::control::{Control, RequestId};
use crate::wire::frame::ChannelId;
use crate::wire::hello::Farewell;
use words::{LIST_ENTRIES, Word};

/// How often a hub shows itself, and looks at what is waiting.
const TICK: Duration = Duration::from_millis(200);
/// An R2R message that took longer has been repeated by its sender.
const R2R_LIFETIME: Duration = Duration::from_secs(1);
/// A key that was just enrolled on another hub has this long to get here before it is refused.
const ENROLMENT_GRACE: Duration = Duration::from_millis(1500);
const REMEMBERED_STRANGERS: usize = 4096;

#[derive(Default)]
pub struct Fleet {
    /// `None` for a hub on its own.
    membership: Option<meeting::Membership>,
    links: BTreeMap<ConnectionKey, Link>,
    /// How many of this hub's subscriptions have each pattern.
    wanted: BTreeMap<Pattern, usize>,
    mirrors: mirrors::Mirrors,
    polls: claims::Polls,
    /// Since when each of this hub's services has stood.
    serving: BTreeMap<Arc<str>, Time>,
    strangers: VecDeque<(PublicKey, Time)>,
    outputs: Vec<FleetOutput>,
    /// The time of the event or timeout in hand, or of the last.
    pub now: Time,
}

struct Link {
    node: NodeId,
    /// Until the peer has been heard, it is told nothing.
    is_greeted: bool,
    is_silent: bool,
    /// It has left a question unanswered for too long, and gets no more until it answers.
    is_late: bool,
    interests: BTreeMap<Pattern, RequestId>,
    last_request: RequestId,
    /// The delivery of each flow that goes to the peer, by generation.
    exported: HashMap<u64, ChannelId>,
    robots: BTreeSet<Arc<str>>,
    services: HashMap<Arc<str>, (words::Serving, Time)>,
    /// The calls that this hub itself has made.
    calls: BTreeMap<RequestId, calls::Reply>,
}

/// What the directory of a hub in a fleet asks of whoever runs it.
pub enum FleetOutput {
    Packet(Packet),
    /// An R2R message from that node.
    R2r(NodeId, Bytes),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PeerState {
    Linked,
    /// It is heard, but answers late.
    Slow,
    /// Its flows are kept, in case it comes back.
    Silent,
    /// Its flows have ended.
    Lost,
}

/// Another hub, as this one sees it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerStatus {
    pub node_id: NodeId,
    pub state: PeerState,
    pub robots: usize,
    pub flows_in: usize,
    pub flows_out: usize,
}

impl std::fmt::Display for PeerState {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(formatter)
    }
}

impl Link {
    fn new(node: NodeId) -> Link {
        Link {
            node,
            is_greeted: false,
            is_silent: true,
            is_late: false,
            interests: BTreeMap::new(),
            last_request: 0,
            exported: HashMap::new(),
            robots: BTreeSet::new(),
            services: HashMap::new(),
            calls: BTreeMap::new(),
        }
    }

    fn state(&self) -> PeerState {
        match self {
            Link { is_greeted: false, .. } => PeerState::Lost,
            Link { is_silent: true, .. } => PeerState::Silent,
            Link { is_late: true, .. } => PeerState::Slow,
            _ => PeerState::Linked,
        }
    }
}

impl Fleet {
    pub fn is_link(&self, key: ConnectionKey) -> bool {
        self.links.contains_key(&key)
    }

    pub fn link_count(&self) -> usize {
        self.links.len()
    }

    /// Entries that go when the clients behind them have gone.
    pub fn entries(&self) -> usize {
        let of_link = |link: &Link| {
            link.interests.len() + link.exported.len() + link.robots.len() + link.services.len()
        };
        let own = self.wanted.len() + self.serving.len() + self.mirrors.len() + self.polls.len();
        own + self.links.values().map(of_link).sum::<usize>()
    }

    fn link_to(&self, node: NodeId) -> Option<ConnectionKey> {
        self.membership.as_ref()?.link_to(node)
    }

    fn greeted(&self) -> Vec<ConnectionKey> {
        self.links.iter().filter(|(_, link)| link.is_greeted).map(|(&key, _)| key).collect()
    }
}

impl Directory {
    /// For a new directory. `run` must differ each time that the hub starts.
    pub fn join_fleet(&mut self, now: Time, node: NodeId, run: u64) {
        self.fleet.membership = Some(meeting::Membership::new(self.gate.secret(), node, run));
        self.fleet_tick(now);
    }

    pub fn take_fleet_outputs(&mut self) -> Vec<FleetOutput> {
        std::mem::take(&mut self.fleet.outputs)
    }

    /// Every hub that has been heard of and has not said farewell, in order of node id.
    pub fn peers(&self) -> Vec<PeerStatus> {
        let nodes = self.fleet.membership.iter().flat_map(meeting::Membership::nodes);
        let status = |node_id| {
            let key = self.fleet.link_to(node_id);
            let link = key.and_then(|key| self.fleet.links.get(&key));
            PeerStatus {
                node_id,
                state: link.map_or(PeerState::Lost, Link::state),
                robots: link.map_or(0, |link| link.robots.len()),
                flows_in: key.and_then(|key| self.clients.get(&key)).map_or(0, |c| c.publications),
                flows_out: link.map_or(0, |link| link.exported.len()),
            }
        };
        nodes.map(status).collect()
    }

    /// Sends an R2R message to the hub of `node`. False if that hub is out of reach.
    pub fn send_r2r(&mut self, now: Time, node: NodeId, message: &[u8]) -> bool {
        let key = self.fleet.link_to(node).filter(|key| !self.fleet.links[key].is_silent);
        let Some(key) = key else { return false };
        self.link_command(key, LinkCommand::Tell(Cargo::R2r.wrap(now, message)));
        true
    }

    /// Whether that hub has been heard of, whatever has become of it since.
    pub fn knows_hub(&self, node: NodeId) -> bool {
        self.fleet.membership.as_ref().is_some_and(|own| own.knows(node))
    }

    /// For a [`FleetOutput`] that could not be carried out.
    pub fn count_drop(&mut self, reason: DropReason) {
        self.drops.add(reason, 1);
    }

    /// Whether to leave a hello with an unknown key unanswered, so that its client tries again.
    pub(super) fn may_be_enrolling(&mut self, now: Time, key: PublicKey) -> bool {
        if self.fleet.membership.is_none() {
            return false;
        }
        let strangers = &mut self.fleet.strangers;
        if let Some(&(_, first_seen)) = strangers.iter().find(|stranger| stranger.0 == key) {
            return now < first_seen + ENROLMENT_GRACE;
        }
        if strangers.len() == REMEMBERED_STRANGERS {
            strangers.pop_front();
        }
        strangers.push_back((key, now));
        true
    }

    pub(super) fn fleet_tick(&mut self, now: Time) {
        self.timers.insert((now + TICK, Timer::Fleet));
        self.send_beacon();
        self.expire_polls(now);
        self.import_all_waiting(now);
        self.close_unwanted_mirrors();
        self.fleet.mirrors.forget_ended(now);
    }

    pub(super) fn handle_link_event(&mut self, now: Time, key: ConnectionKey, event: LinkEvent) {
        let Some(link) = self.fleet.links.get_mut(&key) else { return };
        let node = link.node;
        match event {
            LinkEvent::Heard => {
                link.is_silent = false;
                if std::mem::replace(&mut link.is_greeted, true) {
                    return tracing::info!("hub {node} is heard again");
                }
                tracing::info!("linked to hub {node}");
                self.tell_roster(now, key);
                let wanted = self.fleet.wanted.keys().map(ToString::to_string).collect();
                self.tell_list(now, key, wanted, Word::Want);
                self.tell_holdings(now, key);
            }
            LinkEvent::Silent => {
                link.is_silent = true;
                tracing::warn!("hub {node} is silent");
                self.stop_waiting_for(now, key);
                self.import_all_waiting(now);
            }
            LinkEvent::Message(at, message) => {
                if self.credit_control(key, cost(message.len()))
                    && self.handle_link_message((now, at), key, message).is_none()
                {
                    self.drops.add(DropReason::MalformedFrame, 1);
                }
            }
        }
    }

    /// Ends all that a peer has said. Its flows have been closed by the shard.
    pub(super) fn forget_link(&mut self, now: Time, key: ConnectionKey, farewell: Farewell) {
        let Some(link) = self.fleet.links.remove(&key) else { return };
        if link.is_greeted {
            tracing::warn!("the link to hub {} has ended: {farewell}", link.node);
        }
        self.fleet.membership.iter_mut().for_each(|own| own.forget_link(link.node, key, farewell));
        self.fleet.mirrors.forget_link(key);
        self.machines.forget_link(now, key);
        self.stop_waiting_for(now, key);
        link.calls.into_values().for_each(|reply| reply(Err(calls::out_of_reach(link.node))));
        link.robots.iter().for_each(|name| self.announce_if_gone(name, farewell));
    }

    fn handle_link_message(
        &mut self,
        (now, at): (Time, Time),
        key: ConnectionKey,
        message: Bytes,
    ) -> Option<()> {
        match Cargo::of(&message) {
            Some((Cargo::Word, _, json)) => {
                return self.handle_word((now, at), key, serde_json::from_slice(json).ok()?);
            }
            Some((Cargo::R2r, ..)) if now.since(at) > R2R_LIFETIME => {
                self.drops.add(DropReason::Late, 1);
            }
            Some((Cargo::R2r, _, body)) => {
                let node = self.fleet.links[&key].node;
                self.fleet.outputs.push(FleetOutput::R2r(node, message.slice_ref(body)));
            }
            None => match Control::parse(&message)? {
                (_, Control::OperationResponse(response)) => {
                    self.handle_peer_outcome(key, response.request, Ok(response.result));
                }
                (_, Control::OperationError(failure)) => {
                    self.handle_peer_outcome(key, failure.request, Err(failure.error));
                }
                (_, Control::CallEnded(ended)) => self.withdraw_call(key, ended.request),
                (flow, Control::FlowClose(_)) => {
                    self.fleet.mirrors.forget_offer(key, flow);
                    self.link_command(key, LinkCommand::Close(message));
                }
                // The start of a flow that has ended since.
                _ => {}
            },
        }
        Some(())
    }

    fn handle_word(
        &mut self,
        (now, at): (Time, Time),
        key: ConnectionKey,
        word: Word,
    ) -> Option<()> {
        match word {
            Word::Want(patterns) => {
                for pattern in patterns {
                    self.handle_want(key, Pattern::parse(&pattern).ok()?);
                }
                self.catch_up(now, key);
            }
            Word::Unwant(pattern) => self.handle_unwant(key, &Pattern::parse(&pattern).ok()?),
            Word::Offer(offer) => self.handle_offer((now, at), key, offer)?,
            Word::Accept { offered, mirror } => self.handle_accept(now, key, offered, mirror),
            Word::Decline(offered) => self.handle_decline(key, offered),
            Word::Retract(offered) => {
                if self.fleet.mirrors.forget_offer(key, offered) {
                    self.tell(key, &Word::Decline(offered));
                }
            }
            Word::Ask(poll, question) => self.handle_question(now, (key, poll), question),
            Word::Wait(poll) => self.handle_wait(now, key, poll),
            Word::Answer(poll, answer) => self.handle_answer(now, (key, poll), answer),
            Word::Holding(names) => {
                names.into_iter().for_each(|theirs| self.handle_holding((now, at), key, theirs));
            }
            Word::Yield(generation) => self.give_up(generation),
            Word::Arrived { name, instance } => self.handle_arrival(now.since(at), &name, instance),
            Word::Online(names) => names.into_iter().for_each(|name| self.handle_online(key, name)),
            Word::Offline(name, farewell) => self.handle_offline(key, &name, farewell),
            Word::Machines(name, reports) => self.handle_machines((now, at), key, &name, reports),
            Word::Serving(services) => {
                services.into_iter().for_each(|theirs| self.handle_serving(at, key, theirs));
            }
            Word::NotServing(name) => drop(self.fleet.links.get_mut(&key)?.services.remove(&name)),
            Word::Revoked(keys) => self.revocations.revoke(&keys, &mut self.flows),
            Word::Call(request) => self.handle_peer_call((now, at), key, request),
        }
        Some(())
    }

    /// Other hubs keep copies of latched values, and may not know the key or its fate yet.
    pub(super) fn tell_revoked(&mut self, keys: &[PublicKey]) {
        keys.chunks(LIST_ENTRIES).for_each(|part| self.tell_all(&Word::Revoked(part.to_vec())));
    }

    fn link_command(&mut self, key: ConnectionKey, command: LinkCommand) {
        self.command(key.id.shard(), Command::Link(key, command));
    }

    /// For a word that has no ages.
    fn tell(&mut self, key: ConnectionKey, word: &Word) {
        self.command(key.id.shard(), Command::Send(key, word.encode(Time::NEVER)));
    }

    fn tell_at(&mut self, at: Time, key: ConnectionKey, word: &Word) {
        self.link_command(key, LinkCommand::Tell(word.encode(at)));
    }

    fn tell_all(&mut self, word: &Word) {
        self.fleet.greeted().into_iter().for_each(|key| self.tell(key, word));
    }

    fn tell_list<T: Clone>(
        &mut self,
        at: Time,
        key: ConnectionKey,
        list: Vec<T>,
        word: fn(Vec<T>) -> Word,
    ) {
        list.chunks(LIST_ENTRIES).for_each(|part| self.tell_at(at, key, &word(part.to_vec())));
    }
}
