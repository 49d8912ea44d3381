//! What an application asks of a [`Core`]. The parts that do the work describe each call.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use super::calls::Call;
use super::publications::Publication;
use super::readers::Reader;
use super::subscriptions::Subscription;
use super::{Core, Handle, PublicationStatus, Request, Ticket};
use crate::client::batch::RunView;
use crate::client::error::{Error, Result};
use crate::client::types::{
    Drive, Event, Gap, MessageView, PublishOptions, Received, SubscribeOptions,
};
use crate::flow::name::Pattern;
use crate::flow::{Payload, Run};
use crate::ledger::DropReason;
use crate::ledger::Ledger;
use crate::session::{LinkReport, MtuReading};
use crate::time::Time;
use crate::wire::body::RawBody;
use crate::wire::calls::{CallerState, ServeMode};
use crate::wire::control::Refusal;

/// The connection.
impl Core {
    pub fn name(&self) -> &str {
        self.dialer.name()
    }

    /// Lets the hub tell this machine from another with the same credential. Call it before the
    /// first [`flush`](Core::flush).
    pub fn set_boot_id(&mut self, boot_id: &[u8]) {
        self.dialer.set_boot_id(boot_id);
    }

    pub fn set_hubs(&mut self, hubs: Vec<SocketAddr>) {
        self.dialer.paths.set_hubs(hubs.iter().map(ToString::to_string).collect());
    }

    /// `None` while there is no connection.
    pub fn link(&self) -> Option<LinkReport> {
        self.connection.session.as_ref()?.report()
    }

    /// Call it again and again on an idle connection, until the reading is final.
    pub fn measure_mtu(&mut self, now: Time) -> Option<MtuReading> {
        self.connection.session.as_mut()?.measure_mtu(now, &mut self.connection.endpoint)
    }

    #[inline]
    pub fn is_connected(&self) -> bool {
        self.connection.is_connected()
    }

    /// An error once the client has been refused for good, or closed.
    pub fn check(&self) -> Result<()> {
        self.connection.check()
    }

    /// Whether the hub has every request and reply so far, or there is no hub to send them to.
    pub fn is_control_confirmed(&self) -> bool {
        let session = self.connection.session.as_ref().filter(|session| session.is_connected());
        session.is_none_or(|session| session.is_control_confirmed())
    }

    /// Whether there is nothing left to drive.
    pub fn is_finished(&self) -> bool {
        self.connection.failure.is_some() && self.connection.session.is_none()
    }

    /// The best account of why no connection has come about yet, and whether waiting is futile.
    pub fn obstacle(&self) -> (Error, bool) {
        self.dialer.obstacle()
    }

    pub fn take_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// The handles on which a waiting call might now succeed or fail.
    pub fn take_changes(&mut self) -> impl Iterator<Item = Handle> + '_ {
        self.connection.changes.drain()
    }

    #[inline]
    pub fn has_changes(&self) -> bool {
        !self.connection.changes.is_empty()
    }

    /// Whether no answer to a request can come just now: there is no hub, or it is on standby.
    /// An error if the hub left it unanswered, and the connection was given up for it.
    pub fn is_put_off(&self, handle: Handle) -> Result<bool> {
        let unanswered = &self.connection.unanswered;
        unanswered.check(handle)?;
        let has_no_hub = !self.is_connected() && self.moving_until.is_none();
        Ok(has_no_hub || unanswered.standby(handle).is_some() || self.readers.is_on_standby(handle))
    }

    pub fn ledger(&self) -> &Ledger {
        &self.connection.endpoint.ledger
    }

    /// Counts the queued messages one by one, as a check on the ledger.
    pub fn audit_queued(&self) -> u64 {
        let unsent = self.publications.unsent(&self.connection.endpoint);
        unsent
            + self.connection.held_back.kept()
            + self.subscriptions.unread()
            + self.readers.unread()
    }

    pub fn full_name(&self, name: &str) -> Result<Arc<str>> {
        Pattern::resolve(name, self.name()).and_then(Pattern::into_name).map_err(Error::invalid)
    }
}

/// Publishing.
impl Core {
    pub fn advertise(&mut self, now: Time, name: &str, options: PublishOptions) -> Result<Handle> {
        self.advertise_from(now, name, options, None)
    }

