//! Flows on their way to other hubs: each goes once to a hub, however many of its patterns match.

use std::time::Duration;

use super::super::Directory;
use super::super::flows::Flow;
use super::super::subscribe::{Interest, Occasion};
use super::Fleet;
use super::words::{Offer, Word};
use crate::flow::name::Pattern;
use crate::hub::link::LinkCommand;
use crate::hub::message::{Command, ConnectionKey};
use crate::time::Time;
use crate::wire::control::FlowOffer;
use crate::wire::frame::FlowId;
use crate::wire::qos::Want;

/// Each hub makes these for its own subscribers.
const LOCAL_NAMESPACES: [&str; 2] = ["/hub/", "/presence/"];

impl Fleet {
    pub fn is_mirror(&self, flow: &Flow) -> bool {
        flow.mirror_of().is_some() || flow.publisher.is_some_and(|(key, _)| self.is_link(key))
    }

    pub(super) fn may_export(&self, flow: &Flow) -> bool {
        let name = &flow.name;
        !self.is_mirror(flow) && !LOCAL_NAMESPACES.iter().any(|local| name.starts_with(local))
    }

    /// Whether `key` is a link that has this flow already, or is not to have it.
    pub fn passes_over(&self, key: ConnectionKey, flow: &Flow) -> bool {
        self.links.get(&key).is_some_and(|link| {
            !self.may_export(flow) || link.exported.contains_key(&flow.generation)
        })
    }

    /// The message that offers a flow, if `key` is a link.
    pub fn export(&mut self, key: ConnectionKey, id: FlowId, flow: &Flow) -> Option<Vec<u8>> {
        self.links.get_mut(&key)?.exported.insert(flow.generation, id.channel);
        let mut qos = flow.terms.qos;
        qos.lifetime = None;
        let offer = Offer {
            id,
            flow: FlowOffer { qos, ..flow.offer() },
            instance: flow.publisher.map_or(0, |(_, instance)| instance),
            age: if flow.granted == Time::LONG_AGO {
                Duration::ZERO
            } else {
                self.now.since(flow.granted)
            },
            retained: flow.retained().map(|value| self.now.since(value.origin)),
            author: flow.author(),
            doubted_since: None,
            refused_at: None,
        };
        Some(Word::Offer(offer).encode(self.now))
    }

    /// Does nothing for a delivery that is no export.
    pub fn forget_export(&mut self, key: ConnectionKey, generation: u64, id: FlowId) {
        if let Some(link) = self.links.get_mut(&key)
            && link.exported.get(&generation) == Some(&id.channel)
        {
            link.exported.remove(&generation);
        }
    }
}

impl Directory {
    /// Offers a flow to a peer again if it runs and is wanted. So whatever a peer closes, and
    /// however that crosses with what it asks for, it ends up with the flows that it wants.
    pub(in super::super) fn export_afresh(&mut self, key: ConnectionKey, generation: u64) {
        let flow = self.flows.get(generation).filter(|_| self.fleet.is_link(key));
        let Some(flow) = flow.filter(|flow| flow.retained().is_none() && flow.is_listed()) else {
            return;
        };
        let mut interests = self.interests.matching(&flow.name).into_iter();
        if let Some(interest) = interests.find(|interest| interest.0 == key) {
            self.offer(interest, generation, Occasion::OldFlow);
        }
    }

    pub(super) fn handle_want(&mut self, key: ConnectionKey, pattern: Pattern) {
        let (Some(link), Some(client)) =
            (self.fleet.links.get_mut(&key), self.clients.get_mut(&key))
        else {
            return;
        };
        if link.interests.contains_key(&pattern) {
            return;
        }
        link.last_request += 1;
        let request = link.last_request;
        link.interests.insert(pattern.clone(), request);
        self.interests.insert(&pattern, (key, request));
        let named = self.flows.named(pattern.as_str()).map(|flow| flow.generation);
        if !pattern.is_name() {
            client.catching_up.insert(request);
        }
        let backlog = 0..self.flows.next_generation();
        let interest = Interest { pattern, want: Want::default(), since: self.fleet.now, backlog };
        client.interests.insert(request, interest);
        if let Some(generation) = named {
            self.offer((key, request), generation, Occasion::OldFlow);
        }
    }

    pub(super) fn handle_unwant(&mut self, key: ConnectionKey, pattern: &Pattern) {
        let link = self.fleet.links.get_mut(&key);
        if let Some(request) = link.and_then(|link| link.interests.remove(pattern)) {
            self.withdraw_interest(key, request);
        }
    }

    pub(super) fn handle_accept(
        &mut self,
        now: Time,
        key: ConnectionKey,
        offered: FlowId,
        mirror: FlowId,
    ) {
        if self.unanswered_export(key, offered).is_none() {
            return;
        }
        self.deliveries
            .get_mut(offered.channel)
            .into_iter()
            .for_each(|found| found.answered = true);
        self.clients.entry(key).and_modify(|client| client.unanswered_offers -= 1);
        self.link_command(key, LinkCommand::Alias(mirror, offered));
        self.command(key.id.shard(), Command::Activate(offered));
        self.catch_up(now, key);
    }

    pub(super) fn handle_decline(&mut self, key: ConnectionKey, offered: FlowId) {
        if let Some(generation) = self.unanswered_export(key, offered) {
            self.fleet.forget_export(key, generation, offered);
            self.link_command(key, LinkCommand::Abandon(offered));
        }
    }

    /// Takes back the offers of a flow that wait at other hubs for its name.
    pub(super) fn retract(&mut self, generation: u64) {
        for key in self.fleet.greeted() {
            let Some(&channel) = self.fleet.links[&key].exported.get(&generation) else { continue };
            if let Some(delivery) = self.deliveries.get(channel).filter(|found| !found.answered) {
                let offered = FlowId { channel, epoch: delivery.epoch };
                self.tell(key, &Word::Retract(offered));
            }
        }
    }

    fn unanswered_export(&self, key: ConnectionKey, id: FlowId) -> Option<u64> {
        let delivery = self.deliveries.get(id.channel)?;
        ((delivery.epoch, delivery.interest.0, delivery.answered) == (id.epoch, key, false))
            .then_some(delivery.generation)
    }
}
