//! `flowhub serve`

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use super::Globals;
use super::supervisor::Supervisor;
use crate::admin;
use crate::config::{ConfigFile, CpuList, log};
use crate::engine::io::Backend;
use crate::engine::memory;
use crate::registry::StateDir;
use crate::server::{Hub, open_files};
use crate::websocket::Url;

/// No flag has a default of clap's, since that would override the file.
#[derive(clap::Args)]
pub struct Args {
    /// A TOML file of settings, which flags and variables override; see `flowhub config default`
    #[arg(long, env = "FLOWHUB_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,

    /// The UDP address for flows [default: 127.0.0.1:6470]
    #[arg(long, env = "FLOWHUB_LISTEN", value_name = "ADDR")]
    listen: Option<SocketAddr>,

    /// Also take connections by WebSocket, at this TCP address [default: off]
    #[arg(long, env = "FLOWHUB_WEBSOCKET", value_name = "ADDR")]
    websocket: Option<SocketAddr>,

    /// The WebSocket address for `enroll` to write, such as a reverse proxy's [default: the hub's]
    #[arg(long, env = "FLOWHUB_WEBSOCKET_URL", value_name = "URL")]
    websocket_url: Option<Url>,

    /// A certificate in PEM, for TLS on WebSocket and on the status page
    #[arg(long, env = "FLOWHUB_TLS_CERTIFICATE", value_name = "FILE")]
    tls_certificate: Option<PathBuf>,

    /// The certificate's private key, in PEM
    #[arg(long, env = "FLOWHUB_TLS_KEY", value_name = "FILE")]
    tls_key: Option<PathBuf>,

    /// Be an R2R node at this address, on UDP and TCP [default: off]
    #[arg(long, env = "FLOWHUB_R2R", value_name = "ADDR")]
    r2r: Option<SocketAddr>,

    /// Join a federation through these NATS servers [default: none]
    #[arg(long, env = "FLOWHUB_NATS", hide_env_values = true, value_name = "URL[,URL]")]
    #[arg(value_delimiter = ',')]
    nats: Vec<String>,

    /// A NATS .creds file
    #[arg(long, env = "FLOWHUB_NATS_CREDENTIALS", value_name = "FILE")]
    nats_credentials: Option<PathBuf>,

    /// Require TLS to NATS, and trust this authority in place of the system's
    #[arg(long, env = "FLOWHUB_NATS_CA", value_name = "FILE")]
    nats_ca: Option<PathBuf>,

    /// This hub's number in its federation and among R2R nodes, 1 to 1023 [default: 1]
    #[arg(long, env = "FLOWHUB_NODE_ID", value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=1023))]
    node_id: Option<u16>,

    /// The address for the status page, metrics and health, or off [default: 127.0.0.1:6472]
    #[arg(long, env = "FLOWHUB_HTTP", value_name = "ADDR|off")]
    http: Option<admin::Listen>,

    /// Serve those over HTTPS [default: with a certificate, unless on loopback]
    #[arg(long, env = "FLOWHUB_HTTP_TLS", value_name = "BOOL", require_equals = true)]
    #[arg(num_args = 0..=1, default_missing_value = "true", hide_possible_values = true)]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    http_tls: Option<bool>,

    /// Give up to this many robots metric series of their own [default: 0]
    #[arg(long, env = "FLOWHUB_ROBOT_METRICS", value_name = "N")]
    robot_metrics: Option<usize>,

    /// Forwarding threads, each pinned to a CPU [default: one for each CPU]
    #[arg(long, env = "FLOWHUB_SHARDS", value_name = "N")]
    shards: Option<usize>,

    /// The CPUs for the shards, such as 2-5,8 [default: all that this process may use]
    #[arg(long, env = "FLOWHUB_CPUS", value_name = "LIST")]
    cpus: Option<CpuList>,

    /// How the shards reach the kernel [default: auto]
    #[arg(long, env = "FLOWHUB_IO", value_enum)]
    io: Option<Backend>,

