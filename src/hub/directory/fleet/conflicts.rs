//! Names that two hubs gave out while they could not hear each other. The lower node decides.

use std::time::Duration;

use super::super::Directory;
use super::words::{Holding, Word};
use crate::hub::message::{Command, ConnectionKey};
use crate::identity::Role;
use crate::time::Time;
use crate::wire::control::{Claim, CloseCause, CloseReason, FlowClose};
use crate::wire::qos::Class;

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
pub(super) fn keeps_name(is_same_identity: bool, own_age: Duration, other_age: Duration) -> bool {
    is_same_identity == (own_age < other_age)
}

impl Directory {
    /// Tells of a new flow to the hubs that were not asked, and of a new commander to all.
    pub(in super::super) fn announce_grant(&mut self, now: Time, name: &str, claim: Claim) {
        let Some(generation) = self.fleet.membership.as_ref().and_then(|_| self.held_here(name))
        else {
            return;
        };
        self.flows.get_mut(generation).into_iter().for_each(|flow| flow.granted = now);
        let Some(holding) = self.holding(now, generation, claim != Claim::Restore) else { return };
        let mut told = self.fleet.greeted();
        if let Some(asked) = self.fleet.polls.cleared_by.as_ref().filter(|_| !holding.is_command) {
            told.retain(|key| !asked.contains(key));
        }
        let word = Word::Holding(vec![holding]);
        told.into_iter().for_each(|key| self.tell_at(now, key, &word));
    }

    pub(super) fn tell_holdings(&mut self, now: Time, key: ConnectionKey) {
        let listed = self.flows.listed().map(|flow| flow.generation);
        let holdings = listed.filter_map(|generation| self.holding(now, generation, false));
        self.tell_list(now, key, holdings.collect(), Word::Holding);
    }

    pub(super) fn handle_holding(
        &mut self,
        (now, at): (Time, Time),
        key: ConnectionKey,
        theirs: Holding,
    ) {
        let theirs = Holding { age: theirs.age.saturating_add(now.since(at)), ..theirs };
        if theirs.is_command
            && !(theirs.is_news || theirs.drives)
            && self.flows.commanders.was_replaced(&theirs.name, theirs.instance)
        {
            return self.tell(key, &Word::Yield(theirs.generation));
        }
        let ours = self.held_here(&theirs.name).and_then(|held| self.holding(now, held, false));
        let Some(ours) = ours else { return self.acknowledge(now, &theirs) };
        if self.is_held_on_other_machine(&theirs.name, (&theirs.identity, theirs.machine)) {
            // The review of the robot's machines settles this, and the loser gets its turn later.
            return;
        }
        let own_node = self.fleet.membership.as_ref().map(|own| own.node);
        if own_node > self.fleet.links.get(&key).map(|link| link.node) {
            return self.tell_at(now, key, &Word::Holding(vec![ours]));
        }
        let (ours_stays, theirs_stays) = settle(&ours, &theirs);
        if !theirs_stays {
            self.tell(key, &Word::Yield(theirs.generation));
        }
        if ours_stays {
            return self.announce_win(now, ours);
        }
        self.give_up(ours.generation);
        if theirs_stays {
            self.acknowledge(now, &theirs);
        }
    }

    pub(super) fn give_up(&mut self, generation: u64) {
        let flow = self.flows.get(generation);
        let Some(flow) = flow.filter(|flow| self.held_here(&flow.name) == Some(generation)) else {
            return;
        };
        let publisher = flow.identity.as_deref();
        tracing::warn!(flow = %flow.name, publisher, "lost a name that was also claimed on another hub");
        let close = FlowClose::new(CloseReason::PublisherStopped)
            .because(CloseCause::TakenOver)
            .saying("it was also claimed on another hub, while the two were apart");
        let id = flow.id;
        self.flows.unlist(generation);
        self.command(id.channel.shard(), Command::Evict(id, Box::new(close), Time::NEVER));
        self.retract(generation);
    }

    /// Other hubs may have put a winning commander down as replaced.
    fn announce_win(&mut self, now: Time, ours: Holding) {
        if ours.is_command {
            let word = Word::Holding(vec![Holding { is_news: true, ..ours }]);
            self.fleet.greeted().into_iter().for_each(|key| self.tell_at(now, key, &word));
        }
    }

    fn acknowledge(&mut self, now: Time, theirs: &Holding) {
        self.forget_retained(&theirs.name);
        if theirs.is_command {
            self.flows.commanders.record(&theirs.name, theirs.instance);
        }
        self.import_waiting(now, &theirs.name);
    }

    /// `None` unless a client of this hub publishes the flow.
    fn holding(&self, now: Time, generation: u64, is_news: bool) -> Option<Holding> {
        let flow = self.flows.get(generation).filter(|flow| !self.fleet.is_mirror(flow))?;
        let is_command = flow.terms.qos.class == Class::Command;
        Some(Holding {
            name: flow.name.clone(),
            generation,
            identity: flow.identity.clone()?,
            machine: self.clients.get(&flow.publisher?.0)?.machine_id(),
            instance: flow.publisher?.1,
            age: now.since(flow.granted),
            is_command,
            drives: is_command && self.has_robot_subscriber(&flow.name),
            is_news,
        })
    }

    pub(super) fn has_robot_subscriber(&self, name: &str) -> bool {
        let interests = self.interests.matching(name);
        interests.iter().any(|interest| self.clients[&interest.0].role == Role::Robot)
    }
}
