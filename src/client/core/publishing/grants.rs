//! A publication's dealings with the hub: asking for a flow, losing it, and asking again.

use super::{Phase, Publication};
use crate::client::Error;
use crate::client::core::{CONNECTION, Core, Handle};
use crate::flow::Outbound;
use crate::flow::rate::RateWindow;
use crate::time::Time;
use crate::wire::control::{
    Claim, CloseCause, CloseReason, Control, FlowClose, PublishRequest, PublishResponse, Refusal,
    RefusalCode, Withdraw,
};
use crate::wire::frame::FlowId;
use crate::wire::qos::Minimum;

impl Core {
    pub(in crate::client) fn handle_grant(
        &mut self,
        now: Time,
        flow: FlowId,
        response: PublishResponse,
    ) {
        let handle = response.request;
        let is_over = |publication: &Publication| matches!(publication.phase, Phase::Ended(_));
        if response.grant.is_some() && self.publications.get(&handle).is_none_or(is_over) {
            // The grant has crossed the withdrawal of a request that was on standby.
            let close = FlowClose::new(CloseReason::PublisherStopped);
            return self.send_control(now, flow, &Control::FlowClose(close));
        }
        let (Some(publication), Some(session)) =
            (self.publications.get_mut(&handle), &mut self.session)
        else {
            return;
        };
        let grant = match (response.grant, response.refusal) {
            (_, Some(refusal)) if refusal.code == RefusalCode::ShuttingDown => return,
            (_, Some(refusal)) => {
                self.end_publication(handle, Some(refusal.into()));
                return self.ask_for_successors(now);
            }
            (Some(grant), None) if grant.check().is_ok() => {
                // An older hub does not check the minimum.
                let admitted = publication.details.minimum.admit(publication.name(), &grant);
                admitted
                    .map(|()| grant)
                    .map_err(|it| Refusal::new(RefusalCode::QosNotAcceptable, it))
            }
            _ => Err(Refusal::new(RefusalCode::Invalid, "the hub's grant is not usable")),
        };
        let grant = match grant {
            Ok(grant) => grant,
            Err(refusal) => {
                session.send_control(
                    now,
                    flow,
                    &Control::FlowClose(FlowClose::new(CloseReason::QosNotAcceptable)),
                );
                self.end_publication(handle, Some(refusal.into()));
                return self.ask_for_successors(now);
            }
        };
        if !matches!(publication.phase, Phase::Parked { .. }) {
            return;
        }
        let Phase::Parked { held, .. } =
            std::mem::replace(&mut publication.phase, Phase::Open(flow))
        else {
            return;
        };
        let mut outbound =
            Outbound::new(flow, session.id(), publication.details.offer.codec, &grant);
        outbound.reports_drops = self.reports.is_wanted();
        let ledger = &mut self.endpoint.ledger;
        publication.details.unconfirmed +=
            held.bequeath(now, None, (&mut outbound, &grant), ledger);
        if let Some((origin, payload)) =
            publication.latched.as_ref().and_then(|latched| latched.get())
            && grant.latched
            && payload.len() <= grant.max_message_bytes as usize
            && outbound.unsent_messages() == 0
        {
            ledger.copied += 1;
            outbound.push(now, origin, &payload, false, ledger);
        }
        if (grant.max_rate_hz, grant.burst)
            != (publication.terms.max_rate_hz, publication.terms.burst)
        {
            publication.limiter = RateWindow::new(grant.max_rate_hz, grant.burst);
        }
        (publication.terms, publication.details.claim) = (grant, Claim::Restore);
        (publication.details.changes, publication.details.subscribed) =
            (response.changes, response.subscribed);
        session.add_outbound(outbound, &mut self.endpoint);
        session.acknowledge_publish(now, flow);
        self.published_on.insert(flow.channel.slot(), handle);
        self.changes.insert(handle);
        if publication.wants_close {
            self.close_publication(now, handle);
        }
    }

    /// The name may never come free, so a publication that wants to close does not wait for it.
    pub(in crate::client) fn close_if_on_standby(&mut self, now: Time, handle: Handle) {
        if self.publications.get(&handle).is_some_and(|publication| publication.wants_close)
            && let Some(refusal) = self.standby(handle).cloned()
        {
            self.send_control(
                now,
                FlowId::CONTROL,
                &Control::Withdraw(Withdraw { request: handle }),
            );
            self.end_publication(handle, Some(refusal.into()));
            self.ask_for_successors(now);
        }
    }

    pub(in crate::client) fn handle_audience(&mut self, flow: FlowId, subscribed: bool) {
        if let Some((handle, publication)) = self.publication_on(flow) {
            publication.details.subscribed = subscribed;
            self.changes.insert(handle);
        }
    }

    pub(in crate::client) fn handle_progress(&mut self, flow: FlowId, finished: bool) {
        let position = self.session.as_ref().map_or(0, |session| session.control_positions().1);
        let Some((handle, publication)) = self.publication_on(flow) else { return };
        if finished {
            publication.phase = Phase::Closing(position);
            self.published_on.remove(&flow.channel.slot());
            self.closing.push(handle);
        }
        self.changes.insert(handle);
    }

    pub(in crate::client) fn confirm_closes(&mut self, now: Time) {
        let confirmed =
            self.session.as_ref().map_or(u64::MAX, |session| session.control_positions().0);
        let is_done = |handle: &Handle| match self.publications.get(handle) {
            Some(Publication { phase: Phase::Closing(position), .. }) => *position <= confirmed,
            _ => true,
        };
        let done = self.closing.iter().take_while(|handle| is_done(handle)).count();
        for handle in self.closing.drain(..done).collect::<Vec<_>>() {
            self.end_publication(handle, None);
        }
        if done > 0 {
            self.ask_for_successors(now);
        }
    }

