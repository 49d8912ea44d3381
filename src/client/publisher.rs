//! [`Publisher`]: the sending end of one flow.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_lite::future::block_on;

use super::core::{Core, Handle, PublicationStatus};
use super::driver::Attempt;
use super::error::Error;
use super::outbox::Outbox;
use super::owner::Owner;
use crate::flow::{Payload, cost};
use crate::ledger::DropReason;
use crate::time::Time;

/// How much of a long list is published at a time. Commands need the client's lock too.
const TURN_BYTES: u64 = 256 << 10;

/// Dropping it closes the flow, after what was published has gone.
pub struct Publisher {
    pub(super) client: Arc<Owner>,
    pub(super) handle: Handle,
    pub(super) outbox: Option<Arc<Outbox>>,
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
        self.publish_by(Payload::Borrowed(payload.as_ref()), Time::NEVER).await
    }

    /// On [`Error::Timeout`] the message has not been published.
    pub fn publish_timeout(
        &self,
        payload: impl AsRef<[u8]>,
        timeout: Duration,
    ) -> Result<(), Error> {
        block_on(self.publish_by(Payload::Borrowed(payload.as_ref()), Time::now() + timeout))
    }

    /// As [`publish`](Publisher::publish), but a large message is sent from where it lies. The flow
    /// keeps a clone of `payload`, and so all of a buffer that it is a slice of, while it may need it.
    pub fn publish_shared(&self, payload: impl Into<Bytes>) -> Result<(), Error> {
        block_on(self.publish_shared_async(payload))
    }

    /// If the future is dropped before it is ready, the message has not been published.
    pub async fn publish_shared_async(&self, payload: impl Into<Bytes>) -> Result<(), Error> {
        self.publish_by(Payload::Shared(payload.into()), Time::NEVER).await
    }

    async fn publish_by(&self, payload: Payload<'_>, give_up: Time) -> Result<(), Error> {
        if let Some(outbox) = &self.outbox {
            return Box::pin(outbox.append_all(&[payload.as_ref()], &mut 0, give_up)).await;
        }
        let mut called = None;
        let publish = move |core: &mut Core, now| {
            let origin = *called.get_or_insert(now);
            match core.publish_since(now, self.handle, origin, payload.clone()) {
                Err(Error::Full) => Attempt::Again(core.retry_at(now, self.handle)),
                result => Attempt::Done(result),
            }
        };
        self.client.wait(self.handle, give_up, publish).await
    }

    /// Never waits: where [`publish`](Publisher::publish) would, this gives [`Error::Full`].
    pub fn try_publish(&self, payload: impl AsRef<[u8]>) -> Result<(), Error> {
        if let Some(outbox) = &self.outbox {
            return (outbox.append(&[payload.as_ref()])? == 1).then_some(()).ok_or(Error::Full);
        }
        self.client.with(|core, now| core.publish(now, self.handle, payload.as_ref()))
    }

    /// As [`publish`](Publisher::publish) for each of `payloads`, and much quicker for small ones.
    /// If one is too large, none is published.
    pub fn publish_many(&self, payloads: &[impl AsRef<[u8]>]) -> Result<(), Error> {
        block_on(self.publish_many_async(payloads))
    }

    /// If the future is dropped before it is ready, the first few may have been published.
    pub async fn publish_many_async(&self, payloads: &[impl AsRef<[u8]>]) -> Result<(), Error> {
        self.publish_many_counting(payloads, &mut 0).await
    }

    /// Never waits. It publishes as many from the front as the flow takes, and says how many.
    pub fn try_publish_many(&self, payloads: &[impl AsRef<[u8]>]) -> Result<usize, Error> {
        let payloads = payloads.iter().map(AsRef::as_ref);
        if let Some(outbox) = &self.outbox {
            return outbox.append(&Vec::from_iter(payloads));
        }
        self.client.with(|core, now| {
            core.check_lengths(self.handle, payloads.clone())?;
            match core.publish_many(now, self.handle, now, payloads) {
                Err(Error::Full) => Ok(0),
                result => result,
            }
        })
    }

    /// As [`publish_many_async`](Publisher::publish_many_async). It keeps `published` up to date, for
    /// a caller that may drop the future or get an error.
    pub async fn publish_many_counting(
        &self,
        payloads: &[impl AsRef<[u8]>],
        published: &mut usize,
    ) -> Result<(), Error> {
        let (called, from) = (Time::now(), |first| payloads.iter().skip(first).map(AsRef::as_ref));
        *published = 0;
        if let Some(outbox) = &self.outbox {
            let payloads = Vec::from_iter(from(0));
            return outbox.append_all(&payloads, published, Time::NEVER).await;
        }
        self.client.with(|core, _| core.check_lengths(self.handle, from(0)))?;
        while *published < payloads.len() {
            let publish = |core: &mut Core, now| {
                let mut spent = 0;
                let turn = from(*published).take_while(|payload: &&[u8]| {
                    let has_time = spent < TURN_BYTES;
                    spent += cost(payload.len());
                    has_time
                });
                match core.publish_many(now, self.handle, called, turn) {
                    Err(Error::Full) => Attempt::Again(core.retry_at(now, self.handle)),
                    result => Attempt::Done(result),
                }
            };
            *published += self.client.wait(self.handle, Time::NEVER, publish).await?;
        }
        Ok(())
    }

    /// For a bridge with a queue of its own: counts what that has shed as this flow's drops.
    #[doc(hidden)]
    pub fn count_dropped(&self, reason: DropReason, count: u64) {
        if count > 0 {
            self.client.with(|core, now| core.count_dropped(now, self.handle, reason, count));
        }
    }

    /// Waits until all that was published has been sent and, if reliable, the hub has it. The hub has
    /// a stored message once that is on its disk.
    pub fn flush(&self, timeout: Duration) -> Result<(), Error> {
        block_on(self.flush_async(timeout))
    }

    pub async fn flush_async(&self, timeout: Duration) -> Result<(), Error> {
        let give_up = Time::now() + timeout;
        if let Some(outbox) = &self.outbox {
            outbox.flush(give_up).await?;
        }
        let flushed = |core: &mut Core, now| Ok(core.is_flushed(now, self.handle)?.then_some(()));
        self.client.wait_for(self.handle, give_up, flushed).await
    }

    /// Waits until every subscriber's application has taken all that was published so far, which
    /// includes subscribers that are [away](PublicationStatus::away). It fails with
    /// [`Error::Undelivered`] if one has missed a message since the last call, or none had them all.
    pub fn wait_delivered(&self, timeout: Duration) -> Result<(), Error> {
        block_on(self.wait_delivered_async(timeout))
    }

    pub async fn wait_delivered_async(&self, timeout: Duration) -> Result<(), Error> {
        let give_up = Time::now() + timeout;
        if let Some(outbox) = &self.outbox {
            outbox.flush(give_up).await?;
        }
        let position = self.client.with(|core, _| core.position(self.handle))?;
        let delivered =
            |core: &mut Core, now| Ok(core.is_delivered(now, self.handle, position)?.then_some(()));
        self.client.wait_for(self.handle, give_up, delivered).await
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
        self.outbox.iter().for_each(|outbox| outbox.close());
        self.client.close_handle(self.handle, Core::close_publication);
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        self.outbox.iter().for_each(|outbox| outbox.close());
        self.client.close_handle(self.handle, Core::release_publication);
    }
}
