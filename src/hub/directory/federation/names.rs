//! Who has a name, across hubs. No hub lists another's flows: a claim is put to all, and the one
//! that has the holder decides, by the rules that it has for its own clients. Names that two hubs
//! gave out while they could not hear each other are conflicts, which the lower node settles.

use std::sync::Arc;
use std::time::Duration;

use super::decisions::{Decision, Pending, Request, ThisHub};
use super::polls::{ForeignBid, OVERDUE};
use super::{Federation, TICK};
use crate::flow::name::Pattern;
use crate::hub::directory::calls::Trace;
use crate::hub::directory::flows::{Flow, Flows};
use crate::hub::directory::link_message::{Answer, Holding, LinkMessage, Question, Serving};
use crate::hub::directory::machines::{NameRequest, Waiting};
use crate::hub::directory::peers::Peer;
use crate::hub::directory::services::Reach;
use crate::hub::directory::tables::{RequestKey, sorted_set};
use crate::hub::directory::takeovers::{Claimant, Refused};
use crate::hub::message::ConnectionKey;
use crate::hub::viewer::Viewer;
use crate::identity::Role;
use crate::time::Time;
use crate::wire::control::{Claim, CloseCause, CloseReason, FlowClose, Refusal};

impl Federation {
    /// Announces a client's new flow to the hubs that were not `asked`, and a commander to all.
    pub fn handle_grant(
        &mut self,
        generation: u64,
        claim: Claim,
        asked: &[ConnectionKey],
        hub: ThisHub,
    ) {
        let flow = &hub.flows[generation];
        for link in self.links.greeted().filter(|it| flow.is_command() || !asked.contains(it)) {
            let news =
                holding(flow, hub).map(|it| Holding { is_news: claim != Claim::Restore, ..it });
            self.decisions.send_at(hub.now, link, &LinkMessage::Holding(Vec::from_iter(news)));
        }
    }

    /// Another hub's claim has won, or has found the name free.
    pub fn accept_bid(&mut self, from: RequestKey, name: &str, flows: &Flows) {
        self.forget_retained(name, flows);
        self.answer(from, Answer::Nothing);
    }

    pub fn refuse_bid(&mut self, from: RequestKey, refusal: Refusal) {
        self.answer(from, Answer::Refused(refusal));
    }

    /// This hub's servers of an Operation have changed.
    pub fn handle_servers(&mut self, operation: &Arc<str>, hub: ThisHub) {
        for link in self.links.greeted() {
            let news = match serving(operation, link, hub) {
                Some(servers) => LinkMessage::Serving(vec![servers]),
                None => LinkMessage::NotServing(operation.clone()),
            };
            self.decisions.send_at(hub.now, link, &news);
        }
    }

    /// Tells a new link of this hub's robots, and of the names that its clients want and have.
    pub(super) fn greet(&mut self, link: ConnectionKey, hub: ThisHub) {
        let robots = hub.peers.established_clients().filter(|peer| peer.role == Role::Robot);
        let robots = sorted_set(robots.map(|robot| robot.name.clone()).collect());
        let is_degraded = |name: &&Arc<str>| hub.peers.robots_named(name).all(|it| it.is_silent());
        let degraded =
            robots.iter().filter(is_degraded).filter(|_| hub.peers[link].resumes_calls());
        let wanted = sorted_set(self.wanted.keys().map(ToString::to_string).collect());
        let operations = sorted_set(hub.services.operations().collect());
        let services = operations.into_iter().filter_map(|name| serving(name, link, hub));
        // A message has room for many Operations, but not if each has many servers.
        let (single, pooled): (Vec<_>, Vec<_>) = services.partition(|it| it.others.is_empty());
        let holdings = hub.flows.listed().filter_map(|flow| holding(flow, hub));
        let lists = [
            LinkMessage::list(&robots, LinkMessage::Online),
            degraded.map(|name| LinkMessage::Degraded(name.clone(), true)).collect(),
            LinkMessage::list(&wanted, LinkMessage::Want),
            LinkMessage::list(&single, LinkMessage::Serving),
            pooled.into_iter().map(|servers| LinkMessage::Serving(vec![servers])).collect(),
            LinkMessage::list(&Vec::from_iter(holdings), LinkMessage::Holding),
        ];
        lists.iter().flatten().for_each(|message| self.decisions.send_at(hub.now, link, message));
    }

