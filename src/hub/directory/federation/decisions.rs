//! What the federation may read of this hub, and what it asks of it.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::flow::name::Pattern;
use crate::hub::directory::calls::{Calls, Trace};
use crate::hub::directory::flows::{Flow, Flows, NewFlow};
use crate::hub::directory::link_message::{LinkMessage, Membership, Offer, Serving};
use crate::hub::directory::machines::{Reports, Waiting};
use crate::hub::directory::peers::Peers;
use crate::hub::directory::revocations::Revocations;
use crate::hub::directory::services::Services;
use crate::hub::directory::subscriptions::Subscriptions;
use crate::hub::directory::tables::RequestKey;
use crate::hub::directory::takeovers::{Claimant, Commanders, Refused, Takeovers};
use crate::hub::link::LinkCommand;
use crate::hub::message::{Command, ConnectionKey};
use crate::hub::policy::Policy;
use crate::identity::{PublicKey, Role};
use crate::time::Time;
use crate::wire::calls::{ResumeCall, SessionId};
use crate::wire::control::{
    Control, FlowClose, PublishRequest, Refusal, RequestId, ServeRequest, SubscribeRequest,
};
use crate::wire::frame::FlowId;
use crate::wire::hello::Farewell;

/// This hub at the time of an input. The federation changes it only by a [`Decision`].
#[derive(Clone, Copy)]
pub struct ThisHub<'a> {
    pub now: Time,
    pub is_draining: bool,
    pub peers: &'a Peers,
    pub flows: &'a Flows,
    pub takeovers: &'a Takeovers,
    pub commanders: &'a Commanders,
    pub revocations: &'a Revocations,
    pub subscriptions: &'a Subscriptions,
    pub services: &'a Services,
    pub calls: &'a Calls,
    pub policy: &'a Policy,
}

impl ThisHub<'_> {
    pub(super) fn is_wanted(self, name: &str) -> bool {
        let mut interests = self.subscriptions.matching(name).into_iter();
        interests.any(|interest| self.peers[interest.connection].is_client())
    }

    pub(super) fn has_robot_subscriber(self, name: &str) -> bool {
        self.subscriptions.subscribers(name, self.peers).any(|peer| peer.role == Role::Robot)
    }
}

/// A client's request that other hubs have a say in.
pub enum Request {
    /// With the full name.
    Publish(Arc<str>, PublishRequest),
    Subscribe(SubscribeRequest),
    /// It is parked among the calls.
    Call,
    /// With what other hubs know of the call.
    Resume(ResumeCall, Trace),
    Serve(ServeRequest),
}

pub struct Pending {
    pub key: RequestKey,
    pub request: Request,
    /// The links whose hubs have answered.
    pub answered: Vec<ConnectionKey>,
}

pub enum Decision {
    Command(usize, Command),

    Proceed(Pending),
    Refuse(Refused),
    /// The robot has the name on another hub, from another machine. To be reviewed at this time.
    Standby(Time, Waiting),
    /// Another hub's client claims the name of the flow of this generation.
    Contest(u64, Claimant),
    Unlist(u64),
    /// This client instance has a command name on another hub.
    RecordCommander(Arc<str>, u64),
    Revoke(Vec<PublicKey>),

    /// To be followed by `Federation::handle_mirror`.
    OpenMirror(NewFlow, Import),
    /// A flow that the interest matches does not cross to this hub.
    RefuseFlow(RequestKey, Arc<str>, Refusal),
    /// That hub has wanted these since this time.
    Subscribe {
        link: ConnectionKey,
        since: Time,
        patterns: Vec<(RequestId, Pattern)>,
        resume: bool,
    },
    Unsubscribe(RequestKey),
    /// A link has been heard for the first time.
    Greeted(ConnectionKey),
    Member(RequestKey, Pattern, Membership),
    /// That hub gives a flow to a member here, or wants it back.
    ImportShare(ConnectionKey, Offer),
    RecallShare(ConnectionKey, FlowId),
    /// A link is heard again.
    Heard(ConnectionKey),
    Accept(ConnectionKey, FlowId),
    ForgetExport(FlowId),
    /// How much another hub wants of the flow of this generation, by this delivery.
    Demand {
        generation: u64,
        delivery: FlowId,
        max_rate_hz: Option<f64>,
        since: Time,
    },

    /// A message about a call, of the kinds that clients send too.
    Call(ConnectionKey, Control),
    /// A server of another hub has the name of this service.
    ReplaceService(RequestKey, Serving),
    /// Other hubs' servers of this Operation have changed.
    Servers(Arc<str>),
    /// The link to the hub of these servers of an Operation has ended.
    ServersLost(ConnectionKey, Arc<str>, Vec<Serving>),
    /// A client has connected to that hub.
    Arrived(SessionId, ConnectionKey),

    /// The peer at this connection has made a newer one, here or to another hub.
    Replace(ConnectionKey),
    /// This run of a client has connected to another hub.
    Moved(Arc<str>, u64),
    /// The clients of this link's hub may be on their way to others.
    Silent(ConnectionKey),
    /// It has come online there, or has fallen silent, or is heard again.
    RobotOnline(Arc<str>),
    RobotOffline(Arc<str>, ConnectionKey, Farewell),
    Reports(Arc<str>, Reports),
}

/// The offer that a mirror is opened for.
pub struct Import {
    pub(super) link: ConnectionKey,
    pub(super) offered: FlowId,
    /// What it holds is older than what subscribers have had, so they get only its gap.
    pub(super) is_overtaken: bool,
}

#[derive(Default)]
pub struct Decisions(pub(super) VecDeque<Decision>);

impl Decisions {
    pub fn push(&mut self, decision: Decision) {
        self.0.push_back(decision);
    }

    pub fn command(&mut self, link: ConnectionKey, command: LinkCommand) {
        self.push(Decision::Command(link.id.shard(), Command::Link(link, command)));
    }

    /// For a message that has no ages.
    pub fn send(&mut self, link: ConnectionKey, message: &LinkMessage) {
        let command = Command::Send(link, message.encode(Time::NEVER));
        self.push(Decision::Command(link.id.shard(), command));
    }

    pub fn send_receipt(&mut self, link: ConnectionKey, receipt: Option<Control>) {
        let command = |receipt: Control| Command::Send(link, receipt.encode(FlowId::CONTROL));
        self.0.extend(receipt.map(|it| Decision::Command(link.id.shard(), command(it))));
    }

    pub fn send_at(&mut self, stamp: Time, link: ConnectionKey, message: &LinkMessage) {
        self.command(link, LinkCommand::Send(message.encode(stamp)));
    }

    /// Closes a flow, unless it has had data after `idle_since`.
    pub fn evict(&mut self, flow: &Flow, close: FlowClose, idle_since: Time) {
        let command = Command::Evict(flow.id, Box::new(close), idle_since);
        self.push(Decision::Command(flow.id.channel.shard(), command));
    }

    /// Closes a flow, and frees its name at once.
    pub fn close(&mut self, flow: &Flow, close: FlowClose) {
        self.push(Decision::Unlist(flow.generation));
        self.evict(flow, close, Time::NEVER);
    }
}
