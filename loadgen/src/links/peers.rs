//! The row in which flowhub and the TCP peers carry the same commands over the same link, each
//! with the server's settings and the clients that `compare` uses.

use std::sync::Arc;

use anyhow::Context;
use indicatif::ProgressBar;

use super::figure::{Figure, commands_kept};
use super::rows::Direction;
use super::trial::Trial;
use crate::compare::Server;
use crate::emulator::Emulator;
use crate::load::{self, Placement, Tally};
use crate::report::latency::Latency;
use crate::scenario::Scenario;
use crate::threads::side_by_side;

const SERVERS: [Server; 4] =
    [Server::Flowhub, Server::Nats, Server::Mosquitto, Server::MosquittoNodelay];
const COMMANDS: &str = "console/drive";
/// Telemetry goes both ways, which also lets TCP notice a loss soon.
const SCENARIO: &str = r#"
warm_up = "2s"

[[robot]]
name = "robot"
flow = [{ name = "odometry", rate = 100, size = 256 }]

[[console]]
name = "console"
subscribe = [{ flows = "odometry" }]
send = [
    { name = "drive", rate = 50, size = 48, qos = "command", ttl = "5s" },
    { name = "pose", rate = 100, size = 256 },
]
"#;

pub fn measure(trial: &Trial) -> anyhow::Result<Vec<Figure>> {
    let runs = side_by_side(SERVERS, |server| {
        let run = |link: &Arc<Emulator>| Ok((commands(trial, link, server)?, link.spec.loss));
        trial.on_link(run).context(server.name())
    });
    let runs = runs.into_iter().collect::<anyhow::Result<Vec<_>>>()?;
    let p99_ms = |tally: &Tally| Latency::new(&tally.latency).p99.map(|micros| micros / 1e3);
    let ages = Vec::from_iter(runs.iter().map(|run| p99_ms(&run.0)));
    let best = ages[1..].iter().flatten().copied().reduce(f64::min);
    let lead = best.zip(ages[0]).map(|(best, own)| best / own);
    let (Tally { counts, .. }, loss) = &runs[0];
    let mut figures = vec![
        Figure::new("lead in commands' p99", lead, "×").at_least(3.0),
        commands_kept(counts.delivered as f64 / counts.expected as f64, *loss),
    ];
    for (server, age) in SERVERS.iter().zip(ages) {
        figures.push(Figure::new(&format!("p99, {}", server.name()), age, "ms"));
    }
    Ok(figures)
}

/// The calling thread stays in the server's network.
fn commands(trial: &Trial, link: &Arc<Emulator>, server: Server) -> anyhow::Result<Tally> {
    link.near.enter()?;
    let server = server.start(&trial.bench)?;
    let scenario = Scenario { duration: trial.row.duration, ..toml::from_str(SCENARIO)? };
    let mut plan = scenario.plan(&server.prefix(), trial.bench.seed)?;
    if trial.row.direction == Direction::Up {
        plan.clients.iter_mut().for_each(|client| client.is_far = !client.is_far);
    }
    let placement = Placement { link: Some(link.clone()), ..trial.bench.placement.clone() };
    let outcome = load::run(&plan, &*server, &placement, &ProgressBar::hidden())?;
    let kind = plan.kinds.iter().position(|kind| kind.name == COMMANDS);
    Ok(outcome.results.recorder.kinds[kind.expect("the scenario has it")].clone())
}
