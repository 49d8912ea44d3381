//! The Operations that list and delete stored flows, named subscriptions and latched values.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::federation::calls::call_all;
use crate::engine::mailboxes::Mailboxes;
use crate::flow::name::Pattern;
use crate::hub::operations::Operation;
use crate::hub::stored::LatchedFlow;
use crate::hub::{HubCall, Input, Outcome};
use crate::store::{self, Change};
use crate::wire::control::{Refusal, RefusalCode};

/// So that a change stays small.
const NAMES_AT_ONCE: usize = 1000;
const HUB_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Query {
    /// By default, all.
    pub pattern: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Names {
    pub pattern: String,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Unsubscribe {
    /// It may be left out if only one client has a subscription of that name.
    #[serde(default)]
    pub client: Option<String>,
    pub name: String,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Unlatched {
    pub removed: BTreeSet<Arc<str>>,
    /// These stay, since their publishers are connected.
    pub open: BTreeSet<Arc<str>>,
    /// The other hubs that did not answer.
    #[serde(default)]
    pub silent_hubs: usize,
}

pub fn pattern(text: &str) -> Result<Pattern, Refusal> {
    Pattern::parse(text).map_err(|error| Refusal::new(RefusalCode::Invalid, error))
}

pub async fn flows(
    mailboxes: &Mailboxes,
    call: &HubCall,
    pattern: &Pattern,
) -> Result<Vec<store::listing::FlowRow>, Refusal> {
    let mut rows = mailboxes.store.ask(|it| store::Input::Flows(call.viewer.clone(), it)).await?;
    rows.retain(|row| pattern.covers(&row.name));
    Ok(rows)
}

pub async fn subscriptions(
    mailboxes: &Mailboxes,
    call: &HubCall,
) -> Result<Vec<store::listing::SubscriptionRow>, Refusal> {
    mailboxes.store.ask(|answer| store::Input::Subscriptions(call.viewer.clone(), answer)).await
}

/// Deletes what the caller can see of the matching flows.
pub async fn delete(mailboxes: &Mailboxes, call: &HubCall, names: Names) -> Outcome {
    let rows = flows(mailboxes, call, &pattern(&names.pattern)?).await?;
    for some in rows.chunks(NAMES_AT_ONCE) {
        let change = Change::Delete { flows: some.iter().map(|row| row.name.clone()).collect() };
        mailboxes.store.ask(|answer| store::Input::Change(change, answer)).await?;
    }
    let messages: u64 = rows.iter().map(|row| row.messages).sum();
    Ok(json!({ "flows": rows.len(), "messages": messages }))
}

pub async fn unsubscribe(mailboxes: &Mailboxes, call: &HubCall, which: Unsubscribe) -> Outcome {
    let Unsubscribe { client, name } = which;
    let mut rows = subscriptions(mailboxes, call).await?;
    rows.retain(|row| *row.name == name && client.as_ref().is_none_or(|it| *it == *row.client));
    let key = match &rows[..] {
        [row] => (row.client.clone(), row.name.clone()),
        [] => {
            let message = "there is no such subscription; see `flowhub stored subscriptions`";
            return Err(Refusal::new(RefusalCode::NoSuchFlow, message));
        }
        [row, ..] => {
            let message = format!(
                "{} clients have a subscription of that name; choose one, as in {}/{name}",
                rows.len(),
                row.client
            );
            return Err(Refusal::new(RefusalCode::Invalid, message));
        }
    };
    let result = json!({ "client": key.0, "name": key.1 });
    mailboxes.store.ask(|answer| store::Input::Change(Change::Unsubscribe { key }, answer)).await?;
    Ok(result)
}

/// Every hub that has served a value keeps a copy. The first round finds the names, so that only those
/// which the caller can see are removed.
pub async fn unlatch(mailboxes: &Mailboxes, call: &HubCall, Names { pattern }: Names) -> Outcome {
    let everywhere = async |names: &BTreeSet<Arc<str>>| {
        let order = (pattern.clone(), names.iter().cloned().collect());
        let mut found = unlatch_here(mailboxes, Clone::clone(&order)).await?;
        let answers =
            call_all(mailboxes, Operation::ShareUnlatch.name(), json!(order), HUB_TIMEOUT);
        let answers: Vec<(_, Option<Vec<_>>)> = answers.await;
        let silent_hubs = answers.iter().filter(|(_, answer)| answer.is_none()).count();
        found.extend(answers.into_iter().filter_map(|(_, answer)| answer).flatten());
        found.retain(|flow| call.viewer.sees_flow(&flow.name, &flow.originals));
        let open =
            BTreeSet::from_iter(found.iter().filter(|it| it.is_open).map(|it| it.name.clone()));
        let removed = found.into_iter().map(|it| it.name).filter(|it| !open.contains(it)).collect();
        Ok::<_, Refusal>(Unlatched { removed, open, silent_hubs })
    };
    let found = everywhere(&BTreeSet::new()).await?;
    let silent_hubs = everywhere(&found.removed).await?.silent_hubs;
    if mailboxes.backbone.is_none() {
        // So that the removal is on the disk before the operator is told of it.
        _ = mailboxes.store.ask(|answer| store::Input::Change(Change::CatchUp, answer)).await;
    }
    Ok(json!(Unlatched { silent_hubs, ..found }))
}

pub async fn unlatch_here(
    mailboxes: &Mailboxes,
    (text, names): (String, HashSet<Arc<str>>),
) -> Result<Vec<LatchedFlow>, Refusal> {
    let pattern = pattern(&text)?;
    mailboxes.ask_control(|reply| Input::Unlatch(pattern, names, reply)).await
}
