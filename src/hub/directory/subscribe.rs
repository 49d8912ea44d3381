//! Subscribers: standing interests, and the offer of each matching flow.

use std::ops::Range;
use std::time::Duration;

use super::flows::Flow;
use super::index::InterestKey;
use super::machines::Request;
use super::{Directory, Timer, check_limit, invalid};
use crate::flow::name::Pattern;
use crate::hub::message::{Attachment, Command, ConnectionKey};
use crate::hub::policy::{Action, grant_subscriber};
use crate::identity::Role;

use crate::time::Time;
use crate::wire::control::{
    Audience, Claim, CloseReason, Control, FlowClose, FlowOffer, PublishRequest, PublishResponse,
    Refusal, RefusalCode, RequestId, SubscribeRequest, SubscribeResponse,
};
use crate::wire::frame::{ChannelId, FlowId};
use crate::wire::qos::{Class, Qos, Want};

/// Flows that were there before an interest are offered this many at a time, which paces their
/// latched values too.
const OFFER_WINDOW: usize = 256;
/// How many flows one turn may look at, so that a wide pattern holds up no other client.
const SCAN_FLOWS: usize = 4096;

pub struct Interest {
    pub(super) pattern: Pattern,
    pub(super) want: Want,
    pub(super) since: Time,
    /// The generations of the older flows that it has not been offered yet.
    pub(super) backlog: Range<u64>,
}

/// One flow on its way to one interest.
pub struct Delivery {
    pub(super) epoch: u16,
    pub(super) interest: InterestKey,
    pub(super) generation: u64,
    occasion: Occasion,
    pub(super) answered: bool,
    /// The shard to which its attachment was sent.
    pub(super) via: u8,
    pub(super) is_command: bool,
    pub(super) is_cut: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    /// The flow was asked for by name, so it comes in the FLOW_SUBSCRIBE_RESPONSE.
    Named,
    OldFlow,
    /// Its publisher is about to be told whether anyone is subscribed.
    NewFlow,
}

impl Directory {
    pub(super) fn handle_subscribe(
        &mut self,
        now: Time,
        key: ConnectionKey,
        request: SubscribeRequest,
    ) {
        let id = request.request;
        if let Err(refusal) = self.try_subscribe(now, key, request) {
            self.respond((key, id), Some(refusal), None);
        }
    }

    fn try_subscribe(
        &mut self,
        now: Time,
        key: ConnectionKey,
        request: SubscribeRequest,
    ) -> Result<(), Refusal> {
        self.refuse_if_draining()?;
        self.check_request_number(key, request.request)?;
        let Some(client) = self.clients.get_mut(&key) else { return Ok(()) };
        let pattern = Pattern::resolve(&request.name, &client.name).map_err(invalid)?;
        request.qos.check().map_err(invalid)?;
        if request.qos.schema.as_ref().is_some_and(|name| name.len() > 255) {
            return Err(invalid("the schema's name is too long"));
        }
        self.policy.authorize((&client.name, client.role), Action::Subscribe, pattern.as_str())?;
        check_limit(
            client.interests.len(),
            self.settings.limits.subscriptions_per_connection,
            "subscriptions a connection",
        )?;

        let is_visible = |flow: &&Flow| {
            self.policy.read_denial(client.subject(), &flow.name, flow.originals()).is_none()
        };
        let named = self.flows.named(pattern.as_str()).filter(is_visible);
        let older = 0..self.flows.next_generation();
        let exists = || {
            let mut candidates = self
                .flows
                .candidates(&pattern, older.clone())
                .flat_map(|found| self.flows.get(found));
            candidates.any(|flow| pattern.covers(&flow.name) && is_visible(&flow))
        };
        if request.must_exist && named.is_none() && (pattern.is_name() || !exists()) {
            if self.poll_existence(now, key, &pattern, request) {
                return Ok(());
            }
            return Err(Refusal::new(
                RefusalCode::NoSuchFlow,
                format!("no one publishes {pattern}"),
            ));
        }
        // Otherwise the interest stands, since the next publisher of the name may suit it.
        if let Some(flow) = named.filter(|_| request.must_exist) {
            grant(flow, &request.qos)?;
        }
        let interest = (key, request.request);
        let named = named.map(|flow| flow.generation);
        self.interests.insert(&pattern, interest);
        let wanted = pattern.clone();
        if !pattern.is_name() {
            client.catching_up.insert(request.request);
        }
        let standing = Interest { pattern, want: request.qos, since: now, backlog: older };
        client.interests.insert(request.request, standing);
        self.want(&wanted);
        if !named.is_some_and(|generation| self.offer(interest, generation, Occasion::Named)) {
            self.respond(interest, None, None);
            self.catch_up(now, key);
        }
        Ok(())
    }

