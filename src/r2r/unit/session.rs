//! A unit's session with its node: logging in and out, keepalives and new keys.

use std::time::Duration;

use zerocopy::IntoBytes;

use super::{Event, Unit, is_data_for_a_node};
use crate::identity::random_bytes;
use crate::r2r::cipher::Keyring;
use crate::r2r::drops::DropReason;
use crate::r2r::login::{self, Challenge, KeyWrapper, Login, Nonce, Welcome};
use crate::r2r::profile::{CHALLENGE_BYTES, FIRST_RESEND_AFTER, result};
use crate::r2r::wire::{Header, Message, Writer};
use crate::r2r::{Command, Id, Permission, Priority, Reason, Request, RequestError, tag};
use crate::time::Time;

const MAX_LOGIN_PAUSE: Duration = Duration::from_secs(2);
/// Requests wait this long for a login, and then fail.
const OFFLINE_LIMIT: Duration = Duration::from_secs(30);
/// The node's silence, in keepalive intervals, after which the unit logs in again.
const SILENT_INTERVALS: u32 = 4;

pub enum State {
    LoggingIn(LoginAttempt),
    LoggedIn(NodeSession),
    LoggedOut,
}

pub struct LoginAttempt {
    pub due_at: Time,
    since: Time,
    /// Random, and new with each challenge, so that a late reply matches nothing.
    counter: u32,
    nonce: Nonce,
    challenge: Challenge,
    sends: u16,
    first_sent_at: Time,
    /// Challenges and refusals so far. Only the first is followed up at once.
    rounds: u8,
}

pub struct NodeSession {
    pub keys: Keyring,
    pub permission: Permission,
    pub plain_allowed: bool,
    pub heard_at: Time,
    pub key_reply: Option<Vec<u8>>,
    wrapper: Box<KeyWrapper>,
    keepalive: Duration,
    keepalive_at: Time,
}

impl LoginAttempt {
    pub fn new(now: Time) -> LoginAttempt {
        LoginAttempt {
            due_at: now,
            since: now,
            counter: u32::from_be_bytes(random_bytes()),
            nonce: random_bytes(),
            challenge: [0; CHALLENGE_BYTES],
            sends: 0,
            first_sent_at: now,
            rounds: 0,
        }
    }

    fn next_round(&mut self, challenge: Challenge, due_at: Time) {
        let rounds = self.rounds.saturating_add(1);
        *self = LoginAttempt { challenge, due_at, rounds, ..LoginAttempt::new(self.since) };
    }
}

impl NodeSession {
    pub fn deadline(&self) -> Time {
        self.keepalive_at.min(self.silent_at())
    }

    fn silent_at(&self) -> Time {
        self.heard_at + self.keepalive * SILENT_INTERVALS
    }
}

impl Unit {
    /// Call this when the TCP connection is replaced. Requests under way carry on after the login.
    pub fn handle_disconnect(&mut self, now: Time) {
        self.clock.forget_round_trips();
        match &mut self.state {
            State::LoggedIn(_) if self.logout.is_some() => self.end_session(),
            State::LoggedIn(_) => {
                self.state = State::LoggingIn(LoginAttempt::new(now));
                self.events.push_back(Event::Disconnected);
            }
            State::LoggingIn(attempt) => {
                *attempt = LoginAttempt { since: attempt.since, ..LoginAttempt::new(now) };
            }
            State::LoggedOut => {}
        }
    }

    /// Logs out for good, which fails unfinished requests. [`Event::LoggedOut`] follows.
    pub fn log_out(&mut self) {
        if self.is_logged_in() && self.logout.is_none() {
            let request = Request::transfer(self.node(), Vec::new());
            let request = Request { command: Command::LogOut, ..request };
            self.logout = self.requester.submit(request, None).ok();
        }
        if self.logout.is_none() {
            self.end_session();
            self.collect_outcomes();
        }
    }

    pub(super) fn end_session(&mut self) {
        if !matches!(std::mem::replace(&mut self.state, State::LoggedOut), State::LoggedOut) {
            self.requester.fail_all(&RequestError::GaveUp);
            self.events.push_back(Event::LoggedOut);
        }
    }

    pub(super) fn keep_alive(&mut self, now: Time) {
        let State::LoggedIn(session) = &mut self.state else { return };
        if now >= session.silent_at() {
            self.handle_disconnect(now);
        } else if now >= session.keepalive_at {
            session.keepalive_at = now + session.keepalive;
            if self.keepalive.is_none() {
                let probe = Request { priority: Priority::High, ..Request::probe(self.node()) };
                self.keepalive = self.requester.submit(probe, None).ok();
                self.keepalive_sent_at = now;
            }
        }
    }

