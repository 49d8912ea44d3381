//! Flows from other hubs. A mirror is a flow like any other here, which a link publishes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::super::flows::Flow;
use super::super::publish::HANDOVER_SILENCE;
use super::super::review::denial;
use super::super::{Directory, check_limit};
use super::words::{Offer, Word};
use crate::flow::name::Pattern;
use crate::hub::link::LinkCommand;
use crate::hub::message::{Command, ConnectionKey};
use crate::time::Time;
use crate::wire::control::{CloseCause, CloseReason, FlowClose, FlowOffer, Refusal};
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
    /// Offers of names that another flow still has here, with the time that each was made.
    waiting: BTreeMap<Arc<str>, Vec<(ConnectionKey, Time, Offer)>>,
    waiting_for: BTreeMap<(ConnectionKey, FlowId), Arc<str>>,
    /// Mirrors that have been left without a subscriber, by generation.
    idle: BTreeSet<u64>,
    needs_sweep: bool,
    /// When the latest flow of a name began and ended, for as long as an offer can be on its way.
    ended: BTreeMap<Arc<str>, (Time, Time)>,
}

enum Verdict {
    Import,
    Wait,
    Decline,
    /// What it holds is older than what subscribers have had, so they get only its gap.
    CutShort,
}

impl Mirrors {
    pub fn len(&self) -> usize {
        self.waiting.len() + self.waiting_for.len() + self.idle.len()
    }

    /// False if no such offer was waiting.
    pub fn forget_offer(&mut self, key: ConnectionKey, id: FlowId) -> bool {
        let Some(name) = self.waiting_for.remove(&(key, id)) else { return false };
        let line = self.waiting.entry(name.clone()).or_default();
        line.retain(|(from, _, offer)| (*from, offer.id) != (key, id));
        if line.is_empty() {
            self.waiting.remove(&name);
        }
        true
    }

    pub fn forget_ended(&mut self, now: Time) {
        self.ended.retain(|name, (_, ended)| {
            now < *ended + ENDED_MEMORY || self.waiting.contains_key(name)
        });
    }

    /// Whether a later flow of its name has run here since the offer was made.
    fn is_overtaken(&self, made: Time, offer: &Offer) -> bool {
        let later = self.ended.get(&offer.flow.name);
        later
            .is_some_and(|&(granted, ended)| made - offer.age + AGE_DOUBT < granted && made < ended)
    }

    pub fn forget_link(&mut self, key: ConnectionKey) {
        self.waiting_for.retain(|offer, _| offer.0 != key);
        self.waiting.retain(|_, line| {
            line.retain(|offer| offer.0 != key);
            !line.is_empty()
        });
    }
}

impl Directory {
    /// A client here has subscribed.
    pub(in super::super) fn want(&mut self, pattern: &Pattern) {
        if self.fleet.membership.is_none() {
            return;
        }
        let count = self.fleet.wanted.entry(pattern.clone()).or_default();
        *count += 1;
        if *count == 1 {
            self.tell_all(&Word::Want(vec![pattern.to_string()]));
        }
    }

    pub(in super::super) fn unwant(&mut self, key: ConnectionKey, pattern: &Pattern) {
        let is_link = self.fleet.is_link(key);
        let Some(count) = self.fleet.wanted.get_mut(pattern).filter(|_| !is_link) else { return };
        *count -= 1;
        if *count == 0 {
            self.fleet.wanted.remove(pattern);
            self.fleet.mirrors.needs_sweep = true;
            self.tell_all(&Word::Unwant(pattern.to_string()));
        }
    }

    /// In place of telling a mirror's publisher of its audience. False for any other flow.
    pub(in super::super) fn note_mirror_audience(&mut self, generation: u64) -> bool {
        let flow = self.flows.get(generation).filter(|flow| self.fleet.is_mirror(flow));
        if flow.is_some_and(|flow| flow.subscribers == 0 && flow.retained().is_none()) {
            self.fleet.mirrors.idle.insert(generation);
            self.fleet.mirrors.needs_sweep = true;
        }
        flow.is_some()
    }

