//! This hub's dealings with other hubs, as a state machine. It takes what happens here and what
//! comes over the links, and [`Federation::poll`] gives the [`Decision`]s that follow.
//!
//! Each link stands among the clients: it subscribes to what the other hub's clients want,
//! publishes *mirrors* of that hub's flows, and serves and calls Operations. A hub speaks only for
//! its own clients and passes nothing on, and all that it has said ends with the link, so a new
//! link starts from scratch. A hub on its own keeps nothing here, and has no one to ask.

mod decisions;
mod links;
mod membership;
mod mirrors;
mod names;
mod polls;
mod receive;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde_json::Value;

pub use decisions::{Decision, Pending, Request, ThisHub};
pub use links::{PeerState, PeerStatus};

use super::flows::Flow;
use super::link_message::{LinkMessage, Question};
use super::machines::Reports;
use super::outbox::{Outcome, Output, Reply};
use super::peers::{Peer, Peers};
use super::publications::Publications;
use super::subscriptions::Subscriptions;
use super::tables::{RequestKey, count_down};
use crate::flow::name::Pattern;
use crate::hub::link::{LinkCommand, NodeId, StampedKind};
use crate::hub::message::ConnectionKey;
use crate::identity::{PublicKey, SecretKey};
use crate::time::Time;
use crate::wire::control::{Audience, OperationRequest};
use crate::wire::features::Feature;
use crate::wire::hello::Farewell;
use decisions::{Decisions, Import};
use links::{Link, Links, out_of_reach};
use membership::Membership;
use mirrors::Mirrors;
use polls::{Polls, Step};

/// How often a hub shows itself, and looks at what is waiting.
const TICK: Duration = Duration::from_millis(200);
/// A key that was just enrolled on another hub has this long to get here before it is refused.
const ENROLLMENT_GRACE: Duration = Duration::from_millis(1500);
const REMEMBERED_KEYS: usize = 4096;

#[derive(Default)]
pub struct Federation {
    /// These two are `None` for a hub on its own.
    pub membership: Option<Membership>,
    next_tick: Option<Time>,
    pub links: Links,
    /// How many of this hub's subscriptions have each pattern.
    wanted: HashMap<Pattern, usize>,
    mirrors: Mirrors,
    polls: Polls,
    /// When each was first seen.
    unknown_keys: VecDeque<(PublicKey, Time)>,
    decisions: Decisions,
    r2r: Vec<(NodeId, Bytes)>,
}

/// A call of one of another hub's own Operations.
pub struct PeerCall {
    pub node: NodeId,
    pub operation: String,
    pub params: Value,
    pub deadline: Time,
}

impl Federation {
    pub fn join(&mut self, now: Time, secret: &SecretKey, node: NodeId, run: u64) {
        (self.membership, self.next_tick) = (Some(Membership::new(secret, node, run)), Some(now));
    }

    /// Each decision must be carried out before the next call, which sees its effects.
    pub fn poll(&mut self, hub: ThisHub) -> Option<Decision> {
        while self.decisions.0.is_empty() {
            match self.polls.next_step() {
                Some(Step::Bid(bid)) => self.handle_bid(bid, hub),
                Some(Step::Conclusion(poll, answer)) => self.conclude(*poll, answer, hub),
                None => self.mirrors.judge_next(&self.links, hub, &mut self.decisions)?,
            }
        }
        self.decisions.0.pop_front()
    }

    pub fn take_outputs(&mut self) -> impl Iterator<Item = Output> {
        let packets = self.membership.iter_mut().flat_map(|it| it.packets.drain(..));
        let r2r = self.r2r.drain(..).map(|(node, message)| Output::R2r(node, message));
        packets.map(Output::Packet).chain(r2r)
    }

    pub fn deadline(&self) -> Time {
        let tick = self.next_tick.unwrap_or(Time::NEVER);
        if self.decisions.0.is_empty() { tick } else { Time::LONG_AGO }
    }

    pub fn handle_timeout(&mut self, hub: ThisHub) {
        let Some(tick) = self.next_tick.as_mut().filter(|tick| **tick <= hub.now) else { return };
        *tick = hub.now + TICK;
        self.membership.iter_mut().filter(|_| !hub.is_draining).for_each(Membership::send_beacon);
        for link in self.polls.late_links(hub.now) {
            self.links.0.entry(link).and_modify(|link| link.is_late = true);
            self.polls.stop_waiting_for(link);
        }
        self.mirrors.handle_tick(hub, &mut self.decisions);
    }

