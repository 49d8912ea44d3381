//! The channels that one viewer has been told of.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use serde_json::Value;

use super::catalog::Description;
use super::protocol;

/// Each channel repeats its schema, so a fleet's come in several messages.
const BYTES_AT_ONCE: usize = 256 << 10;

#[derive(Default)]
pub struct Channels {
    flows: Arc<BTreeMap<Arc<str>, Description>>,
    told: HashMap<u32, (Arc<str>, Description)>,
    ids: HashMap<Arc<str>, u32>,
    last_id: u32,
    /// Channels whose flows have gone or changed, and of which the viewer has yet to hear that.
    outdated: Vec<u32>,
    /// In reverse order.
    untold: Vec<Arc<str>>,
}

impl Channels {
    pub fn update(&mut self, flows: Arc<BTreeMap<Arc<str>, Description>>) {
        let outdated = self.told.iter().filter(|(_, (name, told))| flows.get(name) != Some(told));
        self.outdated = outdated.map(|(id, _)| *id).collect();
        let is_told = |name: &str, now: &Description| {
            self.ids.get(name).is_some_and(|id| self.told[id].1 == *now)
        };
        let untold = flows.iter().rev().filter(|(name, description)| !is_told(name, description));
        self.untold = untold.map(|(name, _)| name.clone()).collect();
        self.flows = flows;
    }

    pub fn get(&self, id: u32) -> Option<&(Arc<str>, Description)> {
        self.told.get(&id)
    }

    /// Whether there ever was such a channel.
    pub fn has_had(&self, id: u32) -> bool {
        (1..=self.last_id).contains(&id)
    }

    pub fn outdated(&self) -> &[u32] {
        &self.outdated
    }

    pub fn remove_outdated(&mut self) -> Vec<u32> {
        for (name, _) in self.outdated.iter().filter_map(|id| self.told.remove(id)) {
            self.ids.remove(&name);
        }
        std::mem::take(&mut self.outdated)
    }

    /// The next channels to advertise. None may be outdated, or a topic could have two.
    pub fn add_some(&mut self) -> Vec<Value> {
        let (mut added, mut bytes) = (Vec::new(), 0);
        while bytes < BYTES_AT_ONCE
            && let Some(name) = self.untold.pop()
        {
            let description = self.flows[&name].clone();
            self.last_id += 1;
            bytes += name.len() + description.schema.as_ref().map_or(0, |it| it.definition.len());
            added.push(protocol::channel(self.last_id, &name, &description));
            self.ids.insert(name.clone(), self.last_id);
            self.told.insert(self.last_id, (name, description));
        }
        added
    }
}
