//! Which positions of each publisher's stream the store has had, so that it takes none twice.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use rusqlite::{Connection, OptionalExtension, Result};

use super::file::{from_json, run};
use crate::hub::stored::Stream;

const CACHED_STREAMS: usize = 1 << 16;
/// A hole lasts while a hub that is cut off holds its messages. Past this many the oldest is given up.
const MAX_RANGES: usize = 64;

#[derive(Default)]
pub struct Streams {
    cache: HashMap<(Arc<str>, u64), Had>,
    changed: Vec<(Arc<str>, u64)>,
}

#[derive(Default)]
struct Had {
    /// In order, and none touching another.
    ranges: Vec<(u64, u64)>,
    is_changed: bool,
}

impl Streams {
    /// Notes that these positions have come, and gives those that are new.
    pub fn admit(
        &mut self,
        sql: &Connection,
        stream: &Stream,
        positions: Range<u64>,
    ) -> Result<Vec<Range<u64>>> {
        let key = (stream.flow.name.clone(), stream.id);
        let had = match self.cache.entry(key.clone()) {
            std::collections::hash_map::Entry::Occupied(found) => found.into_mut(),
            std::collections::hash_map::Entry::Vacant(place) => {
                let ranges = sql
                    .prepare_cached("SELECT ranges FROM streams WHERE name = ? AND id = ?")?
                    .query_row((&*key.0, key.1 as i64), |row| from_json(row, 0))
                    .optional()?;
                place.insert(Had { ranges: ranges.unwrap_or_default(), is_changed: false })
            }
        };
        if !std::mem::replace(&mut had.is_changed, true) {
            self.changed.push(key);
        }
        Ok(had.add(positions))
    }

    pub fn save(&mut self, sql: &Connection, time: i64) -> Result<()> {
        for key in self.changed.drain(..) {
            let had = self.cache.get_mut(&key).expect("what has changed stays cached");
            had.is_changed = false;
            let ranges = serde_json::to_string(&had.ranges).expect("they are numbers");
            let upsert = "INSERT INTO streams VALUES (?1, ?2, ?3, ?4)
                          ON CONFLICT DO UPDATE SET time = ?3, ranges = ?4";
            run(sql, upsert, (&*key.0, key.1 as i64, time, ranges))?;
        }
        if self.cache.len() > CACHED_STREAMS {
            self.cache.clear();
        }
        Ok(())
    }

    pub fn forget_before(&mut self, sql: &Connection, time: i64) -> Result<()> {
        run(sql, "DELETE FROM streams WHERE time < ?", [time]).map(drop)
    }
}

impl Had {
    fn add(&mut self, Range { start, end }: Range<u64>) -> Vec<Range<u64>> {
        let first = self.ranges.partition_point(|range| range.1 < start);
        let after = self.ranges.partition_point(|range| range.0 <= end);
        let (mut new, mut next, mut joined) = (Vec::new(), start, (start, end));
        for &(from, to) in &self.ranges[first..after] {
            new.extend((next < from).then_some(next..from));
            (next, joined) = (next.max(to), (joined.0.min(from), joined.1.max(to)));
        }
        new.extend((next < end).then_some(next..end));
        self.ranges.splice(first..after, [joined]);
        if self.ranges.len() > MAX_RANGES {
            self.ranges.remove(0);
        }
        new
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_admits_what_a_set_would() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut had, mut set) = (Had::default(), BTreeSet::new());
            for _ in 0..40 {
                let start = random.u64(1..120);
                let positions = start..start + random.u64(1..12);
                let expected = Vec::from_iter(positions.clone().filter(|&it| set.insert(it)));
                let admitted = Vec::from_iter(had.add(positions).into_iter().flatten());
                assert_eq!(admitted, expected, "seed {seed}");
            }
        }
    }
}
