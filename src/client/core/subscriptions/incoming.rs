//! What the hub does to subscriptions: it offers flows, sends on them, and closes them.

use super::Subscriptions;
use super::feeds::{Feed, OfferedIn, Stage};
use super::inbox::Entry;
use super::positions::may_go_on;
use super::subscription::Subscription;
use crate::client::core::connection::{Connection, Handle};
use crate::client::types::StopReason;
use crate::flow::{FlowKind, FlowState, Inbound, Run, RunHead, Ttl, cost};
use crate::ledger::{DropReason, Drops};
use crate::time::Time;
use crate::wire::control::{
    CloseCause, CloseReason, Control, Empty, FlowClose, FlowOffer, FlowReport, HoldNotice,
    PublishResponse, Refusal, RefusalCode, SubscribeResponse,
};
use crate::wire::frame::FlowId;
use crate::wire::hello::Farewell;
use crate::wire::position::ReceiptRequest;
use crate::wire::signal::GapReason;

impl Subscriptions {
    /// `sequence` is that of the run's first message.
    #[inline]
    pub fn handle_run(
        &mut self,
        now: Time,
        flow: FlowId,
        sequence: u64,
        run: &Run,
        connection: &mut Connection,
    ) {
        let index = self.feeds.find(flow);
        debug_assert!(index.is_some(), "a message for a flow with no feed would be in no count");
        let Some(index) = index else { return };
        let (feed, subscription) = self.feed(index);
        let (kind, handle, endpoint) = (feed.kind, feed.subscription, &mut connection.endpoint);
        // Whoever waits has found the inbox empty.
        if subscription.inbox.is_empty() {
            connection.changes.insert(handle);
        }
        let head @ RunHead { origin, count, cost } = run.head;
        let (lost, repeats) =
            feed.place.as_mut().map_or((0, 0), |place| place.handle_messages(count.into()));
        if lost > 0 {
            push_gap(subscription, (index, feed), lost, GapReason::Interrupted);
        }
        if repeats > 0 {
            endpoint.count_inbound(flow, DropReason::Spare, repeats);
            if repeats < count.into() {
                let [_, Run { head, bytes }] = run.split_at(repeats as u32);
                let entry = Entry::Run { feed: index, sequence: sequence + repeats, head };
                (feed.unread, feed.last_data) = (feed.unread + u64::from(head.cost), now);
                subscription.inbox.push(kind, entry, &bytes);
            }
        } else if origin < feed.floor {
            endpoint.count_inbound(flow, DropReason::Superseded, count.into());
            feed.place.iter_mut().for_each(|place| place.begin_later());
        } else {
            (feed.floor, feed.last_origin, feed.last_data) = (Time::LONG_AGO, origin, now);
            subscription.history.last_arrival = now;
            if let Some(slot) = &mut subscription.slot {
                for (sequence, payload) in (sequence..).zip(run.clone().into_payloads()) {
                    slot.handle_command(now, feed, (sequence, origin), &payload, endpoint);
                }
            } else {
                feed.unread += if kind == FlowKind::Reliable { cost.into() } else { 0 };
                subscription.inbox.push(
                    kind,
                    Entry::Run { feed: index, sequence, head },
                    &run.bytes,
                );
            }
        }
        let has_inbox = subscription.slot.is_none();
        if subscription.inbox.is_overfull(kind) {
            self.make_room(handle, kind, connection);
        }
        // Its backlog has changed, or what was dropped has earned the sender credit.
        self.feeds.consume(index, 0);
        if has_inbox {
            self.feeds.watch(index);
        }
    }

    pub fn handle_gap(
        &mut self,
        now: Time,
        flow: FlowId,
        count: u32,
        reason: GapReason,
        connection: &mut Connection,
    ) {
        let Some(index) = self.feeds.find(flow) else { return };
        let (feed, subscription) = self.feed(index);
        connection.changes.insert(feed.subscription);
        feed.last_data = now;
        let count = u64::from(count);
        let (lost, repeats) = match &mut feed.place {
            Some(place) if reason == GapReason::Interrupted => {
                place.handle_interruption(count);
                (0, count)
            }
            Some(place) => place.handle_gap(count),
            None => (0, 0),
        };
        push_gap(subscription, (index, feed), lost, GapReason::Interrupted);
        push_gap(subscription, (index, feed), count - repeats, reason);
        self.feeds.consume(index, 0);
        self.feeds.watch(index);
    }

