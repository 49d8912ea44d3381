//! All that other threads can tell the directory, or ask of it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::admission::PendingHello;
use super::federation::{PeerCall, PeerStatus};
use super::holds::Hold;
use super::listing::{ClientEntry, Closed, DirectorySizes, FlowEntry};
use super::outbox::{Outcome, Reply};
use crate::flow::name::Pattern;
use crate::hub::history::Record;
use crate::hub::link::NodeId;
use crate::hub::message::{ConnectionKey, Event};
use crate::hub::rules::Rules;
use crate::hub::selector::IdentityPattern;
use crate::hub::stored::LatchedFlow;
use crate::identity::{Enrollment, PublicKey, Scope};
use crate::ledger::Drops;
use crate::wire::control::Refusal;
use crate::wire::qos::Qos;

/// A copy goes with each message from another hub, so that their sender knows how many still wait.
#[derive(Clone, Default)]
pub struct Ticket(Arc<()>);

pub enum Input {
    Event(Event),
    LookedUp(Box<PendingHello>, Option<Enrollment>),
    /// The keys that are not revoked, and the names that have a credential of their own.
    Enrolled(HashMap<PublicKey, ActiveKey>, HashSet<String>),
    /// Ends the call with this id.
    Answer(u64, Outcome),
    SetRules(Arc<Rules>, Reply<Closed>),
    Hold(Vec<Hold>, Reply<Result<(), Refusal>>),
    Release(Vec<IdentityPattern>),
    /// These holds now stand in the name of another who had placed them too.
    Reattribute(Vec<Hold>),
    /// Gives back the messages that have no way to their node, each with whether that exists.
    R2r(R2rBatch, Reply<Vec<(Vec<u8>, bool)>>),
    /// Gives each latched flow that matches. Of those that are not open, it removes the named ones.
    Unlatch(Pattern, HashSet<Arc<str>>, Reply<Vec<LatchedFlow>>),
    Drain,
    /// What the history has just taken in, for its flows.
    Recorded(Arc<[Record]>),

    /// From another hub.
    Packet(Bytes, Ticket),
    CallHub(Box<PeerCall>, Reply<Outcome>),
    LearnOfHubs(Vec<NodeId>),
    /// Leaves a hub that has no link out of the listings, until it is heard again.
    RetireHub(NodeId),

    Counts(Reply<(Drops, DirectorySizes)>),
    IsDraining(Reply<bool>),
    Holds(Reply<Vec<Hold>>),
    /// With whether each has confirmed.
    HeldRobots(Reply<BTreeMap<String, bool>>),
    /// The held robots among those that another hub last said it has.
    HeldRobotsOn(NodeId, Reply<Vec<Arc<str>>>),
    RobotsElsewhere(Reply<Vec<(Arc<str>, NodeId)>>),
    Peers(Reply<Vec<PeerStatus>>),
    /// Whether a link stands, is being made, or has yet to be given up. `None` for an unknown hub.
    HasLinkTo(NodeId, Reply<Option<bool>>),
    /// One slice of a listing, and where the next starts. The first starts at `None`.
    Clients(Option<ConnectionKey>, Reply<(Vec<ClientEntry>, Option<ConnectionKey>)>),
    Flows(Pattern, Option<Range<u64>>, Reply<(Vec<FlowEntry>, Range<u64>)>),
}

/// How a key stands now.
#[derive(Clone, Default)]
pub struct ActiveKey {
    pub scope: Option<Scope>,
    pub expired: bool,
}

/// What the R2R node has for flows, and for other nodes.
#[derive(Default)]
pub struct R2rBatch {
    pub publications: Vec<(String, Qos, Bytes)>,
    pub messages: Vec<(NodeId, Vec<u8>)>,
}

impl Ticket {
    pub fn copies(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }
}
