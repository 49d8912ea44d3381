//! Bounds the memory that a receiver spends on messages, and shares it between its connections.
//!
//! A connection may have no more than half of what is still free. So a pool never fills, the
//! largest users are stopped first, and there is always room for a newcomer or a small message.

/// A flow whose subscribers have more than this to come is one that can wait.
const SLIGHT_BACKLOG_BYTES: u64 = 64 << 10;
const SMALL_MESSAGE_BYTES: u32 = 256 << 10;
/// More would only wait longer for the disk.
const UNSYNCED_BYTES: u64 = 128 << 20;

/// Each has a limit of its own, so that none crowds out another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pool {
    /// Messages that are coming in fragments. Each is charged whole from its start, so that it can end.
    Small,
    /// The same for those of which one may fill a pool, and keep it full for minutes.
    Large,
    /// Reliable messages that have come ahead of their turn.
    Ahead,
    /// Commands that are coming in fragments.
    Commands,
    /// Messages that wait for their subscribers. The owner says how much that is in all.
    Queued,
    /// Stored flows' messages that the disk has yet to take.
    Unsynced,
    /// The values of latched flows that are open.
    Latched,
}

const POOLS: usize = Pool::Latched as usize + 1;

impl Pool {
    /// For a flow's next message, or any best-effort one.
    pub(super) fn for_message(bytes: u32) -> Pool {
        if bytes <= SMALL_MESSAGE_BYTES { Pool::Small } else { Pool::Large }
    }
}

/// What one connection uses of each [`Pool`].
#[derive(Default)]
pub struct Share {
    used: [u64; POOLS],
    /// Its largest charge in [`Pool::Large`], or less.
    largest_bytes: u64,
}

/// What all the connections of an endpoint may use, and do.
pub struct Budget {
    /// For [`Pool::Queued`], the sum of its reliable flows' backlogs.
    used: [u64; POOLS],
    limits: [u64; POOLS],
    /// What the owner last said is queued in all.
    queued_bytes: u64,
    /// The same for what the disk has yet to take, which outlasts its flows.
    unsynced_bytes: u64,
}

impl Budget {
    pub fn new(reassembly_bytes: u64, queued_bytes: u64, latched_bytes: u64) -> Budget {
        let (each, unsynced_bytes) = (reassembly_bytes, latched_bytes.min(UNSYNCED_BYTES));
        Budget {
            used: [0; POOLS],
            limits: [each, each, each, each, queued_bytes, unsynced_bytes, latched_bytes],
            queued_bytes: 0,
            unsynced_bytes: 0,
        }
    }

    /// What is incomplete or out of order.
    pub fn reassembly_bytes(&self) -> u64 {
        self.used[..=Pool::Commands as usize].iter().sum()
    }

    pub fn queued_limit(&self) -> u64 {
        self.limits[Pool::Queued as usize]
    }

    pub fn set_queued(&mut self, bytes: u64) {
        self.queued_bytes = bytes;
    }

    pub fn set_unsynced(&mut self, bytes: u64) {
        self.unsynced_bytes = bytes;
    }

    pub fn queued_bytes(&self) -> u64 {
        self.queued_bytes
    }

    /// Whether queues must stop growing, and shed what they may.
    #[inline]
    pub fn is_pressed(&self) -> bool {
        self.queued_bytes > self.queued_limit() / 2
    }
}

/// A connection's share, and its endpoint's budget.
pub struct Memory<'a> {
    pub share: &'a mut Share,
    pub budget: &'a mut Budget,
}

impl Memory<'_> {
    /// Whether a message may start to come in fragments, or be kept ahead of its turn. A connection's
    /// only message fits a pool that is half empty, or the largest would never get in.
    pub(super) fn has_room(&self, pool: Pool, bytes: u64) -> bool {
        let index = pool as usize;
        let (used, limit) = (self.budget.used[index], self.budget.limits[index]);
        let share = self.share.used[index];
        // A robot's upload must not shut out its own camera.
        let is_beside_upload = pool == Pool::Large && bytes <= self.share.largest_bytes / 4;
        let counted = share - if is_beside_upload { self.share.largest_bytes } else { 0 };
        (share == 0 && used <= limit / 2) || counted + bytes <= limit.saturating_sub(used) / 2
    }

    /// Whether a flow whose subscribers have `backlog` to come may add to that. Such flows share
    /// one half of the pool, so that subscribers that keep up are not held back by those that do not.
    #[inline]
    pub(super) fn can_queue(&self, backlog: u64, bytes: u64) -> bool {
        let (index, limit) = (Pool::Queued as usize, self.budget.queued_limit());
        // The owner's figure lacks what is on its way to another shard, and the backlogs do not.
        let (share, used) =
            (self.share.used[index], self.budget.used[index].max(self.budget.queued_bytes));
        // Many that were let in together would leave no room for a small message.
        let coming =
            if bytes > SLIGHT_BACKLOG_BYTES { self.budget.used[Pool::Small as usize] } else { 0 };
        match backlog > SLIGHT_BACKLOG_BYTES {
            true => used <= limit / 4 || share + bytes <= (limit / 2).saturating_sub(used),
            false => used <= limit / 2 || bytes + coming <= limit.saturating_sub(used) / 2,
        }
    }

    /// Whether a stored flow may add to what the disk has yet to take.
    pub(super) fn can_store(&self, bytes: u64) -> bool {
        let limit = self.budget.limits[Pool::Unsynced as usize];
        self.budget.unsynced_bytes <= limit && self.has_room(Pool::Unsynced, bytes)
    }

    /// Whether a latched value may take the place of one of `old_bytes`. One connection may have most
    /// of the pool, as a map server does, but the last quarter is shared.
    pub(super) fn can_latch(&self, old_bytes: u64, bytes: u64) -> bool {
        let (index, limit) = (Pool::Latched as usize, self.budget.limits[Pool::Latched as usize]);
        let (used, share) =
            (self.budget.used[index] - old_bytes, self.share.used[index] - old_bytes);
        bytes <= old_bytes
            || used <= limit / 4 * 3
            || share + bytes <= limit.saturating_sub(used) / 2
    }

    /// What was charged at `old_bytes` now takes `bytes`.
    #[inline]
    pub(super) fn change(&mut self, pool: Pool, old_bytes: u64, bytes: u64) {
        let index = pool as usize;
        self.share.used[index] = self.share.used[index] + bytes - old_bytes;
        self.budget.used[index] = self.budget.used[index] + bytes - old_bytes;
        if pool == Pool::Large {
            let largest = &mut self.share.largest_bytes;
            *largest = if old_bytes == *largest { bytes } else { bytes.max(*largest) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_connection_cannot_fill_the_latched_pool() {
        const VALUE_BYTES: u64 = 1 << 20;
        let budget = &mut Budget::new(0, 0, 100 * VALUE_BYTES);
        let mut latch_all = || {
            let mut memory = Memory { share: &mut Share::default(), budget };
            let latch = || {
                let has_room = memory.can_latch(0, VALUE_BYTES);
                has_room.then(|| memory.change(Pool::Latched, 0, VALUE_BYTES))
            };
            std::iter::from_fn(latch).count()
        };
        assert_eq!([latch_all(), latch_all(), latch_all()], [76, 8, 5]);
    }
}
