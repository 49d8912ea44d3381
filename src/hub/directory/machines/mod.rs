//! Robots whose one credential is in use on several machines, or on several hubs. Such a robot is
//! *watched*: its requests for names go by way of a review, which applies [`precedence`].

mod precedence;

use std::collections::{BTreeMap, HashMap};

use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

pub use precedence::{NameRequest, Names, Report};

use super::index::PatternIndex;
use super::outbox::Outbox;
use super::peers::{Peer, Peers};
use super::tables::{Deadlines, RequestKey, sorted_set};
use crate::hub::message::ConnectionKey;
use crate::time::Time;
use crate::wire::control::{Control, Refusal, RefusalCode, Standby};
use crate::wire::frame::FlowId;
use precedence::{Connection, TIME_DOUBT};

/// How long a robot's requests wait for another hub to say which machine has the robot there.
const REPORT_PATIENCE: Duration = Duration::from_secs(1);
/// More connections than this of one robot are not reported.
const MAX_REPORTED_CONNECTIONS: usize = 32;

#[derive(Default)]
pub struct Machines {
    /// How long a connection is silent before its shard says so.
    silence: Duration,
    /// For each connection that says which machine it comes from.
    machines: FxHashMap<ConnectionKey, Machine>,
    watched: HashMap<Arc<str>, Robot>,
    reviews: Deadlines<Arc<str>>,
}

struct Machine {
    id: u64,

    /// Since when it has had a connection, here or on another hub.
    since: Time,
    silent_since: Option<Time>,
    /// The command flows that the connection is being given.
    obeys: Vec<(FlowId, Arc<str>)>,
}

#[derive(Default)]
struct Robot {
    waiting: Vec<Waiting>,
    /// For each connection that has been reviewed, the commands that other machines come first for.
    barred: FxHashMap<ConnectionKey, PatternIndex<()>>,
    /// What each other hub has said.
    reports: FxHashMap<ConnectionKey, Reports>,
    /// What each other hub has been told, without the ages.
    sent: FxHashMap<ConnectionKey, Vec<Report>>,
}

/// What one hub tells the other of a robot's connections.
pub struct Reports {
    pub link: ConnectionKey,
    pub stamp: Time,
    pub connections: Vec<Report>,
}

pub struct Waiting {
    pub key: RequestKey,
    pub request: NameRequest,
    name: Arc<str>,
    /// Whether the client has been told why.
    is_told: bool,
}

impl Waiting {
    pub fn new(key: RequestKey, name: Arc<str>, request: NameRequest) -> Waiting {
        Waiting { key, request, name, is_told: false }
    }
}

/// Another hub that has the robot too.
pub struct OtherHub {
    pub link: ConnectionKey,
    pub is_lower: bool,
    pub is_silent: bool,
}

#[derive(Default)]
pub struct Review {
    /// Connections that use a name which another machine comes first for.
    pub losers: Vec<ConnectionKey>,
    /// Requests that may go ahead.
    pub cleared: Vec<Waiting>,
    /// News for other hubs.
    pub reports: Vec<Reports>,
}

impl Machines {
    pub fn new(silence: Duration) -> Machines {
        Machines { silence, ..Machines::default() }
    }

    pub fn add(&mut self, peer: &Peer) {
        if let Some(id) = peer.machine {
            let (since, obeys) = (peer.connected_at, Vec::new());
            self.machines.insert(peer.key, Machine { id, since, silent_since: None, obeys });
        }
    }

    /// Starts to watch a robot whose new connection may not be its only machine's.
    pub fn handle_established(&mut self, peer: &Peer, peers: &Peers, is_elsewhere: bool) {
        let Some(id) = peer.machine else { return };
        let all = || peers.named(&peer.name).filter_map(|it| self.machines.get(&it.key));
        let since =
            all().filter(|it| it.id == id).fold(Time::NEVER, |since, it| since.min(it.since));
        if is_elsewhere || all().any(|other| other.id != id) {
            self.watch(&peer.name);
        }
        self.machines.entry(peer.key).and_modify(|machine| machine.since = since);
    }

    pub fn handle_silence(&mut self, peer: &Peer, since: Option<Time>) {
        self.machines.entry(peer.key).and_modify(|machine| machine.silent_since = since);
        self.review_soon(&peer.name);
    }

    /// For a connection that is no longer among `peers`.
    pub fn remove(&mut self, peer: &Peer, peers: &Peers) {
        self.machines.remove(&peer.key);
        if peers.named(&peer.name).len() == 0 {
            self.watched.remove(&peer.name);
        }
    }

