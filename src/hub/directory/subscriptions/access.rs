//! What a subscriber may have: which flows, under the rules and holds, and on which terms.

use crate::hub::directory::flows::Flow;
use crate::hub::directory::holds::{Hold, Holds};
use crate::hub::directory::peers::Peer;
use crate::hub::directory::refusals::Checked;
use crate::hub::policy::{Denial, Policy, grant_subscriber};
use crate::wire::control::{CloseCause, CloseReason, FlowClose, Refusal, RefusalCode};
use crate::wire::qos::{Qos, Want};

#[derive(Clone, Copy)]
pub struct Access<'a> {
    pub policy: &'a Policy,
    pub holds: &'a Holds,
}

impl Access<'_> {
    /// Why a peer may not have a flow that it has subscribed to, if it may not.
    pub fn withholding(self, peer: &Peer, flow: &Flow) -> Option<FlowClose> {
        let reason = match peer.denial(self.policy, &flow.name, flow.originals()) {
            Some(Denial::Rule(rule)) => format!("access rule {rule} keeps it from {}", peer.name),
            Some(Denial::Role) => format!("no rule lets {} read it", peer.name),
            Some(Denial::Scope) => format!("it is outside the scope of {}", peer.name),
            None if flow.is_command() => {
                let hold = self.holds.on_flow(&flow.name).or(self.holds.on(&peer.name));
                return hold.map(Hold::close);
            }
            None => return None,
        };
        Some(closed_by_rules(reason))
    }
}

pub fn closed_by_rules(reason: String) -> FlowClose {
    FlowClose::new(CloseReason::QosNotAcceptable)
        .because(CloseCause::PolicyChanged)
        .saying(format!("the hub's rules have changed: {reason}"))
}

/// JSON need not keep a rate's last digits, and a subscriber need not know `keep_last`.
pub fn is_same_grant(offered: &Qos, returned: &Qos) -> bool {
    let is_same_rate = match (offered.max_rate_hz, returned.max_rate_hz) {
        (Some(offered), Some(returned)) => (offered - returned).abs() <= offered / 1000.0,
        (offered, returned) => offered.is_none() && returned.is_none(),
    };
    let others = |qos: &Qos| Qos { max_rate_hz: None, keep_last: 1, ..*qos };
    is_same_rate && others(offered) == others(returned)
}

pub fn grant(flow: &Flow, want: &Want) -> Checked<Qos> {
    let schema = flow.terms.schema.as_ref().map(|schema| &schema.name);
    if want.schema.is_some() && want.schema.as_ref() != schema {
        let has = schema.map_or("no schema".into(), |name| format!("the schema {name}"));
        return Err(Refusal::new(RefusalCode::SchemaMismatch, format!("{} has {has}", flow.name)));
    }
    grant_subscriber(&flow.terms.qos, want).map_err(|why| {
        Refusal::new(RefusalCode::QosNotAcceptable, format!("{} does not suit: {why}", flow.name))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subscriber_may_leave_keep_last_out_of_its_answer() {
        let offered = Qos::reliable().keep_last(5);
        assert!(is_same_grant(&offered, &Qos::reliable().latched()));
        assert!(!is_same_grant(&offered, &Qos::reliable()));
    }
}
