//! The row in which flowhub and the TCP peers carry the same commands over the same link, each
//! with the server's settings and the clients that `compare` uses.

use anyhow::Context;
use indicatif::ProgressBar;

use super::figure::{Figure, commands_kept};
use super::trial::Trial;
use crate::compare::Server;
use crate::emulator::{Emulator, Namespace};
use crate::load::{self, Placement, Tally};
use crate::plan::Plan;
use crate::report::latency::Latency;
use crate::scenario::Scenario;
use crate::target::{ServerSample, Target, Transport};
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

/// A server whose console and robot each have a thread, in a network of its own.
struct Apart<'a> {
    server: Box<dyn Target>,
    /// In the order of a plan's clients.
    networks: [&'a Namespace; 2],
}

pub fn measure(trial: &Trial) -> anyhow::Result<Vec<Figure>> {
    let runs = side_by_side(SERVERS, |server| {
        let run = |link: &Emulator| Ok((commands(trial, link, server)?, link.spec.loss));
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
fn commands(trial: &Trial, link: &Emulator, server: Server) -> anyhow::Result<Tally> {
    link.near.enter()?;
    let server = server.start(&trial.bench)?;
    let scenario = Scenario { duration: trial.row.duration, ..toml::from_str(SCENARIO)? };
    let plan = scenario.plan(&server.prefix(), trial.bench.seed)?;
    let placement =
        Placement { threads: Some(plan.clients.len()), ..trial.bench.placement.clone() };
    let target = Apart { server, networks: trial.ends(link) };
    let outcome = load::run(&plan, &target, &placement, &ProgressBar::hidden())?;
    let kind = plan.kinds.iter().position(|kind| kind.name == COMMANDS);
    Ok(outcome.results.recorder.kinds[kind.expect("the scenario has it")].clone())
}

impl Target for Apart<'_> {
    fn name(&self) -> &str {
        self.server.name()
    }

    fn description(&self) -> String {
        self.server.description()
    }

    fn transport<'a>(
        &'a self,
        plan: &'a Plan,
        clients: &'a [usize],
    ) -> anyhow::Result<Box<dyn Transport + 'a>> {
        self.networks[clients[0]].enter()?;
        self.server.transport(plan, clients)
    }

    fn sample(&self) -> anyhow::Result<ServerSample> {
        self.server.sample()
    }

    fn check(&self) -> anyhow::Result<()> {
        self.server.check()
    }
}
