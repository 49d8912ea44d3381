//! The control half of the node: its inputs, outputs and timers.

mod admission;
mod alarms;
pub mod bridge;
mod foreign;
mod operations;
mod roll;
mod services;
mod streams;
mod upgrades;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use admission::Applicant;
use alarms::Alarms;
pub use foreign::refuse_foreign;
pub use operations::{DEFAULT_LISTED_ALARMS, MAX_LISTED_ALARMS, OPERATIONS, OperationId};
use ring::hmac;
use roll::Online;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use services::Purpose;
use streams::Stream;
use upgrades::{Checksum, Package, Rollout};

use super::channel::{
    CREDIT_BATCH, Link, MAX_BACKLOG, Receipts, ShardCommand, ShardEvent, StreamId, ToControl,
    ToShard, home_shard,
};
use super::parameters::Parameters;
use super::storage::{Query, StorageRequest, StorageResult, Stored, UnitRecord};
use super::{Config, ConfigError};
use crate::r2r::drops::{DropReason, Drops};
use crate::r2r::exchange::{Incoming, Requester, Responder};
use crate::r2r::login::Run;
use crate::r2r::profile::MAX_BRIDGED_BYTES;
use crate::r2r::wire::Header;
use crate::r2r::{Function, Id, Permission, Serial, Ticket, Token, cipher};
use crate::time::Time;

/// Storage requests under way. Logins may be half as many, whatever else waits.
const MAX_STORAGE_BACKLOG: usize = 4096;

/// What the engine must do, in this order.
pub enum Output {
    Shard(usize, ShardCommand),
    /// Write these after all earlier ones, and report with [`Control::handle_stream_written`].
    StreamWrite(StreamId, Vec<u8>),
    /// Close it at once. The control half has already forgotten it.
    StreamClose(StreamId),
    Storage(StorageRequest),
    Publish {
        flow: String,
        payload: Value,
    },
    Answer(OperationId, Result<Value, String>),
    /// Carry this to that node, or give it to [`Control::handle_unroutable`].
    Foreign(u16, Vec<u8>),
    /// Ask the other nodes which units have this function, then [`Control::answer_query`].
    Query(Token, Function),
}

/// Sizes of what the control half holds, for metrics and leak checks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    pub online: usize,
    pub streams: usize,
    pub timers: usize,
    pub requests: usize,
    pub remembered: usize,
    pub storage_backlog: usize,
    pub held_bytes: usize,
}

/// Who the node knows of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Census {
    pub node_id: u16,
    /// Units that have been given an ID.
    pub registered: usize,
    pub online: usize,
    pub tcp_connections: usize,
    /// Raised since the node started.
    pub alarms: u64,
}

pub struct Control {
    config: Config,
    node: Id,
    run: Run,
    challenge_key: hmac::Key,
    clock_offset_micros: i64,
    parameters: Parameters,

    units: BTreeMap<Serial, UnitRecord>,
    /// Every unit that has registered, by ID.
    serials: BTreeMap<Id, Serial>,
    online: BTreeMap<Id, Online>,
    /// The online units that have each function, so that a query scans nothing.
    providers: BTreeMap<Function, BTreeSet<Id>>,
    /// Each serial's latest login in this run. A challenge is good only until that changes.
    last_logins: BTreeMap<Serial, (u64, Run)>,
    logins: u64,
    applying: BTreeSet<Serial>,
    /// A reload is under way, and whether another must follow.
    reloading: Option<bool>,
    /// The registry's, as of the last reload.
    revision: Option<i64>,

    streams: BTreeMap<StreamId, Stream>,
    next_stream: u64,
    strangers: usize,

    requester: Requester,
    responder: Responder,
    purposes: BTreeMap<Ticket, Purpose>,
    packages: BTreeMap<Checksum, Package>,
    rollouts: BTreeMap<Id, Rollout>,

    storing: BTreeMap<u64, Storing>,
    next_storage_id: u64,
    channels: Vec<Channel>,
    timers: BTreeSet<(Time, Timer)>,
    outputs: VecDeque<Output>,
    drops: Drops,
    /// Requests that other nodes' units addressed to this node.
    delivered: u64,
    alarms: Alarms,
}

#[derive(Default)]
struct Channel {
    backlog: usize,
    receipts: Receipts,
    login_receipts: Receipts,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Stream(StreamId),
    TimeSync(Id),
    Monitor(Id, usize),
    Rollout(Id),
    Package(Checksum),
}

/// What a storage request is for.
enum Storing {
    Reload,
    Lookup(Box<Applicant>),
    Registration(Box<Applicant>),
    Description,
    /// With the request to serve afterwards.
    Alarm(Id, Option<Incoming>),
    AlarmListing(OperationId),
    UnitListing(OperationId),
}

