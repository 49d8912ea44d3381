//! The node's own requests to units, and what each is for.

use std::collections::HashMap;

use super::outputs::OperationId;
use crate::identity::random_bytes;
use crate::r2r::exchange::{Outcome, Requester};
use crate::r2r::profile::MAX_BRIDGED_BYTES;
use crate::r2r::{Field, Id, Request, RequestError, Ticket};
use crate::time::Time;

pub struct Requests {
    /// Moves the messages. Requests enter and leave through the methods below.
    pub requester: Requester,
    open: HashMap<Ticket, (Id, Purpose)>,
}

pub enum Purpose {
    /// With the parameters that it sets or deletes.
    Operation(OperationId, Vec<Field>),
    TimeSync,
    /// With the monitor's index.
    Monitor(usize),
    Rollout,
}

impl Requests {
    pub fn new(resend_limit: u8) -> Requests {
        // Units forget an earlier run's counters, so any start will do.
        let first_counter = u32::from_be_bytes(random_bytes());
        let mut requester = Requester::new(first_counter, false, MAX_BRIDGED_BYTES + 1);
        requester.resend_limit = resend_limit;
        Requests { requester, open: HashMap::new() }
    }

    pub fn ask(
        &mut self,
        now: Time,
        request: Request,
        purpose: Purpose,
    ) -> Result<Ticket, RequestError> {
        let unit = request.receiver;
        let ticket = self.requester.submit(request, Some(now))?;
        self.open.insert(ticket, (unit, purpose));
        Ok(ticket)
    }

    /// Sends no more of an operation's request. Its outcome still follows.
    pub fn abandon(&mut self, operation: OperationId) {
        for (&ticket, (unit, purpose)) in &self.open {
            if matches!(purpose, Purpose::Operation(id, _) if *id == operation) {
                return self.requester.give_up(*unit, ticket);
            }
        }
    }

    pub fn poll_outcome(&mut self) -> Option<(Id, Purpose, Outcome)> {
        let (ticket, outcome) = self.requester.poll_outcome()?;
        let (unit, purpose) = self.open.remove(&ticket).expect("every request has a purpose");
        Some((unit, purpose, outcome))
    }

    pub fn open_operations(&self) -> usize {
        self.open.values().filter(|(_, purpose)| matches!(purpose, Purpose::Operation(..))).count()
    }

    pub fn len(&self) -> usize {
        self.open.len()
    }
}
