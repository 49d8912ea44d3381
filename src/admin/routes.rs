//! The paths, and what every reply has in common.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{HeaderName, HeaderValue, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::routing::get;

use super::access::Access;
use super::api::{self, unavailable};
use super::metrics;
use crate::server::observer::Observer;

const ANSWER_TIME: Duration = Duration::from_secs(25);

const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: [(&str, &str, &str); 9] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/icon.svg", "image/svg+xml", include_str!("page/icon.svg")),
    ("/status.css", "text/css; charset=utf-8", include_str!("page/status.css")),
    ("/status.js", SCRIPT, include_str!("page/status.js")),
    ("/chart.js", SCRIPT, include_str!("page/chart.js")),
    ("/overview.js", SCRIPT, include_str!("page/overview.js")),
    ("/robot.js", SCRIPT, include_str!("page/robot.js")),
    ("/tables.js", SCRIPT, include_str!("page/tables.js")),
    ("/text.js", SCRIPT, include_str!("page/text.js")),
];

/// The policy lets the page load nothing from elsewhere, and turn no string into markup.
const HEADERS: [(HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
         connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
         require-trusted-types-for 'script'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "no-referrer"),
    (header::CACHE_CONTROL, "no-store"),
];

pub fn router(observer: &Observer, access: Access, robot_metrics: usize) -> Router {
    let router = FILES.into_iter().fold(api::router(observer), |router, (path, kind, text)| {
        router.route(path, get(([(header::CONTENT_TYPE, kind)], text)))
    });
    router
        .route("/metrics", metrics::route(observer.clone(), robot_metrics))
        .fallback((StatusCode::NOT_FOUND, "there are /, /metrics, /healthz and /readyz\n"))
        .layer(from_fn_with_state(Arc::new(access), guard))
}

async fn guard(State(access): State<Arc<Access>>, request: Request, next: Next) -> Response {
    let mut response = match access.refusal(request.headers()) {
        Some(refusal) => refusal,
        None => (tokio::time::timeout(ANSWER_TIME, next.run(request)).await)
            .unwrap_or_else(|_| unavailable("the hub did not answer in time")),
    };
    let headers = HEADERS.map(|(name, value)| (name, HeaderValue::from_static(value)));
    response.headers_mut().extend(headers);
    response
}
