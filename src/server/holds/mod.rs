//! The Operations behind `flowhub hold` and `flowhub release`. Each takes [`Patterns`] and gives a
//! [`Report`].

mod report;
mod scoped;
mod unmatched;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;

pub use report::{Report, Standing};
pub use unmatched::Unmatched;

use super::federation::{Federation, calls};
use super::hold_store::{HoldStore, from_rows, new_placings};
use crate::hub::operations::Operation;
use crate::hub::{HubCall, IdentityPattern, Input, NodeId, Outcome};
use crate::registry::{Registry, RegistryError};
use crate::wire::control::{Refusal, RefusalCode};

/// For the other hubs to answer.
const TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Patterns {
    pub patterns: Vec<IdentityPattern>,
}

pub(super) async fn operate(
    store: &Arc<HoldStore>,
    federation: Option<&Federation>,
    operation: Operation,
    call: &HubCall,
) -> Outcome {
    let invalid = |message: String| Refusal::new(RefusalCode::Invalid, message);
    let params = Option::<Patterns>::deserialize(&call.params);
    let patterns = params.map_err(|error| invalid(error.to_string()))?.unwrap_or_default().patterns;
    let (scope, caller) = (call.viewer.scope(), &*call.caller);
    let patterns = match scope {
        Some(scope) => scoped::narrow(&patterns, scope, caller)?,
        None => patterns,
    };
    let mut saved = Ok(());
    match operation {
        Operation::Holds => {}
        _ if patterns.is_empty() => {
            return Err(invalid(r#"give the robots, as in {"patterns": ["amr-*"]}"#.into()));
        }
        Operation::Hold => {
            if scope.is_some() {
                scoped::check_room(&store.placed_by(caller).await?, &patterns)?;
            }
            saved = store.hold(&patterns, caller).await?;
        }
        _ if scope.is_some() => store.release_own(&patterns, caller).await?,
        _ => store.release(&patterns, caller).await?,
    }
    let holds = store.mailboxes.ask_control(Input::Holds).await?;
    let mut connected = store.mailboxes.ask_control(Input::HeldRobots).await?;
    let unreached_hubs = match federation {
        Some(federation) => share(federation, &patterns, &mut connected).await?,
        None => Vec::new(),
    };
    saved.map_err(|refusal| {
        let message = format!(
            "the hold is in force, but a restart of this hub would end it until it can be saved: \
             {refusal}"
        );
        Refusal { message, ..refusal }
    })?;
    let (asked, viewer) = (patterns.clone(), call.viewer.clone());
    let report = move |registry: &mut Registry| {
        Report::new(registry, holds, connected, &patterns, |name| viewer.sees_client(name))
    };
    let is_cut_off = federation.is_some_and(|federation| !federation.status.is_connected());
    let report = Report { unreached_hubs, is_cut_off, ..store.disk().run(report).await? };
    let report = match scope {
        Some(scope) => scoped::cut(report, scope, &asked, &store.placed_by(caller).await?),
        None => report,
    };
    match Unmatched::describe(&report.unmatched) {
        Some(message) if operation == Operation::Hold => Err(invalid(message)),
        _ => Ok(json!(report.seen_by(&call.viewer, &asked))),
    }
}

/// Tells the other hubs of the holds in force and of the release of `patterns`, which the bucket
/// would bring them only later, and adds their held robots to `robots`. Gives the hubs that did not
/// answer, whose robots are unconfirmed.
async fn share(
    federation: &Federation,
    patterns: &[IdentityPattern],
    robots: &mut BTreeMap<String, bool>,
) -> Result<Vec<NodeId>, Refusal> {
    let (mailboxes, mut placings) = (&federation.mailboxes, federation.holds.placings().await?);
    placings.retain(|it| !it.released || patterns.iter().any(|who| who.as_str() == it.pattern));
    // A hub that had left may have rejoined the others, and been lost, while this one was away.
    let (answers, mut unreached) = tokio::join!(
        calls::call_all(mailboxes, Operation::ShareHolds.name(), json!(placings), TIMEOUT),
        federation.members_known_elsewhere(TIMEOUT),
    );
    unreached.remove(&federation.status.node_id);
    for (node, answer) in answers {
        let theirs: BTreeMap<String, bool> = if let Some(theirs) = answer {
            unreached.remove(&node);
            theirs
        } else {
            unreached.insert(node);
            let names = mailboxes.ask_control(|reply| Input::HeldRobotsOn(node, reply)).await?;
            names.iter().map(|name| (name.to_string(), false)).collect()
        };
        for (name, is_confirmed) in theirs {
            *robots.entry(name).or_insert(true) &= is_confirmed;
        }
    }
    Ok(unreached.into_iter().collect())
}

/// Does what the Operation would, to the registry of a hub that is not running.
pub fn operate_on_disk(
    registry: &Registry,
    operation: Operation,
    patterns: &[IdentityPattern],
    by: &str,
) -> Result<Report, RegistryError> {
    match operation {
        Operation::Hold => _ = registry.holds().merge(&new_placings(patterns, by))?,
        Operation::Release => {
            registry.holds().remove(&Vec::from_iter(patterns.iter().map(ToString::to_string)))?
        }
        _ => {}
    }
    let members = registry.known_hubs().list()?.into_iter().filter(|(_, is_member)| *is_member);
    let holds = from_rows(registry.holds().list()?);
    let report = Report::new(registry, holds, BTreeMap::new(), patterns, |_| true)?;
    Ok(Report { unreached_hubs: members.map(|(node, _)| node).collect(), ..report })
}
