//! Starts the hub's R2R node, if the registry's units can be this node's.

use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::sync::Arc;

use tokio::sync::mpsc::UnboundedReceiver;

use super::config::{Config, StartError};
use crate::engine::mailboxes::{Mailboxes, NodeInput};
use crate::engine::r2r::{self, NodeThread, Storage, unix_micros};
use crate::r2r::Id;
use crate::r2r::node::NodeControl;
use crate::r2r::node::storage::UnitRecord;
use crate::registry::Registry;
use crate::time::Time;

/// A node whose ports are bound, but which does not run yet.
pub struct Builder<'a> {
    /// One a shard, for the shards to take.
    pub sockets: Vec<UdpSocket>,
    config: &'a Config,
    id: Id,
    pub address: SocketAddr,
    listener: TcpListener,
}

impl Builder<'_> {
    /// `None` if R2R is off.
    pub fn bind(config: &Config) -> Result<Option<Builder<'_>>, StartError> {
        let id = config.r2r.check()?;
        let Some(address) = config.r2r.listen else { return Ok(None) };
        // Each TCP unit takes a descriptor. A refusal shows later, as a failed accept.
        super::open_files::raise();
        let (bound, listener) = r2r::bind(address, config.hub.shards)?;
        Ok(Some(Builder { sockets: bound.sockets, config, id, address: bound.address, listener }))
    }

    /// Gives the parts that the node's thread and the registry's must run.
    pub fn open(
        self,
        registry: &mut Registry,
        mailboxes: &Arc<Mailboxes>,
        inputs: UnboundedReceiver<NodeInput>,
        warnings: &mut Vec<String>,
    ) -> Result<(NodeThread, Storage), StartError> {
        let (Builder { config, id, listener, .. }, mailboxes) = (self, mailboxes.clone());
        let (storage, requests) = Storage::new(registry)?;
        let units = registry.units().list()?;
        warnings.extend(check_renumbering(registry.units().node()?, id, &units)?);
        registry.units().set_node(id)?;
        let (now, shards) = (Time::now(), config.hub.shards);
        let control = NodeControl::new(now, unix_micros(), config.r2r.clone(), shards, units)?;
        Ok((NodeThread { control, listener, inputs, mailboxes, storage: requests }, storage))
    }
}

/// Also while R2R is off, or `flowhub r2r revoke` here would seem to revoke another node's unit.
pub fn settle_restored_units(registry: &Registry, config: &Config) -> Result<(), StartError> {
    let is_another_node =
        config.r2r.is_federated && registry.units().node()? != config.r2r.check()?;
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
