//! Answers hellos: a cookie under load, a refusal with its reason, or a welcome.

mod failures;

use std::collections::HashSet;
use std::sync::Arc;

use ring::hmac;
use zerocopy::IntoBytes;

use super::groups::Groups;
use super::outbox::Outbox;
use super::peers::{Peer, Peers};
use super::quotas::Quotas;
use super::refusals::{Checked, check_limit, invalid, mistake};
use crate::hub::history::{self, Record};
use crate::hub::limits::Limits;
use crate::hub::message::{Acceptance, Command, ConnectionKey};
use crate::identity::{self, Enrollment, PublicKey, Role, SecretKey};
use crate::ledger::DropReason;
use crate::net::Path;
use crate::session::handshake::{Cookie, Envelope, Responder, choose_cipher};
use crate::time::Time;
use crate::wire::control::{Refusal, RefusalCode, check_group_name};
use crate::wire::datagram::{Header, Kind, VERSION};
use crate::wire::hello::{Answer, Cipher, Hello, Timers, Welcome};
use failures::FailureLimiter;

/// A cookie is good for this period and the next.
const COOKIE_PERIOD_NANOS: i64 = 30_000_000_000;
/// Past the limit, for the local operator: a full hub must still take a hold.
const SPARE_CONNECTIONS: usize = 16;

pub struct Admission {
    secret: SecretKey,
    cookie_key: hmac::Key,
    limits: Limits,
    timers: Timers,
    /// The ephemeral keys of the handshakes that have been answered and have not taken effect.
    pending: HashSet<[u8; 32]>,
    failures: FailureLimiter,
    /// Names with a credential of their own, which no pattern's credential may take.
    enrolled_alone: HashSet<String>,
    is_draining: bool,
}

/// A hello that has been opened, and waits for the registry to look up its key.
pub struct PendingHello {
    shard: usize,
    pub(super) path: Path,
    ephemeral: [u8; 32],
    /// Whether it had a valid cookie, and so truly comes from its address.
    has_cookie: bool,
    responder: Responder,
}

impl PendingHello {
    pub fn client_key(&self) -> PublicKey {
        self.responder.client_key
    }
}

impl Admission {
    pub fn new(secret: SecretKey, limits: Limits, timers: Timers) -> Admission {
        let cookie_key = hmac::Key::generate(hmac::HMAC_SHA256, &ring::rand::SystemRandom::new());
        Admission {
            secret,
            cookie_key: cookie_key.expect("the kernel gives random bytes"),
            limits,
            timers,
            pending: HashSet::new(),
            failures: FailureLimiter::default(),
            enrolled_alone: HashSet::new(),
            is_draining: false,
        }
    }

    /// Opens a hello, or answers it at once. When `busy`, the costly part is done only for
    /// addresses that have shown themselves real.
    pub fn open(
        &mut self,
        now: Time,
        shard: usize,
        path: Path,
        datagram: &[u8],
        busy: bool,
        out: &mut Outbox,
    ) -> Option<PendingHello> {
        let envelope = Envelope::parse(datagram)?;
        let head = |kind| Header::handshake(kind, envelope.attempt);
        if self.pending.contains(envelope.ephemeral) {
            out.drops.add(DropReason::Replayed, 1);
            return None;
        }
        let period = now.nanos() / COOKIE_PERIOD_NANOS;
        let cookie = |period| self.cookie(period, path, &envelope);
        let has_cookie = *envelope.cookie != Cookie::default()
            && [period, period - 1].map(cookie).contains(envelope.cookie);
        if has_cookie && !self.failures.allows(now, path.remote.ip()) {
            out.drops.add(DropReason::HandshakeOverload, 1);
            return None;
        }
        if !has_cookie && (busy || self.pending.len() >= self.limits.pending_handshakes / 2) {
            let reply = [head(Kind::Cookie).as_bytes(), &cookie(period)].concat();
            out.command(shard, Command::Transmit(path, reply));
            out.drops.add(DropReason::HandshakeOverload, 1);
            return None;
        }
        let reply = match Responder::unseal(&self.secret, &envelope).map(Responder::parse) {
            Some(Ok(responder)) => {
                let ephemeral = *envelope.ephemeral;
                return Some(PendingHello { shard, path, ephemeral, has_cookie, responder });
            }
            Some(Err(mut malformed)) => {
                out.drops.add(DropReason::HandshakeRefused, 1);
                let refusal = refuse_malformed(&malformed.hello);
                tracing::warn!(from = %path.remote, why = %refusal, "refused a connection");
                malformed.answer(&Answer::Refused(refusal))
            }
            None => {
                out.drops.add(DropReason::Unauthentic, 1);
                Some(head(Kind::WrongHub).as_bytes().to_vec())
            }
        };
        if has_cookie {
            self.failures.handle_failure(now, path.remote.ip());
        }
        out.command(shard, Command::Transmit(path, reply?));
        None
    }

