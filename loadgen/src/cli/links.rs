//! `flowhub-loadgen links`

use std::process::ExitCode;

use anyhow::ensure;
use flowhub::cli::{Globals, terminal};
use serde_json::json;

use super::output::verdict;
use crate::emulator::enter_user_namespace;
use crate::links::{self, Runner, rows};
use crate::load::Placement;
use crate::report::FORMAT_VERSION;
use crate::report::host::Host;
use crate::scenario::values::{Count, Span};
use crate::target::hub::HubOptions;

/// Most rows wait on timers.
const JOBS_PER_CPU: usize = 3;

#[derive(clap::Args)]
pub struct Args {
    /// Rows, or whole words of their names such as rtt600, loss5 or down [default: all]
    rows: Vec<String>,

    /// List the rows and their links, and run none
    #[arg(long)]
    list: bool,

    /// How long each row measures [default: the row's]
    #[arg(long, value_name = "D")]
    duration: Option<Span>,

    /// How many rows run at once [default: 3 for each CPU]
    #[arg(long, value_name = "N")]
    jobs: Option<Count>,

    /// Decides phases, loss and jitter
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    hub: HubOptions,
}

pub fn run(globals: &Globals, args: &Args) -> anyhow::Result<ExitCode> {
    ensure!(globals.hubs.is_empty(), "links starts every hub itself; leave out --hub");
    ensure!(args.duration != Some(Span::default()), "give a --duration above zero");
    let mut rows = rows::named(&args.rows)?;
    rows.iter_mut().for_each(|row| row.duration = args.duration.unwrap_or(row.duration));
    if args.list {
        return list(&rows, args.json).map(|()| ExitCode::SUCCESS);
    }

    anyhow::ensure!(!args.hub.websocket, "links measures UDP; use `run --websocket --link SPEC`");
    let placement = Placement::new(0, None)?;
    let host = Host::read(&placement);
    if !host.release_build {
        terminal::note("note: a debug build is too slow for some rows; use a release build");
    }
    enter_user_namespace()?;
    flowhub::server::open_files::raise();
    let cpus = placement.load_cpus;
    let jobs = args.jobs.map_or(JOBS_PER_CPU * cpus.len(), |jobs| jobs.0);
    let outcomes = Runner { hub: args.hub.clone(), cpus, seed: args.seed, jobs }.run(&rows);

    match args.json {
        true => terminal::print_json(&json!({
            "format_version": FORMAT_VERSION,
            "command": "links",
            "generator_version": env!("CARGO_PKG_VERSION"),
            "host": host,
            "configuration": { "seed": args.seed, "jobs": jobs, "own_hub": args.hub },
            "rows": outcomes,
        }))?,
        false => links::lines(&outcomes).iter().try_for_each(terminal::print)?,
    }
    let failure = outcomes.iter().find_map(|it| Some((&it.row.name, it.error.as_ref()?)));
    if let Some((name, error)) = failure {
        anyhow::bail!("not every row finished: {name}: {error}");
    }
    let missed = Vec::from_iter(outcomes.iter().filter(|it| !it.met).map(|it| &*it.row.name));
    Ok(verdict((!missed.is_empty()).then(|| missed.join(", ")).as_slice()))
}

fn list(rows: &[rows::Row], json: bool) -> anyhow::Result<()> {
    if json {
        return Ok(terminal::print_json(&json!({ "rows": rows }))?);
    }
    rows.iter().try_for_each(|row| {
        let (name, duration) = (&row.name, row.duration.to_string());
        Ok(terminal::print(format_args!("{name:<20}{duration:>4}  {}", row.link))?)
    })
}
