//! Starts a hub's threads, and stops them, each in its order.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::FutureExt;

use super::config::{Config, StartError};
use super::federation::Federation;
#[cfg(feature = "nats")]
use super::federation::Journal;
use super::hold_store::{self, HoldStore};
use super::observer::Observer;
use super::operations::Operations;
use super::r2r_node;
use super::websocket::WebSocket;
use crate::engine::history_thread::HistoryWriter;
use crate::engine::io::{self, Backend, Bypass, Mark};
use crate::engine::mailboxes::{Mailboxes, NodeInput, ShardInput};
use crate::engine::shard_thread::Builder;
use crate::engine::state_writer::StateWriter;
use crate::engine::store_thread::StoreThread;
use crate::engine::thread::{TaskThread, Thread, wait_for};
use crate::engine::tls::Certificate;
use crate::engine::websocket::Listener;
use crate::engine::{control_thread, cpu, memory, registry_thread};
use crate::hub::history::{HUB, Kind, Record};
use crate::hub::rules::Rules;
use crate::hub::{Closed, Directory, Input, MAX_SHARDS, PeerState, rings};
use crate::registry::history::HistoryFile;
use crate::registry::{Lock, StateDir};
use crate::time::Time;
use crate::wire::datagram::{Ask, FLAGS_OFFSET, SHARD_OFFSET};

/// How long a starting hub waits for hubs that it knows of, which may be dead.
const FIRST_COMPARISON_TIME: Duration = Duration::from_millis(1500);

/// A running hub. Dropping it shuts it down gracefully.
pub struct Hub {
    address: SocketAddr,
    backend: Backend,
    warnings: Vec<String>,
    mailboxes: Arc<Mailboxes>,
    holds: Arc<HoldStore>,
    observer: Observer,
    r2r: Option<(SocketAddr, Thread)>,
    certificate: Option<Arc<Certificate>>,
    websocket: Option<WebSocket>,
    control: Option<Thread>,
    workers: Vec<Thread>,
    history: Option<Thread>,
    store: Option<Thread>,
    journal: Option<TaskThread>,
    backbone: Option<TaskThread>,
    _observer_thread: TaskThread,
    _lock: Lock,
}

