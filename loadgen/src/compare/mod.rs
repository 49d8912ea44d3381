//! Runs the same workloads against flowhub, the floor and the peers, and sets them side by side.

pub mod bars;
mod measure;
mod server;
pub mod show;

use std::collections::BTreeMap;

use flowhub::cli::terminal;
use serde::Serialize;

pub use measure::{Measure, Ratio, Score, Spread};
pub use server::Server;

use crate::capacity::{self, Capacity, Search};
use crate::cli::setup::Bench;
use crate::report::{FULL, Run};
use crate::scenario::Scenario;

#[derive(Default, Serialize)]
pub struct Comparison {
    pub workloads: Vec<Contest<Repeats>>,
    pub capacity: Option<Contest<Capacity>>,
    pub skipped: Vec<Absence>,
    pub failed: Vec<Absence>,
}

/// One workload on every server that could run it.
#[derive(Serialize)]
pub struct Contest<T> {
    pub name: String,
    pub scenario: Scenario,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link: Option<String>,
    pub headline: Measure,
    pub against_best_peer: Vec<Ratio>,
    pub against_floor: Vec<Ratio>,
    pub servers: BTreeMap<Server, T>,
}

#[derive(Serialize)]
pub struct Repeats {
    #[serde(flatten)]
    pub figures: BTreeMap<Measure, Spread>,
    /// In how many runs the clients were the limit, and the server was not.
    pub client_limited_runs: usize,
    pub runs: Vec<Run>,
}

#[derive(Serialize)]
pub struct Absence {
    pub server: Server,
    /// `None` for all of them.
    pub workload: Option<String>,
    pub reason: String,
}

/// What a contest knows of one server.
pub trait Entry {
    /// The figure, and whether something other than the server held it back.
    fn figure(&self, measure: Measure) -> Option<(f64, bool)>;

    /// Each run, with its round or its number of robots.
    fn runs(&self) -> impl Iterator<Item = (usize, &Run)>;
}

impl Comparison {
    /// Returns the servers that are installed, and notes the others.
    pub fn find(&mut self, mut servers: Vec<Server>) -> Vec<Server> {
        servers.retain(|&server| keep(&mut self.skipped, server, None, server.find()).is_some());
        servers
    }

    /// Each round runs every server once and starts one further on, so drift favours none. After
    /// the first, it runs only those that `goes_on` picks from the results so far.
    pub fn repeat(
        &mut self,
        bench: &Bench,
        scenario: &Scenario,
        servers: &[Server],
        rounds: usize,
        goes_on: impl Fn(&Contest<Repeats>, Server) -> bool,
    ) -> anyhow::Result<Contest<Repeats>> {
        let (name, plan) = (&scenario.name, scenario.plan("", bench.seed)?);
        let servers = self.able(name, &plan, servers);
        let headline = Measure::headline(&plan, bench.placement.link.is_some());
        let contest = |runs: BTreeMap<Server, Vec<Run>>| {
            let servers = runs.into_iter().map(|(server, runs)| (server, Repeats::new(runs)));
            Contest::new(name, bench, scenario, headline, servers)
        };
        let mut runs = BTreeMap::new();
        for round in 0..rounds {
            let so_far = contest(runs.clone());
            let turns = servers.iter().cycle().skip(round).take(servers.len());
            for &server in turns.filter(|&&server| round == 0 || goes_on(&so_far, server)) {
                let run = server.start(bench).and_then(|target| bench.measure(scenario, &*target));
                if let Some(run) = keep(&mut self.failed, server, Some(name), run) {
                    runs.entry(server).or_default().push(run);
                }
            }
        }
        Ok(contest(runs))
    }

    pub fn search(
        &mut self,
        bench: &Bench,
        scenario: &Scenario,
        servers: &[Server],
        search: &Search,
    ) -> anyhow::Result<Contest<Capacity>> {
        let name = "capacity";
        let servers = self.able(name, &scenario.plan("", bench.seed)?, servers);
        let found = servers.into_iter().filter_map(|server| {
            let found = capacity::search(bench, scenario, search, &|| server.start(bench));
            Some((server, keep(&mut self.failed, server, Some(name), found)?))
        });
        Ok(Contest::new(name, bench, scenario, Measure::Robots, found))
    }

    /// Each contest's name, and its headline against the best peer.
    pub fn headlines(&self) -> Vec<(&str, &Ratio)> {
        let workloads = self.workloads.iter().flat_map(Contest::headline);
        workloads.chain(self.capacity.iter().flat_map(Contest::headline)).collect()
    }

    fn able(&mut self, name: &str, plan: &crate::plan::Plan, servers: &[Server]) -> Vec<Server> {
        let can_carry =
            |&it: &Server| keep(&mut self.skipped, it, Some(name), it.can_carry(plan)).is_some();
        servers.iter().copied().filter(can_carry).collect()
    }
}

/// One server's trouble must not cost the others their results.
fn keep<T>(
    absences: &mut Vec<Absence>,
    server: Server,
    workload: Option<&str>,
    result: anyhow::Result<T>,
) -> Option<T> {
    let note = |error: &anyhow::Error| {
        let (workload, reason) = (workload.map(String::from), format!("{error:#}"));
        let absence = Absence { server, workload, reason };
        terminal::note(format_args!("going on without {absence}"));
        absences.push(absence);
    };
    result.inspect_err(note).ok()
}

