//! The FlowContext of a Pub: numbers messages, and holds those that cannot go yet.

use super::reliable::{Leftover, Log, Progress};
use super::shedding::{Backlog, Times};
use super::{FlowDrops, FlowState, Payload, Piece, Span, Ttl};
use crate::ledger::{DropReason, Ledger};
use crate::time::Time;
use crate::wire::control::FlowClose;
use crate::wire::datagram::ConnectionId;
use crate::wire::frame::{Codec, FlowId};
use crate::wire::qos::{Priority, Qos};
use crate::wire::signal::GapReason;

pub struct Outbound {
    pub id: FlowId,
    pub connection: ConnectionId,
    pub state: FlowState,
    pub codec: Codec,
    pub priority: Priority,
    /// Whether it stands in its connection's queue of flows with something to send.
    pub scheduled: bool,
    /// Whether its connection will come back to free its log.
    pub watched: bool,
    /// Whether the receiver is told of the messages that are dropped before they are sent.
    pub reports_drops: bool,
    pub ttl: Ttl,
    delivery: Delivery,
    /// The FLOW_CLOSE to send once all before it has gone.
    pub finish: Option<Box<FlowClose>>,
    pub drops: FlowDrops,
}

enum Delivery {
    BestEffort { last_sequence: u64, backlog: Option<Box<Backlog>> },
    Reliable(Box<Log>),
}

/// Where a flow's drops are counted.
pub(super) struct Tally<'a> {
    pub ledger: &'a mut Ledger,
    drops: &'a mut FlowDrops,
}

impl Tally<'_> {
    pub fn count(&mut self, reason: DropReason, count: u64) {
        self.drops.count(self.ledger, reason, count);
    }
}

impl Outbound {
    pub fn new(id: FlowId, connection: ConnectionId, codec: Codec, grant: &Qos) -> Outbound {
        Outbound {
            id,
            connection,
            state: FlowState::Negotiating,
            codec,
            priority: grant.priority,
            scheduled: false,
            watched: false,
            reports_drops: false,
            ttl: Ttl::new(grant.ttl),
            delivery: match grant.is_reliable() {
                true => Delivery::Reliable(Box::new(Log::new(grant))),
                false => Delivery::BestEffort { last_sequence: 0, backlog: None },
            },
            finish: None,
            drops: FlowDrops::default(),
        }
    }

    /// The sequence for a message that may skip the queue: the flow is active and best-effort,
    /// and nothing waits before it.
    #[inline]
    pub fn claim_sequence(&mut self) -> Option<u64> {
        match &mut self.delivery {
            Delivery::BestEffort { last_sequence, backlog: None }
                if self.state == FlowState::Active =>
            {
                *last_sequence += 1;
                Some(*last_sequence)
            }
            _ => None,
        }
    }

    /// `crowded` says that the connection holds too much, so only commands and reliable data may add to it.
    #[inline]
    pub fn push(
        &mut self,
        now: Time,
        origin: Time,
        payload: &Payload,
        crowded: bool,
        ledger: &mut Ledger,
    ) {
        match &mut self.delivery {
            Delivery::Reliable(log) => log.push(now, origin, payload),
            Delivery::BestEffort { backlog, .. } => {
                let tally = &mut Tally { ledger, drops: &mut self.drops };
                let backlog = backlog.get_or_insert_default();
                backlog.expire((now, self.ttl), tally);
                let crowded = crowded && self.priority != Priority::Urgent;
                backlog.push(Times { origin, arrived: now }, payload, crowded, tally);
            }
        }
    }

    /// See [`FlowDrops::poll_schedule`].
    #[inline]
    pub fn poll_report_schedule(&mut self) -> Option<Time> {
        (self.reports_drops && self.state == FlowState::Active)
            .then(|| self.drops.poll_schedule())
            .flatten()
    }

    /// A best-effort flow promises nothing, so it reports no gaps.
    pub fn push_gap(&mut self, now: Time, count: u32, reason: GapReason) {
        if let Delivery::Reliable(log) = &mut self.delivery {
            log.push_gap(now, count, reason);
        }
    }

    /// Writes the next piece, if there is one that may go.
    #[inline]
    pub fn emit(&mut self, now: Time, ledger: &mut Ledger, write: impl FnOnce(&Piece)) -> bool {
        let tally = &mut Tally { ledger, drops: &mut self.drops };
        match &mut self.delivery {
            Delivery::Reliable(log) => log.emit((now, self.ttl), tally, write),
            Delivery::BestEffort { last_sequence, backlog } => {
                let wrote = backlog.as_mut().is_some_and(|backlog| {
                    backlog.emit((now, self.ttl), last_sequence, tally, write)
                });
                backlog.take_if(|backlog| backlog.cost() == 0);
                wrote
            }
        }
    }

