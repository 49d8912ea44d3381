//! Patterns, in a tree with an edge for each segment.

use std::collections::{BTreeSet, HashMap};

use smallvec::SmallVec;

use crate::flow::name::{Pattern, segments};

/// Values, each under a pattern.
pub struct PatternIndex<T> {
    /// Those whose pattern ends here.
    values: BTreeSet<T>,
    children: HashMap<Box<str>, PatternIndex<T>>,
}

/// The name that is looked up. Bit i of a set of positions is the point after i of its segments.
struct Name<'a> {
    /// Each different segment, with the positions at which it starts.
    segments: SmallVec<[(&'a str, u64); 8]>,
    end: u64,
}

impl<T> Default for PatternIndex<T> {
    fn default() -> PatternIndex<T> {
        PatternIndex { values: BTreeSet::new(), children: HashMap::new() }
    }
}

impl FromIterator<Pattern> for PatternIndex<()> {
    fn from_iter<I: IntoIterator<Item = Pattern>>(patterns: I) -> PatternIndex<()> {
        let mut index = PatternIndex::default();
        patterns.into_iter().for_each(|pattern| index.insert(&pattern, ()));
        index
    }
}

impl<T: Copy + Ord> PatternIndex<T> {
    pub fn insert(&mut self, pattern: &Pattern, value: T) {
        let edges = edges(pattern).into_iter();
        let node = edges.fold(self, |node, edge| node.children.entry(edge.into()).or_default());
        node.values.insert(value);
    }

    pub fn remove(&mut self, pattern: &Pattern, value: T) {
        self.remove_under(&edges(pattern), value);
    }

    pub fn matching(&self, name: &str) -> Vec<T> {
        let mut found = Vec::new();
        self.walk(name, |values| found.extend(values.into_iter().flatten()));
        found
    }

    pub fn covers(&self, name: &str) -> bool {
        let mut is_covered = false;
        self.walk(name, |values| is_covered |= values.is_some_and(|it| !it.is_empty()));
        is_covered
    }

    /// The different first segments. None outlasts its patterns.
    pub fn len(&self) -> usize {
        self.children.len()
    }

    /// Visits each node that matches a start of the name, with its values if it matches all of it.
    pub(super) fn walk(&self, name: &str, mut visit: impl FnMut(Option<&BTreeSet<T>>)) {
        self.walk_from(1, &Name::new(name), &mut visit);
    }

    /// All the positions that the edges so far can reach go down together. So a node is visited
    /// once, in however many ways its `**` can match.
    fn walk_from(&self, reached: u64, name: &Name, visit: &mut impl FnMut(Option<&BTreeSet<T>>)) {
        visit((reached & name.end != 0).then_some(&self.values));
        let before_end = name.end - 1;
        let literals = name.segments.iter().map(|&(edge, starts)| (edge, (reached & starts) << 1));
        let onwards = (u64::MAX << reached.trailing_zeros()) & (before_end | name.end);
        for (edge, next) in literals.chain([("*", (reached & before_end) << 1), ("**", onwards)]) {
            if next != 0
                && let Some(child) = self.children.get(edge)
            {
                child.walk_from(next, name, visit);
            }
        }
    }

    fn remove_under(&mut self, edges: &[&str], value: T) {
        let Some((&edge, rest)) = edges.split_first() else {
            self.values.remove(&value);
            return;
        };
        let Some(child) = self.children.get_mut(edge) else { return };
        child.remove_under(rest, value);
        if child.values.is_empty() && child.children.is_empty() {
            self.children.remove(edge);
        }
    }
}

impl<'a> Name<'a> {
    fn new(text: &'a str) -> Name<'a> {
        let mut name = Name { segments: SmallVec::new(), end: 1 };
        for segment in segments(text) {
            match name.segments.iter_mut().find(|known| known.0 == segment) {
                Some(known) => known.1 |= name.end,
                None => name.segments.push((segment, name.end)),
            }
            name.end <<= 1;
        }
        name
    }
}

/// A run of wildcards has many spellings, and gets one path: each `*`, then at most one `**`.
fn edges(pattern: &Pattern) -> Vec<&str> {
    let mut edges = Vec::new();
    for segment in segments(pattern.as_str()) {
        match (edges.last(), segment) {
            (Some(&"**"), "**") => {}
            (Some(&"**"), "*") => edges.insert(edges.len() - 1, segment),
            _ => edges.push(segment),
        }
    }
    edges
}
