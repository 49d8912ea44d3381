//! [`Subscriber`] and [`CommandReceiver`]: the receiving ends of flows.

use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Poll, Waker};
use std::time::Duration;

use futures_lite::future::block_on;

use super::alarm::Alarm;
use super::batch::Batch;
use super::core::{Core, Handle};
use super::driver::{Attempt, LONGEST_SLEEP};
use super::embed::{poll_once, with_parker};
use super::error::Error;
use super::owner::Owner;
use super::types::{Drive, Gap, Message, Received};
use crate::time::Time;
use crate::wire::control::Refusal;

/// Gets the messages of every flow that matches its pattern, now or later.
pub struct Subscriber {
    pub(super) client: Arc<Owner>,
    pub(super) handle: Handle,
    /// Gaps that wait for a message to be reported with.
    pub(super) gaps: Mutex<Vec<Gap>>,
}

/// Gets the commands of one flow, and says when to stop.
pub struct CommandReceiver(pub(super) Subscriber, pub(super) Alarm);

impl Subscriber {
    /// The next message. Gaps in reliable flows come with the message after them.
    pub fn recv(&self) -> Result<Message, Error> {
        block_on(self.recv_async())
    }

    /// Nothing is lost if the future is dropped.
    pub async fn recv_async(&self) -> Result<Message, Error> {
        let take = |core: &mut Core, now| self.take_message(core, now);
        self.client.wait_for(self.handle, Time::NEVER, take).await
    }

    pub fn recv_timeout(&self, timeout: Duration) -> Result<Message, Error> {
        let take = |core: &mut Core, now| self.take_message(core, now);
        block_on(self.client.wait_for(self.handle, Time::now() + timeout, take))
    }

    pub fn try_recv(&self) -> Result<Option<Message>, Error> {
        self.client.with(|core, now| self.take_message(core, now))
    }

    /// Waits for a message, and fills `batch` with it and those that have come after it. A command
    /// comes by itself, so that none grows old while the program works through others.
    pub fn recv_many(&self, batch: &mut Batch) -> Result<(), Error> {
        block_on(self.recv_many_async(batch))
    }

    /// Nothing is lost if the future is dropped.
    pub async fn recv_many_async(&self, batch: &mut Batch) -> Result<(), Error> {
        let take = |core: &mut Core, now| self.take_many(core, now, batch);
        self.client.wait_for(self.handle, Time::NEVER, take).await
    }

    pub fn recv_many_timeout(&self, batch: &mut Batch, timeout: Duration) -> Result<(), Error> {
        let take = |core: &mut Core, now| self.take_many(core, now, batch);
        block_on(self.client.wait_for(self.handle, Time::now() + timeout, take))
    }

    /// Leaves `batch` empty if nothing has come.
    pub fn try_recv_many(&self, batch: &mut Batch) -> Result<(), Error> {
        self.client.with(|core, now| self.take_many(core, now, batch)).map(drop)
    }

    /// The next message or event: a gap, a flow that opens or closes, a missed deadline.
    pub fn next(&self) -> Result<Received, Error> {
        block_on(self.next_async())
    }

    pub async fn next_async(&self) -> Result<Received, Error> {
        self.client
            .wait_for(self.handle, Time::NEVER, |core, now| core.take(now, self.handle))
            .await
    }

    pub fn next_timeout(&self, timeout: Duration) -> Result<Received, Error> {
        let take = |core: &mut Core, now| core.take(now, self.handle);
        block_on(self.client.wait_for(self.handle, Time::now() + timeout, take))
    }

    pub fn try_next(&self) -> Result<Option<Received>, Error> {
        self.client.with(|core, now| core.take(now, self.handle))
    }

    /// As [`next`](Subscriber::next), where `Received::Message` says that `batch` has been filled.
    pub fn next_many(&self, batch: &mut Batch) -> Result<Received<()>, Error> {
        let take = |core: &mut Core, now| batch.fill(core, now, self.handle);
        block_on(self.client.wait_for(self.handle, Time::NEVER, take))
    }

    pub fn try_next_many(&self, batch: &mut Batch) -> Result<Option<Received<()>>, Error> {
        self.client.with(|core, now| batch.fill(core, now, self.handle))
    }

    /// For a program that is about to stop reading. Gives a gap for each reliable flow that has been
    /// cut off, and that the library is still waiting for.
    pub fn take_open_gaps(&self) -> Vec<Gap> {
        self.client.with(|core, _| core.take_open_gaps(self.handle))
    }

    /// For a named subscription or a group: the program has finished with all that it has received.
    /// Closing does not say so, since a program may close because it has failed.
    pub fn acknowledge(&self) -> Result<(), Error> {
        self.acknowledge_through(u64::MAX)
    }

    /// For a named subscription: the same up to a message's [position](Message::position), and with it.
    pub fn acknowledge_through(&self, position: u64) -> Result<(), Error> {
        let has_shown_gaps = self.gaps.lock().unwrap_or_else(PoisonError::into_inner).is_empty();
        self.client.with(|core, now| core.acknowledge(now, self.handle, position, has_shown_gaps))
    }

