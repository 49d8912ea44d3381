//! The control half of the node. Each part keeps one kind of state, and [`NodeControl`] passes
//! inputs among them: here for messages, storage and timers, in `admission` for logins and
//! connections, and in `operations` for the operator's calls.

mod admission;
mod alarms;
pub mod bridge;
mod foreign;
mod logins;
mod operations;
mod outputs;
mod packages;
mod polls;
mod requests;
mod rollouts;
mod storage_queue;
mod streams;
mod units;

use alarms::{Alarms, Fault};
pub use foreign::refuse_foreign;
use logins::{Caller, Logins};
pub use operations::{DEFAULT_LISTED_ALARMS, MAX_LISTED_ALARMS, OPERATIONS};
use outputs::Outputs;
pub use outputs::{OperationId, Output};
use packages::Packages;
use polls::{Finding, Polls};
use requests::{Purpose, Requests};
use rollouts::Rollouts;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use storage_queue::{StorageQueue, Storing};
use streams::Streams;
use units::Units;

use super::channel::{ShardEvent, ToControl, ToShard, UnitRoute};
use super::config::{Config, ConfigError};
use super::storage::{Alarm, Query, StorageResult, Stored, UnitRecord};
use crate::r2r::drops::{DropReason, Drops};
use crate::r2r::exchange::{Incoming, Outcome, Responder};
use crate::r2r::login::Run;
use crate::r2r::profile::{MAX_BRIDGED_BYTES, MAX_WIRE_BYTES, status};
use crate::r2r::unit::TagStore;
use crate::r2r::wire::{Header, Message};
use crate::r2r::{Command, Field, Function, Id, Permission, Reason, Refusal, Token, tag};
use crate::time::Time;

/// Sizes of what the control half holds, for leak checks.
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

pub struct NodeControl {
    node: Id,
    is_federated: bool,
    clock_offset_micros: i64,
    /// Requests that other nodes' units addressed to this node.
    delivered: u64,
    parameters: TagStore,
    units: Units,
    logins: Logins,
    streams: Streams,
    responder: Responder,
    requests: Requests,
    polls: Polls,
    alarms: Alarms,
    packages: Packages,
    rollouts: Rollouts,
    storage: StorageQueue,
    outputs: Outputs,
}

