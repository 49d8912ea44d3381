//! `/metrics`. The series depend on the shards and on the cap for robots, never on the traffic.

mod exposition;
mod hub;
mod robots;

use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use axum::routing::{MethodRouter, get};
use tokio::sync::Mutex;

use super::cache::{Cache, Pace};
use crate::server::observer::Observer;
use exposition::Exposition;
use robots::Robots;

const PACE: Pace = Pace {
    least_rest: Duration::from_millis(50),
    most_rest: Duration::from_secs(2),
    idle: Duration::ZERO,
};

struct Scraper {
    observer: Observer,
    most_robots: usize,
    robots: Mutex<Robots>,
    text: Cache<Bytes>,
}

pub fn route(observer: Observer, most_robots: usize) -> MethodRouter {
    let (robots, text) = (Mutex::default(), Cache::new(PACE));
    get(scrape).with_state(Arc::new(Scraper { observer, most_robots, robots, text }))
}

async fn scrape(State(scraper): State<Arc<Scraper>>) -> impl IntoResponse {
    let reading = scraper.text.fresh(Box::pin(scraper.clone().read())).await;
    ([(header::CONTENT_TYPE, exposition::CONTENT_TYPE)], reading.value.clone())
}

impl Scraper {
    async fn read(self: Arc<Self>) -> Bytes {
        let (mut robots, mut out) = (self.robots.lock().await, Exposition::default());
        hub::describe(&self.observer.stats().await, &mut out);
        if self.most_robots > 0
            && let Err(error) = robots.describe(&self.observer, self.most_robots, &mut out).await
        {
            tracing::error!("the metrics have no series for robots: {error}");
        }
        out.text.into()
    }
}
