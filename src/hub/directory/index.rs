//! Finds the flows for a pattern, and the patterns for a flow, without looking at them all.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::tables::{RequestKey, sorted_set};
use crate::flow::name::{Pattern, segments};

/// Stands for a segment that every name has, under which patterns with no literal are filed.
const ANY: &str = "";

/// Flows, by generation, under each segment of their names.
#[derive(Default)]
pub struct FlowIndex(HashMap<Box<str>, BTreeSet<u64>>);

impl FlowIndex {
    pub fn insert(&mut self, name: &str, generation: u64) {
        for segment in segments(name) {
            self.0.entry(segment.into()).or_default().insert(generation);
        }
    }

    pub fn remove(&mut self, name: &str, generation: u64) {
        for segment in segments(name) {
            let Some(flows) = self.0.get_mut(segment) else { continue };
            if flows.remove(&generation) && flows.is_empty() {
                self.0.remove(segment);
            }
        }
    }

    /// The flows in `range` that have the pattern's rarest segment, which includes every match.
    /// `None` for a pattern that is all wildcards.
    pub fn candidates(
        &self,
        pattern: &Pattern,
        range: std::ops::Range<u64>,
    ) -> Option<impl Iterator<Item = u64> + use<'_>> {
        let sets = pattern.literals().map(|segment| self.0.get(segment));
        let rarest = sets.min_by_key(|flows| flows.map_or(0, BTreeSet::len))?;
        Some(rarest.into_iter().flat_map(move |flows| flows.range(range.clone()).copied()))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }
}

/// Standing interests, under the first literal segment of their patterns.
#[derive(Default)]
pub struct InterestIndex(HashMap<Box<str>, BTreeMap<Pattern, BTreeSet<RequestKey>>>);

fn filed_under(pattern: &Pattern) -> &str {
    // A plain name is filed whole, since thousands may share a first segment such as `fleet`.
    if pattern.is_name() { pattern.as_str() } else { pattern.literals().next().unwrap_or(ANY) }
}

impl InterestIndex {
    pub fn insert(&mut self, pattern: &Pattern, interest: RequestKey) {
        let patterns = self.0.entry(filed_under(pattern).into()).or_default();
        patterns.entry(pattern.clone()).or_default().insert(interest);
    }

    pub fn remove(&mut self, pattern: &Pattern, interest: RequestKey) {
        let Some(patterns) = self.0.get_mut(filed_under(pattern)) else { return };
        if patterns.get_mut(pattern).is_some_and(|keys| keys.remove(&interest) && keys.is_empty()) {
            patterns.remove(pattern);
        }
        if patterns.is_empty() {
            self.0.remove(filed_under(pattern));
        }
    }

    pub fn matching(&self, name: &str) -> Vec<RequestKey> {
        let files = sorted_set(segments(name).chain([ANY, name]).collect());
        let patterns = files.into_iter().filter_map(|file| self.0.get(file)).flatten();
        let matching = patterns.filter(|(pattern, _)| pattern.covers(name));
        matching.flat_map(|(_, keys)| keys).copied().collect()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }
}
