//! The callers' side of sessions: which calls each has open, and what became of those whose
//! answers it has not confirmed.

use std::time::Duration;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::hub::directory::peers::Peer;
use crate::hub::directory::refusals::Checked;
use crate::hub::directory::tables::{Deadlines, RequestKey};
use crate::hub::limits::Limits;
use crate::hub::message::ConnectionKey;
use crate::time::Time;
use crate::wire::body::RawBody;
use crate::wire::calls::{DEADLINE_MARGIN, SessionId};
use crate::wire::control::RequestId;

/// How many unconfirmed answers are remembered for another hub, which calls for all its clients.
const MAX_ENDED_OF_HUB: usize = 1 << 18;
const REMEMBERED_CONNECTIONS: usize = 16;
/// What a kept answer takes besides its text or its result.
const ANSWER_OVERHEAD_BYTES: u64 = 256;

pub struct Sessions {
    pub lifetime: Duration,
    limits: Limits,
    all: FxHashMap<SessionId, Session>,
    /// Of those that have no connection.
    expiries: Deadlines<SessionId>,
    kept_bytes: u64,
}

#[derive(Default)]
pub struct Session {
    pub connection: Option<ConnectionKey>,
    pub is_silent: bool,
    /// The hub's number for each of its open calls.
    pub open: FxHashMap<RequestId, u64>,
    is_hub: bool,
    until: Time,
    /// When each connection began of which `open` and `ended` hold every call that it passed on.
    connections: SmallVec<[i64; 2]>,
    ended: FxHashMap<RequestId, Ended>,
    /// How many may have ended before the overdue ones are looked for.
    purge_at: usize,
}

/// A call that is no longer open here, and that its caller may yet ask about.
pub struct Ended {
    /// Its server, if that can be asked for it.
    pub server: Option<SessionId>,
    /// Where its answer came from, and is kept until the caller has it.
    pub answered_by: Option<RequestKey>,
    pub outcome: Option<Checked<RawBody>>,
    pub deadline: Time,
}

/// What a hub can say of a call.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Trace {
    PassedTo(SessionId),
    NeverPassed,
    Unknown,
}

impl Sessions {
    pub fn new(limits: Limits, lifetime: Duration) -> Sessions {
        let (all, expiries) = Default::default();
        Sessions { lifetime, limits, all, expiries, kept_bytes: 0 }
    }

    pub fn get(&self, id: SessionId) -> Option<&Session> {
        self.all.get(&id)
    }

    pub fn get_mut(&mut self, id: SessionId) -> Option<&mut Session> {
        self.all.get_mut(&id)
    }

    pub fn attach(&mut self, peer: &Peer) {
        let session = self.all.entry(peer.session).or_default();
        self.expiries.remove(session.until, peer.session);
        (session.connection, session.is_silent) = (Some(peer.key), false);
        session.is_hub = !peer.is_client();
        if session.connections.len() == REMEMBERED_CONNECTIONS {
            session.connections.remove(0);
        }
        session.connections.push(peer.connected_at.micros());
    }

    pub fn detach(&mut self, now: Time, id: SessionId) {
        if let Some(session) = self.all.get_mut(&id) {
            (session.connection, session.until) = (None, now + self.lifetime);
            self.expiries.insert(session.until, id);
        }
    }

    /// The next session whose time is up. No more may be absent than could be connected.
    pub fn pop_expired(&mut self, now: Time) -> Option<SessionId> {
        let is_crowded = self.expiries.len() > self.limits.connections;
        self.expiries.pop_due(if is_crowded { Time::NEVER } else { now })
    }

    /// Gives those who keep answers for it.
    pub fn remove(&mut self, id: SessionId) -> Vec<RequestKey> {
        let Some(session) = self.all.remove(&id) else { return Vec::new() };
        self.expiries.remove(session.until, id);
        self.kept_bytes -= session.ended.values().map(Ended::bytes).sum::<u64>();
        session.ended.values().filter_map(|ended| ended.answered_by).collect()
    }

    /// Its outcome is left out if there is no memory for it. A server that lasts has a copy.
    pub fn remember(&mut self, now: Time, id: SessionId, number: RequestId, mut ended: Ended) {
        let Some(session) = self.all.get_mut(&id) else { return };
        if session.ended.len() >= session.purge_at {
            let most = match session.is_hub {
                true => MAX_ENDED_OF_HUB,
                false => self.limits.calls_per_connection.saturating_mul(4),
            };
            let is_current = |it: &Ended| now < it.deadline + DEADLINE_MARGIN;
            let is_full = session.ended.values().filter(|it| is_current(it)).count() >= most;
            let gone = session.ended.extract_if(|_, it| is_full || !is_current(it));
            self.kept_bytes -= gone.map(|(_, it)| it.bytes()).sum::<u64>();
            session.purge_at = session.ended.len() * 2 + 256;
            if is_full {
                session.connections.clear();
            }
        }
        let limit = self.limits.memory_bytes.map_or(u64::MAX, |bytes| bytes / 32);
        if session.is_hub || self.kept_bytes + ended.bytes() > limit {
            ended.outcome = None;
        }
        self.kept_bytes += ended.bytes();
        self.kept_bytes -= session.ended.insert(number, ended).map_or(0, |old| old.bytes());
    }

    pub fn forget_call(&mut self, id: SessionId, number: RequestId) -> Option<Ended> {
        let ended = self.all.get_mut(&id)?.ended.remove(&number)?;
        self.kept_bytes -= ended.bytes();
        Some(ended)
    }

    pub fn deadline(&self) -> Time {
        self.expiries.next()
    }
}

impl Session {
    pub fn outcome_of(&self, number: RequestId) -> Option<Checked<RawBody>> {
        self.ended.get(&number)?.outcome.clone()
    }

    /// For a call that is not open.
    pub fn trace(&self, number: RequestId, sent_on: Option<i64>) -> Trace {
        match self.ended.get(&number) {
            Some(ended) => ended.server.map_or(Trace::Unknown, Trace::PassedTo),
            None if sent_on.is_some_and(|it| self.connections.contains(&it)) => Trace::NeverPassed,
            None => Trace::Unknown,
        }
    }
}

impl Ended {
    fn bytes(&self) -> u64 {
        let size = |outcome: &Checked<RawBody>| match outcome {
            Ok(result) => result.size(),
            Err(error) => error.message.len(),
        };
        self.outcome.as_ref().map_or(0, |outcome| size(outcome) as u64 + ANSWER_OVERHEAD_BYTES)
    }
}
