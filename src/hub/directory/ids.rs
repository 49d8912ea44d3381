//! Hands out table slots, lowest first so that a shard's tables stay dense.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::flow::Table;
use crate::wire::frame::ChannelId;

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

/// A value for each channel of one direction. Slots are dense, so it takes no room for keys.
pub struct ByChannel<T> {
    shards: Vec<Table<T>>,
    channel: fn(usize, u32) -> ChannelId,
}

impl<T> ByChannel<T> {
    pub fn new(shards: usize, channel: fn(usize, u32) -> ChannelId) -> ByChannel<T> {
        ByChannel { shards: (0..shards).map(|_| Table::dense()).collect(), channel }
    }

    pub fn get(&self, channel: ChannelId) -> Option<&T> {
        self.shards[self.shard_of(channel)?].get(channel.slot())
    }

    pub fn get_mut(&mut self, channel: ChannelId) -> Option<&mut T> {
        let shard = self.shard_of(channel)?;
        self.shards[shard].get_mut(channel.slot())
    }

    pub fn insert(&mut self, channel: ChannelId, value: T) {
        self.shards[channel.shard()].insert(channel.slot(), value);
    }

    pub fn remove(&mut self, channel: ChannelId) -> Option<T> {
        let shard = self.shard_of(channel)?;
        self.shards[shard].remove(channel.slot())
    }

    pub fn len(&self) -> usize {
        self.shards.iter().map(Table::count).sum()
    }

    /// In the order of the channels.
    pub fn iter(&self) -> impl Iterator<Item = (ChannelId, &T)> {
        let channels = self.shards.iter().enumerate().flat_map(move |(shard, table)| {
            table.slots().into_iter().map(move |slot| (self.channel)(shard, slot))
        });
        channels.filter_map(|channel| Some((channel, self.get(channel)?)))
    }

    /// A peer may name any channel, of either direction.
    fn shard_of(&self, channel: ChannelId) -> Option<usize> {
        let shard = channel.shard();
        (shard < self.shards.len() && (self.channel)(shard, channel.slot()) == channel)
            .then_some(shard)
    }
}
