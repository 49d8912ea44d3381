//! Hands out table slots, lowest first so that a shard's tables stay dense.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

#[derive(Clone, Default)]
pub struct Slots {
    /// The epoch of each slot's latest use. Slot numbers start at 1.
    epochs: Vec<u16>,
    free: BinaryHeap<Reverse<u32>>,
}

impl Slots {
    /// A channel id has 23 bits for its slot.
    const MOST: usize = (1 << 23) - 1;

    pub fn take(&mut self) -> Option<(u32, u16)> {
        if self.free.is_empty() && self.epochs.len() < Self::MOST {
            self.epochs.push(0);
            self.free.push(Reverse(self.epochs.len() as u32));
        }
        let Reverse(slot) = self.free.pop()?;
        // Each reuse takes a datagram, so by the time that an epoch comes round again the replay
        // window has long refused anything from its last turn.
        let epoch = &mut self.epochs[slot as usize - 1];
        *epoch = epoch.wrapping_add(1);
        Some((slot, *epoch))
    }

    pub fn release(&mut self, slot: u32) {
        self.free.push(Reverse(slot));
    }

    pub fn in_use(&self) -> usize {
        self.epochs.len() - self.free.len()
    }
}
