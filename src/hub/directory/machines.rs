//! Robots whose one credential is in use on several machines, or on several hubs.
//!
//! A name belongs to the machine that connected first, among those that want it. The others'
//! requests wait, and are granted once it has gone. A connection that has been silent since before
//! another machine came is taken for that robot before its reboot, and gives way.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::flow::name::Pattern;
use crate::hub::message::ConnectionKey;
use crate::time::Time;
use crate::wire::control::{PublishRequest, RequestId, ServeRequest};
use crate::wire::frame::ChannelId;

/// How far off a time can be that has come from a shard or another hub, or how late it can come.
pub const TIME_DOUBT: Duration = Duration::from_millis(150);
/// Past this many names, another hub is told that a connection wants them all.
const MAX_REPORTED_NAMES: usize = 1024;
/// More connections than this of one robot are not reported.
const MAX_REPORTED_CONNECTIONS: usize = 32;

#[derive(Default)]
pub struct Machines {
    robots: HashMap<Arc<str>, Robot>,
    reviews: BTreeSet<(Time, Arc<str>)>,
}

#[derive(Default)]
pub struct Robot {
    pub waiting: Vec<Waiting>,
    /// For each connection that has been reviewed, the commands that other machines come first for.
    barred: BTreeMap<ConnectionKey, Vec<Pattern>>,
    /// What each other hub has said, and when.
    reports: BTreeMap<ConnectionKey, (Time, Vec<Report>)>,
    /// What each other hub has been told, without the ages.
    told: BTreeMap<ConnectionKey, Vec<Report>>,
}

pub struct Waiting {
    pub connection: ConnectionKey,
    pub name: Arc<str>,
    pub request: Request,
    /// Whether the client has been told why.
    pub is_told: bool,
}

pub enum Request {
    Publish(PublishRequest),
    Serve(ServeRequest),
    /// An interest, and the generation of a command flow that it matches.
    Obey(RequestId, u64),
}

impl Request {
    pub fn number(&self) -> RequestId {
        match self {
            Request::Publish(request) => request.request,
            Request::Serve(request) => request.request,
            Request::Obey(request, _) => *request,
        }
    }
}

/// The machine that a robot's connection comes from.
pub struct Machine {
    pub id: u64,
    /// Where its hello came from, for the log.
    pub address: SocketAddr,
    /// Since when it has had a connection, here or on another hub.
    pub since: Time,
    pub silent_since: Option<Time>,
    /// The command flows that the connection is being given, by channel.
    pub obeys: Vec<(ChannelId, Arc<str>)>,
}

impl Machine {
    pub fn new(now: Time, id: u64, address: SocketAddr) -> Machine {
        Machine { id, address, since: now, silent_since: None, obeys: Vec::new() }
    }
}

/// Whether two clients of one identity are known to be on different machines.
pub fn differ(one: Option<u64>, other: Option<u64>) -> bool {
    one.zip(other).is_some_and(|(one, other)| one != other)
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
    pub fn insert(&mut self, request: &Request, name: Arc<str>) {
        match request {
            Request::Publish(_) => self.published.insert(name),
            Request::Serve(_) => self.served.insert(name),
            Request::Obey(..) => self.obeyed.insert(name),
        };
    }

    fn len(&self) -> usize {
        self.published.len() + self.served.len() + self.obeyed.len()
    }

    fn patterns(&self) -> impl Iterator<Item = Pattern> {
        let texts = self.obeyed.iter().map(|text| &**text).chain(self.all.then_some("/**"));
        texts.flat_map(Pattern::parse)
    }

    fn has(&self, request: &Request, name: &str) -> bool {
        self.all
            || match request {
                Request::Publish(_) => self.published.contains(name),
                Request::Serve(_) => self.served.contains(name),
                Request::Obey(..) => self.patterns().any(|pattern| pattern.covers(name)),
            }
    }

    /// One of the names in `used` that is among these.
    fn first_of<'a>(&self, used: &'a Names) -> Option<&'a Arc<str>> {
        let patterns: Vec<_> = self.patterns().collect();
        let published = used.published.iter().filter(|it| self.all || self.published.contains(*it));
        let served = used.served.iter().filter(|it| self.all || self.served.contains(*it));
        let obeyed = used.obeyed.iter().filter(|name| patterns.iter().any(|it| it.covers(name)));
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

/// One connection of a robot, here or on another hub.
pub struct Connection {
    /// `None` on another hub.
    pub key: Option<ConnectionKey>,
    pub machine: u64,
    pub since: Time,
    pub silent_since: Option<Time>,
    /// What it uses, has subscribed to or waits for.
    pub wanted: Names,
    pub used: Names,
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
        preceding.find_map(|other| other.wanted.first_of(&self.used))
    }

    /// The connection that keeps one of its requests waiting: one that comes first for the name,
    /// or one that has yet to give it up.
    pub fn obstacle<'a>(&self, waiting: &Waiting, all: &'a [Connection]) -> Option<&'a Connection> {
        let Waiting { request, name, .. } = waiting;
        all.iter().filter(|other| other.machine != self.machine).find(|other| {
            other.used.has(request, name)
                || (other.precedes(self) && other.wanted.has(request, name))
        })
    }
}

impl Machines {
    pub fn len(&self) -> usize {
        self.robots.len()
    }

