//! The node in a fleet: messages for other nodes, and questions that concern them.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::{Input, Mailbox, operate};
use crate::engine::fleet;
use crate::engine::mailboxes::{ControlInput, Mailboxes};
use crate::hub::{Directory, HubCall, NodeId};
use crate::r2r::node::{Control, DEFAULT_LISTED_ALARMS, Visibility};
use crate::r2r::{Function, Id, Token};
use crate::time::Time;
use crate::wire::control::{Refusal, RefusalCode};

const FIND: &str = "/r2r/find";
const ALARMS: &str = "/r2r/alarms";
/// Those that go to the hub of the unit whose ID they name.
const ROUTED: [&str; 5] = [ALARMS, "/r2r/configure", "/r2r/delete", "/r2r/get", "/r2r/set"];
/// Past this, a hub has not answered a unit's function query.
const QUERY_PATIENCE: Duration = Duration::from_secs(1);
/// The same for an operator's listing, which may be long.
const LISTING_PATIENCE: Duration = Duration::from_secs(5);

impl Mailbox {
    /// False if too many are waiting. The message's sender then repeats it.
    pub fn take_foreign(&self, from: NodeId, message: bytes::Bytes) -> bool {
        let Ok(permit) = self.foreign_room.clone().try_acquire_owned() else { return false };
        self.tell(Input::Visit(Box::new(move |control, now| {
            control.handle_foreign(now, from, &message);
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

/// Answers a request from another node, on a hub with R2R off.
pub fn refuse_foreign(mailboxes: &Mailboxes, from: NodeId, message: &[u8]) {
    if let Some(reply) = crate::r2r::node::refuse_foreign(message) {
        mailboxes.tell_control(ControlInput::Visit(Box::new(move |directory, now| {
            directory.send_r2r(now, from, &reply);
        })));
    }
}

/// As [`operate`], but on whichever hubs the call concerns, and within the caller's access rules.
pub async fn operate_in_fleet(
    mailboxes: &Arc<Mailboxes>,
    call: &HubCall,
) -> Result<Value, Refusal> {
    let mut params = call.params.clone();
    let view = Visibility::new(&call.operation, |flow| call.viewer.is_denied_by_rule(flow));
    let Some(mut view) = view.filter(|_| call.viewer.is_restricted()) else {
        return route(mailboxes, call, params).await;
    };
    let named = params["unit"].clone();
    let unit = match &mailboxes.r2r {
        Some(node) => node.visit(move |control, _| control.unit_named(named)).await.flatten(),
        None => None,
    };
    if unit.or(id_of(&params["unit"])).is_some_and(|unit| view.hides_unit(unit)) {
        let message = format!("an access rule hides this from {}", call.viewer.name());
        return Err(Refusal::new(RefusalCode::Forbidden, message));
    }
    view.widen(&mut params);
    loop {
        let mut answer = route(mailboxes, call, params).await?;
        let Some(after) = view.filter(&mut answer) else { return Ok(answer) };
        params = json!({ "after": after });
    }
}

async fn route(
    mailboxes: &Arc<Mailboxes>,
    call: &HubCall,
    mut params: Value,
) -> Result<Value, Refusal> {
    let name = &*call.operation;
    let fleet_wide = [FIND, ALARMS].into_iter().find(|&wide| wide == name);
    let members = params.as_object_mut().filter(|_| fleet_wide.is_some());
    let may_be_partial = members.and_then(|members| members.remove("partial")) == Some(json!(true));
    let fleet_wide = fleet_wide.filter(|_| params["unit"].is_null());
    if call.is_from_hub() && fleet_wide.is_some() && mailboxes.r2r.is_none() {
        return Ok(json!([]));
    }
    let Some(own) = mailboxes.fleet.as_ref().filter(|_| !call.is_from_hub()) else {
        return operate(mailboxes, name, params).await;
    };

    let node =
        id_of(&params["unit"]).map(Id::node_number).filter(|node| ![0, own.node_id].contains(node));
    if let Some(node) = node.filter(|_| ROUTED.contains(&name)) {
        return fleet::call(mailboxes, node, (name, params), call.deadline).await;
    }
    let (name, mut list) = match (fleet_wide, operate(mailboxes, name, params.clone()).await?) {
        (Some(name), Value::Array(list)) => (name, list),
        (_, answer) => return Ok(answer),
    };
    let limit = params["limit"].as_u64().unwrap_or(DEFAULT_LISTED_ALARMS.into());
    let patience = LISTING_PATIENCE.min(call.deadline.since(Time::now()) / 2);
    let (others, silent) = ask_others(mailboxes, (name, params), patience).await;
    if !silent.is_empty() && !may_be_partial {
        let hubs: Vec<_> = silent.iter().map(NodeId::to_string).collect();
        let message = format!(
            "the list is not whole, since hub {} did not answer; \"partial\": true gives the rest",
            hubs.join(" and hub ")
        );
        return Err(Refusal::new(RefusalCode::Timeout, message));
    }
    list.extend(others);
    if name == ALARMS {
        list.sort_by_key(|alarm| Reverse(alarm["unix_micros"].as_i64()));
        list.truncate(limit as usize);
    }
    Ok(list.into())
}

/// Answers a unit's function query.
pub(super) async fn answer_query(mailboxes: Arc<Mailboxes>, token: Token, function: Function) {
    let query = (FIND, json!({ "function": function }));
    let (found, silent) = ask_others(&mailboxes, query, QUERY_PATIENCE).await;
    let units: Vec<Id> = found.iter().filter_map(|unit| id_of(&unit["id"])).collect();
    let silent: Vec<Id> = silent.into_iter().filter_map(|node| Id::of_node(node).ok()).collect();
    if let Some(mailbox) = &mailboxes.r2r {
        let answer = move |control: &mut Control, now| {
            control.answer_query(now, token, &function, units, &silent);
        };
        mailbox.visit(answer).await;
    }
}

/// The other hubs' lists joined, and the hubs that gave none.
async fn ask_others(
    mailboxes: &Arc<Mailboxes>,
    call: (&'static str, Value),
    patience: Duration,
) -> (Vec<Value>, Vec<NodeId>) {
    let (mut entries, mut silent) = (Vec::new(), Vec::new());
    for (node, answer) in fleet::call_all(mailboxes, call, patience).await {
        match answer {
            Some(Value::Array(list)) => entries.extend(list),
            _ => silent.push(node),
        }
    }
    (entries, silent)
}

/// An ID is written as a number or as text.
fn id_of(json: &Value) -> Option<Id> {
    json.as_str().map_or_else(|| json.to_string(), Into::into).parse().ok()
}
