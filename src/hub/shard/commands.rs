//! Carries out the directory's commands.

use super::batch::ShardMessage;
use super::{Shard, Timer};
use crate::flow::Payload;
use crate::hub::message::Command;
use crate::time::Time;
use crate::wire::control::{CloseCause, CloseReason, FlowClose};

impl Shard {
    pub fn handle_command(&mut self, now: Time, command: Command) {
        match command {
            Command::Transmit(path, datagram) => self.outbox().push_copy(path, true, &datagram),
            Command::Accept(acceptance) => self.accept(now, &acceptance),
            Command::Send(key, message) => {
                if let Some(connection) = self.connections.touch_open(key) {
                    connection.session.send_encoded_control(now, message);
                }
            }
            Command::Handled(key, cost) => {
                if self.connections.touch_open(key).is_some() {
                    self.return_control_credit(now, key.id, cost);
                }
            }
            Command::Close(key, farewell) => {
                if self.connections.touch_open(key).is_some() {
                    self.close_connection(now, key.id, farewell);
                }
            }
            Command::OpenSource(source) => self.open_source(now, &source),
            Command::Evict(flow, close, idle_since) => {
                self.evict_idle(now, flow, *close, idle_since)
            }
            Command::Publish(flow, payload) => {
                if let Some(source) = self.source(flow) {
                    source.published += 1;
                    self.endpoint.ledger.published += 1;
                    self.forward(now, flow, now, &Payload::Shared(payload));
                }
            }
            Command::Attach(source, attachment) => self.attach(now, source, attachment),
            Command::Replay(attachment, latched) => self.replay(now, *attachment, latched),
            Command::Activate(flow) => {
                let id = self.endpoint.connection_of(flow);
                if let Some(connection) = id.and_then(|id| self.connections.touch(id)) {
                    connection.session.acknowledge_publish(now, flow);
                }
            }
            Command::Cut(flow, close) => {
                self.post(now, flow.channel.shard(), ShardMessage::Cut(flow, close))
            }
            Command::Warn(flow, warning) => self.warn(now, flow, &warning),
            Command::MarkHeld(flow, held) => {
                self.source(flow).into_iter().for_each(|source| source.is_held = held);
            }
            Command::Allow(key, allowance) => self.allow(key, &allowance),
            Command::Link(key, command) => self.handle_link_command(now, key, command),
            Command::Drain(deadline) => {
                self.drain_by = Some(deadline);
                let close = FlowClose::new(CloseReason::SessionDegraded)
                    .because(CloseCause::HubShutdown)
                    .saying("the hub is shutting down");
                for slot in self.sources.slots() {
                    if let Some(flow) = self.sources.get(slot).map(|source| source.id) {
                        self.evict(now, flow, close.clone());
                    }
                }
                self.wheel.insert(now, Timer::Drain);
            }
        }
    }
}
