//! What a flow has received but cannot hand on yet: fragments, and reliable data ahead of a hole.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::partial::Partial;
use crate::flow::budget::{Memory, Pool};
use crate::flow::cost;
use crate::time::Time;
use crate::wire::signal::GapReason;

/// What each slot is charged beyond its bytes, for the map's and the allocator's share.
const OVERHEAD_BYTES: u64 = 192;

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

impl Slot {
    fn cost(&self) -> u64 {
        match self {
            Slot::Whole { payload, .. } => cost(payload.len()),
            Slot::Skip(skipped) => skipped.cost(),
            Slot::Partial(partial) => cost(partial.message_bytes as usize),
        }
    }

    fn charged_bytes(&self) -> u64 {
        OVERHEAD_BYTES + if matches!(self, Slot::Skip(_)) { 0 } else { self.cost() }
    }
}

pub struct Pending {
    slots: BTreeMap<u64, (Pool, Slot)>,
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

    pub fn first_sequence(&self) -> Option<u64> {
        self.slots.first_key_value().map(|first| *first.0)
    }

    /// The highest sequence that a slot stands for.
    pub fn last_sequence(&self) -> u64 {
        match self.slots.last_key_value() {
            Some((first, (_, Slot::Skip(skipped)))) => first + u64::from(skipped.count) - 1,
            last => last.map_or(0, |(sequence, _)| *sequence),
        }
    }

    /// The newest incomplete message whose origin is wanted.
    pub fn last_partial(&self, is_wanted: impl Fn(Time) -> bool) -> Option<u64> {
        self.slots.iter().rev().find_map(|(&sequence, (_, slot))| match slot {
            Slot::Partial(it) if is_wanted(it.origin.unwrap_or(Time::NEVER)) => Some(sequence),
            _ => None,
        })
    }

    pub fn whole_messages(&self) -> u64 {
        let is_whole = |slot: &&(Pool, Slot)| match &slot.1 {
            Slot::Partial(partial) => partial.is_complete(),
            slot => matches!(slot, Slot::Whole { .. }),
        };
        self.slots.values().filter(is_whole).count() as u64
    }

    pub fn get_mut(&mut self, sequence: u64) -> Option<&mut Slot> {
        self.slots.get_mut(&sequence).map(|slot| &mut slot.1)
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn cost(&self) -> u64 {
        self.cost
    }

    pub fn insert(&mut self, sequence: u64, slot: Slot, pool: Pool, memory: &mut Memory) {
        self.remove(sequence, memory);
        memory.change(pool, 0, slot.charged_bytes());
        self.cost += slot.cost();
        self.slots.insert(sequence, (pool, slot));
    }

    pub fn remove(&mut self, sequence: u64, memory: &mut Memory) -> Option<Slot> {
        let (pool, slot) = self.slots.remove(&sequence)?;
        memory.change(pool, slot.charged_bytes(), 0);
        self.cost -= slot.cost();
        Some(slot)
    }

    pub fn remove_through(&mut self, last: u64, memory: &mut Memory) {
        while let Some(sequence) = self.first_sequence().filter(|&first| first <= last) {
            self.remove(sequence, memory);
        }
    }
}