    pub fn handle_receipt_request(&mut self, flow: FlowId, request: ReceiptRequest) {
        if let Some(index) = self.feeds.find(flow) {
            self.feeds.all[index].place.iter_mut().for_each(|it| it.asked = Some(request.through));
            self.feeds.consume(index, 0);
        }
    }

    /// The hub says how many messages were dropped before they could be sent to us.
    pub fn handle_drop_report(
        &mut self,
        flow: FlowId,
        report: &FlowReport,
        connection: &mut Connection,
    ) {
        let Some(index) = self.feeds.find(flow) else { return };
        let (feed, subscription) = self.feed(index);
        if subscription.request.qos.report_drops && feed.stage == Stage::Accepted {
            let (count, reason) = (Some(Drops::from(report).messages()), GapReason::Dropped);
            subscription.inbox.push_event(Entry::Gap { feed: index, count, reason });
            connection.changes.insert(feed.subscription);
        }
    }

    pub fn handle_response(
        &mut self,
        now: Time,
        flow: FlowId,
        response: SubscribeResponse,
        connection: &mut Connection,
    ) {
        let handle = response.request;
        if let Some(subscription) = self.all.get_mut(&handle) {
            match response.refusal {
                Some(refusal) if refusal.code == RefusalCode::ShuttingDown => {}
                Some(refusal) if response.refused_flow.is_some() => {
                    subscription.handle_refused_flow(refusal)
                }
                refusal => subscription.outcome = Some(refusal.map_or(Ok(()), Err)),
            }
            // After a restart the publisher may well come back later than we do.
            subscription.request.must_exist &= subscription.outcome.is_none();
            subscription.request.resume = subscription.outcome.is_some();
            connection.changes.insert(handle);
        }
        if let Some(offer) = response.flow {
            self.handle_offer(now, handle, flow, offer, OfferedIn::SubscribeResponse, connection);
        }
    }

    pub fn start_feed(&mut self, now: Time, flow: FlowId, connection: &mut Connection) {
        let feed = self.feeds.find(flow).map(|index| &mut self.feeds.all[index]);
        if let Some(feed) = feed.filter(|feed| feed.stage == Stage::Accepted)
            && let Some(inbound) = connection.endpoint.inbound.get_mut(flow.channel.slot())
        {
            (inbound.state, feed.last_data) = (FlowState::Active, now);
        }
    }

    /// Closes a flow from our side.
    pub fn reject_feed(
        &mut self,
        now: Time,
        flow: FlowId,
        close: FlowClose,
        connection: &mut Connection,
    ) {
        if self.feeds.find(flow).is_some() {
            connection.send(now, flow, &Control::FlowClose(close.clone()));
            self.end_feed(now, flow, close, connection);
        }
    }

