//! Runs the R2R node: its shard halves on the shards, its control half and TCP connections on a
//! thread of their own, and its storage on the registry's thread.

mod fleet;
mod listen;
mod node_thread;
mod shard_half;
mod stats;
mod storage;
mod stream;

use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::Value;
use tokio::sync::{Semaphore, mpsc, oneshot};

pub use fleet::{operate_in_fleet, refuse_foreign};
pub use shard_half::{SOCKET, ShardHalf};
pub use stats::{Stats, gather};
pub use storage::Storage;

use super::io::Backend;
use super::mailboxes::Mailboxes;
use super::{Config, StartError};
use crate::r2r::Id;
use crate::r2r::node::storage::{StorageRequest, StorageResult, UnitRecord};
use crate::r2r::node::{Control, ShardEvent};
use crate::registry::Registry;
use crate::time::Time;
use crate::wire::control::{Refusal, RefusalCode};

/// What the names of the node's Operations start with.
pub const NAMESPACE: &str = "/r2r/";

/// Messages from other nodes that may wait for the node's thread, and so about 20 MB.
const MAX_FOREIGN_BACKLOG: usize = 16_384;

/// The way to the node's thread. Credit bounds what the shards put in it.
#[derive(Clone)]
pub struct Mailbox {
    inputs: mpsc::UnboundedSender<Input>,
    foreign_room: Arc<Semaphore>,
}

type Visit = Box<dyn FnOnce(&mut Control, Time) + Send>;

enum Input {
    Events(usize, Vec<ShardEvent>),
    Stored(StorageResult),
    Operation(String, Value, oneshot::Sender<Result<Value, String>>),
    Visit(Visit),
    Stop,
}

impl Mailbox {
    /// Runs `visit` on the control half, and then carries out its outputs. `None` once stopped.
    pub async fn visit<T: Send + 'static>(
        &self,
        visit: impl FnOnce(&mut Control, Time) -> T + Send + 'static,
    ) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        self.tell(Input::Visit(Box::new(|control, now| _ = reply.send(visit(control, now)))));
        answer.await.ok()
    }

    /// A stopped node drops the input, and with it any channel that a caller waits on.
    fn tell(&self, input: Input) {
        _ = self.inputs.send(input);
    }
}

/// Runs one of the node's Operations, for a caller who is allowed to.
pub async fn operate(mailboxes: &Mailboxes, name: &str, params: Value) -> Result<Value, Refusal> {
    let Some(mailbox) = &mailboxes.r2r else {
        let message = "R2R is off on this hub; start it with --r2r ADDR";
        return Err(Refusal::new(RefusalCode::NoSuchOperation, message));
    };
    let known = crate::r2r::node::OPERATIONS;
    if !known.contains(&name) {
        let message = format!("no one serves {name}; R2R has {}", known.join(", "));
        return Err(Refusal::new(RefusalCode::NoSuchOperation, message));
    }
    let (reply, answer) = oneshot::channel();
    mailbox.tell(Input::Operation(name.into(), params, reply));
    match answer.await {
        Ok(outcome) => outcome.map_err(|cause| Refusal::new(RefusalCode::Failed, cause)),
        Err(_) => Err(Refusal::new(RefusalCode::ShuttingDown, "the hub is shutting down")),
    }
}

/// A node whose ports are bound, but which does not run yet.
pub struct Seed {
    /// One a shard, for the shards to take.
    pub sockets: Vec<UdpSocket>,
    pub mailbox: Mailbox,
    id: Id,
    address: SocketAddr,
    listener: TcpListener,
    inputs: mpsc::UnboundedReceiver<Input>,
}

/// A running node. Dropping it ends its thread and closes its TCP connections.
pub struct Node {
    pub address: SocketAddr,
    pub warning: Option<String>,
    mailbox: Mailbox,
    thread: Option<JoinHandle<()>>,
}

impl Seed {
    /// `None` if R2R is off.
    pub fn bind(config: &Config) -> Result<Option<Seed>, StartError> {
        let id = config.r2r.check()?;
        let Some(address) = config.r2r.listen else { return Ok(None) };
        let (bound, listener) = listen::bind(address, config.hub.shards)?;
        let (sender, inputs) = mpsc::unbounded_channel();
        let foreign_room = Arc::new(Semaphore::new(MAX_FOREIGN_BACKLOG));
        let mailbox = Mailbox { inputs: sender, foreign_room };
        let (sockets, address) = (bound.sockets, bound.address);
        Ok(Some(Seed { sockets, mailbox, id, address, listener, inputs }))
    }

    /// Starts the node's thread, and gives the part that the registry's thread must serve.
    pub fn start(
        self,
        registry: &mut Registry,
        mailboxes: Arc<Mailboxes>,
        config: &Config,
        backend: Backend,
    ) -> Result<(Node, Storage), StartError> {
        let Seed { mailbox, id, address, listener, inputs, .. } = self;
        let storage = Storage::new(registry, mailbox.clone())?;
        let units = registry.units().list()?;
        let warning = check_renumbering(registry.units().node()?, id, &units)?;
        registry.units().set_node(id)?;
        let (now, shards) = (Time::now(), config.hub.shards);
        let control = Control::new(now, unix_micros(), config.r2r.clone(), shards, units)?;
        let ends = Ends { listener, inputs, mailboxes, storage: storage.sender() };
        let thread = super::spawn("r2r".into(), move || node_thread::run(control, ends, backend))?;
        Ok((Node { address, warning, mailbox, thread: Some(thread) }, storage))
    }
}

/// Also while R2R is off, or `flowhub r2r revoke` here would seem to revoke another node's unit.
pub fn settle_restored_units(registry: &Registry, config: &Config) -> Result<(), StartError> {
    let is_another_node =
        config.r2r.is_in_fleet && registry.units().node()? != config.r2r.check()?;
    if !is_another_node && config.r2r.listen.is_none() {
        return Ok(());
    }
    match registry.units().settle_restored(is_another_node) {
        Ok(0) => {}
        Ok(count) => tracing::info!(
            "the {count} R2R units of the backup stay with their own node, and are left out here"
        ),
        // A full disk must not stop a start that serves no unit of another node.
        Err(_) if !is_another_node || config.r2r.listen.is_none() => {}
        Err(error) => return Err(error.into()),
    }
    Ok(())
}

/// What the node's thread talks to.
struct Ends {
    listener: TcpListener,
    inputs: mpsc::UnboundedReceiver<Input>,
    mailboxes: Arc<Mailboxes>,
    storage: crossbeam::channel::Sender<StorageRequest>,
}

impl Drop for Node {
    fn drop(&mut self) {
        self.mailbox.tell(Input::Stop);
        self.thread.take().map(JoinHandle::join);
    }
}

/// The node's id is part of every unit's ID and secret file, so a forgotten flag must not change it.
fn check_renumbering(old: Id, new: Id, units: &[UnitRecord]) -> Result<Option<String>, StartError> {
    let (old, new) = (old.node_number(), new.node_number());
    let mut affected = units.iter().filter(|unit| old != new && unit.secret.is_some());
    if affected.clone().any(|unit| unit.number.is_some()) {
        return Err(StartError::NodeId { old, new });
    }
    Ok(affected.next().map(|_| {
        format!("R2R units were enrolled for node {old}; set node_id = {new} in their secret files")
    }))
}

fn unix_micros() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as i64
}
