//! What can go wrong for a client.

use std::sync::Arc;

use crate::wire::control::{FlowClose, Refusal, RefusalCode};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("no hub answers at {hubs}; start one with `flowhub serve`, or name it with --hub")]
    Unreachable { hubs: String },
    #[error(
        "the hub at {hubs} refused this credential, which was made for another hub; \
         make one there with `flowhub enroll`"
    )]
    WrongHub { hubs: String },
    /// The hub, or an Operation's server, said no. The code says why.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The hub ended the publication, as when another publisher took its name. It is not retried.
    #[error("the hub closed {flow}: {close}")]
    FlowClosed { flow: Arc<str>, close: FlowClose },
    #[error("a message of {bytes} bytes is over the limit of {limit}; send it in parts")]
    TooLarge { bytes: usize, limit: usize },
    /// From a call that must not wait: the reliable flow's queue is full, or its rate used up.
    #[error("the flow cannot take another message yet")]
    Full,
    /// They could not be sent again: the hub is of release 0.1.0, or now grants smaller messages.
    /// Subscribers are told of the gap.
    #[error("the connection was lost with {messages} messages that the hub had not confirmed")]
    Unconfirmed { messages: u64 },
    /// So many subscribers have missed a message. If it is none, no one was subscribed.
    #[error("{}", undelivered(*missed))]
    Undelivered { missed: u32 },
    #[error("timed out")]
    Timeout,
    #[error("the client, or this part of it, has been closed")]
    Closed,
    #[error("{0}")]
    Io(Arc<std::io::Error>),
}

fn undelivered(missed: u32) -> String {
    match missed {
        0 => "no subscriber was there to take every message".into(),
        1 => "a subscriber has missed some of the messages".into(),
        _ => format!("{missed} subscribers have missed some of the messages"),
    }
}

impl Error {
    /// The code of a refusal.
    pub fn code(&self) -> Option<RefusalCode> {
        match self {
            Error::Refused(refusal) => Some(refusal.code),
            _ => None,
        }
    }

    pub(crate) fn invalid(problem: impl ToString) -> Error {
        Error::refused(RefusalCode::Invalid, problem)
    }

    pub(crate) fn refused(code: RefusalCode, message: impl ToString) -> Error {
        Refusal::new(code, message).into()
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Error {
        Error::Io(Arc::new(error))
    }
}
