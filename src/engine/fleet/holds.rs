//! Holds across a fleet. The bucket brings them to every hub in the end; a call to each hub brings
//! them at once, even without JetStream, and tells which robots have confirmed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use crate::engine::holds::Desk;
use crate::engine::mailboxes::Mailboxes;
use crate::hub::{Directory, HubCall, NodeId, Who};
use crate::registry::Placing;
use crate::wire::control::{Refusal, RefusalCode};

/// For hubs alone. It takes placings, and gives each held robot and whether it has confirmed.
pub const SHARE: &str = "/hub/holds/share";
const PATIENCE: Duration = Duration::from_secs(1);

impl Desk {
    pub(in crate::engine) async fn take_shared(
        self: &Arc<Self>,
        mailboxes: &Arc<Mailboxes>,
        call: &HubCall,
    ) -> Result<Value, Refusal> {
        let placings = serde_json::from_value(call.params.clone()).ok();
        let placings = placings.filter(|_| call.is_from_hub());
        let forbidden = || Refusal::new(RefusalCode::Forbidden, format!("only hubs call {SHARE}"));
        self.merge(mailboxes, placings.ok_or_else(forbidden)?).await?;
        Ok(json!(mailboxes.visit_directory(|directory, _| directory.held_robots()).await))
    }

    /// Tells the other hubs of the holds in force and of the release of `patterns`, and adds their
    /// held robots to `robots`. Gives the hubs that did not answer, whose robots are unconfirmed.
    pub(in crate::engine) async fn share(
        &self,
        mailboxes: &Arc<Mailboxes>,
        patterns: &[Who],
        robots: &mut BTreeMap<String, bool>,
    ) -> Result<Vec<NodeId>, Refusal> {
        let Some(outlet) = &mailboxes.fleet else { return Ok(Vec::new()) };
        let mut placings = self.placings().await?;
        let is_asked =
            |placing: &Placing| patterns.iter().any(|who| who.as_str() == placing.pattern);
        placings.retain(|placing| !placing.released || is_asked(placing));
        // A hub that had left may have rejoined the others, and been lost, while this one was away.
        let (answers, mut unreached) = tokio::join!(
            super::call_all(mailboxes, (SHARE, json!(placings)), PATIENCE),
            outlet.records.members_known_elsewhere(mailboxes, PATIENCE),
        );
        unreached.remove(&outlet.node_id);
        for (node, answer) in answers {
            unreached.remove(&node);
            let mut theirs: Option<BTreeMap<String, bool>> =
                answer.and_then(|it| serde_json::from_value(it).ok());
            if theirs.is_none() {
                unreached.insert(node);
                theirs = mailboxes
                    .visit_directory(move |directory, _| unconfirmed(directory, node))
                    .await;
            }
            for (name, is_confirmed) in theirs.into_iter().flatten() {
                *robots.entry(name).or_insert(true) &= is_confirmed;
            }
        }
        Ok(unreached.into_iter().collect())
    }
}

fn unconfirmed(directory: &Directory, node: NodeId) -> BTreeMap<String, bool> {
    directory.held_robots_on(node).map(|name| (name.to_string(), false)).collect()
}
