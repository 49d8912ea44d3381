//! What comes from other hubs: the start and end of each link, and the messages on it.

use std::time::Duration;

use bytes::Bytes;

use super::Federation;
use super::decisions::{Decision, ThisHub};
use super::links::{Link, out_of_reach};
use crate::flow::name::Pattern;
use crate::hub::directory::link_message::{Holding, LinkMessage, parse_call};
use crate::hub::directory::machines::Reports;
use crate::hub::directory::refusals::invalid;
use crate::hub::directory::tables::RequestKey;
use crate::hub::link::{LinkCommand, LinkEvent, NewLink, SILENCE, StampedKind};
use crate::hub::message::ConnectionKey;
use crate::ledger::DropReason;
use crate::time::Time;
use crate::wire::control::{CallReceipt, Control, Kind};
use crate::wire::hello::Farewell;

/// An R2R message that took longer has been repeated by its sender.
const R2R_LIFETIME: Duration = Duration::from_secs(1);

impl Federation {
    /// A link that this gives needs a connection, and then [`open_link`](Self::open_link).
    pub fn handle_packet(
        &mut self,
        packet: &[u8],
        hub: ThisHub,
    ) -> Result<Option<NewLink>, DropReason> {
        let membership = self.membership.as_mut().filter(|_| !hub.is_draining);
        membership.map_or(Ok(None), |own| own.handle_packet(hub.now, packet, &self.links))
    }

    pub fn open_link(&mut self, key: ConnectionKey, link: NewLink) {
        if let Some((old, _)) = self.links.to(link.peer) {
            self.links.0.entry(old).and_modify(|it| (it.is_silent, it.is_replaced) = (true, true));
            self.decisions.push(Decision::Replace(old));
        }
        let (node, is_lower) = (link.peer, link.peer < link.own);
        self.links.0.insert(key, Link { node, is_lower, is_silent: true, ..Link::default() });
        self.decisions.command(key, LinkCommand::Open(Box::new(link)));
    }

    /// Ends all that a hub has said. Its flows have been closed by the shard.
    pub fn forget_link(&mut self, key: ConnectionKey, farewell: Farewell) {
        let Some(link) = self.links.0.remove(&key) else {
            return debug_assert!(false, "every hub's connection is a link");
        };
        if link.is_greeted {
            tracing::warn!("the link to hub {} has ended: {farewell}", link.node);
        }
        if let Some(membership) = self.membership.as_mut().filter(|_| !link.is_replaced) {
            membership.handle_link_ended(link.node, farewell);
        }
        self.mirrors.forget_link(key);
        self.polls.stop_waiting_for(key);
        link.calls.into_values().for_each(|reply| _ = reply.send(Err(out_of_reach(link.node))));
        for (name, servers) in link.services {
            let servers = servers.into_iter().map(|(terms, _)| terms).collect();
            self.decisions.push(Decision::ServersLost(key, name, servers));
        }
        for name in link.robots {
            self.decisions.push(Decision::RobotOffline(name, key, farewell));
        }
    }

    pub fn handle_link_event(
        &mut self,
        key: ConnectionKey,
        event: LinkEvent,
        hub: ThisHub,
    ) -> Result<(), DropReason> {
        let Some(link) = self.links.0.get_mut(&key) else { return Ok(()) };
        let node = link.node;
        match event {
            LinkEvent::Heard if link.is_greeted => {
                link.is_silent = false;
                tracing::info!("hub {node} is heard again");
                self.decisions.push(Decision::Heard(key));
                self.review_reach(key);
            }
            LinkEvent::Heard => {
                (link.is_greeted, link.is_silent) = (true, false);
                tracing::info!("linked to hub {node}");
                self.greet(key, hub);
                self.decisions.push(Decision::Greeted(key));
            }
            LinkEvent::Silent => {
                link.is_silent = true;
                tracing::warn!("hub {node} is silent");
                self.decisions.push(Decision::Silent(key));
                self.polls.stop_waiting_for(key);
                self.mirrors.review_all();
                self.review_reach(key);
            }
            LinkEvent::Message(stamp, bytes) => {
                let handled = match StampedKind::of(&bytes) {
                    Some((StampedKind::R2r, ..)) if hub.now.since(stamp) > R2R_LIFETIME => {
                        return Err(DropReason::Late);
                    }
                    Some((StampedKind::R2r, _, body)) => {
                        self.r2r.push((node, bytes.slice_ref(body)));
                        Some(())
                    }
                    Some((StampedKind::Directory, _, json)) => serde_json::from_slice(json)
                        .ok()
                        .and_then(|message| self.handle_message(key, stamp, message, hub)),
                    Some((StampedKind::Call, ..)) => parse_call(bytes)
                        .and_then(|it| self.handle_message(key, stamp, LinkMessage::Call(it), hub)),
                    None => self.handle_control(key, bytes),
                };
                handled.ok_or(DropReason::MalformedFrame)?;
            }
        }
        Ok(())
    }

