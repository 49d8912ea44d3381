//! The matrix: many shapes of load on every server, each judged against its target.

mod judge;
pub mod rows;
pub mod show;

use std::time::Duration;

use flowhub::cli::terminal;

pub use judge::{Standing, Verdict};

use crate::capacity::Search;
use crate::cli::setup::Bench;
use crate::compare::{self, Comparison, Server};
use crate::scenario::Scenario;
use crate::scenario::values::Span;
use crate::threads::on_own_thread;
use rows::{Kind, Row};

/// A lossy link needs this many times longer, for a sender to find its rate and for a p99.
const LOSSY_TIMES: u32 = 6;
const CONFIRMING_TIMES: u32 = 2;

pub struct Matrix<'a> {
    pub bench: &'a Bench,
    pub duration: Duration,
    pub warm_up: Duration,
    pub rounds: usize,
    /// Those that are installed.
    pub servers: Vec<Server>,
    /// Whether the user chose them, so that every row has them all.
    pub are_chosen: bool,
}

impl Matrix<'_> {
    /// Adds each row's contest to `comparison`, and shows it on stderr as soon as it is over.
    pub fn run(&self, rows: &[Row], comparison: &mut Comparison) -> anyhow::Result<Vec<Standing>> {
        rows.iter().map(|row| on_own_thread(|| self.run_row(row, comparison))).collect()
    }

    /// It leaves the thread in the row's network.
    fn run_row(&self, row: &Row, comparison: &mut Comparison) -> anyhow::Result<Standing> {
        let runs_it = |&server: &Server| {
            let is_wanted = self.are_chosen || row.usually_has(server);
            server == Server::Flowhub || is_wanted && row.kind != Kind::Alone
        };
        let servers = Vec::from_iter(self.servers.iter().copied().filter(runs_it));
        let (bench, times, rounds) = match row.kind {
            Kind::Paced | Kind::Stream | Kind::Stored => (self.bench, 1, self.rounds),
            Kind::Lossy(spec) => {
                (&self.bench.behind(self.bench.placement.wire, Some(spec))?, LOSSY_TIMES, 1)
            }
            Kind::Search => (&self.bench.behind(true, None)?, 1, 1),
            Kind::Alone => (self.bench, 1, 1),
        };
        let [duration, warm_up] =
            [self.duration, self.warm_up.max(row.least_warm_up())].map(|it| Span(it * times));
        let scenario = Scenario { duration, warm_up, ..row.scenario.clone() };
        let (standing, section) = if row.kind == Kind::Search {
            let search = Search {
                max_loss: None,
                max_p99: None,
                trial: duration,
                max_robots: None,
                whole_core: false,
            };
            let scenario = Scenario { duration: Span(duration.0 * CONFIRMING_TIMES), ..scenario };
            let contest = comparison.search(bench, &scenario, &servers, &search)?;
            let results = (Standing::new(row, &contest, &[]), compare::show::capacity(&contest));
            comparison.capacity = Some(contest);
            results
        } else {
            let goes_on = |so_far: &_, server| judge::is_contender(row, so_far, server);
            let contest = comparison.repeat(bench, &scenario, &servers, rounds, goes_on)?;
            let standing = Standing::new(row, &contest, &comparison.workloads);
            let section = compare::show::workload(&contest);
            comparison.workloads.push(contest);
            (standing, section)
        };
        section.lines().iter().for_each(terminal::note);
        Ok(standing)
    }
}
