//! At most one deadline for each key.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;

use crate::time::Time;

pub struct Timers<K> {
    by_key: HashMap<K, Time>,
    by_time: BTreeSet<(Time, K)>,
}

impl<K> Default for Timers<K> {
    fn default() -> Timers<K> {
        Timers { by_key: HashMap::new(), by_time: BTreeSet::new() }
    }
}

impl<K: Copy + Ord + Hash> Timers<K> {
    pub fn set(&mut self, key: K, at: Time) {
        self.remove(key);
        self.by_key.insert(key, at);
        self.by_time.insert((at, key));
    }

    pub fn remove(&mut self, key: K) {
        if let Some(at) = self.by_key.remove(&key) {
            self.by_time.remove(&(at, key));
        }
    }

    pub fn pop_due(&mut self, now: Time) -> Option<K> {
        let &(_, key) = self.by_time.first().filter(|(at, _)| *at <= now)?;
        self.remove(key);
        Some(key)
    }

    pub fn deadline(&self) -> Time {
        self.by_time.first().map_or(Time::NEVER, |&(at, _)| at)
    }

    pub fn len(&self) -> usize {
        self.by_key.len()
    }
}
