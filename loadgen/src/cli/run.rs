//! `flowhub-loadgen run`

use std::process::ExitCode;

use anyhow::ensure;
use flowhub::cli::{Globals, terminal};
use serde::Serialize;

use super::setup::{Bench, Workload};
use crate::report::{Document, Run, text};
use crate::target::floor::FloorTarget;
use crate::target::hub::HubOptions;

#[derive(clap::Parser)]
pub struct Args {
    #[command(flatten)]
    workload: Workload,

    /// Also run the load through a bare relay, and give the hub's cost as a ratio to it
    #[arg(long)]
    floor: bool,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    hub: HubOptions,
}

#[derive(Serialize)]
struct Body {
    #[serde(flatten)]
    run: Run,
    floor: Option<Run>,
    ratio_to_floor: Option<Ratios>,
}

/// The hub's figure over the floor's.
#[derive(Serialize)]
struct Ratios {
    cpu_per_delivery: Option<f64>,
    delivered_per_second: Option<f64>,
    p50: Option<f64>,
}

pub fn run(globals: &Globals, args: &Args) -> anyhow::Result<ExitCode> {
    let scenario = args.workload.scenario()?;
    let bench = Bench::new(globals, &args.workload, &args.hub)?;
    if args.floor {
        ensure!(
            bench.credential.is_none(),
            "--floor needs the generator's own hub; leave out --hub"
        );
        FloorTarget::can_carry(&scenario.plan("", bench.seed)?)?;
    }
    let run = bench.measure(&scenario, &*bench.flowhub()?)?;
    let floor = args.floor.then(|| {
        bench.measure(&scenario, &FloorTarget::start(&bench.hub, &bench.placement.server_cpus)?)
    });
    let floor = floor.transpose()?;
    let ratio_to_floor = floor.as_ref().map(|floor| Ratios::new(&run, floor));
    let body = Body { run, floor, ratio_to_floor };
    let document = Document::new("run", bench.configuration(&scenario), body);
    match args.json {
        true => terminal::print_json(&document)?,
        false => document.body.lines().iter().try_for_each(terminal::print)?,
    }
    Ok(ExitCode::SUCCESS)
}

impl Body {
    fn lines(&self) -> Vec<String> {
        let mut lines = text::lines(&self.run);
        if let (Some(floor), Some(ratios)) = (&self.floor, &self.ratio_to_floor) {
            lines.push(String::new());
            lines.extend(text::lines(floor));
            lines.extend([String::new(), ratios.sentence()]);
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
