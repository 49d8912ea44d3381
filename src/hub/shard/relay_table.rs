//! Where a shard finds its relays: by their sources, and by their subscribers' hops.

use std::time::Duration;

use slab::Slab;

use super::batch::{ShardMessage, Upstream};
use super::context::{Context, Timer};
use super::queued::Queued;
use super::relay::{Relay, Subscriber};
use crate::flow::Table;
use crate::time::Time;
use crate::wire::frame::FlowId;
use crate::wire::signal::GapReason;

/// From so many subscribers on, visiting them all costs more than a send does.
const CROWD: usize = 128;
/// How long a crowd's progress waits for an update, and so the credit and the memory that it frees.
const CROWD_DELAY: Duration = Duration::from_millis(2);

pub struct RelayTable {
    /// By the source's shard, then by its slot.
    by_source: Vec<Table<Relay>>,
    /// Those whose sources have ended, until their subscribers have been sent the rest.
    ended: Slab<Relay>,
    by_hop: Table<Key>,
    /// Those that need an update.
    listed: Vec<Key>,
    /// Those of crowds that will need one.
    progressed: Vec<Key>,
    pub queued: Queued,
}

#[derive(Clone, Copy)]
pub enum Key {
    Open(FlowId),
    Ended(u32),
}

impl RelayTable {
    pub fn new(shards: usize, queued: Queued) -> RelayTable {
        let by_source = (0..shards).map(|_| Table::dense()).collect();
        RelayTable {
            by_source,
            ended: Slab::new(),
            by_hop: Table::dense(),
            listed: Vec::new(),
            progressed: Vec::new(),
            queued,
        }
    }

    #[inline]
    pub fn get(&mut self, key: Key) -> Option<&mut Relay> {
        match key {
            Key::Open(source) => self.by_source[source.channel.shard()]
                .get_mut(source.channel.slot())
                .filter(|found| found.epoch == source.epoch),
            Key::Ended(index) => self.ended.get_mut(index as usize),
        }
    }

    #[inline]
    pub fn key_of(&self, hop: FlowId) -> Option<Key> {
        self.by_hop.get(hop.channel.slot()).copied()
    }

    pub fn of_hop(&mut self, hop: FlowId) -> Option<&mut Relay> {
        self.get(self.key_of(hop)?)
    }

    #[inline]
    pub fn subscribers(&self, source: FlowId) -> &[Subscriber] {
        let relay = self.by_source[source.channel.shard()].get(source.channel.slot());
        relay.filter(|found| found.epoch == source.epoch).map_or(&[], |relay| &relay.subscribers)
    }

    #[inline]
    pub fn place(&self, source: FlowId) -> Option<&Option<Relay>> {
        self.by_source[source.channel.shard()].place(source.channel.slot())
    }

    pub fn count(&self) -> usize {
        self.by_source.iter().map(Table::count).sum::<usize>() + self.ended.len()
    }

    /// Makes a relay for this source, unless it has one. It must be given a hop at once.
    pub fn open(&mut self, source: FlowId, position: u64, context: &mut Context) -> Key {
        if self.get(Key::Open(source)).is_none() {
            let relay = Relay::new(source.epoch, position, context);
            self.by_source[source.channel.shard()].insert(source.channel.slot(), relay);
        }
        Key::Open(source)
    }

    /// The same for a source that has ended.
    pub fn add_ended(&mut self, context: &mut Context) -> Key {
        Key::Ended(self.ended.insert(Relay::new(0, 0, context)) as u32)
    }

    /// Frees a source's place for the next, and gives the hops that have yet to be finished.
    pub fn end(&mut self, source: FlowId, context: &mut Context) -> Vec<FlowId> {
        let Some(log) = self.get(Key::Open(source)).map(|relay| relay.log) else {
            return Vec::new();
        };
        context.endpoint.logs[log as usize].abandon(GapReason::Interrupted);
        let relays = &mut self.by_source[source.channel.shard()];
        let mut relay = relays.remove(source.channel.slot()).expect("it was just found");
        (relay.is_listed, relay.has_progressed) = (false, false);
        let hops = Vec::from_iter(relay.subscribers.iter().map(|subscriber| subscriber.flow));
        let key = Key::Ended(self.ended.insert(relay) as u32);
        hops.iter().for_each(|hop| self.by_hop.insert(hop.channel.slot(), key));
        self.list(key);
        hops
    }

    pub fn add_hop(&mut self, key: Key, subscriber: Subscriber) {
        self.by_hop.insert(subscriber.flow.channel.slot(), key);
        self.get(key).expect("it was just made").subscribers.push(subscriber);
        self.list(key);
    }

    /// A relay ends with its last hop.
    pub fn remove_hop(&mut self, hop: FlowId, context: &mut Context) {
        let Some(key) = self.by_hop.remove(hop.channel.slot()) else { return };
        let relay = self.get(key).expect("it outlives its subscribers");
        if let Some(index) = relay.subscribers.iter().position(|it| it.flow == hop) {
            relay.subscribers.swap_remove(index);
        }
        if relay.subscribers.is_empty() {
            let bytes = relay.queued_bytes(&context.endpoint.logs);
            context.endpoint.logs.remove(relay.log as usize);
            self.queued.change(bytes, 0);
            match key {
                Key::Open(source) => {
                    drop(self.by_source[source.channel.shard()].remove(source.channel.slot()))
                }
                Key::Ended(index) => drop(self.ended.remove(index as usize)),
            }
        }
        self.list(key);
    }

    pub fn tell_source(&self, hop: FlowId, message: Upstream, context: &mut Context) {
        if let Some(Key::Open(source)) = self.key_of(hop) {
            context.post(source.channel.shard(), ShardMessage::Up(source, message));
        }
    }

    /// A subscriber's cursor has moved. An update visits every subscriber, so those of a crowd
    /// share one.
    #[inline]
    pub fn note_progress(&mut self, now: Time, hop: FlowId, context: &mut Context) {
        let Some(key) = self.key_of(hop) else { return };
        let Some(relay) = self.get(key).filter(|it| it.subscribers.len() >= CROWD) else {
            return self.list(key);
        };
        if !std::mem::replace(&mut relay.has_progressed, true) {
            if self.progressed.is_empty() {
                context.wheel.insert(now + CROWD_DELAY, Timer::Progress);
            }
            self.progressed.push(key);
        }
    }

    pub fn list_progressed(&mut self) {
        while let Some(key) = self.progressed.pop() {
            self.get(key).into_iter().for_each(|relay| relay.has_progressed = false);
            self.list(key);
        }
    }

    pub fn list_hop(&mut self, hop: FlowId) {
        self.key_of(hop).into_iter().for_each(|key| self.list(key));
    }

    #[inline]
    pub fn list(&mut self, key: Key) {
        if self.get(key).is_some_and(|relay| !std::mem::replace(&mut relay.is_listed, true)) {
            self.listed.push(key);
        }
    }

    #[inline]
    pub fn has_listed(&self) -> bool {
        !self.listed.is_empty()
    }

    #[inline]
    pub fn poll_listed(&mut self) -> Option<Key> {
        let key = self.listed.pop()?;
        self.get(key).into_iter().for_each(|relay| relay.is_listed = false);
        Some(key)
    }
}
