//! What a flow's sender holds: it numbers messages, and keeps those that cannot go yet.

use super::drops::Tally;
use super::reliable::{Leftover, Log};
use super::shedding::Backlog;
use super::{FlowDrops, Payload, Piece, Times, Ttl};
use crate::ledger::{DropReason, Ledger};
use crate::time::Time;
use crate::wire::qos::Qos;
use crate::wire::signal::GapReason;

pub struct SendQueue {
    pub ttl: Ttl,
    pub drops: FlowDrops,
    messages: Messages,
}

enum Messages {
    BestEffort { last_sequence: u64, backlog: Option<Box<Backlog>> },
    Reliable(Box<Log>),
}

impl SendQueue {
    pub fn new(grant: &Qos) -> SendQueue {
        let messages = match grant.is_reliable() {
            true => Messages::Reliable(Box::new(Log::new(grant))),
            false => Messages::BestEffort { last_sequence: 0, backlog: None },
        };
        SendQueue { ttl: Ttl::new(grant.ttl), drops: FlowDrops::default(), messages }
    }

    /// The sequence for a best-effort message that may skip the queue, since nothing waits in it.
    #[inline]
    pub fn claim_sequence(&mut self) -> Option<u64> {
        let Messages::BestEffort { last_sequence, backlog: None } = &mut self.messages else {
            return None;
        };
        *last_sequence += 1;
        Some(*last_sequence)
    }

    /// If `is_crowded`, a best-effort queue drops old messages in place of growing.
    #[inline]
    pub fn push(&mut self, times: Times, payload: &Payload, is_crowded: bool, ledger: &mut Ledger) {
        match &mut self.messages {
            Messages::Reliable(log) => log.push(times, payload),
            Messages::BestEffort { backlog, .. } => {
                let tally = &mut self.drops.tally(ledger);
                let backlog = backlog.get_or_insert_default();
                backlog.expire(times.arrived, self.ttl, tally);
                backlog.push(times, payload, is_crowded, tally);
            }
        }
    }

    /// A best-effort flow promises nothing, so it reports no gaps.
    pub fn push_gap(&mut self, now: Time, count: u32, reason: GapReason) {
        self.with_log(|log| log.push_gap(now, count, reason));
    }

    /// Writes the next piece, if there is one that may go.
    #[inline]
    pub fn emit(&mut self, now: Time, ledger: &mut Ledger, write: impl FnOnce(&Piece)) -> bool {
        let tally = &mut self.drops.tally(ledger);
        match &mut self.messages {
            Messages::Reliable(log) => log.emit(now, self.ttl, tally, write),
            Messages::BestEffort { last_sequence, backlog } => {
                let emit =
                    |it: &mut Box<Backlog>| it.emit(now, self.ttl, last_sequence, tally, write);
                let wrote = backlog.as_mut().is_some_and(emit);
                backlog.take_if(|backlog| backlog.cost() == 0);
                wrote
            }
        }
    }

    /// Drops the unsent messages at the head that have expired, and says how many there were.
    pub fn expire(&mut self, now: Time, ledger: &mut Ledger) -> u64 {
        let tally = &mut self.drops.tally(ledger);
        match &mut self.messages {
            Messages::Reliable(log) => log.expire_unsent(now, self.ttl, tally),
            Messages::BestEffort { backlog, .. } => {
                backlog.iter_mut().for_each(|backlog| backlog.expire(now, self.ttl, tally))
            }
        }
        tally.counted
    }

    /// The [`cost`](super::cost) of what is unsent or, if reliable, unacknowledged.
    #[inline]
    pub fn backlog(&self) -> u64 {
        match &self.messages {
            Messages::Reliable(log) => log.cost(),
            Messages::BestEffort { backlog, .. } => backlog.as_ref().map_or(0, |held| held.cost()),
        }
    }

    pub fn last_sequence(&self) -> u64 {
        match &self.messages {
            Messages::Reliable(log) => log.last_sequence,
            Messages::BestEffort { last_sequence, .. } => *last_sequence,
        }
    }

    pub fn unsent_messages(&self) -> u64 {
        match &self.messages {
            Messages::Reliable(log) => log.unsent_messages(),
            Messages::BestEffort { backlog, .. } => {
                backlog.as_ref().map_or(0, |backlog| backlog.waiting.len() as u64)
            }
        }
    }

    /// `None` for a best-effort flow.
    pub fn log(&self) -> Option<&Log> {
        match &self.messages {
            Messages::Reliable(log) => Some(log),
            Messages::BestEffort { .. } => None,
        }
    }

    /// Does nothing to a best-effort flow.
    pub fn with_log(&mut self, change: impl FnOnce(&mut Log)) {
        if let Messages::Reliable(log) = &mut self.messages {
            change(log);
        }
    }

    /// Counts what was never sent.
    pub fn close(mut self, ledger: &mut Ledger) {
        let unsent = self.unsent_messages();
        self.drops.count(ledger, DropReason::FlowClosed, unsent);
    }

    /// Hands what was not delivered to a new queue with `grant`; this one is then of no more use.
    /// Returns the number of reliable messages that may or may not have arrived, or no longer fit.
    pub fn move_into(
        &mut self,
        new: &mut SendQueue,
        now: Time,
        received_through: Option<u64>,
        grant: &Qos,
        ledger: &mut Ledger,
    ) -> u64 {
        let mut too_large = 0;
        let mut keep = |leftover: Leftover, tally: &mut Tally| match leftover {
            Leftover::Message(_, payload) if payload.len() > grant.max_message_bytes as usize => {
                too_large += 1;
                tally.count(DropReason::FlowClosed, 1);
                new.push_gap(now, 1, GapReason::Interrupted);
            }
            Leftover::Message(origin, payload) => {
                new.push(Times { origin, arrived: now }, &payload, false, tally.ledger);
            }
            Leftover::Gap(count, reason) => new.push_gap(now, count, reason),
        };
        let tally = &mut self.drops.tally(ledger);
        let unconfirmed = match &self.messages {
            Messages::Reliable(log) => log.undelivered(received_through, tally, keep) + too_large,
            Messages::BestEffort { backlog, .. } => {
                let waiting = backlog.iter().flat_map(|backlog| {
                    (0..backlog.waiting.len()).filter_map(|index| backlog.waiting.get(index))
                });
                waiting.for_each(|(times, it)| keep(Leftover::Message(times.origin, it), tally));
                0
            }
        };
        self.drops.take_report(now).iter().for_each(|report| new.drops.pass_on(report));
        unconfirmed
    }
}
