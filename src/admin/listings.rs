//! The JSON behind the status page's tables. The hub searches and sorts, and the page gets one
//! screenful.

use std::cmp::Ordering;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use axum::extract::{Query, State};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::api::unavailable;
use super::cache::{Cache, Pace, Reading};
use super::search;
use crate::hub::Viewer;
use crate::hub::history::{Kind, Record};
use crate::identity::Role;
use crate::server::events;
use crate::server::observer::{Observer, clients, flows, links};
use crate::time::Time;
use crate::wire::control::Refusal;

const SCREEN_ROWS: usize = 50;
/// Of alarms, of events and of closed flows.
const LATEST_ROWS: usize = 1000;
/// How long a flow is listed for after it has closed.
const CLOSED_FLOW_TIME: Duration = Duration::from_secs(3600);
/// How many robots' own views keep their readings at once.
const WATCHED_ROBOTS: usize = 8;
const PACE: Pace = Pace {
    least_rest: Duration::from_millis(1500),
    most_rest: Duration::from_secs(20),
    idle: Duration::ZERO,
};
const FLOW_PACE: Pace = Pace { idle: flows::DEFAULT_WINDOW, ..PACE };

type Rows<Row> = Result<Vec<Row>, Refusal>;
type Shared = State<Arc<Listings>>;

struct Listings {
    observer: Observer,
    clients: Cache<Rows<clients::Row>>,
    units: Cache<Rows<Value>>,
    alarms: Cache<Rows<Value>>,
    of_hub: Arc<Activity>,
    of_robots: Mutex<VecDeque<Arc<Activity>>>,
}

