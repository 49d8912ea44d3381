//! Hands a listing to its caller a page at a time, so that no reply holds up the control thread.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::{Observer, clients, flows};
use crate::hub::operations::Operation;
use crate::hub::{HubCall, Outcome};
use crate::server::{events, stored};
use crate::wire::control::{Refusal, RefusalCode};

const PAGE_ROWS: usize = 1000;
/// Each may be a copy of a whole table, so these bound the memory.
const MOST_RUNNING: usize = 4;
const MOST_HELD: usize = 8;
const MOST_WAITING: usize = 64;
/// How long the rest of a listing waits for its caller.
const HOLD_TIME: Duration = Duration::from_secs(20);

#[derive(Serialize, Deserialize)]
pub struct Page<Row> {
    /// How many matched, which a `limit` does not change.
    pub total: usize,
    pub rows: Vec<Row>,
    /// Call again with `{"next": ...}` until this is null.
    pub next: Option<String>,
}

pub struct Listings {
    waiting: Semaphore,
    running: Semaphore,
    held: Mutex<VecDeque<(String, Listing)>>,
}

struct Listing {
    total: usize,
    rows: Box<dyn ExactSizeIterator<Item = Value> + Send>,
}

impl Default for Listings {
    fn default() -> Listings {
        let (waiting, running) = (Semaphore::new(MOST_WAITING), Semaphore::new(MOST_RUNNING));
        Listings { waiting, running, held: Mutex::default() }
    }
}

impl Listings {
    fn held(&self) -> MutexGuard<'_, VecDeque<(String, Listing)>> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take(&self, ticket: &str) -> Option<Listing> {
        let mut held = self.held();
        let index = held.iter().position(|held| held.0 == ticket)?;
        held.remove(index).map(|held| held.1)
    }

    fn hold(&self, ticket: String, listing: Listing) {
        let mut held = self.held();
        if held.len() == MOST_HELD {
            held.pop_front();
        }
        held.push_back((ticket, listing));
    }
}

impl Listing {
    fn new<Row: Serialize + Send + 'static>(mut rows: Vec<Row>, limit: Option<usize>) -> Listing {
        let total = rows.len();
        rows.truncate(limit.unwrap_or(total));
        Listing { total, rows: Box::new(rows.into_iter().map(|row| json!(row))) }
    }
}

pub async fn answer(observer: &Observer, operation: Operation, call: &HubCall) -> Outcome {
    if matches!(operation, Operation::Catalog | Operation::ShareCatalog) {
        return super::catalog::answer(observer, operation, call).await;
    } else if operation == Operation::Events {
        let page = observer.events(read(&call.params)?, &call.viewer, events::PAGE_EVENTS).await?;
        return Ok(json!(page));
    }
    // The rest of a listing is for the caller that it was cut for.
    let ticket = |next: &str| format!("{operation:?} {} {next}", call.viewer.name());
    let listings = &observer.0.listings;
    let mut listing = match call.params["next"].as_str() {
        None => start(observer, operation, call).await?,
        Some(next) => listings.take(&ticket(next)).ok_or_else(|| {
            Refusal::new(RefusalCode::Failed, "the hub no longer holds that listing; ask again")
        })?,
    };
    let mut page = json!({ "total": listing.total, "next": null });
    page["rows"] = listing.rows.by_ref().take(PAGE_ROWS).collect();
    if listing.rows.len() > 0 {
        let next = format!("{:016x}", fastrand::u64(..));
        let (ticket, observer) = (ticket(&next), observer.clone());
        page["next"] = next.into();
        listings.hold(ticket.clone(), listing);
        crate::engine::thread::spawn_task(async move {
            tokio::time::sleep(HOLD_TIME).await;
            observer.0.listings.take(&ticket);
        });
    }
    Ok(page)
}

async fn start(observer: &Observer, kind: Operation, call: &HubCall) -> Result<Listing, Refusal> {
    let listings = &observer.0.listings;
    let _place = listings.waiting.try_acquire().map_err(|_| {
        let message = format!("{MOST_WAITING} listings are under way; try again in a moment");
        Refusal::new(RefusalCode::LimitReached, message)
    })?;
    let _turn = listings.running.acquire().await;
    if kind == Operation::Clients {
        let query: clients::Query = read(&call.params)?;
        let mut rows = observer.clients(query.wants_absent()).await?;
        rows.retain(|row| query.admits(row) && call.viewer.sees_client(&row.name));
        rows.sort_unstable_by(|first, second| query.sort.compare(first, second));
        Ok(Listing::new(rows, query.limit))
    } else if kind == Operation::StoredFlows {
        let stored::Query { pattern } = read(&call.params)?;
        let pattern = stored::pattern(pattern.as_deref().unwrap_or("/**"))?;
        Ok(Listing::new(stored::flows(&observer.0.mailboxes, call, &pattern).await?, None))
    } else if kind == Operation::StoredSubscriptions {
        Ok(Listing::new(stored::subscriptions(&observer.0.mailboxes, call).await?, None))
    } else {
        let query: flows::Query = read(&call.params)?;
        let mut rows = observer.flows(&query, &call.viewer).await?;
        rows.sort_unstable_by(|first, second| query.sort.compare(first, second));
        Ok(Listing::new(rows, query.limit))
    }
}

pub(super) fn read<Query: DeserializeOwned + Default>(params: &Value) -> Result<Query, Refusal> {
    Option::<Query>::deserialize(params)
        .map(Option::unwrap_or_default)
        .map_err(|error| Refusal::new(RefusalCode::Invalid, format!("bad parameters: {error}")))
}
