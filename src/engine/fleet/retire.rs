//! The Operation behind `flowhub retire`. A dead hub looks the same as one that is cut off with
//! its robots, so only an operator can say that a hold need not reach it.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::engine::mailboxes::Mailboxes;
use crate::hub::{Directory, HubCall, NodeId};
use crate::wire::control::{Refusal, RefusalCode};

/// It takes a [`Request`] and gives a [`Report`].
pub const OPERATION: &str = "/hub/retire";
/// For hubs alone. It takes a node id and a `Step`, and gives a `View`.
pub const SHARE: &str = "/hub/retire/share";
const PATIENCE: Duration = Duration::from_secs(3);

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
enum Step {
    Look,
    Forget,
}

/// What one hub knows of the hub to be retired.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum View {
    Unknown,
    Linked,
    Gone,
}

pub async fn operate(mailboxes: &Arc<Mailboxes>, call: &HubCall) -> Result<Value, Refusal> {
    let invalid = |message: String| Refusal::new(RefusalCode::Invalid, message);
    let Request { node_id: node } = Request::deserialize(&call.params)
        .map_err(|error| invalid(format!(r#"{error}; give the hub, as in {{"node_id": 2}}"#)))?;
    let Some(outlet) = &mailboxes.fleet else {
        return Err(invalid("this hub is in no fleet, since it runs without --nats".into()));
    };
    if node == outlet.node_id {
        return Err(invalid(format!("this is hub {node}; stop it, and it leaves the fleet")));
    }
    if !outlet.is_connected() {
        let message = "this hub is cut off from its fleet, so every other looks lost to it; \
                       try again once it is back, or on another hub";
        return Err(Refusal::new(RefusalCode::Failed, message));
    }
    let mut unreached_hubs = Vec::new();
    for step in [Step::Look, Step::Forget] {
        let mut views = vec![(outlet.node_id, take_step(mailboxes, node, step).await)];
        let answers = super::call_all(mailboxes, (SHARE, json!((node, step))), PATIENCE).await;
        let others = answers.into_iter().filter(|(hub, _)| *hub != node);
        views.extend(others.map(|(hub, it)| (hub, it.and_then(|it| View::deserialize(it).ok()))));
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
    tracing::warn!(by = %call.caller, "retired hub {node} from the fleet");
    Ok(json!(Report { unreached_hubs }))
}

pub async fn take_shared(mailboxes: &Mailboxes, call: &HubCall) -> Result<Value, Refusal> {
    let params = Deserialize::deserialize(&call.params).ok().filter(|_| call.is_from_hub());
    let forbidden = || Refusal::new(RefusalCode::Forbidden, format!("only hubs call {SHARE}"));
    let (node, step) = params.ok_or_else(forbidden)?;
    Ok(json!(take_step(mailboxes, node, step).await))
}

async fn take_step(mailboxes: &Mailboxes, node: NodeId, step: Step) -> Option<View> {
    let visit = move |directory: &mut Directory, _| {
        if step == Step::Forget {
            directory.retire_hub(node);
        }
        match (directory.knows_hub(node), directory.has_link_to(node)) {
            (false, _) => View::Unknown,
            (true, true) => View::Linked,
            (true, false) => View::Gone,
        }
    };
    mailboxes.visit_directory(visit).await
}
