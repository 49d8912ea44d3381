//! Turns the client's errors into the exceptions of `flowhub._errors`.

use flowhub::{CredentialError, Error, RefusalCode};
use pyo3::call::PyCallArgs;
use pyo3::prelude::*;
use serde::Serialize;

pub type Outcome<T> = Result<T, Failure>;

/// A Python exception that `?` can make from any error here.
pub struct Failure(PyErr);

fn exception(class: &str, arguments: impl for<'py> PyCallArgs<'py>) -> Failure {
    Failure(Python::attach(|py| {
        let built =
            py.import("flowhub._errors").and_then(|module| module.call_method1(class, arguments));
        built.map_or_else(|error| error, PyErr::from_value)
    }))
}

impl Failure {
    pub fn invalid(problem: impl ToString) -> Failure {
        exception("InvalidError", (problem.to_string(),))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        let text = error.to_string();
        let class = match error {
            Error::Refused(refusal) => match refusal.code {
                RefusalCode::Invalid => "InvalidError",
                RefusalCode::Timeout => "TimedOutError",
                RefusalCode::Failed => "OperationError",
                code => return exception("RefusedError", (text, word(code))),
            },
            Error::FlowClosed { close, .. } => {
                let (reason, cause) = (word(close.reason), close.cause.map(word));
                return exception("FlowClosedError", (text, reason, cause));
            }
            Error::Unconfirmed { messages } => {
                return exception("UnconfirmedError", (text, messages));
            }
            Error::Undelivered { missed } => return exception("UndeliveredError", (text, missed)),
            Error::Unreachable { .. } => "UnreachableError",
            Error::WrongHub { .. } => "CredentialError",
            Error::TooLarge { .. } => "TooLargeError",
            Error::Timeout => "TimedOutError",
            Error::Closed => "ClosedError",
            _ => "Error",
        };
        exception(class, (text,))
    }
}

impl From<CredentialError> for Failure {
    fn from(error: CredentialError) -> Failure {
        exception("CredentialError", (error.to_string(),))
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Failure {
        Failure(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> PyErr {
        failure.0
    }
}

/// An enum's name on the wire, in lower case.
pub fn word(variant: impl Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().to_ascii_lowercase()
}
