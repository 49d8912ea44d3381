//! Who has held each command name, so that one who was replaced does not return by reconnecting.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use smallvec::SmallVec;

/// The names that came into use longest ago make way.
const NAMES: usize = 100_000;
const COMMANDERS_A_NAME: usize = 16;

#[derive(Default)]
pub struct Commanders {
    /// Client instances, the latest last.
    by_name: HashMap<Arc<str>, SmallVec<[u64; 2]>>,
    order: VecDeque<Arc<str>>,
}

impl Commanders {
    pub fn record(&mut self, name: &Arc<str>, instance: u64) {
        let line = self.by_name.entry(name.clone()).or_insert_with(|| {
            self.order.push_back(name.clone());
            SmallVec::new()
        });
        line.retain(|earlier| *earlier != instance);
        if line.len() == COMMANDERS_A_NAME {
            line.remove(0);
        }
        line.push(instance);
        if self.order.len() > NAMES {
            self.order.pop_front().map(|oldest| self.by_name.remove(&oldest));
        }
    }

    /// Whether `instance` held the name, and another has held it since.
    pub fn was_replaced(&self, name: &str, instance: u64) -> bool {
        let earlier = self.by_name.get(name).and_then(|line| line.split_last());
        earlier.is_some_and(|(_, earlier)| earlier.contains(&instance))
    }
}
