//! The flags that choose a workload, and the bench that runs it on any target.

use std::sync::Arc;
use std::time::SystemTime;

use flowhub::Credential;
use flowhub::cli::{Globals, terminal};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::emulator::{Emulator, Need, Spec, Wire, check_support, enter_user_namespace};
use crate::load::meter::Meter;
use crate::load::{self, Placement};
use crate::report::host::Host;
use crate::report::{Configuration, Document, FORMAT_VERSION, Run};
use crate::scenario::values::{Count, Rate, Size, Span};
use crate::scenario::{self, Goal, Scenario};
use crate::target::Target;
use crate::target::hub::HubOptions;
use crate::target::hubs::Hubs;

const NEEDS_TWO_CPUS: &str = "the wire needs a CPU for the server and another for the load";

#[derive(Clone, Debug, clap::Args)]
pub struct Workload {
    /// fleet, fanout, command, stream, stored, quadruped, warehouse, r2r, or a scenario file
    #[arg(default_value = "fleet")]
    pub profile: String,

    /// Have each robot send this recording's flows, sizes and timing: files, or a directory
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with_all = ["profile", "rate", "payload"])]
    pub mcap: Vec<std::path::PathBuf>,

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

    /// Put the server behind a virtual network card, and count the kernel's work of receiving
    #[arg(long)]
    pub wire: bool,

    /// Put the robots behind one emulated link, such as rtt=100ms,loss=2%,rate=20mbit
    #[arg(long, value_name = "SPEC")]
    pub link: Option<Spec>,

    /// With --hub, use the scenario's own flow names, and let the hub's subscribers get the load
    #[arg(long)]
    pub reach_subscribers: bool,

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
    pub running: Option<RunningHub>,
}

/// One that the generator did not start.
#[derive(Clone)]
pub struct RunningHub {
    pub credential: Credential,
    pub reaches_subscribers: bool,
}

/// Whether this process could use a wire or a link. Call it before [`Bench::new`].
pub fn check_host(need: Need) -> anyhow::Result<()> {
    let is_shared = Placement::new(1, None)?.is_shared();
    anyhow::ensure!(need != Need::Wire || !is_shared, "{NEEDS_TWO_CPUS}");
    check_support(need)
}

impl Workload {
    pub fn scenario(&self) -> anyhow::Result<Scenario> {
        let mut scenario = match &self.mcap[..] {
            [] => scenario::load(&self.profile)?,
            paths => scenario::recording::load(paths)?,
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
    /// Also keeps the whole generator off the server's CPUs from now on, and with `--wire` or
    /// `--link` moves it to the server's network.
    pub fn new(globals: &Globals, workload: &Workload, hub: &HubOptions) -> anyhow::Result<Bench> {
        let is_remote = !globals.hubs.is_empty();
        anyhow::ensure!(
            !is_remote || workload.link.is_none() && !workload.wire,
            "--wire and --link need the generator's own hub; leave out --hub"
        );
        anyhow::ensure!(
            is_remote || !workload.reach_subscribers,
            "--reach-subscribers is for a running hub; add --hub"
        );
        anyhow::ensure!(
            !is_remote || !hub.websocket,
            "--websocket needs the generator's own hub; give --hub a ws:// or wss:// address instead"
        );
        // A credential in the environment must not be enough to put a live hub under load.
        if !is_remote && globals.credential.is_some() {
            terminal::note("note: the credential is not used; add --hub to load a running hub");
        }
        let credential = is_remote.then(|| globals.credential()).transpose()?;
        let reaches_subscribers = workload.reach_subscribers;
        let running = credential.map(|credential| RunningHub { credential, reaches_subscribers });
        let threads = workload.threads.map(|count| count.0);
        let placement = Placement::new(if is_remote { 0 } else { hub.shards.0 }, threads)?;
        let (shards, cpus) = (hub.shards.0, placement.server_cpus.len());
        if !is_remote && shards > cpus {
            terminal::note(format_args!("note: {shards} shards share the hub's CPUs: {cpus}"));
        }
        flowhub::engine::cpu::confine(&placement.load_cpus)?;
        let seed = workload.seed.unwrap_or(1);
        let bench = Bench { placement, seed, hub: hub.clone(), running };
        if workload.link.is_none() && !workload.wire {
            return Ok(bench);
        }
        enter_user_namespace()?;
        bench.behind(workload.wire, workload.link)
    }

    /// Moves the calling thread to the near end of a fresh link, or else of a fresh wire. The process
    /// must have called [`enter_user_namespace`].
    pub fn behind(&self, wire: bool, link: Option<Spec>) -> anyhow::Result<Bench> {
        let Placement { server_cpus, load_cpus, .. } = &self.placement;
        anyhow::ensure!(!wire || !self.placement.is_shared(), "{NEEDS_TWO_CPUS}");
        let quiet_share = if wire { Meter::quiet_share(server_cpus)? } else { 0.0 };
        let start = |spec| Emulator::start_as_wire(spec, self.seed, wire.then_some(server_cpus));
        let link = link.map(start).transpose()?.map(Arc::new);
        let veth = link.is_none().then(|| Wire::new(server_cpus, load_cpus)).transpose()?;
        let placement = Placement {
            wire,
            quiet_share,
            link,
            veth: veth.map(Arc::new),
            ..self.placement.clone()
        };
        placement.networks().map_or(Ok(()), |[near, _]| near.enter())?;
        Ok(Bench { placement, ..self.clone() })
    }

    /// A fresh hub, unless one was named.
    pub fn flowhub(&self) -> anyhow::Result<Box<dyn Target>> {
        Ok(Box::new(match &self.running {
            Some(hub) => {
                Hubs::connect_one(hub.credential.clone())?.shielded(hub.reaches_subscribers)
            }
            None => Hubs::start_one(&self.hub, &self.placement.server_cpus)?,
        }))
    }

    pub fn measure(&self, scenario: &Scenario, target: &dyn Target) -> anyhow::Result<Run> {
        let mut plan = scenario.plan(&target.prefix(), self.seed)?;
        target.adapt(&mut plan)?;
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
        let (placement, own_hub) = (&self.placement, self.running.is_none().then_some(&self.hub));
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
