//! The directory's tables for people to read. Each call looks at a bounded slice, so that a
//! listing holds up no handshake.

use std::ops::{Bound, Range};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::flows::{Flow, Flows};
use super::held_back::{HeldBack, HeldBackFlows};
use super::peers::{Peer, Peers};
use super::publications::Publications;
use super::subscriptions::{Access, Subscriptions};
use super::tables::sorted_set;
use crate::flow::name::Pattern;
use crate::hub::message::ConnectionKey;
use crate::hub::policy::Denial;
use crate::identity::Role;
use crate::time::Time;
use crate::wire::frame::{Codec, FlowId};
use crate::wire::originals::Original;
use crate::wire::qos::{Qos, Schema};

const SLICE_ENTRIES: usize = 1024;

pub struct ClientEntry {
    pub key: ConnectionKey,
    pub name: Arc<str>,
    pub role: Role,
    pub software: Arc<str>,
    pub connected_at: Time,
    pub publications: usize,
    pub subscriptions: usize,
}

pub struct FlowEntry {
    /// `None` once only its latched value is left.
    pub source: Option<FlowId>,
    pub name: Arc<str>,
    pub publisher: Arc<str>,
    pub grant: Qos,
    pub codec: Codec,
    pub schema: Option<Arc<Schema>>,
    /// Whether other hubs may have it from this one.
    pub may_export: bool,
    pub originals: Vec<Original>,
    pub subscribers: u32,
    pub held_back: Option<HeldBack>,
    /// Only where the flow was asked for by name.
    pub withheld: Vec<Withheld>,
}

/// A client that has subscribed to a flow, and is kept from it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Withheld {
    pub name: Arc<str>,
    /// The number of the access rule that does so, or `None` for a hold, its role or its scope.
    pub access_rule: Option<usize>,
    /// The flow is a replay, and the client's role may not read the original.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub by_role: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub by_scope: bool,
}

/// How much state the directory holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DirectorySizes {
    pub connections: usize,
    pub identities: usize,
    pub flows: usize,
    /// Latched values that outlive their publishers.
    pub retained: usize,
    pub subscriptions: usize,
    pub deliveries: usize,
    /// Sessions whose connections have ended.
    #[serde(default)]
    pub sessions: usize,
    pub services: usize,
    pub calls: usize,
    /// Entries in the indexes, timers and slots behind the above.
    pub bookkeeping: usize,
}

/// What new rules have ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Closed {
    pub publications: usize,
    pub subscriptions: usize,
    pub deliveries: usize,
    pub services: usize,
}

/// Some of the established connections past `after`, and where to go on if there may be more.
pub fn clients(
    after: Option<ConnectionKey>,
    peers: &Peers,
    publications: &Publications,
    subscriptions: &Subscriptions,
) -> (Vec<ClientEntry>, Option<ConnectionKey>) {
    let start = after.map_or(Bound::Unbounded, Bound::Excluded);
    let slice: Vec<_> = peers.range((start, Bound::Unbounded)).take(SLICE_ENTRIES).collect();
    let established = slice.iter().filter(|peer| peer.is_client() && peer.ephemeral.is_none());
    let entries = established.map(|client| ClientEntry {
        key: client.key,
        name: client.name.clone(),
        role: client.role,
        software: client.software.clone(),
        connected_at: client.connected_at,
        publications: publications.count(client.key),
        subscriptions: subscriptions.interests().count(client.key),
    });
    (entries.collect(), slice.get(SLICE_ENTRIES - 1).map(|last| last.key))
}

/// Some of the matching flows among `generations`, and the generations that are left to look at.
pub fn flows(
    pattern: &Pattern,
    generations: Range<u64>,
    flows: &Flows,
    held_back: &HeldBackFlows,
    withheld: impl Fn(&Flow) -> Vec<Withheld>,
) -> (Vec<FlowEntry>, Range<u64>) {
    let end = generations.end;
    let slice: Vec<_> = flows.candidates(pattern, generations).take(SLICE_ENTRIES).collect();
    let matching = slice.iter().filter(|flow| pattern.covers(&flow.name));
    let entries = matching.map(|flow| FlowEntry {
        source: flow.retained().is_none().then_some(flow.id),
        name: flow.name.clone(),
        publisher: flow.identity.clone().unwrap_or_default(),
        grant: flow.terms.qos,
        originals: flow.originals().to_vec(),
        subscribers: flow.subscribers,
        held_back: held_back.get(flow.generation),
        withheld: if pattern.is_name() { withheld(flow) } else { Vec::new() },
        codec: flow.terms.codec,
        schema: flow.terms.schema.clone(),
        may_export: flow.may_export(),
    });
    (entries.collect(), slice.get(SLICE_ENTRIES - 1).map_or(end, |it| it.generation + 1)..end)
}

pub fn withheld<'a>(
    flow: &Flow,
    subscribers: impl Iterator<Item = &'a Peer>,
    access: Access,
) -> Vec<Withheld> {
    let kept = subscribers.filter(|peer| access.withholding(peer, flow).is_some());
    let listed = kept.take(SLICE_ENTRIES).map(|peer| {
        let denial = peer.denial(access.policy, &flow.name, flow.originals());
        Withheld {
            name: peer.name.clone(),
            access_rule: if let Some(Denial::Rule(rule)) = denial { Some(rule) } else { None },
            by_role: denial == Some(Denial::Role),
            by_scope: denial == Some(Denial::Scope),
        }
    });
    sorted_set(listed.collect())
}