    /// A link has fallen silent or is heard again, and so are its robots and servers.
    fn review_reach(&mut self, key: ConnectionKey) {
        let Link { robots, services, .. } = &self.links.0[&key];
        self.decisions.0.extend(robots.iter().cloned().map(Decision::RobotOnline));
        self.decisions.0.extend(services.keys().cloned().map(Decision::Servers));
    }

    /// Takes one of the messages that clients send too. `None` if it is malformed.
    fn handle_control(&mut self, link: ConnectionKey, bytes: Bytes) -> Option<()> {
        if let (Kind::FlowClose, flow) = Control::peek(&bytes)? {
            Control::parse(&bytes)?;
            self.mirrors.forget_offer(link, flow);
            self.decisions.command(link, LinkCommand::Close(bytes));
            return Some(());
        }
        let (_, mut control) = Control::read(bytes).ok()?;
        self.decisions.send_receipt(link, control.receipt());
        let own_calls = &mut self.links.0.get_mut(&link)?.calls;
        match control {
            Control::OperationResponse(it) if own_calls.contains_key(&it.request) => {
                let result = serde_json::from_slice(it.result.as_bytes()).map_err(invalid);
                _ = own_calls.remove(&it.request)?.send(result);
            }
            Control::OperationError(it) if own_calls.contains_key(&it.request) => {
                _ = own_calls.remove(&it.request)?.send(Err(it.error));
            }
            other => self.decisions.push(Decision::Call(link, other)),
        }
        Some(())
    }

