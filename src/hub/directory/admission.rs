//! Answers hellos: a cookie under load, a refusal with its reason, or a welcome.

use std::collections::HashSet;

use ring::hmac;
use zerocopy::IntoBytes;

use super::failures::FailureLimiter;
use super::machines::Machine;
use super::{Client, Directory, check_limit, invalid, mistakes};
use crate::hub::message::{Acceptance, Command, ConnectionKey};
use crate::identity::{self, Enrollment, PublicKey, Role, SecretKey};
use crate::ledger::DropReason;
use crate::net::Path;
use crate::session::handshake::{Cookie, Envelope, Responder, choose_cipher};
use crate::time::Time;
use crate::wire::control::{Refusal, RefusalCode};
use crate::wire::datagram::{ConnectionId, Header, Kind, VERSION};
use crate::wire::hello::{Answer, Cipher, Farewell, Hello, Welcome};

/// A cookie is good for this period and the next.
const COOKIE_PERIOD_NANOS: i64 = 30_000_000_000;
/// Past the limit, for the local operator: a full hub must still take a hold.
const SPARE_CONNECTIONS: usize = 16;

pub struct Gate {
    secret: SecretKey,
    cookie_key: hmac::Key,
    /// The ephemeral keys of the handshakes that have been answered and have not taken effect.
    pending: HashSet<[u8; 32]>,
    failures: FailureLimiter,
    /// Names with a credential of their own, which no pattern's credential may take.
    enrolled_alone: HashSet<String>,
}

/// A hello that has been opened, and waits for the registry's word on its key.
pub struct Knock {
    shard: usize,
    path: Path,
    ephemeral: [u8; 32],
    /// Whether it had a valid cookie, and so truly comes from its address.
    has_cookie: bool,
    responder: Responder,
}

impl Knock {
    pub fn client_key(&self) -> PublicKey {
        self.responder.client_key
    }
}

impl Gate {
    pub fn new(secret: SecretKey) -> Gate {
        let cookie_key = hmac::Key::generate(hmac::HMAC_SHA256, &ring::rand::SystemRandom::new());
        let cookie_key = cookie_key.expect("the kernel gives random bytes");
        Gate {
            secret,
            cookie_key,
            pending: HashSet::new(),
            failures: FailureLimiter::default(),
            enrolled_alone: HashSet::new(),
        }
    }

    pub fn secret(&self) -> &SecretKey {
        &self.secret
    }

    pub fn pending(&self) -> usize {
        self.pending.len()
    }

    pub fn settle(&mut self, ephemeral: &[u8; 32]) {
        self.pending.remove(ephemeral);
    }

    fn handle_failure(&mut self, now: Time, path: Path, has_cookie: bool) {
        if has_cookie {
            self.failures.handle_failure(now, path.remote.ip());
        }
    }

    /// Only one who receives at `path` can learn it, and it fits one ephemeral key.
    fn cookie(&self, period: i64, path: Path, envelope: &Envelope) -> Cookie {
        let message =
            [format!("{period} {} ", path.remote).as_bytes(), envelope.ephemeral].concat();
        *hmac::sign(&self.cookie_key, &message)
            .as_ref()
            .first_chunk()
            .expect("SHA-256 gives 32 bytes")
    }
}