    /// The hub has closed one of our flows.
    pub(in crate::client) fn handle_eviction(&mut self, now: Time, flow: FlowId, close: FlowClose) {
        self.handle_notices(now);
        let Some((handle, publication)) = self.publication_on(flow) else { return };
        let name = publication.details.offer.name.clone();
        self.park(now, handle, close.final_sequence);
        if close.cause == Some(CloseCause::PolicyChanged) {
            if let Some(Publication { phase: Phase::Parked { asked, .. }, .. }) =
                self.publications.get_mut(&handle)
            {
                *asked = false;
            }
            self.ask(now, handle);
        } else if close.cause != Some(CloseCause::HubShutdown) {
            self.end_publication(handle, Some(Error::FlowClosed { flow: name, close }));
            self.ask_for_successors(now);
        }
    }

    pub(in crate::client) fn park_publications(&mut self, now: Time) {
        self.handle_notices(now);
        for handle in std::mem::take(&mut self.closing) {
            self.end_publication(handle, None);
        }
        self.each_publication(|core, handle| {
            core.park(now, handle, None);
            if let Some(Publication { phase: Phase::Parked { asked, held }, wants_close, .. }) =
                core.publications.get_mut(&handle)
            {
                *asked = false;
                if *wants_close && held.backlog() == 0 {
                    core.end_publication(handle, None);
                }
            }
        });
    }

    pub(in crate::client) fn restore_publications(&mut self, now: Time) {
        self.each_publication(|core, handle| core.ask(now, handle));
    }

    pub(in crate::client) fn fail_publications(&mut self, error: &Error) {
        self.each_publication(|core, handle| core.end_publication(handle, Some(error.clone())));
    }

    fn ask_for_successors(&mut self, now: Time) {
        for handle in std::mem::take(&mut self.succession.waiting) {
            self.ask(now, handle);
        }
    }

    pub(super) fn ask(&mut self, now: Time, handle: Handle) {
        let Some(Publication { phase: Phase::Parked { asked: false, .. }, details, .. }) =
            self.publications.get(&handle)
        else {
            return;
        };
        let name = &details.offer.name;
        let earlier = (name.clone(), Handle::MIN)..(name.clone(), handle);
        if self.succession.leaving.range(earlier).next().is_some() {
            self.succession.waiting.insert(handle);
        } else if self.session.is_some()
            && let Some(Publication { phase: Phase::Parked { asked, .. }, details, .. }) =
                self.publications.get_mut(&handle)
        {
            *asked = true;
            // A take is meant for whoever holds the name now, so it is never repeated.
            let claim = details.claim;
            details.claim = if claim == Claim::Take { Claim::Normal } else { claim };
            let minimum = Some(details.minimum).filter(|it| *it != Minimum::default());
            let request =
                PublishRequest { request: handle, flow: details.offer.clone(), claim, minimum };
            self.send_control(now, FlowId::CONTROL, &Control::PublishRequest(request));
        }
    }

    fn park(&mut self, now: Time, handle: Handle, received_through: Option<u64>) {
        let (Some(publication), Some(session)) =
            (self.publications.get_mut(&handle), &mut self.session)
        else {
            return;
        };
        let Phase::Open(flow) = publication.phase else { return };
        let mut held = publication.parked_flow();
        if let Some(outbound) = session.remove_outbound(flow, &mut self.endpoint) {
            let heir = (&mut *held, &publication.terms);
            publication.details.unconfirmed +=
                outbound.bequeath(now, received_through, heir, &mut self.endpoint.ledger);
        }
        publication.phase = Phase::Parked { held, asked: true };
        publication.details.subscribed = false;
        self.published_on.remove(&flow.channel.slot());
        self.changes.insert(handle);
    }

    pub(super) fn end_publication(&mut self, handle: Handle, error: Option<Error>) {
        let publication = self.publications.get_mut(&handle);
        let Some(publication) = publication.filter(|found| !matches!(found.phase, Phase::Ended(_)))
        else {
            return;
        };
        self.succession.leaving.remove(&(publication.details.offer.name.clone(), handle));
        let ended = Phase::Ended(error.clone().map(Box::new));
        if let Phase::Parked { held, .. } = std::mem::replace(&mut publication.phase, ended) {
            if held.is_reliable() && held.unsent_messages() > 0 {
                self.losses.cause = self.losses.cause.take().or(error);
            }
            held.close(&mut self.endpoint.ledger);
        }
        publication.latched = None;
        if publication.details.released {
            self.forget_publication(handle);
        } else {
            self.changes.insert(handle);
        }
        // A client that is closing waits for them all.
        self.changes.insert(CONNECTION);
    }

    pub(in crate::client) fn publication_on(
        &mut self,
        flow: FlowId,
    ) -> Option<(Handle, &mut Publication)> {
        let handle = *self.published_on.get(&flow.channel.slot())?;
        let publication = self.publications.get_mut(&handle)?;
        matches!(publication.phase, Phase::Open(open) if open == flow)
            .then_some((handle, publication))
    }

    pub(super) fn each_publication(&mut self, mut visit: impl FnMut(&mut Core, Handle)) {
        self.publications
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|handle| visit(self, handle));
    }
}