    /// How long heavy traffic may gather between wake-ups; 0s for never [default: 250us]
    #[arg(long, env = "FLOWHUB_GATHER", value_name = "D")]
    #[arg(value_parser = crate::units::parse_duration)]
    gather: Option<Duration>,

    /// Never sleep: the lowest latency, for a whole CPU a shard
    #[arg(long, env = "FLOWHUB_BUSY_POLL", value_name = "BOOL", require_equals = true)]
    #[arg(num_args = 0..=1, default_missing_value = "true", hide_possible_values = true)]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    busy_poll: Option<bool>,

    /// The least that is logged [default: info]
    #[arg(long, env = "FLOWHUB_LOG_LEVEL", value_enum, value_name = "LEVEL", ignore_case = true)]
    log_level: Option<log::Level>,

    /// How the log is written to stderr [default: text]
    #[arg(long, env = "FLOWHUB_LOG_FORMAT", value_enum, value_name = "FORMAT", ignore_case = true)]
    log_format: Option<log::Format>,
}

impl Args {
    /// The file, or the defaults, with the flags and variables over it.
    fn settings(&self) -> anyhow::Result<ConfigFile> {
        let mut file =
            self.config.as_deref().map(ConfigFile::load).transpose()?.unwrap_or_default();
        file.listen = self.listen.unwrap_or(file.listen);
        file.shards = self.shards.or(file.shards);
        file.cpus = self.cpus.clone().or(file.cpus);
        file.io = self.io.unwrap_or(file.io);
        file.gather = self.gather.unwrap_or(file.gather);
        file.busy_poll = self.busy_poll.unwrap_or(file.busy_poll);
        file.websocket.listen = self.websocket.or(file.websocket.listen);
        file.websocket.url = self.websocket_url.clone().or(file.websocket.url);
        file.tls.certificate = self.tls_certificate.clone().or(file.tls.certificate);
        file.tls.key = self.tls_key.clone().or(file.tls.key);
        file.http.tls = self.http_tls.or(file.http.tls);
        file.http.listen = self.http.or(file.http.listen);
        file.http.robot_metrics = self.robot_metrics.unwrap_or(file.http.robot_metrics);
        file.log.level = self.log_level.unwrap_or(file.log.level);
        file.log.format = self.log_format.unwrap_or(file.log.format);
        if !self.nats.is_empty() {
            file.nats.urls = self.nats.clone();
        }
        file.nats.credentials = self.nats_credentials.clone().or(file.nats.credentials);
        file.nats.ca = self.nats_ca.clone().or(file.nats.ca);
        file.r2r.listen = self.r2r.or(file.r2r.listen);
        file.r2r.node_id = self.node_id.unwrap_or(file.r2r.node_id);
        file.check().map_err(anyhow::Error::msg)?;
        Ok(file)
    }
}

pub fn run(globals: &Globals, args: Args) -> anyhow::Result<()> {
    memory::fit_allocator_to_address_space();
    let settings = args.settings()?;
    let _log = super::logging::start(settings.log)?;
    let config = settings.engine();
    open_files::ensure(&config)?;

    super::runtime()?.block_on(async {
        let supervisor = Supervisor::new()?;
        let state = StateDir::open(globals.state_dir())?;
        super::spelling::adopt_rules(&settings, &state)?;
        let hub = Hub::start(&state, &config)?;
        admin::start(&settings.http, settings.listen, &state, &hub)?;
        hub.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
        let (address, io, shards) = (hub.address(), hub.backend(), config.hub.shards);
        if let Some(address) = hub.r2r_address() {
            tracing::info!("R2R node {} is at {address}, on UDP and TCP", config.node_id);
        }
        if let Some(address) = hub.websocket_address() {
            let url = Url::new(hub.certificate().is_some(), address.ip(), address.port());
            tracing::info!("WebSocket is at {url}");
        }
        tracing::info!(shards, %io, state = ?state.path(), "listening on {address}");
        supervisor.run(&hub, &state, &settings).await;
        Ok(())
    })
}