    /// A flow has ended, and its name may be free.
    pub(in super::super) fn note_flow_ended(
        &mut self,
        now: Time,
        generation: u64,
        (name, granted): (&Arc<str>, Time),
    ) {
        let mirrors = &mut self.fleet.mirrors;
        mirrors.idle.remove(&generation);
        if self.fleet.membership.is_some()
            && mirrors.ended.get(name).is_none_or(|it| it.0 < granted)
        {
            mirrors.ended.insert(name.clone(), (granted, now));
        }
        self.import_waiting(now, name);
    }

    pub(super) fn handle_offer(
        &mut self,
        (now, made): (Time, Time),
        key: ConnectionKey,
        offer: Offer,
    ) -> Option<()> {
        let name = Pattern::parse(&offer.flow.name).and_then(Pattern::into_name).ok()?;
        offer.flow.qos.check().ok()?;
        let mirrors = &mut self.fleet.mirrors;
        mirrors.waiting_for.insert((key, offer.id), name.clone());
        mirrors.waiting.entry(name.clone()).or_default().push((key, made, offer));
        self.import_waiting(now, &name);
        Some(())
    }

    pub(super) fn import_all_waiting(&mut self, now: Time) {
        let names: Vec<_> = self.fleet.mirrors.waiting.keys().cloned().collect();
        names.iter().for_each(|name| self.import_waiting(now, name));
    }

    pub(super) fn import_waiting(&mut self, now: Time, name: &Arc<str>) {
        for (key, made, mut offer) in self.fleet.mirrors.waiting.remove(name).unwrap_or_default() {
            let id = offer.id;
            match self.judge_offer(now, (key, made), &mut offer) {
                Verdict::Import => self.import((key, made), offer),
                Verdict::CutShort => self.cut_short(key, offer),
                Verdict::Decline => self.tell(key, &Word::Decline(id)),
                Verdict::Wait => {
                    let line = self.fleet.mirrors.waiting.entry(name.clone()).or_default();
                    line.push((key, made, offer));
                    continue;
                }
            }
            self.fleet.mirrors.waiting_for.remove(&(key, id));
        }
    }

    pub(super) fn close_unwanted_mirrors(&mut self) {
        if !std::mem::take(&mut self.fleet.mirrors.needs_sweep) {
            return;
        }
        for generation in std::mem::take(&mut self.fleet.mirrors.idle) {
            let Some(flow) = self.flows.get(generation).filter(|flow| flow.subscribers == 0) else {
                continue;
            };
            let id = flow.id;
            if self.is_wanted_here(&flow.name) {
                self.fleet.mirrors.idle.insert(generation);
            } else {
                self.flows.unlist(generation);
                let close = Box::new(FlowClose::new(CloseReason::Unsubscribe));
                self.command(id.channel.shard(), Command::Evict(id, close, Time::NEVER));
            }
        }
    }

    /// Says why a flow does not cross, to those who would have had it and have not been `told`.
    fn tell_subscribers(&mut self, flow: &FlowOffer, refusal: &Refusal, told: Option<Time>) {
        let FlowOffer { name, originals, .. } = flow;
        for (key, request) in self.interests.matching(name) {
            let client = &self.clients[&key];
            let is_new = client.interests.get(&request).map(|interest| interest.since) > told;
            if is_new && !client.is_link && denial(&self.policy, client, name, originals).is_none()
            {
                self.respond((key, request), Some(refusal.clone()), Some(name.clone()));
            }
        }
    }

    fn is_wanted_here(&self, name: &str) -> bool {
        self.interests.matching(name).iter().any(|interest| !self.fleet.is_link(interest.0))
    }

