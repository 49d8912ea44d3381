//! From flows to a DDS topic.

use std::collections::BTreeMap;

use flowhub::{FlowInfo, Message, Received, SubscribeOptions, Subscriber};
use tokio::time::Instant;

use super::{LINGER, consoles, sleep_until};
use crate::bridge::{Bridge, Side};
use crate::dds::{Graph, Profile, Writer, cdr};
use crate::log::{Trouble, count_drops, note};
use crate::names::{self, Channel};
use crate::settings::Rule;

#[derive(Clone, Debug, PartialEq)]
pub struct Import {
    pub pattern: String,
    pub channel: Channel,
    pub profile: Profile,
    pub rule: Rule,
    pub side: Side,
}

impl Import {
    /// Ends, to be run again, when it falls out of use. A new writer has no stale history.
    pub async fn run(&self, bridge: &Bridge) -> anyhow::Result<()> {
        match self.side {
            Side::Console => self.show(bridge).await,
            Side::Robot if self.profile.latched && self.pattern.contains(names::FROM) => {
                consoles::latch(self, bridge, &self.subscribe(bridge).await?).await
            }
            Side::Robot => self.await_consoles(bridge).await,
        }
    }

    /// The topic is always there to be listed, and is carried only while a node subscribes.
    async fn show(&self, bridge: &Bridge) -> anyhow::Result<()> {
        let is_wanted = |graph: &Graph| !graph.readers(&self.channel.topic).is_empty();
        let writer = Writer::open(&bridge.domain, &self.channel, self.profile);
        loop {
            bridge.domain.until(is_wanted).await;
            let subscriber = self.subscribe(bridge).await?;
            writer.introduced().await;
            tokio::select! {
                outcome = self.pump(bridge, &subscriber, &writer, None) => outcome?,
                () = bridge.domain.until(|graph| !is_wanted(graph)) => {}
            }
            if self.profile.latched {
                return Ok(());
            }
        }
    }

    /// The robot's nodes see a publisher only while there is one.
    async fn await_consoles(&self, bridge: &Bridge) -> anyhow::Result<()> {
        let (subscriber, mut trouble) = (self.subscribe(bridge).await?, Trouble::default());
        loop {
            let flow = match subscriber.next_async().await? {
                Received::Opened(flow) if !self.is_own(bridge, &flow) => flow,
                Received::Refused(refusal) => {
                    trouble.report(&self.pattern, refusal);
                    continue;
                }
                _ => continue,
            };
            let writer = Writer::open(&bridge.domain, &self.channel, self.profile);
            writer.introduced().await;
            self.pump(bridge, &subscriber, &writer, Some(Received::Opened(flow))).await?;
        }
    }

    async fn subscribe(&self, bridge: &Bridge) -> Result<Subscriber, flowhub::Error> {
        let mut options = SubscribeOptions::new();
        if let Some(hertz) = self.rule.max_rate_hz.filter(|_| !self.profile.latched) {
            options = options.best_effort().max_rate(hertz);
        }
        if self.rule.class == Some(flowhub::Class::Telemetry) {
            options = options.best_effort();
        }
        options.want.ttl = self.rule.ttl;
        bridge.client.subscribe_with_async(&self.pattern, options).await
    }

    /// On a robot, until the flows have all been closed for a while.
    async fn pump(
        &self,
        bridge: &Bridge,
        subscriber: &Subscriber,
        writer: &Writer,
        mut next: Option<Received>,
    ) -> anyhow::Result<()> {
        // A latched flow that resumes does not repeat its last message, so its writer stays.
        let may_end = self.side == Side::Robot && !self.profile.latched;
        let (mut kept_by_flow, mut ends, mut trouble) = (BTreeMap::new(), None, Trouble::default());
        loop {
            next.iter().for_each(|received| self.report(received, &mut trouble));
            match next {
                Some(Received::Message(message)) if !self.is_own(bridge, &message.flow) => {
                    self.deliver(bridge, writer, &message).await
                }
                Some(Received::Opened(flow)) => {
                    kept_by_flow.insert(flow.name.clone(), flow.qos.keep_last as usize);
                    if self.profile.latched {
                        writer.keep_for_late_joiners(kept_by_flow.values().sum());
                    }
                    ends = None;
                }
                Some(Received::Closed(flow, _)) => {
                    kept_by_flow.remove(&flow.name);
                    ends = (may_end && kept_by_flow.is_empty()).then(|| Instant::now() + LINGER);
                }
                _ => {}
            }
            // A busy flow must not keep the other routes from this thread.
            tokio::task::consume_budget().await;
            next = tokio::select! {
                received = subscriber.next_async() => Some(received?),
                () = sleep_until(ends) => return Ok(()),
            };
        }
    }

    pub(super) async fn deliver(&self, bridge: &Bridge, writer: &Writer, message: &Message) {
        if let Some((action, _)) =
            self.channel.topic.strip_prefix("rt").and_then(names::action_part)
        {
            bridge.goals.answered(action).await;
        }
        if let Err(cause) = write(writer, &self.channel, message) {
            count_drops(&message.flow.name, cause, 1);
        }
    }

    /// Tells of a gap or a refusal.
    pub(super) fn report(&self, received: &Received, trouble: &mut Trouble) {
        match received {
            Received::Gap(gap) => match gap.count {
                Some(count) => count_drops(&gap.flow.name, "missed in the flow", count),
                None => note!("{gap}"),
            },
            Received::Refused(refusal) => trouble.report(&self.pattern, refusal),
            _ => {}
        }
    }

    /// Whether this robot's bridge publishes it, so that taking it in would make a loop.
    fn is_own(&self, bridge: &Bridge, flow: &FlowInfo) -> bool {
        self.side == Side::Robot
            && *flow.name == self.pattern
            && *flow.publisher == bridge.client.name()
    }
}

/// The error is why the message was dropped.
pub fn write(writer: &Writer, channel: &Channel, message: &Message) -> Result<(), &'static str> {
    if message.flow.schema.as_ref().is_some_and(|schema| schema.name != channel.type_name) {
        return Err("of another type than the topic");
    }
    cdr::is_cdr(&message.payload).then(|| writer.write(message.payload.clone())).ok_or(cdr::NOT_CDR)
}
