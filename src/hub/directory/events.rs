//! What the directory gives to the history, in its words, and who reads the history as a flow.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::flows::Flow;
use super::held_back::HeldBack;
use super::peers::{Peer, Peers};
use super::subscriptions::Subscriptions;
use crate::flow::name::{Pattern, segments};
use crate::hub::history::{self, Kind, Record};
use crate::hub::message::{ConnectionKey, LastCounts};
use crate::hub::policy::Policy;
use crate::hub::viewer::Viewer;
use crate::identity::{Role, check_name};
use crate::ledger::Drops;
use crate::time::Time;
use crate::wire::control::{Refusal, StopReport};

/// A report that takes longer than this has waited for its link.
const USUAL_DELAY: Duration = Duration::from_millis(150);

/// The connections that have subscribed to a pattern which may match their flow of events.
#[derive(Default)]
pub struct Readers(BTreeMap<ConnectionKey, Arc<str>>);

impl Readers {
    pub fn handle_interest(&mut self, client: &Peer, pattern: &Pattern) {
        if pattern.covers(history::FLOW) || pattern.covers(&own_flow(&client.name)) {
            self.0.insert(client.key, client.name.clone());
        }
    }

    /// Gives the flow of its identity's own, if no other connection may read that.
    pub fn forget(&mut self, key: ConnectionKey) -> Option<String> {
        let name = self.0.remove(&key)?;
        (!self.0.values().any(|other| *other == name)).then(|| own_flow(&name))
    }

    /// Each flow that is wanted, with all those who would get it.
    pub fn by_flow(
        &self,
        peers: &Peers,
        subscriptions: &Subscriptions,
        policy: &Policy,
    ) -> BTreeMap<String, Vec<Viewer>> {
        let mut flows = BTreeMap::<_, Vec<_>>::new();
        for reader in self.0.keys().map(|&key| &peers[key]) {
            let name = policy.history_flow(reader.actor());
            let mut interests = subscriptions.interests().of(reader.key);
            if interests.any(|it| it.1.pattern.covers(&name))
                && reader.denial(policy, &name, &[]).is_none()
            {
                flows.entry(name).or_default().push(Viewer::new(policy, reader.actor()));
            }
        }
        flows
    }
}

fn own_flow(reader: &str) -> String {
    format!("{}/{reader}", history::FLOW)
}

pub fn of_connection(kind: Kind, client: &Peer) -> Record {
    Record { role: Some(client.role), ..Record::new(kind, client.name.clone()) }
}

/// An event on a flow or Operation is about the robot under whose name that lies, if it `is_one`.
/// Otherwise it is about whoever brought it about.
pub fn on_name(kind: Kind, name: &str, by: &Arc<str>, is_one: impl Fn(&str) -> bool) -> Record {
    let robot = segments(name).next().filter(|it| check_name(it).is_ok() && is_one(it));
    Record::new(kind, robot.map_or_else(|| by.clone(), Arc::from)).by(by.clone()).on(name)
}

pub fn refusal(client: &Peer, refusal: &Refusal) -> Record {
    Record::new(Kind::Refused, client.name.clone()).because(refusal.code).saying(refusal)
}

/// `None` for a flow that no client of this hub has published. A replay's name can show what only
/// the readers of its originals may know.
pub fn closed_flow(
    flow: &Flow,
    last: LastCounts,
    held: Option<HeldBack>,
    peers: &Peers,
) -> Option<Record> {
    let publisher = peers.get(flow.publisher?.connection).filter(|it| it.is_client())?;
    let LastCounts { close, received, drops: parts, .. } = last;
    let mut drops: Drops = held.map(|held| held.drops()).unwrap_or_default();
    parts.iter().flatten().for_each(|part| drops += part);
    let is_robot = |name: &str| flow.is_command() || peers.robots_named(name).next().is_some();
    let event = on_name(Kind::FlowClosed, &flow.name, &publisher.name, is_robot);
    let event = match close.cause {
        Some(cause) => event.because(cause),
        None => event.because(close.reason),
    };
    flow.originals().is_empty().then(|| Record {
        received: Some(received),
        drops: drops.iter().map(|(reason, count)| (reason.name().into(), count)).collect(),
        ..close.message.iter().fold(event, Record::saying)
    })
}

/// `made` is when the client made the report. Only an operator stands in for another robot.
pub fn stop(now: Time, made: Time, client: &Peer, report: StopReport, policy: &Policy) -> Record {
    let StopReport { flow, reason, age_ms } = report;
    let age = now.since(made) + Duration::from_millis(age_ms.into());
    let stands_in = client.role == Role::Operator && client.denial(policy, &flow, &[]).is_none();
    let event = on_name(Kind::Stop, &flow, &client.name, |_| stands_in).because(reason).ago(age);
    if age <= USUAL_DELAY {
        return event;
    }
    event.saying(format!(
        "word of it took {} ms to reach the hub, so the link was down or slow",
        age.as_millis()
    ))
}
