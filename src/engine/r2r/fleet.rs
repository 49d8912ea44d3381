//! The node in a fleet: messages for other nodes, and questions that concern them.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::{Input, Mailbox, operate};
use crate::engine::fleet;
use crate::engine::mailboxes::Mailboxes;
use crate::hub::{Directory, HubCall, NodeId};
use crate::r2r::{Function, Id, Token};
use crate::time::Time;
use crate::wire::control::Refusal;

const FIND: &str = "/r2r/find";
/// Those that go to the hub of the unit whose ID they name.
const ROUTED: [&str; 5] = ["/r2r/alarms", "/r2r/configure", "/r2r/delete", "/r2r/get", "/r2r/set"];
/// Past this, a query is answered without the hubs that are late.
const FIND_PATIENCE: Duration = Duration::from_secs(1);

impl Mailbox {
    /// False if too many are waiting. The message's sender then repeats it.
    pub fn take_foreign(&self, from: NodeId, message: bytes::Bytes) -> bool {
        let Ok(permit) = self.foreign_room.clone().try_acquire_owned() else { return false };
        self.tell(Input::Visit(Box::new(move |control, _| {
            control.handle_foreign(from, &message);
            drop(permit);
        })));
        true
    }

    /// Passes messages to their nodes' hubs, and hands back those that have no way there.
    pub(super) fn send_foreign(
        &self,
        directory: &mut Directory,
        now: Time,
        mut messages: Vec<(NodeId, Vec<u8>)>,
    ) {
        messages.retain(|(node, message)| !directory.send_r2r(now, *node, message));
        if !messages.is_empty() {
            let judge = |(node, message)| (message, directory.knows_hub(node));
            let messages: Vec<_> = messages.into_iter().map(judge).collect();
            self.tell(Input::Visit(Box::new(|control, _| {
                for (message, node_exists) in messages {
                    control.handle_unroutable(message, node_exists);
                }
            })));
        }
    }
}

/// As [`operate`], but on whichever hubs the call concerns.
pub async fn operate_in_fleet(
    mailboxes: &Arc<Mailboxes>,
    call: &HubCall,
) -> Result<Value, Refusal> {
    let (name, params) = (&*call.operation, call.params.clone());
    let Some(own) = mailboxes.fleet.as_ref().filter(|_| !call.is_from_hub()) else {
        return operate(mailboxes, name, params).await;
    };

    let node =
        id_of(&params["unit"]).map(Id::node_number).filter(|node| ![0, own.node_id].contains(node));
    if let Some(node) = node.filter(|_| ROUTED.contains(&name)) {
        return fleet::call(mailboxes, node, (name, params), call.deadline).await;
    }
    match operate(mailboxes, name, params.clone()).await? {
        Value::Array(mut found) if name == FIND => {
            found.extend(find_elsewhere(mailboxes, params).await);
            Ok(found.into())
        }
        answer => Ok(answer),
    }
}

/// Answers a unit's function query.
pub(super) async fn answer_query(mailboxes: Arc<Mailboxes>, token: Token, function: Function) {
    let found = find_elsewhere(&mailboxes, json!({ "function": function })).await;
    let units = found.iter().filter_map(|unit| id_of(&unit["id"]));
    let units: Vec<Id> = units.collect();
    if let Some(mailbox) = &mailboxes.r2r {
        mailbox.visit(move |control, now| control.answer_query(now, token, &function, units)).await;
    }
}

async fn find_elsewhere(mailboxes: &Arc<Mailboxes>, params: Value) -> Vec<Value> {
    let answers = fleet::call_all(mailboxes, (FIND, params), FIND_PATIENCE).await;
    let lists = answers
        .into_iter()
        .filter_map(|(_, answer)| serde_json::from_value::<Vec<Value>>(answer?).ok());
    lists.flatten().collect()
}

/// An ID is written as a number or as text.
fn id_of(json: &Value) -> Option<Id> {
    json.as_str().map_or_else(|| json.to_string(), Into::into).parse().ok()
}
