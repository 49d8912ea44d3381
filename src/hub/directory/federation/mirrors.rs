//! Flows from other hubs. A mirror is a flow like any other here, which a link publishes.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::decisions::{Decision, Decisions, Import, ThisHub};
use super::links::Links;
use crate::hub::directory::flows::{Flow, NewFlow, Publisher};
use crate::hub::directory::link_message::{LinkMessage, Offer};
use crate::hub::directory::peers::PeerKind;
use crate::hub::directory::takeovers::HANDOVER_SILENCE;
use crate::hub::link::LinkCommand;
use crate::hub::message::ConnectionKey;
use crate::time::Time;
use crate::wire::control::{CloseCause, CloseReason, FlowClose, Refusal};
use crate::wire::frame::FlowId;
use crate::wire::qos::Class;

/// Ages from another hub are rough.
const AGE_DOUBT: Duration = Duration::from_millis(250);
/// Time enough for the hubs of two commanders to settle which one stays, and to say so.
const SETTLING_TIME: Duration = Duration::from_secs(3);
/// Longer than a link lives unheard.
const ENDED_MEMORY: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Mirrors {
    /// The offers that have not been answered. The next two may still list some that have gone.
    offers: HashMap<OfferKey, OpenOffer>,
    /// Offers of names that another flow still has here.
    waiting: BTreeMap<Arc<str>, Vec<OfferKey>>,
    /// Offers that are new, or are to be judged again.
    due: VecDeque<OfferKey>,
    /// Mirrors that have been left without a subscriber, by generation.
    idle: BTreeSet<u64>,
    needs_sweep: bool,
    /// The latest flow of each name, for as long as an earlier offer can be on its way.
    ended: HashMap<Arc<str>, Ended>,
}

/// The link, and the other hub's id for the flow.
type OfferKey = (ConnectionKey, FlowId);

struct Ended {
    granted: Time,
    at: Time,
}

struct OpenOffer {
    link: ConnectionKey,
    made: Time,
    offer: Offer,
    /// Since when it has waited only because its commander counts as replaced.
    doubted_since: Option<Time>,
    /// When subscribers were last told that there is no room for it.
    refused_at: Option<Time>,
}

#[derive(PartialEq)]
enum Ruling {
    Import,
    Wait,
    Decline,
    Overtaken,
}

impl Mirrors {
    pub fn handle_offer(&mut self, link: ConnectionKey, made: Time, offer: Offer) {
        self.review(&offer.flow.name);
        self.due.push_back((link, offer.id));
        let open = OpenOffer { link, made, offer, doubted_since: None, refused_at: None };
        self.offers.insert((link, open.offer.id), open);
    }

    /// False if no such offer was waiting.
    pub fn forget_offer(&mut self, link: ConnectionKey, id: FlowId) -> bool {
        self.offers.remove(&(link, id)).is_some()
    }

    pub fn forget_link(&mut self, link: ConnectionKey) {
        self.offers.retain(|_, open| open.link != link);
    }

    pub fn review(&mut self, name: &str) {
        self.due.extend(self.waiting.remove(name).into_iter().flatten());
    }

    pub fn review_all(&mut self) {
        self.due.extend(std::mem::take(&mut self.waiting).into_values().flatten());
    }

    /// No client here subscribes to some pattern any more.
    pub fn handle_unwanted(&mut self) {
        self.needs_sweep = true;
    }

    pub fn handle_audience(&mut self, mirror: &Flow) {
        if mirror.subscribers == 0 && mirror.retained().is_none() {
            self.idle.insert(mirror.generation);
            self.needs_sweep = true;
        }
    }

    /// Any flow has ended, and its name may be free.
    pub fn handle_flow_ended(&mut self, now: Time, flow: &Flow) {
        self.idle.remove(&flow.generation);
        if self.ended.get(&flow.name).is_none_or(|latest| latest.granted < flow.granted) {
            self.ended.insert(flow.name.clone(), Ended { granted: flow.granted, at: now });
        }
        self.review(&flow.name);
    }

    pub fn handle_tick(&mut self, hub: ThisHub, out: &mut Decisions) {
        self.ended
            .retain(|name, it| hub.now < it.at + ENDED_MEMORY || self.waiting.contains_key(name));
        self.review_all();
        if std::mem::take(&mut self.needs_sweep) {
            self.idle.retain(|&generation| {
                let flow = hub.flows.get(generation);
                let Some(flow) = flow.filter(|flow| flow.subscribers == 0) else { return false };
                let is_wanted = hub.is_wanted(&flow.name);
                if !is_wanted {
                    out.close(flow, FlowClose::new(CloseReason::Unsubscribe));
                }
                is_wanted
            });
        }
    }

    /// Judges one offer, whose decisions must be carried out before the next. `None` if none is due.
    pub fn judge_next(&mut self, links: &Links, hub: ThisHub, out: &mut Decisions) -> Option<()> {
        let key = self.due.pop_front()?;
        let Some(mut open) = self.offers.remove(&key) else { return Some(()) };
        let ruling = self.judge(&mut open, links, hub, out);
        if ruling == Ruling::Wait {
            self.waiting.entry(open.offer.flow.name.clone()).or_default().push(key);
            self.offers.insert(key, open);
            return Some(());
        }
        let (link, Offer { id, flow, instance, age, author, .. }) = (open.link, open.offer);
        if ruling == Ruling::Decline {
            out.send(link, &LinkMessage::Decline(id));
            return Some(());
        }
        let is_overtaken = ruling == Ruling::Overtaken;
        if flow.qos.class == Class::Command && !is_overtaken {
            out.push(Decision::RecordCommander(flow.name.clone(), instance));
        }
        let granted = if is_overtaken { Time::LONG_AGO } else { open.made - age };
        let publisher = Some(Publisher { connection: link, instance });
        let new = NewFlow { offer: flow, kind: PeerKind::Hub, publisher, granted, author };
        out.push(Decision::OpenMirror(new, Import { link, offered: id, is_overtaken }));
        Some(())
    }

