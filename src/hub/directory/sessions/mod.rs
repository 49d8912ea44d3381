//! Sessions: what a subscriber has asked for stays after its connection, and so do its reliable hops.
//!
//! This is the bookkeeping. `returns.rs` takes a session through the other parts of the directory.

mod lenders;
mod shares;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

pub use lenders::{Lenders, Shared};
use shares::Shares;
use smallvec::SmallVec;

use super::peers::Peer;
use super::tables::{Deadlines, RequestKey};
use crate::hub::limits::Limits;
use crate::hub::message::{ConnectionKey, Lender};
use crate::time::Time;
use crate::wire::control::RequestId;
use crate::wire::frame::FlowId;

/// How long subscribers may be on their way, after this hub has started or another has gone.
pub const RETURN_TIME: Duration = Duration::from_secs(30);
/// Those that are in reach find a hub sooner.
const REDIAL_TIME: Duration = Duration::from_secs(4);
/// About what a hop takes while it has no connection, with its flow and its relay.
const HOP_BYTES: u64 = 4096;

/// One run of a client, or another hub.
type Run = (Arc<str>, u64);

pub struct Sessions {
    lifetime: Duration,
    /// The ended connections of each run whose interests still stand.
    absent: BTreeMap<Run, SmallVec<[ConnectionKey; 1]>>,
    expiries: Deadlines<ConnectionKey>,
    ends: HashMap<ConnectionKey, Time>,
    /// The hops that can outlive a connection, by their [`holder`] and their flow's generation.
    hops: BTreeSet<(RequestKey, u64, FlowId)>,
    /// Who has how many of those with no connection.
    pub parked: Shares<FlowId>,
    absences: Shares<ConnectionKey>,
    /// The flows of one name go to a returning subscriber one by one, or a later could pass an earlier.
    lines: BTreeMap<(RequestKey, Arc<str>), VecDeque<Turn>>,
    /// The hop that each line waits for.
    offered: HashMap<FlowId, (RequestKey, Arc<str>)>,
    /// Running flows that have had their turn, so that they are not offered again as old flows.
    resumed: BTreeSet<(RequestKey, u64)>,
    pub lenders: Lenders,
    spares: Deadlines<FlowId>,
    expects_until: Time,
    pub most_back_by: Time,
}

#[derive(Clone, Copy)]
pub struct Turn {
    pub interest: RequestKey,
    pub generation: u64,
    pub lender: Option<Lender>,
}

/// Whose a hop is. A flow goes to another hub once, whichever of its interests match.
pub fn holder(peer: &Peer, interest: RequestKey) -> RequestKey {
    RequestKey::new(peer.key, if peer.is_client() { interest.number } else { 0 })
}

impl Sessions {
    pub fn new(lifetime: Duration, limits: Limits) -> Sessions {
        Sessions {
            lifetime,
            absent: BTreeMap::new(),
            expiries: Deadlines::default(),
            ends: HashMap::new(),
            hops: BTreeSet::new(),
            parked: Shares::new(
                ((limits.store_bytes() / HOP_BYTES) as usize).min(limits.deliveries / 2),
            ),
            absences: Shares::new(limits.connections),
            lines: BTreeMap::new(),
            offered: HashMap::new(),
            resumed: BTreeSet::new(),
            lenders: Lenders::default(),
            spares: Deadlines::default(),
            expects_until: Time::LONG_AGO,
            most_back_by: Time::LONG_AGO,
        }
    }

    /// Keeps a session whose connection has ended. False if there is no room, or no time.
    pub fn begin_absence(&mut self, now: Time, peer: &Peer) -> bool {
        let is_kept = !self.lifetime.is_zero() && self.absences.has_room(&peer.name);
        if is_kept {
            self.absences.add(peer.key, &peer.name);
            self.absent.entry((peer.name.clone(), peer.instance)).or_default().push(peer.key);
            self.expiries.insert(now + self.lifetime, peer.key);
            self.ends.insert(peer.key, now + self.lifetime);
        }
        is_kept
    }

    pub fn end_absence(&mut self, peer: &Peer) {
        let (Some(end), run) = (self.ends.remove(&peer.key), (peer.name.clone(), peer.instance))
        else {
            return;
        };
        self.expiries.remove(end, peer.key);
        self.absences.remove(peer.key);
        let connections = self.absent.entry(run.clone()).or_default();
        connections.retain(|key| *key != peer.key);
        if connections.is_empty() {
            self.absent.remove(&run);
        }
    }

    pub fn is_absent(&self, key: ConnectionKey) -> bool {
        self.ends.contains_key(&key)
    }

    pub fn absent_of(&self, name: &Arc<str>, instance: u64) -> SmallVec<[ConnectionKey; 1]> {
        self.absent.get(&(name.clone(), instance)).cloned().unwrap_or_default()
    }

