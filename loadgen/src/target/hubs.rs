//! flowhub as the target: one hub, or several joined through NATS that get the clients in turn.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use flowhub::Credential;
use flowhub::hub::PeerState;
use flowhub::registry::{self, StateDir};
use flowhub::server::Hub;
use serde_json::Value;
use tempfile::TempDir;

use super::hub::{HubOptions, Remote, enroll, stats};
use super::hub_clients::HubClients;
use super::process::{Process, announce_and_wait};
use super::{ServerSample, Target, Transport};
use crate::plan::Plan;

const PATIENCE: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The child process of [`Hubs::start`].
#[derive(clap::Args)]
pub struct Member {
    #[arg(long)]
    state: PathBuf,
    #[arg(long)]
    nats: String,
    #[arg(long)]
    node_id: u16,
    #[command(flatten)]
    options: HubOptions,
}

pub struct Hubs {
    hubs: Vec<Remote>,
    /// The hubs and then any NATS, if the generator started them.
    processes: Vec<Process>,
    _directory: Option<TempDir>,
}

impl Member {
    /// It announces its address.
    pub fn serve(self) -> anyhow::Result<()> {
        let mut config = self.options.config();
        (config.nats.urls, config.node_id) = (vec![self.nats], self.node_id);
        let hub = Hub::start(&StateDir::open(self.state)?, &config)?;
        Ok(announce_and_wait(hub.address())?)
    }
}

impl Hubs {
    pub fn start_one(options: &HubOptions, cpus: &[usize]) -> anyhow::Result<Hubs> {
        let (process, file) = Process::start_own("the hub", &options.arguments("serve-hub"), cpus)?;
        let hub = Remote::connect(Credential::load(&file)?)?.into_own(Path::new(&file))?;
        Ok(Hubs { hubs: vec![hub], processes: vec![process], _directory: None })
    }

    pub fn connect_one(credential: Credential) -> anyhow::Result<Hubs> {
        let hubs = vec![Remote::connect(credential)?];
        Ok(Hubs { hubs, processes: Vec::new(), _directory: None })
    }

    /// The hubs take their shards' CPUs from `cpus` in turn, and NATS shares them all.
    pub fn start(count: usize, options: &HubOptions, cpus: &[usize]) -> anyhow::Result<Hubs> {
        let directory = tempfile::tempdir().context("cannot make a directory for the hubs")?;
        let (nats, url) = start_nats(directory.path(), cpus)?;
        let first = StateDir::open(directory.path().join("first"))?;
        let [file, backup] = ["load.toml", "backup"].map(|name| directory.path().join(name));
        // The addresses are known only once the hubs run.
        enroll(&first, vec!["127.0.0.1".into()], &file)?;
        registry::back_up(first.path(), &backup)?;
        let (mut processes, mut hubs, mut turns) = (Vec::new(), Vec::new(), cpus.iter().cycle());
        for node in 1..=count {
            let state = registry::restore(&backup, &directory.path().join(node.to_string()))?;
            let mut arguments = options.arguments("serve-member");
            arguments.extend([
                format!("--state={}", state.path().display()),
                format!("--nats={url}"),
                format!("--node-id={node}"),
            ]);
            let own: Vec<_> = turns.by_ref().take(options.shards.0).copied().collect();
            let (process, address) = Process::start_own("a hub", &arguments, &own)?;
            processes.push(process);
            hubs.push(address);
        }
        processes.push(nats);
        let hubs = Hubs::connect(Credential { hubs, ..Credential::load(&file)? })?.hubs;
        let hubs: Vec<_> =
            hubs.into_iter().map(|hub| hub.into_own(&file)).collect::<Result<_, _>>()?;
        Ok(Hubs { hubs, processes, _directory: Some(directory) })
    }

