//! Status codes, and the text of the last failure.

use std::borrow::Cow;
use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};

use flowhub::{CredentialError, Error, RefusalCode};

use self::flowhub_status::*;

/// The outcome of a call.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum flowhub_status {
    FLOWHUB_OK = 0,
    /// Nothing was ready within the timeout.
    FLOWHUB_TIMEOUT = 1,
    /// From a command receiver: there is no fresh command, so the machine must stop.
    FLOWHUB_STOP = 2,
    FLOWHUB_CLOSED = 3,
    /// An argument is NULL or not well formed.
    FLOWHUB_INVALID = 4,
    /// The credential is missing, damaged, unknown to the hub, or revoked.
    FLOWHUB_CREDENTIAL = 5,
    FLOWHUB_UNREACHABLE = 6,
    FLOWHUB_FORBIDDEN = 7,
    FLOWHUB_NAME_HELD = 8,
    FLOWHUB_NO_SUCH_FLOW = 9,
    FLOWHUB_QOS_NOT_ACCEPTABLE = 10,
    FLOWHUB_SCHEMA_MISMATCH = 11,
    FLOWHUB_LIMIT_REACHED = 12,
    /// The hub said no for another reason.
    FLOWHUB_REFUSED = 13,
    /// The hub ended the publication, as when another publisher took its name.
    FLOWHUB_FLOW_CLOSED = 14,
    FLOWHUB_TOO_LARGE = 15,
    /// Some reliable messages could not be sent again after a lost connection.
    FLOWHUB_UNCONFIRMED = 16,
    FLOWHUB_NO_SUCH_OPERATION = 17,
    /// The Operation's server went away before it replied. It may have run.
    FLOWHUB_TARGET_GONE = 18,
    /// The call's own timeout passed. It may have run, but will not start now.
    FLOWHUB_NO_REPLY = 19,
    /// The Operation ran and reported an error.
    FLOWHUB_OPERATION_FAILED = 20,
    /// The system refused a socket, descriptor or thread.
    FLOWHUB_SYSTEM = 21,
    /// A fault in the library.
    FLOWHUB_INTERNAL = 22,
    /// A subscriber has missed a message, or there was none.
    FLOWHUB_UNDELIVERED = 23,
}

const TEXTS: [(flowhub_status, &CStr); FLOWHUB_UNDELIVERED as usize + 1] = [
    (FLOWHUB_OK, c"success"),
    (FLOWHUB_TIMEOUT, c"timed out"),
    (FLOWHUB_STOP, c"no fresh command"),
    (FLOWHUB_CLOSED, c"closed"),
    (FLOWHUB_INVALID, c"invalid argument"),
    (FLOWHUB_CREDENTIAL, c"unusable credential"),
    (FLOWHUB_UNREACHABLE, c"no hub answers"),
    (FLOWHUB_FORBIDDEN, c"the role does not allow it"),
    (FLOWHUB_NAME_HELD, c"another client holds the name"),
    (FLOWHUB_NO_SUCH_FLOW, c"no such flow"),
    (FLOWHUB_QOS_NOT_ACCEPTABLE, c"the QoS is not acceptable"),
    (FLOWHUB_SCHEMA_MISMATCH, c"the flow has another schema"),
    (FLOWHUB_LIMIT_REACHED, c"a limit was reached"),
    (FLOWHUB_REFUSED, c"refused by the hub"),
    (FLOWHUB_FLOW_CLOSED, c"the hub closed the flow"),
    (FLOWHUB_TOO_LARGE, c"too large"),
    (FLOWHUB_UNCONFIRMED, c"messages were not confirmed"),
    (FLOWHUB_NO_SUCH_OPERATION, c"no such Operation"),
    (FLOWHUB_TARGET_GONE, c"the Operation's server went away"),
    (FLOWHUB_NO_REPLY, c"no reply in time"),
    (FLOWHUB_OPERATION_FAILED, c"the Operation failed"),
    (FLOWHUB_SYSTEM, c"system error"),
    (FLOWHUB_INTERNAL, c"internal error"),
    (FLOWHUB_UNDELIVERED, c"messages were not delivered"),
];

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// A few words for a `flowhub_status`. The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_status_text(status: i32) -> *const c_char {
    let found = TEXTS.iter().find(|(known, _)| *known as i32 == status);
    found.map_or(c"unknown status", |(_, text)| text).as_ptr()
}

/// A sentence on this thread's last status other than FLOWHUB_OK, with its cause and remedy.
/// It is never NULL, and lasts until another call on this thread gives such a status.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_last_error() -> *const c_char {
    LAST_ERROR.try_with(|text| text.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

pub type Outcome<T = ()> = Result<T, Failure>;

pub struct Failure {
    status: flowhub_status,
    text: String,
}

impl Failure {
    pub fn new(status: flowhub_status, text: impl ToString) -> Failure {
        Failure { status, text: text.to_string() }
    }

    pub fn invalid(text: impl ToString) -> Failure {
        Failure::new(FLOWHUB_INVALID, text)
    }

    pub fn report(self) -> flowhub_status {
        // A C++ static destructor may run after this thread's storage has gone.
        _ = LAST_ERROR.try_with(|text| text.replace(c_string(&self.text)));
        self.status
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        let status = match &error {
            Error::Unreachable { .. } => FLOWHUB_UNREACHABLE,
            Error::WrongHub { .. } => FLOWHUB_CREDENTIAL,
            Error::FlowClosed { .. } => FLOWHUB_FLOW_CLOSED,
            Error::TooLarge { .. } => FLOWHUB_TOO_LARGE,
            Error::Undelivered { .. } => FLOWHUB_UNDELIVERED,
            Error::Unconfirmed { .. } => FLOWHUB_UNCONFIRMED,
            Error::Full | Error::Timeout => FLOWHUB_TIMEOUT,
            Error::Closed => FLOWHUB_CLOSED,
            Error::Refused(refusal) => match refusal.code {
                RefusalCode::UnknownIdentity | RefusalCode::Revoked => FLOWHUB_CREDENTIAL,
                RefusalCode::Forbidden => FLOWHUB_FORBIDDEN,
                RefusalCode::Invalid => FLOWHUB_INVALID,
                RefusalCode::NameHeld => FLOWHUB_NAME_HELD,
                RefusalCode::NoSuchFlow => FLOWHUB_NO_SUCH_FLOW,
                RefusalCode::QosNotAcceptable => FLOWHUB_QOS_NOT_ACCEPTABLE,
                RefusalCode::SchemaMismatch => FLOWHUB_SCHEMA_MISMATCH,
                RefusalCode::LimitReached => FLOWHUB_LIMIT_REACHED,
                RefusalCode::NoSuchOperation => FLOWHUB_NO_SUCH_OPERATION,
                RefusalCode::TargetGone => FLOWHUB_TARGET_GONE,
                RefusalCode::Timeout => FLOWHUB_NO_REPLY,
                RefusalCode::Failed => FLOWHUB_OPERATION_FAILED,
                _ => FLOWHUB_REFUSED,
            },
            _ => FLOWHUB_SYSTEM,
        };
        Failure::new(status, error)
    }
}

impl From<CredentialError> for Failure {
    fn from(error: CredentialError) -> Failure {
        Failure::new(FLOWHUB_CREDENTIAL, error)
    }
}

/// A NUL from a peer would cut the string short, so it is replaced.
pub fn without_nul(text: &str) -> Cow<'_, str> {
    if text.contains('\0') { text.replace('\0', "\u{fffd}").into() } else { text.into() }
}

pub fn c_string(text: &str) -> CString {
    CString::new(&*without_nul(text)).expect("it has no NUL")
}
