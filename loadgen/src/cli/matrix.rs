//! `flowhub-loadgen compare matrix`

use std::process::ExitCode;
use std::time::Duration;

use anyhow::ensure;
use clap::ValueEnum;
use flowhub::cli::{Globals, terminal};
use serde::Serialize;
use serde_json::json;

use super::output::verdict;
use super::setup::{Bench, Workload, check_host};
use crate::compare::{self, Comparison, Measure, Server};
use crate::emulator::{Need, enter_user_namespace};
use crate::matrix::rows::{self, Row};
use crate::matrix::{Matrix, Standing, Verdict, show};
use crate::numbers::digits;
use crate::report::html::Page;
use crate::report::text::align;

const DURATION: Duration = Duration::from_secs(1);
/// Unless the measured time is shorter than twice this.
const WARM_UP: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
#[command(next_help_heading = "The matrix (a run measures for 1s; --seed adds random shapes)")]
#[group(id = "matrix")]
pub struct Args {
    /// Rows, or the first words of their names such as stream or lossy [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    rows: Vec<String>,

    /// List the rows and their targets, and run none
    #[arg(long)]
    list: bool,

    /// Exit with 3 if a target is missed or cannot be judged
    #[arg(long)]
    check: bool,
}

#[derive(Serialize)]
struct Body {
    rows: Vec<Standing>,
    skipped_rows: Vec<SkippedRow>,
    #[serde(flatten)]
    comparison: Comparison,
}

#[derive(Serialize)]
struct SkippedRow {
    name: String,
    reason: String,
}

impl Args {
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty() && !self.list && !self.check
    }
}

pub fn run(globals: &Globals, args: &super::compare::Args) -> anyhow::Result<ExitCode> {
    let Workload { robots, rate, payload, duration, warm_up, seed, .. } = args.workload;
    ensure!(
        robots.is_none() && rate.is_none() && payload.is_none(),
        "each row has its own shape; leave out --robots, --rate and --payload, or compare a profile"
    );
    let mut rows = rows::named(&args.matrix.rows, seed)?;
    if args.matrix.list {
        return list(&rows, args.output.json).map(|()| ExitCode::SUCCESS);
    }
    args.output.prepare()?;
    let mut first = rows[0].scenario.clone();
    let skipped_rows = skip_unsupported(&mut rows);
    let bench = Bench::new(globals, &args.workload, &args.hub)?;
    if bench.placement.networks().is_none() && rows.iter().any(|row| row.need().is_some()) {
        enter_user_namespace()?;
    }

    let mut comparison = Comparison::default();
    let are_chosen = !args.against.is_empty();
    let is_wanted =
        |it: &Server| *it == Server::Flowhub || !are_chosen || args.against.contains(it);
    let servers = Server::value_variants().iter().copied().filter(is_wanted).collect();
    let duration = duration.map_or(DURATION, |span| span.0);
    let matrix = Matrix {
        bench: &bench,
        duration,
        warm_up: warm_up.map_or(WARM_UP.min(duration / 2), |span| span.0),
        rounds: args.repeats.into(),
        servers: comparison.find(servers),
        are_chosen,
    };
    let standings = matrix.run(&rows, &mut comparison)?;

    (first.duration.0, first.warm_up.0) = (matrix.duration, matrix.warm_up);
    let svg = show::svg(&standings);
    let body = Body { rows: standings, skipped_rows, comparison };
    let (lines, page) = (body.lines(), body.page(svg.as_deref()));
    let document = bench.document("compare matrix", &first, body);
    args.output.deliver(&document, &lines, page, &[])?;
    svg.map_or(Ok(()), |svg| args.output.add_file("leads.svg", &svg))?;
    let failed = &document.body.comparison.failed;
    ensure!(failed.is_empty(), "not every run finished: {}", failed[0]);
    Ok(verdict(&document.body.missed(args.matrix.check, args.min_lead)))
}

/// Takes out the rows whose networks this host cannot make.
fn skip_unsupported(rows: &mut Vec<Row>) -> Vec<SkippedRow> {
    let mut skipped = Vec::new();
    for need in [Need::Link, Need::Wire] {
        if rows.iter().any(|row| row.need() == Some(need))
            && let Err(error) = check_host(need)
        {
            let skip = |row: Row| SkippedRow { name: row.name().into(), reason: error.to_string() };
            skipped.extend(rows.extract_if(.., |row| row.need() == Some(need)).map(skip));
        }
    }
    skipped
}

fn list(rows: &[Row], json: bool) -> anyhow::Result<()> {
    let targets = |row: &Row| {
        Vec::from_iter(row.targets.iter().map(|it| {
            format!(
                "{} {}× {}",
                it.measure.title(),
                digits(it.times),
                it.rival.describe(it.measure)
            )
        }))
    };
    if json {
        let rows = rows.iter().map(|row| {
            json!({ "name": row.name(), "description": row.scenario.description, "targets": targets(row) })
        });
        return Ok(terminal::print_json(&json!({ "rows": Vec::from_iter(rows) }))?);
    }
    rows.iter().try_for_each(|row| {
        let (name, description) = (row.name(), &row.scenario.description);
        let line = format!("{name:<16}{description:<39}{}", targets(row).join("; "));
        Ok(terminal::print(line.trim_end())?)
    })
}

impl Body {
    fn lines(&self) -> Vec<String> {
        let servers = compare::show::facts(&compare::show::descriptions(&self.comparison));
        let key = vec![compare::show::KEY.into()];
        let parts = [servers, align(&show::table(&self.rows)), key, self.remarks()];
        Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join(&String::new())
    }

    fn page(&self, svg: Option<&str>) -> Page {
        let mut page = Page::new("flowhub and its peers", compare::show::KEY);
        svg.into_iter().for_each(|svg| page.picture(svg));
        page.table(&show::table(&self.rows));
        self.remarks().iter().for_each(|remark| page.aside(remark));
        page.facts(&compare::show::descriptions(&self.comparison));
        self.comparison.workloads.iter().for_each(|it| compare::show::add_workload(&mut page, it));
        page
    }

    fn remarks(&self) -> Vec<String> {
        let drawn = self.rows.iter().filter(|row| row.name.starts_with("random"));
        let drawn = drawn.map(|row| format!("{} is {}", row.name, row.description));
        let shortfalls = show::worst_first(&self.rows).into_iter().flat_map(Standing::shortfalls);
        let skipped =
            self.skipped_rows.iter().map(|it| format!("Skipped {}: {}", it.name, it.reason));
        drawn
            .chain(shortfalls)
            .chain(skipped)
            .chain(compare::show::absences(&self.comparison))
            .collect()
    }

    fn missed(&self, check: bool, min_lead: Option<f64>) -> Vec<String> {
        let is_short = |row: &&Standing| {
            let lead = row.over_best_peer.map(|ratio| ratio.lead);
            let is_alone = matches!(row.measure, Measure::ResidentBytes | Measure::CpuCores);
            let is_low = |least| !is_alone && !lead.is_some_and(|lead| lead >= least);
            check && row.verdict > Verdict::AtFloor || min_lead.is_some_and(is_low)
        };
        let skipped = self.skipped_rows.iter().filter(|_| check).map(|row| row.name.clone());
        self.rows.iter().filter(is_short).map(|row| row.name.clone()).chain(skipped).collect()
    }
}