    /// Offers a client the flows that are older than its interests, as far as its window allows.
    pub(super) fn catch_up(&mut self, now: Time, key: ConnectionKey) {
        for _ in 0..SCAN_FLOWS {
            let Some(client) = self.clients.get_mut(&key) else { return };
            let next =
                client.catching_up.first().filter(|_| client.unanswered_offers < OFFER_WINDOW);
            let Some(&request) = next else { return };
            let Some(interest) = client.interests.get_mut(&request) else { return };
            let Some(generation) =
                self.flows.candidates(&interest.pattern, interest.backlog.clone()).next()
            else {
                client.catching_up.remove(&request);
                continue;
            };
            interest.backlog.start = generation + 1;
            if self.flows.get(generation).is_some_and(|flow| interest.pattern.covers(&flow.name)) {
                self.offer((key, request), generation, Occasion::OldFlow);
            }
        }
        self.timers.insert((now + Duration::from_millis(1), Timer::CatchUp(key)));
    }

    /// False if the flow does not suit the interest, whose client is then told why, or is withheld.
    pub(super) fn offer(
        &mut self,
        interest: InterestKey,
        generation: u64,
        occasion: Occasion,
    ) -> bool {
        let is_passed_over = |flow| self.fleet.passes_over(interest.0, flow);
        if self.flows.get(generation).is_some_and(is_passed_over) {
            return false;
        }
        if self.is_withheld(interest, generation) {
            self.mark_if_subscriber_is_held(interest.0, generation);
            return false;
        }
        if let Some(name) = self.command_needing_review(interest, generation) {
            let request = Request::Obey(interest.1, generation);
            self.put_on_standby(self.fleet.now, interest.0, name, request);
            return false;
        }
        let Err(refusal) = self.try_offer(interest, generation, occasion) else { return true };
        let name = self.flows.get(generation).map(|flow| flow.name.clone());
        self.respond(interest, Some(refusal), name);
        false
    }

    /// The name of a command flow that another machine of this robot may come first for.
    fn command_needing_review(
        &self,
        (key, request): InterestKey,
        generation: u64,
    ) -> Option<std::sync::Arc<str>> {
        let flow = self.flows.get(generation).filter(|it| it.terms.qos.class == Class::Command)?;
        let client = self.clients.get(&key).filter(|client| client.machine.is_some())?;
        let robot = self.machines.get(&client.name)?;
        let suits = grant(flow, &client.interests.get(&request)?.want).is_ok();
        (suits && !robot.may_obey(key, &flow.name)).then(|| flow.name.clone())
    }

