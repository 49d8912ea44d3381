//! Subscriptions: a standing interest that each new connection restores, and taking from it.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use smallvec::SmallVec;

use super::commands::Helm;
use super::history::History;
use super::inbox::{Entry, Inbox};
use super::{Core, Handle};
use crate::client::{Error, Gap, MessageView, Received, SubscribeOptions};
use crate::flow::cost;
use crate::flow::name::Pattern;
use crate::ledger::DropReason;
use crate::session::ConnectionState;
use crate::time::Time;
use crate::wire::control::{
    CloseReason, Control, FlowClose, Refusal, RefusalCode, SubscribeRequest, SubscribeResponse,
    Withdraw,
};
use crate::wire::frame::FlowId;
use crate::wire::qos::Minimum;
use crate::wire::signal::GapReason;

/// With this much unread, or this many ended flows, a subscription accepts no further flows
/// until its application has caught up. The hub holds them meanwhile.
const CROWDED_BYTES: u64 = 256 << 20;
const CROWDED_FLOWS: usize = 1 << 18;

pub struct Subscription {
    pub inbox: Inbox,
    /// For a command receiver, which keeps only the newest command and uses no inbox.
    pub helm: Option<Box<Helm>>,
    /// The open feeds of each name. Successive flows of one name are accepted one after another.
    pub by_name: HashMap<Arc<str>, SmallVec<[usize; 1]>>,
    /// Flows that were offered while it was crowded.
    pub put_off: VecDeque<FlowId>,
    /// Its feeds that have ended and are not read to the end.
    pub ended_feeds: usize,
    pub history: History,
    pub minimum: Minimum,
    request: SubscribeRequest,
    /// `None` until the hub has answered.
    outcome: Option<Result<(), Refusal>>,
}

impl Subscription {
    pub fn is_crowded(&self) -> bool {
        self.inbox.kept_cost() >= CROWDED_BYTES || self.ended_feeds >= CROWDED_FLOWS
    }

    pub fn wants_drop_reports(&self) -> bool {
        self.request.qos.report_drops
    }

    /// One flow does not suit, and the subscription goes on.
    pub fn handle_refused_flow(&mut self, refusal: Refusal) {
        if let Some(helm) = &mut self.helm {
            helm.refusal = Some(refusal);
        } else if !self.is_crowded() {
            self.inbox.push_event(Entry::Refused(Box::new(refusal)));
        }
    }

    pub(super) fn unread(&self) -> u64 {
        self.inbox.messages() + self.helm.as_ref().map_or(0, |helm| helm.unread())
    }
}

impl Core {
    pub fn subscribe(
        &mut self,
        now: Time,
        pattern: &str,
        options: SubscribeOptions,
    ) -> Result<Handle, Error> {
        let name = Pattern::resolve(pattern, self.name()).map_err(Error::invalid)?.to_string();
        options.want.check().and(options.minimum.check()).map_err(Error::invalid)?;
        let handle = self.new_handle()?;
        let request = SubscribeRequest {
            request: handle,
            name,
            qos: options.want,
            must_exist: options.must_exist,
        };
        self.send_control(now, FlowId::CONTROL, &Control::SubscribeRequest(request.clone()));
        let subscription = Subscription {
            inbox: Inbox::default(),
            helm: None,
            by_name: HashMap::new(),
            put_off: VecDeque::new(),
            ended_feeds: 0,
            history: History::default(),
            minimum: options.minimum,
            request,
            outcome: None,
        };
        self.subscriptions.insert(handle, subscription);
        Ok(handle)
    }

    /// Whether the hub has accepted the subscription.
    pub fn is_subscribed(&self, handle: Handle) -> Result<bool, Error> {
        self.check()?;
        let subscription = self.subscriptions.get(&handle).ok_or(Error::Closed)?;
        Ok(subscription.outcome.clone().transpose()?.is_some())
    }

    pub fn take(&mut self, now: Time, handle: Handle) -> Result<Option<Received>, Error> {
        self.take_with(now, handle, |view| view.to_message())
    }

