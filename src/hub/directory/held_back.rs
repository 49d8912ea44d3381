//! What publishers say that they have not sent for lack of demand, so that listings show it.

use rustc_hash::FxHashMap;

use super::flows::Flows;
use crate::hub::message::ConnectionKey;
use crate::ledger::{DropReason, Drops};
use crate::time::Time;
use crate::wire::control::{HELD_BACK_INTERVAL, HeldBackCounts, HeldBackReport};
use crate::wire::frame::FlowId;

/// By generation.
#[derive(Default)]
pub struct HeldBackFlows(FxHashMap<u64, HeldBack>);

#[derive(Clone, Copy, Default)]
pub struct HeldBack {
    no_subscriber: u64,
    downsampled: u64,
    rate_hz: f32,
    /// Until its next report is overdue, the publisher is taken to go on at that rate.
    pub active_until: Time,
}

impl HeldBack {
    pub fn drops(&self) -> Drops {
        let mut drops = Drops::default();
        drops.add(DropReason::NoSubscriber, self.no_subscriber);
        drops.add(DropReason::Downsampled, self.downsampled);
        drops
    }

    pub fn rate_hz(&self, now: Time) -> f64 {
        if now < self.active_until { self.rate_hz.into() } else { 0.0 }
    }
}

impl HeldBackFlows {
    pub fn handle_report(
        &mut self,
        now: Time,
        from: ConnectionKey,
        report: HeldBackReport,
        flows: &Flows,
    ) {
        for HeldBackCounts(channel, epoch, no_subscriber, downsampled, rate_hz) in report.flows {
            let flow = flows.on_channel(FlowId { channel, epoch });
            let Some(flow) = flow.filter(|it| it.publisher.is_some_and(|it| it.connection == from))
            else {
                continue;
            };
            let held = self.0.entry(flow.generation).or_default();
            held.no_subscriber = held.no_subscriber.saturating_add(no_subscriber.into());
            held.downsampled = held.downsampled.saturating_add(downsampled.into());
            held.rate_hz = rate_hz.clamp(0.0, f32::MAX);
            held.active_until = now + HELD_BACK_INTERVAL * 3 / 2;
        }
    }

    /// The publisher will now hold back more or less than it has reported.
    pub fn handle_new_audience(&mut self, generation: u64) {
        self.0.entry(generation).and_modify(|held| held.rate_hz = 0.0);
    }

    pub fn get(&self, generation: u64) -> Option<HeldBack> {
        self.0.get(&generation).copied()
    }

    pub fn forget(&mut self, generation: u64) {
        self.0.remove(&generation);
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }
}
