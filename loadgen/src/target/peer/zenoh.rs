//! A Zenoh router, and one session of Zenoh's own library for each client.

use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, anyhow};
use flowhub::time::Time;
use serde_json::json;
use zenoh::pubsub::Publisher;
use zenoh::qos::CongestionControl;
use zenoh::sample::Sample;
use zenoh::{Config, Session, Wait};

use super::{Listening, Syntax};
use crate::load::{Recorder, STAMP_BYTES};
use crate::plan::{Client, Plan};
use crate::target::process::{Process, announce_and_wait};
use crate::target::{ServerSample, Target, Transport};

const SYNTAX: Syntax = Syntax { separator: "/", one_segment: "*", any_segments: "**" };
/// How the names of the library's threads begin.
const RUNTIMES: [&str; 5] = ["app-", "acc-", "tx-", "rx-", "net-"];
const NEEDS_CHRT: &str = "cannot run chrt, which is part of util-linux";
/// A yield that takes longer than this has let another thread work.
const EMPTY_YIELD: Duration = Duration::from_micros(3);
/// The low-latency transport cannot split a message over batches, which hold 64 KiB.
const MAX_LOW_LATENCY_BYTES: usize = 64_000;

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Router {
    address: SocketAddr,
    #[arg(long)]
    low_latency: bool,
}

pub struct ZenohTarget {
    name: &'static str,
    router: Router,
    server: Listening,
    load_cpus: usize,
}

/// When each message reached its callback, and its stamp.
type Arrivals = Vec<(Time, [u8; STAMP_BYTES])>;

struct ZenohClients<'a> {
    target: &'a ZenohTarget,
    plan: &'a Plan,
    indexes: &'a [usize],
    clients: Vec<State>,
    inbox: Arc<Mutex<Arrivals>>,
    taken: Arrivals,
    /// Opening and closing a session block, so other threads do both.
    closer: Option<(mpsc::Sender<State>, JoinHandle<()>)>,
}

#[derive(Default)]
enum State {
    #[default]
    Away,
    Opening(JoinHandle<zenoh::Result<Option<Open>>>),
    Open(Open),
}

struct Open {
    session: Session,
    publishers: Vec<Publisher<'static>>,
}

/// The child process of [`ZenohTarget::start`].
pub fn serve(router: Router) -> anyhow::Result<()> {
    let _session = router.open("router", "listen").map_err(|error| anyhow!(error))?;
    announce_and_wait(router.address)?;
    // An orderly close would wait for every client.
    std::process::exit(0)
}

pub fn can_carry_at_low_latency(plan: &Plan) -> anyhow::Result<()> {
    anyhow::ensure!(
        plan.publications().all(|flow| flow.timing.largest_bytes() <= MAX_LOW_LATENCY_BYTES),
        "its transport carries no message over {MAX_LOW_LATENCY_BYTES} bytes"
    );
    super::can_carry(plan)
}

impl Router {
    fn open(self, mode: &str, direction: &str) -> zenoh::Result<Session> {
        let mut settings = json!({
            "mode": mode,
            "listen": { "endpoints": [] },
            "scouting": { "multicast": { "enabled": false }, "gossip": { "enabled": false } },
            "timestamping": { "enabled": false },
            "transport": {
                "unicast": {
                    "max_sessions": 1_000_000,
                    "accept_pending": 10_000,
                    "lowlatency": self.low_latency,
                    "qos": { "enabled": false },
                },
                "link": { "tx": { "lease": 600_000, "queue": { "size": { "data": 16 } } } },
            },
        });
        settings[direction] = json!({ "endpoints": [format!("tcp/{}", self.address)] });
        zenoh::open(Config::from_json5(&settings.to_string())?).wait()
    }
}

