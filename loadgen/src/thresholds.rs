//! Whether a run was good enough: for a search's goal, or for the exit code.

use flowhub::Class;
use serde::Serialize;

use crate::numbers::{count, maybe_time, percent, time};
use crate::report::Run;
use crate::scenario::Goal;
use crate::scenario::values::{Percent, Span};

#[derive(Clone, Copy, Debug, Default, clap::Args, Serialize)]
#[command(next_help_heading = "Thresholds (exit code 3 if one is missed or the run is invalid)")]
pub struct Thresholds {
    /// The most loss, in percent
    #[arg(long, value_name = "PERCENT")]
    pub max_loss: Option<Percent>,

    /// The longest p99 latency
    #[arg(long, value_name = "D")]
    pub max_p99: Option<Span>,

    /// The most hub CPU a delivery
    #[arg(long, value_name = "D")]
    pub max_cpu: Option<Span>,

    /// The fewest deliveries a second
    #[arg(long, value_name = "N")]
    pub min_throughput: Option<u64>,
}

impl Thresholds {
    pub fn of(goal: &Goal) -> Thresholds {
        Thresholds { max_loss: Some(goal.loss_percent), max_p99: Some(goal.p99), ..Self::default() }
    }

    /// A figure that could not be measured misses its threshold.
    pub fn missed_by(&self, run: &Run) -> Vec<String> {
        let Thresholds { max_loss, max_p99, max_cpu, min_throughput } = *self;
        let mut missed = Vec::new();
        let mut limit_time = |name: &str, micros: Option<f64>, limit: Option<Span>| {
            let limit = limit.map(Span::micros).filter(|&limit| micros.is_none_or(|it| it > limit));
            missed.extend(limit.map(|it| format!("{name} {} > {}", maybe_time(micros), time(it))));
        };
        // Commands are few, so the total would hide them.
        let commands = run.classes.iter().filter(|class| class.qos == Class::Command);
        let commands = commands.filter(|class| run.classes.len() > 1 && class.figures.expected > 0);
        let commands = commands.map(|class| ("command ", &class.figures));
        let judged = Vec::from_iter([("", &run.total)].into_iter().chain(commands));
        for (whose, figures) in &judged {
            limit_time(&format!("{whose}p99"), figures.latency_us.p99, max_p99);
        }
        limit_time("CPU a delivery", run.hub_cpu_ns_per_delivery.map(|ns| ns / 1e3), max_cpu);
        for (whose, figures) in &judged {
            let loss = figures.loss_percent;
            let limit = max_loss.filter(|limit| loss > limit.0);
            missed.extend(limit.map(|it| format!("{whose}loss {} > {}%", percent(loss), it.0)));
        }
        let rate = run.delivered_per_second;
        let floor = min_throughput.map(|floor| floor as f64).filter(|&floor| rate < floor);
        missed
            .extend(floor.map(|it| format!("{} deliveries a second < {}", count(rate), count(it))));
        if max_loss.is_some() || max_p99.or(max_cpu).is_some() || min_throughput.is_some() {
            missed.extend(run.invalid_because.iter().cloned());
        }
        missed
    }
}
