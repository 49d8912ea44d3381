//! Choosing between io_uring and the portable system calls.

use std::{fmt, io};

use serde::{Deserialize, Serialize};

use super::{IoError, uring};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    /// io_uring where the kernel allows it, else portable
    #[default]
    Auto,
    /// io_uring, which needs Linux 6.1
    Uring,
    /// recvmmsg and ppoll
    Portable,
}

impl fmt::Display for Backend {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Backend::Auto => "auto",
            Backend::Uring => "uring",
            Backend::Portable => "portable",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Choice {
    /// Never [`Backend::Auto`].
    pub backend: Backend,
    /// One line on why `Auto` did not get io_uring.
    pub fallback_reason: Option<String>,
}

/// Settles on a back end, by receiving a datagram through a real ring.
pub fn choose_backend(wanted: Backend) -> Result<Choice, IoError> {
    if wanted == Backend::Portable {
        return Ok(Choice { backend: wanted, fallback_reason: None });
    }
    match uring::probe() {
        Ok(()) => Ok(Choice { backend: Backend::Uring, fallback_reason: None }),
        Err(cause) if wanted == Backend::Uring => Err(refusal(cause)),
        Err(cause) => {
            let reason = format!("io_uring is unavailable: {cause}; to use it, {}", remedy(&cause));
            Ok(Choice { backend: Backend::Portable, fallback_reason: Some(reason) })
        }
    }
}

pub(super) fn refusal(cause: io::Error) -> IoError {
    IoError::Uring { remedy: remedy(&cause), cause }
}

fn remedy(cause: &io::Error) -> &'static str {
    match cause.raw_os_error() {
        Some(libc::EPERM | libc::EACCES) => {
            "allow it in the seccomp profile (Docker's default blocks it) \
             and set the sysctl kernel.io_uring_disabled to 0"
        }
        Some(libc::ENOMEM) => "raise the locked-memory limit (ulimit -l)",
        Some(libc::EMFILE | libc::ENFILE) => "raise the open-file limit (ulimit -n)",
        Some(libc::ENOSYS) => "run a kernel built with it, under a seccomp profile that allows it",
        _ if usize::BITS < 64 => "run a 64-bit system",
        _ => "run Linux 6.1 or later",
    }
}
