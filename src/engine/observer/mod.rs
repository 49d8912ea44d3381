//! Looks at a running hub without disturbing it.
//!
//! The shards and the directory are asked for a bounded slice at a time, between their own work.
//! Joining, sorting and encoding happen on one thread that gives way to all the others.

pub mod clients;
pub mod flows;
mod paging;

use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;

use serde_json::Value;
use tokio::sync::oneshot;

pub use paging::Page;

use super::io::Backend;
use super::mailboxes::Mailboxes;
use super::stats::{self, Stats};
use crate::hub::Viewer;
use crate::registry::Registry;
use crate::time::Time;
use crate::wire::control::{Refusal, RefusalCode};

/// The observer shares its CPU with a shard, and gets about a tenth of it if the shard wants all.
const NICENESS: i32 = 10;

#[derive(Clone)]
pub struct Observer(Arc<Shared>);

struct Shared {
    mailboxes: Arc<Mailboxes>,
    backend: Backend,
    started: Time,
    runtime: tokio::runtime::Handle,
    roll: Mutex<clients::Roll>,
    listings: paging::Listings,
    status_page: OnceLock<String>,
}

/// Dropping it ends the observer's thread, and every task on it.
pub struct ObserverThread {
    stop: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

impl Observer {
    pub(super) fn start(
        mailboxes: Arc<Mailboxes>,
        backend: Backend,
        registry: Registry,
    ) -> std::io::Result<(Observer, ObserverThread)> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let shared = Shared {
            mailboxes,
            backend,
            started: Time::now(),
            runtime: runtime.handle().clone(),
            roll: Mutex::new(clients::Roll::new(registry)),
            listings: paging::Listings::default(),
            status_page: OnceLock::new(),
        };
        let (stop, stopped) = oneshot::channel();
        let thread = super::spawn("observer".into(), move || {
            // On Linux this affects the calling thread alone.
            _ = rustix::process::nice(NICENESS);
            _ = runtime.block_on(stopped);
        })?;
        Ok((Observer(Arc::new(shared)), ObserverThread { stop: Some(stop), thread: Some(thread) }))
    }

    /// Runs a task on the observer's thread, for as long as the hub runs.
    pub fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> tokio::task::JoinHandle<T> {
        self.0.runtime.spawn(task)
    }

    pub async fn stats(&self) -> Stats {
        let stats = stats::gather(&self.0.mailboxes, self.0.backend, self.0.started).await;
        Stats { status_page: self.0.status_page.get().cloned(), ..stats }
    }

    /// For `/hub/stats` to tell of.
    pub fn set_status_page(&self, url: String) {
        _ = self.0.status_page.set(url);
    }

    /// Whether the hub takes new clients, as it does until it starts to shut down.
    pub async fn is_ready(&self) -> bool {
        self.0.mailboxes.visit_directory(|directory, _| directory.is_draining()).await
            == Some(false)
    }

    /// Runs one of the R2R node's Operations.
    pub async fn ask_r2r(&self, operation: &str, params: Value) -> Result<Value, Refusal> {
        super::r2r::operate(&self.0.mailboxes, operation, params).await
    }

    /// Answers [`clients::OPERATION`] or [`flows::OPERATION`].
    pub(super) async fn list(
        &self,
        operation: Arc<str>,
        params: Value,
        viewer: Viewer,
    ) -> Result<Value, Refusal> {
        let observer = self.clone();
        let listed =
            self.spawn(async move { paging::answer(&observer, &operation, params, &viewer).await });
        listed.await.map_err(|error| Refusal::new(RefusalCode::Failed, error))?
    }
}

impl Drop for ObserverThread {
    fn drop(&mut self) {
        self.stop = None;
        self.thread.take().map(JoinHandle::join);
    }
}

/// Whether `text` has `wanted` in it, in any ASCII case.
pub fn mentions(text: &str, wanted: &str) -> bool {
    wanted.is_empty()
        || (text.as_bytes().windows(wanted.len()))
            .any(|part| part.eq_ignore_ascii_case(wanted.as_bytes()))
}

fn rounded(value: f64) -> f64 {
    (value * 1000.0).round() / 1000.0
}
