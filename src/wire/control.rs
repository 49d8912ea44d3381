//! Control messages: a short binary head, so that a shard can act without parsing, then JSON.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use zerocopy::network_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::body::RawBody;
use super::calls::{
    CallId, CallProgress, CallStatus, CallsSettled, ResumeCall, ServeMode, SessionId,
};
use super::features::{Feature, Features};
use super::frame::{ChannelId, Codec, FlowId};
use super::originals::Original;
use super::position::{Receipt, ReceiptRequest, Start, Taken};
use super::qos::{Minimum, Qos, Schema, Want, micros};
use super::stored::{ReadProgress, ReadRequest, ReadResponse, Synced};

/// The largest control message that the hub takes from a client, apart from an attached body.
pub const MAX_REQUEST_BYTES: usize = 1 << 20;
/// How often a publisher reports what it holds back.
pub const HELD_BACK_INTERVAL: Duration = Duration::from_secs(5);
/// The longest timeout of an Operation.
pub const MAX_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Head {
    kind: u8,
    channel: U32,
    epoch: U16,
}

macro_rules! control_messages {
    ($($variant:ident($body:ty) = $code:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Kind {
            $($variant = $code,)*
        }

        #[derive(Clone, Debug, PartialEq)]
        pub enum Control {
            $($variant($body),)*
        }

        impl Control {
            /// The type and flow of a message, or `None` if it is cut short or of an unknown type.
            pub fn peek(message: &[u8]) -> Option<(Kind, FlowId)> {
                let (head, _) = Head::ref_from_prefix(message).ok()?;
                let kind = match head.kind { $($code => Kind::$variant,)* _ => return None };
                Some((kind, FlowId { channel: ChannelId(head.channel.get()), epoch: head.epoch.get() }))
            }

            /// Leaves out a body that is attached, which [`read`](Control::read) does not.
            pub fn parse(message: &[u8]) -> Option<(FlowId, Control)> {
                let (kind, flow) = Control::peek(message)?;
                let json = Control::json(message);
                let control = match kind {
                    $(Kind::$variant => Control::$variant(serde_json::from_slice(json).ok()?),)*
                };
                Some((flow, control))
            }

            /// `flow` is [`FlowId::CONTROL`] for a message that concerns no flow.
            pub fn encode(&self, flow: FlowId) -> Vec<u8> {
                let kind = match self { $(Control::$variant(_) => $code,)* };
                let head = Head { kind, channel: flow.channel.0.into(), epoch: flow.epoch.into() };
                let mut message = head.as_bytes().to_vec();
                match self { $(Control::$variant(body) => serde_json::to_writer(&mut message, body),)* }
                    .expect("its keys are strings, and an inline body has been checked");
                message
            }
        }
    };
}

control_messages! {
    SubscribeRequest(SubscribeRequest) = 0x10,
    SubscribeResponse(SubscribeResponse) = 0x11,
    SubscribeAck(Empty) = 0x12,
    PublishRequest(PublishRequest) = 0x13,
    PublishResponse(PublishResponse) = 0x14,
    PublishAck(Empty) = 0x15,
    FlowClose(FlowClose) = 0x16,
    Withdraw(Withdraw) = 0x17,
    Audience(Audience) = 0x18,
    Hold(HoldNotice) = 0x19,
    FlowReport(FlowReport) = 0x1A,
    FlowWarning(FlowWarning) = 0x1B,
    AudienceCheck(Empty) = 0x1C,
    HeldBack(HeldBackReport) = 0x1D,
    StopReport(StopReport) = 0x1E,
    OperationRequest(OperationRequest) = 0x20,
    OperationResponse(OperationResponse) = 0x21,
    OperationError(OperationError) = 0x22,
    ServeRequest(ServeRequest) = 0x23,
    ServeResponse(ServeResponse) = 0x24,
    CallEnded(CallEnded) = 0x25,
    Standby(Standby) = 0x26,
    Defer(Empty) = 0x27,
    Mistake(Refusal) = 0x28,
    CancelCall(CallEnded) = 0x29,
    CallReceipt(CallReceipt) = 0x2A,
    ResumeCall(ResumeCall) = 0x2B,
    CallStatus(CallStatus) = 0x2C,
    CallProgress(CallProgress) = 0x2D,
    CallsSettled(CallsSettled) = 0x2E,
    Synced(Synced) = 0x30,
    ReadRequest(ReadRequest) = 0x31,
    ReadResponse(ReadResponse) = 0x32,
    ReadProgress(ReadProgress) = 0x33,
    Recall(Empty) = 0x38,
    Reconnect(Empty) = 0x39,
    ReceiptRequest(ReceiptRequest) = 0x40,
    Taken(Taken) = 0x41,
    Receipt(Receipt) = 0x42,
}

impl Control {
    /// The JSON after the head.
    pub fn json(message: &[u8]) -> &[u8] {
        let end = match Control::peek(message) {
            Some((Kind::OperationRequest | Kind::OperationResponse, _)) => {
                RawBody::end_of_head(message, size_of::<Head>())
            }
            _ => message.len(),
        };
        message.get(size_of::<Head>()..end).unwrap_or_default()
    }

    /// Parses a message with its body, or gives it back.
    pub fn read(message: Bytes) -> Result<(FlowId, Control), Bytes> {
        let Some((flow, mut control)) = Control::parse(&message) else { return Err(message) };
        if let Some(body) = control.body() {
            let end = RawBody::end_of_head(&message, size_of::<Head>());
            body.detach_from(message, end)?;
        }
        Ok((flow, control))
    }

    /// For a message that concerns no flow. Its body must have passed [`RawBody::check_for`].
    pub fn encode_for(mut self, features: Features) -> Vec<u8> {
        match self.body().filter(|_| features.has(Feature::CallPayloads)).map(RawBody::take) {
            Some(body) => body.attach_to(self.encode(FlowId::CONTROL)),
            None => self.encode(FlowId::CONTROL),
        }
    }

    /// What its receiver is to send back at once, if anything.
    pub fn receipt(&mut self) -> Option<Control> {
        CallReceipt::of(self.body()?)
    }

    fn body(&mut self) -> Option<&mut RawBody> {
        match self {
            Control::OperationRequest(request) => Some(&mut request.params),
            Control::OperationResponse(response) => Some(&mut response.result),
            _ => None,
        }
    }
}

/// The first byte of a call that one hub passes to another.
pub const LINK_CALL: u8 = 0x72;

/// Whether a message is part of a call, and so need keep no order with negotiations.
pub fn is_call(message: &[u8]) -> bool {
    use Kind::*;
    let kinds = [
        OperationRequest,
        OperationResponse,
        OperationError,
        CallEnded,
        CancelCall,
        CallReceipt,
        ResumeCall,
        CallStatus,
        CallProgress,
        CallsSettled,
    ];
    message.first().is_some_and(|&first| {
        first == LINK_CALL || kinds.into_iter().any(|kind| kind as u8 == first)
    })
}

/// A client's number for a publication, subscription, service or call of its own.
pub type RequestId = u64;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Empty {}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SubscribeRequest {
    pub request: RequestId,
    /// A name or a pattern.
    pub name: String,
    #[serde(default)]
    pub qos: Want,
    /// Refuse, and keep no standing interest, if no such flow exists now.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub must_exist: bool,
    /// Each flow goes to only one of the subscriptions that give this name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// A hub has accepted this subscription before, so it wants what came in between.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub resume: bool,
}

pub fn check_group_name(name: &str) -> Result<(), String> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    match (1..=64).contains(&name.len()) && name.chars().all(is_plain) && !name.starts_with('.') {
        true => Ok(()),
        false => Err("a group's name is 1 to 64 letters, digits, dashes, underscores and dots, with no dot first".into()),
    }
}

