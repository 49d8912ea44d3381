//! When to let datagrams pile up before looking at the sockets. It reads no clock and does no I/O.
//!
//! A wake-up costs several times what a datagram does, so a crowd of independent senders is served
//! once a window. Traffic that waits for the hub must not be, since a pause slows it and saves
//! nothing. Three signs give that away: it comes from one or two peers, it fills a window, or
//! its rate collapses when gathering is tried.

use std::time::Duration;

use crate::time::Time;

/// Rates are judged over a period of this many windows.
const PERIOD_WINDOWS: u32 = 32;

/// The wake-ups and sends that a window must save for gathering to start, and to go on. Less is not
/// worth the delay.
const START_SAVING: f64 = 2.0;
const STOP_SAVING: f64 = 1.0;

/// A trial that leaves less than this share of the rate shows that senders wait for replies.
const KEPT_RATE_SHARE: f64 = 0.6;

/// Each failed trial doubles the periods until the next, up to this.
const MAX_REST_PERIODS: u32 = 256;

/// Gathering hides what the rate would be without it, so it stops to look after this many periods.
const RECHECK_PERIODS: u32 = 512;

/// A window that brings more takes so long to handle that its wake-up no longer counts.
const BULK_BYTES: f64 = (128 << 10) as f64;

/// About what the kernel charges a socket's buffer for an arrival, beyond its bytes.
const ARRIVAL_OVERHEAD_BYTES: usize = 1024;

/// What one look at the sockets brought. A GRO run is one arrival.
#[derive(Clone, Copy, Debug, Default)]
pub struct Batch {
    pub arrivals: usize,
    /// Arrivals from neither of the two peers heard before.
    pub crowd_arrivals: usize,
    pub bytes: usize,
    /// More may be waiting in the kernel.
    pub has_backlog: bool,
}

pub struct Gather {
    window: Duration,
    /// The most that a window may put in a socket's buffer.
    budget_bytes: usize,
    mode: Mode,
    rest_periods: u32,
    period_start: Time,
    period: Batch,
    /// The batches of this period that brought something, and the sends.
    cycles: usize,
    sends: usize,
    /// Whether the last batch opened a window.
    is_open: bool,
}

#[derive(Clone, Copy)]
enum Mode {
    Prompt { periods_to_rest: u32 },
    Trial { prompt_rate: f64 },
    Gathering { periods_left: u32 },
}

impl Gather {
    pub fn new(window: Duration, socket_buffer_bytes: usize, now: Time) -> Gather {
        Gather {
            window,
            budget_bytes: socket_buffer_bytes / 4,
            mode: Mode::Prompt { periods_to_rest: 0 },
            rest_periods: 0,
            period_start: now,
            period: Batch::default(),
            cycles: 0,
            sends: 0,
            is_open: false,
        }
    }

    /// How long to leave the sockets alone, once the last batch is done with. The time spent on
    /// that batch comes on top, so a busier shard gets fuller batches.
    pub fn pause(&self) -> Option<Duration> {
        self.is_open.then_some(self.window)
    }

    #[inline]
    pub fn count_sends(&mut self, sends: usize) {
        self.sends = self.sends.saturating_add(sends);
    }

    pub fn record(&mut self, now: Time, batch: Batch) {
        if self.window.is_zero() {
            return;
        }
        self.period += batch;
        self.cycles += usize::from(batch.arrivals > 0);
        let elapsed = now.since(self.period_start);
        if elapsed >= self.window.saturating_mul(PERIOD_WINDOWS) {
            self.mode = self.next_mode(elapsed.div_duration_f64(self.window));
            self.period_start = now;
            (self.period, self.cycles, self.sends) = (Batch::default(), 0, 0);
        }
        self.is_open = !matches!(self.mode, Mode::Prompt { .. })
            && batch.arrivals > 0
            && !batch.has_backlog
            && batch.buffer_bytes() <= self.budget_bytes;
    }

    fn next_mode(&mut self, windows: f64) -> Mode {
        let rate = self.period.crowd_arrivals as f64 / windows;
        // Each arrival after a window's first would have had a cycle of its own.
        let saving =
            (rate - 1.0) * (1.0 + (self.sends as f64 / self.cycles.max(1) as f64).max(1.0));
        let is_bulk = self.period.bytes as f64 / windows > BULK_BYTES
            || self.period.buffer_bytes() as f64 / windows > self.budget_bytes as f64;
        match self.mode {
            Mode::Prompt { periods_to_rest: 0 } if saving >= START_SAVING && !is_bulk => {
                Mode::Trial { prompt_rate: rate }
            }
            Mode::Prompt { periods_to_rest } => Mode::Prompt {
                periods_to_rest: periods_to_rest.saturating_sub(windows as u32 / PERIOD_WINDOWS),
            },
            Mode::Trial { prompt_rate } if rate < prompt_rate * KEPT_RATE_SHARE => {
                self.rest_periods = (self.rest_periods * 2).clamp(1, MAX_REST_PERIODS);
                Mode::Prompt { periods_to_rest: self.rest_periods }
            }
            _ if saving < STOP_SAVING || is_bulk => Mode::Prompt { periods_to_rest: 0 },
            Mode::Trial { .. } => {
                self.rest_periods = 0;
                Mode::Gathering { periods_left: RECHECK_PERIODS }
            }
            Mode::Gathering { periods_left: 0 } => Mode::Prompt { periods_to_rest: 0 },
            Mode::Gathering { periods_left } => Mode::Gathering { periods_left: periods_left - 1 },
        }
    }
}

