//! Takes a publication's unconfirmed messages from one flow to the next.

use crate::flow::{Body, Cursor, Latch, Latched, Logs, Run};
use crate::ledger::{DropReason, Ledger};
use crate::time::Time;
use crate::wire::position::Start;
use crate::wire::qos::Qos;
use crate::wire::signal::GapReason;

pub struct Handover {
    stream: u64,
    /// Some hub may have had the messages before this position.
    fresh_from: u64,
    /// The latched messages that the next flow starts with, as its request has promised.
    repeats: Option<Latched>,
}

impl Handover {
    pub fn new(stream: u64) -> Handover {
        Handover { stream, fresh_from: 0, repeats: None }
    }

    /// Moves what `flow` has not had confirmed to `held`. A hub that has closed the flow has said
    /// how much of it had come, which leaves no doubt about the rest.
    pub fn park(
        &mut self,
        now: Time,
        (flow, received_through): (Cursor, Option<u64>),
        held: &mut Cursor,
        ledger: &mut Ledger,
    ) {
        let from = received_through.filter(|_| !flow.keeps_until_confirmed());
        let from = from.map_or(0, |it| flow.position_of(it.min(flow.last_sequence()) + 1));
        let tail = flow.tail(now, &Logs::new(), from..u64::MAX);
        self.fresh_from = self.fresh_from.max(if from > 0 { from } else { tail.fresh_from });
        ledger.copied += tail.messages.saturating_sub(flow.unsent_messages(&Logs::new()));
        held.resume(tail);
        flow.pass_drops_to(now, held);
    }

    /// Where the flow that is being asked for will start.
    pub fn start(&mut self, now: Time, held: &Cursor, latch: Option<&Latch>, terms: &Qos) -> Start {
        let (logs, position) = (&Logs::new(), held.position_of(1));
        let Some(latch) = latch else {
            return Start { stream: self.stream, position, fresh_from: self.fresh_from };
        };
        let end = held.tail(now, logs, 0..u64::MAX).end();
        let repeats = latch.before(terms.keep_last as usize, (end - position) as usize);
        self.repeats = repeats.filter(|_| terms.latched);
        // Even a subscriber that knows no positions must end on the newest value.
        self.fresh_from = self.fresh_from.min(end - 1);
        let position = position.saturating_sub(self.repeats.as_ref().map_or(0, Latched::count));
        Start { stream: self.stream, position: position.max(1), fresh_from: self.fresh_from }
    }

    /// Moves all that `held` has to the flow that has been granted. Gives how many reliable messages
    /// become a gap: those that no longer fit, and any that the hub could not tell for repeats.
    pub fn open(
        &mut self,
        now: Time,
        held: Cursor,
        (flow, grant): (&mut Cursor, &Qos),
        has_positions: bool,
        ledger: &mut Ledger,
    ) -> u64 {
        let (tail, repeats) = (held.tail(now, &Logs::new(), 0..u64::MAX), self.repeats.take());
        let count = repeats.as_ref().map_or(0, Latched::count);
        let longest = grant.max_message_bytes as usize;
        flow.start_at(tail.position.saturating_sub(count).max(1));
        for repeat in repeats.iter().flat_map(Latched::runs) {
            if repeat.bytes.len() <= longest {
                ledger.copied += 1;
                flow.push(now, &repeat);
            } else {
                flow.push_gap(now, 1, GapReason::Interrupted);
            }
        }
        let mut lost = 0;
        let may_repeat = has_positions || held.progress().is_none();
        for (position, entry, body, payload) in tail.entries() {
            match body {
                Body::Gap(count, reason) => flow.push_gap(now, count, reason),
                _ if payload.len() > longest || (position < self.fresh_from && !may_repeat) => {
                    flow.drops_mut().count(ledger, DropReason::FlowClosed, 1);
                    flow.push_gap(now, 1, GapReason::Interrupted);
                    lost += u64::from(held.progress().is_some());
                }
                _ => flow.push(now, &Run::of_one(entry.origin, payload)),
            }
        }
        held.pass_drops_to(now, flow);
        // A best-effort flow has no positions, so a reliable one after it starts afresh.
        if !grant.is_reliable() {
            (self.stream, self.fresh_from) = (self.stream + 1, 0);
        }
        lost
    }
}