impl ZenohTarget {
    pub fn start(
        name: &'static str,
        low_latency: bool,
        placement: &crate::load::Placement,
    ) -> anyhow::Result<ZenohTarget> {
        let cpus = &placement.server_cpus;
        // Under the batch policy a thread that wakes does not preempt the one that woke it, so
        // Zenoh's threads hand over many messages at a time.
        let policy = if low_latency { "--other" } else { "--batch" };
        let server = Listening::start(cpus, |address| {
            let mut command = Command::new("chrt");
            command.args([policy, "0"]).arg(std::env::current_exe()?);
            command.args(["serve-zenoh", &address.to_string()]);
            command.args(low_latency.then_some("--low-latency"));
            let threads = format!("(worker_threads: {})", cpus.len());
            command.env("ZENOH_RUNTIME", format!("(rx: {threads}, tx: {threads})"));
            command.stdin(Stdio::piped()).stdout(Stdio::null());
            Process::start("the router", &mut command, cpus).context(NEEDS_CHRT)
        })?;
        let router = Router { address: server.address, low_latency };
        // The library's threads start here, so they get all of the load's CPUs and not one worker's.
        router.open("client", "connect").map_err(|error| anyhow!(error))?;
        for thread in library_threads() {
            // It fails only for a thread that has just ended.
            let mut command = Command::new("chrt");
            command
                .args([policy, "--pid", "0"])
                .arg(thread.file_name())
                .output()
                .context(NEEDS_CHRT)?;
        }
        Ok(ZenohTarget { name, router, server, load_cpus: placement.load_cpus.len() })
    }
}

impl Target for ZenohTarget {
    fn name(&self) -> &str {
        self.name
    }

    fn description(&self) -> String {
        let transport = if self.router.low_latency { "low-latency" } else { "batching" };
        let version =
            zenoh::GIT_VERSION.trim_start_matches('v').split('-').next().unwrap_or_default();
        format!("Zenoh {version} router, {transport} transport over TCP")
    }

    fn transport<'a>(
        &'a self,
        plan: &'a Plan,
        indexes: &'a [usize],
    ) -> anyhow::Result<Box<dyn Transport + 'a>> {
        super::can_carry(plan)?;
        let (leavers, left) = mpsc::channel();
        let closer = std::thread::spawn(|| left.into_iter().for_each(State::close));
        Ok(Box::new(ZenohClients {
            target: self,
            plan,
            indexes,
            clients: indexes.iter().map(|_| State::Away).collect(),
            inbox: Arc::default(),
            taken: Vec::new(),
            closer: Some((leavers, closer)),
        }))
    }

    fn sample(&self) -> anyhow::Result<ServerSample> {
        self.server.sample()
    }

    fn check(&self) -> anyhow::Result<()> {
        self.server.process.check()
    }
}

impl Open {
    /// `None` if the router did not take the session, as happens when it is overloaded.
    fn new(
        router: Router,
        client: &Client,
        reliable: &[bool],
        inbox: &Arc<Mutex<Arrivals>>,
    ) -> zenoh::Result<Option<Open>> {
        let Ok(session) = router.open("client", "connect") else { return Ok(None) };
        for subscription in &client.subscriptions {
            let inbox = inbox.clone();
            let take = move |sample: Sample| {
                let stamp = sample.payload().to_bytes().first_chunk().copied();
                lock(&inbox).push((Time::now(), stamp.unwrap_or_default()));
            };
            let key = SYNTAX.translate(&subscription.pattern);
            session.declare_subscriber(key).callback(take).background().wait()?;
        }
        let mut publishers = Vec::new();
        for (publication, &is_reliable) in client.publications.iter().zip(reliable) {
            let control =
                if is_reliable { CongestionControl::Block } else { CongestionControl::Drop };
            let publisher = session.declare_publisher(SYNTAX.translate(&publication.name));
            publishers.push(publisher.congestion_control(control).wait()?);
        }
        // The router ends a query that nobody answers after it has read the declarations.
        session.get("nobody").wait()?.iter().for_each(drop);
        Ok(Some(Open { session, publishers }))
    }
}

impl State {
    fn close(self) {
        match self {
            State::Away => {}
            State::Opening(thread) => _ = thread.join(),
            State::Open(open) => _ = open.session.close().wait(),
        }
    }
}

