//! Finds the most robots with which a target meets a goal, and what stops it from carrying more.

mod consoles;
mod seek;
pub mod show;
mod sizing;

use std::time::Duration;

use anyhow::ensure;
use flowhub::cli::terminal;
use serde::Serialize;

pub use sizing::Sizing;

use crate::cli::setup::{Bench, Workload};
use crate::load::placement::most_clients;
use crate::load::{JoinStalled, Placement};
use crate::report::{FULL, Run};
use crate::scenario::values::{Count, MAX_CLIENTS, Percent, Rate, Span};
use crate::scenario::{Goal, Scenario};
use crate::target::Target;
use crate::thresholds::Thresholds;
use seek::{Length, seek};

const CONFIRMING_TIME: Duration = Duration::from_secs(15);

/// The ballast threads of further searches, which take up to a half and three quarters of its CPUs.
const BALLASTS: [usize; 2] = [1, 3];

/// Gives a fresh server for each trial, so that none inherits the last one's overload.
pub type Start<'a> = &'a dyn Fn() -> anyhow::Result<Box<dyn Target>>;

#[derive(Clone, Copy, Debug, clap::Args)]
#[command(next_help_heading = "The search (it starts at --robots, and confirms for --duration)")]
pub struct Search {
    /// The goal for loss, in percent [default: the scenario's, or 0.01]
    #[arg(long, value_name = "PERCENT")]
    pub max_loss: Option<Percent>,

    /// The goal for p99 latency [default: the scenario's, or 5ms]
    #[arg(long, value_name = "D")]
    pub max_p99: Option<Span>,

    /// How long each short trial measures
    #[arg(long, value_name = "D", default_value = "2s")]
    pub trial: Span,

    /// Try no more than this [default: as many as can have sockets]
    #[arg(long, value_name = "N")]
    pub max_robots: Option<Count>,