    /// With the stream of an earlier run, and the position in it of the first message.
    pub fn advertise_from(
        &mut self,
        now: Time,
        name: &str,
        options: PublishOptions,
        start: Option<(u64, u64)>,
    ) -> Result<Handle> {
        let (name, handle) = (self.full_name(name)?, self.connection.new_handle()?);
        let start = start.unwrap_or_else(|| (self.dialer.stream_id(handle), 1));
        let publication = Publication::new(name, start, options)?;
        self.publications.insert(handle, publication);
        self.publications.ask(now, handle, &mut self.connection);
        Ok(handle)
    }

    #[inline]
    pub fn publish(&mut self, now: Time, handle: Handle, bytes: &[u8]) -> Result<()> {
        self.publish_since(now, handle, now, Payload::Borrowed(bytes))
    }

    /// For a publish call that began at `origin` and has had to wait: its TTL counts from then.
    #[inline]
    pub fn publish_since(
        &mut self,
        now: Time,
        handle: Handle,
        origin: Time,
        payload: Payload,
    ) -> Result<()> {
        let publication = self.publications.get_mut(handle)?;
        publication.check_length(&payload)?;
        publication.publish(now, &Run::of_one(origin, payload), &mut self.connection)
    }

    /// Publishes from the front of `messages` until the flow is full, and says how many. It gives
    /// an error only if it cannot publish the first.
    #[inline]
    pub fn publish_many<'a>(
        &mut self,
        now: Time,
        handle: Handle,
        origin: Time,
        messages: impl IntoIterator<Item = &'a [u8]>,
    ) -> Result<usize> {
        let publication = self.publications.get_mut(handle)?;
        publication.publish_many(now, origin, messages.into_iter(), &mut self.connection)
    }

    pub fn count_dropped(&mut self, now: Time, handle: Handle, reason: DropReason, count: u64) {
        if let Ok(publication) = self.publications.get_mut(handle) {
            publication.count_dropped(now, reason, count, &mut self.connection);
        }
    }

    /// An error if one of these is too large for the flow.
    pub fn check_lengths<'a>(
        &mut self,
        handle: Handle,
        messages: impl IntoIterator<Item = &'a [u8]>,
    ) -> Result<()> {
        let publication = self.publications.get_mut(handle)?;
        messages.into_iter().try_for_each(|bytes| publication.check_length(bytes))
    }

    /// An error if the publication would never take these.
    pub fn check_open<'a>(
        &mut self,
        handle: Handle,
        messages: impl IntoIterator<Item = &'a [u8]>,
    ) -> Result<()> {
        self.publications.get_mut(handle)?.check_open()?;
        self.check_lengths(handle, messages)
    }

    pub fn unconfirmed_from(&mut self, handle: Handle) -> Result<u64> {
        self.publications.get_mut(handle)?.unconfirmed_from(&self.connection.endpoint)
    }

    pub fn retry_at(&self, now: Time, handle: Handle) -> Time {
        self.publications.get(handle).map_or(now, |publication| publication.retry_at(now))
    }

    pub fn is_flushed(&mut self, now: Time, handle: Handle) -> Result<bool> {
        self.publications.get_mut(handle)?.is_flushed(now, handle, &mut self.connection)
    }

    /// For a caller that is about to wait for the hub to confirm what was published.
    pub fn hurry_acks(&mut self, now: Time) {
        self.connection.session.iter_mut().for_each(|session| session.hurry_acks(now));
    }

    /// That of the last message that was published.
    pub fn position(&mut self, handle: Handle) -> Result<u64> {
        Ok(self.publications.get_mut(handle)?.position())
    }

    pub fn is_delivered(&mut self, now: Time, handle: Handle, position: u64) -> Result<bool> {
        self.publications.get_mut(handle)?.is_delivered(now, position, &mut self.connection)
    }

    pub fn publication(&self, handle: Handle) -> Option<PublicationStatus> {
        self.publications.get(handle)?.status(&self.connection)
    }

    pub fn close_publication(&mut self, now: Time, handle: Handle) {
        self.publications.close(now, handle, &mut self.connection);
        self.handle_notices(now);
    }

    /// Closes it, and forgets it once it has ended.
    pub fn release_publication(&mut self, now: Time, handle: Handle) {
        self.close_publication(now, handle);
        self.publications.release(handle, &mut self.connection);
    }

    /// Closes them all. True once they have ended and the hub, if there is one, has had every
    /// request, reply and report.
    pub fn close_publications(&mut self, now: Time) -> bool {
        self.publications.handles().into_iter().for_each(|it| self.close_publication(now, it));
        let connection = &mut self.connection;
        self.subscriptions.report_all_taken(now, connection);
        let session = connection.session.as_mut().filter(|session| session.is_connected());
        self.publications.have_all_ended()
            && session.is_none_or(|session| {
                connection.reports.send_last(now, session, &connection.endpoint);
                session.is_control_confirmed() && self.readers.are_all_synced()
            })
    }

    pub fn take_losses(&mut self) -> Result<()> {
        self.publications.take_losses()
    }

    pub fn holds_reliable_messages(&self) -> bool {
        self.publications.hold_reliable_messages(&self.connection.endpoint)
    }
}

