//! Gives each of a group's flows to one member, and hands it over when the members change.
//!
//! A member's hop keeps each reliable message until the member's program has finished with it.
//! Such a hop is never dropped with its subscriber: its shard gives it back, and the next member
//! borrows from it. A member on another hub is an interest of the link, with hops of its own.

use std::sync::Arc;
use std::time::Duration;

use super::Directory;
use super::flows::{NewFlow, Publisher};
use super::groups::{GroupKey, Import, Line, MAX_MEMBERS, Recall, Share, Stage, key_of, name_in};
use super::link_message::{LinkMessage, Membership, Offer};
use super::peers::PeerKind;
use super::refusals::{Checked, check_limit};
use super::services::Reach;
use super::subscriptions::{GROUPS, Interest, Match, Occasion};
use super::tables::RequestKey;
use crate::flow::name::Pattern;
use crate::hub::link::LinkCommand;
use crate::hub::message::{Command, ConnectionKey, Lender};
use crate::time::Time;
use crate::wire::control::{CloseReason, Control, Empty, FlowClose};
use crate::wire::frame::FlowId;
use crate::wire::qos::Want;

/// How many names one turn may hand over, so that a wide group holds up no other client.
const REVIEWS_PER_TURN: usize = 256;
const NEXT_TURN: Duration = Duration::from_millis(1);

/// Members.
/// What is kept for groups counts against this name, which no identity can have.
const ALL_GROUPS: &str = "hub:groups";

impl Directory {
    pub(super) fn check_group(&self, client: ConnectionKey, name: &str) -> Checked<GroupKey> {
        let group = key_of(&self.peers[client], name, &self.policy)?;
        let is_here =
            |it: &&RequestKey| self.peers.get(it.connection).is_some_and(|it| it.is_client());
        let count = self.groups.members_of(&group).iter().filter(is_here).count();
        check_limit(count, MAX_MEMBERS, "members of a group").map(|()| group)
    }

    /// Whether a client that is joining a group has been asked to connect again first, to a shard
    /// with fewer of its members. Only a connection that has nothing else is worth that.
    pub(super) fn move_for_group(&mut self, key: ConnectionKey, name: &str) -> bool {
        let client = &self.peers[key];
        let is_bare = self.subscriptions.interests().count(key) == 0
            && self.publications.count(key) == 0
            && self.services.names().count(key) == 0;
        let fewest = (0..self.peers.shards()).map(|it| self.groups.placed_on(name, it)).min();
        let moves = client.group.is_none()
            && is_bare
            && Some(self.groups.placed_on(name, key.id.shard())) > fewest;
        if moves {
            self.outbox.send(key, Control::Reconnect(Empty {}));
        }
        moves
    }

    /// For a client's interest that has just been made.
    pub(super) fn join_group(&mut self, now: Time, key: RequestKey, group: GroupKey, resume: bool) {
        if let Some(client) = self.peers.get_open(key.connection).filter(|it| it.group.is_none()) {
            self.groups
                .place(client.group.insert(name_in(&group).into()), key.connection.id.shard());
        }
        self.groups.join(now, key, group, None);
        self.announce_member(key, resume, None);
        self.take_spares(now, key, resume);
    }

    /// Its interest has ended. It closes its hops itself, having said how far it has read.
    pub(super) fn leave_group(&mut self, key: RequestKey) {
        if let Some(member) = self.groups.leave(key)
            && self.peers[key.connection].is_client()
            // Its flows are to be kept, as for any member that is away.
            && !self.is_draining()
        {
            self.federation.tell_of_groups(None, &LinkMessage::MemberLeft(member.id), &self.peers);
        }
    }

