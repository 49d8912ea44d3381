//! What the directories of two hubs tell each other, on their link's control stream.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::calls::Trace;
use super::flows::Flow;
use super::machines::Report;
use super::peers::PeerKind;
use super::services::Reach;
use super::takeovers::Bid;
use crate::flow::name::Pattern;
use crate::hub::actor::Actor;
use crate::hub::link::{Stamp, StampedKind};
use crate::hub::policy::Policy;
use crate::hub::viewer::Viewer;
use crate::identity::PublicKey;
use crate::time::Time;
use crate::wire::body::RawBody;
use crate::wire::calls::{CallId, ServeMode, SessionId};
use crate::wire::control::{FlowOffer, OperationRequest, Refusal};
use crate::wire::features::{Feature, Features};
use crate::wire::frame::FlowId;
use crate::wire::hello::Farewell;
use crate::wire::position::Start;
use crate::wire::qos::Reliability;

/// How many entries of a list go in one message.
const LIST_ENTRIES: usize = 256;

/// An age counts back from the message's stamp.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LinkMessage {
    /// Patterns that the sender's clients subscribe to.
    Want(Vec<String>),
    /// The same for a client that has moved to the sender, and may have missed some on its way.
    WantAgain(Vec<String>),
    Unwant(String),
    Offer(Offer),
    /// One of the sender's clients has joined a group, or its reach has changed.
    Member(Membership),
    MemberLeft(u64),
    /// The member is to give back the flow that it was offered under this id.
    Recall(FlowId),
    Accept {
        offered: FlowId,
        mirror: FlowId,
    },
    Decline(FlowId),
    /// Takes back an offer.
    Retract(FlowId),
    /// The fastest that the sender's clients want the receiver's flow of this generation, from the
    /// message's stamp on. With no rate they want all of it, as they do until this comes.
    Demand {
        generation: u64,
        max_rate_hz: Option<f64>,
    },

    Ask(u64, Question),
    /// The answer will take a while.
    Wait(u64),
    Answer(u64, Answer),
    /// Names that the sender's clients publish.
    Holding(Vec<Holding>),
    /// The receiver's flow of this generation has lost its name.
    Yield(u64),

    /// The sender is stopping, so its clients are about to move.
    Draining,
    /// A client has just connected.
    Arrived {
        name: Arc<str>,
        instance: u64,
        #[serde(default)]
        session: Option<SessionId>,
    },
    Online(Vec<Arc<str>>),
    /// Whether all of a robot's connections to the sender are silent.
    Degraded(Arc<str>, bool),
    Offline(Arc<str>, Farewell),
    /// The connections here of a robot that both hubs have.
    Machines(Arc<str>, Vec<Report>),
    /// Each stands for all the sender's servers of its Operation.
    Serving(Vec<Serving>),
    NotServing(Arc<str>),
    /// Stamped with the call's origin. See also [`encode_call`].
    Call(OperationRequest),
    /// Keys whose latched values are to be dropped.
    Revoked(Vec<PublicKey>),
}

