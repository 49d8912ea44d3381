//! What a hub starts from, and why it may not start.

use std::net::SocketAddr;

use super::federation;
use crate::engine::io::{self, Backend, IoError};
use crate::engine::{tls, websocket};
use crate::hub::{self, MAX_SHARDS, NodeId};
use crate::r2r;
use crate::registry::RegistryError;

#[derive(Clone, Debug)]
pub struct Config {
    pub listen: SocketAddr,
    pub backend: Backend,
    pub io: io::Settings,
    /// For the shards, in order. By default, all that this process may use.
    pub cpus: Option<Vec<usize>>,
    /// The hub's number among joined hubs. Its R2R node takes it too, whatever `r2r` says.
    pub node_id: NodeId,
    pub hub: hub::Settings,
    pub r2r: r2r::node::Config,
    pub nats: federation::Settings,
    pub websocket: websocket::Settings,
    pub tls: tls::Settings,
    pub store: crate::store::Settings,
}

impl Config {
    /// One shard for each CPU that this process may use.
    pub fn new(listen: SocketAddr) -> Config {
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        Config {
            listen,
            backend: Backend::Auto,
            io: io::Settings::default(),
            cpus: None,
            node_id: r2r::profile::DEFAULT_NODE_NUMBER,
            hub: hub::Settings::new(cpus.min(MAX_SHARDS)),
            r2r: Default::default(),
            nats: Default::default(),
            websocket: Default::default(),
            tls: Default::default(),
            store: Default::default(),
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
    Federation(String),
    #[error(transparent)]
    R2r(#[from] r2r::node::ConfigError),
    #[error(transparent)]
    Registry(#[from] RegistryError),
    #[error(transparent)]
    Io(#[from] IoError),
    #[error(transparent)]
    Tls(#[from] tls::TlsError),
    #[error("cannot start the hub's threads: {0}; check the limits on processes and open files")]
    System(#[from] std::io::Error),
}
