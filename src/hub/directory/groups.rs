//! Groups: subscribers that share the flows which they match.
//!
//! The hub that a flow is published on picks its member, among those of all hubs. This is the
//! bookkeeping, and `sharing.rs` takes each change through the other parts of the directory.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::ops::Bound;
use std::sync::Arc;

use smallvec::SmallVec;

use super::peers::Peer;
use super::refusals::{Checked, invalid};
use super::services::Reach;
use super::tables::{Deadlines, RequestKey};
use crate::hub::message::ConnectionKey;
use crate::hub::policy::Policy;
use crate::hub::rules::Action;
use crate::identity::Role;
use crate::time::Time;
use crate::wire::control::{Refusal, RefusalCode, check_group_name};
use crate::wire::frame::FlowId;

/// How many members a group may have on one hub.
pub const MAX_MEMBERS: usize = 1024;
/// For how many names with no flow the last member is remembered.
const MAX_IDLE_NAMES: usize = 65_536;

/// A group's name, with the team that it belongs to.
pub type GroupKey = Arc<str>;
/// A group, and the name of a flow.
pub type Line = (GroupKey, Arc<str>);

#[derive(Default)]
pub struct Groups {
    members: BTreeMap<RequestKey, Member>,
    by_group: HashMap<GroupKey, Vec<RequestKey>>,
    /// This hub's own members, by the ids that other hubs know them by.
    by_id: HashMap<u64, RequestKey>,
    last_id: u64,
    assignments: BTreeMap<Line, Assignment>,
    by_hop: HashMap<FlowId, Line>,
    by_generation: BTreeSet<(u64, GroupKey)>,
    /// The groups whose members have changed, each with the last name that has been looked at since.
    reviews: BTreeMap<GroupKey, Option<Arc<str>>>,
    next_review: Option<Time>,
    expiries: Deadlines<Line>,
    /// How many connections each group's name has on each shard.
    placed: HashMap<Arc<str>, BTreeMap<usize, usize>>,
    /// What other hubs have given to this hub's members, by the member's hop.
    imports: BTreeMap<FlowId, Import>,
    by_offer: HashMap<(ConnectionKey, FlowId), FlowId>,
}

pub struct Member {
    pub group: GroupKey,
    pub id: u64,
    /// What its hub says, if that is another.
    pub reach: Reach,
    /// It began the group, and so is given the latched values that have no publisher.
    pub is_first: bool,
    /// How many names with flows are its own.
    pub load: usize,
}

/// The flows of one name, which go to one member, one after another.
#[derive(Default)]
pub struct Assignment {
    member: Option<RequestKey>,
    pub shares: VecDeque<Share>,
    /// Those that would not or may not have it.
    pub declined: SmallVec<[RequestKey; 1]>,
    /// Whether it counts towards its member's load.
    is_counted: bool,
    expiry: Option<Time>,
}

/// One flow, as far as one group goes.
#[derive(Clone, Copy)]
pub struct Share {
    pub generation: u64,
    pub stage: Stage,
    /// Whether members have finished with all that comes before its hop.
    pub is_begun: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    /// No member has it, and nothing is kept.
    Waiting,
    /// No member has it, and this hop keeps its messages.
    Kept(FlowId),
    /// It starts with a copy of what this hop has kept for whoever returns to this hub.
    Spare(FlowId),
    Given {
        hop: FlowId,
        member: RequestKey,
        recall: Recall,
    },
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Recall {
    None,
    /// The member is to give it back once its program has finished with what it has taken.
    Asked,
    Forced,
}

#[derive(Clone, Copy)]
pub struct Import {
    pub link: ConnectionKey,
    pub offered: FlowId,
    /// Of the flow that stands for it here.
    pub generation: u64,
}

/// The group that a client means by a name. Clients share flows only with those of their role and
/// scope, and a robot only with itself, so that none can take from one who may do more or other things.
pub fn key_of(client: &Peer, name: &str, policy: &Policy) -> Checked<GroupKey> {
    check_group_name(name).map_err(invalid)?;
    let access = |target: &str| policy.rules.access(client.subject(), Action::Subscribe, target);
    // A closing rule for all names is about flows.
    if let verdict @ Some((false, rule)) = access(&format!("/hub/groups/{name}"))
        && verdict != access("/**")
    {
        let who = &client.name;
        let message = format!("{who} may not join {name}: the hub's access rule {rule} denies it");
        return Err(Refusal::new(RefusalCode::Forbidden, message));
    }
    let team = match (client.role, &client.scope) {
        (Role::Robot, _) => client.name.to_string(),
        (_, scope) => scope.as_ref().map(ToString::to_string).unwrap_or_default(),
    };
    Ok(format!("{name} {} {team}", client.role).into())
}

pub fn name_in(key: &str) -> &str {
    key.split(' ').next().unwrap_or_default()
}

/// Members.
impl Groups {
    /// `id` is `None` for a client of this hub, which is given one.
    pub fn join(&mut self, now: Time, key: RequestKey, group: GroupKey, id: Option<u64>) {
        let id = id.unwrap_or_else(|| {
            self.last_id += 1;
            self.by_id.insert(self.last_id, key);
            self.last_id
        });
        let all = self.by_group.entry(group.clone()).or_default();
        all.push(key);
        let (reach, is_first) = (Reach::Heard, all.len() == 1);
        self.members.insert(key, Member { group: group.clone(), id, reach, is_first, load: 0 });
        self.review(now, group);
    }