#[derive(Serialize, Deserialize)]
pub struct Offer {
    pub id: FlowId,
    pub flow: FlowOffer,
    pub instance: u64,
    pub age: Duration,
    /// The age of its latched value, if that is all that is left of it.
    pub retained: Option<Duration>,
    /// The key of a latched flow's publisher.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub author: Option<PublicKey>,
    /// It is for this member of a group alone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub member: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Membership {
    pub id: u64,
    pub group: Arc<str>,
    pub pattern: String,
    pub reliability: Option<Reliability>,
    pub reach: Reach,
    /// It may have been a member before, so what was kept for returning subscribers is its due.
    pub resume: bool,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Question {
    /// May this client publish?
    Claim(Bid),
    /// Does any flow match this pattern? See [`Question::exists`].
    Exists(String),
    /// Its answer comes after all that the peer had to say before.
    CaughtUp,
    /// What became of this call, which went on the connection that was welcomed at this time?
    Trace(CallId, Option<i64>),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Nothing,
    Found,
    Refused(Refusal),
    /// The bidder's identity has the name here, from a machine other than the one in the bid.
    OtherMachine,
    Traced(Trace),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Holding {
    pub name: Arc<str>,
    pub generation: u64,
    pub identity: Arc<str>,
    pub instance: u64,
    pub age: Duration,
    pub is_command: bool,
    /// A robot on the sender's own hub takes these commands.
    pub drives: bool,
    /// It was asked for or has won just now, so it is no commander coming back unasked.
    pub is_news: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub machine: Option<u64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Serving {
    pub operation: Arc<str>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub machine: Option<u64>,
    pub identity: Arc<str>,
    pub instance: u64,
    pub age: Duration,
    /// `None` from a hub whose calls end with their connections.
    #[serde(default)]
    pub session: Option<SessionId>,
    #[serde(default)]
    pub mode: ServeMode,
    /// Of the standbys, the lowest gets the calls.
    #[serde(default)]
    pub rank: u64,
    #[serde(default)]
    pub reach: Reach,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub others: Vec<Serving>,
}

impl Question {
    /// A reader from whom flows are hidden follows the pattern, as its name, role and any scope. A
    /// hub that cannot tell what it may see finds no valid pattern, and so answers no.
    pub fn exists(pattern: &Pattern, reader: Option<Actor>) -> Question {
        let mut text = pattern.to_string();
        if let Some(Actor { name, role, scope }) = reader {
            text += &format!(" {name} {role}");
            text.extend(scope.map(|scope| format!(" {scope}")));
        }
        Question::Exists(text)
    }

    pub fn parse_exists(text: &str, policy: &Policy) -> Option<(Pattern, Viewer)> {
        let mut words = text.split(' ');
        let pattern = Pattern::parse(words.next()?).ok()?;
        let Some(name) = words.next() else { return Some((pattern, Viewer::default())) };
        let role = words.next()?.parse().ok()?;
        let scope = words.next().map(str::parse).transpose().ok()?;
        Some((pattern, Viewer::new(policy, Actor { name, role, scope: scope.as_ref() })))
    }
}

impl LinkMessage {
    pub fn offer(now: Time, id: FlowId, flow: &Flow, start: Option<Start>) -> LinkMessage {
        let mut offer = FlowOffer { start, ..flow.offer() };
        offer.qos.lifetime = None;
        let granted = if flow.kind == PeerKind::Local { now } else { flow.granted };
        LinkMessage::Offer(Offer {
            id,
            flow: offer,
            instance: flow.publisher.map_or(0, |publisher| publisher.instance),
            age: now.since(granted),
            retained: flow.retained().map(|value| now.since(value.origin())),
            author: flow.author(),
            member: None,
        })
    }

    pub fn offer_to_member(id: FlowId, mut flow: FlowOffer, member: u64) -> LinkMessage {
        flow.qos.lifetime = None;
        let (age, member) = (Duration::ZERO, Some(member));
        LinkMessage::Offer(Offer {
            id,
            flow,
            instance: 0,
            age,
            retained: None,
            author: None,
            member,
        })
    }

    /// As many messages as a list needs.
    pub fn list<T: Clone>(list: &[T], wrap: fn(Vec<T>) -> LinkMessage) -> Vec<LinkMessage> {
        list.chunks(LIST_ENTRIES).map(|part| wrap(part.to_vec())).collect()
    }

    pub fn encode(&self, stamp: Time) -> Vec<u8> {
        StampedKind::Directory
            .wrap(stamp, &serde_json::to_vec(self).expect("its maps have simple keys"))
    }
}

/// A client's call, for a hub that has these features.
pub fn encode_call(mut request: OperationRequest, features: Features) -> Vec<u8> {
    let origin = Time::from_micros(request.origin_us);
    if !features.has(Feature::CallPayloads) {
        return LinkMessage::Call(request).encode(origin);
    }
    let params = request.params.take();
    let json = serde_json::to_vec(&request).expect("its keys are strings");
    params.attach_to(StampedKind::Call.wrap(origin, &json))
}

/// Reads a message of [`StampedKind::Call`].
pub fn parse_call(message: Bytes) -> Option<OperationRequest> {
    let (start, end) = (size_of::<Stamp>(), RawBody::end_of_head(&message, size_of::<Stamp>()));
    let mut request: OperationRequest = serde_json::from_slice(message.get(start..end)?).ok()?;
    request.params.detach_from(message, end).ok()?;
    Some(request)
}
