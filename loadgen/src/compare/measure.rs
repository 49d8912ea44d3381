//! The figures that are compared, their spread over repeats, and ratios between servers.

use flowhub::Class;
use serde::{Deserialize, Serialize};

use super::Server;
use crate::numbers::{count, digits, megabits, megabytes, percent, time};
use crate::plan::Plan;
use crate::report::Run;

/// The names are the JSON's, so they carry the units.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    CpuNsPerDelivery,
    DeliveredPerSecond,
    P50Us,
    P99Us,
    LossPercent,
    ResidentBytes,
    DeliveredBytesPerSecond,
    CommandP50Us,
    CommandP99Us,
    CpuCores,
    Robots,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Spread {
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

/// One server's figure.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Score {
    pub server: Server,
    pub value: f64,
    /// `None` for a search that confirmed no fleet.
    pub loss_percent: Option<f64>,
    /// Something other than the server was the limit, so it may do better.
    pub held_back: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Ratio {
    pub measure: Measure,
    pub flowhub: Score,
    pub other: Score,
    /// How many times better flowhub did. Under 1, it did worse.
    pub lead: f64,
}

impl Measure {
    pub const OF_A_RUN: [Measure; 10] = [
        Measure::CpuNsPerDelivery,
        Measure::DeliveredPerSecond,
        Measure::P50Us,
        Measure::P99Us,
        Measure::LossPercent,
        Measure::ResidentBytes,
        Measure::DeliveredBytesPerSecond,
        Measure::CommandP50Us,
        Measure::CommandP99Us,
        Measure::CpuCores,
    ];

    /// What a workload is about.
    pub fn headline(plan: &Plan, has_link: bool) -> Measure {
        if plan.saturates() && has_link {
            Measure::DeliveredBytesPerSecond
        } else if plan.saturates() {
            Measure::DeliveredPerSecond
        } else if plan.kinds.iter().all(|kind| kind.qos.class == Class::Command) {
            Measure::P50Us
        } else if has_link && plan.kinds.iter().any(|kind| kind.qos.class == Class::Command) {
            Measure::CommandP99Us
        } else {
            Measure::CpuNsPerDelivery
        }
    }

    pub fn of(self, run: &Run) -> Option<f64> {
        let commands = || run.classes.iter().find(|class| class.qos == Class::Command);
        match self {
            Measure::CpuNsPerDelivery => run.hub_cpu_ns_per_delivery,
            Measure::DeliveredPerSecond => Some(run.delivered_per_second),
            Measure::P50Us => run.total.latency_us.p50,
            Measure::P99Us => run.total.latency_us.p99,
            Measure::LossPercent => Some(run.total.loss_percent),
            Measure::ResidentBytes => run.hub.map(|hub| hub.resident_bytes as f64),
            Measure::DeliveredBytesPerSecond => Some(run.delivered_bytes_per_second),
            Measure::CommandP50Us => commands()?.figures.latency_us.p50,
            Measure::CommandP99Us => commands()?.figures.latency_us.p99,
            Measure::CpuCores => run.hub.map(|hub| hub.cpu_cores),
            Measure::Robots => None,
        }
    }

    pub fn title(self) -> &'static str {
        match self {
            Measure::CpuNsPerDelivery => "CPU a delivery",
            Measure::DeliveredPerSecond => "Deliveries/s",
            Measure::P50Us => "p50",
            Measure::P99Us => "p99",
            Measure::LossPercent => "Loss",
            Measure::ResidentBytes => "Memory",
            Measure::DeliveredBytesPerSecond => "Goodput",
            Measure::CommandP50Us => "Command p50",
            Measure::CommandP99Us => "Command p99",
            Measure::CpuCores => "CPU",
            Measure::Robots => "Robots",
        }
    }

    pub fn write(self, value: f64) -> String {
        match self {
            Measure::CpuNsPerDelivery => time(value / 1e3),
            Measure::DeliveredPerSecond | Measure::Robots => count(value),
            Measure::P50Us | Measure::P99Us | Measure::CommandP50Us | Measure::CommandP99Us => {
                time(value)
            }
            Measure::LossPercent => percent(value),
            Measure::ResidentBytes => megabytes(value),
            Measure::DeliveredBytesPerSecond => megabits(value),
            Measure::CpuCores => percent(100.0 * value),
        }
    }

    pub fn more_is_better(self) -> bool {
        matches!(
            self,
            Measure::DeliveredPerSecond | Measure::DeliveredBytesPerSecond | Measure::Robots
        )
    }

    /// How many times better `ours` is.
    pub fn lead(self, ours: f64, theirs: f64) -> f64 {
        if self.more_is_better() { ours / theirs } else { theirs / ours }
    }

    /// flowhub against the best of the servers that `is_rival` picks.
    pub fn ratio(self, scores: &[Score], is_rival: impl Fn(Server) -> bool) -> Option<Ratio> {
        let merit = |score: &Score| self.lead(score.value, 1.0);
        let flowhub = *scores.iter().find(|score| score.server == Server::Flowhub)?;
        let rivals = scores.iter().filter(|score| is_rival(score.server));
        let other = *rivals.max_by(|first, second| merit(first).total_cmp(&merit(second)))?;
        let lead = self.lead(flowhub.value, other.value);
        lead.is_finite().then_some(Ratio { measure: self, flowhub, other, lead })
    }
}

