//! A queue in which each sender has a lane of its own, and the lanes take turns.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;

/// A lane keeps its order. Its first item waits for at most one item of each other lane.
pub struct Lanes<Sender, Item> {
    /// None is empty.
    lanes: HashMap<Sender, VecDeque<Item>>,
    turns: VecDeque<Sender>,
}

impl<Sender, Item> Default for Lanes<Sender, Item> {
    fn default() -> Self {
        Lanes { lanes: HashMap::new(), turns: VecDeque::new() }
    }
}

impl<Sender: Clone + Eq + Hash, Item> Lanes<Sender, Item> {
    pub fn is_empty(&self) -> bool {
        self.turns.is_empty()
    }

    pub fn push(&mut self, sender: Sender, item: Item) {
        let lane = self.lanes.entry(sender).or_insert_with_key(|sender| {
            self.turns.push_back(sender.clone());
            VecDeque::new()
        });
        lane.push_back(item);
    }

    pub fn pop(&mut self) -> Option<Item> {
        let sender = self.turns.pop_front()?;
        let lane = self.lanes.get_mut(&sender).expect("each turn has its lane");
        let item = lane.pop_front();
        if lane.is_empty() {
            self.lanes.remove(&sender);
        } else {
            self.turns.push_back(sender);
        }
        item
    }
}
