//! What quotas ask of a shard. A client with no limit on its bytes a second
//! costs one comparison a message here, and one a flush.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;

use super::connections::Connection;
use crate::flow::{FlowKind, MOST_WINDOW_BYTES};
use crate::hub::message::Allowance;
use crate::time::Time;

/// How far ahead of its rate an identity may get.
const BURST: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct MeterId(NonZeroU32);

#[derive(Default)]
pub struct Meters {
    all: Slab<Meter>,
    by_identity: HashMap<Arc<str>, MeterId>,
}

/// One identity's bytes a second, as the times by which what it has sent is paid for.
/// Best-effort data has first call, or a reliable burst would black out live telemetry.
pub struct Meter {
    identity: Arc<str>,
    connections: usize,
    bytes_per_second: f64,
    all_paid: Time,
    best_effort_paid: Time,
}

/// The span within which a count of queued bytes is no news.
pub struct QueuedBand {
    low: u64,
    width: u64,
    step: u64,
}

impl MeterId {
    fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

impl Meters {
    fn join(&mut self, identity: &Arc<str>, bytes_per_second: u64) -> MeterId {
        let id = *self.by_identity.entry(identity.clone()).or_insert_with(|| {
            let index = self.all.insert(Meter {
                identity: identity.clone(),
                connections: 0,
                bytes_per_second: 0.0,
                all_paid: Time::LONG_AGO,
                best_effort_paid: Time::LONG_AGO,
            });
            MeterId(NonZeroU32::MIN.saturating_add(index as u32))
        });
        let meter = &mut self.all[id.index()];
        meter.connections += 1;
        if std::mem::replace(&mut meter.bytes_per_second, bytes_per_second as f64)
            < bytes_per_second as f64
        {
            // A debt that was run up at a lower rate would outlast the quota's rise.
            (meter.all_paid, meter.best_effort_paid) = (Time::LONG_AGO, Time::LONG_AGO);
        }
        id
    }

    #[inline]
    pub fn meter(&self, id: MeterId) -> Option<&Meter> {
        self.all.get(id.index())
    }

    pub fn leave(&mut self, id: Option<MeterId>) {
        let Some(index) = id.map(MeterId::index) else { return };
        self.all[index].connections -= 1;
        if self.all[index].connections == 0 {
            self.by_identity.remove(&self.all.remove(index).identity);
        }
    }

    /// How much more a reliable flow may send, and whether that will grow in time.
    pub fn allowance(&self, now: Time, id: MeterId) -> (u64, bool) {
        let meter = &self.all[id.index()];
        let seconds = (now + BURST).since(meter.all_paid.max(now)).as_secs_f64();
        let allowed = (seconds * meter.bytes_per_second) as u64;
        (allowed, allowed < MOST_WINDOW_BYTES && meter.all_paid > now)
    }

    pub fn allow(&mut self, connection: &mut Connection, allowance: &Allowance) {
        let meter = allowance.bytes_per_second.map(|rate| self.join(&allowance.identity, rate));
        self.leave(std::mem::replace(&mut connection.meter, meter));
        let band = &mut connection.queued_band;
        // A band that is off zero has been reported, and must be again under the new step.
        let width = if band.low > 0 { 0 } else { allowance.step_bytes };
        *band = QueuedBand { low: band.low, width, step: allowance.step_bytes };
    }

    /// Charges a run to its publisher. False if it is dropped, which a reliable one never is.
    #[inline]
    pub fn charge(&mut self, now: Time, id: MeterId, kind: FlowKind, cost: u32) -> bool {
        if kind == FlowKind::Command {
            return true;
        }
        let meter = &mut self.all[id.index()];
        let nanos = (f64::from(cost) * 1e9 / meter.bytes_per_second) as i64;
        if kind == FlowKind::BestEffort {
            if meter.best_effort_paid >= now + BURST {
                return false;
            }
            meter.best_effort_paid = meter.best_effort_paid.max(now).plus_nanos(nanos);
        }
        meter.all_paid = meter.all_paid.max(now).plus_nanos(nanos);
        true
    }
}

impl QueuedBand {
    pub const UNWATCHED: QueuedBand = QueuedBand { low: 0, width: u64::MAX, step: u64::MAX };

    pub fn new(step: u64) -> QueuedBand {
        QueuedBand { low: 0, width: step, step }
    }

    /// The figure to report, if `bytes` has left the band.
    #[inline]
    pub fn update(&mut self, bytes: u64) -> Option<u64> {
        if bytes.wrapping_sub(self.low) < self.width {
            return None;
        }
        let reported = if bytes < self.step { 0 } else { bytes };
        self.low = reported - self.step.min(reported / 2);
        self.width = reported - self.low + self.step;
        Some(reported)
    }
}
