//! How much may wait in a shard's sockets, and when urgent datagrams may pass it. It reads no clock
//! and does no I/O.
//!
//! A large buffer rides out bursts. Under lasting overload it saves nothing and stays full, so all
//! that is read from it is stale. The buffer is then cut to what the shard takes in a moment, and the
//! kernel drops and counts the excess as it comes. The bypass costs less, and opens much sooner.

use std::time::Duration;

use super::gather::Batch;
use crate::time::Time;

const PERIOD: Duration = Duration::from_millis(100);
/// Periods in a row without once catching up, after which it is no burst.
const OVERLOAD_PERIODS: u32 = 5;
/// The time without such a period after which the overload is over.
const CALM: Duration = Duration::from_secs(1);
/// Senders back off and return, and each opening lets a command overtake, and so cost, an older one.
const BYPASS_CALM: Duration = Duration::from_secs(5);
/// Far below a command's TTL.
const LONGEST_WAIT: Duration = Duration::from_millis(30);
/// The bypass holds this many times more, to ride out a stall. A longer queue would outlast that TTL.
pub const BYPASS_LIMIT_FACTOR: usize = 4;
/// Room for one GRO run.
const LEAST_BYTES: usize = 64 << 10;

pub struct Overload {
    limit_bytes: Option<usize>,
    period_start: Time,
    period_bytes: usize,
    has_caught_up: bool,
    periods_behind: u32,
    last_behind: Time,
    /// The first of the batches in a row that have left a backlog.
    behind_since: Option<Time>,
    bypass_until: Time,
}

impl Overload {
    pub fn new(now: Time) -> Overload {
        Overload {
            limit_bytes: None,
            period_start: now,
            period_bytes: 0,
            has_caught_up: false,
            periods_behind: 0,
            last_behind: now,
            behind_since: None,
            bypass_until: now,
        }
    }

    /// `None` while the sockets may use their whole buffers.
    pub fn limit_bytes(&self) -> Option<usize> {
        self.limit_bytes
    }

    pub fn is_behind(&self) -> bool {
        self.behind_since.is_some()
    }

    pub fn needs_bypass(&self, now: Time) -> bool {
        now < self.bypass_until || self.limit_bytes.is_some()
    }

    /// True if the limit has changed.
    pub fn record(&mut self, now: Time, batch: Batch) -> bool {
        // A buffer that has been cut may fit in one batch, and so never leave a backlog.
        let was_full = self.limit_bytes.is_some_and(|limit| batch.buffer_bytes() >= limit / 2);
        if !batch.has_backlog && !was_full {
            (self.has_caught_up, self.behind_since) = (true, None);
        } else if now.since(*self.behind_since.get_or_insert(now)) >= LONGEST_WAIT {
            self.bypass_until = now + BYPASS_CALM;
        }
        self.period_bytes += batch.buffer_bytes();
        let elapsed = now.since(self.period_start);
        if elapsed < PERIOD {
            return false;
        }
        let before = self.limit_bytes;
        if self.has_caught_up {
            self.periods_behind = 0;
            self.limit_bytes.take_if(|_| now.since(self.last_behind) >= CALM);
        } else {
            self.periods_behind = self.periods_behind.saturating_add(1);
            self.last_behind = now;
            if before.is_some() || self.periods_behind >= OVERLOAD_PERIODS {
                let bytes = self.period_bytes as f64 * LONGEST_WAIT.div_duration_f64(elapsed);
                self.limit_bytes = Some((bytes as usize).max(LEAST_BYTES));
            }
        }
        (self.period_start, self.period_bytes, self.has_caught_up) = (now, 0, false);
        self.limit_bytes != before
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::io::inbox::SLOTS;

    const WHOLE_BUFFER: usize = 8000;
    /// The shard takes 10,000 datagrams a second.
    const COST: Duration = Duration::from_micros(100);

    fn batch(arrivals: usize) -> Batch {
        Batch {
            arrivals,
            bytes: arrivals * 174,
            has_backlog: arrivals == SLOTS,
            ..Batch::default()
        }
    }

    /// A socket's buffer, counted in datagrams, and the shard that empties it.
    struct Shard {
        overload: Overload,
        now: Time,
        waiting: usize,
        dropped: usize,
        /// The longest wait while the bypass was closed.
        longest_unaided: Option<Duration>,
    }

    impl Shard {
        fn new() -> Shard {
            let now = Time::default();
            Shard {
                overload: Overload::new(now),
                now,
                waiting: 0,
                dropped: 0,
                longest_unaided: None,
            }
        }

        fn offer(&mut self, count: usize) {
            let limit = self.overload.limit_bytes().map(|bytes| bytes / batch(1).buffer_bytes());
            let taken = count.min(limit.unwrap_or(WHOLE_BUFFER).saturating_sub(self.waiting));
            self.waiting += taken;
            self.dropped += count - taken;
        }

        /// `load` is a multiple of what the shard can take. Returns the longest wait.
        fn run(&mut self, load: f64, seconds: u64) -> Duration {
            let (end, mut longest) = (self.now + Duration::from_secs(seconds), 0);
            while self.now < end {
                longest = longest.max(self.waiting);
                if !self.overload.needs_bypass(self.now) {
                    self.longest_unaided =
                        self.longest_unaided.max(Some(COST * self.waiting as u32));
                }
                let arrivals = self.waiting.min(SLOTS);
                self.waiting -= arrivals;
                self.overload.record(self.now, batch(arrivals));
                let costs = arrivals.max(4);
                self.now = self.now + COST * costs as u32;
                self.offer((costs as f64 * load) as usize);
            }
            COST * longest as u32
        }
    }

    #[test]
    fn lasting_overload_leaves_a_short_queue_and_its_end_gives_the_buffer_back() {
        for load in [1.25, 2.0, 10.0] {
            let mut shard = Shard::new();
            shard.run(load, 3);
            assert!(shard.run(load, 20) <= LONGEST_WAIT, "at {load}");
            shard.run(0.5, 2);
            assert_eq!(shard.overload.limit_bytes(), None);
        }
    }

    #[test]
    fn the_bypass_opens_as_the_queue_begins_to_grow_and_closes_after_the_overload() {
        for load in [1.25, 2.0, 10.0] {
            let mut shard = Shard::new();
            shard.offer(2 * SLOTS);
            shard.run(0.5, 3);
            assert_eq!(shard.longest_unaided, Some(COST * 2 * SLOTS as u32));
            assert_eq!(shard.overload.bypass_until, Time::default(), "a short burst opened it");
            shard.run(load, 3);
            let waited = shard.longest_unaided.take().unwrap();
            assert!(waited < LONGEST_WAIT.mul_f64(load * 2.0), "{waited:?} at {load}");
            shard.run(load, 20);
            assert_eq!(shard.longest_unaided, None, "at {load}");
            shard.run(0.5, 6);
            assert!(!shard.overload.needs_bypass(shard.now));
        }
    }

    #[test]
    fn bursts_keep_the_whole_buffer() {
        let mut shard = Shard::new();
        for _ in 0..20 {
            shard.offer(3000);
            shard.run(0.25, 1);
        }
        assert_eq!((shard.overload.limit_bytes(), shard.dropped), (None, 0));
    }
}
