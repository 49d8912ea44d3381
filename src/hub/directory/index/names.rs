//! Names, under each of their segments and the place that it has in them.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;

use crate::flow::name::{Pattern, segments};

/// Stands for a segment that every name has, so that wildcards alone find names by their length.
const ANY: &str = "";

/// Each name is known by a number, and a search goes through the numbers in order.
#[derive(Default)]
pub struct NameIndex(BTreeSet<Entry>);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C, packed)]
struct Entry {
    /// Two segments with one hash only cost a search some candidates that do not match.
    segment: u32,
    place: Place,
    number: u64,
}

/// How many segments of a name come before one of them, and how many after.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    before: u8,
    after: u8,
}

/// A segment that every match of a pattern has, and where it can be.
struct Literal {
    segment: u32,
    before: Span,
    after: Span,
}

/// How many segments a part of a pattern matches.
struct Span {
    least: u8,
    is_open: bool,
}

impl NameIndex {
    pub fn insert(&mut self, name: &str, number: u64) {
        self.0.extend(entries(name, number));
    }

    pub fn remove(&mut self, name: &str, number: u64) {
        entries(name, number).for_each(|entry| _ = self.0.remove(&entry));
    }

    /// Numbers in `range`, in order, among which are those of all the names that match. Each takes
    /// bounded work, and there are no more than the names that have the rarest literal in its place.
    pub fn candidates(
        &self,
        pattern: &Pattern,
        mut range: Range<u64>,
    ) -> impl Iterator<Item = u64> + use<'_> {
        let literals = literals(pattern);
        std::iter::from_fn(move || {
            // Each literal skips the names that lack it.
            let next = literals.iter().try_fold(range.start, |from, it| self.seek(it, from))?;
            range.start = next + 1;
            (next < range.end).then_some(next)
        })
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// The lowest number from `from` on whose name has the literal in a place that fits.
    fn seek(&self, literal: &Literal, from: u64) -> Option<u64> {
        let segment = literal.segment;
        let (mut start, mut lowest) = (Place::default(), None);
        while let Some(&Entry { place, number, .. }) = self
            .0
            .range(Entry { segment, place: start, number: from }..)
            .next()
            .filter(|entry| { entry.segment } == segment)
        {
            let fits = literal.before.admits(place.before) && literal.after.admits(place.after);
            if fits && number < from {
                start = place;
                continue;
            }
            if fits && lowest.is_none_or(|lowest| number < lowest) {
                lowest = Some(number);
            }
            start = Place { after: place.after + 1, ..place };
        }
        lowest
    }
}

impl Span {
    fn of(segments: &[&str]) -> Span {
        let least = segments.iter().filter(|&&segment| segment != "**").count();
        Span { least: least as u8, is_open: least < segments.len() }
    }

    fn admits(&self, count: u8) -> bool {
        count == self.least || (self.is_open && count > self.least)
    }
}

fn with_any(path: &str) -> impl Iterator<Item = &str> {
    std::iter::once(ANY).chain(segments(path))
}

fn entries(name: &str, number: u64) -> impl Iterator<Item = Entry> {
    let length = segments(name).count() as u8;
    with_any(name).zip(0..).map(move |(segment, before)| Entry {
        segment: hash(segment),
        place: Place { before, after: length - before },
        number,
    })
}

fn literals(pattern: &Pattern) -> Vec<Literal> {
    let all: Vec<_> = with_any(pattern.as_str()).collect();
    // Any other literal says all that `ANY` does.
    let first = usize::from(pattern.literals().next().is_some());
    let positions = (first..all.len()).filter(|&position| !all[position].starts_with('*'));
    let literal = |position: usize| Literal {
        segment: hash(all[position]),
        before: Span::of(&all[..position]),
        after: Span::of(&all[position + 1..]),
    };
    positions.map(literal).collect()
}

/// With no random key, so that a simulation replays exactly.
fn hash(segment: &str) -> u32 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(segment) as u32
}
