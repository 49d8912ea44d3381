//! What a flow has received but cannot hand on yet: fragments, and reliable data ahead of a hole.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::budget::Budgets;
use super::cost;
use crate::time::Time;
use crate::wire::frame::Fragment;
use crate::wire::signal::GapReason;

/// What each held piece is charged beyond its bytes, for the map's and the allocator's share.
const OVERHEAD_BYTES: usize = 128;

/// What stands at one sequence number.
pub enum Slot {
    Whole { origin: Time, payload: Bytes },
    Skip(Skipped),
    Partial(Partial),
}

#[derive(Clone, Copy)]
pub struct Skipped {
    pub count: u32,
    pub reason: GapReason,
    /// The length of the message, if its sender had sent it and then gave up.
    pub abandoned_bytes: Option<u32>,
}

impl Skipped {
    pub fn cost(&self) -> u64 {
        cost(self.abandoned_bytes.unwrap_or(0) as usize)
    }
}

/// It grows with the bytes that arrive, never with the length that the peer announced.
pub struct Partial {
    origin: Time,
    message_bytes: usize,
    prefix: Vec<u8>,
    ahead: BTreeMap<usize, Box<[u8]>>,
}

impl Partial {
    fn charged_bytes(&self) -> usize {
        let ahead = self.ahead.values().map(|part| part.len() + OVERHEAD_BYTES);
        self.prefix.len() + ahead.sum::<usize>()
    }

    fn extend(&mut self, part: &[u8]) {
        if self.prefix.capacity() - self.prefix.len() < part.len() {
            let missing = self.message_bytes - self.prefix.len();
            self.prefix.reserve_exact(self.prefix.len().max(part.len()).min(missing));
        }
        self.prefix.extend_from_slice(part);
    }
}

impl Slot {
    pub fn partial(origin: Time, message_bytes: usize) -> Slot {
        Slot::Partial(Partial { origin, message_bytes, prefix: Vec::new(), ahead: BTreeMap::new() })
    }

    fn cost(&self) -> u64 {
        match self {
            Slot::Whole { payload, .. } => cost(payload.len()),
            Slot::Skip(skipped) => skipped.cost(),
            Slot::Partial(partial) => cost(partial.message_bytes),
        }
    }

    fn charged_bytes(&self) -> usize {
        OVERHEAD_BYTES
            + match self {
                Slot::Whole { payload, .. } => payload.len(),
                Slot::Skip(_) => 0,
                Slot::Partial(partial) => partial.charged_bytes(),
            }
    }
}

pub enum Added {
    Incomplete,
    Complete,
    Duplicate,
    /// It names another length than the message's earlier fragments did.
    Inconsistent,
}

pub struct Pending {
    slots: BTreeMap<u64, Slot>,
    /// The credit that the slots will have used once they are handed on.
    cost: u64,
    /// Since when it has held something.
    pub since: Time,
    pub last_arrival: Time,
}

impl Pending {
    pub fn new(now: Time) -> Pending {
        Pending { slots: BTreeMap::new(), cost: 0, since: now, last_arrival: now }
    }

    /// The highest sequence that a slot stands for.
    pub fn last_sequence(&self) -> u64 {
        match self.slots.last_key_value() {
            Some((first, Slot::Skip(skipped))) => first + u64::from(skipped.count) - 1,
            last => last.map_or(0, |(sequence, _)| *sequence),
        }
    }

    pub fn whole_messages(&self) -> u64 {
        self.slots.values().filter(|slot| matches!(slot, Slot::Whole { .. })).count() as u64
    }

    pub fn get(&self, sequence: u64) -> Option<&Slot> {
        self.slots.get(&sequence)
    }

    pub fn first(&self) -> Option<(u64, &Slot)> {
        self.slots.first_key_value().map(|(&sequence, slot)| (sequence, slot))
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn cost(&self) -> u64 {
        self.cost
    }

    pub fn insert(&mut self, sequence: u64, slot: Slot, budgets: &mut Budgets) {
        self.remove(sequence, budgets);
        budgets.charge(slot.charged_bytes());
        self.cost += slot.cost();
        self.slots.insert(sequence, slot);
    }

    pub fn remove(&mut self, sequence: u64, budgets: &mut Budgets) -> Option<Slot> {
        let slot = self.slots.remove(&sequence)?;
        budgets.refund(slot.charged_bytes());
        self.cost -= slot.cost();
        Some(slot)
    }

    pub fn remove_through(&mut self, last: u64, budgets: &mut Budgets) {
        while let Some((sequence, _)) = self.first().filter(|first| first.0 <= last) {
            self.remove(sequence, budgets);
        }
    }

    /// Adds to the partial message at `sequence`, which becomes whole with its last fragment.
    pub fn add_fragment(
        &mut self,
        sequence: u64,
        fragment: &Fragment,
        part: &[u8],
        budgets: &mut Budgets,
    ) -> Added {
        let message_bytes = fragment.message_bytes.get() as usize;
        let offset = fragment.offset.get() as usize;
        let Some(slot) = self.slots.get_mut(&sequence) else { return Added::Inconsistent };
        let Slot::Partial(partial) = slot else { return Added::Duplicate };
        if partial.message_bytes != message_bytes {
            return Added::Inconsistent;
        }
        if offset < partial.prefix.len() || partial.ahead.contains_key(&offset) {
            return Added::Duplicate;
        }
        budgets.charge(part.len());
        if offset > partial.prefix.len() {
            budgets.charge(OVERHEAD_BYTES);
            partial.ahead.insert(offset, part.into());
            return Added::Incomplete;
        }
        partial.extend(part);
        while let Some(next) = partial.ahead.remove(&partial.prefix.len()) {
            budgets.refund(OVERHEAD_BYTES);
            partial.extend(&next);
        }
        if partial.prefix.len() < message_bytes {
            return Added::Incomplete;
        }
        let payload = std::mem::take(&mut partial.prefix).into();
        *slot = Slot::Whole { origin: partial.origin, payload };
        Added::Complete
    }
}
