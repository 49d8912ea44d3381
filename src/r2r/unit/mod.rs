//! A robot unit, without I/O: give it messages and the time, and take messages and events.

mod clock;
mod serve;
mod session;
mod store;

use std::collections::VecDeque;

use clock::Clock;
pub use serve::{Action, Job, Upgrade};
use session::{LoginAttempt, NodeSession, State};
pub use store::TagStore;

use super::drops::{DropReason, Drops};
use super::exchange::{Requester, Responder};
use super::login::{Description, Run};
use super::profile::{DEFAULT_RESEND_LIMIT, MAX_MESSAGE_BYTES, MAX_WIRE_BYTES, status};
use super::wire::{Header, Message};
use super::{
    Cipher, Command, Field, Id, Protection, Reason, Refusal, Request, RequestError, SecretFile,
    Ticket, tag,
};
use crate::identity::random_bytes;
use crate::time::Time;

#[derive(Clone, Debug)]
pub struct Config {
    pub secret: SecretFile,
    pub description: Description,
    pub cipher: Cipher,
    pub over_tcp: bool,
    /// From an earlier run, or [`Id::UNREGISTERED`].
    pub id: Id,
    /// Past every counter of the previous run. See [`Unit::next_counter`].
    pub first_counter: u32,
}

impl Config {
    /// A unit on UDP with 3DES, which remembers no earlier run.
    pub fn new(secret: SecretFile) -> Config {
        Config {
            secret,
            description: Description::default(),
            cipher: Cipher::default(),
            over_tcp: false,
            id: Id::UNREGISTERED,
            first_counter: u32::from_be_bytes(random_bytes()),
        }
    }
}

#[derive(Debug)]
pub enum Event {
    LoggedIn(Id),
    /// The unit keeps trying. Nothing proves that the node sent this.
    LoginRefused(Reason),
    /// The node fell silent or forgot the unit, which is logging in again.
    Disconnected,
    LoggedOut,
    Outcome(Ticket, Result<Vec<Field>, RequestError>),
    /// Decide on it, then call [`Unit::finish`].
    Job(Job),
}

pub struct Unit {
    config: Config,
    run: Run,
    node_run: Option<Run>,
    state: State,
    clock: Clock,
    requester: Requester,
    responder: Responder,
    store: TagStore,
    /// The keepalive or log-out under way, whose outcome is not the application's.
    keepalive: Option<Ticket>,
    logout: Option<Ticket>,
    keepalive_sent_at: Time,
    events: VecDeque<Event>,
    drops: Drops,
}

impl Unit {
    /// Starts logging in at the first [`poll_transmit`](Unit::poll_transmit).
    pub fn new(now: Time, config: Config) -> Result<Unit, Refusal> {
        let store = TagStore::with_parameters(config.secret.serial, &config.description)?;
        Ok(Unit {
            run: random_bytes(),
            node_run: None,
            state: State::LoggingIn(LoginAttempt::new(now)),
            clock: Clock::default(),
            requester: Requester::new(config.first_counter, config.over_tcp, MAX_MESSAGE_BYTES + 1),
            responder: Responder::new(MAX_MESSAGE_BYTES),
            store,
            keepalive: None,
            logout: None,
            keepalive_sent_at: now,
            events: VecDeque::new(),
            drops: Drops::default(),
            config,
        })
    }

    /// Queues a request. Its [`Event::Outcome`] always follows, once.
    pub fn request(&mut self, request: Request) -> Result<Ticket, RequestError> {
        request.check_tags()?;
        if matches!(request.command, Command::Create | Command::LogOut) {
            return Err(Refusal::new(Reason::Malformed, "the unit logs in and out itself").into());
        }
        match &self.state {
            State::LoggedOut => Err(Reason::NotLoggedIn.into()),
            State::LoggedIn(NodeSession { plain_allowed: false, .. })
                if request.protection == Protection::Plain =>
            {
                Err(Reason::EncryptionRequired.into())
            }
            _ => self.requester.submit(request, None),
        }
    }

    /// Takes one datagram, or one message of the stream, from the node.
    pub fn handle_message(&mut self, now: Time, bytes: &mut [u8]) {
        if let Err(reason) = self.receive(now, bytes) {
            self.drops.count(reason);
        }
        let awaits_keepalive = self.keepalive.is_some();
        self.collect_outcomes();
        let answers_first_copy = Header::peek(bytes).is_ok_and(|reply| reply.retransmissions == 0);
        if awaits_keepalive && self.keepalive.is_none() && answers_first_copy {
            self.clock.note_round_trip(now.since(self.keepalive_sent_at));
        }
    }