impl Control {
    /// `units` is the registry's whole list.
    pub fn new(
        now: Time,
        unix_micros: i64,
        config: Config,
        shards: usize,
        units: Vec<UnitRecord>,
    ) -> Result<Control, ConfigError> {
        // Units forget an earlier run's counters, so any start will do.
        let first_counter = u32::from_be_bytes(cipher::random());
        let mut requester = Requester::new(first_counter, false, MAX_BRIDGED_BYTES + 1);
        requester.resend_limit = config.resend_limit;
        let node = config.check()?;
        let mut control = Control {
            node,
            parameters: Parameters::new(node, &config),
            config,
            run: cipher::random(),
            challenge_key: hmac::Key::new(hmac::HMAC_SHA256, &cipher::random::<32>()),
            clock_offset_micros: unix_micros.saturating_sub(now.micros()),
            units: BTreeMap::new(),
            serials: BTreeMap::new(),
            online: BTreeMap::new(),
            providers: BTreeMap::new(),
            last_logins: BTreeMap::new(),
            logins: 0,
            applying: BTreeSet::new(),
            reloading: None,
            revision: None,
            streams: BTreeMap::new(),
            next_stream: 0,
            strangers: 0,
            requester,
            responder: Responder::new(MAX_BRIDGED_BYTES),
            purposes: BTreeMap::new(),
            packages: BTreeMap::new(),
            rollouts: BTreeMap::new(),
            storing: BTreeMap::new(),
            next_storage_id: 0,
            channels: (0..shards).map(|_| Channel::default()).collect(),
            timers: BTreeSet::new(),
            outputs: VecDeque::new(),
            drops: Drops::default(),
            delivered: 0,
            alarms: Alarms::default(),
        };
        control.update_records(units);
        Ok(control)
    }

    /// The wall clock is told to units and stamped on alarms. It decides nothing.
    pub fn set_wall_clock(&mut self, now: Time, unix_micros: i64) {
        self.clock_offset_micros = unix_micros.saturating_sub(now.micros());
    }

    /// Call this when another process has changed the registry.
    pub fn reload(&mut self) {
        if self.reloading.replace(self.reloading.is_some()).is_none() {
            self.store(Query::Units { unless: self.revision }, Storing::Reload);
        }
    }

    pub fn handle_event(&mut self, now: Time, shard: usize, event: ShardEvent) {
        let channel = &mut self.channels[shard];
        let credit = match event.0 {
            ToControl::Login(..) => {
                channel.login_receipts.take_one().then_some(ToShard::LoginCredit)
            }
            ToControl::ForNode(_)
            | ToControl::Alarm(_)
            | ToControl::ToStream(..)
            | ToControl::Foreign(_) => channel.receipts.take_one().then_some(ToShard::Credit),
            ToControl::Offline { .. } | ToControl::Credit => None,
        };
        if let Some(credit) = credit {
            self.command(shard, credit);
        }
        match event.0 {
            ToControl::Login(path, bytes) => {
                self.handle_login(now, Link::Datagram(path), path.remote, bytes);
            }
            ToControl::ForNode(bytes) => self.handle_message(now, &bytes),
            ToControl::Alarm(bytes) => self.note_passing_alarm(now, &bytes),
            ToControl::Foreign(bytes) => {
                let receiver = Header::peek(&bytes).expect("a shard checked it").receiver;
                self.outputs.push_back(Output::Foreign(receiver.node_number(), bytes));
            }
            ToControl::ToStream(stream, bytes) => self.write_stream(now, stream, bytes),
            ToControl::Offline { unit, login, cause } => {
                if self.online.get(&unit).is_some_and(|online| online.login == login) {
                    self.take_offline(unit, cause);
                }
            }
            ToControl::Credit => self.channels[shard].backlog -= CREDIT_BATCH,
        }
    }

    pub fn handle_storage(&mut self, now: Time, StorageResult { id, outcome }: StorageResult) {
        let Some(purpose) = self.storing.remove(&id) else { return };
        if let Err(error) = &outcome {
            // One line for each doubling, or a full disk would flood the log.
            self.drops.count(DropReason::StorageFailed);
            if self.drops.get(DropReason::StorageFailed).is_power_of_two() {
                tracing::error!("R2R cannot use the registry: {error}");
            }
        }
        match (purpose, outcome) {
            (Storing::Reload, outcome) => {
                self.take_units(outcome);
                if self.reloading.take() == Some(true) {
                    self.reload();
                }
            }
            (Storing::Lookup(applicant), outcome) => self.resume(now, *applicant, outcome, false),
            (Storing::Registration(applicant), outcome) => {
                self.resume(now, *applicant, outcome, true)
            }
            // A reload that was asked for earlier has put the old description back.
            (Storing::Description, Ok(Stored::Unit(record))) => self.update_records(record),
            (Storing::Description, _) => {}
            (Storing::Alarm(unit, request), outcome) => {
                self.alarm_stored(now, unit, request, outcome.is_ok())
            }
            (Storing::AlarmListing(operation), outcome) => self.list_alarms(operation, outcome),
            (Storing::UnitListing(operation), outcome) => {
                self.take_units(outcome);
                self.outputs.push_back(Output::Answer(operation, Ok(self.list_units(None))));
            }
        }
    }

