//! Finds the flows whose clients leave their negotiation unfinished.
//!
//! A flow's time runs only while its client could answer. So a slow link, a blackout or a long
//! line of other negotiations costs an honest client nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::flow::FlowState;
use crate::hub::message::ConnectionKey;
use crate::session::{Endpoint, Session};
use crate::time::Time;
use crate::wire::control::{CloseReason, FlowClose};
use crate::wire::frame::FlowId;

pub const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(10);

/// For a client that takes no control message at all. A long one on a slow link needs this.
const STALL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Negotiations(BTreeMap<ConnectionKey, Open>);

struct Open {
    /// In the order in which the client was told of them.
    flows: Vec<Negotiation>,
    /// Those that the client has said it will answer later.
    deferred: Vec<FlowId>,
    /// When the client made the oldest of the control messages that came since the last check.
    oldest_origin: Time,
    /// How far the client has confirmed the control stream.
    confirmed: u64,
    confirmed_since: Time,
}

struct Negotiation {
    flow: FlowId,
    /// The client has the hub's part once it has confirmed the control stream this far.
    position: Option<u64>,
    /// When the client was first seen to have it.
    told: Time,
    counts_from: Time,
}

impl Negotiations {
    /// True if the connection needs a timer for [`check`](Negotiations::check).
    pub fn start(&mut self, now: Time, key: ConnectionKey, flow: FlowId) -> bool {
        let none = || Open {
            flows: Vec::new(),
            deferred: Vec::new(),
            oldest_origin: Time::NEVER,
            confirmed: 0,
            confirmed_since: now,
        };
        let flows = &mut self.0.entry(key).or_insert_with(none).flows;
        flows.push(Negotiation { flow, position: None, told: Time::NEVER, counts_from: now });
        flows.len() == 1
    }

    pub fn defer(&mut self, key: ConnectionKey, flow: FlowId) {
        if let Some(open) = self.0.get_mut(&key).filter(|it| it.deferred.len() < it.flows.len()) {
            open.deferred.push(flow);
        }
    }

    pub fn handle_control(&mut self, key: ConnectionKey, origin: Time) {
        if let Some(open) = self.0.get_mut(&key) {
            open.oldest_origin = open.oldest_origin.min(origin);
        }
    }

    pub fn forget(&mut self, key: ConnectionKey) {
        self.0.remove(&key);
    }

    pub fn has(&self, key: ConnectionKey) -> bool {
        self.0.contains_key(&key)
    }

    /// The flows that have run out of time. `all` are all of the connection's flows.
    pub fn check(
        &mut self,
        now: Time,
        key: ConnectionKey,
        session: &Session,
        all: &BTreeSet<FlowId>,
        endpoint: &Endpoint,
    ) -> Vec<FlowId> {
        let Some(Open { flows, deferred, oldest_origin, confirmed, confirmed_since }) =
            self.0.get_mut(&key)
        else {
            return Vec::new();
        };
        let oldest_origin = std::mem::replace(oldest_origin, Time::NEVER);
        if *confirmed != session.control_confirmed() || !session.is_connected() {
            (*confirmed, *confirmed_since) = (session.control_confirmed(), now);
        }
        let mut is_excused = !session.is_connected() || session.is_receiving_control();
        // A client takes a flow to its end before it accepts the next of that name.
        let is_draining =
            std::cell::LazyCell::new(|| all.iter().any(|&it| is_draining(endpoint, it)));
        let mut expired = Vec::new();
        deferred.sort_unstable();
        flows.retain_mut(|it| {
            if !is_negotiating(endpoint, it.flow) || deferred.binary_search(&it.flow).is_ok() {
                // The client is working through them in order.
                is_excused = true;
                return false;
            }
            if confirmed >= it.position.get_or_insert(session.control_queued()) {
                it.told = it.told.min(now);
            }
            // The answer is behind whatever the client wrote before it was asked.
            let is_queued = oldest_origin <= it.told;
            if is_excused
                || it.told >= now
                || is_queued
                || (it.flow.channel.is_to_client() && *is_draining)
            {
                it.counts_from = now;
            }
            let has_expired = now >= it.counts_from + TIMEOUT
                || (it.told > now && now >= *confirmed_since + STALL);
            expired.extend(has_expired.then_some(it.flow));
            !has_expired
        });
        deferred.clear();
        if flows.is_empty() {
            self.forget(key);
        }
        expired
    }
}

/// For a flow that has run out of time.
pub fn expiry() -> FlowClose {
    let message = format!("the client did not finish negotiating it within {TIMEOUT:?}");
    FlowClose::new(CloseReason::FlowExpired).saying(message)
}

fn is_negotiating(endpoint: &Endpoint, flow: FlowId) -> bool {
    let slot = flow.channel.slot();
    let found = match flow.channel.is_to_client() {
        true => endpoint.outbound.get(slot).map(|it| (it.id, it.state)),
        false => endpoint.inbound.get(slot).map(|it| (it.id, it.state)),
    };
    found == Some((flow, FlowState::Negotiating))
}

/// Whether a subscriber is still being sent a flow that has ended.
fn is_draining(endpoint: &Endpoint, flow: FlowId) -> bool {
    let outbound = endpoint.outbound.get(flow.channel.slot()).filter(|found| found.id == flow);
    outbound.is_some_and(|it| it.state != FlowState::Negotiating && it.finish.is_some())
}
