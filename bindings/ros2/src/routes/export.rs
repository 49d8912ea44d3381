//! From a DDS topic to a flow. Whatever the flow cannot take yet waits in a queue of ROS's depth,
//! and the oldest is shed.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use flowhub::{
    Class, DropReason, Error, FlowState, PublishOptions, Publisher, Qos, RefusalCode, Schema,
};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::LINGER;
use super::latched::Latched;
use crate::bridge::Bridge;
use crate::dds::{Graph, Guid, Profile, Reader, Sample, User};
use crate::definitions::schema;
use crate::log::{count_drops, note};
use crate::names::{self, Channel};
use crate::settings::{MAX_DEPTH, Rule};

/// How many messages of each writer wait for the flow, where DDS does not tell. It is ROS's default.
const DEFAULT_DEPTH: usize = 10;
/// How many messages a latched flow keeps, where DDS does not tell or there are several writers.
const DEFAULT_KEEP: usize = 256;
/// Latched types of which only the last message counts.
const STATE_TYPES: [&str; 5] = [
    "action_msgs/msg/GoalStatusArray",
    "nav2_msgs/msg/Costmap",
    "nav_msgs/msg/OccupancyGrid",
    "sensor_msgs/msg/Image",
    "sensor_msgs/msg/PointCloud2",
];
/// The most that waits in the queue, apart from the newest message.
const QUEUE_BYTES: usize = 64 << 20;

/// A robot that is back from an outage must not act on goals that are minutes old.
const INBOUND_TTL: Duration = Duration::from_secs(30);
/// How long a topic is still read once no one wants it.
const AUDIENCE_LINGER: Duration = Duration::from_secs(2);
const IDLE_CHECK: Duration = Duration::from_millis(500);
const BACKLOG_CHECK: Duration = Duration::from_millis(20);
/// How long a console's first messages wait for the robot's definition, and for its subscription.
const ANSWER_TIME: Duration = Duration::from_secs(1);
/// How many consoles of one identity can publish a robot's topic.
const MAX_NAMESAKES: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub struct Export {
    pub channel: Channel,
    pub profile: Profile,
    pub flow: String,
    pub destination: Destination,
    pub rule: Rule,
    pub writers: Writers,
}

/// What a route needs to know of its topic's writers. The flow is opened anew when it changes.
#[derive(Clone, Debug, PartialEq)]
pub struct Writers {
    /// How many messages each keeps, if that is known.
    depth: Option<usize>,
    /// How many a late joiner should get from them all, if that is known.
    latched: Option<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Destination {
    /// Whoever subscribes. The topic is read only while someone does.
    Audience,
    /// A robot's topic, whose nodes are known to want it.
    Robot { robot: String, topic: String },
}

/// Most latched topics have one writer that keeps one message, and DDS may not announce that.
#[derive(Clone, Copy, PartialEq)]
enum Probe {
    /// It can show once the writer has written a second message.
    Due,
    /// The flow keeps only this writer's last message.
    OnlyLastOf(Guid),
    Done,
}

struct Outlet<'a> {
    route: &'a Export,
    flow: String,
    options: PublishOptions,
    publisher: Publisher,
    probe: Probe,
    queue: VecDeque<(Guid, Bytes, Instant)>,
    latched: Option<Latched<Guid>>,
}

impl Writers {
    pub fn new(channel: &Channel, profile: Profile, writers: &[User]) -> Writers {
        let depths = writers.iter().map(|writer| writer.depth);
        let announced = depths.reduce(|first, second| Some(first?.max(second?))).flatten();
        let is_state = profile.latched && STATE_TYPES.contains(&&*channel.type_name);
        let depth = announced.map(|depth| depth.min(MAX_DEPTH)).or(is_state.then_some(1));
        Writers { depth, latched: depth.filter(|_| profile.latched && writers.len() <= 1) }
    }
}

