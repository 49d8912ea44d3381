//! Subscribers: their standing interests, and the delivery of each flow that matches one. Another
//! hub subscribes as a client does, for all of its own.

mod access;

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use rustc_hash::FxHashMap;

pub use access::{Access, closed_by_rules};

use super::flows::{Flow, Flows};
use super::holds::Hold;
use super::index::PatternIndex;
use super::link_message::LinkMessage;
use super::outbox::Outbox;
use super::peers::{Peer, PeerKind, Peers};
use super::refusals::{Checked, check_limit, invalid};
use super::sessions::holder;
use super::tables::{ByRequest, Channels, Deadlines, RequestKey, count_down};
use crate::flow::name::Pattern;
use crate::hub::limits::Limits;
use crate::hub::message::{Attachment, Beginning, Command, ConnectionKey, Lender, Sharing};
use crate::hub::policy::Policy;
use crate::hub::rules::Action;
use crate::identity::Role;
use crate::time::Time;
use crate::wire::control::{
    Claim, CloseReason, Control, FlowClose, FlowOffer, PublishRequest, PublishResponse, Refusal,
    RefusalCode, SubscribeRequest, SubscribeResponse,
};
use crate::wire::features::Feature;
use crate::wire::frame::{ChannelId, FlowId};
use crate::wire::position::Start;
use crate::wire::qos::{Class, Qos, Reliability, Want};
use access::{grant, is_same_grant};

/// Flows that were there before an interest are offered this many at a time, which paces their
/// latched values too.
const OFFER_WINDOW: usize = 256;
/// How many flows one turn may look at, so that a wide pattern holds up no other client.
pub const SCAN_FLOWS: usize = 4096;

/// The holder of every hop that is kept for a group.
pub const GROUPS: RequestKey = RequestKey { connection: ConnectionKey::NONE, number: 1 };

pub struct Subscriptions {
    limits: Limits,
    interests: ByRequest<Interest>,
    index: PatternIndex<RequestKey>,
    /// The generations of the older flows that an interest has not been offered yet.
    backlogs: ByRequest<Range<u64>>,
    /// When to go on with a connection's backlogs.
    catch_ups: Deadlines<ConnectionKey>,
    deliveries: Channels<Delivery>,
    unanswered_offers: HashMap<ConnectionKey, usize>,
    /// The delivery of each flow that goes to another hub, by generation.
    exports: FxHashMap<ConnectionKey, FxHashMap<u64, FlowId>>,
}

pub struct Interest {
    pub pattern: Pattern,
    pub want: Want,
    pub since: Time,
    /// Whether it is a client's, and has not been made on an earlier connection.
    pub is_new: bool,
    /// For a member of a group: the number by which its peer knows it.
    pub member: Option<u64>,
}

impl Interest {
    pub fn may_be_reliable(&self) -> bool {
        self.want.class != Some(Class::Command)
            && self.want.reliability != Some(Reliability::BestEffort)
    }
}

/// An interest, and a flow whose name it matches.
#[derive(Clone, Copy)]
pub struct Match {
    pub interest: RequestKey,
    pub generation: u64,
}

/// One flow on its way to one interest.
#[derive(Clone)]
pub struct Delivery {
    pub interest: RequestKey,
    pub generation: u64,
    pub occasion: Occasion,
    is_answered: bool,
    /// The shard to which its attachment was sent.
    via: u8,
    is_command: bool,
    pub is_cut: bool,
    /// For a hop that can outlive its connection: whose it is.
    pub holder: Option<RequestKey>,
    /// It has no connection, and so counts as no subscriber.
    pub is_parked: bool,
    /// It is about to close, so no one may borrow from it.
    is_spent: bool,
}

