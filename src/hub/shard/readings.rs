//! A shard's counters for people to read, a few connections or flows at a time.

use std::time::Duration;

use super::Shard;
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

impl Shard {
    pub fn read_connection(&self, key: ConnectionKey) -> Option<ConnectionReading> {
        let connection = self.connections.get(key.id).filter(|found| found.key() == key)?;
        let (link, queued_bytes) = (connection.session.report()?, connection.session.backlog());
        let dropped = connection.takes_warnings.then_some(connection.dropped);
        Some(ConnectionReading { link, queued_bytes, dropped })
    }

    pub fn read_source(&self, id: FlowId) -> Option<SourceReading> {
        let source = self.sources.get(id.channel.slot()).filter(|found| found.id == id)?;
        let last_data = source.last_data;
        let Some(inbound) = self.endpoint.inbound.get(id.channel.slot()) else {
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
        let publisher = self.connections.get(inbound.connection)?;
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
    pub fn read_hops(&self, source: FlowId) -> impl Iterator<Item = HopReading> {
        self.relays.hops(source).filter_map(|(id, ttl_needed)| {
            let flow = self.endpoint.outbound.get(id.channel.slot())?;
            let connection = self.connections.get(flow.connection)?;
            Some(HopReading {
                subscriber: connection.key(),
                state: flow.state.given(connection.session.is_connected()),
                sent: flow.queue.last_sequence(),
                queued_bytes: flow.queue.backlog(),
                drops: flow.queue.drops.own(),
                subscriber_drops: flow.queue.drops.at_peer(),
                ttl_needed,
            })
        })
    }

    /// What waits for room in the rings to other shards.
    pub fn ring_backlog_bytes(&self) -> u64 {
        self.outgoing.iter().map(super::ShardBatch::cost).sum()
    }

    /// What is handled from here on reached the hub at `arrived`. A driver that calls this must
    /// also call [`take_transit_runs`](Shard::take_transit_runs) in each cycle.
    #[inline]
    pub fn begin_batch(&mut self, arrived: Time) {
        self.endpoint.transit.begin_batch(arrived, self.endpoint.ledger.sent);
    }

    /// Each time of arrival, with how many of its messages were sent since the last call.
    #[inline]
    pub fn take_transit_runs(&mut self) -> std::vec::Drain<'_, (Time, u64)> {
        self.endpoint.transit.take_runs(self.endpoint.ledger.sent)
    }
}
