//! A shard's half of the node: its inputs, its sessions and its timers.

mod awaited;
mod counters;
mod forward;
mod session;

use std::collections::VecDeque;

use awaited::Awaited;
use counters::Counters;
use session::UnitSession;

use super::channel::{
    CREDIT_BATCH, MAX_LOGIN_BACKLOG, Receipts, ShardCommand, ShardEvent, ToControl, ToShard,
    UnitRoute, home_shard,
};
use super::timers::Timers;
use super::{Config, ConfigError};
use crate::net::{Outbox, Path};
use crate::r2r::drops::{DropReason, Drops};
use crate::r2r::profile::MAX_WIRE_BYTES;
use crate::r2r::wire::{Header, Message};
use crate::r2r::{Command, Id};
use crate::time::Time;

/// Copies a message to the ring of another shard, and gives false if that ring is full. A datagram
/// that the kernel gave to the wrong shard goes with its path; a checked message goes without.
type ToPeer<'a> = dyn FnMut(usize, Option<Path>, &[u8]) -> bool + 'a;

/// Where a shard's output goes.
pub struct Ports<'a> {
    /// For the R2R socket.
    pub outbox: &'a mut Outbox,
    pub peers: &'a mut ToPeer<'a>,
}

pub struct NodeShard {
    node: Id,
    config: Config,
    index: usize,
    shards: usize,
    /// By unit number.
    sessions: Vec<Option<Box<UnitSession>>>,
    /// By unit number, and as long as `sessions`.
    counters: Vec<Counters>,
    registered: u16,
    awaited: Awaited,
    /// When to look at each session again. A message moves no timer.
    timers: Timers<Id>,
    first_timer: Time,
    events: VecDeque<ShardEvent>,
    backlog: usize,
    login_backlog: usize,
    receipts: Receipts,
    scratch: Vec<u8>,
    delivered: u64,
    drops: Drops,
}

impl NodeShard {
    pub fn new(config: &Config, index: usize, shards: usize) -> Result<NodeShard, ConfigError> {
        assert!(index < shards);
        Ok(NodeShard {
            node: config.check()?,
            config: config.clone(),
            index,
            shards,
            sessions: Vec::new(),
            counters: Vec::new(),
            registered: 0,
            awaited: Awaited::new(),
            timers: Timers::default(),
            first_timer: Time::NEVER,
            events: VecDeque::new(),
            backlog: 0,
            login_backlog: 0,
            receipts: Receipts::default(),
            scratch: Vec::new(),
            delivered: 0,
            drops: Drops::default(),
        })
    }

    /// Takes one datagram of the R2R socket, whichever shard it belongs to.
    pub fn handle_datagram(&mut self, now: Time, path: Path, bytes: &mut [u8], ports: &mut Ports) {
        let Ok(header) = Header::peek(bytes) else {
            return self.drops.count(DropReason::Malformed);
        };
        if header.command == Command::Create as u8 {
            return self.pass_login(path, bytes);
        }
        let home = home_shard(header.sender, self.shards);
        if home == self.index {
            return self.receive(now, UnitRoute::Datagram(path), bytes, ports);
        }
        // One byte more than fits shows the home shard that it was too large.
        if !(ports.peers)(home, Some(path), &bytes[..bytes.len().min(MAX_WIRE_BYTES + 1)]) {
            self.drops.count(DropReason::RingFull);
        }
    }

    /// Takes what another shard gave to [`Ports::peers`].
    pub fn handle_peer_entry(
        &mut self,
        now: Time,
        path: Option<Path>,
        entry: &mut [u8],
        ports: &mut Ports,
    ) {
        match path {
            Some(path) => self.receive(now, UnitRoute::Datagram(path), entry, ports),
            None => self.deliver(now, &Message::parse(entry).expect("a shard checked it"), ports),
        }
    }

