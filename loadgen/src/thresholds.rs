//! Whether a run was good enough: for a search's goal, or for the exit code.

use serde::Serialize;

use crate::numbers::{count, maybe_time, percent, time};
use crate::report::{Group, Run};
use crate::scenario::Goal;
use crate::scenario::values::{Percent, Span};

#[derive(Clone, Copy, Debug, Default, clap::Args, Serialize)]
#[command(next_help_heading = "Thresholds (exit code 3 if one is missed or the run is invalid)")]
pub struct Thresholds {
    /// The most loss on any flow, in percent
    #[arg(long, value_name = "PERCENT")]
    pub max_loss: Option<Percent>,

    /// The longest p99 latency on any flow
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

    /// Each flow is judged by itself, since the total would hide a rare one. A figure that could
    /// not be measured misses its threshold.
    pub fn missed_by(&self, run: &Run) -> Vec<String> {
        let Thresholds { max_loss, max_p99, max_cpu, min_throughput } = *self;
        let too_long = |name: &str, micros: Option<f64>, limit: Option<Span>| {
            let limit = limit.map(Span::micros).filter(|&limit| micros.is_none_or(|it| it > limit));
            limit.map(|limit| format!("{name} {} > {}", maybe_time(micros), time(limit)))
        };
        let mut missed = Vec::new();
        for flow in run.flows.iter().filter(|flow| flow.figures.expected > 0) {
            let limit = max_p99.map(|limit| flow.goal.p99.unwrap_or(limit));
            let late = too_long("p99", flow.figures.latency_us.p99, limit);
            let loss = percent(flow.figures.loss_percent);
            let lossy = self.loss_exceeded_by(flow).map(|it| format!("loss {loss} > {}%", it.0));
            missed.extend(late.into_iter().chain(lossy).map(|it| format!("{it} on {}", flow.name)));
        }
        if run.total.expected == 0 {
            missed.extend(too_long("p99", None, max_p99));
        }
        let cpu = run.hub_cpu_ns_per_delivery.map(|nanos| nanos / 1e3);
        missed.extend(too_long("CPU a delivery", cpu, max_cpu));
        let rate = run.delivered_per_second;
        let floor = min_throughput.map(|floor| floor as f64).filter(|&floor| rate < floor);
        missed
            .extend(floor.map(|it| format!("{} deliveries a second < {}", count(rate), count(it))));
        if max_loss.is_some() || max_p99.or(max_cpu).is_some() || min_throughput.is_some() {
            missed.extend(run.invalid_because.iter().cloned());
        }
        missed
    }

    pub fn loss_exceeded_by(&self, flow: &Group) -> Option<Percent> {
        let limit = self.max_loss.map(|limit| flow.goal.loss_percent.unwrap_or(limit));
        limit.filter(|limit| flow.figures.loss_percent > limit.0)
    }
}
