//! Takes each of a peer's requests through the parts that have a say in it. One that has had to
//! wait, for other hubs or for a name, is checked again when it goes on.

use std::sync::Arc;

use bytes::Bytes;

use super::federation::{Pending, Request};
use super::flows::NewFlow;
use super::link_message::Question;
use super::machines::{NameRequest, Waiting};
use super::peers::PeerKind;
use super::publications::Grant;
use super::refusals::{Checked, invalid, invalid_control, request_number};
use super::subscriptions::{Interest, Match, Occasion, SCAN_FLOWS, Selection};
use super::tables::RequestKey;
use super::takeovers::{Bid, Claimant, Refused};
use super::{Directory, events, feeds};
use crate::hub::message::{ConnectionKey, Lender};
use crate::ledger::DropReason;
use crate::time::Time;
use crate::wire::control::{
    Audience, Control, FlowOffer, Kind, MAX_REQUEST_BYTES, PublishRequest, PublishResponse,
    Refusal, RefusalCode, SubscribeRequest,
};
use crate::wire::features::Feature;
use crate::wire::frame::FlowId;
use crate::wire::qos::Class;
use crate::wire::stored::ReadRequest;

impl Directory {
    pub(super) fn handle_control(
        &mut self,
        now: Time,
        from: ConnectionKey,
        made: Time,
        message: Bytes,
    ) {
        if Control::json(&message).len() > MAX_REQUEST_BYTES {
            return self.handle_mistake(now, from, &message);
        }
        let (flow, control) = match Control::read(message) {
            Ok(parsed) => parsed,
            Err(message) => return self.handle_mistake(now, from, &message),
        };
        let (key, out) = (|number| RequestKey::new(from, number), &mut self.outbox);
        match control {
            Control::PublishRequest(it) => match self.check_number(key(it.request)) {
                Ok(()) => self.request_flow(now, key(it.request), it),
                Err(refusal) => self.outbox.refuse_publisher(key(it.request), refusal),
            },
            Control::PublishResponse(it) => {
                let Some(offer) = self.subscriptions.open_offer(from, flow) else { return };
                if self.subscriptions.is_accepted(offer, &it, &self.flows) {
                    return self.accept(now, from, flow);
                }
                let why = "an offer is accepted by returning its QoS unchanged as the grant";
                self.subscriptions.reject(from, flow, why, out);
            }
            Control::SubscribeRequest(it) => self.request_interest(now, key(it.request), it),
            Control::ServeRequest(it) => self.handle_serve(now, key(it.request), it),
            Control::Withdraw(it) => self.withdraw(now, key(it.request)),
            // It comes back behind each AUDIENCE that was on its way.
            Control::AudienceCheck(it) => out.send_on(from, flow, Control::AudienceCheck(it)),
            Control::HeldBack(it) => self.held_back.handle_report(now, from, it, &self.flows),
            Control::StopReport(it) => {
                out.record(events::stop(now, made, &self.peers[from], it, &self.policy))
            }
            Control::ReadRequest(it) => self.request_feed(key(it.request), it),
            Control::ReadProgress(it) => self.feeds.handle_progress(from, flow, it, out),
            Control::Hold(echo) => self.holds.handle_echo(from, echo),
            other => {
                if let Some(other) = self.handle_call_message(now, from, other) {
                    self.handle_mistake(now, from, &other.encode(flow));
                }
            }
        }
    }

