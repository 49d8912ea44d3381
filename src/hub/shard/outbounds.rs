//! The sending end of a subscriber's hop, with a connection or between two.

use super::context::Context;
use crate::flow::{Cursor, Logs, Outbound};
use crate::hub::message::Attachment;
use crate::ledger::{DropReason, Ledger};
use crate::time::Time;
use crate::wire::control::FlowClose;
use crate::wire::datagram::ConnectionId;
use crate::wire::frame::FlowId;
use crate::wire::position::Start;

/// It has no connection until it is offered.
pub fn outbound_for(attachment: &Attachment) -> Outbound {
    let Attachment { flow, codec, ref grant, reports_drops, .. } = *attachment;
    Outbound { reports_drops, ..Outbound::new(flow, ConnectionId::NONE, codec, grant) }
}

/// Keeps a hop that has no connection.
pub fn park(hop: Outbound, context: &mut Context) {
    let hop = Outbound { connection: ConnectionId::NONE, ..hop };
    context.endpoint.outbound.insert(hop.id.channel.slot(), hop);
}

pub fn unpark(flow: FlowId, context: &mut Context) -> Option<Outbound> {
    parked(flow, context)?;
    context.endpoint.outbound.remove(flow.channel.slot())
}

fn parked(flow: FlowId, context: &mut Context) -> Option<&mut Outbound> {
    let hop = context.endpoint.outbound.get_mut(flow.channel.slot());
    hop.filter(|hop| (hop.id, hop.connection) == (flow, ConnectionId::NONE))
}

/// Takes a hop from its connection, or from among those that have none.
pub fn take_hop(
    now: Time,
    id: ConnectionId,
    flow: FlowId,
    context: &mut Context,
) -> Option<Outbound> {
    match context.connections.touch(id) {
        Some(connection) => connection.session.remove_outbound(now, flow, &mut context.endpoint),
        None => unpark(flow, context),
    }
}

/// Starts a hop's negotiation. If the subscriber has gone, the hop is parked instead.
pub fn offer(
    now: Time,
    attachment: Attachment,
    (hop, start): (Outbound, Option<Start>),
    context: &mut Context,
) -> Option<ConnectionId> {
    let Attachment { flow, subscriber, mut offer, has_positions, .. } = attachment;
    let Some(connection) = context.connections.touch_open(subscriber) else {
        park(hop, context);
        return None;
    };
    connection.flows.insert(flow);
    let finish = hop.finish.clone();
    let hop = Outbound { connection: subscriber.id, ..hop };
    connection.session.add_outbound(now, hop, &mut context.endpoint);
    if let Some(start) = start.filter(|_| has_positions) {
        fill_in(&mut offer, start);
    }
    super::links::restamp(&mut offer, &connection.session);
    connection.session.send_encoded_control(now, offer);
    context.start_negotiation(now, subscriber, flow);
    finish.into_iter().for_each(|close| self::finish(now, flow, *close, context));
    Some(subscriber.id)
}

/// Closes a hop after all that it holds has gone.
pub fn finish(now: Time, flow: FlowId, close: FlowClose, context: &mut Context) {
    if let Some(hop) = parked(flow, context) {
        hop.finish.get_or_insert_with(|| close.into());
    } else if let Some((connection, endpoint)) = context.touch_hop(flow) {
        connection.session.finish(now, flow, close, endpoint);
    }
}

/// Sheds from a spare hop. No subscriber misses what that drops.
pub fn shed_spare(cursor: &mut Cursor, logs: &Logs, most_bytes: u64, ledger: &mut Ledger) {
    let mut shed = Ledger::default();
    cursor.shed_to(logs, most_bytes, &mut shed);
    ledger.drops.add(DropReason::Spare, shed.drops.messages());
}

/// The directory writes the offer, but only here is it known where the hop starts.
fn fill_in(offer: &mut Vec<u8>, start: Start) {
    let [blank, start] = [Start::default(), start].map(|start| {
        format!("\"start\":{}", serde_json::to_string(&start).expect("it has only numbers"))
    });
    let at = memchr::memmem::rfind(offer, blank.as_bytes()).expect("the directory left it blank");
    offer.splice(at..at + blank.len(), start.into_bytes());
}
