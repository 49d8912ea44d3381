//! The last few minutes of a hub's counters, so that the status page opens with its charts drawn.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde::Serialize;
use tokio::time::{Instant, MissedTickBehavior};

use crate::ledger::DropReason;
use crate::server::observer::Observer;
use crate::server::stats::Stats;

const INTERVAL: Duration = Duration::from_secs(1);
const KEPT_POINTS: usize = 300;
/// Clients report some drops only every 5 s, so the rates of drops are taken over two such times.
const KEPT_SAMPLES: usize = 10;
/// A hub whose threads have not all answered for this long is not healthy.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct History(Arc<Mutex<Record>>);

pub struct Record {
    answered: Instant,
    pub latest: Option<Stats>,
    /// The samples before the latest, oldest first.
    pub earlier: VecDeque<Stats>,
    pub points: VecDeque<Point>,
}

/// One interval. Amounts are for a second.
#[derive(Clone, Copy, Serialize)]
pub struct Point {
    pub uptime_seconds: f64,
    received: f32,
    sent: f32,
    /// Whole messages, less those that no one wanted.
    dropped: f32,
    /// Those that had no subscriber, were thinned out, or were held.
    unwanted: f32,
    bytes_received: f32,
    bytes_sent: f32,
    p50_us: Option<f32>,
    p99_us: Option<f32>,
}

/// Whether a drop is what someone asked for, or follows from there being no subscriber.
pub fn is_intended(reason: DropReason) -> bool {
    matches!(reason, DropReason::NoSubscriber | DropReason::Downsampled | DropReason::Held)
}

impl History {
    pub fn start(observer: &Observer) -> History {
        let record = Record {
            answered: Instant::now(),
            latest: None,
            earlier: [].into(),
            points: [].into(),
        };
        let history = History(Arc::new(Mutex::new(record)));
        let (shared, source) = (history.clone(), observer.clone());
        observer.spawn(async move {
            let mut ticks = tokio::time::interval(INTERVAL);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            loop {
                ticks.tick().await;
                let stats = source.stats().await;
                shared.record().add(stats);
            }
        });
        history
    }

    pub fn record(&self) -> MutexGuard<'_, Record> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn silence(&self) -> Duration {
        self.record().answered.elapsed()
    }

    /// Each sample takes an answer from every shard and from the control thread.
    pub fn is_healthy(&self) -> bool {
        self.silence() < LONGEST_SILENCE
    }
}

impl Record {
    fn add(&mut self, stats: Stats) {
        self.answered = Instant::now();
        if self.points.len() == KEPT_POINTS {
            self.points.pop_front();
        }
        self.points.extend(self.latest.as_ref().map(|before| Point::between(before, &stats)));
        self.earlier.extend(self.latest.replace(stats));
        if self.earlier.len() > KEPT_SAMPLES {
            self.earlier.pop_front();
        }
    }
}

/// How fast a counter rose between two samples.
pub fn rate(before: &Stats, after: &Stats, count: impl Fn(&Stats) -> u64) -> f64 {
    let seconds = (after.uptime_seconds - before.uptime_seconds).max(1e-3);
    count(after).saturating_sub(count(before)) as f64 / seconds
}

impl Point {
    fn between(before: &Stats, after: &Stats) -> Point {
        let rate = |count: fn(&Stats) -> u64| rate(before, after, count) as f32;
        let times = after.time_in_hub.since(&before.time_in_hub);
        Point {
            uptime_seconds: after.uptime_seconds,
            received: rate(|stats| stats.ledger.received + stats.ledger.published),
            sent: rate(|stats| stats.ledger.sent),
            dropped: rate(|stats| {
                // A command receiver takes only the newest command, by design.
                let at_clients = stats.client_drops.iter();
                let at_clients = at_clients.filter(|(reason, _)| *reason != DropReason::Superseded);
                let drops = stats.ledger.drops.iter().chain(at_clients);
                let lost = drops.filter(|&(it, _)| it.ends_message() && !is_intended(it));
                lost.map(|(_, count)| count).sum()
            }),
            unwanted: rate(|stats| {
                let drops = stats.ledger.drops.iter().chain(stats.client_drops.iter());
                drops.filter(|drop| is_intended(drop.0)).map(|drop| drop.1).sum()
            }),
            bytes_received: rate(|stats| stats.bytes_received),
            bytes_sent: rate(|stats| stats.bytes_sent),
            p50_us: times.quantile_us(0.5).map(|micros| micros as f32),
            p99_us: times.quantile_us(0.99).map(|micros| micros as f32),
        }
    }
}
