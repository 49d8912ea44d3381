//! Sets a row's figures against its targets.

use serde::{Deserialize, Serialize};

use super::rows::{Kind, Rival, Row, Target};
use crate::compare::{Contest, Entry, Measure, Ratio, Repeats, Score, Server};
use crate::numbers::digits;
use crate::scenario::Goal;

/// flowhub is at the sealed floor if it is no further from it than this.
const NEAR_FLOOR: f64 = 1.25;

/// All that the table and the chart say of a row.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Standing {
    pub name: String,
    pub description: String,
    pub link: Option<String>,
    pub measure: Measure,
    pub flowhub: Option<Score>,
    pub over_best_peer: Option<Ratio>,
    pub over_best_tls_peer: Option<Ratio>,
    pub over_sealed_floor: Option<Ratio>,
    /// Beside that of the best peer in `measure`.
    pub p99: Option<Ratio>,
    pub checks: Vec<Check>,
    pub verdict: Verdict,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Check {
    pub measure: Measure,
    pub against: String,
    /// `None` if either side has no figure.
    pub lead: Option<f64>,
    pub target: f64,
    pub verdict: Verdict,
}

/// From best to worst. A row has the worst of its checks'.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    NoTarget,
    Met,
    /// The sealed floor misses the target too, and flowhub is close to it.
    AtFloor,
    NotJudged,
    Missed,
}

impl Standing {
    /// `others` are the rows that have run before.
    pub fn new(row: &Row, contest: &Contest<impl Entry>, others: &[Contest<Repeats>]) -> Standing {
        let ratio = |rival| against(row, contest, row.measure, &rival);
        let p99 = match contest.score(Server::Flowhub, Measure::CommandP99Us) {
            Some(_) if row.measure != Measure::CpuNsPerDelivery => Measure::CommandP99Us,
            _ => Measure::P99Us,
        };
        let mut checks =
            Vec::from_iter(row.targets.iter().map(|it| Check::new(it, row, contest, others)));
        let link = contest.link.clone();
        let (measure, limit) = (Measure::LossPercent, Goal::default().loss_percent.0);
        let loss = contest.score(Server::Flowhub, measure);
        if link.is_none() && loss.is_some_and(|loss| loss.value > limit) {
            let target = Target { measure, rival: Rival::Limit(limit), times: 1.0 };
            checks.push(Check::new(&target, row, contest, others));
        }
        let scores = contest.scores(row.measure);
        Standing {
            name: row.name().into(),
            description: row.scenario.description.clone(),
            link,
            measure: row.measure,
            flowhub: contest.score(Server::Flowhub, row.measure),
            over_best_peer: ratio(Rival::BestPeer),
            over_best_tls_peer: ratio(Rival::BestTlsPeer),
            over_sealed_floor: row.measure.ratio(&scores, |server| server == Server::SealedFloor),
            p99: against(row, contest, p99, &Rival::ComparedPeer),
            verdict: checks.iter().map(|check| check.verdict).max().unwrap_or(Verdict::NoTarget),
            checks,
        }
    }

    /// A sentence for each target that was not met.
    pub fn shortfalls(&self) -> impl Iterator<Item = String> {
        let short = self.checks.iter().filter(|check| check.verdict > Verdict::Met);
        short.map(|Check { measure, against, lead, target, verdict }| {
            let (name, measure, target) = (&self.name, measure.title(), digits(*target));
            let lead = lead.map_or("no figure".into(), |lead| format!("{}×", digits(lead)));
            let floor = if *verdict == Verdict::AtFloor { ", as the sealed floor" } else { "" };
            format!("{name}: {measure} against {against}: {lead}, short of {target}×{floor}")
        })
    }
}

