//! Asks for the memory that a batch of datagrams will touch, so that its cache misses overlap.

use super::context::Context;
use super::flows::Flows;
use crate::cache::prefetch_value;
use crate::wire::datagram::Header;

/// A frame's channel is sealed, so the guess is the flow that the connection sent on last. Each
/// pass reads only what the one before has asked for.
#[inline]
pub fn prefetch_for<'a>(
    datagrams: impl Iterator<Item = &'a [u8]> + Clone,
    context: &Context,
    flows: &Flows,
    prefetch: impl Fn(*const u8) + Copy,
) {
    let headers = datagrams.filter_map(|datagram| Some(Header::parse(datagram)?.1));
    headers.clone().for_each(|header| context.connections.prefetch(header.connection(), prefetch));
    let connections = headers.filter_map(|header| {
        Some((header.counter_low(), context.connections.get(header.connection())?))
    });
    for (counter, connection) in connections.clone() {
        let flow = connection.last_flow;
        prefetch_value(connection.session.replay_word(counter), prefetch);
        prefetch_value(context.endpoint.inbound.place(flow.channel.slot()), prefetch);
        prefetch_value(flows.sources.place(flow), prefetch);
        prefetch_value(flows.relays.table.place(flow), prefetch);
        prefetch_value(connection.meter.and_then(|meter| context.meters.meter(meter)), prefetch);
    }
    for subscriber in
        connections.filter_map(|(_, it)| flows.relays.table.subscribers(it.last_flow).first())
    {
        prefetch_value(context.endpoint.outbound.place(subscriber.flow.channel.slot()), prefetch);
    }
}
