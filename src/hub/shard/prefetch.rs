//! Asks for the memory that the next few datagrams will touch, while the shard works on one.
//! Asking for a whole batch's at once is slower, since the processor drops most of such a burst.

use super::Shard;
use crate::cache::prefetch_value;
use crate::wire::datagram::{ConnectionId, Header};

/// Each stage reads only what the one before has asked for, a datagram earlier.
const STAGES: usize = 3;

#[derive(Default)]
pub struct Lookahead {
    /// Each datagram's connection and counter.
    upcoming: Vec<(ConnectionId, u32)>,
    steps: usize,
}

impl Lookahead {
    /// These are about to be handled. `prefetch` must not read its addresses.
    #[inline]
    pub fn start<'a>(
        &mut self,
        datagrams: impl Iterator<Item = &'a [u8]>,
        shard: &Shard,
        prefetch: impl Fn(*const u8) + Copy,
    ) {
        let headers = datagrams.filter_map(Header::parse);
        self.upcoming.clear();
        self.upcoming.extend(headers.map(|(_, it)| (it.connection(), it.counter_low())));
        self.steps = 0;
        (0..STAGES).for_each(|_| self.advance(shard, prefetch));
    }

    /// Call it before handling each.
    #[inline]
    pub fn advance(&mut self, shard: &Shard, prefetch: impl Fn(*const u8) + Copy) {
        let Shard { context, flows, .. } = shard;
        let at = |stage| self.upcoming.get(self.steps.checked_sub(stage)?);
        if let Some(&(id, _)) = at(0) {
            context.connections.prefetch(id, prefetch);
        }
        if let Some(&(id, counter)) = at(1)
            && let Some(connection) = context.connections.get(id)
        {
            // A frame's channel is sealed, so the guess is the flow that it sent on last.
            let flow = connection.last_flow;
            prefetch_value(connection.session.replay_word(counter), prefetch);
            prefetch_value(context.endpoint.inbound.place(flow.channel.slot()), prefetch);
            prefetch_value(flows.sources.place(flow), prefetch);
            prefetch_value(flows.relays.table.place(flow), prefetch);
            prefetch_value(connection.meter.and_then(|it| context.meters.meter(it)), prefetch);
        }
        if let Some(connection) = at(2).and_then(|&(id, _)| context.connections.get(id))
            && let Some(first) = flows.relays.table.subscribers(connection.last_flow).first()
        {
            prefetch_value(context.endpoint.outbound.place(first.flow.channel.slot()), prefetch);
        }
        self.steps += 1;
    }
}
