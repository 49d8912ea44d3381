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

pub use feeds::OfferedIn;
pub use subscription::Subscription;

use super::connection::{Connection, Handle};
use crate::client::error::{Error, Result};
use crate::client::types::{Drive, Gap, MessageView, Received, StopReason};
use crate::flow::{FlowKind, cost};
use crate::ledger::DropReason;
use crate::time::Time;
use crate::wire::control::{CloseReason, FlowClose};
use crate::wire::frame::FlowId;
use crate::wire::signal::GapReason;
use feeds::Feeds;
use inbox::Entry;

#[derive(Default)]
pub struct Subscriptions {
    all: BTreeMap<Handle, Subscription>,
    pub feeds: Feeds,
    /// Whether this connection has been told of a hold.
    is_held: bool,
}

impl Subscriptions {
    pub fn add(
        &mut self,
        now: Time,
        mut new: Subscription,
        connection: &mut Connection,
    ) -> Result<Handle> {
        let handle = connection.new_handle()?;
        new.request.request = handle;
        new.announce(now, connection);
        self.all.insert(handle, new);
        Ok(handle)
    }

    pub fn get(&self, handle: Handle) -> Result<&Subscription> {
        self.all.get(&handle).ok_or(Error::Closed)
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
        self.all.values().for_each(|subscription| subscription.announce(now, connection));
    }

    pub fn name_of(&self, flow: FlowId) -> Option<Arc<str>> {
        Some(self.feeds.all[self.feeds.find(flow)?].info.name.clone())
    }

    pub fn unread(&self) -> u64 {
        self.all.values().map(Subscription::unread).sum()
    }
}
