//! Judges registrations and logins. Nothing is kept for a caller until it has answered a challenge.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

use ring::hmac;

use super::units::{Online, Units};
use crate::identity::random_bytes;
use crate::r2r::drops::DropReason;
use crate::r2r::login::{self, Challenge, KeyWrapper, Login, Run, Welcome};
use crate::r2r::node::channel::{Admission, UnitRoute};
use crate::r2r::node::storage::{Query, UnitRecord};
use crate::r2r::profile::{CHALLENGE_LIFETIME, result};
use crate::r2r::wire::{Header, Writer};
use crate::r2r::{Id, Reason, Secret, Serial, cipher, tag};
use crate::time::Time;

/// Keepalives in the time after which a silent unit is offline.
const KEEPALIVES: u32 = 4;

pub struct Logins {
    node: Id,
    run: Run,
    keepalive: Duration,
    challenge_key: hmac::Key,
    /// Each serial's latest login in this run. A challenge is good only until that changes.
    latest: HashMap<Serial, Latest>,
    count: u64,
}

struct Latest {
    number: u64,
    run: Run,
}

/// A message from a sender who has not logged in.
pub struct Caller {
    pub route: UnitRoute,
    pub remote: SocketAddr,
    pub header: Header,
    pub bytes: Vec<u8>,
}

pub struct LoginRequest {
    pub caller: Caller,
    pub login: Login,
    pub stage: Stage,
}

/// What the registry has been asked about a login.
#[derive(Clone, Copy)]
pub enum Stage {
    New,
    LookedUp,
    Registered,
}

pub enum Verdict {
    Refuse(DropReason),
    /// It does not answer a current challenge. It may be a resend of one that did.
    Challenge,
    /// Judge it again, at this stage, once the registry has answered.
    Ask(Query, Stage),
    Admit(Id),
}

impl Logins {
    pub fn new(node: Id, offline_after: Duration) -> Logins {
        Logins {
            node,
            run: random_bytes(),
            keepalive: offline_after / KEEPALIVES,
            challenge_key: hmac::Key::new(hmac::HMAC_SHA256, &random_bytes::<32>()),
            latest: HashMap::new(),
            count: 0,
        }
    }

    pub fn judge(&self, now: Time, request: &LoginRequest, units: &Units) -> Verdict {
        const DENIED: Verdict = Verdict::Refuse(DropReason::LoginRefused);
        let (header, serial) = (&request.caller.header, request.login.serial);
        if header.receiver != self.node {
            return Verdict::Refuse(DropReason::UnknownReceiver);
        }
        // Another login may use up the challenge while the registry works, so each stage checks.
        if !self.is_fresh(now, request) {
            return Verdict::Challenge;
        }
        let (record, secret) = match (request.proven(units), request.stage) {
            (Some(proven), _) => proven,
            // It may have been enrolled a moment ago.
            (None, Stage::New) => return Verdict::Ask(Query::Unit(serial), Stage::LookedUp),
            (None, _) => return DENIED,
        };
        match (record.id(self.node), request.stage) {
            (id, _) if header.sender != Id::UNREGISTERED && Some(header.sender) != id => DENIED,
            (Some(id), _) => Verdict::Admit(id),
            (None, Stage::Registered) => Verdict::Refuse(DropReason::NodeFull),
            (None, _) => {
                let (secret, description) = (secret.clone(), request.login.description.clone());
                Verdict::Ask(Query::Register { serial, secret, description }, Stage::Registered)
            }
        }
    }

    /// The run in which a unit last logged in.
    pub fn run_of(&self, serial: Serial) -> Option<Run> {
        self.latest.get(&serial).map(|latest| latest.run)
    }

