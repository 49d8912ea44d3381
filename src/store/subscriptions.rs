//! Named subscriptions: how far each has got, and what was deleted before it got there.

use std::collections::BTreeMap;
use std::sync::Arc;

use rusqlite::{Connection, Result};

use super::entry::Key;
use super::file::{all, damaged, run};
use super::log::{Log, RunHead, Selection};
use crate::flow::name::Pattern;

pub const MAX_SUBSCRIPTIONS: usize = 65_536;
pub const MAX_OF_AN_IDENTITY: usize = 256;

pub struct Subscriptions {
    pub all: BTreeMap<Key, Subscription>,
    last_id: u64,
}

pub struct Subscription {
    id: u64,
    pub selection: Selection,
    /// Its program has finished with everything up to this.
    pub position: u64,
    /// That of the reader that has it, or last had.
    pub token: u64,
    /// The number of the entry that gave it to that reader.
    claimed: i64,
    /// When it last moved or was read.
    pub time: i64,
    /// The position of the newest message that it has missed, or a later one.
    missed_through: u64,
}

/// Messages of one flow that were deleted, the last of them at `position`.
pub struct Missed {
    pub flow: Arc<str>,
    pub position: u64,
    pub count: u64,
}

impl Subscriptions {
    pub fn load(sql: &Connection) -> Result<Subscriptions> {
        let query = "SELECT id, owner, name, position, token, time, pattern,
                     (SELECT coalesce(max(position), 0) FROM missed WHERE subscription = id), claimed
                     FROM subscriptions";
        let all = BTreeMap::from_iter(all(sql, query, [], |row| {
            let (id, owner, name, position, token, time): (_, _, _, _, i64, _) = row.try_into()?;
            let pattern = Pattern::parse(row.get_ref(6)?.as_str()?).map_err(|it| damaged(6, it))?;
            let (selection, token, missed_through) =
                (Selection::new(pattern), token as u64, row.get(7)?);
            let claimed = row.get(8)?;
            let found =
                Subscription { id, selection, position, token, claimed, time, missed_through };
            Ok(((owner, name), found))
        })?);
        Ok(Subscriptions { last_id: all.values().map(|it| it.id).max().unwrap_or(0), all })
    }

    pub fn has_room_for(&self, owner: &Arc<str>) -> bool {
        let own = self.all.range((owner.clone(), "".into())..).take_while(|it| it.0.0 == *owner);
        self.all.len() < MAX_SUBSCRIPTIONS && own.count() < MAX_OF_AN_IDENTITY
    }

    /// Does nothing past the limits.
    pub fn insert(
        &mut self,
        sql: &Connection,
        key: &Key,
        pattern: Pattern,
        (position, token, time): (u64, u64, i64),
    ) -> Result<()> {
        if self.has_room_for(&key.0) {
            self.last_id += 1;
            let (id, insert) = (self.last_id, "INSERT INTO subscriptions VALUES (?,?,?,?,?,?,?,0)");
            run(sql, insert, (id, &key.0, &key.1, pattern.as_str(), position, token as i64, time))?;
            let selection = Selection::new(pattern);
            let new = Subscription {
                id,
                selection,
                position,
                token,
                claimed: 0,
                time,
                missed_through: 0,
            };
            self.all.insert(key.clone(), new);
        }
        Ok(())
    }

    pub fn remove(&mut self, sql: &Connection, key: &Key) -> Result<()> {
        let Some(Subscription { id, .. }) = self.all.remove(key) else { return Ok(()) };
        run(sql, "DELETE FROM missed WHERE subscription = ?", [id])?;
        run(sql, "DELETE FROM subscriptions WHERE id = ?", [id]).map(drop)
    }

    /// Notes for each subscription which of these runs it had yet to finish. `sent` says how far a
    /// subscription's reader has been sent, if it has one.
    pub fn miss(
        &mut self,
        sql: &Connection,
        log: &Log,
        runs: &[RunHead],
        sent: impl Fn(&Key) -> Option<u64>,
    ) -> Result<()> {
        let mut by_flow: BTreeMap<u64, Vec<RunHead>> = BTreeMap::new();
        runs.iter().for_each(|head| by_flow.entry(head.flow).or_default().push(*head));
        let flows = by_flow.keys().copied().collect();
        let newest = runs.last().map_or(0, |head| head.position);
        for (key, subscription) in self.all.iter_mut().filter(|it| it.1.position < newest) {
            subscription.selection.refresh(log, |_| true);
            let sent = sent(key).unwrap_or(0).max(subscription.position);
            for id in Vec::from_iter(subscription.selection.flows.intersection(&flows).copied()) {
                let Some(flow) = log.flows.get(&id) else { continue };
                subscription.miss(sql, &flow.description.name, &by_flow[&id], sent)?;
            }
        }
        Ok(())
    }
}

