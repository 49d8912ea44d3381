//! A shard's connections, and which of them have something to send.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use super::meters::{MeterId, QueuedBand};
use crate::flow::budget::Budget;
use crate::flow::{FlowKind, Table};
use crate::hub::message::{ConnectionKey, Event};
use crate::hub::wheel::TICK_NANOS;
use crate::net::Route;
use crate::session::{ConnectionState, Session};
use crate::time::{Time, nanos};
use crate::wire::datagram::ConnectionId;
use crate::wire::frame::FlowId;

/// A subscriber that takes no reliable data for this long is not reading.
const NOT_READING: Duration = Duration::from_secs(10);
/// More than the bodies of calls may hold for one connection on a small hub.
const LEAST_BACKLOG_BYTES: u64 = 32 << 20;
/// A link whose round trip is longer holds up no local subscriber.
const SLOW_LINK: Duration = Duration::from_millis(400);
/// A timer fires early by at most one part in this of its wait.
const EARLY_PARTS: i64 = 32;

#[repr(C)]
pub struct Connection {
    pub session: Session,
    pub established: bool,
    /// Whether it is in the list of those to flush, and of those to flush first.
    listed: bool,
    listed_urgently: bool,
    /// Whether the directory has been told that it is DEGRADED.
    is_silent: bool,
    /// For a link, which counts as silent much sooner.
    pub is_silent_link: bool,
    /// Whether its relays have been told of either.
    is_away: bool,
    pub takes_warnings: bool,
    epoch: u16,
    pub meter: Option<MeterId>,
    pub last_flow: FlowId,
    occupied: Occupied,
    /// The deadline of the one timer that counts.
    armed: Time,
    /// When it needs a flush, as of the last one.
    due: Time,
    pub queued_band: QueuedBand,
    /// The cost of its control messages that the directory has not dealt with yet.
    pub unhandled: u64,
    /// The messages that the client says it has dropped.
    pub dropped: u64,
    pub flows: BTreeSet<FlowId>,
}

/// With the most spare values, this is where the table's `Option` keeps its tag. Elsewhere the tag
/// would cost each datagram a cache line.
#[repr(u64)]
enum Occupied {
    Yes,
}

impl Connection {
    pub fn is_link(&self) -> bool {
        matches!(self.session.route(), Route::Hub(_))
    }

    /// Whether it is a link that is silent or slow.
    pub fn is_struggling(&self) -> bool {
        self.is_link() && (self.is_silent_link || self.session.round_trip() > SLOW_LINK)
    }

    pub fn key(&self) -> ConnectionKey {
        ConnectionKey { id: self.session.id(), epoch: self.epoch }
    }

    /// When to set a timer for, if `deadline` is earlier than the one that is set. Most distant
    /// deadlines move on before they come, so those are looked at a little early, many in one wake-up.
    #[inline]
    pub fn arm(&mut self, now: Time, deadline: Time) -> Option<Time> {
        self.due = deadline;
        (deadline < self.armed).then(|| {
            let step = 1 << (nanos(deadline.since(now)) / EARLY_PARTS).max(1).ilog2();
            self.armed = match step > TICK_NANOS {
                true => deadline.floor(Duration::from_nanos(step as u64)),
                false => deadline,
            };
            self.armed
        })
    }

    /// Tells the directory what has changed in its silence, and in what it leaves unread. Gives
    /// whether it is out of reach, if that has changed.
    #[inline]
    pub fn report(&mut self, now: Time, events: &mut Vec<Event>) -> Option<bool> {
        if let Some(bytes) = self.queued_band.update(self.unread_bytes(now)) {
            events.push(Event::Queued(self.key(), bytes));
        }
        let is_silent = match self.session.state() {
            // One that has been silent for too long has not recovered.
            ConnectionState::Closing => self.is_silent,
            state => state == ConnectionState::Degraded,
        };
        if std::mem::replace(&mut self.is_silent, is_silent) != is_silent {
            events.push(Event::Silent(self.key(), is_silent.then(|| self.session.last_heard())));
        }
        let is_away = is_silent || (self.is_silent_link && !self.flows.is_empty());
        (std::mem::replace(&mut self.is_away, is_away) != is_away).then_some(is_away)
    }

    /// Whether it leaves more unread than it may. When the hub is short of memory, that is less.
    #[inline]
    pub fn is_overdrawn(&self, now: Time, limit_bytes: u64, budget: &Budget) -> bool {
        let limit_bytes = match budget.is_pressed() {
            true => limit_bytes.min((budget.queued_limit() / 2).max(LEAST_BACKLOG_BYTES)),
            false => limit_bytes,
        };
        self.unread_bytes(now) > limit_bytes && self.session.state() != ConnectionState::Closing
    }

    /// Best-effort data bounds itself, and a subscriber that is reading paces its publishers.
    #[inline]
    fn unread_bytes(&self, now: Time) -> u64 {
        let is_reading = now < self.session.last_progress() + NOT_READING;
        let reliable = if is_reading { 0 } else { self.session.backlog_of(FlowKind::Reliable) };
        reliable + self.session.backlog_of(FlowKind::Control)
    }
}

