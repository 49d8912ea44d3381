//! What an application passes to a client, and what it gets back.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;

use super::embed::Attached;
use crate::wire::control::{FlowClose, FlowOffer, FlowWarning, Refusal};
use crate::wire::frame::Codec;
use crate::wire::hello::Farewell;
use crate::wire::originals::Original;
use crate::wire::qos::{Class, Minimum, Qos, Reliability, Schema, Want};
use crate::wire::signal::GapReason;
use crate::wire::stored::ReadFrom;

/// How to publish a flow. A [`Qos`] alone converts into one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PublishOptions {
    pub qos: Qos,
    pub codec: Codec,
    pub schema: Option<Schema>,
    pub take: bool,
    pub minimum: Minimum,
    /// For a replay: the names that its messages had before. Only their readers get it.
    pub originals: Vec<Original>,
    pub outbox: Option<PathBuf>,
}

impl From<Qos> for PublishOptions {
    fn from(qos: Qos) -> PublishOptions {
        PublishOptions {
            qos,
            codec: Codec::Binary,
            schema: None,
            take: false,
            minimum: Minimum::default(),
            originals: Vec::new(),
            outbox: None,
        }
    }
}

impl PublishOptions {
    pub fn new(qos: Qos) -> PublishOptions {
        qos.into()
    }

    /// Declares the payloads to be JSON.
    pub fn json(self) -> Self {
        PublishOptions { codec: Codec::Json, ..self }
    }

    pub fn schema(self, schema: Schema) -> Self {
        PublishOptions { schema: Some(schema), ..self }
    }

    /// Fails, in place of publishing with a grant that the hub's rules have cut below this.
    pub fn minimum(self, minimum: Minimum) -> Self {
        PublishOptions { minimum, ..self }
    }

    /// For a stored flow: keeps what the hub has not confirmed in this directory, and first sends what
    /// an earlier run has left there. Each publish call then waits for this machine's disk.
    pub fn outbox(self, directory: impl Into<PathBuf>) -> Self {
        PublishOptions { outbox: Some(directory.into()), ..self }
    }

    /// Displaces whoever holds the name, even in the middle of driving. The hub logs it.
    pub fn take(self) -> Self {
        PublishOptions { take: true, ..self }
    }
}

/// How to receive flows. By default each comes with its publisher's QoS.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SubscribeOptions {
    pub want: Want,
    pub must_exist: bool,
    pub group: Option<String>,
    pub minimum: Minimum,
    pub durable: Option<String>,
    pub since: Option<Since>,
    pub acknowledges_manually: bool,
    #[doc(hidden)]
    pub selector: Option<Selector>,
}

/// Says which of the matching flows are wanted. The others are declined, so none of them is sent.
/// It runs on the client's thread, and must not use the client.
#[doc(hidden)]
#[derive(Clone)]
pub struct Selector(pub Arc<dyn Fn(&FlowOffer) -> bool + Send + Sync>);

impl std::fmt::Debug for Selector {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("Selector")
    }
}

/// Where the reading of stored messages starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Since {
    /// The oldest message that the hub still has.
    Start,
    Now,
    /// The first that was stored at this time or later, by the hub's clock.
    Time(SystemTime),
}

impl From<Since> for ReadFrom {
    fn from(since: Since) -> ReadFrom {
        match since {
            Since::Start => ReadFrom::Start,
            Since::Now => ReadFrom::Now,
            Since::Time(time) => {
                let micros = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros();
                ReadFrom::UnixMicros(micros.try_into().unwrap_or(i64::MAX))
            }
        }
    }
}

impl SubscribeOptions {
    pub fn new() -> SubscribeOptions {
        SubscribeOptions::default()
    }

    /// Has the hub thin each best-effort flow to this rate.
    pub fn max_rate(mut self, hertz: f64) -> Self {
        self.want.max_rate_hz = Some(hertz);
        self
    }

    /// Takes reliable flows as best-effort ones, so that they can be thinned and are never held up.
    pub fn best_effort(mut self) -> Self {
        self.want.reliability = Some(Reliability::BestEffort);
        self
    }

    /// Refuses best-effort flows.
    pub fn reliable(mut self) -> Self {
        self.want.reliability = Some(Reliability::Reliable);
        self
    }

    /// Shortens the TTL.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.want.ttl = Some(ttl);
        self
    }

    /// Refuses flows of any other class.
    pub fn class(mut self, class: Class) -> Self {
        self.want.class = Some(class);
        self
    }

    /// Refuses flows whose schema has another name.
    pub fn schema(mut self, name: impl Into<String>) -> Self {
        self.want.schema = Some(name.into());
        self
    }

    /// Refuses flows whose grant is below this.
    pub fn minimum(self, minimum: Minimum) -> Self {
        SubscribeOptions { minimum, ..self }
    }

    /// Reads stored flows as a named subscription, which goes on where it stopped. A message counts as
    /// finished once the program asks for the next, or acknowledges it.
    pub fn durable(self, name: impl Into<String>) -> Self {
        SubscribeOptions { durable: Some(name.into()), ..self }
    }

    /// Reads stored flows from this point. A named subscription does so only if its name is new, and
    /// by default starts with the oldest message.
    pub fn since(self, since: Since) -> Self {
        SubscribeOptions { since: Some(since), ..self }
    }

    /// For a named subscription: no message counts as finished until it is acknowledged.
    pub fn acknowledge_manually(self) -> Self {
        SubscribeOptions { acknowledges_manually: true, ..self }
    }

    /// Shares the matching flows with the other members of a group, each flow going to one. A message
    /// counts as finished once the program asks for the next, or acknowledges it.
    pub fn group(self, name: impl Into<String>) -> Self {
        SubscribeOptions { group: Some(name.into()), ..self }
    }

    /// Fails if no such flow exists now, in place of waiting for one.
    pub fn must_exist(self) -> Self {
        SubscribeOptions { must_exist: true, ..self }
    }
}