impl Export {
    /// How many messages of each writer wait for the flow.
    fn depth(&self) -> usize {
        let usual = match self.profile.latched {
            true if self.rule.max_rate_hz.is_some() => 1,
            true => self.writers.depth.unwrap_or(DEFAULT_KEEP),
            false => self.writers.depth.unwrap_or(DEFAULT_DEPTH),
        };
        self.rule.depth.unwrap_or(usual)
    }

    /// How many messages a late joiner gets. Too many does less harm than too few.
    fn keep(&self) -> usize {
        let unknown = self.writers.depth.unwrap_or(0).max(DEFAULT_KEEP);
        self.rule.depth.or(self.writers.latched).unwrap_or(unknown)
    }

    fn qos(&self) -> Qos {
        let Profile { reliable, latched, lifespan, .. } = self.profile;
        // A latched flow's last message must arrive, so a rate only slows it.
        let is_reliable = match self.rule.class {
            Some(class) => class == Class::Reliable,
            None => latched || (reliable && self.rule.max_rate_hz.is_none()),
        };
        let mut qos = if is_reliable { Qos::reliable() } else { Qos::telemetry() };
        if latched {
            qos = qos.latched().keep_last(self.keep() as _);
            qos.ttl = None;
        } else if self.destination != Destination::Audience {
            qos.ttl = qos.ttl.or(Some(INBOUND_TTL));
        }
        qos.ttl = lifespan.map(|it| it.max(Duration::from_millis(1))).or(qos.ttl);
        self.rule.adjust(qos)
    }

    pub async fn run(&self, bridge: &Bridge) -> anyhow::Result<()> {
        match &self.destination {
            Destination::Audience => self.serve_audience(bridge).await,
            Destination::Robot { robot, topic } => tokio::select! {
                outcome = self.feed_robot(bridge, robot, topic) => outcome,
                () = self.deserted(bridge), if self.profile.latched => Ok(()),
            },
        }
    }

    /// Waits until the topic's publishers have come and gone, and their latched values with them.
    async fn deserted(&self, bridge: &Bridge) {
        let is_published = |graph: &Graph| !graph.writers(&self.channel.topic).is_empty();
        bridge.domain.until(is_published).await;
        loop {
            bridge.domain.until(|graph| !is_published(graph)).await;
            if timeout(LINGER, bridge.domain.until(is_published)).await.is_err() {
                return;
            }
        }
    }

    /// Ends, to be run again, whenever the flow should be opened anew.
    async fn serve_audience(&self, bridge: &Bridge) -> anyhow::Result<()> {
        let definition = bridge.definitions.find(&self.channel).await;
        let schema = schema(&self.channel.type_name, definition.as_deref());
        let mut outlet = self.open(bridge, &self.flow, schema).await?;
        let serve = async {
            loop {
                match outlet.publisher.wait_subscribed_async(Duration::from_secs(3600)).await {
                    Err(Error::Timeout) => continue,
                    outcome => outcome?,
                }
                let mut reader = Reader::open(&bridge.domain, &self.channel, self.profile);
                outlet.pump(bridge, &mut reader).await?;
                // What the hub has kept would go out of date. A new flow clears it.
                if self.profile.latched {
                    return anyhow::Ok(());
                }
            }
        };
        tokio::select! {
            outcome = serve => outcome,
            () = bridge.definitions.find_eventually(&self.channel), if definition.is_none() => {
                Ok(())
            }
        }
    }

    async fn feed_robot(&self, bridge: &Bridge, robot: &str, topic: &str) -> anyhow::Result<()> {
        let mut reader = Reader::open(&bridge.domain, &self.channel, self.profile);
        // A publisher may come, write and go before the graph shows it.
        let first = tokio::select! {
            () = bridge.domain.until(|graph| !graph.writers(&self.channel.topic).is_empty()) => None,
            sample = reader.next() => Some(sample),
        };
        let schema = robots_schema(bridge, robot, topic, &self.channel.type_name).await;
        let mut outlet = self.open(bridge, &self.flow, schema.clone()).await?;
        _ = outlet.publisher.wait_subscribed_async(ANSWER_TIME).await;
        first.into_iter().for_each(|sample| outlet.push(sample));
        // Another console of this identity displaces this one, which then takes the next name.
        for number in 2..=MAX_NAMESAKES {
            match outlet.pump(bridge, &mut reader).await {
                Err(Error::FlowClosed { .. }) => {}
                Err(error) if error.code() == Some(RefusalCode::NameHeld) => {}
                outcome => return Ok(outcome?),
            }
            outlet = self.open(bridge, &format!("{}_{number}", self.flow), schema.clone()).await?;
        }
        anyhow::bail!("too many consoles publish it under one identity")
    }

