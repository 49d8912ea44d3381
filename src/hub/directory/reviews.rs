//! Answers other threads, and brings what is already running into line with new rules, holds and
//! keys, with a robot's other machines, and with what other hubs say.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::Directory;
use super::federation::{Decision, Federation, PeerStatus, ThisHub};
use super::holds::Hold;
use super::input::{ActiveKey, Input, R2rBatch};
use super::listing::{self, Closed};
use super::machines::{NameRequest, Names, Waiting};
use super::peers::{Peer, PeerKind};
use super::refusals::Checked;
use super::subscriptions::{Access, Interest, Match, Occasion, Selection, closed_by_rules};
use super::tables::RequestKey;
use crate::hub::link::{NodeId, home_shard};
use crate::hub::policy::Policy;
use crate::hub::rules::{Action, Rules};
use crate::hub::selector::IdentityPattern;
use crate::identity::{PublicKey, Role};
use crate::ledger::DropReason;
use crate::time::Time;
use crate::wire::control::{Audience, Refusal};
use crate::wire::hello::Farewell;
use crate::wire::qos::{Class, Want};

impl Directory {
    pub fn handle_input(&mut self, now: Time, input: Input) {
        let links = &self.federation.links;
        match input {
            Input::Event(event) => self.handle_event(now, event),
            Input::LookedUp(pending, enrollment) => self.admit(now, *pending, enrollment),
            Input::Enrolled(keys, names) => {
                self.reserve_names(now, names);
                self.retain_keys(now, &keys.keys().copied().collect());
                self.set_terms(now, &keys);
            }
            Input::Answer(id, outcome) => self.calls.answer(now, id, outcome, &mut self.outbox),
            Input::SetRules(rules, reply) => _ = reply.send(self.set_rules(now, rules)),
            Input::Hold(holds, reply) => _ = reply.send(self.hold(holds)),
            Input::Release(patterns) => self.release(now, &patterns),
            Input::Reattribute(holds) => {
                holds.into_iter().for_each(|it| self.holds.reattribute(it))
            }
            Input::R2r(R2rBatch { publications, mut messages }, reply) => {
                messages.retain(|(node, message)| !self.send_r2r(now, *node, message));
                for (flow, qos, json) in publications {
                    self.publish(now, &flow, &qos, json);
                }
                let judge = |(node, message)| (message, self.knows_hub(node));
                _ = reply.send(messages.into_iter().map(judge).collect());
            }
            Input::Recorded(events) => self.publish_events(now, &events),
            Input::Unlatch(pattern, names, reply) => {
                _ = reply.send(self.flows.unlatch(&pattern, &names))
            }
            Input::Drain => self.drain(now),
            Input::Packet(packet, _) => self.handle_packet(now, &packet),
            Input::CallHub(call, reply) => self.federation.call_hub(now, *call, reply),
            Input::LearnOfHubs(hubs) => self.learn_of_hubs(hubs.iter().map(|&it| (it, true))),
            Input::RetireHub(node) => {
                self.federation.membership.iter_mut().for_each(|it| it.retire(node, links));
            }
            Input::Counts(reply) => _ = reply.send((self.outbox.drops, self.sizes())),
            Input::IsDraining(reply) => _ = reply.send(self.is_draining()),
            Input::Holds(reply) => _ = reply.send(self.holds.list()),
            Input::HeldRobots(reply) => _ = reply.send(self.held_robots()),
            Input::HeldRobotsOn(node, reply) => {
                let robots = links.to(node).into_iter().flat_map(|(_, link)| &link.robots);
                _ = reply.send(robots.filter(|it| self.holds.on(it).is_some()).cloned().collect());
            }
            Input::RobotsElsewhere(reply) => _ = reply.send(links.robots().collect()),
            Input::Peers(reply) => _ = reply.send(self.peers()),
            Input::HasLinkTo(node, reply) => {
                _ = reply.send(self.knows_hub(node).then(|| links.to(node).is_some()));
            }
            Input::Clients(after, reply) => {
                let Directory { peers, publications, subscriptions, .. } = self;
                _ = reply.send(listing::clients(after, peers, publications, subscriptions));
            }
            Input::Flows(pattern, left, reply) => {
                // A listing keeps to the flows that it began with, so that churn cannot prolong it.
                let left = left.unwrap_or(0..self.flows.next_generation());
                _ = reply.send(listing::flows(
                    &pattern,
                    left,
                    &self.flows,
                    &self.held_back,
                    |flow| {
                        let subscribers = self.subscriptions.subscribers(&flow.name, &self.peers);
                        listing::withheld(flow, subscribers, self.access())
                    },
                ));
            }
        }
    }