    /// Answers the offer. If a flow that is declined still runs, its hub offers it afresh.
    pub fn handle_opened(&mut self, import: Import, mirror: Option<&Flow>, out: &mut Decisions) {
        let Import { link, offered, is_overtaken } = import;
        if let Some(mirror) = mirror.filter(|_| !is_overtaken) {
            out.command(link, LinkCommand::Alias(offered, mirror.id));
            return out.send(link, &LinkMessage::Accept { offered, mirror: mirror.id });
        }
        out.send(link, &LinkMessage::Decline(offered));
        if let Some(mirror) = mirror {
            out.close(mirror, lost("it came from another hub only after a later flow of its name"));
        }
    }

    pub fn entries(&self) -> usize {
        self.offers.len() + self.waiting.len() + self.idle.len()
    }

    /// The hubs of two publishers settle who has a name, and the others follow. So an offer waits
    /// for the flow before it to end, unless that flow's hub can no longer end it.
    fn judge(
        &self,
        open: &mut OpenOffer,
        links: &Links,
        hub: ThisHub,
        out: &mut Decisions,
    ) -> Ruling {
        let (link, made, offer) = (open.link, open.made, &open.offer);
        let (name, doubted_since) = (&offer.flow.name, open.doubted_since.take());
        let is_revoked = offer.retained.is_some() && hub.revocations.covers(offer.author);
        if is_revoked || !hub.is_wanted(name) {
            return Ruling::Decline;
        }
        if hub.is_draining || links.is_silent(link) {
            return Ruling::Wait;
        }
        if let Err(refusal) = hub.flows.check_room(0) {
            explain_absence(open, &refusal, hub, out);
            return Ruling::Wait;
        }
        if offer.flow.qos.class == Class::Command
            && hub.commanders.was_replaced(name, offer.instance)
        {
            // No word may ever come, and a commander must not believe for good that it drives.
            let since = *open.doubted_since.insert(doubted_since.unwrap_or(hub.now));
            if hub.now < since + SETTLING_TIME {
                return Ruling::Wait;
            }
            if hub.has_robot_subscriber(name) {
                out.send(link, &LinkMessage::Yield(offer.flow.generation));
                open.doubted_since = None;
                return Ruling::Wait;
            }
        }
        // Whether a later flow of its name has run here since the offer was made.
        let is_later = |it: &Ended| made - offer.age + AGE_DOUBT < it.granted && made < it.at;
        let is_overtaken = self.ended.get(name).is_some_and(is_later);
        let Some(present) = hub.flows.named(name) else {
            return match (is_overtaken, offer.retained) {
                (false, _) => Ruling::Import,
                (true, None) => Ruling::Overtaken,
                (true, Some(_)) => Ruling::Decline,
            };
        };
        let from_same_hub = present.origin().filter(|origin| origin.link == link);
        let is_successor = from_same_hub.map(|origin| origin.generation < offer.flow.generation);
        match (present.retained(), offer.retained) {
            (Some(_), _) if is_overtaken => Ruling::Decline,
            (Some(kept), Some(age)) => {
                // A latched value is better repeated than missed.
                let is_newer = is_successor.unwrap_or(made - age + AGE_DOUBT > kept.origin());
                if is_newer { Ruling::Import } else { Ruling::Decline }
            }
            (Some(_), None) => Ruling::Import,
            // Subscribers read the one to its end before they take the other.
            (None, _) if is_successor == Some(true) && !hub.takeovers.is_claimed(present) => {
                Ruling::Import
            }
            (None, Some(_)) => Ruling::Decline,
            (None, None) => {
                if present.origin().is_some_and(|origin| links.is_silent(origin.link)) {
                    let close = lost("its hub is silent, and it is now published on another");
                    let idle_since =
                        if present.is_command() { hub.now - HANDOVER_SILENCE } else { Time::NEVER };
                    out.evict(present, close, idle_since);
                }
                Ruling::Wait
            }
        }
    }
}

/// Says why a flow does not cross, to those who would have had it and have not been told.
fn explain_absence(open: &mut OpenOffer, why: &Refusal, hub: ThisHub, out: &mut Decisions) {
    let (flow, told) = (&open.offer.flow, open.refused_at.replace(hub.now));
    for interest in hub.subscriptions.matching(&flow.name) {
        let peer = &hub.peers[interest.connection];
        let is_new = hub.subscriptions.interests().get(interest).map(|it| it.since) > told;
        let may_read = peer.denial(hub.policy, &flow.name, &flow.originals).is_none();
        if is_new && peer.is_client() && may_read {
            out.push(Decision::RefuseFlow(interest, flow.name.clone(), why.clone()));
        }
    }
}

fn lost(why: &str) -> FlowClose {
    FlowClose::new(CloseReason::SessionDegraded).because(CloseCause::ConnectionLost).saying(why)
}
