//! [`Client`]: the connection, and the way to everything else.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::block_on;

use super::core::{CONNECTION, Core, Handle};
use super::driver::{Attempt, Driver};
use super::{Error, Event};
use crate::identity::Credential;
use crate::ledger::Ledger;
use crate::session::LinkReport;
use crate::time::Time;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long closing waits for messages that are still on their way to the hub.
const LINGER: Duration = Duration::from_secs(5);

/// A connection to a hub that restores itself, with its flows and services, whenever it is lost.
/// Clones share it. It closes when the last clone, publisher, subscriber and service has gone.
#[derive(Clone)]
pub struct Client(pub(super) Arc<Owner>);

pub(super) struct Owner(Arc<Driver>);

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
    async fn close(&self) -> Result<(), Error> {
        let give_up = Time::now() + LINGER;
        let flushed = self.wait(CONNECTION, give_up, |core, now| {
            match core.close_publications(now) && core.is_control_confirmed() {
                true => Attempt::Done(Ok(())),
                false if core.is_connected() => Attempt::Again(now + Duration::from_millis(1)),
                false if !core.holds_reliable_messages() => Attempt::Done(Ok(())),
                false if now < give_up => Attempt::Again(give_up),
                false => Attempt::Done(Err(core.obstacle().0)),
            }
        });
        let flushed = flushed.await;
        self.with(Core::close);
        let finished = |core: &mut Core, _| Ok(core.is_finished().then_some(())).into();
        let finished = self.wait(CONNECTION, Time::now() + LINGER, finished).await;
        flushed.and(self.with(|core, _| core.take_losses())).and(finished)
    }

    /// Waits for the hub's answer to a request, unless there is no hub to give one just now
    /// or the request is on standby.
    pub async fn answered(
        &self,
        handle: Handle,
        is_accepted: impl Fn(&Core) -> Result<bool, Error>,
    ) -> Result<(), Error> {
        let settled = |core: &mut Core, _| {
            let is_put_off = !core.is_connected() || core.standby(handle).is_some();
            let accepted = core.check_answered(handle).and_then(|()| is_accepted(core));
            accepted.map(|yes| (yes || is_put_off).then_some(())).into()
        };
        self.wait(handle, Time::NEVER, settled).await
    }
}

impl Client {
    /// Connects. It fails once every hub has refused the credential, or after five seconds.
    pub fn connect(credential: &Credential) -> Result<Client, Error> {
        block_on(Client::connect_async(credential))
    }

    pub async fn connect_async(credential: &Credential) -> Result<Client, Error> {
        let client = Client::start(credential)?;
        client.wait_connected_async(CONNECT_TIMEOUT).await?;
        Ok(client)
    }

    /// Returns at once and connects whenever a hub is there, as a robot should when it boots.
    /// Flows can be set up meanwhile; a refusal then shows in their later calls.
    pub fn start(credential: &Credential) -> Result<Client, Error> {
        if credential.name.ends_with('*') {
            return Err(Error::invalid(format!(
                "this credential is for any name like {}; choose one with --as, or set `name`",
                credential.name
            )));
        }
        Ok(Client(Arc::new(Owner(Driver::start(credential)?))))
    }

    /// The error says why there is no connection. Before the first one, it comes as soon as every
    /// hub has refused the credential. The client goes on trying, unless that was revoked.
    pub fn wait_connected(&self, timeout: Duration) -> Result<(), Error> {
        block_on(self.wait_connected_async(timeout))
    }

    pub async fn wait_connected_async(&self, timeout: Duration) -> Result<(), Error> {
        let give_up = Time::now() + timeout;
        let connected = |core: &mut Core, now| match core.obstacle() {
            _ if core.is_connected() || core.check().is_err() => Attempt::Done(core.check()),
            (obstacle, is_final) if is_final || now >= give_up => Attempt::Done(Err(obstacle)),
            _ => Attempt::Again(give_up),
        };
        self.0.wait(CONNECTION, Time::NEVER, connected).await
    }

    /// Whether a first connection is not worth waiting for.
    #[cfg(feature = "hub")]
    pub(crate) fn is_refused_everywhere(&self) -> bool {
        self.0.with(|core, _| core.check().is_err() || core.obstacle().1)
    }

    /// The name under which relative flow names lie.
    pub fn name(&self) -> String {
        self.0.with(|core, _| core.name().into())
    }

    /// The connection's state, round trip and clock offset. `None` between connections.
    pub fn link(&self) -> Option<LinkReport> {
        self.0.with(|core, _| core.link())
    }

    /// What has become of this client's messages.
    pub fn ledger(&self) -> Ledger {
        self.0.with(|core, _| *core.ledger())
    }

    /// The next change in the connection. An error means that there will be no more.
    pub fn next_event(&self) -> Result<Event, Error> {
        block_on(self.next_event_async())
    }

    pub async fn next_event_async(&self) -> Result<Event, Error> {
        let next = |core: &mut Core, _| {
            core.take_event()
                .map_or_else(|| core.check().map(|()| None), |event| Ok(Some(event)))
                .into()
        };
        self.0.wait(CONNECTION, Time::NEVER, next).await
    }

    pub fn try_next_event(&self) -> Option<Event> {
        self.0.with(|core, _| core.take_event())
    }

    /// Gives what was published up to five seconds to reach the hub, then says farewell. It closes
    /// every clone and flow, and fails if a reliable message may not have reached the hub.
    /// Dropping the last clone does the same, but cannot report that.
    pub fn close(&self) -> Result<(), Error> {
        block_on(self.close_async())
    }

    pub async fn close_async(&self) -> Result<(), Error> {
        self.0.close().await
    }
}