    /// Also runs the timers, so call it until it gives `None` after every other call, and at the
    /// [`deadline`](Control::deadline).
    pub fn poll_output(&mut self, now: Time) -> Option<Output> {
        loop {
            if let Some(output) = self.outputs.pop_front() {
                return Some(output);
            }
            self.responder.handle_timeout(now);
            if let Some(message) = self.responder.poll_reply().or_else(|| self.poll_request(now)) {
                let receiver = Header::peek(&message).expect("the node wrote it").receiver;
                match receiver.node_number() {
                    node if node != self.node.node_number() => {
                        return Some(Output::Foreign(node, message));
                    }
                    _ => self.pass(receiver, ToShard::FromNode(message)),
                }
            } else if let Some((ticket, outcome)) = self.requester.poll_outcome() {
                self.handle_outcome(now, ticket, outcome);
            } else {
                let (at, timer) = *self.timers.first().filter(|timer| timer.0 <= now)?;
                self.timers.remove(&(at, timer));
                self.handle_timer(now, timer);
            }
        }
    }

    pub fn deadline(&self) -> Time {
        let requests = if self.is_backlogged() { Time::NEVER } else { self.requester.deadline() };
        let timers = self.timers.first().map_or(Time::NEVER, |timer| timer.0);
        requests.min(timers).min(self.responder.deadline())
    }

    /// While this holds, read from no TCP connection. A shard's event ends it.
    pub fn is_backlogged(&self) -> bool {
        self.channels.iter().any(|channel| channel.backlog >= MAX_BACKLOG / 2)
    }

    pub fn drops(&self) -> &Drops {
        &self.drops
    }

    /// Messages from units that no shard has counted as delivered.
    pub fn delivered(&self) -> u64 {
        self.delivered
    }

    pub fn census(&self) -> Census {
        Census {
            node_id: self.node.node_number(),
            registered: self.serials.len(),
            online: self.online.len(),
            tcp_connections: self.streams.len(),
            alarms: self.alarms.raised,
        }
    }

    pub fn footprint(&self) -> Footprint {
        let package_bytes: usize = self.packages.values().map(Package::bytes).sum();
        Footprint {
            online: self.online.len(),
            streams: self.streams.len(),
            timers: self.timers.len(),
            requests: self.purposes.len(),
            remembered: self.responder.remembered(),
            storage_backlog: self.storing.len(),
            held_bytes: self.responder.held_bytes() + package_bytes,
        }
    }

    fn take_units(&mut self, outcome: Result<Stored, String>) {
        if let Ok(Stored::Units(revision, units)) = outcome {
            self.revision = Some(revision);
            self.update_records(units);
        }
    }

    fn poll_request(&mut self, now: Time) -> Option<Vec<u8>> {
        if self.is_backlogged() {
            return None;
        }
        self.requester.poll_transmit(now, self.node, Permission::Full)
    }

    fn handle_timer(&mut self, now: Time, timer: Timer) {
        match timer {
            Timer::Stream(stream) => self.check_stream(now, stream),
            Timer::TimeSync(unit) => self.sync_time(now, unit),
            Timer::Monitor(unit, index) => self.monitor(now, unit, index),
            Timer::Rollout(unit) => self.report_rollout(now, unit),
            Timer::Package(checksum) => self.check_package(now, checksum),
        }
    }

    fn command(&mut self, shard: usize, command: ToShard) {
        self.outputs.push_back(Output::Shard(shard, ShardCommand(command)));
    }

    /// Sends a command that carries a message to a unit's shard, if there is room.
    fn pass(&mut self, unit: Id, command: ToShard) {
        let shard = home_shard(unit, self.channels.len());
        if self.channels[shard].backlog >= MAX_BACKLOG {
            return self.drops.count(DropReason::ShardBacklog);
        }
        self.channels[shard].backlog += 1;
        self.command(shard, command);
    }

    fn store(&mut self, query: Query, purpose: Storing) {
        let id = self.next_storage_id;
        self.next_storage_id += 1;
        self.storing.insert(id, purpose);
        self.outputs.push_back(Output::Storage(StorageRequest { id, query }));
    }

    fn unix_micros(&self, now: Time) -> i64 {
        self.clock_offset_micros.saturating_add(now.micros())
    }
}