    pub fn end_feed(
        &mut self,
        now: Time,
        flow: FlowId,
        close: FlowClose,
        connection: &mut Connection,
    ) {
        let Some((index, session)) = self.feeds.find(flow).zip(connection.session.as_mut()) else {
            return;
        };
        session.remove_inbound(now, flow, close.final_sequence, &mut connection.endpoint);
        let lifetime = session.lifetime();
        self.feeds.close(index);
        let (feed, subscription) = self.feed(index);
        let is_void = match feed.kind {
            FlowKind::Command => !close.is_orderly(),
            FlowKind::BestEffort => close.reason == CloseReason::FlowExpired,
            // They have been acknowledged, so they stay to be read.
            FlowKind::Reliable | FlowKind::Control => false,
        };
        if is_void {
            feed.ttl = Ttl::OVER;
        }
        connection.changes.insert(feed.subscription);
        subscription.history.handle_flow_end(now, &feed.info, feed.last_origin);
        let mut line = subscription.by_name.remove(&feed.info.name).unwrap_or_default();
        line.retain(|other| *other != index);
        if !line.is_empty() {
            subscription.by_name.insert(feed.info.name.clone(), line.clone());
        }

        let was_accepted = std::mem::replace(&mut feed.stage, Stage::Ended) == Stage::Accepted;
        if let Some(slot) = &mut subscription.slot {
            if was_accepted {
                slot.handle_close(&close, &mut connection.endpoint);
            }
            self.feeds.forget(index);
        } else if !was_accepted && feed.start.is_some() && may_go_on(&close) {
            // Its turn has not come, and the hub will offer it again.
            self.feeds.forget(index);
        } else if !was_accepted && subscription.is_crowded() && close.is_orderly() {
            // The hub closes an unanswered flow only if it held nothing.
            self.feeds.forget(index);
        } else {
            if !was_accepted {
                open(subscription, (index, feed));
            }
            let (reason, handle) = (GapReason::Interrupted, feed.subscription);
            let is_given_back = close.cause == Some(CloseCause::HandedOver);
            if let Some(share) = feed.share.as_mut().filter(|_| is_given_back) {
                (share.is_given_back, feed.ttl) = (true, Ttl::OVER);
                let last_taken = (feed.unread > 0).then(|| feed.taken.unwrap_or(0));
                feed.place.iter_mut().for_each(|place| place.give_back(last_taken));
            }
            // Another member may go on with it, so this one neither waits nor misses anything.
            let is_shared = feed.share.as_ref().is_some_and(|it| it.is_given_back || it.is_cut_off);
            let is_waiting = feed.place.is_some() && may_go_on(&close) && !is_shared;
            if let Some(mut place) = feed.place.take() {
                let lost = if is_waiting || is_shared { 0 } else { place.take_lost() };
                push_gap(subscription, (index, feed), lost, reason);
                let ended =
                    subscription.positions.close(now, &feed.info, &place, is_waiting, lifetime);
                ended.into_iter().for_each(|it| subscription.inbox.push_event(Entry::Cut(it)));
            }
            if feed.kind == FlowKind::Reliable && !close.is_orderly() && !is_waiting && !is_shared {
                subscription.inbox.push_event(Entry::Gap { feed: index, count: None, reason });
            }
            subscription.inbox.push_event(Entry::Closed(index, Box::new(close)));
            subscription.ended_feeds += 1;
            if is_waiting {
                self.resuming.wait_for(now, handle);
            }
        }
        line.into_iter().for_each(|next| self.try_accept(now, next, connection));
    }

    /// The hub has closed its command flows by now. The echo says that none of theirs is left.
    pub fn handle_hold(&mut self, now: Time, notice: HoldNotice, connection: &mut Connection) {
        self.is_held = notice.held;
        if notice.held {
            self.stop_commands(StopReason::Held, DropReason::Held, connection);
            for Subscription { inbox, .. } in self.all.values_mut() {
                while let Some(entry) = inbox.pop_oldest(FlowKind::Command) {
                    connection.endpoint.ledger.drops.add(DropReason::Held, entry.messages());
                }
            }
        }
        connection.send(now, FlowId::CONTROL, &Control::Hold(notice));
    }

    pub fn pause_commands(&mut self, connection: &mut Connection) {
        self.stop_commands(StopReason::Paused, DropReason::NotActive, connection);
    }

    pub fn handle_disconnect(
        &mut self,
        now: Time,
        farewell: Farewell,
        connection: &mut Connection,
    ) {
        let close = FlowClose::new(CloseReason::SessionDegraded)
            .because(CloseCause::ConnectionLost)
            .saying(farewell.to_string());
        self.all.values_mut().for_each(|subscription| subscription.history.handle_disconnect());
        let open = self.feeds.all.iter().filter(|(_, feed)| feed.stage != Stage::Ended);
        // Those that wait their turn go first, or the end of the one before would accept them.
        let order = |feed: &Feed| match feed.start.is_some() && feed.stage != Stage::Accepted {
            true => (false, u64::MAX - feed.generation),
            false => (true, feed.generation),
        };
        let mut open: Vec<_> = open.map(|(_, feed)| (order(feed), feed.flow)).collect();
        open.sort_unstable();
        let shares = self.feeds.all.iter_mut().flat_map(|(_, feed)| &mut feed.share);
        shares.for_each(|share| share.is_cut_off = true);
        self.feeds.shares = Default::default();
        open.into_iter().for_each(|(_, flow)| self.end_feed(now, flow, close.clone(), connection));
        self.all.values_mut().for_each(|subscription| subscription.put_off.clear());
        self.pause_commands(connection);
        self.is_held = false;
        self.resuming.handle_disconnect();
    }

