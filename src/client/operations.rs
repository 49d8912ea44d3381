//! Serving Operations through a [`Service`].

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_lite::future::block_on;
use serde_json::Value;

use super::body::Body;
use super::core::{self, Core, Handle, Ticket};
use super::driver::{Attempt, Driver};
use super::error::Error;
use super::owner::Owner;
use crate::time::Time;
use crate::wire::body::RawBody;
use crate::wire::calls::CallerState;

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
    watch: CallerWatch,
    is_answered: bool,
}

/// Follows a request's caller from another thread or task, such as the one that drives the machine.
#[derive(Clone)]
pub struct CallerWatch {
    client: Arc<Driver>,
    ticket: Ticket,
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
        let watch = CallerWatch { client: client.0.clone(), ticket };
        Some(Request { operation, params, bytes, caller, client, watch, is_answered: false })
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.close();
    }
}

impl Request {
    /// How much longer the caller waits. It drops to zero once the call is known to have ended, as
    /// when the caller has cancelled or gone.
    pub fn time_left(&self) -> Duration {
        self.client.with(|core, now| core.time_left(now, &self.watch.ticket))
    }

    pub fn caller_state(&self) -> CallerState {
        self.watch.state()
    }

    /// Waits for at most `timeout`, and says whether the call has ended. It suits the pause in a
    /// handler's loop.
    pub fn wait_ended(&self, timeout: Duration) -> bool {
        self.watch.wait_ended(timeout)
    }

    pub fn watch(&self) -> CallerWatch {
        self.watch.clone()
    }

    /// Sends the caller up to 3 KiB of JSON, and never waits. If the call has ended, it fails as
    /// [`reply`](Request::reply) does.
    pub fn progress(&self, progress: Value) -> Result<(), Error> {
        let progress = Body::Json(progress).encode()?;
        self.client.with(|core, now| core.report_progress(now, &self.watch.ticket, progress))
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
        self.is_answered = true;
        let CallerWatch { client, ticket } = &self.watch;
        client.with(|core, now| core.respond(now, ticket.clone(), outcome))
    }
}

impl CallerWatch {
    /// It means nothing once the request has been answered.
    pub fn state(&self) -> CallerState {
        self.client.with(|core, now| core.caller_state(now, &self.ticket))
    }

    /// As [`Request::wait_ended`].
    pub fn wait_ended(&self, timeout: Duration) -> bool {
        block_on(self.end_by(Time::now() + timeout)).is_ok()
    }

    /// Says how the call ended, once it has.
    pub async fn ended(&self) -> CallerState {
        self.end_by(Time::NEVER).await.unwrap_or(CallerState::Gone)
    }

    async fn end_by(&self, give_up: Time) -> Result<CallerState, Error> {
        let ended = |core: &mut Core, now| match core.caller_state(now, &self.ticket) {
            state if state.has_ended() => Attempt::Done(Ok(state)),
            _ => Attempt::Again(self.ticket.deadline),
        };
        self.client.wait(self.ticket.handle, give_up, ended).await
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if !self.is_answered {
            _ = self.respond(Err(format!("the handler of {} gave no reply", self.operation)));
        }
    }
}
