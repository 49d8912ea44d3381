//! The registry, for async code. A slow disk must not hold up the tasks that share a thread.

use std::sync::{Arc, Mutex, PoisonError};

use crate::engine::mailboxes::stopping;
use crate::registry::{Registry, RegistryError, StateDir};
use crate::wire::control::{Refusal, RefusalCode};

/// It opens a connection when it first needs one, and keeps that.
pub struct Disk {
    pub state: StateDir,
    connection: Arc<Mutex<Option<Registry>>>,
}

impl Disk {
    pub fn new(state: &StateDir) -> Disk {
        Disk { state: state.clone(), connection: Arc::default() }
    }

    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Registry) -> Result<T, RegistryError> + Send + 'static,
    ) -> Result<T, Refusal> {
        let (state, connection) = (self.state.clone(), self.connection.clone());
        let run = move || {
            let mut kept = connection.lock().unwrap_or_else(PoisonError::into_inner);
            let mut registry = kept.take().map_or_else(|| state.registry(), Ok)?;
            registry.refresh()?;
            work(kept.insert(registry))
        };
        // Boxed, so that all callers share one copy of tokio's code for a task.
        let (reply, answer) = tokio::sync::oneshot::channel();
        let task: Box<dyn FnOnce() + Send> = Box::new(move || _ = reply.send(run()));
        tokio::task::spawn_blocking(task);
        answer.await.map_err(|_| stopping())?.map_err(|it| Refusal::new(RefusalCode::Failed, it))
    }
}
