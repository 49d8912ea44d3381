//! Sends a hello on each path that `paths` wants tried, and makes sense of the answers.

use std::net::SocketAddr;
use std::time::Duration;

use ring::hmac;

use super::paths::{ANSWER_TIME, Move, Obstacle, Paths, Search};
use crate::client::error::{Error, Result};
use crate::identity::{Credential, PublicKey, SecretKey};
use crate::ledger::DropReason;
use crate::net::{Outbox, Path};
use crate::session::handshake::{Initiator, preferred_ciphers};
use crate::session::{Endpoint, HubClock, Session, Setup};
use crate::time::Time;
use crate::wire::control::{Refusal, RefusalCode};
use crate::wire::datagram::{Header, Kind, VERSION};
use crate::wire::features::Features;
use crate::wire::hello::{Answer, Hello, Welcome};

pub enum Reply {
    Welcome {
        session: Box<Session>,
        welcome: Welcome,
        path: Path,
    },
    /// The connection is to move to a path with this round trip.
    Move(Move, Duration),
    /// Trying again cannot change this.
    Revoked(Refusal),
    /// That hub has not given this reason before. Dialling goes on.
    Refused(Refusal),
}

pub struct Dialer {
    pub paths: Paths,
    secret: SecretKey,
    hub_key: PublicKey,
    hello: Hello,
    random: fastrand::Rng,
    attempts: Vec<Attempt>,
    has_connected: bool,
}

struct Attempt {
    number: u32,
    path: Path,
    sent: Time,
    initiator: Initiator,
}

impl Dialer {
    pub fn new(now: Time, credential: &Credential, hubs: Vec<String>, seed: u64) -> Dialer {
        let mut random = fastrand::Rng::with_seed(seed);
        let hello = Hello {
            versions: vec![VERSION.into()],
            ciphers: preferred_ciphers(),
            name: credential.name.clone(),
            // Within what every JSON library holds exactly.
            instance: random.u64(..1 << 53),
            previous: None,
            probe: false,
            machine: None,
            group: None,
            reports: true,
            features: Features::ALL,
            software: concat!("flowhub ", env!("CARGO_PKG_VERSION")).into(),
        };
        Dialer {
            paths: Paths::new(now, hubs, random.fork()),
            secret: credential.secret.clone(),
            hub_key: credential.hub_key,
            hello,
            random,
            attempts: Vec::new(),
            has_connected: false,
        }
    }

    /// A number that no other client draws, and from which no one can work out its instance.
    pub fn stream_id(&self, number: u64) -> u64 {
        let input = [self.hello.instance, number].map(u64::to_be_bytes);
        let digest = ring::digest::digest(&ring::digest::SHA256, input.as_flattened());
        let start = digest.as_ref().first_chunk().expect("it has 32 bytes");
        // Within what every JSON library holds exactly.
        u64::from_be_bytes(*start) >> 11
    }

    pub fn name(&self) -> &str {
        &self.hello.name
    }

    /// Has later connections placed for the first group that the client joins.
    pub fn set_group(&mut self, group: &str) {
        self.hello.group.get_or_insert_with(|| group.into());
    }

    /// False if that is the key in use.
    pub fn change_key(&mut self, secret: SecretKey) -> bool {
        self.attempts.clear();
        std::mem::replace(&mut self.secret, secret).as_bytes() != self.secret.as_bytes()
    }

    /// The hub learns nothing of the id itself, and a new key for the client changes nothing.
    pub fn set_boot_id(&mut self, boot_id: &[u8]) {
        let key =
            hmac::Key::new(hmac::HMAC_SHA256, &[&self.hub_key.0, self.name().as_bytes()].concat());
        let tag = hmac::sign(&key, &[b"flowhub machine ", boot_id].concat());
        let bytes = tag.as_ref().first_chunk().expect("SHA-256 gives 32 bytes");
        self.hello.machine = Some(u64::from_be_bytes(*bytes) >> 11);
    }

    /// Sends the hellos that are due in this search.
    #[cold]
    pub fn dial(
        &mut self,
        now: Time,
        search: Search,
        session: Option<&mut Session>,
        outbox: &mut Outbox,
    ) -> Result<()> {
        if search != self.paths.search() {
            self.paths.begin(now, search);
        }
        self.attempts.retain(|it| now < it.sent + ANSWER_TIME && search != Search::Nothing);
        self.hello.previous = session.as_deref().map(Session::id);
        session.into_iter().for_each(|session| session.set_has_spare_path(self.paths.has_spare()));
        self.hello.probe = search != Search::AnyHub;
        while let Some(path) = self.paths.poll_hello(now) {
            let number = self.random.u32(..);
            let initiator = Initiator::new(&self.secret, &self.hub_key, number, &self.hello)
                .ok_or_else(|| Error::invalid("the credential's name or hub key is not usable"))?;
            outbox.push_copy(path, true, initiator.datagram());
            self.attempts.push(Attempt { number, path, sent: now, initiator });
        }
        Ok(())
    }

