//! Puts names to the trouble that shards find with flows, for the log and for commanders.

use super::Directory;
use crate::flow::Fault;
use crate::hub::message::Command;
use crate::identity::Role;
use crate::wire::control::FlowWarning;
use crate::wire::frame::FlowId;

impl Directory {
    pub(super) fn log_fault(&mut self, source: FlowId, fault: Fault) {
        if let Some(flow) = self.flows.on_channel(source.channel) {
            let publisher = flow.identity.as_deref();
            tracing::warn!(flow = %flow.name, publisher, why = %fault, "a publisher broke a rule");
        }
    }

    /// `id` is the subscriber's hop. A slow observer is no concern of the commander's.
    pub(super) fn handle_slow_path(&mut self, id: FlowId, mut warning: Box<FlowWarning>) {
        let delivery = self.deliveries.get(id.channel).filter(|found| found.epoch == id.epoch);
        let Some(delivery) = delivery else { return };
        let subscriber = self.clients.get(&delivery.interest.0);
        let subscriber = subscriber.filter(|client| client.role != Role::Observer);
        let Some((flow, subscriber)) = self.flows.get(delivery.generation).zip(subscriber) else {
            return;
        };
        if !subscriber.is_link {
            warning.message += &format!(" for {}", subscriber.name);
        }
        tracing::warn!(
            flow = %flow.name,
            commander = flow.identity.as_deref(),
            why = warning.message,
            "commands expire on the way; the commander can ask for a longer TTL, up to the \
             max_ttl of a QoS rule"
        );
        self.command(flow.id.channel.shard(), Command::Warn(flow.id, warning));
    }
}