    pub fn set_rules(&mut self, now: Time, rules: Arc<Rules>) -> Closed {
        let is_about_access = !(rules.access.is_empty() && self.policy.rules.access.is_empty());
        let withheld = if is_about_access { self.withheld() } else { Vec::new() };
        self.policy = Policy::new(rules.clone());
        self.quotas.set_rules(rules, &self.peers, &mut self.outbox);
        self.review_access(now, withheld)
    }

    /// Cuts off the clients whose keys have expired, and gives the others their keys' scopes.
    pub fn set_terms(&mut self, now: Time, keys: &HashMap<PublicKey, ActiveKey>) {
        let terms = |peer: &Peer| keys.get(&peer.public_key?);
        self.disconnect_all(now, Farewell::Expired, |peer| {
            terms(peer).is_some_and(|it| it.expired)
        });
        let change = |peer: &Peer| {
            terms(peer).filter(|it| it.scope != peer.scope).map(|it| (peer.key, it.scope.clone()))
        };
        let changes = Vec::from_iter(self.peers.range(..).filter_map(change));
        if changes.is_empty() {
            return;
        }
        let withheld = self.withheld();
        for (key, scope) in changes {
            if let Some(peer) = self.peers.get_open(key) {
                peer.scope = scope;
            }
        }
        self.review_access(now, withheld);
    }

    /// Ends what is no longer allowed, and offers again what was `withheld` before the change.
    fn review_access(&mut self, now: Time, withheld: Vec<Match>) -> Closed {
        self.feeds.restart_all(&mut self.outbox);
        let closed = Closed {
            deliveries: self.cut_deliveries(),
            subscriptions: self.review_interests(),
            services: self.review_services(now),
            publications: self.review_publications(),
        };
        self.review_teams(now);
        withheld.into_iter().for_each(|pair| _ = self.offer(now, pair, Occasion::OldFlow));
        closed
    }

    fn review_interests(&mut self) -> usize {
        let interests = self.subscriptions.interests().iter();
        let refused =
            self.refused(Action::Subscribe, interests.map(|(key, it)| (key, it.pattern.as_str())));
        for (key, refusal) in &refused {
            self.unsubscribe(*key);
            self.refuse_interest(*key, refusal.clone(), None);
        }
        refused.len()
    }

    fn review_services(&mut self, now: Time) -> usize {
        let services = self.services.names().iter().map(|(key, name)| (key, &**name));
        let refused = self.refused(Action::Serve, services);
        refused
            .iter()
            .for_each(|(key, refusal)| self.end_service(now, *key, Some(refusal.clone())));
        refused.len()
    }

    fn refused<'a>(
        &self,
        action: Action,
        targets: impl Iterator<Item = (RequestKey, &'a str)>,
    ) -> Vec<(RequestKey, Refusal)> {
        let check =
            |key: RequestKey, it| self.peers[key.connection].authorize(&self.policy, action, it);
        targets.filter_map(|(key, target)| Some((key, check(key, target).err()?))).collect()
    }

    /// A running flow is never downgraded. It is closed, and its publisher asks again.
    fn review_publications(&mut self) -> usize {
        let mut count = 0;
        for flow in self.flows.listed().filter(|flow| flow.is_held_here()) {
            let Some(client) = self.flows.holder(&flow.name, &self.peers) else { continue };
            let granted = &flow.terms.qos;
            let why = match self.policy.grant_publisher(client.actor(), &flow.name, granted) {
                Ok((grant, _)) if grant == *granted => continue,
                Ok((_, changes)) => changes.join("; "),
                Err(refusal) => refusal.message,
            };
            self.outbox.evict(flow.id, closed_by_rules(why), Time::NEVER);
            count += 1;
        }
        count
    }

