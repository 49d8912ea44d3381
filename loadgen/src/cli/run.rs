//! `flowhub-loadgen run`

use std::process::ExitCode;

use anyhow::{bail, ensure};
use flowhub::cli::Globals;
use serde::Serialize;

use super::output::{Output, verdict};
use super::setup::{Bench, Workload};
use crate::report::html::Page;
use crate::report::{Run, text};
use crate::scenario::values::Count;
use crate::scenario::{Goal, Scenario};
use crate::target::Target;
use crate::target::floor::FloorTarget;
use crate::target::hub::HubOptions;
use crate::target::hubs::Hubs;
use crate::target::r2r::relay::RelayTarget;
use crate::target::r2r::{Encryption, NodeTarget};
use crate::thresholds::Thresholds;

#[derive(clap::Parser)]
pub struct Args {
    #[command(flatten)]
    workload: Workload,

    /// Also run the load through a bare relay, and give the hub's cost as a ratio to it
    #[arg(long)]
    floor: bool,

    /// Deal the clients out to this many hubs of the generator's own, joined by a nats-server
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(2..=64))]
    hub_count: Option<u8>,

    /// Deal the clients out to the running hubs of one federation that --hub names
    #[arg(long, conflicts_with = "hub_count")]
    spread: bool,

    /// Which runs an R2R scenario makes [default: the scenario's]
    #[arg(long, value_enum, value_name = "LIST", value_delimiter = ',')]
    encryption: Vec<Encryption>,

    #[command(flatten)]
    output: Output,

    #[command(flatten)]
    thresholds: Thresholds,

    #[command(flatten)]
    hub: HubOptions,
}

#[derive(Serialize)]
struct Body {
    #[serde(flatten)]
    run: Run,
    floor: Option<Run>,
    ratio_to_floor: Option<Ratios>,
    /// An R2R scenario's further encryptions.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    other_runs: Vec<Run>,
    thresholds: Thresholds,
    thresholds_missed: Vec<String>,
}

/// The hub's figure over the floor's.
#[derive(Serialize)]
struct Ratios {
    cpu_per_delivery: Option<f64>,
    delivered_per_second: Option<f64>,
    p50: Option<f64>,
}

pub fn run(globals: &Globals, args: &Args) -> anyhow::Result<ExitCode> {
    let mut scenario = args.workload.scenario()?;
    scenario.goal.p99 = args.thresholds.max_p99.unwrap_or(scenario.goal.p99);
    let shards = Count(args.hub.shards.0 * usize::from(args.hub_count.unwrap_or(1)));
    let bench = Bench::new(globals, &args.workload, &HubOptions { shards, ..args.hub.clone() })?;
    let bench = Bench { hub: args.hub.clone(), ..bench };
    ensure!(
        scenario.r2r.is_empty() || !(args.spread || args.hub_count.is_some()),
        "R2R units belong to one node; leave out --hub-count and --spread"
    );
    ensure!(
        scenario.r2r.is_empty() || args.workload.link.is_none(),
        "--link is for flows; give R2R units a `link` in the scenario"
    );
    ensure!(scenario.r2r.is_empty() || !args.hub.websocket, "--websocket is for flows, not R2R");
    if !args.encryption.is_empty() {
        ensure!(!scenario.r2r.is_empty(), "--encryption is for R2R; flows are always encrypted");
        scenario.r2r = args.encryption.iter().copied().collect();
    }
    if args.floor && scenario.r2r.is_empty() {
        ensure!(bench.running.is_none(), "--floor needs the generator's own hub; leave out --hub");
        FloorTarget::can_carry(&scenario.plan("", bench.seed)?)?;
    }
    args.output.prepare()?;
    let (mut other_runs, floor) = if scenario.r2r.is_empty() {
        let run = bench.measure(&scenario, &*args.hubs(&bench)?)?;
        let floor = args.floor.then(|| {
            bench.measure(&scenario, &FloorTarget::start(&bench.hub, &bench.placement, false)?)
        });
        (vec![run], floor.transpose()?)
    } else {
        measure_r2r(&bench, &scenario)?
    };
    let run = other_runs.remove(0);
    let ratio_to_floor = floor.as_ref().map(|floor| Ratios::new(&run, floor));
    let (thresholds, mut thresholds_missed) = (args.thresholds, args.thresholds.missed_by(&run));
    for other in &other_runs {
        let missed = thresholds.missed_by(other).into_iter();
        thresholds_missed.extend(missed.map(|missed| format!("{}: {missed}", other.target)));
    }
    let body = Body { run, floor, ratio_to_floor, other_runs, thresholds, thresholds_missed };
    let document = bench.document("run", &scenario, body);
    let body = &document.body;
    let runs = Vec::from_iter([&body.run].into_iter().chain(&body.floor).chain(&body.other_runs));
    let mut page = Page::new(&scenario.name, &scenario.description);
    body.thresholds_missed.iter().for_each(|missed| page.warning(&format!("Missed: {missed}")));
    body.ratio_to_floor.iter().for_each(|ratios| page.headline(&ratios.sentence()));
    runs.iter().for_each(|run| page.run(&run.target, run));
    args.output.deliver(&document, &body.lines(), page, &runs)?;
    Ok(verdict(&body.thresholds_missed))
}

