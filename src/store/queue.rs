//! What waits to be written. It stays here until the write has been synced, so a failure loses nothing.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use bytes::Bytes;

use super::entry::{Change, Entry, gather};
use super::spool::Place;
use super::{Answer, Input};
use crate::hub::Ticket;
use crate::hub::lateness::REMINDER;
use crate::hub::stored::{Appends, SavedValue};
use crate::time::Time;
use crate::wire::frame::FlowId;

/// One write takes no further batch once it has this much, so that readers get their turn.
const WRITE_BYTES: u64 = 16 << 20;

/// An entry as the journal has brought it.
pub struct Journaled {
    pub place: Place,
    pub bytes: Bytes,
    /// The journal no longer had the entries before it, and this hub had not read them.
    pub follows_hole: bool,
    pub ticket: Ticket,
}

/// Who is to hear when something is on the disk. Readers go by their numbers.
pub enum Waiter {
    None,
    Shard(usize, Box<Appends>),
    /// With its claim to a subscription.
    Reader(u64, Option<Change>),
    /// A reader that has been told why it waits.
    Standby(u64),
    /// With its position.
    Acknowledgement(u64, u64),
    Operator(Answer<()>),
    Question(Box<Input>),
}

struct Pending {
    change: Option<Change>,
    waiter: Waiter,
    /// It is not for other hubs.
    is_local: bool,
}

#[derive(Default)]
pub struct Queue {
    batches: VecDeque<(usize, Box<Appends>)>,
    changes: VecDeque<Pending>,
    journaled: VecDeque<Journaled>,
    values: BTreeMap<Arc<str>, Option<Box<SavedValue>>>,
    /// How many batches, changes and journaled entries the open write has.
    taken: [usize; 3],
    taken_values: BTreeMap<Arc<str>, Option<Box<SavedValue>>>,
    /// The sources that have been told why they wait, and when they are to be told again.
    warned: (BTreeSet<FlowId>, Time),
    /// How many batches have been looked through for those.
    warned_batches: usize,
}

pub struct Taken {
    /// Something waits for room.
    pub is_full: bool,
    /// Something waits only for the next write.
    pub has_more: bool,
}

pub struct Written {
    /// Each with whether it waits for something that joined hubs share.
    pub waiters: Vec<(Waiter, bool)>,
    pub has_changes: bool,
    pub has_journaled: bool,
}

impl Queue {
    pub fn push_batch(&mut self, shard: usize, batch: Box<Appends>) {
        self.batches.push_back((shard, batch));
    }

    pub fn push(&mut self, change: Option<Change>, waiter: Waiter) {
        if change.is_some() || !matches!(waiter, Waiter::None) {
            self.changes.push_back(Pending { change, waiter, is_local: false });
        }
    }

    pub fn push_all(&mut self, changes: Vec<Change>) {
        changes.into_iter().for_each(|change| self.push(Some(change), Waiter::None));
    }

    pub fn push_local(&mut self, change: Change, waiter: Waiter) {
        self.changes.push_back(Pending { change: Some(change), waiter, is_local: true });
    }

    pub fn push_journaled(&mut self, entry: Journaled) {
        self.journaled.push_back(entry);
    }

    pub fn push_value(&mut self, name: Arc<str>, value: Option<Box<SavedValue>>) {
        self.values.insert(name, value);
    }

    pub fn is_empty(&self) -> bool {
        self.batches.is_empty() && self.changes.is_empty() && self.values.is_empty()
    }

    pub fn has_changes(&self) -> bool {
        !self.changes.is_empty()
    }

    pub fn last_place(&self) -> Option<Place> {
        self.journaled.back().map(|entry| entry.place)
    }

