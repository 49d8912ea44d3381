//! Asks for the memory that the next few datagrams will touch, while the shard works on one.
//! Asking for a whole batch's at once is slower, since the processor drops most of such a burst.

use super::Shard;
use crate::cache::prefetch_value;
use crate::wire::datagram::{ConnectionId, Header};

/// Each stage reads only what the one before has asked for, a datagram earlier.
const STAGES: usize = 4;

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
        let flow_at = |stage| Some(context.connections.get(at(stage)?.0)?.last_flow);
        let relay_of = |flow| flows.relays.table.place(flow)?.as_ref();
        // A reliable flow's messages go through its log, and its state is in boxes of its own.
        let pacing_of = |flow| flows.sources.at(flow)?.pacing();
        if let Some(flow) = flow_at(2)
            && let Some(relay) = relay_of(flow)
            && let Some(first) = relay.subscribers.first()
        {
            prefetch_value(context.endpoint.outbound.place(first.flow.channel.slot()), prefetch);
            if let Some(pacing) = pacing_of(flow) {
                prefetch_value(Some(pacing), prefetch);
                first.prefetch(prefetch);
                context
                    .endpoint
                    .inbound
                    .get(flow.channel.slot())
                    .inspect(|it| it.prefetch(prefetch));
                prefetch_value(context.endpoint.logs.get(relay.log as usize), prefetch);
            }
        }
        if let Some(relay) = flow_at(3).filter(|&flow| pacing_of(flow).is_some()).and_then(relay_of)
            && let Some(first) = relay.subscribers.first()
        {
            context.endpoint.logs[relay.log as usize].prefetch_end(prefetch);
            let hop = context.endpoint.outbound.get(first.flow.channel.slot());
            hop.inspect(|it| it.cursor.prefetch(prefetch));
        }
        self.steps += 1;
    }
}
