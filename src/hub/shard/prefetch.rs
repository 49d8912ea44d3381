//! Asks for the memory that a batch of datagrams will touch, so that its cache misses overlap.

use super::Shard;
use crate::cache::prefetch_value;
use crate::wire::datagram::Header;

impl Shard {
    /// Changes nothing. `prefetch` is given addresses that it must not read.
    ///
    /// A frame's channel is sealed, so the guess is the flow that the connection sent on last.
    /// Each pass reads only what the one before has asked for.
    #[inline]
    pub fn prefetch<'a>(
        &self,
        datagrams: impl Iterator<Item = &'a [u8]> + Clone,
        prefetch: impl Fn(*const u8) + Copy,
    ) {
        let connections = datagrams.filter_map(|datagram| {
            let (_, header) = Header::parse(datagram)?;
            Some((header.counter_low(), self.connections.get(header.connection())?))
        });
        for (_, connection) in connections.clone() {
            connection.session.prefetch(prefetch);
            prefetch(std::ptr::from_ref(&connection.last_flow).cast());
        }
        for (counter, connection) in connections.clone() {
            prefetch_value(connection.session.replay_word(counter), prefetch);
            let slot = connection.last_flow.channel.slot();
            prefetch_value(self.endpoint.inbound.get(slot), prefetch);
            prefetch_value(self.sources.get(slot), prefetch);
            prefetch_value(connection.meter.and_then(|meter| self.meters.meter(meter)), prefetch);
        }
        let flows = connections.map(|(_, connection)| connection.last_flow);
        for (hop, _) in flows.filter_map(|flow| self.relays.hops(flow).next()) {
            prefetch_value(self.endpoint.outbound.get(hop.channel.slot()), prefetch);
        }
    }
}
