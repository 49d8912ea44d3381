//! A flow's lifecycle, which is local to each endpoint.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum FlowState {
    Negotiating,
    Active,
    /// Its connection is DEGRADED or RECOVERING.
    Paused,
    /// FLOW_CLOSE is on its way.
    Closing,
    Closed,
    /// Its grant ran out.
    Expired,
}

impl FlowState {
    /// Pausing follows from the connection's state, so that it takes no pass over the flows.
    #[inline]
    pub fn given(self, connected: bool) -> FlowState {
        if self == FlowState::Active && !connected { FlowState::Paused } else { self }
    }
}
