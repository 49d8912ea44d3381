//! How a name passes from the publisher that holds it to one that claims it.

mod commanders;

use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

pub use commanders::Commanders;

use super::flows::{Flow, Flows};
use super::outbox::Outbox;
use super::peers::{Peer, Peers};
use super::publications::Grant;
use super::tables::{Deadlines, RequestKey};
use crate::identity::Role;
use crate::time::Time;
use crate::wire::control::{
    Claim, CloseCause, CloseReason, FlowClose, PublishRequest, Refusal, RefusalCode,
};
use crate::wire::qos::{Class, Schema};

/// How long a command flow must have been silent before it changes hands unasked.
pub const HANDOVER_SILENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Takeovers {
    /// By the generation of the flow whose eviction each waits for.
    waiting: FxHashMap<u64, Waiting>,
    /// When to try again to take a flow from an idle holder.
    retries: Deadlines<u64>,
}

struct Waiting {
    claimant: Claimant,
    since: Time,
    /// Whether it gets the name only if the holder stays silent.
    waits_for_idle: bool,
}

/// All that decides whether a publisher gets a name that is held, on its own hub or on another.
#[derive(Clone, Serialize, Deserialize)]
pub struct Bid {
    pub name: Arc<str>,
    pub identity: Arc<str>,
    pub role: Role,
    pub instance: u64,
    pub claim: Claim,
    pub class: Class,
    pub schema_hash: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub machine: Option<u64>,
}

pub struct Claimant {
    /// For another hub's client, the link and that hub's poll.
    pub key: RequestKey,
    pub bid: Bid,
    /// `None` for another hub's client.
    pub request: Option<PublishRequest>,
}

/// A publish request that does not get its name.
pub struct Refused {
    pub key: RequestKey,
    pub refusal: Refusal,
}

impl Bid {
    pub fn new(client: &Peer, grant: &Grant) -> Bid {
        Bid {
            name: grant.name.clone(),
            identity: client.name.clone(),
            role: client.role,
            instance: client.instance,
            claim: grant.request.claim,
            class: grant.qos.class,
            schema_hash: schema_hash(&grant.request.flow.schema),
            machine: client.machine,
        }
    }
}

impl Takeovers {
    /// Asks for the holder's eviction if the claimant may have the name. Gives the request that
    /// loses: this one, or one that waited before it.
    pub fn contest(
        &mut self,
        now: Time,
        flow: &Flow,
        claimant: Claimant,
        peers: &Peers,
        out: &mut Outbox,
    ) -> Option<Refused> {
        let (key, bid, first) = (claimant.key, &claimant.bid, self.waiting.get(&flow.generation));
        let holder = flow.publisher.map(|holder| holder.connection);
        let rival = first.and_then(|first| peers.get(first.claimant.key.connection));
        let mut rivals = holder.and_then(|holder| peers.get(holder)).into_iter().chain(rival);
        if rivals.any(|rival| peers[key.connection].predates(rival)) {
            return Some(refuse(flow, key));
        }
        let is_same_identity = flow.identity.as_ref() == Some(&bid.identity);
        let is_same_run = flow.publisher.is_some_and(|holder| holder.instance == bid.instance);
        let is_reconnect = is_same_identity && is_same_run && holder != Some(key.connection);
        let may_displace = is_same_identity && !flow.is_command();
        let are_commands = flow.is_command() && bid.class == Class::Command;
        // A commander that restarts twice must not be kept out by its own dead run's claim.
        let is_first_in_line = first.is_none_or(|first| {
            first.waits_for_idle && (first.claimant.bid.identity == bid.identity || rival.is_none())
        });
        let waits_for_idle = match bid.claim {
            _ if is_reconnect && first.is_none() => false,
            Claim::Take if bid.role == Role::Operator || may_displace => {
                tracing::warn!(flow = %flow.name, from = flow.identity.as_deref(), by = %bid.identity, "taken over");
                false
            }
            Claim::Normal if may_displace => false,
            Claim::Normal if are_commands && is_first_in_line => true,
            _ => return Some(refuse(flow, key)),
        };
        let waiting = Waiting { claimant, since: now, waits_for_idle };
        let outbid = self.waiting.insert(flow.generation, waiting);
        self.ask_holder(now, flow, peers, out);
        outbid.map(|outbid| refuse(flow, outbid.claimant.key))
    }

    /// A holder that has been silent since the claim may be dead, so the claim waits to see.
    pub fn handle_busy(&mut self, flow: &Flow, last_data: Time) -> Option<Refused> {
        let waiting = self.waiting.get(&flow.generation)?;
        // What it sent before it died can arrive up to a TTL later.
        let in_transit = flow.terms.qos.ttl.unwrap_or_default();
        if waiting.waits_for_idle && last_data > waiting.since + in_transit {
            return self.take_claimant(flow).map(|claimant| refuse(flow, claimant.key));
        }
        self.retries.insert(last_data + HANDOVER_SILENCE, flow.generation);
        None
    }

    pub fn handle_timeout(&mut self, now: Time, flows: &Flows, peers: &Peers, out: &mut Outbox) {
        while let Some(generation) = self.retries.pop_due(now) {
            flows.get(generation).inspect(|flow| self.ask_holder(now, flow, peers, out));
        }
    }

    pub fn deadline(&self) -> Time {
        self.retries.next()
    }

    pub fn is_claimed(&self, flow: &Flow) -> bool {
        self.waiting.contains_key(&flow.generation)
    }

    pub fn take_claimant(&mut self, flow: &Flow) -> Option<Claimant> {
        Some(self.waiting.remove(&flow.generation)?.claimant)
    }

    /// An eviction that the holder's shard has been asked for still happens.
    pub fn withdraw(&mut self, key: RequestKey) {
        self.waiting.retain(|_, waiting| waiting.claimant.key != key);
    }

    pub fn entries(&self) -> usize {
        self.waiting.len() + self.retries.len()
    }

    fn ask_holder(&mut self, now: Time, flow: &Flow, peers: &Peers, out: &mut Outbox) {
        let Some(waiting) = self.waiting.get(&flow.generation) else { return };
        let Claimant { key, bid, .. } = &waiting.claimant;
        if peers.get(key.connection).is_none() {
            return drop(self.take_claimant(flow));
        }
        let reason = match bid.schema_hash == schema_hash(&flow.terms.schema) {
            true => CloseReason::PublisherStopped,
            false => CloseReason::PayloadSchemaChanged,
        };
        let close = FlowClose::new(reason).because(CloseCause::TakenOver);
        let idle_since = if waiting.waits_for_idle { now - HANDOVER_SILENCE } else { Time::NEVER };
        out.evict(flow.id, close.saying(format!("taken over by {}", bid.identity)), idle_since);
    }
}

fn refuse(flow: &Flow, key: RequestKey) -> Refused {
    let (name, holder) = (&flow.name, flow.identity.as_deref().unwrap_or_default());
    let message =
        format!("{name} is being published by {holder}; an operator can take it over with --take");
    Refused { key, refusal: Refusal::new(RefusalCode::NameHeld, message) }
}

fn schema_hash(schema: &Option<Arc<Schema>>) -> u64 {
    rustc_hash::FxBuildHasher.hash_one(schema)
}
