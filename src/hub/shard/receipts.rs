//! Adds up how far a reliable flow's subscribers have read, for its publisher.

use std::collections::VecDeque;

use smallvec::SmallVec;

use crate::wire::position::{Receipt, ReceiptRequest, Taken};

const MOST_DEPARTED: usize = 64;

/// A source has this once its publisher has asked, or a subscriber has been away.
#[derive(Default)]
pub struct Receipts {
    pub request: ReceiptRequest,
    /// What each shard has said.
    relays: SmallVec<[(usize, Receipt); 2]>,
    /// How far the last subscribers to leave had read.
    departed: VecDeque<Taken>,
    /// How many sessions have run out while the request waited for them.
    given_up: u32,
    told: Option<Receipt>,
}

/// Whether subscribers are on their way to this hub.
#[derive(Clone, Copy, PartialEq)]
pub enum Returns {
    /// Not even those in reach have had the time to come.
    Likely,
    Possible,
    None,
}

impl Receipts {
    pub fn handle_request(&mut self, request: ReceiptRequest) {
        (self.request, self.given_up) = (request, 0);
    }

    pub fn handle_receipt(&mut self, shard: usize, receipt: Receipt) {
        self.forget(shard);
        self.relays.push((shard, receipt));
    }

    /// A shard's subscribers have changed, so what it has said no longer holds.
    pub fn forget(&mut self, shard: usize) {
        self.relays.retain(|relay| relay.0 != shard);
    }

    pub fn handle_departure(&mut self, taken: Taken) {
        if self.departed.len() == MOST_DEPARTED {
            self.departed.pop_front();
        }
        self.departed.push_back(taken);
    }

    pub fn give_up_on_one(&mut self) {
        self.given_up += u32::from(self.request.through > 0);
    }

    /// What to tell the publisher, if it is news. With `returns`, more subscribers may yet come.
    pub fn poll(
        &mut self,
        shards: impl Iterator<Item = usize>,
        returns: Returns,
    ) -> Option<Receipt> {
        let through = self.request.through;
        let mut sum = Receipt { through, missed: self.given_up, ..Receipt::default() };
        for shard in shards {
            let said = self.relays.iter().find(|it| it.0 == shard && it.1.through == through);
            match said {
                Some(&(_, receipt)) => sum.add(receipt),
                None if through > 0 => return None,
                None => {}
            }
        }
        let mut is_early = false;
        if through > 0 {
            for taken in &self.departed {
                let missed = (taken.missed >= self.request.from.max(1)).into();
                sum.add(
                    taken.answer(self.request).unwrap_or(Receipt { missed, ..Receipt::default() }),
                );
            }
            let lacking = self.request.at_least.saturating_sub(sum.subscribers());
            match returns {
                Returns::None => sum.missed = sum.missed.saturating_add(lacking),
                _ => sum.waiting = sum.waiting.saturating_add(lacking),
            }
            is_early =
                returns == Returns::Likely || (returns == Returns::Possible && sum.taken == 0);
        }
        // Nothing is final yet, and no subscriber is known to be the reason.
        if is_early && sum.waiting == 0 {
            return None;
        }
        // A publisher that waits for thousands need not hear of each.
        let outline =
            |it: Receipt| (it.through, it.away, it.subscribers(), (it.waiting == 0).then_some(it));
        self.told.replace(sum).is_none_or(|told| outline(told) != outline(sum)).then_some(sum)
    }
}
