//! A run as lines for a terminal.

use super::latency::Latency;
use super::{Figures, Group, Run};
use crate::numbers::{count, maybe_time, megabits, megabytes, percent, time};

const BAR_WIDTH: f64 = 40.0;

pub fn lines(run: &Run) -> Vec<String> {
    let mut lines: Vec<_> =
        summary(run).iter().map(|(name, text)| format!("{name:<11}{text}")).collect();
    lines.push(String::new());
    lines.extend(align(&figure_rows(run)));
    lines.push(String::new());
    lines.extend(bars(&run.total.latency_us));
    lines.extend(run.notes.iter().map(|note| format!("note: {note}")));
    lines.extend(run.invalid_because.iter().map(|reason| format!("INVALID: {reason}")));
    lines
}

pub fn summary(run: &Run) -> Vec<(&'static str, String)> {
    let Run { total, network, generator, .. } = run;
    let traffic = |packets, bytes| format!("{} a second ({})", count(packets), megabits(bytes));
    let mut rows = vec![
        ("Target", run.target_description.clone()),
        ("Sent", format!("{} ({} a second)", count(total.sent as f64), count(run.sent_per_second))),
        ("Delivered", deliveries(run)),
        ("Lost", losses(run)),
        (
            "Datagrams",
            format!(
                "in {}, out {}",
                traffic(network.packets_in_per_second, network.bytes_in_per_second),
                traffic(network.packets_out_per_second, network.bytes_out_per_second)
            ),
        ),
    ];
    rows.extend(run.hub.map(|hub| {
        let cost = maybe_time(run.hub_cpu_ns_per_delivery.map(|nanos| nanos / 1e3));
        let (cpu, memory) = (percent(hub.cpu_cores * 100.0), megabytes(hub.resident_bytes as f64));
        let wire = hub
            .interrupt_cores
            .map(|it| format!(" with {} for the wire's interrupts", percent(it * 100.0)));
        (
            "Server",
            format!(
                "{cost} of CPU a delivery, {cpu} of a core{}, {memory}",
                wire.unwrap_or_default()
            ),
        )
    }));
    let (busy, lag) = (percent(generator.busy * 100.0), maybe_time(generator.lag_us.p99));
    rows.push(("Generator", format!("{busy} busy, p99 lag {lag}, threads: {}", generator.threads)));
    rows
}

fn deliveries(Run { total, delivered_per_second, .. }: &Run) -> String {
    let [delivered, expected, thinned] =
        [total.delivered, total.expected, total.thinned].map(|number| count(number as f64));
    let thinned =
        if total.thinned > 0 { format!(", and {thinned} thinned") } else { String::new() };
    format!(
        "{delivered} of {expected}{thinned} ({} arrived a second)",
        count(*delivered_per_second)
    )
}

fn losses(run: &Run) -> String {
    let datagrams = [
        (run.hub.map_or(0, |hub| hub.kernel_drops), "at the server's socket"),
        (run.network.link_drops, "on lossy links"),
    ];
    let reasons =
        run.loss_by_reason.iter().map(|(why, &lost)| format!("{why} {}", count(lost as f64)));
    let datagrams = datagrams.into_iter().filter(|lost| lost.0 > 0);
    let datagrams =
        datagrams.map(|(lost, place)| format!("{} datagrams {place}", count(lost as f64)));
    let total = format!("{} ({})", count(run.total.lost as f64), percent(run.total.loss_percent));
    Vec::from_iter([total].into_iter().chain(reasons).chain(datagrams)).join("; ")
}

/// A heading, the total, and then each class and flow where there are several.
pub fn figure_rows(run: &Run) -> Vec<Vec<String>> {
    let heading = ["Flows", "Delivered", "Loss", "p50", "p90", "p99", "p99.9", "Max"];
    let row = |name: &str, Figures { delivered, loss_percent, latency_us: it, .. }: &Figures| {
        let times = [it.p50, it.p90, it.p99, it.p999, it.max].map(maybe_time);
        let counts = [name.into(), count(*delivered as f64), percent(*loss_percent)];
        counts.into_iter().chain(times).collect()
    };
    let groups = [&run.classes, &run.flows].into_iter().filter(|groups| groups.len() > 1);
    let groups = groups.flatten().map(|Group { name, figures, .. }| row(name, figures));
    [heading.map(String::from).into(), row("all", &run.total)].into_iter().chain(groups).collect()
}

/// The first column goes to the left and the others to the right.
pub fn align(rows: &[Vec<String>]) -> Vec<String> {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths = Vec::from_iter((0..rows.first().map_or(0, Vec::len)).flat_map(width));
    let line = |row: &Vec<String>| {
        let cells =
            row.iter().zip(&widths).enumerate().map(|(column, (cell, width))| match column {
                0 => format!("{cell:<width$}"),
                _ => format!("  {cell:>width$}"),
            });
        cells.collect::<String>().trim_end().into()
    };
    rows.iter().map(line).collect()
}

/// One bar for each step of 1, 2, 5, 10 microseconds and so on.
fn bars(latency: &Latency) -> Vec<String> {
    let histogram = &latency.histogram;
    let mut buckets = Vec::new();
    let mut values = histogram.iter_recorded().peekable();
    for bound in (3..12).flat_map(|power| [1, 2, 5].map(|step| step * 10u64.pow(power))) {
        if values.peek().is_some() {
            let within =
                std::iter::from_fn(|| values.next_if(|it| it.value_iterated_to() <= bound));
            buckets.push((bound, within.map(|value| value.count_at_value()).sum::<u64>()));
        }
    }
    let tallest = buckets.iter().map(|bucket| bucket.1).max().unwrap_or(1) as f64;
    let bar = |(bound, within): (u64, u64)| {
        let bar = "█".repeat((BAR_WIDTH * within as f64 / tallest).round() as usize);
        let share = percent(100.0 * within as f64 / histogram.len() as f64);
        format!("≤ {:>7} {share:>9} {bar}", time(bound as f64 / 1e3)).trim_end().into()
    };
    buckets.into_iter().skip_while(|bucket| bucket.1 == 0).map(bar).collect()
}