/// The flows and events of the whole hub, or of one client.
struct Activity {
    client: Option<String>,
    flows: Cache<Rows<FlowRow>>,
    events: Cache<Rows<Record>>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum FlowRow {
    Open(flows::Row),
    Closed(Record),
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct View<Sort> {
    search: String,
    sort: Sort,
    offset: usize,
    /// Only what concerns this client.
    robot: Option<String>,
}

pub fn router(observer: &Observer) -> Router {
    let listings = Listings {
        observer: observer.clone(),
        clients: Cache::new(PACE),
        units: Cache::new(PACE),
        alarms: Cache::new(PACE),
        of_hub: Activity::new(None),
        of_robots: Mutex::default(),
    };
    Router::new()
        .route("/api/robots", get(count_robots))
        .route("/api/r2r", get(count_r2r))
        .route("/api/robot", get(describe_robot))
        .route("/api/clients", get(list_clients))
        .route("/api/flows", get(list_flows))
        .route("/api/events", get(list_events))
        .route("/api/units", get(list_units))
        .route("/api/alarms", get(list_alarms))
        .with_state(Arc::new(listings))
}

impl Activity {
    fn new(client: Option<String>) -> Arc<Activity> {
        Arc::new(Activity { client, flows: Cache::new(FLOW_PACE), events: Cache::new(PACE) })
    }
}

impl Listings {
    async fn clients(&self) -> Arc<Reading<Rows<clients::Row>>> {
        let observer = self.observer.clone();
        self.clients.recent(Box::pin(async move { observer.clients_of_all_hubs(true).await })).await
    }

    async fn units(&self) -> Arc<Reading<Rows<Value>>> {
        let observer = self.observer.clone();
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
        self.units.recent(Box::pin(read)).await
    }

    async fn alarms(&self) -> Arc<Reading<Rows<Value>>> {
        let (observer, query) = (self.observer.clone(), json!({ "limit": LATEST_ROWS }));
        let read = async move { observer.ask_r2r("/r2r/alarms", query).await.map(elements) };
        self.alarms.recent(Box::pin(read)).await
    }

    fn activity(&self, robot: &Option<String>) -> Arc<Activity> {
        if robot.is_none() {
            return self.of_hub.clone();
        }
        let mut watched = self.of_robots.lock().unwrap_or_else(PoisonError::into_inner);
        let known =
            watched.iter().position(|it| it.client == *robot).and_then(|it| watched.remove(it));
        watched.truncate(WATCHED_ROBOTS - 1);
        watched.push_front(known.unwrap_or_else(|| Activity::new(robot.clone())));
        watched[0].clone()
    }
}

/// How many robots are in each state, going by each one's best connection, and how many are held.
async fn count_robots(listings: Shared) -> Response {
    let reading = listings.clients().await;
    let mut best: HashMap<&str, (clients::State, bool)> = HashMap::new();
    for row in reading.value.iter().flatten().filter(|row| row.role == Role::Robot) {
        let (state, _) = best.entry(&row.name).or_insert((row.state, row.held));
        *state = row.state.min(*state);
    }
    let mut counts = BTreeMap::<&str, u64>::new();
    for &(state, is_held) in best.values() {
        *counts.entry(state.name()).or_default() += 1;
        is_held.then(|| *counts.entry("held").or_default() += 1);
    }
    reading.value.as_ref().map_or_else(unavailable, |_| Json(counts).into_response())
}

/// From the same readings as the lists, so that the two agree.
async fn count_r2r(listings: Shared) -> Response {
    let (units, alarms) = (listings.units().await, listings.alarms().await);
    match (&units.value, &alarms.value) {
        (Err(refusal), _) | (_, Err(refusal)) => unavailable(refusal),
        (Ok(units), Ok(alarms)) => Json(json!({
            "online": units.iter().filter(|unit| unit["online"] == true).count(),
            "units": units.len(),
            "alarms": alarms.len(),
            "has_older_alarms": alarms.len() == LATEST_ROWS,
        }))
        .into_response(),
    }
}

/// A client's connections, and how the oldest of them has done lately.
async fn describe_robot(listings: Shared, view: Query<View<String>>) -> Response {
    let reading = listings.clients().await;
    let rows =
        reading.value.iter().flatten().filter(|row| Some(&*row.name) == view.robot.as_deref());
    let mut rows = Vec::from_iter(rows);
    let age = |row: &clients::Row| row.link.as_ref().map_or(0.0, |link| link.connected_seconds);
    rows.sort_by(|a, b| a.state.cmp(&b.state).then(age(b).total_cmp(&age(a))));
    rows.truncate(SCREEN_ROWS);
    let key = rows.first().and_then(|row| row.link.as_ref()?.key);
    let samples = key.map(|key| Vec::from_iter(listings.observer.links().samples(key).copied()));
    let (samples, now) = (samples.unwrap_or_default(), Time::now());
    let points = samples.windows(2).map(|pair| {
        json!({
            "age_seconds": now.since(pair[1].at).as_secs_f64(),
            "round_trip_ms": pair[1].round_trip_ms,
            "loss": links::loss(pair[1].since(pair[0].datagrams), 1),
        })
    });
    let answer = json!({ "connections": rows, "points": points.collect::<Value>() });
    reading.value.as_ref().map_or_else(unavailable, |_| Json(answer).into_response())
}

async fn list_clients(listings: Shared, view: Query<View<clients::Sort>>) -> Response {
    let admits = |row: &clients::Row| search::finds_client(row, &view.search);
    screenful(&*listings.clients().await, view.offset, admits, |a, b| view.sort.compare(a, b))
}

async fn list_flows(listings: Shared, view: Query<View<flows::Sort>>) -> Response {
    let (observer, client) = (listings.observer.clone(), view.robot.clone());
    let read = async move {
        let query = flows::Query { client: client.clone(), ..Default::default() };
        let open = observer.flows(&query, &Viewer::default()).await?;
        let since = Some((SystemTime::now() - CLOSED_FLOW_TIME).into());
        let query = events::Query {
            robot: client,
            kinds: vec![Kind::FlowClosed],
            since,
            ..Default::default()
        };
        // The open flows are worth showing even while the disk keeps the history back.
        let closed = latest_events(&observer, query).await.unwrap_or_default();
        Ok(open
            .into_iter()
            .map(FlowRow::Open)
            .chain(closed.into_iter().map(FlowRow::Closed))
            .collect())
    };
    let reading = listings.activity(&view.robot).flows.recent(Box::pin(read)).await;
    let admits = |row: &FlowRow| match row {
        FlowRow::Open(flow) => search::finds_flow(flow, &view.search),
        FlowRow::Closed(event) => search::finds_event(event, &view.search),
    };
    let drops = |row: &FlowRow| match row {
        _ if !matches!(view.sort, flows::Sort::Drops) => 0,
        FlowRow::Open(flow) => flow.drops.values().copied().fold(0, u64::saturating_add),
        FlowRow::Closed(event) => event.drops.values().copied().fold(0, u64::saturating_add),
    };
    screenful(&reading, view.offset, admits, |a, b| match (a, b) {
        (FlowRow::Open(a), FlowRow::Open(b)) => view.sort.compare(a, b),
        _ => drops(b)
            .cmp(&drops(a))
            .then(matches!(b, FlowRow::Open(_)).cmp(&matches!(a, FlowRow::Open(_)))),
    })
}

async fn list_events(listings: Shared, view: Query<View<String>>) -> Response {
    let query = events::Query { robot: view.robot.clone(), ..Default::default() };
    let observer = listings.observer.clone();
    let read = async move { latest_events(&observer, query).await };
    let reading = listings.activity(&view.robot).events.recent(Box::pin(read)).await;
    screenful(
        &reading,
        view.offset,
        |it| search::finds_event(it, &view.search),
        |a, b| b.time.cmp(&a.time),
    )
}

async fn latest_events(observer: &Observer, query: events::Query) -> Rows<Record> {
    let query = events::Query { newest_first: true, ..query };
    Ok(observer.events(query, &Viewer::default(), LATEST_ROWS).await?.events)
}

async fn list_units(listings: Shared, view: Query<View<String>>) -> Response {
    let offline_first = |first: &Value, second: &Value| match view.sort.as_str() {
        "state" => first["online"].as_bool().cmp(&second["online"].as_bool()),
        _ => Ordering::Equal,
    };
    screenful(
        &*listings.units().await,
        view.offset,
        |it| search::finds_unit(it, &view.search),
        offline_first,
    )
}

async fn list_alarms(listings: Shared, view: Query<View<String>>) -> Response {
    let admits = |alarm: &Value| search::finds_alarm(alarm, &view.search);
    screenful(&*listings.alarms().await, view.offset, admits, |_, _| Ordering::Equal)
}

fn elements(list: Value) -> Vec<Value> {
    if let Value::Array(elements) = list { elements } else { Vec::new() }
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
