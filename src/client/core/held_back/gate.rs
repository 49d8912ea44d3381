//! Decides which of one flow's messages are wanted, and keeps the others for a short while, since
//! word of a subscriber that wants them may be on its way.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;

use crate::flow::rate::Downsampler;
use crate::ledger::{DropReason, Ledger};
use crate::time::Time;
use crate::wire::control::{Audience, HeldBackCounts};
use crate::wire::frame::FlowId;

/// Time for an AUDIENCE to cross a long path, and to be sent again if it is lost.
const LONGEST_KEPT: Duration = Duration::from_secs(2);
/// Past this the oldest go, but never the newest.
const MAX_KEPT_BYTES: usize = 4 << 20;
const OVERHEAD_BYTES: usize = 64;
/// The hub thins again, by its own clock. If that ran faster than this rate, the hub would keep
/// losing step and drop up to a fifth. So this is just over the drift that clocks may have.
const HEADROOM: f64 = 1.001;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Demand {
    Nothing,
    AtMostHz(f64),
    Everything,
}

impl From<Audience> for Demand {
    fn from(audience: Audience) -> Demand {
        match (audience.subscribed, audience.max_rate_hz) {
            (true, None) => Demand::Everything,
            (true, Some(rate)) if rate > 0.0 => Demand::AtMostHz(rate),
            _ => Demand::Nothing,
        }
    }
}

pub struct Gate {
    demand: Demand,
    downsampler: Option<Downsampler>,
    keep_for: Duration,
    /// With their origins. All are newer than the last message that was sent.
    kept: VecDeque<(Time, Bytes)>,
    kept_bytes: usize,
    unreported: Option<Unreported>,
}

struct Unreported {
    no_subscriber: u32,
    downsampled: u32,
    first_origin: Time,
    last_origin: Time,
}

impl Gate {
    pub fn new(ttl: Option<Duration>) -> Gate {
        Gate {
            demand: Demand::Everything,
            downsampler: None,
            keep_for: ttl.unwrap_or(LONGEST_KEPT).min(LONGEST_KEPT),
            kept: VecDeque::new(),
            kept_bytes: 0,
            unreported: None,
        }
    }

    /// True if the message is to be sent now.
    pub fn admit(&mut self, origin: Time, bytes: &[u8], ledger: &mut Ledger) -> bool {
        self.offer(origin, || Bytes::copy_from_slice(bytes), ledger)
    }

    /// Gives the kept messages that are wanted after all, of those published from `since` on.
    pub fn set_demand(
        &mut self,
        demand: Demand,
        since: Time,
        ledger: &mut Ledger,
    ) -> Vec<(Time, Bytes)> {
        self.drop_before(since, ledger);
        self.demand = demand;
        self.downsampler = match demand {
            Demand::AtMostHz(rate) => Some(Downsampler::new(rate * HEADROOM)),
            _ => None,
        };
        self.kept_bytes = 0;
        let kept = std::mem::take(&mut self.kept).into_iter();
        kept.filter(|(origin, bytes)| self.offer(*origin, || bytes.clone(), ledger)).collect()
    }

    pub fn expire(&mut self, now: Time, ledger: &mut Ledger) {
        self.drop_before(now - self.keep_for, ledger);
    }

    pub fn drop_all(&mut self, ledger: &mut Ledger) {
        self.drop_before(Time::NEVER, ledger);
    }

    pub fn kept(&self) -> usize {
        self.kept.len()
    }

    pub fn is_open(&self) -> bool {
        self.demand == Demand::Everything
    }

    pub fn has_report(&self) -> bool {
        self.unreported.is_some()
    }

    pub fn take_report(&mut self, flow: FlowId) -> Option<HeldBackCounts> {
        let Unreported { no_subscriber, downsampled, first_origin, last_origin } =
            self.unreported.take()?;
        let (intervals, span) = (no_subscriber + downsampled - 1, last_origin.since(first_origin));
        // Over less time, a burst would pass for a rate.
        let is_steady = span >= self.keep_for.min(Duration::from_millis(100)) && !self.is_open();
        let rate_hz = if is_steady { intervals as f32 / span.as_secs_f32() } else { 0.0 };
        let rate_hz = (rate_hz * 100.0).round() / 100.0;
        Some(HeldBackCounts(flow.channel, flow.epoch, no_subscriber, downsampled, rate_hz))
    }