    pub fn hold(&mut self, holds: impl IntoIterator<Item = Hold>) -> Checked {
        let outcome = holds.into_iter().try_for_each(|hold| self.holds.add(hold));
        self.cut_deliveries();
        self.announce_holds();
        outcome
    }

    /// Lifts the holds of exactly these patterns. A robot that another covers stays held.
    pub fn release(&mut self, now: Time, patterns: &[IdentityPattern]) {
        let withheld = self.withheld();
        patterns.iter().for_each(|pattern| self.holds.remove(pattern));
        self.announce_holds();
        withheld.into_iter().for_each(|pair| _ = self.offer(now, pair, Occasion::OldFlow));
    }

    /// Each connected robot that is held, and whether all its connections have confirmed it.
    pub fn held_robots(&self) -> BTreeMap<String, bool> {
        self.holds.held_robots(&self.peers)
    }

    /// Cuts off every client whose key is not among these, and drops what such keys have latched.
    pub fn retain_keys(&mut self, now: Time, active: &HashSet<PublicKey>) {
        self.disconnect_all(now, Farewell::Revoked, |it| {
            it.public_key.is_some_and(|it| !active.contains(&it))
        });
        let gone = self.revocations.update(active, &self.flows);
        self.revocations.revoke(&gone, &mut self.flows);
        self.federation.handle_revoked(&gone);
    }

    /// Keeps these names from the credentials of patterns, and cuts off those that have one.
    pub fn reserve_names(&mut self, now: Time, enrolled_alone: HashSet<String>) {
        self.disconnect_all(now, Farewell::NameEnrolled, |it| {
            it.is_by_pattern && enrolled_alone.contains(&*it.name)
        });
        self.admission.reserve_names(enrolled_alone);
    }

    fn disconnect_all(&mut self, now: Time, farewell: Farewell, test: impl Fn(&Peer) -> bool) {
        let keys: Vec<_> = self.peers.range(..).filter(|it| test(it)).map(|it| it.key).collect();
        keys.into_iter().for_each(|key| self.disconnect(now, key, farewell));
        let mut absent = self.sessions.all_absent(None);
        absent.retain(|&key| test(&self.peers[key]));
        absent.into_iter().for_each(|key| self.end_session(key));
    }

    fn cut_deliveries(&mut self) -> usize {
        let access = Access { policy: &self.policy, holds: &self.holds };
        let subscribers =
            self.subscriptions.cut(&self.peers, &self.flows, access, &mut self.outbox);
        subscribers.iter().for_each(|&key| self.holds.start_cut(key));
        subscribers.len()
    }

    fn withheld(&self) -> Vec<Match> {
        self.subscriptions.withheld(&self.peers, &self.flows, self.access())
    }

    fn announce_holds(&mut self) {
        let Directory { holds, peers, subscriptions, outbox, .. } = self;
        peers.established_clients().for_each(|client| holds.announce(client, outbox));
        for flow in self.flows.listed().filter(|flow| flow.is_command()) {
            let mut subscribers = subscriptions.subscribers(&flow.name, peers);
            let hold = holds.on_flow(&flow.name).or(subscribers.find_map(|it| holds.on(&it.name)));
            outbox.mark_held(flow.id, hold.is_some());
        }
    }