    /// Tells whoever waits on a message that the hub could not use it, and why.
    fn handle_mistake(&mut self, now: Time, from: ConnectionKey, message: &[u8]) {
        self.count_drop(DropReason::MalformedFrame);
        let Some((kind, flow)) = Control::peek(message) else { return };
        let (json, out) = (Control::json(message), &mut self.outbox);
        let why = invalid_control(kind, json);
        let json = &json[..json.len().min(MAX_REQUEST_BYTES)];
        tracing::info!(name = %self.peers[from].name, %why, "refused a message");
        out.record(events::refusal(&self.peers[from], &why));
        match (kind, request_number(json).map(|number| RequestKey::new(from, number))) {
            (Kind::SubscribeRequest, Some(key)) => self.refuse_interest(key, why, None),
            (Kind::PublishRequest, Some(key)) => out.refuse_publisher(key, why),
            (Kind::ReadRequest, Some(key)) => feeds::refuse(key, why, out),
            (Kind::ServeRequest, Some(key)) => out.answer_server(key, Some(why)),
            (Kind::OperationRequest | Kind::ResumeCall, Some(key)) => {
                out.refuse_caller(key, "", why)
            }
            (Kind::PublishResponse, _) => self.subscriptions.reject(from, flow, &why.message, out),
            (Kind::OperationResponse | Kind::OperationError, Some(key)) => {
                let message = format!("the server's answer could not be read: {why}");
                self.calls.reply(now, key, Err(Refusal::new(RefusalCode::Failed, message)), out);
                out.send_on(from, flow, Control::Mistake(why));
            }
            _ => out.send_on(from, flow, Control::Mistake(why)),
        }
    }

    /// Two requests with one number could not be told apart in what follows.
    pub(super) fn check_number(&self, key: RequestKey) -> Checked {
        let peer = &self.peers[key.connection];
        let is_used = self.subscriptions.interests().get(key).is_some()
            || self.services.names().get(key).is_some()
            || self.calls.contains(peer, key.number)
            || self.federation.is_pending(key)
            || self.publications.contains(key, &self.flows)
            || self.machines.waiting_services(peer).any(|waiting| waiting == key);
        // A link's interests are numbered by this hub, and its calls by the other.
        match is_used && peer.is_client() {
            true => Err(invalid(format!("the request number {} is in use", key.number))),
            false => Ok(()),
        }
    }

    fn withdraw(&mut self, now: Time, key: RequestKey) {
        self.unsubscribe(key);
        self.withdraw_absent(key);
        self.end_service(now, key, None);
        self.calls.cancel(now, &self.peers[key.connection], key.number, &mut self.outbox);
        self.federation.withdraw(key);
        if self.publications.is_reserved(key) {
            self.publications.release(key, &mut self.quotas);
            self.takeovers.withdraw(key);
        }
        self.machines.retain_waiting(&self.peers[key.connection].name, |it| it.key != key);
    }

    /// Goes on with a request that has waited for other hubs.
    pub(super) fn resume(&mut self, now: Time, Pending { key, request, answered }: Pending) {
        match request {
            Request::Publish(_, request) => {
                if let Some(grant) = self.check_flow(now, key, request) {
                    self.grant_flow(now, grant, &answered);
                }
            }
            Request::Subscribe(request) => {
                if let Err(refusal) = self.subscribe(now, key, &request) {
                    self.refuse_interest(key, refusal, None);
                }
            }
            Request::Serve(request) => self.grant_service(now, key, request),
            Request::Call => self.unpark_call(now, key),
            Request::Resume(word, heard) => self.resume_call(now, key, word, Some(heard)),
        }
    }

    pub(super) fn request_flow(&mut self, now: Time, key: RequestKey, request: PublishRequest) {
        let Some(grant) = self.check_flow(now, key, request) else { return };
        if self.federation.can_ask() && self.flows.held_here(&grant.name).is_none() {
            let claim = Question::Claim(Bid::new(&self.peers[key.connection], &grant));
            self.federation.ask(now, key, Request::Publish(grant.name, grant.request), claim);
        } else {
            self.grant_flow(now, grant, &[]);
        }
    }

    /// `None` if the request has been refused or put on standby, or its client is going.
    fn check_flow(&mut self, now: Time, key: RequestKey, request: PublishRequest) -> Option<Grant> {
        let client = self.peers.get(key.connection).filter(|client| !client.is_closing)?;
        let needs_review = !self.publications.is_reserved(key) && self.machines.is_watched(client);
        let checked = Grant::new(client, request, &self.policy).and_then(|grant| {
            self.admission.check_open()?;
            self.commanders.check_claim(&grant.name, grant.request.claim, client.instance)?;
            self.publications.reserve(client, &grant, &self.flows, &mut self.quotas).map(|()| grant)
        });
        let grant = checked.map_err(|refusal| self.refuse_flow(Refused { key, refusal })).ok()?;
        let (client, holder) =
            (&self.peers[key.connection], self.flows.holder(&grant.name, &self.peers));
        if needs_review
            || holder.is_some_and(|it| it.is_other_machine(&client.name, client.machine))
        {
            let request = NameRequest::Publish(grant.request.into());
            self.put_on_standby(now, Waiting::new(key, grant.name, request));
            return None;
        }
        Some(grant)
    }

