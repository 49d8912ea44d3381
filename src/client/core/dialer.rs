//! Finds a hub: handshakes with each address in turn, with jittered back-off between rounds.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use ring::hmac;

use crate::client::error::{Error, Result};
use crate::identity::{Credential, PublicKey, SecretKey};
use crate::ledger::DropReason;
use crate::net::{Outbox, Route};
use crate::session::handshake::{Initiator, preferred_ciphers};
use crate::session::{Endpoint, HubClock, Session, Setup};
use crate::time::Time;
use crate::wire::control::{Refusal, RefusalCode};
use crate::wire::datagram::{ConnectionId, Header, Kind, VERSION};
use crate::wire::features::Features;
use crate::wire::hello::{Answer, Hello};

const FIRST_PAUSE: Duration = Duration::from_millis(500);
/// Short enough that a hub which returns has its flows back within three seconds.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// The head start that each address has over the next.
const STAGGER: Duration = Duration::from_millis(100);
/// Answers to this many rounds are still taken, since a busy hub or a bad link answers late.
const OPEN_ROUNDS: usize = 4;

/// A hub that has answered none of the hellos in this time is no longer said to refuse them.
const REFUSAL_MEMORY: Duration = Duration::from_secs(10);

pub enum Reply {
    Welcome {
        session: Box<Session>,
        takes_reports: bool,
    },
    /// Trying again cannot change this.
    Revoked(Refusal),
    /// That hub has not given this reason before. Dialling goes on.
    Refused(Refusal),
}

pub struct Dialer {
    pub hubs: Vec<SocketAddr>,
    secret: SecretKey,
    hub_key: PublicKey,
    hello: Hello,
    random: fastrand::Rng,
    attempts: VecDeque<Attempt>,
    next_dial: Time,
    next_hub: usize,
    pause: Duration,
    /// Each hub's latest refusal, and when it came.
    refusals: BTreeMap<SocketAddr, (Time, Obstacle)>,
    has_connected: bool,
}

#[derive(PartialEq)]
enum Obstacle {
    /// This cannot be authenticated.
    WrongHub,
    Refused(Refusal),
}

impl Obstacle {
    /// Whether it lasts until someone changes the hub or the credential.
    fn is_lasting(&self) -> bool {
        use RefusalCode::*;
        match self {
            Obstacle::WrongHub => true,
            Obstacle::Refused(refusal) => {
                matches!(refusal.code, UnknownIdentity | Forbidden | Incompatible | Invalid)
            }
        }
    }
}

struct Attempt {
    number: u32,
    hub: SocketAddr,
    sent: Time,
    initiator: Initiator,
}

impl Dialer {
    pub fn new(now: Time, credential: &Credential, hubs: Vec<SocketAddr>, seed: u64) -> Dialer {
        let mut random = fastrand::Rng::with_seed(seed);
        let hello = Hello {
            versions: vec![VERSION.into()],
            ciphers: preferred_ciphers(),
            name: credential.name.clone(),
            // Within what every JSON library holds exactly.
            instance: random.u64(..1 << 53),
            previous: None,
            machine: None,
            reports: true,
            features: Features::ALL,
            software: concat!("flowhub ", env!("CARGO_PKG_VERSION")).into(),
        };
        Dialer {
            hubs,
            secret: credential.secret.clone(),
            hub_key: credential.hub_key,
            hello,
            random,
            attempts: VecDeque::new(),
            next_dial: now,
            next_hub: 0,
            pause: FIRST_PAUSE,
            refusals: BTreeMap::new(),
            has_connected: false,
        }
    }

    pub fn name(&self) -> &str {
        &self.hello.name
    }

    /// Keyed with the credential's secret, so that the hub learns nothing of the id itself.
    pub fn set_boot_id(&mut self, boot_id: &[u8]) {
        let key = hmac::Key::new(hmac::HMAC_SHA256, self.secret.as_bytes());
        let tag = hmac::sign(&key, &[b"flowhub machine ", boot_id].concat());
        let bytes = tag.as_ref().first_chunk().expect("SHA-256 gives 32 bytes");
        self.hello.machine = Some(u64::from_be_bytes(*bytes) >> 11);
    }

    /// A whole fleet loses its hub at one moment, so even the first try is spread out.
    pub fn start(&mut self, now: Time) {
        if self.next_dial == Time::NEVER {
            (self.next_hub, self.pause) = (0, FIRST_PAUSE);
            self.next_dial = now + (FIRST_PAUSE / 2).mul_f64(self.random.f64());
        }
    }

    /// What stood in the way of this connection says nothing of the next.
    pub fn handle_connected(&mut self) {
        self.stop();
        (self.refusals, self.has_connected) = (BTreeMap::new(), true);
    }

    pub fn stop(&mut self) {
        self.next_dial = Time::NEVER;
        self.attempts = VecDeque::new();
    }

    #[inline]
    pub fn prefetch(&self, prefetch: impl Fn(*const u8)) {
        crate::cache::prefetch_value(Some(&self.next_dial), prefetch);
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        self.next_dial
    }

