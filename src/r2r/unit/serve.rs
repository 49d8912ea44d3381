//! What a unit does with the requests that it receives.

use bytes::Bytes;
use ring::digest::{SHA256, digest};

use super::store::{check_deletable, cleared};
use super::{Event, Unit};
use crate::r2r::exchange::Incoming;
use crate::r2r::profile::{TagKind, upgrade};
use crate::r2r::{Command, Field, Id, Reason, Refusal, Tag, Token, tag};
use crate::time::Time;

/// A request that waits for the application's word.
#[derive(Debug)]
pub struct Job {
    token: Token,
    action: Action,
    extras: Extras,
}

/// The parts of a request that the application is not shown, and that stand or fall with the rest.
#[derive(Debug, Default)]
struct Extras {
    /// The node's time, and when it arrived.
    time: Option<(Time, i64)>,
    deleted: Vec<Tag>,
}

/// `None` if nothing is left for the application to decide.
type Plan = (Option<Action>, Extras);

impl Job {
    pub fn sender(&self) -> Id {
        self.token.sender
    }

    pub fn action(&self) -> &Action {
        &self.action
    }
}

#[derive(Debug)]
pub enum Action {
    /// Function tags, stored if accepted.
    Transfer(Vec<Field>),
    /// The node's settings, with at least one parameter tag. Stored if accepted. A parameter that
    /// the node deletes comes empty, or with its default.
    Configure(Vec<Field>),
    Upgrade(Upgrade),
}

#[derive(Debug)]
pub enum Upgrade {
    /// It has been checked against `sha256`.
    Package { sha256: [u8; 32], package: Bytes },
    /// Fetch it from `address`, and check it against `sha256`.
    Address { sha256: [u8; 32], address: String },
}

impl Unit {
    /// Answers a job. The sender waits for up to ten minutes.
    pub fn finish(&mut self, now: Time, job: Job, verdict: Result<(), Refusal>) {
        if !self.responder.is_working(job.token) {
            return;
        }
        let answer = verdict.and_then(|()| match &job.action {
            Action::Transfer(fields) | Action::Configure(fields) => self.store.set(fields),
            Action::Upgrade(_) => Ok(()),
        });
        let answer = answer.and_then(|()| self.apply(job.extras));
        self.responder.answer(now, job.token, answer);
    }

    pub(super) fn serve(&mut self, now: Time, request: Incoming) {
        let Incoming { token, command, fields, .. } = request;
        let plan = match command {
            Command::Retrieve => {
                let answer = self.store.answer(&fields, self.unix_micros(now));
                return self.responder.answer(now, token, answer);
            }
            Command::Delete => self.plan_delete(token.sender, &fields),
            Command::Transfer => self.plan_transfer(now, token.sender, fields),
            Command::Create | Command::LogOut => Err(Reason::Malformed.into()),
        };
        let answer = match plan {
            Ok((Some(action), extras)) => {
                return self.events.push_back(Event::Job(Job { token, action, extras }));
            }
            Ok((None, extras)) => self.apply(extras),
            Err(refusal) => Err(refusal),
        };
        self.responder.answer(now, token, answer);
    }

    fn apply(&mut self, Extras { time, deleted }: Extras) -> Result<Vec<Field>, Refusal> {
        self.store.delete(&deleted)?;
        if let Some((arrived_at, unix_micros)) = time {
            self.clock.set(arrived_at, unix_micros);
        }
        Ok(Vec::new())
    }

    fn plan_delete(&self, sender: Id, fields: &[Field]) -> Result<Plan, Refusal> {
        let is_setting = |tag: &Tag| sender == self.node() && tag.kind() == TagKind::Parameter;
        let (settings, deleted): (Vec<_>, _) = fields.iter().map(|f| f.tag).partition(is_setting);
        let settings: Vec<_> = settings.into_iter().map(cleared).collect();
        check_deletable(&deleted)?;
        self.store.check(&settings)?;
        let action = (!settings.is_empty()).then_some(Action::Configure(settings));
        Ok((action, Extras { time: None, deleted }))
    }

    fn plan_transfer(
        &self,
        now: Time,
        sender: Id,
        mut fields: Vec<Field>,
    ) -> Result<Plan, Refusal> {
        let mut extras = Extras::default();
        let is_nodes = |tag: Tag| tag == tag::UPGRADE || tag.kind() == TagKind::Parameter;
        let Some(first) = fields.iter().map(|field| field.tag).find(|&tag| is_nodes(tag)) else {
            self.store.check(&fields)?;
            return Ok((Some(Action::Transfer(fields)), extras));
        };
        if sender != self.node() {
            return Err(Refusal::denied(first, "is the node's to send"));
        }
        if let [Field { tag: tag::UPGRADE, value }] = &fields[..] {
            return Ok((Some(Action::Upgrade(read_upgrade(value)?)), extras));
        }
        let time = fields.extract_if(.., |field| field.tag == tag::TIME).last();
        self.store.check(&fields)?;
        if let Some(Field { value, .. }) = time {
            let bytes = value[..].try_into().map_err(|_| Reason::Malformed)?;
            extras.time = Some((now, i64::from_be_bytes(bytes)));
        }
        Ok(((!fields.is_empty()).then_some(Action::Configure(fields)), extras))
    }
}

fn read_upgrade(value: &Bytes) -> Result<Upgrade, Reason> {
    let (&[kind, sha256 @ ..], content) =
        value.split_first_chunk::<33>().ok_or(Reason::Malformed)?;
    match kind {
        upgrade::PACKAGE if digest(&SHA256, content).as_ref() == sha256 => {
            Ok(Upgrade::Package { sha256, package: value.slice_ref(content) })
        }
        upgrade::PACKAGE => Err(Reason::ChecksumMismatch),
        upgrade::ADDRESS => {
            let address = str::from_utf8(content).map_err(|_| Reason::Malformed)?;
            Ok(Upgrade::Address { sha256, address: address.to_owned() })
        }
        _ => Err(Reason::Malformed),
    }
}