impl Score {
    /// With the side on which the server's own figure lies, if it was held back.
    pub fn write(self, measure: Measure) -> String {
        let bound = match (self.held_back, measure.more_is_better()) {
            (false, _) => "",
            (true, true) => "≥ ",
            (true, false) => "≤ ",
        };
        format!("{bound}{}", measure.write(self.value))
    }

    pub fn write_with_loss(self, measure: Measure) -> String {
        let loss = self.loss_percent.filter(|&loss| loss > 0.0);
        let loss = loss.map(|loss| format!(" ({} lost)", percent(loss)));
        self.write(measure) + &loss.unwrap_or_default()
    }
}

impl Spread {
    pub fn new(values: impl Iterator<Item = f64>) -> Option<Spread> {
        let mut values = Vec::from_iter(values);
        values.sort_unstable_by(f64::total_cmp);
        let (min, max, length) = (*values.first()?, *values.last()?, values.len());
        Some(Spread { median: values[(length - 1) / 2].midpoint(values[length / 2]), min, max })
    }
}

impl std::fmt::Display for Ratio {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let bound = match (self.flowhub.held_back, self.other.held_back) {
            (false, false) => "",
            (true, false) => "≥ ",
            (false, true) => "≤ ",
            (true, true) => "~ ",
        };
        write!(formatter, "{bound}{}×", digits(self.lead))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_is_the_middle_or_between_the_two_there() {
        let spread = |values: &[f64]| Spread::new(values.iter().copied());
        assert_eq!(spread(&[9.0, 1.0, 2.0]), Some(Spread { median: 2.0, min: 1.0, max: 9.0 }));
        assert_eq!(spread(&[9.0, 1.0, 2.0, 4.0]).unwrap().median, 3.0);
        assert_eq!(spread(&[]), None);
    }

    #[test]
    fn a_lead_is_over_the_best_peer_and_says_which_way_it_is_bounded() {
        let score =
            |server, value, held_back| Score { server, value, loss_percent: None, held_back };
        let mut scores = [
            score(Server::Flowhub, 2.0, false),
            score(Server::Floor, 1.0, false),
            score(Server::Nats, 8.0, true),
            score(Server::Zenoh, 6.0, false),
        ];
        let lead = |measure: Measure, scores: &[Score]| {
            measure
                .ratio(scores, Server::is_peer)
                .map(|it| format!("{it} {}", it.other.server.name()))
        };
        assert_eq!(lead(Measure::P50Us, &scores).unwrap(), "3.00× zenoh");
        assert_eq!(lead(Measure::Robots, &scores).unwrap(), "≤ 0.250× nats");
        scores[0].held_back = true;
        assert_eq!(lead(Measure::P50Us, &scores).unwrap(), "≥ 3.00× zenoh");
        assert_eq!(lead(Measure::Robots, &scores).unwrap(), "~ 0.250× nats");
        assert_eq!(lead(Measure::Robots, &scores[..2]), None);
        assert_eq!(lead(Measure::Robots, &[scores[0], score(Server::Nats, 0.0, false)]), None);
    }
}
