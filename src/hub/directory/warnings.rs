//! Puts names to the trouble that shards find with flows, for the log and for commanders.

use super::flows::Flow;
use super::outbox::Outbox;
use super::peers::Peer;
use crate::flow::Fault;
use crate::hub::message::Command;
use crate::identity::Role;
use crate::wire::control::FlowWarning;

pub fn log_fault(flow: &Flow, fault: Fault) {
    let publisher = flow.identity.as_deref();
    tracing::warn!(flow = %flow.name, publisher, why = %fault, "a publisher broke a rule");
}

pub fn slow_path(flow: &Flow, subscriber: &Peer, mut warning: Box<FlowWarning>, out: &mut Outbox) {
    // A slow observer is no concern of the commander's.
    if subscriber.role == Role::Observer {
        return;
    }
    if subscriber.is_client() {
        warning.message += &format!(" for {}", subscriber.name);
    }
    tracing::warn!(
        flow = %flow.name,
        commander = flow.identity.as_deref(),
        why = warning.message,
        "commands expire on the way; the commander can ask for a longer TTL, up to the \
         max_ttl of a QoS rule"
    );
    out.command(flow.id.channel.shard(), Command::Warn(flow.id, warning));
}
