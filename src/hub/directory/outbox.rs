//! What the directory's parts ask of the shards, and of whoever runs the directory.

use std::sync::Arc;

use serde_json::Value;

use super::tables::RequestKey;
use crate::hub::history::Record;
use crate::hub::link::{NodeId, Packet};
use crate::hub::message::{Command, ConnectionKey};
use crate::hub::stored::StoreRequest;
use crate::hub::viewer::Viewer;
use crate::identity::PublicKey;
use crate::ledger::Drops;
use crate::time::Time;
use crate::wire::control::{
    Control, FlowClose, OperationError, PublishResponse, Refusal, ServeResponse, SubscribeResponse,
};
use crate::wire::frame::FlowId;

/// Takes an answer back to whoever asked, who may have stopped waiting.
pub type Reply<T> = tokio::sync::oneshot::Sender<T>;
/// How a call of an Operation ends.
pub type Outcome = Result<Value, Refusal>;

pub enum Output {
    Command(usize, Command),
    /// To be answered with `Input::Answer`.
    Call(HubCall),
    /// For another hub.
    Packet(Packet),
    /// An R2R message from that node.
    R2r(NodeId, bytes::Bytes),
    /// For the history.
    Record(Box<Record>),
    Store(StoreRequest),
}

/// A call of one of the hub's own Operations, which the caller's role allows.
pub struct HubCall {
    pub id: u64,
    pub operation: Arc<str>,
    pub params: Value,
    pub caller: Arc<str>,
    /// The key that the caller has connected with. `None` for a hub.
    pub key: Option<PublicKey>,
    /// Such a call has been checked by the hub that makes it, and is not passed on again.
    pub is_from_hub: bool,
    pub viewer: Viewer,
    /// When the caller is told that it timed out.
    pub deadline: Time,
}

#[derive(Default)]
pub struct Outbox {
    pub outputs: Vec<Output>,
    pub drops: Drops,
}

impl Outbox {
    pub fn command(&mut self, shard: usize, command: Command) {
        self.outputs.push(Output::Command(shard, command));
    }

    pub fn record(&mut self, event: Record) {
        self.outputs.push(Output::Record(Box::new(event)));
    }

    pub fn send(&mut self, to: ConnectionKey, message: Control) {
        self.send_on(to, FlowId::CONTROL, message);
    }

    pub fn send_on(&mut self, to: ConnectionKey, flow: FlowId, message: Control) {
        self.command(to.id.shard(), Command::Send(to, message.encode(flow)));
    }

    /// Closes a flow, unless it has had data after `idle_since`.
    pub fn evict(&mut self, flow: FlowId, close: FlowClose, idle_since: Time) {
        self.command(flow.channel.shard(), Command::Evict(flow, Box::new(close), idle_since));
    }

    pub fn mark_held(&mut self, flow: FlowId, is_held: bool) {
        self.command(flow.channel.shard(), Command::MarkHeld(flow, is_held));
    }

    /// For an answer that no flow comes with.
    pub fn answer_subscriber(
        &mut self,
        to: RequestKey,
        refusal: Option<Refusal>,
        refused_flow: Option<Arc<str>>,
    ) {
        let response = SubscribeResponse { request: to.number, flow: None, refusal, refused_flow };
        self.send(to.connection, Control::SubscribeResponse(response));
    }

    pub fn refuse_publisher(&mut self, to: RequestKey, refusal: Refusal) {
        let (request, refusal) = (to.number, Some(refusal));
        let response = PublishResponse { request, refusal, ..PublishResponse::default() };
        self.send(to.connection, Control::PublishResponse(response));
    }

    pub fn answer_server(&mut self, to: RequestKey, refusal: Option<Refusal>) {
        let response = ServeResponse { request: to.number, refusal };
        self.send(to.connection, Control::ServeResponse(response));
    }

    pub fn refuse_caller(&mut self, to: RequestKey, operation: &str, error: Refusal) {
        let operation = operation.chars().take(255).collect();
        let failure = OperationError { request: to.number, operation, error, declined: false };
        self.send(to.connection, Control::OperationError(failure));
    }
}

#[cfg(test)]
impl Outbox {
    /// The control messages since the last call.
    pub fn take_messages(&mut self) -> Vec<(ConnectionKey, Control)> {
        let message = |output| match output {
            Output::Command(_, Command::Send(to, bytes)) => Some((to, Control::parse(&bytes)?.1)),
            _ => None,
        };
        self.outputs.drain(..).filter_map(message).collect()
    }
}