    /// Whether to leave a hello with this unknown key unanswered, so that its client tries again.
    pub fn may_be_enrolling(&mut self, now: Time, key: PublicKey) -> bool {
        if let Some(&(_, first_seen)) = self.unknown_keys.iter().find(|it| it.0 == key) {
            return now < first_seen + ENROLLMENT_GRACE;
        }
        if self.unknown_keys.len() == REMEMBERED_KEYS {
            self.unknown_keys.pop_front();
        }
        self.unknown_keys.extend(self.membership.is_some().then_some((key, now)));
        self.membership.is_some()
    }

    /// If not, a request goes ahead without a word from other hubs.
    pub fn can_ask(&self) -> bool {
        self.links.prompt().next().is_some() && self.polls.has_room()
    }

    /// Keeps a request until the other hubs have answered the question that goes with it.
    pub fn ask(&mut self, now: Time, key: RequestKey, request: Request, question: Question) {
        let message = LinkMessage::Ask(self.polls.start(now, key, request, &self.links), question);
        self.links.prompt().for_each(|link| self.decisions.send_at(now, link, &message));
    }

    pub fn is_pending(&self, request: RequestKey) -> bool {
        self.polls.contains(request)
    }

    pub fn withdraw(&mut self, request: RequestKey) {
        self.polls.withdraw(request);
    }

    /// `is_first` says that a robot has come online here with this connection.
    pub fn handle_arrival(&mut self, now: Time, client: &Peer, is_first: bool) {
        if is_first {
            self.broadcast(&LinkMessage::Online(vec![client.name.clone()]));
        }
        let arrived = LinkMessage::Arrived {
            name: client.name.clone(),
            instance: client.instance,
            session: Some(client.session),
        };
        self.links.greeted().for_each(|link| self.decisions.send_at(now, link, &arrived));
    }

    pub fn handle_degraded(&mut self, robot: &Arc<str>, is_degraded: bool, peers: &Peers) {
        let news = LinkMessage::Degraded(robot.clone(), is_degraded);
        let links =
            self.links.greeted().filter(|&link| peers.get(link).is_some_and(Peer::resumes_calls));
        links.for_each(|link| self.decisions.send(link, &news));
    }

    /// Sends to one link, or to all whose hubs know of groups.
    pub fn tell_of_groups(&mut self, to: Option<ConnectionKey>, news: &LinkMessage, peers: &Peers) {
        let knows = |&link: &ConnectionKey| {
            peers.get(link).is_some_and(|hub| hub.features.has(Feature::Groups))
        };
        let links = self.links.greeted().filter(|&link| to.is_none_or(|to| to == link));
        links.filter(knows).for_each(|link| self.decisions.send(link, news));
    }

    pub fn handle_departure(&mut self, robot: Arc<str>, farewell: Farewell) {
        self.broadcast(&LinkMessage::Offline(robot, farewell));
    }

    pub fn send_reports(&mut self, robot: Arc<str>, Reports { link, stamp, connections }: Reports) {
        self.decisions.send_at(stamp, link, &LinkMessage::Machines(robot, connections));
    }

    /// Other hubs keep copies of latched values, and may not know the key or its fate yet.
    pub fn handle_revoked(&mut self, keys: &[PublicKey]) {
        LinkMessage::list(keys, LinkMessage::Revoked).iter().for_each(|it| self.broadcast(it));
    }

    /// A client here has subscribed. With `resume`, it had the subscription before.
    pub fn want(&mut self, now: Time, pattern: &Pattern, resume: bool, peers: &Peers) {
        if self.membership.is_none() {
            return;
        }
        let count = self.wanted.entry(pattern.clone()).or_default();
        *count += 1;
        if *count == 1 {
            for link in self.links.greeted() {
                let resume = resume && peers[link].features.has(Feature::Sessions);
                let want = if resume { LinkMessage::WantAgain } else { LinkMessage::Want };
                self.decisions.send_at(now, link, &want(vec![pattern.to_string()]));
            }
        }
    }

