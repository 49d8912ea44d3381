//! A comparison, for the terminal and for the page.

use std::collections::{BTreeMap, BTreeSet};

use super::{Absence, Comparison, Contest, Entry, Measure, Ratio, Repeats, Server, bars};
use crate::capacity::{Capacity, Limit};
use crate::numbers::{count, percent, time};
use crate::report::chart::{Axis, Chart, Mark, Series};
use crate::report::html::{Page, percentile_chart};
use crate::report::text::align;

pub const KEY: &str = "A lead is how many times better flowhub did. It is marked ≥ if the load held \
                   flowhub back, ≤ if it held the other server back, and ~ if it held back both.";

/// What the terminal and the page both say of one contest.
pub struct Section {
    title: String,
    rows: Vec<Vec<String>>,
    leads: Vec<(&'static str, String)>,
    notes: Vec<String>,
}

pub fn lines(comparison: &Comparison) -> Vec<String> {
    let mut lines = facts(&descriptions(comparison));
    let sections = comparison.workloads.iter().map(workload);
    lines.extend(sections.chain(comparison.capacity.iter().map(capacity)).flat_map(Section::lines));
    lines.push(String::new());
    if let Some(rows) = headline_rows(comparison) {
        lines.extend(align(&rows));
    }
    lines.push(KEY.into());
    lines.extend(absences(comparison));
    lines
}

pub fn page(comparison: &Comparison) -> Page {
    let mut page = Page::new("flowhub and its peers", KEY);
    absences(comparison).for_each(|absence| page.warning(&absence));
    if let (Some(svg), Some(rows)) = (chart_of_leads(comparison), headline_rows(comparison)) {
        page.picture(&svg);
        page.table(&rows);
    }
    page.facts(&descriptions(comparison));
    comparison.workloads.iter().for_each(|contest| add_workload(&mut page, contest));
    if let Some(contest) = &comparison.capacity {
        let charts = [Measure::P99Us, Measure::LossPercent].map(|it| chart(contest, it, "robots"));
        capacity(contest).show(&mut page, &charts);
    }
    page
}

pub fn add_workload(page: &mut Page, contest: &Contest<Repeats>) {
    let runs = contest.servers.iter().map(|(it, repeats)| (it, repeats.typical(Measure::P99Us)));
    let curves = percentile_chart(runs.map(|(server, run)| (server.name(), &run.total)));
    workload(contest).show(page, &[curves, chart(contest, contest.headline, "round")]);
}

/// `None` if no peer ran.
pub fn chart_of_leads(comparison: &Comparison) -> Option<String> {
    let bars = comparison.headlines().into_iter().map(|(name, &ratio)| bars::Bar {
        group: "",
        label: format!("{name:.20}: {}", ratio.measure.title()),
        ratio,
        with_tls: None,
    });
    bars::svg(&Vec::from_iter(bars))
}

pub fn facts(facts: &[(&str, String)]) -> Vec<String> {
    facts.iter().map(|(name, text)| format!("{name:<19}{text}")).collect()
}

impl Section {
    pub fn lines(self) -> Vec<String> {
        let notes = self.notes.iter().map(|note| format!("note: {note}")).collect();
        [vec![String::new(), self.title], align(&self.rows), facts(&self.leads), notes].concat()
    }