    /// The answers to earlier hellos say nothing of this connection.
    pub fn handle_connected(&mut self, now: Time, path: Path) {
        (self.attempts, self.has_connected) = (Vec::new(), true);
        self.paths.handle_connected(now, path.socket);
    }

    pub fn handle_reply(
        &mut self,
        now: Time,
        from: SocketAddr,
        (kind, header, datagram): (Kind, &Header, &[u8]),
        session: Option<&Session>,
        endpoint: &mut Endpoint,
    ) -> Option<Reply> {
        let attempt = self.attempts.iter_mut().find(|it| it.number == header.attempt());
        let routed = attempt.and_then(|it| Some((self.paths.route(it.path.socket, from)?, it)));
        let Some((route, attempt)) = routed else {
            endpoint.ledger.count(DropReason::UnknownConnection);
            return None;
        };
        let (path, is_connected) = (attempt.path, session.is_some_and(Session::is_connected));
        let answer = (kind == Kind::Welcome).then(|| attempt.initiator.read_answer(datagram));
        let obstacle = match (kind, answer.flatten()) {
            (Kind::Cookie, _) if attempt.initiator.set_cookie(datagram) => {
                endpoint.outbox.push_copy(path, true, attempt.initiator.datagram());
                return None;
            }
            (Kind::WrongHub, _) => Obstacle::WrongHub,
            (_, None) => {
                endpoint.ledger.count(DropReason::Unauthentic);
                return None;
            }
            (_, Some(Answer::StillConnected {})) => {
                let is_silent = session?.is_silent(now);
                let planned = self.paths.handle_same_hub(now, path.socket, from, is_silent)?;
                return Some(Reply::Move(planned, now.since(attempt.sent)));
            }
            (_, Some(Answer::NotConnected {})) => {
                self.paths.handle_other_hub(path.socket);
                return None;
            }
            // A hub may not know of probes, or the connection may have recovered since the hello.
            (_, Some(Answer::Welcome(_))) if is_connected => {
                self.paths.handle_other_hub(path.socket);
                return None;
            }
            (_, Some(Answer::Welcome(welcome))) if welcome.is_usable() => {
                let secrets = attempt.initiator.secrets(&welcome);
                let clock =
                    HubClock::from_exchange(attempt.sent, Time::from_nanos(welcome.hub_nanos), now);
                let setup = Setup {
                    id: welcome.connection,
                    route,
                    secrets: &secrets,
                    timers: welcome.timers,
                    features: welcome.features,
                    hub_clock: Some(clock),
                };
                let session = Box::new(Session::new(now, setup));
                return Some(Reply::Welcome { session, welcome, path });
            }
            (_, Some(Answer::Refused(refusal))) => Obstacle::Refused(refusal),
            (_, Some(Answer::Welcome(_))) => Obstacle::Refused(Refusal::new(
                RefusalCode::Incompatible,
                "the hub's terms are not usable; upgrade this client",
            )),
        };
        match obstacle {
            // The connection's own hub says when the credential is no longer good.
            Obstacle::Refused(_) if is_connected && obstacle.is_lasting() => {
                self.paths.handle_other_hub(path.socket);
                None
            }
            _ if is_connected => None,
            Obstacle::Refused(refusal) if refusal.code == RefusalCode::Revoked => {
                Some(Reply::Revoked(refusal))
            }
            obstacle => {
                let hubs = self.paths.handle_obstacle(now, path.socket, &obstacle)?.to_string();
                Some(Reply::Refused(match obstacle {
                    Obstacle::Refused(refusal) => refusal,
                    Obstacle::WrongHub => {
                        Refusal::new(RefusalCode::UnknownIdentity, Error::WrongHub { hubs })
                    }
                }))
            }
        }
    }

    /// The best account of why there is no connection, and whether a first one is not worth
    /// waiting for, since every hub has refused the credential.
    pub fn obstacle(&self) -> (Error, bool) {
        let (error, is_everywhere) = self.paths.obstacle();
        (error, is_everywhere && !self.has_connected)
    }
}
