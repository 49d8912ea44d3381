//! Brings what is already running into line with new rules or holds.

use std::sync::Arc;

use super::flows::Flow;
use super::holds::Holds;
use super::index::InterestKey;
use super::subscribe::Occasion;
use super::{Client, Directory};
use crate::hub::message::Command;
use crate::hub::policy::{Action, Denial, Policy};
use crate::hub::rules::Rules;
use crate::time::Time;
use crate::wire::control::{CloseCause, CloseReason, Control, FlowClose, ServeResponse};
use crate::wire::frame::FlowId;
use crate::wire::originals::Original;
use crate::wire::qos::Class;

/// What new rules have ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Closed {
    pub publications: usize,
    pub subscriptions: usize,
    pub deliveries: usize,
    pub services: usize,
}

impl Directory {
    pub fn set_rules(&mut self, rules: Arc<Rules>) -> Closed {
        let before = std::mem::replace(&mut self.policy, Policy::new(rules));
        let established = self.clients.iter().filter(|(_, client)| client.ephemeral.is_none());
        let keys: Vec<_> = established.map(|(&key, _)| key).collect();
        keys.into_iter().for_each(|key| self.refresh_account(key));
        let closed = Closed {
            deliveries: self.cut_deliveries(),
            subscriptions: self.review_interests(),
            services: self.review_services(),
            publications: self.review_publications(),
        };
        if !(before.rules.access.is_empty() && self.policy.rules.access.is_empty()) {
            self.offer_again(|directory, client, flow| {
                withholding((&before, &directory.holds), client, flow).is_some()
            });
        }
        closed
    }

    /// Whether a rule or a hold keeps a flow from an interest that matches it.
    pub(super) fn is_withheld(&self, (key, _): InterestKey, generation: u64) -> bool {
        let pair = self.clients.get(&key).zip(self.flows.get(generation));
        pair.is_some_and(|(client, flow)| {
            withholding((&self.policy, &self.holds), client, flow).is_some()
        })
    }

    /// Ends at once each delivery that may no longer run, with all that is queued for it.
    pub(super) fn cut_deliveries(&mut self) -> usize {
        let mut cuts = Vec::new();
        for (channel, delivery) in self.deliveries.iter().filter(|(_, found)| !found.is_cut) {
            let Some(client) = self.clients.get(&delivery.interest.0) else { continue };
            let interest = client.interests.get(&delivery.interest.1).filter(|_| !client.is_link);
            let refusal = interest.and_then(|interest| {
                let pattern = interest.pattern.as_str();
                self.policy.authorize(client.subject(), Action::Subscribe, pattern).err()
            });
            let close = match (refusal, self.flows.get(delivery.generation)) {
                (Some(refusal), _) => Some(by_policy(refusal.message)),
                (None, Some(flow)) => withholding((&self.policy, &self.holds), client, flow),
                // With neither a flow nor an interest left, nothing shows that it is allowed.
                (None, None) if interest.is_none() && !client.is_link && !client.closing => {
                    Some(FlowClose::new(CloseReason::Unsubscribe))
                }
                // Its flow has ended, and the last commands could still be on their way out.
                (None, None) => self.holds.on_subscriber(client).filter(|_| delivery.is_command),
            };
            cuts.extend(close.map(|close| (channel, close)));
        }
        let count = cuts.len();
        for (channel, close) in cuts {
            let Some(delivery) = self.deliveries.get_mut(channel) else { continue };
            delivery.is_cut = true;
            let (id, via) = (FlowId { channel, epoch: delivery.epoch }, delivery.via.into());
            self.clients.entry(delivery.interest.0).and_modify(|client| client.hold.note_cut());
            self.command(via, Command::Cut(id, Box::new(close)));
        }
        count
    }

