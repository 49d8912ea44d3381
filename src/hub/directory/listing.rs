//! The directory's tables for people to read. Each call looks at a bounded slice, so that a
//! listing holds up no handshake.

use std::collections::BTreeSet;
use std::ops::Bound;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Directory;
use super::flows::Flow;
use super::review::{denial, withholding};
use crate::flow::name::Pattern;
use crate::hub::ConnectionKey;
use crate::hub::policy::Denial;
use crate::identity::Role;
use crate::time::Time;
use crate::wire::frame::FlowId;
use crate::wire::originals::Original;
use crate::wire::qos::Qos;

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
    pub schema: Option<Box<str>>,
    pub originals: Vec<Original>,
    pub subscribers: u32,
    /// Only where the flow was asked for by name.
    pub withheld: Vec<Withheld>,
}

/// A client that has subscribed to a flow, and is kept from it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Withheld {
    pub name: Arc<str>,
    /// The number of the access rule that does so, or `None` for a hold or its role.
    pub access_rule: Option<usize>,
    /// The flow is a replay, and the client's role may not read the original.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub by_role: bool,
}

impl Directory {
    /// Some of the established connections past `after`, and where to go on if there may be more.
    pub fn list_clients(
        &self,
        after: Option<ConnectionKey>,
    ) -> (Vec<ClientEntry>, Option<ConnectionKey>) {
        let start = after.map_or(Bound::Unbounded, Bound::Excluded);
        let slice = self.clients.range((start, Bound::Unbounded)).take(SLICE_ENTRIES);
        let next = slice.clone().nth(SLICE_ENTRIES - 1).map(|(&key, _)| key);
        let established = slice.filter(|(_, client)| client.ephemeral.is_none() && !client.is_link);
        let entries = established.map(|(&key, client)| ClientEntry {
            key,
            name: client.name.clone(),
            role: client.role,
            software: client.software.clone(),
            connected_at: client.connected_at,
            publications: client.publications,
            subscriptions: client.interests.len(),
        });
        (entries.collect(), next)
    }

    /// The generations of the flows so far. A listing keeps to them, so that churn cannot prolong it.
    pub fn flow_generations(&self) -> std::ops::Range<u64> {
        0..self.flows.next_generation()
    }

    /// Some of the matching flows among `generations`, which is left as those still to look at.
    pub fn list_flows(
        &self,
        pattern: &Pattern,
        generations: &mut std::ops::Range<u64>,
    ) -> Vec<FlowEntry> {
        let candidates = self.flows.candidates(pattern, generations.clone());
        let slice: Vec<u64> = candidates.take(SLICE_ENTRIES).collect();
        generations.start = slice.get(SLICE_ENTRIES - 1).map_or(generations.end, |last| last + 1);
        let flows = slice.into_iter().filter_map(|generation| self.flows.get(generation));
        let entries = flows.filter(|flow| pattern.covers(&flow.name)).map(|flow| FlowEntry {
            source: flow.retained().is_none().then_some(flow.id),
            name: flow.name.clone(),
            publisher: flow.identity.clone().unwrap_or_default(),
            grant: flow.terms.qos,
            originals: flow.originals().to_vec(),
            subscribers: flow.subscribers,
            withheld: if pattern.is_name() { self.list_withheld(flow) } else { Vec::new() },
            schema: flow.terms.schema.as_ref().map(|schema| schema.name.as_str().into()),
        });
        entries.collect()
    }

    fn list_withheld(&self, flow: &Flow) -> Vec<Withheld> {
        let interests = self.interests.matching(&flow.name);
        let clients = interests.iter().filter_map(|(key, _)| self.clients.get(key));
        let kept =
            clients.filter(|it| withholding((&self.policy, &self.holds), it, flow).is_some());
        let listed = kept.take(SLICE_ENTRIES).map(|client| {
            let denial = denial(&self.policy, client, &flow.name, flow.originals());
            Withheld {
                name: client.name.clone(),
                access_rule: if let Some(Denial::Rule(rule)) = denial { Some(rule) } else { None },
                by_role: denial == Some(Denial::Role),
            }
        });
        Vec::from_iter(BTreeSet::from_iter(listed))
    }

    pub fn is_draining(&self) -> bool {
        self.draining
    }
}
