//! What all the connections of one shard, or of one client, share.

use std::ops::Range;

use super::transit::Transit;
use crate::flow::budget::Budget;
use crate::flow::{Fault, FlowDrops, Inbound, Outbound, Table};
use crate::ledger::{DropReason, Ledger};
use crate::net::Outbox;
use crate::time::Time;
use crate::wire::datagram::ConnectionId;
use crate::wire::frame::FlowId;

/// What one connection may hold in messages that are incomplete or out of order.
pub const REASSEMBLY_BYTES: usize = 32 << 20;

pub struct Endpoint {
    /// The ends of hops, by the slot in their channel id.
    pub inbound: Table<Inbound>,
    pub outbound: Table<Outbound>,
    pub ledger: Ledger,
    pub transit: Transit,
    pub outbox: Outbox,
    pub reassembly: Budget,
    /// The receive buffer of the owner's socket, as the kernel reports it.
    pub socket_bytes: usize,
    /// The last time that the owner was held up, and ACKs may have lain unread.
    pub stall: Range<Time>,
    /// For the owner to drain after each call into a session.
    pub notices: Vec<(ConnectionId, FlowId, Notice)>,
}

/// Something that happened to a flow, and that its owner may have to act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    /// An outbound flow became active, or its backlog shrank.
    Progressed,
    /// An outbound flow has sent its FLOW_CLOSE and is gone.
    Finished,
    /// An inbound flow's sender has broken a rule.
    Faulted(Fault),
    /// A flow has dropped messages, whose report is due at this time.
    Dropped(Time),
}

/// For a client.
impl Default for Endpoint {
    fn default() -> Endpoint {
        Endpoint {
            inbound: Table::sparse(),
            outbound: Table::sparse(),
            ledger: Ledger::default(),
            transit: Transit::default(),
            outbox: Outbox::default(),
            reassembly: Budget::new(REASSEMBLY_BYTES),
            socket_bytes: usize::MAX,
            stall: Time::LONG_AGO..Time::LONG_AGO,
            notices: Vec::new(),
        }
    }
}

impl Endpoint {
    pub fn for_shard(reassembly_bytes: usize) -> Endpoint {
        let (inbound, outbound) = (Table::dense(), Table::dense());
        Endpoint { inbound, outbound, reassembly: Budget::new(reassembly_bytes), ..Self::default() }
    }

    pub fn connection_of(&self, id: FlowId) -> Option<ConnectionId> {
        let inbound = self.inbound.get(id.channel.slot()).filter(|flow| flow.id == id);
        let outbound = self.outbound.get(id.channel.slot()).filter(|flow| flow.id == id);
        inbound.map(|flow| flow.connection).or(outbound.map(|flow| flow.connection))
    }

    pub fn drops_of(&mut self, id: FlowId) -> Option<&mut FlowDrops> {
        let inbound = self.inbound.get_mut(id.channel.slot()).filter(|flow| flow.id == id);
        let outbound = self.outbound.get_mut(id.channel.slot()).filter(|flow| flow.id == id);
        inbound.map(|flow| &mut flow.drops).or(outbound.map(|flow| &mut flow.queue.drops))
    }

    /// Counts a message that came in and went no further: for its flow too, if that is still open.
    #[cold]
    pub fn count_inbound(&mut self, id: FlowId, reason: DropReason) {
        let flow = self.inbound.get_mut(id.channel.slot()).filter(|flow| flow.id == id);
        let Some(flow) = flow else { return self.ledger.count(reason) };
        flow.drops.count(&mut self.ledger, reason, 1);
        if let Some(due) = flow.drops.poll_schedule() {
            self.notices.push((flow.connection, id, Notice::Dropped(due)));
        }
    }
}