    pub fn get(&self, name: &str) -> Option<&Robot> {
        self.robots.get(name)
    }

    pub fn get_mut(&mut self, name: &str) -> Option<&mut Robot> {
        self.robots.get_mut(name)
    }

    /// From now on the robot's requests go by way of a review.
    pub fn watch(&mut self, now: Time, name: &Arc<str>) -> &mut Robot {
        self.reviews.insert((now, name.clone()));
        self.robots.entry(name.clone()).or_default()
    }

    pub fn forget(&mut self, name: &str) {
        self.robots.remove(name);
    }

    /// Does nothing for a robot that is not watched.
    pub fn review_at(&mut self, time: Time, name: &str) {
        if let Some((name, _)) = self.robots.get_key_value(name) {
            self.reviews.insert((time, name.clone()));
        }
    }

    pub fn forget_link(&mut self, now: Time, link: ConnectionKey) {
        for (name, robot) in &mut self.robots {
            robot.forget_link(link);
            self.reviews.insert((now, name.clone()));
        }
    }

    pub fn deadline(&self) -> Time {
        self.reviews.first().map_or(Time::NEVER, |first| first.0)
    }

    /// The robots to review now, each once.
    pub fn take_due(&mut self, now: Time) -> BTreeSet<Arc<str>> {
        let next = || (self.deadline() <= now).then(|| self.reviews.pop_first()).flatten();
        std::iter::from_fn(next).map(|(_, name)| name).collect()
    }
}

impl Robot {
    /// Whether a command flow can go to a connection without a review.
    pub fn may_obey(&self, key: ConnectionKey, name: &str) -> bool {
        self.barred.get(&key).is_some_and(|barred| !barred.iter().any(|it| it.covers(name)))
    }

    pub fn set_barred(&mut self, all: &[Connection]) {
        let barred = |local: &Connection| {
            let others = all.iter().filter(|other| other.machine != local.machine);
            let names = others.map(|it| if it.precedes(local) { &it.wanted } else { &it.used });
            Some((local.key?, names.flat_map(Names::patterns).collect()))
        };
        self.barred = all.iter().filter_map(barred).collect();
    }

    /// A command flow may be offered to an interest again while it waits.
    pub fn add_waiting(&mut self, new: Waiting) {
        let flow = |it: &Waiting| match it.request {
            Request::Obey(request, generation) => Some((it.connection, request, generation)),
            _ => None,
        };
        if flow(&new).is_none() || !self.waiting.iter().any(|it| flow(it) == flow(&new)) {
            self.waiting.push(new);
        }
    }

    pub fn waiting_services(&self, key: ConnectionKey) -> impl Iterator<Item = RequestId> {
        let own = self.waiting.iter().filter(move |waiting| waiting.connection == key);
        own.filter(|it| matches!(it.request, Request::Serve(_))).map(|it| it.request.number())
    }

    pub fn handle_report(&mut self, at: Time, link: ConnectionKey, reports: Vec<Report>) {
        self.reports.insert(link, (at, reports));
    }

    pub fn has_report(&self, link: ConnectionKey) -> bool {
        self.reports.contains_key(&link)
    }

    pub fn forget_link(&mut self, link: ConnectionKey) {
        self.reports.remove(&link);
        self.told.remove(&link);
    }

    /// Its connections to other hubs. `is_lower` tells the links to lower nodes.
    pub fn elsewhere(&self, is_lower: impl Fn(ConnectionKey) -> bool) -> Vec<Connection> {
        let mut connections = Vec::new();
        for (&link, (at, reports)) in &self.reports {
            let ago = |age: Duration| *at - age.min(Duration::from_secs(1 << 30));
            connections.extend(reports.iter().map(|report| Connection {
                key: None,
                machine: report.machine,
                since: ago(report.age),
                silent_since: report.silent_for.map(ago),
                wanted: report.wanted.clone(),
                used: report.used.clone(),
                came_before: if is_lower(link) {
                    report.came_before.clone()
                } else {
                    BTreeMap::new()
                },
            }));
        }
        connections
    }

    /// What to tell another hub, if it is news.
    pub fn report(
        &mut self,
        now: Time,
        link: ConnectionKey,
        all: &[Connection],
    ) -> Option<Vec<Report>> {
        let report = |local: &Connection| {
            let others = all.iter().filter(|other| other.machine != local.machine);
            let listed = |names: &Names| (names.len() <= MAX_REPORTED_NAMES).then(|| names.clone());
            Report {
                machine: local.machine,
                age: now.since(local.since),
                silent_for: local.silent_since.map(|since| now.since(since)),
                came_before: others.map(|it| (it.machine, !it.came_before(local))).collect(),
                wanted: listed(&local.wanted).unwrap_or(Names { all: true, ..Names::default() }),
                used: listed(&local.used).unwrap_or_default(),
            }
        };
        let local = all.iter().filter(|connection| connection.key.is_some());
        let reports: Vec<_> = local.take(MAX_REPORTED_CONNECTIONS).map(report).collect();
        let ageless = reports.iter().map(|report| Report {
            age: Duration::ZERO,
            silent_for: report.silent_for.map(|_| Duration::ZERO),
            ..report.clone()
        });
        let ageless: Vec<_> = ageless.collect();
        (self.told.insert(link, ageless.clone()) != Some(ageless)).then_some(reports)
    }
}