/// Subscribing.
impl Core {
    pub fn subscribe(
        &mut self,
        now: Time,
        pattern: &str,
        options: SubscribeOptions,
    ) -> Result<Handle> {
        let pattern = Pattern::resolve(pattern, self.name()).map_err(Error::invalid)?.to_string();
        if options.durable.is_some() || options.since.is_some() {
            if options.group.is_some() {
                return Err(Error::invalid(
                    "a group reads live flows, so it cannot be durable or have a start",
                ));
            }
            return self.readers.add(now, Reader::new(pattern, options)?, &mut self.connection);
        }
        if options.acknowledges_manually {
            return Err(Error::invalid("only a named subscription is acknowledged manually"));
        }
        let subscription = Subscription::new(pattern, options)?;
        subscription.request.group.iter().for_each(|group| self.dialer.set_group(group));
        self.subscriptions.add(now, subscription, &mut self.connection)
    }

    /// Subscribes to one flow by name, and accepts it only with the command class.
    pub fn subscribe_commands(&mut self, now: Time, name: &str) -> Result<Handle> {
        let subscription = Subscription::for_commands(now, self.full_name(name)?.to_string())?;
        self.subscriptions.add(now, subscription, &mut self.connection)
    }

    /// Whether the hub has accepted the subscription.
    pub fn is_subscribed(&self, handle: Handle) -> Result<bool> {
        self.check()?;
        if let Some(is_accepted) = self.readers.is_accepted(handle) {
            return is_accepted;
        }
        Ok(self.subscriptions.get(handle)?.outcome.clone().transpose()?.is_some())
    }

    pub fn take(&mut self, now: Time, handle: Handle) -> Result<Option<Received>> {
        self.take_with(now, handle, |view| view.to_message())
    }

    /// As [`take`](Core::take), reading a message where it lies.
    #[inline]
    pub fn take_with<M>(
        &mut self,
        now: Time,
        handle: Handle,
        read: impl FnOnce(MessageView) -> M,
    ) -> Result<Option<Received<M>>> {
        let mut read = Some(read);
        self.take_runs(now, handle, NonZeroU32::MIN, |run| {
            let (read, message) =
                read.take().zip(run.messages().next()).expect("it is the only one");
            read(message)
        })
    }

    /// As [`take_with`](Core::take_with) for up to `most` messages, which `read` gets a run at a
    /// time. It stops before an event, and a command comes by itself.
    #[inline]
    pub fn take_runs<M>(
        &mut self,
        now: Time,
        handle: Handle,
        most: NonZeroU32,
        mut read: impl FnMut(RunView) -> M,
    ) -> Result<Option<Received<M>>> {
        match self.subscriptions.take(now, handle, most.get(), &mut read, &mut self.connection) {
            None if self.readers.is_accepted(handle).is_some() => {
                self.is_subscribed(handle)?;
                Ok(self.readers.take(now, handle, most.get(), read, &mut self.connection))
            }
            None if self.connection.is_paused()
                && !self.subscriptions.get(handle)?.inbox.is_empty() =>
            {
                Ok(None)
            }
            None => self.is_subscribed(handle).map(|_| None),
            received => Ok(received),
        }
    }

    pub fn take_drive(&mut self, now: Time, handle: Handle) -> Result<Drive, Time> {
        self.subscriptions.take_drive(now, handle, &mut self.connection)
    }

