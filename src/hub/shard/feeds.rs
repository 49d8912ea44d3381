//! Feeds: the flows on which the store sends readers their pages. Each has a log of its own.

use bytes::Bytes;

use super::context::Context;
use crate::flow::{Outbound, Payload, Run};
use crate::hub::message::{ConnectionKey, Event};
use crate::time::Time;
use crate::wire::frame::{Codec, FlowId};
use crate::wire::qos::Qos;

/// `response` is the control message that tells the reader of it.
pub fn open(now: Time, feed: FlowId, key: ConnectionKey, response: Vec<u8>, context: &mut Context) {
    let Some(connection) = context.connections.touch_open(key) else {
        return context.events.push(Event::DeliveryClosed(feed));
    };
    connection.flows.insert(feed);
    let hop = Outbound::new(feed, key.id, Codec::Binary, &Qos::reliable());
    connection.session.add_outbound(now, hop, &mut context.endpoint);
    connection.session.send_encoded_control(now, response);
    connection.session.acknowledge_publish(now, feed);
}

pub fn send(now: Time, feed: FlowId, page: Bytes, context: &mut Context) {
    if let Some((connection, endpoint)) = context.touch_hop(feed) {
        endpoint.ledger.copied += 1;
        connection.session.send(now, feed, &Run::of_one(now, Payload::Shared(page)), endpoint);
    }
}