impl Subscription {
    /// Does nothing if a later claim has been applied already.
    pub fn give_to(
        &mut self,
        sql: &Connection,
        token: u64,
        made: Option<i64>,
        time: i64,
    ) -> Result<()> {
        let made = made.unwrap_or(self.claimed);
        if made < self.claimed {
            return Ok(());
        }
        (self.token, self.claimed, self.time) = (token, made, time);
        let update = "UPDATE subscriptions SET token = ?, claimed = ?, time = ? WHERE id = ?";
        run(sql, update, (token as i64, made, time, self.id)).map(drop)
    }

    pub fn acknowledge(&mut self, sql: &Connection, position: u64, time: i64) -> Result<()> {
        if position <= self.position {
            return Ok(());
        }
        if self.missed_through > self.position {
            let delete = "DELETE FROM missed WHERE subscription = ? AND position <= ?";
            run(sql, delete, [self.id, position])?;
        }
        (self.position, self.time) = (position, time);
        let update = "UPDATE subscriptions SET position = ?, time = ? WHERE id = ?";
        run(sql, update, (position, time, self.id)).map(drop)
    }

    /// The first few gaps that end after `position`.
    pub fn missed_after(&self, sql: &Connection, position: u64) -> Result<Vec<Missed>> {
        if self.missed_through <= position {
            return Ok(Vec::new());
        }
        let query = "SELECT flow, position, first, count FROM missed
                     WHERE subscription = ? AND position > ? ORDER BY position LIMIT 256";
        all(sql, query, [self.id, position], |row| {
            let (flow, last, first, count): (_, u64, u64, u64) = row.try_into()?;
            // Part of a single run may have been read since.
            let count = if last + 1 - first == count { count.min(last - position) } else { count };
            Ok(Missed { flow, position: last, count })
        })
    }

    pub fn missed_count(&self, sql: &Connection, counts: impl Fn(&str) -> bool) -> Result<u64> {
        let query = "SELECT flow, sum(count) FROM missed WHERE subscription = ? GROUP BY flow";
        let flows: Vec<(String, u64)> = all(sql, query, [self.id], |row| row.try_into())?;
        Ok(flows.iter().filter(|(flow, _)| counts(flow)).map(|(_, count)| count).sum())
    }

    /// The oldest run that it has yet to finish or, if that is far to look for, an earlier one.
    pub fn oldest_waiting(&mut self, sql: &Connection, log: &Log) -> Result<Option<RunHead>> {
        self.selection.refresh(log, |_| true);
        let (flows, mut oldest) = (&self.selection.flows, None);
        if let Some(start) = log.skip(sql, flows, self.position)? {
            Log::scan(sql, start, |head| Ok(!flows.contains(&oldest.insert(head).flow)))?;
        }
        Ok(oldest)
    }

    /// What its reader has been `sent` may yet be acknowledged, so that is noted run by run. The rest
    /// is added to the flow's last gap.
    fn miss(&mut self, sql: &Connection, flow: &str, runs: &[RunHead], sent: u64) -> Result<()> {
        let insert = "INSERT INTO missed VALUES (?, ?, ?, ?, ?)";
        let (mut rest, mut count) = (None, 0);
        for head in runs.iter().filter(|head| head.position > self.position) {
            let first = head.first().max(self.position + 1);
            self.missed_through = self.missed_through.max(head.position);
            if first <= sent {
                run(sql, insert, (self.id, head.position, first, head.position + 1 - first, flow))?;
            } else {
                rest = Some((rest.map_or(first, |(first, _)| first), head.position));
                count += head.position + 1 - first;
            }
        }
        let Some((first, last)) = rest else { return Ok(()) };
        let extend = "UPDATE missed SET position = ?1, count = count + ?2
                      WHERE subscription = ?3 AND first > ?5 AND position < ?1 AND position =
                      (SELECT max(position) FROM missed WHERE subscription = ?3 AND flow = ?4)";
        if run(sql, extend, (last, count, self.id, flow, sent))? == 0 {
            run(sql, insert, (self.id, last, first, count, flow))?;
        }
        Ok(())
    }
}
