//! What all the connections of one shard, or of one client, share.

use std::ops::Range;
use std::time::Duration;

use super::room::SocketRoom;
use crate::flow::budget::Budget;
use crate::flow::{Fault, FlowDrops, Inbound, Logs, Outbound, SentSpan, Table, Transit};
use crate::ledger::{DropReason, Ledger};
use crate::net::Outbox;
use crate::time::Time;
use crate::wire::datagram::ConnectionId;
use crate::wire::frame::FlowId;

/// What a client may hold of messages that are incomplete, and of those that are unread.
const CLIENT_REASSEMBLY_BYTES: u64 = 128 << 20;
const CLIENT_UNREAD_BYTES: u64 = 1 << 30;

pub struct Endpoint {
    /// The ends of hops, by the slot in their channel id.
    pub inbound: Table<Inbound>,
    pub outbound: Table<Outbound>,
    pub ledger: Ledger,
    pub transit: Transit,
    pub outbox: Outbox,
    pub logs: Logs,
    pub budget: Budget,
    pub socket: SocketRoom,
    /// The bytes that have been packed, for an owner that bounds its work.
    pub packed_bytes: usize,
    /// How often the messages of a FLOW_RUN could not be taken together, for the same owner.
    pub broken_runs: usize,
    /// Empty between flushes.
    pub(super) spans: Vec<SentSpan>,
    /// The last time that the owner was held up, and ACKs may have lain unread.
    pub stall: Range<Time>,
    /// How long the datagram that is being handled had lain unread, as far as is known.
    pub waited: Duration,
    /// Until when an ACK that was asked for may lie unread.
    pub lazy_acks_until: Time,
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
    /// An inbound flow's next message has found no memory.
    Waiting,
    /// An inbound flow has given up the message whose start it had handed on.
    Abandoned,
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
            logs: Logs::new(),
            budget: Budget::new(CLIENT_REASSEMBLY_BYTES, CLIENT_UNREAD_BYTES, 0),
            socket: SocketRoom::default(),
            packed_bytes: 0,
            broken_runs: 0,
            spans: Vec::new(),
            stall: Time::LONG_AGO..Time::LONG_AGO,
            waited: Duration::ZERO,
            lazy_acks_until: Time::LONG_AGO,
            notices: Vec::new(),
        }
    }
}

impl Endpoint {
    pub fn for_shard(budget: Budget) -> Endpoint {
        let (inbound, outbound) = (Table::dense(), Table::dense());
        Endpoint { inbound, outbound, budget, ..Self::default() }
    }

    pub fn connection_of(&self, id: FlowId) -> Option<ConnectionId> {
        let inbound = self.inbound.get(id.channel.slot()).filter(|flow| flow.id == id);
        let outbound = self.outbound.get(id.channel.slot()).filter(|flow| flow.id == id);
        inbound.map(|flow| flow.connection).or(outbound.map(|flow| flow.connection))
    }

    pub fn drops_of(&mut self, id: FlowId) -> Option<&mut FlowDrops> {
        let inbound = self.inbound.get_mut(id.channel.slot()).filter(|flow| flow.id == id);
        let outbound = self.outbound.get_mut(id.channel.slot()).filter(|flow| flow.id == id);
        inbound.map(|flow| &mut flow.drops).or(outbound.map(|flow| flow.cursor.drops_mut()))
    }

    /// Counts messages that came in and went no further: for their flow too, if that is still open.
    #[cold]
    pub fn count_inbound(&mut self, id: FlowId, reason: DropReason, count: u64) {
        let flow = self.inbound.get_mut(id.channel.slot()).filter(|flow| flow.id == id);
        let Some(flow) = flow else { return self.ledger.drops.add(reason, count) };
        flow.drops.count(&mut self.ledger, reason, count);
        if let Some(due) = flow.drops.poll_schedule() {
            self.notices.push((flow.connection, id, Notice::Dropped(due)));
        }
    }
}
