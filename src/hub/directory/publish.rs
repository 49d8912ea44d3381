//! Publishers: granting a flow, settling who holds a name, and the hub's own flows.

use std::time::Duration;

use bytes::Bytes;

use super::fleet::Contender;
use super::flows::{Claimant, Flow};
use super::machines::{self, Request};
use super::requests::Reservation;
use super::{Directory, Timer, check_limit, invalid};
use crate::flow::name::{Pattern, is_replay_name};
use crate::hub::message::{Command, ConnectionKey, Latched, NewSource};
use crate::identity::Role;
use crate::time::Time;
use crate::wire::control::{
    Claim, CloseCause, CloseReason, Control, FlowClose, FlowOffer, PublishRequest, PublishResponse,
    Refusal, RefusalCode, RequestId,
};
use crate::wire::frame::{ChannelId, Codec, FlowId};
use crate::wire::originals;
use crate::wire::qos::{Class, Qos};

/// How long a command flow must have been silent before it changes hands unasked.
pub(super) const HANDOVER_SILENCE: Duration = Duration::from_secs(1);

impl Directory {
    pub(super) fn handle_publish_request(
        &mut self,
        now: Time,
        key: ConnectionKey,
        request: PublishRequest,
    ) {
        match self.check_request_number(key, request.request) {
            Ok(()) => self.handle_publish(now, key, request),
            Err(refusal) => self.send_publish_refusal(key, request.request, refusal),
        }
    }

    /// Also tries a request again, after whatever it had to wait for.
    pub(super) fn handle_publish(
        &mut self,
        now: Time,
        key: ConnectionKey,
        request: PublishRequest,
    ) {
        let id = request.request;
        if self.answer_claim((key, id), Ok(&request.flow.name)) {
            return;
        }
        if let Err(refusal) = self.try_publish(now, key, request) {
            self.refuse_publish(key, id, refusal);
        }
    }

    fn try_publish(
        &mut self,
        now: Time,
        key: ConnectionKey,
        request: PublishRequest,
    ) -> Result<(), Refusal> {
        let Some(client) = self.clients.get(&key).filter(|client| !client.closing) else {
            return Ok(());
        };
        let asked = &request.flow;
        let name = Pattern::resolve(&asked.name, &client.name)
            .and_then(Pattern::into_name)
            .map_err(invalid)?;
        asked.qos.check().map_err(invalid)?;
        asked.schema.iter().try_for_each(|schema| schema.check()).map_err(invalid)?;
        originals::check(&asked.originals).map_err(invalid)?;
        let (grant, mut changes) =
            self.policy.grant_publisher(client.subject(), &name, &asked.qos)?;
        let admitted = request.minimum.unwrap_or_default().admit(&name, &grant);
        admitted.map_err(|why| Refusal::new(RefusalCode::QosNotAcceptable, why))?;
        self.refuse_if_draining()?;
        if request.claim == Claim::Restore
            && self.flows.commanders.was_replaced(&name, client.instance)
        {
            return Err(taken_during_outage(&name));
        }
        let is_new = !client.requests.is_reserved(request.request);
        if is_new {
            self.reserve(key, request.request, &name)?;
        }
        if (is_new && self.needs_review(key)) || self.is_published_by_other_machine(&name, key) {
            self.put_on_standby(now, key, name, Request::Publish(request));
            return Ok(());
        }
        if self.poll_claim(now, key, (&name, grant.class), &request) {
            return Ok(());
        }
        let client = &self.clients[&key];
        if let Some(holder) = self.flows.named(&name).filter(|flow| flow.retained().is_none()) {
            let (name, role, instance) = (client.name.clone(), client.role, client.instance);
            let contender = (key, Contender { name, role, instance });
            return self.contest(now, holder.generation, contender, request, grant.class);
        }
        let (instance, publisher) = (client.instance, Some(client.name.clone()));
        if grant.class == Class::Command {
            self.flows.commanders.record(&name, instance);
        }
        let offer = FlowOffer { name: name.clone(), qos: grant, publisher, ..request.flow };
        let (id, subscribed) =
            self.open_flow(key.id.shard(), offer, Some((key, instance)), Time::LONG_AGO)?;
        self.record_grant(key, request.request, id);
        self.count_flow(key, 1);
        self.announce_grant(now, &name, request.claim);
        if grant.class == Class::Command {
            changes.extend(self.mark_if_held(id, &name));
        }
        let response = PublishResponse {
            request: request.request,
            grant: Some(grant),
            changes,
            subscribed,
            refusal: None,
        };
        self.send(key, id, &Control::PublishResponse(response));
        Ok(())
    }

