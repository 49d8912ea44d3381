//! Each unit's latest upgrade, and when to report on it.

use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value, json};

use super::packages::{Checksum, Packages};
use super::requests::{Purpose, Requests};
use super::units::UnitName;
use crate::r2r::exchange::Progress;
use crate::r2r::node::timers::Timers;
use crate::r2r::profile::upgrade;
use crate::r2r::{Field, Id, Priority, Request, RequestError, Ticket, tag};
use crate::time::Time;

const MAX_ADDRESS_BYTES: usize = 2048;
const REPORT_EVERY: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Rollouts {
    latest: HashMap<Id, Rollout>,
    reports: Timers<Id>,
}

struct Rollout {
    sha256: Checksum,
    total_bytes: u64,
    ticket: Ticket,
    outcome: Option<Result<(), RequestError>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Order {
    pub unit: UnitName,
    sha256: Checksum,
    address: Option<String>,
}

impl Rollouts {
    pub fn start(
        &mut self,
        now: Time,
        unit: Id,
        Order { sha256, address, .. }: Order,
        packages: &mut Packages,
        requests: &mut Requests,
    ) -> Result<(), String> {
        if self.latest.get(&unit).is_some_and(|rollout| rollout.outcome.is_none()) {
            return Err(format!("unit {unit} is already upgrading; wait for that to end"));
        }
        let (kind, content) = match address {
            Some(address) if (1..=MAX_ADDRESS_BYTES).contains(&address.len()) => {
                (upgrade::ADDRESS, Bytes::from(address))
            }
            Some(_) => return Err(format!("an address is 1 to {MAX_ADDRESS_BYTES} bytes")),
            None => (upgrade::PACKAGE, packages.take_for_rollout(now, sha256)?),
        };
        let total_bytes = content.len() as u64;
        // Neighbours with one tag are one value, which spares a copy of the package for each unit.
        let head = Field::new(tag::UPGRADE, [&[kind][..], &sha256.0].concat());
        let request = Request::transfer(unit, vec![head, Field::new(tag::UPGRADE, content)]);
        let request = Request { priority: Priority::Bulk, ..request };
        let ticket = requests.ask(now, request, Purpose::Rollout).map_err(|e| e.to_string())?;
        self.latest.insert(unit, Rollout { sha256, total_bytes, ticket, outcome: None });
        self.reports.set(unit, now);
        Ok(())
    }

    pub fn end(&mut self, now: Time, unit: Id, outcome: Result<(), RequestError>) {
        self.latest.get_mut(&unit).expect("its request has a rollout").outcome = Some(outcome);
        self.reports.set(unit, now);
    }

    /// The next unit whose report is due, with its status.
    pub fn poll_report(&mut self, now: Time, requests: &Requests) -> Option<(Id, Value)> {
        let unit = self.reports.pop_due(now)?;
        if self.latest[&unit].outcome.is_none() {
            self.reports.set(unit, now + REPORT_EVERY);
        }
        Some((unit, self.status(unit, requests).expect("a report has a rollout")))
    }

    pub fn status(&self, unit: Id, requests: &Requests) -> Result<Value, String> {
        let none = || format!("unit {unit} has had no upgrade since the hub started");
        let Rollout { sha256, total_bytes, ticket, outcome } =
            self.latest.get(&unit).ok_or_else(none)?;
        let waiting = Progress { arrived: 0, segments: 1 };
        let Progress { arrived, segments } =
            requests.requester.progress(unit, *ticket).unwrap_or(waiting);
        let sent_bytes = total_bytes * u64::from(arrived) / u64::from(segments);
        let (state, sent_bytes, error) = match outcome {
            None if arrived < segments => ("sending", sent_bytes, None),
            None => ("installing", sent_bytes, None),
            Some(Ok(())) => ("done", *total_bytes, None),
            Some(Err(error)) => ("failed", 0, Some(error.to_string())),
        };
        Ok(json!({
            "id": unit,
            "state": state,
            "sha256": sha256.to_string(),
            "sent_bytes": sent_bytes,
            "total_bytes": total_bytes,
            "error": error,
        }))
    }

    pub fn deadline(&self) -> Time {
        self.reports.deadline()
    }

    pub fn timers(&self) -> usize {
        self.reports.len()
    }
}