impl Delivery {
    fn new(interest: RequestKey, (generation, via): (u64, usize), occasion: Occasion) -> Delivery {
        Delivery {
            interest,
            generation,
            occasion,
            is_answered: true,
            via: via as u8,
            is_command: false,
            is_cut: false,
            holder: None,
            is_parked: false,
            is_spent: false,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    /// The flow was asked for by name, so it comes in the FLOW_SUBSCRIBE_RESPONSE.
    Named,
    OldFlow,
    /// Its publisher is about to be told whether anyone is subscribed.
    NewFlow,
    /// It is no flow's delivery, but the feed of a reader of stored flows.
    Feed,
    /// It goes on from where another member of a group has stopped.
    HandedOver,
}

/// Whether a flow goes to an interest that matches it.
pub enum Selection<'a> {
    Recipient(Recipient<'a>),
    /// Its subscriber is to be told why not.
    Unsuited(Refusal),
    /// By a rule or a hold.
    Withheld,
    PassedOver,
}

pub struct Recipient<'a> {
    flow: &'a Flow,
    peer: &'a Peer,
    interest: RequestKey,
    grant: Qos,
    may_lag: bool,
    reports_drops: bool,
    member: Option<u64>,
}

impl Recipient<'_> {
    /// Whether both it and the flow know positions, so that it can go on where it stopped.
    pub fn is_kept(&self) -> bool {
        self.flow.has_positions
            && self.grant.is_reliable()
            && self.peer.features.has(Feature::Sessions)
    }

    /// The rate to which the flow is thinned for it, if it is.
    pub fn downsample_hz(&self) -> Option<f64> {
        self.grant.max_rate_hz.filter(|&it| Some(it) != self.flow.terms.qos.max_rate_hz)
    }
}

impl Subscriptions {
    pub fn new(shards: usize, limits: Limits) -> Subscriptions {
        Subscriptions {
            limits,
            interests: ByRequest::default(),
            index: PatternIndex::default(),
            backlogs: ByRequest::default(),
            catch_ups: Deadlines::default(),
            deliveries: Channels::new(shards, ChannelId::to_client),
            unanswered_offers: HashMap::new(),
            exports: FxHashMap::default(),
        }
    }

    /// The pattern of a client's request, if it may stand.
    pub fn check(
        &self,
        peer: &Peer,
        request: &SubscribeRequest,
        flows: &Flows,
        policy: &Policy,
    ) -> Checked<Pattern> {
        let pattern = peer.resolve_pattern(&request.name)?;
        request.qos.check().map_err(invalid)?;
        if request.qos.schema.as_ref().is_some_and(|name| name.len() > 255) {
            return Err(invalid("the schema's name is too long"));
        }
        peer.authorize(policy, Action::Subscribe, pattern.as_str())?;
        let limit = self.limits.subscriptions_per_connection;
        check_limit(self.interests.count(peer.key), limit, "subscriptions a connection")?;
        // Otherwise the interest stands, since the next publisher of the name may suit it.
        if request.must_exist {
            let is_visible = |it: &&Flow| peer.denial(policy, &it.name, it.originals()).is_none();
            if let Some(flow) = flows.named(pattern.as_str()).filter(is_visible) {
                grant(flow, &request.qos)?;
            } else if pattern.is_name() || !flows.matching(&pattern).any(|it| is_visible(&it)) {
                let message = format!("no one publishes {pattern}");
                return Err(Refusal::new(RefusalCode::NoSuchFlow, message));
            }
        }
        Ok(pattern)
    }

    /// Gives the flow that the interest names, if any. Those that a pattern matches come by
    /// [`next_old_flow`](Subscriptions::next_old_flow).
    pub fn insert(&mut self, key: RequestKey, interest: Interest, flows: &Flows) -> Option<Match> {
        let named = flows.named(interest.pattern.as_str()).map(|flow| flow.generation);
        if !interest.pattern.is_name() {
            self.backlogs.insert(key, 0..flows.next_generation());
        }
        self.index.insert(&interest.pattern, key);
        self.interests.insert(key, interest);
        named.map(|generation| Match { interest: key, generation })
    }

