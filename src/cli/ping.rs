//! `flowhub ping`

use std::time::Duration;

use anyhow::Context;

use super::connect::{HubWait, connect};
use super::{Globals, terminal};

#[derive(clap::Args)]
pub struct Args {
    /// Try each address by itself, and show its lookup, route, MTU and round trip
    #[arg(short, long)]
    verbose: bool,

    #[command(flatten)]
    hub_wait: HubWait,
}

pub fn run(globals: &Globals, Args { verbose, hub_wait }: Args) -> anyhow::Result<()> {
    if verbose {
        return diagnose(globals, hub_wait.wait);
    }
    let client = connect(globals, &hub_wait)?;
    let link = client.link().context("the hub closed the connection at once; see its log")?;
    let round_trip = Duration::from_micros(link.round_trip.as_micros() as u64);
    Ok(terminal::print(format_args!(
        "{} accepts {}; the handshake took {round_trip:?}",
        link.path.remote,
        client.name()
    ))?)
}

fn diagnose(globals: &Globals, wait: Duration) -> anyhow::Result<()> {
    let credential = globals.credential()?;
    let diagnoses = crate::diagnose(&credential, wait);
    for diagnosis in &diagnoses {
        diagnosis.to_string().lines().try_for_each(terminal::print)?;
    }
    let is_accepted = diagnoses.iter().any(|diagnosis| diagnosis.outcome.is_ok());
    anyhow::ensure!(is_accepted, "no address leads to a hub that accepts {}", credential.name);
    Ok(())
}