    /// Answers a hello, given what the registry knows of its key. A welcome adds to `peers`.
    pub fn admit(
        &mut self,
        now: Time,
        mut pending: PendingHello,
        enrollment: Option<Enrollment>,
        peers: &mut Peers,
        (quotas, groups): (&Quotas, &Groups),
        out: &mut Outbox,
    ) -> Option<ConnectionKey> {
        let is_replayed = self.pending.contains(&pending.ephemeral);
        if is_replayed || self.pending.len() >= self.limits.pending_handshakes {
            let reason =
                if is_replayed { DropReason::Replayed } else { DropReason::HandshakeOverload };
            out.drops.add(reason, 1);
            return None;
        }
        let hello = &pending.responder.hello;
        let is_enrolled = enrollment.as_ref().is_some_and(|it| !it.revoked);
        // Anyone can give any name, so a refusal goes under the name that its key has.
        let known_as = enrollment.as_ref().map_or("(unknown)".into(), |it| Arc::from(&*it.name));
        let answer = match self.screen(hello, enrollment, peers, quotas) {
            // Neither needs room for a connection, so a full hub's clients can still move.
            _ if is_enrolled && is_still_connected(&pending, peers) => Answer::StillConnected {},
            _ if is_enrolled && hello.probe => Answer::NotConnected {},
            // A connection outlives its key when its own client has replaced that.
            Err(Refusal { code: RefusalCode::Revoked, .. })
                if is_still_connected(&pending, peers) =>
            {
                Answer::StillConnected {}
            }
            Ok((enrollment, cipher)) => {
                let members =
                    |shard| hello.group.as_ref().map_or(0, |it| groups.placed_on(it, shard));
                let home = quotas.home_shard((&hello.name, enrollment.role));
                let key = peers.take_key(
                    home.unwrap_or_else(|| peers.least_used_shard(&hello.name, members)),
                )?;
                let Some(peer) = self.welcome(now, key, pending, enrollment, cipher, out) else {
                    peers.release_key(key);
                    return None;
                };
                peers.insert(peer);
                return Some(key);
            }
            Err(refusal) => {
                self.count_failure(now, &pending, out);
                let (name, from) = (&hello.name, pending.path.remote);
                tracing::warn!(name, %from, why = %refusal, "refused a connection");
                let event = Record::new(history::Kind::Refused, known_as).because(refusal.code);
                out.record(
                    event.saying(format!("a connection from {from} as {name:.64}: {refusal}")),
                );
                Answer::Refused(refusal)
            }
        };
        let datagram = pending.responder.answer(&answer)?;
        out.command(pending.shard, Command::Transmit(pending.path, datagram));
        None
    }

    pub fn count_failure(&mut self, now: Time, hello: &PendingHello, out: &mut Outbox) {
        out.drops.add(DropReason::HandshakeRefused, 1);
        if hello.has_cookie {
            self.failures.handle_failure(now, hello.path.remote.ip());
        }
    }

    /// A handshake has taken effect, or never will.
    pub fn settle(&mut self, ephemeral: &[u8; 32]) {
        self.pending.remove(ephemeral);
    }

    pub fn reserve_names(&mut self, enrolled_alone: HashSet<String>) {
        self.enrolled_alone = enrolled_alone;
    }

    pub fn secret(&self) -> &SecretKey {
        &self.secret
    }

    /// From now on the hub takes no new connection or request. False if that was so already.
    pub fn start_draining(&mut self) -> bool {
        !std::mem::replace(&mut self.is_draining, true)
    }

    pub fn check_open(&self) -> Checked {
        match self.is_draining {
            true => Err(Refusal::new(RefusalCode::ShuttingDown, "the hub is shutting down")),
            false => Ok(()),
        }
    }

    /// Only one who receives at `path` can learn it, and it fits one ephemeral key.
    fn cookie(&self, period: i64, path: Path, envelope: &Envelope) -> Cookie {
        let message =
            [format!("{period} {} ", path.remote).as_bytes(), envelope.ephemeral].concat();
        let tag = hmac::sign(&self.cookie_key, &message);
        *tag.as_ref().first_chunk().expect("SHA-256 gives 32 bytes")
    }