    /// A connection has fallen silent, is heard again, or is ending.
    pub(super) fn review_members(&mut self, now: Time, connection: ConnectionKey) {
        let members = self.groups.members_on(connection);
        for &key in &members {
            self.announce_member(key, false, None);
            self.groups
                .member(key)
                .map(|it| it.group.clone())
                .into_iter()
                .for_each(|it| self.groups.review(now, it));
        }
        // Their own hubs have all that it has not finished with.
        if members.first().is_some_and(|&key| self.reach_of(key) != Reach::Heard) {
            let is_its = |&hop: &FlowId| {
                self.subscriptions
                    .delivery(hop)
                    .is_some_and(|it| it.interest.connection == connection)
            };
            for hop in Vec::from_iter(self.groups.imports().filter(is_its)) {
                self.subscriptions.end_parked(hop, FlowClose::handed_over(), &mut self.outbox);
            }
        }
    }

    /// The rules or scopes have changed, and with them who may read what and who is of which team.
    pub(super) fn review_teams(&mut self, now: Time) {
        for key in self.groups.all_members() {
            let Some(group) = self.groups.member(key).map(|it| it.group.clone()) else { continue };
            self.groups.review(now, group.clone());
            let client = &self.peers[key.connection];
            match client.is_client().then(|| key_of(client, name_in(&group), &self.policy)) {
                Some(Ok(same)) if same == group => self.announce_member(key, false, None),
                Some(Ok(other)) => {
                    self.leave_group(key);
                    self.join_group(now, key, other, false);
                    self.subscriptions.begin_backlog(now, key, &self.flows);
                }
                Some(Err(refusal)) => {
                    let is_open = !client.is_closing;
                    self.unsubscribe(key);
                    if is_open {
                        self.refuse_interest(key, refusal, None);
                    }
                }
                None => {}
            }
        }
    }

    /// Tells a new link of this hub's members.
    pub(super) fn announce_members(&mut self, link: ConnectionKey) {
        for key in self.groups.all_members() {
            self.announce_member(key, true, Some(link));
        }
    }

    /// Another hub's member has joined or changed. `key` is the interest that stands for it here.
    pub(super) fn handle_membership(
        &mut self,
        now: Time,
        key: RequestKey,
        pattern: Pattern,
        news: Membership,
    ) {
        let Membership { id, group, reliability, reach, resume, .. } = news;
        let is_new = self.groups.member(key).is_none();
        if is_new {
            self.groups.join(now, key, group.clone(), Some(id));
        }
        self.groups.member_mut(key).into_iter().for_each(|member| member.reach = reach);
        self.groups.review(now, group);
        if is_new {
            let want = Want { reliability, ..Want::default() };
            let interest = Interest { pattern, want, since: now, is_new: false, member: Some(id) };
            let named = self.subscriptions.insert(key, interest, &self.flows);
            self.take_spares(now, key, resume);
            named.inspect(|&named| _ = self.offer(now, named, Occasion::OldFlow));
            self.catch_up(now, key.connection);
        }
    }

    fn announce_member(&mut self, key: RequestKey, resume: bool, to: Option<ConnectionKey>) {
        let found = self.groups.member(key).zip(self.subscriptions.interests().get(key));
        if let Some((member, interest)) = found.filter(|_| self.peers[key.connection].is_client()) {
            let news = LinkMessage::Member(Membership {
                id: member.id,
                group: member.group.clone(),
                pattern: interest.pattern.to_string(),
                reliability: interest.want.reliability,
                reach: self.reach_of(key),
                resume,
            });
            self.federation.tell_of_groups(to, &news, &self.peers);
        }
    }

    fn reach_of(&self, key: RequestKey) -> Reach {
        let said = self.groups.member(key).map_or(Reach::Heard, |member| member.reach);
        match self.peers.get(key.connection).filter(|peer| !peer.is_closing) {
            None => Reach::Away,
            Some(peer) if peer.is_silent() || self.federation.links.is_silent(peer.key) => {
                said.max(Reach::Silent)
            }
            Some(_) => said,
        }
    }

