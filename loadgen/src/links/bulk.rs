//! The rows of reliable flows that send all they can, beside commands.

use std::time::Duration;

use super::figure::{Figure, commands_kept};
use super::log::{Log, delivered_bytes, least_share, p99_age_ms};
use super::traffic::Flow;
use super::trial::Trial;
use crate::emulator::Emulator;
use crate::threads::join;

const START_ROUND_TRIPS: u32 = 12;
/// A rate is reached once it holds for this long. Less would take one burst of repairs for it.
const HELD_ROUND_TRIPS: u32 = 4;
const STEPS_PER_ROUND_TRIP: u32 = 10;
const ADDED_DELAY_MS: f64 = 40.0;
/// With the longest TTL that a hub grants, so that a late command shows as late and not as lost.
const PATIENT_COMMANDS: Flow =
    Flow { qos: Flow::COMMANDS.qos.ttl(Duration::from_secs(5)), ..Flow::COMMANDS };

const UPLOADERS: usize = 50;
const UPLOADERS_WARM_UP: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug)]
pub struct Goal {
    pub goodput_percent: f64,
    /// Whether that goodput must be reached within [`START_ROUND_TRIPS`].
    pub judges_start: bool,
    /// Whether commands must be no more than [`ADDED_DELAY_MS`] later for the bulk.
    pub judges_delay: bool,
}

/// One connection has the link to itself.
pub fn alone(trial: &Trial, goal: Goal) -> anyhow::Result<Vec<Figure>> {
    let play =
        |link: &Emulator, flows| trial.play(link, &[flows], link.spec.rtt * START_ROUND_TRIPS);
    let quiet = || trial.on_link(|link| play(link, vec![PATIENT_COMMANDS]));
    std::thread::scope(|scope| {
        // At the same time on a twin of the link, so that the machine's noise is in both.
        let quiet = goal.judges_delay.then(|| scope.spawn(quiet));
        trial.on_link(|link| {
            let log = play(link, vec![PATIENT_COMMANDS, Flow::BULK])?;
            let (commands, bulk) = log.flows.split_at(1);
            let goodput = delivered_bytes(bulk) / link.capacity_bytes(&log.measured);
            let mut figures =
                vec![Figure::percent("goodput", goodput).at_least(goal.goodput_percent)];
            if goal.judges_start {
                let reached = round_trips_to_reach(goal.goodput_percent / 100.0, link, &log);
                figures.push(
                    Figure::new("reached in", reached, "RTT").at_most(START_ROUND_TRIPS.into()),
                );
            }
            if let Some(quiet) = quiet {
                let ages = p99_age_ms(commands).zip(p99_age_ms(&join(quiet)?.flows));
                let added = ages.map(|(with, without)| with - without);
                figures.push(
                    Figure::new("added to commands' p99", added, "ms").at_most(ADDED_DELAY_MS),
                );
                figures.push(commands_kept(commands[0].arrived_share(), link.spec.loss));
            }
            Ok(figures)
        })
    })
}

/// Many connections share the link with one that sends commands, which have their usual TTL.
pub fn shared(trial: &Trial) -> anyhow::Result<Vec<Figure>> {
    let mut senders = vec![vec![Flow::COMMANDS]];
    senders.resize(1 + UPLOADERS, vec![Flow::BULK]);
    trial.on_link(|link| {
        let log = trial.play(link, &senders, UPLOADERS_WARM_UP)?;
        let (commands, uploads) = log.flows.split_at(1);
        let goodput = delivered_bytes(uploads) / link.capacity_bytes(&log.measured);
        Ok(vec![
            Figure::percent("commands that arrive", commands[0].arrived_share()).at_least(99.0),
            Figure::percent("goodput", goodput).at_least(80.0),
            Figure::percent("least uploader, of its share", least_share(uploads)).at_least(50.0),
        ])
    })
}

/// From the first publish until the last flow begins to deliver this share of the link.
fn round_trips_to_reach(share: f64, link: &Emulator, log: &Log) -> Option<f64> {
    let (bulk, rtt) = (log.flows.last()?, link.spec.rtt);
    let starts = (0..).map(|step| log.start + rtt * step / STEPS_PER_ROUND_TRIP);
    let spans = starts.map(|start| start..start + rtt * HELD_ROUND_TRIPS);
    let mut spans = spans.take_while(|span| span.end <= log.measured.end);
    let first = spans.find(|span| bulk.bytes_in(span) >= share * link.capacity_bytes(span))?;
    Some(first.start.since(log.start).div_duration_f64(rtt))
}