    pub fn leave(&mut self, key: RequestKey) -> Option<Member> {
        let member = self.members.remove(&key)?;
        if self.by_id.get(&member.id) == Some(&key) {
            self.by_id.remove(&member.id);
        }
        let all = self.by_group.entry(member.group.clone()).or_default();
        all.retain(|other| *other != key);
        if all.is_empty() {
            self.by_group.remove(&member.group);
        }
        self.review(Time::LONG_AGO, member.group.clone());
        Some(member)
    }

    pub fn member(&self, key: RequestKey) -> Option<&Member> {
        self.members.get(&key)
    }

    pub fn member_mut(&mut self, key: RequestKey) -> Option<&mut Member> {
        self.members.get_mut(&key)
    }

    pub fn with_id(&self, id: u64) -> Option<RequestKey> {
        self.by_id.get(&id).copied()
    }

    pub fn members_of(&self, group: &str) -> &[RequestKey] {
        self.by_group.get(group).map_or(&[], |members| members)
    }

    pub fn members_on(&self, connection: ConnectionKey) -> Vec<RequestKey> {
        self.members.range(RequestKey::all_of(connection)).map(|(&key, _)| key).collect()
    }

    pub fn all_members(&self) -> Vec<RequestKey> {
        self.members.keys().copied().collect()
    }

    pub fn place(&mut self, name: &Arc<str>, shard: usize) {
        *self.placed.entry(name.clone()).or_default().entry(shard).or_default() += 1;
    }

    pub fn unplace(&mut self, name: &str, shard: usize) {
        let Some(shards) = self.placed.get_mut(name) else { return };
        shards.entry(shard).and_modify(|count| *count -= 1);
        if shards.values().all(|&count| count == 0) {
            self.placed.remove(name);
        }
    }

    pub fn placed_on(&self, name: &str, shard: usize) -> usize {
        self.placed.get(name).and_then(|shards| shards.get(&shard)).copied().unwrap_or(0)
    }
}

/// Flows.
impl Groups {
    /// Gives a group a flow, behind the others of its name.
    pub fn add_share(&mut self, line: &Line, generation: u64, stage: Stage) {
        self.by_generation.insert((generation, line.0.clone()));
        let shares = &mut self.assignments.entry(line.clone()).or_default().shares;
        shares.push_back(Share { generation, stage, is_begun: false });
        self.count(line);
    }

    pub fn has_share(&self, group: &GroupKey, generation: u64) -> bool {
        self.by_generation.contains(&(generation, group.clone()))
    }

    pub fn sharing(&self, generation: u64) -> Vec<GroupKey> {
        let from = self.by_generation.range((generation, GroupKey::default())..);
        from.take_while(|it| it.0 == generation).map(|it| it.1.clone()).collect()
    }

    pub fn set_stage(&mut self, line: &Line, generation: u64, stage: Stage) {
        let shares = self.assignments.get_mut(line).into_iter().flat_map(|it| &mut it.shares);
        let Some(share) = shares.into_iter().find(|it| it.generation == generation) else { return };
        share.is_begun = match stage {
            Stage::Given { .. } => true,
            Stage::Kept(_) => share.is_begun,
            Stage::Waiting | Stage::Spare(_) => false,
        };
        std::mem::replace(&mut share.stage, stage).own_hop().map(|old| self.by_hop.remove(&old));
        self.by_hop.extend(stage.own_hop().map(|hop| (hop, line.clone())));
    }

    pub fn remove_share(&mut self, line: &Line, generation: u64) {
        self.set_stage(line, generation, Stage::Waiting);
        self.by_generation.remove(&(generation, line.0.clone()));
        if let Some(assignment) = self.assignments.get_mut(line) {
            assignment.shares.retain(|share| share.generation != generation);
            if assignment.shares.is_empty() {
                assignment.declined.clear();
            }
        }
        self.count(line);
    }

    pub fn share_on(&self, hop: FlowId) -> Option<(Line, Share)> {
        let line = self.by_hop.get(&hop)?;
        let mut shares = self.assignments.get(line)?.shares.iter();
        Some((line.clone(), *shares.find(|share| share.stage.own_hop() == Some(hop))?))
    }

    pub fn get(&self, line: &Line) -> Option<&Assignment> {
        self.assignments.get(line)
    }

    pub fn get_mut(&mut self, line: &Line) -> Option<&mut Assignment> {
        self.assignments.get_mut(line)
    }