    fn try_offer(
        &mut self,
        interest: InterestKey,
        generation: u64,
        occasion: Occasion,
    ) -> Result<(), Refusal> {
        let (key, request) = interest;
        self.check_flow_quota(key)?;
        let (Some(client), Some(flow)) =
            (self.clients.get_mut(&key), self.flows.get_mut(generation))
        else {
            return Ok(());
        };
        let Some(wanted) = client.interests.get(&request) else { return Ok(()) };
        let qos = grant(flow, &wanted.want)?;
        // A link has each flow at most once, so the limit on flows bounds it.
        if !client.is_link {
            check_limit(self.deliveries.len(), self.settings.limits.deliveries, "deliveries")?;
        }
        let shard = key.id.shard();
        let (slot, epoch) =
            self.shards[shard].deliveries.take().ok_or_else(|| invalid("no channel is free"))?;
        let id = FlowId { channel: ChannelId::to_client(shard, slot), epoch };

        let may_lag = self.fleet.is_mirror(flow) && flow.granted < wanted.since;
        let offer = FlowOffer { qos, may_lag, ..flow.offer() };
        let answered = occasion == Occasion::Named;
        let message = match answered {
            true => Control::SubscribeResponse(SubscribeResponse {
                request,
                flow: Some(offer),
                refusal: None,
                refused_flow: None,
            }),
            false => Control::PublishRequest(PublishRequest {
                request,
                flow: offer,
                claim: Claim::Normal,
                minimum: None,
            }),
        };
        let attachment = Box::new(Attachment {
            flow: id,
            subscriber: key,
            codec: flow.terms.codec,
            grant: qos,
            downsample_hz: qos
                .max_rate_hz
                .filter(|_| qos.max_rate_hz != flow.terms.qos.max_rate_hz),
            is_observer: client.role == Role::Observer,
            // A reliable hop has gaps instead, but beyond a link the flow may go on as best-effort.
            reports_drops: client.is_link || (wanted.want.report_drops && !qos.is_reliable()),
            offer: self.fleet.export(key, id, flow).unwrap_or_else(|| message.encode(id)),
        });
        client.unanswered_offers += usize::from(!answered);
        if let Some(machine) =
            client.machine.as_mut().filter(|_| flow.terms.qos.class == Class::Command)
        {
            machine.obeys.push((id.channel, flow.name.clone()));
            self.machines.review_at(self.fleet.now, &client.name);
        }
        flow.subscribers += 1;
        let is_first = flow.subscribers == 1;
        let (shard, command) = match flow.retained() {
            Some(value) => (shard, Command::Replay(attachment, value.clone())),
            None => (flow.id.channel.shard(), Command::Attach(flow.id, attachment)),
        };
        let (via, is_command) = (shard as u8, qos.class == Class::Command);
        let delivery = Delivery {
            epoch,
            interest,
            generation,
            occasion,
            answered,
            via,
            is_command,
            is_cut: false,
        };
        self.deliveries.insert(id.channel, delivery);
        self.count_flow(key, 1);
        self.command(shard, command);
        if is_first && occasion != Occasion::NewFlow {
            self.tell_audience(generation);
        }
        Ok(())
    }

    /// The client's FLOW_PUBLISH_RESPONSE. A client that wants no part of a flow closes it instead.
    pub(super) fn handle_acceptance(
        &mut self,
        now: Time,
        key: ConnectionKey,
        id: FlowId,
        response: &PublishResponse,
    ) {
        let delivery = self.deliveries.get_mut(id.channel);
        let Some(delivery) = delivery.filter(|found| {
            (found.epoch, found.interest.0, found.answered) == (id.epoch, key, false)
        }) else {
            return;
        };
        let Some(client) = self.clients.get_mut(&key) else { return };
        let offered =
            self.flows.get(delivery.generation).zip(client.interests.get(&delivery.interest.1));
        // A grant is bound to its flow, so the client cannot answer with another.
        let is_other = |(flow, interest): (&Flow, &Interest)| {
            let pair = grant(flow, &interest.want).ok().zip(response.grant);
            !pair.is_some_and(|(offered, returned)| is_same_grant(&offered, &returned))
        };
        if response.refusal.is_some() || (response.grant.is_some() && offered.is_some_and(is_other))
        {
            let why = "an offer is accepted by returning its QoS unchanged as the grant";
            return self.reject_acceptance(key, id, why.into());
        }
        delivery.answered = true;
        client.unanswered_offers -= 1;
        self.command(key.id.shard(), Command::Activate(id));
        self.catch_up(now, key);
    }

    /// Ends a flow whose subscriber has answered its offer with anything but an acceptance.
    pub(super) fn reject_acceptance(&mut self, key: ConnectionKey, id: FlowId, why: String) {
        let offered = self.deliveries.get(id.channel).filter(|found| {
            (found.epoch, found.interest.0, found.answered) == (id.epoch, key, false)
        });
        if let Some(delivery) = offered {
            let close = FlowClose::new(CloseReason::QosNotAcceptable).saying(why);
            self.command(delivery.via.into(), Command::Cut(id, Box::new(close)));
        }
    }