    /// As [`take`](Core::take), reading a message where it lies. This is the last test of its TTL.
    #[inline]
    pub fn take_with<M>(
        &mut self,
        now: Time,
        handle: Handle,
        read: impl FnOnce(MessageView) -> M,
    ) -> Result<Option<Received<M>>, Error> {
        let Some(subscription) = self.subscriptions.get_mut(&handle) else {
            return Err(Error::Closed);
        };
        while let Some((&Entry::Message { feed: index, sequence, origin }, payload)) =
            subscription.inbox.front()
        {
            // What has come stays here until the connection has recovered, or ended.
            if self.last_state.is_some_and(|state| state != ConnectionState::Connected) {
                return Ok(None);
            }
            let feed = self.feeds.consume(index, cost(payload.len()));
            if !feed.ttl.has_expired(origin, now) {
                let message = read(MessageView {
                    flow: &feed.info,
                    sequence,
                    age: now.since(origin),
                    payload,
                });
                subscription.inbox.pop();
                self.endpoint.ledger.delivered += 1;
                return Ok(Some(Received::Message(message)));
            }
            subscription.inbox.pop();
            self.endpoint.count_inbound(feed.flow, DropReason::Expired);
            if feed.info.qos.is_reliable() {
                let gap =
                    Gap { flow: feed.info.clone(), count: Some(1), reason: GapReason::Expired };
                return Ok(Some(Received::Gap(gap)));
            }
        }
        self.take_event_of(now, handle)
    }

    fn take_event_of<M>(
        &mut self,
        now: Time,
        handle: Handle,
    ) -> Result<Option<Received<M>>, Error> {
        self.accept_put_off(now, handle);
        let subscription = self.subscriptions.get_mut(&handle).ok_or(Error::Closed)?;
        Ok(Some(match subscription.inbox.pop() {
            Some(Entry::Gap { feed, count, reason }) => Received::Gap(Gap {
                flow: self.feeds.consume(feed, cost(0)).info.clone(),
                count,
                reason,
            }),
            Some(Entry::Opened(feed)) => Received::Opened(self.feeds.consume(feed, 0).info.clone()),
            Some(Entry::DeadlineMissed(feed)) => {
                Received::DeadlineMissed(self.feeds.consume(feed, 0).info.clone())
            }
            Some(Entry::Closed(feed, close)) => {
                subscription.ended_feeds -= 1;
                Received::Closed(self.feeds.forget(feed), *close)
            }
            Some(Entry::Refused(refusal)) => Received::Refused(*refusal),
            Some(Entry::Message { .. }) => {
                unreachable!("the caller has taken the messages in front")
            }
            None => return self.is_subscribed(handle).map(|_| None),
        }))
    }

    pub fn unsubscribe(&mut self, now: Time, handle: Handle) {
        let Some(subscription) = self.subscriptions.get_mut(&handle) else { return };
        let mut open: Vec<usize> =
            std::mem::take(&mut subscription.by_name).into_values().flatten().collect();
        open.sort_unstable();
        self.send_control(now, FlowId::CONTROL, &Control::Withdraw(Withdraw { request: handle }));
        for flow in open.into_iter().map(|feed| self.feeds.flow_of(feed)).collect::<Vec<_>>() {
            self.reject_feed(now, flow, FlowClose::new(CloseReason::Unsubscribe));
        }
        let Some(mut subscription) = self.subscriptions.remove(&handle) else { return };
        self.endpoint.ledger.drops.add(DropReason::FlowClosed, subscription.unread());
        while let Some(entry) = subscription.inbox.pop() {
            if let Entry::Closed(feed, _) = entry {
                self.feeds.forget(feed);
            }
        }
        self.changes.remove(&handle);
    }

    pub(super) fn handle_subscribed(
        &mut self,
        now: Time,
        flow: FlowId,
        response: SubscribeResponse,
    ) {
        let handle = response.request;
        if let Some(subscription) = self.subscriptions.get_mut(&handle) {
            match response.refusal {
                Some(refusal) if refusal.code == RefusalCode::ShuttingDown => {}
                Some(refusal) if response.refused_flow.is_some() => {
                    subscription.handle_refused_flow(refusal)
                }
                Some(refusal) => subscription.outcome = Some(Err(refusal)),
                None => subscription.outcome = Some(Ok(())),
            }
            // After a restart the publisher may well come back later than we do.
            subscription.request.must_exist &= subscription.outcome.is_none();
            self.changes.insert(handle);
        }
        if let Some(offer) = response.flow {
            self.handle_offer(now, (handle, flow), offer, true);
        }
    }

    pub(super) fn restore_subscriptions(&mut self, now: Time) {
        let standing = self.subscriptions.values().filter(|it| !matches!(it.outcome, Some(Err(_))));
        for request in standing.map(|it| it.request.clone()).collect::<Vec<_>>() {
            self.send_control(now, FlowId::CONTROL, &Control::SubscribeRequest(request));
        }
    }
}
