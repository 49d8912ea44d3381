//! The rows: which traffic meets which link, and for how long.

use std::time::Duration;

use anyhow::ensure;
use flowhub::config::suggest;
use serde::Serialize;

use super::bulk::Goal;
use crate::scenario::values::Span;

#[derive(Clone, Debug, Serialize)]
pub struct Row {
    pub name: String,
    /// In its text form.
    pub link: String,
    pub direction: Direction,
    /// How long it measures.
    pub duration: Span,
    #[serde(skip)]
    pub(super) workload: Workload,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    /// The publishers are behind the link, and the subscriber is beside the hub.
    Up,
    /// The other way round.
    Down,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Workload {
    Bulk(Goal),
    Uploaders,
    BesideCubic,
    Frames,
    TooManyFrames,
    DefaultBuffers,
    AgainstTcp,
}

impl Row {
    /// Whether it needs so much CPU that it must run alone.
    pub(super) fn is_heavy(&self) -> bool {
        matches!(self.workload, Workload::TooManyFrames | Workload::DefaultBuffers)
    }

    /// Whether `words` are whole words of its name, such as `loss5` or `rtt20-loss0`.
    fn is_named(&self, words: &str) -> bool {
        format!("-{}-", self.name).contains(&format!("-{words}-"))
    }
}

/// All of them if there are no names.
pub fn named(names: &[String]) -> anyhow::Result<Vec<Row>> {
    let mut rows = all();
    for name in names {
        ensure!(
            rows.iter().any(|row| row.is_named(name)),
            "there is no row `{name}`; {}",
            suggest(name, rows.iter().map(|row| row.name.as_str()))
        );
    }
    rows.retain(|row| names.is_empty() || names.iter().any(|name| row.is_named(name)));
    Ok(rows)
}

fn all() -> Vec<Row> {
    const BOTH: &[Direction] = &[Direction::Up, Direction::Down];
    const UP: &[Direction] = &[Direction::Up];
    let mut rows = Vec::new();
    let mut add = |name: &str, link: &str, directions: &[Direction], seconds, workload| {
        rows.extend(directions.iter().map(|&direction| Row {
            name: format!("{name}-{direction:?}").to_lowercase(),
            link: link.into(),
            direction,
            duration: Span(Duration::from_secs(seconds)),
            workload,
        }));
    };
    let bulk = |goodput_percent, judges_start, judges_delay| {
        Workload::Bulk(Goal { goodput_percent, judges_start, judges_delay })
    };
    // Repairs make deliveries come in bursts, which even out over 30 round trips.
    for (rtt, seconds) in [(20, 10), (100, 10), (300, 10), (600, 18)] {
        for loss in [0, 2, 5] {
            let link = format!("rtt={rtt}ms,loss={loss}%,rate=20mbit");
            add(&format!("rtt{rtt}-loss{loss}"), &link, BOTH, seconds, bulk(80.0, true, true));
        }
    }
    for jitter in [30, 60] {
        let link = format!("rtt=50ms,jitter={jitter}ms,rate=20mbit");
        add(&format!("jitter{jitter}"), &link, BOTH, 10, bulk(70.0, false, true));
    }
    add("rtt100-loss20", "rtt=100ms,loss=20%,rate=20mbit", BOTH, 10, bulk(50.0, false, true));
    add("swing", "rtt=50ms,rate=20mbit..1mbit,swing=2s", BOTH, 12, bulk(70.0, false, false));
    add("uploaders", "rtt=20ms,rate=10mbit,queue=1s", UP, 15, Workload::Uploaders);
    add("cubic", "rtt=40ms,rate=20mbit,queue=200ms", UP, 20, Workload::BesideCubic);
    for loss in [1, 5] {
        let link = format!("rtt=40ms,loss={loss}%,rate=20mbit");
        add(&format!("frames-loss{loss}"), &link, BOTH, 20, Workload::Frames);
    }
    add("overload", "rtt=40ms,rate=20mbit", BOTH, 8, Workload::TooManyFrames);
    add("buffers", "rtt=1ms,rate=1gbit", BOTH, 5, Workload::DefaultBuffers);
    add("tcp", "rtt=60ms,loss=2%,rate=20mbit", BOTH, 20, Workload::AgainstTcp);
    rows
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::emulator::Spec;

    #[test]
    fn every_row_has_a_link_and_a_name_that_picks_it_alone() {
        for row in all() {
            row.link.parse::<Spec>().unwrap();
            assert_eq!(named(&[row.name]).unwrap().len(), 1);
        }
        assert_eq!(named(&["rtt100-loss2".into(), "cubic".into()]).unwrap().len(), 3);
    }
}
