//! Calls of other hubs' own Operations. The caller's role is not checked there.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::engine::mailboxes::Mailboxes;
use crate::hub::{Input, NodeId, Outcome, PeerCall, PeerState};
use crate::time::Time;
use crate::wire::control::{Refusal, RefusalCode};

/// The call goes out at once, and not when its outcome is awaited.
pub fn call(mailboxes: &Mailboxes, call: PeerCall) -> impl Future<Output = Outcome> + use<> {
    let (node, deadline) = (call.node, call.deadline);
    let answer = mailboxes.ask_control(|reply| Input::CallHub(Box::new(call), reply));
    async move {
        match tokio::time::timeout(deadline.since(Time::now()), answer).await {
            Ok(Ok(outcome)) => outcome,
            _ => {
                Err(Refusal::new(RefusalCode::Timeout, format!("hub {node} did not reply in time")))
            }
        }
    }
}

/// Calls every other hub at once. One that is not heard just now is not waited for.
pub async fn call_all<T: DeserializeOwned>(
    mailboxes: &Mailboxes,
    operation: &str,
    params: Value,
    timeout: Duration,
) -> Vec<(NodeId, Option<T>)> {
    let (deadline, mut calls) = (Time::now() + timeout, Vec::new());
    for peer in mailboxes.ask_control(Input::Peers).await.unwrap_or_default() {
        let (node, operation, params) = (peer.node_id, operation.into(), params.clone());
        let start = || call(mailboxes, PeerCall { node, operation, params, deadline });
        calls.push((node, is_heard(peer.state).then(start)));
    }
    let mut answers = Vec::new();
    for (node, call) in calls {
        let answer = async { serde_json::from_value(call?.await.ok()?).ok() };
        answers.push((node, answer.await));
    }
    answers
}

pub fn is_heard(state: PeerState) -> bool {
    matches!(state, PeerState::Linked | PeerState::Slow)
}