    pub fn assign(&mut self, line: &Line, member: Option<RequestKey>) {
        if let Some(assignment) = self.assignments.get_mut(line) {
            let old = std::mem::replace(&mut assignment.member, member);
            if assignment.is_counted {
                old.and_then(|it| self.members.get_mut(&it))
                    .into_iter()
                    .for_each(|it| it.load -= 1);
                member
                    .and_then(|it| self.members.get_mut(&it))
                    .into_iter()
                    .for_each(|it| it.load += 1);
            }
        }
    }

    /// A name that has no flow, or no member, is given up at this time. An earlier time stands.
    pub fn set_expiry(&mut self, line: &Line, time: Option<Time>) {
        let Some(Assignment { expiry, .. }) = self.assignments.get_mut(line) else { return };
        if expiry.is_some() != time.is_some() {
            expiry.inspect(|&old| self.expiries.remove(old, line.clone()));
            time.inspect(|&new| self.expiries.insert(new, line.clone()));
            *expiry = time;
        }
    }

    pub fn pop_expired(&mut self, now: Time) -> Option<Line> {
        let line = self.expiries.pop_due(now)?;
        self.assignments.entry(line.clone()).and_modify(|it| it.expiry = None);
        Some(line)
    }

    /// Whether a name with no flow is worth remembering, so that its next goes to the same member.
    pub fn remembers(&self, line: &Line) -> bool {
        let member = self.assignments.get(line).and_then(|it| it.member);
        member.is_some_and(|it| self.members.contains_key(&it))
            && self.expiries.len() < MAX_IDLE_NAMES
    }

    pub fn forget(&mut self, line: &Line) {
        self.set_expiry(line, None);
        let forgotten = self.assignments.remove(line);
        debug_assert!(forgotten.is_none_or(|it| it.shares.is_empty()));
    }

    /// Has each of a group's names looked at again.
    pub fn review(&mut self, now: Time, group: GroupKey) {
        self.reviews.insert(group, None);
        self.next_review.get_or_insert(now);
    }

    /// At most `most` names whose turn it is. The rest come at `later`.
    pub fn take_reviews(&mut self, now: Time, most: usize, later: Time) -> Vec<Line> {
        let mut lines = Vec::new();
        if self.next_review.take_if(|due| *due <= now).is_none() {
            return lines;
        }
        while lines.len() < most
            && let Some((group, after)) = self.reviews.pop_first()
        {
            let from = Bound::Excluded((group.clone(), after.unwrap_or_default()));
            let rest = self.assignments.range((from, Bound::Unbounded)).map(|it| it.0);
            let room = most - lines.len();
            lines.extend(rest.take_while(|line| line.0 == group).take(room).cloned());
            if lines.len() == most {
                self.reviews.insert(group, lines.last().map(|line| line.1.clone()));
            }
        }
        self.next_review = (!self.reviews.is_empty()).then_some(later);
        lines
    }

    pub fn deadline(&self) -> Time {
        self.expiries.next().min(self.next_review.unwrap_or(Time::NEVER))
    }

    pub fn entries(&self) -> usize {
        let members =
            self.members.len() + self.by_group.len() + self.by_id.len() + self.placed.len();
        let flows = self.assignments.len() + self.by_hop.len() + self.by_generation.len();
        members + flows + self.imports.len() + self.by_offer.len()
    }

    fn count(&mut self, line: &Line) {
        let Some(assignment) = self.assignments.get_mut(line) else { return };
        let has_flows = !assignment.shares.is_empty();
        if std::mem::replace(&mut assignment.is_counted, has_flows) != has_flows {
            if let Some(member) = assignment.member.and_then(|it| self.members.get_mut(&it)) {
                member.load = if has_flows { member.load + 1 } else { member.load - 1 };
            }
            self.set_expiry(line, None);
        }
    }
}

/// Other hubs' flows.
impl Groups {
    pub fn add_import(&mut self, hop: FlowId, import: Import) {
        self.by_offer.insert((import.link, import.offered), hop);
        self.imports.insert(hop, import);
    }

    pub fn remove_import(&mut self, hop: FlowId) -> Option<Import> {
        let import = self.imports.remove(&hop)?;
        self.by_offer.remove(&(import.link, import.offered));
        Some(import)
    }

    pub fn imported(&self, link: ConnectionKey, offered: FlowId) -> Option<FlowId> {
        self.by_offer.get(&(link, offered)).copied()
    }

    pub fn imports(&self) -> impl Iterator<Item = FlowId> {
        self.imports.keys().copied()
    }
}

impl Assignment {
    pub fn member(&self) -> Option<RequestKey> {
        self.member
    }
}

impl Stage {
    fn own_hop(self) -> Option<FlowId> {
        match self {
            Stage::Kept(hop) | Stage::Given { hop, .. } => Some(hop),
            Stage::Waiting | Stage::Spare(_) => None,
        }
    }
}
