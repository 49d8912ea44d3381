//! Bounds the memory that a receiver spends on messages, and shares it between its connections.
//!
//! A connection may have no more than half of what is still free. So a pool never fills, the
//! largest users are stopped first, and there is always room for a newcomer or a small message.

/// A flow whose subscribers have more than this to come is one that can wait.
const SLIGHT_BACKLOG_BYTES: u64 = 64 << 10;

/// Each has a limit of its own, so that none crowds out another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pool {
    /// Messages that are coming in fragments. Each is charged whole from its start, so that it can end.
    Reassembly,
    /// Reliable messages that have come ahead of their turn.
    Ahead,
    /// Commands that are coming in fragments.
    Commands,
    /// Messages that wait for their subscribers. The owner says how much that is in all.
    Queued,
    /// The values of latched flows that are open.
    Latched,
}

/// Bytes for each [`Pool`].
#[derive(Clone, Copy, Default)]
pub struct Share([u64; 5]);

/// What all the connections of an endpoint may use, and do.
pub struct Budget {
    used: Share,
    limits: Share,
}

impl Budget {
    pub fn new(reassembly_bytes: u64, queued_bytes: u64, latched_bytes: u64) -> Budget {
        let each = reassembly_bytes;
        Budget {
            used: Share::default(),
            limits: Share([each, each, each, queued_bytes, latched_bytes]),
        }
    }

    /// What is incomplete or out of order.
    pub fn reassembly_bytes(&self) -> u64 {
        self.used.0[..=Pool::Commands as usize].iter().sum()
    }

    pub fn queued_limit(&self) -> u64 {
        self.limits.0[Pool::Queued as usize]
    }

    pub fn set_queued(&mut self, bytes: u64) {
        self.used.0[Pool::Queued as usize] = bytes;
    }

    /// Whether queues must stop growing, and shed what they may.
    #[inline]
    pub fn is_pressed(&self) -> bool {
        self.used.0[Pool::Queued as usize] > self.queued_limit() / 2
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
        let (used, limit) = (self.budget.used.0[index], self.budget.limits.0[index]);
        let share = self.share.0[index];
        (share == 0 && used <= limit / 2) || share + bytes <= limit.saturating_sub(used) / 2
    }

    /// Whether a flow whose subscribers have `backlog` to come may add to that. Such flows share
    /// one half of the pool, so that subscribers that keep up are not held back by those that do not.
    #[inline]
    pub(super) fn can_queue(&self, backlog: u64, bytes: u64) -> bool {
        let (index, limit) = (Pool::Queued as usize, self.budget.queued_limit());
        let share = self.share.0[index];
        let used = self.budget.used.0[index].max(share);
        match backlog > SLIGHT_BACKLOG_BYTES {
            true => used <= limit / 4 || share + bytes <= (limit / 2).saturating_sub(used),
            false => used <= limit / 2 || bytes <= limit.saturating_sub(used) / 2,
        }
    }

    /// Whether a latched value may take the place of one of `old_bytes`.
    pub(super) fn can_latch(&self, old_bytes: u64, bytes: u64) -> bool {
        let index = Pool::Latched as usize;
        bytes <= old_bytes || self.budget.used.0[index] - old_bytes <= self.budget.limits.0[index]
    }

    /// What was charged at `old_bytes` now takes `bytes`.
    #[inline]
    pub(super) fn change(&mut self, pool: Pool, old_bytes: u64, bytes: u64) {
        let index = pool as usize;
        self.share.0[index] = self.share.0[index] + bytes - old_bytes;
        if pool != Pool::Queued {
            self.budget.used.0[index] = self.budget.used.0[index] + bytes - old_bytes;
        }
    }
}
