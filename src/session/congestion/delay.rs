//! Splits a round trip into the path's own delay, its jitter, and the queue that stands on it.

use std::time::Duration;

use super::delivery::Sample;
use crate::time::Time;

/// A delay must stand for this long, or it may be a hiccup of either machine. On a long path
/// it must stand for longer, since a false alarm costs more there and a late one hardly does.
const STANDING: Duration = Duration::from_millis(8);
const MOST_ZIGZAG: Duration = Duration::from_millis(16);
/// Jitter is averaged over about this many samples.
const SAMPLES: u32 = 16;
/// Random delays span about so many times their mean zigzag.
const ZIGZAGS_IN_SPAN: u32 = 10;

pub struct Delay {
    /// The round trip with nothing of ours queued. Others' queues and jitter keep it over the least.
    base: Duration,
    least: Duration,
    /// How far samples go up and straight down again. A queue rises for a while, and then falls.
    zigzag: Duration,
    /// Jitter that keeps datagrams in order hides at high rates, so the most that was seen is kept.
    most_zigzag: Duration,
    /// The same over minutes, to tell jitter from another protocol's queue.
    lasting_zigzag: Duration,
    samples: u32,
    last_samples: [Duration; 2],
    last_sent: Time,
    /// When the first sample of the next reading came back, and the quickest of them so far.
    open: Option<(Time, Sample)>,
}

impl Delay {
    pub fn new(guess: Duration) -> Delay {
        Delay {
            base: guess,
            least: Duration::MAX,
            zigzag: Duration::ZERO,
            most_zigzag: Duration::ZERO,
            lasting_zigzag: Duration::ZERO,
            samples: 0,
            last_samples: [guess; 2],
            last_sent: Time::LONG_AGO,
            open: None,
        }
    }

    /// Gives a reading now and then: the quickest of the samples since the last.
    pub fn add(&mut self, sample: Sample, is_slowed: bool) -> Option<Sample> {
        let last = sample.round_trip;
        if self.least == Duration::MAX {
            (self.base, self.last_samples) = (last, [last; 2]);
        }
        // A new least shows that the base was too high by as much.
        self.base -= self.least.min(self.base).saturating_sub(last);
        self.least = self.least.min(last);
        // Datagrams that left together queue behind each other, which is no jitter.
        if std::mem::replace(&mut self.last_sent, sample.sent) != sample.sent {
            let [first, middle] = self.last_samples;
            self.last_samples = [middle, last];
            let zigzag = middle.abs_diff(middle.clamp(first.min(last), first.max(last)));
            self.samples = (self.samples + 1).min(SAMPLES);
            let sum =
                self.zigzag * (self.samples - 1) + zigzag.min(MOST_ZIGZAG.max(self.zigzag * 5));
            self.zigzag = if is_slowed { self.zigzag } else { sum / self.samples };
            self.most_zigzag = self.most_zigzag.max(self.zigzag);
        }

        let (since, quickest) = self.open.get_or_insert((sample.arrived(), sample));
        if last <= quickest.round_trip {
            *quickest = sample;
        }
        let is_whole = sample.arrived().since(*since) >= STANDING.max(self.least / 16);
        let (_, reading) = self.open.take_if(|_| is_whole)?;
        if !is_slowed {
            self.base -= self.base.saturating_sub(reading.round_trip) / 8;
        }
        Some(reading)
    }

    /// Takes the round trip that was left when all senders had slowed down.
    pub fn rebase(&mut self, base: Duration) {
        self.lasting_zigzag = self.most_zigzag.max(self.lasting_zigzag * 63 / 64);
        (self.base, self.most_zigzag) = (base, self.zigzag);
    }

    #[inline]
    pub fn base(&self) -> Duration {
        self.base
    }

    pub fn latest(&self) -> Duration {
        self.last_samples[1]
    }

    /// The delay that is neither the path's own nor of flowhub's making.
    pub fn foreign(&self) -> Duration {
        self.base - self.least()
    }

    /// The part of that which jitter does not explain.
    pub fn others_queue(&self) -> Duration {
        self.foreign().saturating_sub(self.lasting_zigzag * ZIGZAGS_IN_SPAN * 2)
    }

    pub fn least(&self) -> Duration {
        self.least.min(self.base)
    }

    /// How far over the base jitter alone takes a round trip.
    pub fn noise(&self) -> Duration {
        // The first few samples are unlikely to show all of it.
        self.most_zigzag * (ZIGZAGS_IN_SPAN + (SAMPLES - self.samples) / 2)
    }

    /// The longest round trip that shows no queue. Where others keep a queue, as TCP does, this end
    /// may add to it in proportion, or it would get no share of the link.
    pub fn allowed(&self) -> Duration {
        self.base + self.noise().max(self.foreign() / 8).max(self.others_queue() / 2)
    }

    pub fn queue_in(&self, round_trip: Duration) -> Duration {
        round_trip.saturating_sub(self.allowed())
    }
}
