//! The R2R node's Operations, and the questions that concern the nodes of other hubs.

use std::cmp::Reverse;
use std::time::Duration;

use serde_json::{Value, json};

use super::federation::calls;
use crate::engine::mailboxes::{Mailboxes, NodeInput, stopping};
use crate::hub::{HubCall, NodeId, Outcome, PeerCall};
use crate::r2r::node::{DEFAULT_LISTED_ALARMS, OPERATIONS, Visibility};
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

/// Runs one of this node's Operations, for a caller who is allowed to.
pub async fn operate(mailboxes: &Mailboxes, name: &str, params: Value) -> Outcome {
    if mailboxes.r2r.is_none() {
        let message = "R2R is off on this hub; start it with --r2r ADDR";
        return Err(Refusal::new(RefusalCode::NoSuchOperation, message));
    }
    if !OPERATIONS.contains(&name) {
        let message = format!("no one serves {name}; R2R has {}", OPERATIONS.join(", "));
        return Err(Refusal::new(RefusalCode::NoSuchOperation, message));
    }
    let answer = mailboxes.ask_r2r(|reply| NodeInput::Operation(name.into(), params, reply));
    answer.await.ok_or_else(stopping)?.map_err(|cause| Refusal::new(RefusalCode::Failed, cause))
}

/// As [`operate`], but on whichever hubs the call concerns, and within the caller's access rules.
/// `own` is this hub's node id, if it is joined to others.
pub async fn call(mailboxes: &Mailboxes, own: Option<NodeId>, call: &HubCall) -> Outcome {
    let mut params = call.params.clone();
    if call.viewer.scope().is_some() {
        check_scope(mailboxes, call).await?;
    }
    let view = Visibility::new(&call.operation, |flow| call.viewer.is_kept_from(flow));
    let Some(mut view) = view.filter(|_| call.viewer.is_restricted()) else {
        return route(mailboxes, own, call, params).await;
    };
    if named_unit(mailboxes, call).await.is_some_and(|unit| view.hides_unit(unit)) {
        let message = format!("an access rule hides this from {}", call.viewer.name());
        return Err(Refusal::new(RefusalCode::Forbidden, message));
    }
    view.widen(&mut params);
    loop {
        let mut answer = route(mailboxes, own, call, params).await?;
        let Some(after) = view.filter(&mut answer) else { return Ok(answer) };
        params = json!({ "after": after });
    }
}

/// A listing is filtered. Any other call must name a unit within the scope, and a unit that does
/// not exist gets the same answer as another's. Packages belong to the whole node.
async fn check_scope(mailboxes: &Mailboxes, call: &HubCall) -> Result<(), Refusal> {
    let name = &*call.operation;
    let is_listing = [FIND, ALARMS, "/r2r/units"].contains(&name);
    let is_own = |unit: Id| call.viewer.scope().is_some_and(|it| it.has_unit(&unit.to_string()));
    let is_allowed = if call.params["unit"].is_null() {
        is_listing && (call.params.is_object() || call.params.is_null())
    } else {
        (ROUTED.contains(&name) || name == "/r2r/upgrade_status")
            && named_unit(mailboxes, call).await.is_some_and(is_own)
    };
    if is_allowed {
        return Ok(());
    }
    let message =
        format!("{} may not call {name} so: that is outside its scope", call.viewer.name());
    Err(Refusal::new(RefusalCode::Forbidden, message))
}

async fn named_unit(mailboxes: &Mailboxes, call: &HubCall) -> Option<Id> {
    let unit = &call.params["unit"];
    mailboxes.ask_r2r(|it| NodeInput::UnitNamed(unit.clone(), it)).await.flatten().or(id_of(unit))
}

async fn route(
    mailboxes: &Mailboxes,
    own: Option<NodeId>,
    call: &HubCall,
    mut params: Value,
) -> Outcome {
    let name = &*call.operation;
    let is_list = [FIND, ALARMS].contains(&name);
    let members = params.as_object_mut().filter(|_| is_list);
    let may_be_partial = members.and_then(|members| members.remove("partial")) == Some(json!(true));
    let spans_hubs = is_list && params["unit"].is_null();
    if call.is_from_hub && spans_hubs && mailboxes.r2r.is_none() {
        return Ok(json!([]));
    }
    let Some(own) = own.filter(|_| !call.is_from_hub) else {
        return operate(mailboxes, name, params).await;
    };

    let node = id_of(&params["unit"]).map(Id::node_number).filter(|node| ![0, own].contains(node));
    if let Some(node) = node.filter(|_| ROUTED.contains(&name)) {
        let call = PeerCall { node, operation: name.into(), params, deadline: call.deadline };
        return calls::call(mailboxes, call).await;
    }
    let mut list = match operate(mailboxes, name, params.clone()).await? {
        Value::Array(list) if spans_hubs => list,
        answer => return Ok(answer),
    };
    let limit = params["limit"].as_u64().unwrap_or(DEFAULT_LISTED_ALARMS.into());
    let patience = LISTING_PATIENCE.min(call.deadline.since(Time::now()) / 2);
    let (others, silent) = ask_others(mailboxes, name, params, patience).await;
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
pub async fn find_units(mailboxes: &Mailboxes, token: Token, function: Function) {
    let params = json!({ "function": function });
    let (found, silent) = ask_others(mailboxes, FIND, params, QUERY_PATIENCE).await;
    let units = found.iter().filter_map(|unit| id_of(&unit["id"])).collect();
    let silent = silent.into_iter().filter_map(|node| Id::of_node(node).ok()).collect();
    mailboxes.tell_r2r(NodeInput::Found { token, function, units, silent });
}

/// The other hubs' lists joined, and the hubs that gave none.
async fn ask_others(
    mailboxes: &Mailboxes,
    operation: &str,
    params: Value,
    patience: Duration,
) -> (Vec<Value>, Vec<NodeId>) {
    let (mut entries, mut silent) = (Vec::new(), Vec::new());
    for (node, answer) in calls::call_all::<Vec<_>>(mailboxes, operation, params, patience).await {
        match answer {
            Some(list) => entries.extend(list),
            None => silent.push(node),
        }
    }
    (entries, silent)
}

/// An ID is written as a number or as text.
fn id_of(json: &Value) -> Option<Id> {
    json.as_str().map_or_else(|| json.to_string(), Into::into).parse().ok()
}
