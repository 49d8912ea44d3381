//! Which robots are on which hub. Each hub makes the presence flows of the whole fleet itself, so
//! that a robot which moves stays online and one whose hub dies goes offline.

use std::sync::Arc;
use std::time::Duration;

use super::super::Directory;
use super::super::machines::{Connection, Report};
use super::Fleet;
use super::words::Word;
use crate::hub::link::SILENCE;
use crate::hub::message::ConnectionKey;
use crate::time::Time;
use crate::wire::hello::Farewell;

impl Fleet {
    pub fn is_lower_node(&self, link: ConnectionKey) -> bool {
        let pair = self.links.get(&link).zip(self.membership.as_ref());
        pair.is_some_and(|(link, own)| link.node < own.node)
    }

    pub fn is_online_elsewhere(&self, name: &str) -> bool {
        self.links.values().any(|link| link.robots.contains(name))
    }
}

impl Directory {
    pub fn robots_elsewhere(&self) -> Vec<Arc<str>> {
        self.fleet.links.values().flat_map(|link| link.robots.iter().cloned()).collect()
    }

    /// The robots that another hub last said it has, and that are held.
    pub fn held_robots_on(&self, node: crate::hub::NodeId) -> impl Iterator<Item = &Arc<str>> {
        let link = self.fleet.link_to(node).and_then(|key| self.fleet.links.get(&key));
        link.into_iter().flat_map(|link| &link.robots).filter(|name| self.holds.on(name).is_some())
    }

    /// `is_first` says that a robot has come online here with this connection.
    pub(in super::super) fn tell_arrival(
        &mut self,
        now: Time,
        (name, instance): (&Arc<str>, u64),
        is_first: bool,
    ) {
        for key in self.fleet.greeted() {
            if is_first {
                self.tell(key, &Word::Online(vec![name.clone()]));
            }
            self.tell_at(now, key, &Word::Arrived { name: name.clone(), instance });
        }
    }

    pub(in super::super) fn tell_departure(&mut self, name: &str, farewell: Farewell) {
        self.machines.forget(name);
        if !self.fleet.links.is_empty() {
            self.tell_all(&Word::Offline(name.into(), farewell));
        }
    }

    pub(super) fn tell_roster(&mut self, now: Time, key: ConnectionKey) {
        let robots = self.identities.iter().filter(|(_, identity)| identity.announced);
        let mut robots: Vec<_> = robots.map(|(name, _)| name.clone()).collect();
        robots.sort_unstable();
        self.tell_list(now, key, robots, Word::Online);
        self.tell_services(now, key);
    }

    /// A client that has moved leaves a dead connection here. Old news ends nothing, since the
    /// client may have come back.
    pub(super) fn handle_arrival(&mut self, age: Duration, name: &str, instance: u64) {
        let identity = self.identities.get(name).filter(|_| age < SILENCE);
        let connections = identity.into_iter().flat_map(|identity| &identity.connections);
        let left = connections.filter(|connection| connection.0 == instance);
        for key in left.map(|connection| connection.1).collect::<Vec<_>>() {
            self.disconnect(key, Farewell::Replaced);
        }
    }

    /// Tells the other hubs that have a robot about its connections here. True if one that is
    /// heard has yet to do the same.
    pub(in super::super) fn exchange_reports(
        &mut self,
        now: Time,
        name: &Arc<str>,
        all: &[Connection],
    ) -> bool {
        let mut awaits_report = false;
        for key in self.fleet.greeted() {
            let (link, Some(robot)) = (&self.fleet.links[&key], self.machines.get_mut(name)) else {
                break;
            };
            if !link.robots.contains(name) {
                robot.forget_link(key);
                continue;
            }
            awaits_report |= !link.is_silent && !robot.has_report(key);
            if let Some(reports) = robot.report(now, key, all) {
                self.tell_at(now, key, &Word::Machines(name.clone(), reports));
            }
        }
        awaits_report
    }

    pub(super) fn handle_machines(
        &mut self,
        (now, at): (Time, Time),
        key: ConnectionKey,
        name: &Arc<str>,
        reports: Vec<Report>,
    ) {
        if self.identities.contains_key(name) {
            self.machines.watch(now, name).handle_report(at, key, reports);
        }
    }

    pub(super) fn handle_online(&mut self, key: ConnectionKey, name: Arc<str>) {
        if self.clients_of(&name).any(|(_, client)| client.machine.is_some()) {
            self.machines.watch(self.fleet.now, &name);
        }
        if !self.is_online(&name) {
            self.announce_online(&name);
        }
        self.fleet.links.entry(key).and_modify(|link| _ = link.robots.insert(name));
    }

    pub(super) fn handle_offline(&mut self, key: ConnectionKey, name: &str, farewell: Farewell) {
        if self.fleet.links.get_mut(&key).is_some_and(|link| link.robots.remove(name)) {
            self.machines.get_mut(name).into_iter().for_each(|robot| robot.forget_link(key));
            self.machines.review_at(self.fleet.now, name);
            self.announce_if_gone(name, farewell);
        }
    }

    pub(in super::super) fn announce_if_gone(&mut self, name: &str, farewell: Farewell) {
        if !self.is_online(name) {
            self.announce_offline(name, farewell);
        }
    }

    fn is_online(&self, name: &str) -> bool {
        self.identities.get(name).is_some_and(|identity| identity.announced)
            || self.fleet.is_online_elsewhere(name)
    }
}
