//! The links to other hubs, with all that has been said on each.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::flow::name::Pattern;
use crate::hub::directory::link_message::Serving;
use crate::hub::directory::machines::OtherHub;
use crate::hub::directory::outbox::{Outcome, Reply};
use crate::hub::directory::peers::Peer;
use crate::hub::directory::services::{Candidate, Reach};
use crate::hub::link::NodeId;
use crate::hub::message::ConnectionKey;
use crate::time::Time;
use crate::wire::control::{Claim, Refusal, RefusalCode, RequestId, ServeRequest};

#[derive(Default)]
pub struct Links(pub(super) BTreeMap<ConnectionKey, Link>);

#[derive(Default)]
pub struct Link {
    pub node: NodeId,
    /// Whether that node is lower than this hub's. The lower of two decides between them.
    pub is_lower: bool,
    /// Until the peer has been heard, it is sent nothing.
    pub is_greeted: bool,
    pub is_silent: bool,
    /// Its hub has made a newer link, so this one is being closed.
    pub is_replaced: bool,
    /// It has left a question unanswered for too long, and gets no more until it answers.
    pub is_late: bool,
    pub interests: HashMap<Pattern, RequestId>,
    /// The number of the interest that stands for each of its groups' members.
    pub members: HashMap<u64, RequestId>,
    pub last_request: RequestId,
    pub robots: BTreeSet<Arc<str>>,
    /// Those of its robots that it does not hear.
    pub degraded: BTreeSet<Arc<str>>,
    /// With the time since which each has stood.
    pub services: BTreeMap<Arc<str>, Vec<(Serving, Time)>>,
    /// The calls that this hub itself has made.
    pub calls: HashMap<RequestId, Reply<Outcome>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PeerState {
    Linked,
    /// It is heard, but answers late.
    Slow,
    /// Its flows are kept, in case it comes back.
    Silent,
    /// Its flows have ended.
    Lost,
}

/// Another hub, as this one sees it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerStatus {
    pub node_id: NodeId,
    pub state: PeerState,
    pub robots: usize,
    pub flows_in: usize,
    pub flows_out: usize,
}

impl std::fmt::Display for PeerState {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(formatter)
    }
}

impl Link {
    pub fn state(&self) -> PeerState {
        match self {
            Link { is_greeted: false, .. } => PeerState::Lost,
            Link { is_silent: true, .. } => PeerState::Silent,
            Link { is_late: true, .. } => PeerState::Slow,
            _ => PeerState::Linked,
        }
    }

    fn present_services(&self) -> usize {
        self.services.values().flatten().filter(|it| it.0.reach != Reach::Away).count()
    }

    /// The number for a pattern that the peer wants. `None` if it has one.
    pub fn add_interest(&mut self, pattern: &Pattern) -> Option<RequestId> {
        (!self.interests.contains_key(pattern)).then(|| {
            self.last_request += 1;
            self.interests.insert(pattern.clone(), self.last_request);
            self.last_request
        })
    }

    pub fn add_call(&mut self, reply: Reply<Outcome>) -> RequestId {
        // Counted down from the top, clear of the numbers of clients' calls.
        self.last_request += 1;
        self.calls.insert(RequestId::MAX - self.last_request, reply);
        RequestId::MAX - self.last_request
    }
}

impl Links {
    pub fn to(&self, node: NodeId) -> Option<(ConnectionKey, &Link)> {
        let (&key, link) =
            self.0.iter().find(|(_, link)| link.node == node && !link.is_replaced)?;
        Some((key, link))
    }

    pub fn is_silent(&self, link: ConnectionKey) -> bool {
        self.0.get(&link).is_some_and(|link| link.is_silent)
    }

    pub(super) fn greeted(&self) -> impl Iterator<Item = ConnectionKey> {
        self.0.iter().filter(|(_, link)| link.is_greeted).map(|(&key, _)| key)
    }

    /// Those that are worth asking.
    pub(super) fn prompt(&self) -> impl Iterator<Item = ConnectionKey> {
        self.0.iter().filter(|(_, link)| link.state() == PeerState::Linked).map(|(&key, _)| key)
    }

    /// Each with its hub.
    pub fn robots(&self) -> impl Iterator<Item = (Arc<str>, NodeId)> {
        self.0.values().flat_map(|link| link.robots.iter().map(|name| (name.clone(), link.node)))
    }

    pub fn has_robot(&self, name: &str) -> bool {
        self.0.values().any(|link| link.robots.contains(name))
    }

    pub fn hears_robot(&self, name: &str) -> bool {
        self.0
            .values()
            .any(|it| !it.is_silent && it.robots.contains(name) && !it.degraded.contains(name))
    }

    pub fn hubs_with(&self, robot: &str) -> Vec<OtherHub> {
        let links = self.0.iter().filter(|(_, link)| link.robots.contains(robot));
        links
            .map(|(&link, it)| OtherHub { link, is_lower: it.is_lower, is_silent: it.is_silent })
            .collect()
    }

    /// The other hubs' servers of an Operation.
    pub fn candidates(&self, operation: &str) -> impl Iterator<Item = Candidate<'_>> + Clone {
        self.0.iter().flat_map(move |(&via, link)| {
            let least = if link.is_silent { Reach::Silent } else { Reach::Heard };
            link.services.get(operation).into_iter().flatten().map(move |(terms, since)| {
                Candidate {
                    terms,
                    since: *since,
                    via,
                    is_local: false,
                    reach: terms.reach.max(least),
                }
            })
        })
    }

    /// The identity on another hub that keeps a client from serving an Operation, if one does.
    pub fn rival_server(
        &self,
        operation: &str,
        client: &Peer,
        request: &ServeRequest,
    ) -> Option<&Arc<str>> {
        let heard = self.0.values().filter(|link| !link.is_silent);
        let servers =
            heard.filter_map(|link| link.services.get(operation)).flatten().map(|it| &it.0);
        let mut rivals =
            servers.filter(|it| it.reach != Reach::Away && it.mode.excludes(request.mode));
        let rival = rivals.find(|server| {
            server.identity != client.name
                || (request.claim == Claim::Restore
                    && server.instance != client.instance
                    && !client.is_other_machine(&server.identity, server.machine))
        });
        rival.map(|rival| &rival.identity)
    }

    pub(super) fn entries(&self) -> usize {
        self.0.values().map(|it| it.interests.len() + it.robots.len() + it.present_services()).sum()
    }
}

pub fn out_of_reach(node: NodeId) -> Refusal {
    Refusal::new(RefusalCode::TargetGone, format!("hub {node} is out of reach"))
}