    /// Settles which of a robot's machines has each name, and acts on it.
    pub(super) fn review_machines(&mut self, now: Time, name: &Arc<str>) {
        let Directory { peers, flows, publications, subscriptions, services, machines, .. } = self;
        let access = Access { policy: &self.policy, holds: &self.holds };
        machines.retain_waiting(name, |waiting| {
            let client = peers.get(waiting.key.connection).filter(|client| !client.is_closing);
            let NameRequest::Obey(generation) = waiting.request else { return client.is_some() };
            let pair = client.zip(flows.get(generation).filter(|flow| flow.is_listed));
            let select = |(client, flow)| subscriptions.select(waiting.key, client, flow, access);
            matches!(pair.map(select), Some(Selection::Recipient(_)))
        });
        let names = |key| {
            let interests = subscriptions.interests().of(key).map(|(_, interest)| interest);
            let obeying =
                interests.filter(|it| it.want.class.is_none_or(|it| it == Class::Command));
            Names {
                published: publications.of(key, flows).map(|flow| flow.name.clone()).collect(),
                served: services.names().of(key).map(|(_, name)| name.clone()).collect(),
                obeyed: obeying.map(|interest| interest.pattern.as_str().into()).collect(),
                all: false,
            }
        };
        let local = peers.named(name).map(|client| (client, names(client.key))).collect();
        let hubs = self.federation.links.hubs_with(name);
        let review = machines.review(now, name, local, &hubs, &mut self.outbox);
        review.reports.into_iter().for_each(|it| self.federation.send_reports(name.clone(), it));
        review.losers.into_iter().for_each(|key| self.disconnect(now, key, Farewell::OtherMachine));
        for Waiting { key, request, .. } in review.cleared {
            match request {
                _ if self.peers[key.connection].is_closing => {}
                NameRequest::Publish(request) => self.request_flow(now, key, *request),
                NameRequest::Serve(request) => self.request_service(now, key, request),
                NameRequest::Obey(generation) => {
                    self.offer(now, Match { interest: key, generation }, Occasion::OldFlow);
                }
            }
        }
    }

    /// For a new directory. `run` must differ each time that the hub starts.
    pub fn join_federation(&mut self, now: Time, node: NodeId, run: u64) {
        self.federation.join(now, self.admission.secret(), node, run);
        self.handle_timeout(now);
    }

    /// Takes a packet that is for no shard. `now` must have been read after it arrived.
    pub fn handle_packet(&mut self, now: Time, packet: &[u8]) {
        let (federation, hub) = self.federation(now);
        let link = federation.handle_packet(packet, hub);
        let Ok(Some(link)) = link.map_err(|reason| self.count_drop(reason)) else { return };
        let node = link.peer;
        let Some(key) = self.peers.take_key(home_shard(node, self.peers.shards())) else {
            return self.count_drop(DropReason::HandshakeRefused);
        };
        // No identity can have this name, so no quota or hold applies to it.
        let peer = Peer::new(now, key, format!("hub:{node}").into(), Role::Operator);
        self.peers.insert(Peer {
            kind: PeerKind::Hub,
            takes_reports: link.takes_reports,
            features: link.features,
            ..peer
        });
        self.calls.handle_connected(now, &self.peers[key], &mut self.outbox);
        self.federation.open_link(key, link);
        self.run_federation(now);
    }

    /// Sends an R2R message to the hub of `node`. False if that hub is out of reach.
    pub fn send_r2r(&mut self, now: Time, node: NodeId, message: &[u8]) -> bool {
        self.federation.send_r2r(now, node, message)
    }

    /// Every hub that has been heard of and has not said farewell, in order of node id.
    pub fn peers(&self) -> Vec<PeerStatus> {
        self.federation.statuses(&self.publications, &self.subscriptions)
    }

    /// Each hub that has been heard of, and whether it is a member: it has neither left nor been
    /// retired.
    pub fn known_hubs(&self) -> impl Iterator<Item = (NodeId, bool)> {
        self.federation.membership.iter().flat_map(|membership| membership.known())
    }

    fn knows_hub(&self, node: NodeId) -> bool {
        self.known_hubs().any(|(known, _)| known == node)
    }

    /// Adds hubs that an earlier run or another hub knows of. What is known already stands.
    pub fn learn_of_hubs(&mut self, hubs: impl IntoIterator<Item = (NodeId, bool)>) {
        if let Some(membership) = &mut self.federation.membership {
            hubs.into_iter().for_each(|(node, is_member)| membership.learn_of(node, is_member));
        }
    }

    /// With what it may read.
    pub(super) fn federation(&mut self, now: Time) -> (&mut Federation, ThisHub<'_>) {
        let hub = ThisHub {
            now,
            is_draining: self.is_draining(),
            peers: &self.peers,
            flows: &self.flows,
            takeovers: &self.takeovers,
            commanders: &self.commanders,
            revocations: &self.revocations,
            subscriptions: &self.subscriptions,
            services: &self.services,
            calls: &self.calls,
            policy: &self.policy,
        };
        (&mut self.federation, hub)
    }

