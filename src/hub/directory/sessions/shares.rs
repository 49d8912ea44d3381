//! Shares a number of places between identities.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use crate::hub::directory::tables::count_down;

/// An identity may have no more than half of what is free, so none can crowd out the rest.
pub struct Shares<T> {
    most: usize,
    owners: HashMap<T, Arc<str>>,
    counts: HashMap<Arc<str>, usize>,
}

impl<T: Eq + Hash> Shares<T> {
    pub fn new(most: usize) -> Shares<T> {
        Shares { most, owners: HashMap::new(), counts: HashMap::new() }
    }

    pub fn has_room(&self, identity: &str) -> bool {
        self.counts.get(identity).copied().unwrap_or(0) < self.most.saturating_sub(self.len())
    }

    pub fn add(&mut self, item: T, identity: &Arc<str>) {
        let earlier = self.owners.insert(item, identity.clone());
        debug_assert!(earlier.is_none());
        *self.counts.entry(identity.clone()).or_default() += 1;
    }

    pub fn remove(&mut self, item: T) {
        self.owners.remove(&item).inspect(|identity| _ = count_down(&mut self.counts, identity));
    }

    pub fn len(&self) -> usize {
        self.owners.len()
    }
}
