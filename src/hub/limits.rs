//! The hub's bounds: the `[limits]` table of its configuration.

use serde::Deserialize;

use crate::flow::WINDOW_BYTES;
use crate::flow::budget::Budget;
use crate::units;

/// Past any of these the hub refuses, sheds or closes, and says which.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub connections: usize,
    /// Answered, but not yet followed by a sealed datagram.
    pub pending_handshakes: usize,
    pub flows: usize,
    /// Pairs of a flow and a subscription that receives it.
    pub deliveries: usize,
    pub publications_per_connection: usize,
    pub subscriptions_per_connection: usize,
    pub services_per_connection: usize,
    pub calls_per_connection: usize,
    /// What the hub may use in all. `None` until the server has found out what the machine allows.
    #[serde(deserialize_with = "some_bytes")]
    pub memory_bytes: Option<u64>,
    /// A connection that has stopped reading is closed once the hub holds more than this for it.
    #[serde(deserialize_with = "units::bytes")]
    pub backlog_bytes_per_connection: u64,
    /// Messages that have arrived in part or out of order.
    #[serde(deserialize_with = "units::bytes")]
    pub reassembly_bytes_per_shard: usize,
    /// Latched values whose publishers have gone. The oldest make way.
    #[serde(deserialize_with = "some_bytes")]
    pub retained_bytes: Option<u64>,
    /// What may wait for room in the ring to another shard before best-effort data is dropped.
    #[serde(deserialize_with = "units::bytes")]
    pub ring_backlog_bytes: u64,
}

impl Default for Limits {
    fn default() -> Limits {
        Limits {
            connections: 200_000,
            pending_handshakes: 16_384,
            flows: 2_000_000,
            deliveries: 8_000_000,
            publications_per_connection: 4096,
            subscriptions_per_connection: 4096,
            services_per_connection: 1024,
            calls_per_connection: 1024,
            memory_bytes: None,
            backlog_bytes_per_connection: 256 << 20,
            reassembly_bytes_per_shard: 128 << 20,
            retained_bytes: None,
            ring_backlog_bytes: 2 << 20,
        }
    }
}

fn some_bytes<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    units::bytes(from).map(Some)
}

impl Limits {
    /// What each of the hub's stores of messages may take. There are five, and a store needs more
    /// memory than it has bytes.
    pub fn store_bytes(&self) -> u64 {
        self.memory_bytes.unwrap_or(8 << 30) / 8
    }

    /// For one of so many shards. They count their logs together, and share out the rest.
    pub fn budget(&self, shards: usize) -> Budget {
        let share = self.store_bytes() / shards as u64;
        Budget::new(
            (self.reassembly_bytes_per_shard as u64).min(share / 2),
            self.store_bytes(),
            share,
        )
    }

    /// Refuses values at which the hub could not work at all.
    pub fn check(&self) -> Result<(), String> {
        let floors = [
            ("connections", self.connections as u64, 1),
            ("pending_handshakes", self.pending_handshakes as u64, 2),
            ("flows", self.flows as u64, 1),
            ("deliveries", self.deliveries as u64, 1),
            ("backlog_bytes_per_connection", self.backlog_bytes_per_connection, 2 * WINDOW_BYTES),
            ("reassembly_bytes_per_shard", self.reassembly_bytes_per_shard as u64, WINDOW_BYTES),
            ("memory_bytes", self.memory_bytes.unwrap_or(u64::MAX), 64 << 20),
            ("ring_backlog_bytes", self.ring_backlog_bytes, 64 << 10),
        ];
        match floors.into_iter().find(|(_, value, floor)| value < floor) {
            Some((key, value, floor)) => {
                Err(format!("limits.{key} is {value}; make it {floor} or more"))
            }
            None => Ok(()),
        }
    }
}
