//! What operators are shown of the store.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rusqlite::{Connection, Result};
use serde::{Deserialize, Serialize};

use super::archive::Archive;
use super::entry::Key;
use super::settings::Settings;
use crate::hub::Viewer;
use crate::hub::history::Timestamp;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub messages: u64,
    pub bytes: u64,
    pub max_bytes: u64,
    pub flows: usize,
    pub subscriptions: usize,
    /// Those that retention is about to overtake, or has.
    pub subscriptions_behind: usize,
    /// What a joined hub has on its disk and JetStream has yet to take.
    pub spooled_bytes: u64,
    /// Why it takes or passes on no messages, while it does not.
    pub problem: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FlowRow {
    pub name: Arc<str>,
    /// That of its newest message, as are the position and the time.
    pub publisher: Arc<str>,
    pub messages: u64,
    pub bytes: u64,
    pub position: u64,
    pub newest: Timestamp,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SubscriptionRow {
    pub client: Arc<str>,
    pub name: Arc<str>,
    pub pattern: String,
    pub position: u64,
    /// Whether a program is reading it on this hub.
    pub connected: bool,
    pub last_active: Timestamp,
    /// When the oldest message that it has not finished was stored.
    pub waiting_since: Option<Timestamp>,
    /// How near retention is to that message, from 0 to 1.
    pub retention_used: f64,
    /// The messages that were deleted before it had finished with them.
    pub missed: u64,
}

/// One row for each name.
pub(super) fn flows(archive: &Archive, viewer: &Viewer) -> Vec<FlowRow> {
    let mut rows: BTreeMap<&str, FlowRow> = BTreeMap::new();
    for flow in archive.log.flows.values() {
        let about = &flow.description;
        if !viewer.sees_flow(&about.name, &about.originals) {
            continue;
        }
        let (name, publisher) = (about.name.clone(), about.publisher.clone());
        let (position, newest) = (flow.position, Timestamp(flow.time));
        let new = FlowRow { name, publisher, messages: 0, bytes: 0, position, newest };
        let row = rows.entry(&about.name).or_insert_with(|| new.clone());
        let (messages, bytes) = (row.messages + flow.messages, row.bytes + flow.bytes);
        *row =
            FlowRow { messages, bytes, ..if position > row.position { new } else { row.clone() } };
    }
    let hide = |mut row: FlowRow| {
        if !viewer.sees_client(&row.publisher) {
            row.publisher = crate::hub::history::HIDDEN.into();
        }
        row
    };
    rows.into_values().map(hide).collect()
}

/// A viewer from whom anything is hidden is shown its own, and those of the clients that it sees
/// to what it may read.
pub(super) fn subscriptions(
    sql: &Connection,
    archive: &mut Archive,
    viewer: &Viewer,
    connected: &BTreeSet<Key>,
    (now, settings): (i64, &Settings),
) -> Result<Vec<SubscriptionRow>> {
    let mut found = Vec::new();
    for (key, subscription) in &mut archive.subscriptions.all {
        let pattern = subscription.selection.pattern.to_string();
        if *key.0 != *viewer.name()
            && !(viewer.sees_client(&key.0) && viewer.sees_flow(&pattern, &[]))
        {
            continue;
        }
        let oldest = subscription.oldest_waiting(sql, &archive.log)?.filter(|head| {
            let flow = archive.log.flows.get(&head.flow).map(|it| &it.description);
            !viewer.is_restricted()
                || flow.is_some_and(|it| viewer.sees_flow(&it.name, &it.originals))
        });
        let row = SubscriptionRow {
            client: key.0.clone(),
            name: key.1.clone(),
            pattern,
            position: subscription.position,
            connected: connected.contains(key),
            last_active: Timestamp(subscription.time),
            waiting_since: oldest.map(|head| Timestamp(head.time)),
            retention_used: 0.0,
            missed: subscription.missed_count(sql, |flow| viewer.sees_flow(flow, &[]))?,
        };
        found.push((row, oldest));
    }
    let finish = |(row, oldest): (SubscriptionRow, Option<_>)| {
        let nearness = oldest.map_or(0.0, |head| archive.nearness(head, now, settings));
        SubscriptionRow { retention_used: (nearness * 1000.0).round() / 1000.0, ..row }
    };
    Ok(found.into_iter().map(finish).collect())
}