    pub(super) fn handle_question(
        &mut self,
        from: RequestKey,
        asked: Time,
        question: Question,
        hub: ThisHub,
    ) {
        let exists = |(pattern, reader): (Pattern, Viewer)| {
            let mut flows = hub.flows.matching(&pattern);
            flows.any(|flow| flow.may_export() && reader.sees_flow(&flow.name, flow.originals()))
        };
        match question {
            Question::Claim(bid) => self.handle_bid(ForeignBid { from, asked, bid }, hub),
            Question::Exists(text)
                if Question::parse_exists(&text, hub.policy).is_some_and(exists) =>
            {
                self.answer(from, Answer::Found)
            }
            // While the caller is connected here, the call could yet come.
            Question::Trace(call, sent_on)
                if hub.calls.connection_of(call.0).is_none()
                    && hub.calls.trace(call, sent_on) != Trace::Unknown =>
            {
                self.answer(from, Answer::Traced(hub.calls.trace(call, sent_on)))
            }
            Question::Exists(_) | Question::CaughtUp | Question::Trace(..) => {
                self.answer(from, Answer::Nothing)
            }
        }
    }

    pub(super) fn handle_bid(&mut self, theirs: ForeignBid, hub: ThisHub) {
        let Some(link) = self.links.0.get(&theirs.from.connection) else { return };
        let Some(ForeignBid { from, asked, bid }) = self.polls.defer_bid(theirs, link.is_lower)
        else {
            return;
        };
        let is_overtaken = hub.flows.held_here(&bid.name).is_some_and(|held| held.granted > asked);
        // Its hub has gone ahead, so the two flows are a conflict, if that one still runs.
        if is_overtaken && hub.now >= asked + OVERDUE {
            return self.answer(from, Answer::Nothing);
        }
        if let Err(refusal) = hub.commanders.check_claim(&bid.name, bid.claim, bid.instance) {
            return self.refuse_bid(from, refusal);
        }
        let holder = hub.flows.holder(&bid.name, hub.peers);
        if holder.is_some_and(|it| it.is_other_machine(&bid.identity, bid.machine)) {
            return self.answer(from, Answer::OtherMachine);
        }
        let Some(held) = hub.flows.held_here(&bid.name) else {
            return self.accept_bid(from, &bid.name, hub.flows);
        };
        self.decisions.send(from.connection, &LinkMessage::Wait(from.number));
        let claimant = Claimant { key: from, bid, request: None };
        self.decisions.push(Decision::Contest(held.generation, claimant));
    }

    pub(super) fn conclude(&mut self, mut pending: Pending, answer: Answer, hub: ThisHub) {
        let (key, out) = (pending.key, &mut self.decisions);
        if hub.peers.get(key.connection).is_none_or(|client| client.is_closing) {
            return;
        }
        match (&mut pending.request, answer) {
            (Request::Publish(..), Answer::Refused(refusal)) => {
                return out.push(Decision::Refuse(Refused { key, refusal }));
            }
            (Request::Publish(name, request), Answer::OtherMachine) => {
                let waiting =
                    Waiting::new(key, name.clone(), NameRequest::Publish(request.clone().into()));
                return out.push(Decision::Standby(hub.now + TICK, waiting));
            }
            (Request::Publish(name, _), _) => {
                // Its hub has given up the name, and its last messages are still on their way.
                if let Some(mirror) = hub.flows.named(name).filter(|it| it.retained().is_none())
                    && mirror.origin().is_some_and(|it| pending.answered.contains(&it.link))
                {
                    out.push(Decision::Unlist(mirror.generation));
                }
            }
            (Request::Resume(_, heard), Answer::Traced(trace)) => *heard = trace,
            (Request::Subscribe(request), Answer::Found) => request.must_exist = false,
            _ => {}
        }
        out.push(Decision::Proceed(pending));
    }

    /// `theirs` has its age as of now.
    pub(super) fn handle_holding(&mut self, link: ConnectionKey, theirs: Holding, hub: ThisHub) {
        let (flows, is_unasked) = (hub.flows, !(theirs.is_news || theirs.drives));
        if theirs.is_command
            && is_unasked
            && hub.commanders.was_replaced(&theirs.name, theirs.instance)
        {
            return self.decisions.send(link, &LinkMessage::Yield(theirs.generation));
        }
        let ours = flows.named(&theirs.name).and_then(|flow| holding(flow, hub));
        let Some(ours) = ours else { return self.acknowledge(theirs, flows) };
        let holder = flows.holder(&theirs.name, hub.peers);
        if holder.is_some_and(|it| it.is_other_machine(&theirs.identity, theirs.machine)) {
            // The review of the robot's machines settles this, and the loser gets its turn later.
            return;
        }
        if self.links.0[&link].is_lower {
            return self.decisions.send_at(hub.now, link, &LinkMessage::Holding(vec![ours]));
        }
        let (ours_stays, theirs_stays) = settle(&ours, &theirs);
        if !theirs_stays {
            self.decisions.send(link, &LinkMessage::Yield(theirs.generation));
        }
        if !ours_stays {
            self.give_up(ours.generation, hub);
        } else if ours.is_command {
            // Other hubs may have put the winner down as replaced.
            let news = LinkMessage::Holding(vec![Holding { is_news: true, ..ours }]);
            self.links.greeted().for_each(|link| self.decisions.send_at(hub.now, link, &news));
        }
        if theirs_stays {
            self.acknowledge(theirs, flows);
        }
    }

