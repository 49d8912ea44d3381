//! The registry, for async code. A slow disk must not hold up the packets that share its thread.

use std::sync::{Arc, Mutex, PoisonError};

use crate::identity::PublicKey;
use crate::registry::{Registry, RegistryError, SharedIdentity, StateDir};

pub struct Disk {
    state: StateDir,
    connection: Arc<Mutex<Option<Registry>>>,
}

impl Disk {
    pub fn new(state: StateDir) -> Disk {
        Disk { state, connection: Arc::default() }
    }

    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Registry) -> Result<T, RegistryError> + Send + 'static,
    ) -> anyhow::Result<T> {
        let (state, connection) = (self.state.clone(), self.connection.clone());
        let task = tokio::task::spawn_blocking(move || {
            let mut kept = connection.lock().unwrap_or_else(PoisonError::into_inner);
            let mut registry = kept.take().map_or_else(|| state.registry(), Ok)?;
            registry.refresh()?;
            work(kept.insert(registry))
        });
        Ok(task.await??)
    }

    /// Of two live keys for one name, the one with the lower `rank` stays.
    pub async fn merge_identities(
        &self,
        identities: Vec<SharedIdentity>,
        rank: impl Fn(&PublicKey) -> Option<u64> + Send + 'static,
    ) -> anyhow::Result<()> {
        if identities.is_empty() {
            return Ok(());
        }
        let state = self.state.clone();
        let merged = self.run(move |registry| state.merge_identities(registry, &identities, rank));
        for name in merged.await? {
            tracing::warn!("{name} was enrolled on two hubs, so one of its two keys is revoked");
        }
        Ok(())
    }
}