    /// `missed` says that the flow ended before the offer could be made.
    pub(super) fn handle_delivery_closed(&mut self, now: Time, id: FlowId, missed: bool) {
        let Some(delivery) = self.deliveries.remove(id.channel) else { return };
        let Delivery { interest, generation, occasion, answered, is_cut, .. } = delivery;
        self.count_flow(interest.0, -1);
        if let Some(machine) = self.clients.get_mut(&interest.0).and_then(|it| it.machine.as_mut())
            && let Some(place) = machine.obeys.iter().position(|it| it.0 == id.channel)
        {
            machine.obeys.swap_remove(place);
            self.review_machines_of(now, interest.0);
        }
        self.fleet.forget_export(interest.0, generation, id);
        if is_cut {
            self.handle_cut_done(interest.0);
        }
        self.shards[id.channel.shard()].deliveries.release(id.channel.slot());
        self.clients
            .entry(interest.0)
            .and_modify(|client| client.unanswered_offers -= usize::from(!answered));
        if missed && occasion == Occasion::Named {
            self.respond(interest, None, None);
        }
        if let Some(flow) = self.flows.get_mut(generation) {
            flow.subscribers -= 1;
            if missed && !is_cut && flow.retained().is_some() {
                self.offer(interest, generation, Occasion::OldFlow);
            } else if flow.subscribers == 0 {
                self.tell_audience(generation);
            }
        }
        self.export_afresh(interest.0, generation);
        self.catch_up(now, interest.0);
    }

    /// The client closes the interest's flows itself, one by one.
    pub(super) fn withdraw_interest(&mut self, key: ConnectionKey, request: RequestId) {
        self.withdraw_poll((key, request));
        let Some(client) = self.clients.get_mut(&key) else { return };
        client.catching_up.remove(&request);
        if let Some(interest) = client.interests.remove(&request) {
            self.interests.remove(&interest.pattern, (key, request));
            self.unwant(key, &interest.pattern);
        }
    }

    fn tell_audience(&mut self, generation: u64) {
        if self.note_mirror_audience(generation) {
            return;
        }
        let Some(flow) = self.flows.get(generation) else { return };
        if let Some((publisher, _)) = flow.publisher {
            self.send(
                publisher,
                flow.id,
                &Control::Audience(Audience { subscribed: flow.subscribers > 0 }),
            );
        }
    }

    pub(super) fn respond(
        &mut self,
        (key, request): InterestKey,
        refusal: Option<Refusal>,
        refused_flow: Option<std::sync::Arc<str>>,
    ) {
        if let Some(refusal) = &refusal {
            let name = self.clients.get(&key).map(|client| &*client.name);
            tracing::info!(name, why = %refusal, "refused a subscription");
        }
        let response = SubscribeResponse { request, flow: None, refusal, refused_flow };
        self.send(key, FlowId::CONTROL, &Control::SubscribeResponse(response));
    }
}

/// JSON need not keep a rate's last digits.
fn is_same_grant(offered: &Qos, returned: &Qos) -> bool {
    let is_same_rate = match (offered.max_rate_hz, returned.max_rate_hz) {
        (Some(offered), Some(returned)) => (offered - returned).abs() <= offered / 1000.0,
        (offered, returned) => offered.is_none() && returned.is_none(),
    };
    is_same_rate && Qos { max_rate_hz: None, ..*offered } == Qos { max_rate_hz: None, ..*returned }
}

fn grant(flow: &Flow, want: &Want) -> Result<Qos, Refusal> {
    let schema = flow.terms.schema.as_ref().map(|schema| &schema.name);
    if want.schema.is_some() && want.schema.as_ref() != schema {
        let has = schema.map_or("no schema".into(), |name| format!("the schema {name}"));
        return Err(Refusal::new(RefusalCode::SchemaMismatch, format!("{} has {has}", flow.name)));
    }
    grant_subscriber(&flow.terms.qos, want).map_err(|why| {
        Refusal::new(RefusalCode::QosNotAcceptable, format!("{} does not suit: {why}", flow.name))
    })
}