    fn offer(&mut self, origin: Time, copy: impl FnOnce() -> Bytes, ledger: &mut Ledger) -> bool {
        if self.is_open() || self.downsampler.as_mut().is_some_and(|it| it.admit(origin)) {
            // No message may follow a newer one.
            self.drop_all(ledger);
            return true;
        }
        let bytes = copy();
        self.kept_bytes += bytes.len() + OVERHEAD_BYTES;
        self.kept.push_back((origin, bytes));
        while self.kept_bytes > MAX_KEPT_BYTES && self.kept.len() > 1 {
            self.drop_oldest(ledger);
        }
        false
    }

    fn drop_before(&mut self, time: Time, ledger: &mut Ledger) {
        while self.kept.front().is_some_and(|&(origin, _)| origin < time) {
            self.drop_oldest(ledger);
        }
    }

    fn drop_oldest(&mut self, ledger: &mut Ledger) {
        let Some((origin, bytes)) = self.kept.pop_front() else { return };
        self.kept_bytes -= bytes.len() + OVERHEAD_BYTES;
        let none = Unreported {
            no_subscriber: 0,
            downsampled: 0,
            first_origin: origin,
            last_origin: origin,
        };
        let unreported = self.unreported.get_or_insert(none);
        let (reason, count) = match self.demand {
            Demand::Nothing => (DropReason::NoSubscriber, &mut unreported.no_subscriber),
            _ => (DropReason::Downsampled, &mut unreported.downsampled),
        };
        *count += 1;
        unreported.last_origin = origin;
        ledger.drops.add(reason, 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(millis: u64) -> Time {
        Time::default() + Duration::from_millis(millis)
    }

    #[test]
    fn a_new_subscriber_gets_what_was_published_since_it_came_and_the_rest_is_counted() {
        let (mut gate, ledger) = (Gate::new(None), &mut Ledger::default());
        gate.set_demand(Demand::Nothing, at(0), ledger);
        (0..10).for_each(|n| assert!(!gate.admit(at(100 * n), &[n as u8], ledger)));
        let released = gate.set_demand(Demand::Everything, at(800), ledger);
        assert_eq!(released, [(at(800), vec![8].into()), (at(900), vec![9].into())]);
        assert_eq!((ledger.drops.get(DropReason::NoSubscriber), gate.kept()), (8, 0));
    }

    #[test]
    fn what_is_kept_is_bounded_in_time_and_in_bytes() {
        let (mut gate, ledger) = (Gate::new(Some(Duration::from_secs(60))), &mut Ledger::default());
        gate.set_demand(Demand::Nothing, at(0), ledger);
        (0..10).for_each(|n| _ = gate.admit(at(100 * n), &vec![0; 1_000_000], ledger));
        assert_eq!(gate.kept(), 4);
        gate.admit(at(1000), &vec![0; 2 * MAX_KEPT_BYTES], ledger);
        assert_eq!(gate.kept(), 1);
        gate.expire(at(1001) + LONGEST_KEPT, ledger);
        let HeldBackCounts(.., no_subscriber, 0, rate_hz) =
            gate.take_report(FlowId::CONTROL).unwrap()
        else {
            panic!()
        };
        assert_eq!((no_subscriber, rate_hz, gate.kept_bytes), (11, 10.0, 0));
    }

    #[test]
    fn thinning_again_at_the_hub_leaves_the_rate_that_was_asked() {
        let random = &mut fastrand::Rng::with_seed(1);
        for source_hz in [10.0, 10.3, 11.0, 12.5, 13.0, 15.0, 17.0, 20.0, 21.0, 30.0, 100.0] {
            for (jitter, drift) in [(0.0, 0.0), (0.0, 4e-4), (0.0, -4e-4), (0.3, 0.0)] {
                let (mut gate, ledger) = (Gate::new(None), &mut Ledger::default());
                gate.set_demand(Demand::AtMostHz(10.0), at(0), ledger);
                let (mut hub, mut sent, mut delivered) = (Downsampler::new(10.0), 0, 0);
                let time = |seconds| Time::default() + Duration::from_secs_f64(seconds);
                hub.admit(time(random.f64() / 10.0));
                for n in 0..(source_hz * 100.0) as u32 {
                    let seconds = 0.1 + (f64::from(n) + jitter * random.f64()) / source_hz;
                    if gate.admit(time(seconds), &[], ledger) {
                        sent += 1;
                        delivered += u32::from(hub.admit(time(seconds * (1.0 + drift))));
                    }
                }
                assert!(sent <= 1003 && delivered >= 940, "{source_hz} Hz: {sent}, {delivered}");
            }
        }
    }
}
