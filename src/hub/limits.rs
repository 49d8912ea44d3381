//! The hub's bounds: the `[limits]` table of its configuration.

use serde::Deserialize;

use crate::flow::WINDOW_BYTES;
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
    #[serde(skip)]
    pub memory_bytes: Option<u64>,
    /// A connection for which the hub holds more than this is closed.
    #[serde(deserialize_with = "units::bytes")]
    pub backlog_bytes_per_connection: u64,
    /// Messages that have arrived in part or out of order.
    #[serde(deserialize_with = "units::bytes")]
    pub reassembly_bytes_per_shard: usize,
    /// Latched values whose publishers have gone. The oldest make way.
    #[serde(deserialize_with = "units::bytes")]
    pub retained_bytes: usize,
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
            retained_bytes: 256 << 20,
            ring_backlog_bytes: 2 << 20,
        }
    }
}

impl Limits {
    /// Refuses values at which the hub could not work at all.
    pub fn check(&self) -> Result<(), String> {
        let floors = [
            ("connections", self.connections as u64, 1),
            ("pending_handshakes", self.pending_handshakes as u64, 2),
            ("flows", self.flows as u64, 1),
            ("deliveries", self.deliveries as u64, 1),
            ("backlog_bytes_per_connection", self.backlog_bytes_per_connection, 2 * WINDOW_BYTES),
            ("reassembly_bytes_per_shard", self.reassembly_bytes_per_shard as u64, WINDOW_BYTES),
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