    /// Of all runs with this name, or with any.
    pub fn all_absent(&self, name: Option<&Arc<str>>) -> Vec<ConnectionKey> {
        let runs = self.absent.range((name.cloned().unwrap_or_default(), 0)..);
        let runs = runs.take_while(|run| name.is_none_or(|name| run.0.0 == *name));
        runs.flat_map(|run| run.1).copied().collect()
    }

    pub fn poll_expired(&mut self, now: Time) -> Option<ConnectionKey> {
        self.expiries.pop_due(now)
    }

    pub fn expect_returns(&mut self, now: Time) {
        self.expects_until = now + RETURN_TIME.min(self.lifetime);
        self.most_back_by = now + REDIAL_TIME;
    }

    /// Until when a flow that opens now is to be kept for subscribers that are on their way.
    pub fn expects_until(&self) -> Time {
        self.expects_until
    }

    pub fn add_spare(&mut self, until: Time, hop: FlowId) {
        self.spares.insert(until, hop);
    }

    pub fn poll_expired_spare(&mut self, now: Time) -> Option<FlowId> {
        self.spares.pop_due(now)
    }

    pub fn add_hop(&mut self, holder: RequestKey, generation: u64, hop: FlowId) {
        self.hops.insert((holder, generation, hop));
    }

    /// It can no longer be borrowed from.
    pub fn remove_hop(&mut self, holder: RequestKey, generation: u64, hop: FlowId) {
        self.hops.remove(&(holder, generation, hop));
        self.lenders.remove(generation, hop);
    }

    pub fn has_hop(&self, holder: RequestKey, generation: u64) -> bool {
        let first = self.hops.range((holder, generation, FlowId::CONTROL)..).next();
        first.is_some_and(|it| (it.0, it.1) == (holder, generation))
    }

    /// With their flows' generations, oldest first for each request. `None` is for all requests.
    pub fn hops_of(&self, key: ConnectionKey, number: Option<RequestId>) -> Vec<(u64, FlowId)> {
        let first = (RequestKey::new(key, number.unwrap_or(0)), 0, FlowId::CONTROL);
        let is_own = |it: RequestKey| it.connection == key && number.is_none_or(|n| n == it.number);
        self.hops.range(first..).take_while(|it| is_own(it.0)).map(|it| (it.1, it.2)).collect()
    }

    /// True if it is the first in its line.
    pub fn join_line(&mut self, holder: RequestKey, name: &Arc<str>, turn: Turn) -> bool {
        let is_first = !self.has_line(holder, name);
        self.lines.entry((holder, name.clone())).or_default().push_back(turn);
        is_first
    }

    pub fn has_line(&self, holder: RequestKey, name: &Arc<str>) -> bool {
        !self.lines.is_empty() && self.lines.contains_key(&(holder, name.clone()))
    }

    /// The line ends once it has no turn left.
    pub fn next_turn(&mut self, line: &(RequestKey, Arc<str>)) -> Option<Turn> {
        let turn = self.lines.get_mut(line)?.pop_front();
        turn.or_else(|| self.lines.remove(line).and(None))
    }

    pub fn wait_for(&mut self, hop: FlowId, line: (RequestKey, Arc<str>)) {
        self.offered.insert(hop, line);
    }

    /// The line that may go on, now that this hop has been answered or has closed.
    pub fn take_waiting(&mut self, hop: FlowId) -> Option<(RequestKey, Arc<str>)> {
        self.offered.remove(&hop)
    }

    /// Ends a holder's lines, and gives the turns that were left.
    pub fn end_lines(&mut self, holder: RequestKey) -> Vec<Turn> {
        let lines = self.lines.range((holder, Arc::default())..).map(|line| line.0);
        let lines = Vec::from_iter(lines.take_while(|line| line.0 == holder).cloned());
        let resumed = Vec::from_iter(self.resumed.range((holder, 0)..=(holder, u64::MAX)).copied());
        resumed.iter().for_each(|flow| _ = self.resumed.remove(flow));
        lines.iter().flat_map(|line| self.lines.remove(line)).flatten().collect()
    }

    /// False if it has had its turn already.
    pub fn mark_resumed(&mut self, holder: RequestKey, generation: u64) -> bool {
        self.resumed.insert((holder, generation))
    }

    pub fn is_resumed(&self, holder: RequestKey, generation: u64) -> bool {
        self.resumed.contains(&(holder, generation))
    }

    pub fn unmark_resumed(&mut self, holder: RequestKey, generation: u64) {
        self.resumed.remove(&(holder, generation));
    }

    pub fn deadline(&self) -> Time {
        self.expiries.next().min(self.spares.next())
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn entries(&self) -> usize {
        let lines = self.lines.len() + self.offered.len() + self.resumed.len();
        self.absent.len() + self.hops.len() + self.parked.len() + self.lenders.len() + lines
    }
}
