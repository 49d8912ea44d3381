//! A client's publications and their dealings with the hub: asking for a flow, losing it, asking
//! again, and closing.

mod handover;
mod publication;
mod receipts;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rustc_hash::FxHashMap;

pub use publication::{Publication, PublicationStatus};

use super::connection::{CONNECTION, Connection, Handle};
use crate::client::error::Error;
use crate::session::Endpoint;
use crate::time::Time;
use crate::wire::control::{
    Audience, CloseCause, CloseReason, Control, FlowClose, PublishResponse, RefusalCode,
};
use crate::wire::features::Feature;
use crate::wire::frame::FlowId;
use crate::wire::position::Receipt;
use crate::wire::qos::Class;
use crate::wire::stored::hub_is_too_old;
use publication::Phase;

#[derive(Default)]
pub struct Publications {
    all: BTreeMap<Handle, Publication>,
    open: FxHashMap<FlowId, Handle>,
    /// Those whose FLOW_CLOSE the hub has not confirmed.
    closing: Vec<Handle>,
    /// Those that want to close and have not ended. A new one of the same name waits for them, or
    /// it would displace them before their last messages have gone.
    leaving: BTreeSet<(Arc<str>, Handle)>,
    successors: BTreeSet<Handle>,
    /// The reliable messages of forgotten publications that may not have reached the hub.
    unconfirmed: u64,
    /// What ended the first publication that still held reliable messages.
    cause_of_loss: Option<Error>,
}

impl Publications {
    pub fn insert(&mut self, handle: Handle, publication: Publication) {
        self.all.insert(handle, publication);
    }

    #[inline]
    pub fn get(&self, handle: Handle) -> Option<&Publication> {
        self.all.get(&handle)
    }

    #[inline]
    pub fn get_mut(&mut self, handle: Handle) -> Result<&mut Publication, Error> {
        // With `ok_or`, every publish would make an error and drop it.
        let Some(publication) = self.all.get_mut(&handle) else { return Err(Error::Closed) };
        Ok(publication)
    }

    pub fn handles(&self) -> Vec<Handle> {
        self.all.keys().copied().collect()
    }

    pub fn name_of(&self, flow: FlowId) -> Option<Arc<str>> {
        Some(self.all[self.open.get(&flow)?].name().clone())
    }

    /// Closes the flow after all that was published has gone.
    pub fn close(&mut self, now: Time, handle: Handle, connection: &mut Connection) {
        let Some(publication) = self.all.get_mut(&handle) else { return };
        if !std::mem::replace(&mut publication.wants_close, true) && !publication.has_ended() {
            self.leaving.insert((publication.name().clone(), handle));
        }
        match &publication.phase {
            &Phase::Open(flow) => publication.finish(now, flow, connection),
            Phase::Parked { asked: false, .. } if publication.has_nothing_to_say() => {
                self.end(handle, None, connection)
            }
            _ => self.end_if_on_standby(now, handle, connection),
        }
    }

    /// Forgets a closed publication once it has ended.
    pub fn release(&mut self, handle: Handle, connection: &mut Connection) {
        let Some(publication) = self.all.get_mut(&handle) else { return };
        publication.details.released = true;
        if publication.has_ended() {
            self.unconfirmed += publication.details.unconfirmed;
            self.all.remove(&handle);
            connection.changes.remove(&handle);
        }
    }

    /// An error, once, if a reliable message may not have reached the hub.
    pub fn take_losses(&mut self) -> Result<(), Error> {
        let counts = self.all.values_mut().map(|found| &mut found.details.unconfirmed);
        let messages = counts.chain([&mut self.unconfirmed]).map(std::mem::take).sum();
        let unconfirmed = (messages > 0).then_some(Error::Unconfirmed { messages });
        self.cause_of_loss.take().or(unconfirmed).map_or(Ok(()), Err)
    }

    pub fn have_all_ended(&self) -> bool {
        self.all.values().all(Publication::has_ended)
    }

    /// Whether a reliable publication has anything that the hub has not confirmed.
    pub fn hold_reliable_messages(&self, endpoint: &Endpoint) -> bool {
        self.all
            .values()
            .filter_map(|it| it.queue(endpoint))
            .any(|it| it.kind.is_reliable() && it.backlog > 0)
    }