/// With neither `flow` nor `refusal`: the interest stands, and flows will be offered.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SubscribeResponse {
    pub request: RequestId,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flow: Option<FlowOffer>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refusal: Option<Refusal>,
    /// The refusal is of this one flow, and the interest still stands.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refused_flow: Option<Arc<str>>,
}

/// A flow as its publisher describes it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FlowOffer {
    pub name: Arc<str>,
    pub qos: Qos,
    #[serde(default)]
    pub codec: Codec,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schema: Option<Arc<Schema>>,
    /// From the hub only: the identity that publishes it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub publisher: Option<Arc<str>>,
    /// From the hub only: of two flows with one name, the later has the higher number.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub generation: u64,
    /// From the hub only: it comes by way of another hub and is older than the subscription, so it
    /// may start with messages that were published long before.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_lag: bool,
    /// From the hub only: the subscriber's group has finished with all before this flow's start.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub handed_over: bool,
    /// For a replay: the names that its messages had before.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub originals: Vec<Original>,
    /// Its publisher reports the messages that it drops before sending them.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub reports_drops: bool,
    /// With [`Feature::Sessions`]. Only a reliable flow makes use of it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start: Option<Start>,
}

impl FlowOffer {
    /// For a publisher that reports its drops.
    pub fn new(name: Arc<str>, qos: Qos, codec: Codec) -> FlowOffer {
        FlowOffer {
            name,
            qos,
            codec,
            schema: None,
            publisher: None,
            generation: 0,
            may_lag: false,
            handed_over: false,
            originals: Vec::new(),
            reports_drops: true,
            start: None,
        }
    }
}

