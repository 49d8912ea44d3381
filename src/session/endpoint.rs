//! What all the connections of one shard, or of one client, share.

use std::ops::Range;

use super::transit::Transit;
use crate::flow::budget::Budget;
use crate::flow::{Fault, Inbound, Outbound, Table};
use crate::ledger::Ledger;
use crate::net::Outbox;
use crate::time::Time;
use crate::wire::datagram::ConnectionId;
use crate::wire::frame::FlowId;

pub struct Endpoint {
    /// FlowContexts by the slot in their channel id.
    pub inbound: Table<Inbound>,
    pub outbound: Table<Outbound>,
    pub ledger: Ledger,
    pub transit: Transit,
    pub outbox: Outbox,
    pub reassembly: Budget,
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
}

impl Endpoint {
    pub fn for_shard(reassembly_bytes: usize) -> Endpoint {
        Endpoint {
            inbound: Table::dense(),
            outbound: Table::dense(),
            ..Endpoint::new(reassembly_bytes)
        }
    }

    pub fn new(reassembly_bytes: usize) -> Endpoint {
        Endpoint {
            inbound: Table::sparse(),
            outbound: Table::sparse(),
            ledger: Ledger::default(),
            transit: Transit::default(),
            outbox: Outbox::default(),
            reassembly: Budget::new(reassembly_bytes),
            stall: Time::LONG_AGO..Time::LONG_AGO,
            notices: Vec::new(),
        }
    }
}