/// A flow as a subscriber was granted it.
#[derive(Debug, PartialEq)]
#[non_exhaustive]
pub struct FlowInfo {
    pub name: Arc<str>,
    /// The identity that publishes it.
    pub publisher: Arc<str>,
    pub qos: Qos,
    pub codec: Codec,
    pub schema: Option<Arc<Schema>>,
    /// For a replay: the names that its messages had before.
    pub originals: Vec<Original>,
    /// Whether the hub hears of the messages that its publisher drops before sending them.
    pub reports_drops: bool,
    #[doc(hidden)]
    pub binding: Attached,
}

#[doc(hidden)]
impl From<FlowOffer> for FlowInfo {
    fn from(offer: FlowOffer) -> FlowInfo {
        let FlowOffer { name, qos, codec, schema, publisher, originals, reports_drops, .. } = offer;
        let publisher = publisher.unwrap_or_default();
        let binding = Attached::default();
        FlowInfo { name, publisher, qos, codec, schema, originals, reports_drops, binding }
    }
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Message {
    pub flow: Arc<FlowInfo>,
    /// Counts from 1 on the hop from the hub, and starts again when the flow does. For a message from
    /// the store, it is its [position](Message::position).
    pub sequence: u64,
    /// The most time that can have passed between the publish call and the receive call.
    pub age: Duration,
    pub payload: Bytes,
    /// The gaps that [`Subscriber::recv`](super::Subscriber::recv) passed on its way to this.
    pub gaps: Vec<Gap>,
}

/// A message that is still in the client's queue.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MessageView<'a> {
    pub flow: &'a Arc<FlowInfo>,
    pub sequence: u64,
    pub age: Duration,
    pub payload: crate::flow::Payload<'a>,
}

impl Message {
    /// For a message from the store: a number that is the same each time that it is read, and higher
    /// than that of any message stored before it.
    pub fn position(&self) -> Option<u64> {
        (self.flow.qos.class == Class::Stored).then_some(self.sequence)
    }
}

impl MessageView<'_> {
    /// As [`Message::position`].
    pub fn position(&self) -> Option<u64> {
        (self.flow.qos.class == Class::Stored).then_some(self.sequence)
    }

    pub fn to_message(&self) -> Message {
        let MessageView { flow, sequence, age, ref payload } = *self;
        Message { flow: flow.clone(), sequence, age, payload: payload.to_bytes(), gaps: Vec::new() }
    }
}

/// Messages of a reliable flow that this subscriber will not get.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Gap {
    pub flow: Arc<FlowInfo>,
    /// How many. `None` if the flow was cut off, when it may be any number, or none.
    pub count: Option<u64>,
    pub reason: GapReason,
}

impl Gap {
    pub(crate) fn of_cut(flow: Arc<FlowInfo>) -> Gap {
        Gap { flow, count: None, reason: GapReason::Interrupted }
    }
}

impl std::fmt::Display for Gap {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let (name, reason) = (&self.flow.name, self.reason);
        match self.count {
            Some(count) => write!(formatter, "missed {count} of {name}: {reason}"),
            None => write!(formatter, "may have missed some of {name}: {reason}"),
        }
    }
}

/// All that a subscription reports, in the order in which it happened.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Received<M = Message> {
    Message(M),
    Gap(Gap),
    Opened(Arc<FlowInfo>),
    Closed(Arc<FlowInfo>, FlowClose),
    /// The flow has been silent for longer than its deadline.
    DeadlineMissed(Arc<FlowInfo>),
    /// A flow matches the pattern but not the options.
    Refused(Refusal),
}

/// What a machine should do now.
#[derive(Clone, Debug)]
pub enum Drive {
    /// The newest command, within its TTL. `flow.publisher` is who is driving.
    Command(Message),
    Stop(StopReason),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopReason {
    /// No fresh command has come within the deadline.
    Deadline,
    /// The connection to the hub is not CONNECTED.
    Paused,
    /// The commander has gone.
    Closed,
    /// Another commander has the flow. Its commands follow.
    TakenOver,
    /// An operator has stopped its commands with `flowhub hold`.
    Held,
}

/// A change in the client's connection, or trouble with one of its flows.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// Newly connected, recovered, or moved to another of the hub's addresses. Flows run.
    Connected(SocketAddr),
    Degraded,
    Recovering,
    /// The client reconnects by itself, and restores its flows.
    Disconnected(Farewell),
    /// A hub refuses the credential. The client goes on trying, since that hub may be put right
    /// or another may accept it.
    Refused(Refusal),
    /// Another machine with this credential has the name of a publication or service. This client
    /// gets it once that machine has gone.
    Standby(Refusal),
    /// A flow stays open and loses messages, as when its path is too slow for its TTL. The hub
    /// repeats this every ten seconds while it lasts.
    Warning {
        flow: Arc<str>,
        warning: FlowWarning,
    },
}

impl std::fmt::Display for Event {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Event::Connected(hub) => write!(formatter, "connected to {hub}"),
            Event::Degraded => write!(formatter, "the hub is silent; flows are paused"),
            Event::Recovering => write!(formatter, "the hub is back; confirming path and clock"),
            Event::Disconnected(farewell) => write!(formatter, "disconnected: {farewell}"),
            Event::Refused(refusal) => write!(formatter, "not connected: {refusal}"),
            Event::Standby(refusal) => write!(formatter, "on standby: {refusal}"),
            Event::Warning { flow, warning } => write!(formatter, "{flow}: {}", warning.message),
        }
    }
}
