//! Keeps the load on a running hub from that hub's own subscribers.
//!
//! Each flow gets a further segment that is the run's own, so `/*/odometry` does not match it. A
//! pattern such as `/**` still would, so empty flows of the same shape watch for one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, bail};
use flowhub::Publisher;
use flowhub::hub::operations::Operation;
use serde_json::{Value, json};

use super::hub::Remote;
use crate::plan::Plan;

const LISTING_TIMEOUT: Duration = Duration::from_secs(5);

/// The empty flows, with their names.
#[derive(Default)]
pub(super) struct Bystanders(Mutex<Vec<(String, Publisher)>>);

impl Bystanders {
    pub fn shield(&self, hub: &Remote, plan: &mut Plan) -> anyhow::Result<()> {
        // A latched value would stay for those who subscribe after the run.
        plan.kinds.iter_mut().for_each(|kind| kind.qos.latched = false);
        let prefix = &hub.prefix;
        let flows = plan.publications().map(|flow| (split(&flow.name).1, flow.kind));
        for (rest, kind) in BTreeMap::from_iter(flows) {
            let name = format!("/{prefix}stats/{prefix}probe/{rest}");
            let probe = hub.observer.publisher(&name, plan.kinds[usize::from(kind)].qos);
            let probe = probe.context("cannot find out who would get the load")?;
            self.probes().push((name, probe));
        }
        for client in &mut plan.clients {
            let names = client.publications.iter_mut().map(|flow| &mut flow.name);
            for path in names.chain(client.subscriptions.iter_mut().map(|it| &mut it.pattern)) {
                let (robot, rest) = split(path);
                *path = format!("/{robot}/{prefix}flows/{rest}");
            }
        }
        self.check(hub)
    }

    pub fn check(&self, hub: &Remote) -> anyhow::Result<()> {
        let probes = self.probes();
        let is_heard = |probe: &Publisher| probe.status().subscribed;
        let Some((name, _)) = probes.iter().find(|(_, probe)| is_heard(probe)) else {
            return Ok(());
        };
        let query = json!({ "pattern": name, "window_ms": 0 });
        let listing = hub.observer.call(Operation::Flows.name(), query, LISTING_TIMEOUT);
        let listing: Value = listing.unwrap_or_default();
        let subscribers = listing["rows"][0]["subscribers"].as_array().into_iter().flatten();
        let names = BTreeSet::from_iter(subscribers.filter_map(|it| it["name"].as_str()));
        let who = match names.is_empty() {
            true => "a subscriber".into(),
            false => Vec::from_iter(names).join(", "),
        };
        bail!(
            "the load would reach {who} through a wildcard such as /**; narrow or stop that \
             subscription, or allow it with --reach-subscribers"
        )
    }

    fn probes(&self) -> MutexGuard<'_, Vec<(String, Publisher)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The first segment, and the others.
fn split(path: &str) -> (&str, &str) {
    path[1..].split_once('/').expect("a plan's names are under a robot's")
}
