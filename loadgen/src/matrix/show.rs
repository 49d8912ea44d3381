//! The matrix as a table and as a chart.

use super::Standing;
use crate::compare::bars::{self, Bar};
use crate::compare::{Measure, Ratio};
use crate::numbers::digits;

const NONE: &str = "-";

/// A heading, and then the rows with the worst lead first.
pub fn table(standings: &[Standing]) -> Vec<Vec<String>> {
    let heading = "Row|Measure|flowhub|Best peer|Its figure|Lead|Target|Over TLS|Over sealed floor|\
                   p99|Peer's p99|Result";
    let rows = worst_first(standings).into_iter().map(|row| {
        let [p99, their_p99] = tails(row).unwrap_or([NONE; 2].map(String::from));
        let [ours, peer, theirs, over_peer] = figures(row);
        vec![
            row.name.clone(),
            row.measure.title().into(),
            ours,
            peer,
            theirs,
            over_peer,
            target(row),
            lead(row.over_best_tls_peer),
            lead(row.over_sealed_floor),
            p99,
            their_p99,
            row.verdict.describe().into(),
        ]
    });
    [heading.split('|').map(String::from).collect()].into_iter().chain(rows).collect()
}

pub fn worst_first(standings: &[Standing]) -> Vec<&Standing> {
    let lead = |row: &Standing| row.over_best_peer.map_or(f64::INFINITY, |ratio| ratio.lead);
    let mut rows = Vec::from_iter(standings);
    rows.sort_by(|first, second| lead(first).total_cmp(&lead(second)));
    rows
}

/// The rows that a peer ran, in the order given.
pub fn markdown(standings: &[Standing]) -> String {
    let mut text = "| Workload | Measure | flowhub | Best peer | Lead | Target | Over TLS \
                    | Over the sealed floor | p99, and the peer's | Result |\n\
                    |---|---|--:|--:|--:|--:|--:|--:|--:|---|\n"
        .to_owned();
    for row in standings.iter().filter(|row| row.over_best_peer.is_some()) {
        let [ours, peer, theirs, over_peer] = figures(row);
        let cells = [
            row.description.clone(),
            row.measure.title().into(),
            ours,
            format!("{theirs}, {peer}"),
            over_peer,
            target(row),
            lead(row.over_best_tls_peer),
            lead(row.over_sealed_floor),
            tails(row).map_or(NONE.into(), |tails| tails.join(", ")),
            row.verdict.describe().into(),
        ];
        let cells = cells.map(|cell| cell.replace(['|', '<', '[', '\n'], " "));
        text += &format!("| {} |\n", flowhub::cli::terminal::safe(&cells.join(" | ")));
    }
    text
}

/// `None` if no peer ran.
pub fn svg(standings: &[Standing]) -> Option<String> {
    let bars = standings.iter().filter_map(|row| {
        let (group, says_measure) = match row.measure {
            _ if row.link.is_some() => ("Over an emulated link", true),
            Measure::CpuNsPerDelivery => ("Fleets: the server's CPU for each delivery", false),
            Measure::DeliveredPerSecond => ("One reliable flow: messages a second", false),
            Measure::CommandP50Us => ("Commands: median age", false),
            _ => ("Capacity", true),
        };
        let measure =
            if says_measure { format!(": {}", row.measure.title()) } else { String::new() };
        let label = format!("{}{measure}", row.description);
        Some(Bar { group, label, ratio: row.over_best_peer?, with_tls: row.over_best_tls_peer })
    });
    let mut bars = Vec::from_iter(bars);
    let groups = Vec::from_iter(bars.iter().map(|bar| bar.group));
    bars.sort_by_key(|bar| groups.iter().position(|&group| group == bar.group));
    bars::svg(&bars)
}

/// flowhub's figure, the best peer's name and figure, and the lead.
fn figures(row: &Standing) -> [String; 4] {
    let peer = row.over_best_peer.map(|ratio| ratio.other);
    let [ours, theirs] = [row.flowhub, peer]
        .map(|score| score.map_or(NONE.into(), |score| score.write_with_loss(row.measure)));
    [ours, peer.map_or(NONE, |peer| peer.server.name()).into(), theirs, lead(row.over_best_peer)]
}

/// flowhub's p99 and the peer's.
fn tails(row: &Standing) -> Option<[String; 2]> {
    row.p99.map(|it| [it.flowhub, it.other].map(|p99| it.measure.write(p99.value)))
}

fn lead(ratio: Option<Ratio>) -> String {
    ratio.map_or(NONE.into(), |ratio| ratio.to_string())
}

/// Those in the row's own measure. It names each rival but the best peer.
fn target(row: &Standing) -> String {
    let peer = row.over_best_peer.map(|ratio| ratio.other.server.name());
    let own = row.checks.iter().filter(|check| check.measure == row.measure).map(|check| {
        let times = digits(check.target).trim_end_matches('0').trim_end_matches('.').to_owned();
        match check.against.trim_start_matches("the ") {
            rival if peer == Some(rival) || rival == "best peer" => format!("{times}×"),
            rival if rival.to_lowercase().ends_with("tls") => format!("{times}× TLS"),
            rival => format!("{times}× {rival}"),
        }
    });
    let own = Vec::from_iter(own);
    if own.is_empty() { NONE.into() } else { own.join(", ") }
}
