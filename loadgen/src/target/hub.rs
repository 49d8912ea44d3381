//! One flowhub of a target: one that the generator starts, or one that is already running.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::time::Duration;

use anyhow::{Context, ensure};
use flowhub::client::tunnel::Connector;
use flowhub::engine::io::{self, Backend, Bound, Io, Waker};
use flowhub::hub::operations::Operation;
use flowhub::registry::StateDir;
use flowhub::server::stats::Stats;
use flowhub::server::{Config, Hub};
use flowhub::websocket::Url;
use flowhub::{Class, Client, Credential, DropReason, Drops, Role};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::peer::Tls;
use super::process::announce_and_wait;
use crate::plan::{self, Plan, Timing};
use crate::scenario::values::{Count, Span};

/// Beside the operator's.
const ROBOTS_FILE: &str = "robots.toml";
const CERTIFICATE_FILE: &str = "certificate.pem";
const OWN_PREFIX: &str = "load-";
const STATS_TIMEOUT: Duration = Duration::from_secs(5);

/// How to run a server that the generator starts.
#[derive(Clone, Debug, clap::Args, serde::Serialize)]
#[command(next_help_heading = "The generator's own hub")]
pub struct HubOptions {
    /// Forwarding threads, each with a CPU that the load keeps off
    #[arg(long, value_name = "N", default_value = "1")]
    pub shards: Count,

    /// How the shards reach the kernel
    #[arg(long, value_enum, default_value_t = Backend::Auto)]
    pub io: Backend,

    /// How long heavy traffic may gather between wake-ups [default: the hub's]
    #[arg(long, value_name = "D")]
    pub gather: Option<Span>,

    /// Never let the hub sleep
    #[arg(long)]
    pub busy_poll: bool,

    /// Send the load by WebSocket with TLS, in place of UDP
    #[arg(long)]
    pub websocket: bool,
}

pub(super) struct Remote {
    credential: Credential,
    /// On its own hub robots have their own role, and so pay for quotas and presence.
    robots: Option<Credential>,
    pub address: SocketAddr,
    /// Its URL and the way there, if the load goes by WebSocket.
    pub websocket: Option<(Url, Arc<Connector>)>,
    pub prefix: String,
    pub description: String,
    /// For the hub's counters.
    pub observer: Client,
    /// Bytes that subscribers are still to get, when stored flows saturate.
    pub in_flight: AtomicI64,
}

impl HubOptions {
    /// For a hub on a free port of loopback.
    pub fn config(&self) -> Config {
        let mut config = Config::new(([127, 0, 0, 1], 0).into());
        config.backend = self.io;
        config.io.gather_window = self.gather.map_or(config.io.gather_window, |window| window.0);
        config.io.busy_poll = self.busy_poll;
        config.hub.shards = self.shards.0;
        config
    }

    /// For the child process of a bare relay: one socket on loopback, whose address it announces.
    pub fn open_relay(&self) -> anyhow::Result<Io> {
        let Bound { address, sockets, .. } = io::bind(([127, 0, 0, 1], 0).into(), 1, None)?;
        std::thread::spawn(move || std::process::exit(announce_and_wait(address).is_err().into()));
        Ok(Io::new(self.io, sockets, None, Waker::new()?, self.config().io)?)
    }

    /// The command line that passes these on.
    pub fn arguments(&self, subcommand: &str) -> Vec<String> {
        let given = [format!("--shards={}", self.shards.0), format!("--io={}", self.io)];
        let gather = self.gather.map(|window| format!("--gather={window}"));
        let busy_poll = self.busy_poll.then(|| "--busy-poll".into());
        let websocket = self.websocket.then(|| "--websocket".into());
        let chosen = [gather, busy_poll, websocket].into_iter().flatten();
        [subcommand.into()].into_iter().chain(given).chain(chosen).collect()
    }
}

/// The child process of [`Hubs::start_one`](super::hubs::Hubs::start_one). It announces its credential file.
pub fn serve(options: &HubOptions) -> anyhow::Result<()> {
    let directory = tempfile::tempdir().context("cannot make a directory for the hub's state")?;
    let state = StateDir::open(directory.path().join("state"))?;
    let (mut config, tls) = (options.config(), options.websocket.then(Tls::new).transpose()?);
    if let Some(Tls { certificate, key, .. }) = &tls {
        config.websocket.listen = Some(config.listen);
        (config.tls.certificate, config.tls.key) = (Some(certificate.clone()), Some(key.clone()));
        std::fs::copy(certificate, directory.path().join(CERTIFICATE_FILE))?;
    }
    let hub = Hub::start(&state, &config)?;
    hub.warnings().iter().for_each(flowhub::cli::terminal::note);
    let file = directory.path().join("load.toml");
    enroll(&state, state.addresses()?, &file)?;
    Ok(announce_and_wait(file.display())?)
}

