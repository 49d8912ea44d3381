//! One viewer's connection. Each of its subscriptions is one at the hub, so that it starts with
//! the latched messages, and a flow that no one looks at is not sent at all.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::{SinkExt, StreamExt};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;
use tokio_tungstenite::WebSocketStream;
use tungstenite::Message;

use super::catalog::{Description, Listing};
use super::channels::Channels;
use super::outbox::{Outbox, Waiting};
use super::protocol::{self, Request, Subscribe};
use crate::time::Time;
use crate::{Client, Error, Received, SubscribeOptions};

const MOST_SUBSCRIPTIONS: usize = 4096;
/// A viewer that keeps making mistakes, and does not read, hears of only so many.
const MOST_WARNINGS: usize = 16;
const DROP_REPORT_INTERVAL: Duration = Duration::from_secs(10);
/// How long the last messages of a flow that has gone may hold up the news of other flows.
const LINGERING_TIME: Duration = Duration::from_secs(1);
const READ_ONLY: &str =
    "This server is read-only: it takes no messages, parameters or service calls.";

#[derive(Default)]
struct Viewer {
    state: RefCell<State>,
    has_news: Notify,
}

#[derive(Default)]
struct State {
    channels: Channels,
    /// By the viewer's own numbers.
    subscriptions: HashMap<u32, Subscription>,
    by_channel: HashMap<u32, u32>,
    outbox: Outbox,
    warnings: VecDeque<Message>,
    listing_warning: Option<String>,
    lingering_until: Option<Time>,
    /// Messages that were lost before they got here.
    missed: u64,
    /// The last count of drops that the viewer was told, and when it may be told the next.
    reported: (u64, Option<Time>),
}

struct Subscription {
    channel: u32,
    is_opaque: bool,
    task: JoinHandle<()>,
}

/// Returns once the viewer has gone, with the number of messages that were dropped for it.
pub async fn serve(
    socket: WebSocketStream<impl AsyncRead + AsyncWrite + Unpin>,
    client: &Client,
    mut listing: watch::Receiver<Listing>,
) -> u64 {
    let (viewer, (mut sink, mut stream)) = (Rc::new(Viewer::default()), socket.split());
    let reading = async {
        while let Some(Ok(message)) = stream.next().await {
            viewer.handle(&message, client);
            tokio::task::consume_budget().await;
        }
    };
    let following = async {
        loop {
            viewer.change(|state| state.update(listing.borrow_and_update().clone()));
            if listing.changed().await.is_err() {
                return;
            }
        }
    };
    let writing = async {
        sink.feed(protocol::server_info(&client.name())).await?;
        loop {
            // Messages are chosen, and their TTLs tested, only once the socket has taken the last.
            let (mut bytes, next) = (0, || viewer.state.borrow_mut().next_message(Time::now()));
            while bytes < super::UNSENT_BYTES
                && let Some(message) = next()
            {
                bytes += message.len();
                sink.feed(message).await?;
            }
            sink.flush().await?;
            if bytes == 0 {
                _ = tokio::time::timeout(DROP_REPORT_INTERVAL, viewer.has_news.notified()).await;
            }
            tokio::task::consume_budget().await;
        }
    };
    tokio::select! {
        () = reading => {}
        () = following => {}
        Result::<(), tungstenite::Error>::Err(_) = writing => {}
    }
    viewer.state.take().dropped()
}