    /// `None` if it is malformed.
    fn handle_message(
        &mut self,
        key: ConnectionKey,
        stamp: Time,
        message: LinkMessage,
        hub: ThisHub,
    ) -> Option<()> {
        let (link, out) = (self.links.0.get_mut(&key)?, &mut self.decisions);
        let is_open = |id| hub.subscriptions.open_offer(key, id).is_some();
        match message {
            LinkMessage::Want(ref texts) | LinkMessage::WantAgain(ref texts) => {
                let resume = matches!(message, LinkMessage::WantAgain(_));
                let patterns: Option<Vec<_>> =
                    texts.iter().map(|it| Pattern::parse(it).ok()).collect();
                let new =
                    patterns?.into_iter().filter_map(|it| Some((link.add_interest(&it)?, it)));
                out.push(Decision::Subscribe {
                    link: key,
                    since: stamp,
                    patterns: new.collect(),
                    resume,
                });
            }
            LinkMessage::Unwant(text) => {
                if let Some(number) = link.interests.remove(&Pattern::parse(&text).ok()?) {
                    out.push(Decision::Unsubscribe(RequestKey::new(key, number)));
                }
            }
            LinkMessage::Offer(mut offer) => {
                offer.flow.name =
                    Pattern::parse(&offer.flow.name).and_then(Pattern::into_name).ok()?;
                offer.flow.qos.check().ok()?;
                match offer.member {
                    Some(_) => out.push(Decision::ImportShare(key, offer)),
                    None => self.mirrors.handle_offer(key, stamp, offer),
                }
            }
            LinkMessage::Member(news) => {
                let pattern = Pattern::parse(&news.pattern).ok()?;
                link.last_request += 1;
                let number = *link.members.entry(news.id).or_insert(link.last_request);
                out.push(Decision::Member(RequestKey::new(key, number), pattern, news));
            }
            LinkMessage::MemberLeft(id) => {
                let left = link.members.remove(&id);
                out.0
                    .extend(left.map(|number| Decision::Unsubscribe(RequestKey::new(key, number))));
            }
            LinkMessage::Recall(offered) => out.push(Decision::RecallShare(key, offered)),
            LinkMessage::Accept { offered, mirror } if is_open(offered) => {
                out.command(key, LinkCommand::Alias(mirror, offered));
                out.push(Decision::Accept(key, offered));
            }
            LinkMessage::Decline(offered) if is_open(offered) => {
                out.push(Decision::ForgetExport(offered));
                out.command(key, LinkCommand::Abandon(offered));
            }
            LinkMessage::Retract(offered) if self.mirrors.forget_offer(key, offered) => {
                out.send(key, &LinkMessage::Decline(offered));
            }
            LinkMessage::Demand { generation, max_rate_hz } => {
                // One that comes before the acceptance is about an earlier offer of the flow.
                let flow = hub.flows.get(generation);
                if let Some(delivery) =
                    flow.and_then(|it| hub.subscriptions.accepted_export(key, it))
                {
                    out.push(Decision::Demand { generation, delivery, max_rate_hz, since: stamp });
                }
            }
            // It has crossed the offer's end.
            LinkMessage::Accept { .. } | LinkMessage::Decline(_) | LinkMessage::Retract(_) => {}

            LinkMessage::Ask(id, question) => {
                self.handle_question(RequestKey::new(key, id), stamp, question, hub)
            }
            LinkMessage::Wait(id) => self.polls.handle_wait(hub.now, key, id),
            LinkMessage::Answer(id, answer) => {
                link.is_late = false;
                self.polls.handle_answer(key, id, answer);
            }
            LinkMessage::Holding(names) => {
                for theirs in names {
                    let age = theirs.age.saturating_add(hub.now.since(stamp));
                    self.handle_holding(key, Holding { age, ..theirs }, hub);
                }
            }
            LinkMessage::Yield(generation) => self.give_up(generation, hub),

            // A client that has moved leaves a dead connection here. Old news ends nothing, since
            // the client may have come back.
            LinkMessage::Arrived { .. } if hub.now.since(stamp) >= SILENCE => {}
            LinkMessage::Arrived { name, instance, session } => {
                out.push(Decision::Moved(name, instance));
                out.0.extend(session.map(|session| Decision::Arrived(session, key)));
            }
            LinkMessage::Draining => out.push(Decision::Silent(key)),
            LinkMessage::Online(names) => {
                link.robots.extend(names.iter().cloned());
                names.into_iter().for_each(|name| out.push(Decision::RobotOnline(name)));
            }
            LinkMessage::Degraded(name, is_degraded) => {
                if link.robots.contains(&name) {
                    _ = if is_degraded {
                        link.degraded.insert(name.clone())
                    } else {
                        link.degraded.remove(&name)
                    };
                    out.push(Decision::RobotOnline(name));
                }
            }
            LinkMessage::Offline(name, farewell) => {
                link.degraded.remove(&name);
                if link.robots.remove(&name) {
                    out.push(Decision::RobotOffline(name, key, farewell));
                }
            }
            LinkMessage::Machines(name, connections) => {
                if hub.peers.named(&name).len() > 0 {
                    out.push(Decision::Reports(name, Reports { link: key, stamp, connections }));
                }
            }

            LinkMessage::Serving(services) => {
                for mut first in services {
                    let (operation, others) =
                        (first.operation.clone(), std::mem::take(&mut first.others));
                    let mut all = Vec::new();
                    for theirs in std::iter::once(first).chain(others) {
                        let since = stamp - theirs.age.min(Duration::from_secs(1 << 30));
                        self.settle_service(&theirs, since, hub);
                        all.push((theirs, since));
                    }
                    self.links.0.get_mut(&key)?.services.insert(operation.clone(), all);
                    self.decisions.push(Decision::Servers(operation));
                }
            }
            LinkMessage::NotServing(name) => {
                link.services.remove(&name);
                out.push(Decision::Servers(name));
            }
            LinkMessage::Call(mut request) => {
                request.origin_us = stamp.micros();
                out.send_receipt(key, CallReceipt::of(&request.params));
                out.push(Decision::Call(key, Control::OperationRequest(request)));
            }
            LinkMessage::Revoked(keys) => out.push(Decision::Revoke(keys)),
        }
        Some(())
    }
}
