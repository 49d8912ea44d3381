//! Networks of a test's own. They need root.

use std::path::Path;
use std::process::Command;

use crate::process::{Process, flowhub, is_rerun_by};

#[track_caller]
pub fn shell(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

/// Runs the calling test again with a network and mounts of its own, where this gives true.
pub fn enter_namespace(setup: &str) -> bool {
    let is_inside = is_rerun_by(&["unshare", "--net", "--mount"]);
    if is_inside {
        shell(&format!("ip link set lo up; {setup}"));
    }
    is_inside
}

/// A further network namespace, which ends when this is dropped.
pub struct Machine(Process);

impl Machine {
    pub fn start() -> Machine {
        let mut holder = Command::new("unshare");
        holder.args(["--net", "sh", "-c", "echo ready; exec cat"]);
        let process = Process::start(holder);
        process.wait_for_stdout("ready");
        Machine(process)
    }

    /// Joins it to the test's namespace by a link that has this name at both ends.
    pub fn plug(&self, name: &str, own_address: &str, test_address: &str) {
        let set_up = |address: &str| {
            let flag = if address.contains(':') { "nodad" } else { "" };
            format!("ip addr add {address} dev {name} {flag}; ip link set {name} up")
        };
        shell(&format!("ip link add {name} type veth peer name {name} netns {}", self.0.id()));
        shell(&set_up(test_address));
        self.shell(&set_up(own_address));
    }

    #[track_caller]
    pub fn shell(&self, script: &str) {
        assert!(self.enter().args(["sh", "-ec", script]).status().unwrap().success(), "{script}");
    }

    /// Starts a subcommand of `flowhub` on it.
    pub fn spawn(&self, state_dir: &Path, args: &[&str]) -> Process {
        let (inner, mut command) = (flowhub(state_dir, args), self.enter());
        command.arg(inner.get_program()).args(inner.get_args());
        for (name, value) in inner.get_envs() {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        Process::start(command)
    }

    fn enter(&self) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--net", "--target", &self.0.id().to_string()]);
        command
    }
}
