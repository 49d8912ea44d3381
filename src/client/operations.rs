//! Calling Operations, and serving them through a [`Service`].

use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::block_on;
use serde_json::Value;

use super::core::{Core, Handle, Ticket};
use super::error::Error;
use super::owner::Owner;
use crate::time::Time;

/// Receives the calls of one Operation until it is dropped.
pub struct Service {
    pub(super) client: Arc<Owner>,
    pub(super) handle: Handle,
}

/// A call that had not expired when it was received. Dropping it unanswered fails the call.
pub struct Request {
    pub operation: Arc<str>,
    pub params: Value,
    /// The identity that calls.
    pub caller: Arc<str>,
    pub(super) client: Arc<Owner>,
    ticket: Option<Ticket>,
}

/// Forgets a call whose future is dropped.
pub(super) struct OpenCall<'a>(pub &'a Owner, pub Handle);

impl Drop for OpenCall<'_> {
    fn drop(&mut self) {
        self.0.close_handle(self.1, Core::abandon_call);
    }
}

impl Service {
    pub fn recv(&self) -> Result<Request, Error> {
        block_on(self.recv_async())
    }

    pub async fn recv_async(&self) -> Result<Request, Error> {
        self.client.wait_for(self.handle, Time::NEVER, |core, now| self.take(core, now)).await
    }

    pub fn recv_timeout(&self, timeout: Duration) -> Result<Request, Error> {
        let give_up = Time::now() + timeout;
        block_on(self.client.wait_for(self.handle, give_up, |core, now| self.take(core, now)))
    }

    pub fn try_recv(&self) -> Result<Option<Request>, Error> {
        self.client.with(|core, now| self.take(core, now))
    }

    /// Stops serving, as dropping it does. Calls that are waiting fail with [`Error::Closed`].
    pub fn close(&self) {
        self.client.close_handle(self.handle, Core::stop_serving);
    }

    fn take(&self, core: &mut Core, now: Time) -> Result<Option<Request>, Error> {
        Ok(core.take_request(now, self.handle)?.map(|request| Request {
            operation: request.ticket.operation.clone(),
            params: request.params,
            caller: request.caller,
            client: self.client.clone(),
            ticket: Some(request.ticket),
        }))
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.close();
    }
}

impl Request {
    /// How much longer the caller waits. It drops to zero once the call is known to have ended, as
    /// when the caller has gone or this client has lost its connection.
    pub fn time_left(&self) -> Duration {
        let time_left = |ticket| self.client.with(|core, now| core.time_left(now, ticket));
        self.ticket.as_ref().map_or(Duration::ZERO, time_left)
    }

    /// Fails with `Timeout` if the time is up, and with `TargetGone` if the call has ended otherwise.
    pub fn reply(mut self, result: Value) -> Result<(), Error> {
        self.respond(Ok(result))
    }

    pub fn fail(mut self, why: impl ToString) {
        _ = self.respond(Err(why.to_string()));
    }

    fn respond(&mut self, outcome: Result<Value, String>) -> Result<(), Error> {
        self.ticket.take().map_or(Ok(()), |ticket| {
            self.client.with(|core, now| core.respond(now, ticket, outcome))
        })
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        _ = self.respond(Err(format!("the handler of {} gave no reply", self.operation)));
    }
}
