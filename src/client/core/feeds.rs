//! Feeds: the flows that a subscription is given, from the hub's offer until they are read out.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::inbox::Entry;
use super::{Core, Handle};
use crate::client::FlowInfo;
use crate::flow::{FlowState, Inbound, Payload, Ttl, cost};
use crate::ledger::{DropReason, Drops};
use crate::time::Time;
use crate::wire::control::{
    CloseCause, CloseReason, Control, Empty, FlowClose, FlowOffer, FlowReport, PublishResponse,
    Refusal, RefusalCode,
};
use crate::wire::frame::FlowId;
use crate::wire::hello::Farewell;
use crate::wire::qos::Class;
use crate::wire::signal::GapReason;

pub struct Feed {
    pub info: Arc<FlowInfo>,
    pub ttl: Ttl,
    subscription: Handle,
    /// The control stream's once it has ended, since its own may be given to another flow.
    pub flow: FlowId,
    is_reliable: bool,
    /// Copies, to spare each message a look at `info`.
    is_command: bool,
    has_deadline: bool,
    /// Whether its credit needs another look.
    changed: bool,
    stage: Stage,
    /// The cost of its reliable entries in the inbox.
    unread: u64,
    generation: u64,
    last_data: Time,
    last_origin: Time,
    /// Until one message has passed it, older ones may be repeats from an earlier connection.
    floor: Time,
    /// Its entry among the deadlines, if it has one.
    watched_until: Option<Time>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// `named` says that it came in a FLOW_SUBSCRIBE_RESPONSE.
    Offered {
        named: bool,
    },
    Accepted,
    Ended,
}

#[derive(Default)]
pub struct Feeds {
    all: Slab<Feed>,
    /// The feed on each inbound slot.
    by_slot: FxHashMap<u32, usize>,
    changed: Vec<usize>,
    deadlines: BTreeSet<(Time, usize)>,
}

impl Feeds {
    /// The application has taken an entry of this cost.
    #[inline]
    pub fn consume(&mut self, index: usize, cost: u64) -> &Feed {
        let feed = &mut self.all[index];
        if feed.is_reliable {
            feed.unread = feed.unread.saturating_sub(cost);
            if !std::mem::replace(&mut feed.changed, true) {
                self.changed.push(index);
            }
        }
        feed
    }

    pub fn forget(&mut self, index: usize) -> Arc<FlowInfo> {
        self.all.remove(index).info
    }

    pub fn flow_of(&self, index: usize) -> FlowId {
        self.all[index].flow
    }

    pub fn name_of(&self, flow: FlowId) -> Option<Arc<str>> {
        Some(self.all[self.find(flow)?].info.name.clone())
    }

    #[inline]
    pub fn have_changed(&self) -> bool {
        !self.changed.is_empty()
    }

    pub fn deadline(&self) -> Time {
        self.deadlines.first().map_or(Time::NEVER, |first| first.0)
    }

    #[inline]
    fn find(&self, flow: FlowId) -> Option<usize> {
        self.by_slot
            .get(&flow.channel.slot())
            .copied()
            .filter(|&index| self.all[index].flow == flow)
    }

    #[inline(always)]
    fn watch(&mut self, index: usize) {
        let feed = &mut self.all[index];
        if feed.has_deadline
            && feed.watched_until.is_none()
            && let Some(deadline) = feed.info.qos.deadline
        {
            self.deadlines.insert((*feed.watched_until.insert(feed.last_data + deadline), index));
        }
    }
}

impl Core {
    #[inline]
    pub(super) fn handle_message(
        &mut self,
        now: Time,
        flow: FlowId,
        (sequence, origin): (u64, Time),
        payload: &Payload,
    ) {
        let Some(index) = self.feeds.find(flow) else { return };
        let feed = &mut self.feeds.all[index];
        let Some(subscription) = self.subscriptions.get_mut(&feed.subscription) else { return };
        if origin < feed.floor {
            // Taking nothing still earns the sender its credit.
            self.feeds.consume(index, 0);
            return self.endpoint.count_inbound(flow, DropReason::Superseded);
        }
        (feed.floor, feed.last_origin) = (Time::LONG_AGO, origin);
        subscription.history.last_arrival = now;
        // Whoever waits has found the inbox empty.
        if subscription.inbox.is_empty() {
            self.changes.insert(feed.subscription);
        }
        feed.last_data = now;
        let endpoint = &mut self.endpoint;
        if let Some(helm) = &mut subscription.helm {
            return helm.handle_command(now, feed, (sequence, origin), payload, endpoint);
        }
        let entry = Entry::Message { feed: index, sequence, origin };
        if feed.is_reliable {
            feed.unread += cost(payload.len());
            subscription.inbox.push_kept(entry, payload);
        } else {
            subscription.inbox.push_best_effort(feed.is_command, entry, payload, |oldest| {
                if let Entry::Message { feed, .. } = oldest {
                    endpoint.count_inbound(self.feeds.all[feed].flow, DropReason::QueueFull);
                }
            });
        }
        self.feeds.watch(index);
    }