    async fn open(&self, bridge: &Bridge, flow: &str, schema: Schema) -> Result<Outlet<'_>, Error> {
        let options = PublishOptions::new(self.qos()).schema(schema);
        let publisher = bridge.client.publisher_async(flow, options.clone()).await?;
        publisher.status().changes.iter().for_each(|change| note!("{flow}: {change}"));
        // Messages with a lifespan, such as logs, are events and must not be repeated.
        let holds_state = self.profile.latched && self.profile.lifespan.is_none();
        let latched = holds_state.then(|| Latched::new(self.keep()));
        let is_known = self.rule.depth.or(self.writers.depth).is_some();
        let probe = if holds_state && !is_known { Probe::Due } else { Probe::Done };
        Ok(Outlet {
            route: self,
            flow: flow.into(),
            options,
            publisher,
            probe,
            queue: VecDeque::new(),
            latched,
        })
    }
}

impl Outlet<'_> {
    /// Until the flow has had no audience for a while, if it is for an audience.
    async fn pump(&mut self, bridge: &Bridge, reader: &mut Reader) -> Result<(), Error> {
        let (qos, mut last_wanted) = (self.route.qos(), Instant::now());
        loop {
            let status = self.publisher.status();
            status.error.map_or(Ok(()), Err)?;
            let is_active = status.state == FlowState::Active;
            if status.subscribed || !is_active {
                last_wanted = Instant::now();
            } else if self.route.destination == Destination::Audience
                && last_wanted.elapsed() > AUDIENCE_LINGER
            {
                self.shed(self.queue.len(), DropReason::NoSubscriber);
                return Ok(());
            }
            // During an outage the library would keep the oldest messages, and ROS the newest.
            let is_open = (is_active && status.subscribed) || !qos.is_reliable();
            if is_open {
                self.publish_queued(bridge, qos.ttl)?;
            }
            self.trim(match is_active && !status.subscribed {
                true => DropReason::NoSubscriber,
                false => DropReason::QueueFull,
            });

            let front = self.queue.front().map(|(_, payload, _)| payload.clone());
            let check = if front.is_some() && is_active { BACKLOG_CHECK } else { IDLE_CHECK };
            let sample = tokio::select! {
                biased;
                sent = self.publisher.publish_async(front.clone().unwrap_or_default()),
                    if is_open && front.is_some() => self.handle_sent(bridge, sent).map(|()| None)?,
                sample = reader.next() => Some(sample),
                _ = self.publisher.wait_subscribed_async(IDLE_CHECK), if !status.subscribed => None,
                () = sleep(check) => None,
            };
            if let Some(sample) = sample {
                self.fit_flow(bridge, &sample).await?;
                self.push(sample);
            }
        }
    }

    /// Has the flow keep as many messages as the writers do, from this sample on.
    async fn fit_flow(&mut self, bridge: &Bridge, sample: &Sample) -> Result<(), Error> {
        let (channel, writer) = (&self.route.channel, sample.id.writer);
        let keep = match self.probe {
            Probe::Due if sample.id.number > 1 => {
                self.probe = Probe::Done;
                let is_only_last = Reader::holds_only_last(&bridge.domain, channel, writer).await;
                if !is_only_last || bridge.domain.graph().writers(&channel.topic).len() != 1 {
                    return Ok(());
                }
                self.probe = Probe::OnlyLastOf(writer);
                1
            }
            Probe::OnlyLastOf(only) if only != writer => {
                self.probe = Probe::Due;
                self.route.keep()
            }
            _ => return Ok(()),
        };
        _ = self.publisher.flush_async(ANSWER_TIME).await;
        self.publisher.close();
        self.options.qos = self.options.qos.keep_last(keep as u32);
        self.publisher = bridge.client.publisher_async(&self.flow, self.options.clone()).await?;
        // The new flow starts empty, so other writers' values go again.
        let (graph, before) = (bridge.domain.graph(), self.latched.replace(Latched::new(keep)));
        for (other, payload) in before.into_iter().flat_map(Latched::into_values) {
            if other != writer && graph.has_writer(&channel.topic, other) {
                self.queue.push_front((other, payload, Instant::now()));
            }
        }
        Ok(())
    }

    fn push(&mut self, sample: Sample) {
        self.count(DropReason::Lost, sample.missed);
        self.queue.push_back((sample.id.writer, sample.payload, Instant::now()));
    }

    fn publish_queued(&mut self, bridge: &Bridge, ttl: Option<Duration>) -> Result<(), Error> {
        let is_expired = |queued: &Instant| ttl.is_some_and(|ttl| queued.elapsed() > ttl);
        let expired = self.queue.iter().take_while(|(.., queued)| is_expired(queued)).count();
        self.shed(expired, DropReason::Expired);
        while let Some((_, payload, _)) = self.queue.front() {
            match self.publisher.try_publish(payload) {
                Err(Error::Full) => break,
                sent => self.handle_sent(bridge, sent)?,
            }
        }
        Ok(())
    }

    /// Of the message at the front.
    fn handle_sent(&mut self, bridge: &Bridge, sent: Result<(), Error>) -> Result<(), Error> {
        match sent {
            Err(Error::TooLarge { .. }) => count_drops(&self.route.flow, "too large", 1),
            sent => sent?,
        }
        let (Some((writer, payload, _)), Some(latched)) =
            (self.queue.pop_front(), &mut self.latched)
        else {
            return Ok(());
        };
        latched.handle_published(writer, payload);
        let (graph, queue) = (bridge.domain.graph(), &self.queue);
        let needs_repeat = |writer| {
            graph.has_writer(&self.route.channel.topic, writer)
                && queue.iter().all(|queued| queued.0 != writer)
        };
        let lost = latched.take_lost(needs_repeat);
        self.queue.extend(lost.map(|(writer, payload)| (writer, payload, Instant::now())));
        Ok(())
    }

    /// Keeps the newest of each writer.
    fn trim(&mut self, reason: DropReason) {
        let (depth, before) = (self.route.depth(), self.queue.len());
        let (mut counts, mut bytes) = (std::collections::BTreeMap::<Guid, usize>::new(), 0);
        for index in (0..before).rev() {
            let (writer, payload, _) = &self.queue[index];
            let count = counts.entry(*writer).or_default();
            if *count == depth || bytes > QUEUE_BYTES {
                self.queue.remove(index);
            } else {
                (*count, bytes) = (*count + 1, bytes + flowhub::flow::cost(payload.len()) as usize);
            }
        }
        self.count(reason, (before - self.queue.len()) as u64);
    }

    fn shed(&mut self, count: usize, reason: DropReason) {
        self.queue.drain(..count);
        self.count(reason, count as u64);
    }

    fn count(&self, reason: DropReason, count: u64) {
        if count > 0 {
            self.publisher.count_dropped(reason, count);
            if reason.was_wanted() {
                count_drops(&self.route.flow, reason.name(), count);
            }
        }
    }
}

/// The schema of a topic that a robot subscribes to, with the definition if it comes promptly.
pub async fn robots_schema(bridge: &Bridge, robot: &str, topic: &str, type_name: &str) -> Schema {
    let (operation, params) = (format!("/{robot}{}", names::DEFINITION), json!({ "topic": topic }));
    let answer = bridge.client.call_async(&operation, params, ANSWER_TIME).await;
    let definition: Option<Arc<str>> = answer.ok().and_then(|it| it.as_str().map(Arc::from));
    let full = schema(type_name, definition.as_deref());
    if full.check().is_ok() { full } else { schema(type_name, None) }
}
