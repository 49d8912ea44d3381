//! Scenarios whose robots are R2R units. Each of a unit's flows is transfers to the next unit.

use anyhow::ensure;
use flowhub::r2r::profile::MAX_UNIT_NUMBER;

use super::Scenario;
use crate::plan::Plan;

impl Scenario {
    pub fn r2r_plan(&self, seed: u64) -> anyhow::Result<Plan> {
        let mut plan = self.expand("", seed)?;
        ensure!(self.consoles.is_empty(), "R2R units send to each other; remove the [[console]]");
        ensure!(
            (2..=MAX_UNIT_NUMBER.into()).contains(&plan.clients.len()),
            "an R2R run has 2 to {MAX_UNIT_NUMBER} units, not {}",
            plan.clients.len()
        );
        ensure!(!plan.saturates(), "R2R transfers need a rate in Hz; give one with --rate");
        ensure!(
            plan.clients.iter().all(|client| client.absences.is_empty()),
            "R2R units stay for the whole run; remove `ramp` and `churn`"
        );
        let flows = plan.clients.iter_mut().flat_map(|client| &mut client.publications);
        flows.for_each(|flow| flow.audience = 1);
        // A request is resent until it is answered, so the run waits for it as for a reliable flow.
        plan.kinds.iter_mut().for_each(|kind| kind.qos = flowhub::Qos::reliable());
        Ok(plan)
    }
}