pub struct Connections {
    table: Table<Connection>,
    to_flush: VecDeque<ConnectionId>,
    /// Those with commands to send.
    to_flush_first: Vec<ConnectionId>,
    pub last_removal: Time,
}

impl Default for Connections {
    fn default() -> Connections {
        Connections {
            table: Table::dense(),
            to_flush: VecDeque::new(),
            to_flush_first: Vec::new(),
            last_removal: Time::LONG_AGO,
        }
    }
}

impl Connections {
    pub fn add(
        &mut self,
        key: ConnectionKey,
        session: Session,
        takes_warnings: bool,
    ) -> &mut Connection {
        let connection = Connection {
            session,
            established: false,
            listed: false,
            listed_urgently: false,
            is_silent: false,
            is_silent_link: false,
            is_away: false,
            takes_warnings,
            dropped: 0,
            occupied: Occupied::Yes,
            epoch: key.epoch,
            armed: Time::NEVER,
            due: Time::NEVER,
            meter: None,
            last_flow: FlowId::CONTROL,
            queued_band: QueuedBand::UNWATCHED,
            unhandled: 0,
            flows: BTreeSet::new(),
        };
        self.table.insert(key.id.slot(), connection);
        self.touch(key.id).expect("it was just added")
    }

    pub fn remove(&mut self, now: Time, id: ConnectionId) -> Option<Connection> {
        self.last_removal = now;
        self.table.remove(id.slot())
    }

    #[inline]
    pub fn get(&self, id: ConnectionId) -> Option<&Connection> {
        self.table.get(id.slot())
    }

    /// Gives `prefetch` what a datagram reads of a connection.
    #[inline]
    pub fn prefetch(&self, id: ConnectionId, prefetch: impl Fn(*const u8) + Copy) {
        let Some(place) = self.table.place(id.slot()) else { return };
        let start = std::ptr::from_ref(place).cast::<u8>();
        Session::prefetch(start, prefetch);
        prefetch(start.wrapping_add(std::mem::offset_of!(Connection, last_flow)));
    }

    #[inline]
    pub fn get_mut(&mut self, id: ConnectionId) -> Option<&mut Connection> {
        self.table.get_mut(id.slot())
    }

    /// For a change that may leave something to send.
    #[inline]
    pub fn touch(&mut self, id: ConnectionId) -> Option<&mut Connection> {
        let connection = self.table.get_mut(id.slot())?;
        if !std::mem::replace(&mut connection.listed, true) {
            self.to_flush.push_back(id);
        }
        Some(connection)
    }

    /// For a command.
    #[inline]
    pub fn touch_urgently(&mut self, id: ConnectionId) -> Option<&mut Connection> {
        let connection = self.table.get_mut(id.slot())?;
        if !std::mem::replace(&mut connection.listed_urgently, true) {
            self.to_flush_first.push(id);
        }
        Some(connection)
    }

    /// As [`touch`](Connections::touch), if the connection is still that one and is not closing.
    pub fn touch_open(&mut self, key: ConnectionKey) -> Option<&mut Connection> {
        self.touch(key.id).filter(|found| {
            found.epoch == key.epoch && found.session.state() != ConnectionState::Closing
        })
    }

    #[inline]
    pub fn note_change(&mut self, id: ConnectionId) {
        if self.get_mut(id).is_some_and(|connection| connection.session.needs_flush()) {
            self.touch(id);
        }
    }

    /// How many wait for a flush.
    #[inline]
    pub fn waiting(&self) -> usize {
        self.to_flush.len() + self.to_flush_first.len()
    }

    /// The next to flush. Unless it `has_time`, that is only one with commands.
    #[inline]
    pub fn next_to_flush(&mut self, has_time: bool) -> Option<ConnectionId> {
        if let Some(id) = self.to_flush_first.pop() {
            self.get_mut(id).into_iter().for_each(|it| it.listed_urgently = false);
            return Some(id);
        }
        let id = has_time.then(|| self.to_flush.pop_front())??;
        self.get_mut(id).into_iter().for_each(|it| it.listed = false);
        Some(id)
    }

    #[inline]
    pub fn prefetch_next_to_flush(&self, prefetch: impl Fn(*const u8) + Copy) {
        if let Some(connection) = self.to_flush.front().and_then(|&id| self.get(id)) {
            connection.session.prefetch_sending(prefetch);
        }
    }

    /// Gives when to set another timer for, if the connection's deadline has moved on.
    pub fn handle_timer(&mut self, now: Time, id: ConnectionId, deadline: Time) -> Option<Time> {
        let connection = self.get_mut(id).filter(|found| found.armed == deadline)?;
        connection.armed = Time::NEVER;
        if connection.due > now {
            return connection.arm(now, connection.due);
        }
        self.touch(id);
        None
    }

    pub fn count(&self) -> usize {
        self.table.count()
    }

    pub fn ids(&self, shard: usize) -> Vec<ConnectionId> {
        self.table.slots().into_iter().map(|slot| ConnectionId::new(shard, slot)).collect()
    }
}