/// How hard a publisher insists on a name that another holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Claim {
    #[default]
    Normal,
    /// An automatic reconnect, which displaces no one else.
    Restore,
    /// An explicit, logged takeover.
    Take,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PublishRequest {
    /// From the hub: the subscription that the flow matches.
    pub request: RequestId,
    pub flow: FlowOffer,
    #[serde(default)]
    pub claim: Claim,
    /// The hub checks it before it takes the name from anyone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub minimum: Option<Minimum>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PublishResponse {
    pub request: RequestId,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grant: Option<Qos>,
    /// What the hub reduced, and why.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub changes: Vec<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub subscribed: bool,
    /// As in [`Receipt`].
    #[serde(skip_serializing_if = "is_zero")]
    pub away: u32,
    /// As in [`Audience`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_rate_hz: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refusal: Option<Refusal>,
}

/// Ends a standing interest, a service, a call, or a request that is on standby.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Withdraw {
    pub request: RequestId,
}

/// Tells a publisher that its first subscriber has come, or its last has gone. With
/// [`Feature::Demand`], also that the rate which they want has changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Audience {
    pub subscribed: bool,
    /// The fastest that any subscriber asks, unless one wants every message. It can be 0, when the
    /// only subscriber is another hub.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_rate_hz: Option<f64>,
    /// It holds for the messages that were published from this time on the hub's clock.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub since_us: Option<i64>,
}

/// What a publisher has not sent since its last report, because no subscriber wanted it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HeldBackReport {
    pub flows: Vec<HeldBackCounts>,
}

/// A flow's channel and epoch, its messages with no subscriber, those that were thinned out, and
/// how many of both there were a second.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct HeldBackCounts(pub ChannelId, pub u16, pub u32, pub u32, pub f32);

/// The messages dropped since the last report, by reason: of one flow or, on channel 0, in all.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FlowReport {
    pub drops: BTreeMap<String, u32>,
}

/// A command receiver that was giving commands has given a `Stop`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StopReport {
    pub flow: String,
    pub reason: String,
    /// How long before this message it did.
    pub age_ms: u32,
}

/// Trouble with a flow that stays open.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FlowWarning {
    pub code: WarningCode,
    #[serde(default)]
    pub message: String,
    /// For a path that is too slow: a TTL that would do.
    #[serde(rename = "ttl_needed_us", default, with = "micros")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl_needed: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[non_exhaustive]
pub enum WarningCode {
    /// Commands keep expiring between their commander and a subscriber.
    PathTooSlow,
    /// The publisher stamps messages with times in the future.
    FutureOrigin,
    /// The publisher's sequence numbers have jumped or gone back.
    BadSequence,
    /// A stored flow's messages wait, since the hub cannot write them.
    NotStored,
    /// Retention is about to overtake a named subscription.
    Behind,
    #[serde(other)]
    Unknown,
}

/// Tells a client that it is held, or no longer. The client sends it back once it has acted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HoldNotice {
    pub held: bool,
    pub number: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum CloseReason {
    Normal,
    Unsubscribe,
    PublisherStopped,
    QosNotAcceptable,
    FlowExpired,
    SessionDegraded,
    RateLimited,
    PayloadSchemaChanged,
    #[serde(other)]
    InternalError,
}

