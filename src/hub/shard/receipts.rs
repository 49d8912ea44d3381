//! Adds up how far a reliable flow's subscribers have read, for its publisher.

use smallvec::SmallVec;

use crate::wire::position::{Receipt, ReceiptRequest, Taken};

/// A source has this once its publisher has asked, or a subscriber has been away.
#[derive(Default)]
pub struct Receipts {
    pub request: ReceiptRequest,
    /// What each shard has said.
    relays: SmallVec<[(usize, Receipt); 2]>,
    /// The subscriber that had read furthest when it left.
    departed: Option<Taken>,
    /// How many sessions have run out while the request waited for them.
    given_up: u32,
    told: Option<Receipt>,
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
        self.departed = self.departed.filter(|it| it.through > taken.through).or(Some(taken));
    }

    pub fn give_up_on_one(&mut self) {
        self.given_up += u32::from(self.request.through > 0);
    }

    /// What to tell the publisher, if it is news. With `has_spare`, a subscriber may yet come.
    pub fn poll(
        &mut self,
        shards: impl Iterator<Item = usize>,
        has_spare: bool,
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
        if through > 0 {
            let departed = self.departed.and_then(|taken| taken.answer(self.request));
            sum.taken = sum.taken.saturating_add(departed.map_or(0, |it| it.taken));
            sum.waiting = sum.waiting.max((has_spare && sum.taken == 0).into());
        }
        // A publisher that waits for thousands need not hear of each.
        let outline = |it: Receipt| (it.through, it.away, (it.waiting == 0).then_some(it));
        self.told.replace(sum).is_none_or(|told| outline(told) != outline(sum)).then_some(sum)
    }
}
