//! `flowhub sub --stats`: each flow's rate, bandwidth and age in place of its payloads.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::gaps::Gaps;
use super::table::{self, or_dash};
use super::terminal;
use crate::{Error, Message, Received, Subscriber};

/// A table shows this many of the busiest flows. JSON has them all.
const MOST_ROWS: usize = 20;
const HEADINGS: [&str; 6] = ["FLOW", ">RATE", ">BANDWIDTH", ">MEAN AGE", ">MAX AGE", ">MISSED"];

#[derive(Clone, Copy, Default)]
struct Tally {
    messages: u64,
    bytes: u64,
    missed: u64,
    summed_age: Duration,
    max_age: Duration,
}

#[derive(Default)]
struct Flow {
    tally: Tally,
    last_sequence: u64,
    is_closed: bool,
}

#[derive(Serialize)]
struct Report<'a> {
    flow: &'a str,
    seconds: f64,
    messages: u64,
    rate_hz: f64,
    bytes_per_second: f64,
    mean_age_ms: Option<f64>,
    max_age_ms: Option<f64>,
    missed: u64,
}

pub fn parse_interval(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_millis(10)..=Duration::from_secs(24 * 3600);
    let interval = crate::units::parse_duration(text).ok().filter(|found| allowed.contains(found));
    interval.ok_or("give a time from 10ms to 24h, such as 5s")
}

/// Reports after each `interval`, and once more when `limit` messages have come.
pub fn run(
    subscriber: &Subscriber,
    interval: Duration,
    limit: Option<u64>,
    as_json: bool,
    gaps: &mut Gaps,
) -> anyhow::Result<()> {
    let mut flows: HashMap<Arc<str>, Flow> = HashMap::new();
    let mut count = 0;
    while limit != Some(count) {
        let started = Instant::now();
        while let Some(left) = interval.checked_sub(started.elapsed())
            && limit != Some(count)
        {
            match subscriber.next_timeout(left) {
                Ok(Received::Message(message)) => {
                    flows.entry(message.flow.name.clone()).or_default().note(&message);
                    count += 1;
                }
                Ok(Received::Opened(opened)) => {
                    let flow = flows.entry(opened.name.clone()).or_default();
                    (flow.last_sequence, flow.is_closed) = (0, false);
                }
                Ok(Received::Closed(closed, _)) => {
                    flows.entry(closed.name.clone()).or_default().is_closed = true;
                }
                Ok(Received::Gap(gap)) => {
                    gaps.note(&gap.flow);
                    terminal::note(format_args!("gap: {gap}"));
                }
                Ok(Received::Refused(refusal)) => terminal::note(refusal.message),
                Ok(_) | Err(Error::Timeout) => {}
                Err(error) => return Err(error.into()),
            }
        }
        print(&flows, started.elapsed().as_secs_f64(), as_json)?;
        flows.retain(|_, flow| !flow.is_closed);
        flows.values_mut().for_each(|flow| flow.tally = Tally::default());
    }
    Ok(())
}

impl Flow {
    fn note(&mut self, message: &Message) {
        let expected = std::mem::replace(&mut self.last_sequence, message.sequence) + 1;
        self.tally = self.tally.plus(Tally {
            messages: 1,
            bytes: message.payload.len() as u64,
            missed: message.sequence.saturating_sub(expected),
            summed_age: message.age,
            max_age: message.age,
        });
    }
}

impl Tally {
    fn plus(self, other: Tally) -> Tally {
        Tally {
            messages: self.messages + other.messages,
            bytes: self.bytes + other.bytes,
            missed: self.missed + other.missed,
            summed_age: self.summed_age.saturating_add(other.summed_age),
            max_age: self.max_age.max(other.max_age),
        }
    }

    fn report(self, flow: &str, seconds: f64) -> Report<'_> {
        let millis = |age: Duration| (self.messages > 0).then(|| age.as_micros() as f64 / 1e3);
        Report {
            flow,
            seconds,
            messages: self.messages,
            rate_hz: self.messages as f64 / seconds,
            bytes_per_second: self.bytes as f64 / seconds,
            mean_age_ms: millis(self.summed_age.div_f64(self.messages.max(1) as f64)),
            max_age_ms: millis(self.max_age),
            missed: self.missed,
        }
    }
}

fn print(flows: &HashMap<Arc<str>, Flow>, seconds: f64, as_json: bool) -> std::io::Result<()> {
    let mut reports: Vec<_> =
        flows.iter().map(|(name, flow)| flow.tally.report(name, seconds)).collect();
    if reports.is_empty() {
        terminal::note("no flow matches yet");
        return Ok(());
    }
    if !as_json {
        reports.sort_unstable_by_key(|report| (std::cmp::Reverse(report.messages), report.flow));
        reports.truncate(MOST_ROWS);
    }
    reports.sort_unstable_by_key(|report| report.flow);
    if as_json {
        return reports.iter().try_for_each(terminal::print_json);
    }
    let all = format!("all {} flows", flows.len());
    if flows.len() > 1 {
        let total = flows.values().fold(Tally::default(), |total, flow| total.plus(flow.tally));
        reports.push(total.report(&all, seconds));
    }
    table::print(HEADINGS, reports.iter().map(cells))?;
    terminal::print("")
}

fn cells(report: &Report) -> [String; 6] {
    let age = |millis: Option<f64>| or_dash(millis.map(|millis| table::time(millis / 1e3)));
    [
        report.flow.into(),
        format!("{} Hz", table::figure(report.rate_hz)),
        format!("{}/s", table::bytes(report.bytes_per_second)),
        age(report.mean_age_ms),
        age(report.max_age_ms),
        report.missed.to_string(),
    ]
}