    /// The next message for the node. Also runs the timers, so call it until it gives `None`
    /// after every other call, and at the [`deadline`](Unit::deadline).
    pub fn poll_transmit(&mut self, now: Time) -> Option<Vec<u8>> {
        self.responder.handle_timeout(now);
        self.requester.resend_limit = self.store.resend_limit().unwrap_or(DEFAULT_RESEND_LIMIT);
        self.keep_alive(now);
        loop {
            let State::LoggedIn(session) = &mut self.state else {
                let login = self.poll_login(now);
                self.collect_outcomes();
                return login;
            };
            let (id, level) = (self.config.id, session.permission);
            let next = (session.key_reply.take())
                .or_else(|| self.responder.poll_reply())
                .or_else(|| self.requester.poll_transmit(now, id, level));
            let Some(mut message) = next else {
                if self.collect_outcomes() {
                    continue;
                }
                return None;
            };
            Header::of_mut(&mut message).set_over_tcp(self.config.over_tcp);
            let envelope_at = Message::parse(&message).expect("we wrote it").envelope_at();
            match envelope_at.map_or(Ok(()), |at| session.keys.current.seal(&mut message, at)) {
                Ok(()) => return Some(message),
                // The node's new key never came. Logging in fetches one.
                Err(reason) => {
                    self.drops.count(reason);
                    self.handle_disconnect(now);
                }
            }
        }
    }

    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    pub fn deadline(&self) -> Time {
        self.responder.deadline().min(match &self.state {
            State::LoggingIn(attempt) => attempt.due_at,
            State::LoggedIn(session) => session.deadline().min(self.requester.deadline()),
            State::LoggedOut => Time::NEVER,
        })
    }

    /// [`Id::UNREGISTERED`] until the first login.
    pub fn id(&self) -> Id {
        self.config.id
    }

    pub fn node(&self) -> Id {
        self.config.secret.node
    }

    pub fn is_logged_in(&self) -> bool {
        self.session().is_some()
    }

    /// How many keys the node has replaced since this login.
    pub fn key_number(&self) -> Option<u32> {
        self.session().map(|session| session.keys.current.number())
    }

    /// The node's wall clock, as it last told the unit, with half a round trip added.
    pub fn unix_micros(&self, now: Time) -> Option<i64> {
        self.clock.unix_micros(now)
    }

    /// A later run must start past this, or receivers could take its requests for resends.
    pub fn next_counter(&self) -> u32 {
        self.requester.next_counter()
    }

    pub fn store(&self) -> &TagStore {
        &self.store
    }

    pub fn store_mut(&mut self) -> &mut TagStore {
        &mut self.store
    }

    pub fn drops(&self) -> &Drops {
        &self.drops
    }

    /// Whether it holds no request of the application, and none that it has received.
    pub fn is_idle(&self) -> bool {
        let own = self.keepalive.iter().chain(&self.logout).count();
        self.requester.unfinished() == own
            && self.responder.remembered() + self.responder.held_bytes() == 0
    }

    fn receive(&mut self, now: Time, bytes: &mut [u8]) -> Result<(), DropReason> {
        if bytes.len() > MAX_WIRE_BYTES {
            return Err(DropReason::TooLarge);
        }
        let message = Message::parse(bytes)?;
        if message.command == Command::Create {
            return self.handle_login_reply(now, &message);
        }
        let (header, envelope_at) = (*message.header, message.envelope_at());
        let State::LoggedIn(session) = &mut self.state else { return Err(DropReason::NotLoggedIn) };
        if header.receiver != self.config.id {
            return Err(DropReason::UnknownReceiver);
        }
        let Some(at) = envelope_at else { return self.receive_plain(now, &message) };
        match session.keys.open(now, bytes, at) {
            Ok(length) => {
                session.heard_at = now;
                self.dispatch(now, &Message::parse(&bytes[..length]).expect("it is open"))
            }
            Err(reason) => {
                if reason == DropReason::DecryptionError && !header.is_reply() {
                    let request = Message::parse(bytes).expect("only the envelope changed");
                    self.responder.reply_with(&request, Reason::DecryptionError as u8);
                }
                Err(reason)
            }
        }
    }

    fn receive_plain(&mut self, now: Time, message: &Message) -> Result<(), DropReason> {
        let header = message.header;
        if header.sender == self.node() {
            // Of the node's requests only this one is plain, since a wrapped key proves itself.
            if !header.is_reply() {
                return self.handle_key(now, message);
            }
            let is_hint = message.result() == Some(Reason::NotLoggedIn as u8);
            if is_hint && self.requester.awaits(header) {
                self.handle_disconnect(now);
                return Ok(());
            }
        } else if self.session().is_some_and(|session| !session.plain_allowed) {
            return Err(DropReason::EncryptionRequired);
        }
        self.dispatch(now, message)
    }

    fn dispatch(&mut self, now: Time, message: &Message) -> Result<(), DropReason> {
        if message.header.is_reply() {
            return self.requester.handle_reply(now, message);
        }
        if let Some(incoming) = self.responder.handle_request(now, message)? {
            self.serve(now, incoming);
        }
        Ok(())
    }

    /// Gives whether there were any.
    fn collect_outcomes(&mut self) -> bool {
        let mut any = false;
        while let Some((ticket, outcome)) = self.requester.poll_outcome() {
            any = true;
            if self.logout.take_if(|own| *own == ticket).is_some() {
                self.end_session();
            } else if self.keepalive.take_if(|own| *own == ticket).is_none() {
                self.events.push_back(Event::Outcome(ticket, outcome));
            }
        }
        any
    }

    fn session(&self) -> Option<&NodeSession> {
        match &self.state {
            State::LoggedIn(session) => Some(session),
            _ => None,
        }
    }
}

/// Whether the node would publish this twice, if it were resent after a restart. The unit's own
/// node serves transfers to any node, and records an alarm once.
fn is_data_for_a_node(header: &Header, fields: &[Field]) -> bool {
    header.receiver.is_node()
        && header.command == Command::Transfer as u8
        && !header.has(status::ALARM)
        && fields.first().is_none_or(|field| field.tag != tag::FUNCTION_QUERY)
}
