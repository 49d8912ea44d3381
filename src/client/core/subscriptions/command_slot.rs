//! Where a command receiver keeps the newest command. It gives a fresh command or a `Stop`, by the local clock alone.

use std::time::Duration;

use super::feeds::Feed;
use crate::client::types::{Drive, Message, MessageView, StopReason};
use crate::flow::{Payload, Ttl};
use crate::ledger::DropReason;
use crate::session::Endpoint;
use crate::time::Time;
use crate::wire::control::{CloseCause, FlowClose, Refusal};
use crate::wire::frame::FlowId;
use crate::wire::qos::Qos;

pub struct CommandSlot {
    /// The last command of a flow that closed in good order. It comes before that flow's `Stop`.
    parting: Option<Held>,
    stop: Option<StopReason>,
    newest: Option<Held>,
    deadline: Duration,
    next_stop: Time,
    /// What a repeated `Stop` says while the connection is up.
    idle_reason: StopReason,
    /// Why the latest flow of its name was kept from it.
    pub refusal: Option<Refusal>,
    /// Whether the last that the application took was a command.
    pub is_driving: bool,
}

struct Held {
    message: Message,
    origin: Time,
    flow: FlowId,
}

fn usual_deadline() -> Duration {
    Qos::command().deadline.unwrap_or_default()
}

impl CommandSlot {
    pub fn new(now: Time) -> CommandSlot {
        CommandSlot {
            parting: None,
            stop: None,
            newest: None,
            deadline: usual_deadline(),
            next_stop: now + usual_deadline(),
            idle_reason: StopReason::Deadline,
            refusal: None,
            is_driving: false,
        }
    }

    pub fn handle_command(
        &mut self,
        now: Time,
        feed: &Feed,
        (sequence, origin): (u64, Time),
        payload: &Payload,
        endpoint: &mut Endpoint,
    ) {
        let (flow, payload) = (&feed.info, payload.clone());
        let message = MessageView { flow, sequence, age: Duration::ZERO, payload }.to_message();
        self.discard(DropReason::Superseded, endpoint);
        self.newest = Some(Held { message, origin, flow: feed.flow });
        self.deadline = flow.qos.deadline.unwrap_or_else(usual_deadline);
        (self.next_stop, self.idle_reason) = (now + self.deadline, StopReason::Deadline);
    }

    pub fn handle_close(&mut self, close: &FlowClose, endpoint: &mut Endpoint) {
        let parting = self.newest.take_if(|_| close.is_orderly() && self.stop.is_none());
        self.discard(DropReason::FlowClosed, endpoint);
        self.parting = parting;
        (self.stop, self.idle_reason) = match close.cause {
            Some(CloseCause::TakenOver) => (Some(StopReason::TakenOver), StopReason::Deadline),
            Some(CloseCause::Held) => (Some(StopReason::Held), StopReason::Closed),
            _ => (Some(StopReason::Closed), StopReason::Closed),
        };
    }

    pub fn stop(&mut self, stop: StopReason, reason: DropReason, endpoint: &mut Endpoint) {
        self.discard(reason, endpoint);
        self.stop = Some(stop);
    }

    pub fn unread(&self) -> u64 {
        [&self.parting, &self.newest].into_iter().flatten().count() as u64
    }

    fn discard(&mut self, reason: DropReason, endpoint: &mut Endpoint) {
        for held in [self.parting.take(), self.newest.take()].into_iter().flatten() {
            endpoint.count_inbound(held.flow, reason, 1);
        }
    }

    /// `obstacle` is what keeps all commands from this client, if anything does. The error is
    /// when there will be a `Stop`.
    pub fn take(
        &mut self,
        now: Time,
        obstacle: Option<StopReason>,
        endpoint: &mut Endpoint,
    ) -> Result<Drive, Time> {
        let held = self.parting.take().or_else(|| self.newest.take_if(|_| self.stop.is_none()));
        if let Some(Held { message, origin, flow }) = held {
            if !Ttl::new(message.flow.qos.ttl).has_expired(origin, now) {
                endpoint.ledger.delivered += 1;
                return Ok(Drive::Command(Message { age: now.since(origin), ..message }));
            }
            endpoint.count_inbound(flow, DropReason::Expired, 1);
        }
        let idle_reason = obstacle.unwrap_or(self.idle_reason);
        let overdue = (now >= self.next_stop).then_some(idle_reason);
        let reason = self.stop.take().or(overdue).ok_or(self.next_stop)?;
        // A command that waits behind this stop has set its own deadline.
        if self.newest.is_none() {
            self.next_stop = now + self.deadline;
        }
        Ok(Drive::Stop(reason))
    }
}
