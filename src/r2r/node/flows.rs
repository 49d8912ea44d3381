//! How the hub carries the flows that the node publishes.

use crate::wire::qos::Qos;

/// A unit's status and the progress of its upgrade are states, which a late subscriber needs too.
pub fn flow_qos(flow: &str) -> Qos {
    Qos { latched: flow.ends_with("/status") || flow.ends_with("/upgrade"), ..Qos::reliable() }
}