    /// `asked` are the links whose hubs have agreed to it.
    fn grant_flow(&mut self, now: Time, grant: Grant, asked: &[ConnectionKey]) {
        let (key, client) = (grant.key, &self.peers[grant.key.connection]);
        if let Some(held) = self.flows.named(&grant.name).filter(|it| it.retained().is_none()) {
            let (bid, request) = (Bid::new(client, &grant), Some(grant.request));
            return self.contest(now, held.generation, Claimant { key, bid, request });
        }
        let Grant { name, qos, mut changes, request, .. } = grant;
        let start = request.flow.start.filter(|start| start.is_valid());
        let new = NewFlow::of_client(now, client, FlowOffer { name, qos, ..request.flow });
        self.publications.release(key, &mut self.quotas);
        let generation = match self.open_flow(now, new) {
            Ok(generation) => generation,
            Err(refusal) => return self.refuse_flow(Refused { key, refusal }),
        };
        self.publications.record_grant(key, generation, &self.flows);
        let (federation, hub) = self.federation(now);
        federation.handle_grant(generation, request.claim, asked, hub);
        let flow = &self.flows[generation];
        if flow.is_command() {
            self.commanders.record(&flow.name, self.peers[key.connection].instance);
            if let Some(hold) = self.holds.on_flow(&flow.name) {
                self.outbox.mark_held(flow.id, true);
                changes.push(hold.reason());
            }
        }
        let Audience { subscribed, max_rate_hz, .. } = self.audiences.of(flow);
        let away = self.count_away(generation);
        let has_demand = self.peers[key.connection].features.has(Feature::Demand);
        let client = &self.peers[key.connection];
        if qos.class == Class::Stored {
            feeds::tap(now, flow, client, start, &mut self.outbox);
        }
        let qos = if client.features.has(Feature::Stored) { qos } else { qos.live() };
        let (request, grant, max_rate_hz) =
            (key.number, Some(qos), max_rate_hz.filter(|_| has_demand));
        let response = PublishResponse {
            request,
            grant,
            changes,
            subscribed,
            away,
            max_rate_hz,
            refusal: None,
        };
        self.outbox.send_on(key.connection, flow.id, Control::PublishResponse(response));
    }

    /// The waiting subscribers are attached before any data can come. Gives the flow's generation.
    pub(super) fn open_flow(&mut self, now: Time, new: NewFlow) -> Checked<u64> {
        let flow = self.flows.open(new, &mut self.outbox)?;
        self.publications.count_flow(flow, 1, &mut self.quotas);
        let generation = flow.generation;
        for interest in self.subscriptions.matching(&flow.name) {
            self.offer(now, Match { interest, generation }, Occasion::NewFlow);
        }
        self.keep_spare(now, generation);
        Ok(generation)
    }

    pub(super) fn contest(&mut self, now: Time, generation: u64, claimant: Claimant) {
        let (flow, out) = (&self.flows[generation], &mut self.outbox);
        if let Some(loser) = self.takeovers.contest(now, flow, claimant, &self.peers, out) {
            self.refuse_flow(loser);
        }
    }

    pub(super) fn refuse_flow(&mut self, Refused { key, refusal }: Refused) {
        let Some(peer) = self.peers.get(key.connection) else { return };
        if peer.kind == PeerKind::Hub {
            return self.federation.refuse_bid(key, refusal);
        }
        tracing::info!(name = &*peer.name, why = %refusal, "refused a flow");
        self.outbox.record(events::refusal(peer, &refusal));
        self.publications.release(key, &mut self.quotas);
        self.outbox.refuse_publisher(key, refusal);
    }