    /// Checks the limits before anyone is evicted, and keeps room for the flow from then on.
    fn reserve(
        &mut self,
        key: ConnectionKey,
        request: RequestId,
        name: &str,
    ) -> Result<(), Refusal> {
        let (client, limits) = (&self.clients[&key], &self.settings.limits);
        let holder = self.flows.named(name).and_then(|flow| flow.publisher).map(|it| it.0);
        let holder_name = holder.and_then(|holder| self.clients.get(&holder)).map(|it| &it.name);
        let reservation = Reservation {
            of_connection: holder != Some(key),
            of_identity: holder_name != Some(&client.name),
            of_hub: holder.is_none(),
        };
        let publications = match reservation.of_connection {
            true => client.publications + client.requests.reserved_publications(),
            false => client.requests.reserved().len(),
        };
        check_limit(publications, limits.publications_per_connection, "publications a connection")?;
        if reservation.of_hub {
            check_limit(self.flows.live_count() + self.reserved_flows, limits.flows, "flows")?;
        }
        if reservation.of_identity {
            self.check_flow_quota(key)?;
        }
        self.reserved_flows += usize::from(reservation.of_hub);
        self.count_flow(key, reservation.of_identity.into());
        self.clients.entry(key).and_modify(|it| it.requests.reserve(request, reservation));
        Ok(())
    }

    pub(super) fn release_reservation(&mut self, key: ConnectionKey, request: RequestId) {
        let client = self.clients.get_mut(&key);
        if let Some(reservation) = client.and_then(|client| client.requests.release(request)) {
            self.reserved_flows -= usize::from(reservation.of_hub);
            self.count_flow(key, -isize::from(reservation.of_identity));
        }
    }

    pub(super) fn release_reservations(&mut self, key: ConnectionKey) {
        let reserved = self.clients.get(&key).into_iter().flat_map(|it| it.requests.reserved());
        for request in reserved.collect::<Vec<_>>() {
            self.release_reservation(key, request);
        }
    }

    fn record_grant(&mut self, key: ConnectionKey, request: RequestId, id: FlowId) {
        self.release_reservation(key, request);
        let generation = self.flows.on_channel(id.channel).map(|flow| flow.generation);
        let (Some(client), Some(generation)) = (self.clients.get_mut(&key), generation) else {
            return;
        };
        client.publications += 1;
        let is_open = |found| self.flows.get(found).is_some_and(|flow| flow.publisher.is_some());
        client.requests.record_grant((request, generation), client.publications, is_open);
    }

    pub(super) fn publishes(&self, key: ConnectionKey, generation: u64) -> bool {
        self.flows.get(generation).and_then(|flow| flow.publisher).is_some_and(|it| it.0 == key)
    }

    fn is_published_by_other_machine(&self, name: &str, key: ConnectionKey) -> bool {
        let client = &self.clients[&key];
        self.is_held_on_other_machine(name, (&client.name, client.machine_id()))
    }

    /// Whether a client here publishes `name` as `identity`, from a machine other than this one.
    pub(super) fn is_held_on_other_machine(
        &self,
        name: &str,
        (identity, machine): (&str, Option<u64>),
    ) -> bool {
        let holder = self.flows.named(name).and_then(|flow| self.clients.get(&flow.publisher?.0));
        holder.is_some_and(|it| &*it.name == identity && machines::differ(it.machine_id(), machine))
    }