    /// The hubs of two publishers settle who has a name, and the others follow. So an offer waits
    /// for the flow before it to end, unless that flow's hub can no longer end it.
    fn judge_offer(
        &mut self,
        now: Time,
        (key, made): (ConnectionKey, Time),
        offer: &mut Offer,
    ) -> Verdict {
        let (name, doubted_since) = (&offer.flow.name, offer.doubted_since.take());
        let is_revoked = offer.retained.is_some() && self.revocations.covers(offer.author);
        if is_revoked || !self.is_wanted_here(name) {
            return Verdict::Decline;
        }
        if self.draining || self.fleet.links[&key].is_silent {
            return Verdict::Wait;
        }
        if let Err(refusal) =
            check_limit(self.flows.live_count(), self.settings.limits.flows, "flows")
        {
            self.tell_subscribers(&offer.flow, &refusal, offer.refused_at.replace(now));
            return Verdict::Wait;
        }
        if offer.flow.qos.class == Class::Command
            && self.flows.commanders.was_replaced(name, offer.instance)
        {
            // No word may ever come, and a commander must not believe for good that it drives.
            let since = *offer.doubted_since.insert(doubted_since.unwrap_or(now));
            if now < since + SETTLING_TIME {
                return Verdict::Wait;
            }
            if self.has_robot_subscriber(name) {
                self.tell(key, &Word::Yield(offer.flow.generation));
                offer.doubted_since = None;
                return Verdict::Wait;
            }
        }
        let (present, is_overtaken) =
            (self.flows.named(name), self.fleet.mirrors.is_overtaken(made, offer));
        let Some(present) = present else {
            return match (is_overtaken, offer.retained) {
                (false, _) => Verdict::Import,
                (true, None) => Verdict::CutShort,
                (true, Some(_)) => Verdict::Decline,
            };
        };
        let from_same_hub = present.mirror_of().filter(|origin| origin.0 == key);
        let is_successor = from_same_hub.map(|origin| origin.1 < offer.flow.generation);
        match (present.retained(), offer.retained) {
            (Some(_), _) if is_overtaken => Verdict::Decline,
            (Some(kept), Some(age)) => {
                // A latched value is better repeated than missed.
                let is_newer = is_successor.unwrap_or(made - age + AGE_DOUBT > kept.origin);
                if is_newer { Verdict::Import } else { Verdict::Decline }
            }
            (Some(_), None) => Verdict::Import,
            (None, _) if is_successor == Some(true) && present.claimant().is_none() => {
                // Subscribers read the one to its end before they take the other.
                self.flows.unlist(present.generation);
                Verdict::Import
            }
            (None, Some(_)) => Verdict::Decline,
            (None, None) => {
                let link = present.mirror_of().and_then(|origin| self.fleet.links.get(&origin.0));
                if link.is_some_and(|link| link.is_silent) {
                    let (id, is_command) = (present.id, present.terms.qos.class == Class::Command);
                    let close = FlowClose::new(CloseReason::SessionDegraded)
                        .because(CloseCause::ConnectionLost)
                        .saying("its hub is silent, and it is now published on another");
                    let idle_since = if is_command { now - HANDOVER_SILENCE } else { Time::NEVER };
                    self.command(id.channel.shard(), Command::Evict(id, close.into(), idle_since));
                }
                Verdict::Wait
            }
        }
    }

    /// If the flow still runs, its hub offers it afresh.
    fn cut_short(&mut self, key: ConnectionKey, offer: Offer) {
        self.tell(key, &Word::Decline(offer.id));
        let Some(flow) = self.open_mirror(key, offer, Time::LONG_AGO) else { return };
        let (id, generation) = (flow.id, flow.generation);
        let close = FlowClose::new(CloseReason::SessionDegraded)
            .because(CloseCause::ConnectionLost)
            .saying("it came from another hub only after a later flow of its name");
        self.flows.unlist(generation);
        self.command(id.channel.shard(), Command::Evict(id, close.into(), Time::NEVER));
    }

    fn import(&mut self, (key, made): (ConnectionKey, Time), offer: Offer) {
        let (offered, granted) = (offer.id, made - offer.age);
        if offer.flow.qos.class == Class::Command {
            self.flows.commanders.record(&offer.flow.name, offer.instance);
        }
        let Some(flow) = self.open_mirror(key, offer, granted) else {
            return self.tell(key, &Word::Decline(offered));
        };
        let (mirror, generation) = (flow.id, flow.generation);
        self.link_command(key, LinkCommand::Alias(offered, mirror));
        self.tell(key, &Word::Accept { offered, mirror });
        self.note_mirror_audience(generation);
    }

    fn open_mirror(
        &mut self,
        key: ConnectionKey,
        offer: Offer,
        granted: Time,
    ) -> Option<&mut Flow> {
        let origin = (key, offer.flow.generation);
        let (id, _) = self
            .open_flow(key.id.shard(), offer.flow, Some((key, offer.instance)), granted)
            .ok()?;
        self.clients.entry(key).and_modify(|client| client.publications += 1);
        let flow = self.flows.on_channel(id.channel)?;
        flow.set_mirror_of(origin);
        flow.set_author(offer.author);
        Some(flow)
    }
}
