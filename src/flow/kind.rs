//! The kinds of flow that the data path treats differently.

use crate::wire::qos::{Class, Qos};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlowKind {
    Command,
    BestEffort,
    Reliable,
    /// A connection's control stream. It is reliable, and its messages are not the application's.
    Control,
}

impl FlowKind {
    pub fn of(grant: &Qos) -> FlowKind {
        match grant.class {
            _ if grant.is_reliable() => FlowKind::Reliable,
            Class::Command => FlowKind::Command,
            _ => FlowKind::BestEffort,
        }
    }

    #[inline]
    pub fn is_reliable(self) -> bool {
        matches!(self, FlowKind::Reliable | FlowKind::Control)
    }
}
