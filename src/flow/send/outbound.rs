//! A flow as its connection's scheduler sees it.

use super::Cursor;
use crate::flow::{FlowKind, FlowState};
use crate::time::Time;
use crate::wire::control::FlowClose;
use crate::wire::datagram::ConnectionId;
use crate::wire::frame::{Codec, FlowId};
use crate::wire::qos::{Priority, Qos};

pub struct Outbound {
    pub id: FlowId,
    pub connection: ConnectionId,
    pub state: FlowState,
    pub kind: FlowKind,
    pub codec: Codec,
    pub priority: Priority,
    /// Whether it stands in its connection's queue of flows with something to send.
    pub scheduled: bool,
    /// The slot for large messages that it has, and the one that it is in line for.
    pub slot: Option<u8>,
    pub awaited_slot: Option<u8>,
    /// Whether its connection will come back to it by itself.
    pub watched: bool,
    /// Whether the receiver is told of the messages that are dropped before they are sent.
    pub reports_drops: bool,
    /// The [`cost`](crate::flow::cost) of what is unsent or unconfirmed, as last counted.
    pub backlog: u64,
    pub cursor: Cursor,
    /// The FLOW_CLOSE to send once all before it has gone.
    pub finish: Option<Box<FlowClose>>,
    /// Whether it stays until its FLOW_CLOSE is confirmed, so that a session can go on from it.
    pub lingers: bool,
}

impl Outbound {
    pub fn new(id: FlowId, connection: ConnectionId, codec: Codec, grant: &Qos) -> Outbound {
        Outbound {
            id,
            connection,
            state: FlowState::Negotiating,
            kind: FlowKind::of(grant),
            codec,
            priority: grant.priority,
            scheduled: false,
            slot: None,
            awaited_slot: None,
            watched: false,
            reports_drops: false,
            backlog: 0,
            cursor: Cursor::new(grant),
            finish: None,
            lingers: false,
        }
    }

    pub fn control(id: FlowId, connection: ConnectionId) -> Outbound {
        let flow = Outbound::new(id, connection, Codec::Json, &Qos::reliable());
        Outbound { state: FlowState::Active, kind: FlowKind::Control, ..flow }
    }

    /// See [`FlowDrops::poll_schedule`](crate::flow::FlowDrops::poll_schedule).
    #[inline]
    pub fn poll_report_schedule(&mut self) -> Option<Time> {
        let is_reporting = self.reports_drops && self.state == FlowState::Active;
        is_reporting.then(|| self.cursor.drops_mut().poll_schedule()).flatten()
    }
}
