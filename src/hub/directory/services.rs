//! Which clients of this hub serve each Operation, and which of all servers gets a call.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::link_message::Serving;
use super::peers::Peer;
use super::refusals::{Checked, check_limit};
use super::tables::{ByRequest, Deadlines, RequestKey};
use crate::hub::message::ConnectionKey;
use crate::time::Time;
use crate::wire::calls::{ServeMode, SessionId};
use crate::wire::control::{Claim, Refusal, RefusalCode};

/// How many servers an Operation may have on one hub. As many more may be away.
const MAX_SERVERS: usize = 256;

#[derive(Default)]
pub struct Services {
    limit_per_connection: usize,
    by_name: HashMap<Arc<str>, SmallVec<[Service; 1]>>,
    /// Of those that are not away.
    names: ByRequest<Arc<str>>,
    /// Of those that are.
    expiries: Deadlines<(Arc<str>, RequestKey)>,
}

pub struct Service {
    pub key: RequestKey,
    pub since: Time,
    /// Its age is not kept up.
    pub terms: Serving,
    /// False for one that is away because the link to its hub has ended.
    pub is_own: bool,
    until: Time,
}

/// How well a hub hears a server.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reach {
    #[default]
    Heard,
    Silent,
    /// It has no connection, and its session lasts.
    Away,
}

/// A server on any hub.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub terms: &'a Serving,
    pub since: Time,
    /// Its connection, or the link to its hub.
    pub via: ConnectionKey,
    pub is_local: bool,
    /// No better than that of the link to its hub.
    pub reach: Reach,
}

impl Services {
    pub fn new(limit_per_connection: usize) -> Services {
        Services { limit_per_connection, ..Services::default() }
    }

    /// `waiting` is how many more of the connection's requests are on standby.
    pub fn check_room(&self, key: ConnectionKey, operation: &str, waiting: usize) -> Checked {
        let count = self.names.count(key) + waiting;
        check_limit(count, self.limit_per_connection, "services a connection")?;
        let present = self.of(operation).iter().filter(|it| !it.is_away()).count();
        check_limit(present, MAX_SERVERS, "servers of one Operation")
    }

    pub fn of(&self, operation: &str) -> &[Service] {
        self.by_name.get(operation).map_or(&[], |servers| servers)
    }

    pub fn candidates(&self, operation: &str) -> impl Iterator<Item = Candidate<'_>> + Clone {
        self.of(operation).iter().map(|Service { key, since, terms, .. }| Candidate {
            terms,
            since: *since,
            via: key.connection,
            is_local: true,
            reach: terms.reach,
        })
    }

    pub fn operations(&self) -> impl Iterator<Item = &Arc<str>> {
        self.by_name.keys()
    }

    pub fn names(&self) -> &ByRequest<Arc<str>> {
        &self.names
    }

    pub fn insert(&mut self, now: Time, key: RequestKey, terms: Serving) {
        self.names.insert(key, terms.operation.clone());
        let servers = self.by_name.entry(terms.operation.clone()).or_default();
        debug_assert!(
            !servers.iter().any(|other| other.terms.mode.excludes(terms.mode)),
            "a server is told before it loses its name"
        );
        servers.push(Service { key, since: now, terms, is_own: true, until: Time::NEVER });
    }

    pub fn terms_mut(&mut self, operation: &str, key: RequestKey) -> Option<&mut Serving> {
        Some(&mut self.by_name.get_mut(operation)?.iter_mut().find(|it| it.key == key)?.terms)
    }

    /// Its connection has ended, and calls may wait for it until this time.
    pub fn mark_away(&mut self, operation: &Arc<str>, key: RequestKey, until: Time) {
        self.names.remove(key);
        let away = self.of(operation).iter().filter(|it| it.is_away());
        if let Some(oldest) = away.rev().nth(MAX_SERVERS - 1).map(|it| it.key) {
            self.remove(operation, oldest);
        }
        let servers = self.by_name.get_mut(operation).into_iter().flatten();
        if let Some(service) = servers.into_iter().find(|it| it.key == key) {
            (service.terms.reach, service.until) = (Reach::Away, until);
            self.expiries.insert(until, (operation.clone(), key));
        }
    }

    /// Has calls wait for another hub's server, as for one of this hub's that is away.
    pub fn await_remote(&mut self, now: Time, key: RequestKey, terms: Serving, until: Time) {
        let operation = terms.operation.clone();
        let servers = self.by_name.entry(operation.clone()).or_default();
        servers.push(Service { key, since: now, terms, is_own: false, until });
        self.mark_away(&operation, key, until);
    }

    pub fn remove(&mut self, operation: &Arc<str>, key: RequestKey) -> Option<Service> {
        let servers = self.by_name.get_mut(operation)?;
        let service = servers.remove(servers.iter().position(|it| it.key == key)?);
        if servers.is_empty() {
            self.by_name.remove(operation);
        }
        self.names.remove(key);
        self.expiries.remove(service.until, (operation.clone(), key));
        Some(service)
    }

    /// The next that has been away for too long.
    pub fn pop_expired(&mut self, now: Time) -> Option<(Arc<str>, RequestKey)> {
        self.expiries.pop_due(now)
    }

    pub fn deadline(&self) -> Time {
        self.expiries.next()
    }

    /// Without those that are away.
    pub fn len(&self) -> usize {
        self.by_name.values().flatten().filter(|it| !it.is_away()).count()
    }
}

impl Service {
    pub fn is_away(&self) -> bool {
        self.terms.reach == Reach::Away
    }
}

/// The server that gets the next call. Of those that share, it is the one with the least `load`,
/// and `turn` moves on among equals.
pub fn choose<'a>(
    all: impl Iterator<Item = Candidate<'a>> + Clone,
    turn: usize,
    load: impl Fn(SessionId) -> usize,
) -> Option<Candidate<'a>> {
    let standing = |it: &Candidate| (it.reach, it.terms.mode == ServeMode::Standby);
    let first = all.clone().min_by_key(standing)?;
    let equals = all.filter(|it| standing(it) == standing(&first));
    match first.terms.mode {
        // Two hubs that were apart may each have one, until they have settled it.
        ServeMode::Sole => equals.min_by_key(|it| (!it.is_local, Reverse(it.since))),
        ServeMode::Standby => equals.min_by_key(|it| (it.terms.rank, it.terms.session)),
        ServeMode::Shared => {
            let count = equals.clone().count();
            let order = |(place, it): &(usize, Candidate)| {
                (it.terms.session.map_or(0, &load), (place + count - turn % count) % count)
            };
            equals.enumerate().min_by_key(order).map(|(_, chosen)| chosen)
        }
    }
}

/// Names are held as flows are: the same identity takes over, but not by reconnecting.
pub fn may_displace(claimant: &Peer, claim: Claim, holder: &Peer) -> bool {
    holder.name == claimant.name && claim != Claim::Restore && !claimant.predates(holder)
}

pub fn served_by(operation: &str, identity: &str) -> Refusal {
    Refusal::new(RefusalCode::NameHeld, format!("{operation} is being served by {identity}"))
}
