//! Shares one reading of the hub between requests, so that its cost does not grow with them.

use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::Boxed;
use tokio::sync::{Mutex, OwnedMutexGuard, watch};
use tokio::time::{Instant, sleep, sleep_until};

use crate::engine::thread::spawn_task;

/// After a reading, the hub is left alone for this many times as long as it took.
const REST_FACTOR: u32 = 5;
/// How long a reading that is due for renewal is still shown, and its memory kept.
const GRACE: Duration = Duration::from_secs(5);

/// The time between two readings.
#[derive(Clone, Copy)]
pub struct Pace {
    pub least_rest: Duration,
    pub most_rest: Duration,
    /// The part of a reading that is only waiting.
    pub idle: Duration,
}

pub struct Cache<T> {
    pace: Pace,
    latest: watch::Sender<Option<Arc<Reading<T>>>>,
    /// Held while reading. It holds the time at which the next may start.
    turn: Arc<Mutex<Instant>>,
}

pub struct Reading<T> {
    pub value: T,
    pub finished: Instant,
    started: Instant,
}

impl<T: Send + Sync + 'static> Cache<T> {
    pub fn new(pace: Pace) -> Cache<T> {
        Cache { pace, latest: watch::Sender::new(None), turn: Arc::new(Mutex::new(Instant::now())) }
    }

    /// The last reading if there is one, while a newer one is fetched if that is due.
    pub async fn recent(&self, read: Boxed<T>) -> Arc<Reading<T>> {
        if let Ok(turn) = self.turn.clone().try_lock_owned()
            && Instant::now() >= *turn
        {
            self.renew(turn, read);
        }
        self.started_since(None).await
    }

    /// A reading that started no earlier than this call.
    pub async fn fresh(&self, read: Boxed<T>) -> Arc<Reading<T>> {
        let asked = Instant::now();
        let turn = self.turn.clone().lock_owned().await;
        match self.latest.borrow().as_ref().is_some_and(|reading| reading.started >= asked) {
            true => drop(turn),
            false => self.renew(turn, read),
        }
        self.started_since(Some(asked)).await
    }

    async fn started_since(&self, earliest: Option<Instant>) -> Arc<Reading<T>> {
        let mut latest = self.latest.subscribe();
        let found =
            latest.wait_for(|it| it.as_ref().is_some_and(|it| Some(it.started) >= earliest));
        found.await.ok().and_then(|found| found.clone()).expect("the cache outlives its callers")
    }

    /// In a task of its own, so that a caller who hangs up wastes no reading.
    fn renew(&self, mut turn: OwnedMutexGuard<Instant>, read: Boxed<T>) {
        let (latest, Pace { least_rest, most_rest, idle }) = (self.latest.clone(), self.pace);
        spawn_task(async move {
            sleep_until(*turn).await;
            let started = Instant::now();
            let (value, finished) = (read.await, Instant::now());
            let work = (finished - started).saturating_sub(idle);
            let rest = (work * REST_FACTOR).clamp(least_rest, most_rest);
            *turn = finished + rest;
            latest.send_replace(Some(Arc::new(Reading { value, finished, started })));
            drop(turn);
            sleep(rest + GRACE).await;
            latest.send_if_modified(|held| held.take_if(|it| it.started == started).is_some());
        });
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::*;

    fn counting(readings: &Arc<AtomicU32>) -> Boxed<u32> {
        let readings = readings.clone();
        Box::pin(async move { readings.fetch_add(1, Ordering::Relaxed) + 1 })
    }

    fn resting(rest: Duration) -> (Cache<u32>, Arc<AtomicU32>) {
        let pace = Pace { least_rest: rest, most_rest: rest, idle: Duration::ZERO };
        (Cache::new(pace), Arc::default())
    }

    #[tokio::test]
    async fn recent_readings_are_reused_while_the_hub_rests() {
        let (cache, readings) = resting(Duration::from_secs(3600));
        for _ in 0..100 {
            assert_eq!(cache.recent(counting(&readings)).await.value, 1);
        }
    }

    #[tokio::test]
    async fn those_who_wait_together_share_a_fresh_reading() {
        let (cache, readings) = resting(Duration::from_millis(20));
        let ask = || cache.fresh(counting(&readings));
        let first = ask().await;
        let (second, third) = tokio::join!(ask(), ask());
        assert_eq!([first.value, second.value, third.value], [1, 2, 2]);
        assert!(second.started - first.finished >= Duration::from_millis(20));
    }
}
