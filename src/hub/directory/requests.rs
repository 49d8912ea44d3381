//! Takes each of a peer's requests through the parts that have a say in it. One that has had to
//! wait, for other hubs or for a name, is checked again when it goes on.

use std::sync::Arc;

use bytes::Bytes;

use super::calls::Calls;
use super::federation::{Pending, Request};
use super::flows::NewFlow;
use super::link_message::Question;
use super::machines::{NameRequest, Waiting};
use super::outbox::{HubCall, Output};
use super::peers::PeerKind;
use super::publications::Grant;
use super::refusals::{Checked, invalid, invalid_control, request_number};
use super::services::{may_displace, served_by};
use super::subscriptions::{Interest, Match, Occasion, SCAN_FLOWS, Selection};
use super::tables::RequestKey;
use super::takeovers::{Bid, Claimant, Refused};
use super::{Directory, events};
use crate::hub::history;
use crate::hub::message::{ConnectionKey, Lender};
use crate::hub::policy::is_hub_name;
use crate::hub::rules::Action;
use crate::ledger::DropReason;
use crate::time::Time;
use crate::wire::control::{
    Audience, Control, FlowOffer, Kind, MAX_REQUEST_BYTES, OperationRequest, PublishRequest,
    PublishResponse, Refusal, RefusalCode, ServeRequest, SubscribeRequest,
};
use crate::wire::features::Feature;
use crate::wire::frame::FlowId;

impl Directory {
    pub(super) fn handle_control(
        &mut self,
        now: Time,
        from: ConnectionKey,
        made: Time,
        message: Bytes,
    ) {
        if Control::json(&message).len() > MAX_REQUEST_BYTES {
            return self.handle_mistake(from, &message);
        }
        let (flow, control) = match Control::read(message) {
            Ok(parsed) => parsed,
            Err(message) => return self.handle_mistake(from, &message),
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
            Control::OperationRequest(it) => self.request_call(now, key(it.request), it),
            Control::OperationResponse(it) => self.calls.reply(key(it.request), Ok(it.result), out),
            Control::OperationError(it) => self.calls.handle_error(from, it, out),
            Control::CancelCall(it) => self.cancel_call(key(it.request)),
            Control::CallReceipt(it) => self.calls.handle_receipt(from, it.bytes),
            Control::Withdraw(it) => self.withdraw(key(it.request)),
            // It comes back behind each AUDIENCE that was on its way.
            Control::AudienceCheck(it) => out.send_on(from, flow, Control::AudienceCheck(it)),
            Control::HeldBack(it) => self.held_back.handle_report(now, from, it, &self.flows),
            Control::StopReport(it) => {
                out.record(events::stop(now, made, &self.peers[from], it, &self.policy))
            }
            Control::Hold(echo) => self.holds.handle_echo(from, echo),
            other => self.handle_mistake(from, &other.encode(flow)),
        }
    }