    /// Returns credit for what has been read, and reports flows that have missed their deadlines.
    pub fn update_feeds(&mut self, now: Time, connection: &mut Connection) {
        while let Some(index) = self.feeds.poll_changed() {
            if self.feeds.all[index].share.is_some() {
                self.update_share(now, index, connection);
            } else if self.feeds.all[index]
                .place
                .as_ref()
                .is_some_and(|place| place.asked.is_some())
            {
                self.report_taken(now, index, connection);
            }
            let feed = &self.feeds.all[index];
            if let (Stage::Accepted, Some(session)) = (feed.stage, &mut connection.session) {
                session.set_backlog(
                    now,
                    feed.flow,
                    feed.unread,
                    u64::MAX,
                    &mut connection.endpoint,
                );
            }
        }
        self.report_due_shares(now, connection);
        while let Some((handle, cut_by)) = self.resuming.poll_overdue(now) {
            let Some(Subscription { positions, inbox, .. }) = self.all.get_mut(&handle) else {
                continue;
            };
            while let Some(flow) = positions.poll_ended(cut_by) {
                inbox.push_event(Entry::Cut(flow));
                connection.changes.insert(handle);
            }
            positions.oldest_cut().inspect(|&since| self.resuming.wait_for(since, handle));
        }
        while let Some(index) = self.feeds.poll_overdue(now) {
            let (feed, subscription) = self.feed(index);
            if !subscription.is_crowded() {
                subscription.inbox.push_event(Entry::DeadlineMissed(index));
                connection.changes.insert(feed.subscription);
            }
        }
    }

    pub(super) fn accept_put_off(
        &mut self,
        now: Time,
        handle: Handle,
        connection: &mut Connection,
    ) {
        while let Some(subscription) = self.all.get_mut(&handle).filter(|it| !it.is_crowded())
            && let Some(flow) = subscription.put_off.pop_front()
        {
            self.feeds.find(flow).into_iter().for_each(|it| self.try_accept(now, it, connection));
        }
    }

    #[inline]
    fn feed(&mut self, index: usize) -> (&mut Feed, &mut Subscription) {
        let feed = &mut self.feeds.all[index];
        let subscription = self.all.get_mut(&feed.subscription);
        (feed, subscription.expect("a subscription's feeds end before it does"))
    }

    #[cold]
    fn make_room(&mut self, handle: Handle, kind: FlowKind, connection: &mut Connection) {
        let Some(Subscription { inbox, .. }) = self.all.get_mut(&handle) else { return };
        while inbox.is_overfull(kind)
            && let Some(Entry::Run { feed, head, .. }) = inbox.pop_oldest(kind)
        {
            self.feeds.all[feed].count_drop(
                DropReason::QueueFull,
                head.count.into(),
                &mut connection.endpoint,
            );
        }
    }

    fn stop_commands(&mut self, stop: StopReason, reason: DropReason, connection: &mut Connection) {
        for (&handle, subscription) in &mut self.all {
            if let Some(slot) = &mut subscription.slot {
                slot.stop(stop, reason, &mut connection.endpoint);
                connection.changes.insert(handle);
            }
        }
    }