impl<T: Entry> Contest<T> {
    fn new(
        name: &str,
        bench: &Bench,
        scenario: &Scenario,
        headline: Measure,
        servers: impl Iterator<Item = (Server, T)>,
    ) -> Contest<T> {
        let mut contest = Contest {
            name: name.into(),
            scenario: scenario.clone(),
            link: bench.placement.link.as_ref().map(|link| link.spec.to_string()),
            headline,
            against_best_peer: Vec::new(),
            against_floor: Vec::new(),
            servers: servers.collect(),
        };
        let mut measures = vec![headline];
        if headline != Measure::Robots {
            // Latency under saturation is only the depth of a queue.
            let others = match headline.more_is_better() {
                true => &[Measure::CpuNsPerDelivery][..],
                false => &[Measure::CpuNsPerDelivery, Measure::P50Us, Measure::P99Us],
            };
            measures.extend(others.iter().filter(|&&other| other != headline));
            measures.push(Measure::ResidentBytes);
        }
        if headline == Measure::DeliveredBytesPerSecond {
            measures.push(Measure::CommandP99Us);
        }
        for measure in measures {
            let scores = contest.scores(measure);
            contest.against_best_peer.extend(measure.ratio(&scores, Server::is_peer));
            contest.against_floor.extend(measure.ratio(&scores, |it| it == Server::Floor));
        }
        contest
    }

    /// The measures of a run that its table shows.
    fn columns(&self) -> Vec<Measure> {
        use Measure::*;
        let is_mixed = self.scores(CommandP99Us).iter().any(|commands| {
            self.score(commands.server, P99Us).is_some_and(|all| all.value != commands.value)
        });
        let mut columns = vec![CpuNsPerDelivery, DeliveredPerSecond];
        columns.extend([self.headline].into_iter().filter(|&it| it == DeliveredBytesPerSecond));
        columns.extend([P50Us, P99Us]);
        if is_mixed || self.headline == CommandP99Us {
            columns.extend([CommandP50Us, CommandP99Us]);
        }
        columns.extend([LossPercent, CpuCores, ResidentBytes]);
        columns
    }

    /// flowhub's lead over one server in the headline measure.
    pub fn lead_over(&self, server: Server) -> Option<Ratio> {
        let is_rival = |other| other == server && server != Server::Flowhub;
        self.headline.ratio(&self.scores(self.headline), is_rival)
    }

    fn headline(&self) -> Option<(&str, &Ratio)> {
        let ratio = self.against_best_peer.iter().find(|ratio| ratio.measure == self.headline);
        Some((&self.name, ratio?))
    }

    pub fn score(&self, server: Server, measure: Measure) -> Option<Score> {
        let entry = self.servers.get(&server)?;
        let (value, held_back) = entry.figure(measure)?;
        let loss_percent = entry.figure(Measure::LossPercent).map(|loss| loss.0);
        Some(Score { server, value, loss_percent, held_back })
    }

    pub fn scores(&self, measure: Measure) -> Vec<Score> {
        self.servers.keys().filter_map(|&server| self.score(server, measure)).collect()
    }
}

impl Repeats {
    fn new(runs: Vec<Run>) -> Repeats {
        let figures = Measure::OF_A_RUN.into_iter().filter_map(|measure| {
            Some((measure, Spread::new(runs.iter().filter_map(|run| measure.of(run)))?))
        });
        let is_client_limited = |run: &&Run| {
            let server_has_room = run.hub.is_none_or(|hub| hub.fullness() < FULL);
            server_has_room && (!run.valid || run.generator.busy >= FULL)
        };
        let client_limited_runs = runs.iter().filter(is_client_limited).count();
        Repeats { figures: figures.collect(), client_limited_runs, runs }
    }

    /// The run in the middle by `measure`.
    pub fn typical(&self, measure: Measure) -> &Run {
        let mut runs = Vec::from_iter(&self.runs);
        let value = |run| measure.of(run).unwrap_or(f64::INFINITY);
        runs.sort_by(|first, second| value(first).total_cmp(&value(second)));
        runs[runs.len() / 2]
    }
}

impl Entry for Repeats {
    fn figure(&self, measure: Measure) -> Option<(f64, bool)> {
        // A server that gets less load batches less, so even its CPU a delivery suffers.
        let held_back =
            measure != Measure::ResidentBytes && 2 * self.client_limited_runs >= self.runs.len();
        Some((self.figures.get(&measure)?.median, held_back))
    }

    fn runs(&self) -> impl Iterator<Item = (usize, &Run)> {
        (1..).zip(&self.runs)
    }
}

impl Entry for Capacity {
    fn figure(&self, measure: Measure) -> Option<(f64, bool)> {
        match measure {
            Measure::Robots => Some((self.robots as f64, self.lower_bound)),
            _ => Some((measure.of(self.confirmed()?)?, false)),
        }
    }

    fn runs(&self) -> impl Iterator<Item = (usize, &Run)> {
        self.trials
            .iter()
            .filter_map(|trial| Some((trial.scaled_robots() as usize, trial.run.as_ref()?)))
    }
}

impl std::fmt::Display for Absence {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let workload = self.workload.as_ref().map_or(String::new(), |name| format!(" in {name}"));
        write!(formatter, "{}{workload}: {}", self.server.name(), self.reason)
    }
}
