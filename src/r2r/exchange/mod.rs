//! Requests and answers of any length, run at most once. Units and the node share this code.
//!
//! Only the requester has timers: every message it sends draws one reply. It sends the request's
//! segments, each drawing a receipt and the last the answer's first segment, then fetches the rest.

mod call;
mod readings;
mod requester;
mod responder;
mod segments;

use std::fmt;

use bytes::Bytes;
pub(super) use call::{Outcome, Progress};
pub use readings::Reading;
pub(super) use readings::answer_retrieve;
pub(super) use requester::Requester;
pub use responder::Token;
pub(super) use responder::{Incoming, Responder, hash_fields};

use super::profile::{MAX_DETAIL_BYTES, TagKind, result};
use super::{Command, Function, Id, Permission, Priority, Reason, Tag, tag};

/// A tag and its whole value, however many TLVs carry it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Field {
    pub tag: Tag,
    pub value: Bytes,
}

impl Field {
    pub fn new(tag: Tag, value: impl Into<Bytes>) -> Field {
        Field { tag, value: value.into() }
    }

    pub(super) fn time(unix_micros: i64) -> Field {
        Field::new(tag::TIME, unix_micros.to_be_bytes().to_vec())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Protection {
    Plain,
    /// The first `clear_fields` are readable on the network, though they cannot be altered.
    Partial {
        clear_fields: usize,
    },
    #[default]
    Full,
}

/// Names a request until its outcome is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(u64);

#[derive(Clone, Debug)]
pub struct Request {
    pub receiver: Id,
    pub command: Command,
    pub fields: Vec<Field>,
    pub protection: Protection,
    pub priority: Priority,
    /// The most permission to use. It lowers the unit's own, and never raises it.
    pub permission: Permission,
    pub alarm: bool,
    /// If false, the receiver answers without acting.
    pub enabled: bool,
}

impl Request {
    pub fn transfer(receiver: Id, fields: Vec<Field>) -> Request {
        Request {
            receiver,
            command: Command::Transfer,
            fields,
            protection: Protection::default(),
            priority: Priority::default(),
            permission: Permission::Full,
            alarm: false,
            enabled: true,
        }
    }

    pub fn retrieve(receiver: Id, tags: &[Tag]) -> Request {
        let fields = tags.iter().map(|&tag| Field::new(tag, Bytes::new())).collect();
        Request { command: Command::Retrieve, ..Request::transfer(receiver, fields) }
    }

    pub fn delete(receiver: Id, tags: &[Tag]) -> Request {
        Request { command: Command::Delete, ..Request::retrieve(receiver, tags) }
    }

    /// Reports the tags at fault, each with what is wrong.
    pub fn alarm(node: Id, fields: Vec<Field>) -> Request {
        Request { alarm: true, priority: Priority::Urgent, ..Request::transfer(node, fields) }
    }

    /// The answer is a field of IDs, three bytes each, then [`tag::SILENT_NODES`] if there are any.
    pub fn function_query(node: Id, function: &Function) -> Request {
        Request::transfer(node, vec![Field::new(tag::FUNCTION_QUERY, function.to_string())])
    }

    /// Asks whether the receiver is there.
    pub fn probe(receiver: Id) -> Request {
        Request { enabled: false, ..Request::retrieve(receiver, &[]) }
    }

    /// Neighbours with one tag would arrive as one value, and envelopes are not the caller's.
    pub(super) fn check_tags(&self) -> Result<(), RequestError> {
        if let Some(pair) = self.fields.windows(2).find(|pair| pair[0].tag == pair[1].tag) {
            return Err(RequestError::RepeatedTag(pair[0].tag));
        }
        let reserved = [tag::PARTLY_ENCRYPTED, tag::FULLY_ENCRYPTED, tag::RESULT];
        match self.fields.iter().find(|field| reserved.contains(&field.tag)) {
            Some(field) => Err(Refusal::unsupported(field.tag).into()),
            None => Ok(()),
        }
    }
}

/// A failure as the wire carries it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct Refusal {
    pub reason: Reason,
    detail: String,
    /// The fields after the result, which [`Reading::all`] reads.
    rest: Vec<Field>,
}

impl Refusal {
    /// Keeps the start of `detail`, without control characters, since it ends up on terminals.
    pub fn new(reason: Reason, detail: &str) -> Refusal {
        Refusal { reason, detail: one_line(detail, MAX_DETAIL_BYTES), rest: Vec::new() }
    }

    pub fn unsupported(tag: Tag) -> Refusal {
        Refusal::new(Reason::UnsupportedTag, &tag.to_string())
    }

    pub(super) fn denied(tag: Tag, why: &str) -> Refusal {
        Refusal::new(Reason::PermissionDenied, &format!("{tag} {why}"))
    }

    /// Passes function and vendor tags. `why` is what is said of a parameter.
    pub(super) fn unless_data(tag: Tag, why: &str) -> Result<(), Refusal> {
        match tag.kind() {
            TagKind::Function { .. } | TagKind::Vendor => Ok(()),
            TagKind::Parameter => Err(Refusal::denied(tag, why)),
            TagKind::Command | TagKind::Reserved => Err(Refusal::unsupported(tag)),
        }
    }

    pub fn detail(&self) -> &str {
        &self.detail
    }

    /// Reads a result's value. A code from a later version is still a failure.
    pub(super) fn check(value: &[u8]) -> Result<(), Refusal> {
        match value.split_first() {
            Some((&result::DONE, _)) => Ok(()),
            Some((&code, detail)) => Err(Refusal::new(
                Reason::from_code(code).unwrap_or(Reason::Unable),
                &String::from_utf8_lossy(detail),
            )),
            None => Err(Reason::Malformed.into()),
        }
    }

    fn into_fields(mut self) -> Vec<Field> {
        let result = [&[self.reason as u8], self.detail.as_bytes()].concat();
        self.rest.insert(0, Field::new(tag::RESULT, result));
        self.rest
    }
}

impl From<Reason> for Refusal {
    fn from(reason: Reason) -> Refusal {
        Refusal::new(reason, "")
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.detail.as_str() {
            "" => write!(f, "{}", self.reason),
            detail => write!(f, "{}: {detail}", self.reason),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RequestError {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("no reply came, so the request may or may not have run")]
    GaveUp,
    #[error("the receiver restarted, so the request may or may not have run")]
    Restarted,
    #[error("tag {0} is given twice in a row; join the values or drop one")]
    RepeatedTag(Tag),
    #[error("too many requests are waiting; let some finish first")]
    QueueFull,
}

impl RequestError {
    pub fn reason(&self) -> Option<Reason> {
        match self {
            RequestError::Refused(refusal) => Some(refusal.reason),
            _ => None,
        }
    }
}

impl From<Reason> for RequestError {
    fn from(reason: Reason) -> RequestError {
        RequestError::Refused(reason.into())
    }
}

/// The start of a peer's text, safe for a log or a terminal.
pub(super) fn one_line(text: &str, max_bytes: usize) -> String {
    let kept = text.char_indices().take_while(|(at, c)| at + c.len_utf8() <= max_bytes);
    kept.map(|(_, c)| if c.is_control() { ' ' } else { c }).collect()
}
