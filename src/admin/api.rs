//! The hub's health, and the JSON behind the status page. The hub searches and sorts, and the page
//! gets one screenful.

use std::cmp::Ordering;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::cache::{Cache, Pace, Reading};
use super::history::{History, is_intended, rate};
use crate::hub::Viewer;
use crate::identity::Role;
use crate::ledger::DropReason;
use crate::server::observer::{Observer, clients, flows, mentions};
use crate::server::stats::Stats;
use crate::wire::control::Refusal;

const SCREEN_ROWS: usize = 50;
const LISTED_ALARMS: usize = 1000;
const PACE: Pace = Pace {
    least_rest: Duration::from_millis(1500),
    most_rest: Duration::from_secs(20),
    idle: Duration::ZERO,
};

type Rows<Row> = Result<Vec<Row>, Refusal>;
type Shared = State<Arc<Api>>;

struct Api {
    observer: Observer,
    history: History,
    clients: Cache<Rows<clients::Row>>,
    flows: Cache<Rows<flows::Row>>,
    units: Cache<Rows<Value>>,
    alarms: Cache<Rows<Value>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct View<Sort> {
    search: String,
    sort: Sort,
    offset: usize,
}

#[derive(Deserialize)]
struct Since {
    /// The uptime of the last point that the page has.
    #[serde(default)]
    after: f64,
}

pub fn router(observer: &Observer) -> Router {
    let api = Api {
        observer: observer.clone(),
        history: History::start(observer),
        clients: Cache::new(PACE),
        flows: Cache::new(Pace { idle: flows::DEFAULT_WINDOW, ..PACE }),
        units: Cache::new(PACE),
        alarms: Cache::new(PACE),
    };
    Router::new()
        .route("/healthz", get(health))
        .route("/readyz", get(readiness))
        .route("/api/overview", get(overview))
        .route("/api/robots", get(robots))
        .route("/api/clients", get(list_clients))
        .route("/api/flows", get(list_flows))
        .route("/api/units", get(list_units))
        .route("/api/alarms", get(list_alarms))
        .with_state(Arc::new(api))
}

pub fn unavailable(why: impl std::fmt::Display) -> Response {
    (StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n")).into_response()
}

async fn health(api: Shared) -> Response {
    match api.history.is_healthy() {
        true => "ok\n".into_response(),
        false => unavailable("a thread of the hub has stopped answering"),
    }
}

async fn readiness(api: Shared) -> Response {
    if api.history.is_healthy() && !api.observer.is_ready().await {
        return unavailable("the hub is shutting down");
    }
    health(api).await
}

async fn overview(api: Shared, Query(Since { after }): Query<Since>) -> Response {
    let is_healthy = api.history.is_healthy();
    let record = api.history.record();
    let Some(stats) = &record.latest else { return unavailable("the hub is starting") };
    let before = record.previous.as_ref().unwrap_or(stats);
    let shards = (0..stats.shards.len()).map(|index| {
        json!({
            "load": rate(before, stats, |stats| stats.shards[index].busy_ns) / 1e9,
            "sent": rate(before, stats, |stats| stats.shards[index].sent),
        })
    });
    let points: Vec<_> =
        record.points.iter().filter(|point| point.uptime_seconds > after).collect();
    Json(json!({
        "healthy": is_healthy,
        "stats": stats,
        "points": points,
        "shard_rates": shards.collect::<Value>(),
        "drops": drops(before, stats),
    }))
    .into_response()
}

/// Those that have occurred.
fn drops(before: &Stats, stats: &Stats) -> Vec<Value> {
    let mut rows = Vec::new();
    let mut add = |reason: &str, meaning: &str, intended: bool, count: &dyn Fn(&Stats) -> u64| {
        let (total, rate) = (count(stats), rate(before, stats, count));
        rows.extend((total > 0).then(|| {
            json!({ "reason": reason, "meaning": meaning, "intended": intended, "total": total, "rate": rate })
        }));
    };
    for &reason in DropReason::ALL {
        let count = |stats: &Stats| stats.ledger.drops.get(reason);
        add(reason.name(), reason.meaning(), is_intended(reason), &count);
        let intended = is_intended(reason) || reason == DropReason::Superseded;
        let meaning = format!("at clients: {}", reason.meaning());
        add(reason.name(), &meaning, intended, &|stats| stats.client_drops.get(reason));
    }
    for (index, (reason, meaning, _)) in stats.kernel_drops().into_iter().enumerate() {
        add(reason, meaning, false, &|stats| stats.kernel_drops()[index].2);
    }
    for reason in stats.r2r.iter().flat_map(|r2r| r2r.drops.keys()) {
        let count = |stats: &Stats| Some(*stats.r2r.as_ref()?.drops.get(reason)?);
        add(reason, "at the R2R node", false, &|stats| count(stats).unwrap_or(0));
    }
    rows
}

impl Api {
    async fn clients(&self) -> Arc<Reading<Rows<clients::Row>>> {
        let observer = self.observer.clone();
        self.clients.recent(Box::pin(async move { observer.clients(true).await })).await
    }
}

/// How many robots are in each state, going by each one's best connection.
async fn robots(api: Shared) -> Response {
    let reading = api.clients().await;
    let mut best: HashMap<&str, clients::State> = HashMap::new();
    for row in reading.value.iter().flatten().filter(|row| row.role == Role::Robot) {
        let state = best.entry(&row.name).or_insert(row.state);
        *state = row.state.min(*state);
    }
    let mut counts = BTreeMap::<String, u64>::new();
    best.values().for_each(|state| *counts.entry(state.name().into()).or_default() += 1);
    reading.value.as_ref().map_or_else(unavailable, |_| Json(counts).into_response())
}

async fn list_clients(api: Shared, view: Query<View<clients::Sort>>) -> Response {
    let query = clients::Query { search: Some(view.search.clone()), ..Default::default() };
    let admits = |row: &clients::Row| {
        query.admits(row) || view.search.eq_ignore_ascii_case(row.state.name())
    };
    screenful(&*api.clients().await, view.offset, admits, |a, b| view.sort.compare(a, b))
}

async fn list_flows(api: Shared, view: Query<View<flows::Sort>>) -> Response {
    let observer = api.observer.clone();
    let read = async move { observer.flows(&Default::default(), &Viewer::default()).await };
    let reading = api.flows.recent(Box::pin(read)).await;
    let query = flows::Query { search: Some(view.search.clone()), ..Default::default() };
    let admits = |row: &flows::Row| query.admits(row) || row.drops.contains_key(&*view.search);
    screenful(&reading, view.offset, admits, |a, b| view.sort.compare(a, b))
}

async fn list_units(api: Shared, view: Query<View<String>>) -> Response {
    let observer = api.observer.clone();
    let read = async move {
        let (mut units, mut after) = (Vec::new(), Value::Null);
        loop {
            let mut page = observer.ask_r2r("/r2r/units", json!({ "after": after })).await?;
            units.extend(elements(page["units"].take()));
            after = page["next"].take();
            if after.is_null() {
                return Ok(units);
            }
        }
    };
    let reading = api.units.recent(Box::pin(read)).await;
    let offline_first = |first: &Value, second: &Value| match view.sort.as_str() {
        "state" => first["online"].as_bool().cmp(&second["online"].as_bool()),
        _ => Ordering::Equal,
    };
    screenful(&reading, view.offset, |unit| has_text(unit, &view.search), offline_first)
}

async fn list_alarms(api: Shared, view: Query<View<String>>) -> Response {
    let observer = api.observer.clone();
    let read = async move {
        observer.ask_r2r("/r2r/alarms", json!({ "limit": LISTED_ALARMS })).await.map(elements)
    };
    let reading = api.alarms.recent(Box::pin(read)).await;
    screenful(&reading, view.offset, |alarm| has_text(alarm, &view.search), |_, _| Ordering::Equal)
}

fn elements(list: Value) -> Vec<Value> {
    if let Value::Array(elements) = list { elements } else { Vec::new() }
}

fn has_text(value: &Value, wanted: &str) -> bool {
    match value {
        Value::String(text) => mentions(text, wanted),
        Value::Number(number) => number.to_string() == wanted,
        Value::Array(items) => items.iter().any(|item| has_text(item, wanted)),
        Value::Object(fields) => fields.values().any(|field| has_text(field, wanted)),
        Value::Null | Value::Bool(_) => false,
    }
}

/// Sorts only as much as it takes to find the rows at `offset`. Equal rows keep their order.
fn screenful<Row: Serialize>(
    reading: &Reading<Rows<Row>>,
    offset: usize,
    admits: impl Fn(&Row) -> bool,
    compare: impl Fn(&Row, &Row) -> Ordering,
) -> Response {
    let all = match &reading.value {
        Ok(rows) => rows,
        Err(refusal) => return unavailable(refusal),
    };
    let mut found: Vec<usize> = (0..all.len()).filter(|&index| admits(&all[index])).collect();
    let total = found.len();
    let offset = offset.min(total.saturating_sub(1) / SCREEN_ROWS * SCREEN_ROWS);
    // As a trait object, so that all the tables share one copy of the sorting code.
    let order: &dyn Fn(&usize, &usize) -> _ = &|a, b| compare(&all[*a], &all[*b]).then(a.cmp(b));
    if offset + SCREEN_ROWS < total {
        found.select_nth_unstable_by(offset + SCREEN_ROWS, order);
        found.truncate(offset + SCREEN_ROWS);
    }
    found.sort_unstable_by(order);
    Json(json!({
        "total": total,
        "offset": offset,
        "step": SCREEN_ROWS,
        "age_seconds": reading.finished.elapsed().as_secs_f64(),
        "rows": found[offset..].iter().map(|&index| &all[index]).collect::<Vec<_>>(),
    }))
    .into_response()
}
