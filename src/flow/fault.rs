//! The ways in which a flow's sender can break the rules, and what it is told of each.

use crate::ledger::DropReason;
use crate::wire::control::{CloseReason, FlowClose, FlowWarning, WarningCode};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("the publisher kept going over its granted rate")]
    Flooded,
    /// A reliable message has stood incomplete for too long.
    #[error("a message stood incomplete for a minute")]
    Stalled,
    /// A reliable sequence never came, though every datagram did.
    #[error("the publisher left out a sequence number")]
    Hole,
    /// A reliable frame could not be used.
    #[error("the publisher sent a {}", .0.meaning())]
    BadFrame(DropReason),
    #[error(
        "messages are dropped because their origin times lie in the future; \
         stamp each with the earliest time that the hub's clock can show"
    )]
    FutureOrigin,
    /// A best-effort flow's numbering broke, and has been picked up afresh.
    #[error(
        "messages were dropped because of a wrong sequence number; \
         number each one higher than the one before"
    )]
    Renumbered,
}

impl Fault {
    /// `None` if the flow can go on.
    pub fn close(self) -> Option<FlowClose> {
        let reason = match self {
            Fault::Flooded => CloseReason::RateLimited,
            Fault::Stalled => CloseReason::FlowExpired,
            Fault::Hole | Fault::BadFrame(_) => CloseReason::InternalError,
            Fault::FutureOrigin | Fault::Renumbered => return None,
        };
        Some(FlowClose::new(reason).saying(self.to_string()))
    }

    /// `None` if the flow is closed for it.
    pub fn warning(self) -> Option<FlowWarning> {
        let code = match self {
            Fault::FutureOrigin => WarningCode::FutureOrigin,
            Fault::Renumbered => WarningCode::BadSequence,
            _ => return None,
        };
        Some(FlowWarning { code, message: self.to_string(), ttl_needed: None })
    }
}
