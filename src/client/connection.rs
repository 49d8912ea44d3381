//! [`Client`]: the connection, and the way to everything else.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_lite::future::block_on;
use serde_json::Value;

use super::alarm::Alarm;
use super::body::Body;
use super::call::Call;
use super::core::{CONNECTION, Core, Handle};
use super::driver::{Attempt, Driver};
use super::error::Error;
use super::operations::Service;
use super::outbox::Outbox;
use super::owner::Owner;
use super::publisher::{Publisher, status};
use super::socket::SendFailures;
use super::subscriber::{CommandReceiver, Subscriber};
use super::types::{Event, PublishOptions, SubscribeOptions};
use crate::flow::FlowState;
use crate::identity::Credential;
use crate::ledger::Ledger;
use crate::session::{LinkReport, MtuReading};
use crate::time::Time;
use crate::wire::calls::ServeMode;
use crate::wire::control::RefusalCode;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// A connection to a hub that restores itself, with its flows and services, whenever it is lost.
/// Clones share it. It closes when the last clone, publisher, subscriber and service has gone.
#[derive(Clone)]
pub struct Client(Arc<Owner>);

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

    pub(super) fn credential(&self) -> &Credential {
        &self.0.credential
    }

    /// The name under which relative flow names lie.
    pub fn name(&self) -> String {
        self.0.with(|core, _| core.name().into())
    }

    /// The connection's state, round trip and clock offset. `None` between connections.
    pub fn link(&self) -> Option<LinkReport> {
        self.0.with(|core, _| core.link())
    }

    pub(super) fn measure_mtu(&self) -> Option<MtuReading> {
        self.0.with(Core::measure_mtu)
    }

    /// What has become of this client's messages.
    pub fn ledger(&self) -> Ledger {
        self.0.with(|core, _| *core.ledger())
    }

    /// How many datagrams this machine has refused to send, and why it last did.
    pub fn send_failures(&self) -> SendFailures {
        self.0.send_failures()
    }

    /// The next change in the connection. An error means that there will be no more.
    pub fn next_event(&self) -> Result<Event, Error> {
        block_on(self.next_event_async())
    }

    pub async fn next_event_async(&self) -> Result<Event, Error> {
        let next = |core: &mut Core, _| match core.take_event() {
            None => core.check().map(|()| None),
            event => Ok(event),
        };
        self.0.wait_for(CONNECTION, Time::NEVER, next).await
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

    /// Opens a flow and, if the client is connected, waits for the hub's grant. A name with no
    /// leading slash lies under the client's own.
    pub fn publisher(
        &self,
        name: &str,
        options: impl Into<PublishOptions>,
    ) -> Result<Publisher, Error> {
        block_on(self.publisher_async(name, options))
    }

    pub async fn publisher_async(
        &self,
        name: &str,
        options: impl Into<PublishOptions>,
    ) -> Result<Publisher, Error> {
        let mut options = options.into();
        let (handle, outbox) = match options.outbox.take() {
            None => (self.0.with(|core, now| core.advertise(now, name, options))?, None),
            Some(directory) => {
                let outbox = Outbox::open(&self.0.0, &directory, name, options)?;
                (outbox.handle, Some(outbox))
            }
        };
        let publisher = Publisher { client: self.0.clone(), handle, outbox };
        self.0
            .answered(handle, |core| Ok(status(core, handle)?.state != FlowState::Negotiating))
            .await?;
        Ok(publisher)
    }

    /// Subscribes to a name, or to a pattern in which `*` is one segment and `**` any number.
    pub fn subscribe(&self, pattern: &str) -> Result<Subscriber, Error> {
        self.subscribe_with(pattern, SubscribeOptions::new())
    }

    pub async fn subscribe_async(&self, pattern: &str) -> Result<Subscriber, Error> {
        self.subscribe_with_async(pattern, SubscribeOptions::new()).await
    }

    pub fn subscribe_with(
        &self,
        pattern: &str,
        options: SubscribeOptions,
    ) -> Result<Subscriber, Error> {
        block_on(self.subscribe_with_async(pattern, options))
    }

    pub async fn subscribe_with_async(
        &self,
        pattern: &str,
        options: SubscribeOptions,
    ) -> Result<Subscriber, Error> {
        self.confirm(self.0.with(|core, now| core.subscribe(now, pattern, options))?).await
    }

    /// Subscribes to one flow, and accepts it only with the command class.
    pub fn commands(&self, name: &str) -> Result<CommandReceiver, Error> {
        block_on(self.commands_async(name))
    }

    pub async fn commands_async(&self, name: &str) -> Result<CommandReceiver, Error> {
        self.confirm(self.0.with(|core, now| core.subscribe_commands(now, name))?)
            .await
            .map(|subscriber| CommandReceiver(subscriber, Alarm::default()))
    }

    async fn confirm(&self, handle: Handle) -> Result<Subscriber, Error> {
        let subscriber = Subscriber { client: self.0.clone(), handle, gaps: Mutex::default() };
        self.0.answered(handle, |core| core.is_subscribed(handle)).await?;
        Ok(subscriber)
    }

    /// Calls an Operation. Its handler runs at most once, and never starts after `timeout`.
    /// [`Error::code`] tells the failures apart: `NoSuchOperation`, `TargetGone`, `Timeout`, `Failed`.
    pub fn call(&self, operation: &str, params: Value, timeout: Duration) -> Result<Value, Error> {
        block_on(self.call_async(operation, params, timeout))
    }

    pub async fn call_async(
        &self,
        operation: &str,
        params: Value,
        timeout: Duration,
    ) -> Result<Value, Error> {
        match self.call_with_async(operation, params, timeout).await? {
            Body::Json(result) => Ok(result),
            Body::Bytes(_) => {
                let message = format!("{operation} ran, but its result is bytes and not JSON");
                Err(Error::refused(RefusalCode::Failed, message))
            }
        }
    }

    /// As [`call`](Client::call), where the parameters or the result may be bytes.
    pub fn call_with(
        &self,
        operation: &str,
        params: impl Into<Body>,
        timeout: Duration,
    ) -> Result<Body, Error> {
        block_on(self.call_with_async(operation, params, timeout))
    }

    pub async fn call_with_async(
        &self,
        operation: &str,
        params: impl Into<Body>,
        timeout: Duration,
    ) -> Result<Body, Error> {
        self.start_call(operation, params, timeout)?.result_async().await
    }

    /// Makes a call without waiting, so that its progress can be read or it can be cancelled.
    pub fn start_call(
        &self,
        operation: &str,
        params: impl Into<Body>,
        timeout: Duration,
    ) -> Result<Call, Error> {
        let params = params.into().encode()?;
        let handle = self.0.with(|core, now| core.call(now, operation, params, timeout))?;
        Ok(Call { client: self.0.clone(), handle })
    }

    /// Serves an Operation. A name with no leading slash lies under the client's own.
    pub fn serve(&self, operation: &str) -> Result<Service, Error> {
        block_on(self.serve_async(operation))
    }

    pub async fn serve_async(&self, operation: &str) -> Result<Service, Error> {
        self.serve_as_async(operation, ServeMode::Sole).await
    }

    /// As [`serve`](Client::serve), for an Operation that has several servers.
    pub fn serve_as(&self, operation: &str, mode: ServeMode) -> Result<Service, Error> {
        block_on(self.serve_as_async(operation, mode))
    }

    pub async fn serve_as_async(&self, operation: &str, mode: ServeMode) -> Result<Service, Error> {
        let handle = self.0.with(|core, now| core.serve_as(now, operation, mode))?;
        let service = Service { client: self.0.clone(), handle };
        self.0.answered(handle, |core| core.is_serving(handle)).await?;
        Ok(service)
    }

    /// Says farewell without waiting for what was published, so that dropping it is quick.
    pub fn abort(&self) {
        self.0.with(Core::close);
    }
}
