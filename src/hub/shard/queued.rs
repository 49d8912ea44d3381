//! How much the whole hub holds in its logs. Each shard tells the others, in coarse steps.

use super::batch::ShardMessage;
use super::context::Context;
use super::meters::QueuedBand;

/// What goes untold is under one part in this of the limit.
const STEPS: u64 = 32;

pub struct Queued {
    own: u64,
    told: QueuedBand,
    /// What each other shard last said, and their sum.
    others: Vec<u64>,
    all_others: u64,
}

impl Queued {
    pub fn new(shards: usize, limit_bytes: u64) -> Queued {
        let told = QueuedBand::new((limit_bytes / STEPS / shards as u64).max(1));
        Queued { own: 0, told, others: vec![0; shards], all_others: 0 }
    }

    pub fn own_bytes(&self) -> u64 {
        self.own
    }

    #[inline]
    pub fn change(&mut self, old_bytes: u64, bytes: u64) {
        self.own = self.own + bytes - old_bytes;
    }

    pub fn handle_news(&mut self, shard: usize, bytes: u64) {
        self.all_others =
            self.all_others + bytes - std::mem::replace(&mut self.others[shard], bytes);
    }

    /// Tells this shard's budget, and the other shards if it is news.
    #[inline]
    pub fn publish(&mut self, context: &mut Context) {
        context.endpoint.budget.set_queued(self.own + self.all_others);
        if let Some(bytes) = self.told.update(self.own) {
            let own = context.index;
            let others = (0..self.others.len()).filter(|&shard| shard != own);
            others.for_each(|shard| context.post(shard, ShardMessage::Queued(bytes)));
        }
    }
}