    /// Its deliveries stay, since the subscriber closes those itself, one by one.
    pub fn remove(&mut self, key: RequestKey) -> Option<Interest> {
        self.backlogs.remove(key);
        self.interests.remove(key).inspect(|interest| self.index.remove(&interest.pattern, key))
    }

    /// It is to be offered all the flows that there are.
    pub fn begin_backlog(&mut self, now: Time, key: RequestKey, flows: &Flows) {
        self.backlogs.insert(key, 0..flows.next_generation());
        self.catch_ups.insert(now, key.connection);
    }

    /// It is to be offered no more of the flows that are older than itself.
    pub fn end_backlog(&mut self, key: RequestKey) {
        self.backlogs.remove(key);
    }

    pub fn interests(&self) -> &ByRequest<Interest> {
        &self.interests
    }

    pub fn matching(&self, name: &str) -> Vec<RequestKey> {
        self.index.matching(name)
    }

    /// The peer behind each interest that matches a name, unless its connection has ended.
    pub fn subscribers<'a>(&self, name: &str, peers: &'a Peers) -> impl Iterator<Item = &'a Peer> {
        let all = self.matching(name).into_iter().map(|interest| &peers[interest.connection]);
        all.filter(|peer| !peer.is_closing)
    }

    /// The next flow that is older than one of a connection's interests, if its window has room.
    /// Each flow that is looked at comes off `budget`, and when that is spent the rest is put off.
    pub fn next_old_flow(
        &mut self,
        now: Time,
        key: ConnectionKey,
        flows: &Flows,
        budget: &mut usize,
    ) -> Option<Match> {
        let has_room = self.unanswered_offers.get(&key).is_none_or(|&it| it < OFFER_WINDOW);
        while *budget > 0 && has_room {
            *budget -= 1;
            let (interest, backlog) = self.backlogs.of(key).next()?;
            let pattern = &self.interests.get(interest)?.pattern;
            let Some(flow) = flows.candidates(pattern, backlog.clone()).next() else {
                self.backlogs.remove(interest);
                continue;
            };
            self.backlogs.insert(interest, flow.generation + 1..backlog.end);
            if pattern.covers(&flow.name) {
                return Some(Match { interest, generation: flow.generation });
            }
        }
        if *budget == 0 {
            self.catch_ups.insert(now + Duration::from_millis(1), key);
        }
        None
    }

    pub fn next_catch_up(&mut self, now: Time) -> Option<ConnectionKey> {
        self.catch_ups.pop_due(now)
    }

    pub fn deadline(&self) -> Time {
        self.catch_ups.next()
    }

    /// The one place that picks a flow's recipients. Whatever brings a flow and an interest
    /// together, only this gives the [`Recipient`] that a delivery needs.
    pub fn select<'a>(
        &self,
        key: RequestKey,
        peer: &'a Peer,
        flow: &'a Flow,
        access: Access,
    ) -> Selection<'a> {
        let Some(&Interest { ref want, since, member, .. }) = self.interests.get(key) else {
            return Selection::PassedOver;
        };
        // A flow goes to a hub once, however many of its patterns match.
        if peer.kind == PeerKind::Hub
            && member.is_none()
            && (!flow.may_export() || self.export(peer.key, flow).is_some())
        {
            return Selection::PassedOver;
        }
        if access.withholding(peer, flow).is_some() {
            return Selection::Withheld;
        }
        let recipient = |grant: Qos| Recipient {
            flow,
            peer,
            interest: key,
            grant,
            member,
            may_lag: flow.kind == PeerKind::Hub && flow.granted < since && member.is_none(),
            // A reliable hop has gaps instead, but beyond a link the flow may go on as best-effort.
            reports_drops: peer.takes_reports || (want.report_drops && !grant.is_reliable()),
        };
        grant(flow, want).map(recipient).map_or_else(Selection::Unsuited, Selection::Recipient)
    }

    /// Attaches a recipient to a flow, or to the value that is left of it, and offers it the flow.
    pub fn deliver(
        &mut self,
        now: Time,
        recipient: Recipient,
        (occasion, lender): (Occasion, Option<Lender>),
        out: &mut Outbox,
    ) -> Checked<FlowId> {
        let (downsample_hz, is_kept) = (recipient.downsample_hz(), recipient.is_kept());
        let Recipient { flow, peer, interest, grant, may_lag, reports_drops, member } = recipient;
        // A hub has each flow at most once, so the limit on flows bounds it.
        if peer.is_client() {
            check_limit(self.deliveries.len(), self.limits.deliveries, "deliveries")?;
        }
        let shard = peer.key.id.shard();
        let lender = lender.filter(|_| is_kept);
        let retained = flow.retained().filter(|_| lender.is_none());
        let via = if retained.is_some() { shard } else { flow.id.channel.shard() };
        let is_answered = occasion == Occasion::Named;
        let is_held = is_kept && retained.is_none();
        let sharing = match member.filter(|_| is_held) {
            None => Sharing::None,
            Some(_) if flow.kind == PeerKind::Hub => Sharing::Relayed,
            Some(_) => Sharing::Group,
        };
        let delivery = Delivery {
            is_answered,
            is_command: grant.class == Class::Command,
            holder: is_held.then(|| if member.is_some() { GROUPS } else { holder(peer, interest) }),
            ..Delivery::new(interest, (flow.generation, via), occasion)
        };
        let id =
            self.deliveries.insert(shard, delivery).ok_or_else(|| invalid("no channel is free"))?;
        if !is_answered {
            *self.unanswered_offers.entry(peer.key).or_default() += 1;
        }

        let has_positions = is_kept && (retained.is_none() || flow.retained_start().is_some());
        let (request, start) = (interest.number, has_positions.then(Start::default));
        let handed_over = occasion == Occasion::HandedOver;
        let offer = FlowOffer { qos: grant, may_lag, handed_over, start, ..flow.offer() };
        let offer = if let Some(member) = member.filter(|_| peer.kind == PeerKind::Hub) {
            LinkMessage::offer_to_member(id, offer, member).encode(now)
        } else if peer.kind == PeerKind::Hub {
            self.exports.entry(peer.key).or_default().insert(flow.generation, id);
            LinkMessage::offer(now, id, flow, start).encode(now)
        } else if is_answered {
            let response =
                SubscribeResponse { request, flow: Some(offer), refusal: None, refused_flow: None };
            Control::SubscribeResponse(response).encode(id)
        } else {
            let request =
                PublishRequest { request, flow: offer, claim: Claim::Normal, minimum: None };
            Control::PublishRequest(request).encode(id)
        };
        let attachment = Box::new(Attachment {
            flow: id,
            subscriber: peer.key,
            codec: flow.terms.codec,
            grant,
            downsample_hz,
            is_observer: peer.role == Role::Observer,
            reports_drops,
            offer,
            has_positions,
            beginning: lender.map_or(Beginning::Offered, Beginning::Borrowing),
            sharing,
        });
        let command = match retained {
            Some(value) => Command::Replay(attachment, value.clone(), flow.retained_start()),
            None => Command::Attach(flow.id, attachment),
        };
        out.command(via, command);
        Ok(id)
    }

    /// Keeps a flow for a recipient that cannot be offered it now.
    pub fn park(&mut self, recipient: Recipient, out: &mut Outbox) -> Option<FlowId> {
        let Recipient { flow, peer, interest, grant, .. } = recipient;
        self.add_parked(
            flow,
            (holder(peer, interest), Beginning::Parked),
            (grant, peer.role == Role::Observer),
            out,
        )
    }

    /// The same for whoever may come.
    pub fn park_spare(&mut self, flow: &Flow, back_by: Time, out: &mut Outbox) -> Option<FlowId> {
        let no_one = RequestKey::new(ConnectionKey::NONE, 0);
        self.add_parked(
            flow,
            (no_one, Beginning::Spare(back_by)),
            (flow.terms.qos.live(), false),
            out,
        )
    }

    /// The same for a group that has no member to give it to.
    pub fn park_for_group(&mut self, flow: &Flow, out: &mut Outbox) -> Option<FlowId> {
        self.add_parked(flow, (GROUPS, Beginning::Parked), (flow.terms.qos.live(), false), out)
    }

    /// It goes on the source's shard, where it costs no copy between shards.
    fn add_parked(
        &mut self,
        flow: &Flow,
        (holder, beginning): (RequestKey, Beginning),
        (grant, is_observer): (Qos, bool),
        out: &mut Outbox,
    ) -> Option<FlowId> {
        let shard = flow.id.channel.shard();
        let new = Delivery::new(holder, (flow.generation, shard), Occasion::NewFlow);
        let id = self
            .deliveries
            .insert(shard, Delivery { holder: Some(holder), is_parked: true, ..new })?;
        let attachment = Attachment {
            flow: id,
            subscriber: ConnectionKey::NONE,
            codec: flow.terms.codec,
            grant,
            downsample_hz: None,
            is_observer,
            reports_drops: false,
            offer: Vec::new(),
            has_positions: true,
            beginning,
            sharing: Sharing::None,
        };
        out.command(shard, Command::Attach(flow.id, attachment.into()));
        Some(id)
    }

    /// Its connection has ended, and its shard keeps it. Gives it as it was, unless it was parked.
    pub fn mark_parked(&mut self, id: FlowId) -> Option<Delivery> {
        self.forget_export(id);
        let delivery = self.deliveries.get_mut(id).filter(|it| !it.is_parked)?;
        let before = delivery.clone();
        (delivery.is_parked, delivery.is_answered) = (true, true);
        if !before.is_answered {
            count_down(&mut self.unanswered_offers, &before.interest.connection);
        }
        Some(before)
    }

    /// Gives a parked hop to another holder. Gives the one that it had, and the flow's generation.
    pub fn adopt(&mut self, id: FlowId, holder: RequestKey) -> Option<(RequestKey, u64)> {
        let delivery = self.deliveries.get_mut(id).filter(|it| it.is_parked)?;
        delivery.interest = holder;
        Some((delivery.holder.replace(holder)?, delivery.generation))
    }

    pub fn may_lend(&self, id: FlowId) -> bool {
        self.deliveries.get(id).is_some_and(|it| !it.is_spent && !it.is_cut)
    }

    /// Gives its holder.
    pub fn spend(&mut self, id: FlowId) -> Option<RequestKey> {
        let delivery = self.deliveries.get_mut(id)?;
        delivery.is_spent = true;
        delivery.holder
    }

    /// Has its shard end a hop at once.
    pub fn end_parked(&self, id: FlowId, close: FlowClose, out: &mut Outbox) {
        if let Some(delivery) = self.deliveries.get(id) {
            out.command(delivery.via.into(), Command::Cut(id, Box::new(close)));
        }
    }

    /// Takes a channel for a feed.
    pub fn open_feed(&mut self, reader: RequestKey) -> Checked<FlowId> {
        check_limit(self.deliveries.len(), self.limits.deliveries, "deliveries")?;
        let shard = reader.connection.id.shard();
        let feed = Delivery::new(reader, (0, shard), Occasion::Feed);
        self.deliveries.insert(shard, feed).ok_or_else(|| invalid("no channel is free"))
    }

    pub fn delivery(&self, id: FlowId) -> Option<&Delivery> {
        self.deliveries.get(id)
    }

    /// The offer that a peer's answer is to, if it is that peer's and has had none.
    pub fn open_offer(&self, key: ConnectionKey, id: FlowId) -> Option<&Delivery> {
        self.deliveries.get(id).filter(|it| it.interest.connection == key && !it.is_answered)
    }

    /// Whether a client's answer accepts an offer. A grant is bound to its flow, so an answer with
    /// another grant does not.
    pub fn is_accepted(&self, offer: &Delivery, answer: &PublishResponse, flows: &Flows) -> bool {
        let offered = flows.get(offer.generation).zip(self.interests.get(offer.interest));
        let is_same = offered.zip(answer.grant).is_none_or(|((flow, interest), returned)| {
            grant(flow, &interest.want).is_ok_and(|offered| is_same_grant(&offered, &returned))
        });
        answer.refusal.is_none() && is_same
    }

    /// Starts the flow of an open offer.
    pub fn accept(&mut self, key: ConnectionKey, id: FlowId, out: &mut Outbox) {
        if let Some(delivery) = self.deliveries.get_mut(id) {
            debug_assert!(delivery.interest.connection == key && !delivery.is_answered);
            delivery.is_answered = true;
            count_down(&mut self.unanswered_offers, &key);
            out.command(key.id.shard(), Command::Activate(id));
        }
    }

    /// Ends a flow whose client has answered its offer with anything but an acceptance.
    pub fn reject(&self, key: ConnectionKey, id: FlowId, why: &str, out: &mut Outbox) {
        if let Some(delivery) = self.open_offer(key, id) {
            let close = FlowClose::new(CloseReason::QosNotAcceptable).saying(why);
            out.command(delivery.via.into(), Command::Cut(id, Box::new(close)));
        }
    }

    pub fn handle_closed(&mut self, id: FlowId) -> Option<Delivery> {
        self.forget_export(id);
        let delivery = self.deliveries.remove(id)?;
        if !delivery.is_answered {
            count_down(&mut self.unanswered_offers, &delivery.interest.connection);
        }
        Some(delivery)
    }

    /// The delivery by which a flow goes to another hub.
    pub fn export(&self, link: ConnectionKey, flow: &Flow) -> Option<FlowId> {
        self.exports.get(&link)?.get(&flow.generation).copied()
    }

    /// The same, once that hub has accepted it.
    pub fn accepted_export(&self, link: ConnectionKey, flow: &Flow) -> Option<FlowId> {
        self.export(link, flow).filter(|&id| self.open_offer(link, id).is_none())
    }

    pub fn export_count(&self, link: ConnectionKey) -> usize {
        self.exports.get(&link).map_or(0, HashMap::len)
    }

    /// Lets the flow be offered to its hub again. Does nothing for a client's delivery.
    pub fn forget_export(&mut self, id: FlowId) {
        if let Some(delivery) = self.deliveries.get(id)
            && let Some(exports) = self.exports.get_mut(&delivery.interest.connection)
            && exports.get(&delivery.generation) == Some(&id)
        {
            exports.remove(&delivery.generation);
        }
    }

    /// Ends at once each delivery that may no longer run, with all that is queued for it. Gives the
    /// subscriber of each.
    pub fn cut(
        &mut self,
        peers: &Peers,
        flows: &Flows,
        access: Access,
        out: &mut Outbox,
    ) -> Vec<ConnectionKey> {
        let objection = |delivery: &Delivery| {
            let peer = peers.get(delivery.interest.connection).filter(|_| {
                !delivery.is_cut && !delivery.is_parked && delivery.occasion != Occasion::Feed
            })?;
            let pattern = self.interests.get(delivery.interest).map(|it| it.pattern.as_str());
            let verdict = pattern.map(|it| peer.authorize(access.policy, Action::Subscribe, it));
            match (verdict, flows.get(delivery.generation)) {
                (Some(Err(refusal)), _) => Some(closed_by_rules(refusal.message)),
                (_, Some(flow)) => access.withholding(peer, flow),
                // With neither a flow nor an interest left, nothing shows that it is allowed.
                (None, None) if peer.is_client() && !peer.is_closing => {
                    Some(FlowClose::new(CloseReason::Unsubscribe))
                }
                // Its flow has ended, and the last commands could still be on their way out.
                _ => access.holds.on(&peer.name).filter(|_| delivery.is_command).map(Hold::close),
            }
        };
        let cuts: Vec<_> =
            self.deliveries.iter().filter_map(|(id, it)| Some((id, objection(it)?))).collect();
        let cut = |(id, close)| {
            let delivery = self.deliveries.get_mut(id)?;
            delivery.is_cut = true;
            out.command(delivery.via.into(), Command::Cut(id, Box::new(close)));
            Some(delivery.interest.connection)
        };
        cuts.into_iter().filter_map(cut).collect()
    }

    /// The interests that a rule or a hold has kept a flow from.
    pub fn withheld(&self, peers: &Peers, flows: &Flows, access: Access) -> Vec<Match> {
        let mut withheld = Vec::new();
        for flow in flows.listed() {
            for key in self.matching(&flow.name) {
                let is_to_come =
                    self.backlogs.get(key).is_some_and(|it| it.contains(&flow.generation));
                if !is_to_come && access.withholding(&peers[key.connection], flow).is_some() {
                    withheld.push(Match { interest: key, generation: flow.generation });
                }
            }
        }
        withheld
    }

    pub fn forget(&mut self, key: ConnectionKey) {
        self.exports.remove(&key);
    }

    pub fn delivery_count(&self) -> usize {
        self.deliveries.len()
    }

    pub fn entries(&self) -> usize {
        let exports: usize = self.exports.values().map(HashMap::len).sum();
        self.index.len() + self.catch_ups.len() + self.unanswered_offers.len() + exports
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hub::directory::flows::NewFlow;
    use crate::hub::directory::holds::Holds;

    #[test]
    fn a_flow_goes_to_each_interest_of_a_client_and_to_one_of_a_hub() {
        let (now, limits, out) = (Time::default(), Limits::default(), &mut Outbox::default());
        let access = Access { policy: &Policy::new(Default::default()), holds: &Holds::default() };
        for (kind, deliveries) in [(PeerKind::Client, 2), (PeerKind::Hub, 1)] {
            let (mut flows, mut all) = (Flows::new(1, limits), Subscriptions::new(1, limits));
            let key = Peers::new(1).take_key(0).unwrap();
            let peer = Peer { kind, ..Peer::new(now, key, "desk".into(), Role::Operator) };
            flows.open(NewFlow::local("/r2r/alarms", Qos::reliable()), out).unwrap();
            for (number, text) in [(1, "/r2r/*"), (2, "/**"), (3, "/other/*")] {
                let (pattern, want) = (Pattern::parse(text).unwrap(), Want::default());
                all.insert(
                    RequestKey::new(key, number),
                    Interest { pattern, want, since: now, is_new: false, member: None },
                    &flows,
                );
            }
            while let Some(old) = all.next_old_flow(now, key, &flows, &mut 100) {
                let selection = all.select(old.interest, &peer, &flows[old.generation], access);
                if let Selection::Recipient(recipient) = selection {
                    all.deliver(now, recipient, (Occasion::OldFlow, None), out).unwrap();
                }
            }
            assert_eq!(all.delivery_count(), deliveries);
        }
    }

    #[test]
    fn drops_are_reported_only_to_a_hub_that_takes_reports() {
        let (now, limits, out) = (Time::default(), Limits::default(), &mut Outbox::default());
        let access = Access { policy: &Policy::new(Default::default()), holds: &Holds::default() };
        let (mut flows, mut all) = (Flows::new(1, limits), Subscriptions::new(1, limits));
        let key = RequestKey::new(Peers::new(1).take_key(0).unwrap(), 1);
        let (pattern, want) = (Pattern::parse("/**").unwrap(), Want::default());
        all.insert(
            key,
            Interest { pattern, want, since: now, is_new: false, member: None },
            &flows,
        );
        let flow = flows.open(NewFlow::local("/r2r/status", Qos::telemetry()), out).unwrap();
        for takes_reports in [false, true] {
            let hub = Peer::new(now, key.connection, "hub:2".into(), Role::Operator);
            let hub = Peer { kind: PeerKind::Hub, takes_reports, ..hub };
            let Selection::Recipient(to) = all.select(key, &hub, flow, access) else { panic!() };
            assert_eq!(to.reports_drops, takes_reports);
        }
    }
}