    fn request_feed(&mut self, key: RequestKey, request: ReadRequest) {
        let Directory { admission, feeds, peers, policy, subscriptions, outbox, .. } = self;
        let client = &peers[key.connection];
        let open = |()| feeds.open(client, request, policy, subscriptions, outbox);
        if let Err(refusal) = admission.check_open().and_then(open) {
            outbox.record(events::refusal(client, &refusal));
            feeds::refuse(key, refusal, outbox);
        }
    }

    fn request_interest(&mut self, now: Time, key: RequestKey, request: SubscribeRequest) {
        let Err(refusal) = self.subscribe(now, key, &request) else { return };
        let client = &self.peers[key.connection];
        // The flow may be on another hub.
        if refusal.code == RefusalCode::NoSuchFlow
            && self.federation.can_ask()
            && let Ok(pattern) = client.resolve_pattern(&request.name)
        {
            let reader = Some(client.actor()).filter(|&it| self.policy.restricts(it));
            let question = Question::exists(&pattern, reader);
            return self.federation.ask(now, key, Request::Subscribe(request), question);
        }
        self.refuse_interest(key, refusal, None);
    }

    fn subscribe(&mut self, now: Time, key: RequestKey, request: &SubscribeRequest) -> Checked {
        self.admission.check_open()?;
        self.check_number(key)?;
        let client = &self.peers[key.connection];
        let pattern = self.subscriptions.check(client, request, &self.flows, &self.policy)?;
        let name = request.group.as_ref().filter(|_| client.features.has(Feature::Groups));
        let group = name.map(|name| self.check_group(key.connection, name)).transpose()?;
        match name {
            Some(name) if self.move_for_group(key.connection, name) => return Ok(()),
            Some(_) => {}
            None => self.federation.want(now, &pattern, request.resume, &self.peers),
        }
        self.event_readers.handle_interest(&self.peers[key.connection], &pattern);
        let member = name.map(|_| key.number);
        let interest = Interest {
            pattern,
            want: request.qos.clone(),
            since: now,
            is_new: !request.resume,
            member,
        };
        let named = self.subscriptions.insert(key, interest, &self.flows);
        group.into_iter().for_each(|group| self.join_group(now, key, group, request.resume));
        self.replace_absent(key);
        self.resume_interest(now, key, request.resume);
        if !named.is_some_and(|named| self.offer(now, named, Occasion::Named)) {
            self.outbox.answer_subscriber(key, None, None);
            self.catch_up(now, key.connection);
        }
        Ok(())
    }

    pub(super) fn unsubscribe(&mut self, key: RequestKey) {
        let interest = self.subscriptions.remove(key);
        if interest.as_ref().is_some_and(|interest| interest.member.is_some()) {
            self.leave_group(key);
        } else if let Some(interest) = interest.filter(|_| self.peers[key.connection].is_client()) {
            self.release_hops_of(key);
            self.federation.unwant(&interest.pattern);
        }
    }

    /// With a `flow`, only that is refused, and the interest stands.
    pub(super) fn refuse_interest(&mut self, to: RequestKey, why: Refusal, flow: Option<Arc<str>>) {
        tracing::info!(name = &*self.peers[to.connection].name, %why, "refused a subscription");
        if self.peers[to.connection].is_client() {
            self.outbox.record(events::refusal(&self.peers[to.connection], &why));
        }
        self.outbox.answer_subscriber(to, Some(why), flow);
    }

    /// Offers a peer the flows that are older than its interests, as far as its window allows.
    pub(super) fn catch_up(&mut self, now: Time, key: ConnectionKey) {
        let mut budget = SCAN_FLOWS;
        while let Some(old) = self.subscriptions.next_old_flow(now, key, &self.flows, &mut budget) {
            self.offer(now, old, Occasion::OldFlow);
        }
    }

    /// False if the flow does not go to the interest, or not yet.
    pub(super) fn offer(&mut self, now: Time, pair: Match, occasion: Occasion) -> bool {
        let is_there = self.flows.get(pair.generation).is_some_and(|flow| flow.is_listed)
            && self.subscriptions.interests().get(pair.interest).is_some();
        if is_there && self.groups.member(pair.interest).is_some() {
            self.offer_to_group(now, pair);
            return false;
        }
        is_there && !self.keep_for_later(pair) && self.deliver(now, pair, occasion, None).is_some()
    }