impl Batch {
    pub fn buffer_bytes(&self) -> usize {
        self.bytes + self.arrivals * ARRIVAL_OVERHEAD_BYTES
    }
}

impl std::ops::AddAssign for Batch {
    fn add_assign(&mut self, other: Batch) {
        self.arrivals += other.arrivals;
        self.crowd_arrivals += other.crowd_arrivals;
        self.bytes += other.bytes;
        self.has_backlog |= other.has_backlog;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WINDOW: Duration = Duration::from_micros(250);

    /// An arrival every `gap_us`, of which at most `in_flight` can wait for the hub.
    #[derive(Clone, Copy)]
    struct Traffic {
        gap_us: u64,
        in_flight: usize,
        bytes: usize,
        is_crowd: bool,
        subscribers: usize,
    }

    const FLEET: Traffic =
        Traffic { gap_us: 10, in_flight: usize::MAX, bytes: 174, is_crowd: true, subscribers: 1 };

    struct Shard {
        gather: Gather,
        now: Time,
    }

    impl Shard {
        fn new(window: Duration, socket_buffer_bytes: usize) -> Shard {
            let now = Time::default();
            Shard { gather: Gather::new(window, socket_buffer_bytes, now), now }
        }

        /// The share of `seconds` that was spent gathering.
        fn run(&mut self, traffic: Traffic, seconds: u64) -> f64 {
            let (gap, length) =
                (Duration::from_micros(traffic.gap_us), Duration::from_secs(seconds));
            let end = self.now + length;
            let mut paused = Duration::ZERO;
            while self.now < end {
                let pause = self.gather.pause().unwrap_or_default();
                assert!(pause <= self.gather.window);
                paused += pause;
                let due = (pause.div_duration_f64(gap).round() as usize).max(1);
                self.now = self.now + gap * due as u32;
                let arrivals = due.min(traffic.in_flight);
                let crowd_arrivals = if traffic.is_crowd { arrivals } else { 0 };
                let bytes = arrivals * traffic.bytes;
                let batch = Batch { arrivals, crowd_arrivals, bytes, has_backlog: false };
                self.gather.record(self.now, batch);
                self.gather.count_sends(traffic.subscribers);
            }
            paused.div_duration_f64(length)
        }
    }

    fn shard() -> Shard {
        Shard::new(WINDOW, 8 << 20)
    }

    #[test]
    fn a_crowd_is_gathered() {
        assert!(shard().run(FLEET, 10) > 0.99);
        assert!(shard().run(Traffic { gap_us: 120, ..FLEET }, 10) > 0.99);
        assert!(shard().run(Traffic { gap_us: 50, bytes: 6000, ..FLEET }, 10) > 0.99);
    }

    #[test]
    fn light_traffic_a_lone_pair_and_bulk_runs_are_never_held() {
        assert_eq!(shard().run(Traffic { gap_us: 1000, ..FLEET }, 1), 0.0);
        assert_eq!(shard().run(Traffic { is_crowd: false, ..FLEET }, 1), 0.0);
        assert_eq!(shard().run(Traffic { bytes: 60_000, gap_us: 50, ..FLEET }, 1), 0.0);
    }

    #[test]
    fn a_thin_crowd_is_gathered_only_if_each_message_goes_to_many() {
        let thin = Traffic { gap_us: 160, ..FLEET };
        assert_eq!(shard().run(thin, 1), 0.0);
        assert!(shard().run(Traffic { subscribers: 20, ..thin }, 1) > 0.5);
    }

    #[test]
    fn a_zero_window_turns_it_off() {
        assert_eq!(Shard::new(Duration::ZERO, 8 << 20).run(FLEET, 1), 0.0);
    }

    #[test]
    fn a_window_that_would_crowd_the_socket_buffer_is_not_used() {
        assert_eq!(Shard::new(WINDOW * 8, 425_984).run(FLEET, 1), 0.0);
    }

    #[test]
    fn senders_that_wait_for_replies_are_seldom_held_even_after_a_crowd() {
        let callers = Traffic { in_flight: 8, ..FLEET };
        let mut shard = shard();
        assert!(shard.run(callers, 10) < 0.02);
        assert!(shard.run(FLEET, 10) > 0.75);
        shard.run(callers, 5);
        assert!(shard.run(callers, 10) < 0.02);
    }

    #[test]
    fn a_backlog_or_silence_opens_no_window() {
        let one = Batch { arrivals: 1, crowd_arrivals: 1, bytes: 174, has_backlog: false };
        let mut shard = shard();
        shard.run(FLEET, 1);
        for (batch, pause) in [
            (one, Some(WINDOW)),
            (Batch { has_backlog: true, ..one }, None),
            (Batch::default(), None),
        ] {
            shard.gather.record(shard.now, batch);
            assert_eq!(shard.gather.pause(), pause);
        }
        let later = shard.now + Duration::from_secs(1);
        shard.gather.record(later, one);
        assert_eq!(shard.gather.pause(), None);
    }
}
