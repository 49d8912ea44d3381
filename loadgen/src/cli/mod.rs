//! The `flowhub-loadgen` command: one file a subcommand.

mod capacity;
mod chart;
mod compare;
mod links;
mod matrix;
pub mod output;
mod run;
pub mod setup;

use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use flowhub::cli::{Globals, terminal};

use crate::floor::{self, format::Format};
use crate::load::meter::Meter;
use crate::scenario::values::Span;
use crate::scenario::{self, PROFILES};
use crate::target::hub::{self, HubOptions};
use crate::target::r2r::{NodeOptions, relay};

#[derive(Parser)]
#[command(name = "flowhub-loadgen", version, about)]
struct Cli {
    /// With none, it runs the fleet profile
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    globals: Globals,
}

#[derive(Subcommand)]
enum Command {
    /// Put a simulated fleet through a hub, and report latency, loss and cost
    Run(run::Args),
    /// Find the most robots that meet a goal for loss and latency, and size a hub for a fleet
    Capacity(capacity::Args),
    /// Run the same workloads against flowhub, the floor, NATS, Mosquitto, Redis and Zenoh
    Compare(compare::Args),
    /// Draw the JSON of `compare matrix` as an SVG chart or a Markdown table
    Chart(chart::Args),
    /// Measure goodput and delay over slow, long and lossy links, each against its target
    Links(links::Args),
    /// List the profiles, or print one as a scenario file to edit
    Show { profile: Option<String> },
    #[command(hide = true)]
    ServeHub(HubOptions),
    #[command(hide = true)]
    ServeMember(crate::target::hubs::Member),
    #[command(hide = true)]
    Interrupts { cpu: usize, duration: Span },
    #[command(hide = true)]
    TryNetwork { need: crate::emulator::Need },
    #[command(hide = true)]
    ServeFloor {
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        options: HubOptions,
    },
    #[command(hide = true)]
    ServeR2r(NodeOptions),
    #[command(hide = true)]
    ServeR2rRelay(HubOptions),
    #[cfg(feature = "zenoh")]
    #[command(hide = true)]
    ServeZenoh(crate::target::peer::zenoh::Router),
}

pub fn main() -> ExitCode {
    let Cli { command, globals } = Cli::parse();
    let done = |()| ExitCode::SUCCESS;
    let result = match command.unwrap_or_else(|| Command::Run(run::Args::parse_from(["run"]))) {
        Command::Run(args) => run::run(&globals, &args),
        Command::Capacity(args) => capacity::run(&globals, &args),
        Command::Compare(args) => compare::run(&globals, &args),
        Command::Chart(args) => chart::run(&args).map(done),
        Command::Interrupts { cpu, duration } => print_interrupts(cpu, duration).map(done),
        Command::TryNetwork { need } => need.try_out().map(done),
        Command::Links(args) => links::run(&globals, &args),
        Command::Show { profile } => show(profile).map(done),
        Command::ServeMember(member) => member.serve().map(done),
        Command::ServeHub(options) => hub::serve(&options).map(done),
        Command::ServeR2r(options) => crate::target::r2r::serve(&options).map(done),
        Command::ServeR2rRelay(options) => relay::serve(&options).map(done),
        #[cfg(feature = "zenoh")]
        Command::ServeZenoh(router) => crate::target::peer::zenoh::serve(router).map(done),
        Command::ServeFloor { format, options } => {
            options.open_relay().and_then(|io| floor::run(io, format)).map(done)
        }
    };
    terminal::exit_code(result)
}

/// The seconds of them on an idle CPU, for `benches/real-robots.sh`.
fn print_interrupts(cpu: usize, duration: Span) -> anyhow::Result<()> {
    let meter = Meter::start(&[cpu], 0.0)?;
    std::thread::sleep(duration.0);
    Ok(terminal::print(meter.read().interrupts)?)
}

fn show(profile: Option<String>) -> anyhow::Result<()> {
    if let Some(name) = profile {
        return Ok(std::io::stdout().write_all(scenario::profile(&name)?.as_bytes())?);
    }
    PROFILES.iter().try_for_each(|(name, _)| {
        Ok(terminal::print(format_args!("{name:<11}{}", scenario::load(name)?.description))?)
    })
}
