//! Questions to the other hubs, chiefly whether a name is free, and the requests that wait on them.
//!
//! A hub that is silent or late is not waited for. What it would have objected to is a conflict,
//! and is settled once it is heard again.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::decisions::{Pending, Request};
use super::links::Links;
use crate::hub::directory::link_message::Answer;
use crate::hub::directory::tables::{RequestKey, sorted_set};
use crate::hub::directory::takeovers::Bid;
use crate::hub::message::ConnectionKey;
use crate::time::Time;

const PATIENCE: Duration = Duration::from_secs(1);
/// No hub still waits for the answer to a question this old.
pub const OVERDUE: Duration = PATIENCE.saturating_mul(2);
/// For a hub that has asked for time, as it does to see whether a commander has gone quiet.
const LONG_PATIENCE: Duration = Duration::from_secs(8);
/// Past this many open questions, a request goes ahead as if the other hubs were late.
const MAX_POLLS: usize = 65_536;

#[derive(Default)]
pub struct Polls {
    open: BTreeMap<u64, Poll>,
    last_id: u64,
    /// The latest open claim to each name.
    claims: HashMap<Arc<str>, u64>,
    /// The poll of each request that has not been withdrawn.
    standing: HashMap<RequestKey, u64>,
    concluded: VecDeque<(u64, Answer)>,
    /// Other hubs' claims whose turn has come, each with its link and its poll there.
    due_bids: VecDeque<ForeignBid>,
}

struct Poll {
    pending: Pending,
    /// Until when each hub that has not answered is waited for.
    awaited: HashMap<ConnectionKey, Time>,
    /// Claims to the same name from other hubs, which are answered after this one is settled.
    rivals: Vec<ForeignBid>,
}

/// Another hub's claim to a name.
pub struct ForeignBid {
    pub from: RequestKey,
    pub asked: Time,
    pub bid: Bid,
}

pub enum Step {
    Bid(ForeignBid),
    Conclusion(Box<Pending>, Answer),
}

impl Polls {
    pub fn has_room(&self) -> bool {
        self.open.len() < MAX_POLLS
    }

    /// Gives the number under which the hubs are to answer.
    pub fn start(&mut self, now: Time, key: RequestKey, request: Request, links: &Links) -> u64 {
        self.last_id += 1;
        let (id, awaited) = (self.last_id, links.prompt().map(|it| (it, now + PATIENCE)).collect());
        if let Request::Publish(name, _) = &request {
            self.claims.insert(name.clone(), id);
        }
        self.standing.insert(key, id);
        let pending = Pending { key, request, answered: Vec::new() };
        self.open.insert(id, Poll { pending, awaited, rivals: Vec::new() });
        id
    }

    pub fn contains(&self, request: RequestKey) -> bool {
        self.standing.contains_key(&request)
    }

    pub fn withdraw(&mut self, request: RequestKey) {
        self.standing.remove(&request);
    }

    pub fn handle_wait(&mut self, now: Time, link: ConnectionKey, id: u64) {
        if let Some(until) = self.open.get_mut(&id).and_then(|poll| poll.awaited.get_mut(&link)) {
            *until = now + LONG_PATIENCE;
        }
    }

    pub fn handle_answer(&mut self, link: ConnectionKey, id: u64, answer: Answer) {
        let Some(poll) = self.open.get_mut(&id) else { return };
        poll.awaited.remove(&link);
        poll.pending.answered.push(link);
        if poll.awaited.is_empty() || !matches!(answer, Answer::Nothing) {
            self.concluded.push_back((id, answer));
        }
    }

    /// Keeps another hub's claim until this hub's own is settled, or else gives it back. Of two
    /// claims that cross, the lower node's goes first.
    pub fn defer_bid(&mut self, theirs: ForeignBid, is_from_lower: bool) -> Option<ForeignBid> {
        let own = self.claims.get(&theirs.bid.name).and_then(|id| self.open.get_mut(id));
        let link = theirs.from.connection;
        match own.filter(|own| !is_from_lower || !own.awaited.contains_key(&link)) {
            Some(own) => own.rivals.push(theirs),
            None => return Some(theirs),
        }
        None
    }

    pub fn late_links(&self, now: Time) -> Vec<ConnectionKey> {
        let awaited = self.open.values().flat_map(|poll| &poll.awaited);
        sorted_set(awaited.filter(|(_, until)| **until <= now).map(|(&link, _)| link).collect())
    }

    pub fn stop_waiting_for(&mut self, link: ConnectionKey) {
        for (&id, poll) in &mut self.open {
            if poll.awaited.remove(&link).is_some() && poll.awaited.is_empty() {
                self.concluded.push_back((id, Answer::Nothing));
            }
        }
    }

    /// A poll's rivals come right after its conclusion, which a withdrawn request does not have.
    pub fn next_step(&mut self) -> Option<Step> {
        loop {
            if let Some(bid) = self.due_bids.pop_front() {
                return Some(Step::Bid(bid));
            }
            let (id, answer) = self.concluded.pop_front()?;
            let Some(Poll { pending, rivals, .. }) = self.open.remove(&id) else { continue };
            if let Request::Publish(name, _) = &pending.request
                && self.claims.get(name) == Some(&id)
            {
                self.claims.remove(name);
            }
            self.due_bids.extend(rivals);
            if self.standing.get(&pending.key) == Some(&id) {
                self.standing.remove(&pending.key);
                return Some(Step::Conclusion(Box::new(pending), answer));
            }
        }
    }

    pub fn entries(&self) -> usize {
        self.open.len() + self.claims.len() + self.standing.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hub::directory::federation::links::Link;
    use crate::hub::directory::peers::Peers;
    use crate::identity::Role;
    use crate::wire::control::{Claim, ServeRequest};

    #[test]
    fn a_request_is_pending_until_each_hub_has_answered_or_is_late() {
        let (mut peers, mut polls, mut links) = (Peers::new(1), Polls::default(), Links::default());
        let [client, quick, slow] = ["a", "b", "c"].map(|name| peers.add(name, Role::Operator));
        let (now, key) = (Time::default(), RequestKey::new(client, 7));
        let request = ServeRequest {
            request: 7,
            operation: "stop".into(),
            claim: Claim::Normal,
            mode: Default::default(),
        };
        assert_eq!(links.prompt().count(), 0);
        links
            .0
            .extend([quick, slow].map(|key| (key, Link { is_greeted: true, ..Link::default() })));
        let id = polls.start(now, key, Request::Serve(request), &links);
        assert!(polls.contains(key));
        polls.handle_answer(quick, id, Answer::Nothing);
        assert!(polls.next_step().is_none());
        assert_eq!(polls.late_links(now + PATIENCE), [slow]);
        polls.stop_waiting_for(slow);
        assert!(
            matches!(polls.next_step(), Some(Step::Conclusion(it, _)) if it.answered == [quick])
        );
        assert_eq!(polls.entries(), 0);
    }
}