    pub fn watch(&mut self, name: &Arc<str>) {
        self.watched.entry(name.clone()).or_default();
        self.review_soon(name);
    }

    /// Whether another machine may come first for the names that this connection asks for.
    pub fn is_watched(&self, peer: &Peer) -> bool {
        peer.machine.is_some() && self.watched.contains_key(&peer.name)
    }

    /// For whenever the names that a robot uses or wants may have changed.
    pub fn review_soon(&mut self, name: &Arc<str>) {
        if self.watched.contains_key(name) {
            self.reviews.insert(Time::LONG_AGO, name.clone());
        }
    }

    /// Whether a command flow can go to a connection without a review.
    pub fn may_obey(&self, peer: &Peer, name: &str) -> bool {
        let barred = || self.watched[&peer.name].barred.get(&peer.key);
        !self.is_watched(peer) || barred().is_some_and(|patterns| !patterns.covers(name))
    }

    pub fn start_obeying(&mut self, peer: &Peer, id: FlowId, name: &Arc<str>) {
        self.machines.entry(peer.key).and_modify(|machine| machine.obeys.push((id, name.clone())));
        self.review_soon(&peer.name);
    }

    /// Does nothing for a delivery that is not of commands.
    pub fn stop_obeying(&mut self, peer: &Peer, id: FlowId) {
        if let Some(machine) = self.machines.get_mut(&peer.key)
            && let Some(place) = machine.obeys.iter().position(|it| it.0 == id)
        {
            machine.obeys.swap_remove(place);
            self.review_soon(&peer.name);
        }
    }

    pub fn put_on_standby(&mut self, review_at: Time, peer: &Peer, new: Waiting) {
        self.reviews.insert(review_at, peer.name.clone());
        let waiting = &mut self.watched.entry(peer.name.clone()).or_default().waiting;
        // A command flow may be offered to an interest again while it waits.
        if !waiting.iter().any(|it| it.key == new.key && it.request == new.request) {
            waiting.push(new);
        }
    }

    pub fn waiting_services(&self, peer: &Peer) -> impl Iterator<Item = RequestKey> {
        let waiting = self.watched.get(&peer.name).into_iter().flat_map(|robot| &robot.waiting);
        let services = waiting.filter(|it| matches!(it.request, NameRequest::Serve(_)));
        services.map(|it| it.key).filter(|key| key.connection == peer.key)
    }

    /// Drops the waiting requests of a robot that fail the test.
    pub fn retain_waiting(&mut self, name: &str, test: impl FnMut(&Waiting) -> bool) {
        if let Some(robot) = self.watched.get_mut(name) {
            robot.waiting.retain(test);
        }
    }

    pub fn handle_reports(&mut self, name: &Arc<str>, reports: Reports) {
        self.watched.entry(name.clone()).or_default().reports.insert(reports.link, reports);
        self.review_soon(name);
    }

    /// The robot has left the hub at the end of this link.
    pub fn forget_hub(&mut self, name: &Arc<str>, link: ConnectionKey) {
        if let Some(robot) = self.watched.get_mut(name) {
            robot.reports.remove(&link);
            robot.sent.remove(&link);
            self.review_soon(name);
        }
    }

    pub fn deadline(&self) -> Time {
        self.reviews.next()
    }

    /// The robots to review now, each once.
    pub fn take_due(&mut self, now: Time) -> Vec<Arc<str>> {
        sorted_set(std::iter::from_fn(|| self.reviews.pop_due(now)).collect())
    }

