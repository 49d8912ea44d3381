//! Which client of this hub serves each Operation.

use std::collections::HashMap;
use std::sync::Arc;

use super::peers::Peer;
use super::refusals::{Checked, check_limit};
use super::tables::{ByRequest, RequestKey};
use crate::hub::message::ConnectionKey;
use crate::time::Time;
use crate::wire::control::{Claim, Refusal, RefusalCode};

#[derive(Default)]
pub struct Services {
    limit_per_connection: usize,
    by_name: HashMap<Arc<str>, Service>,
    names: ByRequest<Arc<str>>,
}

#[derive(Clone, Copy)]
pub struct Service {
    pub key: RequestKey,
    pub since: Time,
}

impl Services {
    pub fn new(limit_per_connection: usize) -> Services {
        Services { limit_per_connection, ..Services::default() }
    }

    /// `waiting` is how many more of the connection's requests are on standby.
    pub fn check_room(&self, key: ConnectionKey, waiting: usize) -> Checked {
        let count = self.names.count(key) + waiting;
        check_limit(count, self.limit_per_connection, "services a connection")
    }

    pub fn get(&self, operation: &str) -> Option<Service> {
        self.by_name.get(operation).copied()
    }

    pub fn names(&self) -> &ByRequest<Arc<str>> {
        &self.names
    }

    pub fn insert(&mut self, now: Time, key: RequestKey, operation: Arc<str>) {
        self.names.insert(key, operation.clone());
        let displaced = self.by_name.insert(operation, Service { key, since: now });
        debug_assert!(displaced.is_none(), "a server is told before it loses its name");
    }

    /// Gives the name that it served.
    pub fn remove(&mut self, request: RequestKey) -> Option<Arc<str>> {
        self.names.remove(request).inspect(|name| _ = self.by_name.remove(name))
    }

    pub fn len(&self) -> usize {
        self.by_name.len()
    }
}

/// Names are held as flows are: the same identity takes over, but not by reconnecting.
pub fn may_displace(claimant: &Peer, claim: Claim, holder: &Peer) -> bool {
    holder.name == claimant.name && claim != Claim::Restore && !claimant.predates(holder)
}

pub fn served_by(operation: &str, identity: &str) -> Refusal {
    Refusal::new(RefusalCode::NameHeld, format!("{operation} is being served by {identity}"))
}
