//! A peer that is an installed program, with clients of the generator's own.

use std::io::Write;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::atomic::AtomicI64;

use anyhow::Context;

use super::Listening;
use super::tcp::{Protocol, TcpClients};
use crate::plan::Plan;
use crate::target::process::Process;
use crate::target::{ServerSample, Target, Transport};

/// Becomes the server, and leaves a watcher that ends it when stdin closes, so that it outlives
/// no generator.
const SUPERVISOR: &str = r#"exec 3<&0; (read -r _ <&3; kill -KILL $$) 2>/dev/null & exec "$@""#;

pub struct Program {
    /// Debian's package has the same name.
    pub(super) name: &'static str,
    pub(super) version_flag: &'static str,
}

pub struct Broker<P> {
    name: &'static str,
    description: String,
    protocol: P,
    server: Listening,
    /// Payload bytes that subscribers are still to get, when a plan saturates.
    in_flight: AtomicI64,
}

impl Program {
    /// Debian puts servers in `/usr/sbin`, which only root has on its path.
    pub fn find(&self) -> anyhow::Result<PathBuf> {
        let path = std::env::var_os("FLOWHUB_PEER_PATH").unwrap_or_else(|| {
            let mut path = std::env::var_os("PATH").unwrap_or_default();
            path.push(":/usr/local/sbin:/usr/sbin");
            path
        });
        let directories = std::env::split_paths(&path).filter(|it| it.is_absolute());
        let found = directories.map(|it| it.join(self.name)).find(|file| file.is_file());
        found.with_context(|| format!("it is not installed; run `sudo apt install {}`", self.name))
    }

    /// It ends when the generator does, however that happens.
    pub fn command(&self) -> anyhow::Result<Command> {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", SUPERVISOR, "sh"]).arg(self.find()?);
        command.stdin(Stdio::piped()).stdout(Stdio::null());
        Ok(command)
    }

    fn version(&self) -> anyhow::Result<String> {
        let output = Command::new(self.find()?).arg(self.version_flag).output();
        let output = output.with_context(|| format!("cannot run {}", self.name))?;
        let text = String::from_utf8_lossy(&output.stdout);
        let last_word = text.lines().next().and_then(|line| line.split(' ').next_back());
        Ok(format!("{} {}", self.name, last_word.unwrap_or_default().trim_start_matches('v')))
    }
}

impl<P> Broker<P> {
    /// `configuration` gives the text of the file that follows `-c`.
    pub(super) fn start(
        name: &'static str,
        settings: &str,
        program: &Program,
        protocol: P,
        cpus: &[usize],
        configuration: impl FnOnce(SocketAddr) -> String,
    ) -> anyhow::Result<Broker<P>> {
        let description = format!("{}, {settings}", program.version()?);
        let mut file = tempfile::NamedTempFile::new().context("cannot write its settings")?;
        let server = Listening::start(cpus, |address| {
            file.write_all(configuration(address).as_bytes())?;
            Process::start(program.name, program.command()?.arg("-c").arg(file.path()), cpus)
        })?;
        Ok(Broker { name, description, protocol, server, in_flight: AtomicI64::new(0) })
    }
}

impl<P: Protocol + Sync> Target for Broker<P> {
    fn name(&self) -> &str {
        self.name
    }

    fn description(&self) -> String {
        self.description.clone()
    }

    fn transport<'a>(
        &'a self,
        plan: &'a Plan,
        clients: &'a [usize],
    ) -> anyhow::Result<Box<dyn Transport + 'a>> {
        super::can_carry(plan)?;
        let Broker { protocol, server, in_flight, .. } = self;
        Ok(Box::new(TcpClients::new(protocol, server.address, plan, clients, in_flight)?))
    }

    fn sample(&self) -> anyhow::Result<ServerSample> {
        self.server.sample()
    }

    fn check(&self) -> anyhow::Result<()> {
        self.server.process.check()
    }
}
