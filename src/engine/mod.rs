//! Threads, rings and sockets: everything that runs the protocol code on a real machine.

mod control;
pub mod cpu;
pub mod fleet;
pub mod holds;
pub mod io;
pub mod lanes;
mod mailboxes;
pub mod meter;
pub mod observer;
pub mod open_files;
pub mod r2r;
mod registry_thread;
pub mod rings;
mod shard_thread;
mod state_writer;
pub mod stats;
mod steering;
pub mod unmatched;

use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::JoinHandle;

use futures_lite::future::block_on;

use crate::hub::{self, Directory, MAX_SHARDS};
use crate::registry::{Lock, RegistryError, StateDir};
use crate::wire::datagram::{Ask, FLAGS_OFFSET, SHARD_OFFSET};
use io::{Backend, Bypass, IoError, Mark};
use mailboxes::{ControlInput, Mailboxes};
use observer::{Observer, ObserverThread};
use shard_thread::ShardSeed;
use state_writer::StateWriter;

#[derive(Clone, Debug)]
pub struct Config {
    pub listen: SocketAddr,
    pub backend: Backend,
    pub io: io::Settings,
    /// For the shards, in order. By default, all that this process may use.
    pub cpus: Option<Vec<usize>>,
    pub hub: hub::Settings,
    pub r2r: crate::r2r::node::Config,
    /// The hub's node id in the fleet is the one in `r2r`.
    pub nats: fleet::Settings,
}