impl Transport for ZenohClients<'_> {
    fn join(&mut self, client: usize) -> anyhow::Result<()> {
        let planned = self.plan.clients[self.indexes[client]].clone();
        let kinds = planned.publications.iter().map(|it| &self.plan.kinds[usize::from(it.kind)]);
        let reliable = Vec::from_iter(kinds.map(|kind| kind.qos.is_reliable()));
        let (router, inbox) = (self.target.router, self.inbox.clone());
        let open = move || Open::new(router, &planned, &reliable, &inbox);
        self.clients[client] = State::Opening(std::thread::Builder::new().spawn(open)?);
        Ok(())
    }

    fn is_ready(&mut self, client: usize) -> anyhow::Result<bool> {
        match std::mem::take(&mut self.clients[client]) {
            State::Opening(thread) if thread.is_finished() => {
                let opened = thread.join().map_err(|_| anyhow!("Zenoh's library panicked"))?;
                match opened.map_err(|error| anyhow!(error))? {
                    Some(open) => self.clients[client] = State::Open(open),
                    None => self.join(client)?,
                }
            }
            state => self.clients[client] = state,
        }
        Ok(matches!(self.clients[client], State::Open(_)))
    }

    /// A publisher sends nothing until the router has told it of a subscriber.
    fn unopened_flows(&self) -> usize {
        let unmatched = self.clients.iter().zip(self.indexes).map(|(state, &index)| {
            let State::Open(Open { publishers, .. }) = state else { return 0 };
            let flows = self.plan.clients[index].publications.iter().zip(publishers);
            flows
                .filter(|(flow, _)| {
                    flow.audience > 0 && !self.plan.clients[flow.robot].joins_late()
                })
                .filter(|(_, it)| !it.matching_status().wait().is_ok_and(|it| it.matching()))
                .count()
        });
        unmatched.sum()
    }

    fn leave(&mut self, client: usize) {
        let state = std::mem::take(&mut self.clients[client]);
        _ = self.closer.as_ref().map(|(leavers, _)| leavers.send(state));
    }

    /// Back-pressure on a reliable flow blocks, which is the only form that the library has.
    fn publish(
        &mut self,
        _: Time,
        client: usize,
        publication: usize,
        payload: &[u8],
    ) -> anyhow::Result<bool> {
        let State::Open(open) = &self.clients[client] else { return Ok(false) };
        open.publishers[publication].put(payload).wait().map_err(|error| anyhow!(error))?;
        Ok(true)
    }

    /// Arrivals are timed in the callback, so none needs to wake this thread.
    fn poll(&mut self, timeout: Duration, recorder: &mut Recorder) -> anyhow::Result<bool> {
        let began = Time::now();
        match timeout.is_zero() {
            true => std::thread::yield_now(),
            false => std::thread::sleep(timeout),
        }
        let has_worked = timeout.is_zero() && Time::now() > began + EMPTY_YIELD;
        self.taken.clear();
        std::mem::swap(&mut self.taken, &mut lock(&self.inbox));
        self.taken.iter().for_each(|(time, stamp)| recorder.deliver(*time, stamp, false));
        Ok(has_worked || !self.taken.is_empty())
    }

    fn background_work(&self) -> Duration {
        let nanos = library_threads().filter_map(|task| {
            let times = std::fs::read_to_string(task.path().join("schedstat")).ok()?;
            times.split(' ').next()?.parse::<u64>().ok()
        });
        Duration::from_nanos(nanos.sum::<u64>() / self.target.load_cpus as u64)
    }
}

impl Drop for ZenohClients<'_> {
    /// No session may be left to take CPU from the next run.
    fn drop(&mut self) {
        if let Some((leavers, closer)) = self.closer.take() {
            drop(leavers);
            _ = closer.join();
        }
    }
}

fn library_threads() -> impl Iterator<Item = std::fs::DirEntry> {
    std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten().filter(|task| {
        let name = std::fs::read_to_string(task.path().join("comm")).unwrap_or_default();
        RUNTIMES.iter().any(|runtime| name.starts_with(runtime))
    })
}

fn lock(inbox: &Mutex<Arrivals>) -> MutexGuard<'_, Arrivals> {
    inbox.lock().unwrap_or_else(PoisonError::into_inner)
}
