//! One direction of a client's link to the hubs, and a machine's imperfect clock.

use std::time::Duration;

use fastrand::Rng;
use flowhub::time::Time;
use rustix::time::ClockId;

use crate::cubic::{Cubic, SEGMENT_BYTES};

/// What a link does to datagrams. Probabilities are from 0 to 1.
#[derive(Clone, Copy, Debug)]
pub struct Faults {
    pub loss: f64,
    pub duplication: f64,
    pub delay: Duration,
    /// Extra delay of up to this, which reorders.
    pub jitter: Duration,
    /// The same, but no datagram passes another, as on a cellular link.
    pub ordered_jitter: Duration,
    /// The largest UDP payload that it carries. A larger one vanishes.
    pub datagram_bytes: usize,
    /// The chance that a datagram is held up by as much as a second.
    pub straggling: f64,
    /// With a first-in, first-out queue of `queue` in front of it.
    pub bytes_per_second: Option<f64>,
    pub queue: Duration,
    /// Datagrams are kept until then, and released together.
    pub held_until: Time,
    pub dark_until: Time,
}

impl Default for Faults {
    fn default() -> Faults {
        Faults {
            loss: 0.0,
            duplication: 0.0,
            delay: Duration::from_millis(1),
            jitter: Duration::ZERO,
            ordered_jitter: Duration::ZERO,
            datagram_bytes: 1472,
            straggling: 0.0,
            bytes_per_second: None,
            queue: Duration::from_secs(5),
            held_until: Time::LONG_AGO,
            dark_until: Time::LONG_AGO,
        }
    }
}

impl Faults {
    /// The backbone is a stream, whose packets have no size limit.
    pub fn backbone() -> Faults {
        Faults { datagram_bytes: usize::MAX, ..Faults::default() }
    }

    /// False if the queue is full.
    fn enqueue(&self, busy_until: &mut Time, now: Time, bytes: usize) -> bool {
        let has_room = busy_until.since(now) <= self.queue;
        if has_room {
            let sending = self.bytes_per_second.map_or(0.0, |rate| (bytes + 28) as f64 / rate);
            *busy_until = now.max(*busy_until) + Duration::from_secs_f64(sending);
        }
        has_room
    }
}

#[derive(Default)]
pub struct Link {
    pub faults: Faults,
    /// Another upload in its queue.
    pub rival: Option<Cubic>,
    busy_until: Time,
    last_arrival: Time,
    pub datagrams: u64,
    /// Those that found the queue full.
    pub overflows: u64,
}

impl Link {
    /// When each copy of a datagram arrives.
    pub fn carry(&mut self, now: Time, bytes: usize, random: &mut Rng) -> Vec<Time> {
        let (faults, busy_until) = (&self.faults, &mut self.busy_until);
        if let Some(rival) = &mut self.rival {
            rival.run_until(now, |sent| {
                let has_room = faults.enqueue(busy_until, sent, SEGMENT_BYTES);
                (busy_until.since(sent) + faults.delay * 2, has_room)
            });
        }
        self.datagrams += 1;
        if now < faults.dark_until || bytes > faults.datagram_bytes {
            return Vec::new();
        }
        if !faults.enqueue(busy_until, now, bytes) {
            self.overflows += 1;
            return Vec::new();
        }
        let mut arrival = self.busy_until.max(faults.held_until) + faults.delay;
        if !faults.ordered_jitter.is_zero() {
            arrival = self.last_arrival.max(arrival + faults.ordered_jitter.mul_f64(random.f64()));
            self.last_arrival = arrival;
        }
        let copies = if random.f64() < faults.loss {
            0
        } else {
            1 + usize::from(random.f64() < faults.duplication)
        };
        let mut copy = || {
            let is_straggler = random.f64() < faults.straggling;
            let extra = if is_straggler { Duration::from_secs(1) } else { faults.jitter };
            arrival + extra.mul_f64(random.f64())
        };
        (0..copies).map(|_| copy()).collect()
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Clock {
    pub offset_nanos: i64,
    pub drift_ppm: i64,
    /// What NTP adds to the rate of every clock but the raw one.
    pub slew_ppm: i64,
    pub suspended_nanos: i64,
}

impl Clock {
    /// NTP may be working off an offset, as fast as chrony does by default.
    pub fn new(offset_nanos: i64, drift_ppm: i64, random: &mut Rng) -> Clock {
        let slew_ppm = [0, 5000, -5000, 83_333, -83_333][random.usize(..5)];
        Clock { offset_nanos, drift_ppm, slew_ppm, suspended_nanos: 0 }
    }

    /// The kernel's clocks are simulated, and flowhub's own code makes its time from them.
    pub fn read(&self, now: Time) -> Time {
        let share = |ppm| now.nanos() / 1000 * ppm / 1000;
        let raw = now.nanos() + self.offset_nanos + share(self.drift_ppm);
        flowhub::time::Clock::new().read(|id| match id {
            ClockId::MonotonicRaw => raw,
            ClockId::Monotonic => raw + share(self.slew_ppm),
            _ => raw + share(self.slew_ppm) + self.suspended_nanos,
        })
    }

    /// A true time at which the clock reads `local` or a little more.
    pub fn when(&self, local: Time, now: Time) -> Time {
        if local == Time::NEVER {
            return local;
        }
        let ahead =
            local.since(self.read(now)).as_nanos() as f64 / (1.0 + self.drift_ppm as f64 / 1e6);
        now.plus_nanos(ahead as i64 + 10)
    }
}