    /// A group that has come back to this hub goes on from what was kept for such subscribers.
    fn take_spares(&mut self, now: Time, key: RequestKey, resume: bool) {
        let found = self.groups.member(key).zip(self.subscriptions.interests().get(key));
        let Some((member, interest)) = found.filter(|it| resume && it.0.is_first) else { return };
        let spares = self.sessions.lenders.matching(now, &interest.pattern, "").into_iter();
        let (group, spares) =
            (member.group.clone(), Vec::from_iter(spares.map(|it| (it.0, it.1.hop))));
        for (generation, hop) in spares {
            self.add_share(now, &group, generation, Stage::Spare(hop));
        }
    }
}

/// The flows of this hub.
impl Directory {
    /// A flow matches a member's interest, and so is its group's.
    pub(super) fn offer_to_group(&mut self, now: Time, Match { interest, generation }: Match) {
        let member = self.groups.member(interest);
        let is_due = |is_first| is_first || self.flows[generation].retained().is_none();
        if let Some(group) = member.filter(|it| is_due(it.is_first)).map(|it| it.group.clone()) {
            self.add_share(now, &group, generation, Stage::Waiting);
        }
    }

    pub(super) fn settle_groups(&mut self, now: Time) {
        for line in self.groups.take_reviews(now, REVIEWS_PER_TURN, now + NEXT_TURN) {
            self.groups.get_mut(&line).into_iter().for_each(|it| it.declined.clear());
            self.settle(now, &line, true);
        }
        while let Some(line) = self.groups.pop_expired(now) {
            self.give_up_unclaimed(&line);
            if self.groups.get(&line).is_some_and(|it| it.shares.is_empty()) {
                self.groups.forget(&line);
            }
        }
    }

    /// A member's shard has taken a hop from it, and keeps it for the next.
    pub(super) fn handle_given_back(&mut self, now: Time, hop: FlowId, is_refusal: bool) {
        if let Some(delivery) = self.subscriptions.mark_parked(hop) {
            self.subscriptions.adopt(hop, GROUPS);
            self.sessions.parked.add(hop, &ALL_GROUPS.into());
            self.uncount_delivery(now, hop, &delivery);
            self.catch_up(now, delivery.interest.connection);
        }
        match self.groups.share_on(hop) {
            Some((line, share)) => self.take_back(now, &line, share, Stage::Kept(hop), is_refusal),
            None => self.release_kept(hop),
        }
        self.end_import(hop);
    }

    /// Any hop has closed.
    pub(super) fn handle_share_closed(&mut self, now: Time, hop: FlowId, missed: bool) {
        self.end_import(hop);
        let Some((line, share)) = self.groups.share_on(hop) else { return };
        match self.flows.get(share.generation) {
            Some(flow) if flow.is_listed && flow.retained().is_none() && !missed => {
                self.take_back(now, &line, share, Stage::Waiting, true)
            }
            _ => {
                self.groups.remove_share(&line, share.generation);
                self.settle(now, &line, false);
            }
        }
    }

    /// A hop has been accepted, so the next flow of its name may follow it.
    pub(super) fn handle_share_accepted(&mut self, now: Time, hop: FlowId) {
        self.groups.share_on(hop).inspect(|(line, _)| self.settle(now, line, false));
    }

    /// A flow has ended, and what is not on its way or kept is of no more use.
    pub(super) fn handle_shared_flow_ended(&mut self, now: Time, name: &Arc<str>, generation: u64) {
        for line in self.groups.sharing(generation).into_iter().map(|group| (group, name.clone())) {
            if self
                .shares_of(&line)
                .iter()
                .any(|it| it.generation == generation && it.stage == Stage::Waiting)
            {
                self.groups.remove_share(&line, generation);
                self.settle(now, &line, false);
            }
        }
    }