impl Viewer {
    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.borrow_mut());
        self.has_news.notify_one();
    }

    fn handle(self: &Rc<Self>, message: &Message, client: &Client) {
        let request = match message {
            Message::Text(text) => serde_json::from_str(text),
            Message::Binary(_) => Ok(Request::Other),
            _ => return,
        };
        self.change(|state| match request {
            Ok(Request::Subscribe { subscriptions }) => {
                subscriptions.into_iter().for_each(|it| self.subscribe(it, state, client))
            }
            Ok(Request::Unsubscribe { subscription_ids }) => {
                subscription_ids.into_iter().for_each(|id| state.unsubscribe(id))
            }
            Ok(Request::Other) => state.warn("request", READ_ONLY),
            Err(error) => state.warn("request", &format!("A request is not valid: {error}")),
        });
    }

    fn subscribe(self: &Rc<Self>, request: Subscribe, state: &mut State, client: &Client) {
        let Subscribe { id, channel_id: channel } = request;
        let problem = match state.channels.get(channel).cloned() {
            // The viewer has yet to read that the channel has gone.
            None if state.channels.has_had(channel) => return,
            None => format!("there is no channel {channel}"),
            Some(_) if state.subscriptions.contains_key(&id) => "its id is in use".into(),
            Some((name, _)) if state.by_channel.contains_key(&channel) => {
                format!("{name} has one already")
            }
            Some(_) if state.subscriptions.len() == MOST_SUBSCRIPTIONS => {
                format!("a viewer may have {MOST_SUBSCRIPTIONS}")
            }
            Some((name, description)) => {
                let (viewer, client) = (self.clone(), client.clone());
                let is_opaque = protocol::is_opaque(&description);
                let task = tokio::task::spawn_local(async move {
                    let Err(error) = viewer.receive(id, &name, &description, &client).await;
                    viewer
                        .change(|state| state.warn(&name, &format!("Cannot get {name}: {error}")));
                });
                state.subscriptions.insert(id, Subscription { channel, is_opaque, task });
                state.by_channel.insert(channel, id);
                return;
            }
        };
        state.warn("request", &format!("Subscription {id} is refused: {problem}."));
    }

    async fn receive(
        &self,
        id: u32,
        name: &str,
        description: &Description,
        client: &Client,
    ) -> Result<std::convert::Infallible, Error> {
        // A viewer on a slow link must not pace a robot. A latched value may never come again.
        let options = SubscribeOptions::new();
        let mut options = if description.is_latched { options } else { options.best_effort() };
        options.want.report_drops = true;
        let subscriber = client.subscribe_with_async(name, options).await?;
        let (mut decodable, mut last_sequence) = (None, 0);
        loop {
            match subscriber.next_async().await? {
                Received::Opened(flow) => {
                    // A flow with another schema waits for its own channel.
                    (decodable, last_sequence) = (description.decodes(&flow).then_some(flow), 0)
                }
                Received::Message(message)
                    if decodable.as_ref().is_some_and(|it| Arc::ptr_eq(it, &message.flow)) =>
                {
                    let (qos, now) = (message.flow.qos, Time::now());
                    let expiry = qos.ttl.map_or(Time::NEVER, |ttl| now - message.age + ttl);
                    let time_ns =
                        SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
                    let last = std::mem::replace(&mut last_sequence, message.sequence);
                    self.change(|state| {
                        if !qos.is_reliable() {
                            state.missed += message.sequence.saturating_sub(last + 1);
                        }
                        state
                            .outbox
                            .push(id, Waiting { payload: message.payload, time_ns, expiry });
                    });
                }
                Received::Gap(gap) => self.change(|state| state.missed += gap.count.unwrap_or(0)),
                Received::Refused(refusal) => {
                    self.change(|state| state.warn(name, &refusal.message))
                }
                _ => {}
            }
            tokio::task::consume_budget().await;
        }
    }
}

impl State {
    fn update(&mut self, Listing { flows, warning }: Listing) {
        self.channels.update(flows);
        if self.listing_warning != warning {
            match &warning {
                Some(warning) => self.warn("flows", warning),
                None => self.push_warning(protocol::remove_warning("flows")),
            }
            self.listing_warning = warning;
        }
    }

    fn unsubscribe(&mut self, id: u32) {
        self.subscriptions.remove(&id).map(|ended| self.by_channel.remove(&ended.channel));
        self.outbox.forget(id);
    }

    fn warn(&mut self, id: &str, message: &str) {
        self.push_warning(protocol::warning(id, message));
    }

    fn push_warning(&mut self, warning: Message) {
        if self.warnings.len() == MOST_WARNINGS {
            self.warnings.pop_front();
        }
        self.warnings.push_back(warning);
    }

    fn dropped(&self) -> u64 {
        self.missed + self.outbox.dropped
    }

    fn next_message(&mut self, now: Time) -> Option<Message> {
        if self.dropped() > self.reported.0 && Some(now) >= self.reported.1 {
            self.reported = (self.dropped(), Some(now + DROP_REPORT_INTERVAL));
            let count = self.dropped();
            self.warn(
                "drops",
                &format!("{count} messages were lost, came too late or found no room."),
            );
        }
        let control = self.warnings.pop_front().or_else(|| self.next_of_channels(now));
        control.or_else(|| self.next_data(now)).or_else(|| self.next_of_channels(now))
    }

    fn next_of_channels(&mut self, now: Time) -> Option<Message> {
        if self.channels.outdated().is_empty() {
            self.lingering_until = None;
            return Some(self.channels.add_some())
                .filter(|it| !it.is_empty())
                .map(protocol::advertise);
        }
        let mut ending = self.channels.outdated().iter().filter_map(|it| self.by_channel.get(it));
        if ending.any(|id| self.outbox.has(*id))
            && now < *self.lingering_until.get_or_insert(now + LINGERING_TIME)
        {
            return None;
        }
        let channels = self.channels.remove_outdated();
        for id in Vec::from_iter(channels.iter().filter_map(|it| self.by_channel.get(it).copied()))
        {
            self.unsubscribe(id);
        }
        Some(protocol::unadvertise(&channels))
    }

    fn next_data(&mut self, now: Time) -> Option<Message> {
        let (id, Waiting { payload, time_ns, .. }) = self.outbox.pop(now)?;
        let is_opaque = self.subscriptions[&id].is_opaque;
        let payload = if is_opaque { protocol::as_json(payload) } else { payload };
        Some(protocol::data(id, time_ns, &payload))
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.task.abort();
    }
}
