//! A shard's counters for people to read, a few connections or flows at a time.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::ShardBatch;
use super::context::Context;
use super::flows::Flows;
use crate::flow::FlowState;
use crate::hub::ConnectionKey;
use crate::ledger::Drops;
use crate::session::LinkReport;
use crate::time::Time;
use crate::wire::frame::FlowId;

pub struct ConnectionReading {
    pub link: LinkReport,
    /// What the hub holds for it.
    pub queued_bytes: u64,
    /// The messages that its client says it has dropped. `None` if it makes no reports.
    pub dropped: Option<u64>,
}

/// A flow's hop from its publisher.
pub struct SourceReading {
    pub state: FlowState,
    /// By sequence numbers, so with those that were lost on the way.
    pub received: u64,
    pub last_data: Time,
    pub drops: Option<Box<Drops>>,
    pub publisher_drops: Option<Box<Drops>>,
    /// Whether messages after the last one may have been lost, which only the next would show.
    pub is_tail_in_doubt: bool,
}

/// A flow's hop to one subscriber.
pub struct HopReading {
    pub subscriber: ConnectionKey,
    pub state: FlowState,
    /// By sequence numbers, so on a reliable flow with those that it was told it missed.
    pub sent: u64,
    pub queued_bytes: u64,
    pub drops: Option<Box<Drops>>,
    pub subscriber_drops: Option<Box<Drops>>,
    /// A TTL that would do, while commands keep expiring on the way.
    pub ttl_needed: Option<Duration>,
}

/// How much state a shard holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShardSizes {
    pub connections: usize,
    pub sources: usize,
    pub relays: usize,
    pub contexts: usize,
    pub reassembly_bytes: usize,
    /// What its logs hold for subscribers.
    #[serde(default)]
    pub queued_bytes: u64,
}

#[derive(Clone, Copy)]
pub struct Readings<'a> {
    pub(super) context: &'a Context,
    pub(super) flows: &'a Flows,
}

impl Readings<'_> {
    pub fn sizes(self) -> ShardSizes {
        let endpoint = &self.context.endpoint;
        ShardSizes {
            connections: self.context.connections.count(),
            sources: self.flows.sources.count(),
            relays: self.flows.relays.table.count(),
            contexts: endpoint.inbound.count() + endpoint.outbound.count(),
            reassembly_bytes: endpoint.budget.reassembly_bytes() as usize,
            queued_bytes: self.flows.relays.table.queued.own_bytes(),
        }
    }

    /// Counts the queued messages one by one, as a check on the ledger.
    pub fn audit_queued(self) -> u64 {
        let (flows, logs) = (&self.context.endpoint.outbound, &self.context.endpoint.logs);
        let unsent = flows.slots().into_iter().flat_map(|slot| flows.get(slot));
        unsent.map(|flow| flow.cursor.unsent_messages(logs)).sum::<u64>()
            + self.context.outgoing.iter().map(ShardBatch::messages).sum::<u64>()
    }

    /// What clients say that they have dropped.
    pub fn client_drops(self) -> Drops {
        self.flows.client_drops
    }

    pub fn slow_path_warnings(self) -> u64 {
        self.flows.relays.slow_path_warnings
    }

    pub fn connection(self, key: ConnectionKey) -> Option<ConnectionReading> {
        let connection = self.context.connections.get(key.id).filter(|found| found.key() == key)?;
        let (link, queued_bytes) = (connection.session.report()?, connection.session.backlog());
        let dropped = connection.takes_warnings.then_some(connection.dropped);
        Some(ConnectionReading { link, queued_bytes, dropped })
    }

    pub fn source(self, id: FlowId) -> Option<SourceReading> {
        let source = self.flows.sources.at(id).filter(|found| found.id == id)?;
        let last_data = source.last_data;
        let Some(inbound) = self.context.endpoint.inbound.get(id.channel.slot()) else {
            let received = source.published;
            return Some(SourceReading {
                state: FlowState::Active,
                received,
                last_data,
                drops: None,
                publisher_drops: None,
                is_tail_in_doubt: false,
            });
        };
        let publisher = self.context.connections.get(inbound.connection)?;
        Some(SourceReading {
            state: inbound.state.given(publisher.session.is_connected()),
            received: inbound.last_sequence(),
            last_data,
            drops: inbound.drops.own(),
            publisher_drops: inbound.drops.at_peer(),
            is_tail_in_doubt: !inbound.kind.is_reliable()
                && (inbound.is_holding() || publisher.session.last_loss() > last_data),
        })
    }

    /// The subscribers on this shard of a flow from any shard.
    pub fn hops(self, source: FlowId) -> impl Iterator<Item = HopReading> {
        self.flows.relays.table.subscribers(source).iter().filter_map(move |subscriber| {
            let (id, ttl_needed) = (subscriber.flow, subscriber.ttl_needed());
            let flow = self.context.endpoint.outbound.get(id.channel.slot())?;
            let connection = self.context.connections.get(flow.connection)?;
            Some(HopReading {
                subscriber: connection.key(),
                state: flow.state.given(connection.session.is_connected()),
                sent: flow.cursor.last_sequence(),
                queued_bytes: flow.backlog,
                drops: flow.cursor.drops().own(),
                subscriber_drops: flow.cursor.drops().at_peer(),
                ttl_needed,
            })
        })
    }

    /// What waits for room in the rings to other shards.
    pub fn ring_backlog_bytes(self) -> u64 {
        self.context.outgoing.iter().map(ShardBatch::cost).sum()
    }
}
