//! [`Publisher`]: the sending end of one flow.

use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::block_on;

use super::core::{Core, Handle, PublicationStatus};
use super::driver::Attempt;
use super::error::Error;
use super::owner::Owner;
use crate::time::Time;

/// Dropping it closes the flow, after what was published has gone.
pub struct Publisher {
    pub(super) client: Arc<Owner>,
    pub(super) handle: Handle,
}

pub(super) fn status(core: &Core, handle: Handle) -> Result<PublicationStatus, Error> {
    let status = core.publication(handle).ok_or(Error::Closed)?;
    status.error.clone().map_or(Ok(status), Err)
}

impl Publisher {
    /// Publishes one message. A best-effort flow never waits; a reliable one waits while its
    /// queue is full or its rate is used up.
    pub fn publish(&self, payload: impl AsRef<[u8]>) -> Result<(), Error> {
        block_on(self.publish_async(payload))
    }

    /// If the future is dropped before it is ready, the message has not been published.
    pub async fn publish_async(&self, payload: impl AsRef<[u8]>) -> Result<(), Error> {
        self.publish_by(payload, Time::NEVER).await
    }

    /// On [`Error::Timeout`] the message has not been published.
    pub fn publish_timeout(
        &self,
        payload: impl AsRef<[u8]>,
        timeout: Duration,
    ) -> Result<(), Error> {
        block_on(self.publish_by(payload, Time::now() + timeout))
    }

    async fn publish_by(&self, payload: impl AsRef<[u8]>, give_up: Time) -> Result<(), Error> {
        let mut called = None;
        let publish = move |core: &mut Core, now| {
            let origin = *called.get_or_insert(now);
            match core.publish_since(now, self.handle, origin, payload.as_ref()) {
                Err(Error::Full) => Attempt::Again(core.retry_at(now, self.handle)),
                result => Attempt::Done(result),
            }
        };
        self.client.wait(self.handle, give_up, publish).await
    }

    /// Never waits: where [`publish`](Publisher::publish) would, this gives [`Error::Full`].
    pub fn try_publish(&self, payload: impl AsRef<[u8]>) -> Result<(), Error> {
        self.client.with(|core, now| core.publish(now, self.handle, payload.as_ref()))
    }

    /// Waits until all that was published has been sent and, if reliable, the hub has it.
    pub fn flush(&self, timeout: Duration) -> Result<(), Error> {
        block_on(self.flush_async(timeout))
    }

    pub async fn flush_async(&self, timeout: Duration) -> Result<(), Error> {
        let flushed = |core: &mut Core, _| Ok(core.is_flushed(self.handle)?.then_some(()));
        self.client.wait_for(self.handle, Time::now() + timeout, flushed).await
    }

    /// Waits until the flow has a subscriber.
    pub fn wait_subscribed(&self, timeout: Duration) -> Result<(), Error> {
        block_on(self.wait_subscribed_async(timeout))
    }

    pub async fn wait_subscribed_async(&self, timeout: Duration) -> Result<(), Error> {
        let heard = |core: &mut Core, _| Ok(status(core, self.handle)?.subscribed.then_some(()));
        self.client.wait_for(self.handle, Time::now() + timeout, heard).await
    }

    /// The flow's state and grant, and whether anyone is subscribed.
    pub fn status(&self) -> PublicationStatus {
        self.client
            .with(|core, _| core.publication(self.handle))
            .expect("it is kept until its publisher is dropped")
    }

    /// Closes the flow, after what was published has gone. It does not wait for that.
    pub fn close(&self) {
        self.client.close_handle(self.handle, Core::close_publication);
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        self.client.close_handle(self.handle, Core::release_publication);
    }
}
