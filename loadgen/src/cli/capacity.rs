//! `flowhub-loadgen capacity`

use std::process::ExitCode;

use flowhub::cli::Globals;
use serde::Serialize;

use super::output::{Output, verdict};
use super::setup::{Bench, Workload, check_host};
use crate::capacity::{self, Capacity, Search, Sizing, show};
use crate::emulator::Need;
use crate::report::html::Page;
use crate::scenario::values::{Bandwidth, Count};
use crate::target::hub::HubOptions;

const OPTIMISM: &str = "This answer is optimistic. It leaves out the kernel's work of receiving, \
    which on a real network can double the hub's CPU, so plan for half as many robots a core";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    workload: Workload,

    #[command(flatten)]
    output: Output,

    /// Give cores, memory, bandwidth and packets a second for a fleet of this size
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    want: Option<u32>,

    /// The link of each console, which --want checks its subscriptions against
    #[arg(long, value_name = "RATE", default_value = "1gbit", requires = "want")]
    console_link: Bandwidth,

    /// Measure on loopback, which hides the cost of receiving
    #[arg(long, conflicts_with = "wire")]
    no_wire: bool,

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
    /// Without a wire: why, and how far off the answer may be.
    optimism: Option<String>,
}

pub fn run(globals: &Globals, args: &Args) -> anyhow::Result<ExitCode> {
    let scenario = args.search.scenario(&args.workload)?;
    let lack = args.lack_of_wire(globals);
    let workload = Workload { wire: lack.is_none(), ..args.workload.clone() };
    let optimism = lack.map(|why| format!("{OPTIMISM}. There was no wire: {why}."));
    let bench = Bench::new(globals, &workload, &args.hub)?;
    args.output.prepare()?;
    let start = || bench.flowhub();
    let mut capacity = capacity::search(&bench, &scenario, &args.search, &start)?;
    let wanted = args.want.map(|robots| robots as usize);
    let is_new = |robots: &usize| capacity.trials.iter().all(|trial| trial.robots != *robots);
    if let Some(robots) = wanted.filter(|&robots| robots < capacity.measured_robots).filter(is_new)
    {
        let length = Some(args.search.trial);
        capacity.trials.push(capacity::trial(&bench, &scenario, robots, length, &start)?);
    }
    let sizing =
        wanted.and_then(|robots| Sizing::new(&capacity, &scenario, robots, args.console_link));
    let document = bench.document("capacity", &scenario, Body { capacity, sizing, optimism });

    let Body { capacity, sizing, optimism } = &document.body;
    let mut page = Page::new(&format!("{} capacity", scenario.name), &scenario.description);
    optimism.iter().for_each(|text| page.warning(text));
    show::on_page(&mut page, capacity, sizing.as_ref());
    let mut lines = show::lines(capacity, sizing.as_ref());
    lines.extend(optimism.iter().flat_map(|text| [String::new(), text.clone()]));
    args.output.deliver(&document, &lines, page, &Vec::from_iter(capacity.confirmed()))?;
    let (found, least) = (capacity.robots, args.min_robots.0);
    let missed = (found < least).then(|| format!("{found} robots met the goal, under {least}"));
    Ok(verdict(missed.as_slice()))
}

impl Args {
    /// `None` if the search is to use one.
    fn lack_of_wire(&self, globals: &Globals) -> Option<String> {
        if self.workload.wire {
            None
        } else if self.no_wire {
            Some("--no-wire was given".into())
        } else if !globals.hubs.is_empty() {
            Some("a running hub reports only its own threads' CPU".into())
        } else {
            check_host(Need::Wire).err().map(|error| error.to_string())
        }
    }
}
