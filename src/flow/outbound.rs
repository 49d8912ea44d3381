//! The sending end of one hop of a flow.

use super::{FlowKind, FlowState, SendQueue};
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
    /// Whether its connection will come back to free its log.
    pub watched: bool,
    /// Whether the receiver is told of the messages that are dropped before they are sent.
    pub reports_drops: bool,
    pub queue: SendQueue,
    /// The FLOW_CLOSE to send once all before it has gone.
    pub finish: Option<Box<FlowClose>>,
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
            watched: false,
            reports_drops: false,
            queue: SendQueue::new(grant),
            finish: None,
        }
    }

    pub fn control(connection: ConnectionId) -> Outbound {
        let flow = Outbound::new(FlowId::CONTROL, connection, Codec::Json, &Qos::reliable());
        Outbound { state: FlowState::Active, kind: FlowKind::Control, ..flow }
    }

    /// See [`FlowDrops::poll_schedule`](super::FlowDrops::poll_schedule).
    #[inline]
    pub fn poll_report_schedule(&mut self) -> Option<Time> {
        let is_reporting = self.reports_drops && self.state == FlowState::Active;
        is_reporting.then(|| self.queue.drops.poll_schedule()).flatten()
    }
}
