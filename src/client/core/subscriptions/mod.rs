//! A client's subscriptions, as the application uses them. Each new connection restores them.
//! `incoming.rs` has what the hub does to them.

mod command_slot;
mod feeds;
mod history;
mod inbox;
mod incoming;
mod positions;
mod resuming;
mod share;
mod subscription;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use feeds::OfferedIn;
pub use subscription::Subscription;

use super::connection::{Connection, Handle};
use crate::client::batch::RunView;
use crate::client::error::{Error, Result};
use crate::client::types::{Drive, Gap, Received, StopReason};
use crate::flow::{FlowKind, Run, cost};
use crate::ledger::DropReason;
use crate::time::Time;
use crate::wire::control::{CloseReason, Control, FlowClose};
use crate::wire::frame::FlowId;
use crate::wire::signal::GapReason;
use feeds::{Feeds, Stage};
use inbox::Entry;
use resuming::Resuming;

/// One call takes no more once it has this much, since what it has taken can no longer expire.
const BATCH_BYTES: u64 = 256 << 10;

#[derive(Default)]
pub struct Subscriptions {
    all: BTreeMap<Handle, Subscription>,
    pub feeds: Feeds,
    /// Whether this connection has been told of a hold.
    is_held: bool,
    resuming: Resuming,
}

impl Subscriptions {
    pub fn add(
        &mut self,
        now: Time,
        mut new: Subscription,
        connection: &mut Connection,
    ) -> Result<Handle> {
        let handle = connection.new_handle()?;
        (new.request.request, new.history.subscribed) = (handle, now);
        new.announce(now, connection);
        self.all.insert(handle, new);
        Ok(handle)
    }

    pub fn get(&self, handle: Handle) -> Result<&Subscription> {
        self.all.get(&handle).ok_or(Error::Closed)
    }

    /// Gives `read` up to `most` messages, a run at a time, and returns its last result. Failing
    /// that, the next event. This is the last test of a message's TTL, so a command comes alone.
    #[inline]
    pub fn take<M>(
        &mut self,
        now: Time,
        handle: Handle,
        mut most: u32,
        mut read: impl FnMut(RunView) -> M,
        connection: &mut Connection,
    ) -> Option<Received<M>> {
        if !self.feeds.shares.in_hand.is_empty() {
            self.finish_given(now, handle, connection);
        }
        let (inbox, mut result, mut bytes_taken) = (&mut self.all.get_mut(&handle)?.inbox, None, 0);
        while let Some((&Entry::Run { feed: index, sequence, head }, bytes)) = inbox.front() {
            // What has come stays here until the connection has recovered, or ended.
            if connection.is_paused() {
                return None;
            }
            let feed = &self.feeds.all[index];
            let has_expired = feed.ttl.has_expired(head.origin, now);
            if result.is_some() && (has_expired || feed.kind == FlowKind::Command) {
                break;
            }
            if has_expired {
                inbox.pop();
                let (count, last) = (head.count.into(), sequence + u64::from(head.count) - 1);
                let feed = self.feeds.consume_through(index, head.cost.into(), last);
                if feed.share.as_ref().is_some_and(|share| share.is_given_back) {
                    feed.count_drop(DropReason::Spare, count, &mut connection.endpoint);
                    continue;
                }
                feed.place.iter_mut().for_each(|place| place.handle_expiry(last));
                feed.count_drop(DropReason::Expired, count, &mut connection.endpoint);
                if feed.kind == FlowKind::Reliable {
                    let (flow, reason) = (feed.info.clone(), GapReason::Expired);
                    return Some(Received::Gap(Gap { flow, count: Some(count), reason }));
                }
                continue;
            }
            most = if feed.kind == FlowKind::Command { 1 } else { most };
            let (flow, age, run) = (&feed.info, now.since(head.origin), Run { head, bytes });
            let taken = if most < head.count {
                let [run, rest] = run.split_at(most);
                let (taken, rest, rest_bytes) = (run.head, rest.head, rest.bytes.len());
                result = Some(read(RunView { flow, sequence, age, run }));
                inbox.cut_front(rest, rest_bytes);
                taken
            } else {
                result = Some(read(RunView { flow, sequence, age, run }));
                inbox.pop();
                head
            };
            let last = sequence + u64::from(taken.count) - 1;
            self.feeds.consume_through(index, taken.cost.into(), last);
            connection.endpoint.ledger.delivered += u64::from(taken.count);
            most -= taken.count;
            bytes_taken += u64::from(taken.cost);
            if most == 0 || bytes_taken >= BATCH_BYTES {
                break;
            }
        }
        match result {
            Some(result) => Some(Received::Message(result)),
            None => self.take_event(now, handle, connection),
        }
    }