    /// The waiting subscribers are attached before any data can come. Says whether there were any.
    pub(super) fn open_flow(
        &mut self,
        shard: usize,
        offer: FlowOffer,
        publisher: Option<(ConnectionKey, u64)>,
        granted: Time,
    ) -> Result<(FlowId, bool), Refusal> {
        let (slot, epoch) =
            self.shards[shard].sources.take().ok_or_else(|| invalid("no channel is free"))?;
        let flow = FlowId { channel: ChannelId::to_hub(shard, slot), epoch };
        let source = NewSource {
            flow,
            publisher: publisher.map(|(key, _)| key),
            codec: offer.codec,
            grant: offer.qos,
        };
        self.command(shard, Command::OpenSource(Box::new(source)));
        let interests = self.interests.matching(&offer.name);
        let generation = self.flows.insert(offer, flow, publisher, granted);
        let author = publisher.and_then(|(key, _)| self.clients.get(&key)).filter(|it| !it.is_link);
        if let Some(flow) = self.flows.get_mut(generation) {
            flow.set_author(author.map(|client| client.key));
        }
        let mut subscribed = false;
        for interest in interests {
            subscribed |= self.offer(interest, generation, super::subscribe::Occasion::NewFlow);
        }
        Ok((flow, subscribed))
    }

    /// Decides whether a second publisher may have a name, and if so asks for the holder's eviction.
    pub(super) fn contest(
        &mut self,
        now: Time,
        generation: u64,
        (key, client): (ConnectionKey, Contender),
        request: PublishRequest,
        class: Class,
    ) -> Result<(), Refusal> {
        let Some(flow) = self.flows.get_mut(generation) else { return Ok(()) };
        let is_same_identity = flow.identity.as_ref() == Some(&client.name);
        let is_reconnect = is_same_identity
            && flow
                .publisher
                .is_some_and(|(holder, instance)| instance == client.instance && holder != key);
        let holder = flow.publisher.map(|(holder, _)| holder);
        let rivals = holder.into_iter().chain(flow.claimant().map(|first| first.connection));
        let mut rivals = rivals.flat_map(|rival| self.clients.get(&rival));
        if self.clients.get(&key).is_some_and(|own| rivals.any(|rival| own.predates(rival))) {
            return Err(held(flow));
        }
        // A commander that restarts twice must not be kept out by its own dead run's claim.
        let is_first_in_line = flow.claimant().is_none_or(|waiting| {
            waiting.waits_for_idle
                && (waiting.identity == client.name
                    || !self.clients.contains_key(&waiting.connection))
        });
        let waits_for_idle = match request.claim {
            _ if is_reconnect && flow.claimant().is_none() => false,
            Claim::Take
                if client.role == Role::Operator
                    || (is_same_identity && flow.terms.qos.class != Class::Command) =>
            {
                tracing::warn!(flow = %flow.name, from = flow.identity.as_deref(), by = %client.name, "taken over");
                false
            }
            Claim::Normal
                if flow.terms.qos.class == Class::Command
                    && class == Class::Command
                    && is_first_in_line =>
            {
                true
            }
            Claim::Normal if flow.terms.qos.class != Class::Command && is_same_identity => false,
            _ => return Err(held(flow)),
        };
        let claimant = Claimant {
            connection: key,
            identity: client.name,
            request,
            asked: now,
            waits_for_idle,
        };
        if let Some(outbid) = flow.replace_claimant(claimant) {
            let refusal = held(flow);
            self.refuse_publish(outbid.connection, outbid.request.request, refusal);
        }
        self.ask_holder(now, generation);
        Ok(())
    }

    pub(super) fn ask_holder(&mut self, now: Time, generation: u64) {
        let Some(flow) = self.flows.get_mut(generation) else { return };
        let Some(claimant) = flow.claimant() else { return };
        if !self.clients.contains_key(&claimant.connection) {
            flow.take_claimant();
            return;
        }
        let reason = match claimant.request.flow.schema == flow.terms.schema {
            true => CloseReason::PublisherStopped,
            false => CloseReason::PayloadSchemaChanged,
        };
        let close = FlowClose::new(reason)
            .because(CloseCause::TakenOver)
            .saying(format!("taken over by {}", claimant.identity));
        let idle_since = if claimant.waits_for_idle { now - HANDOVER_SILENCE } else { Time::NEVER };
        let id = flow.id;
        self.command(id.channel.shard(), Command::Evict(id, Box::new(close), idle_since));
    }

    /// A holder that has been silent since the claim may be dead, so the claim waits to see.
    pub(super) fn handle_source_busy(&mut self, id: FlowId, last_data: Time) {
        let Some(flow) = self.flows.on_channel(id.channel) else { return };
        let refusal = held(flow);
        // What it sent before it died can arrive up to a TTL later.
        let in_transit = flow.terms.qos.ttl.unwrap_or_default();
        let is_alive = |claimant: &Claimant| {
            claimant.waits_for_idle && last_data > claimant.asked + in_transit
        };
        match flow.claimant().is_some_and(is_alive).then(|| flow.take_claimant()).flatten() {
            Some(claimant) => {
                self.refuse_publish(claimant.connection, claimant.request.request, refusal)
            }
            None => drop(
                self.timers
                    .insert((last_data + HANDOVER_SILENCE, Timer::Handover(flow.generation))),
            ),
        }
    }