    /// The [`cost`](super::cost) of what is unsent or, if reliable, unacknowledged.
    #[inline]
    pub fn backlog(&self) -> u64 {
        match &self.delivery {
            Delivery::Reliable(log) => log.cost(),
            Delivery::BestEffort { backlog, .. } => backlog.as_ref().map_or(0, |held| held.cost()),
        }
    }

    pub fn last_sequence(&self) -> u64 {
        match &self.delivery {
            Delivery::Reliable(log) => log.last_sequence,
            Delivery::BestEffort { last_sequence, .. } => *last_sequence,
        }
    }

    pub fn unsent_messages(&self) -> u64 {
        match &self.delivery {
            Delivery::Reliable(log) => log.unsent_messages(),
            Delivery::BestEffort { backlog, .. } => {
                backlog.as_ref().map_or(0, |backlog| backlog.waiting.len() as u64)
            }
        }
    }

    #[inline]
    pub fn is_reliable(&self) -> bool {
        matches!(self.delivery, Delivery::Reliable(_))
    }

    pub fn progress(&self) -> Progress {
        self.log().map(|log| log.progress).unwrap_or_default()
    }

    /// How many entries the receiver has, and how many have been pushed.
    pub fn positions(&self) -> (u64, u64) {
        self.log().map_or((0, 0), |log| (log.confirmed_position(), log.end_position()))
    }

    pub fn handle_acknowledged(&mut self, now: Time, span: Span) {
        self.with_log(|log| log.handle_acknowledged(now, span));
    }

    pub fn handle_lost(&mut self, span: Span) {
        self.with_log(|log| log.handle_lost(span));
    }

    pub fn handle_credit(&mut self, limit: u64) {
        self.with_log(|log| log.raise_credit(limit));
    }

    /// Gives back the memory of an empty log.
    pub fn trim(&mut self) {
        self.with_log(Log::trim);
    }

    /// Makes room in a reliable log by dropping what has expired unsent.
    pub fn expire_unsent(&mut self, now: Time, ledger: &mut Ledger) {
        if let Delivery::Reliable(log) = &mut self.delivery {
            log.expire_unsent(now, self.ttl, &mut Tally { ledger, drops: &mut self.drops });
        }
    }

    /// Ends the flow, and counts what it never sent.
    pub fn close(mut self, ledger: &mut Ledger) {
        let unsent = self.unsent_messages();
        self.drops.count(ledger, DropReason::FlowClosed, unsent);
    }

    /// Moves what this flow did not deliver into `heir`, a new flow with `grant`. Returns the
    /// number of reliable messages that may or may not have arrived, or that no longer fit.
    pub fn bequeath(
        mut self,
        now: Time,
        received_through: Option<u64>,
        (heir, grant): (&mut Outbound, &Qos),
        ledger: &mut Ledger,
    ) -> u64 {
        let mut too_large = 0;
        let mut inherit = |leftover: Leftover, tally: &mut Tally| match leftover {
            Leftover::Message(_, payload) if payload.len() > grant.max_message_bytes as usize => {
                too_large += 1;
                tally.count(DropReason::FlowClosed, 1);
                heir.push_gap(now, 1, GapReason::Interrupted);
            }
            Leftover::Message(origin, payload) => {
                heir.push(now, origin, &payload, false, tally.ledger);
            }
            Leftover::Gap(count, reason) => heir.push_gap(now, count, reason),
        };
        let tally = &mut Tally { ledger, drops: &mut self.drops };
        let unconfirmed = match &self.delivery {
            Delivery::Reliable(log) => log.bequeath(received_through, tally, inherit) + too_large,
            Delivery::BestEffort { backlog, .. } => {
                let waiting = backlog.iter().flat_map(|backlog| {
                    (0..backlog.waiting.len()).filter_map(|index| backlog.waiting.get(index))
                });
                waiting.for_each(|(times, payload)| {
                    inherit(Leftover::Message(times.origin, payload), tally)
                });
                0
            }
        };
        self.drops.take_report(now).iter().for_each(|report| heir.drops.pass_on(report));
        unconfirmed
    }

    fn log(&self) -> Option<&Log> {
        match &self.delivery {
            Delivery::Reliable(log) => Some(log),
            Delivery::BestEffort { .. } => None,
        }
    }

    fn with_log(&mut self, change: impl FnOnce(&mut Log)) {
        if let Delivery::Reliable(log) = &mut self.delivery {
            change(log);
        }
    }
}
