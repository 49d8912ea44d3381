//! Sums the events that one client repeats, so that a flood takes little room and loses no count.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use super::{Kind, Record};

/// How long events are summed for.
pub const WINDOW: Duration = Duration::from_secs(5);
/// Within a window, so many of the same event are kept one by one.
const SAME_EVENTS: u32 = 3;
/// And so many of one kind that one client brings about for another, or for itself.
const EVENTS_OF_A_KIND: u32 = 32;
/// And so many in all of one client, which may be a console with a whole fleet to call.
const EVENTS_OF_AN_OWNER: u32 = 20_000;
/// The same, while the disk is behind.
const EVENTS_UNDER_PRESSURE: u32 = 8;

/// Each window starts afresh, so the tables hold only what has happened in it.
#[derive(Default)]
pub struct Repeats {
    counts: HashMap<Key, u32>,
    sums: HashMap<Key, Record>,
}

/// Ever narrower sets of one owner's events.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    Owner(Arc<str>, Option<Kind>),
    Client(Arc<str>, Kind, Arc<str>),
    Same(Arc<str>, Kind, Arc<str>, Option<Arc<str>>, Option<Box<str>>),
}

impl Repeats {
    /// Gives the event back, unless it has gone into a sum.
    pub fn add(&mut self, mut event: Record, is_pressed: bool) -> Option<Record> {
        let (owner, kind, client) = (event.owner().clone(), event.kind, event.client.clone());
        let same = Key::Same(
            owner.clone(),
            kind,
            client.clone(),
            event.name.clone(),
            event.reason.clone(),
        );
        let of_client = Key::Client(owner.clone(), kind, client);
        let of_owner = Key::Owner(owner.clone(), None);
        let most = if is_pressed { EVENTS_UNDER_PRESSURE } else { EVENTS_OF_AN_OWNER };
        let has_reached = |key, limit| self.counts.get(key).is_some_and(|&count| count >= limit);
        let key = if has_reached(&same, SAME_EVENTS) {
            same
        } else if has_reached(&of_client, EVENTS_OF_A_KIND) {
            (event.name, event.reason, event.detail) = (None, None, None);
            of_client
        } else if has_reached(&of_owner, most) {
            (event.name, event.reason, event.detail) = (None, None, None);
            (event.client, event.by) = (owner.clone(), None);
            Key::Owner(owner, Some(kind))
        } else {
            [same, of_client, of_owner]
                .into_iter()
                .for_each(|it| *self.counts.entry(it).or_default() += 1);
            return Some(event);
        };
        if let Some(earlier) = self.sums.remove(&key) {
            event.count += earlier.count;
            event.since = earlier.since.or(Some(earlier.time));
            event.received =
                event.received.map(|it| it.saturating_add(earlier.received.unwrap_or(0)));
            for (reason, count) in earlier.drops {
                let sum = event.drops.entry(reason).or_default();
                *sum = sum.saturating_add(count);
            }
        }
        self.sums.insert(key, event);
        None
    }

    /// Ends the window, and gives its sums in order of time.
    pub fn finish(self) -> Vec<Record> {
        let mut sums = Vec::from_iter(self.sums.into_values());
        sums.sort_by_key(|sum| sum.time);
        sums
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_keeps_its_count_takes_little_room_and_leaves_others_alone() {
        let (mut repeats, mut kept) = (Repeats::default(), Vec::new());
        for number in 0..30_000 {
            let flood = [
                Record::new(Kind::Refused, "same").on("/x"),
                Record::new(Kind::Refused, "varied").on(&format!("/{number}")),
                Record::new(Kind::Call, format!("amr-{number}")).by("console"),
            ];
            kept.extend(flood.into_iter().filter_map(|event| repeats.add(event, false)));
        }
        assert!(repeats.add(Record::new(Kind::Stop, "amr-1"), true).is_some());
        kept.extend(repeats.finish());
        for (owner, rows) in [("same", 4), ("varied", 33), ("console", 20_001)] {
            let own = Vec::from_iter(kept.iter().filter(|it| &**it.owner() == owner));
            assert_eq!((own.len(), own.iter().map(|it| it.count).sum()), (rows, 30_000u64));
        }
    }
}