impl Hub {
    /// Returns once every shard is receiving.
    pub fn start(state: &StateDir, config: &Config) -> Result<Hub, StartError> {
        let (mut config, shards) = (config.clone(), config.hub.shards);
        let is_joined = !config.nats.urls.is_empty();
        (config.r2r.node_id, config.r2r.is_federated) = (config.node_id, is_joined);
        config.nats.check().map_err(StartError::Federation)?;
        config.hub.limits.memory_bytes =
            config.hub.limits.memory_bytes.or_else(memory::limit_bytes);
        let usable_cpus = std::thread::available_parallelism().map_or(usize::MAX, usize::from);
        let cpus = choose_cpus(&config, cpu::allowed()?, usable_cpus)?;
        let io::Choice { backend, fallback_reason } = io::choose_backend(config.backend)?;
        let bound = io::bind(config.listen, shards, Some(SHARD_OFFSET))?;
        let mark = Mark {
            offset: FLAGS_OFFSET,
            always: Ask::Command as u8,
            under_overload: Ask::Bypass as u8,
            lazy: Ask::Lazy as u8,
        };
        let bypasses = Bypass::bind(&bound, SHARD_OFFSET, mark)?;
        let mut r2r = r2r_node::Builder::bind(&config)?;
        let listener = config.websocket.listen.map(Listener::bind).transpose()?;
        let certificate = config.tls.load()?;
        let (lock, mut registry) = (state.lock()?, state.registry()?);

        let (mailboxes, receivers) = Mailboxes::new(shards, r2r.is_some(), is_joined)?;
        let holds = HoldStore::new(state, &mailboxes);
        let federation = is_joined.then(|| Federation::new(config.node_id, state, &holds));
        let (observer, observer_thread) = Observer::start(state, &mailboxes, &federation, backend)?;
        let mut hub = Hub {
            address: bound.address,
            backend,
            warnings: fallback_reason.into_iter().collect(),
            mailboxes: mailboxes.clone(),
            holds: holds.clone(),
            observer: observer.clone(),
            r2r: None,
            certificate,
            websocket: None,
            control: None,
            workers: Vec::new(),
            history: None,
            store: None,
            journal: None,
            backbone: None,
            _observer_thread: observer_thread,
            _lock: lock,
        };

        let rings = rings::connect(shards, rings::RING_BATCHES);
        let ends = bound.sockets.into_iter().zip(bypasses).zip(rings);
        for (index, ((socket, bypass), rings)) in ends.enumerate() {
            let r2r_socket = r2r.as_mut().map(|r2r| r2r.sockets.remove(0));
            let sockets = [socket].into_iter().chain(r2r_socket).collect();
            let (cpu, Config { io, hub: settings, r2r, .. }) =
                (cpus.as_ref().map(|cpus| cpus[index % cpus.len()]), config.clone());
            let has_websocket = listener.is_some();
            let shard = Builder {
                index,
                cpu,
                sockets,
                bypass,
                has_websocket,
                rings,
                backend,
                io,
                settings,
                r2r,
            };
            hub.workers.push(shard.spawn(mailboxes.clone())??);
        }

        let mut directory = Directory::new(state.hub_secret().clone(), config.hub.clone());
        if HistoryFile::exists(state) {
            directory.expect_returns(Time::now());
        }
        directory.commanders().restore(registry.commanders().list()?);
        if let Err(refusal) = directory.hold(hold_store::from_rows(registry.holds().list()?)) {
            tracing::error!("some holds are not in force: {refusal}");
        }
        if is_joined {
            directory.join_federation(Time::now(), config.node_id, fastrand::u64(..));
            directory.learn_of_hubs(registry.known_hubs().list()?);
        }
        let (to_journal, _journal) = tokio::sync::mpsc::unbounded_channel();
        let store = StoreThread::new(
            state,
            config.store,
            is_joined.then_some((config.node_id, to_journal)),
        );
        directory.restore_values(Time::now(), store.saved_values());
        let mut writer = StateWriter::new(state, mailboxes.state_writer.clone())?;
        let operations = Operations { mailboxes, observer, holds, federation: federation.clone() };
        let (mailboxes, tasks) = (hub.mailboxes.clone(), operations.serve(receivers.tasks));
        let (lookups, hellos) = crossbeam::channel::unbounded();
        let control = move || control_thread::run(directory, &mailboxes, lookups, tasks, backend);
        hub.control = Some(Thread::spawn("control", control)?);

        // The other hubs may turn this one away, so nothing of its own is saved before.
        let (_is_starting, compared) = std::sync::mpsc::channel::<()>();
        #[cfg(feature = "nats")]
        if let Some((federation, packets)) = federation.zip(receivers.packets) {
            let (secret, nats) = (state.hub_secret().clone(), config.nats.clone());
            let journal = Journal::new(&federation, &secret, &config, _journal);
            let joined = super::federation::join(federation, secret, nats, packets, _is_starting);
            let (backbone, client, prefix) = joined.map_err(StartError::Federation)?;
            hub.backbone = Some(backbone);
            hub.journal = Some(journal.start(client, prefix)?);
        }
        let mailboxes = hub.mailboxes.clone();
        hub.store = Some(Thread::spawn("store", move || store.run(&mailboxes))?);
        r2r_node::settle_restored_units(&registry, &config)?;
        let mut storage = None;
        if let Some((r2r, inputs)) = r2r.zip(receivers.r2r) {
            let (address, warnings) = (r2r.address, &mut hub.warnings);
            let (node, requests) = r2r.open(&mut registry, &hub.mailboxes, inputs, warnings)?;
            hub.r2r = Some((address, Thread::spawn("r2r", move || node.run(backend))?));
            storage = Some(requests);
        }
        if let Some(listener) = listener {
            let (certificate, mailboxes) = (hub.certificate.clone(), hub.mailboxes.clone());
            let started =
                WebSocket::start(listener, &config, certificate, mailboxes, &mut hub.warnings);
            hub.websocket = Some(started?);
        }
        let urls = hub.websocket.as_ref().map(|it| it.urls.clone()).unwrap_or_default();
        writer.save_addresses(hub.address, urls);
        hub.workers.push(Thread::spawn("state-writer", || writer.run())?);

        // No client is let in before the revocations and holds that this hub has missed.
        if is_joined {
            _ = compared.recv_timeout(FIRST_COMPARISON_TIME);
        }
        hub.record(
            Record::new(Kind::HubStarted, HUB)
                .saying(concat!("version ", env!("CARGO_PKG_VERSION"))),
        );
        wait_for(hub.holds.announce(is_joined));
        let (history, mailboxes) = (HistoryWriter::new(state), hub.mailboxes.clone());
        let last_run = history.last_run;
        hub.history = Some(Thread::spawn("history", move || history.run(&mailboxes))?);
        let mailboxes = hub.mailboxes.clone();
        let look_up =
            move || registry_thread::run(registry, &hellos, storage, last_run, &mailboxes);
        hub.workers.push(Thread::spawn("registry", look_up)?);
        Ok(hub)
    }

    /// With the real port, if 0 was asked for.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Where the R2R node listens, if it is on.
    pub fn r2r_address(&self) -> Option<SocketAddr> {
        self.r2r.as_ref().map(|(address, _)| *address)
    }

    /// Where it takes WebSocket connections, if it does.
    pub fn websocket_address(&self) -> Option<SocketAddr> {
        self.websocket.as_ref().map(|websocket| websocket.address)
    }

    pub fn certificate(&self) -> Option<&Arc<Certificate>> {
        self.certificate.as_ref()
    }

