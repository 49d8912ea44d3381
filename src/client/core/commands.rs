//! The command receiver. It gives a fresh command or a `Stop`, by the local clock alone.

use std::time::Duration;

use super::feeds::Feed;
use super::{Core, Handle};
use crate::client::{Drive, Error, Message, StopReason, SubscribeOptions};
use crate::flow::name::Pattern;
use crate::flow::{Payload, Ttl};
use crate::ledger::DropReason;
use crate::session::Endpoint;
use crate::time::Time;
use crate::wire::control::{CloseCause, Control, FlowClose, HoldNotice, Refusal};
use crate::wire::frame::FlowId;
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
    /// Why the latest flow of its name was kept from it.
    pub refusal: Option<Refusal>,
}

struct Held {
    message: Message,
    origin: Time,
    flow: FlowId,
}

fn usual_deadline() -> Duration {
    Qos::command().deadline.unwrap_or_default()
}

impl Helm {
    pub fn handle_command(
        &mut self,
        now: Time,
        feed: &Feed,
        (sequence, origin): (u64, Time),
        payload: &Payload,
        endpoint: &mut Endpoint,
    ) {
        let (flow, payload) = (&feed.info, payload.to_bytes());
        let message = Message {
            flow: flow.clone(),
            sequence,
            age: Duration::ZERO,
            payload,
            gaps: Vec::new(),
        };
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

    pub fn unread(&self) -> u64 {
        [&self.parting, &self.newest].into_iter().flatten().count() as u64
    }

    fn discard(&mut self, reason: DropReason, endpoint: &mut Endpoint) {
        for held in [self.parting.take(), self.newest.take()].into_iter().flatten() {
            endpoint.count_inbound(held.flow, reason);
        }
    }

    /// `obstacle` is what keeps all commands from this client, if anything does.
    fn take(
        &mut self,
        now: Time,
        obstacle: Option<StopReason>,
        endpoint: &mut Endpoint,
    ) -> Option<Drive> {
        let held = self.parting.take().or_else(|| self.newest.take_if(|_| self.stop.is_none()));
        if let Some(Held { message, origin, flow }) = held {
            if !Ttl::new(message.flow.qos.ttl).has_expired(origin, now) {
                endpoint.ledger.delivered += 1;
                return Some(Drive::Command(Message { age: now.since(origin), ..message }));
            }
            endpoint.count_inbound(flow, DropReason::Expired);
        }
        let idle_reason = obstacle.unwrap_or(self.idle_reason);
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
            refusal: None,
        };
        self.subscriptions
            .entry(handle)
            .and_modify(|subscription| subscription.helm = Some(Box::new(helm)));
        Ok(handle)
    }

    /// The newest command or a `Stop`; failing both, when there will be a `Stop`. Without commands
    /// the `Stop` is repeated once a deadline, for good: no failure can end a control loop early.
    pub fn take_drive(&mut self, now: Time, handle: Handle) -> Result<Drive, Time> {
        let held = self.is_held.then_some(StopReason::Held);
        let obstacle = if self.is_connected() { held } else { Some(StopReason::Paused) };
        match self
            .subscriptions
            .get_mut(&handle)
            .and_then(|subscription| subscription.helm.as_mut())
        {
            Some(helm) => helm.take(now, obstacle, &mut self.endpoint).ok_or(helm.next_stop),
            None => Ok(Drive::Stop(StopReason::Closed)),
        }
    }

    /// Why the latest flow of its name was kept from a command receiver, if it was.
    pub fn command_refusal(&self, handle: Handle) -> Option<Refusal> {
        self.subscriptions.get(&handle)?.helm.as_ref()?.refusal.clone()
    }

    pub fn check_commands(&self, handle: Handle) -> Result<(), Error> {
        self.is_subscribed(handle)?;
        self.command_refusal(handle).map_or(Ok(()), |refusal| Err(refusal.into()))
    }

    /// The hub has closed its command flows by now. The echo says that none of theirs is left.
    pub(super) fn handle_hold(&mut self, now: Time, notice: HoldNotice) {
        self.is_held = notice.held;
        for (&handle, subscription) in self.subscriptions.iter_mut().filter(|_| notice.held) {
            let Some(helm) = &mut subscription.helm else { continue };
            helm.discard(DropReason::Held, &mut self.endpoint);
            helm.stop = Some(StopReason::Held);
            self.changes.insert(handle);
        }
        self.send_control(now, FlowId::CONTROL, &Control::Hold(notice));
    }

    pub(super) fn pause_commands(&mut self) {
        for helm in
            self.subscriptions.values_mut().filter_map(|subscription| subscription.helm.as_mut())
        {
            helm.discard(DropReason::NotActive, &mut self.endpoint);
            helm.stop = Some(StopReason::Paused);
        }
    }
}