impl Check {
    fn new(
        target: &Target,
        row: &Row,
        contest: &Contest<impl Entry>,
        others: &[Contest<Repeats>],
    ) -> Check {
        let Target { measure, ref rival, times } = *target;
        let other = against(row, contest, measure, rival).map(|ratio| ratio.other);
        let (against, theirs) = match (rival, other) {
            (_, Some(other)) => (other.server.name().into(), Some(other.value)),
            (Rival::Row(name), _) => {
                let other = others.iter().find(|other| other.name == *name);
                (
                    rival.describe(measure),
                    other.and_then(|other| Some(other.score(Server::Flowhub, measure)?.value)),
                )
            }
            (Rival::Limit(limit), _) => (rival.describe(measure), Some(*limit)),
            _ => (rival.describe(measure), None),
        };
        let lead_of = |server| Some(measure.lead(contest.score(server, measure)?.value, theirs?));
        let lead = lead_of(Server::Flowhub).filter(|lead| lead.is_finite());
        let floor = lead_of(Server::SealedFloor).filter(|_| other.is_some());
        Check { measure, against, lead, target: times, verdict: Verdict::of(lead, floor, times) }
    }
}

impl Verdict {
    /// `floor` is the sealed floor's lead over the same rival.
    fn of(lead: Option<f64>, floor: Option<f64>, target: f64) -> Verdict {
        match (lead, floor) {
            (None, _) => Verdict::NotJudged,
            (Some(lead), _) if lead >= target => Verdict::Met,
            (Some(lead), Some(floor)) if floor < target && lead * NEAR_FLOOR >= floor => {
                Verdict::AtFloor
            }
            _ => Verdict::Missed,
        }
    }

    pub fn describe(self) -> &'static str {
        match self {
            Verdict::NoTarget => "-",
            Verdict::Met => "met",
            Verdict::AtFloor => "at the floor",
            Verdict::NotJudged => "not judged",
            Verdict::Missed => "MISSED",
        }
    }
}

impl Rival {
    pub fn describe(&self, measure: Measure) -> String {
        match self {
            Rival::BestPeer => "the best peer".into(),
            Rival::BestTlsPeer => "the best peer with TLS".into(),
            Rival::ComparedPeer => "the compared peer".into(),
            Rival::Floor => "the floor".into(),
            Rival::Row(name) => format!("the row {name}"),
            Rival::Limit(limit) => measure.write(*limit),
        }
    }
}

/// Whether a server's figures decide anything about the row, and so are worth a further round.
pub fn is_contender(row: &Row, contest: &Contest<impl Entry>, server: Server) -> bool {
    let targets = row.targets.iter().map(|target| (target.measure, &target.rival));
    let shown = (row.kind == Kind::Stream).then_some((row.measure, &Rival::BestTlsPeer));
    let mut rivals = targets.chain([(row.measure, &Rival::BestPeer)]).chain(shown);
    let is_at_stake = || {
        let checks = row.targets.iter().map(|target| Check::new(target, row, contest, &[]));
        checks.into_iter().any(|check| matches!(check.verdict, Verdict::AtFloor | Verdict::Missed))
    };
    server == Server::Flowhub
        || server == Server::SealedFloor && is_at_stake()
        || rivals.any(|(measure, rival)| {
            against(row, contest, measure, rival).is_some_and(|it| it.other.server == server)
        })
}

/// `None` for a rival that is not a server, or has no figure.
fn against(
    row: &Row,
    contest: &Contest<impl Entry>,
    measure: Measure,
    rival: &Rival,
) -> Option<Ratio> {
    let scores = contest.scores(measure);
    match rival {
        Rival::BestPeer => measure.ratio(&scores, Server::is_plain_peer),
        Rival::BestTlsPeer => measure.ratio(&scores, Server::has_tls),
        Rival::ComparedPeer => {
            let peer = against(row, contest, row.measure, &Rival::BestPeer)?.other.server;
            measure.ratio(&scores, |server| server == peer)
        }
        Rival::Floor => measure.ratio(&scores, |server| server == Server::Floor),
        Rival::Row(_) | Rival::Limit(_) => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_miss_is_put_down_to_the_floor_only_if_that_misses_too_and_is_near() {
        let verdict = |lead, floor| Verdict::of(Some(lead), floor, 4.0);
        assert_eq!(verdict(4.0, Some(3.0)), Verdict::Met);
        assert_eq!(verdict(3.0, Some(3.7)), Verdict::AtFloor);
        assert_eq!(verdict(3.0, Some(3.8)), Verdict::Missed);
        assert_eq!(verdict(3.9, Some(4.1)), Verdict::Missed);
        assert_eq!(verdict(3.9, None), Verdict::Missed);
        assert_eq!(Verdict::of(None, Some(1.0), 4.0), Verdict::NotJudged);
    }
}
