//! What `flowhub-loadgen run` does with an R2R scenario.

use anyhow::ensure;

use super::setup::Bench;
use crate::report::Run;
use crate::scenario::Scenario;
use crate::target::r2r::relay::RelayTarget;
use crate::target::r2r::{Encryption, NodeTarget};

/// Gives a run for each encryption, plain first, and the relay's if it can be set against that.
pub fn measure(bench: &Bench, scenario: &Scenario) -> anyhow::Result<(Vec<Run>, Option<Run>)> {
    ensure!(bench.credential.is_none(), "an R2R run enrolls units at its own hub; leave out --hub");
    let (plan, cpus) = (scenario.r2r_plan(bench.seed)?, &bench.placement.server_cpus);
    let (mut runs, mut floor) = (Vec::new(), None);
    for &encryption in &scenario.r2r {
        let node = NodeTarget::start(&bench.hub, cpus, plan.clients.len(), encryption)?;
        runs.push(bench.measure_plan(&scenario.name, &plan, &node)?);
        drop(node);
        if encryption == Encryption::Plain && RelayTarget::can_carry(&plan) {
            let relay = RelayTarget::start(&bench.hub, cpus)?;
            floor = Some(bench.measure_plan(&scenario.name, &plan, &relay)?);
        }
    }
    Ok((runs, floor))
}