    /// Commands go to no group, and another hub's flow is for that hub to give.
    fn add_share(&mut self, now: Time, group: &GroupKey, generation: u64, stage: Stage) {
        let flow = &self.flows[generation];
        if flow.kind != PeerKind::Hub
            && !flow.is_command()
            && !self.groups.has_share(group, generation)
        {
            let line = (group.clone(), flow.name.clone());
            self.groups.add_share(&line, generation, stage);
            self.settle(now, &line, false);
        }
    }

    fn take_back(&mut self, now: Time, line: &Line, share: Share, stage: Stage, is_refusal: bool) {
        if let Stage::Given { member, recall: Recall::None, .. } = share.stage
            && let Some(assignment) = self.groups.get_mut(line).filter(|_| is_refusal)
        {
            assignment.declined.push(member);
        }
        self.groups.set_stage(line, share.generation, stage);
        self.settle(now, line, false);
    }

    /// Picks a name's member, takes its flows from any other, and gives them out in their order.
    fn settle(&mut self, now: Time, line: &Line, may_rebalance: bool) {
        let mut chosen = self.choose_member(line, may_rebalance);
        while !self.move_shares(now, line, chosen) {
            self.groups.get_mut(line).into_iter().for_each(|it| it.declined.extend(chosen));
            chosen = self.choose_member(line, false);
        }
        let is_disbanded = self.groups.members_of(&line.0).is_empty();
        if is_disbanded {
            self.give_up_unclaimed(line);
        }
        let is_idle = self.groups.get(line).is_some_and(|it| it.shares.is_empty());
        if is_idle && !self.groups.remembers(line) {
            return self.groups.forget(line);
        }
        let until = now + self.calls.session_lifetime();
        self.groups.set_expiry(line, (is_idle || chosen.is_none()).then_some(until));
    }

    /// A name stays with its member unless that is out of reach while another is not or, with
    /// `may_rebalance`, has two names more than another.
    fn choose_member(&mut self, line: &Line, may_rebalance: bool) -> Option<RequestKey> {
        let assignment = self.groups.get(line)?;
        let Some(share) = assignment.shares.front() else { return assignment.member() };
        let (flow, members) = (self.flows.get(share.generation), self.groups.members_of(&line.0));
        let standing = |key: RequestKey| {
            let (interest, peer) =
                (self.subscriptions.interests().get(key)?, &self.peers[key.connection]);
            let may_have = flow.is_none_or(|flow| match peer.is_client() {
                true => self.access().withholding(peer, flow).is_none(),
                false => flow.may_export(),
            });
            let member = self.groups.member(key).filter(|it| it.group == line.0)?;
            let is_fit =
                may_have && interest.pattern.covers(&line.1) && !assignment.declined.contains(&key);
            Some((self.reach_of(key), member.load)).filter(|it| is_fit && it.0 != Reach::Away)
        };
        // What the hub publishes itself has no positions to go on from.
        let may_rebalance = may_rebalance && flow.is_none_or(|it| it.kind != PeerKind::Local);
        let present = assignment.member().and_then(|key| Some((standing(key)?, key)));
        if let Some(((Reach::Heard, _), key)) = present.filter(|_| !may_rebalance) {
            return Some(key);
        }
        // Flows that end as soon as they begin load no one, so equals take turns.
        let first = share.generation as usize % members.len().max(1);
        let turns = members[first..].iter().chain(&members[..first]);
        let best = turns.filter_map(|&key| Some((standing(key)?, key))).min_by_key(|it| it.0);
        let chosen = match (present, best) {
            (Some(((reach, load), key)), Some(((best_reach, least), _)))
                if reach == best_reach && (reach != Reach::Heard || load <= least + 1) =>
            {
                Some(key)
            }
            (_, best) => best.map(|it| it.1),
        };
        self.groups.assign(line, chosen);
        chosen
    }

