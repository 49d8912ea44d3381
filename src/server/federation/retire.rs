//! The Operation behind `flowhub retire`. A dead hub looks the same as one that is cut off with
//! its robots, so only an operator can say that a hold need not reach it.
//! It takes a [`Request`] and gives a [`Report`].

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::calls::call_all;
use super::status::Status;
use crate::engine::mailboxes::Mailboxes;
use crate::hub::operations::Operation;
use crate::hub::{HubCall, Input, NodeId, Outcome};
use crate::wire::control::{Refusal, RefusalCode};

const TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Request {
    pub node_id: NodeId,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    /// The other hubs that did not answer, and so may still wait for the retired one.
    pub unreached_hubs: Vec<NodeId>,
}

/// Every hub looks before any forgets, so that a refusal changes nothing.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Step {
    Look,
    Forget,
}

/// What one hub knows of the hub to be retired.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum View {
    Unknown,
    Linked,
    Gone,
}

pub(crate) async fn operate(mailboxes: &Mailboxes, status: &Status, call: &HubCall) -> Outcome {
    let invalid = |message: String| Refusal::new(RefusalCode::Invalid, message);
    let Request { node_id: node } = Request::deserialize(&call.params)
        .map_err(|error| invalid(format!(r#"{error}; give the hub, as in {{"node_id": 2}}"#)))?;
    if node == status.node_id {
        return Err(invalid(format!("this is hub {node}; stop it, and it leaves the federation")));
    }
    if !status.is_connected() {
        let message = "this hub is cut off from its federation, so every other looks lost to it; \
                       try again once it is back, or on another hub";
        return Err(Refusal::new(RefusalCode::Failed, message));
    }
    let (share, mut unreached_hubs) = (Operation::ShareRetirement.name(), Vec::new());
    for step in [Step::Look, Step::Forget] {
        let mut views = vec![(status.node_id, Some(take_step(mailboxes, node, step).await?))];
        views.extend(call_all(mailboxes, share, json!((node, step)), TIMEOUT).await);
        views.retain(|(hub, _)| *hub != node);
        if let Some((hub, _)) = views.iter().find(|(_, view)| *view == Some(View::Linked)) {
            let message = format!(
                "hub {hub} still has a link to hub {node}; stop hub {node}, or if it has just \
                 died, wait until `flowhub stats` shows it as lost"
            );
            return Err(Refusal::new(RefusalCode::Failed, message));
        }
        if views.iter().all(|(_, view)| *view != Some(View::Gone)) {
            return Err(invalid(format!("no hub {node} is known; `flowhub stats` lists the hubs")));
        }
        unreached_hubs = views.iter().filter(|it| it.1.is_none()).map(|it| it.0).collect();
    }
    tracing::warn!(by = %call.caller, "retired hub {node} from the federation");
    Ok(json!(Report { unreached_hubs }))
}

pub(crate) async fn take_step(
    mailboxes: &Mailboxes,
    node: NodeId,
    step: Step,
) -> Result<View, Refusal> {
    if step == Step::Forget {
        mailboxes.tell_control(Input::RetireHub(node));
    }
    Ok(match mailboxes.ask_control(|reply| Input::HasLinkTo(node, reply)).await? {
        None => View::Unknown,
        Some(true) => View::Linked,
        Some(false) => View::Gone,
    })
}