    pub fn observer(&self) -> &Observer {
        &self.observer
    }

    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// What the operator should know of this host, one line each.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    pub fn record(&self, event: Record) {
        self.mailboxes.history.record([event]);
    }

    /// Puts new rules in force, and ends whatever they no longer allow.
    pub async fn set_rules(&self, rules: Arc<Rules>) -> Closed {
        self.mailboxes.ask_control(|reply| Input::SetRules(rules, reply)).await.unwrap_or_default()
    }

    /// Completes once each of the hub's threads has taken a turn.
    pub async fn ping_threads(&self) {
        let mailboxes = &self.mailboxes;
        _ = tokio::join!(
            mailboxes.ask_shards(ShardInput::Read),
            mailboxes.ask_control(Input::IsDraining),
            mailboxes.ask_r2r(NodeInput::Read),
            mailboxes.registry_turn.notified(),
            mailboxes.state_writer.turn.notified(),
            self.observer.spawn(async {}),
            async { self.websocket.as_ref()?.thread.runtime.spawn(async {}.boxed()).await.ok() },
            async { self.backbone.as_ref()?.runtime.spawn(async {}.boxed()).await.ok() },
        );
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        self.websocket = None;
        // The node goes first, so that what it has bridged is drained with the rest.
        self.mailboxes.tell_r2r(NodeInput::Stop);
        self.r2r = None;
        if self.backbone.is_some() {
            let peers = wait_for(self.mailboxes.ask_control(Input::Peers));
            if peers.iter().flatten().any(|peer| peer.state != PeerState::Lost) {
                wait_for(self.holds.leave());
            }
        }
        self.record(Record::new(Kind::HubStopped, HUB));
        self.mailboxes.tell_control(Input::Drain);
        self.control = None;
        self.mailboxes
            .tell_shards((0..self.mailboxes.shards.len()).map(|it| (it, ShardInput::Stop)));
        self.mailboxes.state_writer.stop();
        self.workers.clear();
        self.journal = None;
        self.mailboxes.store.stop();
        self.store = None;
        self.mailboxes.history.stop();
        self.history = None;
    }
}

/// `None` leaves the shards unpinned. Under a quota of fewer CPUs than are allowed, none is this
/// hub's own, and every such hub on the host would choose the same ones.
fn choose_cpus(
    config: &Config,
    allowed: Vec<usize>,
    usable: usize,
) -> Result<Option<Vec<usize>>, StartError> {
    if !(1..=MAX_SHARDS).contains(&config.hub.shards) {
        return Err(StartError::Shards(config.hub.shards));
    }
    if config.cpus.is_none() && usable < allowed.len() {
        return Ok(None);
    }
    let cpus = config.cpus.as_ref().unwrap_or(&allowed);
    let are_allowed = !cpus.is_empty() && cpus.iter().all(|cpu| allowed.contains(cpu));
    if are_allowed { Ok(Some(cpus.clone())) } else { Err(StartError::Cpus(allowed)) }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;
    use std::time::Duration;

    use super::*;

    const STATE_VARIABLE: &str = "PANICKING_HUB_STATE";

    #[test]
    fn under_a_cpu_quota_shards_are_pinned_only_on_request() {
        let mut config = Config::new("127.0.0.1:0".parse().unwrap());
        assert_eq!(choose_cpus(&config, vec![0, 1, 2], 3).unwrap(), Some(vec![0, 1, 2]));
        assert_eq!(choose_cpus(&config, vec![0, 1, 2], 2).unwrap(), None);
        config.cpus = Some(vec![2]);
        assert_eq!(choose_cpus(&config, vec![0, 1, 2], 2).unwrap(), Some(vec![2]));
    }

    /// Runs itself again, since the hub takes its process down.
    #[test]
    fn a_panic_in_one_shard_ends_the_process() {
        if let Some(directory) = std::env::var_os(STATE_VARIABLE) {
            return run_hub_that_panics(&StateDir::open(directory).unwrap());
        }
        let directory = tempfile::tempdir().unwrap();
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["a_panic_in_one_shard_ends_the_process", "--nocapture"]);
        child.env(STATE_VARIABLE, directory.path()).current_dir(directory.path());
        let output = child.output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.signal(), Some(libc::SIGABRT), "{stderr}");
        assert!(stderr.contains("shard-1") && stderr.contains("a broken invariant"), "{stderr}");
        drop(StateDir::open(directory.path()).unwrap().lock().expect("its lock went with it"));
    }

    fn run_hub_that_panics(state: &StateDir) {
        let mut config = Config::new("127.0.0.1:0".parse().unwrap());
        config.hub.shards = 2;
        let hub = Hub::start(state, &config).unwrap();
        hub.mailboxes.tell_shards([(1, ShardInput::Panic)]);
        std::thread::sleep(Duration::from_secs(20));
        std::process::exit(0);
    }
}
