//! `flowhub-loadgen capacity`

use std::process::ExitCode;

use flowhub::cli::Globals;
use serde::Serialize;

use super::output::{Output, verdict};
use super::setup::{Bench, Workload};
use crate::capacity::{self, Capacity, Search, Sizing, show};
use crate::report::html::Page;
use crate::scenario::values::Count;
use crate::target::hub::HubOptions;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    workload: Workload,

    #[command(flatten)]
    output: Output,

    /// Give cores, memory, bandwidth and packets a second for a fleet of this size
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    want: Option<u32>,

    /// Exit with 3 unless at least this many robots meet the goal
    #[arg(long, value_name = "N", default_value = "1")]
    min_robots: Count,

    #[command(flatten)]
    search: Search,

    #[command(flatten)]
    hub: HubOptions,
}

#[derive(Serialize)]
struct Body {
    #[serde(flatten)]
    capacity: Capacity,
    sizing: Option<Sizing>,
}

pub fn run(globals: &Globals, args: &Args) -> anyhow::Result<ExitCode> {
    let scenario = args.search.scenario(&args.workload)?;
    let bench = Bench::new(globals, &args.workload, &args.hub)?;
    args.output.prepare()?;
    let start = || bench.flowhub();
    let mut capacity = capacity::search(&bench, &scenario, &args.search, &start)?;
    let wanted = args.want.map(|robots| robots as usize);
    let is_new = |robots: &usize| capacity.trials.iter().all(|trial| trial.robots != *robots);
    if let Some(robots) = wanted.filter(|&robots| robots < capacity.robots).filter(is_new) {
        let length = Some(args.search.trial);
        capacity.trials.push(capacity::trial(&bench, &scenario, robots, length, &start)?);
    }
    let sizing = wanted.and_then(|robots| Sizing::new(&capacity, robots));
    let document = bench.document("capacity", &scenario, Body { capacity, sizing });

    let Body { capacity, sizing } = &document.body;
    let mut page = Page::new(&format!("{} capacity", scenario.name), &scenario.description);
    show::on_page(&mut page, capacity, sizing.as_ref());
    let lines = show::lines(capacity, sizing.as_ref());
    args.output.deliver(&document, &lines, page, &Vec::from_iter(capacity.confirmed()))?;
    let (found, least) = (capacity.robots, args.min_robots.0);
    let missed = (found < least).then(|| format!("{found} robots met the goal, under {least}"));
    Ok(verdict(missed.as_slice()))
}