    pub fn handle_offer(
        &mut self,
        now: Time,
        handle: Handle,
        flow: FlowId,
        offer: FlowOffer,
        offered_in: OfferedIn,
        connection: &mut Connection,
    ) {
        let Some(session_id) = connection.session.as_ref().map(|it| it.id()) else { return };
        let decline = |reason| Control::FlowClose(FlowClose::new(reason));
        let Some(subscription) = self.all.get_mut(&handle) else {
            return connection.send(now, flow, &decline(CloseReason::Unsubscribe));
        };
        if subscription.selector.as_ref().is_some_and(|selector| !selector.0(&offer)) {
            return connection.send(now, flow, &decline(CloseReason::Unsubscribe));
        }
        let FlowOffer { qos, codec, generation, may_lag, .. } = offer;
        let is_command = FlowKind::of(&qos) == FlowKind::Command && qos.ttl.is_some();
        if let Err(why) = subscription.minimum.admit(&offer.name, &qos) {
            subscription.handle_refused_flow(Refusal::new(RefusalCode::QosNotAcceptable, why));
            connection.changes.insert(handle);
            return connection.send(now, flow, &decline(CloseReason::QosNotAcceptable));
        }
        if qos.check().is_err() || (subscription.slot.is_some() && !is_command) {
            return connection.send(now, flow, &decline(CloseReason::QosNotAcceptable));
        }
        let line = subscription.by_name.entry(offer.name.clone()).or_default();
        // Offers from different shards can cross, and a commander that was replaced stays so.
        if is_command && line.iter().any(|&other| self.feeds.all[other].generation > generation) {
            return connection.send(now, flow, &decline(CloseReason::Normal));
        }
        let was_handed_over = offer.handed_over;
        let mut feed = Feed::new(handle, flow, offer, offered_in);
        feed.was_handed_over = was_handed_over;
        feed.share =
            (subscription.request.group.is_some() && feed.start.is_some()).then(Box::default);
        if may_lag
            && !feed.start.is_some_and(|it| subscription.positions.knows(&feed.info.name, it))
        {
            feed.floor = subscription.history.floor(&feed.info, feed.start.is_some());
        }
        let index = self.feeds.insert(feed);
        line.push(index);
        let inbound = Inbound::new(flow, session_id, codec, &qos);
        connection.endpoint.inbound.insert(flow.channel.slot(), inbound);
        self.try_accept(now, index, connection);
    }

    fn try_accept(&mut self, now: Time, index: usize, connection: &mut Connection) {
        let feed = &self.feeds.all[index];
        let Stage::Offered(offered_in) = feed.stage else { return };
        let line = self.all[&feed.subscription].by_name.get(&feed.info.name).into_iter().flatten();
        let mut line = line.map(|&other| &self.feeds.all[other]);
        if line.clone().any(|other| other.generation < feed.generation) {
            return;
        }
        // Offers can cross, and only one flow at a time can know how far a stream has come.
        let stream = |feed: &Feed| feed.start.map(|start| start.stream);
        if line.any(|other| other.place.is_some() && stream(other) == stream(feed)) {
            return connection.send(now, feed.flow, &Control::Defer(Empty {}));
        }
        let (feed, subscription) = self.feed(index);
        if subscription.is_crowded() && feed.kind != FlowKind::Command {
            subscription.put_off.push_back(feed.flow);
            return connection.send(now, feed.flow, &Control::Defer(Empty {}));
        }
        if let Some(slot) = &mut subscription.slot {
            slot.refusal = None;
        } else {
            open(subscription, (index, feed));
            connection.changes.insert(feed.subscription);
        }
        feed.stage = Stage::Accepted;
        let (flow, request, grant) = (feed.flow, feed.subscription, Some(feed.info.qos));
        if offered_in == OfferedIn::SubscribeResponse {
            connection.send(now, flow, &Control::SubscribeAck(Empty {}));
            self.start_feed(now, flow, connection);
        } else {
            let response = PublishResponse { request, grant, ..PublishResponse::default() };
            connection.send(now, flow, &Control::PublishResponse(response));
        }
    }
}

/// Tells the application of a flow, and of what has been lost since the last one of its name.
fn open(subscription: &mut Subscription, (index, feed): (usize, &mut Feed)) {
    let (place, ended) =
        subscription.positions.open(&feed.info.name, feed.start, feed.was_handed_over);
    ended.into_iter().for_each(|flow| subscription.inbox.push_event(Entry::Cut(flow)));
    subscription.inbox.push_event(Entry::Opened(index));
    feed.place = place;
    let lost = feed.place.as_mut().map_or(0, |place| place.take_lost());
    push_gap(subscription, (index, feed), lost, GapReason::Interrupted);
}

#[cold]
fn push_gap(
    subscription: &mut Subscription,
    (index, feed): (usize, &mut Feed),
    count: u64,
    reason: GapReason,
) {
    if count > 0 {
        feed.unread += cost(0);
        subscription.inbox.push_event(Entry::Gap { feed: index, count: Some(count), reason });
    }
}