/// What lay behind a [`CloseReason`], where the other end acts on the difference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CloseCause {
    /// Another publisher has the name now.
    TakenOver,
    /// The publisher's connection ended, or was replaced, with the flow still open.
    ConnectionLost,
    HubShutdown,
    /// The hub's rules no longer allow the flow as it was granted. A publisher asks again.
    PolicyChanged,
    /// An operator holds the robot. The hub offers the flow again on its release.
    Held,
    /// The flow goes on to another member of the subscriber's group.
    HandedOver,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FlowClose {
    pub reason: CloseReason,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<Arc<str>>,
    /// From a Pub, the last sequence sent. From a Sub, the last received in order.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub final_sequence: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<CloseCause>,
}

impl FlowClose {
    pub fn new(reason: CloseReason) -> FlowClose {
        FlowClose { reason, message: None, final_sequence: None, cause: None }
    }

    pub fn handed_over() -> FlowClose {
        let close = FlowClose::new(CloseReason::Unsubscribe).because(CloseCause::HandedOver);
        close.saying("it goes on to another member of the group")
    }

    pub fn because(self, cause: CloseCause) -> FlowClose {
        FlowClose { cause: Some(cause), ..self }
    }

    pub fn saying(self, message: impl Into<Arc<str>>) -> FlowClose {
        FlowClose { message: Some(message.into()), ..self }
    }

    /// Whether the publisher itself ended the flow, after all that it had published.
    pub fn is_orderly(&self) -> bool {
        use CloseReason::*;
        self.cause.is_none() && matches!(self.reason, Normal | PublisherStopped | Unsubscribe)
    }
}

impl std::fmt::Display for FlowClose {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.reason.serialize(&mut *formatter)?;
        self.message.iter().try_for_each(|message| write!(formatter, " ({message})"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[non_exhaustive]
pub enum RefusalCode {
    UnknownIdentity,
    Revoked,
    /// No protocol version or cipher in common.
    Incompatible,
    /// The role does not allow it.
    Forbidden,
    /// A name, pattern, QoS or schema that is not well formed.
    Invalid,
    NameHeld,
    NoSuchFlow,
    QosNotAcceptable,
    SchemaMismatch,
    LimitReached,
    ShuttingDown,
    NoSuchOperation,
    /// The Operation's server went away before it replied.
    TargetGone,
    Timeout,
    /// The Operation ran and reported an error.
    Failed,
    #[serde(other)]
    Unknown,
}

/// A no, with a code to act on and a sentence to show.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub code: RefusalCode,
    #[serde(default)]
    pub message: String,
}

impl Refusal {
    pub fn new(code: RefusalCode, message: impl ToString) -> Refusal {
        Refusal { code, message: message.to_string() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OperationRequest {
    pub request: RequestId,
    pub operation: String,
    #[serde(default, skip_serializing_if = "RawBody::is_taken")]
    pub params: RawBody,
    pub timeout_ms: u64,
    /// The earliest hub time that the call can have had. The timeout counts from it.
    pub origin_us: i64,
    /// From the hub only: the identity that calls.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub caller: Option<Arc<str>>,
    /// From the hub only, for a call that outlives connections.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub call: Option<CallId>,
    /// To the hub only: no other server may have it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub server: Option<SessionId>,
    /// From the hub only: another copy of it has been sent before.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub repeated: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OperationResponse {
    pub request: RequestId,
    pub operation: String,
    #[serde(default, skip_serializing_if = "RawBody::is_taken")]
    pub result: RawBody,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OperationError {
    pub request: RequestId,
    pub operation: String,
    pub error: Refusal,
    /// From a server only: it never started the handler.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub declined: bool,
}

/// Says that no one waits for a call's answer any more: to its server, or from its caller.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CallEnded {
    pub request: RequestId,
}

/// Tells a hub that a large body has arrived, and so takes up its memory no more.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CallReceipt {
    pub bytes: u64,
}

impl CallReceipt {
    pub fn of(body: &RawBody) -> Option<Control> {
        let receipt = CallReceipt { bytes: body.size() as u64 };
        body.needs_receipt().then_some(Control::CallReceipt(receipt))
    }
}

/// Says why a publication or service is refused for now. Its response follows once that is over.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Standby {
    pub request: RequestId,
    pub refusal: Refusal,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ServeRequest {
    pub request: RequestId,
    pub operation: String,
    #[serde(default)]
    pub claim: Claim,
    #[serde(default, skip_serializing_if = "ServeMode::is_sole")]
    pub mode: ServeMode,
}

/// Also sent later, with a refusal, if another client takes the name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ServeResponse {
    pub request: RequestId,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refusal: Option<Refusal>,
}

fn is_zero<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
