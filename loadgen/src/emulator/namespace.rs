//! Private networks, which need no root.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::process::Command;

use anyhow::{Context, ensure};
use nix::sched::{CloneFlags, setns, unshare};

use super::{Emulator, Wire};
use crate::load::meter::Meter;
use crate::threads::on_own_thread;

/// Not root's, since Mosquitto would then change to a user that the namespace lacks.
const INNER_ID: u32 = 1000;

/// A network namespace. It lasts while this, a thread or a socket refers to it.
#[derive(Debug)]
pub struct Namespace(File);

/// What a host may be unable to make.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Need {
    Wire,
    Link,
}

impl Need {
    /// The child process of [`check_support`].
    pub fn try_out(self) -> anyhow::Result<()> {
        let cpus = flowhub::engine::cpu::allowed()?;
        enter_user_namespace()?;
        match self {
            Need::Wire => {
                Wire::new(&cpus, &cpus)?.injector()?;
                Meter::start(&cpus[..1], 0.0).map(drop)
            }
            Need::Link => Emulator::start("rtt=0s".parse()?, 0).map(drop),
        }
    }
}

/// A child process tries, since a failure halfway leaves a process with no network.
pub fn check_support(need: Need) -> anyhow::Result<()> {
    let arguments = ["try-network", &format!("{need:?}").to_lowercase()];
    let output = Command::new(std::env::current_exe()?).args(arguments).output()?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{}", complaint.trim().trim_start_matches("error: "));
    Ok(())
}

/// Gives the process the right to make networks, and a loopback of its own. It must still have
/// only one thread.
pub fn enter_user_namespace() -> anyhow::Result<()> {
    let (user, group) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    let enter = || {
        unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNET)?;
        std::fs::write("/proc/self/setgroups", "deny")?;
        std::fs::write("/proc/self/uid_map", format!("{INNER_ID} {user} 1"))?;
        std::fs::write("/proc/self/gid_map", format!("{INNER_ID} {group} 1"))
    };
    enter().context(
        "private networks need user namespaces, which this host refuses; check the sysctls \
         user.max_user_namespaces and kernel.apparmor_restrict_unprivileged_userns, and a \
         container's seccomp profile",
    )?;
    super::device::raise("lo")
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Namespace {
    pub(super) fn new() -> anyhow::Result<Namespace> {
        let file = on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET)?;
            File::open("/proc/thread-self/ns/net")
        });
        file.map(Namespace).context("cannot make a network; check user.max_net_namespaces")
    }

    /// Moves the calling thread here, with the sockets, threads and processes that it makes later.
    pub fn enter(&self) -> anyhow::Result<()> {
        setns(self.0.as_fd(), CloneFlags::CLONE_NEWNET).context("cannot enter a private network")
    }

    /// What `work` opens or starts stays here. The caller stays where it is.
    pub fn run<T: Send>(
        &self,
        work: impl FnOnce() -> anyhow::Result<T> + Send,
    ) -> anyhow::Result<T> {
        on_own_thread(|| self.enter().and_then(|()| work()))
    }
}