    /// Chooses what the next write has. Changes are small, and may use the disk's reserve.
    pub fn take(&mut self, mut room_bytes: u64, takes_batches: bool) -> Taken {
        let mut taken =
            Taken { is_full: !takes_batches && !self.batches.is_empty(), has_more: false };
        let mut count = |sizes: &mut dyn Iterator<Item = u64>| {
            let mut sum = 0;
            let fits = |&bytes: &u64| {
                let (has_room, has_time) = (bytes <= room_bytes, sum < WRITE_BYTES);
                taken.is_full |= has_time && !has_room;
                taken.has_more |= !has_time;
                (sum, room_bytes) = (sum + bytes, room_bytes.saturating_sub(bytes));
                has_room && has_time
            };
            sizes.take_while(fits).count()
        };
        let journaled = count(&mut self.journaled.iter().map(|it| it.bytes.len() as u64));
        let mut batches = self.batches.iter().map(|it| it.1.cost()).filter(|_| takes_batches);
        self.taken = [count(&mut batches), self.changes.len(), journaled];
        let fits = |(_, value): &(Arc<str>, Option<Box<SavedValue>>)| {
            let messages = value.iter().flat_map(|value| &value.messages);
            let bytes = messages.map(|message| message.1.len() as u64).sum();
            room_bytes.checked_sub(bytes).map(|left| room_bytes = left).is_some()
        };
        (self.taken_values, self.values) =
            std::mem::take(&mut self.values).into_iter().partition(fits);
        taken
    }

    pub fn entry(&self) -> Entry {
        let shared = self.changes.range(..self.taken[1]).filter(|it| !it.is_local);
        Entry {
            changes: shared.filter_map(|pending| pending.change.clone()).collect(),
            runs: gather(self.batches.range(..self.taken[0]).map(|(_, batch)| &**batch)),
        }
    }

    pub fn local_changes(&self) -> impl Iterator<Item = &Change> {
        self.changes.range(..self.taken[1]).filter(|it| it.is_local).flat_map(|it| &it.change)
    }

    pub fn journaled(&self) -> impl Iterator<Item = &Journaled> {
        self.journaled.range(..self.taken[2])
    }

    pub fn values(&self) -> impl Iterator<Item = (&str, Option<&SavedValue>)> {
        self.taken_values.iter().map(|(name, value)| (&**name, value.as_deref()))
    }

    /// The write has been synced.
    pub fn finish(&mut self) -> Written {
        let [batches, changes, journaled] = std::mem::take(&mut self.taken);
        self.taken_values.clear();
        self.journaled.drain(..journaled);
        self.warned_batches = self.warned_batches.saturating_sub(batches);
        let shards = self.batches.drain(..batches).map(|it| (Waiter::Shard(it.0, it.1), true));
        let others = self.changes.drain(..changes).map(|it| (it.waiter, !it.is_local));
        let waiters = shards.chain(others).collect();
        Written { waiters, has_changes: changes + journaled > 0, has_journaled: journaled > 0 }
    }

    /// The write has failed.
    pub fn put_back(&mut self) {
        self.taken = [0; 3];
        for (name, value) in std::mem::take(&mut self.taken_values) {
            self.values.entry(name).or_insert(value);
        }
    }

    /// The readers that wait for a write, each once.
    pub fn newly_waiting(&mut self) -> impl Iterator<Item = u64> {
        self.changes.iter_mut().filter_map(|pending| {
            let Waiter::Reader(reader, _) = pending.waiter else { return None };
            pending.waiter = Waiter::Standby(reader);
            Some(reader)
        })
    }

    /// The flows whose messages wait, each once in a while.
    pub fn sources_to_warn(&mut self, now: Time) -> impl Iterator<Item = FlowId> {
        if now >= self.warned.1 {
            (self.warned, self.warned_batches) = ((BTreeSet::new(), now + REMINDER), 0);
        }
        let new = std::mem::replace(&mut self.warned_batches, self.batches.len())..;
        let appends = self.batches.range(new).flat_map(|(_, batch)| batch.labels());
        appends.map(|append| append.source).filter(|&source| self.warned.0.insert(source))
    }
}
