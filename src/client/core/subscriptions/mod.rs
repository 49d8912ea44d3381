//! A client's subscriptions, as the application uses them. Each new connection restores them.
//! `incoming.rs` has what the hub does to them.

mod command_slot;
mod feeds;
mod history;
mod inbox;
mod incoming;
mod subscription;

use std::collections::BTreeMap;
use std::sync::Arc;

use super::connection::{Connection, Handle};
use crate::client::error::Error;
use crate::client::types::{Drive, Gap, MessageView, Received, StopReason, SubscribeOptions};
use crate::flow::{FlowKind, cost};
use crate::ledger::DropReason;
use crate::time::Time;
use crate::wire::control::{CloseReason, Control, FlowClose, Refusal, SubscribeRequest};
use crate::wire::frame::FlowId;
use crate::wire::qos::Class;
use crate::wire::signal::GapReason;
use command_slot::CommandSlot;
use feeds::Feeds;
use inbox::Entry;
use subscription::Subscription;

#[derive(Default)]
pub struct Subscriptions {
    all: BTreeMap<Handle, Subscription>,
    feeds: Feeds,
    /// Whether this connection has been told of a hold.
    is_held: bool,
}

impl Subscriptions {
    pub fn add(
        &mut self,
        now: Time,
        handle: Handle,
        pattern: String,
        options: SubscribeOptions,
        connection: &mut Connection,
    ) -> Result<&mut Subscription, Error> {
        let SubscribeOptions { want, must_exist, minimum } = options;
        want.check().and(minimum.check()).map_err(Error::invalid)?;
        let request = SubscribeRequest { request: handle, name: pattern, qos: want, must_exist };
        connection.send(now, FlowId::CONTROL, &Control::SubscribeRequest(request.clone()));
        Ok(self.all.entry(handle).or_insert(Subscription::new(request, minimum)))
    }

    /// Subscribes to one flow by name, and accepts it only with the command class.
    pub fn add_for_commands(
        &mut self,
        now: Time,
        handle: Handle,
        name: String,
        connection: &mut Connection,
    ) -> Result<(), Error> {
        let options = SubscribeOptions::new().class(Class::Command);
        self.add(now, handle, name, options, connection)?.slot = Some(CommandSlot::new(now).into());
        Ok(())
    }

    pub fn is_accepted(&self, handle: Handle) -> Result<bool, Error> {
        Ok(self.all.get(&handle).ok_or(Error::Closed)?.outcome.clone().transpose()?.is_some())
    }

    /// The next message or event. This is the last test of a message's TTL.
    #[inline]
    pub fn take<M>(
        &mut self,
        now: Time,
        handle: Handle,
        read: impl FnOnce(MessageView) -> M,
        connection: &mut Connection,
    ) -> Option<Received<M>> {
        let inbox = &mut self.all.get_mut(&handle)?.inbox;
        while let Some((&Entry::Message { feed, sequence, origin }, payload)) = inbox.front() {
            // What has come stays here until the connection has recovered, or ended.
            if connection.is_paused() {
                return None;
            }
            let feed = self.feeds.consume(feed, cost(payload.len()));
            if !feed.ttl.has_expired(origin, now) {
                let (flow, age) = (&feed.info, now.since(origin));
                let message = read(MessageView { flow, sequence, age, payload });
                inbox.pop();
                connection.endpoint.ledger.delivered += 1;
                return Some(Received::Message(message));
            }
            inbox.pop();
            feed.count_drop(DropReason::Expired, &mut connection.endpoint);
            if feed.kind == FlowKind::Reliable {
                let (flow, reason) = (feed.info.clone(), GapReason::Expired);
                return Some(Received::Gap(Gap { flow, count: Some(1), reason }));
            }
        }
        self.accept_put_off(now, handle, connection);
        let subscription = self.all.get_mut(&handle)?;
        let mut info = |feed, cost| self.feeds.consume(feed, cost).info.clone();
        Some(match subscription.inbox.pop()? {
            Entry::Gap { feed, count, reason } => {
                Received::Gap(Gap { flow: info(feed, cost(0)), count, reason })
            }
            Entry::Opened(feed) => Received::Opened(info(feed, 0)),
            Entry::DeadlineMissed(feed) => Received::DeadlineMissed(info(feed, 0)),
            Entry::Closed(feed, close) => {
                subscription.ended_feeds -= 1;
                Received::Closed(self.feeds.forget(feed), *close)
            }
            Entry::Refused(refusal) => Received::Refused(*refusal),
            Entry::Message { .. } => unreachable!("the messages in front have been taken"),
        })
    }

    /// The newest command or a `Stop`; failing both, when there will be a `Stop`. Without commands
    /// the `Stop` is repeated once a deadline, for good: no failure can end a control loop early.
    pub fn take_drive(
        &mut self,
        now: Time,
        handle: Handle,
        connection: &mut Connection,
    ) -> Result<Drive, Time> {
        let held = self.is_held.then_some(StopReason::Held);
        let obstacle = if connection.is_connected() { held } else { Some(StopReason::Paused) };
        match self.all.get_mut(&handle).and_then(|subscription| subscription.slot.as_mut()) {
            Some(slot) => slot.take(now, obstacle, &mut connection.endpoint),
            None => Ok(Drive::Stop(StopReason::Closed)),
        }
    }

    pub fn command_refusal(&self, handle: Handle) -> Option<Refusal> {
        self.all.get(&handle)?.slot.as_ref()?.refusal.clone()
    }

    pub fn remove(&mut self, now: Time, handle: Handle, connection: &mut Connection) {
        let Some(subscription) = self.all.get_mut(&handle) else { return };
        let mut open: Vec<usize> =
            std::mem::take(&mut subscription.by_name).into_values().flatten().collect();
        open.sort_unstable();
        connection.withdraw(now, handle);
        for flow in open.into_iter().map(|feed| self.feeds.all[feed].flow).collect::<Vec<_>>() {
            self.reject_feed(now, flow, FlowClose::new(CloseReason::Unsubscribe), connection);
        }
        let Some(mut subscription) = self.all.remove(&handle) else { return };
        connection.endpoint.ledger.drops.add(DropReason::FlowClosed, subscription.unread());
        while let Some(entry) = subscription.inbox.pop() {
            if let Entry::Closed(feed, _) = entry {
                self.feeds.forget(feed);
            }
        }
        connection.changes.remove(&handle);
    }

    pub fn restore(&self, now: Time, connection: &mut Connection) {
        for standing in self.all.values().filter(|it| !matches!(it.outcome, Some(Err(_)))) {
            let request = Control::SubscribeRequest(standing.request.clone());
            connection.send(now, FlowId::CONTROL, &request);
        }
    }

    pub fn name_of(&self, flow: FlowId) -> Option<Arc<str>> {
        Some(self.feeds.all[self.feeds.find(flow)?].info.name.clone())
    }

    pub fn has_unread(&self, handle: Handle) -> bool {
        self.all.get(&handle).is_some_and(|subscription| !subscription.inbox.is_empty())
    }

    pub fn unread(&self) -> u64 {
        self.all.values().map(Subscription::unread).sum()
    }

    #[inline]
    pub fn needs_update(&self) -> bool {
        self.feeds.have_changed()
    }

    pub fn deadline(&self) -> Time {
        self.feeds.deadline()
    }
}
