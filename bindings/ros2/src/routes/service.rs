//! Services as Operations, whose parameters and results are CDR. An action is three services and
//! two topics.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use flowhub::{Body, PublishOptions, Publisher, Qos, Received, RefusalCode, Request, ServeMode};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};

use super::LINGER;
use crate::bridge::{Bridge, Side};
use crate::dds::{Caller, Graph, Profile, Reader, Replier, Requester};
use crate::log::{count_drops, note};
use crate::names::{self, Channel, action_part, dds_requests};
use crate::offer::Offer;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// A result is asked for as soon as its goal begins.
const RESULT_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
/// The robot reads feedback only once it has heard of the client's subscription.
const FIRST_GOAL_DELAY: Duration = Duration::from_millis(250);
/// A client ignores the feedback that comes after its result, and the two take different ways.
const RESULT_DELAY: Duration = Duration::from_millis(50);
/// How long a call may find no Operation, as while a robot's bridge starts.
const STARTING_TIME: Duration = Duration::from_secs(3);
/// How long a client's endpoints may be discovered after its request.
const DISCOVERY_TIME: Duration = Duration::from_secs(10);
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
const MAX_OPEN_CALLS: usize = 1024;

#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub service: String,
    pub type_name: String,
    pub operation: String,
    pub timeout: Option<Duration>,
    pub side: Side,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Serve {
    pub operation: String,
    pub service: String,
    pub type_name: String,
    pub side: Side,
}

impl Call {
    /// On a robot, the service looks available only while a console serves it.
    pub async fn run(&self, bridge: &Bridge) -> anyhow::Result<()> {
        if self.side == Side::Console {
            return self.answer(bridge).await;
        }
        let pattern = format!("{}{}*", self.operation, names::SERVED);
        let signs = bridge.client.subscribe_async(&pattern).await?;
        let mut servers = BTreeSet::new();
        let mut until_served = async |is_served: bool| {
            while servers.is_empty() == is_served {
                match signs.next_async().await? {
                    Received::Opened(flow) => _ = servers.insert(flow.name.clone()),
                    Received::Closed(flow, _) => _ = servers.remove(&flow.name),
                    _ => {}
                }
            }
            anyhow::Ok(())
        };
        until_served(true).await?;
        tokio::select! {
            outcome = self.answer(bridge) => outcome,
            outcome = until_served(false) => outcome,
        }
    }

    async fn answer(&self, bridge: &Bridge) -> anyhow::Result<()> {
        let replier = bridge.repliers.open(&bridge.domain, &self.service, &self.type_name);
        let channel = Channel::requests(&self.service, &self.type_name);
        let mut requests = Reader::open(&bridge.domain, &channel, Profile::RELIABLE);
        let (room, mut clients) = (Arc::new(Semaphore::new(MAX_OPEN_CALLS)), BTreeSet::new());
        loop {
            let Some((requester, request)) = Requester::of(requests.next().await) else {
                count_drops(&self.service, "too short for a request", 1);
                continue;
            };
            let Ok(place) = room.clone().try_acquire_owned() else {
                count_drops(&self.service, "too many calls are open", 1);
                continue;
            };
            if self.is_action_part("send_goal") && !clients.contains(&requester.writer) {
                sleep(FIRST_GOAL_DELAY).await;
                let graph = bridge.domain.graph();
                clients.retain(|&client| graph.has_writer(&channel.topic, client));
                clients.insert(requester.writer);
            }
            let (route, bridge, replier) = (self.clone(), bridge.clone(), replier.clone());
            let mut call = Box::pin(async move {
                if let Err(error) = route.relay(&bridge, &replier, &requester, request).await {
                    // ROS has no way to tell a client that its call has failed.
                    note!("{}: the call gets no reply: {error:#}", route.service);
                }
                drop(place);
                // If the route has ended, the writer goes with this, and its unread replies too.
                sleep(LINGER).await;
            });
            // It begins here, to keep the calls in order, and outlives the route if it must.
            if futures_lite::future::poll_once(&mut call).await.is_none() {
                tokio::spawn(call);
            }
        }
    }