    /// If the generator fills first, give a lower bound, and do not search again on part of a core
    #[arg(long)]
    pub whole_core: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct Capacity {
    /// Zero if no size met the goal in a confirming trial.
    pub robots: usize,
    /// Under 1 if the server had only this part of each CPU, so that the generator could fill it.
    /// Then `robots` is `measured_robots` scaled to the whole.
    pub server_share: f64,
    pub measured_robots: usize,
    /// The search ended before the server did, so it may carry more.
    pub lower_bound: bool,
    pub limit: Limit,
    pub goal: Goal,
    pub trials: Vec<Trial>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Limit {
    ShardCpu,
    KernelDrops,
    Generator,
    Joining,
    /// The goal was missed with nothing exhausted.
    Goal,
    MaxRobots,
}

#[derive(Clone, Debug, Serialize)]
pub struct Trial {
    pub robots: usize,
    pub confirming: bool,
    /// The part of each CPU that the server had.
    pub server_share: f64,
    /// `None` if it met the goal.
    pub limit: Option<Limit>,
    pub missed: Vec<String>,
    /// `None` if the fleet could not join.
    pub run: Option<Run>,
}

impl Search {
    /// The scenario of a confirming trial. It has no ramp, since only the whole fleet is measured.
    pub fn scenario(&self, workload: &Workload) -> anyhow::Result<Scenario> {
        let mut scenario = workload.scenario()?;
        ensure!(
            scenario.flows_mut().all(|flow| flow.rate != Rate::Max),
            "a flow at rate \"max\" fills any hub with one robot; give it a rate with --rate"
        );
        ensure!(scenario.r2r.is_empty(), "the search is for flows; measure R2R with `run`");
        scenario.ramp = Span::default();
        scenario.duration =
            workload.duration.unwrap_or(Span(scenario.duration.0.max(CONFIRMING_TIME)));
        scenario.goal.loss_percent = self.max_loss.unwrap_or(scenario.goal.loss_percent);
        scenario.goal.p99 = self.max_p99.unwrap_or(scenario.goal.p99);
        Ok(scenario)
    }
}

/// One core of load cannot fill a core of flowhub. So behind a wire, a search that ends at the
/// generator is repeated with the server on a part of its CPUs.
pub fn search(
    bench: &Bench,
    scenario: &Scenario,
    search: &Search,
    start: Start,
) -> anyhow::Result<Capacity> {
    let mut best = search_once(bench, scenario, search, start)?;
    let (mut limit, mut robots) = (best.limit, best.robots);
    for ballast in BALLASTS {
        if limit != Limit::Generator || robots == 0 || !bench.placement.wire || search.whole_core {
            break;
        }
        terminal::note("the generator filled first; searching again on part of a core");
        let placement = Placement { ballast, ..bench.placement.clone() };
        let mut scenario = scenario.clone();
        scenario.set_robot_count((robots * 3).div_ceil(4));
        let max_robots = search.max_robots.map(|most| Count(most.0.div_ceil(ballast + 1)));
        let (bench, search) =
            (Bench { placement, ..bench.clone() }, Search { max_robots, ..*search });
        let mut found = search_once(&bench, &scenario, &search, start)?;
        (limit, robots) = (found.limit, found.measured_robots);
        let trials = [std::mem::take(&mut best.trials), std::mem::take(&mut found.trials)].concat();
        // What was measured on a whole CPU outweighs a smaller estimate.
        best = Capacity { trials, ..if found.robots > best.robots { found } else { best } };
    }
    Ok(best)
}

fn search_once(
    bench: &Bench,
    scenario: &Scenario,
    search: &Search,
    start: Start,
) -> anyhow::Result<Capacity> {
    let consoles: usize = scenario.consoles.iter().map(|console| console.count.0).sum();
    let sockets = most_clients().min(MAX_CLIENTS).saturating_sub(consoles).max(1);
    let most = search.max_robots.map_or(sockets, |most| most.0.min(sockets));
    let mut trials = Vec::new();
    let robots = seek(scenario.robot_count(), most, |robots, length| {
        let short = (length == Length::Short).then_some(search.trial);
        let mut outcome = trial(bench, scenario, robots, short, start)?;
        // One stall of the host can fail a short trial, and would misdirect all that follow.
        if short.is_some() && outcome.limit.is_some() && !outcome.is_saturated() {
            trials.push(outcome);
            outcome = trial(bench, scenario, robots, short, start)?;
        }
        let passed = outcome.limit.is_none();
        trials.push(outcome);
        anyhow::Ok(passed)
    })?;
    // Later trials are closer to the answer.
    let above = trials.iter().rev().filter(|trial| trial.robots > robots);
    let limit = above.filter_map(|trial| trial.limit).next().unwrap_or(Limit::MaxRobots);
    let lower_bound = matches!(limit, Limit::Generator | Limit::MaxRobots);
    let server_share = trials.last().filter(|_| robots > 0).map_or(1.0, |it| it.server_share);
    let scaled = (robots as f64 / server_share) as usize;
    Ok(Capacity {
        robots: scaled,
        server_share,
        measured_robots: robots,
        lower_bound,
        limit,
        goal: scenario.goal,
        trials,
    })
}

/// With no `short` length, it is a confirming trial.
pub fn trial(
    bench: &Bench,
    scenario: &Scenario,
    robots: usize,
    short: Option<Span>,
    start: Start,
) -> anyhow::Result<Trial> {
    let mut scenario =
        Scenario { duration: short.unwrap_or(scenario.duration), ..scenario.clone() };
    scenario.set_robot_count(robots);
    let (run, missed, limit) = match bench.measure(&scenario, &*start()?) {
        Ok(run) => {
            let missed = Thresholds::of(&scenario.goal).missed_by(&run);
            let limit =
                (!missed.is_empty()).then(|| Limit::of(&run, &scenario.goal, bench.hub.busy_poll));
            (Some(run), missed, limit)
        }
        Err(error) if error.is::<JoinStalled>() => {
            (None, vec![error.to_string()], Some(Limit::Joining))
        }
        Err(error) => return Err(error),
    };
    let server_share = run.as_ref().and_then(|run| run.hub).map_or(1.0, |hub| hub.share);
    let trial = Trial { robots, confirming: short.is_none(), server_share, limit, missed, run };
    terminal::note(format_args!("  {}", show::outcome(&trial)));
    Ok(trial)
}

impl Capacity {
    pub fn confirmed(&self) -> Option<&Run> {
        let mut passes = self.trials.iter().filter(|trial| trial.limit.is_none());
        passes.rfind(|trial| trial.confirming && trial.robots == self.measured_robots)?.run.as_ref()
    }
}

impl Trial {
    /// The fleet that it stands for on whole CPUs.
    pub fn scaled_robots(&self) -> f64 {
        self.robots as f64 / self.server_share
    }

    fn is_saturated(&self) -> bool {
        self.run.as_ref().is_none_or(|run| {
            let hottest = run.hub.map_or(0.0, |hub| hub.fullness());
            hottest.max(run.generator.busy) >= 0.98
        })
    }
}

impl Limit {
    /// A hub that polls fills its core whatever the load.
    fn of(run: &Run, goal: &Goal, polls: bool) -> Limit {
        let is_lossy =
            run.flows.iter().any(|it| Thresholds::of(goal).loss_exceeded_by(it).is_some());
        let is_late = run.generator.lag_us.p99 > Some(goal.p99.micros() / 2.0);
        match run.hub {
            Some(hub) if hub.fullness() >= FULL && !polls => Limit::ShardCpu,
            Some(hub) if hub.kernel_drops > 0 && is_lossy && run.valid => Limit::KernelDrops,
            _ if !run.valid || is_late || run.generator.busy >= FULL => Limit::Generator,
            _ => Limit::Goal,
        }
    }

    pub fn describe(self) -> &'static str {
        match self {
            Limit::ShardCpu => "the hottest shard's CPU",
            Limit::KernelDrops => "kernel drops at the server's socket",
            Limit::Generator => "the generator itself",
            Limit::Joining => "joining, which stalled",
            Limit::Goal => "the goal alone, with CPU to spare and no kernel drops",
            Limit::MaxRobots => "--max-robots, or the sockets that this host allows",
        }
    }
}
