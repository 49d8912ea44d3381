//! `flowhub-loadgen compare`

use std::process::ExitCode;

use anyhow::ensure;
use clap::ValueEnum;
use flowhub::cli::Globals;

use super::matrix;
use super::output::{Output, verdict};
use super::setup::{Bench, Workload};
use crate::capacity::Search;
use crate::compare::{Comparison, Measure, Server, show};
use crate::report::Run;
use crate::scenario::values::Rate;
use crate::target::hub::HubOptions;

const MATRIX: &str = "matrix";
const ALL: &str = "all";
const STANDARD: [&str; 4] = ["fleet", "stream", "fanout", "command"];
/// The rate of the standard search's robots.
const STANDARD_RATE: Rate = Rate::Hertz(50.0);

#[derive(clap::Args)]
#[command(mut_arg("profile", |profile| {
    profile.default_value(ALL).help("A profile, a scenario file, all (fleet, stream, fanout and command), or matrix (every shape, against its target)")
}))]
pub struct Args {
    #[command(flatten)]
    pub(super) workload: Workload,

    /// What to run beside flowhub [default: the floor, and the installed peers without TLS; for matrix, each row's own]
    #[arg(long, value_enum, value_name = "LIST", value_delimiter = ',')]
    pub(super) against: Vec<Server>,

    /// How many times each server runs each workload; 0 leaves only --capacity
    #[arg(long, value_name = "N", default_value_t = 3)]
    pub(super) repeats: u8,

    /// Also find each server's capacity: for the workload, or with `all` for fleet at 50 Hz
    #[arg(long)]
    capacity: bool,

    /// Exit with 3 unless flowhub does this many times better than the best peer in every headline
    #[arg(long, value_name = "TIMES")]
    pub(super) min_lead: Option<f64>,

    #[command(flatten)]
    pub(super) output: Output,

    #[command(flatten)]
    pub(super) matrix: matrix::Args,

    #[command(flatten)]
    search: Search,

    #[command(flatten)]
    pub(super) hub: HubOptions,
}

pub fn run(globals: &Globals, args: &Args) -> anyhow::Result<ExitCode> {
    ensure!(globals.hubs.is_empty(), "compare starts every server itself; leave out --hub");
    ensure!(args.capacity || args.repeats > 0, "--repeats 0 runs nothing without --capacity");
    let Search { max_loss, max_p99, max_robots, .. } = args.search;
    ensure!(
        args.capacity || max_loss.is_none() && max_p99.is_none() && max_robots.is_none(),
        "--max-loss, --max-p99 and --max-robots are for the search; add --capacity"
    );
    if args.workload.profile == MATRIX {
        ensure!(!args.capacity, "the matrix has its own rows; leave out --capacity");
        return matrix::run(globals, args);
    }
    ensure!(args.matrix.is_empty(), "--rows, --list and --check are for `compare matrix`");
    let (workloads, searched) = args.workloads();
    let scenarios = workloads.iter().map(Workload::scenario).collect::<anyhow::Result<Vec<_>>>()?;
    let searched = args.capacity.then(|| args.search.scenario(&searched)).transpose()?;
    let bench = Bench::new(globals, &args.workload, &args.hub)?;
    args.output.prepare()?;

    let mut comparison = Comparison::default();
    let stores = scenarios.iter().any(|it| it.plan("", 0).is_ok_and(|plan| plan.stores()));
    let is_wanted = |server: &Server| {
        let is_usual = match server {
            Server::Jetstream => stores,
            _ => *server == Server::Floor || server.is_plain_peer(),
        };
        *server == Server::Flowhub
            || args.against.contains(server)
            || args.against.is_empty() && is_usual
    };
    let servers =
        comparison.find(Server::value_variants().iter().copied().filter(is_wanted).collect());
    for scenario in scenarios.iter().filter(|_| args.repeats > 0) {
        let contest =
            comparison.repeat(&bench, scenario, &servers, args.repeats.into(), |_, _| true)?;
        comparison.workloads.push(contest);
    }
    if let Some(scenario) = &searched {
        comparison.capacity = Some(comparison.search(&bench, scenario, &servers, &args.search)?);
    }

    let document = bench.document("compare", &scenarios[0], comparison);
    let comparison = &document.body;
    let (lines, page, runs) =
        (show::lines(comparison), show::page(comparison), plotted(comparison));
    args.output.deliver(&document, &lines, page, &Vec::from_iter(&runs))?;
    show::chart_of_leads(comparison)
        .map_or(Ok(()), |svg| args.output.add_file("leads.svg", &svg))?;
    ensure!(comparison.failed.is_empty(), "not every run finished: {}", comparison.failed[0]);
    Ok(verdict(&args.min_lead.map_or(Vec::new(), |least| missed(comparison, least))))
}

impl Args {
    /// Those to repeat, and the one for a search.
    fn workloads(&self) -> (Vec<Workload>, Workload) {
        let given = &self.workload;
        if given.profile != ALL || !given.mcap.is_empty() {
            return (vec![given.clone()], given.clone());
        }
        let standard = STANDARD.map(|name| Workload { profile: name.into(), ..given.clone() });
        let searched = Workload { rate: given.rate.or(Some(STANDARD_RATE)), ..standard[0].clone() };
        (standard.into(), searched)
    }
}

/// The runs whose curves are on the page, named for their `.hgrm` files.
fn plotted(comparison: &Comparison) -> Vec<Run> {
    let runs = comparison.workloads.iter().flat_map(|contest| {
        contest.servers.iter().map(|(server, repeats)| Run {
            target: format!("{:.40}-{}", contest.name, server.name()),
            ..repeats.typical(Measure::P99Us).clone()
        })
    });
    runs.collect()
}

fn missed(comparison: &Comparison, least: f64) -> Vec<String> {
    let headlines = comparison.headlines();
    let contests = comparison.workloads.len() + comparison.capacity.iter().len();
    let unjudged = (headlines.len() < contests).then(|| "a workload has no peer's figure".into());
    let low = headlines.iter().filter(|(_, ratio)| ratio.lead < least || least.is_nan());
    let low = low.map(|(name, ratio)| format!("the lead in {name} is {ratio}, under {least}×"));
    low.chain(unjudged).collect()
}
