//! Who has held each command name, so that one who was replaced does not return by reconnecting.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use smallvec::SmallVec;

use crate::hub::directory::refusals::Checked;
use crate::wire::control::{Claim, Refusal, RefusalCode};

const COMMANDERS_A_NAME: usize = 16;

#[derive(Default)]
pub struct Commanders {
    /// Client instances, the latest last.
    by_name: HashMap<Arc<str>, SmallVec<[u64; 2]>>,
    order: VecDeque<Arc<str>>,
    changed: BTreeSet<Arc<str>>,
}

impl Commanders {
    /// The names that came into use longest ago make way.
    pub const MAX_NAMES: usize = 100_000;

    /// Takes in what an earlier run of the hub has saved.
    pub fn restore(&mut self, saved: Vec<(String, Vec<u64>)>) {
        for (name, instances) in saved {
            let name = name.into();
            instances.into_iter().for_each(|instance| self.record(&name, instance));
        }
        self.changed.clear();
    }

    /// Each name that has a new commander since the last call, with all of its commanders.
    pub fn take_changes(&mut self) -> Vec<(Arc<str>, Vec<u64>)> {
        let changed = std::mem::take(&mut self.changed).into_iter();
        changed.map(|name| (name.clone(), self.by_name[&name].to_vec())).collect()
    }

    pub fn record(&mut self, name: &Arc<str>, instance: u64) {
        let line = self.by_name.entry(name.clone()).or_insert_with(|| {
            self.order.push_back(name.clone());
            SmallVec::new()
        });
        if line.last() == Some(&instance) {
            return;
        }
        self.changed.insert(name.clone());
        line.retain(|earlier| *earlier != instance);
        if line.len() == COMMANDERS_A_NAME {
            line.remove(0);
        }
        line.push(instance);
        if self.order.len() > Commanders::MAX_NAMES
            && let Some(oldest) = self.order.pop_front()
        {
            self.by_name.remove(&oldest);
            self.changed.remove(&oldest);
        }
    }

    pub fn check_claim(&self, name: &str, claim: Claim, instance: u64) -> Checked {
        if claim == Claim::Restore && self.was_replaced(name, instance) {
            let message = format!("{name} was taken over during the outage");
            return Err(Refusal::new(RefusalCode::NameHeld, message));
        }
        Ok(())
    }

    /// Whether `instance` held the name, and another has held it since.
    pub fn was_replaced(&self, name: &str, instance: u64) -> bool {
        let earlier = self.by_name.get(name).and_then(|line| line.split_last());
        earlier.is_some_and(|(_, earlier)| earlier.contains(&instance))
    }
}
