//! How far each flow has come, to compare with what the hub says that it has sent.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use crate::cli::listing;
use crate::hub::operations::Operation;
use crate::server::observer::clients;
use crate::server::observer::flows::{Query, Row};
use crate::time::Time;
use crate::{Client, FlowInfo, FlowState};

/// The flows that are open.
#[derive(Default)]
pub struct Progress(HashMap<Arc<str>, Position>);

struct Position {
    flow: Arc<FlowInfo>,
    /// Of the last message that came or was reported missing.
    sequence: u64,
    /// A message from after the stop has come, so no earlier one is still on its way.
    is_past_stop: bool,
}

/// What the hub says after the stop.
pub struct HubView {
    /// The matching flows that the recorder has a part in.
    flows: Vec<Row>,
    /// Publishers that it has not heard from since the stop.
    unheard: HashSet<Arc<str>>,
}

/// Why a flow is not known to be complete up to the stop.
#[derive(Debug, PartialEq)]
pub enum Shortfall {
    /// The hub has more of it for the recorder.
    Waiting,
    /// The hub has sent this many more best-effort messages than have come.
    Tail(u64),
    /// Its publisher has been silent since before the stop, and may have more.
    Unheard,
    /// Datagrams from its publisher have gone missing since its last message.
    TailInDoubt,
    /// The hub has given up hearing its publisher for now.
    Paused,
}

impl Shortfall {
    /// Whether waiting may end it.
    pub fn may_pass(&self) -> bool {
        matches!(self, Shortfall::Waiting | Shortfall::Unheard)
    }
}

impl Progress {
    pub fn open(&mut self, flow: &Arc<FlowInfo>) {
        let position = Position { flow: flow.clone(), sequence: 0, is_past_stop: false };
        self.0.insert(flow.name.clone(), position);
    }

    /// Gives the sequence that the flow had reached.
    pub fn close(&mut self, name: &str) -> u64 {
        self.0.remove(name).map_or(0, |position| position.sequence)
    }

    /// Gives the number of messages that this one passes over.
    pub fn advance(&mut self, name: &str, sequence: u64, is_past_stop: bool) -> u64 {
        let Some(position) = self.0.get_mut(name) else { return 0 };
        position.is_past_stop |= is_past_stop;
        sequence.saturating_sub(std::mem::replace(&mut position.sequence, sequence) + 1)
    }

    pub fn skip(&mut self, name: &str, count: u64) {
        self.0.get_mut(name).into_iter().for_each(|position| position.sequence += count);
    }

    pub fn has_best_effort(&self) -> bool {
        self.0.values().any(|position| !position.flow.qos.is_reliable())
    }

    pub fn is_past_stop(&self) -> bool {
        self.0.values().all(|position| position.is_past_stop)
    }

    /// `own` is the recorder's name.
    pub fn shortfalls(&self, view: &HubView, own: &str) -> Vec<(Arc<str>, Shortfall)> {
        let rows = &view.flows;
        let is_offered = |row: &&Row| {
            let mut hops = row.subscribers.iter();
            !self.0.contains_key(&row.name)
                && hops.any(|hop| *hop.name == *own && hop.state == FlowState::Negotiating)
        };
        let offered =
            rows.iter().filter(is_offered).map(|it| (it.name.clone(), Shortfall::Waiting));
        let by_name: HashMap<_, _> = rows.iter().map(|row| (&row.name, row)).collect();
        let open = self.0.iter().filter(|(_, position)| !position.is_past_stop);
        let behind = open.filter_map(|(name, position)| {
            let unheard =
                view.unheard.contains(&position.flow.publisher).then_some(Shortfall::Unheard);
            Some((name.clone(), position.shortfall(by_name.get(name).copied(), own).or(unheard)?))
        });
        behind.chain(offered).collect()
    }
}

impl Position {
    /// A flow with no row has ended at its source, and its close is still to come.
    fn shortfall(&self, row: Option<&Row>, own: &str) -> Option<Shortfall> {
        let Some(row) = row else { return Some(Shortfall::Waiting) };
        // Other processes may go by the recorder's name. Their sequences start later or end higher.
        let idle = row.subscribers.iter().filter(|hop| *hop.name == *own && hop.queued_bytes == 0);
        match idle.filter_map(|hop| hop.sent.checked_sub(self.sequence)).min() {
            Some(0) if row.state == FlowState::Paused => Some(Shortfall::Paused),
            Some(0) => row.tail_in_doubt.then_some(Shortfall::TailInDoubt),
            Some(tail) if !self.flow.qos.is_reliable() => Some(Shortfall::Tail(tail)),
            _ => Some(Shortfall::Waiting),
        }
    }
}

impl HubView {
    pub fn fetch(
        client: &Client,
        patterns: &[String],
        stop: Time,
        timeout: Duration,
    ) -> anyhow::Result<HubView> {
        let since_stop_ms = Time::now().since(stop).as_secs_f64() * 1e3;
        let connections = listing::fetch(client, Operation::Clients, json!({}), timeout)?.rows;
        // One that has been silent for longer has its flows paused.
        let unheard = connections.into_iter().filter(|row: &clients::Row| {
            let is_unheard =
                |it: &clients::Link| it.publications > 0 && it.silent_ms > since_stop_ms;
            row.state == clients::State::Connected && row.link.as_ref().is_some_and(is_unheard)
        });
        let mut flows = Vec::new();
        for pattern in patterns {
            let (pattern, name) = (Some(pattern.clone()), Some(client.name()));
            let query = Query { pattern, client: name, window_ms: Some(0), ..Query::default() };
            flows.extend(listing::fetch(client, Operation::Flows, json!(query), timeout)?.rows);
        }
        Ok(HubView { unheard: unheard.map(|row| row.name).collect(), flows })
    }
}