    pub fn unsent(&self, endpoint: &Endpoint) -> u64 {
        self.all
            .values()
            .filter_map(|it| it.queue(endpoint))
            .map(|it| it.cursor.unsent_messages(&endpoint.logs))
            .sum()
    }

    pub fn handle_response(
        &mut self,
        now: Time,
        flow: FlowId,
        response: PublishResponse,
        connection: &mut Connection,
    ) {
        let PublishResponse {
            request: handle,
            grant,
            changes,
            subscribed,
            away,
            max_rate_hz,
            refusal,
        } = response;
        let mut give_back = |reason| {
            if grant.is_some() {
                connection.send(now, flow, &Control::FlowClose(FlowClose::new(reason)));
            }
        };
        let Some(publication) = self.all.get_mut(&handle).filter(|it| !it.has_ended()) else {
            // The grant has crossed the withdrawal of a request that was on standby.
            return give_back(CloseReason::PublisherStopped);
        };
        // A second answer must not end it while `open` or `closing` lists it.
        let Phase::Parked { .. } = publication.phase else { return };
        match refusal.map_or_else(|| publication.check_grant(grant), Err) {
            Err(refusal) if refusal.code == RefusalCode::ShuttingDown => {}
            Err(refusal) => {
                give_back(CloseReason::QosNotAcceptable);
                self.end(handle, Some(refusal.into()), connection);
                self.ask_for_successors(now, connection);
            }
            Ok(grant) => {
                publication.open(now, flow, grant, connection);
                publication.details.changes = changes;
                publication.details.receipts.handle_receipt(Receipt { away, ..Receipt::default() });
                let audience = Audience { subscribed, max_rate_hz, since_us: None };
                publication.set_audience(now, audience, connection);
                self.open.insert(flow, handle);
                connection.changes.insert(handle);
                if publication.wants_close {
                    self.close(now, handle, connection);
                }
            }
        }
    }

    /// The name may never come free, so a publication that wants to close does not wait for it.
    pub fn end_if_on_standby(&mut self, now: Time, handle: Handle, connection: &mut Connection) {
        if self.all.get(&handle).is_some_and(|publication| publication.wants_close)
            && let Some(refusal) = connection.unanswered.standby(handle).cloned()
        {
            connection.withdraw(now, handle);
            self.end(handle, Some(refusal.into()), connection);
            self.ask_for_successors(now, connection);
        }
    }

    pub fn handle_audience(
        &mut self,
        now: Time,
        flow: FlowId,
        audience: Audience,
        connection: &mut Connection,
    ) {
        if let Some(&handle) = self.open.get(&flow) {
            self.all.entry(handle).and_modify(|it| it.set_audience(now, audience, connection));
            connection.changes.insert(handle);
        }
    }

    /// Every AUDIENCE that was on its way has come, so no one wants what a closing flow still keeps.
    pub fn handle_audience_check(&mut self, now: Time, flow: FlowId, connection: &mut Connection) {
        if let Some(&handle) = self.open.get(&flow).filter(|it| self.all[it].wants_close) {
            connection.held_back.remove(flow, &mut connection.endpoint.ledger);
            self.close(now, handle, connection);
        }
    }

    pub fn handle_receipt(&mut self, flow: FlowId, receipt: Receipt, connection: &mut Connection) {
        if let Some(&handle) = self.open.get(&flow) {
            self.all.entry(handle).and_modify(|it| it.details.receipts.handle_receipt(receipt));
            connection.changes.insert(handle);
        }
    }

    /// The hub's disk has a stored flow's messages up to this position.
    pub fn handle_synced(
        &mut self,
        now: Time,
        flow: FlowId,
        position: u64,
        connection: &mut Connection,
    ) {
        let Connection { session, endpoint, changes, .. } = connection;
        if let Some((&handle, session)) = self.open.get(&flow).zip(session.as_mut()) {
            session.confirm(now, flow, position, endpoint);
            changes.insert(handle);
        }
    }

    pub fn handle_progress(&self, flow: FlowId, connection: &mut Connection) {
        connection.changes.extend(self.open.get(&flow));
    }

