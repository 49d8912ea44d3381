//! Which units are enrolled, and which of them are online.

use std::net::SocketAddr;

use serde_json::json;

use super::{Control, MAX_STORAGE_BACKLOG, Storing, Timer};
use crate::r2r::login::{Description, Welcome};
use crate::r2r::node::channel::{Link, ToShard, home_shard};
use crate::r2r::node::storage::{Query, UnitRecord};
use crate::r2r::{Function, Id};
use crate::time::Time;

pub struct Online {
    pub since: Time,
    pub login: u64,
    pub link: Link,
    pub remote: SocketAddr,
    pub welcome: Welcome,
    pub functions: Vec<Function>,
    pub time_sync_at: Time,
    /// One for each configured monitor.
    pub watches: Vec<Watch>,
}

#[derive(Clone, Copy)]
pub struct Watch {
    pub due_at: Time,
    pub is_asking: bool,
    pub is_abnormal: bool,
}

impl Online {
    pub fn new(now: Time, login: u64, link: Link, remote: SocketAddr, welcome: Welcome) -> Online {
        let (functions, watches, time_sync_at) = (Vec::new(), Vec::new(), Time::NEVER);
        Online { since: now, login, link, remote, welcome, functions, time_sync_at, watches }
    }
}

impl Control {
    /// A unit whose secret or rights have changed is logged out, and logs in again if it can.
    pub(super) fn update_records(&mut self, records: impl IntoIterator<Item = UnitRecord>) {
        let highest = |control: &Control| control.serials.keys().next_back().copied();
        let highest_before = highest(self);
        for record in records {
            let rights =
                |unit: &UnitRecord| (unit.secret.clone(), unit.permission, unit.allow_plain);
            let id = record.number.map(|number| self.node.with_unit(number));
            if let Some(unit) = id {
                self.serials.insert(unit, record.serial);
                if self.units.get(&record.serial).is_some_and(|old| rights(old) != rights(&record))
                {
                    self.evict(
                        unit,
                        if record.secret.is_some() { "enrolled again" } else { "revoked" },
                    );
                }
            }
            self.units.insert(record.serial, record);
            id.into_iter().for_each(|unit| self.index_functions(unit));
        }
        if let Some(unit) = highest(self).filter(|&unit| Some(unit) != highest_before) {
            for shard in 0..self.channels.len() {
                self.command(shard, ToShard::Registered(unit.unit_number()));
            }
        }
    }

    /// Takes effect at once, even when the disk is full.
    pub(super) fn update_description(&mut self, unit: Id, description: Description) {
        let serial = self.serials[&unit];
        let record = self.units.get_mut(&serial).expect("a serial has a record");
        let is_changed = record.description != description;
        let Some(secret) = record.secret.clone().filter(|_| is_changed) else { return };
        record.description = description.clone();
        self.index_functions(unit);
        if self.storing.len() < MAX_STORAGE_BACKLOG / 2 {
            self.store(Query::Register { serial, secret, description }, Storing::Description);
        }
    }

    pub(super) fn put_online(&mut self, now: Time, unit: Id, mut online: Online) {
        let old = self.online.remove(&unit);
        if let Some(old) = &old {
            self.release(unit, old, Some(online.link));
        }
        online.time_sync_at = now + self.config.time_sync_every;
        self.timers.insert((online.time_sync_at, Timer::TimeSync(unit)));
        for (index, monitor) in self.config.monitors.iter().enumerate() {
            let due_at = now + monitor.every;
            let is_abnormal = old.as_ref().is_some_and(|old| old.watches[index].is_abnormal);
            online.watches.push(Watch { due_at, is_asking: false, is_abnormal });
            self.timers.insert((due_at, Timer::Monitor(unit, index)));
        }
        self.online.insert(unit, online);
        self.index_functions(unit);
        if old.is_none() {
            self.publish(unit, "status", json!({ "online": true }));
        }
    }

    /// Logs a unit out here and on its shard.
    pub(super) fn evict(&mut self, unit: Id, cause: &'static str) {
        if self.online.contains_key(&unit) {
            self.command(home_shard(unit, self.channels.len()), ToShard::LogOut(unit));
            self.take_offline(unit, cause);
        }
    }

    pub(super) fn take_offline(&mut self, unit: Id, cause: &'static str) {
        if let Some(online) = self.online.remove(&unit) {
            self.release(unit, &online, None);
            self.publish(unit, "status", json!({ "online": false, "cause": cause }));
        }
    }

    pub(super) fn has_function(&self, unit: Id, function: &Function) -> bool {
        self.providers.get(function).is_some_and(|units| units.contains(&unit))
    }

    /// The logged-in units that have a function, in order of ID.
    pub(super) fn find(&self, function: &Function) -> impl Iterator<Item = Id> {
        self.providers.get(function).into_iter().flatten().copied()
    }

    /// Brings `providers` into line with the record of a unit, if it is online.
    fn index_functions(&mut self, unit: Id) {
        let Some(online) = self.online.get_mut(&unit) else { return };
        let functions: Vec<_> = self.units[&self.serials[&unit]].functions().cloned().collect();
        let old = std::mem::replace(&mut online.functions, functions.clone());
        self.unindex_functions(unit, &old);
        for function in functions {
            self.providers.entry(function).or_default().insert(unit);
        }
    }

    fn unindex_functions(&mut self, unit: Id, functions: &[Function]) {
        for function in functions {
            let Some(units) = self.providers.get_mut(function) else { continue };
            units.remove(&unit);
            if units.is_empty() {
                self.providers.remove(function);
            }
        }
    }

    fn release(&mut self, unit: Id, online: &Online, kept_link: Option<Link>) {
        self.unindex_functions(unit, &online.functions);
        self.timers.remove(&(online.time_sync_at, Timer::TimeSync(unit)));
        for (index, watch) in online.watches.iter().enumerate() {
            self.timers.remove(&(watch.due_at, Timer::Monitor(unit, index)));
        }
        if let Link::Stream(stream) = online.link
            && kept_link != Some(online.link)
        {
            self.unbind_stream(stream);
        }
    }
}