    pub(super) fn handle_gap(&mut self, now: Time, flow: FlowId, count: u32, reason: GapReason) {
        let Some(index) = self.feeds.find(flow) else { return };
        let feed = &mut self.feeds.all[index];
        let Some(subscription) = self.subscriptions.get_mut(&feed.subscription) else { return };
        self.changes.insert(feed.subscription);
        (feed.last_data, feed.unread) = (now, feed.unread + cost(0));
        subscription.inbox.push_event(Entry::Gap {
            feed: index,
            count: Some(count.into()),
            reason,
        });
        self.feeds.watch(index);
    }

    /// The hub says how many messages were dropped before they could be sent to us.
    pub(super) fn handle_drop_report(&mut self, flow: FlowId, report: &FlowReport) {
        let Some(index) = self.feeds.find(flow) else { return };
        let Feed { subscription: handle, stage, .. } = self.feeds.all[index];
        let subscription = self.subscriptions.get_mut(&handle).filter(|it| it.wants_drop_reports());
        if let Some(subscription) = subscription.filter(|_| stage == Stage::Accepted) {
            let (count, reason) = (Some(Drops::from(report).messages()), GapReason::Dropped);
            subscription.inbox.push_event(Entry::Gap { feed: index, count, reason });
            self.changes.insert(handle);
        }
    }

    pub(super) fn handle_offer(
        &mut self,
        now: Time,
        (handle, flow): (Handle, FlowId),
        offer: FlowOffer,
        named: bool,
    ) {
        let Some(session) = &mut self.session else { return };
        let mut decline = |reason| {
            _ = session.send_control(now, flow, &Control::FlowClose(FlowClose::new(reason)))
        };
        let Some(subscription) = self.subscriptions.get_mut(&handle) else {
            return decline(CloseReason::Unsubscribe);
        };
        let FlowOffer {
            name, qos, codec, schema, publisher, generation, may_lag, originals, ..
        } = offer;
        if let Err(why) = subscription.minimum.admit(&name, &qos) {
            subscription.handle_refused_flow(Refusal::new(RefusalCode::QosNotAcceptable, why));
            self.changes.insert(handle);
            return decline(CloseReason::QosNotAcceptable);
        }
        let is_command = qos.class == Class::Command && !qos.is_reliable() && qos.ttl.is_some();
        if qos.check().is_err() || (subscription.helm.is_some() && !is_command) {
            return decline(CloseReason::QosNotAcceptable);
        }
        let line = subscription.by_name.entry(name.clone()).or_default();
        // Offers from different shards can cross, and a commander that was replaced stays so.
        if is_command && line.iter().any(|&other| self.feeds.all[other].generation > generation) {
            return decline(CloseReason::Normal);
        }
        let info = Arc::new(FlowInfo {
            name,
            publisher: publisher.unwrap_or_default(),
            qos,
            codec,
            schema,
            originals,
            reports_drops: offer.reports_drops,
        });
        let floor = if may_lag { subscription.history.floor(&info) } else { Time::LONG_AGO };
        let index = self.feeds.all.insert(Feed {
            info,
            ttl: Ttl::new(qos.ttl),
            subscription: handle,
            flow,
            is_reliable: qos.is_reliable(),
            is_command,
            has_deadline: qos.deadline.is_some(),
            changed: false,
            stage: Stage::Offered { named },
            unread: 0,
            generation,
            last_data: now,
            last_origin: Time::LONG_AGO,
            floor,
            watched_until: None,
        });
        line.push(index);
        self.feeds.by_slot.insert(flow.channel.slot(), index);
        self.endpoint
            .inbound
            .insert(flow.channel.slot(), Inbound::new(flow, session.id(), codec, &qos));
        self.try_accept(now, index);
    }

    fn try_accept(&mut self, now: Time, index: usize) {
        let feed = &self.feeds.all[index];
        let (Stage::Offered { named }, Some(subscription)) =
            (feed.stage, self.subscriptions.get_mut(&feed.subscription))
        else {
            return;
        };
        let mut line = subscription.by_name.get(&feed.info.name).into_iter().flatten();
        if line.any(|&other| self.feeds.all[other].generation < feed.generation) {
            return;
        }
        if subscription.is_crowded() && !feed.is_command {
            subscription.put_off.push_back(feed.flow);
            return self.send_control(now, feed.flow, &Control::Defer(Empty {}));
        }
        if let Some(helm) = &mut subscription.helm {
            helm.refusal = None;
        } else {
            subscription.inbox.push_event(Entry::Opened(index));
            self.changes.insert(feed.subscription);
        }
        let (flow, request, grant) = (feed.flow, feed.subscription, Some(feed.info.qos));
        self.feeds.all[index].stage = Stage::Accepted;
        if named {
            self.send_control(now, flow, &Control::SubscribeAck(Empty {}));
            self.start_feed(now, flow);
        } else {
            let response = PublishResponse { request, grant, ..PublishResponse::default() };
            self.send_control(now, flow, &Control::PublishResponse(response));
        }
    }