    pub(super) fn handle_source_closed(&mut self, now: Time, id: FlowId, latched: Option<Latched>) {
        self.shards[id.channel.shard()].sources.release(id.channel.slot());
        let Some(flow) = self.flows.on_channel(id.channel) else { return };
        let (generation, claimant) = (flow.generation, flow.take_claimant());
        let (name, granted) = (flow.name.clone(), flow.granted);
        if let Some((key, _)) = flow.publisher.take() {
            self.clients.entry(key).and_modify(|client| client.publications -= 1);
            self.count_flow(key, -1);
            self.review_machines_of(now, key);
        }
        // What one replay left behind would pass for a part of the next.
        let is_kept = |flow: &Flow| {
            flow.is_listed() && !is_replay_name(&name) && !self.revocations.covers(flow.author())
        };
        match latched.filter(|_| self.flows.get(generation).is_some_and(is_kept)) {
            Some(value) => {
                self.flows.retain(generation, value, self.settings.limits.retained_bytes)
            }
            None => self.flows.remove(generation),
        }
        if let Some(claimant) = claimant {
            self.handle_publish(now, claimant.connection, claimant.request);
        }
        self.note_flow_ended(now, generation, (&name, granted));
    }

    pub(super) fn refuse_publish(
        &mut self,
        key: ConnectionKey,
        request: RequestId,
        refusal: Refusal,
    ) {
        if self.answer_claim((key, request), Err(&refusal)) {
            return;
        }
        self.release_reservation(key, request);
        let name = self.clients.get(&key).map(|client| &*client.name);
        tracing::info!(name, why = %refusal, "refused a flow");
        self.send_publish_refusal(key, request, refusal);
    }

    pub(super) fn send_publish_refusal(
        &mut self,
        key: ConnectionKey,
        request: RequestId,
        refusal: Refusal,
    ) {
        let response =
            PublishResponse { request, refusal: Some(refusal), ..PublishResponse::default() };
        self.send(key, FlowId::CONTROL, &Control::PublishResponse(response));
    }

    /// Publishes JSON on one of the hub's own flows, which opens with `qos` on first use.
    /// The limit on flows does not apply: the number of robots and R2R units bounds these.
    pub fn publish(&mut self, name: &str, qos: &Qos, json: Bytes) {
        let id = self.flows.named(name).map(|flow| flow.id).or_else(|| {
            self.refuse_if_draining().ok()?;
            let offer = FlowOffer {
                name: name.into(),
                qos: *qos,
                codec: Codec::Json,
                schema: None,
                publisher: Some("hub".into()),
                generation: 0,
                may_lag: false,
                originals: Vec::new(),
                reports_drops: true,
            };
            let shard = self.flows.next_generation() as usize % self.shards.len();
            Some(self.open_flow(shard, offer, None, Time::LONG_AGO).ok()?.0)
        });
        // A hub that is shutting down has closed all flows, and told their subscribers.
        if let Some(id) = id {
            self.command(id.channel.shard(), Command::Publish(id, json));
        }
    }

    /// Closes one of the hub's own flows.
    pub fn unpublish(&mut self, name: &str) {
        let Some(flow) = self.flows.named(name) else { return };
        let (id, generation) = (flow.id, flow.generation);
        self.flows.unlist(generation);
        let close = Box::new(FlowClose::new(CloseReason::Normal));
        self.command(id.channel.shard(), Command::Evict(id, close, Time::NEVER));
    }
}

pub(super) fn taken_during_outage(name: &str) -> Refusal {
    Refusal::new(RefusalCode::NameHeld, format!("{name} was taken over during the outage"))
}

fn held(flow: &Flow) -> Refusal {
    let holder = flow.identity.as_deref().unwrap_or_default();
    let message = format!(
        "{} is being published by {holder}; an operator can take it over with --take",
        flow.name
    );
    Refusal::new(RefusalCode::NameHeld, message)
}
