//! What a flow's receiving end keeps, and whether it has the credit and the memory for more.

use std::time::Duration;

use super::credit::Credit;
use super::item::Intake;
use super::partial::Partial;
use super::pending::{Pending, Slot};
use crate::flow::FlowKind;
use crate::flow::budget::Pool;
use crate::wire::qos::{Class, Qos};

pub struct Store {
    pub pending: Option<Box<Pending>>,
    /// `None` for a best-effort flow.
    pub credit: Option<Box<Credit>>,
    /// For a flow whose owner keeps the last message: its length, if that came in fragments.
    latched_bytes: Option<u32>,
    /// What the owner has reserved for the messages that it keeps before that one.
    earlier_bytes: u32,
}

/// A message that wants to come in.
#[derive(Clone, Copy)]
pub struct Applicant {
    pub kind: FlowKind,
    pub bytes: u32,
    /// Whether all before it have come.
    pub is_next: bool,
}

impl Store {
    pub fn new(grant: &Qos, is_latched: bool) -> Store {
        let credit = grant.is_reliable().then(|| Credit::new(grant.class == Class::Stored).into());
        Store { pending: None, credit, latched_bytes: is_latched.then_some(0), earlier_bytes: 0 }
    }

    /// Whether its next message has found no memory.
    #[inline]
    pub fn is_waiting(&self) -> bool {
        self.credit.as_ref().is_some_and(|credit| credit.wanted_bytes.is_some())
    }

    #[inline]
    pub fn credit_left(&self) -> u64 {
        self.credit.as_ref().map_or(u64::MAX, |it| it.limit.saturating_sub(it.received))
    }

    #[inline]
    pub fn spend_credit(&mut self, cost: u64) {
        if let Some(credit) = &mut self.credit {
            (credit.received, credit.wanted_bytes) = (credit.received + cost, None);
        }
    }

    pub fn set_backlog(
        &mut self,
        kind: FlowKind,
        backlog: u64,
        round_trip: Duration,
        intake: &mut Intake,
    ) {
        let held = self.held_cost();
        let Some(credit) = self.credit.as_mut() else { return };
        credit.measure(intake.now, held, round_trip);
        let old = std::mem::replace(&mut credit.backlog, backlog);
        if kind != FlowKind::Control {
            let pool = if credit.is_stored { Pool::Unsynced } else { Pool::Queued };
            intake.memory.change(pool, old, backlog);
        }
    }

    pub fn set_latched(&mut self, bytes: u32, intake: &mut Intake) {
        if let Some(latched) = &mut self.latched_bytes {
            let old = std::mem::replace(latched, bytes);
            intake.memory.change(Pool::Latched, old.into(), bytes.into());
        }
    }

    pub fn reserve_latched(&mut self, bytes: u64, intake: &mut Intake) -> bool {
        let has_room = intake.memory.can_latch(0, bytes);
        if has_room {
            self.earlier_bytes += bytes as u32;
            intake.memory.change(Pool::Latched, 0, bytes);
        }
        has_room
    }

    pub fn release_latched(&mut self, intake: &mut Intake) {
        self.set_latched(0, intake);
        intake.memory.change(Pool::Latched, std::mem::take(&mut self.earlier_bytes).into(), 0);
    }

    /// Whether the owner has memory for another reliable message. If the next finds none, the flow
    /// takes nothing until it does.
    #[inline]
    pub fn may_queue(&mut self, message: Applicant, intake: &Intake) -> bool {
        let Applicant { kind, bytes, is_next } = message;
        // What is held ahead is queued unasked once its turn comes.
        let held = if is_next { 0 } else { self.held_cost() };
        let Some(credit) = &mut self.credit else { return true };
        let has_room = match kind {
            FlowKind::Control => true,
            _ if credit.is_stored => intake.memory.can_store(u64::from(bytes) + held),
            _ => intake.memory.can_queue(credit.backlog + held, u64::from(bytes) + held),
        };
        if is_next {
            (credit.wanted_bytes, credit.wants_reassembly) = ((!has_room).then_some(bytes), false);
        }
        has_room && credit.wanted_bytes.is_none()
    }

    pub fn has_room_ahead(&self, bytes: u32, intake: &Intake) -> bool {
        self.credit.is_some()
            && self.held_cost() < self.credit_left()
            && intake.memory.has_room(Pool::Ahead, bytes.into())
    }

    /// Sets memory aside for all of a message that comes in fragments. False if there is none.
    pub fn start_partial(
        &mut self,
        sequence: u64,
        message: Applicant,
        is_in_parts: bool,
        intake: &mut Intake,
    ) -> bool {
        let (Applicant { kind, bytes, is_next }, memory) = (message, &intake.memory);
        let can_latch =
            self.latched_bytes.is_none_or(|old| memory.can_latch(old.into(), bytes.into()));
        let (pool, has_room) = match kind {
            FlowKind::Command => (Pool::Commands, true),
            FlowKind::BestEffort => (Pool::for_message(bytes), memory.can_queue(0, bytes.into())),
            _ if is_next => (Pool::for_message(bytes), self.may_queue(message, intake)),
            _ => {
                (Pool::Ahead, self.may_queue(message, intake) && self.has_room_ahead(bytes, intake))
            }
        };
        let has_room = has_room && can_latch && intake.memory.has_room(pool, bytes.into());
        if let Some(credit) = self.credit.as_mut().filter(|_| is_next) {
            (credit.wanted_bytes, credit.wants_reassembly) = ((!has_room).then_some(bytes), true);
        }
        if has_room {
            self.keep(sequence, Slot::Partial(Partial::new(bytes, is_in_parts)), pool, intake);
        }
        has_room
    }

    pub fn slot(&mut self, sequence: u64) -> Option<&mut Slot> {
        self.pending.as_mut()?.get_mut(sequence)
    }

    pub fn keep(&mut self, sequence: u64, slot: Slot, pool: Pool, intake: &mut Intake) {
        let pending = self.pending.get_or_insert_with(|| Box::new(Pending::new(intake.now)));
        pending.last_arrival = intake.now;
        pending.insert(sequence, slot, pool, &mut intake.memory);
    }

    #[inline]
    pub fn discard_through(&mut self, sequence: u64, intake: &mut Intake) {
        self.pending.take_if(|pending| {
            pending.remove_through(sequence, &mut intake.memory);
            pending.len() == 0
        });
    }

    #[inline]
    fn held_cost(&self) -> u64 {
        self.pending.as_ref().map_or(0, |pending| pending.cost())
    }
}