    /// Offers each flow to the interests from which it was withheld, if it no longer is.
    pub(super) fn offer_again(&mut self, was_withheld: impl Fn(&Self, &Client, &Flow) -> bool) {
        let mut offers = Vec::new();
        for flow in self.flows.listed() {
            let generation = flow.generation;
            for (key, request) in self.interests.matching(&flow.name) {
                let client = &self.clients[&key];
                let is_still_to_come = client.catching_up.contains(&request)
                    && client.interests[&request].backlog.contains(&generation);
                if !is_still_to_come && was_withheld(self, client, flow) {
                    offers.push(((key, request), generation));
                }
            }
        }
        for (interest, generation) in offers {
            self.offer(interest, generation, Occasion::OldFlow);
        }
    }

    fn review_interests(&mut self) -> usize {
        let mut refused = Vec::new();
        for (&key, client) in self.clients.iter().filter(|(_, client)| !client.is_link) {
            for (&request, interest) in &client.interests {
                let pattern = interest.pattern.as_str();
                let verdict = self.policy.authorize(client.subject(), Action::Subscribe, pattern);
                refused.extend(verdict.err().map(|refusal| ((key, request), refusal)));
            }
        }
        let count = refused.len();
        for ((key, request), refusal) in refused {
            self.withdraw_interest(key, request);
            self.respond((key, request), Some(refusal), None);
        }
        count
    }

    fn review_services(&mut self) -> usize {
        let mut refused = Vec::new();
        for (&key, client) in &self.clients {
            for (&request, name) in &client.services {
                let refusal = self.policy.authorize(client.subject(), Action::Serve, name).err();
                refused
                    .extend(refusal.is_some().then_some((key, ServeResponse { request, refusal })));
            }
        }
        let count = refused.len();
        for (key, response) in refused {
            self.withdraw_service(key, response.request);
            self.send(key, FlowId::CONTROL, &Control::ServeResponse(response));
        }
        count
    }

    /// A running flow is never downgraded. It is closed, and its publisher asks again.
    fn review_publications(&mut self) -> usize {
        let objection = |flow: &Flow| {
            let subject = self.clients.get(&flow.publisher?.0).filter(|it| !it.is_link)?.subject();
            let (name, running) = (&flow.name, &flow.terms.qos);
            let message = match self.policy.grant_publisher(subject, name, running) {
                Err(refusal) => refusal.message,
                Ok((grant, changes)) if grant != *running => changes.join("; "),
                Ok(_) => return None,
            };
            Some((flow.id, by_policy(message)))
        };
        let closes: Vec<_> = self.flows.listed().filter_map(objection).collect();
        let count = closes.len();
        for (id, close) in closes {
            self.command(id.channel.shard(), Command::Evict(id, Box::new(close), Time::NEVER));
        }
        count
    }
}

/// Why a client may not have a flow that it has subscribed to, if it may not.
pub(super) fn withholding(
    (policy, holds): (&Policy, &Holds),
    client: &Client,
    flow: &Flow,
) -> Option<FlowClose> {
    let name = &flow.name;
    if let Some(denial) = denial(policy, client, name, flow.originals()) {
        return Some(by_policy(match denial {
            Denial::Rule(rule) => format!("access rule {rule} keeps it from {}", client.name),
            Denial::Role => format!("no rule lets {} read it", client.name),
        }));
    }
    let is_command = flow.terms.qos.class == Class::Command;
    is_command.then(|| holds.on_flow(name).or_else(|| holds.on_subscriber(client)))?
}

/// What keeps a flow from a subscriber, whatever it subscribed to. Another hub applies its own rules.
pub(super) fn denial(
    policy: &Policy,
    client: &Client,
    name: &str,
    originals: &[Original],
) -> Option<Denial> {
    if client.is_link {
        return None;
    }
    policy.read_denial(client.subject(), name, originals)
}

fn by_policy(reason: String) -> FlowClose {
    FlowClose::new(CloseReason::QosNotAcceptable)
        .because(CloseCause::PolicyChanged)
        .saying(format!("the hub's rules have changed: {reason}"))
}
