//! Holds back the messages that no subscriber wants, and tells the hub how many there were.

mod gate;

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;

pub use gate::Demand;

use crate::ledger::Ledger;
use crate::time::Time;
use crate::wire::control::{HELD_BACK_INTERVAL, HeldBackReport};
use crate::wire::frame::FlowId;
use gate::Gate;

/// It needs no timer, since heartbeats come about this often.
const SWEEP_INTERVAL: Duration = Duration::from_millis(400);

#[derive(Default)]
pub struct HeldBack {
    /// A flow that is wanted in full has none, once its counts have been reported.
    gates: BTreeMap<FlowId, Entry>,
    next_sweep: Time,
    next_report: Time,
}

struct Entry {
    gate: Gate,
    has_reported: bool,
}

impl HeldBack {
    /// True if the message is to be sent now.
    pub fn admit(&mut self, flow: FlowId, origin: Time, bytes: &[u8], ledger: &mut Ledger) -> bool {
        self.gates.get_mut(&flow).is_none_or(|it| it.gate.admit(origin, bytes, ledger))
    }

    /// Gives the kept messages that are to be sent now, with their origins.
    pub fn set_demand(
        &mut self,
        flow: FlowId,
        ttl: Option<Duration>,
        demand: Demand,
        since: Time,
        ledger: &mut Ledger,
    ) -> Vec<(Time, Bytes)> {
        if self.gates.is_empty() {
            (self.next_sweep, self.next_report) = (Time::LONG_AGO, Time::LONG_AGO);
        }
        let new = || Entry { gate: Gate::new(ttl), has_reported: false };
        let entry = self.gates.entry(flow).or_insert_with(new);
        entry.has_reported = false;
        entry.gate.set_demand(demand, since, ledger)
    }

    pub fn keeps_any(&self, flow: FlowId) -> bool {
        self.gates.get(&flow).is_some_and(|it| it.gate.kept() > 0)
    }

    /// The flow is ending.
    pub fn remove(&mut self, flow: FlowId, ledger: &mut Ledger) {
        self.gates.remove(&flow).into_iter().for_each(|mut it| it.gate.drop_all(ledger));
    }

    pub fn kept(&self) -> u64 {
        self.gates.values().map(|it| it.gate.kept() as u64).sum()
    }

    /// Drops what has been kept for long enough. One report is for all flows, and the first after
    /// a change of demand does not wait for its turn.
    #[inline]
    pub fn sweep(&mut self, now: Time, ledger: &mut Ledger) -> Option<HeldBackReport> {
        if self.gates.is_empty() || now < self.next_sweep {
            return None;
        }
        self.next_sweep = now + SWEEP_INTERVAL;
        self.gates.values_mut().for_each(|it| it.gate.expire(now, ledger));
        let is_turn = now >= self.next_report;
        let is_due = |it: &Entry| it.gate.has_report() && (is_turn || !it.has_reported);
        let report = self.gates.values().any(is_due).then(|| self.take_report(now));
        self.gates.retain(|_, it| !it.gate.is_open() || it.gate.has_report());
        report
    }

    fn take_report(&mut self, now: Time) -> HeldBackReport {
        self.next_report = now + HELD_BACK_INTERVAL;
        let flows = self.gates.iter_mut().filter_map(|(&flow, entry)| {
            entry.gate.take_report(flow).inspect(|_| entry.has_reported = true)
        });
        HeldBackReport { flows: flows.collect() }
    }
}