    /// Its patterns stand until its links end, so that the others keep the flows for its clients.
    pub fn handle_drain(&mut self, peers: &Peers) {
        self.wanted.clear();
        let links = self.links.greeted().filter(|&it| peers[it].features.has(Feature::Sessions));
        links.for_each(|link| self.decisions.send(link, &LinkMessage::Draining));
    }

    pub fn unwant(&mut self, pattern: &Pattern) {
        if count_down(&mut self.wanted, pattern) {
            self.mirrors.handle_unwanted();
            self.broadcast(&LinkMessage::Unwant(pattern.to_string()));
        }
    }

    /// `None` if the mirror could not be opened.
    pub fn handle_mirror(&mut self, import: Import, mirror: Option<&Flow>) {
        self.mirrors.handle_opened(import, mirror, &mut self.decisions);
    }

    /// Passes a change on to the hub that the flow comes from.
    pub fn handle_audience(
        &mut self,
        since: Time,
        mirror: &Flow,
        audience: Audience,
        peers: &Peers,
    ) {
        self.mirrors.handle_audience(mirror);
        // One that has lost its name must not speak for a later mirror of the same flow.
        if let Some(origin) = mirror.origin().filter(|_| mirror.is_listed)
            && mirror.terms.qos.follows_demand()
            && peers.get(origin.link).is_some_and(|hub| hub.features.has(Feature::Demand))
        {
            let max_rate_hz = if audience.subscribed { audience.max_rate_hz } else { Some(0.0) };
            let demand = LinkMessage::Demand { generation: origin.generation, max_rate_hz };
            self.decisions.send_at(since, origin.link, &demand);
        }
    }

    pub fn handle_flow_ended(&mut self, now: Time, flow: &Flow) {
        if self.membership.is_some() {
            self.mirrors.handle_flow_ended(now, flow);
        }
    }

    /// Has another hub run one of its own Operations, for a caller who is allowed to.
    pub fn call_hub(&mut self, now: Time, call: PeerCall, reply: Reply<Outcome>) {
        let PeerCall { node, operation, params, deadline } = call;
        let key = self.links.to(node).filter(|(_, link)| link.is_greeted).map(|(key, _)| key);
        let Some((key, link)) = key.and_then(|key| Some((key, self.links.0.get_mut(&key)?))) else {
            return drop(reply.send(Err(out_of_reach(node))));
        };
        let (request, origin_us) = (link.add_call(reply), now.micros());
        let timeout_ms = deadline.since(now).as_millis() as u64;
        let params = params.into();
        let call = OperationRequest {
            request,
            operation,
            params,
            timeout_ms,
            origin_us,
            ..Default::default()
        };
        self.decisions.send_at(now, key, &LinkMessage::Call(call));
    }

    /// False if that hub is out of reach.
    pub fn send_r2r(&mut self, now: Time, node: NodeId, message: &[u8]) -> bool {
        let Some((key, Link { is_silent: false, .. })) = self.links.to(node) else { return false };
        self.decisions.command(key, LinkCommand::Send(StampedKind::R2r.wrap(now, message)));
        true
    }

    pub fn statuses(&self, mirrors: &Publications, exports: &Subscriptions) -> Vec<PeerStatus> {
        let status = |(node_id, _)| {
            let (key, link) = self.links.to(node_id).unzip();
            PeerStatus {
                node_id,
                state: link.map_or(PeerState::Lost, Link::state),
                robots: link.map_or(0, |link| link.robots.len()),
                flows_in: key.map_or(0, |key| mirrors.count(key)),
                flows_out: key.map_or(0, |key| exports.export_count(key)),
            }
        };
        let known = self.membership.iter().flat_map(Membership::known);
        known.filter(|&(_, is_member)| is_member).map(status).collect()
    }

    /// Entries that go when the clients behind them have gone, and one for the tick.
    pub fn entries(&self) -> usize {
        let own = self.wanted.len() + usize::from(self.next_tick.is_some());
        own + self.links.entries() + self.mirrors.entries() + self.polls.entries()
    }

    fn broadcast(&mut self, message: &LinkMessage) {
        self.links.greeted().for_each(|link| self.decisions.send(link, message));
    }
}