    /// Uses up the challenge and makes a key. Gives what the control half and the shard keep.
    pub fn admit(
        &mut self,
        now: Time,
        unit: Id,
        request: &LoginRequest,
        record: &UnitRecord,
    ) -> (Online, Admission) {
        let Caller { route, remote, .. } = request.caller;
        let Login { serial, run, nonce, .. } = request.login;
        let permission = record.permission;
        let plain_allowed = record.allow_plain || remote.ip().to_canonical().is_loopback();
        let secret = record.secret.as_ref().expect("it was proven");
        let wrapper = KeyWrapper::new(secret, &request.login);
        let (key, wrapped) = wrapper.issue(0);
        let welcome = Welcome {
            id: unit,
            unix_micros: 0,
            permission,
            plain_allowed,
            keepalive: self.keepalive,
            run: self.run,
            nonce,
            key: wrapped,
        };
        self.count += 1;
        let login = self.count;
        self.latest.insert(serial, Latest { number: login, run });
        (
            Online { since: now, login, route, remote, welcome },
            Admission { unit, login, run, route, permission, plain_allowed, key, wrapper },
        )
    }

    /// A login always holds more bytes than this reply.
    pub fn challenge(&self, now: Time, request: &LoginRequest) -> Vec<u8> {
        Writer::new(&request.caller.reply_header(self.node))
            .field(tag::RESULT, &[result::CHALLENGE])
            .field(tag::CHALLENGE, &self.make_challenge(now, request))
            .finish()
    }

    fn is_fresh(&self, now: Time, request: &LoginRequest) -> bool {
        let challenge = &request.login.challenge;
        let nanos = i64::from_be_bytes(*challenge.first_chunk().expect("it starts with a time"));
        let made_at = Time::from_nanos(nanos);
        now < made_at + CHALLENGE_LIFETIME
            && cipher::is_same(challenge, &self.make_challenge(made_at, request))
    }

    /// Good for one serial, from one address or connection, until that serial next logs in.
    fn make_challenge(&self, at: Time, request: &LoginRequest) -> Challenge {
        let (time, serial) = (at.nanos().to_be_bytes(), request.login.serial);
        let latest = self.latest.get(&serial).map_or(0, |latest| latest.number);
        let caller = match request.caller.route {
            UnitRoute::Datagram(path) => path.remote.to_string(),
            UnitRoute::Stream(stream) => stream.0.to_string(),
        };
        let parts = [&time, &latest.to_be_bytes(), serial.as_str().as_bytes(), caller.as_bytes()];
        let mac = cipher::short_mac(&self.challenge_key, &parts);
        [&time[..], &mac].concat().try_into().expect("the parts add up")
    }
}

impl Caller {
    /// A plain refusal of a request. Over UDP there is none with more bytes than the caller sent.
    pub fn refusal(&self, node: Id, reason: Reason) -> Option<Vec<u8>> {
        let reply = Writer::new(&self.reply_header(node)).result(false, reason as u8);
        let is_safe = self.route.is_stream() || reply.len() <= self.bytes.len();
        (self.header.is_known_request() && is_safe).then_some(reply)
    }

    fn reply_header(&self, node: Id) -> Header {
        let mut header = self.header.reply(node);
        header.set_over_tcp(self.route.is_stream());
        header
    }
}

impl LoginRequest {
    /// The unit's ID and its welcome, if this is the login that it is now in by, or a resend of it.
    pub fn welcome(&self, now: Time, unix_micros: i64, units: &Units) -> Option<(Id, Vec<u8>)> {
        let (record, secret) = self.proven(units)?;
        let unit = record.id(units.node)?;
        let online = units.online(unit).filter(|online| {
            online.welcome.nonce == self.login.nonce
                && online.route.is_same_peer(&self.caller.route)
                && now < online.since + CHALLENGE_LIFETIME
        })?;
        let header = self.caller.reply_header(units.node);
        Some((unit, Welcome { unix_micros, ..online.welcome.clone() }.write(&header, secret)))
    }

    fn proven<'a>(&self, units: &'a Units) -> Option<(&'a UnitRecord, &'a Secret)> {
        let record = units.enrolled(self.login.serial)?;
        let secret = record.secret.as_ref()?;
        login::is_proven(&self.caller.bytes, secret).then_some((record, secret))
    }
}
