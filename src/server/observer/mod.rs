//! Looks at a running hub without disturbing it.
//!
//! The shards and the directory are asked for a bounded slice at a time, between their own work.
//! Joining, sorting and encoding happen on one thread that gives way to all the others.

pub mod catalog;
pub mod clients;
pub mod flows;
pub mod links;
mod paging;
mod text;

use std::sync::{Arc, OnceLock};

use serde_json::Value;

pub use paging::Page;
pub use text::{mentions, natural_order};

use super::disk::Disk;
use super::events;
use super::federation::Federation;
use super::stats::{self, Stats};
use crate::engine::io::Backend;
use crate::engine::mailboxes::Mailboxes;
use crate::engine::thread::TaskThread;
use crate::hub::operations::Operation;
use crate::hub::{HubCall, Input, Outcome, Viewer};
use crate::registry::StateDir;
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
    federation: Option<Arc<Federation>>,
    disk: Disk,
    /// As they were last read.
    enrolled_robots: tokio::sync::Mutex<Option<Arc<clients::EnrolledRobots>>>,
    listings: paging::Listings,
    catalogs: catalog::Calls,
    links: std::sync::Mutex<links::Links>,
    status_page: OnceLock<String>,
}

impl Observer {
    pub(super) fn start(
        state: &StateDir,
        mailboxes: &Arc<Mailboxes>,
        federation: &Option<Arc<Federation>>,
        backend: Backend,
    ) -> std::io::Result<(Observer, TaskThread)> {
        let thread = TaskThread::spawn("observer", async |stopped| {
            // On Linux this affects the calling thread alone.
            _ = rustix::process::nice(NICENESS);
            _ = stopped.await;
        })?;
        let shared = Shared {
            mailboxes: mailboxes.clone(),
            backend,
            started: Time::now(),
            runtime: thread.runtime.clone(),
            federation: federation.clone(),
            disk: Disk::new(state),
            enrolled_robots: Default::default(),
            listings: paging::Listings::default(),
            catalogs: Default::default(),
            links: Default::default(),
            status_page: OnceLock::new(),
        };
        let observer = Observer(Arc::new(shared));
        observer.spawn(observer.clone().watch_links());
        Ok((observer, thread))
    }

    /// Runs a task on the observer's thread, for as long as the hub runs.
    pub fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> tokio::task::JoinHandle<T> {
        self.0.runtime.spawn(futures_lite::FutureExt::boxed(task))
    }

    pub async fn stats(&self) -> Stats {
        let Shared { mailboxes, backend, started, federation, status_page, .. } = &*self.0;
        let stats = stats::gather(mailboxes, *backend, *started).await;
        let fleet = async { federation.as_ref()?.status.stats(mailboxes).await }.await;
        Stats { fleet, status_page: status_page.get().cloned(), ..stats }
    }

    pub async fn events(
        &self,
        query: events::Query,
        viewer: &Viewer,
        limit: usize,
    ) -> Result<events::Page, Refusal> {
        events::read(&self.0.mailboxes, query, viewer, limit).await
    }

    /// For `/hub/stats` to tell of.
    pub fn set_status_page(&self, url: String) {
        _ = self.0.status_page.set(url);
    }

    /// Whether the hub takes new clients, as it does until it starts to shut down.
    pub async fn is_ready(&self) -> bool {
        self.0.mailboxes.ask_control(Input::IsDraining).await == Ok(false)
    }

    /// Runs one of the R2R node's Operations.
    pub async fn ask_r2r(&self, operation: &str, params: Value) -> Outcome {
        super::r2r::operate(&self.0.mailboxes, operation, params).await
    }

    /// Answers a call for clients, flows, a catalog or events, on the observer's thread.
    pub(super) async fn list(&self, operation: Operation, call: Arc<HubCall>) -> Outcome {
        let observer = self.clone();
        let listed = self.spawn(async move { paging::answer(&observer, operation, &call).await });
        listed.await.map_err(|error| Refusal::new(RefusalCode::Failed, error))?
    }
}

fn rounded(value: f64) -> f64 {
    (value * 1000.0).round() / 1000.0
}