    pub(super) fn run_federation(&mut self, now: Time) {
        while let (federation, hub) = self.federation(now)
            && let Some(decision) = federation.poll(hub)
        {
            self.carry_out(now, decision);
        }
    }

    fn carry_out(&mut self, now: Time, decision: Decision) {
        match decision {
            Decision::Command(shard, command) => self.outbox.command(shard, command),
            Decision::Proceed(pending) => self.resume(now, pending),
            Decision::Refuse(refused) => self.refuse_flow(refused),
            Decision::Standby(review_at, waiting) => self.put_on_standby(review_at, waiting),
            Decision::Contest(generation, claimant) => self.contest(now, generation, claimant),
            Decision::Unlist(generation) => self.flows.unlist(generation),
            Decision::RecordCommander(name, instance) => self.commanders.record(&name, instance),
            Decision::Revoke(keys) => self.revocations.revoke(&keys, &mut self.flows),

            Decision::OpenMirror(new, import) => {
                let generation = self.open_flow(now, new).ok();
                self.federation.handle_mirror(import, generation.map(|it| &self.flows[it]));
                let assumed = Audience { subscribed: true, ..Audience::default() };
                generation.inspect(|&it| self.announce_audience(now, it, Some(assumed)));
            }
            Decision::RefuseFlow(key, name, why) => self.refuse_interest(key, why, Some(name)),
            Decision::Subscribe { link, since, patterns, resume } => {
                for (number, pattern) in patterns {
                    let key = RequestKey::new(link, number);
                    let interest = Interest {
                        pattern,
                        want: Want::default(),
                        since,
                        is_new: false,
                        member: None,
                    };
                    let named = self.subscriptions.insert(key, interest, &self.flows);
                    self.resume_interest(now, key, resume);
                    if let Some(named) = named {
                        self.offer(now, named, Occasion::OldFlow);
                    }
                }
                self.catch_up(now, link);
            }
            Decision::Unsubscribe(interest) => self.unsubscribe(interest),
            Decision::Greeted(link) => self.announce_members(link),
            Decision::Member(key, pattern, news) => self.handle_membership(now, key, pattern, news),
            Decision::ImportShare(link, offer) => self.import_share(now, link, offer),
            Decision::RecallShare(link, offered) => self.recall_import(link, offered),
            Decision::Heard(link) => self.review_members(now, link),
            Decision::Accept(link, id) => self.accept(now, link, id),
            Decision::ForgetExport(id) => self.subscriptions.forget_export(id),
            Decision::Demand { generation, delivery, max_rate_hz, since } => {
                let audience = self.audience(generation);
                self.audiences.set_rate(generation, delivery, max_rate_hz);
                self.announce_audience(since, generation, audience);
            }

            // What is left is the start of a flow that has ended since.
            Decision::Call(link, message) => _ = self.handle_call_message(now, link, message),
            Decision::ReplaceService(key, successor) => {
                self.replace_service(now, key, &successor);
                self.announce_servers(now, &successor.operation);
            }
            Decision::Servers(operation) => self.review_servers(now, &operation),
            Decision::ServersLost(link, name, servers) => {
                self.await_servers(now, link, &name, servers)
            }
            Decision::Arrived(session, link) => self.follow_session(now, session, link),

            Decision::Replace(key) => self.disconnect(now, key, Farewell::Replaced),
            Decision::Moved(name, instance) => self.handle_move(now, &name, instance),
            Decision::Silent(link) => {
                self.share_hops(now, link);
                self.review_members(now, link);
                self.expect_returns(now);
            }
            Decision::RobotOnline(name) => {
                if self.peers.named(&name).any(|client| client.machine.is_some()) {
                    self.machines.watch(&name);
                }
                self.announce_online(now, &name);
            }
            Decision::RobotOffline(name, link, farewell) => {
                self.machines.forget_hub(&name, link);
                self.announce_departure(now, &name, farewell);
            }
            Decision::Reports(name, reports) => self.machines.handle_reports(&name, reports),
        }
    }
}
