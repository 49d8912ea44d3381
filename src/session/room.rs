//! Shares the room in a receiver's socket between the connections that send to it.

use std::time::Duration;

use crate::time::Time;

const PERIOD: Duration = Duration::from_secs(1);

/// The socket of a shard or a client. Arrays hold this period's figure, and then the last's.
pub struct SocketRoom {
    /// The receive buffer, as the kernel reports it.
    pub buffer_bytes: usize,
    period: u32,
    period_end: Time,
    senders: [u32; 2],
    bytes: [u64; 2],
}

/// What one connection has sent.
#[derive(Default)]
pub struct Usage {
    /// Since it was last given its room.
    pub new_bytes: u32,
    period: u32,
    bytes: [u32; 2],
}

impl Default for SocketRoom {
    fn default() -> SocketRoom {
        let (buffer_bytes, period_end) = (usize::MAX, Time::LONG_AGO);
        SocketRoom { buffer_bytes, period: 0, period_end, senders: [0; 2], bytes: [0; 2] }
    }
}

impl SocketRoom {
    /// A connection gets a share by how much it sends, and at least an equal one. The kernel
    /// counts up to twice a datagram's bytes against the buffer.
    pub fn room_for(&mut self, now: Time, usage: &mut Usage) -> u32 {
        if now >= self.period_end {
            (self.period, self.period_end) = (self.period.wrapping_add(1), now + PERIOD);
            (self.senders, self.bytes) = ([0, self.senders[0]], [0, self.bytes[0]]);
        }
        if usage.period != self.period {
            let is_recent = usage.period.wrapping_add(1) == self.period;
            (usage.period, usage.bytes) =
                (self.period, [0, if is_recent { usage.bytes[0] } else { 0 }]);
            self.senders[0] += 1;
        }
        let new_bytes = std::mem::take(&mut usage.new_bytes);
        usage.bytes[0] = usage.bytes[0].saturating_add(new_bytes);
        self.bytes[0] += u64::from(new_bytes);
        let own = f64::from(usage.bytes[0]) + f64::from(usage.bytes[1]);
        let by_use = own / (self.bytes[0] + self.bytes[1] + 1) as f64;
        let equal = 1.0 / f64::from(self.senders[0].max(self.senders[1]));
        (self.buffer_bytes as f64 / 2.0 * by_use.max(equal)) as u32
    }
}
