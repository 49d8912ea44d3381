//! Takes a session through the directory: its connection ends, flows are kept for it, and it comes
//! back or runs out.

use std::sync::Arc;

use super::Directory;
use super::peers::{Peer, PeerKind};
use super::sessions::{RETURN_TIME, Shared, Turn, holder};
use super::subscriptions::{Interest, Match, Occasion, Selection};
use super::tables::{RequestKey, sorted_set};
use crate::hub::message::{ConnectionKey, Lender};
use crate::identity::Role;
use crate::time::Time;
use crate::wire::control::{CloseReason, FlowClose};
use crate::wire::features::Feature;
use crate::wire::frame::FlowId;
use crate::wire::hello::Farewell;

/// Whether a peer may come back after this farewell, for what it has missed.
fn may_return(peer: &Peer, farewell: Farewell) -> bool {
    let has_left = farewell == Farewell::HubShutdown && peer.kind == PeerKind::Hub;
    peer.features.has(Feature::Sessions)
        && (has_left || matches!(farewell, Farewell::Silence | Farewell::Replaced))
}

impl Directory {
    /// Has new reliable flows kept for a while, for subscribers that are on their way to this hub.
    pub fn expect_returns(&mut self, now: Time) {
        self.sessions.expect_returns(now);
    }

    /// A connection is ending. Its reliable interests stay if it may come back.
    pub(super) fn leave(&mut self, now: Time, key: ConnectionKey, farewell: Farewell) {
        let (peer, interests) = (&self.peers[key], self.subscriptions.interests());
        // A robot that reboots can be back before its old connection has been silent for long enough.
        let is_restarted = |old: &Interest| {
            let others =
                self.peers.robots_named(&peer.name).filter(|it| it.instance != peer.instance);
            let mut others = others.flat_map(|other| interests.of(other.key));
            peer.silent_since.is_some_and(|silent| {
                others.any(|(_, it)| it.is_new && it.since > silent && it.pattern == old.pattern)
            })
        };
        let is_worth_keeping = |it: &Interest| it.may_be_reliable() && !is_restarted(it);
        let (kept, others): (Vec<_>, Vec<_>) =
            interests.of(key).map(|(key, it)| (key, is_worth_keeping(it))).partition(|it| it.1);
        let is_kept = may_return(peer, farewell)
            && !kept.is_empty()
            && !self.is_draining()
            && self.sessions.begin_absence(now, peer);
        if peer.kind == PeerKind::Hub {
            self.share_hops(now, key);
            self.expect_returns(now);
        }
        for (generation, hop) in self.sessions.hops_of(key, None) {
            self.part_with(now, hop);
            // A client may have withdrawn an interest, and not yet closed its flows.
            let is_wanted = self.subscriptions.delivery(hop).is_some_and(|delivery| {
                let interest = self.subscriptions.interests().get(delivery.interest);
                interest.is_some() || !self.peers[key].is_client()
            });
            if !is_kept || !is_wanted || !self.sessions.parked.has_room(&self.peers[key].name) {
                self.release_hop(generation, hop, CloseReason::Unsubscribe);
            }
        }
        kept.iter().for_each(|interest| self.subscriptions.end_backlog(interest.0));
        let ended = others.into_iter().chain(kept.into_iter().filter(|_| !is_kept));
        ended.for_each(|interest| self.unsubscribe(interest.0));
        if !is_kept {
            self.sessions.end_lines(RequestKey::new(key, 0));
        }
    }

    /// Lets subscribers that have moved from a hub, or to one, borrow from what was on its way there.
    pub(super) fn share_hops(&mut self, now: Time, key: ConnectionKey) {
        let owner = Some(&self.peers[key]).filter(|it| !it.is_client()).map(|it| it.name.clone());
        for (generation, hop) in self.sessions.hops_of(key, None) {
            let lender = Shared { hop, until: now + RETURN_TIME, owner: owner.clone() };
            self.sessions.lenders.insert(&self.flows[generation].name, generation, lender);
        }
    }

    /// A client has connected to another hub.
    pub(super) fn handle_move(&mut self, now: Time, name: &Arc<str>, instance: u64) {
        let left = Vec::from_iter(self.peers.of_instance(name, instance).map(|client| client.key));
        left.into_iter().for_each(|key| self.disconnect(now, key, Farewell::Replaced));
        for key in self.sessions.absent_of(name, instance) {
            self.share_hops(now, key);
        }
    }

