//! The report as one page that loads nothing and runs no script.

use std::fmt::Write;

use serde::Serialize;

use super::chart::{Axis, Chart, Mark, Series, Text};
use super::{Document, Figures, Run, Second, text};
use crate::numbers::{self, count, megabytes, percent};

/// A longer run's seconds are merged until there are no more points than this.
const MAX_POINTS: usize = 300;
const MAX_CURVES: usize = 8;

pub struct Page {
    title: String,
    body: String,
}

impl Page {
    pub fn new(title: &str, description: &str) -> Page {
        let mut page = Page { title: title.into(), body: String::new() };
        page.element("h1", "", title);
        page.element("p", "aside", description);
        page
    }

    pub fn heading(&mut self, text: &str) {
        self.element("h2", "", text);
    }

    pub fn headline(&mut self, text: &str) {
        self.element("p", "headline", text);
    }

    pub fn warning(&mut self, text: &str) {
        self.element("p", "warning", text);
    }

    pub fn aside(&mut self, text: &str) {
        self.element("p", "aside", text);
    }

    /// `svg` is markup, so its maker must have escaped its text.
    pub fn picture(&mut self, svg: &str) {
        _ = writeln!(self.body, "<div class='scroll'>{svg}</div>");
    }

    pub fn facts(&mut self, facts: &[(&str, String)]) {
        self.body += "<dl>";
        for (name, value) in facts {
            _ = write!(self.body, "<dt>{}</dt><dd>{}</dd>", Text(name), Text(value));
        }
        self.body += "</dl>\n";
    }

    /// The first row is the heading.
    pub fn table(&mut self, rows: &[Vec<String>]) {
        self.body += "<div class='scroll'><table>";
        for (index, row) in rows.iter().enumerate() {
            let tag = if index == 0 { "th" } else { "td" };
            let cells = row.iter().map(|cell| format!("<{tag}>{}</{tag}>", Text(cell)));
            _ = writeln!(self.body, "<tr>{}</tr>", String::from_iter(cells));
        }
        self.body += "</table></div>\n";
    }

    pub fn charts(&mut self, charts: &[Chart]) {
        let figures = String::from_iter(charts.iter().map(Chart::html));
        _ = writeln!(self.body, "<div class='charts'>{figures}</div>");
    }

    pub fn run(&mut self, heading: &str, run: &Run) {
        self.heading(heading);
        run.invalid_because.iter().for_each(|why| self.warning(&format!("Invalid: {why}")));
        run.notes.iter().for_each(|note| self.aside(&format!("Note: {note}")));
        self.facts(&text::summary(run));

        let per_second = |count: fn(&Second) -> u64| {
            over_time(run, move |seconds| {
                let length: f64 = seconds.iter().map(|second| second.length).sum();
                seconds.iter().map(count).sum::<u64>() as f64 / length
            })
        };
        let loss = over_time(run, |seconds| {
            let sum = |count: fn(&Second) -> u64| seconds.iter().map(count).sum::<u64>() as f64;
            100.0 * sum(|it| it.lost) / sum(|it| it.lost + it.delivered).max(1.0)
        });
        let mut longest = over_time(run, |seconds| {
            seconds.iter().map(|second| second.max_latency_us).fold(0.0, f64::max)
        });
        longest.retain(|point| point.1 > 0.0);
        let timeline = |title, y, lines: &[(&str, Vec<(f64, f64)>)]| {
            let x_title = "seconds (the ramp and the warm-up are before 0)";
            let series = lines.iter().map(|(label, it)| Series::new(label, Mark::Line, it.clone()));
            Chart { title, x: Axis::Linear(numbers::digits), x_title, y, series: series.collect() }
        };
        let rates =
            [("delivered", per_second(|it| it.delivered)), ("sent", per_second(|it| it.sent))];
        let longest_label = format!("all (loss {})", percent(run.total.loss_percent));
        self.charts(&[
            percentile_chart(curves(run)),
            timeline("Messages a second", Axis::Linear(count), &rates),
            timeline("Longest latency", Axis::Log(numbers::time), &[(&longest_label, longest)]),
            timeline("Loss", Axis::Linear(percent), &[("all", loss)]),
        ]);
        self.table(&text::figure_rows(run));
    }

    /// Adds the host and the configuration.
    pub fn finish<T: Serialize>(mut self, document: &Document<T>) -> serde_json::Result<String> {
        let Document { host, configuration, generator_version, finished_at, .. } = document;
        let known = |text: Option<String>| text.unwrap_or("unknown".into());
        let (server, load) =
            (&configuration.placement.server_cpus, &configuration.placement.load_cpus);
        self.heading("Host and configuration");
        self.facts(&[
            ("CPU", format!("{} × {}", host.cpus, known(host.cpu_model.clone()))),
            ("Pinning", format!("server on {server:?}, load on {load:?}")),
            ("Memory", known(host.memory_bytes.map(|bytes| megabytes(bytes as f64)))),
            ("Kernel", known(host.kernel.clone())),
            ("Generator", format!("flowhub-loadgen {generator_version}, finished {finished_at}")),
        ]);
        self.body += "<details><summary>The configuration in full</summary><pre>";
        for line in serde_json::to_string_pretty(configuration)?.lines() {
            _ = writeln!(self.body, "{}", Text(line));
        }
        Ok(format!(
            "<!doctype html>\n<html lang='en'><meta charset='utf-8'>\n\
             <meta name='viewport' content='width=device-width, initial-scale=1'>\n\
             <meta http-equiv='Content-Security-Policy' \
             content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
             <title>{} · flowhub-loadgen</title>\n<style>\n{}</style>\n{}</pre></details></html>\n",
            Text(&self.title),
            include_str!("page.css"),
            self.body
        ))
    }

    fn element(&mut self, tag: &str, class: &str, text: &str) {
        _ = writeln!(self.body, "<{tag} class='{class}'>{}</{tag}>", Text(text));
    }
}

/// One curve for each name, with its loss in the legend.
pub fn percentile_chart<'a>(curves: impl IntoIterator<Item = (&'a str, &'a Figures)>) -> Chart {
    let series = curves.into_iter().map(|(name, figures)| {
        let label = format!("{name} (loss {})", percent(figures.loss_percent));
        Series::new(&label, Mark::Line, figures.latency_us.curve.clone())
    });
    let (x, y) = (Axis::Nines, Axis::Log(numbers::time));
    Chart { title: "Latency by percentile", x, x_title: "percentile", y, series: series.collect() }
}

/// Each flow while they can be told apart, and else each class.
fn curves(run: &Run) -> impl Iterator<Item = (&str, &Figures)> {
    let groups = if run.flows.len() <= MAX_CURVES { &run.flows } else { &run.classes };
    groups.iter().map(|group| (group.name.as_str(), &group.figures))
}

fn over_time(run: &Run, value: impl Fn(&[Second]) -> f64) -> Vec<(f64, f64)> {
    let merged = run.series.chunks(run.series.len().div_ceil(MAX_POINTS).max(1));
    merged.map(|seconds| (seconds[0].second as f64, value(seconds))).collect()
}