    /// Why the latest flow of its name was kept from a command receiver, if it was. An error if
    /// no commands can ever come.
    pub fn command_refusal(&self, handle: Handle) -> Result<Option<Refusal>> {
        self.is_subscribed(handle)?;
        Ok(self.subscriptions.get(handle)?.slot.as_ref().and_then(|slot| slot.refusal.clone()))
    }

    pub fn take_open_gaps(&mut self, handle: Handle) -> Vec<Gap> {
        self.subscriptions.give_up(handle)
    }

    pub fn unsubscribe(&mut self, now: Time, handle: Handle) {
        self.subscriptions.remove(now, handle, &mut self.connection);
        self.readers.close(now, handle, &mut self.connection);
    }

    /// The program has finished with what a named subscription or a group has given it, up to `position`.
    /// Without `with_gaps`, it has not seen those that follow the last message.
    pub fn acknowledge(
        &mut self,
        now: Time,
        handle: Handle,
        position: u64,
        with_gaps: bool,
    ) -> Result<()> {
        if !self.subscriptions.is_in_group(handle) {
            return self.readers.acknowledge(handle, position, with_gaps);
        } else if position != u64::MAX {
            return Err(Error::invalid("a member of a group acknowledges all that it has had"));
        }
        self.subscriptions.finish_given(now, handle, &mut self.connection);
        Ok(())
    }

    /// Whether the hub's disk has all that has been acknowledged.
    pub fn is_acknowledged(&mut self, handle: Handle) -> Result<bool> {
        let is_synced = self.readers.is_synced(handle)?;
        if is_synced { Ok(true) } else { self.check().map(|()| false) }
    }
}

/// Operations.
impl Core {
    pub fn call(
        &mut self,
        now: Time,
        operation: &str,
        params: impl Into<RawBody>,
        timeout: Duration,
    ) -> Result<Handle> {
        let call = Call::new(now, self.full_name(operation)?, params.into(), timeout)?;
        self.calls.add(now, call, &mut self.connection)
    }

    pub fn take_outcome(&mut self, handle: Handle) -> Option<Result<RawBody>> {
        self.calls.take_outcome(handle, &mut self.connection)
    }

    pub fn take_progress(&mut self, handle: Handle) -> Option<RawBody> {
        self.calls.take_progress(handle)
    }

    pub fn abandon_call(&mut self, now: Time, handle: Handle) {
        self.calls.abandon(now, handle, &mut self.connection);
    }

    pub fn serve(&mut self, now: Time, operation: &str) -> Result<Handle> {
        self.serve_as(now, operation, ServeMode::Sole)
    }

    pub fn serve_as(&mut self, now: Time, operation: &str, mode: ServeMode) -> Result<Handle> {
        let operation = self.full_name(operation)?;
        self.services.add(now, operation, mode, &mut self.connection)
    }

    /// Whether the hub has accepted the service.
    pub fn is_serving(&self, handle: Handle) -> Result<bool> {
        self.check().and(self.services.is_accepted(handle))
    }

    pub fn take_request(&mut self, now: Time, handle: Handle) -> Result<Option<Request>> {
        let request = self.services.take_request(now, handle);
        if request.is_some() { Ok(request) } else { self.is_serving(handle).map(|_| None) }
    }

    pub fn caller_state(&self, now: Time, ticket: &Ticket) -> CallerState {
        self.services.caller_state(now, ticket)
    }

    pub fn time_left(&self, now: Time, ticket: &Ticket) -> Duration {
        if self.caller_state(now, ticket).has_ended() {
            Duration::ZERO
        } else {
            ticket.deadline.since(now)
        }
    }

    pub fn report_progress(
        &mut self,
        now: Time,
        ticket: &Ticket,
        progress: impl Into<RawBody>,
    ) -> Result<()> {
        self.services.report_progress(now, ticket, progress.into(), &mut self.connection)
    }

    pub fn respond(
        &mut self,
        now: Time,
        ticket: Ticket,
        outcome: Result<impl Into<RawBody>, String>,
    ) -> Result<()> {
        self.services.respond(now, ticket, outcome.map(Into::into), &mut self.connection)
    }

    pub fn reject_request(&mut self, now: Time, ticket: Ticket, why: &str) {
        self.services.reject(now, ticket, why, &mut self.connection);
    }

    pub fn stop_serving(&mut self, now: Time, handle: Handle) {
        self.services.remove(now, handle, &mut self.connection);
    }
}