    /// Gives a new interest what was kept for it. With `resume`, it may have come from elsewhere.
    pub(super) fn resume_interest(&mut self, now: Time, key: RequestKey, resume: bool) {
        let (peer, interests) = (&self.peers[key.connection], self.subscriptions.interests());
        let interest = interests.get(key).filter(|interest| interest.may_be_reliable());
        let Some(Interest { pattern, member, .. }) =
            interest.filter(|_| peer.features.has(Feature::Sessions))
        else {
            return;
        };
        let (own, is_client) = (holder(peer, key), peer.is_client());
        let mut earlier = self.sessions.absent_of(&peer.name, peer.instance).into_iter();
        // This hub numbers another hub's interests, afresh on each link.
        let old = earlier.find_map(|old| match is_client {
            true => Some(RequestKey::new(old, key.number))
                .filter(|&old| interests.get(old).is_some_and(|it| it.pattern == *pattern)),
            false => interests
                .of(old)
                .find(|it| it.1.pattern == *pattern && it.1.member.is_none())
                .map(|it| it.0),
        });
        let mut lenders = Vec::new();
        if let Some(old) = old.filter(|_| is_client) {
            let hops = self.sessions.hops_of(old.connection, Some(old.number)).into_iter();
            lenders
                .extend(hops.map(|(generation, hop)| (generation, Lender { hop, is_last: true })));
            let turns = self.sessions.end_lines(old).into_iter();
            let shared = turns.filter_map(|turn| Some((turn.generation, turn.lender?)));
            lenders.extend(shared.filter(|turn| !turn.1.is_last));
            lenders.sort_by_key(|lender| lender.0);
        } else if member.is_some() {
            // Its group has what was kept.
        } else if resume || !is_client {
            let time = if resume { now } else { Time::NEVER };
            for (generation, shared) in self.sessions.lenders.matching(time, pattern, &peer.name) {
                let is_last = shared.owner.as_ref() == Some(&peer.name)
                    && self.subscriptions.delivery(shared.hop).is_some_and(|it| it.is_parked);
                // Another hub would take a latched flow that has been replaced for the newest.
                let flow = &self.flows[generation];
                if is_last || is_client || flow.is_listed || !flow.terms.qos.latched {
                    lenders.push((generation, Lender { hop: shared.hop, is_last }));
                }
            }
            if is_client && self.federation.membership.is_some() {
                self.expect_returns(now);
            }
        }
        let mut lines = Vec::new();
        for (generation, lender) in lenders {
            let Some(name) = self.flows.get(generation).map(|it| it.name.clone()) else { continue };
            let is_new = self.sessions.mark_resumed(own, generation);
            if lender.is_last {
                self.adopt_hop(lender.hop, key);
            }
            let turn = Turn { interest: key, generation, lender: Some(lender) };
            if !is_new && lender.is_last {
                self.release_hop(generation, lender.hop, CloseReason::Unsubscribe);
            } else if is_new && self.sessions.join_line(own, &name, turn) {
                lines.push((own, name));
            }
        }
        old.into_iter().for_each(|old| self.end_absent_interest(old));
        lines.into_iter().for_each(|line| self.advance(now, line));
    }

    /// A robot's program that subscribes afresh has taken the place of any that is absent.
    pub(super) fn replace_absent(&mut self, key: RequestKey) {
        let (peer, interests) = (&self.peers[key.connection], self.subscriptions.interests());
        let Some(new) = interests.get(key).filter(|it| it.is_new && peer.role == Role::Robot)
        else {
            return;
        };
        let absent = self.sessions.all_absent(Some(&peer.name)).into_iter();
        let others = absent.filter(|&it| self.peers[it].instance != peer.instance);
        let same = others.flat_map(|it| interests.of(it)).filter(|it| it.1.pattern == new.pattern);
        for old in Vec::from_iter(same.map(|it| it.0)) {
            for (generation, hop) in self.sessions.hops_of(old.connection, Some(old.number)) {
                self.release_hop(generation, hop, CloseReason::FlowExpired);
            }
            self.end_absent_interest(old);
        }
    }

