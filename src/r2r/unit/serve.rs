//! What a unit does with the requests that it receives.

use bytes::Bytes;
use ring::digest::{SHA256, digest};

use super::store::denied;
use super::{Event, Unit, time_value};
use crate::r2r::exchange::Incoming;
use crate::r2r::profile::{TagKind, upgrade};
use crate::r2r::{Command, Field, Id, Reason, Refusal, Tag, Token, tag};
use crate::time::Time;

/// A request that waits for the application's word.
#[derive(Debug)]
pub struct Job {
    token: Token,
    action: Action,
    alarm: bool,
}

impl Job {
    pub fn sender(&self) -> Id {
        self.token.sender
    }

    /// Whether the sender set the alarm bit.
    pub fn is_alarm(&self) -> bool {
        self.alarm
    }

    pub fn action(&self) -> &Action {
        &self.action
    }
}

#[derive(Debug)]
pub enum Action {
    /// Function tags, stored if accepted.
    Transfer(Vec<Field>),
    /// The node's settings, with at least one parameter tag. Stored if accepted.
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
        self.responder.answer(now, job.token, answer.map(|()| Vec::new()));
    }

    pub(super) fn serve(&mut self, now: Time, request: Incoming) {
        let Incoming { token, command, alarm, fields } = request;
        let tags = fields.iter().map(|field| field.tag);
        let answer = match command {
            Command::Retrieve => tags.map(|tag| self.retrieve(now, tag)).collect(),
            Command::Delete => self.store.delete(&tags.collect::<Vec<_>>()).map(|()| Vec::new()),
            Command::Transfer => match self.read_transfer(now, token.sender, fields) {
                Ok(Some(action)) => {
                    return self.events.push_back(Event::Job(Job { token, action, alarm }));
                }
                Ok(None) => Ok(Vec::new()),
                Err(refusal) => Err(refusal),
            },
            Command::Create | Command::LogOut => Err(Reason::Malformed.into()),
        };
        self.responder.answer(now, token, answer);
    }

    fn retrieve(&self, now: Time, tag: Tag) -> Result<Field, Refusal> {
        let value = match tag {
            tag::TIME => self.unix_micros(now).map(time_value),
            _ => self.store.get(tag).cloned(),
        };
        value.map(|value| Field { tag, value }).ok_or_else(|| Refusal::unsupported(tag))
    }

    /// `None` if nothing is left for the application to decide.
    fn read_transfer(
        &mut self,
        now: Time,
        sender: Id,
        mut fields: Vec<Field>,
    ) -> Result<Option<Action>, Refusal> {
        let is_nodes = |tag: Tag| tag == tag::UPGRADE || tag.kind() == TagKind::Parameter;
        let Some(first) = fields.iter().map(|field| field.tag).find(|&tag| is_nodes(tag)) else {
            self.store.check(&fields)?;
            return Ok(Some(Action::Transfer(fields)));
        };
        if sender != self.node() {
            return Err(denied(first, "is the node's to send"));
        }
        if let [Field { tag: tag::UPGRADE, value }] = &fields[..] {
            return Ok(Some(Action::Upgrade(read_upgrade(value)?)));
        }
        let time = fields.extract_if(.., |field| field.tag == tag::TIME).last();
        self.store.check(&fields)?;
        if let Some(Field { value, .. }) = time {
            let bytes = value[..].try_into().map_err(|_| Reason::Malformed)?;
            self.set_clock(now, i64::from_be_bytes(bytes));
        }
        Ok((!fields.is_empty()).then_some(Action::Configure(fields)))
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
