//! [`Call`]: an open call, with its progress.

use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::block_on;
use serde_json::Value;

use super::body::Body;
use super::core::{Core, Handle};
use super::error::Error;
use super::owner::Owner;
use crate::time::Time;
use crate::wire::body::RawBody;
use crate::wire::control::RefusalCode;

/// A call that is under way. Dropping it before its outcome cancels it.
pub struct Call {
    pub(super) client: Arc<Owner>,
    pub(super) handle: Handle,
}

#[derive(Clone, Debug, PartialEq)]
pub enum CallUpdate {
    Progress(Value),
    /// The result, after which there is nothing more.
    Done(Body),
}

impl Call {
    /// The handler's next report, or the call's outcome.
    pub fn next(&self) -> Result<CallUpdate, Error> {
        block_on(self.next_async())
    }

    pub async fn next_async(&self) -> Result<CallUpdate, Error> {
        self.next_by(Time::NEVER).await
    }

    /// After [`Error::Timeout`] the call is still under way.
    pub fn next_timeout(&self, timeout: Duration) -> Result<CallUpdate, Error> {
        block_on(self.next_by(Time::now() + timeout))
    }

    /// Waits for the outcome, and skips any progress.
    pub fn result(&self) -> Result<Body, Error> {
        block_on(self.result_async())
    }

    pub async fn result_async(&self) -> Result<Body, Error> {
        let outcome = |core: &mut Core, _| core.take_outcome(self.handle).transpose();
        decode(self.client.wait_for(self.handle, Time::NEVER, outcome).await?)
    }

    /// Tells the handler, which may finish all the same. Whoever waits gets [`Error::Closed`].
    pub fn cancel(&self) {
        self.client.close_handle(self.handle, Core::abandon_call);
    }

    async fn next_by(&self, give_up: Time) -> Result<CallUpdate, Error> {
        let take = |core: &mut Core, _| match core.take_progress(self.handle) {
            Some(progress) => Ok(Some((progress, false))),
            None => Ok(core.take_outcome(self.handle).transpose()?.map(|result| (result, true))),
        };
        loop {
            match self.client.wait_for(self.handle, give_up, take).await? {
                (result, true) => return decode(result).map(CallUpdate::Done),
                // One that cannot be read is no reason to fail the call.
                (progress, false) => {
                    if let Ok(progress) = serde_json::from_slice(progress.as_bytes()) {
                        return Ok(CallUpdate::Progress(progress));
                    }
                }
            }
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.cancel();
    }
}

fn decode(result: RawBody) -> Result<Body, Error> {
    Body::decode(result).map_err(|error| {
        let message = format!("the Operation ran, but its result is not valid JSON: {error}");
        Error::refused(RefusalCode::Failed, message)
    })
}
