//! Puts names to a slow path that a shard has found, for the log and for the commander.

use super::flows::Flow;
use super::outbox::Outbox;
use super::peers::{Peer, PeerKind};
use crate::flow::name::segments;
use crate::hub::history::{Kind, Record};
use crate::hub::message::Command;
use crate::hub::policy::Policy;
use crate::identity::Role;
use crate::wire::control::FlowWarning;
use crate::wire::qos::Qos;

pub fn slow_path(
    flow: &Flow,
    subscriber: &Peer,
    mut warning: Box<FlowWarning>,
    publisher: Option<&Peer>,
    policy: &Policy,
    out: &mut Outbox,
) {
    // A slow observer is no concern of the commander's.
    if subscriber.role == Role::Observer {
        return;
    }
    let named = (flow.identity.as_deref().unwrap_or_default(), Role::Operator).into();
    let local = publisher.filter(|peer| peer.is_client());
    let commander = local.map_or(named, Peer::actor);
    // The scope of another hub's client is not known here, and has only the flow's robot for sure.
    let may_name = local.is_some() || segments(&flow.name).next() == Some(&subscriber.name);
    if subscriber.is_client() && may_name && policy.hiding(commander, &subscriber.name).is_none() {
        warning.message += &format!(" for {}", subscriber.name);
    }
    // The commander's own hub is the one whose rules count.
    if let Some(needed) = warning.ttl_needed.filter(|_| flow.kind == PeerKind::Client)
        && let Ok((grant, _)) =
            policy.grant_publisher(commander, &flow.name, &Qos::command().ttl(needed))
        && grant.ttl < Some(needed)
    {
        warning.message += &format!(
            "; first allow it in the hub's configuration, with a [[qos]] rule that has \
             names = \"{}\", class = \"command\" and max_ttl = \"{}ms\"",
            flow.name,
            needed.as_millis()
        );
    }
    let (commander, to) = (commander.name, &*subscriber.name);
    tracing::warn!(flow = %flow.name, commander, to, why = warning.message, "commands expire on the way");
    let robot = if subscriber.is_client() { to } else { segments(&flow.name).next().unwrap_or(to) };
    let event = Record::new(Kind::Expired, robot).on(&flow.name).because("path_too_slow");
    out.record(event.saying(&warning.message));
    out.command(flow.id.channel.shard(), Command::Warn(flow.id, warning));
}