    pub fn handle_command(&mut self, now: Time, command: ShardCommand, ports: &mut Ports) {
        match command.0 {
            ToShard::LogIn(admission) => {
                let unit = admission.unit;
                let slot = usize::from(unit.unit_number());
                self.sessions.resize_with(self.sessions.len().max(slot + 1), || None);
                self.counters.resize(self.sessions.len(), Counters::default());
                self.counters[slot].handle_login(admission.run);
                self.sessions[slot] = Some(Box::new(UnitSession::new(now, *admission)));
                self.check_session(now, unit);
            }
            ToShard::LogOut(unit) => drop(self.remove_session(unit)),
            ToShard::Registered(number) => self.registered = number,
            ToShard::Credit => self.backlog -= CREDIT_BATCH,
            ToShard::LoginCredit => self.login_backlog -= CREDIT_BATCH,
            ToShard::Send(route, message) => {
                self.note_taken();
                match route {
                    UnitRoute::Datagram(path) => ports.outbox.push_copy(path, false, &message),
                    UnitRoute::Stream(_) => self.transmit_own(route, &message, ports),
                }
            }
            ToShard::FromStream(stream, mut message) => {
                self.note_taken();
                self.receive(now, UnitRoute::Stream(stream), &mut message, ports);
            }
            ToShard::Unroutable(message, reason) => {
                self.note_taken();
                let message = Message::parse(&message).expect("a shard checked it");
                self.refuse(now, &message, reason, ports);
            }
            ToShard::FromNode(message) => {
                self.note_taken();
                self.deliver(now, &Message::parse(&message).expect("the node wrote it"), ports);
            }
        }
    }

    /// One comparison when nothing is due.
    #[inline]
    pub fn handle_timeout(&mut self, now: Time) {
        if now < self.deadline() {
            return;
        }
        self.awaited.handle_timeout(now);
        while let Some(unit) = self.timers.pop_due(now) {
            self.check_session(now, unit);
        }
        self.first_timer = self.timers.deadline();
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        self.first_timer.min(self.awaited.expire_at)
    }

    #[inline]
    pub fn poll_event(&mut self) -> Option<ShardEvent> {
        self.events.pop_front()
    }

    pub fn drops(&self) -> &Drops {
        &self.drops
    }

    /// Messages from units that were handed to their receivers, the node included.
    pub fn delivered(&self) -> u64 {
        self.delivered
    }

    pub fn logged_in(&self) -> usize {
        self.timers.len()
    }

    /// Forwarded requests that may still draw a reply.
    pub fn awaited(&self) -> usize {
        self.awaited.len()
    }

    fn pass_login(&mut self, path: Path, bytes: &[u8]) {
        if bytes.len() > MAX_WIRE_BYTES {
            self.drops.count(DropReason::TooLarge);
        } else if Message::parse(bytes).is_err() {
            self.drops.count(DropReason::Malformed);
        } else if self.login_backlog >= MAX_LOGIN_BACKLOG {
            self.drops.count(DropReason::ControlBacklog);
        } else {
            self.login_backlog += 1;
            self.events.push_back(ShardEvent(ToControl::Login(path, bytes.to_vec())));
        }
    }

    fn note_taken(&mut self) {
        if self.receipts.take_one() {
            self.events.push_back(ShardEvent(ToControl::Credit));
        }
    }

    /// Ends a session, or gives it its next timer.
    fn check_session(&mut self, now: Time, unit: Id) {
        let session = session_of(&mut self.sessions, unit).expect("a timer has a session");
        let check_at = session.heard_at + self.config.offline_after;
        if check_at <= now {
            self.end_session(unit, "silent");
        } else if session.ignores_offer(now) {
            self.end_session(unit, "kept an old key");
        } else {
            self.timers.set(unit, check_at);
            self.first_timer = self.first_timer.min(check_at);
        }
    }

    fn end_session(&mut self, unit: Id, cause: &'static str) {
        if let Some(session) = self.remove_session(unit) {
            let login = session.login;
            self.events.push_back(ShardEvent(ToControl::Offline { unit, login, cause }));
        }
    }

    fn remove_session(&mut self, unit: Id) -> Option<Box<UnitSession>> {
        self.timers.remove(unit);
        self.sessions.get_mut(usize::from(unit.unit_number()))?.take()
    }
}

/// The caller has checked that `unit` is one of this node's.
#[inline]
fn session_of(sessions: &mut [Option<Box<UnitSession>>], unit: Id) -> Option<&mut UnitSession> {
    sessions.get_mut(usize::from(unit.unit_number()))?.as_deref_mut()
}
