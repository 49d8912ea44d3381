//! The matrix: many shapes of load on every server, each judged against its target.

mod judge;
pub mod rows;
pub mod show;

use std::time::Duration;

use flowhub::cli::terminal;

pub use judge::{Standing, Verdict};

use crate::cli::setup::Bench;
use crate::compare::{self, Comparison, Server};
use crate::scenario::Scenario;
use crate::scenario::values::Span;
use crate::threads::on_own_thread;
use rows::{Kind, Row};

/// A lossy link needs this many times longer, for a sender to find its rate and for a p99.
const LOSSY_TIMES: u32 = 6;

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
        let mut standings = Vec::new();
        for row in rows {
            let runs_it = |&server: &Server| {
                let is_wanted = self.are_chosen || row.usually_has(server);
                server == Server::Flowhub || is_wanted && row.kind != Kind::Alone
            };
            let servers = Vec::from_iter(self.servers.iter().copied().filter(runs_it));
            let (times, rounds) = match row.kind {
                Kind::Paced | Kind::Stream => (1, self.rounds),
                Kind::Lossy(_) => (LOSSY_TIMES, 1),
                Kind::Alone => (1, 1),
            };
            let [duration, warm_up] = [self.duration, self.warm_up].map(|it| Span(it * times));
            let scenario = Scenario { duration, warm_up, ..row.scenario.clone() };
            let contest = on_own_thread(|| {
                let bench = match row.kind {
                    Kind::Lossy(spec) => &self.bench.behind(spec)?,
                    _ => self.bench,
                };
                let goes_on = |so_far: &_, server| judge::is_contender(row, so_far, server);
                comparison.repeat(bench, &scenario, &servers, rounds, goes_on)
            })?;
            compare::show::workload(&contest).lines().iter().for_each(terminal::note);
            standings.push(Standing::new(row, &contest, &comparison.workloads));
            comparison.workloads.push(contest);
        }
        Ok(standings)
    }
}