    /// Settles which of a robot's machines has each name. `local` has each of its connections here,
    /// with what that publishes and serves, and the patterns by which it could be given commands.
    pub fn review(
        &mut self,
        now: Time,
        name: &Arc<str>,
        local: Vec<(&Peer, Names)>,
        hubs: &[OtherHub],
        out: &mut Outbox,
    ) -> Review {
        let mut review = Review::default();
        let Some(mut robot) = self.watched.remove(name) else { return review };
        let mut all = Vec::new();
        for hub in hubs {
            let Some(heard) = robot.reports.get(&hub.link) else { continue };
            all.extend(heard.connections.iter().map(|it| it.connection(heard.stamp, hub.is_lower)));
        }
        let mut peers = Vec::new();
        for (peer, names) in local {
            if let Some(machine) = self.machines.get_mut(&peer.key) {
                peers.push((peer, all.len()));
                all.push(machine.describe(peer, names, &robot.waiting, &all));
            }
        }
        let local = || peers.iter().map(|&(peer, index)| (peer, &all[index]));
        let reports = || local().take(MAX_REPORTED_CONNECTIONS).map(|it| it.1.report(now, &all));
        for hub in hubs {
            let ageless: Vec<_> = reports().map(|report| report.without_ages()).collect();
            if robot.sent.insert(hub.link, ageless.clone()) != Some(ageless) {
                let connections = reports().collect();
                review.reports.push(Reports { link: hub.link, stamp: now, connections });
            }
        }
        for (peer, own) in local().filter(|(peer, _)| !peer.is_closing) {
            let Some(lost) = own.lost_name(&all) else { continue };
            if own.silent_since.is_none() {
                self.log_other_machine(peer, lost);
            }
            review.losers.push(peer.key);
        }

        let awaits_report =
            hubs.iter().any(|it| !it.is_silent && !robot.reports.contains_key(&it.link));
        let patience = local().map(|(peer, _)| peer.connected_at + REPORT_PATIENCE).max();
        if let Some(until) = patience.filter(|&until| awaits_report && now < until) {
            self.reviews.insert(until, name.clone());
            self.watched.insert(name.clone(), robot);
            return review;
        }
        robot.barred = local().map(|(peer, own)| (peer.key, own.barred_commands(&all))).collect();
        for mut entry in std::mem::take(&mut robot.waiting) {
            let Some((peer, own)) = local().find(|it| it.0.key == entry.key.connection) else {
                continue;
            };
            let Some(other) = own.obstacle(&entry.request, &entry.name, &all) else {
                review.cleared.push(entry);
                continue;
            };
            // Until then, the other may turn out to be this robot before its reboot.
            let certain_at = own.since.max(other.since) + self.silence + TIME_DOUBT;
            if now < certain_at {
                self.reviews.insert(certain_at, name.clone());
            } else if other.precedes(own) && !std::mem::replace(&mut entry.is_told, true) {
                self.explain_standby(peer, &entry, out);
            }
            robot.waiting.push(entry);
        }
        if !hubs.is_empty() || all.iter().any(|other| other.machine != all[0].machine) {
            self.watched.insert(name.clone(), robot);
        }
        review
    }

    pub fn entries(&self) -> usize {
        self.machines.len() + self.watched.len()
    }

    fn explain_standby(&self, peer: &Peer, waiting: &Waiting, out: &mut Outbox) {
        let Waiting { key, name, request, .. } = waiting;
        self.log_other_machine(peer, name);
        let message = format!(
            "another machine with the credential of {} has {name}, and this one gets it once that \
             one has gone; give each machine its own credential with `flowhub enroll`",
            peer.name
        );
        let refusal = Refusal::new(RefusalCode::NameHeld, message);
        match request {
            NameRequest::Obey(_) => out.answer_subscriber(*key, Some(refusal), Some(name.clone())),
            _ => out.send(peer.key, Control::Standby(Standby { request: key.number, refusal })),
        }
    }

    fn log_other_machine(&self, peer: &Peer, refused: &str) {
        let from = peer.address;
        tracing::warn!(name = %peer.name, refused, %from, "a second machine is using this robot's credential");
    }
}

impl Machine {
    /// `known` are those of the robot's connections that have been described so far.
    fn describe(
        &mut self,
        peer: &Peer,
        names: Names,
        waiting: &[Waiting],
        known: &[Connection],
    ) -> Connection {
        // A robot that moves to this hub keeps its place.
        let same = known.iter().filter(|other| other.machine == self.id).map(|other| other.since);
        self.since = same.filter(|&it| it + TIME_DOUBT < self.since).min().unwrap_or(self.since);
        let obeyed = self.obeys.iter().map(|(_, name)| name.clone()).collect();
        let used = Names { obeyed, ..names };
        let mut wanted = if peer.is_closing { Names::default() } else { used.clone() };
        wanted.obeyed.extend(names.obeyed);
        for entry in waiting.iter().filter(|entry| entry.key.connection == peer.key) {
            wanted.insert(&entry.request, entry.name.clone());
        }
        let Machine { id: machine, since, silent_since, .. } = *self;
        let (wanted, used) = (wanted.into(), used.into());
        Connection { machine, since, silent_since, wanted, used, came_before: BTreeMap::new() }
    }
}
