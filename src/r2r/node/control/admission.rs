//! How units come and go: their connections, their logins, and changes to their records.

use std::net::SocketAddr;

use serde_json::json;

use super::NodeControl;
use super::alarms::Fault;
use super::logins::{Caller, LoginRequest, Stage, Verdict};
use super::outputs::Output;
use super::storage_queue::Storing;
use crate::r2r::drops::DropReason;
use crate::r2r::login::{Description, Login};
use crate::r2r::node::channel::{StreamId, ToShard, UnitRoute};
use crate::r2r::node::storage::{Query, UnitRecord};
use crate::r2r::profile::{CHALLENGE_BYTES, status};
use crate::r2r::wire::{Header, Message};
use crate::r2r::{Command, Id, Reason};
use crate::time::Time;

impl NodeControl {
    /// Takes an accepted connection. On `None`, close it.
    pub fn open_stream(&mut self, now: Time, remote: SocketAddr) -> Option<StreamId> {
        let id = self.streams.open(now, remote);
        if id.is_none() {
            self.outputs.drops.count(DropReason::TooManyStreams);
        }
        id
    }

    /// Takes what one read gave, cut anywhere.
    pub fn handle_stream_bytes(&mut self, now: Time, id: StreamId, mut input: &[u8]) {
        while let Some(stream) = self.streams.get(id) {
            let bytes = match stream.deframer.next(&mut input) {
                Ok(Some(bytes)) => bytes,
                Ok(None) => return,
                Err(reason) => return self.close_stream(id, reason),
            };
            let header = *Header::peek(&bytes).expect("the deframer read it");
            let caller =
                Caller { route: UnitRoute::Stream(id), remote: stream.remote, header, bytes };
            if header.command == Command::Create as u8 {
                self.handle_login(now, caller);
            } else if stream.unit() == Some(header.sender) {
                self.outputs.pass(header.sender, ToShard::FromStream(id, caller.bytes));
            } else if self.units.online(header.sender).is_some() {
                self.refuse(now, &caller, DropReason::ForgedSender);
            } else {
                self.refuse(now, &caller, DropReason::NotLoggedIn);
            }
        }
    }

    /// The socket has taken this many bytes of earlier [`Output::StreamWrite`]s.
    pub fn handle_stream_written(&mut self, now: Time, id: StreamId, bytes: usize) {
        self.streams.note_written(now, id, bytes);
    }

    /// The peer closed it, or a read or write failed.
    pub fn handle_stream_closed(&mut self, id: StreamId) {
        if self.streams.get(id).is_some_and(|stream| stream.deframer.is_mid_message()) {
            self.outputs.drops.count(DropReason::StreamClosed);
        }
        self.remove_stream(id);
    }

    pub(super) fn close_stream(&mut self, id: StreamId, reason: DropReason) {
        self.outputs.drops.count(reason);
        self.remove_stream(id);
        self.outputs.push(Output::StreamClose(id));
    }

    pub(super) fn write_stream(&mut self, now: Time, id: StreamId, bytes: Vec<u8>) {
        match self.streams.reserve(now, id, bytes.len()) {
            Ok(()) => self.outputs.push(Output::StreamWrite(id, bytes)),
            Err(reason) => self.outputs.drops.count(reason),
        }
    }

    pub(super) fn handle_login(&mut self, now: Time, caller: Caller) {
        // A probe's "done" would be taken for a welcome, so a create cannot be one.
        let is_valid = |it: &Message| !it.is_encrypted() && it.header.has(status::ENABLE);
        match Message::parse(&caller.bytes).ok().filter(is_valid).as_ref().and_then(Login::read) {
            Some(login) => self.consider(now, LoginRequest { caller, login, stage: Stage::New }),
            None => self.refuse(now, &caller, DropReason::Malformed),
        }
    }

    /// A unit whose secret or rights have changed is logged out, and logs in again if it can.
    pub(super) fn update_records(&mut self, records: Vec<UnitRecord>) {
        let highest_before = self.units.highest_number();
        for record in records {
            let cause = if record.secret.is_some() { "enrolled again" } else { "revoked" };
            if let Some(unit) = self.units.update(record) {
                self.evict(unit, cause);
            }
        }
        let highest = self.units.highest_number();
        if highest != highest_before {
            self.outputs.command_all(|| ToShard::Registered(highest));
        }
    }

    /// Takes effect at once, even when the disk is full.
    pub(super) fn update_description(&mut self, unit: Id, description: Description) {
        let record = self.units.record(unit);
        let (serial, is_changed) = (record.serial, record.description != description);
        let Some(secret) = record.secret.clone().filter(|_| is_changed) else { return };
        self.units.update(UnitRecord { description: description.clone(), ..record.clone() });
        if !self.storage.is_half_full() {
            let query = Query::Register { serial, secret, description };
            // Its result repairs what an earlier reload may put back meanwhile.
            self.storage.submit(query, Storing::Records, &mut self.outputs);
        }
    }