    pub fn dial(
        &mut self,
        now: Time,
        previous: Option<ConnectionId>,
        outbox: &mut Outbox,
    ) -> Result<()> {
        self.refusals.retain(|_, (at, _)| now < *at + REFUSAL_MEMORY);
        if let Some(&hub) = self.hubs.get(self.next_hub) {
            self.hello.previous = previous;
            let number = self.random.u32(..);
            let initiator = Initiator::new(&self.secret, &self.hub_key, number, &self.hello)
                .ok_or_else(|| Error::invalid("the credential's name or hub key is not usable"))?;
            outbox.push_copy(hub.into(), true, initiator.datagram());
            if self.attempts.len() >= OPEN_ROUNDS * self.hubs.len() {
                self.attempts.pop_front();
            }
            self.attempts.push_back(Attempt { number, hub, sent: now, initiator });
        }
        self.next_hub += 1;
        self.next_dial = now + STAGGER;
        if self.next_hub >= self.hubs.len() {
            self.next_hub = 0;
            self.next_dial = now + self.pause.mul_f64(0.6 + 0.4 * self.random.f64());
            self.pause = self.pause.mul_f64(1.3).min(LONGEST_PAUSE);
        }
        Ok(())
    }

    pub fn handle_reply(
        &mut self,
        now: Time,
        kind: Kind,
        header: &Header,
        datagram: &[u8],
        endpoint: &mut Endpoint,
    ) -> Option<Reply> {
        let Some(attempt) = self.attempts.iter_mut().find(|it| it.number == header.attempt())
        else {
            endpoint.ledger.count(DropReason::UnknownConnection);
            return None;
        };
        let answer = (kind == Kind::Welcome).then(|| attempt.initiator.read_answer(datagram));
        let obstacle = match (kind, answer.flatten()) {
            (Kind::Cookie, _) if attempt.initiator.set_cookie(datagram) => {
                endpoint.outbox.push_copy(attempt.hub.into(), true, attempt.initiator.datagram());
                return None;
            }
            (Kind::WrongHub, _) => Obstacle::WrongHub,
            (_, Some(Answer::Welcome(welcome))) if welcome.is_usable() => {
                let secrets = attempt.initiator.secrets(&welcome);
                let clock =
                    HubClock::from_exchange(attempt.sent, Time::from_nanos(welcome.hub_nanos), now);
                let setup = Setup {
                    id: welcome.connection,
                    route: Route::Udp(attempt.hub.into()),
                    secrets: &secrets,
                    timers: welcome.timers,
                    features: welcome.features,
                    hub_clock: Some(clock),
                };
                let session = Box::new(Session::new(now, setup));
                return Some(Reply::Welcome { session, takes_reports: welcome.reports });
            }
            (_, Some(Answer::Welcome(_))) => Obstacle::Refused(Refusal::new(
                RefusalCode::Incompatible,
                "the hub's terms are not usable; upgrade this client",
            )),
            (_, Some(Answer::StillConnected {})) => {
                self.refusals.remove(&attempt.hub);
                return None;
            }
            (_, Some(Answer::Refused(refusal))) if refusal.code == RefusalCode::Revoked => {
                return Some(Reply::Revoked(refusal));
            }
            (_, Some(Answer::Refused(refusal))) => Obstacle::Refused(refusal),
            (_, None) => {
                endpoint.ledger.count(DropReason::Unauthentic);
                return None;
            }
        };
        let hub = attempt.hub;
        let is_news = obstacle.is_lasting()
            && self.refusals.get(&hub).is_none_or(|known| known.1 != obstacle);
        let refusal = match &obstacle {
            Obstacle::Refused(refusal) => refusal.clone(),
            Obstacle::WrongHub => Refusal::new(
                RefusalCode::UnknownIdentity,
                Error::WrongHub { hubs: hub.to_string() },
            ),
        };
        self.refusals.insert(hub, (now, obstacle));
        is_news.then_some(Reply::Refused(refusal))
    }

    /// The best account of why there is no connection, and whether a first one is not worth
    /// waiting for, since every hub has refused the credential.
    pub fn obstacle(&self) -> (Error, bool) {
        let of = |hub: &SocketAddr| self.refusals.get(hub).map(|(_, obstacle)| obstacle);
        let list = |hubs: Vec<&SocketAddr>| {
            hubs.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
        };
        let obstacles = self.hubs.iter().filter_map(of);
        let error = match obstacles.min_by_key(|it| (**it == Obstacle::WrongHub, it.is_lasting())) {
            Some(Obstacle::Refused(refusal)) => refusal.clone().into(),
            Some(Obstacle::WrongHub) => Error::WrongHub {
                hubs: list(self.hubs.iter().filter(|hub| of(hub).is_some()).collect()),
            },
            None => return (Error::Unreachable { hubs: list(self.hubs.iter().collect()) }, false),
        };
        let everywhere = self.hubs.iter().all(|hub| of(hub).is_some_and(Obstacle::is_lasting));
        (error, everywhere && !self.has_connected)
    }
}