    /// A client has withdrawn a request, perhaps one that it made on an earlier connection.
    pub(super) fn withdraw_absent(&mut self, key: RequestKey) {
        let peer = &self.peers[key.connection];
        for old in self.sessions.absent_of(&peer.name, peer.instance) {
            self.end_absent_interest(RequestKey::new(old, key.number));
        }
    }

    /// Takes a flow that must not be offered now: its subscriber is away, or is still being given
    /// the earlier flows of its name. False if it may be offered.
    pub(super) fn keep_for_later(&mut self, pair: Match) -> bool {
        let Match { interest, generation } = pair;
        let (peer, flow) = (&self.peers[interest.connection], &self.flows[generation]);
        let (own, is_absent) = (holder(peer, interest), self.sessions.is_absent(peer.key));
        let is_in_line = flow.has_positions && self.sessions.has_line(own, &flow.name);
        if self.sessions.is_resumed(own, generation) {
            return true;
        } else if !is_absent && !is_in_line {
            return false;
        }
        let selection = self.subscriptions.select(interest, peer, flow, self.access());
        let recipient = match selection {
            Selection::Recipient(recipient) if recipient.is_kept() => recipient,
            _ => return is_absent,
        };
        if self.sessions.has_hop(own, generation) {
            return true;
        }
        let has_room = flow.publisher.is_some() && self.sessions.parked.has_room(&peer.name);
        let hop = has_room.then(|| self.subscriptions.park(recipient, &mut self.outbox)).flatten();
        let name = flow.name.clone();
        if let Some(hop) = hop {
            self.sessions.add_hop(own, generation, hop);
            self.sessions.parked.add(hop, &self.peers[own.connection].name);
            self.flows.count_kept_hops(generation, 1);
            if is_absent && self.peers[own.connection].kind == PeerKind::Hub {
                let owner = Some(self.peers[own.connection].name.clone());
                let until = self.sessions.expects_until();
                self.sessions.lenders.insert(&name, generation, Shared { hop, until, owner });
            }
        }
        if !is_absent {
            let lender = hop.map(|hop| Lender { hop, is_last: true });
            self.sessions.mark_resumed(own, generation);
            self.sessions.join_line(own, &name, Turn { interest, generation, lender });
        }
        true
    }

    /// How many absent subscribers a flow is being kept for.
    pub(super) fn count_away(&self, generation: u64) -> u32 {
        if self.sessions.len() == 0 {
            return 0;
        }
        let interests = self.subscriptions.matching(&self.flows[generation].name).into_iter();
        let absent = interests.filter(|interest| self.sessions.is_absent(interest.connection));
        let holders = absent.map(|interest| holder(&self.peers[interest.connection], interest));
        sorted_set(holders.filter(|&it| self.sessions.has_hop(it, generation)).collect()).len()
            as u32
    }

    /// Keeps a new flow for the subscribers that are on their way, if any are expected.
    pub(super) fn keep_spare(&mut self, now: Time, generation: u64) {
        let (flow, none) = (&self.flows[generation], &Arc::default());
        let until = self.sessions.expects_until();
        if now < until
            && flow.has_positions
            && self.sessions.parked.has_room(none)
            && let Some(hop) =
                self.subscriptions.park_spare(flow, self.sessions.most_back_by, &mut self.outbox)
        {
            self.sessions.lenders.insert(
                &flow.name,
                generation,
                Shared { hop, until, owner: None },
            );
            self.sessions.add_spare(until, hop);
            self.sessions.parked.add(hop, none);
            self.flows.count_kept_hops(generation, 1);
        }
    }

    /// A hop has been answered or has closed, so the next flow of its name may be offered.
    pub(super) fn advance_after(&mut self, now: Time, hop: FlowId) {
        self.sessions.take_waiting(hop).into_iter().for_each(|line| self.advance(now, line));
    }

    /// Ends the sessions and the spare hops that have run out by this time.
    pub(super) fn end_sessions(&mut self, time: Time) {
        while let Some(key) = self.sessions.poll_expired(time) {
            self.end_session(key);
        }
        while let Some(hop) = self.sessions.poll_expired_spare(time) {
            let generation = self.subscriptions.delivery(hop).map(|it| it.generation);
            generation.into_iter().for_each(|it| self.release_hop(it, hop, CloseReason::Normal));
        }
    }

