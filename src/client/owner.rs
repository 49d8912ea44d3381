//! What a client and all that it has opened share. When the last of them goes, the connection closes.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use super::core::{CONNECTION, Core, Handle};
use super::driver::{Attempt, Driver};
use super::error::Result;
use crate::time::Time;

/// How long closing waits for messages that are still on their way to the hub.
const LINGER: Duration = Duration::from_secs(5);

pub struct Owner(pub Arc<Driver>);

impl Deref for Owner {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        &self.0
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        _ = super::embed::block_for(Duration::MAX, self.close());
    }
}

impl Owner {
    pub async fn close(&self) -> Result<()> {
        let give_up = Time::now() + LINGER;
        let flushed =
            self.wait(CONNECTION, give_up, |core, now| match core.close_publications(now) {
                true => Attempt::Done(Ok(())),
                false if core.is_connected() => Attempt::Again(now + Duration::from_millis(1)),
                false if !core.holds_reliable_messages() => Attempt::Done(Ok(())),
                false if now < give_up => Attempt::Again(give_up),
                false => Attempt::Done(Err(core.obstacle().0)),
            });
        let flushed = flushed.await;
        self.with(Core::close);
        let finished = |core: &mut Core, _| Ok(core.is_finished().then_some(()));
        let finished = self.wait_for(CONNECTION, Time::now() + LINGER, finished).await;
        flushed.and(self.with(|core, _| core.take_losses())).and(finished)
    }

    /// Waits for the hub's answer to a request, unless there is no hub to give one just now
    /// or the request is on standby.
    pub async fn answered(
        &self,
        handle: Handle,
        is_accepted: impl Fn(&Core) -> Result<bool>,
    ) -> Result<()> {
        let settled = |core: &mut Core, _| {
            let is_put_off = core.is_put_off(handle)?;
            Ok((is_accepted(core)? || is_put_off).then_some(()))
        };
        self.wait_for(handle, Time::NEVER, settled).await
    }
}