impl Config {
    /// One shard for each CPU that this process may use.
    pub fn new(listen: SocketAddr) -> Config {
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        let hub = hub::Settings::new(cpus.min(MAX_SHARDS));
        Config {
            listen,
            backend: Backend::Auto,
            io: io::Settings::default(),
            cpus: None,
            r2r: Default::default(),
            nats: Default::default(),
            hub,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("a hub has 1 to {MAX_SHARDS} shards, not {0}")]
    Shards(usize),
    #[error("this process may use only the CPUs {0:?}; choose `cpus` from those")]
    Cpus(Vec<usize>),
    #[error(
        "R2R units have registered with this hub as node {old}, which is part of their IDs; start \
         it with --node-id {old}, or revoke them before it becomes node {new}"
    )]
    NodeId { old: u16, new: u16 },
    #[error("{0}")]
    Fleet(String),
    #[error(transparent)]
    R2r(#[from] crate::r2r::node::ConfigError),
    #[error(transparent)]
    Registry(#[from] RegistryError),
    #[error(transparent)]
    Io(#[from] IoError),
    #[error("cannot start the hub's threads: {0}; check the limits on processes and open files")]
    System(#[from] std::io::Error),
}

/// A running hub. Dropping it shuts it down gracefully.
pub struct Hub {
    address: SocketAddr,
    backend: Backend,
    warnings: Vec<String>,
    mailboxes: Arc<Mailboxes>,
    r2r: Option<r2r::Node>,
    control: Option<JoinHandle<()>>,
    workers: Vec<JoinHandle<()>>,
    fleet: Option<(fleet::Member, Arc<holds::Desk>)>,
    observer: Observer,
    _observer_thread: ObserverThread,
    _lock: Lock,
}

impl Hub {
    /// Returns once every shard is receiving.
    pub fn start(state: &StateDir, config: &Config) -> Result<Hub, StartError> {
        let mut config = config.clone();
        config.r2r.is_in_fleet = !config.nats.urls.is_empty();
        let (shards, config) = (config.hub.shards, &config);
        if !(1..=MAX_SHARDS).contains(&shards) {
            return Err(StartError::Shards(shards));
        }
        let allowed = cpu::allowed()?;
        let cpus = config.cpus.as_ref().unwrap_or(&allowed);
        if cpus.is_empty() || cpus.iter().any(|cpu| !allowed.contains(cpu)) {
            return Err(StartError::Cpus(allowed));
        }
        let choice = io::choose_backend(config.backend)?;
        let bound = io::bind(config.listen, shards, Some(SHARD_OFFSET))?;
        let mark = Mark { offset: FLAGS_OFFSET, bits: Ask::Bypass as u8 };
        let bypasses = Bypass::bind(&bound, SHARD_OFFSET, mark)?;
        let mut r2r = r2r::Seed::bind(config)?;
        let lock = state.lock()?;
        let fleet = fleet::Seed::join(state, config)?;
        let r2r_mailbox = r2r.as_ref().map(|r2r| r2r.mailbox.clone());
        let mailboxes = Arc::new(Mailboxes::new(
            shards,
            r2r_mailbox,
            fleet.as_ref().map(|seed| seed.outlet.clone()),
        )?);
        let (observer, observer_thread) =
            Observer::start(mailboxes.clone(), choice.backend, state.registry()?)?;
        let mut hub = Hub {
            address: bound.address,
            backend: choice.backend,
            warnings: choice.fallback_reason.into_iter().chain(bound.buffer_warning).collect(),
            _lock: lock,
            mailboxes,
            observer,
            _observer_thread: observer_thread,
            r2r: None,
            control: None,
            workers: Vec::new(),
            fleet: None,
        };

        let (started, outcomes) = std::sync::mpsc::channel();
        for (index, ((socket, bypass), rings)) in
            bound.sockets.into_iter().zip(bypasses).zip(rings::connect(shards)).enumerate()
        {
            let config = Config { backend: choice.backend, ..config.clone() };
            let r2r_socket = r2r.as_mut().map(|r2r| r2r.sockets.remove(0));
            let sockets = [socket].into_iter().chain(r2r_socket).collect();
            let cpu = cpus[index % cpus.len()];
            let seed = ShardSeed { index, cpu, sockets, bypass, rings, config };
            let (mailboxes, started) = (hub.mailboxes.clone(), started.clone());
            hub.workers
                .push(spawn(format!("shard-{index}"), move || seed.run(mailboxes, &started))?);
        }
        outcomes.iter().take(shards).collect::<Result<(), StartError>>()?;

        let (mut registry, mailboxes) = (state.registry()?, hub.mailboxes.clone());
        r2r::settle_restored_units(&registry, config)?;
        let r2r = r2r.map(|r2r| r2r.start(&mut registry, mailboxes.clone(), config, hub.backend));
        let storage;
        (hub.r2r, storage) = r2r.transpose()?.unzip();
        hub.warnings.extend(hub.r2r.as_mut().and_then(|node| node.warning.take()));
        let (lookups, requests) = crossbeam::channel::unbounded();
        let mut directory = Directory::new(state.hub_secret().clone(), config.hub.clone());
        directory.commanders().restore(registry.commanders().list()?);
        let holds = holds::Desk::open(state, &mut directory)?;
        if let Some(seed) = fleet {
            directory.join_fleet(crate::time::Time::now(), seed.outlet.node_id, fastrand::u64(..));
            directory.learn_of_hubs(registry.known_hubs().list()?);
            hub.fleet = Some((seed.start(hub.mailboxes.clone(), holds.clone()), holds.clone()));
        }
        let writer = StateWriter::new(state, hub.address, &directory, mailboxes.clone())?;
        hub.workers.push(spawn("state-writer".into(), move || writer.run())?);
        let control = control::Control::new(
            directory,
            holds,
            hub.observer.clone(),
            hub.mailboxes.clone(),
            lookups,
            choice.backend,
        );
        hub.control = Some(spawn("control".into(), move || control.run())?);
        // No client is let in before the revocations and holds that this hub has missed.
        if let Some((member, holds)) = &hub.fleet {
            member.wait_for_comparison();
            block_on(holds.hold_all_if_left(&hub.mailboxes));
        }
        hub.workers.push(spawn("registry".into(), move || {
            registry_thread::run(registry, &requests, storage, &mailboxes)
        })?);
        Ok(hub)
    }

    /// With the real port, if 0 was asked for.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Where the R2R node listens, if it is on.
    pub fn r2r_address(&self) -> Option<SocketAddr> {
        self.r2r.as_ref().map(|node| node.address)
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
}

impl Drop for Hub {
    fn drop(&mut self) {
        // The node goes first, so that what it has bridged is drained with the rest.
        self.r2r = None;
        if let (Some((_, holds)), Some(_)) = (&self.fleet, &self.control) {
            let peers = block_on(self.mailboxes.visit_directory(|directory, _| directory.peers()));
            if peers.iter().flatten().any(|peer| peer.state != hub::PeerState::Lost) {
                block_on(holds.leave());
            }
        }
        self.mailboxes.tell_control(ControlInput::Drain);
        self.control.take().map(JoinHandle::join);
        self.mailboxes.stop_shards();
        self.mailboxes.state_writer.stop();
        self.workers.drain(..).for_each(|worker| _ = worker.join());
        self.fleet = None;
    }
}

/// A hub with a thread missing would be deaf to some clients, so a panic ends the process.
fn spawn(name: String, body: impl FnOnce() + Send + 'static) -> std::io::Result<JoinHandle<()>> {
    std::thread::Builder::new().name(name).spawn(|| {
        if std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).is_err() {
            std::process::abort();
        }
    })
}