/// Gives a run for each encryption, plain first, and the relay's if it can be set against that.
fn measure_r2r(bench: &Bench, scenario: &Scenario) -> anyhow::Result<(Vec<Run>, Option<Run>)> {
    ensure!(bench.running.is_none(), "an R2R run enrolls units at its own hub; leave out --hub");
    let (plan, cpus) = (scenario.r2r_plan(bench.seed)?, &bench.placement.server_cpus);
    let measure =
        |target: &dyn Target| bench.measure_plan(&scenario.name, &plan, &Goal::default(), target);
    let (mut runs, mut floor) = (Vec::new(), None);
    for &encryption in &scenario.r2r {
        runs.push(measure(&NodeTarget::start(&bench.hub, cpus, plan.clients.len(), encryption)?)?);
        if encryption == Encryption::Plain && RelayTarget::can_carry(&plan) {
            floor = Some(measure(&RelayTarget::start(&bench.hub, cpus)?)?);
        }
    }
    Ok((runs, floor))
}

impl Args {
    fn hubs(&self, bench: &Bench) -> anyhow::Result<Box<dyn Target>> {
        Ok(Box::new(match (self.hub_count, self.spread, &bench.running) {
            (None, false, _) => return bench.flowhub(),
            (None, true, Some(hub)) => {
                Hubs::connect(hub.credential.clone())?.shielded(hub.reaches_subscribers)
            }
            (None, true, None) => bail!("--spread is for running hubs; add --hub ADDR,ADDR"),
            (Some(count), _, None) => {
                Hubs::start(count.into(), &bench.hub, &bench.placement.server_cpus)?
            }
            (Some(_), _, Some(_)) => bail!("--hub-count starts hubs; with --hub, use --spread"),
        }))
    }
}

impl Body {
    fn lines(&self) -> Vec<String> {
        let mut lines = text::lines(&self.run);
        if let (Some(floor), Some(ratios)) = (&self.floor, &self.ratio_to_floor) {
            lines.push(String::new());
            lines.extend(text::lines(floor));
            lines.extend([String::new(), ratios.sentence()]);
        }
        for run in &self.other_runs {
            lines.push(String::new());
            lines.extend(text::lines(run));
        }
        lines
    }
}

impl Ratios {
    fn new(hub: &Run, floor: &Run) -> Ratios {
        let ratio = |figure: fn(&Run) -> Option<f64>| {
            Some(figure(hub)? / figure(floor)?).filter(|ratio| ratio.is_finite())
        };
        Ratios {
            cpu_per_delivery: ratio(|run| run.hub_cpu_ns_per_delivery),
            delivered_per_second: ratio(|run| Some(run.delivered_per_second)),
            p50: ratio(|run| run.total.latency_us.p50),
        }
    }

    fn sentence(&self) -> String {
        let [cpu, rate, p50] = [self.cpu_per_delivery, self.delivered_per_second, self.p50]
            .map(|ratio| ratio.map_or("-".into(), |ratio| format!("{ratio:.2}×")));
        format!("Against the floor: {cpu} the CPU a delivery, {rate} the deliveries, {p50} the p50")
    }
}