impl Directory {
    /// Opens a hello that came in on `shard`. `busy` says that hellos are queueing up, so that the
    /// costly part is done only for addresses that have shown themselves real.
    pub fn handle_hello(
        &mut self,
        now: Time,
        (shard, path): (usize, Path),
        datagram: &[u8],
        busy: bool,
    ) -> Option<Knock> {
        let envelope = Envelope::parse(datagram)?;
        let head = |kind| Header::handshake(kind, envelope.attempt);
        if self.gate.pending.contains(envelope.ephemeral) {
            self.drops.add(DropReason::Replayed, 1);
            return None;
        }
        let period = now.nanos() / COOKIE_PERIOD_NANOS;
        let cookie = |period| self.gate.cookie(period, path, &envelope);
        let has_cookie = *envelope.cookie != Cookie::default()
            && [period, period - 1].map(cookie).contains(envelope.cookie);
        if has_cookie && !self.gate.failures.allows(now, path.remote.ip()) {
            self.drops.add(DropReason::HandshakeOverload, 1);
            return None;
        }
        let is_loaded = busy || self.gate.pending() >= self.settings.limits.pending_handshakes / 2;
        if is_loaded && !has_cookie {
            let reply = [head(Kind::Cookie).as_bytes(), &cookie(period)].concat();
            self.command(shard, Command::Transmit(path, reply));
            self.drops.add(DropReason::HandshakeOverload, 1);
            return None;
        }
        let reply = match Responder::unseal(&self.gate.secret, &envelope).map(Responder::parse) {
            Some(Ok(responder)) => {
                let ephemeral = *envelope.ephemeral;
                return Some(Knock { shard, path, ephemeral, has_cookie, responder });
            }
            Some(Err(mut malformed)) => {
                self.drops.add(DropReason::HandshakeRefused, 1);
                let refusal = refuse_malformed(&malformed.hello);
                tracing::warn!(from = %path.remote, why = %refusal, "refused a connection");
                malformed.answer(&Answer::Refused(refusal))
            }
            None => {
                self.drops.add(DropReason::Unauthentic, 1);
                Some(head(Kind::WrongHub).as_bytes().to_vec())
            }
        };
        self.gate.handle_failure(now, path, has_cookie);
        self.command(shard, Command::Transmit(path, reply?));
        None
    }

    /// Keeps these names from the credentials of patterns, and cuts off those that have one.
    pub fn reserve_names(&mut self, enrolled_alone: HashSet<String>) {
        let is_intruder = |it: &Client| it.is_by_pattern && enrolled_alone.contains(&*it.name);
        let intruders = self.clients.iter().filter(|(_, client)| is_intruder(client));
        for key in intruders.map(|(&key, _)| key).collect::<Vec<_>>() {
            self.disconnect(key, Farewell::NameEnrolled);
        }
        self.gate.enrolled_alone = enrolled_alone;
    }

    /// Answers a hello, given what the registry knows of its key.
    pub fn admit(&mut self, now: Time, mut knock: Knock, enrollment: Option<Enrollment>) {
        if self.gate.pending.contains(&knock.ephemeral) {
            return self.drops.add(DropReason::Replayed, 1);
        }
        if self.gate.pending() >= self.settings.limits.pending_handshakes {
            return self.drops.add(DropReason::HandshakeOverload, 1);
        }
        if enrollment.is_none() && self.may_be_enrolling(now, knock.client_key()) {
            self.gate.handle_failure(now, knock.path, knock.has_cookie);
            return self.drops.add(DropReason::HandshakeRefused, 1);
        }
        let answer = match self.screen(&knock.responder.hello, enrollment) {
            Ok(_) if self.is_still_connected(&knock) => Answer::StillConnected {},
            Ok((enrollment, cipher)) => return self.welcome(now, knock, enrollment, cipher),
            Err(refusal) => {
                self.drops.add(DropReason::HandshakeRefused, 1);
                self.gate.handle_failure(now, knock.path, knock.has_cookie);
                let (name, from) = (&knock.responder.hello.name, knock.path.remote);
                tracing::warn!(name, %from, why = %refusal, "refused a connection");
                Answer::Refused(refusal)
            }
        };
        if let Some(datagram) = knock.responder.answer(&answer) {
            self.command(knock.shard, Command::Transmit(knock.path, datagram));
        }
    }