    pub(super) fn take_offline(&mut self, unit: Id, cause: &'static str) {
        let online = self.units.take_offline(unit).expect("callers have an online unit");
        self.release_route(online.route);
        self.polls.stop(unit);
        self.publish(unit, "status", json!({ "online": false, "cause": cause }));
    }

    pub(super) fn consider(&mut self, now: Time, request: LoginRequest) {
        match self.logins.judge(now, &request, &self.units) {
            Verdict::Refuse(reason) => self.refuse(now, &request.caller, reason),
            Verdict::Challenge if self.send_welcome(now, &request) => {}
            Verdict::Challenge => {
                if request.login.challenge != [0; CHALLENGE_BYTES] {
                    self.outputs.drops.count(DropReason::StaleLogin);
                }
                self.reply(now, &request.caller, self.logins.challenge(now, &request));
            }
            Verdict::Ask(query, stage) => match self.storage.check_login(request.login.serial) {
                Ok(()) => {
                    let purpose = Storing::Login(Box::new(LoginRequest { stage, ..request }));
                    self.storage.submit(query, purpose, &mut self.outputs);
                }
                Err(reason) => self.outputs.drops.count(reason),
            },
            Verdict::Admit(unit) => self.admit(now, unit, &request),
        }
    }

    fn admit(&mut self, now: Time, unit: Id, request: &LoginRequest) {
        let LoginRequest { caller, login, .. } = request;
        self.update_description(unit, login.description.clone());
        if let UnitRoute::Stream(id) = caller.route {
            match self.streams.get(id).map(|stream| stream.unit()) {
                None => return self.outputs.drops.count(DropReason::StreamClosed),
                Some(Some(other)) if other != unit => {
                    self.evict(other, "another unit took its connection");
                }
                Some(_) => {}
            }
            self.streams.set_unit(id, Some(unit));
        }
        if self.logins.run_of(login.serial).is_some_and(|run| run != login.run) {
            self.requests.requester.handle_restart(|request, _| request.receiver == unit);
        }
        let (online, admission) = self.logins.admit(now, unit, request, self.units.record(unit));
        match self.units.put_online(unit, online) {
            Some(old) if old.route != caller.route => self.release_route(old.route),
            Some(_) => {}
            None => self.publish(unit, "status", json!({ "online": true })),
        }
        self.polls.start(now, unit);
        self.outputs.command(unit, ToShard::LogIn(Box::new(admission)));
        let is_welcomed = self.send_welcome(now, request);
        debug_assert!(is_welcomed);
        // Only now is the header proven, and known to be no recording.
        if caller.header.has(status::ALARM) {
            let login = Message::parse(&caller.bytes).expect("it was read");
            self.raise_alarm(now, Fault::of_login(unit, &login), None);
        }
    }

    /// Logs an online unit out here and on its shard.
    fn evict(&mut self, unit: Id, cause: &'static str) {
        self.outputs.command(unit, ToShard::LogOut(unit));
        self.take_offline(unit, cause);
    }

    fn release_route(&mut self, route: UnitRoute) {
        if let UnitRoute::Stream(id) = route {
            self.streams.set_unit(id, None);
        }
    }

    fn remove_stream(&mut self, id: StreamId) {
        if let Some(unit) = self.streams.remove(id, &mut self.outputs.drops) {
            self.evict(unit, "connection closed");
        }
    }

    /// It leaves by the unit's shard, so that a unit that has its welcome can be reached.
    fn send_welcome(&mut self, now: Time, request: &LoginRequest) -> bool {
        let welcome = request.welcome(now, self.unix_micros(now), &self.units);
        let Some((unit, welcome)) = welcome else { return false };
        self.outputs.pass(unit, ToShard::Send(request.caller.route, welcome));
        true
    }

    fn refuse(&mut self, now: Time, caller: &Caller, reason: DropReason) {
        self.outputs.drops.count(reason);
        self.send_refusal(now, caller, Reason::for_drop(reason).expect("it has a failure code"));
    }

    pub(super) fn send_refusal(&mut self, now: Time, caller: &Caller, reason: Reason) {
        if let Some(reply) = caller.refusal(self.node, reason) {
            self.reply(now, caller, reply);
        }
    }

    fn reply(&mut self, now: Time, caller: &Caller, reply: Vec<u8>) {
        match caller.route {
            UnitRoute::Stream(stream) => self.write_stream(now, stream, reply),
            route => self.outputs.pass(caller.header.sender, ToShard::Send(route, reply)),
        }
    }
}
