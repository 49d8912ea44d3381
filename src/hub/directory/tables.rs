//! The tables that the directory's parts are made of.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, HashMap};
use std::hash::Hash;
use std::ops::RangeInclusive;

use crate::flow::Table;
use crate::hub::message::ConnectionKey;
use crate::time::Time;
use crate::wire::control::RequestId;
use crate::wire::frame::{ChannelId, FlowId};

/// Hands out table slots, lowest first so that a shard's tables stay dense.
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

/// Numbers the flows of one direction, and keeps a value for each in a dense table.
pub struct Channels<T> {
    slots: Vec<Slots>,
    values: Vec<Table<T>>,
    channel: fn(usize, u32) -> ChannelId,
}

impl<T> Channels<T> {
    pub fn new(shards: usize, channel: fn(usize, u32) -> ChannelId) -> Channels<T> {
        let values = (0..shards).map(|_| Table::dense()).collect();
        Channels { slots: vec![Slots::default(); shards], values, channel }
    }

    /// `None` if the shard has no free channel.
    pub fn insert(&mut self, shard: usize, value: T) -> Option<FlowId> {
        let (slot, _) = self.slots[shard].take()?;
        self.values[shard].insert(slot, value);
        self.id(shard, slot)
    }

    pub fn get(&self, id: FlowId) -> Option<&T> {
        self.values[self.shard_of(id)?].get(id.channel.slot())
    }

    pub fn get_mut(&mut self, id: FlowId) -> Option<&mut T> {
        let shard = self.shard_of(id)?;
        self.values[shard].get_mut(id.channel.slot())
    }

    pub fn remove(&mut self, id: FlowId) -> Option<T> {
        let shard = self.shard_of(id)?;
        let value = self.values[shard].remove(id.channel.slot())?;
        self.slots[shard].release(id.channel.slot());
        Some(value)
    }

    pub fn len(&self) -> usize {
        self.slots.iter().map(Slots::in_use).sum()
    }

    /// In the order of the channels.
    pub fn iter(&self) -> impl Iterator<Item = (FlowId, &T)> {
        let ids = self.values.iter().enumerate().flat_map(move |(shard, table)| {
            table.slots().into_iter().filter_map(move |slot| self.id(shard, slot))
        });
        ids.filter_map(|id| Some((id, self.get(id)?)))
    }

    fn id(&self, shard: usize, slot: u32) -> Option<FlowId> {
        let epoch = *self.slots.get(shard)?.epochs.get(slot.checked_sub(1)? as usize)?;
        Some(FlowId { channel: (self.channel)(shard, slot), epoch })
    }

    /// A peer may name any channel, of either direction and any epoch.
    fn shard_of(&self, id: FlowId) -> Option<usize> {
        let shard = id.channel.shard();
        (self.id(shard, id.channel.slot())? == id).then_some(shard)
    }
}

/// A request, by the number that its sender gave it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestKey {
    pub connection: ConnectionKey,
    pub number: RequestId,
}

impl RequestKey {
    pub fn new(connection: ConnectionKey, number: RequestId) -> RequestKey {
        RequestKey { connection, number }
    }

    pub fn all_of(connection: ConnectionKey) -> RangeInclusive<RequestKey> {
        RequestKey::new(connection, 0)..=RequestKey::new(connection, RequestId::MAX)
    }
}

/// Takes one off a count, and forgets a count that reaches zero. True if it has.
pub fn count_down<K: Eq + Hash>(counts: &mut HashMap<K, usize>, key: &K) -> bool {
    let Some(count) = counts.get_mut(key) else { return false };
    *count -= 1;
    *count == 0 && counts.remove(key).is_some()
}

/// Each value once, in order.
pub fn sorted_set<T: Ord>(mut values: Vec<T>) -> Vec<T> {
    values.sort_unstable();
    values.dedup();
    values
}

/// A value for each of some requests. A connection with none takes no room.
pub struct ByRequest<T> {
    values: BTreeMap<RequestKey, T>,
    counts: HashMap<ConnectionKey, usize>,
}

impl<T> Default for ByRequest<T> {
    fn default() -> ByRequest<T> {
        ByRequest { values: BTreeMap::new(), counts: HashMap::new() }
    }
}

impl<T> ByRequest<T> {
    pub fn get(&self, request: RequestKey) -> Option<&T> {
        self.values.get(&request)
    }

    pub fn insert(&mut self, request: RequestKey, value: T) {
        if self.values.insert(request, value).is_none() {
            *self.counts.entry(request.connection).or_default() += 1;
        }
    }

    pub fn remove(&mut self, request: RequestKey) -> Option<T> {
        let value = self.values.remove(&request)?;
        count_down(&mut self.counts, &request.connection);
        Some(value)
    }

    pub fn count(&self, connection: ConnectionKey) -> usize {
        self.counts.get(&connection).copied().unwrap_or(0)
    }

    pub fn of(&self, connection: ConnectionKey) -> impl Iterator<Item = (RequestKey, &T)> {
        self.values.range(RequestKey::all_of(connection)).map(|(&request, value)| (request, value))
    }

    pub fn keys_of(&self, connection: ConnectionKey) -> Vec<RequestKey> {
        self.of(connection).map(|(request, _)| request).collect()
    }

    pub fn iter(&self) -> impl Iterator<Item = (RequestKey, &T)> {
        self.values.iter().map(|(&request, value)| (request, value))
    }
}

pub struct Deadlines<T>(BTreeSet<(Time, T)>);

impl<T> Default for Deadlines<T> {
    fn default() -> Deadlines<T> {
        Deadlines(BTreeSet::new())
    }
}

impl<T: Ord> Deadlines<T> {
    pub fn insert(&mut self, time: Time, value: T) {
        self.0.insert((time, value));
    }

    pub fn remove(&mut self, time: Time, value: T) {
        self.0.remove(&(time, value));
    }

    pub fn next(&self) -> Time {
        self.0.first().map_or(Time::NEVER, |first| first.0)
    }

    pub fn pop_due(&mut self, now: Time) -> Option<T> {
        (self.next() <= now).then(|| Some(self.0.pop_first()?.1))?
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }
}
