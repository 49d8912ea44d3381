//! The table of open calls, with its indexes and timers.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::memory::Charge;
use crate::hub::directory::outbox::Outbox;
use crate::hub::directory::tables::Deadlines;
use crate::hub::history::{Kind, Record};
use crate::hub::message::ConnectionKey;
use crate::time::Time;
use crate::wire::calls::{CallId, CallerState, ResumeCall, SessionId};
use crate::wire::control::{Control, RequestId};
use crate::wire::features::Features;

/// A caller is told which server has its call once the call has taken this long.
const STATUS_DELAY: Duration = Duration::from_millis(100);

pub struct Call {
    /// `None` once no one waits, and only its server is yet to learn of that.
    pub caller: Option<Caller>,
    pub state: CallerState,
    /// `None` if its caller cannot resume calls.
    pub name: Option<CallId>,
    pub server: Option<SessionId>,
    pub place: Place,
    /// Whether it outlives the connection to its server.
    pub lasts: bool,
    /// Its server's identity has started afresh, so that server is not waited for.
    pub is_displaced: bool,
    /// Whether it has been through a lost connection, so that its server may have seen it before.
    pub is_resumed: bool,
    pub operation: Arc<str>,
    pub opened: Time,
    pub deadline: Time,
    pub progress_reports: u64,
    /// For its parameters, unless a receipt will come for them.
    pub charge: Option<Charge>,
    /// Whom it concerns and who makes it, unless the history has no use for it.
    pub parties: Option<(Arc<str>, Arc<str>)>,
}

#[derive(Clone, Copy)]
pub struct Caller {
    pub session: SessionId,
    pub number: RequestId,
    /// `None` until it has asked for the call on a new connection.
    pub connection: Option<ConnectionKey>,
    pub features: Features,
    pub is_client: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    /// It is one of the hub's own Operations.
    Hub,
    /// With its server, or with its server's hub.
    At(ConnectionKey),
    /// Its server may have it, and is waited for until this time.
    Awaited(Time),
    /// No server has had it, because none is within reach.
    Held,
}

#[derive(Default)]
pub struct OpenCalls {
    /// By the hub's number for each, which is what its server sees.
    all: FxHashMap<u64, Call>,
    last_id: u64,
    by_server: BTreeSet<(SessionId, u64)>,
    held: BTreeSet<(Arc<str>, u64)>,
    deadlines: Deadlines<u64>,
    statuses: VecDeque<(Time, u64)>,
}

impl OpenCalls {
    pub fn insert(&mut self, call: Call) -> u64 {
        self.last_id += 1;
        let id = self.last_id;
        self.by_server.extend(call.server.map(|server| (server, id)));
        if call.place == Place::Held {
            self.held.insert((call.operation.clone(), id));
        }
        if call.lasts && call.caller.is_some_and(|caller| caller.is_client) {
            self.statuses.push_back((call.opened + STATUS_DELAY, id));
        }
        self.deadlines.insert(call.due(), id);
        self.all.insert(id, call);
        id
    }

    pub fn remove(&mut self, id: u64) -> Option<Call> {
        let call = self.all.remove(&id)?;
        call.server.inspect(|&server| _ = self.by_server.remove(&(server, id)));
        if call.place == Place::Held {
            self.held.remove(&(call.operation.clone(), id));
        }
        self.deadlines.remove(call.due(), id);
        while self.statuses.front().is_some_and(|(_, first)| !self.all.contains_key(first)) {
            self.statuses.pop_front();
        }
        Some(call)
    }

    pub fn get(&self, id: u64) -> Option<&Call> {
        self.all.get(&id)
    }

    /// Its place changes only by [`move_to`](OpenCalls::move_to).
    pub fn get_mut(&mut self, id: u64) -> Option<&mut Call> {
        self.all.get_mut(&id)
    }

    /// For a call that has a server.
    pub fn move_to(&mut self, id: u64, place: Place) {
        if let Some(call) = self.all.get_mut(&id) {
            self.deadlines.remove(call.due(), id);
            call.place = place;
            self.deadlines.insert(call.due(), id);
        }
    }

    pub fn with_server(&self, server: SessionId) -> impl Iterator<Item = u64> {
        self.by_server.range((server, 0)..=(server, u64::MAX)).map(|&(_, id)| id)
    }

    /// It looks at every call.
    pub fn at_link(&self, link: ConnectionKey) -> Vec<u64> {
        let ids = self.by_server.iter().map(|&(_, id)| id);
        ids.filter(|id| self.all[id].place == Place::At(link)).collect()
    }

    pub fn held_for(&self, operation: &Arc<str>) -> impl Iterator<Item = u64> {
        self.held.range((operation.clone(), 0)..=(operation.clone(), u64::MAX)).map(|it| it.1)
    }

    /// The next whose time is up, or whose server is no longer waited for.
    pub fn pop_due(&mut self, now: Time) -> Option<u64> {
        self.deadlines.pop_due(now)
    }

    /// It may have ended since.
    pub fn pop_status(&mut self, now: Time) -> Option<u64> {
        self.statuses.front().filter(|first| first.0 <= now)?;
        self.statuses.pop_front().map(|(_, id)| id)
    }

    pub fn deadline(&self) -> Time {
        self.deadlines.next().min(self.statuses.front().map_or(Time::NEVER, |first| first.0))
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }
}

impl Call {
    pub fn event(&self) -> Option<Record> {
        let (client, caller) = self.parties.clone()?;
        Some(Record {
            name: Some(self.operation.clone()),
            ..Record::new(Kind::Call, client).by(caller)
        })
    }

    /// Tells its server how its caller stands, if the server is here and knows of such things.
    pub fn sync(&mut self, now: Time, id: u64, out: &mut Outbox) {
        let Place::At(to) = self.place else { return };
        if self.lasts {
            self.is_resumed = true;
            let resume = ResumeCall {
                request: id,
                operation: self.operation.to_string(),
                time_left_ms: self.deadline.since(now).as_millis() as u64,
                caller: self.state,
                call: self.name,
                server: self.server,
                sent_on: None,
            };
            out.send(to, Control::ResumeCall(resume));
        }
    }

    fn due(&self) -> Time {
        if let Place::Awaited(until) = self.place {
            until.min(self.deadline)
        } else {
            self.deadline
        }
    }
}
