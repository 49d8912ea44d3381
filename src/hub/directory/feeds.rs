//! Readers of stored flows. The directory checks each and gives it a *feed*, a reliable flow on which
//! the store then sends it pages.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::flows::Flow;
use super::outbox::{Outbox, Output};
use super::peers::Peer;
use super::refusals::{Checked, check_limit, invalid};
use super::subscriptions::{Subscriptions, closed_by_rules};
use super::tables::RequestKey;
use crate::hub::message::{Command, ConnectionKey};
use crate::hub::policy::Policy;
use crate::hub::rules::Action;
use crate::hub::stored::{NewReader, NewTap, StoreRequest, Stream};
use crate::hub::viewer::Viewer;
use crate::time::Time;
use crate::wire::control::{Control, FlowOffer, Refusal};
use crate::wire::features::Feature;
use crate::wire::frame::FlowId;
use crate::wire::position::Start;
use crate::wire::stored::{
    Description, ReadProgress, ReadRequest, ReadResponse, check_subscription_name,
};

/// Each can have a window of pages in the hub's memory.
const FEEDS_PER_CONNECTION: usize = 64;

#[derive(Default)]
pub struct Feeds {
    all: BTreeMap<ConnectionKey, Vec<FlowId>>,
}

impl Feeds {
    pub fn open(
        &mut self,
        client: &Peer,
        request: ReadRequest,
        policy: &Policy,
        subscriptions: &mut Subscriptions,
        out: &mut Outbox,
    ) -> Checked {
        let pattern = client.resolve_pattern(&request.pattern)?;
        request.name.as_deref().map_or(Ok(()), check_subscription_name).map_err(invalid)?;
        if request.after.is_some_and(|position| position > i64::MAX as u64) {
            return Err(invalid("no message has that position"));
        }
        client.authorize(policy, Action::Subscribe, pattern.as_str())?;
        let count = self.all.get(&client.key).map_or(0, Vec::len);
        check_limit(count, FEEDS_PER_CONNECTION, "readers of stored flows a connection")?;
        let feed = subscriptions.open_feed(RequestKey::new(client.key, request.request))?;
        self.all.entry(client.key).or_default().push(feed);
        let response = ReadResponse { request: request.request, ..ReadResponse::default() };
        let response = Control::ReadResponse(response).encode(feed);
        out.command(feed.channel.shard(), Command::OpenFeed(feed, client.key, response));
        let reader = NewReader {
            feed,
            connection: client.key,
            identity: client.name.clone(),
            token: client.instance.wrapping_add(request.request),
            pattern,
            viewer: Viewer::new(policy, client.actor()),
            request,
        };
        out.outputs.push(Output::Store(StoreRequest::Read(Box::new(reader))));
        Ok(())
    }

    pub fn handle_progress(
        &self,
        from: ConnectionKey,
        feed: FlowId,
        progress: ReadProgress,
        out: &mut Outbox,
    ) {
        if self.all.get(&from).is_some_and(|feeds| feeds.contains(&feed)) {
            out.outputs.push(Output::Store(StoreRequest::Progress(feed, progress)));
        }
    }

    pub fn handle_closed(&mut self, connection: ConnectionKey, feed: FlowId, out: &mut Outbox) {
        let feeds = self.all.entry(connection).or_default();
        feeds.retain(|other| *other != feed);
        if feeds.is_empty() {
            self.all.remove(&connection);
        }
        out.outputs.push(Output::Store(StoreRequest::Leave(feed)));
    }

    /// The store judges a reader by the rules and scope that it began with. So when those change,
    /// every reader is made to ask again.
    pub fn restart_all(&self, out: &mut Outbox) {
        for &feed in self.all.values().flatten() {
            let close = closed_by_rules("stored flows are read afresh".into());
            out.command(feed.channel.shard(), Command::Cut(feed, Box::new(close)));
        }
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }
}

pub fn refuse(RequestKey { connection, number }: RequestKey, why: Refusal, out: &mut Outbox) {
    let response = ReadResponse { request: number, position: None, refusal: Some(why) };
    out.send(connection, Control::ReadResponse(response));
}

/// Has the shard copy a flow that has just been granted to the store.
pub fn tap(now: Time, flow: &Flow, client: &Peer, start: Option<Start>, out: &mut Outbox) {
    let FlowOffer { name, codec, schema, originals, .. } = flow.offer();
    let description =
        Description { name, publisher: client.name.clone(), codec, schema, originals };
    // A publisher without positions sends nothing twice, so each of its flows is a stream.
    let own_stream = || client.instance ^ (now.nanos() as u64).rotate_left(32) ^ flow.generation;
    let id = start.map_or_else(own_stream, |start| start.stream);
    let tap = NewTap {
        stream: Arc::new(Stream { id, flow: Arc::new(description) }),
        position: start.map_or(1, |start| start.position),
        confirm_to: client.features.has(Feature::Stored).then_some(client.key),
    };
    out.command(flow.id.channel.shard(), Command::Tap(flow.id, Box::new(tap)));
}