    /// False if `to` may not have one of the flows.
    fn move_shares(&mut self, now: Time, line: &Line, to: Option<RequestKey>) -> bool {
        let shares = self.shares_of(line);
        let mut is_clear = true;
        for &Share { generation, stage, .. } in &shares {
            if let Stage::Given { hop, member, recall } = stage
                && (Some(member) != to || recall != Recall::None)
            {
                is_clear = false;
                let recall = self.recall(hop, member, recall);
                self.groups.set_stage(line, generation, Stage::Given { hop, member, recall });
            }
        }
        for share in shares {
            let hop = match (share.stage, to.filter(|_| is_clear)) {
                (Stage::Given { hop, .. }, _) => Some(hop),
                (_, Some(member)) => match self.give(now, line, share, member) {
                    Ok(hop) => hop,
                    Err(()) => return false,
                },
                (Stage::Waiting, None) => {
                    self.keep(line, share.generation);
                    None
                }
                _ => None,
            };
            // An offer that waits for a loan could be overtaken by the next.
            let is_open = |(hop, to): (FlowId, RequestKey)| {
                self.subscriptions.open_offer(to.connection, hop).is_some()
            };
            is_clear &= !(hop.zip(to).is_some_and(is_open)
                && self.flows.get(share.generation).is_some_and(|it| it.has_positions));
        }
        true
    }

    /// Gives the member's hop, unless nothing is left of the flow.
    fn give(
        &mut self,
        now: Time,
        line: &Line,
        share: Share,
        member: RequestKey,
    ) -> Result<Option<FlowId>, ()> {
        let Share { generation, stage, is_begun } = share;
        let lender = match stage {
            Stage::Kept(hop) => Some(Lender { hop, is_last: true }),
            Stage::Spare(hop) if self.subscriptions.may_lend(hop) => {
                Some(Lender { hop, is_last: false })
            }
            _ => None,
        };
        if lender.is_none() && !self.flows.get(generation).is_some_and(|flow| flow.is_listed) {
            self.groups.remove_share(line, generation);
            return Ok(None);
        }
        let occasion = if is_begun { Occasion::HandedOver } else { Occasion::OldFlow };
        let hop =
            self.deliver(now, Match { interest: member, generation }, occasion, lender).ok_or(())?;
        self.groups.set_stage(line, generation, Stage::Given { hop, member, recall: Recall::None });
        // A member that takes the flow as best-effort borrows nothing.
        if let Stage::Kept(old) = stage
            && self.subscriptions.delivery(hop).is_some_and(|it| it.holder.is_none())
        {
            self.release_kept(old);
        }
        Ok(Some(hop))
    }

    /// Keeps a reliable flow that no member can be given just now.
    fn keep(&mut self, line: &Line, generation: u64) {
        let flow =
            self.flows.get(generation).filter(|it| it.has_positions && it.publisher.is_some());
        if let Some(flow) = flow.filter(|_| self.sessions.parked.has_room(ALL_GROUPS))
            && let Some(hop) = self.subscriptions.park_for_group(flow, &mut self.outbox)
        {
            self.sessions.parked.add(hop, &ALL_GROUPS.into());
            self.flows.count_kept_hops(generation, 1);
            self.groups.set_stage(line, generation, Stage::Kept(hop));
        }
    }

    /// A member that can answer says first how far it has got, so that the next repeats nothing.
    fn recall(&mut self, hop: FlowId, member: RequestKey, so_far: Recall) -> Recall {
        let can_answer = self.reach_of(member) == Reach::Heard
            && self.subscriptions.open_offer(member.connection, hop).is_none()
            && self.subscriptions.delivery(hop).is_some_and(|it| it.holder.is_some());
        let recall = if can_answer { Recall::Asked } else { Recall::Forced };
        match recall {
            _ if recall <= so_far => return so_far,
            Recall::Asked if self.peers[member.connection].is_client() => {
                self.outbox.send_on(member.connection, hop, Control::Recall(Empty {}))
            }
            Recall::Asked => {
                let message = LinkMessage::Recall(hop);
                self.federation.tell_of_groups(Some(member.connection), &message, &self.peers)
            }
            _ => self.subscriptions.end_parked(hop, FlowClose::handed_over(), &mut self.outbox),
        }
        recall
    }

