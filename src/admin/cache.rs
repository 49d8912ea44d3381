//! Shares one reading of the hub between requests, so that its cost does not grow with them.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep, sleep_until};

/// After a reading, the hub is left alone for this many times as long as it took.
const REST_FACTOR: u32 = 5;
/// How long a reading that is due for renewal is still shown, and its memory kept.
const GRACE: Duration = Duration::from_secs(5);

/// The least and the most time between two readings.
#[derive(Clone, Copy)]
pub struct Pace {
    pub rest: (Duration, Duration),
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
    pub async fn recent(&self, read: impl Future<Output = T> + Send + 'static) -> Arc<Reading<T>> {
        let mut latest = self.latest.subscribe();
        if let Ok(turn) = self.turn.clone().try_lock_owned()
            && Instant::now() >= *turn
        {
            self.renew(turn, read);
        }
        let found = latest.wait_for(Option::is_some).await.ok().and_then(|found| found.clone());
        found.expect("the cache outlives its callers")
    }

    /// A reading that started no earlier than this call.
    pub async fn fresh(&self, read: impl Future<Output = T> + Send + 'static) -> Arc<Reading<T>> {
        let (asked, mut latest) = (Instant::now(), self.latest.subscribe());
        let is_fresh = move |found: &Option<Arc<Reading<T>>>| {
            found.as_ref().is_some_and(|reading| reading.started >= asked)
        };
        let turn = self.turn.clone().lock_owned().await;
        match is_fresh(&latest.borrow()) {
            true => drop(turn),
            false => self.renew(turn, read),
        }
        let found = latest.wait_for(is_fresh).await.ok().and_then(|found| found.clone());
        found.expect("the cache outlives its callers")
    }

    /// In a task of its own, so that a caller who hangs up wastes no reading.
    fn renew(
        &self,
        mut turn: tokio::sync::OwnedMutexGuard<Instant>,
        read: impl Future<Output = T> + Send + 'static,
    ) {
        let (latest, Pace { rest: (least, most), idle }) = (self.latest.clone(), self.pace);
        tokio::spawn(async move {
            sleep_until(*turn).await;
            let started = Instant::now();
            let (value, finished) = (read.await, Instant::now());
            let rest = ((finished - started).saturating_sub(idle) * REST_FACTOR).clamp(least, most);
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

    fn counting(readings: &Arc<AtomicU32>) -> impl Future<Output = u32> + use<> {
        let readings = readings.clone();
        async move { readings.fetch_add(1, Ordering::Relaxed) + 1 }
    }

    fn resting(rest: Duration) -> (Cache<u32>, Arc<AtomicU32>) {
        (Cache::new(Pace { rest: (rest, rest), idle: Duration::ZERO }), Arc::default())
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
