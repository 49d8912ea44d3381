//! Register and log in. Nothing is kept for a caller until it has answered a challenge.

use std::net::SocketAddr;

use super::roll::Online;
use super::{Control, MAX_STORAGE_BACKLOG, Storing};
use crate::r2r::drops::DropReason;
use crate::r2r::login::{self, Challenge, KeyWrapper, Login, Welcome};
use crate::r2r::node::channel::{Admission, Link, ToShard, home_shard};
use crate::r2r::node::storage::{Query, Stored, UnitRecord};
use crate::r2r::profile::{CHALLENGE_BYTES, CHALLENGE_LIFETIME, result, status};
use crate::r2r::wire::{Header, Message, Writer};
use crate::r2r::{Id, Reason, Serial, cipher, tag};
use crate::time::Time;

/// Keepalives in the time after which a silent unit is offline.
const KEEPALIVES: u32 = 4;

pub struct Applicant {
    link: Link,
    remote: SocketAddr,
    header: Header,
    login: Login,
    bytes: Vec<u8>,
}

impl Control {
    pub(super) fn handle_login(
        &mut self,
        now: Time,
        link: Link,
        remote: SocketAddr,
        bytes: Vec<u8>,
    ) {
        let header = *Header::peek(&bytes).expect("callers have read the header");
        // A probe's "done" would be taken for a welcome, so a create cannot be one.
        let is_valid = |message: &Message| !message.is_encrypted() && header.has(status::ENABLE);
        let message = Message::parse(&bytes).ok().filter(is_valid);
        let Some(login) = message.as_ref().and_then(Login::read) else {
            self.drops.count(DropReason::Malformed);
            return self.refuse_stranger(now, link, &header, bytes.len(), Reason::Malformed);
        };
        let applicant = Applicant { link, remote, header, login, bytes };
        if header.receiver != self.node {
            self.refuse(now, &applicant, Reason::UnknownReceiver, DropReason::UnknownReceiver);
        } else if self.is_fresh(now, &applicant) {
            self.consider(now, applicant);
        } else if !self.repeat_welcome(now, &applicant) {
            self.challenge(now, &applicant);
        }
    }

    /// Carries on with the registry's answer to a lookup or a registration.
    pub(super) fn resume(
        &mut self,
        now: Time,
        applicant: Applicant,
        outcome: Result<Stored, String>,
        was_registration: bool,
    ) {
        self.applying.remove(&applicant.login.serial);
        let Ok(Stored::Unit(record)) = outcome else {
            return self.refuse_applicant(now, &applicant, Reason::StorageFailed);
        };
        self.update_records(record);
        match self.proven_record(&applicant).map(|record| record.number) {
            None => {
                self.refuse(now, &applicant, Reason::PermissionDenied, DropReason::LoginRefused)
            }
            Some(None) if was_registration => {
                self.refuse(now, &applicant, Reason::NodeFull, DropReason::NodeFull);
            }
            // Another login may have used up the challenge while the registry worked.
            Some(_) if self.is_fresh(now, &applicant) => self.consider(now, applicant),
            Some(_) => self.challenge(now, &applicant),
        }
    }

    /// Replies in plain to one who has not logged in, over UDP with no more bytes than it sent.
    pub(super) fn refuse_stranger(
        &mut self,
        now: Time,
        link: Link,
        header: &Header,
        received_bytes: usize,
        reason: Reason,
    ) {
        let reply = Writer::new(&self.reply_header(link, header)).result(false, reason as u8);
        let may_be_forged = matches!(link, Link::Datagram(_));
        if header.is_known_request() && (!may_be_forged || reply.len() <= received_bytes) {
            self.send(now, link, header.sender, reply);
        }
    }

    fn consider(&mut self, now: Time, applicant: Applicant) {
        let serial = applicant.login.serial;
        let description = applicant.login.description.clone();
        let Some(record) = self.proven_record(&applicant) else {
            // It may have been enrolled a moment ago.
            return self.apply(Query::Unit(serial), Storing::Lookup, applicant);
        };
        let secret = record.secret.clone().expect("it was proven");
        let (claimed, id) =
            (applicant.header.sender, record.number.map(|n| self.node.with_unit(n)));
        if claimed != Id::UNREGISTERED && Some(claimed) != id {
            return self.refuse(
                now,
                &applicant,
                Reason::PermissionDenied,
                DropReason::LoginRefused,
            );
        }
        let Some(id) = id else {
            let register = Query::Register { serial, secret, description };
            return self.apply(register, Storing::Registration, applicant);
        };
        self.update_description(id, description);
        self.admit(now, id, applicant);
    }

    fn apply(
        &mut self,
        query: Query,
        purpose: fn(Box<Applicant>) -> Storing,
        applicant: Applicant,
    ) {
        if self.applying.len() >= MAX_STORAGE_BACKLOG / 2 {
            self.drops.count(DropReason::StorageBacklog);
        } else if !self.applying.insert(applicant.login.serial) {
            self.drops.count(DropReason::LoginPending);
        } else {
            self.store(query, purpose(Box::new(applicant)));
        }
    }

