//! Compares a host with the settings in `tuning/`. It only reads.

mod cpus;
mod host;
mod kernel;
mod network;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use serde::Serialize;

pub use host::Host;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    /// Worth changing only for the last of the latency, or at a cost to other work.
    Note,
    /// Can cost messages or capacity.
    Warn,
    /// The host does not show it.
    Unknown,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub check: String,
    pub status: Status,
    pub found: String,
    /// Given with a note or a warning, as `remedy` is.
    pub reason: Option<&'static str>,
    pub remedy: Option<String>,
}

/// A finding that has no name yet, or why the host does not show it.
type Checked = Result<Finding, &'static str>;

impl Finding {
    fn ok(found: impl ToString) -> Finding {
        let (check, found) = (String::new(), found.to_string());
        Finding { check, status: Status::Ok, found, reason: None, remedy: None }
    }

    fn named(check: &str, checked: Checked) -> Finding {
        let unknown = |why| Finding { status: Status::Unknown, ..Finding::ok(why) };
        Finding { check: check.into(), ..checked.unwrap_or_else(unknown) }
    }

    fn warn_if(self, is_amiss: bool, reason: &'static str, remedy: impl ToString) -> Finding {
        self.raise(is_amiss.then_some(Status::Warn), reason, remedy)
    }

    fn note_if(self, is_amiss: bool, reason: &'static str, remedy: impl ToString) -> Finding {
        self.raise(is_amiss.then_some(Status::Note), reason, remedy)
    }

    fn raise(self, status: Option<Status>, reason: &'static str, remedy: impl ToString) -> Finding {
        let Some(status) = status else { return self };
        Finding { status, reason: Some(reason), remedy: Some(remedy.to_string()), ..self }
    }
}

/// How the hub is to run.
pub struct Plan {
    /// The CPUs of its shards.
    pub cpus: BTreeSet<usize>,
    /// The interfaces that robots reach it by. If empty, each that has a device and is up.
    pub interfaces: Vec<String>,
}

pub fn examine(host: &Host, plan: &Plan) -> Vec<Finding> {
    [kernel::examine(host), cpus::examine(host, &plan.cpus), network::examine(host, plan)].concat()
}

/// Tries a real ring, under this process's own limits and seccomp filter.
pub fn try_io_uring() -> Finding {
    use crate::engine::io::{Backend, choose_backend};

    let choice = choose_backend(Backend::Auto).map(|choice| choice.fallback_reason);
    let finding = match choice.unwrap_or_else(|error| Some(error.to_string())) {
        None => Finding::ok("works"),
        Some(remedy) => Finding::ok("unavailable").note_if(
            true,
            "the hub falls back to recvmmsg, which costs a little more CPU",
            remedy,
        ),
    };
    Finding::named("io_uring", Ok(finding))
}
