//! Finds a hub: handshakes with each address in turn, with jittered back-off between rounds.

use std::collections::{BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use crate::client::Error;
use crate::identity::{Credential, PublicKey, SecretKey};
use crate::ledger::DropReason;
use crate::net::Outbox;
use crate::session::handshake::{Initiator, preferred_ciphers};
use crate::session::{Endpoint, HubClock, Session};
use crate::time::Time;
use crate::wire::control::{Refusal, RefusalCode};
use crate::wire::datagram::{ConnectionId, Kind, VERSION};
use crate::wire::hello::{Answer, Hello};

const FIRST_PAUSE: Duration = Duration::from_millis(500);
/// Short enough that a hub which returns has its flows back within three seconds.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// The head start that each address has over the next.
const STAGGER: Duration = Duration::from_millis(100);
/// Answers to this many rounds are still taken, since a busy hub or a bad link answers late.
const OPEN_ROUNDS: usize = 4;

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
    /// These cannot be authenticated, so they only improve an error message.
    wrong_hubs: BTreeSet<SocketAddr>,
    put_off: Option<Refusal>,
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
            wrong_hubs: BTreeSet::new(),
            put_off: None,
        }
    }

    pub fn name(&self) -> &str {
        &self.hello.name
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
        (self.wrong_hubs, self.put_off) = (BTreeSet::new(), None);
    }

    pub fn stop(&mut self) {
        self.next_dial = Time::NEVER;
        self.attempts = VecDeque::new();
    }

    #[inline]
    pub fn foresee(&self, prefetch: impl Fn(*const u8)) {
        crate::cache::whole(Some(&self.next_dial), prefetch);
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
    ) -> Result<(), Error> {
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

    /// A session if this is a welcome; an error if it is a refusal that trying again cannot change.
    pub fn handle_reply(
        &mut self,
        now: Time,
        (kind, number): (Kind, u32),
        datagram: &[u8],
        endpoint: &mut Endpoint,
    ) -> Result<Option<Box<Session>>, Refusal> {
        let Some(attempt) = self.attempts.iter_mut().find(|attempt| attempt.number == number)
        else {
            endpoint.ledger.count(DropReason::UnknownConnection);
            return Ok(None);
        };
        match (
            kind,
            (kind == Kind::Welcome).then(|| attempt.initiator.read_answer(datagram)).flatten(),
        ) {
            (Kind::Cookie, _) if attempt.initiator.set_cookie(datagram) => {
                endpoint.outbox.push_copy(attempt.hub.into(), true, attempt.initiator.datagram());
            }
            (Kind::WrongHub, _) => _ = self.wrong_hubs.insert(attempt.hub),
            (_, Some(Answer::Welcome(welcome))) if welcome.is_usable() => {
                let secrets = attempt.initiator.secrets(&welcome);
                let clock =
                    HubClock::from_exchange(attempt.sent, Time::from_nanos(welcome.hub_nanos), now);
                let path = attempt.hub.into();
                let session = Session::at_client(
                    now,
                    welcome.connection,
                    path,
                    &secrets,
                    (welcome.timers, clock),
                );
                return Ok(Some(Box::new(session)));
            }
            (_, Some(Answer::Welcome(_))) => {
                return Err(Refusal::new(
                    RefusalCode::Incompatible,
                    "the hub's terms are not usable; upgrade this client",
                ));
            }
            (_, Some(Answer::StillConnected {})) => {}
            (_, Some(Answer::Refused(refusal))) => match refusal.code {
                RefusalCode::UnknownIdentity
                | RefusalCode::Revoked
                | RefusalCode::Forbidden
                | RefusalCode::Incompatible => {
                    return Err(refusal);
                }
                _ => self.put_off = Some(refusal),
            },
            (_, None) => endpoint.ledger.count(DropReason::Unauthentic),
        }
        Ok(None)
    }

    pub fn obstacle(&self) -> (Error, bool) {
        let list = |hubs: Vec<&SocketAddr>| {
            hubs.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
        };
        match &self.put_off {
            Some(refusal) => (refusal.clone().into(), false),
            None if self.wrong_hubs.is_empty() => {
                (Error::Unreachable { hubs: list(self.hubs.iter().collect()) }, false)
            }
            None => {
                let everywhere = self.hubs.iter().all(|hub| self.wrong_hubs.contains(hub));
                (Error::WrongHub { hubs: list(self.wrong_hubs.iter().collect()) }, everywhere)
            }
        }
    }
}
