//! `flowhub serve`

use std::net::SocketAddr;
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};

use super::Globals;
use crate::engine::io::Backend;
use crate::engine::{Config, Hub};
use crate::identity::DEFAULT_HUB;
use crate::registry::StateDir;

#[derive(clap::Args)]
pub struct Args {
    /// The UDP address for flows
    #[arg(long, env = "FLOWHUB_LISTEN", value_name = "ADDR", default_value_t = DEFAULT_HUB)]
    listen: SocketAddr,

    /// Forwarding threads, each pinned to a CPU [default: one for each CPU]
    #[arg(long, env = "FLOWHUB_SHARDS", value_name = "N")]
    shards: Option<usize>,

    /// How the shards reach the kernel
    #[arg(long, env = "FLOWHUB_IO", value_enum, default_value_t = Backend::Auto)]
    io: Backend,

    /// How long heavy traffic may gather between wake-ups; 0s handles each datagram at once
    #[arg(long, env = "FLOWHUB_GATHER", value_name = "D", default_value = "250us")]
    #[arg(value_parser = humantime::parse_duration)]
    gather: Duration,

    /// Never sleep: the lowest latency, for a whole CPU a shard
    #[arg(long, env = "FLOWHUB_BUSY_POLL")]
    busy_poll: bool,
}

pub fn run(globals: &Globals, args: Args) -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).init();
    let mut config = Config::new(args.listen);
    config.backend = args.io;
    config.hub.shards = args.shards.unwrap_or(config.hub.shards);
    config.io =
        crate::engine::io::Settings { gather_window: args.gather, busy_poll: args.busy_poll };
    let state = StateDir::open(globals.state_dir())?;

    super::runtime()?.block_on(async {
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let hub = Hub::start(&state, &config)?;
        hub.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
        let (address, io) = (hub.address(), hub.backend());
        tracing::info!(shards = config.hub.shards, %io, state = ?state.path(), "listening on {address}");
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("shutting down: delivering what is held, and telling clients");
        Ok(())
    })
}