    fn show(&self, page: &mut Page, charts: &[Chart]) {
        page.heading(&self.title);
        page.table(&self.rows);
        page.facts(&self.leads);
        self.notes.iter().for_each(|note| page.aside(&format!("Note: {note}")));
        page.charts(charts);
    }
}

pub fn workload(contest: &Contest<Repeats>) -> Section {
    let rows = table(contest, &contest.columns(), "Range", |repeats| {
        let write = |value| contest.headline.write(value);
        let spread = repeats.figures.get(&contest.headline);
        spread.map_or("-".into(), |it| format!("{} to {}", write(it.min), write(it.max)))
    });
    let rounds = contest.servers.values().map(|it| it.runs.len()).max().unwrap_or(0);
    let title = format!("{}: {}, median of {rounds}", contest.name, contest.headline.title());
    Section { title, rows, leads: leads(contest), notes: notes(contest) }
}

fn notes(contest: &Contest<Repeats>) -> Vec<String> {
    let mut notes = Vec::new();
    for (server, Repeats { client_limited_runs: limited, runs, .. }) in &contest.servers {
        let (all, invalid) = (runs.len(), runs.iter().filter(|run| !run.valid).count());
        let fault = runs.iter().find_map(|run| run.invalid_because.first());
        let remarks = [
            (*limited > 0)
                .then(|| format!("its clients were the limit in {limited} of {all} runs")),
            fault.map(|fault| format!("{invalid} of {all} invalid, as {fault}")),
        ];
        let remarks = remarks.into_iter().flatten();
        let remarks = remarks.chain(runs.iter().flat_map(|run| run.notes.clone()));
        // Runs give the same note with different numbers.
        let mut seen = BTreeSet::new();
        let is_new =
            |remark: &String| seen.insert(remark.replace(|it: char| !it.is_alphabetic(), ""));
        let remarks = Vec::from_iter(remarks.filter(is_new));
        notes.extend(
            (!remarks.is_empty()).then(|| format!("{}: {}", server.name(), remarks.join("; "))),
        );
    }
    notes
}

pub fn capacity(contest: &Contest<Capacity>) -> Section {
    use Measure::*;
    let measures = [Robots, CpuNsPerDelivery, P99Us, LossPercent, ResidentBytes];
    let rows = table(contest, &measures, "Limit", |capacity| {
        let limit = match capacity.limit {
            Limit::ShardCpu => "the server's CPU",
            Limit::Generator => "its clients",
            Limit::Goal => "the goal, with CPU to spare",
            other => other.describe(),
        };
        limit.into()
    });
    let title = format!("capacity: {} at {}", contest.scenario.name, contest.scenario.goal);
    let scaled = contest.servers.iter().filter(|(_, found)| found.server_share < 1.0);
    let notes = scaled.map(|(server, found)| {
        let (robots, share) =
            (count(found.measured_robots as f64), percent(100.0 * found.server_share));
        format!("{}: scaled from {robots} robots on {share} of a core", server.name())
    });
    Section { title, rows, leads: leads(contest), notes: notes.collect() }
}

fn table<T: Entry>(
    contest: &Contest<T>,
    measures: &[Measure],
    last_title: &str,
    last: impl Fn(&T) -> String,
) -> Vec<Vec<String>> {
    let titles = measures.iter().map(|measure| measure.title());
    let heading = ["Server"].into_iter().chain(titles).chain(["Lead", last_title]);
    let rows = contest.servers.iter().map(|(&server, entry)| {
        let figures = measures.iter().map(|&measure| match contest.score(server, measure) {
            Some(score) if measure == contest.headline => score.write(measure),
            Some(score) => measure.write(score.value),
            None => "-".into(),
        });
        let lead = contest.lead_over(server).map_or("-".into(), |ratio| ratio.to_string());
        [server.name().into()].into_iter().chain(figures).chain([lead, last(entry)]).collect()
    });
    [heading.map(String::from).collect()].into_iter().chain(rows).collect()
}

fn leads<T>(contest: &Contest<T>) -> Vec<(&'static str, String)> {
    let write = |ratio: &Ratio| match ratio.other.server {
        Server::Floor => format!("{} {ratio}", ratio.measure.title()),
        peer => format!("{} {ratio} ({})", ratio.measure.title(), peer.name()),
    };
    let both = [
        ("Over the best peer", &contest.against_best_peer),
        ("Over the floor", &contest.against_floor),
    ];
    let both = both.into_iter().filter(|(_, ratios)| !ratios.is_empty());
    both.map(|(name, ratios)| (name, Vec::from_iter(ratios.iter().map(write)).join(", "))).collect()
}

fn headline_rows(comparison: &Comparison) -> Option<Vec<Vec<String>>> {
    let heading = ["Workload", "Measure", "flowhub", "Best peer", "Its figure", "Lead"];
    let mut rows = vec![heading.map(String::from).into()];
    rows.extend(comparison.headlines().into_iter().map(|(name, ratio)| {
        let Ratio { measure, flowhub, other, .. } = *ratio;
        let [ours, theirs] = [flowhub, other].map(|score| score.write_with_loss(measure));
        let peer = other.server.name();
        vec![name.into(), measure.title().into(), ours, peer.into(), theirs, ratio.to_string()]
    }));
    (rows.len() > 1).then_some(rows)
}

pub fn descriptions(comparison: &Comparison) -> Vec<(&'static str, String)> {
    let repeated = comparison.workloads.iter().flat_map(|contest| &contest.servers);
    let repeated = repeated.map(|(server, repeats)| (server, &repeats.runs[0]));
    let searched = comparison.capacity.iter().flat_map(|contest| &contest.servers);
    let searched = searched.filter_map(|(server, it)| Some((server, it.runs().next()?.1)));
    let runs = BTreeMap::from_iter(repeated.chain(searched));
    runs.into_iter().map(|(server, run)| (server.name(), run.target_description.clone())).collect()
}

pub fn absences(comparison: &Comparison) -> impl Iterator<Item = String> {
    let write = |word: &'static str| move |absence: &Absence| format!("{word} {absence}");
    let skipped = comparison.skipped.iter().map(write("Skipped"));
    skipped.chain(comparison.failed.iter().map(write("FAILED")))
}

/// One line for each server, with a point for each of its runs.
fn chart(contest: &Contest<impl Entry>, measure: Measure, x_title: &'static str) -> Chart {
    let series = contest.servers.iter().map(|(server, entry)| {
        let points = entry.runs().filter_map(|(x, run)| Some((x as f64, measure.of(run)?)));
        Series::new(server.name(), Mark::DottedLine, points.collect())
    });
    let y = match measure {
        Measure::CpuNsPerDelivery => Axis::Log(|nanos| time(nanos / 1e3)),
        Measure::P50Us | Measure::P99Us | Measure::CommandP99Us => Axis::Log(time),
        Measure::LossPercent => Axis::Linear(percent),
        _ => Axis::Log(count),
    };
    Chart { title: measure.title(), x: Axis::Linear(count), x_title, y, series: series.collect() }
}