    /// For a named subscription: waits until the hub's disk has what has been acknowledged.
    pub fn flush(&self, timeout: Duration) -> Result<(), Error> {
        block_on(self.flush_async(timeout))
    }

    pub async fn flush_async(&self, timeout: Duration) -> Result<(), Error> {
        let synced = |core: &mut Core, _| Ok(core.is_acknowledged(self.handle)?.then_some(()));
        self.client.wait_for(self.handle, Time::now() + timeout, synced).await
    }

    /// Unsubscribes, as dropping it does. Calls that are waiting fail with [`Error::Closed`].
    pub fn close(&self) {
        self.client.close_handle(self.handle, Core::unsubscribe);
    }

    fn take_message(&self, core: &mut Core, now: Time) -> Result<Option<Message>, Error> {
        let taken = self.pass_events(|| core.take(now, self.handle))?;
        Ok(taken.map(|(message, gaps)| Message { gaps, ..message }))
    }

    fn take_many(
        &self,
        core: &mut Core,
        now: Time,
        batch: &mut Batch,
    ) -> Result<Option<()>, Error> {
        let taken = self.pass_events(|| batch.fill(core, now, self.handle))?;
        Ok(taken.map(|((), gaps)| batch.gaps = gaps))
    }

    /// Takes until there is a message, and gives that with the gaps before it.
    #[inline]
    fn pass_events<M>(
        &self,
        mut take: impl FnMut() -> Result<Option<Received<M>>, Error>,
    ) -> Result<Option<(M, Vec<Gap>)>, Error> {
        let mut gaps = self.gaps.lock().unwrap_or_else(PoisonError::into_inner);
        loop {
            match take()? {
                None => return Ok(None),
                Some(Received::Message(message)) => {
                    return Ok(Some((message, std::mem::take(&mut gaps))));
                }
                Some(Received::Gap(gap)) => match gaps.last_mut() {
                    Some(last) if (&last.flow, last.reason) == (&gap.flow, gap.reason) => {
                        last.count = last.count.zip(gap.count).map(|(before, more)| before + more);
                    }
                    _ => gaps.push(gap),
                },
                // This caller reads no events, and would otherwise wait without knowing why.
                Some(Received::Refused(refusal)) => return Err(refusal.into()),
                Some(_) => {}
            }
        }
    }
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        self.close();
    }
}

impl CommandReceiver {
    /// A fresh command, or `Stop` once the flow's deadline passes without one, and again after
    /// each further deadline. It cannot fail and cannot hang, whatever becomes of the hub or of the
    /// client's thread.
    pub fn recv(&self) -> Drive {
        with_parker(|parker, waker| {
            loop {
                match self.poll(waker) {
                    Ok(drive) => return drive,
                    Err(next_stop) => parker.park(next_stop.since(Time::now()).min(LONGEST_SLEEP)),
                }
            }
        })
    }

    pub async fn recv_async(&self) -> Drive {
        std::future::poll_fn(|context| match self.poll(context.waker()) {
            Ok(drive) => Poll::Ready(drive),
            Err(next_stop) => {
                // Where no thread can be had, the driver's is left to wake it.
                _ = self.1.set(next_stop, context.waker());
                Poll::Pending
            }
        })
        .await
    }

    /// Failing a command or a `Stop`, when the next `Stop` is due. `waker` hears of any change.
    fn poll(&self, waker: &Waker) -> Result<Drive, Time> {
        let Subscriber { client, handle, .. } = &self.0;
        let mut next_stop = Time::NEVER;
        let take = |core: &mut Core, now| match core.take_drive(now, *handle) {
            Ok(drive) => Attempt::Done(Ok(drive)),
            Err(due) => {
                next_stop = due;
                Attempt::Again(due)
            }
        };
        let taken = poll_once(waker, client.wait(*handle, Time::NEVER, take));
        taken.and_then(Result::ok).ok_or(next_stop)
    }

    /// For a control loop with its own tick. `None` means that the last answer still holds.
    pub fn try_recv(&self) -> Option<Drive> {
        self.0.client.with(|core, now| core.take_drive(now, self.0.handle).ok())
    }

    /// An error if commands cannot come: for good, as when the credential has been revoked, or
    /// until the next flow of its name, if the hub has refused it the last one.
    pub fn check(&self) -> Result<(), Error> {
        self.refusal()?.map_or(Ok(()), |refusal| Err(refusal.into()))
    }

    /// The error of [`check`](CommandReceiver::check), if it is one that the next flow may end.
    pub fn passing_refusal(&self) -> Option<Refusal> {
        self.refusal().ok().flatten()
    }

    fn refusal(&self) -> Result<Option<Refusal>, Error> {
        self.0.client.with(|core, _| core.command_refusal(self.0.handle))
    }

    /// Unsubscribes, as dropping it does. From then on it gives only `Stop`, at once.
    pub fn close(&self) {
        self.0.close();
    }
}