    /// Takes each of the credential's addresses for a hub of its own.
    pub fn connect(credential: Credential) -> anyhow::Result<Hubs> {
        ensure!(credential.hubs.len() > 1, "--spread needs several hubs, as in --hub ADDR,ADDR");
        let (mut hubs, mut nodes) = (Vec::new(), BTreeMap::new());
        for address in &credential.hubs {
            let hub =
                Remote::connect(Credential { hubs: vec![address.clone()], ..credential.clone() })?;
            let Some(fleet) = stats(&hub.observer)?.fleet else {
                bail!("the hub at {address} is in no fleet; start it with --nats and --node-id");
            };
            if let Some(twin) = nodes.insert(fleet.node_id, address) {
                bail!("{twin} and {address} are both node {}; name each hub once", fleet.node_id);
            }
            hubs.push(hub);
        }
        let links = |hub: &Remote| {
            let mut peers = stats(&hub.observer).ok()?.fleet?.peers;
            peers.retain(|it| it.state == PeerState::Linked && nodes.contains_key(&it.node_id));
            Some(peers.len())
        };
        wait_until("the hubs are not linked; `flowhub stats` on each says why", || {
            hubs.iter().all(|hub| links(hub) == Some(hubs.len() - 1)).then_some(())
        })?;
        Ok(Hubs { hubs, processes: Vec::new(), _directory: None })
    }
}

impl Target for Hubs {
    fn name(&self) -> &str {
        "flowhub"
    }

    fn description(&self) -> String {
        let Remote { description, address, .. } = &self.hubs[0];
        let first = format!("{description}, at {address}");
        match (self.hubs.len(), self.processes.is_empty()) {
            (1, false) => description.clone(),
            (1, true) => first,
            (count, is_remote) => {
                let counted = if is_remote { "leave out" } else { "include" };
                format!("{count} hubs, whose CPU and memory {counted} NATS; the first is {first}")
            }
        }
    }

    fn prefix(&self) -> String {
        self.hubs[0].prefix.clone()
    }

    fn transport<'a>(
        &'a self,
        plan: &'a Plan,
        clients: &'a [usize],
    ) -> anyhow::Result<Box<dyn Transport + 'a>> {
        Ok(Box::new(HubClients::new(plan, clients, &self.hubs)?))
    }

    fn sample(&self) -> anyhow::Result<ServerSample> {
        let hubs: Vec<_> = self.hubs.iter().map(Remote::sample).collect::<Result<_, _>>()?;
        let own: Vec<_> = self.processes.iter().map(Process::sample).collect::<Result<_, _>>()?;
        let mut total = ServerSample::default();
        for (part, index) in if own.is_empty() { &hubs } else { &own }.iter().zip(0u64..) {
            total.cpu_ns += part.cpu_ns;
            total.resident_bytes += part.resident_bytes;
            for (thread, &nanos) in &part.thread_cpu_ns {
                total.thread_cpu_ns.insert(index << 32 | thread, nanos);
            }
        }
        for hub in hubs {
            total.kernel_drops += hub.kernel_drops;
            hub.drops
                .into_iter()
                .for_each(|(why, count)| *total.drops.entry(why).or_default() += count);
        }
        Ok(total)
    }

    fn check(&self) -> anyhow::Result<()> {
        self.processes.iter().try_for_each(Process::check)
    }
}

/// On a free port of loopback. Gives its URL too.
pub fn start_nats(directory: &Path, cpus: &[usize]) -> anyhow::Result<(Process, String)> {
    let mut command = super::peer::NATS_SERVER.command().context("several hubs need NATS")?;
    command.args([
        "--addr=127.0.0.1",
        "--port=-1",
        "--jetstream",
        "--store_dir=.",
        "--ports_file_dir=.",
    ]);
    command.current_dir(directory).stderr(Stdio::null());
    let server = Process::start("nats-server", &mut command, cpus)?;
    let url = wait_until("nats-server did not start", || {
        let mut files = std::fs::read_dir(directory).ok()?.flatten().map(|entry| entry.path());
        let file = files.find(|file| file.extension().is_some_and(|it| it == "ports"))?;
        let ports: Value = serde_json::from_slice(&std::fs::read(file).ok()?).ok()?;
        ports["nats"][0].as_str().map(String::from)
    })?;
    Ok((server, url))
}

fn wait_until<T>(failure: &str, mut probe: impl FnMut() -> Option<T>) -> anyhow::Result<T> {
    let started = Instant::now();
    loop {
        if let Some(found) = probe() {
            return Ok(found);
        }
        ensure!(started.elapsed() < PATIENCE, "{failure}");
        std::thread::sleep(POLL_INTERVAL);
    }
}
