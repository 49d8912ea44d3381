//! A search's result, for the terminal and for the page.

use super::consoles::ConsoleNeeds;
use super::{Capacity, Limit, Sizing, Trial};
use crate::numbers::{self, count, digits, maybe_time, megabits, megabytes, percent};
use crate::report::Run;
use crate::report::chart::{Axis, Chart, Mark, Series};
use crate::report::html::Page;
use crate::report::text::{self, align};

pub fn headline(capacity: &Capacity) -> String {
    let (robots, goal, limit) =
        (count(capacity.robots as f64), capacity.goal, capacity.limit.describe());
    let found = match capacity {
        Capacity { robots: 0, .. } => "No fleet was confirmed at".into(),
        Capacity { lower_bound: true, .. } => format!("At least {robots} robots meet"),
        Capacity { server_share: ..1.0, .. } => format!("About {robots} robots meet"),
        _ => format!("{robots} robots meet"),
    };
    let above = capacity
        .trials
        .iter()
        .rfind(|it| it.robots > capacity.measured_robots && it.limit.is_some());
    let detail = above.filter(|_| matches!(capacity.limit, Limit::Joining | Limit::Goal));
    let detail = detail.and_then(|trial| trial.missed.first()).map(|missed| format!(": {missed}"));
    let scaling = (capacity.server_share < 1.0).then(|| {
        format!(
            " The generator could not fill a whole core, so this is scaled from {} robots on {} of one.",
            count(capacity.measured_robots as f64),
            percent(100.0 * capacity.server_share)
        )
    });
    let [detail, scaling] = [detail, scaling].map(Option::unwrap_or_default);
    format!("{found} {goal} on every flow. The limit was {limit}{detail}.{scaling}")
}

pub fn outcome(trial: &Trial) -> String {
    let figures = trial.run.iter().map(|Run { total, .. }| {
        format!("p99 {}, loss {}: ", maybe_time(total.latency_us.p99), percent(total.loss_percent))
    });
    let verdict = match trial.limit {
        None => "met".into(),
        Some(_) => format!("missed ({})", trial.missed.join("; ")),
    };
    figures.chain([verdict]).collect()
}

pub fn lines(capacity: &Capacity, sizing: Option<&Sizing>) -> Vec<String> {
    let mut lines = align(&trial_rows(capacity));
    lines.extend([String::new(), headline(capacity)]);
    if let Some(run) = capacity.confirmed() {
        lines.extend([String::new(), "The confirming trial".into()]);
        lines.extend(text::lines(run));
    }
    if let Some(sizing) = sizing {
        lines.extend([String::new(), sizing_title(sizing)]);
        lines.extend(sizing_rows(sizing).iter().map(|(name, value)| format!("{name:<11}{value}")));
    }
    lines
}

pub fn on_page(page: &mut Page, capacity: &Capacity, sizing: Option<&Sizing>) {
    page.headline(&headline(capacity));
    if let Some(sizing) = sizing {
        page.heading(&sizing_title(sizing));
        page.facts(&sizing_rows(sizing));
    }
    page.heading("Capacity curve");
    let Capacity { goal, .. } = capacity;
    let p99 = curve(capacity, |run| run.total.latency_us.p99, Some(goal.p99.micros()));
    let loss = curve(capacity, |run| Some(run.total.loss_percent), Some(goal.loss_percent.0));
    let hottest = curve(capacity, |run| Some(run.hub?.fullness() * 100.0), None);
    let generator = curve(capacity, |run| Some(run.generator.busy * 100.0), None);
    let chart =
        |title, y, series| Chart { title, x: Axis::Linear(count), x_title: "robots", y, series };
    page.charts(&[
        chart("p99 latency", Axis::Log(numbers::time), p99),
        chart("Loss", Axis::Linear(percent), loss),
        chart("The server's hottest thread", Axis::Linear(percent), hottest),
        chart("The generator's busiest thread", Axis::Linear(percent), generator),
    ]);
    page.table(&trial_rows(capacity));
    capacity.confirmed().into_iter().for_each(|run| page.run("The confirming trial", run));
}

fn curve(capacity: &Capacity, figure: fn(&Run) -> Option<f64>, goal: Option<f64>) -> Vec<Series> {
    let points = |met: bool| {
        let trials = capacity.trials.iter().filter(|trial| trial.limit.is_none() == met);
        trials.filter_map(|it| Some((it.scaled_robots(), figure(it.run.as_ref()?)?))).collect()
    };
    let most = capacity.trials.iter().map(Trial::scaled_robots).fold(1.0, f64::max);
    let goal = goal.map(|goal| Series::new("goal", Mark::Dashes, vec![(0.0, goal), (most, goal)]));
    let met = Series::new("met the goal", Mark::DottedLine, points(true));
    [met, Series::new("missed it", Mark::Crosses, points(false))].into_iter().chain(goal).collect()
}

fn trial_rows(capacity: &Capacity) -> Vec<Vec<String>> {
    let heading =
        ["Trial", "Robots", "Deliveries/s", "Loss", "p99", "Server", "Generator", "Result"];
    let row = |trial: &Trial| {
        let kind = if trial.confirming { "confirming" } else { "short" };
        let figure = |write: fn(&Run) -> String| trial.run.as_ref().map_or("-".into(), write);
        let result = match &trial.run {
            _ if trial.limit.is_none() => "met",
            Some(run) if !run.valid => "invalid",
            _ => "missed",
        };
        vec![
            match trial.server_share < 1.0 {
                true => format!("{kind}, on {}", percent(100.0 * trial.server_share)),
                false => kind.into(),
            },
            count(trial.robots as f64),
            figure(|run| count(run.delivered_per_second)),
            figure(|run| percent(run.total.loss_percent)),
            figure(|run| maybe_time(run.total.latency_us.p99)),
            figure(|run| run.hub.map_or("-".into(), |it| percent(it.fullness() * 100.0))),
            figure(|run| percent(run.generator.busy * 100.0)),
            result.into(),
        ]
    };
    [heading.map(String::from).into()].into_iter().chain(capacity.trials.iter().map(row)).collect()
}

fn sizing_title(sizing: &Sizing) -> String {
    let (robots, measured) = (count(sizing.robots as f64), count(sizing.measured_robots as f64));
    match sizing.extrapolated {
        true => format!("For {robots} robots (extrapolated from {measured}, not measured)"),
        false => format!("For {robots} robots (measured)"),
    }
}

fn sizing_rows(it: &Sizing) -> Vec<(&'static str, String)> {
    let both =
        |write: fn(f64) -> String, into, out| format!("in {}, out {}", write(into), write(out));
    let mut rows = vec![
        ("Cores", format!("{} ({} busy)", it.cores_to_provide, digits(it.cpu_cores))),
        ("Memory", megabytes(it.memory_bytes)),
        ("Bandwidth", both(megabits, it.bytes_in_per_second, it.bytes_out_per_second)),
        ("Packets/s", both(count, it.packets_in_per_second, it.packets_out_per_second)),
    ];
    rows.extend(it.consoles.iter().map(|console| ("Console", console.describe())));
    rows.extend(it.consoles.iter().flat_map(ConsoleNeeds::warnings).map(|text| ("Warning", text)));
    rows
}