    /// Stops keeping what no member has. A flow that is still running may yet get one.
    fn give_up_unclaimed(&mut self, line: &Line) {
        let is_disbanded = self.groups.members_of(&line.0).is_empty();
        for Share { generation, stage, .. } in self.shares_of(line) {
            match stage {
                Stage::Given { .. } => continue,
                Stage::Kept(hop) => self.release_kept(hop),
                Stage::Waiting | Stage::Spare(_) => {}
            }
            match self.flows.get(generation) {
                Some(flow) if flow.is_listed && flow.retained().is_none() && !is_disbanded => {
                    self.groups.set_stage(line, generation, Stage::Waiting)
                }
                _ => self.groups.remove_share(line, generation),
            }
        }
    }

    fn release_kept(&mut self, hop: FlowId) {
        let close = FlowClose::new(CloseReason::FlowExpired);
        self.subscriptions.end_parked(hop, close, &mut self.outbox);
    }

    fn shares_of(&self, line: &Line) -> Vec<Share> {
        self.groups.get(line).map(|it| it.shares.iter().copied().collect()).unwrap_or_default()
    }
}

/// The flows that other hubs give to this hub's members.
impl Directory {
    /// Each gets a flow here that no one else is offered.
    pub(super) fn import_share(&mut self, now: Time, link: ConnectionKey, offer: Offer) {
        let Offer { id: offered, flow, instance, member, .. } = offer;
        let occasion = if flow.handed_over { Occasion::HandedOver } else { Occasion::NewFlow };
        let publisher = Some(Publisher { connection: link, instance });
        let new = NewFlow {
            offer: flow,
            kind: PeerKind::Hub,
            publisher,
            granted: Time::LONG_AGO,
            author: None,
        };
        let member = member.and_then(|id| self.groups.with_id(id));
        let interest =
            member.filter(|&key| self.reach_of(key) == Reach::Heard && !self.is_draining());
        let mirror = interest.and_then(|_| self.flows.open_unlisted(new, &mut self.outbox).ok());
        let mut answer = LinkMessage::Decline(offered);
        if let Some((interest, flow)) = interest.zip(mirror) {
            self.publications.count_flow(flow, 1, &mut self.quotas);
            let (generation, mirror) = (flow.generation, flow.id);
            match self.deliver(now, Match { interest, generation }, occasion, None) {
                Some(hop) => {
                    self.groups.add_import(hop, Import { link, offered, generation });
                    let alias = Command::Link(link, LinkCommand::Alias(offered, mirror));
                    self.outbox.command(link.id.shard(), alias);
                    answer = LinkMessage::Accept { offered, mirror };
                }
                None => {
                    self.outbox.evict(mirror, FlowClose::new(CloseReason::Unsubscribe), Time::NEVER)
                }
            }
        }
        self.federation.tell_of_groups(Some(link), &answer, &self.peers);
    }

    pub(super) fn recall_import(&mut self, link: ConnectionKey, offered: FlowId) {
        if let Some(hop) = self.groups.imported(link, offered)
            && let Some(member) = self.subscriptions.delivery(hop).map(|it| it.interest)
        {
            self.recall(hop, member, Recall::None);
        }
    }

    /// Gives a flow back to its hub, once its member's hop has ended.
    fn end_import(&mut self, hop: FlowId) {
        let flow = self.groups.remove_import(hop).and_then(|it| self.flows.get(it.generation));
        if let Some(flow) = flow.filter(|flow| flow.publisher.is_some()) {
            self.outbox.evict(flow.id, FlowClose::new(CloseReason::Unsubscribe), Time::NEVER);
        }
    }
}
