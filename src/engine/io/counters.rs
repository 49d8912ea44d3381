//! What the I/O layer counts.

use std::ops::Add;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counters {
    pub datagrams_received: u64,
    pub datagrams_sent: u64,
    /// Datagrams that the kernel refused: a send buffer that stayed full, no route or a bad address.
    pub send_failures: u64,
    /// Receives that failed, or were cut short and so thrown away.
    pub receive_failures: u64,
    /// Arrivals that the kernel dropped, as a rule at a full socket. A GRO run may count as one.
    pub kernel_drops: u64,
    /// Times that every receive buffer was in use. The rest waits in the socket and is not lost.
    pub buffer_exhaustions: u64,
    /// Waits that were allowed to sleep.
    pub wake_ups: u64,
    /// Those of them that let datagrams gather first.
    pub gathers: u64,
    /// Runs that the kernel refused whole and took one datagram at a time.
    pub gso_fallbacks: u64,
}

impl Add for Counters {
    type Output = Counters;

    fn add(self, other: Counters) -> Counters {
        Counters {
            datagrams_received: self.datagrams_received + other.datagrams_received,
            datagrams_sent: self.datagrams_sent + other.datagrams_sent,
            send_failures: self.send_failures + other.send_failures,
            receive_failures: self.receive_failures + other.receive_failures,
            kernel_drops: self.kernel_drops + other.kernel_drops,
            buffer_exhaustions: self.buffer_exhaustions + other.buffer_exhaustions,
            wake_ups: self.wake_ups + other.wake_ups,
            gathers: self.gathers + other.gathers,
            gso_fallbacks: self.gso_fallbacks + other.gso_fallbacks,
        }
    }
}