    /// The refusals leave out the name that was sent, so that they stay shorter than a hello.
    fn screen(
        &self,
        hello: &Hello,
        enrollment: Option<Enrollment>,
        peers: &Peers,
        quotas: &Quotas,
    ) -> Checked<(Enrollment, Cipher)> {
        let Some(enrollment) = enrollment else {
            let message = "the hub does not know this credential; make one with `flowhub enroll`";
            return Err(Refusal::new(RefusalCode::UnknownIdentity, message));
        };
        if enrollment.revoked {
            let message = "this credential was revoked; make a new one with `flowhub enroll`";
            return Err(Refusal::new(RefusalCode::Revoked, message));
        }
        // Its client goes on trying, since an operator can give it more time.
        if enrollment.expired {
            let message = "this credential has expired; extend it with `flowhub limit --expires`";
            return Err(Refusal::new(RefusalCode::Forbidden, message));
        }
        if identity::check_name(&hello.name).is_err()
            || !identity::name_matches(&enrollment.name, &hello.name)
        {
            let message = format!("this credential is for the name {}", enrollment.name);
            return Err(Refusal::new(RefusalCode::Forbidden, message));
        }
        if enrollment.name != hello.name && self.enrolled_alone.contains(&hello.name) {
            let message = format!(
                "this name has a credential of its own, so the one for {} may not take it",
                enrollment.name
            );
            return Err(Refusal::new(RefusalCode::Forbidden, message));
        }
        let cipher =
            choose_cipher(&hello.ciphers).filter(|_| hello.versions.contains(&VERSION.into()));
        let cipher = cipher.ok_or_else(incompatible)?;
        self.check_open()?;
        let spare = if enrollment.name == identity::LOCAL_OPERATOR { SPARE_CONNECTIONS } else { 0 };
        check_limit(peers.len().saturating_sub(spare), self.limits.connections, "connections")?;
        quotas.check_connections((&hello.name, enrollment.role), hello.instance, peers)?;
        Ok((enrollment, cipher))
    }

    fn welcome(
        &mut self,
        now: Time,
        key: ConnectionKey,
        pending: PendingHello,
        enrollment: Enrollment,
        cipher: Cipher,
        out: &mut Outbox,
    ) -> Option<Peer> {
        let PendingHello { shard, path, ephemeral, mut responder, .. } = pending;
        let welcome = Welcome {
            version: VERSION.into(),
            cipher,
            connection: key.id,
            hub_nanos: now.nanos(),
            reports: responder.hello.reports,
            features: responder.hello.features,
            timers: self.timers,
        };
        let datagram = responder.answer(&Answer::Welcome(welcome))?;
        let secrets = responder.secrets(&welcome);
        let (takes_warnings, features) = (welcome.reports, welcome.features);
        // Only the shard that took the hello has its stream.
        let (welcome, on_stream) =
            if path.is_stream() { (None, Some(datagram)) } else { (Some(datagram), None) };
        let acceptance =
            Acceptance { connection: key, path, secrets, welcome, takes_warnings, features };
        out.command(key.id.shard(), Command::Accept(Box::new(acceptance)));
        on_stream.into_iter().for_each(|it| out.command(shard, Command::Transmit(path, it)));
        self.pending.insert(ephemeral);
        self.failures.handle_success(path.remote.ip());
        let hello = &responder.hello;
        Some(Peer {
            public_key: Some(responder.client_key),
            instance: hello.instance,
            features,
            address: path.remote,
            is_by_pattern: enrollment.name != hello.name,
            scope: enrollment.terms.scope,
            // People use one credential from several machines, and obey no commands.
            machine: hello.machine.filter(|_| enrollment.role == Role::Robot),
            software: hello.software.chars().take(64).collect::<String>().into(),
            ephemeral: Some(ephemeral),
            group: hello.group.as_deref().filter(|it| check_group_name(it).is_ok()).map(Arc::from),
            ..Peer::new(now, key, hello.name.as_str().into(), enrollment.role)
        })
    }
}

fn is_still_connected(pending: &PendingHello, peers: &Peers) -> bool {
    let hello = &pending.responder.hello;
    peers.of_instance(&hello.name, hello.instance).any(|peer| {
        (Some(peer.key.id), peer.public_key) == (hello.previous, Some(pending.client_key()))
            && !peer.is_closing
    })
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
            let mistake = mistake::<Hello>(json).unwrap_or_default();
            invalid(format!("the hello is not valid: {mistake}"))
        }
    }
}