    fn take_event<M>(
        &mut self,
        now: Time,
        handle: Handle,
        connection: &mut Connection,
    ) -> Option<Received<M>> {
        self.accept_put_off(now, handle, connection);
        let subscription = self.all.get_mut(&handle)?;
        let mut info = |feed, cost| self.feeds.consume(feed, cost).info.clone();
        Some(match subscription.inbox.pop()? {
            Entry::Gap { feed, count, reason } => {
                Received::Gap(Gap { flow: info(feed, cost(0)), count, reason })
            }
            Entry::Cut(flow) => Received::Gap(Gap::of_cut(flow)),
            Entry::Opened(feed) => {
                Received::Opened(self.feeds.consume_through(feed, 0, 0).info.clone())
            }
            Entry::DeadlineMissed(feed) => Received::DeadlineMissed(info(feed, 0)),
            Entry::Closed(feed, close) => {
                subscription.ended_feeds -= 1;
                Received::Closed(self.feeds.forget(feed), *close)
            }
            Entry::Refused(refusal) => Received::Refused(*refusal),
            Entry::Run { .. } => unreachable!("the messages in front have been taken"),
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
        let Some(Subscription { slot: Some(slot), request, .. }) = self.all.get_mut(&handle) else {
            return Ok(Drive::Stop(StopReason::Closed));
        };
        let drive = slot.take(now, obstacle, &mut connection.endpoint)?;
        let was_driving =
            std::mem::replace(&mut slot.is_driving, matches!(drive, Drive::Command(_)));
        if let (true, &Drive::Stop(reason)) = (was_driving, &drive) {
            connection.report_stop(now, request.name.clone(), reason);
        }
        Ok(drive)
    }

    pub fn remove(&mut self, now: Time, handle: Handle, connection: &mut Connection) {
        let Some(subscription) = self.all.get_mut(&handle) else { return };
        let mut open: Vec<usize> =
            std::mem::take(&mut subscription.by_name).into_values().flatten().collect();
        open.sort_unstable();
        self.resuming.withdraw(now, handle, connection);
        open.iter().for_each(|&feed| self.report_taken(now, feed, connection));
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

    pub fn restore(&mut self, now: Time, connection: &mut Connection) {
        self.resuming.handle_connected(now, connection);
        self.all.values_mut().for_each(|subscription| subscription.announce(now, connection));
    }

    pub fn deadline(&self) -> Time {
        self.feeds.deadline().min(self.resuming.deadline())
    }

    /// Stops waiting for the flows that were cut off, and gives their gaps.
    pub fn give_up(&mut self, handle: Handle) -> Vec<Gap> {
        let Some(Subscription { positions, .. }) = self.all.get_mut(&handle) else {
            return Vec::new();
        };
        std::iter::from_fn(|| positions.poll_ended(Time::NEVER)).map(Gap::of_cut).collect()
    }

    /// The client will never connect again, so no flow that was cut off can go on.
    pub fn handle_failure(&mut self) {
        for Subscription { positions, inbox, .. } in self.all.values_mut() {
            while let Some(flow) = positions.poll_ended(Time::NEVER) {
                inbox.push_event(Entry::Cut(flow));
            }
        }
    }

    /// Before the client goes, so that a publisher which waits for it need not wait in vain.
    pub fn report_all_taken(&mut self, now: Time, connection: &mut Connection) {
        let feeds = Vec::from_iter(self.feeds.all.iter().map(|(index, _)| index));
        feeds.into_iter().for_each(|feed| self.report_taken(now, feed, connection));
    }

    /// Tells the hub how far the application has read, if it has asked or that is news.
    fn report_taken(&mut self, now: Time, index: usize, connection: &mut Connection) {
        if self.feeds.all[index].share.is_some() {
            return self.report_finished(now, index, connection);
        }
        let feed = &mut self.feeds.all[index];
        let Some(place) = feed.place.as_mut().filter(|_| feed.stage == Stage::Accepted) else {
            return;
        };
        // Until it has seen the flow open, it may not have read the one before to its end.
        let has_all = feed.unread == 0
            && (feed.taken.is_some() || self.all[&feed.subscription].ended_feeds == 0);
        let taken = place.taken((!has_all).then(|| feed.taken.unwrap_or(0)));
        let is_answer = place.asked.take_if(|asked| *asked <= taken.through).is_some();
        let is_news = place.asked.is_none() && taken.through > place.reported.max(taken.from - 1);
        if is_answer || is_news {
            place.reported = taken.through;
            connection.send(now, feed.flow, &Control::Taken(taken));
        }
    }

    pub fn name_of(&self, flow: FlowId) -> Option<Arc<str>> {
        Some(self.feeds.all[self.feeds.find(flow)?].info.name.clone())
    }

    pub fn unread(&self) -> u64 {
        self.all.values().map(Subscription::unread).sum()
    }
}