    /// Tells whoever waits on a message that the hub could not use it, and why.
    fn handle_mistake(&mut self, from: ConnectionKey, message: &[u8]) {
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
            (Kind::ServeRequest, Some(key)) => out.answer_server(key, Some(why)),
            (Kind::OperationRequest, Some(key)) => out.refuse_caller(key, "", why),
            (Kind::PublishResponse, _) => self.subscriptions.reject(from, flow, &why.message, out),
            (Kind::OperationResponse | Kind::OperationError, Some(key)) => {
                let message = format!("the server's answer could not be read: {why}");
                self.calls.reply(key, Err(Refusal::new(RefusalCode::Failed, message)), out);
                out.send_on(from, flow, Control::Mistake(why));
            }
            _ => out.send_on(from, flow, Control::Mistake(why)),
        }
    }

    /// Two requests with one number could not be told apart in what follows.
    fn check_number(&self, key: RequestKey) -> Checked {
        let peer = &self.peers[key.connection];
        let is_used = self.subscriptions.interests().get(key).is_some()
            || self.services.names().get(key).is_some()
            || self.calls.contains(key)
            || self.federation.is_pending(key)
            || self.publications.contains(key, &self.flows)
            || self.machines.waiting_services(peer).any(|waiting| waiting == key);
        // A link's interests are numbered by this hub, and its calls by the other.
        match is_used && peer.is_client() {
            true => Err(invalid(format!("the request number {} is in use", key.number))),
            false => Ok(()),
        }
    }

    fn withdraw(&mut self, key: RequestKey) {
        self.unsubscribe(key);
        self.withdraw_absent(key);
        self.end_service(key, None);
        self.calls.cancel(key, &mut self.outbox);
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
            Request::Call => {
                if let Some(mut request) = self.calls.unpark(key)
                    && let Err(refusal) = self.call(now, key, &mut request)
                {
                    self.refuse_call(key, &request, refusal);
                }
            }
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
        self.federation.want(now, &pattern, request.resume, &self.peers);
        self.event_readers.handle_interest(client, &pattern);
        let interest = Interest { pattern, want: request.qos.clone(), since: now };
        let named = self.subscriptions.insert(key, interest, &self.flows);
        self.resume_interest(now, key, request.resume);
        if !named.is_some_and(|named| self.offer(now, named, Occasion::Named)) {
            self.outbox.answer_subscriber(key, None, None);
            self.catch_up(now, key.connection);
        }
        Ok(())
    }

    pub(super) fn unsubscribe(&mut self, key: RequestKey) {
        let interest = self.subscriptions.remove(key);
        if let Some(interest) = interest.filter(|_| self.peers[key.connection].is_client()) {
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

    /// The full name, if the peer may use the Operation so.
    fn check_operation(&self, key: RequestKey, text: &str, action: Action) -> Checked<Arc<str>> {
        let peer = &self.peers[key.connection];
        let name = peer.resolve(text)?;
        peer.authorize(&self.policy, action, &name)?;
        self.admission.check_open()?;
        self.check_number(key).map(|()| name)
    }

    /// `None` if the request has been refused.
    fn check_service(&mut self, key: RequestKey, request: &ServeRequest) -> Option<Arc<str>> {
        let waiting = self.machines.waiting_services(&self.peers[key.connection]).count();
        let name = self.check_operation(key, &request.operation, Action::Serve);
        let name =
            name.and_then(|it| self.services.check_room(key.connection, waiting).and(Ok(it)));
        name.map_err(|refusal| self.refuse_service(key, refusal)).ok()
    }

    fn refuse_service(&mut self, key: RequestKey, refusal: Refusal) {
        self.outbox.record(events::refusal(&self.peers[key.connection], &refusal));
        self.outbox.answer_server(key, Some(refusal));
    }

    fn handle_serve(&mut self, now: Time, key: RequestKey, request: ServeRequest) {
        let Some(name) = self.check_service(key, &request) else { return };
        match self.machines.is_watched(&self.peers[key.connection]) {
            true => self.put_on_standby(now, Waiting::new(key, name, NameRequest::Serve(request))),
            false => self.request_service(now, key, request),
        }
    }

    /// Word of another server may be on its way from another hub.
    pub(super) fn request_service(&mut self, now: Time, key: RequestKey, request: ServeRequest) {
        match self.federation.can_ask() {
            true => self.federation.ask(now, key, Request::Serve(request), Question::CaughtUp),
            false => self.grant_service(now, key, request),
        }
    }

    fn grant_service(&mut self, now: Time, key: RequestKey, request: ServeRequest) {
        let Some(name) = self.check_service(key, &request) else { return };
        let (client, old) = (&self.peers[key.connection], self.services.get(&name));
        let holder = old.map(|old| &self.peers[old.key.connection]);
        if holder.is_some_and(|it| it.is_other_machine(&client.name, client.machine)) {
            return self.put_on_standby(now, Waiting::new(key, name, NameRequest::Serve(request)));
        }
        let here = holder.filter(|it| !may_displace(client, request.claim, it)).map(|it| &it.name);
        let elsewhere = self.federation.links.rival_server(&name, client, request.claim);
        if let Some(rival) = here.or(elsewhere) {
            return self.refuse_service(key, served_by(&name, rival));
        }
        self.machines.review_soon(&client.name);
        if let Some(old) = old {
            self.end_service(old.key, Some(served_by(&name, &client.name)));
        }
        self.services.insert(now, key, name.clone());
        self.outbox.answer_server(key, None);
        let (federation, hub) = self.federation(now);
        federation.handle_service(&name, hub);
    }

    /// The server is told `why`, unless it has ended the service itself.
    pub(super) fn end_service(&mut self, key: RequestKey, why: Option<Refusal>) {
        let Some(operation) = self.services.remove(key) else { return };
        self.federation.handle_service_ended(operation);
        if why.is_some() {
            self.outbox.answer_server(key, why);
        }
    }

    /// Word of a new service may be on its way from another hub.
    pub(super) fn request_call(&mut self, now: Time, key: RequestKey, mut call: OperationRequest) {
        if self.calls.take_cancellation(key) {
            return;
        }
        let Err(refusal) = self.call(now, key, &mut call) else { return };
        let is_unserved = refusal.code == RefusalCode::NoSuchOperation;
        if !(is_unserved && self.peers[key.connection].is_client() && self.federation.can_ask()) {
            self.refuse_call(key, &call, refusal);
        } else if self.calls.park(key, call, &mut self.outbox) {
            self.federation.ask(now, key, Request::Call, Question::CaughtUp);
        }
    }

    /// A call that its caller may not make is no part of the robot's history.
    fn refuse_call(&mut self, key: RequestKey, call: &OperationRequest, refusal: Refusal) {
        let peer = &self.peers[key.connection];
        let caller = call.caller.as_ref().filter(|_| !peer.is_client()).unwrap_or(&peer.name);
        let name = peer.resolve(&call.operation).unwrap_or_default();
        let event = match peer.authorize(&self.policy, Action::Call, &name) {
            Ok(()) => events::on_name(history::Kind::Call, &name, caller, |_| true),
            Err(_) => events::refusal(peer, &refusal).on(&name),
        };
        self.outbox.record(event.because(refusal.code).saying(&refusal));
        self.outbox.refuse_caller(key, &call.operation, refusal);
    }

    pub(super) fn cancel_call(&mut self, key: RequestKey) {
        if self.calls.cancel(key, &mut self.outbox) {
            self.federation.withdraw(key);
        } else if self.peers[key.connection].features.has(Feature::CallStreams) {
            self.calls.cancel_early(key);
        }
    }

    fn call(&mut self, now: Time, key: RequestKey, request: &mut OperationRequest) -> Checked {
        let operation = self.check_operation(key, &request.operation, Action::Call)?;
        let (peer, links) = (&self.peers[key.connection], &self.federation.links);
        let here = self.services.get(&operation).map(|service| service.key.connection);
        // A hub passes on only its own clients' calls.
        let server = here.or_else(|| links.server(&operation).filter(|_| peer.is_client()));
        let server = server.map(|server| &self.peers[server]);
        if self.policy.rules.stopping_calls(&operation).is_some()
            && !is_hub_name(&operation)
            && let Some(hold) =
                self.holds.on_flow(&operation).or_else(|| self.holds.on(&server?.name))
        {
            let message = format!("{operation} did not run: {} holds {}", hold.by, hold.pattern);
            return Err(Refusal::new(RefusalCode::Forbidden, message));
        }
        let is_from_hub = peer.kind == PeerKind::Hub && request.caller.is_none();
        let call = self.calls.start(now, peer, operation, server, request)?;
        let (id, out) = (call.request, &mut self.outbox);
        match server {
            Some(server) => Calls::send(call, server, out),
            None => match HubCall::new(call, peer, is_from_hub, &self.policy) {
                Ok(call) => out.outputs.push(Output::Call(call)),
                Err(refusal) => self.calls.answer(id, Err(refusal), out),
            },
        }
        Ok(())
    }
}
