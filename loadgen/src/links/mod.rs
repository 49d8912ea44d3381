//! The benchmark of impaired links: a table of rows, each with its own hub, link and targets.

mod bulk;
mod cubic;
mod default_buffers;
mod figure;
mod frames;
mod log;
mod peers;
pub mod rows;
mod traffic;
mod trial;

use std::cmp::Reverse;
use std::sync::atomic::{AtomicUsize, Ordering};

use flowhub::cli::terminal;
use serde::Serialize;

use crate::cli::setup::Bench;
use crate::emulator::lateness_note;
use crate::load::Placement;
use crate::report::text::align;
use crate::target::hub::HubOptions;
use crate::threads::side_by_side;
use figure::Figure;
use rows::{Row, Workload};
use trial::Trial;

pub struct Runner {
    pub hub: HubOptions,
    pub cpus: Vec<usize>,
    pub seed: u64,
    /// How many rows run at once.
    pub jobs: usize,
}

#[derive(Serialize)]
pub struct Outcome<'a> {
    #[serde(flatten)]
    pub row: &'a Row,
    pub met: bool,
    figures: Vec<Figure>,
    /// The share of packets that the emulator passed on late.
    late_share: f64,
    /// Why there are no figures.
    pub error: Option<String>,
}

impl Runner {
    /// The outcomes are in the order of the rows.
    pub fn run<'a>(&self, rows: &'a [Row]) -> Vec<Outcome<'a>> {
        let mut order = Vec::from_iter(rows.iter().enumerate());
        order.sort_by_key(|(_, row)| Reverse(row.duration.0));
        let (heavy, light): (Vec<_>, Vec<_>) = order.iter().partition(|(_, row)| row.is_heavy());
        let mut outcomes = self.run_at_once(&light, self.jobs);
        outcomes.extend(self.run_at_once(&heavy, 1));
        outcomes.sort_by_key(|outcome| outcome.0);
        outcomes.into_iter().map(|outcome| outcome.1).collect()
    }

    fn run_at_once<'a>(&self, rows: &[(usize, &'a Row)], jobs: usize) -> Vec<(usize, Outcome<'a>)> {
        let next = AtomicUsize::new(0);
        let outcomes = side_by_side(0..jobs.min(rows.len()), |job| {
            let taken = std::iter::from_fn(|| rows.get(next.fetch_add(1, Ordering::Relaxed)));
            Vec::from_iter(taken.map(|&(place, row)| (place, self.run_row(row, job))))
        });
        outcomes.into_iter().flatten().collect()
    }

    fn run_row<'a>(&self, row: &'a Row, job: usize) -> Outcome<'a> {
        terminal::note(format_args!("{} on {}", row.name, row.link));
        // A hub pins its shard, so the hubs that run at once are dealt out over the CPUs.
        let server_cpus = vec![self.cpus[job % self.cpus.len()]];
        let placement =
            Placement { server_cpus, load_cpus: self.cpus.clone(), ..Placement::default() };
        let bench = Bench { placement, seed: self.seed, hub: self.hub.clone(), running: None };
        let trial = Trial::new(row, bench);
        let figures = match row.workload {
            Workload::Bulk(goal) => bulk::alone(&trial, goal),
            Workload::Uploaders => bulk::shared(&trial),
            Workload::BesideCubic => cubic::measure(&trial),
            Workload::Frames => frames::lossy(&trial),
            Workload::TooManyFrames => frames::too_many(&trial),
            Workload::DefaultBuffers => default_buffers::with(|| frames::large(&trial)),
            Workload::AgainstTcp => peers::measure(&trial),
        };
        let error = figures.as_ref().err().map(|error| format!("{error:#}"));
        let figures = figures.unwrap_or_default();
        let met = error.is_none() && figures.iter().all(|figure| figure.met != Some(false));
        Outcome { row, met, figures, late_share: trial.late_share(), error }
    }
}

/// One table, with a line for each figure, and then the notes.
pub fn lines(outcomes: &[Outcome]) -> Vec<String> {
    let mut table = vec![["Row", "Measure", "Measured", "Target", "Met"].map(String::from).into()];
    let mut notes = Vec::new();
    for Outcome { row, figures, late_share, error, .. } in outcomes {
        let line = |cells: [String; 4]| [row.name.clone()].into_iter().chain(cells).collect();
        table.extend(figures.iter().map(Figure::cells).map(line));
        if let Some(error) = error {
            table.push(line(["did not finish", "-", "", "NO"].map(String::from)));
            notes.push(format!("error: {}: {error}", row.name));
        }
        notes.extend(lateness_note(*late_share).map(|note| format!("note: {}: {note}", row.name)));
    }
    let met = outcomes.iter().filter(|outcome| outcome.met).count();
    let total = format!("Rows met: {met} of {}", outcomes.len());
    [align(&table), vec![String::new()], notes, vec![total]].concat()
}
