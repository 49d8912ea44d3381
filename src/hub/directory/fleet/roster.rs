//! Which robots are on which hub. Each hub makes the presence flows of the whole fleet itself, so
//! that a robot which moves stays online and one whose hub dies goes offline.

use std::sync::Arc;
use std::time::Duration;

use super::super::Directory;
use super::Fleet;
use super::words::Word;
use crate::hub::link::SILENCE;
use crate::hub::message::ConnectionKey;
use crate::time::Time;
use crate::wire::hello::Farewell;

impl Fleet {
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

    pub(super) fn handle_online(&mut self, key: ConnectionKey, name: Arc<str>) {
        if !self.is_online(&name) {
            self.announce_online(&name);
        }
        self.fleet.links.entry(key).and_modify(|link| _ = link.robots.insert(name));
    }

    pub(super) fn handle_offline(&mut self, key: ConnectionKey, name: &str, farewell: Farewell) {
        if self.fleet.links.get_mut(&key).is_some_and(|link| link.robots.remove(name)) {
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