    /// The flow has sent its FLOW_CLOSE.
    pub fn handle_finished(&mut self, flow: FlowId, connection: &mut Connection) {
        let position = connection.session.as_ref().map_or(0, |session| session.control_queued());
        if let Some(handle) = self.open.remove(&flow) {
            self.all.entry(handle).and_modify(|it| it.phase = Phase::Closing(position));
            self.closing.push(handle);
            connection.changes.insert(handle);
        }
    }

    #[inline]
    pub fn confirm_closes(&mut self, now: Time, connection: &mut Connection) {
        let session = connection.session.as_ref().filter(|_| !self.closing.is_empty());
        let Some(confirmed) = session.map(|session| session.control_confirmed()) else { return };
        let is_waiting =
            |handle| matches!(self.all[handle].phase, Phase::Closing(at) if at > confirmed);
        let done = self.closing.iter().take_while(|handle| !is_waiting(handle)).count();
        for handle in self.closing.drain(..done).collect::<Vec<_>>() {
            self.end(handle, None, connection);
        }
        if done > 0 {
            self.ask_for_successors(now, connection);
        }
    }

    /// The hub has closed one of our flows.
    pub fn handle_eviction(
        &mut self,
        now: Time,
        flow: FlowId,
        close: FlowClose,
        connection: &mut Connection,
    ) {
        let Some(handle) = self.open.remove(&flow) else { return };
        let publication =
            self.all.get_mut(&handle).expect("it is forgotten only once it has ended");
        publication.park(now, close.final_sequence, connection);
        connection.changes.insert(handle);
        match close.cause {
            Some(CloseCause::PolicyChanged) => self.ask(now, handle, connection),
            // The next hub is asked.
            Some(CloseCause::HubShutdown) => {}
            _ => {
                let error = Error::FlowClosed { flow: publication.name().clone(), close };
                self.end(handle, Some(error), connection);
                self.ask_for_successors(now, connection);
            }
        }
    }

    pub fn handle_disconnect(&mut self, now: Time, connection: &mut Connection) {
        let mut over = Vec::new();
        self.closing.clear();
        self.open.clear();
        for (&handle, publication) in &mut self.all {
            publication.park(now, None, connection);
            over.extend(
                (publication.wants_close && publication.has_nothing_to_say()).then_some(handle),
            );
        }
        over.into_iter().for_each(|handle| self.end(handle, None, connection));
    }

    pub fn restore(&mut self, now: Time, connection: &mut Connection) {
        self.handles().into_iter().for_each(|handle| self.ask(now, handle, connection));
    }

    pub fn fail(&mut self, error: &Error, connection: &mut Connection) {
        self.handles().into_iter().for_each(|it| self.end(it, Some(error.clone()), connection));
    }

    fn ask_for_successors(&mut self, now: Time, connection: &mut Connection) {
        for handle in std::mem::take(&mut self.successors) {
            self.ask(now, handle, connection);
        }
    }

    /// Asks for a flow. Messages may be published at once, and wait for the grant.
    pub fn ask(&mut self, now: Time, handle: Handle, connection: &mut Connection) {
        let Some(publication) = self.all.get_mut(&handle) else { return };
        let name = publication.name();
        if self.leaving.range((name.clone(), Handle::MIN)..(name.clone(), handle)).next().is_some()
        {
            self.successors.insert(handle);
        } else if connection.session.is_some()
            && publication.details.offer.qos.class == Class::Stored
            && !connection.has(Feature::Stored)
        {
            self.end(handle, Some(hub_is_too_old().into()), connection);
        } else if connection.session.is_some()
            && let Some(request) = publication.take_request(now, handle)
        {
            connection.send(now, FlowId::CONTROL, &Control::PublishRequest(request));
        }
    }

    fn end(&mut self, handle: Handle, error: Option<Error>, connection: &mut Connection) {
        let Some(publication) = self.all.get_mut(&handle).filter(|it| !it.has_ended()) else {
            return;
        };
        self.leaving.remove(&(publication.name().clone(), handle));
        // It had asked again only to show its subscribers that they have had everything.
        let error =
            error.filter(|_| !(publication.wants_close && publication.is_empty_after_cut()));
        if publication.end(error.clone(), &mut connection.endpoint) {
            self.cause_of_loss = self.cause_of_loss.take().or(error);
        }
        // A client that is closing waits for them all.
        connection.changes.insert(CONNECTION);
        if publication.details.released {
            self.release(handle, connection);
        }
    }
}
