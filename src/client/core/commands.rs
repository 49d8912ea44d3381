//! The command receiver. It gives a fresh command or a `Stop`, by the local clock alone.

use std::sync::Arc;
use std::time::Duration;

use super::{Core, Handle};
use crate::client::{Drive, Error, FlowInfo, Message, StopReason, SubscribeOptions};
use crate::flow::name::Pattern;
use crate::flow::{Payload, Ttl};
use crate::ledger::{DropReason, Ledger};
use crate::time::Time;
use crate::wire::control::{CloseCause, FlowClose};
use crate::wire::qos::{Class, Qos};

pub struct Helm {
    /// The last command of a flow that closed in good order. It comes before that flow's `Stop`.
    parting: Option<Held>,
    stop: Option<StopReason>,
    newest: Option<Held>,
    deadline: Duration,
    next_stop: Time,
    /// What a repeated `Stop` says while the connection is up.
    idle_reason: StopReason,
}

struct Held {
    message: Message,
    origin: Time,
}

fn usual_deadline() -> Duration {
    Qos::command().deadline.unwrap_or_default()
}

impl Helm {
    pub fn handle_command(
        &mut self,
        now: Time,
        flow: &Arc<FlowInfo>,
        (sequence, origin): (u64, Time),
        payload: &Payload,
        ledger: &mut Ledger,
    ) {
        let payload = payload.to_bytes();
        let message = Message {
            flow: flow.clone(),
            sequence,
            age: Duration::ZERO,
            payload,
            gaps: Vec::new(),
        };
        self.discard(DropReason::Superseded, ledger);
        self.newest = Some(Held { message, origin });
        self.deadline = flow.qos.deadline.unwrap_or_else(usual_deadline);
        (self.next_stop, self.idle_reason) = (now + self.deadline, StopReason::Deadline);
    }

    pub fn handle_close(&mut self, close: &FlowClose, ledger: &mut Ledger) {
        let parting = self.newest.take_if(|_| close.is_orderly() && self.stop.is_none());
        self.discard(DropReason::FlowClosed, ledger);
        self.parting = parting;
        let is_taken = close.cause == Some(CloseCause::TakenOver);
        self.stop = Some(if is_taken { StopReason::TakenOver } else { StopReason::Closed });
        self.idle_reason = if is_taken { StopReason::Deadline } else { StopReason::Closed };
    }

    pub fn unread(&self) -> u64 {
        [&self.parting, &self.newest].into_iter().flatten().count() as u64
    }

    fn discard(&mut self, reason: DropReason, ledger: &mut Ledger) {
        ledger.drops.add(reason, self.unread());
        (self.parting, self.newest) = (None, None);
    }

    fn take(&mut self, now: Time, connected: bool, ledger: &mut Ledger) -> Option<Drive> {
        let held = self.parting.take().or_else(|| self.newest.take_if(|_| self.stop.is_none()));
        if let Some(Held { message, origin }) = held {
            if !Ttl::new(message.flow.qos.ttl).has_expired(origin, now) {
                ledger.delivered += 1;
                return Some(Drive::Command(Message { age: now.since(origin), ..message }));
            }
            ledger.count(DropReason::Expired);
        }
        let idle_reason = if connected { self.idle_reason } else { StopReason::Paused };
        let reason = self.stop.take().or((now >= self.next_stop).then_some(idle_reason))?;
        // A command that waits behind this stop has set its own deadline.
        if self.newest.is_none() {
            self.next_stop = now + self.deadline;
        }
        Some(Drive::Stop(reason))
    }
}

impl Core {
    /// Subscribes to one flow by name, and accepts it only with the command class.
    pub fn subscribe_commands(&mut self, now: Time, name: &str) -> Result<Handle, Error> {
        Pattern::resolve(name, self.name()).and_then(Pattern::into_name).map_err(Error::invalid)?;
        let handle = self.subscribe(now, name, SubscribeOptions::new().class(Class::Command))?;
        let deadline = usual_deadline();
        let helm = Helm {
            parting: None,
            stop: None,
            newest: None,
            deadline,
            next_stop: now + deadline,
            idle_reason: StopReason::Deadline,
        };
        self.subscriptions
            .entry(handle)
            .and_modify(|subscription| subscription.helm = Some(Box::new(helm)));
        Ok(handle)
    }

    /// The newest command or a `Stop`; failing both, when there will be a `Stop`. Without commands
    /// the `Stop` is repeated once a deadline, for good: no failure can end a control loop early.
    pub fn take_drive(&mut self, now: Time, handle: Handle) -> Result<Drive, Time> {
        let connected = self.is_connected();
        match self
            .subscriptions
            .get_mut(&handle)
            .and_then(|subscription| subscription.helm.as_mut())
        {
            Some(helm) => {
                helm.take(now, connected, &mut self.endpoint.ledger).ok_or(helm.next_stop)
            }
            None => Ok(Drive::Stop(StopReason::Closed)),
        }
    }

    pub(super) fn pause_commands(&mut self) {
        for helm in
            self.subscriptions.values_mut().filter_map(|subscription| subscription.helm.as_mut())
        {
            helm.discard(DropReason::NotActive, &mut self.endpoint.ledger);
            helm.stop = Some(StopReason::Paused);
        }
    }
}