/// For a hub of the generator's own: writes the operator's credential, and the robots' beside it.
pub(super) fn enroll(state: &StateDir, hubs: Vec<String>, file: &Path) -> anyhow::Result<()> {
    state.enroll_to_file(&format!("{OWN_PREFIX}*"), Role::Operator, hubs.clone(), file)?;
    state.enroll_to_file("load*", Role::Robot, hubs, &file.with_file_name(ROBOTS_FILE))?;
    Ok(())
}

impl Remote {
    /// For a hub that has the identities that [`enroll`] wrote to `file`.
    pub(super) fn into_own(self, file: &Path) -> anyhow::Result<Remote> {
        let robots = Credential::load(file.with_file_name(ROBOTS_FILE))?;
        let robots = Some(Credential { hubs: self.credential.hubs.clone(), ..robots });
        let own = Remote { robots, prefix: OWN_PREFIX.into(), ..self };
        let Some(url) = first_url(&own.credential) else { return Ok(own) };
        let certificate = CertificateDer::from_pem_file(file.with_file_name(CERTIFICATE_FILE))?;
        Ok(own.by_websocket(url.clone(), Connector::direct(url, || vec![certificate])?))
    }

    pub fn is_own(&self) -> bool {
        self.robots.is_some()
    }

    fn by_websocket(self, url: Url, connector: Connector) -> Remote {
        let tls = if url.is_tls { " with TLS" } else { "" };
        let description = format!("{}, by WebSocket{tls}", self.description);
        Remote { websocket: Some((url, connector.into())), description, ..self }
    }

    /// The clients' names get a random part, so they touch no real robot and no other run.
    pub fn connect(credential: Credential) -> anyhow::Result<Remote> {
        ensure!(
            credential.role == Role::Operator,
            "the load has consoles, so it needs an operator's credential; make one with \
             `flowhub enroll 'load-*' --role operator --out load.toml`"
        );
        let stem = credential.name.strip_suffix('*').unwrap_or("load-");
        let prefix = format!("{stem}{:06x}-", fastrand::u32(..1 << 24));
        let observer = Client::connect(&named(&credential, &format!("{prefix}stats")))?;
        let path = observer.link().context("the hub closed the connection")?.path;
        let (address, url) = (path.remote, first_url(&credential).filter(|_| path.is_stream()));
        let Stats { version, io, shards, .. } = stats(&observer)?;
        let description = format!("flowhub {version}, {io}, shards: {}", shards.len());
        let (robots, websocket) = (None, None);
        let remote = Remote {
            credential,
            robots,
            address,
            websocket,
            prefix,
            description,
            observer,
            in_flight: 0.into(),
        };
        let Some(url) = url else { return Ok(remote) };
        Ok(remote.by_websocket(url.clone(), Connector::from_environment(url)?))
    }

    pub(super) fn operator(&self, name: &str) -> Credential {
        named(&self.credential, &format!("{}{name}", self.prefix))
    }

    /// How the plan's client of this index connects to this hub.
    pub(super) fn home(&self, plan: &Plan, index: usize) -> Credential {
        let client = &plan.clients[index];
        let robots = self.robots.as_ref().filter(|_| fits_robot_role(plan, client));
        named(robots.unwrap_or(&self.credential), &client.name)
    }
}

fn first_url(credential: &Credential) -> Option<Url> {
    credential.hubs.iter().find_map(|hub| hub.parse().ok())
}

/// A saturating flow would measure only the robots' quota of bytes a second.
fn fits_robot_role(plan: &Plan, client: &plan::Client) -> bool {
    let own = format!("/{}/", client.name);
    client.subscriptions.iter().all(|subscription| subscription.pattern.starts_with(&own))
        && client.publications.iter().all(|flow| {
            flow.name.starts_with(&own)
                && plan.kinds[usize::from(flow.kind)].qos.class != Class::Command
                && !matches!(flow.timing, Timing::Saturating { .. })
        })
}

/// One identity may have many connections, so a credential for one name serves every client.
fn named(credential: &Credential, name: &str) -> Credential {
    match credential.name.ends_with('*') {
        true => Credential { name: name.into(), ..credential.clone() },
        false => credential.clone(),
    }
}

/// Leaves out what no subscriber asked for.
pub(super) fn losses(drops: &Drops) -> BTreeMap<&'static str, u64> {
    let is_unwanted = |reason| matches!(reason, DropReason::NoSubscriber | DropReason::Downsampled);
    let losses = drops.iter().filter(|&(reason, _)| reason.ends_message() && !is_unwanted(reason));
    losses.map(|(reason, count)| (reason.name(), count)).collect()
}

pub(super) fn stats(observer: &Client) -> anyhow::Result<Stats> {
    let json = observer.call(Operation::Stats.name(), serde_json::Value::Null, STATS_TIMEOUT);
    Ok(serde_json::from_value(json.context("cannot read the hub's counters")?)?)
}