    pub(super) fn accept_put_off(&mut self, now: Time, handle: Handle) {
        while let Some(subscription) =
            self.subscriptions.get_mut(&handle).filter(|found| !found.is_crowded())
            && let Some(flow) = subscription.put_off.pop_front()
        {
            self.feeds.find(flow).into_iter().for_each(|index| self.try_accept(now, index));
        }
    }

    pub(super) fn start_feed(&mut self, now: Time, flow: FlowId) {
        if let Some(index) =
            self.feeds.find(flow).filter(|&index| self.feeds.all[index].stage == Stage::Accepted)
            && let Some(inbound) = self.endpoint.inbound.get_mut(flow.channel.slot())
        {
            inbound.state = FlowState::Active;
            self.feeds.all[index].last_data = now;
        }
    }

    /// Closes a flow from our side.
    pub(super) fn reject_feed(&mut self, now: Time, flow: FlowId, close: FlowClose) {
        if self.feeds.find(flow).is_some() {
            self.send_control(now, flow, &Control::FlowClose(close.clone()));
            self.end_feed(now, flow, close);
        }
    }

    pub(super) fn end_feed(&mut self, now: Time, flow: FlowId, close: FlowClose) {
        let (Some(index), Some(session)) = (self.feeds.find(flow), &mut self.session) else {
            return;
        };
        session.remove_inbound(now, flow, close.final_sequence, &mut self.endpoint);
        self.feeds.by_slot.remove(&flow.channel.slot());
        let feed = &mut self.feeds.all[index];
        feed.flow = FlowId::CONTROL;
        feed.watched_until.take().map(|until| self.feeds.deadlines.remove(&(until, index)));
        // Reliable messages have been acknowledged, so they stay to be read.
        if close.reason == CloseReason::FlowExpired && !feed.is_reliable {
            feed.ttl = Ttl::OVER;
        }
        let Some(subscription) = self.subscriptions.get_mut(&feed.subscription) else { return };
        self.changes.insert(feed.subscription);
        subscription.history.handle_flow_end(now, &feed.info, feed.last_origin);
        let mut line = subscription.by_name.remove(&feed.info.name).unwrap_or_default();
        line.retain(|other| *other != index);
        if !line.is_empty() {
            subscription.by_name.insert(feed.info.name.clone(), line.clone());
        }

        let was_accepted = std::mem::replace(&mut feed.stage, Stage::Ended) == Stage::Accepted;
        if let Some(helm) = &mut subscription.helm {
            if was_accepted {
                helm.handle_close(&close, &mut self.endpoint);
            }
            self.feeds.forget(index);
        } else if !was_accepted && subscription.is_crowded() && close.is_orderly() {
            // The hub closes an unanswered flow only if it held nothing.
            self.feeds.forget(index);
        } else {
            if !was_accepted {
                subscription.inbox.push_event(Entry::Opened(index));
            }
            if feed.is_reliable && !close.is_orderly() {
                subscription.inbox.push_event(Entry::Gap {
                    feed: index,
                    count: None,
                    reason: GapReason::Interrupted,
                });
            }
            subscription.inbox.push_event(Entry::Closed(index, Box::new(close)));
            subscription.ended_feeds += 1;
        }
        line.into_iter().for_each(|next| self.try_accept(now, next));
    }

    pub(super) fn end_all_feeds(&mut self, now: Time, farewell: Farewell) {
        let close = FlowClose::new(CloseReason::SessionDegraded)
            .because(CloseCause::ConnectionLost)
            .saying(farewell.to_string());
        let open = self.feeds.all.iter().filter(|(_, feed)| feed.stage != Stage::Ended);
        self.subscriptions.values_mut().for_each(|found| found.history.handle_disconnect());
        let mut open: Vec<_> = open.map(|(_, feed)| (feed.generation, feed.flow)).collect();
        open.sort_unstable();
        open.into_iter().for_each(|(_, flow)| self.end_feed(now, flow, close.clone()));
        self.subscriptions.values_mut().for_each(|subscription| subscription.put_off.clear());
    }

    /// Returns credit for what has been read, and reports flows that have missed their deadlines.
    pub(super) fn update_feeds(&mut self, now: Time) {
        while let Some(index) = self.feeds.changed.pop() {
            let Some(feed) = self.feeds.all.get_mut(index) else { continue };
            feed.changed = false;
            if let Some(session) = self.session.as_mut().filter(|_| feed.stage == Stage::Accepted) {
                session.set_backlog(now, feed.flow, feed.unread, &mut self.endpoint);
            }
        }
        while self.feeds.deadline() <= now
            && let Some((_, index)) = self.feeds.deadlines.pop_first()
        {
            let feed = &mut self.feeds.all[index];
            feed.watched_until = None;
            if feed.info.qos.deadline.is_some_and(|deadline| now < feed.last_data + deadline) {
                self.feeds.watch(index);
            } else if let Some(subscription) =
                self.subscriptions.get_mut(&feed.subscription).filter(|found| !found.is_crowded())
            {
                subscription.inbox.push_event(Entry::DeadlineMissed(index));
                self.changes.insert(feed.subscription);
            }
        }
    }
}
