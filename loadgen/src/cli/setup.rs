//! The flags that choose a workload, and the bench that runs it on any target.

use std::sync::Arc;
use std::time::SystemTime;

use flowhub::Credential;
use flowhub::cli::{Globals, terminal};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::emulator::{Emulator, Spec, enter_user_namespace};
use crate::load::{self, Placement};
use crate::report::host::Host;
use crate::report::{Configuration, Document, FORMAT_VERSION, Run};
use crate::scenario::values::{Count, Rate, Size, Span};
use crate::scenario::{self, Goal, Scenario};
use crate::target::Target;
use crate::target::hub::HubOptions;
use crate::target::hubs::Hubs;

#[derive(Clone, Debug, clap::Args)]
pub struct Workload {
    /// fleet, fanout, command, stream, quadruped, warehouse, r2r, or a scenario file
    #[arg(default_value = "fleet")]
    pub profile: String,

    /// Have each robot send this MCAP recording's flows, sizes and timing
    #[arg(long, value_name = "FILE", conflicts_with_all = ["profile", "rate", "payload"])]
    pub mcap: Option<std::path::PathBuf>,

    /// How many robots, in the scenario's mix of types
    #[arg(long, value_name = "N")]
    pub robots: Option<Count>,

    /// Messages a second on every flow
    #[arg(long, value_name = "HZ")]
    pub rate: Option<Rate>,

    /// The size of every message, from 16 bytes
    #[arg(long, value_name = "BYTES")]
    pub payload: Option<Size>,

    /// How long to measure [default: the scenario's, or 5s; 15s for capacity]
    #[arg(long, value_name = "D")]
    pub duration: Option<Span>,

    /// How long to send before measuring [default: the scenario's, or 1s]
    #[arg(long, value_name = "D")]
    pub warm_up: Option<Span>,

    /// The generator's threads [default: as many as the load needs and the CPUs allow]
    #[arg(long, value_name = "N")]
    pub threads: Option<Count>,

    /// Put the robots behind one emulated link, such as rtt=100ms,loss=2%,rate=20mbit
    #[arg(long, value_name = "SPEC")]
    pub link: Option<Spec>,

    /// Decides phases, churn and link loss [default: 1]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
}

/// What stays the same over all the runs of one command.
#[derive(Clone)]
pub struct Bench {
    pub placement: Placement,
    pub seed: u64,
    pub hub: HubOptions,
    /// For a hub that is already running.
    pub credential: Option<Credential>,
}

impl Workload {
    pub fn scenario(&self) -> anyhow::Result<Scenario> {
        let mut scenario = match &self.mcap {
            Some(path) => scenario::recording::load(path)?,
            None => scenario::load(&self.profile)?,
        };
        scenario.set_robot_count(self.robots.map_or(scenario.robot_count(), |count| count.0));
        for flow in scenario.flows_mut() {
            flow.rate = self.rate.unwrap_or(flow.rate);
            flow.size = self.payload.unwrap_or(flow.size);
        }
        scenario.duration = self.duration.unwrap_or(scenario.duration);
        scenario.warm_up = self.warm_up.unwrap_or(scenario.warm_up);
        Ok(scenario)
    }
}

impl Bench {
    /// Also keeps the whole generator off the server's CPUs from now on, and with `--link` moves
    /// it to the link's near end.
    pub fn new(globals: &Globals, workload: &Workload, hub: &HubOptions) -> anyhow::Result<Bench> {
        let is_remote = !globals.hubs.is_empty();
        anyhow::ensure!(
            !is_remote || workload.link.is_none(),
            "--link needs the generator's own hub; leave out --hub"
        );
        // A credential in the environment must not be enough to put a live hub under load.
        if !is_remote && globals.credential.is_some() {
            terminal::note("note: the credential is not used; add --hub to load a running hub");
        }
        let credential = is_remote.then(|| globals.credential()).transpose()?;
        let threads = workload.threads.map(|count| count.0);
        let placement = Placement::new(if is_remote { 0 } else { hub.shards.0 }, threads)?;
        let (shards, cpus) = (hub.shards.0, placement.server_cpus.len());
        if !is_remote && shards > cpus {
            terminal::note(format_args!("note: {shards} shards share the hub's CPUs: {cpus}"));
        }
        flowhub::engine::cpu::confine(&placement.load_cpus)?;
        let seed = workload.seed.unwrap_or(1);
        let bench = Bench { placement, seed, hub: hub.clone(), credential };
        let Some(spec) = workload.link else { return Ok(bench) };
        enter_user_namespace()?;
        bench.behind(spec)
    }

    /// Moves the calling thread to the near end of a fresh link. The process must have called
    /// [`enter_user_namespace`].
    pub fn behind(&self, spec: Spec) -> anyhow::Result<Bench> {
        let link = Emulator::start(spec, self.seed)?;
        link.near.enter()?;
        let placement = Placement { link: Some(Arc::new(link)), ..self.placement.clone() };
        Ok(Bench { placement, ..self.clone() })
    }

    /// A fresh hub, unless one was named.
    pub fn flowhub(&self) -> anyhow::Result<Box<dyn Target>> {
        Ok(Box::new(match &self.credential {
            Some(credential) => Hubs::connect_one(credential.clone())?,
            None => Hubs::start_one(&self.hub, &self.placement.server_cpus)?,
        }))
    }

    pub fn measure(&self, scenario: &Scenario, target: &dyn Target) -> anyhow::Result<Run> {
        let plan = scenario.plan(&target.prefix(), self.seed)?;
        self.measure_plan(&scenario.name, &plan, &scenario.goal, target)
    }

    /// Runs the plan once, with progress on stderr.
    pub fn measure_plan(
        &self,
        title: &str,
        plan: &crate::plan::Plan,
        goal: &Goal,
        target: &dyn Target,
    ) -> anyhow::Result<Run> {
        let (name, clients, seconds) = (target.name(), plan.clients.len(), plan.seconds());
        terminal::note(format_args!("{title} on {name}: {clients} clients for {seconds} s"));
        let style = ProgressStyle::with_template("{bar:30} {wide_msg}")?;
        let display = ProgressBar::new(1).with_style(style).with_finish(ProgressFinish::AndClear);
        let outcome = load::run(plan, target, &self.placement, &display)?;
        Ok(Run::new(plan, goal, target, &self.placement, &outcome))
    }

    pub fn document<'a, T>(
        &'a self,
        command: &'static str,
        scenario: &'a Scenario,
        body: T,
    ) -> Document<'a, T> {
        let (placement, own_hub) =
            (&self.placement, self.credential.is_none().then_some(&self.hub));
        Document {
            format_version: FORMAT_VERSION,
            command,
            generator_version: env!("CARGO_PKG_VERSION"),
            finished_at: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            host: Host::read(placement),
            configuration: Configuration { scenario, seed: self.seed, placement, own_hub },
            body,
        }
    }
}
