//! flowhub as the target: one hub, or several joined through NATS that get the clients in turn.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use flowhub::hub::PeerState;
use flowhub::registry::{self, StateDir};
use flowhub::server::Hub;
use flowhub::{Credential, Drops};
use tempfile::TempDir;

use super::bystanders::Bystanders;
use super::hub::{HubOptions, Remote, enroll, losses, stats};
use super::hub_clients::HubClients;
use super::process::{Process, announce_and_wait};
use super::{ServerSample, Target, Transport};
use crate::plan::Plan;

const LINK_TIMEOUT: Duration = Duration::from_secs(10);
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
    /// For running hubs whose own subscribers must not get the load.
    bystanders: Option<Bystanders>,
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
        Ok(Hubs { hubs: vec![hub], processes: vec![process], bystanders: None, _directory: None })
    }

    pub fn connect_one(credential: Credential) -> anyhow::Result<Hubs> {
        let hubs = vec![Remote::connect(credential)?];
        Ok(Hubs { hubs, processes: Vec::new(), bystanders: None, _directory: None })
    }

    /// Keeps the load from the hubs' own subscribers, unless it is meant to reach them.
    pub fn shielded(self, reaches_subscribers: bool) -> Hubs {
        Hubs { bystanders: (!reaches_subscribers).then(Bystanders::default), ..self }
    }

    /// For a client that is in no plan.
    pub fn operator(&self, name: &str) -> Credential {
        self.hubs[0].operator(name)
    }

    /// The hubs take their shards' CPUs from `cpus` in turn, and NATS shares them all.
    pub fn start(count: usize, options: &HubOptions, cpus: &[usize]) -> anyhow::Result<Hubs> {
        ensure!(!options.websocket, "--websocket is for a single hub");
        let directory = tempfile::tempdir().context("cannot make a directory for the hubs")?;
        let (nats, url) = super::peer::start_backbone(directory.path(), cpus)?;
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
        Ok(Hubs { hubs, processes, bystanders: None, _directory: Some(directory) })
    }

    /// Takes each of the credential's addresses for a hub of its own.
    pub fn connect(credential: Credential) -> anyhow::Result<Hubs> {
        ensure!(credential.hubs.len() > 1, "--spread needs several hubs, as in --hub ADDR,ADDR");
        let (mut hubs, mut nodes) = (Vec::new(), BTreeMap::new());
        for address in &credential.hubs {
            let hub =
                Remote::connect(Credential { hubs: vec![address.clone()], ..credential.clone() })?;
            let Some(own) = stats(&hub.observer)?.fleet else {
                bail!(
                    "the hub at {address} is in no federation; start it with --nats and --node-id"
                );
            };
            if let Some(twin) = nodes.insert(own.node_id, address) {
                bail!("{twin} and {address} are both node {}; name each hub once", own.node_id);
            }
            hubs.push(hub);
        }
        let links = |hub: &Remote| {
            let mut peers = stats(&hub.observer).ok()?.fleet?.peers;
            peers.retain(|it| it.state == PeerState::Linked && nodes.contains_key(&it.node_id));
            Some(peers.len())
        };
        let started = Instant::now();
        while hubs.iter().any(|hub| links(hub) != Some(hubs.len() - 1)) {
            let is_in_time = started.elapsed() < LINK_TIMEOUT;
            ensure!(is_in_time, "the hubs are not linked; `flowhub stats` on each says why");
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(Hubs { hubs, processes: Vec::new(), bystanders: None, _directory: None })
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

    fn adapt(&self, plan: &mut Plan) -> anyhow::Result<()> {
        self.bystanders.iter().try_for_each(|it| it.shield(&self.hubs[0], plan))
    }

    fn transport<'a>(
        &'a self,
        plan: &'a Plan,
        clients: &'a [usize],
    ) -> anyhow::Result<Box<dyn Transport + 'a>> {
        Ok(Box::new(HubClients::new(plan, clients, &self.hubs)?))
    }

    /// CPU and memory are the processes' if the generator started them, or else the hubs' account.
    fn sample(&self) -> anyhow::Result<ServerSample> {
        let (mut total, mut drops) = (ServerSample::default(), Drops::default());
        for hub in &self.hubs {
            let stats = stats(&hub.observer)?;
            total.kernel_drops += stats.sockets.kernel_drops;
            drops += &stats.ledger.drops;
            if self.processes.is_empty() {
                total.cpu_ns += stats.cpu_ns;
                total.resident_bytes += stats.resident_bytes;
                let numbers = total.thread_cpu_ns.len() as u64..;
                total.thread_cpu_ns.extend(numbers.zip(stats.shards.iter().map(|it| it.cpu_ns)));
            }
        }
        for process in &self.processes {
            let sample = process.sample()?;
            total.cpu_ns += sample.cpu_ns;
            total.resident_bytes += sample.resident_bytes;
            total.thread_cpu_ns.extend(sample.thread_cpu_ns);
        }
        Ok(ServerSample { drops: losses(&drops), ..total })
    }

    fn check(&self) -> anyhow::Result<()> {
        self.bystanders.iter().try_for_each(|it| it.check(&self.hubs[0]))?;
        self.processes.iter().try_for_each(Process::check)
    }
}