    /// The refusals leave out the name that was sent, so that they stay shorter than a hello.
    fn screen(
        &self,
        hello: &Hello,
        enrollment: Option<Enrollment>,
    ) -> Result<(Enrollment, Cipher), Refusal> {
        let Some(enrollment) = enrollment else {
            let message = "the hub does not know this credential; make one with `flowhub enroll`";
            return Err(Refusal::new(RefusalCode::UnknownIdentity, message));
        };
        if enrollment.revoked {
            let message = "this credential was revoked; make a new one with `flowhub enroll`";
            return Err(Refusal::new(RefusalCode::Revoked, message));
        }
        if identity::check_name(&hello.name).is_err()
            || !identity::name_matches(&enrollment.name, &hello.name)
        {
            let message = format!("this credential is for the name {}", enrollment.name);
            return Err(Refusal::new(RefusalCode::Forbidden, message));
        }
        if enrollment.name != hello.name && self.gate.enrolled_alone.contains(&hello.name) {
            let message = format!(
                "this name has a credential of its own, so the one for {} may not take it",
                enrollment.name
            );
            return Err(Refusal::new(RefusalCode::Forbidden, message));
        }
        let cipher =
            choose_cipher(&hello.ciphers).filter(|_| hello.versions.contains(&VERSION.into()));
        let cipher = cipher.ok_or_else(incompatible)?;
        self.refuse_if_draining()?;
        let spare = if enrollment.name == identity::LOCAL_OPERATOR { SPARE_CONNECTIONS } else { 0 };
        let counted = self.clients.len().saturating_sub(spare);
        check_limit(counted, self.settings.limits.connections, "connections")?;
        self.check_connection_quota((&hello.name, enrollment.role), hello.instance)?;
        Ok((enrollment, cipher))
    }

    fn is_still_connected(&self, knock: &Knock) -> bool {
        let hello = &knock.responder.hello;
        let Some(id) = hello.previous else { return false };
        let mut same_id = self
            .clients
            .range(ConnectionKey { id, epoch: 0 }..=ConnectionKey { id, epoch: u16::MAX });
        same_id.any(|(_, client)| {
            (client.key, client.instance) == (knock.client_key(), hello.instance)
                && client.ephemeral.is_none()
                && !client.closing
        })
    }

    fn welcome(&mut self, now: Time, mut knock: Knock, enrollment: Enrollment, cipher: Cipher) {
        let least_loaded =
            (0..self.shards.len()).min_by_key(|&shard| self.shards[shard].connections.in_use());
        let home = self.home_shard((&knock.responder.hello.name, enrollment.role));
        let Some(shard) = home.or(least_loaded) else { return };
        let slots = &mut self.shards[shard];
        let Some((slot, epoch)) = slots.connections.take() else { return };
        let connection = ConnectionKey { id: ConnectionId::new(shard, slot), epoch };
        let welcome = Welcome {
            version: VERSION.into(),
            cipher,
            connection: connection.id,
            hub_nanos: now.nanos(),
            reports: knock.responder.hello.reports,
            timers: self.settings.timers,
        };
        let Some(datagram) = knock.responder.answer(&Answer::Welcome(welcome)) else {
            return slots.connections.release(slot);
        };
        let secrets = knock.responder.secrets(&welcome);
        let (path, takes_warnings) = (knock.path, welcome.reports);
        let acceptance =
            Acceptance { connection, path, secrets, welcome: datagram, takes_warnings };
        self.command(shard, Command::Accept(Box::new(acceptance)));
        self.gate.pending.insert(knock.ephemeral);
        self.gate.failures.handle_success(knock.path.remote.ip());
        let software: String = knock.responder.hello.software.chars().take(64).collect();
        let Hello { name, instance, machine, .. } = &knock.responder.hello;
        // People use one credential from several machines, and obey no commands.
        let machine = machine.filter(|_| enrollment.role == Role::Robot);
        let client = Client {
            software: software.into(),
            ephemeral: Some(knock.ephemeral),
            is_by_pattern: enrollment.name != *name,
            machine: machine.map(|id| Box::new(Machine::new(now, id, knock.path.remote))),
            ..Client::new(now, name.as_str().into(), enrollment.role, knock.client_key(), *instance)
        };
        self.join_home(client.name.clone(), shard);
        self.clients.insert(connection, Box::new(client));
    }
}

fn incompatible() -> Refusal {
    let message =
        format!("the hub speaks version {VERSION} with AES-GCM or ChaCha20; upgrade the older end");
    Refusal::new(RefusalCode::Incompatible, message)
}

/// Another version's hello may rightly have other fields.
fn refuse_malformed(json: &[u8]) -> Refusal {
    #[derive(serde::Deserialize)]
    struct Versions {
        versions: Vec<u32>,
    }
    match serde_json::from_slice(json) {
        Ok(Versions { versions }) if !versions.contains(&VERSION.into()) => incompatible(),
        _ => {
            let mistake = mistakes::find::<Hello>(json).unwrap_or_default();
            invalid(format!("the hello is not valid: {mistake}"))
        }
    }
}