    async fn relay(
        &self,
        bridge: &Bridge,
        replier: &Replier,
        requester: &Requester,
        request: Bytes,
    ) -> anyhow::Result<()> {
        let topic = dds_requests(&self.service);
        let goal = action_part(&self.service).filter(|(_, part)| *part == "send_goal");
        let _open = goal.map(|(action, _)| bridge.goals.open(action));
        let abandoned = async {
            sleep(DISCOVERY_TIME).await;
            bridge.domain.until(|graph: &Graph| !graph.has_writer(&topic, requester.writer)).await
        };
        let reply = tokio::select! {
            reply = self.call(bridge, request) => reply?,
            () = abandoned => return Ok(()),
        };
        if self.is_action_part("get_result") {
            sleep(RESULT_DELAY).await;
        }
        let replied = timeout(DISCOVERY_TIME, replier.reply(requester, reply)).await;
        replied.unwrap_or_else(|_| Err(anyhow::anyhow!("its client has gone")))
    }

    /// A request that may have run is sent again only if it asks for a result, which does no harm.
    async fn call(&self, bridge: &Bridge, request: Bytes) -> anyhow::Result<Bytes> {
        let (is_result, started) = (self.is_action_part("get_result"), Instant::now());
        let limit =
            if is_result { RESULT_TIMEOUT } else { self.timeout.unwrap_or(DEFAULT_TIMEOUT) };
        loop {
            let left = limit.saturating_sub(started.elapsed());
            let error =
                match bridge.client.call_with_async(&self.operation, request.clone(), left).await {
                    Ok(Body::Bytes(reply)) => return Ok(reply),
                    Ok(Body::Json(_)) => anyhow::bail!("the reply is JSON, not CDR"),
                    Err(error) => error,
                };
            let may_retry = match error.code() {
                Some(RefusalCode::Forbidden | RefusalCode::Invalid) => false,
                Some(RefusalCode::NoSuchOperation) if started.elapsed() < STARTING_TIME => true,
                _ => is_result,
            };
            if !may_retry || started.elapsed() + RETRY_INTERVAL >= limit {
                return Err(error.into());
            }
            sleep(RETRY_INTERVAL).await;
        }
    }

    fn is_action_part(&self, part: &str) -> bool {
        action_part(&self.service).is_some_and(|(_, it)| it == part)
    }
}

impl Serve {
    pub async fn run(&self, bridge: &Bridge) -> anyhow::Result<()> {
        // The first console gets the calls, and gives way if the robot begins to serve them.
        let is_console = self.side == Side::Console;
        let mode = if is_console { ServeMode::Standby } else { ServeMode::Sole };
        let service = bridge.client.serve_as_async(&self.operation, mode).await?;
        let _sign = if is_console { Some(self.put_up_sign(bridge).await?) } else { None };
        // Most services are never called from afar, and so cost the nodes nothing.
        let mut next = Some(service.recv_async().await?);
        let mut caller = Caller::open(&bridge.domain, &self.service, &self.type_name);
        let mut open = HashMap::<i64, Request>::new();
        loop {
            if let Some(request) = next.take() {
                caller.introduced().await;
                open.retain(|_, request| !request.time_left().is_zero());
                let sent = match &request.bytes {
                    None => Err(anyhow::anyhow!("it takes a {} request in CDR", self.type_name)),
                    _ if request.time_left().is_zero() => continue,
                    _ if open.len() == MAX_OPEN_CALLS => Err(anyhow::anyhow!("its server is busy")),
                    Some(payload) => caller.send(payload),
                };
                match sent {
                    Ok(number) => _ = open.insert(number, request),
                    Err(error) => request.fail(error),
                }
            }
            tokio::select! {
                request = service.recv_async() => next = Some(request?),
                (number, reply) = caller.next() => {
                    if let Some(request) = open.remove(&number) {
                        _ = request.reply_with(reply);
                    }
                }
            }
        }
    }

    /// It has a ROS type, so that a recording of the robot's flows is still a ROS 2 bag.
    async fn put_up_sign(&self, bridge: &Bridge) -> Result<Publisher, flowhub::Error> {
        // Consoles may share an identity.
        let console = format!("{}_{:08x}", names::token(&bridge.client.name()), fastrand::u32(..));
        let flow = format!("{}{}{console}", self.operation, names::SERVED);
        bridge
            .client
            .publisher_async(&flow, PublishOptions::new(Qos::telemetry()).schema(Offer::schema()))
            .await
    }
}