impl NodeControl {
    /// `units` is the registry's whole list.
    pub fn new(
        now: Time,
        unix_micros: i64,
        config: Config,
        shards: usize,
        units: Vec<UnitRecord>,
    ) -> Result<NodeControl, ConfigError> {
        let node = config.check()?;
        let mut control = NodeControl {
            node,
            is_federated: config.is_federated,
            clock_offset_micros: unix_micros.saturating_sub(now.micros()),
            delivered: 0,
            parameters: config.parameters(node),
            units: Units::new(node),
            logins: Logins::new(node, config.offline_after),
            streams: Streams::default(),
            responder: Responder::new(MAX_BRIDGED_BYTES),
            requests: Requests::new(config.resend_limit),
            polls: Polls::new(&config),
            alarms: Alarms::default(),
            packages: Packages::default(),
            rollouts: Rollouts::default(),
            storage: StorageQueue::default(),
            outputs: Outputs::new(shards),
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
        self.storage.submit(Query::Units, Storing::Records, &mut self.outputs);
    }

    pub fn handle_event(&mut self, now: Time, shard: usize, ShardEvent(event): ShardEvent) {
        self.outputs.settle_credit(shard, &event);
        match event {
            ToControl::Login(path, bytes) => {
                let (route, header) = (UnitRoute::Datagram(path), *checked(&bytes).header);
                self.handle_login(now, Caller { route, remote: path.remote, header, bytes });
            }
            ToControl::ForNode(bytes) => self.handle_message(now, &checked(&bytes)),
            ToControl::Alarm(bytes) => {
                let message = checked(&bytes);
                let fault = Fault::of_segment(self.run_of(message.header.sender), &message);
                self.raise_alarm(now, fault, None);
            }
            ToControl::Foreign(bytes) => {
                let node = checked(&bytes).header.receiver.node_number();
                self.outputs.push(Output::Foreign(node, bytes));
            }
            ToControl::ToStream(stream, bytes) => self.write_stream(now, stream, bytes),
            ToControl::Offline { unit, login, cause } => {
                if self.units.online(unit).is_some_and(|online| online.login == login) {
                    self.take_offline(unit, cause);
                }
            }
            ToControl::Credit => {}
        }
    }

    /// Takes a plain or open message that node `from` has checked.
    ///
    /// A unit's flows and alarms belong to its own node, and every hub shows them. So a node hands
    /// a transfer from another's unit back, and that node serves it in this one's name.
    pub fn handle_foreign(&mut self, now: Time, from: u16, bytes: &[u8]) {
        let Ok(message) = Message::parse(bytes) else {
            return self.outputs.drops.count(DropReason::Malformed);
        };
        let header @ &Header { sender, receiver, .. } = message.header;
        let is_transfer = header.command == Command::Transfer as u8 && header.has(status::ENABLE);
        let is_ours = self.units.online(sender).is_some();
        if bytes.len() > MAX_WIRE_BYTES {
            self.outputs.drops.count(DropReason::Malformed);
        } else if is_transfer && is_ours && Id::of_node(from) == Ok(receiver) {
            self.handle_message(now, &message);
        } else if sender.node_number() != from {
            self.outputs.drops.count(DropReason::ForgedSender);
        } else if receiver.node_number() != self.node.node_number() {
            self.outputs.drops.count(DropReason::ForeignReceiver);
        } else if receiver != self.node {
            self.outputs.pass(receiver, ToShard::FromNode(bytes.into()));
        } else if header.is_reply() {
            self.outputs.drops.count(DropReason::UnaskedReply);
        } else {
            self.delivered += 1;
            match is_transfer {
                true => self.outputs.push(Output::Foreign(from, bytes.into())),
                false => self.handle_message(now, &message),
            }
        }
    }

    /// Takes back an [`Output::Foreign`] whose node is out of reach. "Unknown receiver" would end
    /// a request of which an earlier copy may have run, so the units of a node that exists are
    /// only offline.
    pub fn handle_unroutable(&mut self, message: Vec<u8>, node_exists: bool) {
        let reason =
            if node_exists { DropReason::ReceiverOffline } else { DropReason::ForeignReceiver };
        let sender = checked(&message).header.sender;
        match sender.node_number() == self.node.node_number() {
            true => self.outputs.pass(sender, ToShard::Unroutable(message, reason)),
            false => self.outputs.drops.count(reason),
        }
    }

    /// Answers a function query with this node's units and `others`, which leave out those of the
    /// `silent` nodes.
    pub fn answer_query(
        &mut self,
        now: Time,
        token: Token,
        function: &Function,
        mut others: Vec<Id>,
        silent: &[Id],
    ) {
        others.extend(self.units.find(function));
        self.responder.answer(now, token, foreign::query_answer(others, silent));
    }

    pub fn handle_storage(&mut self, now: Time, result: StorageResult) {
        let purpose = self.storage.complete(&result, &mut self.outputs.drops);
        let outcome = result.map(|Stored { units, alarms }| {
            self.update_records(units);
            alarms
        });
        match purpose {
            Storing::Records => {}
            Storing::Login(request) if outcome.is_ok() => self.consider(now, *request),
            Storing::Login(request) => {
                self.send_refusal(now, &request.caller, Reason::StorageFailed);
            }
            Storing::Alarm(_, request) => self.finish_alarm(now, request, outcome.is_ok()),
            Storing::AlarmListing(id) => {
                self.outputs.push(Output::Answer(id, outcome.map(|alarms| json!(alarms))));
            }
            Storing::UnitListing(id) => {
                self.outputs.push(Output::Answer(id, Ok(self.units.page(None))));
            }
        }
    }

    /// Also runs the timers, so call it until it gives `None` after every other call, and at the
    /// [`deadline`](NodeControl::deadline).
    pub fn poll_output(&mut self, now: Time) -> Option<Output> {
        loop {
            if let Some(output) = self.outputs.pop() {
                return Some(output);
            }
            self.responder.handle_timeout(now);
            if let Some(message) = self.responder.poll_reply().or_else(|| self.poll_request(now)) {
                let receiver = Header::peek(&message).expect("the node wrote it").receiver;
                if receiver.node_number() != self.node.node_number() {
                    return Some(Output::Foreign(receiver.node_number(), message));
                }
                self.outputs.pass(receiver, ToShard::FromNode(message));
            } else if let Some((unit, purpose, outcome)) = self.requests.poll_outcome() {
                self.handle_outcome(now, unit, purpose, outcome);
            } else if let Some(stream) = self.streams.poll_stalled(now) {
                self.close_stream(stream, DropReason::StreamStalled);
            } else if let Some((unit, status)) = self.rollouts.poll_report(now, &self.requests) {
                self.publish(unit, "upgrade", status);
            } else if !self.polls.ask_next(
                now,
                self.unix_micros(now),
                &self.units,
                &mut self.requests,
            ) {
                self.packages.handle_timeout(now);
                return None;
            }
        }
    }

    pub fn deadline(&self) -> Time {
        let requests = self.requests.requester.deadline();
        (if self.is_backlogged() { Time::NEVER } else { requests })
            .min(self.responder.deadline())
            .min(self.streams.deadline())
            .min(self.polls.deadline())
            .min(self.packages.deadline())
            .min(self.rollouts.deadline())
    }

    /// While this holds, read from no TCP connection. A shard's event ends it.
    pub fn is_backlogged(&self) -> bool {
        self.outputs.is_backlogged()
    }

    pub fn drops(&self) -> &Drops {
        &self.outputs.drops
    }

    /// Messages from units that no shard has counted as delivered.
    pub fn delivered(&self) -> u64 {
        self.delivered
    }

    pub fn census(&self) -> Census {
        Census {
            node_id: self.node.node_number(),
            registered: self.units.registered_count(),
            online: self.units.online_count(),
            tcp_connections: self.streams.len(),
            alarms: self.alarms.raised(),
        }
    }

    pub fn footprint(&self) -> Footprint {
        Footprint {
            online: self.units.online_count(),
            streams: self.streams.len(),
            timers: self.polls.timers() + self.rollouts.timers(),
            requests: self.requests.len(),
            remembered: self.responder.remembered(),
            storage_backlog: self.storage.len(),
            held_bytes: self.responder.held_bytes() + self.packages.held_bytes(),
        }
    }

    fn poll_request(&mut self, now: Time) -> Option<Vec<u8>> {
        if self.is_backlogged() {
            return None;
        }
        self.requests.requester.poll_transmit(now, self.node, Permission::Full)
    }

    fn handle_message(&mut self, now: Time, message: &Message) {
        let handled = match message.header.is_reply() {
            true => self.requests.requester.handle_reply(now, message).map(|()| None),
            false => self.responder.handle_request(now, message),
        };
        match handled {
            // The alarm of another node's unit is recorded there.
            Ok(Some(request))
                if request.alarm && self.units.is_registered(request.token.sender) =>
            {
                let fault = Fault::of_request(self.run_of(request.token.sender), &request);
                self.raise_alarm(now, fault, Some(request));
            }
            Ok(Some(request)) => self.serve(now, request),
            Ok(None) => {}
            Err(reason) => self.outputs.drops.count(reason),
        }
    }

    fn serve(&mut self, now: Time, request: Incoming) {
        let Incoming { token, header, command, alarm, fields, .. } = request;
        let answer = match (command, &fields[..]) {
            (Command::Transfer, [Field { tag: tag::FUNCTION_QUERY, value }]) => {
                match str::from_utf8(value).ok().and_then(|name| name.parse().ok()) {
                    Some(function) if self.is_federated => {
                        return self.outputs.push(Output::Query(token, function));
                    }
                    Some(name) => foreign::query_answer(self.units.find(&name).collect(), &[]),
                    None => Err(Reason::Malformed.into()),
                }
            }
            (Command::Transfer, _) if alarm => Ok(Vec::new()),
            (Command::Transfer, _) => {
                let other_node = Some(header.receiver).filter(|&node| node != self.node);
                let data = bridge::transfer_to_json(&fields, other_node);
                data.map(|data| self.publish(token.sender, "data", data)).map(|()| Vec::new())
            }
            (Command::Retrieve, _) => self.parameters.answer(&fields, Some(self.unix_micros(now))),
            (Command::Delete, _) => {
                let tags: Vec<_> = fields.iter().map(|field| field.tag).collect();
                self.parameters.delete(&tags).map(|()| Vec::new())
            }
            (Command::Create | Command::LogOut, _) => Err(Reason::Malformed.into()),
        };
        self.responder.answer(now, token, answer);
    }

    fn handle_outcome(&mut self, now: Time, unit: Id, purpose: Purpose, outcome: Outcome) {
        match purpose {
            Purpose::Operation(id, settings) => {
                let description = self.units.record(unit).description.with(&settings);
                if let Some(description) = description.filter(|_| outcome.is_ok()) {
                    self.update_description(unit, description);
                }
                self.outputs.push(Output::Answer(id, operations::answer(unit, outcome)));
            }
            Purpose::TimeSync => {}
            Purpose::Monitor(index) => {
                let finding = self.polls.handle_reading(unit, index, outcome);
                let Some(Finding { fields, is_abnormal, alarm }) = finding else { return };
                if !fields.is_empty() {
                    let fields = bridge::fields_to_json(&fields);
                    let payload = json!({ "fields": fields, "abnormal": is_abnormal });
                    self.publish(unit, "monitor", payload);
                }
                if let Some(text) = alarm {
                    self.raise_alarm(now, Fault::new(unit, &text, fields), None);
                }
            }
            Purpose::Rollout => self.rollouts.end(now, unit, outcome.map(drop)),
        }
    }

    /// The administrator is alerted at once. The `request` is served once the alarm is on disk.
    fn raise_alarm(&mut self, now: Time, fault: Fault, request: Option<Incoming>) {
        let Fault { unit, fingerprint, .. } = fault;
        let (serial, unix_micros) = (self.units.record(unit).serial, self.unix_micros(now));
        if self.alarms.raise(now, &fault, serial) {
            let (text, fields) = (&fault.text, bridge::fields_to_json(&fault.fields));
            let payload = json!({ "unix_micros": unix_micros, "text": text, "fields": fields });
            self.publish(unit, "alarm", payload);
        } else if request.is_none() {
            return;
        }
        if !self.storage.has_room_for_alarm(unit) {
            self.outputs.drops.count(DropReason::StorageBacklog);
            return self.finish_alarm(now, request, false);
        }
        let alarm = Alarm { serial, id: unit.bits(), unix_micros, fingerprint, text: fault.text };
        let purpose = Storing::Alarm(unit, request);
        self.storage.submit(Query::RecordAlarm(alarm), purpose, &mut self.outputs);
    }

    fn finish_alarm(&mut self, now: Time, request: Option<Incoming>, is_stored: bool) {
        match request {
            Some(request) if is_stored => self.serve(now, request),
            Some(Incoming { token, .. }) => {
                let cause = "the alarm was raised but not recorded";
                self.responder.answer(now, token, Err(Refusal::new(Reason::StorageFailed, cause)));
            }
            None => {}
        }
    }

    fn publish(&mut self, unit: Id, leaf: &str, mut payload: Value) {
        payload["id"] = json!(unit);
        payload["serial"] = json!(self.units.record(unit).serial);
        self.outputs.push(Output::Publish { flow: format!("/r2r/{unit}/{leaf}"), payload });
    }

    fn run_of(&self, unit: Id) -> Run {
        self.logins.run_of(self.units.record(unit).serial).unwrap_or_default()
    }

    fn unix_micros(&self, now: Time) -> i64 {
        self.clock_offset_micros.saturating_add(now.micros())
    }
}

/// A message that has been parsed before.
fn checked(bytes: &[u8]) -> Message<'_> {
    Message::parse(bytes).expect("it was checked")
}