    pub(super) fn give_up(&mut self, generation: u64, hub: ThisHub) {
        let flow = hub.flows.get(generation);
        let Some(flow) = flow.filter(|flow| flow.is_held_here()) else { return };
        let publisher = flow.identity.as_deref();
        tracing::warn!(flow = %flow.name, publisher, "lost a name that was also claimed on another hub");
        let close = FlowClose::new(CloseReason::PublisherStopped)
            .because(CloseCause::TakenOver)
            .saying("it was also claimed on another hub, while the two were apart");
        self.decisions.close(flow, close);
        // Its offers may be waiting at other hubs for the name.
        for link in self.links.greeted() {
            let offered = hub.subscriptions.export(link, flow);
            if let Some(id) = offered.filter(|&id| hub.subscriptions.open_offer(link, id).is_some())
            {
                self.decisions.send(link, &LinkMessage::Retract(id));
            }
        }
    }

    /// Both hubs of a name that is served twice come to the same view of who must go.
    pub(super) fn settle_service(&mut self, theirs: &Serving, since: Time, hub: ThisHub) {
        let rivals = hub.services.of(&theirs.operation).iter().filter(|ours| {
            let has_moved = ours.is_away() && ours.terms.session == theirs.session;
            (theirs.reach != Reach::Away || !ours.is_own)
                && (has_moved || ours.terms.mode.excludes(theirs.mode))
        });
        for ours in rivals {
            let (own_age, other_age) = (hub.now.since(ours.since), hub.now.since(since));
            let loses = |server: &Peer| {
                !server.is_other_machine(&theirs.identity, theirs.machine)
                    && !keeps_name(server.name == theirs.identity, own_age, other_age)
            };
            if ours.is_away() || loses(&hub.peers[ours.key.connection]) {
                self.decisions.push(Decision::ReplaceService(ours.key, theirs.clone()));
            }
        }
    }

    fn answer(&mut self, to: RequestKey, answer: Answer) {
        self.decisions.send(to.connection, &LinkMessage::Answer(to.number, answer));
    }

    fn acknowledge(&mut self, Holding { name, instance, is_command, .. }: Holding, flows: &Flows) {
        self.forget_retained(&name, flows);
        self.mirrors.review(&name);
        if is_command {
            self.decisions.push(Decision::RecordCommander(name, instance));
        }
    }

    /// A new flow of the name, anywhere, outdates its latched value.
    fn forget_retained(&mut self, name: &str, flows: &Flows) {
        if let Some(flow) = flows.named(name).filter(|flow| flow.retained().is_some()) {
            self.decisions.push(Decision::Unlist(flow.generation));
        }
    }
}

/// Whether each of the two keeps the name.
fn settle(ours: &Holding, theirs: &Holding) -> (bool, bool) {
    let is_same_identity = ours.identity == theirs.identity;
    let is_same_client = is_same_identity && ours.instance == theirs.instance;
    if (ours.is_command || theirs.is_command) && !is_same_client {
        // A robot must not change drivers unasked, so in doubt it gets neither.
        return (ours.drives && !theirs.drives, theirs.drives && !ours.drives);
    }
    let ours_wins = keeps_name(is_same_identity, ours.age, theirs.age);
    (ours_wins, !ours_wins)
}

/// As on one hub: an identity displaces itself, and no other.
fn keeps_name(is_same_identity: bool, own_age: Duration, other_age: Duration) -> bool {
    is_same_identity == (own_age < other_age)
}

/// `None` unless a client of this hub publishes the flow.
fn holding(flow: &Flow, hub: ThisHub) -> Option<Holding> {
    let client = hub.peers.get(flow.publisher.filter(|_| flow.is_held_here())?.connection)?;
    Some(Holding {
        name: flow.name.clone(),
        generation: flow.generation,
        identity: client.name.clone(),
        machine: client.machine,
        instance: client.instance,
        age: hub.now.since(flow.granted),
        is_command: flow.is_command(),
        drives: flow.is_command() && hub.has_robot_subscriber(&flow.name),
        is_news: false,
    })
}

/// All of this hub's servers of an Operation that the hub at the end of `link` can use.
fn serving(operation: &str, link: ConnectionKey, hub: ThisHub) -> Option<Serving> {
    let can_wait = hub.peers.get(link).is_some_and(Peer::resumes_calls);
    let usable =
        hub.services.of(operation).iter().filter(|it| it.is_own && (can_wait || !it.is_away()));
    let mut all = usable.map(|it| Serving { age: hub.now.since(it.since), ..it.terms.clone() });
    let first = all.next()?;
    Some(Serving { others: all.collect(), ..first })
}
