//! The hub's health, and the JSON behind the upper half of the status page.

use std::sync::Arc;

use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};

use super::history::{History, is_intended, rate};
use crate::ledger::DropReason;
use crate::server::observer::Observer;
use crate::server::stats::Stats;

type Shared = State<Arc<Api>>;

struct Api {
    observer: Observer,
    history: History,
}

#[derive(Deserialize)]
struct Since {
    /// The uptime of the last point that the page has.
    #[serde(default)]
    after: f64,
}

pub fn router(observer: &Observer) -> Router {
    let api = Api { observer: observer.clone(), history: History::start(observer) };
    Router::new()
        .route("/healthz", get(health))
        .route("/readyz", get(readiness))
        .route("/api/overview", get(overview))
        .with_state(Arc::new(api))
        .merge(super::listings::router(observer))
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
    let (is_healthy, silence) = (api.history.is_healthy(), api.history.silence());
    let record = api.history.record();
    let Some(stats) = &record.latest else { return unavailable("the hub is starting") };
    let before = record.earlier.back().unwrap_or(stats);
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
        "age_seconds": silence.as_secs_f64(),
        "stats": stats,
        "points": points,
        "shard_rates": shards.collect::<Value>(),
        "drops": drops(record.earlier.front().unwrap_or(stats), stats),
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