    pub(super) fn poll_login(&mut self, now: Time) -> Option<Vec<u8>> {
        let State::LoggingIn(attempt) = &mut self.state else { return None };
        if now < attempt.due_at {
            return None;
        }
        if now >= attempt.since + OFFLINE_LIMIT {
            self.requester.fail_all(&RequestError::GaveUp);
        }
        // At the limit this login is given up, and a new one begins.
        let limit = self.requester.resend_limit;
        if attempt.sends > limit.into() {
            *attempt = LoginAttempt { since: attempt.since, ..LoginAttempt::new(now) };
        }
        if attempt.sends == 0 {
            attempt.first_sent_at = now;
        }
        let (node, resends) = (self.config.secret.node, attempt.sends as u8);
        let mut header = Header::request(self.config.id, node, Command::Create, attempt.counter);
        header.set_resends(resends);
        header.set_over_tcp(self.config.over_tcp);
        attempt.due_at = now + if resends == limit { MAX_LOGIN_PAUSE } else { pause(resends) };
        attempt.sends += 1;
        Some(self.login()?.write(&header, &self.config.secret.secret))
    }

    pub(super) fn handle_login_reply(
        &mut self,
        now: Time,
        reply: &Message,
    ) -> Result<(), DropReason> {
        let State::LoggingIn(attempt) = &mut self.state else {
            return Err(DropReason::UnaskedReply);
        };
        if !reply.header.is_reply() || reply.header.counter != attempt.counter {
            return Err(DropReason::UnaskedReply);
        }
        if reply.header.retransmissions == 0 {
            self.clock.note_round_trip(now.since(attempt.first_sent_at));
        }
        match reply.result().ok_or(DropReason::Malformed)? {
            result::DONE => return self.handle_welcome(now, reply),
            result::CHALLENGE => {
                let challenge = login::fixed(reply, tag::CHALLENGE).ok_or(DropReason::Malformed)?;
                let wait = if attempt.rounds == 0 { Duration::ZERO } else { FIRST_RESEND_AFTER };
                attempt.next_round(challenge, now + wait);
            }
            code => {
                attempt.next_round([0; CHALLENGE_BYTES], now + pause(attempt.rounds));
                // A restored registry may know this serial by another ID, which registering finds.
                if std::mem::replace(&mut self.config.id, Id::UNREGISTERED) == Id::UNREGISTERED {
                    let reason = Reason::from_code(code).unwrap_or(Reason::Unable);
                    self.events.push_back(Event::LoginRefused(reason));
                }
            }
        }
        Ok(())
    }

    pub(super) fn handle_key(&mut self, now: Time, request: &Message) -> Result<(), DropReason> {
        let State::LoggedIn(session) = &mut self.state else { return Err(DropReason::NotLoggedIn) };
        let wrapped = request.field(tag::MESSAGE_KEY).ok_or(DropReason::EncryptionRequired)?;
        let key = session.wrapper.unwrap(wrapped).ok_or(DropReason::DecryptionError)?;
        let number = key.number();
        if number < session.keys.current.number() {
            return Err(DropReason::Replayed);
        }
        if number > session.keys.current.number() {
            session.keys.replace(now, key);
        }
        let issue =
            Header::request(request.header.sender, self.config.id, Command::Transfer, number);
        let reply = (Writer::new(&issue.reply(self.config.id)).envelope(tag::FULLY_ENCRYPTED))
            .field(tag::RESULT, &[result::DONE])
            .field(tag::MESSAGE_KEY, &number.to_be_bytes());
        session.key_reply = Some(reply.finish());
        Ok(())
    }

    fn handle_welcome(&mut self, now: Time, reply: &Message) -> Result<(), DropReason> {
        let secret = &self.config.secret.secret;
        let login = self.login().ok_or(DropReason::UnaskedReply)?;
        let welcome = Welcome::read(reply).ok_or(DropReason::Malformed)?;
        if welcome.nonce != login.nonce || !login::is_proven(reply.bytes(), secret) {
            return Err(DropReason::DecryptionError);
        }
        let wrapper = KeyWrapper::new(secret, &login);
        let key = wrapper.unwrap(&welcome.key).ok_or(DropReason::DecryptionError)?;
        let keepalive = welcome.keepalive.max(Duration::from_millis(10));
        self.state = State::LoggedIn(NodeSession {
            keys: Keyring::new(key),
            permission: welcome.permission,
            plain_allowed: welcome.plain_allowed,
            heard_at: now,
            key_reply: None,
            wrapper,
            keepalive,
            keepalive_at: now + keepalive,
        });
        if self.node_run.replace(welcome.run).is_some_and(|run| run != welcome.run) {
            self.responder.forget_sender(self.node());
            self.requester.handle_restart(is_data_for_a_node);
        }
        self.config.id = welcome.id;
        self.store.insert(tag::ID, welcome.id.as_bytes().to_vec().into());
        self.clock.set(now, welcome.unix_micros);
        self.events.push_back(Event::LoggedIn(welcome.id));
        Ok(())
    }

    fn login(&self) -> Option<Login> {
        let State::LoggingIn(attempt) = &self.state else { return None };
        Some(Login {
            serial: self.config.secret.serial,
            description: self.store.description(),
            cipher: self.config.cipher,
            run: self.run,
            nonce: attempt.nonce,
            challenge: attempt.challenge,
        })
    }
}

fn pause(tries: u8) -> Duration {
    (FIRST_RESEND_AFTER * (1 << tries.min(4))).min(MAX_LOGIN_PAUSE)
}
