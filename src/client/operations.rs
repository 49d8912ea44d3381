//! Calling Operations, and serving them through a [`Service`].

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_lite::future::block_on;
use serde_json::Value;

use super::body::Body;
use super::core::{self, Core, Handle, Ticket};
use super::error::Error;
use super::owner::Owner;
use crate::time::Time;
use crate::wire::body::RawBody;

/// Receives the calls of one Operation until it is dropped.
pub struct Service {
    pub(super) client: Arc<Owner>,
    pub(super) handle: Handle,
}

/// A call that had not expired when it was received. Dropping it unanswered fails the call.
pub struct Request {
    pub operation: Arc<str>,
    /// Null if the caller sent bytes.
    pub params: Value,
    /// The parameters, if the caller sent bytes in place of JSON.
    pub bytes: Option<Bytes>,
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
        self.recv_by(Time::NEVER).await
    }

    pub fn recv_timeout(&self, timeout: Duration) -> Result<Request, Error> {
        block_on(self.recv_by(Time::now() + timeout))
    }

    pub fn try_recv(&self) -> Result<Option<Request>, Error> {
        while let Some(raw) = self.client.with(|core, now| core.take_request(now, self.handle))? {
            if let Some(request) = self.decode(raw) {
                return Ok(Some(request));
            }
        }
        Ok(None)
    }

    /// Stops serving, as dropping it does. Calls that are waiting fail with [`Error::Closed`].
    pub fn close(&self) {
        self.client.close_handle(self.handle, Core::stop_serving);
    }

    async fn recv_by(&self, give_up: Time) -> Result<Request, Error> {
        loop {
            let take = |core: &mut Core, now| core.take_request(now, self.handle);
            let raw = self.client.wait_for(self.handle, give_up, take).await?;
            if let Some(request) = self.decode(raw) {
                return Ok(request);
            }
        }
    }

    /// `None` if the parameters are not the JSON that they claim to be, which fails the call.
    fn decode(&self, raw: core::Request) -> Option<Request> {
        let core::Request { params, caller, ticket, .. } = raw;
        let (params, bytes) = match Body::decode(params) {
            Ok(Body::Json(params)) => (params, None),
            Ok(Body::Bytes(bytes)) => (Value::Null, Some(bytes)),
            Err(error) => {
                let why = format!("its parameters are not valid JSON: {error}");
                self.client.with(|core, now| core.reject_request(now, ticket, &why));
                return None;
            }
        };
        let (operation, client) = (ticket.operation.clone(), self.client.clone());
        Some(Request { operation, params, bytes, caller, client, ticket: Some(ticket) })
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
    pub fn reply(self, result: Value) -> Result<(), Error> {
        self.reply_with(result)
    }

    /// As [`reply`](Request::reply), where the result may be bytes.
    pub fn reply_with(mut self, result: impl Into<Body>) -> Result<(), Error> {
        match result.into().encode() {
            Ok(result) => self.respond(Ok(result)),
            Err(error) => self.respond(Err(error.to_string())).and(Err(error)),
        }
    }

    pub fn fail(mut self, why: impl ToString) {
        _ = self.respond(Err(why.to_string()));
    }

    fn respond(&mut self, outcome: Result<RawBody, String>) -> Result<(), Error> {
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
