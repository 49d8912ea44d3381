//! Which of a robot's machines comes first for a name.
//!
//! A name belongs to the machine that connected first, among those that want it. The others'
//! requests wait, and are granted once it has gone. A connection that has been silent since before
//! another machine came is taken for that robot before its reboot, and gives way.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::flow::name::Pattern;
use crate::hub::directory::index::PatternIndex;
use crate::time::Time;
use crate::wire::control::{PublishRequest, ServeRequest};

/// How far off a time can be that has come from a shard or another hub, or how late it can come.
pub const TIME_DOUBT: Duration = Duration::from_millis(150);
/// Past this many names, another hub is told that a connection wants them all.
const MAX_REPORTED_NAMES: usize = 1024;

/// A request that needs a name which only one of a robot's machines may have.
#[derive(PartialEq)]
pub enum NameRequest {
    Publish(Box<PublishRequest>),
    Serve(ServeRequest),
    /// An interest matches the command flow of this generation.
    Obey(u64),
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Names {
    pub published: BTreeSet<Arc<str>>,
    pub served: BTreeSet<Arc<str>>,
    /// Names or patterns.
    pub obeyed: BTreeSet<Arc<str>>,
    /// Stands for more names than are worth listing.
    pub all: bool,
}

impl Names {
    pub fn insert(&mut self, request: &NameRequest, name: Arc<str>) {
        match request {
            NameRequest::Publish(_) => self.published.insert(name),
            NameRequest::Serve(_) => self.served.insert(name),
            NameRequest::Obey(..) => self.obeyed.insert(name),
        };
    }

    fn len(&self) -> usize {
        self.published.len() + self.served.len() + self.obeyed.len()
    }

    fn patterns(&self) -> impl Iterator<Item = Pattern> {
        let texts = self.obeyed.iter().map(|text| &**text).chain(self.all.then_some("/**"));
        texts.flat_map(Pattern::parse)
    }
}

/// Names to search among.
pub struct IndexedNames {
    names: Names,
    obeyed: PatternIndex<()>,
}

impl From<Names> for IndexedNames {
    fn from(names: Names) -> IndexedNames {
        IndexedNames { obeyed: names.patterns().collect(), names }
    }
}

impl IndexedNames {
    fn has(&self, request: &NameRequest, name: &str) -> bool {
        self.names.all
            || match request {
                NameRequest::Publish(_) => self.names.published.contains(name),
                NameRequest::Serve(_) => self.names.served.contains(name),
                NameRequest::Obey(..) => self.obeyed.covers(name),
            }
    }

    /// One of the names in `used` that is among these.
    fn first_of<'a>(&self, used: &'a Names) -> Option<&'a Arc<str>> {
        let own = &self.names;
        let published = used.published.iter().filter(|it| own.all || own.published.contains(*it));
        let served = used.served.iter().filter(|it| own.all || own.served.contains(*it));
        let obeyed = used.obeyed.iter().filter(|name| self.obeyed.covers(name));
        published.chain(served).chain(obeyed).next()
    }
}

/// One connection of a robot, as its hub tells another.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Report {
    machine: u64,
    age: Duration,
    silent_for: Option<Duration>,
    /// Whether its hub takes it to have come before each other machine. Of two hubs, the lower
    /// node's view holds, since ages that cross a link are too rough for both to reach the same one.
    came_before: BTreeMap<u64, bool>,
    wanted: Names,
    used: Names,
}

impl Report {
    /// What is left when only time has passed.
    pub(super) fn without_ages(&self) -> Report {
        let silent_for = self.silent_for.map(|_| Duration::ZERO);
        Report { age: Duration::ZERO, silent_for, ..self.clone() }
    }

    /// `stamp` is when the report was made, and `is_lower` says that a lower node made it.
    pub(super) fn connection(&self, stamp: Time, is_lower: bool) -> Connection {
        let ago = |age: Duration| stamp - age.min(Duration::from_secs(1 << 30));
        Connection {
            machine: self.machine,
            since: ago(self.age),
            silent_since: self.silent_for.map(ago),
            wanted: self.wanted.clone().into(),
            used: self.used.clone().into(),
            came_before: if is_lower { self.came_before.clone() } else { BTreeMap::new() },
        }
    }
}

/// One connection of a robot, here or on another hub.
pub struct Connection {
    pub machine: u64,
    pub since: Time,
    pub silent_since: Option<Time>,
    /// What it uses, has subscribed to or waits for.
    pub wanted: IndexedNames,
    pub used: IndexedNames,
    /// As in its report, if that is from a lower node.
    pub came_before: BTreeMap<u64, bool>,
}

impl Connection {
    fn came_before(&self, other: &Connection) -> bool {
        let by_age = (self.since, self.machine) < (other.since, other.machine);
        self.came_before.get(&other.machine).copied().unwrap_or(by_age)
    }

    /// Whether it comes first for a name that `local`, on another machine, wants too.
    pub fn precedes(&self, local: &Connection) -> bool {
        let was_gone = |earlier: &Connection, later: &Connection| {
            earlier.silent_since.is_some_and(|silent| silent < later.since + TIME_DOUBT)
        };
        self.machine != local.machine
            && if self.came_before(local) { !was_gone(self, local) } else { was_gone(local, self) }
    }

    /// A name that it uses and must give up.
    pub fn lost_name(&self, all: &[Connection]) -> Option<&Arc<str>> {
        let mut preceding = all.iter().filter(|other| other.precedes(self));
        preceding.find_map(|other| other.wanted.first_of(&self.used.names))
    }

    /// The connection that keeps one of its requests waiting: one that comes first for the name,
    /// or one that has yet to give it up.
    pub fn obstacle<'a>(
        &self,
        request: &NameRequest,
        name: &str,
        all: &'a [Connection],
    ) -> Option<&'a Connection> {
        self.others(all).find(|other| other.names_before(self).any(|it| it.has(request, name)))
    }

    /// The commands that other machines come first for.
    pub fn barred_commands(&self, all: &[Connection]) -> PatternIndex<()> {
        let before = self.others(all).flat_map(|it| it.names_before(self));
        before.flat_map(|it| it.names.patterns()).collect()
    }

    pub fn report(&self, now: Time, all: &[Connection]) -> Report {
        let listed = |names: &Names| (names.len() <= MAX_REPORTED_NAMES).then(|| names.clone());
        Report {
            machine: self.machine,
            age: now.since(self.since),
            silent_for: self.silent_since.map(|since| now.since(since)),
            came_before: self.others(all).map(|it| (it.machine, !it.came_before(self))).collect(),
            wanted: listed(&self.wanted.names).unwrap_or(Names { all: true, ..Names::default() }),
            used: listed(&self.used.names).unwrap_or_default(),
        }
    }

    /// The names that it keeps from `local`.
    fn names_before(&self, local: &Connection) -> impl Iterator<Item = &IndexedNames> + use<'_> {
        std::iter::once(&self.used).chain(self.precedes(local).then_some(&self.wanted))
    }

    fn others<'a>(&self, all: &'a [Connection]) -> impl Iterator<Item = &'a Connection> {
        all.iter().filter(|other| other.machine != self.machine)
    }
}
