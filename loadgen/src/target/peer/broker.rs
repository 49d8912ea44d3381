//! A peer that is an installed program, with clients of the generator's own.

use std::io::Write;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::atomic::AtomicI64;

use anyhow::Context;

use super::tcp::{Protocol, TcpClients};
use super::{Listening, Tls, tls};
use crate::plan::Plan;
use crate::target::process::Process;
use crate::target::{ServerSample, Target, Transport};

/// Becomes the server, and leaves a watcher that ends it when stdin closes, so that it outlives
/// no generator.
const SUPERVISOR: &str = r#"exec 3<&0; (read -r _ <&3; kill -KILL $$) 2>/dev/null & exec "$@""#;

pub struct Program {
    /// The first that is installed runs. Debian's package has the last one's name.
    pub(super) names: &'static [&'static str],
    /// What goes before the file of settings.
    pub(super) file_flag: Option<&'static str>,
    pub(super) version_flag: &'static str,
}

pub struct Broker<P> {
    name: &'static str,
    description: String,
    /// It ends before the protocol, which may hold its files.
    server: Listening,
    protocol: P,
    tls: Option<Tls>,
    /// Payload bytes that subscribers are still to get, when a plan saturates.
    in_flight: AtomicI64,
}

impl Program {
    pub(super) fn name(&self) -> &'static str {
        self.names[self.names.len() - 1]
    }

    /// Debian puts servers in `/usr/sbin`, which only root has on its path.
    pub fn find(&self) -> anyhow::Result<PathBuf> {
        let path = std::env::var_os("FLOWHUB_PEER_PATH").unwrap_or_else(|| {
            let mut path = std::env::var_os("PATH").unwrap_or_default();
            path.push(":/usr/local/sbin:/usr/sbin:/usr/bin");
            path
        });
        let directories = || std::env::split_paths(&path).filter(|it| it.is_absolute());
        let mut files =
            self.names.iter().flat_map(|name| directories().map(move |it| it.join(name)));
        let name = self.name();
        files
            .find(|file| file.is_file())
            .with_context(|| format!("{name} is not installed; run `sudo apt install {name}`"))
    }

    /// It ends when the generator does, however that happens.
    pub fn command(&self) -> anyhow::Result<Command> {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", SUPERVISOR, "sh"]).arg(self.find()?);
        command.stdin(Stdio::piped()).stdout(Stdio::null());
        Ok(command)
    }

    fn version(&self) -> anyhow::Result<String> {
        let file = self.find()?;
        let name = file.file_name().unwrap_or_default().display();
        let output = Command::new(&file).arg(self.version_flag).output();
        let output = output.with_context(|| format!("cannot run {name}"))?;
        let text = String::from_utf8_lossy(&output.stdout);
        let mut words = text.split_whitespace().map(|word| word.trim_start_matches(['v', '=']));
        let number = words.find(|word| word.starts_with(|first: char| first.is_ascii_digit()));
        Ok(format!("{name} {}", number.unwrap_or_default()))
    }
}

impl<P> Broker<P> {
    /// `configuration` gives the text of its file of settings.
    pub(super) fn start(
        name: &'static str,
        settings: &str,
        program: &Program,
        protocol: P,
        tls: Option<Tls>,
        cpus: &[usize],
        configuration: impl FnOnce(SocketAddr, Option<&Tls>) -> String,
    ) -> anyhow::Result<Broker<P>> {
        let mut description = format!("{}, {settings}", program.version()?);
        description.extend(tls.iter().flat_map(|_| [", ", tls::DESCRIPTION]));
        let mut file = tempfile::NamedTempFile::new().context("cannot write its settings")?;
        let server = Listening::start(cpus, |address| {
            file.write_all(configuration(address, tls.as_ref()).as_bytes())?;
            let mut command = program.command()?;
            Process::start(program.name(), command.args(program.file_flag).arg(file.path()), cpus)
        })?;
        Ok(Broker { name, description, protocol, tls, server, in_flight: AtomicI64::new(0) })
    }

    pub(super) fn address(&self) -> SocketAddr {
        self.server.address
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
        let Broker { protocol, tls, server, in_flight, .. } = self;
        Ok(Box::new(TcpClients::new(
            protocol,
            tls.as_ref(),
            server.address,
            plan,
            clients,
            in_flight,
        )?))
    }

    fn sample(&self) -> anyhow::Result<ServerSample> {
        self.server.sample()
    }

    fn check(&self) -> anyhow::Result<()> {
        self.server.process.check()
    }
}
