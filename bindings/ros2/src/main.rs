//! `flowhub-ros2`: carries ROS 2 topics, services and actions across a hub, as raw CDR.
//!
//! `robot` turns the local DDS graph into an offer, and `console` turns the robots' offers into
//! endpoints on its own network. Each works out the routes that it should have, and `routes` runs
//! them.

mod bridge;
mod console;
mod dds;
mod definitions;
mod fleet;
#[path = "../../../src/cli/globals.rs"]
mod globals;
#[expect(dead_code, reason = "the bridge needs only on_stop_signal")]
#[path = "../../../src/cli/interrupt.rs"]
mod interrupt;
mod log;
mod names;
mod offer;
mod robot;
mod routes;
mod rtps;
mod settings;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use flowhub::{Client, identity};
use tokio::sync::mpsc;

use crate::bridge::{Bridge, Side};
use crate::dds::{Domain, Network};
use crate::log::note;
use crate::settings::Settings;

/// How long the bridge may take to say farewell to the hub and to the nodes.
const SHUTDOWN_TIME: Duration = Duration::from_secs(3);

/// Carries ROS 2 topics, services and actions across a flowhub hub
#[derive(Parser)]
#[command(name = "flowhub-ros2", version, after_help = Network::HELP)]
struct Arguments {
    #[command(subcommand)]
    side: Side,

    /// A TOML file that allows, denies, thins and prioritises by name
    #[arg(long, global = true, env = "FLOWHUB_ROS2_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,

    #[command(flatten)]
    globals: globals::Globals,
}

fn main() -> ExitCode {
    match run(Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(Arguments { side, config, globals }: Arguments) -> anyhow::Result<()> {
    let settings = config.as_deref().map(Settings::load).transpose()?.unwrap_or_default();
    let network = Network::from_environment()?;
    let client = Client::start(&globals.credential()?)?;

    // A second worker keeps commands going while the first copies an image.
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let (domain, outcome) = runtime.block_on(async {
        let domain = Domain::join(&network, side)?;
        note!("{} is in {network}", client.name());
        let outcome = serve(side, Bridge::new(client.clone(), domain.clone(), settings)).await;
        anyhow::Ok((domain, outcome))
    })?;

    let code = i32::from(outcome.is_err());
    std::thread::spawn(move || {
        std::thread::sleep(SHUTDOWN_TIME);
        std::process::exit(code);
    });
    // Ending the routes brakes a robot that is being driven.
    drop(runtime);
    domain.leave();
    log::report_drops();
    _ = client.close();
    outcome
}

/// Until a signal comes, or the credential is of no more use.
async fn serve(side: Side, bridge: Bridge) -> anyhow::Result<()> {
    let (stop, mut stops) = mpsc::channel(1);
    interrupt::on_stop_signal(move |_| _ = stop.try_send(()))?;
    let mut reports = tokio::time::interval(log::REPORT_INTERVAL);
    let mut routing = match side {
        Side::Robot => tokio::spawn(robot::run(bridge.clone())),
        Side::Console => tokio::spawn(console::run(bridge.clone())),
    };
    loop {
        tokio::select! {
            outcome = &mut routing => return outcome?,
            event = bridge.client.next_event_async() => note!("{}", event?),
            _ = reports.tick() => log::report_drops(),
            _ = stops.recv() => return Ok(()),
        }
    }
}
