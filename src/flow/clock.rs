//! Where the hub's clock stands relative to ours: an interval, so that doubt is never hidden.

use std::time::Duration;

use crate::flow::DRIFT_SHIFT;
use crate::time::Time;

#[derive(Clone, Copy, Debug)]
pub struct HubClock {
    /// Bounds on hub time minus local time, in nanoseconds, as they stood at `measured`.
    lowest: i64,
    highest: i64,
    measured: Time,
    drift_shift: u32,
}

impl HubClock {
    /// The hub's view of its own clock.
    pub const OWN: HubClock =
        HubClock { lowest: 0, highest: 0, measured: Time::from_nanos(0), drift_shift: 63 };

    /// The hub read `hub` at some moment between our `sent` and `received`.
    pub fn from_exchange(sent: Time, hub: Time, received: Time) -> HubClock {
        let drift = received.nanos().saturating_sub(sent.nanos()) >> DRIFT_SHIFT;
        HubClock {
            lowest: hub.nanos().saturating_sub(received.nanos()).saturating_sub(drift),
            highest: hub.nanos().saturating_sub(sent.nanos()).saturating_add(drift),
            measured: received,
            drift_shift: DRIFT_SHIFT,
        }
    }

    /// Narrows the interval. A delayed exchange is a wide one, and so changes nothing.
    pub fn handle_exchange(&mut self, sent: Time, hub: Time, received: Time) {
        let (lowest, highest) = self.bounds(received);
        *self = HubClock::from_exchange(sent, hub, received);
        // With no overlap one of the clocks has jumped, and only the new exchange holds.
        if lowest <= self.highest && self.lowest <= highest {
            self.lowest = self.lowest.max(lowest);
            self.highest = self.highest.min(highest);
        }
    }

    /// The earliest that the hub's clock can have read at `local`: the stamp for a message.
    #[inline]
    pub fn earliest_hub(&self, local: Time) -> Time {
        local.plus_nanos(self.bounds(local).0)
    }

    /// The latest that the hub's clock can read at `now`: what a stamp is tested against.
    #[inline]
    pub fn latest_hub(&self, now: Time) -> Time {
        now.plus_nanos(self.bounds(now).1)
    }

    /// The middle of the interval.
    pub fn offset_nanos(&self) -> i64 {
        self.lowest.midpoint(self.highest)
    }

    pub fn doubt(&self, now: Time) -> Duration {
        self.latest_hub(now).since(self.earliest_hub(now))
    }

    #[inline]
    fn bounds(&self, local: Time) -> (i64, i64) {
        let apart = local.nanos().saturating_sub(self.measured.nanos()).saturating_abs();
        let drift = apart >> self.drift_shift;
        (self.lowest.saturating_sub(drift), self.highest.saturating_add(drift))
    }
}