    /// Gives the new hop, unless the flow does not go to the interest.
    pub(super) fn deliver(
        &mut self,
        now: Time,
        Match { interest, generation }: Match,
        occasion: Occasion,
        lender: Option<Lender>,
    ) -> Option<FlowId> {
        let (peer, flow) = self.peers.get(interest.connection).zip(self.flows.get(generation))?;
        let audience = Some(self.audiences.of(flow));
        let is_barred = flow.is_command() && !self.machines.may_obey(peer, &flow.name);
        let delivery = match self.subscriptions.select(interest, peer, flow, self.access()) {
            Selection::PassedOver => return None,
            Selection::Withheld => {
                // A shared name, such as `/fleet/cmd_vel`, counts as held when a subscriber is.
                if flow.is_command() && self.holds.on(&peer.name).is_some() {
                    self.outbox.mark_held(flow.id, true);
                }
                return None;
            }
            Selection::Recipient(_) if is_barred => {
                let request = NameRequest::Obey(generation);
                self.put_on_standby(now, Waiting::new(interest, flow.name.clone(), request));
                return None;
            }
            Selection::Recipient(recipient) => self.quotas.check_flows(peer).and_then(|()| {
                let rate = recipient.downsample_hz();
                let id = self.subscriptions.deliver(
                    now,
                    recipient,
                    (occasion, lender),
                    &mut self.outbox,
                )?;
                self.audiences.set_rate(generation, id, rate);
                Ok(id)
            }),
            Selection::Unsuited(refusal) => Err(refusal),
        };
        let id = match delivery {
            Ok(id) => id,
            Err(refusal) => {
                self.refuse_interest(interest, refusal, Some(flow.name.clone()));
                return None;
            }
        };
        if flow.is_command() {
            self.machines.start_obeying(peer, id, &flow.name);
        }
        self.quotas.count_flows(peer.key, 1);
        if let Some(holder) = self.subscriptions.delivery(id).and_then(|it| it.holder) {
            self.sessions.add_hop(holder, generation, id);
            self.flows.count_kept_hops(generation, 1);
        }
        self.flows.count_subscribers(generation, 1);
        if occasion != Occasion::NewFlow {
            // Another hub's client subscribed before word of it came here.
            let since = self.subscriptions.interests().get(interest).filter(|_| !peer.is_client());
            self.announce_audience(since.map_or(now, |it| it.since), generation, audience);
        }
        Some(id)
    }

    pub(super) fn accept(&mut self, now: Time, from: ConnectionKey, id: FlowId) {
        self.subscriptions.accept(from, id, &mut self.outbox);
        self.advance_after(now, id);
        self.handle_share_accepted(now, id);
        self.catch_up(now, from);
    }

    /// `None` if nothing is left of the flow.
    pub(super) fn audience(&self, generation: u64) -> Option<Audience> {
        self.flows.get(generation).map(|flow| self.audiences.of(flow))
    }

    /// Tells a flow's publisher, or the hub that it comes from, if its audience is not as `before`.
    pub(super) fn announce_audience(
        &mut self,
        since: Time,
        generation: u64,
        before: Option<Audience>,
    ) {
        let Some((flow, before)) = self.flows.get(generation).zip(before) else { return };
        let (audience, publisher) = (self.audiences.of(flow), flow.publisher);
        if audience == before || (publisher.is_none() && !flow.is_listed) {
            return;
        }
        if flow.kind == PeerKind::Hub {
            return self.federation.handle_audience(since, flow, audience, &self.peers);
        }
        let Some(client) = publisher.and_then(|it| self.peers.get(it.connection)) else { return };
        let audience = if client.features.has(Feature::Demand) {
            self.held_back.handle_new_audience(generation);
            Audience { since_us: Some(since.micros()), ..audience }
        } else if audience.subscribed != before.subscribed {
            Audience { subscribed: audience.subscribed, ..Audience::default() }
        } else {
            return;
        };
        self.outbox.send_on(client.key, flow.id, Control::Audience(audience));
    }

    pub(super) fn put_on_standby(&mut self, review_at: Time, waiting: Waiting) {
        self.machines.put_on_standby(review_at, &self.peers[waiting.key.connection], waiting);
    }
}
