//! Runs the routes that a bridge should have. A route is a task that is described by a value: it
//! starts again when that changes, and after any failure.

mod age;
mod command;
mod consoles;
mod export;
mod goals;
mod import;
mod latched;
mod service;

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::Instant;

pub use self::command::{Drive, Obey};
pub use self::export::{Destination, Export, Writers};
pub use self::goals::OpenGoals;
pub use self::import::Import;
pub use self::service::{Call, Serve};
use crate::bridge::Bridge;
use crate::log::Trouble;

/// How long a topic's route outlives its need, so that it passes on its last messages and spans
/// the restart of a node.
const LINGER: Duration = Duration::from_secs(5);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq)]
pub enum Route {
    /// From a DDS topic to a flow.
    Export(Export),
    /// From flows to a DDS topic.
    Import(Import),
    /// From a console's DDS topic to a command flow.
    Drive(Drive),
    /// From a command flow to a robot's DDS topic.
    Obey(Obey),
    /// From a service's clients to an Operation.
    Call(Call),
    /// From an Operation to a node's service.
    Serve(Serve),
}

type Key = (&'static str, String);

pub struct Routes {
    bridge: Bridge,
    running: BTreeMap<Key, Running>,
}

struct Running {
    route: Route,
    task: JoinHandle<()>,
    ends: Option<Instant>,
}

impl Routes {
    pub fn new(bridge: Bridge) -> Routes {
        Routes { bridge, running: BTreeMap::new() }
    }

    pub fn set(&mut self, wanted: Vec<Route>) {
        let (now, mut before) = (Instant::now(), std::mem::take(&mut self.running));
        for route in wanted {
            let key = route.key();
            let task = match before.remove(&key) {
                Some(old) if old.route == route => old.task,
                old => tokio::spawn(route.clone().run(self.bridge.clone(), old.map(|it| it.task))),
            };
            self.running.insert(key, Running { route, task, ends: None });
        }
        for (key, mut unwanted) in before {
            // A bridge that subscribed to its own flow would count as its audience.
            let is_own = self.running.contains_key(&("publish", key.1.clone()));
            if is_own || *unwanted.ends.get_or_insert(now + unwanted.route.linger()) <= now {
                unwanted.task.abort();
            } else {
                self.running.insert(key, unwanted);
            }
        }
    }

    /// Waits until [`set`](Routes::set) has a route to end.
    pub async fn due(&self) {
        sleep_until(self.running.values().filter_map(|running| running.ends).min()).await
    }
}

impl Route {
    fn key(&self) -> Key {
        match self {
            Route::Export(route) => ("publish", route.flow.clone()),
            Route::Drive(route) => ("publish", route.flow.clone()),
            Route::Import(route) => ("subscribe", route.pattern.clone()),
            Route::Obey(route) => ("subscribe", route.flow.clone()),
            Route::Call(route) => ("call", route.operation.clone()),
            Route::Serve(route) => ("serve", route.operation.clone()),
        }
    }

    /// A service that has gone must not look available, nor a robot be told to move.
    fn linger(&self) -> Duration {
        match self {
            Route::Export(_) | Route::Import(_) => LINGER,
            _ => Duration::ZERO,
        }
    }

    async fn run(self, bridge: Bridge, replaced: Option<JoinHandle<()>>) {
        if let Some(task) = replaced {
            task.abort();
            _ = task.await;
        }
        let mut trouble = Trouble::default();
        loop {
            let outcome = match &self {
                Route::Export(route) => route.run(&bridge).await,
                Route::Import(route) => route.run(&bridge).await,
                Route::Drive(route) => route.run(&bridge).await,
                Route::Obey(route) => route.run(&bridge).await,
                Route::Call(route) => route.run(&bridge).await,
                Route::Serve(route) => route.run(&bridge).await,
            };
            if let Err(error) = outcome {
                trouble.report(&self.key().1, error);
                tokio::time::sleep(RETRY_INTERVAL).await;
            }
        }
    }
}

/// With `None`, for ever.
pub async fn sleep_until(time: Option<Instant>) {
    match time {
        Some(time) => tokio::time::sleep_until(time).await,
        None => std::future::pending().await,
    }
}