    fn admit(&mut self, now: Time, unit: Id, applicant: Applicant) {
        let Applicant { link, remote, ref login, .. } = applicant;
        let record = &self.units[&login.serial];
        let permission = record.permission;
        let plain_allowed = record.allow_plain || remote.ip().to_canonical().is_loopback();
        let wrapper = KeyWrapper::new(record.secret.as_ref().expect("it was proven"), login);
        if !self.bind_stream(link, unit) {
            return self.drops.count(DropReason::StreamClosed);
        }
        let (key, wrapped) = wrapper.issue(0);
        let welcome = Welcome {
            id: unit,
            unix_micros: 0,
            permission,
            plain_allowed,
            keepalive: self.config.offline_after / KEEPALIVES,
            run: self.run,
            nonce: login.nonce,
            key: wrapped,
        };
        self.logins += 1;
        let last = self.last_logins.insert(login.serial, (self.logins, login.run));
        if last.is_some_and(|(_, run)| run != login.run) {
            self.requester.handle_restart(|request, _| request.receiver == unit);
        }
        self.put_online(now, unit, Online::new(now, self.logins, link, remote, welcome));
        let (login, run) = (self.logins, login.run);
        let admission =
            Admission { unit, login, run, link, permission, plain_allowed, key, wrapper };
        self.command(home_shard(unit, self.channels.len()), ToShard::LogIn(Box::new(admission)));
        self.repeat_welcome(now, &applicant);
        // Only now is the header proven, and known to be no recording.
        if applicant.header.has(status::ALARM) {
            self.note_login_alarm(now, unit, &applicant.bytes);
        }
    }

    /// Sends the welcome if this is the login that the unit is now in by, or its resend.
    fn repeat_welcome(&mut self, now: Time, applicant: &Applicant) -> bool {
        let Applicant { link, header, login, .. } = applicant;
        let welcome = self.proven_record(applicant).and_then(|record| {
            let online = self.online.get(&self.node.with_unit(record.number?))?;
            let is_resend = online.welcome.nonce == login.nonce
                && online.link.is_same_peer(link)
                && now < online.since + CHALLENGE_LIFETIME;
            let welcome = Welcome { unix_micros: self.unix_micros(now), ..online.welcome.clone() };
            let reply = welcome.write(&self.reply_header(*link, header), record.secret.as_ref()?);
            is_resend.then_some((welcome.id, reply))
        });
        welcome.map(|(unit, reply)| self.send(now, *link, unit, reply)).is_some()
    }

    /// A login always holds more bytes than this reply.
    fn challenge(&mut self, now: Time, applicant: &Applicant) {
        let Applicant { link, header, login, .. } = applicant;
        if login.challenge != [0; CHALLENGE_BYTES] {
            self.drops.count(DropReason::StaleLogin);
        }
        let reply = Writer::new(&self.reply_header(*link, header))
            .field(tag::RESULT, &[result::CHALLENGE])
            .field(tag::CHALLENGE, &self.make_challenge(now, applicant, login.serial));
        self.send(now, *link, header.sender, reply.finish());
    }

    fn is_fresh(&self, now: Time, applicant: &Applicant) -> bool {
        let Login { challenge, serial, .. } = &applicant.login;
        let nanos = i64::from_be_bytes(*challenge.first_chunk().expect("it starts with a time"));
        let made_at = Time::from_nanos(nanos);
        now < made_at + CHALLENGE_LIFETIME
            && cipher::is_same(challenge, &self.make_challenge(made_at, applicant, *serial))
    }

    /// Good for one serial, from one address or connection, until that serial next logs in.
    fn make_challenge(&self, at: Time, applicant: &Applicant, serial: Serial) -> Challenge {
        let time = at.nanos().to_be_bytes();
        let last_login = self.last_logins.get(&serial).map_or(0, |last| last.0);
        let caller = match applicant.link {
            Link::Datagram(path) => path.remote.to_string(),
            Link::Stream(stream) => stream.0.to_string(),
        };
        let parts =
            [&time, &last_login.to_be_bytes(), serial.as_str().as_bytes(), caller.as_bytes()];
        let mac = cipher::short_mac(&self.challenge_key, &parts);
        [&time[..], &mac].concat().try_into().expect("the parts add up")
    }

    fn proven_record(&self, applicant: &Applicant) -> Option<&UnitRecord> {
        let record = self.units.get(&applicant.login.serial)?;
        login::is_proven(&applicant.bytes, record.secret.as_ref()?).then_some(record)
    }

    fn refuse(&mut self, now: Time, applicant: &Applicant, reason: Reason, counted: DropReason) {
        self.drops.count(counted);
        self.refuse_applicant(now, applicant, reason);
    }

    fn refuse_applicant(&mut self, now: Time, applicant: &Applicant, reason: Reason) {
        self.refuse_stranger(now, applicant.link, &applicant.header, applicant.bytes.len(), reason);
    }

    fn reply_header(&self, link: Link, request: &Header) -> Header {
        let mut header = request.reply(self.node);
        header.set_over_tcp(matches!(link, Link::Stream(_)));
        header
    }

    /// A datagram leaves by the unit's shard, so that a welcome cannot overtake its session.
    fn send(&mut self, now: Time, link: Link, unit: Id, reply: Vec<u8>) {
        match link {
            Link::Datagram(path) => self.pass(unit, ToShard::Send(path, reply)),
            Link::Stream(stream) => self.write_stream(now, stream, reply),
        }
    }
}