    /// Lets go of what was being kept for a client's interest that has ended.
    pub(super) fn release_hops_of(&mut self, interest: RequestKey) {
        self.sessions.end_lines(interest);
        for (generation, hop) in self.sessions.hops_of(interest.connection, Some(interest.number)) {
            if self.subscriptions.delivery(hop).is_some_and(|delivery| delivery.is_parked) {
                self.release_hop(generation, hop, CloseReason::Unsubscribe);
            }
        }
    }

    fn end_absent_interest(&mut self, interest: RequestKey) {
        self.unsubscribe(interest);
        if self.subscriptions.interests().count(interest.connection) == 0 {
            self.end_session(interest.connection);
        }
    }

    pub(super) fn end_session(&mut self, key: ConnectionKey) {
        for (generation, hop) in self.sessions.hops_of(key, None) {
            self.release_hop(generation, hop, CloseReason::FlowExpired);
        }
        self.subscriptions.interests().keys_of(key).into_iter().for_each(|it| self.unsubscribe(it));
        self.sessions.end_lines(RequestKey::new(key, 0));
        self.sessions.end_absence(&self.peers[key]);
        self.peers.forget_absent(key);
    }

    /// Offers the first flow in a line that still goes to its subscriber.
    fn advance(&mut self, now: Time, line: (RequestKey, Arc<str>)) {
        // Its line stays as it is, for its next connection.
        if self.sessions.is_absent(line.0.connection) {
            return;
        }
        while let Some(Turn { interest, generation, lender }) = self.sessions.next_turn(&line) {
            let author = self.flows.get(generation).and_then(|flow| flow.author());
            if let Some(own) = lender.filter(|it| it.is_last && self.revocations.covers(author)) {
                self.release_hop(generation, own.hop, CloseReason::Unsubscribe);
            }
            let may_lend =
                |hop| self.subscriptions.may_lend(hop) && !self.revocations.covers(author);
            let lender = lender.filter(|it| may_lend(it.hop));
            let is_there = self.flows.get(generation).is_some_and(|it| it.is_listed);
            let interest = self.stand_in(interest, &line.1).unwrap_or(interest);
            let (pair, occasion) = (Match { interest, generation }, Occasion::OldFlow);
            let hop = (is_there || lender.is_some())
                .then(|| self.deliver(now, pair, occasion, lender))
                .flatten();
            match (hop, lender.filter(|lender| lender.is_last)) {
                (None, Some(it)) => self.release_hop(generation, it.hop, CloseReason::Unsubscribe),
                (Some(_), Some(it)) => self.spend_hop(generation, it.hop),
                (_, None) => {}
            }
            match hop {
                Some(hop) => return self.sessions.wait_for(hop, line),
                None => self.sessions.unmark_resumed(line.0, generation),
            }
        }
    }

    /// Another hub has one line for all its interests, so a turn outlives the one that it came by.
    fn stand_in(&self, ended: RequestKey, name: &str) -> Option<RequestKey> {
        let interests = self.subscriptions.interests();
        if interests.get(ended).is_some() || self.peers.get(ended.connection)?.is_client() {
            return None;
        }
        self.subscriptions.matching(name).into_iter().find(|&it| {
            it.connection == ended.connection
                && interests.get(it).is_some_and(|it| it.member.is_none())
        })
    }

    /// Makes a parked hop a new connection's, so that it is not lost if that ends too.
    fn adopt_hop(&mut self, hop: FlowId, interest: RequestKey) {
        let own = holder(&self.peers[interest.connection], interest);
        let Some((old, generation)) = self.subscriptions.adopt(hop, own) else { return };
        self.sessions.remove_hop(old, generation, hop);
        self.sessions.add_hop(own, generation, hop);
    }

    fn release_hop(&mut self, generation: u64, hop: FlowId, reason: CloseReason) {
        self.subscriptions.end_parked(hop, FlowClose::new(reason), &mut self.outbox);
        self.spend_hop(generation, hop);
    }

    /// The hop is about to close, so no one may count on it.
    fn spend_hop(&mut self, generation: u64, hop: FlowId) {
        if let Some(holder) = self.subscriptions.spend(hop) {
            self.sessions.remove_hop(holder, generation, hop);
        }
    }
}
